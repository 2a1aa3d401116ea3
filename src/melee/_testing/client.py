"""The sandbox's client, for requests, streams and WebSockets.

It opens no socket, but its bytes go through the same parser and gateway as a server's.
"""

from __future__ import annotations

import functools
import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, urlencode

from .._base import BadInput, Error, base64, dumps, seen_by_users
from .._server import Gateway
from .._turns import Close, Lease, Stream
from .._web import (
    Answer,
    ClientExchange,
    Exchange,
    FilePart,
    Handshake,
    Headers,
    RequestReader,
    Viewer,
    WebSocket,
    frame_protocol,
    load_wsproto,
    plain_response,
    pull_chunks,
    serialize,
)


class _TestLink:
    """The sandbox's end of a stream."""

    unsent = 0

    def __init__(self, stream: Stream | None, catch_up: Callable[[], None]) -> None:
        self._stream = stream
        self._catch_up = catch_up
        self._unread: list[bytes] = []
        if stream:
            with stream.attaching(self):
                pass
            catch_up()

    def write(self, frames: list[bytes]) -> None:
        self._unread += frames
        # A slow viewer skips to the latest result. A test's is always slow, so no test relies on seeing each.
        self.unsent = isinstance(self._stream, Viewer)

    def discard(self) -> None:
        pass

    end = resume = discard

    def _read(self) -> bytes:
        self._catch_up()
        if self._stream and self.unsent:
            self.unsent = 0
            self._stream.drained()
        unread, self._unread = self._unread, []
        return b"".join(unread)


@seen_by_users
class _ClientReply(_TestLink):
    """What the sandbox's client got."""

    def __init__(
        self, received: ClientExchange, answer: Answer, stream: Stream | None, catch_up: Callable[[], None]
    ) -> None:
        super().__init__(stream, catch_up)
        self.status = received.status
        self.headers = Headers.received(received.pairs)
        self._answer = answer
        self._body = bytearray().join(received.parts)
        self._chunks = pull_chunks(answer)

    def chunks(self) -> Iterator[bytes]:
        """The pieces of a streamed response, each made only when it is asked for."""
        for chunk in self._chunks:
            self._body += chunk
            yield chunk

    @property
    def body(self) -> bytes:
        deque(self.chunks(), maxlen=0)
        if self._stream:
            self._body += self._read()
        return bytes(self._body)

    @property
    def text(self) -> str:
        return self.body.decode()

    def json(self) -> Any:
        return json.loads(self.body)

    def events(self) -> list[Any]:
        """The values that a stream has sent so far. Text that is not JSON is given as it is."""
        values = []
        for event in self.body.decode(errors="replace").split("\n\n"):
            if event.startswith("data: "):
                text = event.removeprefix("data: ").replace("\ndata: ", "\n")
                try:
                    values.append(json.loads(text))
                except ValueError:
                    values.append(text)
        return values

    def close(self) -> None:
        """Leaves a stream."""
        self._chunks.close()
        self._answer.close()  # closing a generator that never began does not run its `finally`
        if self._stream:
            self._stream.drop()
            self._catch_up()

    def __repr__(self) -> str:
        return f"<{self.status} {bytes(self._body[:200])!r}>"


@seen_by_users
class _TestSocket(_TestLink):
    """A WebSocket of the sandbox's client."""

    def __init__(self, stream: Stream, catch_up: Callable[[], None]) -> None:
        super().__init__(stream, catch_up)
        self._server = stream
        self._protocol = frame_protocol()(client=True)
        self._messages: list[str | bytes] = []
        self._close: Close | None = None

    def send(self, message: str | bytes) -> None:
        """Sends a message, and returns once its step has run."""
        if not isinstance(message, str | bytes):
            raise TypeError(f"A WebSocket's message is a str or bytes, not {message!r}. Use json.dumps.")
        if self.close_code is not None:
            raise Error(f"This WebSocket has been closed, with the code {self.close_code}.")
        self._send(self._protocol.send_data(message))

    def _send(self, frame: bytearray) -> None:
        self._server.receive(bytes(frame))
        self._catch_up()

    def _receive(self) -> None:
        if data := self._read():
            self._protocol.receive_bytes(data)
            for frame in self._protocol.received_frames():
                if not frame.opcode.iscontrol():
                    self._messages.append(frame.payload if isinstance(frame.payload, str) else bytes(frame.payload))
                elif frame.opcode.name == "CLOSE":
                    code, reason = frame.payload
                    self._close = Close(int(code), reason)

    def received(self) -> list[str | bytes]:
        """What has come since the last time."""
        self._receive()
        messages, self._messages = self._messages, []
        return messages

    def close(self, code: int = 1000) -> None:
        if self.close_code is None:
            self._send(self._protocol.close(code))

    @property
    def close_code(self) -> int | None:
        """None while it is open."""
        self._receive()
        return self._close.code if self._close else None

    @property
    def close_reason(self) -> str | None:
        self._receive()
        return self._close.reason if self._close else None


