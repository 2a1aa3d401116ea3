"""Sessions, which are kept in a signed cookie.

The cookie is PAYLOAD.ID.SIGNATURE. The id stays the same while the values change, so that a change can close the
streams that were opened on the strength of the old values.
"""

from __future__ import annotations

import functools
import json
import math
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING

from .._base import Error, base64, cross, dumps, hmac, seen_by_users
from .._storage import Folder
from .._turns import Close, Stream
from .responses import Answer, cookie_header

_MAX_PAYLOAD = 3900  # bytes. A browser keeps 4,096 for a cookie, with its name and its signature
_SESSION_CHANGED = Close(1008, "The session has changed.")


@seen_by_users
class _Session(dict[str, object]):
    """A dict that notes which keys are read. If a request opens a stream, a later change to those keys closes it."""

    def __init__(self, values: dict[str, object]) -> None:
        super().__init__(values)
        self.read: set[object] = set()

    def __getitem__(self, key: str) -> object:
        self.read.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self.read.add(key)
        return super().__contains__(key)

    def __iter__(self) -> Iterator[str]:
        self.read.update(super().keys())
        return super().__iter__()

    def __len__(self) -> int:
        return len(list(self.__iter__()))

    def copy(self) -> dict[str, object]:
        return dict(self.items())

    if not TYPE_CHECKING:  # dict's own methods would bypass those above, and so note no read
        get = Mapping.get
        keys = Mapping.keys
        items = Mapping.items
        values = Mapping.values
        setdefault = MutableMapping.setdefault
        __eq__ = Mapping.__eq__
        __ne__ = object.__ne__


def _session_texts(session: dict[str, object]) -> dict[str, str]:
    """Each value as JSON. This does not count as reading them."""
    return {key: dumps(value) for key, value in dict.items(session)}


def _differing_keys(one: dict[str, str], other: dict[str, str]) -> set[str]:
    return {key for key, _ in one.items() ^ other.items()}


class SessionCookie:
    """Reads one request's session from its cookie, and writes it back if it has changed."""

    id = ""  # until a session has been read or written
    _text = "{}"  # the session as it came, in JSON

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def _sign(self, text: str) -> str:
        return hmac.digest(self._folder.secret(), text.encode(), "sha256").hex()

    def _name(self) -> str:  # cookies ignore ports, so each data folder needs a name of its own
        return f"melee_{self._sign('the name of the cookie')[:8]}"

    def load(self, cookies: Mapping[str, str]) -> dict[str, object]:
        """The session, which is empty if its cookie is missing or has a wrong signature."""
        signed, _, signature = cookies.get(self._name(), "").rpartition(".")
        if hmac.compare_digest(self._sign(signed).encode(), signature.encode()):
            payload, _, id = signed.partition(".")
            self._text = base64.urlsafe_b64decode(payload + "==").decode()
            self.id = id or signature[:16]  # version 0.2 wrote no id
        return _Session(json.loads(self._text))

    def save(self, session: dict[str, object], answer: Answer, *, is_secure: bool) -> set[str]:
        """Sets the cookie if the session has changed, and gives the keys whose values have."""
        values = dict(dict.items(session))
        text = dumps(cross(values, "session"))
        if text == self._text:
            return set()
        payload = base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")
        if len(payload) > _MAX_PAYLOAD:
            advice = "Keep large data in an object."
            raise Error(f"The session is {len(payload):,} bytes, more than a cookie holds. {advice}")
        self.id = self.id or os.urandom(8).hex()
        signed = f"{payload}.{self.id}"
        value = f"{signed}.{self._sign(signed)}" if values else ""
        max_age = None if values else 0  # an empty session has its cookie removed
        answer.cookies += (cookie_header(self._name(), value, max_age=max_age, http_only=True, secure=is_secure),)
        return _differing_keys(_session_texts(json.loads(self._text)), _session_texts(values))


class SessionRevoker:
    """Closes a stream when a session value changes that its route had read, as at a logout. `_lock` guards all."""

    _COOKIE_SECONDS = 5.0  # that a new cookie may take to reach its browser, which meanwhile sends the old one
    _MOST_CHANGES = 1000  # that are remembered

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # By session id: its streams, each with the keys that were read; and the time and values of its last change.
        self._streams: dict[str, dict[Stream, set[object]]] = {}
        self._latest: OrderedDict[str, tuple[float, dict[str, str]]] = OrderedDict()

    def change(self, id: str, session: dict[str, object], keys: set[str], time: float) -> None:
        """Closes the session's streams that depend on any of these keys."""
        texts = _session_texts(session)
        with self._lock:
            self._latest[id] = time, texts
            self._latest.move_to_end(id)
            if len(self._latest) > self._MOST_CHANGES:
                self._latest.popitem(last=False)
            doomed = [stream for stream, read in self._streams.get(id, {}).items() if read & keys]
        for stream in doomed:
            stream.deliver([_SESSION_CHANGED])

    def admit(self, id: str, session: dict[str, object], stream: Stream, arrived: float) -> None:
        """Keeps track of a new stream, and closes it at once if its request came with an outdated cookie."""
        if not id or not isinstance(session, _Session) or not session.read:  # a route may have assigned a plain dict
            return
        with self._lock:
            self._streams.setdefault(id, {})[stream] = session.read
            time, latest = self._latest.get(id, (-math.inf, {}))
        stream.when_closed(functools.partial(self._forget, id, stream))
        outdated = _differing_keys(latest, _session_texts(session))
        if time > arrived - self._COOKIE_SECONDS and session.read & outdated:
            stream.deliver([_SESSION_CHANGED])

    def _forget(self, id: str, stream: Stream) -> None:
        with self._lock:
            del self._streams[id][stream]
            if not self._streams[id]:
                del self._streams[id]
