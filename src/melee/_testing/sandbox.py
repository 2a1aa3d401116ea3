"""`Sandbox`, which runs an app for a test.

The server's own worker, runner and gateway, under a stopped clock, and driven by a plain loop.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
import os
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Protocol, Self, cast

from .._base import (
    BATCH,
    AnyDict,
    Error,
    Reject,
    T,
    as_instant,
    as_seconds,
    dumps,
    futures,
    logger,
    python_clocks,
    tempfile,
    trio,
)
from .._objects import Build, Declarations, Program, move_python_clocks
from .._operator import Check, ClassArg, Operator, absolute_path
from .._server import Gateway
from .._storage import AT_ONCE, ON_TIMER, Folder, Task, damage_text, unpack_backup
from .._turns import Interruptible, Lease, open_hosts, register_host
from .._worker import Driver, Event, Owner, Runner, UnfitOutcome, advance_clock
from .client import TestClient
from .seeds import FaultInjector


@dataclass(frozen=True)
class Firing:
    """A timer's firing in a sandbox. As a string, it is the line that the server prints."""

    name: str
    at: float
    error: BaseException | None = None
    key: str = ON_TIMER
    method: str = ON_TIMER

    def __str__(self) -> str:
        return f"timer {self.name} -> {self.method}"


class _SteadyClock:
    """A clock for Trio that freezegun leaves alone. On a frozen one, an operation that sleeps would never wake."""

    def start_clock(self) -> None:
        pass

    def current_time(self) -> float:
        return time.clock_gettime(time.CLOCK_MONOTONIC)

    def deadline_to_sleep_time(self, deadline: float) -> float:
        return deadline - self.current_time()


def _await_apart(start: Callable[[], Awaitable[T]]) -> T:
    """Runs an async operation to its end, on a thread of its own in case this one is Trio's."""

    async def run() -> T:
        return await start()

    with futures.ThreadPoolExecutor(1) as thread:
        context = contextvars.copy_context()
        return thread.submit(lambda: context.run(lambda: trio.run(run, clock=cast(Any, _SteadyClock())))).result()


class _SandboxDriver(Driver):
    """Replaces a sandbox's worker at a restore."""

    def __init__(self, drive: Callable[[Owner], None], worker: Owner) -> None:
        self._drive, self._worker = drive, worker

    def replace_worker(self, change: Callable[[], None]) -> None:
        old = self._worker
        lease = old.spare_caller()
        old.stop(code=1012)
        try:
            change()
        finally:
            open_hosts.remove(old)
            new = lease.host = old.successor()
            self._drive(new)
            new.install(old.program)


class _StoppedClock:
    is_running = False

    def __init__(self, moment: float) -> None:
        self._moment = moment

    def now(self) -> float:
        return self._moment

    def move_to(self, moment: float) -> None:
        self._moment = moment
        python_clocks.update(lead=self)


