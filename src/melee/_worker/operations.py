"""Runs what an object has asked to be done outside any step. That reaches the world, so it waits for the sync of the
step that asked.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from .._base import (
    MAX_OPERATIONS,
    BadInput,
    Defect,
    Error,
    Json,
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
from .._objects import policy_of
from .._storage import Job, Operation, Task
from .._turns import OperationRun, running_operation, this_thread
from .injected_faults import FaultKind
from .loaded import Commit, Visit
from .loaded_object import LoadedObject
from .suspensions import suspend_object
from .worker import Worker


@seen_by_users
class Interrupted(Error):
    """Ctrl-C landed in an async operation. That is no failure of the operation, which is treated as after a crash."""


@seen_by_users
class UnfitOutcome(Defect, TypeError):
    """An operation has done its work, and returned what cannot be stored. Another try would do that work again."""


class _RunOutcome(NamedTuple):
    """How a run of an operation ended: with a result, with an error, or in a crash that leaves that unknown."""

    result: Json = None
    error: BaseException | None = None
    is_unknown: bool = False


def _storable_result(operation: str, result: object) -> Json:
    try:
        copy: Json = cross(result, "result")
        encode_value(copy)  # which refuses a result past the limit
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
            if job is None or job.object == obj.name:  # otherwise the object was renamed before the visit began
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
        self._worker = worker
        self._steps = worker.steps
        self._suspects = worker.steps.suspects
        self._driver = worker.driver
        self._lock = threading.Lock()  # guards `running` and `_waiting`
        self.running = 0
        self._waiting: deque[int] = deque()  # the jobs that came while MAX_OPERATIONS were running
        self._outcomes: dict[int, _RunOutcome] = {}  # until they are stored. Only its own task touches an entry

    def operate(self, seq: int) -> None:
        if seq not in self._outcomes:
            with self._lock:
                if self.running >= MAX_OPERATIONS:
                    return self._waiting.append(seq)
                self.running += 1
            try:
                job = self._begin(seq)
                if job and seq not in self._outcomes:
                    self._driver.wake(0)  # an operation does not count against the steps that may run
                    self._run(seq, job)
            finally:
                with self._lock:
                    self.running -= 1
                    follower = self._waiting.popleft() if self._waiting else None
                if follower:
                    self._worker.agenda.plan(Task("operation", follower), 0)
        if seq in self._outcomes:
            with visit_for(self._worker, seq) as (obj, stored):
                if obj and isinstance(stored, Operation):
                    self._complete(obj, stored, self._outcomes[seq])
                del self._outcomes[seq]
                if obj:
                    # `then` runs in this same visit. A call that is waiting for the turn could otherwise find the
                    # operation's key free and its result not yet applied.
                    self._steps.catch_up(obj)

    def _begin(self, seq: int) -> Operation | None:
        """The operation's job, if it is to go ahead now."""
        worker = self._worker
        with visit_for(worker, seq, catch_up=False) as (obj, job):
            if not obj or not isinstance(job, Operation) or self._steps.is_orphan(obj):
                return None
            if obj.suspension and job.run_id != worker.run_id:  # it waits for the resume
                return None
            program = worker.program
            if job.name not in program.operations:
                self._suspend(obj, job, Defect(f"The code has no operation named {job.name}."))
                return None
            if job.due > worker.now():
                worker.agenda.plan(Task("operation", seq), job.due)
                return None
            at_most_once = program.policy(job.name).at_most_once
            if job.is_begun or (at_most_once and job.is_restored):
                self._outcomes[seq] = _RunOutcome(is_unknown=True)
                self._suspects.clear(seq)
                return job
            if verdict := self._suspects.verdict(job):
                self._suspend(obj, job, verdict)
                self._suspects.clear(seq)
                return None
            if job.is_restored and worker.sandboxed and job.name not in self._driver.stubs:
                return None  # a test must not act on the world for real users' data
            job = job._replace(is_begun=at_most_once, run_id=worker.run_id, runs=job.runs + 1)
            with Commit(worker.objects, obj) as effects:
                effects.put_operation(job)
            return job

    def _run(self, seq: int, job: Operation) -> None:
        """Runs the operation, and notes its outcome. A seed may drop the run or the outcome, as a crash would."""
        if not (job.is_begun and self._is_injected(FaultKind.OPERATION_NEVER_RAN, job)):
            outcome = self._suspects.run(job, self._attempt, job)
            loss = FaultKind.OPERATION_RESULT_LOST if job.is_begun else FaultKind.OPERATION_RUN_AGAIN
            if outcome.error is not None or not self._is_injected(loss, job):
                self._outcomes[seq] = outcome
                return
        self._worker.agenda.plan(Task("operation", seq), 0)

    def _is_injected(self, kind: FaultKind, job: Operation) -> bool:
        faults = self._driver.faults
        return faults is not None and faults.inject(kind, operation=job.name, name=job.object)

    def _attempt(self, job: Operation) -> _RunOutcome:
        """Runs the function once its step is on disk, and under no lease, so that it has no deadline."""
        worker = self._worker
        lease = this_thread.lease
        name = job.name
        assert lease
        lease.sync()
        function = self._driver.stubs.get(name) or worker.program.operations[name]
        lease.__exit__()
        token = running_operation.set(OperationRun(worker, job.idempotency_key, job.runs))
        try:
            with worker.executor.observed("operation", job.object, name, job, job.args) as trace:
                returned = function(*job.args)
                if inspect.isawaitable(returned):
                    awaitable = returned
                    returned = self._driver.run_async(lambda: awaitable)
                result = _storable_result(name, returned)
                if trace:
                    trace.keep_result(result)
            return _RunOutcome(result)
        except BaseException as error:
            if is_ctrl_c(error) or isinstance(error, Interrupted):
                raise
            return _RunOutcome(error=error)
        finally:
            running_operation.reset(token)
            lease.__enter__()

    def _complete(self, obj: LoadedObject, job: Operation, outcome: _RunOutcome) -> None:
        """Turns the operation's job into the message that reports it, or plans its next try."""
        error = outcome.error
        if error is None:
            return self._report(obj, job, outcome)
        if isinstance(error, UnfitOutcome):
            return self._suspend(obj, job, error)
        policy = policy_of(self._worker.program.operations.get(job.name))
        retries = policy.retries if policy else 0
        if job.failures < retries and not isinstance(error, Reject):
            self._retry(obj, job, error)
        elif job.failed:
            self._report(obj, job, outcome)
        elif not isinstance(error, Outage):
            self._suspend(obj, job, error)
        # The runtime broke the operation, so it is treated as after a crash, and suspends nothing.
        elif job.is_begun:
            logger.warning("operation %s of %s has an unknown result: %s", job.name, obj.name, error)
            self._report(obj, job, _RunOutcome(is_unknown=True))
        else:
            self._retry(obj, job, error)

    def _report(self, obj: LoadedObject, job: Operation, outcome: _RunOutcome) -> None:
        with Commit(self._worker.objects, obj) as effects:
            effects.remove(job)
            if outcome.is_unknown:
                effects.report(job, job.then, is_unknown=True)
            elif outcome.error is not None:
                effects.report(job, job.failed, headline_of(outcome.error))
            else:
                effects.report(job, job.then, outcome.result)

    def _retry(self, obj: LoadedObject, job: Operation, error: BaseException) -> None:
        failures = job.failures + 1
        wait = backoff(failures)
        title = f"operation {job.name} of {obj.name}"
        time = self._worker.now()
        retry = job._replace(due=time + wait, failures=failures, is_begun=False, since=time)
        with Commit(self._worker.objects, obj) as effects:
            effects.put_operation(retry)
        self._worker.agenda.plan(Task("operation", job.seq), retry.due)
        logger.warning("%s is tried again in %g s: %s", title, wait, headline_of(error))

    def _suspend(self, obj: LoadedObject, job: Operation, error: BaseException) -> None:
        suspend_object(self._worker.objects, obj, {"type": "Operation", "key": job.key}, error, job)
