"""Carries requests, responses and streams over clients' sockets.

Trio accepts connections and reads requests, or waits while one thread of the pool reads in its place. A request goes
to the pool, whose thread offers the response to the socket. What the socket does not take at once comes back to Trio.
A request passes through:

    as it is read       Reactor._read, _Connection.receive, RequestReader.read
    as it is handled    _Exchange.run, Gateway.respond, Site.respond, the route
    once it is synced   _Exchange.finish, _Exchange.answer, _Connection.respond, serialize
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import select
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, BinaryIO, Literal, cast

from .._base import (
    CHUNK,
    KEEP_ALIVE_SECONDS,
    MAX_CONNECTIONS,
    MAX_UNSENT,
    BadInput,
    Error,
    Outage,
    blame,
    descriptor_limit,
    headline_of,
    log_failure,
    logger,
    selectors,
    socket,
    trio,
)
from .._objects import call_limiter
from .._operator import is_timed_call
from .._turns import Close, Lease, Outgoing, Stream
from .._web import PageViewer, Request, RequestReader, Response, close_body, plain_response, pull_chunks, serialize
from .._worker import Owner
from .console import Console
from .gateway import Gateway
from .pool import Pool
from .rpc import RpcConnections
from .rpc_protocol import RPC_PATH, error_reply, shut_socket


class _Exchange:
    """One request, from the pool to the socket. It is answered once: by its thread, or by its deadline."""

    __slots__ = ("connection", "lease", "request", "started", "answered")

    def __init__(self, connection: _Connection, request: Request) -> None:
        self.connection, self.request, self.started = connection, request, time.perf_counter()
        self.answered = threading.Lock()

    def run(self) -> None:
        server = self.connection.server
        if not server.is_open.is_set():
            server.is_open.wait()
        path = self.request.path
        is_timed = not path.startswith("/_melee/") or is_timed_call(path.removeprefix("/_melee/"))
        self.lease = lease = Lease(server.worker, server.timeout if is_timed else None, self.fail)
        self.connection.lease = lease
        timeline = server.worker.timeline
        if timeline.is_kept:
            timeline.begin_request(lease, self.request.method, path)
        try:
            with lease:
                response = server.gateway.respond(self.request)
        except BaseException as error:
            self.fail(error)
            raise
        finally:
            lease.on_cancel = None
        if lease.cancellation:
            self.fail(lease.cancellation.error())
            close_body(response)
        elif server.pool.tasks:  # behind the requests that are queued, so that they all share a sync
            server.pool.submit(functools.partial(self.finish, response))
        else:
            self.finish(response)

    def finish(self, response: Response) -> None:
        """Answers, once every commit that the request may have seen is on disk."""
        try:
            if self.lease.seen:
                self.lease.sync()
        except Outage as outage:
            self.fail(outage)
            return close_body(response)
        self.answer(response)

    def fail(self, error: BaseException) -> None:
        if self.request._stream:
            self.request._stream.drop()
        if not self.answered.locked():
            request, gateway = self.request, self.connection.server.gateway
            logger.error("%s %s: %s", request.method, request.path, headline_of(error))
            if gateway.has_token(request):
                return self.answer(error_reply(error))
            status = error.status if isinstance(error, Error) else 500
            if isinstance(error, Outage) and status == 504 and self.lease.cancellation:
                blame(error, self.lease.cancellation.stuck_at)
            response = plain_response(
                status, "The request took too long: Gateway Timeout." if status == 504 else "", error
            )
            self.answer(gateway.for_browser(request, response))

    def answer(self, response: Response) -> None:
        request, console = self.request, self.connection.server.console
        if not self.answered.acquire(False):
            return request._stream.drop() if request._stream else close_body(response)
        # Live pages are not logged, since a browser with many of them open has most connect twice a second.
        if console and request._segments[0] != "_melee" and not isinstance(request._stream, PageViewer):
            console.request(request, response.status, time.perf_counter() - self.started)
        self.connection.respond(request, response)


class _StreamTransport:
    """The link of an open response: it offers bytes to the socket from any thread, and has Trio send what is left.

    `_lock` guards the backlog and `_is_ending`. Nothing is written once it has finished, so the socket can be closed.
    """

    def __init__(self, connection: _Connection, stream: Stream, is_chunked: bool) -> None:
        self.connection, self.stream, self._is_chunked = connection, stream, is_chunked
        self.unsent = 0
        self._lock = threading.Lock()
        self._backlog: deque[bytes | memoryview] | None = None  # while Trio is sending it
        self._is_ending = self._is_broken = False
        self._progress_at = self._heard_at = time.monotonic()

    def write(self, frames: list[bytes], *, raw: bool = False) -> None:
        if sum(map(len, frames)) <= 2**18:  # large frames are not joined, so that clients' backlogs share one copy
            frames = [b"".join(frames)]
        with self._lock:
            for frame in () if self._is_ending else filter(None, frames):
                self._push(b"%x\r\n%s\r\n" % (len(frame), frame) if self._is_chunked and not raw else frame)

    def _push(self, data: bytes | memoryview) -> None:
        if self._backlog is None:
            sent = self.connection.try_send(data)
            if sent is None or sent == len(data):  # None means that the client has gone, which Trio's next read finds
                return
            data, self._backlog, self._progress_at = memoryview(data)[sent:], deque(), time.monotonic()
            self.connection.server.spawn(self._drain, self._backlog)
        self._backlog.append(data)
        self.unsent += len(data)

    async def _drain(self, backlog: deque[bytes | memoryview]) -> None:
        while self._send_some(backlog):
            await trio.lowlevel.wait_writable(self.connection.sock)
        self.stream.drained()

    def _send_some(self, backlog: deque[bytes | memoryview]) -> bool:
        """Says whether any is left."""
        with self._lock:
            while backlog and (sent := self.connection.try_send(backlog[0])) is not None:
                self.unsent -= sent
                if sent:
                    self._progress_at = self._heard_at = time.monotonic()
                if sent < len(backlog[0]):
                    backlog[0] = memoryview(backlog[0])[sent:]
                    return True
                backlog.popleft()
            self._backlog, self.unsent = None, 0
            if self._is_ending:
                self.connection.finish(keep_alive=False)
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
                    self.connection.finish(keep_alive=False)

    def abort_response(self) -> None:
        """Ends the response without its last chunk, so that the client can tell that it is incomplete."""
        self._is_broken = True
        self.stream.drop()

    def resume(self) -> None:
        if self.connection.paused:
            self.connection.server.soon(self.connection.resume)

    # On the reading thread

    def receive(self, data: bytes) -> None:
        self._heard_at = time.monotonic()
        if data:
            return self.stream.receive(data)
        shut_socket(self.connection.sock, socket.SHUT_RDWR)  # which ends a wait to send
        self.abort_response()

    def expire(self, moment: float) -> None:
        if self.unsent and moment - self._progress_at > self.connection.server.timeout:
            self.receive(b"")
        elif self.unsent > MAX_UNSENT and moment - self._progress_at > 2:
            self.stream.deliver([])  # a write, even of nothing, closes a stream that is this far behind
        elif not self.unsent and moment - self._heard_at > KEEP_ALIVE_SECONDS:
            self._heard_at = moment
            self.stream.keep_alive()


class _BodyStreamer(Stream):
    """Sends a streamed response. It has a thread for as long as that takes, and waits while the link is behind."""

    def __init__(self, request: Request, response: Response) -> None:
        super().__init__()
        self._request, self._response, self._has_room = request, response, threading.Event()
        self.when_closed(self._has_room.set)

    def run(self, worker: Owner, transport: _StreamTransport) -> None:
        try:
            with (
                Lease(worker, on_cancel=lambda _: transport.abort_response()),
                contextlib.closing(pull_chunks(self._response)) as chunks,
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


class _Connection:
    """One client's socket, which one thread reads at a time. Bytes that come during an answer wait in the socket.

    It has no lock, since its `state` says who may write to it: the thread that answers while it is "answering", any
    thread through its `_StreamTransport` while it is "streaming", and otherwise Trio's.
    """

    def __init__(self, server: Reactor, sock: socket.socket, peer: str) -> None:
        self.server, self.sock, self.peer = server, sock, peer
        self.reader = RequestReader(server.gateway.max_body)
        self.state: Literal["reading", "answering", "writing", "streaming", "closing"] = "reading"
        self.deadline = time.monotonic() + server.read_timeout
        self.paused = self._hung_up = False
        self._transport: _StreamTransport | None = None  # once it is streaming
        self.asked = ""  # the method and path of its latest request
        self.lease: Lease | None = None  # and that request's lease
        server.selector.register(sock, selectors.EVENT_READ, self)

    @property
    def owes_response(self) -> bool:
        """Whether it has yet to send all of a response that has an end."""
        if (transport := self._transport) and self.state == "streaming":
            return isinstance(transport.stream, _BodyStreamer)
        return self.state in ("answering", "writing")

    def receive(self) -> None:
        """Called when the socket is readable."""
        if not self._wants_bytes():
            return self._pause()
        try:
            data = self.sock.recv(2**16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data and self.state == "reading":
            self._read(data)
        elif not data and self.state in ("reading", "closing"):
            self.close()
        elif self.state == "streaming" and self._transport:
            self._hung_up = not data
            self._transport.receive(data)
        # Other bytes are dropped: closing with them unread would reset the connection, and could lose the response.

    def _read(self, data: bytes) -> None:
        reader = self.reader
        try:
            request = reader.read(data)
        except BadInput as bad:
            response = plain_response(bad.status, str(bad))
            if reader.request:  # its head was sound
                reader.request.client = self.peer
                response = self.server.gateway.for_browser(reader.request, response)
            return self.respond(None, response)
        if request:
            if request.path == RPC_PATH and self.server.gateway.has_token(request):
                return self.server.rpc_connections.add(self._release())
            self.asked, self.state = f"{request.method} {request.path}", "answering"
            request.client = self.peer
            if reader.unread:
                self._pause()
            self.server.pool.tasks.append(_Exchange(self, request).run)  # the caller wakes the pool, once for a batch
            return
        if reader.progressed:
            self.deadline = time.monotonic() + self.server.read_timeout
        if reader.owes_continue:
            reader.owes_continue = False
            self.try_send(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _wants_bytes(self) -> bool:
        """Even a stream that only sends is read, to learn when its other end leaves."""
        if self.state == "streaming" and self._transport:
            return not self._hung_up and self._transport.stream.wants_bytes()
        return self.state in ("reading", "closing")

    def _pause(self) -> None:
        self.server.selector.unregister(self.sock)
        self.paused = True
        self.resume()  # the answer may have ended just before `paused` was set, and then nobody else would resume

    def resume(self) -> None:
        if self.paused and self._wants_bytes() and self in self.server.connections:
            self.paused = False
            self.server.selector.register(self.sock, selectors.EVENT_READ, self)
            if self.state == "reading":
                self._read(b"")
                self.server.pool.kick()

    def _release(self) -> socket.socket:
        self.server.connections.remove(self)
        if not self.paused:
            self.server.selector.unregister(self.sock)
        return self.sock

    def close(self) -> None:
        self._release().close()
        if self._transport:
            self._transport.abort_response()
            self._transport = None

    def respond(self, request: Request | None, response: Response) -> None:
        """Sends a response, from any thread."""
        if request and self.server.is_stopping:
            request._keep_alive = False
        data, keep_alive = serialize(request, response)
        if request and (request._stream or response._chunks is not None):
            return self._start_stream(request, response, data)
        sent = self.try_send(data)
        if sent is None or (sent == len(data) and not response._file):
            if response._file:  # the client has gone
                close_body(response)
            self.finish(keep_alive and sent is not None)
        else:
            self.deadline, self.state = time.monotonic() + self.server.timeout, "writing"
            self.server.spawn(self._send_rest, memoryview(data)[sent:], response, keep_alive)

    def _start_stream(self, request: Request, response: Response, head: bytes) -> None:
        stream = request._stream or _BodyStreamer(request, response)
        is_chunked = request._is_chunkable and response._is_streamed and not response._handshake
        transport = self._transport = _StreamTransport(self, stream, is_chunked)
        with stream.attaching(transport):  # so that what the client sends on seeing the head finds the stream ready
            self.state = "streaming"
            transport.write([head], raw=True)
        if not response._is_streamed:  # an error has replaced the response, after its stream was opened
            stream.drop()
        if self.reader.unread:
            self.server.soon(transport.receive, self.reader.unread)
        transport.resume()
        if isinstance(stream, _BodyStreamer):
            self.server.pool.submit(functools.partial(stream.run, self.server.worker, transport))

    def try_send(self, data: bytes | memoryview) -> int | None:
        """How much the socket took, or None if the connection is over."""
        try:
            return self.sock.send(data)
        except BlockingIOError:
            return 0
        except OSError:
            shut_socket(self.sock, socket.SHUT_RDWR)  # the error may pass, and later bytes must not follow the gap
            return None

    def finish(self, keep_alive: bool) -> None:
        if not keep_alive:
            shut_socket(self.sock, socket.SHUT_WR)
        self.deadline = time.monotonic() + (KEEP_ALIVE_SECONDS if keep_alive else 2)
        self.state = "reading" if keep_alive else "closing"
        if self.paused:
            self.server.soon(self.resume)

    async def _send_rest(self, rest: memoryview, response: Response, keep_alive: bool) -> None:
        try:
            await self._send(rest)
            if response._file:
                await self._send_file(*response._file)
        except (OSError, RuntimeError):  # or there was no thread to read the file on
            keep_alive = False
        finally:
            if response._file:
                response._file[0].close()
            self.finish(keep_alive)

    async def _send(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            self.deadline, self.state = time.monotonic() + self.server.timeout, "writing"
            if (sent := self.try_send(rest)) is None:
                raise BrokenPipeError
            if rest := rest[sent:]:
                await trio.lowlevel.wait_writable(self.sock)

    async def _send_file(self, file: BinaryIO, size: int) -> None:
        while size:
            chunk = await trio.to_thread.run_sync(file.read, min(size, CHUNK), limiter=call_limiter())
            if not chunk:
                raise BrokenPipeError  # it has shrunk, so only hanging up can tell the client
            size -= len(chunk)
            await self._send(chunk)

    def expire(self, moment: float) -> None:
        """Acts on a missed deadline. Other threads set `deadline` before `state`, so this never sees a stale one."""
        if self.state == "streaming" and self._transport:
            return self._transport.expire(moment)
        if self.state == "answering" or self.deadline >= moment:
            return
        if self.state == "writing":
            shut_socket(self.sock, socket.SHUT_RDWR)
        elif self.state == "reading" and self.reader.is_midway:
            self.respond(None, plain_response(408, "The request did not arrive in time."))
        else:
            self.close()


@functools.cache
def uninterrupted() -> Callable[..., Any]:
    """What runs a task of ours. Trio then raises Ctrl-C in the program's main task, and never in that one."""

    async def run(task: Callable[..., Awaitable[object]], *args: Any) -> None:
        await task(*args)

    return trio.lowlevel.enable_ki_protection(run)


