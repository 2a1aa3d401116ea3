"""A data folder: where its databases are, its format, its reserve of disk, and its lock.

One process holds the lock, and is the folder's *owner*. The lock file says who that is.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Unpack, cast

import apsw

from .._base import Error, Outage, dumps, open_descriptor, system
from .._sqlite import Database, disk_errors, is_transient
from .clock_vfs import ClockVfs
from .directory import Directory, size_of
from .layout import BACKUP_MARK, FORMAT, OWN_NAMES, RESERVE, file_of, is_own_name, refuse_newer
from .owners import Announcement, HostFacts, Owned, OwnerFacts, describe_owner

_ANNOUNCEMENT_BYTES = 256  # to which the lock file's text is padded, so that it covers an earlier text


class Folder(Directory):
    """A data folder. Unless it is `durable` nothing in it is synced, which only a sandbox may ask for."""

    _making_secret = threading.Lock()

    def __init__(self, path: str | Path, *, durable: bool = True) -> None:
        super().__init__(path, durable=durable)
        self._lock: int | None = None  # the lock file's descriptor, while this process is the owner
        self._secret: bytes | None = None
        self.time_travel_lock = threading.Lock()  # held by the one advance, restore or full reset under way

    def object_path(self, name: str) -> str:
        return self / file_of(name)

    def object_paths(self, class_name: str | None = None) -> list[tuple[str, str]]:
        """The class and path of each object's file.

        They are in no order, since Python holds the GIL throughout a sort, and 100,000 paths take over 0.1 s.
        """
        classes = [class_name] if class_name else filter(str.isidentifier, self.names_in("objects"))
        files = (
            (name, file) for name in classes for file in self.names_in(f"objects/{name}") if file.endswith(".sqlite")
        )
        return [(name, self / f"objects/{name}/{file}") for name, file in files if not file.startswith(".")]

    def share_a_folder(self, first: str, second: str) -> bool:
        """Whether two classes have one folder, as they do on a disk that ignores case if they differ only in that."""
        with contextlib.suppress(OSError):
            alike = first != second and first.lower() == second.lower()
            return alike and os.path.samefile(self / f"objects/{first}", self / f"objects/{second}")
        return False

    def connect(self, path: str, synchronous: str = "NORMAL", vfs: ClockVfs | None = None) -> Database:
        return Database.open(path, synchronous if self.durable else "OFF", vfs.name if vfs else None)

    @contextlib.contextmanager
    def open_untouched(self, path: str) -> Iterator[Database]:
        """A connection that leaves a database's files as they are, even if they are damaged or were left by a crash."""
        with disk_errors(path):
            if not os.path.getsize(path):  # SQLite would take it for a new database, and delete its log
                raise apsw.CorruptError("it is empty")
        had_log = self.exists(f"{path}-wal")
        db = None
        try:
            db = Database.open(path, "NORMAL")
            yield db
        finally:
            if db:
                db.close(checkpoint=not had_log)

    def copy_databases(self, path: str) -> Folder:
        """A copy of each database, each as of a moment of its own. The copy of a corrupt file is no database."""
        twin = Folder(path, durable=False)
        for source in [self / "registry.sqlite", self / "app.sqlite", *(path for _, path in self.object_paths())]:
            if self.exists(source):
                target = twin / os.path.relpath(source, self.path)
                twin.write(target, b"")
                try:
                    with self.open_untouched(source) as db:
                        db.run("VACUUM INTO ?", target)
                except (apsw.Error, Outage) as error:
                    if is_transient(error) and self.exists(source):
                        raise Error(f"{error}. It was being copied to {path}, which TMPDIR chooses.") from error
        return twin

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
        with disk_errors(self.path), system.locked_folder(self.path, self / "lock"):
            yield

    def data_bytes(self) -> int:
        """The size of all that it holds, except for its backups."""
        return size_of(self.path, but="backups")

    def is_full(self) -> bool:
        return self.free_bytes() < RESERVE // 2

    def keep_reserve(self) -> None:
        """Holds some of the disk back, so that a full disk still has room for the commit of a deletion."""
        with contextlib.suppress(OSError, Outage):
            if self.free_bytes() > 2 * RESERVE:
                with open(self / "reserve", "ab") as file:
                    system.inherit_owner(file.name)
                    if not system.allocate(file.fileno(), 0, RESERVE):
                        file.write(bytes(max(0, RESERVE - file.tell())))

    def use_reserve(self, wanted: int = RESERVE) -> bool:
        """Frees `wanted` bytes of the reserve if the disk has less than that free, and says whether it was so short."""
        is_short = self.free_bytes() < wanted
        if is_short:
            with contextlib.suppress(OSError):
                os.truncate(self / "reserve", max(0, os.path.getsize(self / "reserve") - wanted))
        return is_short

    def check_format(self) -> int | None:
        """The folder's format, if it has been used before. A format that is newer than ours is refused."""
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
        system.inherit_owner(str(path))
        self._sync(str(path))
        self._sync(self.path)  # before anything else is there

    def claim(self, role: str, timeout: float = 10.0) -> None:
        """Becomes the owner. It waits up to `timeout` for a command, but for a server only in case it has died."""
        self.prepare()
        with disk_errors(self / "lock"):
            descriptor = system.open(self / "lock", os.O_RDWR | os.O_CREAT, 0o644)
        system.inherit_owner(self / "lock")
        started = time.monotonic()
        while not system.lock_file(descriptor, "exclusive"):
            owner = self._read_owner()
            patience = min(system.lock_lingers_seconds, timeout) if "port" in owner else timeout
            if time.monotonic() - started >= patience:
                os.close(descriptor)
                where = f" at http://{owner['host']}:{owner['port']}" if "port" in owner else ""
                raise Owned(
                    f"{self.path} is already owned by {describe_owner(owner)}{where}. "
                    "Stop that, reach it with app.connect(), or use another folder with --data or data=."
                )
            time.sleep(0.01)
        self._lock = descriptor
        try:
            self._owner: Announcement = {"role": role, "pid": os.getpid()}
            self.announce()
        except BaseException:
            self.release()
            raise

    def announce(self, token: str | None = None, **facts: Unpack[Announcement]) -> None:
        """Says in the lock file who owns the folder, where it listens, and how far ahead its clock is."""
        assert self._lock is not None
        self._owner |= facts
        if token:
            Folder(self.path, durable=False).write(self / "token", token.encode(), mode=0o600)
        with disk_errors(self / "lock"):
            system.write_at(self._lock, json.dumps(self._owner).encode().ljust(_ANNOUNCEMENT_BYTES), 0)

    def record_host(self, facts: HostFacts) -> None:
        """The record outlasts the host, since it decides who may take over."""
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
            return self._lock is not None and system.is_replaced(self / "lock", os.fstat(self._lock))
        return False

    def is_overwritten(self) -> bool:
        """Whether another folder has been copied over this one. It brings its own lock file, or a backup's mark."""
        with contextlib.suppress(OSError):  # another thread may be releasing it
            if (lock := self._lock) is not None:
                if os.path.exists(self / BACKUP_MARK):
                    return True
                return b'"pid": %d' % os.getpid() not in system.read_at(lock, _ANNOUNCEMENT_BYTES, 0)
        return False

    def release(self) -> None:
        if self._lock is not None:
            if self._owner["pid"] == os.getpid():  # blank it, or readers would briefly take us for the next owner
                with contextlib.suppress(OSError):
                    system.write_at(self._lock, b" " * _ANNOUNCEMENT_BYTES, 0)
                system.lock_file(self._lock, "none")
            os.close(self._lock)
            self._lock = None

    def owner(self) -> OwnerFacts | None:
        """What the live owner announced, with its token if it listens, or None."""
        with disk_errors(self.path), contextlib.suppress(FileNotFoundError), open(self / "lock") as lock:
            if not system.lock_file(lock.fileno(), "shared"):
                owner = self._read_owner()
                if "port" in owner:
                    with disk_errors(self / "token"):
                        owner["token"] = Path(self / "token").read_text()
                return owner
            system.lock_file(lock.fileno(), "none")  # a forked child may share the descriptor
        return None

    def announcement(self) -> bytes:
        with contextlib.suppress(OSError), open_descriptor(self / "lock") as lock:
            return os.read(lock, 4096)
        return b""

    def _read_owner(self) -> OwnerFacts:
        with contextlib.suppress(ValueError):
            return cast(OwnerFacts, dict(json.loads(self.announcement())))
        return {}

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
        db.connection.deserialize("main", image[:18] + b"\1\1" + image[20:])  # the header's versions, for no log
        return db

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        yield

    def remove(self, path: str, *, settle: bool = True) -> None:
        pass
