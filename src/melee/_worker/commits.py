"""Commits what a visitor has done to an object, and sets off what follows: tasks, sends and refreshes.

A step's pages and effects enter the store in one transaction, under the store's lock. Its sends are queued under the
same lock, so clients get them in the order of the commits. A lease that has been cancelled commits nothing.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import cast

from .._base import Damaged, Outage
from .._sqlite import Wal
from .._storage import Store, StoreView, Task
from .._turns import DESTROYED, Broadcaster, Rooms
from .agenda import Agenda, Sweeps
from .attempts import Attempts
from .feeds import Feeds
from .loaded_object import LoadedObject


class Committer:
    """Makes steps real. The caller holds the object's turn, and drops the step if a commit raises."""

    def __init__(
        self,
        store: StoreView,
        agenda: Agenda,
        sweeps: Sweeps,
        rooms: Rooms,
        broadcaster: Broadcaster,
        feeds: Feeds,
        attempts: Attempts,
    ) -> None:
        self._store = store
        self._agenda = agenda
        self._sweeps = sweeps
        self._rooms = rooms
        self._broadcaster = broadcaster
        self._feeds = feeds
        self._attempts = attempts
        self.has_destroyed = False  # tells a sandbox, which has no checkpoint thread, that there are files to delete

    def commit(self, obj: LoadedObject) -> None:
        """The one place where a step becomes real: its pages and its effects enter the store in one transaction."""
        file = obj.file
        effects = obj.effects
        store = self._store
        if file and file.db.begun:
            file.db.commit()
        has_writes = bool(effects.statements or (file and file.has_writes))
        if not has_writes and not effects.sends and not effects.joined:
            return
        # This step may have read from another app's store, and that must be on disk before this commit can be.
        own_logs = 1 if obj.wal in obj.lease.seen else 0
        if len(obj.lease.seen) > own_logs:
            obj.lease.sync(but=obj.wal)
        if isinstance(store, Store):
            self._write(store, obj, has_writes)
        vars(obj).update(effects.columns)
        if effects.statements:
            self._plan_what_follows(obj)
        if effects.destroys:
            obj.drop_step()
        elif effects.statements or effects.sends or effects.joined:
            effects.clear()
        if has_writes:
            self._feeds.note_write(obj.turn.name)
        if obj.file:
            obj.file.choose_journal()

    def _write(self, store: Store, obj: LoadedObject, has_writes: bool) -> None:
        with store.lock:
            obj.lease.check()  # the fence: whoever cancels a lease takes this lock before passing its turns on
            if obj.wal is not store.wal:  # a sync has failed since the object was loaded, and the store was reopened
                raise Outage("StorageError", cast(str, obj.wal and obj.wal.failure))
            if has_writes and not obj.is_void:
                self._store_step(store, obj)
            number = obj.number or 0  # an object that is only now being made has no clients
            if obj.effects.joined:
                self._rooms.add(number, obj.name, obj.effects.joined)
            if obj.is_void:
                obj.due = None
                obj.commit = store.wal.commits
                return self.end_streams([number], [obj.name], obj.wal, obj.commit)
            if obj.effects.sends:
                self._rooms.remove(number, obj.effects.closed)
                self._broadcaster.send(obj.effects.sends, obj.wal, obj.last_seen())
            if obj.effects.destroys:
                self.end_streams([number], [obj.name], obj.wal, obj.commit)
        if has_writes and obj.file and not obj.effects.destroys:
            obj.file.committed()

    def _store_step(self, store: Store, obj: LoadedObject) -> None:
        if store.damage and obj.file and not obj.effects.destroys:
            damage = store.damage.get(obj.name)
            if damage:  # it was found during the step
                raise Damaged(damage)
        try:
            autocommit = not obj.effects.statements and obj.file is not None and obj.file.rewrites_one_row(store)
            obj.due = store.write(self._apply, store, obj, autocommit=autocommit)
        except Outage as outage:
            cause = outage.message.removeprefix(f"{store.path}: ")
            message = f"{store.folder.object_path(obj.name)}: {cause} (as its step went into {store.path})"
            if not store.folder.is_full():  # `status` sees a full disk for itself, and for only as long as it lasts
                store.write_failure = message
            raise Outage(outage.remote_class, message) from outage.__cause__
        obj.commit = store.wal.commits
        store.write_failure = None

    @staticmethod
    def _apply(store: Store, obj: LoadedObject) -> float | None:
        """Runs inside the store's transaction. Gives the time at which the object's first own job is then due."""
        if obj.file and obj.file.has_writes and not obj.effects.destroys:
            obj.file.commit_to(store)
        if not obj.effects.statements:
            return obj.due
        obj.effects.apply(obj.name)
        return store.jobs.first_due(obj.name) if obj.effects.may_change_own_queue else obj.due

    def _plan_what_follows(self, obj: LoadedObject) -> None:
        self.plan_own_jobs(obj)
        if obj.effects.may_drop_operations:
            self._attempts.drop_gone()
        for task in dict.fromkeys(obj.effects.tasks):
            self._agenda.plan(task, 0)
        if obj.effects.destroys:  # messages may have been waiting while it was suspended
            self.has_destroyed = True
            self._agenda.plan(Task("inbox", obj.name), 0)
        if obj.effects.expires is not None:
            self._sweeps.plan(obj.effects.expires)

    def plan_own_jobs(self, obj: LoadedObject) -> None:
        if obj.due is not None and not obj.suspension:
            self._agenda.plan(Task("own", obj.turn.name), obj.due)

    def end_streams(self, numbers: Iterable[int], names: Iterable[str], wal: Wal | None, commit: int) -> None:
        """Closes the clients and viewers of objects that are gone."""
        if clients := self._rooms.empty(numbers):
            self._broadcaster.send([(clients, DESTROYED)], wal, commit)
        for name in names:
            self._feeds.end(name, wal, commit)
