"""Notices saves, by polling with stat. Folders are listed again only when a file or a folder has changed."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .._base import is_out_of_descriptors
from .._objects import source_files


class _FileStamp(NamedTuple):
    modified: int
    changed: int
    size: int
    inode: int


def _stamp_of(path: str) -> _FileStamp | None:
    try:
        facts = os.stat(path)
    except OSError:
        return None
    return _FileStamp(facts.st_mtime_ns, facts.st_ctime_ns, facts.st_size, facts.st_ino)


def _raise_if_out_of_descriptors(error: OSError) -> None:
    """Any other reason why a folder cannot be read is the build's to report. Mending it will change a stamp."""
    if is_out_of_descriptors(error):
        raise error


class FileWatcher:
    """Watches all that is under some `folders` of a root, and the root's own files that match the pattern `beside`."""

    def __init__(self, root: Path, folders: Sequence[str], beside: str) -> None:
        self._root = root
        self._folders = folders
        self._beside = beside
        self.followed: dict[str, _FileStamp | None] = {}  # further paths that count
        self._files: dict[str, _FileStamp | None] = {}
        self._files_and_folders: dict[str, _FileStamp | None] = {}
        self.saved: set[str] = set()  # the files that the last listing found changed, new or gone
        self.emptied = False  # whether one of those had become empty
        self.changed()

    def follow(self, path: str | Path) -> None:
        if str(path) not in self._files:
            self.followed.setdefault(str(path), _stamp_of(str(path)))

    def changed(self) -> bool:
        """Whether anything has changed since the last call."""
        listed = self._listing_changed()
        before = self.followed.copy()  # an import on another thread may add to it
        stamps = {path: _stamp_of(path) for path in before}
        self.followed.update(stamps)
        return listed or stamps != before

    def _counts(self, path: Path) -> bool:
        """Any file may be served or included. Elsewhere only code and SQL count, since the app may write there."""
        return path.relative_to(self._root).parts[0] in ("public", "views") or path.suffix.lower() in (".py", ".sql")

    def _listing_changed(self) -> bool:
        known = self._files_and_folders
        if known and all(_stamp_of(path) == stamp for path, stamp in known.items()):
            return False
        tops = [self._root / folder for folder in self._folders]
        # The folders are stamped before they are listed, so that no new file slips in between.
        folders = {path: _stamp_of(path) for path in self._all_folders(tops)}
        found = [path for path in self._root.iterdir() if path.match(self._beside)]
        found += [path for top in tops for path in source_files(top, "", _raise_if_out_of_descriptors)]
        before = self._files
        self._files = {str(path): _stamp_of(str(path)) for path in found if self._counts(path)}
        self._files_and_folders = self._files | folders
        self.saved = {path for path, _ in before.items() ^ self._files.items()}
        self.emptied = any(
            stamp and stamp.size == 0 and before.get(path, stamp) != stamp for path, stamp in self._files.items()
        )
        return before != self._files

    def _all_folders(self, tops: list[Path]) -> list[str]:
        walks = itertools.chain.from_iterable(os.walk(top, followlinks=True) for top in tops)
        inner = [f"{parent}/{name}" for parent, names, _ in walks for name in names]
        return [folder for folder in [str(self._root), *map(str, tops), *inner] if "__pycache__" not in folder]
