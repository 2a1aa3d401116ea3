"""Reloads `melee dev` at each save. A new program is built whole before it replaces the old one."""

from __future__ import annotations

import contextlib
import errno
import itertools
import math
import os
import re
import sys
import threading
import time
from pathlib import Path

from .._base import (
    BuildError,
    Error,
    Fault,
    Outage,
    as_build_error,
    backoff,
    logger,
    our_command,
    printable,
    socket,
    subprocess,
    system,
)
from .._objects import Program
from .._operator import Operator
from .._server import Gateway, Server
from .._sqlite import Migration
from .._worker import Owner
from .drafts import Drafts
from .loading import AppModule
from .watcher import FileWatcher


def _new_migrations(old: Program, new: Program) -> list[Migration]:
    def of(program: Program) -> dict[tuple[str, str], Migration]:
        schemas = [program.schema, *(built.schema for built in program.classes.values())]
        return {(each.path, each.fingerprint): each for schema in schemas for each in schema.migrations}

    before = of(old)
    return [each for key, each in of(new).items() if key not in before and each.statements]


class Reloader:
    """The thread of `melee dev` that builds the app again at each save, and installs it in the server."""

    def __init__(self, module: AppModule, data: str | None) -> None:
        self._module = module
        self.root = module.home
        self.data = data
        self.code = FileWatcher(self.root, ["lib", "db", "views"], "[!.#]*.py")
        self._public = FileWatcher(self.root, ["public"], "public")
        self._resets = 0  # the server's count of resets at the last reload
        self._retry_at = math.inf  # when to reload even if nothing has been saved
        self.drafts = Drafts(self.root)
        self._is_busy = False  # whether the process was at work for most of the last pause
        self._environment = dict(os.environ)  # as it is before the app has changed it
        self._listeners: list[socket.socket] = []  # kept open through a restart, so that no client is refused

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
        server.gateway.drafts = self.drafts.faults()
        for count in itertools.count():
            if server.is_stopped:
                return
            try:
                if self._is_due(server):
                    self._reload(server)
                    server.gateway.drafts = self.drafts.faults()
                    server.gateway.edition.change("code")
                elif count % 16 == 0 and self._public.changed():
                    public = self.root / "public"
                    server.gateway.edition.change_files(
                        f"/{Path(path).relative_to(public).as_posix()}" for path in self._public.saved
                    )
            except OSError:  # a watcher that could not list its files does so at its next look
                time.sleep(0.1)

    def _is_due(self, server: Server) -> bool:
        """Waits a moment, and says whether there is cause to reload."""
        started = time.thread_time()
        changed = self.code.changed()
        if changed:
            self._retry_at = 0
        # Looking slows requests, so it is done less often on a busy server, and takes a twentieth of the time at most.
        pause = max(0.1 if self._is_busy else 0.015, 20 * (time.thread_time() - started))
        pause = 0.002 if changed else min(1.0, pause)
        spent = time.process_time()
        time.sleep(pause)
        self._is_busy = time.process_time() - spent > pause / 2
        deadline = time.monotonic() + 0.25  # a save may empty the file first, and then take several writes
        while changed and (self.code.changed() or (self.code.emptied and time.monotonic() < deadline)):
            time.sleep(0.002)
        was_reset = self._resets != server.resets  # which can mend a migration that was refused
        return (was_reset or self._retry_at <= time.monotonic()) and not server.is_stopped

    def _reload(self, server: Server) -> None:
        started = time.perf_counter()
        self._resets = server.resets
        self._retry_at = math.inf
        self.code.followed.clear()
        try:
            program = self._import()
            wanted = program.app.data_folder(self.data).path
            if wanted != server.worker.folder.path:
                raise Error(f"The app's data folder is now {wanted}. Restart the server to use it.")
            for migration in _new_migrations(server.worker.program, program):
                logger.info("migration %s", os.path.relpath(migration.path, self.root))
            server.install(program)
            logger.info("reloaded in %.0f ms", (time.perf_counter() - started) * 1000)
            self._resume_loads(server.worker)
        except Exception as error:
            if not isinstance(error, BuildError) or not all(fault.raised for fault in error.faults):
                self.report(server.gateway, error)
            elif faults := self._faults_in_fresh_process(error, server):
                self.report(server.gateway, BuildError(faults))
            else:
                self._stop_for_restart(server, error)

    def _faults_in_fresh_process(self, error: BuildError, server: Server) -> list[Fault]:
        """Some code can be imported once only, as when it registers a metric with a library, or binds a port."""
        if re.search(rf"\[(Errno|WinError) {errno.EADDRINUSE}\]|address already in use", str(error), re.IGNORECASE):
            # A trial would find the port taken by us.
            return []
        command = [*our_command(), "build", "--data", server.worker.folder.path]
        folder = self._module.folder
        try:
            trial = subprocess.run(
                command,
                cwd=folder,
                env=self._environment | {"MELEE_APP": self._module.given},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=60,
            )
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
        self._listeners = [listener.dup() for listener in server.listeners]
        server.shutdown.is_restart = True
        self._retry_at = math.inf
        server.request_stop()
        while not server.is_stopped:  # a save from here on is for the new process
            time.sleep(0.01)

    def restart(self) -> None:
        """Replaces this process with the command that started it."""
        os.chdir(self._module.folder)
        environment = self._environment | self.drafts.environment()
        system.replace_process([sys.executable, *sys.orig_argv[1:]], environment, self._listeners)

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
