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
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from .._base import (
    BATCH,
    MAX_CALL,
    MAX_VALUE,
    STEP_SECONDS,
    AnyDict,
    Defect,
    NotFound,
    Outage,
    Reject,
    RemoteError,
    Suspended,
    UnfitResult,
    backoff,
    cross,
    cross_each,
    dumps,
    explain_error,
    is_ctrl_c,
    log_failure,
    logger,
    next_time,
    printable,
    stored_form,
)
from .._objects import UNKNOWN, BuiltClass, Durable, Step, Storage, has_attribute_defaults, is_users_file, reply_from
from .._sqlite import MigrationFailed, apply_migrations, refuse_gaps
from .._storage import AT_ONCE, FIRST, FORMAT, IN_ORDER, Effects, Job, Store, Task, object_snapshot, select_jobs
from .._turns import Host
from .failures import (
    DownstreamOutage,
    as_remote,
    command_for,
    describe_on,
    failure_of,
    message_facts,
    reason_of,
    warn_unheard,
)
from .loaded import Commit, LoadedObject, LoadedObjects, Visit
from .suspects import Suspects
from .timeline import UNOBSERVED, Event, Observation, Timeline, Trace, tracing


def _job_arguments(body: AnyDict) -> list[Any]:
    """The arguments of a job's method, led by the reply or the unknown result that it reports, if it does."""
    lead = [reply_from(body["reply"])] if "reply" in body else [UNKNOWN] if "unknown" in body else []
    return lead + cross_each(body["args"]) if body.get("args") else lead  # a copy, since a job that fails is stored


class InjectedCrash(Exception):
    """Under a seed, this undoes a job just before its commit, as a crash might. The job is then run again."""


def _rearmed(timer: Job, time: float) -> AnyDict:
    """A timer's body after a firing. `since` records the firing's time, to detect a clock that is set back."""
    body = timer.body | {"since": time}
    body.pop("failures", None)
    body.pop("due", None)
    return body


