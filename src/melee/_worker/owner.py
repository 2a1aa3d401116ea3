"""The worker of a data folder that this process owns: how it starts, takes a program, and stops.

It holds the folder's lock from its start to its close, and through a restore.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from typing import Self

from .._base import IDLE_SECONDS, AnyDict, BadInput, Error, Outage, RemoteError, logger, python_clocks, shlex, span_text
from .._objects import Program, blank_program, move_python_clocks
from .._sqlite import never_free
from .._storage import (
    FAILING_TIMERS,
    FILES_EACH_SECOND,
    AppTransaction,
    Backups,
    Checkpointer,
    Folder,
    Job,
    Restore,
    Store,
    Survey,
    Task,
    open_store,
)
from .._turns import Close, Interruptible, Lease, this_thread, unregister_host
from .loaded import LoadedObject, ObjectTurn
from .timeline import Timeline
from .worker import Worker, enrol_consumers, why_waiting


class _DataClock:
    """The real time, and however far `melee dev` has moved it. That is stored with the data, as a commit."""

    is_running = True

    def __init__(self, store: Store) -> None:
        self._store, self.ahead = store, float(store.settings().get("ahead", 0))

    def now(self) -> float:
        return (python_clocks.real or time.time)() + self.ahead  # a call asks several times, so this is inlined

    def move_to(self, moment: float) -> None:
        if (gap := moment - self.now()) > 0:
            self._store.put_settings({"ahead": self.ahead + gap})
            self.ahead += gap
            python_clocks.update()

    def return_to_real_time(self) -> None:
        if not self.ahead:
            raise BadInput("The clock has not been moved, so there is nothing to rewind.", 409)
        self._store.change("DELETE FROM settings WHERE key IN ('ahead', 'rewind')")
        self._store.sync()
        self.ahead = 0


def refuse_ahead(path: str, ahead: float, *, is_backup: bool = False) -> None:
    if ahead:
        cause = f"The clock of {path} is {span_text(ahead)} ahead, and only `melee dev` runs on a moved clock."
        ways_out = (
            "Go back to the real time and to the data of then with `melee rewind`, "
            "or to the real time alone with `melee rewind --keep-data`."
        )
        if is_backup:
            ways_out = f"First give it the real time with `melee rewind --keep-data --data {shlex.quote(path)}`."
        raise BadInput(f"{cause} {ways_out}", 409)


class Driver:
    """What runs a worker's agenda: a server or a sandbox. A command's worker has only this."""

    def has_stale_code(self) -> bool:
        """Whether the code on disk was refused, so that the running code's migrations must not be applied again."""
        return False

    def replace_worker(self, change: Callable[[], None]) -> None:
        """Closes the worker, has its files changed, and goes on with a new one."""
        raise BadInput("A command cannot restore the data that it is using.", 409)

    def advance_data_clock(self, when: str | float, end: float | None, real_seconds: float) -> AnyDict:
        """Under `melee dev`, moves the clock for up to some real seconds."""
        raise BadInput("Only a running `melee dev` can move its clock. In a test, use sandbox.advance.", 409)

    def return_to_real_time(self, worker: Owner) -> None:
        """Sets the data's clock back. The agenda notices that, and so does the next start."""
        worker.clock.return_to_real_time()
        worker.share_clock(worker.program)


