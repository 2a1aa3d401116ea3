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
    """An object's connection."""

    if_corrupt = LOST_FILE
    _earlier_changes: int | None = None  # the rows that it changed for other objects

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
