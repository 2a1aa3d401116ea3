"""Answers a request from a program: the cross-origin check, filters, then a route or a static file."""

from __future__ import annotations

import functools
import itertools
import json
import math
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

from .._base import (
    AnyDict,
    BadInput,
    Error,
    Json,
    NotFound,
    Reject,
    RemoteError,
    Suspended,
    blame,
    file_and_line,
    log_failure,
    logger,
)
from .._objects import PLACEHOLDER, Address, Method, Program, Route, interface_of, object_id, place_of, takes_arguments
from .._turns import Close, Member, Stream
from .._worker import Feed, Worker, reason_of
from .forms import CONTROL_CHARACTER, HEADER_TOKEN, Fields, MissingField
from .live_pages import LIVE_SCRIPT, add_script
from .protocols import EventStream, PageViewer, Viewer, WebSocket, header_list
from .requests import (
    Halt,
    Joining,
    Request,
    Response,
    hosting_worker,
    plain_response,
    redirect,
    session_texts,
    watch_response,
)
from .static_files import static_file

_SAFE_VERBS = ("GET", "HEAD", "OPTIONS")
_SESSION_CHANGED = Close(1008, "The session has changed.")


def refuse_cross_origin(request: Request, *, even_safe: bool = False) -> None:
    """Guards against CSRF. A request that names no origin is not a browser's, and so carries no victim's cookies."""
    if request.method in _SAFE_VERBS and not even_safe:
        return
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site is not None:
        allowed = site in ("same-origin", "none")
    else:
        allowed = origin is None or origin.partition("://")[2].lower() == request.headers.get("host", "?").lower()
    if not allowed:
        raise BadInput(f"This cross-origin {request.method} is refused. To allow it, give the route csrf=False.", 403)


class _SessionRevoker:
    """Closes a stream when a session value changes that its route had read, as at a logout. `_lock` guards all."""

    _COOKIE_SECONDS = 5.0  # that a new cookie may take to reach its browser, which meanwhile sends the old one

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # By session id: its streams, each with the keys that were read; and the time and values of its last change.
        self._streams: dict[str, dict[Stream, set[object]]] = {}
        self._latest: OrderedDict[str, tuple[float, dict[str, str]]] = OrderedDict()

    def change(self, request: Request, keys: set[str], time: float) -> None:
        id, texts = request._session_id, session_texts(request.session)
        with self._lock:
            self._latest[id] = time, texts
            self._latest.move_to_end(id)
            if len(self._latest) > 1000:
                self._latest.popitem(last=False)
            doomed = [stream for stream, read in self._streams.get(id, {}).items() if read & keys]
        for stream in doomed:
            stream.deliver([_SESSION_CHANGED])

    def admit(self, request: Request, stream: Stream, arrived: float) -> None:
        id, read = request._session_id, getattr(vars(request).get("session"), "read", None)
        if not id or not read:
            return
        with self._lock:
            self._streams.setdefault(id, {})[stream] = read
            time, latest = self._latest.get(id, (-math.inf, {}))
        stream.when_closed(functools.partial(self._forget, id, stream))
        outdated = {key for key, _ in latest.items() ^ session_texts(request.session).items()}
        if time > arrived - self._COOKIE_SECONDS and read & outdated:
            stream.deliver([_SESSION_CHANGED])

    def _forget(self, id: str, stream: Stream) -> None:
        with self._lock:
            del self._streams[id][stream]
            if not self._streams[id]:
                del self._streams[id]


