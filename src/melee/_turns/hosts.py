"""The hosts that are open in this process, which of them a thread talks to, and what its clock says.

A thread's own host wins over a sandbox, and a sandbox over an open app. A forked child tells each host of the fork.
"""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
import time
from collections.abc import Callable, Iterator

from .._base import Error, at_fork
from .leases import Host, this_thread, waits_lock

open_hosts: list[Host] = []  # open in this process, the one that wins first


class OperationRun:
    """One run of an operation, as its function sees it."""

    def __init__(self, host: Host, idempotency_key: str, attempt: int) -> None:
        self.host = host
        self.idempotency_key = idempotency_key
        self.attempt = attempt

    def is_cancelled(self) -> bool:
        raise NotImplementedError


running_operation: contextvars.ContextVar[OperationRun | None] = contextvars.ContextVar("melee", default=None)


def nearby_hosts() -> list[Host]:
    """The hosts that this thread may talk to, the one that wins first."""
    if lease := this_thread.lease:
        return [lease.host] if lease.host.is_dry_run else [lease.host, *open_hosts]
    operating = running_operation.get()
    return [operating.host, *open_hosts] if operating else open_hosts[:]


def find_host(class_name: str | None = None) -> Host:
    """The host that this thread works for, or else a sandbox, or else an open app that has the class."""
    lease = this_thread.lease
    if lease and class_name in lease.host.program.classes:
        return lease.host
    hosts = nearby_hosts()
    for host in hosts:
        if host.sandboxed or class_name in host.program.classes:
            return host
    if not hosts and this_thread.importing:
        raise Error(
            "Objects and app.db cannot be used while the app is being imported. Use them in a route or a method."
        )
    if not hosts:
        raise Error(
            "No app is open in this process. Run `melee dev`, or use `with app.open():` in a script, "
            "`app.connect()` beside a worker, or `with app.sandbox():` in a test."
        )
    return hosts[0]


def after_restore(host: Host, find: Callable[[], Host]) -> Host:
    """Holds a program's own thread during a restore, as a request is held, and gives the host that it is to use."""
    if host.replacement is None:
        return host
    restoring_thread, is_open = host.replacement
    if restoring_thread == threading.get_ident():
        return host
    # Running work must end before the restore can, and Trio must not be blocked.
    if this_thread.lease or running_operation.get() or on_trio_thread():
        return host
    is_open.wait()
    return find()


@contextlib.contextmanager
def as_guest(find: Callable[[], Host]) -> Iterator[Host]:
    """Gives a host that will not hand its objects to another process before the block ends."""
    host = after_restore(find(), find)
    guest = object()
    host.guests.add(guest)
    try:
        if host not in open_hosts:  # it is handing over, and may have stopped waiting
            host.guests.discard(guest)
            host = find()
        yield host
    finally:
        host.guests.discard(guest)


def register_host(host: Host) -> None:
    open_hosts.insert(0 if host.sandboxed else sum(other.sandboxed for other in open_hosts), host)


def unregister_host(host: Host) -> None:
    with contextlib.suppress(ValueError):
        open_hosts.remove(host)


def _after_fork() -> None:
    # Another thread may have held the lock. It is freed in place, since several modules have it by name.
    waits_lock._at_fork_reinit()  # type: ignore[attr-defined]  # noqa: SLF001
    this_thread.lease = None
    for host in open_hosts[:]:
        host.forked()


at_fork(after_in_child=_after_fork)


def on_trio_thread() -> bool:
    lowlevel = sys.modules.get("trio.lowlevel")
    # Trio may not be imported, or another thread may be in the middle of importing it.
    return lowlevel is not None and hasattr(lowlevel, "in_trio_run") and bool(lowlevel.in_trio_run())


def now() -> float:
    """The time in Unix seconds. In a sandbox, and under Trio's MockClock, it is the test's time."""
    if lease := this_thread.lease:
        return lease.host.now()
    hosts = nearby_hosts()
    return hosts[0].now() if hosts else time.time()
