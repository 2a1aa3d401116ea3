"""Makes a data folder whole again from whatever is left of it, when an operator asks.

A database that is replaced is kept under another name, and every loss is reported.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import apsw

from .._base import Outage, system
from .._sqlite import disk_errors
from .checkpoints import Checkpointer
from .folder import Folder
from .importing import FileImport, new_store, start_log_after
from .layout import FORMAT, file_of
from .object_table import forget_objects
from .opening import open_store
from .schema import NEEDS_LOG
from .store import Store
from .survey import Survey
from .whole import (
    APP_DB,
    FURTHEST_CURSOR,
    AppDbTerms,
    AppStamp,
    LostLog,
    LostStore,
    app_db_damage,
    refuse_lost_store,
    store_header,
)


class RebuildResult(TypedDict):
    old_store: str | None  # the path at which the former store is kept, if there was one
    taken: int  # the number of objects' files that were taken as they are
    lost: list[str]  # a sentence for each loss


def rebuild_store(folder: Folder) -> RebuildResult:
    """Takes every part as it is, and says what was lost. A store that can be read keeps all the rest."""
    path = folder / "store.sqlite"
    lost = _accept_store_without_log(folder)
    aside = _place_aside(folder, "store")
    wrong = _wrong_files(folder)
    if wrong is None:
        _move_database(folder, path, aside)
        with new_store(folder) as db:
            importer = FileImport(folder, db)
            importer.each_file(folder.object_paths(), importer.take)
        folder.write_format()
        lost = ["Every timer, message, operation, stored reply, suspension and unread entry of the log."]
        lost += ["Any change that had not yet reached its object's file."]
    else:
        with contextlib.closing(folder.connect(path, "FULL")) as db:
            db.run("VACUUM INTO ?", aside)
            system.inherit_owner(aside)
            importer = FileImport(folder, db)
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
            db.run(f"PRAGMA application_id = {store_header(path).application_id & ~NEEDS_LOG}")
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
    db = importer.db
    folder = importer.folder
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
    """Makes the store agree with app.db as it is, and says what that loses. An unreadable file is moved aside."""
    folder = store.folder
    path = folder / "app.sqlite"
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
        kept = f" What was left of it is kept as {aside}." if folder.exists(aside) else ""
        return [f"app.db: all of it, and the consumers' places in the log. It starts anew.{kept}"]
    with folder.open_untouched(path) as db:
        store.write(start_log_after, store.run, db.run(FURTHEST_CURSOR)[0][0])
        store.accept_app_stamps(AppStamp.of(db).stamp)
    if lost or is_new_store:
        return lost
    return ["app.db: whatever it lacks, since it is of another moment than the store."]
