"""A client, as its object sees it. What a step sends is copied at once, and leaves only when the step is on disk."""

from __future__ import annotations

import functools
from typing import Any

from .._base import MAX_VALUE, BadInput, loads, stored_form
from .._turns import Close, Member, Outgoing, Stream
from .slot import StepSlot


def as_outgoing(value: object) -> Outgoing:
    """A checked copy of a value that is to be sent."""
    if not isinstance(value, str | bytes | bytearray):
        return Outgoing(stored_form(value, "value"))
    if len(value.encode() if isinstance(value, str) else value) > MAX_VALUE:  # encode refuses a lone surrogate too
        raise BadInput(f"The message is past the limit of {MAX_VALUE:,} bytes.", 413)
    return Outgoing(str.__str__(value) if isinstance(value, str) else bytes(value))


class Client:
    """A WebSocket or a stream of events that has joined an object. What it is sent leaves when the step is on disk."""

    def __init__(self, member: Member, slot: StepSlot) -> None:
        self._member = member
        self._slot = slot

    @property
    def id(self) -> str:
        return self._member.id

    @functools.cached_property
    def state(self) -> Any:
        """A copy of the value that the route gave to `join`."""
        return loads(self._member.state)[0]

    def send(self, value: object) -> None:
        """Sends a str or bytes as it is, and any other value as JSON."""
        step = self._slot.step
        step.change(step.effects.sends.append, ([self._member.stream], as_outgoing(value)))
        step.note("sent to the client", self.id, value)

    def close(self, code: int = 1000, reason: str = "") -> None:
        """Closes the connection, after what has been sent. `on_disconnect` follows."""
        if not isinstance(code, int) or not (1000 <= code <= 1003 or 1007 <= code <= 1014 or 3000 <= code <= 4999):
            raise ValueError(f"A close code is 1000 to 1003, 1007 to 1014, or 3000 to 4999, and not {code!r}.")
        if not isinstance(reason, str):
            raise TypeError(f"The reason for a close is a string, not {reason!r}.")
        step = self._slot.step
        step.change(step.effects.close, self._member.stream, Close(code, reason, is_final=True))
        step.note("closed the client", self.id, [code, reason])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Client) and other._member is self._member

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Client {self._member.id}>"


def stream_of(client: Client) -> Stream:
    return client._member.stream  # noqa: SLF001
