"""Lists and counts the objects of a class by the fields of their stored projections."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._base import BadInput, Error, Json, base64, digest, dumps, encode_value
from .job_table import TIMER_AT
from .object_table import STATUS
from .store_view import StoreView


class ListedObject(NamedTuple):
    id: str
    created_at: float
    last_call_at: float | None
    timer_at: float | None
    status: str
    projection: str | None
    shape: str
    number: int


class ProjectionQuery:
    """A question to the read model, as SQL over the store. Each shape of question gets its own index."""

    # A missing field counts as minus infinity, so that it sorts first and compares like any value. A value is bound
    # as JSON and read as the stored values are, since a JSON string may hold a lone surrogate, and UTF-8 cannot.
    _VALUE = "coalesce(? ->> '$', -1e999)"
    _NARROW_RANGE = 1000  # rows

    def __init__(
        self, class_name: str, indexed: Sequence[str], where: Mapping[str, Json] | None, order_by: str | None
    ) -> None:
        if not isinstance(where, dict | None) or not isinstance(order_by, str | None):
            raise BadInput('where= takes a dict, as in {"status": "Riding"}, and order_by= the name of one field.')
        self.class_name = class_name
        self.indexed = indexed
        self.everything = f"class = '{class_name}'"
        self.terms = [self.everything]
        self.params: list[str] = []  # as JSON
        for name, wanted in (where or {}).items():
            self._restrict(self._field(name), wanted)
        self.descending = (order_by or "").startswith("-")
        order = (order_by or "").removeprefix("-")
        self.ordered = ordered = [] if order in ("", "created_at") and order not in indexed else [order]
        self.order = [*map(self._field, ordered), "created_at", "number"]
        direction = " DESC" if self.descending else ""
        self.order_by = ", ".join(column + direction for column in self.order)
        equal = sorted(name for name, wanted in (where or {}).items() if not isinstance(wanted, dict))
        self.fields = list(dict.fromkeys(equal + ordered)) or list(where or ())[:1]
        self._sorts_range = bool(self.fields) and not equal and not ordered  # its index is not in the order asked for

    def _field(self, name: str) -> str:
        if name not in self.indexed:
            raise Error(
                f"{self.class_name} has no index on a projection's field {name!r}. "
                f"Name it on the method that gives it: @melee.projection(index={(*self.indexed, name)!r})."
            )
        return f"coalesce(projection ->> '$.{dumps(name)}', -1e999)"

    def _restrict(self, column: str, wanted: Json) -> None:
        if isinstance(wanted, dict):
            if not wanted or not set(wanted) <= {"<", "<=", ">", ">="}:
                raise Error(f'A range is a dict with "<", "<=", ">" or ">=" as its keys, not {wanted!r}.')
            self.terms += [f"{column} {comparison} {self._VALUE}" for comparison in wanted]
            values = list(wanted.values())
            # SQLite puts all numbers below all text, and a range is of one kind or the other.
            is_text = isinstance(values[0], str)
            self.terms += [f"{column} >= ''"] if is_text else [f"{column} > -1e999", f"{column} < ''"]
        else:
            values = wanted if isinstance(wanted, list) else [wanted]
            self.terms.append(f"{column} IN ({', '.join([self._VALUE] * len(values))})")
        if any(isinstance(value, list | dict) for value in values):
            raise Error(f"A field is compared with strings, numbers, booleans or None, not {wanted!r}.")
        self.params += map(encode_value, values)

    def _source(self, store: StoreView) -> str:
        if not self.fields:
            return "objects INDEXED BY objects_by_age"
        return f"objects {store.indexed_by(', '.join([*map(self._field, self.fields), 'created_at']), self.everything)}"

    def _source_of_page(self, store: StoreView) -> str:
        """A narrow range is read whole and sorted. Each page of a wide range would repeat that, so it goes by age."""
        matches = f"SELECT 1 FROM {self._source(store)} WHERE {' AND '.join(self.terms)}"
        if not self._sorts_range or not store.scan(f"{matches} LIMIT 1 OFFSET {self._NARROW_RANGE}", *self.params):
            return self._source(store)
        return f"objects {store.indexed_by(f'created_at, number, {self._field(self.fields[0])}', self.everything)}"

    def count(self, store: StoreView) -> int:
        sql = f"SELECT count(*) FROM {self._source(store)} WHERE {' AND '.join(self.terms)}"
        return int(store.scan(sql, *self.params)[0][0])

    def page(self, store: StoreView, limit: int | None, cursor: str | None) -> tuple[list[ListedObject], str | None]:
        """Some rows, and the cursor to the rows that follow."""
        if limit is not None and (type(limit) is not int or not 0 <= limit < 2**62):
            raise BadInput(f"limit= is a number of rows, not {limit!r}.")
        terms = self.terms
        params = self.params
        if cursor is not None:
            after = self._read_cursor(cursor)
            sign = "<" if self.descending else ">"
            key = ", ".join(self.order)
            marks = ", ".join([self._VALUE] * len(after))
            terms = [*terms, f"{self.order[0]} {sign}= {self._VALUE}", f"({key}) {sign} ({marks})"]
            params = [*params, after[0], *after]
        source = self._source(store) if limit is None else self._source_of_page(store)
        chosen = f"SELECT number FROM {source} WHERE {' AND '.join(terms)} ORDER BY {self.order_by} LIMIT ?"
        columns = f"id, created_at, last_call_at, {TIMER_AT}, {STATUS}, projection, shape, number"
        sql = f"SELECT {columns} FROM objects WHERE number IN ({chosen}) ORDER BY {self.order_by}"
        rows = list(map(ListedObject._make, store.scan(sql, *params, -1 if limit is None else limit + 1)))
        if not limit or len(rows) <= limit:
            return rows[:limit], None
        row = rows[limit - 1]
        ordered_by = map(json.loads(row.projection or "{}").get, self.ordered)
        last = [digest(self.order_by)[:8], *ordered_by, row.created_at, row.number]
        return rows[:limit], base64.urlsafe_b64encode(json.dumps(last).encode()).decode()

    def _read_cursor(self, cursor: str) -> list[str]:
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            check, *after = json.loads(base64.urlsafe_b64decode(cursor))
            if check == digest(self.order_by)[:8] and len(after) == len(self.order):
                return list(map(dumps, after))
        raise BadInput("That is not a cursor of this query. Pass the .cursor of the page before.")
