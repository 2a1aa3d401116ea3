"""Runs one request on the pool, under a lease.

A request is answered exactly once: by its own thread, or by the thread that cancels its lease. No answer goes out
before every commit that the request may have seen is on disk.
"""

from __future__ import annotations

import functools
import threading
import time
from typing import Protocol

from .._base import Error, Outage, blame, headline_of, logger
from .._operator import is_timed_call
from .._turns import Lease
from .._web import Answer, Exchange, PageViewer, plain_response
from .core import ServerCore
from .rpc_protocol import error_reply


class Requester(Protocol):
    """The connection that a request came on."""

    lease: Lease | None

    def respond(self, exchange: Exchange, answer: Answer) -> None: ...


class Handling:
    """One request, from the pool to its connection. Whoever takes `_answered` sends the answer."""

    __slots__ = ("_answered", "_connection", "_exchange", "_lease", "_server", "_started")

    def __init__(self, server: ServerCore, connection: Requester, exchange: Exchange) -> None:
        self._server = server
        self._connection = connection
        self._exchange = exchange
        self._started = time.perf_counter()
        self._answered = threading.Lock()

    def run(self) -> None:
        server = self._server
        if not server.is_open.is_set():
            server.is_open.wait()
        request = self._exchange.request
        path = request.path
        is_timed = not path.startswith("/_melee/") or is_timed_call(path.removeprefix("/_melee/"))
        worker = server.gateway.worker
        self._lease = lease = Lease(worker, server.timeout if is_timed else None, self._fail)
        self._connection.lease = lease
        timeline = worker.timeline
        if timeline.is_kept:
            timeline.begin_request(lease, request.method, path)
        try:
            with lease:
                answer = server.gateway.respond(self._exchange)
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            lease.on_cancel = None  # the connection keeps the lease, which must not keep the request
        if lease.cancellation:
            self._fail(lease.cancellation.error())
            answer.close()
        elif server.pool.tasks:  # behind the requests that are queued, so that they all share a sync
            server.pool.submit(functools.partial(self._finish, answer))
        else:
            self._finish(answer)

    def _finish(self, answer: Answer) -> None:
        """Answers, once every commit that the request may have seen is on disk."""
        try:
            if self._lease.seen:
                self._lease.sync()
        except Outage as outage:
            self._fail(outage)
            return answer.close()
        self._send(answer)

    def _fail(self, error: BaseException) -> None:
        exchange = self._exchange
        if exchange.stream:
            exchange.stream.drop()
        if self._answered.locked():
            return
        request = exchange.request
        gateway = self._server.gateway
        logger.error("%s %s: %s", request.method, request.path, headline_of(error))
        if gateway.has_token(request):
            return self._send(Answer(error_reply(error)))
        status = error.status if isinstance(error, Error) else 500
        if isinstance(error, Outage) and status == 504 and self._lease.cancellation:
            blame(error, self._lease.cancellation.stuck_at)
        text = "The request took too long: Gateway Timeout." if status == 504 else ""
        answer = Answer(plain_response(status, text, error))
        gateway.adapt_for_browser(exchange, answer)
        self._send(answer)

    def _send(self, answer: Answer) -> None:
        exchange = self._exchange
        if not self._answered.acquire(False):
            return exchange.stream.drop() if exchange.stream else answer.close()
        console = self._server.console
        # Live pages are not logged, since a browser with many of them open has most connect twice a second.
        if console and exchange.context.segments[0] != "_melee" and not isinstance(exchange.stream, PageViewer):
            console.request(exchange.request, answer.status, time.perf_counter() - self._started)
        self._connection.respond(exchange, answer)
