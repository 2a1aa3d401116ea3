"""Makes a seed's random choices.

A seeded sandbox does at random what a server is allowed to do, such as to drop an instance or to reorder tasks. Each
such *liberty* takes no time and breaks no promise. The worker asks `steps.inject_fault` before it takes one, and the
reordering is done here.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from typing import ClassVar, Protocol

from .._base import Clock, printable, random
from .._storage import Store, Task


class _Shufflable(Protocol):
    """The inboxes, or the log."""

    def arrivals_after(self, place: int, /) -> Sequence[tuple[int, str, str | None, int]]: ...

    def renumber(self, moves: list[tuple[int, int]]) -> None: ...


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

    def start_on(self, store: Store) -> None:
        self._store = store
        # The jobs' numbers may start over. The stored entries keep their places, since a consumer may have read some.
        self._shuffled = {"jobs": 0, "log": store.log.last_position()}

    def _note(self, what: str) -> None:
        self._count += 1
        self._done.append((self._clock.now() - self._start, what))

    def inject(self, description: str) -> bool:
        if is_taken := self._random.random() < self._CHANCE:
            self._note(description)
        return is_taken

    def reorder_tasks(self, due: deque[tuple[float, Task]]) -> None:
        place = self._random.randrange(len(due)) if due else 0
        if place:
            passed = next((task for _, task in itertools.islice(due, place) if task.kind in self._APPS_TASKS), None)
            if passed and (chosen := due[place][1]).kind in self._APPS_TASKS and chosen != passed:
                titles = (self._APPS_TASKS[task.kind].format(task.subject) for task in (chosen, passed))
                self._note(" went ahead of ".join(titles))
            due.rotate(-place)

    def reorder_rows(self) -> None:
        """Shuffles the new messages of each inbox, and the new entries of each topic. A sender's keep their order."""
        self._shuffle("jobs", self._store.jobs, "messages to {} from different senders changed places")
        self._shuffle("log", self._store.log, "entries of the topic {} from different objects changed places")

    def _shuffle(self, name: str, table: _Shufflable, description: str) -> None:
        groups: dict[tuple[str, int], list[tuple[int, str]]] = {}
        for place, queue, sender, stretch in table.arrivals_after(self._shuffled[name]):
            self._shuffled[name] = place
            if sender is not None:
                groups.setdefault((queue, stretch), []).append((place, sender))
        for (queue, _), rows in groups.items():
            senders = self._random.sample([sender for _, sender in rows], len(rows))
            # A stable sort pairs each sender's rows, in their order, with the places that it has drawn.
            drawn = sorted(zip((place for place, _ in rows), senders, strict=True), key=lambda row: row[1])
            moves = [(old, new) for (old, _), (new, _) in zip(sorted(rows, key=lambda row: row[1]), drawn, strict=True)]
            if any(old != new for old, new in moves):
                table.renumber(moves)
                self._note(description.format(queue))

    def report(self) -> str:
        lines = [f"  at {seconds:g} s, {printable(what)}" for seconds, what in self._done]
        cut = f", of which these are the last {len(lines)}" * (self._count > len(lines))
        did = f"took these liberties ({self._count:,}{cut}):" if lines else "took no liberty."
        return "\n".join(
            [f"Under seed {self.seed} the sandbox {did}", *lines, f"To run it again: --melee-seed {self.seed}"]
        )
