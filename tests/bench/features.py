"""What came with 0.4.0 for objects, operations and timers, by each way in, at a small size and a large one.

Each benchmark imports its app itself, so that the other modules can still time a melee that lacks these features.
"""

import contextlib
import io
import socket
import statistics
from functools import partial

from entrances import as_json, can_take, entrances
from figures import Figure, benchmark_since, serving
from harness import expect, show, timed, wait_for
from rooms import HANDSHAKE, read_through
from web import compared_rates
from wide import in_turn

DAY = 86_400


@benchmark_since("0.4")
def value_ways(bench):
    """The client's own JSON is in the time."""
    from values_app.app import FieldCounter, Line, Till, TypedCart, app

    for way, entrance in entrances(bench, app, "values_app").items():
        with entrance() as call:
            expect(call(FieldCounter, "add") == call(FieldCounter, "value") == 1, "the read missed a write")
            for title, method in (("add to", "add"), ("read", "value")):
                yield Figure(f"{way}: {title} a stored number", bench.cost(partial(call, FieldCounter, method)), "s")
            for count in (1, bench.scaled(10_000)):
                lines = [Line(f"Item {n}", n) for n in range(count)]
                others = [Line(f"Other {n}", n) for n in range(count)]
                if way == "sandbox's client":  # which takes only JSON
                    lines, others = [vars(line) for line in lines], [vars(line) for line in others]
                call(TypedCart, "keep", lines)
                answers = as_json(call(TypedCart, "kept")), as_json(call(Till, "echo", lines))
                expect(answers[0] == answers[1] == as_json(lines), f"{way}: the lines came back changed")
                for title, cls, method, arguments in (
                    ("pass and return", Till, "echo", [(lines,)]),
                    ("store a field of", TypedCart, "keep", [(others,), (lines,)]),
                    ("read a field of", TypedCart, "kept", [()]),
                ):
                    if can_take(way, arguments[0]):
                        cost = bench.cost(in_turn(partial(call, cls, method), arguments))
                        yield Figure(f"{way}: {title} {count:,} dataclass{'es' * (count > 1)}", cost, "s")


@benchmark_since("0.4")
def cancel_ways(bench):
    from values_app.app import Starter, app

    def start_and_cancel(call, count):
        call(Starter, "start_many", count)
        expect(call(Starter, "cancel_many", count) == count, "there was nothing to cancel")

    for way, entrance in entrances(bench, app, "values_app").items():
        with entrance() as call:
            for count in (1, bench.scaled(1000)):
                cost = bench.cost(partial(start_and_cancel, call, count))
                yield Figure(f"{way}: start {count:,} operation{'s' * (count > 1)}, then cancel", cost, "s")


@benchmark_since("0.4")
def attempts(bench):
    """Operations, from the call that starts them until each has been answered. A command would only start them."""
    from values_app.app import Starter, app

    def run(call, settle, kind, count):
        with contextlib.redirect_stderr(io.StringIO()):  # where melee logs each attempt that fails
            awaited = call(Starter, "operate", kind, count) + count
            settle()
            wait_for(lambda: call(Starter, "answered", kind) == awaited)

    def figures(way, call, settle, kinds):
        for kind in kinds:
            for count in (1, bench.scaled(500)):
                cost = statistics.median(timed(run, call, settle, kind, count) for _ in range(3 if count > 1 else 25))
                yield Figure(f"{way}: {count:,} operation{'s' * (count > 1)}, {kinds[kind]}", cost, "s")

    kinds = {"plain": "with no options", "limited": "within a `timeout`", "retried": "with one `Retry(after=0)`"}
    ways = entrances(bench, app, "values_app")
    for way in ("handle", "HTTP"):
        with ways[way]() as call:
            yield from figures(way, call, lambda: None, kinds | {"overdue": "past a `timeout` of 1 ms"})
    with app.sandbox() as box:  # whose clock stands still while an attempt runs, so none is overdue
        handle = Starter.get("one")
        yield from figures("sandbox", lambda _, method, *args: getattr(handle, method)(*args), box.settle, kinds)


@benchmark_since("0.4")
def calendars(bench):
    from values_app.app import Calendar, app

    for way, entrance in entrances(bench, app, "values_app").items():
        with entrance() as call:
            for count in (1, bench.scaled(1000)):
                expect(call(Calendar, "plan", "@daily", count) == count, "a timer was not set")
                cost = bench.cost(in_turn(partial(call, Calendar, "plan"), [("@weekly", count), ("@daily", count)]))
                yield Figure(f"{way}: set {count:,} timer{'s' * (count > 1)} by a cron nickname", cost, "s")
    for cron, weekly in (("0 0 * * *", 7), ("@daily", 7), ("0 0 ? * SAT-SUN", 2)):
        for count, weeks in ((1, bench.scaled(200)), (bench.scaled(1000), 1)):
            with app.sandbox() as box:
                calendar, firings = Calendar.get("one"), count * weeks * weekly
                calendar.plan(cron, count)
                seconds = timed(box.advance, weeks * 7 * DAY)
                expect(calendar.punctual() == firings, "a firing was missed, or had another `scheduled_at`")
            title = f"sandbox: a firing that reads `scheduled_at`, among {count:,} of `{cron}`"
            yield Figure(title, seconds / firings, "s")


@benchmark_since("0.4")
def typed_route(bench):
    with serving("dev", "values_app") as server:
        paths = [f"/{kind}/one?name=Tea&cents=350" for kind in ("typed", "plain")]
        expect(all("350" in server.ask("GET", path) for path in paths), "a route lost its params")
        typed, plain = compared_rates(*(partial(server.load, "GET", path, seconds=bench.seconds) for path in paths))
    beside = f"{show(plain, '/s')} with a dict"
    yield Figure("an object route that takes a dataclass, 32 at once", typed, "/s", beside=beside)


@benchmark_since("0.4")
def subprotocol(bench):
    def join(server, offer):
        with contextlib.closing(socket.create_connection(("127.0.0.1", server.port), timeout=60)) as client:
            client.sendall((HANDSHAKE.format("one", server.port).removesuffix("\r\n") + offer + "\r\n").encode())
            head = read_through(client, b"\r\n\r\n")
        expect(head.startswith(b"HTTP/1.1 101") and (b"chat.v1" in head) == bool(offer), f"it answered {head!r}")

    with serving("dev", "values_app") as server:
        offers = "Sec-WebSocket-Protocol: chat.v1\r\n", ""
        agreed, plain = bench.costs(*(partial(join, server, offer) for offer in offers))
    yield Figure("a WebSocket joins with a subprotocol", agreed, "s", beside=f"{show(plain, 's')} with none")
