"""Every question about the stored jobs, as `store.jobs`. A step changes jobs through its `Effects`.

In the SQL here, a `+` before a column stops SQLite from using an index for that term, so that it takes a better one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, cast

from .._base import dumps
from .jobs import AT_ONCE, FIRST, Job, Message, Operation, Timer, job_from
from .schema import Arrival, StoreAccess, renumber_rows, sql_class_of

_IN_ORDER = "ORDER BY due, kind DESC, seq"
# A column for a query that has an object's `name`.
# Its first test spares an object with no timer a walk through its delayed messages.
TIMER_AT = f"""CASE WHEN EXISTS (SELECT 1 FROM jobs WHERE (object, kind) = (name, 'timer') AND key NOT NULL)
    THEN (SELECT coalesce(body ->> 'due', due) FROM jobs
        WHERE (object, queue, +kind) = (name, 'own', 'timer') {_IN_ORDER} LIMIT 1) END"""
FIRST_DUE = "SELECT min(due) FROM jobs WHERE object = ?1 AND queue = 'own'"
_FIRST_OWN = f"SELECT due, seq FROM jobs WHERE object = ? AND queue = 'own' {_IN_ORDER} LIMIT 1"
FAILING_TIMERS = "jobs INDEXED BY jobs_failing WHERE cause NOT NULL AND kind = 'timer'"
DELAYED = f"queue = 'own' AND +kind = 'message' AND due > {AT_ONCE}"
_LISTED = "IN (SELECT value FROM json_each(?))"
_OWN_AND_DUE = "SELECT * FROM jobs WHERE object = ? AND queue = 'own' AND due BETWEEN ? AND ? AND +seq < ?"
_NEXT_OWN = f"{_OWN_AND_DUE} {_IN_ORDER} LIMIT 1"
_NEXT_TIMER = f"{_OWN_AND_DUE} AND kind = 'timer' {_IN_ORDER} LIMIT 1"
_INBOX = "WHERE object = ? AND queue = 'inbox'"
_SENT = "SELECT seq FROM jobs WHERE sender = ?1 AND sender <> object"
# A cron timer ignores a change of the clock of under a minute, since following it would only repeat its last firing.
_SET_AHEAD = """kind <> 'message' AND due > ?1 AND body ->> 'since' > ?1 AND (body ->> 'failures' OR body ->> 'every'
    OR (body ->> 'cron' NOT NULL AND body ->> 'since' > ?1 + 60))"""

# The lists of one object's jobs that the operator and the inspector show, each as a condition and an order.
JobList = Literal["timers", "delayed", "arrived", "started", "inspect_mailbox", "inspect_work"]
_LISTS: dict[JobList, tuple[str, str]] = {
    "timers": ("(object, queue, +kind) = (?1, 'own', 'timer')", _IN_ORDER),
    "delayed": (f"object = ?1 AND {DELAYED}", _IN_ORDER),
    # The messages that wait for it, whoever sent them. The inspector shows these as its mailbox
    "arrived": (
        f"object = ?1 AND queue IN ('own', 'inbox') AND due <= {AT_ONCE} AND +kind = 'message'",
        "ORDER BY due, seq",
    ),
    # Its messages that wait for other objects, and its operations
    "started": (
        f"seq IN ({_SENT} UNION ALL SELECT seq FROM jobs WHERE (object, queue) = (?1, 'operation'))",
        "ORDER BY seq",
    ),
    # `inspect` divides them otherwise: a message to another object is its sender's work until it is applied.
    "inspect_mailbox": (
        f"object = ?1 AND (queue = 'own' OR (queue = 'inbox' AND sender IS NULL)) AND due <= {AT_ONCE}",
        "ORDER BY due, seq",
    ),
    "inspect_work": (
        f"seq IN ({_SENT} UNION ALL SELECT seq FROM jobs WHERE object = ?1 AND (queue = 'operation' OR ({DELAYED})))",
        "ORDER BY seq",
    ),
}


class StoredCall(NamedTuple):
    """A call that some stored job is going to make."""

    class_name: str
    kind: Literal["method", "operation"]
    name: str
    argument_count: int


def _work_of(name: str | None) -> str:
    """A condition for the work of the object ?1, or with no name for all work, but for the job ?2."""
    mine = "(object = ?1 AND (queue <> 'inbox' OR sender IS NULL)) OR (sender = ?1 AND sender <> object)"
    return f"({mine if name else 'TRUE'}) AND seq IS NOT ?2"


class JobTable:
    def __init__(self, store: StoreAccess) -> None:
        self._store = store

    def _select(self, where: str, *params: object) -> list[Job]:
        return list(map(job_from, self._store.run(f"SELECT * FROM jobs {where}", *params)))

    def _first(self, where: str, *params: object) -> Job | None:
        rows = self._store.run(f"SELECT * FROM jobs {where}", *params)
        return job_from(rows[0]) if rows else None

    # By number

    def get(self, seq: int) -> Job | None:
        return self._first("WHERE seq = ?", seq)

    def among(self, seqs: Iterable[int]) -> list[Job]:
        """Those of some jobs that are still stored."""
        return self._select(f"WHERE seq {_LISTED}", dumps(list(seqs)))

    def object_of(self, seq: int) -> str | None:
        rows = self._store.run("SELECT object FROM jobs WHERE seq = ?", seq)
        return rows[0][0] if rows else None

    def missing(self, seqs: Iterable[int]) -> list[int]:
        """Those of some jobs that are no longer stored."""
        sql = "SELECT value FROM json_each(?) WHERE NOT EXISTS (SELECT 1 FROM jobs WHERE seq = value)"
        return [seq for (seq,) in self._store.run(sql, dumps(list(seqs)))]

    def operation_names(self, seq: int) -> tuple[str, str] | None:
        """The names of an operation's object and function."""
        rows = self._store.run("SELECT object, body ->> 'operation' FROM jobs WHERE seq = ?", seq)
        return rows[0] if rows else None

    # Of one object

    def listed(self, name: str, which: JobList, limit: int = -1, offset: int = 0) -> list[Job]:
        where, order = _LISTS[which]
        return self._select(f"WHERE {where} {order} LIMIT ?2 OFFSET ?3", name, limit, offset)

    def count_listed(self, name: str, which: JobList, most: int) -> int:
        sql = f"SELECT count(*) FROM (SELECT 1 FROM jobs WHERE {_LISTS[which][0]} LIMIT ?2)"
        return int(self._store.run(sql, name, most)[0][0])

    def timers(self, name: str, limit: int = -1) -> list[Timer]:
        """The soonest first."""
        return cast(list[Timer], self.listed(name, "timers", limit))

    def timer(self, name: str, key: str) -> Timer | None:
        return cast(Timer | None, self._first("WHERE (object, kind, key) = (?, 'timer', ?)", name, key))

    def timer_at(self, name: str) -> float | None:
        """When its soonest timer is due."""
        moment: float | None = self._store.run(f"SELECT {TIMER_AT} FROM (SELECT ? AS name)", name)[0][0]
        return moment

    def first_own(self, name: str) -> tuple[float, int] | tuple[None, None]:
        """The due time and the number of the first job in its own queue."""
        rows = self._store.run(_FIRST_OWN, name)
        return rows[0] if rows else (None, None)

    def next_own(
        self, name: str, start: float, end: float, below_seq: int, *, only_timers: bool
    ) -> Timer | Message | None:
        """The first job of its own queue that is due from `start` to `end`, and is older than a number."""
        rows = self._store.run(_NEXT_TIMER if only_timers else _NEXT_OWN, name, start, end, below_seq)
        if not rows:
            return None
        job = job_from(rows[0])
        assert not isinstance(job, Operation)
        return job

    def has_overdue(self, name: str, now: float) -> bool:
        """Whether it has a timer or a delayed message whose time has passed."""
        sql = "SELECT 1 FROM jobs WHERE object = ? AND queue = 'own' AND due > ? AND due < ? LIMIT 1"
        return bool(self._store.run(sql, name, AT_ONCE, now))

    def has_failed(self, name: str) -> bool:
        return bool(self._store.run("SELECT 1 FROM jobs WHERE object = ? AND cause NOT NULL", name))

    def coming(self, name: str) -> tuple[str, float] | None:
        """The kind and time of its next timer or delayed message, unless it is suspended."""
        sql = f"""SELECT kind, due FROM jobs JOIN objects ON name = object
            WHERE (object, queue) = (?, 'own') AND due > {AT_ONCE} AND suspension IS NULL ORDER BY due LIMIT 1"""
        return next(iter(self._store.run(sql, name)), None)

    def suspended_on(self, name: str) -> Timer | Message | None:
        """The timer or message that it is suspended on, if it is on one."""
        return cast("Timer | Message | None", self._first("WHERE (object, queue, due) = (?, 'own', ?)", name, FIRST))

    def senders_to(self, name: str) -> list[str]:
        """The other objects whose messages wait for it."""
        sql = "SELECT DISTINCT sender FROM jobs WHERE object = ? AND +sender <> object ORDER BY 1"
        return [sender for (sender,) in self._store.scan(sql, name)]

    def inbox(self, name: str, limit: int) -> list[int]:
        """The numbers of the first messages in its inbox."""
        return [seq for (seq,) in self._store.run(f"SELECT seq FROM jobs {_INBOX} {_IN_ORDER} LIMIT {limit}", name)]

    def in_inbox(self, name: str, seq: int) -> Message | None:
        return cast("Message | None", self._first(f"{_INBOX} AND seq = ?", name, seq))

    def operations_of(self, name: str) -> list[int]:
        sql = "SELECT seq FROM jobs WHERE object = ? AND queue = 'operation' ORDER BY 1"
        return [seq for (seq,) in self._store.run(sql, name)]

    def note_stuck(self, name: str, queue: str, cause: str, now: float) -> None:
        """Stores a cause on the first job of a queue, so that the operator can list it."""
        first = f"SELECT seq FROM jobs WHERE (object, queue) = (?2, ?3) AND due <= ?4 {_IN_ORDER}"
        self._store.change(f"UPDATE jobs SET cause = ?1 WHERE seq = ({first})", cause, name, queue, now)

    # Of all objects

    def queues_by_due_time(self) -> Iterator[tuple[Literal["own", "inbox"], str, float]]:
        """Each queue that has a job, with its object and the time at which it is first due."""
        sql = """SELECT queue, object, min(due) AS first, seq FROM jobs WHERE queue <> 'operation'
            GROUP BY object, queue ORDER BY first, seq"""
        return (row[:3] for row in self._store.stream(sql))

    def operations(self) -> list[int]:
        sql = "SELECT seq FROM jobs INDEXED BY jobs_in_order WHERE queue = 'operation' ORDER BY 1"
        return [seq for (seq,) in self._store.scan(sql)]

    def failing_timers(self) -> list[int]:
        return [seq for (seq,) in self._store.scan(f"SELECT seq FROM {FAILING_TIMERS}")]

    def next_due(self, now: float, classes: Iterable[str]) -> float | None:
        """The next time at which an object of these classes has work, if it is not suspended."""
        sql = f"""SELECT min(due) FROM jobs CROSS JOIN objects ON name = object
            WHERE due > ? AND suspension IS NULL AND class {_LISTED}"""
        moment: float | None = self._store.scan(sql, now, dumps(list(classes)))[0][0]
        return moment

    def waiting_since(self, now: float, running: list[int], classes: Iterable[str] | None) -> float | None:
        """When the oldest job fell due that is neither running nor for a suspended object, nor of another class."""
        sql = f"""SELECT min(iif(due > {AT_ONCE}, due, body ->> 'ready'))
            FROM jobs INDEXED BY jobs_in_order LEFT JOIN objects ON name = object
            WHERE due <= ?1 AND suspension IS NULL AND seq NOT IN (SELECT value FROM json_each(?2))
            AND (?3 IS NULL OR {sql_class_of("object")} IN (SELECT value FROM json_each(?3)))"""
        listed = None if classes is None else dumps(list(classes))
        moment: float | None = self._store.scan(sql, now, dumps(running), listed)[0][0]
        return moment

    def unfinished(self, running: list[int], due_by: float | None) -> list[Job]:
        """Up to 1,000 of the jobs that are running, or are due by a time for an object that is not suspended."""
        due = "due <= ? AND object NOT IN (SELECT name FROM objects WHERE suspension NOT NULL)"
        return self._select(f"WHERE seq {_LISTED} OR ({due}) LIMIT 1000", dumps(running), due_by)

    def objects_set_ahead(self, now: float) -> list[str]:
        """The objects that have a job for `set_ahead`."""
        sql = f"SELECT DISTINCT object FROM jobs NOT INDEXED WHERE {_SET_AHEAD}"
        return [name for (name,) in self._store.scan(sql, now)]

    def set_ahead(self, name: str, now: float) -> list[Timer | Operation]:
        """An object's repeating timers and retries whose time was worked out before the clock was set back."""
        return cast(list[Timer | Operation], self._select(f"WHERE object = ?2 AND {_SET_AHEAD}", now, name))

    def stored_calls(self, name: str | None, but: int | None) -> Iterator[StoredCall]:
        """Each distinct call that one object's work is going to make, except the job `but`, or with None all work."""
        sql = f"""SELECT DISTINCT
            {sql_class_of("coalesce(receiver, object)")}, {sql_class_of("coalesce(sender, object)")},
            coalesce(json_array_length(body, '$.args'), 0) + (coalesce(body -> 'reply', body -> 'unknown') NOT NULL),
            body ->> 'method', body ->> 'operation', body ->> 'then', body ->> 'failed',
            iif(sender = coalesce(?1, sender), reply_to, NULL)
            FROM jobs WHERE {_work_of(name)}"""
        for receiver, sender, count, method, operation, then, failed, reply_to in self._store.scan(sql, name, but):
            calls = [
                StoredCall(receiver, "method", method, count),
                StoredCall(receiver, "method", then, 1 + count),
                StoredCall(receiver, "method", failed, 1 + count),
                StoredCall(sender, "method", reply_to, 1),
                StoredCall(receiver, "operation", operation, count),
            ]
            yield from (call for call in calls if call.name)

    def work_of(self, name: str | None, but: int | None) -> Iterator[Job]:
        """The jobs that make the `stored_calls`."""
        return map(job_from, self._store.scan(f"SELECT * FROM jobs WHERE {_work_of(name)}", name, but))

    # For the sandbox

    def restored_operations(self) -> list[int]:
        sql = "SELECT seq FROM jobs WHERE kind = 'operation' AND body ->> 'restored'"
        return [seq for (seq,) in self._store.run(sql)]

    def mark_as_begun(self, operations: list[str]) -> None:
        """Marks those of these names that are waiting for their first run."""
        sql = f"""UPDATE jobs SET body = json_set(body, '$.begun', json('true'))
            WHERE kind = 'operation' AND due = {AT_ONCE} AND body ->> 'operation' {_LISTED}"""
        self._store.change(sql, dumps(operations))

    def arrivals_after(self, seq: int) -> list[Arrival]:
        """The later messages of all inboxes. A reply names no sender, so each one starts a new stretch."""
        sql = """SELECT seq, object, sender, count(*) FILTER (WHERE sender IS NULL)
            OVER (PARTITION BY object ORDER BY seq) FROM jobs WHERE +queue = 'inbox' AND seq > ? ORDER BY seq"""
        return list(map(Arrival._make, self._store.run(sql, seq)))

    def renumber(self, moves: list[tuple[int, int]]) -> None:
        renumber_rows(self._store, "jobs", moves)
