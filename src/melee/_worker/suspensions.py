"""What is stored of a suspended object, and how a suspension is described.

A suspension is stored as JSON in its object's row, so the keys here are part of the stored format.
"""

from __future__ import annotations

import json
from typing import Literal, TypeAlias, TypedDict

from .._storage import Message, Timer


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
