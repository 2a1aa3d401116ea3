# Generated from src/melee/ by src/bundle.py. Copy this file freely, but make changes there, and generate it again.
#
# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "trio>=0.29",
#     "h11>=0.16",
#     "jinja2>=3.1",
#     "apsw>=3.54",
#     "cronsim>=2.6",
#     "time-machine>=3.0",
#     "wsproto>=1.2",
# ]
# ///
"""melee: durable objects and their development server.

A durable object is a named, long-lived Python object with its own SQLite file and timers.
Save this as app.py, and run `melee dev`, or `python melee.py` beside a copy of the one file:

    from melee import App, Durable

    app = App()

    class Clock(Durable):
        def setup(self):
            self.timer(every=5)

        def on_timer(self):
            self.storage.put("ticks", self.ticks() + 1)

        def ticks(self):
            return self.storage.get("ticks", 0)

    @app.get("/")
    def home(request):
        return {"ticks": Clock.get("hall").ticks()}

Only the names in `__all__` are public. The code is in these packages, and each uses only those above it:

    _base       errors, limits, values, time, and the calls that differ between operating systems
    _sqlite     connections, logs and their syncs, migrations
    _turns      hosts, leases, turns, transactions, streams
    _storage    the data folder, the store, jobs, pages, checkpoints, app.db, backups, upgrades
    _objects    what users write (Durable, handles, the outbox, routes, views), and the build that checks it
    _worker     the agenda, loaded objects, steps, clients, operations, consumers, the timeline
    _operator   listings, the check, the operator's calls
    _web        HTTP without Trio: requests, responses, live pages, events, WebSockets, error pages
    _inspector  the pages under /_melee
    _server     the gateway, threads, connections, the timer loop, calls between processes
    _testing    the sandbox, seeds, the test client
    _app        App, embedding, reloading
    _cli        commands, the starter app, the pytest plugin's hooks

These words carry it:

    step     one run of a method, in one transaction
    store    the database that takes every commit, in one order. The objects' own files follow it, by *checkpoints*
    job      a row of the store, for work that an object has yet to do: a timer, a message or an operation
    receipt  a stored reply, which makes a `melee.send` apply once
    agenda   when each background *task* is next worth running
    host     what a handle talks to: the worker, or its stand-in in another process
    turn     a lock on one object, or on app.db, that serves in order of arrival. A *visit* holds an object's turn
    lease    one thread's request or task: the turns that it holds, the commits that it has seen, and its deadline
    cut      to cancel a lease from another thread, at its deadline or at a stop, and to take its turns away
    driver   what runs the agenda's tasks: the server, or a sandbox. With a *seed*, a sandbox reorders and repeats work
    chain    the steps that one request, firing or client has brought about, through calls and messages
    stream   an open response that steps send to. It is a *client* of an object, or a *viewer* of a method's *feed*
    outage   a failure of the machine or of melee, as opposed to one of the app's code

PYTEST_DONT_REWRITE (pytest loads this as a plugin, and this spares it the work of rewriting it)
"""

from __future__ import annotations

import ast
import atexit
import binascii
import builtins
import contextlib
import contextvars
import copy
import dataclasses
import encodings.aliases
import errno
import fcntl
import fnmatch
import functools
import gc
import heapq
import importlib
import importlib.machinery
import importlib.util
import inspect
import io
import itertools
import json
import linecache
import logging
import marshal
import math
import mmap
import os
import re
import resource
import select
import struct
import sys
import threading
import time
import traceback
import types
import unicodedata
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
    Sized,
)
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, tzinfo
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Any,
    BinaryIO,
    ClassVar,
    Generic,
    Literal,
    NamedTuple,
    NoReturn,
    Protocol,
    Self,
    TextIO,
    TypeVar,
    TypeVarTuple,
    cast,
    overload,
)
from urllib.parse import quote, unquote_to_bytes, urlencode, urlsplit

import apsw

# ==== src/melee/_base/hints.py ========================================================================================
# The type variables and aliases that every package uses.

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
F = TypeVar("F", bound=Callable[..., Any])
AnyDict = dict[str, Any]


# ==== src/melee/_base/limits.py =======================================================================================
# The limits and waits that melee keeps to.
#
# docs/guarantees.md states each `MAX_`. None of these changes while melee runs.

MAX_ID = 1024  # bytes
MAX_VALUE = 64 * 2**20  # bytes of JSON in one stored value or message
MAX_CALL = 2**30  # bytes of JSON in a call's argument or result, which is not stored
MAX_KEY = 2**20  # bytes in the key of a stored value
MAX_NESTING = 200  # levels of lists and dicts in a value
MAX_HEAD = 64 * 2**10  # bytes of request line and headers
MAX_BODY = 16 * 2**20  # bytes, unless App(max_body=) says otherwise
MAX_FIELDS = 10_000  # in one query or form
MAX_QUEUE = 1024  # callers waiting for one object
MAX_CONNECTIONS = 20_000
MAX_UNSENT = 16 * 2**20  # bytes that a client may have yet to take
MAX_TASKS = 128  # of the agenda's, running side by side
MAX_OPERATIONS = 100  # running side by side
MOST_LOADED = 400  # idle objects that stay in memory
MOST_CACHED = 256 * 2**20  # bytes of their pages, at most
BATCH = 256  # jobs or log entries that one task does before it lets others run
LOCK_MILLISECONDS = 5000  # of waiting for another process's lock on a file
STEP_SECONDS = 300.0  # for a step that no request waits for
GRACE_SECONDS = 8.0  # for running work at a stop. Docker kills a process after ten
IDLE_SECONDS = 60.0  # until an unused object is unloaded
KEEP_ALIVE_SECONDS = 15.0  # until a silent connection is closed, or a silent stream is asked for a sign of life
CHUNK = 2**20  # bytes of a static file in memory at once
DAY = 86_400.0


def backoff(failures: int) -> float:
    """Seconds until the next try: 2, doubling up to ten minutes."""
    return min(2.0 ** min(failures, 10), 600.0)


# ==== src/melee/_base/version.py ======================================================================================
# melee's version, which the build of a wheel reads from here.

__version__ = "0.4.0"


# ==== src/melee/_base/origin.py =======================================================================================
# Where melee's own code is, and what it is called.
#
# melee runs as a package or as one generated file, under any name. Only this module knows which, so elsewhere nothing
# may draw conclusions from `__file__`, `__name__` or `globals()`.

MELEE_MODULE = __name__.removesuffix("._base.origin")  # "melee", unless it has another name or is run as a script
_IS_PACKAGE = __name__ != MELEE_MODULE


def _top_of(file: str) -> str:
    return os.path.dirname(os.path.dirname(file)) + os.sep if _IS_PACKAGE else file


OUR_PATH = _top_of(__file__)  # the package's folder, or the one file
# Bytecode that was compiled in another place may go on naming that place in its frames.
_OUR_PATHS = (OUR_PATH, _top_of(_top_of.__code__.co_filename))


def is_our_file(path: str) -> bool:
    return path.startswith(_OUR_PATHS) if _IS_PACKAGE else path in _OUR_PATHS


def our_files() -> list[str]:
    """melee's own source, in an order that is the same wherever it lies."""
    if not _IS_PACKAGE:
        return [OUR_PATH]
    files = (os.path.join(folder, name) for folder, _, names in os.walk(OUR_PATH) for name in names)
    return sorted(path for path in files if path.endswith((".py", ".js", ".css", ".html")))


def our_globals() -> list[dict[str, object]]:
    """The namespace of each of our modules."""
    if not _IS_PACKAGE:
        return [globals()]
    inside = f"{MELEE_MODULE}."
    return [vars(each) for name, each in sys.modules.copy().items() if name.startswith(inside) or name == MELEE_MODULE]


def seen_by_users(cls: T) -> T:
    """Marks a class that users meet but may not name. Tracebacks, reprs and pickles show it as melee._Name."""
    assert isinstance(cls, type)
    cls.__name__ = cls.__qualname__ = "_" + cls.__name__.lstrip("_")
    cls.__module__ = MELEE_MODULE
    setattr(sys.modules[MELEE_MODULE], cls.__name__, cls)  # where pickle looks for it
    return cls


def _import_name() -> str:
    """The name under which an app imports us, even while we are the script."""
    spec = sys.modules[MELEE_MODULE].__spec__
    return spec.name if spec else os.path.splitext(os.path.basename(OUR_PATH))[0]


def stand_in_for_imports() -> None:
    """Has an import of the file that is running as the script give that very module, and not a second copy."""
    if MELEE_MODULE == "__main__":
        package, _, name = _import_name().rpartition(".")
        for alias in ("melee", _import_name()):
            sys.modules.setdefault(alias, sys.modules["__main__"])
        if package in sys.modules:
            setattr(sys.modules[package], name, sys.modules["__main__"])


def our_command() -> list[str]:
    """What runs this very melee's command line in a new process, from any folder."""
    name, path = _import_name(), os.path.abspath(OUR_PATH)
    if not _IS_PACKAGE and "." not in name:
        return [sys.executable, "-P", path]
    home = os.path.normpath(os.path.join(path, *[os.pardir] * len(name.split("."))))
    code = f"import sys; sys.path.insert(0, {home!r}); from {name} import _main; del sys.path[0]; sys.exit(_main())"
    return [sys.executable, "-P", "-c", code]


# ==== src/melee/_base/errors.py =======================================================================================
# melee's errors, and how any error is told with the users' frames alone.
#
# An error of ours is a sentence that names the cause and the way out, and it knows its HTTP status.

logger = logging.getLogger("melee")


class Error(Exception):
    """The base of melee's errors, and by itself a mistake that its message explains."""

    status = 500
    _places: Sequence[tuple[str, int, str]] = ()  # files and lines to blame that are not in its traceback


class Reject(Error):
    """A refusal that the program means. The step is rolled back, and the caller gets the reason."""

    status = 422

    def __init__(self, reason: Any) -> None:
        super().__init__(reason)
        self.reason = reason


class NotFound(Error):
    """There is no such object."""

    status = 404


class Suspended(Error):
    """The object is suspended, and waits for an operator."""

    status = 409


class Destroyed(Error):
    """The step used its object's storage or timer after `destroy()`."""


class Defect(Error):
    """The program broke a rule. Raised by a timer's firing, it suspends the object and is not retried."""


class RemoteError(Error):
    """A call failed: `remote_class` and `message` are those of what was raised."""

    def __init__(self, remote_class: str, message: str, trace: str = "") -> None:
        super().__init__(remote_class, message, trace)
        self.remote_class, self.message, self._trace = remote_class, message, trace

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


def file_and_line(path: str, line: int) -> str:
    return f"{os.path.relpath(path) if Path(path).is_relative_to(os.getcwd()) else path}:{line}"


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


def is_ctrl_c(error: BaseException) -> bool:
    """Python raises Ctrl-C on the main thread alone. On any other, it is an error of the code like the rest."""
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
    ending = error._trace if isinstance(error, RemoteError) else ""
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


# ==== src/melee/_base/lazy.py =========================================================================================
# Imports that wait for their first use, so that a command pays only for what it needs.
#
# A module takes `trio` and its kin from here. Each is a stand-in until it is used, and then the real module takes its
# place everywhere, so no later use pays for it.

# A fork waits for an import on another thread. The child would otherwise get half a module, locked for ever.
_import_lock = threading.RLock()
os.register_at_fork(
    before=_import_lock.acquire, after_in_parent=_import_lock.release, after_in_child=_import_lock.release
)


def import_late(name: str) -> Any:
    with _import_lock:
        return importlib.import_module(name)


class _LazyModule:
    """Stands for a module until its first use."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):  # pytest and doctest probe every global
            raise AttributeError(attribute)
        module = import_late(self._name)
        name = self._name.rpartition(".")[2]
        for namespace in our_globals():
            if namespace.get(name) is self:
                namespace[name] = module
        return getattr(module, attribute)


if TYPE_CHECKING:
    import argparse as argparse
    import asyncio as asyncio
    import base64 as base64
    import ctypes as ctypes
    import hashlib as hashlib
    import hmac as hmac
    import http as http
    import ipaddress as ipaddress
    import mimetypes as mimetypes
    import random as random
    import selectors as selectors
    import shlex as shlex
    import shutil as shutil
    import signal as signal
    import socket as socket
    import sqlite3 as sqlite3
    import subprocess as subprocess
    import tempfile as tempfile
    import zoneinfo as zoneinfo
    from concurrent import futures as futures

    import h11 as h11
    import jinja2 as jinja2
    import trio as trio
else:
    argparse = _LazyModule("argparse")
    asyncio = _LazyModule("asyncio")
    base64 = _LazyModule("base64")
    ctypes = _LazyModule("ctypes")
    futures = _LazyModule("concurrent.futures")
    h11 = _LazyModule("h11")
    hashlib = _LazyModule("hashlib")
    hmac = _LazyModule("hmac")
    http = _LazyModule("http")
    ipaddress = _LazyModule("ipaddress")
    jinja2 = _LazyModule("jinja2")
    mimetypes = _LazyModule("mimetypes")
    random = _LazyModule("random")
    selectors = _LazyModule("selectors")
    shlex = _LazyModule("shlex")
    shutil = _LazyModule("shutil")
    signal = _LazyModule("signal")
    socket = _LazyModule("socket")
    sqlite3 = _LazyModule("sqlite3")
    subprocess = _LazyModule("subprocess")
    tempfile = _LazyModule("tempfile")
    trio = _LazyModule("trio")
    zoneinfo = _LazyModule("zoneinfo")


def import_for_server() -> None:
    """Imports now what any request may need, since a server that has run out of descriptors can import nothing."""
    for name in ("base64", "concurrent.futures", "hashlib", "hmac", "http", "shlex"):
        import_late(name)


def import_for_feature(name: str, feature: str) -> Any:
    """Imports a package that only one feature needs."""
    try:
        return import_late(name)
    except ImportError as error:
        package = name.replace("_", "-")
        raise Error(f"{feature} needs the package {package} ({error}). Run: pip install {package}") from None


# ==== src/melee/_base/progress.py =====================================================================================
# Shows how far long work has come. Quick work shows nothing.


@contextlib.contextmanager
def progress_line(what: str = "") -> Iterator[Callable[[float], None]]:
    """Shows what share of long work is done: in place on a terminal, and otherwise, if it has a name, in the log."""
    shown, on_terminal = time.monotonic(), sys.stderr is not None and sys.stderr.isatty()

    def show(share: float) -> None:
        nonlocal shown
        if time.monotonic() - shown > (0.2 if on_terminal else 2):
            shown, line = time.monotonic(), f"{what}{': ' * bool(what)}{int(100 * share)}% done"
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


# ==== src/melee/_base/system.py =======================================================================================
# Calls on files, sockets and threads that differ between operating systems.
#
# They raise OSError as it comes, and their callers say which file it was.


def is_out_of_descriptors(error: OSError) -> bool:
    return error.errno in (errno.EMFILE, errno.ENFILE)


def sync_descriptor(descriptor: int) -> None:
    """Puts a file's data, or a folder's entries, on disk."""
    if sys.platform != "darwin":
        return os.fdatasync(descriptor)
    try:
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # since fsync stops at the drive's cache there
    except OSError as error:
        if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
            raise
        os.fsync(descriptor)


@contextlib.contextmanager
def open_descriptor(path: str, flags: int = os.O_RDONLY, mode: int = 0o644) -> Iterator[int]:
    descriptor = os.open(path, flags, mode)
    try:
        if flags & os.O_CREAT:
            inherit_owner(path)
        yield descriptor
    finally:
        os.close(descriptor)


def write_at(descriptor: int, data: bytes, offset: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


def sync_path(path: str) -> None:
    with open_descriptor(path) as descriptor:
        sync_descriptor(descriptor)


def is_replaced(path: str, opened: os.stat_result) -> bool:
    """Whether a file that is open has been deleted, or another has taken its name."""
    try:
        return not os.path.samestat(opened, os.stat(path))
    except OSError as error:  # one that cannot be looked at just now is still there
        return isinstance(error, FileNotFoundError | NotADirectoryError)


def lock_bytes(descriptor: int, kind: int, start: int, length: int) -> bool:
    """Takes or drops a lock that SQLite's own locks respect, and says whether it was free.

    It belongs to this descriptor. SQLite's belong to the process, which loses them if it closes the file anywhere.
    """
    try:
        if sys.platform == "linux":
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0))
        else:  # on macOS and the BSDs, this counts as a lock on all of its bytes
            how = {fcntl.F_RDLCK: fcntl.LOCK_SH, fcntl.F_WRLCK: fcntl.LOCK_EX, fcntl.F_UNLCK: fcntl.LOCK_UN}[kind]
            fcntl.flock(descriptor, how | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def inherit_owner(path: str) -> None:
    """Gives what root has made to the owner of the folder that it is in, who could not use it otherwise."""
    if os.geteuid() == 0:
        with contextlib.suppress(OSError):  # some file systems have no owners
            folder = os.stat(os.path.dirname(path))
            if folder.st_uid != 0:
                os.lchown(path, folder.st_uid, folder.st_gid)


def make_folder(path: str, mode: int = 0o777) -> None:
    os.mkdir(path, mode)
    inherit_owner(path)


def sync_file_system(path: str) -> bool:
    """Syncs the whole file system that has a path, and says whether it could. Only Linux can."""
    if sys.platform != "linux":
        return False
    with open_descriptor(path) as descriptor:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return True


def is_readable(sock: socket.socket) -> bool:
    poll = select.poll()
    poll.register(sock, select.POLLIN)
    return bool(poll.poll(0))


def descriptor_limit() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 2**20 if limit == resource.RLIM_INFINITY else limit


def processor_time(thread: int) -> float:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # it has just ended
            return time.clock_gettime(time.pthread_getcpuclockid(thread))
        return 0.0
    return time.process_time()


# ==== src/melee/_base/values.py =======================================================================================
# Checks, copies and encodes values.
#
# What crosses into or out of an object is a copy that strict JSON would give back equal to itself.

FOREVER = math.inf
"""As `keep=`, a reply that never expires."""

_SCALARS = frozenset({str, int, bool, type(None)})
loads = json.JSONDecoder().raw_decode  # for text of our own, which has no space around it
dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class _Unfit(Exception):
    """Carries the path to a bad value up through a checker."""

    def __init__(self, problem: str) -> None:
        self.problem, self.path = problem, ""


def _quick_size(values: list[Any], levels: int = 8) -> float:
    """Estimates the size of many values with loops that run in C. Infinity means that they need the slow check."""
    kinds = set(map(type, values))
    if len(kinds) != 1:
        return sum(_quick_size([each for each in values if type(each) is kind], levels) for kind in kinds)
    if (kind := kinds.pop()) is str:
        return sum(map(len, values))
    if kind is int:
        return sum(map(int.bit_length, values)) >> 2
    if kind in _SCALARS or (kind is float and math.isfinite(sum(values))):
        return 0
    # A container that is here twice is left to the slow check, which remembers the sizes that it has found.
    is_nested = kind in (list, dict) and levels and len(set(map(id, values))) == len(values)
    if not is_nested or (count := sum(map(len, values))) > 100_000:
        return math.inf
    if kind is list:
        return 2 * count + _quick_size(list(itertools.chain.from_iterable(values)), levels - 1)
    keys, cells = list(set().union(*values)), list(itertools.chain.from_iterable(map(dict.values, values)))
    if not {str}.issuperset(map(type, keys)):
        return math.inf
    width = len(keys) if len(keys) * len(values) == count else 1  # records with the same keys make a table
    size = sum(map(len, keys)) * len(values) if width > 1 else sum(map(len, itertools.chain.from_iterable(values)))
    return 2 * count + size + sum([_quick_size(cells[column::width], levels - 1) for column in range(width)])


class _ValueChecker:
    """Checks that a value is JSON, and finds the least size that it can have as text.

    A small value in memory can be vast as text, if it holds one list many times. So nothing is copied or encoded
    before this has run, and this enters each list or dict once, unless it is tiny.
    """

    __slots__ = ("_exact", "_is_plain", "_seen", "has_subclass")

    def __init__(self, *, exact: bool = False) -> None:
        self._exact = exact  # whether to encode each string and float, which can be twelve times its quick estimate
        self._seen: dict[int, tuple[int, int, object]] = {}  # size, depth, and the container, to keep its id in use
        self._is_plain = not exact  # whether `_quick_size` is still worth trying
        self.has_subclass = False

    def size(self, value: Any, depth: int) -> int:
        is_dict, quick = type(value) is dict, not self._exact
        if not is_dict and type(value) is not list:
            self.has_subclass |= type(value) not in (float, str)
            if not isinstance(value, (dict, list)):
                return self._scalar_size(value)
            is_dict = isinstance(value, dict)
        if (seen := self._seen.get(id(value))) and seen[1] >= depth:
            return seen[0]
        if depth >= MAX_NESTING:
            raise _Unfit(f"is nested more than {MAX_NESTING} levels deep, or contains itself")
        size = 2 * len(value)
        if len(value) > 8 and self._is_plain and not is_dict and depth < MAX_NESTING - 10:
            rest = 0.0
            for start in range(0, len(value), 1000):
                if (rest := rest + _quick_size(value[start : start + 1000])) > MAX_CALL:
                    break
            if rest < math.inf:
                self._seen[id(value)] = size + int(rest), depth, value
                return size + int(rest)
            self._is_plain = False
        for key, item in value.items() if is_dict else enumerate(value):
            if is_dict:
                size += len(key) if type(key) is str and quick else self._key_size(key)
            kind = type(item)
            if kind is str and quick:
                size += len(item)
            elif kind is int:
                size += item.bit_length() >> 2
            elif item is not None and kind is not bool and not (kind is float and quick and math.isfinite(item)):
                try:
                    size += self.size(item, depth + 1)
                except _Unfit as unfit:
                    unfit.path = f"[{json.dumps(key, ensure_ascii=False)}]{unfit.path}"
                    raise
        # Tiny ones are too many to remember, apart from the first few, which may be repeated as in [row] * n.
        if size > 64 or not quick or len(self._seen) < 64:
            self._seen[id(value)] = size, depth, value
        return size

    def _key_size(self, key: object) -> int:
        if not isinstance(key, str):
            raise _Unfit(f"has the key {key!r}, but a JSON key is a string. Use str(key)")
        self.has_subclass |= type(key) is not str
        return self._scalar_size(key)

    def _scalar_size(self, value: Any) -> int:
        if isinstance(value, float) and not math.isfinite(value):
            raise _Unfit(f"is {value}, which JSON cannot hold. Use None or a string")
        if isinstance(value, str) and self._exact:
            if id(value) not in self._seen:
                self._seen[id(value)] = len(dumps(value)) - 1, 0, value
            return self._seen[id(value)][0]
        if isinstance(value, str):
            return len(value)
        if isinstance(value, (float, int)):
            return len(dumps(value)) - 1 if self._exact else 0
        ways_out = {
            "datetime": "its .timestamp() or .isoformat()",
            "tuple": "a list",
            "set": "a list",
            "Response": "plain data, and make the response in the route",
        }
        way_out = ways_out.get(type(value).__name__, "a str, int, float, bool, None, list or dict")
        raise _Unfit(f"is a {type(value).__name__}, which does not cross as JSON. Use {way_out}")


def check_value(value: Any, name: str, limit: int = MAX_VALUE) -> bool:
    """Raises if a part of a value is not JSON, or if it is too large. Says whether it is small and of plain types."""
    checker = _ValueChecker()
    try:
        size = 0 if type(value) in _SCALARS else checker.size(value, 0)
    except _Unfit as unfit:
        raise TypeError(f"{name}{unfit.path[:200]} {unfit.problem}.") from None
    if limit == MAX_VALUE and limit // 12 < size <= limit:
        size = _ValueChecker(exact=True).size(value, 0)
    if size > limit:
        raise BadInput(f"{name} is at least {size:,} bytes as JSON, past the limit of {limit:,}.", 413)
    return size < 2**22 and not checker.has_subclass


def cross(value: Any, name: str, limit: int = MAX_VALUE, keep: Callable[[Any, bytes], None] | None = None) -> Any:
    """A checked copy of a value. `keep` is shown it, and its marshalled form if it has one."""
    packed = b""
    if type(value) not in _SCALARS:
        if check_value(value, name, limit):
            try:  # the quickest deep copy. Version 2 has no back references, so a repeated list becomes two lists
                packed = marshal.dumps(value, 2)
            except ValueError:  # `_quick_size` can miss a key that is an enum, when an equal str is a key too
                packed = b""
        value = marshal.loads(packed) if packed else _plain_copy(value)
    if keep:
        keep(value, packed)
    return value


def _plain_copy(value: Any) -> Any:
    """Shares the strings, which may be large. A subclass, such as an enum, becomes its plain value."""
    if type(value) in _SCALARS or type(value) is float:
        return value
    if isinstance(value, dict):
        return {_plain_copy(key): _plain_copy(item) for key, item in value.items()}
    return list(map(_plain_copy, value)) if isinstance(value, list) else loads(dumps(value))[0]


def cross_each(args: Sequence[Any]) -> list[Any]:
    """Copies of arguments, each of which may be nested as deeply as any value."""
    return [cross(arg, f"args[{index}]") for index, arg in enumerate(args)]


def stored_form(value: Any, name: str) -> str:
    if type(value) not in _SCALARS:
        check_value(value, name)
    return encode_value(value)


def encode_value(value: Any) -> str:
    """The stored form of a value that has crossed."""
    try:
        text = repr(value) if type(value) is int else dumps(value)
    except ValueError:
        raise TypeError("The value holds an int with too many digits for JSON. Use a string.") from None
    if len(text) > MAX_VALUE:
        raise BadInput(f"The value is {len(text):,} bytes as JSON, past the limit of {MAX_VALUE:,}.", 413)
    return text


def parse_json(text: str | bytes, name: str, nesting: int = MAX_NESTING) -> Any:
    """Reads JSON that came from outside."""
    try:
        value = json.loads(text)
        if type(value) not in _SCALARS:
            _ValueChecker().size(value, MAX_NESTING - nesting)
        return value
    except RecursionError:
        raise BadInput(f"{name} is JSON nested more than {MAX_NESTING} levels deep.") from None
    except _Unfit as unfit:
        raise BadInput(f"{name} is not valid JSON: a value in it {unfit.problem}.") from None
    except ValueError as error:
        raise BadInput(f"{name} is not valid JSON: {error}.") from None


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def checked_text(value: Any, name: str) -> str:
    """Checks an id, a key or a topic."""
    if not isinstance(value, str):
        raise TypeError(f"{name} is a string, not {value!r}. Use str() on it.")
    try:
        size = len(value.encode())
    except UnicodeEncodeError:
        raise BadInput(f"{name} must be valid Unicode, and {value[:40]!r} is not.") from None
    if not 0 < size <= MAX_ID:
        raise BadInput(f"{name} must not be empty or over {MAX_ID:,} bytes, and this has {size:,}.")
    return str.__str__(value)  # an enum's own text would be its name


@seen_by_users
class Record(AnyDict):
    """A dict whose keys read as attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"There is no {name!r} here, only {', '.join(self)}.") from None


# ==== src/melee/_base/times.py ========================================================================================
# Spans, moments and schedules, and the one place where Python's own clocks are made to follow a clock of ours.


def as_seconds(span: float | timedelta, name: str) -> float:
    if isinstance(span, timedelta):
        return span.total_seconds()
    if isinstance(span, bool) or not isinstance(span, (int, float)):
        kinds = "Unix seconds or an aware datetime" if name in ("at", "start", "to") else "seconds or a timedelta"
        raise TypeError(f"{name}= takes {kinds}, not {span!r}.")
    if not math.isfinite(span):
        raise ValueError(f"{name}= takes a finite number, not {span}.")
    return float(span)


def as_instant(moment: float | datetime, name: str) -> float:
    if isinstance(moment, timedelta):
        advice = {"at": " Use after= for a delay.", "to": " For a span, leave to= out."}.get(name, "")
        raise TypeError(f"{name}= takes a moment, not a timedelta.{advice}")
    if not isinstance(moment, datetime):
        return as_seconds(moment, name)
    if moment.utcoffset() is None:
        raise ValueError(f"{name}= got a naive datetime. Make it aware of its timezone: .astimezone().")
    return moment.timestamp()


def span_text(seconds: float) -> str:
    """A length of time in its two largest units."""
    for size, unit, finer, fine_unit in ((86_400, "d", 3600, "h"), (3600, "h", 60, "min"), (60, "min", 1, "s")):
        count, rest = divmod(round(seconds / finer), size // finer)
        if count:
            return f"{count:,} {unit}" + f" {rest} {fine_unit}" * bool(rest)
    return f"{seconds:.3g} s"


def time_text(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def cron_schedule(cron: str, tz: str | zoneinfo.ZoneInfo | None) -> AnyDict:
    zone = "UTC" if tz in (None, UTC) else getattr(tz, "key", tz)
    if not isinstance(zone, str):
        raise TypeError(f'tz= takes the IANA name of a zone, such as "Europe/Berlin", not {tz!r}.')
    if len(checked_text(cron, "cron=").split()) != 5:
        raise ValueError(
            f'cron= takes five fields (minute, hour, day, month, weekday), as in "0 9 * * MON", not {cron!r}.'
        )
    return {"cron": cron, "tz": zone}


def _for_cronsim(cron: str) -> str:
    """Spells `?` for any day, and Sunday at the end of a range, as cronsim takes them."""
    minute, hour, day, month, weekday = cron.upper().split()
    weekday = re.sub(r"(?<!SUN)(?<!\b0)-(SUN|0)\b", "-7", weekday)
    return " ".join([minute, hour, "*" if day == "?" else day, month, "*" if weekday == "?" else weekday])


def _moments_of(wall: datetime, zone: tzinfo, is_fixed_time: bool) -> list[float]:
    """The moments at which a timer fires for a time on the wall clock, which daylight saving may skip or repeat.

    One with a fixed time fires once: as the gap ends, or on the first pass. Any other just follows the wall clock.
    """
    while True:
        first, second = (wall.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
        if first <= second:
            return [first] if is_fixed_time else [first, second]
        if not is_fixed_time:
            return []
        wall += timedelta(minutes=1)


@functools.lru_cache(maxsize=256)
def _next_on_calendar(cron: str, tz: str, second: int) -> float:
    """cronsim is given only times on the wall clock, since it goes wrong where a zone's clocks move by odd amounts."""
    cronsim = import_for_feature("cronsim", "cron=")
    try:
        zone = UTC if tz == "UTC" else zoneinfo.ZoneInfo(tz)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        advice = 'Use an IANA name, such as "Europe/Berlin". On a system with no zones at all, run: pip install tzdata'
        raise ValueError(f"tz={tz!r} is no time zone. {advice}") from None
    is_fixed_time = not any(field.startswith("*") for field in cron.split()[:2])
    local = datetime.fromtimestamp(second, zone)
    # During the first pass of a repeated hour, earlier times on the wall clock are still to come.
    start = local.replace(tzinfo=None) - timedelta(seconds=local.replace(fold=1).timestamp() - second)
    soonest = math.inf
    try:
        for wall in cronsim.CronSim(_for_cronsim(cron), start):
            moments = _moments_of(wall, zone, is_fixed_time)
            soonest = min([soonest, *(moment for moment in moments if moment > second)])
            if moments and moments[0] > second:
                break
    except cronsim.CronSimError as error:
        problem = f"cron={cron!r} is not valid, or never comes: {str(error).lower()}."
        if "-" in cron:
            problem += " A range goes from low to high, so write FRI-MON as FRI-SUN,MON, and 22-2 as 22-23,0-2."
        raise ValueError(problem) from None
    if soonest == math.inf:
        raise ValueError(f"cron={cron!r} never comes.")
    return soonest


def next_time(schedule: AnyDict, moment: float) -> float | None:
    """When a timer is next due after a moment, however many times it has missed. None if it does not repeat."""
    if "cron" in schedule:
        return _next_on_calendar(schedule["cron"], schedule["tz"], math.floor(moment))
    if "every" not in schedule:
        return None
    # It is counted from the first due time, so that rounding does not add up.
    every, first = schedule["every"], schedule["first"]
    periods = max(0, (moment - first) // every + 1)
    if first + periods * every <= moment:  # rounding has made the division come out one too low
        periods += 1
    return float(first + periods * every)


class Clock(Protocol):
    """A clock that is not the real one."""

    def now(self) -> float: ...

    @property
    def is_running(self) -> bool: ...


class _PythonClocks:
    """Makes `time.time()`, `datetime.now()` and their kin follow the latest of some clocks, through time-machine.

    They share one `time_machine.travel`, since time-machine can stop several only in the reverse of their order.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # for all that follows
        self._clocks: list[Clock] = []
        self._journey: Any = None
        self._traveller: Any = None
        self._stack: list[Any] = []  # time-machine's travellers, of which the last decides
        self._covered: list[Any] = []  # those that were there before ours
        self.real: Callable[[], float] | None = None  # the real clock, while `time.time` is not

    def real_time(self) -> float:
        return (self.real or time.time)()

    def follow(self, clock: Clock) -> None:
        """Raises if time-machine is missing. It does nothing while freezegun is active, since the two cannot mix."""
        if sys.modules["datetime"].datetime.__module__.startswith("freezegun"):
            return
        time_machine = import_for_feature("time_machine", "Moving Python's clocks")
        if hasattr(time_machine.escape_hatch.time, "monotonic"):  # which it would stop too, and every deadline with it
            raise Error("Moving Python's clocks needs time-machine 3.0 or later: pip install --upgrade time-machine")
        with self._lock:
            if not self._clocks:
                self._journey = time_machine.travel(time.time())
                self._traveller, self.real = self._journey.start(), time_machine.escape_hatch.time.time
                # A travel that ends takes the last traveller off, whosever that is. So ours fills every place.
                self._stack = time_machine.traveller_stack
                self._covered = self._stack[:-1]
                self._stack[:-1] = [self._traveller] * len(self._covered)
            if clock not in self._clocks:
                self._clocks.append(clock)
            self.update()

    def update(self, lead: Clock | None = None) -> None:
        """To be called when a clock has moved. With `lead`, they follow that one until the next call."""
        with self._lock:
            if self._clocks:
                clock = lead if lead in self._clocks and lead else self._clocks[-1]
                self._move(clock.now(), clock.is_running)

    def _move(self, moment: float, is_running: bool) -> None:
        # At each move time-machine has uuid forget its last id, and the next in that millisecond could sort before it.
        uuid = vars(sys.modules["uuid"])
        last_id = uuid.get("_last_timestamp_v7")
        seconds, fraction = divmod(moment, 1)  # apart, so that the conversion to nanoseconds is exact
        self._traveller.move_to(int(seconds), tick=is_running)
        if fraction:
            self._traveller.shift(fraction)
        if last_id is not None and last_id <= moment * 1000 + 1:
            uuid["_last_timestamp_v7"] = last_id
        time.time()  # a running clock starts at its first reading

    def leave(self, clock: Clock) -> None:
        with self._lock:
            if clock in self._clocks:
                self._clocks.remove(clock)
                self.update()
                if not self._clocks:
                    self.real = None
                    self._journey.stop()
                    self._stack[: len(self._covered)] = self._covered[: len(self._stack)]


python_clocks = _PythonClocks()


# ==== src/melee/_sqlite/faults.py =====================================================================================
# Turns what the disk and SQLite raise into outages that name the file.
#
# An outage is never the fault of the app's code. One that is *transient* may end by itself, and damage never does.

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
    advice = f". {if_corrupt}" if if_corrupt and isinstance(error, apsw.CorruptError | apsw.NotADBError) else ""
    return Outage("StorageError", f"{path}: {cause}{_LIKELY_CAUSES.get(type(error), advice)}")


def is_transient(error: BaseException) -> bool:
    """Whether an error is an outage that may end by itself, such as a full disk. A damaged file is not one."""
    damage = apsw.CorruptError | apsw.NotADBError | apsw.SQLError | ValueError
    return isinstance(error, Outage) and not isinstance(error, Damaged) and not isinstance(error.__cause__, damage)


@contextlib.contextmanager
def disk_errors(path: object) -> Iterator[None]:
    """Turns what the disk raises into an outage that names the file."""
    try:
        yield
    except DISK_ERRORS as error:
        raise storage_error(path, error) from error


# ==== src/melee/_sqlite/database.py ===================================================================================
# One SQLite connection.
#
# Users' SQL runs under a guard, and ours does not.

_OUR_PRAGMAS = {
    *("checkpoint_fullfsync", "fullfsync", "journal_mode", "locking_mode", "query_only", "schema_version"),
    *("synchronous", "writable_schema"),
}
_PROCESS_PRAGMAS = {"data_store_directory", "hard_heap_limit", "soft_heap_limit", "temp_store_directory"}
_HARMLESS = {apsw.SQLITE_READ, apsw.SQLITE_SELECT, apsw.SQLITE_FUNCTION, apsw.SQLITE_ANALYZE, apsw.SQLITE_REINDEX}
_ROW_CHANGES = {apsw.SQLITE_INSERT, apsw.SQLITE_UPDATE, apsw.SQLITE_DELETE}
# SQLite authorizes only as it prepares. apsw caches by text and flags, so this keeps users from reusing our statements.
_USERS_FLAG = apsw.SQLITE_PREPARE_PERSISTENT


_VACUUM_ADVICE = 'Run it by itself, as `melee sql --write CLASS ID VACUUM` or app.db.run("VACUUM").'

_Guard = Literal["step", "migration", "edit"]  # whose SQL it is. An edit is an operator's


@seen_by_users
class OnlyReads(Error):
    """A write was tried where only reading is allowed."""


def _columns(cursor: apsw.Cursor) -> list[str]:
    return [column[0] for column in cursor.get_description()]


def _distinct_columns(cursor: apsw.Cursor) -> list[str]:
    """A second column of one name becomes name:1, as in a view of SQLite's."""
    names: dict[str, None] = {}
    for name in _columns(cursor):
        choices = (f"{name}:{count}" if count else name for count in itertools.count())
        names[next(choice for choice in choices if choice not in names)] = None
    return list(names)


class Database:
    """A connection, used by one thread at a time. Only its `interrupt` may come from another."""

    if_corrupt = ""  # what to do then
    has_own_state = False  # whether users' SQL may have changed the connection itself
    corruption: str | None = None  # the error's message, once SQLite has found the database corrupt

    def __init__(self, path: str, connection: apsw.Connection) -> None:
        self.path, self.connection = path, connection
        self._cursor = connection.cursor()  # for `run`, since making one is a third of a small statement's cost
        self.begun, self.last_id = False, 0
        self.suspect = False  # whether the disk has failed it, so that it is best opened anew
        self._guard: _Guard | None = None
        self._refusal = ""
        connection.config(apsw.SQLITE_DBCONFIG_ENABLE_FKEY, 1)

    @classmethod
    def open(cls, path: str, synchronous: str, vfs: str | None = None) -> Self:
        """Opens a file that exists."""
        with disk_errors(path):
            db = cls(path, apsw.Connection(path, flags=apsw.SQLITE_OPEN_READWRITE, vfs=vfs))
        try:
            if db.connection.readonly("main"):  # SQLite would go on, and make a -wal that is read-only too
                raise Outage("StorageError", f"{path}: the file is read-only")
            db.connection.set_busy_timeout(LOCK_MILLISECONDS)
            db.run(f"PRAGMA synchronous = {synchronous}", again=False)
            if sys.platform == "darwin":
                db.run("PRAGMA fullfsync = ON")
        except BaseException:
            db.close(checkpoint=False)
            raise
        return db

    @classmethod
    def in_memory(cls, name: str = ":memory:", tables: str = "") -> Self:
        db = cls(name, apsw.Connection(":memory:"))
        db.run(tables)
        return db

    def overwrite(self, source: Database, once_locked: Callable[[], None] = lambda: None) -> None:
        """Makes this a copy of another database, in one transaction."""
        with disk_errors(self.path):
            backup = self.connection.backup("main", source.connection, "main")
            try:
                backup.step(0)
                once_locked()
                backup.step()
            finally:
                backup.finish()  # which raises a step's error again, and only now with its message

    def damage(self) -> str | None:
        """The first thing that SQLite's own check finds wrong."""
        found: str = self.run("PRAGMA quick_check(1)")[0][0]
        return None if found == "ok" else found.rpartition("\n")[2]

    def vacuum(self) -> None:
        """Rebuilds the database without its free pages. Its page size stays, whatever a pragma has asked for."""
        [(page_size,)] = self.run("PRAGMA page_size")
        self.run(f"PRAGMA page_size = {page_size}; VACUUM", again=False)

    def image(self) -> bytes:
        """A database in memory, as the bytes of a file in WAL mode."""
        data = self.connection.serialize("main")
        return data[:18] + b"\2\2" + data[20:]  # the header's write and read versions

    def run(self, sql: str, *params: Any, again: bool = True) -> list[Any]:
        """Runs SQL of ours. What will not be run `again` is not kept prepared, which takes memory."""
        try:
            return self._cursor.execute(sql, params, can_cache=again).fetchall()
        except DISK_ERRORS as error:
            self._raise_disk_fault(error)

    def define(self, name: str, function: Callable[[str], str]) -> None:
        """Lets SQL call a function, whose results must not change during one statement."""
        self.connection.create_scalar_function(name, cast(Any, function), 1, deterministic=True)

    def run_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        try:
            self.connection.executemany(sql, rows)
        except DISK_ERRORS as error:
            self._raise_disk_fault(error)

    def stream(self, sql: str, *params: Any) -> Iterator[Any]:
        """Gives the rows of our query one by one, for when they may be too many to hold."""
        try:
            yield from self.connection.execute(sql, params)
        except DISK_ERRORS as error:
            self._raise_disk_fault(error)

    def _raise_disk_fault(self, error: BaseException) -> NoReturn:
        # A virtual table calls itself corrupt when it is misused, as by a wrong 'delete' on an FTS5 index.
        if getattr(error, "extendedresult", None) == apsw.SQLITE_CORRUPT_VTAB:
            error.args = (f"{error}. A virtual table disagrees with what was written to it. Is a 'delete' wrong?",)
            raise error
        self.suspect = True
        outage = storage_error(self.path, error, self.if_corrupt)
        if isinstance(error, apsw.CorruptError | apsw.NotADBError):
            self.corruption = outage.message
        raise outage from error

    def write(self, sql: str, *params: Any) -> list[Any]:
        self.begin()
        return self.run(sql, *params)

    def begin(self, how: str = "BEGIN") -> None:
        if not self.begun:
            self.run(how)
            self.begun = True
        elif not self.connection.in_transaction:  # from here on, each write would commit by itself
            raise Error("A failed statement (such as INSERT OR ROLLBACK) rolled back the whole transaction.")

    def wrote(self) -> bool:
        if not self.begun:
            return False
        self.begin()  # which raises if a failed statement has rolled the transaction back
        return self.connection.txn_state() == apsw.SQLITE_TXN_WRITE

    def commit(self) -> None:
        if self.begun:
            self.begin()  # which raises if a failed statement has rolled the transaction back
            self.run("COMMIT")
            self.begun = False

    def rollback(self) -> None:
        self.begun, self._guard = False, None  # a Ctrl-C may have left the guard up
        if self.connection.in_transaction:
            self.run("ROLLBACK")

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            self.begin("BEGIN IMMEDIATE")
            yield
            self.commit()
        finally:
            self.rollback()

    def close(self, *, checkpoint: bool = True) -> None:
        """Closes, whatever state the disk is in."""
        with contextlib.suppress(apsw.Error):
            if not checkpoint:
                self.connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
            self.connection.close(True)

    def execute(
        self,
        sql: str,
        params: Sequence[Any] = (),
        *,
        limit: int | None = None,
        reader: str | None = None,
        guard: _Guard = "step",
    ) -> list[AnyDict]:
        """Runs users' SQL, and gives up to `limit` rows. `reader` names who runs it, if it may only read."""
        bindings = params[0] if len(params) == 1 and isinstance(params[0], (dict, tuple)) else params
        for param in bindings.values() if isinstance(bindings, dict) else bindings:
            if param != param:
                raise ValueError("An SQL parameter is NaN, which SQLite would store as NULL.")
        connection = self.connection
        if connection.authorizer is None:  # not before, since it slows the preparing of our own SQL
            connection.authorizer = self._authorize
        cursor = connection.cursor()
        if reader:
            cursor.exec_trace = functools.partial(self._refuse_writes, reader)
        connection.set_last_insert_rowid(self.last_id)  # so that our own inserts never show
        self._guard = guard
        try:
            cursor.execute(sql, bindings, prepare_flags=_USERS_FLAG, can_cache=guard == "step")
            names_of = _distinct_columns if guard == "edit" else _columns
            return self._rows(cursor, limit, names_of, several=";" in sql.rstrip("; \n"))
        except apsw.AuthError:
            raise Error(self._refusal) from None
        except apsw.SQLError as error:
            if "cannot VACUUM" in str(error):
                error.args = (f"{error}. {_VACUUM_ADVICE}",)
            raise
        except DISK_ERRORS as error:
            if isinstance(error, apsw.FullError) and self._is_at_own_limit():
                error.args = (
                    "The database is at a limit of its own: an AUTOINCREMENT is spent, or max_page_count is met.",
                )
                raise
            self._raise_disk_fault(error)
        finally:
            cursor.close(True)
            self._guard, self.last_id = None, connection.last_insert_rowid()

    def _is_at_own_limit(self) -> bool:
        """Whether SQLite's "database or disk is full" is about a limit that users' SQL has set or met."""
        is_spent = rows_if_made(self.run, "sqlite_sequence", f"WHERE seq = {2**63 - 1}")
        return bool(is_spent) or self.run("PRAGMA max_page_count")[0][0] < 2**30 - 1

    @staticmethod
    def _rows(
        cursor: apsw.Cursor, limit: int | None, names_of: Callable[[apsw.Cursor], list[str]], *, several: bool
    ) -> list[AnyDict]:
        try:
            names = names_of(cursor)
        except apsw.ExecutionCompleteError:
            return []
        if not several and cursor.is_readonly:
            return list(map(dict, map(zip, itertools.repeat(names), itertools.islice(cursor, limit))))
        rows = [dict(zip(names_of(cursor), row, strict=True)) for row in itertools.islice(cursor, limit)]
        deque(cursor, maxlen=0)  # the statements after one that gives rows run only once those are read
        return rows

    @staticmethod
    def _refuse_writes(reader: str, cursor: apsw.Cursor, sql: str, bindings: object) -> bool:
        if not cursor.is_readonly:
            raise OnlyReads(f"{reader} may only read, and this writes: {sql.strip()[:80]}")
        return True

    def _authorize(self, action: int, first: str | None, second: str | None, schema: str | None, *_: object) -> int:
        if self._guard is None or action in _HARMLESS:
            return apsw.SQLITE_OK
        first, second = (first or "").lower(), (second or "").lower()
        self.has_own_state |= action == apsw.SQLITE_PRAGMA or schema == "temp"
        if action == apsw.SQLITE_TRANSACTION:
            self._refusal = f"SQL cannot {first.upper()}: melee owns the transaction. Use `with transaction():`."
        elif action == apsw.SQLITE_SAVEPOINT and self._guard != "migration":
            # A rollback to one would leave the timer and outbox behind.
            verb = {"begin": "SAVEPOINT", "release": "RELEASE"}.get(first, "ROLLBACK TO")
            self._refusal = f"SQL cannot {verb}: melee owns the transaction. Use `with transaction():`, which nests."
        elif action == apsw.SQLITE_PRAGMA:
            if first not in _OUR_PRAGMAS | _PROCESS_PRAGMAS or not second:
                return apsw.SQLITE_OK
            why = "melee's promises depend on it" if first in _OUR_PRAGMAS else "it would hold for every object"
            self._refusal = f"SQL cannot set PRAGMA {first}: {why}."
        elif action in (apsw.SQLITE_ATTACH, apsw.SQLITE_DETACH):
            self._refusal = "SQL cannot ATTACH another database: a transaction covers one file."
        elif self._guard == "edit" and first == "_melee_values" and action in _ROW_CHANGES:
            return apsw.SQLITE_OK
        elif first.startswith("_melee_") or second.startswith("_melee_"):
            self._refusal = "SQL cannot change what is named _melee_*: those tables are melee's own."
        else:
            return apsw.SQLITE_OK
        # Migration scripts often have their own BEGIN, COMMIT and pragmas. They are skipped, since we supply those.
        if self._guard == "migration" and first in ("begin", "commit", "journal_mode", "synchronous"):
            return apsw.SQLITE_IGNORE
        return apsw.SQLITE_DENY

    def user_schema(self, kind: str, schema: str = "main") -> list[str]:
        """The names of users' tables, views or triggers."""
        theirs = "name NOT GLOB '_melee_*' AND name NOT GLOB 'sqlite_*'"
        rows = self.run(f"SELECT name FROM {schema}.sqlite_schema WHERE type = ? AND {theirs}", kind)
        return [name for (name,) in rows]

    def drop_user_schema(self) -> None:
        self.write("PRAGMA defer_foreign_keys = ON; DELETE FROM _melee_migrations")
        doomed = deque(
            f"DROP {kind} IF EXISTS {schema}.{sql_identifier(name)}"
            for kind, schema in itertools.product(("trigger", "view", "table"), ("temp", "main"))
            for name in self.user_schema(kind, schema)
        )
        tries = len(doomed) ** 2
        while doomed:
            try:
                self.write(doomed[0])
                doomed.popleft()
            except (apsw.ConstraintError, apsw.SQLError):
                if (tries := tries - 1) < 0:
                    raise
                doomed.rotate(-1)  # its children have to go first


def rows_if_made(run: Callable[..., list[Any]], table: str, rest: str = "") -> list[Any]:
    """The rows of a table of ours that is made at its first use."""
    is_made = run("SELECT 1 FROM sqlite_schema WHERE name = ?", table)
    return run(f"SELECT * FROM {table} {rest}") if is_made else []


def sql_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def never_free(thing: object) -> None:
    """Leaks a reference, so that a forked child never closes its parent's databases, even as it exits.

    Closing could checkpoint from stale state, or wait for a lock of SQLite's that another thread held at the fork.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((thing, apsw)))


class ReaderPool:
    """Connections that only read a database, a few of which are kept. A thread owns the one that it has taken."""

    def __init__(self, connect: Callable[[], Database]) -> None:
        self._connect, self._idle = connect, list[Database]()

    @contextlib.contextmanager
    def one(self) -> Iterator[Database]:
        idle = self._idle
        try:
            db = idle.pop()
        except IndexError:
            db = self._connect()
        try:
            yield db
        finally:
            db.rollback()
            if len(idle) < 4 and idle is self._idle:
                idle.append(db)
            else:
                db.close(checkpoint=False)

    def close(self) -> None:
        """Those that are in use are closed as they come back."""
        idle, self._idle = self._idle, []
        with contextlib.suppress(IndexError):
            while True:  # another thread may be taking one just now
                idle.pop().close(checkpoint=False)


@functools.cache
def empty_image(tables: str) -> bytes:
    with contextlib.closing(Database.in_memory(tables=tables)) as db:
        return db.image()


# ==== src/melee/_sqlite/migrations.py =================================================================================
# Reads migrations, and applies them.
#
# A database remembers the number and fingerprint of each migration that it has had, and that history must be the
# start of the list in the folder. What another tool marks as the way down, in a name or in a comment, never runs.

MIGRATIONS_TABLE = "CREATE TABLE _melee_migrations (number INTEGER PRIMARY KEY, fingerprint TEXT);"
_SQL_TOKEN = re.compile(
    r"""--[^\n]* | /\*.*?(?:\*/|\Z)
    | ( [xX]?(?:'[^']*')+ | (?:"[^"]*")+ | `[^`]*` | \[[^\]\[]*\] | (?:[\w$]|[^\0-\x7f])+ | \S )""",
    re.ASCII | re.DOTALL | re.VERBOSE,
)


_TOOLS_MARK = re.compile(  # as goose, sql-migrate, dbmate, rambler, MyBatis, Play, tern and Atlas write them
    r"--\s*(?:\+[a-z]+\s+|migrate:|rambler\s+|//\s*@|(?:[-#][-# ]*)?!|-+ create above / (?=drop)|(?=\w+\.sql --\s*$))"
    r"(up|down|undo|(?<=/ )drop|migration(?=\.sql --))s?\b",
    re.IGNORECASE,
)
_HEADING = re.compile(  # a comment that opens with a direction, and whatever follows that
    r"[-/][^\w;\n]*(?:\w+:\s*|migrat\w+\s+)?(up|down|undo|rollback|revert)\b(?:\s+migration\b)?[^\w;]*(.*)",
    re.IGNORECASE | re.DOTALL,
)
NOT_SQL = (".go", ".java", ".kt", ".js", ".ts", ".sql.txt")  # a numbered file of these kinds is meant to run
_RETIRED = "-- melee: retired"
_ODD_SPACE = re.compile(r"[^\S\0-\x7f]|[\u00ad\u180e\u200b\u2060\ufeff]")


class Migration(NamedTuple):
    number: int
    path: str
    statements: tuple[tuple[int, str], ...]  # of the way up, each with its line
    fingerprint: str  # of their tokens, so that comments, spacing and line ends do not count
    whole_fingerprint: str  # with the way down too, which is what version 0.2 stored
    retired: bool  # it stands in for a file that was removed on purpose
    is_finished: bool  # whether its last statement has its semicolon


class Schema(NamedTuple):
    """The migrations of app.db or of one class."""

    folder: str | None = None  # None if the app reads no folder, and so knows nothing of them
    reset: str = ""  # the command that starts these databases anew
    migrations: tuple[Migration, ...] = ()


class MigrationFailed(Exception):
    """A migration failed, or the files disagree with the history that a database has."""

    def __init__(self, path: str, line: int, cause: str, applied: str | None = None) -> None:
        self.fault = Fault(path, line, cause)
        self.applied = applied  # the version that a database has had, if the file is no longer that


def versions_of(schema: Schema) -> str:
    return f"migration {os.path.basename(schema.folder or '')}/"


def migration_version(schema: Schema, number: int, fingerprint: str) -> str:
    """A name for one text of one migration."""
    return f"{versions_of(schema)}{number} {fingerprint}"


def is_vacuum(sql: str) -> bool:
    """Whether SQL is a lone VACUUM, which SQLite runs only outside a transaction."""
    if len(sql) > 1000 or "vacuum" not in sql.lower():
        return False
    words = [word.lower() for word in _SQL_TOKEN.findall(sql) if word not in ("", ";")]
    return words in (["vacuum"], ["vacuum", "main"])


def migration_number(name: str, *, is_folder: bool) -> int | None:
    """The number that a name starts with: 001_feeds.sql, V1__feeds.sql, or a folder 2024-01-31-120000_feeds."""
    dated = re.match(r"\d{4}[-_]\d\d[-_]\d\d[-_]\d{6}(?!\d)", name, re.ASCII) if is_folder else None
    found = dated or re.match(r"\d{1,18}(?!\d)|V\d{1,18}(?=__|\.sql$)", name, re.ASCII)
    return int(re.sub(r"\D", "", found[0])) if found else None


def is_way_down(path: Path, folder: Path) -> bool:
    """Whether a file's name marks a way down. 003_mark_down.sql needs 003_mark_up.sql or 003_mark.sql beside it."""
    name = path.relative_to(folder).as_posix()
    if re.search(r"(?i:(^|[./])(down|undo|rollback)[./])|^U\d[\d._]*(__|\.sql$)", name):
        return True
    stem = re.fullmatch(r"(.+)([-_])(?:down|undo|rollback)\.sql", path.name)
    if not stem:
        return False
    return any(path.with_name(stem.expand(twin)).is_file() for twin in (r"\1\2up.sql", r"\1.sql"))


def number_of_way_down(path: Path, folder: Path) -> int | None:
    """The migration that it undoes, as in 003_x.down.sql, 003_x/down.sql, down/003_x.sql and Flyway's U3__x.sql."""
    *folders, name = path.relative_to(folder).parts
    numbers = [migration_number(each, is_folder=True) for each in folders]
    numbers.append(migration_number(re.sub("^U", "V", name), is_folder=False))
    return next((number for number in numbers if number is not None), None)


def _way_up(path: str, sql: str, joint: str = ";") -> str:
    """A script without the parts that its comments mark as the way down. Each line keeps its number."""
    pieces, start, going_up = [], 0, True
    last, has_marks, doubtful = None, False, None  # the last token of SQL, and a comment that may be a mark
    opposites = set[str]()  # the file's opening comments that have the word "up", with "down" in its place
    for token in _SQL_TOKEN.finditer(sql):
        if token[1] and doubtful:
            raise MigrationFailed(
                path,
                sql.count("\n", 0, doubtful.start()) + 1,
                f"`{doubtful[0].strip()}` may mark a way down, and SQL follows it. "
                "If that SQL must not run, write `-- migrate:down`. If it must, reword the comment.",
            )
        last = token if token[1] else last
        mark = _TOOLS_MARK.match(token[0])
        is_unknown = not mark and not token[1] and (not last or last[1] == ";")  # a comment between two statements
        if is_unknown and going_up:
            if (comment := token[0].strip().lower()) in opposites:
                doubtful = token
            elif not last and (opposite := re.sub(r"\bup\b", "down", comment)) != comment:
                opposites.add(opposite)
        if is_unknown and (heading := _HEADING.match(token[0])):
            # A bare word may be a mere heading, so it is a mark only in a file that opens with `-- Up`.
            is_up, is_bare = heading[1].lower() == "up", not heading[2]
            starts_line = not last or sql.find("\n", last.end(), token.start()) >= 0
            if is_bare and starts_line and (has_marks or (is_up and not last)):
                mark = heading
            elif going_up and not is_up and (has_marks or (is_bare and starts_line)):
                doubtful = token
        if mark:
            piece = sql[start : token.start()]
            pieces.append(piece if going_up else joint + "\n" * piece.count("\n"))
            start, going_up, has_marks, doubtful = token.start(), mark[1].lower() in ("up", "migration"), True, None
    return "".join(pieces) + (sql[start:] if going_up else "")


def _split_script(sql: str) -> tuple[tuple[tuple[int, str], ...], str]:
    """A script's statements, each with its line, and the fingerprint of their tokens."""
    tokens, statements = [], []
    start: int | None = None
    line, counted = 1, 0
    for token in _SQL_TOKEN.finditer(sql + "\n;"):
        if not token[1] or (token[1] == ";" and start is None):
            continue
        tokens.append(token[1])
        if start is None:
            start = token.start()
            line, counted = line + sql.count("\n", counted, start), start
        if token[1] == ";" and apsw.complete(sql[start : token.start()] + "\n;"):
            statements.append((line, sql[start : token.start()]))
            start = None
    if start is not None:  # unfinished, which SQLite will say
        statements.append((line, sql[start:]))
    return tuple(statements), digest(tokens)


def _refuse_odd_spaces(path: str, sql: str) -> None:
    """SQLite takes any character beyond ASCII for a letter, so such a space would join two words into one name."""
    for token in () if sql.isascii() else _SQL_TOKEN.finditer(sql):
        is_word = token[1] and not token[1].endswith(("'", '"', "`", "]"))
        if is_word and (space := _ODD_SPACE.search(token[1].lstrip("\ufeff"))):  # SQLite skips a BOM before a word
            name = f"U+{ord(space[0]):04X}, {unicodedata.name(space[0], 'a control character').lower()}"
            problem = (
                f"this line has an invisible character ({name}), which SQL takes for a letter. Type a plain space."
            )
            raise MigrationFailed(path, sql.count("\n", 0, token.start()) + 1, problem)


@functools.lru_cache(maxsize=512)
def parse_migration(number: int, path: str, sql: str) -> Migration:
    way_up = _way_up(path, sql)
    _refuse_odd_spaces(path, way_up)
    statements, fingerprint = _split_script(way_up)
    whole_fingerprint = fingerprint if way_up == sql else _split_script(sql)[1]
    retired = not statements and _RETIRED in " ".join(sql.split())
    is_finished = not statements or apsw.complete(_way_up(path, sql, joint="") + "\n")
    return Migration(number, path, statements, fingerprint, whole_fingerprint, retired, is_finished)


# Called before migrations run. It may return a function, which is called once they have committed.
BeforeMigration = Callable[[Schema, list[Migration]], Callable[[], None] | None]


def apply_migrations(db: Database, schema: Schema, before: BeforeMigration | None = None) -> None:
    """Applies every migration that the database lacks, or none. `before` hears of them first."""
    if not (lacking := unapplied_migrations(db, schema)):
        return
    after = before(schema, lacking) if before else None
    # With foreign keys on, rebuilding a table would cascade into its children.
    db.connection.config(apsw.SQLITE_DBCONFIG_ENABLE_FKEY, 0)
    try:
        with db.transaction():
            for migration in unapplied_migrations(db, schema):  # another process may have been first
                _apply_migration(db, migration)
    finally:
        db.connection.config(apsw.SQLITE_DBCONFIG_ENABLE_FKEY, 1)
    if after:
        after()


def unapplied_migrations(db: Database, schema: Schema) -> list[Migration]:
    """The migrations that a database lacks. It raises if its history is not the start of the schema's."""
    if schema.folder is None:
        return []
    applied = dict(db.run("SELECT number, fingerprint FROM _melee_migrations"))
    last_resort = f"or delete the data with `{schema.reset}`."
    for number in sorted(applied.keys() - {migration.number for migration in schema.migrations}):
        raise MigrationFailed(
            schema.folder,
            1,
            f"migration {number} was applied, and its file is gone or marked as a way down. Restore it. If new data "
            f"needs none of it, keep the old data with a file {number:03}_retired.sql that holds only `{_RETIRED}`, "
            f"{last_resort}",
            migration_version(schema, number, applied[number]),
        )
    retired = {applied.get(migration.number): migration.number for migration in schema.migrations if migration.retired}
    refuse_gaps(applied, schema)
    lacking = []
    for migration in schema.migrations:
        if migration.number in applied:
            fingerprints = migration.fingerprint, migration.whole_fingerprint
            if applied[migration.number] not in fingerprints and not migration.retired:
                ways_out = f"Restore it and put the change in a new migration, {last_resort}"
                cause = f"this file has changed since it was applied. {ways_out}"
                version = migration_version(schema, migration.number, applied[migration.number])
                raise MigrationFailed(migration.path, 1, cause, version)
        elif migration.statements:  # a file that is still empty must not count, or filling it in would be a change
            if migration.fingerprint in retired:
                cause = f"this SQL was applied as migration {retired[migration.fingerprint]}, and would run twice."
                raise MigrationFailed(migration.path, 1, f"{cause} Give it that number again, {last_resort}")
            lacking.append(migration)
    return lacking


def refuse_gaps(applied: Collection[int], schema: Schema) -> None:
    latest = max(applied, default=-1)
    for migration in schema.migrations:
        if migration.statements and migration.number < latest and migration.number not in applied:
            cause = f"this file is numbered below migration {latest}, which was applied without it."
            ways_out = f"Renumber it above {latest}, or delete the data with `{schema.reset}`."
            raise MigrationFailed(migration.path, 1, f"{cause} {ways_out}")


def _advice_on_statement(sql: str, error: str) -> str:
    """What to do about a failed statement that is right for the tool that it came from."""
    if "reserved for internal use" in error:
        return ". SQLite makes its sqlite_ tables by itself, and a dump merely lists them. Remove this statement."
    code = "".join(token for token in _SQL_TOKEN.findall(sql) if not token.endswith(("'", '"', "`")))
    if placeholder := re.search(r"\$\{[^{}]{1,100}\}", code):
        return f". {placeholder[0]} is another tool's placeholder, which melee does not fill in. Write its value there."
    return ""


def _apply_migration(db: Database, migration: Migration) -> None:
    line, sql = 1, ""
    try:
        for line, sql in migration.statements:  # noqa: B007 (the handler reads it)
            db.execute(sql, limit=0, guard="migration")
        for table, _, parent, _ in db.run("SELECT * FROM pragma_foreign_key_check LIMIT 1"):
            raise Error(f"it leaves rows of {table} whose foreign key matches nothing in {parent}")
    except Outage:
        raise
    except (apsw.Error, Error, ValueError) as error:
        raise MigrationFailed(migration.path, line, f"{error}{_advice_on_statement(sql, str(error))}") from None
    db.write("INSERT INTO _melee_migrations VALUES (?, ?)", migration.number, migration.fingerprint)


def refuse_lost_parents(db: Database, migrations: Sequence[Migration]) -> None:
    """Foreign keys follow a table that is renamed. If it is then dropped, every write to its children fails."""
    for child, parent in db.run(
        """SELECT child.name, key."table" FROM sqlite_schema child, pragma_foreign_key_list(child.name) key
        WHERE child.type = 'table' AND key."table" COLLATE NOCASE NOT IN (SELECT name FROM sqlite_schema)"""
    ):
        renaming = re.compile(rf"\bRENAME\s+TO\W+{re.escape(parent)}(?!\w)", re.IGNORECASE)
        for migration in reversed(migrations):
            for line in [line for line, sql in migration.statements if renaming.search(sql)]:
                raise MigrationFailed(
                    migration.path,
                    line,
                    f"this makes a foreign key of {child} name {parent}, which is later dropped. To rebuild a table, "
                    "create the new one, copy the rows, drop the old one, and only then rename the new one.",
                )


# ==== src/melee/_sqlite/wal.py ========================================================================================
# The write-ahead log of a file, and its syncs.
#
# One sync covers every commit before it. A log whose sync has failed never reports success again.


class Wal:
    """The write-ahead log of an open database. A commit only reaches the system's cache, and `sync` puts it on disk.

    Only the database's writer changes `commits`, and `_syncing` guards `synced`. The descriptor that it syncs stays
    open, since Linux reports a failed write only to descriptors that were open at the time.
    """

    # The bytes that SQLite locks to say "in use". If users' code opens and closes these files, SQLite's locks are gone,
    # and the next program to close the database would delete the log. So we hold the same locks ourselves.
    _IN_USE: ClassVar = {"": (2**30 + 2, 510), "-shm": (128, 1)}

    def __init__(self, path: str, *, durable: bool) -> None:
        self.path, self.commits, self.synced = path, 1, 0 if durable else math.inf
        self.failure: str | None = None  # why it can sync no more
        self.is_replaced, self._looked_at = False, 0.0
        self._syncing = threading.Lock()
        self._files: dict[str, tuple[int, os.stat_result]] = {}
        try:
            with disk_errors(path):
                for suffix in ("", "-wal", "-shm") if durable else ("",):
                    descriptor = os.open(path + suffix, os.O_RDWR)
                    self._files[suffix] = descriptor, os.fstat(descriptor)
                    if sys.platform == "linux" and suffix in self._IN_USE:
                        lock_bytes(descriptor, fcntl.F_RDLCK, *self._IN_USE[suffix])
                if durable:
                    sync_path(os.path.dirname(path))
            self.sync(1)  # a dead process's commits are served, though it may never have synced them
        except BaseException:
            self._close_files()
            raise

    @property
    def descriptor(self) -> int:
        """Of the database itself."""
        return self._files[""][0]

    def sync(self, commit: int) -> None:
        """Returns once that commit is on disk. It raises if the sync fails, or if the files have been replaced."""
        if self.synced < commit:
            with self._syncing:
                if self.synced < commit:
                    self._sync_all()
        if self.is_gone():  # the sync may have been long ago, if a handler went on after its write
            self.verify()

    def _sync_all(self) -> None:
        covered = self.commits
        try:
            if not self.failure:  # a second fsync could report success for pages that the first one dropped
                sync_descriptor(self._files["-wal"][0])
        except OSError as error:
            self.fail(f"{self.path} could not be synced: {error.strerror}")
        self.verify()
        self.synced = covered

    def commits_by_all(self) -> bytes:
        """SQLite's count of the commits that any process has made, from the head of the log's index."""
        return os.pread(self._files["-shm"][0], 4, 8)

    def confirm_writer(self, commits_at_start: bytes) -> None:
        """Takes SQLite's write lock again, in case users' code has dropped it, and raises if another writer got in."""
        with contextlib.suppress(BlockingIOError, PermissionError):
            fcntl.lockf(self._files["-shm"][0], fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 120)
            if self.commits_by_all() == commits_at_start:
                return
        cause = "Its lock was dropped, as happens when this process opens and closes the file by other means"
        raise Outage("StorageError", f"{self.path} was written by another process during a transaction. {cause}.")

    def fail(self, why: str) -> None:
        self.failure = self.failure or why

    def verify(self) -> None:
        """Raises if it has failed, or if what is written here is no longer in the data folder."""
        self._look_for_files()
        if self.failure:
            raise Outage("StorageError", self.failure)

    def is_gone(self) -> bool:
        """Whether its files have been deleted or replaced. It looks once a millisecond, so a batch shares a look."""
        if time.monotonic() > self._looked_at + 0.001:
            self._look_for_files()
        return self.is_replaced

    def _look_for_files(self) -> None:
        self._looked_at, files = time.monotonic(), self._files
        for suffix in ("", "-wal") if "-wal" in files else ():
            # Closing deletes the log, and another thread may be doing that. It sets `failure` first.
            if is_replaced(self.path + suffix, files[suffix][1]) and not self.failure:
                self.fail(f"{self.path}{suffix} was deleted or replaced while in use.")
                self.is_replaced = True

    def close(self, db: Database, *, checkpoint: bool) -> None:
        """Closes it with its database. Whoever still waits for a sync gets an error."""
        with self._syncing:
            self.fail(f"{self.path} was closed before it was synced")
            for suffix in self._IN_USE.keys() & self._files.keys():  # or SQLite could not clear its log away
                lock_bytes(self._files[suffix][0], fcntl.F_UNLCK, *self._IN_USE[suffix])
            db.close(checkpoint=checkpoint)
            self._close_files()

    def _close_files(self) -> None:
        files, self._files = self._files, {}
        for descriptor, _ in files.values():
            os.close(descriptor)

    def forked(self) -> None:
        self._syncing = threading.Lock()
        self.fail(f"{self.path} belongs to the parent of this process.")
        self._close_files()


# ==== src/melee/_turns/leases.py ======================================================================================
# Hosts, leases and turns.
#
# A thread works for a host under a lease. It has an object, or app.db, to itself while it holds the turn for that.
# A lease waits only for turns, so one graph of waits finds every deadlock, and cutting a lease ends any wait.


@seen_by_users
class TurnedAway(Outage):
    """A host that is stopping did not begin a call, so the next host may be given it."""


class Host:
    """What handles, `now()` and `app.db` talk to. An object is named "Class/id"."""

    program: Any
    run_id = ""  # new at each start
    sandboxed = False
    is_dry_run = False  # whether it is a dry run on copies, as by `melee check`, which must reach no other host
    is_leaving = False  # whether it is about to close, and so turns new calls away
    replacement: tuple[int, threading.Event] | None = None  # in a restore: its thread, and the server's `is_open`

    def __init__(self, clock: Callable[[], float] | None = None) -> None:
        self.now: Callable[[], float] = clock or python_clocks.real_time
        self.before_migration: BeforeMigration | None = None  # of stored data
        self.leases: set[Lease] = set()  # open now. It has no lock: each change is atomic, and readers copy it
        self.guests: set[object] = set()  # one for each use under way that may hold no lease, as a listing does not
        self.after_lease: Callable[[], None] | None = None
        self.closed: str | None = None  # why it takes no more work

    def check_open(self) -> None:
        if self.closed:
            raise Outage("WorkerError", self.closed)

    def is_off_real_time(self) -> bool:
        return False

    def explain(self, failed: MigrationFailed) -> Fault:
        return failed.fault

    def call(self, name: str, method: str, args: list[Any], create: bool) -> Any:
        raise NotImplementedError

    def send(self, name: str, message: AnyDict) -> AnyDict:
        raise NotImplementedError

    def query(self, class_name: str, question: AnyDict) -> Any:
        raise NotImplementedError

    def subscribe(self, viewer: Any, name: str, method: str, args: list[Any], create: bool) -> None:
        """Gives a stream a method's result, now and whenever it changes."""
        raise NotImplementedError

    def mend_interrupt(self) -> None:
        """Takes back all that this thread holds. A Ctrl-C can land anywhere in our code, and skip any cleanup."""
        this_thread.lease = None
        for lease in list(self.leases):
            if lease.is_mine:
                lease.stop_waiting()
                self.leases.discard(lease)

    def forked(self) -> None:
        """Called in a forked child, which must leave the parent's files and sockets alone."""
        raise NotImplementedError


class Lease:
    """One thread's piece of work, such as a request or a job: what it holds, and what it has seen."""

    wakeup: threading.Lock  # what it sleeps on while it awaits a turn
    request: Any = None  # that it answers
    stuck_at: Sequence[tuple[str, int, str]] = ()  # the users' files and lines that it was in when it was cut off
    is_remote = False  # whether it answers another process
    chain: int | None = None  # of its steps, in the timeline
    is_refreshing = False  # whether it is running a watched method, whose writes must not set off another refresh

    def __init__(
        self, host: Host, timeout: float | None = None, on_cut: Callable[[Outage], None] | None = None
    ) -> None:
        self.host, self.on_cut = host, on_cut
        self.timeout = timeout  # only a request has a deadline of its own, and syncs for itself
        self.deadline = math.inf if timeout is None else time.monotonic() + timeout
        self.cut: tuple[str, str] | None = None  # once it is cut off: the class and message of the error that it gets
        self.awaits: Turn | None = None
        self.turns: list[Turn] = []  # that it holds, in the order taken. `waits_lock` guards this and `awaits`
        self.transactions: list[Any] = []
        self.seen: dict[Wal, int] = {}  # for each log, the last commit that it may have read before that was synced
        self.before_visit: Callable[[], None] | None = None  # a consumer's, called before it visits an object

    def __enter__(self) -> Self:
        self.thread = threading.get_ident()
        self.outer, this_thread.lease = this_thread.lease, self
        self.host.leases.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        this_thread.lease = self.outer
        self.host.leases.discard(self)
        if self.host.after_lease and self.outer is None:
            self.host.after_lease()

    @property
    def is_request(self) -> bool:
        """A request has a deadline, and syncs once as it ends. Background work has neither."""
        return self.timeout is not None

    @property
    def is_mine(self) -> bool:
        return self.thread == threading.get_ident()

    def check(self) -> None:
        if self.cut:
            raise Outage(*self.cut)

    def see(self, wal: Wal | None, commit: int) -> None:
        if wal and commit > wal.synced and commit > self.seen.get(wal, 0):
            self.seen[wal] = commit

    def sync(self, but: Wal | None = None) -> None:
        """Waits until every commit that this work could have seen is on disk, and still in the data folder."""
        for wal, commit in self.seen.copy().items():
            if wal is not but:
                wal.sync(commit)

    def stop_waiting(self) -> None:
        with waits_lock:
            if self.awaits:
                self.awaits.queue.remove(self)
                self.awaits = None
                self.wakeup.release()


def run_leased(
    host: Host, timeout: float | None, work: Callable[[], None], finish: Callable[[BaseException | None], None]
) -> None:
    """Runs work under a lease. `finish` hears once how it ended: from this thread, or from the one that cuts it off."""
    once = threading.Lock()

    def end(error: BaseException | None) -> None:
        if once.acquire(False):
            finish(error)

    with Lease(host, timeout, end):
        try:
            work()
        except BaseException as error:
            end(error)
            if is_ctrl_c(error):
                raise
        else:
            end(None)


class Interruptible:
    """Wraps each entry to a host that the main thread can use, and cleans up after a Ctrl-C that lands inside."""

    __slots__ = ("host", "outer")

    def __init__(self, host: Host) -> None:
        self.host, self.outer = host, this_thread.lease

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and is_ctrl_c(error) and self.outer is None and not self.host.closed:
            self.host.mend_interrupt()


class _Here(threading.local):
    """What each thread keeps for itself."""

    lease: Lease | None = None
    importing = False  # while a command imports app.py
    queued = False  # set whenever this thread has to wait for a turn
    framer: Any = None  # of the messages that it sends to WebSockets


this_thread = _Here()
waits_lock = threading.Lock()  # guards every turn's holder and queue


class Turn:
    """A lock that serves in order of arrival, and refuses a wait that could never end."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.holder: Lease | None = None
        self.queue: list[Lease] = []

    def take(self, lease: Lease) -> None:
        with waits_lock:
            must_wait = self.join(lease)
        if must_wait:
            self.wait(lease)

    def join(self, lease: Lease) -> bool:
        """Under `waits_lock`, takes the turn or else a place in its queue. Says whether the lease must then `wait`."""
        lease.check()
        if self.holder is None:
            self.hand_to(lease)
            return False
        self._refuse_cycle(lease)
        if len(self.queue) >= MAX_QUEUE:
            raise Outage("Busy", f"{self.name} has {MAX_QUEUE:,} callers waiting. Try again later.")
        lease.awaits, lease.wakeup, this_thread.queued = self, threading.Lock(), True
        lease.wakeup.acquire()
        self.queue.append(lease)
        return True

    def wait(self, lease: Lease) -> None:
        try:
            lease.wakeup.acquire()
            lease.check()
        except BaseException:
            lease.stop_waiting()
            self.release(lease)
            raise

    def hand_to(self, new_holder: Lease | None) -> None:
        """Makes a lease the holder, or with None leaves the turn free. The caller holds `waits_lock`."""
        former, self.holder = self.holder, new_holder
        if new_holder:
            new_holder.turns += [self]
        if former:
            former.turns.remove(self)

    def pass_on(self, lease: Lease) -> bool:
        """Under `waits_lock`, gives the turn to the next in line. Says whether the lease had it."""
        if self.holder is not lease:
            return False
        self.hand_to(new_holder := self.queue.pop(0) if self.queue else None)
        if new_holder:
            new_holder.awaits = None
            new_holder.wakeup.release()
        return True

    def release(self, lease: Lease) -> None:
        with waits_lock:
            self.pass_on(lease)

    def _refuse_cycle(self, lease: Lease) -> None:
        names: list[str] = []
        turn: Turn | None = self
        while turn and turn.holder:
            held = turn.holder.turns
            names += [each.name for each in held[held.index(turn) :]]
            if turn.holder is lease:
                cycle = " -> ".join([*dict.fromkeys(names), self.name])
                way_out = "Call your own methods on self, and reach a caller with self.outbox.send."
                raise RemoteError("CycleError", f"A cycle of waits: {cycle}. {way_out}")
            turn = turn.holder.awaits


# ==== src/melee/_turns/hosts.py =======================================================================================
# The hosts that are open in this process, which of them a thread talks to, and what its clock says.
#
# A thread's own host wins over a sandbox, and a sandbox over an open app. A forked child tells each host of the fork.

open_hosts: list[Host] = []  # open in this process, the one that wins first


class OperationRun(NamedTuple):
    """One run of an operation."""

    host: Host
    idempotency_key: str
    attempt: int


running_operation: contextvars.ContextVar[OperationRun | None] = contextvars.ContextVar("melee", default=None)


def nearby_hosts() -> list[Host]:
    if lease := this_thread.lease:
        return [lease.host] if lease.host.is_dry_run else [lease.host, *open_hosts]
    return [operating.host, *open_hosts] if (operating := running_operation.get()) else open_hosts[:]


def find_host(class_name: str | None = None) -> Host:
    """The host that this thread works for, or else a sandbox, or else an open app that has the class."""
    lease = this_thread.lease
    if lease and class_name in lease.host.program.classes:
        return lease.host
    hosts = nearby_hosts()
    for host in hosts:
        if host.sandboxed or class_name in host.program.classes:
            return host
    if not hosts and this_thread.importing:
        raise Error(
            "Objects and app.db cannot be used while the app is being imported. Use them in a route or a method."
        )
    if not hosts:
        raise Error(
            "No app is open in this process. Run `melee dev`, or use `with app.open():` in a script, "
            "`app.connect()` beside a worker, or `with app.sandbox():` in a test."
        )
    return hosts[0]


def after_restore(host: Host, find: Callable[[], Host]) -> Host:
    """Holds a program's own thread during a restore, as a request is held, and gives the host that it is to use."""
    if host.replacement is None or host.replacement[0] == threading.get_ident():
        return host
    if (
        this_thread.lease or running_operation.get() or on_trio_thread()
    ):  # running work must end, and Trio must not be blocked
        return host
    host.replacement[1].wait()
    return find()


@contextlib.contextmanager
def as_guest(find: Callable[[], Host]) -> Iterator[Any]:
    """Gives a host that will not hand its objects to another process before the block ends."""
    (host := after_restore(find(), find)).guests.add(guest := object())
    try:
        if host not in open_hosts:  # it is handing over, and may have stopped waiting
            host.guests.discard(guest)
            host = find()
        yield host
    finally:
        host.guests.discard(guest)


def query_host(class_name: str, question: AnyDict) -> Any:
    with as_guest(lambda: find_host(class_name)) as host:
        return host.query(class_name, question)


def register_host(host: Host) -> None:
    open_hosts.insert(0 if host.sandboxed else sum(other.sandboxed for other in open_hosts), host)


def unregister_host(host: Host) -> None:
    with contextlib.suppress(ValueError):
        open_hosts.remove(host)


def _after_fork() -> None:
    # Another thread may have held the lock. It is freed in place, since several modules have it by name.
    waits_lock._at_fork_reinit()  # type: ignore[attr-defined]
    this_thread.lease = None
    for host in open_hosts[:]:
        host.forked()


os.register_at_fork(after_in_child=_after_fork)


def on_trio_thread() -> bool:
    lowlevel = sys.modules.get("trio.lowlevel")
    return hasattr(lowlevel, "in_trio_run") and bool(cast(Any, lowlevel).in_trio_run())


def in_trio_task() -> bool:
    """Unlike `on_trio_thread`, this is false in a task of an asyncio loop that has Trio as its guest."""
    return on_trio_thread() and trio.lowlevel.in_trio_task()


def now() -> float:
    """The time in Unix seconds. In a sandbox, and under Trio's MockClock, it is the test's time."""
    if lease := this_thread.lease:
        return lease.host.now()
    hosts = nearby_hosts()
    return hosts[0].now() if hosts else time.time()


class ClockVfs(apsw.VFS):
    """Another VFS's files, with `now()` as the clock of SQL's 'now' and CURRENT_TIMESTAMP."""

    def __init__(self, base: str = "") -> None:
        self.name = f"melee-{id(self)}"
        super().__init__(self.name, base)

    def xCurrentTimeInt64(self) -> int:
        return math.floor(now() * 1000 + 0.001) + 210_866_760_000_000  # milliseconds since Julian day 0

    def xSleep(self, microseconds: int) -> int:
        time.sleep(microseconds / 1e6)  # the inherited one would keep the GIL, and so keep a lock's holder from ending
        return microseconds


# ==== src/melee/_turns/streams.py =====================================================================================
# Streams, and the rooms that hold an object's clients.
#
# The one path from a commit to the wire. A step queues its sends with `Broadcaster` as it commits, which gives them
# their order. `Broadcaster` waits until those commits are on disk, and then gives each stream all its messages in one
# write.
#
# Locks are taken in this order: the store's, a feed's, the broadcaster's `_flushing`, a stream's, then any one other.


class Outgoing:
    """One message, which is encoded once for each kind of stream."""

    __slots__ = ("encoded", "event", "value")

    def __init__(self, value: str | bytes, event: str = "") -> None:
        self.value, self.event = value, event
        self.encoded: dict[type, bytes] = {}


class Close(NamedTuple):
    code: int
    reason: str = ""
    is_final: bool = False  # whether a browser's stream of events is to stay away, and not connect again


DESTROYED = Close(1001, "The object was destroyed.", is_final=True)
Send = tuple[Sequence["Stream"], Outgoing | Close]


class Link(Protocol):
    """What carries a stream: a connection, or the sandbox's client. None of this blocks."""

    unsent: int  # the bytes that it has been given and has not passed on

    def write(self, frames: list[bytes]) -> None: ...

    def discard(self) -> None:
        """Drops the frames that it has not begun to send."""

    def end(self) -> None:
        """Closes, once all has been sent."""

    def resume(self) -> None:
        """Reads again, if it had stopped for the stream's sake."""


class Stream:
    """An open response. A subclass gives it a protocol. Any thread may use it, and `_lock` guards its attributes."""

    def __init__(self) -> None:
        self.on_close: list[Callable[[], None]] = []
        self.is_closed = False
        self._lock = threading.RLock()
        self._link: Link | None = None
        self._held: list[Outgoing | Close] = []  # until the response's head has gone

    def _encode(self, item: Outgoing | Close) -> bytes:
        raise NotImplementedError

    @contextlib.contextmanager
    def attaching(self, link: Link) -> Iterator[None]:
        """Wraps the sending of the response's head, and then delivers what was held back until the head had gone."""
        with self._lock:
            yield
            self._link, held, self._held = link, self._held, []
            if self.is_closed:
                link.end()
            elif held:
                self.deliver(held)

    def deliver(self, items: list[Outgoing | Close]) -> None:
        with self._lock:
            if self._link is None:
                self._held += items
            elif not self.is_closed:
                self._write(self._link, items)

    def _write(self, link: Link, items: list[Outgoing | Close]) -> None:
        if link.unsent > MAX_UNSENT:
            link.discard()
            items = [Close(1013, "The client is too far behind.")]
        frames, kind = list[bytes](), type(self)
        for item in items:
            if isinstance(item, Close):
                link.write([*frames, self._encode(item)])
                return self.drop()
            if kind not in item.encoded:
                item.encoded[kind] = self._encode(item)
            frames.append(item.encoded[kind])
        link.write(frames)

    def drop(self) -> None:
        """Ends it with no further word, as when its other end has gone."""
        with self._lock:
            if self.is_closed:
                return
            self.is_closed, callbacks, self.on_close = True, self.on_close, []
            if self._link:
                self._link.end()
        for callback in callbacks:
            callback()

    def when_closed(self, callback: Callable[[], None]) -> None:
        with self._lock:
            if not self.is_closed:
                return self.on_close.append(callback)
        callback()

    # What its link calls

    def receive(self, data: bytes) -> None:
        """Takes bytes from the other end."""

    def wants_bytes(self) -> bool:
        return True

    def drained(self) -> None:
        """The link has caught up."""

    def keep_alive(self) -> None:
        """The other end has been silent for a while."""


class Broadcaster:
    """Sends what steps have sent, once it is on disk. `_lock` guards the attributes, and `_flushing` the order."""

    def __init__(self) -> None:
        self.defer: Callable[[Callable[[], None]], None] = lambda work: None  # the driver's, which runs it soon
        self._lock, self._flushing = threading.Lock(), threading.Lock()
        self._queue: list[tuple[list[Send], Wal | None, int]] = []
        self._is_due = False  # whether a flush is on its way
        self._streams: set[Stream] = set()
        self._closing: Close | None = None

    def add(self, stream: Stream) -> None:
        with self._lock:
            self._streams.add(stream)
        stream.when_closed(functools.partial(self._streams.discard, stream))
        if self._closing:
            stream.deliver([self._closing])

    def send(self, sends: list[Send], wal: Wal | None = None, commit: int = 0) -> None:
        with self._lock:
            self._queue.append((sends, wal, commit))
            was_due, self._is_due = self._is_due, True
        if not was_due:
            self.defer(self._flush)

    def _flush(self) -> None:
        try:
            self._send_batch()
        finally:
            with self._lock:
                is_due = self._is_due = bool(self._queue)
            if is_due:
                self.defer(self._flush)

    def _send_batch(self) -> None:
        with self._flushing:
            with self._lock:
                batch, self._queue = self._queue, []
            shares: defaultdict[Stream, list[Outgoing | Close]] = defaultdict(list)
            for sends, wal, commit in batch:
                try:
                    if wal:
                        wal.sync(commit)
                except Outage:  # the step may or may not be lost, and a client must never miss a message unawares
                    sends = [(streams, Close(1011, "The data could not be saved.")) for streams, _ in sends]
                for streams, item in sends:
                    for stream in streams:
                        shares[stream].append(item)
            for stream, items in shares.items():
                stream.deliver(items)

    def close(self, how: Close) -> None:
        """Closes every stream, after what is waiting."""
        with self._lock:
            self._closing = how
            self._queue.append(([(list(self._streams.copy()), how)], None, 0))
        self._send_batch()


class Member:
    """A client, as the object that it has joined knows it."""

    __slots__ = ("id", "room", "state", "stream")
    room: Room

    def __init__(self, stream: Stream, state: str) -> None:
        self.stream, self.state, self.id = stream, state, os.urandom(8).hex()


class Room:
    """An object's clients, and their messages and disconnects that it has yet to handle. It outlives any instance."""

    def __init__(self, number: int, name: str) -> None:
        self.number, self.name = number, name  # the thread that serves it looks the name up again at each event
        self.members: dict[Stream, Member] = {}
        # Each is a client, its message (None for a disconnect), and what to call once that has been handled.
        self.events: deque[tuple[Member, str | bytes | None, Callable[[], None] | None]] = deque()
        self.is_served = False  # whether a thread is working through those


class Rooms:
    """The objects that have clients. `lock` guards them, and every attribute of each but its name.

    They go by the objects' numbers, which a rename leaves alone, and which a later object of the same name lacks.
    """

    def __init__(self, host: Host) -> None:
        self.host, self.lock = host, threading.Lock()
        self._rooms: dict[int, Room] = {}

    def members(self, number: int) -> dict[Stream, Member]:
        with self.lock:
            return self._rooms[number].members.copy() if number in self._rooms else {}

    def add(self, number: int, name: str, member: Member) -> None:
        with self.lock:
            member.room = self._rooms[number] = self._rooms.get(number) or Room(number, name)
            member.room.members[member.stream] = member

    def remove(self, number: int, streams: Iterable[Stream]) -> None:
        with self.lock:
            if room := self._rooms.get(number):
                for stream in streams:
                    room.members.pop(stream, None)
                if not room.members:
                    del self._rooms[number]

    def empty(self, numbers: Iterable[int]) -> list[Stream]:
        """Takes all the clients from objects that are gone."""
        with self.lock:
            return [stream for each in numbers if each in self._rooms for stream in self._rooms.pop(each).members]

    def numbers(self) -> list[int]:
        with self.lock:
            return list(self._rooms)


# ==== src/melee/_turns/transactions.py ================================================================================
# Transactions, and the SQL calls that users make in them.
#
# Users' code reaches a database only through a transaction, one use at a time under its lock. Once that is over, or
# its lease has been cut, the code gets an error, from whichever thread it tries.


class Transaction:
    """Open to users' code from `__enter__` to `__exit__`. Whoever made it then commits or rolls back."""

    db: Database
    over = False
    reader: str | None = None  # who is running, while that may only read
    broken: Outage | None = None
    job: Any = None  # the job that a step is running, which is blamed if the step passes its deadline

    def __init__(self, name: str, lease: Lease) -> None:
        self.name, self.lease = name, lease
        self.lock = threading.Lock()

    def __enter__(self) -> Self:
        self.lease.transactions.append(self)
        if self.lease.cut:
            self.__exit__()
        return self

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.over = True
            self.lease.transactions.remove(self)
            self.lease.check()
        if self.broken:  # an outage fails the transaction even if users' code has caught it
            raise self.broken

    def use(self, work: Callable[[*Ts], T], *args: *Ts) -> T:
        with self.lock:
            if self.over or self.lease.cut:
                self.lease.check()
                raise Error(f"{self.name} was used after its step had ended.")
            try:
                return work(*args)
            except Outage as outage:
                self.broken = outage
                raise

    def execute(self, sql: str, params: Sequence[Any], limit: int | None) -> tuple[list[AnyDict], int]:
        """Users' SQL: its rows, and the number that it changed."""
        return self.use(self._execute, sql, params, limit)

    def _execute(self, sql: str, params: Sequence[Any], limit: int | None) -> tuple[list[AnyDict], int]:
        self.db.begin()
        connection = self.db.connection
        before = connection.total_changes()
        rows = self.db.execute(sql, params, limit=limit, reader=self.reader)
        return rows, connection.changes() if connection.total_changes() != before else 0

    @contextlib.contextmanager
    def savepoint(self) -> Iterator[None]:
        self.use(self.save)
        try:
            yield
        except BaseException:
            self.use(self.restore)
            raise
        self.use(self.db.write, "RELEASE _melee_savepoint")

    def save(self) -> None:
        self.db.write("SAVEPOINT _melee_savepoint")

    def restore(self) -> None:
        if self.db.connection.in_transaction:
            self.db.run("ROLLBACK TO _melee_savepoint; RELEASE _melee_savepoint")


class Sql:
    """The SQL calls of `self.storage` and `app.db`. Parameters fill the `?`s."""

    def _execute(self, sql: str, params: Sequence[Any], limit: int | None) -> tuple[list[AnyDict], int]:
        raise NotImplementedError

    def query(self, sql: str, *params: Any) -> list[AnyDict]:
        """Every row, each as a dict."""
        return self._execute(sql, params, None)[0]

    def first(self, sql: str, *params: Any) -> AnyDict | None:
        """The first row, or None."""
        rows = self._execute(sql, params, 1)[0]
        return rows[0] if rows else None

    def run(self, sql: str, *params: Any) -> int:
        """Runs a statement, and gives the number of rows that it changed."""
        return self._execute(sql, params, 0)[1]

    def exec(self, script: str) -> None:
        """Runs several statements."""
        self._execute(script, (), 0)


# ==== src/melee/_storage/layout.py ====================================================================================
# The number of the stored format, and what things are called in a data folder.

FORMAT = 2
RESERVE = 2**19  # bytes
BACKUP_MARK = "backup.txt"  # a folder with this file is a backup that has not been opened
RESTORE_FOLDER = ".restoring"  # in the data folder, while a restore is under way
RESTORE_PLAN = f"{RESTORE_FOLDER}/plan"
_PLAIN_ID = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)\Z)[a-z0-9][a-z0-9_-]{0,63}")  # and no device's name
OWN_NAMES = (
    *("token", "secret", "format", "lock", "host", "running", "reserve", "objects", "objects.pyi", "backups"),
    *("store.sqlite*", "store.*.old*", "app.sqlite*", "app.*.old*", "registry.sqlite*", BACKUP_MARK, RESTORE_FOLDER),
)
_PLACEHOLDERS = (".*", "README*", "lost+found", "Thumbs.db", "desktop.ini")  # what is put in an empty folder


def is_own_name(name: str) -> bool:
    """Whether a data folder that holds this is still melee's alone."""
    return name != ".git" and any(fnmatch.fnmatchcase(name, pattern) for pattern in OWN_NAMES + _PLACEHOLDERS)


def _file_name(id: str) -> str:
    """A name that stays the id's own on a case-blind disk, under any Unicode form, and in 255 bytes."""
    if _PLAIN_ID.fullmatch(id):
        return f"{id}.sqlite"
    slug = "-".join(re.findall(r"[a-z0-9]+", id.lower()))[:32]
    return f"{slug or 'id'}~{digest(id)}.sqlite"


def file_of(name: str) -> str:
    """Where in the data folder an object's file is."""
    class_name, _, id = name.partition("/")
    return f"objects/{class_name}/{_file_name(id)}"


def refuse_newer(path: object, version: int) -> None:
    if version > FORMAT:
        raise Error(f"{path} has format {version}, newer than this melee's {FORMAT}. Upgrade melee to open it.")


# ==== src/melee/_storage/other_sqlite.py ==============================================================================
# Keeps Python's own `sqlite3` from writing to a database that melee has open.
#
# Python's `sqlite3` and apsw are two copies of SQLite. Each keeps writers apart with locks that belong to the whole
# process, so in one process neither sees the other's, and one overwrites the other's commits. Nothing on our side can
# keep that copy out. So `sqlite3.connect` is wrapped, and its connections only read a database that melee has open.

_OTHER_SQLITE = (
    "Python's sqlite3 cannot write to {} in a process where melee has that data open, since two copies of SQLite "
    "would overwrite each other's commits. Write with app.db, or from another process."
)
_ONLY_READING = {apsw.SQLITE_SELECT, apsw.SQLITE_READ, apsw.SQLITE_FUNCTION, apsw.SQLITE_RECURSIVE, apsw.SQLITE_PRAGMA}
_ONLY_READING |= {apsw.SQLITE_TRANSACTION, apsw.SQLITE_SAVEPOINT}


def _is_open_here(folder: str) -> bool:
    return any(os.path.realpath(cast(Any, host).folder.path) == folder for host in open_hosts[:])


def _shared_database(database: object) -> str | None:
    """The real path of what `sqlite3.connect` is given, if it has the name of app.db's file or the store's."""
    if not isinstance(database, str | bytes | os.PathLike):
        return None
    path = os.fsdecode(database)
    if path.startswith("file:"):
        path = os.fsdecode(unquote_to_bytes(urlsplit(path).path))
    path = os.path.realpath(path)
    return path if os.path.basename(path) in ("app.sqlite", "store.sqlite") else None


def _explaining_subclass(base: type, reason: str) -> Any:
    """A class of connections or cursors whose error for a refused statement gives the reason."""

    def explaining(method: Callable[..., Any]) -> Callable[..., Any]:
        def execute(*args: Any) -> Any:
            try:
                return method(*args)
            except sqlite3.DatabaseError as error:
                if getattr(error, "sqlite_errorcode", None) == apsw.SQLITE_AUTH:
                    error.args = (reason,)
                raise

        return execute

    names = "execute", "executemany", "executescript"
    return type(base.__name__, (base,), {name: explaining(getattr(base, name)) for name in names})


def _connect_to_read(connect: Callable[..., Any], path: str, *args: Any, **named: Any) -> Any:
    def authorize(action: int, table: str | None, _: object, schema: str | None, *rest: object) -> int:
        # SQLite asks about an update of its schema's table as it opens a virtual table.
        is_harmless = action in _ONLY_READING or schema == "temp" or (table or "").startswith("sqlite_")
        return apsw.SQLITE_OK if is_harmless or not _is_open_here(os.path.dirname(path)) else apsw.SQLITE_DENY

    reason = _OTHER_SQLITE.format(path)
    factory = named["factory"] = _explaining_subclass(named.get("factory", sqlite3.Connection), reason)
    factory.cursor = functools.partialmethod(factory.cursor, factory=_explaining_subclass(sqlite3.Cursor, reason))
    connection = connect(*args, **named)
    connection.set_authorizer(authorize)
    return connection


@functools.cache
def guard_against_sqlite3() -> None:
    """Wraps `sqlite3.connect`, wherever the program has imported it. Connections to other files are not changed."""
    connect = sqlite3.connect

    @functools.wraps(connect)
    def guarded(*args: Any, **named: Any) -> Any:
        path = _shared_database(args[0] if args else named.get("database"))
        return _connect_to_read(connect, path, *args, **named) if path else connect(*args, **named)

    for module in list(sys.modules.values()):
        if type(module) is types.ModuleType and vars(module).get("connect") is connect:
            vars(module)["connect"] = guarded


# ==== src/melee/_storage/folder.py ====================================================================================
# Reads and writes a data folder's files, and holds its lock.
#
# Where files live, and who owns them. A file appears whole or not at all, and one process holds the lock.


@seen_by_users
class Owned(Error):
    """Another process, or another open app, owns the data folder."""


def describe_owner(owner: AnyDict) -> str:
    return f"{owner.get('role', 'another process')} (pid {owner.get('pid', 'unknown')})"


class Folder:
    """A data folder. Unless it is `durable` nothing in it is synced, which only a sandbox may ask for."""

    def __init__(self, path: str | Path, *, durable: bool = True) -> None:
        self.path, self.durable = os.path.abspath(path), durable
        self._lock: int | None = None
        self._secret: bytes | None = None
        self._settled: set[str] = set()  # the folders that this process has already synced into their parents
        self.time_travel_lock = threading.Lock()  # held by the one advance, restore or full reset under way

    def __truediv__(self, name: str) -> str:
        return f"{self.path}/{name}"

    def object_path(self, name: str) -> str:
        return self / file_of(name)

    def object_paths(self, class_name: str | None = None) -> list[tuple[str, str]]:
        """The class and path of each object's file."""
        classes = [class_name] if class_name else filter(str.isidentifier, self.names_in("objects"))
        files = (
            (name, file) for name in classes for file in self.names_in(f"objects/{name}") if file.endswith(".sqlite")
        )
        return sorted((name, self / f"objects/{name}/{file}") for name, file in files if not file.startswith("."))

    def share_a_folder(self, first: str, second: str) -> bool:
        """Whether two classes have one folder, as they do on a disk that ignores case if they differ only in that."""
        with contextlib.suppress(OSError):
            alike = first != second and first.lower() == second.lower()
            return alike and os.path.samefile(self / f"objects/{first}", self / f"objects/{second}")
        return False

    def names_in(self, folder: str) -> list[str]:
        """A glob would take a folder that cannot be read for an empty one."""
        with disk_errors(self / folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return os.listdir(self / folder)
        return []

    def connect(self, path: str, synchronous: str = "NORMAL", vfs: ClockVfs | None = None) -> Database:
        return Database.open(path, synchronous if self.durable else "OFF", vfs.name if vfs else None)

    @contextlib.contextmanager
    def open_untouched(self, path: str) -> Iterator[Database]:
        """A connection that leaves a database's files as they are, even if they are damaged or were left by a crash."""
        with disk_errors(path):
            if not os.path.getsize(path):  # SQLite would take it for a new one, and delete its log
                raise apsw.CorruptError("it is empty")
        had_log, db = self.exists(f"{path}-wal"), None
        try:
            yield (db := Database.open(path, "NORMAL"))
        finally:
            if db:
                db.close(checkpoint=not had_log)

    def copy_databases(self, path: str) -> Folder:
        """A copy of each database, each as of a moment of its own. One that is corrupt is copied as no database."""
        twin = Folder(path, durable=False)
        for source in [self / "registry.sqlite", self / "app.sqlite", *(path for _, path in self.object_paths())]:
            if self.exists(source):
                twin.write(target := twin / os.path.relpath(source, self.path), b"")
                try:
                    with self.open_untouched(source) as db:
                        db.run("VACUUM INTO ?", target)
                except (apsw.Error, Outage) as error:
                    if is_transient(error) and self.exists(source):
                        raise Error(f"{error}. It was being copied to {path}, which TMPDIR chooses.") from error
        return twin

    def exists(self, path: str) -> bool:
        try:  # os.path.exists would take a folder that cannot be read for one with no such object
            os.stat(path)
        except FileNotFoundError:
            return False
        except OSError as error:
            if isinstance(error, NotADirectoryError) and os.path.isdir(self.path):
                return False
            raise storage_error(path, error) from error
        return True

    def create(self, path: str, image: bytes, synchronous: str = "NORMAL", vfs: ClockVfs | None = None) -> Database:
        """Makes a database from a ready image, which is ten times as quick as running its schema."""
        if os.path.exists(path + "-wal"):  # it would be replayed over the new file
            self.remove(path)
        self.write(path, image, settle=False)  # SQLite syncs the folder when it first writes the -wal
        return self.connect(path, synchronous, vfs)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the folder against other processes, for making a file that they may be making at the same time."""
        self.prepare()
        with disk_errors(self.path), contextlib.ExitStack() as cleanup:
            descriptor = cleanup.enter_context(open_descriptor(self.path))
            cleanup.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child may share the descriptor
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield

    def write(self, path: str, data: bytes, *, mode: int = 0o644, settle: bool = True) -> None:
        """Replaces a file atomically. With `settle`, its folder is synced too, so that the name survives a crash."""
        with disk_errors(path):
            self.make_folder(os.path.dirname(path))
            try:
                with open_descriptor(path + ".new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode) as descriptor:
                    write_at(descriptor, data, 0)
                self._sync(path + ".new")
                os.rename(path + ".new", path)
            except OSError:
                Path(path + ".new").unlink(missing_ok=True)
                raise
            if settle:
                self._sync(os.path.dirname(path))

    def remove(self, path: str, *, settle: bool = True) -> None:
        """Deletes a database. The main file goes first, since without its log it would be an older state.

        The -shm goes before the -wal, since one that is left alone is the sign of a lost log.
        """
        with disk_errors(path):
            for suffix in ("", "-shm", "-wal", "-journal", ".new"):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    os.unlink(path + suffix)
                    if settle and suffix in ("", "-wal"):
                        self._sync(os.path.dirname(path))

    def move(self, old: str, new: str) -> None:
        """Renames a file, if it is there. The caller syncs the folders."""
        with disk_errors(new):
            if not os.path.lexists(old):
                return
            if os.path.lexists(new) and not os.path.samefile(old, new):
                raise FileExistsError(errno.EEXIST, f"it is in the way of {old}")
            self.make_folder(os.path.dirname(new))
            os.rename(old, new)

    def make_folder(self, path: str) -> None:
        """Makes a folder and syncs its parent. An existing one is synced once too, as its maker may have died first."""
        if not os.path.isdir(path) or (path not in self._settled and path.startswith(self.path)):
            self.make_folder(os.path.dirname(path))
            Path(path).mkdir(exist_ok=True)
            if path.startswith(self / ""):
                inherit_owner(path)
            with contextlib.suppress(PermissionError):  # the data folder's parent need not be readable
                self._sync(os.path.dirname(path))
            self._settled.add(path)

    def sync_folders(self, paths: Iterable[str]) -> None:
        """Puts the names of these files on disk."""
        for folder in set(map(os.path.dirname, paths)):
            with disk_errors(folder), contextlib.suppress(FileNotFoundError):
                self._sync(folder)

    def _sync(self, path: str) -> None:
        if self.durable:
            sync_path(path)

    def free_bytes(self) -> int:
        with disk_errors(self.path):
            disk = os.statvfs(self.path)
        return disk.f_bavail * disk.f_frsize

    def is_full(self) -> bool:
        return self.free_bytes() < RESERVE // 2

    def keep_reserve(self) -> None:
        """Holds some of the disk back, so that a full one still has room for the commit of a deletion."""
        with contextlib.suppress(OSError, Outage):
            if self.free_bytes() > 2 * RESERVE:
                with open(self / "reserve", "ab") as file:
                    inherit_owner(file.name)
                    if sys.platform == "linux":
                        os.posix_fallocate(file.fileno(), 0, RESERVE)
                    else:
                        file.write(bytes(max(0, RESERVE - file.tell())))

    def use_reserve(self, wanted: int = RESERVE) -> bool:
        """Frees `wanted` bytes of the reserve if the disk has less than that free, and says whether it was so short."""
        if is_short := self.free_bytes() < wanted:
            with contextlib.suppress(OSError):
                os.truncate(self / "reserve", max(0, os.path.getsize(self / "reserve") - wanted))
        return is_short

    def check_format(self) -> int | None:
        """The folder's format, if it has been used before. One that is newer than ours is refused."""
        if not self.exists(self / "format"):
            return None
        with disk_errors(self / "format"):
            version = Path(self / "format").read_bytes().strip()
        if not version.isdigit():
            raise Error(f"{self / 'format'} should hold a format's number, such as {FORMAT}.")
        refuse_newer(self.path, int(version))
        return int(version)

    def write_format(self) -> None:
        self.write(self / "format", b"%d\n" % FORMAT)

    def has_data(self) -> bool:
        """Whether it has been used before, even if most of what it held is gone."""
        names = ("store.sqlite", "app.sqlite", "objects")
        return bool(self.check_format()) or any(self.exists(self / name) for name in names)

    def prepare(self) -> None:
        """Makes the folder, and hides it from git."""
        if not self.check_format():
            with disk_errors(self.path):
                self.make_folder(self.path)
                return self.hide_from_git()
        with contextlib.suppress(OSError):  # a full disk must not keep data from opening
            self.hide_from_git()

    def hide_from_git(self) -> None:
        """A folder with someone's own files or rules is not ours to hide, so for git our files are named."""
        path = Path(self / ".gitignore")
        rules = path.read_bytes() if path.exists() else b""
        if {b"*", b"/token"} & set(rules.splitlines()):
            return
        if not rules and all(map(is_own_name, os.listdir(self.path))):
            rules = b"*\n"
        elif rules or any((parent / ".git").exists() for parent in path.parents):
            rules += "".join(["\n# melee's data\n", *(f"/{name}\n" for name in OWN_NAMES)]).encode()
        else:
            return
        path.write_bytes(rules)
        inherit_owner(str(path))
        self._sync(str(path))
        self._sync(self.path)  # before anything else is there

    def claim(self, role: str, timeout: float = 10.0) -> None:
        """Becomes the owner. It waits up to `timeout` for a command to let go, but hardly at all for a server."""
        self.prepare()
        with disk_errors(self / "lock"):
            descriptor = os.open(self / "lock", os.O_RDWR | os.O_CREAT, 0o644)
        inherit_owner(self / "lock")
        started = time.monotonic()
        while not self._try_lock(descriptor, fcntl.LOCK_EX):
            owner = self._read_owner()
            if time.monotonic() - started >= (min(0.2, timeout) if "port" in owner else timeout):
                os.close(descriptor)
                where = f" at http://{owner['host']}:{owner['port']}" if "port" in owner else ""
                raise Owned(
                    f"{self.path} is already owned by {describe_owner(owner)}{where}. "
                    "Stop that, reach it with app.connect(), or use another folder with --data or data=."
                )
            time.sleep(0.01)
        self._lock = descriptor
        try:
            self._owner: AnyDict = {"role": role, "pid": os.getpid()}
            self.announce()
        except BaseException:
            self.release()
            raise

    def announce(self, token: str | None = None, **facts: Any) -> None:
        """Says in the lock file who owns the folder, where it listens, and how far ahead its clock is."""
        assert self._lock is not None
        self._owner |= facts
        if token:
            Folder(self.path, durable=False).write(self / "token", token.encode(), mode=0o600)
        with disk_errors(self / "lock"):
            os.pwrite(self._lock, json.dumps(self._owner).encode().ljust(256), 0)

    def record_host(self, facts: AnyDict) -> None:
        """This outlasts the host, since it decides who may take over."""
        with contextlib.suppress(Outage):  # on a full disk
            Folder(self.path, durable=False).write(self / "host", dumps(facts).encode())

    def last_host(self) -> AnyDict:
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads(Path(self / "host").read_bytes()))
        return {"classes": [], "is_embedded": False}

    @property
    def is_claimed(self) -> bool:
        return self._lock is not None

    def is_lost(self) -> bool:
        """Whether the folder has been deleted or swapped under its owner, so that another could claim it."""
        with contextlib.suppress(OSError):  # another thread may be releasing it
            return self._lock is not None and is_replaced(self / "lock", os.fstat(self._lock))
        return False

    def is_overwritten(self) -> bool:
        """Whether another folder has been copied over the files of its owner. That brings its own lock, or its mark."""
        with contextlib.suppress(OSError):  # another thread may be releasing it
            if (lock := self._lock) is not None:
                return os.path.exists(self / BACKUP_MARK) or b'"pid": %d' % os.getpid() not in os.pread(lock, 256, 0)
        return False

    def release(self) -> None:
        if self._lock is not None:
            if self._owner["pid"] == os.getpid():  # blank it, or readers would briefly take us for the next owner
                with contextlib.suppress(OSError):
                    os.pwrite(self._lock, b" " * 256, 0)
            os.close(self._lock)
            self._lock = None

    def owner(self) -> AnyDict | None:
        """What the live owner announced, with its token if it listens, or None."""
        with disk_errors(self.path), contextlib.suppress(FileNotFoundError), open(self / "lock") as lock:
            if not self._try_lock(lock.fileno(), fcntl.LOCK_SH):
                owner = self._read_owner()
                with disk_errors(self / "token"):
                    return owner | ({"token": Path(self / "token").read_text()} if "port" in owner else {})
            fcntl.flock(lock, fcntl.LOCK_UN)  # a forked child may share the descriptor
        return None

    def announcement(self) -> bytes:
        with contextlib.suppress(OSError), open_descriptor(self / "lock") as lock:
            return os.read(lock, 4096)
        return b""

    def _read_owner(self) -> AnyDict:
        with contextlib.suppress(ValueError):
            return dict(json.loads(self.announcement()))
        return {}

    @staticmethod
    def _try_lock(descriptor: int, kind: int) -> bool:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    _making_secret = threading.Lock()

    def secret(self) -> bytes:
        """The key that signs this folder's sessions."""
        if self._secret is None:
            with self._making_secret, disk_errors(self / "secret"):
                if not self.exists(self / "secret") or not Path(self / "secret").read_bytes().strip():
                    self.write(self / "secret", os.urandom(32).hex().encode(), mode=0o600)
                self._secret = Path(self / "secret").read_bytes()
        return self._secret


class DryRunFolder(Folder):
    """A data folder whose databases are copied into memory as they are opened, so that nothing changes."""

    def connect(self, path: str, synchronous: str = "NORMAL", vfs: ClockVfs | None = None) -> Database:
        twin = Database.in_memory(path)
        with contextlib.closing(super().connect(path)) as source:
            source.run("PRAGMA synchronous = NORMAL")  # closing it may checkpoint
            twin.overwrite(source)
        return twin

    def create(self, path: str, image: bytes, synchronous: str = "NORMAL", vfs: ClockVfs | None = None) -> Database:
        db = Database.in_memory(path)
        db.connection.deserialize("main", image[:18] + b"\1\1" + image[20:])
        return db

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        yield

    def remove(self, path: str, *, settle: bool = True) -> None:
        pass


# ==== src/melee/_storage/schema.py ====================================================================================
# The store's tables, and the pieces of SQL that go with them.
#
# They are part of the stored format, which docs/internals.md describes.


def sql_tail(column: str, head: str) -> str:
    """SQL for a name without its head. As text, substr would stop at a NUL, which an id may have."""
    return f"CAST(substr(CAST({column} AS BLOB), octet_length({head}) + 1) AS TEXT)"


STORE_PAGE_SIZE = 8192  # three of an object's pages fit in one of these
STORE_TABLES = f"""
PRAGMA page_size = {STORE_PAGE_SIZE};
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA user_version = {FORMAT};
CREATE TABLE objects (
    number INTEGER PRIMARY KEY, name TEXT UNIQUE, class, id AS ({sql_tail("name", "class || '/'")}),
    created_at, last_call_at, page_size, stamp, size, copies DEFAULT 0, shape DEFAULT '', suspension, projection);
CREATE INDEX objects_by_age ON objects (class, created_at);
CREATE INDEX objects_suspended ON objects (class) WHERE suspension NOT NULL;
CREATE TABLE jobs (
    seq INTEGER PRIMARY KEY, object TEXT, queue, kind, due, key, sender TEXT, receiver, reply_to, cause, body);
CREATE INDEX jobs_in_order ON jobs (object, queue, due, kind DESC);
CREATE UNIQUE INDEX jobs_by_key ON jobs (object, kind, key) WHERE key NOT NULL;
CREATE INDEX jobs_by_sender ON jobs (sender) WHERE sender <> object;
CREATE INDEX jobs_failing ON jobs (object) WHERE cause NOT NULL;
CREATE TABLE receipts (object, key, fingerprint, expires, reply, UNIQUE (object, key));
CREATE INDEX receipts_by_expiry ON receipts (object, expires) WHERE expires NOT NULL;
CREATE TABLE log (position INTEGER PRIMARY KEY AUTOINCREMENT, topic, publisher, at, value);
CREATE INDEX log_by_topic ON log (topic);
CREATE TABLE layers (id INTEGER PRIMARY KEY, object INTEGER);
CREATE INDEX layers_by_object ON layers (object);
CREATE TABLE pages (at INTEGER PRIMARY KEY, data);
CREATE TABLE moves (path PRIMARY KEY, target); -- files that are yet to be renamed or, with no target, deleted
CREATE INDEX moves_by_target ON moves (target);
"""
PAGE_BITS = 28  # a page's `at` is its layer, followed by this many bits of its number
LAST_PAGE = 2**PAGE_BITS - 1

STAMPS_TABLE = "CREATE TABLE IF NOT EXISTS stamps (part, stamp, size)"
NEEDS_LOG = 1  # the lowest bit of the store's application_id. Its stamp is in the other bits
LOST_STORE = (
    "Put back a backup with `melee restore DIR`, "
    "or take the objects' files as they are with `melee reindex --from-files`."
)


def names_in(class_name: str | None) -> tuple[str, str]:
    """Bounds for BETWEEN, of the names of one class's objects, or of all."""
    return (f"{class_name}/", f"{class_name}0") if class_name else ("", "\U0010ffff")


def read_settings(run: Callable[..., list[Any]]) -> AnyDict:
    return dict(rows_if_made(run, "settings"))


def accepted_stamps(run: Callable[..., list[Any]], part: Literal["store", "app"]) -> dict[Any, int]:
    """The stamps that the store's own main file, or app.db, may have. Each comes with that file's size then."""
    return {stamp: size for _, stamp, size in rows_if_made(run, "stamps", f"WHERE part = '{part}'")}


# ==== src/melee/_storage/store.py =====================================================================================
# The store, `store.sqlite`: its commits and its snapshots.
#
# The one place where a step becomes durable. It holds the objects' rows, their jobs and receipts, the log, and
# those pages of each object's database that its file lacks. All commits have one order, so one fsync serves all.
#
# A row of `pages` always wins over the file. So a file may be behind, or torn, and there is nothing to recover.
# Pages are grouped in *layers*, and a later layer wins. An object usually has one. A step too large for memory fills
# another, which has no object until that step commits. A layer that no object or running step has is garbage.
#
# Locks are taken in this order: turns, the checkpointer's lock, the store's lock, then any one of `waits_lock`, the
# agenda's lock and a log's sync. Nothing waits for a turn or runs users' code while it has one of the others.

_WAL_FRAMES = 512  # that the store's log may hold until SQLite copies them into the store itself


class Backlog:
    """What the checkpointer needs to know of an object that has pages in the store."""

    def __init__(self) -> None:
        self.changed: set[int] = set()  # the pages that were written since the last copy to its file began
        self.is_copied = False  # whether its file is current, though not yet synced
        self.at = time.monotonic()  # when it was last written
        self.retry_at = 0.0


class StoreView:
    """What both a store and a snapshot of one offer."""

    wal: Wal | None = None

    def __init__(self, folder: Folder) -> None:
        self.folder, self.lock = folder, threading.RLock()
        self.serial = itertools.count(2**61)  # numbers objects and jobs, from any thread. A `Store` sets its own start
        self.damage: dict[str, str] = {}  # the parts that are known to be damaged, each with the cause

    def note_damage(self, name: str, cause: str | None) -> None:
        """Records why an object's file or app.db is damaged, or with None that it is whole."""

    def run(self, sql: str, *params: Any) -> list[Any]:
        """Runs a quick statement. In a `Store` it holds the lock, so a slow one would delay every commit."""
        raise NotImplementedError

    def scan(self, sql: str, *params: Any) -> list[Any]:
        """Runs a query that may take a while."""
        return self.run(sql, *params)

    def settings(self) -> AnyDict:
        """What `melee dev` keeps with the data: how far "ahead" its clock is, and the backups that are ways back."""
        return read_settings(self.run)

    def indexed_by(self, columns: str, where: str) -> str:
        """The clause that has a query use such an index on the objects, which is made if need be."""
        return ""


class Snapshot(StoreView):
    """A store as it is at the first query. It holds up no writer, and that may be in another process."""

    def __init__(self, folder: Folder, db: Database) -> None:
        super().__init__(folder)
        self.db, db.if_corrupt = db, LOST_STORE
        self.renew()

    def renew(self) -> None:
        self.db.rollback()
        self.db.begin()

    def run(self, sql: str, *params: Any) -> list[Any]:
        return self.db.run(sql, *params)


class Store(StoreView):
    """The store of a folder that this process owns. `lock` guards the writing connection and every attribute."""

    wal: Wal

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        self.path = folder / "store.sqlite"
        self.stopped: str | None = None  # why it can be used no more
        self.backlogs: dict[int, Backlog] = {}  # by the object's number, the least recently written first
        self.staging: set[int] = set()  # the layers that running steps are filling
        self.current_name: Callable[[str], str] = str  # of a message's receiver, whose class may have been renamed
        self._top_layers: dict[int, int] = {}  # a cache, by the object's number
        self._indexes: set[str] = set()  # those that are known to be there
        self._readers = ReaderPool(functools.partial(folder.connect, self.path))
        self._unsynced = threading.Event()
        self._copy_has_ended = threading.Event()
        self._copy_has_ended.set()
        self.write_failure: str | None = None  # why the latest step could not be stored, if the disk was not full
        self._open()
        self.damage = dict(rows_if_made(self.run, "damage"))
        sql = "SELECT max(coalesce((SELECT max(seq) FROM jobs), 0), coalesce((SELECT max(number) FROM objects), 0))"
        self.serial = itertools.count(self.run(sql)[0][0] + 1)
        self._last_layer: int = self.run("SELECT coalesce(max(id), 0) FROM layers")[0][0]
        if folder.durable:
            threading.Thread(target=self._sync_soon, name="melee sync", daemon=True).start()

    def _open(self) -> None:
        db = self.folder.connect(self.path)
        db.if_corrupt = LOST_STORE
        try:
            # SQLite's own checkpoints would hide a failed sync from us.
            db.run(f"PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = {2 * _WAL_FRAMES * STORE_PAGE_SIZE}")
            db.connection.set_busy_timeout(50)  # nobody else writes, and a checkpoint must not wait for readers
            db.connection.set_wal_hook(self._count_frames)
            db.define("file_of", file_of)
            db.define("current_name", lambda name: self.current_name(name))
            for (number,) in db.run("SELECT object FROM layers WHERE object NOT NULL"):
                self.backlogs.setdefault(number, Backlog()).is_copied = False
            self.wal = Wal(self.path, durable=self.folder.durable)
        except BaseException:
            db.close(checkpoint=False)
            raise
        self._db, self._frames, self._copied_frames = db, 0, 0  # in the log, and at SQLite's last checkpoint
        self._wal_has_grown = False  # whether the log has grown enough for `_maybe_checkpoint_wal`
        self._room = 0  # the bytes of disk that the store's own file is known to have
        self._top_layers.clear()
        self._indexes.clear()

    def _count_frames(self, connection: object, name: str, frames: int) -> int:
        if frames < self._frames:  # the log has started over
            self._copied_frames = 0
        self._wal_has_grown, self._frames = frames // 16 != self._frames // 16, frames
        return apsw.SQLITE_OK

    def _maybe_checkpoint_wal(self) -> None:
        """The log is kept short, and the more so on a disk that is filling."""
        self._wal_has_grown, waiting = False, self._frames - self._copied_frames
        with contextlib.suppress(Outage):
            if waiting > _WAL_FRAMES or self.folder.free_bytes() < waiting * STORE_PAGE_SIZE + RESERVE:
                self.empty_wal()

    def run(self, sql: str, *params: Any) -> list[Any]:
        with self.lock:
            if self.wal.failure:
                self._refuse()
            return self._db.run(sql, *params)

    def _refuse(self) -> NoReturn:
        self.check_running()
        raise Outage("StorageError", cast(str, self.wal.failure))

    def check_running(self) -> None:
        if self.stopped:
            raise Outage("WorkerError", self.stopped)

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[Snapshot]:
        self.check_running()
        with self._readers.one() as db:
            yield Snapshot(self.folder, db)

    def scan(self, sql: str, *params: Any) -> list[Any]:
        with self.snapshot() as snapshot:
            return snapshot.run(sql, *params)

    def indexed_by(self, columns: str, where: str) -> str:
        if (name := f"query_{digest(columns, where)}") not in self._indexes:
            with self.lock:
                sql = f"CREATE INDEX IF NOT EXISTS {name} ON objects ({columns}) WHERE {where}"
                self.change(sql, awaited=False)
                self._indexes.add(name)
        return f"INDEXED BY {name}"

    def write(self, work: Callable[[*Ts], T], *args: *Ts, awaited: bool = True, autocommit: bool = False) -> T:
        """Runs work in one transaction. Unless it is `awaited`, no answer waits for it to be on disk.

        Work that is one statement, and takes no new room, can `autocommit`, which saves a third of a small write.
        """
        with self.lock:
            if self.wal.failure:
                self._refuse()
            try:
                result = work(*args) if autocommit else self._in_transaction(work, *args)
            except BaseException:
                self._top_layers.clear()
                self._db.rollback()
                raise
            finally:
                self.wal.commits += awaited  # also after a Ctrl-C, which may have come just after the commit
            if self._wal_has_grown:
                self._maybe_checkpoint_wal()
        if awaited and not self._unsynced.is_set():
            self._unsynced.set()
        return result

    def change(self, sql: str, *params: Any, awaited: bool = True) -> list[Any]:
        """Runs one statement as a `write`."""
        return self.write(lambda: self.run(sql, *params), awaited=awaited)

    def put_settings(self, settings: AnyDict) -> None:
        def put() -> None:
            self.run("CREATE TABLE IF NOT EXISTS settings (key PRIMARY KEY, value) WITHOUT ROWID")
            self._db.run_many("REPLACE INTO settings VALUES (?, ?)", settings.items())

        self.write(put)

    def _in_transaction(self, work: Callable[[*Ts], T], *args: *Ts) -> T:
        self._db.run("BEGIN IMMEDIATE")
        result = work(*args)
        if (size := self._db.run("PRAGMA page_count")[0][0] * STORE_PAGE_SIZE) > self._room:
            self._make_room(size)
        self._db.run("COMMIT")
        return result

    def _make_room(self, size: int) -> None:
        """Claims the disk that a checkpoint will need. A log that can never be emptied would block even a deletion."""
        spare = 2**18 if self._frames > 32 else 0  # so that a store in real use seldom has to ask
        for room in (size + spare, size) if sys.platform == "linux" else ():
            try:
                os.posix_fallocate(self.wal.descriptor, self._room, room - self._room)
            except OSError as error:
                if room == size and error.errno in (errno.ENOSPC, errno.EDQUOT):
                    full = apsw.FullError("database or disk is full")
                    raise storage_error(self.path, full) from full
            else:
                self._room = room
                return

    def empty_wal(self, how: str = "PASSIVE") -> None:
        """Has SQLite copy its log into the store, so that the log can start over."""
        with self.lock:
            stamp, is_complete = self._stamp(needs_log=how != "TRUNCATE"), False
            self._copied_frames = self._frames  # even if a reader prevents the copy, so as not to retry at once
            try:
                [(is_busy, frames, copied)] = self.run(f"PRAGMA wal_checkpoint({how})")
                is_complete = not is_busy and copied == frames
                self._room = os.fstat(self.wal.descriptor).st_size  # SQLite cuts the file to its size
            except Outage as outage:
                if isinstance(outage.__cause__, apsw.IOError):  # which may have been a sync of commits that we owe
                    self.wal.fail(outage.message)
            if stamp is not None:
                self._try_to_write(self._end_stamping, stamp, is_complete)

    # SQLite applies any log to any main file. So each of its checkpoints brings a new stamp into the main file, and the
    # log lists those that it can follow. The main file also gets the bit `NEEDS_LOG`, and the next commit clears that
    # in the log. So the bit shows if the log is deleted, and not if another program has checkpointed it.

    def _stamp(self, *, needs_log: bool) -> int | None:
        """Commits a new stamp and gives it, or gives None if the disk takes no commit."""
        stamp = int.from_bytes(os.urandom(4)) >> 2

        def put() -> None:
            self.run(STAMPS_TABLE)
            if not accepted_stamps(self.run, "store"):
                self.run("INSERT INTO stamps SELECT 'store', application_id >> 1, 0 FROM pragma_application_id")
            self.run(
                f"INSERT INTO stamps SELECT 'store', ?, page_count * {STORE_PAGE_SIZE} FROM pragma_page_count", stamp
            )
            self._db.run(f"PRAGMA application_id = {stamp << 1 | NEEDS_LOG * needs_log}", again=False)

        return stamp if self._try_to_write(put) else None

    def _end_stamping(self, stamp: int, is_in_main_file: bool) -> None:
        self._db.run(f"PRAGMA application_id = {stamp << 1}", again=False)
        if is_in_main_file:
            self.run("DELETE FROM stamps WHERE part = 'store' AND stamp <> ?", stamp)

    def _try_to_write(self, work: Callable[[*Ts], object], *args: *Ts) -> bool:
        """A commit that nobody waits for, and that sets off no checkpoint. Says whether it succeeded."""
        if self.wal.failure:
            return False
        try:
            self._in_transaction(work, *args)
        except Outage:
            return False
        finally:
            self._db.rollback()
        return True

    def accept_app_stamps(self, *stamps: str) -> None:
        """Lets app.db have these stamps and no other. With none, the store knows of no app.db."""

        def put() -> None:
            self.run(f"{STAMPS_TABLE}; DELETE FROM stamps WHERE part = 'app'")
            self._db.run_many("INSERT INTO stamps VALUES ('app', ?, 0)", [(stamp,) for stamp in stamps])

        self.write(put)

    def note_damage(self, name: str, cause: str | None) -> None:
        """It is stored too, since a start would not find by itself what lies deep in a file."""

        def put() -> None:
            self.run("CREATE TABLE IF NOT EXISTS damage (name TEXT PRIMARY KEY, cause) WITHOUT ROWID")
            self.run("DELETE FROM damage WHERE name = ?", name)
            self.run("INSERT INTO damage SELECT ?1, ?2 WHERE ?2 NOT NULL", name, cause)

        if self.damage.get(name) != cause:
            with self.lock, contextlib.suppress(Outage):
                if cause:
                    self.damage[name] = cause
                else:
                    self.damage.pop(name, None)
                self.write(put, awaited=False)

    @contextlib.contextmanager
    def snapshot_for_copy(self) -> Iterator[Snapshot]:
        """The checkpointer's. The log cannot start over while it lasts."""
        try:
            self._copy_has_ended.clear()
            with self.snapshot() as snapshot:
                yield snapshot
        finally:
            self._copy_has_ended.set()

    def throttle(self) -> None:
        """Has a huge step wait for a copy to end, since emptying a log that has grown long would delay every commit."""
        if self._frames > 4 * _WAL_FRAMES:
            self._copy_has_ended.wait(1)

    def see_all(self, lease: Lease) -> None:
        """Notes that a lease may have read any commit so far."""
        with self.lock:
            lease.see(self.wal, self.wal.commits)

    def sync(self) -> None:
        with self.lock:
            wal, commit = self.wal, self.wal.commits
        wal.sync(commit)

    def _sync_soon(self) -> None:
        """Syncs the commits that nobody waits for. Most are synced by a caller while this sleeps."""
        while not self.stopped and self._unsynced.wait():
            self._unsynced.clear()
            wal, commit = self.wal, self.wal.commits
            time.sleep(0.004)
            with contextlib.suppress(Outage):  # the store's next user hears of it
                wal.sync(commit)

    def reopen(self) -> bool:
        """Reopens the store from what the disk has, after a failed sync. Gives False if there is no failure to mend."""
        with self.lock:
            self.check_running()
            if not self.wal.failure:
                return False
            if self.wal.is_replaced or self.folder.is_lost():
                self._refuse()
            self._disconnect(checkpoint=False)
            self._open()
            self._stamp(needs_log=False)
            try:
                if self.run("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:  # it writes again what the sync may have lost
                    raise Outage("StorageError", f"{self.path} cannot be mended while it is being read.")
            except Outage as outage:
                self.wal.fail(outage.message)
                raise
            return True

    def _disconnect(self, *, checkpoint: bool) -> None:
        self._readers.close()
        self.wal.close(self._db, checkpoint=checkpoint)

    def close(self, *, clean: bool = True) -> None:
        """Unless it is `clean`, the files are left as a dead process leaves them."""
        with self.lock:
            if not self.stopped:
                try:
                    clean = clean and self._stamp(needs_log=False) is not None
                finally:
                    self.stopped = "The worker has stopped."
                    self._unsynced.set()
                    self._disconnect(checkpoint=clean)

    def forked(self, reason: str) -> None:
        """Stops in a forked child, where the lock may be held by a thread that the child does not have."""
        self.stopped, self.lock = reason, threading.RLock()
        self.wal.forked()

    # Pages. These run inside `write`.

    def new_layer(self, number: int | None) -> int:
        self._last_layer += 1  # no id is used twice, even if its row is lost, since a step may still have it
        self.run("INSERT INTO layers VALUES (?, ?)", self._last_layer, number)
        return self._last_layer

    def put_pages(self, layer: int, pages: dict[int, bytes]) -> None:
        sql, first = "INSERT INTO pages VALUES (?1, ?2) ON CONFLICT DO UPDATE SET data = ?2", layer << PAGE_BITS
        self._db.run_many(sql, [(first + page, data) for page, data in pages.items()])

    def has_row_for(self, number: int, pages: dict[int, bytes]) -> bool:
        """Whether `pages` is a single page that already has a row, so that writing it needs no new room."""
        return len(pages) == 1 and number in self._top_layers and pages.keys() <= self.backlogs[number].changed

    def commit_pages(self, number: int, pages: dict[int, bytes], staged: tuple[int, set[int]] | None) -> None:
        """Makes these an object's pages, along with those that its step has `staged` in a layer of its own."""
        backlog = self.backlogs.pop(number, None) or Backlog()
        self.backlogs[number] = backlog  # so that they stay in the order of their last write
        backlog.changed.update(pages, staged[1] if staged else ())
        backlog.is_copied, backlog.at = False, time.monotonic()
        if staged:
            self.run("UPDATE layers SET object = ? WHERE id = ?", number, staged[0])
            self._top_layers[number] = staged[0]
        elif number not in self._top_layers:
            [(layer,)] = self.run("SELECT max(id) FROM layers WHERE object = ?", number)
            self._top_layers[number] = layer or self.new_layer(number)
        self.put_pages(self._top_layers[number], pages)

    def drop_layer(self, layer: int, number: int | None) -> None:
        self.run("DELETE FROM layers WHERE id = ?", layer)
        self._top_layers.pop(number or 0, None)

    def forget_pages(self, number: int) -> None:
        """For an object that has no layer any more."""
        self.backlogs.pop(number, None)
        self._top_layers.pop(number, None)


# ==== src/melee/_storage/jobs.py ======================================================================================
# Jobs, and the statements that rename and delete their objects.
#
# A job is a row of the store, in one of the three queues of the object whose turn it needs:
#
#     own        its timers, its delayed messages, and the messages that it sent itself. A call waits for those due
#     inbox      messages and replies from other objects. A call does not wait for them, and may come between two
#     operation  its operations under way
#
# A message is inserted by its sender's commit and deleted by its receiver's, and that is all of "exactly once".

# Two special due times. `AT_ONCE` jobs run in order of arrival, after the `FIRST` job, which suspended their object.
AT_ONCE, FIRST = -(2.0**60), -(2.0**61)
ON_TIMER = "on_timer"  # the method of a timer that names none, and so also its key
IN_ORDER = "ORDER BY due, kind DESC, seq"
SET_TIMER = """REPLACE INTO jobs (seq, object, queue, kind, key, due, cause, body)
    VALUES (?2, ?1, 'own', 'timer', ?3, ?4, ?5, ?6)"""
CANCEL_TIMER = "DELETE FROM jobs WHERE (object, kind, key) = (?1, 'timer', ?2)"
TIMERS = f"WHERE (object, queue, +kind) = (?1, 'own', 'timer') {IN_ORDER} LIMIT ?2"
# The first test spares an object with no timer a walk through its delayed messages.
TIMER_AT = f"""CASE WHEN EXISTS (SELECT 1 FROM jobs WHERE (object, kind) = (name, 'timer') AND key NOT NULL)
    THEN (SELECT coalesce(body ->> 'due', due) FROM jobs
        WHERE (object, queue, +kind) = (name, 'own', 'timer') {IN_ORDER} LIMIT 1) END"""
FIRST_DUE = "SELECT min(due) FROM jobs WHERE object = ?1 AND queue = 'own'"
FAILING_TIMERS = "jobs INDEXED BY jobs_failing WHERE cause NOT NULL AND kind = 'timer'"
STATUS = f"""CASE WHEN suspension NOT NULL THEN 'suspended'
    WHEN EXISTS (SELECT 1 FROM {FAILING_TIMERS} AND object = name) THEN 'failing'
    ELSE 'ok' END"""


# The keys of a job's body:
#
#     a timer       method, args. If it repeats: every and first, or cron and tz; and since, when its time was set.
#                   failures, while it is failing; due, while it is kept first in line
#     a message     method, args, create, sender, and ready, which is when it could first run. In place of create and
#                   sender, a `then` has the reply or unknown that it reports. From `melee.send`: request_id, keep, and
#                   its receipt and fingerprint
#     an operation  operation, args, then, failed, ready, and uid, which is its idempotency key. runs and failures,
#                   two counts; since, when it last failed; run, the start of the worker that has it; begun and
#                   restored, which are flags
class Job(NamedTuple):
    seq: int | None  # its place in line. A message of `melee.send` is not stored, and has none
    object: str
    queue: Literal["own", "inbox", "operation"]
    kind: Literal["timer", "message", "operation"]
    due: float
    key: str | None = None
    sender: str | None = None  # the object that sent a message
    receiver: str | None = None  # of a delayed message to another object, which its sender keeps until it is due
    reply_to: str | None = None  # the sender's `then`
    cause: str | None = None  # why the last try failed
    body: AnyDict = {}

    @property
    def is_inbound(self) -> bool:
        return "receipt" in self.body or self.sender not in (None, self.object)

    @property
    def method(self) -> str:
        return str(self.body.get("method", ON_TIMER))

    def timer_facts(self) -> AnyDict:
        """A timer as users see it. If it suspended its object, `due` is `FIRST` and the real time is in its body."""
        body = self.body
        facts = {"key": self.key, "method": self.method, "args": body.get("args", []), "at": body.get("due", self.due)}
        return facts | {name: body.get(name) for name in ("every", "cron", "tz")}


def job_from(row: Sequence[Any]) -> Job:
    return Job._make((*row[:-1], loads(row[-1])[0]))


def select_jobs(run: Callable[..., list[Any]], where: str, *params: Any) -> list[Job]:
    return list(map(job_from, run(f"SELECT * FROM jobs {where}", *params)))


def jobs_suspended_on(run: Callable[..., list[Any]], name: str) -> list[Job]:
    """The timer or message that an object is suspended on, if it is on one."""
    return select_jobs(run, "WHERE (object, queue, due) = (?, 'own', ?)", name, FIRST)


class Task(NamedTuple):
    """What the agenda hands out. Its subject is a name, a job's `seq` or a feed, as `Runner` expects for its kind."""

    kind: Literal[
        "own", "inbox", "retry", "operation", "feed", "topic", "consumer", "projections", "plan", "clock", "sweep"
    ]
    subject: Any = None


def forget_objects(objects: str, jobs: str) -> list[str]:
    """The statements that delete some objects, given as conditions. What others have sent them stays."""
    return [
        f"UPDATE moves SET target = NULL WHERE target IN (SELECT file_of(name) FROM objects WHERE {objects})",
        f"INSERT OR IGNORE INTO moves SELECT file_of(name), NULL FROM objects WHERE {objects}",
        f"UPDATE layers SET object = NULL WHERE object IN (SELECT number FROM objects WHERE {objects})",
        f"DELETE FROM objects WHERE {objects}",
        f"UPDATE jobs SET queue = 'inbox', due = {AT_ONCE} WHERE {jobs} AND queue = 'own' AND sender <> object",
        f"DELETE FROM jobs WHERE {jobs} AND receiver IS NULL AND (sender <> object) IS NOT TRUE",
    ]


def rename_class(store: Store, old: str, new: str, clashes: list[str]) -> None:
    """Runs inside `write`. An object that clashes keeps its name, and loses only the messages from others."""
    columns = "name", "object", "sender"
    to = {column: f"?3 || {sql_tail(column, '?4')}" for column in columns}
    goes = {each: f"{each} BETWEEN ?1 AND ?2 AND {each} NOT IN (SELECT value FROM json_each(?5))" for each in columns}
    files = f"(SELECT file_of(name) AS old, file_of({to['name']}) AS new FROM objects WHERE {goes['name']})"
    for sql in (
        f"INSERT OR IGNORE INTO moves SELECT * FROM {files} WHERE NOT EXISTS (SELECT 1 FROM moves WHERE target = old)",
        f"UPDATE moves SET target = new FROM {files} WHERE target = old",
        f"UPDATE objects SET name = {to['name']}, class = ?3 WHERE {goes['name']}",
        f"UPDATE OR IGNORE receipts SET object = {to['object']} WHERE {goes['object']}",
        f"UPDATE jobs SET sender = {to['sender']} WHERE {goes['sender']} AND sender <> object",
        f"UPDATE jobs SET sender = {to['sender']} WHERE {goes['object']} AND sender = object",
        f"UPDATE jobs SET object = {to['object']} WHERE {goes['object']}",
    ):
        store.run(sql, *names_in(old), new, old, dumps(clashes))
    sql = f"UPDATE jobs SET object = {to['object']} WHERE object BETWEEN ?1 AND ?2 AND queue = 'inbox'"
    store.run(f"{sql} AND sender NOT NULL", *names_in(old), new, old)
    store.run("DELETE FROM moves WHERE path = target")


def reset_class(store: Store, class_name: str | None, files: list[str]) -> int:
    """Runs inside `write`, and gives the number of objects. `files` may have some that the store does not know."""
    bounds = names_in(class_name)
    [(count,)] = store.run("SELECT count(*) FROM objects WHERE name BETWEEN ? AND ?", *bounds)
    for sql in (
        *forget_objects("name BETWEEN ?1 AND ?2", "object BETWEEN ?1 AND ?2"),
        "DELETE FROM jobs WHERE sender BETWEEN ?1 AND ?2 AND sender <> object",
        "DELETE FROM jobs WHERE object BETWEEN ?1 AND ?2 AND receiver NOT NULL",
        "DELETE FROM receipts WHERE object BETWEEN ?1 AND ?2",
    ):
        store.run(sql, *bounds)
    for path in files:
        store.run("INSERT OR IGNORE INTO moves VALUES (?, NULL)", path.removeprefix(store.folder / ""))
    if class_name is None:
        store.run("DELETE FROM log; DROP TABLE IF EXISTS settings")
    return int(count)


# ==== src/melee/_storage/object_files.py ==============================================================================
# Finds an object's file, and tells whether it is the one that the store's pages belong on.
#
# It goes by the file's size and stamp, which pages.py explains, and never changes the file.

_STAMP_STRIDE = 4096  # between the stamps of two copies, so that an edit by SQLite, which adds one, gives neither

_IN_CONNECTION, ON_DISK = b"\1\1", b"\3\1"  # a header's write and read versions. Neither needs a log beside it
LOST_FILE = (
    "Put the right one back, accept it with `melee reindex --from-files` if it can be read, "
    "or destroy the object with `melee objects CLASS ID --destroy`."
)


@seen_by_users
class WrongFile(Damaged):
    """An object's file is not the one that the store's pages belong on."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"{path} {problem}. {LOST_FILE} To edit by hand, use `melee sql --write`.")


class FileState(NamedTuple):
    """What the store knows of an object's file."""

    name: str
    page_size: int
    stamp: int | None  # None until the file is first synced. Until then the store has all of its pages
    size: int | None
    copies: int
    number: int
    created_at: float

    def stamp_of(self, copy: int) -> int:
        first = binascii.crc32(b"%d %r %r" % (self.number, self.created_at, self.stamp))
        return (first + copy * _STAMP_STRIDE) % 2**32

    def verify(self, path: str, descriptor: int | None) -> None:
        header = os.pread(descriptor, 100, 0) if descriptor is not None else b""
        if self.stamp is None and not any(header):  # a crash may have come before its first copy was whole
            return
        if descriptor is None:
            raise WrongFile(path, "is missing")
        stamp, size = int.from_bytes(header[24:28]), os.fstat(descriptor).st_size
        copy, rest = divmod((stamp - self.stamp_of(0)) % 2**32, _STAMP_STRIDE)
        is_ours = stamp == self.stamp or (
            not rest and (0 < copy <= self.copies or self.copies * _STAMP_STRIDE >= 2**32)
        )
        fits = size >= (self.size or 0) if self.copies else size == self.size
        if not (header.startswith(b"SQLite format 3\0") and is_ours and fits):
            raise WrongFile(path, "is not as melee left it: it is older, newer, edited or damaged")


def file_states(run: Callable[..., list[Any]], where: str, *params: Any) -> list[FileState]:
    return list(map(FileState._make, run(f"SELECT {', '.join(FileState._fields)} FROM objects {where}", *params)))


def with_header(page: bytes | bytearray, stamp: bytes, versions: bytes = _IN_CONNECTION) -> bytes:
    """A file's first page with a stamp."""
    return b"".join([page[:18], versions, page[20:24], stamp, page[28:92], stamp, page[96:]])


def find_file(store: StoreView, name: str) -> tuple[str, int | None]:
    """An object's file: its path, and a descriptor if it is there. During a rename it may be at its former place."""
    former = store.run("SELECT path FROM moves WHERE target = ?", own := file_of(name))
    for place in [*(place for (place,) in former), own]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return store.folder / place, os.open(store.folder / place, os.O_RDONLY)
    return store.folder / own, None


def verify_file(store: StoreView, state: FileState) -> None:
    """Raises `WrongFile` unless an object's file has a stamp and a size that the store accepts."""
    path, descriptor = find_file(store, state.name)
    try:
        state.verify(path, descriptor)
    except WrongFile:
        if not _is_to_be_moved(store, state):
            raise
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _is_to_be_moved(store: StoreView, state: FileState) -> bool:
    """Whether a new object's place may still hold the file of an earlier one, which was destroyed or renamed."""
    if state.stamp is not None or state.copies:
        return False
    path = file_of(state.name)
    # The checkpointer takes a file away and then deletes its row in `moves`, so the file is looked for last.
    return bool(store.run("SELECT 1 FROM moves WHERE path = ?", path)) or not store.folder.exists(store.folder / path)


# ==== src/melee/_storage/effects.py ===================================================================================
# What a step does beside writing to its own database: timers, messages, operations, entries and sends.
#
# Nothing here changes the store before the step commits, so dropping the effects undoes them all.


def _dropping_operation(action: str, key: str) -> Defect:
    return Defect(
        f"{action} would drop the operation under {key!r} before its completion. "
        "Wait for its `then`; self.outbox.pending() says what is under way."
    )


class Effects:
    """What a step does beside writing to its database, as statements that its commit runs in the store.

    In each, ?1 is the object's name. That is bound at the commit, since its class may be renamed meanwhile.
    """

    def __init__(self, store: StoreView) -> None:
        self._store = store
        self.on_job: Callable[[int, Job | None], None] | None = None  # the timeline's
        self._spool: BinaryIO | None = None
        self.clear()

    def clear(self) -> None:
        if self._spool:
            self._spool.close()
        self.statements: list[tuple[str, tuple[Any, ...]]] = []
        self.columns: AnyDict = {}  # of the object's row, as the commit leaves them
        self.tasks: list[Task] = []  # that are due once it has committed
        self.sends: list[Send] = []  # to its clients. These go to `Broadcaster`, and are not stored
        self.closed: list[Stream] = []  # the clients that those sends close
        self.joined: Member | None = None  # the client that it lets in
        self.expires: float | None = None  # of the receipt that it stores
        self.destroys = False
        self._keys: list[tuple[int, str, str | None]] = []  # a place in `statements`, a key, and its job's kind if any
        self._latest: dict[str, str | None] = {}  # the last of those for each key, in the order of their use
        self._size, self._spool = 0, None

    def apply(self, run: Callable[..., list[Any]], name: str) -> None:
        for sql, params in self.statements:
            run(sql, name, *([each() if callable(each) else each for each in params] if self._spool else params))

    def _add(self, sql: str, *params: Any) -> None:
        self.statements.append((sql, params))

    def _spooled(self, text: str) -> str | Callable[[], str]:
        """Gives the text, or past a few megabytes in one step a function that reads it back from a temporary file."""
        self._size += len(text)
        if self._size < 2**23:
            return text
        with disk_errors(self._store.folder.path):
            spool = self._spool = self._spool or tempfile.TemporaryFile(dir=self._store.folder.path)
            size, start = len(text), spool.tell()
            spool.write(text.encode())
            spool.flush()
        return lambda: os.pread(spool.fileno(), size, start).decode()

    def mark(self) -> tuple[int, int, int]:
        return len(self.statements), len(self.sends), len(self.closed)

    def undo_to(self, mark: tuple[int, int, int]) -> None:
        """Takes back all that came after a mark. A task that is left over does no harm."""
        count = mark[0]
        del self.statements[count:], self.sends[mark[1] :], self.closed[mark[2] :]
        if self._keys and self._keys[-1][0] >= count:
            uses, self._keys, self._latest = self._keys, [], {}
            for use in [use for use in uses if use[0] < count]:
                self._note_key(*use)

    # Jobs

    def _new_seq(self, follows: Job | None = None) -> int:
        """The number of a new job. Its cause is the job that it `follows`, or else the running step."""
        seq = next(self._store.serial)
        if self.on_job:
            self.on_job(seq, follows)
        return seq

    def _note_key(self, place: int, key: str, kind: str | None) -> None:
        self._keys.append((place, key, kind))
        self._latest.pop(key, None)
        self._latest[key] = kind

    def _stored_keys(self, name: str, where: str, *params: Any) -> dict[str, str]:
        sql = f"SELECT seq, key, kind FROM jobs INDEXED BY jobs_by_key WHERE object = ? AND key NOT NULL AND {where}"
        return {key: kind for _, key, kind in sorted(self._store.run(sql, name, *params)) if key not in self._latest}

    def keys(self, name: str) -> list[str]:
        """The keys of the delayed messages and operations, oldest first."""
        return [*self._stored_keys(name, "kind IN ('message', 'operation')"), *filter(self._latest.get, self._latest)]

    def free(self, name: str, key: str, action: str) -> bool:
        """Drops the delayed message under a key, and says whether there was one."""
        stored = self._stored_keys(name, "kind IN ('message', 'operation') AND key = ?", key)
        kind = stored.get(key) or self._latest.get(key)
        if kind == "operation":
            raise _dropping_operation(action, key)
        if kind:
            self._note_key(len(self.statements), key, None)
            self._add("DELETE FROM jobs WHERE (object, kind, key) = (?1, 'message', ?2)", key)
        return bool(kind)

    def refuse_dropping_operation(self, name: str, action: str) -> None:
        for key, kind in (self._stored_keys(name, "kind = 'operation'") | self._latest).items():
            if kind == "operation":
                raise _dropping_operation(action, key)

    def add(self, job: Job, encode: Callable[[Any], str] = dumps, follows: Job | None = None) -> None:
        """Stores a job of this object's, in place of any that has its place or its key. `encode` may limit its size."""
        body = encode(job.body)
        if job.key is not None:
            self._note_key(len(self.statements), job.key, job.kind)
        seq = job.seq or self._new_seq(follows)
        sql = "REPLACE INTO jobs VALUES (?2, ?1, ?3, ?4, ?5, ?6, iif(?7, ?1, NULL), ?8, ?9, ?10, ?11)"
        self._add(sql, seq, job.queue, job.kind, job.due, job.key, bool(job.sender), *job[7:10], self._spooled(body))
        if job.kind == "operation" and job.seq is None:
            self.tasks.append(Task("operation", seq))

    def set_timer(self, key: str | None, due: float, body: AnyDict, cause: str | None = None) -> None:
        self._add(SET_TIMER, self._new_seq(), key, due, cause, self._spooled(encode_value(body)))

    def cancel_timer(self, key: str | None) -> None:
        self._add(CANCEL_TIMER, key)

    def timers(self, name: str) -> list[AnyDict]:
        """The object's timers as this step has left them so far, soonest first."""
        timers = {job.key: job for job in select_jobs(self._store.run, TIMERS, name, -1)}
        for sql, params in self.statements:
            if sql is CANCEL_TIMER:
                timers.pop(params[0], None)
            elif sql is SET_TIMER:
                seq, key, due, _, body = params
                body = json.loads(body() if callable(body) else body)
                timers[key] = Job(seq, name, "own", "timer", due, key, body=body)
        return [job.timer_facts() for job in sorted(timers.values(), key=lambda job: (job.due, job.seq))]

    def remove(self, job: Job) -> None:
        """Drops a message or an operation."""
        if job.key is not None:
            self._note_key(len(self.statements), job.key, None)
        if job.seq is not None:
            self._add("DELETE FROM jobs WHERE seq = ?2", job.seq)

    def report(self, operation: Job, role: Literal["then", "failed"], *first: Any, **lead: Any) -> None:
        """Leaves the object a message for the `then` or `failed` of an operation, if it has one."""
        if method := operation.body[role]:
            body = {"method": method, "args": [*first, *operation.body["args"]], **lead}
            self.add(Job(None, "", "own", "message", AT_ONCE, body=body), follows=operation)

    def send(self, receiver: str, reply_to: str | None, body: AnyDict) -> None:
        sql = f"""INSERT INTO jobs (seq, object, queue, kind, due, sender, reply_to, body)
            VALUES (?2, current_name(?3), 'inbox', 'message', {AT_ONCE}, ?1, ?4, ?5)"""
        self._add(sql, self._new_seq(), receiver, reply_to, self._spooled(encode_value(body)))
        self.tasks.append(Task("inbox", receiver))

    def forward(self, job: Job) -> None:
        """Moves a delayed message that is due to the end of its receiver's inbox."""
        moved = f"(?2, current_name(receiver), 'inbox', {AT_ONCE}, NULL, NULL, NULL)"
        sql = f"UPDATE jobs SET (seq, object, queue, due, key, receiver, cause) = {moved} WHERE seq = ?3"
        self._add(sql, self._new_seq(job), job.seq)
        self.tasks.append(Task("inbox", job.receiver))

    def put_first(self, job: Job, time: float) -> None:
        """Keeps the job that the object is suspended on, ahead of all its others."""
        if job.kind == "timer":
            sql = "UPDATE jobs SET due = ?2, body = ?4 WHERE seq = ?3"
            self._add(sql, FIRST, job.seq, dumps({"due": min(job.due, time)} | job.body))
        elif job.seq is None:
            self.add(job._replace(due=FIRST))
        else:
            self._add("UPDATE jobs SET queue = 'own', due = ?2, key = NULL WHERE seq = ?3", FIRST, job.seq)

    def reply(self, job: Job, reply: AnyDict, time: float) -> None:
        """Stores a message's reply: as a receipt for `melee.send`, and otherwise as a message to its `then`."""
        if "receipt" in job.body:
            self.expires = None if job.body["keep"] is None else time + job.body["keep"]
            self._add("DELETE FROM receipts WHERE object = ?1 AND expires <= ?2", time)
            row = job.body["receipt"], job.body["fingerprint"], self.expires, encode_value(reply)
            self._add("REPLACE INTO receipts VALUES (?1, ?2, ?3, ?4, ?5)", *row)
        elif job.reply_to:
            # It is made from the message's row, since the sender may have been destroyed or renamed meanwhile.
            sql = f"""INSERT INTO jobs (seq, object, queue, kind, due, body)
                SELECT ?2, sender, iif(sender = object, 'own', 'inbox'), 'message', {AT_ONCE}, ?3
                FROM jobs WHERE seq = ?4 AND reply_to NOT NULL"""
            body = encode_value({"method": job.reply_to, "args": [], "reply": reply, "ready": round(time, 3)})
            self.statements.insert(0, (sql, (self._new_seq(job), body, job.seq)))  # before that row is deleted
            if job.is_inbound:
                self.tasks.append(Task("inbox", job.sender))

    def publish(self, topic: str, value: str, time: float) -> None:
        self._add("INSERT INTO log VALUES (NULL, ?2, ?1, ?3, ?4)", topic, time, self._spooled(value))
        self.tasks.append(Task("topic", topic))

    def close(self, stream: Stream, how: Close) -> None:
        self.sends.append(([stream], how))
        self.closed.append(stream)

    # The object's row

    def create(self, number: int, page_size: int, time: float) -> None:
        sql = "INSERT INTO objects (number, name, class, created_at, page_size)"
        self._add(f"{sql} VALUES (?2, ?1, substr(?1, 1, instr(?1, '/') - 1), ?3, ?4)", number, time, page_size)
        self.columns["number"] = number

    def update(self, **columns: str | None) -> None:
        settings = ", ".join(f"{column} = ?{place}" for place, column in enumerate(columns, 2))
        self._add(f"UPDATE objects SET {settings} WHERE name = ?1", *columns.values())
        self.columns |= columns

    def destroy(self) -> None:
        """Deletes the object. Its receipts stay, and so do its messages to others, though no reply will reach it."""
        for sql in forget_objects("name = ?1", "object = ?1"):
            self._add(sql)
        self._add("INSERT OR IGNORE INTO moves VALUES (file_of(?1), NULL)")  # even one that the store does not know
        self._add("UPDATE jobs SET key = NULL, reply_to = NULL WHERE object = ?1 AND receiver NOT NULL")
        self._add("UPDATE jobs SET reply_to = NULL WHERE sender = ?1 AND sender <> object")
        self.columns, self.destroys = {"number": None, "suspension": None, "projection": None, "shape": ""}, True


# ==== src/melee/_storage/pages.py =====================================================================================
# An object's database, as pages in memory, in the store and in its file.
#
# An object's connection reads and writes through a VFS of ours. Its writes collect in a dict, which only a commit
# to the store makes real, so closing the connection undoes any step. A read tries the dict, the store, then the file.
#
# A wrong file is detected by its size, and by a *stamp* of ours in SQLite's change counter, in the header. The store
# has the stamp of the file as it was last synced, and the number of copies made to it since. Each copy has a new stamp.
#
# A file's header has a write version that SQLite does not know, so every other program opens it read-only.

PAGE_SIZE = 2048  # of a new object. Most are small, and each table and index takes a page
OBJECT_TABLES = f"""PRAGMA page_size = {PAGE_SIZE};
{MIGRATIONS_TABLE}
CREATE TABLE _melee_object (format, id, created_at);
CREATE TABLE _melee_values (key TEXT PRIMARY KEY, value TEXT);
"""
_STAGED_PAGES = 512  # that a step may hold in memory
_LARGE_FILE = 2**23  # bytes, from which a step's undo journal is kept on disk

SQLITE_LOCKS = (2**30, 512)  # the bytes that SQLite's readers and writers lock
# SQLite gives an empty page cache room for 20 pages at once, unless its limit is under 3. That would be over half of a
# small object's memory. So the first page is read under a limit of 2, and the cache then grows a page at a time.
_START_CACHE = "PRAGMA cache_size = 2; PRAGMA shrink_memory; PRAGMA schema_version; PRAGMA cache_size = -2000"
READ_PAGES = f"""SELECT at & {LAST_PAGE}, data FROM layers CROSS JOIN pages
    ON at BETWEEN (layers.id << {PAGE_BITS}) + ?2 AND (layers.id << {PAGE_BITS}) + ?3
    WHERE layers.object = ?1 ORDER BY layers.id"""


class _ObjectDatabase(Database):
    """An object's connection."""

    if_corrupt = LOST_FILE
    _earlier_changes: int | None = None  # the rows that it changed for other objects

    def forget_changes(self) -> None:
        """Has SQL's changes() and total_changes() start from 0, as on a new connection."""
        connection = self.connection
        if connection.changes():
            self.run("DELETE FROM _melee_values WHERE 0")
        if self._earlier_changes is None:  # only once, since it has every statement prepared anew
            connection.create_scalar_function("total_changes", cast(Any, self._own_changes), 0)
        self._earlier_changes = connection.total_changes()

    def _own_changes(self) -> int:
        return self.connection.total_changes() - (self._earlier_changes or 0)

    def _is_at_own_limit(self) -> bool:
        return True  # a full disk reaches this connection as an outage, from the store or from `_ScratchFile`


class _ScratchFile(apsw.VFSFile):
    """A temporary file of an object's connection, such as the journal that undoes a savepoint."""

    def __init__(self) -> None:
        how = apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_CREATE | apsw.SQLITE_OPEN_EXCLUSIVE
        super().__init__("unix", None, [how | apsw.SQLITE_OPEN_DELETEONCLOSE | apsw.SQLITE_OPEN_TEMP_JOURNAL, 0])

    def xWrite(self, data: Any, offset: int) -> None:
        try:
            super().xWrite(data, offset)
        except apsw.FullError as error:
            raise storage_error("A temporary file of SQLite's, where TMPDIR says", error) from error


class ObjectFile:
    """An object's database: `db`, and what SQLite takes for the file under it. One thread uses it at a time."""

    def __init__(self, store: StoreView, name: str, number: int, image: bytes = b"") -> None:
        """Opens a stored object's, or else starts a new one from an `image`."""
        self.store, self._run, self._is_snapshot = store, store.run, isinstance(store, Snapshot)
        self._staged: tuple[int, set[int]] | None = None  # a huge step's layer, and the pages in it
        self._descriptor: int | None = None  # it lasts for one visit, so loaded objects take no descriptors
        self._is_closed = self._is_large = False
        try:
            self._point_at(name, number, image)
            self.db = _ObjectDatabase(self.path, _page_vfs().connect(self))
            self.db.run(f"PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = MEMORY; {_START_CACHE}", again=False)
            self.choose_journal()
        except BaseException:
            self.close()
            raise

    # Parsing a schema and statements is most of the cost of a load, so a connection can pass from one object to another
    # with the same schema. To SQLite, it is as if another process had changed the file while it held no lock.

    def detach(self) -> bool:
        """Detaches from its object, and says whether it can be reused.

        It cannot after a pragma, or with a virtual table or the statistics of ANALYZE, which SQLite keeps in memory.
        """
        if self.db.has_own_state or self._is_large:
            return False
        self.db.forget_changes()
        self.db.run("PRAGMA locking_mode = NORMAL", again=False)
        self._former_schema = self._schema()  # SQLite drops its exclusive lock only at the end of a read
        self.end_visit()
        return "VIRTUAL" not in self._former_schema and "sqlite_stat" not in self._former_schema

    def reuse_for(self, name: str, number: int, image: bytes) -> bool:
        """Attaches to another object and gives True, or closes and gives False if that one's file is too different."""
        fits, page_size = False, self.page_size
        try:
            self._point_at(name, number, image, ((int.from_bytes(self._counter) + 1) % 2**32).to_bytes(4))
            self.db.path, self.db.last_id = self.path, 0
            if self.page_size == page_size and self.size <= _LARGE_FILE:
                self.db.run(f"PRAGMA locking_mode = EXCLUSIVE; {_START_CACHE}", again=False)
                fits = self._schema() == self._former_schema
        finally:
            if not fits:
                self.close()
        return fits

    def _schema(self) -> str:
        return str(self.db.run("SELECT group_concat(rootpage || coalesce(sql, name)) FROM sqlite_schema")[0][0])

    def _point_at(self, name: str, number: int, image: bytes, counter: bytes = bytes(4)) -> None:
        self.name, self.number = name, number
        self.path, self._wal = self.store.folder.object_path(name), self.store.wal
        self._counter = counter  # SQLite's change counter as it last saw it. SQLite drops its cache if that changes
        self._dirty: dict[int, bytes] = {}
        self._recent: dict[int, bytes] = {}  # the last commit's, which a new object's first call is about to read
        self._forget_window()
        self._ahead = 8
        if image:
            self.page_size = PAGE_SIZE
            self._dirty = {at // PAGE_SIZE: image[at : at + PAGE_SIZE] for at in range(0, len(image), PAGE_SIZE)}
            self._first = self._dirty[0] = with_header(self._dirty[0], counter)
        else:
            self.page_size = self._open_file().page_size
            self._first = bytes(self.xRead(self.page_size, 0))
        self.size = int.from_bytes(self._first[28:32]) * self.page_size

    def _state(self) -> FileState:
        for state in file_states(self._run, "WHERE number = ?", self.number):
            return state
        raise Outage("StorageError", f"{self.path} was deleted while it was being read.")

    def _open_file(self) -> FileState:
        """Opens the file, if it has pages that the store lacks. It tries again if a checkpoint changed it meanwhile."""
        state = self._state()
        while True:
            try:
                with disk_errors(self.path):
                    self._open_as(state)
                return state
            except WrongFile as wrong:
                self._close_file()
                if state == (state := self._state()):
                    self.store.note_damage(state.name, wrong.message)
                    raise
            except BaseException:
                self._close_file()
                raise

    def _open_as(self, state: FileState) -> None:
        if state.stamp is None:  # the store has every page, and yet a wrong file in its place is damage
            return verify_file(self.store, state)
        self.path, self._descriptor = find_file(self.store, state.name)
        if self._is_snapshot and self._descriptor is not None:  # so that no newer pages are copied to it
            _wait_for_lock(self._descriptor, self.path)
        state.verify(self.path, self._descriptor)

    def _close_file(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _forget_window(self) -> None:
        self._window, self._start, self._end = memoryview(b""), 0, 0  # the stored pages that were read last, and where

    def _read(self, offset: int) -> None:
        """Fills the window with pages from `offset` on. It reads further ahead the longer the reads are sequential."""
        size, first = self.page_size, offset // self.page_size
        self._ahead = min(2 * self._ahead, 64) if 0 <= offset - self._end < 8 * size else 1
        # The store is read before the file, since a row that a checkpoint drops in between is in the file by then.
        rows = dict(self._run(READ_PAGES, self.number, first, first + self._ahead - 1))
        if self._staged:
            base, sql = self._staged[0] << PAGE_BITS, "SELECT at - ?, data FROM pages WHERE at BETWEEN ? AND ?"
            rows.update(self._run(sql, base, base + first, base + first + self._ahead - 1))
        if first not in rows and self._descriptor is None:
            self._open_file()
        # Without the file, the window ends where the rows do. SQLite does not write a page that it has never used.
        count = next(n for n in itertools.count(1) if first + n not in rows)
        count = count if self._descriptor is None else self._ahead
        window = bytearray(count * size)
        if self._descriptor is not None and len(rows) < count:
            try:
                os.preadv(self._descriptor, [window], first * size)
            except OSError as error:
                raise storage_error(self.path, error) from error
        for number in [number for number in rows if number < first + count]:
            window[(number - first) * size : (number - first + 1) * size] = rows[number]
        if first == 0:
            window[:size] = with_header(window[:size], self._counter)
        self._window, self._start, self._end = memoryview(window), first * size, (first + count) * size

    def _stage(self, store: Store) -> None:
        """Moves a huge step's pages out of memory, into a layer that is nobody's until the step commits."""
        store.throttle()
        with store.lock:
            if store.wal is not self._wal:
                raise Outage("StorageError", f"{store.path} was opened anew during the step, after a failed sync.")
            self._staged = layer, pages = self._staged or (store.write(store.new_layer, None, awaited=False), set())
            store.staging.add(layer)
            store.write(store.put_pages, layer, self._dirty, awaited=False)
        pages.update(self._dirty)
        self._dirty, self._recent = {}, {}
        self._forget_window()

    @property
    def has_writes(self) -> bool:
        return bool(self._dirty or self._staged)

    def rewrites_one_row(self, store: Store) -> bool:
        return not self._staged and store.has_row_for(self.number, self._dirty)

    def commit_to(self, store: Store) -> None:
        """Runs inside the store's transaction. `committed` follows if that succeeds."""
        store.commit_pages(self.number, self._dirty, self._staged)

    def committed(self) -> None:
        self._forget_window()
        self._recent, self._dirty = self._dirty, {}
        self._stop_staging()

    def _stop_staging(self) -> None:
        if self._staged:
            with self.store.lock:
                cast(Store, self.store).staging.discard(self._staged[0])
            self._staged = None

    def choose_journal(self) -> None:
        """The undo journal has each page that a step changes, so a large object's is kept on disk."""
        if self.size > _LARGE_FILE and not self._is_large:
            self.db.run("PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = OFF")
            self._is_large = True

    def end_visit(self) -> None:
        """Drops what is kept only during a visit: the pages that were read, and the file's descriptor."""
        if self._end or self._recent:
            self._recent = {}
            self._forget_window()
        if self._descriptor is not None and not self._is_snapshot:
            self._close_file()

    def close(self) -> None:
        self._is_closed = True
        if hasattr(self, "db"):
            self.db.close()
            if self.db.corruption:
                self.store.note_damage(self.name, self.db.corruption)
        self._close_file()
        self._stop_staging()

    # What SQLite calls

    def xRead(self, amount: int, offset: int) -> Any:
        if self._dirty or self._recent:
            number, start = divmod(offset, self.page_size)
            if page := self._dirty.get(number) or (number and self._recent.get(number)):
                return page[start : start + amount]
        if not self._start <= offset < self._end:
            self._read(offset)
        offset -= self._start
        return self._window[offset : offset + amount]

    def xWrite(self, data: bytes, offset: int) -> None:
        page = bytes(data)
        if self._is_closed:  # a rollback that nobody will read
            return
        if offset == 0:
            self._counter, former, self._first = page[24:28], self._first, page
            if page[28:92] == former[28:92] and page[100:] == former[100:] and 0 not in self._dirty:
                self._forget_window()
                return  # only the change counter differs, which is not worth a row in the store
        self._dirty[offset // self.page_size] = page
        if offset >= self.size:
            self.size = offset + self.page_size
        if len(self._dirty) > _STAGED_PAGES and isinstance(self.store, Store):
            self._stage(self.store)

    def xTruncate(self, size: int) -> None:
        self.size = size
        self._dirty = {number: page for number, page in self._dirty.items() if number * self.page_size < size}

    def xFileSize(self) -> int:
        return self.size

    def xSectorSize(self) -> int:
        return 512

    def xFileControl(self, *_: object) -> bool:
        return False

    def xLock(self, *_: object) -> int:
        return 0

    xUnlock = xSync = xClose = xCheckReservedLock = xDeviceCharacteristics = xLock


class _PageVfs(ClockVfs):
    """Gives SQLite an `ObjectFile` as a connection's main file. `_opening` carries that to `xOpen` on its thread."""

    _opening = threading.local()

    def connect(self, file: ObjectFile) -> apsw.Connection:
        self._opening.file = file
        try:
            return apsw.Connection("object", flags=apsw.SQLITE_OPEN_READWRITE, vfs=self.name)
        finally:
            del self._opening.file

    def xOpen(self, name: Any, flags: list[int]) -> Any:
        if flags[0] & apsw.SQLITE_OPEN_MAIN_DB:
            return self._opening.file
        return _ScratchFile()  # a journal too, since it is only there to undo a statement or a savepoint

    def xFullPathname(self, name: str) -> str:
        return name

    def xAccess(self, pathname: str, flags: int) -> bool:
        return False

    def xDelete(self, filename: str, syncdir: bool) -> None:
        pass


_page_vfs = functools.cache(lambda: _PageVfs("unix"))


def _wait_for_lock(descriptor: int, path: str) -> None:
    deadline = time.monotonic() + LOCK_MILLISECONDS / 1000
    while not lock_bytes(descriptor, fcntl.F_RDLCK, *SQLITE_LOCKS):
        if time.monotonic() > deadline:
            raise Outage("StorageError", f"{path} is locked by another process, or by a long checkpoint.")
        time.sleep(0.002)


def check_object_file(db: Database, id: str, *, deep: bool = False) -> None:
    """Raises unless a database is this object's. One of format 1 loses the tables whose rows went into the store.

    With `deep`, SQLite checks every page.
    """
    try:
        [(version, own_id)] = db.run("SELECT format, id FROM _melee_object")
    except (apsw.SQLError, ValueError) as error:
        raise WrongFile(db.path, f"is not an object's file: {error}") from error
    if own_id != id:
        raise WrongFile(db.path, "is another object's file")
    if deep and (corruption := db.damage()):
        raise WrongFile(db.path, f"is corrupt ({corruption})")
    if version == 1:
        db.write("DROP TABLE _melee_jobs; DROP TABLE _melee_receipts")
        db.write("UPDATE _melee_object SET format = ?, suspension = NULL, projection = NULL, shape = NULL", FORMAT)


@contextlib.contextmanager
def object_snapshot(store: Store, name: str, *, deep: bool = False) -> Iterator[tuple[Snapshot, Database | None]]:
    """The store and one object's database as of one moment, for which no step is waited for or held up."""
    for tries_left in reversed(range(5)):
        with store.snapshot() as snapshot, contextlib.ExitStack() as cleanup:
            db = None
            try:
                for (number,) in snapshot.run("SELECT number FROM objects WHERE name = ?", name):
                    db = cleanup.enter_context(contextlib.closing(ObjectFile(snapshot, name, number))).db
                    check_object_file(db, name.partition("/")[2], deep=deep)
            except WrongFile:
                if tries_left:  # a checkpoint may have come between the snapshot and the lock on the file
                    continue
                raise
            yield snapshot, db
            return


# ==== src/melee/_storage/checkpoints.py ===============================================================================
# Brings the objects' files up to date, which no answer waits for. A crash at any point here needs no recovery:
#
# 1. If the file is the right one, count the copy in the store, and sync the store. So no file is ever ahead
#    of it. A copy to a wrong file is never counted, or the count would in the end reach that file's stamp.
# 2. Copy the pages to the file, under the lock that SQLite's readers respect.
# 3. Later, when the object is idle or the store is large, do both again and sync the file. That *settles* it,
#    and only then are its rows dropped.

SYNC_BYTES = 2**25  # a long copy is synced in parts of this size, or a step's own sync would wait for all of it


class _Copy(NamedTuple):
    """One object whose pages are being copied to its file, and the layers that it had when that began."""

    state: FileState  # with this copy counted
    before: FileState
    backlog: Backlog
    layers: list[int]


def _undo_unfinished_edit(path: str) -> None:
    """Has SQLite roll back the journal of a program that died. Its next reader would do that over our newer pages."""
    with contextlib.suppress(apsw.Error), contextlib.closing(apsw.Connection(path, apsw.SQLITE_OPEN_READWRITE)) as file:
        file.execute("PRAGMA schema_version")


class Checkpointer:
    """The only writer of the objects' files. Its lock is held for all that it does."""

    _TICK = 0.2  # seconds between rounds, and so the shortest pause that counts as a quiet moment
    _IDLE = 5.0  # seconds without a write, after which a file is settled
    _MOST_OBJECTS = 6000  # with pages in the store. Past that, a busy server too has to keep up
    _MOST_PAGES = 256  # with more stored pages or unsynced copies than this, an object is settled even while in use

    def __init__(self, store: Store) -> None:
        self.store, self.folder = store, store.folder
        self._lock, self._stop = threading.RLock(), threading.Event()
        self._warned_at = -math.inf

    def start(self) -> None:
        threading.Thread(target=self._work, name="melee checkpoints", daemon=True).start()

    def _work(self) -> None:
        commits = 0
        while not self._stop.wait(self._TICK):
            is_busy = self.store.wal.commits - commits > 50
            with self._attempt():
                if not self._stop.is_set():
                    self._round(is_busy)
            commits = self.store.wal.commits

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        """A checkpoint that fails loses nothing, so it is only reported."""
        with self._lock:
            try:
                yield
            except Outage as outage:
                self._warn(outage)
            except apsw.Error as error:
                self._warn(storage_error(self.store.path, error))

    def _warn(self, outage: Outage) -> None:
        if not self.store.stopped and time.monotonic() > self._warned_at + 10:
            self._warned_at = time.monotonic()
            logger.warning("An object's file is behind, and its data stays in the store. %s", outage.message)

    def _round(self, is_busy: bool) -> None:
        """While the server is busy, it does only a little more than it must."""
        self._move_files()
        with self.store.lock:
            backlogs, moment = list(self.store.backlogs.items()), time.monotonic()
        ready = [(number, backlog) for number, backlog in backlogs if backlog.retry_at <= moment]
        excess = max(0, len(ready) - self._MOST_OBJECTS)
        behind = [number for number, backlog in ready[excess:] if not backlog.is_copied]
        idle = [number for number, backlog in ready[excess:] if backlog.is_copied and backlog.at < moment - self._IDLE]
        large = [number for number, backlog in ready[excess:] if len(backlog.changed) > self._MOST_PAGES]
        self._copy(list({*large, *behind[:16]}) if is_busy else behind, settle=False)
        self._copy([number for number, _ in ready[:excess]] + idle[: 8 if is_busy else 512], settle=True)
        self._collect(spare_pages=2048)

    def flush(self, *, settle: bool = False, only: Callable[[int, Backlog], bool] = lambda *_: True) -> None:
        """Brings the files up to date now."""
        with self._attempt():
            self._move_files()
            with self.store.lock:
                backlogs = [each for each in self.store.backlogs.items() if only(*each)]
            self._copy([number for number, backlog in backlogs if settle or not backlog.is_copied], settle=settle)
            if settle:
                self._collect(spare_pages=0)

    def flush_recent(self) -> None:
        """Copies only what this process has written. So in a sandbox, files that a crash left behind stay behind."""
        self.flush(only=lambda _, backlog: bool(backlog.changed))

    @contextlib.contextmanager
    def paused(self) -> Iterator[Callable[[], None]]:
        """Keeps the objects' files as they are. Long work calls what this gives, which raises if the worker stops."""

        def check() -> None:
            if self._stop.is_set():
                raise Outage("WorkerError", "The worker has stopped.")

        with self._lock:
            check()
            yield check

    def move_files(self) -> None:
        with self._attempt():
            self._move_files()

    def close(self, *, clean: bool) -> None:
        self._stop.set()
        with self._lock:
            if clean:
                self.flush(settle=True)

    @contextlib.contextmanager
    def deleting(self) -> Iterator[None]:
        """Stands around a deletion, and then gives its room back to the disk. A full disk has the reserve for that."""
        if is_full := self.folder.use_reserve():
            self.store.empty_wal()  # the log can then start over, in the room that it has
        try:
            yield
        finally:
            with self._attempt():
                self._move_files()
                if is_full:
                    self.store.empty_wal()
                    self._collect(spare_pages=0)
                    self.store.empty_wal("TRUNCATE")
                    self.folder.keep_reserve()

    def _move_files(self) -> None:
        """Deletes the files of destroyed objects, and then moves those of renamed ones, which may take their place."""
        for which in ("target IS NULL", "target NOT IN (SELECT path FROM moves)"):
            if moves := self.store.run(f"SELECT path, target FROM moves WHERE {which}"):
                self._sync_store()
                done = [move for move in moves if self._move(*move)]
                self.folder.sync_folders(self.folder / path for move in done for path in move if path)
                sql = "DELETE FROM moves WHERE path = ? AND target IS ?"
                if done:
                    self._in_slices(self.store.run(sql, *move) for move in done)

    def _move(self, path: str, target: str | None) -> bool:
        try:
            if target:
                self.folder.move(self.folder / path, self.folder / target)
            else:
                self.folder.remove(self.folder / path, settle=False)
        except Outage as outage:
            self._warn(outage)
            return False
        return True

    def _sync_store(self) -> None:
        self.store.sync()
        self.store.wal.verify()  # the data folder may have been replaced, and another's files must not be written

    def _copy(self, numbers: list[int], *, settle: bool) -> None:
        for start in range(0, len(numbers), 128):
            if not (right := self._with_right_files(numbers[start : start + 128])):
                continue
            with self.store.snapshot_for_copy() as snapshot, contextlib.ExitStack() as undo:
                with self.store.lock:
                    wal, copies = self.store.wal, self.store.write(self._count_copies, right, settle)
                    snapshot.run("SELECT 1 FROM moves LIMIT 1")  # the snapshot must be of this very moment
                    undo.callback(self._mark_behind, [each.state.number for each in copies])
                    for each in copies:
                        each.backlog.changed, each.backlog.is_copied = set(), True
                self._sync_store()
                sizes = {each.state: self._try_to_write(snapshot.db, each, settle) for each in copies}
                undo.pop_all()
            settled = [(each, size) for each in copies if (size := sizes[each.state])]
            new = [each.state.name for each, _ in settled if each.state.stamp is None]
            self.folder.sync_folders(map(self.folder.object_path, new))
            if settled:
                self._in_slices((step for each, size in settled for step in self._drop_settled(each, size)), wal)

    def _with_right_files(self, numbers: list[int]) -> list[int]:
        """Leaves out the objects whose files are wrong, or cannot be looked at."""
        refused = set()
        for state in file_states(self.store.run, "WHERE number IN (SELECT value FROM json_each(?))", dumps(numbers)):
            try:
                verify_file(self.store, state)
            except (OSError, WrongFile) as error:
                self._put_off(state, error)
                refused.add(state.number)
        return [number for number in numbers if number not in refused]

    def _count_copies(self, numbers: list[int], settle: bool) -> list[_Copy]:
        store, copies, listed = self.store, [], dumps(numbers)
        chosen = "WHERE number IN (SELECT value FROM json_each(?))"
        if store.run("SELECT 1 FROM moves LIMIT 1"):  # a file has to be in its place first
            chosen += " AND file_of(name) NOT IN (SELECT path FROM moves UNION SELECT coalesce(target, '') FROM moves)"
        before = {state.number: state for state in file_states(store.run, chosen, listed)}
        # A copy that is to last skips some stamps at random. Otherwise two folders that went on from one backup would
        # give different contents the same stamp.
        skipped = "random() & 4095" if settle else "0"
        store.run(f"UPDATE objects SET copies = copies + 1 + ({skipped}) {chosen}", listed)
        layers: dict[int, list[int]] = {number: [] for number in numbers}
        sql = "SELECT object, id FROM layers WHERE object IN (SELECT value FROM json_each(?)) ORDER BY id"
        for number, layer in store.run(sql, listed):
            layers[number].append(layer)
        for number in [number for number in numbers if not layers[number]]:  # it has been destroyed
            store.forget_pages(number)
        for state in file_states(store.run, chosen, listed):
            if layers[state.number]:
                copies.append(_Copy(state, before[state.number], store.backlogs[state.number], layers[state.number]))
        return copies

    def _mark_behind(self, numbers: list[int], wait: float = 0) -> None:
        with self.store.lock:
            for backlog in filter(None, map(self.store.backlogs.get, numbers)):
                backlog.is_copied, backlog.retry_at = False, time.monotonic() + wait

    def _put_off(self, state: FileState, error: OSError | Outage) -> None:
        self._mark_behind([state.number], wait=backoff(1))
        if state.name not in self.store.damage:
            path = self.folder.object_path(state.name)
            self._warn(error if isinstance(error, Outage) else storage_error(path, error))
        if isinstance(error, WrongFile):
            self.store.note_damage(state.name, error.message)

    def _try_to_write(self, db: Database, copy: _Copy, settle: bool) -> int | None:
        """Gives the file's size, if it was synced."""
        try:
            with self._locked_file(self.folder.object_path(copy.state.name), copy.before) as descriptor:
                count, size = self._write_pages(db, copy.state, descriptor)
                if os.fstat(descriptor).st_size > size:
                    self._shrink(copy.state, descriptor, size)
                if settle or max(count, copy.state.copies) > self._MOST_PAGES:
                    if self.folder.durable:
                        sync_descriptor(descriptor)
                    return os.fstat(descriptor).st_size
        except BlockingIOError:  # another process is reading it
            self._mark_behind([copy.state.number], wait=0.3)
        except (OSError, Outage) as error:
            self._put_off(copy.state, error)
        return None

    def _shrink(self, state: FileState, descriptor: int, size: int) -> None:
        """The store hears of it first, since it refuses a file that is shorter than it knows."""
        self.store.change("UPDATE objects SET size = min(size, ?) WHERE number = ?", size, state.number)
        self._sync_store()
        os.ftruncate(descriptor, size)

    @contextlib.contextmanager
    def _locked_file(self, path: str, state: FileState) -> Iterator[int]:
        if state.stamp is None:
            self.folder.make_folder(os.path.dirname(path))
        elif os.path.exists(f"{path}-journal"):
            _undo_unfinished_edit(path)
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT * (state.stamp is None), 0o644)
        except FileNotFoundError:
            raise WrongFile(path, "is missing") from None
        try:
            if not lock_bytes(descriptor, fcntl.F_WRLCK, *SQLITE_LOCKS):
                raise BlockingIOError
            state.verify(path, descriptor)
            if state.stamp is None:
                inherit_owner(path)
            yield descriptor
        finally:
            lock_bytes(descriptor, fcntl.F_UNLCK, *SQLITE_LOCKS)  # a forked child may share the descriptor
            os.close(descriptor)

    def _write_pages(self, db: Database, state: FileState, descriptor: int) -> tuple[int, int]:
        """Copies an object's rows, and gives their number and the size of its database. The new stamp goes first."""
        stamp, size, count = state.stamp_of(state.copies).to_bytes(4), state.page_size, 0
        header = os.pread(descriptor, 100, 0)
        if state.stamp is not None:
            write_at(descriptor, with_header(header, stamp, ON_DISK), 0)
        for _, latest in db.run(READ_PAGES, state.number, 0, 0):
            header = latest
        pages = int.from_bytes(header[28:32])  # rows beyond these are left from what was undone or vacuumed
        first, run = 0, list[bytes]()  # pages that follow each other are written in one call
        for page, data in db.stream(READ_PAGES, state.number, 0, pages - 1):
            if page != first + len(run) or len(run) == 512:
                write_at(descriptor, b"".join(run), first * size)
                first, run = page, []
            run.append(data if page else with_header(data, stamp, ON_DISK))
            count += 1
            if count * size % SYNC_BYTES == 0 and self.folder.durable:
                sync_descriptor(descriptor)
        write_at(descriptor, b"".join(run), first * size)
        return count, pages * size

    def _drop_settled(self, copy: _Copy, size: int) -> Iterator[None]:
        store, state = self.store, copy.state
        sql = "UPDATE objects SET stamp = ?, size = ?, copies = 0 WHERE number = ?"
        store.run(sql, state.stamp_of(state.copies), size, state.number)
        # The earliest goes first, or an older page would show through. Only the last can have had new pages since.
        for layer in copy.layers:
            yield from self._drop_rows(layer, copy.backlog if layer == copy.layers[-1] else Backlog(), state.number)
        if not copy.backlog.changed:
            store.forget_pages(state.number)

    def _drop_rows(self, layer: int, backlog: Backlog, number: int | None) -> Iterator[None]:
        """Deletes a layer, but for the pages that have changed since the copy."""
        store, first = self.store, layer << PAGE_BITS
        start, last = first, first + LAST_PAGE
        while found := store.run("SELECT at FROM pages WHERE at BETWEEN ? AND ? LIMIT 256", start, last):
            doomed = [at for (at,) in found if at - first not in backlog.changed]
            store.run("DELETE FROM pages WHERE at IN (SELECT value FROM json_each(?))", dumps(doomed))
            if len(found) < 256:
                break
            start = found[-1][0] + 1
            yield
        if not backlog.changed:
            store.drop_layer(layer, number)
        yield

    def _collect(self, spare_pages: int) -> None:
        """Deletes the garbage layers, and gives the store's free pages back to the disk."""
        store = self.store
        with store.lock:
            garbage = {layer for (layer,) in store.run("SELECT id FROM layers WHERE object IS NULL")} - store.staging
        if garbage:
            self._in_slices(step for layer in garbage for step in self._drop_rows(layer, Backlog(), None))
        if (free := store.run("PRAGMA freelist_count")[0][0] - spare_pages) > 0:
            self._in_slices(store.run("PRAGMA incremental_vacuum(8)") for _ in range(0, free, 8))

    def _in_slices(self, steps: Iterator[object], wal: Wal | None = None) -> None:
        """Takes steps in transactions of a few milliseconds each, so that other commits get in between."""
        wal = wal or self.store.wal

        def take_some() -> bool:
            if wal is not self.store.wal:
                raise Outage("StorageError", "The store was opened anew, and may have lost the earlier slices.")
            until = time.monotonic() + (0.004 if self.folder.free_bytes() > 2**24 else 0)  # a short log must hold it
            return any(time.monotonic() > until for _ in steps)

        while self.store.write(take_some):
            time.sleep(0.001)


# ==== src/melee/_storage/whole.py =====================================================================================
# Finds what is missing from a data folder, or does not belong in it.
#
# A data folder is *whole* when its parts are all there, and are of one moment. This is the one definition of that,
# which opening, `status`, `check`, a backup and a restore all ask. The store says what the other parts must be:
#
#     the store          is not corrupt, has its log if it needs one, and has a main file that this log can follow
#     app.db             is there if it ever was, is not corrupt, and has its own log and a stamp that the store accepts
#     an object's file   has a stamp and a size that the store accepts, and has not been found corrupt
#     any other file     does not stand in the place of an object that the store lacks
#
# Looking leaves a damaged part as it is, so a refusal lasts until an operator acts.

APP_DB = "app.db"  # its name among the damaged parts, where the others are objects
FURTHEST_CURSOR = "SELECT coalesce(max(position), 0) FROM _melee_cursors"
_LOG_END = "SELECT total(seq) FROM sqlite_sequence WHERE name = 'log'"
_SMALL_DATABASE = 2**22  # bytes, up to which every look checks each page. In a larger one, damage is found as it is met
FILES_EACH_SECOND = 250  # that a server looks at in the background
FILES_AT_ONCE = 5000  # that a server looks at for `status`
LOST_APP_DB = (
    "Put the right one back, put back a backup with `melee restore DIR`, "
    "or go on with what is there by `melee reindex --from-files`."
)


@seen_by_users
class LostStore(Error):
    """The store is missing or corrupt."""


@seen_by_users
class LostLog(LostStore):
    """The store's log is missing, or belongs to another moment. The store's main file may be sound."""


def has_lone_shm(folder: Folder, path: str) -> bool:
    """Whether a database's log has been deleted. SQLite makes the -shm after the -wal, and deletes it before."""
    log, index = f"{path}-wal", f"{path}-shm"
    # Another process may be opening the database just now, so the log is looked for again.
    return not folder.exists(log) and folder.exists(index) and not folder.exists(log)


def _refuse_corrupt(db: Database, *, deep: bool) -> None:
    if (deep or os.path.getsize(db.path) < _SMALL_DATABASE) and (corruption := db.damage()):
        raise apsw.CorruptError(corruption)


@contextlib.contextmanager
def _looking_at(folder: Folder, path: str, damaged: Callable[[str], Error]) -> Iterator[Database]:
    """Opens a database untouched, at one moment. If it proves corrupt, `damaged` makes the error from a sentence."""
    had_log = folder.exists(f"{path}-wal")
    try:
        with folder.open_untouched(path) as db:
            db.begin()
            yield db
    except (Outage, apsw.Error) as error:
        if is_transient(error) or isinstance(error, Damaged):
            raise
        if not had_log:  # SQLite has made these, and leaves them beside a corrupt file
            for suffix in ("-shm", "-wal"):
                Path(path + suffix).unlink(missing_ok=True)
        raise damaged(f"{path} is corrupt ({error.__cause__ or error}).") from None


# The store


def store_header(path: str) -> tuple[int, int]:
    """The application_id and the size that the store's main file gives for itself, without its log."""
    with disk_errors(path), open_descriptor(path) as descriptor:
        header = os.pread(descriptor, 100, 0)
    if not header.startswith(b"SQLite format 3\0"):
        return 0, 0
    return int.from_bytes(header[68:72]), int.from_bytes(header[28:32]) * STORE_PAGE_SIZE


def _is_used_log(path: str) -> bool:
    """Whether a file starts as a log does, and has room for a commit. No crash takes that from one that was synced."""
    with disk_errors(path), contextlib.suppress(FileNotFoundError), open_descriptor(path) as descriptor:
        return os.pread(descriptor, 3, 0) == b"\x37\x7f\x06" and os.fstat(descriptor).st_size > STORE_PAGE_SIZE
    return False


def refuse_lost_log(folder: Folder) -> None:
    """It must come before SQLite opens the store, which would make a new log."""
    path = folder / "store.sqlite"
    if has_lone_shm(folder, path) or (not _is_used_log(f"{path}-wal") and store_header(path)[0] & NEEDS_LOG):
        raise LostLog(
            f"{path}-wal is missing or has been wiped, and the latest changes may be gone with it. {LOST_STORE}"
        )


def refuse_lost_store(folder: Folder, *, deep: bool = False) -> None:
    """Raises `LostStore` unless the store is whole. This process must not have it open."""
    path = folder / "store.sqlite"
    if not folder.exists(path):
        raise LostStore(f"{path} is missing, and it holds the timers, messages and latest changes. {LOST_STORE}")
    refuse_lost_log(folder)
    application_id, stated_size = store_header(path)
    with _looking_at(folder, path, lambda problem: LostStore(f"{problem} {LOST_STORE}")) as db:
        refuse_newer(path, db.run("PRAGMA user_version")[0][0])
        accepted = accepted_stamps(db.run, "store") or {0: 0}
        if stated_size and application_id >> 1 not in accepted:
            raise LostLog(f"{path} and its -wal are of different moments. {LOST_STORE}")
        if os.path.getsize(path) < min(stated_size, *accepted.values()):
            raise apsw.CorruptError("it has been cut short")
        for table in ("objects", "jobs", "receipts", "log", "layers", "pages", "moves"):
            db.run(f"SELECT 1 FROM {table} LIMIT 1")
        _refuse_corrupt(db, deep=deep)


@contextlib.contextmanager
def store_from_outside(folder: Folder) -> Iterator[Snapshot]:
    """The store, for a process that need not own the folder. An owner has already seen that the store is whole."""
    try:
        if not folder.owner():
            refuse_lost_store(folder)
    except LostStore:
        if not folder.owner():  # or one has come meanwhile, and changed the files as they were being compared
            raise
    with folder.open_untouched(folder / "store.sqlite") as db:
        yield Snapshot(folder, db)


# app.db


class AppStamp(NamedTuple):
    """The row of `_melee_stamp` in app.db. A stamp starts with a count, so later ones sort after earlier ones."""

    stamp: str = ""
    in_main_file: str | None = None  # the stamp that its main file had when this one was written, if that is known

    @classmethod
    def of(cls, db: Database) -> Self:
        return next(map(cls._make, rows_if_made(db.run, "_melee_stamp")), cls())

    @classmethod
    def of_main_file(cls, path: str) -> str | None:
        """The stamp that app.sqlite has without its log. A checkpoint that is under way can make that unreadable."""
        flags = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
        with contextlib.suppress(apsw.Error, Outage, TypeError):
            connection = apsw.Connection(f"{Path(path).as_uri()}?immutable=1", flags)
            with contextlib.closing(Database(path, connection)) as db:
                return str(cls.of(db).stamp)
        return None

    def can_follow(self, main_file: str | None) -> bool:
        return main_file is None or self.in_main_file is None or self.in_main_file <= main_file <= self.stamp

    def next(self, main_file: str | None) -> AppStamp:
        is_behind = main_file is not None and main_file <= self.stamp  # just after a restore it may be ahead
        count = int(max(self.stamp, main_file or "")[:15] or 0) + 1
        return AppStamp(f"{count:015}-{os.urandom(6).hex()}", main_file if is_behind else None)

    def write_to(self, db: Database) -> None:
        db.run("CREATE TABLE IF NOT EXISTS _melee_stamp (stamp, in_main_file); DELETE FROM _melee_stamp")
        db.run("INSERT INTO _melee_stamp VALUES (?, ?)", *self)


class AppDbTerms(NamedTuple):
    """What the store asks of app.db."""

    stamps: frozenset[str]  # that it may have. There are none if the store has never known of an app.db
    log_end: float  # which no consumer can have read beyond
    was_corrupt: bool  # if so, every page has to be sound

    @classmethod
    def of(cls, run: Callable[..., list[Any]]) -> Self:
        was_corrupt = bool(rows_if_made(run, "damage", f"WHERE name = '{APP_DB}'"))
        return cls(frozenset(accepted_stamps(run, "app")), run(_LOG_END)[0][0], was_corrupt)

    def accepts(self, stamp: AppStamp) -> bool:
        return stamp.stamp in (self.stamps or {""})

    @classmethod
    def of_folder(cls, folder: Folder) -> Self | None:
        """For a process that does not own the folder. None while there is no store to ask."""
        if folder.check_format() != FORMAT or folder.exists(folder / RESTORE_PLAN):
            return None
        with store_from_outside(folder) as store:
            return cls.of(store.run)


def _lost_app_db(problem: str) -> Damaged:
    return Damaged(f"{problem} {LOST_APP_DB}")


def refuse_lost_app_db(folder: Folder, terms: Callable[[], AppDbTerms | None], *, deep: bool = False) -> None:
    """Raises `Damaged` unless app.db is whole. It looks again if the owner changed the store's terms meanwhile."""
    asked = terms()
    while True:
        try:
            return _compare_app_db(folder, asked, terms, deep)
        except Damaged:
            before, asked = asked, terms()
            if (before and before.stamps) == (asked and asked.stamps):
                raise


def _compare_app_db(
    folder: Folder, asked: AppDbTerms | None, terms: Callable[[], AppDbTerms | None], deep: bool
) -> None:
    path = folder / "app.sqlite"
    has_traces = (asked and asked.stamps) or folder.exists(f"{path}-wal") or folder.exists(f"{path}-shm")
    if not folder.exists(path):
        if has_traces:
            raise _lost_app_db(f"{path} is missing, and it held app.db.")
        return
    if has_lone_shm(folder, path):
        raise _lost_app_db(f"{path}-wal is missing, and the latest changes to app.db may be gone with it.")
    with _looking_at(folder, path, _lost_app_db) as db:
        [(read,)], own = db.run(FURTHEST_CURSOR), AppStamp.of(db)
        if not own.can_follow(AppStamp.of_main_file(path)):
            raise _lost_app_db(f"{path} and its -wal are of different moments.")
        # The log's end is asked for after the cursors, since both may be moving on.
        if asked and (not asked.accepts(own) or read > (terms() or asked).log_end):
            raise _lost_app_db(f"{path} is older or newer than the store, or belongs to another folder.")
        _refuse_corrupt(db, deep=deep or bool(asked and asked.was_corrupt))


def app_db_damage(folder: Folder, terms: Callable[[], AppDbTerms | None], *, deep: bool = False) -> str | None:
    try:
        refuse_lost_app_db(folder, terms, deep=deep)
    except Damaged as damaged:
        return damaged.message
    return None


# The objects' files


def unknown_file(store: StoreView, name: str) -> WrongFile | None:
    """The error for an object that does not exist and yet has a file, which someone must have put there."""
    folder, path = store.folder, store.folder.object_path(name)
    sql = "SELECT 1 FROM moves WHERE path = ? UNION ALL SELECT 1 FROM objects WHERE name = ?"
    # The checkpointer deletes a file and then its row in `moves`. It may do both in between, so we look again.
    if folder.exists(path) and not store.run(sql, file_of(name), name) and folder.exists(path):
        return WrongFile(path, "is a file that the store does not know")
    return None


def names_with_unknown_files(store: StoreView) -> list[str]:
    """What is merely lying about, such as "a copy.sqlite", is in no object's place and does not count."""
    folder, names = store.folder, []
    unknown = {path: class_name for class_name, path in folder.object_paths()}
    for (name,) in store.scan("SELECT name FROM objects"):
        unknown.pop(folder.object_path(name), None)
    for path, class_name in unknown.items():
        id = os.path.basename(path).removesuffix(".sqlite")
        if "~" in id:  # the id is not a plain one, so only the file has it
            with contextlib.suppress(Outage, apsw.Error, ValueError), folder.open_untouched(path) as file:
                [(id,)] = file.run("SELECT id FROM _melee_object")
        if id and unknown_file(store, f"{class_name}/{id}"):
            names.append(f"{class_name}/{id}")
    return names


class Survey:
    """Goes round the objects' files, a few at a time, and keeps `store.damage` true. Any thread may use it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._last = 0  # the number of the object at which the round has arrived

    def look(self, count: int = 2**62, *, deep: bool = False) -> None:
        """Looks at the next `count` files. If there are no more than that in all, it looks at every one."""
        last, left = self._last, count
        while left:
            sql = "WHERE number > ? ORDER BY number LIMIT ?"
            if not (states := file_states(self._store.run, sql, last, min(left, BATCH))):
                return self._end_round(count, deep)
            for state in states:
                self._examine(state, deep)
            last, left = states[-1].number, left - len(states)
        self._last = last

    def _end_round(self, count: int, deep: bool) -> None:
        was_partial, self._last = bool(self._last), 0
        if was_partial:
            self.look(count, deep=deep)
        if not was_partial or self._last:  # or that look has ended another round, and done this
            self.look_again(count)
            for name in names_with_unknown_files(self._store):
                self._examine_name(name)

    def look_again(self, count: int) -> None:
        """Looks at files that are known to be damaged, since they may have been put right."""
        for name in list(self._store.damage)[:count]:
            if name != APP_DB:
                self._examine_name(name)

    def confirm(self, parts: Iterable[str]) -> None:
        """Looks at every page of the parts in which a check or a backup has found damage."""
        for part in parts:
            if part == APP_DB:
                self._examine_app_db(deep=True)
            else:
                self._examine_name(part, deep=True)

    def _examine_app_db(self, *, deep: bool) -> None:
        terms = functools.partial(AppDbTerms.of, self._store.run)
        self._store.note_damage(APP_DB, app_db_damage(self._store.folder, terms, deep=deep))

    def _examine_name(self, name: str, *, deep: bool = False) -> None:
        for state in file_states(self._store.run, "WHERE name = ?", name):
            return self._examine(state, deep)
        unknown = unknown_file(self._store, name)
        self._store.note_damage(name, unknown.message if unknown else None)

    def _examine(self, state: FileState, deep: bool) -> None:
        """A file that was damaged is whole again only if every page is."""
        store, cause = self._store, None
        try:
            verify_file(store, state)
            if deep or state.name in store.damage:
                with object_snapshot(store, state.name, deep=True):
                    pass
        except OSError as error:
            if is_out_of_descriptors(error):
                return
            cause = storage_error(store.folder.object_path(state.name), error).message
        except Outage as outage:
            if is_transient(outage):
                return
            cause = outage.message
        # If a checkpoint, a rename or a deletion came meanwhile, then the look proves nothing.
        if cause is None or file_states(store.run, "WHERE number = ?", state.number) == [state]:
            store.note_damage(state.name, cause)

    def damage(self, count: int = 2**62, *, deep: bool = False) -> dict[str, str]:
        """Every part that is known to be damaged after a `look`, with the cause."""
        self.look(count)
        self._examine_app_db(deep=deep)
        return dict(sorted(self._store.damage.copy().items(), key=lambda part: part[0] != APP_DB))


def without_ways_out(cause: str) -> str:
    return cause.partition(LOST_FILE)[0].partition(LOST_APP_DB)[0].partition(LOST_STORE)[0].strip()


def damage_text(causes: Sequence[str]) -> str:
    """The first few causes, each on a line of its own."""
    more = [f"and {len(causes) - 10:,} more."] if len(causes) > 10 else []
    return "\n  ".join([*causes[:10], *more])


# ==== src/melee/_storage/app_db.py ====================================================================================
# `app.db`, the app's own database.
#
# One ordinary file for the whole app, which also holds the consumers' places in the log. Other processes may use
# it too, so each commit is synced before it can be seen. Readers never wait for the writer.
#
# Soon after it has changed, the folder's owner gives it a new stamp. The store first accepts that beside the old one,
# and afterwards alone. So whenever a crash comes they agree, and an app.db of another moment is refused.

APP_TABLES = f"""{MIGRATIONS_TABLE}
CREATE TABLE _melee_cursors (name, topic, position, cause, PRIMARY KEY (name, topic));
"""


# The transactions that this async task is in. Tasks share their thread's lease, so the lease cannot tell them apart.
_within: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("melee app.db", default=())


class AppTransaction(Transaction):
    """A transaction on app.db. It takes the writer's turn only when it is first used."""

    def __init__(self, app_db: AppDatabase, lease: Lease) -> None:
        super().__init__("app.db", lease)
        self.app_db, self.turn, self._begun = app_db, app_db.turn, False

    @property
    def started(self) -> bool:
        return self._begun and self.turn.holder is self.lease

    def use(self, work: Callable[[*Ts], T], *args: *Ts) -> T:
        self.start()
        return super().use(work, *args)

    def start(self) -> None:
        """Takes the writer's turn, and opens and migrates the file, unless that has been done."""
        self.lease.before_visit = None
        if not self.started and not self.over:
            self.turn.take(self.lease)
            self._begun = True
            super().use(self._begin)

    def _begin(self) -> None:
        self.db = self.app_db.writer()
        self.db.begin("BEGIN IMMEDIATE")  # a later upgrade would fail at once if another process had written
        self._commits_at_start = self.app_db.wal.commits_by_all() if self.app_db.wal else b""

    def _execute(self, sql: str, params: Sequence[Any], limit: int | None) -> tuple[list[AnyDict], int]:
        self.db.last_id = self.app_db.last_id
        try:
            return super()._execute(sql, params, limit)
        finally:
            self.app_db.thread.last_id = self.db.last_id

    def vacuum(self) -> None:
        """Takes the place of the transaction. The file shrinks once no reader needs its old pages."""
        self.db.rollback()
        self.db.vacuum()
        self.db.run("PRAGMA wal_checkpoint(TRUNCATE)")

    def restart(self) -> None:
        self.db.rollback()
        self._begin()

    def run(self, sql: str, *params: Any) -> list[Any]:
        """Runs SQL of ours."""
        return self.use(lambda: self.db.write(sql, *params))

    def commit(self) -> None:
        self.lease.sync()  # what is written here may come from an object's commit
        if self.app_db.wal and self.db.wrote():
            self.app_db.wal.confirm_writer(self._commits_at_start)
        self.db.commit()
        if wal := self.app_db.wal:
            wal.verify()
            self.lease.seen[wal] = 0  # SQLite has synced it, but the file must still be there as the answer leaves

    def seize(self, new_holder: Lease) -> bool:
        """Takes the turn from a lease that has been cut, unless its thread is already on the way out."""
        while not self.lock.acquire(timeout=0.002):
            with waits_lock, contextlib.suppress(apsw.Error, AttributeError):
                if not self.over and self.turn.holder is self.lease:  # or it would hit the next caller's SQL
                    self.db.connection.interrupt()
        try:
            with waits_lock:
                if self.over or self.turn.holder is not self.lease:
                    return False
                self.over = True
                self.turn.hand_to(new_holder)
                return True
        finally:
            self.lock.release()


class AppDatabase:
    """app.db in this process. Its turn guards the writer."""

    _inherited: ClassVar[set[str]] = set()  # paths whose locks, since a fork, SQLite may wrongly think are held

    def __init__(self, host: Host, folder: Folder, store: Store | None = None) -> None:
        self.host, self.folder, self.path = host, folder, folder / "app.sqlite"
        self._store = store  # if this process owns the folder
        self._commits_at_stamp: bytes | None = None
        self._is_corrupt = False
        self._stamping = threading.Lock()  # held by the one thread that waits to renew the stamp
        self.turn = Turn("app.db")
        self.thread = threading.local()
        self.schema = Schema()
        self._migrated: Schema | None = None
        self._writer: Database | None = None
        self.wal: Wal | None = None
        self._readers = ReaderPool(self._open)
        self._vfs: ClockVfs | None = None  # it is written in Python and costs time, so real time does without

    def _has_right_clock(self) -> bool:
        return self.host.is_off_real_time() == (self._vfs is not None)

    def _open(self) -> Database:
        db = self.folder.connect(self.path, "FULL", self._vfs)
        db.if_corrupt = LOST_APP_DB
        return db

    @property
    def last_id(self) -> int:
        return getattr(self.thread, "last_id", 0)

    @property
    def is_open(self) -> bool:
        return self._writer is not None

    def exists(self) -> bool:
        """Whether there is an app.db, or ought to be."""
        if self.is_open or any(self.folder.exists(self.path + suffix) for suffix in ("", "-wal", "-shm")):
            return True
        return bool((terms := self._terms()) and terms.stamps)

    def _terms(self) -> AppDbTerms | None:
        return AppDbTerms.of(self._store.run) if self._store else AppDbTerms.of_folder(self.folder)

    def refuse_damage(self, *, deep: bool = False) -> None:
        refuse_lost_app_db(self.folder, self._terms, deep=deep)
        if self._store:
            self._store.note_damage(APP_DB, None)

    def _note_corruption(self, db: Database) -> None:
        """What one connection has met stops the others too, since the writer is opened anew only if all is sound."""
        if db.corruption:
            self._is_corrupt = True
            if self._store:
                self._store.note_damage(APP_DB, db.corruption)

    def needs_stamp(self) -> bool:
        """Whether it may have changed since it was last stamped, by this process or another."""
        if not self.is_open:
            return os.path.exists(self.path)
        with contextlib.suppress(OSError, KeyError):  # another thread is closing it
            return not (wal := self.wal) or wal.commits_by_all() != self._commits_at_stamp
        return False

    def renew_stamp(self) -> None:
        """For the owner. If this fails then the old stamp is still good, and the next user hears of any damage."""
        with (
            contextlib.suppress(Error),
            contextlib.nullcontext(this_thread.lease) if this_thread.lease else Lease(self.host) as lease,
        ):
            self.turn.take(lease)
            try:
                self._stamp(self._connected())
            finally:
                self.turn.release(lease)

    def renew_stamp_if_free(self) -> None:
        """Does nothing if another thread is still waiting to do it."""
        if self._stamping.acquire(blocking=False):
            try:
                self.renew_stamp()
            finally:
                self._stamping.release()

    def _stamp(self, db: Database) -> None:
        if self._store and self.needs_stamp():
            db.connection.set_busy_timeout(50)  # whoever else is writing must not hold up a start or a stop
            try:
                with contextlib.suppress(Outage):
                    self._write_stamp(db, self._store)
            finally:
                db.connection.set_busy_timeout(LOCK_MILLISECONDS)

    def _write_stamp(self, db: Database, store: Store) -> None:
        with db.transaction():
            old = AppStamp.of(db)
            if not AppDbTerms.of(store.run).accepts(old):
                db.suspect = True  # it has been overwritten, so its next user opens it anew and is refused
                return
            new = old.next(AppStamp.of_main_file(self.path))
            if self.wal:
                # A process that died in a checkpoint may have left the main file ahead of what is on disk.
                with disk_errors(self.path):
                    sync_descriptor(self.wal.descriptor)
            store.accept_app_stamps(old.stamp, new.stamp)
            store.sync()
            new.write_to(db)
        self._commits_at_stamp = self.wal.commits_by_all() if self.wal else None
        store.accept_app_stamps(new.stamp)

    def forked(self, *, from_host: bool = False) -> None:
        # In a host, any thread may have held one of SQLite's process-wide locks, such as its allocator's.
        if self.is_open or from_host:
            self._inherited.add(os.path.realpath(self.path))
            never_free((self._writer, self._readers))
            self._readers = ReaderPool(self._open)
        if self.wal:
            self.wal.forked()
        self._writer, self.wal, self.turn = None, None, Turn("app.db")

    def _check_usable(self) -> None:
        self.host.check_open()
        if self._inherited and os.path.realpath(self.path) in self._inherited:
            reason = "This is a fork of a process that hosted the objects or used app.db. SQLite cannot follow a fork."
            raise Outage("WorkerError", reason)

    def writer(self) -> Database:
        """The writing connection, opened and migrated. The caller holds the turn."""
        db = self._connected()
        if self._migrated is not (schema := self.schema):  # which a reload may replace meanwhile
            try:
                apply_migrations(db, schema, self._before_migration)
            except MigrationFailed as failed:
                raise BuildError([self.host.explain(failed)]) from None
            self._migrated = schema
        return db

    def _connected(self) -> Database:
        self._check_usable()
        try:
            if self.wal:
                self.wal.verify()
        except Outage:  # the files that are there now are used only if they are whole
            self._disconnect(checkpoint=False)
        if self._writer and (self._writer.suspect or self._is_corrupt):
            self._disconnect(checkpoint=not self._is_corrupt)
        if not self._has_right_clock():
            self._disconnect(checkpoint=True)
            self._vfs = None if self._vfs else ClockVfs()
        if not self._writer:
            self._writer, self._commits_at_stamp = self._connect(), None
            self._stamp(self._writer)
        return self._writer

    def _before_migration(self, schema: Schema, lacking: list[Migration]) -> Callable[[], None] | None:
        if self.host.before_migration and self._writer and self._writer.user_schema("table"):  # or it has no data
            return self.host.before_migration(schema, lacking)
        return None

    def _connect(self) -> Database:
        if self.folder.is_lost():
            raise Outage("StorageError", f"{self.folder.path} was deleted or replaced while in use.")
        self.refuse_damage(deep=self._is_corrupt)
        self._is_corrupt = False
        guard_against_sqlite3()
        db = None
        if not self.folder.exists(self.path):
            with self.folder.locked():
                if not self.folder.exists(self.path):
                    db = self.folder.create(self.path, empty_image(APP_TABLES), "FULL", self._vfs)
        db = db or self._open()
        try:
            if self.folder.durable and db.run("PRAGMA journal_mode") == [("wal",)]:  # a copy put back may have no log
                self.wal = Wal(self.path, durable=True)
        except BaseException:
            db.close()
            raise
        return db

    def _disconnect(self, *, checkpoint: bool) -> None:
        self._readers.close()
        writer, wal, self._writer, self.wal, self._migrated = self._writer, self.wal, None, None, None
        if writer and wal:
            wal.close(writer, checkpoint=checkpoint)
        elif writer:
            writer.close(checkpoint=checkpoint)

    def current(self) -> AppTransaction | None:
        """The transaction that this thread is in. An overdue job that runs before a call does not join the caller's."""
        for transaction in reversed(this_thread.lease.transactions) if this_thread.lease else ():
            if isinstance(transaction, AppTransaction) and transaction.turn is self.turn:
                if transaction not in _within.get():
                    raise Error("Another task awaits inside app.db.transaction(). Run that block with melee.call.")
                return transaction
            if transaction.job and transaction.job.seq is not None:
                break
        return None

    @contextlib.contextmanager
    def transaction(self) -> Iterator[AppTransaction]:
        if current := self.current():
            with current.savepoint():
                yield current
            return
        with contextlib.nullcontext(this_thread.lease) if this_thread.lease else Lease(self.host) as lease:
            transaction, outer = AppTransaction(self, lease), _within.get()
            try:
                _within.set((*outer, transaction))
                with transaction:
                    yield transaction
                if transaction.started:
                    transaction.commit()
            finally:
                _within.set(outer)
                if transaction.started:
                    self.give_up(lease)

    def give_up(self, lease: Lease) -> None:
        """Drops whatever is not committed, and passes the turn on."""
        try:
            if self._writer:
                self._note_corruption(self._writer)
                self._writer.rollback()
        finally:
            self.turn.release(lease)

    def mend_interrupt(self) -> None:
        if (holder := self.turn.holder) and holder.is_mine:
            self.give_up(holder)

    def execute(self, sql: str, params: Sequence[Any], limit: int | None) -> tuple[list[AnyDict], int]:
        if current := self.current():
            return current.execute(sql, params, limit)
        if is_vacuum(sql):
            with self.transaction() as transaction:
                transaction.use(transaction.vacuum)
            return [], 0
        if limit != 0 and self._can_use_reader():
            with contextlib.suppress(OnlyReads, apsw.SQLError):  # the writer alone has the temporary tables
                return self._read(sql, params, limit), 0
        with self.transaction() as transaction:
            return transaction.execute(sql, params, limit)

    def _can_use_reader(self) -> bool:
        """Only the writer opens the file anew, or migrates it."""
        is_damaged = self._is_corrupt or ((wal := self.wal) is not None and wal.is_gone())
        return self._migrated is self.schema and not is_damaged and not self.host.is_dry_run and self._has_right_clock()

    def _read(self, sql: str, params: Sequence[Any], limit: int | None) -> list[AnyDict]:
        self._check_usable()
        with self._readers.one() as db:
            db.last_id = self.last_id
            try:
                return db.execute(sql, params, limit=limit, reader="A reader")
            finally:
                self._note_corruption(db)

    def run(self, sql: str, *params: Any) -> list[Any]:
        """Runs SQL of ours, in a transaction of its own."""
        with self.transaction() as transaction:
            return transaction.run(sql, *params)

    def close(self, *, clean: bool = True) -> None:
        with Lease(self.host) as lease:
            self.turn.take(lease)
            try:
                clean = clean and not self.folder.is_lost() and not (self.wal and self.wal.is_gone())
                if clean and self._writer:
                    self._stamp(self._writer)
                self._disconnect(checkpoint=clean)
            finally:
                self.turn.release(lease)

    def empty(self, *, migrate: bool) -> None:
        """Starts anew. The file stays if it can, since other processes may have it open."""
        schema, self.schema = self.schema, Schema()
        try:
            with self.transaction() as transaction:
                transaction.run("DELETE FROM _melee_cursors")
                transaction.use(transaction.db.drop_user_schema)
        except (Outage, apsw.Error) as error:
            if is_transient(error):
                raise
            self.close(clean=False)
            self.folder.remove(self.path)
            if self._store:
                self._store.accept_app_stamps()
        finally:
            self.schema = schema
        if migrate:
            with self.transaction() as transaction:
                transaction.start()


@seen_by_users
class AppDb(Sql):
    """`app.db`. A statement outside `transaction()` commits by itself."""

    def __init__(self, find: Callable[[], Host]) -> None:
        self._find = find

    def _execute(self, sql: str, params: Sequence[Any], limit: int | None) -> tuple[list[AnyDict], int]:
        with as_guest(self._find) as host, Interruptible(host):
            return cast(AppDatabase, host.app_db).execute(sql, params, limit)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Commits the block's statements together, or none if it raises. It nests."""
        with as_guest(self._find) as host, Interruptible(host), host.app_db.transaction():
            yield

    @property
    def last_id(self) -> int:
        """The row id of this thread's last insert."""
        return int(cast(Any, self._find()).app_db.last_id)


# ==== src/melee/_storage/backups.py ===================================================================================
# Takes backups, and prunes them.
#
# A backup is a data folder. It is made under a hidden name beside its place, synced, and then renamed.
#
# While checkpoints are paused the objects' files stand still, and the store has all that they lack. So a copy of them,
# with the store and app.db as they both were at one moment, is the whole of that moment. No step waits for it.

DATED_BACKUP = re.compile(r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d\.\d{3}Z")  # how the name that melee gives a backup starts
AUTOMATIC_BACKUP = re.compile(rf"{DATED_BACKUP.pattern}-before-(advance|migration|restore|rewind)")
_KEPT_BACKUPS = 5  # of the automatic ones, and as many again of those that are the way back from a migration
_COPY_CHUNK = 2**23  # bytes
_MANY_FILES = 1000  # for which one sync of the whole file system is far quicker than a sync of each
STORE_FILES = ("objects", "store.sqlite-wal", "store.sqlite", "registry.sqlite-wal", "registry.sqlite")
APP_FILES = ("app.sqlite-wal", "app.sqlite")


def copy_files(source: str, target: str, check: Callable[[], None] = lambda: None, *, sync: bool) -> None:
    """Copies a file or a folder, if it is there. With `sync`, it is synced in parts, and the caller syncs the last."""
    try:
        names = os.listdir(source)
    except FileNotFoundError:
        return
    except NotADirectoryError:
        return _copy_file(source, target, check, sync)
    make_folder(target)
    for count, name in enumerate(names, 1):
        try:
            _copy_file(f"{source}/{name}", f"{target}/{name}", check, sync)
        except IsADirectoryError:
            copy_files(f"{source}/{name}", f"{target}/{name}", check, sync=sync)
        if sync and count % (3 * _MANY_FILES) == 0:
            sync_file_system(target)


def _copy_file(source: str, target: str, check: Callable[[], None], sync: bool) -> None:
    with open(source, "rb", 0) as old:
        facts = os.fstat(old.fileno())
        with open_descriptor(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, facts.st_mode & 0o777 | 0o600) as new:
            for offset in range(0, facts.st_size, _COPY_CHUNK):
                check()
                write_at(new, os.pread(old.fileno(), min(_COPY_CHUNK, facts.st_size - offset), offset), offset)
                if sync and (offset + _COPY_CHUNK) % SYNC_BYTES == 0:
                    sync_descriptor(new)


def copy_data(source: Folder, target: Folder, names: Sequence[str] = (*STORE_FILES, *APP_FILES), *, sync: bool) -> None:
    """Copies databases that are not in use as they are, with any sign of a lost log. The caller syncs the copy."""
    for name in names:
        copy_files(source / name, target / name, sync=sync)
        if has_lone_shm(source, source / name):
            copy_files(source / f"{name}-shm", target / f"{name}-shm", sync=sync)


def copy_database(source: Database, path: str) -> None:
    """Copies a database as its open transaction sees it. The caller syncs the copy."""
    with disk_errors(path):
        copy = Database(path, apsw.Connection(path))
    inherit_owner(path)
    with contextlib.closing(copy):
        copy.run("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
        copy.overwrite(source)


def sync_tree(top: str) -> None:
    paths = [os.path.join(folder, name) for folder, _, names in os.walk(top) for name in [*names, ""]]
    if len(paths) < _MANY_FILES or not sync_file_system(top):
        for path in paths:
            sync_path(path)


def mark_as_backup(backup: Folder) -> None:
    note = b"This is a backup. Put it back with `melee restore`, or open it with --data.\n"
    backup.write(backup / BACKUP_MARK, note)


def start_backup(folder: Folder, path: str, mode: int = 0o777) -> Folder:
    """A new folder with the small files of a backup, and no more open to other users than the data is."""
    backup = Folder(path, durable=False)
    os.mkdir(path, os.stat(folder.path).st_mode & mode | 0o700)
    if path.startswith((folder / "", os.path.realpath(folder.path) + "/")):
        inherit_owner(path)
    backup.hide_from_git()
    for name in ("format", "secret"):
        copy_files(folder / name, backup / name, sync=False)
    mark_as_backup(backup)
    return backup


def stored_settings(folder: Folder) -> AnyDict:
    """The settings of a data folder that is not open here. One whose store cannot be read has none."""
    with contextlib.suppress(Error, apsw.Error):
        if not folder.owner():
            refuse_lost_log(folder)
        with folder.open_untouched(folder / "store.sqlite") as db:
            return read_settings(db.run)
    return {}


def moment_of(name: str) -> datetime:
    return datetime.fromisoformat(f"{name[:11]}{name[11:24].replace('-', ':')}")


def size_of(folder: str, but: str = "") -> int:
    size = 0
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):  # it has just been deleted
                if entry.name != but:
                    size += size_of(entry.path) if entry.is_dir() else entry.stat().st_size
    return size


@functools.lru_cache(maxsize=1024)
def _backup_size(path: str, changed_at: int) -> int:
    """A backup changes only if it is opened, which changes its folder too. So its files are counted once."""
    return size_of(path)


class BackupFolder:
    """The backups in a data folder's backups/. An automatic one is known by its name, so a renamed one stays."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.path = folder, folder / "backups"

    def __truediv__(self, name: str) -> str:
        return f"{self.path}/{name}"

    def names(self) -> list[str]:
        """Those that melee has named are in the order of their age."""
        names = self.folder.names_in("backups")
        return sorted(name for name in names if name[0] != "." and os.path.exists(self / f"{name}/format"))

    def new_name(self, before: str = "") -> str:
        """It sorts after those of the others, even if the real clock has been stopped or set back."""
        taken = [name for name in self.names() if DATED_BACKUP.match(name)]
        moment = datetime.fromtimestamp(python_clocks.real_time(), UTC)
        for latest in taken[-1:]:
            with contextlib.suppress(ValueError):
                moment = max(moment, moment_of(latest) + timedelta(milliseconds=1))
        return f"{moment:%Y-%m-%dT%H-%M-%S}.{moment.microsecond // 1000:03}Z" + f"-before-{before}" * bool(before)

    def make(self, path: str | None, fill: Callable[[Folder], None], before: str = "") -> str:
        """Makes a backup at a path, or else here, whose data `fill` copies. Gives its path."""
        path = path or self / self.new_name(before)
        parent, name = os.path.split(target := self._vet(path))
        draft = f"{parent}/.{name[:60]}.{digest(self.folder.path, name)[:8]}.partial"
        try:
            with disk_errors(path):
                self.folder.make_folder(parent)
                shutil.rmtree(draft, ignore_errors=True)  # which a kill has left
                mode = os.stat(target).st_mode & 0o777 if os.path.exists(target) else 0o777  # it may be private
                fill(start_backup(self.folder, draft, mode))
                if self.folder.durable:
                    sync_tree(draft)
                os.rename(draft, target)
                self.folder.sync_folders([target])
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return path

    def _vet(self, path: str) -> str:
        target, home = os.path.realpath(path), os.path.realpath(self.folder.path)
        with disk_errors(path):
            if os.path.lexists(target) and (not os.path.isdir(target) or os.listdir(target)):
                raise BadInput(f"{path} is not an empty folder, so nothing was written. Choose another.", 409)
        if os.path.ismount(target):
            raise BadInput(f"{path} is a mount point, which a backup cannot replace. Choose a folder inside it.")
        if Path(target).is_relative_to(home) and os.path.dirname(target) != f"{home}/backups":
            raise BadInput(f"{path} is inside the data folder. Choose one outside it, or one under its backups/.")
        return target

    def size(self) -> int:
        """The bytes of all of them."""
        with contextlib.suppress(FileNotFoundError):  # one has just been deleted
            return sum(_backup_size(self / name, os.stat(self / name).st_mtime_ns) for name in self.names())
        return self.size()

    def prune(self, settings: AnyDict, kept: int = _KEPT_BACKUPS) -> None:
        """Deletes the automatic backups but for the latest, the latest ways back from migrations, and a rewind's."""
        names, named = self.names(), set(settings.values())
        automatic = list(filter(AUTOMATIC_BACKUP.fullmatch, reversed(names)))
        ways_back = [name for name in automatic if name in named and name.endswith("-migration")]
        doomed = set(automatic[kept:]) - {*ways_back[:kept], settings.get("rewind")}
        for name in names if doomed and kept else ():  # one taken on a moved clock needs the backup that it rewinds to
            if not AUTOMATIC_BACKUP.fullmatch(name):
                doomed.discard(stored_settings(Folder(self / name)).get("rewind", ""))
        with contextlib.suppress(OSError, Outage):  # the next pruning tries again
            for name in [name for name in doomed if not Folder(self / name).owner()]:
                os.rename(self / name, self / f".{name}.partial")
            self.folder.sync_folders([self / ""])
            for name in self.folder.names_in("backups"):
                if name.startswith(".") and name.endswith(".partial"):
                    shutil.rmtree(self / name)


def settle_copy(copy: Store, original: Folder) -> dict[str, str]:
    """Brings a copy's files up to date, so that any tool can read them. Gives its damage, as that of the original."""
    damage = Survey(copy).damage(deep=True)
    Checkpointer(copy).flush(settle=True)
    return {part: cause.replace(copy.folder.path, original.path) for part, cause in damage.items()}


class Backups:
    """Takes the backups of an open store. The checkpointer's lock has them go one at a time."""

    def __init__(self, store: Store, checkpointer: Checkpointer) -> None:
        self.store, self.folder, self.backup_folder = store, store.folder, BackupFolder(store.folder)
        self._checkpointer = checkpointer
        self.unused: set[str] = set()  # the migrations that a backup was taken for, and that have yet to succeed

    def take(self, path: str | None = None, before: str = "") -> tuple[str, list[str]]:
        """Gives its path, and a sentence for each part that it lacks because that is damaged."""
        damage: dict[str, str] = {}
        with self._checkpointer.paused() as check:
            path = self.backup_folder.make(path, lambda backup: damage.update(self._fill(backup, check)), before)
            self.prune()
        Survey(self.store).confirm(damage)
        causes = list(damage.values())
        if causes and before:
            logger.warning("The backup %s is not whole, since the data is not: %s", path, damage_text(causes))
        return path, causes

    def _fill(self, backup: Folder, check: Callable[[], None]) -> dict[str, str]:
        store, folder = self.store, self.folder
        is_app_db_damaged = app_db_damage(folder, functools.partial(AppDbTerms.of, store.run))
        with store.snapshot() as snapshot, contextlib.ExitStack() as cleanup:
            sources = {"store.sqlite": snapshot.db}
            with store.lock:  # no step commits between the starts of the two reads, so they are of one moment
                if folder.exists(folder / "app.sqlite") and not is_app_db_damaged:
                    app_db = cleanup.enter_context(contextlib.closing(folder.connect(folder / "app.sqlite")))
                    sources["app.sqlite"] = app_db
                for db in sources.values():
                    db.write("SELECT 1 FROM sqlite_schema LIMIT 1")
            for name, db in sources.items():
                copy_database(db, backup / name)
        if is_app_db_damaged:
            copy_data(folder, backup, APP_FILES, sync=folder.durable)
        copy_files(folder / "objects", backup / "objects", check, sync=folder.durable)
        with contextlib.closing(Store(backup)) as copy:
            damage = settle_copy(copy, folder)
        store.sync()
        store.wal.verify()
        return damage

    def keep_way_back(self, before: str, keys: Iterable[str], *, anew: bool = False) -> str | None:
        """Unless each key of the settings names a backup already, takes one and stores its name. Gives its path."""
        with self._checkpointer.paused():
            if not (lacking := set(keys) if anew else set(keys) - self.store.settings().keys()):
                return None
            path, _ = self.take(before=before)
            self.store.put_settings(dict.fromkeys(lacking, os.path.basename(path)))
            self.store.sync()  # app.db commits by itself, so its migration could reach the disk before this
            self.prune()  # it may have taken the place of an older way back
            return path

    def protect(self, schema: Schema, migrations: list[Migration]) -> Callable[[], None]:
        """Takes a backup before migrations first touch stored data. Gives what to call once they have run."""
        versions = [migration_version(schema, each.number, each.fingerprint) for each in migrations]
        if (new := set(versions) - self.store.settings().keys()) and (path := self.keep_way_back("migration", new)):
            self.unused |= new
            logger.info("The data is backed up in %s, before %s runs.", path, os.path.relpath(migrations[-1].path))
        return lambda: self.unused.difference_update(versions)

    def forget(self, is_void: Callable[[str], bool]) -> None:
        """Forgets the backups of migrations that never ran, so that a later try takes a new backup."""
        for version in filter(is_void, self.store.settings()):
            self.store.change("DELETE FROM settings WHERE key = ?", version)

    def prune(self, kept: int = _KEPT_BACKUPS) -> None:
        with self._checkpointer.paused():
            if not self.folder.exists(self.folder / RESTORE_FOLDER):  # which may be reading one, and prunes as it ends
                self.backup_folder.prune(self.store.settings(), kept)


# ==== src/melee/_storage/importing.py =================================================================================
# Upgrades a folder of format 1, and takes in objects' files as they are.
#
# Makes a store around objects' files that have none: those of format 1, or whatever is left when the store has been
# lost. It is made whole beside its place, and then moved there.


def start_log_after(run: Callable[..., list[Any]], position: int) -> None:
    """Makes new entries of the log come after a position, since a consumer that has read so far would skip others."""
    run("INSERT OR IGNORE INTO log (position) VALUES (?)", position)
    run("DELETE FROM log WHERE topic IS NULL")


class FileImport:
    """Enters objects' files in a store, as they are. It works through `db`, inside one transaction."""

    db: Database

    def __init__(self, folder: Folder) -> None:
        self.folder, self.taken, self.skipped = folder, list[str](), list[str]()
        self._serial = itertools.count(1)

    @contextlib.contextmanager
    def new_store(self) -> Iterator[None]:
        folder, path, draft = self.folder, self.folder / "store.sqlite", self.folder / "store.draft"
        folder.remove(draft)
        with contextlib.closing(folder.create(draft, empty_image(STORE_TABLES))) as self.db:
            with self.db.transaction():
                yield
            self.db.run("PRAGMA wal_checkpoint(TRUNCATE)")
        folder.remove(path)
        folder.move(draft, path)
        folder.sync_folders([path])

    @contextlib.contextmanager
    def _opened(self, class_name: str, path: str) -> Iterator[tuple[Database, str | None, int]]:
        """A file with no log beside it, its object's name, and its format."""
        with self.folder.open_untouched(path) as file:
            [(version, id)] = file.run("SELECT format, id FROM _melee_object")
            refuse_newer(path, version)
            if id is not None and self.folder.object_path(f"{class_name}/{id}") != path:
                raise ValueError(f"it is a copy of the file of {class_name}/{id}")
            if file.run("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
                raise Outage("Busy", f"{path} is in use by another process. Close that, and try again.")
            yield file, None if id is None else f"{class_name}/{id}", version
            file.close()  # which clears the empty log away

    def each_file(self, files: list[tuple[str, str]], take: Callable[[Database, str | None, int], None]) -> None:
        """A damaged one is skipped, with a warning."""
        for class_name, path in with_progress(files, f"Reading the files of {self.folder.path}"):
            self.db.run("SAVEPOINT file")
            try:
                with self._opened(class_name, path) as (file, name, version):
                    take(file, name, version)
            except (Outage, apsw.Error, ValueError) as error:
                if is_transient(error):
                    raise
                self.db.run("ROLLBACK TO file")
                self.skipped.append(path)
                logger.warning("%s is left out, and is kept as it is: %s", path, error.__cause__ or error)
            self.db.run("RELEASE file")
        self.folder.sync_folders(path for _, path in files)  # or a log that was deleted could come back

    def add_object(self, file: Database, name: str) -> None:
        """Enters a file's object in the store, with an empty layer so that the next checkpoint stamps the file."""
        [(created_at, page_size)] = file.run("SELECT created_at, page_size FROM _melee_object, pragma_page_size")
        with disk_errors(file.path), open(file.path, "rb") as raw:
            stamp, size = int.from_bytes(raw.read(28)[24:]), os.fstat(raw.fileno()).st_size
        [(number,)] = self.db.run(
            """INSERT INTO objects (name, class, created_at, page_size, stamp, size) VALUES (?, ?, ?, ?, ?, ?)
            ON CONFLICT DO UPDATE SET (created_at, page_size, stamp, size, copies, shape) = (?3, ?4, ?5, ?6, 0, '')
            RETURNING number""",
            *(name, name.partition("/")[0], created_at, page_size, stamp, size),
        )
        self.db.run("UPDATE layers SET object = NULL WHERE object = ?", number)
        self.db.run("INSERT INTO layers VALUES (NULL, ?)", number)

    def take(self, file: Database, name: str | None, version: int) -> None:
        """Enters a file's object, if it holds one, and none of the work that a file of format 1 may have."""
        if name and file.run("SELECT 1 FROM _melee_object WHERE created_at NOT NULL"):
            if damage := file.damage():
                raise ValueError(damage)
            self.add_object(file, name)
            self.taken.append(name)

    # Format 1, in which each file had its own jobs and receipts, and app.db had the log

    def upgrade(self) -> None:
        """Until the folder's format is written, all of this changes nothing that format 1 can see."""
        folder = self.folder
        files = folder.object_paths()
        if not files and not folder.check_format():
            if any(folder.exists(folder / f"store.sqlite{suffix}") for suffix in ("-wal", "-shm")):
                refuse_lost_store(folder)
            return folder.write(folder / "store.sqlite", empty_image(STORE_TABLES))
        with self.new_store():
            self.db.run("CREATE TEMP TABLE delivered (uid PRIMARY KEY, reply)")
            self._import_registry({path for _, path in files})
            try:
                self._import_log()
            except (Outage, apsw.Error) as error:
                advice = "" if is_transient(error) else " Put back a backup of it, or move it away to go on without it."
                raise Error(
                    f"{folder.path} cannot be upgraded, since app.db cannot be read: {error}.{advice}"
                ) from None
            self.each_file(files, self._import_file)
            self._end_deliveries()
            self.db.run("DELETE FROM objects WHERE created_at IS NULL")
        Path(folder / "registry.sqlite").touch()  # which stays until `finish_upgrade` is done
        inherit_owner(folder / "registry.sqlite")

    def _import_registry(self, paths: set[str]) -> None:
        """It has the order of the objects, and the names of those whose files are corrupt. It may itself be lost."""
        with (
            contextlib.suppress(Outage, apsw.Error),
            self.folder.open_untouched(self.folder / "registry.sqlite") as registry,
        ):
            sql = "SELECT class || '/' || id, class, created_at, last_call_at FROM objects ORDER BY rowid"
            rows = [row for row in registry.run(sql) if self.folder.object_path(row[0]) in paths]
            columns = "name, class, created_at, last_call_at, page_size, stamp, size"
            self.db.run_many(f"INSERT INTO objects ({columns}) VALUES (?, ?, ?, ?, {PAGE_SIZE}, -1, -1)", rows)

    def _import_log(self) -> None:
        if not self.folder.exists(path := self.folder / "app.sqlite"):
            return
        with self.folder.open_untouched(path) as app_db:
            if app_db.run("SELECT 1 FROM sqlite_schema WHERE name = '_melee_log'"):
                entries = app_db.stream("SELECT position, topic, class || '/' || id, at, value FROM _melee_log")
                self.db.run_many("INSERT INTO log VALUES (?, ?, ?, ?, ?)", entries)
                delivered = app_db.run("SELECT key FROM _melee_receipts")
                self.db.run_many("INSERT INTO delivered VALUES (?, '{}')", delivered)
            start_log_after(self.db.run, app_db.run(FURTHEST_CURSOR)[0][0])

    def _import_file(self, file: Database, name: str | None, version: int) -> None:
        if version != 1:
            raise LostStore(f"{self.folder / 'store.sqlite'} is missing, and {file.path} needs it. {LOST_STORE}")
        [(created_at, suspension)] = file.run("SELECT created_at, suspension FROM _melee_object")
        if name is None or created_at is None:  # it was kept only for what it still owed
            self.db.run("INSERT INTO moves VALUES (?, NULL)", os.path.relpath(file.path, self.folder.path))
            self.db.run("DELETE FROM objects WHERE name = ?", name)
        else:
            self.add_object(file, name)
            self.db.run("UPDATE objects SET suspension = ? WHERE name = ?", suspension, name)
        receipts = file.stream("SELECT key, origin, fingerprint, expires, reply FROM _melee_receipts")
        for key, origin, *receipt in receipts:
            if origin:
                self.db.run("REPLACE INTO delivered VALUES (?, ?)", key, receipt[-1])
            else:
                self.db.run("INSERT INTO receipts VALUES (?, ?, ?, ?, ?)", name, key, *receipt)
        for seq, box, due, key, target, body in file.stream("SELECT * FROM _melee_jobs ORDER BY seq"):
            job = self._job(name or "", seq, box, due, key, target, json.loads(body))
            self.db.run(f"INSERT INTO jobs VALUES ({', '.join('?' * len(job))})", *job[:-1], dumps(job.body))

    def _job(
        self, name: str, seq: int, box: str, due: float, key: str | None, target: str | None, body: AnyDict
    ) -> Job:
        job = Job(next(self._serial), name, "own", "message", due if box == "delayed" else AT_ONCE, key, body=body)
        if seq == 0:
            cause, is_fatal = body.pop("error", None), body.pop("fatal", False)
            body |= {"due": due} if is_fatal else {}
            if "every" in body and due > body["first"]:  # it has fired, and at the latest then
                body["since"] = due - body["every"]
            return job._replace(kind="timer", due=FIRST if is_fatal else due, key=ON_TIMER, cause=cause)
        if target == "operation":
            return job._replace(queue="operation", kind="operation", due=due or AT_ONCE)
        if "origin" in body:  # a receiver's copy of the message that suspended it. Its sender has the original
            return job._replace(kind=cast(Any, "fatal copy"), key=body["receipt"])
        job = job._replace(sender=name if "uid" in body else None, reply_to=body.pop("then", None))
        if target is None:
            return job._replace(due=FIRST) if seq == -1 else job
        return job._replace(receiver=target) if box == "delayed" else job._replace(object=target, queue="inbox")

    def _end_deliveries(self) -> None:
        """Drops the messages that receipts show were applied, since in format 1 the sender kept them a while longer."""
        arrived = "FROM jobs JOIN delivered ON uid = body ->> 'uid' WHERE queue = 'inbox' AND kind = 'message'"
        self.db.run(f"""
            CREATE TEMP TABLE fatal AS SELECT key AS uid, object AS holder FROM jobs WHERE kind = 'fatal copy';
            DELETE FROM jobs WHERE kind = 'fatal copy';
            UPDATE jobs SET (object, queue, due) = (holder, 'own', {FIRST}) FROM fatal WHERE uid = body ->> 'uid';
            INSERT INTO jobs (object, queue, kind, due, body) SELECT sender, 'inbox', 'message', {AT_ONCE},
                json_object('method', reply_to, 'args', json('[]'), 'reply', json(reply))
                {arrived} AND reply_to NOT NULL ORDER BY seq;
            DELETE FROM jobs WHERE seq IN (SELECT seq {arrived});
            INSERT INTO log (topic, publisher, at, value)
                SELECT body ->> 'topic', sender, body ->> 'at', body -> 'value'
                FROM jobs WHERE object = 'log' ORDER BY seq;
            DELETE FROM jobs WHERE object = 'log'""")


def finish_upgrade(store: Store) -> None:
    """Clears away what only format 1 needed, and gives each file its stamp."""
    folder, checkpointer = store.folder, Checkpointer(store)
    for share in with_progress(list(range(20)), f"Upgrading {folder.path}"):
        checkpointer.flush(settle=True, only=functools.partial(lambda share, number, _: number % 20 == share, share))
    if folder.exists(path := folder / "app.sqlite"):
        with contextlib.suppress(Outage), contextlib.closing(folder.connect(path, "FULL")) as app_db:
            app_db.run("DROP TABLE IF EXISTS _melee_log; DROP TABLE IF EXISTS _melee_receipts")
    # registry.sqlite goes last, since while it is there the next start finishes the upgrade again.
    for name in ("registry.sqlite-wal", "registry.sqlite-shm", "registry.sqlite"):
        folder.remove(folder / name)


# ==== src/melee/_storage/opening.py ===================================================================================
# Opens the store, or rebuilds it.
#
# A new folder gets an empty store, and one of format 1 is upgraded. A store that should be there and is not is never
# made anew, unless an operator asks for it to be rebuilt.

# A backup's operations may have run since it was taken, so opening it marks them as "restored". One that is at most
# once then gives UNKNOWN, and does not run again.
_MARK_OPERATIONS = "UPDATE jobs SET body = json_set(body, '$.restored', json('true')) WHERE kind = 'operation'"


def needs_upgrade(folder: Folder) -> bool:
    """Whether a folder is new or of format 1, and so has yet to get a store."""
    version = folder.check_format()
    return version == 1 or not (version or folder.exists(folder / "store.sqlite"))


def open_store(folder: Folder) -> Store:
    """The store of a folder that this process has claimed."""
    folder.use_reserve(2**16)  # SQLite needs some room to open it
    if needs_upgrade(folder):
        FileImport(folder).upgrade()
    else:
        refuse_lost_store(folder)
    if folder.check_format() != FORMAT:
        folder.write_format()
    store = Store(folder)
    try:
        if folder.exists(folder / "registry.sqlite"):
            finish_upgrade(store)
        if folder.exists(folder / BACKUP_MARK):
            store.change(_MARK_OPERATIONS)
            store.sync()
            folder.remove(folder / BACKUP_MARK)
        if folder.durable:
            store.empty_wal()  # which has the main file say that it needs its log
            folder.keep_reserve()
    except BaseException:
        store.close(clean=False)
        raise
    return store


def rebuild_store(folder: Folder) -> AnyDict:
    """Takes every part as it is, and says what was lost. A store that can be read keeps all the rest."""
    path, importer = folder / "store.sqlite", FileImport(folder)
    lost = _accept_store_without_log(folder)
    aside = _place_aside(folder, "store")
    if (wrong := _wrong_files(folder)) is None:
        _move_database(folder, path, aside)
        with importer.new_store():
            importer.each_file(folder.object_paths(), importer.take)
        folder.write_format()
        lost = ["Every timer, message, operation, stored reply, suspension and unread entry of the log."]
        lost += ["Any change that had not yet reached its object's file."]
    else:
        with contextlib.closing(folder.connect(path, "FULL")) as importer.db:
            importer.db.run("VACUUM INTO ?", aside)
            inherit_owner(aside)
            lost += _accept_files(importer, wrong)
    lost += [f"{path}: it cannot be read, and is left as it is." for path in importer.skipped]
    with contextlib.closing(open_store(folder)) as store:
        lost += _accept_app_db(store, is_new_store=wrong is None)
        store.note_damage(APP_DB, None)
        Survey(store).look_again(len(store.damage))
    return {"old_store": aside if folder.exists(aside) else None, "taken": len(importer.taken), "lost": lost}


def _place_aside(folder: Folder, stem: str) -> str:
    """A free name for a database that is being replaced."""
    places = (folder / f"{stem}.{count}.old" for count in itertools.count(1))
    return next(place for place in places if not folder.exists(place) and not folder.exists(f"{place}-wal"))


def _move_database(folder: Folder, old: str, new: str, suffixes: Sequence[str] = ("-wal", "")) -> None:
    with disk_errors(old):
        Path(f"{old}-shm").unlink(missing_ok=True)
    for suffix in suffixes:
        folder.move(old + suffix, new + suffix)
    folder.sync_folders([old])


def _accept_store_without_log(folder: Folder) -> list[str]:
    """If the store's log is lost or is another's, makes do with its main file, and says what that loses."""
    path = folder / "store.sqlite"
    try:
        refuse_lost_store(folder)
    except LostLog:
        _move_database(folder, path, _place_aside(folder, "store"), ["-wal"])
        with contextlib.suppress(Outage, apsw.Error), contextlib.closing(folder.connect(path, "FULL")) as db:
            db.run(f"PRAGMA application_id = {store_header(path)[0] & ~NEEDS_LOG}")
        return ["The store's log: the latest steps may be gone, with their timers and messages."]
    except LostStore:
        pass
    return []


def _wrong_files(folder: Folder) -> set[str] | None:
    """Brings the files up to date, and names the objects whose files are wrong. It gives None if the store is lost."""
    try:
        if folder.check_format() == FORMAT:
            refuse_lost_store(folder, deep=True)
        store = open_store(folder)
    except LostStore:
        return None
    with contextlib.closing(store):
        Checkpointer(store).flush(settle=True)
        Survey(store).look(deep=True)
        return {name for (name,) in store.run("SELECT name FROM objects") if name in store.damage}


def _accept_files(importer: FileImport, wrong: set[str]) -> list[str]:
    """Makes a store agree with the files that are missing, put back or new, and says what that loses."""
    db, folder = importer.db, importer.folder
    db.define("file_of", file_of)
    right = {folder.object_path(name) for (name,) in db.run("SELECT name FROM objects") if name not in wrong}
    right |= {folder / path for (path,) in db.run("SELECT path FROM moves")}
    missing = [name for name in sorted(wrong) if not folder.exists(folder.object_path(name))]
    with db.transaction():
        for name, sql in itertools.product(missing, forget_objects("name = ?1", "object = ?1")):
            db.run(sql, name)
        importer.each_file([file for file in folder.object_paths() if file[1] not in right], importer.take)
    lost = [f"{name}: its file is missing, so it is gone." for name in missing]
    risk = "If that file is newer than the store, a message or a timer may run twice."
    taken = [name for name in importer.taken if name in wrong]
    return lost + [f"{name}: whatever its file lacks of its latest state. {risk}" for name in taken]


def _accept_app_db(store: Store, *, is_new_store: bool) -> list[str]:
    """Makes the store agree with app.db as it is, and says what that loses. One that cannot be read is moved aside."""
    folder, path = store.folder, store.folder / "app.sqlite"
    if not app_db_damage(folder, functools.partial(AppDbTerms.of, store.run), deep=True):
        return []
    lost: list[str] = []
    if app_db_damage(folder, lambda: None, deep=True) and folder.exists(path):
        _move_database(folder, path, _place_aside(folder, "app"), ["-wal"])
        lost = ["app.db: its latest changes may be gone, with its log."]
    if app_db_damage(folder, lambda: None, deep=True) or not folder.exists(path):
        aside = _place_aside(folder, "app")
        _move_database(folder, path, aside)
        store.accept_app_stamps()
        kept = f" What was left of it is kept as {aside}." * folder.exists(aside)
        return [f"app.db: all of it, and the consumers' places in the log. It starts anew.{kept}"]
    with folder.open_untouched(path) as db:
        store.write(start_log_after, store.run, db.run(FURTHEST_CURSOR)[0][0])
        store.accept_app_stamps(AppStamp.of(db).stamp)
    return (
        lost if lost or is_new_store else ["app.db: whatever it lacks, since it is of another moment than the store."]
    )


# ==== src/melee/_storage/restoring.py =================================================================================
# Puts a backup in the place of the data.
#
# A restore is made ready in a folder of its own, inside the data folder:
#
#     new/    a copy of the backup, checked, and in today's format
#     old/    what is being replaced, which becomes a backup by renames alone. So even a corrupt store is kept
#     plan    written last. Without it the whole folder is rubbish, and with it whoever opens the data finishes the job


def vet_backup(source: str) -> Folder:
    backup = Folder(source)
    if not os.path.isdir(source) or not (backup.check_format() or backup.exists(backup / "store.sqlite")):
        why = "it has no file named format" if os.path.isdir(source) else "there is no such folder"
        raise BadInput(f"{source} is not a backup: {why}.")
    if backup.owner() or backup.exists(backup / RESTORE_PLAN):
        raise BadInput(f"{source} is a data folder in use. Take a backup of it with `melee backup --data`.", 409)
    return backup


def unpack_backup(source: str, target: Folder, *, sync: bool) -> tuple[AnyDict, dict[str, str]]:
    """Copies a backup, or a data folder that is not in use, and makes it ready to open.

    Gives its settings and its damaged parts. One whose store is damaged could not be opened, so it is refused.
    """
    backup = vet_backup(source)
    with disk_errors(f"{source}, as it was being copied"):
        for name in ("format", "secret"):
            copy_files(backup / name, target / name, sync=sync)
        copy_data(backup, target, sync=sync)
    mark_as_backup(target)
    try:
        if target.check_format() == FORMAT:
            refuse_lost_store(target, deep=True)
        with contextlib.closing(open_store(target)) as store:
            settings, damage = store.settings(), settle_copy(store, backup)
        if APP_DB not in damage and target.exists(target / "app.sqlite"):
            with contextlib.closing(target.connect(target / "app.sqlite")) as db:
                if AppStamp.of(db).in_main_file is not None:  # it is about to be written into another main file
                    db.run("UPDATE _melee_stamp SET in_main_file = NULL")
                db.run("PRAGMA wal_checkpoint(TRUNCATE)")
    except (Error, apsw.Error) as error:
        if is_transient(error):
            raise
        way_out = "To save what is left, copy it, run `melee reindex --from-files --data COPY`, and restore the copy."
        cause = str(error).replace(target.path, backup.path).replace(LOST_STORE, way_out)
        raise BadInput(f"{source} is damaged, and was not used. {cause}") from None
    return settings, damage


def _is_damaged_now(folder: Folder, part: str) -> bool:
    """Whether a part of the present data is damaged. If the store cannot say, it is not."""
    with contextlib.suppress(Error, apsw.Error):
        if part == APP_DB:
            return bool(app_db_damage(folder, lambda: AppDbTerms.of_folder(folder), deep=True))
        with store_from_outside(folder) as snapshot:
            try:
                for state in file_states(snapshot.run, "WHERE name = ?", part):
                    with contextlib.closing(ObjectFile(snapshot, part, state.number)) as file:
                        check_object_file(file.db, part.partition("/")[2], deep=True)
            except Outage as outage:
                return not is_transient(outage)
            return bool(unknown_file(snapshot, part))
    return False


class Restore:
    """Puts a backup in the place of the data, in a folder that this process has claimed."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.backup_folder, self._path = folder, BackupFolder(folder), folder / RESTORE_FOLDER
        self.new, self._old = Folder(f"{self._path}/new", durable=False), Folder(f"{self._path}/old")
        self._plan = folder / RESTORE_PLAN

    def run(
        self,
        source: str | None,
        vet: Callable[[Folder, AnyDict, bool], None] = lambda folder, settings, has_whole_app_db: None,
        while_closed: Callable[[Callable[[], None]], None] = lambda work: work(),
        *,
        damaged: bool = False,
    ) -> AnyDict:
        """Restores a backup, or with None the one for a rewind. `while_closed` must run its work with no store open."""
        folder, name = self.folder, self.backup_folder.new_name("restore" if source else "rewind")
        source = source or self.rewinds_backup()
        try:
            with disk_errors(self._path):
                folder.make_folder(self.new.path)
                settings, damage = unpack_backup(source, self.new, sync=folder.durable)
                if not damaged:
                    self._refuse_damage(source, damage)
                vet(self.new, settings, APP_DB not in damage)
                if folder.durable:
                    sync_tree(self.new.path)

            def replace() -> None:
                self._commit(name, has_whole_app_db=APP_DB not in damage)
                self.backup_folder.prune(settings)

            while_closed(replace)
        finally:
            if not os.path.exists(self._plan):
                shutil.rmtree(self._path, ignore_errors=True)
        if damage:
            logger.warning("The restored data is damaged: %s", damage_text(list(damage.values())))
        return {"restored": source, "kept": self.backup_folder / name if name in self.backup_folder.names() else None}

    def _refuse_damage(self, source: str, damage: dict[str, str]) -> None:
        """The way back from a migration or a moved clock is not held up by damage that the present data has too."""
        is_way_back = source.endswith(("-before-advance", "-before-migration"))
        causes = [cause for part, cause in damage.items() if not (is_way_back and _is_damaged_now(self.folder, part))]
        if causes:
            problems = damage_text([without_ways_out(cause) for cause in causes])
            advice = "To restore it as it is, add --damaged. Its damaged parts are then refused until they are mended."
            raise BadInput(f"{source} is damaged, and was not used. {problems}\n{advice}", 409)

    def rewinds_backup(self) -> str:
        settings = stored_settings(self.folder)
        if "rewind" not in settings or not settings.get("ahead"):
            raise BadInput("The clock has not been moved, so there is nothing to rewind.", 409)
        if settings["rewind"] not in self.backup_folder.names():
            ways_out = "Put it back, keep the data with `melee rewind --keep-data`, or delete it with `melee reset`."
            raise BadInput(
                f"{self.backup_folder / settings['rewind']}, which a rewind goes back to, is gone. {ways_out}", 409
            )
        return self.backup_folder / str(settings["rewind"])

    def _commit(self, name: str, *, has_whole_app_db: bool) -> None:
        """All that can fail for want of room or of a lock comes before anything has changed."""
        folder = self.folder
        with disk_errors(self._path):
            folder.make_folder(self.backup_folder.path)
            self._try_moving()
            if any(
                folder.exists(folder / each)
                for each in (*STORE_FILES, *APP_FILES, "store.sqlite-shm", "app.sqlite-shm")
            ):
                start_backup(folder, self._old.path)
        if not has_whole_app_db or not self._can_write_app_db():
            self._write_plan(name, in_place=False)
            return self.finish()
        if not folder.exists(self.new / "app.sqlite"):
            folder.write(self.new / "app.sqlite", empty_image(APP_TABLES))
        try:
            self._write_app_db(once_locked=lambda: self._write_plan(name, in_place=True))
        except Outage as outage:
            if isinstance(outage.__cause__, apsw.FullError | apsw.ReadOnlyError):  # so it has been rolled back
                folder.remove(self._plan)
            raise
        self.finish()

    def _try_moving(self) -> None:
        """Nothing can be renamed onto another mount, even one of the same disk, and only a trial shows that."""
        os.mkdir(trial := f"{self._path}/trial")
        try:
            os.rename(trial, moved := self.backup_folder / ".trial.partial")
        except OSError as error:
            raise BadInput(
                f"The present data cannot be moved into {self.backup_folder.path}: {error.strerror}."
            ) from None
        os.rmdir(moved)

    def _can_write_app_db(self) -> bool:
        """Others may have app.db open, so it is written into if it can be, and otherwise replaced."""
        return self.folder.exists(self.folder / "app.sqlite") and not app_db_damage(self.folder, lambda: None)

    def _write_plan(self, name: str, *, in_place: bool) -> None:
        if in_place:  # with its write lock held, so that the copy has every commit of other processes
            with contextlib.closing(self.folder.connect(self.folder / "app.sqlite")) as db:
                copy_database(db, self._old / "app.sqlite")
        if self.folder.durable:
            sync_tree(self._old.path)
        self.folder.sync_folders([self._old.path])  # a plan without it would say that the data has been moved
        self.folder.write(self._plan, dumps({"kept": name, "in_place": in_place}).encode())

    def _write_app_db(self, once_locked: Callable[[], None] = lambda: None) -> None:
        with (
            contextlib.closing(self.new.connect(self.new / "app.sqlite")) as source,
            contextlib.closing(self.folder.connect(self.folder / "app.sqlite", "FULL")) as db,
        ):
            db.overwrite(source, once_locked)
        self.folder.remove(self.new / "app.sqlite")

    def finish(self) -> None:
        """Ends a restore that has a plan, however far it came, and clears away one that has none."""
        folder = self.folder
        if not folder.exists(self._path):
            return
        if folder.exists(self._plan):
            with disk_errors(self._plan):
                plan = json.loads(Path(self._plan).read_bytes())
            folder.sync_folders([self._plan, self.backup_folder / ""])  # its writer may have died before it did that
            if plan["in_place"] and folder.exists(self.new / "app.sqlite"):
                self._write_app_db()
            names = STORE_FILES if plan["in_place"] else (*STORE_FILES, *APP_FILES)
            if folder.exists(self._old.path):
                self._move(names, folder, self._old)
                folder.move(self._old.path, self.backup_folder / plan["kept"])
                folder.sync_folders([self._old.path, self.backup_folder / plan["kept"]])
            secret = [] if folder.exists(folder / "secret") else ["secret"]
            self._move([*names, *secret], self.new, folder)
            folder.write_format()
            folder.remove(self._plan)
        shutil.rmtree(self._path, ignore_errors=True)

    def _move(self, names: Iterable[str], old: Folder, new: Folder) -> None:
        for name in names:
            if name.endswith("-wal"):
                index = f"{name.removesuffix('-wal')}-shm"
                if self.folder.exists(old / name):
                    with disk_errors(old / name):
                        Path(old / index).unlink(missing_ok=True)
                self.folder.move(old / index, new / index)  # one that is alone shows that the log was lost
            self.folder.move(old / name, new / name)
        self.folder.sync_folders([new / "", old / ""])


@contextlib.contextmanager
def claiming(folder: Folder, role: str, timeout: float = 10.0) -> Iterator[None]:
    """Owns a data folder for a moment, without opening its store."""
    folder.claim(role, timeout)
    try:
        Restore(folder).finish()
        yield
    finally:
        folder.release()


def finish_killed_restore(folder: Folder) -> None:
    """Claiming the folder does that. If it has an owner, then that has done it, or is restoring just now."""
    if folder.exists(folder / RESTORE_FOLDER):
        with contextlib.suppress(Owned), claiming(folder, "a melee command", timeout=0):
            pass


# ==== src/melee/_objects/methods.py ===================================================================================
# A durable class's methods, and the arguments that they take.
#
# Arguments leave here as checked copies, by position. No annotation is ever evaluated.

HOOKS = ("setup", "on_timer", "on_load")
CLIENT_HOOKS = {"on_connect": ["client"], "on_message": ["client", "message"], "on_disconnect": ["client"]}
UNRESERVED = ("timers", "clients", "broadcast")  # names of Durable's that a class may take for a method of its own


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """`inspect.signature`, without evaluating annotations. From 3.14 it would, and their names may not be imported."""
    options: AnyDict = {"follow_wrapped": follow_wrapped}
    if sys.version_info >= (3, 14):
        options["annotation_format"] = import_late("annotationlib").Format.STRING
    return inspect.signature(function, **options)


def signature_after_self(method: Callable[..., Any]) -> inspect.Signature:
    return inspect.Signature(list(signature_of(method).parameters.values())[1:])


def bind_arguments(
    title: str, signature: inspect.Signature, args: Sequence[Any], named: AnyDict
) -> inspect.BoundArguments:
    try:
        return signature.bind(*args, **named)
    except TypeError as error:
        raise TypeError(f"{title}({', '.join(signature.parameters)}): {error}.") from None


class Method:
    """A method of a durable class, and the arguments that it takes."""

    def __init__(self, class_name: str, name: str, function: Callable[..., Any]) -> None:
        self.name, self.title, self.function = name, f"{class_name}.{name}", function
        self.signature = signature_after_self(function)
        declared = self.signature.parameters.values()  # those of a private method may include *args
        parameters = [each for each in declared if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self._most = math.inf if any(each.kind == each.VAR_POSITIONAL for each in declared) else len(parameters)
        self.labels = [f"In the call of {self.title}, {parameter.name}" for parameter in parameters]
        self.required = sum(parameter.default is parameter.empty for parameter in parameters)
        # A list or dict as a default is passed as a copy too, or every object of the class would share it.
        mutable = [count for count, each in enumerate(parameters, 1) if isinstance(each.default, list | dict)]
        self._given = max([self.required, *mutable])

    def takes(self, count: int) -> bool:
        return self.required <= count <= self._most

    def arguments(self, args: Sequence[Any], named: AnyDict | None = None, limit: int = MAX_VALUE) -> list[Any]:
        """Copies of the arguments, by position."""
        if len(self.labels) < len(args) <= self._most:
            return cross_each(args)
        if named or not self._given <= len(args) <= len(self.labels):
            bound = bind_arguments(self.title, self.signature, args, named or {})
            last = max(map(list(self.signature.parameters).index, bound.arguments), default=-1)
            bound.apply_defaults()
            args = bound.args[: max(last + 1, self._given)]
        return list(map(cross, args, self.labels, itertools.repeat(limit))) if args else []


# ==== src/melee/_objects/outlines.py ==================================================================================
# Outlines and fingerprints of users' code.
#
# Reads users' Python without running it: where a function is defined, and whether the code behind a stored projection
# may have changed. For that it errs towards yes, which costs only a rebuild. A fingerprint is taken from the syntax
# tree, so comments, layout and the version of Python do not count.


def retry_parse(parse: Callable[[*Ts], T], *args: *Ts) -> T:
    """Runs what uses `ast.parse`. In some releases of Python 3.11 that fails if another thread parses meanwhile."""
    for _ in range(20):
        with contextlib.suppress(SystemError):
            return parse(*args)
    return parse(*args)


def cached_by_file(function: F) -> F:
    """Keeps only the latest result for each file, which the first argument names, so that saves do not pile up."""
    cache_of = functools.lru_cache(maxsize=512)(lambda file: functools.lru_cache(maxsize=1)(function))
    return cast(F, lambda file, *args: cache_of(file)(file, *args))


def is_users_file(path: str) -> bool:
    is_installed = "/site-packages" in path or "/dist-packages" in path
    return not is_our_file(path) and not is_installed and not path.startswith(os.path.dirname(os.__file__))


def is_users_module(value: object) -> bool:
    return type(value) is types.ModuleType and is_users_file(vars(value).get("__file__") or OUR_PATH)


def _tree_fingerprint(tree: ast.AST) -> str:
    """`ast.dump` will not do, since each version of Python adds empty fields to it and pads f-strings differently."""
    nodes, words = [tree], []
    for node in nodes:
        words.append(type(node).__name__)
        if isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str):
            words.append(ascii(cast(Any, node.value).value.split()))  # a docstring, which formatters indent anew
            continue
        for name, value in ast.iter_fields(node):
            for item in value if isinstance(value, list) else () if value is None or name == "kind" else [value]:
                if not isinstance(item, ast.AST):
                    words.append(f"{name}={hex(item) if type(item) is int else item!a}")
                elif not (isinstance(node, ast.JoinedStr) and getattr(item, "value", None) == ""):
                    words.append(name)
                    nodes.append(item)
    return digest(words)


class _Outline:
    """What a file of Python defines and imports."""

    def __init__(self, source: str) -> None:
        try:
            self.tree = retry_parse(ast.parse, source)
        except (SyntaxError, ValueError):  # importing it reports that, so here it is mere text
            self.tree = ast.Module([ast.Expr(ast.Constant(source))], [])
        self.classes: list[ast.ClassDef] = []
        self.functions: dict[int, ast.FunctionDef | ast.AsyncFunctionDef] = {}  # by the line of its first decorator
        self.imports: list[tuple[int, list[str]]] = []  # how many leading dots each has, and the parts of its name
        statements: list[ast.AST] = [self.tree]
        for node in statements:
            statements += (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))
            if isinstance(node, ast.ClassDef):
                self.classes.append(node)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                self.functions[min([node.lineno, *(each.lineno for each in node.decorator_list)])] = node
            elif isinstance(node, ast.Import):
                self.imports += [(0, alias.name.split(".")) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                package = node.module.split(".") if node.module else []
                self.imports += [(node.level, [*package, alias.name]) for alias in node.names]

    @functools.cached_property
    def fingerprint(self) -> str:
        return _tree_fingerprint(self.tree)

    def functions_at(self, line: int) -> list[ast.AST]:
        """The def that starts on a line, or else its lambdas."""
        if line in self.functions:
            return [self.functions[line]]
        return [node for node in ast.walk(self.tree) if isinstance(node, ast.Lambda) and node.lineno == line]


_latest_outline: Callable[[str, str], _Outline] = cached_by_file(lambda path, source: _Outline(source))


def outline_of(path: str) -> _Outline:
    linecache.checkcache(path)
    return _latest_outline(path, "".join(linecache.getlines(path)))


def definition_of(function: Any) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code and outline_of(code.co_filename).functions.get(code.co_firstlineno)


def place_of(function: Any) -> tuple[str, int]:
    code, node = getattr(inspect.unwrap(function), "__code__", None), definition_of(function)
    return (code.co_filename, node.lineno if node else code.co_firstlineno) if code else ("app.py", 1)


def _imported_files(path: str, package: str) -> list[str]:
    """A module's file, and those of the app's modules that it imports, directly or not.

    They are looked for on the disk, since an import inside a function may not have run yet.
    """
    parts = package.split(".") if package else []
    home = os.path.normpath(os.path.join(path, *[".."] * (len(parts) + 1)))  # where its top package lies
    roots = [root for root in dict.fromkeys([home, *map(os.path.abspath, sys.path)]) if is_users_file(root)]
    files = [path]
    for file in files:
        for dots, names in outline_of(file).imports:
            if dots:
                base, own_package = os.path.split(os.path.normpath(os.path.join(file, *[".."] * dots)))
                bases, names = [base], [own_package, *names]
            elif names[0] == "melee":
                continue
            else:
                bases = [home] if names[:1] == parts[:1] else roots  # its own package counts even if it is installed
            found = next(filter(None, (_files_along(base, names) for base in bases)), [])
            files += [each for each in found if each not in files and not is_our_file(each)]
    return files


def _files_along(base: str, names: list[str]) -> list[str]:
    """The files that an import of a dotted name runs: that of each package on the way, and the module's."""
    stems = [os.path.join(base, *names[:count]) for count in range(1, len(names) + 1)]
    return list(filter(os.path.isfile, [stem + ending for stem in stems for ending in ("/__init__.py", ".py")]))


def class_fingerprint(cls: type, members: AnyDict) -> str:
    """A fingerprint of the modules that define a class and its methods, and of the app's modules that they import."""
    functions = {name: inspect.unwrap(member) for name, member in members.items() if inspect.isfunction(member)}
    functions = {name: function for name, function in functions.items() if inspect.isfunction(function)}
    module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    scopes = [function.__globals__ for function in functions.values() if is_users_file(function.__code__.co_filename)]
    # A module that is already imported counts too, whatever brought it in: a star, or a path that has since changed.
    scopes += [vars(value) for value in list(module.values()) if is_users_module(value)]
    homes = {scope.get("__file__") or "": scope.get("__package__") or "" for scope in [module, *scopes]}
    if not all(map(os.path.isfile, homes)):  # as in a notebook, where any cell may have changed
        return os.urandom(16).hex()
    files = dict.fromkeys(file for home, package in homes.items() for file in _imported_files(home, package))
    parts: list[Any] = [outline_of(file).fingerprint for file in files]
    # One module can make several versions of a class, as tests do, so it also counts which functions this one has.
    for name, function in functions.items():
        if (code := function.__code__).co_filename in files:
            nodes = outline_of(code.co_filename).functions_at(code.co_firstlineno)
            enclosed = [repr(value) for value in enclosed_values(function) if isinstance(value, str | int | float)]
            parts.append([name, *map(_tree_fingerprint, nodes), *enclosed])
    return digest(parts)


def enclosed_values(function: types.FunctionType) -> Iterator[Any]:
    """The values that a function takes from the functions around it."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not yet assigned
            yield cell.cell_contents


# ==== src/melee/_objects/routes.py ====================================================================================
# Routes, and the tree that matches a path to one.
#
# What an app declares for the web, in the form that the build checks and the site serves.

PLACEHOLDER = re.compile(r":([A-Za-z_]\w*)")


@dataclass(eq=False)
class Route:
    verb: str
    pattern: str
    place: tuple[str, int]  # where it was declared
    csrf: bool = True
    handler: Callable[..., Any] | None = None
    to: Callable[..., Any] | None = None  # the rest is for object routes
    view: str | None = None
    redirect: str | None = None
    id: str | tuple[str, ...] | None = None
    create: bool = False
    live: bool = False

    def __post_init__(self) -> None:
        self.segments = self.pattern.split("/")[1:]
        self.names = [segment[1:] for segment in self.segments if segment.startswith((":", "*"))]

    def id_parts(self) -> tuple[str, ...]:
        if self.id is None:
            return tuple(f":{name}" for name in self.names)
        return tuple(self.id) if isinstance(self.id, tuple | list) else (self.id,)

    def pattern_fault(self) -> str | None:
        if not self.pattern.startswith("/") or "?" in self.pattern:
            return 'a pattern is a path that starts with "/" and has no query.'
        if re.search(r"<.*>|\{.*\}", self.pattern):
            return "a parameter is written :name, and is read from request.params."
        if self.segments[0] == "_melee":
            return "/_melee is melee's own."
        if any(segment.startswith("*") for segment in self.segments[:-1]):
            return "*name can only be the last part of a pattern."
        if not all(name.isidentifier() for name in self.names) or len(set(self.names)) < len(self.names):
            return "each :name and *name is a whole part of the path, with a name of its own."
        return None


class Router:
    """A tree of path segments, so the number of routes does not count. Text wins over :name, :name over *name."""

    def __init__(self) -> None:
        self.texts: dict[str, Router] = {}
        self.wild: dict[str, Router] = {}
        self.routes: dict[str, Route] = {}

    def add(self, route: Route) -> Route:
        """Gives the route that now answers that verb and pattern, which is the first one added."""
        node = self
        for segment in route.segments:
            branches, key = (node.wild, segment[0]) if segment.startswith((":", "*")) else (node.texts, segment)
            node = branches.setdefault(key, Router())
        return node.routes.setdefault(route.verb, route)

    def match(self, verb: str, segments: list[str], allowed: set[str], at: int = 0) -> tuple[Route, list[str]] | None:
        """The route and its parameters' values. The verbs of other routes that fit are added to `allowed`."""
        if at == len(segments):
            if verb in self.routes:
                return self.routes[verb], []
            allowed.update(self.routes)
            return None
        segment = segments[at]
        if (node := self.texts.get(segment)) and (found := node.match(verb, segments, allowed, at + 1)):
            return found
        if segment and (node := self.wild.get(":")) and (found := node.match(verb, segments, allowed, at + 1)):
            return found[0], [segment, *found[1]]
        if (node := self.wild.get("*")) and (found := node.match(verb, [], allowed)):
            return found[0], ["/".join(segments[at:])]
        return None


# ==== src/melee/_objects/step.py ======================================================================================
# A step, as the method that runs in it sees it.
#
# What a method reaches while it runs: its storage, its clients and its log. Each use goes through the `Step`.


class Step(Transaction):
    """One run of a method, as the object sees it."""

    sender: str | None = None
    destroyed = False
    trace: Any = None  # its record in the timeline, if one is kept

    def __init__(self, name: str, lease: Lease, file: ObjectFile, effects: Effects, rooms: Rooms) -> None:
        super().__init__(name, lease)
        self.db, self.effects, self.host, self._rooms, self._number = file.db, effects, rooms.host, rooms, file.number

    def members(self) -> dict[Stream, Member]:
        """The object's clients, with the one that this step lets in, and without those that it has closed."""
        members = self._rooms.members(self._number)
        if joined := self.effects.joined:
            members[joined.stream] = joined
        for stream in self.effects.closed:
            members.pop(stream, None)
        return members

    def alive(self) -> Self:
        if self.destroyed:
            raise Destroyed(f"{self.name} was destroyed earlier in this step.")
        return self

    def change(self, work: Callable[[*Ts], T], *args: *Ts) -> T:
        if self.reader:
            raise OnlyReads(f"{self.reader} may only read. Write in setup or in another method.")
        return self.use(work, *args)

    def note(self, verb: str, subject: str = "", *values: Any, due: float | None = None) -> None:
        """Tells the timeline of a change, if one is kept. A caller that has to format text asks `trace` first."""
        if self.trace:
            self.trace.note(verb, subject, values, due)

    def due(self, after: float | timedelta | None, at: float | datetime | None) -> float | None:
        if after is not None and at is not None:
            raise TypeError("Give after= or at=, not both.")
        if after is not None:
            return self.host.now() + as_seconds(after, "after")
        return None if at is None else as_instant(at, "at")

    def schedule(self, after: Any, at: Any, every: Any, cron: Any, tz: Any) -> tuple[float, AnyDict]:
        """A timer's first due time, and what it stores in order to repeat."""
        due, moment = self.due(after, at), self.host.now()
        if cron is not None:
            if due is not None or every is not None:
                raise TypeError("cron= takes the place of after=, at= and every=. Give only one.")
            schedule = cron_schedule(cron, tz)
            return cast(float, next_time(schedule, moment)), schedule | {"since": moment}
        if tz is not None:
            raise TypeError("tz= is the zone of cron=. With at=, give an aware datetime.")
        if every is None:
            if due is None:
                raise TypeError("timer() takes after=, at= or every=, or else cron=.")
            return due, {}
        if (period := as_seconds(every, "every")) < 0.001:
            raise ValueError(f"every= takes a positive period of at least a millisecond, not {every}.")
        if due is None:
            return moment + period, {"every": period, "first": moment + period, "since": moment}
        return due, {"every": period, "first": due}

    @contextlib.contextmanager
    def savepoint(self) -> Iterator[None]:
        mark = self.effects.mark()
        try:
            with super().savepoint():
                yield
        except BaseException:
            self.use(self.effects.undo_to, mark)
            self.note("undid what it did inside a transaction")
            self.destroyed = False
            raise


@seen_by_users
class Storage(Sql):
    """`self.storage`: the object's own SQLite database, with a table of keys and values."""

    _step: Step

    def _execute(self, sql: str, params: Sequence[Any], limit: int | None) -> tuple[list[AnyDict], int]:
        step = self._step.alive()
        rows, count = step.execute(sql, params, limit)
        if count and step.trace:
            step.note(f"changed {count:,} row{'s' * (count > 1)} by", sql, *[params] * bool(params))
        return rows, count

    def transaction(self) -> contextlib.AbstractContextManager[None]:
        """Undoes the block's part of the step if the block raises. It nests."""
        return self._step.alive().savepoint()

    @property
    def last_id(self) -> int:
        """The row id of the last insert."""
        return self._step.alive().db.last_id

    def get(self, key: str, default: Any = None) -> Any:
        """The value under a key."""
        step = self._step.alive()
        rows = step.use(step.db.run, "SELECT value FROM _melee_values WHERE key = ?", self._key(key))
        return loads(rows[0][0])[0] if rows else default

    def put(self, key: str, value: T) -> T:
        """Stores a value under a key, and gives it back."""
        step = self._step.alive()
        if len(self._key(key)) > MAX_KEY // 4 and len(key[: MAX_KEY + 1].encode()) > MAX_KEY:
            raise BadInput(f"The key is past the limit of {MAX_KEY:,} bytes.", 413)
        sql = "INSERT INTO _melee_values VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = ?2"
        step.change(step.db.write, sql, key, stored_form(value, "value"))
        step.note("put", key, value)
        return value

    def delete(self, key: str) -> bool:
        """Removes a key, and says whether it was there."""
        step = self._step.alive()
        gone = step.change(step.db.write, "DELETE FROM _melee_values WHERE key = ? RETURNING 1", self._key(key))
        if gone:
            step.note("deleted", key)
        return bool(gone)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            offered = "get, put, delete, query, first, run, exec, transaction and last_id"
            raise AttributeError(f"self.storage has no {name!r}. It has {offered}.")

    @staticmethod
    def _key(key: str) -> str:
        if not isinstance(key, str):
            raise TypeError(f"A key is a string, not {key!r}. Use str() on it.")
        return key


def as_outgoing(value: Any) -> Outgoing:
    if not isinstance(value, str | bytes | bytearray):
        return Outgoing(stored_form(value, "value"))
    if len(value.encode() if isinstance(value, str) else value) > MAX_VALUE:  # which refuses a lone surrogate too
        raise BadInput(f"The message is past the limit of {MAX_VALUE:,} bytes.", 413)
    return Outgoing(str.__str__(value) if isinstance(value, str) else bytes(value))


class Client:
    """A WebSocket or a stream of events that has joined an object. What it is sent leaves when the step is on disk."""

    def __init__(self, member: Member, storage: Storage) -> None:
        self._member, self._storage = member, storage

    @property
    def id(self) -> str:
        return self._member.id

    @functools.cached_property
    def state(self) -> Any:
        """A copy of the value that the route gave to `join`."""
        return loads(self._member.state)[0]

    def send(self, value: Any) -> None:
        """Sends a str or bytes as it is, and any other value as JSON."""
        step = self._storage._step
        step.change(step.effects.sends.append, ([self._member.stream], as_outgoing(value)))
        step.note("sent to the client", self.id, value)

    def close(self, code: int = 1000, reason: str = "") -> None:
        """Closes the connection, after what has been sent. `on_disconnect` follows."""
        if not isinstance(code, int) or not (1000 <= code <= 1003 or 1007 <= code <= 1014 or 3000 <= code <= 4999):
            raise ValueError(f"A close code is 1000 to 1003, 1007 to 1014, or 3000 to 4999, and not {code!r}.")
        if not isinstance(reason, str):
            raise TypeError(f"The reason for a close is a string, not {reason!r}.")
        step = self._storage._step
        step.change(step.effects.close, self._member.stream, Close(code, reason, is_final=True))
        step.note("closed the client", self.id, [code, reason])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Client) and other._member is self._member

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Client {self.id}>"


@seen_by_users
class Log:
    """`self.log` and `request.log`: `log.info("refreshed", feeds=3)`, written to the logger "melee.app"."""

    _logger = logging.getLogger("melee.app")

    def __init__(self, subject: str) -> None:
        self._subject = subject

    def _write(self, level: int, message: str, /, *args: Any, **fields: Any) -> None:
        if self._logger.isEnabledFor(level):
            pairs = [f"{key}={value}" for key, value in fields.items()]
            line = printable(" ".join([self._subject, str(message) % args if args else str(message), *pairs]))
            self._logger.log(level, "%s", line, extra={"fields": fields}, stacklevel=2)

    def exception(self, message: str, /, *args: Any, **fields: Any) -> None:
        """Logs an error, with the one that is being handled."""
        error = sys.exception()
        self.error(message, *args, **fields | ({"error": headline_of(error)} if error else {}))

    debug = functools.partialmethod(_write, logging.DEBUG)
    info = functools.partialmethod(_write, logging.INFO)
    warning = functools.partialmethod(_write, logging.WARNING)
    error = functools.partialmethod(_write, logging.ERROR)


# ==== src/melee/_objects/handles.py ===================================================================================
# A handle stands for an object by its name alone, and finds its host anew at each call.


@seen_by_users
class Handle:
    """Stands for an object, whether or not that exists. Each class has a subclass with its public methods."""

    __slots__ = ("_create", "_id", "_name")
    _class_name: ClassVar[str]
    _methods: ClassVar[dict[str, Method]]  # the private ones too, which an object may send to itself
    _public: ClassVar[dict[str, Method]]
    _class: ClassVar[type]
    _is_built: ClassVar[bool] = False  # whether any app has had this very class

    def __init__(self, id: str, create: bool) -> None:
        self._id, self._create, self._name = id, create, f"{self._class_name}/{id}"

    @property
    def id(self) -> str:
        return self._id

    def __getattr__(self, name: str) -> NoReturn:
        offered = ", ".join(["id", *self._public])
        raise AttributeError(f"A handle to {self._class_name} has no {name!r}. It has {offered}.", name=name, obj=self)

    def __repr__(self) -> str:
        return f"{self._class_name}.get({self._id!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and other._name == self._name

    def __hash__(self) -> int:
        return hash(self._name)

    def _host(self) -> Host:
        host = find_host(self._class_name)
        if this_thread.lease is None and not host.sandboxed:
            if on_trio_thread():
                raise Error(
                    f"A call to {self._name} would block Trio's thread. "
                    "From async code, write `await melee.call(handle.method, *args)`."
                )
            if host.replacement:
                host = after_restore(host, lambda: find_host(self._class_name))
            if not self._is_built:
                self._refuse_older_class(host)
        return host

    def _ask(self, question: Callable[[Host], T]) -> T:
        try:
            return question(self._host())
        except TurnedAway:  # the host is stopping and did not begin, so its successor is asked
            return question(self._host())

    def _refuse_older_class(self, host: Host) -> None:
        """In a notebook, a class's cell may be run again without the one that opens the app."""
        built = host.program.classes.get(self._class_name)
        if built and repr(built.type) == repr(self._class) and not this_thread.importing:
            raise Error(
                f"{self._class_name} has been defined again, and the open app still has the earlier one. "
                "Make the App again, and open that."
            )


def object_id(id: str | tuple[str, ...]) -> str:
    if isinstance(id, tuple):
        id = "/".join(quote(checked_text(part, "A part of an id"), safe="") for part in id)
    return checked_text(id, "An id")


# ==== src/melee/_objects/marks.py =====================================================================================
# `@operation` and `@projection`. Each only records facts on its function, and gives the same function back.


def is_operation(value: object) -> bool:
    return type(value) is types.FunctionType and hasattr(value, "melee_operation")


def is_method(member: object) -> bool:
    return inspect.isfunction(member) and not is_operation(member)


class RetryPolicy(NamedTuple):
    """What `@operation` records on a function."""

    retries: int
    at_most_once: bool
    signature: inspect.Signature


@overload
def operation(function: F, /) -> F: ...
@overload
def operation(*, retries: int = 0, at_most_once: bool = False) -> Callable[[F], F]: ...
def operation(function: Any = None, /, *, retries: int = 0, at_most_once: bool = False) -> Any:
    """Marks a function for `outbox.start`. After a crash it runs again, unless it is `at_most_once`."""
    if type(retries) is not int or retries < 0:
        raise ValueError(f"retries= is a number of further tries, not {retries!r}.")
    if function is None:
        return functools.partial(operation, retries=retries, at_most_once=at_most_once)
    function.melee_operation = RetryPolicy(retries, at_most_once, signature_of(function))
    return function


@overload
def projection(method: F, /) -> F: ...
@overload
def projection(*, index: Sequence[str] = (), version: str | int | None = None) -> Callable[[F], F]: ...
def projection(method: Any = None, /, *, index: Sequence[str] = (), version: str | int | None = None) -> Any:
    """Marks the method whose dict is stored after each change, for `read`, `list` and `count`.

    Stored ones are rebuilt when the source changes or, if it is given, when `version` does.
    """
    if not isinstance(version, str | int | float | None):
        raise TypeError(f"version= takes a string or a number, not {version!r}.")
    fields = (index,) if isinstance(index, str) else tuple(index)
    if not all(isinstance(name, str) and re.fullmatch(r"\w[\w -]*", name, re.ASCII) for name in fields):
        raise ValueError(f"index= takes names of ASCII letters, digits, spaces, _ and -, not {index!r}.")
    if method is None:
        return functools.partial(projection, index=fields, version=version)
    method.melee_index, method.melee_version = fields, version
    return method


# ==== src/melee/_objects/views.py =====================================================================================
# Views, which are Jinja templates.
#
# They escape everything, and an undefined name is an error. Parsing and compiling are cached by a file's text.

NOT_UTF8 = "this file is not UTF-8 text. Save it as UTF-8."


def read_text(path: Path) -> str:
    """The text of a view or a migration, or a BuildError that says why it has none."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if "\0" not in text:
            return text
        line, problem = 1, NOT_UTF8
    except UnicodeDecodeError as error:
        line, problem = error.object.count(b"\n", 0, error.start) + 1, NOT_UTF8
    except OSError as error:
        line, problem = 1, f"this file cannot be read: {error.strerror}."
    raise BuildError([Fault(str(path), line, problem)])


class Views:
    """Jinja templates by name. They escape everything, and an undefined name is an error."""

    def __init__(self, sources: dict[str, tuple[str, str]]) -> None:
        self.sources = sources  # by file name under views/: the path and the text
        self.others: dict[str, Path] = {}  # the files that are not HTML, which are read only if they are used
        self._templates: dict[str, tuple[jinja2.Template, list[str]]] = {}

    @functools.cached_property
    def environment(self) -> jinja2.Environment:
        def load(environment: jinja2.Environment, name: str, names: Any = None) -> jinja2.Template:
            file = self.find(name)
            if file is None:
                raise jinja2.TemplateNotFound(name, f"There is no view {name!r}: views/{name}.html is missing.")
            code = _compile_view(file, *self.sources[file])
            template = environment.template_class.from_code(environment, code, dict(names or {}))
            template.root_render_func.__globals__["escape"] = _escape
            return template

        environment = _view_environment()
        environment.loader = jinja2.BaseLoader()
        environment.loader.load = load  # type: ignore[method-assign,assignment]
        return environment

    def find(self, name: str) -> str | None:
        if name in self.others and name not in self.sources and f"{name}.html" not in self.sources:
            self.sources[name] = str(self.others[name]), read_text(self.others[name])
        return next((file for file in (f"{name}.html", name) if file in self.sources), None)

    def declared(self, name: str) -> list[str]:
        """The locals that a view and the layouts around it must be given."""
        names, assigned, seen = list[str](), set[str](), set[str]()
        while (file := self.find(name)) and file not in seen:
            seen.add(file)
            path, source = self.sources[file]
            for line in re.findall(r"\{#-?\s*locals:(.*?)-?#\}", source, re.DOTALL):
                names += [local for local in re.findall(r"\w+", line) if local not in assigned]
            tree = _parse_view(file, path, source)
            assigned |= {node.name for node in tree.find_all(jinja2.nodes.Name) if node.ctx == "store"}
            name = next((getattr(node.template, "value", "") for node in tree.find_all(jinja2.nodes.Extends)), "")
        return names

    def faults(self, file: str) -> Iterator[Fault]:
        path, nodes = self.sources[file][0], jinja2.nodes
        try:
            references = _view_references(file, *self.sources[file])
        except jinja2.TemplateSyntaxError as error:
            yield Fault(path, error.lineno, error.message or "this template does not parse.")
            return
        for node in references:
            if isinstance(node, nodes.Filter):
                if node.name not in jinja2.filters.FILTERS:
                    yield Fault(path, node.lineno, f"there is no filter named {node.name!r}.")
            elif isinstance(name := getattr(node.template, "value", None), str):
                problem = self.problem(name, f"there is no view named {name!r}.")
                yield from [Fault(path, node.lineno, problem)] if problem else []

    def problem(self, name: str, if_missing: str) -> str | None:
        """Why there is no view of that name to use, or None if there is one."""
        try:
            return None if self.find(name) else if_missing
        except BuildError as error:
            return f"views/{name} cannot be a view: {error.faults[0].message}"

    def render(self, name: str, values: Mapping[str, Any], giver: str = "render") -> str:
        if name not in self._templates:
            self._templates[name] = self.environment.get_template(name), self.declared(name)
        template, declared = self._templates[name]
        missing = [local for local in declared if local not in values]
        if missing:
            raise Error(f"{giver} gave no {', '.join(map(repr, missing))}, which views/{self.find(name)} declares.")
        try:
            return template.render(values)
        except jinja2.UndefinedError as error:
            files = {path: file for file, (path, _) in self.sources.copy().items()}
            passed = [files[frame.filename] for frame in user_frames(error) if frame.filename in files]
            error.args = (f"{error} in views/{passed[-1] if passed else self.find(name)}, with what {giver} gave",)
            raise


def _escape(value: Any) -> str:
    """What a template writes for a value. Jinja's own makes an object of each, at a third of a page's cost."""
    if type(value) is str:
        text = value.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        return text.replace('"', "&#34;").replace("'", "&#39;")
    return str(value) if type(value) is int else jinja2.filters.FILTERS["escape"](value)


def _view_environment() -> jinja2.Environment:
    return jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, auto_reload=False)


@cached_by_file
def _parse_view(name: str, path: str, source: str) -> jinja2.nodes.Template:
    return retry_parse(_view_environment().parse, source, name, path)


@cached_by_file
def _view_references(name: str, path: str, source: str) -> list[Any]:
    """The filters and the other views that a view cannot do without."""
    nodes = jinja2.nodes
    kinds = nodes.Filter, nodes.Extends, nodes.Include, nodes.Import, nodes.FromImport
    return [node for node in _parse_view(name, path, source).find_all(kinds) if not getattr(node, "ignore_missing", 0)]


@cached_by_file
def _compile_view(name: str, path: str, source: str) -> types.CodeType:
    class KeysFirst(jinja2.compiler.CodeGenerator):
        """Makes `board.items` the key, where Jinja would take the dict's method. `board.items()` stays a call."""

        called: object = None

        def visit_Call(self, node: Any, frame: Any, **options: Any) -> None:  # type: ignore[override]
            self.called = node.node
            super().visit_Call(node, frame, **options)

        def visit_Getattr(self, node: Any, frame: Any) -> None:
            self.write("environment.getattr(" if node is self.called else "environment.getitem(")
            self.visit(node.node, frame)
            self.write(f", {node.attr!r})")

    environment = _view_environment()
    environment.code_generator_class = KeysFirst
    return environment.compile(_parse_view(name, path, source), name, path)


# ==== src/melee/_objects/durable.py ===================================================================================
# `Durable` and its outbox, which users' classes are written on, and the type of handle that each class gets.
#
# An instance holds no state of ours but its storage. All that it does goes through the running step.


class _Inherited:
    """Stands in a subclass for a method that it inherits, so that `to=Child.show` knows it means Child."""

    def __init__(self, owner: type, name: str) -> None:
        self.owner, self.name = owner, name

    def __get__(self, instance: object, asked: type) -> Any:
        parent: Any = super(self.owner, asked if instance is None else instance)
        found = getattr(parent, self.name)
        if instance is not None:
            return found
        bound: Any = functools.wraps(found)(lambda *args, **named: found(*args, **named))
        bound.durable_class = asked
        return bound


def members_of(cls: type) -> AnyDict:
    """What the user's code defines on a durable class and its bases."""
    bases = [base for base in cls.__mro__ if base not in (Durable, object, Generic)]
    pairs = (pair for base in reversed(bases) for pair in vars(base).items())
    return {name: member for name, member in pairs if not isinstance(member, _Inherited)}


def handle_type(cls: type[Durable]) -> type[Handle]:
    def forwarder(method: Method) -> Callable[..., Any]:
        def forward(handle: Handle, /, *args: Any, **named: Any) -> Any:
            arguments = method.arguments(args, named, MAX_CALL)
            return handle._ask(lambda host: host.call(handle._name, method.name, arguments, handle._create))

        forward.__name__, forward.__doc__ = method.name, method.function.__doc__
        return forward

    if "_melee_handle" not in vars(cls):
        methods = {name: Method(cls.__name__, name, m) for name, m in members_of(cls).items() if is_method(m)}
        ours = vars(Durable).keys() - UNRESERVED
        # A method that cannot take a hook's arguments is the class's own, and is no hook.
        ours |= {hook for hook, given in CLIENT_HOOKS.items() if hook in methods and methods[hook].takes(len(given))}
        public = {name: m for name, m in methods.items() if not name.startswith("_") and name not in ours}
        namespace = {
            "__slots__": (),
            "__module__": MELEE_MODULE,
            "_class": cls,
            "_class_name": cls.__name__,
            "_methods": methods,
            "_public": public,
        }
        forwarders = {name: forwarder(method) for name, method in public.items()}
        cls._melee_handle = type(f"{cls.__name__}Handle", (Handle,), namespace | forwarders)
    return cls._melee_handle


def addressee(method: Callable[..., Any], user: str) -> tuple[Handle, Method]:
    """The handle and method behind `handle.method` or `self.method`."""
    owner = getattr(method, "__self__", None)
    handle = type(owner).get(owner.id) if isinstance(owner, Durable) else owner
    if not isinstance(handle, Handle) or method.__name__ not in handle._methods:
        raise TypeError(f'{user} takes a method of a handle, uncalled, as in Ride.get("r1").end, not {method!r}.')
    return handle, handle._methods[method.__name__]


def _own_method(method: Callable[..., Any], name: str, user: str) -> Method:
    """The method behind `self.method`, for an object of that name to run later."""
    if getattr(method, "__func__", None) in vars(Durable).values():
        raise TypeError(f"{user} takes a method that your class defines. Call {method.__name__} from one.")
    handle, own = addressee(method, user)
    if handle._name != name:
        raise TypeError(f"{user} takes a method of this object, such as self.done.")
    if inspect.iscoroutinefunction(own.function) or inspect.isgeneratorfunction(own.function):
        raise TypeError(f"{user} takes a plain def, and {own.title} is async or uses yield.")
    return own


@seen_by_users
class _Page(list[Record]):
    """Rows from `list()`. Its `cursor` leads to the next page, and is None on the last."""

    cursor: str | None = None


class Durable:
    """A named, long-lived object with its own SQLite file and timers. Subclass it, and add methods."""

    _melee_handle: ClassVar[type[Handle]]
    _melee_storage: Storage
    _melee_fingerprint: ClassVar[str]

    def __init__(self, *args: Any, **named: Any) -> None:
        raise TypeError(f'A durable object is not made by calling its class. Use {type(self).__name__}.get("an id").')

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        members = members_of(cls)
        for name, member in members.items():
            if is_method(member) and not name.startswith("_") and name not in vars(cls):
                setattr(cls, name, _Inherited(cls, name))
        # The source is read now, since by the time of the build it may no longer be what was imported.
        if any(is_method(member) and getattr(member, "melee_version", "") is None for member in members.values()):
            cls._melee_fingerprint = class_fingerprint(cls, members)

    @classmethod
    def get(cls, id: str | tuple[str, ...], *, create: bool = True) -> Self:
        """A handle. Its first call creates the object, or with `create=False` raises NotFound."""
        handle: Any = (cls.__dict__.get("_melee_handle") or handle_type(cls))(object_id(id), create)
        return handle  # type: ignore[no-any-return]

    @classmethod
    def list(
        cls,
        *,
        where: AnyDict | None = None,
        order_by: str | None = None,
        limit: int | None = None,
        cursor: str | None = None,
    ) -> _Page:
        """The objects of this class, oldest first. `where` and `order_by` name a projection's indexed fields."""
        question = {"where": cross(where, "where"), "order_by": order_by, "limit": limit, "cursor": cursor}
        answer = query_host(cls.__name__, question)
        page = _Page(map(Record, answer["rows"]))
        page.cursor = answer["cursor"]
        return page

    @classmethod
    def count(cls, *, where: AnyDict | None = None) -> int:
        """How many objects of this class there are."""
        return int(query_host(cls.__name__, {"count": True, "where": cross(where, "where")}))

    def setup(self) -> None:
        """Runs once, as a step of its own, when the object is created."""

    def on_load(self) -> None:
        """Runs each time an instance is made, to fill caches. It may only read."""

    def on_timer(self) -> None:
        """Runs when a timer fires that names no other method."""
        self.log.warning("has a timer, but its class has no on_timer")

    @property
    def id(self) -> str:
        return self._melee_storage._step.name.partition("/")[2]

    @property
    def storage(self) -> Storage:
        return self._melee_storage

    @property
    def outbox(self) -> _Outbox:
        return _Outbox(self._melee_storage)

    @property
    def log(self) -> Log:
        return Log(self._melee_storage._step.name)

    def timer(
        self,
        method: Callable[..., Any] = on_timer,
        *args: Any,
        key: str | None = None,
        after: float | timedelta | None = None,
        at: float | datetime | None = None,
        every: float | timedelta | None = None,
        cron: str | None = None,
        tz: str | zoneinfo.ZoneInfo | None = None,
    ) -> None:
        """Sets a timer that runs `method(*args)`, by default `on_timer()`, in place of any other under its `key`.

        The key is by default the method's name. With `every` it repeats without drift, and with `cron` by the calendar.
        """
        step = self._melee_storage._step.alive()
        body = _timer_call(self, method, args)
        due, schedule = step.schedule(after, at, every, cron, tz)
        key = body["method"] if key is None else checked_text(key, "A timer's key")
        step.change(step.effects.set_timer, key, due, body | schedule)
        step.note("set the timer", key, due=due)

    def cancel_timer(self, key: str | Callable[..., Any] = ON_TIMER) -> None:
        """Clears the timer under a key, or under a method's name, if it is set."""
        step = self._melee_storage._step.alive()
        if callable(key):
            key = ON_TIMER if key == self.on_timer else _own_method(key, step.name, "cancel_timer()").name
        step.change(step.effects.cancel_timer, checked_text(key, "A timer's key"))
        step.note("cancelled the timer", key)

    def timers(self) -> builtins.list[AnyDict]:
        """The timers, soonest first, each with `key`, `method`, `args`, `at`, `every`, `cron` and `tz`."""
        step = self._melee_storage._step.alive()
        return step.use(step.effects.timers, step.name)

    def clients(self) -> builtins.list[Client]:
        """The clients that are connected, in the order in which they joined."""
        storage = self._melee_storage
        return [Client(member, storage) for member in storage._step.use(storage._step.members).values()]

    def broadcast(self, value: Any, skip: Client | Iterable[Client] | None = None) -> None:
        """Sends to every client but those to `skip`, when this step is on disk."""
        step = self._melee_storage._step
        members = step.members()
        for client in () if skip is None else [skip] if isinstance(skip, Client) else skip:
            if not isinstance(client, Client):
                raise TypeError(f"skip= takes a client or a list of them, not {skip!r}.")
            members.pop(client._member.stream, None)
        step.change(step.effects.sends.append, (list(members), as_outgoing(value)))
        if step.trace:
            step.note(f"broadcast to {len(members):,} client{'s' * (len(members) != 1)}", "", value)

    def destroy(self) -> None:
        """Deletes the object when this step commits. The next call makes a new one."""
        step = self._melee_storage._step
        step.change(step.effects.refuse_dropping_operation, step.name, "destroy()")
        step.destroyed = True
        step.note("destroyed its object")


def _timer_call(instance: Durable, method: Callable[..., Any], args: Sequence[Any]) -> AnyDict:
    """What a timer stores of the call that it is to make."""
    if method in (Durable.on_timer, instance.on_timer) and not args:  # which suits a class with no on_timer too
        return {"method": ON_TIMER}
    if not hasattr(method, "__self__"):
        raise TypeError(f"timer() takes a method, uncalled, as in self.timer(self.remind, after=60), not {method!r}.")
    own = _own_method(method, instance.storage._step.name, "timer()")
    return {"method": own.name, "args": own.arguments(args)}


@seen_by_users
class _Outbox:
    """`self.outbox`: what leaves the object once its step commits, and never if it rolls back."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def send(
        self,
        method: Callable[[*Ts], Any],
        *args: *Ts,
        after: float | timedelta | None = None,
        at: float | datetime | None = None,
        key: str | None = None,
        then: Callable[[Any], Any] | None = None,
    ) -> None:
        """Sends a message, applied exactly once. `then` gets its reply. It replaces a delayed one under `key`."""
        step = self._storage._step
        handle, receiver = addressee(method, "outbox.send")
        body = {"method": receiver.name, "args": receiver.arguments(args), "create": handle._create}
        body["sender"], reply_to = step.name, self._own(then, "then", 1)
        target = None if handle._name == step.name else handle._name
        if target and receiver.name not in handle._public:
            raise TypeError(f"{receiver.title} is not public, so only that object can send to it.")
        due = step.due(after, at)
        body["ready"] = round(max(due or 0, step.host.now()), 3)  # for `melee status`, which says how late it is
        self._free(key)
        if step.trace:
            step.note("sent", f"{handle._name} → {receiver.name}", *[args] * bool(args), due=due)
        if target and due is None:
            return step.change(step.effects.send, target, reply_to, body)
        due, key = (AT_ONCE, None) if due is None else (due, key and checked_text(key, "A key"))
        # A message to this object, or a delayed one, waits in this object's own queue.
        job = Job(None, step.name, "own", "message", due, key, step.name, target, reply_to, body=body)
        step.change(step.effects.add, job, encode_value)

    def start(
        self,
        key: str,
        operation: Callable[[*Ts], Any],
        *args: *Ts,
        then: Callable[..., Any] | None = None,
        failed: Callable[..., Any] | None = None,
    ) -> None:
        """Runs an `@operation` outside any step, and then `then(result, *args)` or `failed(error, *args)`."""
        step = self._storage._step
        policy: RetryPolicy | None = getattr(operation, "melee_operation", None)
        if policy is None:
            raise TypeError(f"outbox.start takes a function marked with @melee.operation, not {operation!r}.")
        if step.destroyed:
            raise Defect(f"The operation under {key!r} was started by an object that has been destroyed.")
        bind_arguments(operation.__name__, policy.signature, args, {})
        step.host.program.operations.setdefault(operation.__name__, operation)
        body: AnyDict = {"operation": operation.__name__, "args": cross_each(args), "uid": os.urandom(16).hex()}
        body |= {"then": self._own(then, "then", 1 + len(args)), "failed": self._own(failed, "failed", 1 + len(args))}
        body |= {"run": step.host.run_id, "begun": False, "ready": round(step.host.now(), 3)}
        self._free(key := checked_text(key, "An operation's key"))
        job = Job(None, step.name, "operation", "operation", AT_ONCE, key, body=body)
        step.change(step.effects.add, job, encode_value)
        step.note("started", operation.__name__, *[args] * bool(args))

    def publish(self, topic: str, value: Any) -> None:
        """Appends an entry to the app's log."""
        step, time = self._storage._step, self._storage._step.host.now()
        step.change(step.effects.publish, checked_text(topic, "A topic"), stored_form(value, "value"), time)
        if step.trace:
            step.trace.note_entry(topic, value, time)

    def cancel(self, key: str) -> bool:
        """Drops the delayed message under a key, and says whether there was one."""
        step = self._storage._step
        was_there = step.change(step.effects.free, step.name, checked_text(key, "A key"), f"cancel({key!r})")
        if was_there:
            step.note("cancelled the message under", key)
        return was_there

    def pending(self) -> list[str]:
        """The keys of the delayed messages and the operations under way, oldest first."""
        step = self._storage._step
        return step.use(step.effects.keys, step.name)

    def _free(self, key: str | None) -> None:
        step = self._storage._step
        if key is not None:
            step.change(step.effects.free, step.name, checked_text(key, "A key"), f"Using the key {key!r} again")

    def _own(self, method: Callable[..., Any] | None, role: str, count: int) -> str | None:
        if method is None:
            return None
        own = _own_method(method, self._storage._step.name, f"{role}=")
        if not own.takes(count):
            raise TypeError(f"{role}= will be given {count} argument(s), which {own.title}{own.signature} cannot take.")
        return own.name


# ==== src/melee/_objects/attributes.py ================================================================================
# Gives each object its own copy of a class's mutable attributes, so that no object sees another's data.


def _is_mutable_data(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_mutable_data, value))
    containers = (list, dict, set, deque, bytearray, types.SimpleNamespace)
    return isinstance(value, containers) or dataclasses.is_dataclass(type(value))


class _Unshared:
    """Stands for a class attribute such as `items = []`, and gives each instance a copy at its first use."""

    def __init__(self, name: str, value: object) -> None:
        self.name, self.value = name, value

    def __get__(self, instance: object, owner: type) -> Any:
        if not isinstance(instance, Durable):
            return self.value
        parts, seen, kept = [self.value], set(), {}
        for part in parts:
            if not _is_mutable_data(part):
                kept[id(part)] = part  # a lock or a client in it is meant to be shared, and may not copy
            elif id(part) not in seen:
                seen.add(id(part))
                parts += gc.get_referents(part)
        try:
            return vars(instance).setdefault(self.name, copy.deepcopy(self.value, kept))
        except Exception as error:
            what = f"{owner.__name__}.{self.name} cannot be copied for each object ({headline_of(error)})."
            raise TypeError(f"{what} To share it among them, move it out of the class.") from None


def has_attribute_defaults(cls: type) -> bool:
    """Whether a class gives a value to an attribute that is not written as a constant."""
    return any(
        isinstance(value, _Unshared) or not hasattr(value, "__get__")
        for name, value in members_of(cls).items()
        if not name.isupper() and not name.startswith(("__", "_melee_"))
    )


def unshare_attributes(cls: type) -> None:
    """Python shares a class's list or dict among its instances, which would show one object another's data."""
    for base in cls.__mro__:
        for name, value in list(vars(base).items()):
            is_descriptor = hasattr(type(value), "__get__") or hasattr(type(value), "__set__")
            if not (name.startswith("__") and name.endswith("__")) and not is_descriptor and _is_mutable_data(value):
                is_table = name.isupper() and isinstance(value, Sized) and len(value) > 1000  # too dear to copy
                if not is_table:
                    setattr(base, name, _Unshared(name, value))


# ==== src/melee/_objects/messages.py ==================================================================================
# `melee.send` and `melee.read`, and what a reply, an operation and a consumer are given.
#
# These ask the host or the running step, and keep nothing themselves.


@seen_by_users
class _Unknown:
    def __repr__(self) -> str:
        return "melee.UNKNOWN"


UNKNOWN: Any = _Unknown()
"""The result of an at-most-once operation that may or may not have run."""


@dataclass(frozen=True)
class Accepted(Generic[T]):
    """The message was applied, and its method returned `value`."""

    value: T
    status: Literal["Accepted"] = "Accepted"


@dataclass(frozen=True)
class Rejected:
    """The message's method raised `Reject(reason)`."""

    reason: Any
    status: Literal["Rejected"] = "Rejected"


@dataclass(frozen=True)
class Unapplied:
    """The message has no reply: its object is suspended or absent, or its request id stands for another."""

    status: Literal["Suspended", "NotFound", "Reused"]


Reply = Accepted[T] | Rejected | Unapplied


def reply_from(stored: AnyDict) -> Reply[Any]:
    kinds: dict[str, Callable[..., Reply[Any]]] = {"Accepted": Accepted, "Rejected": Rejected}
    return kinds.get(stored["status"], Unapplied)(**stored)


def send(
    method: Callable[[*Ts], T],
    *args: *Ts,
    request_id: str,
    sender: str | None = None,
    keep: float | timedelta = DAY,
) -> Reply[T]:
    """Applies a message once. For `keep` seconds, a retry by the same sender gets the stored reply."""
    handle, receiver = addressee(method, "melee.send")
    arguments = receiver.arguments(args)
    if keep != FOREVER and as_seconds(keep, "keep") < 0:
        raise ValueError(f"keep= is how long the reply is kept, so it cannot be {keep}.")
    message = {
        "method": receiver.name,
        "args": arguments,
        "create": handle._create,
        "sender": None if sender is None else checked_text(sender, "A sender"),
        "request_id": checked_text(request_id, "A request id"),
        "keep": None if keep == FOREVER else as_seconds(keep, "keep"),
    }
    return reply_from(handle._ask(lambda host: host.send(handle._name, message)))


def sender() -> str | None:
    """Inside a message's step, who sent it: the `sender=` of `melee.send`, or an object as "Class/id"."""
    steps = [each for each in this_thread.lease.transactions if isinstance(each, Step)] if this_thread.lease else []
    return steps[-1].sender if steps else None


def _current_run(asker: str) -> OperationRun:
    if (run := running_operation.get()) is None:
        raise Error(f"{asker}() is for use inside an @operation that outbox.start has started.")
    return run


def idempotency_key() -> str:
    """Inside an operation, a key that stays the same through its retries and through crashes."""
    return _current_run("idempotency_key").idempotency_key


def attempt() -> int:
    """Inside an operation, which run this is. It counts from 1, through retries and restarts."""
    return _current_run("attempt").attempt


def read(handle: Durable) -> Any:
    """An object's stored projection, without loading it, or None if there is no such object."""
    target: object = handle
    if not isinstance(target, Handle):
        raise TypeError(f'melee.read takes a handle, as in Ride.get("r1"), not {handle!r}.')
    return query_host(target._class_name, {"id": target.id})


@dataclass(frozen=True)
class Entry:
    """What a consumer is given: a published value, the object that published it, and when."""

    topic: str
    value: Any
    class_name: str
    id: str
    at: float


# ==== src/melee/_objects/sources.py ===================================================================================
# Finds an app's files, imports them, and reads from their code what running it does not show.


def source_files(folder: Path, suffix: str | tuple[str, ...], unreadable: Callable[[OSError], None]) -> list[Path]:
    """The files under a folder, without hidden ones and what editors leave beside them."""

    def report(error: OSError) -> None:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR):
            unreadable(error)

    found = []
    for parent, folders, names in os.walk(folder, onerror=report, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        kept = (name for name in names if not name.startswith((".", "#")) and name.lower().endswith(suffix))
        found += [Path(parent, name) for name in kept if not name.endswith(("~", ".bak", ".orig", ".swp", ".tmp"))]
    return sorted(found)


def _has_no_operations(module: types.ModuleType) -> bool:
    name = str(vars(module).get("__name__"))
    return name == MELEE_MODULE or name.partition(".")[0] in sys.stdlib_module_names


def reachable_values(functions: Iterable[Any]) -> list[Any]:
    """The values that some functions can name, through the app's modules, classes and functions, nearest first."""
    values = [inspect.unwrap(function) for function in functions if inspect.isfunction(function)]
    homes = {function.__code__.co_filename for function in values if inspect.isfunction(function)}  # even if installed
    seen: set[int] = set()
    for value in values:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) is types.FunctionType:
            if value.__code__.co_filename in homes or is_users_file(value.__code__.co_filename):
                values += [
                    *enclosed_values(value),
                    *(() if id(value.__globals__) in seen else value.__globals__.values()),
                ]
                seen.add(id(value.__globals__))
            values.append(getattr(value, "__wrapped__", None))
        elif is_users_module(value):
            values += vars(value).values()
        elif issubclass(type(value), type) and is_users_module(sys.modules.get(value.__module__)):
            if Durable not in value.__mro__:  # the app names its own, and any other may be of another version
                values += [each.__func__ if type(each) is staticmethod else each for each in vars(value).values()]
        elif type(value) is types.ModuleType and not _has_no_operations(value):
            values += filter(is_operation, list(vars(value).values()))
        elif type(value) in (dict, list, tuple) and len(value) <= 1000:  # a table of operations, as opposed to data
            values += filter(is_operation, list(value.values() if type(value) is dict else value))
    return values


def clock_readings(cls: type) -> Iterator[Fault]:
    """Where a class's methods call `time.time()`, `datetime.now()` or `date.today()`, under whatever name."""
    for function in map(inspect.unwrap, filter(is_method, members_of(cls).values())):
        for node in ast.walk(definition_of(function) or ast.Pass()):
            if isinstance(node, ast.Call):
                first, *rest = (written := ast.unparse(node.func)).split(".")
                value = function.__globals__.get(first)
                home = ["time"] if getattr(value, "__self__", None) is time else []
                called = ".".join([*home, getattr(value, "__name__", first), *rest])
                if re.fullmatch(r"time\.time(_ns)?|(datetime\.)?(datetime\.(now|utcnow|today)|date\.today)", called):
                    yield Fault(function.__code__.co_filename, node.lineno, f"{cls.__name__} calls {written}()")


@cached_by_file
def _compile_module(path: str, source: bytes) -> types.CodeType:
    if b"\0" in source:
        raise SyntaxError(NOT_UTF8, (path, 1, 0, ""))
    return compile(source, path, "exec", dont_inherit=True)


class _UsersLoader(importlib.machinery.SourceFileLoader):
    """Compiles from source, since cached bytecode misses an edit of the same size within a second."""

    def get_code(self, fullname: str) -> types.CodeType:
        return _compile_module(self.path, self.get_data(self.path))


class Importer:
    """While it is entered, imports from an app's folder are fresh from source.

    A reloader gives it `follow`, to hear of each path that an import depends on. Only then does it take packages
    other than lib for the app's, since elsewhere they may be those of a host program or of its tests.
    """

    def __init__(self, root: Path, follow: Callable[[Path], None] | None = None) -> None:
        self.root, self.follow = root, follow
        self._compiled: dict[str, bool] = {}  # whether a package has an extension, which cannot be imported anew

    def __enter__(self) -> Self:
        if str(self.root) not in sys.path:
            sys.path.insert(0, str(self.root))
        sys.meta_path.insert(0, self)
        return self

    def __exit__(self, *_: object) -> None:
        sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if not self.owns(name):
            return None
        base = self.root.joinpath(*name.split("."))
        in_lib = name.partition(".")[0] == "lib"
        if path and not in_lib and next(iter(path)) != str(base.parent):  # its package has changed its __path__
            return None
        files = [base / "__init__.py", base.with_name(f"{base.name}.py")]
        file = next(filter(Path.is_file, files), None)
        if self.follow:
            for awaited in [file] if file else files if base.is_dir() else [*files, base]:
                self.follow(awaited)
        # Outside lib/, a folder with no __init__.py is left to Python, whose loader importlib.resources needs.
        if file is None and not (in_lib and base.is_dir()):
            return None
        if file:
            return importlib.util.spec_from_file_location(name, file, loader=_UsersLoader(name, str(file)))
        spec = importlib.machinery.ModuleSpec(name, None)  # a folder with no __init__.py
        spec.submodule_search_locations = [str(base)]
        return spec

    def owns_loaded(self, name: str) -> bool:
        """Whether an imported module stands in the way of the app's, or is an older version of it."""
        path = getattr(sys.modules.get(name), "__file__", None)
        may_be_ours = path is None or path.startswith(str(self.root)) or name.partition(".")[0] in ("app", "lib")
        return may_be_ours and name != "__main__" and not is_our_file(path or "") and self.owns(name)

    def owns(self, name: str) -> bool:
        """Whether a module is the app's: lib, or a file or package beside app.py."""
        top = name.partition(".")[0]
        if top == "lib":
            return (self.root / "lib").is_dir()
        if top == "melee" or top in sys.stdlib_module_names:
            return False
        return os.path.isfile(f"{self.root}/{top}.py") or (self.follow is not None and self._is_package(top))

    def _is_package(self, name: str) -> bool:
        """Not every folder is one: an installed package may have its name, or pip may have put it there."""
        if not (self.root / name).is_dir() or any(self.root.glob("*.dist-info")):
            return False
        spec = importlib.machinery.PathFinder().find_spec(name)
        if spec is not None and set(spec.submodule_search_locations or ()) != {str(self.root / name)}:
            return False
        if name not in self._compiled:
            self._compiled[name] = any((self.root / name).rglob("*.so"))
        return not self._compiled[name]


def import_fault(error: BaseException, root: Path, path: Path) -> Fault:
    if is_ctrl_c(error):
        raise error
    if isinstance(error, SyntaxError):
        return Fault(error.filename or str(path), error.lineno or 1, f"{type(error).__name__}: {error.msg}")
    frames = [frame for frame in user_frames(error) if Path(frame.filename).is_relative_to(root)]
    frames = [frame for frame in frames if is_users_file(frame.filename)]
    where = (frames[-1].filename, frames[-1].lineno or 1) if frames else (str(path), 1)
    return Fault(*where, headline_of(error), raised=True)


# ==== src/melee/_objects/watching.py ==================================================================================
# `melee.call` and `melee.watch`.
#
# For programs of other frameworks: a call from Trio or asyncio, and a method's results as they change.


async def _signalled(arrange: Callable[[Callable[[], None]], object]) -> None:
    """Waits, under Trio or asyncio, until some thread calls the function that `arrange` is given."""
    event: Any = trio.Event() if in_trio_task() else asyncio.Event()
    loop: Any = trio.lowlevel.current_trio_token() if in_trio_task() else asyncio.get_running_loop()
    soon = loop.run_sync_soon if in_trio_task() else loop.call_soon_threadsafe

    def signal() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            soon(event.set)

    arrange(signal)
    await event.wait()


async def call(method: Callable[[*Ts], T], *args: *Ts) -> T:
    """Calls `handle.method`, or any function that uses handles, from Trio or asyncio."""
    if find_host().sandboxed:
        await (trio.lowlevel.checkpoint() if in_trio_task() else asyncio.sleep(0))
        return method(*args)
    if in_trio_task():
        return await trio.to_thread.run_sync(method, *args, abandon_on_cancel=True, limiter=call_limiter())
    context, outcomes = contextvars.copy_context(), list[Any]()

    # Under asyncio too this uses Trio's thread cache, which needs no Trio run. asyncio's own pool has few threads.
    def start(signal: Callable[[], None]) -> None:
        def deliver(outcome: object) -> None:
            outcomes.append(outcome)
            signal()

        trio.lowlevel.start_thread_soon(lambda: context.run(method, *args), deliver, "melee call")

    await _signalled(start)
    return cast(T, outcomes.pop().unwrap())


def call_limiter() -> trio.CapacityLimiter:
    """Without a limit, since callers of one slow object would use up Trio's threads and delay the others."""
    return _call_limiters.setdefault(trio.lowlevel.current_root_task(), trio.CapacityLimiter(math.inf))


_call_limiters: weakref.WeakKeyDictionary[Any, trio.CapacityLimiter] = weakref.WeakKeyDictionary()


class Subscriber(Stream):
    """A viewer that is no connection. It keeps only the latest result, until that is taken."""

    def __init__(self) -> None:
        super().__init__()
        self._latest: Outgoing | None = None
        self._close: Close | None = None
        self._listener: Callable[[], None] = lambda: None

    def deliver(self, items: list[Outgoing | Close]) -> None:
        with self._lock:
            for item in items:
                if isinstance(item, Close):
                    self._close = self._close or item
                elif not item.event and not self._close:  # the event "failed" is skipped, and the next result awaited
                    self._latest = item
            self.on_news(self._listener)
        if self._close:
            self.drop()

    def on_news(self, listener: Callable[[], None]) -> None:
        """Calls the listener, once, when there is something to take."""
        with self._lock:
            self._listener = listener
            if self._latest or self._close:
                self._listener = lambda: None
                listener()

    def wait(self, seconds: float | None = None) -> None:
        self.on_news((news := threading.Event()).set)
        news.wait(seconds)

    def take(self) -> tuple[str | None, Close | None]:
        """The latest result as JSON, if there is a new one, and how it has been closed, if it has."""
        with self._lock:
            latest, self._latest = self._latest, None
            return cast(str, latest.value) if latest else None, self._close


@seen_by_users
class _Watch(Generic[T]):
    """What `watch` gives. It subscribes at its first use, and again whenever the objects get another host."""

    def __init__(self, handle: Handle, method: str, args: list[Any]) -> None:
        self._handle, self._method, self._args = handle, method, args
        self._subscriber: Subscriber | None = None
        self._shown: str | None = None
        self._is_over = False
        self._pid = os.getpid()

    def _follow_fork(self) -> None:
        """Nothing feeds the parent's subscriber in a child, and another thread may have held its locks."""
        if self._pid != (pid := os.getpid()):
            self._pid, self._subscriber = pid, None

    def _subscribe(self) -> None:
        handle, subscriber, is_first = self._handle, Subscriber(), self._shown is None
        self._is_over |= not is_first and not nearby_hosts()  # the app has been closed
        if self._is_over:
            return
        host = handle._host()
        try:
            host.subscribe(subscriber, handle._name, self._method, self._args, handle._create and is_first)
        except Error as error:
            if is_first or not (host.closed or host.is_leaving or isinstance(error, NotFound | Outage)):
                raise
            self._is_over = isinstance(error, NotFound)
            return time.sleep(0.02)  # for the host's successor
        self._subscriber, self._is_sandboxed = subscriber, host.sandboxed
        if self._is_over:  # another thread has closed it meanwhile
            self.close()

    def _has_news(self) -> bool:
        self._follow_fork()
        text, close = self._subscriber.take() if self._subscriber else (None, None)
        if close:
            self._subscriber, self._is_over = None, self._is_over or close.is_final
            text = text if close.is_final or self._shown is None else None  # the next host has a later one
        is_new, self._shown = text not in (None, self._shown), text or self._shown
        return is_new

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        while not self._has_news():
            if self._is_over:
                raise StopIteration
            if not (subscriber := self._subscriber):
                self._subscribe()
            elif self._is_sandboxed and threading.current_thread() is threading.main_thread():
                raise Error("The watched result has not changed, and nothing runs in a sandbox while this waits.")
            else:
                subscriber.wait()
        return cast(T, json.loads(cast(str, self._shown)))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self._has_news():
            if self._is_over or not (self._subscriber or self._shown is None or nearby_hosts()):
                raise StopAsyncIteration
            await (_signalled(self._subscriber.on_news) if self._subscriber else call(self._subscribe))
        return cast(T, json.loads(cast(str, self._shown)))

    def close(self) -> None:
        """Stops watching, as dropping it does too. Whoever is waiting for a result comes to the end."""
        self._is_over = True
        self._follow_fork()
        if subscriber := self._subscriber:
            subscriber.deliver([Close(1000, is_final=True)])
            subscriber.take()

    __del__ = close

    async def aclose(self) -> None:
        self.close()


def watch(method: Callable[[*Ts], T], *args: *Ts) -> _Watch[T]:
    """The result of `handle.method`, at once and whenever it changes, for a `for` or an `async for`."""
    handle, watched = addressee(method, "melee.watch")
    return _Watch(handle, watched.name, watched.arguments(args))


# ==== src/melee/_objects/program.py ===================================================================================
# What an app has declared, and the program that a build makes of that.
#
# A program is one version of the app. A reload replaces it whole.


@dataclass(eq=False)
class Declarations:
    """What an `App` has been told."""

    root: Path | None = None  # None if no folder is to be read
    namespace: AnyDict | None = None  # the app's module, unless classes are listed
    classes: Sequence[type[Durable]] = ()
    renames: dict[str, str] = field(default_factory=dict)
    sweep: float | None = None
    prune: bool = True
    timeout: float = 30.0
    grace: float = GRACE_SECONDS
    max_body: int = MAX_BODY
    routes: list[Route] = field(default_factory=list)
    filters: list[Callable[..., Any]] = field(default_factory=list)
    handlers: dict[int, Callable[..., Any]] = field(default_factory=dict)  # for 404, 422 and 500
    consumers: list[tuple[str, str, Callable[[Entry], Any]]] = field(default_factory=list)  # name, topic, function


@dataclass(eq=False)
class BuiltClass:
    """A durable class, as built."""

    type: builtins.type[Durable]
    handle: builtins.type[Handle]
    schema: Schema
    image: bytes  # a new object's file
    projection: Method | None
    index: tuple[str, ...]
    shape: str  # a fingerprint of all that decides its projection
    loads: bool  # whether it has an on_load

    def method(self, name: str, *, public: bool = True) -> Method:
        methods = self.handle._public if public else self.handle._methods
        if name not in methods:
            offered = ", ".join(self.handle._public) or "none"
            raise AttributeError(f"{self.type.__name__} has no method {name!r}. Its methods are: {offered}.")
        return methods[name]


@dataclass(eq=False)
class Program:
    """One version of an app."""

    app: Declarations
    classes: dict[str, BuiltClass] = field(default_factory=dict)
    operations: dict[str, Callable[..., Any]] = field(default_factory=dict)
    consumers: dict[str, tuple[str, Callable[[Entry], Any]]] = field(default_factory=dict)
    schema: Schema = Schema()  # of app.db
    views: Views = field(default_factory=lambda: Views({}))
    router: Router = field(default_factory=Router)
    targets: dict[Route, tuple[type[Durable], Method]] = field(default_factory=dict)
    blank: bool = False  # it stands in for code that could not be loaded

    def class_named(self, name: str) -> BuiltClass:
        if name not in self.classes:
            known = ", ".join(self.classes) or "none"
            raise Error(
                f"The app has no durable class {name}. Its classes, from the top level of app.py and lib/ "
                f"or from App(classes=), are: {known}."
            )
        return self.classes[name]

    def current_name(self, name: str) -> str:
        """The name of a class or object, after `renames`."""
        class_name, slash, id = name.partition("/")
        return self.app.renames.get(class_name, class_name) + slash + id

    def stubs(self) -> str:
        """The text of objects.pyi."""
        lines = ["# The methods that a handle can call. Written by the build."]
        for name, built in self.classes.items():
            lines += ["", f"class {name}:", "    id: str"]
            for method in built.handle._public.values():
                node = definition_of(method.function)
                parameters = ast.unparse(node.args) if node else ", ".join(["self", *method.signature.parameters])
                result = f" -> {ast.unparse(node.returns)}" if node and node.returns else ""
                lines.append(f"    def {method.name}({parameters}){result}: ...")
        return "\n".join(lines) + "\n"


def blank_program() -> Program:
    return Program(Declarations(), blank=True)


def move_python_clocks(program: Program, clock: Clock) -> None:
    """Has Python's clocks follow one of ours. Only a class that reads them makes time-machine a must."""
    try:
        python_clocks.follow(clock)
    except Error as missing:
        for reading in (each for built in program.classes.values() for each in clock_readings(built.type)):
            raise Error(
                f"{reading}, which would give the wrong time. Use melee.now(), or move it too. {missing}"
            ) from None


# ==== src/melee/_objects/build.py =====================================================================================
# Turns an app's declarations and files into a program that never changes, or reports every fault at once.
# What costs time is cached by the text it came from, so a reload or a sandbox pays only for what is new.

_RESERVED = {*dir(object), *vars(Durable), "__getattr__", "__del__"} - {
    *(*HOOKS, *UNRESERVED, "__doc__", "__module__", "__dict__", "__weakref__", "__annotations__", "_melee_handle"),
    *("__firstlineno__", "__static_attributes__", "__annotate_func__", "__annotations_cache__"),
}


def _folder_name(class_name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", class_name).lower()


@functools.lru_cache(maxsize=256)
def _migrated_image(schema: Schema, tables: str) -> bytes:
    """Applies migrations to a database with only our tables, and gives the image that new files start from."""
    if not schema.migrations:
        return empty_image(tables)
    with contextlib.closing(Database.in_memory(tables=tables)) as db:
        apply_migrations(db, schema)
        refuse_lost_parents(db, schema.migrations)
        seeded = any(db.run(f"SELECT 1 FROM {sql_identifier(table)} LIMIT 1") for table in db.user_schema("table"))
        return empty_image(tables) if seeded else db.image()  # seed rows may hold the time, or random()


def _shape(cls: type[Durable], view: Method, schema: Schema) -> str:
    code = getattr(view.function, "melee_version", None)
    if code is None:
        code = vars(cls).get("_melee_fingerprint") or class_fingerprint(cls, members_of(cls))
    return digest(code, [migration.fingerprint for migration in schema.migrations if migration.statements])


def is_durable(value: object) -> bool:
    return issubclass(type(value), type) and issubclass(cast(type, value), Durable)


def takes_arguments(function: Callable[..., Any], count: int) -> bool:
    try:
        retry_parse(lambda: signature_of(function, follow_wrapped=False)).bind(*[None] * count)
    except TypeError:
        return False
    return True


class Build:
    """One build of an app. It gathers every fault, and `run` raises them together."""

    _sound_methods: ClassVar[weakref.WeakSet[Callable[..., Any]]] = weakref.WeakSet()  # which need no second check

    def __init__(
        self,
        app: Declarations,
        faults: Iterable[Fault] = (),
        sift: Callable[[list[Migration]], list[Migration]] = list,
    ) -> None:
        self.app, self.program, self.faults = app, Program(app), list(faults)
        self._sift = sift  # a reloader's, which holds back the migrations that are still being typed
        self.complete = not self.faults  # whether every module was imported

    def run(self, *, web: bool = True) -> Program:
        """Gives the program, or raises BuildError. Commands that serve no page skip the `web` part."""
        app, program = self.app, self.program
        modules = self._modules()
        found = [value for module in modules for value in list(module.values())]
        aliases = {name for module in modules for name, value in module.items() if is_durable(value)}
        self._check_definitions(modules, {"Durable", *aliases})
        for cls in dict.fromkeys([*app.classes, *filter(is_durable, found)]):
            if cls is not Durable:
                self._add_class(cls)
        self._add_operations(found)
        self._add_consumers()
        self._check_handlers()
        for old, new in app.renames.items():
            if self.complete and (old in program.classes or new not in program.classes):
                problem = f"renames maps {old}, which must be gone, to {new}, which must be a durable class."
                self._fault(self._app_place(), problem)
        if app.root:
            program.schema = self._schema("db/migrations", "melee reset", APP_TABLES)[0]
            self._check_migration_folders(app.root / "db/objects")
        if web:
            if app.root:
                self._add_views(app.root / "views")
            for route in app.routes:
                self._add_route(route)
        if self.faults:
            raise BuildError(self.faults)
        return program

    def _fault(self, place: tuple[object, int], message: str) -> None:
        self.faults.append(Fault(str(place[0]), place[1], message))

    def _clash(self, kind: str, name: str, place: tuple[str, int], other: tuple[str, int]) -> None:
        self._fault(place, f"there are two {kind} named {name}: the other is at {file_and_line(*other)}. Rename one.")

    def _app_place(self) -> tuple[str, int]:
        return (self.app.namespace or {}).get("__file__", "app.py"), 1

    def _files(self, folder: Path, suffix: str | tuple[str, ...]) -> list[Path]:
        def unreadable(error: OSError) -> None:
            self._fault((error.filename, 1), f"this folder cannot be read: {error.strerror}.")
            self.complete = False

        return source_files(folder, suffix, unreadable)

    def _read(self, path: Path) -> str:
        try:
            return read_text(path)
        except BuildError as error:
            self.faults += error.faults
            return ""

    def _modules(self) -> list[AnyDict]:
        """The namespaces of the app's module and of each file in lib/."""
        root, modules = self.app.root, [self.app.namespace] if self.app.namespace is not None else []
        if root is None or not modules or not (paths := self._files(root / "lib", ".py")):
            return modules
        if "lib" in sys.modules and str(root / "lib") not in getattr(sys.modules["lib"], "__path__", ()):
            for name in [name for name in sys.modules if name.partition(".")[0] == "lib"]:  # another app's
                del sys.modules[name]
        if modules[0].get("__name__") == "__main__" and self._app_place()[0].endswith("app.py"):
            sys.modules.setdefault("app", sys.modules["__main__"])  # so that lib/ can import it
        with Importer(root):
            for path in paths:
                parts = path.relative_to(root).with_suffix("").parts
                try:
                    if not all(part.isidentifier() for part in parts):
                        raise ImportError(
                            "this is no name for a Python module. Rename the file, or move it out of lib/."
                        )
                    modules.append(vars(importlib.import_module(".".join(parts).removesuffix(".__init__"))))
                except BaseException as error:
                    self.faults.append(import_fault(error, root, path))
                    self.complete = False
        return modules

    def _check_definitions(self, modules: list[AnyDict], durable: set[str]) -> None:
        """Finds in the source the classes that running it hides: nested ones, and the first of two."""
        for path in dict.fromkeys(module["__file__"] for module in modules if module.get("__file__")):
            lines: dict[str, int] = {}
            for node in (outline := outline_of(path)).classes:
                if not any(getattr(base, "id", getattr(base, "attr", None)) in durable for base in node.bases):
                    continue
                if node not in outline.tree.body:
                    problem = f"{node.name} is a durable class, so it must be at the top level of its module."
                    self._fault((path, node.lineno), problem)
                elif (first := lines.setdefault(node.name, node.lineno)) != node.lineno:
                    self._clash("durable classes", node.name, (path, node.lineno), (path, first))

    @staticmethod
    def _class_place(cls: type, member: str | None = None) -> tuple[str, int]:
        functions = [value for value in vars(cls).values() if inspect.isfunction(value)]
        path = (
            place_of(functions[0])[0] if functions else getattr(sys.modules.get(cls.__module__), "__file__", "app.py")
        )
        for node in outline_of(path).classes:
            if node.name == cls.__name__:
                for line in node.body:
                    targets = getattr(line, "targets", [getattr(line, "target", line)])
                    if member and member in [getattr(each, "id", getattr(each, "name", None)) for each in targets]:
                        return path, line.lineno
                return path, node.lineno
        return place_of(functions[0]) if functions else (path, 1)

    def _add_class(self, cls: type[Durable]) -> None:
        name, members = cls.__name__, members_of(cls)
        for other in self.program.classes.values():
            if other.type.__name__.lower() == name.lower():  # their folders would be one on some disks
                return self._clash("durable classes", name, self._class_place(cls), self._class_place(other.type))
        for member_name, member in members.items():
            if member_name in _RESERVED and (member_name, member) != ("__hash__", None):
                owner = next(base for base in cls.__mro__ if member_name in vars(base))
                advice = "Use setup or on_load instead." if member_name == "__init__" else "Choose another name."
                problem = f"{owner.__name__}.{member_name} redefines a reserved name. {advice}"
                self._fault(self._class_place(owner, member_name), problem)
            elif is_method(member) and not member_name.startswith("_"):
                self._check_method(member)
        unshare_attributes(cls)
        handle = handle_type(cls)
        handle._is_built = True
        schema, image = self._schema(f"db/objects/{_folder_name(name)}", f"melee reset {name}", OBJECT_TABLES)
        marked = [method for method in handle._methods.values() if hasattr(method.function, "melee_index")]
        if len(marked) > 1 or (marked and not marked[0].takes(0)):
            self._fault(place_of(marked[-1].function), f"{name} can have one projection, which takes no arguments.")
        view = marked[0] if marked else None
        index = getattr(view.function, "melee_index", ()) if view else ()
        shape = _shape(cls, view, schema) if view else ""
        self.program.classes[name] = BuiltClass(cls, handle, schema, image, view, index, shape, "on_load" in members)

    def _check_method(self, member: Callable[..., Any]) -> None:
        if member in self._sound_methods:
            return
        function = inspect.unwrap(member)
        title, parameters = ".".join(function.__qualname__.split(".")[-2:]), signature_of(function).parameters
        problems = []
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            problems.append("is async, but a durable method is a plain def, which may block. Await in an @operation.")
        elif inspect.isgeneratorfunction(function):
            problems.append("uses yield, but a durable method returns one value. Return a list instead.")
        rule = "but a durable method takes positional parameters only."
        for name, parameter in parameters.items():
            if parameter.kind == parameter.VAR_POSITIONAL:
                problems.append(f"takes *{name}, {rule} Pass a list instead.")
            elif parameter.kind == parameter.VAR_KEYWORD:
                problems.append(f"takes **{name}, {rule} Pass a dict instead.")
            elif parameter.kind == parameter.KEYWORD_ONLY:
                problems.append(f"takes the keyword-only parameter {name}, {rule} Remove the *.")
        if not parameters:
            problems.append("takes no self. Add it as the first parameter.")
        if function.__name__ in HOOKS and any(each.default is each.empty for each in list(parameters.values())[1:]):
            problems.append("is called with no arguments, so it takes only self.")
        for default in self._computed_defaults(function):
            problems.append(f"has the default {default}, which is no literal. Use None, and work it out in the method.")
        for problem in problems:
            self._fault(place_of(function), f"{title} {problem}")
        if not problems:
            self._sound_methods.add(member)

    @staticmethod
    def _computed_defaults(function: types.FunctionType) -> Iterator[str]:
        node = definition_of(function) if function.__defaults__ else None
        for default in node.args.defaults if node else ():
            try:
                ast.literal_eval(default)
            except (ValueError, TypeError):
                yield ast.unparse(default)

    def _add_operations(self, found: list[Any]) -> None:
        """Stored work names an operation by its name alone, so all that the classes can reach must differ in that."""
        members = [member for built in self.program.classes.values() for member in members_of(built.type).values()]
        declared = list(filter(is_operation, [*found, *members]))
        for function in dict.fromkeys([*declared, *filter(is_operation, reachable_values(members))]):
            other = self.program.operations.setdefault(function.__name__, function)
            # A script that is also imported makes each of its functions twice, which is no clash.
            if other is not function and (function in declared or place_of(function) != place_of(other)):
                self._clash("operations", function.__name__, place_of(function), place_of(other))

    def _add_consumers(self) -> None:
        for name, topic, function in self.app.consumers:
            if (other := self.program.consumers.setdefault(name, (topic, function))) != (topic, function):
                self._clash("consumers", name, place_of(function), place_of(other[1]))

    def _check_handlers(self) -> None:
        app = self.app
        handlers = [*app.filters, *app.handlers.values(), *(route.handler for route in app.routes if route.handler)]
        given = dict.fromkeys(handlers, "request") | {function: "entry" for *_, function in app.consumers}
        for function, parameter in given.items():
            name = getattr(function, "__name__", "This handler")
            may_take_two = function in map(app.handlers.get, (422, 500))
            if inspect.iscoroutinefunction(function):
                self._fault(place_of(function), f"{name} is async, but it must be a plain def, which may block.")
            elif not takes_arguments(function, 1) and not (may_take_two and takes_arguments(function, 2)):
                self._fault(place_of(function), f"{name} must take one parameter, as in def {name}({parameter}).")

    def _schema(self, place: str, reset: str, tables: str) -> tuple[Schema, bytes]:
        """The migrations in a folder of the app, and the image that a new database starts from."""
        if self.app.root is None:
            return Schema(), empty_image(tables)
        folder, known_faults, migrations = self.app.root / place, len(self.faults), []
        try:
            for number, path in sorted(self._migration_files(folder).items()):
                migrations.append(parse_migration(number, str(path), self._read(path)))
            schema = Schema(str(folder), reset, tuple(self._sift(migrations)))
            if len(self.faults) == known_faults:  # with a file left out, later ones would fail misleadingly
                return schema, _migrated_image(schema, tables)
        except MigrationFailed as failed:
            self.faults.append(failed.fault)
        return Schema(), b""

    def _migration_files(self, folder: Path) -> dict[int, Path]:
        """The files that are to run, by number. Any other that holds SQL is a fault, unless it is a way down."""
        files: dict[int, Path] = {}
        ways_down: list[Path] = []
        strays: dict[str, list[tuple[Path, str]]] = {}  # by kind of fault
        for path in self._files(folder, (".sql", *NOT_SQL)):
            name, *inner = path.relative_to(folder).parts
            number, is_sql = migration_number(name, is_folder=bool(inner)), path.suffix.lower() == ".sql"
            if is_way_down(path, folder):
                ways_down.append(path)
                continue
            if number is None and not is_sql:
                continue
            if not is_sql:
                kind, problem = "language", "this is numbered as a migration, but only a .sql file can be one."
            elif number is None or len(inner) > 1:
                kind, problem = "name", "a migration's name starts with its number, a whole one, as in 001_feeds.sql"
                problem += " or 001_feeds/up.sql, and it lies in no other folder. Rename this file, or move it out."
            elif (other := files.setdefault(number, path)) != path:
                kind, problem = "number", f"{other.relative_to(folder)} has the same number. Renumber or remove one."
            else:
                continue
            strays.setdefault(kind, []).append((path, problem))
        for path in ways_down if not strays else ():  # its migration may be among the strays
            if (number := number_of_way_down(path, folder)) is not None and number not in files:
                problem = f"this is named as a way down, which never runs, and there is no migration {number} for it."
                advice = "If it is meant to run, take down, undo or rollback out of its name. If not, remove it."
                strays.setdefault("down", []).append((path, f"{problem} {advice}"))
        self._fault_once_each(strays.values())
        return files

    def _fault_once_each(self, groups: Iterable[list[tuple[Path, str]]]) -> None:
        """Reports the first file of each group, so that a folder from another tool gets one short error."""
        for (path, problem), *others in groups:
            self._fault((path, 1), problem + f" Other files like it: {len(others):,}." * bool(others))

    def _check_migration_folders(self, objects: Path) -> None:
        expected = sorted(map(_folder_name, self.program.classes))
        strays: dict[Path, list[tuple[Path, str]]] = {}
        for path in self._files(objects, ".sql") if self.complete else ():
            name, *inner = path.relative_to(objects).parts
            if name not in expected:
                problem = f"db/objects/{name} matches no durable class. Expected: {', '.join(expected) or 'none'}."
                strays.setdefault(objects / name if inner else objects, []).append((path, problem))
        self._fault_once_each(strays.values())

    def _add_views(self, folder: Path) -> None:
        views = self.program.views
        for path in self._files(folder, ""):
            if path.suffix.lower() == ".html":
                views.sources[path.relative_to(folder).as_posix()] = str(path), self._read(path)
            else:
                views.others[path.relative_to(folder).as_posix()] = path
        checked: set[str] = set()
        while unchecked := views.sources.keys() - checked:  # a view may bring in one that is not HTML
            checked |= unchecked
            self.faults += [fault for file in unchecked for fault in views.faults(file)]

    def _add_route(self, route: Route) -> None:
        problems = [problem] if (problem := route.pattern_fault()) else []
        if not problems and (other := self.program.router.add(route)) is not route:
            problems.append(f"the route at {file_and_line(*other.place)} already answers this.")
        if route.to is not None:
            problems += self._object_route_faults(route)
        elif route.handler is None:
            problems.append("a route needs a function under it, or to=Class.method.")
        elif route.view or route.redirect or route.id or route.create or route.live:
            problems.append("view=, redirect=, id=, create= and live= belong to a route with to=.")
        for problem in problems:
            self._fault(route.place, f"{route.verb} {route.pattern}: {problem}")

    def _object_route_faults(self, route: Route) -> Iterator[str]:
        if route.handler:
            yield "a route has a function or to=, never both."
        if (route.view is None) == (route.redirect is None):
            yield "a route with to= has exactly one of view= and redirect=."
        missing = f"there is no view {route.view!r}: views/{route.view}.html is missing."
        if route.view is not None and (problem := self.program.views.problem(route.view, missing)):
            yield problem
        if route.redirect is not None and not re.match(r"/(?![/\\])|https?://[\w.-]+(:\d+)?(/|$)", route.redirect):
            yield 'redirect= is a path that starts with "/", or a URL with a fixed host.'
        if route.live and (route.view is None or route.verb != "GET"):
            yield "live=True belongs to a GET route with view=."
        if route.id is None and len(route.names) != 1:
            yield 'say which object with id=: a parameter such as ":name", a tuple of them, or a fixed id.'
        for part in route.id_parts() or (() if route.id is None else ("",)):
            sound = isinstance(part, str) and 0 < len(part.encode()) <= MAX_ID
            if not sound or (part.startswith(":") and part[1:] not in route.names):
                yield f"id= has {part!r}, which is neither a parameter of the pattern nor a fixed id."
        asked_class, asked_name = getattr(route.to, "durable_class", None), getattr(route.to, "__name__", "")
        for built in self.program.classes.values():
            for method in built.handle._public.values():
                inherited = asked_class is built.type and asked_name == method.name
                if inherited or vars(built.type).get(method.name) is route.to:
                    self.program.targets[route] = built.type, method
                    if method.required > 1:
                        yield f"{method.title} must take no argument, or one for the request's params."
                    return
        if self.complete:
            given = getattr(route.to, "__qualname__", route.to)
            yield f"to= takes a public method of one of the app's classes, as in to=Lesson.show, not {given!r}."


# ==== src/melee/_worker/agenda.py =====================================================================================
# The agenda, and the feeds whose refreshes it plans.
#
# When each task is next worth running. It has no thread and no clock: the server and the sandbox each drive it.
# It holds only hints, and the store has the facts. A task asks the store what is due, so one that runs too early does
# no harm, and the task "plan" fills an empty agenda from the store.


class Agenda:
    """Tasks by due time, where 0 is at once. One is never handed out again before it is done. `_lock` guards all."""

    def __init__(self) -> None:
        self.running: set[Task] = set()
        self.horizon = math.inf  # tasks due after this are not started. A server that is stopping lowers it
        self.wake: Callable[[float], None] = lambda due: None
        self.reorder: Callable[[deque[tuple[float, Task]]], None] | None = None  # a seed's, for the tasks that are due
        self._latest = -math.inf  # time that `take` was given
        self._dues: dict[Task, float] = {}
        self._later: list[tuple[float, int, Task]] = []  # a heap. Here and in `_ready`, only what `_dues` has counts
        self._ready: deque[tuple[float, Task]] = deque()
        self._order = itertools.count()
        self._lock = threading.Lock()

    @property
    def is_halted(self) -> bool:
        """Whether nothing more is to be started. A task that is running then leaves the rest of its batch."""
        return self.horizon == -math.inf

    def plan(self, task: Task, due: float, *, postpone: bool = False) -> None:
        """Has a task run by that time. An earlier time stands, unless it is to `postpone` that."""
        with self._lock:
            due, planned = 0 if due <= AT_ONCE else due, self._dues.get(task, math.inf)
            if planned == due or (planned < due and not postpone):
                return
            self._dues[task] = due
            if task in self.running:
                return
            self._enter(task, due)
        self.wake(due)

    def _enter(self, task: Task, due: float) -> None:
        if not due:
            self._ready.append((due, task))
            return
        if len(self._later) > 2 * len(self._dues) + 1000:
            self._later = sorted(entry for entry in self._later if self._dues.get(entry[2]) == entry[0])
        heapq.heappush(self._later, (due, next(self._order), task))

    def take(self, time: float, limit: float = math.inf) -> Task | None:
        """The next task that is due, unless `limit` are running."""
        with self._lock:
            if time < self._latest - 1:  # the clock has been set back
                self._dues[Task("clock")] = 0
                self._enter(Task("clock"), 0)
            self._latest = time
            while self._later and self._later[0][0] <= time:
                due, _, task = heapq.heappop(self._later)
                self._ready.append((due, task))
            if self.reorder:
                self.reorder(self._ready)
            while self._ready and len(self.running) < limit:
                due, task = self._ready.popleft()
                if self._dues.get(task) == due and task not in self.running:
                    del self._dues[task]
                    self.running.add(task)
                    return task
            return None

    def done(self, task: Task) -> None:
        with self._lock:
            self.running.remove(task)
            due = self._dues.get(task)
            if due is not None:
                self._enter(task, due)
        self.wake(due or 0)

    def mend_interrupt(self) -> None:
        """A Ctrl-C may have come between noting a task's time and putting it in line."""
        with self._lock:
            for task, due in list(self._dues.items()):
                self._enter(task, due)

    def due(self, task: Task) -> float | None:
        with self._lock:
            return self._dues.get(task)

    def soonest(self, kind: str, count: int) -> list[Task]:
        """Some of the next tasks of a kind. It looks only at the top of the heap."""
        with self._lock:
            planned = [task for due, _, task in sorted(self._later[:1023]) if self._dues.get(task) == due]
        return [task for task in planned if task.kind == kind][:count]

    def has_work(self) -> bool:
        """Whether a task is running, or is due by the horizon."""
        with self._lock:
            return bool(self.running) or any(due <= self.horizon for due in self._dues.values())

    def next_due(self) -> float:
        """The earliest due time that `take` has not yet reached."""
        with self._lock:
            while self._later and self._dues.get(self._later[0][2]) != self._later[0][0]:
                heapq.heappop(self._later)
            return self._later[0][0] if self._later else math.inf


class Sweeps:
    """The sweep keeps to its interval, but skips the rounds in which it would find nothing to do."""

    def __init__(self, host: Host, agenda: Agenda) -> None:
        self._host, self._agenda, self._started = host, agenda, host.now()

    def plan(self, earliest: float | None) -> None:
        if (every := self._host.program.app.sweep) and earliest is not None:
            past, until = self._host.now() - self._started, earliest - self._started
            rounds = max(past // every + 1, math.ceil(until / every))
            self._agenda.plan(Task("sweep"), self._started + rounds * every)


class Feed:
    """A method's latest result, for all its viewers. The object's turn guards a refresh, and `_lock` the rest."""

    def __init__(
        self, name: str, method: str, args: list[Any], view: str | None, group: object, broadcaster: Broadcaster
    ) -> None:
        self.name, self.method, self.args, self.view, self._group = name, method, args, view, group
        self.stale, self.ended, self.at = True, False, 0.0
        self.viewers: set[Stream] = set()
        self._broadcaster, self._lock = broadcaster, threading.RLock()
        self._latest: tuple[Outgoing | Close, Wal | None, int] | None = None  # with the commit that it waits for

    def show(self, item: Outgoing | Close, wal: Wal | None, commit: int) -> None:
        with self._lock:
            before = self._latest[0] if self._latest else None
            is_news = not isinstance(before, Outgoing) or not isinstance(item, Outgoing) or before.value != item.value
            if is_news and before is not DESTROYED:
                self._latest = item, wal, commit
                self._broadcaster.send([(list(self.viewers.copy()), item)], wal, commit)

    def add(self, viewer: Stream) -> None:
        with self._lock:
            self.viewers.add(viewer)
            if self._latest:
                self._broadcaster.send([([viewer], self._latest[0])], *self._latest[1:])
        viewer.when_closed(lambda: self.viewers.discard(viewer))  # which also keeps this feed alive until then


class Feeds:
    """The feeds that someone is watching, held weakly and grouped by object. `_lock` guards `_groups`."""

    def __init__(self, agenda: Agenda, broadcaster: Broadcaster) -> None:
        self._agenda, self._broadcaster, self._lock = agenda, broadcaster, threading.Lock()
        self._groups: weakref.WeakValueDictionary[str, weakref.WeakValueDictionary[str, Feed]]
        self._groups = weakref.WeakValueDictionary()

    def feed(self, name: str, method: str, args: list[Any], view: str | None) -> Feed:
        with self._lock:
            group = self._groups.setdefault(name, weakref.WeakValueDictionary())
            feed = Feed(name, method, args, view, group, self._broadcaster)
            return group.setdefault(dumps([method, args, view]), feed)

    def all(self) -> list[Feed]:
        if not self._groups:
            return []
        with self._lock:
            return [feed for group in self._groups.values() for feed in group.values()]

    def invalidate(self, name: str) -> None:
        if self._groups and name in self._groups:
            with self._lock:
                feeds = list(self._groups.get(name, {}).values())
            for feed in feeds:
                feed.stale = True
                self._agenda.plan(Task("feed", feed), 0)

    def end(self, name: str, wal: Wal | None, commit: int) -> None:
        with self._lock:
            feeds = list(self._groups.pop(name, {}).values())
        for feed in feeds:
            feed.ended = True
            feed.show(DESTROYED, wal, commit)


# ==== src/melee/_worker/suspects.py ===================================================================================
# Finds the job that kills the process, as by a segfault, so that it costs one object and not every start.
#
# A running job's number is in a file that is mapped into memory. That takes no system call, and outlives the process.
# At the next start those jobs are *suspects*, and are run one at a time, each *on trial*. One that ends, or runs for
# ten seconds, is cleared. If the process dies during a trial, that job gets a last one, with no other task beside it.


class Suspects:
    """The file's first slot has the job on trial. Each other one is 0, or 4 * a job's number + its deaths on trial.

    A thread owns the slot that it has popped from `_free`, and `_changed` guards the rest.
    """

    _SLOTS, _TRIAL_SECONDS, _FATAL = 2048, 10.0, 2

    def __init__(self, store: StoreView) -> None:
        self._changed, self._opened_at = threading.Condition(), time.monotonic()
        mapped = self._map(store.folder / "running") if store.wal and store.folder.durable else None
        self._slots: Any = mapped or [0] * self._SLOTS
        deaths = dict(sorted(divmod(value, 4) for value in filter(None, self._slots[1:])))
        if self._slots[0] in deaths:
            deaths[self._slots[0]] = min(deaths[self._slots[0]] + 1, self._FATAL)
        listed = "WHERE seq IN (SELECT value FROM json_each(?))"
        jobs = select_jobs(store.run, listed, dumps(list(deaths))) if deaths else []
        self.deaths = {job.seq: deaths[job.seq] for job in jobs if job.seq}
        self._places = {seq: place for place, seq in enumerate(self.deaths, 1)}
        if any(self._slots):
            values = [0, *(seq * 4 + count for seq, count in self.deaths.items())]
            for place in range(self._SLOTS):
                self._slots[place] = values[place] if place < len(values) else 0
        self._free = list(range(self._SLOTS - 1, len(jobs), -1))
        # By job: its thread, and when its trial is over. The last one is on trial, and the others wait for it.
        self._trials: dict[int, tuple[int, float]] = {}
        self.on_last_trial = [job for job in jobs if job.seq and deaths[job.seq] == self._FATAL - 1]

    def _map(self, path: str) -> Any:
        """None on a full disk, which must not keep the data from opening."""
        with contextlib.suppress(OSError, ValueError), open(path, "a+b", 0) as file:
            inherit_owner(path)
            file.write(bytes(max(0, 8 * self._SLOTS - file.tell())))
            return memoryview(mmap.mmap(file.fileno(), 8 * self._SLOTS)).cast("q")

    def run(self, job: Job, work: Callable[[*Ts], T], *args: *Ts) -> T:
        """Runs the work of a stored job."""
        seq: Any = job.seq
        is_suspect = seq in self.deaths
        if is_suspect:
            self._begin_trial(seq, delay=0.25 * (job.kind == "operation"))  # so that steps, which are quick, go first
        try:
            place = self._free.pop()
        except IndexError:
            place = None
        try:
            if place:
                self._slots[place] = seq * 4
            return work(*args)
        finally:
            if place:
                self._slots[place] = 0
                self._free.append(place)
            if is_suspect:
                self.clear(seq)

    def _begin_trial(self, seq: int, delay: float) -> None:
        """Waits until no other job is on trial, unless that one waits for this lease and so could never end."""
        time.sleep(max(0, self._opened_at + delay - time.monotonic()))
        lease = cast(Lease, this_thread.lease)
        with self._changed:
            while self._trials and next(reversed(self._trials.values()))[0] not in self._threads_behind(lease):
                lease.check()
                self._changed.wait(0.1)
                self.end_long_trial()
            self._trials[seq], self._slots[0] = (lease.thread, time.monotonic() + self._TRIAL_SECONDS), seq

    @staticmethod
    def _threads_behind(lease: Lease) -> set[int]:
        """The lease's own thread, and those that wait for its turns, directly or through others."""
        with waits_lock:
            leases = [lease]
            for each in leases:
                leases += [waiter for turn in each.turns for waiter in turn.queue]
        return {each.thread for each in leases}

    def end_long_trial(self) -> None:
        with self._changed:
            for seq in [seq for seq, (_, end) in self._trials.items() if end < time.monotonic()]:
                self.clear(seq)
            if not self._trials and self._opened_at + self._TRIAL_SECONDS < time.monotonic():
                self.on_last_trial = []  # it has not come to run, as when its class is gone

    def clear(self, seq: int | None) -> None:
        with self._changed:
            if seq and self.deaths.pop(seq, None) is not None:
                self._slots[self._places[seq]] = 0
            if seq and self._trials.pop(seq, None):
                self._slots[0] = next(reversed(self._trials), 0)
            self.on_last_trial = [job for job in self.on_last_trial if job.seq != seq]
            self._changed.notify_all()

    def verdict(self, job: Job) -> Defect | None:
        """Why a job must not run, if it must not. Unless it is then cleared, the next start tries it once more."""
        with self._changed:
            if not job.seq or self.deaths.get(job.seq) != self._FATAL:
                return None
            self._slots[self._places[job.seq]] = job.seq * 4 + self._FATAL - 1
        return Defect(
            f"The process died three times during {describe_job(job)}. "
            "It may crash the interpreter, as a segfault does, or use up the memory."
        )

    def running(self) -> list[int]:
        return [value // 4 for value in self._slots[len(self._places) + 1 :] if value]

    def close(self, *, is_owner: bool = True) -> None:
        """Clears the running jobs' slots, since a stop is no crash. Threads that still run get a list of their own."""
        slots, self._slots = self._slots, [0] * self._SLOTS
        if is_owner and any(slots):
            for place in [0, *range(len(self._places) + 1, self._SLOTS)]:
                slots[place] = 0


def describe_job(job: Job) -> str:
    what = f"the operation {job.body['operation']}" if job.kind == "operation" else f"the {job.kind} {job.method}"
    return f"{what} {'to' if job.kind == 'message' else 'of'} {job.object}"


# ==== src/melee/_worker/timeline.py ===================================================================================
# Traces the latest steps for the inspector.
#
# What the inspector knows of the latest steps: the cause of each, what it was given and gave, and what it changed.
# It is bounded, so it keeps abridged copies and never a value, an error or a job itself. Without an inspector there is
# no timeline. It has no lock: each trace is written by its step's thread, and each change to the rest is atomic.


class Event(NamedTuple):
    """A step, an operation or a consumer's run that has ended, as an advance of the clock hears of it."""

    kind: Literal["setup", "load", "call", "timer", "message", "client", "operation", "consumer"]
    name: str
    method: str
    job: Job | None
    at: float
    seconds: float
    error: BaseException | None


class Observation:
    """Times a block, and reports it to an observer as an `Event`."""

    __slots__ = ("facts", "observer", "started")

    def __init__(self, observer: Callable[[Event], None], *facts: Any) -> None:
        self.observer, self.facts = observer, facts

    def __enter__(self) -> Any:
        self.started = time.perf_counter()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.observer(tuple.__new__(Event, (*self.facts, time.perf_counter() - self.started, error)))


UNOBSERVED = contextlib.nullcontext()


def abridged(value: Any, room: int = 1500) -> Any:
    """A copy of the start of a value, in about that many characters. Each cut is stated."""
    if isinstance(value, str):
        return value if len(value) <= room else f"{value[:room]}… ({len(value):,} characters)"
    kind = type(value)
    if (kind is int and value.bit_length() < 999) or value is None or kind is bool or kind is float:
        return value
    if isinstance(value, (list, tuple)):
        most = 2 if len(value) > 8 and isinstance(value[0], (dict, list)) else 10  # records are much alike
        count, items = min(len(value), most, room // 60), []
        for item in value[:count]:  # a comprehension would make every call of this slower
            items.append(abridged(item, room // count))
        return items if count == len(value) else [*items, f"… {len(value) - count:,} more"]
    if isinstance(value, dict):
        count, pairs = min(len(value), room // 60), dict[str, Any]()
        for key, item in itertools.islice(value.items(), count):
            is_short = type(key) is str and len(key) <= 60  # a cut key is numbered, so that it hides no other
            pairs[key if is_short else f"{abridged(key, 60)} #{len(pairs) + 1}"] = abridged(item, room // count)
        return pairs if count == len(value) else pairs | {"…": f"{len(value) - count:,} more"}
    if kind in (Accepted, Rejected, Unapplied):
        return {value.status: abridged(getattr(value, "value", getattr(value, "reason", None)), room)}
    return repr(value) if value is UNKNOWN or kind is Client else f"<{kind.__name__}>"


# Where a step runs or comes from: an object, operation, consumer, request, timer, client or program, and its name.
_Party = tuple[str, str]
tracing: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("melee trace", default=None)


@functools.lru_cache(maxsize=256)
def _request_party(method: str, path: str) -> _Party:
    return "request", "the operator" if path.startswith("/_melee") else f"{method} {path}"


class Trace(Observation):
    """One step. The steps that share its first cause have the same `chain`."""

    _MOST_CHANGES = 12
    __slots__ = (
        *("args", "at", "chain", "changes", "error", "is_refusal", "kind", "method", "more_changes", "name", "number"),
        *("parent", "_result", "seconds", "seq", "source", "_timeline", "_token", "_is_hidden"),
    )
    chain: int
    parent: int | None  # the number of the step that called or sent this one, or set its timer
    source: _Party

    def __init__(self, timeline: Timeline, observer: Any, facts: tuple[Any, ...], args: Sequence[Any]) -> None:
        self.observer, self.facts, self._timeline, self.number = observer, facts, timeline, next(timeline.numbers)
        self.kind, self.name, self.method, job, self.at = facts
        self.args, self.seq = abridged(args) if args else (), job and job.seq
        self.seconds: float | None = None  # until it ends
        self.error: str | None = None
        self._result: Any = None
        self.changes: tuple[tuple[str, str, Sequence[Any], float | None], ...] = ()
        self.more_changes, self.is_refusal = 0, False
        lease = this_thread.lease
        # A live page's refresh shows only if it fails. So do the calls of filters as that page connects again.
        is_reconnecting = not job and lease is not None and lease.request is not None and lease.request._is_refresh
        self._is_hidden = is_reconnecting or (lease is not None and lease.is_refreshing)
        if self.seq or self.kind == "consumer":
            self._follow_job(job, args)
        elif caller := tracing.get():
            self._follow(caller)
        else:
            self._begin_chain(lease, args)

    @property
    def party(self) -> _Party:
        if self.kind == "operation":
            return "operation", self.method
        return "consumer" if self.kind == "consumer" else "object", self.name

    def _new_chain(self) -> int:
        """Chains are numbered with no gaps, so that neighbours differ in colour. A hidden step has 0."""
        return 0 if self._is_hidden else next(self._timeline.chains)

    def _follow(self, cause: Trace) -> None:
        self.chain, self.parent, self.source = cause.chain or self._new_chain(), cause.number, cause.party

    def _follow_job(self, job: Job | None, args: Sequence[Any]) -> None:
        causes = self._timeline.causes
        name = f"{args[0].class_name}/{args[0].id}" if job is None else job.sender or job.object
        cause = causes.get(self.seq or (name, self.method, args[0].at))
        if job and job.kind == "timer":  # it starts a chain of its own, or one that repeats would never end
            self.chain, self.source = self._new_chain(), ("timer", "timer")
            self.parent = cause.number if cause else None
        elif cause and self.seq and cause.seq == self.seq:  # an earlier try, or the setup that it needed
            self.chain, self.parent, self.source = cause.chain, cause.parent, cause.source
        elif cause:
            self._follow(cause)
        else:
            self.chain, self.parent, self.source = self._new_chain(), None, ("object", name)
        if job:
            self._timeline.remember(self.seq, self)  # as the cause of its reply
        else:
            self.args = [abridged(args[0].value)]

    def _begin_chain(self, lease: Lease | None, args: Sequence[Any]) -> None:
        self.chain = (lease and lease.chain) or self._new_chain()
        self.parent, self.source = None, ("program", "this process")
        if lease:
            lease.chain = self.chain
            if request := lease.request:
                self.source = _request_party(request.method, request.path[:200])
            elif self.kind == "client":
                self.source = "client", f"client {args[0].id}"
            elif lease.is_remote:
                self.source = "program", "another process"

    def __enter__(self) -> Any:
        if not self._is_hidden:
            self._timeline.steps.append(self)
        self._token, self.started = tracing.set(self), time.perf_counter()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.seconds = time.perf_counter() - self.started
        tracing.reset(self._token)
        if self.observer is not None:
            super().__exit__(kind, error, trace)
        del self.facts, self._token, self.started  # the token has the step's caller
        if error is not None:
            self.is_refusal = isinstance(error, Reject)
            where = "".join(traceback.format_list([] if self.is_refusal else unfold_error(error)[0][-5:]))
            self.error = f"{abridged(headline_of(error), 500)}\n{where[-1500:]}".strip()
            if self._is_hidden:
                self.chain = self.chain or next(self._timeline.chains)
                self._timeline.steps.append(self)

    def keep_result(self, value: Any, packed: bytes = b"") -> None:
        """A small one is kept as it was marshalled, which costs nothing more."""
        self._result = packed if 0 < len(packed) <= 4096 else abridged(value)

    @property
    def result(self) -> Any:
        return marshal.loads(self._result) if type(self._result) is bytes else self._result

    def note(self, verb: str, subject: str, values: Sequence[Any], due: float | None = None) -> None:
        """Records a change, such as ("put", key, [value])."""
        if len(self.changes) < self._MOST_CHANGES:
            subject = subject if len(subject) < 200 else abridged(subject, 200)
            self.changes += ((verb, subject, (abridged(values[0], 300),) if values else (), due),)
        else:
            self.more_changes += 1

    def note_entry(self, topic: str, value: Any, time: float) -> None:
        self.note("published to", topic, [value])
        self._timeline.remember((self.name, topic, time), self)


class Timeline:
    """The traces of the latest steps, and the step that caused each recent job."""

    SIZE = 5000

    def __init__(self) -> None:
        self.steps: deque[Trace] = deque(maxlen=self.SIZE)
        self.numbers, self.chains = itertools.count(1), itertools.count(1)
        self.causes: OrderedDict[object, Trace] = OrderedDict()  # of the latest jobs and entries of the log

    def remember(self, key: object, cause: Trace) -> None:
        self.causes[key] = cause
        if len(self.causes) > self.SIZE:
            self.causes.popitem(last=False)

    def on_job(self, seq: int, follows: Job | None) -> None:
        cause = self.causes.get(follows.seq) if follows else tracing.get()
        if cause:
            self.remember(seq, cause)


# ==== src/melee/_worker/loaded.py =====================================================================================
# Loads objects, visits them, commits what was done, and unloads them.
#
# The one way to an object is a `Visit`, which holds its turn. What the visitor does stays private to its `LoadedObject`
# until `commit`. So there is one way to abort, for an error, a Ctrl-C and a deadline alike: the object is dropped,
# and the next visitor loads it anew. A thread that is stuck keeps its dropped object, and can commit it nowhere.


class ObjectTurn(Turn):
    """An object's turn, and what is loaded of it. `waits_lock` guards every attribute."""

    def __init__(self, table: LoadedObjects, name: str) -> None:
        super().__init__(name)
        self.table, self.class_name = table, name.partition("/")[0]
        self.object: LoadedObject | None = None
        self.used, self.weight = 0.0, 0  # while it is idle: since when, and the bytes of pages that it may have cached

    def release(self, lease: Lease) -> None:
        with waits_lock:
            evicted = self.table.mark_idle(self) if self.pass_on(lease) and self.holder is None else ()
        for obj in evicted:
            self.table.recycle(obj)


class LoadedObject:
    """An object that is loaded. Only the holder of its turn uses it. Its columns are as last committed."""

    lease: Lease  # its visitor's
    arrived = 0.0  # when that visitor came, which may be long before its turn
    visited = math.inf  # when the one before came
    file: ObjectFile | None = None  # opened when it is first needed
    built: BuiltClass | None = None  # the version of its class that the file has been migrated for
    instance: Durable | None = None
    is_stale = False  # whether the store has changed under it, so that it is not to be visited again
    is_void = False  # whether a reset deleted it during this visit, so that its commits are discarded

    def __init__(self, turn: ObjectTurn, store: StoreView) -> None:
        self.turn, self.wal, self.effects = turn, store.wal, Effects(store)
        self.commit = store.wal.commits if store.wal else 0  # the last one that may have changed it
        [(number, suspension, projection, shape, due)] = store.run(
            f"SELECT number, suspension, projection, coalesce(shape, ''), ({FIRST_DUE})"
            " FROM (SELECT 1) LEFT JOIN objects ON name = ?1",
            turn.name,
        )
        self.number: int | None = number  # None if there is no such object
        self.suspension: str | None = suspension
        self.projection: str | None = projection
        self.shape: str = shape
        self.due: float | None = due  # of the first job in its own queue

    @property
    def name(self) -> str:
        return self.turn.name

    @property
    def id(self) -> str:
        return self.turn.name.partition("/")[2]

    def last_seen(self) -> int:
        """The last commit that its visitor can have read, here or in another object."""
        return max(self.commit, self.lease.seen.get(self.wal, 0)) if self.wal else 0

    def wrote(self) -> bool:
        return bool(self.effects.statements) or (self.file is not None and self.file.db.wrote())

    def drop_step(self) -> None:
        """Undoes all that has not been committed, and drops the instance."""
        file, self.file, self.built, self.instance = self.file, None, None, None
        self.effects.clear()
        if file:
            file.close()


class Visit:
    """Holds an object's turn. Outside any lease it makes one of its own, and ends by syncing what it has seen.

    With `answers` it also syncs under a background lease, such as a consumer's, unless that holds another turn.
    """

    __slots__ = ("answers", "lease", "name", "obj", "objects", "own")

    def __init__(self, objects: LoadedObjects, name: str, *, answers: bool = False) -> None:
        self.objects, self.name, self.answers = objects, name, answers

    def __enter__(self) -> LoadedObject:
        lease = this_thread.lease
        self.own = lease is None
        self.lease = lease or Lease(self.objects.host).__enter__()
        try:
            if self.own and self.objects.host.is_leaving:  # asked with the lease in hand, which a stop waits for
                raise TurnedAway("WorkerError", "The worker has stopped.")
            self.obj = self.objects.enter(self.name, self.lease)
        except BaseException:
            if self.own:
                self.lease.__exit__()
            raise
        return self.obj

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            self.objects.leave(self.obj, keep=error is None)
            lease = self.lease
            if lease.seen and (self.own or (self.answers and not lease.is_request and not lease.turns)):
                lease.sync()
        finally:
            if self.own:
                self.lease.__exit__()


class Commit:
    """Commits what the block did to an object, or else drops that."""

    __slots__ = ("obj", "objects")

    def __init__(self, objects: LoadedObjects, obj: LoadedObject) -> None:
        self.objects, self.obj = objects, obj

    def __enter__(self) -> Effects:
        return self.obj.effects

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            return self.obj.drop_step()
        try:
            self.objects.commit(self.obj)
        except BaseException:
            self.obj.drop_step()
            raise


class LoadedObjects:
    """The turns of the objects being visited, and the idle objects that stay loaded. `waits_lock` guards both."""

    def __init__(self, host: Host, store: StoreView, agenda: Agenda) -> None:
        self.host, self.store, self.agenda = host, store, agenda
        self.broadcaster, self.rooms = Broadcaster(), Rooms(host)
        self.feeds, self.sweeps = Feeds(agenda, self.broadcaster), Sweeps(host, agenda)
        self._visited: dict[str, ObjectTurn] = {}
        self._idle: OrderedDict[str, ObjectTurn] = OrderedDict()  # the least recently used first
        self._weight = 0  # of the idle ones
        self.on_job: Callable[[int, Job | None], None] | None = None  # the timeline's
        self.has_destroyed = False  # tells a sandbox, which has no checkpoint thread, that there are files to delete
        self._spares: dict[str, ObjectFile] = {}  # by class. It needs no lock: a thread owns what it has popped
        self.calls: dict[str, float] = {}  # when each was last called, until stored. With no lock, it may lose one

    def enter(self, name: str, lease: Lease) -> LoadedObject:
        if lease.before_visit:
            lease.before_visit()
        self.recover()
        arrived = self.host.now()
        with waits_lock:
            lease.check()
            if (turn := self._visited.get(name)) is None:
                turn = self._visited[name] = self._idle.pop(name) if name in self._idle else ObjectTurn(self, name)
                self._weight -= turn.weight
            must_wait = turn.join(lease)
        if must_wait:
            turn.wait(lease)
        try:
            obj = self.load(turn, lease)
        except BaseException:
            turn.release(lease)
            raise
        obj.arrived = arrived
        # In real time, an object that was idle for so long has been unloaded. A moved clock must do the same.
        if arrived - obj.visited >= IDLE_SECONDS:
            obj.instance = None
        return obj

    def load(self, turn: ObjectTurn, lease: Lease) -> LoadedObject:
        with waits_lock:
            lease.check()  # or the turn may be another's by now
            obj = turn.object
        if obj is None or obj.is_stale or turn.name in self.store.damage:
            if obj:
                obj.drop_step()
            with self.store.lock:  # a rename or reset between the read and `turn.object = obj` would miss it
                obj = LoadedObject(turn, self.store)
                obj.effects.on_job = self.on_job
                with waits_lock:
                    lease.check()
                    turn.object = obj
        obj.lease = lease
        return obj

    def leave(self, obj: LoadedObject, *, keep: bool) -> None:
        turn, lease = obj.turn, obj.lease
        obj.visited = obj.arrived
        lease.see(obj.wal, obj.commit)
        if not keep or obj.number is None or obj.is_stale:
            obj.is_stale = True
            obj.drop_step()
        elif obj.file:
            obj.file.end_visit()
        turn.release(lease)

    def mark_idle(self, turn: ObjectTurn) -> Sequence[LoadedObject]:
        """Moves a turn that nobody holds to the idle ones, under `waits_lock`. Gives the objects that this evicts."""
        del self._visited[turn.name]
        if (obj := turn.object) is None or obj.is_stale:
            return ()
        turn.used, turn.weight = time.monotonic(), min(obj.file.size, 2**21) if obj.file else 0
        self._idle[turn.name] = turn
        self._weight += turn.weight
        if len(self._idle) <= MOST_LOADED and self._weight <= MOST_CACHED:
            return ()
        return self._evict(lambda _: len(self._idle) > MOST_LOADED or self._weight > MOST_CACHED)

    def _evict(self, goes: Callable[[ObjectTurn], bool]) -> list[LoadedObject]:
        evicted = []
        while self._idle and goes(next(iter(self._idle.values()))):
            turn = self._idle.popitem(last=False)[1]
            self._weight -= turn.weight
            evicted.append(turn.object)
            turn.object = None
        return list(filter(None, evicted))

    def unload(self, used_before: float = math.inf) -> None:
        with waits_lock:
            evicted = self._evict(lambda turn: turn.used < used_before)
        for obj in evicted:
            obj.drop_step()

    def invalidate(self, chosen: Callable[[ObjectTurn], bool], *, void: bool = False) -> None:
        """Has some objects loaded anew at their next visit."""
        with waits_lock:
            for turn in filter(chosen, [*self._visited.values(), *self._idle.values()]):
                if turn.object:
                    turn.object.is_stale, turn.object.is_void = True, turn.object.is_void or void

    def mend_interrupt(self) -> None:
        self.invalidate(lambda turn: True)
        with waits_lock:
            held = [(turn, turn.holder) for turn in self._visited.values() if turn.holder and turn.holder.is_mine]
        for turn, lease in held:
            turn.release(lease)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Wraps a query of the store. Its answer may reflect any commit so far, and so must wait for their sync."""
        self.recover()
        try:
            yield
        finally:
            if isinstance(self.store, Store):
                if (lease := this_thread.lease) and lease.is_request:  # a request syncs as it ends
                    self.store.see_all(lease)
                else:
                    self.store.sync()

    def store_calls(self) -> None:
        if self.calls and isinstance(store := self.store, Store):
            calls, self.calls = self.calls, {}
            sql = "UPDATE objects SET last_call_at = value FROM json_each(?) WHERE name = key"
            with contextlib.suppress(Outage):  # a full disk must not fail a listing
                store.change(sql, dumps(calls.copy()), awaited=False)

    def rename(self, store: Store, old: str, new: str) -> list[str]:
        """Renames a class's objects, even those being visited, and gives the names that clash.

        The caller holds the store's lock until the code has followed, so no object is loaded in between.
        """
        bounds, tail = names_in(old), len(old)
        self.invalidate(lambda turn: turn.class_name in (old, new))
        with waits_lock:
            visited = [name for name in self._visited if name.startswith(bounds[0])]
            sql = "SELECT old.name FROM objects AS old JOIN objects ON objects.name = ?2 || old.id WHERE old.class = ?1"
            clashes = [name for (name,) in store.run(sql, old, f"{new}/")]
            clashes += [name for name in visited if new + name[tail:] in self._visited and name not in clashes]
            calls = self.calls.copy()
            self.calls |= {new + name[tail:]: at for name, at in calls.items() if name.startswith(bounds[0])}
            store.write(rename_class, store, old, new, clashes)
            for name in set(visited) - set(clashes):
                turn = self._visited[new + name[tail:]] = self._visited.pop(name)
                turn.name, turn.class_name = new + name[tail:], new
        return clashes

    def reset(self, store: Store, class_name: str | None, files: list[str]) -> int:
        """Deletes a class's objects, or all, in one transaction. A running step counts as having come before."""
        with store.lock:
            count = store.write(reset_class, store, class_name, files)
            self.invalidate(lambda turn: class_name in (None, turn.class_name), void=True)
            # The message that another object is suspended on may have come from the class, and is then gone.
            self.invalidate(lambda turn: bool(turn.object and turn.object.due == FIRST))
            watched = {feed.name for feed in self.feeds.all() if class_name in (None, feed.name.partition("/")[0])}
            sql = "SELECT value FROM json_each(?) WHERE value NOT IN (SELECT number FROM objects)"
            joined = [number for (number,) in store.run(sql, dumps(self.rooms.numbers()))]
            self._end_streams(joined, watched, store.wal, store.wal.commits)
        self.agenda.plan(Task("plan"), 0)  # for the messages that were waiting for a suspended one
        return count

    def _end_streams(self, numbers: Iterable[int], names: Iterable[str], wal: Wal | None, commit: int) -> None:
        """Closes the clients and viewers of objects that are gone."""
        if clients := self.rooms.empty(numbers):
            self.broadcaster.send([(clients, DESTROYED)], wal, commit)
        for name in names:
            self.feeds.end(name, wal, commit)

    def recover(self) -> None:
        """If a sync has failed, reopens the store and has every object loaded anew, since commits may be lost."""
        self.host.check_open()
        if not (self.store.wal and self.store.wal.failure):
            return
        with self.store.lock:
            if reopened := isinstance(self.store, Store) and self.store.reopen():
                self.invalidate(lambda turn: True)
        if reopened:
            self.agenda.plan(Task("plan"), 0)

    def open_file(self, obj: LoadedObject, image: bytes = b"") -> ObjectFile:
        """The object's database, which starts from the `image` if the object is new."""
        if obj.file:
            return obj.file
        try:
            return self._open_whole_file(obj, image)
        except WrongFile as wrong:
            self.store.note_damage(obj.name, wrong.message)
            raise

    def _open_whole_file(self, obj: LoadedObject, image: bytes) -> ObjectFile:
        if obj.number is None and (unknown := unknown_file(self.store, obj.name)):
            raise unknown
        which = (obj.name, next(self.store.serial), image) if obj.number is None else (obj.name, obj.number, b"")
        spare = self._spares.pop(obj.turn.class_name, None)
        file = obj.file = spare if spare and spare.reuse_for(*which) else ObjectFile(self.store, *which)
        if obj.number is None:
            self.store.note_damage(obj.name, None)
            return file
        with Commit(self, obj):  # which a file of format 1 needs
            check_object_file(file.db, obj.id, deep=self.host.is_dry_run or obj.name in self.store.damage)
            self.store.note_damage(obj.name, None)
        return file

    def recycle(self, obj: LoadedObject) -> None:
        """Unloads an object to make room, and keeps its connection for the next one of its class."""
        file, class_name = obj.file, obj.turn.class_name
        with contextlib.suppress(Outage):
            if file and class_name not in self._spares and file.detach():
                obj.file = None if self._spares.setdefault(class_name, file) is file else file
        obj.drop_step()

    def commit(self, obj: LoadedObject) -> None:
        """The one place where a step becomes real: its pages and its effects enter the store in one transaction."""
        file, effects, store = obj.file, obj.effects, self.store
        if file and file.db.begun:
            file.db.commit()
        has_writes = bool(effects.statements or (file and file.has_writes))
        if not has_writes and not effects.sends and not effects.joined:
            return
        # This step may have read from another app's store, and that must be on disk before this commit can be.
        if len(obj.lease.seen) > (obj.wal in obj.lease.seen):
            obj.lease.sync(but=obj.wal)
        if isinstance(store, Store):
            self._write(store, obj, has_writes)
        vars(obj).update(effects.columns)
        if effects.statements:
            self._plan_what_follows(obj)
        if effects.destroys:
            obj.drop_step()
        elif effects.statements or effects.sends or effects.joined:
            effects.clear()
        if has_writes and not obj.lease.is_refreshing:
            self.feeds.invalidate(obj.turn.name)
        if obj.file:
            obj.file.choose_journal()

    def _plan_what_follows(self, obj: LoadedObject) -> None:
        self.plan_own_jobs(obj)
        for task in dict.fromkeys(obj.effects.tasks):
            self.agenda.plan(task, 0)
        if obj.effects.destroys:  # messages may have been waiting while it was suspended
            self.has_destroyed = True
            self.agenda.plan(Task("inbox", obj.name), 0)
        if obj.effects.expires is not None:
            self.sweeps.plan(obj.effects.expires)

    def plan_own_jobs(self, obj: LoadedObject) -> None:
        if obj.due is not None and not obj.suspension:
            self.agenda.plan(Task("own", obj.turn.name), obj.due)

    def _write(self, store: Store, obj: LoadedObject, has_writes: bool) -> None:
        with store.lock:
            obj.lease.check()  # the fence: whoever cuts a lease off takes this lock before passing its turns on
            if obj.wal is not store.wal:
                raise Outage("StorageError", cast(str, obj.wal and obj.wal.failure))
            if has_writes and not obj.is_void:
                self._store_step(store, obj)
            number = obj.number or 0  # one that is only now being made has no clients
            if obj.effects.joined:
                self.rooms.add(number, obj.name, obj.effects.joined)
            if obj.is_void:
                obj.due, obj.commit = None, store.wal.commits
                return self._end_streams([number], [obj.name], obj.wal, obj.commit)
            if obj.effects.sends:
                self.rooms.remove(number, obj.effects.closed)
                self.broadcaster.send(obj.effects.sends, obj.wal, obj.last_seen())
            if obj.effects.destroys:
                self._end_streams([number], [obj.name], obj.wal, obj.commit)
        if has_writes and obj.file and not obj.effects.destroys:
            obj.file.committed()

    def _store_step(self, store: Store, obj: LoadedObject) -> None:
        if store.damage and obj.file and not obj.effects.destroys and (cause := store.damage.get(obj.name)):
            raise Damaged(cause)  # it was found during the step
        try:
            autocommit = not obj.effects.statements and obj.file is not None and obj.file.rewrites_one_row(store)
            obj.due = store.write(self._apply, store, obj, autocommit=autocommit)
        except Outage as outage:
            cause = outage.message.removeprefix(f"{store.path}: ")
            message = f"{store.folder.object_path(obj.name)}: {cause} (as its step went into {store.path})"
            if not store.folder.is_full():  # which `status` sees for itself, and for only as long as it lasts
                store.write_failure = message
            raise Outage(outage.remote_class, message) from outage.__cause__
        obj.commit, store.write_failure = store.wal.commits, None

    @staticmethod
    def _apply(store: Store, obj: LoadedObject) -> float | None:
        if obj.file and obj.file.has_writes and not obj.effects.destroys:
            obj.file.commit_to(store)
        if not obj.effects.statements:
            return obj.due
        obj.effects.apply(store.run, obj.name)
        due: float | None = store.run(FIRST_DUE, obj.name)[0][0]
        return due

    def fence(self, turn: ObjectTurn, lease: Lease, new_holder: Lease) -> bool:
        """Takes a turn from a lease that has been cut, unless its thread has let go by itself."""
        with self.store.lock, waits_lock:  # a commit that is under way ends first, and a later one sees the cut
            if turn.holder is not lease:
                return False
            obj, turn.object = turn.object, None
            turn.hand_to(new_holder)
        if obj and (file := obj.file):
            with contextlib.suppress(apsw.Error, AttributeError):  # it may be closing
                file.db.connection.interrupt()
        return True


# ==== src/melee/_worker/failures.py ===================================================================================
# Whose fault a step's failure is, and how it is told to a caller, a suspension and the log.
#
# It also finds the stored work that would fail because the code no longer fits it.


def is_codes_fault(error: BaseException) -> bool:
    """Whatever users' code raises is its own failure, SystemExit and the like included."""
    return not isinstance(error, Outage) and not is_ctrl_c(error)


def failure_of(work: Callable[[*Ts], object], *args: *Ts) -> BaseException | None:
    """Runs users' code, and gives its own failure, if it has one. An outage or a Ctrl-C is raised."""
    try:
        work(*args)
    except BaseException as error:
        if not is_codes_fault(error):
            raise
        return error
    return None


def as_remote(error: BaseException) -> BaseException:
    """What the caller gets when a step raises."""
    if isinstance(error, Reject):
        try:
            with contextlib.suppress(TypeError):  # a reason need not be JSON until it leaves the process
                check_value(error.reason, "The reason of a Reject")
        except BadInput as too_large:
            error = too_large.with_traceback(error.__traceback__)
            error.__suppress_context__ = True
    if isinstance(error, Reject | RemoteError) or is_ctrl_c(error):
        return error
    remote = RemoteError(class_name_of(error), message_of(error))
    remote.__cause__, remote.status = error, error.status if isinstance(error, NotFound | Suspended) else 500
    return remote


def reason_of(reject: Reject) -> Any:
    try:
        encode_value(reason := cross(reject.reason, "reason"))  # which measures a lone string too
        return reason
    except TypeError:
        return str(reject.reason)
    except BadInput as too_large:
        return str(too_large)


@seen_by_users
class DownstreamOutage(Outage):
    """An outage that came to a step from something that it called, and not from its own object."""


def message_facts(job: Job) -> AnyDict:
    kind = "Inbound" if job.is_inbound else "Internal"
    return {"type": "Message", "kind": kind, "method": job.method}


def warn_unheard(job: Job, reply: AnyDict) -> None:
    """Says that a message came to nothing, when it has no `then` to hear that."""
    if "receipt" not in job.body and not job.reply_to:
        outcome = f"was rejected ({str(reply['reason'])[:200]})" if "reason" in reply else "found no such object"
        what = f"The message {job.body['method']} from {job.sender or job.object} to {job.object} {outcome}"
        logger.warning("%s, and has no then= to hear of it.", printable(what))


def command_for(command: str, obj: LoadedObject) -> str:
    return f"melee {command} {obj.turn.class_name} {'-- ' * obj.id.startswith('--')}{shlex.quote(obj.id)}"


def describe_on(on: AnyDict) -> str:
    if on["type"] == "Message":
        return f"the {on['kind'].lower()} message {on['method']}"
    return f"the operation under {on['key']!r}" if on["type"] == "Operation" else "its activation"


def refuse_unfit_work(program: Program, store: StoreView, name: str | None, but: int | None = None) -> None:
    """Raises unless the code has each method and operation that stored work names, and they take its arguments.

    It looks at the work of one object, except the job `but`, or with None at that of all the program's classes.
    """
    class_of = "substr({0}, 1, instr({0}, '/') - 1)".format
    mine = "(object = ?1 AND (queue <> 'inbox' OR sender IS NULL)) OR (sender = ?1 AND sender <> object)"
    sql = f"""SELECT DISTINCT {class_of("coalesce(receiver, object)")}, {class_of("coalesce(sender, object)")},
        coalesce(json_array_length(body, '$.args'), 0) + (coalesce(body -> 'reply', body -> 'unknown') NOT NULL),
        body ->> 'method', body ->> 'operation', body ->> 'then', body ->> 'failed',
        iif(sender = coalesce(?1, sender), reply_to, NULL)
        FROM jobs WHERE ({mine if name else "TRUE"}) AND seq IS NOT ?2"""
    for receiver, sender, count, method, operation, then, failed, reply_to in store.scan(sql, name, but):
        calls = [(receiver, method, count), (receiver, then, count + 1), (receiver, failed, count + 1)]
        for stored_class, called, given in [*calls, (sender, reply_to, 1)]:
            class_name = program.current_name(stored_class)
            if called and (name or class_name in program.classes):
                _refuse_unfit_call(program.class_named(class_name), called, given)
        if operation and (name or program.current_name(receiver) in program.classes):
            if operation not in program.operations:
                raise Defect(f"Stored work names the operation {operation}, which the code does not have.")
            signature = cast(Any, program.operations[operation]).melee_operation.signature
            try:
                signature.bind(*[None] * count)
            except TypeError:
                raise _unfit_arguments(f"the operation {operation}", signature, count) from None


def _refuse_unfit_call(built: BuiltClass, name: str, count: int) -> None:
    if name == ON_TIMER and not count and name not in built.handle._methods:  # every class inherits that one
        return
    method = built.method(name, public=False)
    # A decorator that names its own parameters may supply some of the method's, so those are the ones that count.
    outer = signature_of(method.function, follow_wrapped=False).parameters.values()
    passes_on = any(parameter.kind == parameter.VAR_POSITIONAL for parameter in outer)
    if not (method.takes(count) if passes_on else takes_arguments(method.function, 1 + count)):
        raise _unfit_arguments(method.title, method.signature, count)


def _unfit_arguments(title: str, signature: inspect.Signature, count: int) -> Defect:
    return Defect(
        f"Stored work gives {count} argument{'s' * (count != 1)} to {title}({', '.join(signature.parameters)}), "
        "whose parameters have changed. Keep the old ones, and give any new one a default, until that work is done."
    )


# ==== src/melee/_worker/steps.py ======================================================================================
# Runs objects' methods, each as one transaction.
#
# A call, a firing and a message are each one `Steps.step`, which runs on the thread that holds the object's turn:
#
#     a call     `Worker.call`: `catch_up`, `admit`, `step`
#     a firing   `Runner._do_own_jobs`, or any call that comes first: `catch_up`, `perform`, `step`
#     a message  `Runner._empty_inbox` or `Worker.send`: `deliver`, `admit`, `perform`, `step`
#
# A setup is a commit of its own, in `_create`. What a job's failure leads to is decided in `perform` and
# `handle_failure`.


def _job_arguments(body: AnyDict) -> list[Any]:
    """The arguments of a job's method, led by the reply or the unknown result that it reports, if it does."""
    lead = [reply_from(body["reply"])] if "reply" in body else [UNKNOWN] if "unknown" in body else []
    return lead + cross_each(body["args"]) if body.get("args") else lead  # a copy, since a job that fails is stored


class InjectedCrash(Exception):
    """Under a seed, this undoes a job just before its commit, as a crash might. The job is then run again."""


def _rearmed(timer: Job, time: float) -> AnyDict:
    """A timer's body after a firing. `since` records the firing's time, to detect a clock that is set back."""
    body = timer.body | {"since": time}
    body.pop("failures", None)
    body.pop("due", None)
    return body


class Steps:
    """Runs objects' code. Its caller is visiting the object that it hands in."""

    observer: Callable[[Event], None] | None = None
    timeline: Timeline | None = None
    inject_fault: Callable[[str], bool] | None = None  # a seed's: it says whether to inject the fault that is described

    def __init__(self, host: Host, objects: LoadedObjects) -> None:
        self.host, self.objects, self.store = host, objects, objects.store
        self.suspects = Suspects(self.store)
        self._in_order: weakref.WeakSet[BuiltClass] = weakref.WeakSet()  # passed by `_compare_with_others`. No lock

    def run(
        self, obj: LoadedObject, method: str, args: Sequence[Any] = (), job: Job | None = None, *, reading: bool = False
    ) -> Any:
        """Runs a method of the instance. This is the only place where an object's code runs."""
        lease, instance = obj.lease, obj.instance
        assert instance and obj.file
        step = instance._melee_storage._step = Step(obj.turn.name, lease, obj.file, obj.effects, self.objects.rooms)
        lease.see(obj.wal, obj.commit)  # the method may pass on what it reads, before the visit ends
        if job:
            step.job, step.sender = job, job.body.get("sender")
        if self.timeline:
            step.trace = tracing.get()
        if reading:
            step.reader = f"{obj.turn.class_name}.{method}"
        outermost = lease.deadline == math.inf
        if outermost:
            lease.deadline = time.monotonic() + STEP_SECONDS
        try:
            with step:
                result = getattr(instance, method)(*args)
        except Outage as outage:
            if job is None or step.broken or lease.cut:
                raise
            raise DownstreamOutage(*outage.args).with_traceback(outage.__traceback__) from outage
        finally:
            if outermost:
                lease.deadline = math.inf
        if step.destroyed:
            obj.effects.destroy()
        return result

    def step(self, obj: LoadedObject, kind: Any, method: str, args: Sequence[Any] = (), job: Job | None = None) -> Any:
        """Takes one step: its job is used up, its method run, and its reply and projection stored, as one."""
        with self.observed(kind, obj.turn.name, method, job, args) as trace, Commit(self.objects, obj) as effects:
            if job:
                self._use_up(effects, job)
            result = self.run(obj, method, args, job)
            if kind == "call" or (job and (job.reply_to or "receipt" in job.body)):
                try:
                    keep = trace.keep_result if trace else None
                    result = cross(result, "result", MAX_VALUE if job else MAX_CALL, keep)
                except TypeError as error:
                    raise UnfitResult("TypeError", f"From {obj.turn.class_name}.{method}, {error}") from None
                if job:
                    effects.reply(job, {"status": "Accepted", "value": result}, self.host.now())
            elif trace and result is not None:
                trace.keep_result(result)
            if obj.built and (obj.built.projection or obj.shape) and not effects.destroys and obj.wrote():
                self.project(obj)
            inject_fault = self.inject_fault if job else None
            if inject_fault and inject_fault(f"{kind} {obj.name} -> {method} was cut short, and run again"):
                raise InjectedCrash
            return result

    def observed(
        self, kind: Any, name: str, method: str, job: Job | None = None, args: Sequence[Any] = ()
    ) -> contextlib.AbstractContextManager[Trace | None]:
        if self.timeline:
            return Trace(self.timeline, self.observer, (kind, name, method, job, self.host.now()), args)
        return Observation(self.observer, kind, name, method, job, self.host.now()) if self.observer else UNOBSERVED

    def _use_up(self, effects: Effects, job: Job) -> None:
        if job.kind != "timer":
            effects.remove(job)
        elif (due := next_time(job.body, time := self.host.now())) is None:
            effects.cancel_timer(job.key)
        else:
            effects.set_timer(job.key, due, _rearmed(job, time))

    # Projections

    def project(self, obj: LoadedObject) -> None:
        assert obj.built
        text = None  # if the projection is gone from the code, what is stored must not outlive this change
        if method := obj.built.projection:
            view = self.run(obj, method.name, reading=True)
            if not isinstance(view, dict):
                raise TypeError(f"{method.title} is a projection, so it returns a dict, not {view!r}.")
            text = stored_form(view, "projection")
        if (text, obj.built.shape) != (obj.projection, obj.shape):
            obj.effects.update(projection=text, shape=obj.built.shape)

    def reproject(self, obj: LoadedObject) -> None:
        """Stores an object's projection anew, without a step of the object's own."""
        built = self.instantiate(obj)
        with Commit(self.objects, obj):
            if built.loads and (error := failure_of(lambda: self.run(obj, "on_load", reading=True))):
                # One object's broken on_load must not fail every query, so the projection is tried without it. If it
                # needs a cache it then raises, unless the class has a default for that, which would give a wrong one.
                if has_attribute_defaults(built.type):
                    raise error
                self.instantiate(obj)
            self.project(obj)
        obj.instance = None

    # Getting an object ready

    def instantiate(self, obj: LoadedObject) -> BuiltClass:
        """Migrates the database for today's class, and makes an instance that has yet to run `on_load`."""
        with self.store.lock:  # which a rename holds until the object's name and the code agree
            built: BuiltClass = self.host.program.class_named(obj.turn.class_name)
        if obj.built is not built:
            obj.instance, file = None, self.objects.open_file(obj, built.image)
            try:
                if obj.number is None and built not in self._in_order:
                    self._compare_with_others(obj.turn.class_name, built)
                apply_migrations(file.db, built.schema, None if obj.number is None else self.host.before_migration)
                if obj.number is not None:  # a new object's migrations commit with its setup
                    self.objects.commit(obj)
            except BaseException as error:
                obj.drop_step()
                if isinstance(error, MigrationFailed):
                    outage = Outage("MigrationError", f"{obj.name} cannot be migrated. {self.host.explain(error)}")
                    outage._places = [(error.fault.path, error.fault.line, "")]
                    raise outage from None
                raise
            obj.built = built
        obj.instance = object.__new__(built.type)
        obj.instance._melee_storage = Storage()
        return built

    def _compare_with_others(self, class_name: str, built: BuiltClass) -> None:
        """Refuses a migration that existing objects have skipped, since no numbering could then suit old and new.

        If they have yet to take one, the host is told first, as it is before any change to stored data.
        """
        schema, store, before = built.schema, self.store, self.host.before_migration
        if isinstance(store, Store) and len(schema.migrations) > (0 if before else 1):
            self.objects.store_calls()
            sql = "SELECT name FROM objects WHERE class = ? ORDER BY coalesce(last_call_at, created_at) DESC LIMIT 1"
            applied = None
            for (name,) in store.scan(sql, class_name):
                with contextlib.suppress(Outage), object_snapshot(store, name) as (_, db):
                    applied = [number for (number,) in db.run("SELECT number FROM _melee_migrations")] if db else None
            if applied is not None:
                refuse_gaps(applied, schema)
                lacking = [each for each in schema.migrations if each.statements and each.number not in applied]
                if before and (after := before(schema, lacking)):
                    after()  # since the new object starts out with them
        self._in_order.add(built)

    def fill_caches(self, obj: LoadedObject, job: Job | None = None) -> None:
        if obj.built and obj.built.loads:
            with self.observed("load", obj.name, "on_load", job):
                self.run(obj, "on_load", reading=True)

    def _create(self, obj: LoadedObject, allowed: bool, job: Job | None) -> None:
        if not allowed:
            raise NotFound(f"There is no {obj.name}.")
        built, time = self.instantiate(obj), self.host.now()
        try:
            with Commit(self.objects, obj) as effects:
                assert obj.file
                effects.create(obj.file.number, obj.file.page_size, time)
                # Messages that failed to create this object can be delivered now.
                if self.store.run("SELECT 1 FROM jobs WHERE object = ? AND cause NOT NULL", obj.name):
                    effects.tasks.append(Task("inbox", obj.name))
                obj.file.db.write("INSERT INTO _melee_object VALUES (?, ?, ?)", FORMAT, obj.id, time)
                if built.type.setup is not Durable.setup:
                    with self.observed("setup", obj.name, "setup", job):
                        self.run(obj, "setup")
                if effects.destroys:
                    return
                # An object whose first on_load raises still exists. The first query then makes its projection.
                if failure := failure_of(self.fill_caches, obj, job):
                    self._record_suspension(obj, {"type": "Activation"}, failure)
                elif built.projection:
                    self.project(obj)
        except BaseException as error:
            raise as_remote(error)  # noqa: B904 (its cause is set)
        if obj.suspension:
            obj.instance = None

    def _activate(self, obj: LoadedObject, job: Job | None) -> None:
        """Has an instance ready for a step, or raises Suspended."""
        if obj.instance and self.inject_fault and self.inject_fault(f"the instance of {obj.name} was dropped"):
            obj.instance = None
        is_ready = obj.instance and obj.built is self.host.program.classes.get(obj.turn.class_name)
        if not obj.suspension and not is_ready and (error := failure_of(self._load, obj, self.instantiate(obj), job)):
            self.suspend(obj, {"type": "Activation"}, error)
        if obj.suspension:
            trace, _, cause = json.loads(obj.suspension)["cause"].rpartition("\n")
            suspended = Suspended(f"{obj.name} is suspended ({cause}). See `{command_for('inspect', obj)}`.")
            frames = re.findall(r'^  File "(.+)", line (\d+)', trace, re.MULTILINE)[-5:]
            suspended._places = [(path, int(line), "") for path, line in reversed(frames) if is_users_file(path)]
            raise suspended

    def _load(self, obj: LoadedObject, built: BuiltClass, job: Job | None) -> None:
        """Fills a new instance's caches. A stale projection is rebuilt now, since the step may ask the read model."""
        with Commit(self.objects, obj):
            self.fill_caches(obj, job)
            if built.projection and built.shape != obj.shape and (error := failure_of(self.project, obj)):
                log_failure(error, f"The projection of {obj.name} could not be rebuilt")

    def admit(self, obj: LoadedObject, create: bool, job: Job | None = None) -> None:
        """Creates the object if need be, and activates it for a call or a message. The caller has run `catch_up`."""
        if obj.number is None:
            self._create(obj, create, job)
            obj.arrived = self.host.now()  # for a timer that its setup has set for now
            self.catch_up(obj)
            if obj.number is None:  # its first firing destroyed it
                self._create(obj, create, job)
            if obj.number is None:
                raise RemoteError("Destroyed", f"{obj.name} was destroyed by its own setup.")
        self._activate(obj, job)

    # Jobs

    def is_orphan(self, obj: LoadedObject) -> bool:
        """Whether its class is gone from the code. Its jobs wait until that comes back."""
        return obj.turn.class_name not in self.host.program.classes

    def catch_up(self, obj: LoadedObject, limit: int | None = None) -> Outage | None:
        """Does the object's own jobs that were due when its visitor arrived, so that the visitor overtakes none.

        It returns the outage of a message that is stuck on another object. A call may ignore that, but no message may.
        """
        if obj.due is None or obj.due > (time := obj.arrived) or self.is_orphan(obj) or self.host.is_dry_run:
            return None
        for _ in range(1 if limit else BATCH):
            for job in itertools.islice(self._due_jobs(obj, time), limit):
                if limit and self.objects.agenda.is_halted:
                    return None
                if stuck := self._do(obj, job):
                    for timer in self._due_jobs(obj, time, "AND kind = 'timer'"):
                        self._do(obj, timer)
                    return stuck
            # A job may have set another for a time that has passed too, such as a deadline.
            sql = "SELECT 1 FROM jobs WHERE object = ? AND queue = 'own' AND due > ? AND due < ? LIMIT 1"
            is_overdue = obj.due is not None and obj.due < time and not obj.suspension
            if not is_overdue or not self.store.run(sql, obj.name, AT_ONCE, time):
                break
        return None

    def _due_jobs(self, obj: LoadedObject, time: float, also: str = "") -> Iterator[Job]:
        """The own jobs that are due and already stored, in order. Each is read late, since another may cancel it."""
        newest, start = next(self.store.serial), FIRST
        where = f"WHERE object = ? AND queue = 'own' AND due BETWEEN ? AND ? AND +seq < ? {also}"
        while obj.due is not None and obj.due <= time and not obj.suspension:
            jobs = select_jobs(self.store.run, f"{where} {IN_ORDER} LIMIT 1", obj.name, start, time, newest)
            if not jobs:
                return
            yield jobs[0]
            start = jobs[0].due

    def _do(self, obj: LoadedObject, job: Job) -> Outage | None:
        """Runs a job of the own queue, or forwards a delayed message. Gives the outage that it is stuck on, if any."""
        if job.receiver:
            with Commit(self.objects, obj) as effects:
                effects.forward(job)
            return None
        try:
            self.run_stored(self.perform, obj, job)
        except DownstreamOutage as outage:
            return outage
        return None

    def run_stored(self, how: Callable[[LoadedObject, Job], object], obj: LoadedObject, job: Job) -> None:
        """Performs or delivers a stored job, unless that is known to kill the process."""
        if job.seq not in self.suspects.deaths or not (verdict := self.suspects.verdict(job)):
            self.suspects.run(job, how, obj, job)
        elif obj.number is None:  # there is no object to suspend, so the message is stuck
            raise verdict
        else:
            self.handle_failure(obj, job, verdict)
            self.suspects.clear(job.seq)

    def deliver(self, obj: LoadedObject, job: Job) -> AnyDict:
        """Applies a message from outside the object, which it may have to create first, and gives the reply."""
        try:
            self.admit(obj, job.body.get("create", False), job)
        except Suspended:
            return {"status": "Suspended"}
        except (NotFound, Reject) as refusal:
            reply = {"status": "Rejected", "reason": reason_of(refusal)} if isinstance(refusal, Reject) else None
            reply = reply or {"status": "NotFound"}
            return reply if job.seq is None else self._refuse(obj, job, reply)
        if job.is_inbound:
            self.objects.calls[obj.name] = self.host.now()
        return self.perform(obj, job)

    def perform(self, obj: LoadedObject, job: Job) -> AnyDict:
        """Fires a timer or applies a message, and gives the reply."""
        try:
            self._activate(obj, job)
        except Suspended:
            return {"status": "Suspended"}
        was_refreshing, obj.lease.is_refreshing = obj.lease.is_refreshing, False  # a job's writes are its own
        try:
            result = self.step(obj, job.kind, job.method, _job_arguments(job.body), job)
            if job.kind == "timer":
                logger.info("timer %s -> %s", printable(obj.name), job.method)
            return {"status": "Accepted", "value": result}
        except InjectedCrash:
            return self.perform(obj, job)
        except BaseException as error:
            if is_ctrl_c(error) or obj.lease.cut:
                raise
            if obj.lease.transactions and job.seq is not None and getattr(error, "remote_class", "") == "CycleError":
                # The job ran ahead of a call, whose turns may be what closed the cycle. The agenda retries it alone.
                raise Outage("CycleError", cast(RemoteError, error).message) from error
            if isinstance(error, Outage) and not (job.kind == "timer" and isinstance(error, DownstreamOutage)):
                raise
            return self.handle_failure(obj, job, error)
        finally:
            obj.lease.is_refreshing = was_refreshing

    def handle_failure(self, obj: LoadedObject, job: Job, error: BaseException) -> AnyDict:
        """Deals with a failed job. A timer is retried, a Reject becomes the reply, and anything else suspends."""
        if job.kind == "timer" and not isinstance(error, Defect):
            failures, cause, time = job.body.get("failures", 0) + 1, explain_error(error), self.host.now()
            wait, title = backoff(failures), f"timer {obj.name} -> {job.method}"
            with Commit(self.objects, obj) as effects:
                effects.set_timer(job.key, time + wait, _rearmed(job, time) | {"failures": failures}, cause)
            log_failure(error, f"{title} failed, and is tried again in {wait:g} s")
            return {"status": "Failing", "cause": cause}
        if isinstance(error, Reject):
            return self._refuse(obj, job, {"status": "Rejected", "reason": reason_of(error)})
        self.suspend(obj, message_facts(job), error, job)
        return {"status": "Suspended"}

    def _refuse(self, obj: LoadedObject, job: Job, reply: AnyDict) -> AnyDict:
        with Commit(self.objects, obj) as effects:
            effects.remove(job)
            effects.reply(job, reply, self.host.now())
        warn_unheard(job, reply)
        return reply

    def suspend(self, obj: LoadedObject, on: AnyDict, error: BaseException, job: Job | None = None) -> None:
        with Commit(self.objects, obj) as effects:
            if job and job.kind == "operation":  # it now belongs to no run, and so waits for the resume
                effects.add(job._replace(due=AT_ONCE, body=job.body | {"run": None, "failures": 0}))
            elif job:
                effects.put_first(job, self.host.now())
            if not obj.suspension:
                self._record_suspension(obj, on, error)
        obj.instance = None

    def _record_suspension(self, obj: LoadedObject, on: AnyDict, error: BaseException) -> None:
        obj.effects.update(suspension=dumps({"on": on, "cause": explain_error(error), "since": self.host.now()}))
        next_step = f"Fix the code, then type: {command_for('resume', obj)}"
        log_failure(error, f"{obj.name} is suspended on {describe_on(on)}. {next_step}")

    def follow_clock_back(self) -> None:
        """Brings in the repeating timers and retries whose time was worked out before the clock was set back."""
        # A cron timer ignores a change of under a minute, since following it would only repeat its last firing.
        ahead = """kind <> 'message' AND due > ?1 AND body ->> 'since' > ?1 AND (body ->> 'failures' OR body ->> 'every'
            OR (body ->> 'cron' NOT NULL AND body ->> 'since' > ?1 + 60))"""
        for (name,) in self.store.scan(f"SELECT DISTINCT object FROM jobs NOT INDEXED WHERE {ahead}", self.host.now()):
            with Visit(self.objects, name) as obj, Commit(self.objects, obj) as effects:
                for job in select_jobs(self.store.run, f"WHERE object = ?2 AND {ahead}", time := self.host.now(), name):
                    body: AnyDict = job.body | {"since": time} | ({"first": time} if "every" in job.body else {})
                    due = time + backoff(body["failures"]) if "failures" in body else next_time(body, time)
                    effects.add(job._replace(due=cast(float, due), body=body))
                    if job.kind == "operation":
                        effects.tasks.append(Task("operation", job.seq))


# ==== src/melee/_worker/clients.py ====================================================================================
# Runs the hooks of an object's clients, each as a step. One thread at a time works through a room's events, in order
# of arrival, so a slow object costs one thread however many clients it has. No failure here suspends anything.


class Clients:
    """Lets clients join objects, and turns their messages and disconnects into steps."""

    def __init__(self, steps: Steps) -> None:
        self.steps, self.host, self.objects = steps, steps.host, steps.objects
        self.rooms, self.broadcaster = steps.objects.rooms, steps.objects.broadcaster
        self.timeout: float | None = None  # for each message, as for a request
        # The clients that have left suspended objects, by the object's number. Each entry is under that one's turn.
        self._departed: dict[int | None, list[Member]] = {}

    def join(self, name: str, create: bool, member: Member) -> None:
        with Visit(self.objects, name) as obj:
            self.steps.catch_up(obj)
            self._check_hooks(self.host.program.class_named(obj.turn.class_name))
            self.steps.admit(obj, create)
            try:
                with Commit(self.objects, obj) as effects:
                    effects.joined = member
                    self._run_hook(obj, "on_connect", member)
            except BaseException as error:
                raise as_remote(error)  # noqa: B904 (its cause is set)
            self.objects.feeds.invalidate(obj.name)
            member.stream.when_closed(functools.partial(self.report, member, None))

    @staticmethod
    def _check_hooks(built: BuiltClass) -> None:
        """This is no fault of the build, since a class that is never joined may use these names as it likes."""
        for hook, parameters in CLIENT_HOOKS.items():
            if (method := built.handle._methods.get(hook)) and not method.takes(len(parameters)):
                right = f"def {hook}(self, {', '.join(parameters)})"
                raise TypeError(
                    f"{file_and_line(*place_of(method.function))}: {method.title} is a hook, so write {right}."
                )

    def _run_hook(self, obj: LoadedObject, hook: str, member: Member, *args: Any) -> None:
        assert obj.built and obj.instance
        self.objects.calls[obj.name] = obj.arrived
        if hook in obj.built.handle._methods:
            self.steps.step(obj, "client", hook, [Client(member, obj.instance._melee_storage), *args])

    def report(self, member: Member, message: str | bytes | None, then: Callable[[], None] | None = None) -> None:
        """Has a client's object hear of its message, or with None of its leaving."""
        room = member.room
        with self.rooms.lock:
            room.events.append((member, message, then))
            was_served, room.is_served = room.is_served, True
        if not was_served:
            self.broadcaster.defer(functools.partial(self._serve, room))

    def _serve(self, room: Room) -> None:
        """Handles a room's events for 2 ms, so that their sends share one sync, and then lets other work go first."""
        until = time.monotonic() + 0.002
        while not self.host.closed:
            with self.rooms.lock:
                room.is_served = bool(room.events)
                event = room.events.popleft() if room.events and time.monotonic() < until else None
                if not room.is_served:
                    return
            if event is None:
                return self.broadcaster.defer(functools.partial(self._serve, room))
            if not self._handle(*event):
                return

    def _handle(self, member: Member, message: str | bytes | None, then: Callable[[], None] | None) -> bool:
        """Handles one event, and says whether this thread is to go on. After a failure, a new task takes the room."""
        succeeded: list[bool] = []

        def finish(error: BaseException | None) -> None:
            if error is None:
                succeeded.append(True)
            else:
                self._fail(member, "on_disconnect" if message is None else "on_message", error)
            if then:
                then()
            if not succeeded:
                self.broadcaster.defer(functools.partial(self._serve, member.room))

        # Nobody waits for a disconnect, and nobody would try it again, so it waits for its turn as a timer does.
        timeout = None if message is None else self.timeout
        run_leased(self.host, timeout, functools.partial(self._hear, member, message), finish)
        return bool(succeeded)

    def _hear(self, member: Member, message: str | bytes | None) -> None:
        room, hook, store = member.room, "on_disconnect" if message is None else "on_message", self.objects.store
        if message is None:
            self.rooms.remove(room.number, [member.stream])
            self.objects.feeds.invalidate(room.name)  # a watched method may list the clients
        self.objects.recover()
        while found := store.run("SELECT name, class FROM objects WHERE number = ?", room.number):
            [(room.name, class_name)] = found
            built = self.host.program.classes.get(class_name)
            if built and hook not in built.handle._methods:
                return
            with Visit(self.objects, room.name) as obj:
                self.steps.catch_up(obj)
                if obj.number == room.number:  # or it was destroyed or renamed before the visit began
                    return self._tell(obj, member, message)

    def _tell(self, obj: LoadedObject, member: Member, message: str | bytes | None) -> None:
        """A message that the object cannot take raises, which closes its sender. A disconnect waits for a resume."""
        if message is not None:
            if member.stream in member.room.members:
                self.steps.admit(obj, create=False)
                self._run_hook(obj, "on_message", member, message)
        elif not self.steps.is_orphan(obj):
            try:
                self.steps.admit(obj, create=False)
            except Suspended:
                return self._departed.setdefault(member.room.number, []).append(member)
            self._run_hook(obj, "on_disconnect", member)

    def report_departed(self, obj: LoadedObject) -> None:
        """Tells an object that has been resumed of the clients that left meanwhile."""
        for member in self._departed.pop(obj.number, ()):
            self.report(member, None)

    def _fail(self, member: Member, hook: str, error: BaseException) -> None:
        if self.host.closed:  # the stop closes every client, with its own code
            return
        if isinstance(error, Reject):
            reason = reason_of(error)
            how = Close(1008, reason if isinstance(reason, str) else dumps(reason))
        else:
            how = Close(1011, "The server could not handle the message.")
            log_failure(error, f"{member.room.name} -> {hook} failed")
        self.rooms.remove(member.room.number, [member.stream])
        # The close waits for the disk, since its reason may reveal data that the step read and that is not yet synced.
        wal = self.objects.store.wal
        self.broadcaster.send([([member.stream], how)], wal, wal.commits if wal else 0)


# ==== src/melee/_worker/read_model.py =================================================================================
# Answers questions across a class from the store. It loads an object only if older code made its stored projection.


class _Listed(NamedTuple):
    id: str
    created_at: float
    last_call_at: float | None
    timer_at: float | None
    status: str
    projection: str | None
    shape: str
    number: int


class _Query:
    """A question to the read model, as SQL over the store. Each shape of question gets its own index."""

    # A missing field counts as minus infinity, so that it sorts first and compares like any value. A value is bound
    # as JSON and read as the stored ones are, since not every string of JSON (a lone surrogate) is one of UTF-8.
    _VALUE = "coalesce(? ->> '$', -1e999)"

    def __init__(self, class_name: str, indexed: Sequence[str], where: AnyDict | None, order_by: str | None) -> None:
        if not isinstance(where, dict | None) or not isinstance(order_by, str | None):
            raise BadInput('where= takes a dict, as in {"status": "Riding"}, and order_by= the name of one field.')
        self.class_name, self.indexed = class_name, indexed
        self.everything = f"class = '{class_name}'"
        self.terms, self.params = [self.everything], list[Any]()
        for name, wanted in (where or {}).items():
            self._restrict(self._field(name), wanted)
        self.descending = (order_by or "").startswith("-")
        order = (order_by or "").removeprefix("-")
        self.ordered = ordered = [] if order in ("", "created_at") and order not in indexed else [order]
        self.order = [*map(self._field, ordered), "created_at", "number"]
        self.order_by = ", ".join(column + " DESC" * self.descending for column in self.order)
        equal = sorted(name for name, wanted in (where or {}).items() if not isinstance(wanted, dict))
        self.fields = list(dict.fromkeys(equal + ordered)) or list(where or ())[:1]
        self._sorts_range = bool(self.fields) and not equal and not ordered  # its index is not in the order asked for

    def _field(self, name: str) -> str:
        if name not in self.indexed:
            raise Error(
                f"{self.class_name} has no index on a projection's field {name!r}. "
                f"Name it on the method that gives it: @melee.projection(index={(*self.indexed, name)!r})."
            )
        return f"coalesce(projection ->> '$.{dumps(name)}', -1e999)"

    def _restrict(self, column: str, wanted: Any) -> None:
        if isinstance(wanted, dict):
            if not wanted or not set(wanted) <= {"<", "<=", ">", ">="}:
                raise Error(f'A range is a dict with "<", "<=", ">" or ">=" as its keys, not {wanted!r}.')
            self.terms += [f"{column} {comparison} {self._VALUE}" for comparison in wanted]
            values = list(wanted.values())
            # SQLite puts all numbers below all text, and a range is of one kind or the other.
            is_text = isinstance(values[0], str)
            self.terms += [f"{column} >= ''"] if is_text else [f"{column} > -1e999", f"{column} < ''"]
        else:
            values = wanted if isinstance(wanted, list) else [wanted]
            self.terms.append(f"{column} IN ({', '.join([self._VALUE] * len(values))})")
        if any(isinstance(value, list | dict) for value in values):
            raise Error(f"A field is compared with strings, numbers, booleans or None, not {wanted!r}.")
        self.params += map(encode_value, values)

    def _source(self, store: StoreView) -> str:
        if not self.fields:
            return "objects INDEXED BY objects_by_age"
        return f"objects {store.indexed_by(', '.join([*map(self._field, self.fields), 'created_at']), self.everything)}"

    def _source_of_page(self, store: StoreView) -> str:
        """A narrow range is read whole and sorted. For a wide one each page would repeat that, so it goes by age."""
        matches = f"SELECT 1 FROM {self._source(store)} WHERE {' AND '.join(self.terms)}"
        if not self._sorts_range or not store.scan(f"{matches} LIMIT 1 OFFSET 1000", *self.params):
            return self._source(store)
        return f"objects {store.indexed_by(f'created_at, number, {self._field(self.fields[0])}', self.everything)}"

    def count(self, store: StoreView) -> int:
        sql = f"SELECT count(*) FROM {self._source(store)} WHERE {' AND '.join(self.terms)}"
        return int(store.scan(sql, *self.params)[0][0])

    def page(self, store: StoreView, limit: int | None, cursor: str | None) -> tuple[list[_Listed], str | None]:
        """Some rows, and the cursor to those that follow."""
        if limit is not None and (type(limit) is not int or not 0 <= limit < 2**62):
            raise BadInput(f"limit= is a number of rows, not {limit!r}.")
        terms, params, key = self.terms, self.params, ", ".join(self.order)
        if cursor is not None:
            after, sign = self._read_cursor(cursor), "<" if self.descending else ">"
            marks = ", ".join([self._VALUE] * len(after))
            terms = [*terms, f"{self.order[0]} {sign}= {self._VALUE}", f"({key}) {sign} ({marks})"]
            params = [*params, after[0], *after]
        source = self._source(store) if limit is None else self._source_of_page(store)
        chosen = f"SELECT number FROM {source} WHERE {' AND '.join(terms)} ORDER BY {self.order_by} LIMIT ?"
        columns = f"id, created_at, last_call_at, {TIMER_AT}, {STATUS}, projection, shape, number"
        sql = f"SELECT {columns} FROM objects WHERE number IN ({chosen}) ORDER BY {self.order_by}"
        rows = list(map(_Listed._make, store.scan(sql, *params, -1 if limit is None else limit + 1)))
        if not limit or len(rows) <= limit:
            return rows[:limit], None
        row = rows[limit - 1]
        ordered_by = map(json.loads(row.projection or "{}").get, self.ordered)
        last = [digest(self.order_by)[:8], *ordered_by, row.created_at, row.number]
        return rows[:limit], base64.urlsafe_b64encode(json.dumps(last).encode()).decode()

    def _read_cursor(self, cursor: str) -> list[Any]:
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            check, *after = json.loads(base64.urlsafe_b64decode(cursor))
            if check == digest(self.order_by)[:8] and len(after) == len(self.order):
                return list(map(dumps, after))
        raise BadInput("That is not a cursor of this query. Pass the .cursor of the page before.")


@seen_by_users
class Reloaded(Error):
    """The code changed during a rebuild, which must start again."""

    def __str__(self) -> str:
        return "The app was reloaded while its projections were being rebuilt. Try again."


class ReadModel:
    """Answers `list`, `count` and `read` for one class, and never from a projection of other code."""

    def __init__(self, steps: Steps, class_name: str) -> None:
        self.steps, self.store, self.class_name = steps, steps.store, class_name
        self.built: BuiltClass = steps.host.program.class_named(class_name)

    def answer(
        self,
        id: str | None = None,
        count: bool = False,
        where: AnyDict | None = None,
        order_by: str | None = None,
        limit: int | None = None,
        cursor: str | None = None,
    ) -> Any:
        query = _Query(self.class_name, self.built.index, where, order_by)
        if id is not None:
            return self._read(id)
        if query.fields:
            self._refuse_if_failed(self.freshen())
        if count:
            return query.count(self.store)
        self.steps.objects.store_calls()
        rows, following = query.page(self.store, limit, cursor)
        if self.built.shape and (stale := [row.id for row in rows if row.shape != self.built.shape]):
            self.rebuild(stale)  # the order does not depend on them, so only this page's are waited for
            rows, following = query.page(self.store, limit, cursor)
        return {"rows": list(map(self._row, rows)), "cursor": following}

    def _row(self, row: _Listed) -> AnyDict:
        view = json.loads(row.projection) if row.projection and row.shape == self.built.shape else None
        if self.store.damage and row.status == "ok" and f"{self.class_name}/{row.id}" in self.store.damage:
            row = row._replace(status="failing")
        return dict(zip(_Listed._fields, row[:5], strict=False), projection=view)

    def _read(self, id: str) -> Any:
        if self.built.projection is None:
            raise Error(
                f"{self.class_name} has no projection. Mark a method that returns a dict with @melee.projection."
            )
        sql, name = "SELECT projection, shape FROM objects WHERE name = ?", f"{self.class_name}/{id}"
        rows = self.store.run(sql, name)
        if rows and rows[0][1] != self.built.shape:
            self._refuse_if_failed(self.rebuild([id]))
            rows = self.store.run(sql, name)
        return json.loads(rows[0][0]) if rows and rows[0][0] else None

    def freshen(self) -> list[AnyDict]:
        """Rebuilds every stale projection, and gives those that failed."""
        if not self.built.shape:
            return []
        mine = f"class = '{self.class_name}'"
        ids = f"SELECT number, id FROM objects {self.store.indexed_by('shape', mine)} WHERE {mine}"
        stale = self.store.scan(f"{ids} AND shape < ?1 UNION ALL {ids} AND shape > ?1", self.built.shape)
        return self.rebuild([id for _, id in sorted(stale)])

    def _refuse_if_failed(self, failed: list[AnyDict]) -> None:
        if failed:
            raise Outage(
                "StaleProjection",
                f"The projection of {self.class_name}/{failed[0]['id']} could not be rebuilt. Mend the cause, "
                f"then run `melee reindex {self.class_name}`.\n{failed[0]['cause']}",
            )

    def rebuild(self, ids: Iterable[str], *, even_fresh: bool = False) -> list[AnyDict]:
        """Stores these objects' projections again, and gives those that failed."""
        steps, failed = self.steps, []
        for id in ids:
            if steps.host.program.classes.get(self.class_name) is not self.built:
                raise Reloaded
            try:
                with Visit(steps.objects, f"{self.class_name}/{id}") as obj:
                    if obj.number is None or not (even_fresh or obj.shape != self.built.shape):
                        continue
                    if self.built.projection:
                        steps.reproject(obj)
                    else:
                        steps.objects.open_file(obj)  # there is nothing to store, but a wrong file is reported
            except BaseException as error:
                if is_ctrl_c(error) or steps.host.closed or (this_thread.lease and this_thread.lease.cut):
                    raise
                failed.append({"class": self.class_name, "id": id, "cause": explain_error(error)})
        return failed


# ==== src/melee/_worker/worker.py =====================================================================================
# The worker, which is the host that runs objects in this process.
#
# What a handle talks to, and what a program is installed in. It is handed its clock, and knows nothing of HTTP or
# of Trio.


def waiting_consumers(cursors: Iterable[tuple[str, str]], program: Program) -> dict[str, str]:
    """The new consumers whose topic has the cursor of a removed one, so that they may be renames. Maps new to old."""
    stored, declared = set(cursors), {(name, topic) for name, (topic, _) in program.consumers.items()}
    gone = {topic: name for name, topic in sorted(stored - declared)}
    return {name: gone[topic] for name, topic in sorted(declared - stored) if topic in gone}


def enrol_consumers(run: Callable[..., list[Any]], program: Program) -> dict[str, str]:
    """Gives each new consumer a cursor at the start of the log, except those that must wait, which it names."""
    waiting = waiting_consumers(run("SELECT name, topic FROM _melee_cursors"), program)
    for name, (topic, _) in program.consumers.items():
        if name not in waiting:
            run("INSERT OR IGNORE INTO _melee_cursors VALUES (?, ?, 0, NULL)", name, topic)
    return waiting


def why_waiting(topic: str, gone: str) -> str:
    return (
        f"It is new and {gone} is gone, so it may be a rename. To go on where {gone} stopped, mark it "
        f"@app.consumer({dumps(topic)}, name={dumps(gone)}). To start from the oldest entry, "
        f"type: melee forget {shlex.quote(gone)}"
    )


class Worker(Host):
    """The host that runs objects in this process. On a snapshot, it serves the dry run of `melee check`."""

    program: Program

    def __init__(self, store: StoreView, program: Program, clock: Callable[[], float] | None = None) -> None:
        super().__init__(clock)
        self.folder, self.program, self.agenda = store.folder, program, Agenda()
        self.objects = LoadedObjects(self, store, self.agenda)
        self.steps = Steps(self, self.objects)
        self.clients = Clients(self.steps)
        self.app_db = AppDatabase(self, store.folder, store if isinstance(store, Store) else None)
        self.app_db.schema = program.schema

    def explain(self, failed: MigrationFailed) -> Fault:
        """Adds the way back, if `melee dev` took a backup before the migration ran."""
        backup_folder, root = BackupFolder(self.folder), self.program.app.root
        if (name := self.objects.store.settings().get(failed.applied or "")) not in backup_folder.names():
            return failed.fault
        is_usual = self.folder.path == os.path.join(root or os.getcwd(), ".melee")
        command = shlex.join(["melee", "restore", backup_folder / name, *["--data", self.folder.path] * (not is_usual)])
        way_back = f"To go back to the data as it was before that ran, type: {command}"
        return failed.fault._replace(message=f"{failed.fault.message} {way_back}")

    def call(self, name: str, method: str, args: list[Any], create: bool) -> Any:
        with Interruptible(self), Visit(self.objects, name, answers=True) as obj:
            self.steps.catch_up(obj)
            self.steps.admit(obj, create)
            self.objects.calls[name] = obj.arrived
            return self._answer(obj, method, args)

    def _answer(self, obj: LoadedObject, method: str, args: list[Any]) -> Any:
        try:
            return self.steps.step(obj, "call", method, args)
        except BaseException as error:
            raise as_remote(error)  # noqa: B904 (its cause is set)

    def send(self, name: str, message: AnyDict) -> AnyDict:
        """Applies a message of `melee.send`, unless its receipt says that it has been."""
        receipt = dumps([message["sender"], message["request_id"]])
        call = json.dumps([message["method"], message["args"]], sort_keys=True)
        if len(call) > MAX_VALUE // 2:
            encode_value(message)  # which refuses one past the limit
        fingerprint = hashlib.blake2b(call.encode(), digest_size=16).hexdigest()
        with Interruptible(self), Visit(self.objects, name, answers=True) as obj:
            if stuck := self.steps.catch_up(obj):
                raise stuck
            sql = "SELECT fingerprint, reply FROM receipts WHERE (object, key) = (?, ?)"
            for earlier, reply in self.objects.store.run(sql, obj.name, receipt):
                return dict(json.loads(reply)) if earlier == fingerprint else {"status": "Reused"}
            body = message | {"receipt": receipt, "fingerprint": fingerprint}
            return self.steps.deliver(obj, Job(None, obj.name, "own", "message", AT_ONCE, body=body))

    def query(self, class_name: str, question: AnyDict) -> Any:
        while True:
            with Interruptible(self), contextlib.suppress(Reloaded), self.objects.reading():
                return ReadModel(self.steps, class_name).answer(**question)

    def watch(self, name: str, method: str, args: list[Any], create: bool, view: str | None = None) -> Feed:
        """The feed of a method's result, up to date. It lasts for as long as someone holds it."""
        with Visit(self.objects, name) as obj:
            self.steps.catch_up(obj)
            self.steps.admit(obj, create)
            feed = self.objects.feeds.feed(name, method, args, view)
            feed.stale |= self.now() > feed.at + 1  # it may depend on the time
        try:
            self.refresh(feed)
        except Exception as error:
            if view is None or isinstance(error, NotFound | Outage):
                raise
            self.agenda.plan(Task("feed", feed), 0)  # the page is open already, and hears of it from its feed
        return feed

    def subscribe(self, viewer: Stream, name: str, method: str, args: list[Any], create: bool) -> None:
        with Interruptible(self), contextlib.nullcontext() if this_thread.lease else Lease(self):
            self.watch(name, method, args, create).add(viewer)
            self.objects.broadcaster.add(viewer)

    def refresh(self, feed: Feed) -> None:
        with Visit(self.objects, feed.name) as obj:
            if feed.stale and not feed.ended:
                try:
                    feed.stale = False  # first, since a reload may set it again meanwhile, without the turn
                    feed.show(Outgoing(self._evaluate(obj, feed)), obj.wal, obj.last_seen())
                except BaseException as error:
                    feed.stale = True
                    feed.show(Outgoing(dumps(explain_error(error)), "failed"), obj.wal, obj.last_seen())
                    raise
                feed.at = self.now()

    def _evaluate(self, obj: LoadedObject, feed: Feed) -> str:
        self.steps.admit(obj, create=False)
        was_refreshing, obj.lease.is_refreshing = obj.lease.is_refreshing, True
        try:
            result = self._answer(obj, feed.method, cross_each(feed.args))
        finally:
            obj.lease.is_refreshing = was_refreshing
        if feed.view and result is not None:
            result = self.program.views.render(feed.view, result, f"{obj.turn.class_name}.{feed.method}")
        return dumps(result)


# ==== src/melee/_worker/owner.py ======================================================================================
# The worker of a data folder that this process owns: how it starts, takes a program, and stops.
#
# It holds the folder's lock from its start to its close, and through a restore.


class _DataClock:
    """The real time, and however far `melee dev` has moved it. That is stored with the data, as a commit."""

    is_running = True

    def __init__(self, store: Store) -> None:
        self._store, self.ahead = store, float(store.settings().get("ahead", 0))

    def now(self) -> float:
        return (python_clocks.real or time.time)() + self.ahead  # a call asks several times, so this is inlined

    def move_to(self, moment: float) -> None:
        if (gap := moment - self.now()) > 0:
            self._store.put_settings({"ahead": self.ahead + gap})
            self.ahead += gap
            python_clocks.update()

    def return_to_real_time(self) -> None:
        if not self.ahead:
            raise BadInput("The clock has not been moved, so there is nothing to rewind.", 409)
        self._store.change("DELETE FROM settings WHERE key IN ('ahead', 'rewind')")
        self._store.sync()
        self.ahead = 0


def refuse_ahead(path: str, ahead: float, *, is_backup: bool = False) -> None:
    if ahead:
        cause = f"The clock of {path} is {span_text(ahead)} ahead, and only `melee dev` runs on a moved clock."
        ways_out = (
            "Go back to the real time and to the data of then with `melee rewind`, "
            "or to the real time alone with `melee rewind --keep-data`."
        )
        if is_backup:
            ways_out = f"First give it the real time with `melee rewind --keep-data --data {shlex.quote(path)}`."
        raise BadInput(f"{cause} {ways_out}", 409)


class Driver:
    """What runs a worker's agenda: a server or a sandbox. A command's worker has only this."""

    def has_stale_code(self) -> bool:
        """Whether the code on disk was refused, so that the running code's migrations must not be applied again."""
        return False

    def replace_worker(self, change: Callable[[], None]) -> None:
        """Closes the worker, has its files changed, and goes on with a new one."""
        raise BadInput("A command cannot restore the data that it is using.", 409)

    def advance_data_clock(self, when: str | float, end: float | None, real_seconds: float) -> AnyDict:
        """Under `melee dev`, moves the clock for up to some real seconds."""
        raise BadInput("Only a running `melee dev` can move its clock. In a test, use sandbox.advance.", 409)

    def return_to_real_time(self, worker: Owner) -> None:
        """Sets the data's clock back. The agenda notices that, and so does the next start."""
        worker.clock.return_to_real_time()
        worker.share_clock(worker.program)


class Owner(Worker):
    """The worker of a data folder that this process owns. A server, a sandbox and a command all `start` one."""

    driver = Driver()

    def __init__(self, store: Store, program: Program, clock: Callable[[], float] | None, may_be_ahead: bool) -> None:
        self.clock, self._own_clock, self.may_be_ahead = _DataClock(store), clock, may_be_ahead
        super().__init__(store, program, clock or self.clock.now)
        self.store, self.run_id = store, os.urandom(8).hex()
        self.checkpointer, self.survey = Checkpointer(store), Survey(store)
        self.backups = Backups(store, self.checkpointer)
        self.resets = 0
        self.on_fork: Callable[[], None] = lambda: None
        for job in self.steps.suspects.on_last_trial:  # so that it is the first task
            self.agenda.plan(Task(job.queue, job.seq if job.kind == "operation" else job.object), 0)

    @classmethod
    def start(
        cls,
        folder: Folder,
        program: Program,
        role: str,
        clock: Callable[[], float] | None = None,
        *,
        timeout: float = 10.0,
        install: bool = True,
        may_be_ahead: bool = False,
        is_dev: bool = False,
    ) -> Self:
        """Claims the folder and opens its store. Without `install`, nothing is migrated or renamed."""
        with contextlib.ExitStack() as undo:
            folder.claim(role, timeout)
            undo.callback(folder.release)
            worker = cls._open(folder, program, clock, may_be_ahead or is_dev)
            undo.callback(worker.close, clean=False)
            if is_dev:
                worker.develop()
            if install:
                with Interruptible(worker):
                    worker.install(program)
            undo.pop_all()
        return worker

    @classmethod
    def _open(cls, folder: Folder, program: Program, clock: Callable[[], float] | None, may_be_ahead: bool) -> Self:
        Restore(folder).finish()
        with contextlib.ExitStack() as undo:
            worker = cls(undo.enter_context(contextlib.closing(open_store(folder))), program, clock, may_be_ahead)
            refuse_ahead(folder.path, 0 if may_be_ahead else worker.clock.ahead)
            undo.pop_all()
        return worker

    def spare_caller(self) -> Lease:
        """Takes this thread's lease out, so that `stop` does not cut off the request that asked for it."""
        self.leases.discard(lease := this_thread.lease or Lease(self))
        return lease

    def successor(self) -> Self:
        """A worker on the same folder, once this one has been closed. It has yet to be given a program."""
        return self._open(self.folder, blank_program(), self._own_clock, self.may_be_ahead)

    def is_off_real_time(self) -> bool:
        return bool(self._own_clock or self.clock.ahead)

    def share_clock(self, program: Program, *, is_moving: bool = False) -> None:
        """Has Python's own clocks, and the processes that are connected, follow the data's clock."""
        if self._own_clock is None and self.may_be_ahead:
            if self.clock.ahead or is_moving:
                move_python_clocks(program, self.clock)
            else:
                python_clocks.leave(self.clock)
            self.folder.announce(ahead=self.clock.ahead)

    def develop(self) -> None:
        """Does what only `melee dev` does: it keeps a timeline, and takes a backup before a migration."""
        self.keep_timeline()
        self.before_migration = self.backups.protect
        self.share_clock(blank_program())

    def keep_timeline(self) -> None:
        self.steps.timeline = Timeline()
        self.objects.on_job = self.steps.timeline.on_job
        self.objects.unload()

    def install(self, program: Program) -> None:
        """Switches to a program. Running steps end on the old one."""
        self.share_clock(program)
        self.backups.forget(self.backups.unused.__contains__)
        self._prepare_shared(program)
        self.checkpointer.move_files()  # an earlier rename may have been cut short
        with self.store.lock:  # so that no commit comes between a rename and the code that knows of it
            for old, new in program.app.renames.items():
                for name in self.objects.rename(self.store, old, new):
                    logger.warning("%s stays orphaned, because %s exists too.", name, program.current_name(name))
            self.program, self.store.current_name = program, program.current_name
        self.checkpointer.move_files()
        tasks = [Task("plan"), Task("clock")]
        # A failing timer deserves a try under new code.
        tasks += [Task("retry", seq) for (seq,) in self.store.scan(f"SELECT seq FROM {FAILING_TIMERS}")]
        tasks += [Task("projections", name) for name, built in program.classes.items() if built.projection]
        for task in tasks:
            self.agenda.plan(task, 0)
        self.refresh_feeds()

    def refresh_feeds(self) -> None:
        for name in {feed.name for feed in self.objects.feeds.all()}:
            self.objects.feeds.invalidate(name)

    def _prepare_shared(self, program: Program) -> None:
        """Migrates app.db, so that a fault shows now, and gives each consumer a cursor."""
        app_db, before = self.app_db, self.app_db.schema
        if program.schema != before:
            app_db.schema = program.schema
        is_needed = program.consumers or (program.schema.migrations and self.folder.durable)
        if is_needed or (program.schema.folder and app_db.exists()):
            try:
                with app_db.transaction() as transaction:
                    transaction.start()
                    waiting = enrol_consumers(transaction.run, program)
            except BaseException:
                app_db.schema = before
                raise
            for name, gone in waiting.items():
                logger.warning("The consumer %s waits. %s", name, why_waiting(program.consumers[name][0], gone))

    def tidy(self) -> None:
        """The server calls this every second."""
        self.objects.unload(used_before=time.monotonic() - IDLE_SECONDS)
        with contextlib.suppress(Outage):  # the store's next user hears of it
            self.objects.recover()
            self.objects.store_calls()
            self.survey.look(FILES_EACH_SECOND)
        if self.app_db.needs_stamp():  # another process may have made it
            self.app_db.renew_stamp_if_free()

    def cut(self, lease: Lease) -> None:
        """Takes back all that a lease holds, once its `cut` is set. What it was doing is never committed."""
        assert lease.cut
        lease.stop_waiting()
        transactions, turns = lease.transactions[:], lease.turns[:]
        # A job that passes its own deadline counts as having raised. A request's deadline or a stop is not its fault.
        job = transactions[0].job if transactions and not lease.is_request and not self.closed else None
        with Lease(self) as new_holder:
            for transaction in transactions:
                if isinstance(transaction, AppTransaction) and transaction.seize(new_holder):
                    transaction.app_db.give_up(new_holder)
            for turn in reversed(turns):
                if isinstance(turn, ObjectTurn) and turn.table.fence(turn, lease, new_holder):
                    try:
                        if job and turn is turns[0]:
                            self._fail_overdue(self.objects.load(turn, new_holder), job, RemoteError(*lease.cut))
                    except Outage as outage:
                        logger.error("%s", outage)
                    finally:
                        turn.release(new_holder)
        if lease.on_cut:
            lease.on_cut(Outage(*lease.cut))

    def _fail_overdue(self, obj: LoadedObject, job: Job, error: Error) -> None:
        obj.is_stale = True  # it was loaded outside a `Visit`, so nothing else would clean it up
        if obj.number is not None:
            self.steps.handle_failure(obj, job, error)

    def mend_interrupt(self) -> None:
        """Also plans anew from the store, since the Ctrl-C may have come between a commit and the planning after it."""
        super().mend_interrupt()
        self.objects.mend_interrupt()
        self.app_db.mend_interrupt()
        self.agenda.mend_interrupt()
        self.agenda.plan(Task("plan"), 0)

    def close(self, *, clean: bool = True) -> None:
        """Stops, and frees the folder. Unless it is `clean`, files are left as a dead process leaves them."""
        unregister_host(self)
        try:
            self.stop(clean=clean)
        finally:
            self.folder.release()

    def stop(self, why: str = "The worker has stopped.", *, clean: bool = True, code: int = 1001) -> None:
        if self.closed:
            return
        self.closed = why
        self.steps.suspects.close()
        with contextlib.ExitStack() as rest:  # a Ctrl-C in a long checkpoint must still close the files
            rest.callback(python_clocks.leave, self.clock)
            rest.callback(self.store.close, clean=clean)
            rest.callback(self.app_db.close, clean=clean)
            for lease in list(self.leases):
                lease.cut = lease.cut or ("WorkerError", self.closed)
                self.cut(lease)
            self.objects.unload()
            if clean:
                with contextlib.suppress(Outage):
                    self.store.sync()  # for the answers that are waiting
                    self.objects.store_calls()
            self.objects.broadcaster.close(Close(code, why))
            self.checkpointer.close(clean=clean)

    def forked(self) -> None:
        self.closed = (
            "This process is a fork of the one that opened the app, which still owns the objects. "
            "Run `melee worker`, and use app.connect() in the processes that fork."
        )
        for lease in self.leases:
            lease.cut = ("WorkerError", self.closed)
        never_free(self)
        self.leases, self.replacement = set(), None
        self.steps.suspects.close(is_owner=False)
        self.store.forked(self.closed)
        self.app_db.forked(from_host=True)
        self.folder.release()
        self.on_fork()


# ==== src/melee/_worker/advancing.py ==================================================================================
# Advances the clock.
#
# The loop that runs an app through a stretch of time, from one due time to the next.


class _MovableClock(Clock, Protocol):
    def move_to(self, moment: float) -> None: ...


class _LivelockGuard:
    """Detects a livelock: jobs that keep making new jobs for the same instant, so that time could never pass."""

    _MOST_FIRINGS, _MOST_RUNS = 10_000, 120_000  # of one timer, and of one object's jobs of a kind

    def __init__(self, store: Store) -> None:
        self._newest = next(store.serial)  # of the jobs that were stored before
        self._runs: dict[tuple[str | None, ...], int] = {}

    def count(self, event: Event) -> None:
        if event.kind == "consumer" or (event.job and (event.job.seq or 0) < self._newest):
            return
        is_endless = self._tally(event.name, event.kind) > self._MOST_RUNS
        if event.job and event.kind == "timer":
            is_endless |= self._tally(event.name, event.kind, event.job.key) > self._MOST_FIRINGS
        if is_endless:
            what = "re-arms its timer" if event.kind == "timer" else f"runs {event.method}"
            raise Error(f"{event.name} {what} for ever at one instant, so time cannot advance. Give it a delay.")

    def _tally(self, *which: str | None) -> int:
        count = self._runs[which] = self._runs.get(which, 0) + 1
        return count


def advance_clock(
    worker: Owner,
    clock: _MovableClock,
    end: float,
    run: Callable[[Task], None],
    hear: Callable[[Event], None],
    pause_at: float = math.inf,
) -> bool:
    """Runs all that falls due until `end`, each task at its own time, and says whether it got there.

    It stops where it is if `hear` raises, or when the monotonic clock passes `pause_at`.
    """
    agenda, events, guard = worker.agenda, deque[Event](), _LivelockGuard(worker.store)
    worker.steps.observer = events.append
    try:
        while True:
            while (task := agenda.take(min(clock.now(), end + 1e-6))) is not None:
                run(task)
                while events:
                    if not isinstance((event := events.popleft()).error, InjectedCrash):
                        hear(event)
                        guard.count(event)
                if time.monotonic() > pause_at + 2:  # it pauses between two instants if it can
                    return False
            if (due := agenda.next_due()) > end + 1e-6:  # sums of floats must not miss the end
                break
            if time.monotonic() > pause_at:
                return False
            clock.move_to(due)
            guard = _LivelockGuard(worker.store)
    finally:
        worker.steps.observer = None
    clock.move_to(max(clock.now(), end))
    return True


_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_FURTHEST = 1000 * 365 * DAY  # that the clock of `melee dev` may be ahead


def span_of(when: str | float) -> float | None:
    """The seconds that `melee advance` is given, if that is a span and not a moment."""
    part = r"([0-9]{1,15}(?:\.[0-9]+)?) ?([smhdw]) ?"
    if not isinstance(when, str):
        return when
    if not re.fullmatch(f"(?:{part})+", when):
        return None
    return sum(float(count) * _UNITS[unit] for count, unit in re.findall(part, when))


def advance_destination(when: str | float, now: float) -> float:
    """The moment that `melee advance` is given: as a span such as 1h30m, in seconds, or as an ISO time."""
    if (span := span_of(when)) is not None:
        moment = now + span
    else:
        try:
            moment = datetime.fromisoformat(str(when)).timestamp()
        except (ValueError, OverflowError):
            forms = "a span such as 90s, 10m, 3h, 2d or 1w, an ISO time such as 2031-01-31T09:00, or next"
            raise BadInput(f"advance goes forward by {forms}, and {str(when)[:60]!r} is none of these.") from None
    if not moment >= now:
        raise BadInput(f"{when} is in the past, as it is now {time_text(now)}. To go back, use `melee rewind`.")
    if moment > python_clocks.real_time() + _FURTHEST:
        raise BadInput(f"{when} would put the clock more than 1,000 years ahead.")
    return moment


def clock_text(now: float, ahead: float) -> str:
    return f"The clock says {time_text(now)}, and is {span_text(ahead)} ahead. `melee rewind` goes back."


# ==== src/melee/_worker/consumers.py ==================================================================================
# Gives each consumer the log's entries. Its writes and its cursor commit together in app.db, which makes each entry
# count once. It may tell the world of an entry, so it gets only those that are on disk.


class _Batch:
    """Gives a consumer entries for a few milliseconds, in one transaction with its cursor."""

    def __init__(self, worker: Owner, name: str, topic: str, entries: deque[tuple[int, Entry]]) -> None:
        self._store, self._app_db, self._steps = worker.store, worker.app_db, worker.steps
        self._name, self._topic, self._entries, self._agenda = name, topic, entries, worker.agenda
        self._position: int | None = None  # of the last entry that it has taken
        self._saved = False  # whether the earlier entries' writes lie under a savepoint

    def feed(self, function: Callable[[Entry], Any]) -> None:
        failure, until, entries = None, time.monotonic() + 0.02, self._entries
        with self._app_db.transaction() as self._transaction:
            while entries and not failure and (self._position is None or time.monotonic() < until):
                failure = self._give(function, *entries.popleft())
                if self._agenda.is_halted:
                    entries.clear()
            inject_fault = self._steps.inject_fault
            if inject_fault and not failure and inject_fault(f"consumer {self._name} was cut short, and run again"):
                raise InjectedCrash
            self._move_cursor()
        if failure:
            raise failure

    def _give(self, function: Callable[[Entry], Any], position: int, entry: Entry) -> BaseException | None:
        transaction, lease = self._transaction, self._transaction.lease
        self._saved, lease.deadline = transaction.started, time.monotonic() + STEP_SECONDS
        if self._saved:
            transaction.use(transaction.save)
            lease.before_visit = self._hand_back
        try:
            with self._steps.observed("consumer", self._name, self._topic, None, [entry]):
                function(entry)
            if self._saved:
                transaction.run("RELEASE _melee_savepoint")
        except BaseException as error:
            if is_ctrl_c(error):
                raise
            if transaction.started:
                transaction.use(transaction.restore if self._saved else transaction.restart)
            return error
        finally:
            lease.deadline = math.inf
        self._position = position
        return None

    def _move_cursor(self) -> None:
        if self._position is not None:
            sql = "REPLACE INTO _melee_cursors VALUES (?, ?, ?, NULL)"
            self._transaction.run(sql, self._name, self._topic, self._position)
            if not self._store.run("SELECT 1 FROM log WHERE position = ?", self._position):
                self._transaction.use(self._transaction.restart)  # a reset has deleted these entries
                self._entries.clear()

    def _hand_back(self) -> None:
        """Commits the earlier entries and frees app.db before a call, since holding it could make a false cycle."""
        transaction = self._transaction
        self._move_cursor()
        transaction.use(transaction.commit)
        self._saved = False
        self._app_db.give_up(transaction.lease)


class Consumers:
    """Feeds the log to the consumers. The agenda runs one task for each at a time, which guards its `_singly`."""

    def __init__(self, worker: Owner, batch: int) -> None:
        self.worker, self._batch = worker, batch
        self._singly: dict[str, int] = {}  # how many entries a consumer is to get one by one, after a batch failed

    def consume(self, name: str) -> None:
        worker, program = self.worker, self.worker.program
        if name not in program.consumers or not (entries := self._unread(name, program)):
            return
        (topic, function), count = program.consumers[name], len(entries)
        try:
            with contextlib.suppress(InjectedCrash):
                while entries:
                    _Batch(worker, name, topic, entries).feed(function)
            self._singly[name] = max(0, self._singly.get(name, 0) - 1)
        except BaseException as error:
            self._singly[name] = max(self._singly.get(name, 0), count)  # a failed commit names no entry
            with contextlib.suppress(Outage):
                sql = "INSERT INTO _melee_cursors VALUES (?2, ?3, 0, ?1) ON CONFLICT DO UPDATE SET cause = ?1"
                worker.app_db.run(sql, explain_error(error), name, topic)
            raise
        finally:
            worker.objects.sweeps.plan(worker.now())
        worker.agenda.plan(Task("consumer", name), 0)

    def _unread(self, name: str, program: Program) -> deque[tuple[int, Entry]]:
        """The next entries, up to a few megabytes. They are on disk, since a consumer may tell the world of them."""
        store, topic, entries, size = self.worker.store, program.consumers[name][0], deque[tuple[int, Entry]](), 0
        with self.worker.app_db.transaction() as transaction:
            if name in enrol_consumers(transaction.run, program):
                return entries
            sql = "SELECT position FROM _melee_cursors WHERE (name, topic) = (?, ?)"
            [(place,)] = transaction.run(sql, name, topic)
        sql = "SELECT position, publisher, at, value FROM log WHERE topic = ? AND position > ?"
        limit = 1 if self._singly.get(name) else self._batch
        with store.snapshot() as snapshot:
            rows = snapshot.db.stream(f"{sql} ORDER BY position LIMIT ?", topic, place, limit)
            for position, publisher, at, value in rows:
                class_name, _, id = publisher.partition("/")
                entries.append((position, Entry(topic, json.loads(value), class_name, id, at)))
                if (size := size + len(value)) > 2**22:
                    break
        if entries:
            store.sync()
        return entries


# ==== src/melee/_worker/operations.py =================================================================================
# Runs what an object has asked to be done outside any step. That reaches the world, so it waits for the sync of the
# step that asked.


@seen_by_users
class Interrupted(Error):
    """Ctrl-C landed in an async operation. That is no failure of the operation, which is treated as after a crash."""


@seen_by_users
class UnfitOutcome(Defect, TypeError):
    """An operation has done its work, and returned what cannot be stored. Another try would do that work again."""


def _storable_result(operation: str, result: Any) -> Any:
    try:
        encode_value(copy := cross(result, "result"))  # which refuses one past the limit
    except (TypeError, BadInput) as error:
        raise UnfitOutcome(f"The operation {operation} has run, but its result cannot be stored: {error}") from None
    return copy


@contextlib.contextmanager
def visit_for(worker: Owner, seq: int, *, catch_up: bool = True) -> Iterator[tuple[LoadedObject | None, Job | None]]:
    """Visits the object of a stored job, and gives that job as it is then. It may be gone."""
    sql = "SELECT object FROM jobs WHERE seq = ?"
    while found := worker.store.run(sql, seq):
        with Visit(worker.objects, found[0][0]) as obj:
            if catch_up:
                worker.steps.catch_up(obj)
            job = next(iter(select_jobs(worker.store.run, "WHERE seq = ?", seq)), None)
            if job is None or job.object == obj.name:  # or it was renamed before the visit began
                yield obj, job
                return
    yield None, None


class Operations:
    """Runs operations, outside any step. A stored one is in one of these states, and each change is a commit:

    waiting  --due-->  running (the run is counted first, and "begun" is stored if it is at most once)
    running  --returns, or raises and has `failed`-->  a message to its `then` or `failed`
    running  --raises anything but Reject, with retries left-->  waiting
    running  --raises otherwise, or returns what is not JSON-->  waiting, with its object suspended on it
    begun    --the process stops-->  a message to its `then`, with UNKNOWN
    """

    def __init__(self, worker: Owner, await_: Callable[[Callable[[], Awaitable[Any]]], Any]) -> None:
        self.worker, self.steps, self._await = worker, worker.steps, await_
        self.stubs: dict[str, Callable[..., Any]] = {}
        self._lock = threading.Lock()  # for the next two
        self.running = 0
        self._waiting: deque[int] = deque()
        self._outcomes: dict[int, tuple[str, Any]] = {}  # until they are stored. Only its own task touches an entry

    def operate(self, seq: int) -> None:
        if seq not in self._outcomes:
            with self._lock:
                if self.running >= MAX_OPERATIONS:
                    return self._waiting.append(seq)
                self.running += 1
            try:
                if (job := self._begin(seq)) and seq not in self._outcomes:
                    self.worker.agenda.wake(0)  # an operation does not count against the steps that may run
                    self._run(seq, job)
            finally:
                with self._lock:
                    self.running -= 1
                    follower = self._waiting.popleft() if self._waiting else None
                if follower:
                    self.worker.agenda.plan(Task("operation", follower), 0)
        if seq in self._outcomes:
            with visit_for(self.worker, seq) as (obj, job):
                if obj and job:
                    self._complete(obj, job, *self._outcomes[seq])
                del self._outcomes[seq]
                if obj:
                    self.steps.catch_up(obj)  # now, or a call could see the key gone before `then` has run

    def _begin(self, seq: int) -> Job | None:
        """The operation's job, if it is to go ahead now."""
        worker = self.worker
        with visit_for(worker, seq, catch_up=False) as (obj, job):
            if not obj or not job or self.steps.is_orphan(obj) or (obj.suspension and job.body["run"] != worker.run_id):
                return None
            if (function := worker.program.operations.get(job.body["operation"])) is None:
                self._suspend(obj, job, Defect(f"The code has no operation named {job.body['operation']}."))
                return None
            if job.due > worker.now():
                worker.agenda.plan(Task("operation", seq), job.due)
                return None
            at_most_once, is_restored = cast(Any, function).melee_operation.at_most_once, "restored" in job.body
            if job.body["begun"] or (at_most_once and is_restored):
                self._outcomes[seq] = ("unknown", None)
                self.steps.suspects.clear(seq)
                return job
            if verdict := self.steps.suspects.verdict(job):
                self._suspend(obj, job, verdict)
                self.steps.suspects.clear(seq)
                return None
            if is_restored and worker.sandboxed and job.body["operation"] not in self.stubs:
                return None  # a test must not act on the world for real users' data
            run = {"begun": at_most_once, "run": worker.run_id}
            runs: int = job.body.get("runs") or job.body.get("failures", 0)  # format 1 counted only those
            job = job._replace(body=job.body | run | {"runs": runs + 1})
            with Commit(worker.objects, obj) as effects:
                effects.add(job)
            return job

    def _run(self, seq: int, job: Job) -> None:
        """Runs it and notes the outcome. A seed may drop the run or its outcome as a crash would, and plan it again."""
        inject_fault, title = self.steps.inject_fault, f"operation {job.body['operation']} of {job.object}"
        if not (inject_fault and job.body["begun"] and inject_fault(f"{title} never ran, and gave UNKNOWN")):
            outcome = self.steps.suspects.run(job, self._attempt, job)
            effect = "ran, and gave UNKNOWN" if job.body["begun"] else "was run again"
            if not (inject_fault and outcome[0] == "result" and inject_fault(f"{title} {effect}")):
                self._outcomes[seq] = outcome
                return
        self.worker.agenda.plan(Task("operation", seq), 0)

    def _attempt(self, job: Job) -> tuple[str, Any]:
        """Runs the function once its step is on disk, and under no lease, so that it has no deadline."""
        worker, lease, name = self.worker, this_thread.lease, job.body["operation"]
        assert lease
        lease.sync()
        function = self.stubs.get(name) or worker.program.operations[name]
        lease.__exit__()
        token = running_operation.set(OperationRun(worker, job.body["uid"], job.body["runs"]))
        try:
            with self.steps.observed("operation", job.object, name, job, job.body["args"]) as trace:
                started = function(*job.body["args"])
                result = _storable_result(
                    name, self._await(lambda: started) if inspect.isawaitable(started) else started
                )
                if trace:
                    trace.keep_result(result)
            return "result", result
        except BaseException as error:
            if is_ctrl_c(error) or isinstance(error, Interrupted):
                raise
            return "error", error
        finally:
            running_operation.reset(token)
            lease.__enter__()

    def _complete(self, obj: LoadedObject, job: Job, outcome: str, value: Any) -> None:
        """Turns the operation's job into the message that reports it, or plans its next try."""
        if isinstance(value, UnfitOutcome):
            return self._suspend(obj, job, value)
        body, failures = job.body, job.body.get("failures", 0) + 1
        policy = getattr(self.worker.program.operations.get(body["operation"]), "melee_operation", None)
        again = outcome == "error" and not isinstance(value, Reject) and failures <= (policy.retries if policy else 0)
        if isinstance(value, Outage) and not again and not body["failed"]:
            # The runtime broke it, so it is treated as after a crash, and suspends nothing.
            if body["begun"]:
                logger.warning("operation %s of %s has an unknown result: %s", body["operation"], obj.name, value)
                outcome = "unknown"
            else:
                again = True
        if again:
            return self._retry(obj, job, failures, value)
        if outcome == "error" and not body["failed"]:
            return self._suspend(obj, job, value)
        with Commit(self.worker.objects, obj) as effects:
            effects.remove(job)
            if outcome == "unknown":
                effects.report(job, "then", unknown=True)
            elif outcome == "error":
                effects.report(job, "failed", headline_of(value))
            else:
                effects.report(job, "then", value)

    def _retry(self, obj: LoadedObject, job: Job, failures: int, error: BaseException) -> None:
        wait, title = backoff(failures), f"operation {job.body['operation']} of {obj.name}"
        time = self.worker.now()
        retry = job._replace(due=time + wait, body=job.body | {"failures": failures, "begun": False, "since": time})
        with Commit(self.worker.objects, obj) as effects:
            effects.add(retry)
        self.worker.agenda.plan(Task("operation", job.seq), retry.due)
        logger.warning("%s is tried again in %g s: %s", title, wait, headline_of(error))

    def _suspend(self, obj: LoadedObject, job: Job, error: BaseException) -> None:
        self.steps.suspend(obj, {"type": "Operation", "key": job.key}, error, job)


# ==== src/melee/_worker/runner.py =====================================================================================
# Does the background work: timers, messages, operations, consumers and the sweep.
#
# Runs the agenda's tasks. One that fails is tried again, with backoff. A step's commit need not be on disk before the
# next step runs, since they share one order.


def _delete_rows(store: Store, table: str, where: str, *params: Any) -> int:
    """Deletes in small transactions, so that other commits get in between."""
    doomed, count = [rowid for (rowid,) in store.scan(f"SELECT rowid FROM {table} WHERE {where}", *params)], 0
    sql = f"DELETE FROM {table} NOT INDEXED WHERE {where} AND rowid IN (SELECT value FROM json_each(?)) RETURNING 1"
    for start in range(0, len(doomed), BATCH):
        count += len(store.change(sql, *params, dumps(doomed[start : start + BATCH])))
    return count


def expire_receipts(worker: Owner) -> int:
    """Deletes the replies that are past their time."""
    with worker.checkpointer.deleting():
        return _delete_rows(worker.store, "receipts", "expires <= ?", worker.now())


def prune_log(worker: Owner) -> int:
    """Drops from each topic what all of its consumers have read, those that are gone from the code included."""
    cursors, count = {(name, topic): 0 for name, (topic, _) in worker.program.consumers.items()}, 0
    with worker.checkpointer.deleting():
        if worker.app_db.exists():
            cursors |= {(name, topic): at for name, topic, at, _ in worker.app_db.run("SELECT * FROM _melee_cursors")}
            worker.app_db.renew_stamp()  # an earlier app.db would need the entries that are about to go
        for (topic,) in worker.store.scan("SELECT DISTINCT topic FROM log"):
            read = min((at for (_, of), at in cursors.items() if of == topic), default=math.inf)
            count += _delete_rows(worker.store, "log", "topic = ? AND position <= ?", topic, read)
    return count


class Runner:
    """Runs the agenda's tasks. Each task runs on one thread at a time, which guards its entry in `_failures`."""

    _PLANNED_AHEAD = 4096  # objects whose time is yet to come, at each reading of the store

    def __init__(
        self, worker: Owner, await_: Callable[[Callable[[], Awaitable[Any]]], Any], batch: int = BATCH
    ) -> None:
        self.worker, self.agenda, self.store, self.steps = worker, worker.agenda, worker.store, worker.steps
        self._batch = batch
        self.operations, self._failures = Operations(worker, await_), dict[Task, int]()
        self._kinds: dict[str, tuple[Callable[[Any], None], str]] = {  # what runs each, and what it is called
            "own": (self._do_own_jobs, "waking {}"),
            "inbox": (self._empty_inbox, "delivery to {}"),
            "retry": (self._retry_timer, "a timer's next try"),
            "operation": (self.operations.operate, "an operation"),
            "feed": (self._refresh, "live {0.name} -> {0.method}"),
            "topic": (self._wake_consumers, "waking the consumers of {}"),
            "consumer": (Consumers(worker, batch).consume, "consumer {}"),
            "projections": (self._project, "rebuilding the projections of {}"),
            "plan": (self._plan, "finding what is due"),
            "clock": (self.follow_clock_back, "following a clock that was set back"),
            "sweep": (self._sweep, "the sweep"),
        }

    def run(self, task: Task, then: Callable[[], None] | None = None) -> None:
        """Runs a task that was taken from the agenda. `then` is called when it ends, or is cut off."""

        def finish(error: BaseException | None) -> None:
            self._finish(task, error)
            if then:
                then()

        run_leased(self.worker, None, functools.partial(self._kinds[task.kind][0], task.subject), finish)

    def _finish(self, task: Task, error: BaseException | None) -> None:
        try:
            if error is None or (task.kind == "feed" and not task.subject.viewers):
                self._failures.pop(task, None)
            elif not self.worker.closed:
                self._back_off(task, error)
        finally:
            self.agenda.done(task)

    def _back_off(self, task: Task, error: BaseException) -> None:
        failures = self._failures[task] = self._failures.get(task, 0) + 1
        self.agenda.plan(task, self.worker.now() + backoff(failures), postpone=True)
        if task.kind == "own" and isinstance(error, DownstreamOutage):  # a stuck message must not hold up the timer
            with contextlib.suppress(Outage):
                [(timer_at,)] = self.store.run(f"SELECT {TIMER_AT} FROM (SELECT ? AS name)", task.subject)
                if timer_at is not None:
                    self.agenda.plan(task, timer_at)
        if is_ctrl_c(error) or isinstance(error, Interrupted):
            return
        title = self._kinds[task.kind][1].format(task.subject)
        log_failure(error, f"{title} failed, and is tried again in {backoff(failures):g} s")
        if task.kind in ("own", "inbox"):  # store the cause on the first job, so that the operator can list it
            first = f"SELECT seq FROM jobs WHERE (object, queue) = (?2, ?3) AND due <= ?4 {IN_ORDER}"
            sql = f"UPDATE jobs SET cause = ?1 WHERE seq = ({first})"
            name = self.worker.program.current_name(task.subject)
            with contextlib.suppress(Outage):
                self.store.change(sql, explain_error(error), name, task.kind, self.worker.now())

    def next_due(self) -> float | None:
        """When the next timer, delayed message or retry is due. It asks the store, as the agenda has mere hints too."""
        sql = """SELECT min(due) FROM jobs CROSS JOIN objects ON name = object
            WHERE due > ? AND suspension IS NULL AND class IN (SELECT value FROM json_each(?))"""
        now = self.worker.now()
        [(stored,)] = self.store.scan(sql, now, dumps(list(self.worker.program.classes)))
        dues = [stored, *map(self.agenda.due, list(self._failures))]
        return min((due for due in dues if due is not None and due > now), default=None)

    def retry_failures(self) -> None:
        for task in list(self._failures):
            self.agenda.plan(task, 0)

    def follow_clock_back(self, _: None = None) -> None:
        self.steps.follow_clock_back()
        for task, failures in self._failures.copy().items():
            self.agenda.plan(task, self.worker.now() + backoff(failures))  # an earlier time stands

    def _plan(self, _: None) -> None:
        """Fills the agenda from the store: with all that is due, and with the first of what is to come."""
        now, ahead = self.worker.now(), 0
        self.worker.objects.recover()
        with self.store.snapshot() as snapshot:
            sql = """SELECT queue, object, min(due) AS first, seq FROM jobs WHERE queue <> 'operation'
                GROUP BY object, queue ORDER BY first, seq"""
            for queue, name, due, _seq in snapshot.db.stream(sql):
                ahead += due > now
                if ahead > self._PLANNED_AHEAD:
                    self.agenda.plan(Task("plan"), due)
                    break
                self.agenda.plan(Task(queue, name), due)
            sql = "SELECT seq FROM jobs INDEXED BY jobs_in_order WHERE queue = 'operation' ORDER BY 1"
            for (seq,) in snapshot.run(sql):
                self.agenda.plan(Task("operation", seq), 0)
        self._wake_consumers(None)
        if self._is_sweep_overdue():
            self.agenda.plan(Task("sweep"), 0)

    def _is_sweep_overdue(self) -> bool:
        """The sweep's interval counts from the start, so a program that never lives that long would never sweep."""
        sql = """SELECT 1 FROM receipts WHERE expires <= ?1
            UNION ALL SELECT 1 FROM (SELECT at FROM log ORDER BY position LIMIT 1) WHERE at <= ?1 - ?2 LIMIT 1"""
        every = self.worker.program.app.sweep
        return bool(every and self.store.scan(sql, self.worker.now(), every))

    def _do_own_jobs(self, name: str) -> None:
        with Visit(self.worker.objects, name) as obj:
            if stuck := self.steps.catch_up(obj, self._batch):
                raise stuck
            if not self.steps.is_orphan(obj):  # else a reload plans it again
                self.worker.objects.plan_own_jobs(obj)

    def _empty_inbox(self, name: str) -> None:
        """Applies the messages that are waiting now. It gives up the turn every moment, so that callers get in."""
        worker, inbox = self.worker, "WHERE object = ? AND queue = 'inbox'"
        worker.objects.recover()
        with self.store.lock:  # so that no rename comes between the name and its use
            sql = f"SELECT seq FROM jobs {inbox} {IN_ORDER} LIMIT {self._batch}"
            waiting, arrived = deque(self.store.run(sql, worker.program.current_name(name))), worker.now()
        has_more = len(waiting) == self._batch  # any that arrives from now on plans this task again by itself
        while waiting:
            with Visit(worker.objects, worker.program.current_name(name)) as obj:
                until = time.monotonic() + 0.002
                while waiting and not obj.is_stale:
                    obj.arrived = arrived
                    if stuck := self.steps.catch_up(obj):
                        raise stuck
                    if obj.suspension or self.steps.is_orphan(obj):
                        return
                    if self.agenda.is_halted:
                        return self.agenda.plan(Task("inbox", name), 0)
                    for job in select_jobs(self.store.run, f"{inbox} AND seq = ?", obj.name, *waiting.popleft()):
                        self.store.see_all(obj.lease)  # the message shows its sender's commit, which may be unsynced
                        self.steps.run_stored(self.steps.deliver, obj, job)
                    if time.monotonic() > until:
                        break
        if has_more:
            self.agenda.plan(Task("inbox", name), 0)

    def _retry_timer(self, seq: int) -> None:
        with visit_for(self.worker, seq) as (obj, job):
            if obj and job and not obj.suspension and not self.steps.is_orphan(obj):
                self.steps.run_stored(self.steps.perform, obj, job)

    def _refresh(self, feed: Feed) -> None:
        with contextlib.suppress(Suspended):  # a resume changes the object, and so comes back here
            self.worker.refresh(feed)

    def _wake_consumers(self, topic: str | None) -> None:
        for name, (of, _) in self.worker.program.consumers.items():
            if topic in (None, of) and Task("consumer", name) not in self._failures:
                self.agenda.plan(Task("consumer", name), 0)
        self.worker.objects.sweeps.plan(self.worker.now())

    def _project(self, class_name: str) -> None:
        with contextlib.suppress(Reloaded):  # the reload has planned this again
            if class_name in self.worker.program.classes and (failed := ReadModel(self.steps, class_name).freshen()):
                first = f"{class_name}/{printable(failed[0]['id'])}"
                logger.error(
                    "Projections not rebuilt: %d. The first is %s.\n%s", len(failed), first, failed[0]["cause"]
                )

    def _sweep(self, _: None) -> None:
        worker = self.worker
        try:
            try:
                expire_receipts(worker)
            finally:
                if worker.program.app.prune:
                    prune_log(worker)
            [(expires,)] = self.store.scan("SELECT min(expires) FROM receipts WHERE expires NOT NULL")
            worker.objects.sweeps.plan(expires)
        except Exception as error:
            if not worker.closed:
                logger.warning("The sweep failed, and the next one will try again: %s", headline_of(error))
                worker.objects.sweeps.plan(worker.now())


# ==== src/melee/_operator/check.py ====================================================================================
# `melee check`: a dry run of a program on the stored data, which changes nothing and needs no stop.


class Check:
    """Tries a program on the stored objects, in a worker whose store is a snapshot and so takes no commit."""

    def __init__(self, program: Program, clock: Callable[[], float] | None = None) -> None:
        self.program, self.clock = program, clock
        self.orphans: set[str] = set()  # the stored classes that the program lacks
        self.damaged: list[str] = []  # the parts whose files it could not use, for the folder's owner to hear of

    def run(
        self, path: str, cls: str | None, limit: int, progress: Callable[[list[Any]], Iterable[Any]] = iter
    ) -> AnyDict:
        wanted = None if cls is None else self.program.class_named(cls).type.__name__
        report: AnyDict = {kind: {"checked": 0, "failing": 0, "failed": []} for kind in ("active", "suspended")}
        with self._worker(path) as (worker, snapshot):
            if cls is None and (cause := self._try_shared(worker)):
                failure = {"class": APP_DB, "id": None, "on": "Load", "cause": cause}
                report["active"] |= {"failing": 1, "failed": [failure][:limit]}
            names = [name for (name,) in snapshot.run("SELECT name FROM objects ORDER BY name")]
            classes = {name: self.program.current_name(name).partition("/")[0] for name in names}
            self.orphans = set(classes.values()) - set(self.program.classes)
            classes |= {name: name.partition("/")[0] for name in names_with_unknown_files(snapshot)}
            for name in progress([name for name in classes if wanted in (None, classes[name])]):
                if result := self._try_object(worker, snapshot, name, classes[name]):
                    tally = report[result.pop("kind")]
                    tally["checked"] += 1
                    tally["failing"] += "cause" in result
                    if "cause" in result and len(tally["failed"]) < limit:
                        tally["failed"].append(result)
        return report

    @contextlib.contextmanager
    def _worker(self, path: str) -> Iterator[tuple[Worker, Snapshot]]:
        with contextlib.ExitStack() as cleanup:
            finish_killed_restore(Folder(path))
            folder = Folder(path, durable=False)
            if needs_upgrade(folder):  # an earlier melee may still be serving it, so only a copy is upgraded
                folder = folder.copy_databases(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="melee-")))
                open_store(folder).close()
            db = cleanup.enter_context(store_from_outside(folder)).db
            if corruption := db.damage():
                raise LostStore(f"{db.path} is corrupt ({corruption}). {LOST_STORE}")
            snapshot = Snapshot(DryRunFolder(folder.path, durable=False), db)
            ahead = snapshot.settings().get("ahead", 0)
            worker = Worker(snapshot, self.program, self.clock or (lambda: python_clocks.real_time() + ahead))
            worker.is_dry_run = True
            cleanup.callback(worker.app_db.close)
            yield worker, snapshot

    def _try_shared(self, worker: Worker) -> str | None:
        """Why app.db is not whole or cannot be migrated, if so. It is copied only if it lacks a migration."""
        app_db = worker.app_db
        try:
            app_db.refuse_damage(deep=True)
            if app_db.exists():
                with worker.folder.open_untouched(app_db.path) as db:
                    lacking = unapplied_migrations(db, app_db.schema)
                if lacking:
                    app_db.run("SELECT 1")
        except MigrationFailed as failed:
            return str(worker.explain(failed))
        except (Error, apsw.Error) as error:
            self.damaged.append(APP_DB)
            return str(error)
        return None

    def _try_object(
        self, worker: Worker, snapshot: Snapshot, name: str, class_name: str, tries: int = 5
    ) -> AnyDict | None:
        result = {"kind": "active", "class": class_name, "id": name.partition("/")[2], "on": "Load"}
        snapshot.renew()
        try:
            with Visit(worker.objects, name) as obj:
                if obj.number is None and (unknown := unknown_file(snapshot, name)):
                    raise unknown
                if obj.number is None:  # it has been destroyed since the check began
                    return None
                if class_name in self.orphans:  # there is no code to try, but its file must be whole
                    worker.objects.open_file(obj)
                    return None
                obj.turn.class_name = class_name
                result["kind"] = "suspended" if obj.suspension else "active"
                worker.steps.instantiate(obj)
                result["on"] = "Activation"
                worker.steps.fill_caches(obj)
                refuse_unfit_work(self.program, snapshot, name)
        except BaseException as error:
            if is_ctrl_c(error):
                raise
            if isinstance(error, WrongFile) and tries:  # a checkpoint may have moved the file past our snapshot
                return self._try_object(worker, snapshot, name, class_name, tries - 1)
            if getattr(error, "remote_class", "") == "StorageError":
                self.damaged.append(name)
            return result | {"cause": explain_error(error)}
        finally:
            worker.objects.unload()
        return result


# ==== src/melee/_operator/listings.py =================================================================================
# Lists objects, their data and their waiting work.
#
# What is stored, as the operator and the inspector show it. None of this takes a turn, or runs the app's code.

# The join is a LEFT JOIN because a stuck message, or a file, may be for an object that has yet to be made.
_TROUBLED = f"""SELECT name, substr(name, 1, instr(name, '/') - 1) AS class,
        {sql_tail("name", "substr(name, 1, instr(name, '/'))")} AS id, number, created_at, last_call_at, suspension,
        coalesce(suspension ->> 'cause', (SELECT cause FROM jobs WHERE object = name AND cause NOT NULL)) AS cause
    FROM (SELECT name FROM objects INDEXED BY objects_suspended WHERE suspension NOT NULL
        UNION SELECT object FROM jobs INDEXED BY jobs_failing WHERE cause NOT NULL
        UNION SELECT value FROM json_each(:damaged)) LEFT JOIN objects USING (name)"""
DELAYED = f"queue = 'own' AND +kind = 'message' AND due > {AT_ONCE}"
_SOONEST = """SELECT objects.*, NULL AS cause, due FROM (
    SELECT object, min(due) AS due FROM jobs INDEXED BY jobs_in_order WHERE {} GROUP BY object
    ) CROSS JOIN objects ON name = object"""
SELECTIONS = {  # for each value of `objects(only=)`, the query and its order
    "troubled": (_TROUBLED, "created_at, number"),
    "failing": (f"{_TROUBLED} WHERE suspension IS NULL", "created_at, number"),
    "suspended": (f"{_TROUBLED} WHERE suspension NOT NULL", "created_at, number"),
    "timed": (_SOONEST.format("kind = 'timer'"), "due, number"),
    "coming": (_SOONEST.format(f"kind = 'timer' OR {DELAYED}"), "due, number"),
}
# What `inspect` shows of an object's jobs. A message to another object is its sender's work until it is applied.
MAILBOX = f"""SELECT seq FROM jobs WHERE object = ?1 AND (queue = 'own' OR (queue = 'inbox' AND sender IS NULL))
    AND due <= {AT_ONCE} ORDER BY due, seq LIMIT ?2"""
WORK = f"""SELECT seq FROM jobs WHERE sender = ?1 AND sender <> object UNION ALL SELECT seq FROM jobs WHERE object = ?1
    AND (queue = 'operation' OR ({DELAYED})) ORDER BY 1 LIMIT ?2"""


def _shown(value: Any) -> Any:
    """An SQL value as JSON."""
    if isinstance(value, bytes):
        return f"x'{value.hex()}'"
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def select_rows(db: Database, sql: str, limit: int | None, *, write: bool = False) -> list[AnyDict]:
    rows = db.execute(sql, limit=limit, reader=None if write else "This SQL", guard="edit")
    return [{column: _shown(value) for column, value in row.items()} for row in rows]


@contextlib.contextmanager
def operator_sql(db: Database) -> Iterator[None]:
    """Stops an operator's SQL after 30 seconds, and reports its errors as bad input."""
    deadline = time.monotonic() + 30
    db.connection.set_progress_handler(lambda: time.monotonic() > deadline, 100_000)
    try:
        yield
    except apsw.InterruptError:
        raise BadInput("The query ran for over 30 seconds, and was stopped.") from None
    except OnlyReads as error:
        raise BadInput(f"{error}\nTo change the object, use `melee sql --write`.") from None
    except Outage:
        raise
    except (apsw.Error, Error, ValueError) as error:
        raise BadInput(str(error)) from None
    finally:
        with contextlib.suppress(apsw.ConnectionClosedError):
            db.connection.set_progress_handler(None)


def check_edited_values(db: Database) -> None:
    """Refuses a row that `put` could not have stored."""
    for key, value in db.stream("SELECT key, value FROM _melee_values") if db.wrote() else ():
        if not isinstance(key, str):
            raise BadInput(f"A key is text, and {key!r} is not.")
        try:
            check_value(loads(value)[0], "It")
            json.loads(value)  # which finds what follows the value
        except (TypeError, ValueError, RecursionError):
            advice = "Text needs its quotes: json_quote('text')."
            raise BadInput(f"The value under {key!r} would not be JSON. {advice}") from None


def job_facts(job: Job, name: str) -> AnyDict:
    """Describes a job for `inspect`. `name` is the object being inspected, which may be its receiver or its sender."""
    body = job.body
    due = body.get("due", job.due) if job.kind == "timer" else job.due
    if job.kind == "operation":
        facts = {"type": "Operation", "operation": body["operation"], "args": body["args"]}
    else:
        to = job.receiver or (None if job.object == name else job.object)
        facts = message_facts(job._replace(object=name)) | {"args": body.get("args", []), "to": to}
        facts |= {"sender": body.get("sender"), "request_id": body.get("request_id")}
    facts |= {"key": None if job.kind == "timer" else job.key, "at": due if due > AT_ONCE else None}
    return facts | ({"cause": job.cause} if job.cause else {})


def timer_facts(job: Job) -> AnyDict:
    return job.timer_facts() | ({"cause": job.cause} if "failures" in job.body else {})


def suspension_facts(store: StoreView, name: str, suspension: str) -> AnyDict:
    senders = store.scan("SELECT DISTINCT sender FROM jobs WHERE object = ? AND +sender <> object ORDER BY 1", name)
    class_name, _, id = name.partition("/")
    return {"class": class_name, "id": id, **json.loads(suspension), "waiting": [sender for (sender,) in senders]}


class Listing:
    """Some of the objects, as the operator and the inspector list them."""

    def __init__(self, worker: Owner, only: str | None, cls: str | None = None, id: str | None = None) -> None:
        self._worker = worker
        everything = "SELECT *, NULL AS cause FROM objects", "created_at, number"
        self._source, self.order = SELECTIONS[only] if only else everything
        given = {"class": cls, "id": id} if cls is None or id is None else {"name": f"{cls}/{id}"}
        self._params: AnyDict = {column: value for column, value in given.items() if value is not None}
        self._terms = ["TRUE", *(f"{column} = :{column}" for column in self._params)]
        self._damage = worker.store.damage.copy()
        self._params["damaged"] = dumps(list(self._damage.keys() - {APP_DB}))
        self._first: str | None = None  # a condition for those that come before all others

    def search(self, text: str, *, exact_first: bool = False) -> None:
        """Keeps those whose names have the text, in any case. LIKE is quicker, but knows only the cases of ASCII."""
        if text.isascii():
            test, any_text, patterns = "LIKE :{} ESCAPE '\\'", "%", [re.sub(r"([%_\\])", r"\\\1", text)]
        else:
            forms = dict.fromkeys(unicodedata.normalize(form, text) for form in ("NFC", "NFD"))
            test, any_text, patterns = "GLOB :{}", "*", ["".join(map(_glob_for_any_case, form)) for form in forms]
        exact, partial = [], []
        for index, pattern in enumerate(pattern[: 8 * MAX_ID] for pattern in patterns):
            self._params |= {f"is{index}": pattern, f"has{index}": f"{any_text}{pattern}{any_text}"}
            self._params[f"ends{index}"] = f"{any_text}/{pattern}"
            partial.append(f"name {test.format(f'has{index}')}")
            exact += [f"name {test.format(f'{which}{index}')}" for which in ("is", "ends")]
        self._terms.append(f"({' OR '.join(partial)})" if "\0" not in text else "instr(name, :text)")
        self._params["text"] = text
        if exact_first:
            self._first = f"({' OR '.join(exact)})"

    def _scan(self, sql: str, **params: Any) -> list[Any]:
        with self._worker.store.snapshot() as snapshot, disk_errors(snapshot.db.path):
            return snapshot.db.connection.execute(sql, self._params | params).fetchall()

    def count(self) -> int:
        return int(self._scan(f"SELECT count(*) FROM ({self._source}) WHERE {' AND '.join(self._terms)}")[0][0])

    def rows(self, limit: int, offset: int) -> list[AnyDict]:
        self._worker.objects.store_calls()
        matches, page = f"({self._source}) WHERE {' AND '.join(self._terms)}", "LIMIT :limit OFFSET :offset"
        chosen = f"SELECT * FROM {matches} ORDER BY {self.order} {page}"
        if self._first:  # two groups, each in an index's order, are quicker than one sort. A LIMIT keeps that order
            groups = " UNION ALL ".join(
                f"SELECT * FROM (SELECT number FROM {matches} AND {group} ORDER BY {self.order} LIMIT -1)"
                for group in (self._first, f"NOT {self._first}")
            )
            order = f"{self._first} DESC, {self.order}"
            chosen = f"SELECT * FROM ({self._source}) WHERE number IN ({groups} {page}) ORDER BY {order}"
        next_message = f"SELECT due FROM jobs WHERE object = name AND {DELAYED} ORDER BY due LIMIT 1"
        columns = f"class, id, created_at, last_call_at, {TIMER_AT}, {STATUS}, cause, ({next_message})"
        sql = f"SELECT {columns} FROM ({chosen})"
        return list(itertools.starmap(self._row, self._scan(sql, limit=limit, offset=offset)))

    def _row(self, *values: Any) -> AnyDict:
        program, (*_, cause, message_at) = self._worker.program, values
        row = dict(zip(("class", "id", "created_at", "last_call_at", "timer_at", "status"), values, strict=False))
        row["path"] = self._worker.folder.object_path(name := f"{row['class']}/{row['id']}")
        if row["status"] != "suspended":
            cause = self._damage.get(name, cause)
        if message_at is not None:
            row["message_at"] = message_at
        if cause:
            row |= {"status": "failing" if row["status"] == "ok" else row["status"], "cause": cause}
        if row["class"] not in program.classes and not program.blank:
            row["status"] = "orphaned"
        return row


def _glob_for_any_case(char: str) -> str:
    cases = {each for each in (char, char.lower(), char.upper()) if len(each) == 1}
    return f"[{''.join(cases)}]" if len(cases) > 1 or char in "*?[" else char


def trouble_counts(store: Store, damaged: Collection[str]) -> Counter[str]:
    """How many objects are suspended, damaged, failing and stuck. Each counts as the first of those that it is."""
    counts = Counter[str]()
    for name, status in store.scan(f"SELECT name, {STATUS} FROM ({_TROUBLED})", dumps(list(damaged))):
        if status != "suspended" and name in damaged:
            status = "damaged"
        counts["stuck" if status == "ok" else status] += 1  # nothing else puts an object that is "ok" in trouble
    return counts


def lateness(worker: Owner) -> float:
    """The seconds that the oldest due job has waited. One that is running, or waits for an operator, is not late."""
    sql = f"""SELECT min(iif(due > {AT_ONCE}, due, body ->> 'ready')) FROM jobs LEFT JOIN objects ON name = object
        WHERE due <= ?1 AND suspension IS NULL AND seq NOT IN (SELECT value FROM json_each(?2))
        AND (?3 IS NULL OR substr(object, 1, instr(object, '/') - 1) IN (SELECT value FROM json_each(?3)))"""
    now = worker.now()
    classes = None if worker.program.blank else dumps(list(worker.program.classes))
    operations = [task.subject for task in worker.agenda.running.copy() if task.kind == "operation"]
    [(oldest,)] = worker.store.scan(sql, now, dumps(worker.steps.suspects.running() + operations), classes)
    return 0.0 if oldest is None else max(0.0, round(now - oldest, 3))


# ==== src/melee/_operator/time_travel.py ==============================================================================
# What an advance, a restore and a full reset must hold and check before they change the data.


@contextlib.contextmanager
def time_travelling(worker: Owner, *, may_be_in_step: bool = False) -> Iterator[None]:
    """Holds the lock that keeps an advance, a restore and a full reset from overlapping."""
    if not may_be_in_step and ((this_thread.lease and this_thread.lease.turns) or running_operation.get()):
        raise Error("A step, an operation or a transaction cannot move the clock or restore the data that it runs on.")
    if not worker.folder.time_travel_lock.acquire(timeout=10):
        raise BadInput("An advance, a restore or a reset is under way. Try again when it has ended.", 409)
    try:
        worker.store.check_running()
        yield
    finally:
        worker.folder.time_travel_lock.release()


def refuse_other_history(backup: Folder, schema: Schema) -> None:
    try:
        with backup.open_untouched(backup / "app.sqlite") as db:
            unapplied_migrations(db, schema)
    except MigrationFailed as failed:
        problem = str(failed.fault).partition(". ")[0]
        message = f"The backup's app.db does not suit the running code, so nothing was changed. {problem}."
        raise BadInput(message, 409) from None


# ==== src/melee/_operator/calls.py ====================================================================================
# The table of the operator's calls, and the checks of their arguments.
#
# A call's arguments are checked in the same way wherever it comes from.


class Call(NamedTuple):
    run: Callable[..., Any]
    is_long: bool = False  # a request's timeout does not apply to it
    needs_code: bool = False  # it is refused while the app does not build
    syncs_itself: bool = False  # any other waits, as it ends, until all that it may have read is on disk
    gives_paths: bool = False  # so in a sandbox the files are first brought up to date


CALLS: dict[str, Call] = {}
_ARGUMENT_TYPES: dict[str, Any] = {
    **dict.fromkeys(("cls", "name", "method", "sql", "search", "key", "path"), str),
    **dict.fromkeys(("limit", "offset", "part", "parts"), int),
    "id": (str, list, tuple),
    "args": (list, tuple),
    "damaged_parts": list,
    "message": dict,
    "question": dict,
    "create": bool,
    **dict.fromkeys(("write", "damaged", "keep_data"), bool),
    "when": (str, int, float),
    "to": float,
}

ClassArg = type[Durable] | str


@seen_by_users
class BadArguments(BadInput, TypeError):
    """An operator's call was given what it cannot take."""


def absolute_path(path: str) -> str:
    """A path is resolved where it was typed, since the worker may have another working folder."""
    if not path or "\0" in path:
        raise BadArguments(f"{path!r} is not the path of a folder.")
    return os.path.abspath(path)


def operator_arguments(name: str, signature: inspect.Signature, args: Sequence[Any], named: AnyDict) -> AnyDict:
    try:
        arguments = bind_arguments(name, signature, args, named).arguments
    except TypeError as error:
        raise BadArguments(str(error)) from None
    if isinstance(arguments.get("cls"), type):
        arguments["cls"] = arguments["cls"].__name__
    if isinstance(arguments.get("path"), str | os.PathLike):
        arguments["path"] = absolute_path(os.fspath(arguments["path"]))
    if isinstance(when := arguments.get("when"), timedelta | datetime):
        arguments["when"] = when.total_seconds() if isinstance(when, timedelta) else when.isoformat()
    for parameter, value in arguments.items():
        optional = value is None and signature.parameters[parameter].default is None
        if not optional and not isinstance(value, _ARGUMENT_TYPES.get(parameter, object)):
            raise BadArguments(f"{name} cannot take {value!r} as its {parameter}.")
        if not optional and _ARGUMENT_TYPES.get(parameter) is int and not 0 <= value < 2**62:
            raise BadArguments(f"{name} takes a number from 0 to 2**62 as its {parameter}, not {value}.")
    if arguments.get("only") not in (None, *SELECTIONS):
        raise BadArguments(f"only= takes one of {', '.join(map(repr, SELECTIONS))}, not {arguments['only']!r}.")
    if arguments.get("cls") is not None and not arguments["cls"].isidentifier():
        raise BadArguments(f"{arguments['cls']!r} is not the name of a class. The class and the id go apart.")
    return arguments


def is_timed_call(name: str) -> bool:
    """Whether a request's timeout applies to what is asked of /_melee/NAME. "time" is the inspector's clock."""
    return name != "time" and not (name in CALLS and CALLS[name].is_long)


# ==== src/melee/_operator/operator.py =================================================================================
# `Operator`, whose calls look after the stored objects.
#
# One table of calls, which Python, HTTP, the commands and the inspector all go through. Arguments and results
# are JSON. The calls that only look take no turn and run none of the app's code.

_LATE_SECONDS = 60.0  # from which work that is waiting counts as trouble
_TROUBLES = (
    ("failing", "Objects with a failing timer", "objects"),
    ("damaged", "Objects whose files are damaged", "objects"),
    ("suspended", "Suspended objects", "suspended"),
    ("stuck", "Objects with a stuck message", "objects"),
)


def _operator_call(**traits: bool) -> Callable[[F], F]:
    """Enters a method in `CALLS`, and checks its arguments. If another process hosts the objects, it runs there."""

    def enter(method: F) -> F:
        name, signature = method.__name__.lstrip("_"), signature_after_self(method)

        @functools.wraps(method)
        def dispatch(operator: Operator, /, *args: Any, **named: Any) -> Any:
            arguments = operator_arguments(name, signature, args, named)
            with as_guest(operator._find) as host:
                if isinstance(host, Owner):
                    return _run_call(host, name, method, arguments)
                return host.ask(name, arguments)

        CALLS[name] = Call(dispatch, **traits)
        return cast(F, dispatch)

    return enter


def _run_call(worker: Owner, name: str, method: Callable[..., Any], arguments: AnyDict) -> Any:
    worker.check_open()
    if worker.sandboxed and CALLS[name].gives_paths:
        worker.checkpointer.flush_recent()
    with Interruptible(worker), contextlib.nullcontext() if CALLS[name].syncs_itself else worker.objects.reading():
        return method(Operator(lambda: worker), **arguments)


class Operator:
    """`app.operator`: looks after the stored objects. `cls` is a class or its name."""

    def __init__(self, find: Callable[[], Host]) -> None:
        self._find = find

    @property
    def _worker(self) -> Owner:
        return cast(Owner, self._find())

    @staticmethod
    def _name(cls: ClassArg, id: str | tuple[str, ...]) -> str:
        return f"{cls}/{object_id(tuple(id) if isinstance(id, list) else id)}"

    def _refuse_unknown(self, cls: ClassArg | None) -> None:
        if cls not in (None, *self._worker.program.classes):
            raise BadInput(f"The app has no durable class {cls}.", 404)

    # Looking

    @_operator_call(gives_paths=True)
    def objects(
        self,
        cls: ClassArg | None = None,
        id: str | tuple[str, ...] | None = None,
        *,
        search: str | None = None,
        only: Literal["troubled", "failing", "suspended", "timed", "coming", None] = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> list[AnyDict]:
        """The objects, oldest first; or only those in trouble; or those with work to come, the next first."""
        id = object_id(tuple(id)) if isinstance(id, list | tuple) else id
        self._worker.survey.look_again(FILES_EACH_SECOND)
        listing = Listing(self._worker, only, cast(str | None, cls), id)
        if search:
            listing.search(search)
        return listing.rows(-1 if limit is None else limit, offset)

    @_operator_call()
    def suspended(self, cls: ClassArg | None = None) -> list[AnyDict]:
        """The suspended objects, the longest suspended first."""
        with self._worker.store.snapshot() as snapshot:
            sql = "SELECT name, suspension FROM objects WHERE suspension NOT NULL AND +class = coalesce(?, class)"
            found = [suspension_facts(snapshot, *row) for row in snapshot.run(sql, cls)]
        return sorted(found, key=lambda suspension: suspension["since"])

    @_operator_call(gives_paths=True)
    def inspect(self, cls: ClassArg, id: str | tuple[str, ...], *, limit: int | None = None) -> AnyDict | None:
        """What is stored of one object, or None. `limit` caps the rows of each table."""
        name, most = self._name(cls, id), -1 if limit is None else limit
        with object_snapshot(self._worker.store, name) as (snapshot, db):
            if db is None:
                return None
            values = db.run("SELECT key, value FROM _melee_values ORDER BY key LIMIT ?", most)
            tables = {
                table: select_rows(db, f"SELECT * FROM {sql_identifier(table)}", limit)
                for table in db.user_schema("table")
            }
            [(timer_at, suspension)] = snapshot.run(f"SELECT {TIMER_AT}, suspension FROM objects WHERE name = ?", name)
            mailbox, work = (
                select_jobs(snapshot.run, f"WHERE seq IN ({seqs})", name, most) for seqs in (MAILBOX, WORK)
            )
            return {
                "state": {"values": {key: json.loads(value) for key, value in values}, "tables": tables},
                "mailbox": [job_facts(job, name) for job in sorted(mailbox, key=lambda job: job.due)],
                "work": [job_facts(job, name) for job in work],
                "timer_at": timer_at,
                "timers": [timer_facts(job) for job in select_jobs(snapshot.run, TIMERS, name, most)],
                "suspension": suspension and suspension_facts(snapshot, name, suspension),
                "path": db.path,
            }

    @_operator_call()
    def sql(
        self, cls: ClassArg, id: str | tuple[str, ...], sql: str, *, limit: int | None = None, write: bool = False
    ) -> list[AnyDict]:
        """The rows of SQL on one object's database. It has 30 seconds, and only reads unless it may `write`."""
        if write:
            return self._edit(self._name(cls, id), sql, limit)
        with object_snapshot(self._worker.store, name := self._name(cls, id)) as (_, db):
            if db is None:
                raise NotFound(f"There is no {name}.")
            with operator_sql(db):
                return select_rows(db, sql, limit)

    def _edit(self, name: str, sql: str, limit: int | None) -> list[AnyDict]:
        """A step that runs none of the object's code, so it can mend one that is suspended or cannot be migrated."""
        worker = self._worker
        with Visit(worker.objects, name) as obj:
            try:
                worker.steps.catch_up(obj)
            except Outage as outage:
                if outage.remote_class != "MigrationError":
                    raise
            if obj.number is None:
                raise NotFound(f"There is no {name}.")
            db, obj.instance = worker.objects.open_file(obj).db, None
            with operator_sql(db), Commit(worker.objects, obj) as effects:
                if is_vacuum(sql):
                    db.vacuum()
                    return []
                db.begin()
                rows = select_rows(db, sql, limit, write=True)
                check_edited_values(db)
                if obj.wrote() and obj.shape:
                    effects.update(projection=obj.projection, shape="")  # which has it rebuilt before it is next read
                    effects.tasks.append(Task("projections", obj.turn.class_name))
            return rows

    @_operator_call(is_long=True, needs_code=True)
    def check(self, cls: ClassArg | None = None, limit: int = 10) -> AnyDict:
        """Tries the running code on a copy of each stored object."""
        worker = self._worker
        self._refuse_unknown(cls)
        check = Check(worker.program, worker.now)
        report = check.run(worker.folder.path, cast(str | None, cls), limit)
        worker.survey.confirm(check.damaged)
        return report

    @_operator_call(is_long=True)
    def _confirm_damage(self, damaged_parts: list[str]) -> None:
        """Has the owner look at what `melee check` has found, so that it acknowledges nothing on top of that."""
        self._worker.survey.confirm(map(str, damaged_parts))

    @_operator_call()
    def consumers(self) -> list[AnyDict]:
        """Each consumer of the log, with how many entries it has not read, and the time of the oldest."""
        worker, found, stored = self._worker, [], {}
        declared, app_db = worker.program.consumers, worker.app_db
        if app_db.exists():  # through a connection of its own, since the app's would migrate the file
            app_db.refuse_damage()
            with worker.folder.open_untouched(app_db.path) as db:
                rows = db.run("SELECT * FROM _melee_cursors")
            stored = {(name, topic): (position, cause) for name, topic, position, cause in rows}
        cursors = {(name, topic): (0, None) for name, (topic, _) in declared.items()} | stored
        waiting = waiting_consumers(stored, worker.program)
        for (name, topic), (position, cause) in sorted(cursors.items()):
            unread = "FROM log WHERE topic = ?1 AND position > ?2"
            sql = f"SELECT count(*), (SELECT at {unread} ORDER BY position LIMIT 1) {unread}"
            [(count, oldest)] = worker.store.scan(sql, topic, position)
            is_gone = declared.get(name, ())[:1] != (topic,) and not worker.program.blank
            status = "gone" if is_gone else "failing" if cause else "ok"
            if status == "ok" and name in waiting:
                status, cause = "waiting", why_waiting(topic, waiting[name])
            behind = {"unread": count, "oldest_unread_at": oldest}
            found.append({"name": name, "topic": topic, "status": status, **behind, "cause": cause})
        return found

    @_operator_call()
    def status(self) -> AnyDict:
        """The numbers that say how the app is doing, with a sentence for each `trouble`."""
        worker, backups = self._worker, self._worker.backups.backup_folder
        damage = worker.survey.damage(FILES_AT_ONCE)
        consumers = [] if APP_DB in damage else self.consumers()
        counts = trouble_counts(worker.store, damage.keys() - {APP_DB})
        found: AnyDict = {
            "objects": worker.store.scan("SELECT count(*) FROM objects")[0][0],
            "failing": counts["failing"] + counts["damaged"],
            "suspended": counts["suspended"],
            "stuck": counts["stuck"],
            "late": lateness(worker),
            "consumers": consumers,
            "damage": list(damage.values())[:10],
            "bytes": size_of(worker.folder.path, but="backups"),
            "backups": len(backups.names()),
            "backup_bytes": backups.size(),
        }
        trouble = [
            f"{what}: {counts[name]:,}. See `melee {command}`." for name, what, command in _TROUBLES if counts[name]
        ]
        trouble += found["damage"][:3]
        if worker.folder.is_full():
            trouble.append(f"The disk of {worker.folder.path} is full, so steps that write fail.")
        elif failure := worker.store.write_failure:
            trouble.append(f"The latest step that wrote has failed on the disk: {failure}")
        if found["late"] > _LATE_SECONDS:
            trouble.append(f"Due work has waited for {span_text(found['late'])}.")
        for each in consumers:
            is_behind = each["status"] == "ok" and each["unread"]
            is_late = is_behind and worker.now() - each["oldest_unread_at"] > _LATE_SECONDS
            if is_late or each["status"] in ("failing", "waiting"):
                trouble.append(f"The consumer {each['name']} is {'late' if is_late else each['status']}.")
        return found | {"trouble": trouble}

    @_operator_call()
    def _classes(self) -> AnyDict:
        """The number of objects of each class, whether that is stored or in the code."""
        counts = dict(self._worker.store.scan("SELECT class, count(*) FROM objects GROUP BY class"))
        return dict(sorted((dict.fromkeys(self._worker.program.classes, 0) | counts).items()))

    @_operator_call()
    def _clock(self) -> AnyDict:
        return {"now": self._worker.now(), "ahead": self._worker.clock.ahead}

    # Acting on one object

    @_operator_call(needs_code=True, syncs_itself=True)
    def call(
        self, cls: ClassArg, id: str | tuple[str, ...], method: str, args: Sequence[Any] = (), create: bool = True
    ) -> Any:
        """Calls a method by name, as a handle would."""
        return self._worker.call(self._name(cls, id), method, self._arguments(cls, method, args), create)

    @_operator_call(needs_code=True, syncs_itself=True)
    def _send(self, cls: ClassArg, id: str, message: AnyDict) -> AnyDict:
        self._arguments(cls, message["method"], message["args"])
        return self._worker.send(self._name(cls, id), message)

    @_operator_call(syncs_itself=True)
    def _query(self, cls: ClassArg, question: AnyDict) -> Any:
        return self._worker.query(str(cls), question)

    def _arguments(self, cls: ClassArg, method: str, args: Sequence[Any]) -> list[Any]:
        try:
            return self._worker.program.class_named(str(cls)).method(method).arguments(args, limit=MAX_CALL)
        except (Error, AttributeError, TypeError) as error:
            raise BadInput(str(error)) from None

    @_operator_call(needs_code=True)
    def fire(self, cls: ClassArg, id: str | tuple[str, ...], key: str | None = None) -> AnyDict:
        """Fires the timer under a key, or the soonest. `fired` says if there was one, and `cause` what it raised."""
        result = self._fire_timer(cls, id, key)
        return {"fired": bool(result["method"]), "cause": result["cause"]}

    @_operator_call(needs_code=True)
    def _fire_timer(self, cls: ClassArg, id: str | tuple[str, ...], key: str | None = None) -> AnyDict:
        """Does the work of `fire`, and gives the name of the `method` that ran, or None if no timer was set."""
        worker, keyed = self._worker, "WHERE (object, kind, key) = (?, 'timer', ?)"
        with Visit(worker.objects, self._name(cls, id)) as obj:
            worker.steps.admit(obj, create=False)
            where, param = (TIMERS, 1) if key is None else (keyed, checked_text(key, "A timer's key"))
            for timer in select_jobs(worker.store.run, where, obj.name, param):
                reply = worker.steps.perform(obj, timer)
                cause = (json.loads(obj.suspension) if obj.suspension else reply).get("cause")
                return {"method": timer.method, "cause": cause}
            return {"method": None, "cause": None}

    @_operator_call()
    def destroy(self, cls: ClassArg, id: str | tuple[str, ...]) -> AnyDict:
        """Destroys an object, even a suspended or orphaned one, or one whose file is corrupt."""
        worker, name = self._worker, self._name(cls, id)
        with worker.checkpointer.deleting(), Visit(worker.objects, name) as obj:
            if obj.number is None and not (self._has_own_folder(str(cls)) and unknown_file(worker.store, name)):
                raise NotFound(f"There is no {name}.")
            if not obj.suspension and not worker.steps.is_orphan(obj) and self._is_readable(obj):
                obj.effects.refuse_dropping_operation(name, f"Destroying {name}")
            with Commit(worker.objects, obj) as effects:
                effects.destroy()
            worker.store.note_damage(name, None)
        return {"destroyed": True}

    def _is_readable(self, obj: LoadedObject) -> bool:
        try:
            return obj.number is not None and bool(self._worker.objects.open_file(obj))
        except Outage:
            return False

    def _has_own_folder(self, class_name: str) -> bool:
        """Whether no other class shares this one's folder, as can happen on a disk that ignores case."""
        worker = self._worker
        stored = [name for (name,) in worker.store.scan("SELECT DISTINCT class FROM objects")]
        others = [*worker.program.classes, *stored]
        return not any(worker.folder.share_a_folder(class_name, other) for other in others)

    @_operator_call(needs_code=True)
    def resume(self, cls: ClassArg, id: str | tuple[str, ...]) -> AnyDict:
        """Activates a suspended object again. The message that it died on is handled next."""
        return self._revive(self._name(cls, id), "Resumed")

    @_operator_call(needs_code=True)
    def discard(self, cls: ClassArg, id: str | tuple[str, ...]) -> AnyDict:
        """Drops the inbound message that an object died on, and activates the object again."""
        return self._revive(self._name(cls, id), "Discarded")

    def _revive(self, name: str, answer: str, since: float | None = None) -> AnyDict:
        """Resumes or discards, as the hoped-for `answer` says. `since` limits a discard to one suspension."""
        worker = self._worker
        with Visit(worker.objects, name) as obj:
            if not obj.suspension:
                return {"answer": "NotFound" if obj.number is None else "NotSuspended", "cause": None}
            suspension = json.loads(obj.suspension)
            is_discardable = suspension["on"].get("kind") == "Inbound" and since in (None, suspension["since"])
            if answer == "Discarded" and not is_discardable:
                return {"answer": "NotDiscarded", "cause": suspension["cause"]}
            try:
                self._activate_again(obj, discard=answer == "Discarded")
            except BaseException as error:
                if not is_codes_fault(error) and getattr(error, "remote_class", "") != "MigrationError":
                    raise
                with Commit(worker.objects, obj) as effects:
                    effects.update(suspension=dumps(suspension | {"cause": explain_error(error)}))
                return {"answer": "StillSuspended", "cause": explain_error(error)}
            worker.clients.report_departed(obj)
            return {"answer": answer, "cause": None}

    def _activate_again(self, obj: LoadedObject, *, discard: bool) -> None:
        worker = self._worker
        discarded = jobs_suspended_on(worker.store.run, obj.name) if discard else []
        worker.steps.instantiate(obj)
        with Commit(worker.objects, obj) as effects:
            worker.steps.fill_caches(obj)
            refuse_unfit_work(worker.program, worker.store, obj.name, but=discarded[0].seq if discarded else None)
            for job in discarded:
                effects.remove(job)
                if job.sender:  # an object is told. A `melee.send` gets no receipt, so that its retry is applied
                    refusal = {"status": "Rejected", "reason": "An operator discarded the message."}
                    effects.reply(job, refusal, worker.now())
            effects.update(suspension=None)
            sql = "SELECT seq FROM jobs WHERE object = ? AND queue = 'operation' ORDER BY 1"
            held = worker.store.run(sql, obj.name)
            effects.tasks += [Task("inbox", obj.name), *(Task("operation", seq) for (seq,) in held)]

    # Keeping house

    @_operator_call(is_long=True)
    def expire(self) -> AnyDict:
        """Deletes the stored replies that are past their `keep`."""
        return {"expired": expire_receipts(self._worker)}

    @_operator_call(is_long=True)
    def prune(self) -> AnyDict:
        """Drops the entries of the log that every consumer of their topic has read."""
        return {"pruned": prune_log(self._worker)}

    @_operator_call(needs_code=True)
    def forget(self, name: str) -> AnyDict:
        """Drops the cursor of a consumer that is gone from the code, or from a topic, so that `prune` passes it."""
        worker = self._worker
        topic, _ = worker.program.consumers.get(name, (None, None))
        sql = "DELETE FROM _melee_cursors WHERE name = ? AND topic IS NOT ? RETURNING 1"
        gone = worker.app_db.exists() and worker.app_db.run(sql, name, topic)
        if topic and not gone:
            raise BadInput(f"The code still has the consumer {name}. Remove it there first.", 409)
        for other in worker.program.consumers:  # one may have been waiting for this
            worker.agenda.plan(Task("consumer", other), 0)
        worker.objects.sweeps.plan(worker.now())
        return {"forgotten": bool(gone)}

    @_operator_call(is_long=True, needs_code=True)
    def reindex(self, cls: ClassArg | None = None, *, part: int = 0, parts: int = 1) -> AnyDict:
        """Opens each object and stores its projection again, or does one of `parts` shares of that."""
        worker, count, failed = self._worker, 0, []
        self._refuse_unknown(cls)
        if part >= parts:
            raise BadArguments(f"reindex takes a part from 0 to parts - 1, not {part} of {parts}.")
        for class_name in worker.program.classes if cls is None else [str(cls)]:
            sql = "SELECT id FROM objects WHERE class = ? AND number % ? = ?"
            ids = [id for (id,) in worker.store.scan(sql, class_name, parts, part)]
            count += len(ids)
            failed += ReadModel(worker.steps, class_name).rebuild(ids, even_fresh=True)
        return {"reindexed": count - len(failed), "failed": failed}

    @_operator_call(is_long=True)
    def reset(self, cls: ClassArg | None = None) -> AnyDict:
        """Deletes every object of a class, with all that it owes. With no class, deletes all of them and app.db."""
        with contextlib.nullcontext() if cls else time_travelling(self._worker, may_be_in_step=True):
            return self._delete(cast(str | None, cls))

    def _delete(self, cls: str | None) -> AnyDict:
        worker = self._worker
        has_own_folder = cls is None or self._has_own_folder(cls)
        if not has_own_folder and cls not in worker.program.classes and not self.objects(cls, limit=1):
            raise BadInput(f"On this disk, {cls} names the files of another class. Nothing was deleted.", 409)
        files = worker.folder.object_paths(cls) if has_own_folder else []
        with worker.checkpointer.deleting():
            count = worker.objects.reset(worker.store, cls, [path for _, path in files])
        if built := worker.program.classes.get(cls or ""):
            worker.backups.forget(lambda version: version.startswith(versions_of(built.schema)))
        if cls is None:
            worker.clock.ahead = 0
            worker.share_clock(worker.program)
            worker.store.sync()  # before the backups go, or a crash could leave a setting that names one of them
            worker.backups.prune(kept=0)
        if cls is None and worker.app_db.exists():
            with worker.checkpointer.deleting():
                worker.app_db.empty(migrate=not worker.driver.has_stale_code())
        worker.resets += 1
        return {"deleted": count}

    # Backups, and the clock

    @_operator_call(is_long=True)
    def backup(self, path: str | os.PathLike[str] | None = None) -> AnyDict:
        """Copies all the data as of one moment, to a new or empty folder, or else under backups/. Work goes on.

        If the data is damaged, the result has `damage`, with a sentence for each part that the backup lacks.
        """
        made, damage = self._worker.backups.take(cast(str | None, path))
        return {"path": made, "damage": damage} if damage else {"path": made}

    @_operator_call(is_long=True, syncs_itself=True)
    def restore(self, path: str | os.PathLike[str], *, damaged: bool = False) -> AnyDict:
        """Puts a backup back. What it replaces is `kept` as a backup. One that is not whole needs `damaged`."""
        return self._put_back(str(path), damaged)

    @_operator_call(is_long=True, syncs_itself=True)
    def rewind(self, *, keep_data: bool = False, damaged: bool = False) -> AnyDict:
        """Goes back to the real time, and unless it is to `keep_data`, to the data as it was before the clock moved."""
        if not keep_data:
            return self._put_back(None, damaged)
        with time_travelling(worker := self._worker):
            worker.driver.return_to_real_time(worker)
        return {"restored": None, "kept": None}

    def _put_back(self, source: str | None, damaged: bool) -> AnyDict:
        worker = self._worker

        def vet(backup: Folder, settings: AnyDict, has_whole_app_db: bool) -> None:
            if not worker.may_be_ahead:
                refuse_ahead(str(source), settings.get("ahead", 0), is_backup=True)
            # `melee dev`, which alone sets `before_migration`, takes such a backup and then shows the build's fault.
            if not worker.before_migration and has_whole_app_db and backup.exists(backup / "app.sqlite"):
                refuse_other_history(backup, worker.program.schema)

        with time_travelling(worker):
            result = Restore(worker.folder).run(source, vet, worker.driver.replace_worker, damaged=damaged)
        logger.info("The data is now that of %s.", result["restored"])
        return result

    @_operator_call(is_long=True)
    def advance(self, when: str | float | timedelta | datetime) -> AnyDict:
        """Moves the clock of `melee dev`, and runs all that falls due on the way. `when` is as for the command."""
        with time_travelling(worker := self._worker):
            return worker.driver.advance_data_clock(cast(Any, when), None, math.inf)

    @_operator_call(is_long=True)
    def _advance_a_stretch(self, when: str | float = "", to: float | None = None) -> AnyDict:
        """Advances for a quarter of a real second. Until it is `done`, call it again for the rest of the way."""
        with time_travelling(worker := self._worker):
            return worker.driver.advance_data_clock(when, to, 0.25)


# ==== src/melee/_web/forms.py =========================================================================================
# Headers, cookies and forms.
#
# Reads the parts of a request. Malformed input raises an error that becomes a 400.

HEADER_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_BARE_PERCENT = re.compile(rb"%(?![0-9A-Fa-f]{2})")
_HEADER_OPTION = re.compile(r';\s*([\w*-]+)\s*=\s*(?:"((?:[^"\\]|\\"(?!\s*(?:;|$))|\\)*+)"|([^;\s]*))')


@seen_by_users
class Headers(dict[str, str]):
    """Headers, by name in any case."""

    def __getitem__(self, name: str) -> str:
        return dict.__getitem__(self, name.lower())

    def __contains__(self, name: object) -> bool:
        return dict.__contains__(self, str(name).lower())

    def get(self, name: str, default: Any = None) -> Any:
        return dict.get(self, name.lower(), default)

    def __setitem__(self, name: str, value: str) -> None:
        dict.__setitem__(self, name.lower(), value)

    def __delitem__(self, name: str) -> None:
        dict.__delitem__(self, name.lower())

    def pop(self, name: str, /, *default: Any) -> Any:
        return dict.pop(self, name.lower(), *default)

    def __ior__(self, other: Any) -> Self:  # type: ignore[override,misc]
        self.update(other)
        return self

    update, setdefault = MutableMapping.update, MutableMapping.setdefault  # dict's own would not lower the names

    @classmethod
    def received(cls, pairs: list[tuple[bytes, bytes]]) -> Self:
        headers = cls({name.decode().lower(): value.decode("latin-1") for name, value in pairs})
        if len(headers) < len(pairs):
            repeated: dict[str, list[str]] = {}
            for name, value in pairs:
                repeated.setdefault(name.decode().lower(), []).append(value.decode("latin-1"))
            headers = cls({name: ("; " if name == "cookie" else ", ").join(each) for name, each in repeated.items()})
        return headers


@seen_by_users
class MissingField(BadInput, KeyError):
    __str__ = Exception.__str__  # KeyError's would put the message in quotes


@seen_by_users
class Fields(dict[str, T]):
    """Named values from a request. A name gives its first value, and `getall` every one."""

    def __init__(self, pairs: Iterable[tuple[str, T]] = ()) -> None:
        self.pairs = list(pairs)
        for name, value in self.pairs:
            self.setdefault(name, value)

    def getall(self, name: str) -> list[T]:
        return [value for each, value in self.pairs if each == name]

    def __missing__(self, name: str) -> NoReturn:
        raise MissingField(f"The request has no field {name!r}.")


@dataclass(frozen=True)
class Upload:
    """An uploaded file. Its `filename` has no folders, but is otherwise the client's text."""

    filename: str
    content_type: str
    data: bytes = field(repr=False)


def _decode(data: bytes, where: str, charset: str = "UTF-8") -> str:
    try:
        return data.decode(charset)
    except UnicodeDecodeError:
        raise BadInput(f"The {where} is not valid {charset}.") from None


def _decode_field(data: bytes, charset: str) -> str:
    """Decodes in a charset that the client names. Codecs with no alias are refused, since some are very slow."""
    name, aliases = re.sub(r"[^a-z0-9]+", "_", charset.lower()), encodings.aliases.aliases
    name = {"us_ascii": "utf_8", "ascii": "utf_8", "windows_874": "cp874", "windows_31j": "cp932"}.get(name, name)
    with contextlib.suppress(LookupError):
        if name in aliases or name in aliases.values() or name in ("koi8_u", "cp874"):
            return _decode(data, "form", "UTF-8" if name == "utf_8" else name)
    raise BadInput(f"The form names the charset {charset[:40]!r}, which is unknown.")


def unescape(data: bytes, where: str) -> str:
    if b"%" not in data:
        return _decode(data, where)
    pieces = re.finditer(rb"(?s).{1,65536}[^%]{0,2}", data)  # pieces save memory, and none ends inside an escape
    return _decode(b"".join([_unquote(piece[0]) for piece in pieces]), where)


def _unquote(data: bytes) -> bytes:
    """Decodes %XX. It is rewritten as quoted-printable's =XX, whose decoder is in C and so is much faster."""
    # As the URL standard says, a % that starts no escape is plain text. A replace is quicker for a run of them.
    escaped = _BARE_PERCENT.sub(b"%25", data.replace(b"=", b"%3D").replace(b"%%", b"%25%").replace(b"%%", b"%25%"))
    return binascii.a2b_qp(escaped.replace(b"%", b"="))


def parse_urlencoded(data: bytes, where: str) -> Iterator[tuple[str, str]]:
    if data.count(b"&") >= MAX_FIELDS:
        raise BadInput(f"The {where} has more than {MAX_FIELDS:,} fields.", 413)
    for pair in filter(None, data.replace(b"+", b" ").split(b"&")):
        name, _, value = pair.partition(b"=")
        yield unescape(name, where), unescape(value, where)


def parse_cookies(header: str) -> dict[str, str]:
    """One odd cookie, which any other program on localhost may have set, spoils no other."""
    cookies: dict[str, str] = {}
    for name, equals, value in (pair.partition("=") for pair in header.split(";")):
        value = value.strip()
        value = value[1:-1] if len(value) > 1 and value[0] == value[-1] == '"' else value
        if equals and name.strip():
            cookies.setdefault(name.strip(), unquote_to_bytes(value.encode("latin-1")).decode(errors="replace"))
    return cookies


def _header_options(value: str) -> dict[str, str]:
    options = {name.lower(): quoted or bare for name, quoted, bare in _HEADER_OPTION.findall(value)}
    for escape, char in {'\\"': '"', "%22": '"', "%0D": "\r", "%0A": "\n"}.items():  # as curl and browsers write them
        options = {name: text.replace(escape, char) for name, text in options.items()}
    return options


def parse_multipart(body: bytes, content_type: str) -> Iterator[tuple[str, str | Upload]]:
    """The fields and files of a form, as RFC 7578 has them."""
    parts, fields = list(_split_multipart(body, content_type)), []
    for headers, data in parts:
        options = _header_options(headers.get("content-disposition", ""))
        if "name" not in options:
            raise BadInput("A part of the multipart form has no name in its headers.")
        fields.append((options, headers.get("content-type"), _undo_transfer_encoding(headers, data)))
    default = next((data.decode("latin-1") for options, _, data in fields if options["name"] == "_charset_"), "")
    for options, kind, data in fields:
        if "filename" not in options:
            charset = _header_options(kind or "").get("charset") or default[:100] or "utf-8"
            yield options["name"], _decode_field(data, charset)
        elif options["filename"] or data:  # else it is a file input that was left empty
            filename = CONTROL_CHARACTER.sub("", re.split(r"[/\\]", options["filename"])[-1])
            filename = filename if filename.strip(".") else "upload"
            yield options["name"], Upload(filename, kind or "application/octet-stream", data)


def _undo_transfer_encoding(headers: dict[str, str], data: bytes) -> bytes:
    encoding = headers.get("content-transfer-encoding", "").lower()
    try:
        if encoding == "base64":
            return binascii.a2b_base64(b"".join(data.split()), strict_mode=True)
    except binascii.Error:
        raise BadInput("A part of the multipart form is not valid base64.") from None
    return binascii.a2b_qp(data) if encoding == "quoted-printable" else data


def _split_multipart(body: bytes, content_type: str) -> Iterator[tuple[dict[str, str], bytes]]:
    boundary = _header_options(content_type).get("boundary")
    if not boundary:
        raise BadInput("The multipart form names no boundary in its Content-Type.")
    # A boundary counts only as a whole line, so that it may begin a longer line in a file.
    line = re.escape(b"--" + boundary.encode("latin-1")) + rb"(?:(--)[ \t]*+(?:\r?\n|\Z)|[ \t]*+\r\n)"
    delimiter = re.compile(rb"\r\n" + line)
    mark, budget = re.match(line, body) or delimiter.search(body), 256 * MAX_FIELDS
    if not mark or (mark[1] and body.strip() != mark[0].strip()):
        raise BadInput("The multipart form is truncated, or no part starts with the boundary in its Content-Type.")
    for _ in range(MAX_FIELDS + 1):
        if mark and mark[1]:
            return
        start, mark = mark and mark.end(), mark and delimiter.search(body, mark.end())
        if not start or not mark:
            raise BadInput("The multipart form is truncated: its closing boundary is missing.")
        head_end = body.find(b"\r\n\r\n", start - 2, min(start + MAX_HEAD, mark.start() + 2))
        if head_end < 0:
            raise BadInput("A part of the multipart form has no name in its headers.")
        if (budget := budget - max(0, head_end - start)) < 0:
            raise BadInput("The headers of the multipart form's parts are too large.", 413)
        lines = _decode(body[start : max(start, head_end)], "form").split("\r\n")
        headers = {name.strip().lower(): value.strip() for name, _, value in (each.partition(":") for each in lines)}
        yield headers, body[head_end + 4 : mark.start()]
    raise BadInput(f"The multipart form has more than {MAX_FIELDS:,} fields.", 413)


# ==== src/melee/_web/requests.py ======================================================================================
# Requests and responses.
#
# What a handler is given and gives back. No text that goes into a response's header may hold a newline, since that
# would let it add headers of its own.

_WEB_TYPES = {"js": "text/javascript", "mjs": "text/javascript", "webp": "image/webp", "woff2": "font/woff2"}
_SINGLE_HEADERS = {"content-type", "content-disposition", "etag", "expires", "last-modified", "location"}


@seen_by_users
class _Session(AnyDict):
    """A dict that notes which keys are read. If a request opens a stream, a later change to those keys closes it."""

    def __init__(self, values: AnyDict) -> None:
        super().__init__(values)
        self.read: set[object] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self.read.add(key)
        return super().__contains__(key)

    def __iter__(self) -> Iterator[str]:
        self.read.update(super().keys())
        return super().__iter__()

    def __len__(self) -> int:
        return len(list(self.__iter__()))

    def copy(self) -> AnyDict:
        return dict(self.items())

    if not TYPE_CHECKING:  # dict's own methods would bypass those above, and so note no read
        get, keys, items, values, __eq__ = Mapping.get, Mapping.keys, Mapping.items, Mapping.values, Mapping.__eq__
        setdefault, __ne__ = MutableMapping.setdefault, object.__ne__


def session_texts(session: AnyDict) -> dict[str, str]:
    """Each value as JSON. This does not count as reading them."""
    return {key: dumps(value) for key, value in dict.items(session)}


class Request:
    """An HTTP request."""

    error: BaseException | None = None
    """For an `@app.error` or `@app.rejected` handler, what was raised."""
    client: str = "127.0.0.1"
    """The address of the peer, which behind a proxy is the proxy's."""
    _keep_alive = True
    _route: Sequence[tuple[str, str]] = ()  # the path's parameters
    _declared: tuple[str, int] | None = None  # where its route is
    _secret: Callable[[], bytes]
    _params: Fields[str] | None = None
    _session_text, _session_id = "{}", ""
    _is_chunkable = True  # which an HTTP/1.0 client's is not
    _checks_origin = True
    _is_refresh = False  # whether a live page that is already open is asking for its stream
    _stream: Stream | None = None  # that has been opened for it

    def __init__(self, method: str, target: bytes, headers: Headers) -> None:
        self.method, self.headers, self.body = method, headers, b""
        if not target.startswith(b"/"):
            if not (url := re.match(rb"https?://([^/?]*)/?", target)):
                raise BadInput('The path of a request starts with "/".')
            headers["host"], target = url[1].decode(), b"/" + target[url.end() :]
        path, _, self._query = target.partition(b"?")
        self.path = unescape(path, "path")
        self._segments = self.path.split("/")[1:]
        if b"%" in path:  # an escaped slash does not end a segment
            self._segments = [unescape(part, "path") for part in path.split(b"/")[1:]]

    @property
    def _target(self) -> str:
        path = "".join(f"/{quote(part, safe='')}" for part in self._segments)
        return f"{path}?{self._query.decode('latin-1')}" if self._query else path

    @functools.cached_property
    def query(self) -> Fields[str]:
        return Fields(parse_urlencoded(self._query, "query"))

    @functools.cached_property
    def form(self) -> Fields[str]:
        return Fields((name, value) for name, value in self._parts if isinstance(value, str))

    @functools.cached_property
    def files(self) -> Fields[Upload]:
        return Fields((name, value) for name, value in self._parts if isinstance(value, Upload))

    @functools.cached_property
    def _parts(self) -> list[tuple[str, str | Upload]]:
        content_type = self.headers.get("content-type", "")
        kind = content_type.partition(";")[0].strip().lower()
        if kind == "application/x-www-form-urlencoded":
            return list(parse_urlencoded(self.body, "form"))
        return list(parse_multipart(self.body, content_type)) if kind == "multipart/form-data" else []

    @property
    def params(self) -> Fields[str]:
        """The path's parameters, then the query's, then the form's. The first to have a name wins."""
        if self._params is None:
            query, form = self.query.pairs if self._query else (), self.form.pairs if self.body else ()
            self._params = Fields([*self._route, *query, *form])
        return self._params

    @functools.cached_property
    def cookies(self) -> dict[str, str]:
        return parse_cookies(self.headers.get("cookie", ""))

    def json(self) -> Any:
        """The body, read as JSON."""
        return parse_json(self.body, "The body")

    @property
    def log(self) -> Log:
        return Log(f"{self.method} {self.path}")

    @functools.cached_property
    def session(self) -> AnyDict:
        """A dict that is kept in a signed cookie. The browser can read it, but not change it."""
        signed, _, signature = self.cookies.get(self._session_name(), "").rpartition(".")
        if hmac.compare_digest(self._sign(signed).encode(), signature.encode()):
            payload, _, id = signed.partition(".")
            self._session_text = base64.urlsafe_b64decode(payload + "==").decode()
            self._session_id = id or signature[:16]  # version 0.2 wrote none
        return _Session(json.loads(self._session_text))

    def _sign(self, text: str) -> str:
        return hmac.digest(self._secret(), text.encode(), "sha256").hex()

    def _session_name(self) -> str:  # cookies ignore ports, so each data folder needs a name of its own
        return f"melee_{self._sign('the name of the cookie')[:8]}"

    def _save_session(self, response: Response) -> set[str]:
        """Sets the cookie if the session has changed, and gives the keys whose values have."""
        values = dict(dict.items(self.session))
        if (text := dumps(cross(values, "session"))) == self._session_text:
            return set()
        payload = base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")
        if len(payload) > 3900:
            advice = "Keep large data in an object."
            raise Error(f"The session is {len(payload):,} bytes, more than a cookie holds. {advice}")
        self._session_id = self._session_id or os.urandom(8).hex()
        signed, secure = f"{payload}.{self._session_id}", self.headers.get("x-forwarded-proto") == "https"
        value, max_age = (f"{signed}.{self._sign(signed)}", None) if values else ("", 0)
        response.set_cookie(self._session_name(), value, max_age=max_age, secure=secure)
        before, after = session_texts(json.loads(self._session_text)), session_texts(values)
        return {key for key, _ in before.items() ^ after.items()}


class Joining(NamedTuple):
    """What `join` asks for. The site does it once the handler has returned."""

    handle: Handle
    state: str
    protocol: str | None


_response_json = json.JSONEncoder(allow_nan=False).encode


class Response:
    """An HTTP response. A str is sent as HTML, a dict or list as JSON, and bytes as they are.

    An iterator of str or bytes is sent as it yields.
    """

    _cookies: tuple[str, ...] = ()
    _file: tuple[BinaryIO, int] | None = None  # a file to send in place of the body, and how many bytes of it
    _chunks: Iterator[str | bytes] | None = None  # an iterator to send in place of the body
    _source: Feed | Joining | None = None  # what the stream comes from, if this response opens one
    _handshake = b""  # a WebSocket's handshake, to send in place of the head
    _notice: tuple[str, BaseException | None] | None = None  # the text and cause, if this is melee's own answer

    def __init__(
        self, body: Any = None, status: int | None = None, headers: Mapping[str, str] | Iterable[tuple[str, str]] = ()
    ) -> None:
        if isinstance(body, str):
            self.body, kind = body.encode("utf-8", "replace"), "text/html; charset=utf-8"
        elif isinstance(body, (dict, list)):
            self.body, kind = _response_json(body).encode(), "application/json"
        elif body is None or isinstance(body, bytes | bytearray):
            self.body, kind = bytes(body or b""), "" if body is None else "application/octet-stream"
        elif isinstance(body, Iterator):
            self.body, self._chunks, kind = b"", body, "text/plain; charset=utf-8"
        else:
            kinds = "a str, dict, list, bytes, None or Response"
            raise TypeError(f"A handler returns {kinds}, or an iterator of str or bytes, not {body!r}.")
        self._status = status
        self._implied = 204 if body is None else 200  # the status if none is given, which an error handler changes
        self.headers = Headers({"content-type": kind} if kind else {})
        for name, value in cast(Any, headers.items() if isinstance(headers, Mapping) else headers) if headers else ():
            if name.lower() == "set-cookie":  # it may come many times, but cannot be joined into a list
                self._cookies += (value,)
            elif name in self.headers and name.lower() not in _SINGLE_HEADERS:
                self.headers[name] = f"{self.headers[name]}, {value}"
            else:
                self.headers[name] = value

    @property
    def status(self) -> int:
        return self._implied if self._status is None else self._status

    @status.setter
    def status(self, status: int) -> None:
        self._status = status

    def set_cookie(
        self,
        name: str,
        value: str,
        *,
        max_age: float | timedelta | None = None,
        http_only: bool = True,
        secure: bool = False,
    ) -> None:
        """Sets a cookie for the whole site, with SameSite=Lax. A `max_age` of 0 removes it."""
        if not HEADER_TOKEN.fullmatch(name):
            raise BadInput(f"{name!r} cannot be the name of a cookie.")
        parts = [f"{name}={quote(value, safe='')}", "Path=/", "SameSite=Lax"]
        if http_only:
            parts.append("HttpOnly")
        if secure:
            parts.append("Secure")
        if max_age is not None:
            parts.append(f"Max-Age={int(as_seconds(max_age, 'max_age'))}")
        self._cookies += ("; ".join(parts),)

    @property
    def _is_streamed(self) -> bool:
        return self._chunks is not None or self._source is not None

    def _copy(self) -> Response:
        """A handler may return one response to many requests, so it is never changed in place."""
        other = object.__new__(Response)
        vars(other).update(vars(self), headers=Headers(self.headers))
        return other


@seen_by_users
class Halt(Exception):
    """Ends a request early, with the response that it carries."""

    def __init__(self, response: Response) -> None:
        super().__init__("halt() is for routes and filters. In a durable method, raise Reject.")
        self.response = response


def halt(status: int, body: Any = None) -> NoReturn:
    """Ends the request at once, with this status. A bare 404 is answered by `@app.not_found`."""
    if body is None and status == 404:
        raise NotFound("The route called halt(404).")
    response = (
        plain_response(status) if body is None else body._copy() if isinstance(body, Response) else Response(body)
    )
    response.status = status
    raise Halt(response)


def redirect(path: str, status: int = 303) -> Response:
    """Sends the browser to a path or URL."""
    if not isinstance(path, str):
        raise TypeError(f"redirect takes a path or URL as a string, not {path!r}.")
    return Response(b"", status, {"location": quote(path, safe="!#$%&'()*+,/:;=?@[]~"), "content-type": "text/plain"})


def render(view: str, /, **locals: Any) -> Response:
    """The page that views/NAME.html makes from these locals. A view such as feed.xml has the type of its name."""
    views = find_host().program.views
    response = Response(views.render(view, locals))
    if not (file := views.find(view) or "").lower().endswith(".html"):
        response.headers["content-type"] = content_type_of(file, "text/plain")
    return response


def content_type_of(name: str, unknown: str = "application/octet-stream") -> str:
    kind, packing = mimetypes.guess_type(name)
    kind = _WEB_TYPES.get(name.rpartition(".")[2], kind)
    kind = unknown if packing or not kind else kind
    return kind + "; charset=utf-8" * kind.startswith("text/")


def live(method: Callable[[*Ts], Any], *args: *Ts) -> Response:
    """A stream of server-sent events: the result of `handle.method`, at once and whenever it changes."""
    handle, watched = addressee(method, "live")
    return watch_response(handle, watched.name, watched.arguments(args), None)


def join(handle: Durable, state: Any = None, *, protocol: str | None = None) -> Response:
    """Makes the request a client of an object: a WebSocket if it asks for one, and otherwise a stream of events.

    `protocol` is the subprotocol that a WebSocket is answered with, if it has offered that one.
    """
    if not isinstance(protocol, str | None):
        raise TypeError(f'protocol= takes the name of one subprotocol, such as "chat.v1", not {protocol!r}.')
    target: object = handle
    if not isinstance(target, Handle):
        raise TypeError(f'melee.join takes a handle, as in Room.get("lobby"), not {handle!r}.')
    hosting_worker(target, "join")
    return _streaming(Joining(target, stored_form(state, "state"), protocol))


def watch_response(handle: Handle, method: str, args: list[Any], view: str | None) -> Response:
    return _streaming(hosting_worker(handle, "live").watch(handle._name, method, args, handle._create, view))


def hosting_worker(handle: Handle, user: str) -> Worker:
    if not isinstance(worker := handle._host(), Worker):
        raise Error(f"{user}() needs the process that hosts the objects, and this one is only connected to it.")
    return worker


def _streaming(source: Feed | Joining) -> Response:
    response = Response(b"", headers={"content-type": "text/event-stream", "cache-control": "no-store"})
    response._source = source
    return response


def plain_response(status: int, text: str = "", cause: BaseException | None = None, /, **headers: str) -> Response:
    """An answer of melee's own. A browser gets it as a page, on which a developer also sees its `cause`."""
    headers = {"content-type": "text/plain; charset=utf-8", **headers}
    response = Response(f"{text or status_phrase(status)}\n", status, headers)
    response._notice = text, cause
    return response


@functools.cache
def status_phrase(status: int) -> str:
    return next((each.phrase for each in http.HTTPStatus if each == status), "Unknown")


# ==== src/melee/_web/live_pages.py ====================================================================================
# The scripts that keep the elements marked data-live current. Nodes are changed in place, so what a visitor has typed,
# ticked or focused stays. It must stay with its own row, and where that row cannot be told for sure it is dropped.

_ROWS_SCRIPT = """\
// A form's fields hide its own properties, so these are reached through the prototypes.
const attribute = (node, name) => node.nodeType == 1 && Element.prototype.getAttribute.call(node, name) || "";
const childrenOf = node => [...Reflect.get(Node.prototype, "childNodes", node)];
const parentOf = node => Reflect.get(Node.prototype, "parentNode", node);
const within = node => [node, ...childrenOf(node).flatMap(within)];
const isBox = node => /^(checkbox|radio)$/.test(node.type);
const withoutNumbers = text => text.replace(/\\d+/g, "#");

const used = new WeakSet();  // a list shows its first option though nobody has chosen it
for (const type of ["change", "focusin"]) document.addEventListener(type, event => used.add(event.target), true);
const isEdited = node =>
  node.nodeName == "OPTION" ? node.selected != node.defaultSelected && used.has(node.closest("select")) :
  isBox(node) ? node.checked != node.defaultChecked :
  /^(INPUT|TEXTAREA)$/.test(node.nodeName) && node.value != node.defaultValue;
const isTouched = node => node == document.activeElement || node.open === true || isEdited(node);

function reset(node) {
  if (node.nodeName == "OPTION") node.selected = node.defaultSelected;
  else if (isBox(node)) node.checked = node.defaultChecked;
  else if (isEdited(node)) node.value = node.defaultValue;
}

// What tells one row from another: its text, its keys, which are what it would submit or lead to, and its address.
const textsOf = nodes => nodes.filter(node => node.nodeType == 3 && parentOf(node).nodeName != "TEXTAREA")
  .map(node => node.nodeValue.trim()).filter(Boolean);
const keysOf = nodes => nodes.flatMap(node => {
  const isTyped = node.nodeName == "INPUT" && !/^(hidden|radio|checkbox|submit)$/.test(node.type);
  return ["action", "formaction", "href", "src", "name", ...isTyped ? [] : ["value"]]
    .filter(name => attribute(node, name)).map(name => `${name} ${attribute(node, "name")}=${attribute(node, name)}`);
});
const isChoice = node => isBox(node) || node.nodeName == "OPTION";
const kindOf = node => [node.nodeName, node.type, withoutNumbers(attribute(node, "name"))].join();
const hiddenIdsIn = node => [...Element.prototype.querySelectorAll.call(node, "input[type=hidden]")]
  .filter(each => /^(?!request|version).*(id|pk|key|slug)$/i.test(each.name));

// A field's address is what tells the server which row it is for, as far as that is inside `row`.
function addressOf(field, row) {
  const control = field.closest("select") ?? field;
  const names = ["name", "id"].map(name => attribute(control, name)).filter(name => /\\d/.test(name));
  let node = field, ids = [];
  for (; node != row && node.nodeName != "FORM"; node = parentOf(node))
    if (!ids.length) ids = hiddenIdsIn(parentOf(node));
  return [...names, isChoice(field) && attribute(field, "value"), attribute(node, "action"),
    ...ids.map(each => each.value)].filter(Boolean).join(" ");
}

// Rows with no element around each have their text beside them. What lies between two of them is split at a line's
// end, or else goes to the box before it or the field after it, whichever fits what is around the first and the last.
function besideRows(lists) {
  const beside = (row, way, rows) => {
    const found = [];
    for (let next = row[way]; next && !rows.has(next); next = next[way])
      if (next.nodeType == 1 || next.nodeValue.trim()) found.push(next);
    return found;
  };
  const all = new Set(lists.flat()), rows = lists.find(rows => rows[1]) ?? [];
  const [above, below] = ["previousSibling", "nextSibling"].map(way => row => beside(row, way, all));
  const gap = rows[1] && parentOf(rows[0]) == parentOf(rows[1]) ? below(rows[0]).map(node => node.nodeName) : [];
  const starts = (nodes, names) => names.every((name, at) => nodes[at]?.nodeName == name);
  const splits = [...gap.flatMap((name, at) => /^[BH]R$/.test(name) ? [at + 1] : []),
    ...gap.length && isBox(rows[0]) ? [gap.length, 0] : [0, gap.length]];
  const split = !gap.length ? 0 : splits.find(at =>
    starts(below(rows.at(-1)), gap.slice(0, at)) && starts(above(rows[0]), gap.slice(at).reverse())) ?? splits[0];
  return row => [...above(row).slice(0, gap.length - split).reverse(), row, ...below(row).slice(0, split)];
}

// Given a text for each old and each new row, gives what blanks the numbers in it that only count the rows.
function positionBlanker(lists) {
  const offsets = lists.flatMap(texts => texts.map((text, at) => text.match(/\\d+/g)?.map(each => each - at) ?? []));
  const counts = offsets[0].map((offset, at) => offset >> 1 == 0 && offsets.every(each => each[at] == offset));
  return (text, at = 0) => text.replace(/\\d+/g, number => counts[at++] ? "#" : number);
}

// For each mark, the one row that has it, or null if several do.
function ownersOf(rows) {
  const owners = new Map();
  for (const row of rows) for (const mark of row.marks) owners.set(mark, owners.has(mark) ? null : row);
  return owners;
}

// Gives what finds the new row for an old one and its field. Only a mark that is in one row on each side can tell.
function rowFinder(olds, news, kind) {
  const around = besideRows([olds, news]), sides = [olds, news].map(rows => rows.map(node => {
    const nodes = around(node).flatMap(within), fields = within(node).filter(each => kindOf(each) == kind);
    return {node, texts: textsOf(nodes), keys: keysOf(nodes), addresses: fields.map(each => addressOf(each, node))};
  }));
  const [blankAddress, blankText] = [row => row.addresses[0], row => row.texts.join()]
    .map(text => positionBlanker(sides.map(rows => rows.map(text))));
  for (const row of sides.flat()) {
    row.text = blankText(row.texts.join()), row.addresses = row.addresses.map(each => blankAddress(each));
    row.wholes = [`text ${row.text}`, `wording ${withoutNumbers(row.text)}`, `all ${row.text} ${row.keys}`];
    row.parts = [...new Set(row.texts.map(withoutNumbers))];
    row.marks = new Set([...row.addresses.map(each => `at ${each}`), ...row.wholes, ...row.parts]);
  }
  const [before, after] = sides, [had, has] = sides.map(ownersOf), rows = new Map(before.map(row => [row.node, row]));
  const isStill = olds.length == news.length &&
    before.every((row, at) => `${[...row.marks]}` == `${[...after[at].marks]}`);
  return (node, field) => {
    const old = rows.get(node), address = blankAddress(addressOf(field, node));
    const follow = mark => had.get(mark) == old && has.get(mark), size = parts => parts.join("").length;
    if (isStill) return after[before.indexOf(old)].node;
    // If its words have changed too, then more of its own must have stayed than gone, and all of its keys.
    const own = old.parts.filter(part => had.get(part) == old && has.get(part) !== null);
    const hasMost = row => row && 2 * size(own.filter(part => follow(part) == row)) > size(own) &&
      old.keys.every(key => row.keys.includes(key) || (address.includes("#") && /\\d/.test(key)));
    const isNamed = address.includes("#") ? /\\d/.test(address) : address;  // by more than its position
    const fresh = [isNamed && `at ${address}`, ...old.wholes].map(follow).find(Boolean) ??
      own.map(follow).find(hasMost);
    if (fresh && (fresh.addresses.includes(address) || (fresh.text == old.text && !isChoice(field)))) return fresh.node;
  };
}

// The nearest texts above the end of a chain of nodes.
const headingOf = chain => chain.toReversed().map(node => {
  const earlier = childrenOf(parentOf(node)), above = earlier.slice(0, earlier.indexOf(node));
  return textsOf(above.filter(each => !/^(LABEL|BUTTON|SELECT)$/.test(each.nodeName)).flatMap(within));
}).find(texts => texts.length) ?? [];

// Whether the form around two chains is still about the same thing, and has not gone on to the next question.
function isSameForm(chain, twins) {
  const forms = [chain, twins].map(nodes => parentOf(nodes.at(-1)).closest("form"));
  if (forms.includes(null)) return true;
  const [had, has] = forms.map(form => Map.groupBy(hiddenIdsIn(form), node => node.name));
  const isSameId = ([name, [old, ...more]]) => more[0] || has.get(name)?.length != 1 || /\\d/.test(name) ||
    has.get(name)[0].value == old.value;
  if ([...had].every(isSameId) && attribute(forms[0], "action") == attribute(forms[1], "action")) return true;
  const [above, now] = [chain, twins].map(headingOf);
  return above.filter(text => !now.includes(text)).length <= above.length / 4;
}

// Whether a field with no others like it is still the same one. In a list it is a row like any other. Elsewhere it is,
// unless both what it submits and the text above it have changed.
function isSameLoneField(chain, twins) {
  const [field, twin] = [chain.at(-1), twins.at(-1)], depth = chain.findLastIndex(node =>
    /^(LI|TR|DL)$/.test(node.nodeName) || (field.type == "radio" && node.textContent.trim()));
  if (depth >= 0) return rowFinder([chain[depth]], [twins[depth]], kindOf(field))(chain[depth], field);
  const keys = nodes => keysOf(within(nodes.findLast(node => node.nodeName == "FORM") ?? nodes.at(-1))
    .filter(node => node.nodeName != "OPTION")).join();
  const [above, now] = [chain, twins].map(nodes => headingOf(nodes).map(withoutNumbers));
  if ((isChoice(field) && field.value != twin.value) || !isSameForm(chain, twins)) return false;
  return keys(chain) == keys(twins) || !above.length || now.some(text => above.includes(text)) ||
    (field.id && field.id == twin.id);
}

// The new nodes for a chain of old ones, which leads from one of `olds` down to a field.
function twinsOf(chain, olds, news, finders) {
  const field = chain.at(-1), kind = kindOf(field), twins = [];
  const leads = (node, depth) => node.nodeName == chain[depth].nodeName &&
    (depth == chain.length - 1 ? kindOf(node) == kind : childrenOf(node).some(child => leads(child, depth + 1)));
  let isKnown = false;  // whether its row has been told from others
  for (const [depth, node] of chain.entries()) {
    [olds, news] = [olds, news].map(nodes => nodes.filter(each => leads(each, depth)));
    // A field's own id is often its position, for its label's sake. An id that several rows have tells nothing.
    const isLone = olds.length < 2 && news.length < 2, id = "form" in node ? "" : attribute(node, "id");
    const [namesakes, named] = [olds, news].map(nodes => nodes.filter(each => attribute(each, "id") == id));
    const hasId = id && namesakes.length < 2 && named.length < 2, path = [kind, ...chain.map(each => each.nodeName)];
    if (!news.length) return;
    if (!hasId && !isLone && finders.get(olds[0])?.path != `${path}`)  // many fields may ask about the same rows
      finders.set(olds[0], {path: `${path}`, find: rowFinder(olds, news, kind)});
    const twin = hasId ? named[0] : isLone ? news[0] : finders.get(olds[0]).find(node, field);
    if (!twin) return;
    if (!isKnown && !isLone && node.nodeName != "OPTION") {
      if (!isSameForm([...chain.slice(0, depth), olds[0]], [...twins, news[0]])) return;
      isKnown = true;
    }
    isKnown ||= hasId && /^(LI|TR|ARTICLE|P)$/.test(node.nodeName);
    twins.push(twin);
    [olds, news] = [childrenOf(node), childrenOf(twin)];
  }
  return isKnown || isSameLoneField(chain, twins) ? twins : undefined;
}

// Ties each touched field, and the nodes around it, to their new versions. It also gives the fields that have none.
function tie(olds, news) {
  const ties = new Map(), lost = [], finders = new Map();
  const isFree = (one, other) => (ties.get(one) ?? other) == other;
  for (const root of olds)
    for (const field of within(root).filter(node => node.nodeType == 1 && node != document.body && isTouched(node))) {
      const chain = [field];
      while (chain[0] != root) chain.unshift(parentOf(chain[0]));
      const twins = twinsOf(chain, olds, news, finders);
      if (twins?.every((twin, depth) => isFree(twin, chain[depth]) && isFree(chain[depth], twin)))
        twins.forEach((twin, depth) => ties.set(twin, chain[depth]).set(chain[depth], twin));
      else lost.push(field);
    }
  return [ties, lost];
}
"""
MORPH_SCRIPT = _ROWS_SCRIPT + """\
function morph(old, fresh, ties) {
  if (!ties.has(old) && old.isEqualNode(fresh)) return;
  if (old.nodeType != 1) return void (old.nodeValue = fresh.nodeValue);
  for (const name of old.getAttributeNames())
    if (!fresh.hasAttribute(name) && !(name == "open" && ties.has(old))) old.removeAttribute(name);
  for (const name of fresh.getAttributeNames())
    if (old.getAttribute(name) != fresh.getAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
  const olds = childrenOf(old), news = childrenOf(fresh);
  const pairs = news.map(node => ties.get(node)), kept = new Set(pairs);
  // The others pair up if they are equal, and then by their kind. A field has a value of its own, so it is made anew.
  const isField = node => /^(INPUT|TEXTAREA|SELECT|OPTION)$/.test(node.nodeName);
  for (const key of [node => node.outerHTML ?? node.nodeName + node.nodeValue,
                     node => isField(node) ? node : node.nodeName + attribute(node, "id")]) {
    const free = Map.groupBy(olds.filter(node => !kept.has(node)).reverse(), key);
    news.forEach((node, index) => kept.add(pairs[index] ??= free.get(key(node))?.pop()));
  }
  for (const node of olds) if (!kept.has(node)) old.removeChild(node);
  let at = old.firstChild;
  news.forEach((child, index) => {
    const node = pairs[index];  // moving what is focused would undo that, so the rest moves around it
    if (node && (node == at || Node.prototype.contains.call(node, document.activeElement))) at = node.nextSibling;
    else old.insertBefore(node ?? child.cloneNode(true), at);
    if (node) morph(node, child, ties);
  });
}
function show(html) {
  const top = page => [...page.querySelectorAll("[data-live]:not([data-live] *)")];
  const page = new DOMParser().parseFromString(html, "text/html");
  let olds = top(document), news = top(page), [ties, lost] = tie(olds, news);
  let matches = olds.map((old, index) => {
    const id = attribute(old, "id");
    return id ? news.find(node => attribute(node, "id") == id) : news[index];
  });
  // If live elements have come, gone or moved, only the whole page can say where they belong.
  const hasMoved = (match, index) => !match || (ties.get(olds[index]) ?? match) != match;
  if (olds.length != news.length || matches.some(hasMoved)) {
    olds = [document.body], matches = [page.body];
    [ties, lost] = tie(olds, matches);
  }
  for (const field of lost) field.blur(), reset(field);
  // A browser keeps what was once entered, even after it has been saved and the server has changed it again.
  const unedited = [...ties.keys()].filter(node => node.nodeName != "OPTION" && !isEdited(node));
  // Boxes and options untick each other as they are renamed and moved.
  const chosen = [...ties.keys()].filter(node => document.contains(node) && isEdited(node)).flatMap(node =>
    node.checked === true ? [[node, "checked"]] : node.selected === true ? [[node, "selected"]] : []);
  olds.forEach((old, index) => morph(old, matches[index], ties));
  unedited.forEach(reset);
  for (const [node, property] of chosen) node[property] = true;
}
"""
# A browser has only six connections to a host. So a hidden page lets go of its stream, and of the visible ones only the
# three oldest keep theirs. Any others connect just long enough for one event, twice a second.
LIVE_SCRIPT = MORPH_SCRIPT + """\
const flag = (name, isOn) => document.documentElement.toggleAttribute(name, isOn);
const me = Date.now() + Math.random(), others = new Map(), channel = new BroadcastChannel("melee live pages");
let source, timer, shown, isEnded, isCurrent, failures = 0;
const announce = (isHere, isNew) => channel.postMessage({page: me, isHere, isNew});
const mayStay = () => [...others].filter(([page, at]) => page < me && at > Date.now() - 10000).length < 3;
channel.onmessage = ({data}) => {
  data.isHere ? others.set(data.page, Date.now()) : others.delete(data.page);
  if (data.isNew && !document.hidden && !isEnded) announce(true);
  if (source && isCurrent && !mayStay()) connectIn(500);
};
setInterval(() => !document.hidden && !isEnded && announce(true), 3000);

function report(isStale, error) {
  flag("data-stale", isStale);
  document.getElementById("melee-error")?.remove();
  if (!error) return;
  const box = Object.assign(document.createElement("pre"), {id: "melee-error", role: "alert", textContent: error});
  box.style = "position: fixed; inset: auto 0 0; z-index: 2147483647; margin: 0; padding: 1em; max-height: 50vh;" +
    "overflow: auto; white-space: pre-wrap; font: 14px/1.4 monospace; color: #fff; background: #8b1a1a";
  document.documentElement.append(box);
}
function connectIn(milliseconds) {
  source?.close(), source = null, clearTimeout(timer);
  if (!document.hidden && !isEnded) timer = setTimeout(connect, milliseconds);
}
function heard() {
  isCurrent = true, failures = 0, flag("data-ended", false), clearTimeout(timer);
  timer = setTimeout(lose, 40000);  // the server sends a pulse every 15 s, so the network has gone
  if (!mayStay()) connectIn(500);
}
function lose() {
  report(true), connectIn(1000 * Math.min(++failures, 3));
}
function connect() {
  isCurrent = false, timer = setTimeout(lose, 40000);
  const url = location.href.split("#")[0], mine = source = new EventSource(url);
  mine.onmessage = ({data}) => {
    if (data != "null" && data != shown) show(JSON.parse(shown = data));
    report(data == "null"), heard();  // the method has returned None, so there is no such page now
  };
  mine.addEventListener("failed", ({data}) => (report(true, JSON.parse(data)), heard()));
  mine.addEventListener("pulse", heard);
  mine.addEventListener("ended", () => (isEnded = true, flag("data-ended", true), announce(false), connectIn(0)));
  mine.onerror = () => {
    if (mine.readyState == mine.CLOSED && !failures)  // it was refused, and EventSource does not say how
      fetch(url, {method: "HEAD", headers: {accept: "text/event-stream"}})
        .then(reply => reply.status == 404 && flag("data-ended", true), () => {});
    lose();
  };
}
function follow() {
  announce(!document.hidden && !isEnded, true), connectIn(0);
}
document.addEventListener("visibilitychange", follow);
follow();
addEventListener("pagehide", () => (announce(false), source?.close(), source = null));  // or it would seem refused
addEventListener("pageshow", event => event.persisted && follow());
"""


def add_script(response: Response, script: str, facts: AnyDict | None = None) -> None:
    """Adds a script to a page, with `facts` as a variable. They are not escaped, so they must hold no user's text."""
    at = response.body.rfind(b"</body>")
    before, after = (response.body[:at], response.body[at:]) if at >= 0 else (response.body, b"")
    tag = b"<script>(facts => {%s})(%s)</script>" % (_compact(script), dumps(facts).encode())
    response.body = b"".join([before, tag, after])


@functools.lru_cache(maxsize=16)
def _compact(script: str) -> bytes:
    return re.sub(r"(?m)^ +|(^ *|  )// .*", "", script).encode()


# ==== src/melee/_web/notices.py =======================================================================================
# Notices and error pages.
#
# The one page for each answer of melee's own that a browser gets: a refusal, a 404, an error. A visitor sees what it
# says and a way back. A developer also sees its cause, in the source, and the page follows the next save.

_STYLE = """\
:root {
  color-scheme: light dark;
  --page: light-dark(#f5f4f0, #14161a);
  --card: light-dark(#fff, #1d2026);
  --ink: light-dark(#1c2026, #e9e9e6);
  --dim: light-dark(#5d6470, #a0a6b1);
  --line: light-dark(#e0ded7, #32363f);
  --link: light-dark(#2360c4, #7fb0ff);
  --bad: light-dark(#c22a2a, #ff8580);
}
* { box-sizing: border-box }
:focus-visible { outline: 3px solid var(--link); outline-offset: 2px }
body { margin: 0 auto; padding: 1rem; max-width: 78em; background: var(--page); color: var(--ink) }
body { font: clamp(15px, 1.3vw, 24px)/1.45 Inter, system-ui, sans-serif }
header { display: flex; flex-wrap: wrap; gap: .3rem 1rem; align-items: baseline; margin: .3rem 0 1rem }
section { margin-bottom: 1rem; padding: 1rem; min-width: 0; overflow-x: auto }
section { background: var(--card); border: 1px solid var(--line); border-radius: .6rem }
h1 { margin: 0; font-size: 1.5em }
h2 { margin: 0 0 .6rem; font-size: 1.05em }
h3 { margin: 1rem 0 .3rem; font-size: .95em }
p, pre, form { margin: .4rem 0 }
h1, h2, p, pre { overflow-wrap: anywhere }
code, pre { font: .88em/1.5 ui-monospace, monospace }
pre { white-space: pre-wrap }
a { color: var(--link); text-decoration: none }
a:hover { text-decoration: underline }
form { display: flex; flex-wrap: wrap; gap: .5rem; align-items: center }
input, select, button, .button { padding: .3rem .8rem; font: inherit; color: inherit }
input, select, button, .button { background: var(--page); border: 1px solid var(--line); border-radius: .4rem }
button { cursor: pointer; white-space: nowrap }
button:hover { border-color: var(--link) }
.primary { background: var(--link); color: var(--card) }
.dim, ::placeholder { color: var(--dim); font-weight: 400 }
.bad { color: var(--bad) }
section.bad { border-color: var(--bad); color: inherit }
@media (max-width: 36rem) {
  body, section { padding: .7rem }
}
"""
_LAYOUT = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{% block title %}{% endblock %}</title>
<style>{% include "base" %}
{% block style %}{% endblock %}</style>
<body>{% block body %}{% endblock %}</body>
</html>
"""
_NOTICE_PAGE = """\
{% extends "layout" %}
{% block title %}{{ title }}{% endblock %}
{% block style %}
  {% if not is_explained %}body { max-width: 36em; padding-top: 12vh }{% endif %}
  .reason { font-size: 1.2em; white-space: pre-wrap; overflow-wrap: anywhere }
  .source { width: max-content; min-width: 100%; white-space: pre }
  .button { display: inline-block; padding: .6rem 1.2rem }
  mark { display: block; color: inherit; background: color-mix(in srgb, var(--bad) 18%, transparent) }
{% endblock %}
{% block body %}
  <header>
    <h1 class="bad">{{ title }}</h1>
    <span class="dim">{{ subject }}</span>
  </header>
  {% if message %}<section class="bad reason" role="alert">{{ message }}</section>{% endif %}
  {% for place in places %}
    <section>
      <h2>{{ place.where }} <span class="dim">{{ place.function }}</span></h2>
      {% if place.note %}<p class="bad">{{ place.note }}</p>{% endif %}
      <pre class="source">
        {%- for number, text in place.lines -%}
          {%- if number == place.line %}<mark>{{ "%4d"|format(number) }}  {{ text }}</mark>
          {%- else %}<span class="dim">{{ "%4d"|format(number) }}</span>  {{ text }}{{ "\\n" }}
          {%- endif -%}
        {%- endfor -%}
      </pre>
    </section>
  {% endfor %}
  {% if backup %}
    <section>
      <h2>The data from before this migration is in a backup</h2>
      <form method="post" action="/_melee/time" onsubmit="return confirm('Go back to that backup?')">
        <input type="hidden" name="back" value="{{ here }}">
        <button name="restore" value="{{ backup }}">Go back to it</button>
        <span class="dim">The present data is kept as a backup too.</span>
      </form>
    </section>
  {% endif %}
  {# The browser's own way back keeps what was typed into the form. #}
  <p>
    <a id="back" class="button primary" href="{{ back }}"
       onclick="if (document.referrer && history.length > 1) return history.back(), false">← Back</a>
  </p>
  {% if is_explained %}
    <p class="dim">Save a fix, and it takes effect at once. <a href="/_melee">The inspector</a> has more.</p>
  {% endif %}
{% endblock %}
"""
REFRESH_SCRIPT = """\
// What is typed outlasts a reload. A field is known by its form, its row and its place among those that are just alike.
const draftKey = `melee draft ${location.pathname}`;
function fields() {
  const all = document.querySelectorAll("textarea, option, input:not([type=password], [type=file], [type=hidden])");
  const alike = Map.groupBy(all, field => {
    const control = controlOf(field), hidden = control.form?.querySelectorAll("[type=hidden]") ?? [];
    const ids = [...hidden].filter(each => !/^(request|version)|token/.test(each.name)).map(each => each.value);
    const choice = stateOf(field) == "value" ? "" : field.value, row = field.closest("li, tr")?.textContent;
    return [control.form?.getAttribute("action"), control.name, control.type, choice, row, ...ids].join();
  });
  return [...alike].flatMap(([key, group]) => group.map((field, at) => [`${key} ${at}/${group.length}`, field]));
}
const stateOf = field =>
  field.nodeName == "OPTION" ? "selected" : /checkbox|radio/.test(field.type) ? "checked" : "value";
const defaults = {selected: "defaultSelected", checked: "defaultChecked", value: "defaultValue"};
// Only what the visitor changed is kept. An untouched menu or slider differs from its markup too, and must follow it.
const touched = new WeakSet(), controlOf = field => field.closest("select") ?? field;
addEventListener("input", event => touched.add(event.target), true);
// After Back the browser fills the form in again, with no event.
const isRefilled = performance.getEntriesByType("navigation")[0]?.type == "back_forward";
function saveDraft() {
  const differs = field => field[stateOf(field)] != field[defaults[stateOf(field)]];
  const isEdited = field => (isRefilled || touched.has(controlOf(field))) && differs(field);
  const edits = fields().filter(([, field]) => isEdited(field)).map(([key, field]) => [key, field[stateOf(field)]]);
  const focus = fields().find(([, field]) => field == document.activeElement)?.[0];
  sessionStorage.setItem(draftKey, JSON.stringify({edits, focus}));
}
function restoreDraft() {
  const {edits, focus} = JSON.parse(sessionStorage.getItem(draftKey)) ?? {edits: []}, byKey = new Map(fields());
  sessionStorage.removeItem(draftKey);
  for (const [key, state] of edits.filter(([key]) => byKey.has(key))) {
    const field = byKey.get(key);
    field[stateOf(field)] = state;
    touched.add(controlOf(field));
  }
  byKey.get(focus)?.focus();
}
function reload() {
  clearInterval(timer);
  if (!facts.isGet) return document.getElementById("back").click();
  if (!facts.isNotice) addEventListener("pagehide", saveDraft);
  location.reload();
}

// A file of public/ matters only if this page uses it, and a style sheet is swapped in place.
function followFiles(paths) {
  // decodeURIComponent would throw at a bare %.
  const decode = path => new URLSearchParams(`p=${path.replace(/[+&]/g, encodeURIComponent)}`).get("p");
  const pathOf = url => decode(new URL(url, location).pathname).replace(/\\/$/, "/index.html");
  const isSaved = url => paths.includes(pathOf(url)) || paths.includes("*");
  const sheets = [...document.querySelectorAll("link[rel=stylesheet]")].filter(link => isSaved(link.href));
  const loaded = performance.getEntriesByType("resource").filter(each => !/fetch|xml/.test(each.initiatorType));
  const others = [location.href, ...loaded.map(each => each.name)]
    .filter(url => !sheets.some(link => pathOf(link.href) == pathOf(url)));
  if (others.some(isSaved)) return reload();
  for (const link of sheets) {
    const url = new URL(link.href);
    url.searchParams.set("_melee", Date.now());  // a new address, so that the browser fetches it again
    link.href = url;
  }
}

let [code, clock, files] = facts.edition.split(".");
async function look() {
  const reply = !document.hidden && await fetch("/_melee/version").catch(() => {});
  const news = reply?.ok && await reply.json().catch(() => {});
  if (!news) return;
  const [newCode, newClock, newFiles] = news.edition.split(".");
  const followsClock = document.querySelector("[data-live]") || !facts.isGet;  // a live page does that by itself
  if (newCode != code || (newClock != clock && !followsClock)) return reload();
  const saved = Object.keys(news.files).filter(path => news.files[path] > files);
  files = newFiles;
  if (saved.length) followFiles(saved);
}
const timer = setInterval(look, 250);
if (!facts.isNotice) addEventListener("DOMContentLoaded", restoreDraft);
"""


class Edition:
    """The versions of the code, the clock and public/, which a developer's pages poll to know when to reload."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards `_parts`. `current` and `_files` are replaced whole
        self._parts: AnyDict = {"code": os.urandom(4).hex(), "clock": 0, "files": 0}
        self._files: dict[str, int] = {}  # the latest that were saved, each with its version. "*" stands for any
        self.change("clock")

    def change(self, part: str) -> None:
        with self._lock:
            self._parts[part] = os.urandom(4).hex() if part == "code" else self._parts[part] + 1
            self.current = ".".join(map(str, self._parts.values()))

    def change_files(self, paths: Iterable[str]) -> None:
        """Only the reloader calls this."""
        saved = dict.fromkeys(paths, self._parts["files"] + 1)
        recent = {path: version for path, version in self._files.items() if version > self._parts["files"] - 20}
        self._files = recent | saved if len(saved) < 100 else {"*": self._parts["files"] + 1}
        self.change("files")

    def news(self) -> AnyDict:
        return {"edition": self.current, "files": self._files}


PAGE_HEADERS = {
    "x-frame-options": "DENY",
    "content-security-policy": "frame-ancestors 'none'",
    "cache-control": "no-store",
}


def own_views(**pages: str) -> Views:
    pages |= {"layout": _LAYOUT, "base": _STYLE}
    return Views({name: (f"<melee {name}>", source) for name, source in pages.items()})


_notice_views = functools.cache(lambda: own_views(notice=_NOTICE_PAGE))


def local_path(text: str, otherwise: str) -> str:
    """The text, if it is a path of this site and so safe to send a browser to."""
    return text if re.fullmatch(r"/(?![/\\])[!-~]*", text) else otherwise


def notice_page(request: Request, answer: Response, text: str, cause: BaseException | None) -> Response:
    """The page for an answer of melee's own. Only a developer is given its `cause`."""
    origin, _, path = request.headers.get("referer", "").partition("://")[2].partition("/")
    back = local_path(f"/{path}", "/") if origin == request.headers.get("host") else "/"
    title = "Not done" if answer.status == 422 or (answer.status == 409 and text) else status_phrase(answer.status)
    facts: AnyDict = {
        "title": title,
        "subject": "",
        "message": text,
        "places": [],
        "backup": None,
        "is_explained": False,
    }
    facts |= {"back": back, "here": request._target if request.method == "GET" else back}
    is_explained = cause is not None and not isinstance(cause, Reject)  # a refusal is meant, and so is no fault
    if cause is not None and is_explained:
        facts |= _explanation(request, cause, answer.status)
    page = answer._copy()
    page.body = _notice_views().render("notice", facts).encode("utf-8", "replace")
    page.headers.update(PAGE_HEADERS if is_explained else {}, **{"content-type": "text/html; charset=utf-8"})
    return page


def _excerpt(path: str, line: int, note: str = "", function: str = "") -> AnyDict:
    lines = []
    with contextlib.suppress(OSError):
        lines = list(enumerate(Path(path).read_text("utf-8-sig", "replace").split("\n"), 1))
    around = lines[max(0, line - 4) : line + 2]
    return {"where": file_and_line(path, line), "line": line, "function": function, "note": note, "lines": around}


def _explanation(request: Request, error: BaseException, status: int) -> AnyDict:
    """What went wrong, and the places in the users' source that had to do with it, the nearest first."""
    frames, cause = unfold_error(error)
    places = [_excerpt(*place) for place in (cause._places if isinstance(cause, Error) else ())]
    offer = re.search(rf"type: melee restore .*/backups/({AUTOMATIC_BACKUP.pattern})", message_of(error))
    facts = {"is_explained": True, "places": places, "backup": offer and offer[1]}
    if isinstance(error, BuildError):
        return facts | {"title": "The app does not build"}
    frames = [frame for frame in frames if is_users_file(frame.filename)][-20:]
    places += [_excerpt(frame.filename, frame.lineno or 1, function=f"in {frame.name}") for frame in frames[::-1]]
    if (earlier := earlier_error(cause)) and (passed := user_frames(earlier)):
        places.append(_excerpt(passed[-1].filename, passed[-1].lineno or 1, f"Caused by {headline_of(earlier)}"))
    if not places and request._declared:
        places.append(_excerpt(*request._declared, function="the route"))
    name, _, message = headline_of(cause).partition(": ")
    title = name if status == 500 else f"{status} {status_phrase(status)}"
    return facts | {"title": title, "subject": f"{request.method} {request.path}", "message": message}


# ==== src/melee/_web/protocols.py =====================================================================================
# Server-sent events and WebSockets.
#
# The two protocols of a stream, with no I/O. wsproto does the WebSocket's handshake and frames.

# The last event of a stream that has ended for good. A browser that connects again sends its id back, and the site then
# answers 204, which stops it. Firefox ignores an event with no data field, and a client of `live` takes each line that
# starts with "data:" for a result, so the field is there without its colon.
_ENDED = b"event: ended\ndata\nid: ended\n\n"


class EventStream(Stream):
    """A stream of server-sent events."""

    _PULSE = b": still here\n\n"

    def _encode(self, item: Outgoing | Close) -> bytes:
        if isinstance(item, Close):
            return _ENDED if item.is_final else b""
        data = item.value.encode() if isinstance(item.value, str) else item.value
        lines = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").replace(b"\n", b"\ndata: ")
        return b"%sdata: %s\n\n" % (b"event: %s\n" % item.event.encode() if item.event else b"", lines)

    def keep_alive(self) -> None:
        with self._lock:
            if self._link and not self.is_closed:
                self._link.write([self._PULSE])


class Viewer(EventStream):
    """Watches a feed. While its link is behind, it keeps only the latest result."""

    _shown: Outgoing | None = None
    _waiting: Outgoing | None = None

    def _filter(self, item: Outgoing) -> Outgoing | None:
        return None if item.event else item  # only a failure has an event name, and a plain viewer skips those

    def _write(self, link: Link, items: list[Outgoing | Close]) -> None:
        results = [shown for item in items if isinstance(item, Outgoing) and (shown := self._filter(item))]
        close = next((item for item in items if isinstance(item, Close)), None)
        self._waiting = results[-1] if results else self._waiting
        if self._waiting and (not link.unsent or (close and close.is_final)):
            waiting, self._waiting = self._waiting, None
            if not self._shown or self._shown.value != waiting.value:
                self._shown = waiting
                super()._write(link, [waiting])
        if close and not self.is_closed:
            super()._write(link, [close])

    def drained(self) -> None:
        self.deliver([])


class PageViewer(Viewer):
    """A live page, which also hears when its method fails, though only a developer hears why."""

    _PULSE = b"event: pulse\ndata\n\n"  # a comment would be hidden from the page's script

    def __init__(self, is_developers: bool) -> None:
        super().__init__()
        self._is_developers = is_developers

    def _filter(self, item: Outgoing) -> Outgoing | None:
        return Outgoing('""', item.event) if item.event and not self._is_developers else item


@functools.cache
def load_wsproto() -> Any:
    return import_for_feature("wsproto", "A WebSocket")


@functools.cache
def frame_protocol() -> Any:
    """wsproto's reader and writer of frames, made to take the close code 1014, which IANA's registry has."""
    frames, bad_gateway = load_wsproto().frame_protocol, (1014).to_bytes(2)

    class FrameProtocol(frames.FrameProtocol):  # type: ignore[misc,name-defined]
        def _process_close(self, frame: Any) -> Any:
            if frame.payload[:2] != bad_gateway:
                return super()._process_close(frame)
            known = super()._process_close(
                frames.Frame(frame.opcode, (1000).to_bytes(2) + frame.payload[2:], True, True)
            )
            return frames.Frame(frame.opcode, (1014, known.payload[1]), True, True)

    return functools.partial(FrameProtocol, extensions=[])


def header_list(value: str) -> list[str]:
    return [item.strip() for item in value.split(",") if item.strip()]


def _handshake(request: Request, response: Response, protocol: str | None) -> bytes:
    """The answer to a WebSocket's opening request, with the response's headers and cookies. It halts on a bad one."""
    wsproto = load_wsproto()
    extra = [(name, value) for name, value in response.headers.items() if name not in _NOT_IN_HANDSHAKE]
    extra += [("set-cookie", cookie) for cookie in response._cookies]
    offered = header_list(request.headers.get("sec-websocket-protocol", ""))
    if protocol in offered:
        extra.append(("sec-websocket-protocol", protocol))
    asked = [(name, value.encode("latin-1")) for name, value in request.headers.items() if name in _IN_HANDSHAKE]
    try:
        if request.method != "GET" or not request._is_chunkable:
            raise wsproto.utilities.ProtocolError("it takes a GET in HTTP/1.1")
        if not re.fullmatch(r"[A-Za-z0-9+/]{22}==", request.headers.get("sec-websocket-key", "")):
            raise wsproto.utilities.ProtocolError("its Sec-WebSocket-Key must be 16 bytes in base64")
        handshake = wsproto.WSConnection(wsproto.ConnectionType.SERVER)
        handshake.initiate_upgrade_connection([*asked, ("upgrade", b"websocket")], "/")  # it takes no list there
        accept = wsproto.events.AcceptConnection(extra_headers=[(name, str(value).encode()) for name, value in extra])
        answer: bytes = handshake.send(accept)
    except (wsproto.utilities.ProtocolError, h11.ProtocolError, UnicodeError) as error:
        status = getattr(getattr(error, "event_hint", None), "status_code", 400)
        headers = {"sec-websocket-version": "13"}
        raise Halt(plain_response(status, f"The WebSocket's handshake is refused: {error}.", **headers)) from None
    if offered and "sec-websocket-protocol" not in dict(extra):
        logger.warning(
            "%s offered the subprotocol %s and is answered with none, so a browser will close it. "
            "Name one in melee.join(..., protocol=).",
            printable(f"The WebSocket at {request.path[:200]}"),
            printable(offered[0][:40]),  # some clients put a token in the rest of this header
        )
    return answer


def _close_reason(reason: str) -> str:
    return reason[:123].encode(errors="replace")[:123].decode(errors="ignore")  # all that a frame has room for


class WebSocket(Stream):
    """The server's end. Only its link's thread receives."""

    _MOST_UNHANDLED = 2**18  # bytes of messages that may wait for their object, before the socket is left unread

    def __init__(self, request: Request, response: Response, max_size: int, protocol: str | None) -> None:
        """Makes `response` the answer to the request's handshake, or raises."""
        super().__init__()
        self.on_message: Callable[[str | bytes, Callable[[], None]], None] = lambda message, then: None
        self._max_size = max_size
        self._parts: io.BytesIO | None = None  # of a message that comes in pieces
        self._received = self._handled = 0  # bytes. Only `_take` adds to the first, and only `_done` to the second
        self._was_pinged = False
        response._handshake, response.status = _handshake(request, response, protocol), 101
        self._reader = frame_protocol()(client=False)

    def _encode(self, item: Outgoing | Close) -> bytes:
        if isinstance(item, Close):
            return bytes(_framer().close(item.code or None, _close_reason(item.reason) or None))
        return bytes(_framer().send_data(item.value))

    def _write_control(self, frame: bytes) -> None:
        with self._lock:
            if self._link and not self.is_closed:
                self._write(self._link, [])  # this closes a client that is too far behind to be sent more
                if not self.is_closed:
                    self._link.write([bytes(frame)])

    def keep_alive(self) -> None:
        if self._was_pinged and self.wants_bytes():
            return self.deliver([Close(1011, "The client did not answer a ping.")])
        self._was_pinged = True
        self._write_control(_framer().ping())

    def drained(self) -> None:
        self._was_pinged = False  # the ping may have been waiting in the backlog, so the client gets more time

    def wants_bytes(self) -> bool:
        return self._received - self._handled < self._MOST_UNHANDLED or self.is_closed

    def receive(self, data: bytes) -> None:
        if self.is_closed:
            return
        self._was_pinged, frames = False, load_wsproto().frame_protocol
        self._reader.receive_bytes(data)
        try:
            for frame in self._reader.received_frames():
                if not frame.opcode.iscontrol():
                    self._take(frame.payload, frame.message_finished)
                elif frame.opcode is frames.Opcode.PING:
                    self._write_control(_framer().pong(frame.payload))
                elif frame.opcode is frames.Opcode.CLOSE:
                    code, reason = frame.payload
                    self.deliver([Close(0 if code == 1005 else code, reason)])
                if self.is_closed:
                    return
        except frames.ParseFailed as broken:
            self.deliver([Close(broken.code, str(broken))])

    def _take(self, data: str | bytes, is_last: bool) -> None:
        raw = data.encode() if isinstance(data, str) else data
        size = len(raw) + (self._parts.tell() if self._parts else 0)
        if size > self._max_size:
            return self.deliver([Close(1009, f"The message is larger than the limit of {self._max_size:,} bytes.")])
        if self._parts or not is_last:
            self._parts = self._parts or io.BytesIO()
            self._parts.write(raw)
            if not is_last:
                return
            raw, self._parts = self._parts.getvalue(), None
            data = raw.decode() if isinstance(data, str) else raw
        self._received += size + 256  # even an empty one takes memory
        self.on_message(data if isinstance(data, str) else bytes(data), functools.partial(self._done, size + 256))

    def _done(self, size: int) -> None:
        self._handled += size
        if self._link:
            self._link.resume()


_IN_HANDSHAKE = {"host", "connection", "sec-websocket-key", "sec-websocket-version"}
_NOT_IN_HANDSHAKE = {*_IN_HANDSHAKE, "upgrade", "content-type", "cache-control", "content-length", "transfer-encoding"}


def _framer() -> Any:
    """This thread's encoder of frames. A server's frames are the same for every client, so they can share one."""
    if this_thread.framer is None:  # one for each message would be slow, and would keep the garbage collector busy
        this_thread.framer = frame_protocol()(client=False)
    return this_thread.framer


# ==== src/melee/_web/static_files.py ==================================================================================
# Serves the files of public/, with ranges and entity tags.
#
# It never serves a hidden file, the data folder, or what a link leads to outside public/.


def _is_hidden(parts: Sequence[str]) -> bool:
    """Whether a path under public/ has a hidden part. /.well-known/ is meant to be found (RFC 8615)."""
    return any(part.startswith(".") for part in (parts[1:] if parts[0] == ".well-known" else parts))


def _fold(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()


def _is_misspelt(root: str, parts: Sequence[str]) -> bool:
    """Whether a path finds its file only because the disk ignores case, or the form of an accent.

    Such a file is not served, or /ADMIN would get past a filter that guards /admin.
    """
    for depth, part in enumerate(parts):
        folder, others = os.path.join(root, *parts[:depth]), {part.lower(), part.upper(), part.title()} - {part}
        if not part.isascii() or any(os.path.lexists(f"{folder}/{other}") for other in others):
            real = os.path.basename(os.path.realpath(f"{folder}/{part}"))
            if part not in os.listdir(folder) or (real != part and _fold(real) == _fold(part)):
                return True
    return False


def static_file(public: Path, request: Request, data: Folder) -> Response | None:
    parts = [*request._segments[:-1], request._segments[-1] or "index.html"]
    if _is_hidden(parts) or any(not part or "/" in part or "\0" in part for part in parts):
        return None
    try:
        root = os.path.realpath(public)
        path = os.path.realpath(os.path.join(root, *parts))
        if not path.startswith(root + "/") or _is_hidden(path[len(root) + 1 :].split("/")) or not os.path.isfile(path):
            return None  # checked again, since a symbolic link may lead out of public/
        if _is_misspelt(root, parts):
            return None
        if (hidden := os.path.realpath(data.path) + "/").startswith(root + "/") and path.startswith(hidden):
            return None  # the data folder has been put in public/
        file = open(path, "rb", buffering=0)  # noqa: SIM115 (whoever sends it closes it)
    except (FileNotFoundError, PermissionError):
        return None
    with contextlib.ExitStack() as closing:
        response = _file_response(closing.enter_context(file), parts[-1], request)
        if response._file:
            closing.pop_all()
        return response


def _entity_tags(header: str) -> set[str]:
    return {each.strip() for each in header.split(",")}


def _file_response(file: BinaryIO, name: str, request: Request) -> Response:
    facts, asked = os.fstat(file.fileno()), request.headers
    size, tag = facts.st_size, f'"{facts.st_mtime_ns:x}-{facts.st_size:x}"'
    headers = {
        "content-type": content_type_of(name),
        "etag": tag,
        "accept-ranges": "bytes",
        "cache-control": "no-cache",
    }
    response = Response(b"", 200, headers)
    if not {tag, "*"} & _entity_tags(asked.get("if-match", "*")):
        return plain_response(412)
    if {tag, f"W/{tag}", "*"} & _entity_tags(asked.get("if-none-match", "")):
        response.status = 304
        return response
    start, end = 0, size
    span = re.fullmatch(r"bytes=([0-9]{0,18})-([0-9]{0,18})", asked.get("range", "").lower())
    if span and any(span.groups()) and request.method == "GET" and asked.get("if-range", tag) == tag:
        start = int(span[1]) if span[1] else max(0, size - int(span[2]))
        end = min(size, int(span[2]) + 1) if span[1] and span[2] else size
        if start >= end:
            return plain_response(416, **{"content-range": f"bytes */{size}"})
        response.status, response.headers["content-range"] = 206, f"bytes {start}-{end - 1}/{size}"
    file.seek(start)
    if end - start <= CHUNK:
        response.body = file.read(end - start)
    else:
        response._file = file, end - start
    return response


# ==== src/melee/_web/wire.py ==========================================================================================
# HTTP/1.1 as it is on the wire.
#
# Bytes to requests and responses to bytes, with no I/O. h11 reads every request.

_FRAMING = {"content-length", "transfer-encoding", "connection"}


class RequestReader:
    """The requests of one connection."""

    def __init__(self, max_body: Callable[[Request], int]) -> None:
        self._max_body = max_body
        self._parser: h11.Connection | None = None  # one for each request, which is quicker than a new cycle
        self.request: Request | None = None  # whose body is being read
        self.unread = b""
        self.owes_continue = False
        self.progressed = False  # whether the last bytes began a head or added to a body, which renews the deadline

    @property
    def is_midway(self) -> bool:
        return self._parser is not None

    def read(self, data: bytes) -> Request | None:
        """Takes bytes, and gives a request if one is complete. If some are left `unread`, call it again."""
        if self._parser is None:
            data, self.unread = (self.unread + data).lstrip(b"\r\n"), b""
        self.progressed = bool(data) and (self._parser is None or self.request is not None)
        if not data:
            return None
        if self._parser is None:
            self._parser, self._size = h11.Connection(h11.SERVER, MAX_HEAD), 0
        self._parser.receive_data(data)
        self._size += len(data)
        try:
            return self._parse(self._parser)
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == 431:
                raise self._head_too_large() from None
            raise BadInput(f"The request is malformed: {str(error)[:200]}.", error.error_status_hint) from None

    def _parse(self, parser: h11.Connection) -> Request | None:
        while (event := parser.next_event()) is not h11.NEED_DATA:
            if type(event) is h11.Request:
                if self._begin(parser, event):
                    continue
            elif type(event) is h11.Data:
                self._body.write(event.data)
                self._refuse_body(self._body.tell())
                continue
            elif self.request:
                self.request.body = self._body.getvalue()
                del self._body
            request, self.request, self._parser, self.owes_continue = self.request, None, None, False
            self.unread = parser.trailing_data[0]
            return request
        return None

    def _begin(self, parser: h11.Connection, event: h11.Request) -> bool:
        """Takes in the head, and says whether a body follows."""
        if self._size > MAX_HEAD and self._size - len(parser.trailing_data[0]) > MAX_HEAD:
            raise self._head_too_large()  # h11 measures only a head that is incomplete
        headers = Headers.received(event.headers.raw_items())
        request = self.request = Request(event.method.decode(), event.target, headers)
        request._keep_alive = request._is_chunkable = event.http_version == b"1.1"
        if _FRAMING.isdisjoint(headers):
            return False
        header = headers.get
        request._keep_alive &= "close" not in header("connection", "").lower()
        length, chunked = header("content-length", "0"), header("transfer-encoding")
        if length == "0" and not chunked:
            return False
        if chunked and "content-length" in headers:
            raise BadInput("The request has both Content-Length and Transfer-Encoding.")
        self._body, self._limit = io.BytesIO(), self._max_body(request)
        self._refuse_body(int(length.partition(",")[0]))
        self.owes_continue = parser.they_are_waiting_for_100_continue
        return True

    def _refuse_body(self, size: int) -> None:
        if size > self._limit:
            limit = f"the limit of {self._limit:,} bytes, which App(max_body=) sets"
            raise BadInput(f"The body is larger than {limit}.", 413)

    @staticmethod
    def _head_too_large() -> BadInput:
        return BadInput(f"The request's line and headers are larger than the limit of {MAX_HEAD:,} bytes.", 431)


@functools.lru_cache(maxsize=16)
def _status_lines(status: int, second: int) -> str:
    at = time.gmtime(second)
    weekday, month = time.asctime(at).split()[:2]  # which, unlike strftime's, are English in any locale
    date = time.strftime(f"{weekday}, %d {month} %Y %H:%M:%S GMT", at)
    return f"HTTP/1.1 {status:d} {status_phrase(status)}\r\nDate: {date}\r\nX-Content-Type-Options: nosniff\r\n"


@functools.lru_cache(maxsize=256)
def _header_line(name: str, value: str) -> str:
    return "" if name in _FRAMING or name == "date" else f"{name.title()}: {value}\r\n"


def serialize(request: Request | None, response: Response) -> tuple[bytes, bool]:
    """A response's head and body, and whether the connection stays open. A file, chunks or a stream may follow."""
    if response._handshake:
        return response._handshake, False
    status, body, is_streamed = response.status, response.body, response._is_streamed
    keep_alive = request is not None and request._keep_alive and not is_streamed
    head = _status_lines(status, int(python_clocks.real_time()))
    for name, value in response.headers.items():
        head += _header_line(name, str(value))
    for cookie in response._cookies:
        head += f"Set-Cookie: {cookie}\r\n"
    bodiless = status in (204, 304)
    if not bodiless and is_streamed:
        head += "X-Accel-Buffering: no\r\n"  # or nginx would hold the stream back
        if request and request._is_chunkable:
            head += "Transfer-Encoding: chunked\r\n"
    elif not bodiless:
        head += f"Content-Length: {response._file[1] if response._file else len(body)}\r\n"
    if bodiless or (request and request.method == "HEAD"):
        close_body(response)
        body, response._source = b"", None
    head += "\r\n" if keep_alive else "Connection: close\r\n\r\n"
    return head.encode("utf-8", "replace") + body, keep_alive


def close_body(response: Response) -> None:
    body = response._file[0] if response._file else response._chunks
    response._file = response._chunks = None
    try:
        getattr(body, "close", lambda: None)()
    except Exception as error:
        log_failure(error, "A streamed response failed as it was closed")


def pull_chunks(response: Response) -> Generator[bytes, None, None]:
    """The bytes of a streamed response. Each chunk is held until the commits that it may reflect are on disk."""
    try:
        for chunk in response._chunks or ():
            if not isinstance(chunk, str | bytes | bytearray):
                raise TypeError(f"A streamed response yields str or bytes, not {chunk!r}.")
            if lease := this_thread.lease:
                lease.check()
                lease.sync()
            yield chunk.encode("utf-8", "replace") if isinstance(chunk, str) else bytes(chunk)
    finally:
        close_body(response)


class ClientExchange:
    """The client's side of one request: the bytes to send, and then the response as its bytes come."""

    def __init__(self, verb: str, target: str, headers: Mapping[str, str], body: bytes) -> None:
        headers = {"content-length": str(len(body)), **headers} if body else headers
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        self.sent = f"{verb} {target} HTTP/1.1\r\n{lines}\r\n".encode() + body
        self.status = 0
        self.pairs: list[tuple[bytes, bytes]] = []
        self.parts: list[bytes | bytearray] = []
        self._parser = h11.Connection(h11.CLIENT, 4 * MAX_HEAD)

    def receive(self, data: bytes) -> bool:
        """Takes bytes, or none for a closed connection, and says whether the response is complete."""
        self._parser.receive_data(data)
        while (event := self._parser.next_event()) is not h11.NEED_DATA:
            if type(event) is h11.Response:
                self.status, self.pairs = event.status_code, event.headers.raw_items()
            elif type(event) is h11.Data:
                self.parts.append(event.data)
            elif not self.status:
                raise ConnectionResetError
            else:
                return True
        return False


# ==== src/melee/_web/site.py ==========================================================================================
# Answers a request from a program: the cross-origin check, filters, then a route or a static file.

_SAFE_VERBS = ("GET", "HEAD", "OPTIONS")
_SESSION_CHANGED = Close(1008, "The session has changed.")


def refuse_cross_origin(request: Request, *, even_safe: bool = False) -> None:
    """Guards against CSRF. A request that names no origin is not a browser's, and so carries no victim's cookies."""
    if request.method in _SAFE_VERBS and not even_safe:
        return
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site is not None:
        allowed = site in ("same-origin", "none")
    else:
        allowed = origin is None or origin.partition("://")[2].lower() == request.headers.get("host", "?").lower()
    if not allowed:
        raise BadInput(f"This cross-origin {request.method} is refused. To allow it, give the route csrf=False.", 403)


class _SessionRevoker:
    """Closes a stream when a session value changes that its route had read, as at a logout. `_lock` guards all."""

    _COOKIE_SECONDS = 5.0  # that a new cookie may take to reach its browser, which meanwhile sends the old one

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # By session id: its streams, each with the keys that were read; and the time and values of its last change.
        self._streams: dict[str, dict[Stream, set[object]]] = {}
        self._latest: OrderedDict[str, tuple[float, dict[str, str]]] = OrderedDict()

    def change(self, request: Request, keys: set[str], time: float) -> None:
        id, texts = request._session_id, session_texts(request.session)
        with self._lock:
            self._latest[id] = time, texts
            self._latest.move_to_end(id)
            if len(self._latest) > 1000:
                self._latest.popitem(last=False)
            doomed = [stream for stream, read in self._streams.get(id, {}).items() if read & keys]
        for stream in doomed:
            stream.deliver([_SESSION_CHANGED])

    def admit(self, request: Request, stream: Stream, arrived: float) -> None:
        id, read = request._session_id, getattr(vars(request).get("session"), "read", None)
        if not id or not read:
            return
        with self._lock:
            self._streams.setdefault(id, {})[stream] = read
            time, latest = self._latest.get(id, (-math.inf, {}))
        stream.when_closed(functools.partial(self._forget, id, stream))
        outdated = {key for key, _ in latest.items() ^ session_texts(request.session).items()}
        if time > arrived - self._COOKIE_SECONDS and read & outdated:
            stream.deliver([_SESSION_CHANGED])

    def _forget(self, id: str, stream: Stream) -> None:
        with self._lock:
            del self._streams[id][stream]
            if not self._streams[id]:
                del self._streams[id]


class Site:
    """The app's filters, routes, static files and error handlers."""

    def __init__(self, worker: Worker, is_developer: Callable[[Request], bool]) -> None:
        self.worker, self._is_developer = worker, is_developer
        self._revoker = _SessionRevoker()

    def respond(self, request: Request) -> Response:
        program, arrived = self.worker.program, self.worker.now()
        request._secret = self.worker.folder.secret
        try:
            try:
                return self._finish(request, self._answer(self._dispatch, program, request), arrived)
            except (NotFound, Reject, RemoteError) as error:
                if error.status in (404, 422) and (handler := program.app.handlers.get(error.status)):
                    request.error = error if error.status == 422 else None
                    return self._finish(request, self._answer(self._handle, handler, request, error.status), arrived)
                if error.status == 404:
                    return self._finish(request, plain_response(404, "", error), arrived)
                raise
        except Halt as halted:
            return halted.response
        except BaseException as error:
            request.error = None
            return self._rescue(program, request, error)

    def _finish(self, request: Request, response: Response, arrived: float) -> Response:
        changed = request._save_session(response) if "session" in vars(request) else None
        if response._source is not None and request.method != "HEAD":
            self._open_stream(request, response, response._source)
        if changed:  # after the stream has opened, since a join that is refused leaves the session as it was
            self._revoker.change(request, changed, self.worker.now())
        if request._stream:
            self._revoker.admit(request, request._stream, arrived)
        return response

    def _open_stream(self, request: Request, response: Response, source: Feed | Joining) -> None:
        stream: Stream
        if isinstance(source, Feed):
            stream = PageViewer(self._is_developer(request)) if source.view else Viewer()
            source.add(stream)
        else:
            stream = self._join(request, response, source)
        self.worker.objects.broadcaster.add(stream)
        request._stream = stream

    def _join(self, request: Request, response: Response, joining: Joining) -> Stream:
        if request._checks_origin:
            refuse_cross_origin(request, even_safe=True)
        handle, clients = joining.handle, hosting_worker(joining.handle, "join").clients
        stream: Stream = EventStream()
        if "websocket" in header_list(request.headers.get("upgrade", "").lower()):
            stream = WebSocket(request, response, self.worker.program.app.max_body, joining.protocol)
        member = Member(stream, joining.state)
        clients.join(handle._name, handle._create, member)
        if isinstance(stream, WebSocket):
            stream.on_message = functools.partial(clients.report, member)
        return stream

    @staticmethod
    def _answer(source: Callable[..., Any], *args: Any) -> Response:
        try:
            result = source(*args)
        except Halt as halted:
            result = halted.response
        return _checked(result._copy()) if isinstance(result, Response) else Response(result)

    def _handle(self, handler: Callable[..., Any], request: Request, status: int) -> Response:
        """Runs an @app.not_found, @app.rejected or @app.error handler. The last two may take the error too."""
        response = self._answer(handler, *([request] if takes_arguments(handler, 1) else [request, request.error]))
        response._implied = status
        return response

    def _rescue(self, program: Program, request: Request, error: BaseException) -> Response:
        """The response to an error. A fault of the code is logged, and goes to the @app.error handler."""
        if isinstance(error, Error) and error.status != 500:
            if isinstance(error, Reject) and not isinstance(error.reason, str):
                response = Response({"reason": (reason := reason_of(error))}, 422)
                response._notice = json.dumps(reason, indent=2, ensure_ascii=False), error
                return response
            if isinstance(error, Suspended | RemoteError):  # their messages are for the developer
                logger.warning("%s %s: %s", request.method, request.path, error)
                return plain_response(error.status, "The object is suspended." if error.status == 409 else "", error)
            return plain_response(error.status, str(error), error)
        route = f", in the route at {file_and_line(*request._declared)}" if request._declared else ""
        log_failure(error, f"{request.method} {request.path} failed{route}")
        if (handler := program.app.handlers.get(500)) and request.error is None:
            request.error = error
            try:
                return self._answer(self._handle, handler, request, 500)
            except BaseException as second:
                return self._rescue(program, request, second)
        return plain_response(500, "", error)

    def _dispatch(self, program: Program, request: Request) -> Any:
        allowed: set[str] = set()
        verb = "GET" if request.method == "HEAD" else request.method
        route, values = program.router.match(verb, request._segments, allowed) or (None, [])
        if route:
            request._declared, request._checks_origin = route.place, route.csrf
            request._route = list(zip(route.names, values))  # noqa: B905 (slower)
            if route.live:
                request._is_refresh = request.headers.get("accept") == "text/event-stream"
        if verb != "GET" and (route is None or route.csrf):
            refuse_cross_origin(request)
        for before in program.app.filters:
            if (result := before(request)) is not None:
                return result
        # A file such as /style.css wins over a route such as /:name.
        may_be_file = verb == "GET" and (route is None or (values and "." in request._segments[-1]))
        public = program.app.root / "public" if may_be_file and program.app.root else None
        if public and (response := static_file(public, request, self.worker.folder)):
            return response
        if route is None:
            if not allowed:
                raise NotFound(f"No route answers {verb} {request.path}, and public/ has no such file.")
            verbs = ", ".join(sorted(allowed | ({"HEAD"} if "GET" in allowed else set())))
            cause = Error(f"No route answers {verb} {request.path}, which takes only {verbs}.")
            return plain_response(405, "", cause, allow=verbs)
        has_ended = dict.get(request.headers, "last-event-id") == "ended"  # see `_ENDED`
        if has_ended and "event-stream" in request.headers.get("accept", ""):
            return None
        return route.handler(request) if route.handler else self._object_route(program, route, request)

    def _object_route(self, program: Program, route: Route, request: Request) -> Response:
        cls, method = program.targets[route]
        params = request.params
        if request.body and request.files:
            raise BadInput(
                f"The form has a file, which a route with to={method.title} cannot pass on. "
                "Write a function for this route, and read the file from request.files."
            )
        parts = tuple(params[part[1:]] if part.startswith(":") else part for part in route.id_parts())
        id = parts if isinstance(route.id, tuple | list) else parts[0]
        try:
            handle = cast(Handle, cls.get(id, create=route.create))
        except BadInput as bad:
            raise NotFound(str(bad)) from None
        args = [Fields(params.items())] if method.labels else []
        if request._is_refresh:
            return watch_response(type(handle)(handle.id, False), method.name, args, route.view)
        try:
            result = self.worker.call(handle._name, method.name, args, route.create)
        except RemoteError as error:  # a field that the client left out is a 400 here too
            raise error.__cause__ if isinstance(error.__cause__, MissingField) else error  # noqa: B904
        if route.redirect is not None:
            return redirect(self._fill(route.redirect, method, result if isinstance(result, dict) else {}, params))
        if result is None:
            missing = NotFound(f"{method.title} returned None, which means that there is no such page. Return a dict.")
            missing._places = [(*place_of(method.function), "")]
            raise missing
        if not isinstance(result, dict):
            raise Error(f"{method.title} answers a view= route, so it returns a dict or None, not {result!r}.")
        response = Response(program.views.render(route.view or "", result, method.title))
        if route.live:
            add_script(response, LIVE_SCRIPT)
        return response

    @staticmethod
    def _fill(pattern: str, method: Method, result: AnyDict, params: Mapping[str, str]) -> str:
        def fill(placeholder: re.Match[str]) -> str:
            value = result.get(placeholder[1])
            value = params.get(placeholder[1]) if value is None else value
            if value is None:
                lack = f"which neither {method.title} nor the params gave"
                raise Error(f"redirect={pattern!r} needs {placeholder[0]}, {lack}.")
            return quote(str(value), safe="")

        return re.sub("^/+", "/", PLACEHOLDER.sub(fill, pattern))  # "//x" would be another site


def _checked(response: Response) -> Response:
    if not isinstance(response.status, int) or not 200 <= response.status <= 599:
        raise ValueError(f"A response's status is a number from 200 to 599, not {response.status!r}.")
    for name, value in [*response.headers.items(), *zip(itertools.repeat("set-cookie"), response._cookies)]:
        if not _is_sound_header(name, str(value)):
            problem = "has a newline or another character that a header cannot hold"
            raise BadInput(f"The response's header {name!r} {problem}.")
    return response


@functools.lru_cache(maxsize=256)
def _is_sound_header(name: str, value: str) -> bool:
    return bool(HEADER_TOKEN.fullmatch(name)) and not CONTROL_CHARACTER.search(value)


# ==== src/melee/_inspector/pages.py ===================================================================================
# The inspector's style, script and templates, and the words that they use for times, calls and backups.
#
# Each list is paged by the macro `pager`, and each long text is cut by `clip`. Both say how much there is, and lead to
# the rest. An element that is marked data-live is kept current.

_INSPECTOR_STYLE = """\
:root {
  --timer: light-dark(#a85d00, #ffb454);
  --ok: light-dark(#17754a, #62d39a);
  --message: light-dark(#7a3fc4, #c49bff);
  --client: light-dark(#0b7c8a, #58d3e3);
}
[id] { scroll-margin-top: 7.5em }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 26em), 1fr)); gap: 0 1rem }
.pair { align-items: start }
.title { display: flex; flex-wrap: wrap; gap: .3rem 1rem; align-items: baseline; justify-content: space-between }
.call { color: var(--link) }
.timer { color: var(--timer) }
.message { color: var(--message) }
.client { color: var(--client) }
.ok, .operation, .consumer { color: var(--ok) }
.setup, .load, .orphaned, .gone, .refusal { color: var(--dim) }
.failing, .suspended, .waiting, .failure, .damaged { color: var(--bad) }
.pill { padding: 0 .6em; border: 1px solid; border-radius: 1em; font-size: .85em; white-space: nowrap }
.danger { color: var(--bad); border-color: var(--bad) }
input { flex: 1; min-width: 6rem }
#methods button { min-width: 9em; text-align: left; color: var(--link); font-family: ui-monospace, monospace }
#outcome { border: 2px solid var(--ok) }
#outcome.bad { border-color: var(--bad) }

/* Lists */
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
table.data { width: auto; min-width: 40% }
th, td { padding: .3rem 1rem .3rem 0; text-align: left; vertical-align: baseline }
th { color: var(--dim); font-size: .85em; font-weight: 500 }
td { border-top: 1px solid var(--line) }
td a, td code, .data td { overflow-wrap: anywhere }
.data td { min-width: 6em; max-width: 34em; white-space: pre-wrap }
.data .number, th.wide { white-space: nowrap }
td form { margin: 0 }
.short { width: 1%; white-space: nowrap; overflow-wrap: normal }
.short a { overflow-wrap: normal }
.pager { display: flex; flex-wrap: wrap; gap: 0 1rem; margin-bottom: 0; font-size: .9em }
.methods code { display: inline-block; margin-right: 1em }
.chain { padding: 0 .5em; border-radius: .3em; color: var(--ink); font-size: .85em }
.chain { background: light-dark(oklch(.86 .11 var(--hue)), oklch(.42 .11 var(--hue))) }
dl { display: grid; grid-template-columns: auto 1fr; gap: .3rem 1rem; margin: 0; align-items: baseline }
dt { color: var(--dim) }
dd, dd pre { margin: 0; min-width: 0; overflow-wrap: anywhere }

/* The clock, and the state of the page */
#clock { position: sticky; top: 0; z-index: 2; padding: .5rem 1rem; font-variant-numeric: tabular-nums }
#clock, #clock div { display: flex; flex-wrap: wrap; gap: .4rem; align-items: center; justify-content: space-between }
#clock form { margin: 0 }
#clock.ahead { outline: 2px solid var(--timer); background: color-mix(in srgb, var(--timer) 16%, var(--card)) }
#offline { position: fixed; inset: auto 1rem 0; z-index: 3; font-weight: 600 }
[data-stale] [data-live] { opacity: .45 }
[data-stale] .pill.ok { display: none }

/* The timeline: a lane for each object */
.lane { display: grid; grid-template-columns: minmax(7.5em, 16%) 1fr; gap: .6rem; align-items: center }
.lane > :first-child { overflow: hidden; text-overflow: ellipsis; white-space: nowrap }
.lane svg { display: block; width: 100%; height: 2.2em; overflow: visible }
.lane svg * { fill: currentColor }
.lane text { font-size: .8em }
.lane .failure text { font-size: 1.3em; font-weight: 700; paint-order: stroke; stroke: var(--card); stroke-width: 4 }
.lane line { stroke: var(--line) }
.lane .now { stroke: var(--ink) }
.lane .future { fill: var(--timer); opacity: .07 }
.lane .coming circle { fill: var(--card); stroke: currentColor; stroke-width: 2.5 }
.legend { display: flex; flex-wrap: wrap; gap: 0 1.2em; font-size: .9em }

/* A sequence diagram. Each party has two columns of the grid, and its lifeline runs between them. */
.diagram { display: grid; grid-template-columns: repeat(var(--columns), minmax(5.5em, 1fr)); row-gap: .5em }
.diagram { overflow-x: auto; padding-bottom: .5em }
.party { grid-row: 1; margin: 0 .3em; padding: .3em; text-align: center; overflow-wrap: anywhere; align-self: end }
.party { background: var(--page); border: 1px solid var(--line); border-radius: .4rem }
.lifeline { margin-top: -.5em; border-left: 2px solid var(--line) }
.arrow { position: relative; padding: .2em .6em; font-size: .9em; overflow-wrap: anywhere }
.arrow { border-bottom: 2px solid }
.arrow:not(.call, .setup, .load, .client) { border-bottom-style: dashed }
.arrow > * { color: var(--ink); background: color-mix(in srgb, var(--card) 85%, transparent) }
.arrow .bad { color: var(--bad) }
.arrow small { color: var(--dim) }
.arrow::after { content: ""; position: absolute; bottom: calc(-.4em - 1px); border: .4em solid transparent }
.arrow.right::after { right: -.4em; border-left: .7em solid }
.arrow.left::after, .arrow.self::after { left: -.4em; border-right: .7em solid }
.arrow.left { text-align: right }
.arrow.self { margin-right: 1em; border: 2px dashed; border-left: 0; border-radius: 0 .6em .6em 0 }
.arrow[aria-current], .arrow:hover { background: color-mix(in srgb, currentColor 12%, transparent) }
.arrow[aria-current] > * { background: none }
.arrow:hover { text-decoration: none }

@media (max-width: 36rem) {
  th, td { padding-right: .5rem }
  [id] { scroll-margin-top: 14em }
  #clock { padding: .4rem .7rem }
  #clock div { display: contents }
  #clock form { gap: .3rem }
  #clock button { padding: .3rem .4rem; font-size: .9em }
  .diagram { grid-template-columns: repeat(var(--columns), minmax(3.6em, 1fr)); font-size: .85em }
  .wide { display: none }
  [name=filter] { flex-basis: 100% }
}
"""
INSPECTOR_SCRIPT = """\
// An action is asked about if its form says so, and is sent once however often its button is pressed.
let isLeaving = false;
addEventListener("pageshow", () => isLeaving = false);
document.addEventListener("submit", event => {
  const question = event.target.dataset.confirm;
  if (isLeaving || (question && !confirm(question))) return event.preventDefault();
  isLeaving = true;
  setTimeout(() => isLeaving = false, 2000);
  // A form that asks for the address on show would only scroll to its anchor, and a query would not be run again.
  const asked = "?" + new URLSearchParams(new FormData(event.target, event.submitter));
  if (event.target.method == "get" && asked == location.search) {
    event.preventDefault();
    location.hash = new URL(event.target.action).hash;
    location.reload();
  }
});

// The page is fetched anew twice a second, or more seldom if that is slow. A query is not run again.
async function follow() {
  const started = Date.now(), url = new URL(location);
  url.searchParams.delete("sql");
  if (!document.hidden && !isLeaving) {
    const reply = await fetch(url, {signal: AbortSignal.timeout(10000)}).catch(() => {});
    const html = await reply?.text().catch(() => {}), isCurrent = html?.includes('id="offline"');
    if (isCurrent && !isLeaving) show(html);
    document.documentElement.toggleAttribute("data-stale", !isCurrent && !isLeaving);
    document.getElementById("offline").hidden = isCurrent || isLeaving;
  }
  setTimeout(follow, Math.min(5000, Math.max(500, 4 * (Date.now() - started))));
}
setTimeout(follow, 500);
"""
_INSPECTOR_PARTS = """\
{% macro pager(list) %}
  {% if list.total > list.rows|length %}
    <p class="pager">
      <span class="dim">{{ number(list.first + 1) }}–{{ number(list.first + list.rows|length) }}
        of {{ "more than" if list.is_capped else "" }} {{ number(list.total) }}</span>
      {% for label, url in list.links.items() %}<a href="{{ url }}">{{ label }}</a> {% endfor %}
    </p>
  {% endif %}
{% endmacro %}

{% macro clip(text, anchor) -%}
  {%- if text|length <= 400 or view.shows_whole(text) %}{{ text }}
  {%- else %}{{ text[:400] }}… <a href="{{ view.url_of_whole(text, anchor) }}"
    >all {{ number(text|length) }} characters</a>
  {%- endif %}
{%- endmacro %}

{% macro link(name) -%}
  {%- if "/" in name %}<a href="{{ object_url(name) }}">{{ name }}</a>{% else %}<span>{{ name }}</span>{% endif %}
{%- endmacro %}

{% macro party(kind, name) -%}
  {%- if kind == "object" %}{{ link(name) }}{% else %}<span class="{{ kind }}">{{ name }}</span>{% endif %}
{%- endmacro %}

{% macro pill(status) %}<span class="pill {{ status }}">{{ status }}</span>{% endmacro %}

{% macro chain(step) -%}
  <a class="chain" style="--hue: {{ step.chain * 137.5 % 360 }}" href="/_melee/step?number={{ step.number }}"
     title="Steps of one colour and number have one first cause">#{{ step.chain }}</a>
{%- endmacro %}

{% macro fields(values) %}
  {% for name, value in values.items() %}<input type="hidden" name="{{ name }}" value="{{ value }}">{% endfor %}
{% endmacro %}

{# A form that acts, and then leads back here. #}
{% macro action(url, question="") %}
  <form method="post" action="{{ url }}" data-confirm="{{ question }}">{{ fields(kwargs) }}{{ caller() }}</form>
{% endmacro %}

{% macro travel(question="", anchor="") %}
  {% set content = caller() %}
  {% set question = question and question ~ " The present data is kept as a backup." %}
  {% call action("/_melee/time", question, back=view.url(anchor, outcome=none)) %}{{ content }}{% endcall %}
{% endmacro %}

{% macro rows(list) %}
  {% if list.rows %}
    <table class="data">
      <tr>{% for name in list.rows[0] %}<th>{{ name }}</th>{% endfor %}</tr>
      {% for row in list.rows %}
        <tr>
          {% for name in row %}
            {% if row[name] is none %}<td><i class="dim">NULL</i></td>
            {% elif row[name] is number %}<td class="number">{{ row[name] }}</td>
            {% else %}<td>{{ clip(row[name]|string, list.id) }}</td>
            {% endif %}
          {% endfor %}
        </tr>
      {% endfor %}
    </table>
    {{ pager(list) }}
  {% else %}
    <p class="dim">No rows.</p>
  {% endif %}
{% endmacro %}

{% macro objects(list) %}
  <table>
    <tr><th>Object</th><th>Status</th><th>Due</th><th class="wide">Last call</th></tr>
    {% for row in list.rows %}
      <tr id="{{ list.id }} {{ row.class }}/{{ row.id }}">
        <td>
          {{ link(row.class ~ "/" ~ row.id) }}
          {% if "cause" in row %}<span class="dim wide">{{ brief(row.cause.splitlines()[-1]) }}</span>{% endif %}
        </td>
        <td class="short">{{ pill(row.status) }}</td>
        {% if row.status == "suspended" %}
          <td class="short dim">{{ "disarmed" if row.timer_at or "message_at" in row else "-" }}</td>
        {% elif "message_at" in row and (not row.timer_at or row.message_at < row.timer_at) %}
          <td class="short message">message {{ when(row.message_at) }}</td>
        {% else %}
          <td class="short {{ 'timer' if row.timer_at else 'dim' }}">{{ when(row.timer_at) }}</td>
        {% endif %}
        <td class="short dim wide">{{ when(row.last_call_at) }}</td>
      </tr>
    {% endfor %}
  </table>
  {{ pager(list) }}
{% endmacro %}

{% macro brief(text) %}{{ text|truncate(70, true, "…") }}{% endmacro %}

{% macro ending(step) %}
  {% if step.error %}
    <span class="{{ 'dim' if step.is_refusal else 'bad' }}">{{ brief(step.error.splitlines()[0]) }}</span>
  {% elif step.seconds is none %}
    <i>running</i>
  {% elif step.result is not none %}
    <small class="dim">→ {{ brief(json(step.result)) }}</small>
  {% endif %}
{% endmacro %}

{% macro steps(list) %}
  {% if list.rows %}
    <table>
      <tr>
        <th>Chain</th><th class="wide">Kind</th><th>Step</th><th class="wide">Cause</th>
        <th class="wide">Took</th><th>When</th>
      </tr>
      {% for step in list.rows %}
        <tr id="step-{{ step.number }}">
          <td class="short">{{ chain(step) }}</td>
          <td class="short wide {{ step.kind }}">{{ step.kind }}</td>
          <td>
            {{ link(step.name) }} →
            <a href="/_melee/step?number={{ step.number }}">
              <code>{{ brief(call_text(step.method, step.args)) }}</code>
            </a>
            {{ ending(step) }}
          </td>
          <td class="wide dim">{{ brief(step.source[1]) }}</td>
          <td class="short wide">{{ took(step) }}</td>
          <td class="short dim">{{ when(step.at) }}</td>
        </tr>
      {% endfor %}
    </table>
    {{ pager(list) }}
  {% else %}
    <p class="dim">No steps{{ " match" if view.is_filtered else " yet" }}.</p>
  {% endif %}
{% endmacro %}

{% macro controls(anchor) %}
  <form action="#{{ anchor }}">
    {{ fields(view.query("filter", "kind", "paused", "steps", "lanes")) }}
    <input name="filter" value="{{ view.get('filter') }}" aria-label="Filter" placeholder="Any text">
    <select name="kind" aria-label="Kind of step" onchange="this.nextElementSibling.click()">
      <option value="">All kinds</option>
      {% for kind in ("call", "timer", "message", "client", "operation", "consumer", "failure") %}
        <option {{ "selected" if kind == view.get("kind") else "" }}>{{ kind }}</option>
      {% endfor %}
    </select>
    {% if view.is_paused %}
      <button name="paused" value="{{ view.get('paused') }}">Filter</button>
      <button class="primary">Go on</button>
    {% else %}
      <button>Filter</button>
      <button name="paused" value="now">Pause</button>
    {% endif %}
  </form>
{% endmacro %}
"""
_INSPECTOR_FRAME = """\
{% extends "layout" %}
{% import "parts" as parts with context %}
{% block title %}{{ title }} · melee{% endblock %}
{% block style %}{% include "style" %}{% endblock %}
{% block body %}
  <header id="head" data-live>
    {% block head %}<a href="/_melee">← Inspector</a> <h1>{{ title }}</h1>{% endblock %}
  </header>
  <section id="clock" class="{{ 'ahead' if ahead else '' }}" data-live>
    <span id="time">
      <b>{{ time }}</b>
      {% if ahead %}<b class="timer">{{ span(ahead) }} ahead</b>{% else %}<span class="dim">real time</span>{% endif %}
    </span>
    {% if can_advance %}
      <div id="moves">
        {% if ahead %}
          {% call parts.travel("Go back to the real time, and the data of then?") %}
            <button id="rewind" class="danger" name="rewind" value="yes">Rewind</button>
          {% endcall %}
        {% endif %}
        {% call parts.travel() %}
          {% for when, label in [("1m", "+1 minute"), ("1h", "+1 hour"), ("1d", "+1 day"), ("next", "→ next")] %}
            <button name="advance" value="{{ when }}">{{ label }}</button>
          {% endfor %}
        {% endcall %}
      </div>
    {% endif %}
  </section>
  <div id="fault" data-live>
    {% if fault %}
      <section class="bad"><h2>The app does not build, so its timers wait</h2><pre>{{ fault }}</pre></section>
    {% endif %}
  </div>
  {% block content %}{% endblock %}
  <section id="offline" class="bad" role="alert" hidden>
    The server has stopped, or does not answer. This page is out of date, and goes on when the server is back.
  </section>
{% endblock %}
"""
_OVERVIEW_PAGE = """\
{% extends "frame" %}
{% block head %}<h1>melee inspector</h1> {% if can_advance %}<a href="/">Open the app</a>{% endif %}{% endblock %}
{% block content %}
  <div id="troubled" data-live>
    {% if troubled.rows %}
      <section class="bad"><h2>Failing and suspended</h2>{{ parts.objects(troubled) }}</section>
    {% endif %}
  </div>

  <section id="timeline">
    <div class="title">
      <h2>Timeline {% if view.is_paused %}<span class="pill timer">paused</span>{% endif %}</h2>
      {{ parts.controls("timeline") }}
    </div>
    <div id="lanes" data-live>
      {% for name, marks in lanes.rows %}
        <div class="lane" id="lane {{ name }}" title="{{ name }}">
          {{ parts.link(name) }}
          <svg role="img" aria-label="The steps of {{ name }}">
            <rect class="future" x="75%" width="25%" height="100%"/>
            <line x2="100%" y1="50%" y2="50%"/>
            <line class="now" x1="75%" x2="75%" y2="100%"/>
            {% for mark in marks %}
              <a class="{{ mark.style }}" href="{{ mark.url }}" tabindex="-1">
                <title>{{ mark.title }}</title>
                {% if mark.style == "failure" %}
                  <text x="{{ mark.x }}%" y="50%" text-anchor="middle" dominant-baseline="central">✕</text>
                {% else %}
                  <rect x="{{ mark.x }}%" y="{{ mark.y - 8 }}%" width="{{ mark.width }}%" height="16%"/>
                  <circle cx="{{ mark.x }}%" cy="{{ mark.y }}%" r=".32em"/>
                {% endif %}
                {% if mark.label %}<text class="wide" x="{{ mark.x }}%" y="35%" dx="{{ -10 if mark.x > 87 else 10 }}"
                  text-anchor="{{ 'end' if mark.x > 87 else 'start' }}">{{ mark.label }}</text>{% endif %}
              </a>
            {% endfor %}
          </svg>
        </div>
      {% else %}
        <p class="dim">No step {{ "that matches" if view.is_filtered else "" }} has run in the last minute.</p>
      {% endfor %}
      <div class="lane dim">
        <span></span>
        <svg aria-hidden="true">
          <text y="70%">1 min ago</text>
          <text x="75%" y="70%" text-anchor="middle">now</text>
          <text class="wide" x="100%" y="70%" text-anchor="end">later</text>
        </svg>
      </div>
      {{ parts.pager(lanes) }}
    </div>
    <p class="legend">
      <span class="call">● call</span> <span class="timer">● timer</span> <span class="message">● message</span>
      <span class="client">● client</span> <span class="operation">● operation, consumer</span>
      <span class="setup">● setup, load, refusal</span> <span class="failure">✕ failure</span>
      <span class="timer">○ to come</span>
    </p>
  </section>

  <section id="steps" data-live>
    <div class="title">
      <h2>Latest steps</h2>
      <a href="/_melee/steps?{{ view.query('steps')|urlencode }}">A longer list</a>
    </div>
    {{ parts.steps(steps) }}
  </section>

  <div class="pair">
    <section id="search">
      <h2>Objects {% if view.get("class") %}of {{ view.get("class") }}
        <a class="dim" href="{{ view.url('search', class=none, objects=none) }}">(show all classes)</a>{% endif %}</h2>
      <form action="#search">
        {{ parts.fields(view.query("q", "objects")) }}
        <input type="search" name="q" value="{{ view.get('q') }}" aria-label="Search" placeholder="Class or id">
        <button>Search</button>
      </form>
      <div id="objects" data-live>
        {% if objects.rows %}{{ parts.objects(objects) }}{% else %}<p class="dim">No objects.</p>{% endif %}
      </div>
    </section>
    <section id="classes" data-live>
      <h2>Classes</h2>
      <table>
        <tr><th>Class</th><th>Objects</th><th>Methods</th></tr>
        {% for name, count in classes.rows %}
          <tr>
            <td class="short"><a href="{{ view.url('search', class=name, q=none, objects=none) }}">{{ name }}</a></td>
            <td class="short">{{ number(count) }}</td>
            <td class="methods">
              {% for method, parameters in methods(name).items() %}
                <code>{{ method }}({{ parameters }})</code>
              {% endfor %}
              {% if name not in program.classes and not program.blank %}{{ parts.pill("orphaned") }}{% endif %}
            </td>
          </tr>
        {% endfor %}
      </table>
      {{ parts.pager(classes) }}
    </section>
  </div>

  <div class="pair">
    <section id="routes" data-live>
      <h2>Routes</h2>
      <table>
        {% for route, handler in routes.rows %}
          <tr>
            <td class="short dim">{{ route.verb }}</td>
            <td><code>{{ route.pattern }}</code></td>
            <td>{{ handler }}</td>
          </tr>
        {% else %}
          <tr><th>None.</th></tr>
        {% endfor %}
      </table>
      {{ parts.pager(routes) }}
    </section>
    <div>
      <div id="consumers" data-live>
        {% if consumers.rows %}
          <section>
            <h2>Consumers</h2>
            <table>
              <tr><th>Name</th><th>Topic</th><th>Status</th><th>Unread</th></tr>
              {% for each in consumers.rows %}
                <tr>
                  <td>{{ each.name }}</td>
                  <td>{{ each.topic }}</td>
                  <td>{{ parts.pill(each.status) }}</td>
                  <td>{{ number(each.unread) }}</td>
                </tr>
                {% if each.cause %}<tr><th colspan="4"><pre>{{ each.cause }}</pre></th></tr>{% endif %}
              {% endfor %}
            </table>
            {{ parts.pager(consumers) }}
          </section>
        {% endif %}
      </div>
      <section id="backups" data-live>
        <h2>Backups</h2>
        {% call parts.travel(anchor="backups") %}<button name="backup" value="yes">Save a backup</button>{% endcall %}
        <table>
          {% for name in backups.rows %}
            <tr id="backup-{{ name }}">
              <td>
                {{ describe_backup(name) }}
                {% if name == rewinds_to %}<span class="pill timer">where Rewind goes</span>{% endif %}<br>
                <small class="dim"><code>backups/{{ name }}</code></small>
              </td>
              <td class="short">
                {% call parts.travel("Go back to this backup?") %}
                  <button name="restore" value="{{ name }}">Go back to it</button>
                {% endcall %}
              </td>
            </tr>
          {% endfor %}
        </table>
        {{ parts.pager(backups) }}
      </section>
    </div>
  </div>
{% endblock %}
"""
_STEPS_PAGE = """\
{% extends "frame" %}
{% block content %}
  <section>
    {{ parts.controls("head") }}
    <div id="steps" data-live>{{ parts.steps(steps) }}</div>
    <p class="dim">The last {{ number(kept) }} steps since the start are kept, without the refreshes of live pages.</p>
  </section>
{% endblock %}
"""
_STEP_PAGE = """\
{% extends "frame" %}
{% block content %}
  <section id="step" data-live>
    {% if not step %}
      This step is not in the timeline, which has the last {{ number(kept) }} since the start or the last restore.
    {% else %}
      <dl>
        <dt>Step</dt>
        <dd>
          {{ parts.pill(step.kind) }} {{ parts.link(step.name) }} → <code>{{ call_text(step.method, step.args) }}</code>
        </dd>
        <dt>Cause</dt>
        <dd>
          {{ parts.party(*step.source) }}
          {%- if step.parent %}, {{ "set by" if step.source[0] == "timer" else "in" }}
            <a href="?number={{ step.parent }}">step {{ step.parent }}</a>
          {% endif %}
        </dd>
        <dt>When</dt>
        <dd>
          {{ time_text(step.at) }}, {{ when(step.at) }}.
          {{ "It took " ~ took(step) if step.seconds else "It is still running" }}.
        </dd>
        <dt>{{ "Error" if step.error else "Result" }}</dt>
        <dd><pre class="{{ 'bad' if step.error else '' }}">{{ step.error or json(step.result) }}</pre></dd>
        <dt>{{ "Rolled back" if step.error and step.changes else "Changes" }}</dt>
        <dd>
          {% for verb, subject, values, due in step.changes %}
            <div>
              <span class="dim">{{ verb }}</span> <code>{{ subject }}</code>
              {% for value in values %}<code class="ok">{{ json(value) }}</code>{% endfor %}
              {% if due %}<span class="timer">for {{ span([due - step.at, 0]|max) }} later</span>{% endif %}
            </div>
          {% else %}
            <span class="dim">{{ "Not recorded." if step.kind in ("operation", "consumer") else "None." }}</span>
          {% endfor %}
          {% if step.more_changes %}<span class="dim">And {{ number(step.more_changes) }} more.</span>{% endif %}
        </dd>
      </dl>
    {% endif %}
  </section>
  <section id="chain" data-live {{ "" if step else "hidden" }}>
    {% if step %}
      <div class="title">
        <h2>Its chain {{ parts.chain(step) }}</h2>
        <p class="dim">A solid arrow is a call. A dashed one runs after its sender has committed.</p>
      </div>
      <div class="diagram" style="--columns: {{ 2 * parties|length + 1 }}">
        {% for kind, name in parties %}
          <div class="party" style="grid-column: {{ 2 * loop.index - 1 }} / span 2">{{ parts.party(kind, name) }}</div>
          <div class="lifeline" style="grid-area: 2 / {{ 2 * loop.index }} / span {{ chain.rows|length }}"></div>
        {% endfor %}
        {% for each in chain.rows %}
          {% set start, end = 2 * parties.index(each.source) + 2, 2 * parties.index(each.party) + 2 %}
          <a id="arrow-{{ each.number }}" href="?number={{ each.number }}"
             {{ "aria-current=step" if each == step else "" }}
             class="arrow {{ each.kind }} {{ 'self' if start == end else 'right' if start < end else 'left' }}"
             style="grid-row: {{ loop.index + 1 }}; grid-column: {{ start }} / {{ end + 2 if start == end else end }}">
            <code>{{ parts.brief(call_text(each.method, each.args)) }}</code>
            {{ parts.ending(each) }}
            {% if not loop.first and each.at - loop.previtem.at >= 1 %}
              <small>{{ span(each.at - loop.previtem.at) }} later</small>
            {% endif %}
          </a>
        {% endfor %}
      </div>
      {{ parts.pager(chain) }}
    {% endif %}
  </section>
{% endblock %}
"""
_OBJECT_PAGE = """\
{% extends "frame" %}
{% block head %}{{ super() }} {{ parts.pill("damaged" if damage else row.status if row else "gone") }}{% endblock %}
{% block content %}
  {% set here = object_url(title) %}

  {% macro report() %}
    <section id="outcome" role="status" class="{{ 'bad' if outcome.has_failed else '' }}" data-live>
      <h2 class="{{ 'bad' if outcome.has_failed else '' }}">{{ outcome.heading }}</h2>
      <pre>{{ outcome.text if outcome.has_failed else parts.clip(outcome.text, "outcome") }}</pre>
    </section>
  {% endmacro %}

  {% macro jobs(list, heading) %}
    <h3 id="{{ list.id }}">{{ heading }}</h3>
    {% for job in list.rows %}
      <p>
        <span class="pill {{ job.type|lower }}">{{ job.type|lower }}</span>
        <code>{{ parts.clip(call_text(job.method|default(job.operation), job.args), list.id) }}</code>
        <span class="dim">
          {% if job.key %}under “{{ job.key }}”{% endif %}
          {% if job.to|default %}to {{ parts.link(job.to) }}{% endif %}
          {% if job.request_id|default %}request {{ job.request_id }}{% endif %}
        </span>
        {% if job.at %}<span class="timer">{{ when(job.at) }}</span>{% endif %}
      </p>
    {% else %}
      <p class="dim">Nothing.</p>
    {% endfor %}
    {{ parts.pager(list) }}
  {% endmacro %}

  {% set callable = methods(title.partition("/")[0]) if stored else {} %}
  {% if outcome and outcome.form.get("method") not in callable %}{{ report() }}{% endif %}

  <div id="trouble" data-live>
    {% if damage %}
      <section class="bad"><h2>Its data cannot be read</h2><pre>{{ damage }}</pre></section>
    {% elif not stored %}
      <section>There is no such object. It has been destroyed, or was never made.</section>
    {% endif %}
    {% if suspension %}
      <section class="bad">
        <h2>Suspended {{ when(suspension.since) }}, on {{ describe_on(suspension.on) }}</h2>
        <pre>{{ suspension.cause }}</pre>
        {% if suspension.waiting %}
          <p>Waiting for it: {{ parts.clip(suspension.waiting|join(", "), "trouble") }}</p>
        {% endif %}
        {% call parts.action(here) %}<button class="primary" name="action" value="resume">Resume</button>{% endcall %}
        {% if fatal %}
          {% set question = "Discard the message " ~ fatal ~ "? It will never be applied." %}
          {% call parts.action(here, question, since=suspension.since, message=fatal) %}
            <button class="danger" name="action" value="discard">Discard</button> <code>{{ fatal }}</code>
          {% endcall %}
        {% endif %}
      </section>
    {% elif failure %}
      <section class="bad">
        <h2>{{ "A timer is failing" if row and row.status == "failing" else "A message to it is stuck" }}</h2>
        <pre>{{ failure }}</pre>
      </section>
    {% endif %}
  </div>

  {% if stored %}
    <section id="state" data-live>
      <h2 id="values">Values</h2>
      <table class="data">
        {% for key, value in stored.values.rows %}
          <tr><td>{{ parts.clip(key, "values") }}</td><td><code>{{ parts.clip(value, "values") }}</code></td></tr>
        {% else %}
          <tr><th>None.</th></tr>
        {% endfor %}
      </table>
      {{ parts.pager(stored.values) }}
      {% for name, list in stored.tables.items() %}
        <h3 id="{{ list.id }}">Table {{ name }}</h3>
        {{ parts.rows(list) }}
      {% endfor %}
    </section>

    <div class="pair">
      <section id="work" data-live>
        <h2 id="timers">Timers</h2>
        {% if suspension and stored.timers.rows %}<p class="dim">Disarmed until it is resumed.</p>{% endif %}
        <table>
          {% for timer in stored.timers.rows %}
            <tr id="timer {{ timer.key }}">
              <td>
                <code>{{ parts.clip(call_text(timer.method, timer.args), "timers") }}</code>
                {{ parts.pill("failing") if "cause" in timer else "" }}<br>
                <span class="dim">
                  {% if timer.key != timer.method %}under “{{ timer.key }}”{% endif %}
                  {% if timer.every %}every {{ span(timer.every) }}{% endif %}
                  {% if timer.cron %}at <code>{{ timer.cron }}</code> in {{ timer.tz }}{% endif %}
                </span>
              </td>
              {% if not suspension %}
                <td class="short timer">{{ when(timer.at) }}</td>
                <td class="short">
                  {% call parts.action(here, key=timer.key) %}
                    <button name="action" value="fire">Fire now</button>
                  {% endcall %}
                </td>
              {% endif %}
            </tr>
          {% else %}
            <tr><th>Not set.</th></tr>
          {% endfor %}
        </table>
        {{ parts.pager(stored.timers) }}
        {{ jobs(stored.delayed, "Delayed messages") }}
        {{ jobs(stored.mailbox, "Mailbox") }}
        {{ jobs(stored.started, "Operations and messages under way") }}
        <h3 id="clients">Clients</h3>
        {% for client in clients.rows %}
          <p><span class="client">{{ client.id }}</span> <code>{{ parts.clip(client.state, "clients") }}</code></p>
        {% else %}
          <p class="dim">None.</p>
        {% endfor %}
        {{ parts.pager(clients) }}
      </section>
      <section id="methods">
        <h2>Call a method</h2>
        {% for method, parameters in callable.items() %}
          {% set was_called = outcome and outcome.form.get("method") == method %}
          {% call parts.action(here, method=method) %}
            <button name="action" value="call">{{ method }}</button>
            {% if parameters %}
              <input name="args" value="{{ outcome.form.get('args', '') if was_called else '' }}"
                     aria-label="Arguments of {{ method }}" placeholder="{{ parameters }} (as JSON)">
            {% endif %}
          {% endcall %}
          {% if was_called %}{{ report() }}{% endif %}
        {% endfor %}
      </section>
    </div>
  {% endif %}

  <section id="steps" data-live>
    <div class="title">
      <h2>History {% if view.is_paused %}<span class="pill timer">paused</span>{% endif %}</h2>
      {% if view.is_paused %}<a href="{{ view.url('steps', paused=none, steps=none) }}">Go on</a>{% endif %}
    </div>
    {{ parts.steps(steps) }}
  </section>

  {% if stored %}
    <section id="rows">
      <h2>SQL <span class="dim">(read-only)</span></h2>
      <form action="#rows">
        {{ parts.fields(view.query("sql", "rows", "outcome")) }}
        <input name="sql" value="{{ view.get('sql') }}" aria-label="SQL" placeholder="SELECT …">
        <button>Run</button>
      </form>
      {% if query is string %}<pre class="bad" role="alert">The query failed: {{ query }}</pre>
      {% elif query %}{{ parts.rows(query) }}
      {% endif %}
    </section>
  {% endif %}

  {% if stored or damage %}
    <section>
      <h2>File</h2>
      <pre>{{ path }}</pre>
      {% call parts.action(here, "Destroy " ~ title ~ " and all its data? There is no undo.") %}
        <button class="danger" name="action" value="destroy">Destroy</button>
      {% endcall %}
    </section>
  {% endif %}
{% endblock %}
"""


@functools.cache
def inspector_views() -> Views:
    pages = {"overview": _OVERVIEW_PAGE, "steps": _STEPS_PAGE, "step": _STEP_PAGE, "object": _OBJECT_PAGE}
    return own_views(style=_INSPECTOR_STYLE, parts=_INSPECTOR_PARTS, frame=_INSPECTOR_FRAME, **pages)


def duration_text(step: Trace) -> str:
    return "" if step.seconds is None else f"{step.seconds * 1000:,.1f} ms"


def relative_time(now: float, moment: float | None) -> str:
    if moment is None:
        return "-"
    seconds = math.ceil(moment - now) if moment > now else math.floor(now - moment)
    units = [(size, unit) for size, unit in ((86_400, "d"), (3600, "h"), (60, "min")) if seconds >= 2 * size]
    size, unit = units[0] if units else (1, "s")
    return f"in {seconds // size} {unit}" if moment > now else f"{seconds // size} {unit} ago"


def describe_backup(name: str) -> str:
    with contextlib.suppress(ValueError):
        if DATED_BACKUP.match(name):
            why = f"before the {found[1]}" if (found := AUTOMATIC_BACKUP.fullmatch(name)) else "saved by you"
            return f"{time_text(moment_of(name).timestamp())}, {why}"
    return name


readable_json = json.JSONEncoder(ensure_ascii=False).encode


def call_text(method: str, args: Sequence[Any]) -> str:
    return f"{method}({readable_json(args)[1:-1]})"


def object_url(name: str) -> str:
    cls, _, id = name.partition("/")
    return f"/_melee/object?{urlencode({'class': cls, 'id': id})}"


# ==== src/melee/_inspector/paging.py ==================================================================================
# What one request asks to see, and the pages of its lists.
#
# The address holds all of that, so every view can be linked to and reloaded.


class PagedList(NamedTuple):
    """One page of a list. `id` is both the query parameter that holds its page number and the id of its element."""

    id: str
    rows: Sequence[Any]
    first: int
    total: int
    is_capped: bool  # whether the counting stopped at the total
    links: dict[str, str]


class PageView:
    """What one request asks to see."""

    def __init__(self, request: Request, now: float) -> None:
        self._path, self.now = request.path, now
        self._query = {name: value for name, value in request.query.items() if value}
        self.is_filtered, self.is_paused = bool(self.get("filter") or self.get("kind")), bool(self.get("paused"))
        self.until = float(self.get("paused")) if re.fullmatch(r"[0-9]{1,12}\.[0-9]+", self.get("paused")) else now

    def get(self, name: str) -> str:
        return self._query.get(name, "")

    def number(self, name: str, default: int = 0) -> int:
        return int(self.get(name)) if re.fullmatch("[0-9]{1,12}", self.get(name)) else default

    def query(self, *but: str) -> dict[str, str]:
        return {name: value for name, value in self._query.items() if name not in but}

    def url(self, anchor: str, /, **changes: object) -> str:
        """This page's address, with some of its query changed, or with None left out."""
        query = {name: value for name, value in (self._query | changes).items() if value is not None}
        return self._path + f"?{urlencode(query)}" * bool(query) + f"#{anchor}" * bool(anchor)

    def url_of_whole(self, text: str, anchor: str) -> str:
        return self.url(anchor, whole=self._mark(text))

    def shows_whole(self, text: str) -> bool:
        return self.get("whole") == self._mark(text)

    @staticmethod
    def _mark(text: str) -> str:
        return f"{len(text)}-{binascii.crc32(text[:10_000].encode(errors='replace'))}"

    def paged(
        self,
        id: str,
        count: Callable[[int], int],
        fetch: Callable[[int, int], Sequence[Any]],
        *,
        size: int = 25,
        start: int = 0,
        ahead: int = 2**40,
        **changes: object,
    ) -> PagedList:
        """The page that the address names, or else that of row `start`. Counting stops `ahead` rows past it."""
        page = self.number(id, start // size)
        most = (page + 1) * size + ahead
        total = count(most + 1)
        last = max(0, total - 1) // size
        page, is_capped = min(page, last), total > most
        leads = {
            "First": 0 if page > 1 else None,
            "Previous": page - 1 if page else None,
            "Next": page + 1 if page < last else None,
            "Last": last if page + 1 < last and not is_capped else None,
        }
        links = {label: self.url(id, **{id: to}, **changes) for label, to in leads.items() if to is not None}
        return PagedList(id, fetch(size, page * size), page * size, min(total, most), is_capped, links)

    def slice(self, id: str, items: Sequence[Any], **options: Any) -> PagedList:
        return self.paged(id, lambda _: len(items), lambda limit, offset: items[offset : offset + limit], **options)

    def selection(self, id: str, run: Callable[[str], Sequence[Any]], rows: str, order: str = "") -> PagedList:
        """The rows of a query. Only so many are counted, since a table may be vast."""

        def count(most: int) -> int:
            [row] = run(f"SELECT count(*) FROM (SELECT 1 FROM ({rows}) LIMIT {most})")
            return int(next(iter(row.values() if isinstance(row, dict) else row)))

        def fetch(limit: int, offset: int) -> Sequence[Any]:
            return run(f"{rows} {order} LIMIT {limit} OFFSET {offset}")

        return self.paged(id, count, fetch, ahead=200_000)

    def steps(self, timeline: Timeline | None) -> list[Trace]:
        """Those that pass the filter, the latest first."""
        text, kind = self.get("filter").strip().casefold(), self.get("kind")
        steps = [step for step in reversed(list(timeline.steps if timeline else ())) if step.at <= self.until]
        steps = [step for step in steps if kind in (step.kind, style_of(step))] if kind else steps
        if re.fullmatch("#[0-9]+", text):
            steps = [step for step in steps if f"#{step.chain}" == text]
        elif text:
            steps = [step for step in steps if text in f"{step.name} {step.method} {step.source[1]}".casefold()]
        return steps

    def history(self, steps: list[Trace], size: int) -> PagedList:
        """A page of steps. Its links to other pages pause the list, or new steps would shift the rows."""
        return self.slice("steps", steps, size=size, paused=f"{self.until:.6f}")


def style_of(step: Trace) -> str:
    return "refusal" if step.is_refusal else "failure" if step.error else str(step.kind)


# ==== src/melee/_inspector/lanes.py ===================================================================================
# Lays out the timeline's picture: a lane for each object, with what it has done and what is to come.


class Lanes:
    """The marks of the timeline, by object. A minute takes three quarters of its width, and the rest is to come."""

    _HEIGHTS: ClassVar = {"timer": 30, "setup": 30, "load": 30, "message": 70, "client": 70, "refusal": 70}

    def __init__(self, worker: Owner, view: PageView, steps: list[Trace]) -> None:
        self._worker, self._now = worker, view.until
        self._steps: dict[str, list[Trace]] = {}
        for step in steps:
            if step.seconds is None or step.at + step.seconds > self._now - 60:
                self._steps.setdefault(step.name, []).append(step)
        self._shows_future = not view.is_paused and not view.is_filtered
        soonest = [task.subject for task in worker.agenda.soonest("own", 6)] if self._shows_future else []
        failed = {step.name for lane in self._steps.values() for step in lane if step.error and not step.is_refusal}
        others = {*self._steps, *(name for name in soonest if self._coming(name))} - failed
        self.names = [*sorted(failed), *sorted(others)]

    def rows(self, limit: int, offset: int) -> list[tuple[str, list[AnyDict]]]:
        return [(name, [*self._past(name), *self._coming(name)]) for name in self.names[offset : offset + limit]]

    def _x(self, moment: float) -> float:
        return round(min(100, max(0, 75 + 1.25 * (moment - self._now))), 1)

    def _past(self, name: str) -> Iterator[AnyDict]:
        """Steps of one kind in one second share a mark. Failures come last, and so are drawn on top."""
        groups: dict[tuple[str, int], list[Trace]] = {}
        for step in self._steps.get(name, ()):
            groups.setdefault((style_of(step), int(step.at)), []).append(step)
        for (style, _), (step, *earlier) in sorted(groups.items(), key=lambda group: group[0][0] == "failure"):
            first_line = (step.error or "").partition("\n")[0]
            title = f"{step.kind} {step.method}, {duration_text(step) or 'running'}. {first_line}"
            end = self._now if step.seconds is None else step.at + step.seconds
            yield {
                "style": style,
                "title": title + f" And {len(earlier):,} more in that second." * bool(earlier),
                "url": f"/_melee/step?number={step.number}",
                "x": self._x(step.at),
                "y": self._HEIGHTS.get(style, 50),
                "width": round(self._x(min(end, self._now)) - self._x(step.at), 1),
                "label": "",
            }

    def _coming(self, name: str) -> list[AnyDict]:
        sql = f"""SELECT kind, due FROM jobs JOIN objects ON name = object
            WHERE (object, queue) = (?, 'own') AND due > {AT_ONCE} AND suspension IS NULL ORDER BY due LIMIT 1"""
        marks = []
        for kind, due in self._worker.store.run(sql, name) if self._shows_future else ():
            label, place = relative_time(self._now, due), {"x": max(75, self._x(due)), "y": 50, "width": 0}
            marks.append(place | {"style": f"coming {kind}", "title": f"{kind} {label}", "label": label})
        return [mark | {"url": object_url(name)} for mark in marks]


# ==== src/melee/_inspector/inspector.py ===============================================================================
# Answers the inspector's requests.
#
# What `melee dev` shows to this machine alone. Looking is a GET, whose address says all that it shows, and which takes
# no turn and runs none of the app's code. Acting is a POST that goes through the operator and then redirects.


class _Outcome(NamedTuple):
    """What a button of an object's page did."""

    heading: str
    text: str
    has_failed: bool
    form: dict[str, str]


class Inspector:
    """The pages under /_melee, and what their buttons do."""

    def __init__(self, worker: Owner) -> None:
        self.worker, self.operator = worker, Operator(lambda: worker)
        # What the latest buttons did, each under a token in the redirect. Any thread appends, so a reader copies it.
        self._outcomes: deque[tuple[str, _Outcome]] = deque(maxlen=20)

    def respond(self, request: Request, fault: BuildError | None) -> Response:
        refuse_cross_origin(request, even_safe="sql" in request.query)
        page, view = request.path.removeprefix("/_melee").strip("/"), PageView(request, self.worker.now())
        if request.method == "POST" and page in ("object", "time"):
            return self._travel(request.form) if page == "time" else self._act(view, request.form, fault)
        if view.get("paused") == "now":
            return redirect(view.url("", paused=f"{view.now:.6f}"))
        look = {"": self._overview, "steps": self._steps, "step": self._step, "object": self._object}.get(page)
        if look is None:
            return plain_response(404)
        facts: AnyDict = {**self._frame(view), "fault": fault, **look(view)}
        response = Response(inspector_views().render(page or "overview", facts), facts["status"], PAGE_HEADERS)
        add_script(response, MORPH_SCRIPT + INSPECTOR_SCRIPT)
        return response

    def _frame(self, view: PageView) -> AnyDict:
        """What every page is given."""
        worker = self.worker
        facts = {"view": view, "status": 200, "kept": Timeline.SIZE, "program": worker.program}
        facts |= {"time": time_text(view.now), "ahead": worker.clock.ahead, "can_advance": worker.may_be_ahead}
        facts |= {"when": functools.partial(relative_time, view.until), "span": span_text, "time_text": time_text}
        facts |= {"number": "{:,}".format, "took": duration_text, "json": readable_json, "call_text": call_text}
        facts |= {"object_url": object_url, "describe_on": describe_on, "describe_backup": describe_backup}
        return facts | {"methods": self._methods}

    def _methods(self, class_name: str) -> dict[str, str]:
        built = self.worker.program.classes.get(class_name)
        methods = built.handle._public.values() if built else ()
        offered = [method for method in methods if method.name not in CLIENT_HOOKS]  # no form can give a client
        return {method.name: ", ".join(method.signature.parameters) for method in offered}

    # Looking

    def _overview(self, view: PageView) -> AnyDict:
        worker, program, steps = self.worker, self.worker.program, view.steps(self.worker.steps.timeline)
        objects, troubled = Listing(worker, None, view.get("class") or None), Listing(worker, "troubled")
        objects.order = "created_at" if view.get("class") else "number"  # each has an index
        if search := view.get("q").strip():
            objects.search(search, exact_first=True)
        lanes, titles = Lanes(worker, view, steps), {route: to[1].title for route, to in program.targets.items()}
        routes = [(route, titles.get(route) or getattr(route.handler, "__name__", "")) for route in program.app.routes]
        return {
            "title": "Inspector",
            "troubled": view.paged("troubled", lambda _: troubled.count(), troubled.rows, size=10),
            "lanes": view.paged("lanes", lambda _: len(lanes.names), lanes.rows, size=16),
            "steps": view.history(steps, 10),
            "objects": view.paged("objects", lambda _: objects.count(), objects.rows),
            "classes": view.slice("classes", list(self.operator._classes().items())),
            "routes": view.slice("routes", routes),
            "consumers": view.slice("consumers", self.operator.consumers()),
            "rewinds_to": worker.clock.ahead and worker.store.settings().get("rewind"),
            "backups": view.slice("backups", worker.backups.backup_folder.names()[::-1], size=10),
        }

    def _steps(self, view: PageView) -> AnyDict:
        return {"title": "Steps", "steps": view.history(view.steps(self.worker.steps.timeline), 100)}

    def _step(self, view: PageView) -> AnyDict:
        steps, number = view.steps(self.worker.steps.timeline), view.number("number")
        step = next((step for step in steps if step.number == number), None)
        if step is None:
            return {"title": f"Step {number}", "step": None, "status": 404}
        members = sorted((each for each in steps if each.chain == step.chain), key=lambda each: each.number)
        chain = view.slice("chain", members, size=40, start=members.index(step))
        parties = list(dict.fromkeys(party for each in chain.rows for party in (each.source, each.party)))
        return {"title": f"Step {number}", "step": step, "chain": chain, "parties": parties}

    def _object(self, view: PageView) -> AnyDict:
        worker, cls, id = self.worker, view.get("class"), checked_text(view.get("id"), "An id")
        name, rows = f"{cls}/{id}", self.operator.objects(cls, id)
        failing = self.operator.objects(cls, id, only="failing")
        steps = [step for step in view.steps(worker.steps.timeline) if step.name == name]
        facts: AnyDict = {"title": name, "row": rows[0] if rows else None, "failure": failing and failing[0]["cause"]}
        facts |= {"path": worker.folder.object_path(name), "steps": view.history(steps, 10)}
        [(number,)] = worker.store.run("SELECT coalesce(max(number), 0) FROM objects WHERE name = ?", name)
        facts |= {"clients": view.slice("clients", list(worker.objects.rooms.members(number).values()))}
        facts |= self._suspension(name) | {"stored": None, "damage": None, "query": None}
        try:
            with object_snapshot(worker.store, name) as (snapshot, db):
                if db:
                    facts["stored"] = self._state(view, db) | self._jobs(view, snapshot, name)
        except (Outage, apsw.Error) as error:
            facts["damage"] = str(error)
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            facts["damage"] = f"A stored text is malformed: {error}"
        if facts["stored"] and view.get("sql"):
            facts["query"] = self._query(view, cls, id)
        outcome = facts["outcome"] = self._outcome(view, facts["suspension"])
        return facts | {"status": 200 if rows or outcome or facts["damage"] else 404}

    def _suspension(self, name: str) -> AnyDict:
        """An object's suspension, and as `fatal` the text of the message that Discard would drop."""
        with self.worker.store.snapshot() as snapshot:
            for (text,) in snapshot.run("SELECT suspension FROM objects WHERE name = ? AND suspension NOT NULL", name):
                suspension, jobs = suspension_facts(snapshot, name, text), jobs_suspended_on(snapshot.run, name)
                calls = [call_text(job.method, abridged(job.body["args"], 200)) for job in jobs if job.is_inbound]
                return {"suspension": suspension, "fatal": suspension["on"].get("kind") == "Inbound" and "".join(calls)}
        return {"suspension": None, "fatal": None}

    @staticmethod
    def _state(view: PageView, db: Database) -> AnyDict:
        values = view.selection("values", db.run, "SELECT key, value FROM _melee_values", "ORDER BY key")
        values = values._replace(rows=[(key, readable_json(json.loads(value))) for key, value in values.rows])
        run = functools.partial(select_rows, db, limit=None)
        tables = {
            table: view.selection(f"table{place}", run, f"SELECT * FROM {sql_identifier(table)}")
            for place, table in enumerate(db.user_schema("table"))
        }
        return {"values": values, "tables": tables}

    @staticmethod
    def _jobs(view: PageView, snapshot: Snapshot, name: str) -> AnyDict:
        sent = "SELECT seq FROM jobs WHERE sender = ?1 AND sender <> object"
        lists = {
            "timers": ("(object, queue, +kind) = (?1, 'own', 'timer')", IN_ORDER),
            "delayed": (f"object = ?1 AND {DELAYED}", IN_ORDER),
            "mailbox": (
                f"object = ?1 AND queue IN ('own', 'inbox') AND due <= {AT_ONCE} AND +kind = 'message'",
                "ORDER BY due, seq",
            ),
            "started": (
                f"seq IN ({sent} UNION ALL SELECT seq FROM jobs WHERE (object, queue) = (?1, 'operation'))",
                "ORDER BY seq",
            ),
        }
        found = {}
        for id, (where, order) in lists.items():
            page = view.selection(id, lambda sql: snapshot.run(sql, name), f"SELECT * FROM jobs WHERE {where}", order)
            jobs = map(job_from, page.rows)
            found[id] = page._replace(rows=[timer_facts(j) if id == "timers" else job_facts(j, name) for j in jobs])
        return found

    def _query(self, view: PageView, cls: str, id: str) -> PagedList | str:
        """The rows of the operator's SQL, or else why it failed."""
        size, ahead = 100, 1000
        try:
            rows = self.operator.sql(cls, id, view.get("sql"), limit=(view.number("rows") + 1) * size + ahead + 1)
        except Error as error:
            return str(error)
        return view.slice("rows", rows, size=size, ahead=ahead)

    def _outcome(self, view: PageView, suspension: AnyDict | None) -> _Outcome | None:
        """What the last button did. A resume is shown as failed if the object has been suspended again since."""
        outcome = dict(self._outcomes.copy()).get(view.get("outcome"))
        if outcome and outcome.heading == "Resumed" and suspension:
            return _Outcome("It was tried, and the object is suspended again", suspension["cause"], True, outcome.form)
        return outcome

    # Acting

    def _travel(self, form: Fields[str]) -> Response:
        """Does what a button of the clock or the backups asks for, and goes back to the page that has it."""
        operator, backup_folder = self.operator, self.worker.backups.backup_folder
        try:
            if "advance" in form:
                operator.advance(form["advance"])
            elif "rewind" in form:
                operator.rewind()
            elif "backup" in form:
                operator.backup()
            elif form["restore"] in backup_folder.names():
                operator.restore(backup_folder / form["restore"])
            else:
                raise BadInput(f"There is no backup named {form['restore']}.", 404)
        except Error as error:
            return plain_response(error.status, str(error))
        return redirect(local_path(form.get("back", ""), "/_melee"))

    def _act(self, view: PageView, form: Fields[str], fault: BuildError | None) -> Response:
        action, cls, id = form["action"], view.get("class"), view.get("id")
        actions = {"call": self._call, "fire": self._fire, "resume": self._revive, "discard": self._revive}
        try:
            if action == "destroy":
                self.operator.destroy(cls, id)
                heading, text, has_failed = "Destroyed", "", False
            elif action not in actions:
                raise BadInput(f"There is no action {action!r}.")
            elif fault:
                raise BuildError(fault.faults)
            else:
                heading, text, has_failed = actions[action](cls, id, form)
        except Error as error:
            heading, text, has_failed = f"{form.get('method', action)} failed", explain_error(error), True
        token, text = os.urandom(4).hex(), abridged(text, 10**6)
        self._outcomes.append((token, _Outcome(heading, text, has_failed, dict(form))))
        return redirect(view.url("outcome", outcome=token))

    def _call(self, cls: str, id: str, form: Fields[str]) -> tuple[str, str, bool]:
        args = parse_json(f"[{form.get('args', '')}]", 'The list of arguments (text needs "quotes")')
        result = self.operator.call(cls, id, form["method"], args, create=False)
        return f"{form['method']} answered", json.dumps(result, indent=2, ensure_ascii=False), False

    def _fire(self, cls: str, id: str, form: Fields[str]) -> tuple[str, str, bool]:
        fired = self.operator._fire_timer(cls, id, form.get("key"))
        if not fired["method"]:
            return "Nothing was fired", "That timer is no longer set.", True
        if fired["cause"]:
            return f"{fired['method']} failed", fired["cause"], True
        return f"{fired['method']} has fired", "", False

    def _revive(self, cls: str, id: str, form: Fields[str]) -> tuple[str, str, bool]:
        name, answer = f"{cls}/{checked_text(id, 'An id')}", "Resumed" if form["action"] == "resume" else "Discarded"
        since = parse_json(form["since"], "since") if answer == "Discarded" else None
        result = self.operator._revive(name, answer, since)
        if result["answer"] != answer:
            return _WHY_NOT_REVIVED[result["answer"]], result["cause"] or "", True
        with Visit(self.worker.objects, name) as obj:  # its waiting work runs now, so the next page shows the result
            self.worker.steps.catch_up(obj)
        return answer, form.get("message", ""), False


_WHY_NOT_REVIVED = {
    "NotFound": "There is no such object",
    "NotSuspended": "It was no longer suspended, so nothing was done",
    "NotDiscarded": "It is now suspended on something else, so nothing was discarded",
    "StillSuspended": "That failed, and it is still suspended",
}


# ==== src/melee/_server/console.py ====================================================================================
# The server's terminal.
#
# One line for each request, firing and log record. Users' text cannot steer the terminal.


@functools.lru_cache(maxsize=1)
def _iso_second(second: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


class Console(logging.Handler):
    """The terminal. A thread of its own writes the lines, so that a slow terminal delays no request."""

    def __init__(self, stream: TextIO, *, is_log: bool = False) -> None:
        super().__init__()
        self._is_dated = is_log and not stream.isatty()
        self._is_bypassed = False  # whether the app's own handlers take the lines
        self._descriptor, self._coloured = stream.fileno(), stream.isatty() and not os.environ.get("NO_COLOR")
        self._lines: deque[str] = deque(maxlen=100_000)  # any thread appends, and the holder of `_writing` pops
        self._pending, self._writing = threading.Event(), threading.Lock()
        threading.Thread(target=self._write_on, name="melee console", daemon=True).start()

    def take_records(self, *, unless_configured: bool = False) -> None:
        """Shows melee's log here. With `unless_configured`, an app's own handlers get it instead, requests too."""
        loggers = logger, Log._logger
        for each in loggers:
            each.disabled = False  # `dictConfig` by default silences all that it does not name
        self._is_bypassed = unless_configured and logger.hasHandlers()
        if not self._is_bypassed:
            logger.handlers, logger.propagate = [self], False
            logger.setLevel(logger.level or logging.INFO)

    def say(self, line: str, colour: int = 0) -> None:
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
        else:
            self.say(line, 31 if status >= 500 else 33 if status >= 400 else 2)

    def emit(self, record: logging.LogRecord) -> None:
        first, *rest = (record.getMessage() if not record.exc_info else self.format(record)).split("\n")
        colour = 31 if record.levelno >= logging.ERROR else 33 if record.levelno >= logging.WARNING else 0
        lines = [printable(first), *(f"  {printable(line)}" for line in rest)]
        self.say("\n".join(lines), colour or 36 * first.startswith("timer "))

    def _write_on(self) -> None:
        while self._pending.wait():
            self._pending.clear()
            self.flush()
            time.sleep(0.01)

    def flush(self) -> None:
        if self._lines and self._writing.acquire(timeout=1):
            try:
                text = "".join([self._lines.popleft() for _ in range(len(self._lines))])
                with contextlib.suppress(OSError, ValueError), open(self._descriptor, "wb", closefd=False) as terminal:
                    terminal.write(text.encode(errors="backslashreplace"))
            finally:
                self._writing.release()


# ==== src/melee/_server/listening.py ==================================================================================
# Opens the sockets that a server listens on, or takes over those of a `melee dev` that has restarted.

INHERITED_SOCKETS = "MELEE_LISTENERS"  # in the environment of a `melee dev` that has restarted itself


def open_listeners(host: str, port: int) -> list[socket.socket]:
    """Listens on one port at each address of a host, since a client may try any of them."""
    if inherited := os.environ.pop(INHERITED_SOCKETS, ""):
        listeners = [socket.socket(fileno=int(descriptor)) for descriptor in inherited.split()]
    else:
        try:
            listeners = _bind_all(host, port)
        except (OSError, OverflowError, UnicodeError) as error:
            if getattr(error, "errno", None) == errno.EADDRINUSE:
                cause = f"Port {port} is already in use. Stop what is using it, or choose another with --port."
            else:
                cause = f"Cannot listen on {host} port {port}: {error}. Choose another with --host or --port."
            raise Error(cause) from None
    for listener in listeners:
        listener.set_inheritable(False)
        listener.setblocking(False)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which its connections inherit
    return listeners


def _bind_all(host: str, port: int) -> list[socket.socket]:
    # Browsers take localhost for both loopback addresses, whatever /etc/hosts says (RFC 6761).
    names = ["127.0.0.1", "::1"] if host.lower() == "localhost" else [host.strip("[]") or "0.0.0.0"]
    found = [each for name in names for each in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]
    listeners: list[socket.socket] = []
    with contextlib.ExitStack() as undo:
        for family, (address, _, *scope) in sorted({(each[0], cast(Any, each[4])) for each in found}):
            try:
                where = (address, listeners[0].getsockname()[1] if listeners else port, *scope)
                listeners.append(undo.enter_context(socket.create_server(where, family=family, backlog=4096)))
            except OSError as error:  # one address is enough on a machine that lacks the others, as with no IPv6
                if not listeners or (error.errno == errno.EADDRINUSE and port):
                    raise
        undo.pop_all()
    return listeners


# ==== src/melee/_server/remote.py =====================================================================================
# Stands in for a worker that is in another process, and defines how the two talk.
#
# The operator's calls, from another process. Any client can POST /_melee/NAME, with the arguments as a JSON object and
# the owner's token. melee's own clients upgrade a connection to a *line*, which costs a third as much for each call.
#
# On a line, each question is one line of JSON, and so is its answer. A host that stops says goodbye on each line, which
# tells the client that whatever it asked last was not begun. A call that may have run is never sent again.

LINE_PATH, GOODBYE = "/_melee/line", b"null\n"
SWITCHED = b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: melee-calls\r\n\r\n"
HANDOVER_SECONDS = 10.0  # that a call waits while there is no host
ANSWER_STATUS = {
    "Resumed": 200,
    "Discarded": 200,
    "NotDiscarded": 409,
    "StillSuspended": 409,
    "NotSuspended": 409,
    "NotFound": 404,
}
_CROSSING_ERRORS: dict[str, Callable[..., Error]] = {
    kind.__name__.lstrip("_"): kind
    for kind in (Reject, NotFound, Suspended, Defect, RemoteError, UnfitResult, Outage, BadInput, BadArguments)
}


def serve_call(run: Callable[[str, AnyDict], Any], name: str, request: Request) -> Response:
    try:
        if name not in CALLS:
            raise BadInput(f"There is no call {name!r}. The calls are: {', '.join(sorted(CALLS))}.", 404)
        if request.method != "POST":
            return plain_response(405, allow="POST")
        arguments = parse_json(request.body or b"{}", "The body", MAX_NESTING + 3)
        if not isinstance(arguments, dict):
            raise BadInput(f"The body is a JSON object of the arguments of {name}.")
        result = run(name, arguments)
    except Exception as error:
        return error_reply(error)
    status = ANSWER_STATUS[result["answer"]] if name in ("resume", "discard") else 200
    status = 404 if name == "inspect" and result is None else status
    return Response(dumps(result).encode(), status, {"content-type": "application/json"})


def error_facts(error: BaseException) -> tuple[AnyDict, int]:
    """An error as JSON, and its status."""
    known = error if isinstance(error, Error) else cast(Error, as_remote(error))
    arguments = [reason_of(known) if isinstance(known, Reject) else str(known)]
    if isinstance(known, RemoteError):
        arguments = [known.remote_class, known.message, known.traceback]
    kind = next((kind for kind in type(known).__mro__ if kind in _CROSSING_ERRORS.values()), type(known))
    facts = {"error": kind.__name__.lstrip("_"), "message": str(known), "args": arguments}
    if isinstance(known, Reject) and type(known) is not Reject:
        facts |= _subclass_facts(known)
    return facts, known.status


def _subclass_facts(reject: Reject) -> AnyDict:
    """The names of a refusal's own classes, the nearest first, and those of its attributes that are JSON."""
    classes = [kind for kind in type(reject).__mro__ if issubclass(kind, Reject) and kind is not Reject]
    attributes = {}
    for name in vars(reject).keys() - {"reason"}:
        with contextlib.suppress(TypeError, BadInput):
            attributes[name] = cross(vars(reject)[name], name)
    return {"classes": [[kind.__module__, kind.__qualname__] for kind in classes], "attributes": attributes}


def _reject_class(module: str, name: str) -> type[Reject] | None:
    """A subclass of Reject that this process has. Either process may know its module as `__main__`."""
    kinds = [Reject]
    for kind in kinds:
        kinds += kind.__subclasses__()
    named = [kind for kind in reversed(kinds) if kind.__qualname__ == name]  # the newest first, as after a reload
    exact = (kind for kind in named if kind.__module__ == module)
    scripts = (kind for kind in named if "__main__" in (module, kind.__module__))
    return next(itertools.chain(exact, scripts), None)


def _error_from(facts: AnyDict) -> Error:
    """The error that another process has described."""
    for kind in filter(None, itertools.starmap(_reject_class, facts.get("classes", ()))):
        error: Error = kind.__new__(kind)  # its own __init__ may take other arguments
        Reject.__init__(cast(Reject, error), *facts["args"])
        vars(error).update(facts["attributes"])
        break
    else:
        error = _CROSSING_ERRORS.get(facts["error"], Error)(*facts["args"])
    error.status = facts["status"]
    return error


def error_reply(error: BaseException) -> Response:
    return Response(*error_facts(error), {"melee-error": "true"})


def receive_lines(sock: socket.socket) -> bytes:
    """Whole lines, or nothing if the other end has gone."""
    parts = [sock.recv(2**16)]
    while parts[-1] and not parts[-1].endswith(b"\n"):
        parts.append(sock.recv(2**20))
    return b"".join(parts) if parts[-1] else b""


def shut_socket(sock: socket.socket, how: int) -> None:
    with contextlib.suppress(OSError):
        sock.shutdown(how)


class Remote(Host):
    """Stands in for the worker that owns a data folder. A thread owns the line that it has popped from `_idle`."""

    def __init__(self, folder: Folder, program: Program) -> None:
        super().__init__(lambda: python_clocks.real_time() + self._ahead())
        self.folder, self.program = folder, program
        self._announced: tuple[object, float] = (None, 0.0)  # the lock file as last seen, and how far ahead it said
        self.app_db = AppDatabase(self, folder)
        owner = folder.owner() or {}
        # This process may migrate app.db, unless `melee dev` is serving: that holds drafts back, and backs up first.
        if owner.get("role") != "melee dev" or "port" not in owner:
            self.app_db.schema = program.schema
        self.expects_host = False  # whether a call waits if there is no host, since another is likely to take over
        self._idle: list[tuple[socket.socket, AnyDict]] = []  # each with the owner that it leads to
        self._watching: set[socket.socket] = set()  # any thread adds and discards, so it is copied to be iterated
        self._room = self._room_for_calls()

    @staticmethod
    def _room_for_calls() -> threading.Semaphore:
        """Each call under way takes a descriptor at both ends, so further callers wait."""
        return threading.Semaphore(descriptor_limit() // 4)

    def _ahead(self) -> float:
        """How far `melee dev` has moved its clock."""
        if (text := self.folder.announcement()) != self._announced[0]:
            with contextlib.suppress(ValueError):  # it is being written
                self._announced = text, json.loads(text.strip() or "{}").get("ahead", 0.0)
        return self._announced[1]

    def is_off_real_time(self) -> bool:
        return bool(self._ahead())

    def call(self, name: str, method: str, args: list[Any], create: bool) -> Any:
        class_name, _, id = name.partition("/")
        return self.ask("call", {"cls": class_name, "id": id, "method": method, "args": args, "create": create})

    def send(self, name: str, message: AnyDict) -> AnyDict:
        class_name, _, id = name.partition("/")
        return dict(self.ask("send", {"cls": class_name, "id": id, "message": message}))

    def query(self, class_name: str, question: AnyDict) -> Any:
        return self.ask("query", {"cls": class_name, "question": question})

    def ask(self, name: str, arguments: AnyDict, *, waits: bool = True) -> Any:
        with self._room:
            sock, owner, answer, rest = self._exchange(name, arguments, waits)
            # A line is not reused after an outage, since the host's thread for it may be stuck.
            if rest or answer.get("error") == "Outage" or len(self._idle) >= 64 or self.closed:
                sock.close()
            else:
                self._idle.append((sock, owner))
        return self._unwrap(answer)

    @staticmethod
    def _unwrap(answer: AnyDict) -> Any:
        if "error" not in answer:
            return answer["result"]
        raise _error_from(answer)

    def _exchange(self, name: str, arguments: AnyDict, waits: bool) -> tuple[socket.socket, AnyDict, AnyDict, bytes]:
        """Asks until a host takes the question. Gives the line, its owner, the answer, and what came after that."""
        question, started = f"{encode_value([name, arguments])}\n".encode(), time.monotonic()
        while True:
            sock, owner = self._line(started, waits)
            received = GOODBYE  # a question that was not sent whole cannot have run, so it is safe to ask again
            try:
                timeout = owner["timeout"] + 10 if is_timed_call(name) else None
                if sock.gettimeout() != timeout:
                    sock.settimeout(timeout)
                with contextlib.suppress(OSError):
                    sock.sendall(question)
                    received = b""
                    received = receive_lines(sock)
            except BaseException:
                sock.close()
                raise
            if received and received != GOODBYE:
                answer, _, rest = received.partition(b"\n")
                return sock, owner, loads(answer.decode())[0], rest
            sock.close()
            if not received:
                problem = "The worker went away before it answered. The call may or may not have run."
                raise Outage("WorkerError", problem)

    def _line(self, started: float, waits: bool) -> tuple[socket.socket, AnyDict]:
        """A kept line that is still good, or else a new one to whoever hosts the objects now, or next."""
        with contextlib.suppress(IndexError):  # an idle line that is readable has been closed by its host
            while is_readable((line := self._idle.pop())[0]):
                line[0].close()
            return line
        last_seen = time.monotonic() if self.expects_host else -math.inf
        while not self.closed:
            problem = self._why_no_host()
            if owner := self.folder.owner():
                last_seen, problem = time.monotonic(), f"{describe_owner(owner)} owns the data, and takes no calls."
                with contextlib.suppress(OSError):  # it is starting or stopping
                    if "port" in owner:
                        return self._dial(owner), owner
            if not waits or time.monotonic() > min(last_seen + HANDOVER_SECONDS, started + 3 * HANDOVER_SECONDS):
                raise Outage("WorkerError", problem)
            time.sleep(0.01)
        raise Outage("WorkerError", self.closed)

    def _why_no_host(self) -> str:
        return f"No worker owns {self.folder.path}. Start one with `melee worker`."

    def _dial(self, owner: AnyDict) -> socket.socket:
        headers = {"Host": "localhost", "Connection": "upgrade", "Upgrade": "melee-calls"}
        request = ClientExchange("GET", LINE_PATH, headers | {"Authorization": f"Bearer {owner['token']}"}, b"").sent
        with contextlib.ExitStack() as undo:
            sock = undo.enter_context(socket.create_connection((owner["host"], owner["port"]), 10))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.sendall(request)
            if (reply := sock.recv(2**16)).startswith(b"HTTP/1.1 404"):
                raise Outage("WorkerError", f"{describe_owner(owner)} runs an earlier melee. Restart it.")
            if reply != SWITCHED:
                raise ConnectionRefusedError
            undo.pop_all()
        self.expects_host = self.folder.last_host()["is_embedded"]
        return sock

    def subscribe(self, viewer: Stream, name: str, method: str, args: list[Any], create: bool) -> None:
        arguments = {"name": name, "method": method, "args": args, "create": create}
        sock, _, answer, rest = self._exchange("watch", arguments, waits=True)

        def follow(received: bytes) -> None:
            with sock, contextlib.suppress(OSError):
                while received := received or receive_lines(sock):
                    for result, close in filter(None, map(json.loads, received.splitlines())):
                        viewer.deliver([Outgoing(result)] * bool(result) + ([Close(*close)] if close else []))
                    received = b""
            self._watching.discard(sock)
            viewer.deliver([Close(1001)])

        if "error" in answer:
            sock.close()
            self._unwrap(answer)
        sock.settimeout(None)
        self._watching.add(sock)
        viewer.when_closed(functools.partial(shut_socket, sock, socket.SHUT_RDWR))
        threading.Thread(target=follow, args=(rest,), name="melee watch", daemon=True).start()

    def close(self) -> None:
        unregister_host(self)
        self.closed = "The app has been closed."
        for sock in self._watching.copy():
            shut_socket(sock, socket.SHUT_RDWR)
        self._hang_up()
        self.app_db.close()

    def _hang_up(self) -> None:
        idle, self._idle = self._idle, []
        for sock, _ in idle:
            sock.close()

    def mend_interrupt(self) -> None:
        super().mend_interrupt()
        self.app_db.mend_interrupt()

    def forked(self) -> None:
        while self._watching:
            self._watching.pop().close()
        self._room = self._room_for_calls()
        self._hang_up()
        self.app_db.forked()


# ==== src/melee/_server/pool.py =======================================================================================
# The pool of threads.
#
# Users' code runs here, off Trio's thread. Waking a thread costs more than a small request does, so one thread, the
# *leader*, works through all that is queued. If it stalls, a watcher wakes others within a few milliseconds.


class Pool:
    """A thread pool. `_lock` guards `_leader`, `_idle` and `_threads`. `tasks` is a deque, and needs no lock."""

    _TICK = 0.002
    _MOST_THREADS = 4096

    def __init__(self) -> None:
        self.tasks: deque[Callable[[], object]] = deque()
        self.after_task: Callable[[], None] | None = None
        self._lock = threading.Lock()
        self._leader: threading.Lock | None = None  # a thread is known by the lock that it sleeps on
        self._idle: list[threading.Lock] = []
        self._threads: dict[threading.Lock, threading.Thread] = {}
        self.begun = 0  # the tasks begun so far, by which the watcher sees progress
        self.is_gathering = False  # set while a batch is being queued. The `hand_over` that follows wakes a thread
        self._closed = False
        self._busy = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="melee watcher", daemon=True)
        self._watcher.start()

    @property
    def load(self) -> int:
        """The tasks that are queued or running."""
        with self._lock:
            return len(self.tasks) + len(self._threads) - len(self._idle)

    def submit(self, task: Callable[[], object]) -> None:
        self.tasks.append(task)
        if not self.is_gathering:
            self.kick()

    def kick(self) -> None:
        """Makes sure that a thread is on its way to the tasks that were queued."""
        if self.tasks and self._leader is None:
            with self._lock:
                self._leader = self._leader or self._wake_thread()
            if not self._busy.is_set():
                self._busy.set()

    def hand_over(self, gather: Callable[[], bool]) -> None:
        """Kicks the pool, and stands back for a moment while it works through what is queued.

        Two threads that both make system calls would pass the GIL to and fro at each one, at twice the cost. So in
        the caller's place the pool also calls `gather` for more tasks, until that says False. That call never overlaps
        with anything that the caller does.
        """
        self.is_gathering = False
        if not self.tasks:
            return
        in_its_place, finished = threading.Lock(), threading.Lock()

        def follow_batch() -> None:
            self.tasks.append(gather_more)  # behind the syncs that the batch has queued

        def gather_more() -> None:
            if in_its_place.acquire(False):
                try:
                    self.tasks.append(follow_batch) if gather() else finished.release()
                finally:
                    self.is_gathering = False
                    in_its_place.release()

        finished.acquire()
        self.submit(follow_batch)
        finished.acquire(timeout=10 * self._TICK)
        in_its_place.acquire()

    def _wake_thread(self) -> threading.Lock | None:
        """Under `_lock`, wakes an idle thread or starts a new one. Gives its wakeup lock, or None at the limit."""
        if self._idle:
            wakeup = self._idle.pop()
            wakeup.release()
            return wakeup
        if len(self._threads) >= self._MOST_THREADS or self._closed:
            return None
        wakeup = threading.Lock()
        wakeup.acquire()
        thread = self._threads[wakeup] = threading.Thread(target=self._work, args=(wakeup,), name="melee", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the system has no more threads, so the tasks wait for those that there are
            del self._threads[wakeup]
            return None
        return wakeup

    def _work(self, wakeup: threading.Lock) -> None:
        while True:
            try:
                task = self.tasks.popleft()
            except IndexError:
                pass
            else:
                self.begun += 1
                started, spent, this_thread.queued = time.monotonic(), time.thread_time(), False
                try:
                    task()
                except BaseException:
                    logger.exception("A task of melee's own failed.")
                del task
                if self._leader is wakeup or self._is_worth_its_thread(started, spent):
                    continue
            if not self._lead_or_sleep(wakeup):
                return

    def _is_worth_its_thread(self, started: float, spent: float) -> bool:
        """Judges by a thread's last task whether it should go on beside the leader."""
        took = time.monotonic() - started
        if this_thread.queued:  # more threads would only lengthen the queue for one object
            return False
        return took > 2 * self._TICK and time.thread_time() - spent < self._TICK / 4  # it was blocked

    def _lead_or_sleep(self, wakeup: threading.Lock) -> bool:
        """Leads if nobody does and there is work, or else sleeps. Says whether the thread is to go on."""
        with self._lock:
            if self._leader is wakeup:
                self._leader = None
            if self.tasks and self._leader is None:
                self._leader = wakeup
                self._busy.set()
                return True
            self._idle.append(wakeup)
        if self.after_task:
            self.after_task()
        if not self._closed and wakeup.acquire(timeout=10):
            return True
        with self._lock:
            if wakeup not in self._idle:  # it was woken just now
                return wakeup.acquire()
            self._idle.remove(wakeup)
            del self._threads[wakeup]
            return False

    def _watch(self) -> None:
        """While there is work, looks at each tick whether the leader needs help."""
        quiet = 0
        while self._busy.wait() and not self._closed:
            begun, started, spent = self.begun, time.monotonic(), time.process_time()
            time.sleep(self._TICK)
            quiet = 0 if self._leader or self.begun != begun else quiet + 1
            if quiet > 10:
                self._busy.clear()
                if self._leader or self.tasks or self._closed:
                    self._busy.set()
            elif self._leader or self.tasks:
                # If the process was idle, its threads are blocked, and many more help. If it was busy, one is enough.
                on_time = time.monotonic() - started < 1.5 * self._TICK
                if on_time and time.process_time() - spent < self._TICK / 3:
                    self._replace_leader(max(8, len(self._threads)))
                elif self.begun == begun:
                    self._replace_leader(1)

    def _replace_leader(self, most: int) -> None:
        """Leaves the leader to its task, and gives the rest to other threads."""
        with self._lock:
            woken = [self._wake_thread() for _ in range(min(len(self.tasks), most))]
            self._leader = next(iter(woken), None)

    def forked(self) -> None:
        """In a forked child, lets its one thread end, and leaves the tasks to the parent."""
        self._closed, self._lock, self._busy, self.tasks = True, threading.Lock(), threading.Event(), deque(maxlen=0)

    def close(self) -> None:
        """Ends the threads. One that is stuck in users' code ends when that does."""
        with self._lock:
            self._closed = True
            threads = [*self._threads.values(), self._watcher]
            while self._idle:
                self._wake_thread()
        self._busy.set()
        deadline = time.monotonic() + 0.1
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


# ==== src/melee/_server/gateway.py ====================================================================================
# Decides who gets to the site, the operator's calls and the development pages.

_FORWARDING = re.compile(r"forwarded|x-forwarded-.*|x-real-ip|x-original-.*|via|cf-connecting-ip|true-client-ip")


@functools.lru_cache(maxsize=64)
def _host_kind(host: str, allowed: frozenset[str]) -> Literal["loopback", "allowed", None]:
    """None for a name that is not allowed. Anyone can point a name of theirs at this machine (DNS rebinding)."""
    match = re.fullmatch(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::[0-9]*)?", host.lower())
    name = (match[1] or match[2]) if match else ""
    if name == "localhost" or name.endswith(".localhost"):
        return "loopback"
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(name)
        return "loopback" if (getattr(address, "ipv4_mapped", None) or address).is_loopback else "allowed"
    return "allowed" if name and name in allowed else None


class Gateway:
    """The entry to all of HTTP: the server and the sandbox's client give each request to `respond`."""

    def __init__(self, worker: Owner, mode: Literal["dev", "serve", "worker"], allow_hosts: Iterable[str] = ()) -> None:
        self.mode, self.token = mode, os.urandom(24).hex()
        self.allowed = frozenset(re.sub(r":\d+$", "", host.lower()) for host in allow_hosts)
        self.serve_from(worker)
        self.fault: BuildError | None = None  # while the code on disk is broken
        self.edition = Edition()
        self.has_inspector = mode == "dev"
        self.hosts_calls: dict[str, Callable[..., Any]] = {}  # further calls, by which `app.open()` hands over
        self._operator = Operator(lambda: self.worker)

    def serve_from(self, worker: Owner) -> None:
        self.worker = worker
        self.site, self._inspector = Site(worker, self._is_developer), Inspector(worker)

    def max_body(self, request: Request) -> int:
        return 2 * MAX_VALUE if self.has_token(request) else self.worker.program.app.max_body

    def has_token(self, request: Request) -> bool:
        given = request.headers.get("authorization")
        return given is not None and hmac.compare_digest(given.encode(), f"Bearer {self.token}".encode())

    def _is_developer(self, request: Request) -> bool:
        """Whether there is an inspector, and the request is from this machine and not through a tunnel or proxy."""
        peer = f"[{request.client}]" if ":" in request.client else request.client
        return (
            self.has_inspector
            and _host_kind(peer, self.allowed) == "loopback"
            and _host_kind(request.headers.get("host", ""), self.allowed) == "loopback"
            and not any(map(_FORWARDING.fullmatch, request.headers))
        )

    def run_call(self, name: str, arguments: AnyDict) -> Any:
        """One of the operator's calls, for a bearer of the token."""
        if self.fault and name in CALLS and CALLS[name].needs_code:
            raise BuildError(self.fault.faults)
        return (self.hosts_calls.get(name) or CALLS[name].run)(self._operator, **arguments)

    def respond(self, request: Request) -> Response:
        host, edition = dict.get(request.headers, "host", "localhost"), self.edition.current
        if _host_kind(host, self.allowed) is None:
            advice = "To allow it, start the server with --allow-host."
            response = plain_response(403, f"The host {host!r} is not allowed. {advice}")
        elif request._segments[0] == "_melee":
            response = self._own(request)
        elif self.mode == "worker":
            response = plain_response(404, "This is a melee worker, which serves no pages.")
        else:
            response = plain_response(500, "", self.fault) if self.fault else self.site.respond(request)
        return self.for_browser(request, response, edition) if response._notice or self.mode == "dev" else response

    def for_browser(self, request: Request, response: Response, edition: str | None = None) -> Response:
        """Turns melee's own answer into HTML for a browser, and adds the reload script to a developer's page."""
        opens_page = dict.get(request.headers, "sec-fetch-dest") in ("document", "iframe")
        if not (notice := response._notice) and not opens_page:
            return response
        is_developer = self._is_developer(request)
        if notice and ("text/html" in request.headers.get("accept", "") or (is_developer and response.status == 500)):
            response = notice_page(request, response, notice[0], notice[1] if is_developer else None)
        is_html = response.headers.get("content-type", "").startswith("text/html")
        is_whole = not response._file and not response._is_streamed
        is_apps_page = request.method == "GET" and request._segments[0] != "_melee"
        if opens_page and is_developer and is_html and is_whole and (notice or is_apps_page):
            facts = {"isNotice": bool(notice), "isGet": request.method == "GET"}
            add_script(response, REFRESH_SCRIPT, {"edition": edition or self.edition.current, **facts})
            response.headers["cache-control"] = "no-store"  # a kept copy would bring back an old version
        return response

    def _own(self, request: Request) -> Response:
        name = "/".join(request._segments[1:])
        if self.has_token(request):
            return serve_call(self.run_call, name, request)
        if name in CALLS or request.path == LINE_PATH:
            challenge = {"www-authenticate": "Bearer"}
            return plain_response(401, "This needs the token in the data folder, as a bearer token.", **challenge)
        if not self._is_developer(request):
            return plain_response(404)
        if name == "version":
            return Response(self.edition.news(), headers={"cache-control": "no-store"})
        try:
            return self._inspector.respond(request, self.fault)
        except Exception as error:
            return (
                plain_response(error.status, str(error))
                if isinstance(error, BadInput)
                else plain_response(500, "", error)
            )


# ==== src/melee/_server/deadlines.py ==================================================================================
# Enforces deadlines.
#
# Work that is overdue loses what it holds at once, whether or not its thread ever comes back.


@seen_by_users
class _Abandoned(BaseException):
    """Raised in a thread that goes on computing after it was cut off."""


def _current_frames() -> dict[int, types.FrameType]:
    """Pauses the collector, which in Python 3.11 can deadlock here if it frees a `threading.local`."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if collecting:
            gc.enable()


def _is_debugging(lease: Lease, frames: Mapping[int, types.FrameType]) -> bool:
    stack = traceback.walk_stack(frames[lease.thread]) if lease.thread in frames else ()
    return any(frame.f_code.co_name == "interaction" and "pdb" in frame.f_code.co_filename for frame, _ in stack)


def _can_be_stopped(frame: types.FrameType | None) -> bool:
    """Whether a thread is in users' code, or in a part of the standard library that it can be thrown out of.

    Logging and threading take their locks in Python, so an exception at the wrong line would leave one held.
    A handler's `emit` and `flush` are safe, since they run inside the `try` that gives its lock back.
    """
    if frame and frame.f_globals.get("__name__") == "logging" and frame.f_code.co_name in ("emit", "flush"):
        return True
    while frame and (module := frame.f_globals.get("__name__", "").partition(".")[0]) in sys.stdlib_module_names:
        if module in ("logging", "threading"):
            return False
        frame = frame.f_back
    return frame is not None and not is_our_file(frame.f_code.co_filename)


def _abandon(lease: Lease) -> None:
    """Raises `_Abandoned` in a lease's thread, if that soon comes to a safe place.

    A loop that logs is seldom at one, so this looks many times. It gives up before the watchdog's next round.
    """
    # The call is prepared first, to leave the thread the least time to move on between the check and the exception.
    throw = ctypes.pythonapi.PyThreadState_SetAsyncExc
    arguments = ctypes.c_ulong(lease.thread), ctypes.py_object(_Abandoned)
    give_up = time.monotonic() + 0.05
    while time.monotonic() < give_up:
        if _can_be_stopped(_current_frames().get(lease.thread)) and lease in lease.host.leases:
            throw(*arguments)
            return
        time.sleep(0.0005)


class Deadlines:
    """Cuts off the leases that are overdue, and stops what then keeps a processor busy."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._spent: dict[Lease, float] = {}  # each cut lease's processor time at the last look. Trio's thread only

    def enforce(self, worker: Owner) -> None:
        leases, moment = list(worker.leases), time.monotonic()
        frames = _current_frames() if any(lease.cut or "pdb" in sys.modules for lease in leases) else {}
        if "pdb" in sys.modules and any(_is_debugging(lease, frames) for lease in leases):
            for lease in leases:  # the others may be waiting for the one at the breakpoint
                lease.deadline = max(lease.deadline, moment + (lease.timeout or STEP_SECONDS))
        spent, self._spent = self._spent, {}
        for lease in leases:
            if lease.cut and lease.thread in frames and lease in worker.leases:
                self._spent[lease] = processor_time(lease.thread)
                if self._spent[lease] - spent.get(lease, math.inf) > 0.01:
                    self.pool.submit(functools.partial(_abandon, lease))
            elif not lease.cut and lease.deadline < moment:
                work, seconds = ("request", lease.timeout) if lease.timeout else ("step", STEP_SECONDS)
                frame = _current_frames().get(lease.thread)
                stack = traceback.walk_stack(frame) if frame else ()
                passed = [(each.f_code.co_filename, line, "") for each, line in stack]
                lease.stuck_at = [place for place in passed if is_users_file(place[0])][:5]
                lease.cut = ("Timeout", f"The {work} took over {seconds:g} s, so it was cut off and rolled back.")
                self.pool.submit(functools.partial(worker.cut, lease))


# ==== src/melee/_server/lines.py ======================================================================================
# Answers the calls of other processes.
#
# The host's end of a line (see remote.py). Each has a thread that reads a question and runs it, which saves
# the two switches of thread that a request takes.


class _Line:
    """One line. Each question is answered once: by the line's thread, or by the one that cuts it off."""

    def __init__(self, lines: Lines, sock: socket.socket) -> None:
        self._lines, self.sock = lines, sock

    def serve(self) -> None:
        with self.sock, contextlib.suppress(OSError):
            try:
                self.sock.setblocking(True)
                self.sock.sendall(SWITCHED)
                while question := receive_lines(self.sock):
                    self._lines.is_open.wait()
                    if self._lines.is_closing:
                        break
                    if not self._answer(*loads(question.decode())[0]):
                        return
                self.sock.sendall(GOODBYE)
            finally:
                self._lines.open.discard(self)

    def _answer(self, name: str, arguments: AnyDict) -> bool:
        """Says whether the line is fit for another question."""
        if name != "watch":
            return self._reply(name, functools.partial(self._lines.gateway.run_call, name, arguments))
        viewer = Subscriber()
        try:
            if self._reply(name, lambda: self._lines.gateway.worker.subscribe(viewer, **arguments), or_stop=True):
                self._relay(viewer)
        finally:
            viewer.drop()
        return False

    def _reply(self, name: str, work: Callable[[], object], *, or_stop: bool = False) -> bool:
        """Sends the work's result or error. It gives False if it was cut off, and with `or_stop` if it failed."""
        timeout, answered = self._lines.timeout() if is_timed_call(name) else None, threading.Lock()
        with Lease(self._lines.gateway.worker, timeout, functools.partial(self._cut_off, answered)) as lease:
            lease.is_remote = True
            try:
                try:
                    result = work()
                finally:
                    lease.deadline = math.inf  # a slow sync must not be reported as a rollback
                    lease.check()
                    lease.sync()
                answer, goes_on = dumps({"result": result}), True
            except BaseException as error:
                answer, goes_on = self._describe(error), not or_stop
        if not answered.acquire(False):
            return False
        self.sock.sendall(f"{answer}\n".encode())
        return goes_on

    @staticmethod
    def _describe(error: BaseException) -> str:
        facts, status = error_facts(error)
        return dumps(facts | {"status": status})

    def _cut_off(self, answered: threading.Lock, error: Outage) -> None:
        if answered.acquire(False):
            self._lines.open.discard(self)
            with contextlib.suppress(OSError):
                self.sock.sendall(f"{self._describe(error)}\n".encode())

    def _relay(self, viewer: Subscriber) -> None:
        """Passes a watched method's results on, until either end leaves."""
        self._lines.watching.add(self)
        try:
            while not is_readable(self.sock):
                viewer.wait(1)
                if any(news := viewer.take()):
                    self.sock.sendall(f"{dumps(news)}\n".encode())
                if news[1]:
                    return
        finally:
            self._lines.watching.discard(self)


class Lines:
    """The open lines of a server. Any thread adds to its sets and discards from them, so a reader copies them."""

    def __init__(self, gateway: Gateway, is_open: threading.Event, timeout: Callable[[], float]) -> None:
        self.gateway, self.is_open, self.timeout = gateway, is_open, timeout
        self.open: set[_Line] = set()
        self.watching: set[_Line] = set()
        self.is_closing = False

    def add(self, sock: socket.socket) -> None:
        self.open.add(line := _Line(self, sock))
        try:
            threading.Thread(target=line.serve, name="melee line", daemon=True).start()
        except RuntimeError:  # the system has no more threads, so the client tries again
            self.open.discard(line)
            sock.close()

    def are_busy(self) -> bool:
        return bool(self.open.copy() - self.watching.copy())

    def close(self) -> None:
        """Has each line say goodbye, after the answer that it is working on."""
        self.is_closing = True
        for line in self.open.copy():
            shut_socket(line.sock, socket.SHUT_RD)


# ==== src/melee/_server/connections.py ================================================================================
# Carries requests, responses and streams over clients' sockets.
#
# Trio accepts connections and reads requests, or waits while one thread of the pool reads in its place. A request goes
# to the pool, whose thread offers the response to the socket. What the socket does not take at once comes back to Trio.
# A request passes through:
#
#     as it is read       Reactor._read, _Connection.receive, RequestReader.read
#     as it is handled    _Exchange.run, Gateway.respond, Site.respond, the route
#     once it is synced   _Exchange.finish, _Exchange.answer, _Connection.respond, serialize


class _Exchange:
    """One request, from the pool to the socket. It is answered once: by its thread, or by its deadline."""

    __slots__ = ("connection", "lease", "request", "started", "answered")

    def __init__(self, connection: _Connection, request: Request) -> None:
        self.connection, self.request, self.started = connection, request, time.perf_counter()
        self.answered = threading.Lock()

    def run(self) -> None:
        server = self.connection.server
        if not server.is_open.is_set():
            server.is_open.wait()
        path = self.request.path
        is_timed = not path.startswith("/_melee/") or is_timed_call(path.removeprefix("/_melee/"))
        self.lease = lease = Lease(server.worker, server.timeout if is_timed else None, self.fail)
        lease.request = self.request
        try:
            with lease:
                response = server.gateway.respond(self.request)
        except BaseException as error:
            self.fail(error)
            raise
        finally:
            lease.on_cut = None
        if lease.cut:
            self.fail(Outage(*lease.cut))
            close_body(response)
        elif server.pool.tasks:  # behind the requests that are queued, so that they all share a sync
            server.pool.submit(functools.partial(self.finish, response))
        else:
            self.finish(response)

    def finish(self, response: Response) -> None:
        """Answers, once every commit that the request may have seen is on disk."""
        try:
            if self.lease.seen:
                self.lease.sync()
        except Outage as outage:
            self.fail(outage)
            return close_body(response)
        self.answer(response)

    def fail(self, error: BaseException) -> None:
        if self.request._stream:
            self.request._stream.drop()
        if not self.answered.locked():
            request, gateway = self.request, self.connection.server.gateway
            logger.error("%s %s: %s", request.method, request.path, headline_of(error))
            if gateway.has_token(request):
                return self.answer(error_reply(error))
            status = error.status if isinstance(error, Error) else 500
            if isinstance(error, Outage) and status == 504:
                error._places = self.lease.stuck_at
            response = plain_response(
                status, "The request took too long: Gateway Timeout." if status == 504 else "", error
            )
            self.answer(gateway.for_browser(request, response))

    def answer(self, response: Response) -> None:
        request, console = self.request, self.connection.server.console
        if not self.answered.acquire(False):
            return request._stream.drop() if request._stream else close_body(response)
        # Live pages are not logged, since a browser with many of them open has most connect twice a second.
        if console and request._segments[0] != "_melee" and not isinstance(request._stream, PageViewer):
            console.request(request, response.status, time.perf_counter() - self.started)
        self.connection.respond(request, response)


class _StreamTransport:
    """The link of an open response: it offers bytes to the socket from any thread, and has Trio send what is left.

    `_lock` guards the backlog and `_is_ending`. Nothing is written once it has finished, so the socket can be closed.
    """

    def __init__(self, connection: _Connection, stream: Stream, is_chunked: bool) -> None:
        self.connection, self.stream, self._is_chunked = connection, stream, is_chunked
        self.unsent = 0
        self._lock = threading.Lock()
        self._backlog: deque[bytes | memoryview] | None = None  # while Trio is sending it
        self._is_ending = self._is_broken = False
        self._progress_at = self._heard_at = time.monotonic()

    def write(self, frames: list[bytes], *, raw: bool = False) -> None:
        if sum(map(len, frames)) <= 2**18:  # large frames are not joined, so that clients' backlogs share one copy
            frames = [b"".join(frames)]
        with self._lock:
            for frame in () if self._is_ending else filter(None, frames):
                self._push(b"%x\r\n%s\r\n" % (len(frame), frame) if self._is_chunked and not raw else frame)

    def _push(self, data: bytes | memoryview) -> None:
        if self._backlog is None:
            sent = self.connection.try_send(data)
            if sent is None or sent == len(data):  # None means that the client has gone, which Trio's next read finds
                return
            data, self._backlog, self._progress_at = memoryview(data)[sent:], deque(), time.monotonic()
            self.connection.server.spawn(self._drain, self._backlog)
        self._backlog.append(data)
        self.unsent += len(data)

    async def _drain(self, backlog: deque[bytes | memoryview]) -> None:
        while self._send_some(backlog):
            await trio.lowlevel.wait_writable(self.connection.sock)
        self.stream.drained()

    def _send_some(self, backlog: deque[bytes | memoryview]) -> bool:
        """Says whether any is left."""
        with self._lock:
            while backlog and (sent := self.connection.try_send(backlog[0])) is not None:
                self.unsent -= sent
                if sent:
                    self._progress_at = self._heard_at = time.monotonic()
                if sent < len(backlog[0]):
                    backlog[0] = memoryview(backlog[0])[sent:]
                    return True
                backlog.popleft()
            self._backlog, self.unsent = None, 0
            if self._is_ending:
                self.connection.finish(keep_alive=False)
            return False

    def discard(self) -> None:
        with self._lock:
            while self._backlog and len(self._backlog) > 1:
                self.unsent -= len(self._backlog.pop())

    def end(self) -> None:
        with self._lock:
            if not self._is_ending:
                if self._is_chunked and not self._is_broken:
                    self._push(b"0\r\n\r\n")
                self._is_ending = True
                if self._backlog is None:
                    self.connection.finish(keep_alive=False)

    def abort_response(self) -> None:
        """Ends the response without its last chunk, so that the client can tell that it is incomplete."""
        self._is_broken = True
        self.stream.drop()

    def resume(self) -> None:
        if self.connection.paused:
            self.connection.server.soon(self.connection.resume)

    # On the reading thread

    def receive(self, data: bytes) -> None:
        self._heard_at = time.monotonic()
        if data:
            return self.stream.receive(data)
        shut_socket(self.connection.sock, socket.SHUT_RDWR)  # which ends a wait to send
        self.abort_response()

    def expire(self, moment: float) -> None:
        if self.unsent and moment - self._progress_at > self.connection.server.timeout:
            self.receive(b"")
        elif self.unsent > MAX_UNSENT and moment - self._progress_at > 2:
            self.stream.deliver([])  # a write, even of nothing, closes a stream that is this far behind
        elif not self.unsent and moment - self._heard_at > KEEP_ALIVE_SECONDS:
            self._heard_at = moment
            self.stream.keep_alive()


class _BodyStreamer(Stream):
    """Sends a streamed response. It has a thread for as long as that takes, and waits while the link is behind."""

    def __init__(self, request: Request, response: Response) -> None:
        super().__init__()
        self._request, self._response, self._has_room = request, response, threading.Event()
        self.when_closed(self._has_room.set)

    def run(self, worker: Owner, transport: _StreamTransport) -> None:
        try:
            with (
                Lease(worker, on_cut=lambda _: transport.abort_response()),
                contextlib.closing(pull_chunks(self._response)) as chunks,
            ):
                for chunk in chunks:
                    self._has_room.clear()
                    transport.write([chunk])
                    if transport.unsent and not self.is_closed:
                        self._has_room.wait()
                    if self.is_closed:
                        break
        except BaseException as error:
            if not worker.closed:
                log_failure(error, f"{self._request.method} {self._request.path} failed while it was being sent")
            transport.abort_response()
        self.drop()

    def deliver(self, items: list[Outgoing | Close]) -> None:
        pass

    def drained(self) -> None:
        self._has_room.set()


class _Connection:
    """One client's socket, which one thread reads at a time. Bytes that come during an answer wait in the socket.

    It has no lock, since its `state` says who may write to it: the thread that answers while it is "answering", any
    thread through its `_StreamTransport` while it is "streaming", and otherwise Trio's.
    """

    def __init__(self, server: Reactor, sock: socket.socket, peer: str) -> None:
        self.server, self.sock, self.peer = server, sock, peer
        self.reader = RequestReader(server.gateway.max_body)
        self.state: Literal["reading", "answering", "writing", "streaming", "closing"] = "reading"
        self.deadline = time.monotonic() + server.read_timeout
        self.paused = self._hung_up = False
        self._transport: _StreamTransport | None = None  # once it is streaming
        self.asked = ""  # the method and path of its latest request
        server.selector.register(sock, selectors.EVENT_READ, self)

    @property
    def owes_response(self) -> bool:
        """Whether it has yet to send all of a response that has an end."""
        if (transport := self._transport) and self.state == "streaming":
            return isinstance(transport.stream, _BodyStreamer)
        return self.state in ("answering", "writing")

    def receive(self) -> None:
        """Called when the socket is readable."""
        if not self._wants_bytes():
            return self._pause()
        try:
            data = self.sock.recv(2**16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data and self.state == "reading":
            self._read(data)
        elif not data and self.state in ("reading", "closing"):
            self.close()
        elif self.state == "streaming" and self._transport:
            self._hung_up = not data
            self._transport.receive(data)
        # Other bytes are dropped: closing with them unread would reset the connection, and could lose the response.

    def _read(self, data: bytes) -> None:
        reader = self.reader
        try:
            request = reader.read(data)
        except BadInput as bad:
            response = plain_response(bad.status, str(bad))
            if reader.request:  # its head was sound
                reader.request.client = self.peer
                response = self.server.gateway.for_browser(reader.request, response)
            return self.respond(None, response)
        if request:
            if request.path == LINE_PATH and self.server.gateway.has_token(request):
                return self.server.lines.add(self._release())
            self.asked, self.state = f"{request.method} {request.path}", "answering"
            request.client = self.peer
            if reader.unread:
                self._pause()
            self.server.pool.tasks.append(_Exchange(self, request).run)  # the caller wakes the pool, once for a batch
            return
        if reader.progressed:
            self.deadline = time.monotonic() + self.server.read_timeout
        if reader.owes_continue:
            reader.owes_continue = False
            self.try_send(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _wants_bytes(self) -> bool:
        """Even a stream that only sends is read, to learn when its other end leaves."""
        if self.state == "streaming" and self._transport:
            return not self._hung_up and self._transport.stream.wants_bytes()
        return self.state in ("reading", "closing")

    def _pause(self) -> None:
        self.server.selector.unregister(self.sock)
        self.paused = True
        self.resume()  # the answer may have ended just before `paused` was set, and then nobody else would resume

    def resume(self) -> None:
        if self.paused and self._wants_bytes() and self in self.server.connections:
            self.paused = False
            self.server.selector.register(self.sock, selectors.EVENT_READ, self)
            if self.state == "reading":
                self._read(b"")
                self.server.pool.kick()

    def _release(self) -> socket.socket:
        self.server.connections.remove(self)
        if not self.paused:
            self.server.selector.unregister(self.sock)
        return self.sock

    def close(self) -> None:
        self._release().close()
        if self._transport:
            self._transport.abort_response()
            self._transport = None

    def respond(self, request: Request | None, response: Response) -> None:
        """Sends a response, from any thread."""
        if request and self.server.is_stopping:
            request._keep_alive = False
        data, keep_alive = serialize(request, response)
        if request and (request._stream or response._chunks is not None):
            return self._start_stream(request, response, data)
        sent = self.try_send(data)
        if sent is None or (sent == len(data) and not response._file):
            if response._file:  # the client has gone
                close_body(response)
            self.finish(keep_alive and sent is not None)
        else:
            self.deadline, self.state = time.monotonic() + self.server.timeout, "writing"
            self.server.spawn(self._send_rest, memoryview(data)[sent:], response, keep_alive)

    def _start_stream(self, request: Request, response: Response, head: bytes) -> None:
        stream = request._stream or _BodyStreamer(request, response)
        is_chunked = request._is_chunkable and response._is_streamed and not response._handshake
        transport = self._transport = _StreamTransport(self, stream, is_chunked)
        with stream.attaching(transport):  # so that what the client sends on seeing the head finds the stream ready
            self.state = "streaming"
            transport.write([head], raw=True)
        if not response._is_streamed:  # an error has replaced the response, after its stream was opened
            stream.drop()
        if self.reader.unread:
            self.server.soon(transport.receive, self.reader.unread)
        transport.resume()
        if isinstance(stream, _BodyStreamer):
            self.server.pool.submit(functools.partial(stream.run, self.server.worker, transport))

    def try_send(self, data: bytes | memoryview) -> int | None:
        """How much the socket took, or None if the connection is over."""
        try:
            return self.sock.send(data)
        except BlockingIOError:
            return 0
        except OSError:
            shut_socket(self.sock, socket.SHUT_RDWR)  # the error may pass, and later bytes must not follow the gap
            return None

    def finish(self, keep_alive: bool) -> None:
        if not keep_alive:
            shut_socket(self.sock, socket.SHUT_WR)
        self.deadline = time.monotonic() + (KEEP_ALIVE_SECONDS if keep_alive else 2)
        self.state = "reading" if keep_alive else "closing"
        if self.paused:
            self.server.soon(self.resume)

    async def _send_rest(self, rest: memoryview, response: Response, keep_alive: bool) -> None:
        try:
            await self._send(rest)
            if response._file:
                await self._send_file(*response._file)
        except (OSError, RuntimeError):  # or there was no thread to read the file on
            keep_alive = False
        finally:
            if response._file:
                response._file[0].close()
            self.finish(keep_alive)

    async def _send(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            self.deadline, self.state = time.monotonic() + self.server.timeout, "writing"
            if (sent := self.try_send(rest)) is None:
                raise BrokenPipeError
            if rest := rest[sent:]:
                await trio.lowlevel.wait_writable(self.sock)

    async def _send_file(self, file: BinaryIO, size: int) -> None:
        while size:
            chunk = await trio.to_thread.run_sync(file.read, min(size, CHUNK), limiter=call_limiter())
            if not chunk:
                raise BrokenPipeError  # it has shrunk, so only hanging up can tell the client
            size -= len(chunk)
            await self._send(chunk)

    def expire(self, moment: float) -> None:
        """Acts on a missed deadline. Other threads set `deadline` before `state`, so this never sees a stale one."""
        if self.state == "streaming" and self._transport:
            return self._transport.expire(moment)
        if self.state == "answering" or self.deadline >= moment:
            return
        if self.state == "writing":
            shut_socket(self.sock, socket.SHUT_RDWR)
        elif self.state == "reading" and self.reader.is_midway:
            self.respond(None, plain_response(408, "The request did not arrive in time."))
        else:
            self.close()


@functools.cache
def uninterrupted() -> Callable[..., Any]:
    """What runs a task of ours. Trio then raises Ctrl-C in the program's main task, and never in that one."""

    async def run(task: Callable[..., Awaitable[object]], *args: Any) -> None:
        await task(*args)

    return trio.lowlevel.enable_ki_protection(run)


class Reactor:
    """The part of the server that accepts connections and reads them."""

    listeners: list[socket.socket]
    pool: Pool
    selector: selectors.BaseSelector
    timeout: float  # seconds for a request to be answered
    read_timeout: float  # and for each part of it to arrive
    _nursery: trio.Nursery
    _token: trio.lowlevel.TrioToken

    def __init__(self, gateway: Gateway, console: Console | None) -> None:
        self.gateway, self.console = gateway, console
        self.connections: set[_Connection] = set()  # only Trio, or a reader in its place, changes it
        self.is_open = threading.Event()  # requests wait for it while a restore replaces the worker
        self.is_open.set()
        self.lines = Lines(gateway, self.is_open, lambda: self.timeout)
        self._has_errands = False  # a hint that `soon` has queued work, so `_read` should not keep Trio waiting
        self.is_stopping = False  # whether it takes no more requests

    @property
    def worker(self) -> Owner:
        return self.gateway.worker

    def soon(self, function: Callable[..., object], *args: Any) -> None:
        self._has_errands = True
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(function, *args)

    def spawn(self, task: Callable[..., Awaitable[object]], *args: Any) -> None:
        """Starts a task, from any thread, unless the server has stopped."""

        def start() -> None:
            if not self._nursery.cancel_scope.cancel_called:
                self._nursery.start_soon(uninterrupted(), task, *args)

        self.soon(contextvars.copy_context().run, start)

    def close_listeners(self) -> None:
        for listener in self.listeners:
            listener.close()

    async def _accept(self, listener: socket.socket) -> None:
        most = min(MAX_CONNECTIONS, descriptor_limit() * 3 // 4 - 32)
        while True:
            await trio.lowlevel.wait_readable(listener)
            try:
                for _ in range(64):
                    self._admit(*listener.accept(), room=len(self.connections) < most)
            except (BlockingIOError, ConnectionError):
                pass
            except OSError:  # out of descriptors
                await trio.sleep(0.05)

    def _admit(self, sock: socket.socket, address: Any, *, room: bool) -> None:
        sock.setblocking(False)
        if room:
            self.connections.add(_Connection(self, sock, address[0]))
            return
        with sock, contextlib.suppress(OSError):
            sock.send(serialize(None, plain_response(503, "The server has too many connections open."))[0])
            sock.recv(2**16)

    async def _read(self) -> None:
        """One task reads every connection, which costs half of what a task for each would."""
        self._arrivals, self._selector_number = select.poll(), cast(Any, self.selector).fileno()
        for source in (self._selector_number, *self.listeners):  # a new connection is for Trio to accept
            self._arrivals.register(source, select.POLLIN)
        while True:
            await trio.lowlevel.wait_readable(cast(Any, self.selector))
            self._has_errands, until = False, time.monotonic() + 0.004  # when Trio's other tasks get their turn
            self._read_ready()
            self.pool.hand_over(functools.partial(self._read_more, until))

    def _read_ready(self) -> bool:
        self.pool.is_gathering = True
        for key, _ in (ready := self.selector.select(0)):
            key.data.receive()
        return bool(ready)

    def _read_more(self, until: float) -> bool:
        """Runs on a thread of the pool, while Trio's waits. Two changes of thread take as long as a small request.

        A command also waits a moment for the next request. Elsewhere Trio's thread is the program's own.
        """
        if self._has_errands or time.monotonic() > until:
            return False
        wait = 1 if self.console and not self.pool.tasks else 0  # in milliseconds
        return self._arrivals.poll(wait) == [(self._selector_number, select.POLLIN)] and self._read_ready()


# ==== src/melee/_server/timer_loop.py =================================================================================
# Runs the agenda on a server: in real time, on Trio's MockClock in a test, or through an advance of `melee dev`.


class VirtualTime:
    """Follows Trio's MockClock, and as an instrument keeps it from jumping while threads are at work."""

    # The Unix time at which each clock began, so that a server that is started again goes on from the same time.
    _origins: ClassVar[weakref.WeakKeyDictionary[Any, float]] = weakref.WeakKeyDictionary()

    def __init__(self, clock: Any) -> None:
        self.clock, self.origin = clock, self._origins.setdefault(clock, math.floor(time.time()) - clock.current_time())
        self._threshold: float | None = None
        self._followed = 0.0  # the time to which Python's clocks were last moved
        self._awaited: int | None = None  # the step that `wait_all_tasks_blocked` is held for
        self._hold_until = 0.0  # the real time at which that hold ends
        self._limiters = [call_limiter(), trio.to_thread.current_default_thread_limiter()]

    @classmethod
    def current(cls) -> Self | None:
        clock = trio.lowlevel.current_clock()
        return cls(clock) if hasattr(clock, "autojump_threshold") else None

    def now(self) -> float:
        return float(self.origin + self.clock.current_time())

    @property
    def is_running(self) -> bool:
        return bool(self.clock.rate)

    def before_task_step(self, task: object) -> None:
        if (moment := self.now()) != self._followed:
            self._followed = moment
            python_clocks.update()

    @contextlib.contextmanager
    def watching(self, is_busy: Callable[[], bool], step: Callable[[], int | None]) -> Iterator[None]:
        self.is_busy, self.step = is_busy, step
        trio.lowlevel.add_instrument(cast(Any, self))
        try:
            yield
        finally:
            trio.lowlevel.remove_instrument(cast(Any, self))
            self.hold(False)

    def after_task_step(self, task: object) -> None:
        self.hold(any(limiter.borrowed_tokens for limiter in self._limiters) or self.is_busy())

    def before_io_wait(self, timeout: float) -> None:
        """Makes a test's `wait_all_tasks_blocked` wait for due steps too. It shows as a short wait with no task to run.

        Each step is given one second, since it may be waiting for the test. If the clock runs, they share that second.
        """
        if timeout >= 1 or trio.lowlevel.current_statistics().tasks_runnable:
            return
        before, self._awaited = self._awaited, self.step()
        if before is None or (before != self._awaited and not self.clock.rate):
            self._hold_until = time.monotonic() + 1
        if self._awaited is not None and time.monotonic() < self._hold_until:
            time.sleep(0.0002)
            trio.lowlevel.current_trio_token().run_sync_soon(lambda: None)

    def hold(self, busy: bool) -> None:
        if busy and self._threshold is None:
            self._threshold, self.clock.autojump_threshold = self.clock.autojump_threshold, math.inf
        elif not busy and self._threshold is not None:
            self._threshold, self.clock.autojump_threshold = None, self._threshold


_OPERATION_SECONDS = 5.0  # that an advance waits for each operation on its way


def wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)


class TimerLoop:
    """Hands the agenda's tasks to the pool as they fall due. Any thread may `wake` it."""

    runner: Runner  # of the present worker

    def __init__(self, server: Reactor, *, is_virtual: bool) -> None:
        self._server, self._is_virtual = server, is_virtual
        self._is_held = False  # whether an advance or a restore has the agenda to itself
        self._wake_at = 0.0  # when its sleep ends
        self._sleep: trio.CancelScope | None = None
        self._blocked = 0  # the background tasks that wait for a turn, as last counted

    async def run(self) -> None:
        """It reads the wall clock anew each second, since that may be set, or the machine may sleep."""
        while True:
            with trio.CancelScope() as self._sleep:
                worker, self._wake_at = self.runner.worker, math.inf
                self._start_due_tasks()
                self._wake_at = worker.agenda.next_due()
                # It is asked twice, since another thread may have planned a task just before that assignment.
                wait = min(self._wake_at, worker.agenda.next_due()) - worker.now()
                if self._is_held or worker.agenda.horizon < math.inf:
                    wait = math.inf  # whoever holds the agenda wakes this as it lets go
                await trio.sleep(max(1e-6, wait if self._is_virtual else min(wait, 1.0)))

    def wake(self, due: float) -> None:
        """The agenda has changed."""
        self._start_due_tasks()
        if 0 < due < self._wake_at:
            self._wake_at = due
            self._end_sleep()

    def _end_sleep(self) -> None:
        self._server.soon(lambda: self._sleep and self._sleep.cancel())

    def _start_due_tasks(self) -> None:
        """In virtual time they go one at a time, which keeps them in order."""
        runner, agenda = self.runner, self.runner.agenda
        limit = (1 if self._is_virtual else MAX_TASKS + self._blocked) + runner.operations.running
        limit = 0 if self._server.gateway.fault else 1 if runner.steps.suspects.on_last_trial else limit
        while not (self._is_held or agenda.is_halted):
            if not (task := agenda.take(min(runner.worker.now(), agenda.horizon), limit)):
                return
            self._server.pool.submit(functools.partial(runner.run, task))

    def count_blocked(self) -> None:
        """Tasks that wait for one slow object must not use up the limit, and so hold up the other objects."""
        self._blocked = sum(1 for lease in list(self.runner.worker.leases) if lease.awaits and not lease.is_request)
        if self._blocked:
            self._start_due_tasks()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Starts no task during the block."""
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False
            self._end_sleep()


class Advancer:
    """Moves the clock of `melee dev`. The folder's lock on time travel has one thread at a time use it."""

    def __init__(self, server: Reactor, timers: TimerLoop) -> None:
        self._server, self._timers = server, timers
        self._hour = 0.0  # in which it last said the time
        self._slow: set[Task] = set()  # the running tasks that it has given up waiting for

    def advance(self, when: str | float, end: float | None, real_seconds: float) -> AnyDict:
        worker, counts = self._server.worker, {"timer": 0, "operation": 0}
        self._refuse_broken_code()
        if end is None:
            end = self._timers.runner.next_due() if when == "next" else advance_destination(when, worker.now())
        if end is None:
            raise BadInput("No timer, delayed message or retry is waiting, so the clock stays as it is.", 409)

        def hear(event: Event) -> None:
            counts[event.kind] = counts.get(event.kind, 0) + 1

        with self._timers.held(), contextlib.ExitStack() as after:
            after.callback(self.show_clock)
            worker.share_clock(worker.program, is_moving=True)
            wait_until(lambda: worker.agenda.running.copy() <= self._slow, _OPERATION_SECONDS)
            already_slow = worker.agenda.running.copy()
            self._slow = already_slow.copy()
            if worker.backups.keep_way_back("advance", ["rewind"], anew=not worker.clock.ahead):
                logger.info("The clock is moving. The data is backed up first, for `melee rewind`.")
            is_done = advance_clock(
                worker, worker.clock, end, self._run_and_wait, hear, time.monotonic() + real_seconds
            )
        if is_done:
            logger.info("%s", clock_text(worker.now(), worker.clock.ahead))
        facts = {"now": worker.now(), "ahead": worker.clock.ahead, "to": end, "done": is_done}
        unfinished = (self._slow - already_slow) & worker.agenda.running.copy()
        return facts | {"firings": counts["timer"], "operations": counts["operation"] + len(unfinished)}

    def _refuse_broken_code(self) -> None:
        if self._server.gateway.fault:
            raise BadInput(
                f"The app does not build, so the clock stays where it is.\n{self._server.gateway.fault}", 409
            )

    def _run_and_wait(self, task: Task) -> None:
        ended, now = threading.Event(), self._server.worker.now()
        if self._server.worker.clock.ahead and now // 3600 != self._hour:  # so that the terminal shows the time passing
            self._hour = now // 3600
            logger.info("It is now %s.", time_text(now))
        self._server.pool.submit(functools.partial(self._timers.runner.run, task, ended.set))
        if not ended.wait(_OPERATION_SECONDS if task.kind == "operation" else None):
            self._slow.add(task)
            logger.warning("An operation is still running after %g s, and the clock goes on.", _OPERATION_SECONDS)
        self._server.worker.store.check_running()
        self._refuse_broken_code()

    def show_clock(self) -> None:
        """Has connected processes and open pages follow, even those whose objects have not changed."""
        if not self._server.worker.closed:
            self._server.worker.share_clock(self._server.worker.program)
            self._server.worker.refresh_feeds()
            self._server.gateway.edition.change("clock")


# ==== src/melee/_server/stopping.py ===================================================================================
# Stops a server.
#
# A server that stops takes no more work, gives what is running its grace, and names whatever it leaves.


class Shutdown:
    """How a server is to stop. Whoever runs the server sets the public attributes."""

    def __init__(self, server: Reactor, *, drains: bool, is_virtual: bool) -> None:
        self._server, self._is_virtual = server, is_virtual
        self.grace: float | None = None  # in place of the app's. Setting it to 0 ends a wait that has begun
        self.drains = drains  # whether it also waits for the work that is due, as a script needs
        self.is_restart = False  # if so, it must cut nothing short
        self.on_leaving: Callable[[], None] = lambda: None  # called just before it begins to turn calls away

    def stop_taking_work(self) -> None:
        server = self._server
        server.is_stopping = True
        server.worker.agenda.horizon = server.worker.now() if self.drains and not self._is_virtual else -math.inf
        server.close_listeners()
        server.lines.close()
        for connection in [each for each in server.connections if each.state == "reading"]:
            connection.close()

    def wait(self) -> None:
        """Gives what is running its grace. The rest is rolled back, and done after the next start.

        This process's own calls are taken until all else has ended, since running work may make them on any thread.
        """
        started, worker = time.monotonic(), self._server.worker

        def is_over() -> bool:
            grace = worker.program.app.grace if self.grace is None else self.grace
            if self.is_restart:
                grace = self._server.timeout
            elif self._is_virtual:
                grace = min(grace, 0.5)
            return bool(worker.closed) or time.monotonic() - started > grace

        wait_until(lambda: is_over() or not self._has_work_left(), math.inf)
        self.on_leaving()
        worker.is_leaving, worker.agenda.horizon = True, -math.inf
        wait_until(lambda: is_over() or all(lease.cut for lease in list(worker.leases)), math.inf)
        if is_over() and (left := self._describe_work_left()):
            more = f", and {len(left) - 10:,} more" * (len(left) > 10)
            logger.warning("The stop did not wait any longer for %s%s.", printable(", ".join(left[:10])), more)

    def _has_work_left(self) -> bool:
        is_answering = any(each.owes_response for each in list(self._server.connections))
        return is_answering or self._server.lines.are_busy() or self._server.worker.agenda.has_work()

    def _describe_work_left(self) -> list[str]:
        worker = self._server.worker
        left = [each.asked for each in list(self._server.connections) if each.owes_response]
        left += [f"the consumer {task.subject}" for task in worker.agenda.running.copy() if task.kind == "consumer"]
        for lease in [lease for lease in list(worker.leases) if not lease.cut and not lease.request]:
            steps = [each for each in lease.transactions[:1] if isinstance(each, Step)]
            left += [f"a call to {each.name}" for each in steps if not each.job]  # a job is named below
        due = "due <= ? AND object NOT IN (SELECT name FROM objects WHERE suspension NOT NULL)"
        where = f"WHERE seq IN (SELECT value FROM json_each(?)) OR (? AND {due}) LIMIT 1000"
        with contextlib.suppress(Outage):
            running = dumps(worker.steps.suspects.running())
            left += map(describe_job, select_jobs(worker.store.run, where, running, self.drains, worker.now()))
        return left


# ==== src/melee/_server/server.py =====================================================================================
# The server, which listens and drives one worker.
#
# Puts it together in one Trio run: the connections, the timer loop, and the watchdog that enforces deadlines.


def write_stubs(folder: Folder, program: Program) -> None:
    with contextlib.suppress(OSError):  # it is only there to be read
        Path(folder / "objects.pyi").write_text(program.stubs(), "utf-8")
        inherit_owner(folder / "objects.pyi")


@functools.cache
def melee_checksum() -> int | None:
    """Of melee's own source, as it was when this process first asked."""
    with contextlib.suppress(OSError):
        return binascii.crc32(b"".join(Path(path).read_bytes() for path in our_files()))
    return None


def host_facts(program: Program, *, is_embedded: bool) -> AnyDict:
    """What a process must have to take over from a host."""
    facts: AnyDict = {"classes": sorted(program.classes), "is_embedded": is_embedded}
    if is_embedded:  # no process takes over from any other
        schemas = [program.schema, *(built.schema for built in program.classes.values())]
        versions = [
            migration_version(schema, each.number, each.fingerprint) for schema in schemas for each in schema.migrations
        ]
        facts |= {"melee": melee_checksum(), "migrations": sorted(versions)}
    return facts


class Server(Reactor, Driver):
    """Listens, and drives the agenda of a worker that has been started. It closes that in the end."""

    def __init__(
        self,
        gateway: Gateway,
        host: str,
        port: int,
        timeout: float | None = None,
        console: Console | None = None,
        *,
        is_embedded: bool = False,
        virtual: VirtualTime | None = None,
    ) -> None:
        super().__init__(gateway, console)
        import_for_server()
        self._timeout, self._is_embedded, self.virtual = timeout, is_embedded, virtual
        self.shutdown = Shutdown(self, drains=is_embedded, is_virtual=bool(virtual))
        self._timers = TimerLoop(self, is_virtual=bool(virtual))
        self._advancer = Advancer(self, self._timers)
        self._changing = threading.RLock()  # held to replace the program or the worker, or to close that
        self.is_stopped = False
        self.passes_ctrl_c_on = False  # whether it runs in a user's Trio program, which is to get Ctrl-C
        self.lost: str | None = None  # why it cannot go on, if it cannot
        self.on_lost: Callable[[], None] = lambda: logger.error("%s", self.lost)
        self._awaiting = 0  # the pool's threads that wait for an async operation. Only Trio's thread counts them
        self._drive(self.worker)
        with contextlib.ExitStack() as undo:
            undo.callback(self.worker.close)
            self.listeners = open_listeners(host, port)
            undo.callback(self.close_listeners)
            self.selector = undo.enter_context(selectors.DefaultSelector())
            self._adopt(self.worker.program)
            address, self.port = self.listeners[0].getsockname()[:2]
            address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
            self.url = f"http://{f'[{address}]' if ':' in address else address}:{self.port}"
            self.worker.folder.announce(gateway.token, host=address, port=self.port)
            undo.pop_all()
        self.pool = Pool()  # this process's threads may need it as soon as they can find the worker
        self.worker.checkpointer.start()
        register_host(self.worker)

    def _drive(self, worker: Owner) -> None:
        self._timers.runner, worker.driver, worker.on_fork = Runner(worker, self._await), self, self._forked
        worker.objects.broadcaster.defer = lambda work: self.pool.submit(work)

    def install(self, program: Program) -> None:
        with self._changing:
            self.worker.install(program)
            self._adopt(program)

    def close_worker(self, *, clean: bool = True) -> None:
        with self._changing:
            self.is_stopped = True
            self.worker.close(clean=clean)

    def replace_worker(self, change: Callable[[], None]) -> None:
        """Gives running work half a second. After that its worker is closed, and refuses its commits."""
        with self._changing, self._timers.held(), contextlib.ExitStack() as after:
            (old := self.worker).store.check_running()
            after.callback(self.is_open.set)
            self.is_open.clear()
            old.replacement = threading.get_ident(), self.is_open
            lease = old.spare_caller()
            wait_until(lambda: not old.leases and len(old.guests) <= 1, 0.5)  # the restore is itself a guest
            after.callback(self._start_successor, old, lease)
            old.stop("The data has been replaced by a backup.", code=1012)
            change()

    def _start_successor(self, old: Owner, lease: Lease) -> None:
        """Opens a worker on the restored data, and puts it in the old one's place."""
        try:
            new = lease.host = old.successor()
        except Exception as error:
            self.lost = f"The data could not be opened again, so the server has stopped. {error}"
            self.close_worker()
            self.soon(self.on_lost)
            raise
        new.after_lease, new.agenda.wake, new.resets = old.after_lease, old.agenda.wake, old.resets
        new.agenda.horizon = old.agenda.horizon
        if self.gateway.mode == "dev":
            new.develop()
        elif self.gateway.has_inspector:
            new.keep_timeline()
        self._drive(new)
        self.gateway.serve_from(new)
        new.checkpointer.start()
        try:
            if self.gateway.fault:  # the running code is not that on disk, and its migrations must not run again
                new.resets += 1  # so that the reloader builds the app again
            else:
                self.install(old.program)
        except Error as error:
            self.gateway.fault = as_build_error(error, (old.program.app.namespace or {}).get("__file__", "app.py"))
            logger.error("The code does not run on the restored data.\n%s", self.gateway.fault)
        finally:
            open_hosts[open_hosts.index(old)] = new  # last, or other threads would find it before it has its classes
        self.gateway.edition.change("code")

    def advance_data_clock(self, when: str | float, end: float | None, real_seconds: float) -> AnyDict:
        if self.gateway.mode != "dev":
            return super().advance_data_clock(when, end, real_seconds)
        return self._advancer.advance(when, end, real_seconds)

    def return_to_real_time(self, worker: Owner) -> None:
        with self._timers.held():
            super().return_to_real_time(worker)
            worker.agenda.plan(Task("clock"), 0)
            self._advancer.show_clock()

    def has_stale_code(self) -> bool:
        return bool(self.gateway.fault)

    def _adopt(self, program: Program) -> None:
        """Takes up a new program's settings, and wakes the work that was waiting for good code."""
        self.timeout = self.worker.clients.timeout = self._timeout or program.app.timeout
        self.read_timeout = min(self.timeout, 10.0)
        self.gateway.fault = None
        self._timers.runner.retry_failures()
        self.worker.agenda.wake(0)
        write_stubs(self.worker.folder, program)
        self.worker.folder.announce(timeout=self.timeout)
        self.worker.folder.record_host(host_facts(program, is_embedded=self._is_embedded))

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Serves beside the block, in a task of its own, so that the block's errors come out as they are."""
        stop, stopped, failures = trio.Event(), trio.Event(), list[BaseException]()
        self._token = trio.lowlevel.current_trio_token()

        async def serve() -> None:
            try:
                await self._serve(stop)
            except Exception as error:
                failures.append(error)
                self.lost = f"The server has stopped on an error: {error!r}"
                self.on_lost()
            finally:
                stopped.set()

        trio.lowlevel.spawn_system_task(serve)
        try:
            if self.virtual:  # lets the server start watching the clock before the block can move it
                await trio.lowlevel.checkpoint()
            yield
        except (KeyboardInterrupt, trio.Cancelled, BaseExceptionGroup):
            self.shutdown.drains = False
            raise
        finally:
            stop.set()
            try:
                with trio.CancelScope(shield=True):
                    await stopped.wait()
            finally:
                self.shutdown.grace = 0  # a Ctrl-C gets through the shield, and must end the wait for running work
        if failures:
            raise failures[0]

    async def _serve(self, stop: trio.Event) -> None:
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(self.selector)
            for close in (self._hang_up, self.pool.close, self.close_worker, self.close_listeners):
                cleanup.callback(close)
            async with trio.open_nursery() as self._nursery:
                self.worker.agenda.wake = self._timers.wake
                if self.virtual:
                    self.pool.after_task = self.worker.after_lease = functools.partial(self.soon, lambda: None)
                    cleanup.enter_context(self.virtual.watching(self._is_busy, self._step))
                else:
                    self._nursery.start_soon(uninterrupted(), self._watchdog)
                self._nursery.start_soon(uninterrupted(), self._timers.run)
                await self._take_requests(stop)
                self.shutdown.stop_taking_work()
                await trio.to_thread.run_sync(self._shut_down_gracefully, limiter=call_limiter())
                self._nursery.cancel_scope.cancel()

    async def _take_requests(self, stop: trio.Event) -> None:
        async with trio.open_nursery() as reading:
            reading.start_soon(uninterrupted(), self._read)
            async with trio.open_nursery() as accepting:
                for listener in self.listeners:
                    accepting.start_soon(uninterrupted(), self._accept, listener)
                await stop.wait()
                accepting.cancel_scope.cancel()
            if self.shutdown.is_restart:  # for the first request of a client that was accepted just now
                await trio.sleep(0.05)
            reading.cancel_scope.cancel()

    def finish_background_work(self) -> None:
        """Starts no more of the agenda, and waits for what is running. Requests are still answered."""
        self.worker.agenda.horizon = -math.inf
        while self.worker.agenda.running and not self.worker.closed:
            time.sleep(0.01)

    def _shut_down_gracefully(self) -> None:
        self.shutdown.wait()
        self.close_worker()

    def _is_busy(self) -> bool:
        return self.pool.load > self._awaiting or bool(self.worker.leases)

    def _step(self) -> int | None:
        """A number that identifies the agenda's running step, or None if there is none.

        Operations and requests do not count, since they may be waiting for the test.
        """
        others = self._timers.runner.operations.running + sum(each.state == "answering" for each in self.connections)
        return self.pool.begun if self.pool.load > others else None

    def _hang_up(self) -> None:
        self.lines.close()
        for connection in list(self.connections):
            connection.close()

    def _forked(self) -> None:
        """A child must not keep the port busy, nor answer the parent's clients if it returns from a handler."""
        clients = [each.sock for each in self.connections] + [each.sock for each in self.lines.open]
        for sock in self.listeners + clients:
            sock.close()
        self.pool.forked()

    async def _watchdog(self) -> None:
        """Ten times a second, enforces the deadlines of leases and connections, and checks the data folder."""
        deadlines = Deadlines(self.pool)
        for count in itertools.count(1):
            await trio.sleep(0.1)
            deadlines.enforce(self.worker)
            self.worker.steps.suspects.end_long_trial()
            self._timers.count_blocked()
            moment = time.monotonic()
            for connection in list(self.connections):
                connection.expire(moment)
            if loss := self._loss_of_data():
                self.lost = loss
                await trio.to_thread.run_sync(lambda: self.close_worker(clean=False), limiter=call_limiter())
                self.on_lost()
            elif count % 10 == 0:
                self.pool.submit(self.worker.tidy)
            elif count % 2 and self.worker.app_db.is_open and self.worker.app_db.needs_stamp():
                self.pool.submit(self.worker.app_db.renew_stamp_if_free)

    def _loss_of_data(self) -> str | None:
        worker, folder, loss = self.worker, self.worker.folder, None
        if folder.is_lost() or worker.store.wal.is_replaced:
            loss = f"{folder.path} was deleted or replaced while in use. Start again; `melee reset` needs no restart."
        elif folder.is_overwritten():
            loss = f"Files were copied over {folder.path} while in use. Put that backup back with `melee restore`."
        return None if worker.closed else loss  # asked last, since a worker that closes blanks its lock

    def _await(self, start: Callable[[], Awaitable[Any]]) -> Any:
        """Runs an async operation on Trio's thread, and waits for it on this one."""
        outcome: futures.Future[Any] = futures.Future()

        @trio.lowlevel.disable_ki_protection  # so that Ctrl-C can end one that never awaits
        async def operate() -> Any:
            return await start()

        async def run() -> None:
            self._awaiting += 1
            try:
                outcome.set_result(await operate())
            except BaseException as error:
                if self.passes_ctrl_c_on and BaseExceptionGroup("", [error]).subgroup(is_ctrl_c):
                    outcome.set_exception(Interrupted("It was interrupted by Ctrl-C."))
                    return signal.raise_signal(signal.SIGINT)  # which Trio now hands to the main task
                outcome.set_exception(error)
                if self._nursery.cancel_scope.cancel_called and not isinstance(error, Exception):
                    raise
            finally:
                self._awaiting -= 1

        self.spawn(run)
        return outcome.result()


# ==== src/melee/_testing/client.py ====================================================================================
# The sandbox's client, for requests, streams and WebSockets.
#
# It opens no socket, but its bytes go through the same parser and gateway as a server's.


class _TestLink:
    """The sandbox's end of a stream."""

    unsent = 0

    def __init__(self, stream: Stream | None, catch_up: Callable[[], None]) -> None:
        self._stream, self._catch_up, self._unread = stream, catch_up, list[bytes]()
        if stream:
            with stream.attaching(self):
                pass
            catch_up()

    def write(self, frames: list[bytes]) -> None:
        self._unread += frames
        # A slow viewer skips to the latest result. A test's is always slow, so no test relies on seeing each.
        self.unsent = isinstance(self._stream, Viewer)

    def discard(self) -> None:
        pass

    end = resume = discard

    def _read(self) -> bytes:
        self._catch_up()
        if self._stream and self.unsent:
            self.unsent = 0
            self._stream.drained()
        unread, self._unread = self._unread, []
        return b"".join(unread)


@seen_by_users
class _ClientReply(_TestLink):
    """What the sandbox's client got."""

    def __init__(
        self, exchange: ClientExchange, response: Response, stream: Stream | None, catch_up: Callable[[], None]
    ) -> None:
        super().__init__(stream, catch_up)
        self.status, self.headers = exchange.status, Headers.received(exchange.pairs)
        self._response, self._body, self._chunks = response, bytearray().join(exchange.parts), pull_chunks(response)

    def chunks(self) -> Iterator[bytes]:
        """The pieces of a streamed response, each made only when it is asked for."""
        for chunk in self._chunks:
            self._body += chunk
            yield chunk

    @property
    def body(self) -> bytes:
        deque(self.chunks(), maxlen=0)
        self._body += self._read() if self._stream else b""
        return bytes(self._body)

    @property
    def text(self) -> str:
        return self.body.decode()

    def json(self) -> Any:
        return json.loads(self.body)

    def events(self) -> list[Any]:
        """The values that a stream has sent so far. Text that is not JSON is given as it is."""
        values = []
        for event in self.body.decode(errors="replace").split("\n\n"):
            if event.startswith("data: "):
                text = event.removeprefix("data: ").replace("\ndata: ", "\n")
                try:
                    values.append(json.loads(text))
                except ValueError:
                    values.append(text)
        return values

    def close(self) -> None:
        """Leaves a stream."""
        self._chunks.close()
        close_body(self._response)  # closing a generator that never began does not run its `finally`
        if self._stream:
            self._stream.drop()
            self._catch_up()

    def __repr__(self) -> str:
        return f"<{self.status} {bytes(self._body[:200])!r}>"


@seen_by_users
class _TestSocket(_TestLink):
    """A WebSocket of the sandbox's client."""

    def __init__(self, stream: Stream, catch_up: Callable[[], None]) -> None:
        super().__init__(stream, catch_up)
        self._server, self._protocol = stream, frame_protocol()(client=True)
        self._messages: list[str | bytes] = []
        self._close: tuple[int, str] | tuple[None, None] = (None, None)

    def send(self, message: str | bytes) -> None:
        """Sends a message, and returns once its step has run."""
        if not isinstance(message, str | bytes):
            raise TypeError(f"A WebSocket's message is a str or bytes, not {message!r}. Use json.dumps.")
        if self.close_code is not None:
            raise Error(f"This WebSocket has been closed, with the code {self.close_code}.")
        self._send(self._protocol.send_data(message))

    def _send(self, frame: bytearray) -> None:
        self._server.receive(bytes(frame))
        self._catch_up()

    def _receive(self) -> None:
        if data := self._read():
            self._protocol.receive_bytes(data)
            for frame in self._protocol.received_frames():
                if not frame.opcode.iscontrol():
                    self._messages.append(frame.payload if isinstance(frame.payload, str) else bytes(frame.payload))
                elif frame.opcode.name == "CLOSE":
                    self._close = int(frame.payload[0]), frame.payload[1]

    def received(self) -> list[str | bytes]:
        """What has come since the last time."""
        self._receive()
        messages, self._messages = self._messages, []
        return messages

    def close(self, code: int = 1000) -> None:
        if self.close_code is None:
            self._send(self._protocol.close(code))

    @property
    def close_code(self) -> int | None:
        """None while it is open."""
        self._receive()
        return self._close[0]

    @property
    def close_reason(self) -> str | None:
        self._receive()
        return self._close[1]


@seen_by_users
class TestClient:
    """Sends requests through h11 and the gateway, with no socket. It keeps cookies, and follows no redirect."""

    def __init__(self, gateway: Callable[[], Gateway], catch_up: Callable[[], None]) -> None:
        self._gateway, self._catch_up = gateway, catch_up
        self.cookies: dict[str, str] = {}

    def request(
        self,
        method: str,
        path: str,
        *,
        headers: Mapping[str, str] | None = None,
        data: Mapping[str, Any] | str | bytes | None = None,
        json: Any = None,
    ) -> _ClientReply:
        """`data` is a form's fields, or else the body itself."""
        sent, body = Headers(host="localhost"), data.encode() if isinstance(data, str) else data
        if json is not None:
            sent["content-type"], body = "application/json", dumps(json).encode()
        elif isinstance(body, Mapping):
            sent["content-type"], body = "application/x-www-form-urlencoded", urlencode(body, doseq=True).encode()
        exchange, response, stream = self._exchange(method, path, sent, headers, body or b"")
        return _ClientReply(exchange, response, stream, self._catch_up)

    def websocket(self, path: str, *, headers: Mapping[str, str] | None = None) -> _TestSocket:
        """Opens a WebSocket. If it is refused, the error has the answer's `status`."""
        load_wsproto()
        key = base64.b64encode(os.urandom(16)).decode()
        sent = Headers(host="localhost", connection="Upgrade", upgrade="websocket")
        sent.update({"sec-websocket-key": key, "sec-websocket-version": "13"})
        _, response, stream = self._exchange("GET", path, sent, headers, b"")
        if not isinstance(stream, WebSocket):
            if stream:
                stream.drop()
            text = response.body[:200].decode(errors="replace").strip()
            raise BadInput(f"{path} answered {response.status}, and opened no WebSocket. {text}", response.status)
        return _TestSocket(stream, self._catch_up)

    def _exchange(
        self, method: str, path: str, sent: Headers, headers: Mapping[str, str] | None, body: bytes
    ) -> tuple[ClientExchange, Response, Stream | None]:
        if self.cookies:
            sent["cookie"] = "; ".join(f"{name}={value}" for name, value in self.cookies.items())
        sent.update(headers or {})
        exchange = ClientExchange(method, quote(path, safe="!$%&'()*+,/:;=?@[]~"), sent, body)
        request, response = self._serve(exchange.sent)
        if not response._handshake:
            exchange.receive(serialize(request, response)[0])
        if response._file:
            with response._file[0] as file:
                exchange.receive(file.read(response._file[1]))
        for cookie in [*response._cookies, *filter(None, [response.headers.get("set-cookie")])]:
            name, _, value = cookie.partition(";")[0].partition("=")
            self.cookies[name] = value
            if re.search(r"(?i);\s*max-age=(0|-)", cookie):
                del self.cookies[name]
        return exchange, response, request._stream if request else None

    def _serve(self, data: bytes) -> tuple[Request | None, Response]:
        gateway = self._gateway()
        try:
            request = RequestReader(gateway.max_body).read(data)
            if request is None:
                raise BadInput("The request is incomplete.")
        except BadInput as bad:
            return None, plain_response(bad.status, str(bad))
        with Lease(gateway.worker, gateway.worker.program.app.timeout):
            return request, gateway.respond(request)

    get = functools.partialmethod(request, "GET")
    head = functools.partialmethod(request, "HEAD")
    post = functools.partialmethod(request, "POST")
    put = functools.partialmethod(request, "PUT")
    patch = functools.partialmethod(request, "PATCH")
    delete = functools.partialmethod(request, "DELETE")


# ==== src/melee/_testing/seeds.py =====================================================================================
# Makes a seed's random choices.
#
# A seeded sandbox does at random what a server is allowed to do, such as to drop an instance or to reorder tasks. Each
# such *liberty* takes no time and breaks no promise. The worker asks `steps.inject_fault` before it takes one, and the
# reordering is done here.


class FaultInjector:
    """Makes a seed's choices, and remembers them for the report of a failure."""

    _CHANCE = 0.25  # of each liberty, wherever it could be taken
    _APPS_TASKS: ClassVar = {
        "own": "the timers and own messages of {}",
        "inbox": "a message to {}",
        "operation": "an operation",
        "consumer": "consumer {}",
    }

    def __init__(self, seed: int, clock: Clock) -> None:
        if type(seed) is not int:
            raise TypeError(f"seed= takes a whole number, not {seed!r}.")
        self.seed, self._random, self._clock, self._start = seed, random.Random(seed), clock, clock.now()
        self._done: deque[tuple[float, str]] = deque(maxlen=40)
        self._count = 0
        self._shuffled: dict[str, int] = {}  # for each table, the last row that has been shuffled

    def attach(self, worker: Owner) -> None:
        worker.steps.inject_fault, worker.agenda.reorder = self._take, self._reorder_tasks
        self._store = worker.store
        # The jobs' numbers may start over. The stored entries keep their places, since a consumer may have read some.
        self._shuffled = {"jobs": 0, "log": self._store.run("SELECT coalesce(max(position), 0) FROM log")[0][0]}

    def _note(self, what: str) -> None:
        self._count += 1
        self._done.append((self._clock.now() - self._start, what))

    def _take(self, what: str) -> bool:
        if is_taken := self._random.random() < self._CHANCE:
            self._note(what)
        return is_taken

    def _reorder_tasks(self, due: deque[tuple[float, Task]]) -> None:
        place = self._random.randrange(len(due)) if due else 0
        if place:
            passed = next((task for _, task in itertools.islice(due, place) if task.kind in self._APPS_TASKS), None)
            if passed and (chosen := due[place][1]).kind in self._APPS_TASKS and chosen != passed:
                titles = (self._APPS_TASKS[task.kind].format(task.subject) for task in (chosen, passed))
                self._note(" went ahead of ".join(titles))
            due.rotate(-place)

    def reorder_rows(self) -> None:
        """Shuffles the new messages of each inbox, and the new entries of each topic. A sender's keep their order."""
        # A reply does not name its sender, so no message may change places across one.
        inboxes = """SELECT seq, object, sender, count(*) FILTER (WHERE sender IS NULL)
            OVER (PARTITION BY object ORDER BY seq) FROM jobs WHERE +queue = 'inbox' AND seq > ?"""
        self._shuffle("jobs", inboxes, "messages to {} from different senders changed places")
        topics = "SELECT position, topic, publisher, 0 FROM log WHERE position > ?"
        self._shuffle("log", topics, "entries of the topic {} from different objects changed places")

    def _shuffle(self, table: str, sql: str, what: str) -> None:
        lines: dict[tuple[str, int], list[tuple[int, str]]] = {}
        for place, line, sender, stretch in sorted(self._store.run(sql, self._shuffled[table])):
            self._shuffled[table] = place
            if sender is not None:
                lines.setdefault((line, stretch), []).append((place, sender))
        for (line, _), rows in lines.items():
            senders = self._random.sample([sender for _, sender in rows], len(rows))
            # A stable sort pairs each sender's rows, in their order, with the places that it has drawn.
            drawn = sorted(zip((place for place, _ in rows), senders, strict=True), key=lambda row: row[1])
            moves = [(old, new) for (old, _), (new, _) in zip(sorted(rows, key=lambda row: row[1]), drawn, strict=True)]
            if any(old != new for old, new in moves):
                self._store.write(self._move_rows, table, moves)
                self._note(what.format(line))

    def _move_rows(self, table: str, moves: list[tuple[int, int]]) -> None:
        for old, new in moves:  # by way of negative numbers, so that no two rows ever have one
            self._store.run(f"UPDATE {table} SET rowid = ? WHERE rowid = ?", -new, old)
        self._store.run(f"UPDATE {table} SET rowid = -rowid WHERE rowid < 0")

    def report(self) -> str:
        lines = [f"  at {seconds:g} s, {printable(what)}" for seconds, what in self._done]
        cut = f", of which these are the last {len(lines)}" * (self._count > len(lines))
        did = f"took these liberties ({self._count:,}{cut}):" if lines else "took no liberty."
        return "\n".join(
            [f"Under seed {self.seed} the sandbox {did}", *lines, f"To run it again: --melee-seed {self.seed}"]
        )


# ==== src/melee/_testing/sandbox.py ===================================================================================
# `Sandbox`, which runs an app for a test.
#
# The server's own worker, runner and gateway, under a stopped clock, and driven by a plain loop.


@dataclass(frozen=True)
class Firing:
    """A timer's firing in a sandbox. As a string, it is the line that the server prints."""

    name: str
    at: float
    error: BaseException | None = None
    key: str = ON_TIMER
    method: str = ON_TIMER

    def __str__(self) -> str:
        return f"timer {self.name} -> {self.method}"


class _SteadyClock:
    """A clock for Trio that freezegun leaves alone. On a frozen one, an operation that sleeps would never wake."""

    def start_clock(self) -> None:
        pass

    def current_time(self) -> float:
        return time.clock_gettime(time.CLOCK_MONOTONIC)

    def deadline_to_sleep_time(self, deadline: float) -> float:
        return deadline - self.current_time()


def _await_apart(start: Callable[[], Awaitable[T]]) -> T:
    """Runs an async operation to its end, on a thread of its own in case this one is Trio's."""

    async def run() -> T:
        return await start()

    with futures.ThreadPoolExecutor(1) as thread:
        context = contextvars.copy_context()
        return thread.submit(lambda: context.run(lambda: trio.run(run, clock=cast(Any, _SteadyClock())))).result()


class _SandboxDriver(Driver):
    """Replaces a sandbox's worker at a restore."""

    def __init__(self, drive: Callable[[Owner], None], worker: Owner) -> None:
        self._drive, self._worker = drive, worker

    def replace_worker(self, change: Callable[[], None]) -> None:
        old = self._worker
        lease = old.spare_caller()
        old.stop(code=1012)
        try:
            change()
        finally:
            open_hosts.remove(old)
            new = lease.host = old.successor()
            self._drive(new)
            new.install(old.program)


class _StoppedClock:
    is_running = False

    def __init__(self, moment: float) -> None:
        self._moment = moment

    def now(self) -> float:
        return self._moment

    def move_to(self, moment: float) -> None:
        self._moment = moment
        python_clocks.update(lead=self)


class Sandbox:
    """An app with temporary data and a stopped clock. Nothing in it runs until the test says so."""

    def __init__(
        self,
        app: Declarations,
        start: float | datetime | None = None,
        *,
        seed: int | None = None,
        patch_time: bool = True,
        data: str | Path | None = None,
    ) -> None:
        program = Build(app).run()
        self._stubs: dict[str, Callable[..., Any]] = {}
        self._closed = False
        self.operator = Operator(lambda: self._worker)
        self.client = TestClient(lambda: self._gateway, self._follow_call)
        self._deferred: deque[Callable[[], None]] = deque()  # what a server would give to its threads
        with contextlib.ExitStack() as cleanup:
            self._path = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="melee-"))
            copy = Folder(self._path, durable=False)
            settings, damage = (
                ({}, {}) if data is None else unpack_backup(absolute_path(os.fspath(data)), copy, sync=False)
            )
            if damage:
                logger.warning("The backup is damaged: %s", damage_text(list(damage.values())))
            if start is None:
                start = math.floor(time.time()) + math.ceil(settings.get("ahead", 0))
            self._clock = _StoppedClock(as_instant(start, "start"))
            self.seed, self._injector = seed, None if seed is None else FaultInjector(seed, self._clock)
            if patch_time:
                move_python_clocks(program, self._clock)
                cleanup.callback(python_clocks.leave, self._clock)
            self._start(program)
            cleanup.callback(lambda: self._gateway.worker.close(clean=False))
            self._cleanup = cleanup.pop_all()

    @property
    def data(self) -> Path:
        """The data folder. Nothing runs in the background here, so asking for it brings its files up to date."""
        if not self._closed:
            self._worker.checkpointer.flush_recent()
        return Path(self._path)

    @property
    def _worker(self) -> Owner:
        if self._closed:
            raise Error("This sandbox is closed. Use it inside its `with` block.")
        return self._gateway.worker

    def _start(self, program: Program) -> None:
        folder = Folder(self._path, durable=False)
        self._drive(Owner.start(folder, program, "a sandbox", self._clock.now, may_be_ahead=True))

    def _drive(self, worker: Owner) -> None:
        worker.sandboxed, worker.after_lease = True, self._follow_call
        worker.driver = _SandboxDriver(self._drive, worker)
        # Under a seed each task does one job, so that any other can come between two.
        self._runner = Runner(worker, _await_apart, 1 if self._injector else BATCH)
        self._gateway = Gateway(worker, "serve")
        self._runner.operations.stubs = self._stubs
        worker.objects.broadcaster.defer, worker.clients.timeout = self._deferred.append, worker.program.app.timeout
        if self._injector:
            self._injector.attach(worker)
        register_host(worker)

    def _start_again(self, program: Program, *, clean: bool) -> None:
        """Restarts. A waiting at-most-once operation is marked as begun, since a server would have begun it."""
        operations = self._worker.program.operations
        once = [name for name, each in operations.items() if cast(Any, each).melee_operation.at_most_once]
        self._worker.close(clean=clean)
        self._start(program)
        sql = f"""UPDATE jobs SET body = json_set(body, '$.begun', json('true')) WHERE kind = 'operation'
            AND due = {AT_ONCE} AND body ->> 'operation' IN (SELECT value FROM json_each(?))"""
        if once:
            self._worker.store.change(sql, dumps(once))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._explain(error)
        self.close()

    def _explain(self, error: BaseException | None) -> None:
        if error is not None and self._injector:
            error.add_note(self._injector.report())

    def close(self) -> None:
        """Stops the app, throws its data away, and gives the real clock back."""
        self._closed = True
        self._cleanup.close()

    def _follow_call(self) -> None:
        """After each call, does what a server's threads would: updates streams, and deletes destroyed files."""
        worker = self._gateway.worker
        if worker.objects.has_destroyed:
            worker.objects.has_destroyed = False
            worker.checkpointer.move_files()
        if worker.closed or not worker.after_lease or not (self._deferred or worker.objects.feeds.all()):
            return
        worker.after_lease = None  # or the leases below would call this again
        try:
            self._run_deferred()
            for feed in [feed for feed in worker.objects.feeds.all() if feed.stale]:
                with Lease(worker), contextlib.suppress(Exception):  # the agenda has it too, and reports errors
                    worker.refresh(feed)
            self._run_deferred()
        finally:
            worker.after_lease = self._follow_call

    def _run_deferred(self) -> None:
        while self._deferred:
            self._deferred.popleft()()

    def advance(
        self, seconds: float | timedelta | None = None, *, to: float | datetime | None = None, raises: bool = True
    ) -> list[Firing]:
        """Moves from due time to due time, by some seconds or `to` a moment. A step that raises fails the test."""
        if (seconds is None) == (to is None):
            raise TypeError("advance() takes either some seconds, or to= and a moment.")
        now, firings = self._clock.now(), list[Firing]()
        end = as_instant(to, "to") if to is not None else now + as_seconds(cast(float, seconds), "seconds")
        if end < now - 1e-6:
            raise ValueError("advance() goes forward. To set the clock back, use jump().")

        def hear(event: Event) -> None:
            if event.error:
                self._judge(event, event.error, raises)
            if event.job and event.kind == "timer":
                firings.append(Firing(event.name, event.at, event.error, cast(str, event.job.key), event.method))

        try:
            self._clock.move_to(now)  # which has Python's clocks follow it, even if a later sandbox is open
            advance_clock(self._worker, self._clock, round(end, 6), self._run, hear)
        finally:
            python_clocks.update()
        self._worker.checkpointer.flush()
        return firings

    def _run(self, task: Task) -> None:
        with Interruptible(self._worker):
            if self._injector and task.kind in ("inbox", "consumer"):
                self._injector.reorder_rows()
            self._runner.run(task)

    def _judge(self, event: Event, error: BaseException, raises: bool) -> None:
        if event.kind in ("operation", "consumer") and not isinstance(error, UnfitOutcome):
            is_tests_own = isinstance(error, AssertionError) or type(error).__name__ == "Failed"  # as by pytest.fail
            if event.kind == "operation" and event.method in self._stubs and is_tests_own:
                error.add_note(f"It was raised in the stub of {event.method}, for {event.name}.")
                raise error
        elif raises and (event.kind == "timer" or not isinstance(error, Reject)):
            error.add_note(f"It was raised in {event.name} -> {event.method}. To let it pass, use raises=False.")
            raise error

    def settle(self, *, raises: bool = True) -> list[Firing]:
        """Runs the timers, operations, deliveries and consumers that are due now."""
        return self.advance(0, raises=raises)

    def jump(self, seconds: float | timedelta) -> None:
        """Moves the clock and runs nothing, as a closed laptop does."""
        span = as_seconds(seconds, "seconds")
        self._clock.move_to(round(self._clock.now() + span, 6))
        if span < 0:
            self._runner.follow_clock_back()
        python_clocks.update()

    def unload(self) -> None:
        """Drops every instance."""
        self._worker.objects.unload()
        self._worker.checkpointer.flush(settle=True)

    def restart(self, app: _HasDeclarations | None = None) -> None:
        """Stops and starts, with another version of the app if one is given."""
        self._start_again(Build(app._declarations if app else self._worker.program.app).run(), clean=True)

    def crash(self) -> None:
        """Dies, doing nothing that a clean stop does, and starts again."""
        self._start_again(self._worker.program, clean=False)

    def check(self, app: _HasDeclarations, cls: ClassArg | None = None, limit: int = 10) -> AnyDict:
        """The operator's `check`, of another version of the app."""
        name = cls.__name__ if isinstance(cls, type) else cls
        return Check(Build(app._declarations).run(), self._worker.now).run(self._path, name, limit)

    def stub(self, operation: Callable[..., Any], function: Callable[..., Any]) -> None:
        """Runs `function` in place of an operation."""
        if not hasattr(operation, "melee_operation"):
            raise TypeError(f"stub takes a function marked with @melee.operation, not {operation!r}.")
        self._stubs[operation.__name__] = function
        for (seq,) in self._worker.store.run("SELECT seq FROM jobs WHERE kind = 'operation' AND body ->> 'restored'"):
            self._worker.agenda.plan(Task("operation", seq), 0)  # it has been waiting for a stub


class _HasDeclarations(Protocol):
    """An `App`."""

    _declarations: Declarations


# ==== src/melee/_app/embedding.py =====================================================================================
# Hosts the objects inside another program, and hands them from one process to the next.
#
# `app.open()`. Each process that opens a data folder gets a `Remote` for it. One of them at a time also runs the
# worker, which comes before the remote in `open_hosts`. The folder's lock decides which process that is:
#
#     the folder is free    a newcomer hosts. So does an earlier process, if it has the classes of the last host, that
#                           host was embedded, and its own source is unchanged. If its source has changed, it waits a
#                           second, and must also have that host's melee and migrations, and fit the stored work
#     an embedded host      yields to a newcomer if its source has changed. Otherwise the newcomer connects
#     any other host        the newcomer connects, and never hosts


class Source:
    """The files behind this process's code, as they were when it made its app."""

    def __init__(self, program: Program, made_at: float) -> None:
        self._app, self._time = program.app, made_at
        homes = [sys.modules.get(built.type.__module__) for built in program.classes.values()]
        paths = [*our_files(), *filter(None, (getattr(home, "__file__", None) for home in homes))]  # even if installed
        self._checksums = {path: self._checksum(path) for path in self._listed_files()}
        for path in [*paths, *self._modules()]:  # a file saved since it was imported gets a checksum that never matches
            self._checksums[path] = -1 if self._is_saved_since(path) else self._checksum(path)

    @staticmethod
    def _modules() -> list[str]:
        return [cast(str, module.__file__) for module in list(sys.modules.values()) if is_users_module(module)]

    def _listed_files(self) -> list[str]:
        """Those that the build finds by listing a folder, where a new one is a change too."""
        if not (root := self._app.root):
            return []
        kinds = [("db", ".sql")] + [("lib", ".py")] * (self._app.namespace is not None)
        return [str(path) for name, suffix in kinds for path in source_files(root / name, suffix, lambda error: None)]

    @staticmethod
    def _checksum(path: str) -> int | None:
        with contextlib.suppress(OSError), open(path, "rb", 0) as file:
            return binascii.crc32(file.read())
        return None

    def changed_file(self) -> str | None:
        """A file that has changed or been added, if any. A module imported later is judged by its time alone."""
        changed = (path for path, checksum in self._checksums.items() if self._checksum(path) != checksum)
        added = (path for path in self._listed_files() if path not in self._checksums)
        later = (path for path in self._modules() if path not in self._checksums and self._is_saved_since(path))
        return next(itertools.chain(changed, added, later), None)

    def _is_saved_since(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            return self._time < os.path.getmtime(path) <= python_clocks.real_time()
        return False


class _BackgroundServer:
    """A server on a thread of its own. Trio takes over signals only on the main thread, so the program keeps them."""

    def __init__(self, server: Server) -> None:
        self.server, self._ready = server, futures.Future[Callable[[], None]]()
        self._has_ended = threading.Event()  # a thread cannot be joined again after a Ctrl-C
        threading.Thread(target=self._run, name="melee server", daemon=True).start()
        self.begin_stop = self._ready.result()

    def _run(self) -> None:
        server = self.server

        async def serve() -> None:
            async with server.running():
                self._ready.set_result(functools.partial(server.soon, (stop := trio.Event()).set))
                await stop.wait()

        try:
            trio.run(serve)
        except BaseException as error:
            if self._ready.done():
                raise
            for undo in (server.selector.close, server.close_listeners, server.close_worker, server.pool.close):
                undo()
            self._ready.set_exception(error)
        finally:
            self._has_ended.set()

    def close(self) -> None:
        self.begin_stop()
        try:
            self._has_ended.wait()
        finally:  # a Ctrl-C ends the grace, but not the closing of the files
            self.server.shutdown.grace = 0
            self._has_ended.wait()
            self.server.close_worker()


class Embedding(Remote):
    """One process's `app.open()`. `_lock` is held to begin hosting, to change the program, and to close."""

    # The folders that the parent hosted at a fork. SQLite would take the parent's locks on them for this process's own.
    _inherited: ClassVar[set[str]] = set()
    _FORK = "it is a fork of the process that opened the app"

    def __init__(self, folder: Folder, program: Program, source: Source, inspector: bool) -> None:
        super().__init__(folder, program)
        melee_checksum()  # now, since the file may have changed by the time that this process hosts
        self._source, self._inspector, self._lock = source, inspector, threading.Lock()
        self._hosting: _BackgroundServer | None = None
        self._is_over = threading.Event()
        self._obstacle = ""  # why this process has not taken over

    @property
    def server(self) -> Server | None:
        return self._hosting.server if self._hosting and not self._hosting.server.is_stopped else None

    def open(self) -> None:
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            register_host(self)
            if os.path.realpath(self.folder.path) in self._inherited:
                self.expects_host, self._obstacle = True, self._FORK
                undo.pop_all()
                return
            deadline = time.monotonic() + 3 * HANDOVER_SECONDS + self.program.app.grace
            while not self._try_to_host() and not self._try_to_connect():
                if time.monotonic() > deadline:
                    owner = describe_owner(self.folder.owner() or {})
                    raise Owned(f"{self.folder.path} is owned by {owner}, which does not answer.")
                time.sleep(0.02)
            if self.folder.last_host()["is_embedded"] or self.server:
                self.expects_host = True
                threading.Thread(target=self._stand_by, name="melee standby", daemon=True).start()
            undo.pop_all()

    def _try_to_host(self) -> bool:
        try:
            worker = Owner.start(self.folder, self.program, "app.open()", timeout=0)
        except Owned:
            return False
        server = Server(gateway := Gateway(worker, "worker"), "127.0.0.1", 0, is_embedded=True)
        gateway.hosts_calls = {"yield": self._yield, "inspector": lambda _: self._show_inspector(server)}
        self._hosting = _BackgroundServer(server)
        self._announce_inspector()
        return True

    def _try_to_connect(self) -> bool:
        """Says whether there is a host that will stay."""
        if "port" not in (owner := self.folder.owner() or {}):
            return False
        host = self.folder.last_host()
        try:
            if owner["role"] == "app.open()" and not self._source.changed_file() and self.ask("yield", {}, waits=False):
                return False
            if host["is_embedded"] and (lacking := sorted(self.program.classes.keys() - host["classes"])):
                raise Owned(
                    f"{self.folder.path} is hosted by {describe_owner(owner)}, "
                    f"which has no class {', '.join(lacking)}. "
                    "Give both programs the same classes, stop that one, or use another folder with data=."
                )
            self._announce_inspector()
        except Outage:  # it is on its way out
            return False
        return True

    def _yield(self, _: Operator) -> bool:
        """A newcomer asks this of the host, which stops if its source has changed, and says whether it has."""
        with self._lock:
            if (path := self._source.changed_file()) and self._hosting and (server := self.server):
                logger.info("%s has changed, so a newer process takes over the objects.", printable(path))
                server.shutdown.drains, server.shutdown.on_leaving = False, lambda: self._step_aside(server.worker)
                self._hosting.begin_stop()
        return bool(path)

    @staticmethod
    def _step_aside(worker: Owner) -> None:
        """From here on, this process's threads find the remote in place of the worker."""
        unregister_host(worker)
        wait_until(lambda: not worker.guests, worker.program.app.grace)

    @staticmethod
    def _show_inspector(server: Server) -> str:
        if not server.gateway.has_inspector:
            server.gateway.has_inspector = True
            server.worker.keep_timeline()
        return server.url

    def _announce_inspector(self) -> None:
        """It is a warning, since a notebook shows nothing less."""
        if not self._inspector:
            return
        owner = self.folder.owner() or {}
        if self.server or owner.get("role") == "app.open()":
            url = self._show_inspector(self.server) if self.server else self.ask("inspector", {}, waits=False)
            logger.warning("The inspector is at %s/_melee", url)
        elif owner.get("role") == "melee dev":
            logger.warning("The inspector is at http://localhost:%s/_melee", owner.get("port"))
        else:
            logger.warning("%s hosts the objects, and has no inspector.", describe_owner(owner))

    def _stand_by(self) -> None:
        pause, last_hosted = 0.05, time.monotonic()
        while not self._is_over.wait(pause):
            with self._lock:
                try:
                    if self.closed or self.server or self.folder.owner():
                        pause, last_hosted = 0.05, time.monotonic()
                    else:
                        pause = self._take_over(time.monotonic() - last_hosted)
                except Exception as error:
                    if self._obstacle != (obstacle := f"it failed to take over ({headline_of(error)})"):
                        log_failure(error, f"This process could not take over {self.folder.path}")
                    self._obstacle, pause = obstacle, backoff(1)

    def _take_over(self, seconds_without_host: float) -> float:
        """Hosts if this process may, and gives the seconds until that is worth asking again."""
        last = self.folder.last_host()
        if self._hosting and self._hosting.server.lost:
            self._obstacle = "its data folder was deleted or replaced"
        elif not last["is_embedded"]:
            self._obstacle = "the last host was a server of melee's own"
        elif lacking := sorted(set(last["classes"]) - self.program.classes.keys()):
            advice = ". Restart it" if self._source.changed_file() else ""
            self._obstacle = f"it has no class {', '.join(lacking)}{advice}"
        elif (path := self._source.changed_file()) and seconds_without_host < 1:
            return 0.25  # a process with the present code goes first
        elif path and (shortfall := self._shortfall(last)):
            self._obstacle = f"{path} has changed since it started, and {shortfall}. Restart it"
        else:
            if self._try_to_host() and path:
                logger.warning(
                    "This process hosts the objects again, on its code from before %s changed.", printable(path)
                )
            return 0.05
        return 0.5

    def _shortfall(self, last_host: AnyDict) -> str | None:
        """Why code that is no longer that on disk must not take over, if it must not."""
        own = host_facts(self.program, is_embedded=True)
        if own["melee"] != last_host.get("melee"):
            return "the last host had another version of melee"
        if not set(own["migrations"]) >= set(last_host["migrations"]):
            return "it lacks a migration that the last host had"
        with store_from_outside(self.folder) as store:
            try:
                refuse_unfit_work(self.program, store, None)
            except (Defect, AttributeError) as error:
                return f"it cannot run the stored work ({error})"
        return None

    def _why_no_host(self) -> str:
        if not self._obstacle:
            return super()._why_no_host()
        return f"No process hosts {self.folder.path}. This one does not take over, because {self._obstacle}."

    def replace_program(self, program: Program, source: Source, inspector: bool) -> bool:
        """Installs new code if this process hosts, and says whether it did.

        Closing and opening again would leave a gap, in which another process could take over.
        """
        with self._lock:
            if not (server := self.server) or server.is_stopping or self.folder.is_lost():
                return False
            server.install(program)
            self.program, self.app_db.schema, self._source, self._inspector = program, program.schema, source, inspector
            self._announce_inspector()
            return True

    def close(self) -> None:
        with self._lock:
            self._is_over.set()
            hosting, self._hosting = self._hosting, None
            super().close()
        if hosting:
            hosting.close()

    def forked(self) -> None:
        """The child is connected, and never hosts, since SQLite cannot follow a fork."""
        super().forked()
        # A worker can be found before `_hosting` is set, and the folder is claimed before that.
        workers = [host for host in open_hosts if isinstance(host, Owner) and host.folder is self.folder]
        for worker in workers:
            unregister_host(worker)
        if workers or self.folder.is_claimed:
            self._inherited.add(os.path.realpath(self.folder.path))
        self.folder.release()
        self._lock, self._is_over, self._hosting = threading.Lock(), threading.Event(), None
        self._obstacle = self._FORK


# ==== src/melee/_app/app.py ===========================================================================================
# `App`, which an app's module makes.
#
# Collects what the user declares, and offers the ways to run it.


@seen_by_users
class _Verb:
    """`app.get` and its kin: declares a route, as a decorator or by itself with `to=`."""

    def __init__(self, verb: str, routes: list[Route]) -> None:
        self._verb, self._routes = verb, routes

    def __call__(
        self,
        pattern: str,
        *,
        csrf: bool = True,
        to: Callable[..., Any] | None = None,
        view: str | None = None,
        redirect: str | None = None,
        id: str | tuple[str, ...] | None = None,
        create: bool = False,
        live: bool = False,
    ) -> Callable[[F], F]:
        if not isinstance(pattern, str):
            raise TypeError(f'A route starts with its pattern, as in @app.{self._verb.lower()}("/").')
        place = sys._getframe(1).f_code.co_filename, sys._getframe(1).f_lineno
        route = Route(self._verb, pattern, place, csrf, None, to, view, redirect, id, create, live)
        self._routes.append(route)

        def attach(handler: F) -> F:
            route.handler = handler
            return handler

        return attach

    __call__.__qualname__ = "route"  # so that the TypeError for a wrong option says route(), not __call__()


class App:
    """An app. Its folder and classes are the calling module's, unless `classes` lists them for embedding."""

    _open: ClassVar[dict[str, App]] = {}  # those that `open` has begun in this process, by the data folder's real path

    def __init__(
        self,
        *,
        classes: Iterable[type[Durable]] | None = None,
        root: str | Path | None = None,
        data: str | Path | None = None,
        renames: Mapping[str, str] | None = None,
        sweep: float | timedelta | None = 300,
        prune: bool = True,
        timeout: float | timedelta = 30,
        max_body: int = MAX_BODY,
        grace: float | timedelta = GRACE_SECONDS,
    ) -> None:
        namespace = sys._getframe(1).f_globals
        home = Path(os.path.abspath(root or os.path.dirname(namespace.get("__file__", ""))))
        self._data = Path(os.path.abspath(data)) if data else home / ".melee"
        self._declarations = declared = Declarations(renames=dict(renames or {}), prune=prune, max_body=max_body)
        declared.root = home if root or classes is None else None
        declared.namespace = namespace if classes is None else None
        declared.classes = list(classes or ())
        declared.sweep = None if sweep is None else as_seconds(sweep, "sweep")
        declared.timeout, declared.grace = as_seconds(timeout, "timeout"), as_seconds(grace, "grace")
        if declared.timeout <= 0 or (declared.sweep is not None and declared.sweep <= 0):
            raise ValueError("timeout= and sweep= take a positive time. To have no sweep, use sweep=None.")
        for cls in declared.classes:
            if not is_durable(cls):
                raise TypeError(f"classes= takes subclasses of Durable, not {cls!r}.")
        if declared.grace < 0:
            raise ValueError(f"grace= is how long a stop waits, so it cannot be {grace}.")
        if "sqlite3" in sys.modules:  # the program may connect before app.db is first used
            guard_against_sqlite3()
        self._remote: Remote | None = None  # while it is open or connected
        self._opened_by = 0
        self._made_at = python_clocks.real_time()
        self._source: Source | None = None
        verbs = [_Verb(verb, declared.routes) for verb in ("GET", "POST", "PUT", "PATCH", "DELETE")]
        self.get, self.post, self.put, self.patch, self.delete = verbs
        self.db = AppDb(self._host)
        """The app's own database."""
        self.operator = Operator(self._host)
        """The operator's calls."""

    def _host(self) -> Host:
        ours = (host for host in nearby_hosts() if host.sandboxed or host.program.app is self._declarations)
        return next(ours, None) or find_host()

    def _folder(self, data: str | Path | None) -> Folder:
        return Folder(data or os.environ.get("MELEE_DATA") or self._data)

    def before(self, filter: F) -> F:
        """Marks a filter, which runs before every route and may halt or return a response."""
        self._declarations.filters.append(filter)
        return filter

    def not_found(self, handler: F) -> F:
        """Marks the handler for what is not found."""
        self._declarations.handlers[404] = handler
        return handler

    def rejected(self, handler: F) -> F:
        """Marks the handler for an uncaught `Reject`, which finds that in `request.error`."""
        self._declarations.handlers[422] = handler
        return handler

    def error(self, handler: F) -> F:
        """Marks the handler for uncaught errors, which finds the error in `request.error`."""
        self._declarations.handlers[500] = handler
        return handler

    def consumer(self, topic: str, *, name: str | None = None) -> Callable[[F], F]:
        """Marks a function that is given each entry of a topic. Its writes to `app.db` happen exactly once.

        Its place in the log is kept under `name`, which is by default the function's.
        """
        topic = checked_text(topic, "A consumer's topic")

        def declare(function: F) -> F:
            known_as = function.__name__ if name is None else checked_text(name, "A consumer's name")
            self._declarations.consumers.append((known_as, topic, function))
            return function

        return declare

    def sandbox(
        self,
        start: float | datetime | None = None,
        *,
        seed: int | None = None,
        patch_time: bool = True,
        data: str | Path | None = None,
    ) -> Sandbox:
        """For tests: the app on temporary data, with every clock stopped at `start` or now.

        With a `seed`, it takes at random the liberties that production may take. `data` is a backup to start from.
        """
        return Sandbox(self._declarations, start, seed=seed, patch_time=patch_time, data=data)

    def open(self, data: str | Path | None = None, *, inspector: bool = False) -> Self:
        """Has the objects at hand until `close`. The first process hosts them, and the others connect to it.

        It replaces another app that this process has open on the same data. The `inspector` is served on loopback.
        """
        if this_thread.importing:  # the command that imports it will do the hosting
            return self
        self._refuse_second()
        if (monkey := sys.modules.get("gevent.monkey")) and monkey.is_module_patched("select"):
            raise Error(
                "app.open() needs real threads, which gevent has patched away, "
                "so run `melee worker` beside this program, and use app.connect() here."
            )
        folder, program = self._folder(data), Build(self._declarations).run()
        source = self._source = self._source or Source(program, self._made_at)
        old = self._open.get(path := os.path.realpath(folder.path))
        if old and isinstance(remote := old._remote, Embedding) and remote.replace_program(program, source, inspector):
            old._disown()
        else:
            if old:
                old.close()
            (remote := Embedding(folder, program, source, inspector)).open()
        self._open[path] = self
        return self._own(remote)

    def connect(self, data: str | Path | None = None) -> Self:
        """Reaches the objects of the process that hosts them, such as `melee worker`, until `close`. It never hosts."""
        if this_thread.importing:
            return self
        self._refuse_second()
        remote = Remote(self._folder(data), Build(self._declarations).run(web=False))
        remote.folder.check_format()
        register_host(remote)
        return self._own(remote)

    def _refuse_second(self) -> None:
        if self._remote and self._opened_by == os.getpid():
            raise Error("This app is already open in this process. Call app.close() first.")
        self.close()  # what a forked child has inherited

    def _own(self, remote: Remote) -> Self:
        self._remote, self._opened_by = remote, os.getpid()
        atexit.register(self.close)
        return self

    def _disown(self) -> Remote | None:
        remote, self._remote = self._remote, None
        atexit.unregister(self.close)
        for path in [path for path, app in self._open.items() if app is self]:
            del self._open[path]
        return remote

    def close(self) -> None:
        """Ends what `open` or `connect` began, after the `grace` for its work. It also runs as the program exits."""
        if remote := self._disown():
            remote.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, KeyboardInterrupt) and isinstance(self._remote, Embedding) and self._remote.server:
            self._remote.server.shutdown.drains = False
        self.close()

    @contextlib.asynccontextmanager
    async def _serving(
        self, data: str | Path | None, mode: Any, host: str, port: int, allow_hosts: Iterable[str] = ()
    ) -> AsyncIterator[Server]:
        virtual, program = VirtualTime.current(), Build(self._declarations).run()
        with contextlib.ExitStack() as cleanup:
            if virtual and not data:  # or a month of virtual time would be left in the real data
                data = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="melee-"))
            if virtual:
                move_python_clocks(program, virtual)
                cleanup.callback(python_clocks.leave, virtual)
            worker = Owner.start(self._folder(data), program, "a Trio program", virtual.now if virtual else None)
            server = Server(
                Gateway(worker, mode, allow_hosts), host, port, is_embedded=mode == "worker", virtual=virtual
            )
            server.passes_ctrl_c_on = True
            async with server.running():
                yield server

    @contextlib.asynccontextmanager
    async def running(self, data: str | Path | None = None) -> AsyncIterator[Self]:
        """Hosts the objects inside a Trio program, for as long as the block runs."""
        async with self._serving(data, "worker", "127.0.0.1", 0):
            yield self

    async def serve(
        self,
        port: int = 4567,
        *,
        host: str = "127.0.0.1",
        data: str | Path | None = None,
        allow_hosts: Iterable[str] = (),
        task_status: trio.TaskStatus[str] | None = None,
    ) -> None:
        """Serves the app inside a Trio program until it is cancelled. `nursery.start` gives its URL."""
        async with self._serving(data, "serve", host, port, allow_hosts) as server:
            if task_status:
                task_status.started(server.url)
            await trio.sleep_forever()


# ==== src/melee/_app/loading.py =======================================================================================
# Finds the app's module, imports it from source, and builds it.
#
# A load that fails puts the earlier modules back, since the old code goes on running.


class AppModule:
    """Where the app is: app.py in a folder, unless --app or MELEE_APP names another module, as package.module:name."""

    def __init__(self, folder: Path, given: str | None = None) -> None:
        self.folder, self.given = folder, given or os.environ.get("MELEE_APP", "")
        module, _, self._name = (self.given or "app").partition(":")
        self._parts = module.removesuffix(".py").removeprefix("./").replace("/", ".").split(".")
        if not all(part.isidentifier() for part in [*self._parts, self._name or "app"]):
            raise Error(f"--app and MELEE_APP take a module and a name, as in shop.objects:app, not {self.given!r}.")
        self.root, self.path = folder, folder / "app.py"  # what it is imported from, and its file
        for base in map(os.path.abspath, [str(folder), *sys.path] if self.given else []):
            stem = Path(base, *self._parts)
            if found := next(filter(Path.is_file, [stem / "__init__.py", stem.with_suffix(".py")]), None):
                self.root, self.path = Path(base) if is_users_file(base) else folder, found
                break
        self.home = self.path.parent  # which by default has the app's lib/, db/, views/ and data

    def load(
        self,
        *,
        web: bool = True,
        follow: Callable[[Path], None] | None = None,
        sift: Callable[[list[Migration]], list[Migration]] = list,
    ) -> tuple[App, Program]:
        """Runs the module and lib/ from source, and builds them."""
        if not self.given and not self.path.is_file():
            raise Error(
                f"There is no app.py in {self.folder}. Run this in an app's folder, make one with `melee new DIR`, "
                "or name the app with --app package.module:name."
            )
        with Importer(self.root, follow) as importer:
            former = {name: sys.modules.pop(name) for name in list(sys.modules) if importer.owns_loaded(name)}
            this_thread.importing = True
            try:
                app = self._find_app(self._import(web, sift))
                return app, Build(app._declarations, sift=sift).run(web=web)
            except BaseException:
                sys.modules.update(former)  # for the old code, which goes on running
                raise
            finally:
                this_thread.importing = False

    def imported_app(self) -> App:
        """For tests, which may have imported the module already."""
        namespace = getattr(sys.modules.get(".".join(self._parts)), "__dict__", {})
        return self._find_app(namespace) if namespace.get("__file__") == str(self.path) else self.load()[0]

    def _import(self, web: bool, sift: Callable[[list[Migration]], list[Migration]]) -> AnyDict:
        try:
            return vars(importlib.import_module(module := ".".join(self._parts)))
        except BaseException as error:
            if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
                raise Error(f"The app is to be {self.given}, but there is no module {error.name} here.") from None
            # A build of the rest raises this fault together with any others, so that all are reported at once.
            fault = import_fault(error, self.root, self.path)
            Build(Declarations(self.home, {"__file__": str(self.path)}), [fault], sift).run(web=web)
            raise

    def _find_app(self, namespace: AnyDict) -> App:
        apps = {name: value for name, value in namespace.items() if isinstance(value, App)}
        if app := apps.get(self._name or "app") or (None if self._name else next(iter(apps.values()), None)):
            return app
        if "__path__" in namespace and (hidden := Path(namespace["__path__"][0]).with_suffix(".py")).is_file():
            clash = f"Python imports the package {hidden.stem}/ in place of this file."
            raise BuildError([Fault(str(hidden), 1, f"{clash} Rename the file, and name it with --app NEW_NAME.")])
        problem = f"has no App named {self._name}. It has: {', '.join(apps)}." if apps else "makes no app."
        advice = "" if apps else f" Add: {self._name or 'app'} = melee.App()"
        raise BuildError([Fault(str(self.path), 1, f"this file {problem}{advice}")])


# ==== src/melee/_app/reloading.py =====================================================================================
# Notices saves, and reloads `melee dev`.
#
# Imports an app's folder afresh. A new program is built whole before it replaces the old one.


class _Watcher:
    """Notices saves by polling with stat. Folders are listed again only when a file or folder has changed."""

    def __init__(self, root: Path, folders: Sequence[str], beside: str) -> None:
        self.root, self.folders, self.beside = root, folders, beside
        self.followed: dict[str, object] = {}  # other paths that count, each with its stamp
        self._paths: list[str] = []
        self._stamps: list[object] = []
        self._files: dict[str, Any] = {}
        self.changed()

    @staticmethod
    def _stamp(path: str) -> object:
        try:
            facts = os.stat(path)
        except OSError:
            return None
        return facts.st_mtime_ns, facts.st_ctime_ns, facts.st_size, facts.st_ino

    @staticmethod
    def _unreadable(error: OSError) -> None:
        if is_out_of_descriptors(error):  # any other cause is the build's to report, and its end changes a stamp
            raise error

    def follow(self, path: str | Path) -> None:
        if str(path) not in self._files:
            self.followed.setdefault(str(path), self._stamp(str(path)))

    def changed(self) -> bool:
        listed = self._listing_changed()
        before = self.followed.copy()  # an import on another thread may add to it
        stamps = {path: self._stamp(path) for path in before}
        self.followed.update(stamps)
        return listed or stamps != before

    def _counts(self, path: Path) -> bool:
        """Any file may be served or included. Elsewhere only code and SQL count, since the app may write there."""
        return path.relative_to(self.root).parts[0] in ("public", "views") or path.suffix.lower() in (".py", ".sql")

    def _listing_changed(self) -> bool:
        if self._paths and list(map(self._stamp, self._paths)) == self._stamps:
            return False
        tops = [self.root / folder for folder in self.folders]
        walks = itertools.chain.from_iterable(os.walk(top, followlinks=True) for top in tops)
        inner = [f"{parent}/{name}" for parent, names, _ in walks for name in names]
        folders = [folder for folder in [*map(str, [self.root, *tops]), *inner] if "__pycache__" not in folder]
        stamps = list(map(self._stamp, folders))  # before the listing, so that no new file slips between
        found = [path for path in self.root.iterdir() if path.match(self.beside)]
        found += [path for top in tops for path in source_files(top, "", self._unreadable)]
        sources = [str(path) for path in found if self._counts(path)]
        before, self._files = self._files, {path: self._stamp(path) for path in sources}
        self._paths, self._stamps = [*folders, *self._files], [*stamps, *self._files.values()]
        self.saved = {path for path, _ in before.items() ^ self._files.items()}
        self.emptied = any(
            stamp and not stamp[2] and before.get(path, stamp) != stamp for path, stamp in self._files.items()
        )
        return before != self._files


class _Drafts:
    """Holds back a migration that is being typed. An editor may save `DELETE FROM users ` before its WHERE is there."""

    _INHERITED = "MELEE_DRAFTS"  # in the environment of a `melee dev` that has restarted itself

    def __init__(self, root: Path) -> None:
        self._accepted: dict[str, Migration] = {}  # by path: as it was at the start, or as it was last finished
        self._moved: set[str] = set()  # the fingerprints of those that were accepted unfinished, and have gone
        self.waiting: set[str] = set(json.loads(os.environ.pop(self._INHERITED, "[]")))
        for path in source_files(root / "db", ".sql", lambda error: None):
            with contextlib.suppress(BuildError, MigrationFailed):  # the build reports it
                if str(path) not in self.waiting:
                    self._accepted[str(path)] = parse_migration(0, str(path), read_text(path))

    def environment(self) -> dict[str, str]:
        return {self._INHERITED: dumps(sorted(self.waiting))}

    def sift(self, migrations: list[Migration]) -> list[Migration]:
        """The migrations of one folder that may run now.

        One that is unfinished is held back, with any change after it. Each is replaced by its earlier text, if any.
        """
        for path in [path for path in self._accepted if not os.path.exists(path)]:
            if not (gone := self._accepted.pop(path)).is_finished:  # it may come back under another name
                self._moved.add(gone.fingerprint)
        sifted, is_held = [], False
        for migration in migrations:
            path, earlier = migration.path, self._accepted.get(migration.path)
            is_new = migration.fingerprint not in (earlier and earlier.fingerprint, *self._moved)
            if is_new and not migration.is_finished:
                is_held = True
                logger.warning("%s waits until its last statement ends with a semicolon (;).", os.path.relpath(path))
            if is_held and (is_new or path not in self._accepted):
                self.waiting.add(path)
                sifted += [self._accepted[path]._replace(number=migration.number)] if path in self._accepted else []
            else:
                self.waiting.discard(path)
                self._accepted[path] = migration if migration.is_finished else earlier or migration
                sifted.append(migration)
        return sifted


def _new_migrations(old: Program, new: Program) -> list[Migration]:
    def of(program: Program) -> dict[tuple[str, str], Migration]:
        schemas = [program.schema, *(built.schema for built in program.classes.values())]
        return {(each.path, each.fingerprint): each for schema in schemas for each in schema.migrations}

    before = of(old)
    return [each for key, each in of(new).items() if key not in before and each.statements]


class Reloader:
    """The thread of `melee dev` that builds the app again at each save, and installs it in the server."""

    def __init__(self, module: AppModule, data: str | None) -> None:
        self._module, root = module, module.home
        self.root, self.data, self.code = root, data, _Watcher(root, ["lib", "db", "views"], "[!.#]*.py")
        self._public = _Watcher(root, ["public"], "public")
        self._resets, self._retry_at, self.drafts = 0, math.inf, _Drafts(root)
        self._begun = 0  # the pool's count of tasks at the last look
        self._environment = dict(os.environ)  # as it is before the app has changed it
        self._listeners: list[int] = []  # kept open through a restart, so that no client is refused
        self.stop_server: Callable[[], None] = lambda: None

    @staticmethod
    def _resume_loads(worker: Owner) -> None:
        """New code deserves a try at an `on_load` that failed. That only reads, so a try can do no harm."""
        sql = "SELECT class, id FROM objects WHERE suspension NOT NULL AND suspension ->> '$.on.type' = 'Activation'"
        operator = Operator(lambda: worker)
        with contextlib.suppress(Error):
            for cls, id in worker.store.scan(sql):
                with contextlib.suppress(Error):  # one that is damaged holds up no other
                    if cls in worker.program.classes and operator.resume(cls, id)["answer"] == "Resumed":
                        logger.info("%s loads again, and is resumed.", printable(f"{cls}/{id}"))

    def watch(self, server: Server) -> None:
        self._resume_loads(server.worker)
        for count in itertools.count():
            if server.is_stopped:
                return
            try:
                if self._is_due(server):
                    self._reload(server)
                    server.gateway.edition.change("code")
                elif count % 16 == 0 and self._public.changed():
                    public = self.root / "public"
                    server.gateway.edition.change_files(
                        f"/{os.path.relpath(path, public)}" for path in self._public.saved
                    )
            except OSError:  # a watcher that could not list its files does so at its next look
                time.sleep(0.1)

    def _is_due(self, server: Server) -> bool:
        """Waits a moment, and says whether there is cause to reload."""
        started = time.thread_time()
        if changed := self.code.changed():
            self._retry_at = 0
        is_busy, self._begun = server.pool.begun - self._begun > 100, server.pool.begun
        pause = min(1.0, max(0.1 if is_busy else 0.015, 20 * (time.thread_time() - started)))  # looking slows requests
        time.sleep(0.002 if changed else pause)
        deadline = time.monotonic() + 0.25  # a save may empty the file first, and then take several writes
        while changed and (self.code.changed() or (self.code.emptied and time.monotonic() < deadline)):
            time.sleep(0.002)
        was_reset = self._resets != server.worker.resets  # which can mend a migration that was refused
        return (was_reset or self._retry_at <= time.monotonic()) and not server.is_stopped

    def _reload(self, server: Server) -> None:
        started, self._resets, self._retry_at = time.perf_counter(), server.worker.resets, math.inf
        self.code.followed.clear()
        try:
            app, program = self._import()
            if (wanted := app._folder(self.data).path) != server.worker.folder.path:
                raise Error(f"The app's data folder is now {wanted}. Restart the server to use it.")
            for migration in _new_migrations(server.worker.program, program):
                logger.info("migration %s", os.path.relpath(migration.path, self.root))
            server.install(program)
            logger.info("reloaded in %.0f ms", (time.perf_counter() - started) * 1000)
            self._resume_loads(server.worker)
        except Exception as error:
            if isinstance(error, BuildError) and all(fault.raised for fault in error.faults):
                if not (faults := self._faults_in_fresh_process(error, server)):
                    return self._stop_for_restart(server, error)
                return self.report(server.gateway, BuildError(faults))
            self.report(server.gateway, error)

    def _faults_in_fresh_process(self, error: BuildError, server: Server) -> list[Fault]:
        """Some code can be imported once only, as when it registers a metric with a library, or binds a port."""
        if os.strerror(errno.EADDRINUSE).lower() in str(error).lower():  # a trial would find the port taken by us
            return []
        command = [*our_command(), "build", "--data", server.worker.folder.path]
        folder, environment = self._module.folder, self._environment | {"MELEE_APP": self._module.given}
        options: AnyDict = {"cwd": folder, "env": environment, "stdin": subprocess.DEVNULL, "errors": "replace"}
        try:
            trial = subprocess.run(command, capture_output=True, timeout=60, **options)
        except (OSError, subprocess.TimeoutExpired):
            return error.faults
        if trial.returncode == 0:
            return error.faults if os.strerror(errno.EMFILE) in str(error) else []  # which a later reload gets past
        printed = re.findall(r"^(.+?):(\d+): (.*)", trial.stderr, re.MULTILINE)
        found = [Fault(str(folder / path), int(line), message) for path, line, message in printed]
        found = [fault for fault in found if os.path.exists(fault.path) and "Warning: " not in fault.message]
        is_same = {fault[:2] for fault in found} <= {fault[:2] for fault in error.faults}
        return error.faults if is_same else found  # if they differ, ours came only from importing twice

    def _stop_for_restart(self, server: Server, error: BuildError) -> None:
        logger.warning("The app loads only in a new process, so melee restarts once running work has ended.\n%s", error)
        server.finish_background_work()
        self._listeners = [os.dup(listener.fileno()) for listener in server.listeners]
        server.shutdown.is_restart, self._retry_at = True, math.inf
        self.stop_server()
        while not server.is_stopped:  # a save from here on is for the new process
            time.sleep(0.01)

    def restart(self) -> None:
        """Replaces this process with the command that started it."""
        for descriptor in self._listeners:
            os.set_inheritable(descriptor, True)
        os.chdir(self._module.folder)
        environment = self._environment | {INHERITED_SOCKETS: " ".join(map(str, self._listeners))}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment | self.drafts.environment())

    def _import(self) -> tuple[App, Program]:
        warning = f"{self._module.path.name} is still being imported. If it never ends, restart the server."
        stuck = threading.Timer(5, logger.warning, [warning])
        stuck.start()
        try:
            return self.load()
        finally:
            stuck.cancel()

    def load(self) -> tuple[App, Program]:
        return self._module.load(follow=self.code.follow, sift=self.drafts.sift)

    def report(self, gateway: Gateway, error: Exception) -> None:
        gateway.fault = as_build_error(error, self._module.path)
        for each in gateway.fault.faults:  # the mend may be in a file elsewhere, or be a new package
            self.code.follow(self.root if "ModuleNotFoundError" in each.message else each.path)
        if isinstance(error, Outage | OSError | RuntimeError) or os.strerror(errno.EMFILE) in str(error):
            self._retry_at = time.monotonic() + backoff(1)  # the fault is the machine's, and no save need follow
            logger.error("The app could not be reloaded, which is tried again in %g s.\n%s", backoff(1), gateway.fault)
        else:
            logger.error("The app does not build, so its timers wait for the next good save.\n%s", gateway.fault)


# ==== src/melee/_cli/plugin.py ========================================================================================
# The hooks and fixtures that melee gives pytest.
#
# The fixtures are made only when pytest loads melee as a plugin, so melee never imports pytest.


def _nearest_app_folder(start: Path, top: Path) -> Path | None:
    """The first folder with an app.py, from `start` up to the one above pytest's root."""
    folders = [folder for folder in (start, *start.parents) if folder.is_relative_to(top) or folder == top.parent]
    return next((folder for folder in folders if (folder / "app.py").is_file()), None)


def _project_app(start: Path, top: Path) -> App:
    """The app that MELEE_APP names, or else that of the nearest app.py above a test."""
    if os.environ.get("MELEE_APP"):
        return AppModule(top).imported_app()
    if (root := _nearest_app_folder(start, top)) is None:
        raise Error(f"There is no app.py above {start}. Define a `melee_app` fixture that returns your App.")
    return AppModule(root).imported_app()


def pytest_addoption(parser: Any) -> None:
    """Gives pytest the options that choose seeds."""
    add = parser.getgroup("melee").addoption
    add("--melee-seeds", type=int, metavar="N", help="run each test that uses the sandbox under the seeds 1 to N")
    add("--melee-seed", type=int, metavar="K", help="run each test that uses the sandbox under this one seed")


def pytest_generate_tests(metafunc: Any) -> None:
    """Makes one test of each that uses the sandbox, for each seed that was asked for."""
    count, one = metafunc.config.getoption("melee_seeds", None), metafunc.config.getoption("melee_seed", None)
    seeds = [one] if one is not None else range(1, (count or 0) + 1)
    marks = metafunc.definition.iter_markers("parametrize")
    has_its_own = any("melee_seed" in str(mark.args[:1] or mark.kwargs.get("argnames")) for mark in marks)
    if seeds and "melee_seed" in metafunc.fixturenames and not has_its_own:
        metafunc.parametrize("melee_seed", seeds, ids=lambda seed: f"seed{seed}")


def pytest_runtest_makereport(item: Any, call: Any) -> None:
    """Adds to a failure under a seed the liberties that the sandbox took."""
    for value in (getattr(item, "funcargs", None) or {}).values():
        if call.excinfo and isinstance(value, Sandbox):
            value._explain(call.excinfo.value)


def pytest_configure(config: Any) -> None:
    """Gives pytest the fixtures `sandbox`, `melee_app` and `melee_seed`."""
    pytest, top = sys.modules["pytest"], Path(config.rootpath)

    def melee_app(request: Any) -> Any:
        """The app that `sandbox` runs: that of app.py, unless you define this fixture yourself."""
        with contextlib.suppress(pytest.FixtureLookupError):  # a conftest's own may be registered before ours
            return request.getfixturevalue("melee_app")
        return _project_app(request.path, top)

    def melee_seed() -> int | None:
        """The seed that --melee-seeds or --melee-seed has chosen for this run of the test, or None."""
        return None

    def sandbox(melee_app: App, melee_seed: int | None) -> Iterator[Sandbox]:
        """The app on temporary data, with a stopped clock."""
        with melee_app.sandbox(seed=melee_seed) as box:
            yield box

    for namespace in our_globals():
        namespace["__tracebackhide__"] = True  # so that a failure's report shows the user's frames alone
    here = config.invocation_params.dir
    tests = Path(os.path.commonpath([os.path.abspath(here / arg.partition("::")[0]) for arg in config.args] or [here]))
    root = _nearest_app_folder(tests if tests.is_relative_to(top) else top, top)
    if root and (root != top.parent or top.name == "tests"):  # another project's folder must stay off the path
        sys.path.insert(0, str(root))  # so that tests can import it
    if not config.pluginmanager.has_plugin("melee-fixtures"):
        fixtures = types.ModuleType("melee-fixtures")
        vars(fixtures).update({each.__name__: pytest.fixture(each) for each in (melee_app, melee_seed, sandbox)})
        config.pluginmanager.register(fixtures, "melee-fixtures")


# ==== src/melee/_cli/printing.py ======================================================================================
# The text that the commands print and ask. Users' text cannot steer the terminal.


def print_safely(text: str, file: TextIO) -> None:
    print("\n".join(map(printable, text.split("\n"))), file=file, flush=True)


def table_text(rows: list[AnyDict], if_empty: str) -> str:
    def cell(column: str, value: Any) -> str:
        if isinstance(value, float) and (column.endswith("_at") or column == "at") and value > 10**8:
            with contextlib.suppress(OverflowError, ValueError, OSError):
                return time_text(value)
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return "-" if value is None else printable(text)

    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([cell(column, row.get(column)) for column in columns] for row in rows)]
    widths = [min(60, max(len(line[index]) for line in lines)) for index in range(len(columns))]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines) if rows else if_empty


def brief_row(row: AnyDict) -> AnyDict:
    """A row with only the last line of its cause, which is all that a table has room for."""
    return row | ({"cause": row["cause"].rpartition("\n")[2]} if row.get("cause") else {})


def failures_text(failures: Iterable[AnyDict]) -> str:
    text = ""
    for each in failures:
        facts = ["/".join(filter(None, [each["class"], each["id"]]))]  # app.db has no id
        facts += [f"on {describe_on(each['on'])}", relative_time(now(), each["since"])] if "since" in each else []
        facts += [f"on {each['on']}"] if isinstance(each.get("on"), str) else []
        facts += [f"with {', '.join(each['waiting'])} waiting"] if each.get("waiting") else []
        text += f"\n\n{printable(', '.join(facts))}\n  " + each["cause"].replace("\n", "\n  ")
    return text


def is_confirmed(question: str) -> bool:
    if not sys.stdin.isatty():
        return False
    print(f"{question} [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


# ==== src/melee/_cli/signals.py =======================================================================================
# The commands' signal handlers.
#
# Only a command handles signals, since an embedded app's process is not ours.


class _Signals:
    """The commands' signal handlers, which a forked child must not keep: its parent could not end it."""

    def __init__(self) -> None:
        self._ours: dict[int, Any] = {}
        self._forking = threading.local()

    def handle(self, handler: Any, *numbers: int) -> None:
        if not self._ours:
            os.register_at_fork(before=self._block, after_in_parent=self._unblock, after_in_child=self._drop)
        for number in numbers:
            self._ours[number] = handler
            signal.signal(number, handler)

    @contextlib.contextmanager
    def noting_interrupt(self) -> Iterator[list[int]]:
        """Notes the first Ctrl-C, so that the block can end in good order. A second one is raised."""
        noted: list[int] = []

        def note(number: int, frame: object) -> None:
            noted.append(number)
            self.handle(signal.default_int_handler, signal.SIGINT)

        self.handle(note, signal.SIGINT)
        try:
            yield noted
        finally:
            self.handle(signal.default_int_handler, signal.SIGINT)

    def _block(self) -> None:
        """A signal that reached the child before its handlers were dropped would be lost."""
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._ours)

    def _unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def _drop(self) -> None:
        for number, handler in self._ours.items():
            if signal.getsignal(number) is handler:
                signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        self._unblock()


signal_handlers = _Signals()


# ==== src/melee/_cli/starter_app.py ===================================================================================
# The app that `melee new` writes. Its files are in starter/.

NEW_APP = {
    "app.py": '''\
from melee import App, Durable

app = App()


class Guestbook(Durable):
    """Counts the time that passes, and keeps what visitors write."""

    def setup(self) -> None:
        self.timer(every=10)

    def on_timer(self) -> None:
        self.storage.put("ticks", self.storage.get("ticks", 0) + 1)

    def sign(self, params: dict[str, str]) -> None:
        self.storage.run("INSERT INTO notes (text) VALUES (?)", params.get("text", ""))

    def page(self) -> dict[str, object]:
        notes = self.storage.query("SELECT text FROM notes ORDER BY id DESC")
        return {"ticks": self.storage.get("ticks", 0), "notes": notes}


app.get("/", to=Guestbook.page, view="guestbook", id="main", create=True, live=True)
app.post("/sign", to=Guestbook.sign, redirect="/", id="main", create=True)
''',
    "db/objects/guestbook/001_notes.sql": """\
CREATE TABLE notes (id INTEGER PRIMARY KEY, text TEXT NOT NULL);
""",
    "views/guestbook.html": """\
{# locals: ticks, notes #}
<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Guestbook</title>
<body style="font: 1.2rem/1.5 system-ui; max-width: 30rem; margin: 3rem auto; padding: 0 1rem">
  <h1>Guestbook</h1>
  <p data-live>The timer has fired {{ ticks }} times.</p>
  <form method="post" action="/sign"><input name="text" aria-label="Note" required> <button>Sign</button></form>
  <ul data-live>{% for note in notes %}<li>{{ note.text }}</li>{% endfor %}</ul>
</body>
</html>
""",
    "conftest.py": """\
pytest_plugins = ["melee"]
""",
    "tests/test_guestbook.py": """\
from app import Guestbook


def test_the_timer_fires_every_ten_seconds(sandbox):
    book = Guestbook.get("main")
    assert book.page()["ticks"] == 0
    sandbox.advance(60)
    assert book.page()["ticks"] == 6


def test_a_note_shows_on_the_page(sandbox):
    sandbox.client.post("/sign", data={"text": "Hello"})
    assert "Hello" in sandbox.client.get("/").text
""",
}


# ==== src/melee/_cli/commands.py ======================================================================================
# What each command does and prints.
#
# Most commands are one operator's call, sent to the folder's owner if it has one.

SERVERS = ("dev", "serve", "worker")


class Commands:
    """Each public method is a command. Its docstring is its help, and its parameters are its arguments."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._out = options, sys.stdout
        data = options.data or os.environ.get("MELEE_DATA")
        self._data = os.path.abspath(data) if data else None  # the app may change the working folder
        self._cleanup, self._pid = contextlib.ExitStack(), os.getpid()
        self._successor: Callable[[], None] | None = None  # what replaces this process as it exits
        atexit.register(self._hand_over)
        self._is_deployed = options.command in ("serve", "worker")
        self._console = Console(sys.stdout if options.command in SERVERS else sys.stderr, is_log=self._is_deployed)
        self._cleanup.callback(self._console.flush)
        self._cwd = Path.cwd()
        if not self._is_deployed:
            self._console.take_records()

    @functools.cached_property
    def _module(self) -> AppModule:
        return AppModule(self._cwd, self._options.app)

    def _usual_folder(self) -> Folder:
        """The data folder, unless the app itself names another."""
        return Folder(self._data or self._module.home / ".melee")

    def _find_data(self, *, looking: bool) -> tuple[Folder, Program]:
        """The data folder, and the code if nobody owns that. For `looking` at data, a broken app is no obstacle."""
        folder = self._usual_folder()
        if not folder.owner():
            try:
                app, program = self._module.load(web=False)
                return app._folder(self._data), program
            except Error:
                if not looking or not folder.has_data():
                    raise
        return folder, blank_program()

    def _folder(self) -> Folder:
        return Folder(self._data) if self._data else self._find_data(looking=True)[0]

    def _operator(self, *, looking: bool = False) -> Operator:
        folder, program = self._find_data(looking=looking)
        if looking and not folder.has_data():
            self._warn_of_no_data()
            folder = Folder(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="melee-")), durable=False)
        return self._reach(folder, program, looking)

    def _warn_of_no_data(self) -> None:
        """A folder that was named and has no data may be a typing error."""
        if self._data and self._options.command in ("status", "check"):  # a monitor or a deploy must not pass on it
            raise Error(f"There is no data in {self._data} yet. Is that the right folder?")
        if self._data:
            print_safely(f"There is no data in {self._data} yet.", sys.stderr)

    def _reach(self, folder: Folder, program: Program | None = None, looking: bool = True) -> Operator:
        register_host(host := self._host(folder, program or blank_program(), looking))
        self._cleanup.callback(host.close)
        # With no server, nothing has been looking at the files in the background.
        if isinstance(host, Owner) and self._options.command == "status":
            host.survey.look()
        elif isinstance(host, Owner) and self._options.command == "objects":
            host.survey.look(FILES_AT_ONCE)
        return Operator(lambda: host)

    def _host(self, folder: Folder, program: Program, looking: bool) -> Owner | Remote:
        """The folder's owner, or else a worker of our own, whose agenda nobody drives."""
        deadline = time.monotonic() + 30
        while "port" not in (folder.owner() or {}):
            if program.blank and not looking and not folder.owner():  # the owner that we saw has gone
                program = self._module.load(web=False)[1]
            try:
                if program.blank and not looking:
                    raise Owned(f"{folder.path} is owned by another process, which does not answer.")
                role = "a melee command"
                return Owner.start(folder, program, role, timeout=0, install=not looking, may_be_ahead=True)
            except Owned:  # by a server that is starting, or by another command
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)
        return Remote(folder, program)

    def _report(self, result: Any, text: str, *, ok: bool = True) -> int:
        print_safely(json.dumps(result, indent=2) if self._options.json else text, self._out)
        return 0 if ok else 1

    def dev(self) -> int:
        """Serve the app with reloading, error pages and the inspector (the default)."""
        return self._serve("dev")

    def serve(self) -> int:
        """Serve the app, with no reloading, error pages or inspector."""
        return self._serve("serve")

    def worker(self) -> int:
        """Host the objects and timers for other processes, which use app.connect()."""
        return self._serve("worker")

    def _serve(self, mode: Any) -> int:
        options, console = self._options, self._console
        gc.disable()  # which would look through Trio again and again as that is imported
        import_late("trio")
        gc.freeze()
        gc.enable()
        reloader = Reloader(self._module, self._data) if mode == "dev" else None

        def start(folder: Folder, program: Program) -> Server:
            if self._is_deployed:
                console.take_records(unless_configured=True)
            worker = Owner.start(folder, program, f"melee {mode}", is_dev=mode == "dev")
            gateway = Gateway(worker, mode, options.allow_host)
            return Server(gateway, options.host, options.port, options.timeout, console)

        folder = self._usual_folder()
        try:
            app, program = reloader.load() if reloader else self._module.load()
            server = start(folder := app._folder(self._data), program)
        except BuildError as fault:
            if not reloader:
                raise
            server = start(folder, blank_program())
            reloader.report(server.gateway, fault)
        if reloader:
            # This is for what routes import as they run.
            self._cleanup.enter_context(Importer(self._module.root, reloader.code.follow))
        server.shutdown.grace = 0.5 if reloader else options.grace
        trio.run(self._serve_until_signalled, server, reloader)
        if server.lost:
            raise Error(server.lost)
        if reloader and server.shutdown.is_restart:
            self._successor = reloader.restart
        return 0

    async def _serve_until_signalled(self, server: Server, reloader: Reloader | None) -> None:
        stop, signals = trio.Event(), list[int]()

        def on_signal(number: int, frame: object) -> None:
            server.shutdown.is_restart = False
            if signals:  # a second signal ends the wait for running work
                server.shutdown.grace = 0
            signals.append(number)
            server.soon(stop.set)

        async with server.running():
            signal_handlers.handle(on_signal, signal.SIGINT, signal.SIGTERM)
            server.on_lost = stop.set
            self._console.say(f"melee {server.gateway.mode} is listening on {server.url}", 1)
            if reloader:
                self._console.say(f"The inspector is at {server.url}/_melee")
                if server.worker.clock.ahead:
                    self._console.say(clock_text(server.worker.now(), server.worker.clock.ahead), 33)
                reloader.stop_server = functools.partial(server.soon, stop.set)
                threading.Thread(target=reloader.watch, args=(server,), name="melee reloader", daemon=True).start()
            gc.freeze()  # the collector need not look at the libraries again
            with contextlib.suppress(AttributeError):  # compiling melee has left free memory, which glibc keeps
                ctypes.CDLL(None).malloc_trim(0)
            await stop.wait()
        # A second Ctrl-C is ignored during the exit, except before a restart, whose process would go on ignoring it.
        signal_handlers.handle(
            signal.SIG_DFL if server.shutdown.is_restart else signal.SIG_IGN, signal.SIGINT, signal.SIGTERM
        )

    def _hand_over(self) -> None:
        """The last thing that the process does, after the app's own exit handlers."""
        if self._successor and os.getpid() == self._pid:
            self._successor()

    def new(self, dir: str) -> int:
        """Write a small working app into DIR. Nothing is overwritten."""
        files, copied = dict(NEW_APP), MELEE_MODULE == "__main__" and "-packages" not in OUR_PATH
        if copied and Path(dir, "melee.py").resolve() != Path(OUR_PATH).resolve():
            files["melee.py"] = Path(OUR_PATH).read_text("utf-8")
        paths = [Path(dir, name) for name in files]
        paths += [folder for path in paths for folder in path.parents if not folder.is_dir()]
        if taken := [path for path in paths if os.path.lexists(path)]:
            raise Error(f"{taken[0]} already exists, so nothing was written. Choose another folder.")
        for name, text in files.items():
            Path(dir, name).parent.mkdir(parents=True, exist_ok=True)
            Path(dir, name).write_text(text, "utf-8")
        start = f"cd {shlex.quote(dir)} && {'python melee.py' if copied else 'melee dev'}"
        return self._report({"files": list(files)}, f"Made an app in {dir}. Start it with: {start}")

    def build(self) -> int:
        """Report every fault in the app, and write the callable methods to objects.pyi."""
        app, program = self._module.load()
        folder = app._folder(self._data)
        folder.prepare()
        write_stubs(folder, program)
        result = {
            "classes": list(program.classes),
            "routes": len(program.app.routes),
            "views": len(program.views.sources),
        }
        return self._report(result, f"No faults. Classes: {', '.join(program.classes) or 'none'}.")

    def reset(self, cls: str | None = None, *, yes: bool = False) -> int:
        """Delete the objects of one class, or all objects and app.db. --yes skips the question."""
        operator = self._operator(looking=True)
        self._refuse_unknown(operator, cls)
        what = f"every {cls} object" if cls else "every object and app.db"
        if not yes and not is_confirmed(f"Delete {what}?"):
            raise Error(f"Nothing was deleted. To delete {what}, add --yes.")
        result = operator.reset(cls)
        return self._report(result, f"Deleted {what}. Objects: {result['deleted']:,}.")

    def backup(self, dir: str | None = None) -> int:
        """Copy all the data as of one moment, while any server goes on. Without DIR it goes under backups/."""
        path, folder = None if dir is None else absolute_path(dir), self._folder()
        if not folder.has_data():
            raise Error(f"There is no data in {folder.path} yet, so there is nothing to back up.")
        try:
            # Opening a folder of format 1 would upgrade it, and this backup may be the way back to the earlier melee.
            result = (
                self._copy_as_it_is(folder, path) if folder.check_format() == 1 else self._reach(folder).backup(path)
            )
        except LostStore as lost:
            result = self._copy_as_it_is(folder, path) | {"damage": [str(lost)]}
        if damage := result.get("damage"):
            text = f"Backed up to {result['path']}, but the backup is not whole, since the data is not:\n  "
            return self._report(result, text + damage_text(damage), ok=False)
        return self._report(result, f"Backed up to {result['path']}")

    @staticmethod
    def _copy_as_it_is(folder: Folder, path: str | None) -> AnyDict:
        with claiming(folder, "melee backup"):
            return {"path": BackupFolder(folder).make(path, functools.partial(copy_data, folder, sync=True))}

    def restore(self, dir: str, *, yes: bool = False, damaged: bool = False) -> int:
        """Put a backup back, and keep what it replaces as a backup. --damaged takes one that is not whole."""
        return self._put_back(absolute_path(dir), f"Replace the data with the backup {dir}", yes, damaged)

    def rewind(self, *, yes: bool = False, keep_data: bool = False, damaged: bool = False) -> int:
        """Go back to the real time, and to the data as it was before `melee advance`, unless it is to --keep-data."""
        if keep_data:
            result = self._operator(looking=True).rewind(keep_data=True)
            return self._report(result, "Back at the real time, with the data as it is.")
        what = "Go back to the real time, and to the data as it was before the clock moved"
        return self._put_back(None, what, yes, damaged)

    def _put_back(self, source: str | None, what: str, yes: bool, damaged: bool) -> int:
        finish_killed_restore(folder := self._folder())
        vet_backup(source or Restore(folder).rewinds_backup())  # before the question
        caution = (
            "The present data is replaced, and kept as a backup. Later receipts will be gone, "
            "so a melee.send that has been answered since is applied again if it is retried."
        )
        if not yes and not is_confirmed(f"{caution}\n{what}?"):
            raise Error(f"Nothing was changed. To go ahead, add --yes.\n{caution}")
        if "port" in (folder.owner() or {}):
            operator = self._reach(folder)
            options = {"damaged": True} if damaged else {}  # a server of an earlier melee takes no such option
            result = operator.restore(source, **options) if source else operator.rewind(**options)
        else:  # with no worker, since the store that is being replaced may be lost
            with claiming(folder, "melee restore"):
                result = Restore(folder).run(source, damaged=damaged)
        text = f"Restored {source}." if source else "Back at the real time, with the data as it was."
        return self._report(result, text + f" What it replaced is kept in {result['kept']}" * bool(result["kept"]))

    def advance(self, when: str) -> int:
        """Move the clock of a running `melee dev`: by 90s, 10m, 3h, 2d or 1w, to an ISO time, or to what is `next`."""
        if "port" not in ((folder := self._folder()).owner() or {}):
            raise Error("Only a running `melee dev` can move its clock. Start that first, in another terminal.")
        operator, totals = self._reach(folder), {"firings": 0, "operations": 0}
        start, stretch = operator._clock()["now"], cast(AnyDict, {"when": when})
        # It goes in short stretches, so that it can show its progress, and ends soon after a Ctrl-C.
        with progress_line("Advancing") as show, signal_handlers.noting_interrupt() as interrupts:
            while True:
                result = operator._advance_a_stretch(**stretch)
                totals = {name: count + result[name] for name, count in totals.items()}
                if result["done"] or interrupts:
                    break
                show(min(1, (result["now"] - start) / max(1e-6, result["to"] - start)))
                # A span goes on by what is left of it, so that it adds to any other advance that comes in between.
                is_span = span_of(when) is not None
                stretch = {"when": max(0.0, result["to"] - result["now"])} if is_span else {"to": result["to"]}
        ran = f"Timers fired: {totals['firings']:,}. Operations, which really ran: {totals['operations']:,}."
        stopped = "" if result["done"] else "Stopped on the way. "
        self._report(result | totals, f"{stopped}{ran}\n{clock_text(result['now'], result['ahead'])}")
        return 0 if result["done"] else 130

    @staticmethod
    def _refuse_unknown(operator: Operator, cls: str | None) -> None:
        if cls is not None and not operator.objects(cls, limit=1) and cls not in (known := operator._classes()):
            raise Error(f"There is no class {cls}. The classes are: {', '.join(known) or 'none'}.")

    def objects(
        self,
        cls: str | None = None,
        id: str | None = None,
        key: str | None = None,
        *,
        destroy: bool = False,
        fire: bool = False,
    ) -> int:
        """List the objects, oldest first. Given one, --destroy deletes it, and --fire fires its next timer or KEY."""
        if destroy or fire or key is not None:
            if cls is None or id is None or destroy == fire or (destroy and key is not None):
                example = "melee objects CLASS ID --fire [KEY]"
                raise Error(f"Use either --destroy or --fire, with a class and an id: {example}.")
            if destroy:
                return self._report(self._operator().destroy(cls, id), f"Destroyed {cls}/{id}.")
            return self._fire(cls, id, key)
        operator = self._operator(looking=True)
        if not (rows := operator.objects(cls, id)):
            self._refuse_unknown(operator, cls)
        if self._options.json:
            return self._report(rows, "")
        columns = ["class", "id", "created_at", "last_call_at", "timer_at", "message_at", "status", "path"]
        columns = [column for column in columns if any(column in row for row in rows) and (column != "path" or id)]
        brief = [{column: row.get(column) for column in columns} for row in rows]
        listed = {(row["class"], row["id"]) for row in rows if row["status"] != "ok"}
        stuck = [row for row in operator.objects(cls, id, only="failing") if (row["class"], row["id"]) not in listed]
        trouble = f"\n\nMessages are stuck at {len(stuck):,}:{failures_text(stuck[:10])}" if stuck else ""
        if id is not None and not rows:
            raise NotFound(f"There is no {cls}/{id}.{trouble}")
        return self._report(rows, table_text(brief, "No objects yet.") + trouble)

    def _fire(self, cls: str, id: str, key: str | None) -> int:
        logger.addFilter(lambda record: not record.getMessage().startswith("timer "))  # the report says it
        fired = self._operator()._fire_timer(cls, id, key)
        method, cause = fired["method"], fired["cause"]
        which = "set" if key is None else f"under the key {key!r}"
        text = f"timer {cls}/{id} -> {method}" if method else f"{cls}/{id} has no timer {which}."
        result = {"fired": bool(method), "cause": cause}
        return self._report(result, f"{text}\n{cause or ''}".strip(), ok=bool(method) and not cause)

    def call(self, cls: str, id: str, method: str, *json_: str) -> int:
        """Call a method, and print its result. Each argument is JSON, so text needs quotes: '"like this"'."""
        args = [parse_json(text, f"The argument {text[:40]} (text needs quotes, as in '\"text\"')") for text in json_]
        result = self._operator().call(cls, id, method, args)
        return self._report(result, json.dumps(result, indent=2, ensure_ascii=False))

    def sql(self, cls: str, id: str, sql: str, *, write: bool = False) -> int:
        """Run SQL on one object's database. It only reads, unless --write makes it a step of that object."""
        rows = self._operator(looking=not write).sql(cls, id, sql, write=write)
        return self._report(rows, table_text(rows, "Done." if write else "No rows."))

    def status(self) -> int:
        """Say how the app is doing, and exit with 1 if anything is in trouble."""
        found = self._operator(looking=True).status()
        lines = [
            f"objects: {found['objects']:,} ({found['failing']:,} failing, {found['suspended']:,} suspended)",
            f"oldest due work: {span_text(found['late']) + ' late' if found['late'] else 'none'}",
            f"stuck deliveries: {found['stuck']:,}",
            *(f"consumer {each['name']}: {each['unread']:,} unread, {each['status']}" for each in found["consumers"]),
            f"data: {found['bytes'] / 10**6:,.1f} MB",
        ]
        if found.get("backups"):
            lines.append(f"backups: {found['backups']:,}, of {found['backup_bytes'] / 10**6:,.1f} MB")
        lines += found["trouble"] or ["All is well."]
        return self._report(found, "\n".join(lines), ok=not found["trouble"])

    def suspended(self, cls: str | None = None) -> int:
        """List the suspended objects, the longest suspended first."""
        self._refuse_unknown(operator := self._operator(looking=True), cls)
        found = operator.suspended(cls)
        return self._report(found, f"{len(found)} suspended.{failures_text(found)}")

    def inspect(self, cls: str, id: str) -> int:
        """Show what is stored of one object, without loading it."""
        stored = self._operator(looking=True).inspect(cls, id, limit=None if self._options.json else 50)
        if stored is None:
            return self._report(None, f"There is no {cls}/{id}.", ok=False)
        text = table_text([{"object": f"{cls}/{id}", "timer_at": stored["timer_at"], "path": stored["path"]}], "")
        values = [{"key": key, "value": value} for key, value in stored["state"]["values"].items()]
        tables = {f"Table {name}": rows for name, rows in stored["state"]["tables"].items()}
        timers = [brief_row(each) | {"every": each["every"] and span_text(each["every"])} for each in stored["timers"]]
        coming = {"Timers": timers, "Mailbox": stored["mailbox"], "Work": stored["work"]}
        for title, rows in {"Values": values, **tables, **coming}.items():
            text += f"\n\n{title}{' (the first 50; --json gives all)' * (len(rows) == 50)}:\n{table_text(rows, 'none')}"
        return self._report(stored, text + failures_text(filter(None, [stored["suspension"]])))

    def resume(self, cls: str, id: str) -> int:
        """Activate a suspended object again. The message that it died on is handled next."""
        return self._answer(self._operator().resume(cls, id))

    def discard(self, cls: str, id: str) -> int:
        """Drop the inbound message that an object died on, and activate it again."""
        return self._answer(self._operator().discard(cls, id))

    def _answer(self, result: AnyDict) -> int:
        text = f"{result['answer']}\n{result['cause'] or ''}".strip()
        return self._report(result, text, ok=ANSWER_STATUS[result["answer"]] == 200)

    def check(self, cls: str | None = None, *, limit: int = 10) -> int:
        """Try the code on disk on a copy of each stored object. --limit is how many failures to show."""
        app, program = self._module.load()
        check, folder = Check(program), app._folder(self._data)
        if not folder.has_data():
            self._warn_of_no_data()
        report = check.run(folder.path, cls, limit, with_progress)
        if check.damaged and not needs_upgrade(folder):
            with contextlib.suppress(Error):  # the report matters more
                self._reach(folder)._confirm_damage(check.damaged)
        lines = [f"{kind}: {each['checked']:,} checked, {each['failing']:,} failing" for kind, each in report.items()]
        if cls is None and check.orphans:
            lines.append(f"Not in the code, so their objects would be orphaned: {', '.join(sorted(check.orphans))}.")
        text = "\n".join(lines) + failures_text(each for tally in report.values() for each in tally["failed"])
        return self._report(report, text, ok=not any(tally["failing"] for tally in report.values()))

    def reindex(self, cls: str | None = None, *, from_files: bool = False) -> int:
        """Store each projection again. --from-files first rebuilds the store around the objects' files as they are."""
        result = self._rebuild_from_files() if from_files else {}
        operator = self._operator()
        shares = [operator.reindex(cls, part=part, parts=20) for part in with_progress(list(range(20)))]
        count = sum(share["reindexed"] for share in shares)
        failed = [each for share in shares for each in share["failed"]]
        text = f"Objects reindexed: {count:,}. Failed: {len(failed):,}.{failures_text(failed[:10])}"
        if from_files:
            kept = f"The old store is kept as {result['old_store']}. " if result["old_store"] else ""
            lost = "".join(f"\n  {line}" for line in result["lost"]) or " nothing."
            text = f"{kept}Files taken as they are: {result['taken']:,}. Lost:{lost}\n{text}"
        return self._report({"reindexed": count, "failed": failed} | result, text, ok=not failed)

    def _rebuild_from_files(self) -> AnyDict:
        folder = self._module.load(web=False)[0]._folder(self._data)
        with claiming(folder, "melee reindex --from-files"):
            return rebuild_store(folder)

    def expire(self) -> int:
        """Delete the stored replies that are past their time."""
        result = self._operator().expire()
        return self._report(result, f"Replies expired: {result['expired']:,}.")

    def prune(self) -> int:
        """Drop the log's entries that every consumer has read."""
        result = self._operator().prune()
        return self._report(result, f"Entries pruned: {result['pruned']:,}.")

    def consumers(self) -> int:
        """List the log's consumers, and how far behind each is."""
        found = self._operator(looking=True).consumers()
        return self._report(found, table_text(list(map(brief_row, found)), "No consumers."))

    def forget(self, name: str) -> int:
        """Forget a consumer that is gone from the code, so that it no longer holds back pruning."""
        result = self._operator().forget(name)
        text = f"Forgot {name}." if result["forgotten"] else f"There is no consumer {name}. See `melee consumers`."
        return self._report(result, text, ok=result["forgotten"])


# ==== src/melee/_cli/main.py ==========================================================================================
# Makes the parser from the commands' own signatures, and turns how a command ends into its exit status.

_COMMANDS = {name: method for name, method in vars(Commands).items() if not name.startswith("_")}
_AS_TEXT = "\0"  # marks an argument that only looks like an option; no real argument can hold it


def _seconds_option(text: str, *, may_be_zero: bool = False) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or not (float(text) or may_be_zero):
        raise argparse.ArgumentTypeError(f"it takes a {'positive ' * (not may_be_zero)}number of seconds")
    return float(text)


def _add_argument(command: argparse.ArgumentParser, parameter: inspect.Parameter) -> None:
    name, default = parameter.name, parameter.default
    if default is False:
        command.add_argument(f"--{name.replace('_', '-')}", action="store_true")
    elif parameter.kind == parameter.KEYWORD_ONLY:
        command.add_argument(f"--{name}", type=int, default=default, metavar="N")
    else:
        count: Any = "*" if parameter.kind == parameter.VAR_POSITIONAL else "?" if default is None else None
        metavar = "CLASS" if name == "cls" else name.strip("_").upper()
        command.add_argument(name, metavar=metavar, nargs=count, type=lambda text: text.removeprefix(_AS_TEXT))


def _parser(first_word: str) -> argparse.ArgumentParser:
    """It knows only the command that is named, if one is, since adding them all takes several milliseconds."""
    parser = argparse.ArgumentParser(
        prog="melee", description="Durable objects and their development server. Run it in an app's folder."
    )
    parser.add_argument("--version", action="version", version=f"melee {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in [first_word] if first_word in _COMMANDS else _COMMANDS:
        method = _COMMANDS[name]
        command = commands.add_parser(name, help=method.__doc__, description=method.__doc__, allow_abbrev=False)
        add = command.add_argument
        for parameter in signature_after_self(method).parameters.values():
            _add_argument(command, parameter)
        add("--data", metavar="DIR", help="the data folder (default: $MELEE_DATA, or .melee)")
        add("--app", metavar="MODULE:NAME", help="where the app is (default: $MELEE_APP, or app.py)")
        if name in ("serve", "worker"):
            seconds = functools.partial(_seconds_option, may_be_zero=True)
            add("--grace", type=seconds, metavar="S", help="seconds that a stop waits for running work (default: 8)")
        if name in SERVERS:
            add("--host", default="127.0.0.1", metavar="H", help="the address to listen on (default: 127.0.0.1)")
            add("--port", type=int, default=4567, help="0 picks a free port (default: 4567)")
            add("--timeout", type=_seconds_option, metavar="S", help="seconds until a 504 (default: 30)")
            add("--allow-host", action="append", default=[], metavar="H", help="also answer to this host name")
        else:
            add("--json", action="store_true", help="print the result as JSON")
    return parser


def _arrange(words: list[str]) -> list[str]:
    """Puts the command first, `dev` if there is none, then the options, then the rest, which may start with -."""
    options, rest, remaining = list[str](), list[str](), iter(words)
    for word in remaining:
        if word == "--":
            rest += remaining
        elif word in ("--data", "--app", "--host", "--port", "--timeout", "--grace", "--allow-host", "--limit"):
            options.append(f"{word}={value}" if (value := next(remaining, None)) is not None else word)
        else:
            (options if re.fullmatch(r"(?s)-h|--[a-z][a-z-]*(=.*)?", word) else rest).append(word)
    if rest[:1] == ["help"]:
        return [*rest[1:2], "--help"]
    if not rest:
        return options if {"-h", "--help", "--version"} & set(options) else ["dev", *options]
    return [rest[0], *options, *(_AS_TEXT * word.startswith("-") + word for word in rest[1:])]


def _tune_process() -> None:
    """Tunes the whole process. Only a command does this, since an embedded app's process is not ours."""
    gc.freeze()  # what has been imported is no garbage, so the collector need not look through it, even at the exit
    signal_handlers.handle(signal.default_int_handler, signal.SIGTERM)
    # Beside a method that computes, a request waits this long for the GIL after each of its system calls.
    sys.setswitchinterval(0.0005)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    if sys.platform == "linux":  # or each thread keeps, for itself, the memory that it has freed
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).mallopt(-8, 1)  # M_ARENA_MAX
    if not apsw.connections():
        apsw.shutdown()
        apsw.config(apsw.SQLITE_CONFIG_LOOKASIDE, 0, 0)  # SQLite's pool is most of an idle object's memory
        apsw.initialize()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (2**15, 10_240):  # macOS may refuse the first
        with contextlib.suppress(ValueError, OSError):
            wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            return resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def run_command_line() -> int:
    words = _arrange(sys.argv[1:])
    options = _parser(words[0]).parse_args(words)
    _tune_process()
    commands, args, named = Commands(options), list[Any](), {}
    for parameter in signature_after_self(_COMMANDS[options.command]).parameters.values():
        value = getattr(options, parameter.name)
        if parameter.kind == parameter.KEYWORD_ONLY:
            named[parameter.name] = value
        else:
            args += value if parameter.kind == parameter.VAR_POSITIONAL else [value]
    serving = options.command in SERVERS
    try:
        # What the app prints must stay out of a command's result.
        with commands._cleanup, contextlib.redirect_stdout(sys.stdout if serving else sys.stderr):
            code = int(_COMMANDS[options.command](commands, *args, **named))
    except KeyboardInterrupt:
        code = 0 if serving else 130
    except BrokenPipeError:  # as with `melee objects | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        code = 1
    except (Error, OSError) as error:
        prefix = "Rejected: " if isinstance(error, Reject) else ""
        print_safely(error.traceback if isinstance(error, RemoteError) else f"{prefix}{error}", sys.stderr)
        code = 1

    def leave_now() -> None:
        commands._hand_over()
        os._exit(code)

    last_resort = threading.Timer(1, leave_now)  # Python would wait for any thread that the app left running
    last_resort.daemon = True
    last_resort.start()
    return code


# ==== src/melee/__init__.py ===========================================================================================
# The public names.

__all__ = [
    "FOREVER",
    "UNKNOWN",
    "Accepted",
    "App",
    "BuildError",
    "Client",
    "Defect",
    "Destroyed",
    "Durable",
    "Entry",
    "Error",
    "Firing",
    "NotFound",
    "Operator",
    "Reject",
    "Rejected",
    "RemoteError",
    "Reply",
    "Request",
    "Response",
    "Sandbox",
    "Suspended",
    "Unapplied",
    "Upload",
    "attempt",
    "call",
    "halt",
    "idempotency_key",
    "join",
    "live",
    "now",
    "operation",
    "projection",
    "read",
    "redirect",
    "render",
    "send",
    "sender",
    "watch",
]

_main = run_command_line  # what the installed command calls

for _name in __all__:
    if getattr(globals()[_name], "__qualname__", None) == _name:
        globals()[_name].__module__ = MELEE_MODULE  # wherever it is written, a public class or function is melee's


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith(("__", "pytest_")))]


# ==== src/melee/__main__.py ===========================================================================================
# `python -m melee`, and `python melee.py` for the one file.

if __name__ == "__main__":
    stand_in_for_imports()
    sys.exit(run_command_line())
