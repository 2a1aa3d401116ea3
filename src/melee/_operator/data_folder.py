"""What a command does to a data folder from outside: finds who owns it, and does the work that needs no server.

Whatever changes the folder claims it first, and gives it up at the end.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from .._base import T
from .._objects import Program
from .._storage import Folder, LostStore, Maintenance, Owned, RebuildResult, RestoreResult, damage_text
from .._worker import Driver, Owner, start_worker
from .operator import Operator
from .results import BackupResult

_OWNER_SECONDS = 30  # that a command waits for an owner that takes no calls


class DataFolder:
    """A data folder, which another process may own."""

    def __init__(self, path: str | Path, *, durable: bool = True) -> None:
        self.files = Folder(path, durable=durable)  # for the server, if the command starts one
        self.path = self.files.path
        self._maintenance = Maintenance(self.files)

    @classmethod
    def of_app(cls, program: Program, given: str | None) -> Self:
        """The folder that is given, or else that of the environment, or else the app's."""
        return cls(program.app.data_folder(given).path)

    def has_data(self) -> bool:
        return self.files.has_data()

    def is_owned(self) -> bool:
        return bool(self.files.owner())

    def is_served(self) -> bool:
        """Whether the folder has an owner that takes calls."""
        return "port" in (self.files.owner() or {})

    def needs_upgrade(self) -> bool:
        return self.files.needs_upgrade()

    def find_host(
        self,
        program: Program,
        load_program: Callable[[], Program],
        connect: Callable[[Folder, Program], T],
        *,
        looking: bool,
    ) -> T | Owner:
        """Connects to the folder's owner, or else starts a worker of our own, whose agenda nobody drives.

        `program` is blank if the folder had an owner. A worker needs the app's code, unless it is only `looking`.
        """
        deadline = time.monotonic() + _OWNER_SECONDS
        while not self.is_served():
            if program.blank and not looking and not self.is_owned():  # the owner that we saw has gone
                program = load_program()
            try:
                if program.blank and not looking:
                    raise Owned(f"{self.path} is owned by another process, which does not answer.")
                return start_worker(self.files, program, Driver(), timeout=0, install=not looking)
            except Owned:  # by a server that is starting, or by another command
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)
        return connect(self.files, program)

    def backup(self, path: str | None, reach: Callable[[], Operator]) -> BackupResult:
        """Has the operator that `reach` gives take a backup. A folder that cannot be opened is copied as it is."""
        try:
            # Opening a folder of format 1 would upgrade it, and this backup may be the way back to the earlier melee.
            if self.files.check_format() == 1:
                return {"path": self._maintenance.back_up_as_is(path)}
            return reach().backup(path)
        except LostStore as lost:
            return {"path": self._maintenance.back_up_as_is(path), "damage": [str(lost)]}

    def vet_restore(self, source: str | None) -> None:
        """Refuses a source that is no backup. None stands for the backup of a rewind, here and in `restore`."""
        self._maintenance.vet_restore(source)

    def restore(self, source: str | None, *, damaged: bool) -> RestoreResult:
        """This starts no worker, since the store that is being replaced may be lost."""
        return self._maintenance.restore(source, damaged=damaged)

    def rebuild(self) -> RebuildResult:
        """Rebuilds the store around the objects' files."""
        return self._maintenance.rebuild_store()


def survey_files(worker: Owner, *, every_file: bool) -> None:
    """Looks for damaged files in a command's own worker. A server does that in the background."""
    if every_file:
        worker.survey.look()
    else:
        worker.survey.look(worker.survey.FILES_AT_ONCE)


def backup_text(result: BackupResult) -> str:
    """Says where a backup is, and which parts it lacks."""
    text = f"Backed up to {result['path']}"
    if damage := result.get("damage"):
        text += f", but the backup is not whole, since the data is not:\n  {damage_text(damage)}"
    return text
