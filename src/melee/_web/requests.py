"""Requests and responses.

What a handler is given and gives back. No text that goes into a response's header may hold a newline, since that
would let it add headers of its own.
"""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, NoReturn, cast
from urllib.parse import quote

from .._base import (
    AnyDict,
    BadInput,
    Error,
    NotFound,
    Ts,
    as_seconds,
    base64,
    cross,
    dumps,
    hmac,
    http,
    mimetypes,
    parse_json,
    seen_by_users,
    stored_form,
)
from .._objects import Address, Durable, Log, ProgramHost, address_of, addressee
from .._turns import Stream, find_host
from .._worker import Feed, Worker
from .forms import HEADER_TOKEN, Fields, Headers, Upload, parse_cookies, parse_multipart, parse_urlencoded, unescape

_WEB_TYPES = {"js": "text/javascript", "mjs": "text/javascript", "webp": "image/webp", "woff2": "font/woff2"}
_SINGLE_HEADERS = {"content-type", "content-disposition", "etag", "expires", "last-modified", "location"}


@seen_by_users
class _Session(AnyDict):
    """A dict that notes which keys are read. If a request opens a stream, a later change to those keys closes it."""

    def __init__(self, values: AnyDict) -> None:
        super().__init__(values)
        self.read: set[object] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self.read.add(key)
        return super().__contains__(key)

    def __iter__(self) -> Iterator[str]:
        self.read.update(super().keys())
        return super().__iter__()

    def __len__(self) -> int:
        return len(list(self.__iter__()))

    def copy(self) -> AnyDict:
        return dict(self.items())

    if not TYPE_CHECKING:  # dict's own methods would bypass those above, and so note no read
        get, keys, items, values, __eq__ = Mapping.get, Mapping.keys, Mapping.items, Mapping.values, Mapping.__eq__
        setdefault, __ne__ = MutableMapping.setdefault, object.__ne__


def session_texts(session: AnyDict) -> dict[str, str]:
    """Each value as JSON. This does not count as reading them."""
    return {key: dumps(value) for key, value in dict.items(session)}


