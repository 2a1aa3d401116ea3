"""The log's line for each firing. An advance of the clock may fire thousands a second, so there most are counted."""

from __future__ import annotations

import contextlib
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator

from .._base import log_failure, logger, printable, time_text

_LINES_PER_FAILURE = 6  # about what a traceback takes
_MOST_NAMED = 8  # kinds of firing in one summary


class FiringLog:
    """It has no lock, since a count that is off by one does no harm."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self.lines_left = math.inf
        self._unlisted = Counter[str]()  # by what a summary calls them
        self._explained: set[tuple[str, str]] = set()  # the classes and methods whose failure this block has shown

    def note(self, name: str, method: str) -> None:
        if self.lines_left <= 0:
            self._unlisted[f"of {name.partition('/')[0]}.{method}"] += 1
        elif logger.isEnabledFor(logging.INFO):
            self.lines_left -= 1
            self._say(f"timer {printable(name)} -> {method}")

    def note_failure(self, name: str, method: str, error: BaseException, wait: float) -> None:
        """Even past the limit, each method's first failure in a block is shown."""
        class_name = name.partition("/")[0]
        if self.lines_left <= 0 and (class_name, method) in self._explained:
            self._unlisted[f"of {class_name}.{method} that failed"] += 1
            return
        if self.lines_left < math.inf:
            self.lines_left -= _LINES_PER_FAILURE
            self._explained.add((class_name, method))
        log_failure(error, f"timer {name} -> {method} failed, and is tried again in {wait:g} s")

    @contextlib.contextmanager
    def limited(self, lines: float, now: Callable[[], float]) -> Iterator[None]:
        """Gives the block's firings only so many lines, and sums up the others as it ends."""
        self.lines_left = lines
        try:
            yield
        finally:
            self.lines_left = math.inf
            self._explained.clear()
            unlisted, self._unlisted = self._unlisted, Counter()
            if unlisted:
                named = unlisted.most_common(_MOST_NAMED)
                parts = [f"{count:,} {which}" for which, count in named]
                if others := unlisted.total() - sum(count for _, count in named):
                    parts.append(f"{others:,} others")
                logger.info("More timers fired, until %s: %s.", time_text(now()), ", ".join(parts))
