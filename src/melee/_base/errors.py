"""melee's errors, and how any error is reported with only the users' frames.

An error of ours is a sentence that names the cause and the way out, and it knows its HTTP status.
"""

from __future__ import annotations

import logging
import os
import threading
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .origin import MELEE_MODULE, is_our_file, seen_by_users

logger = logging.getLogger("melee")
app_logger = logging.getLogger("melee.app")  # for what users write with `self.log` and `request.log`


Place = tuple[str, int, str]  # a file, a line in it, and what is wrong there


class Error(Exception):
    """The base of melee's errors, and by itself a mistake that its message explains."""

    status = 500
    _places: Sequence[Place] = ()  # files and lines to blame that are not in its traceback


class Reject(Error):
    """A refusal that the program means. The step is rolled back, and the caller gets the reason."""

    status = 422

    def __init__(self, reason: Any) -> None:
        super().__init__(reason)
        self.reason = reason


class NotFound(Error):
    """There is no such object."""

    status = 404


class SuspensionOrigin(NamedTuple):
    """Which suspension an error comes from."""

    name: str  # of the object
    since: float
    is_on_load: bool


class Suspended(Error):
    """The object is suspended, and waits for an operator."""

    status = 409
    _origin: object = None  # a `SuspensionOrigin`, but only in the process that hosts the object


class Destroyed(Error):
    """The step used its object's storage or timer after `destroy()`."""


class Defect(Error):
    """The program broke a rule. Raised by a timer's firing, it suspends the object and is not retried."""


class RemoteError(Error):
    """A call failed: `remote_class` and `message` are those of what was raised."""

    def __init__(self, remote_class: str, message: str, trace: str = "") -> None:
        super().__init__(remote_class, message, trace)
        self.remote_class = remote_class
        self.message = message
        self._trace = trace

    def __str__(self) -> str:
        return f"{self.remote_class}: {self.message}"

    @property
    def traceback(self) -> str:
        """The original traceback, as text."""
        return self._trace or explain_error(self)


@seen_by_users
class UnfitResult(RemoteError, TypeError):
    """A method returned what cannot cross as JSON."""


@seen_by_users
class Outage(RemoteError):
    """A failure of the runtime's own. It is no defect, so it suspends nothing and the work is tried again."""

    def __init__(self, remote_class: str, message: str, trace: str = "") -> None:
        super().__init__(remote_class, message, trace)
        self.status = {"Timeout": 504, "Busy": 503, "WorkerError": 503}.get(remote_class, 500)


@seen_by_users
class Damaged(Outage):
    """A part of the data folder is missing, corrupt or of another moment. Trying again does not mend it."""

    def __init__(self, message: str) -> None:
        super().__init__("StorageError", message)


@seen_by_users
class BadInput(Error, ValueError):
    """What was handed in is malformed, or past a limit."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def short_path(path: str) -> str:
    """A path for a message: from the working folder if it is inside that, and with slashes on every system."""
    if Path(path).is_relative_to(os.getcwd()):  # on Windows there is no relative path to another drive
        path = os.path.relpath(path)
    return path.replace(os.sep, "/")


def file_and_line(path: str, line: int) -> str:
    return f"{short_path(path)}:{line}"


@seen_by_users
class Fault(NamedTuple):
    """One thing that the build found wrong."""

    path: str
    line: int
    message: str
    raised: bool = False  # whether an import raised it, which may depend on what the process has run before

    def __str__(self) -> str:
        return f"{file_and_line(self.path, self.line)}: {self.message}"


class BuildError(Error):
    """The app has faults. The message has each one, with its file and line."""

    def __init__(self, faults: Iterable[Fault]) -> None:
        self.faults = sorted(set(faults))
        super().__init__("\n".join(map(str, self.faults)))
        self._places = [fault[:3] for fault in self.faults]


def as_build_error(error: Exception, path: object) -> BuildError:
    return error if isinstance(error, BuildError) else BuildError([Fault(str(path), 1, str(error))])


def blame(error: Error, places: Sequence[Place]) -> None:
    """Names places that are not in an error's traceback, for the error page to show."""
    error._places = places  # noqa: SLF001


def blamed_places(error: BaseException) -> Sequence[Place]:
    return error._places if isinstance(error, Error) else ()  # noqa: SLF001


def blame_suspension(error: Suspended, origin: SuspensionOrigin) -> None:
    """Lets the error page offer to resume the object."""
    error._origin = origin  # noqa: SLF001


def blamed_suspension(error: BaseException) -> SuspensionOrigin | None:
    origin = error._origin if isinstance(error, Suspended) else None  # noqa: SLF001
    return origin if isinstance(origin, SuspensionOrigin) else None


def is_ctrl_c(error: BaseException) -> bool:
    """Python raises Ctrl-C on the main thread alone. On another thread, it is an error like any other."""
    return isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread()


def user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """Where an error passed, without the frames of melee and of what it runs users' code with."""
    machinery = ("<frozen importlib", f"{os.sep}jinja2{os.sep}", f"{os.sep}trio{os.sep}", "contextlib.py")
    return [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not is_our_file(frame.filename)
        and not frame.filename.endswith(".c")  # apsw adds frames for its C source
        and not any(part in frame.filename for part in machinery)
    ]


def unfold_error(error: BaseException) -> tuple[list[traceback.FrameSummary], BaseException]:
    """Follows an error back through calls of handles. Gives the users' frames on the way, and the original error."""
    frames = user_frames(error)
    while isinstance(error, RemoteError) and not isinstance(error, Outage) and error.__cause__:
        error = error.__cause__
        frames += user_frames(error)
    return frames, error


def earlier_error(error: BaseException) -> BaseException | None:
    """The error that users' code was handling when it raised this one."""
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return earlier if earlier and not isinstance(error, Outage) and user_frames(earlier) else None


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # a fault in its __str__ must not keep the failure from being recorded
        return "(its message cannot be shown)"


def class_name_of(error: BaseException) -> str:
    """The name of an error's class. A private class of ours is named by a base class that users can catch."""
    if isinstance(error, Error) and type(error).__module__ == MELEE_MODULE and type(error).__name__.startswith("_"):
        return next(kind.__name__ for kind in (KeyError, TypeError, ValueError, Error) if isinstance(error, kind))
    return type(error).__name__


def headline_of(error: BaseException) -> str:
    return str(error) if isinstance(error, RemoteError) else f"{class_name_of(error)}: {message_of(error)}"


def explain_error(error: BaseException) -> str:
    """An error as a traceback of the user's code alone."""
    frames, error = unfold_error(error)
    lines = ["Traceback (most recent call last):\n", *traceback.StackSummary.from_list(frames).format()]
    ending = error._trace if isinstance(error, RemoteError) else ""  # noqa: SLF001
    if frames and (earlier := earlier_error(error)):
        lines.insert(0, f"Caused by {headline_of(earlier)}\n")
    text = "".join(lines if frames else []) + (ending or headline_of(error))
    return text.encode(errors="backslashreplace").decode()  # a lone surrogate could be neither stored nor logged


def log_failure(error: BaseException, headline: str) -> None:
    logger.error("%s\n%s", printable(headline), explain_error(error))


def printable(text: str) -> str:
    """Users' text, made safe for one line of a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
