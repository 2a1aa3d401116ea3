"""Connects SQLite to an `ObjectFile`, which pages.py defines, in place of a file on disk.

Such a connection opens nothing in the data folder. Its journals are temporary files, which no crash needs.
"""

from __future__ import annotations

import functools
import threading
from typing import Any, cast

import apsw

from .._base import system
from .._sqlite import Database, storage_error
from .clock_vfs import ClockVfs
from .object_files import LOST_FILE

VALUE_SQL = "SELECT value FROM _melee_values WHERE key = ?"
_PUT_SQL = "INSERT INTO _melee_values VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = ?2"
_MOST_REMEMBERED = 32  # values of one object
_LONGEST_REMEMBERED = 256  # characters of a key and its value


class _ScratchFile(apsw.VFSFile):
    """A temporary file of an object's connection, such as the journal that undoes a savepoint."""

    def __init__(self) -> None:
        how = apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_CREATE | apsw.SQLITE_OPEN_EXCLUSIVE
        super().__init__(
            system.sqlite_vfs, None, [how | apsw.SQLITE_OPEN_DELETEONCLOSE | apsw.SQLITE_OPEN_TEMP_JOURNAL, 0]
        )

    def xWrite(self, data: Any, offset: int) -> None:
        try:
            super().xWrite(data, offset)
        except apsw.FullError as error:
            raise storage_error("A temporary file of SQLite's, where TMPDIR says", error) from error


class _PageVfs(ClockVfs):
    """Gives SQLite an `ObjectFile` as a connection's main file. `_opening` carries the file to `xOpen`."""

    _opening = threading.local()

    def connect(self, file: object) -> apsw.Connection:
        self._opening.file = file
        try:
            return apsw.Connection("object", flags=apsw.SQLITE_OPEN_READWRITE, vfs=self.name)
        finally:
            del self._opening.file

    def xOpen(self, name: object, flags: list[int]) -> Any:
        if flags[0] & apsw.SQLITE_OPEN_MAIN_DB:
            return self._opening.file
        return _ScratchFile()  # a journal too, since it is only there to undo a statement or a savepoint

    def xFullPathname(self, name: str) -> str:
        return name

    def xAccess(self, pathname: str, flags: int) -> bool:
        return False

    def xDelete(self, filename: str, syncdir: bool) -> None:
        pass


page_vfs = functools.cache(lambda: _PageVfs(system.sqlite_vfs))


class ObjectDatabase(Database):
    """An object's connection, which also remembers some small rows of `_melee_values`.

    A step's SQL cannot change those rows. Whoever changes them in another way than through here calls `forget_values`.
    """

    if_corrupt = LOST_FILE
    _earlier_changes: int | None = None  # the rows that it changed for other objects

    def __init__(self, path: str, connection: apsw.Connection) -> None:
        super().__init__(path, connection)
        self.has_put = False  # in this step
        self._values: dict[str, str] = {}

    def value(self, key: str) -> str | None:
        """The JSON text under a key."""
        text = self._values.get(key)
        if text is None:
            for (text,) in self.run(VALUE_SQL, key):
                self._remember(key, text)
        return text

    def put_value(self, key: str, text: str) -> None:
        """A step's first write needs no transaction, since only the store's commit makes it real."""
        if self.has_put or self.begun:
            self.begin()
        self.has_put = True
        self.run(_PUT_SQL, key, text)
        self._remember(key, text)

    def delete_value(self, key: str) -> bool:
        self._values.pop(key, None)
        return bool(self.write("DELETE FROM _melee_values WHERE key = ? RETURNING 1", key))

    def _remember(self, key: str, text: str) -> None:
        if len(self._values) > _MOST_REMEMBERED:
            self._values.clear()
        if len(key) + len(text) <= _LONGEST_REMEMBERED:
            self._values[key] = text
        else:
            self._values.pop(key, None)

    def forget_values(self) -> None:
        self._values.clear()

    def wrote(self) -> bool:
        return super().wrote() or self.has_put

    def forget_changes(self) -> None:
        """Has SQL's changes() and total_changes() start from 0, as on a new connection."""
        connection = self.connection
        if self._earlier_changes is None:  # only once, since it has every statement prepared anew
            connection.create_scalar_function("total_changes", cast("apsw.ScalarProtocol", self._own_changes), 0)
            connection.create_scalar_function("changes", cast("apsw.ScalarProtocol", self._latest_changes), 0)
        self._earlier_changes = connection.total_changes()

    def _own_changes(self) -> int:
        return self.connection.total_changes() - (self._earlier_changes or 0)

    def _latest_changes(self) -> int:
        return self.connection.changes() if self._own_changes() else 0

    def _is_at_own_limit(self) -> bool:
        return True  # a full disk reaches this connection as an outage, from the store or from `_ScratchFile`
