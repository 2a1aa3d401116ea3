"""Runs the agenda on a server: in real time, on Trio's MockClock in a test, or through an advance of `melee dev`."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self, cast

from .._base import MAX_TASKS, BadInput, logger, python_clocks, time_text, trio
from .._objects import call_limiter
from .._storage import Task
from .._worker import AdvanceReport, Event, advance_clock, advance_destination, clock_text
from .connections import Reactor


class VirtualTime:
    """Follows Trio's MockClock, and as an instrument keeps it from jumping while threads are at work."""

    # The Unix time at which each clock began, so that a server that is started again goes on from the same time.
    _origins: ClassVar[weakref.WeakKeyDictionary[Any, float]] = weakref.WeakKeyDictionary()

    def __init__(self, clock: Any) -> None:
        self.clock, self.origin = clock, self._origins.setdefault(clock, math.floor(time.time()) - clock.current_time())
        self._threshold: float | None = None
        self._followed = 0.0  # the time to which Python's clocks were last moved
        self._awaited: int | None = None  # the step that `wait_all_tasks_blocked` is held for
        self._hold_until = 0.0  # the real time at which that hold ends
        self._limiters = [call_limiter(), trio.to_thread.current_default_thread_limiter()]

    @classmethod
    def current(cls) -> Self | None:
        clock = trio.lowlevel.current_clock()
        return cls(clock) if hasattr(clock, "autojump_threshold") else None

    def now(self) -> float:
        return float(self.origin + self.clock.current_time())

    @property
    def is_running(self) -> bool:
        return bool(self.clock.rate)

    def before_task_step(self, task: object) -> None:
        if (moment := self.now()) != self._followed:
            self._followed = moment
            python_clocks.update()

    @contextlib.contextmanager
    def watching(self, is_busy: Callable[[], bool], step: Callable[[], int | None]) -> Iterator[None]:
        self.is_busy, self.step = is_busy, step
        trio.lowlevel.add_instrument(cast(Any, self))
        try:
            yield
        finally:
            trio.lowlevel.remove_instrument(cast(Any, self))
            self.hold(False)

    def after_task_step(self, task: object) -> None:
        self.hold(any(limiter.borrowed_tokens for limiter in self._limiters) or self.is_busy())

    def before_io_wait(self, timeout: float) -> None:
        """Makes a test's `wait_all_tasks_blocked` wait for due steps too. It shows as a short wait with no task to run.

        Each step is given one second, since it may be waiting for the test. If the clock runs, they share that second.
        """
        if timeout >= 1 or trio.lowlevel.current_statistics().tasks_runnable:
            return
        before, self._awaited = self._awaited, self.step()
        if before is None or (before != self._awaited and not self.clock.rate):
            self._hold_until = time.monotonic() + 1
        if self._awaited is not None and time.monotonic() < self._hold_until:
            time.sleep(0.0002)
            trio.lowlevel.current_trio_token().run_sync_soon(lambda: None)

    def hold(self, busy: bool) -> None:
        if busy and self._threshold is None:
            self._threshold, self.clock.autojump_threshold = self.clock.autojump_threshold, math.inf
        elif not busy and self._threshold is not None:
            self._threshold, self.clock.autojump_threshold = None, self._threshold


_OPERATION_SECONDS = 5.0  # that an advance waits for each operation on its way


def wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)


