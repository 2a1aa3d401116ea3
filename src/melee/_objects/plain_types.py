"""Evaluates annotations, and tells those that ask for a conversion from those of plain JSON.

Nothing here imports pydantic. An annotation that cannot be evaluated counts as absent.
"""

from __future__ import annotations

import dataclasses
import enum
import inspect
import sys
import types
import typing
from collections import deque
from collections.abc import Callable, Mapping, Set

from .._base import MELEE_MODULE, import_late, message_of

_MODULES_OF_VALUES = ("datetime", "decimal", "fractions", "ipaddress", "pathlib", "uuid")


def annotations_of(owner: object) -> Mapping[str, object]:
    """A function's or a class's own annotations, as written. From 3.14 an undefined name in one would raise."""
    if sys.version_info >= (3, 14):
        library = import_late("annotationlib")
        return dict(library.get_annotations(owner, format=library.Format.FORWARDREF))
    return inspect.get_annotations(typing.cast(type, owner))


class _Unresolved:
    """Stands for an annotation that cannot be evaluated."""

    def __init__(self, error: Exception) -> None:
        self.reason = message_of(error)


def evaluated(annotation: object, module: dict[str, object], cls: type | None = None) -> object:
    """What an annotation means in a module, and in the body of a class."""
    members = [] if cls is None else [pair for base in reversed(cls.__mro__) for pair in vars(base).items()]
    # Of the class's names only its inner classes count, or a method or a field called `date` would hide the type.
    inner_classes = {name: member for name, member in members if issubclass(type(member), type)}
    for name, member in members:
        if member is annotation and hasattr(type(member), "__get__"):  # Python itself has taken that name
            annotation = name
    holder = type("Holder", (), {"__annotations__": {"it": annotation}})
    try:
        hint = typing.get_type_hints(holder, module, inner_classes, include_extras=True)["it"]
    except Exception as error:  # an annotation is the user's code, and may raise anything
        return _Unresolved(error)
    return typing.get_args(hint)[0] if typing.get_origin(hint) in (typing.Final, typing.ClassVar) else hint


def label_for(name: str, hint: object) -> str:
    """What an error calls a value. It would otherwise advise an annotation that is there already."""
    return f"{name}, whose annotation cannot be evaluated ({hint.reason})," if isinstance(hint, _Unresolved) else name


def or_none(hint: object) -> object:
    """For a default of None, as in `price: Decimal = None`."""
    return hint if is_plain(hint) else typing.Optional[hint]  # noqa: UP045


def without_alias(hint: object) -> object:
    """What the name from a `type` statement stands for. typing_extensions has its own class for that."""
    return evaluated("alias.__value__", {"alias": hint}) if type(hint).__name__ == "TypeAliasType" else hint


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
    if isinstance(origin, typing.TypeVar):
        return is_plain_part(origin.__bound__)
    meaning = without_alias(origin)
    if meaning is not origin:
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
    return not _is_converted(origin) and all(map(is_plain_part, arguments))


def _item_hint(typed_dict: type, annotation: object) -> object:
    return evaluated(annotation, getattr(sys.modules.get(typed_dict.__module__), "__dict__", {}))


def _is_converted(cls: type) -> bool:
    """Any other class is taken for an interface, or a subclass, that JSON's own values fit."""
    if dataclasses.is_dataclass(cls) or hasattr(cls, "__get_pydantic_core_schema__"):
        return True
    if issubclass(cls, enum.Enum | Set | tuple | bytes | deque):
        return True
    return any(base.__module__.partition(".")[0] in _MODULES_OF_VALUES for base in cls.__mro__)


def _is_text(key: object) -> bool:
    """Whether the keys of a mapping are what JSON has for keys. Numbers are not."""
    key = without_alias(key)
    if isinstance(key, typing.NewType):
        return _is_text(key.__supertype__)
    if typing.get_origin(key) is typing.Literal:
        return all(isinstance(value, str) for value in typing.get_args(key))
    if typing.get_origin(key) is typing.Annotated:
        return _is_text(typing.get_args(key)[0])
    return key not in (int, float, bool)
