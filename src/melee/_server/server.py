"""The server, which listens and drives one worker.

Puts it together in one Trio run: the connections, the timer loop, and the watchdog that enforces deadlines.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from .._base import Error, Json, T, as_build_error, futures, import_for_server, is_ctrl_c, logger, signal, system, trio
from .._objects import Program, call_limiter
from .._storage import Folder
from .._turns import Lease, open_hosts, register_host
from .._worker import AdvanceReport, Driver, Interrupted, OnInterrupt, Owner, assemble_worker, start_worker
from .advancer import Advancer
from .console import Console
from .core import run_interruptibly, uninterrupted
from .deadlines import Deadlines
from .gateway import Gateway, Mode
from .listening import open_listeners
from .polling import open_poller
from .pool import Pool
from .reactor import Reactor
from .stopping import Shutdown
from .takeover import host_facts
from .timer_loop import TimerLoop, wait_until
from .virtual_time import VirtualTime, count_stuck


def write_stubs(folder: Folder, program: Program) -> None:
    with contextlib.suppress(OSError):  # it is only there to be read
        Path(folder / "objects.pyi").write_text(program.stubs(), "utf-8")
        system.inherit_owner(folder / "objects.pyi")


class ServerOptions(NamedTuple):
    """What differs between `melee dev`, `melee serve`, `melee worker` and the servers inside other programs."""

    role: str  # what other processes are told owns the data folder
    mode: Mode
    host: str = "127.0.0.1"
    port: int = 0
    allow_hosts: Iterable[str] = ()
    timeout: float | None = None  # for a request, in place of the app's
    grace: float | None = None  # for a stop, in place of the app's
    claim_timeout: float = 10.0  # for a command to let go of the data folder
    console: Console | None = None  # a command has one, and exits if its data is lost
    is_embedded: bool = False  # whether a stop waits for the work that is due, and another process may take over
    virtual: VirtualTime | None = None
    passes_ctrl_c_on: bool = False  # whether it runs in a user's Trio program, which is to get Ctrl-C
    on_yield: Callable[[], bool] | None = None  # answers a newer process that asks to take over


class Server(Reactor, Driver):
    """Starts a worker, listens, and drives the worker's agenda. It closes the worker in the end."""

    def __init__(self, folder: Folder, program: Program, options: ServerOptions) -> None:
        import_for_server()
        self._options = options
        self.virtual = options.virtual
        self.role = options.role
        self.clock = options.virtual.now if options.virtual else None
        self.is_dev = options.mode == "dev"
        self.may_be_ahead = self.is_dev
        self.keeps_timeline = self.is_dev
        is_virtual = options.virtual is not None
        self.shutdown = Shutdown(self, grace=options.grace, drains=options.is_embedded, is_virtual=is_virtual)
        self._timers = TimerLoop(self, is_virtual=is_virtual)
        self._advancer = Advancer(self, self._timers)
        self._changing = threading.RLock()  # held to replace the program or the worker, or to close the worker
        self._follows_virtual_time = False  # whether its instrument has been added to Trio
        self._awaiting = 0  # the pool's threads that wait for an async operation. Only Trio's thread counts them
        self.is_stopped = False
        self.lost: str | None = None  # why it cannot go on, if it cannot
        self.resets = 0  # how often the data has changed in a way that may mend a build
        with contextlib.ExitStack() as undo:
            worker = start_worker(folder, program, self, timeout=options.claim_timeout)
            undo.callback(worker.close)
            self._stop_request = trio.Event()  # only now, so that a process that cannot host does not import Trio
            hosts_calls: dict[str, Callable[[], Json]] = {}  # which another process's `app.open()` makes
            if options.on_yield:
                hosts_calls = {"yield": options.on_yield, "inspector": self.show_inspector}
            super().__init__(Gateway(worker, options.mode, options.allow_hosts, hosts_calls), options.console)
            self.listeners = open_listeners(options.host, options.port)
            undo.callback(self.close_listeners)
            self.poller = open_poller(self.listeners)
            undo.callback(self.poller.close)
            self._adopt(program)
            self._announce()
            undo.pop_all()
        # This process's threads may need the pool as soon as they can find the worker.
        self.pool = Pool(self.after_lease if is_virtual else None)
        worker.checkpointer.start()
        register_host(worker)

    def _announce(self) -> None:
        address, self.port = self.listeners[0].getsockname()[:2]
        address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
        self.url = f"http://[{address}]:{self.port}" if ":" in address else f"http://{address}:{self.port}"
        self.worker.folder.announce(self.gateway.token, host=address, port=self.port)

    def show_inspector(self) -> str:
        """Serves the inspector from now on, and gives the server's URL."""
        self.keeps_timeline = True  # for the worker that a restore makes
        self.worker.timeline.is_kept = True
        return self.url

    def request_stop(self) -> None:
        """Ends the `wait_for_stop_request` of whoever runs the server. Any thread may call this."""
        self.soon(self._stop_request.set)

    async def wait_for_stop_request(self) -> None:
        await self._stop_request.wait()

    def _give_up(self, why: str) -> None:
        self.lost = why
        if self.console:
            self.request_stop()
        else:
            logger.error("%s", why)

    # What the worker asks of its driver

    def wake(self, due: float) -> None:
        self._timers.wake(due)

    def defer(self, work: Callable[[], None]) -> None:
        self.pool.submit(work)

    def message_timeout(self) -> float:
        return self.timeout

    def log_firing(self, line: str) -> None:
        if not (self.console and self.console.try_firing(line)):
            super().log_firing(line)

    def after_lease(self) -> None:
        if self._follows_virtual_time:  # which may jump once all threads are idle, so Trio has to look again
            self.soon(lambda: None)

    def data_was_reset(self) -> None:
        self.resets += 1

    @contextlib.contextmanager
    def moving_clock(self) -> Iterator[None]:
        with self._timers.held():
            yield
            self._advancer.show_clock()

    def install(self, program: Program) -> None:
        with self._changing:
            self.worker.install(program)
            self._adopt(program)

    def close_worker(self, *, clean: bool = True) -> None:
        with self._changing:
            self.is_stopped = True
            self.worker.close(clean=clean)

    def replace_worker(self, change: Callable[[], None]) -> None:
        """Gives running work half a second. After that its worker is closed, and refuses its commits."""
        with self._changing, self._timers.held(), contextlib.ExitStack() as after:
            old = self.worker
            old.store.check_running()
            after.callback(self.is_open.set)
            self.is_open.clear()
            old.replacement = threading.get_ident(), self.is_open
            lease = old.spare_caller()
            wait_until(lambda: not old.leases and len(old.guests) <= 1, 0.5)  # the restore is itself a guest
            after.callback(self._start_successor, old, lease)
            old.stop("The data has been replaced by a backup.", code=1012)
            change()

    def _start_successor(self, old: Owner, lease: Lease) -> None:
        """Assembles a worker on the restored data, and puts it in the old one's place."""
        try:
            new = assemble_worker(old.folder, Program.stand_in(), self)
            lease.host = new
        except Exception as error:
            # It is lost before the folder is let go, or `app.open()` might try to host that again.
            self.lost = f"The data could not be opened again, so the server has stopped. {error}"
            self.close_worker()
            self._give_up(self.lost)
            raise
        self.gateway.serve_from(new)
        new.checkpointer.start()
        try:
            if self.gateway.fault:  # the running code is not that on disk, and its migrations must not run again
                self.data_was_reset()  # so that the reloader builds the app again
            else:
                self.install(old.program)
        except Error as error:
            self.gateway.fault = as_build_error(error, (old.program.app.namespace or {}).get("__file__", "app.py"))
            logger.error("The code does not run on the restored data.\n%s", self.gateway.fault)
        finally:
            open_hosts[open_hosts.index(old)] = new  # last, or other threads would find it before it has its classes
        self.gateway.edition.change("code")

    def advance_data_clock(self, when: str | float, end: float | None, real_seconds: float) -> AdvanceReport:
        if self.gateway.mode != "dev":
            return super().advance_data_clock(when, end, real_seconds)
        return self._advancer.advance(when, end, real_seconds)

    def has_stale_code(self) -> bool:
        return bool(self.gateway.fault)

    def _adopt(self, program: Program) -> None:
        """Takes up a new program's settings, and wakes the work that was waiting for good code."""
        self.timeout = self._options.timeout or program.app.timeout
        self.read_timeout = min(self.timeout, 10.0)
        self.gateway.fault = None
        self.worker.runner.retry_failures()
        self.wake(0)
        write_stubs(self.worker.folder, program)
        self.worker.folder.announce(timeout=self.timeout)
        self.worker.folder.record_host(host_facts(program, is_embedded=self._options.is_embedded))

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Serves beside the block, in a task of its own, so that the block's errors come out as they are."""
        stop = trio.Event()
        stopped = trio.Event()
        failures: list[BaseException] = []
        self._token = trio.lowlevel.current_trio_token()

        async def serve() -> None:
            try:
                await self._serve(stop)
            except Exception as error:
                failures.append(error)
                self._give_up(f"The server has stopped on an error: {error!r}")
            finally:
                stopped.set()

        trio.lowlevel.spawn_system_task(serve)
        try:
            if self.virtual:  # lets the server start watching the clock before the block can move it
                await trio.lowlevel.checkpoint()
            yield
        except (KeyboardInterrupt, trio.Cancelled, BaseExceptionGroup):
            self.shutdown.drains = False
            raise
        finally:
            stop.set()
            try:
                with trio.CancelScope(shield=True):
                    await stopped.wait()
            finally:
                self.shutdown.grace = 0  # a Ctrl-C gets through the shield, and must end the wait for running work
        if failures:
            raise failures[0]

    async def _serve(self, stop: trio.Event) -> None:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.poller.close)
            for close in (self._hang_up, self.pool.close, self.close_worker, self.close_listeners):
                cleanup.callback(close)
            async with trio.open_nursery() as self._nursery:
                if self.virtual:
                    self._follows_virtual_time = True
                    cleanup.enter_context(self.virtual.watching(self._is_busy, self._running_step, self._has_timeouts))
                else:
                    self._nursery.start_soon(uninterrupted(), self._watchdog)
                self._nursery.start_soon(uninterrupted(), self._timers.run)
                await self._take_requests(stop)
                self.shutdown.stop_taking_work()
                await trio.to_thread.run_sync(self._shut_down_gracefully, limiter=call_limiter())
                self._nursery.cancel_scope.cancel()

    async def _take_requests(self, stop: trio.Event) -> None:
        async with trio.open_nursery() as reading:
            reading.start_soon(uninterrupted(), self._read)
            async with trio.open_nursery() as accepting:
                for listener in self.listeners:
                    accepting.start_soon(uninterrupted(), self._accept, listener)
                await stop.wait()
                accepting.cancel_scope.cancel()
            if self.shutdown.is_restart:  # for the first request of a client that was accepted just now
                await trio.sleep(0.05)
            reading.cancel_scope.cancel()

    def finish_background_work(self) -> None:
        """Starts no more of the agenda, and waits for what is running. Requests are still answered."""
        self.horizon = -math.inf
        while self.worker.agenda.running and not self.worker.closed:
            time.sleep(0.01)

    def _shut_down_gracefully(self) -> None:
        self.shutdown.wait()
        self.close_worker()

    def _is_busy(self) -> bool:
        return self.pool.load > self._awaiting + count_stuck(self.worker.objects.attempts) or bool(self.worker.leases)

    def _has_timeouts(self) -> bool:
        return any(attempt.timeout for attempt in self.worker.objects.attempts.running())

    def _running_step(self) -> int | None:
        """A number that identifies the agenda's running step, or None if there is none.

        Operations and requests do not count, since they may be waiting for the test.
        """
        others = self.worker.objects.attempts.threads + sum(each.state == "answering" for each in self.connections)
        return self.pool.begun if self.pool.load > others else None

    def _hang_up(self) -> None:
        self.rpc_connections.close()
        for connection in list(self.connections):
            connection.close()

    def forked(self) -> None:
        """A child must not keep the port busy, nor answer the parent's clients if it returns from a handler."""
        clients = [each.sock for each in self.connections] + [each.sock for each in self.rpc_connections.open]
        for sock in self.listeners + clients:
            sock.close()
        self.pool.forked()

    async def _watchdog(self) -> None:
        """Ten times a second, enforces the deadlines of leases, attempts and connections, and checks the folder."""
        deadlines = Deadlines(self.pool)
        for count in itertools.count(1):
            await trio.sleep(0.1)
            deadlines.enforce(self.worker)
            self.worker.steps.suspects.end_long_trial()
            self._timers.count_blocked()
            moment = time.monotonic()
            for connection in list(self.connections):
                connection.expire(moment)
            if loss := self._loss_of_data():
                self.lost = loss
                await trio.to_thread.run_sync(lambda: self.close_worker(clean=False), limiter=call_limiter())
                self._give_up(loss)
            elif count % 10 == 0:
                self.pool.submit(self.worker.tidy)
            elif count % 2 == 1 and self.worker.app_db.is_open and self.worker.app_db.needs_stamp():
                self.pool.submit(self.worker.app_db.renew_stamp_if_free)

    def _loss_of_data(self) -> str | None:
        worker = self.worker
        folder = worker.folder
        loss = None
        if folder.is_lost() or worker.store.wal.is_replaced:
            loss = f"{folder.path} was deleted or replaced while in use. Start again; `melee reset` needs no restart."
        elif folder.is_overwritten():
            loss = f"Files were copied over {folder.path} while in use. Put that backup back with `melee restore`."
        return None if worker.closed else loss  # asked last, since a worker that closes blanks its lock

    def run_async(self, start: Callable[[], Awaitable[T]], on_interrupt: OnInterrupt) -> T | None:
        """Runs an async operation on Trio's thread, and waits for it on this one."""
        outcome: futures.Future[T | None] = futures.Future()

        @trio.lowlevel.disable_ki_protection  # so that Ctrl-C can end one that never awaits
        async def operate() -> T:
            return await start()

        async def run() -> None:
            self._awaiting += 1
            try:
                outcome.set_result(await run_interruptibly(operate, on_interrupt))
            except BaseException as error:
                if self._options.passes_ctrl_c_on and BaseExceptionGroup("", [error]).subgroup(is_ctrl_c):
                    outcome.set_exception(Interrupted("It was interrupted by Ctrl-C."))
                    return signal.raise_signal(signal.SIGINT)  # which Trio now hands to the main task
                outcome.set_exception(error)
                if self._nursery.cancel_scope.cancel_called and not isinstance(error, Exception):
                    raise
            finally:
                self._awaiting -= 1

        self.spawn(run)
        return outcome.result()
