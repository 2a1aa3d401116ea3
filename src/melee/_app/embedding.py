"""Hosts the objects inside another program, and hands them from one process to the next.

`app.open()`. Each process that opens a data folder gets a `Remote` for it. One of them at a time also runs the
worker, which comes before the remote in `open_hosts`. The folder's lock decides which process that is:

    the folder is free    a newcomer hosts. So does an earlier process, if it has the classes of the last host, that
                          host was embedded, and its own source is unchanged. If its source has changed, it waits a
                          second, and must also have that host's melee and migrations, and fit the stored work
    an embedded host      yields to a newcomer if its source has changed. Otherwise the newcomer connects
    any other host        the newcomer connects, and never hosts
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from typing import ClassVar

from .._base import Defect, Outage, backoff, futures, headline_of, log_failure, logger, printable, trio
from .._objects import Program
from .._server import HANDOVER_SECONDS, Remote, Server, ServerOptions, host_facts
from .._storage import Folder, HostFacts, Owned, describe_owner, store_from_outside
from .._turns import open_hosts, register_host, unregister_host
from .._worker import Owner, refuse_unfit_work
from .source import Source

_STANDBY_SECONDS = 0.05  # between two looks at whether the folder has a host


class _BackgroundServer:
    """A server on a thread of its own. Trio takes over signals only on the main thread, so the program keeps them."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._ready = futures.Future[None]()
        self._has_ended = threading.Event()  # a thread cannot be joined again after a Ctrl-C
        threading.Thread(target=self._run, name="melee server", daemon=True).start()
        self._ready.result()

    def _run(self) -> None:
        server = self.server

        async def serve() -> None:
            async with server.running():
                self._ready.set_result(None)
                await server.wait_for_stop_request()

        try:
            trio.run(serve)
        except BaseException as error:
            if self._ready.done():
                raise
            for undo in (server.poller.close, server.close_listeners, server.close_worker, server.pool.close):
                undo()
            self._ready.set_exception(error)
        finally:
            self._has_ended.set()

    def close(self) -> None:
        self.server.request_stop()
        try:
            self._has_ended.wait()
        finally:  # a Ctrl-C ends the grace, but not the closing of the files
            self.server.shutdown.grace = 0
            self._has_ended.wait()
            self.server.close_worker()


