"""Gives each consumer the log's entries. Its writes and its cursor commit together in app.db, which makes each entry
count once. It may tell the world of an entry, so it gets only those that are on disk.
"""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from .._base import STEP_SECONDS, Outage, explain_error, is_ctrl_c
from .._objects import Entry, Program
from .._storage import Cursors, Store, Task
from .steps import InjectedCrash
from .worker import Worker, enrol_consumers


class _Batch:
    """Gives a consumer entries for a few milliseconds, in one transaction with its cursor."""

    def __init__(self, worker: Worker, store: Store, name: str, topic: str, entries: deque[tuple[int, Entry]]) -> None:
        self._store, self._app_db, self._steps = store, worker.app_db, worker.steps
        self._faults = worker.driver.faults
        self._name, self._topic, self._entries, self._agenda = name, topic, entries, worker.agenda
        self._position: int | None = None  # of the last entry that it has taken
        self._saved = False  # whether the earlier entries' writes lie under a savepoint

    def feed(self, function: Callable[[Entry], Any]) -> None:
        failure, until, entries = None, time.monotonic() + 0.02, self._entries
        with self._app_db.transaction() as self._transaction:
            while entries and not failure and (self._position is None or time.monotonic() < until):
                failure = self._give(function, *entries.popleft())
                if self._agenda.is_halted:
                    entries.clear()
            if (
                self._faults
                and not failure
                and self._faults.inject(f"consumer {self._name} was cut short, and run again")
            ):
                raise InjectedCrash
            self._move_cursor()
        if failure:
            raise failure

    def _give(self, function: Callable[[Entry], Any], position: int, entry: Entry) -> BaseException | None:
        transaction, lease = self._transaction, self._transaction.lease
        self._saved, lease.deadline = transaction.started, time.monotonic() + STEP_SECONDS
        if self._saved:
            transaction.use(transaction.save)
            transaction.offer_to_hand_back(self._hand_back)
        try:
            with self._steps.observed("consumer", self._name, self._topic, None, [entry]):
                function(entry)
            if self._saved:
                transaction.use(transaction.release)
        except BaseException as error:
            if is_ctrl_c(error):
                raise
            if transaction.started:
                transaction.use(transaction.restore if self._saved else transaction.restart)
            return error
        finally:
            lease.deadline = math.inf
        self._position = position
        return None

    def _move_cursor(self) -> None:
        if self._position is not None:
            Cursors(self._transaction.run).move(self._name, self._topic, self._position)
            if not self._store.log.has(self._position):
                self._transaction.use(self._transaction.restart)  # a reset has deleted these entries
                self._entries.clear()

    def _hand_back(self) -> None:
        """Commits the earlier entries and frees app.db before a call, since holding it could make a false cycle."""
        transaction = self._transaction
        self._move_cursor()
        transaction.use(transaction.commit)
        self._saved = False
        self._app_db.give_up(transaction.lease)


class Consumers:
    """Feeds the log to the consumers. The agenda runs one task for each at a time, which guards its `_singly`."""

    def __init__(self, worker: Worker, store: Store) -> None:
        self.worker, self._store, self._batch = worker, store, worker.driver.batch
        self._singly: dict[str, int] = {}  # how many entries a consumer is to get one by one, after a batch failed

    def consume(self, name: str) -> None:
        worker, program = self.worker, self.worker.program
        if name not in program.consumers or not (entries := self._unread(name, program)):
            return
        (topic, function), count = program.consumers[name], len(entries)
        try:
            with contextlib.suppress(InjectedCrash):
                while entries:
                    _Batch(worker, self._store, name, topic, entries).feed(function)
            self._singly[name] = max(0, self._singly.get(name, 0) - 1)
        except BaseException as error:
            self._singly[name] = max(self._singly.get(name, 0), count)  # a failed commit names no entry
            with contextlib.suppress(Outage):
                Cursors(worker.app_db.run).note_failure(name, topic, explain_error(error))
            raise
        finally:
            worker.objects.sweeps.plan(worker.now())
        worker.agenda.plan(Task("consumer", name), 0)

    def _unread(self, name: str, program: Program) -> deque[tuple[int, Entry]]:
        """The next entries. They are on disk, since a consumer may tell the world of them."""
        topic = program.consumers[name][0]
        entries: deque[tuple[int, Entry]] = deque()
        with self.worker.app_db.transaction() as transaction:
            cursors = Cursors(transaction.run)
            if name in enrol_consumers(cursors, program):
                return entries
            position = cursors.position(name, topic)
        for stored in self._store.log.unread(topic, position, 1 if self._singly.get(name) else self._batch):
            class_name, _, id = stored.publisher.partition("/")
            entries.append((stored.position, Entry(topic, json.loads(stored.value), class_name, id, stored.at)))
        if entries:
            self._store.sync()
        return entries
