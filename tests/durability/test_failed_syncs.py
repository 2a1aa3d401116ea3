"""What could not be synced is never acknowledged, and the app goes on once the disk does."""

import contextlib
import errno
import os
import sys
import threading
from pathlib import Path

import apsw
import pytest
from faults_app import (
    Counter,
    app,
    statuses,
    storage_error,
)
from internals import internals
from support import wait_for

import melee

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses /proc")


@pytest.fixture
def failing_syncs(monkeypatch):
    """A set of file names. Each sync of such a file fails, as it does on a dying disk."""
    names, real = set(), os.fdatasync

    def sync(descriptor):
        if Path(os.readlink(f"/proc/self/fd/{descriptor}")).name in names:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        real(descriptor)

    monkeypatch.setattr(os, "fdatasync", sync)
    return names


LOG = "store.sqlite-wal"


def test_what_could_not_be_synced_is_neither_acknowledged_nor_shown(tmp_path, failing_syncs):
    with app.open(data=tmp_path):
        sick, well = Counter.get("sick"), Counter.get("well")
        sick.add(), well.add()
        failing_syncs.add(LOG)
        with storage_error("store.sqlite", "Input/output error"):
            melee.send(sick.add, request_id="once")
        for look in (
            sick.value,
            Counter.list,
            lambda: melee.read(sick),
            lambda: melee.send(sick.add, request_id="once"),
            lambda: app.operator.inspect(Counter, "sick"),
            lambda: app.operator.sql(Counter, "sick", "SELECT * FROM _melee_values"),
        ):
            with storage_error("store.sqlite"):
                look()

        failing_syncs.clear()
        assert melee.send(sick.add, request_id="once").value == sick.value() == melee.read(sick)["n"] == 2
        assert well.add() == 2
        assert statuses(app.operator) == {"sick": "ok", "well": "ok"}
    with app.open(data=tmp_path):
        assert (sick.value(), well.value()) == (2, 2)


def test_a_failed_sync_while_an_object_is_created_can_be_retried(tmp_path, failing_syncs):
    with app.open(data=tmp_path):
        new = Counter.get("new")
        failing_syncs.add(LOG)
        with storage_error("Input/output error"):
            melee.send(new.add, request_id="once")
        assert not (tmp_path / "objects/Counter/new.sqlite").exists()
        failing_syncs.clear()
        assert melee.send(new.add, request_id="once").value == new.value() == 1
        assert statuses(app.operator) == {"new": "ok"}


@pytest.mark.parametrize("restart", [False, True], ids=["going on", "after a restart"])
def test_a_message_whose_step_could_not_be_synced_is_applied_once_if_that_step_is_kept(
    tmp_path, failing_syncs, restart
):
    source, sink = Counter.get("source"), Counter.get("sink")
    with contextlib.ExitStack() as opened:
        opened.enter_context(app.open(data=tmp_path))
        source.value(), sink.value()
        failing_syncs.add(LOG)
        with storage_error("Input/output error"):
            source.tell("sink")
        if restart:
            opened.close()
        failing_syncs.clear()
        if restart:
            opened.enter_context(app.open(data=tmp_path))
        wait_for(lambda: not app.operator.inspect(Counter, "source")["work"])
        assert sink.value() == source.value()
        assert statuses(app.operator) == {"source": "ok", "sink": "ok"}


def test_a_timer_fires_after_a_failed_sync_though_nobody_calls(tmp_path, failing_syncs, caplog):
    with app.open(data=tmp_path), caplog.at_level("INFO"):
        Counter.get("timed").arm(0.3)
        failing_syncs.add(LOG)
        with storage_error("Input/output error"):
            Counter.get("other").add()
        failing_syncs.clear()
        file = tmp_path / "objects/Counter/timed.sqlite"
        wait_for(lambda: file.exists() and b"padding" in file.read_bytes())
        assert Counter.get("timed").value() == 1


def test_a_file_that_could_not_be_synced_fails_no_call_and_its_data_stays_in_the_store(tmp_path, failing_syncs, caplog):
    failing_syncs.add("sick.sqlite")
    with app.open(data=tmp_path):
        assert [Counter.get("sick").add(), Counter.get("sick").add()] == [1, 2]
    assert "sick.sqlite" in caplog.text and "Input/output error" in caplog.text
    (tmp_path / "objects/Counter/sick.sqlite").write_bytes(b"")  # all that the disk has of it
    failing_syncs.clear()
    with app.open(data=tmp_path):
        assert Counter.get("sick").add() == 3


class DyingDisk(apsw.VFS):
    """Fails the syncs that SQLite itself makes on this thread, of the file that is `failing`."""

    def __init__(self):
        super().__init__("dying", "unix", makedefault=True)
        self.failing, self.failures, self.thread = None, 0, threading.current_thread()

    def xOpen(self, name, flags):
        disk, path = self, name.filename() if isinstance(name, apsw.URIFilename) else name

        class File(apsw.VFSFile):
            def xSync(self, flags):
                if Path(path).name == disk.failing and threading.current_thread() is disk.thread:
                    disk.failures += 1
                    raise apsw.IOError("disk I/O error")
                super().xSync(flags)

        return File("unix", name, flags)


@pytest.mark.parametrize("name", [LOG, "store.sqlite"])
def test_a_call_fails_if_a_sync_fails_in_the_checkpoint_of_sqlite_that_it_brings_on(tmp_path, name, monkeypatch):
    # One of melee's own threads could sync the commit first, and the call would then rightly be answered.
    monkeypatch.setattr(internals.Store, "_sync_soon", lambda store: None)
    monkeypatch.setattr(internals.Checkpointer, "start", lambda checkpointer: None)
    disk, counter = DyingDisk(), Counter.get("a")
    try:
        with app.open(data=tmp_path):
            told, disk.failing = counter.add(), name
            with storage_error("I/O error"):
                for size in range(300_000, 300_200):
                    told = counter.add(size)
                    assert not disk.failures
            disk.failing = None
            assert counter.value() in (told, told + 1)
    finally:
        disk.unregister()


def test_a_write_to_app_db_fails_if_its_sync_does(tmp_path):
    disk = DyingDisk()
    try:
        with app.open(data=tmp_path):
            app.db.run("CREATE TABLE rows (n)")
            disk.failing = "app.sqlite-wal"
            with storage_error("app.sqlite", "I/O error"):
                app.db.run("INSERT INTO rows VALUES (1)")
            disk.failing = None
            app.db.run("INSERT INTO rows VALUES (2)")
            assert app.db.first("SELECT max(n) AS n FROM rows") == {"n": 2}
    finally:
        disk.unregister()
