"""Transactions, and the SQL calls that users make in them.

Users' code reaches a database only through a transaction, one use at a time under its lock. Once that is over, or
its lease has been cancelled, the code gets an error, from whichever thread it tries.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from .._base import Error, Outage, T, Ts
from .._sqlite import Database
from .leases import Lease


class Transaction:
    """Open to users' code from `__enter__` to `__exit__`. Whoever made it then commits or rolls back."""

    db: Database
    is_stored_job = False

    def __init__(self, name: str, lease: Lease) -> None:
        self.name = name
        self.lease = lease
        self.lock = threading.Lock()
        self.over = False
        self.reader: str | None = None  # who is running, while that may only read
        self.broken: Outage | None = None

    def __enter__(self) -> Self:
        self.lease.transactions.append(self)
        if self.lease.cancellation:
            self.__exit__()
        return self

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.over = True
            lease = self.lease
            lease.transactions.remove(self)
            if lease.cancellation:
                raise lease.cancellation.error()
        if self.broken:  # an outage fails the transaction even if users' code has caught it
            raise self.broken

    def before_visit(self) -> None:
        pass

    def use(self, work: Callable[[*Ts], T], *args: *Ts) -> T:
        """Runs work on the database under the lock, unless the transaction is over."""
        with self.lock:
            if self.over or self.lease.cancellation:
                self.lease.check()
                raise Error(f"{self.name} was used after its step had ended.")
            try:
                return work(*args)
            except Outage as outage:
                self.broken = outage
                raise

    def execute(self, sql: str, params: Sequence[object], limit: int | None) -> tuple[list[dict[str, Any]], int]:
        """Users' SQL: its rows, and the number that it changed."""
        return self.use(self._execute, sql, params, limit)

    def _execute(self, sql: str, params: Sequence[object], limit: int | None) -> tuple[list[dict[str, Any]], int]:
        db = self.db
        # A lone SELECT needs no transaction of SQLite's.
        if db.begun or not (type(sql) is str and sql.startswith("SELECT") and ";" not in sql):
            db.begin()
        connection = db.connection
        before = connection.total_changes()
        rows = db.execute(sql, params, limit=limit, reader=self.reader)
        return rows, connection.changes() if connection.total_changes() != before else 0

    @contextlib.contextmanager
    def savepoint(self) -> Iterator[None]:
        self.use(self.save)
        try:
            yield
        except BaseException:
            self.use(self.restore)
            raise
        self.use(self.release)

    def save(self) -> None:
        self.db.write("SAVEPOINT _melee_savepoint")

    def release(self) -> None:
        self.db.write("RELEASE _melee_savepoint")

    def restore(self) -> None:
        if self.db.connection.in_transaction:
            self.db.run("ROLLBACK TO _melee_savepoint; RELEASE _melee_savepoint")


class Sql:
    """The SQL calls of `self.storage` and `app.db`. Parameters fill the `?`s."""

    def _execute(self, sql: str, params: Sequence[object], limit: int | None) -> tuple[list[dict[str, Any]], int]:
        raise NotImplementedError

    def query(self, sql: str, *params: object) -> list[dict[str, Any]]:
        """Every row, each as a dict."""
        return self._execute(sql, params, None)[0]

    def first(self, sql: str, *params: object) -> dict[str, Any] | None:
        """The first row, or None."""
        rows = self._execute(sql, params, 1)[0]
        return rows[0] if rows else None

    def run(self, sql: str, *params: object) -> int:
        """Runs a statement, and gives the number of rows that it changed."""
        return self._execute(sql, params, 0)[1]

    def exec(self, script: str) -> None:
        """Runs several statements."""
        self._execute(script, (), 0)
