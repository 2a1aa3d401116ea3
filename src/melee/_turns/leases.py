"""Hosts, leases and turns.

A thread works for a host under a lease. It has an object, or app.db, to itself while it holds the turn for that.
A lease waits only for turns, so one graph of waits finds every deadlock, and cancelling a lease ends any wait.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple, Protocol, Self

from .._base import MAX_QUEUE, Json, Outage, Place, RemoteError, is_ctrl_c, python_clocks, seen_by_users
from .._sqlite import Wal
from .requests import QueryAnswer, Question, SentMessage, StoredReply
from .streams import Stream


@seen_by_users
class TurnedAway(Outage):
    """A host that is stopping did not begin a call, so the next host may be given it."""


class Code(Protocol):
    """What a handle has to know of the code that a host runs."""

    @property
    def classes(self) -> Container[str]: ...

    def class_type(self, name: str) -> type | None: ...


class Host:
    """What handles, `now()` and `app.db` talk to. An object is named "Class/id"."""

    program: Code
    sandboxed = False
    is_dry_run = False  # whether it is a dry run on copies, as by `melee check`, which must reach no other host
    is_leaving = False  # whether it is about to close, and so turns new calls away
    replacement: tuple[int, threading.Event] | None = None  # in a restore: its thread, and the server's `is_open`

    def __init__(self, clock: Callable[[], float] | None = None) -> None:
        self.now: Callable[[], float] = clock or python_clocks.real_time
        self.leases: set[Lease] = set()  # open now. It has no lock: each change is atomic, and readers copy it
        self.guests: set[object] = set()  # one for each use under way that may hold no lease, as a listing does not
        self.closed: str | None = None  # why it takes no more work

    def check_open(self) -> None:
        if self.closed:
            raise Outage("WorkerError", self.closed)

    def call(self, name: str, method: str, args: list[Json], create: bool) -> Json:
        raise NotImplementedError

    def send(self, name: str, message: SentMessage) -> StoredReply:
        raise NotImplementedError

    def query(self, class_name: str, question: Question) -> QueryAnswer:
        raise NotImplementedError

    def subscribe(self, viewer: Stream, name: str, method: str, args: list[Json], create: bool) -> None:
        """Gives a stream a method's result, now and whenever it changes."""
        raise NotImplementedError

    def ask(self, name: str, arguments: Mapping[str, object]) -> Json:
        """Has the process that owns the data run one of the operator's calls."""
        raise NotImplementedError

    def after_lease(self) -> None:
        """Called as a thread ends a piece of work for this host."""

    def mend_interrupt(self) -> None:
        """Takes back all that this thread holds. A Ctrl-C can land anywhere in our code, and skip any cleanup."""
        this_thread.lease = None
        for lease in list(self.leases):
            if lease.is_mine:
                lease.stop_waiting()
                self.leases.discard(lease)

    def forked(self) -> None:
        """Called in a forked child, which must leave the parent's files and sockets alone."""
        raise NotImplementedError


class Cancellation(NamedTuple):
    """Why a lease was cancelled: its deadline passed, or its host stopped."""

    remote_class: str
    message: str
    stuck_at: Sequence[Place] = ()  # the users' lines that its thread was in

    def error(self) -> Outage:
        return Outage(self.remote_class, self.message)


class OpenTransaction(Protocol):
    """What others have to know of a transaction that a lease is in."""

    is_stored_job: bool  # whether it is a firing or a stored message, which joins no transaction around it

    def before_visit(self) -> None:
        """Called before the lease asks for an object's turn."""


class Lease:
    """One thread's piece of work, such as a request or a job: what it holds, and what it has seen."""

    wakeup: threading.Lock  # what it sleeps on while it awaits a turn
    shares_commits = False  # whether its steps may leave their commits open for the next, as `StoreWriter` does

    def __init__(
        self, host: Host, timeout: float | None = None, on_cancel: Callable[[Outage], None] | None = None
    ) -> None:
        self.host = host
        self.on_cancel = on_cancel
        self.timeout = timeout  # only a request has a deadline of its own, and syncs for itself
        self.deadline = math.inf if timeout is None else time.monotonic() + timeout
        self.cancellation: Cancellation | None = None
        self.awaits: Turn | None = None
        self.turns: list[Turn] = []  # that it holds, in the order taken. `waits_lock` guards this and `awaits`
        self.transactions: list[OpenTransaction] = []  # the outermost first
        self.seen: dict[Wal, int] = {}  # for each log, the last commit that it may have read before that was synced

    def __enter__(self) -> Self:
        self.thread = threading.get_ident()
        self.outer, this_thread.lease = this_thread.lease, self
        self.host.leases.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        this_thread.lease = self.outer
        self.host.leases.discard(self)
        if self.outer is None:
            self.host.after_lease()

    @property
    def is_request(self) -> bool:
        """A request has a deadline, and syncs once as it ends. Background work has neither."""
        return self.timeout is not None

    @property
    def is_mine(self) -> bool:
        return self.thread == threading.get_ident()

    def check(self) -> None:
        if self.cancellation:
            raise self.cancellation.error()

    def see(self, wal: Wal | None, commit: int) -> None:
        if wal and commit > wal.synced and commit > self.seen.get(wal, 0):
            self.seen[wal] = commit

    def sync(self, but: Wal | None = None) -> None:
        """Waits until every commit that this work could have seen is on disk, and still in the data folder."""
        for wal, commit in self.seen.copy().items():
            if wal is not but:
                wal.sync(commit)

    def stop_waiting(self) -> None:
        with waits_lock:
            if self.awaits:
                self.awaits.queue.remove(self)
                self.awaits = None
                self.wakeup.release()


