"""Does the background work: timers, messages, operations, consumers and the sweep.

Runs the agenda's tasks. One that fails is tried again, with backoff. A step's commit need not be on disk before the
next step runs, since they share one order.
"""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from .._base import (
    BATCH,
    Outage,
    Suspended,
    backoff,
    dumps,
    explain_error,
    headline_of,
    is_ctrl_c,
    log_failure,
    logger,
    printable,
)
from .._storage import IN_ORDER, TIMER_AT, Store, Task, select_jobs
from .._turns import run_leased
from .agenda import Feed
from .consumers import Consumers
from .failures import DownstreamOutage
from .loaded import Visit
from .operations import Interrupted, Operations, visit_for
from .owner import Owner
from .read_model import ReadModel, Reloaded


def _delete_rows(store: Store, table: str, where: str, *params: Any) -> int:
    """Deletes in small transactions, so that other commits get in between."""
    doomed, count = [rowid for (rowid,) in store.scan(f"SELECT rowid FROM {table} WHERE {where}", *params)], 0
    sql = f"DELETE FROM {table} NOT INDEXED WHERE {where} AND rowid IN (SELECT value FROM json_each(?)) RETURNING 1"
    for start in range(0, len(doomed), BATCH):
        count += len(store.change(sql, *params, dumps(doomed[start : start + BATCH])))
    return count


def expire_receipts(worker: Owner) -> int:
    """Deletes the replies that are past their time."""
    with worker.checkpointer.deleting():
        return _delete_rows(worker.store, "receipts", "expires <= ?", worker.now())


def prune_log(worker: Owner) -> int:
    """Drops from each topic what all of its consumers have read, those that are gone from the code included."""
    cursors, count = {(name, topic): 0 for name, (topic, _) in worker.program.consumers.items()}, 0
    with worker.checkpointer.deleting():
        if worker.app_db.exists():
            cursors |= {(name, topic): at for name, topic, at, _ in worker.app_db.run("SELECT * FROM _melee_cursors")}
            worker.app_db.renew_stamp()  # an earlier app.db would need the entries that are about to go
        for (topic,) in worker.store.scan("SELECT DISTINCT topic FROM log"):
            read = min((at for (_, of), at in cursors.items() if of == topic), default=math.inf)
            count += _delete_rows(worker.store, "log", "topic = ? AND position <= ?", topic, read)
    return count


