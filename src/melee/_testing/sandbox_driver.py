"""Drives a sandbox's worker on the test's own thread, under a stopped clock."""

from __future__ import annotations

import contextlib
import contextvars
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from typing import cast

from .._base import BATCH, T, futures, python_clocks, system, trio
from .._objects import Program
from .._server import Gateway, run_interruptibly
from .._storage import Folder, Task
from .._turns import Lease, open_hosts, register_host
from .._worker import Driver, OnInterrupt, Owner, assemble_worker, start_worker
from .seeds import FaultInjector, RowShuffler


class StoppedClock:
    is_running = False

    def __init__(self, moment: float) -> None:
        self._moment = moment

    def now(self) -> float:
        return self._moment

    def move_to(self, moment: float) -> None:
        self._moment = moment
        python_clocks.update(lead=self)


class _SteadyClock:
    """A clock for Trio that freezegun leaves alone. On a frozen clock, an operation that sleeps would never wake."""

    def start_clock(self) -> None:
        pass

    def current_time(self) -> float:
        return system.steady_time()

    def deadline_to_sleep_time(self, deadline: float) -> float:
        return deadline - self.current_time()


class SandboxDriver(Driver):
    """What a server would give to its threads waits here, and is done as the test's call returns."""

    role = "a sandbox"
    is_sandbox = True
    stubs: dict[str, Callable[..., object]]

    def __init__(self, path: str, program: Program, clock: StoppedClock, injector: FaultInjector | None) -> None:
        self._path = path
        self.clock = clock.now
        self.faults = self._injector = injector
        self.batch = 1 if injector else BATCH  # under a seed each task does one job, so any other can come between two
        self.stubs = {}
        self._deferred: deque[Callable[[], None]] = deque()
        # Whether it is starting a worker or updating streams. The leases of that work must not set off `after_lease`.
        self._is_busy = False
        self._start(program)

    def _start(self, program: Program) -> None:
        with self._busy():
            self._serve(start_worker(Folder(self._path, durable=False), program, self, timeout=10))

    def _serve(self, worker: Owner) -> None:
        self.worker = worker
        self.gateway = Gateway(worker, "serve")
        self._shuffler = RowShuffler(self._injector, worker.store) if self._injector else None
        register_host(worker)

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False

    def run_task(self, task: Task) -> None:
        if self._shuffler and task.kind in ("inbox", "consumer"):
            self._shuffler.shuffle_new_rows()
        self.worker.runner.run(task)

    def start_again(self, program: Program, *, clean: bool) -> None:
        """Restarts. A waiting at-most-once operation is marked as begun, since a server would have begun it."""
        former = self.worker.program
        once = [name for name in former.operations if former.policy(name).at_most_once]
        self.worker.close(clean=clean)
        self._start(program)
        if once:
            self.worker.store.jobs.mark_as_begun(once)

    def replace_worker(self, change: Callable[[], None]) -> None:
        old = self.worker
        lease = old.spare_caller()
        old.stop(code=1012)
        try:
            change()
        finally:
            open_hosts.remove(old)
            new = lease.host = assemble_worker(old.folder, Program.stand_in(), self)
            self._serve(new)
            new.install(old.program)

    def defer(self, work: Callable[[], None]) -> None:
        self._deferred.append(work)

    def message_timeout(self) -> float:
        return self.worker.program.app.timeout

    def run_async(self, start: Callable[[], Awaitable[T]], on_interrupt: OnInterrupt) -> T | None:
        """It runs on a thread of its own, in case this one is Trio's."""

        def run_trio() -> T | None:
            return trio.run(run_interruptibly, start, on_interrupt, clock=cast(trio.abc.Clock, _SteadyClock()))

        with futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(contextvars.copy_context().run, run_trio).result()

    def after_lease(self) -> None:
        """Does what a server's threads would: updates streams, and deletes the files of destroyed objects."""
        if self._is_busy:
            return
        worker = self.worker
        feeds = worker.objects.feeds
        if (self._deferred or (feeds.is_used and feeds.all())) and not worker.closed:
            with self._busy():
                self._update_streams(worker)
        if worker.objects.committer.has_destroyed:
            worker.objects.committer.has_destroyed = False
            worker.checkpointer.move_files()

    def _update_streams(self, worker: Owner) -> None:
        self._run_deferred()
        for feed in [feed for feed in worker.objects.feeds.all() if feed.stale]:
            with Lease(worker), contextlib.suppress(Exception):  # the agenda has it too, and reports errors
                worker.refresh(feed)
        self._run_deferred()
        worker.store.commit_shared()  # which on a server the next sync does

    def _run_deferred(self) -> None:
        while self._deferred:
            self._deferred.popleft()()