def run_leased(
    host: Host,
    timeout: float | None,
    work: Callable[[], None],
    finish: Callable[[BaseException | None], None],
    *,
    shares_commits: bool,
) -> None:
    """Runs work under a lease. `finish` hears once how it ended: from this thread, or from the one that cancels it."""
    once = threading.Lock()

    def end(error: BaseException | None) -> None:
        if once.acquire(False):
            finish(error)

    with Lease(host, timeout, end) as lease:
        lease.shares_commits = shares_commits
        try:
            work()
        except BaseException as error:
            end(error)
            if is_ctrl_c(error):
                raise
        else:
            end(None)


class Interruptible:
    """Wraps each entry to a host that the main thread can use, and cleans up after a Ctrl-C that lands inside."""

    __slots__ = ("host", "outer")

    def __init__(self, host: Host) -> None:
        self.host = host
        self.outer = this_thread.lease

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and is_ctrl_c(error) and self.outer is None and not self.host.closed:
            self.host.mend_interrupt()


class _ThisThread(threading.local):
    """What each thread keeps for itself."""

    lease: Lease | None = None
    importing = False  # while a command imports app.py
    queued = False  # set whenever this thread has to wait for a turn


this_thread = _ThisThread()
waits_lock = threading.Lock()  # guards every turn's holder and queue


class Turn:
    """A lock that serves in order of arrival, and refuses a wait that could never end."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.holder: Lease | None = None
        self.queue: list[Lease] = []

    def take(self, lease: Lease) -> None:
        with waits_lock:
            must_wait = self.join(lease)
        if must_wait:
            self.wait(lease)

    def join(self, lease: Lease) -> bool:
        """Under `waits_lock`, takes the turn or else a place in its queue. Says whether the lease must then `wait`."""
        lease.check()
        if self.holder is None:
            self.hand_to(lease)
            return False
        self._refuse_cycle(lease)
        if len(self.queue) >= MAX_QUEUE:
            raise Outage("Busy", f"{self.name} has {MAX_QUEUE:,} callers waiting. Try again later.")
        lease.wakeup = threading.Lock()
        lease.awaits = self
        this_thread.queued = True
        lease.wakeup.acquire()
        self.queue.append(lease)
        return True

    def wait(self, lease: Lease) -> None:
        try:
            lease.wakeup.acquire()
            lease.check()
        except BaseException:
            lease.stop_waiting()
            self.release(lease)
            raise

    def hand_to(self, new_holder: Lease | None) -> None:
        """Makes a lease the holder, or with None leaves the turn free. The caller holds `waits_lock`."""
        former, self.holder = self.holder, new_holder
        if new_holder:
            new_holder.turns += [self]
        if former:
            former.turns.remove(self)

    def pass_on(self, lease: Lease) -> bool:
        """Under `waits_lock`, gives the turn to the next in line. Says whether the lease had it."""
        if self.holder is not lease:
            return False
        new_holder = self.queue.pop(0) if self.queue else None
        self.hand_to(new_holder)
        if new_holder:
            new_holder.awaits = None
            new_holder.wakeup.release()
        return True

    def release(self, lease: Lease) -> None:
        with waits_lock:
            self.pass_on(lease)

    def _refuse_cycle(self, lease: Lease) -> None:
        names: list[str] = []
        turn: Turn | None = self
        while turn and turn.holder:
            held = turn.holder.turns
            names += [each.name for each in held[held.index(turn) :]]
            if turn.holder is lease:
                cycle = " -> ".join([*dict.fromkeys(names), self.name])
                way_out = "Call your own methods on self, and reach a caller with self.outbox.send."
                raise RemoteError("CycleError", f"A cycle of waits: {cycle}. {way_out}")
            turn = turn.holder.awaits
