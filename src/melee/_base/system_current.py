"""The operating system that melee is running on, and the few calls on files that are the same on each."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from collections.abc import Iterator

from .system_interface import System
from .system_posix import PosixSystem
from .system_windows import WindowsSystem

if sys.platform == "win32":
    system: System = WindowsSystem()
else:
    system: System = PosixSystem()


def is_out_of_descriptors(error: OSError) -> bool:
    return error.errno in (errno.EMFILE, errno.ENFILE)


@contextlib.contextmanager
def open_descriptor(path: str, flags: int = os.O_RDONLY, mode: int = 0o644) -> Iterator[int]:
    descriptor = system.open(path, flags, mode)
    try:
        if flags & os.O_CREAT:
            system.inherit_owner(path)
        yield descriptor
    finally:
        os.close(descriptor)
