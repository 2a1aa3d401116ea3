"""An object's database, as pages in memory, in the store and in its file.

An object's connection reads and writes through a VFS of ours. Its writes collect in a dict, which only a commit
to the store makes real, so closing the connection undoes any step. A read tries the dict, the store, then the file.

A wrong file is detected by its size, and by a *stamp* of ours in SQLite's change counter, in the header. The store
has the stamp of the file as it was last synced, and the number of copies made to it since. Each copy has a new stamp.

A file's header has a write version that SQLite does not know, so every other program opens it read-only.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from typing import cast

import apsw

from .._base import LOCK_MILLISECONDS, Outage, system
from .._sqlite import MIGRATIONS_TABLE, Database, disk_errors, storage_error
from .layer_table import StagedPages
from .layout import FORMAT
from .object_files import FileState, WrongFile, with_header
from .page_vfs import ObjectDatabase, page_vfs
from .schema import LAST_PAGE, PAGE_BITS
from .store import Store
from .store_view import Snapshot, StoreView

PAGE_SIZE = 2048  # of a new object. Most are small, and each table and index takes a page
OBJECT_TABLES = f"""PRAGMA page_size = {PAGE_SIZE};
{MIGRATIONS_TABLE}
CREATE TABLE _melee_object (format, id, created_at);
CREATE TABLE _melee_values (key TEXT PRIMARY KEY, value TEXT);
"""
_STAGED_PAGES = 512  # that a step may hold in memory
_LARGE_FILE = 2**23  # bytes, from which a step's undo journal is kept on disk
_SCHEMA_VERSION = slice(40, 44)  # in a database's header
_NO_WINDOW = memoryview(b"")
_MOST_AHEAD = 64  # pages that are read at once

SQLITE_LOCKS = (2**30, 512)  # the bytes that SQLite's readers and writers lock
_SETTINGS = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF"
# SQLite gives an empty page cache room for 20 pages at once, unless its limit is under 3. That would be over half of a
# small object's memory. So the first page is read under a limit of 2, and the cache then grows a page at a time.
_SMALL_CACHE = "PRAGMA cache_size = 2"
_FULL_CACHE = "PRAGMA cache_size = -2000"
_START_CACHE = f"{_SMALL_CACHE}; PRAGMA shrink_memory; PRAGMA schema_version; {_FULL_CACHE}"
READ_PAGES = f"""SELECT at & {LAST_PAGE}, data FROM layers CROSS JOIN pages
    ON at BETWEEN (layers.id << {PAGE_BITS}) + ?2 AND (layers.id << {PAGE_BITS}) + ?3
    WHERE layers.object = ?1 ORDER BY layers.id"""


class ObjectFile:
    """An object's database: `db`, and what SQLite takes for the file under it. One thread uses it at a time."""

    def __init__(self, store: StoreView, name: str, number: int, image: bytes = b"") -> None:
        """Opens a stored object's database, or else starts a new database from an `image`."""
        self.store = store
        self._run = store.run
        self._is_snapshot = isinstance(store, Snapshot)
        self._staged: StagedPages | None = None
        self._descriptor: int | None = None  # it lasts for one visit, so loaded objects take no descriptors
        self._is_closed = False
        self._is_large = False
        self._schema_version = b""  # at which `_former_schema` was last seen to hold
        try:
            self._point_at(name, number, image)
            self.db = ObjectDatabase(self.path, page_vfs().connect(self))
            self.db.run(f"{_SETTINGS}; {_START_CACHE}", again=False)
            self._choose_journal()
        except BaseException:
            self.close()
            raise

    # Parsing a schema and statements is most of the cost of a load, so a connection can pass from one object to another
    # with the same schema. To SQLite, it is as if another process had changed the file while it held no lock.

    def detach(self) -> bool:
        """Detaches from its object, and says whether it can be reused.

        It cannot after a pragma, or with a virtual table or the statistics of ANALYZE, which SQLite keeps in memory.
        """
        if self.db.has_own_state or self._is_large:
            return False
        self.db.forget_changes()
        self.db.forget_values()
        if self._first[_SCHEMA_VERSION] != self._schema_version:
            self._former_schema = self._schema()
        # SQLite drops its exclusive lock only at the end of a read.
        self.db.run(f"PRAGMA locking_mode = NORMAL; PRAGMA schema_version; {_SMALL_CACHE}", again=False)
        self.end_visit()
        return "VIRTUAL" not in self._former_schema and "sqlite_stat" not in self._former_schema

    def reuse_for(self, name: str, number: int, image: bytes) -> bool:
        """Attaches to another object and gives True, or closes and gives False if its file is too different."""
        fits = False
        page_size = self.page_size
        try:
            next_counter = (int.from_bytes(self._counter) + 1) % 2**32
            self._point_at(name, number, image, next_counter.to_bytes(4))
            self.db.path = self.path
            self.db.last_id = 0
            if self.page_size == page_size and self.size <= _LARGE_FILE:
                self.db.run("PRAGMA locking_mode = EXCLUSIVE", again=False)
                fits = self._schema() == self._former_schema
                self._schema_version = self._first[_SCHEMA_VERSION]
                self.db.run(_FULL_CACHE, again=False)
        finally:
            if not fits:
                self.close()
        return fits

    def name_object(self, id: str, created_at: float) -> None:
        """Writes in a new object's file whose it is."""
        self.db.run("INSERT INTO _melee_object VALUES (?, ?, ?)", FORMAT, id, created_at, again=False)

    def check(self, *, deep: bool = False) -> None:
        """Raises unless the database is this object's. With `deep`, SQLite checks every page.

        A file of format 1 loses the tables whose rows went into the store.
        """
        db = self.db
        try:
            [(version, own_id)] = db.run("SELECT format, id FROM _melee_object")
        except (apsw.SQLError, ValueError) as error:
            raise WrongFile(db.path, f"is not an object's file: {error}") from error
        if own_id != self.name.partition("/")[2]:
            raise WrongFile(db.path, "is another object's file")
        if deep and (corruption := db.damage()):
            raise WrongFile(db.path, f"is corrupt ({corruption})")
        if version == 1:
            db.write("DROP TABLE _melee_jobs; DROP TABLE _melee_receipts")
            db.write("UPDATE _melee_object SET format = ?, suspension = NULL, projection = NULL, shape = NULL", FORMAT)

    def _schema(self) -> str:
        return str(self.db.run("SELECT group_concat(rootpage || coalesce(sql, name)) FROM sqlite_schema")[0][0])

    def _point_at(self, name: str, number: int, image: bytes, counter: bytes = bytes(4)) -> None:
        self.name = name
        self.number = number
        self.path = self.store.folder.object_path(name)
        self._wal = self.store.wal
        self._counter = counter  # SQLite's change counter as it last saw it. SQLite drops its cache if that changes
        self._dirty: dict[int, bytes] = {}
        self._recent: dict[int, bytes] = {}  # the last commit's pages, which a new object's first call will read
        self._forget_window()
        self._ahead = 8  # the number of pages that the last read asked for
        if image:
            self.page_size = PAGE_SIZE
            self._dirty = {at // PAGE_SIZE: image[at : at + PAGE_SIZE] for at in range(0, len(image), PAGE_SIZE)}
            self._first = self._dirty[0] = with_header(self._dirty[0], counter)
        else:
            self.page_size = self._open_file().page_size
            self._first = bytes(self.xRead(self.page_size, 0))
        self.size = int.from_bytes(self._first[28:32]) * self.page_size

    def _state(self) -> FileState:
        for state in self.store.files.states("WHERE number = ?", self.number):
            return state
        raise Outage("StorageError", f"{self.path} was deleted while it was being read.")

    def _open_file(self) -> FileState:
        """Opens the file, if it has pages that the store lacks. It tries again if a checkpoint changed it meanwhile."""
        state = self._state()
        while True:
            try:
                with disk_errors(self.path):
                    self._open_as(state)
                return state
            except WrongFile as wrong:
                self._close_file()
                tried, state = state, self._state()
                if state == tried:
                    self.store.note_damage(state.name, wrong.message)
                    raise
            except BaseException:
                self._close_file()
                raise

    def _open_as(self, state: FileState) -> None:
        if state.stamp is None:  # the store has every page, and yet a wrong file in the object's place is damage
            return self.store.files.verify(state)
        self.path, self._descriptor = self.store.files.find(state.name)
        if self._is_snapshot and self._descriptor is not None:  # so that no newer pages are copied to it
            _wait_for_lock(self._descriptor, self.path)
        state.verify(self.path, self._descriptor)

    def _close_file(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            if self._is_snapshot:
                system.lock_bytes(descriptor, "none", *SQLITE_LOCKS)
            os.close(descriptor)

    def _forget_window(self) -> None:
        """The *window* is the stored pages that were read last. They lie from `_start` to `_end` in the database."""
        self._window = _NO_WINDOW
        self._start = self._end = 0

    def _read(self, offset: int) -> None:
        """Fills the window with pages from `offset` on. It reads further ahead the longer the reads are sequential."""
        size = self.page_size
        first = offset // size
        is_sequential = 0 <= offset - self._end < 8 * size
        self._ahead = min(2 * self._ahead, _MOST_AHEAD) if is_sequential else 1
        # The store is read before the file, since a row that a checkpoint drops in between is in the file by then.
        rows: dict[int, bytes] = dict(self._run(READ_PAGES, self.number, first, first + self._ahead - 1))
        if self._staged:
            base = self._staged.layer << PAGE_BITS
            sql = "SELECT at - ?, data FROM pages WHERE at BETWEEN ? AND ?"
            rows.update(self._run(sql, base, base + first, base + first + self._ahead - 1))
        if first not in rows and self._descriptor is None:
            self._open_file()
        # Without the file, the window ends where the rows do. SQLite does not write a page that it has never used.
        if self._descriptor is None:
            count = next(n for n in itertools.count(1) if first + n not in rows)
        else:
            count = self._ahead
        window = bytearray(count * size)
        if self._descriptor is not None and len(rows) < count:
            try:
                system.read_into(self._descriptor, window, first * size)
            except OSError as error:
                raise storage_error(self.path, error) from error
        for number, page in rows.items():
            start = (number - first) * size
            if start < len(window):
                window[start : start + size] = page
        if first == 0:
            window[:size] = with_header(window[:size], self._counter)
        self._window = memoryview(window)
        self._start = first * size
        self._end = (first + count) * size

    def _stage(self, store: Store) -> None:
        """Moves a huge step's pages out of memory, into a layer that is nobody's until the step commits."""
        store.throttle()
        with store.lock:
            if store.wal is not self._wal:
                raise Outage("StorageError", f"{store.path} was opened anew during the step, after a failed sync.")
            if not self._staged:
                self._staged = StagedPages(store.write(store.layers.new_layer, None, awaited=False))
            staged = self._staged
            store.layers.staging.add(staged.layer)
            store.write(store.layers.put_pages, staged.layer, self._dirty, awaited=False)
        staged.pages.update(self._dirty)
        self._dirty = {}
        self._recent = {}
        self._forget_window()

    def end_step(self) -> bool:
        """Has SQLite write out its transaction, and says whether there are pages for the store to take."""
        db = self.db
        if db.begun:
            db.commit()
        db.has_put = False
        return bool(self._dirty or self._staged)

    def rewrites_one_row(self, store: Store) -> bool:
        return not self._staged and store.layers.has_row_for(self.number, self._dirty)

    def commit_to(self, store: Store) -> None:
        """Runs inside the store's transaction. `committed` follows if that succeeds."""
        store.layers.commit_pages(self.number, self._dirty, self._staged)

    def committed(self) -> None:
        if self._end:
            self._forget_window()
        self._recent, self._dirty = self._dirty, {}
        if self._staged:
            self._stop_staging()
        if self.size > _LARGE_FILE:
            self._choose_journal()

    def _stop_staging(self) -> None:
        if self._staged:
            with self.store.lock:
                cast(Store, self.store).layers.staging.discard(self._staged.layer)
            self._staged = None

    def _choose_journal(self) -> None:
        """The undo journal has each page that a step changes, so for a large object it is kept on disk."""
        if self.size > _LARGE_FILE and not self._is_large:
            self.db.run("PRAGMA journal_mode = TRUNCATE")
            self._is_large = True

    def end_visit(self) -> None:
        """Drops what is kept only during a visit: the pages that were read, and the file's descriptor."""
        if self._recent:
            self._recent = {}
        if self._end:
            self._forget_window()
        if self._descriptor is not None and not self._is_snapshot:
            self._close_file()

    def close(self) -> None:
        self._is_closed = True
        if hasattr(self, "db"):
            self.db.close()
            if self.db.corruption:
                self.store.note_damage(self.name, self.db.corruption)
        self._close_file()
        self._stop_staging()

    # What SQLite calls

    def xRead(self, amount: int, offset: int) -> bytes | memoryview:
        if self._dirty or self._recent:
            number, start = divmod(offset, self.page_size)
            page = self._dirty.get(number)
            if not page and number:  # the first page is read anew, to get the present change counter
                page = self._recent.get(number)
            if page:
                return page[start : start + amount]
        if not self._start <= offset < self._end:
            self._read(offset)
        offset -= self._start
        return self._window[offset : offset + amount]

    def xWrite(self, data: bytes, offset: int) -> None:
        page = bytes(data)
        if self._is_closed:  # a rollback that nobody will read
            return
        if offset == 0:
            self._counter = page[24:28]
            former, self._first = self._first, page
            if page[28:92] == former[28:92] and page[100:] == former[100:] and 0 not in self._dirty:
                self._forget_window()
                return  # only the change counter differs, which is not worth a row in the store
        self._dirty[offset // self.page_size] = page
        if offset >= self.size:
            self.size = offset + self.page_size
        if len(self._dirty) > _STAGED_PAGES and isinstance(self.store, Store):
            self._stage(self.store)

    def xTruncate(self, size: int) -> None:
        self.size = size
        self._dirty = {number: page for number, page in self._dirty.items() if number * self.page_size < size}

    def xFileSize(self) -> int:
        return self.size

    def xSectorSize(self) -> int:
        return 512

    def xFileControl(self, *_: object) -> bool:
        return False

    def xLock(self, *_: object) -> int:
        return 0

    xUnlock = xSync = xClose = xCheckReservedLock = xDeviceCharacteristics = xLock


def _wait_for_lock(descriptor: int, path: str) -> None:
    deadline = time.monotonic() + LOCK_MILLISECONDS / 1000
    while not system.lock_bytes(descriptor, "shared", *SQLITE_LOCKS):
        if time.monotonic() > deadline:
            raise Outage("StorageError", f"{path} is locked by another process, or by a long checkpoint.")
        time.sleep(0.002)


@contextlib.contextmanager
def object_snapshot(store: Store, name: str, *, deep: bool = False) -> Iterator[tuple[Snapshot, Database | None]]:
    """The store and one object's database as of one moment, for which no step is waited for or held up."""
    for tries_left in reversed(range(5)):
        with store.snapshot() as snapshot, contextlib.ExitStack() as cleanup:
            db = None
            try:
                for (number,) in snapshot.run("SELECT number FROM objects WHERE name = ?", name):
                    file = cleanup.enter_context(contextlib.closing(ObjectFile(snapshot, name, number)))
                    file.check(deep=deep)
                    db = file.db
            except WrongFile:
                if tries_left:  # a checkpoint may have come between the snapshot and the lock on the file
                    continue
                raise
            yield snapshot, db
            return
