"""The agenda, and the sweep's place in it.

When each task is next worth running. It has no thread and no clock: the server and the sandbox each drive it.
It holds only hints, and the store has the facts. A task asks the store what is due, so one that runs too early does
no harm, and the task "plan" fills an empty agenda from the store.
"""

from __future__ import annotations

import heapq
import itertools
import math
import threading
from collections import deque

from .._objects import ProgramHost
from .._storage import AT_ONCE, Task
from .driver import Driver


class Agenda:
    """Tasks by due time, where 0 is at once. No task is handed out again before it is done. `_lock` guards all."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.running: set[Task] = set()
        self._latest = -math.inf  # the time that `take` was last given
        self._dues: dict[Task, float] = {}
        # An entry of the next two counts only if `_dues` has the same time for its task. Others are skipped.
        self._later: list[tuple[float, int, Task]] = []  # a heap
        self.ready: deque[tuple[float, Task]] = deque()
        self._order = itertools.count()
        self._lock = threading.Lock()

    @property
    def is_halted(self) -> bool:
        """Whether nothing more is to be started. A task that is running then leaves the rest of its batch."""
        return self._driver.horizon == -math.inf

    def plan(self, task: Task, due: float, *, postpone: bool = False) -> None:
        """Has a task run by that time. An earlier time stands, unless it is to `postpone` that."""
        with self._lock:
            due = 0 if due <= AT_ONCE else due
            planned = self._dues.get(task, math.inf)
            if planned == due or (planned < due and not postpone):
                return
            self._dues[task] = due
            if task in self.running:
                return
            self._enter(task, due)
        self._driver.wake(due)

    def forget(self, task: Task) -> None:
        """Takes back a plan."""
        with self._lock:
            self._dues.pop(task, None)

    def _enter(self, task: Task, due: float) -> None:
        if not due:
            self.ready.append((due, task))
            return
        if len(self._later) > 2 * len(self._dues) + 1000:  # most of the heap no longer counts
            self._later = sorted(entry for entry in self._later if self._dues.get(entry[2]) == entry[0])
        heapq.heappush(self._later, (due, next(self._order), task))

    def take(self, time: float, limit: float = math.inf) -> Task | None:
        """The next task that is due, unless `limit` are running."""
        with self._lock:
            if time < self._latest - 1:  # the clock has been set back
                self._dues[Task("clock")] = 0
                self._enter(Task("clock"), 0)
            self._latest = time
            while self._later and self._later[0][0] <= time:
                due, _, task = heapq.heappop(self._later)
                self.ready.append((due, task))
            if self._driver.faults:
                self._driver.faults.reorder_tasks(self.ready)
            while self.ready and len(self.running) < limit:
                due, task = self.ready.popleft()
                if self._dues.get(task) == due and task not in self.running:
                    del self._dues[task]
                    self.running.add(task)
                    return task
            return None

    def done(self, task: Task) -> None:
        with self._lock:
            self.running.remove(task)
            due = self._dues.get(task)
            if due is not None:
                self._enter(task, due)
        self._driver.wake(due or 0)

    def mend_interrupt(self) -> None:
        """A Ctrl-C may have come between noting a task's time and putting it in line."""
        with self._lock:
            for task, due in list(self._dues.items()):
                self._enter(task, due)

    def due(self, task: Task) -> float | None:
        with self._lock:
            return self._dues.get(task)

    def soonest(self, kind: str, count: int) -> list[Task]:
        """Some of the next tasks of a kind. It looks only at the top of the heap."""
        with self._lock:
            planned = [task for due, _, task in sorted(self._later[:1023]) if self._dues.get(task) == due]
        return [task for task in planned if task.kind == kind][:count]

    def has_work(self) -> bool:
        """Whether a task is running, or is due by the horizon."""
        with self._lock:
            return bool(self.running) or any(due <= self._driver.horizon for due in self._dues.values())

    def next_due(self) -> float:
        """The earliest due time that `take` has not yet reached."""
        with self._lock:
            while self._later and self._dues.get(self._later[0][2]) != self._later[0][0]:
                heapq.heappop(self._later)
            return self._later[0][0] if self._later else math.inf


class Sweeps:
    """The sweep keeps to its interval, but skips the rounds in which it would find nothing to do."""

    def __init__(self, host: ProgramHost, agenda: Agenda) -> None:
        self._host = host
        self._agenda = agenda
        self._started = host.now()

    def plan(self, earliest: float | None) -> None:
        """Plans the first round that comes at or after `earliest`, when there will be something to sweep."""
        every = self._host.program.app.sweep
        if every and earliest is not None:
            past = self._host.now() - self._started
            until = earliest - self._started
            rounds = max(past // every + 1, math.ceil(until / every))
            self._agenda.plan(Task("sweep"), self._started + rounds * every)
