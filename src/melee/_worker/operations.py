"""Runs what an object has asked to be done outside any step. That reaches the world, so it waits for the sync of the
step that asked.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, cast

from .._base import (
    MAX_OPERATIONS,
    BadInput,
    Defect,
    Error,
    Outage,
    Reject,
    backoff,
    cross,
    encode_value,
    headline_of,
    is_ctrl_c,
    logger,
    seen_by_users,
)
from .._storage import Job, Operation, Task
from .._turns import OperationRun, running_operation, this_thread
from .loaded import Commit, LoadedObject, Visit
from .worker import Worker


@seen_by_users
class Interrupted(Error):
    """Ctrl-C landed in an async operation. That is no failure of the operation, which is treated as after a crash."""


@seen_by_users
class UnfitOutcome(Defect, TypeError):
    """An operation has done its work, and returned what cannot be stored. Another try would do that work again."""


def _storable_result(operation: str, result: Any) -> Any:
    try:
        encode_value(copy := cross(result, "result"))  # which refuses one past the limit
    except (TypeError, BadInput) as error:
        raise UnfitOutcome(f"The operation {operation} has run, but its result cannot be stored: {error}") from None
    return copy


@contextlib.contextmanager
def visit_for(worker: Worker, seq: int, *, catch_up: bool = True) -> Iterator[tuple[LoadedObject | None, Job | None]]:
    """Visits the object of a stored job, and gives that job as it is then. It may be gone."""
    jobs = worker.objects.store.jobs
    while name := jobs.object_of(seq):
        with Visit(worker.objects, name) as obj:
            if catch_up:
                worker.steps.catch_up(obj)
            job = jobs.get(seq)
            if job is None or job.object == obj.name:  # or it was renamed before the visit began
                yield obj, job
                return
    yield None, None


class Operations:
    """Runs operations, outside any step. A stored one is in one of these states, and each change is a commit:

    waiting  --due-->  running (the run is counted first, and "begun" is stored if it is at most once)
    running  --returns, or raises and has `failed`-->  a message to its `then` or `failed`
    running  --raises anything but Reject, with retries left-->  waiting
    running  --raises otherwise, or returns what is not JSON-->  waiting, with its object suspended on it
    begun    --the process stops-->  a message to its `then`, with UNKNOWN
    """

    def __init__(self, worker: Worker) -> None:
        self.worker, self.steps, self._driver = worker, worker.steps, worker.driver
        self._lock = threading.Lock()  # for the next two
        self.running = 0
        self._waiting: deque[int] = deque()
        self._outcomes: dict[int, tuple[str, Any]] = {}  # until they are stored. Only its own task touches an entry

    def operate(self, seq: int) -> None:
        if seq not in self._outcomes:
            with self._lock:
                if self.running >= MAX_OPERATIONS:
                    return self._waiting.append(seq)
                self.running += 1
            try:
                if (job := self._begin(seq)) and seq not in self._outcomes:
                    self._driver.wake(0)  # an operation does not count against the steps that may run
                    self._run(seq, job)
            finally:
                with self._lock:
                    self.running -= 1
                    follower = self._waiting.popleft() if self._waiting else None
                if follower:
                    self.worker.agenda.plan(Task("operation", follower), 0)
        if seq in self._outcomes:
            with visit_for(self.worker, seq) as (obj, stored):
                if obj and isinstance(stored, Operation):
                    self._complete(obj, stored, *self._outcomes[seq])
                del self._outcomes[seq]
                if obj:
                    self.steps.catch_up(obj)  # now, or a call could see the key gone before `then` has run

    def _begin(self, seq: int) -> Operation | None:
        """The operation's job, if it is to go ahead now."""
        worker = self.worker
        with visit_for(worker, seq, catch_up=False) as (obj, job):
            if (
                not obj
                or not isinstance(job, Operation)
                or self.steps.is_orphan(obj)
                or (obj.suspension and job.run_id != worker.run_id)
            ):
                return None
            if (function := worker.program.operations.get(job.name)) is None:
                self._suspend(obj, job, Defect(f"The code has no operation named {job.name}."))
                return None
            if job.due > worker.now():
                worker.agenda.plan(Task("operation", seq), job.due)
                return None
            at_most_once, is_restored = cast(Any, function).melee_operation.at_most_once, job.is_restored
            if job.is_begun or (at_most_once and is_restored):
                self._outcomes[seq] = ("unknown", None)
                self.steps.suspects.clear(seq)
                return job
            if verdict := self.steps.suspects.verdict(job):
                self._suspend(obj, job, verdict)
                self.steps.suspects.clear(seq)
                return None
            if is_restored and worker.sandboxed and job.name not in self._driver.stubs:
                return None  # a test must not act on the world for real users' data
            job = job._replace(is_begun=at_most_once, run_id=worker.run_id, runs=job.runs + 1)
            with Commit(worker.objects, obj) as effects:
                effects.put_operation(job)
            return job

    def _run(self, seq: int, job: Operation) -> None:
        """Runs it and notes the outcome. A seed may drop the run or its outcome as a crash would, and plan it again."""
        inject_fault, title = (
            self._driver.faults and self._driver.faults.inject,
            f"operation {job.name} of {job.object}",
        )
        if not (inject_fault and job.is_begun and inject_fault(f"{title} never ran, and gave UNKNOWN")):
            outcome = self.steps.suspects.run(job, self._attempt, job)
            effect = "ran, and gave UNKNOWN" if job.is_begun else "was run again"
            if not (inject_fault and outcome[0] == "result" and inject_fault(f"{title} {effect}")):
                self._outcomes[seq] = outcome
                return
        self.worker.agenda.plan(Task("operation", seq), 0)

    def _attempt(self, job: Operation) -> tuple[str, Any]:
        """Runs the function once its step is on disk, and under no lease, so that it has no deadline."""
        worker, lease, name = self.worker, this_thread.lease, job.name
        assert lease
        lease.sync()
        function = self._driver.stubs.get(name) or worker.program.operations[name]
        lease.__exit__()
        token = running_operation.set(OperationRun(worker, job.idempotency_key, job.runs))
        try:
            with self.steps.observed("operation", job.object, name, job, job.args) as trace:
                started = function(*job.args)
                result = _storable_result(
                    name, self._driver.run_async(lambda: started) if inspect.isawaitable(started) else started
                )
                if trace:
                    trace.keep_result(result)
            return "result", result
        except BaseException as error:
            if is_ctrl_c(error) or isinstance(error, Interrupted):
                raise
            return "error", error
        finally:
            running_operation.reset(token)
            lease.__enter__()

    def _complete(self, obj: LoadedObject, job: Operation, outcome: str, value: Any) -> None:
        """Turns the operation's job into the message that reports it, or plans its next try."""
        if isinstance(value, UnfitOutcome):
            return self._suspend(obj, job, value)
        failures = job.failures + 1
        policy = getattr(self.worker.program.operations.get(job.name), "melee_operation", None)
        again = outcome == "error" and not isinstance(value, Reject) and failures <= (policy.retries if policy else 0)
        if isinstance(value, Outage) and not again and not job.failed:
            # The runtime broke it, so it is treated as after a crash, and suspends nothing.
            if job.is_begun:
                logger.warning("operation %s of %s has an unknown result: %s", job.name, obj.name, value)
                outcome = "unknown"
            else:
                again = True
        if again:
            return self._retry(obj, job, failures, value)
        if outcome == "error" and not job.failed:
            return self._suspend(obj, job, value)
        with Commit(self.worker.objects, obj) as effects:
            effects.remove(job)
            if outcome == "unknown":
                effects.report(job, job.then, is_unknown=True)
            elif outcome == "error":
                effects.report(job, job.failed, headline_of(value))
            else:
                effects.report(job, job.then, value)

    def _retry(self, obj: LoadedObject, job: Operation, failures: int, error: BaseException) -> None:
        wait, title = backoff(failures), f"operation {job.name} of {obj.name}"
        time = self.worker.now()
        retry = job._replace(due=time + wait, failures=failures, is_begun=False, since=time)
        with Commit(self.worker.objects, obj) as effects:
            effects.put_operation(retry)
        self.worker.agenda.plan(Task("operation", job.seq), retry.due)
        logger.warning("%s is tried again in %g s: %s", title, wait, headline_of(error))

    def _suspend(self, obj: LoadedObject, job: Operation, error: BaseException) -> None:
        self.steps.suspend(obj, {"type": "Operation", "key": job.key}, error, job)
