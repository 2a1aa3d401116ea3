"""Whose fault a step's failure is, and how the failure is told to a caller and to the log."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from .._base import (
    BadInput,
    Json,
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
)
from .._storage import Message
from .._turns import StoredReply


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
    remote.__cause__ = error
    remote.status = error.status if isinstance(error, NotFound | Suspended) else 500
    return remote


def reason_of(reject: Reject) -> Json:
    """The reason as it can be stored or sent. One that is not JSON, or is too large, becomes a string."""
    try:
        reason: Json = cross(reject.reason, "reason")
        encode_value(reason)  # this refuses a string past the limit, which `cross` does not measure
        return reason
    except TypeError:
        return str(reject.reason)
    except BadInput as too_large:
        return str(too_large)


@seen_by_users
class DownstreamOutage(Outage):
    """An outage that came to a step from something that it called, and not from its own object."""


def warn_unheard(job: Message, reply: StoredReply) -> None:
    """Says that a message came to nothing, when it has no `then` to hear that."""
    if job.wants_reply:
        return
    if job.signed_by is None and "reason" in reply:  # it is itself a `then` or a `failed`
        what = f"{job.object} -> {job.method} raised Reject ({str(reply['reason'])[:200]})"
        logger.warning("%s. It was rolled back, and the outcome that it was given is dropped.", printable(what))
    else:
        outcome = f"was rejected ({str(reply['reason'])[:200]})" if "reason" in reply else "found no such object"
        what = f"The message {job.method} from {job.sender or job.object} to {job.object} {outcome}"
        logger.warning("%s, and has no then= to hear of it.", printable(what))
