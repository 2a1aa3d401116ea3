"""Gives a store to a folder that is new, or of format 1.

In format 1 each object's file had its own jobs and receipts, and app.db had the log. Until the folder's format is
written, an upgrade changes nothing that format 1 can see. Only `finish_upgrade` does.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from pathlib import Path

import apsw

from .._base import Error, Outage, dumps, system, with_progress
from .._sqlite import Database, empty_image, is_transient
from .checkpoints import Checkpointer
from .folder import Folder
from .importing import FileImport, new_store, start_log_after
from .jobs import AT_ONCE, FIRST, ON_TIMER, JobRow
from .layer_table import Backlog
from .pages import PAGE_SIZE
from .schema import LOST_STORE, STORE_TABLES
from .store import Store
from .whole import FURTHEST_CURSOR, LostStore, refuse_lost_store

_UPGRADE_SHARES = 20  # in which the files get their stamps, so that progress can be shown


def start_upgrade(folder: Folder) -> None:
    files = folder.object_paths()
    if not files and not folder.check_format():
        if any(folder.exists(folder / f"store.sqlite{suffix}") for suffix in ("-wal", "-shm")):
            refuse_lost_store(folder)
        return folder.write(folder / "store.sqlite", empty_image(STORE_TABLES))
    with new_store(folder) as db:
        _Format1Import(folder, db).run(files)
    Path(folder / "registry.sqlite").touch()  # which stays until `finish_upgrade` is done
    system.inherit_owner(folder / "registry.sqlite")


class _Format1Import(FileImport):
    """Also takes in the jobs, the receipts and the log."""

    def __init__(self, folder: Folder, db: Database) -> None:
        super().__init__(folder, db)
        self._serial = itertools.count(1)

    def run(self, files: list[tuple[str, str]]) -> None:
        self.db.run("CREATE TEMP TABLE delivered (uid PRIMARY KEY, reply)")
        self._import_registry({path for _, path in files})
        try:
            self._import_log()
        except (Outage, apsw.Error) as error:
            advice = "" if is_transient(error) else " Put back a backup of it, or move it away to go on without it."
            raise Error(
                f"{self.folder.path} cannot be upgraded, since app.db cannot be read: {error}.{advice}"
            ) from None
        self.each_file(files, self._import_file)
        self._end_deliveries()
        self.db.run("DELETE FROM objects WHERE created_at IS NULL")

    def _import_registry(self, paths: set[str]) -> None:
        """The registry has the objects' order, and the names of any whose files are corrupt. It may itself be lost."""
        with (
            contextlib.suppress(Outage, apsw.Error),
            self.folder.open_untouched(self.folder / "registry.sqlite") as registry,
        ):
            sql = "SELECT class || '/' || id, class, created_at, last_call_at FROM objects ORDER BY rowid"
            rows = [row for row in registry.run(sql) if self.folder.object_path(row[0]) in paths]
            columns = "name, class, created_at, last_call_at, page_size, stamp, size"
            self.db.run_many(f"INSERT INTO objects ({columns}) VALUES (?, ?, ?, ?, {PAGE_SIZE}, -1, -1)", rows)

    def _import_log(self) -> None:
        path = self.folder / "app.sqlite"
        if not self.folder.exists(path):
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
            self.db.run("INSERT INTO moves VALUES (?, NULL)", Path(file.path).relative_to(self.folder.path).as_posix())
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


def _is_in_share(share: int, number: int, backlog: Backlog) -> bool:
    return number % _UPGRADE_SHARES == share


def finish_upgrade(store: Store) -> None:
    """Clears away what only format 1 needed, and gives each file its stamp."""
    folder = store.folder
    checkpointer = Checkpointer(store)
    for share in with_progress(list(range(_UPGRADE_SHARES)), f"Upgrading {folder.path}"):
        checkpointer.flush(settle=True, only=functools.partial(_is_in_share, share))
    path = folder / "app.sqlite"
    if folder.exists(path):
        with contextlib.suppress(Outage), contextlib.closing(folder.connect(path, "FULL")) as app_db:
            app_db.run("DROP TABLE IF EXISTS _melee_log; DROP TABLE IF EXISTS _melee_receipts")
    # registry.sqlite goes last, since while it is there the next start finishes the upgrade again.
    for name in ("registry.sqlite-wal", "registry.sqlite-shm", "registry.sqlite"):
        folder.remove(folder / name)
