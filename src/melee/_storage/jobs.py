"""The three kinds of job, and how each is stored.

A job is a row of the store, in one of the three queues of the object whose turn it needs:

    own        its timers, its delayed messages, and the messages that it sent itself. A call waits for those due
    inbox      messages and replies from other objects. A call does not wait for them, and may come between two
    operation  its operations under way

A message is inserted by its sender's commit and deleted by its receiver's, and that is all of "exactly once".

What a query has to find is in the row's columns. The rest is in its `body`, as JSON, whose keys are part of the stored
format. Each type writes its body in `body`, and reads it in `from_row`. A key may be absent from an older row.
A new key needs no new number of the format, unless a melee that ignores the key would do harm.

Timers and messages are made by position where every firing or delivery passes, since keywords take twice as long.
So a new field goes at the end of its type.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, NotRequired, Self, TypedDict, cast

from .._base import Cron, Every, Json, loads
from .._turns import StoredReply

# Two special due times. `AT_ONCE` jobs run in order of arrival, after the `FIRST` job, which suspended their object.
AT_ONCE = -(2.0**60)
FIRST = -(2.0**61)
ON_TIMER = "on_timer"  # the method of a timer that names none, and so also its key


class JobRow(NamedTuple):
    """The columns of the table `jobs`, in their order."""

    seq: int | None
    object: str
    queue: str
    kind: str
    due: float
    key: str | None
    sender: str | None
    receiver: str | None
    reply_to: str | None
    cause: str | None
    body: str


class TimerFacts(TypedDict):
    """A timer as users see it, in `self.timers()` and `inspect`.

    The inspector's object.html names the keys that it shows. A command shows a key as a time if it is `at` or `*_at`.
    """

    key: str
    method: str
    args: list[Any]
    at: float
    every: float | None
    cron: str | None
    tz: str | None
    cause: NotRequired[str | None]  # in `inspect`, if it is failing


class Timer(NamedTuple):
    """A call that an object makes of itself at a time, and perhaps again."""

    seq: int | None  # its place in line, or None until it is stored
    object: str
    key: str
    due: float
    method: str = ON_TIMER
    args: Sequence[Json] = ()
    repeat: Every | Cron | None = None
    since: float | None = None  # when `due` was worked out. If that is in the future, the clock has been set back
    failures: int = 0  # in a row
    cause: str | None = None  # of the last one
    real_due: float | None = None  # while `due` is `FIRST`
    set_for: float | None = None  # the time of a firing that has failed, which `at` no longer gives
    # A new field goes here, and into `from_row`, `body` and `again`.

    @property
    def kind(self) -> Literal["timer"]:
        return "timer"

    @classmethod
    def from_row(cls, row: JobRow) -> Self:
        body = loads(row.body)[0]
        repeat: Every | Cron | None = None
        if "cron" in body:
            repeat = Cron(body["cron"], body["tz"])
        elif "every" in body:
            repeat = Every(body["every"], body["first"])
        return cls(
            row.seq,
            row.object,
            row.key or "",
            row.due,
            body.get("method", ON_TIMER),
            body.get("args", ()),
            repeat,
            body.get("since"),
            body.get("failures", 0),
            row.cause,
            body.get("due"),
            body.get("set_for"),
        )

    def body(self) -> dict[str, Json]:
        body: dict[str, Json] = {"method": self.method}
        if self.args or self.method != ON_TIMER:
            body["args"] = self.args
        if isinstance(self.repeat, Every):
            body["every"] = self.repeat.period
            body["first"] = self.repeat.first
        elif self.repeat:
            body["cron"] = self.repeat.expression
            body["tz"] = self.repeat.zone
        if self.since is not None:
            body["since"] = self.since
        if self.failures:
            body["failures"] = self.failures
        if self.real_due is not None:
            body["due"] = self.real_due
        if self.set_for is not None:
            body["set_for"] = self.set_for
        return body

    @property
    def at(self) -> float:
        """When it is due, even while it is kept first in line."""
        return self.due if self.real_due is None else self.real_due

    @property
    def scheduled_at(self) -> float:
        """The time that its coming firing was set for, before any retry."""
        return self.at if self.set_for is None else self.set_for

    def again(self, due: float, now: float) -> Timer:
        """The same timer for its next firing."""
        return Timer(None, self.object, self.key, due, self.method, self.args, self.repeat, now)

    def retried(self, due: float, now: float, cause: str) -> Timer:
        """The same timer for another try of a firing that has failed."""
        return self.again(due, now)._replace(failures=self.failures + 1, cause=cause, set_for=self.scheduled_at)

    def facts(self) -> TimerFacts:
        return TimerFacts(
            key=self.key,
            method=self.method,
            args=list(self.args),
            at=self.at,
            every=self.repeat.period if isinstance(self.repeat, Every) else None,
            cron=self.repeat.expression if isinstance(self.repeat, Cron) else None,
            tz=self.repeat.zone if isinstance(self.repeat, Cron) else None,
        )


class Receipt(NamedTuple):
    """How the reply to a `melee.send` is to be stored."""

    request_id: str | None
    keep: float | None  # seconds, or None for ever
    key: str  # made of the sender and the request id
    fingerprint: str  # of the method and its arguments, to tell a retry from another use of the key


class OperationFailure(NamedTuple):
    """What `failed` is told of an error, beside its text."""

    remote_class: str
    reason: Json = None  # of a Reject

    @classmethod
    def from_body(cls, body: dict[str, Any]) -> Self | None:
        """For the message that reports an operation.

        An older row does not say whether it is for `then` or `failed`, so a text like "Class: message" is taken for an
        error. A `then` that is given one by mistake still gets an equal string.
        """
        if "failure" in body:
            return cls(*body["failure"]) if body["failure"] else None
        text = next(iter(body.get("args", ())), None)
        if not isinstance(text, str):
            return None
        name, colon, message = text.partition(": ")
        return cls(name, message if name == "Reject" else None) if colon and name.isidentifier() else None


class Message(NamedTuple):
    """A call that is applied once: from an outbox, from `melee.send`, or to a `then` or `failed`."""

    seq: int | None  # its place in line, or None if it is not stored, as a `melee.send` is only if it raises
    object: str  # whose queue it is in: the receiver, or the sender of one that is delayed
    queue: Literal["own", "inbox"]
    due: float
    method: str
    args: Sequence[Json]
    key: str | None = None  # under which it can be cancelled, if it is delayed or reports a cancellable operation
    sender: str | None = None  # the object that sent it, which follows a rename
    receiver: str | None = None  # of a delayed message to another object
    reply_to: str | None = None  # the sender's `then`
    signed_by: str | None = None  # what `melee.sender()` gives: that object as it was named then, or a `sender=`
    create: bool = False  # whether it may create its receiver
    ready: float | None = None  # when it could first run, from which `melee status` counts how late it is
    receipt: Receipt | None = None  # if it is from `melee.send`
    reply: StoredReply | None = None  # which it brings to a `then`, ahead of `args`
    is_unknown: bool = False  # whether it brings UNKNOWN there instead
    cause: str | None = None  # why it is stuck
    failure: OperationFailure | None = None  # if it is for a `failed`, whose first argument is the error's text

    @property
    def kind(self) -> Literal["message"]:
        return "message"

    @classmethod
    def from_row(cls, row: JobRow) -> Self:
        body = loads(row.body)[0]
        receipt = None
        if "receipt" in body:
            receipt = Receipt(body.get("request_id"), body["keep"], body["receipt"], body["fingerprint"])
        is_report = not ("sender" in body or "reply" in body or "unknown" in body)
        return cls(
            row.seq,
            row.object,
            "own" if row.queue == "own" else "inbox",
            row.due,
            body["method"],
            body.get("args", ()),
            row.key,
            row.sender,
            row.receiver,
            row.reply_to,
            body.get("sender"),
            body.get("create", False),
            body.get("ready"),
            receipt,
            body.get("reply"),
            "unknown" in body,
            row.cause,
            OperationFailure.from_body(body) if is_report else None,
        )

    def body(self) -> dict[str, Json]:
        body: dict[str, Json] = {"method": self.method, "args": self.args}
        if self.signed_by or self.receipt:  # a `then` is from nobody, and its object exists
            body["create"] = self.create
            body["sender"] = self.signed_by
        elif not self.reply:
            body["failure"] = self.failure and list(self.failure)
        if self.receipt:
            body["request_id"] = self.receipt.request_id
            body["keep"] = self.receipt.keep
            body["receipt"] = self.receipt.key
            body["fingerprint"] = self.receipt.fingerprint
        if self.reply:
            body["reply"] = cast(Json, self.reply)
        if self.is_unknown:
            body["unknown"] = True
        if self.ready is not None:
            body["ready"] = self.ready
        return body

    @property
    def is_inbound(self) -> bool:
        """Whether it comes from outside its object."""
        return self.receipt is not None or self.sender not in (None, self.object)

    @property
    def wants_reply(self) -> bool:
        return self.receipt is not None or self.reply_to is not None


class Operation(NamedTuple):
    """A function that runs outside any step, and whose end is reported to its object."""

    seq: int | None  # its place in line, or None until it is stored
    object: str
    key: str
    due: float
    name: str  # of the function
    args: Sequence[Json]
    then: str | None
    failed: str | None
    idempotency_key: str
    run_id: str | None  # of the worker that has it. It has none while its object is suspended on it
    ready: float | None  # when it was started
    is_begun: bool = False  # whether it runs at most once, and may have run
    runs: int = 0
    failures: int = 0
    since: float | None = None  # when it last failed
    is_restored: bool = False  # whether it comes from a backup, and so may have run since
    cause: str | None = None

    @property
    def kind(self) -> Literal["operation"]:
        return "operation"

    @classmethod
    def from_row(cls, row: JobRow) -> Self:
        body = loads(row.body)[0]
        return cls(
            row.seq,
            row.object,
            cast(str, row.key),
            row.due,
            name=body["operation"],
            args=body["args"],
            then=body["then"],
            failed=body["failed"],
            idempotency_key=body["uid"],
            run_id=body["run"],
            ready=body.get("ready"),
            is_begun=body["begun"],
            runs=body.get("runs") or body.get("failures", 0),  # format 1 counted only the failures
            failures=body.get("failures", 0),
            since=body.get("since"),
            is_restored="restored" in body,
            cause=row.cause,
        )

    def body(self) -> dict[str, Json]:
        body: dict[str, Json] = {
            "operation": self.name,
            "args": self.args,
            "uid": self.idempotency_key,
            "then": self.then,
            "failed": self.failed,
            "run": self.run_id,
            "begun": self.is_begun,
        }
        if self.ready is not None:
            body["ready"] = self.ready
        if self.runs:
            body["runs"] = self.runs
        if self.failures:
            body["failures"] = self.failures
        if self.since is not None:
            body["since"] = self.since
        if self.is_restored:
            body["restored"] = True
        return body


Job = Timer | Message | Operation
_KINDS: dict[str, type[Job]] = {"timer": Timer, "message": Message, "operation": Operation}


def job_from(columns: Sequence[object]) -> Job:
    row = tuple.__new__(JobRow, columns)
    return _KINDS[row.kind].from_row(row)


def describe_job(job: Job) -> str:
    if isinstance(job, Operation):
        return f"the operation {job.name} of {job.object}"
    if isinstance(job, Timer):
        return f"the timer {job.method} of {job.object}"
    return f"the message {job.method} to {job.object}"
