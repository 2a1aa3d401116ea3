"""What the operator's calls give.

Each is a plain dict of JSON at run time. Its keys and their order are public: users read them in Python, over HTTP
and in what a command prints with --json. A result with a single key has no class here, since each class slows
the import.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict

from .._storage import TimerFacts
from .._worker import RebuildFailure, SuspendedOn

_OfClass = TypedDict("_OfClass", {"class": str})  # a keyword cannot be declared in the body of a class


class ObjectFacts(_OfClass):
    """A row of `objects`. `Listing` makes it from the `SelectedObject` that `_storage/selection.py` reads.

    The table of `melee objects` shows only the keys that `_cli/reports.py` lists.
    """

    id: str
    created_at: float | None
    last_call_at: float | None
    timer_at: float | None
    status: Literal["ok", "failing", "suspended", "orphaned"]
    path: str
    message_at: NotRequired[float]  # of its next delayed message
    cause: NotRequired[str]


class SuspensionFacts(_OfClass):
    id: str
    on: SuspendedOn
    cause: str
    since: float
    waiting: list[str]  # the objects whose messages wait for this object


class JobFacts(TypedDict):
    """A waiting message or operation. Only a message has `kind`, `method`, `to`, `sender` and `request_id`."""

    type: Literal["Message", "Operation"]
    operation: NotRequired[str]
    kind: NotRequired[Literal["Inbound", "Internal"]]
    method: NotRequired[str]
    args: Sequence[Any]
    to: NotRequired[str | None]
    sender: NotRequired[str | None]
    request_id: NotRequired[str | None]
    key: str | None
    at: float | None  # None if the job is due at once
    cause: NotRequired[str]  # if the job is stuck or failing


class ObjectState(TypedDict):
    values: dict[str, Any]
    tables: dict[str, list[dict[str, Any]]]


class Inspection(TypedDict):
    """All that is stored of one object."""

    state: ObjectState
    mailbox: list[JobFacts]
    work: list[JobFacts]
    timer_at: float | None
    timers: list[TimerFacts]
    suspension: SuspensionFacts | None
    path: str


class ConsumerFacts(TypedDict):
    name: str
    topic: str
    status: Literal["ok", "failing", "waiting", "gone"]
    unread: int
    oldest_unread_at: float | None
    cause: str | None


class AppStatus(TypedDict):
    objects: int
    failing: int
    suspended: int
    stuck: int
    late: float  # the seconds that the oldest due job has waited
    consumers: list[ConsumerFacts]
    damage: list[str]
    bytes: int
    backups: int
    backup_bytes: int
    trouble: list[str]


class CheckFailure(_OfClass):
    id: str | None  # None for app.db
    on: Literal["Load", "Activation"]
    cause: str


class CheckTally(TypedDict):
    checked: int
    failing: int
    failed: list[CheckFailure]  # the first few


CheckReport = dict[str, CheckTally]  # under "active" and "suspended"


class FireResult(TypedDict):
    fired: bool
    cause: str | None


class FiredTimer(TypedDict):
    method: str | None  # None if no timer was set
    cause: str | None


class ReviveResult(TypedDict):
    """What came of `resume` or `discard`."""

    answer: Literal["Resumed", "Discarded", "NotFound", "NotSuspended", "NotDiscarded", "StillSuspended"]
    cause: str | None


class ReindexResult(TypedDict):
    reindexed: int
    failed: list[RebuildFailure]


class BackupResult(TypedDict):
    path: str
    damage: NotRequired[list[str]]  # a sentence for each part that the backup lacks
