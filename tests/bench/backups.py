"""Backups, against a plain copy of the same folder, and the way back from a moved clock."""

import os
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import harness
from figures import Figure, benchmark, command, serving, serving_example
from full_app.app import Ride, Shelf, app
from harness import expect, show, timed

import melee

ROUNDS = 3


def copy_and_sync(source, target):
    harness.output("cp", "-a", source, target)
    os.sync()


def beside_requests(server, work):
    """The seconds that work takes, and those of the slowest small write meanwhile."""
    waits = []
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(timed, work)
        while not waits or not running.done():
            waits.append(timed(server.call, "Counter", "add", "small"))
            time.sleep(0.005)
        return running.result(), max(waits)


def against_a_copy(bench, what, data, is_whole):
    """Takes turns at both. Nothing is deleted until the end, since that slows the disk for a while."""
    scratch, copies, backups = bench.folder(), [], []
    with serving("serve", MELEE_DATA=str(data)) as server, app.connect(data=data):
        server.call("Counter", "add", "small")
        for number in range(ROUNDS):
            os.sync()
            copies.append(beside_requests(server, lambda n=number: copy_and_sync(data, scratch / f"copy-{n}")))
            backups.append(beside_requests(server, lambda n=number: app.operator.backup(scratch / f"backup-{n}")))
    with app.open(data=scratch / "backup-0"):
        expect(is_whole(), "the backup is incomplete")
    shutil.rmtree(scratch)
    ours, theirs = (statistics.median(seconds for seconds, _ in rounds) for rounds in (backups, copies))
    slowest, slowest_by_copy = (max(wait for _, wait in rounds) for rounds in (backups, copies))
    beside = f"{show(ours, 's')} against {show(theirs, 's')}"
    yield Figure(f"a backup of {what}, to `cp -a` and a sync", ours / theirs, "x", most=2, beside=beside)
    beside = f"{show(slowest_by_copy, 's')} beside the copy"
    yield Figure("the slowest small write beside it", slowest, "s", most=0.1, beside=beside)


@benchmark
def large_backup(bench):
    megabytes, data, shelves = bench.scaled(100), bench.folder(), [Shelf.get(f"s{number}") for number in range(10)]
    with app.open(data=data):
        rows = [shelf.heap(megabytes) for shelf in shelves]
    what = f"{len(shelves) * megabytes:,} MB"
    yield from against_a_copy(bench, what, data, lambda: [shelf.votes() for shelf in shelves] == rows)
    shutil.rmtree(data)


@benchmark
def crowded_backup(bench):
    def is_whole():
        return Ride.count() == count and Ride.get(f"r{count - 1}").value() == count - 1

    count, data = bench.scaled(100_000), bench.folder()
    shutil.copytree(bench.crowd(count), data, dirs_exist_ok=True)  # since other benchmarks count its objects
    yield from against_a_copy(bench, f"{count:,} objects", data, is_whole)
    shutil.rmtree(data)


@benchmark
def rewind(bench):
    with serving_example(bench) as server:
        with melee.App(classes=[]).connect(data=server.root / ".melee") as connected:
            operator = connected.operator
            ways = {
                "the operator's call": (operator.backup, operator.rewind),
                "the command": (lambda: command(server, "backup"), lambda: command(server, "rewind", "--yes")),
            }
            for way, (back_up, go_back) in ways.items():
                backups, rewinds = [], []
                for _ in range(9):
                    backups.append(timed(back_up))
                    operator.advance("10s")
                    operator.call("Board", "board", "pin", [{"text": "undone"}])
                    rewinds.append(timed(go_back))
                    expect("undone" not in server.ask("GET", "/board"), "the rewind left a later change")
                for what, times in (("a backup", backups), ("a rewind", rewinds)):
                    title, beside = f"{what} of the example, by {way}", f"the slowest takes {show(max(times), 's')}"
                    yield Figure(title, statistics.median(times), "s", most=0.2, beside=beside)
        start = statistics.median(timed(command, server, "--version") for _ in range(9))
        yield Figure("of which a command's start, as `melee --version`", start, "s")
