"""A seeded sandbox takes the liberties that production may take, and breaks no promise."""

import itertools
import re
import sys
import time

import pytest

import melee
from melee import UNKNOWN, App, Durable, now

SEEDS = range(1, 51)
world = []  # what has been done outside, where nothing is rolled back


class Notes(Durable):
    def note(self, value):
        self.storage.put("notes", [*self.notes(), value])

    def notes(self):
        return self.storage.get("notes", [])


def app_of(*classes, consumer=None):
    app = App(classes=classes)
    if consumer:
        app.consumer("news")(consumer)
    return app


# For each liberty: an app that is wrong unless `mended`, and the test that its author would write.


def two_timers_at_one_moment(mended):
    class Till(Durable):
        def open(self):
            self.timer(after=60)

        def on_timer(self):
            world.append("takings.csv")  # writing it twice does no harm
            if mended:
                self.outbox.send(Report.get("r").write)

    class Report(Notes):
        def open(self):
            if not mended:
                self.timer(self.write, after=60)

        def write(self):
            self.note("takings.csv" in world)

    def test(box):
        Till.get("t").open()
        Report.get("r").open()
        box.advance(60)
        assert Report.get("r").notes() == [True]

    return app_of(Till, Report), test


def senders_in_an_inbox(mended):
    class Ticket(Durable):
        def change(self, version, status):
            if not mended or version > self.storage.get("version", 0):
                self.storage.put("version", version)
                self.storage.put("status", status)

        def status(self):
            return self.storage.get("status")

    class Agent(Durable):
        def change(self, version, status):
            self.outbox.send(Ticket.get("t").change, version, status)

    def test(box):
        Agent.get("ann").change(1, "open")
        Agent.get("bob").change(2, "closed")
        box.settle()
        assert Ticket.get("t").status() == "closed"

    return app_of(Ticket, Agent), test


def publishers_in_a_topic(mended):
    class Shop(Durable):
        def price(self, version, cents):
            self.outbox.publish("news", [version, cents])

    def keep_latest(entry):
        app.db.run("CREATE TABLE IF NOT EXISTS prices (version, cents)")
        app.db.run("INSERT INTO prices VALUES (?, ?)", *entry.value)

    def test(box):
        Shop.get("a").price(1, 100)
        Shop.get("b").price(2, 90)
        box.settle()
        assert app.db.query(f"SELECT cents FROM prices ORDER BY {'version' if mended else 'rowid'}")[-1]["cents"] == 90

    app = app_of(Shop, consumer=keep_latest)
    return app, test


def state_in_an_attribute(mended):
    class Cart(Notes):
        def on_load(self):
            self.items = self.notes() if mended else []

        def add(self, item):
            self.note(item)
            self.items.append(item)
            return self.items

    def test(box):
        Cart.get("c").add("tea")
        assert Cart.get("c").add("jam") == ["tea", "jam"]

    return app_of(Cart), test


class Ledger(Notes):
    """A call to it is not rolled back with the step that made it."""


def debit(step, mended):
    if mended:
        step.outbox.send(Ledger.get("l").note, "debit")
    else:
        Ledger.get("l").note("debit")


def a_call_in_a_firing(mended):
    class Plan(Durable):
        def subscribe(self):
            self.timer(after=60)

        def on_timer(self):
            debit(self, mended)

    def test(box):
        Plan.get("p").subscribe()
        box.advance(60)
        assert Ledger.get("l").notes() == ["debit"]

    return app_of(Plan, Ledger), test


def a_call_in_a_message(mended):
    class Order(Durable):
        def place(self):
            self.outbox.send(Order.get("other").pay)

        def pay(self):
            debit(self, mended)

    def test(box):
        Order.get("o").place()
        box.settle()
        assert Ledger.get("l").notes() == ["debit"]

    return app_of(Order, Ledger), test


def a_call_in_a_consumer(mended):
    class Order(Durable):
        def place(self):
            self.outbox.publish("news", "order 1")

    def book(entry):
        if mended:
            melee.send(Ledger.get("l").note, "debit", request_id=entry.value)
        else:
            Ledger.get("l").note("debit")

    def test(box):
        Order.get("o").place()
        box.settle()
        assert Ledger.get("l").notes() == ["debit"]

    return app_of(Order, Ledger, consumer=book), test


def a_charge_with_no_key(mended):
    @melee.operation
    def charge():
        if not mended or melee.idempotency_key() not in world:
            world.append(melee.idempotency_key())

    class Order(Notes):
        def pay(self):
            self.outbox.start("charge", charge, then=self.note)

    def test(box):
        Order.get("o").pay()
        box.settle()
        assert len(world) == len(Order.get("o").notes()) == 1

    return app_of(Order), test


