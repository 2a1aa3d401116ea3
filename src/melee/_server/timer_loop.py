"""Runs the agenda on a server, by handing each task to the pool when it falls due."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator

from .._base import MAX_TASKS, trio
from .reactor import Reactor


def wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)


class TimerLoop:
    """Hands the agenda's tasks to the pool as they fall due. Any thread may `wake` it."""

    def __init__(self, server: Reactor, *, is_virtual: bool) -> None:
        self._server = server
        self._is_virtual = is_virtual
        self._is_running = False
        self._is_held = False  # whether an advance or a restore has the agenda to itself
        self._wake_at = 0.0  # when its sleep ends
        self._sleep: trio.CancelScope | None = None
        self._blocked = 0  # the background tasks that wait for a turn, as last counted

    async def run(self) -> None:
        """Sleeps for a second at most, since the wall clock may be set, or the machine may be suspended."""
        self._is_running = True
        while True:
            with trio.CancelScope() as self._sleep:
                worker = self._server.worker
                self._wake_at = math.inf
                self._start_due_tasks()
                self._wake_at = worker.agenda.next_due()
                # The agenda is asked twice, since another thread may have planned a task just before that assignment.
                wait = min(self._wake_at, worker.agenda.next_due()) - worker.now()
                if self._is_held or worker.driver.horizon < math.inf:
                    wait = math.inf  # whoever holds the agenda wakes this loop as it lets go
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
        worker = self._server.worker
        runner = worker.runner
        agenda = worker.agenda
        if self._server.gateway.fault:
            limit = 0
        elif runner.steps.suspects.on_last_trial:  # it runs alone, so that a crash can be blamed on it
            limit = 1
        elif self._is_virtual:  # one step at a time, which keeps them in order
            limit = 1 + worker.objects.attempts.tasks
        else:
            limit = MAX_TASKS + self._blocked + worker.objects.attempts.tasks
        while not (self._is_held or agenda.is_halted):
            task = agenda.take(min(worker.now(), worker.driver.horizon), limit)
            if not task:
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
