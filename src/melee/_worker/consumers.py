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
from typing import TypeAlias

from .._base import STEP_SECONDS, Outage, explain_error, is_ctrl_c
from .._objects import Entry, Program
from .._storage import AppTransaction, Cursors, Store, Task
from .injected_faults import FaultKind, InjectedCrash
from .worker import Worker, enrol_consumers

_BATCH_SECONDS = 0.02  # for which a consumer keeps app.db's turn
_Unread: TypeAlias = deque[tuple[int, Entry]]  # each entry with its position in the log


class _Batch:
    """Gives a consumer entries for a few milliseconds, in one transaction with its cursor."""

    def __init__(
        self, worker: Worker, store: Store, transaction: AppTransaction, name: str, topic: str, entries: _Unread
    ) -> None:
        self._app_db = worker.app_db
        self._agenda = worker.agenda
        self._executor = worker.executor
        self._faults = worker.driver.faults
        self._store = store
        self._transaction = transaction
        self._name = name
        self._topic = topic
        self._entries = entries
        self._position: int | None = None  # of the last entry that the consumer has taken
        self._has_savepoint = False  # whether a savepoint protects the earlier entries' writes

    def feed(self, function: Callable[[Entry], object]) -> BaseException | None:
        """Gives at least one entry. It returns the consumer's failure, so that the earlier entries still commit."""
        entries = self._entries
        until = time.monotonic() + _BATCH_SECONDS
        failure = None
        while entries and not failure and (self._position is None or time.monotonic() < until):
            failure = self._give(function, *entries.popleft())
            if self._agenda.is_halted:
                entries.clear()
        if self._faults and not failure and self._faults.inject(FaultKind.CONSUMER_RUN_AGAIN, name=self._name):
            raise InjectedCrash
        self._move_cursor()
        return failure

    def _give(self, function: Callable[[Entry], object], position: int, entry: Entry) -> BaseException | None:
        transaction = self._transaction
        lease = self._transaction.lease
        self._has_savepoint = transaction.started
        lease.deadline = time.monotonic() + STEP_SECONDS
        if self._has_savepoint:
            transaction.use(transaction.save)
            transaction.offer_to_hand_back(self._hand_back)
        try:
            with self._executor.observed("consumer", self._name, self._topic, None, [entry]):
                function(entry)
            if self._has_savepoint:
                transaction.use(transaction.release)
        except BaseException as error:
            if is_ctrl_c(error):
                raise
            if transaction.started:
                transaction.use(transaction.restore if self._has_savepoint else transaction.restart)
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
        self._has_savepoint = False
        self._app_db.give_up(transaction.lease)


class Consumers:
    """Feeds the log to the consumers. A consumer has one task at a time, which guards its entry in `_singly`."""

    def __init__(self, worker: Worker, store: Store) -> None:
        self._worker = worker
        self._store = store
        self._batch = worker.driver.batch
        self._singly: dict[str, int] = {}  # how many entries a consumer is to get one by one, after a batch failed

    def consume(self, name: str) -> None:
        worker = self._worker
        program = self._worker.program
        entries = self._unread(name, program) if name in program.consumers else None
        if not entries:
            return
        topic, function = program.consumers[name]
        count = len(entries)
        try:
            with contextlib.suppress(InjectedCrash):
                while entries:
                    with worker.app_db.transaction() as transaction:
                        failure = _Batch(worker, self._store, transaction, name, topic, entries).feed(function)
                    if failure:
                        raise failure
            self._singly[name] = max(0, self._singly.get(name, 0) - 1)
        except BaseException as error:
            self._singly[name] = max(self._singly.get(name, 0), count)  # a failed commit blames no one entry
            with contextlib.suppress(Outage):
                Cursors(worker.app_db.run).note_failure(name, topic, explain_error(error))
            raise
        finally:
            worker.objects.sweeps.plan(worker.now())
        worker.agenda.plan(Task("consumer", name), 0)

    def _unread(self, name: str, program: Program) -> _Unread:
        """The next entries. They are on disk, since a consumer may tell the world of them."""
        topic = program.consumers[name].topic
        entries: _Unread = deque()
        with self._worker.app_db.transaction() as transaction:
            cursors = Cursors(transaction.run)
            if name in enrol_consumers(cursors, program):
                return entries
            position = cursors.position(name, topic)
        with self._store.reading():
            for stored in self._store.log.unread(topic, position, 1 if self._singly.get(name) else self._batch):
                class_name, _, id = stored.publisher.partition("/")
                entries.append((stored.position, Entry(topic, json.loads(stored.value), class_name, id, stored.at)))
            if entries:
                self._store.sync()
        return entries
