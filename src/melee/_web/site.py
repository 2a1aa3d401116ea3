"""Answers a request from a program: the cross-origin check, filters, then a route or a static file.

The headers of every response that a handler returns are checked here. None may hold a newline, since that would let
its text add headers of its own.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Mapping
from urllib.parse import quote

from .._base import (
    BadInput,
    Error,
    Json,
    NotFound,
    Reject,
    RemoteError,
    Suspended,
    Ts,
    blame,
    file_and_line,
    log_failure,
    logger,
)
from .._objects import Address, Method, Program, Route, object_id, takes_arguments
from .._turns import Member, Stream
from .._worker import Feed, Worker, reason_of
from .forms import CONTROL_CHARACTER, HEADER_TOKEN, Fields, Headers, MissingField
from .live_pages import LIVE_SCRIPT, add_script, page_stamp, refuse_anothers_page, take_page_stamp
from .protocols import EventStream, PageViewer, Viewer, WebSocket, accept_websocket, header_list
from .requests import Exchange, Request
from .responses import Answer, Halt, Joining, Notice, Response, hosting_worker, plain_response, redirect, watch_response
from .sessions import SessionRevoker
from .static_files import static_file

_SAFE_VERBS = ("GET", "HEAD", "OPTIONS")
_PLACEHOLDER = re.compile(r":([A-Za-z_]\w*)")  # in the pattern of a redirect


def refuse_cross_origin(request: Request, *, even_safe: bool = False) -> None:
    """Guards against CSRF. A request that names no origin is not a browser's, and so carries no victim's cookies."""
    if request.method in _SAFE_VERBS and not even_safe:
        return
    site = dict.get(request.headers, "sec-fetch-site")
    origin = dict.get(request.headers, "origin")
    if site is not None:
        allowed = site in ("same-origin", "none")
    else:
        allowed = origin is None or origin.partition("://")[2].lower() == request.headers.get("host", "?").lower()
    if not allowed:
        raise BadInput(f"This cross-origin {request.method} is refused. To allow it, give the route csrf=False.", 403)


class Site:
    """The app's filters, routes, static files and error handlers."""

    def __init__(self, worker: Worker, is_developer: Callable[[Request], bool]) -> None:
        self.worker = worker
        self._is_developer = is_developer
        self._revoker = SessionRevoker()

    def respond(self, exchange: Exchange) -> Answer:
        request = exchange.request
        program = self.worker.program
        arrived = self.worker.now()
        exchange.context.folder = self.worker.folder
        try:
            try:
                return self._finish(exchange, _answer_from(self._dispatch, program, exchange), arrived)
            except (NotFound, Reject, RemoteError) as error:
                handler = program.app.handlers.get(error.status)
                if handler and error.status in (404, 422):
                    request.error = error if error.status == 422 else None
                    return self._finish(exchange, _handle_error(handler, request, error.status), arrived)
                if error.status == 404:
                    return self._finish(exchange, Answer(plain_response(404, "", error)), arrived)
                raise
        except Halt as halted:
            return Answer(halted.response)
        except BaseException as error:
            request.error = None
            return self._rescue(program, exchange, error)

    def _finish(self, exchange: Exchange, answer: Answer, arrived: float) -> Answer:
        """Saves the session if the request has used it, and opens the stream that the answer asks for."""
        request = exchange.request
        changed = None
        if "session" in vars(request):
            is_secure = request.headers.get("x-forwarded-proto") == "https"
            changed = exchange.context.session_cookie().save(request.session, answer, is_secure=is_secure)
        content = answer.content
        if content is not None and isinstance(content, (Feed, Joining)) and request.method != "HEAD":
            self._open_stream(exchange, answer, content)
        if changed:  # after the stream has opened, since a join that is refused leaves the session as it was
            self._revoker.change(exchange.context.session_cookie().id, request.session, changed, self.worker.now())
        if exchange.stream and "session" in vars(request):
            self._revoker.admit(exchange.context.session_cookie().id, request.session, exchange.stream, arrived)
        return answer

    def _open_stream(self, exchange: Exchange, answer: Answer, source: Feed | Joining) -> None:
        stream: Stream
        if isinstance(source, Feed):
            stream = PageViewer(self._is_developer(exchange.request)) if source.view else Viewer()
            source.add(stream)
        else:
            stream = self._join(exchange, answer, source)
        self.worker.objects.broadcaster.add(stream)
        exchange.stream = stream

    def _join(self, exchange: Exchange, answer: Answer, joining: Joining) -> Stream:
        request = exchange.request
        route = exchange.context.route
        if route is None or route.csrf:
            refuse_cross_origin(request, even_safe=True)
        address = joining.address
        clients = hosting_worker(address, "join").clients
        if "websocket" in header_list(request.headers.get("upgrade", "").lower()):
            answer.content = accept_websocket(exchange, answer, joining.protocol)
            answer.status = 101
            member = WebSocket(joining.state, self.worker.program.app.max_body, clients.report).member
        else:
            member = Member(EventStream(), joining.state)
        clients.join(address.name, address.create, member)
        return member.stream

    def _rescue(self, program: Program, exchange: Exchange, error: BaseException) -> Answer:
        """The answer to an error. A fault of the code is logged, and goes to the @app.error handler."""
        request = exchange.request
        if isinstance(error, Error) and error.status != 500:
            return _refusal(request, error)
        route = exchange.context.route
        where = f", in the route at {file_and_line(*route.place)}" if route else ""
        log_failure(error, f"{request.method} {request.path} failed{where}")
        handler = program.app.handlers.get(500)
        if handler and request.error is None:
            request.error = error
            try:
                return _handle_error(handler, request, 500)
            except BaseException as second:
                return self._rescue(program, exchange, second)
        return Answer(plain_response(500, "", error))

    def _dispatch(self, program: Program, exchange: Exchange) -> object:
        """Gives whatever the filter or the route returned, or the answer for a static file."""
        request = exchange.request
        context = exchange.context
        allowed: set[str] = set()
        verb = "GET" if request.method == "HEAD" else request.method
        route, values = program.router.match(verb, context.segments, allowed) or (None, [])
        context.route = route
        context.values = values
        # A live page that is already open asks for its stream at its own address.
        is_refresh = route is not None and route.live and request.headers.get("accept") == "text/event-stream"
        shown = None
        if is_refresh:
            self.worker.timeline.hide_calls()
            shown = take_page_stamp(context)
        if verb != "GET" and (route is None or route.csrf):
            refuse_cross_origin(request)
        for before in program.app.filters:
            if (result := before(request)) is not None:
                return result
        # A file such as /style.css wins over a route such as /:name.
        may_be_file = verb == "GET" and (route is None or (values and "." in context.segments[-1]))
        if may_be_file and program.app.root:
            answer = static_file(program.app.root / "public", exchange, self.worker.folder)
            if answer:
                return answer
        if route is None:
            if not allowed:
                raise NotFound(f"No route answers {verb} {request.path}, and public/ has no such file.")
            verbs = ", ".join(sorted(allowed | ({"HEAD"} if "GET" in allowed else set())))
            cause = Error(f"No route answers {verb} {request.path}, which takes only {verbs}.")
            return plain_response(405, "", cause, allow=verbs)
        has_ended = dict.get(request.headers, "last-event-id") == "ended"  # see `_ENDED` in protocols.py
        if has_ended and "event-stream" in request.headers.get("accept", ""):
            return None
        return route.handler(request) if route.handler else self._object_route(program, route, request, shown)

    def _object_route(self, program: Program, route: Route, request: Request, shown: str | None) -> Response:
        """`shown` is the stamp of the open page that asks for its stream, if that is what the request is."""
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
            address = Address(program.classes[cls.__name__].interface, object_id(id), route.create)
        except BadInput as bad:
            raise NotFound(str(bad)) from None
        args: list[Json] = []
        if method.labels:
            codec = method.types.parameter(0)
            args = [codec.write_form(params) if codec else Fields(params.items())]
        stamp = page_stamp(request, address.name, args) if route.live else ""
        if shown is not None:
            refuse_anothers_page(shown, stamp)
            return watch_response(Address(address.interface, address.id, create=False), method.name, args, route.view)
        try:
            result = self.worker.call(address.name, method.name, args, route.create)
        except RemoteError as error:  # a field that the client left out is a 400 here too
            raise error.__cause__ if isinstance(error.__cause__, MissingField) else error  # noqa: B904
        if route.redirect is not None:
            return redirect(self._fill(route.redirect, method, result if isinstance(result, dict) else {}, params))
        if result is None:
            missing = NotFound(f"{method.title} returned None, which means that there is no such page. Return a dict.")
            blame(missing, [(*method.place(), "")])
            raise missing
        if not isinstance(result, dict):
            raise Error(f"{method.title} answers a view= route, so it returns a dict or None, not {result!r}.")
        response = Response(program.views.render(route.view or "", result, method.title))
        if route.live:
            add_script(response, LIVE_SCRIPT, {"stamp": stamp})
        return response

    @staticmethod
    def _fill(pattern: str, method: Method, result: Mapping[str, object], params: Mapping[str, str]) -> str:
        def fill(placeholder: re.Match[str]) -> str:
            value = result.get(placeholder[1])
            if value is None:
                value = params.get(placeholder[1])
            if value is None:
                lack = f"which neither {method.title} nor the params gave"
                raise Error(f"redirect={pattern!r} needs {placeholder[0]}, {lack}.")
            return quote(str(value), safe="")

        return re.sub("^/+", "/", _PLACEHOLDER.sub(fill, pattern))  # "//x" would be another site


