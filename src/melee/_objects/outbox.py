"""`self.outbox`. Each call checks what the user gave, and adds a job or an entry to the running step's effects."""

from __future__ import annotations

import functools
import os
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime, timedelta
from typing import overload

from .._base import Defect, Json, T, Ts, checked_text, seen_by_users, stored_form
from .._storage import AT_ONCE, Message, Operation
from .handles import Address
from .marks import policy_of
from .methods import Method, bind_arguments
from .replies import UNKNOWN, ErrorText, Reply
from .slot import StepSlot


@seen_by_users
class Outbox:
    """`self.outbox`: what leaves the object once its step commits, and never if it rolls back."""

    def __init__(
        self,
        slot: StepSlot,
        addressee: Callable[[Callable[..., object], str], tuple[Address, Method]],
        own_method: Callable[[Callable[..., object], str, str], Method],
    ) -> None:
        self._slot = slot
        # These two have to know `Durable`, whose module imports this one.
        self._addressee = addressee
        self._own_method = own_method

    def send(
        self,
        method: Callable[[*Ts], T],
        *args: *Ts,
        after: float | timedelta | None = None,
        at: float | datetime | None = None,
        key: str | None = None,
        then: Callable[[Reply[T]], object] | None = None,
    ) -> None:
        """Sends a message, applied exactly once. `then` gets its reply. It replaces a delayed one under `key`."""
        step = self._slot.step
        address, receiver = self._addressee(method, "outbox.send")
        arguments = receiver.arguments(args)
        reply_to = self._callback(then, "then")
        is_to_other = address.name != step.name
        if is_to_other and receiver.name not in address.interface.public:
            raise TypeError(f"{receiver.title} is not public, so only that object can send to it.")
        due = step.due(after, at)
        self._free(key)
        if step.trace:
            step.trace.note("sent", f"{address.name} → {receiver.name}", (arguments,) if arguments else (), due)
        message = Message(
            seq=None,
            object=address.name,
            queue="inbox",
            due=AT_ONCE,
            method=receiver.name,
            args=arguments,
            sender=step.name,
            reply_to=reply_to,
            signed_by=step.name,
            create=address.create,
            ready=round(max(due or 0, step.host.now()), 3),
        )
        if is_to_other and due is None:
            return step.change(step.effects.send, message)
        # A message to this object, or a delayed one, waits in this object's own queue.
        message = message._replace(object=step.name, queue="own", receiver=address.name if is_to_other else None)
        if due is not None:
            message = message._replace(due=due, key=None if key is None else checked_text(key, "A key"))
        step.change(functools.partial(step.effects.put_message, message, is_new=True))

    @overload
    def start(
        self,
        key: str,
        operation: Callable[[*Ts], Awaitable[T]],
        *args: *Ts,
        then: Callable[[T, *Ts], object] | None = None,
        failed: Callable[[ErrorText, *Ts], object] | None = None,
    ) -> None: ...
    @overload
    def start(
        self,
        key: str,
        operation: Callable[[*Ts], T],
        *args: *Ts,
        then: Callable[[T, *Ts], object] | None = None,
        failed: Callable[[ErrorText, *Ts], object] | None = None,
    ) -> None: ...
    def start(
        self,
        key: str,
        operation: Callable[..., object],
        *args: object,
        then: Callable[..., object] | None = None,
        failed: Callable[..., object] | None = None,
    ) -> None:
        """Runs an `@operation` outside any step, and then `then(result, *args)` or `failed(error, *args)`."""
        step = self._slot.step
        policy = policy_of(operation)
        if policy is None:
            raise TypeError(f"outbox.start takes a function marked with @melee.operation, not {operation!r}.")
        if step.destroyed:
            raise Defect(f"The operation under {key!r} was started by an object that has been destroyed.")
        bind_arguments(operation.__name__, policy.signature, args, {})
        step.host.learn_operation(operation)
        arguments = policy.types().write_arguments(args)
        started = Operation(
            seq=None,
            object=step.name,
            due=AT_ONCE,
            name=operation.__name__,
            args=arguments,
            then=self._callback(then, "then", arguments),
            failed=self._callback(failed, "failed", arguments),
            key=checked_text(key, "An operation's key"),
            idempotency_key=os.urandom(16).hex(),
            run_id=step.host.run_id,
            ready=round(step.host.now(), 3),
        )
        self._free(started.key)
        step.change(functools.partial(step.effects.put_operation, started, is_new=True))
        if step.trace:
            step.trace.note("started", operation.__name__, (arguments,) if arguments else ())

    def publish(self, topic: str, value: object) -> None:
        """Appends an entry to the app's log."""
        step = self._slot.step
        time = step.host.now()
        step.change(step.effects.publish, checked_text(topic, "A topic"), stored_form(value, "value"), time)
        if step.trace:
            step.trace.note_entry(topic, value, time)

    def cancel(self, key: str) -> bool:
        """Drops the delayed message or the cancellable operation under a key, and says whether there was one."""
        return self._slot.step.free_key(checked_text(key, "A key"), f"cancel({key!r})")

    def pending(self) -> list[str]:
        """The keys of the delayed messages and the operations under way, oldest first."""
        step = self._slot.step
        return step.use(step.effects.keys, step.name)

    def _free(self, key: str | None) -> None:
        if key is not None:
            self._slot.step.free_key(checked_text(key, "A key"), f"Using the key {key!r} again")

    def _callback(self, method: Callable[..., object] | None, role: str, arguments: Sequence[Json] = ()) -> str | None:
        """The name of the method that was given as `then=` or `failed=`, to get an outcome and the arguments."""
        if method is None:
            return None
        own = self._own_method(method, self._slot.step.name, f"{role}=")
        count = 1 + len(arguments)
        if not own.takes(count):
            raise TypeError(f"{role}= will be given {count} argument(s), which {own.title}{own.signature} cannot take.")
        if arguments and own.types.converts_arguments:  # a misfit is refused now, before the operation has run
            own.types.read_arguments([UNKNOWN, *arguments])
        return own.name
