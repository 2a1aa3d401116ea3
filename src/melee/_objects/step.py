"""A step, as the method that runs in it sees it.

What a method reaches while it runs: its storage, its clients and its log. Each use goes through the `Step`.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast

from .._base import (
    MAX_KEY,
    MAX_VALUE,
    AnyDict,
    BadInput,
    Destroyed,
    T,
    Ts,
    as_instant,
    as_seconds,
    cron_schedule,
    headline_of,
    loads,
    next_time,
    printable,
    seen_by_users,
    stored_form,
)
from .._sqlite import OnlyReads
from .._storage import Effects, ObjectFile
from .._turns import Close, Lease, Member, Outgoing, Rooms, Sql, Stream, Transaction


class Step(Transaction):
    """One run of a method, as the object sees it."""

    sender: str | None = None
    destroyed = False
    trace: Any = None  # its record in the timeline, if one is kept

    def __init__(self, name: str, lease: Lease, file: ObjectFile, effects: Effects, rooms: Rooms) -> None:
        super().__init__(name, lease)
        self.db, self.effects, self.host, self._rooms, self._number = file.db, effects, rooms.host, rooms, file.number

    def members(self) -> dict[Stream, Member]:
        """The object's clients, with the one that this step lets in, and without those that it has closed."""
        members = self._rooms.members(self._number)
        if joined := self.effects.joined:
            members[joined.stream] = joined
        for stream in self.effects.closed:
            members.pop(stream, None)
        return members

    def alive(self) -> Self:
        if self.destroyed:
            raise Destroyed(f"{self.name} was destroyed earlier in this step.")
        return self

    def change(self, work: Callable[[*Ts], T], *args: *Ts) -> T:
        if self.reader:
            raise OnlyReads(f"{self.reader} may only read. Write in setup or in another method.")
        return self.use(work, *args)

    def note(self, verb: str, subject: str = "", *values: Any, due: float | None = None) -> None:
        """Tells the timeline of a change, if one is kept. A caller that has to format text asks `trace` first."""
        if self.trace:
            self.trace.note(verb, subject, values, due)

    def due(self, after: float | timedelta | None, at: float | datetime | None) -> float | None:
        if after is not None and at is not None:
            raise TypeError("Give after= or at=, not both.")
        if after is not None:
            return self.host.now() + as_seconds(after, "after")
        return None if at is None else as_instant(at, "at")

    def schedule(self, after: Any, at: Any, every: Any, cron: Any, tz: Any) -> tuple[float, AnyDict]:
        """A timer's first due time, and what it stores in order to repeat."""
        due, moment = self.due(after, at), self.host.now()
        if cron is not None:
            if due is not None or every is not None:
                raise TypeError("cron= takes the place of after=, at= and every=. Give only one.")
            schedule = cron_schedule(cron, tz)
            return cast(float, next_time(schedule, moment)), schedule | {"since": moment}
        if tz is not None:
            raise TypeError("tz= is the zone of cron=. With at=, give an aware datetime.")
        if every is None:
            if due is None:
                raise TypeError("timer() takes after=, at= or every=, or else cron=.")
            return due, {}
        if (period := as_seconds(every, "every")) < 0.001:
            raise ValueError(f"every= takes a positive period of at least a millisecond, not {every}.")
        if due is None:
            return moment + period, {"every": period, "first": moment + period, "since": moment}
        return due, {"every": period, "first": due}

    @contextlib.contextmanager
    def savepoint(self) -> Iterator[None]:
        mark = self.effects.mark()
        try:
            with super().savepoint():
                yield
        except BaseException:
            self.use(self.effects.undo_to, mark)
            self.note("undid what it did inside a transaction")
            self.destroyed = False
            raise


