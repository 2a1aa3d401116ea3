"""`Operator`, whose calls look after the stored objects.

One table of calls, which Python, HTTP, the commands and the inspector all go through. Arguments and results
are JSON. The calls that only look take no turn and run none of the app's code.

The body of a call runs in the process that owns the data, on arguments that `operator_arguments` has checked. So there
`cls` is always a name, a path is text, and `_worker` is the owner. The longer bodies are in the modules beside this.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import Any, Literal, cast

from .._base import MAX_CALL, BadInput, Error, F, Json
from .._objects import object_id, signature_after_self
from .._storage import ObjectQuery, RestoreResult
from .._turns import Host, Interruptible, QueryAnswer, Question, SentMessage, StoredReply, as_guest
from .._worker import AdvanceReport, Owner
from .calls import CALLS, BadArguments, Call, ClassArg, operator_arguments
from .check import Check
from .health import app_status, list_consumers
from .housekeeping import forget_consumer, reindex_share, reset_everything, reset_one_class
from .listings import list_objects, list_suspended
from .object_sql import edit_object, query_object
from .repairs import Revival, destroy_object, fire_one_timer, revive_and_retry, revive_object
from .results import (
    AppStatus,
    BackupResult,
    CheckReport,
    ConsumerFacts,
    FiredTimer,
    FireResult,
    Inspection,
    ObjectFacts,
    ReindexResult,
    ReviveResult,
    SuspensionFacts,
)
from .stored_object import read_stored
from .time_travel import restore_under_worker, time_travelling

_STRETCH_SECONDS = 0.25  # of real time, for which one `advance_a_stretch` runs


def _operator_call(**traits: bool) -> Callable[[F], F]:
    """Enters a method in `CALLS`, and checks its arguments. If another process hosts the objects, it runs there."""

    def enter(method: F) -> F:
        name = method.__name__
        signature = signature_after_self(method)

        @functools.wraps(method)
        def dispatch(operator: Operator, /, *args: object, **named: object) -> object:
            arguments = operator_arguments(name, signature, args, named)
            with as_guest(operator._find) as host:  # noqa: SLF001
                if isinstance(host, Owner):
                    return _run_call(host, name, method, arguments)
                return host.ask(name, arguments)

        CALLS[name] = Call(dispatch, **traits)
        return cast(F, dispatch)

    return enter


def _run_call(worker: Owner, name: str, method: Callable[..., object], arguments: dict[str, object]) -> object:
    worker.check_open()
    if worker.sandboxed and CALLS[name].gives_paths:
        worker.checkpointer.flush_recent()
    with Interruptible(worker), contextlib.nullcontext() if CALLS[name].syncs_itself else worker.objects.reading():
        return method(InternalOperator(lambda: worker), **arguments)


class Operator:
    """`app.operator`: looks after the stored objects. `cls` is a class or its name."""

    def __init__(self, find: Callable[[], Host]) -> None:
        self._find = find

    @property
    def _worker(self) -> Owner:
        return cast(Owner, self._find())

    @staticmethod
    def _name(cls: ClassArg, id: str | tuple[str, ...]) -> str:
        return f"{cls}/{object_id(tuple(id) if isinstance(id, list) else id)}"

    def _refuse_unknown(self, cls: ClassArg | None) -> None:
        if cls not in (None, *self._worker.program.classes):
            raise BadInput(f"The app has no durable class {cls}.", 404)

    # Looking

    @_operator_call(gives_paths=True)
    def objects(
        self,
        cls: ClassArg | None = None,
        id: str | tuple[str, ...] | None = None,
        *,
        search: str | None = None,
        only: Literal["troubled", "failing", "suspended", "timed", "coming", None] = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> list[ObjectFacts]:
        """The objects, oldest first; or only those in trouble; or those with work to come, the next first."""
        if isinstance(id, list | tuple):
            id = object_id(tuple(id))
        return list_objects(self._worker, ObjectQuery(only, cast(str | None, cls), id, search), limit, offset)

    @_operator_call()
    def suspended(self, cls: ClassArg | None = None) -> list[SuspensionFacts]:
        """The suspended objects, the longest suspended first."""
        return list_suspended(self._worker.store, cast(str | None, cls))

    @_operator_call(gives_paths=True)
    def inspect(self, cls: ClassArg, id: str | tuple[str, ...], *, limit: int | None = None) -> Inspection | None:
        """What is stored of one object, or None. `limit` caps the rows of each table."""
        with read_stored(self._worker.store, self._name(cls, id)) as stored:
            if stored is None:
                return None
            return stored.inspect(-1 if limit is None else limit)

    @_operator_call()
    def sql(
        self, cls: ClassArg, id: str | tuple[str, ...], sql: str, *, limit: int | None = None, write: bool = False
    ) -> list[dict[str, Any]]:
        """The rows of SQL on one object's database. It has 30 seconds, and only reads unless it may `write`."""
        if write:
            return edit_object(self._worker, self._name(cls, id), sql, limit)
        return query_object(self._worker.store, self._name(cls, id), sql, limit)

    @_operator_call(is_long=True, needs_code=True)
    def check(self, cls: ClassArg | None = None, limit: int = 10) -> CheckReport:
        """Tries the running code on a copy of each stored object."""
        worker = self._worker
        self._refuse_unknown(cls)
        check = Check(worker.program, worker.now)
        report = check.run(worker.folder.path, cast(str | None, cls), limit)
        worker.survey.confirm(check.damaged)
        return report

    @_operator_call()
    def consumers(self) -> list[ConsumerFacts]:
        """Each consumer of the log, with how many entries it has not read, and the time of the oldest."""
        return list_consumers(self._worker)

    @_operator_call()
    def status(self) -> AppStatus:
        """The numbers that say how the app is doing, with a sentence for each `trouble`."""
        return app_status(self._worker)

    # Acting on one object

    @_operator_call(needs_code=True, syncs_itself=True)
    def call(
        self, cls: ClassArg, id: str | tuple[str, ...], method: str, args: Sequence[object] = (), create: bool = True
    ) -> Any:
        """Calls a method by name, as a handle would."""
        return self._worker.call(self._name(cls, id), method, self._arguments(cls, method, args), create)

    def _arguments(self, cls: ClassArg, method: str, args: Sequence[object]) -> list[Json]:
        try:
            return self._worker.program.class_named(str(cls)).method(method).arguments(args, limit=MAX_CALL)
        except (Error, AttributeError, TypeError) as error:
            raise BadInput(str(error)) from None

    @_operator_call(needs_code=True)
    def fire(self, cls: ClassArg, id: str | tuple[str, ...], key: str | None = None) -> FireResult:
        """Fires the timer under a key, or the soonest. `fired` says if there was one, and `cause` what it raised."""
        fired = fire_one_timer(self._worker, self._name(cls, id), key)
        return {"fired": bool(fired["method"]), "cause": fired["cause"]}

    @_operator_call()
    def destroy(self, cls: ClassArg, id: str | tuple[str, ...]) -> dict[str, bool]:
        """Destroys an object, even a suspended or orphaned one, or one whose file is corrupt."""
        destroy_object(self._worker, self._name(cls, id))
        return {"destroyed": True}

    @_operator_call(needs_code=True)
    def resume(self, cls: ClassArg, id: str | tuple[str, ...]) -> ReviveResult:
        """Activates a suspended object again. The message that it died on is handled next."""
        return revive_object(self._worker, self._name(cls, id), discard=False)

    @_operator_call(needs_code=True)
    def discard(self, cls: ClassArg, id: str | tuple[str, ...]) -> ReviveResult:
        """Drops the inbound message that an object died on, and activates the object again."""
        return revive_object(self._worker, self._name(cls, id), discard=True)

    # Keeping house

    @_operator_call(is_long=True)
    def expire(self) -> dict[str, int]:
        """Deletes the stored replies that are past their `keep`."""
        return {"expired": self._worker.sweep.expire()}

    @_operator_call(is_long=True)
    def prune(self) -> dict[str, int]:
        """Drops the entries of the log that every consumer of their topic has read."""
        return {"pruned": self._worker.sweep.prune()}

    @_operator_call(needs_code=True)
    def forget(self, name: str) -> dict[str, bool]:
        """Drops the cursor of a consumer that is gone from the code, or from a topic, so that `prune` passes it."""
        return {"forgotten": forget_consumer(self._worker, name)}

    @_operator_call(is_long=True, needs_code=True)
    def reindex(self, cls: ClassArg | None = None, *, part: int = 0, parts: int = 1) -> ReindexResult:
        """Opens each object and stores its projection again, or does one of `parts` shares of that."""
        worker = self._worker
        self._refuse_unknown(cls)
        if part >= parts:
            raise BadArguments(f"reindex takes a part from 0 to parts - 1, not {part} of {parts}.")
        return reindex_share(worker, worker.program.classes if cls is None else [str(cls)], part, parts)

    @_operator_call(is_long=True)
    def reset(self, cls: ClassArg | None = None) -> dict[str, int]:
        """Deletes every object of a class, with all that it owes. With no class, deletes all of them and app.db."""
        if cls is None:
            return {"deleted": reset_everything(self._worker)}
        return {"deleted": reset_one_class(self._worker, str(cls))}

    # Backups, and the clock

    @_operator_call(is_long=True)
    def backup(self, path: str | os.PathLike[str] | None = None) -> BackupResult:
        """Copies all the data as of one moment, to a new or empty folder, or else under backups/. Work goes on.

        If the data is damaged, the result has `damage`, with a sentence for each part that the backup lacks.
        """
        made, damage = self._worker.backups.take(cast(str | None, path))
        return {"path": made, "damage": damage} if damage else {"path": made}

    @_operator_call(is_long=True, syncs_itself=True)
    def restore(self, path: str | os.PathLike[str], *, damaged: bool = False) -> RestoreResult:
        """Puts a backup back. What it replaces is `kept` as a backup. One that is not whole needs `damaged`."""
        return restore_under_worker(self._worker, str(path), damaged)

    @_operator_call(is_long=True, syncs_itself=True)
    def rewind(self, *, keep_data: bool = False, damaged: bool = False) -> RestoreResult:
        """Goes back to the real time, and unless it is to `keep_data`, to the data as it was before the clock moved."""
        worker = self._worker
        if not keep_data:
            return restore_under_worker(worker, None, damaged)
        with time_travelling(worker):
            worker.return_to_real_time()
        return {"restored": None, "kept": None}

    @_operator_call(is_long=True)
    def advance(self, when: str | float | timedelta | datetime) -> AdvanceReport:
        """Moves the clock of `melee dev`, and runs all that falls due on the way. `when` is as for the command."""
        worker = self._worker
        with time_travelling(worker):
            return worker.driver.advance_data_clock(cast(str | float, when), None, math.inf)


