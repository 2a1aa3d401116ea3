"""Finds an object's file, and tells whether it is the one that the store's pages belong on.

It goes by the file's size and stamp, which pages.py explains, and never changes the file.
"""

from __future__ import annotations

import binascii
import contextlib
import os
from typing import NamedTuple

import apsw

from .._base import Damaged, Outage, seen_by_users, system
from .directory import is_vacated
from .folder import Folder
from .layout import file_of
from .schema import StoreAccess

_STAMP_STRIDE = 4096  # between the stamps of two copies, so that an edit by SQLite, which adds 1, gives neither

# A header's write and read versions. Neither pair needs a log beside the file.
_IN_CONNECTION = b"\1\1"
ON_DISK = b"\3\1"
LOST_FILE = (
    "Put the right one back, accept it with `melee reindex --from-files` if it can be read, "
    "or destroy the object with `melee objects CLASS ID --destroy`."
)


@seen_by_users
class WrongFile(Damaged):
    """An object's file is not the one that the store's pages belong on."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"{path} {problem}. {LOST_FILE} To edit by hand, use `melee sql --write`.")


class FileState(NamedTuple):
    """What the store knows of an object's file."""

    name: str
    page_size: int
    stamp: int | None  # None until the file is first synced. Until then the store has all of its pages
    size: int | None
    copies: int  # that have been made to it since it had that stamp
    number: int
    created_at: float

    def stamp_of(self, copy: int) -> int:
        first = binascii.crc32(b"%d %r %r" % (self.number, self.created_at, self.stamp))
        return (first + copy * _STAMP_STRIDE) % 2**32

    def verify(self, path: str, descriptor: int | None) -> None:
        header = system.read_at(descriptor, 100, 0) if descriptor is not None else b""
        if self.stamp is None and not any(header):  # a crash may have come before its first copy was whole
            return
        if descriptor is None:
            raise WrongFile(path, "is missing")
        stamp = int.from_bytes(header[24:28])
        size = os.fstat(descriptor).st_size
        copy, rest = divmod((stamp - self.stamp_of(0)) % 2**32, _STAMP_STRIDE)
        is_counted = 0 < copy <= self.copies or self.copies * _STAMP_STRIDE >= 2**32  # the stamps may have gone round
        is_ours = stamp == self.stamp or (not rest and is_counted)
        fits = size >= (self.size or 0) if self.copies else size == self.size
        if not (header.startswith(b"SQLite format 3\0") and is_ours and fits):
            raise WrongFile(path, "is not as melee left it: it is older, newer, edited or damaged")


_STATES = f"SELECT {', '.join(FileState._fields)} FROM objects"


def with_header(page: bytes | bytearray, stamp: bytes, versions: bytes = _IN_CONNECTION) -> bytes:
    """A file's first page with a stamp."""
    return b"".join([page[:18], versions, page[20:24], stamp, page[28:92], stamp, page[96:]])


class ObjectFiles:
    """Every question about the objects' files, as `store.files`."""

    def __init__(self, store: StoreAccess, folder: Folder) -> None:
        self._store = store
        self._folder = folder

    def states(self, where: str, *params: object) -> list[FileState]:
        return [tuple.__new__(FileState, row) for row in self._store.run(f"{_STATES} {where}", *params)]

    def find(self, name: str) -> tuple[str, int | None]:
        """An object's file: its path, and a descriptor if it is there. In a rename it may be at its former place."""
        own = file_of(name)
        former = self._store.run("SELECT path FROM moves WHERE target = ?", own)
        for (place,) in [*former, (own,)]:
            path = self._folder / place
            try:
                return path, system.open(path, os.O_RDONLY)
            except (FileNotFoundError, NotADirectoryError):
                pass
        return path, None

    def verify(self, state: FileState) -> None:
        """Raises `WrongFile` unless an object's file has a stamp and a size that the store accepts."""
        path, descriptor = self.find(state.name)
        try:
            state.verify(path, descriptor)
        except WrongFile:
            if not self._is_to_be_moved(state):
                raise
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def _is_to_be_moved(self, state: FileState) -> bool:
        """Whether a new object's place may still hold the file of an earlier object, now destroyed or renamed."""
        if state.stamp is not None or state.copies:
            return False
        path = file_of(state.name)
        # The checkpointer takes a file away and then deletes its row in `moves`, so the file is looked for last.
        has_move = bool(self._store.run("SELECT 1 FROM moves WHERE path = ?", path))
        return has_move or not self._folder.exists(self._folder / path)

    def unknown(self, name: str) -> WrongFile | None:
        """The error for an object that does not exist and yet has a file, which someone must have put there."""
        folder = self._folder
        path = folder.object_path(name)
        sql = "SELECT 1 FROM moves WHERE path = ? UNION ALL SELECT 1 FROM objects WHERE name = ?"
        # The checkpointer deletes a file and then its row in `moves`. It may do both in between, so we look again.
        if folder.exists(path) and not self._store.run(sql, file_of(name), name) and folder.exists(path):
            return None if is_vacated(path) else WrongFile(path, "is a file that the store does not know")
        return None

    def unknown_names(self) -> list[str]:
        """The names whose files are `unknown`. A stray file, such as "a copy.sqlite", is in no object's place."""
        folder = self._folder
        classes = {path: class_name for class_name, path in folder.object_paths()}
        for (name,) in self._store.scan("SELECT name FROM objects"):
            classes.pop(folder.object_path(name), None)
        names = []
        for path, class_name in classes.items():
            id = os.path.basename(path).removesuffix(".sqlite")
            if "~" in id:  # the id is not plain, so only the file's contents have it
                with contextlib.suppress(Outage, apsw.Error, ValueError), folder.open_untouched(path) as file:
                    [(id,)] = file.run("SELECT id FROM _melee_object")
            if id and self.unknown(f"{class_name}/{id}"):
                names.append(f"{class_name}/{id}")
        return sorted(names)
