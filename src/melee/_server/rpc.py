"""Answers the calls of other processes.

The host's end of a line (see remote.py). Each has a thread that reads a question and runs it, which saves
the two switches of thread that a request takes.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable

from .._base import AnyDict, Outage, dumps, is_readable, loads, socket
from .._objects import Subscriber
from .._operator import is_timed_call
from .._turns import Lease
from .gateway import Gateway
from .remote import GOODBYE, SWITCHED, error_facts, receive_lines, shut_socket


class _RpcConnection:
    """One line. Each question is answered once: by the line's thread, or by the one that cuts it off."""

    def __init__(self, group: RpcConnections, sock: socket.socket) -> None:
        self._group, self.sock = group, sock

    def serve(self) -> None:
        with self.sock, contextlib.suppress(OSError):
            try:
                self.sock.setblocking(True)
                self.sock.sendall(SWITCHED)
                while question := receive_lines(self.sock):
                    self._group.is_open.wait()
                    if self._group.is_closing:
                        break
                    if not self._answer(*loads(question.decode())[0]):
                        return
                self.sock.sendall(GOODBYE)
            finally:
                self._group.open.discard(self)

    def _answer(self, name: str, arguments: AnyDict) -> bool:
        """Says whether the line is fit for another question."""
        if name != "watch":
            return self._reply(name, functools.partial(self._group.gateway.run_call, name, arguments))
        viewer = Subscriber()
        try:
            if self._reply(name, lambda: self._group.gateway.worker.subscribe(viewer, **arguments), or_stop=True):
                self._relay(viewer)
        finally:
            viewer.drop()
        return False

    def _reply(self, name: str, work: Callable[[], object], *, or_stop: bool = False) -> bool:
        """Sends the work's result or error. It gives False if it was cut off, and with `or_stop` if it failed."""
        timeout, answered = self._group.timeout() if is_timed_call(name) else None, threading.Lock()
        with Lease(self._group.gateway.worker, timeout, functools.partial(self._answer_cancelled, answered)) as lease:
            self._group.gateway.worker.timeline.begin_remote_call(lease)
            try:
                try:
                    result = work()
                finally:
                    lease.deadline = math.inf  # a slow sync must not be reported as a rollback
                    lease.check()
                    lease.sync()
                answer, goes_on = dumps({"result": result}), True
            except BaseException as error:
                answer, goes_on = self._describe(error), not or_stop
        if not answered.acquire(False):
            return False
        self.sock.sendall(f"{answer}\n".encode())
        return goes_on

    @staticmethod
    def _describe(error: BaseException) -> str:
        facts, status = error_facts(error)
        return dumps(facts | {"status": status})

    def _answer_cancelled(self, answered: threading.Lock, error: Outage) -> None:
        if answered.acquire(False):
            self._group.open.discard(self)
            with contextlib.suppress(OSError):
                self.sock.sendall(f"{self._describe(error)}\n".encode())

    def _relay(self, viewer: Subscriber) -> None:
        """Passes a watched method's results on, until either end leaves."""
        self._group.watching.add(self)
        try:
            while not is_readable(self.sock):
                viewer.wait(1)
                if any(news := viewer.take()):
                    self.sock.sendall(f"{dumps(news)}\n".encode())
                if news[1]:
                    return
        finally:
            self._group.watching.discard(self)


class RpcConnections:
    """The open lines of a server. Any thread adds to its sets and discards from them, so a reader copies them."""

    def __init__(self, gateway: Gateway, is_open: threading.Event, timeout: Callable[[], float]) -> None:
        self.gateway, self.is_open, self.timeout = gateway, is_open, timeout
        self.open: set[_RpcConnection] = set()
        self.watching: set[_RpcConnection] = set()
        self.is_closing = False

    def add(self, sock: socket.socket) -> None:
        self.open.add(line := _RpcConnection(self, sock))
        try:
            threading.Thread(target=line.serve, name="melee line", daemon=True).start()
        except RuntimeError:  # the system has no more threads, so the client tries again
            self.open.discard(line)
            sock.close()

    def are_busy(self) -> bool:
        return bool(self.open.copy() - self.watching.copy())

    def close(self) -> None:
        """Has each line say goodbye, after the answer that it is working on."""
        self.is_closing = True
        for line in self.open.copy():
            shut_socket(line.sock, socket.SHUT_RD)
