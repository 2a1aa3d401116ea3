"""Stored fields, typed values and cancelling.

Each benchmark imports its app itself, so that the other modules can still time a melee that lacks these features.
"""

import statistics
from functools import partial

from figures import Figure, benchmark_since
from harness import expect, melee_server, show, timed
from web import compared_rates

METHODS = (("reads", "value"), ("durable writes", "add"))


@benchmark_since("0.4")
def fields(bench):
    from values_app.app import FieldCounter, KeyCounter, app

    with app.open(data=bench.folder()):
        counters = FieldCounter.get("one"), KeyCounter.get("one")
        for title, method in METHODS:
            expect(all(each.add() == each.value() for each in counters), "the read missed a write")
            field, key = bench.costs(*(getattr(each, method) for each in counters))
            beside = f"{show(1 / key, '/s')} with `get` and `put`"
            yield Figure(f"{title} of a stored field through a handle, one thread", 1 / field, "/s", beside=beside)


@benchmark_since("0.4")
def fields_http(bench):
    classes = ("FieldCounter", "KeyCounter")
    with melee_server("values_app") as server:
        server.start()
        for title, method in METHODS:
            for cls in classes:
                expect(server.call(cls, "add", "one") == server.call(cls, "value", "one"), "the read missed a write")
            loads = [
                partial(server.load, "POST", f"/call/{cls}/{method}/one", seconds=bench.seconds) for cls in classes
            ]
            field, key = compared_rates(*loads)
            beside = f"{show(key, '/s')} with `get` and `put`"
            yield Figure(f"{title} of a stored field over HTTP, 32 at once", field, "/s", beside=beside)


@benchmark_since("0.4")
def typed(bench):
    from values_app.app import Line, Till, app

    with app.open(data=bench.folder()):
        till, line = Till.get("one"), Line("Tea", 350)
        expect(till.typed(line) == line and till.plain(vars(line)) == vars(line), "the value came back changed")
        for title, methods in (
            ("take", (till.take_typed, till.take_plain)),
            ("take and return", (till.typed, till.plain)),
        ):
            converted, plain = bench.costs(*map(partial, methods, (line, vars(line))))
            beside = f"{show(plain, 's')} with a dict"
            yield Figure(f"calls that {title} a small dataclass", converted, "s", beside=beside)


@benchmark_since("0.4")
def untouched(bench):
    from values_app.app import FieldCounter, TypedCart, app

    count = bench.scaled(10_000)
    with app.open(data=bench.folder()):
        laden, bare = TypedCart.get("one"), FieldCounter.get("one")
        laden.fill(count)
        expect(laden.append() == count + 1, "the list is incomplete")
        for title, method in METHODS:
            laden.add(), bare.add()
            large, none = bench.costs(getattr(laden, method), getattr(bare, method))
            title = f"{title}: the cost beside an untouched field of {count:,} items, to with none"
            yield Figure(title, large / none, "x", beside=show(1 / large, "/s"))


@benchmark_since("0.4")
def appending(bench):
    from values_app.app import KeyCart, PlainCart, TypedCart, app

    def cost_of_one(cart):
        cart.fill(count)  # each time, or the quickest would end with the longest list
        return timed(lambda: expect(cart.append() == count + 1, "the list is incomplete"))

    count = bench.scaled(10_000)
    with app.open(data=bench.folder()):
        carts = [cls.get("one") for cls in (KeyCart, PlainCart, TypedCart)]
        rounds = [[cost_of_one(cart) for cart in carts] for _ in range(15)]
        expect(all(cart.append() == count + 2 for cart in carts), "an item was not stored")
    key, plain, converted = map(statistics.median, zip(*rounds, strict=True))
    for items, cost in (("dicts", plain), ("dataclasses", converted)):
        beside = f"{show(cost / key, 'x')} the cost with `get` and `put`, which take {show(key, 's')}"
        yield Figure(f"appending to a stored field of {count:,} {items}", cost, "s", beside=beside)


@benchmark_since("0.4")
def cancelling(bench):
    from values_app.app import Starter, app

    def begin_and_cancel(begin):
        begin()
        expect(starter.cancel(), "there was nothing to cancel")

    with app.open(data=bench.folder()):
        starter = Starter.get("one")
        operation, message = bench.costs(*(partial(begin_and_cancel, each) for each in (starter.start, starter.delay)))
    beside = f"{show(1 / message, '/s')} for a delayed message"
    yield Figure("an operation started in one step and cancelled in the next", 1 / operation, "/s", beside=beside)
