"""Calls and timers: through a handle, a connection and the sandbox."""

import asyncio
import contextlib
import statistics
import time

from bare import Bare
from figures import Figure, benchmark, serving
from full_app.app import Counter, app
from harness import expect, show, timed

import melee


@benchmark
def handle(bench):
    with app.open(data=bench.folder()), contextlib.closing(Bare(bench.folder())) as bare:
        counter = Counter.get("one")
        for title, method, least in (("reads", "value", 20_000), ("durable writes", "add", 4000)):
            counter.add(), bare.add()
            ours, floor = bench.costs(getattr(counter, method), getattr(bare, method))
            beside = f"{show(ours / floor, 'x')} the cost in bare apsw, which does {show(1 / floor, '/s')}"
            yield Figure(f"{title} through a handle, one thread", 1 / ours, "/s", least=least, beside=beside)


@benchmark
def connected(bench):
    with serving("worker") as worker, app.connect(data=worker.root / ".melee"):
        counter = Counter.get("one")
        expect(counter.add() == counter.value() == 1, "the read missed a write")
        yield Figure("connected reads, one thread", 1 / bench.cost(counter.value), "/s", least=7600)
        yield Figure("connected durable writes, one thread", 1 / bench.cost(counter.add), "/s", least=2480)


@benchmark
def awaited(bench):
    async def repeat(method):
        for _ in range(200):
            await melee.call(method)

    with app.open(data=bench.folder()), asyncio.Runner() as runner:
        counter = Counter.get("one")
        for title, method in (("reads", counter.value), ("durable writes", counter.add)):
            cost = bench.cost(lambda method=method: runner.run(repeat(method))) / 200
            yield Figure(f"{title} by `await melee.call` under asyncio, one task", 1 / cost, "/s")
        expect(counter.value() >= 200, "a write was lost")


@benchmark
def idle(bench):
    with serving() as server:
        late = []
        for n in range(max(3, bench.scaled(40))):
            after = 0.05 + n % 7 * 0.03
            server.call("Alarm", "arm", n, after)
            time.sleep(after + 0.15)  # a call before that would fire it
            late.append(server.call("Alarm", "lateness", n))
        expect(min(late) >= 0, "a timer fired early")
        beside = f"median {show(statistics.median(late), 's')}"
        yield Figure(f"the latest of {len(late)} timers on an idle server", max(late), "s", most=0.01, beside=beside)
    with serving() as server:
        server.call("Counter", "add", "one")
        time.sleep(1)
        yield Figure("resident when idle", server.resident(), "B", most=60e6)


@benchmark
def sandbox(bench):
    def once():
        with app.sandbox():
            expect(Counter.get("one").add() == 1, "a sandbox was not empty")

    once()
    yield Figure("a sandbox opens, takes a call and closes", bench.cost(once), "s", most=0.002)
    for objects, period, firings, most in ((1, 600, bench.scaled(52_560), 2), (bench.scaled(1000), 3600, 24, 5)):
        with app.sandbox() as box:
            counters = [Counter.get(str(n)) for n in range(objects)]
            for counter in counters:
                counter.repeat(period)
            seconds = timed(box.advance, period * firings)
            expect({counter.value() for counter in counters} == {firings}, "a firing was missed")
        title = f"{firings:,} simulated firings of {objects:,} timer{'s' * (objects > 1)}"
        yield Figure(title, seconds, "s", most=most * bench.size)


@benchmark
def firing(bench):
    """600 objects are more than stay loaded."""
    for objects in (1, bench.scaled(600)):
        firings = max(1, bench.scaled(3000) // objects)
        with app.sandbox() as box:
            counters = [Counter.get(str(n)) for n in range(objects)]
            for counter in counters:
                counter.repeat(600)
            seconds = statistics.median(timed(box.advance, 600 * firings) for _ in range(5))
            expect({counter.value() for counter in counters} == {5 * firings}, "a firing was missed")
        title = f"a firing in a sandbox with {objects:,} object{'s' * (objects > 1)}"
        yield Figure(title, seconds / firings / objects, "s")


@benchmark
def many_timers(bench):
    def cost_of_each(count):
        with app.sandbox() as box:
            counter = Counter.get("one")
            seconds = timed(counter.schedule, count) + timed(box.advance, count)
            expect(counter.value() == count, "a firing was missed")
        return seconds / count

    few, many = bench.scaled(1000), bench.scaled(100_000)
    small, large = statistics.median(cost_of_each(few) for _ in range(9)), cost_of_each(many)
    title = f"setting and firing each of {many:,} timers in one object, to each of {few:,}"
    yield Figure(title, large / small, "x", most=1.1, beside=f"{show(large, 's')} each")
