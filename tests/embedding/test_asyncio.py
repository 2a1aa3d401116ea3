"""`await melee.call(...)` under asyncio."""

import asyncio
import contextvars
import threading

import pytest

import melee
from melee import App, Durable

entered, released = threading.Event(), threading.Event()


class Counter(Durable):
    def add(self, amount=1):
        if amount < 0:
            raise melee.Reject({"amount": amount})
        return self.storage.put("n", self.storage.get("n", 0) + amount)

    def hold(self):
        entered.set()
        assert released.wait(15)
        return self.add()


counter = Counter.get("c")


@pytest.fixture
def app(tmp_path):
    entered.clear()
    released.clear()
    with App(classes=[Counter]).open(tmp_path / "data") as app:
        yield app
        released.set()


def test_it_gives_the_result_or_raises_the_error(app):
    assert asyncio.run(melee.call(counter.add, 2)) == 2
    with pytest.raises(melee.Reject):
        asyncio.run(melee.call(counter.add, -1))
    with pytest.raises(melee.RemoteError, match="TypeError"):
        asyncio.run(melee.call(counter.add, "text"))


def test_it_takes_any_function_which_sees_the_callers_context(app):
    amount = contextvars.ContextVar("amount")

    async def main():
        amount.set(5)
        return await melee.call(lambda: [counter.add(amount.get()), Counter.count()])

    assert asyncio.run(main()) == [5, 1]


def test_callers_of_a_slow_object_hold_up_neither_the_loop_nor_other_objects(app):
    async def main():
        waiting = asyncio.gather(*(melee.call(counter.hold) for _ in range(100)))
        assert await asyncio.to_thread(entered.wait, 15)
        assert await melee.call(Counter.get("other").add) == 1
        released.set()
        return await waiting

    assert sorted(asyncio.run(main())) == list(range(1, 101))


def test_cancelling_stops_the_wait_and_the_step_ends_quietly_after_the_loop_has(app, caplog, capfd):
    async def main():
        task = asyncio.create_task(melee.call(counter.hold))
        assert await asyncio.to_thread(entered.wait, 15)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    released.set()
    assert counter.add() == 2
    assert (caplog.records, capfd.readouterr().err) == ([], "")


def test_an_app_can_be_opened_and_closed_inside_the_loop(tmp_path):
    async def main():
        with App(classes=[Counter]).open(tmp_path / "data"):
            return await melee.call(counter.add)

    assert [asyncio.run(main()) for _ in range(2)] == [1, 2]


def test_it_works_in_a_sandbox():
    with App(classes=[Counter]).sandbox():
        assert asyncio.run(melee.call(counter.add)) == 1


def test_with_no_app_it_says_so():
    with pytest.raises(melee.Error, match="No app is open"):
        asyncio.run(melee.call(counter.add))
