"""What run.py's benchmarks are made from. A benchmark is a generator of figures, named after its function."""

import contextlib
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import harness
from full_app.app import Ride, app
from harness import expect, timed

import melee

BENCHMARKS = {}


def benchmark(function):
    BENCHMARKS[function.__name__] = function
    return function


def benchmark_since(version):
    """For a benchmark of what that version added. It is left out when an older melee is timed."""

    def numbers(text):
        return [int(part) for part in text.split(".")[:2]]

    return benchmark if numbers(melee.__version__) >= numbers(version) else lambda function: function


class Figure(NamedTuple):
    title: str
    value: float
    unit: str
    least: float | None = None
    most: float | None = None
    beside: str = ""


class Bench:
    """One run's options, and the data that its benchmarks share."""

    def __init__(self, size, seconds, scratch, melee):
        self.melee = melee  # the path of the package or melee.py that is timed
        self.size, self.seconds, self.scratch = size, seconds, scratch
        self._crowds = {}

    def scaled(self, count):
        return max(1, round(count * self.size))

    def folder(self):
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def cost(self, function):
        """The mean seconds of a call, over as many as fit in the time."""
        return self.costs(function)[0]

    def costs(self, *functions):
        """The same for several functions, taken turn about so that they meet the same noise."""
        rounds = [[mean_cost(function, self.seconds / 5) for function in functions] for _ in range(5)]
        return [statistics.median(column) for column in zip(*rounds, strict=True)]

    def crowd(self, count):
        """A data folder with that many rides, one in a hundred of which holds a stored reply."""
        if count not in self._crowds:
            with app.open(data=self._crowds.setdefault(count, self.folder())):
                for n in range(count):
                    ride = Ride.get(f"r{n}")
                    ride.add(n) if n % 100 else melee.send(ride.add, n, request_id="first")
                expect(Ride.count() == count, "the crowd is incomplete")
        return self._crowds[count]


def mean_cost(function, seconds):
    started, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - started < seconds:
        function()
        calls += 1
    return (time.perf_counter() - started) / calls


def median_cost(function, times=9):
    return statistics.median(timed(function) for _ in range(times))


@contextlib.contextmanager
def serving(command="dev", folder="full_app", **env):
    with harness.melee_server(folder, command, env) as server:
        server.start("/version" if command != "worker" else None)
        yield server


@contextlib.contextmanager
def serving_example(bench):
    """The example that came with the melee that is timed, or else ours, after a visit to each of its parts."""
    homes = [*bench.melee.parents[:2], harness.HERE.parent.parent]
    home, example = next(each for each in homes if (each / "lib/household.py").exists()), bench.folder()
    shutil.copy(home / "app.py", example)
    for folder in ("lib", "db", "views", "public"):
        shutil.copytree(home / folder, example / folder)
    with harness.melee_server(example) as server:
        server.start("/board")
        for path in ("/", "/c/melee", "/poll", "/rides"):
            with server.connection() as connection:
                connection.request("GET", path)
                expect(connection.getresponse().status < 400, f"the example has no {path}")
        yield server


def command(server, *words):
    """Runs a command in a server's folder, and gives what it prints."""
    return harness.output(*harness.MELEE, *words, cwd=server.root, env=server.env)
