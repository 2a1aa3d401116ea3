"""A step can drop a cancellable operation, and then nothing more is heard of it."""

import contextlib
import threading
import time

import pytest
import trio
from support import crash_at_every_commit, wait_for

import melee
from melee import App, Durable, Reject, RemoteError

from .dropping_app import Chat, World, app, chat, stream

WAYS = ["cancel", "start", "destroy"]


@pytest.fixture
def melee_app():
    return app


@pytest.fixture
def runs():
    """The argument of each run. The operation returns it."""
    runs = []
    World.act = lambda value: runs.append(value) or value
    return runs


@pytest.fixture
def gate():
    gate = threading.Event()
    yield gate
    gate.set()


def after(how):
    """The results that are to come once the first operation has been dropped."""
    return ["new"] if how == "start" else []


@pytest.mark.parametrize("how", WAYS)
def test_a_dropped_operation_never_begins(sandbox, runs, how):
    chat.start("stream")
    chat.drop(how)
    sandbox.settle()
    assert (runs, chat.results(), chat.pending()) == (after(how), after(how), [])


@pytest.mark.parametrize("how", WAYS)
def test_it_can_be_dropped_by_the_step_that_started_it(sandbox, runs, how):
    chat.start_and_drop(how)
    sandbox.settle()
    assert runs == chat.results() == after(how)


@pytest.mark.parametrize("how", WAYS)
def test_no_retry_follows_a_drop_during_the_backoff(sandbox, runs, how):
    World.act = lambda value: runs.append(value) or (value if value == "new" else 1 / 0)
    chat.start("stream")
    sandbox.advance(1)
    chat.drop(how)
    sandbox.advance(3600)
    assert (runs, chat.results()) == ([1, *after(how)], after(how))


@pytest.mark.parametrize("ending", [lambda: "late", lambda: 1 / 0, lambda: {"not JSON"}])
@pytest.mark.parametrize("how", WAYS)
def test_a_running_attempt_learns_of_the_drop_and_its_end_is_ignored(sandbox, how, ending):
    seen = []

    def act(value):
        seen.append(melee.cancelled())
        if value == "new":
            return value
        chat.drop(how)
        seen.append(melee.cancelled())
        return ending()

    World.act = act
    chat.start("stream")
    sandbox.advance(3600)
    assert (seen, chat.results()) == ([False, True, *(False for _ in after(how))], after(how))


def test_an_async_stub_is_cancelled_at_its_next_await(sandbox):
    seen = []

    async def stub(value):
        await melee.call(chat.drop, "cancel")
        seen.append("dropped")
        await trio.lowlevel.checkpoint()
        seen.append("went on")

    sandbox.stub(stream, stub)
    chat.start("stream")
    sandbox.settle()
    assert (seen, chat.results()) == (["dropped"], [])


@pytest.mark.parametrize("undo", ["drop_and_raise", "drop_and_undo"])
@pytest.mark.parametrize("how", WAYS)
def test_a_drop_that_is_rolled_back_cancels_nothing(sandbox, how, undo):
    def act(value):
        with contextlib.suppress(Reject):
            getattr(chat, undo)(how)
        return [value, melee.cancelled(), chat.pending()]

    World.act = act
    chat.start("stream")
    sandbox.settle()
    assert chat.results() == [[1, False, ["k"]]]


@pytest.mark.parametrize("result", [lambda: "answer", lambda: int("no")])
def test_a_result_that_waits_behind_a_suspension_holds_the_key_and_is_dropped(sandbox, result):
    def act(value):
        if value == "message":
            raise ValueError
        melee.send(chat.act, "message", request_id="r")
        return result()

    World.act = act
    chat.start("stream")
    sandbox.advance(60, raises=False)
    assert [job["key"] for job in sandbox.operator.inspect(Chat, "c")["mailbox"]] == [None, "k"]
    World.act = str
    sandbox.crash()
    sandbox.operator.resume(Chat, "c")
    sandbox.settle()
    assert (chat.value("cancelled"), chat.results()) == ([["k"], True], [])


def test_a_result_that_has_suspended_its_object_still_holds_the_key(sandbox):
    World.act = lambda value: 1 / (value != "then")
    chat.start("stream", "fragile")
    sandbox.settle(raises=False)
    assert [job["key"] for job in sandbox.operator.inspect(Chat, "c")["mailbox"]] == ["k"]
    World.act = str
    sandbox.operator.resume(Chat, "c")
    assert (chat.results(), chat.pending()) == ([1], [])


def test_an_operation_that_is_not_marked_keeps_its_object_from_being_destroyed(sandbox, runs):
    chat.start("stream")
    chat.start("refund", 2, "other")
    with pytest.raises(RemoteError, match=r"'other'.*mark refund with @operation\(cancellable=True\)"):
        chat.drop("destroy")
    sandbox.settle()
    assert chat.results() == [1, 2]


