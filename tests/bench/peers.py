"""Times `melee dev`, as it starts by default, against workerd and `wrangler dev`, and prints a Markdown table.

Each row starts every server afresh, measures them turn about for some rounds, and reports the medians.
A row that is timed with several kinds of request takes those turn about too, on the same servers.
A ratio above 1 is in melee's favour. Data goes in the temporary folder, so TMPDIR chooses the disk.
Progress goes to stderr. The rows of WebSockets and --slow-disk need a C compiler, and the latter Linux.
"""

import argparse
import contextlib
import itertools
import json
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import harness
import rooms
from harness import BROWSER, Server, Wrong, expect, output, progress, show, timed, wait_for

PEERS = ("workerd", "wrangler")
ARCHITECTURE = "arm64" if platform.machine() in ("arm64", "aarch64") else "x64"
NODE = f"node-bin-darwin-{ARCHITECTURE}" if sys.platform == "darwin" else f"node-linux-{ARCHITECTURE}"
OFFLINE = {
    "WRANGLER_SEND_METRICS": "false",
    "WRANGLER_SEND_ERROR_REPORTS": "false",
    "WRANGLER_HIDE_BANNER": "true",
    "CLOUDFLARE_CF_FETCH_ENABLED": "false",
}
SLOW_SYNC = 0.002  # the seconds that --slow-disk adds to each fsync
PAGE = "".join(f'<li id="item-{n}">Item &lt;{n}&gt;: {n * 7}</li>' for n in range(1, 21))


class Kind(NamedTuple):
    """A way to ask for the same work."""

    title: str
    headers: dict
    write_path: str = "/write/"
    body: str = ""
    amount: int = 1  # what a write adds to its counter


# The amount is not 1, so the counters show that the body was read.
BODY = json.dumps({"amount": 3, "user": "visitor-0042", "tags": ["red", "green"], "note": "Leave it at the side door"})
KINDS = {
    "plain": Kind("", {}),
    "browser": Kind(", a browser's headers", BROWSER),
    "json": Kind(f", {len(BODY)} bytes of JSON", {"Content-Type": "application/json"}, "/add/", BODY, amount=3),
}
READ_KINDS, WRITE_KINDS = ("plain", "browser"), tuple(KINDS)


class Peers:
    """workerd, wrangler and Node 22, installed from npm into a folder unless they are there, and each melee."""

    def __init__(self, folder, melees):
        self.melees = melees  # the environment in which each is imported, by its name
        self.folder, self.modules = folder, folder / "node_modules"
        self.node = self.modules / NODE / "bin/node"

    def install(self):
        if not all((self.modules / name).is_dir() for name in (NODE, *PEERS)):
            progress(f"Installing the peers in {self.folder}")
            self.folder.mkdir(parents=True, exist_ok=True)
            # Without the tag, npm would choose an old wrangler to suit the Node that npm itself runs on.
            packages = (f"{NODE}@22", "workerd@latest", "wrangler@latest")
            output("npm", "install", "--no-audit", "--no-fund", "--prefix", self.folder, *packages)

    def version(self, package):
        return json.loads((self.modules / package / "package.json").read_text())["version"]

    def server(self, name, env, *, watching):
        if name in self.melees:
            return harness.melee_server("melee_app", env=env | self.melees[name])
        if name == "workerd":
            (binary,) = self.modules.glob("@cloudflare/workerd-*/bin/workerd")
            command = [binary, "serve", "config.capnp", "--socket-addr", "http=127.0.0.1:{port}"]
            return Server("peer_app", command + ["--watch"] * watching, env)
        command = [self.node, self.modules / "wrangler/bin/wrangler.js", "dev", "--local", "--ip", "127.0.0.1"]
        command += ["--port", "{port}", "--inspector-port", harness.free_port()]
        path = f"{self.node.parent}{os.pathsep}{os.environ['PATH']}"
        return Server("peer_app", command, env | OFFLINE | {"PATH": path, "XDG_CONFIG_HOME": "{home}/config"})


# A workload is a generator over a running server. Each `next` is one round, and gives a figure and its p99 or None.
# A workload that takes `kinds` goes round them, one for each `next`.


