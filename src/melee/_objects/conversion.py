"""Turns typed values into JSON and back, with pydantic. No other module calls pydantic.

Nothing is lost in silence. A value is written only if its JSON reads back equal to it, and JSON is read only if the
type has a place for all of it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from .._base import (
    MAX_NESTING,
    MAX_VALUE,
    BadInput,
    Json,
    check_value,
    cross,
    dumps,
    encode_value,
    import_for_feature,
    import_late,
    import_lock,
)
from .comparison import Misfit, difference, has_partial_equality, refuse_difference
from .plain_types import is_plain

_BYTES_AS_BASE64 = {"ser_json_bytes": "base64", "val_json_bytes": "base64"}  # pydantic's is the URL-safe kind
_USERS_PARTS = ("default", "expected", "members", "metadata")  # of a schema: they hold values, and no schema


class _Core(NamedTuple):
    """What pydantic has compiled for one type."""

    serialize: Callable[..., bytes]
    validate: Callable[..., Any]
    to_text: Callable[..., bytes]
    from_text: Callable[..., Json]
    facts: _Adjuster


class _OtherType(Misfit):
    """A value is not of the type at all. It may yet be the JSON of one that is."""


def _concrete(hint: object) -> object:
    """pydantic knows no `Collection`, and would write anything for a type variable."""
    if isinstance(hint, typing.TypeVar):
        return hint.__bound__
    is_collection = typing.get_origin(hint) is Collection
    return types.GenericAlias(list, typing.get_args(hint)) if is_collection else hint


def codec_for(hint: object, name: str) -> Codec | None:
    """The codec for an evaluated annotation, or None if it is plain JSON. Errors call the value by the `name`."""
    return None if is_plain(hint) else Codec(hint, name)


class Codec:
    """Converts the values of one annotated parameter, result or field. pydantic is imported for the first of them."""

    def __init__(self, hint: object, name: str) -> None:
        self._hint = hint
        self._name = name
        self._core: _Core | None = None
        self._why_unknown = ""  # if pydantic cannot handle the type

    def _compile(self) -> _Core | None:
        """None for a type that pydantic cannot handle. JSON then passes as it is, as if there were no annotation."""
        if self._why_unknown:
            return None
        pydantic = import_for_feature("pydantic", f"The annotation {self._type_name()}")
        core = import_late("pydantic_core")
        try:
            with import_lock, _any_typed_dict():  # pydantic imports more of itself here
                adjuster = _Adjuster(dict(pydantic.TypeAdapter(_concrete(self._hint)).core_schema))
        except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
            self._why_unknown = str(error).partition("\n")[0].partition(" Set `")[0]
            return None
        # Otherwise pydantic would take what it has compiled for a model already, which lacks the adjustments.
        serializer = core.SchemaSerializer(adjuster.schema, _BYTES_AS_BASE64, _use_prebuilt=False)
        validator = core.SchemaValidator(adjuster.schema, _BYTES_AS_BASE64, _use_prebuilt=False)
        self._core = _Core(serializer.to_json, validator.validate_json, core.to_json, core.from_json, adjuster)
        return self._core

    def write(self, value: object, limit: int = MAX_VALUE) -> Json:
        """The JSON of an argument or a result, which may be that JSON already."""
        core = self._core or self._compile()
        if core is None:
            return self._as_json(value, limit, None)
        try:
            text = self._checked_text(core, value, limit)
        except _OtherType as misfit:
            data = self._as_json(value, limit, misfit)
            self.read(data)
            return data
        data = core.from_text(text)
        if len(text) > 2 * MAX_NESTING:  # or it cannot be nested too deeply
            check_value(data, self._name, limit)
        return data

    def write_argument(self, value: object, limit: int) -> Json:
        """Leaves out a model's fields that were never set, where it can, so that `exclude_unset` still works on it."""
        data = self.write(value, limit)
        core = self._core
        if core and core.facts.has_model and not core.facts.invents_values:
            with contextlib.suppress(Misfit, TypeError):  # as for a default that has been changed in place
                return core.from_text(self._checked_text(core, value, limit, exclude_unset=True))
        return data

    @property
    def invents_values(self) -> bool:
        """Whether two reads of one JSON may differ. It is known once something has been read."""
        return bool(self._core and self._core.facts.invents_values)

    def text(self, value: object) -> str:
        """The JSON text of a field's value. One of another type passes if it comes back equal, as 0 for a Decimal."""
        core = self._core or self._compile()
        if core is None:
            return encode_value(self._as_json(value, MAX_VALUE, None))
        try:
            return self._checked_text(core, value, MAX_VALUE).decode()
        except _OtherType as misfit:
            typed = self.read(self._as_json(value, MAX_VALUE, misfit))
        if typed != value:
            raise self._error(difference(value, typed))
        return self.text(typed)

    def unchecked_text(self, value: object) -> str:
        """What `text` gives for a value that `read` has just made."""
        core = self._core or self._compile()
        return dumps(value) if core is None else core.serialize(value, warnings=False, round_trip=True).decode()

    def _checked_text(self, core: _Core, value: object, limit: int, *, exclude_unset: bool = False) -> bytes:
        """A value as JSON text, which has been read back and compared."""
        try:
            text = core.serialize(value, warnings="error", round_trip=True, exclude_unset=exclude_unset)
        except ValueError as error:
            raise _OtherType(_serializers_complaint(error)) from None
        if len(text) > limit:
            raise BadInput(f"{self._name} is {len(text):,} bytes as JSON, past the limit of {limit:,}.", 413)
        try:
            back = _validated(core, text)
            if core.facts.has_partial_equality or value != back:
                refuse_difference(value, back, [])
        except Misfit as misfit:
            raise self._error(misfit) from None
        return text

    def _as_json(self, value: object, limit: int, misfit: Misfit | None) -> Json:
        """A copy of a value that is not of the type, and so has to be JSON."""
        try:
            data: Json = cross(value, self._name, limit)
        except TypeError:
            unknown = TypeError(f"{self._name} cannot be converted as {self._type_name()}. {self._why_unknown}")
            raise self._error(misfit) if misfit else unknown from None
        return data

    def read(self, data: object) -> Any:
        """A new value of the type, from JSON."""
        core = self._core or self._compile()
        if core is None:
            return data
        try:
            return _validated(core, core.to_text(data))
        except Misfit as misfit:
            raise self._error(misfit) from None
        except ValueError as error:  # such as for a lone surrogate
            raise self._error(_first_complaint(error)) from None

    def write_form(self, form: Mapping[str, str]) -> Json:
        """The JSON for a request's params. Those are all text, and some are not meant for the type."""
        core = self._core or self._compile()
        if core is None:
            return dict(form)
        with contextlib.suppress(ValueError, TypeError):  # a browser sends an input that was left empty as ""
            return self.write(core.validate(dumps(form), by_name=True))
        try:
            return self.write(core.validate(dumps({key: text for key, text in form.items() if text}), by_name=True))
        except (ValueError, TypeError) as error:
            raise BadInput(str(self._error(_first_complaint(error)))) from None

    def _type_name(self) -> str:
        return re.sub(r"(?:(?:\w+|<locals>)\.)+(?=\w)", "", inspect.formatannotation(self._hint))

    def _error(self, misfit: Misfit) -> TypeError:
        return TypeError(f"{self._name}{misfit.path[:200]} does not fit {self._type_name()}: {misfit.problem}.")


