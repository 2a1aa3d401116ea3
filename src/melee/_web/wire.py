"""HTTP/1.1 as it is on the wire.

Bytes to requests and responses to bytes, with no I/O. h11 reads every request.
"""

from __future__ import annotations

import functools
import io
import time
from collections.abc import Callable, Generator, Mapping

from .._base import MAX_HEAD, BadInput, h11, log_failure, python_clocks
from .._turns import this_thread
from .forms import Headers
from .requests import Request, Response, status_phrase

_FRAMING = {"content-length", "transfer-encoding", "connection"}


class RequestReader:
    """The requests of one connection."""

    def __init__(self, max_body: Callable[[Request], int]) -> None:
        self._max_body = max_body
        self._parser: h11.Connection | None = None  # one for each request, which is quicker than a new cycle
        self.request: Request | None = None  # whose body is being read
        self.unread = b""
        self.owes_continue = False
        self.progressed = False  # whether the last bytes began a head or added to a body, which renews the deadline

    @property
    def is_midway(self) -> bool:
        return self._parser is not None

    def read(self, data: bytes) -> Request | None:
        """Takes bytes, and gives a request if one is complete. If some are left `unread`, call it again."""
        if self._parser is None:
            data, self.unread = (self.unread + data).lstrip(b"\r\n"), b""
        self.progressed = bool(data) and (self._parser is None or self.request is not None)
        if not data:
            return None
        if self._parser is None:
            self._parser, self._size = h11.Connection(h11.SERVER, MAX_HEAD), 0
        self._parser.receive_data(data)
        self._size += len(data)
        try:
            return self._parse(self._parser)
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == 431:
                raise self._head_too_large() from None
            raise BadInput(f"The request is malformed: {str(error)[:200]}.", error.error_status_hint) from None

    def _parse(self, parser: h11.Connection) -> Request | None:
        while (event := parser.next_event()) is not h11.NEED_DATA:
            if type(event) is h11.Request:
                if self._begin(parser, event):
                    continue
            elif type(event) is h11.Data:
                self._body.write(event.data)
                self._refuse_body(self._body.tell())
                continue
            elif self.request:
                self.request.body = self._body.getvalue()
                del self._body
            request, self.request, self._parser, self.owes_continue = self.request, None, None, False
            self.unread = parser.trailing_data[0]
            return request
        return None

    def _begin(self, parser: h11.Connection, event: h11.Request) -> bool:
        """Takes in the head, and says whether a body follows."""
        if self._size > MAX_HEAD and self._size - len(parser.trailing_data[0]) > MAX_HEAD:
            raise self._head_too_large()  # h11 measures only a head that is incomplete
        headers = Headers.received(event.headers.raw_items())
        request = self.request = Request(event.method.decode(), event.target, headers)
        request._keep_alive = request._is_chunkable = event.http_version == b"1.1"
        if _FRAMING.isdisjoint(headers):
            return False
        header = headers.get
        request._keep_alive &= "close" not in header("connection", "").lower()
        length, chunked = header("content-length", "0"), header("transfer-encoding")
        if length == "0" and not chunked:
            return False
        if chunked and "content-length" in headers:
            raise BadInput("The request has both Content-Length and Transfer-Encoding.")
        self._body, self._limit = io.BytesIO(), self._max_body(request)
        self._refuse_body(int(length.partition(",")[0]))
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


def serialize(request: Request | None, response: Response) -> tuple[bytes, bool]:
    """A response's head and body, and whether the connection stays open. A file, chunks or a stream may follow."""
    if response._handshake:
        return response._handshake, False
    status, body, is_streamed = response.status, response.body, response._is_streamed
    keep_alive = request is not None and request._keep_alive and not is_streamed
    head = _status_lines(status, int(python_clocks.real_time()))
    for name, value in response.headers.items():
        head += _header_line(name, str(value))
    for cookie in response._cookies:
        head += f"Set-Cookie: {cookie}\r\n"
    bodiless = status in (204, 304)
    if not bodiless and is_streamed:
        head += "X-Accel-Buffering: no\r\n"  # or nginx would hold the stream back
        if request and request._is_chunkable:
            head += "Transfer-Encoding: chunked\r\n"
    elif not bodiless:
        head += f"Content-Length: {response._file[1] if response._file else len(body)}\r\n"
    if bodiless or (request and request.method == "HEAD"):
        close_body(response)
        body, response._source = b"", None
    head += "\r\n" if keep_alive else "Connection: close\r\n\r\n"
    return head.encode("utf-8", "replace") + body, keep_alive


def close_body(response: Response) -> None:
    body = response._file[0] if response._file else response._chunks
    response._file = response._chunks = None
    try:
        getattr(body, "close", lambda: None)()
    except Exception as error:
        log_failure(error, "A streamed response failed as it was closed")


def pull_chunks(response: Response) -> Generator[bytes, None, None]:
    """The bytes of a streamed response. Each chunk is held until the commits that it may reflect are on disk."""
    try:
        for chunk in response._chunks or ():
            if not isinstance(chunk, str | bytes | bytearray):
                raise TypeError(f"A streamed response yields str or bytes, not {chunk!r}.")
            if lease := this_thread.lease:
                lease.check()
                lease.sync()
            yield chunk.encode("utf-8", "replace") if isinstance(chunk, str) else bytes(chunk)
    finally:
        close_body(response)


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
                self.status, self.pairs = event.status_code, event.headers.raw_items()
            elif type(event) is h11.Data:
                self.parts.append(event.data)
            elif not self.status:
                raise ConnectionResetError
            else:
                return True
        return False