class Site:
    """The app's filters, routes, static files and error handlers."""

    def __init__(self, worker: Worker, is_developer: Callable[[Request], bool]) -> None:
        self.worker, self._is_developer = worker, is_developer
        self._revoker = _SessionRevoker()

    def respond(self, request: Request) -> Response:
        program, arrived = self.worker.program, self.worker.now()
        request._secret = self.worker.folder.secret
        try:
            try:
                return self._finish(request, self._answer(self._dispatch, program, request), arrived)
            except (NotFound, Reject, RemoteError) as error:
                if error.status in (404, 422) and (handler := program.app.handlers.get(error.status)):
                    request.error = error if error.status == 422 else None
                    return self._finish(request, self._answer(self._handle, handler, request, error.status), arrived)
                if error.status == 404:
                    return self._finish(request, plain_response(404, "", error), arrived)
                raise
        except Halt as halted:
            return halted.response
        except BaseException as error:
            request.error = None
            return self._rescue(program, request, error)

    def _finish(self, request: Request, response: Response, arrived: float) -> Response:
        changed = request._save_session(response) if "session" in vars(request) else None
        if response._source is not None and request.method != "HEAD":
            self._open_stream(request, response, response._source)
        if changed:  # after the stream has opened, since a join that is refused leaves the session as it was
            self._revoker.change(request, changed, self.worker.now())
        if request._stream:
            self._revoker.admit(request, request._stream, arrived)
        return response

    def _open_stream(self, request: Request, response: Response, source: Feed | Joining) -> None:
        stream: Stream
        if isinstance(source, Feed):
            stream = PageViewer(self._is_developer(request)) if source.view else Viewer()
            source.add(stream)
        else:
            stream = self._join(request, response, source)
        self.worker.objects.broadcaster.add(stream)
        request._stream = stream

    def _join(self, request: Request, response: Response, joining: Joining) -> Stream:
        if request._checks_origin:
            refuse_cross_origin(request, even_safe=True)
        address, clients = joining.address, hosting_worker(joining.address, "join").clients
        stream: Stream = EventStream()
        if "websocket" in header_list(request.headers.get("upgrade", "").lower()):
            stream = WebSocket(request, response, self.worker.program.app.max_body, joining.protocol)
        member = Member(stream, joining.state)
        clients.join(address.name, address.create, member)
        if isinstance(stream, WebSocket):
            stream.on_message = functools.partial(clients.report, member)
        return stream

    @staticmethod
    def _answer(source: Callable[..., Any], *args: Any) -> Response:
        try:
            result = source(*args)
        except Halt as halted:
            result = halted.response
        return _checked(result._copy()) if isinstance(result, Response) else Response(result)

    def _handle(self, handler: Callable[..., Any], request: Request, status: int) -> Response:
        """Runs an @app.not_found, @app.rejected or @app.error handler. The last two may take the error too."""
        response = self._answer(handler, *([request] if takes_arguments(handler, 1) else [request, request.error]))
        response._implied = status
        return response

    def _rescue(self, program: Program, request: Request, error: BaseException) -> Response:
        """The response to an error. A fault of the code is logged, and goes to the @app.error handler."""
        if isinstance(error, Error) and error.status != 500:
            if isinstance(error, Reject) and not isinstance(error.reason, str):
                response = Response({"reason": (reason := reason_of(error))}, 422)
                response._notice = json.dumps(reason, indent=2, ensure_ascii=False), error
                return response
            if isinstance(error, Suspended | RemoteError):  # their messages are for the developer
                logger.warning("%s %s: %s", request.method, request.path, error)
                return plain_response(error.status, "The object is suspended." if error.status == 409 else "", error)
            return plain_response(error.status, str(error), error)
        route = f", in the route at {file_and_line(*request._declared)}" if request._declared else ""
        log_failure(error, f"{request.method} {request.path} failed{route}")
        if (handler := program.app.handlers.get(500)) and request.error is None:
            request.error = error
            try:
                return self._answer(self._handle, handler, request, 500)
            except BaseException as second:
                return self._rescue(program, request, second)
        return plain_response(500, "", error)

    def _dispatch(self, program: Program, request: Request) -> Any:
        allowed: set[str] = set()
        verb = "GET" if request.method == "HEAD" else request.method
        route, values = program.router.match(verb, request._segments, allowed) or (None, [])
        if route:
            request._declared, request._checks_origin = route.place, route.csrf
            request._route = list(zip(route.names, values))  # noqa: B905 (slower)
            if route.live:
                request._is_refresh = request.headers.get("accept") == "text/event-stream"
                if request._is_refresh:
                    self.worker.timeline.hide_calls()
        if verb != "GET" and (route is None or route.csrf):
            refuse_cross_origin(request)
        for before in program.app.filters:
            if (result := before(request)) is not None:
                return result
        # A file such as /style.css wins over a route such as /:name.
        may_be_file = verb == "GET" and (route is None or (values and "." in request._segments[-1]))
        public = program.app.root / "public" if may_be_file and program.app.root else None
        if public and (response := static_file(public, request, self.worker.folder)):
            return response
        if route is None:
            if not allowed:
                raise NotFound(f"No route answers {verb} {request.path}, and public/ has no such file.")
            verbs = ", ".join(sorted(allowed | ({"HEAD"} if "GET" in allowed else set())))
            cause = Error(f"No route answers {verb} {request.path}, which takes only {verbs}.")
            return plain_response(405, "", cause, allow=verbs)
        has_ended = dict.get(request.headers, "last-event-id") == "ended"  # see `_ENDED`
        if has_ended and "event-stream" in request.headers.get("accept", ""):
            return None
        return route.handler(request) if route.handler else self._object_route(program, route, request)

    def _object_route(self, program: Program, route: Route, request: Request) -> Response:
        cls, method = program.targets[route]
        params = request.params
        if request.body and request.files:
            raise BadInput(
                f"The form has a file, which a route with to={method.title} cannot pass on. "
                "Write a function for this route, and read the file from request.files."
            )
        parts = tuple(params[part[1:]] if part.startswith(":") else part for part in route.id_parts())
        id = parts if isinstance(route.id, tuple | list) else parts[0]
        try:
            address = Address(interface_of(cls), object_id(id), route.create)
        except BadInput as bad:
            raise NotFound(str(bad)) from None
        args: list[Json] = [Fields(params.items())] if method.labels else []
        if request._is_refresh:
            return watch_response(Address(address.interface, address.id, create=False), method.name, args, route.view)
        try:
            result = self.worker.call(address.name, method.name, args, route.create)
        except RemoteError as error:  # a field that the client left out is a 400 here too
            raise error.__cause__ if isinstance(error.__cause__, MissingField) else error  # noqa: B904
        if route.redirect is not None:
            return redirect(self._fill(route.redirect, method, result if isinstance(result, dict) else {}, params))
        if result is None:
            missing = NotFound(f"{method.title} returned None, which means that there is no such page. Return a dict.")
            blame(missing, [(*place_of(method.function), "")])
            raise missing
        if not isinstance(result, dict):
            raise Error(f"{method.title} answers a view= route, so it returns a dict or None, not {result!r}.")
        response = Response(program.views.render(route.view or "", result, method.title))
        if route.live:
            add_script(response, LIVE_SCRIPT)
        return response

    @staticmethod
    def _fill(pattern: str, method: Method, result: AnyDict, params: Mapping[str, str]) -> str:
        def fill(placeholder: re.Match[str]) -> str:
            value = result.get(placeholder[1])
            value = params.get(placeholder[1]) if value is None else value
            if value is None:
                lack = f"which neither {method.title} nor the params gave"
                raise Error(f"redirect={pattern!r} needs {placeholder[0]}, {lack}.")
            return quote(str(value), safe="")

        return re.sub("^/+", "/", PLACEHOLDER.sub(fill, pattern))  # "//x" would be another site


def _checked(response: Response) -> Response:
    if not isinstance(response.status, int) or not 200 <= response.status <= 599:
        raise ValueError(f"A response's status is a number from 200 to 599, not {response.status!r}.")
    for name, value in [*response.headers.items(), *zip(itertools.repeat("set-cookie"), response._cookies)]:
        if not _is_sound_header(name, str(value)):
            problem = "has a newline or another character that a header cannot hold"
            raise BadInput(f"The response's header {name!r} {problem}.")
    return response


@functools.lru_cache(maxsize=256)
def _is_sound_header(name: str, value: str) -> bool:
    return bool(HEADER_TOKEN.fullmatch(name)) and not CONTROL_CHARACTER.search(value)