def reads(server, options, *, kinds, connections):
    expect(server.ask("POST", "/write/one") == server.ask("GET", "/read/one") == "1", "the read missed a write")
    yield from steady_gets(server, options, kinds, "/read/one", connections)


def pages(server, options, *, kinds):
    expect(PAGE in server.ask("GET", "/page/one"), "the page lacks its rows")
    yield from steady_gets(server, options, kinds, "/page/one", 32)


def steady_gets(server, options, kinds, path, connections):
    answer = server.ask("GET", path)
    server.load("GET", path, seconds=options.warm, connections=connections, headers=kinds[-1].headers)
    for kind in itertools.cycle(kinds):
        load = server.load("GET", path, seconds=options.seconds, connections=connections, headers=kind.headers)
        expect(server.ask("GET", path) == answer, f"the answer to {path} changed")
        yield load.rate, load.p99


def counted_writes(server, kind, seconds, connections, ids, first=0, before=0):
    """Gives the load and the counters' sum, which holds each answered write, and at most those in flight besides."""
    post = partial(server.load, "POST", kind.write_path, headers=kind.headers, body=kind.body)
    load = post(seconds=seconds, connections=connections, ids=ids, first=first)
    touched = min(ids, load.requests + connections + 2) if first else ids
    total = sum(map(int, server.ask_all("GET", [f"/read/{first + n}" for n in range(touched)])))
    unanswered = (total - before) / kind.amount - load.requests
    expect(0 <= unanswered <= 2 * connections, f"{load.requests} writes of {kind.amount} added {total - before}")
    return load, total


def writes(server, options, *, objects, kinds=(KINDS["plain"],), connections=32):
    objects = options.scaled(objects) if objects > 100 else objects
    server.ask_all("POST", [f"/write/{n}" for n in range(objects)])
    _, total = counted_writes(server, kinds[-1], options.warm, connections, objects, before=objects)
    for kind in itertools.cycle(kinds):
        load, total = counted_writes(server, kind, options.seconds, connections, objects, before=total)
        yield load.rate, load.p99


def new_objects(server, options):
    counted_writes(server, KINDS["plain"], options.warm, 32, 1)
    for first in itertools.count(10**7, 10**7):
        load, _ = counted_writes(server, KINDS["plain"], options.seconds, 32, 10**7, first)
        yield load.rate, load.p99


def timers(server, options):
    ids = range(options.scaled(2000))
    arming = timed(server.ask_all, "GET", [f"/read/{n}" for n in ids])  # arming takes about as long as creating
    for firings in itertools.count(1):
        due = round(time.time() + 2 * arming + 1, 3)
        arming = max(arming, timed(server.ask_all, "POST", [f"/arm/{n}/{due}" for n in ids]))
        expect(time.time() < due, "the timers came due before all were armed")
        time.sleep(due - time.time())
        awaited = firings * len(ids)
        wait_for(lambda awaited=awaited: int(server.ask("GET", f"/fired/{awaited}")) >= awaited, pause=0.02)
        seconds = time.time() - due
        counts = set(server.ask_all("GET", [f"/read/{n}" for n in ids]))
        expect(counts == {str(firings)}, f"after {firings} firings the objects count {counts}")
        yield seconds, None


def resident(server, options):
    paths = [f"/write/{n}" for n in range(options.scaled(1000))]
    for count in itertools.count(1):
        expect(set(server.ask_all("POST", paths)) == {str(count)}, "a counter is wrong")
        yield server.resident(), None


def starts(server, options):
    while True:
        server.stop()
        yield server.start("/read/one"), None


def saves(server, options):
    (source,) = [*server.root.glob("app.py"), *server.root.glob("worker.js")]
    for count in itertools.count(1):
        time.sleep(1)  # for the watcher to settle, as it would between a person's saves
        version = f"version-{count}"
        source.write_text(source.read_text().replace(f"version-{count - 1}", version))
        yield timed(wait_for, lambda version=version: server.poll("/version") == version, 60, 0.002), None


