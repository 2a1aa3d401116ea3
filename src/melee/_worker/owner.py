"""The worker of a data folder that this process owns: how it starts, takes a program, and stops.

It holds the folder's lock from its start to its close, and through a restore.
"""

from __future__ import annotations

import contextlib
import os
import time

from .._base import IDLE_SECONDS, BadInput, Error, Outage, RemoteError, logger, python_clocks, span_text, system
from .._objects import Program, Step
from .._sqlite import never_free
from .._storage import (
    AppTransaction,
    Backups,
    Checkpointer,
    Cursors,
    Folder,
    Job,
    Message,
    Operation,
    Restore,
    Store,
    Survey,
    Task,
    Timer,
    open_store,
)
from .._turns import Cancellation, Close, Interruptible, Lease, this_thread, unregister_host
from .driver import Driver
from .loaded_object import LoadedObject, ObjectTurn
from .runner import Runner
from .sweep import Sweep
from .worker import Worker, enrol_consumers, why_waiting


class _DataClock:
    """The real time, and however far `melee dev` has moved it. That is stored with the data, as a commit."""

    is_running = True

    def __init__(self, store: Store) -> None:
        self._store = store
        self.ahead = store.settings().ahead

    def now(self) -> float:
        return (python_clocks.real or time.time)() + self.ahead  # a call asks several times, so this is inlined

    def move_to(self, moment: float) -> None:
        gap = moment - self.now()
        if gap > 0:
            self._store.put_settings({"ahead": self.ahead + gap}, shared=True)
            self.ahead += gap
            python_clocks.update()

    def return_to_real_time(self) -> None:
        if not self.ahead:
            raise BadInput("The clock has not been moved, so there is nothing to rewind.", 409)
        self._store.drop_settings(["ahead", "rewind"])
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
            ways_out = (
                f"First give it the real time with `melee rewind --keep-data --data {system.command_line(path)}`."
            )
        raise BadInput(f"{cause} {ways_out}", 409)


def _task_of(job: Job) -> Task:
    if isinstance(job, Operation):
        return Task("operation", job.seq)
    return Task(job.queue if isinstance(job, Message) else "own", job.object)


