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
from typing import cast

from .._base import Defect, T, Ts, system
from .._storage import Job, Operation, StoreView, describe_job
from .._turns import Lease, this_thread, waits_lock

_SLOT_COUNT = 2048  # in the file, of 8 bytes each
_TRIAL_SLOT = 0  # the slot that has the number of the job on trial
_SEQ_SCALE = 4  # any other slot is 0, or a job's number times this, plus the job's deaths on trial
_FATAL_DEATHS = 2  # deaths on trial, after which a job must not run
_TRIAL_SECONDS = 10.0
_OPERATIONS_DELAY = 0.25  # seconds from the start before an operation's trial, so that steps, which are quick, go first


class Suspects:
    """The file has the job on trial, then a slot for each suspect, then the slots of the jobs that are running.

    A thread owns the slot that it has popped from `_free`, and `_changed` guards the rest.
    """

    def __init__(self, store: StoreView) -> None:
        self._changed = threading.Condition()
        self._opened_at = time.monotonic()
        mapped = self._map(store.folder / "running") if store.wal and store.folder.durable else None
        self._slots: memoryview | list[int] = mapped or [0] * _SLOT_COUNT
        deaths = self._read_deaths()
        jobs = store.jobs.among(deaths) if deaths else []
        self.deaths = {job.seq: deaths[job.seq] for job in jobs if job.seq}  # on trial, by each suspect's number
        self._places = {seq: place for place, seq in enumerate(self.deaths, 1)}
        if any(self._slots):
            self._keep_only_suspects()
        self._free = list(range(_SLOT_COUNT - 1, len(jobs), -1))
        # By job: its thread, and when its trial is over. The last job is on trial, and the others wait for it.
        self._trials: dict[int, tuple[int, float]] = {}
        self.on_last_trial = [job for job in jobs if job.seq and deaths[job.seq] == _FATAL_DEATHS - 1]

    def _read_deaths(self) -> dict[int, int]:
        """The jobs that the last process left in the file, each with its deaths on trial, the latest included."""
        deaths = dict(sorted(divmod(value, _SEQ_SCALE) for value in self._slots[1:] if value))
        on_trial = self._slots[_TRIAL_SLOT]
        if on_trial in deaths:
            deaths[on_trial] = min(deaths[on_trial] + 1, _FATAL_DEATHS)
        return deaths

    def _keep_only_suspects(self) -> None:
        values = [0, *(seq * _SEQ_SCALE + count for seq, count in self.deaths.items())]
        for place in range(_SLOT_COUNT):
            self._slots[place] = values[place] if place < len(values) else 0

    def _map(self, path: str) -> memoryview | None:
        """None on a full disk, which must not keep the data from opening."""
        with contextlib.suppress(OSError, ValueError), open(path, "a+b", 0) as file:
            system.inherit_owner(path)
            file.write(bytes(max(0, 8 * _SLOT_COUNT - file.tell())))
            return memoryview(mmap.mmap(file.fileno(), 8 * _SLOT_COUNT)).cast("q")
        return None

    def run(self, job: Job, work: Callable[[*Ts], T], *args: *Ts) -> T:
        """Runs the work of a stored job."""
        seq = job.seq or 0
        is_suspect = seq in self.deaths
        if is_suspect:
            self._begin_trial(seq, delay=_OPERATIONS_DELAY if isinstance(job, Operation) else 0)
        try:
            place = self._free.pop()
        except IndexError:
            place = None
        try:
            if place:
                self._slots[place] = seq * _SEQ_SCALE
            return work(*args)
        finally:
            if place:
                self._slots[place] = 0
                self._free.append(place)
            if is_suspect:
                self.clear(seq)

    def _begin_trial(self, seq: int, delay: float) -> None:
        """Waits until no other job is on trial, unless that job waits for this lease and so could never end."""
        time.sleep(max(0, self._opened_at + delay - time.monotonic()))
        lease = cast(Lease, this_thread.lease)
        with self._changed:
            while self._trials:
                thread_on_trial, _ = next(reversed(self._trials.values()))
                if thread_on_trial in self._threads_behind(lease):
                    break
                lease.check()
                self._changed.wait(0.1)
                self.end_long_trial()
            self._trials[seq] = (lease.thread, time.monotonic() + _TRIAL_SECONDS)
            self._slots[_TRIAL_SLOT] = seq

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
            if not self._trials and self._opened_at + _TRIAL_SECONDS < time.monotonic():
                self.on_last_trial = []  # the job has not come to run, as when its class is gone

    def clear(self, seq: int | None) -> None:
        with self._changed:
            if seq and self.deaths.pop(seq, None) is not None:
                self._slots[self._places[seq]] = 0
            if seq and self._trials.pop(seq, None):
                self._slots[_TRIAL_SLOT] = next(reversed(self._trials), 0)
            self.on_last_trial = [job for job in self.on_last_trial if job.seq != seq]
            self._changed.notify_all()

    def verdict(self, job: Job) -> Defect | None:
        """Why a job must not run, if it must not. Unless it is then cleared, the next start tries it once more."""
        with self._changed:
            if not job.seq or self.deaths.get(job.seq) != _FATAL_DEATHS:
                return None
            self._slots[self._places[job.seq]] = job.seq * _SEQ_SCALE + _FATAL_DEATHS - 1
        return Defect(
            f"The process died three times during {describe_job(job)}. "
            "It may crash the interpreter, as a segfault does, or use up the memory."
        )

    def running(self) -> list[int]:
        """The numbers of the stored jobs that are running now."""
        return [value // _SEQ_SCALE for value in self._slots[len(self._places) + 1 :] if value]

    def close(self, *, is_owner: bool = True) -> None:
        """Clears the running jobs' slots, since a stop is no crash. Threads that still run get a list of their own."""
        slots, self._slots = self._slots, [0] * _SLOT_COUNT
        if is_owner and any(slots):
            for place in [_TRIAL_SLOT, *range(len(self._places) + 1, _SLOT_COUNT)]:
                slots[place] = 0
