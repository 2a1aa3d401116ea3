"""Jobs, and the statements that rename and delete their objects.

A job is a row of the store, in one of the three queues of the object whose turn it needs:

    own        its timers, its delayed messages, and the messages that it sent itself. A call waits for those due
    inbox      messages and replies from other objects. A call does not wait for them, and may come between two
    operation  its operations under way

A message is inserted by its sender's commit and deleted by its receiver's, and that is all of "exactly once".
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from .._base import AnyDict, dumps, loads
from .schema import names_in, sql_tail
from .store import Store

# Two special due times. `AT_ONCE` jobs run in order of arrival, after the `FIRST` job, which suspended their object.
AT_ONCE, FIRST = -(2.0**60), -(2.0**61)
ON_TIMER = "on_timer"  # the method of a timer that names none, and so also its key
IN_ORDER = "ORDER BY due, kind DESC, seq"
SET_TIMER = """REPLACE INTO jobs (seq, object, queue, kind, key, due, cause, body)
    VALUES (?2, ?1, 'own', 'timer', ?3, ?4, ?5, ?6)"""
CANCEL_TIMER = "DELETE FROM jobs WHERE (object, kind, key) = (?1, 'timer', ?2)"
TIMERS = f"WHERE (object, queue, +kind) = (?1, 'own', 'timer') {IN_ORDER} LIMIT ?2"
# The first test spares an object with no timer a walk through its delayed messages.
TIMER_AT = f"""CASE WHEN EXISTS (SELECT 1 FROM jobs WHERE (object, kind) = (name, 'timer') AND key NOT NULL)
    THEN (SELECT coalesce(body ->> 'due', due) FROM jobs
        WHERE (object, queue, +kind) = (name, 'own', 'timer') {IN_ORDER} LIMIT 1) END"""
FIRST_DUE = "SELECT min(due) FROM jobs WHERE object = ?1 AND queue = 'own'"
FAILING_TIMERS = "jobs INDEXED BY jobs_failing WHERE cause NOT NULL AND kind = 'timer'"
STATUS = f"""CASE WHEN suspension NOT NULL THEN 'suspended'
    WHEN EXISTS (SELECT 1 FROM {FAILING_TIMERS} AND object = name) THEN 'failing'
    ELSE 'ok' END"""


# The keys of a job's body:
#
#     a timer       method, args. If it repeats: every and first, or cron and tz; and since, when its time was set.
#                   failures, while it is failing; due, while it is kept first in line
#     a message     method, args, create, sender, and ready, which is when it could first run. In place of create and
#                   sender, a `then` has the reply or unknown that it reports. From `melee.send`: request_id, keep, and
#                   its receipt and fingerprint
#     an operation  operation, args, then, failed, ready, and uid, which is its idempotency key. runs and failures,
#                   two counts; since, when it last failed; run, the start of the worker that has it; begun and
#                   restored, which are flags
class Job(NamedTuple):
    seq: int | None  # its place in line. A message of `melee.send` is not stored, and has none
    object: str
    queue: Literal["own", "inbox", "operation"]
    kind: Literal["timer", "message", "operation"]
    due: float
    key: str | None = None
    sender: str | None = None  # the object that sent a message
    receiver: str | None = None  # of a delayed message to another object, which its sender keeps until it is due
    reply_to: str | None = None  # the sender's `then`
    cause: str | None = None  # why the last try failed
    body: AnyDict = {}

    @property
    def is_inbound(self) -> bool:
        return "receipt" in self.body or self.sender not in (None, self.object)

    @property
    def method(self) -> str:
        return str(self.body.get("method", ON_TIMER))

    def timer_facts(self) -> AnyDict:
        """A timer as users see it. If it suspended its object, `due` is `FIRST` and the real time is in its body."""
        body = self.body
        facts = {"key": self.key, "method": self.method, "args": body.get("args", []), "at": body.get("due", self.due)}
        return facts | {name: body.get(name) for name in ("every", "cron", "tz")}


def job_from(row: Sequence[Any]) -> Job:
    return Job._make((*row[:-1], loads(row[-1])[0]))


def select_jobs(run: Callable[..., list[Any]], where: str, *params: Any) -> list[Job]:
    return list(map(job_from, run(f"SELECT * FROM jobs {where}", *params)))


def jobs_suspended_on(run: Callable[..., list[Any]], name: str) -> list[Job]:
    """The timer or message that an object is suspended on, if it is on one."""
    return select_jobs(run, "WHERE (object, queue, due) = (?, 'own', ?)", name, FIRST)


class Task(NamedTuple):
    """What the agenda hands out. Its subject is a name, a job's `seq` or a feed, as `Runner` expects for its kind."""

    kind: Literal[
        "own", "inbox", "retry", "operation", "feed", "topic", "consumer", "projections", "plan", "clock", "sweep"
    ]
    subject: Any = None


