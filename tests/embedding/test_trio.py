"""Inside a Trio program: `app.running()`, `app.serve` and `melee.call`, in real and in virtual time."""

import json
import socket
import threading
import time
from urllib.request import urlopen

import pytest
import trio
import trio.testing

import melee
from melee import App, Durable, Reject, RemoteError, now

DAY = 86_400
at_gate, gate = threading.Event(), threading.Event()


@melee.operation
async def nap(seconds):
    await trio.sleep(seconds)
    return await melee.call(Clock.get("other").time)


@melee.operation
def block():
    time.sleep(0.02)
    return now()


class Clock(Durable):
    def arm(self, options):
        self.timer(**options)
        return now()

    def on_timer(self):
        self.note(now())
        self.outbox.send(Clock.get("all").note, [self.id, now()])

    def note(self, value):
        self.storage.put("notes", [*self.notes(), value])

    def notes(self):
        return self.storage.get("notes", [])

    def time(self):
        return now()

    def dawdle(self):
        before = now()
        time.sleep(0.02)
        return now() - before

    def wait_at_gate(self):
        self.note("passed")
        at_gate.set()
        return gate.wait(30)

    def operate(self):
        self.outbox.start("nap", nap, DAY, then=self.woke)
        self.outbox.start("block", block, then=self.note)
        return now()

    def woke(self, result, seconds):
        self.note(result)

    def refuse(self):
        raise Reject("no")

    def fail(self):
        raise KeyError("lost")


clock = Clock.get("c")


@pytest.fixture
def app(tmp_path):
    app = App(classes=[Clock], data=tmp_path / "data", grace=0.5)
    app.get("/")(lambda request: {"notes": clock.notes()})
    at_gate.clear()
    gate.clear()
    yield app
    gate.set()


async def until(condition):
    with trio.fail_after(15):
        while not await melee.call(condition):
            await trio.sleep(0.01)


async def get(url):
    def fetch():
        with urlopen(url, timeout=15) as response:
            return json.load(response)

    return await trio.to_thread.run_sync(fetch)


async def test_running_hosts_objects_fires_timers_and_keeps_the_data(app):
    async with app.running():
        await melee.call(clock.arm, {"after": 0.01})
        await until(Clock.get("all").notes)
    async with app.running():
        assert len(await melee.call(clock.notes)) == 1


async def test_call_gives_the_errors_of_a_plain_call(app):
    async with app.running():
        with pytest.raises(Reject):
            await melee.call(clock.refuse)
        with pytest.raises(RemoteError, match="KeyError"):
            await melee.call(clock.fail)
        with pytest.raises(melee.NotFound):
            await melee.call(Clock.get("absent", create=False).notes)


async def test_a_bare_call_on_trios_thread_says_what_to_write(app):
    async with app.running():
        for bare in (clock.notes, lambda: melee.send(clock.notes, request_id="1")):
            with pytest.raises(melee.Error, match="await melee.call"):
                bare()
        assert await melee.call(Clock.count) == 0


async def test_in_a_sandbox_both_kinds_of_call_and_async_operations_work_on_trios_thread(app):
    async def no_nap(seconds):
        return await nap(0)

    with app.sandbox(start=5) as box:
        box.stub(nap, no_nap)
        assert await melee.call(clock.operate) == 5
        box.settle()
        assert clock.notes() == [5, 5]


async def test_callers_of_a_blocked_object_hold_up_neither_trio_nor_other_objects(app):
    async with app.running(), trio.open_nursery() as nursery:
        for _ in range(50):
            nursery.start_soon(melee.call, clock.wait_at_gate)
        await trio.testing.wait_all_tasks_blocked()
        with trio.fail_after(15):
            assert await melee.call(Clock.get("other").notes) == []
        gate.set()


async def test_an_error_in_the_block_comes_out_as_itself_and_frees_the_data(app):
    with pytest.raises(KeyError):
        async with app.running():
            raise KeyError
    async with app.running():
        with pytest.raises(melee.Error, match="already owned"):
            async with app.running():
                pass
        assert await melee.call(clock.notes) == []


async def test_cancelling_stops_cleanly_and_rolls_back_a_step_that_is_stuck(app):
    with trio.CancelScope() as scope:
        async with app.running(), trio.open_nursery() as nursery:
            await melee.call(clock.note, "kept")
            nursery.start_soon(melee.call, clock.wait_at_gate)
            await until(at_gate.is_set)
            scope.cancel()
    assert scope.cancelled_caught
    gate.set()
    with pytest.raises(melee.Error, match="No app is open"):
        await melee.call(clock.notes)
    async with app.running():
        assert await melee.call(clock.notes) == ["kept"]


async def test_serve_hands_back_its_address_and_closes_it_when_cancelled(app):
    async with trio.open_nursery() as nursery:
        url = await nursery.start(app.serve, 0)
        await melee.call(clock.note, 1)
        assert await get(url) == {"notes": [1]}
        nursery.cancel_scope.cancel()
    async with trio.open_nursery() as nursery:
        assert await nursery.start(app.serve, int(url.rpartition(":")[2])) == url
        nursery.cancel_scope.cancel()


