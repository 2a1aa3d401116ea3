"""Lays out the timeline's picture: a lane for each object, with what it has done and what is to come."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

from .._base import AnyDict
from .._worker import Owner, Trace
from .pages import duration_text, object_url, relative_time
from .paging import PageView, style_of


class Lanes:
    """The marks of the timeline, by object. A minute takes three quarters of its width, and the rest is to come."""

    _HEIGHTS: ClassVar = {"timer": 30, "setup": 30, "load": 30, "message": 70, "client": 70, "refusal": 70}

    def __init__(self, worker: Owner, view: PageView, steps: list[Trace]) -> None:
        self._worker, self._now = worker, view.until
        self._steps: dict[str, list[Trace]] = {}
        for step in steps:
            if step.seconds is None or step.at + step.seconds > self._now - 60:
                self._steps.setdefault(step.name, []).append(step)
        self._shows_future = not view.is_paused and not view.is_filtered
        soonest = [task.subject for task in worker.agenda.soonest("own", 6)] if self._shows_future else []
        failed = {step.name for lane in self._steps.values() for step in lane if step.error and not step.is_refusal}
        others = {*self._steps, *(name for name in soonest if self._coming(name))} - failed
        self.names = [*sorted(failed), *sorted(others)]

    def rows(self, limit: int, offset: int) -> list[tuple[str, list[AnyDict]]]:
        return [(name, [*self._past(name), *self._coming(name)]) for name in self.names[offset : offset + limit]]

    def _x(self, moment: float) -> float:
        return round(min(100, max(0, 75 + 1.25 * (moment - self._now))), 1)

    def _past(self, name: str) -> Iterator[AnyDict]:
        """Steps of one kind in one second share a mark. Failures come last, and so are drawn on top."""
        groups: dict[tuple[str, int], list[Trace]] = {}
        for step in self._steps.get(name, ()):
            groups.setdefault((style_of(step), int(step.at)), []).append(step)
        for (style, _), (step, *earlier) in sorted(groups.items(), key=lambda group: group[0][0] == "failure"):
            first_line = (step.error or "").partition("\n")[0]
            title = f"{step.kind} {step.method}, {duration_text(step) or 'running'}. {first_line}"
            end = self._now if step.seconds is None else step.at + step.seconds
            yield {
                "style": style,
                "title": title + f" And {len(earlier):,} more in that second." * bool(earlier),
                "url": f"/_melee/step?number={step.number}",
                "x": self._x(step.at),
                "y": self._HEIGHTS.get(style, 50),
                "width": round(self._x(min(end, self._now)) - self._x(step.at), 1),
                "label": "",
            }

    def _coming(self, name: str) -> list[AnyDict]:
        marks = []
        if self._shows_future and (coming := self._worker.store.jobs.coming(name)):
            kind, due = coming
            label, place = relative_time(self._now, due), {"x": max(75, self._x(due)), "y": 50, "width": 0}
            marks.append(place | {"style": f"coming {kind}", "title": f"{kind} {label}", "label": label})
        return [mark | {"url": object_url(name)} for mark in marks]
