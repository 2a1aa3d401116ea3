"""`app.db`, the app's own database.

One ordinary file for the whole app, which also holds the consumers' places in the log. Other processes may use
it too, so each commit is synced before it can be seen. Readers never wait for the writer.

Soon after it has changed, the folder's owner gives it a new stamp. The store first accepts that beside the old one,
and afterwards alone. So whenever a crash comes they agree, and an app.db of another moment is refused.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, cast

import apsw

from .._base import LOCK_MILLISECONDS, AnyDict, BuildError, Error, Fault, Outage, T, Ts, seen_by_users, sync_descriptor
from .._sqlite import (
    MIGRATIONS_TABLE,
    BeforeMigration,
    Database,
    Migration,
    MigrationFailed,
    OnlyReads,
    ReaderPool,
    Schema,
    Wal,
    apply_migrations,
    disk_errors,
    empty_image,
    is_transient,
    is_vacuum,
    never_free,
)
from .._turns import ClockVfs, Host, Interruptible, Lease, Sql, Transaction, Turn, as_guest, this_thread, waits_lock
from .folder import Folder
from .other_sqlite import guard_against_sqlite3
from .store import Store
from .whole import APP_DB, LOST_APP_DB, AppDbTerms, AppStamp, refuse_lost_app_db

APP_TABLES = f"""{MIGRATIONS_TABLE}
CREATE TABLE _melee_cursors (name, topic, position, cause, PRIMARY KEY (name, topic));
"""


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
        self.app_db, self.turn, self._begun = app_db, app_db.turn, False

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

    def _execute(self, sql: str, params: Sequence[Any], limit: int | None) -> tuple[list[AnyDict], int]:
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

    def run(self, sql: str, *params: Any) -> list[Any]:
        """Runs SQL of ours."""
        return self.use(lambda: self.db.write(sql, *params))

    def commit(self) -> None:
        self.lease.sync()  # what is written here may come from an object's commit
        if self.app_db.wal and self.db.wrote():
            self.app_db.wal.confirm_writer(self._commits_at_start)
        self.db.commit()
        if wal := self.app_db.wal:
            wal.verify()
            self.lease.seen[wal] = 0  # SQLite has synced it, but the file must still be there as the answer leaves

    def seize(self, new_holder: Lease) -> bool:
        """Takes the turn from a lease that has been cut, unless its thread is already on the way out."""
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


class AppDatabase:
    """app.db in this process. Its turn guards the writer."""

    _inherited: ClassVar[set[str]] = set()  # paths whose locks, since a fork, SQLite may wrongly think are held

    def __init__(self, host: DataHost, folder: Folder, store: Store | None = None) -> None:
        self.host, self.folder, self.path = host, folder, folder / "app.sqlite"
        self._store = store  # if this process owns the folder
        self._commits_at_stamp: bytes | None = None
        self._is_corrupt = False
        self._stamping = threading.Lock()  # held by the one thread that waits to renew the stamp
        self.turn = Turn("app.db")
        self.thread = threading.local()
        self.schema = Schema()
        self._migrated: Schema | None = None
        self._writer: Database | None = None
        self.wal: Wal | None = None
        self._readers = ReaderPool(self._open)
        self._vfs: ClockVfs | None = None  # it is written in Python and costs time, so real time does without

    def _has_right_clock(self) -> bool:
        return self.host.is_off_real_time() == (self._vfs is not None)

    def _open(self) -> Database:
        db = self.folder.connect(self.path, "FULL", self._vfs)
        db.if_corrupt = LOST_APP_DB
        return db

    @property
    def last_id(self) -> int:
        return getattr(self.thread, "last_id", 0)

    @property
    def is_open(self) -> bool:
        return self._writer is not None

    def exists(self) -> bool:
        """Whether there is an app.db, or ought to be."""
        if self.is_open or any(self.folder.exists(self.path + suffix) for suffix in ("", "-wal", "-shm")):
            return True
        return bool((terms := self._terms()) and terms.stamps)

    def _terms(self) -> AppDbTerms | None:
        return AppDbTerms.of(self._store.run) if self._store else AppDbTerms.of_folder(self.folder)

    def refuse_damage(self, *, deep: bool = False) -> None:
        refuse_lost_app_db(self.folder, self._terms, deep=deep)
        if self._store:
            self._store.note_damage(APP_DB, None)

    def _note_corruption(self, db: Database) -> None:
        """What one connection has met stops the others too, since the writer is opened anew only if all is sound."""
        if db.corruption:
            self._is_corrupt = True
            if self._store:
                self._store.note_damage(APP_DB, db.corruption)

    def needs_stamp(self) -> bool:
        """Whether it may have changed since it was last stamped, by this process or another."""
        if not self.is_open:
            return os.path.exists(self.path)
        with contextlib.suppress(OSError, KeyError):  # another thread is closing it
            return not (wal := self.wal) or wal.commits_by_all() != self._commits_at_stamp
        return False

    def renew_stamp(self) -> None:
        """For the owner. If this fails then the old stamp is still good, and the next user hears of any damage."""
        with (
            contextlib.suppress(Error),
            contextlib.nullcontext(this_thread.lease) if this_thread.lease else Lease(self.host) as lease,
        ):
            self.turn.take(lease)
            try:
                self._stamp(self._connected())
            finally:
                self.turn.release(lease)

    def renew_stamp_if_free(self) -> None:
        """Does nothing if another thread is still waiting to do it."""
        if self._stamping.acquire(blocking=False):
            try:
                self.renew_stamp()
            finally:
                self._stamping.release()

    def _stamp(self, db: Database) -> None:
        if self._store and self.needs_stamp():
            db.connection.set_busy_timeout(50)  # whoever else is writing must not hold up a start or a stop
            try:
                with contextlib.suppress(Outage):
                    self._write_stamp(db, self._store)
            finally:
                db.connection.set_busy_timeout(LOCK_MILLISECONDS)

    def _write_stamp(self, db: Database, store: Store) -> None:
        with db.transaction():
            old = AppStamp.of(db)
            if not AppDbTerms.of(store.run).accepts(old):
                db.suspect = True  # it has been overwritten, so its next user opens it anew and is refused
                return
            new = old.next(AppStamp.of_main_file(self.path))
            if self.wal:
                # A process that died in a checkpoint may have left the main file ahead of what is on disk.
                with disk_errors(self.path):
                    sync_descriptor(self.wal.descriptor)
            store.accept_app_stamps(old.stamp, new.stamp)
            store.sync()
            new.write_to(db)
        self._commits_at_stamp = self.wal.commits_by_all() if self.wal else None
        store.accept_app_stamps(new.stamp)

    def forked(self, *, from_host: bool = False) -> None:
        # In a host, any thread may have held one of SQLite's process-wide locks, such as its allocator's.
        if self.is_open or from_host:
            self._inherited.add(os.path.realpath(self.path))
            never_free((self._writer, self._readers))
            self._readers = ReaderPool(self._open)
        if self.wal:
            self.wal.forked()
        self._writer, self.wal, self.turn = None, None, Turn("app.db")

    def _check_usable(self) -> None:
        self.host.check_open()
        if self._inherited and os.path.realpath(self.path) in self._inherited:
            reason = "This is a fork of a process that hosted the objects or used app.db. SQLite cannot follow a fork."
            raise Outage("WorkerError", reason)

    def writer(self) -> Database:
        """The writing connection, opened and migrated. The caller holds the turn."""
        db = self._connected()
        if self._migrated is not (schema := self.schema):  # which a reload may replace meanwhile
            try:
                apply_migrations(db, schema, self._before_migration)
            except MigrationFailed as failed:
                raise BuildError([self.host.explain(failed)]) from None
            self._migrated = schema
        return db

    def _connected(self) -> Database:
        self._check_usable()
        try:
            if self.wal:
                self.wal.verify()
        except Outage:  # the files that are there now are used only if they are whole
            self._disconnect(checkpoint=False)
        if self._writer and (self._writer.suspect or self._is_corrupt):
            self._disconnect(checkpoint=not self._is_corrupt)
        if not self._has_right_clock():
            self._disconnect(checkpoint=True)
            self._vfs = None if self._vfs else ClockVfs()
        if not self._writer:
            self._writer, self._commits_at_stamp = self._connect(), None
            self._stamp(self._writer)
        return self._writer

    def _before_migration(self, schema: Schema, lacking: list[Migration]) -> Callable[[], None] | None:
        if self.host.before_migration and self._writer and self._writer.user_schema("table"):  # or it has no data
            return self.host.before_migration(schema, lacking)
        return None

    def _connect(self) -> Database:
        if self.folder.is_lost():
            raise Outage("StorageError", f"{self.folder.path} was deleted or replaced while in use.")
        self.refuse_damage(deep=self._is_corrupt)
        self._is_corrupt = False
        guard_against_sqlite3()
        db = None
        if not self.folder.exists(self.path):
            with self.folder.locked():
                if not self.folder.exists(self.path):
                    db = self.folder.create(self.path, empty_image(APP_TABLES), "FULL", self._vfs)
        db = db or self._open()
        try:
            if self.folder.durable and db.run("PRAGMA journal_mode") == [("wal",)]:  # a copy put back may have no log
                self.wal = Wal(self.path, durable=True)
        except BaseException:
            db.close()
            raise
        return db

    def _disconnect(self, *, checkpoint: bool) -> None:
        self._readers.close()
        writer, wal, self._writer, self.wal, self._migrated = self._writer, self.wal, None, None, None
        if writer and wal:
            wal.close(writer, checkpoint=checkpoint)
        elif writer:
            writer.close(checkpoint=checkpoint)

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
            transaction, outer = AppTransaction(self, lease), _within.get()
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
        if (holder := self.turn.holder) and holder.is_mine:
            self.give_up(holder)

    def execute(self, sql: str, params: Sequence[Any], limit: int | None) -> tuple[list[AnyDict], int]:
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
        is_damaged = self._is_corrupt or ((wal := self.wal) is not None and wal.is_gone())
        return self._migrated is self.schema and not is_damaged and not self.host.is_dry_run and self._has_right_clock()

    def _read(self, sql: str, params: Sequence[Any], limit: int | None) -> list[AnyDict]:
        self._check_usable()
        with self._readers.one() as db:
            db.last_id = self.last_id
            try:
                return db.execute(sql, params, limit=limit, reader="A reader")
            finally:
                self._note_corruption(db)

    def run(self, sql: str, *params: Any) -> list[Any]:
        """Runs SQL of ours, in a transaction of its own."""
        with self.transaction() as transaction:
            return transaction.run(sql, *params)

    def close(self, *, clean: bool = True) -> None:
        with Lease(self.host) as lease:
            self.turn.take(lease)
            try:
                clean = clean and not self.folder.is_lost() and not (self.wal and self.wal.is_gone())
                if clean and self._writer:
                    self._stamp(self._writer)
                self._disconnect(checkpoint=clean)
            finally:
                self.turn.release(lease)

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

    def _execute(self, sql: str, params: Sequence[Any], limit: int | None) -> tuple[list[AnyDict], int]:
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
