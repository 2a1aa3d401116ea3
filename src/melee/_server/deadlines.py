"""Enforces deadlines.

Work that is overdue loses what it holds at once, whether or not its thread ever comes back.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import sys
import threading
import time
import traceback
import types
from collections.abc import Iterator, Mapping

from .._base import STEP_SECONDS, Place, ctypes, is_our_file, seen_by_users, system
from .._objects import is_users_file
from .._turns import Cancellation, Lease
from .._worker import Owner
from .pool import Pool


@seen_by_users
class _Abandoned(BaseException):
    """Raised in a thread that goes on computing after its lease was cancelled."""


_looking = threading.Lock()  # so that one thread does not take another's pause of the collector for the program's


@contextlib.contextmanager
def _current_frames() -> Iterator[Mapping[int, types.FrameType]]:
    """Each thread's innermost frame. Follow `f_back` only inside the block, during which the collector is paused.

    Python 3.11 may collect as it makes a frame's object. A finalizer can then deadlock, or let the other thread run on
    and free the frame that is being read.
    """
    with _looking:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield sys._current_frames()  # noqa: SLF001 (it is documented)
        finally:
            if collecting:
                gc.enable()


def _is_any_debugging(leases: list[Lease]) -> bool:
    with _current_frames() as frames:
        stacks = [traceback.walk_stack(frames[lease.thread]) for lease in leases if lease.thread in frames]
        codes = [frame.f_code for stack in stacks for frame, _ in stack]
    return any(code.co_name == "interaction" and "pdb" in code.co_filename for code in codes)


def _living_threads() -> set[int]:
    with _current_frames() as frames:
        return set(frames)


def _can_be_stopped(frame: types.FrameType | None) -> bool:
    """Whether a thread is in users' code, or in a part of the standard library that it can be thrown out of.

    Logging and threading take their locks in Python, so an exception at the wrong line would leave one held.
    A handler's `emit` and `flush` are safe, since they run inside the `try` that gives its lock back.
    """
    if frame and frame.f_globals.get("__name__") == "logging" and frame.f_code.co_name in ("emit", "flush"):
        return True
    while frame:
        module = frame.f_globals.get("__name__", "").partition(".")[0]
        if module not in sys.stdlib_module_names:
            return not is_our_file(frame.f_code.co_filename)
        if module in ("logging", "threading"):
            return False
        frame = frame.f_back
    return False


def _abandon(lease: Lease) -> None:
    """Raises `_Abandoned` in a lease's thread, if that soon comes to a safe place.

    A loop that logs is seldom at one, so this looks many times. It gives up before the watchdog's next round.
    """
    # The call is prepared first, to leave the thread the least time to move on between the check and the exception.
    throw = ctypes.pythonapi.PyThreadState_SetAsyncExc
    arguments = ctypes.c_ulong(lease.thread), ctypes.py_object(_Abandoned)
    give_up = time.monotonic() + 0.05
    while time.monotonic() < give_up:
        with _current_frames() as frames:
            if _can_be_stopped(frames.get(lease.thread)) and lease in lease.host.leases:
                throw(*arguments)
                return
        time.sleep(0.0005)


def _places_of(lease: Lease, note: str) -> list[Place]:
    """The lines of users' code that a lease's thread is in. The innermost comes first, and has the note."""
    with _current_frames() as frames:
        stack = traceback.walk_stack(frames[lease.thread]) if lease.thread in frames else ()
        # The jump at the end of a loop may have no line.
        passed = [(each.f_code.co_filename, line or each.f_code.co_firstlineno) for each, line in stack]
    own = [(path, line) for path, line in passed if is_users_file(path) and not path.startswith("<")]
    return [(path, line, "" if depth else note) for depth, (path, line) in enumerate(own[:5])]


def _timeout_of(lease: Lease) -> Cancellation:
    """Why an overdue lease is cancelled, and where. If it waits for a turn, what holds that turn is the cause."""
    stuck_at = _places_of(lease, "")
    waiters = [lease]
    while (turn := waiters[-1].awaits) and (holder := turn.holder) and holder not in waiters:
        stuck_at = _places_of(holder, f"This was holding {turn.name}, so the request had to wait.") + stuck_at
        waiters.append(holder)
    work = "request" if lease.timeout else "step"
    seconds = lease.timeout or STEP_SECONDS
    return Cancellation("Timeout", f"The {work} took over {seconds:g} s, so it was cut off and rolled back.", stuck_at)


class Deadlines:
    """Ends the leases and attempts that are overdue, and stops a lease's thread that then keeps a processor busy.

    Only Trio's thread uses it.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._spent: dict[Lease, float] = {}  # each cancelled lease's processor time, at the last look

    def enforce(self, worker: Owner) -> None:
        leases = list(worker.leases)
        moment = time.monotonic()
        if leases and "pdb" in sys.modules and _is_any_debugging(leases):
            for lease in leases:  # the others may be waiting for the one at the breakpoint
                lease.deadline = max(lease.deadline, moment + (lease.timeout or STEP_SECONDS))
        # The agenda has these too, but it starts nothing during a stop or an advance, and its clock may be set back.
        for attempt in worker.objects.attempts.overdue():
            self._pool.submit(functools.partial(worker.runner.operations.time_out, attempt))
        spent_before = self._spent
        self._spent = {}
        living = _living_threads() if any(lease.cancellation for lease in leases) else set()
        # Every cause is found before any lease is cancelled, which would pass its turns on.
        timeouts = {lease: _timeout_of(lease) for lease in leases if not lease.cancellation and lease.deadline < moment}
        for lease in leases:
            if lease.cancellation and lease.thread in living and lease in worker.leases:
                self._spent[lease] = system.processor_time(lease.thread)
                if self._spent[lease] - spent_before.get(lease, math.inf) > 0.01:
                    self._pool.submit(functools.partial(_abandon, lease))
            elif not lease.cancellation and lease in timeouts:
                lease.cancellation = timeouts[lease]
                self._pool.submit(functools.partial(worker.reclaim, lease))
