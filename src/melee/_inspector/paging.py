"""What one request asks to see, and the pages of its lists.

The address holds all of that, so every view can be linked to and reloaded.
"""

from __future__ import annotations

import binascii
import functools
import re
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple
from urllib.parse import urlencode

from .._base import T
from .._web import Request
from .._worker import Owner, Trace

_PAGE_SIZE = 25
_COUNT_ALL = 2**40  # as `ahead`: more rows than any list has


class PagedList(NamedTuple, Generic[T]):
    """One page of a list. `id` is both the query parameter that holds its page number and the id of its element."""

    id: str
    rows: Sequence[T]
    first: int
    total: int
    is_capped: bool  # whether the counting stopped at the total
    links: dict[str, str]


class PageView:
    """What one request asks to see.

    Steps are numbered from 1 at each start and each restore, so an address that names a step names the `run` too.
    A pause has a run, its last step so far, and the time. A time alone would not do, since the clock can go back.
    """

    def __init__(self, request: Request, worker: Owner) -> None:
        self._path = request.path
        self._query = {name: value for name, value in request.query.items() if value}
        self.run = worker.run_id[:6]
        self.is_filtered = bool(self.get("filter") or self.get("kind"))
        self._steps = list(worker.timeline.steps)
        self.until = worker.now()  # the moment that the timeline shows
        self.has_lost_steps = False  # whether it was paused in an earlier run
        pause = re.fullmatch(r"(\w+)-([0-9]{1,12})-([0-9]{1,12}\.[0-9]+)", self.get("paused"))
        self.is_paused = bool(pause)
        if pause:
            self.has_lost_steps = pause[1] != self.run
            last = 0 if self.has_lost_steps else int(pause[2])
            self._steps = [step for step in self._steps if step.number <= last]
            self.until = float(pause[3])

    @functools.cached_property
    def pause(self) -> str:
        """The value of `paused` that holds the timeline as this view shows it."""
        if self.is_paused:
            return self.get("paused")
        return f"{self.run}-{max((step.number for step in self._steps), default=0)}-{self.until:.3f}"

    def step_url(self, number: int) -> str:
        return f"/_melee/step?number={number}&run={self.run}"

    def get(self, name: str) -> str:
        return self._query.get(name, "")

    def number(self, name: str, default: int = 0) -> int:
        return int(self.get(name)) if re.fullmatch("[0-9]{1,12}", self.get(name)) else default

    def query(self, *but: str) -> dict[str, str]:
        return {name: value for name, value in self._query.items() if name not in but}

    def url(self, anchor: str, /, **changes: object) -> str:
        """This page's address, with some of its query changed. A change to None leaves a parameter out."""
        query = {name: value for name, value in (self._query | changes).items() if value is not None}
        url = f"{self._path}?{urlencode(query)}" if query else self._path
        return f"{url}#{anchor}" if anchor else url

    def url_of_whole(self, text: str, anchor: str) -> str:
        return self.url(anchor, whole=self._mark(text))

    def shows_whole(self, text: str) -> bool:
        return self.get("whole") == self._mark(text)

    @staticmethod
    def _mark(text: str) -> str:
        return f"{len(text)}-{binascii.crc32(text[:10_000].encode(errors='replace'))}"

    def paged(
        self,
        id: str,
        count: Callable[[int], int],
        fetch: Callable[[int, int], Sequence[T]],
        *,
        size: int = _PAGE_SIZE,
        start: int = 0,
        ahead: int = _COUNT_ALL,
        pauses: bool = False,
    ) -> PagedList[T]:
        """The page that the address names, or else that of row `start`. Counting stops `ahead` rows past the page.

        `count` is given the number at which it may stop, and `fetch` a limit and an offset. If the list `pauses`, its
        links to other pages pause the timeline.
        """
        page = self.number(id, start // size)
        most = (page + 1) * size + ahead
        total = count(most + 1)
        last = max(0, total - 1) // size
        page = min(page, last)
        is_capped = total > most
        leads = {
            "First": 0 if page > 1 else None,
            "Previous": page - 1 if page else None,
            "Next": page + 1 if page < last else None,
            "Last": last if page + 1 < last and not is_capped else None,
        }
        changes = {"paused": self.pause} if pauses else {}
        links = {label: self.url(id, **{id: to}, **changes) for label, to in leads.items() if to is not None}
        return PagedList(id, fetch(size, page * size), page * size, min(total, most), is_capped, links)

    def slice(
        self,
        id: str,
        items: Sequence[T],
        *,
        size: int = _PAGE_SIZE,
        start: int = 0,
        ahead: int = _COUNT_ALL,
        pauses: bool = False,
    ) -> PagedList[T]:
        """Is `paged`, for a list that is in memory."""

        def fetch(limit: int, offset: int) -> Sequence[T]:
            return items[offset : offset + limit]

        return self.paged(id, lambda _: len(items), fetch, size=size, start=start, ahead=ahead, pauses=pauses)

    def steps(self) -> list[Trace]:
        """The steps that pass the filter, the latest first."""
        text = self.get("filter").strip().casefold()
        kind = self.get("kind")
        steps = self._steps[::-1]
        if kind:
            steps = [step for step in steps if kind in (step.kind, style_of(step))]
        if re.fullmatch("#[0-9]+", text):
            steps = [step for step in steps if f"#{step.chain}" == text]
        elif text:
            steps = [step for step in steps if text in f"{step.name} {step.method} {step.source[1]}".casefold()]
        return steps

    def history(self, steps: list[Trace], size: int) -> PagedList[Trace]:
        """A page of steps. Its links to other pages pause the list, or new steps would shift the rows."""
        return self.slice("steps", steps, size=size, pauses=True)


def style_of(step: Trace) -> str:
    if step.is_refusal:
        return "refusal"
    return "failure" if step.error else step.kind
