"""Lets a server run on Trio's MockClock, in a test.

A MockClock jumps ahead whenever all of Trio's tasks are asleep. It knows nothing of threads, in which steps run. So an
instrument turns the jumping off for as long as one of the server's threads is at work.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import ClassVar, Self, cast

from .._base import python_clocks, trio
from .._objects import call_limiter
from .._worker import Attempts

_PATIENCE_SECONDS = 2.0  # of real time, for which a plain function that has a timeout keeps the clock from jumping


def count_stuck(attempts: Attempts) -> int:
    """The threads in plain operations that the clock does not wait for. Otherwise none could ever time out."""
    given_up = time.monotonic() - _PATIENCE_SECONDS
    with attempts.lock:
        stuck = [*attempts.abandoned(), *(each for each in attempts.running() if each.began < given_up)]
    return sum(each.interrupt is None for each in stuck)


class VirtualTime:
    """Gives a MockClock's time as Unix time."""

    # The Unix time at which each clock began, so that a server that is started again goes on from the same time.
    _origins: ClassVar[weakref.WeakKeyDictionary[trio.abc.Clock, float]] = weakref.WeakKeyDictionary()

    def __init__(self, clock: trio.testing.MockClock) -> None:
        self.clock = clock
        self._origin = self._origins.setdefault(clock, math.floor(time.time()) - clock.current_time())

    @classmethod
    def current(cls) -> Self | None:
        """None unless this Trio run has a MockClock."""
        clock = trio.lowlevel.current_clock()
        return cls(cast("trio.testing.MockClock", clock)) if hasattr(clock, "autojump_threshold") else None

    def now(self) -> float:
        return float(self._origin + self.clock.current_time())

    @property
    def is_running(self) -> bool:
        return bool(self.clock.rate)

    @contextlib.contextmanager
    def watching(
        self, is_busy: Callable[[], bool], running_step: Callable[[], int | None], has_timeouts: Callable[[], bool]
    ) -> Iterator[None]:
        """During the block the clock does not jump while the server `is_busy`, and Python's own clocks follow it."""
        instrument = _ClockInstrument(self, is_busy, running_step, has_timeouts)
        # Trio takes any object with some of an instrument's methods. A subclass would need Trio as melee is imported.
        trio.lowlevel.add_instrument(cast("trio.abc.Instrument", instrument))
        try:
            yield
        finally:
            trio.lowlevel.remove_instrument(cast("trio.abc.Instrument", instrument))
            instrument.allow_jumps()


class _ClockInstrument:
    def __init__(
        self,
        virtual: VirtualTime,
        is_busy: Callable[[], bool],
        running_step: Callable[[], int | None],
        has_timeouts: Callable[[], bool],
    ) -> None:
        self._virtual = virtual
        self._clock = virtual.clock
        self._is_busy = is_busy
        self._running_step = running_step
        self._has_timeouts = has_timeouts
        self._is_reminded = False  # whether a reminder is on its way
        self._limiters = [call_limiter(), trio.to_thread.current_default_thread_limiter()]
        self._threshold: float | None = None  # the clock's own `autojump_threshold`, while jumps are forbidden
        self._followed = 0.0  # the time to which Python's clocks were last moved
        self._awaited: int | None = None  # the step that `wait_all_tasks_blocked` is held for
        self._hold_until = 0.0  # the real time at which that hold ends

    def before_task_step(self, task: object) -> None:
        moment = self._virtual.now()
        if moment != self._followed:
            self._followed = moment
            python_clocks.update()

    def after_task_step(self, task: object) -> None:
        if any(limiter.borrowed_tokens for limiter in self._limiters) or self._is_busy():
            self._forbid_jumps()
            if not self._is_reminded and self._has_timeouts():
                self._remind()
        else:
            self.allow_jumps()

    def before_io_wait(self, timeout: float) -> None:
        """Makes a test's `wait_all_tasks_blocked` wait for due steps too. It shows as a short wait with no task to run.

        Each step is given one second, since it may be waiting for the test. If the clock runs, they share that second.
        """
        if timeout >= 1 or trio.lowlevel.current_statistics().tasks_runnable:
            return
        before = self._awaited
        self._awaited = self._running_step()
        if before is None or (before != self._awaited and not self._clock.rate):
            self._hold_until = time.monotonic() + 1
        if self._awaited is not None and time.monotonic() < self._hold_until:
            time.sleep(0.0002)
            trio.lowlevel.current_trio_token().run_sync_soon(lambda: None)

    def _remind(self) -> None:
        """Has Trio look again in a moment, since no event marks the end of the patience with an operation."""
        token = trio.lowlevel.current_trio_token()

        def look_again() -> None:
            self._is_reminded = False
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(lambda: None)

        self._is_reminded = True
        reminder = threading.Timer(_PATIENCE_SECONDS / 8, look_again)
        reminder.daemon = True
        reminder.start()

    def _forbid_jumps(self) -> None:
        if self._threshold is None:
            self._threshold = self._clock.autojump_threshold
            self._clock.autojump_threshold = math.inf

    def allow_jumps(self) -> None:
        if self._threshold is not None:
            self._clock.autojump_threshold = self._threshold
            self._threshold = None
