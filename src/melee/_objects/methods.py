"""A durable class's methods, and the arguments that they take.

Arguments leave here as checked copies in JSON, by position. No annotation is evaluated before a method's first use.
"""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence

from .._base import MAX_VALUE, Json, import_late
from .outlines import SourceLine, place_of, retry_parse
from .signature_types import SignatureTypes

HOOKS = ("setup", "on_timer", "on_load")
CLIENT_HOOKS = {"on_connect": ["client"], "on_message": ["client", "message"], "on_disconnect": ["client"]}
UNRESERVED = ("timers", "clients", "broadcast")  # names of Durable's that a class may take for a method of its own


def signature_of(function: Callable[..., object], *, follow_wrapped: bool = True) -> inspect.Signature:
    """`inspect.signature`, without evaluating annotations. From 3.14 it would, and their names may not be imported."""
    if sys.version_info >= (3, 14):
        as_text = import_late("annotationlib").Format.STRING
        return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=as_text)
    return inspect.signature(function, follow_wrapped=follow_wrapped)


def signature_after_self(method: Callable[..., object]) -> inspect.Signature:
    return inspect.Signature(list(signature_of(method).parameters.values())[1:])


def takes_arguments(function: Callable[..., object], count: int) -> bool:
    """Whether a function, or else its outermost decorator, can be called with so many positional arguments."""
    try:
        retry_parse(lambda: signature_of(function, follow_wrapped=False)).bind(*[None] * count)
    except TypeError:
        return False
    return True


def bind_arguments(
    title: str, signature: inspect.Signature, args: Sequence[object], named: Mapping[str, object]
) -> inspect.BoundArguments:
    try:
        return signature.bind(*args, **named)
    except TypeError as error:
        raise TypeError(f"{title}({', '.join(signature.parameters)}): {error}.") from None


class Method:
    """A method of a durable class, and the arguments that it takes."""

    def __init__(self, cls: type, name: str, function: Callable[..., object]) -> None:
        self._cls = cls
        self.name = name
        self.title = f"{cls.__name__}.{name}"
        self.function = function
        self.has_client_hooks_name = name in CLIENT_HOOKS
        self.signature = signature_after_self(function)
        declared = self.signature.parameters.values()  # those of a private method may include *args
        parameters = [each for each in declared if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self._most = math.inf if any(each.kind == each.VAR_POSITIONAL for each in declared) else len(parameters)
        self.labels = [f"In the call of {self.title}, {parameter.name}" for parameter in parameters]
        self.required = sum(parameter.default is parameter.empty for parameter in parameters)
        # A list or dict as a default is passed as a copy too, or every object of the class would share it.
        mutable = [count for count, each in enumerate(parameters, 1) if isinstance(each.default, list | dict)]
        self._given = max([self.required, *mutable])  # the fewest arguments that are passed

    @functools.cached_property
    def types(self) -> SignatureTypes:
        return SignatureTypes(self.function, self.title, self.signature, self._cls)

    def takes(self, count: int) -> bool:
        return self.required <= count <= self._most

    def takes_stored(self, count: int) -> bool:
        """Whether a stored job with so many arguments can still call it."""
        # A decorator that names its own parameters may supply some of the method's, so the decorator's count.
        outer = signature_of(self.function, follow_wrapped=False).parameters.values()
        if any(parameter.kind == parameter.VAR_POSITIONAL for parameter in outer):
            return self.takes(count)
        return takes_arguments(self.function, 1 + count)

    def place(self) -> SourceLine:
        return place_of(self.function)

    def arguments(
        self, args: Sequence[object], named: Mapping[str, object] | None = None, limit: int = MAX_VALUE
    ) -> list[Json]:
        """The arguments as JSON, by position."""
        if len(self.labels) < len(args) <= self._most:  # some go to *args
            return self.types.write_arguments(args)
        if named or not self._given <= len(args) <= len(self.labels):
            bound = bind_arguments(self.title, self.signature, args, named or {})
            last = max(map(list(self.signature.parameters).index, bound.arguments), default=-1)
            bound.apply_defaults()
            args = bound.args[: max(last + 1, self._given)]
        return self.types.write_arguments(args, limit) if args else []
