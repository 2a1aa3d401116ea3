"""Moves the clock of `melee dev`, and runs what falls due on the way, one task at a time.

Handing each task to another thread would take longer than most tasks do. So one thread runs them all, while the caller
watches. If a task keeps that thread, because it is stuck or is a slow operation, a new thread takes the rest.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator

from .._base import DAY, BadInput, Reject, logger, time_text
from .._storage import Task
from .._worker import Advance, AdvanceReport, Event, Owner, advance_destination, clock_text
from .reactor import Reactor
from .timer_loop import TimerLoop, wait_until

_OPERATION_SECONDS = 5.0  # that an advance waits for each operation on its way
# The firings that the terminal lists. People watch a short advance, and want only the outcome of a long one.
_LISTED_IF_SHORT = 250
_LISTED_IF_LONG = 30  # of a day or more
_WATCH_SECONDS = 0.01  # between the caller's looks at the running task


def _has_failed(event: Event) -> bool:
    """A Reject is an answer, except from a timer or a consumer, which nobody has asked."""
    if event.error is None:
        return False
    if event.kind in ("message", "operation"):
        return not isinstance(event.error, Reject)
    return event.kind in ("timer", "consumer")


class _Leg:
    """One thread's share of an advance's tasks. `_lock` guards `_running` and `_is_relieved`."""

    def __init__(self, worker: Owner, tasks: Iterator[Task]) -> None:
        self._worker = worker
        self._tasks = tasks
        self._lock = threading.Lock()
        self._running: tuple[Task, float] | None = None  # with the time at which it began
        self._is_relieved = False
        self._failure: BaseException | None = None

    def run(self) -> Task | None:
        """Waits until the tasks have run out, or else gives the task that has kept the thread."""
        thread = threading.Thread(target=self._work, name="melee advance", daemon=True)
        thread.start()
        while thread.is_alive():
            thread.join(_WATCH_SECONDS)
            with self._lock:
                if self._running and self._is_kept_by(*self._running):
                    self._is_relieved = True
                    return self._running[0]
        if self._failure:
            raise self._failure
        return None

    def _is_kept_by(self, task: Task, began: float) -> bool:
        seconds = time.monotonic() - began
        was_cancelled = task not in self._worker.agenda.running and seconds > _WATCH_SECONDS
        return was_cancelled or (task.kind == "operation" and seconds > _OPERATION_SECONDS)

    def _work(self) -> None:
        try:
            for task in self._tasks:
                self._running = task, time.monotonic()
                self._worker.runner.run(task)
                with self._lock:
                    self._running = None
                    if self._is_relieved:
                        return
        except BaseException as error:
            self._failure = error


class Advancer:
    """Only the thread that holds the folder's `time_travel_lock` uses it."""

    def __init__(self, server: Reactor, timers: TimerLoop) -> None:
        self._server = server
        self._timers = timers
        self._hour = 0.0  # in which the time was last logged
        self._slow: set[Task] = set()  # the running tasks that it has given up waiting for
        self._paused_at = -math.inf  # when the last stretch ended, if that was short of its goal
        self._lines_left = 0.0  # and how many more firings it could have listed

    def advance(self, when: str | float, end: float | None, real_seconds: float) -> AdvanceReport:
        """Advances to `end`, or if that is None to `when`. It stops short after `real_seconds`."""
        worker = self._server.worker
        counts = Counter[str]()
        self._refuse_broken_code()
        if end is None:
            end = worker.runner.next_due() if when == "next" else advance_destination(when, worker.now())
        if end is None:
            raise BadInput("No timer, delayed message or retry is waiting, so the clock stays as it is.", 409)

        is_long = end - worker.now() > DAY - 1  # a day's span began a moment ago

        def hear(event: Event) -> None:
            counts[event.kind] += 1
            counts["failed"] += _has_failed(event)

        with self._timers.held(), contextlib.ExitStack() as after:
            after.callback(self.show_clock)
            worker.share_clock(worker.program, is_moving=True)
            wait_until(lambda: worker.agenda.running.copy() <= self._slow, _OPERATION_SECONDS)
            self._slow = worker.agenda.running.copy()
            begun_before = worker.objects.attempts.begun
            if worker.backups.keep_way_back("advance", ["rewind"], anew=not worker.clock.ahead):
                logger.info("The clock is moving. The data is backed up first, for `melee rewind`.")
            advance = Advance(worker, worker.clock, end, time.monotonic() + real_seconds)
            self._run(worker, advance, hear, is_long=is_long)
        if advance.has_arrived:
            logger.info("%s", clock_text(worker.now(), worker.clock.ahead))
        report = AdvanceReport(
            now=worker.now(),
            ahead=worker.clock.ahead,
            to=end,
            done=advance.has_arrived,
            firings=counts["timer"],
            operations=worker.objects.attempts.begun - begun_before,
        )
        if counts["failed"]:
            report["failures"] = counts["failed"]
        return report

    def _refuse_broken_code(self) -> None:
        if self._server.gateway.fault:
            raise BadInput(
                f"The app does not build, so the clock stays where it is.\n{self._server.gateway.fault}", 409
            )

    def _run(self, worker: Owner, advance: Advance, hear: Callable[[Event], None], *, is_long: bool) -> None:
        log = worker.steps.firing_log
        goes_on = time.monotonic() < self._paused_at + 1  # a command asks for a long advance in stretches
        if not goes_on:
            self._lines_left = _LISTED_IF_LONG if is_long else _LISTED_IF_SHORT
        with log.limited(self._lines_left, worker.now), contextlib.closing(advance.tasks(hear)) as tasks:
            attended = self._attended(worker, tasks)
            while task := _Leg(worker, attended).run():
                if task in worker.agenda.running:
                    self._slow.add(task)
                    logger.warning(
                        "An operation is still running after %g s, and the clock goes on.", _OPERATION_SECONDS
                    )
            self._lines_left = log.lines_left
        self._paused_at = -math.inf if advance.has_arrived else time.monotonic()
        worker.store.commit_shared()

    def _attended(self, worker: Owner, tasks: Iterator[Task]) -> Iterator[Task]:
        """Has the terminal show the time passing, and stops if the data or the code can no longer be used."""
        for task in tasks:
            now = worker.now()
            if worker.clock.ahead and now // 3600 != self._hour and worker.steps.firing_log.lines_left > 0:
                self._hour = now // 3600
                logger.info("It is now %s.", time_text(now))
            yield task
            worker.store.check_running()
            self._refuse_broken_code()

    def show_clock(self) -> None:
        """Has connected processes and open pages follow, even those whose objects have not changed."""
        if not self._server.worker.closed:
            self._server.worker.share_clock(self._server.worker.program)
            self._server.worker.refresh_feeds()
            self._server.gateway.edition.change("clock")
