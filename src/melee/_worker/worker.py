"""The worker, which is the host that runs objects in this process.

What a handle talks to, and what a program is installed in. It is handed its clock, and knows nothing of HTTP or
of Trio.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterable
from typing import Any

from .._base import MAX_VALUE, Fault, Json, NotFound, Outage, dumps, encode_value, explain_error, hashlib, system
from .._objects import Program
from .._sqlite import MigrationFailed
from .._storage import AT_ONCE, AppDatabase, BackupFolder, Cursors, Message, Receipt, Store, StoreView, Task
from .._turns import (
    Interruptible,
    Lease,
    Outgoing,
    QueryAnswer,
    Question,
    SentMessage,
    StoredReply,
    Stream,
    this_thread,
)
from .agenda import Agenda
from .clients import Clients
from .driver import Driver
from .executor import Executor, StepsHost
from .failures import as_remote
from .feeds import Feed, refreshing
from .firing_log import FiringLog
from .instances import Instances
from .loaded import LoadedObjects, Visit
from .loaded_object import LoadedObject
from .read_model import ReadModel, Reloaded
from .steps import Steps
from .stored_work import cross_each
from .timeline import Timeline


def waiting_consumers(cursors: Iterable[tuple[str, str]], program: Program) -> dict[str, str]:
    """The new consumers whose topic has the cursor of a removed one, so that they may be renames. Maps new to old."""
    stored = set(cursors)
    declared = {(name, topic) for name, (topic, _) in program.consumers.items()}
    gone = {topic: name for name, topic in sorted(stored - declared)}
    return {name: gone[topic] for name, topic in sorted(declared - stored) if topic in gone}


def enrol_consumers(cursors: Cursors, program: Program) -> dict[str, str]:
    """Gives each new consumer a cursor at the start of the log, except those that must wait, which it names."""
    waiting = waiting_consumers([(each.name, each.topic) for each in cursors.all()], program)
    for name, (topic, _) in program.consumers.items():
        if name not in waiting:
            cursors.enrol(name, topic)
    return waiting


def why_waiting(topic: str, gone: str) -> str:
    return (
        f"It is new and {gone} is gone, so it may be a rename. To go on where {gone} stopped, mark it "
        f"@app.consumer({dumps(topic)}, name={dumps(gone)}). To start from the oldest entry, "
        f"type: melee forget {system.command_line(gone)}"
    )


class Worker(StepsHost):
    """The host that runs objects in this process. On a snapshot, it serves the dry run of `melee check`."""

    def __init__(self, store: StoreView, program: Program, driver: Driver, clock: Callable[[], float]) -> None:
        super().__init__(clock)
        self.folder = store.folder
        self.program = program
        self.driver = driver
        self.sandboxed = driver.is_sandbox
        self.is_dry_run = not isinstance(store, Store)
        self.agenda = Agenda(driver)
        self.timeline = Timeline(is_kept=driver.keeps_timeline)
        self.objects = LoadedObjects(self, store, self.agenda, self.timeline, driver)
        self.executor = Executor(self, self.objects, self.timeline, driver.faults)
        self.instances = Instances(self.executor, self.objects, driver.faults)
        self.steps = Steps(self.executor, self.instances, self.objects, FiringLog(driver.log_firing))
        self.clients = Clients(self.steps, self.executor, self.objects, driver)
        self.app_db = AppDatabase(
            self, store.folder, store if isinstance(store, Store) else None, schema=program.schema
        )

    def after_lease(self) -> None:
        self.driver.after_lease()

    def explain(self, failed: MigrationFailed) -> Fault:
        """Adds the way back, if `melee dev` took a backup before the migration ran."""
        backup_folder = BackupFolder(self.folder)
        name = self.objects.store.settings().backup_for(failed.applied or "")
        if name is None or name not in backup_folder.names():
            return failed.fault
        words = ["melee", "restore", backup_folder / name]
        if self.folder.path != os.path.join(self.program.app.root or os.getcwd(), ".melee"):
            words += ["--data", self.folder.path]
        command = system.command_line(*words)
        way_back = f"To take all the data back to before that ran, with every later write undone, type: {command}"
        return failed.fault._replace(message=f"{failed.fault.message} {way_back}")

    def call(self, name: str, method: str, args: list[Json], create: bool) -> Json:
        with Interruptible(self), Visit(self.objects, name, answers=True) as obj:
            self.steps.catch_up(obj)
            self.steps.admit(obj, create)
            self.objects.calls[name] = obj.arrived
            return self._answer(obj, method, args)

    def _answer(self, obj: LoadedObject, method: str, args: list[Json]) -> Json:
        try:
            return self.executor.step(obj, "call", method, args)
        except BaseException as error:
            raise as_remote(error)  # noqa: B904 (its cause is set)

    def send(self, name: str, message: SentMessage) -> StoredReply:
        """Applies a message of `melee.send`, unless its receipt says that it has been."""
        key = dumps([message["sender"], message["request_id"]])
        call = json.dumps([message["method"], message["args"]], sort_keys=True)
        if len(call) > MAX_VALUE // 2:
            encode_value(message)  # which refuses a message past the limit
        fingerprint = hashlib.blake2b(call.encode(), digest_size=16).hexdigest()
        receipt = Receipt(message["request_id"], message["keep"], key, fingerprint)
        with Interruptible(self), Visit(self.objects, name, answers=True) as obj:
            if stuck := self.steps.catch_up(obj):
                raise stuck
            if stored := self.objects.store.receipts.reply(obj.name, receipt):
                return stored
            job = Message(
                None,
                obj.name,
                "own",
                AT_ONCE,
                message["method"],
                message["args"],
                signed_by=message["sender"],
                create=message["create"],
                receipt=receipt,
            )
            return self.steps.deliver(obj, job)

    def query(self, class_name: str, question: Question) -> QueryAnswer:
        while True:
            with Interruptible(self), contextlib.suppress(Reloaded), self.objects.reading():
                return ReadModel(self.steps, class_name).answer(**question)

    def watch(self, name: str, method: str, args: list[Json], create: bool, view: str | None = None) -> Feed:
        """The feed of a method's result, up to date. It lasts for as long as someone holds it."""
        with Visit(self.objects, name) as obj:
            self.steps.catch_up(obj)
            self.steps.admit(obj, create)
            feed = self.objects.feeds.feed(name, method, args, view)
            if self.now() > feed.at + 1:  # the result may depend on the time
                feed.stale = True
        try:
            self.refresh(feed)
        except Exception as error:
            if view is None or isinstance(error, NotFound | Outage):
                raise
            self.agenda.plan(Task("feed", feed), 0)  # the page is open already, and hears of it from its feed
        return feed

    def subscribe(self, viewer: Stream, name: str, method: str, args: list[Json], create: bool) -> None:
        with Interruptible(self), contextlib.nullcontext() if this_thread.lease else Lease(self):
            self.watch(name, method, args, create).add(viewer)
            self.objects.broadcaster.add(viewer)

    def refresh(self, feed: Feed) -> None:
        with Visit(self.objects, feed.name) as obj:
            if feed.stale and not feed.ended:
                try:
                    feed.stale = False  # first, since a reload may set it again meanwhile, without the turn
                    feed.show(Outgoing(self._evaluate(obj, feed)), obj.wal, obj.last_seen())
                except BaseException as error:
                    feed.stale = True
                    feed.show(Outgoing(dumps(explain_error(error)), "failed"), obj.wal, obj.last_seen())
                    raise
                feed.at = self.now()

    def _evaluate(self, obj: LoadedObject, feed: Feed) -> str:
        self.steps.admit(obj, create=False)
        was_refreshing, refreshing.is_active = refreshing.is_active, True
        try:
            result: Any = self._answer(obj, feed.method, cross_each(feed.args))  # unchecked, though a view needs a dict
        finally:
            refreshing.is_active = was_refreshing
        if feed.view and result is not None:
            result = self.program.views.render(feed.view, result, f"{obj.turn.class_name}.{feed.method}")
        return dumps(result)