def _answer_from(source: Callable[[*Ts], object], *args: *Ts, default_status: int | None = None) -> Answer:
    """Calls users' code, and makes an answer of what it returns or halts with."""
    try:
        result = source(*args)
    except Halt as halted:
        result = halted.response
    if isinstance(result, Response):
        answer = Answer(result, default_status)
        answer.headers = Headers(answer.headers)  # other requests may share the response
        _check_head(answer)
        return answer
    return result if type(result) is Answer else Answer(Response(result), default_status)


def _handle_error(handler: Callable[..., object], request: Request, status: int) -> Answer:
    """Runs an @app.not_found, @app.rejected or @app.error handler. The last two may take the error too."""
    if takes_arguments(handler, 1):
        return _answer_from(handler, request, default_status=status)
    return _answer_from(handler, request, request.error, default_status=status)


def _refusal(request: Request, error: Error) -> Answer:
    """The answer to an error that is no fault of the code, and so has a status of its own."""
    if isinstance(error, Reject) and not isinstance(error.reason, str):
        reason = reason_of(error)
        answer = Answer(Response({"reason": reason}, 422))
        answer.notice = Notice(json.dumps(reason, indent=2, ensure_ascii=False), error)
        return answer
    if isinstance(error, Suspended | RemoteError):  # their messages are for the developer
        logger.warning("%s %s: %s", request.method, request.path, error)
        text = "The object is suspended." if error.status == 409 else ""
    else:
        text = str(error)
    return Answer(plain_response(error.status, text, error))


def _check_head(answer: Answer) -> None:
    if not isinstance(answer.status, int) or not 200 <= answer.status <= 599:
        raise ValueError(f"A response's status is a number from 200 to 599, not {answer.status!r}.")
    for name, value in answer.headers.items():
        _check_header(name, str(value))
    for cookie in answer.cookies:
        _check_header("set-cookie", str(cookie))


@functools.lru_cache(maxsize=256)
def _check_header(name: str, value: str) -> None:
    if not HEADER_TOKEN.fullmatch(name) or CONTROL_CHARACTER.search(value):
        raise BadInput(f"The response's header {name!r} has a newline or another character that a header cannot hold.")
