"""The consumers' places in the log. They are in app.db, so that each commits with its consumer's writes."""

from __future__ import annotations

from typing import NamedTuple

from .._sqlite import RunSql


class Cursor(NamedTuple):
    name: str  # of its consumer
    topic: str
    position: int  # of the last entry that was read
    cause: str | None  # what the consumer last raised, until it gets further


class Cursors:
    """The table `_melee_cursors`, through whatever runs SQL on app.db."""

    def __init__(self, run: RunSql) -> None:
        self._run = run

    def all(self) -> list[Cursor]:
        return list(map(Cursor._make, self._run("SELECT * FROM _melee_cursors")))

    def position(self, name: str, topic: str) -> int:
        return int(self._run("SELECT position FROM _melee_cursors WHERE (name, topic) = (?, ?)", name, topic)[0][0])

    def enrol(self, name: str, topic: str) -> None:
        """Gives a consumer a cursor at the start of the log, unless it has one."""
        self._run("INSERT OR IGNORE INTO _melee_cursors VALUES (?, ?, 0, NULL)", name, topic)

    def move(self, name: str, topic: str, position: int) -> None:
        self._run("REPLACE INTO _melee_cursors VALUES (?, ?, ?, NULL)", name, topic, position)

    def note_failure(self, name: str, topic: str, cause: str) -> None:
        self._run(
            "INSERT INTO _melee_cursors VALUES (?2, ?3, 0, ?1) ON CONFLICT DO UPDATE SET cause = ?1", cause, name, topic
        )

    def forget(self, name: str, but_topic: str | None) -> bool:
        """Drops a consumer's cursors except that of one topic, and says whether there were any."""
        return bool(
            self._run("DELETE FROM _melee_cursors WHERE name = ? AND topic IS NOT ? RETURNING 1", name, but_topic)
        )
