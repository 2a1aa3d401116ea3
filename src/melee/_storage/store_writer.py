"""Commits to the store, and looks after its write-ahead log: its syncs, its length and its stamps.

All commits have one order, so one fsync serves all.

Steps that could simply run again may *share* a commit: each leaves SQLite's transaction open for the next. The store's
own connection sees those steps at once, and they are numbered like any commit. `commit_shared` ends the transaction,
before any other write, any read by another connection, and any sync. If the transaction is lost, the log counts as
failed, just as after a failed sync: nothing that has seen those steps leaves, and every object is loaded anew.

Locks are taken in this order: turns, the checkpointer's lock, the store's lock, then any one of `waits_lock`, the
agenda's lock and a log's sync. Nothing waits for a turn or runs users' code while it has one of the others.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, cast

import apsw

from .._base import Outage, T, Ts, logger, system
from .._sqlite import Database, Wal, rows_if_made, storage_error
from .folder import Folder
from .layer_table import LayerTable
from .layout import RESERVE, file_of, renamed
from .schema import LOST_STORE, NEEDS_LOG, STAMPS_TABLE, STORE_PAGE_SIZE, accepted_stamps
from .store_view import StoreView

_WAL_FRAMES = 512  # that the store's log may hold until SQLite copies them into the store itself
_FRAMES_PER_LOOK = 16  # by which the log grows between two looks at whether to empty it
_SPARE_BYTES = 2**18  # of disk, claimed ahead so that a store in real use seldom has to ask
_SYNC_DELAY = 0.004  # seconds until a commit that nobody has synced is synced in the background
_MOST_SHARING = 1000  # steps in one commit
_ROOM_TO_SHARE = 2**26  # bytes. On a fuller disk each step commits alone, so that a failure is that step's own
_FRAMES_TO_COMMIT = 10  # of Python's stack, with some to spare


def _require_stack(frames: int) -> None:
    """Raises RecursionError now, if there is no room for that many frames.

    A step that has recursed too far so fails alone. In the midst of a shared commit it would undo the others too.
    """
    if frames:
        _require_stack(frames - 1)


class StoreWriter(StoreView):
    """The part of a `Store` that writes. `lock` guards `db`, which writes, and every attribute."""

    db: Database
    wal: Wal

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        self.path = folder / "store.sqlite"
        self.stopped: str | None = None  # why it can be used no more
        self.layers = LayerTable(self)
        self.renames: Mapping[str, str] = {}  # the new names of classes, for the receivers of messages
        self._unsynced = threading.Event()
        self.write_failure: str | None = None  # why the latest step could not be stored, if the disk was not full
        self._may_share = folder.free_bytes() > _ROOM_TO_SHARE
        self._open()
        self.damage = dict(rows_if_made(self.run, "damage"))
        sql = "SELECT max(coalesce((SELECT max(seq) FROM jobs), 0), coalesce((SELECT max(number) FROM objects), 0))"
        self.serial = itertools.count(self.run(sql)[0][0] + 1)
        if folder.durable:
            threading.Thread(target=self._sync_soon, name="melee sync", daemon=True).start()

    def _connect(self) -> Database:
        db = self.folder.connect(self.path)
        db.if_corrupt = LOST_STORE
        return db

    def _open(self) -> None:
        db = self._connect()
        try:
            # SQLite's own checkpoints would hide a failed sync from us.
            db.run(f"PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = {2 * _WAL_FRAMES * STORE_PAGE_SIZE}")
            db.connection.set_busy_timeout(50)  # nobody else writes, and a checkpoint must not wait for readers
            db.connection.set_wal_hook(self._count_frames)
            db.define("file_of", file_of)
            db.define("current_name", lambda name: renamed(name, self.renames))
            self.layers.load(db.run)
            self.wal = Wal(self.path, durable=self.folder.durable, write_out=self.commit_shared)
        except BaseException:
            db.close(checkpoint=False)
            raise
        self.db = db
        self._frames = 0  # in the log
        self._copied_frames = 0  # that the log had at SQLite's last checkpoint
        self._wal_has_grown = False  # whether the log has grown enough for `_maybe_checkpoint_wal`
        self._room = 0  # the bytes of disk that the store's own file is known to have
        self._first_shared_serial = math.inf  # the lowest number of a job or object that only the open transaction has

    @property
    def has_long_log(self) -> bool:
        return self._frames > 4 * _WAL_FRAMES

    def _count_frames(self, connection: object, name: str, frames: int) -> int:
        if frames < self._frames:  # the log has started over
            self._copied_frames = 0
        self._wal_has_grown = frames // _FRAMES_PER_LOOK != self._frames // _FRAMES_PER_LOOK
        self._frames = frames
        return apsw.SQLITE_OK

    def _maybe_checkpoint_wal(self) -> None:
        """The log is kept short, and the more so on a disk that is filling."""
        self._wal_has_grown = False
        waiting = self._frames - self._copied_frames
        with contextlib.suppress(Outage):
            free = self.folder.free_bytes()
            self._may_share = free > _ROOM_TO_SHARE
            if waiting > _WAL_FRAMES or free < waiting * STORE_PAGE_SIZE + RESERVE:
                self.empty_wal()

    def run(self, sql: str, *params: object) -> list[tuple[Any, ...]]:
        with self.lock:
            if self.wal.failure:
                self._refuse()
            return self.db.run(sql, *params)

    def _refuse(self) -> NoReturn:
        self.check_running()
        raise Outage("StorageError", cast(str, self.wal.failure))

    def check_running(self) -> None:
        if self.stopped:
            raise Outage("WorkerError", self.stopped)

    def write(self, work: Callable[[*Ts], T], *args: *Ts, awaited: bool = True, autocommit: bool = False) -> T:
        """Runs work in one transaction. Unless it is `awaited`, no answer waits for it to be on disk.

        Work that is one statement, and takes no new room, can `autocommit`, which saves a third of a small write.
        """
        with self.lock:
            if self.wal.failure:
                self._refuse()
            wal = self.wal
            if wal.written < wal.commits:
                self.commit_shared()
            try:
                result = work(*args) if autocommit else self._in_transaction(work, *args)
            except BaseException:
                self.layers.clear_cache()
                self.db.rollback()
                raise
            finally:
                wal.written = wal.commits = wal.commits + awaited  # also after a Ctrl-C just after the commit
            if self._wal_has_grown:
                self._maybe_checkpoint_wal()
        if awaited and not self._unsynced.is_set():
            self._unsynced.set()
        return result

    def write_shared(self, work: Callable[[*Ts], T], *args: *Ts, first_serial: float = math.inf) -> T:
        """Like `write`, but leaves the transaction open. `first_serial` is the lowest `serial` that work stores."""
        with self.lock:
            wal = self.wal
            if wal.failure or not self._may_share:
                return self.write(work, *args)
            _require_stack(2 * _FRAMES_TO_COMMIT)  # so that a commit just after the work has room too
            sharing = wal.commits - wal.written
            try:
                if not sharing:
                    self.db.run("BEGIN IMMEDIATE")
                result = work(*args)
                if first_serial < self._first_shared_serial:
                    self._first_shared_serial = first_serial
                wal.commits += 1
            except BaseException as error:
                self._lose_shared(error)
                raise
            if sharing >= _MOST_SHARING:
                self.commit_shared()
        if not sharing and not self._unsynced.is_set():
            self._unsynced.set()
        return result

    def commit_shared(self) -> None:
        """Commits the steps that share the open transaction, if there are any. They then survive the process."""
        if self.wal.written == self.wal.commits:
            return
        with self.lock:
            wal = self.wal
            if wal.written == wal.commits:
                return
            if wal.failure:
                self._refuse()
            _require_stack(_FRAMES_TO_COMMIT)
            try:
                self._commit()
                wal.written = wal.commits
            except BaseException as error:
                self._lose_shared(error)
                raise
            self._first_shared_serial = math.inf
            if self._wal_has_grown:
                self._maybe_checkpoint_wal()

    def commit_row(self, serial: int) -> None:
        """A job that kills the process can be blamed only if it was stored before it ran, and its object too."""
        if serial >= self._first_shared_serial and self.folder.durable:
            self.commit_shared()

    def _lose_shared(self, error: BaseException) -> None:
        if self.wal.written < self.wal.commits:
            cause = error.message if isinstance(error, Outage) else f"{self.path}: a commit was interrupted."
            self.wal.fail(cause)
            logger.error("Steps that shared a commit were undone: %d. %s", self.wal.commits - self.wal.written, cause)
        self._may_share = False  # until the log has grown again
        self.layers.clear_cache()
        self.db.rollback()

    def _in_transaction(self, work: Callable[[*Ts], T], *args: *Ts) -> T:
        self.db.run("BEGIN IMMEDIATE")
        result = work(*args)
        self._commit()
        return result

    def _commit(self) -> None:
        size = self.db.run("PRAGMA page_count")[0][0] * STORE_PAGE_SIZE
        if size > self._room:
            self._make_room(size)
        self.db.run("COMMIT")

    def _make_room(self, size: int) -> None:
        """Claims the disk that a checkpoint will need. A log that can never be emptied would block even a deletion."""
        is_in_real_use = self._frames > 32
        spare = _SPARE_BYTES if is_in_real_use else 0
        for room in (size + spare, size):
            try:
                system.allocate(self.wal.descriptor, self._room, room - self._room)
            except OSError as error:
                if room == size and error.errno in (errno.ENOSPC, errno.EDQUOT):
                    full = apsw.FullError("database or disk is full")
                    raise storage_error(self.path, full) from full
            else:
                self._room = room
                return

    def empty_wal(self, how: str = "PASSIVE") -> None:
        """Has SQLite copy its log into the store, so that the log can start over."""
        with self.lock:
            stamp = self._stamp(needs_log=how != "TRUNCATE")
            is_complete = False
            self._copied_frames = self._frames  # even if a reader prevents the copy, so as not to retry at once
            try:
                [(is_busy, frames, copied)] = self.run(f"PRAGMA wal_checkpoint({how})")
                is_complete = not is_busy and copied == frames
                self._room = os.fstat(self.wal.descriptor).st_size  # SQLite cuts the file to its size
            except Outage as outage:
                if isinstance(outage.__cause__, apsw.IOError):  # which may have been a sync of commits that we owe
                    self.wal.fail(outage.message)
            if stamp is not None:
                self._try_to_write(self._end_stamping, stamp, is_complete)

    # SQLite applies any log to any main file. So each of its checkpoints brings a new stamp into the main file, and the
    # log lists the stamps that it can follow. The main file also gets the bit `NEEDS_LOG`, and the next commit clears
    # the bit in the log. So the bit shows if the log is deleted, and not if another program has checkpointed the log.

    def _stamp(self, *, needs_log: bool) -> int | None:
        """Commits a new stamp and gives it, or gives None if the disk takes no commit."""
        stamp = int.from_bytes(os.urandom(4)) >> 2
        application_id = stamp << 1 | (NEEDS_LOG if needs_log else 0)

        def put() -> None:
            self.run(STAMPS_TABLE)
            if not accepted_stamps(self.run, "store"):
                self.run("INSERT INTO stamps SELECT 'store', application_id >> 1, 0 FROM pragma_application_id")
            self.run(
                f"INSERT INTO stamps SELECT 'store', ?, page_count * {STORE_PAGE_SIZE} FROM pragma_page_count", stamp
            )
            self.db.run(f"PRAGMA application_id = {application_id}", again=False)

        return stamp if self._try_to_write(put) else None

    def _end_stamping(self, stamp: int, is_in_main_file: bool) -> None:
        self.db.run(f"PRAGMA application_id = {stamp << 1}", again=False)
        if is_in_main_file:
            self.run("DELETE FROM stamps WHERE part = 'store' AND stamp <> ?", stamp)

    def _try_to_write(self, work: Callable[[*Ts], object], *args: *Ts) -> bool:
        """A commit that nobody waits for, and that sets off no checkpoint. Says whether it succeeded."""
        if self.wal.failure:
            return False
        try:
            self.commit_shared()
            self._in_transaction(work, *args)
        except Outage:
            return False
        finally:
            self.db.rollback()
        return True

    def sync(self) -> None:
        with self.lock:
            self.commit_shared()  # which a log that is never synced would not ask for
            wal = self.wal
            commit = wal.commits
        wal.sync(commit)

    def _sync_soon(self) -> None:
        """Syncs the commits that nobody waits for. Most are synced by a caller while this sleeps."""
        while not self.stopped and self._unsynced.wait():
            self._unsynced.clear()
            wal = self.wal
            commit = wal.commits
            time.sleep(_SYNC_DELAY)
            if wal.synced < commit:
                with contextlib.suppress(Outage):  # the store's next user hears of it
                    wal.sync(commit)

    def reopen(self) -> bool:
        """Reopens the store from what the disk has, after a failed sync. Gives False if there is no failure to mend."""
        with self.lock:
            self.check_running()
            if not self.wal.failure:
                return False
            if self.wal.is_replaced or self.folder.is_lost():
                self._refuse()
            self._disconnect(checkpoint=False)
            self._open()
            self._stamp(needs_log=False)
            try:
                if self.run("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:  # it writes again what the sync may have lost
                    raise Outage("StorageError", f"{self.path} cannot be mended while it is being read.")
            except Outage as outage:
                self.wal.fail(outage.message)
                raise
            return True

    def _disconnect(self, *, checkpoint: bool) -> None:
        self.wal.close(self.db, checkpoint=checkpoint)

    def close(self, *, clean: bool = True) -> None:
        """Unless it is `clean`, the files are left as a dead process leaves them."""
        with self.lock:
            if not self.stopped:
                try:
                    with contextlib.suppress(Outage):
                        self.commit_shared()
                    clean = clean and self._stamp(needs_log=False) is not None
                finally:
                    self.stopped = "The worker has stopped."
                    self._unsynced.set()
                    self._disconnect(checkpoint=clean)

    def forked(self, reason: str) -> None:
        """Stops in a forked child, where the lock may be held by a thread that the child does not have."""
        self.stopped = reason
        self.lock = threading.RLock()
        self.wal.forked()
