"""Lists the objects, for `melee objects` and the inspector. None of this takes a turn, or runs the app's code."""

from __future__ import annotations

from .._storage import APP_DB, ObjectQuery, ObjectSelection, SelectedObject, Store, StoreView
from .._worker import Owner, parse_suspension
from .results import ObjectFacts, SuspensionFacts


def list_objects(worker: Owner, query: ObjectQuery, limit: int | None, offset: int = 0) -> list[ObjectFacts]:
    worker.survey.look_again(worker.survey.FILES_EACH_SECOND)
    return Listing(worker, query).rows(-1 if limit is None else limit, offset)


def list_suspended(store: Store, class_name: str | None) -> list[SuspensionFacts]:
    with store.snapshot() as snapshot:
        suspensions = snapshot.objects.suspensions(class_name)
        found = [suspension_facts(snapshot, name, suspension) for name, suspension in suspensions]
    return sorted(found, key=lambda suspension: suspension["since"])


def suspension_facts(store: StoreView, name: str, suspension: str) -> SuspensionFacts:
    class_name, _, id = name.partition("/")
    return {"class": class_name, "id": id, **parse_suspension(suspension), "waiting": store.jobs.senders_to(name)}


class Listing:
    """Some of the objects, as the operator and the inspector list them."""

    def __init__(self, worker: Owner, query: ObjectQuery) -> None:
        self._worker = worker
        self._damage = worker.store.damage.copy()
        self._selection = ObjectSelection(worker.store, query, damaged=self._damage.keys() - {APP_DB})

    def count(self) -> int:
        return self._selection.count()

    def rows(self, limit: int, offset: int) -> list[ObjectFacts]:
        self._worker.objects.store_calls()
        return [self._facts(found) for found in self._selection.page(limit, offset)]

    def _facts(self, found: SelectedObject) -> ObjectFacts:
        """One object, as `operator.objects()` gives it."""
        program = self._worker.program
        name = f"{found.class_name}/{found.id}"
        facts: ObjectFacts = {
            "class": found.class_name,
            "id": found.id,
            "created_at": found.created_at,
            "last_call_at": found.last_call_at,
            "timer_at": found.timer_at,
            "status": found.status,
            "path": self._worker.folder.object_path(name),
        }
        if found.message_at is not None:
            facts["message_at"] = found.message_at
        cause = found.cause if found.status == "suspended" else self._damage.get(name, found.cause)
        if cause:
            facts["cause"] = cause
            if found.status == "ok":
                facts["status"] = "failing"
        if found.class_name not in program.classes and not program.blank:
            facts["status"] = "orphaned"
        return facts
