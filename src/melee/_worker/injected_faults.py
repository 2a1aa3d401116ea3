"""The kinds of fault that a sandbox with a seed injects. Users' text calls them liberties.

Each is something that a server may really do. So it takes none of the sandbox's time and breaks no promise, and a
correct app passes under every seed. A server has no injector, and pays only for the test of `faults`.
"""

from __future__ import annotations

import enum
from collections import deque
from typing import Protocol

from .._storage import Task


class FaultKind(enum.Enum):
    """Every kind of injected fault. A kind's value is its line in the report of a failed test.

    To add a kind:

    1. Add a member here.
    2. At the place in the worker where a server could have the fault, ask the driver's injector, and bring the fault
       about if the answer is yes. Each keyword fills a field of the member's text:

           if self._faults and self._faults.inject(FaultKind.INSTANCE_DROPPED, name=obj.name):
               obj.instance = None

    3. Add a row to "Seeds" in docs/reference/testing.md, and a wrong app to tests/testing/test_seeds.py.
       Another kind of fault may catch that app too, so also test the effect that is particular to yours.
    4. Say in the changelog that each seed now gives another run, since each question draws a random number.
    """

    INSTANCE_DROPPED = "the instance of {name} was dropped"
    JOB_RUN_AGAIN = "{job} {name} -> {method} was cut short, and run again"
    CONSUMER_RUN_AGAIN = "consumer {name} was cut short, and run again"
    OPERATION_RUN_AGAIN = "operation {operation} of {name} was run again"
    OPERATION_NEVER_RAN = "operation {operation} of {name} never ran, and gave UNKNOWN"
    OPERATION_RESULT_LOST = "operation {operation} of {name} ran, and gave UNKNOWN"

    # A change of order is no choice between yes and no, so `_testing/seeds.py` brings these about by itself.
    TASKS_REORDERED = "{chosen} went ahead of {passed}"
    MESSAGES_REORDERED = "messages to {name} from different senders changed places"
    ENTRIES_REORDERED = "entries of the topic {name} from different objects changed places"


class Faults(Protocol):
    """A seed's choices, as `FaultInjector` in `_testing/seeds.py` makes them."""

    def inject(self, kind: FaultKind, /, **fields: str) -> bool:
        """Says whether the caller is to bring that fault about now."""

    def reorder_tasks(self, due: deque[tuple[float, Task]]) -> None:
        """May put another of the tasks that are due first."""


class InjectedCrash(Exception):
    """Undoes a job or a consumer's batch just before its commit, as a crash might. The work is then run again."""
