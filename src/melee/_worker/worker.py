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

from .._base import (
    MAX_VALUE,
    AnyDict,
    Fault,
    NotFound,
    Outage,
    cross_each,
    dumps,
    encode_value,
    explain_error,
    hashlib,
    shlex,
)
from .._objects import Program
from .._sqlite import MigrationFailed
from .._storage import AT_ONCE, AppDatabase, BackupFolder, Job, Store, StoreView, Task
from .._turns import Host, Interruptible, Lease, Outgoing, Stream, this_thread
from .agenda import Agenda, Feed
from .clients import Clients
from .failures import as_remote
from .loaded import LoadedObject, LoadedObjects, Visit
from .read_model import ReadModel, Reloaded
from .steps import Steps


def waiting_consumers(cursors: Iterable[tuple[str, str]], program: Program) -> dict[str, str]:
    """The new consumers whose topic has the cursor of a removed one, so that they may be renames. Maps new to old."""
    stored, declared = set(cursors), {(name, topic) for name, (topic, _) in program.consumers.items()}
    gone = {topic: name for name, topic in sorted(stored - declared)}
    return {name: gone[topic] for name, topic in sorted(declared - stored) if topic in gone}


def enrol_consumers(run: Callable[..., list[Any]], program: Program) -> dict[str, str]:
    """Gives each new consumer a cursor at the start of the log, except those that must wait, which it names."""
    waiting = waiting_consumers(run("SELECT name, topic FROM _melee_cursors"), program)
    for name, (topic, _) in program.consumers.items():
        if name not in waiting:
            run("INSERT OR IGNORE INTO _melee_cursors VALUES (?, ?, 0, NULL)", name, topic)
    return waiting


def why_waiting(topic: str, gone: str) -> str:
    return (
        f"It is new and {gone} is gone, so it may be a rename. To go on where {gone} stopped, mark it "
        f"@app.consumer({dumps(topic)}, name={dumps(gone)}). To start from the oldest entry, "
        f"type: melee forget {shlex.quote(gone)}"
    )


class Worker(Host):
    """The host that runs objects in this process. On a snapshot, it serves the dry run of `melee check`."""

    program: Program

    def __init__(self, store: StoreView, program: Program, clock: Callable[[], float] | None = None) -> None:
        super().__init__(clock)
        self.folder, self.program, self.agenda = store.folder, program, Agenda()
        self.objects = LoadedObjects(self, store, self.agenda)
        self.steps = Steps(self, self.objects)
        self.clients = Clients(self.steps)
        self.app_db = AppDatabase(self, store.folder, store if isinstance(store, Store) else None)
        self.app_db.schema = program.schema

    def explain(self, failed: MigrationFailed) -> Fault:
        """Adds the way back, if `melee dev` took a backup before the migration ran."""
        backup_folder, root = BackupFolder(self.folder), self.program.app.root
        if (name := self.objects.store.settings().get(failed.applied or "")) not in backup_folder.names():
            return failed.fault
        is_usual = self.folder.path == os.path.join(root or os.getcwd(), ".melee")
        command = shlex.join(["melee", "restore", backup_folder / name, *["--data", self.folder.path] * (not is_usual)])
        way_back = f"To go back to the data as it was before that ran, type: {command}"
        return failed.fault._replace(message=f"{failed.fault.message} {way_back}")

    def call(self, name: str, method: str, args: list[Any], create: bool) -> Any:
        with Interruptible(self), Visit(self.objects, name, answers=True) as obj:
            self.steps.catch_up(obj)
            self.steps.admit(obj, create)
            self.objects.calls[name] = obj.arrived
            return self._answer(obj, method, args)

    def _answer(self, obj: LoadedObject, method: str, args: list[Any]) -> Any:
        try:
            return self.steps.step(obj, "call", method, args)
        except BaseException as error:
            raise as_remote(error)  # noqa: B904 (its cause is set)

    def send(self, name: str, message: AnyDict) -> AnyDict:
        """Applies a message of `melee.send`, unless its receipt says that it has been."""
        receipt = dumps([message["sender"], message["request_id"]])
        call = json.dumps([message["method"], message["args"]], sort_keys=True)
        if len(call) > MAX_VALUE // 2:
            encode_value(message)  # which refuses one past the limit
        fingerprint = hashlib.blake2b(call.encode(), digest_size=16).hexdigest()
        with Interruptible(self), Visit(self.objects, name, answers=True) as obj:
            if stuck := self.steps.catch_up(obj):
                raise stuck
            sql = "SELECT fingerprint, reply FROM receipts WHERE (object, key) = (?, ?)"
            for earlier, reply in self.objects.store.run(sql, obj.name, receipt):
                return dict(json.loads(reply)) if earlier == fingerprint else {"status": "Reused"}
            body = message | {"receipt": receipt, "fingerprint": fingerprint}
            return self.steps.deliver(obj, Job(None, obj.name, "own", "message", AT_ONCE, body=body))

    def query(self, class_name: str, question: AnyDict) -> Any:
        while True:
            with Interruptible(self), contextlib.suppress(Reloaded), self.objects.reading():
                return ReadModel(self.steps, class_name).answer(**question)

    def watch(self, name: str, method: str, args: list[Any], create: bool, view: str | None = None) -> Feed:
        """The feed of a method's result, up to date. It lasts for as long as someone holds it."""
        with Visit(self.objects, name) as obj:
            self.steps.catch_up(obj)
            self.steps.admit(obj, create)
            feed = self.objects.feeds.feed(name, method, args, view)
            feed.stale |= self.now() > feed.at + 1  # it may depend on the time
        try:
            self.refresh(feed)
        except Exception as error:
            if view is None or isinstance(error, NotFound | Outage):
                raise
            self.agenda.plan(Task("feed", feed), 0)  # the page is open already, and hears of it from its feed
        return feed

    def subscribe(self, viewer: Stream, name: str, method: str, args: list[Any], create: bool) -> None:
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
        was_refreshing, obj.lease.is_refreshing = obj.lease.is_refreshing, True
        try:
            result = self._answer(obj, feed.method, cross_each(feed.args))
        finally:
            obj.lease.is_refreshing = was_refreshing
        if feed.view and result is not None:
            result = self.program.views.render(feed.view, result, f"{obj.turn.class_name}.{feed.method}")
        return dumps(result)
