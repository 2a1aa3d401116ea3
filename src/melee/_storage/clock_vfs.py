"""Gives SQL the app's clock, which a test or `melee advance` may have moved."""

from __future__ import annotations

import math
import time

import apsw

from .._turns import now

_UNIX_EPOCH = 210_866_760_000_000  # in milliseconds since Julian day 0, which is how SQLite counts


class ClockVfs(apsw.VFS):
    """Another VFS's files, with `now()` as the clock of SQL's 'now' and CURRENT_TIMESTAMP."""

    def __init__(self, base: str = "") -> None:
        self.name = f"melee-{id(self)}"
        super().__init__(self.name, base)

    def xCurrentTimeInt64(self) -> int:
        return math.floor(now() * 1000 + 0.001) + _UNIX_EPOCH

    def xSleep(self, microseconds: int) -> int:
        time.sleep(microseconds / 1e6)  # SQLite's own sleep would keep the GIL, and so hold up a lock's holder
        return microseconds
