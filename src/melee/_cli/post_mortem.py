"""Gives a test's failure the traceback that a debugger needs.

A method's error reaches its caller as the cause of a `RemoteError`, and a debugger walks one traceback only. It also
stops in the last frame, which is ours whenever a method has misused melee.
"""

from __future__ import annotations

import types
from collections.abc import Iterator

from .._base import is_our_file, unfold_error


def traceback_to_debug(error: BaseException, *, all_frames: bool) -> types.TracebackType | None:
    """Leads from the test, through each call of a handle, to what raised. None if melee had no part in the error."""
    users_frames, original = unfold_error(error)
    entries = list(_entries_back_to(original, error))
    if not any(is_our_file(_file_at(entry)) for entry in entries):
        return None
    users_files = {frame.filename for frame in users_frames}
    joined = None
    for entry in reversed(entries):
        if all_frames or _file_at(entry) in users_files:
            joined = types.TracebackType(joined, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return joined


def _entries_back_to(original: BaseException, error: BaseException) -> Iterator[types.TracebackType]:
    entry = error.__traceback__
    while entry:
        yield entry
        entry = entry.tb_next
    if error is not original and error.__cause__:
        yield from _entries_back_to(original, error.__cause__)


def _file_at(entry: types.TracebackType) -> str:
    return entry.tb_frame.f_code.co_filename