class Request:
    """An HTTP request."""

    error: BaseException | None = None
    """For an `@app.error` or `@app.rejected` handler, what was raised."""
    client: str = "127.0.0.1"
    """The address of the peer, which behind a proxy is the proxy's."""
    _keep_alive = True
    _route: Sequence[tuple[str, str]] = ()  # the path's parameters
    _declared: tuple[str, int] | None = None  # where its route is
    _secret: Callable[[], bytes]
    _params: Fields[str] | None = None
    _session_text, _session_id = "{}", ""
    _is_chunkable = True  # which an HTTP/1.0 client's is not
    _checks_origin = True
    _is_refresh = False  # whether a live page that is already open is asking for its stream
    _stream: Stream | None = None  # that has been opened for it

    def __init__(self, method: str, target: bytes, headers: Headers) -> None:
        self.method, self.headers, self.body = method, headers, b""
        if not target.startswith(b"/"):
            if not (url := re.match(rb"https?://([^/?]*)/?", target)):
                raise BadInput('The path of a request starts with "/".')
            headers["host"], target = url[1].decode(), b"/" + target[url.end() :]
        path, _, self._query = target.partition(b"?")
        self.path = unescape(path, "path")
        self._segments = self.path.split("/")[1:]
        if b"%" in path:  # an escaped slash does not end a segment
            self._segments = [unescape(part, "path") for part in path.split(b"/")[1:]]

    @property
    def _target(self) -> str:
        path = "".join(f"/{quote(part, safe='')}" for part in self._segments)
        return f"{path}?{self._query.decode('latin-1')}" if self._query else path

    @functools.cached_property
    def query(self) -> Fields[str]:
        return Fields(parse_urlencoded(self._query, "query"))

    @functools.cached_property
    def form(self) -> Fields[str]:
        return Fields((name, value) for name, value in self._parts if isinstance(value, str))

    @functools.cached_property
    def files(self) -> Fields[Upload]:
        return Fields((name, value) for name, value in self._parts if isinstance(value, Upload))

    @functools.cached_property
    def _parts(self) -> list[tuple[str, str | Upload]]:
        content_type = self.headers.get("content-type", "")
        kind = content_type.partition(";")[0].strip().lower()
        if kind == "application/x-www-form-urlencoded":
            return list(parse_urlencoded(self.body, "form"))
        return list(parse_multipart(self.body, content_type)) if kind == "multipart/form-data" else []

    @property
    def params(self) -> Fields[str]:
        """The path's parameters, then the query's, then the form's. The first to have a name wins."""
        if self._params is None:
            query, form = self.query.pairs if self._query else (), self.form.pairs if self.body else ()
            self._params = Fields([*self._route, *query, *form])
        return self._params

    @functools.cached_property
    def cookies(self) -> dict[str, str]:
        return parse_cookies(self.headers.get("cookie", ""))

    def json(self) -> Any:
        """The body, read as JSON."""
        return parse_json(self.body, "The body")

    @property
    def log(self) -> Log:
        return Log(f"{self.method} {self.path}")

    @functools.cached_property
    def session(self) -> AnyDict:
        """A dict that is kept in a signed cookie. The browser can read it, but not change it."""
        signed, _, signature = self.cookies.get(self._session_name(), "").rpartition(".")
        if hmac.compare_digest(self._sign(signed).encode(), signature.encode()):
            payload, _, id = signed.partition(".")
            self._session_text = base64.urlsafe_b64decode(payload + "==").decode()
            self._session_id = id or signature[:16]  # version 0.2 wrote none
        return _Session(json.loads(self._session_text))

    def _sign(self, text: str) -> str:
        return hmac.digest(self._secret(), text.encode(), "sha256").hex()

    def _session_name(self) -> str:  # cookies ignore ports, so each data folder needs a name of its own
        return f"melee_{self._sign('the name of the cookie')[:8]}"

    def _save_session(self, response: Response) -> set[str]:
        """Sets the cookie if the session has changed, and gives the keys whose values have."""
        values = dict(dict.items(self.session))
        if (text := dumps(cross(values, "session"))) == self._session_text:
            return set()
        payload = base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")
        if len(payload) > 3900:
            advice = "Keep large data in an object."
            raise Error(f"The session is {len(payload):,} bytes, more than a cookie holds. {advice}")
        self._session_id = self._session_id or os.urandom(8).hex()
        signed, secure = f"{payload}.{self._session_id}", self.headers.get("x-forwarded-proto") == "https"
        value, max_age = (f"{signed}.{self._sign(signed)}", None) if values else ("", 0)
        response.set_cookie(self._session_name(), value, max_age=max_age, secure=secure)
        before, after = session_texts(json.loads(self._session_text)), session_texts(values)
        return {key for key, _ in before.items() ^ after.items()}


class Joining(NamedTuple):
    """What `join` asks for. The site does it once the handler has returned."""

    address: Address
    state: str
    protocol: str | None


_response_json = json.JSONEncoder(allow_nan=False).encode


class Response:
    """An HTTP response. A str is sent as HTML, a dict or list as JSON, and bytes as they are.

    An iterator of str or bytes is sent as it yields.
    """

    _cookies: tuple[str, ...] = ()
    _file: tuple[BinaryIO, int] | None = None  # a file to send in place of the body, and how many bytes of it
    _chunks: Iterator[str | bytes] | None = None  # an iterator to send in place of the body
    _source: Feed | Joining | None = None  # what the stream comes from, if this response opens one
    _handshake = b""  # a WebSocket's handshake, to send in place of the head
    _notice: tuple[str, BaseException | None] | None = None  # the text and cause, if this is melee's own answer

    def __init__(
        self, body: Any = None, status: int | None = None, headers: Mapping[str, str] | Iterable[tuple[str, str]] = ()
    ) -> None:
        if isinstance(body, str):
            self.body, kind = body.encode("utf-8", "replace"), "text/html; charset=utf-8"
        elif isinstance(body, (dict, list)):
            self.body, kind = _response_json(body).encode(), "application/json"
        elif body is None or isinstance(body, bytes | bytearray):
            self.body, kind = bytes(body or b""), "" if body is None else "application/octet-stream"
        elif isinstance(body, Iterator):
            self.body, self._chunks, kind = b"", body, "text/plain; charset=utf-8"
        else:
            kinds = "a str, dict, list, bytes, None or Response"
            raise TypeError(f"A handler returns {kinds}, or an iterator of str or bytes, not {body!r}.")
        self._status = status
        self._implied = 204 if body is None else 200  # the status if none is given, which an error handler changes
        self.headers = Headers({"content-type": kind} if kind else {})
        for name, value in cast(Any, headers.items() if isinstance(headers, Mapping) else headers) if headers else ():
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
        if not HEADER_TOKEN.fullmatch(name):
            raise BadInput(f"{name!r} cannot be the name of a cookie.")
        parts = [f"{name}={quote(value, safe='')}", "Path=/", "SameSite=Lax"]
        if http_only:
            parts.append("HttpOnly")
        if secure:
            parts.append("Secure")
        if max_age is not None:
            parts.append(f"Max-Age={int(as_seconds(max_age, 'max_age'))}")
        self._cookies += ("; ".join(parts),)

    @property
    def _is_streamed(self) -> bool:
        return self._chunks is not None or self._source is not None

    def _copy(self) -> Response:
        """A handler may return one response to many requests, so it is never changed in place."""
        other = object.__new__(Response)
        vars(other).update(vars(self), headers=Headers(self.headers))
        return other


