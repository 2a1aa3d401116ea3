"""Loads objects, visits them, commits what was done, and unloads them.

The one way to an object is a `Visit`, which holds its turn. What the visitor does stays private to its `LoadedObject`
until `commit`. So there is one way to abort, for an error, a Ctrl-C and a deadline alike: the object is dropped,
and the next visitor loads it anew. A thread that is stuck keeps its dropped object, and can commit it nowhere.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import cast

import apsw

from .._base import IDLE_SECONDS, MOST_CACHED, MOST_LOADED, Damaged, Outage
from .._objects import BuiltClass, Durable, ProgramHost, StepSlot
from .._sqlite import Wal
from .._storage import FIRST, Effects, ObjectFile, Store, StoreView, Task, WrongFile, check_object_file, unknown_file
from .._turns import DESTROYED, Broadcaster, Lease, Rooms, Turn, TurnedAway, this_thread, waits_lock
from .agenda import Agenda, Sweeps
from .driver import Driver
from .feeds import Feeds
from .timeline import Timeline


class ObjectTurn(Turn):
    """An object's turn, and what is loaded of it. `waits_lock` guards every attribute."""

    def __init__(self, table: LoadedObjects, name: str) -> None:
        super().__init__(name)
        self.table, self.class_name = table, name.partition("/")[0]
        self.object: LoadedObject | None = None
        self.used, self.weight = 0.0, 0  # while it is idle: since when, and the bytes of pages that it may have cached

    def release(self, lease: Lease) -> None:
        with waits_lock:
            evicted = self.table.mark_idle(self) if self.pass_on(lease) and self.holder is None else ()
        for obj in evicted:
            self.table.recycle(obj)


class LoadedObject:
    """An object that is loaded. Only the holder of its turn uses it.

    The fields of its `ObjectRow` are as last committed.
    """

    lease: Lease  # its visitor's
    arrived = 0.0  # when that visitor came, which may be long before its turn
    visited = math.inf  # when the one before came
    file: ObjectFile | None = None  # opened when it is first needed
    built: BuiltClass | None = None  # the version of its class that the file has been migrated for
    instance: Durable | None = None
    slot: StepSlot  # of that instance
    is_stale = False  # whether the store has changed under it, so that it is not to be visited again
    is_void = False  # whether a reset deleted it during this visit, so that its commits are discarded

    def __init__(self, turn: ObjectTurn, store: StoreView, timeline: Timeline) -> None:
        self.turn = turn
        self.wal = store.wal
        self.effects = Effects(store, timeline.on_job)
        self.commit = store.wal.commits if store.wal else 0  # the last one that may have changed it
        self.number, self.suspension, self.projection, self.shape, self.due = store.objects.row(turn.name)

    @property
    def name(self) -> str:
        return self.turn.name

    @property
    def id(self) -> str:
        return self.turn.name.partition("/")[2]

    def last_seen(self) -> int:
        """The last commit that its visitor can have read, here or in another object."""
        return max(self.commit, self.lease.seen.get(self.wal, 0)) if self.wal else 0

    def wrote(self) -> bool:
        return bool(self.effects.statements) or (self.file is not None and self.file.db.wrote())

    def drop_step(self) -> None:
        """Undoes all that has not been committed, and drops the instance."""
        file, self.file, self.built, self.instance = self.file, None, None, None
        self.effects.clear()
        if file:
            file.close()


class Visit:
    """Holds an object's turn. Outside any lease it makes one of its own, and ends by syncing what it has seen.

    With `answers` it also syncs under a background lease, such as a consumer's, unless that holds another turn.
    """

    __slots__ = ("answers", "lease", "name", "obj", "objects", "own")

    def __init__(self, objects: LoadedObjects, name: str, *, answers: bool = False) -> None:
        self.objects, self.name, self.answers = objects, name, answers

    def __enter__(self) -> LoadedObject:
        lease = this_thread.lease
        self.own = lease is None
        self.lease = lease or Lease(self.objects.host).__enter__()
        try:
            if self.own and self.objects.host.is_leaving:  # asked with the lease in hand, which a stop waits for
                raise TurnedAway("WorkerError", "The worker has stopped.")
            self.obj = self.objects.enter(self.name, self.lease)
        except BaseException:
            if self.own:
                self.lease.__exit__()
            raise
        return self.obj

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            self.objects.leave(self.obj, keep=error is None)
            lease = self.lease
            if lease.seen and (self.own or (self.answers and not lease.is_request and not lease.turns)):
                lease.sync()
        finally:
            if self.own:
                self.lease.__exit__()


