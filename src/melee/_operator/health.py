"""Says how the app is doing: the consumers of the log, and the numbers and sentences of `melee status`.

None of this takes a turn, or runs the app's code.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from .._base import span_text
from .._storage import APP_DB, Cursors, Store
from .._worker import Owner, waiting_consumers, why_waiting
from .results import AppStatus, ConsumerFacts

_LATE_SECONDS = 60.0  # from which work that is waiting counts as trouble
_TROUBLE_TEXTS = {
    "failing": "Objects with a failing timer: {:,}. See `melee objects`.",
    "damaged": "Objects whose files are damaged: {:,}. See `melee objects`.",
    "suspended": "Suspended objects: {:,}. See `melee suspended`.",
    "stuck": "Objects with a stuck message: {:,}. See `melee objects`.",
}


class Trouble(NamedTuple):
    sentence: str
    cause: str | None = None


def list_consumers(worker: Owner) -> list[ConsumerFacts]:
    """Those that the code declares, and those that have left a cursor in app.db."""
    program = worker.program
    stored = _stored_cursors(worker)
    declared = {(name, each.topic): (0, None) for name, each in program.consumers.items()}
    waiting = waiting_consumers(stored, program)
    found: list[ConsumerFacts] = []
    for (name, topic), (position, cause) in sorted((declared | stored).items()):
        unread, oldest = worker.store.log.backlog(topic, position)
        facts = ConsumerFacts(name=name, topic=topic, status="ok", unread=unread, oldest_unread_at=oldest, cause=cause)
        if (name, topic) not in declared and not program.blank:
            facts["status"] = "gone"
        elif cause:
            facts["status"] = "failing"
        elif name in waiting:
            facts["status"] = "waiting"
            facts["cause"] = why_waiting(topic, waiting[name])
        found.append(facts)
    return found


def _stored_cursors(worker: Owner) -> dict[tuple[str, str], tuple[int, str | None]]:
    """By consumer and topic: the position, and the cause if it is failing."""
    app_db = worker.app_db
    if not app_db.exists():
        return {}
    app_db.refuse_damage()
    with worker.folder.open_untouched(app_db.path) as db:  # the app's own connection would migrate the file
        return {(each.name, each.topic): (each.position, each.cause) for each in Cursors(db.run).all()}


def app_status(worker: Owner) -> AppStatus:
    backups = worker.backups.backup_folder
    damage = worker.survey.damage(worker.survey.FILES_AT_ONCE)
    consumers = [] if APP_DB in damage else list_consumers(worker)
    counts = _trouble_counts(worker.store, damage.keys() - {APP_DB})
    status: AppStatus = {
        "objects": worker.store.objects.count(),
        "failing": counts["failing"] + counts["damaged"],
        "suspended": counts["suspended"],
        "stuck": counts["stuck"],
        "late": _lateness(worker),
        "consumers": consumers,
        "damage": list(damage.values())[:10],
        "bytes": worker.folder.data_bytes(),
        "backups": len(backups.names()),
        "backup_bytes": backups.size(),
        "trouble": [],
    }
    status["trouble"] += _trouble_sentences(worker, status, counts)
    return status


def _trouble_sentences(worker: Owner, status: AppStatus, counts: Counter[str]) -> Iterator[str]:
    for kind, text in _TROUBLE_TEXTS.items():
        if counts[kind]:
            yield text.format(counts[kind])
    yield from status["damage"][:3]
    yield from (sentence for sentence, _ in _other_troubles(worker, status["late"], status["consumers"]))


def _other_troubles(worker: Owner, late: float, consumers: list[ConsumerFacts]) -> Iterator[Trouble]:
    if worker.folder.is_full():
        yield Trouble(f"The disk of {worker.folder.path} is full, so steps that write fail.")
    elif failure := worker.store.write_failure:
        yield Trouble(f"The latest step that wrote has failed on the disk: {failure}")
    if late > _LATE_SECONDS:
        yield Trouble(f"Due work has waited for {span_text(late)}.")
    for consumer in consumers:
        oldest = consumer["oldest_unread_at"]
        if consumer["status"] in ("failing", "waiting"):
            yield Trouble(f"The consumer {consumer['name']} is {consumer['status']}.", consumer["cause"])
        elif consumer["status"] == "ok" and oldest is not None and worker.now() - oldest > _LATE_SECONDS:
            yield Trouble(f"The consumer {consumer['name']} is late.")


def troubles_beyond_objects(worker: Owner, consumers: list[ConsumerFacts]) -> list[Trouble]:
    """The sentences of `status` that are about no one object. Unlike `status`, this looks at no object's file."""
    return list(_other_troubles(worker, _lateness(worker), consumers))


def _trouble_counts(store: Store, damaged: Collection[str]) -> Counter[str]:
    """How many objects are suspended, damaged, failing and stuck. Each counts as the first of those that it is."""
    counts = Counter[str]()
    for name, status in store.objects.troubled(damaged):
        if status != "suspended" and name in damaged:
            status = "damaged"
        counts["stuck" if status == "ok" else status] += 1  # nothing else puts an object that is "ok" in trouble
    return counts


def _lateness(worker: Owner) -> float:
    """The seconds that the oldest due job has waited. A job that runs or waits for an operator is not late."""
    now = worker.now()
    classes = None if worker.program.blank else worker.program.classes
    operations = [task.subject for task in worker.agenda.running.copy() if task.kind == "operation"]
    oldest = worker.store.jobs.waiting_since(now, worker.steps.suspects.running() + operations, classes)
    return 0.0 if oldest is None else max(0.0, round(now - oldest, 3))
