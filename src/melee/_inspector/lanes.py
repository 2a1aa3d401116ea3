"""Lays out the timeline's picture: a lane for each object, with what it has done and what is to come.

Places are in percent of a lane's width and height. The last minute is left of `_NOW_X`, and the future is right of it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .._operator import DataBrowser
from .._worker import Owner, Trace
from .pages import duration_text, exact_time, object_url, relative_time
from .paging import PageView, style_of

_PAST_SECONDS = 60
_NOW_X = 75
_MIDDLE_Y = 50
_Y_OF_STYLE = {"timer": 30, "setup": 30, "load": 30, "message": 70, "client": 70, "refusal": 70}
_COMING_LANES = 6  # the most objects that get a lane only for what is to come


class _LaneMark(NamedTuple):
    style: str
    title: str
    url: str
    x: float
    y: int = _MIDDLE_Y
    width: float = 0
    label: str = ""


class Lanes:
    """The marks of the timeline, by object. The objects with a failure come first."""

    def __init__(self, worker: Owner, view: PageView, steps: list[Trace]) -> None:
        self._data = DataBrowser(worker)
        self._view = view
        self._now = view.until
        self._steps: dict[str, list[Trace]] = {}
        for step in steps:
            if step.at > self._now + 1:  # the clock has been set back since
                continue
            if step.seconds is None or step.at + step.seconds > self._now - _PAST_SECONDS:
                self._steps.setdefault(step.name, []).append(step)
        self._shows_future = not view.is_paused and not view.is_filtered
        soonest = [task.subject for task in worker.agenda.soonest("own", _COMING_LANES)] if self._shows_future else []
        failed = {step.name for lane in self._steps.values() for step in lane if step.error and not step.is_refusal}
        others = {*self._steps, *(name for name in soonest if self._coming(name))} - failed
        self.names = [*sorted(failed), *sorted(others)]

    def rows(self, limit: int, offset: int) -> list[tuple[str, list[_LaneMark]]]:
        return [(name, [*self._past(name), *self._coming(name)]) for name in self.names[offset : offset + limit]]

    def _x(self, moment: float) -> float:
        return round(min(100, max(0, _NOW_X + _NOW_X / _PAST_SECONDS * (moment - self._now))), 1)

    def _past(self, name: str) -> Iterator[_LaneMark]:
        """Steps of one kind in one second share a mark. Failures come last, and so are drawn on top."""
        groups: dict[tuple[str, int], list[Trace]] = {}
        for step in self._steps.get(name, ()):
            groups.setdefault((style_of(step), int(step.at)), []).append(step)
        for (style, _), (step, *earlier) in sorted(groups.items(), key=lambda group: group[0][0] == "failure"):
            first_line = (step.error or "").partition("\n")[0]
            title = f"{step.kind} {step.method}, {duration_text(step) or 'running'}. {first_line}"
            if earlier:
                title += f" And {len(earlier):,} more in that second."
            end = self._now if step.seconds is None else step.at + step.seconds
            yield _LaneMark(
                style,
                title,
                self._view.step_url(step.number),
                x=self._x(step.at),
                y=_Y_OF_STYLE.get(style, _MIDDLE_Y),
                width=round(self._x(min(end, self._now)) - self._x(step.at), 1),
            )

    def _coming(self, name: str) -> list[_LaneMark]:
        coming = self._data.coming(name) if self._shows_future else None
        if coming is None:
            return []
        kind, due = coming
        label = relative_time(self._now, due)
        title = f"{kind} {label}, at {exact_time(due)}"
        return [_LaneMark(f"coming {kind}", title, object_url(name), x=max(_NOW_X, self._x(due)), label=label)]
