"""What can be asked of a store, and of a snapshot of one.

Other packages put their questions to `objects`, `files`, `jobs`, `log` and `receipts`, and run no SQL on the store.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .._base import T, Ts
from .._sqlite import Database, Wal
from .folder import Folder
from .job_table import JobTable
from .log_table import LogTable, ReceiptTable
from .object_files import ObjectFiles
from .object_table import ObjectTable
from .schema import LOST_STORE, Settings


class StoreView:
    """What both a store and a snapshot of one offer."""

    wal: Wal | None = None

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.lock = threading.RLock()
        self.serial = itertools.count(2**61)  # numbers objects and jobs, from any thread. A `Store` sets its own start
        self.damage: dict[str, str] = {}  # the parts that are known to be damaged, each with the cause
        self.objects = ObjectTable(self)
        self.files = ObjectFiles(self, folder)
        self.jobs = JobTable(self)
        self.log = LogTable(self)
        self.receipts = ReceiptTable(self)

    def note_damage(self, name: str, cause: str | None) -> None:
        """Records why an object's file or app.db is damaged, or with None that it is whole."""

    def run(self, sql: str, *params: object) -> list[tuple[Any, ...]]:
        """Runs a quick statement. In a `Store` it holds the lock, so a slow query would delay every commit."""
        raise NotImplementedError

    def scan(self, sql: str, *params: object) -> list[tuple[Any, ...]]:
        """Runs a query that may take a while."""
        return self.run(sql, *params)

    def stream(self, sql: str, *params: object) -> Iterator[tuple[Any, ...]]:
        """Gives the rows of a query one by one, for when they may be too many to hold."""
        raise NotImplementedError

    def write(self, work: Callable[[*Ts], T], *args: *Ts, awaited: bool = True) -> T:
        """Runs work in one transaction. Only a `Store` can."""
        raise NotImplementedError

    def commit_shared(self) -> None:
        """Has every step so far survive the process."""

    def commit_row(self, serial: int) -> None:
        """Has one job or object survive the process."""

    def change(self, sql: str, *params: object, awaited: bool = True) -> list[tuple[Any, ...]]:
        """Runs one statement as a `write`."""
        return self.write(lambda: self.run(sql, *params), awaited=awaited)

    def settings(self) -> Settings:
        return Settings.read(self.run)

    def indexed_by(self, columns: str, where: str) -> str:
        """The clause that has a query use such an index on the objects, which is made if need be."""
        return ""


class Snapshot(StoreView):
    """A store as it is at the first query. It never holds up the writer, which may be in another process."""

    def __init__(self, folder: Folder, db: Database) -> None:
        super().__init__(folder)
        self.db = db
        db.if_corrupt = LOST_STORE
        self.renew()

    def renew(self) -> None:
        self.db.rollback()
        self.db.begin()

    def run(self, sql: str, *params: object) -> list[tuple[Any, ...]]:
        return self.db.run(sql, *params)

    def stream(self, sql: str, *params: object) -> Iterator[tuple[Any, ...]]:
        return self.db.stream(sql, *params)
