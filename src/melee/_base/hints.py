"""The type variables and aliases that every package uses."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, TypeVarTuple

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
F = TypeVar("F", bound=Callable[..., Any])

# A value that has been checked to be JSON. One that has not been checked is an `object`.
Json: TypeAlias = "None | bool | int | float | str | Sequence[Json] | Mapping[str, Json]"
