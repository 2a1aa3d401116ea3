"""What an operator does to one object: fires its timer, resumes it, or destroys it. Each holds the object's turn."""

from __future__ import annotations

from typing import NamedTuple

from .._base import NotFound, Outage, checked_text, dumps, explain_error
from .._storage import Message, Task, Timer
from .._turns import StoredReply
from .._worker import (
    Commit,
    LoadedObject,
    Owner,
    SuspendedOn,
    Visit,
    is_codes_fault,
    parse_suspension,
    refuse_unfit_work,
)
from .results import FiredTimer, ReviveResult


def fire_one_timer(worker: Owner, name: str, key: str | None) -> FiredTimer:
    """Fires the timer under a key, or else the soonest."""
    with Visit(worker.objects, name) as obj:
        worker.steps.admit(obj, create=False)
        if key is None:
            timer = next(iter(worker.store.jobs.timers(obj.name, limit=1)), None)
        else:
            timer = worker.store.jobs.timer(obj.name, checked_text(key, "A timer's key"))
        if timer is None:
            return {"method": None, "cause": None}
        reply = worker.steps.perform(obj, timer)
        cause = parse_suspension(obj.suspension)["cause"] if obj.suspension else reply.get("cause")
        return {"method": timer.method, "cause": cause}


def revive_object(worker: Owner, name: str, *, discard: bool) -> ReviveResult:
    """Resumes a suspended object, perhaps discarding its message. The agenda then runs its waiting work."""
    with Visit(worker.objects, name) as obj:
        return _revive(worker, obj, discard=discard, since=None)


class Revival(NamedTuple):
    """What came of the inspector's Resume or Discard."""

    result: ReviveResult
    on: SuspendedOn | None = None  # what the object was suspended on
    job: Timer | Message | None = None  # the timer or message that was first in line
    reply: StoredReply | None = None  # how that job ended, if it was tried again


def revive_and_retry(worker: Owner, name: str, *, discard: bool, since: float | None) -> Revival:
    """Is `revive_object`, but a resume keeps the turn and tries the job at once, in order to say how that ended.

    `since` limits a discard to the suspension that a page showed.
    """
    with Visit(worker.objects, name) as obj:
        on = parse_suspension(obj.suspension)["on"] if obj.suspension else None
        job = worker.store.jobs.suspended_on(obj.name)
        result = _revive(worker, obj, discard=discard, since=since)
        reply = _retry(worker, obj, job) if job and result["answer"] == "Resumed" else None
        return Revival(result, on, job, reply)


def _retry(worker: Owner, obj: LoadedObject, job: Timer | Message) -> StoredReply:
    """A job that has suspended the object again, or that is to be tried again later, has a `cause` in its reply."""
    replies: list[StoredReply] = []
    try:
        worker.steps.run_stored(lambda obj, job: replies.append(worker.steps.perform(obj, job)), obj, job)
    except Outage as outage:
        return {"status": "Failing", "cause": explain_error(outage)}
    if obj.suspension:
        return {"status": "Suspended", "cause": parse_suspension(obj.suspension)["cause"]}
    return replies[0]


def _revive(worker: Owner, obj: LoadedObject, *, discard: bool, since: float | None) -> ReviveResult:
    if not obj.suspension:
        return {"answer": "NotFound" if obj.number is None else "NotSuspended", "cause": None}
    suspension = parse_suspension(obj.suspension)
    is_discardable = suspension["on"].get("kind") == "Inbound" and since in (None, suspension["since"])
    if discard and not is_discardable:
        return {"answer": "NotDiscarded", "cause": suspension["cause"]}
    try:
        _activate_again(worker, obj, discard=discard)
    except BaseException as error:
        if not is_codes_fault(error) and getattr(error, "remote_class", "") != "MigrationError":
            raise
        with Commit(worker.objects, obj) as effects:
            effects.update(suspension=dumps({**suspension, "cause": explain_error(error)}))
        return {"answer": "StillSuspended", "cause": explain_error(error)}
    worker.clients.report_departed(obj)
    return {"answer": "Discarded" if discard else "Resumed", "cause": None}


def _activate_again(worker: Owner, obj: LoadedObject, *, discard: bool) -> None:
    discarded = worker.store.jobs.suspended_on(obj.name) if discard else None
    worker.instances.instantiate(obj)
    with Commit(worker.objects, obj) as effects:
        worker.instances.fill_caches(obj)
        refuse_unfit_work(worker.program, worker.store, obj.name, but=discarded.seq if discarded else None)
        if isinstance(discarded, Message):
            effects.remove(discarded)
            # A sending object is told. A `melee.send` gets no receipt, so that its retry is applied.
            if discarded.sender:
                refusal = StoredReply(status="Rejected", reason="An operator discarded the message.")
                effects.reply(discarded, refusal, worker.now())
        effects.update(suspension=None)
        effects.tasks.append(Task("inbox", obj.name))
        effects.tasks += [Task("operation", seq) for seq in worker.store.jobs.operations_of(obj.name)]


def destroy_object(worker: Owner, name: str) -> None:
    class_name = name.partition("/")[0]
    with worker.checkpointer.deleting(), Visit(worker.objects, name) as obj:
        if obj.number is None and not (has_own_folder(worker, class_name) and worker.store.files.unknown(name)):
            raise NotFound(f"There is no {name}.")
        if not obj.suspension and not worker.steps.is_orphan(obj) and _has_readable_file(worker, obj):
            obj.effects.refuse_dropping_operation(name, f"Destroying {name}", worker.is_cancellable)
        with Commit(worker.objects, obj) as effects:
            effects.destroy()
        worker.store.note_damage(name, None)


def _has_readable_file(worker: Owner, obj: LoadedObject) -> bool:
    try:
        return obj.number is not None and bool(worker.objects.open_file(obj))
    except Outage:
        return False


def has_own_folder(worker: Owner, class_name: str) -> bool:
    """Whether no other class shares this class's folder, as can happen on a disk that ignores case."""
    others = [*worker.program.classes, *worker.store.objects.counts_by_class()]
    return not any(worker.folder.share_a_folder(class_name, other) for other in others)
