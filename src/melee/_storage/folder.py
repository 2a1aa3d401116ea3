"""Reads and writes a data folder's files, and holds its lock.

Where files live, and who owns them. A file appears whole or not at all, and one process holds the lock.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NotRequired, TypedDict, Unpack, cast

import apsw

from .._base import (
    Error,
    Outage,
    dumps,
    inherit_owner,
    is_replaced,
    open_descriptor,
    seen_by_users,
    sync_path,
    write_at,
)
from .._sqlite import Database, disk_errors, is_transient, storage_error
from .._turns import ClockVfs
from .layout import BACKUP_MARK, FORMAT, OWN_NAMES, RESERVE, file_of, is_own_name, refuse_newer


@seen_by_users
class Owned(Error):
    """Another process, or another open app, owns the data folder."""


class _Announcement(TypedDict, total=False):
    """What the lock file says of the folder's owner. It is empty while the owner is writing or blanking it."""

    role: str
    pid: int
    host: str  # with `port`, once the owner listens
    port: int
    timeout: float  # of a request, in seconds
    ahead: float  # the seconds by which its clock is ahead


class OwnerFacts(_Announcement, total=False):
    token: str  # if the owner listens


class HostFacts(TypedDict):
    """What a process must have to take over from a host."""

    classes: list[str]
    is_embedded: bool
    melee: NotRequired[str]  # a checksum. Only an embedded host records this and its migrations
    migrations: NotRequired[list[str]]


def describe_owner(owner: OwnerFacts) -> str:
    return f"{owner.get('role', 'another process')} (pid {owner.get('pid', 'unknown')})"


def size_of(folder: str, but: str = "") -> int:
    """The bytes of all the files under a folder, except for the entry named `but`."""
    size = 0
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):  # it has just been deleted
                if entry.name != but:
                    size += size_of(entry.path) if entry.is_dir() else entry.stat().st_size
    return size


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

    def data_bytes(self) -> int:
        """The size of all that it holds, except for its backups."""
        return size_of(self.path, but="backups")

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

    def needs_upgrade(self) -> bool:
        """Whether it is new or of format 1, and so has yet to get a store."""
        version = self.check_format()
        return version == 1 or not (version or self.exists(self / "store.sqlite"))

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
            self._owner: _Announcement = {"role": role, "pid": os.getpid()}
            self.announce()
        except BaseException:
            self.release()
            raise

    def announce(self, token: str | None = None, **facts: Unpack[_Announcement]) -> None:
        """Says in the lock file who owns the folder, where it listens, and how far ahead its clock is."""
        assert self._lock is not None
        self._owner |= facts
        if token:
            Folder(self.path, durable=False).write(self / "token", token.encode(), mode=0o600)
        with disk_errors(self / "lock"):
            os.pwrite(self._lock, json.dumps(self._owner).encode().ljust(256), 0)

    def record_host(self, facts: HostFacts) -> None:
        """This outlasts the host, since it decides who may take over."""
        with contextlib.suppress(Outage):  # on a full disk
            Folder(self.path, durable=False).write(self / "host", dumps(facts).encode())

    def last_host(self) -> HostFacts:
        with contextlib.suppress(OSError, ValueError):
            return cast(HostFacts, dict(json.loads(Path(self / "host").read_bytes())))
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

    def owner(self) -> OwnerFacts | None:
        """What the live owner announced, with its token if it listens, or None."""
        with disk_errors(self.path), contextlib.suppress(FileNotFoundError), open(self / "lock") as lock:
            if not self._try_lock(lock.fileno(), fcntl.LOCK_SH):
                owner = self._read_owner()
                if "port" in owner:
                    with disk_errors(self / "token"):
                        owner["token"] = Path(self / "token").read_text()
                return owner
            fcntl.flock(lock, fcntl.LOCK_UN)  # a forked child may share the descriptor
        return None

    def announcement(self) -> bytes:
        with contextlib.suppress(OSError), open_descriptor(self / "lock") as lock:
            return os.read(lock, 4096)
        return b""

    def _read_owner(self) -> OwnerFacts:
        with contextlib.suppress(ValueError):
            return cast(OwnerFacts, dict(json.loads(self.announcement())))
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
