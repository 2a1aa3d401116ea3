"""Ten times the usual size. These run with MELEE_LONG=1, print their figures, and want a quiet machine.

MELEE_SOAK_MINUTES sets the length of the soak (30), and MELEE_SCALE shrinks the others (1).
"""

import contextlib
import http.client
import itertools
import json
import os
import random
import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import LONG, REPO, wait_for
from test_limits import memory

pytestmark = pytest.mark.skipif(not LONG, reason="it runs with MELEE_LONG=1")
SCALE, SOAK_MINUTES = float(os.environ.get("MELEE_SCALE", 1)), float(os.environ.get("MELEE_SOAK_MINUTES", 30))
MB = 10**6

APP = """
import melee

VERSION = 0
app = melee.App(sweep=5)

@melee.operation
def echo(value):
    return value

class Item(melee.Durable):
    def value(self):
        return self.storage.get("n", 0)

    def add(self):
        return self.storage.put("n", self.value() + 1)

    def arm(self, after):
        self.timer(after=after)
        return melee.now() + after

    def on_timer(self):
        self.add()

    def work(self, key):
        self.outbox.send(Item.get("sink").add)
        self.outbox.start(key, echo, 1, then=self.worked)
        self.outbox.publish("work", 1)

    def worked(self, result, value):
        Item.get(f"brief {self.id}").vanish()
        self.add()

    def vanish(self):
        self.destroy()

    def fail(self):
        raise ValueError("on purpose")

    @melee.projection(index=("n",))
    def summary(self):
        return {"n": self.value()}

class Archive(melee.Durable):
    def grow(self, megabytes):
        for _ in range(megabytes * 10):
            self.storage.run("INSERT INTO blobs (data) VALUES (randomblob(100000))")

    def rewrite(self):
        self.storage.run("UPDATE blobs SET data = randomblob(100000)")

    def size(self):
        return self.storage.first("SELECT sum(length(data)) AS size FROM blobs")["size"]

    def last(self):
        return self.storage.first("SELECT max(id) AS id FROM blobs")["id"]

@app.consumer("work")
def tally(entry):
    app.db.run("UPDATE tally SET n = n + ?", entry.value)

@app.post("/:cls/:id/:method")
def call(request):
    method = getattr(globals()[request.params["cls"]].get(request.params["id"]), request.params["method"])
    if "request_id" in request.query:
        return [melee.send(method, *request.json(), request_id=request.query["request_id"], keep=1).value]
    return [method(*request.json())]

@app.get("/live/:id")
def live(request):
    return melee.live(Item.get(request.params["id"]).value)

@app.get("/first")
def first(request):
    return [row.id for row in Item.list(limit=50)]

@app.get("/facts")
def facts(request):
    return {"version": VERSION, "items": Item.count(), "tally": app.db.first("SELECT n FROM tally")["n"]}
"""


@pytest.fixture
def large(project):
    project.write("app.py", APP)
    project.write("db/migrations/001_tally.sql", "CREATE TABLE tally (n); INSERT INTO tally VALUES (0);")
    project.write("db/objects/archive/001_blobs.sql", "CREATE TABLE blobs (id INTEGER PRIMARY KEY, data BLOB);")
    return project


@pytest.fixture
def report(capsys):
    def report(text):
        with capsys.disabled():
            print(f"\n{text}", end=" ")

    return report


def call(server, path, *args):
    reply = server.post(path, json_body=args)
    assert reply.status == 200, server.output[-2000:]
    return reply.json()[0]


def restart(project, path):
    """Gives a new server, its first answer, and the seconds from the start to that. A script is the slowest start."""
    started = time.monotonic()
    server = project.start("dev", program=[sys.executable, str(REPO / "melee.py")])
    return server, call(server, path), time.monotonic() - started


def call_each(server, method, ids, *args):
    """Gives the results. It keeps eight connections, since one for each call would use up the ports."""

    def call_share(share):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
            for id in share:
                connection.request("POST", f"/Item/{id}/{method}", json.dumps(args).encode())
                yield json.load(connection.getresponse())[0]

    with ThreadPoolExecutor(8) as pool:
        return list(itertools.chain(*pool.map(list, [call_share(ids[n::8]) for n in range(8)])))


