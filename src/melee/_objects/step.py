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
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, Self

from .._base import (
    MAX_KEY,
    MAX_VALUE,
    AnyDict,
    BadInput,
    Cron,
    Destroyed,
    Every,
    T,
    Ts,
    app_logger,
    as_instant,
    as_seconds,
    headline_of,
    loads,
    printable,
    seen_by_users,
    stored_form,
    zoneinfo,
)
from .._sqlite import OnlyReads
from .._storage import Effects, Message, ObjectFile, Timer
from .._turns import Close, Lease, Member, Outgoing, Rooms, Sql, Stream, Transaction


class StepHost(Protocol):
    """What a step needs of the worker that runs it."""

    now: Callable[[], float]
    run_id: str  # new at each start

    def learn_operation(self, function: Callable[..., object]) -> None:
        """Takes note of an operation that the build did not find."""


class StepTrace(Protocol):
    """A step's record in the inspector's timeline."""

    def note(self, verb: str, subject: str, values: Sequence[object], due: float | None = None) -> None: ...

    def note_entry(self, topic: str, value: object, time: float) -> None: ...


class Step(Transaction):
    """One run of a method, as the object sees it."""

    sender: str | None = None
    destroyed = False
    trace: StepTrace | None = None  # if a timeline is kept
    job: Timer | Message | None = None  # which is blamed if the step passes its deadline

    def __init__(
        self, name: str, lease: Lease, host: StepHost, file: ObjectFile, effects: Effects, rooms: Rooms
    ) -> None:
        super().__init__(name, lease)
        self.db = file.db
        self.effects = effects
        self.host = host
        self._rooms = rooms
        self._number = file.number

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

    def schedule(
        self,
        timer: Timer,
        after: float | timedelta | None,
        at: float | datetime | None,
        every: float | timedelta | None,
        cron: str | None,
        tz: str | zoneinfo.ZoneInfo | None,
    ) -> Timer:
        """Gives a timer its first due time, and what it needs in order to repeat."""
        due = self.due(after, at)
        now = self.host.now()
        if cron is not None:
            if due is not None or every is not None:
                raise TypeError("cron= takes the place of after=, at= and every=. Give only one.")
            calendar = Cron.checked(cron, tz)
            return timer._replace(due=calendar.next_after(now), repeat=calendar, since=now)
        if tz is not None:
            raise TypeError("tz= is the zone of cron=. With at=, give an aware datetime.")
        if every is None:
            if due is None:
                raise TypeError("timer() takes after=, at= or every=, or else cron=.")
            return timer._replace(due=due)
        period = as_seconds(every, "every")
        if period < 0.001:
            raise ValueError(f"every= takes a positive period of at least a millisecond, not {every}.")
        if due is None:
            return timer._replace(due=now + period, repeat=Every(period, now + period), since=now)
        return timer._replace(due=due, repeat=Every(period, due))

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


class StepSlot:
    """Holds an instance's latest step. What users keep across steps, such as `self.storage`, finds the step here."""

    __slots__ = ("step",)
    step: Step


@seen_by_users
class Storage(Sql):
    """`self.storage`: the object's own SQLite database, with a table of keys and values."""

    def __init__(self, slot: StepSlot) -> None:
        self._slot = slot

    def _execute(self, sql: str, params: Sequence[Any], limit: int | None) -> tuple[list[AnyDict], int]:
        step = self._slot.step.alive()
        rows, count = step.execute(sql, params, limit)
        if count and step.trace:
            step.note(f"changed {count:,} row{'s' * (count > 1)} by", sql, *[params] * bool(params))
        return rows, count

    def transaction(self) -> contextlib.AbstractContextManager[None]:
        """Undoes the block's part of the step if the block raises. It nests."""
        return self._slot.step.alive().savepoint()

    @property
    def last_id(self) -> int:
        """The row id of the last insert."""
        return self._slot.step.alive().db.last_id

    def get(self, key: str, default: Any = None) -> Any:
        """The value under a key."""
        step = self._slot.step.alive()
        rows = step.use(step.db.run, "SELECT value FROM _melee_values WHERE key = ?", self._key(key))
        return loads(rows[0][0])[0] if rows else default

    def put(self, key: str, value: T) -> T:
        """Stores a value under a key, and gives it back."""
        step = self._slot.step.alive()
        if len(self._key(key)) > MAX_KEY // 4 and len(key[: MAX_KEY + 1].encode()) > MAX_KEY:
            raise BadInput(f"The key is past the limit of {MAX_KEY:,} bytes.", 413)
        sql = "INSERT INTO _melee_values VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = ?2"
        step.change(step.db.write, sql, key, stored_form(value, "value"))
        step.note("put", key, value)
        return value

    def delete(self, key: str) -> bool:
        """Removes a key, and says whether it was there."""
        step = self._slot.step.alive()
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

    def __init__(self, member: Member, slot: StepSlot) -> None:
        self._member = member
        self._slot = slot

    @property
    def id(self) -> str:
        return self._member.id

    @functools.cached_property
    def state(self) -> Any:
        """A copy of the value that the route gave to `join`."""
        return loads(self._member.state)[0]

    def send(self, value: Any) -> None:
        """Sends a str or bytes as it is, and any other value as JSON."""
        step = self._slot.step
        step.change(step.effects.sends.append, ([self._member.stream], as_outgoing(value)))
        step.note("sent to the client", self.id, value)

    def close(self, code: int = 1000, reason: str = "") -> None:
        """Closes the connection, after what has been sent. `on_disconnect` follows."""
        if not isinstance(code, int) or not (1000 <= code <= 1003 or 1007 <= code <= 1014 or 3000 <= code <= 4999):
            raise ValueError(f"A close code is 1000 to 1003, 1007 to 1014, or 3000 to 4999, and not {code!r}.")
        if not isinstance(reason, str):
            raise TypeError(f"The reason for a close is a string, not {reason!r}.")
        step = self._slot.step
        step.change(step.effects.close, self._member.stream, Close(code, reason, is_final=True))
        step.note("closed the client", self.id, [code, reason])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Client) and other._member is self._member

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Client {self.id}>"


def stream_of(client: Client) -> Stream:
    return client._member.stream  # noqa: SLF001


@seen_by_users
class Log:
    """`self.log` and `request.log`: `log.info("refreshed", feeds=3)`, written to the logger "melee.app"."""

    def __init__(self, subject: str) -> None:
        self._subject = subject

    def _write(self, level: int, message: str, /, *args: Any, **fields: Any) -> None:
        if app_logger.isEnabledFor(level):
            pairs = [f"{key}={value}" for key, value in fields.items()]
            line = printable(" ".join([self._subject, str(message) % args if args else str(message), *pairs]))
            app_logger.log(level, "%s", line, extra={"fields": fields}, stacklevel=2)

    def exception(self, message: str, /, *args: Any, **fields: Any) -> None:
        """Logs an error, with the one that is being handled."""
        error = sys.exception()
        self.error(message, *args, **fields | ({"error": headline_of(error)} if error else {}))

    debug = functools.partialmethod(_write, logging.DEBUG)
    info = functools.partialmethod(_write, logging.INFO)
    warning = functools.partialmethod(_write, logging.WARNING)
    error = functools.partialmethod(_write, logging.ERROR)
