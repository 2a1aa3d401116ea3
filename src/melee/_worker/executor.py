"""Runs an object's methods. A step is one run of a method, with all that commits with it.

The caller is visiting the object, and has an instance ready. Nothing here decides what a failure leads to: the step
is dropped, and its error is raised.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._base import MAX_CALL, MAX_VALUE, STEP_SECONDS, Json, Outage, UnfitResult, cross, stored_form
from .._objects import ProgramHost, Step
from .._storage import Effects, Job, Message, Timer
from .failures import DownstreamOutage
from .injected_faults import FaultKind, Faults, InjectedCrash
from .loaded import Commit, LoadedObjects
from .loaded_object import LoadedObject
from .timeline import UNOBSERVED, Event, Observation, StepKind, Timeline, Trace, tracing


class StepsHost(ProgramHost):
    """A host that runs steps in this process."""

    run_id = ""  # tells this start of the worker from earlier ones

    def learn_operation(self, function: Callable[..., object]) -> None:
        self.program.operations.setdefault(function.__name__, function)

    def is_cancellable(self, operation: str) -> bool:
        return self.program.is_cancellable(operation)


class Executor:
    """Takes steps, and shows each to the timeline and to an advance of the clock."""

    def __init__(self, host: StepsHost, objects: LoadedObjects, timeline: Timeline, faults: Faults | None) -> None:
        self._host = host
        self._objects = objects
        self._timeline = timeline
        self._faults = faults
        self._events: deque[Event] | None = None  # while an advance of the clock is recording them

    def run(
        self,
        obj: LoadedObject,
        method: str,
        args: Sequence[object] = (),
        job: Timer | Message | None = None,
        *,
        reading: bool = False,
    ) -> Any:
        """Runs a method of the instance. This is the only place where an object's code runs."""
        lease = obj.lease
        instance = obj.instance
        assert instance is not None and obj.file
        slot = obj.slot
        step = slot.step = Step(obj.turn.name, lease, self._host, obj.file, obj.effects, self._objects.rooms)
        lease.see(obj.wal, obj.commit)  # the method may pass on what it reads, before the visit ends
        if job:
            step.job = job
            step.is_stored_job = job.seq is not None
        if self._timeline.is_kept:
            step.trace = tracing.get()
        if reading:
            step.reader = f"{obj.turn.class_name}.{method}"
        outermost = lease.deadline == math.inf
        if outermost:
            lease.deadline = time.monotonic() + STEP_SECONDS
        try:
            with step:
                result = getattr(instance, method)(*args)
                if slot.held:
                    slot.save_changes()
        except Outage as outage:
            if job is None or step.broken or lease.cancellation:
                raise
            raise DownstreamOutage(*outage.args).with_traceback(outage.__traceback__) from outage
        finally:
            slot.held.clear()
            if outermost:
                lease.deadline = math.inf
        if step.destroyed:
            obj.effects.destroy()
        return result

    def step(
        self,
        obj: LoadedObject,
        kind: StepKind,
        method: str,
        args: Sequence[object] = (),
        job: Timer | Message | None = None,
    ) -> Json:
        """Takes one step: its job is used up, its method run, and its reply and projection stored, as one.

        The result is checked and copied only if someone is to hear it: a caller, or a message's sender.
        """
        with self.observed(kind, obj.turn.name, method, job, args) as trace, Commit(self._objects, obj) as effects:
            if job:
                self._remove_or_repeat(effects, job)
            assert obj.built
            known = None if kind == "client" else obj.built.interface.methods.get(method)  # a hook is never converted
            if args and known and known.types.converts_arguments:
                args = known.types.read_arguments(args)
            result: Json = self.run(obj, method, args, job)
            if kind == "call" or (isinstance(job, Message) and job.wants_reply):
                limit = MAX_VALUE if job else MAX_CALL
                keep = trace.keep_result if trace else None
                try:
                    result = (
                        known.types.write_result(result, limit, keep) if known else cross(result, "result", limit, keep)
                    )
                except TypeError as error:
                    raise UnfitResult("TypeError", f"From {obj.turn.class_name}.{method}, {error}") from None
                if isinstance(job, Message):
                    effects.reply(job, {"status": "Accepted", "value": result}, self._host.now())
            elif trace and result is not None:
                trace.keep_result(result)
            if (obj.built.projection or obj.shape) and not effects.destroys and obj.wrote():
                self.project(obj)
            if (
                self._faults
                and job
                and self._faults.inject(FaultKind.JOB_RUN_AGAIN, job=kind, name=obj.name, method=method)
            ):
                raise InjectedCrash
            return result

    def observed(
        self, kind: StepKind, name: str, method: str, job: Job | None = None, args: Sequence[object] = ()
    ) -> contextlib.AbstractContextManager[Trace | None]:
        """Wraps a run of users' code, for whoever is watching. It gives a trace only if a timeline is kept."""
        events = self._events
        if self._timeline.is_kept:
            observer = None if events is None else events.append
            return Trace(self._timeline, observer, (kind, name, method, job, self._host.now()), args)
        if events is not None:
            return Observation(events.append, (kind, name, method, job, self._host.now()))
        return UNOBSERVED

    @contextlib.contextmanager
    def recording(self) -> Iterator[deque[Event]]:
        """Gives a queue that gets an event for each step, operation and consumer's run that ends during the block."""
        outer = self._events  # a stub may advance the clock during an advance
        self._events = deque()
        try:
            yield self._events
        finally:
            self._events = outer

    def _remove_or_repeat(self, effects: Effects, job: Timer | Message) -> None:
        """Removes the job that a step runs, or sets a repeating timer for its next time."""
        if isinstance(job, Message):
            effects.remove(job)
        elif job.repeat:
            now = self._host.now()
            effects.put_timer(job.again(job.repeat.next_after(now), now))
        else:
            effects.cancel_timer(job.key)

    def project(self, obj: LoadedObject) -> None:
        """Adds the object's projection to the commit that the caller has open, if the projection has changed."""
        assert obj.built
        text = None  # if the projection is gone from the code, what is stored must not outlive this change
        method = obj.built.projection
        if method:
            view = self.run(obj, method.name, reading=True)
            if method.types.result:
                view = method.types.result.write(view)
            if not isinstance(view, dict):
                raise TypeError(f"{method.title} is a projection, so it returns a dict, not {view!r}.")
            text = stored_form(view, "projection")
        if (text, obj.built.shape) != (obj.projection, obj.shape):
            obj.effects.update(projection=text, shape=obj.built.shape)
