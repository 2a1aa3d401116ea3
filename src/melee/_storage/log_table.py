"""The two tables that the sweep keeps short: the log, as `store.log`, and the stored replies, as `store.receipts`."""

from __future__ import annotations

import json
from typing import NamedTuple, cast

from .._base import BATCH, dumps
from .._turns import StoredReply
from .jobs import Receipt
from .schema import Arrival, StoreAccess, renumber_rows

_UNREAD = "FROM log WHERE topic = ?1 AND position > ?2"
_MOST_UNREAD = 2**22  # characters of entries, past which no more are read at once


def _delete_rows(store: StoreAccess, table: str, where: str, *params: object) -> int:
    """Deletes in small transactions, so that other commits get in between."""
    doomed = [rowid for (rowid,) in store.scan(f"SELECT rowid FROM {table} WHERE {where}", *params)]
    sql = f"DELETE FROM {table} NOT INDEXED WHERE {where} AND rowid IN (SELECT value FROM json_each(?)) RETURNING 1"
    count = 0
    for start in range(0, len(doomed), BATCH):
        count += len(store.change(sql, *params, dumps(doomed[start : start + BATCH])))
    return count


class LogEntry(NamedTuple):
    position: int
    publisher: str
    at: float
    value: str  # as JSON


class LogTable:
    def __init__(self, store: StoreAccess) -> None:
        self._store = store

    def unread(self, topic: str, after: int, limit: int) -> list[LogEntry]:
        """The next entries of a topic, up to a few megabytes of them."""
        entries: list[LogEntry] = []
        size = 0
        sql = f"SELECT position, publisher, at, value {_UNREAD} ORDER BY position LIMIT ?3"
        for entry in map(LogEntry._make, self._store.stream(sql, topic, after, limit)):
            entries.append(entry)
            size += len(entry.value)
            if size > _MOST_UNREAD:
                break
        return entries

    def backlog(self, topic: str, after: int) -> tuple[int, float | None]:
        """How many entries of a topic come after a position, and the time of the first."""
        sql = f"SELECT count(*), (SELECT at {_UNREAD} ORDER BY position LIMIT 1) {_UNREAD}"
        [(count, oldest)] = self._store.scan(sql, topic, after)
        return count, oldest

    def has(self, position: int) -> bool:
        return bool(self._store.run("SELECT 1 FROM log WHERE position = ?", position))

    def oldest_time(self) -> float | None:
        rows = self._store.run("SELECT at FROM log ORDER BY position LIMIT 1")
        return rows[0][0] if rows else None

    def topics(self) -> list[str]:
        return [topic for (topic,) in self._store.scan("SELECT DISTINCT topic FROM log")]

    def prune(self, topic: str, up_to: float) -> int:
        return _delete_rows(self._store, "log", "topic = ? AND position <= ?", topic, up_to)

    # For the sandbox

    def last_position(self) -> int:
        return int(self._store.run("SELECT coalesce(max(position), 0) FROM log")[0][0])

    def arrivals_after(self, position: int) -> list[Arrival]:
        sql = "SELECT position, topic, publisher, 0 FROM log WHERE position > ? ORDER BY position"
        return list(map(Arrival._make, self._store.run(sql, position)))

    def renumber(self, moves: list[tuple[int, int]]) -> None:
        renumber_rows(self._store, "log", moves)


class ReceiptTable:
    def __init__(self, store: StoreAccess) -> None:
        self._store = store

    def reply(self, name: str, receipt: Receipt) -> StoredReply | None:
        """What an object has already answered under a receipt's key, if anything."""
        sql = "SELECT fingerprint, reply FROM receipts WHERE (object, key) = (?, ?)"
        for fingerprint, reply in self._store.run(sql, name, receipt.key):
            return cast(StoredReply, json.loads(reply)) if fingerprint == receipt.fingerprint else {"status": "Reused"}
        return None

    def next_expiry(self) -> float | None:
        moment: float | None = self._store.scan("SELECT min(expires) FROM receipts WHERE expires NOT NULL")[0][0]
        return moment

    def expire(self, now: float) -> int:
        return _delete_rows(self._store, "receipts", "expires <= ?", now)
