"""Finds an object's file, and tells whether it is the one that the store's pages belong on.

It goes by the file's size and stamp, which pages.py explains, and never changes the file.
"""

from __future__ import annotations

import binascii
import contextlib
import os
from typing import Any, NamedTuple

from .._base import Damaged, seen_by_users
from .._sqlite import RunSql
from .layout import file_of
from .store import StoreView

_STAMP_STRIDE = 4096  # between the stamps of two copies, so that an edit by SQLite, which adds one, gives neither

_IN_CONNECTION, ON_DISK = b"\1\1", b"\3\1"  # a header's write and read versions. Neither needs a log beside it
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
    copies: int
    number: int
    created_at: float

    def stamp_of(self, copy: int) -> int:
        first = binascii.crc32(b"%d %r %r" % (self.number, self.created_at, self.stamp))
        return (first + copy * _STAMP_STRIDE) % 2**32

    def verify(self, path: str, descriptor: int | None) -> None:
        header = os.pread(descriptor, 100, 0) if descriptor is not None else b""
        if self.stamp is None and not any(header):  # a crash may have come before its first copy was whole
            return
        if descriptor is None:
            raise WrongFile(path, "is missing")
        stamp, size = int.from_bytes(header[24:28]), os.fstat(descriptor).st_size
        copy, rest = divmod((stamp - self.stamp_of(0)) % 2**32, _STAMP_STRIDE)
        is_ours = stamp == self.stamp or (
            not rest and (0 < copy <= self.copies or self.copies * _STAMP_STRIDE >= 2**32)
        )
        fits = size >= (self.size or 0) if self.copies else size == self.size
        if not (header.startswith(b"SQLite format 3\0") and is_ours and fits):
            raise WrongFile(path, "is not as melee left it: it is older, newer, edited or damaged")


def file_states(run: RunSql, where: str, *params: Any) -> list[FileState]:
    return list(map(FileState._make, run(f"SELECT {', '.join(FileState._fields)} FROM objects {where}", *params)))


def with_header(page: bytes | bytearray, stamp: bytes, versions: bytes = _IN_CONNECTION) -> bytes:
    """A file's first page with a stamp."""
    return b"".join([page[:18], versions, page[20:24], stamp, page[28:92], stamp, page[96:]])


def find_file(store: StoreView, name: str) -> tuple[str, int | None]:
    """An object's file: its path, and a descriptor if it is there. During a rename it may be at its former place."""
    former = store.run("SELECT path FROM moves WHERE target = ?", own := file_of(name))
    for place in [*(place for (place,) in former), own]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return store.folder / place, os.open(store.folder / place, os.O_RDONLY)
    return store.folder / own, None


def verify_file(store: StoreView, state: FileState) -> None:
    """Raises `WrongFile` unless an object's file has a stamp and a size that the store accepts."""
    path, descriptor = find_file(store, state.name)
    try:
        state.verify(path, descriptor)
    except WrongFile:
        if not _is_to_be_moved(store, state):
            raise
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _is_to_be_moved(store: StoreView, state: FileState) -> bool:
    """Whether a new object's place may still hold the file of an earlier one, which was destroyed or renamed."""
    if state.stamp is not None or state.copies:
        return False
    path = file_of(state.name)
    # The checkpointer takes a file away and then deletes its row in `moves`, so the file is looked for last.
    return bool(store.run("SELECT 1 FROM moves WHERE path = ?", path)) or not store.folder.exists(store.folder / path)
