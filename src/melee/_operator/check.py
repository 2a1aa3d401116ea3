"""`melee check`: a dry run of a program on the stored data, which changes nothing and needs no stop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

import apsw

from .._base import Error, explain_error, is_ctrl_c, python_clocks
from .._objects import Program
from .._sqlite import MigrationFailed, unapplied_migrations
from .._storage import APP_DB, Folder, Maintenance, Snapshot, WrongFile
from .._worker import Driver, Visit, Worker, refuse_unfit_work
from .results import CheckFailure, CheckReport


class _Trial(NamedTuple):
    """What came of trying the program on one object."""

    kind: Literal["active", "suspended"]
    failure: CheckFailure | None


class Check:
    """Tries a program on the stored objects, in a worker whose store is a snapshot and so takes no commit."""

    def __init__(self, program: Program, clock: Callable[[], float] | None = None) -> None:
        self.program = program
        self.clock = clock
        self.orphans: set[str] = set()  # the stored classes that the program lacks
        self.damaged: list[str] = []  # the parts whose files it could not use, for the folder's owner to hear of

    def run(
        self, path: str, cls: str | None, limit: int, progress: Callable[[list[str]], Iterable[str]] = iter
    ) -> CheckReport:
        wanted = None if cls is None else self.program.class_named(cls).type.__name__
        report: CheckReport = {kind: {"checked": 0, "failing": 0, "failed": []} for kind in ("active", "suspended")}
        with self._worker(path) as (worker, snapshot):
            cause = self._try_shared(worker) if cls is None else None
            if cause:
                failure: CheckFailure = {"class": APP_DB, "id": None, "on": "Load", "cause": cause}
                report["active"]["failing"] = 1
                report["active"]["failed"] = [failure][:limit]
            names = snapshot.objects.names()
            classes = {name: self.program.current_name(name).partition("/")[0] for name in names}
            self.orphans = set(classes.values()) - set(self.program.classes)
            classes |= {name: name.partition("/")[0] for name in snapshot.files.unknown_names()}
            for name in progress([name for name in classes if wanted in (None, classes[name])]):
                trial = self._try_object(worker, snapshot, name, classes[name])
                if trial is None:
                    continue
                tally = report[trial.kind]
                tally["checked"] += 1
                if trial.failure:
                    tally["failing"] += 1
                    if len(tally["failed"]) < limit:
                        tally["failed"].append(trial.failure)
        return report

    @contextlib.contextmanager
    def _worker(self, path: str) -> Iterator[tuple[Worker, Snapshot]]:
        with Maintenance(Folder(path)).dry_run() as snapshot:
            ahead = snapshot.settings().ahead
            worker = Worker(snapshot, self.program, Driver(), self.clock or (lambda: python_clocks.real_time() + ahead))
            with contextlib.closing(worker.app_db):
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
    ) -> _Trial | None:
        """Gives None for an object that does not count: one that is gone, or an orphan whose file is whole."""
        kind: Literal["active", "suspended"] = "active"
        stage: Literal["Load", "Activation"] = "Load"
        snapshot.renew()
        try:
            with Visit(worker.objects, name) as obj:
                if obj.number is None:
                    if unknown := snapshot.files.unknown(name):
                        raise unknown
                    return None  # it has been destroyed since the check began
                if class_name in self.orphans:  # there is no code to try, but its file must be whole
                    worker.objects.open_file(obj)
                    return None
                obj.turn.class_name = class_name
                kind = "suspended" if obj.suspension else "active"
                built = worker.instances.instantiate(obj)
                built.refuse_unfit_fields(worker.objects.open_file(obj).db)
                stage = "Activation"
                worker.instances.fill_caches(obj)
                refuse_unfit_work(self.program, snapshot, name)
        except BaseException as error:
            if is_ctrl_c(error):
                raise
            if isinstance(error, WrongFile) and tries:  # a checkpoint may have moved the file past our snapshot
                return self._try_object(worker, snapshot, name, class_name, tries - 1)
            if getattr(error, "remote_class", "") == "StorageError":
                self.damaged.append(name)
            id = name.partition("/")[2]
            return _Trial(kind, {"class": class_name, "id": id, "on": stage, "cause": explain_error(error)})
        finally:
            worker.objects.unload()
        return _Trial(kind, None)
