"""What a handle asks of a host, and what comes back. Each is JSON, since the host may be in another process."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NotRequired, TypeAlias, TypedDict

from .._base import Json


class SentMessage(TypedDict):
    """A message of `melee.send`."""

    method: str
    args: list[Json]
    create: bool
    sender: str | None
    request_id: str
    keep: float | None  # the seconds for which its reply is stored, or None for ever


class StoredReply(TypedDict):
    """How a message ended. An accepted one has a `value`, a rejected one a `reason`, and a failing timer a `cause`."""

    status: Literal["Accepted", "Rejected", "Suspended", "NotFound", "Reused", "Failing"]
    value: NotRequired[Json]
    reason: NotRequired[Json]
    cause: NotRequired[str]


class Question(TypedDict, total=False):
    """A question to the read model: one object's projection by `id`, a `count`, or else a page of objects."""

    id: str
    count: bool
    where: Mapping[str, Json] | None
    order_by: str | None
    limit: int | None
    cursor: str | None


class ObjectSummary(TypedDict):
    """One object in a page of the read model."""

    id: str
    created_at: float
    last_call_at: float | None
    timer_at: float | None
    status: str
    projection: Mapping[str, Json] | None


class SummaryPage(TypedDict):
    """Some objects of a class, and the cursor to those that follow, if any do."""

    rows: list[ObjectSummary]
    cursor: str | None


# What the read model says to a `Question`: a projection or None, a count, or a page.
QueryAnswer: TypeAlias = Mapping[str, Json] | int | SummaryPage | None
