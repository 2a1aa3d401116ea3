"""HTTP/1.1 as it is on the wire.

Bytes to requests, and answers to bytes, with no I/O.

h11 judges every distinct block of headers. A client sends the same block again and again, and parsing it would be a
quarter of a small request's cost, so the verdicts on the latest blocks are kept. A request that can use one has its
line read by one strict pattern. h11 reads every other request whole, and makes every refusal of a malformed one.
"""

from __future__ import annotations

import functools
import io
import re
import time
from collections.abc import Callable, Generator, Mapping
from typing import NamedTuple, Self

from .._base import MAX_HEAD, BadInput, h11, python_clocks
from .._turns import this_thread
from .forms import Headers
from .requests import Exchange, Request
from .responses import Answer, Chunks, FilePart, Handshake, status_phrase

_FRAMING = {"content-length", "transfer-encoding", "connection"}
_PLAIN_LINE = re.compile(rb"(GET|POST|PUT|PATCH|DELETE|HEAD) (/[!-~]*) HTTP/1\.1(?=\r\n)")
_NEVER_REUSED = {"transfer-encoding", "expect", "upgrade"}
_LONGEST_REUSED = 8192  # bytes of a request's line and headers


class _Head(NamedTuple):
    """What a request's headers say."""

    headers: Headers
    closes: bool  # whether the client asks to close the connection afterwards
    length: int  # of the body, unless that is chunked

    @classmethod
    def of(cls, event: h11.Request) -> Self:
        headers = Headers.received(event.headers.raw_items())
        if _FRAMING.isdisjoint(headers):
            return cls(headers, False, 0)
        length = int(headers.get("content-length", "0").partition(",")[0])
        return cls(headers, "close" in headers.get("connection", "").lower(), length)

    def begin(self, method: bytes, target: bytes, is_http_11: bool) -> Exchange:
        exchange = Exchange(Request(method.decode(), target, Headers(self.headers)), is_http_11)
        if self.closes:
            exchange.keep_alive = False
        return exchange


@functools.lru_cache(maxsize=256)
def _reusable_head(block: bytes) -> _Head | None:
    """What h11 makes of all that follows a plain request line, or None if such a request must go through h11 itself."""
    parser = h11.Connection(h11.SERVER, MAX_HEAD)
    parser.receive_data(b"GET / HTTP/1.1" + block)
    try:
        event = parser.next_event()
    except h11.RemoteProtocolError:
        return None
    if type(event) is not h11.Request or parser.trailing_data[0]:  # h11 also ends a head at two bare newlines
        return None
    head = _Head.of(event)
    return head if _NEVER_REUSED.isdisjoint(head.headers) else None


class RequestReader:
    """The requests of one connection."""

    def __init__(self, max_body: Callable[[Request], int]) -> None:
        self._max_body = max_body
        self._parser: h11.Connection | None = None  # one for each request, which is quicker than a new cycle
        self.exchange: Exchange | None = None  # whose request's body is being read
        self.unread = b""
        self.owes_continue = False
        self.progressed = False  # whether the last bytes began a head or added to a body, which renews the deadline

    @property
    def is_midway(self) -> bool:
        return self._parser is not None

    def read(self, data: bytes) -> Exchange | None:
        """Takes bytes, and gives an exchange if a request is complete. If bytes are left `unread`, call it again."""
        if self._parser is None:
            data = (self.unread + data).lstrip(b"\r\n")
            self.unread = b""
            if exchange := self._read_plain(data):
                return exchange
        self.progressed = bool(data) and (self._parser is None or self.exchange is not None)
        if not data:
            return None
        if self._parser is None:
            self._parser = h11.Connection(h11.SERVER, MAX_HEAD)
            self._size = 0
        self._parser.receive_data(data)
        self._size += len(data)
        try:
            return self._parse(self._parser)
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == 431:
                raise self._head_too_large() from None
            raise BadInput(f"The request is malformed: {str(error)[:200]}.", error.error_status_hint) from None

    def _read_plain(self, data: bytes) -> Exchange | None:
        """Reads a request that has come whole, has a plain line, and needs no refusal. It leaves any other to h11."""
        line = _PLAIN_LINE.match(data)
        start = data.find(b"\r\n\r\n", 0, _LONGEST_REUSED) + 4  # of the body
        head = _reusable_head(data[line.end() : start]) if line and start > 3 else None
        if not line or not head or len(data) < start + head.length:
            return None
        exchange = head.begin(line[1], line[2], True)
        end = start + head.length
        if end > start:
            if head.length > self._max_body(exchange.request):
                return None
            exchange.request.body = data[start:end]
        self.unread = data[end:]
        return exchange

    def _parse(self, parser: h11.Connection) -> Exchange | None:
        while (event := parser.next_event()) is not h11.NEED_DATA:
            if type(event) is h11.Request:
                if self._begin(parser, event):
                    continue
            elif type(event) is h11.Data:
                self._body.write(event.data)
                self._refuse_body(self._body.tell())
                continue
            elif self.exchange:
                self.exchange.request.body = self._body.getvalue()
                del self._body
            exchange = self.exchange
            self.exchange = None
            self._parser = None
            self.owes_continue = False
            self.unread = parser.trailing_data[0]
            return exchange
        return None

    def _begin(self, parser: h11.Connection, event: h11.Request) -> bool:
        """Takes in the head, and says whether a body follows."""
        if self._size > MAX_HEAD and self._size - len(parser.trailing_data[0]) > MAX_HEAD:
            raise self._head_too_large()  # h11 measures only a head that is incomplete
        head = _Head.of(event)
        self.exchange = head.begin(event.method, event.target, event.http_version == b"1.1")
        is_chunked = "transfer-encoding" in head.headers
        if not head.length and not is_chunked:
            return False
        if is_chunked and "content-length" in head.headers:
            raise BadInput("The request has both Content-Length and Transfer-Encoding.")
        self._body = io.BytesIO()
        self._limit = self._max_body(self.exchange.request)
        self._refuse_body(head.length)
        self.owes_continue = parser.they_are_waiting_for_100_continue
        return True

    def _refuse_body(self, size: int) -> None:
        if size > self._limit:
            limit = f"the limit of {self._limit:,} bytes, which App(max_body=) sets"
            raise BadInput(f"The body is larger than {limit}.", 413)

    @staticmethod
    def _head_too_large() -> BadInput:
        return BadInput(f"The request's line and headers are larger than the limit of {MAX_HEAD:,} bytes.", 431)


