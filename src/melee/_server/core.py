"""What a server's connections share: its gateway, its pool, its timeouts, and the way to Trio's thread.

Trio's objects may be touched only on Trio's thread. Any other thread asks for that through `soon` or `spawn`.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import threading
from collections.abc import Awaitable, Callable

from .._base import T, Ts, trio
from .._worker import OnInterrupt, Owner
from .console import Console
from .gateway import Gateway
from .polling import Poller
from .pool import Pool
from .rpc import RpcConnections


@functools.cache
def uninterrupted() -> Callable[..., Awaitable[None]]:
    """What runs a task of ours. Trio then raises Ctrl-C in the program's main task, and never in ours."""

    async def run(task: Callable[[*Ts], Awaitable[object]], *args: *Ts) -> None:
        await task(*args)

    return trio.lowlevel.enable_ki_protection(run)


async def run_interruptibly(start: Callable[[], Awaitable[T]], on_interrupt: OnInterrupt) -> T | None:
    """Runs an async operation that any thread may cancel. It then gives None."""
    token = trio.lowlevel.current_trio_token()
    thread = threading.get_ident()

    def interrupt() -> None:
        if threading.get_ident() == thread:  # in a sandbox, the operation itself makes the step or the advance
            return scope.cancel()
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(scope.cancel)

    with trio.CancelScope() as scope:
        on_interrupt(interrupt)
        return await start()
    return None


class ServerCore:
    """The base of the server, and all that a connection knows of it. `Server` sets the attributes declared here."""

    pool: Pool
    poller: Poller
    timeout: float  # seconds for a request to be answered
    read_timeout: float  # and for each part of it to arrive
    _nursery: trio.Nursery
    _token: trio.lowlevel.TrioToken

    def __init__(self, gateway: Gateway, console: Console | None) -> None:
        self.gateway = gateway
        self.console = console
        self.is_open = threading.Event()  # requests wait for it while a restore replaces the worker
        self.is_open.set()
        self.rpc_connections = RpcConnections(gateway, self.is_open, lambda: self.timeout)
        self.is_stopping = False  # whether it takes no more requests
        self._has_errands = False  # a hint that `soon` has queued work, so the reactor should not keep Trio waiting

    @property
    def worker(self) -> Owner:
        return self.gateway.worker

    def soon(self, function: Callable[[*Ts], object], *args: *Ts) -> None:
        """Has Trio's thread call a function, unless Trio has finished."""
        self._has_errands = True
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(function, *args)

    def spawn(self, task: Callable[..., Awaitable[object]], *args: object) -> None:
        """Starts a task, from any thread, unless the server has stopped."""

        def start() -> None:
            if not self._nursery.cancel_scope.cancel_called:
                self._nursery.start_soon(uninterrupted(), task, *args)

        self.soon(contextvars.copy_context().run, start)
