"""Streams, and the rooms that hold an object's clients.

The one path from a commit to the wire. A step queues its sends with `Broadcaster` as it commits, which gives them
their order. `Broadcaster` waits until those commits are on disk, and then gives each stream all its messages in one
write.

Locks are taken in this order: the store's, a feed's, the broadcaster's `_flushing`, a stream's, then any one other.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from .._base import MAX_UNSENT, Outage
from .._sqlite import Wal


class Outgoing:
    """One message, which is encoded once for each kind of stream."""

    __slots__ = ("encoded", "event", "value")

    def __init__(self, value: str | bytes, event: str = "") -> None:
        self.value = value
        self.event = event
        self.encoded: dict[type, bytes] = {}


class Close(NamedTuple):
    code: int
    reason: str = ""
    is_final: bool = False  # whether a browser's stream of events is to stay away, and not connect again


DESTROYED = Close(1001, "The object was destroyed.", is_final=True)
UNSAVED = Close(1011, "The data could not be saved.")
Send = tuple[Sequence["Stream"], Outgoing | Close]


class Link(Protocol):
    """What carries a stream: a connection, or the sandbox's client. None of this blocks."""

    unsent: int  # the bytes that it has been given and has not passed on

    def write(self, frames: list[bytes]) -> None: ...

    def discard(self) -> None:
        """Drops the frames that it has not begun to send."""

    def end(self) -> None:
        """Closes, once all has been sent."""

    def resume(self) -> None:
        """Reads again, if it had stopped for the stream's sake."""


class Stream:
    """An open response. A subclass gives it a protocol. Any thread may use it, and `_lock` guards its attributes."""

    def __init__(self) -> None:
        self.is_closed = False
        self._when_closed: list[Callable[[], None]] = []
        self._lock = threading.RLock()
        self._link: Link | None = None
        self._held: list[Outgoing | Close] = []  # until the response's head has gone

    def _encode(self, item: Outgoing | Close) -> bytes:
        raise NotImplementedError

    @contextlib.contextmanager
    def attaching(self, link: Link) -> Iterator[None]:
        """Wraps the sending of the response's head, and then delivers what was held back until the head had gone."""
        with self._lock:
            yield
            self._link = link
            held, self._held = self._held, []
            if self.is_closed:
                link.end()
            elif held:
                self.deliver(held)

    def deliver(self, items: list[Outgoing | Close]) -> None:
        with self._lock:
            if self._link is None:
                self._held += items
            elif not self.is_closed:
                self._write(self._link, items)

    def _write(self, link: Link, items: list[Outgoing | Close]) -> None:
        if link.unsent > MAX_UNSENT:
            link.discard()
            items = [Close(1013, "The client is too far behind.")]
        frames: list[bytes] = []
        kind = type(self)
        for item in items:
            if not isinstance(item, Outgoing):
                link.write([*frames, self._encode(item)])
                return self.drop()
            if kind not in item.encoded:
                item.encoded[kind] = self._encode(item)
            frames.append(item.encoded[kind])
        link.write(frames)

    def drop(self) -> None:
        """Ends it with no further word, as when its other end has gone."""
        with self._lock:
            if self.is_closed:
                return
            self.is_closed = True
            callbacks, self._when_closed = self._when_closed, []
            if self._link:
                self._link.end()
        for callback in callbacks:
            callback()

    def when_closed(self, callback: Callable[[], None]) -> None:
        """Lets whoever holds the stream let go of it. On a stream that is closed, it calls back at once."""
        with self._lock:
            if not self.is_closed:
                return self._when_closed.append(callback)
        callback()

    # What its link calls

    def receive(self, data: bytes) -> None:
        """Takes bytes from the other end."""

    def wants_bytes(self) -> bool:
        return True

    def drained(self) -> None:
        """The link has caught up."""

    def keep_alive(self) -> None:
        """The other end has been silent for a while."""


