"""What a command does to a data folder by itself, with no worker.

These must work even if the store is lost, or is of format 1. Each that changes the folder claims it meanwhile.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from .._base import tempfile
from .backups import BackupFolder, copy_data
from .folder import DryRunFolder, Folder
from .layout import RESTORE_FOLDER
from .opening import open_store
from .owners import Owned
from .rebuilding import RebuildResult, rebuild_store
from .restoring import Restore, RestoreResult, vet_backup
from .schema import LOST_STORE
from .store_view import Snapshot
from .whole import LostStore, store_from_outside


class Maintenance:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    @contextlib.contextmanager
    def _claimed(self, role: str, timeout: float = 10.0) -> Iterator[None]:
        """Owns the folder for a moment, without opening its store."""
        self._folder.claim(role, timeout)
        try:
            Restore(self._folder).finish()
            yield
        finally:
            self._folder.release()

    def _finish_killed_restore(self) -> None:
        """Claiming the folder finishes the restore. If it has an owner, that has done so, or is restoring just now."""
        if self._folder.exists(self._folder / RESTORE_FOLDER):
            with contextlib.suppress(Owned), self._claimed("a melee command", timeout=0):
                pass

    def back_up_as_is(self, path: str | None) -> str:
        """Copies the files without opening them, to a path or else under backups/. Gives the backup's path."""
        with self._claimed("melee backup"):
            return BackupFolder(self._folder).make(path, functools.partial(copy_data, self._folder, sync=True))

    def vet_restore(self, source: str | None) -> None:
        """Raises unless there is a backup at `source`, or with None, one for a rewind."""
        self._finish_killed_restore()
        vet_backup(source or Restore(self._folder).rewinds_backup())

    def restore(self, source: str | None, *, damaged: bool) -> RestoreResult:
        with self._claimed("melee restore"):
            return Restore(self._folder).run(source, damaged=damaged)

    def rebuild_store(self) -> RebuildResult:
        with self._claimed("melee reindex --from-files"):
            return rebuild_store(self._folder)

    @contextlib.contextmanager
    def dry_run(self) -> Iterator[Snapshot]:
        """The store, once all its pages have been checked, in a folder that keeps every change in memory.

        Another process may own the folder meanwhile.
        """
        self._finish_killed_restore()
        folder = Folder(self._folder.path, durable=False)
        with contextlib.ExitStack() as cleanup:
            if folder.needs_upgrade():  # an earlier melee may still be serving it, so only a copy is upgraded
                folder = folder.copy_databases(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="melee-")))
                open_store(folder).close()
            db = cleanup.enter_context(store_from_outside(folder)).db
            if corruption := db.damage():
                raise LostStore(f"{db.path} is corrupt ({corruption}). {LOST_STORE}")
            yield Snapshot(DryRunFolder(folder.path, durable=False), db)
