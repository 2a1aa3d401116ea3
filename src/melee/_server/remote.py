"""Stands in for a worker that is in another process, and defines how the two talk.

The operator's calls, from another process. Any client can POST /_melee/NAME, with the arguments as a JSON object and
the owner's token. melee's own clients upgrade a connection to a *line*, which costs a third as much for each call.

On a line, each question is one line of JSON, and so is its answer. A host that stops says goodbye on each line, which
tells the client that whatever it asked last was not begun. A call that may have run is never sent again.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, cast

from .._base import (
    MAX_NESTING,
    AnyDict,
    BadInput,
    Defect,
    Error,
    NotFound,
    Outage,
    Reject,
    RemoteError,
    Suspended,
    UnfitResult,
    cross,
    descriptor_limit,
    dumps,
    encode_value,
    is_readable,
    loads,
    parse_json,
    python_clocks,
    socket,
)
from .._objects import Program, ProgramHost
from .._operator import CALLS, BadArguments, is_timed_call
from .._storage import AppDatabase, Folder, describe_owner
from .._turns import Close, Outgoing, Question, SentMessage, Stream, unregister_host
from .._web import ClientExchange, Request, Response, plain_response
from .._worker import as_remote, reason_of

RPC_PATH, GOODBYE = "/_melee/line", b"null\n"
SWITCHED = b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: melee-calls\r\n\r\n"
HANDOVER_SECONDS = 10.0  # that a call waits while there is no host
ANSWER_STATUS = {
    "Resumed": 200,
    "Discarded": 200,
    "NotDiscarded": 409,
    "StillSuspended": 409,
    "NotSuspended": 409,
    "NotFound": 404,
}
_CROSSING_ERRORS: dict[str, Callable[..., Error]] = {
    kind.__name__.lstrip("_"): kind
    for kind in (Reject, NotFound, Suspended, Defect, RemoteError, UnfitResult, Outage, BadInput, BadArguments)
}


def serve_call(run: Callable[[str, AnyDict], Any], name: str, request: Request) -> Response:
    try:
        if name not in CALLS:
            raise BadInput(f"There is no call {name!r}. The calls are: {', '.join(sorted(CALLS))}.", 404)
        if request.method != "POST":
            return plain_response(405, allow="POST")
        arguments = parse_json(request.body or b"{}", "The body", MAX_NESTING + 3)
        if not isinstance(arguments, dict):
            raise BadInput(f"The body is a JSON object of the arguments of {name}.")
        result = run(name, arguments)
    except Exception as error:
        return error_reply(error)
    status = ANSWER_STATUS[result["answer"]] if name in ("resume", "discard") else 200
    status = 404 if name == "inspect" and result is None else status
    return Response(dumps(result).encode(), status, {"content-type": "application/json"})


def error_facts(error: BaseException) -> tuple[AnyDict, int]:
    """An error as JSON, and its status."""
    known = error if isinstance(error, Error) else cast(Error, as_remote(error))
    arguments = [reason_of(known) if isinstance(known, Reject) else str(known)]
    if isinstance(known, RemoteError):
        arguments = [known.remote_class, known.message, known.traceback]
    kind = next((kind for kind in type(known).__mro__ if kind in _CROSSING_ERRORS.values()), type(known))
    facts = {"error": kind.__name__.lstrip("_"), "message": str(known), "args": arguments}
    if isinstance(known, Reject) and type(known) is not Reject:
        facts |= _subclass_facts(known)
    return facts, known.status


def _subclass_facts(reject: Reject) -> AnyDict:
    """The names of a refusal's own classes, the nearest first, and those of its attributes that are JSON."""
    classes = [kind for kind in type(reject).__mro__ if issubclass(kind, Reject) and kind is not Reject]
    attributes = {}
    for name in vars(reject).keys() - {"reason"}:
        with contextlib.suppress(TypeError, BadInput):
            attributes[name] = cross(vars(reject)[name], name)
    return {"classes": [[kind.__module__, kind.__qualname__] for kind in classes], "attributes": attributes}


def _reject_class(module: str, name: str) -> type[Reject] | None:
    """A subclass of Reject that this process has. Either process may know its module as `__main__`."""
    kinds = [Reject]
    for kind in kinds:
        kinds += kind.__subclasses__()
    named = [kind for kind in reversed(kinds) if kind.__qualname__ == name]  # the newest first, as after a reload
    exact = (kind for kind in named if kind.__module__ == module)
    scripts = (kind for kind in named if "__main__" in (module, kind.__module__))
    return next(itertools.chain(exact, scripts), None)


