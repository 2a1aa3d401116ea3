"""An app with objects, operations and app.db to back up and restore, and ways to read what a folder holds."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

from contract_app import Probe, Tally, wait_at
from support import stored_values

import melee
from melee import App, Durable


class World:
    """What lies outside the data folder."""

    runs = []  # of operations: the name and the idempotency key


@melee.operation(at_most_once=True)
def charge(what):
    World.runs.append(("charge", melee.idempotency_key()))
    return "charged"


@melee.operation
def quote(what):
    World.runs.append(("quote", melee.idempotency_key()))
    return "quoted"


@melee.operation
def dawdle(gate):
    """Writes to an object and to app.db once it is let go, and says in GATE.ended what came of each."""
    wait_at(gate)
    outcomes = []
    for write in (lambda: Tally.get("a").keep("late"), lambda: app.db.run("UPDATE notes SET text = 'late'")):
        try:
            outcomes.append(write())
        except melee.Error:
            outcomes.append("refused")
    Path(f"{gate}.new").write_text(json.dumps(outcomes))
    os.rename(f"{gate}.new", f"{gate}.ended")
    return "dawdled"


class Shop(Durable):
    def start(self, name, what=None):
        self.outbox.start(name, globals()[name], what, then=self.done)

    def done(self, result, what):
        self.storage.put("results", [*self.results(), "UNKNOWN" if result is melee.UNKNOWN else result])

    def results(self):
        return sorted(self.storage.get("results", []))


app, shop = App(classes=[Tally, Shop, Probe]), Shop.get("shop")


def write(text):
    """Puts the same in an object and in app.db."""
    Tally.get("a").keep(text)
    app.db.run("CREATE TABLE IF NOT EXISTS notes (id PRIMARY KEY, text)")
    app.db.run("REPLACE INTO notes VALUES (1, ?)", text)


def read():
    return Tally.get("a").kept(), app.db.first("SELECT text FROM notes")["text"]


def read_from(folder):
    """The same from a backup's files, as any SQLite tool reads them."""
    with closing(sqlite3.connect(f"{Path(folder).as_uri()}/app.sqlite?immutable=1", uri=True)) as db:
        [(text,)] = db.execute("SELECT text FROM notes")
    return stored_values(Path(folder, "objects/Tally/a.sqlite"))["kept"], text


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def shelved(data):
    return sorted(os.listdir(data / "backups"))
