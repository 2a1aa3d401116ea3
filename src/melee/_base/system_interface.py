"""What melee needs of an operating system. Each kind of system has a subclass, and no other module asks which it is.

The calls raise OSError as it comes, and their callers say which file it was. A method that has a body here does
nothing that a system must do, and is for those that can do better.
"""

from __future__ import annotations

import abc
import contextlib
import errno
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NoReturn, TextIO

from .lazy import socket

LockKind = Literal["shared", "exclusive", "none"]
INHERITED_SOCKETS = "MELEE_LISTENERS"  # in the environment of a process that has replaced another


class System(abc.ABC):
    sqlite_vfs: str  # the name of SQLite's own
    open_files_stay_put = False  # whether a file that is open can be neither deleted nor renamed
    has_fine_clocks = True  # whether waits and processor time go by less than a millisecond
    lock_lingers_seconds = 0.2  # how long the lock of a process that has been killed is waited for

    # Files

    @abc.abstractmethod
    def open(self, path: str, flags: int = os.O_RDONLY, mode: int = 0o644) -> int:
        """A descriptor for a file's bytes."""

    @abc.abstractmethod
    def read_at(self, descriptor: int, size: int, offset: int) -> bytes:
        """Several threads may share the descriptor. Its own position is not to be relied on afterwards."""

    @abc.abstractmethod
    def read_into(self, descriptor: int, buffer: bytearray, offset: int) -> int: ...

    @abc.abstractmethod
    def write_at(self, descriptor: int, data: bytes, offset: int) -> None: ...

    @abc.abstractmethod
    def rename(self, old: str, new: str) -> None:
        """Takes the place of a file, or of an empty folder, that has the new name."""

    @abc.abstractmethod
    def delete(self, path: str, *, waits: bool = True) -> None:
        """It `waits` a moment for a program that has the file open, where that is an obstacle."""

    def is_held(self, path: str) -> bool:
        """Whether a file could not be renamed now, because a program has it open."""
        return False

    def is_in_use(self, error: OSError) -> bool:
        """Whether a rename or a deletion may have failed only because a file is open."""
        return self.open_files_stay_put and isinstance(error, PermissionError)

    @abc.abstractmethod
    def is_replaced(self, path: str, opened: os.stat_result) -> bool:
        """Whether a file that is open has been deleted, or another has taken its name."""

    @abc.abstractmethod
    def is_file_name(self, text: str) -> bool:
        """Whether a text can only stand for the entry of that very name in a folder."""

    def allocate(self, descriptor: int, start: int, length: int) -> bool:
        """Claims room on the disk for a part of a file, and says whether this system can."""
        return False

    @abc.abstractmethod
    def free_bytes(self, folder: str) -> int: ...

    def inherit_owner(self, path: str) -> None:
        """Gives what root has made to the owner of the folder that it is in, who could not use it otherwise."""
        return

    # Syncs

    @property
    def sqlite_sync_pragmas(self) -> str:
        """What a connection needs to be told, for its own syncs to reach the disk."""
        return ""

    @abc.abstractmethod
    def sync(self, descriptor: int) -> None:
        """Puts a file's data on disk."""

    @abc.abstractmethod
    def sync_path(self, path: str, *, in_batch: bool = False) -> None:
        """Puts a file's data, or a folder's entries, on disk. `in_batch` is as for `sync_in_batch`."""

    def sync_in_batch(self, descriptor: int) -> None:
        """Like `sync`, but the data is sure to be on disk only after `end_batch`."""
        self.sync(descriptor)

    def end_batch(self, folder: str) -> None:
        """Ends a batch of syncs on the disk that has a folder."""
        return

    def sync_file_system(self, path: str) -> bool:
        """Syncs the whole file system that has a path, and says whether this system can."""
        return False

    # Locks. Each belongs to its descriptor, and the system frees it when the process dies.

    @abc.abstractmethod
    def lock_file(self, descriptor: int, kind: LockKind) -> bool:
        """Takes or drops a lock that leaves a file readable, and says whether it was free."""

    @abc.abstractmethod
    def locked_folder(self, folder: str, lock_file: str) -> contextlib.AbstractContextManager[None]:
        """Waits for a lock on a folder. A system that cannot lock one uses the file, apart from `lock_file`'s lock."""

    @abc.abstractmethod
    def lock_bytes(self, descriptor: int, kind: LockKind, start: int, length: int) -> bool:
        """Takes or drops a lock that SQLite's own locks respect, and says whether it was free."""

    def copy_sqlites_lock(self, descriptor: int, kind: LockKind, start: int, length: int) -> None:
        """Holds a lock beside SQLite's, where the process loses that as it closes the file anywhere."""
        return

    def regain_sqlites_lock(self, descriptor: int, start: int, length: int) -> bool:
        """Takes an exclusive lock of SQLite's again, where it can be lost so. Says whether this process has it now."""
        return True

    # The process

    @property
    @abc.abstractmethod
    def stop_signals(self) -> Sequence[int]:
        """Those that ask a process to end, beside Ctrl-C."""

    def block_signals(self, numbers: Iterable[int]) -> Callable[[], object]:
        """Holds signals back from this thread during a fork, and gives what lets them through again."""
        return lambda: None

    def tune_process(self) -> None:
        """Lets the process have many descriptors, and has its threads share their memory."""
        return

    def trim_memory(self) -> None:
        """Gives free memory back to the system."""
        return

    @abc.abstractmethod
    def descriptor_limit(self) -> int: ...

    def processor_time(self, thread: int) -> float:
        """What a thread has used, or else the whole process."""
        return time.process_time()

    @abc.abstractmethod
    def steady_time(self) -> float:
        """Like `time.monotonic`, but by a call that freezegun leaves alone."""

    def allow_replacement(self) -> None:
        """Comes before `replace_process`, and before all other work, since the command may start again from here."""
        return

    @abc.abstractmethod
    def replace_process(
        self, command: list[str], environment: Mapping[str, str], kept: list[socket.socket]
    ) -> NoReturn:
        """Goes on as another Python program, which finds the `kept` sockets through INHERITED_SOCKETS."""

    # Sockets

    def refuse_shared_port(self, family: socket.AddressFamily, port: int) -> None:
        """Raises if another program listens on a port, at the loopback address or at every address.

        Windows ("Using SO_REUSEADDR and SO_EXCLUSIVEADDRUSE") and the BSDs refuse only the very same address, so a
        server could listen beside that program, and take its clients.
        """
        for address in ("::", "::1") if family == socket.AF_INET6 else ("0.0.0.0", "127.0.0.1"):
            with self._trial_socket(family) as trial:
                if family == socket.AF_INET6:  # or it would meet our own listener for IPv4
                    trial.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
                try:
                    trial.bind((address, port))
                except OSError as error:
                    if error.errno == errno.EADDRINUSE:
                        raise

    def _trial_socket(self, family: socket.AddressFamily) -> socket.socket:
        return socket.socket(family)

    @abc.abstractmethod
    def is_readable(self, sock: socket.socket) -> bool: ...

    # The terminal

    @abc.abstractmethod
    def is_terminal(self, stream: TextIO) -> bool:
        """Whether output goes to a terminal, which then takes the usual codes for colours."""

    def is_broken_pipe(self, error: OSError) -> bool:
        """Whether a write to a standard stream failed because its reader has gone."""
        return isinstance(error, BrokenPipeError)

    @abc.abstractmethod
    def command_line(self, *words: str) -> str:
        """A command as a user would type it."""