class Runner:
    """Runs the agenda's tasks. Each task runs on one thread at a time, which guards its entry in `_failures`."""

    _PLANNED_AHEAD = 4096  # objects whose time is yet to come, at each reading of the store

    def __init__(
        self, worker: Owner, await_: Callable[[Callable[[], Awaitable[Any]]], Any], batch: int = BATCH
    ) -> None:
        self.worker, self.agenda, self.store, self.steps = worker, worker.agenda, worker.store, worker.steps
        self._batch = batch
        self.operations, self._failures = Operations(worker, await_), dict[Task, int]()
        self._kinds: dict[str, tuple[Callable[[Any], None], str]] = {  # what runs each, and what it is called
            "own": (self._do_own_jobs, "waking {}"),
            "inbox": (self._empty_inbox, "delivery to {}"),
            "retry": (self._retry_timer, "a timer's next try"),
            "operation": (self.operations.operate, "an operation"),
            "feed": (self._refresh, "live {0.name} -> {0.method}"),
            "topic": (self._wake_consumers, "waking the consumers of {}"),
            "consumer": (Consumers(worker, batch).consume, "consumer {}"),
            "projections": (self._project, "rebuilding the projections of {}"),
            "plan": (self._plan, "finding what is due"),
            "clock": (self.follow_clock_back, "following a clock that was set back"),
            "sweep": (self._sweep, "the sweep"),
        }

    def run(self, task: Task, then: Callable[[], None] | None = None) -> None:
        """Runs a task that was taken from the agenda. `then` is called when it ends, or is cut off."""

        def finish(error: BaseException | None) -> None:
            self._finish(task, error)
            if then:
                then()

        run_leased(self.worker, None, functools.partial(self._kinds[task.kind][0], task.subject), finish)

    def _finish(self, task: Task, error: BaseException | None) -> None:
        try:
            if error is None or (task.kind == "feed" and not task.subject.viewers):
                self._failures.pop(task, None)
            elif not self.worker.closed:
                self._back_off(task, error)
        finally:
            self.agenda.done(task)

    def _back_off(self, task: Task, error: BaseException) -> None:
        failures = self._failures[task] = self._failures.get(task, 0) + 1
        self.agenda.plan(task, self.worker.now() + backoff(failures), postpone=True)
        if task.kind == "own" and isinstance(error, DownstreamOutage):  # a stuck message must not hold up the timer
            with contextlib.suppress(Outage):
                [(timer_at,)] = self.store.run(f"SELECT {TIMER_AT} FROM (SELECT ? AS name)", task.subject)
                if timer_at is not None:
                    self.agenda.plan(task, timer_at)
        if is_ctrl_c(error) or isinstance(error, Interrupted):
            return
        title = self._kinds[task.kind][1].format(task.subject)
        log_failure(error, f"{title} failed, and is tried again in {backoff(failures):g} s")
        if task.kind in ("own", "inbox"):  # store the cause on the first job, so that the operator can list it
            first = f"SELECT seq FROM jobs WHERE (object, queue) = (?2, ?3) AND due <= ?4 {IN_ORDER}"
            sql = f"UPDATE jobs SET cause = ?1 WHERE seq = ({first})"
            name = self.worker.program.current_name(task.subject)
            with contextlib.suppress(Outage):
                self.store.change(sql, explain_error(error), name, task.kind, self.worker.now())

    def next_due(self) -> float | None:
        """When the next timer, delayed message or retry is due. It asks the store, as the agenda has mere hints too."""
        sql = """SELECT min(due) FROM jobs CROSS JOIN objects ON name = object
            WHERE due > ? AND suspension IS NULL AND class IN (SELECT value FROM json_each(?))"""
        now = self.worker.now()
        [(stored,)] = self.store.scan(sql, now, dumps(list(self.worker.program.classes)))
        dues = [stored, *map(self.agenda.due, list(self._failures))]
        return min((due for due in dues if due is not None and due > now), default=None)

    def retry_failures(self) -> None:
        for task in list(self._failures):
            self.agenda.plan(task, 0)

    def follow_clock_back(self, _: None = None) -> None:
        self.steps.follow_clock_back()
        for task, failures in self._failures.copy().items():
            self.agenda.plan(task, self.worker.now() + backoff(failures))  # an earlier time stands

    def _plan(self, _: None) -> None:
        """Fills the agenda from the store: with all that is due, and with the first of what is to come."""
        now, ahead = self.worker.now(), 0
        self.worker.objects.recover()
        with self.store.snapshot() as snapshot:
            sql = """SELECT queue, object, min(due) AS first, seq FROM jobs WHERE queue <> 'operation'
                GROUP BY object, queue ORDER BY first, seq"""
            for queue, name, due, _seq in snapshot.db.stream(sql):
                ahead += due > now
                if ahead > self._PLANNED_AHEAD:
                    self.agenda.plan(Task("plan"), due)
                    break
                self.agenda.plan(Task(queue, name), due)
            sql = "SELECT seq FROM jobs INDEXED BY jobs_in_order WHERE queue = 'operation' ORDER BY 1"
            for (seq,) in snapshot.run(sql):
                self.agenda.plan(Task("operation", seq), 0)
        self._wake_consumers(None)
        if self._is_sweep_overdue():
            self.agenda.plan(Task("sweep"), 0)

    def _is_sweep_overdue(self) -> bool:
        """The sweep's interval counts from the start, so a program that never lives that long would never sweep."""
        sql = """SELECT 1 FROM receipts WHERE expires <= ?1
            UNION ALL SELECT 1 FROM (SELECT at FROM log ORDER BY position LIMIT 1) WHERE at <= ?1 - ?2 LIMIT 1"""
        every = self.worker.program.app.sweep
        return bool(every and self.store.scan(sql, self.worker.now(), every))

    def _do_own_jobs(self, name: str) -> None:
        with Visit(self.worker.objects, name) as obj:
            if stuck := self.steps.catch_up(obj, self._batch):
                raise stuck
            if not self.steps.is_orphan(obj):  # else a reload plans it again
                self.worker.objects.plan_own_jobs(obj)

    def _empty_inbox(self, name: str) -> None:
        """Applies the messages that are waiting now. It gives up the turn every moment, so that callers get in."""
        worker, inbox = self.worker, "WHERE object = ? AND queue = 'inbox'"
        worker.objects.recover()
        with self.store.lock:  # so that no rename comes between the name and its use
            sql = f"SELECT seq FROM jobs {inbox} {IN_ORDER} LIMIT {self._batch}"
            waiting, arrived = deque(self.store.run(sql, worker.program.current_name(name))), worker.now()
        has_more = len(waiting) == self._batch  # any that arrives from now on plans this task again by itself
        while waiting:
            with Visit(worker.objects, worker.program.current_name(name)) as obj:
                until = time.monotonic() + 0.002
                while waiting and not obj.is_stale:
                    obj.arrived = arrived
                    if stuck := self.steps.catch_up(obj):
                        raise stuck
                    if obj.suspension or self.steps.is_orphan(obj):
                        return
                    if self.agenda.is_halted:
                        return self.agenda.plan(Task("inbox", name), 0)
                    for job in select_jobs(self.store.run, f"{inbox} AND seq = ?", obj.name, *waiting.popleft()):
                        self.store.see_all(obj.lease)  # the message shows its sender's commit, which may be unsynced
                        self.steps.run_stored(self.steps.deliver, obj, job)
                    if time.monotonic() > until:
                        break
        if has_more:
            self.agenda.plan(Task("inbox", name), 0)

    def _retry_timer(self, seq: int) -> None:
        with visit_for(self.worker, seq) as (obj, job):
            if obj and job and not obj.suspension and not self.steps.is_orphan(obj):
                self.steps.run_stored(self.steps.perform, obj, job)

    def _refresh(self, feed: Feed) -> None:
        with contextlib.suppress(Suspended):  # a resume changes the object, and so comes back here
            self.worker.refresh(feed)

    def _wake_consumers(self, topic: str | None) -> None:
        for name, (of, _) in self.worker.program.consumers.items():
            if topic in (None, of) and Task("consumer", name) not in self._failures:
                self.agenda.plan(Task("consumer", name), 0)
        self.worker.objects.sweeps.plan(self.worker.now())

    def _project(self, class_name: str) -> None:
        with contextlib.suppress(Reloaded):  # the reload has planned this again
            if class_name in self.worker.program.classes and (failed := ReadModel(self.steps, class_name).freshen()):
                first = f"{class_name}/{printable(failed[0]['id'])}"
                logger.error(
                    "Projections not rebuilt: %d. The first is %s.\n%s", len(failed), first, failed[0]["cause"]
                )

    def _sweep(self, _: None) -> None:
        worker = self.worker
        try:
            try:
                expire_receipts(worker)
            finally:
                if worker.program.app.prune:
                    prune_log(worker)
            [(expires,)] = self.store.scan("SELECT min(expires) FROM receipts WHERE expires NOT NULL")
            worker.objects.sweeps.plan(expires)
        except Exception as error:
            if not worker.closed:
                logger.warning("The sweep failed, and the next one will try again: %s", headline_of(error))
                worker.objects.sweeps.plan(worker.now())