def descriptors(server):
    return len(os.listdir(f"/proc/{server.process.pid}/fd"))


def test_5_000_busy_objects_take_little_memory_and_few_descriptors(large, report):
    ids, server, most = range(round(5_000 * SCALE)), large.start("dev"), 0
    with ThreadPoolExecutor(1) as thread:
        load = thread.submit(lambda: [set(call_each(server, "add", ids)) for _ in range(10)])
        while not load.done():
            most = max(most, descriptors(server))
            time.sleep(0.01)
    assert load.result() == [{count} for count in range(1, 11)]
    peak = memory(server, "VmHWM")
    report(f"{len(ids):,} busy objects: peak {peak // MB} MB, and {most:,} descriptors.")
    assert peak < 150 * MB and most < 1000


def test_100_000_objects_take_little_memory_and_slow_no_start(large, report):
    count, server, started = round(100_000 * SCALE), large.start("dev"), time.monotonic()
    assert min(call_each(server, "arm", range(count), 86_400)) > time.time()
    report(f"{count:,} objects with timers: made in {time.monotonic() - started:.0f} s.")

    scattered, steady = random.Random(0).choices(range(count // 2), k=count // 10), [*range(count // 20)] * 3
    timed, peaks, starts, lateness = range(count - 1, count // 2, -max(1, count // 200)), [], [], []
    for number, (ids, ending) in enumerate([(scattered, "kill"), (scattered, "stop"), (steady, "kill")], 1):
        call_each(server, "add", ids)  # so that it ends with as many files behind as this use ever has
        due = max(call_each(server, "arm", timed, 10))
        peaks.append(memory(server, "VmHWM"))
        getattr(server, ending)()
        assert "on_timer" not in server.output.rpartition("/arm 200")[2]
        time.sleep(max(0, due - time.time()))
        started = time.monotonic()
        server, value, answered = restart(large, f"/Item/{count // 2}/add")
        assert (len(server.get("/first").json()), server.get("/facts").json()["items"]) == (50, count)
        starts.append(time.monotonic() - started)
        server.wait_for_output("on_timer", len(timed))
        lateness.append(time.monotonic() - started)
        assert {value, *call_each(server, "value", timed)} == {number}
        report(
            f"{len(ids):,} writes over {len(set(ids)):,} objects, peak {peaks[-1] // MB} MB.\n"
            f"From the start after a {ending}: first answer {answered:.2f} s, a list and a count {starts[-1]:.2f} s,"
            f" {len(timed)} overdue timers {lateness[-1]:.2f} s."
        )
    assert max(peaks) < 150 * MB
    assert max(starts) < 1 and max(lateness) < 2


def test_a_step_of_200_mb_is_never_held_in_memory_and_holds_up_no_other_object(large, report):
    megabytes, server, slowest = max(2, round(200 * SCALE)), large.start("dev"), []
    call(server, "/Item/small/add")
    for method, args in [("grow", [megabytes]), ("rewrite", [])]:
        with ThreadPoolExecutor(1) as thread:
            started, waits = time.monotonic(), []
            step = thread.submit(call, server, f"/Archive/one/{method}", *args)
            while not waits or not step.done():
                asked = time.monotonic()
                call(server, "/Item/small/add")
                waits.append(time.monotonic() - asked)
        step.result(), slowest.append(max(waits))
        report(
            f"A step that does {method} on {megabytes} MB: {time.monotonic() - started:.1f} s."
            f" The slowest of {len(waits):,} writes beside it: {1000 * max(waits):.0f} ms."
        )
    peak = memory(server, "VmHWM")
    report(f"The server's peak is {peak // MB} MB.")
    server.kill()
    assert large.json("call", "Archive", "one", "size") == megabytes * MB
    assert peak < 150 * MB and max(slowest) < 0.1


def test_a_1_gb_object_is_never_held_in_memory(large, report):
    steps, server, started = max(1, round(100 * SCALE)), large.start("dev"), time.monotonic()
    for _ in range(steps):
        call(server, "/Archive/one/grow", 10)
    peak = memory(server, "VmHWM")
    report(f"An object of {steps * 10:,} MB: written in {time.monotonic() - started:.1f} s, peak {peak // MB} MB.")
    server.kill()
    large.write("db/objects/archive/002_note.sql", "ALTER TABLE blobs ADD COLUMN note TEXT;")
    server, last, seconds = restart(large, "/Archive/one/last")
    report(f"After a kill, with a new migration: first answer {seconds:.2f} s from the start.")
    assert (last, call(server, "/Archive/one/size")) == (steps * 100, steps * 10 * MB)
    assert large.json("sql", "Archive", "one", "SELECT count(*) AS n FROM blobs") == [{"n": last}]
    assert server.get("/_melee/object?class=Archive&id=one").status == 200
    started = time.monotonic()
    assert large.json("check")["active"] == {"checked": 1, "failing": 0, "failed": []}
    report(f"`melee check` takes {time.monotonic() - started:.1f} s.")
    started = time.monotonic()
    assert large.melee("objects", "Archive", "one", "--destroy").returncode == 0
    peak = max(peak, memory(server, "VmHWM"))
    report(f"Destroying it takes {time.monotonic() - started:.1f} s. The server's peak is {peak // MB} MB.")
    assert not list(large.data.glob("objects/Archive/*"))
    assert peak < 150 * MB
    assert seconds < 10  # `melee dev` copies the data to a backup before a new migration


def test_memory_threads_and_descriptors_stay_flat_through_a_soak_with_reloads(large, report):
    server, done, samples = large.start("dev"), threading.Event(), []

    def use(client):
        worked = Counter()
        for n in itertools.takewhile(lambda _: not done.wait(0.02), itertools.count()):
            id = f"{client}-{n % 25}"
            call(server, f"/Item/{id}/work?request_id={n}", str(n))
            worked[id] += 1
            call(server, f"/Item/timed-{id}/arm", 0.05)
            assert server.post(f"/Item/{id}/fail", json_body=[]).status == 500
            viewer = http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
            viewer.request("GET", f"/live/{id}")
            with viewer.getresponse() as stream:
                assert stream.readline().startswith(b"data: ")
        return worked

    def served_version():
        reply = server.get("/facts")
        assert reply.status == 200, reply.text[-3000:]
        return reply.json()["version"]

    with ThreadPoolExecutor(4) as pool:
        clients, end = [pool.submit(use, client) for client in range(4)], time.monotonic() + SOAK_MINUTES * 60
        try:
            while time.monotonic() < end and not any(client.done() for client in clients):
                version = len(samples) + 1
                large.write("saving", APP.replace("VERSION = 0", f"VERSION = {version}")).rename(large.root / "app.py")
                wait_for(lambda version=version: served_version() == version)
                time.sleep(1)
                counts = [len(os.listdir(f"/proc/{server.process.pid}/{each}")) for each in ("task", "fd")]
                samples.append([memory(server, "VmRSS") / MB, *counts])
                del server.lines[:-1000]
        finally:
            done.set()
    worked = sum((client.result() for client in clients), Counter())
    wait_for(lambda: call(server, "/Item/sink/value") == server.get("/facts").json()["tally"] == worked.total())
    wait_for(lambda: {id: call(server, f"/Item/{id}/value") for id in worked} == worked)

    quarter = len(samples) // 4
    early, late = (
        [statistics.median(column) for column in zip(*part, strict=True)]
        for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    report(f"{SOAK_MINUTES:g} minutes, {len(samples):,} reloads, {4 * worked.total():,} requests.")
    for name, before, after in zip(("MB resident", "threads", "descriptors"), early, late, strict=True):
        report(f"{name}: {before:.0f} in the second quarter, {after:.0f} in the last.")
    assert all(after < before * 1.1 + 8 for before, after in zip(early, late, strict=True))
