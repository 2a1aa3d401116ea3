"""Enforces deadlines.

Work that is overdue loses what it holds at once, whether or not its thread ever comes back.
"""

from __future__ import annotations

import functools
import gc
import math
import sys
import time
import traceback
import types
from collections.abc import Mapping

from .._base import STEP_SECONDS, ctypes, is_our_file, processor_time, seen_by_users
from .._objects import is_users_file
from .._turns import Cancellation, Lease
from .._worker import Owner
from .pool import Pool


@seen_by_users
class _Abandoned(BaseException):
    """Raised in a thread that goes on computing after its lease was cancelled."""


def _current_frames() -> dict[int, types.FrameType]:
    """Pauses the collector, which in Python 3.11 can deadlock here if it frees a `threading.local`."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()  # noqa: SLF001 (it is documented)
    finally:
        if collecting:
            gc.enable()


def _is_debugging(lease: Lease, frames: Mapping[int, types.FrameType]) -> bool:
    stack = traceback.walk_stack(frames[lease.thread]) if lease.thread in frames else ()
    return any(frame.f_code.co_name == "interaction" and "pdb" in frame.f_code.co_filename for frame, _ in stack)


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
        if _can_be_stopped(_current_frames().get(lease.thread)) and lease in lease.host.leases:
            throw(*arguments)
            return
        time.sleep(0.0005)


def _timeout_of(lease: Lease) -> Cancellation:
    """Why an overdue lease is cancelled, with the places in users' code at which its thread is."""
    frame = _current_frames().get(lease.thread)
    stack = traceback.walk_stack(frame) if frame else ()
    passed = [(each.f_code.co_filename, line, "") for each, line in stack]
    stuck_at = [place for place in passed if is_users_file(place[0])][:5]
    work = "request" if lease.timeout else "step"
    seconds = lease.timeout or STEP_SECONDS
    return Cancellation("Timeout", f"The {work} took over {seconds:g} s, so it was cut off and rolled back.", stuck_at)


class Deadlines:
    """Cancels the leases that are overdue, and stops the threads that then keep a processor busy.

    Only Trio's thread uses it.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._spent: dict[Lease, float] = {}  # each cancelled lease's processor time, at the last look

    def enforce(self, worker: Owner) -> None:
        leases = list(worker.leases)
        moment = time.monotonic()
        may_be_debugging = "pdb" in sys.modules
        frames = _current_frames() if any(lease.cancellation or may_be_debugging for lease in leases) else {}
        if may_be_debugging and any(_is_debugging(lease, frames) for lease in leases):
            for lease in leases:  # the others may be waiting for the one at the breakpoint
                lease.deadline = max(lease.deadline, moment + (lease.timeout or STEP_SECONDS))
        spent_before = self._spent
        self._spent = {}
        for lease in leases:
            if lease.cancellation and lease.thread in frames and lease in worker.leases:
                self._spent[lease] = processor_time(lease.thread)
                if self._spent[lease] - spent_before.get(lease, math.inf) > 0.01:
                    self._pool.submit(functools.partial(_abandon, lease))
            elif not lease.cancellation and lease.deadline < moment:
                lease.cancellation = _timeout_of(lease)
                self._pool.submit(functools.partial(worker.reclaim, lease))
