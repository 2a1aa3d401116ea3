"""A step, as the method that runs in it sees it.

All that a method does goes through its `Step`: a read through `use`, and a write through `change`. What it writes
beside its SQL, such as a timer, is gathered in `effects`, and is stored when the step commits.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import Protocol, Self

from .._base import Cron, Destroyed, Every, Json, T, Ts, as_instant, as_seconds, zoneinfo
from .._sqlite import OnlyReads
from .._storage import Effects, Message, ObjectDatabase, ObjectFile, Timer
from .._turns import Lease, Member, Rooms, Stream, Transaction

_SHORTEST_PERIOD = 0.001  # of a timer, in seconds


class StepHost(Protocol):
    """What a step needs of the worker that runs it."""

    now: Callable[[], float]
    run_id: str  # new at each start

    def learn_operation(self, function: Callable[..., object]) -> None:
        """Takes note of an operation that the build did not find."""

    def is_cancellable(self, operation: str) -> bool: ...


class StepTrace(Protocol):
    """A step's record in the inspector's timeline."""

    def note(self, verb: str, subject: str, values: Sequence[object], due: float | None = None) -> None: ...

    def note_entry(self, topic: str, value: object, time: float) -> None: ...


class Step(Transaction):
    """One run of a method, as the object sees it."""

    db: ObjectDatabase

    def __init__(
        self, name: str, lease: Lease, host: StepHost, file: ObjectFile, effects: Effects, rooms: Rooms
    ) -> None:
        Transaction.__init__(self, name, lease)
        self.destroyed = False
        self.trace: StepTrace | None = None  # if a timeline is kept
        self.job: Timer | Message | None = None  # which is blamed if the step passes its deadline
        self.db = file.db
        self.effects = effects
        self.host = host
        self._rooms = rooms
        self._number = file.number

    @property
    def sender(self) -> str | None:
        return self.job.signed_by if isinstance(self.job, Message) else None

    def members(self) -> dict[Stream, Member]:
        """The object's clients, with the one that this step lets in, and without those that it has closed."""
        members = self._rooms.members(self._number)
        if joined := self.effects.joined:
            members[joined.stream] = joined
        for stream in self.effects.closed:
            members.pop(stream, None)
        return members

    def alive(self) -> Self:
        """The step itself, unless it has destroyed its object."""
        if self.destroyed:
            raise Destroyed(f"{self.name} was destroyed earlier in this step.")
        return self

    def change(self, work: Callable[[*Ts], T], *args: *Ts) -> T:
        """Like `use`, for work that writes."""
        if self.reader:
            raise self.only_reads()
        return self.use(work, *args)

    def only_reads(self) -> OnlyReads:
        return OnlyReads(f"{self.reader} may only read. Write in setup or in another method.")

    def note(self, verb: str, subject: str = "", *values: object, due: float | None = None) -> None:
        """Tells the timeline of a change, if one is kept. A caller that has to format text asks `trace` first."""
        if self.trace:
            self.trace.note(verb, subject, values, due)

    def free_key(self, key: str, action: str) -> bool:
        """Drops what the outbox has under a key, and says whether there was anything. `action` is for an error."""
        kind = self.change(self.effects.free, self.name, key, action, self.host.is_cancellable)
        if kind and self.trace:
            self.note(f"cancelled the {kind} under", key)
        return kind is not None

    def due(self, after: float | timedelta | None, at: float | datetime | None) -> float | None:
        """The moment that `after=` or `at=` gives, or None if neither is given."""
        if after is not None and at is not None:
            raise TypeError("Give after= or at=, not both.")
        if after is not None:
            return self.host.now() + as_seconds(after, "after")
        return None if at is None else as_instant(at, "at")

    def set_timer(
        self,
        key: str,
        method: str,
        args: Sequence[Json],
        *,
        after: float | timedelta | None,
        at: float | datetime | None,
        every: float | timedelta | None,
        cron: str | None,
        tz: str | zoneinfo.ZoneInfo | None,
    ) -> None:
        """Checks the options of `Durable.timer`, and makes a `Timer` of them.

        An option that counts after the first firing needs a field of `Timer`, which `_storage/jobs.py` stores. The
        worker finds each later time: `executor.py` at a firing, and `runner.py` if the clock has been set back.
        """
        due = self.due(after, at)
        now = self.host.now()
        repeat: Every | Cron | None = None
        since = None
        if cron is not None:
            if due is not None or every is not None:
                raise TypeError("cron= takes the place of after=, at= and every=. Give only one.")
            repeat = Cron.checked(cron, tz)
            due = repeat.next_after(now)
            since = now
        elif tz is not None:
            raise TypeError("tz= is the zone of cron=. With at=, give an aware datetime.")
        elif every is not None:
            period = as_seconds(every, "every")
            if period < _SHORTEST_PERIOD:
                raise ValueError(f"every= takes a positive period of at least a millisecond, not {every}.")
            if due is None:
                due = now + period
                since = now
            repeat = Every(period, first=due)
        elif due is None:
            raise TypeError("timer() takes after=, at= or every=, or else cron=.")
        timer = Timer(None, self.name, key, due, method, args, repeat, since)
        self.change(self.effects.put_timer, timer)
        self.note("set the timer", key, due=due)

    @contextlib.contextmanager
    def savepoint(self) -> Iterator[None]:
        mark = self.effects.mark()
        try:
            with super().savepoint():
                yield
        except BaseException:
            self.db.forget_values()
            self.use(self.effects.undo_to, mark)
            self.note("undid what it did inside a transaction")
            self.destroyed = False
            raise
