"""An object in memory, and its turn.

Only the holder of the turn uses the object. What the holder does stays private to the `LoadedObject` until a commit.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Protocol

from .._objects import BuiltClass, Durable, StepSlot
from .._storage import Effects, ObjectFile, StoreView, Timer
from .._turns import Lease, Turn, waits_lock
from .timeline import Timeline


class _TurnTable(Protocol):
    """What a turn needs of the `LoadedObjects` that it is in. A lease may hold turns of several apps."""

    def mark_idle(self, turn: ObjectTurn) -> Sequence[LoadedObject]: ...

    def recycle(self, obj: LoadedObject) -> None: ...

    def fence(self, turn: ObjectTurn, lease: Lease, new_holder: Lease) -> bool: ...


class ObjectTurn(Turn):
    """An object's turn, and what is loaded of it. `waits_lock` guards every attribute."""

    def __init__(self, table: _TurnTable, name: str, *, is_passing: bool) -> None:
        super().__init__(name)
        self.is_passing = is_passing  # whether it was loaded for a firing or a message, and nothing more is expected
        self.table = table
        self.class_name = name.partition("/")[0]
        self.object: LoadedObject | None = None
        self.used = 0.0  # while it is idle: since when
        self.weight = 0  # while it is idle: the bytes of pages that its object may have cached

    def release(self, lease: Lease) -> None:
        with waits_lock:
            if not self.pass_on(lease) or self.holder is not None:
                return
            evicted = self.table.mark_idle(self)
        for obj in evicted:
            self.table.recycle(obj)


class LoadedObject:
    """An object that is loaded. Only the holder of its turn uses it.

    The fields of its `ObjectRow` are as last committed.
    """

    lease: Lease  # its visitor's
    slot: StepSlot  # of its instance

    def __init__(self, turn: ObjectTurn, store: StoreView, timeline: Timeline) -> None:
        self.turn = turn
        self.wal = store.wal
        self.effects = Effects(store, timeline.on_job)
        self.commit = store.wal.commits if store.wal else 0  # the last commit that may have changed the object
        self.number, self.suspension, self.projection, self.shape, self.due = store.objects.row(turn.name)
        self.first_timer: Timer | None = None  # the first job of its own queue, if that is a timer that it has just set
        self.arrived = 0.0  # when its visitor came, which may be long before its turn
        self.visited = math.inf  # when the previous visitor came
        self.file: ObjectFile | None = None  # opened when it is first needed
        self.built: BuiltClass | None = None  # the version of its class that the file has been migrated for
        self.instance: Durable | None = None
        self.is_stale = False  # whether it is to be loaded anew for its next visit, as when the store has changed
        self.is_void = False  # whether a reset deleted it during this visit, so that its commits are discarded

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
        """Undoes all that has not been committed, drops the instance, and closes the connection."""
        file, self.file = self.file, None
        self.built = None
        self.instance = None
        self.effects.clear()
        if file:
            file.close()
