"""Runs what an object has asked to be done outside any step. That reaches the world, so it waits for the sync of the
step that asked.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

from .._base import (
    Defect,
    Error,
    Json,
    Outage,
    Reject,
    RemoteError,
    backoff,
    class_name_of,
    encode_value,
    headline_of,
    is_ctrl_c,
    logger,
    seen_by_users,
)
from .._objects import Retry, RetryPolicy, policy_of
from .._storage import Job, Operation, OperationFailure, Task
from .._turns import running_operation, this_thread
from .attempts import Attempt
from .failures import reason_of
from .injected_faults import FaultKind
from .loaded import Commit, Visit
from .loaded_object import LoadedObject
from .stored_work import unfit_data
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


def _timeout_outcome(attempt: Attempt) -> _RunOutcome:
    return _RunOutcome(is_unknown=True) if attempt.job.is_begun else _RunOutcome(error=attempt.timeout_error())


def _is_asyncios_complaint(error: Exception) -> bool:
    """Whether an error comes of awaiting something of asyncio's under Trio."""
    complaints = ("no running event loop", "There is no current event loop", "trio.run received unrecognized yield")
    return type(error) in (RuntimeError, TypeError) and str(error).startswith(complaints)


def _storable_result(operation: str, policy: RetryPolicy, result: object) -> Json:
    try:
        copy = policy.types().write_result(result)
        encode_value(copy)  # which refuses a result past the limit
    except Exception as error:  # a type's own validator may raise anything
        raise UnfitOutcome(f"The operation {operation} has run, but its result cannot be stored: {error}") from None
    return copy


@contextlib.contextmanager
def visit_for(
    worker: Worker, seq: int, name: str | None = None, *, catch_up: bool = True
) -> Iterator[tuple[LoadedObject | None, Job | None]]:
    """Visits the object of a stored job, and gives that job as it is then. It may be gone.

    A caller that has lately seen the object's `name` saves a query.
    """
    jobs = worker.objects.store.jobs
    while name := name or jobs.object_of(seq):
        with Visit(worker.objects, name) as obj:
            if catch_up:
                worker.steps.catch_up(obj)
            job = jobs.get(seq)
            if job is None or job.object == obj.name:  # otherwise the object was renamed before the visit began
                yield obj, job
                return
        name = None
    yield None, None


