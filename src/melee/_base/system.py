"""Calls on files, sockets and threads that differ between operating systems.

They raise OSError as it comes, and their callers say which file it was.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import resource
import select
import struct
import sys
import time
from collections.abc import Iterator

from .lazy import ctypes, socket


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
        data = data[written:]
        offset += written


def sync_path(path: str) -> None:
    with open_descriptor(path) as descriptor:
        sync_descriptor(descriptor)


def is_replaced(path: str, opened: os.stat_result) -> bool:
    """Whether a file that is open has been deleted, or another has taken its name."""
    try:
        return not os.path.samestat(opened, os.stat(path))
    except OSError as error:  # a file that cannot be looked at just now is taken to be still there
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
