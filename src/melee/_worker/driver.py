"""What a worker needs from whoever runs it: a server, a sandbox or a command.

A driver is made first, and is handed to the worker and its parts as they are made. It outlives its worker: after a
restore it has a new one assembled, which finds everything here just as the first one did.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import NotRequired, TypedDict

from .._base import BATCH, BadInput, T, logger
from .injected_faults import Faults

# Is handed the function with which any thread can cancel an async operation.
OnInterrupt = Callable[[Callable[[], None]], None]


class AdvanceReport(TypedDict):
    """How far an advance of the clock has come."""

    now: float
    ahead: float  # of the real time, in seconds
    to: float
    done: bool  # whether it has reached `to`
    firings: int
    operations: int
    failures: NotRequired[int]  # of firings, messages, operations and consumers, if there were any


class Driver:
    """This base class drives the worker of a command, which runs nothing in the background."""

    role = "a melee command"  # what other processes are told owns the data folder
    clock: Callable[[], float] | None = None  # a test's clock, in place of the real one
    may_be_ahead = True  # whether it takes data whose clock has been moved
    is_sandbox = False
    is_dev = False  # `melee dev` takes a backup before each migration
    keeps_timeline = False
    batch = BATCH  # the jobs or log entries that one task does before it lets others run
    faults: Faults | None = None  # only a sandbox with a seed injects any
    stubs: Mapping[str, Callable[..., object]] = {}  # what runs in place of some operations, by their names
    horizon = math.inf  # tasks that are due after this are not started. A server that is stopping lowers it

    def wake(self, due: float) -> None:
        """The agenda has changed, and has a task for that time. Any thread may call this."""

    def defer(self, work: Callable[[], None]) -> None:
        """Has some work run soon, and not on the caller's stack."""

    def run_async(self, start: Callable[[], Awaitable[T]], on_interrupt: OnInterrupt) -> T | None:
        """Runs an async operation under Trio, and waits for it. It gives None if that is interrupted."""
        raise NotImplementedError

    def message_timeout(self) -> float | None:
        """The seconds that the hook of a client's message may take."""
        return None

    def log_firing(self, line: str) -> None:
        logger.info("%s", line)

    def after_lease(self) -> None:
        """A thread has ended a piece of work."""

    def forked(self) -> None:
        """Called in a forked child, which must leave the parent's sockets alone."""

    def has_stale_code(self) -> bool:
        """Whether the code on disk was refused, so that the running code's migrations must not be applied again."""
        return False

    def data_was_reset(self) -> None:
        """The operator has deleted some data, which may let a migration run that was refused."""

    def replace_worker(self, change: Callable[[], None]) -> None:
        """Closes the worker, has its files changed, and goes on with a new one."""
        raise BadInput("A command cannot restore the data that it is using.", 409)

    def advance_data_clock(self, when: str | float, end: float | None, real_seconds: float) -> AdvanceReport:
        """Under `melee dev`, moves the clock for up to some real seconds."""
        raise BadInput("Only a running `melee dev` can move its clock. In a test, use sandbox.advance.", 409)

    def moving_clock(self) -> contextlib.AbstractContextManager[None]:
        """Stands around a change of the data's clock."""
        return contextlib.nullcontext()
