"""The app under the model test. A message carries a plan of what its step is to do, and each step is journalled."""

import contextlib
import json
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

import melee
from melee import App, Durable, Reject, stored

RECEIVED = "CREATE TABLE received (id, tag);"
LINES = "CREATE TABLE lines (line); CREATE TABLE upgrades (number);"
FIELDS = ("tally", "numbers", "coins")
READ_ALL = [["read", name, 0] for name in FIELDS]  # the edits of a step that has no plan


class Entry(NamedTuple):
    """One run of the app's code, whether or not it commits."""

    kind: str
    id: str
    at: float
    saw: object  # what it found in its object, or an operation's idempotency key
    details: tuple


class World:
    """What lies outside the data folder. While it is broken, all that is fragile raises."""

    broken = True
    journal = []


def _run(id, tag, fragile=False):
    World.journal.append(Entry("operation", id, melee.now(), melee.idempotency_key(), (tag,)))
    if fragile and World.broken:
        raise ConnectionError(tag)
    return "ran"


@melee.operation
def fragile(id, tag):
    return _run(id, tag, fragile=True)


@melee.operation(retries=2)
def retried(id, tag):
    return _run(id, tag, fragile=True)


@melee.operation
def plain(id, tag):
    return _run(id, tag)


@melee.operation(at_most_once=True)
def once(id, tag):
    return _run(id, tag)


OPERATIONS = {operation.__name__: operation for operation in (plain, once, retried, fragile)}


@dataclass
class Coin:
    worth: Decimal


def value_of(name, number):
    return {"tally": number, "numbers": [number], "coins": [Coin(Decimal(number))]}[name]


def json_of(name, number):
    return {"tally": number, "numbers": [number], "coins": [{"worth": str(number)}]}[name]


class Undo(Exception):
    pass


class Editor:
    """Makes a plan's edits to the fields of a cell, and notes each thing that it is shown."""

    def __init__(self, cell, shown):
        self.cell, self.shown = cell, shown

    def run(self, edits):
        for verb, *args in edits:
            getattr(self, verb)(*args)

    def block(self, edits, undone):
        with contextlib.suppress(Undo), self.cell.storage.transaction():
            self.run(edits)
            if undone:
                raise Undo

    def read(self, name, number):
        value = self.cell.kept[name] = getattr(self.cell, name)
        if name == "coins":
            value = [{"worth": str(coin.worth)} for coin in value]
        self.shown.append(value if name == "tally" else value[:])

    def assign(self, name, number):
        setattr(self.cell, name, value_of(name, number))

    def assign_and_keep(self, name, number):
        self.cell.kept[name] = value_of(name, number)
        setattr(self.cell, name, self.cell.kept[name])

    def add(self, name, number):
        """This is `+=`, which changes a list in place and then assigns it."""
        value = getattr(self.cell, name)
        value += value_of(name, number)
        setattr(self.cell, name, value)

    def append(self, name, number):
        self.cell.kept[name] = getattr(self.cell, name)
        self.append_to_kept(name, number)

    def append_to_kept(self, name, number):
        self.cell.kept.get(name, []).extend(value_of(name, number))

    def raise_worth(self, name, number):
        for coin in self.cell.coins:
            coin.worth += number

    def reset(self, name, number):
        delattr(self.cell, name)

    def put(self, name, number):
        self.cell.storage.put(name, json_of(name, number))

    def delete(self, name, number):
        self.shown.append(self.cell.storage.delete(name))

    def get(self, name, number):
        self.shown.append(self.cell.storage.get(name))

    def select(self, name, number):
        row = self.cell.storage.first("SELECT value FROM _melee_values WHERE key = ?", name)
        self.shown.append(row and json.loads(row["value"]))


class Cell(Durable):
    tally: int = stored(0)
    numbers: list[int] = stored([])
    coins: list[Coin] = stored([])

    def on_load(self):
        self.kept = {}  # a value that each field once had, perhaps in an earlier step
        self.cache = [row["line"] for row in self.storage.query("SELECT line FROM lines ORDER BY rowid")]

    @melee.projection(index=("count",))
    def summary(self):
        return {"count": self.storage.get("count"), "coins": len(self.coins)}

    def setup(self):
        self.cache, self.kept = [], {}
        self._write("setup")

    def _write(self, kind, *details, edits=READ_ALL):
        upgrades = [row["number"] for row in self.storage.query("SELECT number FROM upgrades")]
        saw = {"lines": self.cache[:], "pending": self.outbox.pending(), "upgrades": upgrades, "fields": []}
        World.journal.append(Entry(kind, self.id, melee.now(), saw, details))
        self.cache.append(line := " ".join([kind, *details]))
        self.storage.run("INSERT INTO lines VALUES (?)", line)
        self.storage.put("count", len(self.cache))
        Editor(self, saw["fields"]).run(edits)

    def act(self, plan):
        self._write("act", plan["tag"], edits=plan["edits"])
        for verb, *args in plan["actions"]:
            getattr(self, f"_{verb}")(*args)
        operating = any(key.startswith("#") for key in self.outbox.pending())
        if plan["ending"] == "destroy" and (World.broken or not operating):  # dropping an operation is a defect
            self.destroy()
        elif plan["ending"] == "reject":
            raise Reject(plan["tag"])
        elif plan["ending"] == "fragile" and World.broken:
            raise ValueError(plan["tag"])
        return plan["tag"]

    def _send(self, to, plan, after, key, then):
        self.outbox.send(Cell.get(to).act, plan, after=after, key=key, then=self._replied if then else None)

    def _replied(self, reply):
        self._write("reply", getattr(reply, "value", "refused"))

    def _cancel(self, key):
        self.outbox.cancel(key)

    def _publish(self, tag):
        self.outbox.publish("tags", tag)

    def _start(self, tag, name):
        failed = self._gave_up if name == "retried" else None
        self.outbox.start(tag, OPERATIONS[name], self.id, tag, then=self._finished, failed=failed)

    def _finished(self, result, id, tag):
        self._write("finished", tag, "unknown" if result is melee.UNKNOWN else result)

    def _gave_up(self, error, id, tag):
        self._write("finished", tag, "failed")

    def _arm(self, after, every, fragile):
        self.timer(after=after, every=every)
        self.storage.put("fragile", fragile)

    def _disarm(self):
        self.cancel_timer()

    def on_timer(self):
        self._write("timer")
        if self.storage.get("fragile") and World.broken:
            raise ValueError("timer")


def add_migration(root, path, sql):
    (root / "db" / path).parent.mkdir(parents=True, exist_ok=True)
    (root / "db" / path).write_text(sql)


def make_app(root):
    add_migration(root, "migrations/001_received.sql", RECEIVED)
    add_migration(root, "objects/cell/001_lines.sql", LINES)
    app = App(classes=[Cell], root=root)

    @app.consumer("tags")
    def receive(entry):
        app.db.run("INSERT INTO received VALUES (?, ?)", entry.id, entry.value)
        if World.broken and entry.value.endswith("7"):
            raise ValueError(entry.value)

    return app
