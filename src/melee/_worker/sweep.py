"""The sweep, which deletes the replies that have expired and the entries that every consumer has read."""

from __future__ import annotations

import math

from .._base import headline_of, logger
from .._storage import Checkpointer, Cursors, Store
from .worker import Worker


class Sweep:
    def __init__(self, worker: Worker, store: Store, checkpointer: Checkpointer) -> None:
        self._worker = worker
        self._store = store
        self._checkpointer = checkpointer

    def expire(self) -> int:
        """Deletes the replies that are past their time, and gives their number."""
        with self._checkpointer.deleting():
            return self._store.receipts.expire(self._worker.now())

    def prune(self) -> int:
        """Drops from each topic what all of its consumers have read, those that are gone from the code included."""
        app_db = self._worker.app_db
        positions = {(name, topic): 0 for name, (topic, _) in self._worker.program.consumers.items()}
        count = 0
        with self._checkpointer.deleting():
            if app_db.exists():
                positions |= {(each.name, each.topic): each.position for each in Cursors(app_db.run).all()}
                app_db.renew_stamp()  # an earlier app.db would need the entries that are about to go
            for topic in self._store.log.topics():
                read = [position for (_, of), position in positions.items() if of == topic]
                count += self._store.log.prune(topic, min(read, default=math.inf))
        return count

    def is_overdue(self) -> bool:
        """The interval counts from the start, so a program that never lives that long would never sweep."""
        interval = self._worker.program.app.sweep
        if not interval:
            return False
        now = self._worker.now()
        expiry = self._store.receipts.next_expiry()
        oldest = self._store.log.oldest_time()
        return (expiry is not None and expiry <= now) or (oldest is not None and oldest <= now - interval)

    def run(self) -> None:
        """Sweeps, and plans the next round. If it fails, that round tries again."""
        worker = self._worker
        try:
            try:
                self.expire()
            finally:
                if worker.program.app.prune:
                    self.prune()
            worker.objects.sweeps.plan(self._store.receipts.next_expiry())
        except Exception as error:
            if not worker.closed:
                logger.warning("The sweep failed, and the next one will try again: %s", headline_of(error))
                worker.objects.sweeps.plan(worker.now())
