"""Lists objects, their data and their waiting work.

What is stored, as the operator and the inspector show it. None of this takes a turn, or runs the app's code.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import re
import time
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import apsw

from .._base import MAX_ID, AnyDict, BadInput, Error, Outage, check_value, dumps, loads
from .._sqlite import Database, OnlyReads, disk_errors
from .._storage import APP_DB, AT_ONCE, STATUS, TIMER_AT, Job, Store, StoreView, sql_tail
from .._worker import Owner, message_facts

# The join is a LEFT JOIN because a stuck message, or a file, may be for an object that has yet to be made.
_TROUBLED = f"""SELECT name, substr(name, 1, instr(name, '/') - 1) AS class,
        {sql_tail("name", "substr(name, 1, instr(name, '/'))")} AS id, number, created_at, last_call_at, suspension,
        coalesce(suspension ->> 'cause', (SELECT cause FROM jobs WHERE object = name AND cause NOT NULL)) AS cause
    FROM (SELECT name FROM objects INDEXED BY objects_suspended WHERE suspension NOT NULL
        UNION SELECT object FROM jobs INDEXED BY jobs_failing WHERE cause NOT NULL
        UNION SELECT value FROM json_each(:damaged)) LEFT JOIN objects USING (name)"""
DELAYED = f"queue = 'own' AND +kind = 'message' AND due > {AT_ONCE}"
_SOONEST = """SELECT objects.*, NULL AS cause, due FROM (
    SELECT object, min(due) AS due FROM jobs INDEXED BY jobs_in_order WHERE {} GROUP BY object
    ) CROSS JOIN objects ON name = object"""
SELECTIONS = {  # for each value of `objects(only=)`, the query and its order
    "troubled": (_TROUBLED, "created_at, number"),
    "failing": (f"{_TROUBLED} WHERE suspension IS NULL", "created_at, number"),
    "suspended": (f"{_TROUBLED} WHERE suspension NOT NULL", "created_at, number"),
    "timed": (_SOONEST.format("kind = 'timer'"), "due, number"),
    "coming": (_SOONEST.format(f"kind = 'timer' OR {DELAYED}"), "due, number"),
}
# What `inspect` shows of an object's jobs. A message to another object is its sender's work until it is applied.
MAILBOX = f"""SELECT seq FROM jobs WHERE object = ?1 AND (queue = 'own' OR (queue = 'inbox' AND sender IS NULL))
    AND due <= {AT_ONCE} ORDER BY due, seq LIMIT ?2"""
WORK = f"""SELECT seq FROM jobs WHERE sender = ?1 AND sender <> object UNION ALL SELECT seq FROM jobs WHERE object = ?1
    AND (queue = 'operation' OR ({DELAYED})) ORDER BY 1 LIMIT ?2"""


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
    body = job.body
    due = body.get("due", job.due) if job.kind == "timer" else job.due
    if job.kind == "operation":
        facts = {"type": "Operation", "operation": body["operation"], "args": body["args"]}
    else:
        to = job.receiver or (None if job.object == name else job.object)
        facts = message_facts(job._replace(object=name)) | {"args": body.get("args", []), "to": to}
        facts |= {"sender": body.get("sender"), "request_id": body.get("request_id")}
    facts |= {"key": None if job.kind == "timer" else job.key, "at": due if due > AT_ONCE else None}
    return facts | ({"cause": job.cause} if job.cause else {})


def timer_facts(job: Job) -> AnyDict:
    return job.timer_facts() | ({"cause": job.cause} if "failures" in job.body else {})


def suspension_facts(store: StoreView, name: str, suspension: str) -> AnyDict:
    senders = store.scan("SELECT DISTINCT sender FROM jobs WHERE object = ? AND +sender <> object ORDER BY 1", name)
    class_name, _, id = name.partition("/")
    return {"class": class_name, "id": id, **json.loads(suspension), "waiting": [sender for (sender,) in senders]}


class Listing:
    """Some of the objects, as the operator and the inspector list them."""

    def __init__(self, worker: Owner, only: str | None, cls: str | None = None, id: str | None = None) -> None:
        self._worker = worker
        everything = "SELECT *, NULL AS cause FROM objects", "created_at, number"
        self._source, self.order = SELECTIONS[only] if only else everything
        given = {"class": cls, "id": id} if cls is None or id is None else {"name": f"{cls}/{id}"}
        self._params: AnyDict = {column: value for column, value in given.items() if value is not None}
        self._terms = ["TRUE", *(f"{column} = :{column}" for column in self._params)]
        self._damage = worker.store.damage.copy()
        self._params["damaged"] = dumps(list(self._damage.keys() - {APP_DB}))
        self._first: str | None = None  # a condition for those that come before all others

    def search(self, text: str, *, exact_first: bool = False) -> None:
        """Keeps those whose names have the text, in any case. LIKE is quicker, but knows only the cases of ASCII."""
        if text.isascii():
            test, any_text, patterns = "LIKE :{} ESCAPE '\\'", "%", [re.sub(r"([%_\\])", r"\\\1", text)]
        else:
            forms = dict.fromkeys(unicodedata.normalize(form, text) for form in ("NFC", "NFD"))
            test, any_text, patterns = "GLOB :{}", "*", ["".join(map(_glob_for_any_case, form)) for form in forms]
        exact, partial = [], []
        for index, pattern in enumerate(pattern[: 8 * MAX_ID] for pattern in patterns):
            self._params |= {f"is{index}": pattern, f"has{index}": f"{any_text}{pattern}{any_text}"}
            self._params[f"ends{index}"] = f"{any_text}/{pattern}"
            partial.append(f"name {test.format(f'has{index}')}")
            exact += [f"name {test.format(f'{which}{index}')}" for which in ("is", "ends")]
        self._terms.append(f"({' OR '.join(partial)})" if "\0" not in text else "instr(name, :text)")
        self._params["text"] = text
        if exact_first:
            self._first = f"({' OR '.join(exact)})"

    def _scan(self, sql: str, **params: Any) -> list[Any]:
        with self._worker.store.snapshot() as snapshot, disk_errors(snapshot.db.path):
            return snapshot.db.connection.execute(sql, self._params | params).fetchall()

    def count(self) -> int:
        return int(self._scan(f"SELECT count(*) FROM ({self._source}) WHERE {' AND '.join(self._terms)}")[0][0])

    def rows(self, limit: int, offset: int) -> list[AnyDict]:
        self._worker.objects.store_calls()
        matches, page = f"({self._source}) WHERE {' AND '.join(self._terms)}", "LIMIT :limit OFFSET :offset"
        chosen = f"SELECT * FROM {matches} ORDER BY {self.order} {page}"
        if self._first:  # two groups, each in an index's order, are quicker than one sort. A LIMIT keeps that order
            groups = " UNION ALL ".join(
                f"SELECT * FROM (SELECT number FROM {matches} AND {group} ORDER BY {self.order} LIMIT -1)"
                for group in (self._first, f"NOT {self._first}")
            )
            order = f"{self._first} DESC, {self.order}"
            chosen = f"SELECT * FROM ({self._source}) WHERE number IN ({groups} {page}) ORDER BY {order}"
        next_message = f"SELECT due FROM jobs WHERE object = name AND {DELAYED} ORDER BY due LIMIT 1"
        columns = f"class, id, created_at, last_call_at, {TIMER_AT}, {STATUS}, cause, ({next_message})"
        sql = f"SELECT {columns} FROM ({chosen})"
        return list(itertools.starmap(self._row, self._scan(sql, limit=limit, offset=offset)))

    def _row(self, *values: Any) -> AnyDict:
        program, (*_, cause, message_at) = self._worker.program, values
        row = dict(zip(("class", "id", "created_at", "last_call_at", "timer_at", "status"), values, strict=False))
        row["path"] = self._worker.folder.object_path(name := f"{row['class']}/{row['id']}")
        if row["status"] != "suspended":
            cause = self._damage.get(name, cause)
        if message_at is not None:
            row["message_at"] = message_at
        if cause:
            row |= {"status": "failing" if row["status"] == "ok" else row["status"], "cause": cause}
        if row["class"] not in program.classes and not program.blank:
            row["status"] = "orphaned"
        return row


def _glob_for_any_case(char: str) -> str:
    cases = {each for each in (char, char.lower(), char.upper()) if len(each) == 1}
    return f"[{''.join(cases)}]" if len(cases) > 1 or char in "*?[" else char


def trouble_counts(store: Store, damaged: Collection[str]) -> Counter[str]:
    """How many objects are suspended, damaged, failing and stuck. Each counts as the first of those that it is."""
    counts = Counter[str]()
    for name, status in store.scan(f"SELECT name, {STATUS} FROM ({_TROUBLED})", dumps(list(damaged))):
        if status != "suspended" and name in damaged:
            status = "damaged"
        counts["stuck" if status == "ok" else status] += 1  # nothing else puts an object that is "ok" in trouble
    return counts


def lateness(worker: Owner) -> float:
    """The seconds that the oldest due job has waited. One that is running, or waits for an operator, is not late."""
    sql = f"""SELECT min(iif(due > {AT_ONCE}, due, body ->> 'ready')) FROM jobs LEFT JOIN objects ON name = object
        WHERE due <= ?1 AND suspension IS NULL AND seq NOT IN (SELECT value FROM json_each(?2))
        AND (?3 IS NULL OR substr(object, 1, instr(object, '/') - 1) IN (SELECT value FROM json_each(?3)))"""
    now = worker.now()
    classes = None if worker.program.blank else dumps(list(worker.program.classes))
    operations = [task.subject for task in worker.agenda.running.copy() if task.kind == "operation"]
    [(oldest,)] = worker.store.scan(sql, now, dumps(worker.steps.suspects.running() + operations), classes)
    return 0.0 if oldest is None else max(0.0, round(now - oldest, 3))
