"""The server's terminal.

One line for each request, firing and log record. Users' text cannot steer the terminal.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import threading
import time
from collections import deque
from typing import TextIO

from .._base import app_logger, logger, printable, system
from .._web import Request

# The terminal's codes for colours.
_PLAIN = 0
_DIM = 2
_RED = 31
_YELLOW = 33
_CYAN = 36


@functools.lru_cache(maxsize=1)
def _iso_second(second: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


class Console(logging.Handler):
    """The terminal. A thread of its own writes the lines, so that a slow terminal delays no request."""

    def __init__(self, stream: TextIO, *, is_log: bool = False) -> None:
        super().__init__()
        is_terminal = system.is_terminal(stream)
        self._is_dated = is_log and not is_terminal
        self._is_bypassed = False  # whether the app's own handlers take the lines
        self._descriptor = stream.fileno()
        self._coloured = is_terminal and not os.environ.get("NO_COLOR")
        self._lines: deque[str] = deque(maxlen=100_000)  # any thread appends, and the holder of `_writing` pops
        self._pending = threading.Event()
        self._writing = threading.Lock()
        threading.Thread(target=self._write_on, name="melee console", daemon=True).start()

    def take_records(self, *, unless_configured: bool = False) -> None:
        """Shows melee's log here. With `unless_configured`, an app's own handlers get it instead, requests too."""
        for each in (logger, app_logger):
            each.disabled = False  # `dictConfig` by default silences all that it does not name
        self._is_bypassed = unless_configured and logger.hasHandlers()
        if not self._is_bypassed:
            logger.handlers = [self]
            logger.propagate = False
            logger.setLevel(logger.level or logging.INFO)

    def say(self, line: str, colour: int = _PLAIN) -> None:
        if self._is_dated:
            second, fraction = divmod(time.time(), 1)
            stamp = f"{_iso_second(second)}.{int(fraction * 1000):03}Z "
            line = stamp + line.replace("\n", f"\n{stamp}")
        self._lines.append(f"\x1b[{colour}m{line}\x1b[0m\n" if colour and self._coloured else f"{line}\n")
        if not self._pending.is_set():
            self._pending.set()

    def request(self, request: Request, status: int, seconds: float) -> None:
        line = f"{request.method} {printable(request.path[:500])} {status} {seconds * 1000:.1f} ms"
        if self._is_bypassed:
            logger.info("%s", line)
        elif status < 400:
            self.say(line, _DIM)
        else:
            self.say(line, _YELLOW if status < 500 else _RED)

    def try_firing(self, line: str) -> bool:
        """Shows a firing with no log record, which would cost a tenth of it, unless anyone else may want the record."""
        is_alone = logger.handlers == [self] and not (logger.filters or logger.propagate)
        if is_alone:
            self.say(line, _CYAN)
        return is_alone

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record) if record.exc_info else record.getMessage()
        first, *rest = text.split("\n")
        if record.levelno >= logging.ERROR:
            colour = _RED
        elif record.levelno >= logging.WARNING:
            colour = _YELLOW
        else:
            colour = _CYAN if first.startswith("timer ") else _PLAIN
        lines = [printable(first), *(f"  {printable(line)}" for line in rest)]
        self.say("\n".join(lines), colour)

    def _write_on(self) -> None:
        while self._pending.wait():
            self._pending.clear()
            self.flush()
            time.sleep(0.05)  # each write takes the GIL from the requests, and nobody reads faster

    def flush(self) -> None:
        if self._lines and self._writing.acquire(timeout=1):
            try:
                text = "".join([self._lines.popleft() for _ in range(len(self._lines))])
                with contextlib.suppress(OSError, ValueError), open(self._descriptor, "wb", closefd=False) as terminal:
                    terminal.write(text.encode(errors="backslashreplace"))
            finally:
                self._writing.release()
