"""Makes a seed's random choices.

A seeded sandbox does at random what a server is allowed to do, such as to drop an instance or to reorder tasks. Each
such *liberty* takes no time and breaks no promise. The worker asks `steps.inject_fault` before it takes one, and the
reordering is done here.
"""

from __future__ import annotations

import itertools
from collections import deque
from typing import ClassVar

from .._base import Clock, printable, random
from .._storage import Task
from .._worker import Owner


class FaultInjector:
    """Makes a seed's choices, and remembers them for the report of a failure."""

    _CHANCE = 0.25  # of each liberty, wherever it could be taken
    _APPS_TASKS: ClassVar = {
        "own": "the timers and own messages of {}",
        "inbox": "a message to {}",
        "operation": "an operation",
        "consumer": "consumer {}",
    }

    def __init__(self, seed: int, clock: Clock) -> None:
        if type(seed) is not int:
            raise TypeError(f"seed= takes a whole number, not {seed!r}.")
        self.seed, self._random, self._clock, self._start = seed, random.Random(seed), clock, clock.now()
        self._done: deque[tuple[float, str]] = deque(maxlen=40)
        self._count = 0
        self._shuffled: dict[str, int] = {}  # for each table, the last row that has been shuffled

    def attach(self, worker: Owner) -> None:
        worker.steps.inject_fault, worker.agenda.reorder = self._take, self._reorder_tasks
        self._store = worker.store
        # The jobs' numbers may start over. The stored entries keep their places, since a consumer may have read some.
        self._shuffled = {"jobs": 0, "log": self._store.run("SELECT coalesce(max(position), 0) FROM log")[0][0]}

    def _note(self, what: str) -> None:
        self._count += 1
        self._done.append((self._clock.now() - self._start, what))

    def _take(self, what: str) -> bool:
        if is_taken := self._random.random() < self._CHANCE:
            self._note(what)
        return is_taken

    def _reorder_tasks(self, due: deque[tuple[float, Task]]) -> None:
        place = self._random.randrange(len(due)) if due else 0
        if place:
            passed = next((task for _, task in itertools.islice(due, place) if task.kind in self._APPS_TASKS), None)
            if passed and (chosen := due[place][1]).kind in self._APPS_TASKS and chosen != passed:
                titles = (self._APPS_TASKS[task.kind].format(task.subject) for task in (chosen, passed))
                self._note(" went ahead of ".join(titles))
            due.rotate(-place)

    def reorder_rows(self) -> None:
        """Shuffles the new messages of each inbox, and the new entries of each topic. A sender's keep their order."""
        # A reply does not name its sender, so no message may change places across one.
        inboxes = """SELECT seq, object, sender, count(*) FILTER (WHERE sender IS NULL)
            OVER (PARTITION BY object ORDER BY seq) FROM jobs WHERE +queue = 'inbox' AND seq > ?"""
        self._shuffle("jobs", inboxes, "messages to {} from different senders changed places")
        topics = "SELECT position, topic, publisher, 0 FROM log WHERE position > ?"
        self._shuffle("log", topics, "entries of the topic {} from different objects changed places")

    def _shuffle(self, table: str, sql: str, what: str) -> None:
        lines: dict[tuple[str, int], list[tuple[int, str]]] = {}
        for place, line, sender, stretch in sorted(self._store.run(sql, self._shuffled[table])):
            self._shuffled[table] = place
            if sender is not None:
                lines.setdefault((line, stretch), []).append((place, sender))
        for (line, _), rows in lines.items():
            senders = self._random.sample([sender for _, sender in rows], len(rows))
            # A stable sort pairs each sender's rows, in their order, with the places that it has drawn.
            drawn = sorted(zip((place for place, _ in rows), senders, strict=True), key=lambda row: row[1])
            moves = [(old, new) for (old, _), (new, _) in zip(sorted(rows, key=lambda row: row[1]), drawn, strict=True)]
            if any(old != new for old, new in moves):
                self._store.write(self._move_rows, table, moves)
                self._note(what.format(line))

    def _move_rows(self, table: str, moves: list[tuple[int, int]]) -> None:
        for old, new in moves:  # by way of negative numbers, so that no two rows ever have one
            self._store.run(f"UPDATE {table} SET rowid = ? WHERE rowid = ?", -new, old)
        self._store.run(f"UPDATE {table} SET rowid = -rowid WHERE rowid < 0")

    def report(self) -> str:
        lines = [f"  at {seconds:g} s, {printable(what)}" for seconds, what in self._done]
        cut = f", of which these are the last {len(lines)}" * (self._count > len(lines))
        did = f"took these liberties ({self._count:,}{cut}):" if lines else "took no liberty."
        return "\n".join(
            [f"Under seed {self.seed} the sandbox {did}", *lines, f"To run it again: --melee-seed {self.seed}"]
        )
