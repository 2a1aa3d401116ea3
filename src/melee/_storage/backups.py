"""Takes backups, and prunes them.

A backup is a data folder. It is made under a hidden name beside its place, synced, and then renamed.

While checkpoints are paused the objects' files stand still, and the store has all that they lack. So a copy of them,
with the store and app.db as they both were at one moment, is the whole of that moment. No step waits for it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import stat
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

import apsw

from .._base import BadInput, Error, Outage, digest, logger, open_descriptor, python_clocks, short_path, shutil, system
from .._sqlite import Database, Migration, Schema, disk_errors, migration_version
from .checkpoints import SYNC_BYTES, Checkpointer
from .directory import size_of
from .folder import Folder
from .layout import BACKUP_MARK, RESTORE_FOLDER
from .schema import Settings
from .store import Store
from .survey import Survey
from .whole import AppDbTerms, app_db_damage, damage_text, has_lone_shm, refuse_lost_log

_DATED_BACKUP = re.compile(r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d\.\d{3}Z")  # how the names that melee gives start
AUTOMATIC_BACKUP = re.compile(rf"{_DATED_BACKUP.pattern}-before-(advance|migration|restore|rewind)")
_KEPT_BACKUPS = 5  # automatic backups, and as many again of the backups that precede a migration
_COPY_CHUNK = 2**23  # bytes
_MANY_FILES = 1000  # for which one sync of the whole file system is far quicker than a sync of each
STORE_FILES = ("objects", "store.sqlite-wal", "store.sqlite", "registry.sqlite-wal", "registry.sqlite")
APP_FILES = ("app.sqlite-wal", "app.sqlite")


def copy_files(source: str, target: str, check: Callable[[], None] = lambda: None, *, sync: bool) -> None:
    """Copies a file or a folder, if it is there. With `sync`, it is synced in parts, and the caller syncs the last."""
    try:
        facts = os.stat(source)
    except FileNotFoundError:
        return
    if not stat.S_ISDIR(facts.st_mode):
        return _copy_file(source, target, check, sync=sync)
    os.mkdir(target)
    system.inherit_owner(target)
    for count, entry in enumerate(list(os.scandir(source)), 1):
        copy = copy_files if entry.is_dir() else _copy_file
        copy(f"{source}/{entry.name}", f"{target}/{entry.name}", check, sync=sync)
        if sync and count % (3 * _MANY_FILES) == 0:
            system.sync_file_system(target)


def _copy_file(source: str, target: str, check: Callable[[], None], *, sync: bool) -> None:
    with open(source, "rb", 0) as old:
        facts = os.fstat(old.fileno())
        with open_descriptor(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, facts.st_mode & 0o777 | 0o600) as new:
            for offset in range(0, facts.st_size, _COPY_CHUNK):
                check()
                system.write_at(
                    new, system.read_at(old.fileno(), min(_COPY_CHUNK, facts.st_size - offset), offset), offset
                )
                if sync and (offset + _COPY_CHUNK) % SYNC_BYTES == 0:
                    system.sync(new)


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
    system.inherit_owner(path)
    with contextlib.closing(copy):
        copy.run("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
        copy.overwrite(source)


def sync_tree(top: str) -> None:
    paths = [os.path.join(folder, name) for folder, _, names in os.walk(top) for name in [*names, ""]]
    if len(paths) < _MANY_FILES or not system.sync_file_system(top):
        for path in paths:
            system.sync_path(path, in_batch=True)
        system.end_batch(top)


def mark_as_backup(backup: Folder) -> None:
    note = b"This is a backup. Put it back with `melee restore`, or open it with --data.\n"
    backup.write(backup / BACKUP_MARK, note)


def start_backup(folder: Folder, path: str, mode: int = 0o777) -> Folder:
    """A new folder with the small files of a backup, and no more open to other users than the data is."""
    backup = Folder(path, durable=False)
    os.mkdir(path, os.stat(folder.path).st_mode & mode | 0o700)
    if path.startswith((folder / "", os.path.realpath(folder.path) + os.sep)):
        system.inherit_owner(path)
    backup.hide_from_git()
    for name in ("format", "secret"):
        copy_files(folder / name, backup / name, sync=False)
    mark_as_backup(backup)
    return backup


def stored_settings(folder: Folder) -> Settings:
    """The settings of a data folder that is not open here. There are none if its store cannot be read."""
    with contextlib.suppress(Error, apsw.Error):
        if not folder.owner():
            refuse_lost_log(folder)
        with folder.open_untouched(folder / "store.sqlite") as db:
            return Settings.read(db.run)
    return Settings()


@functools.lru_cache(maxsize=1024)
def _backup_size(path: str, changed_at: int) -> int:
    """A backup changes only if it is opened, which changes its folder too. So its files are counted once."""
    return size_of(path)


class BackupFolder:
    """The backups in a data folder's backups/. A backup counts as automatic by its name, so renaming keeps it."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.path = folder / "backups"

    def __truediv__(self, name: str) -> str:
        return f"{self.path}/{name}"

    @staticmethod
    def moment_of(name: str) -> datetime | None:
        """When a backup was taken, if its name says so."""
        if _DATED_BACKUP.match(name):
            with contextlib.suppress(ValueError):
                return datetime.fromisoformat(f"{name[:11]}{name[11:24].replace('-', ':')}")
        return None

    def names(self) -> list[str]:
        """The backups that melee has named are in the order of their age."""
        names = self.folder.names_in("backups")
        return sorted(name for name in names if name[0] != "." and os.path.exists(self / f"{name}/format"))

    def new_name(self, before: str = "") -> str:
        """A name that sorts after the other backups' names, even if the real clock has been stopped or set back."""
        taken = [name for name in self.names() if _DATED_BACKUP.match(name)]
        moment = datetime.fromtimestamp(python_clocks.real_time(), UTC)
        if taken and (latest := self.moment_of(taken[-1])):
            moment = max(moment, latest + timedelta(milliseconds=1))
        name = f"{moment:%Y-%m-%dT%H-%M-%S}.{moment.microsecond // 1000:03}Z"
        return f"{name}-before-{before}" if before else name

    def make(self, path: str | None, fill: Callable[[Folder], None], before: str = "") -> str:
        """Makes a backup at a path, or else here, whose data `fill` copies. Gives its path."""
        path = path or self / self.new_name(before)
        target = self._vet(path)
        parent, name = os.path.split(target)
        draft = f"{parent}/.{name[:60]}.{digest(self.folder.path, name)[:8]}.partial"
        try:
            with disk_errors(path):
                self.folder.make_folder(parent)
                shutil.rmtree(draft, ignore_errors=True)  # which a kill has left
                mode = os.stat(target).st_mode & 0o777 if os.path.exists(target) else 0o777  # it may be private
                fill(start_backup(self.folder, draft, mode))
                if self.folder.durable:
                    sync_tree(draft)
                self.folder.rename_new_folder(draft, target)
                self.folder.sync_folders([target])
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return path

    def _vet(self, path: str) -> str:
        target = os.path.realpath(path)
        home = os.path.realpath(self.folder.path)
        with disk_errors(path):
            if os.path.lexists(target) and (not os.path.isdir(target) or os.listdir(target)):
                raise BadInput(f"{path} is not an empty folder, so nothing was written. Choose another.", 409)
        if os.path.ismount(target):
            raise BadInput(f"{path} is a mount point, which a backup cannot replace. Choose a folder inside it.")
        if Path(target).is_relative_to(home) and Path(target).parent != Path(home, "backups"):
            raise BadInput(f"{path} is inside the data folder. Choose one outside it, or one under its backups/.")
        return target

    def size(self) -> int:
        """The bytes of all the backups."""
        with contextlib.suppress(FileNotFoundError):  # a backup has just been deleted
            return sum(_backup_size(self / name, os.stat(self / name).st_mtime_ns) for name in self.names())
        return self.size()

    def prune(self, settings: Settings, kept: int = _KEPT_BACKUPS) -> None:
        """Deletes the automatic backups, except the latest, the latest before migrations, and any for a rewind."""
        names = self.names()
        named = set(settings.values())
        automatic = list(filter(AUTOMATIC_BACKUP.fullmatch, reversed(names)))
        before_migrations = [name for name in automatic if name in named and name.endswith("-migration")]
        doomed = set(automatic[kept:]) - {*before_migrations[:kept], settings.rewind}
        if doomed and kept:  # a user's backup that was taken on a moved clock needs the backup that it rewinds to
            for name in itertools.filterfalse(AUTOMATIC_BACKUP.fullmatch, names):
                doomed.discard(stored_settings(Folder(self / name)).rewind or "")
        with contextlib.suppress(OSError, Outage):  # the next pruning tries again
            for name in [name for name in doomed if not Folder(self / name).owner()]:
                system.rename(self / name, self / f".{name}.partial")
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
        self.store = store
        self.folder = store.folder
        self.backup_folder = BackupFolder(store.folder)
        self._checkpointer = checkpointer
        self.unused: set[str] = set()  # the migrations that a backup was taken for, and that have yet to succeed

    def take(self, path: str | None = None, before: str = "") -> tuple[str, list[str]]:
        """Takes a backup. Gives its path, and a sentence for each damaged part that it lacks."""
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
        store = self.store
        folder = self.folder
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
            lacking = set(keys) if anew else set(keys) - self.store.settings().keys()
            if not lacking:
                return None
            path, _ = self.take(before=before)
            self.store.put_settings(dict.fromkeys(lacking, os.path.basename(path)))
            self.store.sync()  # app.db commits by itself, so its migration could reach the disk before this
            self.prune()  # the settings may have named an older backup until now
            return path

    def protect(self, schema: Schema, migrations: list[Migration]) -> Callable[[], None]:
        """Takes a backup before migrations first touch stored data. Gives what to call once they have run."""
        versions = [migration_version(schema, each.number, each.fingerprint) for each in migrations]
        new = set(versions) - self.store.settings().keys()
        path = self.keep_way_back("migration", new) if new else None
        if path:
            self.unused |= new
            logger.info("The data is backed up in %s, before %s runs.", path, short_path(migrations[-1].path))
        return lambda: self.unused.difference_update(versions)

    def forget(self, is_void: Callable[[str], bool]) -> None:
        """Forgets the backups of migrations that never ran, so that a later try takes a new backup."""
        for version in filter(is_void, self.store.settings()):
            self.store.drop_settings([version])

    def prune(self, kept: int = _KEPT_BACKUPS) -> None:
        with self._checkpointer.paused():
            if not self.folder.exists(self.folder / RESTORE_FOLDER):  # a restore may be reading one, and prunes later
                self.backup_folder.prune(self.store.settings(), kept)
