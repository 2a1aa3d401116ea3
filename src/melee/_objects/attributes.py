"""Gives each object its own copy of a class's mutable attributes, so that no object sees another's data."""

from __future__ import annotations

import copy
import dataclasses
import gc
import types
from collections import deque
from collections.abc import Sized

from .._base import headline_of
from .durable import Durable, members_of

_LARGEST_COPIED_CONSTANT = 1000  # items. A larger one is a table, and too dear to copy


def _is_mutable_data(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_mutable_data, value))
    containers = (list, dict, set, deque, bytearray, types.SimpleNamespace)
    return isinstance(value, containers) or dataclasses.is_dataclass(type(value))


class _Unshared:
    """Stands for a class attribute such as `items = []`, and gives each instance a copy at its first use."""

    def __init__(self, name: str, value: object) -> None:
        self.name = name
        self.value = value

    def __get__(self, instance: object, owner: type) -> object:
        if not isinstance(instance, Durable):
            return self.value
        parts = [self.value]
        seen = set()
        kept = {}  # by id: the parts that deepcopy is to take as they are
        for part in parts:
            if not _is_mutable_data(part):
                kept[id(part)] = part  # such as a lock or a client, which is meant to be shared and may not copy
            elif id(part) not in seen:
                seen.add(id(part))
                parts += gc.get_referents(part)
        try:
            return vars(instance).setdefault(self.name, copy.deepcopy(self.value, kept))
        except Exception as error:
            what = f"{owner.__name__}.{self.name} cannot be copied for each object ({headline_of(error)})."
            raise TypeError(f"{what} To share it among them, move it out of the class.") from None


def has_attribute_defaults(cls: type) -> bool:
    """Whether a class gives a value to an attribute that is not written as a constant."""
    return any(
        isinstance(value, _Unshared) or not hasattr(value, "__get__")
        for name, value in members_of(cls).items()
        if not name.isupper() and not name.startswith(("__", "_melee_"))
    )


def unshare_attributes(cls: type) -> None:
    """Python shares a class's list or dict among its instances, which would show one object another's data."""
    for base in cls.__mro__:
        for name, value in list(vars(base).items()):
            is_special = name.startswith("__") and name.endswith("__")
            is_descriptor = hasattr(type(value), "__get__") or hasattr(type(value), "__set__")
            if is_special or is_descriptor or not _is_mutable_data(value):
                continue
            is_table = name.isupper() and isinstance(value, Sized) and len(value) > _LARGEST_COPIED_CONSTANT
            if not is_table:
                setattr(base, name, _Unshared(name, value))
