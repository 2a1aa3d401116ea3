"""Selects the objects that `melee objects` and the inspector list, a page at a time."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from .._base import MAX_ID, dumps
from .._sqlite import disk_errors
from .job_table import DELAYED, TIMER_AT
from .object_table import STATUS, TROUBLED
from .store import Store

_SOONEST = """SELECT objects.*, NULL AS cause, due FROM (
    SELECT object, min(due) AS due FROM jobs INDEXED BY jobs_in_order WHERE {} GROUP BY object
    ) CROSS JOIN objects ON name = object"""
_OLDEST_FIRST = "created_at, number"

Only = Literal["troubled", "failing", "suspended", "timed", "coming", None]
_SOURCES: dict[Only, tuple[str, str]] = {  # each is a query and its order
    None: ("SELECT *, NULL AS cause FROM objects", _OLDEST_FIRST),
    "troubled": (TROUBLED, _OLDEST_FIRST),
    "failing": (f"{TROUBLED} WHERE suspension IS NULL", _OLDEST_FIRST),
    "suspended": (f"{TROUBLED} WHERE suspension NOT NULL", _OLDEST_FIRST),
    "timed": (_SOONEST.format("kind = 'timer'"), "due, number"),
    "coming": (_SOONEST.format(f"kind = 'timer' OR {DELAYED}"), "due, number"),
}


class ObjectQuery(NamedTuple):
    only: Only = None
    class_name: str | None = None
    id: str | None = None
    search: str | None = None  # a text that the name has, in any case
    # For the inspector: the names that are the text come first, and the order is whichever an index has.
    for_browsing: bool = False


class SelectedObject(NamedTuple):
    """What is read of each object. A new field needs its SQL in `_COLUMNS`."""

    class_name: str
    id: str
    created_at: float | None  # None if there is no such object yet, but only a stuck message or a file for it
    last_call_at: float | None
    timer_at: float | None
    status: Literal["ok", "failing", "suspended"]
    cause: str | None  # only the selections of those in trouble have one
    message_at: float | None  # of its next delayed message


# The SQL for each field of `SelectedObject`. It can use what all of `_SOURCES` give, such as `name` and `number`.
_COLUMNS = {
    "class_name": "class",
    "id": "id",
    "created_at": "created_at",
    "last_call_at": "last_call_at",
    "timer_at": TIMER_AT,
    "status": STATUS,
    "cause": "cause",
    "message_at": f"(SELECT due FROM jobs WHERE object = name AND {DELAYED} ORDER BY due LIMIT 1)",
}


class ObjectSelection:
    """The objects that a query asks for. `damaged` names those that are in trouble because of their files."""

    def __init__(self, store: Store, query: ObjectQuery, damaged: Iterable[str]) -> None:
        self._store = store
        self._source, self._order = _SOURCES[query.only]
        if query.for_browsing:
            self._order = "created_at" if query.class_name else "number"
        self._params = {"damaged": dumps(list(damaged))}
        self._conditions = ["TRUE"]
        self._first: str | None = None  # a condition for those that come before all others
        if query.class_name is not None and query.id is not None:
            self._require("name", f"{query.class_name}/{query.id}")
        elif query.class_name is not None:
            self._require("class", query.class_name)
        elif query.id is not None:
            self._require("id", query.id)
        if query.search:
            self._search(query.search, exact_first=query.for_browsing)

    def _require(self, column: str, value: str) -> None:
        self._conditions.append(f"{column} = :{column}")
        self._params[column] = value

    def _search(self, text: str, *, exact_first: bool) -> None:
        """Keeps those whose names have the text, in any case. LIKE is quicker, but knows only the cases of ASCII."""
        if text.isascii():
            test = "name LIKE :{} ESCAPE '\\'"
            any_text = "%"
            patterns = [re.sub(r"([%_\\])", r"\\\1", text)]
        else:
            test = "name GLOB :{}"
            any_text = "*"
            forms = dict.fromkeys(unicodedata.normalize(form, text) for form in ("NFC", "NFD"))
            patterns = ["".join(map(_glob_for_any_case, form)) for form in forms]
        exact = []
        partial = []
        for index, pattern in enumerate(pattern[: 8 * MAX_ID] for pattern in patterns):
            self._params[f"is{index}"] = pattern
            self._params[f"ends{index}"] = f"{any_text}/{pattern}"
            self._params[f"has{index}"] = f"{any_text}{pattern}{any_text}"
            exact += [test.format(f"is{index}"), test.format(f"ends{index}")]
            partial.append(test.format(f"has{index}"))
        if "\0" in text:  # at which a pattern would end
            self._conditions.append("instr(name, :text)")
            self._params["text"] = text
        else:
            self._conditions.append(f"({' OR '.join(partial)})")
        if exact_first:
            self._first = f"({' OR '.join(exact)})"

    @property
    def _matches(self) -> str:
        return f"({self._source}) WHERE {' AND '.join(self._conditions)}"

    def _scan(self, sql: str, **params: int) -> list[tuple[Any, ...]]:
        with self._store.snapshot() as snapshot, disk_errors(snapshot.db.path):
            return snapshot.db.connection.execute(sql, self._params | params).fetchall()

    def count(self) -> int:
        return int(self._scan(f"SELECT count(*) FROM {self._matches}")[0][0])

    def page(self, limit: int, offset: int) -> list[SelectedObject]:
        """A limit of -1 gives all."""
        page = "LIMIT :limit OFFSET :offset"
        chosen = f"SELECT * FROM {self._matches} ORDER BY {self._order} {page}"
        if self._first:
            # Two groups, each in an index's order, are quicker than one sort. A LIMIT makes SQLite keep that order.
            groups = " UNION ALL ".join(
                f"SELECT * FROM (SELECT number FROM {self._matches} AND {group} ORDER BY {self._order} LIMIT -1)"
                for group in (self._first, f"NOT {self._first}")
            )
            order = f"{self._first} DESC, {self._order}"
            chosen = f"SELECT * FROM ({self._source}) WHERE number IN ({groups} {page}) ORDER BY {order}"
        columns = ", ".join(_COLUMNS[field] for field in SelectedObject._fields)
        rows = self._scan(f"SELECT {columns} FROM ({chosen})", limit=limit, offset=offset)
        return list(map(SelectedObject._make, rows))


def _glob_for_any_case(char: str) -> str:
    cases = {each for each in (char, char.lower(), char.upper()) if len(each) == 1}
    return f"[{''.join(cases)}]" if len(cases) > 1 or char in "*?[" else char
