"""The one place where Python's own clocks are made to follow a clock of ours, through time-machine."""

from __future__ import annotations

import math
import sys
import threading
import time
import types
from collections.abc import Callable
from typing import Protocol

from .errors import Error
from .lazy import import_for_feature


class Clock(Protocol):
    """A clock that is not the real one."""

    def now(self) -> float: ...

    @property
    def is_running(self) -> bool: ...


class _Travel:
    """One `time_machine.travel`, which has begun."""

    def __init__(self, time_machine: types.ModuleType) -> None:
        self._journey = time_machine.travel(time.time())
        self._traveller = self._journey.start()
        self._stopped_at = math.nan  # unless it is running
        self._uuid = vars(sys.modules["uuid"])  # which time-machine has imported
        # A travel that ends takes the last traveller off time-machine's stack, whosever that is. A user's travel that
        # began before ours would so end ours. Therefore ours fills every place, and the others' are put back later.
        self._stack = time_machine.traveller_stack
        self._covered = self._stack[:-1]
        self._stack[:-1] = [self._traveller] * len(self._covered)

    def move(self, moment: float, is_running: bool) -> None:
        gap = moment - self._stopped_at
        self._stopped_at = math.nan if is_running else moment
        if gap > 0 and gap % 1 == 0 and not is_running:  # as at most firings. It is exact, and far quicker
            self._traveller.shift(int(gap))
            return
        # At each move time-machine has uuid forget its last id, and the next in that millisecond could sort before it.
        last_id = self._uuid.get("_last_timestamp_v7")
        seconds, fraction = divmod(moment, 1)  # apart, so that the conversion to nanoseconds is exact
        self._traveller.move_to(int(seconds), tick=is_running)
        if fraction:
            self._traveller.shift(fraction)
        if last_id is not None and last_id <= moment * 1000 + 1:
            self._uuid["_last_timestamp_v7"] = last_id
        time.time()  # a running clock starts at its first reading

    def end(self) -> None:
        self._journey.stop()
        self._stack[: len(self._covered)] = self._covered[: len(self._stack)]


class _PythonClocks:
    """Makes `time.time()`, `datetime.now()` and their kin follow the latest of some clocks.

    The clocks share one travel, since time-machine can stop several only in the reverse of their order.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # for all that follows
        self._clocks: list[Clock] = []
        self._travel: _Travel | None = None  # while there are any clocks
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
            if not self._travel:
                self._travel = _Travel(time_machine)
                self.real = time_machine.escape_hatch.time.time
            if clock not in self._clocks:
                self._clocks.append(clock)
            self.update()

    def update(self, lead: Clock | None = None) -> None:
        """To be called when a clock has moved. With `lead`, Python's clocks follow that one until the next call."""
        with self._lock:
            if self._travel and self._clocks:
                clock = lead if lead and lead in self._clocks else self._clocks[-1]
                self._travel.move(clock.now(), clock.is_running)

    def leave(self, clock: Clock) -> None:
        with self._lock:
            if clock in self._clocks:
                self._clocks.remove(clock)
                self.update()
                if self._travel and not self._clocks:
                    self.real = None
                    self._travel.end()
                    self._travel = None


python_clocks = _PythonClocks()
