"""Puts a backup in the place of the data.

A restore is made ready in a folder of its own, inside the data folder:

    new/    a copy of the backup, checked, and in today's format
    old/    what is being replaced, which becomes a backup by renames alone. So even a corrupt store is kept
    plan    written last. Without it the whole folder is rubbish, and with it whoever opens the data finishes the job
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypedDict

import apsw

from .._base import BadInput, Error, Outage, dumps, logger, shutil, system
from .._sqlite import disk_errors, empty_image, is_transient
from .app_connections import APP_TABLES
from .backups import (
    APP_FILES,
    STORE_FILES,
    BackupFolder,
    copy_data,
    copy_database,
    copy_files,
    mark_as_backup,
    settle_copy,
    start_backup,
    stored_settings,
    sync_tree,
)
from .folder import Folder
from .layout import FORMAT, RESTORE_FOLDER, RESTORE_PLAN
from .opening import open_store
from .pages import ObjectFile
from .schema import LOST_STORE, Settings
from .whole import (
    APP_DB,
    AppDbTerms,
    AppStamp,
    app_db_damage,
    damage_text,
    refuse_lost_store,
    store_from_outside,
    without_ways_out,
)


def vet_backup(source: str) -> Folder:
    backup = Folder(source)
    if not os.path.isdir(source) or not (backup.check_format() or backup.exists(backup / "store.sqlite")):
        why = "it has no file named format" if os.path.isdir(source) else "there is no such folder"
        raise BadInput(f"{source} is not a backup: {why}.")
    if backup.owner() or backup.exists(backup / RESTORE_PLAN):
        raise BadInput(f"{source} is a data folder in use. Take a backup of it with `melee backup --data`.", 409)
    return backup


def unpack_backup(source: str, target: Folder, *, sync: bool) -> tuple[Settings, dict[str, str]]:
    """Copies a backup, or a data folder that is not in use, and makes it ready to open.

    Gives its settings and its damaged parts. A backup whose store is damaged could not be opened, so it is refused.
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
            settings = store.settings()
            damage = settle_copy(store, backup)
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
                for state in snapshot.files.states("WHERE name = ?", part):
                    with contextlib.closing(ObjectFile(snapshot, part, state.number)) as file:
                        file.check(deep=True)
            except Outage as outage:
                return not is_transient(outage)
            return bool(snapshot.files.unknown(part))
    return False


class RestoreResult(TypedDict):
    restored: str | None  # the path of the backup that was put back. A rewind that keeps the data has none
    kept: str | None  # the path of the backup that holds the replaced data, if there was any


class Restore:
    """Puts a backup in the place of the data, in a folder that this process has claimed."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.backup_folder = BackupFolder(folder)
        self._path = folder / RESTORE_FOLDER
        self.new = Folder(f"{self._path}/new", durable=False)
        self._old = Folder(f"{self._path}/old")
        self._plan = folder / RESTORE_PLAN

    def run(
        self,
        source: str | None,
        vet: Callable[[Folder, Settings, bool], None] = lambda folder, settings, has_whole_app_db: None,
        while_closed: Callable[[Callable[[], None]], None] = lambda work: work(),
        *,
        damaged: bool = False,
    ) -> RestoreResult:
        """Restores a backup, or with None the one for a rewind. `while_closed` must run its work with no store open."""
        folder = self.folder
        name = self.backup_folder.new_name("restore" if source else "rewind")  # for the data that is replaced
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
        kept = self.backup_folder / name if name in self.backup_folder.names() else None
        return {"restored": source, "kept": kept}

    def _refuse_damage(self, source: str, damage: dict[str, str]) -> None:
        """Going back to before a migration or an advance is not held up by damage that the present data has too."""
        goes_back = source.endswith(("-before-advance", "-before-migration"))
        causes = [cause for part, cause in damage.items() if not (goes_back and _is_damaged_now(self.folder, part))]
        if causes:
            problems = damage_text([without_ways_out(cause) for cause in causes])
            advice = "To restore it as it is, add --damaged. Its damaged parts are then refused until they are mended."
            raise BadInput(f"{source} is damaged, and was not used. {problems}\n{advice}", 409)

    def rewinds_backup(self) -> str:
        settings = stored_settings(self.folder)
        if settings.rewind is None or not settings.ahead:
            raise BadInput("The clock has not been moved, so there is nothing to rewind.", 409)
        if settings.rewind not in self.backup_folder.names():
            ways_out = "Put it back, keep the data with `melee rewind --keep-data`, or delete it with `melee reset`."
            raise BadInput(
                f"{self.backup_folder / settings.rewind}, which a rewind goes back to, is gone. {ways_out}", 409
            )
        return self.backup_folder / settings.rewind

    def _commit(self, name: str, *, has_whole_app_db: bool) -> None:
        """All that can fail for want of room or of a lock comes before anything has changed."""
        folder = self.folder
        with disk_errors(self._path):
            folder.make_folder(self.backup_folder.path)
            self._try_moving()
            traces_of_data = (*STORE_FILES, *APP_FILES, "store.sqlite-shm", "app.sqlite-shm")
            if any(folder.exists(folder / each) for each in traces_of_data):
                start_backup(folder, self._old.path)
        self._refuse_open_database("store.sqlite")
        if not has_whole_app_db or not self._can_write_app_db():
            self._refuse_open_database("app.sqlite")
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
        trial = f"{self._path}/trial"
        moved = self.backup_folder / ".trial.partial"
        os.mkdir(trial)
        try:
            system.rename(trial, moved)
        except OSError as error:
            raise BadInput(
                f"The present data cannot be moved into {self.backup_folder.path}: {error.strerror}."
            ) from None
        os.rmdir(moved)

    def _refuse_open_database(self, name: str) -> None:
        path = self.folder / name
        if self.folder.exists(path) and system.is_held(path):
            raise BadInput(f"{path} is open in another program, so nothing was restored. Close it.", 409)

    def _can_write_app_db(self) -> bool:
        """Others may have app.db open, so it is written into if it can be, and otherwise replaced."""
        return self.folder.exists(self.folder / "app.sqlite") and not app_db_damage(self.folder, lambda: None)

    def _write_plan(self, name: str, *, in_place: bool) -> None:
        if in_place:  # with app.db's write lock held, so that the copy has every commit of other processes
            with contextlib.closing(self.folder.connect(self.folder / "app.sqlite")) as db:
                copy_database(db, self._old / "app.sqlite")
        if self.folder.durable:
            sync_tree(self._old.path)
        self.folder.sync_folders([self._old.path])  # a plan without old/ would say that the data has been moved
        self.folder.write(self._plan, dumps({"kept": name, "in_place": in_place}).encode())

    def _write_app_db(self, once_locked: Callable[[], None] = lambda: None) -> None:
        with (
            contextlib.closing(self.new.connect(self.new / "app.sqlite")) as source,
            contextlib.closing(self.folder.connect(self.folder / "app.sqlite", "FULL")) as db,
        ):
            db.overwrite(source, once_locked)
        self.folder.remove(self.new / "app.sqlite")

    def finish(self) -> None:
        """Ends a restore that has a plan, however far it came, or clears away a restore that has none."""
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
                with disk_errors(self.backup_folder.path):
                    folder.make_folder(self.backup_folder.path)
                    folder.rename_new_folder(self._old.path, self.backup_folder / plan["kept"])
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
                self.folder.move(old / index, new / index)  # a -shm that is alone shows that the log was lost
            move = self.folder.move_tree if name == "objects" else self.folder.move
            move(old / name, new / name)
        self.folder.sync_folders([new / "", old / ""])
