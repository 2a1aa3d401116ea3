"""Turns what the disk and SQLite raise into outages that name the file.

An outage is never the fault of the app's code. One that is *transient* may end by itself, and damage never does.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import apsw

from .._base import Damaged, Outage

if [int(part) for part in apsw.apswversion().split(".")[:2]] < [3, 54]:  # a copied file has no installer to check
    raise ImportError(f"melee needs apsw 3.54 or later, not {apsw.apswversion()}. Run: pip install --upgrade apsw")

DISK_ERRORS = (
    *(apsw.BusyError, apsw.CantOpenError, apsw.CorruptError, apsw.FullError, apsw.IOError, apsw.NoMemError),
    *(apsw.NotADBError, apsw.PermissionsError, apsw.ProtocolError, apsw.ReadOnlyError, OSError),
)

_LIKELY_CAUSES: dict[type, str] = {  # which SQLite's own words do not give
    apsw.CantOpenError: ". Is the process out of file descriptors (ulimit -n), or is the file not accessible?",
    apsw.IOError: ". Is the disk full?",
}


def storage_error(path: object, error: BaseException, if_corrupt: str = "") -> Outage:
    cause = getattr(error, "strerror", None) or error
    is_corrupt = isinstance(error, apsw.CorruptError | apsw.NotADBError)
    advice = f". {if_corrupt}" if if_corrupt and is_corrupt else ""
    return Outage("StorageError", f"{path}: {cause}{_LIKELY_CAUSES.get(type(error), advice)}")


def is_transient(error: BaseException) -> bool:
    """Whether an error is an outage that may end by itself, such as a full disk. A damaged file stays damaged."""
    damage = apsw.CorruptError | apsw.NotADBError | apsw.SQLError | ValueError
    return isinstance(error, Outage) and not isinstance(error, Damaged) and not isinstance(error.__cause__, damage)


@contextlib.contextmanager
def disk_errors(path: object) -> Iterator[None]:
    """Turns what the disk raises into an outage that names the file."""
    try:
        yield
    except DISK_ERRORS as error:
        raise storage_error(path, error) from error
