"""Makes a seed's random choices.

A sandbox with a seed injects faults: at random, it does what a server is allowed to do, such as to drop an instance
or to reorder tasks. Users' text calls them liberties. `FaultKind`, in `_worker/injected_faults.py`, lists the kinds
and says how to add one. The worker asks `FaultInjector.inject` about most, and changes of order are made here.

One seed always gives one run, so every choice is drawn from the injector's one generator.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from typing import Protocol

from .._base import Clock, T, printable, random, span_text
from .._storage import Store, Task
from .._worker import FaultKind

_FAULT_CHANCE = 0.25  # of each fault, wherever it could happen
_MOST_REPORTED = 40  # faults, of which the latest are kept

# The kinds of task that run the app's code, and what a report calls them. It leaves out the order of any others.
_APP_TASK_TITLES = {
    "own": "the timers and own messages of {}",
    "inbox": "a message to {}",
    "operation": "an operation",
    "consumer": "consumer {}",
}


class FaultInjector:
    """Makes a seed's choices, and remembers them for the report of a failure. It outlives a restart."""

    def __init__(self, seed: int, clock: Clock) -> None:
        if type(seed) is not int:
            raise TypeError(f"seed= takes a whole number, not {seed!r}.")
        self._seed = seed
        self._random = random.Random(seed)
        self._clock = clock
        self._start = clock.now()
        self._latest: deque[tuple[float, str]] = deque(maxlen=_MOST_REPORTED)  # with their seconds from the start
        self._count = 0

    def inject(self, kind: FaultKind, /, **fields: str) -> bool:
        """Says whether the caller is to bring that fault about now."""
        is_injected = self._random.random() < _FAULT_CHANCE
        if is_injected:
            self.record(kind, **fields)
        return is_injected

    def record(self, kind: FaultKind, /, **fields: str) -> None:
        """Adds a fault to the report."""
        self._count += 1
        self._latest.append((self._clock.now() - self._start, kind.value.format(**fields)))

    def shuffled(self, items: list[T]) -> list[T]:
        return self._random.sample(items, len(items))

    def reorder_tasks(self, due: deque[tuple[float, Task]]) -> None:
        """Puts any one of the tasks that are due first."""
        place = self._random.randrange(len(due)) if due else 0
        if not place:
            return
        _, chosen = due[place]
        passed = next((task for _, task in itertools.islice(due, place) if task.kind in _APP_TASK_TITLES), None)
        if passed and chosen.kind in _APP_TASK_TITLES and chosen != passed:
            self.record(FaultKind.TASKS_REORDERED, chosen=_task_title(chosen), passed=_task_title(passed))
        due.rotate(-place)

    def report(self) -> str:
        lines = [f"  at {span_text(seconds)}, {printable(what)}" for seconds, what in self._latest]
        if not lines:
            summary = "took no liberty."
        elif self._count > len(lines):
            summary = f"took these liberties ({self._count:,}, of which these are the last {len(lines)}):"
        else:
            summary = f"took these liberties ({self._count:,}):"
        return "\n".join(
            [f"Under seed {self._seed} the sandbox {summary}", *lines, f"To run it again: --melee-seed {self._seed}"]
        )


def _task_title(task: Task) -> str:
    return _APP_TASK_TITLES[task.kind].format(task.subject)


class _Shufflable(Protocol):
    """The inboxes, or the log."""

    def arrivals_after(self, place: int, /) -> Sequence[tuple[int, str, str | None, int]]: ...

    def renumber(self, moves: list[tuple[int, int]]) -> None: ...


class RowShuffler:
    """Reorders the messages and the log's entries in one worker's store. Each row is shuffled once."""

    def __init__(self, injector: FaultInjector, store: Store) -> None:
        self._injector = injector
        self._store = store
        # For each table, the last row that has been shuffled. The jobs' numbers may start over with a new worker.
        # The entries that are already stored keep their places, since a consumer may have read some.
        self._shuffled_to = {FaultKind.MESSAGES_REORDERED: 0, FaultKind.ENTRIES_REORDERED: store.log.last_position()}

    def shuffle_new_rows(self) -> None:
        """Shuffles the new messages of each inbox, and the new entries of each topic. A sender's keep their order."""
        self._shuffle(self._store.jobs, FaultKind.MESSAGES_REORDERED)
        self._shuffle(self._store.log, FaultKind.ENTRIES_REORDERED)

    def _shuffle(self, table: _Shufflable, kind: FaultKind) -> None:
        groups: dict[tuple[str, int], list[tuple[int, str]]] = {}  # the rows that may change places with each other
        for place, queue, sender, stretch in table.arrivals_after(self._shuffled_to[kind]):
            self._shuffled_to[kind] = place
            if sender is not None:
                groups.setdefault((queue, stretch), []).append((place, sender))
        for (queue, _), rows in groups.items():
            moves = self._draw_moves(rows)
            if any(old != new for old, new in moves):
                table.renumber(moves)
                self._injector.record(kind, name=queue)

    def _draw_moves(self, rows: list[tuple[int, str]]) -> list[tuple[int, int]]:
        """Deals the rows' places out anew among their senders. Gives each row's old place and its new one."""
        places = [place for place, _ in rows]
        senders = self._injector.shuffled([sender for _, sender in rows])
        # A stable sort by sender pairs each sender's rows, in their order, with the places that it has drawn.
        held = sorted(rows, key=lambda row: row[1])
        drawn = sorted(zip(places, senders, strict=True), key=lambda row: row[1])
        return [(old, new) for (old, _), (new, _) in zip(held, drawn, strict=True)]
