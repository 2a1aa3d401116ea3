"""The app that `melee new` writes. Its files are in starter/."""

import os
from pathlib import Path

from .._base import MELEE_MODULE, OUR_PATH, Error, read_asset

_NEW_APP = {
    "app.py": read_asset(__file__, "starter/app.py"),
    "db/objects/guestbook/001_notes.sql": read_asset(__file__, "starter/db/objects/guestbook/001_notes.sql"),
    "views/guestbook.html": read_asset(__file__, "starter/views/guestbook.html"),
    "conftest.py": read_asset(__file__, "starter/conftest.py"),
    "tests/test_guestbook.py": read_asset(__file__, "starter/tests/test_guestbook.py"),
}


def write_starter_app(dir: str) -> tuple[list[str], str]:
    """Gives the names of the files, and the command that starts the app. Nothing is written if any file exists."""
    files = dict(_NEW_APP)
    is_copied = MELEE_MODULE == "__main__" and "-packages" not in OUR_PATH  # melee is one file, and is not installed
    if is_copied and Path(dir, "melee.py").resolve() != Path(OUR_PATH).resolve():
        files["melee.py"] = Path(OUR_PATH).read_text("utf-8")
    paths = [Path(dir, name) for name in files]
    paths += [folder for path in paths for folder in path.parents if not folder.is_dir()]
    if taken := [path for path in paths if os.path.lexists(path)]:
        raise Error(f"{taken[0]} already exists, so nothing was written. Choose another folder.")
    for name, text in files.items():
        Path(dir, name).parent.mkdir(parents=True, exist_ok=True)
        Path(dir, name).write_text(text, "utf-8")
    return list(files), "python melee.py" if is_copied else "melee dev"
