"""One SQLite connection.

Users' SQL runs under a guard, and ours does not.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NoReturn, Protocol, Self, cast

import apsw

from .._base import LOCK_MILLISECONDS, Error, Outage, ctypes, seen_by_users, system
from .outages import DISK_ERRORS, disk_errors, storage_error
from .parameters import PARAMETER_ERRORS, nan_error, reword_parameter_error

_OUR_PRAGMAS = {
    *("checkpoint_fullfsync", "fullfsync", "journal_mode", "locking_mode", "query_only", "schema_version"),
    *("synchronous", "writable_schema"),
}
_PROCESS_PRAGMAS = {"data_store_directory", "hard_heap_limit", "soft_heap_limit", "temp_store_directory"}
_HARMLESS = {apsw.SQLITE_READ, apsw.SQLITE_SELECT, apsw.SQLITE_FUNCTION, apsw.SQLITE_ANALYZE, apsw.SQLITE_REINDEX}
_ROW_CHANGES = {apsw.SQLITE_INSERT, apsw.SQLITE_UPDATE, apsw.SQLITE_DELETE}
# SQLite authorizes only as it prepares. apsw caches by text and flags, so this keeps users from reusing our statements.
_USERS_FLAG = apsw.SQLITE_PREPARE_PERSISTENT


_NAME_OF_COLUMN = operator.itemgetter(0)
_KEPT_READERS = 4  # idle connections in a pool
_VACUUM_ADVICE = 'Run it by itself, as `melee sql --write CLASS ID VACUUM` or app.db.run("VACUUM").'

_Guard = Literal["step", "migration", "edit"]  # whose SQL it is. An edit is an operator's


class RunSql(Protocol):
    """Runs SQL of ours on some database, and gives the rows."""

    def __call__(self, sql: str, /, *params: object) -> list[tuple[Any, ...]]: ...


@seen_by_users
class OnlyReads(Error):
    """A write was tried where only reading is allowed."""


def _columns(cursor: apsw.Cursor) -> list[str]:
    return list(map(_NAME_OF_COLUMN, cursor.get_description()))


def _distinct_columns(cursor: apsw.Cursor) -> list[str]:
    """A second column of one name becomes name:1, as in a view of SQLite's."""
    names: dict[str, None] = {}
    for name in _columns(cursor):
        choices = (f"{name}:{count}" if count else name for count in itertools.count())
        names[next(choice for choice in choices if choice not in names)] = None
    return list(names)


