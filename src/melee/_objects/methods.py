"""A durable class's methods, and the arguments that they take.

Arguments leave here as checked copies, by position. No annotation is ever evaluated.
"""

from __future__ import annotations

import inspect
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .._base import MAX_VALUE, AnyDict, cross, cross_each, import_late

HOOKS = ("setup", "on_timer", "on_load")
CLIENT_HOOKS = {"on_connect": ["client"], "on_message": ["client", "message"], "on_disconnect": ["client"]}
UNRESERVED = ("timers", "clients", "broadcast")  # names of Durable's that a class may take for a method of its own


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """`inspect.signature`, without evaluating annotations. From 3.14 it would, and their names may not be imported."""
    options: AnyDict = {"follow_wrapped": follow_wrapped}
    if sys.version_info >= (3, 14):
        options["annotation_format"] = import_late("annotationlib").Format.STRING
    return inspect.signature(function, **options)


def signature_after_self(method: Callable[..., Any]) -> inspect.Signature:
    return inspect.Signature(list(signature_of(method).parameters.values())[1:])


def bind_arguments(
    title: str, signature: inspect.Signature, args: Sequence[Any], named: AnyDict
) -> inspect.BoundArguments:
    try:
        return signature.bind(*args, **named)
    except TypeError as error:
        raise TypeError(f"{title}({', '.join(signature.parameters)}): {error}.") from None


class Method:
    """A method of a durable class, and the arguments that it takes."""

    def __init__(self, class_name: str, name: str, function: Callable[..., Any]) -> None:
        self.name, self.title, self.function = name, f"{class_name}.{name}", function
        self.signature = signature_after_self(function)
        declared = self.signature.parameters.values()  # those of a private method may include *args
        parameters = [each for each in declared if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self._most = math.inf if any(each.kind == each.VAR_POSITIONAL for each in declared) else len(parameters)
        self.labels = [f"In the call of {self.title}, {parameter.name}" for parameter in parameters]
        self.required = sum(parameter.default is parameter.empty for parameter in parameters)
        # A list or dict as a default is passed as a copy too, or every object of the class would share it.
        mutable = [count for count, each in enumerate(parameters, 1) if isinstance(each.default, list | dict)]
        self._given = max([self.required, *mutable])

    def takes(self, count: int) -> bool:
        return self.required <= count <= self._most

    def arguments(self, args: Sequence[Any], named: AnyDict | None = None, limit: int = MAX_VALUE) -> list[Any]:
        """Copies of the arguments, by position."""
        if len(self.labels) < len(args) <= self._most:
            return cross_each(args)
        if named or not self._given <= len(args) <= len(self.labels):
            bound = bind_arguments(self.title, self.signature, args, named or {})
            last = max(map(list(self.signature.parameters).index, bound.arguments), default=-1)
            bound.apply_defaults()
            args = bound.args[: max(last + 1, self._given)]
        return list(map(cross, args, self.labels, itertools.repeat(limit))) if args else []
