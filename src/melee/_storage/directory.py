"""Writes, moves and deletes files in ways that survive a crash.

A file appears whole or not at all. What the disk raises becomes an outage that names the file.
"""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Iterable
from pathlib import Path

from .._base import open_descriptor, shutil, system
from .._sqlite import disk_errors, storage_error

_SCANNER_SECONDS = 60


def size_of(folder: str, but: str = "") -> int:
    """The bytes of all the files under a folder, except for the entry named `but`."""
    size = 0
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):  # it has just been deleted
                if entry.name != but:
                    size += size_of(entry.path) if entry.is_dir() else entry.stat().st_size
    return size


def is_vacated(path: str) -> bool:
    """Whether a file only holds its place, which an open file may have to. It then has one zero byte.

    An empty file will not do for that, since it may be one that has lost its data.
    """
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(2) == b"\0"
    return False


class Directory:
    """A folder whose files are synced as they change, if it is `durable`."""

    def __init__(self, path: str | Path, *, durable: bool) -> None:
        self.path = os.path.abspath(path)
        self.durable = durable
        self._settled: set[str] = set()  # the folders that this process has already synced into their parents

    def __truediv__(self, name: str) -> str:
        return f"{self.path}/{name}"

    def names_in(self, folder: str) -> list[str]:
        """The entries of a subfolder. A glob would take a folder that cannot be read for an empty one."""
        with disk_errors(self / folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return os.listdir(self / folder)
        return []

    def exists(self, path: str) -> bool:
        try:  # os.path.exists would say no if the folder cannot be read
            os.stat(path)
        except FileNotFoundError:
            return False
        except OSError as error:
            if isinstance(error, NotADirectoryError) and os.path.isdir(self.path):
                return False
            raise storage_error(path, error) from error
        return True

    def write(self, path: str, data: bytes, *, mode: int = 0o644, settle: bool = True) -> None:
        """Replaces a file atomically. With `settle`, its folder is synced too, so that the name survives a crash."""
        with disk_errors(path):
            self.make_folder(os.path.dirname(path))
            try:
                with open_descriptor(path + ".new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode) as descriptor:
                    system.write_at(descriptor, data, 0)
                self._sync(path + ".new")
                system.rename(path + ".new", path)
            except OSError:
                Path(path + ".new").unlink(missing_ok=True)
                raise
            if settle:
                self._sync(os.path.dirname(path))

    def remove(self, path: str, *, settle: bool = True) -> None:
        """Deletes a database. The main file goes first, since without its log it would be an older state.

        The -shm goes before the -wal, since a -shm that is left alone is the sign of a lost log.
        Without `settle`, the caller syncs the folder, and tries again later if the file is in use.
        """
        with disk_errors(path):
            for suffix in ("", "-shm", "-wal", "-journal", ".new"):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    system.delete(path + suffix, waits=settle)
                    if settle and suffix in ("", "-wal"):
                        self._sync(os.path.dirname(path))

    def move(self, old: str, new: str) -> None:
        """Renames a file, if it is there. The caller syncs the folders."""
        with disk_errors(new):
            if not os.path.lexists(old):
                return
            if os.path.lexists(new) and not os.path.samefile(old, new) and not is_vacated(new):
                raise FileExistsError(errno.EEXIST, f"it is in the way of {old}")
            self.make_folder(os.path.dirname(new))
            system.rename(old, new)

    def rename_new_folder(self, old: str, new: str) -> None:
        """A virus scanner may take long over new files, and their folder stays put until it has closed them."""
        deadline = time.monotonic() + _SCANNER_SECONDS
        while True:
            try:
                return system.rename(old, new)
            except OSError as error:
                if not system.is_in_use(error) or time.monotonic() > deadline:
                    raise

    def move_tree(self, old: str, new: str) -> None:
        """Like `move`, for a folder of files that other programs may have open, where that keeps a file in its place.

        Such a file is copied and then vacated, or is written over. After a crash, the same call finishes the job.
        """
        if not system.open_files_stay_put:
            return self.move(old, new)
        with disk_errors(new):
            if os.path.lexists(old):
                self.make_folder(os.path.dirname(new))
                self._merge(old, new)

    def _merge(self, old: str, new: str) -> None:
        is_folder = os.path.isdir(old)
        if not is_folder and os.path.lexists(new) and os.path.getsize(old) <= 1:  # it was being vacated at a crash
            return self._vacate(old)
        if not (is_folder and os.path.lexists(new)):
            try:
                return system.rename(old, new)
            except OSError as error:
                if not system.is_in_use(error):
                    raise
        if is_folder:
            self._merge_entries(old, new)
        else:
            self._move_contents(old, new)

    def _merge_entries(self, old: str, new: str) -> None:
        self.make_folder(new)
        for name in os.listdir(old):
            self._merge(f"{old}/{name}", f"{new}/{name}")
        self._sync(new)
        self._sync(old)
        with contextlib.suppress(OSError):  # a vacated file is left in it
            os.rmdir(old)

    def _move_contents(self, old: str, new: str) -> None:
        shutil.copyfile(old, new)
        self._sync(new)
        self._sync(os.path.dirname(new))
        self._vacate(old)

    def _vacate(self, path: str) -> None:
        for size in (0, 1):
            os.truncate(path, size)
        self._sync(path)
        with contextlib.suppress(OSError):
            system.delete(path, waits=False)

    def make_folder(self, path: str) -> None:
        """Makes a folder and syncs its parent. An existing folder gets one sync too, as its maker may have died."""
        if not os.path.isdir(path) or (path not in self._settled and path.startswith(self.path)):
            self.make_folder(os.path.dirname(path))
            Path(path).mkdir(exist_ok=True)
            if path.startswith(self / ""):
                system.inherit_owner(path)
            with contextlib.suppress(PermissionError):  # the data folder's parent need not be readable
                self._sync(os.path.dirname(path))
            self._settled.add(path)

    def sync_folders(self, paths: Iterable[str]) -> None:
        """Puts the names of these files on disk."""
        for folder in set(map(os.path.dirname, paths)):
            with disk_errors(folder), contextlib.suppress(FileNotFoundError):
                self._sync(folder)

    def _sync(self, path: str) -> None:
        if self.durable:
            system.sync_path(path)

    def free_bytes(self) -> int:
        with disk_errors(self.path):
            return system.free_bytes(self.path)
