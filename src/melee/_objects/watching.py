"""`melee.call` and `melee.watch`.

For programs of other frameworks: a call from Trio or asyncio, and a method's results as they change.
"""

from __future__ import annotations

import contextlib
import contextvars
import json
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Generic, Self, cast

from .._base import Error, Json, NotFound, Outage, T, Ts, asyncio, seen_by_users, trio
from .._turns import Close, Outgoing, Stream, find_host, nearby_hosts, on_trio_thread
from .durable import addressee
from .handles import Address
from .methods import Method

_CTRL_C_SECONDS = 0.5  # the longest wait, since on Windows a wait for a lock does not end at Ctrl-C
_SUCCESSOR_SECONDS = 0.02  # the pause before a watch looks again for a host


def _in_trio_task() -> bool:
    """Unlike `on_trio_thread`, this is false in a task of an asyncio loop that has Trio as its guest."""
    return on_trio_thread() and trio.lowlevel.in_trio_task()


async def _signalled(arrange: Callable[[Callable[[], None]], object]) -> None:
    """Waits, under Trio or asyncio, until some thread calls the function that `arrange` is given."""
    event: trio.Event | asyncio.Event
    soon: Callable[[Callable[[], None]], object]
    if _in_trio_task():
        event = trio.Event()
        soon = trio.lowlevel.current_trio_token().run_sync_soon
    else:
        event = asyncio.Event()
        soon = asyncio.get_running_loop().call_soon_threadsafe

    def signal() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            soon(event.set)

    arrange(signal)
    await event.wait()


async def call(method: Callable[[*Ts], T], *args: *Ts) -> T:
    """Calls `handle.method`, or any function that uses handles, from Trio or asyncio."""
    if find_host().sandboxed:
        await (trio.lowlevel.checkpoint() if _in_trio_task() else asyncio.sleep(0))
        return method(*args)
    if _in_trio_task():
        return await trio.to_thread.run_sync(method, *args, abandon_on_cancel=True, limiter=call_limiter())
    context = contextvars.copy_context()
    outcomes: list[Any] = []  # of the package `outcome`, which only Trio imports

    # Under asyncio too this uses Trio's thread cache, which needs no Trio run. asyncio's own pool has few threads.
    def start(signal: Callable[[], None]) -> None:
        def deliver(outcome: object) -> None:
            outcomes.append(outcome)
            signal()

        trio.lowlevel.start_thread_soon(lambda: context.run(method, *args), deliver, "melee call")

    await _signalled(start)
    return cast(T, outcomes.pop().unwrap())


def call_limiter() -> trio.CapacityLimiter:
    """A limiter with no limit. Callers of one slow object would use up Trio's default one, and delay the others."""
    return _call_limiters.setdefault(trio.lowlevel.current_root_task(), trio.CapacityLimiter(math.inf))


_call_limiters: weakref.WeakKeyDictionary[object, trio.CapacityLimiter] = weakref.WeakKeyDictionary()


class Subscriber(Stream):
    """A viewer that is no connection. It keeps only the latest result, until that is taken."""

    def __init__(self) -> None:
        super().__init__()
        self._latest: Outgoing | None = None
        self._close: Close | None = None
        self._listener: Callable[[], None] = lambda: None

    def deliver(self, items: list[Outgoing | Close]) -> None:
        with self._lock:
            for item in items:
                if isinstance(item, Close):
                    self._close = self._close or item
                elif not item.event and not self._close:  # the event "failed" is skipped, and the next result awaited
                    self._latest = item
            self.on_news(self._listener)
        if self._close:
            self.drop()

    def on_news(self, listener: Callable[[], None]) -> None:
        """Calls the listener, once, when there is something to take."""
        with self._lock:
            self._listener = listener
            if self._latest or self._close:
                self._listener = lambda: None
                listener()

    def wait(self, seconds: float | None = None) -> None:
        news = threading.Event()
        self.on_news(news.set)
        news.wait(seconds)

    def take(self) -> tuple[str | None, Close | None]:
        """The latest result as JSON, if there is a new one, and how it has been closed, if it has."""
        with self._lock:
            latest, self._latest = self._latest, None
            return cast(str, latest.value) if latest else None, self._close


@seen_by_users
class _Watch(Generic[T]):
    """What `watch` gives. It subscribes at its first use, and again whenever the objects get another host."""

    def __init__(self, address: Address, method: Method, args: list[Json]) -> None:
        self._address = address
        self._method = method
        self._args = args
        self._subscriber: Subscriber | None = None
        self._is_sandboxed = False  # whether the subscriber's host is a sandbox
        self._shown: str | None = None  # the last result that was given, as JSON
        self._is_over = False
        self._pid = os.getpid()

    def _follow_fork(self) -> None:
        """Nothing feeds the parent's subscriber in a child, and another thread may have held its locks."""
        pid = os.getpid()
        if self._pid != pid:
            self._subscriber = None
            self._pid = pid

    def _subscribe(self) -> None:
        address = self._address
        subscriber = Subscriber()
        is_first = self._shown is None
        if not is_first and not nearby_hosts():  # the app has been closed
            self._is_over = True
        if self._is_over:
            return
        host = address.host()
        try:
            host.subscribe(subscriber, address.name, self._method.name, self._args, address.create and is_first)
        except Error as error:
            if is_first or not (host.closed or host.is_leaving or isinstance(error, NotFound | Outage)):
                raise
            self._is_over = isinstance(error, NotFound)
            time.sleep(_SUCCESSOR_SECONDS)
            return
        self._is_sandboxed = host.sandboxed
        self._subscriber = subscriber
        if self._is_over:  # another thread has closed the watch meanwhile
            self.close()

    def _has_news(self) -> bool:
        self._follow_fork()
        if not self._subscriber:
            return False
        text, close = self._subscriber.take()
        if close:
            self._subscriber = None
            if close.is_final:
                self._is_over = True
            elif self._shown is not None:  # the next host has a later result
                text = None
        is_new = text not in (None, self._shown)
        self._shown = text or self._shown
        return is_new

    def _result(self) -> T:
        return cast(T, self._method.types.read_result(json.loads(cast(str, self._shown))))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        while not self._has_news():
            if self._is_over:
                raise StopIteration
            subscriber = self._subscriber
            if not subscriber:
                self._subscribe()
            elif self._is_sandboxed and threading.current_thread() is threading.main_thread():
                raise Error("The watched result has not changed, and nothing runs in a sandbox while this waits.")
            else:
                subscriber.wait(_CTRL_C_SECONDS)
        return self._result()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self._has_news():
            if self._is_over:
                raise StopAsyncIteration
            if self._subscriber:
                await _signalled(self._subscriber.on_news)
            elif self._shown is None or nearby_hosts():
                await call(self._subscribe)
            else:  # the app has been closed
                raise StopAsyncIteration
        return self._result()

    def close(self) -> None:
        """Stops watching, as dropping it does too. Whoever is waiting for a result comes to the end."""
        self._is_over = True
        self._follow_fork()
        if subscriber := self._subscriber:
            subscriber.deliver([Close(1000, is_final=True)])
            subscriber.take()

    __del__ = close

    async def aclose(self) -> None:
        self.close()


def watch(method: Callable[[*Ts], T], *args: *Ts) -> _Watch[T]:
    """The result of `handle.method`, at once and whenever it changes, for a `for` or an `async for`."""
    address, watched = addressee(method, "melee.watch")
    return _Watch(address, watched, watched.arguments(args))