def a_guess_at_unknown(guess):
    def case(mended):
        @melee.operation(at_most_once=True)
        def ship():
            world.append("parcel")
            return True

        @melee.operation
        def ask_the_carrier():
            return bool(world)

        class Order(Notes):
            def ship(self):
                self.outbox.start("ship", ship, then=self._shipped)

            def _shipped(self, result):
                if result is UNKNOWN and mended:
                    self.outbox.start("ask", ask_the_carrier, then=self.note)
                else:
                    self.note(guess if result is UNKNOWN else result)

        def test(box):
            Order.get("o").ship()
            box.settle()
            assert len(world) <= 1 and Order.get("o").notes() == [bool(world)]

        return app_of(Order), test

    return case


WRONG_APPS = {
    "the timers and own messages of Report/r went ahead of the timers": two_timers_at_one_moment,
    "messages to Ticket/t from different senders changed places": senders_in_an_inbox,
    "entries of the topic news from different objects changed places": publishers_in_a_topic,
    "the instance of Cart/c was dropped": state_in_an_attribute,
    "timer Plan/p -> on_timer was cut short, and run again": a_call_in_a_firing,
    "message Order/other -> pay was cut short, and run again": a_call_in_a_message,
    "consumer book was cut short, and run again": a_call_in_a_consumer,
    "operation charge of Order/o was run again": a_charge_with_no_key,
    "operation ship of Order/o ran, and gave UNKNOWN": a_guess_at_unknown(False),
    "operation ship of Order/o never ran, and gave UNKNOWN": a_guess_at_unknown(True),
}


def failure(app, test, seed):
    """The report of the test's failure under a seed, if it fails."""
    world.clear()
    try:
        with app.sandbox(0, seed=seed) as box:
            test(box)
    except AssertionError as error:
        return "\n".join(getattr(error, "__notes__", ["It failed."]))


@pytest.mark.parametrize("liberty", WRONG_APPS)
def test_a_wrong_app_passes_with_no_seed_and_is_caught_within_fifty_by_a_report_that_names_the_liberty(liberty):
    app, test = WRONG_APPS[liberty](mended=False)
    assert failure(app, test, None) is None
    seed = next((seed for seed in SEEDS if failure(app, test, seed)), None)
    assert seed, "no seed caught it"
    report = failure(app, test, seed)
    assert liberty in report and report.endswith(f"--melee-seed {seed}")


@pytest.mark.parametrize("liberty", WRONG_APPS)
def test_the_mended_app_passes_under_many_seeds(liberty):
    app, test = WRONG_APPS[liberty](mended=True)
    assert [report for seed in SEEDS[:15] if (report := failure(app, test, seed))] == []


# A busy app, which prints each run of its code

BUSY = """
    import time
    import melee

    app = melee.App()

    @melee.operation
    def work(n):
        print("run work", n, melee.attempt(), time.time() - start)

    @app.consumer("ticks")
    def read(entry):
        print("run read", entry.id, entry.value, time.time() - start)
        app.db.run("INSERT INTO heard VALUES (?, ?)", entry.id, entry.value)

    class Ant(melee.Durable):
        def begin(self):
            self.timer(every=10)

        def on_timer(self):
            print("run timer", self.id, time.time() - start)
            for n in (2 * (count := self.storage.put("count", self.storage.get("count", 0) + 1)), 2 * count + 1):
                self.outbox.publish("ticks", n)
                self.outbox.send(Ant.get("hill").hear, n)
            self.outbox.start(str(count), work, count, then=self.done)

        def hear(self, n):
            print("run hear", melee.sender(), n, time.time() - start)

        def done(self, result, n):
            print("run done", self.id, n, time.time() - start)

    for seed, start in [(1, 0), (2, 0), (1, 1_900_000_007)]:
        with app.sandbox(start, seed=seed) as box:
            app.db.run("CREATE TABLE heard (id, n)")
            for id in "abcde":
                Ant.get(id).begin()
            for interruption in (box.unload, box.crash, box.restart):
                box.advance(30)
                box.jump(10)
                Ant.get("c").hear(0)
                interruption()
            box.settle()
        print("----")
"""


@pytest.mark.slow
def test_one_seed_gives_one_run_whatever_the_process_and_another_seed_gives_another(project):
    project.write("busy.py", BUSY)
    runs = [project.run(sys.executable, "busy.py", env=project.env | {"PYTHONHASHSEED": seed}) for seed in "12"]
    first, other, again, _ = runs[0].stdout.split("----\n")
    assert first.count("\n") > 300, runs[0].stderr
    assert runs[0].stdout == runs[1].stdout
    assert first == again != other


@melee.operation
def echo(n):
    return n


class Ant(Notes):
    def begin(self):
        self.timer(every=10)

    def on_timer(self):
        for n in (now(), now() + 1, now() + 2):
            self.outbox.publish("news", n)
            self.outbox.send(Hill.get("h").hear, n, then=self._answered)
        self.outbox.start(str(now()), echo, now(), then=self._done)

    def _answered(self, reply):
        self.note(["answered", reply.value, time.time()])

    def _done(self, result, n):
        self.note(["done", result, time.time()])


class Hill(Notes):
    def hear(self, n):
        self.note([melee.sender(), n, time.time()])
        return n


