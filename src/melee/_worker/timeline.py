"""Traces the latest steps for the inspector.

What the inspector knows of the latest steps: the cause of each, what it was given and gave, and what it changed.
It is bounded, so it keeps abridged copies and never a value, an error or a job itself. Without an inspector there is
no timeline. It has no lock: each trace is written by its step's thread, and each change to the rest is atomic.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import marshal
import threading
import time
import traceback
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from .._base import Reject, headline_of, unfold_error
from .._objects import UNKNOWN, Accepted, Client, Rejected, Unapplied
from .._storage import Job, Message, Timer
from .._turns import Lease, this_thread
from .feeds import refreshing

StepKind: TypeAlias = Literal["setup", "load", "call", "timer", "message", "client", "operation", "consumer"]
# The fields of an `Event` that are known as it begins. It is a plain tuple, since each step makes one.
_EventStart: TypeAlias = tuple[StepKind, str, str, Job | None, float]


class Event(NamedTuple):
    """A step, an operation or a consumer's run that has ended, as an advance of the clock hears of it."""

    kind: StepKind
    name: str
    method: str
    job: Job | None
    at: float
    seconds: float
    error: BaseException | None


class Observation:
    """Times a block, and reports it to an observer as an `Event`. A `Trace` does so too, and much more."""

    __slots__ = ("_observer", "_start", "_started")

    def __init__(self, observer: Callable[[Event], None], start: _EventStart) -> None:
        self._observer = observer
        self._start = start

    def __enter__(self) -> None:
        self._started = time.perf_counter()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        seconds = time.perf_counter() - self._started
        self._observer(tuple.__new__(Event, (*self._start, seconds, error)))  # quicker than Event(...)


UNOBSERVED = contextlib.nullcontext()


_ROOM = 1500  # characters
_ROOM_PER_ITEM = 60  # the fewest characters that an item of a list or dict is abridged to


def abridged(value: Any, room: int = _ROOM) -> Any:
    """A copy of the start of a value, in about that many characters. Each cut is stated."""
    kind = type(value)
    if kind is str or isinstance(value, str):
        return value if len(value) <= room else f"{value[:room]}… ({len(value):,} characters)"
    if (kind is int and value.bit_length() < 999) or value is None or kind is bool or kind is float:
        return value
    if kind is Client or value is UNKNOWN:
        return repr(value)
    if isinstance(value, (list, tuple)):
        return _abridged_list(value, room)
    if isinstance(value, dict):
        return _abridged_dict(value, room)
    if kind in (Accepted, Rejected, Unapplied):
        return {value.status: abridged(getattr(value, "value", getattr(value, "reason", None)), room)}
    return f"<{kind.__name__}>"


# These two spare a short string its call, and a small value its cut, since every step passes through here.


