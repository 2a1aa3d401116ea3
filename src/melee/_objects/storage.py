"""`self.storage`. It holds no connection, and reaches the object's database through the running step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from .._base import MAX_KEY, BadInput, T, loads, seen_by_users, stored_form
from .._turns import Sql
from .slot import StepSlot
from .step import Step


@seen_by_users
class Storage(Sql):
    """`self.storage`: the object's own SQLite database, with a table of keys and values."""

    def __init__(self, slot: StepSlot) -> None:
        self._slot = slot

    def _execute(self, sql: str, params: Sequence[Any], limit: int | None) -> tuple[list[dict[str, Any]], int]:
        slot = self._slot
        step = slot.step.alive()
        if slot.held:
            slot.save_changes_before(sql)
        rows, count = step.execute(sql, params, limit)
        if count and step.trace:
            verb = f"changed {count:,} rows by" if count > 1 else "changed 1 row by"
            step.trace.note(verb, sql, (params,) if params else ())
        return rows, count

    def transaction(self) -> contextlib.AbstractContextManager[None]:
        """Undoes the block's part of the step if the block raises. It nests."""
        return self._block(self._slot.step.alive())

    @contextlib.contextmanager
    def _block(self, step: Step) -> Iterator[None]:
        self._slot.save_changes()
        with step.savepoint():
            try:
                yield
            except BaseException:
                self._slot.detach_all()
                raise

    @property
    def last_id(self) -> int:
        """The row id of the last insert."""
        return self._slot.step.alive().db.last_id

    def get(self, key: str, default: Any = None) -> Any:
        """The value under a key."""
        if not isinstance(key, str):
            raise _not_a_key(key)
        slot = self._slot
        if key in slot.held:
            slot.save(key)
        text = slot.read(key)
        return default if text is None else loads(text)[0]

    def put(self, key: str, value: T) -> T:
        """Stores a value under a key, and gives it back."""
        if not isinstance(key, str):
            raise _not_a_key(key)
        slot = self._slot
        # A character takes at most four bytes, so a short key need not be encoded.
        if len(key) > MAX_KEY // 4 and len(key[: MAX_KEY + 1].encode()) > MAX_KEY:
            raise BadInput(f"The key is past the limit of {MAX_KEY:,} bytes.", 413)
        slot.write(key, stored_form(value, "value"))
        if slot.step.trace:
            slot.step.note("put", key, value)
        if slot.cached or slot.held:
            slot.detach(key)
        return value

    def delete(self, key: str) -> bool:
        """Removes a key, and says whether it was there."""
        step = self._slot.step.alive()
        if not isinstance(key, str):
            raise _not_a_key(key)
        if key in self._slot.held:
            self._slot.save(key)
        gone = step.change(step.db.delete_value, key)
        self._slot.detach(key)
        if gone:
            step.note("deleted", key)
        return gone

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattr__(self, name: str) -> NoReturn:
            offered = "get, put, delete, query, first, run, exec, transaction and last_id"
            raise AttributeError(f"self.storage has no {name!r}. It has {offered}.")


def _not_a_key(key: object) -> TypeError:
    return TypeError(f"A key is a string, not {key!r}. Use str() on it.")
