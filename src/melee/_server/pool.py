"""The pool of threads.

Users' code runs here, off Trio's thread. Waking a thread costs more than a small request does, so one thread, the
*leader*, works through all that is queued. If it stalls, a watcher wakes others within a few milliseconds.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Literal

from .._base import logger, system
from .._turns import this_thread


class Pool:
    """A thread pool. `_lock` guards `_leader`, `_idle` and `_threads`. `tasks` is a deque, and needs no lock."""

    _TICK = 0.002
    _TICK_GROWTH = 0.0001
    _LONGEST_TICK = 0.01
    _MOST_THREADS = 4096

    def __init__(self, after_task: Callable[[], None] | None = None) -> None:
        self.tasks: deque[Callable[[], object]] = deque()
        self._after_task = after_task
        self._lock = threading.Lock()
        self._leader: threading.Lock | None = None  # a thread is known by the lock that it sleeps on
        self._idle: list[threading.Lock] = []
        self._threads: dict[threading.Lock, threading.Thread] = {}
        self.begun = 0  # the tasks begun so far, by which the watcher sees progress
        self.is_gathering = False  # set while a batch is being queued. The `hand_over` that follows wakes a thread
        self._closed = False
        self._busy = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="melee watcher", daemon=True)
        self._watcher.start()

    @property
    def load(self) -> int:
        """The tasks that are queued or running."""
        with self._lock:
            return len(self.tasks) + len(self._threads) - len(self._idle)

    def submit(self, task: Callable[[], object]) -> None:
        self.tasks.append(task)
        if self._leader is None and not self.is_gathering:
            self.kick()

    def kick(self) -> None:
        """Makes sure that a thread is on its way to the tasks that were queued."""
        if self.tasks and self._leader is None:
            with self._lock:
                self._leader = self._leader or self._wake_thread()
            if not self._busy.is_set():
                self._busy.set()

    def hand_over(self, gather: Callable[[], bool]) -> None:
        """Kicks the pool, and stands back for a moment while it works through what is queued. See `_Handover`.

        Meanwhile the pool calls `gather` to queue more tasks, until that says False. No such call overlaps with
        anything that the caller does.
        """
        self.is_gathering = False
        if self.tasks:
            handover = _Handover(self, gather)
            self.submit(handover.follow_batch)
            handover.wait(10 * self._TICK)

    def _wake_thread(self) -> threading.Lock | None:
        """Under `_lock`, wakes an idle thread or starts a new one. Gives its wakeup lock, or None at the limit."""
        if self._idle:
            wakeup = self._idle.pop()
            wakeup.release()
            return wakeup
        if len(self._threads) >= self._MOST_THREADS or self._closed:
            return None
        wakeup = threading.Lock()
        wakeup.acquire()
        thread = self._threads[wakeup] = threading.Thread(target=self._work, args=(wakeup,), name="melee", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the system has no more threads, so the tasks wait for those that there are
            del self._threads[wakeup]
            return None
        return wakeup

    def _work(self, wakeup: threading.Lock) -> None:
        while True:
            try:
                task = self.tasks.popleft()
            except IndexError:
                pass
            else:
                self.begun += 1
                is_helper = self._leader is not wakeup
                if is_helper:  # the leader is not timed, since a thread's clock takes a system call
                    started = time.monotonic()
                    spent = time.thread_time()
                    this_thread.queued = False
                try:
                    task()
                except BaseException:
                    logger.exception("A task of melee's own failed.")
                del task
                if self._leader is wakeup or (is_helper and self._is_worth_its_thread(started, spent)):
                    continue
            if not self._lead_or_sleep(wakeup):
                return

    def _is_worth_its_thread(self, started: float, spent: float) -> bool:
        """Judges by a thread's last task whether it should go on beside the leader."""
        took = time.monotonic() - started
        if this_thread.queued:  # more threads would only lengthen the queue for one object
            return False
        return took > 2 * self._TICK and time.thread_time() - spent < self._TICK / 4  # it was blocked

    def _lead_or_sleep(self, wakeup: threading.Lock) -> bool:
        """Leads if nobody does and there is work, or else sleeps. Says whether the thread is to go on."""
        with self._lock:
            if self._leader is wakeup:
                self._leader = None
            if self.tasks and self._leader is None:
                self._leader = wakeup
                self._busy.set()
                return True
            self._idle.append(wakeup)
        if self._after_task:
            self._after_task()
        if not self._closed and wakeup.acquire(timeout=10):
            return True
        with self._lock:
            if wakeup not in self._idle:  # it was woken just now
                return wakeup.acquire()
            self._idle.remove(wakeup)
            del self._threads[wakeup]
            return False

    def _watch(self) -> None:
        """While there is work, looks at each tick whether the leader needs help.

        Each look takes the GIL from the leader, and at the shortest tick that costs a busy server 8%. So the tick grows
        for as long as tasks keep beginning with no help. It grows slowly, since it is also how long help takes to come.
        """
        quiet = 0  # ticks in a row with no work
        tick = self._TICK
        while self._busy.wait() and not self._closed:
            begun = self.begun
            started = time.monotonic()
            spent = time.process_time()
            time.sleep(tick)
            is_stalled = self.begun == begun
            on_time = time.monotonic() - started < 1.5 * tick
            is_idle = time.process_time() - spent < tick / 3
            tick = self._TICK if is_stalled or is_idle else min(tick + self._TICK_GROWTH, self._LONGEST_TICK)
            quiet = quiet + 1 if is_stalled and not self._leader else 0
            if quiet > 10:
                self._busy.clear()
                if self._leader or self.tasks or self._closed:
                    self._busy.set()
            elif self._leader or self.tasks:
                # If the process was idle, its threads are blocked, and many more help. If it was busy, one is enough.
                # They double at each tick, since a crowd that is woken for one slow sync would fight over the GIL.
                if on_time and is_idle and (system.has_fine_clocks or is_stalled):
                    self._replace_leader(max(4, len(self._threads) - len(self._idle)))
                elif is_stalled:
                    self._replace_leader(1)

    def _replace_leader(self, most: int) -> None:
        """Leaves the leader to its task, and gives the rest to other threads."""
        with self._lock:
            woken = [self._wake_thread() for _ in range(min(len(self.tasks), most))]
            self._leader = next(iter(woken), None)

    def forked(self) -> None:
        """In a forked child, lets its one thread end, and leaves the tasks to the parent."""
        self._closed = True
        self._lock = threading.Lock()
        self._busy = threading.Event()
        self.tasks = deque(maxlen=0)

    def close(self) -> None:
        """Ends the threads. A thread that is stuck in users' code ends when that code returns."""
        with self._lock:
            self._closed = True
            threads = [*self._threads.values(), self._watcher]
            while self._idle:
                self._wake_thread()
        self._busy.set()
        deadline = time.monotonic() + 0.1
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