def _abridged_list(value: Sequence[Any], room: int) -> list[object]:
    count = len(value)
    rest = 0
    if count > 8 or count * _ROOM_PER_ITEM > room:
        most = 2 if count > 8 and isinstance(value[0], (dict, list)) else 10  # records are much alike
        count = min(count, most, room // _ROOM_PER_ITEM)
        rest = len(value) - count
        value = value[:count]
    items = []
    for item in value:
        items.append(item if type(item) is str and len(item) <= _ROOM_PER_ITEM else abridged(item, room // count))
    return [*items, f"… {rest:,} more"] if rest else items


def _abridged_dict(value: dict[Any, Any], room: int) -> dict[str, object]:
    count = len(value) if len(value) * _ROOM_PER_ITEM <= room else room // _ROOM_PER_ITEM
    pairs: dict[str, object] = {}
    for key, item in value.items():
        if len(pairs) == count:
            return pairs | {"…": f"{len(value) - count:,} more"}
        if type(key) is not str or len(key) > 60:
            key = f"{abridged(key, 60)} #{len(pairs) + 1}"  # a cut key is numbered, so that it hides no other
        pairs[key] = item if type(item) is str and len(item) <= _ROOM_PER_ITEM else abridged(item, room // count)
    return pairs


# Where a step runs or comes from: an object, operation, consumer, request, timer, client or program, and its name.
_Party = tuple[str, str]
tracing: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("melee trace", default=None)


@functools.lru_cache(maxsize=256)
def _request_party(method: str, path: str) -> _Party:
    return "request", "the operator" if path.startswith("/_melee") else f"{method} {path}"


def _forgotten_party(job: Job) -> _Party:
    """Where a message or an operation comes from, as far as its own row says."""
    if not isinstance(job, Message):
        return "object", job.object
    if job.sender:
        return "object", job.sender
    if job.receipt:
        return "program", "an earlier melee.send"
    return "program", "an earlier message's receiver" if job.reply else "an earlier operation"


def _failed_send(name: str) -> tuple[str, str]:
    """The key in `causes` of the `melee.send` that suspended an object. Its message had no number as it ran."""
    return "failed send", name


class _Origin:
    """Who has asked for the steps that one lease begins. They are all of one chain."""

    __slots__ = ("chain", "is_hidden", "lease", "party")

    def __init__(self, lease: Lease | None, party: _Party) -> None:
        self.lease = lease
        self.party = party
        self.chain = 0  # until its first step
        self.is_hidden = False


class _Origins(threading.local):
    latest: _Origin | None = None


class Trace:
    """One step. The steps that share its first cause have the same `chain`."""

    _MOST_CHANGES = 12
    _MOST_PACKED = 4096  # bytes of a result that is kept whole
    __slots__ = (
        *("args", "at", "chain", "changes", "error", "is_refusal", "kind", "method", "more_changes", "name", "number"),
        *("parent", "seconds", "seq", "source"),
        *("_is_hidden", "_observer", "_result", "_start", "_started", "_timeline", "_token"),
    )
    chain: int
    parent: int | None  # the number of the step that called or sent this one, or set its timer
    source: _Party

    def __init__(
        self, timeline: Timeline, observer: Callable[[Event], None] | None, start: _EventStart, args: Sequence[object]
    ) -> None:
        self._timeline = timeline
        self._observer = observer
        self._start = start
        self.number = next(timeline.numbers)
        self.kind, self.name, self.method, job, self.at = start
        self.args: Sequence[object] = _abridged_list(args, _ROOM) if args else ()
        self.seq = job.seq if job else None
        self.seconds: float | None = None  # until it ends
        self.error: str | None = None
        self.is_refusal = False  # whether that error is a Reject
        self._result: object = None
        # Each change is a verb, a subject, perhaps a value, and perhaps a due time.
        self.changes: tuple[tuple[str, str, Sequence[object], float | None], ...] = ()
        self.more_changes = 0  # past `_MOST_CHANGES`
        origin = timeline.origin()
        # A live page's refresh shows only if it fails. So do the calls of filters as that page connects again.
        self._is_hidden = refreshing.is_active or (not job and origin is not None and origin.is_hidden)
        if job and self.seq:
            self._follow_job(job)
        elif self.kind == "consumer":
            self._follow_entry(args[0])
        elif caller := tracing.get():
            self._follow(caller)
        else:
            self._begin_chain(origin, args)

    @property
    def party(self) -> _Party:
        if self.kind == "operation":
            return "operation", self.method
        return "consumer" if self.kind == "consumer" else "object", self.name

    def _new_chain(self) -> int:
        """Chains are numbered with no gaps, so that neighbours differ in colour. A hidden step has 0."""
        return 0 if self._is_hidden else next(self._timeline.chains)

    def _follow(self, cause: Trace) -> None:
        self.chain = cause.chain or self._new_chain()
        self.parent = cause.number
        self.source = cause.party

    def _follow_job(self, job: Job) -> None:
        cause = self._timeline.causes.get(self.seq)
        if cause is None and isinstance(job, Message) and job.receipt:
            cause = self._timeline.causes.pop(_failed_send(self.name), None)
            is_retry = True
        else:
            is_retry = cause is not None and cause.seq == self.seq  # the setup that this job needed counts as a try
        if cause and is_retry:
            self.chain = cause.chain or self._new_chain()
            self.parent = cause.parent
            self.source = cause.source
        elif isinstance(job, Timer):  # a firing starts a chain, or a repeating timer's would never end
            self.chain = self._new_chain()
            self.source = ("timer", "timer")
            # A firing that failed is set again by melee, perhaps during the call of another object's step.
            self.parent = cause.number if cause and cause.name == self.name else None
        elif cause:
            self._follow(cause)
        else:
            self._follow_forgotten(_forgotten_party(job))
        self._timeline.remember(self.seq, self)  # as the cause of its reply

    def _follow_entry(self, entry: Any) -> None:
        name = f"{entry.class_name}/{entry.id}"
        if cause := self._timeline.causes.get((name, self.method, entry.at)):
            self._follow(cause)
        else:
            self._follow_forgotten(("object", name))
        self.args = [abridged(entry.value)]

    def _follow_forgotten(self, source: _Party) -> None:
        """Begins a chain for a step whose cause the timeline does not have, as after a restart."""
        self.chain = self._new_chain()
        self.parent = None
        self.source = source

    def _begin_chain(self, origin: _Origin | None, args: Sequence[Any]) -> None:
        if origin is None:
            origin = self._timeline.begin(this_thread.lease, ("program", "this process"))
        origin.chain = origin.chain or self._new_chain()
        self.chain = origin.chain
        self.parent = None
        if self.kind == "client" and origin.party[0] != "request":
            self.source = ("client", f"client {args[0].id}")
        else:
            self.source = origin.party

    def __enter__(self) -> Trace:
        if not self._is_hidden:
            self._timeline.steps.append(self)
        self._token = tracing.set(self)
        self._started = time.perf_counter()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.seconds = time.perf_counter() - self._started
        tracing.reset(self._token)
        if self._observer is not None:
            self._observer(Event(*self._start, self.seconds, error))
        del self._start, self._token, self._started  # or the timeline would keep the job and the step's caller alive
        if error is not None:
            self.is_refusal = isinstance(error, Reject)
            where = "".join(traceback.format_list([] if self.is_refusal else unfold_error(error)[0][-5:]))
            self.error = f"{abridged(headline_of(error), 500)}\n{where[-1500:]}".strip()
            if self.kind == "message" and self.seq is None and not self.is_refusal:
                self._timeline.remember(_failed_send(self.name), self)
            if self._is_hidden:
                self.chain = self.chain or next(self._timeline.chains)
                self._timeline.steps.append(self)

    def keep_result(self, value: object, packed: bytes = b"") -> None:
        """A small result is kept as it was marshalled, which costs nothing more."""
        self._result = packed if 0 < len(packed) <= self._MOST_PACKED else abridged(value)

    @property
    def result(self) -> object:
        return marshal.loads(self._result) if type(self._result) is bytes else self._result

    def note(self, verb: str, subject: str, values: Sequence[object], due: float | None = None) -> None:
        """Records a change, such as ("put", key, [value])."""
        if len(self.changes) < self._MOST_CHANGES:
            subject = subject if len(subject) < 200 else abridged(subject, 200)
            self.changes += ((verb, subject, (abridged(values[0], 300),) if values else (), due),)
        else:
            self.more_changes += 1

    def note_entry(self, topic: str, value: object, time: float) -> None:
        self.note("published to", topic, [value])
        self._timeline.remember((self.name, topic, time), self)


class Timeline:
    """The traces of the latest steps, and the step that caused each recent job."""

    SIZE = 5000

    def __init__(self, *, is_kept: bool) -> None:
        self.is_kept = is_kept  # an inspector that is opened later turns it on
        self._origins = _Origins()
        self.steps: deque[Trace] = deque(maxlen=self.SIZE)
        self.numbers = itertools.count(1)
        self.chains = itertools.count(1)
        self.causes: OrderedDict[object, Trace] = OrderedDict()  # of the latest jobs and entries of the log

    def begin(self, lease: Lease | None, party: _Party) -> _Origin:
        """Says where this thread's steps come from, for as long as it works under that lease."""
        origin = self._origins.latest = _Origin(lease, party)
        return origin

    def begin_request(self, lease: Lease, method: str, path: str) -> None:
        self.begin(lease, _request_party(method, path[:200]))

    def begin_remote_call(self, lease: Lease) -> None:
        if self.is_kept:
            self.begin(lease, ("program", "another process"))

    def origin(self) -> _Origin | None:
        origin = self._origins.latest
        return origin if origin and origin.lease and origin.lease is this_thread.lease else None

    def hide_calls(self) -> None:
        """Leaves the calls of this thread's request out, unless they fail."""
        if origin := self.origin():
            origin.is_hidden = True

    def remember(self, key: object, cause: Trace) -> None:
        self.causes[key] = cause
        if len(self.causes) > self.SIZE:
            self.causes.popitem(last=False)

    def on_job(self, seq: int, follows: Job | None) -> None:
        """Notes the cause of a new job: the running step, or else the cause of the job that it follows."""
        if not self.is_kept:
            return
        cause = self.causes.get(follows.seq) if follows else tracing.get()
        if cause:
            self.remember(seq, cause)