class Commit:
    """Commits what the block did to an object, or else drops that."""

    __slots__ = ("obj", "objects")

    def __init__(self, objects: LoadedObjects, obj: LoadedObject) -> None:
        self.objects, self.obj = objects, obj

    def __enter__(self) -> Effects:
        return self.obj.effects

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            return self.obj.drop_step()
        try:
            self.objects.commit(self.obj)
        except BaseException:
            self.obj.drop_step()
            raise


class LoadedObjects:
    """The turns of the objects being visited, and the idle objects that stay loaded. `waits_lock` guards both."""

    def __init__(self, host: ProgramHost, store: StoreView, agenda: Agenda, timeline: Timeline, driver: Driver) -> None:
        self.host = host
        self.store = store
        self.agenda = agenda
        self.broadcaster = Broadcaster(driver.defer)
        self.rooms = Rooms()
        self.feeds = Feeds(agenda, self.broadcaster)
        self.sweeps = Sweeps(host, agenda)
        self._timeline = timeline
        self._visited: dict[str, ObjectTurn] = {}
        self._idle: OrderedDict[str, ObjectTurn] = OrderedDict()  # the least recently used first
        self._weight = 0  # of the idle ones
        self.has_destroyed = False  # tells a sandbox, which has no checkpoint thread, that there are files to delete
        self._spares: dict[str, ObjectFile] = {}  # by class. It needs no lock: a thread owns what it has popped
        self.calls: dict[str, float] = {}  # when each was last called, until stored. With no lock, it may lose one

    def enter(self, name: str, lease: Lease) -> LoadedObject:
        if lease.transactions:
            lease.transactions[0].before_visit()
        self.recover()
        arrived = self.host.now()
        with waits_lock:
            lease.check()
            if (turn := self._visited.get(name)) is None:
                turn = self._visited[name] = self._idle.pop(name) if name in self._idle else ObjectTurn(self, name)
                self._weight -= turn.weight
            must_wait = turn.join(lease)
        if must_wait:
            turn.wait(lease)
        try:
            obj = self.load(turn, lease)
        except BaseException:
            turn.release(lease)
            raise
        obj.arrived = arrived
        # In real time, an object that was idle for so long has been unloaded. A moved clock must do the same.
        if arrived - obj.visited >= IDLE_SECONDS:
            obj.instance = None
        return obj

    def load(self, turn: ObjectTurn, lease: Lease) -> LoadedObject:
        with waits_lock:
            lease.check()  # or the turn may be another's by now
            obj = turn.object
        if obj is None or obj.is_stale or turn.name in self.store.damage:
            if obj:
                obj.drop_step()
            with self.store.lock:  # a rename or reset between the read and `turn.object = obj` would miss it
                obj = LoadedObject(turn, self.store, self._timeline)
                with waits_lock:
                    lease.check()
                    turn.object = obj
        obj.lease = lease
        return obj

    def leave(self, obj: LoadedObject, *, keep: bool) -> None:
        turn, lease = obj.turn, obj.lease
        obj.visited = obj.arrived
        lease.see(obj.wal, obj.commit)
        if not keep or obj.number is None or obj.is_stale:
            obj.is_stale = True
            obj.drop_step()
        elif obj.file:
            obj.file.end_visit()
        turn.release(lease)

    def mark_idle(self, turn: ObjectTurn) -> Sequence[LoadedObject]:
        """Moves a turn that nobody holds to the idle ones, under `waits_lock`. Gives the objects that this evicts."""
        del self._visited[turn.name]
        if (obj := turn.object) is None or obj.is_stale:
            return ()
        turn.used, turn.weight = time.monotonic(), min(obj.file.size, 2**21) if obj.file else 0
        self._idle[turn.name] = turn
        self._weight += turn.weight
        if len(self._idle) <= MOST_LOADED and self._weight <= MOST_CACHED:
            return ()
        return self._evict(lambda _: len(self._idle) > MOST_LOADED or self._weight > MOST_CACHED)

    def _evict(self, goes: Callable[[ObjectTurn], bool]) -> list[LoadedObject]:
        evicted = []
        while self._idle and goes(next(iter(self._idle.values()))):
            turn = self._idle.popitem(last=False)[1]
            self._weight -= turn.weight
            evicted.append(turn.object)
            turn.object = None
        return list(filter(None, evicted))

    def unload(self, used_before: float = math.inf) -> None:
        with waits_lock:
            evicted = self._evict(lambda turn: turn.used < used_before)
        for obj in evicted:
            obj.drop_step()

    def invalidate(self, chosen: Callable[[ObjectTurn], bool], *, void: bool = False) -> None:
        """Has some objects loaded anew at their next visit."""
        with waits_lock:
            for turn in filter(chosen, [*self._visited.values(), *self._idle.values()]):
                if turn.object:
                    turn.object.is_stale, turn.object.is_void = True, turn.object.is_void or void

    def mend_interrupt(self) -> None:
        self.invalidate(lambda turn: True)
        with waits_lock:
            held = [(turn, turn.holder) for turn in self._visited.values() if turn.holder and turn.holder.is_mine]
        for turn, lease in held:
            turn.release(lease)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Wraps a query of the store. Its answer may reflect any commit so far, and so must wait for their sync."""
        self.recover()
        try:
            yield
        finally:
            if isinstance(self.store, Store):
                if (lease := this_thread.lease) and lease.is_request:  # a request syncs as it ends
                    self.store.see_all(lease)
                else:
                    self.store.sync()

    def store_calls(self) -> None:
        if self.calls and isinstance(store := self.store, Store):
            calls, self.calls = self.calls, {}
            with contextlib.suppress(Outage):  # a full disk must not fail a listing
                store.objects.note_calls(calls.copy())

    def rename(self, store: Store, old: str, new: str) -> list[str]:
        """Renames a class's objects, even those being visited, and gives the names that clash.

        The caller holds the store's lock until the code has followed, so no object is loaded in between.
        """
        prefix, tail = f"{old}/", len(old)
        self.invalidate(lambda turn: turn.class_name in (old, new))
        with waits_lock:
            visited = [name for name in self._visited if name.startswith(prefix)]
            clashes = store.objects.clashes(old, new)
            clashes += [name for name in visited if new + name[tail:] in self._visited and name not in clashes]
            calls = self.calls.copy()
            self.calls |= {new + name[tail:]: at for name, at in calls.items() if name.startswith(prefix)}
            store.objects.rename_class(old, new, clashes)
            for name in set(visited) - set(clashes):
                turn = self._visited[new + name[tail:]] = self._visited.pop(name)
                turn.name, turn.class_name = new + name[tail:], new
        return clashes

    def reset(self, store: Store, class_name: str | None, files: list[str]) -> int:
        """Deletes a class's objects, or all, in one transaction. A running step counts as having come before."""
        with store.lock:
            count = store.objects.reset(class_name, [path.removeprefix(store.folder / "") for path in files])
            self.invalidate(lambda turn: class_name in (None, turn.class_name), void=True)
            # The message that another object is suspended on may have come from the class, and is then gone.
            self.invalidate(lambda turn: bool(turn.object and turn.object.due == FIRST))
            watched = {feed.name for feed in self.feeds.all() if class_name in (None, feed.name.partition("/")[0])}
            joined = store.objects.gone(self.rooms.numbers())
            self._end_streams(joined, watched, store.wal, store.wal.commits)
        self.agenda.plan(Task("plan"), 0)  # for the messages that were waiting for a suspended one
        return count

    def _end_streams(self, numbers: Iterable[int], names: Iterable[str], wal: Wal | None, commit: int) -> None:
        """Closes the clients and viewers of objects that are gone."""
        if clients := self.rooms.empty(numbers):
            self.broadcaster.send([(clients, DESTROYED)], wal, commit)
        for name in names:
            self.feeds.end(name, wal, commit)

    def recover(self) -> None:
        """If a sync has failed, reopens the store and has every object loaded anew, since commits may be lost."""
        self.host.check_open()
        if not (self.store.wal and self.store.wal.failure):
            return
        with self.store.lock:
            if reopened := isinstance(self.store, Store) and self.store.reopen():
                self.invalidate(lambda turn: True)
        if reopened:
            self.agenda.plan(Task("plan"), 0)

    def open_file(self, obj: LoadedObject, image: bytes = b"") -> ObjectFile:
        """The object's database, which starts from the `image` if the object is new."""
        if obj.file:
            return obj.file
        try:
            return self._open_whole_file(obj, image)
        except WrongFile as wrong:
            self.store.note_damage(obj.name, wrong.message)
            raise

    def _open_whole_file(self, obj: LoadedObject, image: bytes) -> ObjectFile:
        if obj.number is None and (unknown := unknown_file(self.store, obj.name)):
            raise unknown
        which = (obj.name, next(self.store.serial), image) if obj.number is None else (obj.name, obj.number, b"")
        spare = self._spares.pop(obj.turn.class_name, None)
        file = obj.file = spare if spare and spare.reuse_for(*which) else ObjectFile(self.store, *which)
        if obj.number is None:
            self.store.note_damage(obj.name, None)
            return file
        with Commit(self, obj):  # which a file of format 1 needs
            check_object_file(file.db, obj.id, deep=self.host.is_dry_run or obj.name in self.store.damage)
            self.store.note_damage(obj.name, None)
        return file

    def recycle(self, obj: LoadedObject) -> None:
        """Unloads an object to make room, and keeps its connection for the next one of its class."""
        file, class_name = obj.file, obj.turn.class_name
        with contextlib.suppress(Outage):
            if file and class_name not in self._spares and file.detach():
                obj.file = None if self._spares.setdefault(class_name, file) is file else file
        obj.drop_step()

    def commit(self, obj: LoadedObject) -> None:
        """The one place where a step becomes real: its pages and its effects enter the store in one transaction."""
        file, effects, store = obj.file, obj.effects, self.store
        if file and file.db.begun:
            file.db.commit()
        has_writes = bool(effects.statements or (file and file.has_writes))
        if not has_writes and not effects.sends and not effects.joined:
            return
        # This step may have read from another app's store, and that must be on disk before this commit can be.
        if len(obj.lease.seen) > (obj.wal in obj.lease.seen):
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
            self.feeds.note_write(obj.turn.name)
        if obj.file:
            obj.file.choose_journal()

    def _plan_what_follows(self, obj: LoadedObject) -> None:
        self.plan_own_jobs(obj)
        for task in dict.fromkeys(obj.effects.tasks):
            self.agenda.plan(task, 0)
        if obj.effects.destroys:  # messages may have been waiting while it was suspended
            self.has_destroyed = True
            self.agenda.plan(Task("inbox", obj.name), 0)
        if obj.effects.expires is not None:
            self.sweeps.plan(obj.effects.expires)

    def plan_own_jobs(self, obj: LoadedObject) -> None:
        if obj.due is not None and not obj.suspension:
            self.agenda.plan(Task("own", obj.turn.name), obj.due)

    def _write(self, store: Store, obj: LoadedObject, has_writes: bool) -> None:
        with store.lock:
            obj.lease.check()  # the fence: whoever cuts a lease off takes this lock before passing its turns on
            if obj.wal is not store.wal:
                raise Outage("StorageError", cast(str, obj.wal and obj.wal.failure))
            if has_writes and not obj.is_void:
                self._store_step(store, obj)
            number = obj.number or 0  # one that is only now being made has no clients
            if obj.effects.joined:
                self.rooms.add(number, obj.name, obj.effects.joined)
            if obj.is_void:
                obj.due, obj.commit = None, store.wal.commits
                return self._end_streams([number], [obj.name], obj.wal, obj.commit)
            if obj.effects.sends:
                self.rooms.remove(number, obj.effects.closed)
                self.broadcaster.send(obj.effects.sends, obj.wal, obj.last_seen())
            if obj.effects.destroys:
                self._end_streams([number], [obj.name], obj.wal, obj.commit)
        if has_writes and obj.file and not obj.effects.destroys:
            obj.file.committed()

    def _store_step(self, store: Store, obj: LoadedObject) -> None:
        if store.damage and obj.file and not obj.effects.destroys and (cause := store.damage.get(obj.name)):
            raise Damaged(cause)  # it was found during the step
        try:
            autocommit = not obj.effects.statements and obj.file is not None and obj.file.rewrites_one_row(store)
            obj.due = store.write(self._apply, store, obj, autocommit=autocommit)
        except Outage as outage:
            cause = outage.message.removeprefix(f"{store.path}: ")
            message = f"{store.folder.object_path(obj.name)}: {cause} (as its step went into {store.path})"
            if not store.folder.is_full():  # which `status` sees for itself, and for only as long as it lasts
                store.write_failure = message
            raise Outage(outage.remote_class, message) from outage.__cause__
        obj.commit, store.write_failure = store.wal.commits, None

    @staticmethod
    def _apply(store: Store, obj: LoadedObject) -> float | None:
        if obj.file and obj.file.has_writes and not obj.effects.destroys:
            obj.file.commit_to(store)
        if not obj.effects.statements:
            return obj.due
        obj.effects.apply(obj.name)
        return store.jobs.first_due(obj.name)

    def fence(self, turn: ObjectTurn, lease: Lease, new_holder: Lease) -> bool:
        """Takes a turn from a lease that has been cut, unless its thread has let go by itself."""
        with self.store.lock, waits_lock:  # a commit that is under way ends first, and a later one sees the cut
            if turn.holder is not lease:
                return False
            obj, turn.object = turn.object, None
            turn.hand_to(new_holder)
        if obj and (file := obj.file):
            with contextlib.suppress(apsw.Error, AttributeError):  # it may be closing
                file.db.connection.interrupt()
        return True
