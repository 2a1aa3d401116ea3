"""What an advance, a restore and a full reset must hold and check before they change the data."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .._base import BadInput, Error
from .._sqlite import MigrationFailed, Schema, unapplied_migrations
from .._storage import Folder
from .._turns import running_operation, this_thread
from .._worker import Owner


@contextlib.contextmanager
def time_travelling(worker: Owner, *, may_be_in_step: bool = False) -> Iterator[None]:
    """Holds the lock that keeps an advance, a restore and a full reset from overlapping."""
    if not may_be_in_step and ((this_thread.lease and this_thread.lease.turns) or running_operation.get()):
        raise Error("A step, an operation or a transaction cannot move the clock or restore the data that it runs on.")
    if not worker.folder.time_travel_lock.acquire(timeout=10):
        raise BadInput("An advance, a restore or a reset is under way. Try again when it has ended.", 409)
    try:
        worker.store.check_running()
        yield
    finally:
        worker.folder.time_travel_lock.release()


def refuse_other_history(backup: Folder, schema: Schema) -> None:
    try:
        with backup.open_untouched(backup / "app.sqlite") as db:
            unapplied_migrations(db, schema)
    except MigrationFailed as failed:
        problem = str(failed.fault).partition(". ")[0]
        message = f"The backup's app.db does not suit the running code, so nothing was changed. {problem}."
        raise BadInput(message, 409) from None
