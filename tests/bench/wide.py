"""Workloads that have no target of their own, to show where a cost is out of proportion."""

import contextlib
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from bare import Bare
from entrances import can_take, entrances
from figures import Figure, benchmark, command, median_cost, serving
from full_app.app import Counter, Shelf, app
from harness import BROWSER, expect, show, timed


def records(size):
    """A list of small dicts that is about that many bytes as JSON."""
    return [{"id": n, "title": f"Item {n:06}", "done": False} for n in range(size // 48)]


@benchmark
def ways(bench):
    """Each piece of work, by each way in. The client's own JSON is in the time."""
    size, rows = bench.scaled(10**6), bench.scaled(10_000)
    text, listed = "x" * size, records(size)
    work = [  # the title, the class, the method, and the arguments that it takes in turn
        ("add to a counter", Counter, "add", [()]),
        ("read a counter", Counter, "value", [()]),
        (f"store a string of {size:,} bytes", Shelf, "keep", [(text,), (text.upper(),)]),
        (f"read a string of {size:,} bytes", Shelf, "kept", [()]),
        (f"store {size:,} bytes of records", Shelf, "keep", [(listed,), (listed[::-1],)]),
        (f"read {size:,} bytes of records", Shelf, "kept", [()]),
        (f"insert {rows:,} rows", Shelf, "fill", [(rows,)]),
        (f"read {rows:,} rows", Shelf, "items", [()]),
    ]
    for way, entrance in entrances(bench, app, "full_app").items():
        with entrance() as call, contextlib.closing(Bare(bench.folder())) as bare:
            for title, cls, method, arguments in work:
                sides = partial(call, cls, method), getattr(bare, method)
                if can_take(way, arguments[0]):
                    ours, floor = bench.costs(*(in_turn(side, arguments) for side in sides))
                    yield Figure(f"{way}: {title}", ours, "s", beside=f"{show(ours / floor, 'x')} bare apsw")
                answers = [side(*arguments[0]) for side in sides]
                expect(cls is Counter or answers[0] == answers[1], f"{way}: {title} gave another answer than apsw")


def in_turn(function, arguments):
    """SQLite skips a write of the bytes that it has already, so each call takes other arguments than the last."""
    turns = itertools.cycle(arguments)
    return lambda: function(*next(turns))


@benchmark
def growth(bench):
    def costs(server, size):
        value, rows = json.dumps([records(size)]), size // 100
        server.call("Shelf", "fill", size, rows)
        yield "storing records", median_cost(lambda: server.ask("POST", f"/call/Shelf/keep/{size}", value), 3)
        yield "reading records", median_cost(lambda: server.ask("POST", f"/call/Shelf/kept/{size}"), 3)
        yield "a page with a row for each 100", median_cost(lambda: server.ask("GET", f"/page/{size}"), 3)

    size = bench.scaled(10**6)
    with serving() as server:
        for (title, small), (_, large) in zip(costs(server, size), costs(server, 10 * size), strict=True):
            title = f"{title}: a byte's cost among {10 * size:,}, to among {size:,}"
            yield Figure(title, large / small / 10, "x", most=1.5, beside=f"{show(small, 's')}, {show(large, 's')}")


@benchmark
def clients(bench):
    with serving() as server:
        with server.connection() as connection:
            connection.request("GET", "/visit")
            session = connection.getresponse().headers["Set-Cookie"].partition(";")[0]
        browser = BROWSER | {"Cookie": f"{BROWSER['Cookie']}; {session}"}
        expect(json.loads(server.ask("GET", "/visit", headers=browser)) == [13, 0], "a cookie was lost")
        read = partial(server.load, "POST", "/call/Counter/value/one", seconds=bench.seconds)
        plain = read().rate
        for title, load in {
            "a browser's headers": partial(read, headers=browser),
            "a browser's headers, with cookies and session read": partial(
                server.load, "GET", "/visit", seconds=bench.seconds, headers=browser
            ),
            "a connection for each request": partial(read, headers={"Connection": "close"}),
            "1,000 connections": partial(read, connections=1000),
        }.items():
            rate = load().rate
            yield Figure(f"reads with {title}", rate, "/s", beside=f"{show(rate / plain, 'x')} the rate of plain reads")


@benchmark
def blocking(bench):
    """Methods that block for 20 ms on 200 objects at once. If none waited for another, that would be 10,000/s."""
    count = bench.scaled(200)

    def figure(way, rate, extra=""):
        beside = f"{show(rate * 0.02 / count, 'x')} the rate with no overhead{extra}"
        return Figure(f"{way}: 20 ms methods on {count} objects at once", rate, "/s", beside=beside)

    with serving() as server:
        server.ask_all("POST", [f"/call/Counter/value/{n}" for n in range(count)])
        load = server.load("POST", "/call/Counter/nap/", seconds=bench.seconds, connections=count, ids=count)
        yield figure("HTTP", load.rate, f", p99 {show(load.p99, 's')}")
    with app.open(data=bench.folder()), ThreadPoolExecutor(count) as pool:
        counters, naps = [Counter.get(str(n)) for n in range(count)], 20 * bench.seconds
        list(pool.map(lambda counter: counter.value(), counters))
        seconds = timed(lambda: list(pool.map(lambda counter: [counter.nap() for _ in range(naps)], counters)))
        expect({counter.value() for counter in counters} == {naps}, "a call was lost")
        yield figure("handle", count * naps / seconds)


@benchmark
def computing(bench):
    """Python runs one thread at a time, so a method that computes delays the others."""
    with serving() as server, ThreadPoolExecutor(4) as pool:
        read = partial(server.call, "Counter", "value", "light")
        read()
        for count in (1, 4):
            busy = [pool.submit(server.call, "Counter", "compute", n, bench.seconds + 1) for n in range(count)]
            time.sleep(0.3)
            yield Figure(f"a light read beside {count} computing method{'s' * (count > 1)}", bench.cost(read), "s")
            expect([each.result() for each in busy] == [None] * count, "a method that computes failed")


@benchmark
def commands(bench):
    count = bench.scaled(10_000)
    lines = ["--version", "build", "objects --json", "objects Ride r0", "call Ride r0 value", "inspect Ride r0"]
    lines += ["sql Ride r0 SELECT(1)", "suspended", "consumers", "expire"]
    with serving(MELEE_DATA=str(bench.crowd(count))) as server:
        running = {line: median_cost(partial(command, server, *line.split()), 3) for line in lines}
        server.stop()
        for line in lines:
            beside = f"{show(median_cost(partial(command, server, *line.split()), 3), 's')} with no server"
            yield Figure(f"`melee {line}` among {count:,} objects", running[line], "s", beside=beside)
