"""Reads one object's values, tables and waiting work, for `inspect` and the inspector.

All of it is as of one moment. Reading takes no turn, and runs none of the app's code.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import cast

from .._base import Json
from .._sqlite import Database, sql_identifier
from .._storage import AT_ONCE, Job, JobList, Operation, Snapshot, Store, Timer, TimerFacts, object_snapshot
from .listings import suspension_facts
from .object_sql import select_rows
from .results import Inspection, JobFacts


@contextlib.contextmanager
def read_stored(store: Store, name: str) -> Iterator[StoredObject | None]:
    """Gives None if there is no such object."""
    with object_snapshot(store, name) as (snapshot, db):
        yield None if db is None else StoredObject(snapshot, db, name)


class StoredObject:
    """Each `count_` method stops at `most`, since a list may be vast. A `limit` of -1 gives all."""

    def __init__(self, snapshot: Snapshot, db: Database, name: str) -> None:
        self._snapshot = snapshot
        self._db = db
        self._name = name

    def count_values(self, most: int) -> int:
        return int(self._db.run("SELECT count(*) FROM (SELECT 1 FROM _melee_values LIMIT ?)", most)[0][0])

    def values(self, limit: int, offset: int = 0) -> list[tuple[str, Json]]:
        rows = self._db.run("SELECT key, value FROM _melee_values ORDER BY key LIMIT ? OFFSET ?", limit, offset)
        return [(key, json.loads(value)) for key, value in rows]

    def tables(self) -> list[str]:
        return list(self._db.user_schema("table"))

    def count_rows(self, table: str, most: int) -> int:
        sql = f"SELECT count(*) AS count FROM (SELECT 1 FROM (SELECT * FROM {sql_identifier(table)}) LIMIT {most})"
        [row] = select_rows(self._db, sql, None)
        return cast(int, row["count"])

    def rows(self, table: str, limit: int, offset: int = 0) -> list[dict[str, Json]]:
        return select_rows(self._db, f"SELECT * FROM {sql_identifier(table)} LIMIT {limit} OFFSET {offset}", None)

    def count_jobs(self, which: JobList, most: int) -> int:
        return self._snapshot.jobs.count_listed(self._name, which, most)

    def jobs(self, which: JobList, limit: int, offset: int = 0) -> list[JobFacts]:
        return [_job_facts(job, self._name) for job in self._snapshot.jobs.listed(self._name, which, limit, offset)]

    def timers(self, limit: int, offset: int = 0) -> list[TimerFacts]:
        jobs = self._snapshot.jobs.listed(self._name, "timers", limit, offset)
        return [_timer_facts(job) for job in jobs if isinstance(job, Timer)]

    def inspect(self, limit: int) -> Inspection:
        values = dict(self.values(limit))
        tables = {table: self.rows(table, limit) for table in self.tables()}
        suspension = self._snapshot.objects.row(self._name).suspension
        return {
            "state": {"values": values, "tables": tables},
            "mailbox": self.jobs("inspect_mailbox", limit),
            "work": self.jobs("inspect_work", limit),
            "timer_at": self._snapshot.jobs.timer_at(self._name),
            "timers": self.timers(limit),
            "suspension": suspension_facts(self._snapshot, self._name, suspension) if suspension else None,
            "path": self._db.path,
        }


def _job_facts(job: Job, name: str) -> JobFacts:
    """`name` is the object being inspected, which may be the job's receiver or its sender."""
    due = job.at if isinstance(job, Timer) else job.due
    at = due if due > AT_ONCE else None
    facts: JobFacts
    if isinstance(job, Operation):
        facts = {"type": "Operation", "operation": job.name, "args": job.args, "key": job.key, "at": at}
    elif isinstance(job, Timer):
        facts = {
            "type": "Message",
            "kind": "Internal",
            "method": job.method,
            "args": list(job.args),
            "to": None,
            "sender": None,
            "request_id": None,
            "key": None,
            "at": at,
        }
    else:
        facts = {
            "type": "Message",
            "kind": "Inbound" if job._replace(object=name).is_inbound else "Internal",
            "method": job.method,
            "args": list(job.args),
            "to": job.receiver or (None if job.object == name else job.object),
            "sender": job.signed_by,
            "request_id": job.receipt.request_id if job.receipt else None,
            "key": job.key,
            "at": at,
        }
    if job.cause:
        facts["cause"] = job.cause
    return facts


def _timer_facts(timer: Timer) -> TimerFacts:
    facts = timer.facts()
    if timer.failures:
        facts["cause"] = timer.cause
    return facts