class Operations:
    """Runs operations, outside any step. A stored one is in one of these states, and each change is a commit:

    waiting  --due-->  running (the run is counted first, and "begun" is stored if it is at most once)
    running  --returns, or raises and has `failed`-->  a message to its `then` or `failed`
    running  --raises anything but Reject, with retries left-->  waiting
    running  --raises otherwise, or returns what is not JSON-->  waiting, with its object suspended on it
    running  --times out-->  as if it had raised TimeoutError
    begun    --times out, or the process stops-->  a message to its `then`, with UNKNOWN

    If it is cancellable, a step may delete it in any state. Its message then keeps its key, and can be deleted too.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._steps = worker.steps
        self._suspects = worker.steps.suspects
        self._driver = worker.driver
        self._attempts = worker.objects.attempts
        self._outcomes: dict[int, _RunOutcome] = {}  # until they are stored, which is done under the object's turn

    def operate(self, seq: int) -> None:
        if seq in self._outcomes:
            return self._store_outcome(seq)
        names = self._attempts.enter(seq)
        if names is None:
            return
        name, operation = names
        attempt = None
        try:
            attempt = self._begin(seq, name)
            if attempt:
                self._driver.wake(0)  # an operation does not count against the steps that may run
                self._run(seq, attempt)
        finally:
            self._attempts.leave(operation, attempt)
        # This goes for a timeout's outcome too. A stop waits for this task, and not for the thread that timed it out.
        if seq in self._outcomes:
            self._store_outcome(seq, name)

    def time_out(self, attempt: Attempt) -> None:
        """Abandons an attempt, unless it has ended. Its own thread stores the outcome, or else the next task does."""
        agenda = self._worker.agenda
        seq = attempt.job.seq
        assert seq
        with self._attempts.lock:  # an async attempt's thread ends the task at once, but needs this lock to leave
            if not self._attempts.abandon(attempt, is_timed_out=True):
                return
            self._outcomes[seq] = _timeout_outcome(attempt)
            agenda.plan(Task("operation", seq), 0)
        try:
            if agenda.is_halted:  # a server that is stopping begins no next task
                with contextlib.suppress(Outage):
                    self._store_outcome(seq)
        finally:
            attempt.end_task()

    def _store_outcome(self, seq: int, name: str | None = None) -> None:
        with visit_for(self._worker, seq, name) as (obj, stored):
            outcome = self._outcomes.get(seq)
            if obj and outcome and isinstance(stored, Operation):
                self._complete(obj, stored, outcome)
            self._outcomes.pop(seq, None)
            if obj:
                # `then` runs in this same visit. A call that is waiting for the turn could otherwise find the
                # operation's key free and its result not yet applied.
                obj.lease.shares_commits = True  # what follows is stored, and so can run again
                self._steps.catch_up(obj)

    def _begin(self, seq: int, name: str) -> Attempt | None:
        """The operation's next attempt, if it is to go ahead now."""
        worker = self._worker
        with visit_for(worker, seq, name, catch_up=False) as (obj, job):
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
            policy = program.policy(job.name)
            at_most_once = policy.at_most_once
            if job.is_begun or (at_most_once and job.is_restored):
                self._outcomes[seq] = _RunOutcome(is_unknown=True)
                self._suspects.clear(seq)
                return None
            if verdict := self._suspects.verdict(job):
                self._suspend(obj, job, verdict)
                self._suspects.clear(seq)
                return None
            if job.is_restored and worker.sandboxed and job.name not in self._driver.stubs:
                return None  # a test must not act on the world for real users' data
            try:
                args = policy.types().read_arguments(job.args)
            except Exception as error:
                self._suspend(obj, job, unfit_data(error))
                return None
            job = job._replace(is_begun=at_most_once, run_id=worker.run_id, runs=job.runs + 1)
            with Commit(worker.objects, obj) as effects:
                effects.put_operation(job)
            return self._attempts.begin(job, policy, args)

    def _run(self, seq: int, attempt: Attempt) -> None:
        """Runs the operation, and notes its outcome. A seed may lose the run or the outcome, as a crash would."""
        job = attempt.job
        if not (job.is_begun and self._is_injected(FaultKind.OPERATION_NEVER_RAN, job)):
            outcome = self._suspects.run(job, self._attempt, attempt)
            if attempt.is_abandoned:
                return
            if attempt.is_timed_out:
                outcome = _timeout_outcome(attempt)
            loss = FaultKind.OPERATION_RESULT_LOST if job.is_begun else FaultKind.OPERATION_RUN_AGAIN
            if outcome.error is not None or not self._is_injected(loss, job):
                self._outcomes[seq] = outcome
                return
        self._worker.agenda.plan(Task("operation", seq), 0)

    def _is_injected(self, kind: FaultKind, job: Operation) -> bool:
        faults = self._driver.faults
        return faults is not None and faults.inject(kind, operation=job.name, name=job.object)

    def _attempt(self, attempt: Attempt) -> _RunOutcome:
        """Runs the function once its step is on disk, and under no lease, so that no step's deadline holds."""
        worker = self._worker
        lease = this_thread.lease
        job = attempt.job
        assert lease
        lease.sync()
        if attempt.is_abandoned:  # it was dropped during the sync
            return _RunOutcome()
        function = self._driver.stubs.get(job.name) or worker.program.operations[job.name]
        policy = attempt.policy
        lease.__exit__()
        token = running_operation.set(attempt)
        try:
            with worker.executor.observed("operation", job.object, job.name, job, job.args) as trace:
                returned = self._call(function, attempt, policy.timeout)
                if attempt.is_timed_out:
                    raise attempt.timeout_error()
                if attempt.is_abandoned:
                    if trace:
                        trace.note("was dropped, so its result is ignored", "", ())
                    return _RunOutcome()
                result = _storable_result(job.name, policy, returned)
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

    def _call(self, function: Callable[..., object], attempt: Attempt, timeout: float | None) -> object:
        """The only place where an operation's code runs."""
        try:
            if timeout:
                self._attempts.set_timeout(attempt, timeout)
            returned = function(*attempt.args)
            return self._await(returned, attempt) if inspect.isawaitable(returned) else returned
        finally:
            self._attempts.finish(attempt)

    def _await(self, awaitable: Awaitable[object], attempt: Attempt) -> object:
        try:
            return self._driver.run_async(lambda: awaitable, attempt.interrupt_with)
        except Exception as error:
            if not _is_asyncios_complaint(error):
                raise
            raise RuntimeError(
                f"The operation {attempt.job.name} uses asyncio, but an async operation runs under Trio. "
                "Use Trio's calls, such as trio.sleep, or make it a plain def that calls asyncio.run."
            ).with_traceback(error.__traceback__) from None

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
        error = outcome.error
        first: list[Json] = [] if outcome.is_unknown else [outcome.result]
        failure = None
        if error is not None:
            first = [headline_of(error)]
            remote_class = error.remote_class if isinstance(error, RemoteError) else class_name_of(error)
            failure = OperationFailure(remote_class, reason_of(error) if isinstance(error, Reject) else None)
        with Commit(self._worker.objects, obj) as effects:
            effects.report(job, first, failure, keeps_key=self._worker.is_cancellable(job.name))

    def _retry(self, obj: LoadedObject, job: Operation, error: BaseException) -> None:
        failures = job.failures + 1
        wait = error.after if isinstance(error, Retry) and error.after is not None else backoff(failures)
        title = f"operation {job.name} of {obj.name}"
        time = self._worker.now()
        retry = job._replace(due=time + wait, failures=failures, is_begun=False, since=time)
        with Commit(self._worker.objects, obj) as effects:
            effects.put_operation(retry)
        self._worker.agenda.plan(Task("operation", job.seq), retry.due)
        logger.warning("%s is tried again in %g s: %s", title, wait, headline_of(error))

    def _suspend(self, obj: LoadedObject, job: Operation, error: BaseException) -> None:
        suspend_object(self._worker.objects, obj, {"type": "Operation", "key": job.key}, error, job)
