"""Spans of time and moments, as users give them and as they are shown."""

from __future__ import annotations

import math
import time
from datetime import datetime, timedelta


def _finite_number(value: object, name: str, expected: str) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name}= takes {expected}, not {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"{name}= takes a finite number, not {value}.")
    return float(value)


def as_seconds(span: float | timedelta, name: str) -> float:
    """Checks a span that was given as the option `name`."""
    if isinstance(span, timedelta):
        return span.total_seconds()
    return _finite_number(span, name, "seconds or a timedelta")


def as_instant(moment: float | datetime, name: str) -> float:
    """Checks a moment that was given as the option `name`, and gives it as Unix time."""
    if isinstance(moment, timedelta):
        advice = {"at": " Use after= for a delay.", "to": " For a span, leave to= out."}.get(name, "")
        raise TypeError(f"{name}= takes a moment, not a timedelta.{advice}")
    if not isinstance(moment, datetime):
        return _finite_number(moment, name, "Unix seconds or an aware datetime")
    if moment.utcoffset() is None:
        raise ValueError(f"{name}= got a naive datetime. Make it aware of its timezone: .astimezone().")
    return moment.timestamp()


def span_text(seconds: float) -> str:
    """A length of time in its two largest units."""
    if seconds < 0:
        return f"-{span_text(-seconds)}"
    for size, unit, finer, fine_unit in ((86_400, "d", 3600, "h"), (3600, "h", 60, "min"), (60, "min", 1, "s")):
        count, rest = divmod(round(seconds / finer), size // finer)
        if count:
            return f"{count:,} {unit} {rest} {fine_unit}" if rest else f"{count:,} {unit}"
    return f"{seconds:.3g} s"


def time_text(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))