class InternalOperator(Operator):
    """Adds the calls that only melee makes: those of a handle in another process, the commands and the inspector."""

    @_operator_call(needs_code=True, syncs_itself=True)
    def send(self, cls: ClassArg, id: str, message: SentMessage) -> StoredReply:
        self._arguments(cls, message["method"], message["args"])
        return self._worker.send(self._name(cls, id), message)

    @_operator_call(syncs_itself=True)
    def query(self, cls: ClassArg, question: Question) -> QueryAnswer:
        return self._worker.query(str(cls), question)

    @_operator_call()
    def classes(self) -> dict[str, int]:
        """The number of objects of each class, whether the class is stored or in the code."""
        counts = self._worker.store.objects.counts_by_class()
        return dict(sorted((dict.fromkeys(self._worker.program.classes, 0) | counts).items()))

    @_operator_call()
    def clock(self) -> dict[str, float]:
        return {"now": self._worker.now(), "ahead": self._worker.clock.ahead}

    @_operator_call(is_long=True)
    def confirm_damage(self, damaged_parts: list[str]) -> None:
        """Has the owner look at what `melee check` has found, so that it acknowledges nothing on top of that."""
        self._worker.survey.confirm(map(str, damaged_parts))

    @_operator_call(needs_code=True)
    def fire_timer(self, cls: ClassArg, id: str | tuple[str, ...], key: str | None = None) -> FiredTimer:
        """Is `fire`, but gives the name of the method that ran."""
        return fire_one_timer(self._worker, self._name(cls, id), key)

    @_operator_call(is_long=True)
    def advance_a_stretch(self, when: str | float = "", to: float | None = None) -> AdvanceReport:
        """Advances for a moment of real time. Until it is `done`, call it again for the rest of the way."""
        worker = self._worker
        with time_travelling(worker):
            return worker.driver.advance_data_clock(when, to, _STRETCH_SECONDS)

    def revive(self, name: str, *, discard: bool, since: float | None) -> Revival:
        """Resumes or discards for the inspector. This is not in `CALLS`, so only the owner's process can use it."""
        return revive_and_retry(self._worker, name, discard=discard, since=since)
