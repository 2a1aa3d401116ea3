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
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import apsw

from .._base import Damaged, Error, Outage, open_descriptor, seen_by_users, system
from .._sqlite import Database, RunSql, disk_errors, is_transient, rows_if_made
from .folder import Folder
from .layout import FORMAT, RESTORE_PLAN, refuse_newer
from .object_files import LOST_FILE
from .schema import LOST_STORE, NEEDS_LOG, STORE_PAGE_SIZE, accepted_stamps
from .store_view import Snapshot

APP_DB = "app.db"  # its name among the damaged parts, where the others are objects
FURTHEST_CURSOR = "SELECT coalesce(max(position), 0) FROM _melee_cursors"
_LOG_END = "SELECT total(seq) FROM sqlite_sequence WHERE name = 'log'"
_SMALL_DATABASE = 2**22  # bytes, up to which every look checks each page. Beyond that, damage is found as it is met
_SHOWN_CAUSES = 10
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
    if system.open_files_stay_put:  # a virus scanner can keep the -shm in its place, at a clean close too
        return False
    log = f"{path}-wal"
    index = f"{path}-shm"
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


class _StoreHeader(NamedTuple):
    """What the store's main file states of itself, without its log. Both are 0 if it is no database."""

    application_id: int
    size: int


def store_header(path: str) -> _StoreHeader:
    with disk_errors(path), open_descriptor(path) as descriptor:
        header = system.read_at(descriptor, 100, 0)
    if not header.startswith(b"SQLite format 3\0"):
        return _StoreHeader(0, 0)
    return _StoreHeader(int.from_bytes(header[68:72]), int.from_bytes(header[28:32]) * STORE_PAGE_SIZE)


def _is_used_log(path: str) -> bool:
    """Whether a file starts as a log does, and has room for a commit. No crash takes that from a synced log."""
    with disk_errors(path), contextlib.suppress(FileNotFoundError), open_descriptor(path) as descriptor:
        return system.read_at(descriptor, 3, 0) == b"\x37\x7f\x06" and os.fstat(descriptor).st_size > STORE_PAGE_SIZE
    return False


def refuse_lost_log(folder: Folder) -> None:
    """This must come before SQLite opens the store, which would make a new log."""
    path = folder / "store.sqlite"
    if has_lone_shm(folder, path) or (
        not _is_used_log(f"{path}-wal") and store_header(path).application_id & NEEDS_LOG
    ):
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
        if not folder.owner():  # or an owner has come meanwhile, and changed the files as they were being compared
            raise
    with folder.open_untouched(folder / "store.sqlite") as db:
        yield Snapshot(folder, db)


# app.db


class AppStamp(NamedTuple):
    """The row of `_melee_stamp` in app.db. A stamp starts with a count, so stamps sort by their age."""

    stamp: str = ""
    in_main_file: str | None = None  # the stamp that its main file had when this one was written, if that is known

    @classmethod
    def of(cls, db: Database) -> Self:
        return next(map(cls._make, rows_if_made(db.run, "_melee_stamp")), cls())

    @classmethod
    def of_main_file(cls, path: str) -> str | None:
        """The stamp that app.sqlite has without its log, or None if that cannot be told.

        A checkpoint that is under way, or that lost power has torn, can make the stamp unreadable or garble it.
        """
        flags = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
        with contextlib.suppress(apsw.Error, Outage, TypeError, UnicodeDecodeError):
            connection = apsw.Connection(f"{Path(path).as_uri()}?immutable=1", flags)
            with contextlib.closing(Database(path, connection)) as db:
                stamp = cls.of(db).stamp
                if re.fullmatch(r"([0-9]{15}-[0-9a-f]{12})?", stamp):
                    return stamp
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
        return cls(frozenset(map(str, accepted_stamps(run, "app"))), run(_LOG_END)[0][0], was_corrupt)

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
            stamps_before = before.stamps if before else None
            stamps_now = asked.stamps if asked else None
            if stamps_before == stamps_now:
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
        [(read,)] = db.run(FURTHEST_CURSOR)
        own = AppStamp.of(db)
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


def without_ways_out(cause: str) -> str:
    return cause.partition(LOST_FILE)[0].partition(LOST_APP_DB)[0].partition(LOST_STORE)[0].strip()


def damage_text(causes: Sequence[str]) -> str:
    """The first few causes, each on a line of its own."""
    lines = list(causes[:_SHOWN_CAUSES])
    if len(causes) > _SHOWN_CAUSES:
        lines.append(f"and {len(causes) - _SHOWN_CAUSES:,} more.")
    return "\n  ".join(lines)
