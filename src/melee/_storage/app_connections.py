"""Opens app.db's connections, opens them anew after a failure, and keeps its stamp.

The writer is opened only if app.db is whole, and whoever uses the writer holds `turn`.

Soon after app.db has changed, the folder's owner gives it a new stamp. The store first accepts the new stamp beside the
old, and afterwards alone. So whenever a crash comes they agree, and an app.db of another moment is refused.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from typing import ClassVar

from .._base import LOCK_MILLISECONDS, Error, Outage, system
from .._sqlite import MIGRATIONS_TABLE, Database, ReaderPool, Schema, Wal, disk_errors, empty_image, never_free
from .._turns import Host, Lease, Turn, this_thread
from .clock_vfs import ClockVfs
from .folder import Folder
from .other_sqlite import guard_against_sqlite3
from .store import Store
from .whole import APP_DB, LOST_APP_DB, AppDbTerms, AppStamp, refuse_lost_app_db

APP_TABLES = f"""{MIGRATIONS_TABLE}
CREATE TABLE _melee_cursors (name, topic, position, cause, PRIMARY KEY (name, topic));
"""


class AppConnections:
    """This process's writer and readers of app.db."""

    _inherited: ClassVar[set[str]] = set()  # paths whose locks, since a fork, SQLite may wrongly think are held

    def __init__(self, host: Host, folder: Folder, store: Store | None, is_off_real_time: Callable[[], bool]) -> None:
        self.host = host
        self.folder = folder
        self.path = folder / "app.sqlite"
        self.turn = Turn("app.db")
        self.wal: Wal | None = None
        self._store = store  # if this process owns the folder
        self._is_off_real_time = is_off_real_time
        self._writer: Database | None = None
        self._migrated: Schema | None = None  # the schema that has been applied since the writer was opened
        self._readers = ReaderPool(self._open)
        self._vfs: ClockVfs | None = None  # it is written in Python and costs time, so real time does without
        self._is_corrupt = False
        self._commits_at_stamp: bytes | None = None
        self._stamping = threading.Lock()  # held by the one thread that waits to renew the stamp

    def _has_right_clock(self) -> bool:
        return self._is_off_real_time() == (self._vfs is not None)

    def _open(self) -> Database:
        db = self.folder.connect(self.path, "FULL", self._vfs)
        db.if_corrupt = LOST_APP_DB
        return db

    @property
    def is_open(self) -> bool:
        return self._writer is not None

    def exists(self) -> bool:
        """Whether there is an app.db, or ought to be."""
        if self.is_open or any(self.folder.exists(self.path + suffix) for suffix in ("", "-wal", "-shm")):
            return True
        terms = self._terms()
        return bool(terms and terms.stamps)

    def commit_shared_steps(self) -> None:
        """Steps that the death of the process took back would run again, and make their writes to app.db twice."""
        if self._store:
            self._store.commit_shared()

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

    def _check_usable(self) -> None:
        self.host.check_open()
        if self._inherited and os.path.realpath(self.path) in self._inherited:
            reason = "This is a fork of a process that hosted the objects or used app.db. SQLite cannot follow a fork."
            raise Outage("WorkerError", reason)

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
            self._writer = self._connect()
            self._commits_at_stamp = None
            self._stamp(self._writer)
        return self._writer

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
        writer, self._writer = self._writer, None
        wal, self.wal = self.wal, None
        self._migrated = None
        if writer and wal:
            wal.close(writer, checkpoint=checkpoint)
        elif writer:
            writer.close(checkpoint=checkpoint)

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

    def forked(self, *, from_host: bool = False) -> None:
        # In a host, any thread may have held one of SQLite's process-wide locks, such as its allocator's.
        if self.is_open or from_host:
            self._inherited.add(os.path.realpath(self.path))
            never_free((self._writer, self._readers))
            self._readers = ReaderPool(self._open)
        if self.wal:
            self.wal.forked()
        self._writer = None
        self.wal = None
        self.turn = Turn("app.db")

    # The stamp

    def needs_stamp(self) -> bool:
        """Whether app.db may have changed since it was last stamped, by this process or another."""
        if not self.is_open:
            return os.path.exists(self.path)
        with contextlib.suppress(OSError, KeyError):  # another thread is closing it
            wal = self.wal
            return not wal or wal.commits_by_all() != self._commits_at_stamp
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
        """Does nothing if another thread is already waiting to renew the stamp."""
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
                    system.sync(self.wal.descriptor)
            store.accept_app_stamps(old.stamp, new.stamp)
            store.sync()
            new.write_to(db)
        self._commits_at_stamp = self.wal.commits_by_all() if self.wal else None
        store.accept_app_stamps(new.stamp)
