"""The table of the operator's calls, and the checks of their arguments.

A call's arguments are checked in the same way wherever it comes from.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple, get_args

from .._base import BadInput, seen_by_users
from .._objects import Durable, bind_arguments
from .._storage import Only


class Call(NamedTuple):
    run: Callable[..., Any]
    is_long: bool = False  # a request's timeout does not apply to it
    needs_code: bool = False  # it is refused while the app does not build
    syncs_itself: bool = False  # any other call waits, as it ends, until all that it may have read is on disk
    gives_paths: bool = False  # so in a sandbox the files are first brought up to date


CALLS: dict[str, Call] = {}
_ARGUMENT_TYPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("cls", "name", "method", "sql", "search", "key", "path"), str),
    **dict.fromkeys(("limit", "offset", "part", "parts"), int),
    "id": (str, list, tuple),
    "args": (list, tuple),
    "damaged_parts": list,
    "message": dict,
    "question": dict,
    "create": bool,
    **dict.fromkeys(("write", "damaged", "keep_data"), bool),
    "when": (str, int, float),
    "to": float,
}

ClassArg = type[Durable] | str


@seen_by_users
class BadArguments(BadInput, TypeError):
    """An operator's call was given what it cannot take."""


def absolute_path(path: str) -> str:
    """A path is resolved where it was typed, since the worker may have another working folder."""
    if not path or "\0" in path:
        raise BadArguments(f"{path!r} is not the path of a folder.")
    return os.path.abspath(path)


def operator_arguments(
    name: str, signature: inspect.Signature, args: Sequence[object], named: dict[str, object]
) -> dict[str, object]:
    """A call's arguments by name, checked, with a class, a path or a time turned into JSON."""
    try:
        arguments = bind_arguments(name, signature, args, named).arguments
    except TypeError as error:
        raise BadArguments(str(error)) from None
    if isinstance(arguments.get("cls"), type):
        arguments["cls"] = arguments["cls"].__name__
    if isinstance(arguments.get("path"), str | os.PathLike):
        arguments["path"] = absolute_path(os.fspath(arguments["path"]))
    when = arguments.get("when")
    if isinstance(when, timedelta | datetime):
        arguments["when"] = when.total_seconds() if isinstance(when, timedelta) else when.isoformat()
    for parameter, value in arguments.items():
        optional = value is None and signature.parameters[parameter].default is None
        if not optional and not isinstance(value, _ARGUMENT_TYPES.get(parameter, object)):
            raise BadArguments(f"{name} cannot take {value!r} as its {parameter}.")
        if not optional and _ARGUMENT_TYPES.get(parameter) is int and not 0 <= value < 2**62:
            raise BadArguments(f"{name} takes a number from 0 to 2**62 as its {parameter}, not {value}.")
    if arguments.get("only") not in get_args(Only):
        choices = ", ".join(repr(choice) for choice in get_args(Only) if choice)
        raise BadArguments(f"only= takes one of {choices}, not {arguments['only']!r}.")
    if arguments.get("cls") is not None and not arguments["cls"].isidentifier():
        raise BadArguments(f"{arguments['cls']!r} is not the name of a class. The class and the id go apart.")
    return arguments


def is_timed_call(name: str) -> bool:
    """Whether a request's timeout applies to what is asked of /_melee/NAME. "time" is the inspector's clock."""
    return name != "time" and not (name in CALLS and CALLS[name].is_long)
