"""Lists objects, their data and their waiting work.

What is stored, as the operator and the inspector show it. None of this takes a turn, or runs the app's code.
"""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import apsw

from .._base import AnyDict, BadInput, Error, Outage, check_value, loads
from .._sqlite import Database, OnlyReads
from .._storage import (
    APP_DB,
    AT_ONCE,
    Job,
    ObjectQuery,
    ObjectSelection,
    Operation,
    SelectedObject,
    Store,
    StoreView,
    Timer,
    TimerFacts,
    troubled_objects,
)
from .._worker import Owner, message_facts


def _shown(value: Any) -> Any:
    """An SQL value as JSON."""
    if isinstance(value, bytes):
        return f"x'{value.hex()}'"
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def select_rows(db: Database, sql: str, limit: int | None, *, write: bool = False) -> list[AnyDict]:
    rows = db.execute(sql, limit=limit, reader=None if write else "This SQL", guard="edit")
    return [{column: _shown(value) for column, value in row.items()} for row in rows]


@contextlib.contextmanager
def operator_sql(db: Database) -> Iterator[None]:
    """Stops an operator's SQL after 30 seconds, and reports its errors as bad input."""
    deadline = time.monotonic() + 30
    db.connection.set_progress_handler(lambda: time.monotonic() > deadline, 100_000)
    try:
        yield
    except apsw.InterruptError:
        raise BadInput("The query ran for over 30 seconds, and was stopped.") from None
    except OnlyReads as error:
        raise BadInput(f"{error}\nTo change the object, use `melee sql --write`.") from None
    except Outage:
        raise
    except (apsw.Error, Error, ValueError) as error:
        raise BadInput(str(error)) from None
    finally:
        with contextlib.suppress(apsw.ConnectionClosedError):
            db.connection.set_progress_handler(None)


def check_edited_values(db: Database) -> None:
    """Refuses a row that `put` could not have stored."""
    for key, value in db.stream("SELECT key, value FROM _melee_values") if db.wrote() else ():
        if not isinstance(key, str):
            raise BadInput(f"A key is text, and {key!r} is not.")
        try:
            check_value(loads(value)[0], "It")
            json.loads(value)  # which finds what follows the value
        except (TypeError, ValueError, RecursionError):
            advice = "Text needs its quotes: json_quote('text')."
            raise BadInput(f"The value under {key!r} would not be JSON. {advice}") from None


def job_facts(job: Job, name: str) -> AnyDict:
    """Describes a job for `inspect`. `name` is the object being inspected, which may be its receiver or its sender."""
    facts: AnyDict
    if isinstance(job, Operation):
        facts = {"type": "Operation", "operation": job.name, "args": job.args, "key": job.key}
        due = job.due
    elif isinstance(job, Timer):
        facts = message_facts(job) | {
            "args": list(job.args),
            "to": None,
            "sender": None,
            "request_id": None,
            "key": None,
        }
        due = job.at
    else:
        facts = message_facts(job._replace(object=name))
        facts["args"] = list(job.args)
        facts["to"] = job.receiver or (None if job.object == name else job.object)
        facts["sender"] = job.signed_by
        facts["request_id"] = job.receipt.request_id if job.receipt else None
        facts["key"] = job.key
        due = job.due
    facts["at"] = due if due > AT_ONCE else None
    if job.cause:
        facts["cause"] = job.cause
    return facts


def timer_facts(timer: Timer) -> TimerFacts:
    facts = timer.facts()
    if timer.failures:
        facts["cause"] = timer.cause
    return facts


def suspension_facts(store: StoreView, name: str, suspension: str) -> AnyDict:
    class_name, _, id = name.partition("/")
    return {"class": class_name, "id": id, **json.loads(suspension), "waiting": store.jobs.senders_to(name)}


class Listing:
    """Some of the objects, as the operator and the inspector list them."""

    def __init__(self, worker: Owner, query: ObjectQuery) -> None:
        self._worker = worker
        self._damage = worker.store.damage.copy()
        self._selection = ObjectSelection(worker.store, query, damaged=self._damage.keys() - {APP_DB})

    def count(self) -> int:
        return self._selection.count()

    def rows(self, limit: int, offset: int) -> list[AnyDict]:
        self._worker.objects.store_calls()
        return [self._facts(found) for found in self._selection.page(limit, offset)]

    def _facts(self, found: SelectedObject) -> AnyDict:
        """One object, as `operator.objects()` gives it."""
        program = self._worker.program
        name = f"{found.class_name}/{found.id}"
        facts: AnyDict = {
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


def trouble_counts(store: Store, damaged: Collection[str]) -> Counter[str]:
    """How many objects are suspended, damaged, failing and stuck. Each counts as the first of those that it is."""
    counts = Counter[str]()
    for name, status in troubled_objects(store, damaged):
        if status != "suspended" and name in damaged:
            status = "damaged"
        counts["stuck" if status == "ok" else status] += 1  # nothing else puts an object that is "ok" in trouble
    return counts


def lateness(worker: Owner) -> float:
    """The seconds that the oldest due job has waited. One that is running, or waits for an operator, is not late."""
    now = worker.now()
    classes = None if worker.program.blank else worker.program.classes
    operations = [task.subject for task in worker.agenda.running.copy() if task.kind == "operation"]
    oldest = worker.store.jobs.waiting_since(now, worker.steps.suspects.running() + operations, classes)
    return 0.0 if oldest is None else max(0.0, round(now - oldest, 3))
