"""What the tests of durability share: the choice of the long forms, and ways to open and judge a data folder."""

import json
import os
import sqlite3
from contextlib import closing
from unittest import mock

LONG = os.environ.get("MELEE_LONG") == "1"


def sandbox_on(app, folder, start=None):
    """A sandbox that starts from this data folder instead of an empty one, and deletes it in the end."""
    with mock.patch("tempfile.mkdtemp", return_value=str(folder)):
        box = app.sandbox(start)
    assert box.data == folder
    return box


def read_files(folder):
    """What the objects' files say, by (class, id). No worker in this process may have them open."""
    found = {}
    for path in folder.glob("objects/*/*.sqlite"):
        with closing(sqlite3.connect(path)) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)], f"{path} is corrupt"
            [(id, created_at, projection)] = db.execute("SELECT id, created_at, projection FROM _melee_object")
        if created_at is not None:
            found[path.parent.name, id] = projection and json.loads(projection)
    return found
