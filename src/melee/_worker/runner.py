"""Does the background work: timers, messages, operations, consumers and the sweep.

Runs the agenda's tasks. One that fails is tried again, with backoff. A step's commit need not be on disk before the
next step runs, since they share one order.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from .._base import Every, Outage, Suspended, backoff, explain_error, is_ctrl_c, log_failure, logger, printable
from .._storage import Effects, Operation, Store, Task, Timer
from .._turns import run_leased
from .attempts import TaskLeft
from .consumers import Consumers
from .failures import DownstreamOutage
from .feeds import Feed
from .loaded import Commit, Visit
from .operations import Interrupted, Operations, visit_for
from .read_model import ReadModel, Reloaded
from .sweep import Sweep
from .worker import Worker


def _reschedule(effects: Effects, job: Timer | Operation, now: float) -> None:
    """Works a job's time out again, from now."""
    if isinstance(job, Operation):
        assert job.since is not None
        effects.put_operation(job._replace(due=now + (job.due - job.since), since=now))  # a Retry may have set the wait
        effects.tasks.append(Task("operation", job.seq))
        return
    repeat = job.repeat._replace(first=now) if isinstance(job.repeat, Every) else job.repeat
    due = repeat.next_after(now) if repeat and not job.failures else now + backoff(job.failures)
    effects.put_timer(job._replace(due=due, repeat=repeat, since=now))


