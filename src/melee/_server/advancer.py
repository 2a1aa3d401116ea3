"""Moves the clock of `melee dev`, and runs what falls due on the way, one task at a time."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections import Counter

from .._base import BadInput, logger, time_text
from .._storage import Task
from .._worker import AdvanceReport, Event, advance_clock, advance_destination, clock_text
from .reactor import Reactor
from .timer_loop import TimerLoop, wait_until

_OPERATION_SECONDS = 5.0  # that an advance waits for each operation on its way


class Advancer:
    """Only the thread that holds the folder's `time_travel_lock` uses it."""

    def __init__(self, server: Reactor, timers: TimerLoop) -> None:
        self._server = server
        self._timers = timers
        self._hour = 0.0  # in which the time was last logged
        self._slow: set[Task] = set()  # the running tasks that it has given up waiting for

    def advance(self, when: str | float, end: float | None, real_seconds: float) -> AdvanceReport:
        """Advances to `end`, or if that is None to `when`. It stops short after `real_seconds`."""
        worker = self._server.worker
        counts = Counter[str]()
        self._refuse_broken_code()
        if end is None:
            end = worker.runner.next_due() if when == "next" else advance_destination(when, worker.now())
        if end is None:
            raise BadInput("No timer, delayed message or retry is waiting, so the clock stays as it is.", 409)

        def hear(event: Event) -> None:
            counts[event.kind] += 1

        with self._timers.held(), contextlib.ExitStack() as after:
            after.callback(self.show_clock)
            worker.share_clock(worker.program, is_moving=True)
            wait_until(lambda: worker.agenda.running.copy() <= self._slow, _OPERATION_SECONDS)
            self._slow = worker.agenda.running.copy()
            begun_before = worker.objects.attempts.begun
            if worker.backups.keep_way_back("advance", ["rewind"], anew=not worker.clock.ahead):
                logger.info("The clock is moving. The data is backed up first, for `melee rewind`.")
            is_done = advance_clock(
                worker, worker.clock, end, self._run_and_wait, hear, time.monotonic() + real_seconds
            )
        if is_done:
            logger.info("%s", clock_text(worker.now(), worker.clock.ahead))
        return AdvanceReport(
            now=worker.now(),
            ahead=worker.clock.ahead,
            to=end,
            done=is_done,
            firings=counts["timer"],
            operations=worker.objects.attempts.begun - begun_before,
        )

    def _refuse_broken_code(self) -> None:
        if self._server.gateway.fault:
            raise BadInput(
                f"The app does not build, so the clock stays where it is.\n{self._server.gateway.fault}", 409
            )

    def _run_and_wait(self, task: Task) -> None:
        worker = self._server.worker
        now = worker.now()
        if worker.clock.ahead and now // 3600 != self._hour:  # so that the terminal shows the time passing
            self._hour = now // 3600
            logger.info("It is now %s.", time_text(now))
        ended = threading.Event()
        self._server.pool.submit(functools.partial(worker.runner.run, task, ended.set))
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
