"""Upgrades a folder of format 1, and takes in objects' files as they are.

Makes a store around objects' files that have none: those of format 1, or whatever is left when the store has been
lost. It is made whole beside its place, and then moved there.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import apsw

from .._base import Error, Outage, dumps, inherit_owner, logger, with_progress
from .._sqlite import Database, RunSql, disk_errors, empty_image, is_transient
from .checkpoints import Checkpointer
from .folder import Folder
from .jobs import AT_ONCE, FIRST, ON_TIMER, JobRow
from .layout import refuse_newer
from .pages import PAGE_SIZE
from .schema import LOST_STORE, STORE_TABLES
from .store import Store
from .whole import FURTHEST_CURSOR, LostStore, refuse_lost_store


def start_log_after(run: RunSql, position: int) -> None:
    """Makes new entries of the log come after a position, since a consumer that has read so far would skip others."""
    run("INSERT OR IGNORE INTO log (position) VALUES (?)", position)
    run("DELETE FROM log WHERE topic IS NULL")


class FileImport:
    """Enters objects' files in a store, as they are. It works through `db`, inside one transaction."""

    db: Database

    def __init__(self, folder: Folder) -> None:
        self.folder, self.taken, self.skipped = folder, list[str](), list[str]()
        self._serial = itertools.count(1)

    @contextlib.contextmanager
    def new_store(self) -> Iterator[None]:
        folder, path, draft = self.folder, self.folder / "store.sqlite", self.folder / "store.draft"
        folder.remove(draft)
        with contextlib.closing(folder.create(draft, empty_image(STORE_TABLES))) as self.db:
            with self.db.transaction():
                yield
            self.db.run("PRAGMA wal_checkpoint(TRUNCATE)")
        folder.remove(path)
        folder.move(draft, path)
        folder.sync_folders([path])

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
        """A damaged one is skipped, with a warning."""
        for class_name, path in with_progress(files, f"Reading the files of {self.folder.path}"):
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
            stamp, size = int.from_bytes(raw.read(28)[24:]), os.fstat(raw.fileno()).st_size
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

    # Format 1, in which each file had its own jobs and receipts, and app.db had the log

    def upgrade(self) -> None:
        """Until the folder's format is written, all of this changes nothing that format 1 can see."""
        folder = self.folder
        files = folder.object_paths()
        if not files and not folder.check_format():
            if any(folder.exists(folder / f"store.sqlite{suffix}") for suffix in ("-wal", "-shm")):
                refuse_lost_store(folder)
            return folder.write(folder / "store.sqlite", empty_image(STORE_TABLES))
        with self.new_store():
            self.db.run("CREATE TEMP TABLE delivered (uid PRIMARY KEY, reply)")
            self._import_registry({path for _, path in files})
            try:
                self._import_log()
            except (Outage, apsw.Error) as error:
                advice = "" if is_transient(error) else " Put back a backup of it, or move it away to go on without it."
                raise Error(
                    f"{folder.path} cannot be upgraded, since app.db cannot be read: {error}.{advice}"
                ) from None
            self.each_file(files, self._import_file)
            self._end_deliveries()
            self.db.run("DELETE FROM objects WHERE created_at IS NULL")
        Path(folder / "registry.sqlite").touch()  # which stays until `finish_upgrade` is done
        inherit_owner(folder / "registry.sqlite")

    def _import_registry(self, paths: set[str]) -> None:
        """It has the order of the objects, and the names of those whose files are corrupt. It may itself be lost."""
        with (
            contextlib.suppress(Outage, apsw.Error),
            self.folder.open_untouched(self.folder / "registry.sqlite") as registry,
        ):
            sql = "SELECT class || '/' || id, class, created_at, last_call_at FROM objects ORDER BY rowid"
            rows = [row for row in registry.run(sql) if self.folder.object_path(row[0]) in paths]
            columns = "name, class, created_at, last_call_at, page_size, stamp, size"
            self.db.run_many(f"INSERT INTO objects ({columns}) VALUES (?, ?, ?, ?, {PAGE_SIZE}, -1, -1)", rows)

    def _import_log(self) -> None:
        if not self.folder.exists(path := self.folder / "app.sqlite"):
            return
        with self.folder.open_untouched(path) as app_db:
            if app_db.run("SELECT 1 FROM sqlite_schema WHERE name = '_melee_log'"):
                entries = app_db.stream("SELECT position, topic, class || '/' || id, at, value FROM _melee_log")
                self.db.run_many("INSERT INTO log VALUES (?, ?, ?, ?, ?)", entries)
                delivered = app_db.run("SELECT key FROM _melee_receipts")
                self.db.run_many("INSERT INTO delivered VALUES (?, '{}')", delivered)
            start_log_after(self.db.run, app_db.run(FURTHEST_CURSOR)[0][0])

    def _import_file(self, file: Database, name: str | None, version: int) -> None:
        if version != 1:
            raise LostStore(f"{self.folder / 'store.sqlite'} is missing, and {file.path} needs it. {LOST_STORE}")
        [(created_at, suspension)] = file.run("SELECT created_at, suspension FROM _melee_object")
        if name is None or created_at is None:  # it was kept only for what it still owed
            self.db.run("INSERT INTO moves VALUES (?, NULL)", os.path.relpath(file.path, self.folder.path))
            self.db.run("DELETE FROM objects WHERE name = ?", name)
        else:
            self.add_object(file, name)
            self.db.run("UPDATE objects SET suspension = ? WHERE name = ?", suspension, name)
        receipts = file.stream("SELECT key, origin, fingerprint, expires, reply FROM _melee_receipts")
        for key, origin, *receipt in receipts:
            if origin:
                self.db.run("REPLACE INTO delivered VALUES (?, ?)", key, receipt[-1])
            else:
                self.db.run("INSERT INTO receipts VALUES (?, ?, ?, ?, ?)", name, key, *receipt)
        for seq, box, due, key, target, body in file.stream("SELECT * FROM _melee_jobs ORDER BY seq"):
            job = self._job(name or "", seq, box, due, key, target, body)
            self.db.run(f"INSERT INTO jobs VALUES ({', '.join('?' * len(job))})", *job)

    def _job(self, name: str, seq: int, box: str, due: float, key: str | None, target: str | None, text: str) -> JobRow:
        """The row for a job of format 1."""
        body = json.loads(text)
        row = JobRow(next(self._serial), name, "own", "message", AT_ONCE, key, None, None, None, None, "")
        if box == "delayed":
            row = row._replace(due=due)
        if seq == 0:  # its one timer
            cause = body.pop("error", None)
            is_fatal = body.pop("fatal", False)
            if is_fatal:
                body["due"] = due
            if "every" in body and due > body["first"]:  # it has fired, and at the latest then
                body["since"] = due - body["every"]
            row = row._replace(kind="timer", due=FIRST if is_fatal else due, key=ON_TIMER, cause=cause)
        elif target == "operation":
            row = row._replace(queue="operation", kind="operation", due=due or AT_ONCE)
        elif "origin" in body:  # a receiver's copy of the message that suspended it. Its sender has the original
            row = row._replace(kind="fatal copy", key=body["receipt"])
        else:
            row = row._replace(sender=name if "uid" in body else None, reply_to=body.pop("then", None))
            if target is not None:
                row = row._replace(receiver=target) if box == "delayed" else row._replace(object=target, queue="inbox")
            elif seq == -1:  # the message that suspended it
                row = row._replace(due=FIRST)
        return row._replace(body=dumps(body))

    def _end_deliveries(self) -> None:
        """Drops the messages that receipts show were applied, since in format 1 the sender kept them a while longer."""
        arrived = "FROM jobs JOIN delivered ON uid = body ->> 'uid' WHERE queue = 'inbox' AND kind = 'message'"
        self.db.run(f"""
            CREATE TEMP TABLE fatal AS SELECT key AS uid, object AS holder FROM jobs WHERE kind = 'fatal copy';
            DELETE FROM jobs WHERE kind = 'fatal copy';
            UPDATE jobs SET (object, queue, due) = (holder, 'own', {FIRST}) FROM fatal WHERE uid = body ->> 'uid';
            INSERT INTO jobs (object, queue, kind, due, body) SELECT sender, 'inbox', 'message', {AT_ONCE},
                json_object('method', reply_to, 'args', json('[]'), 'reply', json(reply))
                {arrived} AND reply_to NOT NULL ORDER BY seq;
            DELETE FROM jobs WHERE seq IN (SELECT seq {arrived});
            INSERT INTO log (topic, publisher, at, value)
                SELECT body ->> 'topic', sender, body ->> 'at', body -> 'value'
                FROM jobs WHERE object = 'log' ORDER BY seq;
            DELETE FROM jobs WHERE object = 'log'""")


def finish_upgrade(store: Store) -> None:
    """Clears away what only format 1 needed, and gives each file its stamp."""
    folder, checkpointer = store.folder, Checkpointer(store)
    for share in with_progress(list(range(20)), f"Upgrading {folder.path}"):
        checkpointer.flush(settle=True, only=functools.partial(lambda share, number, _: number % 20 == share, share))
    if folder.exists(path := folder / "app.sqlite"):
        with contextlib.suppress(Outage), contextlib.closing(folder.connect(path, "FULL")) as app_db:
            app_db.run("DROP TABLE IF EXISTS _melee_log; DROP TABLE IF EXISTS _melee_receipts")
    # registry.sqlite goes last, since while it is there the next start finishes the upgrade again.
    for name in ("registry.sqlite-wal", "registry.sqlite-shm", "registry.sqlite"):
        folder.remove(folder / name)
