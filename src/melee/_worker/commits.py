"""Commits what a visitor has done to an object, and sets off what follows: tasks, sends and refreshes.

A step's pages and effects enter the store in one transaction, under the store's lock. Its sends are queued under the
same lock, so clients get them in the order of the commits. A lease that has been cancelled commits nothing.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import cast

from .._base import Damaged, Outage
from .._sqlite import Wal
from .._storage import ObjectFile, Store, StoreView, Task
from .._turns import DESTROYED, Broadcaster, Rooms
from .agenda import Agenda, Sweeps
from .attempts import Attempts
from .feeds import Feeds
from .loaded_object import LoadedObject


def _apply_step(
    store: Store, obj: LoadedObject, written: ObjectFile | None
) -> tuple[float, int] | tuple[None, None] | None:
    """Runs inside the store's transaction. Gives the object's first own job, unless that cannot have changed."""
    if written:
        written.commit_to(store)
    effects = obj.effects
    if effects.statements:
        effects.apply(store.db, obj.turn.name)
    return store.jobs.first_own(obj.turn.name) if effects.may_change_own_queue else None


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
        written = file if file and file.end_step() and not effects.destroys else None
        if written or effects.statements:
            self._write(obj, written, has_writes=True)
            if effects.statements:
                self._follow_up(obj)
            self._feeds.note_write(obj.turn.name)
        elif effects.sends or effects.joined:
            self._write(obj, None, has_writes=False)
        if effects.sends or effects.joined:
            effects.clear()

    def _write(self, obj: LoadedObject, written: ObjectFile | None, *, has_writes: bool) -> None:
        """`written` is the object's file, if that has pages to store."""
        store = self._store
        lease = obj.lease
        effects = obj.effects
        # This step may have read from another app's store, and that must be on disk before this commit can be.
        if lease.seen and len(lease.seen) > (1 if obj.wal in lease.seen else 0):
            lease.sync(but=obj.wal)
        if not isinstance(store, Store):
            return
        with store.lock:
            lease.check()  # the fence: whoever cancels a lease takes this lock before passing its turns on
            if obj.wal is not store.wal:  # a sync has failed since the object was loaded, and the store was reopened
                raise Outage("StorageError", cast(str, obj.wal and obj.wal.failure))
            if has_writes and not obj.is_void:
                self._store_step(store, obj, written)
            if obj.is_void or effects.sends or effects.joined or effects.destroys:
                self._tell_clients(store, obj)
        # In a dry run, and after a reset, the store has not taken the pages, so the file must keep them.
        if written and not obj.is_void:
            written.committed()

    def _store_step(self, store: Store, obj: LoadedObject, written: ObjectFile | None) -> None:
        effects = obj.effects
        if store.damage and obj.file and not effects.destroys:
            damage = store.damage.get(obj.name)
            if damage:  # it was found during the step
                raise Damaged(damage)
        try:
            shares = obj.lease.shares_commits or obj.number is None  # a creation shares the commit of the first step
            if shares or store.wal.written < store.wal.commits:
                first = store.write_shared(_apply_step, store, obj, written, first_serial=effects.first_serial)
                if not shares:
                    store.commit_shared()
            else:
                autocommit = not effects.statements and written is not None and written.rewrites_one_row(store)
                first = store.write(_apply_step, store, obj, written, autocommit=autocommit)
        except Outage as outage:
            cause = outage.message.removeprefix(f"{store.path}: ")
            message = f"{store.folder.object_path(obj.name)}: {cause} (as its step went into {store.path})"
            if not store.folder.is_full():  # `status` sees a full disk for itself, and for only as long as it lasts
                store.write_failure = message
            raise Outage(outage.remote_class, message) from outage.__cause__
        if first:
            obj.due, seq = first
            timer = effects.timer
            obj.first_timer = timer if timer and timer.seq == seq else None
        obj.commit = store.wal.commits
        store.write_failure = None

    def _tell_clients(self, store: Store, obj: LoadedObject) -> None:
        effects = obj.effects
        number = obj.number or 0  # an object that is only now being made has no clients
        if effects.joined:
            self._rooms.add(number, obj.name, effects.joined)
        if obj.is_void:
            obj.due = None
            obj.commit = store.wal.commits
        elif effects.sends:
            if effects.closed:
                self._rooms.remove(number, effects.closed)
            self._broadcaster.send(effects.sends, obj.wal, obj.last_seen())
        if obj.is_void or effects.destroys:
            self.end_streams([number], [obj.name], obj.wal, obj.commit)

    def _follow_up(self, obj: LoadedObject) -> None:
        """Brings the object up to date with its committed effects, plans what they lead to, and clears them."""
        effects = obj.effects
        for column, value in effects.columns.items():
            setattr(obj, column, value)
        self.plan_own_jobs(obj)
        if effects.may_drop_operations:
            self._attempts.drop_gone()
        if effects.tasks:
            obj.turn.is_passing = False  # an operation or a reply may soon need it again
            for task in dict.fromkeys(effects.tasks):
                self._agenda.plan(task, 0)
        if effects.expires is not None:
            self._sweeps.plan(effects.expires)
        if effects.destroys:  # messages may have been waiting while it was suspended
            self.has_destroyed = True
            self._agenda.plan(Task("inbox", obj.name), 0)
            obj.drop_step()
        else:
            effects.clear()

    def plan_own_jobs(self, obj: LoadedObject) -> None:
        if obj.due is not None and not obj.suspension:
            self._agenda.plan(Task("own", obj.turn.name), obj.due)

    def end_streams(self, numbers: Iterable[int], names: Iterable[str], wal: Wal | None, commit: int) -> None:
        """Closes the clients and viewers of objects that are gone."""
        if clients := self._rooms.empty(numbers):
            self._broadcaster.send([(clients, DESTROYED)], wal, commit)
        for name in names:
            self._feeds.end(name, wal, commit)
