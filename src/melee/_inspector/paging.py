"""What one request asks to see, and the pages of its lists.

The address holds all of that, so every view can be linked to and reloaded.
"""

from __future__ import annotations

import binascii
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlencode

from .._web import Request
from .._worker import Timeline, Trace

COUNTED_AHEAD = 200_000  # the rows past a page at which counting stops, since a table may be vast


class PagedList(NamedTuple):
    """One page of a list. `id` is both the query parameter that holds its page number and the id of its element."""

    id: str
    rows: Sequence[Any]
    first: int
    total: int
    is_capped: bool  # whether the counting stopped at the total
    links: dict[str, str]


class PageView:
    """What one request asks to see."""

    def __init__(self, request: Request, now: float) -> None:
        self._path, self.now = request.path, now
        self._query = {name: value for name, value in request.query.items() if value}
        self.is_filtered, self.is_paused = bool(self.get("filter") or self.get("kind")), bool(self.get("paused"))
        self.until = float(self.get("paused")) if re.fullmatch(r"[0-9]{1,12}\.[0-9]+", self.get("paused")) else now

    def get(self, name: str) -> str:
        return self._query.get(name, "")

    def number(self, name: str, default: int = 0) -> int:
        return int(self.get(name)) if re.fullmatch("[0-9]{1,12}", self.get(name)) else default

    def query(self, *but: str) -> dict[str, str]:
        return {name: value for name, value in self._query.items() if name not in but}

    def url(self, anchor: str, /, **changes: object) -> str:
        """This page's address, with some of its query changed, or with None left out."""
        query = {name: value for name, value in (self._query | changes).items() if value is not None}
        return self._path + f"?{urlencode(query)}" * bool(query) + f"#{anchor}" * bool(anchor)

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
        fetch: Callable[[int, int], Sequence[Any]],
        *,
        size: int = 25,
        start: int = 0,
        ahead: int = 2**40,
        **changes: object,
    ) -> PagedList:
        """The page that the address names, or else that of row `start`. Counting stops `ahead` rows past it."""
        page = self.number(id, start // size)
        most = (page + 1) * size + ahead
        total = count(most + 1)
        last = max(0, total - 1) // size
        page, is_capped = min(page, last), total > most
        leads = {
            "First": 0 if page > 1 else None,
            "Previous": page - 1 if page else None,
            "Next": page + 1 if page < last else None,
            "Last": last if page + 1 < last and not is_capped else None,
        }
        links = {label: self.url(id, **{id: to}, **changes) for label, to in leads.items() if to is not None}
        return PagedList(id, fetch(size, page * size), page * size, min(total, most), is_capped, links)

    def slice(self, id: str, items: Sequence[Any], **options: Any) -> PagedList:
        return self.paged(id, lambda _: len(items), lambda limit, offset: items[offset : offset + limit], **options)

    def selection(self, id: str, run: Callable[[str], Sequence[Any]], rows: str, order: str = "") -> PagedList:
        """The rows of a query. Only so many are counted, since a table may be vast."""

        def count(most: int) -> int:
            [row] = run(f"SELECT count(*) FROM (SELECT 1 FROM ({rows}) LIMIT {most})")
            return int(next(iter(row.values() if isinstance(row, dict) else row)))

        def fetch(limit: int, offset: int) -> Sequence[Any]:
            return run(f"{rows} {order} LIMIT {limit} OFFSET {offset}")

        return self.paged(id, count, fetch, ahead=COUNTED_AHEAD)

    def steps(self, timeline: Timeline) -> list[Trace]:
        """Those that pass the filter, the latest first."""
        text, kind = self.get("filter").strip().casefold(), self.get("kind")
        steps = [step for step in reversed(list(timeline.steps)) if step.at <= self.until]
        steps = [step for step in steps if kind in (step.kind, style_of(step))] if kind else steps
        if re.fullmatch("#[0-9]+", text):
            steps = [step for step in steps if f"#{step.chain}" == text]
        elif text:
            steps = [step for step in steps if text in f"{step.name} {step.method} {step.source[1]}".casefold()]
        return steps

    def history(self, steps: list[Trace], size: int) -> PagedList:
        """A page of steps. Its links to other pages pause the list, or new steps would shift the rows."""
        return self.slice("steps", steps, size=size, paused=f"{self.until:.6f}")


def style_of(step: Trace) -> str:
    return "refusal" if step.is_refusal else "failure" if step.error else str(step.kind)
