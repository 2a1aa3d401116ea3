"""Hooks for a fork, on the systems that have one."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable


def at_fork(
    *,
    after_in_child: Callable[[], object],
    before: Callable[[], object] = lambda: None,
    after_in_parent: Callable[[], object] = lambda: None,
) -> None:
    if sys.platform != "win32":
        os.register_at_fork(before=before, after_in_parent=after_in_parent, after_in_child=after_in_child)
