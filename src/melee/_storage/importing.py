"""Takes objects' files into a store, as they are.

The files are of format 1, or are whatever is left when the store has been lost. A new store is made whole beside its
place, and then moved there.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator

import apsw

from .._base import Outage, logger, with_progress
from .._sqlite import Database, RunSql, disk_errors, empty_image, is_transient
from .folder import Folder
from .layout import refuse_newer
from .schema import STORE_TABLES


def start_log_after(run: RunSql, position: int) -> None:
    """Makes new entries of the log come after a position, since a consumer that has read so far would skip others."""
    run("INSERT OR IGNORE INTO log (position) VALUES (?)", position)
    run("DELETE FROM log WHERE topic IS NULL")


@contextlib.contextmanager
def new_store(folder: Folder) -> Iterator[Database]:
    """An empty store to fill in one transaction, which then takes the place of the folder's store."""
    path = folder / "store.sqlite"
    draft = folder / "store.draft"
    folder.remove(draft)
    with contextlib.closing(folder.create(draft, empty_image(STORE_TABLES))) as db:
        with db.transaction():
            yield db
        db.run("PRAGMA wal_checkpoint(TRUNCATE)")
    folder.remove(path)
    folder.move(draft, path)
    folder.sync_folders([path])


class FileImport:
    """Enters objects' files in a store, as they are. It works through `db`, inside one transaction."""

    def __init__(self, folder: Folder, db: Database) -> None:
        self.folder = folder
        self.db = db
        self.taken: list[str] = []  # the objects' names
        self.skipped: list[str] = []  # the paths of the files that cannot be read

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
        """Has `take` enter each file. A damaged file is skipped, with a warning."""
        for class_name, path in with_progress(sorted(files), f"Reading the files of {self.folder.path}"):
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
            stamp = int.from_bytes(raw.read(28)[24:])
            size = os.fstat(raw.fileno()).st_size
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