@contextlib.contextmanager
def _any_typed_dict() -> Iterator[None]:
    """On Python 3.11 pydantic refuses `typing.TypedDict`, lest it misread one that is generic. Ours are compared."""
    names = vars(import_late("pydantic._internal._generate_schema"))
    names["_SUPPORTS_TYPEDDICT"] = True
    try:
        yield
    finally:
        names["_SUPPORTS_TYPEDDICT"] = sys.version_info >= (3, 12)


def _validated(core: _Core, text: bytes) -> Any:
    """Reads JSON text as the type, with no coercion and no unknown key."""
    try:
        return core.validate(text, strict=True, extra="forbid", by_name=True)
    except ValueError as error:
        complaint = _first_complaint(error)
    # Some types cannot be read so strictly even from their own JSON, such as a model with a "before" validator or with
    # extra="allow". So they are read by their own rules, and writing them again shows whether all has survived.
    with contextlib.suppress(ValueError):
        value = core.validate(text, by_name=True)
        if _survives(core.from_text(text), core.from_text(core.serialize(value, warnings="error", round_trip=True))):
            return value
    raise complaint


def _survives(given: Json, written: Json) -> bool:
    """Whether all of some JSON is in another, which may have more keys."""
    if isinstance(given, dict) and isinstance(written, dict):
        return all(key in written and _survives(item, written[key]) for key, item in given.items())
    if isinstance(given, list) and isinstance(written, list):
        return len(given) == len(written) and all(map(_survives, given, written))
    return given == written and isinstance(given, bool) == isinstance(written, bool)


