"""Large objects and large steps, and what they cost the small ones beside them."""

import time
from concurrent.futures import ThreadPoolExecutor

from figures import Figure, benchmark, serving
from full_app.app import Shelf, app
from harness import expect, timed


@benchmark
def cold_scan(bench):
    megabytes, data, shelf = bench.scaled(100), bench.folder(), Shelf.get("large")
    with app.open(data=data):
        rows = shelf.heap(megabytes)
    times = []
    for _ in range(3):
        with app.open(data=data):
            times.append(timed(lambda: expect(shelf.votes() == rows, "the scan missed rows")))
    yield Figure(f"a scan of {megabytes} MB, in an object that is not loaded", sorted(times)[1], "s")


@benchmark
def huge_step(bench):
    megabytes, waits = bench.scaled(200), []
    with serving("serve") as server, ThreadPoolExecutor(1) as thread:
        server.call("Counter", "add", "small")
        step = thread.submit(timed, server.call, "Shelf", "heap", "large", megabytes)
        while not step.done():
            waits.append(timed(server.call, "Counter", "add", "small"))
            time.sleep(0.005)
        file, until = server.root / ".melee/objects/Shelf/large.sqlite", time.monotonic() + 3
        while time.monotonic() < until:  # through the checkpoint that follows
            waits.append(timed(server.call, "Counter", "add", "small"))
            time.sleep(0.005)
        expect(file.stat().st_size > 0.9e6 * megabytes, "the step did not reach its file")
        yield Figure(f"a step that writes {megabytes} MB", step.result(), "s")
        yield Figure("the slowest small write beside it", max(waits), "s", most=0.1)
        yield Figure("the server's peak memory", server.peak(), "B", most=150e6)
