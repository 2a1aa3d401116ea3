"""Runs the server of `melee dev`, `melee serve` and `melee worker`, until a signal or a reload stops it."""

from __future__ import annotations

import gc
import threading

from .._app import Reloader
from .._base import BuildError, Error, import_late, signal, system, trio
from .._objects import Importer, Program
from .._operator import DataFolder
from .._server import Console, Mode, Server, ServerOptions
from .._worker import clock_text
from .invocation import Invocation
from .signals import signal_handlers

_TRIM_DELAY = 0.05  # seconds, so that the first request goes first
_DEV_GRACE_SECONDS = 0.5
_ADDRESS_STYLE = 1  # the terminal's code for bold
_CLOCK_STYLE = 33  # and for yellow


def serve_app(run: Invocation, mode: Mode) -> int:
    options = run.options
    if mode == "dev":
        system.allow_replacement()
    gc.disable()  # until the start is over. The collector would look through the libraries again and again as they load
    import_late("trio")
    reloader = Reloader(run.module, run.data) if mode == "dev" else None

    def start(folder: DataFolder, program: Program) -> Server:
        if run.is_deployed:
            run.console.take_records(unless_configured=True)
        grace = _DEV_GRACE_SECONDS if reloader else options.grace
        server_options = ServerOptions(
            f"melee {mode}",
            mode,
            options.host,
            options.port,
            options.allow_host,
            options.timeout,
            grace,
            console=run.console,
        )
        return Server(folder.files, program, server_options)

    folder = run.usual_folder()
    try:
        program = reloader.load() if reloader else run.module.load()
        folder = run.folder_of(program)
        server = start(folder, program)
    except BuildError as fault:
        if not reloader:
            raise
        server = start(folder, Program.stand_in())
        reloader.report(server.gateway, fault)
    if reloader:
        # The reloader must also follow the modules that routes import as they run.
        run.cleanup.enter_context(Importer(run.module.root, reloader.code.follow))
    trio.run(_serve_until_signalled, run.console, server, reloader)
    if server.lost:
        raise Error(server.lost)
    if reloader and server.shutdown.is_restart:
        run.replace_process_at_exit(reloader.restart)
    return 0


async def _serve_until_signalled(console: Console, server: Server, reloader: Reloader | None) -> None:
    signals: list[int] = []

    def on_signal(number: int, frame: object) -> None:
        server.shutdown.is_restart = False
        if signals:  # a second signal ends the wait for running work
            server.shutdown.grace = 0
        signals.append(number)
        server.request_stop()

    async with server.running():
        signal_handlers.handle(on_signal, signal.SIGINT, *system.stop_signals)
        console.say(f"melee {server.gateway.mode} is listening on {server.url}", _ADDRESS_STYLE)
        if reloader:
            console.say(f"The inspector is at {server.url}/_melee")
            if server.worker.clock.ahead:
                console.say(clock_text(server.worker.now(), server.worker.clock.ahead), _CLOCK_STYLE)
            threading.Thread(target=reloader.watch, args=(server,), name="melee reloader", daemon=True).start()
        gc.freeze()  # the collector need not look at the libraries again
        gc.enable()
        with trio.move_on_after(_TRIM_DELAY):
            await server.wait_for_stop_request()
        system.trim_memory()  # compiling melee has left much
        await server.wait_for_stop_request()
    # A second Ctrl-C is ignored during the exit, except before a restart, whose process would go on ignoring it.
    signal_handlers.handle(
        signal.SIG_DFL if server.shutdown.is_restart else signal.SIG_IGN, signal.SIGINT, *system.stop_signals
    )
