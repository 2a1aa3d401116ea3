"""The log's line for each firing. An advance of the clock may fire thousands a second, so there most are counted."""

from __future__ import annotations

import contextlib
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator

from .._base import logger, printable, time_text

_MOST_NAMED = 8  # kinds of firing in one summary


class FiringLog:
    """It has no lock, since a count that is off by one does no harm."""

    def __init__(self) -> None:
        self.lines_left = math.inf
        self._unlisted = Counter[tuple[str, str]]()  # by class and method

    def note(self, name: str, method: str) -> None:
        if self.lines_left <= 0:
            self._unlisted[name.partition("/")[0], method] += 1
        elif logger.isEnabledFor(logging.INFO):
            self.lines_left -= 1
            logger.info("timer %s -> %s", printable(name), method)

    @contextlib.contextmanager
    def limited(self, lines: float, now: Callable[[], float]) -> Iterator[None]:
        """Lists only so many of the block's firings, and sums up the others as it ends."""
        self.lines_left = lines
        try:
            yield
        finally:
            self.lines_left = math.inf
            unlisted, self._unlisted = self._unlisted, Counter()
            if unlisted:
                named = unlisted.most_common(_MOST_NAMED)
                parts = [f"{count:,} of {class_name}.{method}" for (class_name, method), count in named]
                if others := unlisted.total() - sum(count for _, count in named):
                    parts.append(f"{others:,} of other methods")
                logger.info("More timers fired, until %s: %s.", time_text(now()), ", ".join(parts))
