"""What the inspector reads of the stored data, beyond what the operator's calls give.

These are not calls: they work only in the owner's process, and give lists that can be read a page at a time. None takes
a turn, or runs the app's code.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from .._base import Outage
from .._storage import AUTOMATIC_BACKUP, BackupFolder, Message, ObjectQuery
from .._worker import Owner
from .health import Trouble, list_consumers, troubles_beyond_objects
from .listings import Listing, suspension_facts
from .results import ConsumerFacts, SuspensionFacts
from .stored_object import StoredObject, read_stored


def backup_origin(name: str) -> tuple[datetime | None, str | None]:
    """What a backup's name says: when it was taken, and before what, such as "migration", if melee took it unasked."""
    automatic = AUTOMATIC_BACKUP.fullmatch(name)
    return BackupFolder.moment_of(name), automatic[1] if automatic else None


class SuspendedObject(NamedTuple):
    facts: SuspensionFacts
    discardable: Message | None  # the inbound message that a discard would drop


class DataBrowser:
    def __init__(self, worker: Owner) -> None:
        self._worker = worker

    def search(self, class_name: str | None, text: str) -> Listing:
        return Listing(self._worker, ObjectQuery(class_name=class_name, search=text, for_browsing=True))

    def troubled(self) -> Listing:
        return Listing(self._worker, ObjectQuery("troubled"))

    def health(self) -> tuple[list[ConsumerFacts], list[Trouble]]:
        """The consumers, and whatever is in trouble beside the objects."""
        try:
            consumers = list_consumers(self._worker)
        except Outage as outage:
            return [], [Trouble("app.db cannot be read.", str(outage)), *troubles_beyond_objects(self._worker, [])]
        return consumers, troubles_beyond_objects(self._worker, consumers)

    def damage(self, name: str) -> str | None:
        """What is known to be wrong with an object's file, even in a part that its page does not read."""
        return self._worker.store.damage.get(name)

    def is_suspended(self, name: str) -> bool:
        return self._worker.store.objects.row(name).suspension is not None

    def stored(self, name: str) -> contextlib.AbstractContextManager[StoredObject | None]:
        return read_stored(self._worker.store, name)

    def suspended(self, name: str) -> SuspendedObject | None:
        with self._worker.store.snapshot() as snapshot:
            suspension = snapshot.objects.row(name).suspension
            if suspension is None:
                return None
            facts = suspension_facts(snapshot, name, suspension)
            job = snapshot.jobs.suspended_on(name)
            # The message stays first in line if a resume then fails on something else, such as `on_load`.
            if facts["on"].get("kind") == "Inbound" and isinstance(job, Message) and job.is_inbound:
                return SuspendedObject(facts, job)
            return SuspendedObject(facts, None)

    def coming(self, name: str) -> tuple[str, float] | None:
        """The kind and time of an object's next timer or delayed message, unless the object is suspended."""
        return self._worker.store.jobs.coming(name)

    def clients(self, name: str) -> Sequence[object]:
        number = self._worker.store.objects.row(name).number or 0
        return list(self._worker.objects.rooms.members(number).values())

    def object_path(self, name: str) -> str:
        return self._worker.folder.object_path(name)

    def backups(self) -> list[str]:
        """The names of the backups in the data folder, the latest first."""
        return self._worker.backups.backup_folder.names()[::-1]

    def backup_path(self, name: str) -> str:
        return self._worker.backups.backup_folder / name

    def rewinds_to(self) -> str | None:
        """The name of the backup that a rewind would put back."""
        return self._worker.store.settings().rewind if self._worker.clock.ahead else None
