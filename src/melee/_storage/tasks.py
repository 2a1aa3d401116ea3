"""What background work is called. A commit says which tasks follow from it, and the agenda hands them out."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple


class Task(NamedTuple):
    """What the agenda hands out. Its kind says whether its subject is a name, a job's `seq`, a feed or an attempt."""

    kind: Literal[
        "own",
        "inbox",
        "retry",
        "operation",
        "timeout",
        "feed",
        "topic",
        "consumer",
        "projections",
        "plan",
        "clock",
        "sweep",
    ]
    subject: Any = None
