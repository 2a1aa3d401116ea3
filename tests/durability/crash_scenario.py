"""An app that uses every mechanism, and a script whose every action says what must come of it.

Each step leaves a line, such as "ann paid 5". Lines have no unique key, so what is applied twice shows twice.
"""

import contextlib
import http.client
import json
from collections import Counter
from typing import NamedTuple

import trio
import trio.testing
from support import LONG

import melee
from melee import App, Durable, Reject

DAY, PARTS = 86_400, 12
LINES = "CREATE TABLE lines (line TEXT);"
REBUILD = """
CREATE TABLE rebuilt (line TEXT, version DEFAULT 2);
INSERT INTO rebuilt (line) SELECT line FROM lines;
DROP TABLE lines;
ALTER TABLE rebuilt RENAME TO lines;
"""


class World:
    """What lies outside the data folder."""

    mended = False
    ran = None  # told of each run of an operation, with its idempotency key


@melee.operation
def quote(item):
    World.ran("quote", melee.idempotency_key())
    return 7


@melee.operation(at_most_once=True)
async def charge(item):
    World.ran("charge", melee.idempotency_key())


@melee.operation(retries=1)
def phone(item):
    World.ran("phone", melee.idempotency_key())
    raise ConnectionError("no answer")


async def linger(name):
    """Takes a day on the script's server, and no time in the sandbox that recovers from a crash."""
    World.ran(name, melee.idempotency_key())
    if isinstance(trio.lowlevel.current_clock(), trio.testing.MockClock):
        await trio.sleep(DAY)


@melee.operation(cancellable=True)
async def stream(item):
    try:
        await linger("stream")
    finally:
        if melee.cancelled():
            World.ran("clean-up", melee.idempotency_key())


@melee.operation(at_most_once=True, retries=1, timeout=3)
async def stall(item):
    await linger("stall")


class Lined:
    def write(self, line):
        """Changes a table and a value, which must never disagree."""
        self.storage.run("INSERT INTO lines (line) VALUES (?)", f"{self.id} {line}")
        return self.storage.put("count", self.storage.get("count", 0) + 1)

    def lines(self):
        lines = [row["line"] for row in self.storage.query("SELECT line FROM lines ORDER BY rowid")]
        assert len(lines) == self.storage.get("count", 0), f"half of a step was applied to {self.id}"
        return lines


class Account(Lined, Durable):
    def setup(self):
        self.write("opened")

    @melee.projection(index=("count",))
    def summary(self):
        return {"count": self.storage.get("count")}

    def pay(self, to, amounts):
        for amount in amounts:
            self.outbox.send(Account.get(to).receive, amount, then=self.confirmed)
            self.outbox.publish("payments", amount)
        return self.write(f"paid {amounts}")

    def receive(self, amount):
        self.write(f"received {amount}")
        return amount

    def confirmed(self, reply):
        self.write(f"confirmed {reply.value}")

    def refuse(self):
        self.pay("bob", [999])
        self.timer(after=1)
        raise Reject("no")

    def arm(self, times):
        self.storage.put("times", times)
        self.timer(every=10)

    def on_timer(self):
        self.write("rang")
        if not self.storage.put("times", self.storage.get("times") - 1):
            self.cancel_timer()

    def remind(self, to, line, after):
        self.outbox.send(Account.get(to).write, line, after=after, key="reminder")

    def chant(self, to, times):
        for _ in range(times):
            self.outbox.send(Account.get(to).write, "chanted")

    def shop(self, how):
        operation = {"quote": quote, "charge": charge, "phone": phone, "stream": stream, "stall": stall}[how]
        self.outbox.start(how, operation, how, then=self.shopped, failed=self.gave_up)

    def call_off(self, how):
        assert self.outbox.cancel(how)
        self.write(f"called off {how}")

    def shopped(self, result, how):
        self.write(f"finished {how}")

    def gave_up(self, error, how):
        self.write(f"gave up {how}")

    def fragile(self, line):
        self.write(line)
        if not World.mended:
            raise ValueError("a defect")

    def enrol(self):
        Book.get("members").write(f"saw that {self.lines()[0]}")


class Book(Lined, Durable):
    """It has no timer and no projection, so its steps write nothing but pages."""

    def fill(self, letter):
        """A step of over a megabyte, which is too much to keep in memory until it commits."""
        for number in range(PARTS):
            self.storage.put(f"part {number}", letter * 100_000)
        return self.write(f"filled with {self.storage.put('letter', letter)}")

    def lines(self):
        parts = {self.storage.get(f"part {number}", "") for number in range(PARTS)}
        assert parts == {self.storage.get("letter", "") * 100_000}, f"half of a huge step was applied to {self.id}"
        return super().lines()

    def relay(self, hops):
        World.ran("hop", hops)
        self.write(f"relayed {hops}")
        if hops:
            self.outbox.send(Book.get(f"relay-{hops % 5}").relay, hops - 1)