class Owner(Worker):
    """The worker of a data folder that this process owns. A server, a sandbox and a command all `start` one."""

    driver = Driver()

    def __init__(self, store: Store, program: Program, clock: Callable[[], float] | None, may_be_ahead: bool) -> None:
        self.clock, self._own_clock, self.may_be_ahead = _DataClock(store), clock, may_be_ahead
        super().__init__(store, program, clock or self.clock.now)
        self.store, self.run_id = store, os.urandom(8).hex()
        self.checkpointer, self.survey = Checkpointer(store), Survey(store)
        self.backups = Backups(store, self.checkpointer)
        self.resets = 0
        self.on_fork: Callable[[], None] = lambda: None
        for job in self.steps.suspects.on_last_trial:  # so that it is the first task
            self.agenda.plan(Task(job.queue, job.seq if job.kind == "operation" else job.object), 0)

    @classmethod
    def start(
        cls,
        folder: Folder,
        program: Program,
        role: str,
        clock: Callable[[], float] | None = None,
        *,
        timeout: float = 10.0,
        install: bool = True,
        may_be_ahead: bool = False,
        is_dev: bool = False,
    ) -> Self:
        """Claims the folder and opens its store. Without `install`, nothing is migrated or renamed."""
        with contextlib.ExitStack() as undo:
            folder.claim(role, timeout)
            undo.callback(folder.release)
            worker = cls._open(folder, program, clock, may_be_ahead or is_dev)
            undo.callback(worker.close, clean=False)
            if is_dev:
                worker.develop()
            if install:
                with Interruptible(worker):
                    worker.install(program)
            undo.pop_all()
        return worker

    @classmethod
    def _open(cls, folder: Folder, program: Program, clock: Callable[[], float] | None, may_be_ahead: bool) -> Self:
        Restore(folder).finish()
        with contextlib.ExitStack() as undo:
            worker = cls(undo.enter_context(contextlib.closing(open_store(folder))), program, clock, may_be_ahead)
            refuse_ahead(folder.path, 0 if may_be_ahead else worker.clock.ahead)
            undo.pop_all()
        return worker

    def spare_caller(self) -> Lease:
        """Takes this thread's lease out, so that `stop` does not cut off the request that asked for it."""
        self.leases.discard(lease := this_thread.lease or Lease(self))
        return lease

    def successor(self) -> Self:
        """A worker on the same folder, once this one has been closed. It has yet to be given a program."""
        return self._open(self.folder, blank_program(), self._own_clock, self.may_be_ahead)

    def is_off_real_time(self) -> bool:
        return bool(self._own_clock or self.clock.ahead)

    def share_clock(self, program: Program, *, is_moving: bool = False) -> None:
        """Has Python's own clocks, and the processes that are connected, follow the data's clock."""
        if self._own_clock is None and self.may_be_ahead:
            if self.clock.ahead or is_moving:
                move_python_clocks(program, self.clock)
            else:
                python_clocks.leave(self.clock)
            self.folder.announce(ahead=self.clock.ahead)

    def develop(self) -> None:
        """Does what only `melee dev` does: it keeps a timeline, and takes a backup before a migration."""
        self.keep_timeline()
        self.before_migration = self.backups.protect
        self.share_clock(blank_program())

    def keep_timeline(self) -> None:
        self.steps.timeline = Timeline()
        self.objects.on_job = self.steps.timeline.on_job
        self.objects.unload()

    def install(self, program: Program) -> None:
        """Switches to a program. Running steps end on the old one."""
        self.share_clock(program)
        self.backups.forget(self.backups.unused.__contains__)
        self._prepare_shared(program)
        self.checkpointer.move_files()  # an earlier rename may have been cut short
        with self.store.lock:  # so that no commit comes between a rename and the code that knows of it
            for old, new in program.app.renames.items():
                for name in self.objects.rename(self.store, old, new):
                    logger.warning("%s stays orphaned, because %s exists too.", name, program.current_name(name))
            self.program, self.store.current_name = program, program.current_name
        self.checkpointer.move_files()
        tasks = [Task("plan"), Task("clock")]
        # A failing timer deserves a try under new code.
        tasks += [Task("retry", seq) for (seq,) in self.store.scan(f"SELECT seq FROM {FAILING_TIMERS}")]
        tasks += [Task("projections", name) for name, built in program.classes.items() if built.projection]
        for task in tasks:
            self.agenda.plan(task, 0)
        self.refresh_feeds()

    def refresh_feeds(self) -> None:
        for name in {feed.name for feed in self.objects.feeds.all()}:
            self.objects.feeds.invalidate(name)

    def _prepare_shared(self, program: Program) -> None:
        """Migrates app.db, so that a fault shows now, and gives each consumer a cursor."""
        app_db, before = self.app_db, self.app_db.schema
        if program.schema != before:
            app_db.schema = program.schema
        is_needed = program.consumers or (program.schema.migrations and self.folder.durable)
        if is_needed or (program.schema.folder and app_db.exists()):
            try:
                with app_db.transaction() as transaction:
                    transaction.start()
                    waiting = enrol_consumers(transaction.run, program)
            except BaseException:
                app_db.schema = before
                raise
            for name, gone in waiting.items():
                logger.warning("The consumer %s waits. %s", name, why_waiting(program.consumers[name][0], gone))

    def tidy(self) -> None:
        """The server calls this every second."""
        self.objects.unload(used_before=time.monotonic() - IDLE_SECONDS)
        with contextlib.suppress(Outage):  # the store's next user hears of it
            self.objects.recover()
            self.objects.store_calls()
            self.survey.look(FILES_EACH_SECOND)
        if self.app_db.needs_stamp():  # another process may have made it
            self.app_db.renew_stamp_if_free()

    def cut(self, lease: Lease) -> None:
        """Takes back all that a lease holds, once its `cut` is set. What it was doing is never committed."""
        assert lease.cut
        lease.stop_waiting()
        transactions, turns = lease.transactions[:], lease.turns[:]
        # A job that passes its own deadline counts as having raised. A request's deadline or a stop is not its fault.
        job = transactions[0].job if transactions and not lease.is_request and not self.closed else None
        with Lease(self) as new_holder:
            for transaction in transactions:
                if isinstance(transaction, AppTransaction) and transaction.seize(new_holder):
                    transaction.app_db.give_up(new_holder)
            for turn in reversed(turns):
                if isinstance(turn, ObjectTurn) and turn.table.fence(turn, lease, new_holder):
                    try:
                        if job and turn is turns[0]:
                            self._fail_overdue(self.objects.load(turn, new_holder), job, RemoteError(*lease.cut))
                    except Outage as outage:
                        logger.error("%s", outage)
                    finally:
                        turn.release(new_holder)
        if lease.on_cut:
            lease.on_cut(Outage(*lease.cut))

    def _fail_overdue(self, obj: LoadedObject, job: Job, error: Error) -> None:
        obj.is_stale = True  # it was loaded outside a `Visit`, so nothing else would clean it up
        if obj.number is not None:
            self.steps.handle_failure(obj, job, error)

    def mend_interrupt(self) -> None:
        """Also plans anew from the store, since the Ctrl-C may have come between a commit and the planning after it."""
        super().mend_interrupt()
        self.objects.mend_interrupt()
        self.app_db.mend_interrupt()
        self.agenda.mend_interrupt()
        self.agenda.plan(Task("plan"), 0)

    def close(self, *, clean: bool = True) -> None:
        """Stops, and frees the folder. Unless it is `clean`, files are left as a dead process leaves them."""
        unregister_host(self)
        try:
            self.stop(clean=clean)
        finally:
            self.folder.release()

    def stop(self, why: str = "The worker has stopped.", *, clean: bool = True, code: int = 1001) -> None:
        if self.closed:
            return
        self.closed = why
        self.steps.suspects.close()
        with contextlib.ExitStack() as rest:  # a Ctrl-C in a long checkpoint must still close the files
            rest.callback(python_clocks.leave, self.clock)
            rest.callback(self.store.close, clean=clean)
            rest.callback(self.app_db.close, clean=clean)
            for lease in list(self.leases):
                lease.cut = lease.cut or ("WorkerError", self.closed)
                self.cut(lease)
            self.objects.unload()
            if clean:
                with contextlib.suppress(Outage):
                    self.store.sync()  # for the answers that are waiting
                    self.objects.store_calls()
            self.objects.broadcaster.close(Close(code, why))
            self.checkpointer.close(clean=clean)

    def forked(self) -> None:
        self.closed = (
            "This process is a fork of the one that opened the app, which still owns the objects. "
            "Run `melee worker`, and use app.connect() in the processes that fork."
        )
        for lease in self.leases:
            lease.cut = ("WorkerError", self.closed)
        never_free(self)
        self.leases, self.replacement = set(), None
        self.steps.suspects.close(is_owner=False)
        self.store.forked(self.closed)
        self.app_db.forked(from_host=True)
        self.folder.release()
        self.on_fork()
