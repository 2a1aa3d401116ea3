"""Whose fault a step's failure is, and how it is told to a caller, a suspension and the log.

It also finds the stored work that would fail because the code no longer fits it.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, cast

from .._base import (
    AnyDict,
    BadInput,
    Defect,
    NotFound,
    Outage,
    Reject,
    RemoteError,
    Suspended,
    Ts,
    check_value,
    class_name_of,
    cross,
    encode_value,
    is_ctrl_c,
    logger,
    message_of,
    printable,
    seen_by_users,
    shlex,
)
from .._objects import BuiltClass, Program, signature_of, takes_arguments
from .._storage import ON_TIMER, Job, StoreView
from .loaded import LoadedObject


def is_codes_fault(error: BaseException) -> bool:
    """Whatever users' code raises is its own failure, SystemExit and the like included."""
    return not isinstance(error, Outage) and not is_ctrl_c(error)


def failure_of(work: Callable[[*Ts], object], *args: *Ts) -> BaseException | None:
    """Runs users' code, and gives its own failure, if it has one. An outage or a Ctrl-C is raised."""
    try:
        work(*args)
    except BaseException as error:
        if not is_codes_fault(error):
            raise
        return error
    return None


def as_remote(error: BaseException) -> BaseException:
    """What the caller gets when a step raises."""
    if isinstance(error, Reject):
        try:
            with contextlib.suppress(TypeError):  # a reason need not be JSON until it leaves the process
                check_value(error.reason, "The reason of a Reject")
        except BadInput as too_large:
            error = too_large.with_traceback(error.__traceback__)
            error.__suppress_context__ = True
    if isinstance(error, Reject | RemoteError) or is_ctrl_c(error):
        return error
    remote = RemoteError(class_name_of(error), message_of(error))
    remote.__cause__, remote.status = error, error.status if isinstance(error, NotFound | Suspended) else 500
    return remote


def reason_of(reject: Reject) -> Any:
    try:
        encode_value(reason := cross(reject.reason, "reason"))  # which measures a lone string too
        return reason
    except TypeError:
        return str(reject.reason)
    except BadInput as too_large:
        return str(too_large)


@seen_by_users
class DownstreamOutage(Outage):
    """An outage that came to a step from something that it called, and not from its own object."""


def message_facts(job: Job) -> AnyDict:
    kind = "Inbound" if job.is_inbound else "Internal"
    return {"type": "Message", "kind": kind, "method": job.method}


def warn_unheard(job: Job, reply: AnyDict) -> None:
    """Says that a message came to nothing, when it has no `then` to hear that."""
    if "receipt" not in job.body and not job.reply_to:
        outcome = f"was rejected ({str(reply['reason'])[:200]})" if "reason" in reply else "found no such object"
        what = f"The message {job.body['method']} from {job.sender or job.object} to {job.object} {outcome}"
        logger.warning("%s, and has no then= to hear of it.", printable(what))


def command_for(command: str, obj: LoadedObject) -> str:
    return f"melee {command} {obj.turn.class_name} {'-- ' * obj.id.startswith('--')}{shlex.quote(obj.id)}"


def describe_on(on: AnyDict) -> str:
    if on["type"] == "Message":
        return f"the {on['kind'].lower()} message {on['method']}"
    return f"the operation under {on['key']!r}" if on["type"] == "Operation" else "its activation"


def refuse_unfit_work(program: Program, store: StoreView, name: str | None, but: int | None = None) -> None:
    """Raises unless the code has each method and operation that stored work names, and they take its arguments.

    It looks at the work of one object, except the job `but`, or with None at that of all the program's classes.
    """
    class_of = "substr({0}, 1, instr({0}, '/') - 1)".format
    mine = "(object = ?1 AND (queue <> 'inbox' OR sender IS NULL)) OR (sender = ?1 AND sender <> object)"
    sql = f"""SELECT DISTINCT {class_of("coalesce(receiver, object)")}, {class_of("coalesce(sender, object)")},
        coalesce(json_array_length(body, '$.args'), 0) + (coalesce(body -> 'reply', body -> 'unknown') NOT NULL),
        body ->> 'method', body ->> 'operation', body ->> 'then', body ->> 'failed',
        iif(sender = coalesce(?1, sender), reply_to, NULL)
        FROM jobs WHERE ({mine if name else "TRUE"}) AND seq IS NOT ?2"""
    for receiver, sender, count, method, operation, then, failed, reply_to in store.scan(sql, name, but):
        calls = [(receiver, method, count), (receiver, then, count + 1), (receiver, failed, count + 1)]
        for stored_class, called, given in [*calls, (sender, reply_to, 1)]:
            class_name = program.current_name(stored_class)
            if called and (name or class_name in program.classes):
                _refuse_unfit_call(program.class_named(class_name), called, given)
        if operation and (name or program.current_name(receiver) in program.classes):
            if operation not in program.operations:
                raise Defect(f"Stored work names the operation {operation}, which the code does not have.")
            signature = cast(Any, program.operations[operation]).melee_operation.signature
            try:
                signature.bind(*[None] * count)
            except TypeError:
                raise _unfit_arguments(f"the operation {operation}", signature, count) from None


def _refuse_unfit_call(built: BuiltClass, name: str, count: int) -> None:
    if name == ON_TIMER and not count and name not in built.handle._methods:  # every class inherits that one
        return
    method = built.method(name, public=False)
    # A decorator that names its own parameters may supply some of the method's, so those are the ones that count.
    outer = signature_of(method.function, follow_wrapped=False).parameters.values()
    passes_on = any(parameter.kind == parameter.VAR_POSITIONAL for parameter in outer)
    if not (method.takes(count) if passes_on else takes_arguments(method.function, 1 + count)):
        raise _unfit_arguments(method.title, method.signature, count)


def _unfit_arguments(title: str, signature: inspect.Signature, count: int) -> Defect:
    return Defect(
        f"Stored work gives {count} argument{'s' * (count != 1)} to {title}({', '.join(signature.parameters)}), "
        "whose parameters have changed. Keep the old ones, and give any new one a default, until that work is done."
    )
