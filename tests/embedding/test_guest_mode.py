"""When Trio runs as a guest of asyncio the two share a thread, and each one's tasks can await melee."""

import asyncio
import contextlib

import pytest
import trio

import melee
from melee import App, Durable


class Counter(Durable):
    def add(self):
        return self.storage.put("n", self.value() + 1)

    def value(self):
        return self.storage.get("n", 0)

    def refuse(self):
        raise melee.Reject("no")


app, counter = App(classes=[Counter]), Counter.get("c")


@pytest.fixture(params=["open", "sandbox"])
def hosted(request, tmp_path):
    with app.open(tmp_path / "data") if request.param == "open" else app.sandbox():
        yield


@contextlib.asynccontextmanager
async def guest(main=trio.sleep_forever):
    """Runs Trio on this asyncio loop for the length of the block. Gives a future of what `main` returns."""
    loop, scope = asyncio.get_running_loop(), trio.CancelScope()
    done = loop.create_future()

    async def run():
        with scope:
            return await main()

    trio.lowlevel.start_guest_run(
        run,
        run_sync_soon_threadsafe=loop.call_soon_threadsafe,
        done_callback=done.set_result,
        host_uses_signal_set_wakeup_fd=True,
    )
    try:
        yield done
    finally:
        scope.cancel()
        (await done).unwrap()


def test_an_asyncio_task_gets_results_and_errors(hosted):
    async def main():
        async with guest():
            with pytest.raises(melee.Reject):
                await melee.call(counter.refuse)
            return sorted(await asyncio.gather(*(melee.call(counter.add) for _ in range(5))))

    assert asyncio.run(main()) == [1, 2, 3, 4, 5]


def test_the_tasks_of_both_can_call_at_once(hosted):
    async def add_thrice():
        return [await melee.call(counter.add) for _ in range(3)]

    async def main():
        async with guest(add_thrice) as done:
            ours = await add_thrice()
            return ours + (await done).value

    assert sorted(asyncio.run(main())) == [1, 2, 3, 4, 5, 6]


def test_an_asyncio_task_can_watch(tmp_path):
    async def main():
        seen = []
        async with guest(), asyncio.timeout(15):
            async for value in melee.watch(counter.value):
                seen.append(value)
                if value == 2:
                    return seen
                await melee.call(counter.add)

    with app.open(tmp_path / "data"):
        assert asyncio.run(main()) == [0, 1, 2]


def test_an_asyncio_task_can_call_objects_that_the_guest_hosts(tmp_path):
    async def main():
        is_hosting = asyncio.Event()

        async def host():
            async with app.running(tmp_path / "data"):
                is_hosting.set()
                await trio.sleep_forever()

        async with guest(host), asyncio.timeout(15):
            await is_hosting.wait()
            return await melee.call(counter.add)

    assert asyncio.run(main()) == 1