def _error_from(facts: AnyDict) -> Error:
    """The error that another process has described."""
    for kind in filter(None, itertools.starmap(_reject_class, facts.get("classes", ()))):
        error: Error = kind.__new__(kind)  # its own __init__ may take other arguments
        Reject.__init__(cast(Reject, error), *facts["args"])
        vars(error).update(facts["attributes"])
        break
    else:
        error = _CROSSING_ERRORS.get(facts["error"], Error)(*facts["args"])
    error.status = facts["status"]
    return error


def error_reply(error: BaseException) -> Response:
    return Response(*error_facts(error), {"melee-error": "true"})


def receive_lines(sock: socket.socket) -> bytes:
    """Whole lines, or nothing if the other end has gone."""
    parts = [sock.recv(2**16)]
    while parts[-1] and not parts[-1].endswith(b"\n"):
        parts.append(sock.recv(2**20))
    return b"".join(parts) if parts[-1] else b""


def shut_socket(sock: socket.socket, how: int) -> None:
    with contextlib.suppress(OSError):
        sock.shutdown(how)


class Remote(ProgramHost):
    """Stands in for the worker that owns a data folder. A thread owns the line that it has popped from `_idle`."""

    def __init__(self, folder: Folder, program: Program) -> None:
        super().__init__(lambda: python_clocks.real_time() + self._ahead())
        self.folder, self.program = folder, program
        self._announced: tuple[object, float] = (None, 0.0)  # the lock file as last seen, and how far ahead it said
        self.app_db = AppDatabase(self, folder)
        owner = folder.owner() or {}
        # This process may migrate app.db, unless `melee dev` is serving: that holds drafts back, and backs up first.
        if owner.get("role") != "melee dev" or "port" not in owner:
            self.app_db.schema = program.schema
        self.expects_host = False  # whether a call waits if there is no host, since another is likely to take over
        self._idle: list[tuple[socket.socket, AnyDict]] = []  # each with the owner that it leads to
        self._watching: set[socket.socket] = set()  # any thread adds and discards, so it is copied to be iterated
        self._room = self._room_for_calls()

    @staticmethod
    def _room_for_calls() -> threading.Semaphore:
        """Each call under way takes a descriptor at both ends, so further callers wait."""
        return threading.Semaphore(descriptor_limit() // 4)

    def _ahead(self) -> float:
        """How far `melee dev` has moved its clock."""
        if (text := self.folder.announcement()) != self._announced[0]:
            with contextlib.suppress(ValueError):  # it is being written
                self._announced = text, json.loads(text.strip() or "{}").get("ahead", 0.0)
        return self._announced[1]

    def is_off_real_time(self) -> bool:
        return bool(self._ahead())

    def call(self, name: str, method: str, args: list[Any], create: bool) -> Any:
        class_name, _, id = name.partition("/")
        return self.ask("call", {"cls": class_name, "id": id, "method": method, "args": args, "create": create})

    def send(self, name: str, message: SentMessage) -> Any:
        class_name, _, id = name.partition("/")
        return dict(self.ask("send", {"cls": class_name, "id": id, "message": message}))

    def query(self, class_name: str, question: Question) -> Any:
        return self.ask("query", {"cls": class_name, "question": question})

    def ask(self, name: str, arguments: Mapping[str, object], *, waits: bool = True) -> Any:
        with self._room:
            sock, owner, answer, rest = self._exchange(name, arguments, waits)
            # A line is not reused after an outage, since the host's thread for it may be stuck.
            if rest or answer.get("error") == "Outage" or len(self._idle) >= 64 or self.closed:
                sock.close()
            else:
                self._idle.append((sock, owner))
        return self._unwrap(answer)

    @staticmethod
    def _unwrap(answer: AnyDict) -> Any:
        if "error" not in answer:
            return answer["result"]
        raise _error_from(answer)

    def _exchange(
        self, name: str, arguments: Mapping[str, object], waits: bool
    ) -> tuple[socket.socket, AnyDict, AnyDict, bytes]:
        """Asks until a host takes the question. Gives the line, its owner, the answer, and what came after that."""
        question, started = f"{encode_value([name, arguments])}\n".encode(), time.monotonic()
        while True:
            sock, owner = self._line(started, waits)
            received = GOODBYE  # a question that was not sent whole cannot have run, so it is safe to ask again
            try:
                timeout = owner["timeout"] + 10 if is_timed_call(name) else None
                if sock.gettimeout() != timeout:
                    sock.settimeout(timeout)
                with contextlib.suppress(OSError):
                    sock.sendall(question)
                    received = b""
                    received = receive_lines(sock)
            except BaseException:
                sock.close()
                raise
            if received and received != GOODBYE:
                answer, _, rest = received.partition(b"\n")
                return sock, owner, loads(answer.decode())[0], rest
            sock.close()
            if not received:
                problem = "The worker went away before it answered. The call may or may not have run."
                raise Outage("WorkerError", problem)

    def _line(self, started: float, waits: bool) -> tuple[socket.socket, AnyDict]:
        """A kept line that is still good, or else a new one to whoever hosts the objects now, or next."""
        with contextlib.suppress(IndexError):  # an idle line that is readable has been closed by its host
            while is_readable((line := self._idle.pop())[0]):
                line[0].close()
            return line
        last_seen = time.monotonic() if self.expects_host else -math.inf
        while not self.closed:
            problem = self._why_no_host()
            if owner := self.folder.owner():
                last_seen, problem = time.monotonic(), f"{describe_owner(owner)} owns the data, and takes no calls."
                with contextlib.suppress(OSError):  # it is starting or stopping
                    if "port" in owner:
                        return self._dial(owner), owner
            if not waits or time.monotonic() > min(last_seen + HANDOVER_SECONDS, started + 3 * HANDOVER_SECONDS):
                raise Outage("WorkerError", problem)
            time.sleep(0.01)
        raise Outage("WorkerError", self.closed)

    def _why_no_host(self) -> str:
        return f"No worker owns {self.folder.path}. Start one with `melee worker`."

    def _dial(self, owner: AnyDict) -> socket.socket:
        headers = {"Host": "localhost", "Connection": "upgrade", "Upgrade": "melee-calls"}
        request = ClientExchange("GET", RPC_PATH, headers | {"Authorization": f"Bearer {owner['token']}"}, b"").sent
        with contextlib.ExitStack() as undo:
            sock = undo.enter_context(socket.create_connection((owner["host"], owner["port"]), 10))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.sendall(request)
            if (reply := sock.recv(2**16)).startswith(b"HTTP/1.1 404"):
                raise Outage("WorkerError", f"{describe_owner(owner)} runs an earlier melee. Restart it.")
            if reply != SWITCHED:
                raise ConnectionRefusedError
            undo.pop_all()
        self.expects_host = self.folder.last_host()["is_embedded"]
        return sock

    def subscribe(self, viewer: Stream, name: str, method: str, args: list[Any], create: bool) -> None:
        arguments = {"name": name, "method": method, "args": args, "create": create}
        sock, _, answer, rest = self._exchange("watch", arguments, waits=True)

        def follow(received: bytes) -> None:
            with sock, contextlib.suppress(OSError):
                while received := received or receive_lines(sock):
                    for result, close in filter(None, map(json.loads, received.splitlines())):
                        viewer.deliver([Outgoing(result)] * bool(result) + ([Close(*close)] if close else []))
                    received = b""
            self._watching.discard(sock)
            viewer.deliver([Close(1001)])

        if "error" in answer:
            sock.close()
            self._unwrap(answer)
        sock.settimeout(None)
        self._watching.add(sock)
        viewer.when_closed(functools.partial(shut_socket, sock, socket.SHUT_RDWR))
        threading.Thread(target=follow, args=(rest,), name="melee watch", daemon=True).start()

    def close(self) -> None:
        unregister_host(self)
        self.closed = "The app has been closed."
        for sock in self._watching.copy():
            shut_socket(sock, socket.SHUT_RDWR)
        self._hang_up()
        self.app_db.close()

    def _hang_up(self) -> None:
        idle, self._idle = self._idle, []
        for sock, _ in idle:
            sock.close()

    def mend_interrupt(self) -> None:
        super().mend_interrupt()
        self.app_db.mend_interrupt()

    def forked(self) -> None:
        while self._watching:
            self._watching.pop().close()
        self._room = self._room_for_calls()
        self._hang_up()
        self.app_db.forked()
