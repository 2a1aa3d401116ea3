"""Responses, and the answers that are made from them.

A `Response` is the user's. A handler may return the same one to many requests, so melee never changes it. Each request
gets an `Answer` of its own, which melee adds to, sends and closes.
"""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import BinaryIO, NamedTuple, NoReturn, TypeAlias, cast
from urllib.parse import quote

from .._base import (
    BadInput,
    Error,
    Json,
    NotFound,
    Ts,
    as_seconds,
    http,
    log_failure,
    mimetypes,
    seen_by_users,
    stored_form,
)
from .._objects import Address, Durable, ProgramHost, address_of, addressee
from .._turns import find_host
from .._worker import Feed, Worker
from .forms import HEADER_TOKEN, Headers

# Python lacks some of these, and on Windows it takes them from the registry, where any program may have changed them.
_WEB_TYPES = {
    "css": "text/css",
    "csv": "text/csv",
    "html": "text/html",
    "js": "text/javascript",
    "json": "application/json",
    "mjs": "text/javascript",
    "svg": "image/svg+xml",
    "wasm": "application/wasm",
    "webp": "image/webp",
    "woff2": "font/woff2",
}
_SINGLE_HEADERS = {"content-type", "content-disposition", "etag", "expires", "last-modified", "location"}
_response_json = json.JSONEncoder(allow_nan=False).encode


class Notice:
    """Marks a response as melee's own, which a browser gets as a page. Only a developer sees the `cause`."""

    def __init__(self, text: str, cause: BaseException | None) -> None:
        self.text = text
        self.cause = cause


# What an answer may send in place of its body. Beside those below there is the `Feed` of `live` or of a live page.


class Joining(NamedTuple):
    """What `join` asks for. The site does it once the handler has returned."""

    address: Address
    state: str
    protocol: str | None


class Chunks:
    """An iterator, which is sent as it yields."""

    def __init__(self, iterator: Iterator[object]) -> None:
        self.iterator = iterator

    def close(self) -> None:
        if close := getattr(self.iterator, "close", None):
            close()


class FilePart:
    """The next `size` bytes of an open file."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self.file = file
        self.size = size

    def close(self) -> None:
        self.file.close()


class Handshake:
    """What accepts a WebSocket. It takes the place of the head too."""

    def __init__(self, data: bytes) -> None:
        self.data = data


_Source: TypeAlias = "Chunks | Feed | Joining | Notice | None"


class Response:
    """An HTTP response. A str is sent as HTML, a dict or list as JSON, and bytes as they are.

    An iterator of str or bytes is sent as it yields.
    """

    _cookies: tuple[str, ...] = ()

    def __init__(
        self,
        body: object = None,
        status: int | None = None,
        headers: Mapping[str, str] | Iterable[tuple[str, str]] = (),
    ) -> None:
        self.body = b""
        self._source: _Source = None
        if isinstance(body, str):
            self.body = body.encode("utf-8", "replace")
            kind = "text/html; charset=utf-8"
        elif isinstance(body, (dict, list)):
            self.body = _response_json(body).encode()
            kind = "application/json"
        elif body is None:
            kind = ""
        elif isinstance(body, (bytes, bytearray)):
            self.body = bytes(body)
            kind = "application/octet-stream"
        elif isinstance(body, (Notice, Feed, Joining)):  # only melee passes these, and it gives their headers
            self._source = body
            kind = ""
        elif isinstance(body, Iterator):
            self._source = Chunks(body)
            kind = "text/plain; charset=utf-8"
        else:
            kinds = "a str, dict, list, bytes, None or Response"
            raise TypeError(f"A handler returns {kinds}, or an iterator of str or bytes, not {body!r}.")
        self._status = status
        self._implied = 204 if body is None else 200  # the status if none is given
        self.headers = Headers({"content-type": kind} if kind else {})
        if not headers:
            return
        for name, value in headers.items() if isinstance(headers, Mapping) else headers:
            if name.lower() == "set-cookie":  # it may come many times, but cannot be joined into a list
                self._cookies += (value,)
            elif name in self.headers and name.lower() not in _SINGLE_HEADERS:
                self.headers[name] = f"{self.headers[name]}, {value}"
            else:
                self.headers[name] = value

    @property
    def status(self) -> int:
        return self._implied if self._status is None else self._status

    @status.setter
    def status(self, status: int) -> None:
        self._status = status

    def set_cookie(
        self,
        name: str,
        value: str,
        *,
        max_age: float | timedelta | None = None,
        http_only: bool = True,
        secure: bool = False,
    ) -> None:
        """Sets a cookie for the whole site, with SameSite=Lax. A `max_age` of 0 removes it."""
        self._cookies += (cookie_header(name, value, max_age=max_age, http_only=http_only, secure=secure),)

    def _hidden_parts(self) -> tuple[int | None, int, tuple[str, ...], _Source]:
        return self._status, self._implied, self._cookies, self._source


class Answer:
    """What is sent for one request. It shares the response's `headers` until someone gives it a copy."""

    __slots__ = ("body", "content", "cookies", "headers", "notice", "status")

    def __init__(self, response: Response, default_status: int | None = None) -> None:
        """`default_status` is for a response that was given none, as an error handler's may be."""
        status, implied, self.cookies, source = response._hidden_parts()  # noqa: SLF001 (the one way across)
        self.status = (default_status or implied) if status is None else status
        self.headers = response.headers
        self.body = response.body
        self.notice: Notice | None = None
        self.content: Chunks | FilePart | Feed | Joining | Handshake | None = None  # sent in place of the body
        if source is None:
            return
        if isinstance(source, Notice):
            self.notice = source
        else:
            self.content = source

    @property
    def is_streamed(self) -> bool:
        """Whether its length is unknown when its head is sent."""
        return self.content is not None and not isinstance(self.content, FilePart)

    def close(self) -> None:
        """Closes its file or its iterator, if it still has one."""
        content = self.content
        if isinstance(content, (Chunks, FilePart)):
            self.content = None
            try:
                content.close()
            except Exception as error:
                log_failure(error, "A streamed response failed as it was closed")