class Reactor:
    """The part of the server that accepts connections and reads them."""

    listeners: list[socket.socket]
    pool: Pool
    selector: selectors.BaseSelector
    timeout: float  # seconds for a request to be answered
    read_timeout: float  # and for each part of it to arrive
    _nursery: trio.Nursery
    _token: trio.lowlevel.TrioToken

    def __init__(self, gateway: Gateway, console: Console | None) -> None:
        self.gateway, self.console = gateway, console
        self.connections: set[_Connection] = set()  # only Trio, or a reader in its place, changes it
        self.is_open = threading.Event()  # requests wait for it while a restore replaces the worker
        self.is_open.set()
        self.rpc_connections = RpcConnections(gateway, self.is_open, lambda: self.timeout)
        self._has_errands = False  # a hint that `soon` has queued work, so `_read` should not keep Trio waiting
        self.is_stopping = False  # whether it takes no more requests

    @property
    def worker(self) -> Owner:
        return self.gateway.worker

    def soon(self, function: Callable[..., object], *args: Any) -> None:
        self._has_errands = True
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(function, *args)

    def spawn(self, task: Callable[..., Awaitable[object]], *args: Any) -> None:
        """Starts a task, from any thread, unless the server has stopped."""

        def start() -> None:
            if not self._nursery.cancel_scope.cancel_called:
                self._nursery.start_soon(uninterrupted(), task, *args)

        self.soon(contextvars.copy_context().run, start)

    def close_listeners(self) -> None:
        for listener in self.listeners:
            listener.close()

    async def _accept(self, listener: socket.socket) -> None:
        most = min(MAX_CONNECTIONS, descriptor_limit() * 3 // 4 - 32)
        while True:
            await trio.lowlevel.wait_readable(listener)
            try:
                for _ in range(64):
                    self._admit(*listener.accept(), room=len(self.connections) < most)
            except (BlockingIOError, ConnectionError):
                pass
            except OSError:  # out of descriptors
                await trio.sleep(0.05)

    def _admit(self, sock: socket.socket, address: Any, *, room: bool) -> None:
        sock.setblocking(False)
        if room:
            self.connections.add(_Connection(self, sock, address[0]))
            return
        with sock, contextlib.suppress(OSError):
            sock.send(serialize(None, plain_response(503, "The server has too many connections open."))[0])
            sock.recv(2**16)

    async def _read(self) -> None:
        """One task reads every connection, which costs half of what a task for each would."""
        self._arrivals, self._selector_number = select.poll(), cast(Any, self.selector).fileno()
        for source in (self._selector_number, *self.listeners):  # a new connection is for Trio to accept
            self._arrivals.register(source, select.POLLIN)
        while True:
            await trio.lowlevel.wait_readable(cast(Any, self.selector))
            self._has_errands, until = False, time.monotonic() + 0.004  # when Trio's other tasks get their turn
            self._read_ready()
            self.pool.hand_over(functools.partial(self._read_more, until))

    def _read_ready(self) -> bool:
        self.pool.is_gathering = True
        for key, _ in (ready := self.selector.select(0)):
            key.data.receive()
        return bool(ready)

    def _read_more(self, until: float) -> bool:
        """Runs on a thread of the pool, while Trio's waits. Two changes of thread take as long as a small request.

        A command also waits a moment for the next request. Elsewhere Trio's thread is the program's own.
        """
        if self._has_errands or time.monotonic() > until:
            return False
        wait = 1 if self.console and not self.pool.tasks else 0  # in milliseconds
        return self._arrivals.poll(wait) == [(self._selector_number, select.POLLIN)] and self._read_ready()
