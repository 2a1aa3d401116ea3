"""Finds what is missing from a data folder, or does not belong in it.

A data folder is *whole* when its parts are all there, and are of one moment. This is the one definition of that,
which opening, `status`, `check`, a backup and a restore all ask. The store says what the other parts must be:

    the store          is not corrupt, has its log if it needs one, and has a main file that this log can follow
    app.db             is there if it ever was, is not corrupt, and has its own log and a stamp that the store accepts
    an object's file   has a stamp and a size that the store accepts, and has not been found corrupt
    any other file     does not stand in the place of an object that the store lacks

Looking leaves a damaged part as it is, so a refusal lasts until an operator acts.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import apsw

from .._base import BATCH, Damaged, Error, Outage, is_out_of_descriptors, open_descriptor, seen_by_users
from .._sqlite import Database, RunSql, disk_errors, is_transient, rows_if_made, storage_error
from .folder import Folder
from .layout import FORMAT, RESTORE_PLAN, refuse_newer
from .object_files import LOST_FILE, FileState, WrongFile
from .pages import object_snapshot
from .schema import LOST_STORE, NEEDS_LOG, STORE_PAGE_SIZE, accepted_stamps
from .store import Snapshot, Store, StoreView

APP_DB = "app.db"  # its name among the damaged parts, where the others are objects
FURTHEST_CURSOR = "SELECT coalesce(max(position), 0) FROM _melee_cursors"
_LOG_END = "SELECT total(seq) FROM sqlite_sequence WHERE name = 'log'"
_SMALL_DATABASE = 2**22  # bytes, up to which every look checks each page. In a larger one, damage is found as it is met
FILES_EACH_SECOND = 250  # that a server looks at in the background
FILES_AT_ONCE = 5000  # that a server looks at for `status`
LOST_APP_DB = (
    "Put the right one back, put back a backup with `melee restore DIR`, "
    "or go on with what is there by `melee reindex --from-files`."
)


@seen_by_users
class LostStore(Error):
    """The store is missing or corrupt."""


@seen_by_users
class LostLog(LostStore):
    """The store's log is missing, or belongs to another moment. The store's main file may be sound."""


def has_lone_shm(folder: Folder, path: str) -> bool:
    """Whether a database's log has been deleted. SQLite makes the -shm after the -wal, and deletes it before."""
    log, index = f"{path}-wal", f"{path}-shm"
    # Another process may be opening the database just now, so the log is looked for again.
    return not folder.exists(log) and folder.exists(index) and not folder.exists(log)


def _refuse_corrupt(db: Database, *, deep: bool) -> None:
    if (deep or os.path.getsize(db.path) < _SMALL_DATABASE) and (corruption := db.damage()):
        raise apsw.CorruptError(corruption)


@contextlib.contextmanager
def _looking_at(folder: Folder, path: str, damaged: Callable[[str], Error]) -> Iterator[Database]:
    """Opens a database untouched, at one moment. If it proves corrupt, `damaged` makes the error from a sentence."""
    had_log = folder.exists(f"{path}-wal")
    try:
        with folder.open_untouched(path) as db:
            db.begin()
            yield db
    except (Outage, apsw.Error) as error:
        if is_transient(error) or isinstance(error, Damaged):
            raise
        if not had_log:  # SQLite has made these, and leaves them beside a corrupt file
            for suffix in ("-shm", "-wal"):
                Path(path + suffix).unlink(missing_ok=True)
        raise damaged(f"{path} is corrupt ({error.__cause__ or error}).") from None


# The store


def store_header(path: str) -> tuple[int, int]:
    """The application_id and the size that the store's main file gives for itself, without its log."""
    with disk_errors(path), open_descriptor(path) as descriptor:
        header = os.pread(descriptor, 100, 0)
    if not header.startswith(b"SQLite format 3\0"):
        return 0, 0
    return int.from_bytes(header[68:72]), int.from_bytes(header[28:32]) * STORE_PAGE_SIZE


def _is_used_log(path: str) -> bool:
    """Whether a file starts as a log does, and has room for a commit. No crash takes that from one that was synced."""
    with disk_errors(path), contextlib.suppress(FileNotFoundError), open_descriptor(path) as descriptor:
        return os.pread(descriptor, 3, 0) == b"\x37\x7f\x06" and os.fstat(descriptor).st_size > STORE_PAGE_SIZE
    return False


def refuse_lost_log(folder: Folder) -> None:
    """It must come before SQLite opens the store, which would make a new log."""
    path = folder / "store.sqlite"
    if has_lone_shm(folder, path) or (not _is_used_log(f"{path}-wal") and store_header(path)[0] & NEEDS_LOG):
        raise LostLog(
            f"{path}-wal is missing or has been wiped, and the latest changes may be gone with it. {LOST_STORE}"
        )


