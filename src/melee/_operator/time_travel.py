"""Restores a backup under a running worker, and keeps an advance, a restore and a full reset from overlapping."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .._base import BadInput, Error, logger
from .._sqlite import MigrationFailed, Schema, unapplied_migrations
from .._storage import Folder, Restore, RestoreResult, Settings
from .._turns import running_operation, this_thread
from .._worker import Owner, refuse_ahead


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


def restore_under_worker(worker: Owner, source: str | None, damaged: bool) -> RestoreResult:
    """Puts a backup back, or with None the backup of a rewind. The driver goes on with a new worker."""

    def vet(backup: Folder, settings: Settings, has_whole_app_db: bool) -> None:
        if not worker.driver.may_be_ahead:
            refuse_ahead(str(source), settings.ahead, is_backup=True)
        # `melee dev` takes a backup with another history of migrations, and then shows the build's fault.
        if not worker.driver.is_dev and has_whole_app_db and backup.exists(backup / "app.sqlite"):
            _refuse_other_history(backup, worker.program.schema)

    with time_travelling(worker):
        result = Restore(worker.folder).run(source, vet, worker.driver.replace_worker, damaged=damaged)
    logger.info("The data is now that of %s.", result["restored"])
    return result


def _refuse_other_history(backup: Folder, schema: Schema) -> None:
    try:
        with backup.open_untouched(backup / "app.sqlite") as db:
            unapplied_migrations(db, schema)
    except MigrationFailed as failed:
        problem = str(failed.fault).partition(". ")[0]
        message = f"The backup's app.db does not suit the running code, so nothing was changed. {problem}."
        raise BadInput(message, 409) from None
