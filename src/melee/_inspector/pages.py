"""The inspector's style, script and templates, and the words that they use for times, calls and backups.

Each list is paged by the macro `pager`, and each long text is cut by `clip`. Both say how much there is, and lead to
the rest. An element that is marked data-live is kept current.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections.abc import Sequence
from urllib.parse import urlencode

from .._base import read_asset, time_text
from .._objects import Views
from .._operator import backup_origin
from .._web import own_views
from .._worker import Trace

_INSPECTOR_STYLE = read_asset(__file__, "templates/inspector.css")
INSPECTOR_SCRIPT = read_asset(__file__, "scripts/inspector.js")
_INSPECTOR_PARTS = read_asset(__file__, "templates/parts.html")
_INSPECTOR_FRAME = read_asset(__file__, "templates/frame.html")
_OVERVIEW_PAGE = read_asset(__file__, "templates/overview.html")
_STEPS_PAGE = read_asset(__file__, "templates/steps.html")
_STEP_PAGE = read_asset(__file__, "templates/step.html")
_OBJECT_PAGE = read_asset(__file__, "templates/object.html")


@functools.cache
def inspector_views() -> Views:
    pages = {"overview": _OVERVIEW_PAGE, "steps": _STEPS_PAGE, "step": _STEP_PAGE, "object": _OBJECT_PAGE}
    return own_views(style=_INSPECTOR_STYLE, parts=_INSPECTOR_PARTS, frame=_INSPECTOR_FRAME, **pages)


def duration_text(step: Trace) -> str:
    return "" if step.seconds is None else f"{step.seconds * 1000:,.1f} ms"


def relative_time(now: float, moment: float | None) -> str:
    if moment is None:
        return "-"
    seconds = math.ceil(moment - now) if moment > now else math.floor(now - moment)
    units = [(size, unit) for size, unit in ((86_400, "d"), (3600, "h"), (60, "min")) if seconds >= 2 * size]
    size, unit = units[0] if units else (1, "s")
    return f"in {seconds // size} {unit}" if moment > now else f"{seconds // size} {unit} ago"


def exact_time(moment: float) -> str:
    try:
        return time_text(moment)
    except (OverflowError, OSError, ValueError):
        return "a time beyond the calendar"


def describe_backup(name: str) -> str:
    taken_at, before = backup_origin(name)
    if taken_at:
        why = f"before the {before}" if before else "saved by you"
        with contextlib.suppress(ValueError):  # in the local zone, the time may be beyond the calendar
            return f"{time_text(taken_at.timestamp())}, {why}"
    return name


readable_json = json.JSONEncoder(ensure_ascii=False).encode


def call_text(method: str, args: Sequence[object]) -> str:
    return f"{method}({readable_json(args)[1:-1]})"


def object_url(name: str) -> str:
    cls, _, id = name.partition("/")
    return f"/_melee/object?{urlencode({'class': cls, 'id': id})}"
