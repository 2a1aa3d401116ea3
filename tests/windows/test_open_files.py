"""Windows neither deletes nor renames a file that is open. Here the test's own process has the server's files open."""

import contextlib
import os
import sqlite3
from pathlib import Path

import pytest

from windows.programs import IS_WINDOWS, PATIENCE, wait_for

pytestmark = pytest.mark.slow


def connect(path):
    return contextlib.closing(sqlite3.connect(f"{Path(path).as_uri()}?mode=ro", uri=True, timeout=PATIENCE))


def stored_pings(path):
    """What an object's file says, or None while it is missing or is being written."""
    with contextlib.suppress(sqlite3.Error), connect(path) as db:
        for (pings,) in db.execute("SELECT value FROM _melee_values WHERE key = 'pings'"):
            return int(pings)


def wait_for_file(dev, id, pings):
    path = dev.data / "objects" / "Monitor" / f"{id}.sqlite"
    wait_for(lambda: stored_pings(path) == pings)
    return path


@contextlib.contextmanager
def reading(path):
    with connect(path) as db:
        wait_for(lambda: can_read(db))
        yield


def can_read(db):
    with contextlib.suppress(sqlite3.DatabaseError):
        return db.execute("SELECT name FROM sqlite_master").fetchall()


def assert_whole(dev):
    assert dev.operator("check")["active"]["failed"] == []
    assert dev.operator("status")["damage"] == []


def test_an_object_is_destroyed_and_made_anew_while_its_file_is_open(dev):
    for _ in range(3):
        dev.call("Monitor", "doomed", "ping")
    with reading(wait_for_file(dev, "doomed", 3)):
        dev.operator("destroy", cls="Monitor", id="doomed")
        assert dev.operator("objects", cls="Monitor", id="doomed") == []
        assert dev.call("Monitor", "doomed", "ping") == 1
        dev.call("Monitor", "bystander", "ping")
        wait_for_file(dev, "bystander", 1)  # so a checkpoint has met the open file, and has gone on
        assert dev.call("Monitor", "doomed", "ping") == 2
        assert_whole(dev)
    wait_for_file(dev, "doomed", 2)
    assert_whole(dev)


def test_a_backup_is_restored_while_objects_files_and_app_db_are_open(dev):
    dev.call("Monitor", "older", "ping")
    backup = dev.operator("backup")["path"]
    dev.call("Monitor", "older", "ping")
    dev.call("Monitor", "newer", "ping")
    with (
        reading(wait_for_file(dev, "older", 2)),
        reading(wait_for_file(dev, "newer", 1)),
        reading(dev.data / "app.sqlite"),
    ):
        kept = Path(dev.operator("restore", path=backup)["kept"])
        assert dev.call("Monitor", "older", "report")["pings"] == 1
        assert dev.operator("objects", cls="Monitor", id="newer") == []
        assert_whole(dev)
    assert [stored_pings(kept / "objects" / "Monitor" / f"{id}.sqlite") for id in ("older", "newer")] == [2, 1]
    assert dev.call("Monitor", "newer", "ping") == 1
    wait_for_file(dev, "newer", 1)
    assert_whole(dev)


@pytest.mark.skipif(not IS_WINDOWS, reason="elsewhere an open file can be moved")
def test_a_restore_is_refused_and_changes_nothing_while_the_store_is_open(dev):
    dev.call("Monitor", "stays", "ping")
    backup = dev.operator("backup")["path"]
    dev.call("Monitor", "stays", "ping")
    backups = sorted((dev.data / "backups").iterdir())
    with reading(dev.data / "store.sqlite"):
        status, error = dev.try_operator("restore", path=backup)
        assert status == 409
        assert "store.sqlite is open in another program" in error["message"]
        assert dev.call("Monitor", "stays", "ping") == 3
    assert sorted((dev.data / "backups").iterdir()) == backups
    assert_whole(dev)


@pytest.mark.thorough
@pytest.mark.skipif(not IS_WINDOWS, reason="elsewhere an open file can be deleted")
def test_a_download_that_has_stalled_lets_go_of_its_file(home):
    def is_deleted():
        with contextlib.suppress(PermissionError):
            large.unlink()
        return not large.exists()

    home.write("app.py", "import melee\napp = melee.App()")
    home.write("public/large.bin", "")
    large = home.root / "public/large.bin"
    os.truncate(large, 2**28)
    server = home.serve("serve", timeout=5)
    with contextlib.ExitStack() as downloads:
        wait_for(lambda: downloads.enter_context(server.response("GET", "/large.bin")).status == 200)
        wait_for(is_deleted)
