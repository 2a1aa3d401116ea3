"""Tells whether a typed value has come back from its JSON as it was, and if not, where it differs.

`==` is not the last word. It says no for a class with no equality, and yes for one whose equality skips a field.
"""

from __future__ import annotations

import dataclasses
import enum
import inspect
import reprlib
from collections import deque
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from .._base import dumps


class Misfit(Exception):
    """A value or its JSON does not fit the type. The path leads to the part that is at fault."""

    def __init__(self, problem: str, path: Iterable[object] = ()) -> None:
        self.problem = problem
        self.path = "".join(f"[{dumps(key) if isinstance(key, str) else key}]" for key in path)


def has_partial_equality(cls: type) -> bool:
    """Whether `==` of a dataclass or a model may overlook a field. What dataclasses write has no file."""
    if dataclasses.is_dataclass(cls) and not all(field.compare for field in dataclasses.fields(cls)):
        return True
    equality = getattr(cls, "__eq__", None)
    if not inspect.isfunction(equality):
        return False
    return not equality.__code__.co_filename.startswith("<string>") and not equality.__module__.startswith("pydantic.")


def difference(value: object, back: object, path: Iterable[object] = ()) -> Misfit:
    shown = [reprlib.repr(each) for each in (value, back)]
    if type(value) is not type(back) and any("..." in text for text in shown):  # the cut may hide the difference
        shown = [type(each).__name__ for each in (value, back)]
    return Misfit(f"{shown[0]} would come back as {shown[1]}, which is not equal", path)


def refuse_difference(value: Any, back: Any, path: list[object]) -> None:
    """Raises unless two values are the same, part for part."""
    parts = _parts_of(value)
    parts_back = _parts_of(back)
    if parts is None or parts_back is None:
        # Python takes a time that the clocks pass twice for unequal to any time of another zone.
        is_time = isinstance(value, datetime) and isinstance(back, datetime)
        if value != back and not (is_time and value.isoformat() == back.isoformat()):
            raise difference(value, back, path)
    elif (type(value) is not type(back) and value != back) or parts.keys() != parts_back.keys():
        raise difference(value, back, path)
    else:
        for key, part in parts.items():
            refuse_difference(part, parts_back[key], [*path, key])


def _parts_of(value: Any) -> Mapping[Any, object] | None:
    """A container's items or an object's fields, by key. None for any other value."""
    if isinstance(value, dict):
        return value
    if isinstance(value, set | frozenset):
        return dict(enumerate(sorted(value, key=_sort_key)))
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if hasattr(value, "__pydantic_private__"):
        return dict(value) | (value.__pydantic_private__ or {})
    has_equality = any("__eq__" in vars(base) for base in type(value).__mro__[:-1])
    return None if has_equality or isinstance(value, enum.Enum) else getattr(value, "__dict__", None)


def _sort_key(item: object) -> str:
    """A text that an item of a set shares with its copy."""
    parts = _parts_of(item)
    return str(item) if parts is None else str([_sort_key(part) for part in parts.values()])
