"""`stored`, which makes an attribute the value under its name in `storage`.

A field keeps nothing of an object's. That is in the instance's `StepSlot`.
"""

from __future__ import annotations

import enum
import functools
import types
from collections import deque
from typing import cast

from .._base import T, dumps, loads, seen_by_users, stored_form
from .conversion import Codec, codec_for
from .durable import Durable, members_of, slot_of
from .plain_types import evaluated_in_class, label_for, or_none
from .slot import HeldValue, StepSlot

_IMMUTABLE = (int, str, float, types.NoneType, bytes, enum.Enum)


def _behaviour_of(container: object) -> tuple[object, ...]:
    return type(container), getattr(container, "maxlen", None), getattr(container, "default_factory", None)


def stored(default: T) -> T:
    """Makes an attribute durable, as in `visits: int = stored(0)`. Its changes commit with the step."""
    return cast(T, StoredField(default))


@seen_by_users
class StoredField:
    """What `stored` leaves in a class's body."""

    name = ""  # Python sets it as the class is made

    def __init__(self, default: object) -> None:
        self._default = default
        self._default_text = ""  # until it is first needed

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner = owner
        self.name = name
        self._label = f"The field {owner.__name__}.{name}"

    @functools.cached_property
    def codec(self) -> Codec | None:
        """It waits for the first use, since the annotation may name a class that is defined further down."""
        hint = evaluated_in_class(self._owner, self.name)
        self._label = label_for(self._label, hint)
        return codec_for(or_none(hint) if self._default is None else hint, self._label)

    def new_default(self) -> object:
        """A private copy of the default."""
        self._default_text = self._default_text or self._checked_default()
        return self.decode(self._default_text)

    def _checked_default(self) -> str:
        """A container's behaviour, such as a Counter's zeros or a deque's limit, is no part of its equality."""
        default = self._default
        try:
            text = self.encode(default)
        except TypeError as error:
            raise TypeError(f"{error} That is its default.") from None
        if isinstance(default, dict | list | deque) and _behaviour_of(default) != _behaviour_of(self.decode(text)):
            kind = type(default).__name__
            raise TypeError(
                f"{self._label} would not behave as its {kind} once it is stored. Use a plain dict or list."
            )
        return text

    def __get__(self, instance: Durable | None, owner: type | None = None) -> object:
        if instance is None:
            return self
        slot = slot_of(instance)
        cached = slot.cached.get(self.name)
        if cached is None or slot.step.destroyed or slot.step.over:
            return self._read(slot)
        return cached[0]

    def _read(self, slot: StepSlot) -> object:
        held = slot.held.get(self.name)
        if held and not slot.step.destroyed:
            return held.value
        text = slot.read(self.name)
        value = self.new_default() if text is None else self.decode(text)
        if isinstance(value, _IMMUTABLE):
            slot.cached[self.name] = value, text
        else:
            # The stored text cannot show a change: it may be spaced otherwise, or lack a key that the type has gained.
            as_read = self.codec.unchecked_text(value) if self.codec else dumps(value)
            if self.codec and self.codec.invents_values and text not in (None, as_read) and not slot.step.reader:
                slot.write_field(self.name, as_read)  # or a new key with a default_factory would differ at each read
            slot.hold(self.name, HeldValue(value, as_read, self.encode))
        return value

    def __set__(self, instance: Durable, value: object) -> None:
        slot = slot_of(instance)
        step = slot.step.alive()
        if step.reader:  # even if the value is the same
            raise step.only_reads()
        name = self.name
        held = slot.held.get(name)
        if held and held.value is value:  # as after `self.lines += [line]`, which is a change in place
            return
        text = self.encode(value)
        cached = slot.cached.get(name)
        if text != (cached[1] if cached and not step.over else slot.read(name)):
            slot.write_field(name, text)
        if type(value) in _IMMUTABLE and not held and not self.codec:
            slot.cached[name] = value, text
            return
        # Any other immutable value is read again, and is then what a restart would give: a Decimal for a 0, say.
        slot.detach(name)
        if not isinstance(value, _IMMUTABLE):
            slot.hold(name, HeldValue(value, text, self.encode))

    def __delete__(self, instance: Durable) -> None:
        instance.storage.delete(self.name)

    def encode(self, value: object) -> str:
        return self.codec.text(value) if self.codec else stored_form(value, self._label)

    def decode(self, text: str) -> object:
        data = loads(text)[0]
        if self.codec is None:
            return data
        try:
            return self.codec.read(data)
        except TypeError as error:
            raise TypeError(f"{error} That is what is stored. A migration can change it, in _melee_values.") from None


def fields_of(cls: type[Durable]) -> dict[str, StoredField]:
    return {name: member for name, member in members_of(cls).items() if type(member) is StoredField}
