"""Runs the hooks of an object's clients, each as a step. One thread at a time works through a room's events, in order
of arrival, so a slow object costs one thread however many clients it has. No failure here suspends anything.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

from .._base import Reject, Suspended, dumps, log_failure
from .._objects import Client
from .._turns import Close, Member, Room, run_leased
from .driver import Driver
from .executor import Executor
from .failures import as_remote, reason_of
from .loaded import Commit, LoadedObjects, Visit
from .loaded_object import LoadedObject
from .steps import Steps

_ROOM_SECONDS = 0.002  # for which one room keeps a thread, before other work goes first
_POLICY_VIOLATION = 1008  # WebSocket's codes for a close
_INTERNAL_ERROR = 1011


class Clients:
    """Lets clients join objects, and turns their messages and disconnects into steps."""

    def __init__(self, steps: Steps, executor: Executor, objects: LoadedObjects, driver: Driver) -> None:
        self._steps = steps
        self._executor = executor
        self._objects = objects
        self._driver = driver
        self._host = objects.host
        self._rooms = objects.rooms
        self._broadcaster = objects.broadcaster
        # The clients that have left suspended objects, by the object's number. That object's turn guards its entry.
        self._departed: dict[int | None, list[Member]] = {}

    def join(self, name: str, create: bool, member: Member) -> None:
        with Visit(self._objects, name) as obj:
            self._steps.catch_up(obj)
            self._host.program.class_named(obj.turn.class_name).check_client_hooks()
            self._steps.admit(obj, create)
            try:
                with Commit(self._objects, obj) as effects:
                    effects.joined = member
                    self._run_hook(obj, "on_connect", member)
            except BaseException as error:
                raise as_remote(error)  # noqa: B904 (its cause is set)
            self._objects.feeds.invalidate(obj.name)
            member.stream.when_closed(functools.partial(self.report, member, None))

    def _run_hook(self, obj: LoadedObject, hook: str, member: Member, *args: str | bytes) -> None:
        assert obj.built and obj.instance is not None
        self._objects.calls[obj.name] = obj.arrived
        if hook in obj.built.interface.methods:
            self._executor.step(obj, "client", hook, [Client(member, obj.slot), *args])

    def report(self, member: Member, message: str | bytes | None, then: Callable[[], None] | None = None) -> None:
        """Has a client's object hear of its message, or with None of its leaving."""
        room = member.room
        with self._rooms.lock:
            room.events.append((member, message, then))
            was_served = room.is_served
            room.is_served = True
        if not was_served:
            self._driver.defer(functools.partial(self._serve, room))

    def _serve(self, room: Room) -> None:
        """Handles a room's events for a moment, so that their sends share one sync. Then other work goes first."""
        until = time.monotonic() + _ROOM_SECONDS
        while not self._host.closed:
            if not room.events:  # only this thread takes any, so it needs the lock only to stop
                with self._rooms.lock:
                    if not room.events:
                        room.is_served = False
                        return
            if time.monotonic() > until:
                return self._driver.defer(functools.partial(self._serve, room))
            if not self._handle(*room.events.popleft()):
                return

    def _handle(self, member: Member, message: str | bytes | None, then: Callable[[], None] | None) -> bool:
        """Handles one event, and says whether this thread is to go on. After a failure, a new task takes the room."""
        succeeded: list[bool] = []

        def finish(error: BaseException | None) -> None:
            if error is None:
                succeeded.append(True)
            else:
                self._fail(member, "on_disconnect" if message is None else "on_message", error)
            if then:
                then()
            if not succeeded:
                self._driver.defer(functools.partial(self._serve, member.room))

        # Nobody waits for a disconnect, and nobody would try it again, so it waits for its turn as a timer does.
        timeout = None if message is None else self._driver.message_timeout()
        hear = functools.partial(self._hear, member, message)
        # If a shared commit is lost, the clients are closed, which a client that has left would not notice.
        run_leased(self._host, timeout, hear, finish, shares_commits=message is not None)
        return bool(succeeded)

    def _hear(self, member: Member, message: str | bytes | None) -> None:
        room = member.room
        hook = "on_disconnect" if message is None else "on_message"
        if message is None:
            self._rooms.remove(room.number, [member.stream])
            self._objects.feeds.invalidate(room.name)  # a watched method may list the clients
        name: str | None = room.name
        while name:
            room.name = name
            built = self._host.program.classes.get(name.partition("/")[0])
            if built and hook not in built.interface.methods:
                return
            with Visit(self._objects, name) as obj:
                self._steps.catch_up(obj)
                if obj.number == room.number:
                    return self._tell(obj, member, message)
            name = self._objects.store.objects.name_of(room.number)  # it has been destroyed or renamed

    def _tell(self, obj: LoadedObject, member: Member, message: str | bytes | None) -> None:
        """A message that the object cannot take raises, which closes its sender. A disconnect waits for a resume."""
        if message is not None:
            if member.stream in member.room.members:
                self._steps.admit(obj, create=False)
                self._run_hook(obj, "on_message", member, message)
        elif not self._steps.is_orphan(obj):
            try:
                self._steps.admit(obj, create=False)
            except Suspended:
                return self._departed.setdefault(member.room.number, []).append(member)
            self._run_hook(obj, "on_disconnect", member)

    def report_departed(self, obj: LoadedObject) -> None:
        """Tells an object that has been resumed of the clients that left meanwhile."""
        for member in self._departed.pop(obj.number, ()):
            self.report(member, None)

    def _fail(self, member: Member, hook: str, error: BaseException) -> None:
        if self._host.closed:  # the stop closes every client, with its own code
            return
        if isinstance(error, Reject):
            reason = reason_of(error)
            how = Close(_POLICY_VIOLATION, reason if isinstance(reason, str) else dumps(reason))
        else:
            how = Close(_INTERNAL_ERROR, "The server could not handle the message.")
            log_failure(error, f"{member.room.name} -> {hook} failed")
        self._rooms.remove(member.room.number, [member.stream])
        # The close waits for the disk, since its reason may reveal data that the step read and that is not yet synced.
        wal = self._objects.store.wal
        self._broadcaster.send([([member.stream], how)], wal, wal.commits if wal else 0)
