"""Spans of time and moments, as users give them and as they are shown."""

from __future__ import annotations

import math
import time
from datetime import datetime, timedelta


def as_seconds(span: float | timedelta, name: str) -> float:
    if isinstance(span, timedelta):
        return span.total_seconds()
    if isinstance(span, bool) or not isinstance(span, (int, float)):
        kinds = "Unix seconds or an aware datetime" if name in ("at", "start", "to") else "seconds or a timedelta"
        raise TypeError(f"{name}= takes {kinds}, not {span!r}.")
    if not math.isfinite(span):
        raise ValueError(f"{name}= takes a finite number, not {span}.")
    return float(span)


def as_instant(moment: float | datetime, name: str) -> float:
    if isinstance(moment, timedelta):
        advice = {"at": " Use after= for a delay.", "to": " For a span, leave to= out."}.get(name, "")
        raise TypeError(f"{name}= takes a moment, not a timedelta.{advice}")
    if not isinstance(moment, datetime):
        return as_seconds(moment, name)
    if moment.utcoffset() is None:
        raise ValueError(f"{name}= got a naive datetime. Make it aware of its timezone: .astimezone().")
    return moment.timestamp()


def span_text(seconds: float) -> str:
    """A length of time in its two largest units."""
    for size, unit, finer, fine_unit in ((86_400, "d", 3600, "h"), (3600, "h", 60, "min"), (60, "min", 1, "s")):
        count, rest = divmod(round(seconds / finer), size // finer)
        if count:
            return f"{count:,} {unit} {rest} {fine_unit}" if rest else f"{count:,} {unit}"
    return f"{seconds:.3g} s"


def time_text(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))
