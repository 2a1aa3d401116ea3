"""All commits have one order: one sync serves an answer, a message waits for none, and the world waits for it."""

import contextlib
import errno
import fcntl
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from contract_app import Probe, inside, remote_error, tally_project
from support import wait_for

import melee
from melee import App, Durable

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it patches os.fdatasync, and uses /proc")
happened = []


@melee.operation
def announce():
    happened.append("operation")


class Relay(Durable):
    def add(self):
        return self.storage.put("n", self.storage.get("n", 0) + 1)

    def begin(self, hops):
        self.outbox.start("key", announce)
        self.outbox.publish("news", 1)
        self.pass_on(hops)

    def pass_on(self, hops):
        self.add()
        if hops:
            self.outbox.send(Relay.get(str(hops)).pass_on, hops - 1)
        else:
            happened.append("last hop")


app = App(classes=[Relay, Probe])


@app.consumer("news")
def listen(entry):
    happened.append("consumer")


class Syncs:
    """Stands in for os.fdatasync. It notes who syncs, and has the store's syncs wait until they are `allowed`."""

    def __init__(self):
        self.real, self.threads, self.allowed = os.fdatasync, [], threading.Event()
        self.allowed.set()
        self.began = []  # when each sync of the store did

    def __call__(self, descriptor):
        self.threads.append(threading.current_thread())
        if Path(os.readlink(f"/proc/self/fd/{descriptor}")).name == "store.sqlite-wal":
            self.began.append(time.monotonic())
            assert self.allowed.wait(30)
        self.real(descriptor)


@pytest.fixture
def syncs(tmp_path, monkeypatch):
    happened.clear()
    monkeypatch.setattr(os, "fdatasync", syncs := Syncs())
    with app.open(data=tmp_path):
        yield syncs
        syncs.allowed.set()


def test_the_caller_of_a_new_object_waits_for_one_sync_at_most(syncs):
    for id in "abcdefgh":
        syncs.threads.clear()
        assert Relay.get(id).add() == 1
        assert syncs.threads and syncs.threads.count(threading.current_thread()) <= 1


def test_messages_run_ahead_of_the_sync_for_which_the_answer_an_operation_and_a_consumer_wait(syncs, tmp_path):
    with ThreadPoolExecutor(1) as thread:
        syncs.allowed.clear()
        answer = thread.submit(Relay.get("first").begin, 20)
        wait_for(lambda: "last hop" in happened)
        assert (happened, answer.done(), list(tmp_path.glob("objects/*/*"))) == (["last hop"], False, [])
        syncs.allowed.set()
        answer.result()
    wait_for(lambda: sorted(happened) == ["consumer", "last hop", "operation"])


def test_the_sync_of_a_commit_that_nobody_waits_for_begins_within_10_ms(syncs):
    """A checkpoint syncs the store too, but not five times in a row. A busy machine may need several tries."""

    def delay(step):
        syncs.began.clear()
        Relay.get("a").add()
        returned = time.monotonic()
        return wait_for(lambda: syncs.began)[0] - returned

    wait_for(lambda: all(inside(delay) < 0.01 for _ in range(5)))


def test_a_sandbox_has_the_same_store_and_syncs_nothing(monkeypatch):
    monkeypatch.setattr(os, "fdatasync", syncs := Syncs())
    with app.sandbox() as box:
        Relay.get("first").begin(3)
        box.settle(), box.unload()
        assert {"store.sqlite", "first.sqlite"} <= {path.name for path in box.data.rglob("*")}
    assert syncs.threads == []


@pytest.mark.parametrize("refusal", [None, errno.ENOTSUP, errno.EIO], ids=["done", "not supported", "failed"])
def test_on_macos_a_plain_fsync_stands_in_only_for_a_full_one_that_is_not_supported(tmp_path, monkeypatch, refusal):
    full, made, real = 51, set(), fcntl.fcntl

    def control(descriptor, command, *args):
        if command != full:
            return real(descriptor, command, *args)
        if refusal:
            raise OSError(refusal, os.strerror(refusal))
        made.add("full")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", full, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: made.add("plain"))
    with app.open(data=tmp_path), monkeypatch.context() as macos:
        macos.setattr(sys, "platform", "darwin")
        with remote_error("StorageError") if refusal == errno.EIO else contextlib.nullcontext():
            Relay.get("a").add()
    assert made == {None: {"full"}, errno.ENOTSUP: {"plain"}, errno.EIO: set()}[refusal]


GOES_ON = """
    def fdatasync(descriptor, real=os.fdatasync):
        real(descriptor)
        if os.path.exists("watching") and os.readlink(f"/proc/self/fd/{descriptor}").endswith("store.sqlite-wal"):
            Path("synced").touch()

    os.fdatasync = fdatasync

    @app.post("/die")
    def die(request):
        Tally.get("old").add(), Tally.get("new").arm(3600), Tally.get("doomed").close()
        os.kill(os.getpid(), 9)

    @app.post("/linger")
    def linger(request):
        Path("watching").touch()
        Tally.get("a").add()
        wait_at("gate")
"""


def test_a_call_that_has_returned_survives_a_kill_of_the_handler_that_made_it(project):
    tally_project(project.root, GOES_ON)
    assert [project.json("call", "Tally", id, "add") for id in ("old", "doomed")] == [1, 1]
    with pytest.raises(ConnectionError):
        project.start("serve").post("/die")
    project.servers[0].process.wait(15)
    assert [(row["id"], bool(row["timer_at"])) for row in project.json("objects")] == [("old", False), ("new", True)]
    assert project.json("call", "Tally", "old", "total") == 2


def test_a_commit_is_synced_though_its_handler_goes_on(project):
    tally_project(project.root, GOES_ON)
    server = project.start("serve")
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(server.post, "/linger")
        try:
            wait_for(lambda: (project.root / "gate.reached").exists() and (project.root / "synced").exists())
        finally:
            project.write("gate.open", "")
        assert reply.result().status == 204
