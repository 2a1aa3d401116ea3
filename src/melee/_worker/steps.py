"""Runs objects' methods, each as one transaction.

A call, a firing and a message are each one `Steps.step`, which runs on the thread that holds the object's turn:

    a call     `Worker.call`: `catch_up`, `admit`, `step`
    a firing   `Runner._do_own_jobs`, or any call that comes first: `catch_up`, `perform`, `step`
    a message  `Runner._empty_inbox` or `Worker.send`: `deliver`, `admit`, `perform`, `step`

A setup is a commit of its own, in `_create`. What a job's failure leads to is decided in `perform` and
`handle_failure`.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import re
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

from .._base import (
    BATCH,
    MAX_CALL,
    MAX_VALUE,
    STEP_SECONDS,
    Defect,
    NotFound,
    Outage,
    Reject,
    RemoteError,
    Suspended,
    UnfitResult,
    backoff,
    blame,
    cross,
    cross_each,
    dumps,
    explain_error,
    is_ctrl_c,
    log_failure,
    logger,
    printable,
    stored_form,
)
from .._objects import (
    UNKNOWN,
    BuiltClass,
    Durable,
    ProgramHost,
    Step,
    StepSlot,
    has_attribute_defaults,
    is_users_file,
    new_instance,
    reply_from,
)
from .._sqlite import MigrationFailed, applied_migrations, apply_migrations, refuse_gaps
from .._storage import AT_ONCE, FIRST, Effects, Job, Message, Operation, Store, Task, Timer, object_snapshot
from .._turns import StoredReply
from .driver import Faults
from .failures import DownstreamOutage, as_remote, command_for, failure_of, reason_of, warn_unheard
from .feeds import refreshing
from .loaded import Commit, LoadedObject, LoadedObjects
from .suspects import Suspects
from .suspensions import SuspendedOn, describe_on, message_facts
from .timeline import UNOBSERVED, Event, Observation, Timeline, Trace, tracing

_StepJob = TypeVar("_StepJob", bound=Timer | Message)


def _job_arguments(job: Timer | Message) -> list[object]:
    """The arguments of a job's method, led by the reply or the unknown result that it reports, if it does."""
    args: list[object] = [*cross_each(job.args)] if job.args else []  # a copy, since a job that fails is stored
    if isinstance(job, Message) and job.reply:
        return [reply_from(job.reply), *args]
    return [UNKNOWN, *args] if isinstance(job, Message) and job.is_unknown else args


class InjectedCrash(Exception):
    """Under a seed, this undoes a job just before its commit, as a crash might. The job is then run again."""


class StepsHost(ProgramHost):
    """A host that runs steps in this process."""

    run_id = ""  # new at each start

    def learn_operation(self, function: Callable[..., object]) -> None:
        self.program.operations.setdefault(function.__name__, function)


