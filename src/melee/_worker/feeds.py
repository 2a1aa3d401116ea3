"""Feeds: the latest results of the methods that someone is watching.

A commit marks its object's feeds as stale, and plans their refresh. The writes of a watched method itself do not, or it
would run for ever.
"""

from __future__ import annotations

import threading
import weakref

from .._base import Json, dumps
from .._sqlite import Wal
from .._storage import Task
from .._turns import DESTROYED, Broadcaster, Close, Outgoing, Stream
from .agenda import Agenda


class _Refreshing(threading.local):
    is_active = False  # whether this thread is running a watched method


refreshing = _Refreshing()


class Feed:
    """A method's latest result, for all its viewers. The object's turn guards a refresh, and `_lock` the rest."""

    def __init__(
        self, name: str, method: str, args: list[Json], view: str | None, group: object, broadcaster: Broadcaster
    ) -> None:
        self.name = name
        self.method = method
        self.args = args
        self.view = view
        self.stale = True
        self.ended = False  # whether its object has been destroyed
        self.at = 0.0  # when it was last refreshed
        self.viewers: set[Stream] = set()
        self._group = group  # of its object's feeds. `Feeds` holds that weakly, so each feed keeps it alive
        self._broadcaster = broadcaster
        self._lock = threading.RLock()
        self._latest: tuple[Outgoing | Close, Wal | None, int] | None = None  # with the commit that it waits for

    def show(self, item: Outgoing | Close, wal: Wal | None, commit: int) -> None:
        with self._lock:
            before = self._latest[0] if self._latest else None
            is_news = not isinstance(before, Outgoing) or not isinstance(item, Outgoing) or before.value != item.value
            if is_news and before is not DESTROYED:
                self._latest = item, wal, commit
                self._broadcaster.send([(list(self.viewers.copy()), item)], wal, commit)

    def add(self, viewer: Stream) -> None:
        with self._lock:
            self.viewers.add(viewer)
            if self._latest:
                item, wal, commit = self._latest
                self._broadcaster.send([([viewer], item)], wal, commit)
        viewer.when_closed(lambda: self.viewers.discard(viewer))  # which also keeps this feed alive until then


class Feeds:
    """The feeds that someone is watching, held weakly and grouped by object. `_lock` guards `_groups`."""

    def __init__(self, agenda: Agenda, broadcaster: Broadcaster) -> None:
        self._agenda = agenda
        self._broadcaster = broadcaster
        self._lock = threading.Lock()
        self._groups: weakref.WeakValueDictionary[str, weakref.WeakValueDictionary[str, Feed]]
        self._groups = weakref.WeakValueDictionary()
        self.is_used = False  # whether there has ever been a feed, which is far quicker to ask than `_groups`

    def feed(self, name: str, method: str, args: list[Json], view: str | None) -> Feed:
        with self._lock:
            self.is_used = True
            group = self._groups.setdefault(name, weakref.WeakValueDictionary())
            feed = Feed(name, method, args, view, group, self._broadcaster)
            return group.setdefault(dumps([method, args, view]), feed)

    def all(self) -> list[Feed]:
        if not self._groups:
            return []
        with self._lock:
            return [feed for group in self._groups.values() for feed in group.values()]

    def invalidate(self, name: str) -> None:
        if name in self._groups:
            with self._lock:
                feeds = list(self._groups.get(name, {}).values())
            for feed in feeds:
                feed.stale = True
                self._agenda.plan(Task("feed", feed), 0)

    def end(self, name: str, wal: Wal | None, commit: int) -> None:
        with self._lock:
            feeds = list(self._groups.pop(name, {}).values())
        for feed in feeds:
            feed.ended = True
            feed.show(DESTROYED, wal, commit)

    def note_write(self, name: str) -> None:
        if self.is_used and not refreshing.is_active:
            self.invalidate(name)
