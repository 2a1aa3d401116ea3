"""The system calls of Windows. Each assumption names the page of Microsoft's that it rests on.

Two things differ from POSIX throughout:

    An open file stays put.   Python and SQLite open files without FILE_SHARE_DELETE (CreateFileW), so one that is open
                              can be neither deleted nor renamed, and nor can its folder (FILE_RENAME_INFORMATION).
                              A virus scanner opens each new file for a moment, so those calls are tried again.
    Locks are mandatory.      Nobody can read bytes on which another handle has an exclusive lock (LockFileEx). So ours
                              lie where no data does.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import os
import re
import select
import struct
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn, TextIO

from .hints import T, Ts
from .lazy import ctypes, shutil, signal, socket, subprocess
from .system_interface import INHERITED_SOCKETS, LockKind, System

_IN_USE_SECONDS = 1.5  # for a file that is in use. SQLite's os_win.c waits about as long
_FILE_LOCK_AT = 2**40  # past the end of any lock file, which LockFileEx allows
_FOLDER_LOCK_AT = _FILE_LOCK_AT + 1
_SUPERVISOR = "MELEE_SUPERVISOR"  # in its child's environment: its pid, and the handles of two pipes
_MOST_AT_ONCE = 2**30  # bytes in one read or write, whose count has 32 bits
# "Naming Files, Paths, and Namespaces": these are no part of a name, or stand for a stream, or for a device.
_NO_FILE_NAME = r'(?is).*[\0-\x1f<>:"/\\|?*].*|.*[. ]|(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\..*)?|'

_NO_FLUSH_OF_FOLDER = (1, 5, 50)  # ERROR_INVALID_FUNCTION, ERROR_ACCESS_DENIED and ERROR_NOT_SUPPORTED
_ERROR_LOCK_VIOLATION = 33
_ERROR_HANDLE_EOF = 38
_DELETE = 0x10000
_GENERIC_WRITE = 0x40000000
_SHARE_ALL = 7
_OPEN_EXISTING = 3
_FILE_FLAG_BACKUP_SEMANTICS = 0x02000000
_LOCKFILE_FAIL_IMMEDIATELY = 1
_LOCKFILE_EXCLUSIVE_LOCK = 2
_TAKES_CODES = 1 | 4  # ENABLE_PROCESSED_OUTPUT and ENABLE_VIRTUAL_TERMINAL_PROCESSING
_JOB_OBJECT_EXTENDED_LIMIT_INFORMATION = 9
_JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE = 0x2000


def _patiently(work: Callable[[*Ts], T], *args: *Ts) -> T:
    """Python raises PermissionError for a file that is open elsewhere, is locked, or is about to be deleted."""
    deadline = time.monotonic() + _IN_USE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return work(*args)
        time.sleep(0.02)
    return work(*args)


if sys.platform != "win32":
    WindowsSystem = System
else:
    import msvcrt

    @functools.cache
    def _kernel32() -> ctypes.WinDLL:
        library = ctypes.WinDLL("kernel32", use_last_error=True)
        library.CreateFileW.restype = ctypes.c_ssize_t
        library.CreateJobObjectW.restype = ctypes.c_ssize_t
        return library

    def _call_kernel(function: str, handle: int, *args: object) -> None:
        if not getattr(_kernel32(), function)(ctypes.c_void_p(handle), *args):
            raise ctypes.WinError(ctypes.get_last_error())

    def _overlapped(offset: int) -> object:
        """An OVERLAPPED, which on a synchronous handle only says where a read, a write or a lock starts (ReadFile).

        Its page lists Internal and InternalHigh, the two halves of the offset with the lower first, and hEvent. Those
        that are not used must be zero.
        """
        return ctypes.create_string_buffer(struct.pack("PPQP", 0, 0, offset, 0))

    @contextlib.contextmanager
    def _opened_handle(path: str, access: int) -> Iterator[int]:
        """A handle that is in nobody's way. Only FILE_FLAG_BACKUP_SEMANTICS opens a folder (CreateFileW)."""

        def create() -> int:
            how = access, _SHARE_ALL, None, _OPEN_EXISTING, _FILE_FLAG_BACKUP_SEMANTICS, None
            handle: int = _kernel32().CreateFileW(path, *how)
            if handle == -1:
                raise ctypes.WinError(ctypes.get_last_error())
            return handle

        handle = _patiently(create)
        try:
            yield handle
        finally:
            _call_kernel("CloseHandle", handle)

    def _transfer(function: str, descriptor: int, buffer: object, size: int, offset: int) -> int:
        """ReadFile or WriteFile. Gives the number of bytes."""
        count = ctypes.c_ulong()
        handle = msvcrt.get_osfhandle(descriptor)
        try:
            _call_kernel(function, handle, buffer, min(size, _MOST_AT_ONCE), ctypes.byref(count), _overlapped(offset))
        except OSError as error:
            if error.winerror != _ERROR_HANDLE_EOF:
                raise
        return count.value

    def _share_sockets(sockets: list[socket.socket], pid: int) -> list[str]:
        """Gives sockets away to a process, which passes the result to `_shared_sockets`."""
        shares = [sock.share(pid).hex() for sock in sockets]
        for sock in sockets:
            sock.close()
        return shares

    def _shared_sockets(shares: list[str]) -> list[socket.socket]:
        return [socket.fromshare(bytes.fromhex(share)) for share in shares]

    class WindowsSystem(System):
        sqlite_vfs = "win32"
        open_files_stay_put = True
        has_fine_clocks = False  # a thread's time steps by 15.6 ms, and CPython rounds its waits down to milliseconds
        # A kill only starts a process's end (TerminateProcess), and its locks are then freed as "available system
        # resources" allow (LockFileEx). Neither page gives a time. Its pid is no guide, since it looks alive at first.
        lock_lingers_seconds = 3.0

        def open(self, path: str, flags: int = os.O_RDONLY, mode: int = 0o644) -> int:
            return _patiently(os.open, path, flags | os.O_BINARY, mode)

        def read_at(self, descriptor: int, size: int, offset: int) -> bytes:
            buffer = bytearray(size)
            return bytes(buffer[: self.read_into(descriptor, buffer, offset)])

        def read_into(self, descriptor: int, buffer: bytearray, offset: int) -> int:
            # A read past 1 GiB crosses SQLite's lock bytes, on which a checkpoint may have a lock for a moment.
            view = (ctypes.c_char * len(buffer)).from_buffer(buffer)
            return _patiently(_transfer, "ReadFile", descriptor, view, len(buffer), offset)

        def write_at(self, descriptor: int, data: bytes, offset: int) -> None:
            while data:
                written = _transfer("WriteFile", descriptor, bytes(data), len(data), offset)
                data = data[written:]
                offset += written

        def rename(self, old: str, new: str) -> None:
            """`os.replace` is MoveFileExW, which replaces a file but no folder (FILE_RENAME_INFORMATION)."""
            if os.path.isdir(new) and not os.path.samefile(old, new):
                _patiently(os.rmdir, new)
            _patiently(os.replace, old, new)

        def delete(self, path: str, *, waits: bool = True) -> None:
            if waits:
                _patiently(os.unlink, path)
            else:
                os.unlink(path)

        def is_held(self, path: str) -> bool:
            """A rename needs DELETE access (FILE_RENAME_INFORMATION).

            That is refused while any handle of the file lacks FILE_SHARE_DELETE (CreateFileW).
            """
            with contextlib.suppress(PermissionError), _opened_handle(path, _DELETE):
                return False
            return True

        def is_replaced(self, path: str, opened: os.stat_result) -> bool:
            return False  # an open file stays put

        def is_file_name(self, text: str) -> bool:
            return not re.fullmatch(_NO_FILE_NAME, text)

        def free_bytes(self, folder: str) -> int:
            return shutil.disk_usage(folder).free

        def sync(self, descriptor: int) -> None:
            """FlushFileBuffers covers all of a file, whichever handle wrote it, and also empties the drive's cache.

            It needs a handle that may write. See that page, and the normal case of NtFlushBuffersFileEx.
            """
            _call_kernel("FlushFileBuffers", msvcrt.get_osfhandle(descriptor))

        def sync_path(self, path: str, *, in_batch: bool = False) -> None:
            """NtFlushBuffersFileEx implies that a folder can be flushed. No page says that a rename is then on disk."""
            try:
                with _opened_handle(path, _GENERIC_WRITE) as handle:
                    _call_kernel("FlushFileBuffers", handle)
            except OSError as error:
                # Some file systems flush no folder, and a user may not write to C:\. SQLite flushes none on Windows.
                if error.winerror not in _NO_FLUSH_OF_FOLDER or not os.path.isdir(path):
                    raise

        def lock_file(self, descriptor: int, kind: LockKind) -> bool:
            return self.lock_bytes(descriptor, kind, _FILE_LOCK_AT, 1)

        @contextlib.contextmanager
        def locked_folder(self, folder: str, lock_file: str) -> Iterator[None]:
            descriptor = self.open(lock_file, os.O_RDWR | os.O_CREAT)
            try:
                while not self.lock_bytes(descriptor, "exclusive", _FOLDER_LOCK_AT, 1):
                    time.sleep(0.01)
                yield
            finally:
                self.lock_bytes(descriptor, "none", _FOLDER_LOCK_AT, 1)
                os.close(descriptor)

        def lock_bytes(self, descriptor: int, kind: LockKind, start: int, length: int) -> bool:
            """SQLite's os_win.c locks the same bytes as on POSIX, with LockFileEx, and so for one handle alone.

            That page says that a close frees a lock only in time, so callers drop theirs first.
            """
            handle = msvcrt.get_osfhandle(descriptor)
            if kind == "none":
                with contextlib.suppress(OSError):  # it was not locked
                    _call_kernel("UnlockFileEx", handle, 0, length, 0, _overlapped(start))
                return True
            flags = _LOCKFILE_FAIL_IMMEDIATELY | (_LOCKFILE_EXCLUSIVE_LOCK if kind == "exclusive" else 0)
            try:
                _call_kernel("LockFileEx", handle, flags, 0, length, 0, _overlapped(start))
            except OSError as error:
                if error.winerror != _ERROR_LOCK_VIOLATION:
                    raise
                return False
            return True

        @property
        def stop_signals(self) -> Sequence[int]:
            return [signal.SIGTERM, signal.SIGBREAK]

        def descriptor_limit(self) -> int:
            return 2**15  # a socket is no descriptor of the C library's, and has no limit of its own

        def steady_time(self) -> float:
            count = ctypes.c_int64()
            rate = ctypes.c_int64()
            _kernel32().QueryPerformanceCounter(ctypes.byref(count))
            _kernel32().QueryPerformanceFrequency(ctypes.byref(rate))
            return count.value / rate.value

        # There is no exec. A process that has run the app must end, to free its ports and stop its threads, and yet the
        # shell must have one to wait for. So the first process is only a supervisor, and its child does the work.
        # A socket passes between them by WSADuplicateSocketW, which needs the receiver's pid. The child has to tell its
        # own, since the python.exe of a virtual environment is a launcher.

        def allow_replacement(self) -> None:
            given = os.environ.pop(_SUPERVISOR, "")
            if not given:
                self._supervise([sys.executable, *sys.orig_argv[1:]], dict(os.environ))
            self._supervisor, *handles = map(int, given.split())
            for handle in handles:
                os.set_handle_inheritable(handle, False)
            reading, self._to_supervisor = (msvcrt.open_osfhandle(handle, os.O_NOINHERIT) for handle in handles)
            os.write(self._to_supervisor, b"%d\n" % os.getpid())
            with open(reading, "rb") as pipe:
                kept = _shared_sockets(json.load(pipe))
            os.environ[INHERITED_SOCKETS] = " ".join(str(sock.detach()) for sock in kept)

        def replace_process(
            self, command: list[str], environment: Mapping[str, str], kept: list[socket.socket]
        ) -> NoReturn:
            with open(self._to_supervisor, "w") as pipe:
                json.dump([command, dict(environment), _share_sockets(kept, self._supervisor)], pipe)
            os._exit(0)

        def _supervise(self, command: list[str], environment: dict[str, str]) -> NoReturn:
            """Ctrl-C reaches the child too, as it does all of a console ("CTRL+C and CTRL+BREAK Signals")."""
            self._end_children_with_us()
            for number in (signal.SIGINT, signal.SIGBREAK):
                signal.signal(number, signal.SIG_IGN)
            shares: list[str] = []
            while True:
                status, successor = self._run_child(command, environment, _shared_sockets(shares))
                if status or not successor:
                    os._exit(ctypes.c_int(status).value)  # a crash's status has all 32 bits
                command, environment, shares = json.loads(successor)

        def _run_child(
            self, command: list[str], environment: dict[str, str], kept: list[socket.socket]
        ) -> tuple[int, str]:
            """Gives its exit status, and what it wrote in `replace_process`."""
            childs_input, writing = os.pipe()
            reading, childs_output = os.pipe()
            handles = [msvcrt.get_osfhandle(each) for each in (childs_input, childs_output)]
            for handle in handles:
                os.set_handle_inheritable(handle, True)
            ours = {_SUPERVISOR: " ".join(map(str, [os.getpid(), *handles]))}
            child = subprocess.Popen(command, env=environment | ours, close_fds=False)
            os.close(childs_input)
            os.close(childs_output)
            with open(reading) as from_child:
                with open(writing, "w") as to_child:
                    if pid := from_child.readline():
                        json.dump(_share_sockets(kept, int(pid)), to_child)
                successor = from_child.read()
            return child.wait(), successor

        def _end_children_with_us(self) -> None:
            """Children join their parent's job, which ends them as its last handle closes ("Job Objects")."""
            job = _kernel32().CreateJobObjectW(None, None)
            # That flag needs a JOBOBJECT_EXTENDED_LIMIT_INFORMATION. It has the nine basic limits, six counters of I/O
            # and four sizes of memory. LimitFlags is the third field, and says which of the others count.
            limits = struct.pack("qqINNINII 6Q 4N", 0, 0, _JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE, *[0] * 16)
            with contextlib.suppress(OSError):  # the child then outlives a kill of this process
                _call_kernel(
                    "SetInformationJobObject", job, _JOB_OBJECT_EXTENDED_LIMIT_INFORMATION, limits, len(limits)
                )
                _call_kernel("AssignProcessToJobObject", job, ctypes.c_void_p(-1))  # which stands for this process

        def is_readable(self, sock: socket.socket) -> bool:
            return bool(select.select([sock], [], [], 0)[0])

        def is_terminal(self, stream: TextIO) -> bool:
            """`isatty` is true of NUL too. A console takes codes once it is told to (SetConsoleMode).

            The modes are those of a screen buffer. On an input handle the same bits mean other things.
            """
            mode = ctypes.c_ulong()
            try:
                handle = msvcrt.get_osfhandle(stream.fileno())
                _call_kernel("GetConsoleMode", handle, ctypes.byref(mode))
                _call_kernel("SetConsoleMode", handle, mode.value | _TAKES_CODES)
            except (OSError, ValueError):
                return False
            return True

        def is_broken_pipe(self, error: OSError) -> bool:
            return error.errno in (errno.EPIPE, errno.EINVAL)  # the C library has no errno for ERROR_NO_DATA

        def command_line(self, *words: str) -> str:
            return " ".join(word if re.fullmatch(r"[\w.:/\\=+-]+", word) else _in_quotes(word) for word in words)


def _in_quotes(word: str) -> str:
    """As the C library reads a command line. The quotes also keep a shell from acting on & and |."""
    escaped = re.sub(r'(\\*)("|\Z)', lambda found: 2 * found[1] + found[2] * 2, word)
    return f'"{escaped}"'