@functools.lru_cache(maxsize=16)
def _status_lines(status: int, second: int) -> str:
    at = time.gmtime(second)
    weekday, month = time.asctime(at).split()[:2]  # which, unlike strftime's, are English in any locale
    date = time.strftime(f"{weekday}, %d {month} %Y %H:%M:%S GMT", at)
    return f"HTTP/1.1 {status:d} {status_phrase(status)}\r\nDate: {date}\r\nX-Content-Type-Options: nosniff\r\n"


@functools.lru_cache(maxsize=256)
def _header_line(name: str, value: str) -> str:
    return "" if name in _FRAMING or name == "date" else f"{name.title()}: {value}\r\n"


def serialize(exchange: Exchange | None, answer: Answer) -> tuple[bytes, bool]:
    """An answer's head and body, and whether the connection stays open. The answer's `content` may follow.

    There is no exchange for a request that could not be read. An answer that may have no body loses its content here.
    """
    content = answer.content
    if content is not None and isinstance(content, Handshake):
        return content.data, False
    body = answer.body
    is_streamed = content is not None and answer.is_streamed
    keep_alive = exchange is not None and exchange.keep_alive and not is_streamed
    head = _status_lines(answer.status, int(python_clocks.real_time()))
    for name, value in answer.headers.items():
        head += _header_line(name, str(value))
    for cookie in answer.cookies:
        head += f"Set-Cookie: {cookie}\r\n"
    bodiless = answer.status in (204, 304)
    if not bodiless and is_streamed:
        head += "X-Accel-Buffering: no\r\n"  # or nginx would hold the stream back
        if exchange and exchange.is_http_11:
            head += "Transfer-Encoding: chunked\r\n"
    elif not bodiless:
        head += f"Content-Length: {content.size if type(content) is FilePart else len(body)}\r\n"
    if bodiless or (exchange and exchange.request.method == "HEAD"):
        answer.close()
        answer.content = None
        body = b""
    head += "\r\n" if keep_alive else "Connection: close\r\n\r\n"
    return head.encode("utf-8", "replace") + body, keep_alive


def pull_chunks(answer: Answer) -> Generator[bytes, None, None]:
    """The bytes of a streamed response. Each chunk is held until the commits that it may reflect are on disk."""
    try:
        for chunk in answer.content.iterator if isinstance(answer.content, Chunks) else ():
            if not isinstance(chunk, str | bytes | bytearray):
                raise TypeError(f"A streamed response yields str or bytes, not {chunk!r}.")
            if lease := this_thread.lease:
                lease.check()
                lease.sync()
            yield chunk.encode("utf-8", "replace") if isinstance(chunk, str) else bytes(chunk)
    finally:
        answer.close()


class ClientExchange:
    """The client's side of one request: the bytes to send, and then the response as its bytes come."""

    def __init__(self, verb: str, target: str, headers: Mapping[str, str], body: bytes) -> None:
        headers = {"content-length": str(len(body)), **headers} if body else headers
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        self.sent = f"{verb} {target} HTTP/1.1\r\n{lines}\r\n".encode() + body
        self.status = 0
        self.pairs: list[tuple[bytes, bytes]] = []
        self.parts: list[bytes | bytearray] = []
        self._parser = h11.Connection(h11.CLIENT, 4 * MAX_HEAD)

    def receive(self, data: bytes) -> bool:
        """Takes bytes, or none for a closed connection, and says whether the response is complete."""
        self._parser.receive_data(data)
        while (event := self._parser.next_event()) is not h11.NEED_DATA:
            if type(event) is h11.Response:
                self.status = event.status_code
                self.pairs = event.headers.raw_items()
            elif type(event) is h11.Data:
                self.parts.append(event.data)
            elif not self.status:
                raise ConnectionResetError
            else:
                return True
        return False