class Steps:
    """Runs objects' code. Its caller is visiting the object that it hands in."""

    def __init__(self, host: StepsHost, objects: LoadedObjects, timeline: Timeline, faults: Faults | None) -> None:
        self.host = host
        self.objects = objects
        self.store = objects.store
        self.timeline = timeline
        self._faults = faults
        self._events: deque[Event] | None = None  # while an advance of the clock is recording them
        self.suspects = Suspects(self.store)
        self._in_order: weakref.WeakSet[BuiltClass] = weakref.WeakSet()  # passed by `_compare_with_others`. No lock

    def run(
        self,
        obj: LoadedObject,
        method: str,
        args: Sequence[Any] = (),
        job: Timer | Message | None = None,
        *,
        reading: bool = False,
    ) -> Any:
        """Runs a method of the instance. This is the only place where an object's code runs."""
        lease, instance = obj.lease, obj.instance
        assert instance and obj.file
        step = obj.slot.step = Step(obj.turn.name, lease, self.host, obj.file, obj.effects, self.objects.rooms)
        lease.see(obj.wal, obj.commit)  # the method may pass on what it reads, before the visit ends
        if job:
            step.job = job
            step.is_stored_job = job.seq is not None
            step.sender = job.signed_by if isinstance(job, Message) else None
        if self.timeline.is_kept:
            step.trace = tracing.get()
        if reading:
            step.reader = f"{obj.turn.class_name}.{method}"
        outermost = lease.deadline == math.inf
        if outermost:
            lease.deadline = time.monotonic() + STEP_SECONDS
        try:
            with step:
                result = getattr(instance, method)(*args)
        except Outage as outage:
            if job is None or step.broken or lease.cancellation:
                raise
            raise DownstreamOutage(*outage.args).with_traceback(outage.__traceback__) from outage
        finally:
            if outermost:
                lease.deadline = math.inf
        if step.destroyed:
            obj.effects.destroy()
        return result

    def step(
        self, obj: LoadedObject, kind: Any, method: str, args: Sequence[Any] = (), job: Timer | Message | None = None
    ) -> Any:
        """Takes one step: its job is used up, its method run, and its reply and projection stored, as one."""
        with self.observed(kind, obj.turn.name, method, job, args) as trace, Commit(self.objects, obj) as effects:
            if job:
                self._use_up(effects, job)
            result = self.run(obj, method, args, job)
            if kind == "call" or (isinstance(job, Message) and job.wants_reply):
                try:
                    keep = trace.keep_result if trace else None
                    result = cross(result, "result", MAX_VALUE if job else MAX_CALL, keep)
                except TypeError as error:
                    raise UnfitResult("TypeError", f"From {obj.turn.class_name}.{method}, {error}") from None
                if isinstance(job, Message):
                    effects.reply(job, {"status": "Accepted", "value": result}, self.host.now())
            elif trace and result is not None:
                trace.keep_result(result)
            if obj.built and (obj.built.projection or obj.shape) and not effects.destroys and obj.wrote():
                self.project(obj)
            if (
                self._faults
                and job
                and self._faults.inject(f"{kind} {obj.name} -> {method} was cut short, and run again")
            ):
                raise InjectedCrash
            return result

    def observed(
        self, kind: Any, name: str, method: str, job: Job | None = None, args: Sequence[Any] = ()
    ) -> contextlib.AbstractContextManager[Trace | None]:
        events = self._events
        if not self.timeline.is_kept and events is None:
            return UNOBSERVED
        facts = kind, name, method, job, self.host.now()
        if self.timeline.is_kept:
            return Trace(self.timeline, None if events is None else events.append, facts, args)
        return Observation(cast(deque[Event], events).append, *facts)

    @contextlib.contextmanager
    def recording(self) -> Iterator[deque[Event]]:
        """Gives a queue that gets an event for each step, operation and consumer's run that ends during the block."""
        self._events = deque()
        try:
            yield self._events
        finally:
            self._events = None

    def _use_up(self, effects: Effects, job: Timer | Message) -> None:
        if isinstance(job, Message):
            effects.remove(job)
        elif job.repeat:
            now = self.host.now()
            effects.put_timer(job.again(job.repeat.next_after(now), now))
        else:
            effects.cancel_timer(job.key)

    # Projections

    def project(self, obj: LoadedObject) -> None:
        assert obj.built
        text = None  # if the projection is gone from the code, what is stored must not outlive this change
        if method := obj.built.projection:
            view = self.run(obj, method.name, reading=True)
            if not isinstance(view, dict):
                raise TypeError(f"{method.title} is a projection, so it returns a dict, not {view!r}.")
            text = stored_form(view, "projection")
        if (text, obj.built.shape) != (obj.projection, obj.shape):
            obj.effects.update(projection=text, shape=obj.built.shape)

    def reproject(self, obj: LoadedObject) -> None:
        """Stores an object's projection anew, without a step of the object's own."""
        built = self.instantiate(obj)
        with Commit(self.objects, obj):
            if built.loads and (error := failure_of(lambda: self.run(obj, "on_load", reading=True))):
                # One object's broken on_load must not fail every query, so the projection is tried without it. If it
                # needs a cache it then raises, unless the class has a default for that, which would give a wrong one.
                if has_attribute_defaults(built.type):
                    raise error
                self.instantiate(obj)
            self.project(obj)
        obj.instance = None

    # Getting an object ready

    def instantiate(self, obj: LoadedObject) -> BuiltClass:
        """Migrates the database for today's class, and makes an instance that has yet to run `on_load`."""
        with self.store.lock:  # which a rename holds until the object's name and the code agree
            built: BuiltClass = self.host.program.class_named(obj.turn.class_name)
        if obj.built is not built:
            obj.instance, file = None, self.objects.open_file(obj, built.image)
            try:
                if obj.number is None and built not in self._in_order:
                    self._compare_with_others(obj.turn.class_name, built)
                apply_migrations(file.db, built.schema, None if obj.number is None else self.host.before_migration)
                if obj.number is not None:  # a new object's migrations commit with its setup
                    self.objects.commit(obj)
            except BaseException as error:
                obj.drop_step()
                if isinstance(error, MigrationFailed):
                    outage = Outage("MigrationError", f"{obj.name} cannot be migrated. {self.host.explain(error)}")
                    blame(outage, [(error.fault.path, error.fault.line, "")])
                    raise outage from None
                raise
            obj.built = built
        obj.slot = StepSlot()
        obj.instance = new_instance(built.type, obj.slot)
        return built

    def _compare_with_others(self, class_name: str, built: BuiltClass) -> None:
        """Refuses a migration that existing objects have skipped, since no numbering could then suit old and new.

        If they have yet to take one, the host is told first, as it is before any change to stored data.
        """
        schema, store, before = built.schema, self.store, self.host.before_migration
        if isinstance(store, Store) and len(schema.migrations) > (0 if before else 1):
            self.objects.store_calls()
            applied = None
            if name := store.objects.last_used(class_name):
                with contextlib.suppress(Outage), object_snapshot(store, name) as (_, db):
                    applied = applied_migrations(db) if db else None
            if applied is not None:
                refuse_gaps(applied, schema)
                lacking = [each for each in schema.migrations if each.statements and each.number not in applied]
                if before and (after := before(schema, lacking)):
                    after()  # since the new object starts out with them
        self._in_order.add(built)

    def fill_caches(self, obj: LoadedObject, job: Timer | Message | None = None) -> None:
        if obj.built and obj.built.loads:
            with self.observed("load", obj.name, "on_load", job):
                self.run(obj, "on_load", reading=True)

    def _create(self, obj: LoadedObject, allowed: bool, job: Timer | Message | None) -> None:
        if not allowed:
            raise NotFound(f"There is no {obj.name}.")
        built, time = self.instantiate(obj), self.host.now()
        try:
            with Commit(self.objects, obj) as effects:
                assert obj.file
                effects.create(obj.file.number, obj.file.page_size, time)
                # Messages that failed to create this object can be delivered now.
                if self.store.jobs.has_failed(obj.name):
                    effects.tasks.append(Task("inbox", obj.name))
                obj.file.name_object(obj.id, time)
                if built.type.setup is not Durable.setup:
                    with self.observed("setup", obj.name, "setup", job):
                        self.run(obj, "setup")
                if effects.destroys:
                    return
                # An object whose first on_load raises still exists. The first query then makes its projection.
                if failure := failure_of(self.fill_caches, obj, job):
                    self._record_suspension(obj, {"type": "Activation"}, failure)
                elif built.projection:
                    self.project(obj)
        except BaseException as error:
            raise as_remote(error)  # noqa: B904 (its cause is set)
        if obj.suspension:
            obj.instance = None

    def _activate(self, obj: LoadedObject, job: Timer | Message | None) -> None:
        """Has an instance ready for a step, or raises Suspended."""
        if obj.instance and self._faults and self._faults.inject(f"the instance of {obj.name} was dropped"):
            obj.instance = None
        is_ready = obj.instance and obj.built is self.host.program.classes.get(obj.turn.class_name)
        if not obj.suspension and not is_ready and (error := failure_of(self._load, obj, self.instantiate(obj), job)):
            self.suspend(obj, {"type": "Activation"}, error)
        if obj.suspension:
            trace, _, cause = json.loads(obj.suspension)["cause"].rpartition("\n")
            suspended = Suspended(f"{obj.name} is suspended ({cause}). See `{command_for('inspect', obj)}`.")
            frames = re.findall(r'^  File "(.+)", line (\d+)', trace, re.MULTILINE)[-5:]
            blame(suspended, [(path, int(line), "") for path, line in reversed(frames) if is_users_file(path)])
            raise suspended

    def _load(self, obj: LoadedObject, built: BuiltClass, job: Timer | Message | None) -> None:
        """Fills a new instance's caches. A stale projection is rebuilt now, since the step may ask the read model."""
        with Commit(self.objects, obj):
            self.fill_caches(obj, job)
            if built.projection and built.shape != obj.shape and (error := failure_of(self.project, obj)):
                log_failure(error, f"The projection of {obj.name} could not be rebuilt")

    def admit(self, obj: LoadedObject, create: bool, job: Timer | Message | None = None) -> None:
        """Creates the object if need be, and activates it for a call or a message. The caller has run `catch_up`."""
        if obj.number is None:
            self._create(obj, create, job)
            obj.arrived = self.host.now()  # for a timer that its setup has set for now
            self.catch_up(obj)
            if obj.number is None:  # its first firing destroyed it
                self._create(obj, create, job)
            if obj.number is None:
                raise RemoteError("Destroyed", f"{obj.name} was destroyed by its own setup.")
        self._activate(obj, job)

    # Jobs

    def is_orphan(self, obj: LoadedObject) -> bool:
        """Whether its class is gone from the code. Its jobs wait until that comes back."""
        return obj.turn.class_name not in self.host.program.classes

    def catch_up(self, obj: LoadedObject, limit: int | None = None) -> Outage | None:
        """Does the object's own jobs that were due when its visitor arrived, so that the visitor overtakes none.

        It returns the outage of a message that is stuck on another object. A call may ignore that, but no message may.
        """
        if obj.due is None or obj.due > (time := obj.arrived) or self.is_orphan(obj) or self.host.is_dry_run:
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
            if not is_overdue or not self.store.jobs.has_overdue(obj.name, time):
                break
        return None

    def _due_jobs(self, obj: LoadedObject, time: float, *, only_timers: bool = False) -> Iterator[Timer | Message]:
        """The own jobs that are due and already stored, in order. Each is read late, since another may cancel it."""
        newest = next(self.store.serial)
        start = FIRST
        while obj.due is not None and obj.due <= time and not obj.suspension:
            job = self.store.jobs.next_own(obj.name, start, time, newest, only_timers=only_timers)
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
        if job.seq not in self.suspects.deaths or not (verdict := self.suspects.verdict(job)):
            self.suspects.run(job, how, obj, job)
        elif obj.number is None:  # there is no object to suspend, so the message is stuck
            raise verdict
        else:
            self.handle_failure(obj, job, verdict)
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
        if job.is_inbound:
            self.objects.calls[obj.name] = self.host.now()
        return self.perform(obj, job)

    def perform(self, obj: LoadedObject, job: Timer | Message) -> StoredReply:
        """Fires a timer or applies a message, and gives the reply."""
        try:
            self._activate(obj, job)
        except Suspended:
            return {"status": "Suspended"}
        was_refreshing, refreshing.is_active = refreshing.is_active, False  # a job's writes are its own
        try:
            result = self.step(obj, job.kind, job.method, _job_arguments(job), job)
            if isinstance(job, Timer):
                logger.info("timer %s -> %s", printable(obj.name), job.method)
            return {"status": "Accepted", "value": result}
        except InjectedCrash:
            return self.perform(obj, job)
        except BaseException as error:
            if is_ctrl_c(error) or obj.lease.cancellation:
                raise
            if obj.lease.transactions and job.seq is not None and getattr(error, "remote_class", "") == "CycleError":
                # The job ran ahead of a call, whose turns may be what closed the cycle. The agenda retries it alone.
                raise Outage("CycleError", cast(RemoteError, error).message) from error
            if isinstance(error, Outage) and not (isinstance(job, Timer) and isinstance(error, DownstreamOutage)):
                raise
            return self.handle_failure(obj, job, error)
        finally:
            refreshing.is_active = was_refreshing

    def handle_failure(self, obj: LoadedObject, job: Timer | Message, error: BaseException) -> StoredReply:
        """Deals with a failed job. A timer is retried, a Reject becomes the reply, and anything else suspends."""
        if isinstance(job, Timer) and not isinstance(error, Defect):
            failures, cause, time = job.failures + 1, explain_error(error), self.host.now()
            wait, title = backoff(failures), f"timer {obj.name} -> {job.method}"
            with Commit(self.objects, obj) as effects:
                effects.put_timer(job.again(time + wait, time, failures, cause))
            log_failure(error, f"{title} failed, and is tried again in {wait:g} s")
            return {"status": "Failing", "cause": cause}
        if isinstance(job, Message) and isinstance(error, Reject):
            return self._refuse(obj, job, {"status": "Rejected", "reason": reason_of(error)})
        self.suspend(obj, message_facts(job), error, job)
        return {"status": "Suspended"}

    def _refuse(self, obj: LoadedObject, job: Message, reply: StoredReply) -> StoredReply:
        with Commit(self.objects, obj) as effects:
            effects.remove(job)
            effects.reply(job, reply, self.host.now())
        warn_unheard(job, reply)
        return reply

    def suspend(self, obj: LoadedObject, on: SuspendedOn, error: BaseException, job: Job | None = None) -> None:
        with Commit(self.objects, obj) as effects:
            if isinstance(job, Operation):  # it now belongs to no run, and so waits for the resume
                effects.put_operation(job._replace(due=AT_ONCE, run_id=None, failures=0))
            elif job:
                effects.put_first(job, self.host.now())
            if not obj.suspension:
                self._record_suspension(obj, on, error)
        obj.instance = None

    def _record_suspension(self, obj: LoadedObject, on: SuspendedOn, error: BaseException) -> None:
        obj.effects.update(suspension=dumps({"on": on, "cause": explain_error(error), "since": self.host.now()}))
        next_step = f"Fix the code, then type: {command_for('resume', obj)}"
        log_failure(error, f"{obj.name} is suspended on {describe_on(on)}. {next_step}")
