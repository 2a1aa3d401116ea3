"""Decides who gets to the site, the operator's calls and the development pages."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Literal

from .._base import MAX_VALUE, BadInput, BuildError, Fault, Json, hmac, ipaddress
from .._inspector import Inspector
from .._operator import CALLS, DataBrowser, Operator
from .._web import (
    Answer,
    Edition,
    Exchange,
    Request,
    Response,
    Site,
    add_developers_script,
    answer_about_trouble,
    developers_script,
    plain_response,
    show_as_page,
)
from .._worker import Owner
from .rpc_protocol import RPC_PATH, serve_call

_FORWARDING = re.compile(r"forwarded|x-forwarded-.*|x-real-ip|x-original-.*|via|cf-connecting-ip|true-client-ip")


@functools.lru_cache(maxsize=64)
def _host_kind(host: str, allowed: frozenset[str]) -> Literal["loopback", "allowed", None]:
    """None for a name that is not allowed. Anyone can point a name of theirs at this machine (DNS rebinding)."""
    match = re.fullmatch(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::[0-9]*)?", host.lower())
    name = (match[1] or match[2]) if match else ""
    if name == "localhost" or name.endswith(".localhost"):
        return "loopback"
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(name)
        return "loopback" if (getattr(address, "ipv4_mapped", None) or address).is_loopback else "allowed"
    return "allowed" if name and name in allowed else None


@functools.lru_cache(maxsize=64)
def _is_direct(client: str, host: str, *header_names: str) -> bool:
    """Whether a request is from this machine, and not through a tunnel or a proxy."""
    names = f"[{client}]" if ":" in client else client, host
    is_local = all(_host_kind(name, frozenset()) == "loopback" for name in names)
    return is_local and not any(map(_FORWARDING.fullmatch, header_names))


Mode = Literal["dev", "serve", "worker"]


class Gateway:
    """The entry to all of HTTP: the server and the sandbox's client give each request to `respond`."""

    def __init__(
        self,
        worker: Owner,
        mode: Mode,
        allow_hosts: Iterable[str] = (),
        hosts_calls: Mapping[str, Callable[[], Json]] | None = None,
    ) -> None:
        self.mode = mode
        self.token = os.urandom(24).hex()
        self.allowed = frozenset(re.sub(r":\d+$", "", host.lower()) for host in allow_hosts)
        self.worker = worker
        self.site = Site(worker, self._is_developer)
        self._inspector = Inspector(worker)
        self.fault: BuildError | None = None  # while the code on disk is broken
        self.drafts: list[Fault] = []  # the migrations that wait for their semicolon
        self.edition = Edition()
        self._hosts_calls = hosts_calls or {}  # further calls, by which `app.open()` hands over
        self._operator = Operator(lambda: self.worker)

    def serve_from(self, worker: Owner) -> None:
        """Goes on with the worker that a restore has made."""
        self.worker = worker
        self.site = Site(worker, self._is_developer)
        self._inspector = Inspector(worker, self._inspector)

    def max_body(self, request: Request) -> int:
        return 2 * MAX_VALUE if self.has_token(request) else self.worker.program.app.max_body

    def has_token(self, request: Request) -> bool:
        given = dict.get(request.headers, "authorization")
        return given is not None and hmac.compare_digest(given.encode(), f"Bearer {self.token}".encode())

    def _is_developer(self, request: Request) -> bool:
        """Whether there is an inspector, and the request is from this machine and not through a tunnel or proxy."""
        headers = request.headers
        return self.worker.timeline.is_kept and _is_direct(request.client, dict.get(headers, "host", ""), *headers)

    def run_call(self, name: str, arguments: Mapping[str, Json]) -> object:
        """One of the operator's calls, for a bearer of the token."""
        if self.fault and name in CALLS and CALLS[name].needs_code:
            raise BuildError(self.fault.faults)
        if name in self._hosts_calls:
            return self._hosts_calls[name]()
        return CALLS[name].run(self._operator, **arguments)

    def respond(self, exchange: Exchange) -> Answer:
        host = dict.get(exchange.request.headers, "host", "localhost")
        edition = self.edition.current  # read first, so that a page that is made during a save is reloaded
        if _host_kind(host, self.allowed) is None:
            advice = "To allow it, start the server with --allow-host."
            answer = Answer(plain_response(403, f"The host {host!r} is not allowed. {advice}"))
        elif exchange.context.segments[0] == "_melee":
            answer = Answer(self._own(exchange.request, "/".join(exchange.context.segments[1:])))
        elif self.mode == "worker":
            answer = Answer(plain_response(404, "This is a melee worker, which serves no pages."))
        elif self.fault:
            answer = Answer(plain_response(500, "", self.fault))
        else:
            answer = self.site.respond(exchange)
        if answer.notice or self.mode == "dev":
            self.adapt_for_browser(exchange, answer, edition)
        return answer

    def adapt_for_browser(self, exchange: Exchange, answer: Answer, edition: str | None = None) -> None:
        """Turns melee's own answer into HTML for a browser, and adds the reload script to a developer's page."""
        request = exchange.request
        notice = answer.notice
        opens_page = dict.get(request.headers, "sec-fetch-dest") in ("document", "iframe")
        if not notice and not opens_page:
            return
        is_developer = self._is_developer(request)
        if notice and ("text/html" in request.headers.get("accept", "") or (is_developer and answer.status == 500)):
            show_as_page(exchange, answer, notice.text, notice.cause if is_developer else None)
        is_whole_page = dict.get(answer.headers, "content-type", "").startswith("text/html") and answer.content is None
        is_apps_page = exchange.context.segments[0] != "_melee"
        if opens_page and is_developer and is_whole_page and (notice or is_apps_page):
            add_developers_script(request, answer, edition or self.edition.current)

    def _own(self, request: Request, name: str) -> Response:
        """The response for /_melee/NAME."""
        if self.has_token(request):
            return serve_call(self.run_call, name, request)
        if name in CALLS or request.path == RPC_PATH:
            challenge = {"www-authenticate": "Bearer"}
            return plain_response(401, "This needs the token in the data folder, as a bearer token.", **challenge)
        if not self._is_developer(request):
            return plain_response(404)
        if name == "version":
            return Response(self.edition.news(), headers={"cache-control": "no-store"})
        if name == "page.js":
            return developers_script()
        if name == "trouble":
            return answer_about_trouble(request, self._operator, DataBrowser(self.worker), self.fault, self.drafts)
        try:
            return self._inspector.respond(request, self.fault)
        except BadInput as bad:
            return plain_response(bad.status, str(bad))
        except Exception as error:
            return plain_response(500, "", error)
