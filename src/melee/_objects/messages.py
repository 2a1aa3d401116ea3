"""`melee.send` and `melee.read`, and what a firing, an operation and a consumer may ask or are given.

These ask the host or the running step, and keep nothing themselves.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from .._base import DAY, Error, T, Ts, as_seconds, checked_text
from .._storage import Timer
from .._turns import OperationRun, SentMessage, running_operation, this_thread
from .durable import Durable, addressee
from .handles import address_of, query_host
from .replies import Accepted, Reply, reply_from
from .step import Step

FOREVER = math.inf
"""As `keep=`, a reply that never expires."""


def send(
    method: Callable[[*Ts], T],
    *args: *Ts,
    request_id: str,
    sender: str | None = None,
    keep: float | timedelta = DAY,
) -> Reply[T]:
    """Applies a message once. For `keep` seconds, a retry by the same sender gets the stored reply."""
    address, receiver = addressee(method, "melee.send")
    arguments = receiver.arguments(args)
    if keep != FOREVER and as_seconds(keep, "keep") < 0:
        raise ValueError(f"keep= is how long the reply is kept, so it cannot be {keep}.")
    message: SentMessage = {
        "method": receiver.name,
        "args": arguments,
        "create": address.create,
        "sender": None if sender is None else checked_text(sender, "A sender"),
        "request_id": checked_text(request_id, "A request id"),
        "keep": None if keep == FOREVER else as_seconds(keep, "keep"),
    }
    stored_reply = address.ask(lambda host: host.send(address.name, message))
    reply = reply_from(stored_reply)
    codec = receiver.types.result
    return Accepted(codec.read(reply.value)) if codec and isinstance(reply, Accepted) else reply


def _innermost_step() -> Step | None:
    lease = this_thread.lease
    steps = [each for each in lease.transactions if isinstance(each, Step)] if lease else []
    return steps[-1] if steps else None


def sender() -> str | None:
    """Inside a message's step, who sent it: the `sender=` of `melee.send`, or an object as "Class/id"."""
    step = _innermost_step()
    return step.sender if step else None


def scheduled_at() -> float | None:
    """Inside a timer's firing, the time that it was set for, however late it runs. Elsewhere it is None."""
    step = _innermost_step()
    return step.job.scheduled_at if step and isinstance(step.job, Timer) else None


def _current_run(asker: str) -> OperationRun:
    if (run := running_operation.get()) is None:
        raise Error(f"{asker}() is for use inside an @operation that outbox.start has started.")
    return run


def idempotency_key() -> str:
    """Inside an operation, a key that stays the same through its retries and through crashes."""
    return _current_run("idempotency_key").idempotency_key


def attempt() -> int:
    """Inside an operation, which run this is. It counts from 1, through retries and restarts."""
    return _current_run("attempt").attempt


def cancelled() -> bool:
    """Inside an operation, whether this attempt has been dropped or has timed out, so that its result is ignored."""
    return _current_run("cancelled").is_cancelled()


class Retry(Error):
    """Raised by an operation, it uses one of the retries, and `after` takes the place of the usual wait."""

    def __init__(self, after: float | timedelta | None = None) -> None:
        super().__init__(after)
        self.after = None if after is None else as_seconds(after, "after")
        if self.after is not None and self.after < 0:
            raise ValueError(f"after= is the wait until the next try, so it cannot be {after}.")

    def __str__(self) -> str:
        return "The operation asked for another try" + ("." if self.after is None else f" in {self.after:g} s.")


def read(handle: Durable) -> Any:
    """An object's stored projection, without loading it, or None if there is no such object."""
    address = address_of(handle)
    if address is None:
        raise TypeError(f'melee.read takes a handle, as in Ride.get("r1"), not {handle!r}.')
    return query_host(address.interface.name, {"id": address.id})


@dataclass(frozen=True)
class Entry:
    """What a consumer is given: a published value, the object that published it, and when."""

    topic: str
    value: Any
    class_name: str
    id: str
    at: float
