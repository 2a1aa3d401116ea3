"""What the tests of durability share: ways to open and judge a data folder."""

import io
import json
import sqlite3
import tarfile
from contextlib import closing
from unittest import mock


def sandbox_on(app, folder, start=None):
    """A sandbox that starts from this data folder instead of an empty one, and deletes it in the end."""
    with mock.patch("tempfile.mkdtemp", return_value=str(folder)):
        box = app.sandbox(start)
    assert box.data == folder
    return box


def pack(fixture, files):
    """Writes a fixture's archive from each file's name and bytes, with no time or owner in it."""
    with tarfile.open(fixture / "data.tar.xz", "w:xz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def unpack(fixture, folder):
    """Lays out a fixture's data, and gives what the outside world knew when that was made."""
    with tarfile.open(fixture / "data.tar.xz") as archive:
        for member in archive:
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return json.loads((folder / "outside.json").read_text())


def unprotect(path):
    """Makes an object's file writable for other programs, as version 0.3 left it."""
    with open(path, "r+b") as file:
        file.seek(18)
        file.write(b"\1")
    return path


def read_files(folder):
    """The values in the objects' files, by (class, id), as any SQLite tool reads them."""
    found = {}
    for path in folder.glob("objects/*/*.sqlite"):
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)], f"{path} is corrupt"
            assert db.execute("SELECT 1 FROM sqlite_schema").fetchall(), f"{path} is empty"
            [(id,)] = db.execute("SELECT id FROM _melee_object")
            values = db.execute("SELECT key, value FROM _melee_values")
            found[path.parent.name, id] = {key: json.loads(value) for key, value in values}
    return found
