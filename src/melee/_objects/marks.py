"""`@operation` and `@projection`. Each only records facts on its function, and gives the same function back.

A mark is an attribute, so `functools.wraps` passes it on. Only `policy_of` and `projection_of` read one.
"""

from __future__ import annotations

import functools
import inspect
import re
import types
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NamedTuple, TypeGuard, overload

from .._base import F, as_seconds
from .methods import signature_of
from .signature_types import SignatureTypes

_OPERATION_MARK = "melee_operation"
_PROJECTION_MARK = "melee_projection"


class RetryPolicy(NamedTuple):
    """What `@operation` records on a function."""

    retries: int
    at_most_once: bool
    cancellable: bool
    timeout: float | None  # in seconds, for each attempt
    signature: inspect.Signature
    types: Callable[[], SignatureTypes]  # which waits for its first use, as an annotation may name a later class


class _ProjectionMark(NamedTuple):
    """What `@projection` records on a method."""

    fields: tuple[str, ...]  # the indexed ones
    version: str | float | None  # None if the source decides when stored projections are stale


def policy_of(function: object) -> RetryPolicy | None:
    """What `@operation` has recorded, or None if the function is not marked."""
    return getattr(function, _OPERATION_MARK, None)


def projection_of(method: object) -> _ProjectionMark | None:
    """What `@projection` has recorded, or None if the method is not marked."""
    return getattr(method, _PROJECTION_MARK, None)


def is_operation(value: object) -> TypeGuard[types.FunctionType]:
    """Safe for any value of the app's, since only a plain function is asked for its mark."""
    return type(value) is types.FunctionType and policy_of(value) is not None


def is_method(member: object) -> TypeGuard[types.FunctionType]:
    return inspect.isfunction(member) and not is_operation(member)


@overload
def operation(function: F, /) -> F: ...
@overload
def operation(
    *, retries: int = 0, at_most_once: bool = False, cancellable: bool = False, timeout: float | timedelta | None = None
) -> Callable[[F], F]: ...
def operation(
    function: Callable[..., object] | None = None,
    /,
    *,
    retries: int = 0,
    at_most_once: bool = False,
    cancellable: bool = False,
    timeout: float | timedelta | None = None,
) -> Callable[..., object]:
    """Marks a function for `outbox.start`. After a crash it runs again, unless it is `at_most_once`.

    Its object may drop one that is `cancellable`. An attempt that outlasts `timeout` counts as raising `TimeoutError`.
    """
    if type(retries) is not int or retries < 0:
        raise ValueError(f"retries= is a number of further tries, not {retries!r}.")
    seconds = None if timeout is None else as_seconds(timeout, "timeout")
    if seconds is not None and seconds <= 0:
        raise ValueError(f"timeout= is how long an attempt may take, so it cannot be {timeout}.")
    if function is None:
        return functools.partial(
            operation, retries=retries, at_most_once=at_most_once, cancellable=cancellable, timeout=timeout
        )
    signature = signature_of(function)
    its_types = functools.cache(functools.partial(SignatureTypes, function, function.__name__, signature, None))
    setattr(function, _OPERATION_MARK, RetryPolicy(retries, at_most_once, cancellable, seconds, signature, its_types))
    return function


@overload
def projection(method: F, /) -> F: ...
@overload
def projection(*, index: Sequence[str] = (), version: str | int | None = None) -> Callable[[F], F]: ...
def projection(
    method: Callable[..., object] | None = None, /, *, index: Sequence[str] = (), version: str | int | None = None
) -> Callable[..., object]:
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
    setattr(method, _PROJECTION_MARK, _ProjectionMark(fields, version))
    return method
