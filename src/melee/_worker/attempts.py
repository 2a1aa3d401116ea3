"""Keeps track of the attempts of operations that are running, limits their number, and ends them early.

An attempt runs on the thread of its operation's task. If it times out, or is cancellable and is dropped, another
thread *abandons* it: the task ends without its thread, and an async function is cancelled. A plain function goes on,
and keeps its place in the limit, but nothing that it returns is heard.

The store alone decides what is dropped. An attempt whose job is gone has nothing to report to, so a crash needs none
of what is kept here.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable

from .._base import MAX_OPERATIONS, Outage, seen_by_users
from .._objects import ProgramHost, RetryPolicy
from .._storage import Operation, Store, StoreView, Task
from .._turns import Host, Lease, OperationRun, this_thread
from .agenda import Agenda

_Names = tuple[str, str]  # of a job's object and operation


@seen_by_users
class TaskLeft(Outage):
    """Ends the task of an abandoned attempt. That is no failure of the task."""


class Attempt(OperationRun):
    """One run of an operation's function. The lock of its `Attempts` guards the choice of how it ends."""

    timeout: float | None = None
    deadline = math.inf  # on the worker's clock
    began = math.inf  # on the monotonic clock, if it has a timeout
    is_dropped = False
    is_timed_out = False
    is_abandoned = False
    interrupt: Callable[[], None] | None = None  # cancels an async function. Any thread may call it

    def __init__(self, host: Host, job: Operation, policy: RetryPolicy, args: list[object], lease: Lease) -> None:
        super().__init__(host, job.idempotency_key, job.runs)
        self.job = job
        self.policy = policy
        self.args = args  # the job's, as the function's annotations have them
        self._lease = lease

    def is_cancelled(self) -> bool:
        return self.is_dropped or self.is_timed_out or self.host.now() >= self.deadline

    def timeout_error(self) -> TimeoutError:
        return TimeoutError(f"The operation {self.job.name} took over {self.timeout:g} s.")

    def interrupt_with(self, interrupt: Callable[[], None]) -> None:
        """Called as an async function begins. It may then be interrupted twice, but is never missed."""
        self.interrupt = interrupt
        if self.is_abandoned:
            interrupt()

    def end_task(self) -> None:
        """Lets the agenda go on without the thread of an abandoned attempt."""
        assert self._lease.on_cancel
        self._lease.on_cancel(TaskLeft("WorkerError", "The attempt was abandoned."))