class Row(NamedTuple):
    title: str
    workload: Callable
    least: float | None  # the ratio that it must reach
    unit: str = "/s"
    against: str = "workerd"
    most: float | None = None  # a limit on melee's own figure, for a row that the peers sit out
    kinds: tuple = ()  # the names of the kinds of request that it is timed with, if not only the plain one

    @property
    def goal(self):
        return max(2, self.least)

    def entrants(self, options):
        return ["melee", *(name for name in options.against if not (self.most and name in PEERS))]

    def chosen_kinds(self, options):
        """A row that has none of the chosen kinds is timed with plain requests."""
        return [name for name in self.kinds if name in options.kinds] or ["plain"]

    def begin(self, server, options):
        if not self.kinds:
            return self.workload(server, options)
        return self.workload(server, options, kinds=[KINDS[name] for name in self.chosen_kinds(options)])


ROWS = {
    "read1": Row("read one object, 1 connection", partial(reads, connections=1), 2.4, kinds=READ_KINDS),
    "read32": Row("read one object, 32 connections", partial(reads, connections=32), 2.2, kinds=READ_KINDS),
    "page": Row("a page from 20 rows, 32", pages, 1.6, kinds=READ_KINDS),
    "write1": Row("durable write, one object, 1", partial(writes, objects=1, connections=1), 1.5, kinds=WRITE_KINDS),
    "write32": Row("durable write, one object, 32", partial(writes, objects=1), 2.2, kinds=WRITE_KINDS),
    "spread100": Row("writes over 100 objects, 32", partial(writes, objects=100), 2.2, kinds=WRITE_KINDS),
    "spread5000": Row("writes over 5,000 objects, 32", partial(writes, objects=5000), 1),
    "new": Row("new objects, 32", new_objects, 3),
    "room1": Row("a room of 1 WebSocket", partial(rooms.talk, talkers=1, clients=1), 0.8),
    "room10": Row("a room of 10, who all talk", partial(rooms.talk, talkers=10, clients=10), 2),
    "room100": Row("a room of 100, of whom 10 talk", partial(rooms.talk, talkers=10, clients=100), 3.5),
    "timers": Row("2,000 timers due at once, until all are committed", timers, 1.5, "s"),
    "resident": Row("resident after 1,000 objects", resident, 5, "B"),
    # workerd takes two descriptors for a client, and for this row that is more than many machines allow.
    "idle": Row("resident with 10,000 idle clients of 1,000 objects", rooms.idle, None, "B", most=150e6),
    "start": Row("start to first answer", starts, 4, "s", "wrangler"),
    "save": Row("save to new code", saves, 4, "s", "wrangler"),
}


def slow_disk():
    """The environment in which a server's disk is slow."""
    expect(sys.platform == "linux", "--slow-disk needs Linux")
    return {"LD_PRELOAD": harness.compiled("slow_disk.c", "-shared", "-fPIC", f"-DDELAY_NS={round(SLOW_SYNC * 1e9)}")}


def expect_slow_writes(server):
    """A server that syncs in some way of its own would have an unfair lead."""
    quickest = min(timed(server.ask, "POST", "/write/slow") for _ in range(20))
    expect(quickest >= SLOW_SYNC, f"a write took only {show(quickest, 's')}, so its disk is not slowed")


def measure(row, peers, options):
    """Gives, for each kind of request, the median figure and p99 of each server that did not fail."""
    names, kinds, failed = row.entrants(options), row.chosen_kinds(options), set()
    rounds = {(kind, name): [] for kind in kinds for name in names}
    env, watching = slow_disk() if options.slow_disk else {}, row.workload is saves
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(peers.server(name, env, watching=watching)) for name in names}
        workloads = {name: row.begin(server, options) for name, server in servers.items()}
        for number, (kind, name) in itertools.product(range(options.rounds), rounds):
            if name in failed:
                continue
            try:
                if not servers[name].process:
                    servers[name].start()
                    if options.slow_disk:
                        expect_slow_writes(servers[name])
                value, p99 = next(workloads[name])
                rounds[kind, name].append((value, p99))
                progress(
                    f"  round {number + 1} of {options.rounds}, {name}{KINDS[kind].title}: {show(value, row.unit)}"
                )
            except (Wrong, OSError) as error:
                failed.add(name)
                progress(f"{name}, {row.title}{KINDS[kind].title}: {error}")
    return {kind: {name: medians(rounds[kind, name]) for name in names if name not in failed} for kind in kinds}


