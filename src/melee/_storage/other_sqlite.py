"""Keeps Python's own `sqlite3` from writing to a database that melee has open.

Python's `sqlite3` and apsw are two copies of SQLite. Each keeps writers apart with locks that belong to the whole
process, so in one process neither sees the other's locks, and one overwrites the other's commits. Nothing on our side
can keep that copy out. So `sqlite3.connect` is wrapped, and its connections only read a database that melee has open.
"""

from __future__ import annotations

import functools
import os
import sys
import types
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

import apsw

from .._base import sqlite3
from .._turns import open_hosts
from .folder import Folder

_OTHER_SQLITE = (
    "Python's sqlite3 cannot write to {} in a process where melee has that data open, since two copies of SQLite "
    "would overwrite each other's commits. Write with app.db, or from another process."
)
_ONLY_READING = {apsw.SQLITE_SELECT, apsw.SQLITE_READ, apsw.SQLITE_FUNCTION, apsw.SQLITE_RECURSIVE, apsw.SQLITE_PRAGMA}
_ONLY_READING |= {apsw.SQLITE_TRANSACTION, apsw.SQLITE_SAVEPOINT}


def _is_open_here(path: str) -> bool:
    folders: list[Folder] = [vars(host)["folder"] for host in open_hosts[:]]
    return any(os.path.realpath(folder.path) == path for folder in folders)


def _shared_database(database: object) -> str | None:
    """The real path of what `sqlite3.connect` is given, if it has the name of app.db's file or the store's."""
    if not isinstance(database, str | bytes | os.PathLike):
        return None
    path = os.fsdecode(database)
    if path.startswith("file:"):
        path = os.fsdecode(unquote_to_bytes(urlsplit(path).path))
    path = os.path.realpath(path)
    return path if os.path.basename(path) in ("app.sqlite", "store.sqlite") else None


def _explaining_subclass(base: type, reason: str) -> Any:
    """A class of connections or cursors whose error for a refused statement gives the reason."""

    def explaining(method: Callable[..., object]) -> Callable[..., object]:
        def execute(*args: object) -> object:
            try:
                return method(*args)
            except sqlite3.DatabaseError as error:
                if getattr(error, "sqlite_errorcode", None) == apsw.SQLITE_AUTH:
                    error.args = (reason,)
                raise

        return execute

    names = "execute", "executemany", "executescript"
    return type(base.__name__, (base,), {name: explaining(getattr(base, name)) for name in names})


def _connect_to_read(connect: Callable[..., Any], path: str, *args: object, **named: Any) -> object:
    def authorize(action: int, table: str | None, _: object, schema: str | None, *rest: object) -> int:
        # SQLite asks about an update of its schema's table as it opens a virtual table.
        is_harmless = action in _ONLY_READING or schema == "temp" or (table or "").startswith("sqlite_")
        return apsw.SQLITE_OK if is_harmless or not _is_open_here(os.path.dirname(path)) else apsw.SQLITE_DENY

    reason = _OTHER_SQLITE.format(path)
    factory = named["factory"] = _explaining_subclass(named.get("factory", sqlite3.Connection), reason)
    factory.cursor = functools.partialmethod(factory.cursor, factory=_explaining_subclass(sqlite3.Cursor, reason))
    connection = connect(*args, **named)
    connection.set_authorizer(authorize)
    return connection


@functools.cache
def guard_against_sqlite3() -> None:
    """Wraps `sqlite3.connect`, wherever the program has imported it. Connections to other files are not changed."""
    connect = sqlite3.connect

    @functools.wraps(connect)
    def guarded(*args: Any, **named: Any) -> object:
        path = _shared_database(args[0] if args else named.get("database"))
        return _connect_to_read(connect, path, *args, **named) if path else connect(*args, **named)

    for module in list(sys.modules.values()):
        if type(module) is types.ModuleType and vars(module).get("connect") is connect:
            vars(module)["connect"] = guarded