class Redeemable(Lined):
    def redeem(self, to):
        self.outbox.send(Account.get(to).write, f"redeemed {self.id}")
        self.destroy()

    def lapse(self, after):
        self.timer(after=after)

    def on_timer(self):
        self.redeem("ann")


class Voucher(Redeemable, Durable):
    pass


class Coupon(Redeemable, Durable):
    """Voucher's name in the second version."""


def make_app(root, version):
    """The second version has a migration for Account, another for app.db, and a new name for Voucher."""
    voucher = Voucher if version == 1 else Coupon
    for folder in ("migrations", "objects/account", "objects/book", f"objects/{voucher.__name__.lower()}"):
        (root / "db" / folder).mkdir(parents=True)
        (root / "db" / folder / "001_lines.sql").write_text(LINES)
        if version == 2 and folder in ("migrations", "objects/account"):
            (root / "db" / folder / "002_rebuild.sql").write_text(REBUILD)
    app = App(classes=[Account, Book, voucher], root=root, renames={"Voucher": "Coupon"} if version == 2 else {})

    @app.consumer("payments")
    def audit(entry):
        app.db.run("INSERT INTO lines (line) VALUES (?)", f"log {entry.id} {entry.value}")

    @app.post("/:cls/:id/:method")
    def call(request):
        handle = {"Account": Account, "Book": Book}[request.params["cls"]].get(request.params["id"])
        return [getattr(handle, request.params["method"])(*request.json())]

    return app


def post(url, path, *args):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)
    try:
        connection.request("POST", path, json.dumps(args))
        response = connection.getresponse()
        return json.loads(response.read())[0] if response.status == 200 else response.status
    finally:
        connection.close()


class Action(NamedTuple):
    """`do(app, url)` is atomic, unless it has several stages. A stage's lines are added, or after "-" taken away."""

    do: object
    stages: tuple
    wait: float  # seconds that pass afterwards
    repeatable: bool  # it has a request id, so doing it again gives the same answer and changes nothing
    starts: str | None  # an operation
    until: object  # what the script then waits for, as a function of the recorder


def action(do, *stages, wait=0, repeatable=False, starts=None, until=lambda recorder: True):
    return Action(do, stages, wait, repeatable, starts, until)


def copied(name, line):
    """A checkpoint has brought that line to an object's file."""

    def condition(recorder):
        with contextlib.suppress(FileNotFoundError):  # a destroyed namesake's file may go at any moment
            return line.encode() in (recorder.root / f"data/objects/{name}.sqlite").read_bytes()

    return condition


def deleted(name):
    return lambda recorder: not (recorder.root / f"data/objects/{name}.sqlite").exists()


def synced(name, times=1):
    sync = "sync", f"data/objects/{name}.sqlite"
    return lambda recorder: sum(event[:2] == sync for event in recorder.events) >= times


def sent(method, *args, request_id, keep=melee.FOREVER):
    return lambda *_: melee.send(method, *args, request_id=request_id, keep=keep)


def payment(payer, payee, *amounts):
    each = [(f"{payee} received {n}", f"{payer} confirmed {n}", f"log {payer} {n}") for n in amounts]
    return [f"{payer} paid {list(amounts)}", *(line for lines in each for line in lines)]


ann, bob, cy = map(Account.get, ("ann", "bob", "Cy Ó/1"))