def medians(rounds):
    return [None if None in column else statistics.median(column) for column in zip(*rounds, strict=True)]


def cells(row, kind, results, against):
    def figure(name):
        if name not in results:
            return "" if row.most and name in PEERS else "failed"
        value, p99 = results[name]
        return show(value, row.unit) + (f", p99 {show(p99, 's')}" if p99 else "")

    ratios = {
        name: (results["melee"][0] / results[name][0]) ** (1 if row.unit == "/s" else -1)
        for name in against
        if name in results and "melee" in results
    }
    verdict = ""
    target = f"at most {show(row.most, row.unit)}" if row.most else f"{row.least}x / {row.goal}x {row.against}"
    if row.most:
        verdict = "" if "melee" not in results else "met" if results["melee"][0] <= row.most else "short"
    elif ratio := ratios.get(row.against):
        verdict = "goal met" if ratio >= row.goal else "met" if ratio >= row.least else "short"
        if row.unit == "/s" and results["melee"][1] > results[row.against][1]:
            verdict += ", p99 worse"
    shown = [show(ratios[name], "x") if name in ratios else "" for name in against]
    return row.title + KINDS[kind].title, *map(figure, ("melee", *against)), *shown, target, verdict


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)} (default: all)")
    add(
        "--against",
        default=",".join(PEERS),
        metavar="NAMES",
        help="with commas: workerd, wrangler, or the path of another melee's package or melee.py; or none",
    )
    add("--kinds", default=",".join(KINDS), metavar="NAMES", help="of request, with commas (default: %(default)s)")
    add("--seconds", type=int, default=3, help="of load in each round (default: 3)")
    add("--warm", type=int, default=2, metavar="SECONDS", help="of load before the first round (default: 2)")
    add("--rounds", type=int, default=3, help="(default: 3)")
    add("--size", type=float, default=1, help="scales the rows of 1,000 objects and more, for a quick try")
    add("--slow-disk", action="store_true", help=f"adds {show(SLOW_SYNC, 's')} to each fsync, for every server")
    harness.add_peers_option(parser)
    harness.add_melee_option(parser)
    options = parser.parse_args()
    options.against = [name for name in options.against.split(",") if name != "none"]
    options.kinds = options.kinds.split(",")
    options.melees = [name for name in options.against if name not in PEERS]
    missing = [name for name in options.melees if name == "melee" or not Path(name).exists()]
    if unknown := [*set(options.rows) - set(ROWS), *set(options.kinds) - set(KINDS), *missing]:
        parser.error(f"there is no row, kind or peer called {unknown[0]}")
    options.scaled = lambda count: max(1, round(count * options.size))
    return options


def main():
    options, complete = parse(), True
    packages = [name for name in options.against if name in PEERS]
    with harness.prepared(options.melee), contextlib.ExitStack() as stack:
        melees = {path: {"PYTHONPATH": stack.enter_context(harness.installed(path))} for path in options.melees}
        peers = Peers(options.peers.resolve(), {"melee": {}} | melees)
        if packages:
            peers.install()
        chosen, table, started = [ROWS[name] for name in options.rows or ROWS], [], time.monotonic()
        for number, row in enumerate(chosen, 1):
            progress(f"[{number} of {len(chosen)}, at {time.monotonic() - started:.0f} s] {row.title}")
            for kind, results in measure(row, peers, options).items():
                complete &= len(results) == len(row.entrants(options))
                table.append(cells(row, kind, results, options.against))
                progress("  " + " | ".join(filter(None, table[-1])))
        ratios = [f"to {name}" for name in options.against]
        harness.print_head("Workload", "melee dev", *options.against, *ratios, "Least / goal", "Verdict")
        for line in table:
            harness.print_row(*line)
        packages += [NODE] * ("wrangler" in packages)
        harness.print_setting(*(f"{name} {peers.version(name)}" for name in packages))
    disk = f", with {show(SLOW_SYNC, 's')} added to each fsync" if options.slow_disk else ""
    print(f"Method: the median of {options.rounds} rounds of {options.seconds} s of load, size {options.size}{disk}.")
    return 0 if complete else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Wrong as error:
        sys.exit(str(error))
