"""The store, `store.sqlite`: its snapshots and its small tables. `store_writer.py` has its commits.

The one place where a step becomes durable. It holds the objects' rows, their jobs and receipts, the log, and
those pages of each object's database that its file lacks.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from .._base import Outage, digest, dumps
from .._sqlite import Database, ReaderPool
from .._turns import Lease
from .folder import Folder
from .schema import STAMPS_TABLE
from .store_view import Snapshot
from .store_writer import StoreWriter


class Store(StoreWriter):
    """The store of a folder that this process owns."""

    def __init__(self, folder: Folder) -> None:
        self._indexes: set[str] = set()  # the names of the indexes that are known to be there
        self._readers = ReaderPool(self._connect)
        self._copy_has_ended = threading.Event()
        self._copy_has_ended.set()
        super().__init__(folder)

    def _disconnect(self, *, checkpoint: bool) -> None:
        self._indexes.clear()
        self._readers.close()
        super()._disconnect(checkpoint=checkpoint)

    def _reader(self) -> contextlib.AbstractContextManager[Database]:
        self.check_running()
        self.commit_shared()
        return self._readers.one()

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[Snapshot]:
        with self._reader() as db:
            yield Snapshot(self.folder, db)

    def scan(self, sql: str, *params: object) -> list[tuple[Any, ...]]:
        with self._reader() as db:
            return db.run(sql, *params)

    def stream(self, sql: str, *params: object) -> Iterator[tuple[Any, ...]]:
        with self._reader() as db:
            yield from db.stream(sql, *params)

    def indexed_by(self, columns: str, where: str) -> str:
        name = f"query_{digest(columns, where)}"
        if name not in self._indexes:
            with self.lock:
                sql = f"CREATE INDEX IF NOT EXISTS {name} ON objects ({columns}) WHERE {where}"
                self.change(sql, awaited=False)
                self._indexes.add(name)
        return f"INDEXED BY {name}"

    def put_settings(self, settings: Mapping[str, str | float], *, shared: bool = False) -> None:
        def put() -> None:
            self.run("CREATE TABLE IF NOT EXISTS settings (key PRIMARY KEY, value) WITHOUT ROWID")
            self.db.run_many("REPLACE INTO settings VALUES (?, ?)", settings.items())

        write = self.write_shared if shared else self.write
        write(put)

    def drop_settings(self, keys: list[str]) -> None:
        self.change("DELETE FROM settings WHERE key IN (SELECT value FROM json_each(?))", dumps(keys))

    def accept_app_stamps(self, *stamps: str) -> None:
        """Lets app.db have these stamps and no other. With none, the store knows of no app.db."""

        def put() -> None:
            self.run(f"{STAMPS_TABLE}; DELETE FROM stamps WHERE part = 'app'")
            self.db.run_many("INSERT INTO stamps VALUES ('app', ?, 0)", [(stamp,) for stamp in stamps])

        self.write(put)

    def note_damage(self, name: str, cause: str | None) -> None:
        """The damage is stored too, since a start would not find by itself what lies deep in a file."""

        def put() -> None:
            self.run("CREATE TABLE IF NOT EXISTS damage (name TEXT PRIMARY KEY, cause) WITHOUT ROWID")
            self.run("DELETE FROM damage WHERE name = ?", name)
            self.run("INSERT INTO damage SELECT ?1, ?2 WHERE ?2 NOT NULL", name, cause)

        if self.damage.get(name) != cause:
            with self.lock, contextlib.suppress(Outage):
                if cause:
                    self.damage[name] = cause
                else:
                    self.damage.pop(name, None)
                self.write(put, awaited=False)

    @contextlib.contextmanager
    def snapshot_for_copy(self) -> Iterator[Snapshot]:
        """A snapshot for the checkpointer. The log cannot start over while it lasts."""
        try:
            self._copy_has_ended.clear()
            with self.snapshot() as snapshot:
                yield snapshot
        finally:
            self._copy_has_ended.set()

    def throttle(self) -> None:
        """Has a huge step wait for a copy to end, since emptying a log that has grown long would delay every commit."""
        if self.has_long_log:
            self._copy_has_ended.wait(1)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Wraps reads and the wait for their sync. It raises if a failed commit may have taken back what they saw."""
        wal = self.wal
        yield
        if wal is not self.wal:
            wal.verify()

    def see_all(self, lease: Lease) -> None:
        """Notes that a lease may have read any commit so far."""
        with self.lock:
            lease.see(self.wal, self.wal.commits)