class Attempts:
    """A task `enter`s, may `begin` an attempt and `finish` it, and then `leave`s. `lock` guards all."""

    def __init__(self, host: ProgramHost, store: StoreView, agenda: Agenda) -> None:
        self._host = host
        self._store = store
        self._agenda = agenda
        self.lock = threading.RLock()
        self.threads = 0  # that have entered
        self.tasks = 0  # those of them whose attempts are not abandoned
        self.begun = 0  # the attempts so far
        self._places = Counter[str]()  # the threads, by their operation's name
        # By name: the jobs that came while MAX_OPERATIONS were running, oldest first.
        self._waiting: defaultdict[str, OrderedDict[int, _Names]] = defaultdict(OrderedDict)
        # The jobs that have been offered a place. One that is gone from the store still has to pass its place on.
        self._offered: dict[int, _Names] = {}
        self._running: dict[int, Attempt] = {}  # by job, until they finish or are abandoned
        self._abandoned: set[Attempt] = set()  # until their threads leave

    def enter(self, seq: int) -> _Names | None:
        """Takes a place for a job. With None, the job is gone or has to wait."""
        names = self._offered.get(seq) or self._store.jobs.operation_names(seq)
        if names is None:
            return None
        _, name = names
        with self.lock:
            self._offered.pop(seq, None)
            if self._places[name] >= MAX_OPERATIONS:
                self._waiting[name][seq] = names
                return None
            self._waiting[name].pop(seq, None)
            self._places[name] += 1
            self.threads += 1
            self.tasks += 1
        return names

    def begin(self, job: Operation, policy: RetryPolicy, args: list[object]) -> Attempt:
        """The caller holds the object's turn, so any step that drops the job will find the attempt."""
        lease = this_thread.lease
        assert lease and job.seq
        attempt = Attempt(self._host, job, policy, args, lease)
        with self.lock:
            self._running[job.seq] = attempt
            self.begun += 1
        return attempt

    def set_timeout(self, attempt: Attempt, seconds: float) -> None:
        attempt.timeout = seconds
        attempt.began = time.monotonic()
        attempt.deadline = self._host.now() + seconds
        self._agenda.plan(Task("timeout", attempt), attempt.deadline)

    def finish(self, attempt: Attempt) -> None:
        """Its function has ended, so it can no longer be abandoned. It may still be late, if nobody has noticed."""
        with self.lock:
            if self._take(attempt):
                attempt.is_timed_out = self._host.now() >= attempt.deadline
        if attempt.deadline < math.inf:
            attempt.deadline = math.inf
            self._agenda.forget(Task("timeout", attempt))

    def leave(self, name: str, attempt: Attempt | None) -> None:
        """Gives up a place, and offers it to the job that has waited longest."""
        with self.lock:
            if attempt:
                self._take(attempt)
            if attempt and attempt.is_abandoned:
                self._abandoned.remove(attempt)
            else:
                self.tasks -= 1
            self.threads -= 1
            self._places[name] -= 1
            if not self._waiting[name]:
                return
            follower, names = self._waiting[name].popitem(last=False)
            self._offered[follower] = names
        self._agenda.plan(Task("operation", follower), 0)

    def _take(self, attempt: Attempt) -> bool:
        """Says whether the attempt was still running. If so, the caller decides how it ends."""
        seq = attempt.job.seq or 0
        is_running = self._running.get(seq) is attempt
        if is_running:
            del self._running[seq]
        return is_running

    def abandon(self, attempt: Attempt, *, is_timed_out: bool) -> bool:
        """Says whether the attempt was still running. If so, the caller has to end its task."""
        with self.lock:
            if not self._take(attempt):
                return False
            attempt.is_timed_out = is_timed_out
            attempt.is_abandoned = True
            self._abandoned.add(attempt)
            self.tasks -= 1
        if attempt.interrupt:
            attempt.interrupt()
        return True

    def running(self) -> list[Attempt]:
        with self.lock:
            return list(self._running.values())

    def abandoned(self) -> list[Attempt]:
        """Those whose functions have yet to return."""
        with self.lock:
            return list(self._abandoned)

    def overdue(self) -> list[Attempt]:
        """Those that have outlasted their timeouts in real time, whatever the worker's clock has done."""
        moment = time.monotonic()
        return [each for each in self.running() if each.timeout and moment >= each.began + each.timeout]

    def drop_gone(self) -> None:
        """Tells the attempts whose jobs a commit has deleted. They may act on that, so it waits for the sync."""
        with self.lock:
            running = self._running.copy()
        store = self._store
        if not running or not isinstance(store, Store):
            return
        with contextlib.suppress(Outage):  # the commit may be lost, and the store's next user hears of it
            with store.reading():
                if gone := store.jobs.missing(running):
                    store.sync()
            for seq in gone:
                self._drop(running[seq])

    def drop_all(self) -> None:
        """The worker has stopped, so it hears no result and enforces no timeout."""
        for attempt in self.running():
            self._drop(attempt, by_force=attempt.timeout is not None)

    def _drop(self, attempt: Attempt, *, by_force: bool = False) -> None:
        """An operator can drop any operation, but one that is not marked for it is left to run to its end."""
        attempt.is_dropped = True
        may_interrupt = by_force or self._host.program.is_cancellable(attempt.job.name)
        if may_interrupt and self.abandon(attempt, is_timed_out=False):
            attempt.end_task()
