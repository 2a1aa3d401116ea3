"""`@operation` and `@projection`. Each only records facts on its function, and gives the same function back."""

from __future__ import annotations

import functools
import inspect
import re
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, overload

from .._base import F
from .methods import signature_of


def is_operation(value: object) -> bool:
    return type(value) is types.FunctionType and hasattr(value, "melee_operation")


def is_method(member: object) -> bool:
    return inspect.isfunction(member) and not is_operation(member)


class RetryPolicy(NamedTuple):
    """What `@operation` records on a function."""

    retries: int
    at_most_once: bool
    signature: inspect.Signature


@overload
def operation(function: F, /) -> F: ...
@overload
def operation(*, retries: int = 0, at_most_once: bool = False) -> Callable[[F], F]: ...
def operation(function: Any = None, /, *, retries: int = 0, at_most_once: bool = False) -> Any:
    """Marks a function for `outbox.start`. After a crash it runs again, unless it is `at_most_once`."""
    if type(retries) is not int or retries < 0:
        raise ValueError(f"retries= is a number of further tries, not {retries!r}.")
    if function is None:
        return functools.partial(operation, retries=retries, at_most_once=at_most_once)
    function.melee_operation = RetryPolicy(retries, at_most_once, signature_of(function))
    return function


@overload
def projection(method: F, /) -> F: ...
@overload
def projection(*, index: Sequence[str] = (), version: str | int | None = None) -> Callable[[F], F]: ...
def projection(method: Any = None, /, *, index: Sequence[str] = (), version: str | int | None = None) -> Any:
    """Marks the method whose dict is stored after each change, for `read`, `list` and `count`.

    Stored ones are rebuilt when the source changes or, if it is given, when `version` does.
    """
    if not isinstance(version, str | int | float | None):
        raise TypeError(f"version= takes a string or a number, not {version!r}.")
    fields = (index,) if isinstance(index, str) else tuple(index)
    if not all(isinstance(name, str) and re.fullmatch(r"\w[\w -]*", name, re.ASCII) for name in fields):
        raise ValueError(f"index= takes names of ASCII letters, digits, spaces, _ and -, not {index!r}.")
    if method is None:
        return functools.partial(projection, index=fields, version=version)
    method.melee_index, method.melee_version = fields, version
    return method
