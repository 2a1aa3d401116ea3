"""Suspends objects, and describes their suspensions.

A suspension is stored as JSON in its object's row, so the keys here are part of the stored format.
"""

from __future__ import annotations

import json
import re
from typing import Literal, TypeAlias, TypedDict

from .._base import Suspended, SuspensionOrigin, blame, blame_suspension, dumps, explain_error, log_failure, system
from .._objects import is_users_file
from .._storage import AT_ONCE, Job, Message, Operation, Timer
from .loaded import Commit, LoadedObjects
from .loaded_object import LoadedObject


class OnActivation(TypedDict):
    """The object's `on_load` raised."""

    type: Literal["Activation"]


class OnMessage(TypedDict):
    """A message or a firing raised. Only an inbound message, which is one of `melee.send`, may be discarded."""

    type: Literal["Message"]
    kind: Literal["Inbound", "Internal"]
    method: str


class OnOperation(TypedDict):
    """An operation failed, and has no `failed` to report that to."""

    type: Literal["Operation"]
    key: str


SuspendedOn: TypeAlias = OnActivation | OnMessage | OnOperation


class Suspension(TypedDict):
    """Why an object runs nothing until it is resumed."""

    on: SuspendedOn
    cause: str  # the traceback, whose last line is the error
    since: float


def parse_suspension(stored: str) -> Suspension:
    suspension: Suspension = json.loads(stored)
    return suspension


def message_facts(job: Timer | Message) -> OnMessage:
    is_inbound = isinstance(job, Message) and job.is_inbound
    return {"type": "Message", "kind": "Inbound" if is_inbound else "Internal", "method": job.method}


def describe_on(on: SuspendedOn) -> str:
    if on["type"] == "Message":
        return f"the {on['kind'].lower()} message {on['method']}"
    if on["type"] == "Operation":
        return f"the operation under {on['key']!r}"
    return "its activation"


def suspend_object(
    objects: LoadedObjects, obj: LoadedObject, on: SuspendedOn, error: BaseException, job: Job | None = None
) -> None:
    """Commits a suspension, unless the object has one. The job that failed is kept for the resume."""
    with Commit(objects, obj) as effects:
        if isinstance(job, Operation):  # it now belongs to no run, and so waits for the resume
            effects.put_operation(job._replace(due=AT_ONCE, run_id=None, failures=0))
        elif job:
            effects.put_first(job, objects.host.now())
        if not obj.suspension:
            record_suspension(obj, on, error, objects.host.now())
    obj.instance = None


def record_suspension(obj: LoadedObject, on: SuspendedOn, error: BaseException, now: float) -> None:
    """Adds a suspension to the commit that the caller has open."""
    obj.effects.update(suspension=dumps(Suspension(on=on, cause=explain_error(error), since=now)))
    next_step = f"Fix the code, then type: {_command_for('resume', obj)}"
    log_failure(error, f"{obj.name} is suspended on {describe_on(on)}. {next_step}")


def suspended_error(obj: LoadedObject, suspension: Suspension) -> Suspended:
    """What the caller of a suspended object gets. It points at the users' lines in the stored traceback."""
    trace, _, cause = suspension["cause"].rpartition("\n")
    error = Suspended(f"{obj.name} is suspended ({cause}). See `{_command_for('inspect', obj)}`.")
    is_on_load = suspension["on"]["type"] == "Activation"
    blame_suspension(error, SuspensionOrigin(obj.name, suspension["since"], is_on_load))
    frames = re.findall(r'^  File "(.+)", line (\d+)', trace, re.MULTILINE)[-5:]
    blame(error, [(path, int(line), "") for path, line in reversed(frames) if is_users_file(path)])
    return error


def _command_for(command: str, obj: LoadedObject) -> str:
    end_of_options = "-- " if obj.id.startswith("--") else ""
    return f"melee {command} {obj.turn.class_name} {end_of_options}{system.command_line(obj.id)}"