def _first_complaint(error: Exception) -> Misfit:
    """The first thing that an error of pydantic's says, without its links and codes."""
    if not hasattr(error, "errors"):
        return Misfit(str(error))
    first = error.errors()[0]
    is_unknown = first["type"] in ("extra_forbidden", "unexpected_keyword_argument")
    return Misfit("the type has no such key" if is_unknown else first["msg"], first["loc"])


def _serializers_complaint(error: Exception) -> str:
    found = re.search(r"Expected `(.*?)`.*?\[(?:field_name='(.*?)', )?input_value=(.*), input_type=(\w+)", str(error))
    if not found:
        return str(error).partition("\n")[0]
    expected, field, value, kind = found.groups()
    holder = f"its field {field}" if field else "it"
    return f"{holder} has the {kind} {value}, where {expected} is expected"


class _Adjuster:
    """Copies a schema of pydantic's with our changes, which hold at any depth, and notes what it finds on the way."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.has_model = False
        self.has_partial_equality = False  # whether `==` may overlook a field of some class
        self.invents_values = False  # whether a missing key may be filled in with another value each time
        self._enums = {each["ref"] for each in schema.get("definitions", ()) if each["type"] == "enum"}
        self.schema = self._copy(schema)

    def _copy(self, part: Any) -> Any:
        if type(part) in (list, tuple):
            return type(part)(map(self._copy, part))
        if type(part) is not dict:
            return part
        if not isinstance(part.get("type"), str):  # it maps names or tags to schemas
            return {key: self._copy(each) for key, each in part.items()}
        schema = {key: each if key in _USERS_PARTS else self._copy(each) for key, each in part.items()}
        self._note(schema)
        self._adjust(schema)
        return schema

    def _note(self, schema: dict[str, Any]) -> None:
        self.has_model |= schema["type"] == "model"
        self.invents_values |= schema.get("default_factory", list) not in (list, dict, set)
        if schema["type"] in ("model", "dataclass"):
            self.has_partial_equality |= has_partial_equality(schema["cls"])

    def _adjust(self, schema: dict[str, Any]) -> None:
        kind = schema["type"]
        if kind in ("model", "dataclass", "typed-dict"):
            schema["config"] = _BYTES_AS_BASE64 | schema.get("config", {})
        elif kind == "dataclass-field":
            schema["init"] = True  # or a field with init=False would be written, and never read
        elif kind == "generator":  # for an Iterable, which could then be gone through only once
            schema["type"] = "list"
        elif kind in ("set", "frozenset"):
            write = functools.partial(_sorted_items, set if kind == "set" else frozenset)
            schema.setdefault("serialization", {"type": "function-wrap", "function": write})
        elif kind == "union":  # in `Status | str` the plain member would win, and a Status be equal to what came back
            enums = [each for each in schema["choices"] if self._is_enum(each)]
            others = [each for each in schema["choices"] if not self._is_enum(each)]
            if enums and others:
                schema["choices"] = [*enums, {"type": "union", "choices": others, "mode": schema.get("mode", "smart")}]
                schema["mode"] = "left_to_right"

    def _is_enum(self, choice: Any) -> bool:
        return type(choice) is dict and (choice["type"] == "enum" or choice.get("schema_ref") in self._enums)


def _sorted_items(kind: type, value: object, serialize: Callable[[object], list[Any]]) -> list[Json]:
    """A set's order differs between processes, and a retried `melee.send` must have the same text."""
    if not isinstance(value, set | frozenset):
        return serialize(value)  # which complains
    items = serialize(kind(value))  # a set is equal to a frozenset, so either will do for the other
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=repr)
