"""One client's socket, from its first request to its close.

A request goes to the pool, whose thread offers the answer to the socket. What the socket does not take at once comes
back to Trio. A request passes through:

    as it is read       Reactor._read, Connection.receive, RequestReader.read
    as it is handled    Handling.run, Gateway.respond, Site.respond, the route
    once it is synced   Handling._finish, Handling._send, Connection.respond, serialize
"""

from __future__ import annotations

import functools
import time
from typing import Literal

from .._base import CHUNK, KEEP_ALIVE_SECONDS, BadInput, socket, trio
from .._objects import call_limiter
from .._turns import Lease
from .._web import Answer, Chunks, Exchange, FilePart, Handshake, RequestReader, plain_response, serialize
from .core import ServerCore
from .handling import Handling
from .rpc_protocol import RPC_PATH, shut_socket
from .transports import BodyStreamer, StreamTransport

_READ_SIZE = 2**16
_LINGER_SECONDS = 2  # for a client to read its last answer and hang up


class Connection:
    """One client's socket, which one thread reads at a time. Bytes that come during an answer wait in the socket.

    It has no lock, since its `state` says who may write to it: the thread that answers while it is "answering", any
    thread through its `StreamTransport` while it is "streaming", and otherwise Trio's.
    """

    def __init__(self, server: ServerCore, sock: socket.socket, peer: str, group: set[Connection]) -> None:
        """`group` is the server's open connections, which it leaves when it gives up its socket."""
        self.server = server
        self.sock = sock
        self.peer = peer
        self._group = group
        self.reader = RequestReader(server.gateway.max_body)
        self.state: Literal["reading", "answering", "writing", "streaming", "closing"] = "reading"
        self.deadline = time.monotonic() + server.read_timeout
        self.paused = False  # whether its socket has been taken out of the poller
        self._hung_up = False
        self._transport: StreamTransport | None = None  # once it is streaming
        self.asked = ""  # the method and path of its latest request
        self.lease: Lease | None = None  # and that request's lease
        server.poller.register(sock, self.receive)

    @property
    def owes_response(self) -> bool:
        """Whether it has yet to send all of a response that has an end."""
        transport = self._transport
        if transport and self.state == "streaming":
            return isinstance(transport.stream, BodyStreamer)
        return self.state in ("answering", "writing")

    def receive(self) -> None:
        """Called when the socket is readable."""
        if not self._wants_bytes():
            return self._pause()
        try:
            data = self.sock.recv(_READ_SIZE)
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
            exchange = reader.read(data)
        except BadInput as bad:
            answer = Answer(plain_response(bad.status, str(bad)))
            if reader.exchange:  # the request's head was sound
                reader.exchange.request.client = self.peer
                self.server.gateway.adapt_for_browser(reader.exchange, answer)
            return self.respond(None, answer)
        if exchange:
            request = exchange.request
            if request.path == RPC_PATH and self.server.gateway.has_token(request):
                return self.server.rpc_connections.add(self._release())
            self.asked = f"{request.method} {request.path}"
            self.state = "answering"
            request.client = self.peer
            if reader.unread:
                self._pause()
            handling = Handling(self.server, self, exchange)
            self.server.pool.tasks.append(handling.run)  # the caller wakes the pool, once for a batch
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
        self.server.poller.unregister(self.sock)
        self.paused = True
        self.resume()  # the answer may have ended just before `paused` was set, and then nobody else would resume

    def resume(self) -> None:
        if self.paused and self._wants_bytes() and self in self._group:
            self.paused = False
            self.server.poller.register(self.sock, self.receive)
            if self.state == "reading":
                self._read(b"")
                self.server.pool.kick()

    def _release(self) -> socket.socket:
        self._group.remove(self)
        if not self.paused:
            self.server.poller.unregister(self.sock)
        return self.sock

    def close(self) -> None:
        self._release().close()
        if self._transport:
            self._transport.abort_response()
            self._transport = None

    def respond(self, exchange: Exchange | None, answer: Answer) -> None:
        """Sends an answer, from any thread. There is no exchange for a request that could not be read."""
        if exchange and self.server.is_stopping:
            exchange.keep_alive = False
        data, keep_alive = serialize(exchange, answer)
        content = answer.content
        if exchange and (exchange.stream or type(content) is Chunks):
            return self._start_stream(exchange, answer, data)
        file = content if type(content) is FilePart else None
        sent = self.try_send(data)
        if sent is None:  # the client has gone
            answer.close()
            self.finish(keep_alive=False)
        elif sent == len(data) and not file:
            self.finish(keep_alive)
        else:
            self.deadline = time.monotonic() + self.server.timeout
            self.state = "writing"
            self.server.spawn(self._send_rest, memoryview(data)[sent:], file, keep_alive)

    def _start_stream(self, exchange: Exchange, answer: Answer, head: bytes) -> None:
        stream = exchange.stream or BodyStreamer(exchange.request, answer)
        is_chunked = exchange.is_http_11 and answer.is_streamed and not isinstance(answer.content, Handshake)
        transport = self._transport = StreamTransport(self.server, self, stream, is_chunked)
        with stream.attaching(transport):  # so that what the client sends on seeing the head finds the stream ready
            self.state = "streaming"
            transport.write([head], raw=True)
        if not answer.is_streamed:  # an error has replaced the answer, after its stream was opened
            stream.drop()
        if self.reader.unread:
            self.server.soon(transport.receive, self.reader.unread)
        transport.resume()
        if isinstance(stream, BodyStreamer):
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
        self.deadline = time.monotonic() + (KEEP_ALIVE_SECONDS if keep_alive else _LINGER_SECONDS)
        self.state = "reading" if keep_alive else "closing"
        if self.paused:
            self.server.soon(self.resume)

    async def _send_rest(self, rest: memoryview, file: FilePart | None, keep_alive: bool) -> None:
        try:
            await self._send(rest)
            if file:
                await self._send_file(file)
        except (OSError, RuntimeError):  # or there was no thread to read the file on
            keep_alive = False
        finally:
            if file:
                file.close()
            self.finish(keep_alive)

    async def _send(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            sent = self.try_send(rest)
            if sent is None:
                raise BrokenPipeError
            if sent:
                self.deadline = time.monotonic() + self.server.timeout
            rest = rest[sent:]
            if rest:
                await self.server.poller.wait_to_send(self.sock)

    async def _send_file(self, part: FilePart) -> None:
        size = part.size
        while size:
            chunk = await trio.to_thread.run_sync(part.file.read, min(size, CHUNK), limiter=call_limiter())
            if not chunk:
                raise BrokenPipeError  # the file has shrunk, so only hanging up can tell the client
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
            self.respond(None, Answer(plain_response(408, "The request did not arrive in time.")))
        else:
            self.close()
