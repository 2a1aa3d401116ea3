"""Loads objects, lets threads visit them, and unloads them.

The one way to an object is a `Visit`, which holds its turn. What the visitor does stays private to its `LoadedObject`
until a `Commit`. So there is one way to abort, for an error, a Ctrl-C and a deadline alike: the object is dropped,
and the next visitor loads it anew. A thread that is stuck keeps its dropped object, and can commit it nowhere.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence

import apsw

from .._base import IDLE_SECONDS, MOST_CACHED, MOST_LOADED, Outage
from .._objects import ProgramHost
from .._storage import FIRST, Effects, ObjectFile, Store, StoreView, Task, WrongFile
from .._turns import UNSAVED, Broadcaster, Lease, Rooms, TurnedAway, this_thread, waits_lock
from .agenda import Agenda, Sweeps
from .attempts import Attempts
from .commits import Committer
from .driver import Driver
from .feeds import Feeds
from .loaded_object import LoadedObject, ObjectTurn
from .timeline import Timeline

_PAGE_CACHE_BYTES = 2**21  # about the most that SQLite caches for one connection
_PASSING_PER_KEPT = 32


class Visit:
    """Holds an object's turn. Outside any lease it makes one of its own, and ends by syncing what it has seen.

    With `answers` it also syncs under a background lease, such as a consumer's, unless that holds another turn.
    """

    __slots__ = ("answers", "lease", "name", "obj", "objects", "owns_lease")

    def __init__(self, objects: LoadedObjects, name: str, *, answers: bool = False) -> None:
        self.objects = objects
        self.name = name
        self.answers = answers

    def __enter__(self) -> LoadedObject:
        lease = this_thread.lease
        self.owns_lease = lease is None
        self.lease = lease or Lease(self.objects.host).__enter__()
        try:
            # This is asked with the lease already open, since a stop waits for the leases that are.
            if self.owns_lease and self.objects.host.is_leaving:
                raise TurnedAway("WorkerError", "The worker has stopped.")
            self.obj = self.objects.enter(self.name, self.lease)
        except BaseException:
            if self.owns_lease:
                self.lease.__exit__()
            raise
        return self.obj

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            self.objects.leave(self.obj, keep=error is None)
            lease = self.lease
            if self.answers:  # a call that has returned survives the process, and so does all that it has seen
                self.objects.store.commit_shared()
            if lease.seen and (self.owns_lease or (self.answers and not lease.is_request and not lease.turns)):
                lease.sync()
        finally:
            if self.owns_lease:
                self.lease.__exit__()


class Commit:
    """Commits what the block did to an object, or else drops that."""

    __slots__ = ("obj", "objects")

    def __init__(self, objects: LoadedObjects, obj: LoadedObject) -> None:
        self.objects = objects
        self.obj = obj

    def __enter__(self) -> Effects:
        return self.obj.effects

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            return self.obj.drop_step()
        try:
            self.objects.committer.commit(self.obj)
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
        self.attempts = Attempts(host, store, agenda)
        self.committer = Committer(store, agenda, self.sweeps, self.rooms, self.broadcaster, self.feeds, self.attempts)
        self._timeline = timeline
        self._visited: dict[str, ObjectTurn] = {}
        self._idle: OrderedDict[str, ObjectTurn] = OrderedDict()  # the least recently used first
        self._passed = itertools.count()
        self._weight = 0  # of the idle turns, together
        # For each class, the connection of an evicted object. This needs no lock: a thread owns what it has popped.
        self._spares: dict[str, ObjectFile] = {}
        # When each object was last called, until `store_calls` stores that. With no lock, a time may be lost.
        self.calls: dict[str, float] = {}

    def enter(self, name: str, lease: Lease) -> LoadedObject:
        """Begins a visit: waits for the object's turn, and loads the object if need be."""
        if lease.transactions:
            lease.transactions[0].before_visit()
        self.recover()
        arrived = self.host.now()
        with waits_lock:
            lease.check()
            turn = self._visited.get(name)
            if turn is None:
                turn = self._idle.pop(name, None)
                if turn is None:
                    turn = ObjectTurn(self, name, is_passing=lease.shares_commits and not lease.is_request)
                self._visited[name] = turn
                self._weight -= turn.weight
            must_wait = turn.join(lease)
            obj = turn.object
        if must_wait:
            turn.wait(lease)
        if must_wait or obj is None or obj.is_stale or self.store.damage:
            try:
                obj = self.load(turn, lease)
            except BaseException:
                turn.release(lease)
                raise
        obj.lease = lease
        obj.arrived = arrived
        # In real time, an object that was idle for so long has been unloaded. A moved clock must do the same.
        if arrived - obj.visited >= IDLE_SECONDS:
            obj.instance = None
        return obj

    def load(self, turn: ObjectTurn, lease: Lease) -> LoadedObject:
        """The object of a turn that the lease holds. It is read from the store unless it is loaded and fresh."""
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
        """Ends a visit. Unless it is to `keep` the object, the next visitor loads that anew."""
        turn = obj.turn
        lease = obj.lease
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
        obj = turn.object
        if obj is None or obj.is_stale:
            return ()
        turn.used = time.monotonic()
        size = obj.file.size if obj.file else 0
        turn.weight = size if size < _PAGE_CACHE_BYTES else _PAGE_CACHE_BYTES
        self._idle[turn.name] = turn
        self._weight += turn.weight
        is_passing, turn.is_passing = turn.is_passing, False
        if len(self._idle) <= MOST_LOADED and self._weight <= MOST_CACHED:
            return ()
        # Timers that go round more objects than fit would otherwise push out each one just before its next use. So
        # an object that is passing goes first. A few stay, or one that is always busy would never get in.
        if is_passing and next(self._passed) % _PASSING_PER_KEPT:
            self._idle.move_to_end(turn.name, last=False)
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
        """Unloads idle objects. To unload one that is being visited, set its `is_stale` and end the visit."""
        with waits_lock:
            evicted = self._evict(lambda turn: turn.used < used_before)
        for obj in evicted:
            obj.drop_step()

    def invalidate(self, chosen: Callable[[ObjectTurn], bool], *, void: bool = False) -> None:
        """Has some objects loaded anew at their next visit."""
        with waits_lock:
            for turn in filter(chosen, [*self._visited.values(), *self._idle.values()]):
                if turn.object:
                    turn.object.is_stale = True
                    turn.object.is_void |= void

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
        store = self.store
        if not isinstance(store, Store):
            yield
            return
        with store.reading():
            try:
                yield
            finally:
                lease = this_thread.lease
                if lease and lease.is_request:  # a request syncs as it ends
                    store.see_all(lease)
                else:
                    store.sync()

    def store_calls(self) -> None:
        """Stores the times in `calls`, which are otherwise only in memory."""
        store = self.store
        if self.calls and isinstance(store, Store):
            calls, self.calls = self.calls, {}
            with contextlib.suppress(Outage):  # a full disk must not fail a listing
                store.objects.note_calls(calls.copy())

    def rename(self, store: Store, old: str, new: str) -> list[str]:
        """Renames a class's objects, even those being visited, and gives the names that clash.

        The caller holds the store's lock until the code has followed, so no object is loaded in between.
        """
        prefix = f"{old}/"

        def new_name(name: str) -> str:
            return new + name.removeprefix(old)

        self.invalidate(lambda turn: turn.class_name in (old, new))
        with waits_lock:
            visited = [name for name in self._visited if name.startswith(prefix)]
            clashes = store.objects.clashes(old, new)
            clashes += [name for name in visited if new_name(name) in self._visited and name not in clashes]
            calls = self.calls.copy()
            self.calls |= {new_name(name): at for name, at in calls.items() if name.startswith(prefix)}
            store.objects.rename_class(old, new, clashes)
            for name in set(visited) - set(clashes):
                turn = self._visited[new_name(name)] = self._visited.pop(name)
                turn.name = new_name(name)
                turn.class_name = new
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
            self.committer.end_streams(joined, watched, store.wal, store.wal.commits)
        self.agenda.plan(Task("plan"), 0)  # for the messages that were waiting for a suspended one
        self.attempts.drop_gone()
        return count

    def recover(self) -> None:
        """If a sync has failed, reopens the store and has every object loaded anew, since commits may be lost."""
        self.host.check_open()
        wal = self.store.wal
        if not (wal and wal.failure):
            return
        with self.store.lock:
            wal = self.store.wal or wal
            reopened = isinstance(self.store, Store) and self.store.reopen()
            if reopened:
                self.invalidate(lambda turn: True)
            if reopened and wal.written < wal.commits:  # a client's message may be among the steps that were lost
                self.broadcaster.send([(self.rooms.empty(self.rooms.numbers()), UNSAVED)])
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
        number = obj.number
        if number is None:
            if unknown := self.store.files.unknown(obj.name):
                raise unknown
            number = next(self.store.serial)
        else:
            image = b""
        file = self._spares.pop(obj.turn.class_name, None)
        if file is None or not file.reuse_for(obj.name, number, image):
            file = ObjectFile(self.store, obj.name, number, image)
        obj.file = file
        if obj.number is None:
            self.store.note_damage(obj.name, None)
            return file
        with Commit(self, obj):  # the check upgrades a file of format 1, which is a write
            file.check(deep=self.host.is_dry_run or obj.name in self.store.damage)
            self.store.note_damage(obj.name, None)
        return file

    def recycle(self, obj: LoadedObject) -> None:
        """Unloads an object to make room, and keeps its connection for the next one of its class."""
        file = obj.file
        class_name = obj.turn.class_name
        with contextlib.suppress(Outage):
            if file and class_name not in self._spares and file.detach():
                is_kept = self._spares.setdefault(class_name, file) is file  # another thread may have come first
                if is_kept:
                    obj.file = None
        obj.drop_step()

    def fence(self, turn: ObjectTurn, lease: Lease, new_holder: Lease) -> bool:
        """Takes a turn from a lease that has been cancelled, unless its thread has let go by itself."""
        with self.store.lock, waits_lock:  # a commit under way ends first, and a later one sees the cancellation
            if turn.holder is not lease:
                return False
            obj, turn.object = turn.object, None
            turn.hand_to(new_holder)
        file = obj.file if obj else None
        if file:
            with contextlib.suppress(apsw.Error, AttributeError):  # its thread may be closing the file
                file.db.connection.interrupt()
        return True
