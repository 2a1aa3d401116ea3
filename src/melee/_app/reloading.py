"""Notices saves, and reloads `melee dev`.

Imports an app's folder afresh. A new program is built whole before it replaces the old one.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import json
import math
import os
import re
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._base import (
    AnyDict,
    BuildError,
    Error,
    Fault,
    Outage,
    as_build_error,
    backoff,
    dumps,
    is_out_of_descriptors,
    logger,
    our_command,
    printable,
    subprocess,
)
from .._objects import Program, read_text, source_files
from .._operator import Operator
from .._server import INHERITED_SOCKETS, Gateway, Server
from .._sqlite import Migration, MigrationFailed, parse_migration
from .._worker import Owner
from .loading import AppModule


class _Watcher:
    """Notices saves by polling with stat. Folders are listed again only when a file or folder has changed."""

    def __init__(self, root: Path, folders: Sequence[str], beside: str) -> None:
        self.root, self.folders, self.beside = root, folders, beside
        self.followed: dict[str, object] = {}  # other paths that count, each with its stamp
        self._paths: list[str] = []
        self._stamps: list[object] = []
        self._files: dict[str, Any] = {}
        self.changed()

    @staticmethod
    def _stamp(path: str) -> object:
        try:
            facts = os.stat(path)
        except OSError:
            return None
        return facts.st_mtime_ns, facts.st_ctime_ns, facts.st_size, facts.st_ino

    @staticmethod
    def _unreadable(error: OSError) -> None:
        if is_out_of_descriptors(error):  # any other cause is the build's to report, and its end changes a stamp
            raise error

    def follow(self, path: str | Path) -> None:
        if str(path) not in self._files:
            self.followed.setdefault(str(path), self._stamp(str(path)))

    def changed(self) -> bool:
        listed = self._listing_changed()
        before = self.followed.copy()  # an import on another thread may add to it
        stamps = {path: self._stamp(path) for path in before}
        self.followed.update(stamps)
        return listed or stamps != before

    def _counts(self, path: Path) -> bool:
        """Any file may be served or included. Elsewhere only code and SQL count, since the app may write there."""
        return path.relative_to(self.root).parts[0] in ("public", "views") or path.suffix.lower() in (".py", ".sql")

    def _listing_changed(self) -> bool:
        if self._paths and list(map(self._stamp, self._paths)) == self._stamps:
            return False
        tops = [self.root / folder for folder in self.folders]
        walks = itertools.chain.from_iterable(os.walk(top, followlinks=True) for top in tops)
        inner = [f"{parent}/{name}" for parent, names, _ in walks for name in names]
        folders = [folder for folder in [*map(str, [self.root, *tops]), *inner] if "__pycache__" not in folder]
        stamps = list(map(self._stamp, folders))  # before the listing, so that no new file slips between
        found = [path for path in self.root.iterdir() if path.match(self.beside)]
        found += [path for top in tops for path in source_files(top, "", self._unreadable)]
        sources = [str(path) for path in found if self._counts(path)]
        before, self._files = self._files, {path: self._stamp(path) for path in sources}
        self._paths, self._stamps = [*folders, *self._files], [*stamps, *self._files.values()]
        self.saved = {path for path, _ in before.items() ^ self._files.items()}
        self.emptied = any(
            stamp and not stamp[2] and before.get(path, stamp) != stamp for path, stamp in self._files.items()
        )
        return before != self._files


class _Drafts:
    """Holds back a migration that is being typed. An editor may save `DELETE FROM users ` before its WHERE is there."""

    _INHERITED = "MELEE_DRAFTS"  # in the environment of a `melee dev` that has restarted itself

    def __init__(self, root: Path) -> None:
        self._accepted: dict[str, Migration] = {}  # by path: as it was at the start, or as it was last finished
        self._moved: set[str] = set()  # the fingerprints of those that were accepted unfinished, and have gone
        self.waiting: set[str] = set(json.loads(os.environ.pop(self._INHERITED, "[]")))
        for path in source_files(root / "db", ".sql", lambda error: None):
            with contextlib.suppress(BuildError, MigrationFailed):  # the build reports it
                if str(path) not in self.waiting:
                    self._accepted[str(path)] = parse_migration(0, str(path), read_text(path))

    def environment(self) -> dict[str, str]:
        return {self._INHERITED: dumps(sorted(self.waiting))}

    def sift(self, migrations: list[Migration]) -> list[Migration]:
        """The migrations of one folder that may run now.

        One that is unfinished is held back, with any change after it. Each is replaced by its earlier text, if any.
        """
        for path in [path for path in self._accepted if not os.path.exists(path)]:
            if not (gone := self._accepted.pop(path)).is_finished:  # it may come back under another name
                self._moved.add(gone.fingerprint)
        sifted, is_held = [], False
        for migration in migrations:
            path, earlier = migration.path, self._accepted.get(migration.path)
            is_new = migration.fingerprint not in (earlier and earlier.fingerprint, *self._moved)
            if is_new and not migration.is_finished:
                is_held = True
                logger.warning("%s waits until its last statement ends with a semicolon (;).", os.path.relpath(path))
            if is_held and (is_new or path not in self._accepted):
                self.waiting.add(path)
                sifted += [self._accepted[path]._replace(number=migration.number)] if path in self._accepted else []
            else:
                self.waiting.discard(path)
                self._accepted[path] = migration if migration.is_finished else earlier or migration
                sifted.append(migration)
        return sifted


def _new_migrations(old: Program, new: Program) -> list[Migration]:
    def of(program: Program) -> dict[tuple[str, str], Migration]:
        schemas = [program.schema, *(built.schema for built in program.classes.values())]
        return {(each.path, each.fingerprint): each for schema in schemas for each in schema.migrations}

    before = of(old)
    return [each for key, each in of(new).items() if key not in before and each.statements]


class Reloader:
    """The thread of `melee dev` that builds the app again at each save, and installs it in the server."""

    def __init__(self, module: AppModule, data: str | None) -> None:
        self._module, root = module, module.home
        self.root, self.data, self.code = root, data, _Watcher(root, ["lib", "db", "views"], "[!.#]*.py")
        self._public = _Watcher(root, ["public"], "public")
        self._resets, self._retry_at, self.drafts = 0, math.inf, _Drafts(root)
        self._begun = 0  # the pool's count of tasks at the last look
        self._environment = dict(os.environ)  # as it is before the app has changed it
        self._listeners: list[int] = []  # kept open through a restart, so that no client is refused

    @staticmethod
    def _resume_loads(worker: Owner) -> None:
        """New code deserves a try at an `on_load` that failed. That only reads, so a try can do no harm."""
        operator = Operator(lambda: worker)
        with contextlib.suppress(Error):
            for suspension in operator.suspended():
                cls, id = suspension["class"], suspension["id"]
                if suspension["on"]["type"] != "Activation" or cls not in worker.program.classes:
                    continue
                with contextlib.suppress(Error):  # one that is damaged holds up no other
                    if operator.resume(cls, id)["answer"] == "Resumed":
                        logger.info("%s loads again, and is resumed.", printable(f"{cls}/{id}"))

    def watch(self, server: Server) -> None:
        self._resume_loads(server.worker)
        for count in itertools.count():
            if server.is_stopped:
                return
            try:
                if self._is_due(server):
                    self._reload(server)
                    server.gateway.edition.change("code")
                elif count % 16 == 0 and self._public.changed():
                    public = self.root / "public"
                    server.gateway.edition.change_files(
                        f"/{os.path.relpath(path, public)}" for path in self._public.saved
                    )
            except OSError:  # a watcher that could not list its files does so at its next look
                time.sleep(0.1)

    def _is_due(self, server: Server) -> bool:
        """Waits a moment, and says whether there is cause to reload."""
        started = time.thread_time()
        if changed := self.code.changed():
            self._retry_at = 0
        is_busy, self._begun = server.pool.begun - self._begun > 100, server.pool.begun
        pause = min(1.0, max(0.1 if is_busy else 0.015, 20 * (time.thread_time() - started)))  # looking slows requests
        time.sleep(0.002 if changed else pause)
        deadline = time.monotonic() + 0.25  # a save may empty the file first, and then take several writes
        while changed and (self.code.changed() or (self.code.emptied and time.monotonic() < deadline)):
            time.sleep(0.002)
        was_reset = self._resets != server.resets  # which can mend a migration that was refused
        return (was_reset or self._retry_at <= time.monotonic()) and not server.is_stopped

    def _reload(self, server: Server) -> None:
        started, self._resets, self._retry_at = time.perf_counter(), server.resets, math.inf
        self.code.followed.clear()
        try:
            program = self._import()
            if (wanted := program.app.data_folder(self.data).path) != server.worker.folder.path:
                raise Error(f"The app's data folder is now {wanted}. Restart the server to use it.")
            for migration in _new_migrations(server.worker.program, program):
                logger.info("migration %s", os.path.relpath(migration.path, self.root))
            server.install(program)
            logger.info("reloaded in %.0f ms", (time.perf_counter() - started) * 1000)
            self._resume_loads(server.worker)
        except Exception as error:
            if isinstance(error, BuildError) and all(fault.raised for fault in error.faults):
                if not (faults := self._faults_in_fresh_process(error, server)):
                    return self._stop_for_restart(server, error)
                return self.report(server.gateway, BuildError(faults))
            self.report(server.gateway, error)

    def _faults_in_fresh_process(self, error: BuildError, server: Server) -> list[Fault]:
        """Some code can be imported once only, as when it registers a metric with a library, or binds a port."""
        if os.strerror(errno.EADDRINUSE).lower() in str(error).lower():  # a trial would find the port taken by us
            return []
        command = [*our_command(), "build", "--data", server.worker.folder.path]
        folder, environment = self._module.folder, self._environment | {"MELEE_APP": self._module.given}
        options: AnyDict = {"cwd": folder, "env": environment, "stdin": subprocess.DEVNULL, "errors": "replace"}
        try:
            trial = subprocess.run(command, capture_output=True, timeout=60, **options)
        except (OSError, subprocess.TimeoutExpired):
            return error.faults
        if trial.returncode == 0:
            return error.faults if os.strerror(errno.EMFILE) in str(error) else []  # which a later reload gets past
        printed = re.findall(r"^(.+?):(\d+): (.*)", trial.stderr, re.MULTILINE)
        found = [Fault(str(folder / path), int(line), message) for path, line, message in printed]
        found = [fault for fault in found if os.path.exists(fault.path) and "Warning: " not in fault.message]
        is_same = {fault[:2] for fault in found} <= {fault[:2] for fault in error.faults}
        return error.faults if is_same else found  # if they differ, ours came only from importing twice

    def _stop_for_restart(self, server: Server, error: BuildError) -> None:
        logger.warning("The app loads only in a new process, so melee restarts once running work has ended.\n%s", error)
        server.finish_background_work()
        self._listeners = [os.dup(listener.fileno()) for listener in server.listeners]
        server.shutdown.is_restart, self._retry_at = True, math.inf
        server.request_stop()
        while not server.is_stopped:  # a save from here on is for the new process
            time.sleep(0.01)

    def restart(self) -> None:
        """Replaces this process with the command that started it."""
        for descriptor in self._listeners:
            os.set_inheritable(descriptor, True)
        os.chdir(self._module.folder)
        environment = self._environment | {INHERITED_SOCKETS: " ".join(map(str, self._listeners))}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment | self.drafts.environment())

    def _import(self) -> Program:
        warning = f"{self._module.path.name} is still being imported. If it never ends, restart the server."
        stuck = threading.Timer(5, logger.warning, [warning])
        stuck.start()
        try:
            return self.load()
        finally:
            stuck.cancel()

    def load(self) -> Program:
        return self._module.load(follow=self.code.follow, sift=self.drafts.sift)

    def report(self, gateway: Gateway, error: Exception) -> None:
        gateway.fault = as_build_error(error, self._module.path)
        for each in gateway.fault.faults:  # the mend may be in a file elsewhere, or be a new package
            self.code.follow(self.root if "ModuleNotFoundError" in each.message else each.path)
        if isinstance(error, Outage | OSError | RuntimeError) or os.strerror(errno.EMFILE) in str(error):
            self._retry_at = time.monotonic() + backoff(1)  # the fault is the machine's, and no save need follow
            logger.error("The app could not be reloaded, which is tried again in %g s.\n%s", backoff(1), gateway.fault)
        else:
            logger.error("The app does not build, so its timers wait for the next good save.\n%s", gateway.fault)