async def test_a_taken_port_is_a_plain_error_that_frees_the_data(app):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        async with trio.open_nursery() as nursery:
            with pytest.raises(melee.Error, match="already in use"):
                await nursery.start(app.serve, taken.getsockname()[1])
    async with app.running():
        assert await melee.call(clock.notes) == []


async def test_sleeping_a_month_fires_a_month_of_timers_in_order(app, autojump_clock):
    async with app.running():
        start = now()
        await melee.call(Clock.get("daily").arm, {"every": DAY})
        await melee.call(Clock.get("weekly").arm, {"after": 1, "every": 7 * DAY})
        await trio.sleep(30 * DAY + 1)
        assert now() == start + 30 * DAY + 1
        firings = await melee.call(Clock.get("all").notes)
    expected = [(day * DAY, "daily") for day in range(1, 31)] + [(week * 7 * DAY + 1, "weekly") for week in range(5)]
    assert [(at - start, id) for id, at in firings] == sorted(expected)


async def test_a_firing_at_the_very_end_of_a_sleep_is_seen_after_it(app, autojump_clock):
    async with app.running():
        start = await melee.call(clock.arm, {"every": 3600})
        await trio.sleep(59 * 60)
        assert await melee.call(clock.notes) == []
        await trio.sleep(DAY - 59 * 60)
        assert await melee.call(clock.notes) == [start + hour * 3600 for hour in range(1, 25)]


async def test_virtual_time_stands_still_during_calls_so_nothing_times_out(app, autojump_clock):
    async with app.running():
        start = now()
        await melee.call(clock.arm, {"after": 3600})
        with trio.fail_after(0.001):
            assert await melee.call(clock.dawdle) == 0
            for _ in range(100):
                await melee.call(clock.notes)
            await melee.call(lambda: (time.sleep(0.02), clock.notes()))
        assert now() == start


async def test_virtual_time_waits_for_a_blocking_operation_and_runs_through_an_async_one(app, autojump_clock):
    async with app.running():
        start = await melee.call(clock.operate)
        await trio.sleep(2 * DAY)
        assert await melee.call(clock.notes) == [start, start + DAY]


async def test_a_request_in_virtual_time_does_not_time_out(app, autojump_clock):
    async with trio.open_nursery() as nursery:
        url = await nursery.start(app.serve, 0)
        start = await melee.call(clock.arm, {"after": DAY})
        with trio.fail_after(1):
            assert await get(url) == {"notes": []}
        await trio.sleep(DAY)
        assert await get(url) == {"notes": [start + DAY]}
        nursery.cancel_scope.cancel()


async def test_a_mock_clock_moved_by_hand_fires_timers_too(app, mock_clock):
    async with app.running():
        start = await melee.call(clock.arm, {"after": 60})
        mock_clock.jump(90)
        assert await melee.call(clock.notes) == [start + 90]


async def test_in_virtual_time_the_data_is_temporary_unless_named(app, autojump_clock, tmp_path):
    for data, kept in [(None, []), (tmp_path / "named", [1])]:
        async with app.running(data=data):
            await melee.call(clock.note, 1)
        async with app.running(data=data):
            assert await melee.call(clock.notes) == kept
    assert [path.name for path in tmp_path.iterdir()] == ["named"]


async def test_virtual_time_goes_on_through_a_restart(app, autojump_clock, tmp_path):
    async with app.running(tmp_path):
        started = await melee.call(Clock.get("a").arm, {"after": 100})
        await trio.sleep(90)
    async with app.running(tmp_path):
        await trio.sleep(20)
        assert await melee.call(Clock.get("a").notes) == [started + 100]


async def test_waiting_until_all_tasks_are_blocked_waits_for_the_steps_that_a_jump_made_due(app, mock_clock):
    async with app.running():
        for count in range(1, 6):
            await melee.call(Clock.get("a").arm, {"after": 100})
            mock_clock.jump(100)
            await trio.testing.wait_all_tasks_blocked()
            assert len(app.operator.inspect(Clock, "all")["state"]["values"]["notes"]) == count


async def test_it_stops_while_the_program_holds_all_of_trios_threads(app, tmp_path):
    trio.to_thread.current_default_thread_limiter().total_tokens = 1
    stopped = threading.Event()

    async def hold_a_thread():
        assert await trio.to_thread.run_sync(stopped.wait, 15), "the stop waited for this thread"

    async with trio.open_nursery() as nursery:
        nursery.start_soon(hold_a_thread)
        async with app.running(tmp_path):
            await trio.testing.wait_all_tasks_blocked()
        stopped.set()


async def test_a_step_that_waits_for_the_test_does_not_hold_that_wait_for_ever(mock_clock):
    class Waiter(Clock):
        def on_timer(self):
            self.note(self.wait_at_gate())

    gate.clear()
    async with App(classes=[Waiter]).running():
        await melee.call(Waiter.get("a").arm, {"after": 100})
        mock_clock.jump(100)
        await trio.testing.wait_all_tasks_blocked()
        gate.set()
        assert await melee.call(Waiter.get("a").notes) == ["passed", True]
