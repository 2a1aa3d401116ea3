"""Stops a server.

A server that stops takes no more work, gives what is running its grace, and names whatever it leaves.
"""

from __future__ import annotations

import contextlib
import math
import time

from .._base import Outage, logger, printable
from .._objects import Step
from .._storage import describe_job
from .._turns import unregister_host
from .reactor import Reactor
from .timer_loop import wait_until


class Shutdown:
    """How a server is to stop. Whoever asks for the stop sets the public attributes."""

    def __init__(self, server: Reactor, *, grace: float | None, drains: bool, is_virtual: bool) -> None:
        self._server = server
        self._is_virtual = is_virtual
        self.grace = grace  # in place of the app's. Setting it to 0 ends a wait that has begun
        self.drains = drains  # whether it also waits for the work that is due, as a script needs
        self.is_restart = False  # if so, it waits as long as a request may take
        self.hands_over = False  # whether another process is to take over, and this one to go on as its client

    def stop_taking_work(self) -> None:
        server = self._server
        server.is_stopping = True
        # Tasks that are due by the horizon still run.
        server.worker.driver.horizon = server.worker.now() if self.drains and not self._is_virtual else -math.inf
        server.close_listeners()
        server.rpc_connections.close()
        for connection in [each for each in server.connections if each.state == "reading"]:
            connection.close()

    def wait(self) -> None:
        """Gives what is running its grace. The rest is rolled back, and done after the next start.

        This process's own calls are taken until all else has ended, since running work may make them on any thread.
        """
        worker = self._server.worker
        started = time.monotonic()

        def is_over() -> bool:
            return bool(worker.closed) or time.monotonic() - started > self._seconds_to_wait()

        wait_until(lambda: is_over() or not self._has_work_left(), math.inf)
        if self.hands_over:  # from here on, this process's threads find the remote in place of the worker
            unregister_host(worker)
            wait_until(lambda: not worker.guests, worker.program.app.grace)
        worker.is_leaving = True
        worker.driver.horizon = -math.inf
        wait_until(lambda: is_over() or all(lease.cancellation for lease in list(worker.leases)), math.inf)
        if is_over() and (left := self._describe_work_left()):
            more = f", and {len(left) - 10:,} more" if len(left) > 10 else ""
            logger.warning("The stop did not wait any longer for %s%s.", printable(", ".join(left[:10])), more)

    def _seconds_to_wait(self) -> float:
        if self.is_restart:
            return self._server.timeout
        grace = self._server.worker.program.app.grace if self.grace is None else self.grace
        return min(grace, 0.5) if self._is_virtual else grace

    def _has_work_left(self) -> bool:
        is_answering = any(each.owes_response for each in list(self._server.connections))
        return is_answering or self._server.rpc_connections.are_busy() or self._server.worker.agenda.has_work()

    def _describe_work_left(self) -> list[str]:
        worker = self._server.worker
        left = [each.asked for each in list(self._server.connections) if each.owes_response]
        left += [f"the consumer {task.subject}" for task in worker.agenda.running.copy() if task.kind == "consumer"]
        of_requests = {each.lease for each in list(self._server.connections)}
        for lease in [lease for lease in list(worker.leases) if not lease.cancellation and lease not in of_requests]:
            steps = [each for each in lease.transactions[:1] if isinstance(each, Step)]
            left += [f"a call to {each.name}" for each in steps if not each.job]  # a job is named below
        with contextlib.suppress(Outage):
            due_by = worker.now() if self.drains else None
            left += map(describe_job, worker.store.jobs.unfinished(worker.steps.suspects.running(), due_by))
        return left
