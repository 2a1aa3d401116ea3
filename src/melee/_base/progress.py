"""Shows how far long work has come. Quick work shows nothing."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from .errors import logger
from .hints import T
from .system_current import system


@contextlib.contextmanager
def progress_line(what: str = "") -> Iterator[Callable[[float], None]]:
    """Shows what share of long work is done: in place on a terminal, and otherwise, if it has a name, in the log."""
    on_terminal = sys.stderr is not None and system.is_terminal(sys.stderr)
    label = f"{what}: " if what else ""
    shown = time.monotonic()

    def show(share: float) -> None:
        nonlocal shown
        if time.monotonic() - shown > (0.2 if on_terminal else 2):
            shown = time.monotonic()
            line = f"{label}{int(100 * share)}% done"
            if on_terminal:
                print(f"\r{line}", end="", file=sys.stderr, flush=True)
            elif what:
                logger.warning("%s", line)

    try:
        yield show
    finally:
        if on_terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def with_progress(items: list[T], what: str = "") -> Iterator[T]:
    with progress_line(what) as show:
        for count, item in enumerate(items):
            show(count / len(items))
            yield item
