"""Answers the calls of other processes.

This is the host's end of the RPC in rpc_protocol.py. Each connection has a thread that reads a question and runs it,
which saves the two switches of thread that a request takes.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable
from typing import TypedDict, cast

from .._base import Json, Outage, dumps, loads, socket, system
from .._objects import Subscriber
from .._operator import is_timed_call
from .._turns import Lease
from .gateway import Gateway
from .rpc_protocol import GOODBYE, SWITCHED, error_answer, receive_lines, shut_socket


class _WatchArguments(TypedDict):
    """The arguments of the question "watch"."""

    name: str
    method: str
    args: list[Json]
    create: bool


class _RpcConnection:
    """Each question is answered once: by the connection's thread, or by the thread that cancels its lease."""

    def __init__(self, group: RpcConnections, sock: socket.socket) -> None:
        self._group = group
        self.sock = sock
        # Its thread holds this, except while it waits for a question.
        self._busy = threading.Lock()
        self._busy.acquire()

    def serve(self) -> None:
        with self.sock, contextlib.suppress(OSError):
            try:
                self.sock.setblocking(True)
                self.sock.sendall(SWITCHED)
                while question := self._next_question():
                    self._group.is_open.wait()
                    if self._group.is_closing:
                        break
                    if not self._answer(*loads(question.decode())[0]):
                        return
                if self in self._group.open:  # or it has been dismissed
                    self.sock.sendall(GOODBYE)
            finally:
                self._group.open.discard(self)

    def _next_question(self) -> bytes:
        self._busy.release()
        try:
            return b"" if self._group.is_closing else receive_lines(self.sock)
        finally:
            self._busy.acquire()

    def dismiss_if_idle(self) -> None:
        """Says goodbye in its thread's place. On Windows, shutting a socket does not wake a thread that reads it."""
        if self._busy.acquire(blocking=False):
            self._group.open.discard(self)
            with contextlib.suppress(OSError):
                self.sock.setblocking(False)
                self.sock.send(GOODBYE)
            shut_socket(self.sock, socket.SHUT_RDWR)
            self._busy.release()

    def _answer(self, name: str, arguments: dict[str, Json]) -> bool:
        """Says whether the connection is fit for another question."""
        if name == "watch":
            self._watch(cast(_WatchArguments, arguments))
            return False
        return self._reply(name, functools.partial(self._group.gateway.run_call, name, arguments))

    def _watch(self, watch: _WatchArguments) -> None:
        viewer = Subscriber()
        try:
            if self._reply("watch", lambda: self._group.gateway.worker.subscribe(viewer, **watch), or_stop=True):
                self._relay(viewer)
        finally:
            viewer.drop()

    def _reply(self, name: str, work: Callable[[], object], *, or_stop: bool = False) -> bool:
        """Sends the work's result or error. It gives False if it was cancelled, and with `or_stop` if it failed."""
        worker = self._group.gateway.worker
        timeout = self._group.timeout() if is_timed_call(name) else None
        answered = threading.Lock()  # whichever thread takes this sends the answer
        goes_on = True
        with Lease(worker, timeout, functools.partial(self._answer_cancelled, answered)) as lease:
            worker.timeline.begin_remote_call(lease)
            try:
                try:
                    result = work()
                finally:
                    lease.deadline = math.inf  # a slow sync must not be reported as a rollback
                    lease.check()
                    lease.sync()
                answer = dumps({"result": result})
            except BaseException as error:
                answer = dumps(error_answer(error))
                goes_on = not or_stop
        if not answered.acquire(blocking=False):
            return False
        self.sock.sendall(f"{answer}\n".encode())
        return goes_on

    def _answer_cancelled(self, answered: threading.Lock, error: Outage) -> None:
        if answered.acquire(blocking=False):
            self._group.open.discard(self)
            with contextlib.suppress(OSError):
                self.sock.sendall(f"{dumps(error_answer(error))}\n".encode())

    def _relay(self, viewer: Subscriber) -> None:
        """Passes a watched method's results on, until either end leaves."""
        self._group.watching.add(self)
        try:
            while not self._group.is_closing and not system.is_readable(self.sock):
                viewer.wait(1)
                result, close = viewer.take()
                if result or close:
                    self.sock.sendall(f"{dumps([result, close])}\n".encode())
                if close:
                    return
        finally:
            self._group.watching.discard(self)


class RpcConnections:
    """A server's RPC connections. Any thread adds to the sets and discards from them, so a reader copies them."""

    def __init__(self, gateway: Gateway, is_open: threading.Event, timeout: Callable[[], float]) -> None:
        self.gateway = gateway
        self.is_open = is_open  # clear while a restore replaces the worker
        self.timeout = timeout
        self.open: set[_RpcConnection] = set()
        self.watching: set[_RpcConnection] = set()
        self.is_closing = False

    def add(self, sock: socket.socket) -> None:
        connection = _RpcConnection(self, sock)
        self.open.add(connection)
        try:
            threading.Thread(target=connection.serve, name="melee rpc", daemon=True).start()
        except RuntimeError:  # the system has no more threads, so the client tries again
            self.open.discard(connection)
            sock.close()

    def are_busy(self) -> bool:
        return bool(self.open.copy() - self.watching.copy())

    def close(self) -> None:
        """Has each connection say goodbye, after the answer that it is working on."""
        self.is_closing = True
        for connection in self.open.copy():
            connection.dismiss_if_idle()
