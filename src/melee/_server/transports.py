"""Carries an open response over its socket: a WebSocket, a stream of events, or what an iterator yields.

Writing never blocks. What the socket does not take at once waits in a backlog, which Trio sends.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from typing import Protocol

from .._base import KEEP_ALIVE_SECONDS, MAX_UNSENT, log_failure, socket
from .._turns import Close, Lease, Outgoing, Stream
from .._web import Answer, Request, pull_chunks
from .._worker import Owner
from .core import ServerCore
from .rpc_protocol import shut_socket

_MOST_JOINED = 2**18  # bytes. Larger frames are not joined, so that clients' backlogs share one copy
_STALL_SECONDS = 2  # that a client which is too far behind may take nothing, before its stream is closed


class Carrier(Protocol):
    """The connection under a transport."""

    sock: socket.socket
    paused: bool

    def try_send(self, data: bytes | memoryview) -> int | None: ...

    def resume(self) -> None: ...

    def finish(self, keep_alive: bool) -> None: ...


class StreamTransport:
    """The link of an open response: it offers bytes to the socket from any thread, and has Trio send what is left.

    `_lock` guards the backlog and `_is_ending`. Nothing is written once it has finished, so the socket can be closed.
    """

    def __init__(self, server: ServerCore, connection: Carrier, stream: Stream, is_chunked: bool) -> None:
        self._server = server
        self._connection = connection
        self.stream = stream
        self._is_chunked = is_chunked
        self.unsent = 0
        self._lock = threading.Lock()
        self._backlog: deque[bytes | memoryview] | None = None  # while Trio is sending it
        self._is_ending = False
        self._is_broken = False
        self._progress_at = self._heard_at = time.monotonic()

    def write(self, frames: list[bytes], *, raw: bool = False) -> None:
        if sum(map(len, frames)) <= _MOST_JOINED:
            frames = [b"".join(frames)]
        with self._lock:
            if self._is_ending:
                return
            for frame in frames:
                if frame:
                    self._push(b"%x\r\n%s\r\n" % (len(frame), frame) if self._is_chunked and not raw else frame)

    def _push(self, data: bytes | memoryview) -> None:
        if self._backlog is None:
            sent = self._connection.try_send(data)
            if sent is None or sent == len(data):  # None means that the client has gone, which Trio's next read finds
                return
            data = memoryview(data)[sent:]
            self._backlog = deque()
            self._progress_at = time.monotonic()
            self._server.spawn(self._drain, self._backlog)
        self._backlog.append(data)
        self.unsent += len(data)

    async def _drain(self, backlog: deque[bytes | memoryview]) -> None:
        while self._send_some(backlog):
            await self._server.poller.wait_to_send(self._connection.sock)
        self.stream.drained()

    def _send_some(self, backlog: deque[bytes | memoryview]) -> bool:
        """Says whether any is left."""
        with self._lock:
            while backlog:
                sent = self._connection.try_send(backlog[0])
                if sent is None:
                    break
                self.unsent -= sent
                if sent:
                    self._progress_at = self._heard_at = time.monotonic()
                if sent < len(backlog[0]):
                    backlog[0] = memoryview(backlog[0])[sent:]
                    return True
                backlog.popleft()
            self._backlog = None
            self.unsent = 0
            if self._is_ending:
                self._connection.finish(keep_alive=False)
            return False

    def discard(self) -> None:
        with self._lock:
            while self._backlog and len(self._backlog) > 1:
                self.unsent -= len(self._backlog.pop())

    def end(self) -> None:
        with self._lock:
            if not self._is_ending:
                if self._is_chunked and not self._is_broken:
                    self._push(b"0\r\n\r\n")
                self._is_ending = True
                if self._backlog is None:
                    self._connection.finish(keep_alive=False)

    def abort_response(self) -> None:
        """Ends the response without its last chunk, so that the client can tell that it is incomplete."""
        self._is_broken = True
        self.stream.drop()

    def resume(self) -> None:
        if self._connection.paused:
            self._server.soon(self._connection.resume)

    # On the reading thread

    def receive(self, data: bytes) -> None:
        self._heard_at = time.monotonic()
        if data:
            return self.stream.receive(data)
        shut_socket(self._connection.sock, socket.SHUT_RDWR)  # which ends a wait to send
        self.abort_response()

    def expire(self, moment: float) -> None:
        if self.unsent and moment - self._progress_at > self._server.timeout:
            self.receive(b"")
        elif self.unsent > MAX_UNSENT and moment - self._progress_at > _STALL_SECONDS:
            self.stream.deliver([])  # a write, even of nothing, closes a stream that is this far behind
        elif not self.unsent and moment - self._heard_at > KEEP_ALIVE_SECONDS:
            self._heard_at = moment
            self.stream.keep_alive()


class BodyStreamer(Stream):
    """Sends a streamed response. It has a thread for as long as that takes, and waits while the link is behind."""

    def __init__(self, request: Request, answer: Answer) -> None:
        super().__init__()
        self._request = request
        self._answer = answer
        self._has_room = threading.Event()
        self.when_closed(self._has_room.set)

    def run(self, worker: Owner, transport: StreamTransport) -> None:
        try:
            with (
                Lease(worker, on_cancel=lambda _: transport.abort_response()),
                contextlib.closing(pull_chunks(self._answer)) as chunks,
            ):
                for chunk in chunks:
                    self._has_room.clear()
                    transport.write([chunk])
                    if transport.unsent and not self.is_closed:
                        self._has_room.wait()
                    if self.is_closed:
                        break
        except BaseException as error:
            if not worker.closed:
                log_failure(error, f"{self._request.method} {self._request.path} failed while it was being sent")
            transport.abort_response()
        self.drop()

    def deliver(self, items: list[Outgoing | Close]) -> None:
        pass

    def drained(self) -> None:
        self._has_room.set()
