"""How one process runs the operator's calls in another.

Any client can POST /_melee/NAME, with the arguments as a JSON object and the owner's token. melee's own clients upgrade
a connection to an *RPC connection*, which costs a third as much for each call. remote.py is its client's end, and
rpc.py its host's.

There, each question is one line of JSON, `[name, arguments]`, and each answer is one `RpcAnswer`. A host that stops
says goodbye on each connection, which tells the client that whatever it asked last was not begun.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import TypedDict, cast

from .._base import (
    MAX_NESTING,
    BadInput,
    Defect,
    Error,
    Json,
    NotFound,
    Outage,
    Reject,
    RemoteError,
    Suspended,
    UnfitResult,
    cross,
    dumps,
    parse_json,
    socket,
)
from .._operator import CALLS, BadArguments
from .._web import Request, Response, plain_response
from .._worker import as_remote, reason_of

RPC_PATH = "/_melee/line"
SWITCHED = b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: melee-calls\r\n\r\n"
GOODBYE = b"null\n"
_ANSWER_STATUS = {  # of `resume` and `discard` over HTTP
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


class RpcAnswer(TypedDict, total=False):
    """It has either a `result` or an `error`, which comes with the rest. Over HTTP, it is the body of an error."""

    result: Json
    error: str  # a key of `_CROSSING_ERRORS`, or the name of another error
    message: str
    args: list[Json]  # with which to make the error again
    classes: list[list[str]]  # for a subclass of Reject: the module and name of each of its classes, the nearest first
    attributes: dict[str, Json]  # and those of its attributes that are JSON
    status: int


def serve_call(run: Callable[[str, dict[str, Json]], object], name: str, request: Request) -> Response:
    """Answers POST /_melee/NAME."""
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
    return Response(dumps(result).encode(), _status_of(name, result), {"content-type": "application/json"})


def _status_of(name: str, result: object) -> int:
    if name in ("resume", "discard") and isinstance(result, dict):
        return _ANSWER_STATUS[result["answer"]]
    return 404 if name == "inspect" and result is None else 200


def error_reply(error: BaseException) -> Response:
    answer = error_answer(error)
    status = answer.pop("status")
    return Response(answer, status, {"melee-error": "true"})


def error_answer(error: BaseException) -> RpcAnswer:
    """An error as JSON."""
    known = error if isinstance(error, Error) else cast(Error, as_remote(error))
    arguments: list[Json]
    if isinstance(known, RemoteError):
        arguments = [known.remote_class, known.message, known.traceback]
    elif isinstance(known, Reject):
        arguments = [reason_of(known)]
    else:
        arguments = [str(known)]
    kind = next((kind for kind in type(known).__mro__ if kind in _CROSSING_ERRORS.values()), type(known))
    answer = RpcAnswer(error=kind.__name__.lstrip("_"), message=str(known), args=arguments)
    if isinstance(known, Reject) and type(known) is not Reject:
        subclasses = [each for each in type(known).__mro__ if issubclass(each, Reject) and each is not Reject]
        answer["classes"] = [[each.__module__, each.__qualname__] for each in subclasses]
        answer["attributes"] = _json_attributes(known)
    answer["status"] = known.status
    return answer


def _json_attributes(reject: Reject) -> dict[str, Json]:
    attributes = {}
    for name in vars(reject).keys() - {"reason"}:
        with contextlib.suppress(TypeError, BadInput):
            attributes[name] = cross(vars(reject)[name], name)
    return attributes


def _reject_class(module: str, name: str) -> type[Reject] | None:
    """A subclass of Reject that this process has. Either process may know its module as `__main__`."""
    kinds = [Reject]
    for kind in kinds:
        kinds += kind.__subclasses__()
    named = [kind for kind in reversed(kinds) if kind.__qualname__ == name]  # the newest first, as after a reload
    exact = (kind for kind in named if kind.__module__ == module)
    scripts = (kind for kind in named if "__main__" in (module, kind.__module__))
    return next(itertools.chain(exact, scripts), None)


def error_from(answer: RpcAnswer) -> Error:
    """The error that another process has described."""
    known_subclasses = filter(None, itertools.starmap(_reject_class, answer.get("classes", ())))
    error: Error
    if subclass := next(known_subclasses, None):
        error = subclass.__new__(subclass)  # its own __init__ may take other arguments
        Reject.__init__(error, *answer["args"])
        vars(error).update(answer["attributes"])
    else:
        error = _CROSSING_ERRORS.get(answer["error"], Error)(*answer["args"])
    error.status = answer["status"]
    return error


def receive_lines(sock: socket.socket) -> bytes:
    """Whole lines, or nothing if the other end has gone."""
    parts = [sock.recv(2**16)]
    while parts[-1] and not parts[-1].endswith(b"\n"):
        parts.append(sock.recv(2**20))
    return b"".join(parts) if parts[-1] else b""


def shut_socket(sock: socket.socket, how: int) -> None:
    with contextlib.suppress(OSError):
        sock.shutdown(how)