@seen_by_users
class TestClient:
    """Sends requests through h11 and the gateway, with no socket. It keeps cookies, and follows no redirect."""

    def __init__(self, gateway: Callable[[], Gateway], catch_up: Callable[[], None]) -> None:
        self._gateway = gateway
        self._catch_up = catch_up
        self.cookies: dict[str, str] = {}

    def request(
        self,
        method: str,
        path: str,
        *,
        headers: Mapping[str, str] | None = None,
        data: Mapping[str, object] | str | bytes | None = None,
        json: object = None,
    ) -> _ClientReply:
        """`data` is a form's fields, or else the body itself."""
        sent = Headers(host="localhost")
        if json is not None:
            sent["content-type"] = "application/json"
            body = dumps(json).encode()
        elif isinstance(data, Mapping):
            sent["content-type"] = "application/x-www-form-urlencoded"
            body = urlencode(data, doseq=True).encode()
        elif isinstance(data, str):
            body = data.encode()
        else:
            body = data or b""
        received, answer, stream = self._exchange(method, path, sent, headers, body)
        return _ClientReply(received, answer, stream, self._catch_up)

    def websocket(self, path: str, *, headers: Mapping[str, str] | None = None) -> _TestSocket:
        """Opens a WebSocket. If it is refused, the error has the answer's `status`."""
        load_wsproto()
        key = base64.b64encode(os.urandom(16)).decode()
        sent = Headers(host="localhost", connection="Upgrade", upgrade="websocket")
        sent.update({"sec-websocket-key": key, "sec-websocket-version": "13"})
        _, answer, stream = self._exchange("GET", path, sent, headers, b"")
        if not isinstance(stream, WebSocket):
            if stream:
                stream.drop()
            text = answer.body[:200].decode(errors="replace").strip()
            raise BadInput(f"{path} answered {answer.status}, and opened no WebSocket. {text}", answer.status)
        return _TestSocket(stream, self._catch_up)

    def _exchange(
        self, method: str, path: str, sent: Headers, headers: Mapping[str, str] | None, body: bytes
    ) -> tuple[ClientExchange, Answer, Stream | None]:
        if self.cookies:
            sent["cookie"] = "; ".join(f"{name}={value}" for name, value in self.cookies.items())
        sent.update(headers or {})
        client = ClientExchange(method, quote(path, safe="!$%&'()*+,/:;=?@[]~"), sent, body)
        exchange, answer = self._serve(client.sent)
        if not isinstance(answer.content, Handshake):
            data, _ = serialize(exchange, answer)
            client.receive(data)
        if isinstance(answer.content, FilePart):
            with answer.content.file as file:
                client.receive(file.read(answer.content.size))
        self._keep_cookies(answer)
        return client, answer, exchange.stream if exchange else None

    def _keep_cookies(self, answer: Answer) -> None:
        for cookie in [*answer.cookies, *filter(None, [answer.headers.get("set-cookie")])]:
            name, _, value = cookie.partition(";")[0].partition("=")
            self.cookies[name] = value
            if re.search(r"(?i);\s*max-age=(0|-)", cookie):
                del self.cookies[name]

    def _serve(self, data: bytes) -> tuple[Exchange | None, Answer]:
        gateway = self._gateway()
        try:
            exchange = RequestReader(gateway.max_body).read(data)
            if exchange is None:
                raise BadInput("The request is incomplete.")
        except BadInput as bad:
            return None, Answer(plain_response(bad.status, str(bad)))
        with Lease(gateway.worker, gateway.worker.program.app.timeout):
            return exchange, gateway.respond(exchange)

    get = functools.partialmethod(request, "GET")
    head = functools.partialmethod(request, "HEAD")
    post = functools.partialmethod(request, "POST")
    put = functools.partialmethod(request, "PUT")
    patch = functools.partialmethod(request, "PATCH")
    delete = functools.partialmethod(request, "DELETE")
