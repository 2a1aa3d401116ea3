"""Advances the clock.

The loop that runs an app through a stretch of time, from one due time to the next.
"""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Generator
from datetime import datetime
from typing import Protocol

from .._base import DAY, BadInput, Clock, Error, python_clocks, span_text, time_text
from .._storage import Store, Task, Timer
from .injected_faults import InjectedCrash
from .owner import Owner
from .timeline import Event

_ROUNDING = 1e-6  # seconds allowed for, so that a sum of floats does not miss the end
_INSTANT_SECONDS = 2  # the real time past a pause for which it tries to finish the instant that it is in


class _MovableClock(Clock, Protocol):
    def move_to(self, moment: float) -> None: ...


class _LivelockGuard:
    """Detects a livelock: jobs that keep making new jobs for the same instant, so that time could never pass."""

    _MOST_FIRINGS = 10_000  # of one timer
    _MOST_RUNS = 120_000  # of one object's jobs of one kind

    def __init__(self, store: Store) -> None:
        self._serial = store.serial
        self.begin_instant()

    def begin_instant(self) -> None:
        self._newest = next(self._serial)  # jobs with lower numbers were stored before this instant
        self._runs: dict[tuple[str | None, ...], int] = {}

    def count(self, event: Event) -> None:
        if event.kind == "consumer" or (event.job and (event.job.seq or 0) < self._newest):
            return
        is_endless = self._tally(event.name, event.kind) > self._MOST_RUNS
        if isinstance(event.job, Timer) and event.kind == "timer":
            is_endless |= self._tally(event.name, event.kind, event.job.key) > self._MOST_FIRINGS
        if is_endless:
            what = "re-arms its timer" if event.kind == "timer" else f"runs {event.method}"
            raise Error(f"{event.name} {what} for ever at one instant, so time cannot advance. Give it a delay.")

    def _tally(self, *which: str | None) -> int:
        count = self._runs[which] = self._runs.get(which, 0) + 1
        return count


class Advance:
    """A stretch of time that ends at `end`, or sooner if the monotonic clock passes `pause_at`."""

    def __init__(self, worker: Owner, clock: _MovableClock, end: float, pause_at: float = math.inf) -> None:
        self._worker = worker
        self._clock = clock
        self._end = end
        self._pause_at = pause_at
        self.has_arrived = False

    def tasks(self, hear: Callable[[Event], None]) -> Generator[Task, None, None]:
        """Moves the clock from one due time to the next, and gives each task to be run. It stops if `hear` raises."""
        clock = self._clock
        agenda = self._worker.agenda
        guard = _LivelockGuard(self._worker.store)
        last = self._end + _ROUNDING
        with self._worker.executor.recording() as events:
            while (due := -math.inf if agenda.ready else agenda.next_due()) <= last:
                now = clock.now()
                if time.monotonic() > self._pause_at + (0 if due > now else _INSTANT_SECONDS):
                    return
                if due > now:
                    clock.move_to(due)
                    guard.begin_instant()
                    now = clock.now()
                if task := agenda.take(now if now < last else last):
                    yield task
                while events:
                    event = events.popleft()
                    if not isinstance(event.error, InjectedCrash):
                        hear(event)
                        guard.count(event)
        clock.move_to(max(clock.now(), self._end))
        self.has_arrived = True


_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_FURTHEST = 1000 * 365 * DAY  # the most that the clock of `melee dev` may be ahead


def span_of(when: str | float) -> float | None:
    """The seconds that `melee advance` is given, if that is a span and not a moment."""
    part = r"([0-9]{1,15}(?:\.[0-9]+)?) ?([smhdw]) ?"
    if not isinstance(when, str):
        return when
    if not re.fullmatch(f"(?:{part})+", when):
        return None
    return sum(float(count) * _UNITS[unit] for count, unit in re.findall(part, when))


def advance_destination(when: str | float, now: float) -> float:
    """The moment that `melee advance` is given: as a span such as 1h30m, in seconds, or as an ISO time."""
    span = span_of(when)
    if span is not None:
        moment = now + span
    else:
        try:
            moment = datetime.fromisoformat(str(when)).timestamp()
        except (ValueError, OverflowError):
            forms = "a span such as 90s, 10m, 3h, 2d or 1w, an ISO time such as 2031-01-31T09:00, or next"
            raise BadInput(f"advance goes forward by {forms}, and {str(when)[:60]!r} is none of these.") from None
        except OSError:
            raise _off_the_calendar(when) from None
    if not moment >= now:
        raise BadInput(f"{when} is in the past, as it is now {time_text(now)}. To go back, use `melee rewind`.")
    if moment > python_clocks.real_time() + _FURTHEST:
        raise BadInput(f"{when} would put the clock more than 1,000 years ahead.")
    try:
        time.localtime(moment)
    except OSError:
        raise _off_the_calendar(when) from None
    return moment


def _off_the_calendar(when: str | float) -> BadInput:
    """On Windows, Python can tell the date of no moment before 1970 or after the year 3000."""
    return BadInput(f"{when} lies outside the years that this system's calendar has.")


def clock_text(now: float, ahead: float) -> str:
    return f"The clock says {time_text(now)}, and is {span_text(ahead)} ahead. `melee rewind` goes back."
