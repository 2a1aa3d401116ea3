"""Accepts connections and reads them.

One thread reads at a time: Trio's, or a thread of the pool while Trio's waits for it in `Pool.hand_over`.
"""

from __future__ import annotations

import contextlib
import functools
import time

from .._base import MAX_CONNECTIONS, socket, system, trio
from .._web import Answer, plain_response, serialize
from .connections import Connection
from .console import Console
from .core import ServerCore
from .gateway import Gateway

_ACCEPTS_AT_ONCE = 64
_READING_SECONDS = 0.004  # that the pool may read in Trio's place, before Trio's other tasks get their turn


class Reactor(ServerCore):
    """The part of the server that accepts connections and reads them."""

    listeners: list[socket.socket]

    def __init__(self, gateway: Gateway, console: Console | None) -> None:
        super().__init__(gateway, console)
        self.connections: set[Connection] = set()  # only Trio, or a reader in its place, changes it

    def close_listeners(self) -> None:
        for listener in self.listeners:
            listener.close()

    async def _accept(self, listener: socket.socket) -> None:
        most = min(MAX_CONNECTIONS, system.descriptor_limit() * 3 // 4 - 32)
        while True:
            await trio.lowlevel.wait_readable(listener)
            try:
                for _ in range(_ACCEPTS_AT_ONCE):
                    sock, address = listener.accept()
                    self._admit(sock, address[0], has_room=len(self.connections) < most)
            except (BlockingIOError, ConnectionError):
                pass
            except OSError:  # out of descriptors
                await trio.sleep(0.05)

    def _admit(self, sock: socket.socket, peer: str, *, has_room: bool) -> None:
        sock.setblocking(False)
        if has_room:
            self.connections.add(Connection(self, sock, peer, self.connections))
            return
        with sock, contextlib.suppress(OSError):
            refusal, _ = serialize(None, Answer(plain_response(503, "The server has too many connections open.")))
            sock.send(refusal)
            sock.recv(2**16)  # closing with the request unread would reset the connection

    async def _read(self) -> None:
        while True:
            await self.poller.wait()
            self._has_errands = False
            until = time.monotonic() + _READING_SECONDS
            self._read_ready()
            self.pool.hand_over(functools.partial(self._read_more, until))

    def _read_ready(self) -> bool:
        self.pool.is_gathering = True
        return self.poller.receive_ready()

    def _read_more(self, until: float) -> bool:
        """Runs on a thread of the pool, while Trio's waits. Two changes of thread take as long as a small request.

        A server that a command runs also waits a moment for the next request. An embedded server does not, since
        Trio's thread is then the program's own.
        """
        if self._has_errands or time.monotonic() > until:
            return False
        wait = 1 if self.console and not self.pool.tasks else 0  # in milliseconds
        return self.poller.has_arrivals(wait) and self._read_ready()
