"""The write-ahead log of a file, and its syncs.

One sync covers every commit before it. A log whose sync has failed never reports success again.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable
from typing import ClassVar

from .._base import Outage, system
from .database import Database
from .outages import disk_errors

_LOOK_SECONDS = 0.001  # between two looks at whether the files are still in their place
_WRITE_LOCK = (120, 1)  # the offset and length of SQLite's write lock in the log's index, the -shm


class Wal:
    """The write-ahead log of an open database. A commit only reaches the system's cache, and `sync` puts it on disk.

    Only the database's writer changes `commits` and `written`, and `_syncing` guards `synced`. The descriptor that it
    syncs stays open, since Linux reports a failed write only to descriptors that were open at the time.
    """

    # The bytes that SQLite locks to say "in use". If users' code opens and closes these files, SQLite's locks are gone,
    # and the next program to close the database would delete the log. So we hold the same locks ourselves.
    _IN_USE: ClassVar = {"": (2**30 + 2, 510), "-shm": (128, 1)}

    def __init__(self, path: str, *, durable: bool, write_out: Callable[[], None] = lambda: None) -> None:
        """`write_out` has the writer bring `written` up to `commits`, or else `fail`."""
        self.path = path
        self.commits = 1  # the first stands for all that the log held when it was opened
        self.written = 1  # the last commit that is in the log. Any later ones are in a transaction that is still open
        self._write_out = write_out
        self.synced = 0 if durable else math.inf  # the last commit that is known to be on disk
        self.failure: str | None = None  # why it can sync no more
        self.is_replaced = False
        self._looked_at = 0.0
        self._syncing = threading.Lock()
        self._files: dict[str, tuple[int, os.stat_result]] = {}  # by suffix, each with its descriptor
        try:
            with disk_errors(path):
                for suffix in ("", "-wal", "-shm") if durable else ("",):
                    descriptor = system.open(path + suffix, os.O_RDWR)
                    self._files[suffix] = descriptor, os.fstat(descriptor)
                    if suffix in self._IN_USE:
                        system.copy_sqlites_lock(descriptor, "shared", *self._IN_USE[suffix])
                if durable:
                    system.sync_path(os.path.dirname(path))
            self.sync(1)  # a dead process's commits are served, though it may never have synced them
        except BaseException:
            self._close_files()
            raise

    @property
    def descriptor(self) -> int:
        """The descriptor of the database's main file."""
        return self._files[""][0]

    def sync(self, commit: int) -> None:
        """Returns once that commit is on disk. It raises if the sync fails, or if the files have been replaced."""
        if self.synced < commit:
            if self.written < commit:
                self._write_out()
            with self._syncing:
                if self.synced < commit:
                    self._sync_all()
        if self.is_gone():  # the sync may have been long ago, if a handler went on after its write
            self.verify()

    def _sync_all(self) -> None:
        covered = self.written
        try:
            if not self.failure:  # a second fsync could report success for pages that the first one dropped
                system.sync(self._files["-wal"][0])
        except OSError as error:
            self.fail(f"{self.path} could not be synced: {error.strerror}")
        self.verify()
        self.synced = covered

    def commits_by_all(self) -> bytes:
        """SQLite's count of the commits that any process has made, from the head of the log's index."""
        return system.read_at(self._files["-shm"][0], 4, 8)  # its length and offset

    def confirm_writer(self, commits_at_start: bytes) -> None:
        """Takes SQLite's write lock again, in case users' code has dropped it, and raises if another writer got in."""
        has_lock = system.regain_sqlites_lock(self._files["-shm"][0], *_WRITE_LOCK)
        if has_lock and self.commits_by_all() == commits_at_start:
            return
        cause = "Its lock was dropped, as happens when this process opens and closes the file by other means"
        raise Outage("StorageError", f"{self.path} was written by another process during a transaction. {cause}.")

    def fail(self, why: str) -> None:
        self.failure = self.failure or why

    def verify(self) -> None:
        """Raises if it has failed, or if what is written here is no longer in the data folder."""
        self._look_for_files()
        if self.failure:
            raise Outage("StorageError", self.failure)

    def is_gone(self) -> bool:
        """Whether its files have been deleted or replaced. It looks once a millisecond, so a batch shares a look."""
        if time.monotonic() > self._looked_at + _LOOK_SECONDS:
            self._look_for_files()
        return self.is_replaced

    def _look_for_files(self) -> None:
        self._looked_at = time.monotonic()
        files = self._files
        if "-wal" not in files:  # it is closed, or not durable
            return
        for suffix in ("", "-wal"):
            # Closing deletes the log, and another thread may be doing that. That thread sets `failure` first.
            if system.is_replaced(self.path + suffix, files[suffix][1]) and not self.failure:
                self.fail(f"{self.path}{suffix} was deleted or replaced while in use.")
                self.is_replaced = True

    def close(self, db: Database, *, checkpoint: bool) -> None:
        """Closes it with its database. Whoever still waits for a sync gets an error."""
        with self._syncing:
            self.fail(f"{self.path} was closed before it was synced")
            for suffix in self._IN_USE.keys() & self._files.keys():  # or SQLite could not clear its log away
                system.copy_sqlites_lock(self._files[suffix][0], "none", *self._IN_USE[suffix])
            if system.open_files_stay_put:  # SQLite could not delete the log, and here a close drops no lock of its
                self._close_files()
            db.close(checkpoint=checkpoint)
            self._close_files()

    def _close_files(self) -> None:
        files, self._files = self._files, {}
        for descriptor, _ in files.values():
            os.close(descriptor)

    def forked(self) -> None:
        self._syncing = threading.Lock()
        self.fail(f"{self.path} belongs to the parent of this process.")
        self._close_files()
