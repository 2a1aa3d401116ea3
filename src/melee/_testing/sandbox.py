"""`Sandbox`, which runs an app for a test.

The server's own worker, runner and gateway, under a stopped clock, and driven by a plain loop.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Self, cast

from .._base import Error, Reject, as_instant, as_seconds, logger, python_clocks, tempfile
from .._objects import Build, Declarations, Declaring, declarations_of, policy_of
from .._operator import Check, CheckReport, ClassArg, Operator, absolute_path
from .._storage import ON_TIMER, Folder, Settings, Task, Timer, damage_text, unpack_backup
from .._turns import Interruptible
from .._worker import Advance, Event, Owner, UnfitOutcome
from .client import TestClient
from .sandbox_driver import SandboxDriver, StoppedClock
from .seeds import FaultInjector


@dataclass(frozen=True, init=False)
class Firing:
    """A timer's firing in a sandbox. As a string, it is the line that the server prints."""

    name: str
    at: float
    error: BaseException | None = None
    key: str = ON_TIMER
    method: str = ON_TIMER

    def __init__(
        self, name: str, at: float, error: BaseException | None = None, key: str = ON_TIMER, method: str = ON_TIMER
    ) -> None:
        vars(self).update(name=name, at=at, error=error, key=key, method=method)  # a frozen class's own is slow

    def __str__(self) -> str:
        return f"timer {self.name} -> {self.method}"


def _unpack_data(backup: str | Path, folder: Folder) -> Settings:
    settings, damage = unpack_backup(absolute_path(os.fspath(backup)), folder, sync=False)
    if damage:
        logger.warning("The backup is damaged: %s", damage_text(list(damage.values())))
    return settings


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
        self._closed = False
        self._failure: BaseException | None = None  # the last error of a step that an advance has raised
        self.operator = Operator(lambda: self._worker)
        with contextlib.ExitStack() as cleanup:
            self._path = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="melee-"))
            settings = Settings() if data is None else _unpack_data(data, Folder(self._path, durable=False))
            if start is None:
                start = math.floor(time.time()) + math.ceil(settings.ahead)
            self._clock = StoppedClock(as_instant(start, "start"))
            self.seed = seed
            self._injector = None if seed is None else FaultInjector(seed, self._clock)
            if patch_time:
                program.move_python_clocks(self._clock)
                cleanup.callback(python_clocks.leave, self._clock)
            driver = self._driver = SandboxDriver(self._path, program, self._clock, self._injector)
            cleanup.callback(lambda: driver.worker.close(clean=False))
            self.client = TestClient(lambda: driver.gateway, driver.after_lease)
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
        return self._driver.worker

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            note_injected_faults(self, error)
        self.close()

    def close(self) -> None:
        """Stops the app, throws its data away, and gives the real clock back."""
        self._closed = True
        self._cleanup.close()

    def advance(
        self, seconds: float | timedelta | None = None, *, to: float | datetime | None = None, raises: bool = True
    ) -> list[Firing]:
        """Moves from due time to due time, by some seconds or `to` a moment. A step that raises fails the test."""
        if (seconds is None) == (to is None):
            raise TypeError("advance() takes either some seconds, or to= and a moment.")
        now = self._clock.now()
        firings: list[Firing] = []
        end = as_instant(to, "to") if to is not None else now + as_seconds(cast(float, seconds), "seconds")
        if end < now - 1e-6:
            raise ValueError("advance() goes forward. To set the clock back, use jump().")

        def hear(event: Event) -> None:
            kind, name, method, job, at, _, error = event
            if error:
                if kind == "operation" and error is self._failure:  # in a stub's own advance
                    raise error
                self._raise_if_test_fails(event, error, raises)
            if kind == "timer" and isinstance(job, Timer):
                firings.append(Firing(name, at, error, job.key, method))

        try:
            self._clock.move_to(now)  # which has Python's clocks follow it, even if a later sandbox is open
            advance = Advance(self._worker, self._clock, round(end, 6))
            with Interruptible(self._worker), contextlib.closing(advance.tasks(hear)) as tasks:
                for task in tasks:
                    self._driver.run_task(task)
        finally:
            python_clocks.update()
            self._driver.worker.store.commit_shared()
        self._worker.checkpointer.flush()
        return firings

    def _raise_if_test_fails(self, event: Event, error: BaseException, raises: bool) -> None:
        """Operations and consumers may fail, and a message may be rejected. A stub's own assertion always counts."""
        if event.kind in ("operation", "consumer") and not isinstance(error, UnfitOutcome):
            is_tests_own = isinstance(error, AssertionError) or type(error).__name__ == "Failed"  # as by pytest.fail
            if event.kind == "operation" and event.method in self._driver.stubs and is_tests_own:
                error.add_note(f"It was raised in the stub of {event.method}, for {event.name}.")
                raise error
        elif raises and (event.kind == "timer" or not isinstance(error, Reject)):
            error.add_note(f"It was raised in {event.name} -> {event.method}. To let it pass, use raises=False.")
            self._failure = error
            raise error

    def settle(self, *, raises: bool = True) -> list[Firing]:
        """Runs the timers, operations, deliveries and consumers that are due now."""
        return self.advance(0, raises=raises)

    def jump(self, seconds: float | timedelta) -> None:
        """Moves the clock and runs nothing, as a closed laptop does."""
        span = as_seconds(seconds, "seconds")
        self._clock.move_to(round(self._clock.now() + span, 6))
        if span < 0:
            self._worker.runner.follow_clock_back()
        python_clocks.update()

    def unload(self) -> None:
        """Unloads every object, as a server does when one is idle: its instance and its connection."""
        self._worker.objects.unload()
        self._worker.checkpointer.flush(settle=True)

    def restart(self, app: Declaring | None = None) -> None:
        """Stops and starts, with another version of the app if one is given."""
        declarations = self._worker.program.app
        self._driver.start_again(Build(declarations_of(app) if app else declarations).run(), clean=True)

    def crash(self) -> None:
        """Dies, doing nothing that a clean stop does, and starts again."""
        self._driver.start_again(self._worker.program, clean=False)

    def check(self, app: Declaring, cls: ClassArg | None = None, limit: int = 10) -> CheckReport:
        """The operator's `check`, of another version of the app."""
        name = cls.__name__ if isinstance(cls, type) else cls
        return Check(Build(declarations_of(app)).run(), self._worker.now).run(self._path, name, limit)

    def stub(self, operation: Callable[..., object], function: Callable[..., object]) -> None:
        """Runs `function` in place of an operation."""
        if policy_of(operation) is None:
            raise TypeError(f"stub takes a function marked with @melee.operation, not {operation!r}.")
        self._driver.stubs[operation.__name__] = function
        for seq in self._worker.store.jobs.restored_operations():
            self._worker.agenda.plan(Task("operation", seq), 0)  # it has been waiting for a stub


def note_injected_faults(sandbox: Sandbox, error: BaseException) -> None:
    """Adds to a test's failure what the sandbox's seed has done, if it has a seed."""
    injector = sandbox._injector  # noqa: SLF001
    if injector:
        error.add_note(injector.report())
