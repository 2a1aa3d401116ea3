"""Finds the job that kills the process, as by a segfault, so that it costs one object and not every start.

A running job's number is in a file that is mapped into memory. That takes no system call, and outlives the process.
At the next start those jobs are *suspects*, and are run one at a time, each *on trial*. One that ends, or runs for
ten seconds, is cleared. If the process dies during a trial, that job gets a last one, with no other task beside it.
"""

from __future__ import annotations

import contextlib
import mmap
import threading
import time
from collections.abc import Callable
from typing import Any, cast

from .._base import Defect, T, Ts, inherit_owner
from .._storage import Job, Operation, StoreView, describe_job
from .._turns import Lease, this_thread, waits_lock


class Suspects:
    """The file's first slot has the job on trial. Each other one is 0, or 4 * a job's number + its deaths on trial.

    A thread owns the slot that it has popped from `_free`, and `_changed` guards the rest.
    """

    _SLOTS, _TRIAL_SECONDS, _FATAL = 2048, 10.0, 2

    def __init__(self, store: StoreView) -> None:
        self._changed, self._opened_at = threading.Condition(), time.monotonic()
        mapped = self._map(store.folder / "running") if store.wal and store.folder.durable else None
        self._slots: Any = mapped or [0] * self._SLOTS
        deaths = dict(sorted(divmod(value, 4) for value in filter(None, self._slots[1:])))
        if self._slots[0] in deaths:
            deaths[self._slots[0]] = min(deaths[self._slots[0]] + 1, self._FATAL)
        jobs = store.jobs.among(deaths) if deaths else []
        self.deaths = {job.seq: deaths[job.seq] for job in jobs if job.seq}
        self._places = {seq: place for place, seq in enumerate(self.deaths, 1)}
        if any(self._slots):
            values = [0, *(seq * 4 + count for seq, count in self.deaths.items())]
            for place in range(self._SLOTS):
                self._slots[place] = values[place] if place < len(values) else 0
        self._free = list(range(self._SLOTS - 1, len(jobs), -1))
        # By job: its thread, and when its trial is over. The last one is on trial, and the others wait for it.
        self._trials: dict[int, tuple[int, float]] = {}
        self.on_last_trial = [job for job in jobs if job.seq and deaths[job.seq] == self._FATAL - 1]

    def _map(self, path: str) -> Any:
        """None on a full disk, which must not keep the data from opening."""
        with contextlib.suppress(OSError, ValueError), open(path, "a+b", 0) as file:
            inherit_owner(path)
            file.write(bytes(max(0, 8 * self._SLOTS - file.tell())))
            return memoryview(mmap.mmap(file.fileno(), 8 * self._SLOTS)).cast("q")

    def run(self, job: Job, work: Callable[[*Ts], T], *args: *Ts) -> T:
        """Runs the work of a stored job."""
        seq: Any = job.seq
        is_suspect = seq in self.deaths
        if is_suspect:
            self._begin_trial(seq, delay=0.25 * isinstance(job, Operation))  # so that steps, which are quick, go first
        try:
            place = self._free.pop()
        except IndexError:
            place = None
        try:
            if place:
                self._slots[place] = seq * 4
            return work(*args)
        finally:
            if place:
                self._slots[place] = 0
                self._free.append(place)
            if is_suspect:
                self.clear(seq)

    def _begin_trial(self, seq: int, delay: float) -> None:
        """Waits until no other job is on trial, unless that one waits for this lease and so could never end."""
        time.sleep(max(0, self._opened_at + delay - time.monotonic()))
        lease = cast(Lease, this_thread.lease)
        with self._changed:
            while self._trials and next(reversed(self._trials.values()))[0] not in self._threads_behind(lease):
                lease.check()
                self._changed.wait(0.1)
                self.end_long_trial()
            self._trials[seq], self._slots[0] = (lease.thread, time.monotonic() + self._TRIAL_SECONDS), seq

    @staticmethod
    def _threads_behind(lease: Lease) -> set[int]:
        """The lease's own thread, and those that wait for its turns, directly or through others."""
        with waits_lock:
            leases = [lease]
            for each in leases:
                leases += [waiter for turn in each.turns for waiter in turn.queue]
        return {each.thread for each in leases}

    def end_long_trial(self) -> None:
        with self._changed:
            for seq in [seq for seq, (_, end) in self._trials.items() if end < time.monotonic()]:
                self.clear(seq)
            if not self._trials and self._opened_at + self._TRIAL_SECONDS < time.monotonic():
                self.on_last_trial = []  # it has not come to run, as when its class is gone

    def clear(self, seq: int | None) -> None:
        with self._changed:
            if seq and self.deaths.pop(seq, None) is not None:
                self._slots[self._places[seq]] = 0
            if seq and self._trials.pop(seq, None):
                self._slots[0] = next(reversed(self._trials), 0)
            self.on_last_trial = [job for job in self.on_last_trial if job.seq != seq]
            self._changed.notify_all()

    def verdict(self, job: Job) -> Defect | None:
        """Why a job must not run, if it must not. Unless it is then cleared, the next start tries it once more."""
        with self._changed:
            if not job.seq or self.deaths.get(job.seq) != self._FATAL:
                return None
            self._slots[self._places[job.seq]] = job.seq * 4 + self._FATAL - 1
        return Defect(
            f"The process died three times during {describe_job(job)}. "
            "It may crash the interpreter, as a segfault does, or use up the memory."
        )

    def running(self) -> list[int]:
        return [value // 4 for value in self._slots[len(self._places) + 1 :] if value]

    def close(self, *, is_owner: bool = True) -> None:
        """Clears the running jobs' slots, since a stop is no crash. Threads that still run get a list of their own."""
        slots, self._slots = self._slots, [0] * self._SLOTS
        if is_owner and any(slots):
            for place in [0, *range(len(self._places) + 1, self._SLOTS)]:
                slots[place] = 0