def refuse_lost_store(folder: Folder, *, deep: bool = False) -> None:
    """Raises `LostStore` unless the store is whole. This process must not have it open."""
    path = folder / "store.sqlite"
    if not folder.exists(path):
        raise LostStore(f"{path} is missing, and it holds the timers, messages and latest changes. {LOST_STORE}")
    refuse_lost_log(folder)
    application_id, stated_size = store_header(path)
    with _looking_at(folder, path, lambda problem: LostStore(f"{problem} {LOST_STORE}")) as db:
        refuse_newer(path, db.run("PRAGMA user_version")[0][0])
        accepted = accepted_stamps(db.run, "store") or {0: 0}
        if stated_size and application_id >> 1 not in accepted:
            raise LostLog(f"{path} and its -wal are of different moments. {LOST_STORE}")
        if os.path.getsize(path) < min(stated_size, *accepted.values()):
            raise apsw.CorruptError("it has been cut short")
        for table in ("objects", "jobs", "receipts", "log", "layers", "pages", "moves"):
            db.run(f"SELECT 1 FROM {table} LIMIT 1")
        _refuse_corrupt(db, deep=deep)


@contextlib.contextmanager
def store_from_outside(folder: Folder) -> Iterator[Snapshot]:
    """The store, for a process that need not own the folder. An owner has already seen that the store is whole."""
    try:
        if not folder.owner():
            refuse_lost_store(folder)
    except LostStore:
        if not folder.owner():  # or one has come meanwhile, and changed the files as they were being compared
            raise
    with folder.open_untouched(folder / "store.sqlite") as db:
        yield Snapshot(folder, db)


# app.db


class AppStamp(NamedTuple):
    """The row of `_melee_stamp` in app.db. A stamp starts with a count, so later ones sort after earlier ones."""

    stamp: str = ""
    in_main_file: str | None = None  # the stamp that its main file had when this one was written, if that is known

    @classmethod
    def of(cls, db: Database) -> Self:
        return next(map(cls._make, rows_if_made(db.run, "_melee_stamp")), cls())

    @classmethod
    def of_main_file(cls, path: str) -> str | None:
        """The stamp that app.sqlite has without its log. A checkpoint that is under way can make that unreadable."""
        flags = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
        with contextlib.suppress(apsw.Error, Outage, TypeError):
            connection = apsw.Connection(f"{Path(path).as_uri()}?immutable=1", flags)
            with contextlib.closing(Database(path, connection)) as db:
                return str(cls.of(db).stamp)
        return None

    def can_follow(self, main_file: str | None) -> bool:
        return main_file is None or self.in_main_file is None or self.in_main_file <= main_file <= self.stamp

    def next(self, main_file: str | None) -> AppStamp:
        is_behind = main_file is not None and main_file <= self.stamp  # just after a restore it may be ahead
        count = int(max(self.stamp, main_file or "")[:15] or 0) + 1
        return AppStamp(f"{count:015}-{os.urandom(6).hex()}", main_file if is_behind else None)

    def write_to(self, db: Database) -> None:
        db.run("CREATE TABLE IF NOT EXISTS _melee_stamp (stamp, in_main_file); DELETE FROM _melee_stamp")
        db.run("INSERT INTO _melee_stamp VALUES (?, ?)", *self)


class AppDbTerms(NamedTuple):
    """What the store asks of app.db."""

    stamps: frozenset[str]  # that it may have. There are none if the store has never known of an app.db
    log_end: float  # which no consumer can have read beyond
    was_corrupt: bool  # if so, every page has to be sound

    @classmethod
    def of(cls, run: RunSql) -> Self:
        was_corrupt = bool(rows_if_made(run, "damage", f"WHERE name = '{APP_DB}'"))
        return cls(frozenset(accepted_stamps(run, "app")), run(_LOG_END)[0][0], was_corrupt)

    def accepts(self, stamp: AppStamp) -> bool:
        return stamp.stamp in (self.stamps or {""})

    @classmethod
    def of_folder(cls, folder: Folder) -> Self | None:
        """For a process that does not own the folder. None while there is no store to ask."""
        if folder.check_format() != FORMAT or folder.exists(folder / RESTORE_PLAN):
            return None
        with store_from_outside(folder) as store:
            return cls.of(store.run)


def _lost_app_db(problem: str) -> Damaged:
    return Damaged(f"{problem} {LOST_APP_DB}")


def refuse_lost_app_db(folder: Folder, terms: Callable[[], AppDbTerms | None], *, deep: bool = False) -> None:
    """Raises `Damaged` unless app.db is whole. It looks again if the owner changed the store's terms meanwhile."""
    asked = terms()
    while True:
        try:
            return _compare_app_db(folder, asked, terms, deep)
        except Damaged:
            before, asked = asked, terms()
            if (before and before.stamps) == (asked and asked.stamps):
                raise