@pytest.mark.parametrize("seed", range(1, 6))
def test_a_seed_takes_no_time_and_all_is_applied_once_and_in_order_for_each_pair(seed):
    def read(entry):
        app.db.run("INSERT INTO heard VALUES (?, ?, ?)", entry.id, entry.value, now())

    app, ticks = app_of(Ant, Hill, consumer=read), (10, 20, 30)
    with app.sandbox(0, seed=seed) as box:
        app.db.run("CREATE TABLE heard (id, n, at)")
        for id in "abc":
            Ant.get(id).begin()
        firings = box.advance(20)
        box.jump(10)
        for id in "abc":
            Ant.get(id).notes()  # which fires its timer, so that the crash finds messages on their way
        box.crash()
        box.settle()

        assert sorted((each.name, each.at, each.error) for each in firings) == [
            (f"Ant/{id}", at, None) for id, at in itertools.product("abc", ticks[:2])
        ]
        sent = [[at + n, at] for at in ticks for n in range(3)]
        for id in "abc":
            notes, rows = Ant.get(id).notes(), app.db.query("SELECT * FROM heard WHERE id = ? ORDER BY rowid", id)
            assert [rest for sender, *rest in Hill.get("h").notes() if sender == f"Ant/{id}"] == sent
            assert [[row["n"], row["at"]] for row in rows] == sent
            assert [rest for kind, *rest in notes if kind == "answered"] == sent
            assert [rest for kind, *rest in notes if kind == "done"] == [[at, at] for at in ticks]
        assert (now(), box.operator.suspended()) == (30, [])


def test_a_call_is_never_run_twice():
    class Caller(Durable):
        def call(self, n):
            world.append(n)

    world.clear()
    with app_of(Caller).sandbox(seed=1):
        for n in range(50):
            Caller.get("c").call(n)
    assert world == list(range(50))


# The report


def report_of(seed, seconds):
    def test(box):
        Ant.get("a").begin()
        box.advance(seconds)
        raise AssertionError

    return failure(app_of(Ant, Hill), test, seed).splitlines()


def test_a_long_report_keeps_the_last_liberties_each_with_its_time_and_counts_the_rest():
    head, *lines, tail = report_of(3, 300)
    count, shown = re.fullmatch(r"Under seed 3 .* \((\d+), of which these are the last (\d+)\):", head).groups()
    spans = [re.match(r"  at (?:(\d+) min)? ?(?:(\d+) s)?, \w", line).groups("0") for line in lines]
    times = [60 * int(minutes) + int(seconds) for minutes, seconds in spans]
    assert int(count) > int(shown) == len(times)
    assert times == sorted(times) and 10 < times[0] < times[-1] <= 300
    assert tail == "To run it again: --melee-seed 3"


@pytest.mark.parametrize(
    ("seconds", "text"), [(134 * 86_400, "134 d"), (5400, "1 h 30 min"), (0.5, "0.5 s"), (-7200, "-2 h")]
)
def test_a_report_gives_each_time_in_its_largest_units(seconds, text):
    def test(box):
        box.jump(seconds)
        for _ in range(20):
            Ant.get("a").begin()
        raise AssertionError

    assert f"  at {text}, " in failure(app_of(Ant, Hill), test, 3)


def test_a_report_says_so_if_nothing_was_done():
    with pytest.raises(KeyError) as caught, app_of().sandbox(seed=0):
        raise KeyError
    assert caught.value.__notes__[0].startswith("Under seed 0 the sandbox took no liberty.")


def test_with_no_seed_there_is_no_report():
    assert report_of(None, 10) == ["It failed."]


@pytest.mark.parametrize("seed", [None, 0, 7])
def test_a_sandbox_tells_its_seed(seed):
    with app_of().sandbox(seed=seed) as box:
        assert box.seed == seed


@pytest.mark.parametrize("seed", ["7", 1.5, True])
def test_a_seed_is_a_whole_number(seed):
    with pytest.raises(TypeError, match="seed= takes a whole number"):
        app_of().sandbox(seed=seed)


# On stored data


@pytest.mark.parametrize("way", ["data=", "restore"])
def test_a_consumer_that_had_read_half_of_a_backups_entries_gets_just_the_other_half(way, tmp_path):
    class Shop(Durable):
        def sell(self):
            self.outbox.publish("news", self.id)

    app = app_of(Shop, consumer=lambda entry: app.db.run("INSERT INTO sales VALUES (?)", entry.value))
    with app.sandbox() as box:
        app.db.run("CREATE TABLE sales (shop)")
        for id in "abcdef":
            Shop.get(id).sell()
            if id == "c":
                box.settle()
        backup = box.operator.backup(tmp_path / "backup")["path"]
    for seed in SEEDS[:5]:
        with app.sandbox(seed=seed, data=backup if way == "data=" else None) as box:
            if way == "restore":
                box.operator.restore(backup)
            box.settle()
            assert sorted(row["shop"] for row in app.db.query("SELECT shop FROM sales")) == list("abcdef")
