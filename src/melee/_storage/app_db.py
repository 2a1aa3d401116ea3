"""`app.db`, the app's own database.

One ordinary file for the whole app, which also holds the consumers' places in the log. Other processes may use
it too, so each commit is synced before it can be seen. Readers never wait for the writer.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import apsw

from .._base import BuildError, Error, Fault, Outage, T, Ts, seen_by_users
from .._sqlite import (
    BeforeMigration,
    Database,
    Migration,
    MigrationFailed,
    OnlyReads,
    Schema,
    apply_migrations,
    is_transient,
    is_vacuum,
)
from .._turns import Host, Interruptible, Lease, Sql, Transaction, as_guest, this_thread, waits_lock
from .app_connections import AppConnections
from .folder import Folder
from .store import Store

# The transactions that this async task is in. Tasks share their thread's lease, so the lease cannot tell them apart.
_within: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("melee app.db", default=())


class DataHost(Host):
    """A host with its data folder. Each process opens app.db for itself, whichever of them runs the objects."""

    folder: Folder
    app_db: AppDatabase
    before_migration: BeforeMigration | None = None  # of stored data

    def is_off_real_time(self) -> bool:
        return False

    def explain(self, failed: MigrationFailed) -> Fault:
        return failed.fault


class AppTransaction(Transaction):
    """A transaction on app.db. It takes the writer's turn only when it is first used."""

    _hand_back: Callable[[], None] | None = None

    def __init__(self, app_db: AppDatabase, lease: Lease) -> None:
        super().__init__("app.db", lease)
        self.app_db = app_db
        self.turn = app_db.turn
        self._begun = False

    @property
    def started(self) -> bool:
        return self._begun and self.turn.holder is self.lease

    def use(self, work: Callable[[*Ts], T], *args: *Ts) -> T:
        self.start()
        return super().use(work, *args)

    def offer_to_hand_back(self, hand_back: Callable[[], None]) -> None:
        """Until it is next used, a call to an object first runs this, which is to commit and give the turn up."""
        self._hand_back = hand_back

    def before_visit(self) -> None:
        if self._hand_back:
            self._hand_back()

    def start(self) -> None:
        """Takes the writer's turn, and opens and migrates the file, unless that has been done."""
        self._hand_back = None
        if not self.started and not self.over:
            self.turn.take(self.lease)
            self._begun = True
            super().use(self._begin)

    def _begin(self) -> None:
        self.db = self.app_db.writer()
        self.db.begin("BEGIN IMMEDIATE")  # a later upgrade would fail at once if another process had written
        self._commits_at_start = self.app_db.wal.commits_by_all() if self.app_db.wal else b""

    def _execute(self, sql: str, params: Sequence[object], limit: int | None) -> tuple[list[dict[str, Any]], int]:
        self.db.last_id = self.app_db.last_id
        try:
            return super()._execute(sql, params, limit)
        finally:
            self.app_db.thread.last_id = self.db.last_id

    def vacuum(self) -> None:
        """Takes the place of the transaction. The file shrinks once no reader needs its old pages."""
        self.db.rollback()
        self.db.vacuum()
        self.db.run("PRAGMA wal_checkpoint(TRUNCATE)")

    def restart(self) -> None:
        self.db.rollback()
        self._begin()

    def run(self, sql: str, *params: object) -> list[tuple[Any, ...]]:
        """Runs SQL of ours."""
        return self.use(lambda: self.db.write(sql, *params))

    def commit(self) -> None:
        self.app_db.commit_shared_steps()
        self.lease.sync()  # what is written here may come from an object's commit
        if self.app_db.wal and self.db.wrote():
            self.app_db.wal.confirm_writer(self._commits_at_start)
        self.db.commit()
        if wal := self.app_db.wal:
            wal.verify()
            self.lease.seen[wal] = 0  # SQLite has synced it, but the file must still be there as the answer leaves

    def seize(self, new_holder: Lease) -> bool:
        """Takes the turn from a lease that was cancelled, unless its thread is already on the way out."""
        while not self.lock.acquire(timeout=0.002):
            with waits_lock, contextlib.suppress(apsw.Error, AttributeError):
                if not self.over and self.turn.holder is self.lease:  # or it would hit the next caller's SQL
                    self.db.connection.interrupt()
        try:
            with waits_lock:
                if self.over or self.turn.holder is not self.lease:
                    return False
                self.over = True
                self.turn.hand_to(new_holder)
                return True
        finally:
            self.lock.release()


