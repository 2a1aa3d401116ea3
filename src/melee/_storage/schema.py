"""The store's tables, and the pieces of SQL that go with them.

They are part of the stored format, which docs/internals.md describes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, Protocol, Self

from .._base import T
from .._sqlite import RunSql, rows_if_made
from .layout import FORMAT


def sql_tail(column: str, head: str) -> str:
    """SQL for a name without its head. As text, substr would stop at a NUL, which an id may have."""
    return f"CAST(substr(CAST({column} AS BLOB), octet_length({head}) + 1) AS TEXT)"


STORE_PAGE_SIZE = 8192  # three of an object's pages fit in one of these
STORE_TABLES = f"""
PRAGMA page_size = {STORE_PAGE_SIZE};
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA user_version = {FORMAT};
CREATE TABLE objects (
    number INTEGER PRIMARY KEY, name TEXT UNIQUE, class, id AS ({sql_tail("name", "class || '/'")}),
    created_at, last_call_at, page_size, stamp, size, copies DEFAULT 0, shape DEFAULT '', suspension, projection);
CREATE INDEX objects_by_age ON objects (class, created_at);
CREATE INDEX objects_suspended ON objects (class) WHERE suspension NOT NULL;
CREATE TABLE jobs (
    seq INTEGER PRIMARY KEY, object TEXT, queue, kind, due, key, sender TEXT, receiver, reply_to, cause, body);
CREATE INDEX jobs_in_order ON jobs (object, queue, due, kind DESC);
CREATE UNIQUE INDEX jobs_by_key ON jobs (object, kind, key) WHERE key NOT NULL;
CREATE INDEX jobs_by_sender ON jobs (sender) WHERE sender <> object;
CREATE INDEX jobs_failing ON jobs (object) WHERE cause NOT NULL;
CREATE TABLE receipts (object, key, fingerprint, expires, reply, UNIQUE (object, key));
CREATE INDEX receipts_by_expiry ON receipts (object, expires) WHERE expires NOT NULL;
CREATE TABLE log (position INTEGER PRIMARY KEY AUTOINCREMENT, topic, publisher, at, value);
CREATE INDEX log_by_topic ON log (topic);
CREATE TABLE layers (id INTEGER PRIMARY KEY, object INTEGER);
CREATE INDEX layers_by_object ON layers (object);
CREATE TABLE pages (at INTEGER PRIMARY KEY, data);
CREATE TABLE moves (path PRIMARY KEY, target); -- files that are yet to be renamed or, with no target, deleted
CREATE INDEX moves_by_target ON moves (target);
"""
PAGE_BITS = 28  # a page's `at` is its layer, followed by this many bits of its number
LAST_PAGE = 2**PAGE_BITS - 1

STAMPS_TABLE = "CREATE TABLE IF NOT EXISTS stamps (part, stamp, size)"
NEEDS_LOG = 1  # the lowest bit of the store's application_id. Its stamp is in the other bits
LOST_STORE = (
    "Put back a backup with `melee restore DIR`, "
    "or take the objects' files as they are with `melee reindex --from-files`."
)


class StoreAccess(Protocol):
    """How the classes that know the tables run their SQL. `StoreView` says what each way is for."""

    def run(self, sql: str, *params: object) -> list[tuple[Any, ...]]: ...

    def scan(self, sql: str, *params: object) -> list[tuple[Any, ...]]: ...

    def stream(self, sql: str, *params: object) -> Iterator[tuple[Any, ...]]: ...

    def change(self, sql: str, *params: object, awaited: bool = True) -> list[tuple[Any, ...]]: ...

    def write(self, work: Callable[[], T]) -> T: ...

    def indexed_by(self, columns: str, where: str) -> str: ...


def sql_class_of(column: str) -> str:
    """SQL for the class in an object's name."""
    return f"substr({column}, 1, instr({column}, '/') - 1)"


def names_in(class_name: str | None) -> tuple[str, str]:
    """Bounds for BETWEEN, of the names of one class's objects, or of all."""
    return (f"{class_name}/", f"{class_name}0") if class_name else ("", "\U0010ffff")


class Settings(dict[str, str | float]):
    """What `melee dev` keeps with the data.

    "ahead" is a number. Each other key, which is "rewind" or a migration's version, names the backup to go back to.
    """

    @classmethod
    def read(cls, run: RunSql) -> Self:
        return cls(rows_if_made(run, "settings"))

    @property
    def ahead(self) -> float:
        """The seconds by which the data's clock is ahead of the real time."""
        return float(self.get("ahead", 0))

    @property
    def rewind(self) -> str | None:
        """The name of the backup that was taken before the clock first moved."""
        return self.backup_for("rewind")

    def backup_for(self, key: str) -> str | None:
        return str(self[key]) if key in self else None


def accepted_stamps(run: RunSql, part: Literal["store", "app"]) -> dict[object, int]:
    """The stamps that the store's own main file, or app.db, may have. Each comes with the file's size at the time."""
    return {stamp: size for _, stamp, size in rows_if_made(run, "stamps", f"WHERE part = '{part}'")}


class Arrival(NamedTuple):
    """A message's place in an inbox, or an entry's in a topic. A seed shuffles those of one queue and stretch."""

    place: int
    queue: str
    sender: str | None
    stretch: int


def renumber_rows(store: StoreAccess, table: str, moves: list[tuple[int, int]]) -> None:
    """Gives rows new numbers, by way of negative numbers, so that no two rows ever share a number."""

    def renumber() -> None:
        for old, new in moves:
            store.run(f"UPDATE {table} SET rowid = ? WHERE rowid = ?", -new, old)
        store.run(f"UPDATE {table} SET rowid = -rowid WHERE rowid < 0")

    store.write(renumber)