class Broadcaster:
    """Sends what steps have sent, once it is on disk. `_lock` guards the attributes, and `_flushing` the order."""

    def __init__(self, defer: Callable[[Callable[[], None]], None]) -> None:
        self._defer = defer  # has some work run soon, and not now
        self._lock = threading.Lock()
        self._flushing = threading.Lock()
        # Each is a step's sends, and the log and the commit in it that must first be on disk.
        self._queue: list[tuple[list[Send], Wal | None, int]] = []
        self._is_due = False  # whether a flush is on its way
        self._streams: set[Stream] = set()
        self._closing: Close | None = None

    def add(self, stream: Stream) -> None:
        with self._lock:
            self._streams.add(stream)
        stream.when_closed(functools.partial(self._streams.discard, stream))
        if self._closing:
            stream.deliver([self._closing])

    def send(self, sends: list[Send], wal: Wal | None = None, commit: int = 0) -> None:
        with self._lock:
            self._queue.append((sends, wal, commit))
            was_due, self._is_due = self._is_due, True
        if not was_due:
            self._defer(self._flush)

    def _flush(self) -> None:
        try:
            self._send_batch()
        finally:
            with self._lock:
                is_due = self._is_due = bool(self._queue)
            if is_due:
                self._defer(self._flush)

    def _send_batch(self) -> None:
        with self._flushing:
            with self._lock:
                batch, self._queue = self._queue, []
            shares: defaultdict[Stream, list[Outgoing | Close]] = defaultdict(list)
            for sends, wal, commit in batch:
                try:
                    if wal:
                        wal.sync(commit)
                except Outage:  # the step may or may not be lost, and a client must never miss a message unawares
                    sends = [(streams, UNSAVED) for streams, _ in sends]
                for streams, item in sends:
                    for stream in streams:
                        shares[stream].append(item)
            for stream, items in shares.items():
                stream.deliver(items)

    def close(self, how: Close) -> None:
        """Closes every stream, after what is waiting."""
        with self._lock:
            self._closing = how
            self._queue.append(([(list(self._streams.copy()), how)], None, 0))
        self._send_batch()


class Member:
    """A client, as the object that it has joined knows it."""

    __slots__ = ("id", "room", "state", "stream")
    room: Room

    def __init__(self, stream: Stream, state: str) -> None:
        self.stream = stream
        self.state = state
        self.id = os.urandom(8).hex()


class Room:
    """An object's clients, and their messages and disconnects that it has yet to handle. It outlives any instance."""

    def __init__(self, number: int, name: str) -> None:
        self.number = number
        self.name = name  # after a rename, the thread that serves the room looks the new one up
        self.members: dict[Stream, Member] = {}
        # Each is a client, its message (None for a disconnect), and what to call once that has been handled.
        self.events: deque[tuple[Member, str | bytes | None, Callable[[], None] | None]] = deque()
        self.is_served = False  # whether a thread is working through the events


class Rooms:
    """The objects that have clients. `lock` guards the rooms, and every attribute of a room but its name.

    A room goes by its object's number. A rename keeps that number, and a later object of the same name gets another.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._rooms: dict[int, Room] = {}

    def members(self, number: int) -> dict[Stream, Member]:
        with self.lock:
            return self._rooms[number].members.copy() if number in self._rooms else {}

    def add(self, number: int, name: str, member: Member) -> None:
        with self.lock:
            member.room = self._rooms[number] = self._rooms.get(number) or Room(number, name)
            member.room.members[member.stream] = member

    def remove(self, number: int, streams: Iterable[Stream]) -> None:
        with self.lock:
            if room := self._rooms.get(number):
                for stream in streams:
                    room.members.pop(stream, None)
                if not room.members:
                    del self._rooms[number]

    def empty(self, numbers: Iterable[int]) -> list[Stream]:
        """Takes all the clients out of some objects' rooms."""
        streams: list[Stream] = []
        with self.lock:
            for number in numbers:
                if room := self._rooms.pop(number, None):
                    streams += room.members
                    room.members.clear()
        return streams

    def numbers(self) -> list[int]:
        with self.lock:
            return list(self._rooms)