@seen_by_users
class Halt(Exception):
    """Ends a request early, with the response that it carries."""

    def __init__(self, response: Response) -> None:
        super().__init__("halt() is for routes and filters. In a durable method, raise Reject.")
        self.response = response


def halt(status: int, body: Any = None) -> NoReturn:
    """Ends the request at once, with this status. A bare 404 is answered by `@app.not_found`."""
    if body is None and status == 404:
        raise NotFound("The route called halt(404).")
    response = (
        plain_response(status) if body is None else body._copy() if isinstance(body, Response) else Response(body)
    )
    response.status = status
    raise Halt(response)


def redirect(path: str, status: int = 303) -> Response:
    """Sends the browser to a path or URL."""
    if not isinstance(path, str):
        raise TypeError(f"redirect takes a path or URL as a string, not {path!r}.")
    return Response(b"", status, {"location": quote(path, safe="!#$%&'()*+,/:;=?@[]~"), "content-type": "text/plain"})


def render(view: str, /, **locals: Any) -> Response:
    """The page that views/NAME.html makes from these locals. A view such as feed.xml has the type of its name."""
    views = cast(ProgramHost, find_host()).program.views
    response = Response(views.render(view, locals))
    if not (file := views.find(view) or "").lower().endswith(".html"):
        response.headers["content-type"] = content_type_of(file, "text/plain")
    return response


def content_type_of(name: str, unknown: str = "application/octet-stream") -> str:
    kind, packing = mimetypes.guess_type(name)
    kind = _WEB_TYPES.get(name.rpartition(".")[2], kind)
    kind = unknown if packing or not kind else kind
    return kind + "; charset=utf-8" * kind.startswith("text/")


def live(method: Callable[[*Ts], Any], *args: *Ts) -> Response:
    """A stream of server-sent events: the result of `handle.method`, at once and whenever it changes."""
    address, watched = addressee(method, "live")
    return watch_response(address, watched.name, watched.arguments(args), None)


def join(handle: Durable, state: Any = None, *, protocol: str | None = None) -> Response:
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


def watch_response(address: Address, method: str, args: list[Any], view: str | None) -> Response:
    return _streaming(hosting_worker(address, "live").watch(address.name, method, args, address.create, view))


def hosting_worker(address: Address, user: str) -> Worker:
    if not isinstance(worker := address.host(), Worker):
        raise Error(f"{user}() needs the process that hosts the objects, and this one is only connected to it.")
    return worker


def _streaming(source: Feed | Joining) -> Response:
    response = Response(b"", headers={"content-type": "text/event-stream", "cache-control": "no-store"})
    response._source = source
    return response


def plain_response(status: int, text: str = "", cause: BaseException | None = None, /, **headers: str) -> Response:
    """An answer of melee's own. A browser gets it as a page, on which a developer also sees its `cause`."""
    headers = {"content-type": "text/plain; charset=utf-8", **headers}
    response = Response(f"{text or status_phrase(status)}\n", status, headers)
    response._notice = text, cause
    return response


@functools.cache
def status_phrase(status: int) -> str:
    return next((each.phrase for each in http.HTTPStatus if each == status), "Unknown")
