"""Spans and moments, and the one place where Python's own clocks are made to follow a clock of ours."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, Protocol

from .errors import Error
from .lazy import import_for_feature


def as_seconds(span: float | timedelta, name: str) -> float:
    if isinstance(span, timedelta):
        return span.total_seconds()
    if isinstance(span, bool) or not isinstance(span, (int, float)):
        kinds = "Unix seconds or an aware datetime" if name in ("at", "start", "to") else "seconds or a timedelta"
        raise TypeError(f"{name}= takes {kinds}, not {span!r}.")
    if not math.isfinite(span):
        raise ValueError(f"{name}= takes a finite number, not {span}.")
    return float(span)


def as_instant(moment: float | datetime, name: str) -> float:
    if isinstance(moment, timedelta):
        advice = {"at": " Use after= for a delay.", "to": " For a span, leave to= out."}.get(name, "")
        raise TypeError(f"{name}= takes a moment, not a timedelta.{advice}")
    if not isinstance(moment, datetime):
        return as_seconds(moment, name)
    if moment.utcoffset() is None:
        raise ValueError(f"{name}= got a naive datetime. Make it aware of its timezone: .astimezone().")
    return moment.timestamp()


def span_text(seconds: float) -> str:
    """A length of time in its two largest units."""
    for size, unit, finer, fine_unit in ((86_400, "d", 3600, "h"), (3600, "h", 60, "min"), (60, "min", 1, "s")):
        count, rest = divmod(round(seconds / finer), size // finer)
        if count:
            return f"{count:,} {unit}" + f" {rest} {fine_unit}" * bool(rest)
    return f"{seconds:.3g} s"


def time_text(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


class Clock(Protocol):
    """A clock that is not the real one."""

    def now(self) -> float: ...

    @property
    def is_running(self) -> bool: ...


class _PythonClocks:
    """Makes `time.time()`, `datetime.now()` and their kin follow the latest of some clocks, through time-machine.

    They share one `time_machine.travel`, since time-machine can stop several only in the reverse of their order.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # for all that follows
        self._clocks: list[Clock] = []
        self._journey: Any = None
        self._traveller: Any = None
        self._stack: list[Any] = []  # time-machine's travellers, of which the last decides
        self._covered: list[Any] = []  # those that were there before ours
        self.real: Callable[[], float] | None = None  # the real clock, while `time.time` is not

    def real_time(self) -> float:
        return (self.real or time.time)()

    def follow(self, clock: Clock) -> None:
        """Raises if time-machine is missing. It does nothing while freezegun is active, since the two cannot mix."""
        if sys.modules["datetime"].datetime.__module__.startswith("freezegun"):
            return
        time_machine = import_for_feature("time_machine", "Moving Python's clocks")
        if hasattr(time_machine.escape_hatch.time, "monotonic"):  # which it would stop too, and every deadline with it
            raise Error("Moving Python's clocks needs time-machine 3.0 or later: pip install --upgrade time-machine")
        with self._lock:
            if not self._clocks:
                self._journey = time_machine.travel(time.time())
                self._traveller, self.real = self._journey.start(), time_machine.escape_hatch.time.time
                # A travel that ends takes the last traveller off, whosever that is. So ours fills every place.
                self._stack = time_machine.traveller_stack
                self._covered = self._stack[:-1]
                self._stack[:-1] = [self._traveller] * len(self._covered)
            if clock not in self._clocks:
                self._clocks.append(clock)
            self.update()

    def update(self, lead: Clock | None = None) -> None:
        """To be called when a clock has moved. With `lead`, they follow that one until the next call."""
        with self._lock:
            if self._clocks:
                clock = lead if lead in self._clocks and lead else self._clocks[-1]
                self._move(clock.now(), clock.is_running)

    def _move(self, moment: float, is_running: bool) -> None:
        # At each move time-machine has uuid forget its last id, and the next in that millisecond could sort before it.
        uuid = vars(sys.modules["uuid"])
        last_id = uuid.get("_last_timestamp_v7")
        seconds, fraction = divmod(moment, 1)  # apart, so that the conversion to nanoseconds is exact
        self._traveller.move_to(int(seconds), tick=is_running)
        if fraction:
            self._traveller.shift(fraction)
        if last_id is not None and last_id <= moment * 1000 + 1:
            uuid["_last_timestamp_v7"] = last_id
        time.time()  # a running clock starts at its first reading

    def leave(self, clock: Clock) -> None:
        with self._lock:
            if clock in self._clocks:
                self._clocks.remove(clock)
                self.update()
                if not self._clocks:
                    self.real = None
                    self._journey.stop()
                    self._stack[: len(self._covered)] = self._covered[: len(self._stack)]


python_clocks = _PythonClocks()
