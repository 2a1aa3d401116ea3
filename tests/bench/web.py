"""The server: requests, routing, uploads, static files, streams, and the cost of the timeline."""

import contextlib
import selectors
import socket
import statistics
from functools import partial

from figures import Figure, benchmark, median_cost, serving
from harness import expect, show, timed


def compared_rates(*loads):
    """The median rate of each load, taken turn about."""
    rounds = [[load().rate for load in loads] for _ in range(5)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


@benchmark
def http(bench):
    with serving() as server:
        for title, method in (("reads", "value"), ("durable writes", "add")):
            for connections in (1, 32):
                path = f"/call/Counter/{method}/one"
                load = server.load("POST", path, seconds=bench.seconds, connections=connections)
                beside = f"p99 {show(load.p99, 's')}"
                yield Figure(f"{title} over HTTP, {connections} at once", load.rate, "/s", beside=beside)


@benchmark
def routing(bench):
    with serving(EXTRA_ROUTES="5") as few, serving(EXTRA_ROUTES="500") as many:
        short, long = compared_rates(
            partial(few.load, "GET", "/shops/a/aisle4/b", seconds=bench.seconds),
            partial(many.load, "GET", "/shops/a/aisle499/b", seconds=bench.seconds),
        )
    yield Figure("a request among 500 routes, to one among 5", short / long, "x", most=1.1, beside=show(long, "/s"))


@benchmark
def upload(bench):
    size = 15 * 2**20
    head = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a.bin"\r\n\r\n'
    body, headers = head + bytes(size) + b"\r\n--edge--\r\n", {"Content-Type": "multipart/form-data; boundary=edge"}
    with serving() as server:
        before = server.resident()
        seconds = timed(lambda: expect(server.ask("POST", "/upload", body, headers) == str(size), "it was cut short"))
        growth = (server.peak() - before) / size
    yield Figure("memory for a 15 MiB upload, to its size", growth, "x", most=3, beside=f"in {show(seconds, 's')}")


@benchmark
def static(bench):
    size = max(2**26, bench.scaled(2**30))

    def download():
        with server.connection() as connection:
            connection.request("GET", "/large.bin")
            chunks = iter(partial(connection.getresponse().read, 2**20), b"")
            expect(sum(map(len, chunks)) == size, "it was cut short")

    with serving() as server:
        (server.root / "public").mkdir()
        with (server.root / "public/large.bin").open("wb") as file:
            file.truncate(size)
        before, seconds = server.resident(), timed(download)
        growth, beside = server.peak() - before, f"{show(size / seconds, 'B')} a second"
    yield Figure(f"memory to send a file of {size // 2**20:,} MiB", growth, "B", most=16e6, beside=beside)


@benchmark
def streams(bench):
    def await_everywhere(value):
        heard = dict.fromkeys(viewers, b"")
        while heard:
            ready = selector.select(30)
            expect(ready, f"{len(heard)} streams never got {value}")
            for key, _ in ready:
                data = key.fileobj.recv(4096)
                expect(data, "a stream ended")
                if key.fileobj in heard:
                    heard[key.fileobj] += data
                    if b"data: %d\n" % value in heard[key.fileobj]:
                        del heard[key.fileobj]

    with serving() as server, selectors.DefaultSelector() as selector, contextlib.ExitStack() as stack:
        address, count = ("127.0.0.1", server.port), bench.scaled(1000)
        viewers = [stack.enter_context(socket.create_connection(address)) for _ in range(count)]
        for viewer in viewers:
            viewer.sendall(b"GET /live/one HTTP/1.1\r\nHost: localhost\r\n\r\n")
            selector.register(viewer, selectors.EVENT_READ)
        await_everywhere(0)
        seconds = median_cost(lambda: await_everywhere(server.call("Counter", "add", "one")))
    yield Figure(f"a change reaches {count:,} streams", seconds, "s", most=0.25)


@benchmark
def timeline(bench):
    with serving("dev") as dev, serving("serve") as serve:
        loads = [partial(each.load, "POST", "/call/Counter/value/one", seconds=bench.seconds) for each in (dev, serve)]
        kept, unkept = compared_rates(*loads)
    beside = "`melee dev` against `melee serve`, so the watcher's cost is in it too"
    yield Figure("the timeline's share of throughput", 100 * (1 - kept / unkept), "%", most=5, beside=beside)
