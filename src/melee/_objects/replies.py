"""How a message or an operation has ended, as a `then`, a `failed` or the caller of `melee.send` is told."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal

from .._base import T, seen_by_users
from .._turns import StoredReply


@seen_by_users
class _Unknown:
    def __repr__(self) -> str:
        return "melee.UNKNOWN"


UNKNOWN: Any = _Unknown()
"""The result of an at-most-once operation that may or may not have run."""


@dataclass(frozen=True)
class Accepted(Generic[T]):
    """The message was applied, and its method returned `value`."""

    value: T
    status: Literal["Accepted"] = "Accepted"


@dataclass(frozen=True)
class Rejected:
    """The message's method raised `Reject(reason)`."""

    reason: Any
    status: Literal["Rejected"] = "Rejected"


@dataclass(frozen=True)
class Unapplied:
    """The message has no reply: its object is suspended or absent, or its request id stands for another."""

    status: Literal["Suspended", "NotFound", "Reused"]


Reply = Accepted[T] | Rejected | Unapplied


def reply_from(stored: StoredReply) -> Reply[Any]:
    kinds: dict[str, Callable[..., Reply[object]]] = {"Accepted": Accepted, "Rejected": Rejected}
    return kinds.get(stored["status"], Unapplied)(**stored)


@seen_by_users
class ErrorText(str):
    """What `failed` is given: the error as a line of text, with its class's name and the reason of a `Reject`."""

    remote_class: str
    reason: Any