# Two threads that both make system calls pass the GIL to and fro at each one, at twice the cost. So once Trio's thread
# has queued a batch of requests, it sleeps. The pool answers the batch, then *gathers* the next one itself, by reading
# the sockets in Trio's place, and so on. Only one thread may read the sockets at a time, and a slow request must not
# keep Trio asleep. A handover is in one of four states:
#
#     working     the pool works through a batch. Nobody reads, and the caller sleeps
#     gathering   a thread of the pool reads in the caller's place
#     recalled    as gathering, but the caller's time is up, and it waits only for this read to end
#     over        the caller reads again, and the pool never does
#
#     from        when                            to
#     working     the batch is done               gathering
#     working     the caller's time is up         over
#     gathering   the read found something        working
#     gathering   the read found nothing          over, which wakes the caller
#     gathering   the caller's time is up         recalled
#     recalled    the read ends                   over, which wakes the caller
#
# "The batch is done" is told by the order of the queue. A request's task may queue a second task, which syncs and
# answers. So `follow_batch` is queued behind the requests, and in its turn queues `_gather_more` behind those syncs.
class _Handover:
    """One sleep of Trio's thread, during which the pool reads in its place. `_lock` guards `_state`."""

    __slots__ = ("_gather", "_lock", "_pool", "_state", "_wakeup")

    def __init__(self, pool: Pool, gather: Callable[[], bool]) -> None:
        self._pool = pool
        self._gather = gather
        self._state: Literal["working", "gathering", "recalled", "over"] = "working"
        self._lock = threading.Lock()
        self._wakeup = threading.Lock()  # the caller sleeps on it. An Event would do, but is written in Python
        self._wakeup.acquire()

    def wait(self, seconds: float) -> None:
        """The caller's part, which returns once the handover is over."""
        if self._wakeup.acquire(timeout=seconds):
            return
        with self._lock:
            if self._state != "gathering":
                self._state = "over"
                return
            self._state = "recalled"
        self._wakeup.acquire()

    def follow_batch(self) -> None:
        self._pool.tasks.append(self._gather_more)

    def _gather_more(self) -> None:
        with self._lock:
            if self._state == "over":
                return
            self._state = "gathering"
        has_found = False
        try:
            has_found = self._gather()
        finally:
            self._pool.is_gathering = False
            with self._lock:
                if has_found and self._state == "gathering":
                    self._state = "working"
                    self._pool.tasks.append(self.follow_batch)
                else:
                    self._state = "over"
                    self._wakeup.release()
