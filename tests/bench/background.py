"""Messages, operations, the log, the read model and the operator's calls."""

import itertools
import time

from figures import Figure, benchmark, median_cost
from full_app.app import Counter, Ride, app, ran
from harness import expect, show, timed, wait_for

import melee


def drain(bench, queue, count):
    """Seconds from the step that `queue(counter, count)` takes until Counter/sink has been added to that often."""
    with app.open(data=bench.folder()):
        sink, awaited = Counter.get("sink"), ran["add"] + count
        sink.value()
        started = time.perf_counter()
        queue(sink, count)
        wait_for(lambda: ran["add"] >= awaited, timeout=600, pause=0.005)
        expect(sink.value() == count, f"{count} were sent and {sink.value()} applied")
        return time.perf_counter() - started


QUEUES = {
    "a mailbox": lambda sink, count: sink.tell("sink", count),
    "an outbox": lambda sink, count: Counter.get("source").tell("sink", count),
    "keyed, delayed messages": lambda sink, count: sink.remind(count),
    "operations": lambda sink, count: sink.operate(count),
}


@benchmark
def send(bench):
    ids = map(str, itertools.count())
    with app.open(data=bench.folder()):
        plain, sent = Counter.get("plain"), Counter.get("sent")
        write, message = bench.costs(plain.add, lambda: melee.send(sent.add, request_id=next(ids)))
        expect(sent.value() == int(next(ids)), "a message was not applied")
    yield Figure("a send's cost, to a durable write's", message / write, "x", most=2, beside=show(1 / message, "/s"))


@benchmark
def messages(bench):
    def singly(sink, count):
        for _ in range(count):
            Counter.get("source").tell("sink", 1)

    count = bench.scaled(10_000)
    for how, queue in (("all from one step", QUEUES["an outbox"]), ("each from a step of its own", singly)):
        yield Figure(f"{count:,} messages between objects, {how}", count / drain(bench, queue, count), "/s", least=2000)


@benchmark
def chain(bench):
    hops = bench.scaled(5000)
    with app.open(data=bench.folder()):
        ping, pong, awaited = Counter.get("ping"), Counter.get("pong"), ran["add"] + 2 * hops
        started = time.perf_counter()
        ping.bounce("pong", 2 * hops - 1)
        wait_for(lambda: ran["add"] >= awaited, timeout=600, pause=0.005)
        expect(ping.value() == pong.value() == hops, "a message was not applied once")
        seconds = time.perf_counter() - started
    yield Figure("a chain of messages, each sent by the last", 2 * hops / seconds, "/s", least=5000)


@benchmark
def drains(bench):
    for name, queue in QUEUES.items():
        tenth = bench.scaled(1000 if name == "operations" else 10_000)
        short, long = drain(bench, queue, tenth), drain(bench, queue, 10 * tenth)
        title = f"{name}: the cost of each of {10 * tenth:,}, to each of {tenth:,}"
        yield Figure(title, long / short / 10, "x", most=1.5, beside=show(10 * tenth / long, "/s"))


@benchmark
def check(bench):
    count = bench.scaled(10_000)
    with app.open(data=bench.crowd(count)):
        seconds = timed(lambda: expect(app.operator.check()["active"]["checked"] == count, "some were not checked"))
    yield Figure(f"check of {count:,} objects", seconds, "s", most=10 * bench.size)


@benchmark
def listing(bench):
    count = bench.scaled(100_000)
    questions = {
        "by equality": {"where": {"status": "Riding"}},
        "by equality, in order": {"where": {"status": "Riding"}, "order_by": "-n"},
        "by a range, in order": {"where": {"n": {">=": count // 2}}, "order_by": "n"},
        "by a range": {"where": {"n": {">=": count // 2}}},
        "by one-of": {"where": {"status": ["Riding", "Ended"]}},
    }
    with app.open(data=bench.crowd(count)):
        for how, question in questions.items():

            def page(question=question):
                expect(len(Ride.list(**question, limit=50)) == min(50, count // 2), "the page is short")

            beside = f"the first takes {show(timed(page), 's')}"
            yield Figure(f"a page of 50 from {count:,}, {how}", median_cost(page), "s", most=0.005, beside=beside)


@benchmark
def projection(bench):
    with app.open(data=bench.folder()):
        ride = Ride.get("one")
        plain, projected = bench.costs(Counter.get("one").add, ride.add)
        expect(melee.read(ride)["n"] == ride.value(), "the projection is stale")
    yield Figure("a write's cost with a projection, to without", projected / plain, "x", most=1.5)


@benchmark
def consumer(bench):
    def consume():
        Counter.get("source").announce(count)
        wait_for(lambda: app.db.first("SELECT 1 FROM entries WHERE rowid = ?", count), timeout=600, pause=0.01)

    count = bench.scaled(50_000)
    with app.open(data=bench.folder()):
        seconds = timed(consume)
        recorded = [row["value"] for row in app.db.query("SELECT value FROM entries ORDER BY rowid")]
        expect(recorded == list(range(count)), "the entries were not each recorded once, in order")
    yield Figure(f"{count:,} entries published, and consumed into app.db", count / seconds, "/s", least=5000)


@benchmark
def sweep(bench):
    count = bench.scaled(100_000)
    with app.open(data=bench.crowd(count)):
        seconds = median_cost(lambda: (app.operator.expire(), app.operator.prune()))
    yield Figure(f"a sweep over {count:,} idle objects", seconds, "s", most=0.05)
