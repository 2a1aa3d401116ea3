"""Server-sent events and WebSockets.

The two protocols of a stream, with no I/O. wsproto does the WebSocket's handshake and frames.
"""

from __future__ import annotations

import functools
import io
import re
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Protocol

from .._base import h11, import_for_feature, logger, printable
from .._turns import Close, Link, Member, Outgoing, Stream
from .requests import Exchange
from .responses import Answer, Halt, Handshake, plain_response

# The last event of a stream that has ended for good. A browser that connects again sends its id back, and the site then
# answers 204, which stops it. Firefox ignores an event with no data field, and a client of `live` takes each line that
# starts with "data:" for a result, so the field is there without its colon.
_ENDED = b"event: ended\ndata\nid: ended\n\n"

_IN_HANDSHAKE = {"host", "connection", "sec-websocket-key", "sec-websocket-version"}
_NOT_IN_HANDSHAKE = {*_IN_HANDSHAKE, "upgrade", "content-type", "cache-control", "content-length", "transfer-encoding"}


class EventStream(Stream):
    """A stream of server-sent events."""

    _PULSE = b": still here\n\n"

    def _encode(self, item: Outgoing | Close) -> bytes:
        if isinstance(item, Close):
            return _ENDED if item.is_final else b""
        data = item.value.encode() if isinstance(item.value, str) else item.value
        lines = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").replace(b"\n", b"\ndata: ")
        name = b"event: %s\n" % item.event.encode() if item.event else b""
        return b"%sdata: %s\n\n" % (name, lines)

    def keep_alive(self) -> None:
        with self._lock:
            if self._link and not self.is_closed:
                self._link.write([self._PULSE])


class Viewer(EventStream):
    """Watches a feed. While its link is behind, it keeps only the latest result."""

    _shown: Outgoing | None = None
    _waiting: Outgoing | None = None

    def _filter(self, item: Outgoing) -> Outgoing | None:
        return None if item.event else item  # only a failure has an event name, and a plain viewer skips those

    def _write(self, link: Link, items: list[Outgoing | Close]) -> None:
        results = [shown for item in items if isinstance(item, Outgoing) and (shown := self._filter(item))]
        close = next((item for item in items if isinstance(item, Close)), None)
        if results:
            self._waiting = results[-1]
        if self._waiting and (not link.unsent or (close and close.is_final)):
            waiting = self._waiting
            self._waiting = None
            if not self._shown or self._shown.value != waiting.value:
                self._shown = waiting
                super()._write(link, [waiting])
        if close and not self.is_closed:
            super()._write(link, [close])

    def drained(self) -> None:
        self.deliver([])


class PageViewer(Viewer):
    """A live page, which also hears when its method fails, though only a developer hears why."""

    _PULSE = b"event: pulse\ndata\n\n"  # a comment would be hidden from the page's script

    def __init__(self, is_developers: bool) -> None:
        super().__init__()
        self._is_developers = is_developers

    def _filter(self, item: Outgoing) -> Outgoing | None:
        return Outgoing('""', item.event) if item.event and not self._is_developers else item


@functools.cache
def load_wsproto() -> ModuleType:
    wsproto: ModuleType = import_for_feature("wsproto", "A WebSocket")
    return wsproto


class FrameCodec(Protocol):
    """What we use of wsproto's FrameProtocol. wsproto is optional, so its own types cannot be named."""

    def receive_bytes(self, data: bytes) -> None: ...

    def received_frames(self) -> Iterator[Any]: ...

    def send_data(self, payload: str | bytes) -> bytearray: ...

    def ping(self) -> bytearray: ...

    def pong(self, payload: bytes) -> bytearray: ...

    def close(self, code: int | None, reason: str | None = None) -> bytearray: ...


@functools.cache
def frame_protocol() -> Callable[..., FrameCodec]:
    """wsproto's reader and writer of frames, made to take the close code 1014, which IANA's registry has."""
    frames = load_wsproto().frame_protocol
    bad_gateway = (1014).to_bytes(2)

    class FrameProtocol(frames.FrameProtocol):  # type: ignore[misc,name-defined]
        def _process_close(self, frame: Any) -> object:
            if frame.payload[:2] != bad_gateway:
                return super()._process_close(frame)
            known = super()._process_close(
                frames.Frame(frame.opcode, (1000).to_bytes(2) + frame.payload[2:], True, True)
            )
            return frames.Frame(frame.opcode, (1014, known.payload[1]), True, True)

    return functools.partial(FrameProtocol, extensions=[])


def header_list(value: str) -> list[str]:
    return [item.strip() for item in value.split(",") if item.strip()]