class AppDatabase(AppConnections):
    """app.db in this process: its migrations, transactions and statements."""

    host: DataHost

    def __init__(
        self, host: DataHost, folder: Folder, store: Store | None = None, schema: Schema | None = None
    ) -> None:
        super().__init__(host, folder, store, host.is_off_real_time)
        self.thread = threading.local()
        self.schema = Schema() if schema is None else schema

    @property
    def last_id(self) -> int:
        return getattr(self.thread, "last_id", 0)

    def writer(self) -> Database:
        """The writing connection, opened and migrated. The caller holds the turn."""
        db = self._connected()
        schema = self.schema  # which a reload may replace meanwhile
        if self._migrated is not schema:
            try:
                apply_migrations(db, schema, self._before_migration)
            except MigrationFailed as failed:
                raise BuildError([self.host.explain(failed)]) from None
            self._migrated = schema
        return db

    def _before_migration(self, schema: Schema, lacking: list[Migration]) -> Callable[[], None] | None:
        if self.host.before_migration and self._writer and self._writer.user_schema("table"):  # or it has no data
            return self.host.before_migration(schema, lacking)
        return None

    def current(self) -> AppTransaction | None:
        """The transaction that this thread is in. An overdue job that runs before a call does not join the caller's."""
        for transaction in reversed(this_thread.lease.transactions) if this_thread.lease else ():
            if isinstance(transaction, AppTransaction) and transaction.turn is self.turn:
                if transaction not in _within.get():
                    raise Error("Another task awaits inside app.db.transaction(). Run that block with melee.call.")
                return transaction
            if transaction.is_stored_job:
                break
        return None

    @contextlib.contextmanager
    def transaction(self) -> Iterator[AppTransaction]:
        if current := self.current():
            with current.savepoint():
                yield current
            return
        with contextlib.nullcontext(this_thread.lease) if this_thread.lease else Lease(self.host) as lease:
            transaction = AppTransaction(self, lease)
            outer = _within.get()
            try:
                _within.set((*outer, transaction))
                with transaction:
                    yield transaction
                if transaction.started:
                    transaction.commit()
            finally:
                _within.set(outer)
                if transaction.started:
                    self.give_up(lease)

    def give_up(self, lease: Lease) -> None:
        """Drops whatever is not committed, and passes the turn on."""
        try:
            if self._writer:
                self._note_corruption(self._writer)
                self._writer.rollback()
        finally:
            self.turn.release(lease)

    def mend_interrupt(self) -> None:
        holder = self.turn.holder
        if holder and holder.is_mine:
            self.give_up(holder)

    def execute(self, sql: str, params: Sequence[object], limit: int | None) -> tuple[list[dict[str, Any]], int]:
        if current := self.current():
            return current.execute(sql, params, limit)
        if is_vacuum(sql):
            with self.transaction() as transaction:
                transaction.use(transaction.vacuum)
            return [], 0
        if limit != 0 and self._can_use_reader():
            with contextlib.suppress(OnlyReads, apsw.SQLError):  # the writer alone has the temporary tables
                return self._read(sql, params, limit), 0
        with self.transaction() as transaction:
            return transaction.execute(sql, params, limit)

    def _can_use_reader(self) -> bool:
        """Only the writer opens the file anew, or migrates it."""
        wal = self.wal
        is_damaged = self._is_corrupt or (wal is not None and wal.is_gone())
        return self._migrated is self.schema and not is_damaged and not self.host.is_dry_run and self._has_right_clock()

    def _read(self, sql: str, params: Sequence[object], limit: int | None) -> list[dict[str, Any]]:
        self._check_usable()
        with self._readers.one() as db:
            db.last_id = self.last_id
            try:
                return db.execute(sql, params, limit=limit, reader="A reader")
            finally:
                self._note_corruption(db)

    def run(self, sql: str, *params: object) -> list[tuple[Any, ...]]:
        """Runs SQL of ours, in a transaction of its own."""
        with self.transaction() as transaction:
            return transaction.run(sql, *params)

    def empty(self, *, migrate: bool) -> None:
        """Starts anew. The file stays if it can, since other processes may have it open."""
        schema, self.schema = self.schema, Schema()
        try:
            with self.transaction() as transaction:
                transaction.run("DELETE FROM _melee_cursors")
                transaction.use(transaction.db.drop_user_schema)
        except (Outage, apsw.Error) as error:
            if is_transient(error):
                raise
            self.close(clean=False)
            self.folder.remove(self.path)
            if self._store:
                self._store.accept_app_stamps()
        finally:
            self.schema = schema
        if migrate:
            with self.transaction() as transaction:
                transaction.start()


@seen_by_users
class AppDb(Sql):
    """`app.db`. A statement outside `transaction()` commits by itself."""

    def __init__(self, find: Callable[[], Host]) -> None:
        self._find = find

    def _execute(self, sql: str, params: Sequence[object], limit: int | None) -> tuple[list[dict[str, Any]], int]:
        with as_guest(self._find) as host, Interruptible(host):
            return cast(DataHost, host).app_db.execute(sql, params, limit)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Commits the block's statements together, or none if it raises. It nests."""
        with as_guest(self._find) as host, Interruptible(host), cast(DataHost, host).app_db.transaction():
            yield

    @property
    def last_id(self) -> int:
        """The row id of this thread's last insert."""
        return cast(DataHost, self._find()).app_db.last_id