@seen_by_users
class Storage(Sql):
    """`self.storage`: the object's own SQLite database, with a table of keys and values."""

    _step: Step

    def _execute(self, sql: str, params: Sequence[Any], limit: int | None) -> tuple[list[AnyDict], int]:
        step = self._step.alive()
        rows, count = step.execute(sql, params, limit)
        if count and step.trace:
            step.note(f"changed {count:,} row{'s' * (count > 1)} by", sql, *[params] * bool(params))
        return rows, count

    def transaction(self) -> contextlib.AbstractContextManager[None]:
        """Undoes the block's part of the step if the block raises. It nests."""
        return self._step.alive().savepoint()

    @property
    def last_id(self) -> int:
        """The row id of the last insert."""
        return self._step.alive().db.last_id

    def get(self, key: str, default: Any = None) -> Any:
        """The value under a key."""
        step = self._step.alive()
        rows = step.use(step.db.run, "SELECT value FROM _melee_values WHERE key = ?", self._key(key))
        return loads(rows[0][0])[0] if rows else default

    def put(self, key: str, value: T) -> T:
        """Stores a value under a key, and gives it back."""
        step = self._step.alive()
        if len(self._key(key)) > MAX_KEY // 4 and len(key[: MAX_KEY + 1].encode()) > MAX_KEY:
            raise BadInput(f"The key is past the limit of {MAX_KEY:,} bytes.", 413)
        sql = "INSERT INTO _melee_values VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = ?2"
        step.change(step.db.write, sql, key, stored_form(value, "value"))
        step.note("put", key, value)
        return value

    def delete(self, key: str) -> bool:
        """Removes a key, and says whether it was there."""
        step = self._step.alive()
        gone = step.change(step.db.write, "DELETE FROM _melee_values WHERE key = ? RETURNING 1", self._key(key))
        if gone:
            step.note("deleted", key)
        return bool(gone)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            offered = "get, put, delete, query, first, run, exec, transaction and last_id"
            raise AttributeError(f"self.storage has no {name!r}. It has {offered}.")

    @staticmethod
    def _key(key: str) -> str:
        if not isinstance(key, str):
            raise TypeError(f"A key is a string, not {key!r}. Use str() on it.")
        return key


def as_outgoing(value: Any) -> Outgoing:
    if not isinstance(value, str | bytes | bytearray):
        return Outgoing(stored_form(value, "value"))
    if len(value.encode() if isinstance(value, str) else value) > MAX_VALUE:  # which refuses a lone surrogate too
        raise BadInput(f"The message is past the limit of {MAX_VALUE:,} bytes.", 413)
    return Outgoing(str.__str__(value) if isinstance(value, str) else bytes(value))


class Client:
    """A WebSocket or a stream of events that has joined an object. What it is sent leaves when the step is on disk."""

    def __init__(self, member: Member, storage: Storage) -> None:
        self._member, self._storage = member, storage

    @property
    def id(self) -> str:
        return self._member.id

    @functools.cached_property
    def state(self) -> Any:
        """A copy of the value that the route gave to `join`."""
        return loads(self._member.state)[0]

    def send(self, value: Any) -> None:
        """Sends a str or bytes as it is, and any other value as JSON."""
        step = self._storage._step
        step.change(step.effects.sends.append, ([self._member.stream], as_outgoing(value)))
        step.note("sent to the client", self.id, value)

    def close(self, code: int = 1000, reason: str = "") -> None:
        """Closes the connection, after what has been sent. `on_disconnect` follows."""
        if not isinstance(code, int) or not (1000 <= code <= 1003 or 1007 <= code <= 1014 or 3000 <= code <= 4999):
            raise ValueError(f"A close code is 1000 to 1003, 1007 to 1014, or 3000 to 4999, and not {code!r}.")
        if not isinstance(reason, str):
            raise TypeError(f"The reason for a close is a string, not {reason!r}.")
        step = self._storage._step
        step.change(step.effects.close, self._member.stream, Close(code, reason, is_final=True))
        step.note("closed the client", self.id, [code, reason])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Client) and other._member is self._member

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Client {self.id}>"


@seen_by_users
class Log:
    """`self.log` and `request.log`: `log.info("refreshed", feeds=3)`, written to the logger "melee.app"."""

    _logger = logging.getLogger("melee.app")

    def __init__(self, subject: str) -> None:
        self._subject = subject

    def _write(self, level: int, message: str, /, *args: Any, **fields: Any) -> None:
        if self._logger.isEnabledFor(level):
            pairs = [f"{key}={value}" for key, value in fields.items()]
            line = printable(" ".join([self._subject, str(message) % args if args else str(message), *pairs]))
            self._logger.log(level, "%s", line, extra={"fields": fields}, stacklevel=2)

    def exception(self, message: str, /, *args: Any, **fields: Any) -> None:
        """Logs an error, with the one that is being handled."""
        error = sys.exception()
        self.error(message, *args, **fields | ({"error": headline_of(error)} if error else {}))

    debug = functools.partialmethod(_write, logging.DEBUG)
    info = functools.partialmethod(_write, logging.INFO)
    warning = functools.partialmethod(_write, logging.WARNING)
    error = functools.partialmethod(_write, logging.ERROR)
