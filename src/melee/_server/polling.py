"""Tells the reactor which connections have bytes to read.

Where the system has a selector that can itself be waited for, as epoll and kqueue can, one task watches them all,
which costs half of what a task for each would. Elsewhere each socket has a task of Trio's.
"""

from __future__ import annotations

import select
from collections.abc import Callable, Iterable
from typing import Any, Protocol, cast

from .._base import selectors, socket, trio

_Receive = Callable[[], None]
_SEND_AGAIN_SECONDS = 1


class Poller(Protocol):
    """Only the thread that is reading uses it. That is Trio's, unless `has_arrivals` lets another take over.

    `wait_to_send` is for any task of Trio's.
    """

    def register(self, sock: socket.socket, receive: _Receive) -> None: ...

    def unregister(self, sock: socket.socket) -> None: ...

    async def wait(self) -> None:
        """Returns once a socket may be readable."""

    def receive_ready(self) -> bool:
        """Calls the function of each socket that is readable, and says whether there was any."""

    def has_arrivals(self, milliseconds: int) -> bool:
        """For a thread other than Trio's: whether a socket is readable, and there is no connection to accept."""

    async def wait_to_send(self, sock: socket.socket) -> None:
        """Returns once a send is worth trying again. It may then take nothing, or find that the socket is shut."""

    def close(self) -> None: ...


def open_poller(listeners: Iterable[socket.socket]) -> Poller:
    is_waitable = hasattr(selectors.DefaultSelector, "fileno")
    return _SelectorPoller(listeners) if is_waitable else _TaskPoller()


class _SelectorPoller:
    def __init__(self, listeners: Iterable[socket.socket]) -> None:
        self._selector = selectors.DefaultSelector()
        self._number = cast(Any, self._selector).fileno()
        self._readable = vars(select)["POLLIN"]  # a system that has such a selector has `poll` too
        self._arrivals = vars(select)["poll"]()
        for source in (self._number, *listeners):  # a new connection is for Trio to accept
            self._arrivals.register(source, self._readable)

    def register(self, sock: socket.socket, receive: _Receive) -> None:
        self._selector.register(sock, selectors.EVENT_READ, receive)

    def unregister(self, sock: socket.socket) -> None:
        self._selector.unregister(sock)

    async def wait(self) -> None:
        await trio.lowlevel.wait_readable(self._number)

    def receive_ready(self) -> bool:
        ready = self._selector.select(0)
        for key, _ in ready:
            key.data()
        return bool(ready)

    def has_arrivals(self, milliseconds: int) -> bool:
        return bool(self._arrivals.poll(milliseconds) == [(self._number, self._readable)])

    async def wait_to_send(self, sock: socket.socket) -> None:
        await trio.lowlevel.wait_writable(sock)

    def close(self) -> None:
        self._selector.close()


class _TaskPoller:
    """A registered socket is either watched by a task, or ready. It is watched again once it has been read."""

    def __init__(self) -> None:
        self._receivers: dict[socket.socket, _Receive] = {}
        self._watched: dict[socket.socket, trio.CancelScope] = {}
        self._ready: dict[socket.socket, None] = {}
        self._news = trio.Event()

    def register(self, sock: socket.socket, receive: _Receive) -> None:
        self._receivers[sock] = receive
        scope = self._watched[sock] = trio.CancelScope()
        trio.lowlevel.spawn_system_task(self._watch, sock, scope)

    async def _watch(self, sock: socket.socket, scope: trio.CancelScope) -> None:
        with scope:
            if not scope.cancel_called:  # or the socket may be closed by now
                await trio.lowlevel.wait_readable(sock)
        if self._watched.get(sock) is scope:
            del self._watched[sock]
            self._ready[sock] = None
            self._news.set()

    def unregister(self, sock: socket.socket) -> None:
        del self._receivers[sock]
        self._ready.pop(sock, None)
        if scope := self._watched.pop(sock, None):
            scope.cancel()  # Trio stops watching at once, so the caller may close the socket

    async def wait(self) -> None:
        await self._news.wait()
        self._news = trio.Event()

    def receive_ready(self) -> bool:
        ready, self._ready = self._ready, {}
        for sock in ready:
            if receive := self._receivers.get(sock):
                receive()
            if sock in self._receivers and sock not in self._watched:
                self.register(sock, self._receivers[sock])
        return bool(ready)

    def has_arrivals(self, milliseconds: int) -> bool:
        return False

    async def wait_to_send(self, sock: socket.socket) -> None:
        """Winsock's shutdown only refuses later sends. It is not said to end a wait, which could so last for ever."""
        with trio.move_on_after(_SEND_AGAIN_SECONDS):
            await trio.lowlevel.wait_writable(sock)

    def close(self) -> None:
        for sock in list(self._receivers):
            self.unregister(sock)
