"""`melee check`: a dry run of a program on the stored data, which changes nothing and needs no stop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apsw

from .._base import AnyDict, Error, explain_error, is_ctrl_c, python_clocks, tempfile
from .._objects import Program
from .._sqlite import MigrationFailed, unapplied_migrations
from .._storage import (
    APP_DB,
    LOST_STORE,
    DryRunFolder,
    Folder,
    LostStore,
    Snapshot,
    WrongFile,
    finish_killed_restore,
    names_with_unknown_files,
    needs_upgrade,
    open_store,
    store_from_outside,
    unknown_file,
)
from .._worker import Driver, Visit, Worker, refuse_unfit_work


class Check:
    """Tries a program on the stored objects, in a worker whose store is a snapshot and so takes no commit."""

    def __init__(self, program: Program, clock: Callable[[], float] | None = None) -> None:
        self.program, self.clock = program, clock
        self.orphans: set[str] = set()  # the stored classes that the program lacks
        self.damaged: list[str] = []  # the parts whose files it could not use, for the folder's owner to hear of

    def run(
        self, path: str, cls: str | None, limit: int, progress: Callable[[list[Any]], Iterable[Any]] = iter
    ) -> AnyDict:
        wanted = None if cls is None else self.program.class_named(cls).type.__name__
        report: AnyDict = {kind: {"checked": 0, "failing": 0, "failed": []} for kind in ("active", "suspended")}
        with self._worker(path) as (worker, snapshot):
            if cls is None and (cause := self._try_shared(worker)):
                failure = {"class": APP_DB, "id": None, "on": "Load", "cause": cause}
                report["active"] |= {"failing": 1, "failed": [failure][:limit]}
            names = snapshot.objects.names()
            classes = {name: self.program.current_name(name).partition("/")[0] for name in names}
            self.orphans = set(classes.values()) - set(self.program.classes)
            classes |= {name: name.partition("/")[0] for name in names_with_unknown_files(snapshot)}
            for name in progress([name for name in classes if wanted in (None, classes[name])]):
                if result := self._try_object(worker, snapshot, name, classes[name]):
                    tally = report[result.pop("kind")]
                    tally["checked"] += 1
                    tally["failing"] += "cause" in result
                    if "cause" in result and len(tally["failed"]) < limit:
                        tally["failed"].append(result)
        return report

    @contextlib.contextmanager
    def _worker(self, path: str) -> Iterator[tuple[Worker, Snapshot]]:
        with contextlib.ExitStack() as cleanup:
            finish_killed_restore(Folder(path))
            folder = Folder(path, durable=False)
            if needs_upgrade(folder):  # an earlier melee may still be serving it, so only a copy is upgraded
                folder = folder.copy_databases(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="melee-")))
                open_store(folder).close()
            db = cleanup.enter_context(store_from_outside(folder)).db
            if corruption := db.damage():
                raise LostStore(f"{db.path} is corrupt ({corruption}). {LOST_STORE}")
            snapshot = Snapshot(DryRunFolder(folder.path, durable=False), db)
            ahead = snapshot.settings().get("ahead", 0)
            worker = Worker(snapshot, self.program, Driver(), self.clock or (lambda: python_clocks.real_time() + ahead))
            cleanup.callback(worker.app_db.close)
            yield worker, snapshot

    def _try_shared(self, worker: Worker) -> str | None:
        """Why app.db is not whole or cannot be migrated, if so. It is copied only if it lacks a migration."""
        app_db = worker.app_db
        try:
            app_db.refuse_damage(deep=True)
            if app_db.exists():
                with worker.folder.open_untouched(app_db.path) as db:
                    lacking = unapplied_migrations(db, app_db.schema)
                if lacking:
                    app_db.run("SELECT 1")
        except MigrationFailed as failed:
            return str(worker.explain(failed))
        except (Error, apsw.Error) as error:
            self.damaged.append(APP_DB)
            return str(error)
        return None

    def _try_object(
        self, worker: Worker, snapshot: Snapshot, name: str, class_name: str, tries: int = 5
    ) -> AnyDict | None:
        result = {"kind": "active", "class": class_name, "id": name.partition("/")[2], "on": "Load"}
        snapshot.renew()
        try:
            with Visit(worker.objects, name) as obj:
                if obj.number is None and (unknown := unknown_file(snapshot, name)):
                    raise unknown
                if obj.number is None:  # it has been destroyed since the check began
                    return None
                if class_name in self.orphans:  # there is no code to try, but its file must be whole
                    worker.objects.open_file(obj)
                    return None
                obj.turn.class_name = class_name
                result["kind"] = "suspended" if obj.suspension else "active"
                worker.steps.instantiate(obj)
                result["on"] = "Activation"
                worker.steps.fill_caches(obj)
                refuse_unfit_work(self.program, snapshot, name)
        except BaseException as error:
            if is_ctrl_c(error):
                raise
            if isinstance(error, WrongFile) and tries:  # a checkpoint may have moved the file past our snapshot
                return self._try_object(worker, snapshot, name, class_name, tries - 1)
            if getattr(error, "remote_class", "") == "StorageError":
                self.damaged.append(name)
            return result | {"cause": explain_error(error)}
        finally:
            worker.objects.unload()
        return result