class Database:
    """A connection, used by one thread at a time. Only its `interrupt` may come from another."""

    if_corrupt = ""  # the advice that an error gives if the database proves corrupt
    has_own_state = False  # whether users' SQL may have changed the connection itself
    corruption: str | None = None  # the error's message, once SQLite has found the database corrupt

    def __init__(self, path: str, connection: apsw.Connection) -> None:
        self.path = path
        self.connection = connection
        # `run` reuses this, since making a cursor is a third of a small statement's cost.
        self._cursor = connection.cursor()
        self.begun = False
        self.last_id = 0  # the row id of users' last insert
        self.suspect = False  # whether the disk has failed it, so that it is best opened anew
        self._guard: _Guard | None = None
        self._refusal = ""
        connection.config(apsw.SQLITE_DBCONFIG_ENABLE_FKEY, 1)

    @classmethod
    def open(cls, path: str, synchronous: str, vfs: str | None = None) -> Self:
        """Opens a file that exists."""
        with disk_errors(path):
            db = cls(path, apsw.Connection(path, flags=apsw.SQLITE_OPEN_READWRITE, vfs=vfs))
        try:
            if db.connection.readonly("main"):  # SQLite would go on, and make a -wal that is read-only too
                raise Outage("StorageError", f"{path}: the file is read-only")
            db.connection.set_busy_timeout(LOCK_MILLISECONDS)
            db.run(f"PRAGMA synchronous = {synchronous}; {system.sqlite_sync_pragmas}", again=False)
        except BaseException:
            db.close(checkpoint=False)
            raise
        return db

    @classmethod
    def in_memory(cls, name: str = ":memory:", tables: str = "") -> Self:
        db = cls(name, apsw.Connection(":memory:"))
        db.run(tables)
        return db

    def overwrite(self, source: Database, once_locked: Callable[[], None] = lambda: None) -> None:
        """Makes this a copy of another database, in one transaction."""
        with disk_errors(self.path):
            backup = self.connection.backup("main", source.connection, "main")
            try:
                backup.step(0)
                once_locked()
                backup.step()
            finally:
                backup.finish()  # which raises a step's error again, and only now with its message

    def damage(self) -> str | None:
        """The first thing that SQLite's own check finds wrong."""
        found: str = self.run("PRAGMA quick_check(1)")[0][0]
        return None if found == "ok" else found.rpartition("\n")[2]

    def vacuum(self) -> None:
        """Rebuilds the database without its free pages. Its page size stays, whatever a pragma has asked for."""
        [(page_size,)] = self.run("PRAGMA page_size")
        self.run(f"PRAGMA page_size = {page_size}; VACUUM", again=False)

    def image(self) -> bytes:
        """A database in memory, as the bytes of a file in WAL mode."""
        data = self.connection.serialize("main")
        return data[:18] + b"\2\2" + data[20:]  # the header's write and read versions

    def run(self, sql: str, *params: Any, again: bool = True) -> list[tuple[Any, ...]]:
        """Runs SQL of ours. What will not be run `again` is not kept prepared, which takes memory."""
        try:
            return self._cursor.execute(sql, params, can_cache=again).fetchall()
        except DISK_ERRORS as error:
            self._raise_disk_fault(error)

    def define(self, name: str, function: Callable[[str], str]) -> None:
        """Lets SQL call a function, whose results must not change during one statement."""
        self.connection.create_scalar_function(name, cast("apsw.ScalarProtocol", function), 1, deterministic=True)

    def run_many(self, sql: str, rows: Iterable[tuple[Any, ...]]) -> None:
        try:
            self.connection.executemany(sql, rows)
        except DISK_ERRORS as error:
            self._raise_disk_fault(error)

    def stream(self, sql: str, *params: Any) -> Iterator[tuple[Any, ...]]:
        """Gives the rows of our query one by one, for when they may be too many to hold."""
        try:
            yield from self.connection.execute(sql, params)
        except DISK_ERRORS as error:
            self._raise_disk_fault(error)

    def _raise_disk_fault(self, error: BaseException) -> NoReturn:
        # A virtual table calls itself corrupt when it is misused, as by a wrong 'delete' on an FTS5 index.
        if getattr(error, "extendedresult", None) == apsw.SQLITE_CORRUPT_VTAB:
            error.args = (f"{error}. A virtual table disagrees with what was written to it. Is a 'delete' wrong?",)
            raise error
        self.suspect = True
        outage = storage_error(self.path, error, self.if_corrupt)
        if isinstance(error, apsw.CorruptError | apsw.NotADBError):
            self.corruption = outage.message
        raise outage from error

    def write(self, sql: str, *params: object) -> list[tuple[Any, ...]]:
        self.begin()
        return self.run(sql, *params)

    def begin(self, how: str = "BEGIN") -> None:
        if not self.begun:
            self.run(how)
            self.begun = True
        elif not self.connection.in_transaction:  # from here on, each write would commit by itself
            raise Error("A failed statement (such as INSERT OR ROLLBACK) rolled back the whole transaction.")

    def wrote(self) -> bool:
        if not self.begun:
            return False
        self.begin()  # which raises if a failed statement has rolled the transaction back
        return self.connection.txn_state() == apsw.SQLITE_TXN_WRITE

    def commit(self) -> None:
        if self.begun:
            self.begin()  # which raises if a failed statement has rolled the transaction back
            self.run("COMMIT")
            self.begun = False

    def rollback(self) -> None:
        self.begun = False
        self._guard = None  # a Ctrl-C may have left the guard up
        if self.connection.in_transaction:
            self.run("ROLLBACK")

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            self.begin("BEGIN IMMEDIATE")
            yield
            self.commit()
        finally:
            self.rollback()

    def close(self, *, checkpoint: bool = True) -> None:
        """Closes, whatever state the disk is in."""
        with contextlib.suppress(apsw.Error):
            if not checkpoint:
                self.connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
            self.connection.close(True)

    def execute(
        self,
        sql: str,
        params: Sequence[Any] = (),
        *,
        limit: int | None = None,
        reader: str | None = None,
        guard: _Guard = "step",
    ) -> list[dict[str, Any]]:
        """Runs users' SQL, and gives up to `limit` rows. `reader` names who runs it, if it may only read."""
        bindings = params[0] if len(params) == 1 and isinstance(params[0], (dict, tuple)) else params
        for param in bindings.values() if isinstance(bindings, dict) else bindings:
            if param != param:
                raise nan_error(bindings)
        connection = self.connection
        if connection.authorizer is None:  # not before, since it slows the preparing of our own SQL
            connection.authorizer = self._authorize
        cursor = connection.cursor()
        if reader:
            cursor.exec_trace = functools.partial(self._refuse_writes, reader)
        connection.set_last_insert_rowid(self.last_id)  # so that our own inserts never show
        self._guard = guard
        try:
            cursor.execute(sql, bindings, prepare_flags=_USERS_FLAG, can_cache=guard == "step")
            names_of = _distinct_columns if guard == "edit" else _columns
            return self._rows(cursor, limit, names_of, several=";" in sql.rstrip("; \n"))
        except apsw.AuthError:
            raise Error(self._refusal) from None
        except PARAMETER_ERRORS as error:
            reword_parameter_error(error, sql, bindings)
            raise
        except apsw.SQLError as error:
            if "cannot VACUUM" in str(error):
                error.args = (f"{error}. {_VACUUM_ADVICE}",)
            raise
        except DISK_ERRORS as error:
            if isinstance(error, apsw.FullError) and self._is_at_own_limit():
                error.args = (
                    "The database is at a limit of its own: an AUTOINCREMENT is spent, or max_page_count is met.",
                )
                raise
            self._raise_disk_fault(error)
        finally:
            cursor.close(True)
            self._guard = None
            self.last_id = connection.last_insert_rowid()

    def _is_at_own_limit(self) -> bool:
        """Whether SQLite's "database or disk is full" is about a limit that users' SQL has set or met."""
        is_spent = rows_if_made(self.run, "sqlite_sequence", f"WHERE seq = {2**63 - 1}")
        return bool(is_spent) or self.run("PRAGMA max_page_count")[0][0] < 2**30 - 1

    @staticmethod
    def _rows(
        cursor: apsw.Cursor, limit: int | None, names_of: Callable[[apsw.Cursor], list[str]], *, several: bool
    ) -> list[dict[str, Any]]:
        try:
            names = names_of(cursor)
        except apsw.ExecutionCompleteError:
            return []
        must_finish = several or not cursor.is_readonly
        wanted = cursor if limit is None else itertools.islice(cursor, limit)
        if several:
            rows = [dict(zip(names_of(cursor), row, strict=True)) for row in wanted]
        else:
            rows = list(map(dict, map(zip, itertools.repeat(names), wanted)))
        if must_finish:  # a write ends, and the statements after it run, only once its rows are read
            for _ in cursor:
                pass
        return rows

    @staticmethod
    def _refuse_writes(reader: str, cursor: apsw.Cursor, sql: str, bindings: object) -> bool:
        if not cursor.is_readonly:
            raise OnlyReads(f"{reader} may only read, and this writes: {sql.strip()[:80]}")
        return True

    def _authorize(self, action: int, first: str | None, second: str | None, schema: str | None, *_: object) -> int:
        if self._guard is None or action in _HARMLESS:
            return apsw.SQLITE_OK
        first = (first or "").lower()
        second = (second or "").lower()
        self.has_own_state |= action == apsw.SQLITE_PRAGMA or schema == "temp"
        if action == apsw.SQLITE_TRANSACTION:
            self._refusal = f"SQL cannot {first.upper()}: melee owns the transaction. Use `with transaction():`."
        elif action == apsw.SQLITE_SAVEPOINT and self._guard != "migration":
            # A rollback to a savepoint would leave the timer and outbox behind.
            verb = {"begin": "SAVEPOINT", "release": "RELEASE"}.get(first, "ROLLBACK TO")
            self._refusal = f"SQL cannot {verb}: melee owns the transaction. Use `with transaction():`, which nests."
        elif action == apsw.SQLITE_PRAGMA:
            if first not in _OUR_PRAGMAS | _PROCESS_PRAGMAS or not second:
                return apsw.SQLITE_OK
            why = "melee's promises depend on it" if first in _OUR_PRAGMAS else "it would hold for every object"
            self._refusal = f"SQL cannot set PRAGMA {first}: {why}."
        elif action in (apsw.SQLITE_ATTACH, apsw.SQLITE_DETACH):
            self._refusal = "SQL cannot ATTACH another database: a transaction covers one file."
        elif self._guard != "step" and first == "_melee_values" and action in _ROW_CHANGES:
            return apsw.SQLITE_OK
        elif first.startswith("_melee_") or second.startswith("_melee_"):
            self._refusal = "SQL cannot change what is named _melee_*: those tables are melee's own."
        else:
            return apsw.SQLITE_OK
        # Migration scripts often have their own BEGIN, COMMIT and pragmas. They are skipped, since we supply those.
        if self._guard == "migration" and first in ("begin", "commit", "journal_mode", "synchronous"):
            return apsw.SQLITE_IGNORE
        return apsw.SQLITE_DENY

    def user_schema(self, kind: str, schema: str = "main") -> list[str]:
        """The names of users' tables, views or triggers."""
        theirs = "name NOT GLOB '_melee_*' AND name NOT GLOB 'sqlite_*'"
        rows = self.run(f"SELECT name FROM {schema}.sqlite_schema WHERE type = ? AND {theirs}", kind)
        return [name for (name,) in rows]

    def drop_user_schema(self) -> None:
        self.write("PRAGMA defer_foreign_keys = ON; DELETE FROM _melee_migrations")
        doomed = deque(
            f"DROP {kind} IF EXISTS {schema}.{sql_identifier(name)}"
            for kind, schema in itertools.product(("trigger", "view", "table"), ("temp", "main"))
            for name in self.user_schema(kind, schema)
        )
        tries = len(doomed) ** 2
        while doomed:
            try:
                self.write(doomed[0])
                doomed.popleft()
            except (apsw.ConstraintError, apsw.SQLError):
                tries -= 1
                if tries < 0:
                    raise
                doomed.rotate(-1)  # its children have to go first


