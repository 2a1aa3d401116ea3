"""Evaluates annotations, and tells those that ask for a conversion from those of plain JSON.

Nothing here imports pydantic. An annotation that cannot be evaluated counts as absent.
"""

from __future__ import annotations

import enum
import inspect
import sys
import types
import typing
from collections.abc import Callable, Mapping, Set

from .._base import MELEE_MODULE, import_late

_JSON_CLASSES = (str, int, float, list, dict, types.NoneType)


def annotations_of(owner: object) -> Mapping[str, object]:
    """A function's or a class's own annotations, as written. From 3.14 an undefined name in one would raise."""
    if sys.version_info >= (3, 14):
        library = import_late("annotationlib")
        return dict(library.get_annotations(owner, format=library.Format.FORWARDREF))
    return inspect.get_annotations(typing.cast(type, owner))


def evaluated(annotation: object, module: dict[str, object], cls: type | None = None) -> object:
    """What an annotation means in a module, and in the body of a class. It is `object` if that cannot be told."""
    # Of the class's names only its inner classes count, or a method called `date` would hide the type.
    members = [] if cls is None else [pair for base in reversed(cls.__mro__) for pair in vars(base).items()]
    inner_classes = {name: member for name, member in members if issubclass(type(member), type)}
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, module, inner_classes, include_extras=True)["it"]
    except Exception:  # an annotation is the user's code, and may raise anything
        return object


def evaluated_in_class(cls: type, name: str) -> object:
    """The annotation of a class's attribute, from the first of its bases that has one."""
    for base in cls.__mro__:
        annotations = annotations_of(base)
        if name in annotations:
            return evaluated(annotations[name], getattr(sys.modules.get(base.__module__), "__dict__", {}), base)
    return object


def is_plain(hint: object) -> bool:
    """Whether JSON, as it is, is all that an annotation asks for."""
    seen: list[object] = []  # an alias or a TypedDict may contain itself

    def check(part: object) -> bool:
        if part in seen:
            return True
        seen.append(part)
        return _is_plain_given(part, check)

    return check(hint)


def _is_plain_given(hint: object, is_plain_part: Callable[[object], bool]) -> bool:
    origin = typing.get_origin(hint) or hint
    arguments = typing.get_args(hint)
    if origin is typing.Literal:
        return all(is_plain_part(type(value)) for value in arguments)
    if origin is typing.Annotated:
        return is_plain_part(arguments[0])
    if isinstance(origin, typing.NewType):
        return is_plain_part(origin.__supertype__)
    if type(origin).__name__ == "TypeAliasType":  # from a `type` statement, or from typing_extensions
        meaning = evaluated("alias.__value__", {"alias": origin})
        return is_plain_part(meaning) and all(map(is_plain_part, arguments))
    if origin is types.UnionType or origin is typing.Union or not isinstance(origin, type):
        return all(map(is_plain_part, arguments))
    if origin.__module__ == MELEE_MODULE or origin.__module__.startswith(f"{MELEE_MODULE}."):
        return True
    if origin in (type, Callable):
        return True
    if issubclass(origin, dict) and hasattr(origin, "__total__"):  # a TypedDict
        arguments += tuple(_item_hint(origin, each) for each in annotations_of(origin).values())
    elif issubclass(origin, Mapping) and arguments and not _is_text(arguments[0]):
        return False
    return _may_be_json(origin) and all(map(is_plain_part, arguments))


def _item_hint(typed_dict: type, annotation: object) -> object:
    return evaluated(annotation, getattr(sys.modules.get(typed_dict.__module__), "__dict__", {}))


def _may_be_json(cls: type) -> bool:
    """Whether a JSON value can be of a class: one of JSON's own, or an interface such as `Sequence`."""
    if issubclass(cls, enum.Enum | Set):
        return False
    if cls in (object, typing.Any) or issubclass(cls, _JSON_CLASSES):
        return True
    return cls.__module__ in ("collections.abc", "numbers") or bool(getattr(cls, "_is_protocol", False))


def _is_text(key: object) -> bool:
    """Whether the keys of a mapping are what JSON has for keys. Numbers are not."""
    kinds = typing.get_args(key) if typing.get_origin(key) is typing.Literal else ()
    return key not in (int, float, bool) and all(isinstance(kind, str) for kind in kinds)