@pytest.mark.parametrize("call", [("destroy", Chat, "c"), ("reset", Chat)])
def test_an_operator_drops_it_with_its_object(sandbox, call):
    seen = []
    World.act = lambda value: getattr(sandbox.operator, call[0])(*call[1:]) and seen.append(melee.cancelled())
    chat.start("stream")
    sandbox.settle()
    assert (seen, chat.results()) == ([True], [])


def test_cancelled_is_only_for_operations(sandbox):
    with pytest.raises(melee.Error, match=r"cancelled\(\) is for use inside an @operation"):
        melee.cancelled()


def version(class_name, **options):
    @melee.operation(**options)
    def fetch():
        raise AssertionError("it ran")

    def start(self):
        self.outbox.start("k", fetch)

    def cancel(self):
        return self.outbox.cancel("k")

    cls = type(class_name, (Durable,), {"start": start, "cancel": cancel, "fetch": staticmethod(fetch)})
    return App(classes=[cls], renames={"Old": "New"} if class_name == "New" else {}), cls.get("o")


@pytest.mark.parametrize("is_marked_now", [True, False])
def test_the_running_codes_mark_decides_even_after_a_rename(is_marked_now):
    first, old = version("Old", cancellable=not is_marked_now)
    second, new = version("New", cancellable=is_marked_now)
    with first.sandbox() as box:
        old.start()
        box.restart(second)
        with contextlib.nullcontext() if is_marked_now else pytest.raises(RemoteError, match="Defect"):
            assert new.cancel()


@pytest.mark.parametrize("name", ["stream", "stream_once"])
@pytest.mark.parametrize("seed", range(12))
def test_under_any_seed_an_operation_is_either_dropped_or_reported(runs, name, seed):
    with app.sandbox(seed=seed) as box:
        World.act = lambda value: runs.append(value) or dropped.update(cancel(value + 1), cancel(value - 2)) or value

        def cancel(number):
            return {number} if chat.cancel([str(number)]) == [True] else set()

        dropped = set()
        chat.start_many(name, 0, 10)
        box.settle()
        assert dropped and not dropped & set(chat.results())
        assert len(dropped) + len(chat.results()) == 10
        assert name == "stream" or len(runs) == len(set(runs))


def test_a_crash_at_any_commit_after_a_drop_brings_nothing_back():
    def scenario(box):
        World.act = lambda value: chat.act("message") if value == 1 else None
        chat.start("stream")
        box.settle()

    def verify(box):
        World.act = lambda value: "again"
        was_dropped = chat.value("cancelled") is not None
        box.advance(3600)
        outcomes.add((was_dropped, *chat.results()))

    outcomes = set()
    crash_at_every_commit(app, scenario, verify)
    assert outcomes == {(False,), (False, "again"), (True,)}


@pytest.mark.parametrize("how", [*WAYS, "restore"])
def test_a_server_cancels_an_async_operation(tmp_path, how):
    seen = []

    async def wait(value):
        if value == "new":
            return value
        try:
            seen.append("began")
            await trio.sleep_forever()
        finally:
            seen.append(melee.cancelled())

    World.act = wait
    with app.open(data=tmp_path / "data"):
        chat.results()
        app.operator.backup(tmp_path / "backup")
        chat.start("stream")
        wait_for(lambda: seen)
        app.operator.restore(tmp_path / "backup") if how == "restore" else chat.drop(how)
        wait_for(lambda: seen == ["began", True] and not chat.pending())
        assert chat.results() == after(how)


def test_a_stop_does_not_wait_for_a_dropped_function(tmp_path, gate, runs):
    World.act = lambda value: runs.append(value) or gate.wait(60)
    with App(classes=[Chat], grace=60).open(data=tmp_path):
        chat.start("stream")
        wait_for(lambda: runs)
        chat.drop("cancel")
        began = time.monotonic()
    assert time.monotonic() - began < 30


def test_a_hundred_slow_attempts_hold_up_only_their_own_operation(tmp_path, gate, runs):
    World.act = lambda value: value if value == "refund" else runs.append(value) or gate.wait(60) and value
    with app.open(data=tmp_path):
        chat.start_many("stream", 0, 100)
        wait_for(lambda: len(runs) == 100)
        chat.start_many("stream", 100, 400)
        chat.start("refund", "refund")
        assert wait_for(chat.results) == ["refund"]
        chat.cancel([*map(str, range(399))])  # those that wait must pass their places on
        assert len(runs) == 100
        gate.set()
        wait_for(lambda: not chat.pending())
        assert (chat.results(), len(runs)) == (["refund", 399], 101)
