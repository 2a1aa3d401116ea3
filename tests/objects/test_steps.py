"""A step is one transaction, objects take turns apart, and nothing leaves before it is on disk."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from contract_app import Probe, Tally, inside, remote_error, tally_project
from internals import internals
from support import wait_for

import melee
from melee import App, Durable, Reject, RemoteError

APP = App(classes=[Probe, Tally])


@pytest.fixture
def melee_app():
    return APP


@pytest.fixture
def threads(tmp_path):
    """The app, open on real data, and threads to call it from."""
    with ThreadPoolExecutor(64) as pool, APP.open(data=tmp_path):
        yield pool


@pytest.mark.parametrize("error", [ValueError, Reject, SystemExit, StopIteration, GeneratorExit, KeyboardInterrupt])
def test_a_step_that_raises_has_not_put_inserted_armed_or_sent(sandbox, error):
    def step(self):
        self.storage.put("k", 1)
        with self.storage.transaction():
            self.storage.exec("INSERT INTO rows VALUES (1); CREATE TABLE more (x)")
        self.timer(after=1)
        self.outbox.send(Tally.get("other").add)
        raise error("stop")

    inside(lambda self: self.storage.exec("CREATE TABLE rows (x)"))
    with pytest.raises(error if error in (Reject, KeyboardInterrupt) else RemoteError):
        inside(step)
    assert sandbox.advance(60) == []
    assert sandbox.operator.inspect(Probe, "p")["state"] == {"values": {}, "tables": {"rows": []}}
    assert Tally.count() == 0


def test_a_step_that_raises_has_not_cancelled_the_timer(sandbox):
    inside(lambda self: self.timer(after=5))
    with remote_error("ZeroDivisionError"):
        inside(lambda self: [self.cancel_timer(), 1 / 0])
    assert len(sandbox.advance(5)) == 1


def test_calls_to_other_objects_and_writes_to_app_db_are_not_rolled_back(sandbox):
    APP.db.exec("CREATE TABLE audit (x)")
    with remote_error("ZeroDivisionError"):
        inside(lambda self: [Tally.get("a").add(), APP.db.run("INSERT INTO audit VALUES (1)"), 1 / 0])
    assert (Tally.get("a").total(), APP.db.query("SELECT * FROM audit")) == (1, [{"x": 1}])


def test_a_step_can_catch_another_objects_error_and_commit(sandbox):
    def step(self):
        self.storage.put("before", 1)
        with remote_error("ValueError"):
            Tally.get("a").fail("no")
        self.storage.put("after", 2)

    inside(step)
    assert sandbox.operator.inspect(Probe, "p")["state"]["values"] == {"before": 1, "after": 2}


def test_an_error_that_cannot_be_printed_still_arrives(sandbox):
    class Odd(Exception):
        def __str__(self):
            return self.misspelt

    def step(self):
        raise Odd

    with remote_error("Odd") as caught:
        inside(step)
    assert "in step" in caught.value.traceback


def test_endless_recursion_is_an_error_like_any_other(sandbox):
    def step(self):
        self.storage.put("k", 1)
        step(self)

    with remote_error("RecursionError"):
        inside(step)
    assert inside(lambda self: self.storage.get("k")) is None


@pytest.mark.parametrize("depth", range(8))
def test_an_endless_chain_of_calls_leaves_every_object_usable(sandbox, depth):
    def descend(levels):  # which moves the point at which the stack runs out
        return descend(levels - 1) if levels else Tally.get("first").ask(ids, "add", [])

    ids = [str(number) for number in range(400)]
    with remote_error("RecursionError"):
        descend(depth)
    assert {Tally.get(row["id"]).add() for row in Tally.list()} == {1}


def test_one_object_takes_one_step_at_a_time(threads):
    def slow_increment(self):
        count = self.storage.get("count", 0)
        time.sleep(0.001)
        return self.storage.put("count", count + 1)

    totals = threads.map(inside, [slow_increment] * 100)
    assert sorted(totals) == list(range(1, 101))


def test_many_first_calls_at_once_run_setup_once(threads):
    assert set(threads.map(lambda _: Tally.get("a").setups(), range(32))) == {1}


def test_a_slow_object_delays_no_other_call_timer_or_listing(threads, tmp_path):
    slow = threads.submit(Tally.get("slow").hang, str(tmp_path / "gate"))
    wait_for((tmp_path / "gate.reached").exists)
    waiting = [threads.submit(Tally.get("slow").add) for _ in range(50)]
    Tally.get("quick").arm(0.01)
    wait_for(lambda: "fired_at" in APP.operator.inspect(Tally, "quick")["state"]["values"])
    assert (Tally.get("quick").add(), Tally.count(), slow.done()) == (101, 2, False)
    assert "total" not in APP.operator.inspect(Tally, "slow")["state"]["values"]
    (tmp_path / "gate.open").touch()
    assert max(each.result() for each in waiting) == 2050


@pytest.mark.parametrize("ids", ["ab", "abc"])
def test_objects_that_call_each_other_at_once_get_an_error_that_names_the_cycle(threads, ids):
    together = threading.Barrier(len(ids))

    def call_the_next(self):
        together.wait()
        inside(lambda self: None, ids[ids.index(self.id) - 1])

    calls = [threads.submit(inside, call_the_next, id) for id in ids]
    [error] = [each.exception(15) for each in calls if each.exception(15)]
    assert error.remote_class == "CycleError" and all(f"Probe/{id}" in error.message for id in ids)
    assert [inside(lambda self: self.id, id) for id in ids] == list(ids)


def test_a_cycle_through_app_db_is_found_too(threads):
    APP.db.exec("CREATE TABLE rows (x)")
    together = threading.Barrier(2)

    def db_then_object():
        with APP.db.transaction():
            APP.db.run("INSERT INTO rows VALUES (1)")
            together.wait()
            inside(lambda self: None)

    first = threads.submit(db_then_object)
    second = threads.submit(inside, lambda self: [together.wait(), APP.db.run("INSERT INTO rows VALUES (2)")])
    [error] = [each.exception(15) for each in (first, second) if each.exception(15)]
    assert "app.db" in error.message and "Probe/p" in error.message
    assert len(APP.db.query("SELECT * FROM rows")) == 1


def test_a_step_can_use_its_storage_from_threads_of_its_own(threads):
    inside(lambda self: list(threads.map(lambda number: self.storage.put(str(number), number), range(20))))
    assert len(APP.operator.inspect(Probe, "p")["state"]["values"]) == 20


class Disk:
    """Stands between melee and the system's sync, to hold it up or fail it."""

    def __init__(self, real):
        self.real, self.count, self.error, self.free = real, 0, None, threading.Event()

    def sync(self, descriptor):
        self.count += 1
        assert self.free.wait(15)
        if error := self.error:
            self.error = None
            raise error
        self.real(descriptor)


