"""Requests, and what the server keeps about each.

A `Request` is the user's: filters and handlers may set any attribute on it, so melee keeps none of its own there but
`_context`. melee's own code passes an `Exchange` around:

    Exchange --> Request --> RequestContext
        '-----------------------^

No arrow points back, so a request and its body are freed as soon as it is answered, with no wait for the collector.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from .._base import BadInput, parse_json
from .._objects import Log, Route
from .._storage import Folder
from .._turns import Stream
from .forms import Fields, Files, FormPart, Headers, Upload, parse_cookies, parse_multipart, parse_urlencoded, unescape
from .sessions import SessionCookie


class RequestContext:
    """What a request's `params` and `session` are made from. The site fills in the route and the folder."""

    segments: list[str]  # of the path, decoded
    query: bytes
    route: Route | None = None
    values: Sequence[str] = ()  # of the route's parameters
    folder: Folder  # whose secret signs the session
    _session_cookie: SessionCookie | None = None

    @property
    def target(self) -> str:
        """The path and the query, as a link would have them."""
        path = "".join(f"/{quote(part, safe='')}" for part in self.segments)
        return f"{path}?{self.query.decode('latin-1')}" if self.query else path

    def session_cookie(self) -> SessionCookie:
        """It is made at its first use, since most requests have no session."""
        if self._session_cookie is None:
            self._session_cookie = SessionCookie(self.folder)
        return self._session_cookie


class Request:
    """An HTTP request."""

    error: BaseException | None = None
    """For an `@app.error` or `@app.rejected` handler, what was raised."""
    client: str = "127.0.0.1"
    """The address of the peer, which behind a proxy is the proxy's."""
    _params: Fields[str] | None = None

    def __init__(self, method: str, target: bytes, headers: Headers) -> None:
        self.method = method
        self.headers = headers
        self.body = b""
        if not target.startswith(b"/"):
            url = re.match(rb"https?://([^/?]*)/?", target)
            if not url:
                raise BadInput('The path of a request starts with "/".')
            headers["host"] = url[1].decode()
            target = b"/" + target[url.end() :]
        context = self._context = RequestContext()
        path, _, context.query = target.partition(b"?")
        self.path = unescape(path, "path")
        if b"%" in path:  # an escaped slash does not end a segment
            context.segments = [unescape(part, "path") for part in path.split(b"/")[1:]]
        else:
            context.segments = self.path.split("/")[1:]

    @functools.cached_property
    def query(self) -> Fields[str]:
        return Fields(parse_urlencoded(self._context.query, "query"))

    @functools.cached_property
    def form(self) -> Fields[str]:
        return Fields((name, value) for name, value in self._parts if isinstance(value, str))

    @functools.cached_property
    def files(self) -> Fields[Upload]:
        return Files(self._parts)

    @functools.cached_property
    def _parts(self) -> list[FormPart]:
        content_type = self.headers.get("content-type", "")
        kind = content_type.partition(";")[0].strip().lower()
        if kind == "application/x-www-form-urlencoded":
            return list(parse_urlencoded(self.body, "form"))
        return list(parse_multipart(self.body, content_type)) if kind == "multipart/form-data" else []

    @property
    def params(self) -> Fields[str]:
        """The path's parameters, then the query's, then the form's. The first to have a name wins."""
        if self._params is None:
            context = self._context
            path = zip(context.route.names, context.values) if context.route else ()  # noqa: B905 (slower)
            query = self.query.pairs if context.query else ()
            may_be_form = self.body and dict.get(self.headers, "content-type") != "application/json"
            form = self.form.pairs if may_be_form else ()
            self._params = Fields([*path, *query, *form])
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
    def session(self) -> dict[str, Any]:
        """A dict that is kept in a signed cookie. The browser can read it, but not change it."""
        return self._context.session_cookie().load(self.cookies)


class Exchange:
    """One request, as the server knows it from its first line to the end of its answer."""

    __slots__ = ("context", "is_http_11", "keep_alive", "request", "stream")

    def __init__(self, request: Request, is_http_11: bool) -> None:
        self.request = request
        self.context: RequestContext = request._context  # noqa: SLF001 (the two share it)
        self.is_http_11 = is_http_11  # an HTTP/1.0 client takes no chunks and no WebSocket
        self.keep_alive = is_http_11
        self.stream: Stream | None = None  # once the site has opened one for it