class Sandbox:
    """An app with temporary data and a stopped clock. Nothing in it runs until the test says so."""

    def __init__(
        self,
        app: Declarations,
        start: float | datetime | None = None,
        *,
        seed: int | None = None,
        patch_time: bool = True,
        data: str | Path | None = None,
    ) -> None:
        program = Build(app).run()
        self._stubs: dict[str, Callable[..., Any]] = {}
        self._closed = False
        self.operator = Operator(lambda: self._worker)
        self.client = TestClient(lambda: self._gateway, self._follow_call)
        self._deferred: deque[Callable[[], None]] = deque()  # what a server would give to its threads
        with contextlib.ExitStack() as cleanup:
            self._path = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="melee-"))
            copy = Folder(self._path, durable=False)
            settings, damage = (
                ({}, {}) if data is None else unpack_backup(absolute_path(os.fspath(data)), copy, sync=False)
            )
            if damage:
                logger.warning("The backup is damaged: %s", damage_text(list(damage.values())))
            if start is None:
                start = math.floor(time.time()) + math.ceil(settings.get("ahead", 0))
            self._clock = _StoppedClock(as_instant(start, "start"))
            self.seed, self._injector = seed, None if seed is None else FaultInjector(seed, self._clock)
            if patch_time:
                move_python_clocks(program, self._clock)
                cleanup.callback(python_clocks.leave, self._clock)
            self._start(program)
            cleanup.callback(lambda: self._gateway.worker.close(clean=False))
            self._cleanup = cleanup.pop_all()

    @property
    def data(self) -> Path:
        """The data folder. Nothing runs in the background here, so asking for it brings its files up to date."""
        if not self._closed:
            self._worker.checkpointer.flush_recent()
        return Path(self._path)

    @property
    def _worker(self) -> Owner:
        if self._closed:
            raise Error("This sandbox is closed. Use it inside its `with` block.")
        return self._gateway.worker

    def _start(self, program: Program) -> None:
        folder = Folder(self._path, durable=False)
        self._drive(Owner.start(folder, program, "a sandbox", self._clock.now, may_be_ahead=True))

    def _drive(self, worker: Owner) -> None:
        worker.sandboxed, worker.after_lease = True, self._follow_call
        worker.driver = _SandboxDriver(self._drive, worker)
        # Under a seed each task does one job, so that any other can come between two.
        self._runner = Runner(worker, _await_apart, 1 if self._injector else BATCH)
        self._gateway = Gateway(worker, "serve")
        self._runner.operations.stubs = self._stubs
        worker.objects.broadcaster.defer, worker.clients.timeout = self._deferred.append, worker.program.app.timeout
        if self._injector:
            self._injector.attach(worker)
        register_host(worker)

    def _start_again(self, program: Program, *, clean: bool) -> None:
        """Restarts. A waiting at-most-once operation is marked as begun, since a server would have begun it."""
        operations = self._worker.program.operations
        once = [name for name, each in operations.items() if cast(Any, each).melee_operation.at_most_once]
        self._worker.close(clean=clean)
        self._start(program)
        sql = f"""UPDATE jobs SET body = json_set(body, '$.begun', json('true')) WHERE kind = 'operation'
            AND due = {AT_ONCE} AND body ->> 'operation' IN (SELECT value FROM json_each(?))"""
        if once:
            self._worker.store.change(sql, dumps(once))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._explain(error)
        self.close()

    def _explain(self, error: BaseException | None) -> None:
        if error is not None and self._injector:
            error.add_note(self._injector.report())

    def close(self) -> None:
        """Stops the app, throws its data away, and gives the real clock back."""
        self._closed = True
        self._cleanup.close()

    def _follow_call(self) -> None:
        """After each call, does what a server's threads would: updates streams, and deletes destroyed files."""
        worker = self._gateway.worker
        if worker.objects.has_destroyed:
            worker.objects.has_destroyed = False
            worker.checkpointer.move_files()
        if worker.closed or not worker.after_lease or not (self._deferred or worker.objects.feeds.all()):
            return
        worker.after_lease = None  # or the leases below would call this again
        try:
            self._run_deferred()
            for feed in [feed for feed in worker.objects.feeds.all() if feed.stale]:
                with Lease(worker), contextlib.suppress(Exception):  # the agenda has it too, and reports errors
                    worker.refresh(feed)
            self._run_deferred()
        finally:
            worker.after_lease = self._follow_call

    def _run_deferred(self) -> None:
        while self._deferred:
            self._deferred.popleft()()

    def advance(
        self, seconds: float | timedelta | None = None, *, to: float | datetime | None = None, raises: bool = True
    ) -> list[Firing]:
        """Moves from due time to due time, by some seconds or `to` a moment. A step that raises fails the test."""
        if (seconds is None) == (to is None):
            raise TypeError("advance() takes either some seconds, or to= and a moment.")
        now, firings = self._clock.now(), list[Firing]()
        end = as_instant(to, "to") if to is not None else now + as_seconds(cast(float, seconds), "seconds")
        if end < now - 1e-6:
            raise ValueError("advance() goes forward. To set the clock back, use jump().")

        def hear(event: Event) -> None:
            if event.error:
                self._judge(event, event.error, raises)
            if event.job and event.kind == "timer":
                firings.append(Firing(event.name, event.at, event.error, cast(str, event.job.key), event.method))

        try:
            self._clock.move_to(now)  # which has Python's clocks follow it, even if a later sandbox is open
            advance_clock(self._worker, self._clock, round(end, 6), self._run, hear)
        finally:
            python_clocks.update()
        self._worker.checkpointer.flush()
        return firings

    def _run(self, task: Task) -> None:
        with Interruptible(self._worker):
            if self._injector and task.kind in ("inbox", "consumer"):
                self._injector.reorder_rows()
            self._runner.run(task)

    def _judge(self, event: Event, error: BaseException, raises: bool) -> None:
        if event.kind in ("operation", "consumer") and not isinstance(error, UnfitOutcome):
            is_tests_own = isinstance(error, AssertionError) or type(error).__name__ == "Failed"  # as by pytest.fail
            if event.kind == "operation" and event.method in self._stubs and is_tests_own:
                error.add_note(f"It was raised in the stub of {event.method}, for {event.name}.")
                raise error
        elif raises and (event.kind == "timer" or not isinstance(error, Reject)):
            error.add_note(f"It was raised in {event.name} -> {event.method}. To let it pass, use raises=False.")
            raise error

    def settle(self, *, raises: bool = True) -> list[Firing]:
        """Runs the timers, operations, deliveries and consumers that are due now."""
        return self.advance(0, raises=raises)

    def jump(self, seconds: float | timedelta) -> None:
        """Moves the clock and runs nothing, as a closed laptop does."""
        span = as_seconds(seconds, "seconds")
        self._clock.move_to(round(self._clock.now() + span, 6))
        if span < 0:
            self._runner.follow_clock_back()
        python_clocks.update()

    def unload(self) -> None:
        """Drops every instance."""
        self._worker.objects.unload()
        self._worker.checkpointer.flush(settle=True)

    def restart(self, app: _HasDeclarations | None = None) -> None:
        """Stops and starts, with another version of the app if one is given."""
        self._start_again(Build(app._declarations if app else self._worker.program.app).run(), clean=True)

    def crash(self) -> None:
        """Dies, doing nothing that a clean stop does, and starts again."""
        self._start_again(self._worker.program, clean=False)

    def check(self, app: _HasDeclarations, cls: ClassArg | None = None, limit: int = 10) -> AnyDict:
        """The operator's `check`, of another version of the app."""
        name = cls.__name__ if isinstance(cls, type) else cls
        return Check(Build(app._declarations).run(), self._worker.now).run(self._path, name, limit)

    def stub(self, operation: Callable[..., Any], function: Callable[..., Any]) -> None:
        """Runs `function` in place of an operation."""
        if not hasattr(operation, "melee_operation"):
            raise TypeError(f"stub takes a function marked with @melee.operation, not {operation!r}.")
        self._stubs[operation.__name__] = function
        for (seq,) in self._worker.store.run("SELECT seq FROM jobs WHERE kind = 'operation' AND body ->> 'restored'"):
            self._worker.agenda.plan(Task("operation", seq), 0)  # it has been waiting for a stub


class _HasDeclarations(Protocol):
    """An `App`."""

    _declarations: Declarations
