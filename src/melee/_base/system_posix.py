"""The system calls of Linux and macOS. Other POSIX systems get what those two have in common."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import struct
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NoReturn, TextIO

from .lazy import ctypes, shlex, signal, socket
from .system_interface import INHERITED_SOCKETS, LockKind, System

_M_ARENA_MAX = -8  # glibc's
_MACOS_F_OFD_SETLK = 90  # from its sys/fcntl.h. Python has the name only if it was built against a recent one

if sys.platform == "win32":
    PosixSystem = System
else:
    import fcntl
    import resource

    _BYTE_LOCKS = {"shared": fcntl.F_RDLCK, "exclusive": fcntl.F_WRLCK, "none": fcntl.F_UNLCK}
    _FILE_LOCKS = {"shared": fcntl.LOCK_SH, "exclusive": fcntl.LOCK_EX, "none": fcntl.LOCK_UN}

    class PosixSystem(System):
        sqlite_vfs = "unix"

        def open(self, path: str, flags: int = os.O_RDONLY, mode: int = 0o644) -> int:
            return os.open(path, flags, mode)

        def read_at(self, descriptor: int, size: int, offset: int) -> bytes:
            return os.pread(descriptor, size, offset)

        def read_into(self, descriptor: int, buffer: bytearray, offset: int) -> int:
            return os.preadv(descriptor, [buffer], offset)

        def write_at(self, descriptor: int, data: bytes, offset: int) -> None:
            while data:
                written = os.pwrite(descriptor, data, offset)
                data = data[written:]
                offset += written

        def rename(self, old: str, new: str) -> None:
            os.rename(old, new)  # by macOS's rename(2) too, `new` always exists, even if the system crashes meanwhile

        def delete(self, path: str, *, waits: bool = True) -> None:
            os.unlink(path)

        def is_replaced(self, path: str, opened: os.stat_result) -> bool:
            try:
                return not os.path.samestat(opened, os.stat(path))
            except OSError as error:  # a file that cannot be looked at just now is taken to be still there
                return isinstance(error, FileNotFoundError | NotADirectoryError)

        def is_file_name(self, text: str) -> bool:
            return text not in ("", ".", "..") and "/" not in text and "\0" not in text

        def allocate(self, descriptor: int, start: int, length: int) -> bool:
            if sys.platform != "linux":
                return False
            os.posix_fallocate(descriptor, start, length)
            return True

        def free_bytes(self, folder: str) -> int:
            disk = os.statvfs(folder)
            return disk.f_bavail * disk.f_frsize

        def inherit_owner(self, path: str) -> None:
            if os.geteuid() == 0:
                with contextlib.suppress(OSError):  # some file systems have no owners
                    folder = os.stat(os.path.dirname(path))
                    if folder.st_uid != 0:
                        os.lchown(path, folder.st_uid, folder.st_gid)

        # By macOS's fsync(2) and fcntl(2), fsync stops at the drive's cache. F_FULLFSYNC has the drive write out all
        # of that cache, with whatever earlier fsyncs have put there, and takes milliseconds.

        @property
        def sqlite_sync_pragmas(self) -> str:
            return "PRAGMA fullfsync = ON" if sys.platform == "darwin" else ""

        def sync(self, descriptor: int) -> None:
            if sys.platform != "darwin":
                return os.fdatasync(descriptor)
            try:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            except OSError as error:
                if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                    raise
                os.fsync(descriptor)  # as SQLite's os_unix.c does, for a file system that has no full sync

        def sync_in_batch(self, descriptor: int) -> None:
            if sys.platform == "darwin":
                os.fsync(descriptor)
            else:
                self.sync(descriptor)

        def end_batch(self, folder: str) -> None:
            if sys.platform == "darwin":
                self.sync_path(folder)

        def sync_path(self, path: str, *, in_batch: bool = False) -> None:
            with self._opened(path) as descriptor:
                if in_batch:
                    self.sync_in_batch(descriptor)
                else:
                    self.sync(descriptor)

        def sync_file_system(self, path: str) -> bool:
            if sys.platform != "linux":
                return False
            with self._opened(path) as descriptor:
                if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            return True

        @contextlib.contextmanager
        def _opened(self, path: str) -> Iterator[int]:
            descriptor = self.open(path)
            try:
                yield descriptor
            finally:
                os.close(descriptor)

        # By macOS's flock(2), as on Linux, such a lock belongs to an open file, and a forked child shares it.
        # Its sys_flock, in kern_descrip.c, takes a folder too, and does not ask that the file be open for writing.

        def lock_file(self, descriptor: int, kind: LockKind) -> bool:
            try:
                fcntl.flock(descriptor, _FILE_LOCKS[kind] | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            return True

        @contextlib.contextmanager
        def locked_folder(self, folder: str, lock_file: str) -> Iterator[None]:
            with self._opened(folder) as descriptor:
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                    yield
                finally:
                    fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may share the descriptor

        # SQLite's locks belong to the process, which loses them if it closes the file anywhere. Ours are "open file
        # description" locks, which conflict with SQLite's even within one process. macOS's fcntl(2) describes both
        # kinds, and gives the order of the fields in its struct flock. Its kern_lockf.c overlooks only the locks of the
        # same holder, and a process and an open file are two holders.

        def lock_bytes(self, descriptor: int, kind: LockKind, start: int, length: int) -> bool:
            is_free = self._lock_description(descriptor, kind, start, length)
            if is_free is None:  # on the BSDs, flock's lock blocks a lock on any bytes (F_GETLK in macOS's fcntl(2))
                return self.lock_file(descriptor, kind)
            return is_free

        def copy_sqlites_lock(self, descriptor: int, kind: LockKind, start: int, length: int) -> None:
            self._lock_description(descriptor, kind, start, length)

        def _lock_description(self, descriptor: int, kind: LockKind, start: int, length: int) -> bool | None:
            """None if the system has no such locks."""
            if sys.platform == "linux":
                command = fcntl.F_OFD_SETLK
                request = struct.pack("hhqqi4x", _BYTE_LOCKS[kind], os.SEEK_SET, start, length, 0)
            elif sys.platform == "darwin":
                command = _MACOS_F_OFD_SETLK
                request = struct.pack("qqihh", start, length, 0, _BYTE_LOCKS[kind], os.SEEK_SET)
            else:
                return None
            try:
                fcntl.fcntl(descriptor, command, request)
            except (BlockingIOError, PermissionError):
                return False
            except OSError as error:
                if sys.platform == "linux" or error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY):
                    raise  # on Linux a lock on the whole file would not meet SQLite's
                return None
            return True

        def regain_sqlites_lock(self, descriptor: int, start: int, length: int) -> bool:
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, length, start)
            except (BlockingIOError, PermissionError):
                return False
            return True

        @property
        def stop_signals(self) -> Sequence[int]:
            return [signal.SIGTERM]

        def block_signals(self, numbers: Iterable[int]) -> Callable[[], object]:
            before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
            return lambda: signal.pthread_sigmask(signal.SIG_SETMASK, before)

        def tune_process(self) -> None:
            if sys.platform == "linux":  # or each thread keeps, for itself, the memory that it has freed
                with contextlib.suppress(AttributeError):
                    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            for wanted in (2**15, 10_240):  # macOS may refuse the first
                with contextlib.suppress(ValueError, OSError):
                    wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
                    return resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))

        def trim_memory(self) -> None:
            with contextlib.suppress(AttributeError):  # only glibc has it
                ctypes.CDLL(None).malloc_trim(0)

        def descriptor_limit(self) -> int:
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            return 2**20 if limit == resource.RLIM_INFINITY else limit

        def processor_time(self, thread: int) -> float:
            if sys.platform == "linux":
                with contextlib.suppress(OSError):  # it has just ended
                    return time.clock_gettime(time.pthread_getcpuclockid(thread))
                return 0.0
            return super().processor_time(thread)

        def steady_time(self) -> float:
            return time.clock_gettime(time.CLOCK_MONOTONIC)

        def replace_process(
            self, command: list[str], environment: Mapping[str, str], kept: list[socket.socket]
        ) -> NoReturn:
            for sock in kept:
                sock.set_inheritable(True)
            numbers = " ".join(str(sock.fileno()) for sock in kept)
            os.execve(command[0], command, {**environment, INHERITED_SOCKETS: numbers})

        def refuse_shared_port(self, family: socket.AddressFamily, port: int) -> None:
            if sys.platform != "linux":  # which refuses by itself
                super().refuse_shared_port(family, port)

        def _trial_socket(self, family: socket.AddressFamily) -> socket.socket:
            trial = socket.socket(family)
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # or an earlier server's connections count
            return trial

        def is_readable(self, sock: socket.socket) -> bool:
            poll = select.poll()  # since select takes no descriptor above 1,023
            poll.register(sock, select.POLLIN)
            return bool(poll.poll(0))

        def is_terminal(self, stream: TextIO) -> bool:
            return stream.isatty()

        def command_line(self, *words: str) -> str:
            return shlex.join(words)