class Runner:
    """Runs the agenda's tasks. Each task runs on one thread at a time, which guards its entry in `_failures`."""

    _PLANNED_AHEAD = 4096  # objects whose time is yet to come, at each reading of the store
    _SLICE_SECONDS = 0.002  # for which an inbox keeps its object's turn

    def __init__(self, worker: Worker, store: Store, sweep: Sweep) -> None:
        self._worker = worker
        self._agenda = worker.agenda
        self._store = store
        self.steps = worker.steps
        self._batch = worker.driver.batch
        self._sweep = sweep
        self.operations = Operations(worker)
        self._failures: dict[Task, int] = {}  # of each task that is failing, in a row
        # For each kind of task: what runs it, given its subject, and what the log calls it.
        self._kinds: dict[str, tuple[Callable[[Any], None], str]] = {
            "own": (self._do_own_jobs, "waking {}"),
            "inbox": (self._empty_inbox, "delivery to {}"),
            "retry": (self._retry_timer, "a timer's next try"),
            "operation": (self.operations.operate, "an operation"),
            "timeout": (self.operations.time_out, "the timeout of an operation"),
            "feed": (self._refresh, "live {0.name} -> {0.method}"),
            "topic": (self._wake_consumers, "waking the consumers of {}"),
            "consumer": (Consumers(worker, store).consume, "consumer {}"),
            "projections": (self._project, "rebuilding the projections of {}"),
            "plan": (self._plan, "finding what is due"),
            "clock": (self.follow_clock_back, "following a clock that was set back"),
            "sweep": (lambda _: sweep.run(), "the sweep"),
        }

    def run(self, task: Task) -> None:
        """Runs a task that was taken from the agenda. If it is cancelled, it is done there before this returns."""
        finish = functools.partial(self._finish, task)
        work, _ = self._kinds[task.kind]
        can_run_again = task.kind in ("own", "inbox")
        run_leased(self._worker, None, functools.partial(work, task.subject), finish, shares_commits=can_run_again)

    def _finish(self, task: Task, error: BaseException | None) -> None:
        try:
            if error is None or isinstance(error, TaskLeft) or (task.kind == "feed" and not task.subject.viewers):
                self._failures.pop(task, None)
            elif not self._worker.closed:
                self._back_off(task, error)
        finally:
            self._agenda.done(task)

    def _back_off(self, task: Task, error: BaseException) -> None:
        failures = self._failures[task] = self._failures.get(task, 0) + 1
        self._agenda.plan(task, self._worker.now() + backoff(failures), postpone=True)
        if task.kind == "own" and isinstance(error, DownstreamOutage):  # a stuck message must not hold up the timer
            with contextlib.suppress(Outage):
                timer_at = self._store.jobs.timer_at(task.subject)
                if timer_at is not None:
                    self._agenda.plan(task, timer_at)
        if is_ctrl_c(error) or isinstance(error, Interrupted):
            return
        _, template = self._kinds[task.kind]
        title = template.format(task.subject)
        log_failure(error, f"{title} failed, and is tried again in {backoff(failures):g} s")
        if task.kind in ("own", "inbox"):
            name = self._worker.program.current_name(task.subject)
            with contextlib.suppress(Outage):
                self._store.jobs.note_stuck(name, task.kind, explain_error(error), self._worker.now())

    def next_due(self) -> float | None:
        """When the next timer, delayed message or retry is due. It asks the store, as the agenda has mere hints too."""
        now = self._worker.now()
        stored = self._store.jobs.next_due(now, self._worker.program.classes)
        dues = [stored, *map(self._agenda.due, list(self._failures))]
        return min((due for due in dues if due is not None and due > now), default=None)

    def retry_failures(self) -> None:
        for task in list(self._failures):
            self._agenda.plan(task, 0)

    def follow_clock_back(self, _: None = None) -> None:
        """Brings in the repeating timers and retries whose time was worked out before the clock was set back."""
        objects = self._worker.objects
        for name in self._store.jobs.objects_set_ahead(self._worker.now()):
            with Visit(objects, name) as obj, Commit(objects, obj) as effects:
                now = self._worker.now()
                for job in self._store.jobs.set_ahead(name, now):
                    _reschedule(effects, job, now)
        for task, failures in self._failures.copy().items():
            self._agenda.plan(task, self._worker.now() + backoff(failures))  # an earlier time stands

    def _plan(self, _: None) -> None:
        """Fills the agenda from the store: with all that is due, and with the first of what is to come."""
        now = self._worker.now()
        ahead = 0
        self._worker.objects.recover()
        for queue, name, due in self._store.jobs.queues_by_due_time():
            if due > now:
                ahead += 1
            if ahead > self._PLANNED_AHEAD:
                self._agenda.plan(Task("plan"), due)
                break
            self._agenda.plan(Task(queue, name), due)
        for seq in self._store.jobs.operations():
            self._agenda.plan(Task("operation", seq), 0)
        self._wake_consumers(None)
        if self._sweep.is_overdue():
            self._agenda.plan(Task("sweep"), 0)

    def _do_own_jobs(self, name: str) -> None:
        with Visit(self._worker.objects, name) as obj:
            due = obj.due
            if stuck := self.steps.catch_up(obj, self._batch):
                raise stuck
            # A commit that changes the due time plans the next task. An orphan's jobs are planned again by a reload.
            if obj.due == due and not self.steps.is_orphan(obj):
                self._worker.objects.committer.plan_own_jobs(obj)

    def _empty_inbox(self, name: str) -> None:
        """Applies the messages that are waiting now. It gives up the turn every moment, so that callers get in."""
        worker = self._worker
        worker.objects.recover()
        with self._store.lock:  # so that no rename comes between the name and its use
            waiting = deque(self._store.jobs.inbox(worker.program.current_name(name), self._batch))
            arrived = worker.now()
        has_more = len(waiting) == self._batch  # a message that arrives from now on plans this task by itself
        while waiting:
            with Visit(worker.objects, worker.program.current_name(name)) as obj:
                until = time.monotonic() + self._SLICE_SECONDS
                while waiting and not obj.is_stale:
                    obj.arrived = arrived
                    if stuck := self.steps.catch_up(obj):
                        raise stuck
                    if obj.suspension or self.steps.is_orphan(obj):
                        return
                    if self._agenda.is_halted:
                        return self._agenda.plan(Task("inbox", name), 0)
                    if job := self._store.jobs.in_inbox(obj.name, waiting.popleft()):
                        self._store.see_all(obj.lease)  # the message shows its sender's commit, which may be unsynced
                        self.steps.run_stored(self.steps.deliver, obj, job)
                    if time.monotonic() > until:
                        break
        if has_more:
            self._agenda.plan(Task("inbox", name), 0)

    def _retry_timer(self, seq: int) -> None:
        with visit_for(self._worker, seq) as (obj, job):
            if obj and isinstance(job, Timer) and not obj.suspension and not self.steps.is_orphan(obj):
                self.steps.run_stored(self.steps.perform, obj, job)

    def _refresh(self, feed: Feed) -> None:
        with contextlib.suppress(Suspended):  # a resume changes the object, and so comes back here
            self._worker.refresh(feed)

    def _wake_consumers(self, topic: str | None) -> None:
        for name, (its_topic, _) in self._worker.program.consumers.items():
            if topic in (None, its_topic) and Task("consumer", name) not in self._failures:
                self._agenda.plan(Task("consumer", name), 0)
        self._worker.objects.sweeps.plan(self._worker.now())

    def _project(self, class_name: str) -> None:
        with contextlib.suppress(Reloaded):  # the reload has planned this again
            if class_name not in self._worker.program.classes:
                return
            failed = ReadModel(self.steps, class_name).freshen()
            if failed:
                first = f"{class_name}/{printable(failed[0]['id'])}"
                logger.error(
                    "Projections not rebuilt: %d. The first is %s.\n%s", len(failed), first, failed[0]["cause"]
                )
