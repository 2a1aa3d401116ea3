"""The limits and waits that melee keeps to.

docs/guarantees.md states each `MAX_`. None of these changes while melee runs.
"""

from __future__ import annotations

MAX_ID = 1024  # bytes
MAX_VALUE = 64 * 2**20  # bytes of JSON in one stored value or message
MAX_CALL = 2**30  # bytes of JSON in a call's argument or result, which is not stored
MAX_KEY = 2**20  # bytes in the key of a stored value
MAX_NESTING = 200  # levels of lists and dicts in a value
MAX_HEAD = 64 * 2**10  # bytes of request line and headers
MAX_BODY = 16 * 2**20  # bytes, unless App(max_body=) says otherwise
MAX_FIELDS = 10_000  # in one query or form
MAX_QUEUE = 1024  # callers waiting for one object
MAX_CONNECTIONS = 20_000
MAX_UNSENT = 16 * 2**20  # bytes that a client may have yet to take
MAX_TASKS = 128  # of the agenda's, running side by side
MAX_OPERATIONS = 100  # attempts of one operation, running side by side
MOST_LOADED = 400  # idle objects that stay in memory
MOST_CACHED = 256 * 2**20  # bytes of their pages, at most
BATCH = 256  # jobs or log entries that one task does before it lets others run
LOCK_MILLISECONDS = 5000  # of waiting for another process's lock on a file
STEP_SECONDS = 300.0  # for a step that no request waits for
GRACE_SECONDS = 8.0  # for running work at a stop. Docker kills a process after ten
IDLE_SECONDS = 60.0  # until an unused object is unloaded
KEEP_ALIVE_SECONDS = 15.0  # until a silent connection is closed, or a silent stream is asked for a sign of life
CHUNK = 2**20  # bytes of a static file in memory at once
DAY = 86_400.0


def backoff(failures: int) -> float:
    """Seconds until the next try: 2, doubling up to ten minutes."""
    return min(2.0 ** min(failures, 10), 600.0)