def cookie_header(name: str, value: str, *, max_age: float | timedelta | None, http_only: bool, secure: bool) -> str:
    if not HEADER_TOKEN.fullmatch(name):
        raise BadInput(f"{name!r} cannot be the name of a cookie.")
    parts = [f"{name}={quote(value, safe='')}", "Path=/", "SameSite=Lax"]
    if http_only:
        parts.append("HttpOnly")
    if secure:
        parts.append("Secure")
    if max_age is not None:
        parts.append(f"Max-Age={int(as_seconds(max_age, 'max_age'))}")
    return "; ".join(parts)


@seen_by_users
class Halt(Exception):
    """Ends a request early, with the response that it carries."""

    def __init__(self, response: Response) -> None:
        super().__init__("halt() is for routes and filters. In a durable method, raise Reject.")
        self.response = response


def halt(status: int, body: object = None) -> NoReturn:
    """Ends the request at once, with this status. A bare 404 is answered by `@app.not_found`."""
    if body is None and status == 404:
        raise NotFound("The route called halt(404).")
    if body is None:
        response = plain_response(status)
    elif isinstance(body, Response):  # it is copied, since other requests may share it
        response = object.__new__(Response)
        vars(response).update(vars(body), headers=Headers(body.headers))
    else:
        response = Response(body)
    response.status = status
    raise Halt(response)


def redirect(path: str, status: int = 303) -> Response:
    """Sends the browser to a path or URL."""
    if not isinstance(path, str):
        raise TypeError(f"redirect takes a path or URL as a string, not {path!r}.")
    return Response(b"", status, {"location": quote(path, safe="!#$%&'()*+,/:;=?@[]~"), "content-type": "text/plain"})


def render(view: str, /, **locals: object) -> Response:
    """The page that views/NAME.html makes from these locals. A view such as feed.xml has the type of its name."""
    views = cast(ProgramHost, find_host()).program.views
    response = Response(views.render(view, locals))
    file = views.find(view) or ""
    if not file.lower().endswith(".html"):
        response.headers["content-type"] = content_type_of(file, "text/plain")
    return response


def content_type_of(name: str, unknown: str = "application/octet-stream") -> str:
    kind, packing = mimetypes.guess_type(name)
    kind = _WEB_TYPES.get(os.path.splitext(name)[1][1:].lower(), kind)
    if packing or not kind:
        kind = unknown
    return f"{kind}; charset=utf-8" if kind.startswith("text/") else kind


def live(method: Callable[[*Ts], object], *args: *Ts) -> Response:
    """A stream of server-sent events: the result of `handle.method`, at once and whenever it changes."""
    address, watched = addressee(method, "live")
    return watch_response(address, watched.name, watched.arguments(args), None)


def join(handle: Durable, state: object = None, *, protocol: str | None = None) -> Response:
    """Makes the request a client of an object: a WebSocket if it asks for one, and otherwise a stream of events.

    `protocol` is the subprotocol that a WebSocket is answered with, if it has offered that one.
    """
    if not isinstance(protocol, str | None):
        raise TypeError(f'protocol= takes the name of one subprotocol, such as "chat.v1", not {protocol!r}.')
    target = address_of(handle)
    if target is None:
        raise TypeError(f'melee.join takes a handle, as in Room.get("lobby"), not {handle!r}.')
    hosting_worker(target, "join")
    return _streaming(Joining(target, stored_form(state, "state"), protocol))


def watch_response(address: Address, method: str, args: list[Json], view: str | None) -> Response:
    return _streaming(hosting_worker(address, "live").watch(address.name, method, args, address.create, view))


def hosting_worker(address: Address, user: str) -> Worker:
    worker = address.host()
    if not isinstance(worker, Worker):
        raise Error(f"{user}() needs the process that hosts the objects, and this one is only connected to it.")
    return worker


def _streaming(source: Feed | Joining) -> Response:
    return Response(source, headers={"content-type": "text/event-stream", "cache-control": "no-store"})


def plain_response(status: int, text: str = "", cause: BaseException | None = None, /, **headers: str) -> Response:
    """A response of melee's own. A browser gets it as a page, on which a developer also sees its `cause`."""
    response = Response(Notice(text, cause), status, {"content-type": "text/plain; charset=utf-8", **headers})
    response.body = f"{text or status_phrase(status)}\n".encode("utf-8", "replace")
    return response


@functools.cache
def status_phrase(status: int) -> str:
    return next((each.phrase for each in http.HTTPStatus if each == status), "Unknown")
