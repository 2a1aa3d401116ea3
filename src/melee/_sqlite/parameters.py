"""Says which parameter of users' SQL is unfit, and what to pass instead.

It runs only once a statement has failed. apsw alone judges what fits, and its error keeps its class.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import apsw

_Bindings = Sequence[Any] | dict[str, Any]

PARAMETER_ERRORS = (TypeError, OverflowError, UnicodeEncodeError, apsw.BindingsError)

_TO_FILL_SEVERAL = "To fill one ? with each item, pass *values."
_WHAT_TO_PASS = {  # by the name of a class or of one of its bases, so that none has to be imported
    "Decimal": "Pass str(value), or a whole number of a small unit, such as cents.",
    "UUID": "Pass str(value).",
    "PurePath": "Pass str(value).",
    "datetime": "Pass value.timestamp() or value.isoformat().",
    "date": "Pass value.isoformat().",
    "time": "Pass value.isoformat().",
    "timedelta": "Pass value.total_seconds().",
    "Enum": "Pass value.value or value.name.",
    "list": f"Pass json.dumps(value). {_TO_FILL_SEVERAL}",
    "tuple": f"Pass json.dumps(value). {_TO_FILL_SEVERAL}",
    "set": f"Pass json.dumps(list(value)). {_TO_FILL_SEVERAL}",
    "frozenset": f"Pass json.dumps(list(value)). {_TO_FILL_SEVERAL}",
    "dict": "Pass json.dumps(value). To fill :names, pass one dict and nothing else.",
}


def nan_error(bindings: _Bindings) -> ValueError:
    label = next(label for label, value in _labelled(bindings) if value != value)
    return ValueError(f"SQL parameter {label} is NaN, which SQLite would store as NULL. If you mean that, pass None.")


def reword_parameter_error(error: Exception, sql: str, bindings: _Bindings) -> None:
    """Rewrites one of `PARAMETER_ERRORS`. One that no parameter has caused stays as it is."""
    if isinstance(error, apsw.BindingsError):
        _advise_on_shape(error, bindings)
        return
    culprit = _first_unfit(sql, bindings, type(error))
    if culprit is None:
        return
    label, value = culprit
    subject = f"SQL parameter {label}"
    if isinstance(error, UnicodeEncodeError):  # which makes its message from its fields
        error.reason = f'{subject} has a lone surrogate. Pass value.encode(errors="replace").decode().'
    elif isinstance(error, OverflowError):
        error.args = (f"{subject} is past the 64 bits of SQLite's integers. Pass str(value).",)
    else:
        kind = type(value)
        error.args = (f"{subject} is of type {kind.__name__}, which SQLite cannot store. {_what_to_pass(kind)}",)


def _advise_on_shape(error: apsw.BindingsError, bindings: _Bindings) -> None:
    """For a dict that was meant as one value, and a list that was meant as all of them."""
    problem = str(error).removesuffix(".")
    if isinstance(bindings, dict):
        error.args = (f"{problem}. One dict fills :names. To store it in a ?, pass json.dumps(value).",)
    elif len(bindings) == 1 and isinstance(bindings[0], list):
        error.args = (f"{problem}. A list is one parameter. {_TO_FILL_SEVERAL}",)


def _labelled(bindings: _Bindings) -> list[tuple[str, Any]]:
    if isinstance(bindings, dict):
        return [(f":{name}", value) for name, value in bindings.items()]
    return [(str(place), value) for place, value in enumerate(bindings, 1)]


def _first_unfit(sql: str, bindings: _Bindings, kind: type[Exception]) -> tuple[str, Any] | None:
    """The first parameter that apsw refuses, if it does so with that kind of error."""
    if isinstance(bindings, dict):  # apsw takes the keys in the order of the SQL, and never looks at the others
        bindings = {name: bindings[name] for name in re.findall(r"[:@$?](\w+)", str(sql)) if name in bindings}
    with contextlib.closing(apsw.Connection(":memory:")) as scratch:
        for label, value in _labelled(bindings):
            try:
                scratch.execute("SELECT ?", (value,)).fetchall()
            except Exception as refusal:
                return (label, value) if type(refusal) is kind else None
    return None


def _what_to_pass(kind: type) -> str:
    for base in kind.__mro__:
        if base.__name__ in _WHAT_TO_PASS:
            return _WHAT_TO_PASS[base.__name__]
    if hasattr(kind, "__dataclass_fields__"):
        return "Pass its fields one by one, or json.dumps(dataclasses.asdict(value))."
    return "Pass a str, int, float, bytes or None."
