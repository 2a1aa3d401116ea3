"""`App`, which an app's module makes.

Collects what the user declares, and offers the ways to run it.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import types
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import ClassVar, Self

from .._base import (
    GRACE_SECONDS,
    MAX_BODY,
    Error,
    F,
    as_seconds,
    checked_text,
    python_clocks,
    seen_by_users,
    tempfile,
    trio,
)
from .._objects import Build, Declarations, Declaring, Durable, Program, ProgramHost, Route, SourceLine, is_durable
from .._operator import Operator
from .._server import Mode, Remote, Server, ServerOptions, VirtualTime
from .._storage import AppDb, guard_against_sqlite3
from .._testing import Sandbox
from .._turns import Host, find_host, nearby_hosts, register_host, this_thread
from .embedding import Embedding
from .source import Source


def _callers_frame() -> types.FrameType:
    """The frame of the user's code that has called the function that asks."""
    return sys._getframe(2)  # noqa: SLF001


@seen_by_users
class _Verb:
    """`app.get` and its kin: declares a route, as a decorator or by itself with `to=`."""

    def __init__(self, verb: str, routes: list[Route]) -> None:
        self._verb = verb
        self._routes = routes

    def __call__(
        self,
        pattern: str,
        *,
        csrf: bool = True,
        to: Callable[..., object] | None = None,
        view: str | None = None,
        redirect: str | None = None,
        id: str | tuple[str, ...] | None = None,
        create: bool = False,
        live: bool = False,
    ) -> Callable[[F], F]:
        if not isinstance(pattern, str):
            raise TypeError(f'A route starts with its pattern, as in @app.{self._verb.lower()}("/").')
        caller = _callers_frame()
        place = SourceLine(caller.f_code.co_filename, caller.f_lineno)
        route = Route(
            self._verb, pattern, place, csrf=csrf, to=to, view=view, redirect=redirect, id=id, create=create, live=live
        )
        self._routes.append(route)

        def attach(handler: F) -> F:
            route.handler = handler
            return handler

        return attach

    __call__.__qualname__ = "route"  # so that the TypeError for a wrong option says route(), not __call__()


