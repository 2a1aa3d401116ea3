"""An attempt that outlasts its timeout counts as having raised TimeoutError, on whichever clock runs the app."""

import threading
from datetime import timedelta

import pytest
import trio
import trio.testing
from support import crash_at_every_commit, wait_for

import melee
from melee import App

from .dropping_app import Chat, World, app, chat, slow


def timed_out(name, seconds):
    return [f"TimeoutError: The operation {name} took over {seconds} s.", "TimeoutError", None]


@pytest.fixture
def melee_app():
    return app


@pytest.fixture
def gate():
    gate = threading.Event()
    yield gate
    gate.set()


def test_an_attempt_within_its_time_is_reported(sandbox):
    World.act = lambda value: [sandbox.advance(59), melee.cancelled()]
    chat.start("slow")
    sandbox.advance(3600)
    assert chat.results() == [[[], False]]


def test_a_retry_overlaps_the_attempt_that_timed_out_and_only_its_result_counts(sandbox):
    start, seen = melee.now(), []

    def act(value):
        if melee.attempt() == 1:
            sandbox.advance(100)
        seen.append((melee.attempt(), melee.now() - start, melee.cancelled()))
        return melee.attempt()

    World.act = act
    chat.start("slow")
    sandbox.settle()
    assert (seen, chat.results()) == ([(2, 62, False), (1, 100, True)], [2])


@pytest.mark.parametrize("move", ["advance", "jump"])
def test_with_no_retry_left_it_fails(sandbox, move):
    World.act = lambda value: getattr(sandbox, move)(61)
    chat.start("slow")
    sandbox.advance(3600)
    assert chat.results() == [timed_out("slow", 60)]


def test_with_no_failed_it_suspends_its_object(sandbox):
    World.act = lambda value: sandbox.advance(1)
    chat.start("brief", 1, "k", False)
    sandbox.settle()
    assert sandbox.operator.suspended()[0]["cause"] == timed_out("brief", 0.2)[0]


def test_an_async_stub_is_cancelled_at_its_timeout(sandbox):
    async def stub(value):
        sandbox.advance(61)
        await trio.sleep_forever()

    sandbox.stub(slow, stub)
    chat.start("slow")
    sandbox.advance(3600)
    assert chat.results() == [timed_out("slow", 60)]


def test_a_step_that_raises_during_a_stubs_advance_fails_the_test(sandbox):
    World.act = lambda value: 1 / 0 if value == "then" else sandbox.advance(1)
    chat.start("brief", "fragile")
    with pytest.raises(ZeroDivisionError):
        sandbox.settle()


@pytest.mark.parametrize("seed", [None, *range(8)])
def test_at_most_once_gives_unknown_and_is_never_retried(seed):
    runs = []
    with app.sandbox(seed=seed) as box:
        World.act = lambda value: runs.append(value) or box.advance(61)
        chat.start("slow_once")
        box.advance(3600)
        assert chat.results() == ["unknown"] and len(runs) <= 1


@pytest.mark.parametrize(("name", "result"), [("slow", timed_out("slow", 60)), ("slow_once", "unknown")])
def test_a_crash_at_any_commit_reports_a_timeout_once(name, result):
    def finish(box):
        World.act = lambda value: box.advance(61)
        if not chat.pending() and not chat.results():
            chat.start(name)
        box.advance(3600)
        assert chat.results() == [result]

    crash_at_every_commit(app, finish, finish)


@pytest.mark.parametrize(("timeout", "error"), [(0, ValueError), (timedelta(-1), ValueError), ("5", TypeError)])
def test_a_timeout_is_a_positive_span(timeout, error):
    with pytest.raises(error, match="timeout="):
        melee.operation(timeout=timeout)


def test_a_function_that_has_timed_out_counts_toward_the_limit_until_it_returns(tmp_path, gate):
    runs = []
    World.act = lambda value: runs.append(value) or gate.wait(60)
    with app.open(data=tmp_path):
        chat.start_many("brief", 0, 101)
        wait_for(lambda: len(chat.results()) == 100)
        assert (len(runs), len(chat.pending())) == (100, 1)
        gate.set()
        wait_for(lambda: not chat.pending())
        assert chat.results()[:100] == [timed_out("brief", 0.2)] * 100


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("ending", [None, KeyboardInterrupt])
def test_a_timeout_during_a_stop_is_stored_and_ends_the_wait(tmp_path, gate, is_async, ending):
    began = threading.Event()
    World.act = lambda value: began.set() or (trio.sleep_forever() if is_async else gate.wait(60))
    patient = App(classes=[Chat], grace=60)
    try:
        with patient.open(data=tmp_path):
            chat.start("brief")
            assert began.wait(15)
            if ending:
                raise ending
    except KeyboardInterrupt:
        pass
    World.act = str
    with patient.open(data=tmp_path):
        assert chat.results() == [timed_out("brief", 0.2)]


@pytest.mark.parametrize("is_async", [False, True])
def test_it_follows_trios_mock_clock(gate, is_async):
    async def main():
        async with app.running():
            start = melee.now()
            await melee.call(chat.start, "slow")
            await trio.sleep(3600)
            assert await melee.call(chat.results) == ["second"]
            assert await melee.call(chat.value, "at") - start == pytest.approx(62, abs=0.01)

    World.act = lambda value: "second" if melee.attempt() > 1 else trio.sleep(100) if is_async else gate.wait(60)
    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


@pytest.mark.slow
def test_melee_advance_times_out_each_attempt_on_its_way(project):
    project.write(
        "app.py",
        """
        import time, melee

        app = melee.App()

        @melee.operation(timeout=0.2, retries=1)
        def hang():
            time.sleep(60)

        class Job(melee.Durable):
            def setup(self):
                self.timer(after=600)

            def on_timer(self):
                self.outbox.start("k", hang, failed=self.failed)

            def failed(self, error):
                self.storage.put("error", error.remote_class)

            def error(self):
                return self.storage.get("error")
        """,
    )
    project.start()
    assert project.json("call", "Job", "j", "error") is None
    assert project.json("advance", "1h")["operations"] == 2
    assert project.json("call", "Job", "j", "error") == "TimeoutError"