def forget_objects(objects: str, jobs: str) -> list[str]:
    """The statements that delete some objects, given as conditions. What others have sent them stays."""
    return [
        f"UPDATE moves SET target = NULL WHERE target IN (SELECT file_of(name) FROM objects WHERE {objects})",
        f"INSERT OR IGNORE INTO moves SELECT file_of(name), NULL FROM objects WHERE {objects}",
        f"UPDATE layers SET object = NULL WHERE object IN (SELECT number FROM objects WHERE {objects})",
        f"DELETE FROM objects WHERE {objects}",
        f"UPDATE jobs SET queue = 'inbox', due = {AT_ONCE} WHERE {jobs} AND queue = 'own' AND sender <> object",
        f"DELETE FROM jobs WHERE {jobs} AND receiver IS NULL AND (sender <> object) IS NOT TRUE",
    ]


def rename_class(store: Store, old: str, new: str, clashes: list[str]) -> None:
    """Runs inside `write`. An object that clashes keeps its name, and loses only the messages from others."""
    columns = "name", "object", "sender"
    to = {column: f"?3 || {sql_tail(column, '?4')}" for column in columns}
    goes = {each: f"{each} BETWEEN ?1 AND ?2 AND {each} NOT IN (SELECT value FROM json_each(?5))" for each in columns}
    files = f"(SELECT file_of(name) AS old, file_of({to['name']}) AS new FROM objects WHERE {goes['name']})"
    for sql in (
        f"INSERT OR IGNORE INTO moves SELECT * FROM {files} WHERE NOT EXISTS (SELECT 1 FROM moves WHERE target = old)",
        f"UPDATE moves SET target = new FROM {files} WHERE target = old",
        f"UPDATE objects SET name = {to['name']}, class = ?3 WHERE {goes['name']}",
        f"UPDATE OR IGNORE receipts SET object = {to['object']} WHERE {goes['object']}",
        f"UPDATE jobs SET sender = {to['sender']} WHERE {goes['sender']} AND sender <> object",
        f"UPDATE jobs SET sender = {to['sender']} WHERE {goes['object']} AND sender = object",
        f"UPDATE jobs SET object = {to['object']} WHERE {goes['object']}",
    ):
        store.run(sql, *names_in(old), new, old, dumps(clashes))
    sql = f"UPDATE jobs SET object = {to['object']} WHERE object BETWEEN ?1 AND ?2 AND queue = 'inbox'"
    store.run(f"{sql} AND sender NOT NULL", *names_in(old), new, old)
    store.run("DELETE FROM moves WHERE path = target")


def reset_class(store: Store, class_name: str | None, files: list[str]) -> int:
    """Runs inside `write`, and gives the number of objects. `files` may have some that the store does not know."""
    bounds = names_in(class_name)
    [(count,)] = store.run("SELECT count(*) FROM objects WHERE name BETWEEN ? AND ?", *bounds)
    for sql in (
        *forget_objects("name BETWEEN ?1 AND ?2", "object BETWEEN ?1 AND ?2"),
        "DELETE FROM jobs WHERE sender BETWEEN ?1 AND ?2 AND sender <> object",
        "DELETE FROM jobs WHERE object BETWEEN ?1 AND ?2 AND receiver NOT NULL",
        "DELETE FROM receipts WHERE object BETWEEN ?1 AND ?2",
    ):
        store.run(sql, *bounds)
    for path in files:
        store.run("INSERT OR IGNORE INTO moves VALUES (?, NULL)", path.removeprefix(store.folder / ""))
    if class_name is None:
        store.run("DELETE FROM log; DROP TABLE IF EXISTS settings")
    return int(count)
