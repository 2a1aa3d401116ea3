"""The app that `melee new` writes. Its files are in starter/."""

from .._base import read_asset

NEW_APP = {
    "app.py": read_asset(__file__, "starter/app.py"),
    "db/objects/guestbook/001_notes.sql": read_asset(__file__, "starter/db/objects/guestbook/001_notes.sql"),
    "views/guestbook.html": read_asset(__file__, "starter/views/guestbook.html"),
    "conftest.py": read_asset(__file__, "starter/conftest.py"),
    "tests/test_guestbook.py": read_asset(__file__, "starter/tests/test_guestbook.py"),
}
