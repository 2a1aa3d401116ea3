"""What a newcomer does first: run the copied file, and move the example's clock."""

import re
import runpy
import statistics
import sys
import time

import harness
from figures import Figure, benchmark, command, serving_example
from harness import Server, expect, show, timed


def single_file(melee):
    """The text of melee.py. For a package it is generated now, since the one in the repository may be stale."""
    if melee.is_file():
        return melee.read_text("utf-8")
    expect((melee.parent / "bundle.py").exists(), f"there is no bundle.py beside {melee}")
    return runpy.run_path(str(melee.parent / "bundle.py"))["bundle"](melee.parent.parent)


@benchmark
def script_start(bench):
    """Python keeps no bytecode of the file that it runs, so this start includes compiling all of melee."""
    rounds = []
    with Server("melee_app", [sys.executable, "melee.py", "dev", "--port", "{port}"]) as server:
        (server.root / "melee.py").write_text(single_file(bench.melee), "utf-8")
        for _ in range(max(3, bench.scaled(11))):
            start = server.start("/read/one")
            server.stop()
            rounds.append((start, timed(harness.output, sys.executable, "-c", "import trio, h11, jinja2, apsw")))
    start, imports = map(statistics.median, zip(*rounds, strict=True))
    title = "`python melee.py dev` to its first answer"
    yield Figure(title, start, "s")
    beside = f"the imports take {show(imports, 's')}"
    yield Figure(f"{title}, to importing trio, h11, jinja2 and apsw", start / imports, "x", most=2.6, beside=beside)


@benchmark
def advance(bench):
    """The example's household has a timer that fires each minute and starts an operation."""
    minutes = bench.scaled(3 * 24 * 60)
    when = "3d" if bench.size == 1 else f"{minutes}m"
    with serving_example(bench) as server:
        before = len(server.log.read_text().splitlines())
        started = time.perf_counter()
        printed = command(server, "advance", when)
        seconds = time.perf_counter() - started
        lines = len(server.log.read_text().splitlines()) - before
    fired = re.search(r"Timers fired: ([\d,]+)", printed)
    expect(fired and int(fired[1].replace(",", "")) >= minutes, f"too few timers fired: {printed}")
    yield Figure(f"`melee advance {when}` on the example", seconds, "s")
    yield Figure("what the server printed meanwhile", lines, "lines")
    yield Figure("what the command printed", len(printed.splitlines()), "lines")