def rows_if_made(run: RunSql, table: str, rest: str = "") -> list[tuple[Any, ...]]:
    """The rows of a table of ours that is made at its first use."""
    is_made = run("SELECT 1 FROM sqlite_schema WHERE name = ?", table)
    return run(f"SELECT * FROM {table} {rest}") if is_made else []


def sql_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def never_free(thing: object) -> None:
    """Leaks a reference, so that a forked child never closes its parent's databases, even as it exits.

    Closing could checkpoint from stale state, or wait for a lock of SQLite's that another thread held at the fork.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((thing, apsw)))


class ReaderPool:
    """Connections that only read a database, a few of which are kept. A thread owns what it has taken."""

    def __init__(self, connect: Callable[[], Database]) -> None:
        self._connect = connect
        self._idle: list[Database] = []

    @contextlib.contextmanager
    def one(self) -> Iterator[Database]:
        idle = self._idle
        try:
            db = idle.pop()
        except IndexError:
            db = self._connect()
        try:
            yield db
        finally:
            db.rollback()
            if len(idle) < _KEPT_READERS and idle is self._idle:
                idle.append(db)
            else:
                db.close(checkpoint=False)

    def close(self) -> None:
        """The connections that are in use are closed as they come back."""
        idle, self._idle = self._idle, []
        with contextlib.suppress(IndexError):
            while True:  # another thread may be taking one just now
                idle.pop().close(checkpoint=False)


@functools.cache
def empty_image(tables: str) -> bytes:
    with contextlib.closing(Database.in_memory(tables=tables)) as db:
        return db.image()