def accept_websocket(exchange: Exchange, answer: Answer, protocol: str | None) -> Handshake:
    """What accepts a WebSocket's opening request, with the answer's headers and cookies. It halts on a bad request."""
    wsproto = load_wsproto()
    request = exchange.request
    extra = [(name, value) for name, value in answer.headers.items() if name not in _NOT_IN_HANDSHAKE]
    extra += [("set-cookie", cookie) for cookie in answer.cookies]
    offered = header_list(request.headers.get("sec-websocket-protocol", ""))
    if protocol in offered:
        extra.append(("sec-websocket-protocol", protocol))
    asked = [(name, value.encode("latin-1")) for name, value in request.headers.items() if name in _IN_HANDSHAKE]
    try:
        if request.method != "GET" or not exchange.is_http_11:
            raise wsproto.utilities.ProtocolError("it takes a GET in HTTP/1.1")
        if not re.fullmatch(r"[A-Za-z0-9+/]{22}==", request.headers.get("sec-websocket-key", "")):
            raise wsproto.utilities.ProtocolError("its Sec-WebSocket-Key must be 16 bytes in base64")
        handshake = wsproto.WSConnection(wsproto.ConnectionType.SERVER)
        handshake.initiate_upgrade_connection([*asked, ("upgrade", b"websocket")], "/")  # it takes no list there
        accept = wsproto.events.AcceptConnection(extra_headers=[(name, str(value).encode()) for name, value in extra])
        accepted = Handshake(handshake.send(accept))
    except (wsproto.utilities.ProtocolError, h11.ProtocolError, UnicodeError) as error:
        status = getattr(getattr(error, "event_hint", None), "status_code", 400)
        headers = {"sec-websocket-version": "13"}
        raise Halt(plain_response(status, f"The WebSocket's handshake is refused: {error}.", **headers)) from None
    if offered and "sec-websocket-protocol" not in dict(extra):
        logger.warning(
            "%s offered the subprotocol %s and is answered with none, so a browser will close it. "
            "Name one in melee.join(..., protocol=).",
            printable(f"The WebSocket at {request.path[:200]}"),
            printable(offered[0][:40]),  # some clients put a token in the rest of this header
        )
    return accepted


def _close_reason(reason: str) -> str:
    return reason[:123].encode(errors="replace")[:123].decode(errors="ignore")  # all that a frame has room for


class WebSocket(Stream):
    """The server's end. Only its link's thread receives."""

    _MOST_UNHANDLED = 2**18  # bytes of messages that may wait for their object, before the socket is left unread
    _MESSAGE_OVERHEAD = 256  # bytes that count for each message, since even an empty one takes memory

    def __init__(
        self, state: str, max_size: int, report: Callable[[Member, str | bytes, Callable[[], None]], None]
    ) -> None:
        """`report` is given each message, and what to call once the object has handled it."""
        super().__init__()
        self.member = Member(self, state)
        self._report = report
        self._max_size = max_size
        self._parts: io.BytesIO | None = None  # of a message that comes in pieces
        self._received = 0  # bytes. Only `_take` adds to it
        self._handled = 0  # bytes. Only `_done` adds to it
        self._was_pinged = False
        self._reader = frame_protocol()(client=False)

    def _encode(self, item: Outgoing | Close) -> bytes:
        if isinstance(item, Close):
            return bytes(_framer().close(item.code or None, _close_reason(item.reason) or None))
        return bytes(_framer().send_data(item.value))

    def _write_control(self, frame: bytearray) -> None:
        with self._lock:
            if self._link and not self.is_closed:
                self._write(self._link, [])  # this closes a client that is too far behind to be sent more
                if not self.is_closed:
                    self._link.write([bytes(frame)])

    def keep_alive(self) -> None:
        if self._was_pinged and self.wants_bytes():
            return self.deliver([Close(1011, "The client did not answer a ping.")])
        self._was_pinged = True
        self._write_control(_framer().ping())

    def drained(self) -> None:
        self._was_pinged = False  # the ping may have been waiting in the backlog, so the client gets more time

    def wants_bytes(self) -> bool:
        return self._received - self._handled < self._MOST_UNHANDLED or self.is_closed

    def receive(self, data: bytes) -> None:
        if self.is_closed:
            return
        self._was_pinged = False
        frames = load_wsproto().frame_protocol
        self._reader.receive_bytes(data)
        try:
            for frame in self._reader.received_frames():
                if not frame.opcode.iscontrol():
                    self._take(frame.payload, frame.message_finished)
                elif frame.opcode is frames.Opcode.PING:
                    self._write_control(_framer().pong(frame.payload))
                elif frame.opcode is frames.Opcode.CLOSE:
                    code, reason = frame.payload
                    self.deliver([Close(0 if code == 1005 else code, reason)])  # 1005 means that it gave no code
                if self.is_closed:
                    return
        except frames.ParseFailed as broken:
            self.deliver([Close(broken.code, str(broken))])

    def _take(self, data: str | bytes, is_last: bool) -> None:
        raw = data.encode() if isinstance(data, str) else data
        size = len(raw) + (self._parts.tell() if self._parts else 0)
        if size > self._max_size:
            return self.deliver([Close(1009, f"The message is larger than the limit of {self._max_size:,} bytes.")])
        if self._parts or not is_last:
            self._parts = self._parts or io.BytesIO()
            self._parts.write(raw)
            if not is_last:
                return
            raw = self._parts.getvalue()
            self._parts = None
            data = raw.decode() if isinstance(data, str) else raw
        size += self._MESSAGE_OVERHEAD
        self._received += size
        self._report(self.member, data if isinstance(data, str) else bytes(data), functools.partial(self._done, size))

    def _done(self, size: int) -> None:
        self._handled += size
        if self._link:
            self._link.resume()


class _Framers(threading.local):
    framer: FrameCodec | None = None


_framers = _Framers()


def _framer() -> FrameCodec:
    """This thread's encoder of frames. A server's frames are the same for every client, so they can share one."""
    if _framers.framer is None:  # one for each message would be slow, and would keep the garbage collector busy
        _framers.framer = frame_protocol()(client=False)
    return _framers.framer
