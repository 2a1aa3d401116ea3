"""Decides which steps an object takes, in what order, and what follows when one fails.

A call, a firing and a message are each one `Executor.step`, which runs on the thread that holds the object's turn:

    a call     `Worker.call`: `catch_up`, `admit`, `step`
    a firing   `Runner._do_own_jobs`, or any call that comes first: `catch_up`, `perform`, `step`
    a message  `Runner._empty_inbox` or `Worker.send`: `deliver`, `admit`, `perform`, `step`

A setup is a commit of its own, in `Instances.create`. What a job's failure leads to is decided in `perform` and
`handle_failure`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar, cast

from .._base import BATCH, Defect, NotFound, Outage, Reject, RemoteError, Suspended, backoff, explain_error, is_ctrl_c
from .._storage import FIRST, Message, Timer
from .._turns import StoredReply
from .executor import Executor
from .failures import DownstreamOutage, reason_of, warn_unheard
from .feeds import refreshing
from .firing_log import FiringLog
from .injected_faults import InjectedCrash
from .instances import Instances
from .loaded import Commit, LoadedObjects
from .loaded_object import LoadedObject
from .stored_work import job_arguments
from .suspects import Suspects
from .suspensions import message_facts, suspend_object

_StepJob = TypeVar("_StepJob", bound=Timer | Message)


class Steps:
    """Admits calls, and does objects' jobs. The caller of each method is visiting the object that it hands in."""

    def __init__(self, executor: Executor, instances: Instances, objects: LoadedObjects, firing_log: FiringLog) -> None:
        self._executor = executor
        self.instances = instances
        self.objects = objects
        self._host = objects.host
        self._store = objects.store
        self.suspects = Suspects(objects.store)
        self.firing_log = firing_log

    def admit(self, obj: LoadedObject, create: bool, job: Timer | Message | None = None) -> None:
        """Creates the object if need be, and activates it for a call or a message. The caller has run `catch_up`."""
        if obj.number is None:
            self.instances.create(obj, create, job)
            obj.arrived = self._host.now()  # for a timer that its setup has set for now
            self.catch_up(obj)
            if obj.number is None:  # its first firing destroyed it
                self.instances.create(obj, create, job)
            if obj.number is None:
                raise RemoteError("Destroyed", f"{obj.name} was destroyed by its own setup.")
        self.instances.activate(obj, job)

    def is_orphan(self, obj: LoadedObject) -> bool:
        """Whether its class is gone from the code. Its jobs wait until that comes back."""
        return obj.turn.class_name not in self._host.program.classes

    def catch_up(self, obj: LoadedObject, limit: int | None = None) -> Outage | None:
        """Does the object's own jobs that were due when its visitor arrived, so that the visitor overtakes none.

        It returns the outage of a message that is stuck on another object. A call may ignore that, but no message may.
        The agenda's task gives a `limit` on the number of jobs, since it can plan itself again for the rest.
        """
        time = obj.arrived
        if obj.due is None or obj.due > time or self.is_orphan(obj) or self._host.is_dry_run:
            return None
        for _ in range(1 if limit else BATCH):
            for job in itertools.islice(self._due_jobs(obj, time), limit):
                if limit and self.objects.agenda.is_halted:
                    return None
                if stuck := self._do(obj, job):
                    for timer in self._due_jobs(obj, time, only_timers=True):
                        self._do(obj, timer)
                    return stuck
            # A job may have set another for a time that has passed too, such as a deadline.
            is_overdue = obj.due is not None and obj.due < time and not obj.suspension
            if not is_overdue or not self._store.jobs.has_overdue(obj.name, time):
                break
        return None

    def _due_jobs(self, obj: LoadedObject, time: float, *, only_timers: bool = False) -> Iterator[Timer | Message]:
        """The own jobs that are due and already stored, in order. Each is read late, since a job may cancel it."""
        newest = next(self._store.serial)
        start = FIRST
        while obj.due is not None and obj.due <= time and not obj.suspension:
            job: Timer | Message | None = obj.first_timer
            if job is None or job.due < start or (job.seq or 0) > newest:
                job = self._store.jobs.next_own(obj.name, start, time, newest, only_timers=only_timers)
            if job is None:
                return
            yield job
            start = job.due

    def _do(self, obj: LoadedObject, job: Timer | Message) -> Outage | None:
        """Runs a job of the own queue, or forwards a delayed message. Gives the outage that it is stuck on, if any."""
        if isinstance(job, Message) and job.receiver:
            with Commit(self.objects, obj) as effects:
                effects.forward(job)
            return None
        try:
            self.run_stored(self.perform, obj, job)
        except DownstreamOutage as outage:
            return outage
        return None

    def run_stored(self, how: Callable[[LoadedObject, _StepJob], object], obj: LoadedObject, job: _StepJob) -> None:
        """Performs or delivers a stored job, unless that is known to kill the process."""
        verdict = None
        if job.seq in self.suspects.deaths:
            self._store.commit_shared()  # so that another death takes no finished step with it
            verdict = self.suspects.verdict(job)
        if verdict is None:
            self._store.commit_row(job.seq or 0)
            self.suspects.run(job, how, obj, job)
        elif obj.number is None:  # there is no object to suspend, so the message is stuck
            raise verdict
        else:
            self.handle_failure(obj, job, verdict)
            self._store.commit_shared()  # before its deaths are forgotten
            self.suspects.clear(job.seq)

    def deliver(self, obj: LoadedObject, job: Message) -> StoredReply:
        """Applies a message from outside the object, which it may have to create first, and gives the reply."""
        try:
            self.admit(obj, job.create, job)
        except Suspended:
            return {"status": "Suspended"}
        except (NotFound, Reject) as refusal:
            reply: StoredReply = {"status": "NotFound"}
            if isinstance(refusal, Reject):
                reply = {"status": "Rejected", "reason": reason_of(refusal)}
            return reply if job.seq is None else self._refuse(obj, job, reply)
        if job.seq is not None:
            self._store.commit_row(obj.number or 0)
        if job.is_inbound:
            self.objects.calls[obj.name] = self._host.now()
        return self.perform(obj, job)

    def perform(self, obj: LoadedObject, job: Timer | Message) -> StoredReply:
        """Fires a timer or applies a message, and gives the reply."""
        try:
            self.instances.activate(obj, job)
        except Suspended:
            return {"status": "Suspended"}
        # A job's writes make feeds stale, even if the job runs inside the refresh of a feed.
        was_refreshing, refreshing.is_active = refreshing.is_active, False
        try:
            result = self._executor.step(obj, job.kind, job.method, job_arguments(job), job)
            if isinstance(job, Timer):
                self.firing_log.note(obj.turn.name, job.method)
            return {"status": "Accepted", "value": result}
        except InjectedCrash:
            return self.perform(obj, job)
        except BaseException as error:
            if is_ctrl_c(error) or obj.lease.cancellation:
                raise
            if obj.lease.transactions and job.seq is not None and getattr(error, "remote_class", "") == "CycleError":
                # The job ran ahead of a call, whose turns may be what closed the cycle. The agenda retries it alone.
                raise Outage("CycleError", cast(RemoteError, error).message) from error
            # An outage is not the job's failure. But a timer that meets one in another object backs off as if it were.
            if isinstance(error, Outage) and not (isinstance(job, Timer) and isinstance(error, DownstreamOutage)):
                raise
            return self.handle_failure(obj, job, error)
        finally:
            refreshing.is_active = was_refreshing

    def handle_failure(self, obj: LoadedObject, job: Timer | Message, error: BaseException) -> StoredReply:
        """Deals with a failed job. A timer is retried, a Reject becomes the reply, and anything else suspends."""
        if isinstance(job, Timer) and not isinstance(error, Defect):
            cause = explain_error(error)
            now = self._host.now()
            wait = backoff(job.failures + 1)
            with Commit(self.objects, obj) as effects:
                effects.put_timer(job.retried(now + wait, now, cause))
            self.firing_log.note_failure(obj.name, job.method, error, wait)
            return {"status": "Failing", "cause": cause}
        if isinstance(job, Message) and isinstance(error, Reject):
            return self._refuse(obj, job, {"status": "Rejected", "reason": reason_of(error)})
        suspend_object(self.objects, obj, message_facts(job), error, job)
        return {"status": "Suspended"}

    def _refuse(self, obj: LoadedObject, job: Message, reply: StoredReply) -> StoredReply:
        with Commit(self.objects, obj) as effects:
            effects.remove(job)
            effects.reply(job, reply, self._host.now())
        warn_unheard(job, reply)
        return reply