def _compare_app_db(
    folder: Folder, asked: AppDbTerms | None, terms: Callable[[], AppDbTerms | None], deep: bool
) -> None:
    path = folder / "app.sqlite"
    has_traces = (asked and asked.stamps) or folder.exists(f"{path}-wal") or folder.exists(f"{path}-shm")
    if not folder.exists(path):
        if has_traces:
            raise _lost_app_db(f"{path} is missing, and it held app.db.")
        return
    if has_lone_shm(folder, path):
        raise _lost_app_db(f"{path}-wal is missing, and the latest changes to app.db may be gone with it.")
    with _looking_at(folder, path, _lost_app_db) as db:
        [(read,)], own = db.run(FURTHEST_CURSOR), AppStamp.of(db)
        if not own.can_follow(AppStamp.of_main_file(path)):
            raise _lost_app_db(f"{path} and its -wal are of different moments.")
        # The log's end is asked for after the cursors, since both may be moving on.
        if asked and (not asked.accepts(own) or read > (terms() or asked).log_end):
            raise _lost_app_db(f"{path} is older or newer than the store, or belongs to another folder.")
        _refuse_corrupt(db, deep=deep or bool(asked and asked.was_corrupt))


def app_db_damage(folder: Folder, terms: Callable[[], AppDbTerms | None], *, deep: bool = False) -> str | None:
    try:
        refuse_lost_app_db(folder, terms, deep=deep)
    except Damaged as damaged:
        return damaged.message
    return None


# The objects' files


class Survey:
    """Goes round the objects' files, a few at a time, and keeps `store.damage` true. Any thread may use it."""

    FILES_EACH_SECOND = 250  # that a server looks at in the background
    FILES_AT_ONCE = 5000  # that a server looks at for `status`

    def __init__(self, store: Store) -> None:
        self._store = store
        self._last = 0  # the number of the object at which the round has arrived

    def look(self, count: int = 2**62, *, deep: bool = False) -> None:
        """Looks at the next `count` files. If there are no more than that in all, it looks at every one."""
        last, left = self._last, count
        while left:
            sql = "WHERE number > ? ORDER BY number LIMIT ?"
            if not (states := self._store.files.states(sql, last, min(left, BATCH))):
                return self._end_round(count, deep)
            for state in states:
                self._examine(state, deep)
            last, left = states[-1].number, left - len(states)
        self._last = last

    def _end_round(self, count: int, deep: bool) -> None:
        was_partial, self._last = bool(self._last), 0
        if was_partial:
            self.look(count, deep=deep)
        if not was_partial or self._last:  # or that look has ended another round, and done this
            self.look_again(count)
            for name in self._store.files.unknown_names():
                self._examine_name(name)

    def look_again(self, count: int) -> None:
        """Looks at files that are known to be damaged, since they may have been put right."""
        for name in list(self._store.damage)[:count]:
            if name != APP_DB:
                self._examine_name(name)

    def confirm(self, parts: Iterable[str]) -> None:
        """Looks at every page of the parts in which a check or a backup has found damage."""
        for part in parts:
            if part == APP_DB:
                self._examine_app_db(deep=True)
            else:
                self._examine_name(part, deep=True)

    def _examine_app_db(self, *, deep: bool) -> None:
        terms = functools.partial(AppDbTerms.of, self._store.run)
        self._store.note_damage(APP_DB, app_db_damage(self._store.folder, terms, deep=deep))

    def _examine_name(self, name: str, *, deep: bool = False) -> None:
        for state in self._store.files.states("WHERE name = ?", name):
            return self._examine(state, deep)
        unknown = self._store.files.unknown(name)
        self._store.note_damage(name, unknown.message if unknown else None)

    def _examine(self, state: FileState, deep: bool) -> None:
        """A file that was damaged is whole again only if every page is."""
        store, cause = self._store, None
        try:
            store.files.verify(state)
            if deep or state.name in store.damage:
                with object_snapshot(store, state.name, deep=True):
                    pass
        except OSError as error:
            if is_out_of_descriptors(error):
                return
            cause = storage_error(store.folder.object_path(state.name), error).message
        except Outage as outage:
            if is_transient(outage):
                return
            cause = outage.message
        # If a checkpoint, a rename or a deletion came meanwhile, then the look proves nothing.
        if cause is None or store.files.states("WHERE number = ?", state.number) == [state]:
            store.note_damage(state.name, cause)

    def damage(self, count: int = 2**62, *, deep: bool = False) -> dict[str, str]:
        """Every part that is known to be damaged after a `look`, with the cause."""
        self.look(count)
        self._examine_app_db(deep=deep)
        return dict(sorted(self._store.damage.copy().items(), key=lambda part: part[0] != APP_DB))


def without_ways_out(cause: str) -> str:
    return cause.partition(LOST_FILE)[0].partition(LOST_APP_DB)[0].partition(LOST_STORE)[0].strip()


def damage_text(causes: Sequence[str]) -> str:
    """The first few causes, each on a line of its own."""
    more = [f"and {len(causes) - 10:,} more."] if len(causes) > 10 else []
    return "\n  ".join([*causes[:10], *more])


def unknown_file(store: StoreView, name: str) -> WrongFile | None:
    return store.files.unknown(name)


def names_with_unknown_files(store: StoreView) -> list[str]:
    return store.files.unknown_names()
