"""Brings the objects' files up to date, which no answer waits for. A crash at any point here needs no recovery:

1. If the file is the right one, count the copy in the store, and sync the store. So no file is ever ahead
   of the store. A copy to a wrong file is never counted, or the count would in the end reach that file's stamp.
2. Copy the pages to the file, under the lock that SQLite's readers respect.
3. Later, when the object is idle or the store is large, do both again and sync the file. That *settles* it,
   and only then are its rows dropped.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import apsw

from .._base import Outage, backoff, dumps, logger, system
from .._sqlite import Database, Wal, disk_errors, storage_error
from .layer_table import Backlog
from .object_files import ON_DISK, FileState, WrongFile, with_header
from .pages import READ_PAGES, SQLITE_LOCKS
from .schema import LAST_PAGE, PAGE_BITS
from .store import Store

SYNC_BYTES = 2**25  # a long copy is synced in parts of this size, or a step's own sync would wait for all of it
_OBJECTS_PER_COPY = 128  # that share one snapshot and one sync of the store
_OBJECTS_PER_LOOK = 32  # that a quiet round copies before it looks whether the server is still quiet
_PAGES_PER_WRITE = 512
_ROWS_PER_DELETE = 256
_SLICE_SECONDS = 0.004  # for which one transaction of the checkpointer's may hold up the others


class _Copy(NamedTuple):
    """One object whose pages are being copied to its file, and the layers that it had when that began."""

    state: FileState  # with this copy counted
    before: FileState
    backlog: Backlog
    layers: list[int]


def _undo_unfinished_edit(path: str) -> None:
    """Has SQLite roll back the journal of a program that died. A later reader would do so over our newer pages."""
    with contextlib.suppress(apsw.Error), contextlib.closing(apsw.Connection(path, apsw.SQLITE_OPEN_READWRITE)) as file:
        file.execute("PRAGMA schema_version")


class Checkpointer:
    """The only writer of the objects' files. Its lock is held for all that it does."""

    _TICK = 0.2  # seconds between rounds, and so the shortest pause that counts as a quiet moment
    _BUSY_COMMITS = 50  # between two rounds, above which the server counts as busy
    _IDLE = 5.0  # seconds without a write, after which a file is settled
    _MOST_OBJECTS = 6000  # with pages in the store. Past that, a busy server too has to keep up
    _MOST_PAGES = 256  # with more stored pages or unsynced copies than this, an object is settled even while in use

    def __init__(self, store: Store) -> None:
        self.store = store
        self.folder = store.folder
        self._lock = threading.RLock()
        self._stop = threading.Event()
        self._warned_at = -math.inf

    def start(self) -> None:
        threading.Thread(target=self._work, name="melee checkpoints", daemon=True).start()

    def _work(self) -> None:
        commits = 0
        while not self._stop.wait(self._TICK):
            is_busy = self.store.wal.commits - commits > self._BUSY_COMMITS
            with self._attempt():
                if not self._stop.is_set():
                    self._round(is_busy)
            commits = self.store.wal.commits

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        """A checkpoint that fails loses nothing, so it is only reported."""
        with self._lock:
            try:
                yield
            except Outage as outage:
                self._warn(outage)
            except apsw.Error as error:
                self._warn(storage_error(self.store.path, error))

    def _warn(self, outage: Outage) -> None:
        if not self.store.stopped and time.monotonic() > self._warned_at + 10:
            self._warned_at = time.monotonic()
            logger.warning("An object's file is behind, and its data stays in the store. %s", outage.message)

    def _round(self, is_busy: bool) -> None:
        """While the server is busy, it does only a little more than it must."""
        self._move_files()
        with self.store.lock:
            backlogs = list(self.store.layers.backlogs.items())
            moment = time.monotonic()
        ready = [(number, backlog) for number, backlog in backlogs if backlog.retry_at <= moment]
        excess = max(0, len(ready) - self._MOST_OBJECTS)
        behind = [number for number, backlog in ready[excess:] if not backlog.is_copied]
        idle = [number for number, backlog in ready[excess:] if backlog.is_copied and backlog.at < moment - self._IDLE]
        large = [number for number, backlog in ready[excess:] if len(backlog.changed) > self._MOST_PAGES]
        if is_busy:
            self._copy(list({*large, *behind[:4]}), settle=False)
            self._copy(idle[:2], settle=True)
        elif self._copy_while_quiet(behind, settle=False):
            self._copy_while_quiet(idle[:512], settle=True)
        self._copy([number for number, _ in ready[:excess]], settle=True)
        self._collect(spare_pages=2048)

    def _copy_while_quiet(self, numbers: list[int], *, settle: bool) -> bool:
        """Gives way if the server gets busy, since the two would slow each other. Says whether it got through."""
        for start in range(0, len(numbers), _OBJECTS_PER_LOOK):
            commits = self.store.wal.commits
            self._copy(numbers[start : start + _OBJECTS_PER_LOOK], settle=settle)
            if self.store.wal.commits - commits > _OBJECTS_PER_LOOK // 2:
                return False
        return True

    def flush(self, *, settle: bool = False, only: Callable[[int, Backlog], bool] = lambda *_: True) -> None:
        """Brings the files up to date now."""
        with self._attempt():
            self._move_files()
            with self.store.lock:
                backlogs = [each for each in self.store.layers.backlogs.items() if only(*each)]
            self._copy([number for number, backlog in backlogs if settle or not backlog.is_copied], settle=settle)
            if settle:
                self._collect(spare_pages=0)

    def flush_recent(self) -> None:
        """Copies only what this process has written. So in a sandbox, files that a crash left behind stay behind."""
        self.flush(only=lambda _, backlog: bool(backlog.changed))

    @contextlib.contextmanager
    def paused(self) -> Iterator[Callable[[], None]]:
        """Keeps the objects' files as they are. Long work calls what this gives, which raises if the worker stops."""

        def check() -> None:
            if self._stop.is_set():
                raise Outage("WorkerError", "The worker has stopped.")

        with self._lock:
            check()
            yield check

    def move_files(self) -> None:
        with self._attempt():
            self._move_files()

    def close(self, *, clean: bool) -> None:
        self._stop.set()
        with self._lock:
            if clean:
                self.flush(settle=True)

    @contextlib.contextmanager
    def deleting(self) -> Iterator[None]:
        """Stands around a deletion, and then gives its room back to the disk. A full disk has the reserve for that."""
        is_full = self.folder.use_reserve()
        if is_full:
            self.store.empty_wal()  # the log can then start over, in the room that it has
        try:
            yield
        finally:
            with self._attempt():
                self._move_files()
                if is_full:
                    self.store.empty_wal()
                    self._collect(spare_pages=0)
                    self.store.empty_wal("TRUNCATE")
                    self.folder.keep_reserve()

    def _move_files(self) -> None:
        """Deletes the files of destroyed objects, then moves renamed objects' files, perhaps to those places."""
        for which in ("target IS NULL", "target NOT IN (SELECT path FROM moves)"):
            if moves := self.store.run(f"SELECT path, target FROM moves WHERE {which}"):
                self._sync_store()
                done = [move for move in moves if self._move(*move)]
                self.folder.sync_folders(self.folder / path for move in done for path in move if path)
                sql = "DELETE FROM moves WHERE path = ? AND target IS ?"
                if done:
                    self._in_slices(self.store.run(sql, *move) for move in done)

    def _move(self, path: str, target: str | None) -> bool:
        try:
            if target:
                self.folder.move(self.folder / path, self.folder / target)
            else:
                self.folder.remove(self.folder / path, settle=False)
        except Outage as outage:
            self._warn(outage)
            return False
        return True

    def _sync_store(self) -> None:
        self.store.sync()
        self.store.wal.verify()  # the data folder may have been replaced, and the newcomer's files must not be written

    def _copy(self, numbers: list[int], *, settle: bool) -> None:
        for start in range(0, len(numbers), _OBJECTS_PER_COPY):
            right = self._with_right_files(numbers[start : start + _OBJECTS_PER_COPY])
            if not right:
                continue
            with self.store.snapshot_for_copy() as snapshot, contextlib.ExitStack() as undo:
                with self.store.lock:
                    wal = self.store.wal
                    copies = self.store.write(self._count_copies, right, settle)
                    snapshot.run("SELECT 1 FROM moves LIMIT 1")  # the snapshot must be of this very moment
                    undo.callback(self._mark_behind, [each.state.number for each in copies])
                    for each in copies:
                        each.backlog.changed = set()
                        each.backlog.is_copied = True
                self._sync_store()
                sizes = {each.state: self._try_to_write(snapshot.db, each, settle) for each in copies}
                undo.pop_all()
            settled = [(each, size) for each in copies if (size := sizes[each.state])]
            new = [each.state.name for each, _ in settled if each.state.stamp is None]
            self.folder.sync_folders(map(self.folder.object_path, new))
            if settled:
                if self.folder.durable:
                    with disk_errors(self.folder.path):
                        system.end_batch(self.folder.path)
                self._in_slices((step for each, size in settled for step in self._drop_settled(each, size)), wal)

    def _with_right_files(self, numbers: list[int]) -> list[int]:
        """Leaves out the objects whose files are wrong, or cannot be looked at."""
        refused = set()
        for state in self.store.files.states("WHERE number IN (SELECT value FROM json_each(?))", dumps(numbers)):
            try:
                self.store.files.verify(state)
            except (OSError, WrongFile) as error:
                self._put_off(state, error)
                refused.add(state.number)
        return [number for number in numbers if number not in refused]

    def _count_copies(self, numbers: list[int], settle: bool) -> list[_Copy]:
        store = self.store
        listed = dumps(numbers)
        chosen = "WHERE number IN (SELECT value FROM json_each(?))"
        if store.run("SELECT 1 FROM moves LIMIT 1"):  # a file has to be in its place first
            chosen += " AND file_of(name) NOT IN (SELECT path FROM moves UNION SELECT coalesce(target, '') FROM moves)"
        before = {state.number: state for state in store.files.states(chosen, listed)}
        # A copy that is to last skips some stamps at random. Otherwise two folders that went on from one backup would
        # give different contents the same stamp.
        skipped = "random() & 4095" if settle else "0"
        store.run(f"UPDATE objects SET copies = copies + 1 + ({skipped}) {chosen}", listed)
        layers: dict[int, list[int]] = {number: [] for number in numbers}
        sql = "SELECT object, id FROM layers WHERE object IN (SELECT value FROM json_each(?)) ORDER BY id"
        for number, layer in store.run(sql, listed):
            layers[number].append(layer)
        for number in [number for number in numbers if not layers[number]]:  # it has been destroyed
            store.layers.forget_pages(number)
        copies = []
        for state in store.files.states(chosen, listed):
            if layers[state.number]:
                backlog = store.layers.backlogs[state.number]
                copies.append(_Copy(state, before[state.number], backlog, layers[state.number]))
        return copies

    def _mark_behind(self, numbers: list[int], wait: float = 0) -> None:
        with self.store.lock:
            for backlog in filter(None, map(self.store.layers.backlogs.get, numbers)):
                backlog.is_copied = False
                backlog.retry_at = time.monotonic() + wait

    def _put_off(self, state: FileState, error: OSError | Outage) -> None:
        self._mark_behind([state.number], wait=backoff(1))
        if state.name not in self.store.damage:
            path = self.folder.object_path(state.name)
            self._warn(error if isinstance(error, Outage) else storage_error(path, error))
        if isinstance(error, WrongFile):
            self.store.note_damage(state.name, error.message)

    def _try_to_write(self, db: Database, copy: _Copy, settle: bool) -> int | None:
        """Gives the file's size, if it was synced."""
        try:
            with self._locked_file(self.folder.object_path(copy.state.name), copy.before) as descriptor:
                count, size = self._write_pages(db, copy.state, descriptor)
                if os.fstat(descriptor).st_size > size:
                    self._shrink(copy.state, descriptor, size)
                if settle or max(count, copy.state.copies) > self._MOST_PAGES:
                    if self.folder.durable:
                        system.sync_in_batch(descriptor)
                    return os.fstat(descriptor).st_size
        except BlockingIOError:  # another process is reading it
            self._mark_behind([copy.state.number], wait=0.3)
        except (OSError, Outage) as error:
            self._put_off(copy.state, error)
        return None

    def _shrink(self, state: FileState, descriptor: int, size: int) -> None:
        """The store hears of it first, since it refuses a file that is shorter than it knows."""
        self.store.change("UPDATE objects SET size = min(size, ?) WHERE number = ?", size, state.number)
        self._sync_store()
        os.ftruncate(descriptor, size)

    @contextlib.contextmanager
    def _locked_file(self, path: str, state: FileState) -> Iterator[int]:
        if state.stamp is None:
            self.folder.make_folder(os.path.dirname(path))
        elif os.path.exists(f"{path}-journal"):
            _undo_unfinished_edit(path)
        flags = os.O_RDWR | os.O_CREAT if state.stamp is None else os.O_RDWR
        try:
            descriptor = system.open(path, flags, 0o644)
        except FileNotFoundError:
            raise WrongFile(path, "is missing") from None
        try:
            if not system.lock_bytes(descriptor, "exclusive", *SQLITE_LOCKS):
                raise BlockingIOError
            state.verify(path, descriptor)
            if state.stamp is None:
                system.inherit_owner(path)
            yield descriptor
        finally:
            system.lock_bytes(descriptor, "none", *SQLITE_LOCKS)  # a forked child may share the descriptor
            os.close(descriptor)

    def _write_pages(self, db: Database, state: FileState, descriptor: int) -> tuple[int, int]:
        """Copies an object's rows, and gives their number and the size of its database. The new stamp goes first."""
        stamp = state.stamp_of(state.copies).to_bytes(4)
        size = state.page_size
        header = system.read_at(descriptor, 100, 0)
        if state.stamp is not None:
            system.write_at(descriptor, with_header(header, stamp, ON_DISK), 0)
        for _, latest in db.run(READ_PAGES, state.number, 0, 0):
            header = latest
        pages = int.from_bytes(header[28:32])  # rows beyond these are left from what was undone or vacuumed
        run: list[bytes] = []  # pages that follow each other are written in one call
        first = 0  # the number of the run's first page
        count = 0
        for page, data in db.stream(READ_PAGES, state.number, 0, pages - 1):
            if page != first + len(run) or len(run) == _PAGES_PER_WRITE:
                system.write_at(descriptor, b"".join(run), first * size)
                first = page
                run = []
            run.append(data if page else with_header(data, stamp, ON_DISK))
            count += 1
            if count * size % SYNC_BYTES == 0 and self.folder.durable:
                system.sync(descriptor)
        system.write_at(descriptor, b"".join(run), first * size)
        return count, pages * size

    def _drop_settled(self, copy: _Copy, size: int) -> Iterator[None]:
        store = self.store
        state = copy.state
        sql = "UPDATE objects SET stamp = ?, size = ?, copies = 0 WHERE number = ?"
        store.run(sql, state.stamp_of(state.copies), size, state.number)
        # The earliest layer goes first, or an older page would show through. Only the last can have had new pages.
        for layer in copy.layers:
            yield from self._drop_rows(layer, copy.backlog if layer == copy.layers[-1] else Backlog(), state.number)
        if not copy.backlog.changed:
            store.layers.forget_pages(state.number)

    def _drop_rows(self, layer: int, backlog: Backlog, number: int | None) -> Iterator[None]:
        """Deletes a layer, but for the pages that have changed since the copy."""
        store = self.store
        start = first = layer << PAGE_BITS
        sql = f"SELECT at FROM pages WHERE at BETWEEN ? AND ? LIMIT {_ROWS_PER_DELETE}"
        while found := store.run(sql, start, first + LAST_PAGE):
            doomed = [at for (at,) in found if at - first not in backlog.changed]
            store.run("DELETE FROM pages WHERE at IN (SELECT value FROM json_each(?))", dumps(doomed))
            if len(found) < _ROWS_PER_DELETE:
                break
            start = found[-1][0] + 1
            yield
        if not backlog.changed:
            store.layers.drop_layer(layer, number)
        yield

    def _collect(self, spare_pages: int) -> None:
        """Deletes the garbage layers, and gives the store's free pages back to the disk."""
        store = self.store
        with store.lock:
            garbage = store.layers.garbage()
        if garbage:
            self._in_slices(step for layer in garbage for step in self._drop_rows(layer, Backlog(), None))
        free = store.run("PRAGMA freelist_count")[0][0] - spare_pages
        if free > 0:
            self._in_slices(store.run("PRAGMA incremental_vacuum(8)") for _ in range(0, free, 8))

    def _in_slices(self, steps: Iterator[object], wal: Wal | None = None) -> None:
        """Takes steps in transactions of a few milliseconds each, so that other commits get in between."""
        wal = wal or self.store.wal

        def take_some() -> bool:
            if wal is not self.store.wal:
                raise Outage("StorageError", "The store was opened anew, and may have lost the earlier slices.")
            until = time.monotonic()
            if self.folder.free_bytes() > 2**24:  # otherwise a slice is one step, since a short log must hold it
                until += _SLICE_SECONDS
            return any(time.monotonic() > until for _ in steps)

        while self.store.write(take_some):
            time.sleep(0.001)