class TimerLoop:
    """Hands the agenda's tasks to the pool as they fall due. Any thread may `wake` it."""

    def __init__(self, server: Reactor, *, is_virtual: bool) -> None:
        self._server, self._is_virtual = server, is_virtual
        self._is_running = False
        self._is_held = False  # whether an advance or a restore has the agenda to itself
        self._wake_at = 0.0  # when its sleep ends
        self._sleep: trio.CancelScope | None = None
        self._blocked = 0  # the background tasks that wait for a turn, as last counted

    async def run(self) -> None:
        """It reads the wall clock anew each second, since that may be set, or the machine may sleep."""
        self._is_running = True
        while True:
            with trio.CancelScope() as self._sleep:
                worker, self._wake_at = self._server.worker, math.inf
                self._start_due_tasks()
                self._wake_at = worker.agenda.next_due()
                # It is asked twice, since another thread may have planned a task just before that assignment.
                wait = min(self._wake_at, worker.agenda.next_due()) - worker.now()
                if self._is_held or worker.driver.horizon < math.inf:
                    wait = math.inf  # whoever holds the agenda wakes this as it lets go
                await trio.sleep(max(1e-6, wait if self._is_virtual else min(wait, 1.0)))

    def wake(self, due: float) -> None:
        """The agenda has changed. What is planned before the loop runs is found by its first round."""
        if not self._is_running:
            return
        self._start_due_tasks()
        if 0 < due < self._wake_at:
            self._wake_at = due
            self._end_sleep()

    def _end_sleep(self) -> None:
        self._server.soon(lambda: self._sleep and self._sleep.cancel())

    def _start_due_tasks(self) -> None:
        """In virtual time they go one at a time, which keeps them in order."""
        worker = self._server.worker
        runner, agenda = worker.runner, worker.agenda
        limit = (1 if self._is_virtual else MAX_TASKS + self._blocked) + runner.operations.running
        limit = 0 if self._server.gateway.fault else 1 if runner.steps.suspects.on_last_trial else limit
        while not (self._is_held or agenda.is_halted):
            if not (task := agenda.take(min(worker.now(), worker.driver.horizon), limit)):
                return
            self._server.pool.submit(functools.partial(runner.run, task))

    def count_blocked(self) -> None:
        """Tasks that wait for one slow object must not use up the limit, and so hold up the other objects."""
        self._blocked = sum(1 for lease in list(self._server.worker.leases) if lease.awaits and not lease.is_request)
        if self._blocked:
            self._start_due_tasks()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Starts no task during the block."""
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False
            self._end_sleep()


class Advancer:
    """Moves the clock of `melee dev`. The folder's lock on time travel has one thread at a time use it."""

    def __init__(self, server: Reactor, timers: TimerLoop) -> None:
        self._server, self._timers = server, timers
        self._hour = 0.0  # in which it last said the time
        self._slow: set[Task] = set()  # the running tasks that it has given up waiting for

    def advance(self, when: str | float, end: float | None, real_seconds: float) -> AdvanceReport:
        worker, counts = self._server.worker, {"timer": 0, "operation": 0}
        self._refuse_broken_code()
        if end is None:
            end = self._server.worker.runner.next_due() if when == "next" else advance_destination(when, worker.now())
        if end is None:
            raise BadInput("No timer, delayed message or retry is waiting, so the clock stays as it is.", 409)

        def hear(event: Event) -> None:
            counts[event.kind] = counts.get(event.kind, 0) + 1

        with self._timers.held(), contextlib.ExitStack() as after:
            after.callback(self.show_clock)
            worker.share_clock(worker.program, is_moving=True)
            wait_until(lambda: worker.agenda.running.copy() <= self._slow, _OPERATION_SECONDS)
            already_slow = worker.agenda.running.copy()
            self._slow = already_slow.copy()
            if worker.backups.keep_way_back("advance", ["rewind"], anew=not worker.clock.ahead):
                logger.info("The clock is moving. The data is backed up first, for `melee rewind`.")
            is_done = advance_clock(
                worker, worker.clock, end, self._run_and_wait, hear, time.monotonic() + real_seconds
            )
        if is_done:
            logger.info("%s", clock_text(worker.now(), worker.clock.ahead))
        unfinished = (self._slow - already_slow) & worker.agenda.running.copy()
        return AdvanceReport(
            now=worker.now(),
            ahead=worker.clock.ahead,
            to=end,
            done=is_done,
            firings=counts["timer"],
            operations=counts["operation"] + len(unfinished),
        )

    def _refuse_broken_code(self) -> None:
        if self._server.gateway.fault:
            raise BadInput(
                f"The app does not build, so the clock stays where it is.\n{self._server.gateway.fault}", 409
            )

    def _run_and_wait(self, task: Task) -> None:
        ended, now = threading.Event(), self._server.worker.now()
        if self._server.worker.clock.ahead and now // 3600 != self._hour:  # so that the terminal shows the time passing
            self._hour = now // 3600
            logger.info("It is now %s.", time_text(now))
        self._server.pool.submit(functools.partial(self._server.worker.runner.run, task, ended.set))
        if not ended.wait(_OPERATION_SECONDS if task.kind == "operation" else None):
            self._slow.add(task)
            logger.warning("An operation is still running after %g s, and the clock goes on.", _OPERATION_SECONDS)
        self._server.worker.store.check_running()
        self._refuse_broken_code()

    def show_clock(self) -> None:
        """Has connected processes and open pages follow, even those whose objects have not changed."""
        if not self._server.worker.closed:
            self._server.worker.share_clock(self._server.worker.program)
            self._server.worker.refresh_feeds()
            self._server.gateway.edition.change("clock")