class Embedding(Remote):
    """One process's `app.open()`. `_lock` is held to begin hosting, to change the program, and to close."""

    # The folders that the parent hosted at a fork. SQLite would take the parent's locks on them for this process's own.
    _inherited: ClassVar[set[str]] = set()
    _FORK = "it is a fork of the process that opened the app"

    def __init__(self, folder: Folder, program: Program, source: Source, inspector: bool) -> None:
        super().__init__(folder, program)
        self._source = source
        self._inspector = inspector
        self._lock = threading.Lock()
        self._hosting: _BackgroundServer | None = None
        self._is_over = threading.Event()
        self._obstacle = ""  # why this process has not taken over

    @property
    def server(self) -> Server | None:
        return self._hosting.server if self._hosting and not self._hosting.server.is_stopped else None

    def open(self) -> None:
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            self.expects_host = True  # a thread or a forked child that calls meanwhile waits for the outcome
            register_host(self)
            if os.path.realpath(self.folder.path) in self._inherited:
                self._obstacle = self._FORK
                undo.pop_all()
                return
            deadline = time.monotonic() + 3 * HANDOVER_SECONDS + self.program.app.grace
            while not self._try_to_host() and not self._try_to_connect():
                if time.monotonic() > deadline:
                    owner = describe_owner(self.folder.owner() or {})
                    raise Owned(f"{self.folder.path} is owned by {owner}, which does not answer.")
                time.sleep(0.02)
            self.expects_host = self.folder.last_host()["is_embedded"] or self.server is not None
            if self.expects_host:
                threading.Thread(target=self._stand_by, name="melee standby", daemon=True).start()
            undo.pop_all()

    def _try_to_host(self) -> bool:
        options = ServerOptions("app.open()", "worker", claim_timeout=0, is_embedded=True, on_yield=self._yield)
        try:
            server = Server(self.folder, self.program, options)
        except Owned:
            return False
        self._hosting = _BackgroundServer(server)
        self._announce_inspector()
        return True

    def _try_to_connect(self) -> bool:
        """Says whether there is a host that will stay."""
        owner = self.folder.owner() or {}
        if "port" not in owner:
            return False
        host = self.folder.last_host()
        try:
            if owner["role"] == "app.open()" and not self._source.changed_file() and self.ask("yield", {}, waits=False):
                return False
            lacking = sorted(self.program.classes.keys() - host["classes"])
            if host["is_embedded"] and lacking:
                raise Owned(
                    f"{self.folder.path} is hosted by {describe_owner(owner)}, "
                    f"which has no class {', '.join(lacking)}. "
                    "Give both programs the same classes, stop that one, or use another folder with data=."
                )
            self._announce_inspector()
        except Outage:  # it is on its way out
            return False
        return True

    def _yield(self) -> bool:
        """A newcomer asks this of the host, which stops if its source has changed, and says whether it has."""
        with self._lock:
            path = self._source.changed_file()
            server = self.server
            if path and server:
                logger.info("%s has changed, so a newer process takes over the objects.", printable(path))
                server.shutdown.drains = False
                server.shutdown.hands_over = True
                server.request_stop()
        return bool(path)

    def _announce_inspector(self) -> None:
        """Logs where the inspector is. That is a warning, since a notebook hides the lower levels."""
        if not self._inspector:
            return
        owner = self.folder.owner() or {}
        if self.server or owner.get("role") == "app.open()":
            url = self.server.show_inspector() if self.server else self.ask("inspector", {}, waits=False)
            logger.warning("The inspector is at %s/_melee", url)
        elif owner.get("role") == "melee dev":
            logger.warning("The inspector is at http://localhost:%s/_melee", owner.get("port"))
        else:
            logger.warning("%s hosts the objects, and has no inspector.", describe_owner(owner))

    def _stand_by(self) -> None:
        """The thread that takes over when the folder has no host."""
        pause = _STANDBY_SECONDS
        last_hosted = time.monotonic()
        while not self._is_over.wait(pause):
            with self._lock:
                try:
                    if self.closed or self.server or self.folder.owner():
                        pause = _STANDBY_SECONDS
                        last_hosted = time.monotonic()
                    else:
                        pause = self._take_over(time.monotonic() - last_hosted)
                except Exception as error:
                    obstacle = f"it failed to take over ({headline_of(error)})"
                    if obstacle != self._obstacle:
                        log_failure(error, f"This process could not take over {self.folder.path}")
                    self._obstacle = obstacle
                    pause = backoff(1)

    def _take_over(self, seconds_without_host: float) -> float:
        """Hosts if this process may, and gives the seconds until that is worth asking again."""
        last = self.folder.last_host()
        if self._hosting and self._hosting.server.lost:
            self._obstacle = "its data folder was deleted or replaced"
        elif not last["is_embedded"]:
            self._obstacle = "the last host was a server of melee's own"
        elif lacking := sorted(set(last["classes"]) - self.program.classes.keys()):
            advice = ". Restart it" if self._source.changed_file() else ""
            self._obstacle = f"it has no class {', '.join(lacking)}{advice}"
        elif (path := self._source.changed_file()) and seconds_without_host < 1:
            return 0.25  # a process with the present code goes first
        elif path and (shortfall := self._shortfall(last)):
            self._obstacle = f"{path} has changed since it started, and {shortfall}. Restart it"
        else:
            if self._try_to_host() and path:
                logger.warning(
                    "This process hosts the objects again, on its code from before %s changed.", printable(path)
                )
            return _STANDBY_SECONDS
        return 0.5

    def _shortfall(self, last_host: HostFacts) -> str | None:
        """Why code that is no longer that on disk must not take over, if it must not."""
        own = host_facts(self.program, is_embedded=True)
        if own["melee"] != last_host.get("melee"):
            return "the last host had another version of melee"
        if not set(own["migrations"]) >= set(last_host["migrations"]):
            return "it lacks a migration that the last host had"
        with store_from_outside(self.folder) as store:
            try:
                refuse_unfit_work(self.program, store, None)
            except (Defect, AttributeError) as error:
                return f"it cannot run the stored work ({error})"
        return None

    def _why_no_host(self) -> str:
        if not self._obstacle:
            return super()._why_no_host()
        return f"No process hosts {self.folder.path}. This one does not take over, because {self._obstacle}."

    def replace_program(self, program: Program, source: Source, inspector: bool) -> bool:
        """Installs new code if this process hosts, and says whether it did.

        Closing and opening again would leave a gap, in which another process could take over.
        """
        with self._lock:
            server = self.server
            if not server or server.is_stopping or self.folder.is_lost():
                return False
            server.install(program)
            self.program = program
            self.app_db.schema = program.schema
            self._source = source
            self._inspector = inspector
            self._announce_inspector()
            return True

    def close(self) -> None:
        with self._lock:
            self._is_over.set()
            hosting, self._hosting = self._hosting, None
            super().close()
        if hosting:
            hosting.close()

    def forked(self) -> None:
        """The child is connected, and never hosts, since SQLite cannot follow a fork."""
        super().forked()
        # A worker can be found before `_hosting` is set, and the folder is claimed before that.
        workers = [host for host in open_hosts if isinstance(host, Owner) and host.folder is self.folder]
        for worker in workers:
            unregister_host(worker)
        if workers or self.folder.is_claimed:
            self._inherited.add(os.path.realpath(self.folder.path))
        self.folder.release()
        self._lock = threading.Lock()
        self._is_over = threading.Event()
        self._hosting = None
        self._obstacle = self._FORK
