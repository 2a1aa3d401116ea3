"""Applies the annotations of a method or an operation to its arguments and its result.

Whoever calls *writes* the arguments as JSON, and they are *read* just before the function runs. The result goes the
other way. So all that is stored, sent to another process or shown is JSON.
"""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Sequence

from .._base import MAX_VALUE, Json, KeepValue, cross
from .conversion import Codec, codec_for
from .plain_types import annotations_of, evaluated, label_for, or_none, without_alias
from .replies import UNKNOWN, Accepted, ErrorText, Rejected, Unapplied

_OUTCOMES = (Accepted, Rejected, Unapplied, ErrorText)


class SignatureTypes:
    """The codecs of one function. Where its annotation is plain, a parameter or the result has None."""

    def __init__(self, function: Callable[..., object], title: str, signature: inspect.Signature, cls: type | None):
        self._title = title
        inner = inspect.unwrap(function)
        annotations = annotations_of(inner)
        module = getattr(inner, "__globals__", {})
        hints = {name: evaluated(annotation, module, cls) for name, annotation in annotations.items()}
        self.result_label = label_for("result", hints.get("return"))
        self.result = codec_for(hints.get("return"), self.result_label)
        self._parameters: list[tuple[str, Codec | None]] = []  # each with what an error calls it
        self._rest: Codec | None = None  # for *args
        self._reply: Codec | None = None  # for the T of a first parameter that is a Reply[T]
        for parameter in signature.parameters.values():
            self._add(parameter, hints.get(parameter.name))
        self.converts_arguments = any([self._rest, self._reply, *(codec for _, codec in self._parameters)])

    def _add(self, parameter: inspect.Parameter, hint: object) -> None:
        label = label_for(f"In the call of {self._title}, {parameter.name}", hint)
        if parameter.kind == parameter.VAR_POSITIONAL:
            self._rest = codec_for(hint, label)
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            if not self._parameters:
                self._reply = codec_for(_accepted_type(hint), f"{label}.value")
            if parameter.default is None:
                hint = or_none(hint)
            self._parameters.append((label, codec_for(hint, label)))

    def parameter(self, index: int) -> Codec | None:
        return self._parameters[index][1] if index < len(self._parameters) else self._rest

    def write_result(self, result: object, limit: int = MAX_VALUE, keep: KeepValue | None = None) -> Json:
        """A checked copy of a result, as JSON. `keep` is shown that."""
        if self.result is None:
            plain: Json = cross(result, self.result_label, limit, keep)
            return plain
        data = self.result.write(result, limit)
        if keep:
            keep(data, b"")
        return data

    def read_result(self, data: object) -> object:
        return data if self.result is None else self.result.read(data)

    def write_arguments(self, args: Sequence[object], limit: int = MAX_VALUE) -> list[Json]:
        written = []
        for index, arg in enumerate(args):
            label, codec = self._parameters[index] if index < len(self._parameters) else (f"args[{index}]", self._rest)
            written.append(codec.write_argument(arg, limit) if codec else cross(arg, label, limit))
        return written

    def read_arguments(self, args: Sequence[object]) -> list[object]:
        """The arguments are JSON, but for a first one that reports to a `then`: a reply, an error or UNKNOWN."""
        read = []
        for index, arg in enumerate(args):
            codec = self.parameter(index)
            if self._reply and isinstance(arg, Accepted):
                arg = Accepted(self._reply.read(arg.value))
            elif codec and arg is not UNKNOWN and not isinstance(arg, _OUTCOMES):
                arg = codec.read(arg)
            read.append(arg)
        return read


def _accepted_type(hint: object) -> object:
    """The T of a `Reply[T]` or an `Accepted[T]`, or else None."""
    hint = without_alias(hint)
    for member in (hint, *typing.get_args(hint)):
        if typing.get_origin(member) is Accepted:
            return typing.get_args(member)[0]
    return None
