"""Whatever looks at the data sees the steps that share a commit, and sees none that the commit then loses."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import apsw
import pytest
from internals import internals
from support import wait_for

import melee
from melee import App, Durable, RemoteError

gate = threading.Event()
logs = []  # the store's log, as `announce` has found it


class Room(Durable):
    def on_connect(self, client):
        pass

    def on_message(self, client, message):
        if message == "ring":
            self.timer(self.ring, after=60)
        else:
            self.storage.put("word", message)

    def word(self):
        return self.storage.get("word")

    def ring(self):
        pass

    def arm(self):
        self.timer(self.announce, after=0)

    def announce(self):
        gate.wait(30)
        logs.append(internals.this_thread.lease.host.store.wal)
        self.storage.put("word", "announced")

    @melee.projection
    def view(self):
        return {"word": self.word()}


class WithoutRing(Durable):
    pass


WithoutRing.__name__ = WithoutRing.__qualname__ = "Room"
app = App(classes=[Room])
app.get("/room")(lambda request: melee.join(Room.get("r")))


@pytest.fixture
def melee_app():
    return app


def test_a_crash_of_a_sandbox_keeps_a_clients_message(sandbox, client):
    client.websocket("/room").send("hello")
    sandbox.crash()
    assert Room.get("r").word() == "hello"


def test_sql_in_a_sandbox_sees_a_clients_message(sandbox, client):
    client.websocket("/room").send("hello")
    assert sandbox.operator.sql(Room, "r", "SELECT value FROM _melee_values") == [{"value": '"hello"'}]


def test_a_backup_of_a_sandbox_has_a_clients_message(sandbox, client, tmp_path):
    client.websocket("/room").send("hello")
    sandbox.operator.backup(tmp_path / "saved")
    with app.sandbox(data=tmp_path / "saved"):
        assert Room.get("r").word() == "hello"


def test_a_check_in_a_sandbox_sees_the_timer_that_a_clients_message_has_set(sandbox, client):
    client.websocket("/room").send("ring")
    [failure] = sandbox.check(App(classes=[WithoutRing]))["active"]["failed"]
    assert "ring" in failure["cause"]


def test_a_sandboxs_data_folder_has_the_timer_that_a_clients_message_has_set(sandbox, client):
    socket = client.websocket("/room")
    sandbox.unload()
    socket.send("ring")
    with contextlib.closing(apsw.Connection(str(sandbox.data / "store.sqlite"), apsw.SQLITE_OPEN_READONLY)) as store:
        assert store.execute("SELECT key FROM jobs").fetchall() == [("ring",)]


def test_a_read_never_gives_what_a_failed_commit_took_back_just_after_it_was_read(tmp_path, monkeypatch):
    real_commit, real_read = internals.Store._commit, internals.ObjectTable.projection

    def fail_once(store):
        monkeypatch.setattr(internals.Store, "_commit", real_commit)
        raise internals.Outage("StorageError", "disk I/O error")

    def call_twice():
        with pytest.raises(RemoteError):
            Room.get("other").word()
        Room.get("other").word()  # which has the store opened anew

    def read_and_then_fail(*args):
        stored = real_read(*args)
        monkeypatch.setattr(internals.Store, "_commit", fail_once)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(call_twice).result()
        return stored

    for owner, method in [("Store", "_sync_soon"), ("Checkpointer", "start"), ("Owner", "tidy")]:
        monkeypatch.setattr(getattr(internals, owner), method, lambda self: None)  # each would commit shared steps
    with app.open(data=tmp_path):
        agenda = internals.open_hosts[0].agenda
        wait_for(lambda: not agenda.ready and not agenda.running)  # so would the tasks of the start
        Room.get("r").arm()
        gate.set()
        [log] = wait_for(lambda: logs)
        wait_for(lambda: log.written < log.commits)
        monkeypatch.setattr(internals.ObjectTable, "projection", read_and_then_fail)
        with pytest.raises(RemoteError, match="I/O error"):
            melee.read(Room.get("r"))