class Steps:
    """Runs objects' code. Its caller is visiting the object that it hands in."""

    observer: Callable[[Event], None] | None = None
    timeline: Timeline | None = None
    inject_fault: Callable[[str], bool] | None = None  # a seed's: it says whether to inject the fault that is described

    def __init__(self, host: Host, objects: LoadedObjects) -> None:
        self.host, self.objects, self.store = host, objects, objects.store
        self.suspects = Suspects(self.store)
        self._in_order: weakref.WeakSet[BuiltClass] = weakref.WeakSet()  # passed by `_compare_with_others`. No lock

    def run(
        self, obj: LoadedObject, method: str, args: Sequence[Any] = (), job: Job | None = None, *, reading: bool = False
    ) -> Any:
        """Runs a method of the instance. This is the only place where an object's code runs."""
        lease, instance = obj.lease, obj.instance
        assert instance and obj.file
        step = instance._melee_storage._step = Step(obj.turn.name, lease, obj.file, obj.effects, self.objects.rooms)
        lease.see(obj.wal, obj.commit)  # the method may pass on what it reads, before the visit ends
        if job:
            step.job, step.sender = job, job.body.get("sender")
        if self.timeline:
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
            if job is None or step.broken or lease.cut:
                raise
            raise DownstreamOutage(*outage.args).with_traceback(outage.__traceback__) from outage
        finally:
            if outermost:
                lease.deadline = math.inf
        if step.destroyed:
            obj.effects.destroy()
        return result

    def step(self, obj: LoadedObject, kind: Any, method: str, args: Sequence[Any] = (), job: Job | None = None) -> Any:
        """Takes one step: its job is used up, its method run, and its reply and projection stored, as one."""
        with self.observed(kind, obj.turn.name, method, job, args) as trace, Commit(self.objects, obj) as effects:
            if job:
                self._use_up(effects, job)
            result = self.run(obj, method, args, job)
            if kind == "call" or (job and (job.reply_to or "receipt" in job.body)):
                try:
                    keep = trace.keep_result if trace else None
                    result = cross(result, "result", MAX_VALUE if job else MAX_CALL, keep)
                except TypeError as error:
                    raise UnfitResult("TypeError", f"From {obj.turn.class_name}.{method}, {error}") from None
                if job:
                    effects.reply(job, {"status": "Accepted", "value": result}, self.host.now())
            elif trace and result is not None:
                trace.keep_result(result)
            if obj.built and (obj.built.projection or obj.shape) and not effects.destroys and obj.wrote():
                self.project(obj)
            inject_fault = self.inject_fault if job else None
            if inject_fault and inject_fault(f"{kind} {obj.name} -> {method} was cut short, and run again"):
                raise InjectedCrash
            return result

    def observed(
        self, kind: Any, name: str, method: str, job: Job | None = None, args: Sequence[Any] = ()
    ) -> contextlib.AbstractContextManager[Trace | None]:
        if self.timeline:
            return Trace(self.timeline, self.observer, (kind, name, method, job, self.host.now()), args)
        return Observation(self.observer, kind, name, method, job, self.host.now()) if self.observer else UNOBSERVED

    def _use_up(self, effects: Effects, job: Job) -> None:
        if job.kind != "timer":
            effects.remove(job)
        elif (due := next_time(job.body, time := self.host.now())) is None:
            effects.cancel_timer(job.key)
        else:
            effects.set_timer(job.key, due, _rearmed(job, time))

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
                    outage._places = [(error.fault.path, error.fault.line, "")]
                    raise outage from None
                raise
            obj.built = built
        obj.instance = object.__new__(built.type)
        obj.instance._melee_storage = Storage()
        return built

    def _compare_with_others(self, class_name: str, built: BuiltClass) -> None:
        """Refuses a migration that existing objects have skipped, since no numbering could then suit old and new.

        If they have yet to take one, the host is told first, as it is before any change to stored data.
        """
        schema, store, before = built.schema, self.store, self.host.before_migration
        if isinstance(store, Store) and len(schema.migrations) > (0 if before else 1):
            self.objects.store_calls()
            sql = "SELECT name FROM objects WHERE class = ? ORDER BY coalesce(last_call_at, created_at) DESC LIMIT 1"
            applied = None
            for (name,) in store.scan(sql, class_name):
                with contextlib.suppress(Outage), object_snapshot(store, name) as (_, db):
                    applied = [number for (number,) in db.run("SELECT number FROM _melee_migrations")] if db else None
            if applied is not None:
                refuse_gaps(applied, schema)
                lacking = [each for each in schema.migrations if each.statements and each.number not in applied]
                if before and (after := before(schema, lacking)):
                    after()  # since the new object starts out with them
        self._in_order.add(built)

    def fill_caches(self, obj: LoadedObject, job: Job | None = None) -> None:
        if obj.built and obj.built.loads:
            with self.observed("load", obj.name, "on_load", job):
                self.run(obj, "on_load", reading=True)

    def _create(self, obj: LoadedObject, allowed: bool, job: Job | None) -> None:
        if not allowed:
            raise NotFound(f"There is no {obj.name}.")
        built, time = self.instantiate(obj), self.host.now()
        try:
            with Commit(self.objects, obj) as effects:
                assert obj.file
                effects.create(obj.file.number, obj.file.page_size, time)
                # Messages that failed to create this object can be delivered now.
                if self.store.run("SELECT 1 FROM jobs WHERE object = ? AND cause NOT NULL", obj.name):
                    effects.tasks.append(Task("inbox", obj.name))
                obj.file.db.write("INSERT INTO _melee_object VALUES (?, ?, ?)", FORMAT, obj.id, time)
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

    def _activate(self, obj: LoadedObject, job: Job | None) -> None:
        """Has an instance ready for a step, or raises Suspended."""
        if obj.instance and self.inject_fault and self.inject_fault(f"the instance of {obj.name} was dropped"):
            obj.instance = None
        is_ready = obj.instance and obj.built is self.host.program.classes.get(obj.turn.class_name)
        if not obj.suspension and not is_ready and (error := failure_of(self._load, obj, self.instantiate(obj), job)):
            self.suspend(obj, {"type": "Activation"}, error)
        if obj.suspension:
            trace, _, cause = json.loads(obj.suspension)["cause"].rpartition("\n")
            suspended = Suspended(f"{obj.name} is suspended ({cause}). See `{command_for('inspect', obj)}`.")
            frames = re.findall(r'^  File "(.+)", line (\d+)', trace, re.MULTILINE)[-5:]
            suspended._places = [(path, int(line), "") for path, line in reversed(frames) if is_users_file(path)]
            raise suspended

    def _load(self, obj: LoadedObject, built: BuiltClass, job: Job | None) -> None:
        """Fills a new instance's caches. A stale projection is rebuilt now, since the step may ask the read model."""
        with Commit(self.objects, obj):
            self.fill_caches(obj, job)
            if built.projection and built.shape != obj.shape and (error := failure_of(self.project, obj)):
                log_failure(error, f"The projection of {obj.name} could not be rebuilt")

    def admit(self, obj: LoadedObject, create: bool, job: Job | None = None) -> None:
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
                    for timer in self._due_jobs(obj, time, "AND kind = 'timer'"):
                        self._do(obj, timer)
                    return stuck
            # A job may have set another for a time that has passed too, such as a deadline.
            sql = "SELECT 1 FROM jobs WHERE object = ? AND queue = 'own' AND due > ? AND due < ? LIMIT 1"
            is_overdue = obj.due is not None and obj.due < time and not obj.suspension
            if not is_overdue or not self.store.run(sql, obj.name, AT_ONCE, time):
                break
        return None

    def _due_jobs(self, obj: LoadedObject, time: float, also: str = "") -> Iterator[Job]:
        """The own jobs that are due and already stored, in order. Each is read late, since another may cancel it."""
        newest, start = next(self.store.serial), FIRST
        where = f"WHERE object = ? AND queue = 'own' AND due BETWEEN ? AND ? AND +seq < ? {also}"
        while obj.due is not None and obj.due <= time and not obj.suspension:
            jobs = select_jobs(self.store.run, f"{where} {IN_ORDER} LIMIT 1", obj.name, start, time, newest)
            if not jobs:
                return
            yield jobs[0]
            start = jobs[0].due

    def _do(self, obj: LoadedObject, job: Job) -> Outage | None:
        """Runs a job of the own queue, or forwards a delayed message. Gives the outage that it is stuck on, if any."""
        if job.receiver:
            with Commit(self.objects, obj) as effects:
                effects.forward(job)
            return None
        try:
            self.run_stored(self.perform, obj, job)
        except DownstreamOutage as outage:
            return outage
        return None

    def run_stored(self, how: Callable[[LoadedObject, Job], object], obj: LoadedObject, job: Job) -> None:
        """Performs or delivers a stored job, unless that is known to kill the process."""
        if job.seq not in self.suspects.deaths or not (verdict := self.suspects.verdict(job)):
            self.suspects.run(job, how, obj, job)
        elif obj.number is None:  # there is no object to suspend, so the message is stuck
            raise verdict
        else:
            self.handle_failure(obj, job, verdict)
            self.suspects.clear(job.seq)

    def deliver(self, obj: LoadedObject, job: Job) -> AnyDict:
        """Applies a message from outside the object, which it may have to create first, and gives the reply."""
        try:
            self.admit(obj, job.body.get("create", False), job)
        except Suspended:
            return {"status": "Suspended"}
        except (NotFound, Reject) as refusal:
            reply = {"status": "Rejected", "reason": reason_of(refusal)} if isinstance(refusal, Reject) else None
            reply = reply or {"status": "NotFound"}
            return reply if job.seq is None else self._refuse(obj, job, reply)
        if job.is_inbound:
            self.objects.calls[obj.name] = self.host.now()
        return self.perform(obj, job)

    def perform(self, obj: LoadedObject, job: Job) -> AnyDict:
        """Fires a timer or applies a message, and gives the reply."""
        try:
            self._activate(obj, job)
        except Suspended:
            return {"status": "Suspended"}
        was_refreshing, obj.lease.is_refreshing = obj.lease.is_refreshing, False  # a job's writes are its own
        try:
            result = self.step(obj, job.kind, job.method, _job_arguments(job.body), job)
            if job.kind == "timer":
                logger.info("timer %s -> %s", printable(obj.name), job.method)
            return {"status": "Accepted", "value": result}
        except InjectedCrash:
            return self.perform(obj, job)
        except BaseException as error:
            if is_ctrl_c(error) or obj.lease.cut:
                raise
            if obj.lease.transactions and job.seq is not None and getattr(error, "remote_class", "") == "CycleError":
                # The job ran ahead of a call, whose turns may be what closed the cycle. The agenda retries it alone.
                raise Outage("CycleError", cast(RemoteError, error).message) from error
            if isinstance(error, Outage) and not (job.kind == "timer" and isinstance(error, DownstreamOutage)):
                raise
            return self.handle_failure(obj, job, error)
        finally:
            obj.lease.is_refreshing = was_refreshing

    def handle_failure(self, obj: LoadedObject, job: Job, error: BaseException) -> AnyDict:
        """Deals with a failed job. A timer is retried, a Reject becomes the reply, and anything else suspends."""
        if job.kind == "timer" and not isinstance(error, Defect):
            failures, cause, time = job.body.get("failures", 0) + 1, explain_error(error), self.host.now()
            wait, title = backoff(failures), f"timer {obj.name} -> {job.method}"
            with Commit(self.objects, obj) as effects:
                effects.set_timer(job.key, time + wait, _rearmed(job, time) | {"failures": failures}, cause)
            log_failure(error, f"{title} failed, and is tried again in {wait:g} s")
            return {"status": "Failing", "cause": cause}
        if isinstance(error, Reject):
            return self._refuse(obj, job, {"status": "Rejected", "reason": reason_of(error)})
        self.suspend(obj, message_facts(job), error, job)
        return {"status": "Suspended"}

    def _refuse(self, obj: LoadedObject, job: Job, reply: AnyDict) -> AnyDict:
        with Commit(self.objects, obj) as effects:
            effects.remove(job)
            effects.reply(job, reply, self.host.now())
        warn_unheard(job, reply)
        return reply

    def suspend(self, obj: LoadedObject, on: AnyDict, error: BaseException, job: Job | None = None) -> None:
        with Commit(self.objects, obj) as effects:
            if job and job.kind == "operation":  # it now belongs to no run, and so waits for the resume
                effects.add(job._replace(due=AT_ONCE, body=job.body | {"run": None, "failures": 0}))
            elif job:
                effects.put_first(job, self.host.now())
            if not obj.suspension:
                self._record_suspension(obj, on, error)
        obj.instance = None

    def _record_suspension(self, obj: LoadedObject, on: AnyDict, error: BaseException) -> None:
        obj.effects.update(suspension=dumps({"on": on, "cause": explain_error(error), "since": self.host.now()}))
        next_step = f"Fix the code, then type: {command_for('resume', obj)}"
        log_failure(error, f"{obj.name} is suspended on {describe_on(on)}. {next_step}")

    def follow_clock_back(self) -> None:
        """Brings in the repeating timers and retries whose time was worked out before the clock was set back."""
        # A cron timer ignores a change of under a minute, since following it would only repeat its last firing.
        ahead = """kind <> 'message' AND due > ?1 AND body ->> 'since' > ?1 AND (body ->> 'failures' OR body ->> 'every'
            OR (body ->> 'cron' NOT NULL AND body ->> 'since' > ?1 + 60))"""
        for (name,) in self.store.scan(f"SELECT DISTINCT object FROM jobs NOT INDEXED WHERE {ahead}", self.host.now()):
            with Visit(self.objects, name) as obj, Commit(self.objects, obj) as effects:
                for job in select_jobs(self.store.run, f"WHERE object = ?2 AND {ahead}", time := self.host.now(), name):
                    body: AnyDict = job.body | {"since": time} | ({"first": time} if "every" in job.body else {})
                    due = time + backoff(body["failures"]) if "failures" in body else next_time(body, time)
                    effects.add(job._replace(due=cast(float, due), body=body))
                    if job.kind == "operation":
                        effects.tasks.append(Task("operation", job.seq))