class Owner(Worker):
    """The worker of a data folder that this process owns, with the parts that write to that folder."""

    def __init__(self, store: Store, program: Program, driver: Driver) -> None:
        self.clock = _DataClock(store)
        super().__init__(store, program, driver, driver.clock or self.clock.now)
        self.store = store
        self.run_id = os.urandom(8).hex()
        self.checkpointer = Checkpointer(store)
        self.survey = Survey(store)
        self.backups = Backups(store, self.checkpointer)
        self.sweep = Sweep(self, store, self.checkpointer)
        self.runner = Runner(self, store, self.sweep)
        self.before_migration = self.backups.protect if driver.is_dev else None
        for job in self.steps.suspects.on_last_trial:  # planned now, so that such a job is the first task
            self.agenda.plan(_task_of(job), 0)

    def spare_caller(self) -> Lease:
        """Takes this thread's lease out, so that `stop` does not cancel the request that asked for it."""
        lease = this_thread.lease or Lease(self)
        self.leases.discard(lease)
        return lease

    def is_off_real_time(self) -> bool:
        return bool(self.driver.clock or self.clock.ahead)

    def share_clock(self, program: Program, *, is_moving: bool = False) -> None:
        """Has Python's own clocks, and the processes that are connected, follow the data's clock."""
        if self.driver.clock is None and self.driver.may_be_ahead:
            if self.clock.ahead or is_moving:
                program.move_python_clocks(self.clock)
            else:
                python_clocks.leave(self.clock)
            self.folder.announce(ahead=self.clock.ahead)

    def return_to_real_time(self) -> None:
        """Sets the data's clock back, and leaves the data as it is."""
        with self.driver.moving_clock():
            self.clock.return_to_real_time()
            self.share_clock(self.program)
            self.agenda.plan(Task("clock"), 0)

    def install(self, program: Program) -> None:
        """Switches to a program. Running steps end on the old one."""
        self.share_clock(program)
        self.backups.forget(self.backups.unused.__contains__)
        self._prepare_shared(program)
        self.checkpointer.move_files()  # an earlier rename may have been interrupted
        with self.store.lock:  # so that no commit comes between a rename and the code that knows of it
            for old, new in program.app.renames.items():
                for name in self.objects.rename(self.store, old, new):
                    logger.warning("%s stays orphaned, because %s exists too.", name, program.current_name(name))
            self.program = program
            self.store.renames = program.app.renames
        self.checkpointer.move_files()
        tasks = [Task("plan"), Task("clock")]
        # A failing timer deserves a try under new code.
        tasks += [Task("retry", seq) for seq in self.store.jobs.failing_timers()]
        tasks += [Task("projections", name) for name, built in program.classes.items() if built.projection]
        for task in tasks:
            self.agenda.plan(task, 0)
        self.refresh_feeds()

    def refresh_feeds(self) -> None:
        for name in {feed.name for feed in self.objects.feeds.all()}:
            self.objects.feeds.invalidate(name)

    def _prepare_shared(self, program: Program) -> None:
        """Migrates app.db, so that a fault shows now, and gives each consumer a cursor."""
        app_db = self.app_db
        before = self.app_db.schema
        if program.schema != before:
            app_db.schema = program.schema
        is_needed = program.consumers or (program.schema.migrations and self.folder.durable)
        if is_needed or (program.schema.folder and app_db.exists()):
            try:
                with app_db.transaction() as transaction:
                    transaction.start()
                    waiting = enrol_consumers(Cursors(transaction.run), program)
            except BaseException:
                app_db.schema = before
                raise
            for name, gone in waiting.items():
                logger.warning("The consumer %s waits. %s", name, why_waiting(program.consumers[name].topic, gone))

    def tidy(self) -> None:
        """The server calls this every second."""
        self.objects.unload(used_before=time.monotonic() - IDLE_SECONDS)
        with contextlib.suppress(Outage):  # the store's next user hears of it
            self.objects.recover()
            self.objects.store_calls()
            self.survey.look(self.survey.FILES_EACH_SECOND)
        if self.app_db.needs_stamp():  # another process may have made it
            self.app_db.renew_stamp_if_free()

    def reclaim(self, lease: Lease) -> None:
        """Takes back all that a lease holds, once it is cancelled. What it was doing is never committed."""
        assert lease.cancellation
        lease.stop_waiting()
        transactions = lease.transactions[:]
        turns = lease.turns[:]
        # A job that passes its own deadline counts as having raised. A request's deadline or a stop is not its fault.
        step = transactions[0] if transactions and not lease.is_request and not self.closed else None
        job = step.job if isinstance(step, Step) else None
        with Lease(self) as new_holder:
            for transaction in transactions:
                if isinstance(transaction, AppTransaction) and transaction.seize(new_holder):
                    transaction.app_db.give_up(new_holder)
            for turn in reversed(turns):
                if isinstance(turn, ObjectTurn) and turn.table.fence(turn, lease, new_holder):
                    try:
                        if job and turn is turns[0]:
                            error = RemoteError(lease.cancellation.remote_class, lease.cancellation.message)
                            self._fail_overdue(self.objects.load(turn, new_holder), job, error)
                    except Outage as outage:
                        logger.error("%s", outage)
                    finally:
                        turn.release(new_holder)
        if lease.on_cancel:
            lease.on_cancel(lease.cancellation.error())

    def _fail_overdue(self, obj: LoadedObject, job: Timer | Message, error: Error) -> None:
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
                lease.cancellation = lease.cancellation or Cancellation("WorkerError", self.closed)
                self.reclaim(lease)
            self.objects.attempts.drop_all()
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
            lease.cancellation = Cancellation("WorkerError", self.closed)
        never_free(self)
        self.leases = set()
        self.replacement = None
        self.steps.suspects.close(is_owner=False)
        self.store.forked(self.closed)
        self.app_db.forked(from_host=True)
        self.folder.release()
        self.driver.forked()


def assemble_worker(folder: Folder, program: Program, driver: Driver) -> Owner:
    """Opens the store of a folder that this process has claimed, and makes a worker on it.

    Every worker is made here, at a start and after a restore. Its program has yet to be installed.
    """
    Restore(folder).finish()
    with contextlib.ExitStack() as undo:
        store = undo.enter_context(contextlib.closing(open_store(folder)))
        worker = Owner(store, program, driver)
        if not driver.may_be_ahead:
            refuse_ahead(folder.path, worker.clock.ahead)
        if driver.is_dev:  # the code may not build, and then no `install` comes to share the clock
            worker.share_clock(Program.stand_in())
        undo.pop_all()
    return worker


def start_worker(folder: Folder, program: Program, driver: Driver, *, timeout: float, install: bool = True) -> Owner:
    """Claims a folder, for which it waits up to `timeout`. Without `install`, nothing is migrated or renamed."""
    with contextlib.ExitStack() as undo:
        folder.claim(driver.role, timeout)
        undo.callback(folder.release)
        worker = assemble_worker(folder, program, driver)
        undo.callback(worker.close, clean=False)
        if install:
            with Interruptible(worker):
                worker.install(program)
        undo.pop_all()
    return worker