@pytest.fixture
def disk(threads, monkeypatch):
    owner, name = (os, "fdatasync") if hasattr(os, "fdatasync") else (internals.system, "sync")
    Tally.get("a").add()
    inside(lambda self: None)
    disk = Disk(getattr(owner, name))
    monkeypatch.setattr(owner, name, disk.sync)
    yield disk
    disk.free.set()


def test_no_result_leaves_before_the_sync_and_queued_steps_share_one(threads, disk):
    ran = []
    calls = [threads.submit(inside, lambda self: ran.append(self.storage.put("k", len(ran)))) for _ in range(20)]
    wait_for(lambda: len(ran) == 20)
    calls.append(threads.submit(inside, lambda self: ran.append(self.storage.get("k"))))
    wait_for(lambda: len(ran) == 21 and disk.count)
    assert Tally.get("a").total() == 1  # which saw none of those writes
    assert not any(each.done() for each in calls)
    disk.free.set()
    assert [each.result() for each in calls] == [None] * 21
    assert disk.count <= 2


def test_a_failed_sync_fails_the_call_and_suspends_nothing(disk):
    disk.error = OSError(5, "Input/output error")
    disk.free.set()
    with remote_error("StorageError", "Input/output error"):
        Tally.get("a").add()
    assert Tally.get("a").add() in (2, 3)
    assert Tally.list()[0]["status"] == "ok"


@pytest.mark.posix("it limits the size of a process's files")
def test_a_full_disk_fails_the_call_and_loses_nothing(project):
    import resource

    if not hasattr(resource, "prlimit"):
        pytest.skip("another process's limits cannot be set here")
    tally_project(project.root)
    limit = project.start("worker").process.pid, resource.RLIMIT_FSIZE
    with APP.connect(data=project.data):
        Tally.get("a").keep("small")
        before = resource.prlimit(*limit, (500_000, resource.prlimit(*limit)[1]))
        with remote_error("StorageError", "a.sqlite"):
            Tally.get("a").keep("x" * 1_000_000)
        assert (Tally.get("a").kept(), Tally.list()[0]["status"]) == ("small", "ok")
        resource.prlimit(*limit, before)
        Tally.get("a").keep("x" * 1_000_000)
        assert len(Tally.get("a").kept()) == 1_000_000


class Scribbler(Durable):
    def write(self):
        self.storage.put("written", True)

    @melee.projection
    def view(self):
        if self.storage.get("written"):
            self.storage.put("by", "the projection")
        return {}


@pytest.mark.parametrize(
    ("fail", "remote_class"),
    [
        (lambda: Scribbler.get("s").write(), "Error"),
        (lambda: inside(lambda self: Probe.list(where=1)), "ValueError"),
    ],
    ids=["a projection that writes", "a malformed question"],
)
def test_remote_class_is_never_a_private_name(fail, remote_class):
    with App(classes=[Probe, Scribbler]).sandbox(), remote_error(remote_class) as caught:
        fail()
    assert str(caught.value).startswith(f"{remote_class}: ")