FIRST_VERSION = [
    action(lambda *_: ann.write("called"), ["ann opened"], ["ann called"]),
    action(
        lambda app, url: post(url, "/Account/ann/write", "posted"),
        ["ann posted"],
        until=copied("Account/ann", "posted"),
    ),
    action(
        sent(ann.pay, "bob", [1, 2], request_id="a"),
        ["bob opened", *payment("ann", "bob", 1, 2)],
        repeatable=True,
        wait=1,
    ),
    action(sent(ann.refuse, request_id="b"), repeatable=True),
    action(lambda app, url: post(url, "/Account/ann/refuse")),
    action(lambda *_: bob.arm(2), ["bob rang", "bob rang"], wait=15),
    ENROL := action(lambda *_: cy.enrol(), ["Cy Ó/1 opened"], ["members saw that Cy Ó/1 opened"]),
    action(lambda app, url: post(url, "/Book/members/write", "posted"), ["members posted"]),
    action(lambda *_: ann.chant("bob", 12), ["bob chanted"] * 12, wait=1),  # these deliveries share commits
    action(lambda *_: ann.remind("ann", "too late", DAY), ["ann too late"]),
    action(lambda *_: ann.remind("bob", "reminded", 5), ["-ann too late", "bob reminded"], wait=10),
    action(lambda app, url: post(url, "/Account/ann/shop", "quote"), ["ann finished quote"], starts="quote"),
    action(lambda *_: bob.shop("charge"), ["bob finished charge"], starts="charge"),
    action(lambda *_: cy.shop("phone"), ["Cy Ó/1 gave up phone"], starts="phone", wait=5),
    action(lambda *_: ann.shop("stream"), ["ann finished stream"], starts="stream", wait=1),
    action(lambda *_: ann.call_off("stream"), ["-ann finished stream", "ann called off stream"], starts="clean-up"),
    action(lambda *_: bob.shop("stall"), ["bob finished stall"], starts="stall", wait=5),
    action(lambda app, url: app.db.run("INSERT INTO lines (line) VALUES ('shared')"), ["shared"]),
    # Destroying, with a message still owed, and creating again.
    action(lambda *_: Voucher.get("v").write("issued"), ["v issued"], until=copied("Voucher/v", "issued")),
    action(lambda *_: Voucher.get("v").redeem("bob"), ["-v issued", "bob redeemed v"], wait=1),
    action(lambda *_: Voucher.get("v").write("issued again"), ["v issued again"], until=copied("Voucher/v", "again")),
    action(lambda app, url: app.operator.destroy("Voucher", "v"), ["-v issued again"]),
    action(lambda *_: Voucher.get("kept").write("issued"), ["kept issued"]),
    action(lambda *_: Voucher.get("late").lapse(1000), ["ann redeemed late"]),
    # A reply that expires, and the sweep.
    action(sent(cy.write, "briefly", request_id="c", keep=10), ["Cy Ó/1 briefly"], wait=400),
    action(lambda *_: Account.list()),
    action(lambda *_: Book.get("members").write("reopened"), ["members reopened"]),
    action(lambda *_: ann.arm(1), ["ann rang"]),
    # The message that an object dies on is applied by the second version, unless it is discarded.
    action(sent(bob.fragile, "unwanted", request_id="d"), ["bob unwanted"]),
    action(lambda app, url: app.operator.discard("Account", "bob"), ["-bob unwanted"]),
    action(sent(bob.fragile, "mended", request_id="e"), ["bob mended"]),
    action(lambda app, url: post(url, "/Account/ann/pay", "bob", [3]), payment("ann", "bob", 3), wait=1),
]
SECOND_VERSION = [
    action(lambda app, url: app.operator.resume("Account", "bob"), wait=1),
    action(sent(cy.pay, "ann", [4], request_id="f"), payment("Cy Ó/1", "ann", 4), repeatable=True),
    action(
        lambda *_: Coupon.get("kept").write("renamed"),
        ["kept renamed"],
        wait=2000,
        until=copied("Coupon/kept", "renamed"),
    ),
    action(lambda app, url: app.operator.reindex()),
    # Its file holds a live object, and only the store says otherwise. Then another object needs that file's name.
    action(lambda *_: Coupon.get("kept").redeem("bob"), ["-kept issued", "-kept renamed", "bob redeemed kept"], wait=1),
    action(lambda *_: Coupon.get("kept").write("anew"), ["kept anew"], until=copied("Coupon/kept", "anew")),
    action(
        lambda *_: Coupon.get("kept").redeem("ann"), ["-kept anew", "ann redeemed kept"], until=deleted("Coupon/kept")
    ),
    action(
        lambda app, url: app.operator.reset("Book"),
        ["-members saw that Cy Ó/1 opened", "-members posted", "-members reopened"],
    ),
    action(lambda *_: Book.get("members").write("began again"), ["members began again"]),
]
SCRIPT = FIRST_VERSION + SECOND_VERSION

big = Book.get("big")
# A huge step's file is synced at once. The second action commits between that copy and its sync.
HUGE_STEPS = [
    action(lambda *_: big.fill("a"), ["big filled with a"]),
    action(lambda *_: big.write("meanwhile"), ["big meanwhile"], until=copied("Book/big", "meanwhile")),
    # The store still has that write's pages, and this step has newer ones. It overwrites a file that has been synced.
    action(lambda *_: big.fill("b"), ["big filled with b"], until=synced("Book/big", 2)),
    # A small write is synced once its object has been idle for some seconds, which only the long form waits for.
    action(
        lambda *_: big.write("after"),
        ["big after"],
        until=synced("Book/big", 3) if LONG else copied("Book/big", "after"),
    ),
]


def outcomes(acknowledged, script=SCRIPT):
    """The lines that may be there in the end, if that many actions were answered and the next may have begun."""
    lines, possible = Counter(), []
    for number, each in enumerate(script[: acknowledged + 1]):
        if number == acknowledged:
            possible.append(+lines)
        for stage in each.stages:
            lines.update(line for line in stage if line[0] != "-")
            lines.subtract(line[1:] for line in stage if line[0] == "-")
            if number == acknowledged:
                possible.append(+lines)
    return possible or [+lines]
