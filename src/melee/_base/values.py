"""Checks, copies and encodes values.

What crosses into or out of an object is a copy that strict JSON would give back equal to itself.
"""

from __future__ import annotations

import itertools
import json
import marshal
import math
from collections.abc import Callable
from typing import Any

from .errors import BadInput
from .lazy import hashlib
from .limits import MAX_CALL, MAX_ID, MAX_NESTING, MAX_VALUE

KeepValue = Callable[[object, bytes], None]
_SCALARS = frozenset({str, int, bool, type(None)})
_MOST_ESCAPED = 16  # times its estimate that a value can be as JSON
_MOST_KEPT = 4096  # the size up to which rows are marshalled for whoever keeps them
loads = json.JSONDecoder().raw_decode  # for text of our own, which has no space around it
# `json.dumps` makes this encoder anew at each call, which is half the cost of a small value. It takes no NaN, and does
# not look for cycles, which the check of a value does.
_encode_in_c = vars(json.encoder)["c_make_encoder"](
    None, json.JSONEncoder().default, json.encoder.encode_basestring_ascii, None, ":", ",", False, False, False
)


def dumps(value: object) -> str:
    """Compact JSON, in ASCII."""
    return "".join(_encode_in_c(value, 0))


class _Unfit(Exception):
    """Carries the path to a bad value up through a checker."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.path = ""


def _size_of_rows(rows: list[Any], limit: int) -> float:
    """Estimates the size of a list of flat dicts, such as a query gives.

    It is infinite for any other list, and for one that may be near the limit.
    """
    size = 0
    most = limit // _MOST_ESCAPED
    for row in rows:
        if type(row) is not dict:
            return math.inf
        row_size = 2 + 2 * len(row)  # which, as it stays small, Python need not allocate
        for key, cell in row.items():
            if type(key) is not str:
                return math.inf
            row_size += len(key)
            kind = type(cell)
            if kind is str:
                row_size += len(cell)
            elif kind is int:
                row_size += cell.bit_length() >> 2
            elif not (cell is None or kind is bool or (kind is float and math.isfinite(cell))):
                return math.inf
        size += row_size
        if size > most:
            return math.inf
    return size


def _quick_size(values: list[Any], levels: int = 8) -> float:
    """Estimates the size of many values with loops that run in C. Infinity means that they need the slow check."""
    kinds = set(map(type, values))
    if len(kinds) != 1:
        return sum(_quick_size([each for each in values if type(each) is kind], levels) for kind in kinds)
    kind = kinds.pop()
    if kind is str:
        return sum(map(len, values))
    if kind is int:
        return sum(map(int.bit_length, values)) >> 2
    if kind in _SCALARS or (kind is float and math.isfinite(sum(values))):
        return 0
    # A container that is here twice is left to the slow check, which remembers the sizes that it has found.
    is_nested = kind in (list, dict) and levels and len(set(map(id, values))) == len(values)
    if not is_nested or (count := sum(map(len, values))) > 100_000:
        return math.inf
    if kind is list:
        return 2 * count + _quick_size(list(itertools.chain.from_iterable(values)), levels - 1)
    keys = list(set().union(*values))
    cells = list(itertools.chain.from_iterable(map(dict.values, values)))
    if not {str}.issuperset(map(type, keys)):
        return math.inf
    width = len(keys) if len(keys) * len(values) == count else 1  # records with the same keys make a table
    size = sum(map(len, keys)) * len(values) if width > 1 else sum(map(len, itertools.chain.from_iterable(values)))
    return 2 * count + size + sum([_quick_size(cells[column::width], levels - 1) for column in range(width)])


class _ValueChecker:
    """Checks that a value is JSON, and finds the least size that it can have as text.

    A small value in memory can be vast as text, if it holds one list many times. So nothing is copied or encoded
    before this has run, and this enters each list or dict once, unless it is tiny.
    """

    __slots__ = ("_exact", "_is_plain", "_seen", "has_subclass")

    def __init__(self, *, exact: bool = False) -> None:
        self._exact = exact  # whether to encode each string and float, which can be twelve times its quick estimate
        self._seen: dict[int, tuple[int, int, object]] = {}  # size, depth, and the container, to keep its id in use
        self._is_plain = not exact  # whether `_quick_size` is still worth trying
        self.has_subclass = False

    def size(self, value: Any, depth: int) -> int:
        is_dict = type(value) is dict
        quick = not self._exact
        if not is_dict and type(value) is not list:
            self.has_subclass |= type(value) not in (float, str)
            if not isinstance(value, (dict, list)):
                return self._scalar_size(value)
            is_dict = isinstance(value, dict)
        if (seen := self._seen.get(id(value))) and seen[1] >= depth:
            return seen[0]
        if depth >= MAX_NESTING:
            raise _Unfit(f"is nested more than {MAX_NESTING} levels deep, or contains itself")
        size = 2 * len(value)
        if (
            quick
            and 0 < depth < MAX_NESTING - 1
            and not is_dict
            and (rest := _size_of_rows(value, MAX_VALUE)) < math.inf
        ):
            if rest > 64:
                self._seen[id(value)] = int(rest), depth, value
            return int(rest)
        if len(value) > 8 and self._is_plain and not is_dict and depth < MAX_NESTING - 10:
            rest = 0.0
            for start in range(0, len(value), 1000):
                rest += _quick_size(value[start : start + 1000])
                if rest > MAX_CALL:
                    break
            if rest < math.inf:
                self._seen[id(value)] = size + int(rest), depth, value
                return size + int(rest)
            self._is_plain = False
        for key, item in value.items() if is_dict else enumerate(value):
            if is_dict:
                size += len(key) if type(key) is str and quick else self._key_size(key)
            kind = type(item)
            if kind is str and quick:
                size += len(item)
            elif kind is int:
                size += item.bit_length() >> 2
            elif item is not None and kind is not bool and not (kind is float and quick and math.isfinite(item)):
                try:
                    size += self.size(item, depth + 1)
                except _Unfit as unfit:
                    unfit.path = f"[{json.dumps(key, ensure_ascii=False)}]{unfit.path}"
                    raise
        # Tiny containers are too many to remember, apart from the first few, which may be repeated as in [row] * n.
        if size > 64 or not quick or len(self._seen) < 64:
            self._seen[id(value)] = size, depth, value
        return size

    def _key_size(self, key: object) -> int:
        if not isinstance(key, str):
            raise _Unfit(f"has the key {key!r}, but a JSON key is a string. Use str(key)")
        self.has_subclass |= type(key) is not str
        return self._scalar_size(key)

    def _scalar_size(self, value: object) -> int:
        if isinstance(value, float) and not math.isfinite(value):
            raise _Unfit(f"is {value}, which JSON cannot hold. Use None or a string")
        if isinstance(value, str) and self._exact:
            if id(value) not in self._seen:
                self._seen[id(value)] = len(dumps(value)) - 1, 0, value
            return self._seen[id(value)][0]
        if isinstance(value, str):
            return len(value)
        if isinstance(value, (float, int)):
            return len(dumps(value)) - 1 if self._exact else 0
        ways_out = {
            "datetime": "its .timestamp() or .isoformat()",
            "tuple": "a list",
            "set": "a list",
        }
        kind = type(value).__name__
        way_out = ways_out.get(kind, "a str, int, float, bool, None, list or dict")
        advice = f"Use {way_out}. Or annotate the parameter, result or stored field with its type"
        if kind == "Response":
            advice = "Use plain data, and make the response in the route"
        raise _Unfit(f"is a {kind}, which does not cross as JSON. {advice}")


def check_value(value: object, name: str, limit: int = MAX_VALUE) -> bool:
    """Raises if a part of a value is not JSON, or if it is too large. Says whether it is small and of plain types."""
    if type(value) is dict and _size_of_rows([value], MAX_VALUE) < math.inf:
        return True
    checker = _ValueChecker()
    try:
        size = 0 if type(value) in _SCALARS else checker.size(value, 0)
    except _Unfit as unfit:
        raise TypeError(f"{name}{unfit.path[:200]} {unfit.problem}.") from None
    if limit == MAX_VALUE and limit // 12 < size <= limit:
        size = _ValueChecker(exact=True).size(value, 0)
    if size > limit:
        raise BadInput(f"{name} is at least {size:,} bytes as JSON, past the limit of {limit:,}.", 413)
    return size < 2**22 and not checker.has_subclass


def cross(value: Any, name: str, limit: int = MAX_VALUE, keep: KeepValue | None = None) -> Any:
    """A checked copy of a value. `keep` is shown it, and its marshalled form if it has one."""
    packed = b""
    if type(value) is list and (size := _size_of_rows(value, limit)) < math.inf:
        packed = marshal.dumps(value) if keep and size < _MOST_KEPT else b""
        value = list(map(dict.copy, value))
    elif type(value) not in _SCALARS:
        if check_value(value, name, limit):
            try:  # the quickest deep copy. Version 2 has no back references, so a repeated list becomes two lists
                packed = marshal.dumps(value, 2)
            except ValueError:  # `_quick_size` can miss a key that is an enum, when an equal str is a key too
                packed = b""
        value = marshal.loads(packed) if packed else _plain_copy(value)
    if keep:
        keep(value, packed)
    return value


def _plain_copy(value: object) -> object:
    """Shares the strings, which may be large. A subclass, such as an enum, becomes its plain value."""
    if type(value) in _SCALARS or type(value) is float:
        return value
    if isinstance(value, dict):
        return {_plain_copy(key): _plain_copy(item) for key, item in value.items()}
    return list(map(_plain_copy, value)) if isinstance(value, list) else loads(dumps(value))[0]


def stored_form(value: object, name: str) -> str:
    if type(value) not in _SCALARS:
        check_value(value, name)
    return encode_value(value)


def encode_value(value: object) -> str:
    """The stored form of a value that has crossed."""
    try:
        text = repr(value) if type(value) is int else dumps(value)
    except ValueError:
        raise TypeError("The value holds an int with too many digits for JSON. Use a string.") from None
    if len(text) > MAX_VALUE:
        raise BadInput(f"The value is {len(text):,} bytes as JSON, past the limit of {MAX_VALUE:,}.", 413)
    return text


def _finite_float(text: str) -> float:
    value = float(text)
    if not math.isfinite(value):
        raise ValueError
    return value


_loads_finite = json.JSONDecoder(parse_float=_finite_float, parse_constant=_finite_float).raw_decode


def parse_json(text: str | bytes, name: str, nesting: int = MAX_NESTING) -> Any:
    """Reads JSON that came from outside."""
    if isinstance(text, bytes) and len(text) <= 2 * nesting:  # too short to be too deep, so it needs no walk
        try:
            plain = text.decode()
            value, end = _loads_finite(plain)
            if end == len(plain):
                return value
        except (ValueError, RecursionError):
            pass  # every refusal is made below
    try:
        value = json.loads(text)
        if type(value) not in _SCALARS:
            _ValueChecker().size(value, MAX_NESTING - nesting)
        return value
    except RecursionError:
        raise BadInput(f"{name} is JSON nested more than {MAX_NESTING} levels deep.") from None
    except _Unfit as unfit:
        raise BadInput(f"{name} is not valid JSON: a value in it {unfit.problem}.") from None
    except ValueError as error:
        raise BadInput(f"{name} is not valid JSON: {error}.") from None


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def checked_text(value: object, name: str) -> str:
    """Checks an id, a key or a topic."""
    if not isinstance(value, str):
        raise TypeError(f"{name} is a string, not {value!r}. Use str() on it.")
    try:
        size = len(value.encode())
    except UnicodeEncodeError:
        raise BadInput(f"{name} must be valid Unicode, and {value[:40]!r} is not.") from None
    if not 0 < size <= MAX_ID:
        raise BadInput(f"{name} must not be empty or over {MAX_ID:,} bytes, and this has {size:,}.")
    return str.__str__(value)  # an enum's own text would be its name