class App(Declaring):
    """An app. Its folder and classes are the calling module's, unless `classes` lists them for embedding."""

    _open: ClassVar[dict[str, App]] = {}  # those that `open` has begun in this process, by the data folder's real path

    def __init__(
        self,
        *,
        classes: Iterable[type[Durable]] | None = None,
        root: str | Path | None = None,
        data: str | Path | None = None,
        renames: Mapping[str, str] | None = None,
        sweep: float | timedelta | None = 300,
        prune: bool = True,
        timeout: float | timedelta = 30,
        max_body: int = MAX_BODY,
        grace: float | timedelta = GRACE_SECONDS,
    ) -> None:
        namespace = _callers_frame().f_globals
        home = Path(os.path.abspath(root or os.path.dirname(namespace.get("__file__", ""))))
        declared = Declarations(renames=dict(renames or {}), prune=prune, max_body=max_body)
        super().__init__(declared)
        declared.data = Path(os.path.abspath(data)) if data else home / ".melee"
        declared.root = home if root or classes is None else None
        declared.namespace = namespace if classes is None else None
        declared.classes = list(classes or ())
        declared.sweep = None if sweep is None else as_seconds(sweep, "sweep")
        declared.timeout = as_seconds(timeout, "timeout")
        declared.grace = as_seconds(grace, "grace")
        if declared.timeout <= 0 or (declared.sweep is not None and declared.sweep <= 0):
            raise ValueError("timeout= and sweep= take a positive time. To have no sweep, use sweep=None.")
        for cls in declared.classes:
            if not is_durable(cls):
                raise TypeError(f"classes= takes subclasses of Durable, not {cls!r}.")
        if declared.grace < 0:
            raise ValueError(f"grace= is how long a stop waits, so it cannot be {grace}.")
        if "sqlite3" in sys.modules:  # the program may connect before app.db is first used
            guard_against_sqlite3()
        self._remote: Remote | None = None  # while it is open or connected
        self._opened_by = 0  # the id of that process, which a forked child does not share
        self._made_at = python_clocks.real_time()
        self._source: Source | None = None
        self.get = _Verb("GET", declared.routes)
        self.post = _Verb("POST", declared.routes)
        self.put = _Verb("PUT", declared.routes)
        self.patch = _Verb("PATCH", declared.routes)
        self.delete = _Verb("DELETE", declared.routes)
        self.db = AppDb(self._host)
        """The app's own database."""
        self.operator = Operator(self._host)
        """The operator's calls."""

    def _host(self) -> Host:
        """A sandbox, or else the host of this very app, or else any."""
        for host in nearby_hosts():
            if host.sandboxed or (isinstance(host, ProgramHost) and host.program.app is self._declarations):
                return host
        return find_host()

    def before(self, filter: F) -> F:
        """Marks a filter, which runs before every route and may halt or return a response."""
        self._declarations.filters.append(filter)
        return filter

    def not_found(self, handler: F) -> F:
        """Marks the handler for what is not found."""
        self._declarations.handlers[404] = handler
        return handler

    def rejected(self, handler: F) -> F:
        """Marks the handler for an uncaught `Reject`, which finds that in `request.error`."""
        self._declarations.handlers[422] = handler
        return handler

    def error(self, handler: F) -> F:
        """Marks the handler for uncaught errors, which finds the error in `request.error`."""
        self._declarations.handlers[500] = handler
        return handler

    def consumer(self, topic: str, *, name: str | None = None) -> Callable[[F], F]:
        """Marks a function that is given each entry of a topic. Its writes to `app.db` happen exactly once.

        Its place in the log is kept under `name`, which is by default the function's.
        """
        topic = checked_text(topic, "A consumer's topic")

        def declare(function: F) -> F:
            known_as = function.__name__ if name is None else checked_text(name, "A consumer's name")
            self._declarations.add_consumer(known_as, topic, function)
            return function

        return declare

    def sandbox(
        self,
        start: float | datetime | None = None,
        *,
        seed: int | None = None,
        patch_time: bool = True,
        data: str | Path | None = None,
    ) -> Sandbox:
        """For tests: the app on temporary data, with every clock stopped at `start` or now.

        With a `seed`, it takes at random the liberties that production may take. `data` is a backup to start from.
        """
        return Sandbox(self._declarations, start, seed=seed, patch_time=patch_time, data=data)

    def open(self, data: str | Path | None = None, *, inspector: bool = False) -> Self:
        """Has the objects at hand until `close`. The first process hosts them, and the others connect to it.

        It replaces another app that this process has open on the same data. The `inspector` is served on loopback.
        """
        if this_thread.importing:  # the command that imports it will do the hosting
            return self
        self._refuse_second()
        monkey = sys.modules.get("gevent.monkey")
        if monkey and monkey.is_module_patched("select"):
            raise Error(
                "app.open() needs real threads, which gevent has patched away, "
                "so run `melee worker` beside this program, and use app.connect() here."
            )
        folder = self._declarations.data_folder(data)
        program = Build(self._declarations).run()
        if self._source is None:
            self._source = Source(program, self._made_at)
        source = self._source
        path = os.path.realpath(folder.path)
        old = self._open.get(path)
        embedding = self._take_over(old, program, source, inspector) if old else None
        if embedding is None:
            embedding = Embedding(folder, program, source, inspector)
            embedding.open()
        self._open[path] = self
        return self._own(embedding)

    def _take_over(self, old: App, program: Program, source: Source, inspector: bool) -> Embedding | None:
        """Takes the embedding of another app on the same data. If that refuses the new program, the app is closed."""
        remote = old._remote
        if isinstance(remote, Embedding) and remote.replace_program(program, source, inspector):
            old._disown()
            return remote
        old.close()
        return None

    def connect(self, data: str | Path | None = None) -> Self:
        """Reaches the objects of the process that hosts them, such as `melee worker`, until `close`. It never hosts."""
        if this_thread.importing:
            return self
        self._refuse_second()
        remote = Remote(self._declarations.data_folder(data), Build(self._declarations).run(web=False))
        remote.folder.check_format()
        register_host(remote)
        return self._own(remote)

    def _refuse_second(self) -> None:
        if self._remote and self._opened_by == os.getpid():
            raise Error("This app is already open in this process. Call app.close() first.")
        self.close()  # what a forked child has inherited

    def _own(self, remote: Remote) -> Self:
        self._opened_by = os.getpid()
        self._remote = remote
        atexit.register(self.close)
        return self

    def _disown(self) -> Remote | None:
        remote, self._remote = self._remote, None
        atexit.unregister(self.close)
        for path in [path for path, app in self._open.items() if app is self]:
            del self._open[path]
        return remote

    def close(self) -> None:
        """Ends what `open` or `connect` began, after the `grace` for its work. It also runs as the program exits."""
        if remote := self._disown():
            remote.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, KeyboardInterrupt) and isinstance(self._remote, Embedding) and self._remote.server:
            self._remote.server.shutdown.drains = False
        self.close()

    @contextlib.asynccontextmanager
    async def _serving(
        self, data: str | Path | None, mode: Mode, host: str, port: int, allow_hosts: Iterable[str] = ()
    ) -> AsyncIterator[Server]:
        virtual = VirtualTime.current()
        program = Build(self._declarations).run()
        with contextlib.ExitStack() as cleanup:
            if virtual and not data:  # or a month of virtual time would be left in the real data
                data = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="melee-"))
            if virtual:
                program.move_python_clocks(virtual)
                cleanup.callback(python_clocks.leave, virtual)
            options = ServerOptions(
                "a Trio program",
                mode,
                host,
                port,
                allow_hosts,
                is_embedded=mode == "worker",
                virtual=virtual,
                passes_ctrl_c_on=True,
            )
            server = Server(self._declarations.data_folder(data), program, options)
            async with server.running():
                yield server

    @contextlib.asynccontextmanager
    async def running(self, data: str | Path | None = None) -> AsyncIterator[Self]:
        """Hosts the objects inside a Trio program, for as long as the block runs."""
        async with self._serving(data, "worker", "127.0.0.1", 0):
            yield self

    async def serve(
        self,
        port: int = 4567,
        *,
        host: str = "127.0.0.1",
        data: str | Path | None = None,
        allow_hosts: Iterable[str] = (),
        task_status: trio.TaskStatus[str] | None = None,
    ) -> None:
        """Serves the app inside a Trio program until it is cancelled. `nursery.start` gives its URL."""
        async with self._serving(data, "serve", host, port, allow_hosts) as server:
            if task_status:
                task_status.started(server.url)
            await trio.sleep_forever()
