"""`Operator`, whose calls look after the stored objects.

One table of calls, which Python, HTTP, the commands and the inspector all go through. Arguments and results
are JSON. The calls that only look take no turn and run none of the app's code.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import Any, Literal, cast

from .._base import (
    MAX_CALL,
    AnyDict,
    BadInput,
    Error,
    F,
    NotFound,
    Outage,
    checked_text,
    dumps,
    explain_error,
    logger,
    span_text,
)
from .._objects import object_id, signature_after_self
from .._sqlite import is_vacuum, sql_identifier, versions_of
from .._storage import (
    APP_DB,
    FILES_AT_ONCE,
    FILES_EACH_SECOND,
    Cursors,
    Folder,
    Message,
    ObjectQuery,
    Restore,
    Task,
    object_snapshot,
    size_of,
    unknown_file,
)
from .._turns import Host, Interruptible, Question, SentMessage, StoredReply, as_guest
from .._worker import (
    Commit,
    LoadedObject,
    Owner,
    ReadModel,
    Visit,
    is_codes_fault,
    refuse_ahead,
    refuse_unfit_work,
    waiting_consumers,
    why_waiting,
)
from .calls import CALLS, BadArguments, Call, ClassArg, operator_arguments
from .check import Check
from .listings import (
    Listing,
    check_edited_values,
    job_facts,
    lateness,
    operator_sql,
    select_rows,
    suspension_facts,
    timer_facts,
    trouble_counts,
)
from .time_travel import refuse_other_history, time_travelling

_LATE_SECONDS = 60.0  # from which work that is waiting counts as trouble
_TROUBLES = (
    ("failing", "Objects with a failing timer", "objects"),
    ("damaged", "Objects whose files are damaged", "objects"),
    ("suspended", "Suspended objects", "suspended"),
    ("stuck", "Objects with a stuck message", "objects"),
)


def _operator_call(**traits: bool) -> Callable[[F], F]:
    """Enters a method in `CALLS`, and checks its arguments. If another process hosts the objects, it runs there."""

    def enter(method: F) -> F:
        name, signature = method.__name__.lstrip("_"), signature_after_self(method)

        @functools.wraps(method)
        def dispatch(operator: Operator, /, *args: Any, **named: Any) -> Any:
            arguments = operator_arguments(name, signature, args, named)
            with as_guest(operator._find) as host:
                if isinstance(host, Owner):
                    return _run_call(host, name, method, arguments)
                return host.ask(name, arguments)

        CALLS[name] = Call(dispatch, **traits)
        return cast(F, dispatch)

    return enter


def _run_call(worker: Owner, name: str, method: Callable[..., Any], arguments: AnyDict) -> Any:
    worker.check_open()
    if worker.sandboxed and CALLS[name].gives_paths:
        worker.checkpointer.flush_recent()
    with Interruptible(worker), contextlib.nullcontext() if CALLS[name].syncs_itself else worker.objects.reading():
        return method(Operator(lambda: worker), **arguments)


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
    ) -> list[AnyDict]:
        """The objects, oldest first; or only those in trouble; or those with work to come, the next first."""
        id = object_id(tuple(id)) if isinstance(id, list | tuple) else id
        self._worker.survey.look_again(FILES_EACH_SECOND)
        listing = Listing(self._worker, ObjectQuery(only, cast(str | None, cls), id, search))
        return listing.rows(-1 if limit is None else limit, offset)

    @_operator_call()
    def suspended(self, cls: ClassArg | None = None) -> list[AnyDict]:
        """The suspended objects, the longest suspended first."""
        with self._worker.store.snapshot() as snapshot:
            suspensions = snapshot.objects.suspensions(cast(str | None, cls))
            found = [suspension_facts(snapshot, name, suspension) for name, suspension in suspensions]
        return sorted(found, key=lambda suspension: suspension["since"])

    @_operator_call(gives_paths=True)
    def inspect(self, cls: ClassArg, id: str | tuple[str, ...], *, limit: int | None = None) -> AnyDict | None:
        """What is stored of one object, or None. `limit` caps the rows of each table."""
        name, most = self._name(cls, id), -1 if limit is None else limit
        with object_snapshot(self._worker.store, name) as (snapshot, db):
            if db is None:
                return None
            values = db.run("SELECT key, value FROM _melee_values ORDER BY key LIMIT ?", most)
            tables = {
                table: select_rows(db, f"SELECT * FROM {sql_identifier(table)}", limit)
                for table in db.user_schema("table")
            }
            suspension = snapshot.objects.row(name).suspension
            return {
                "state": {"values": {key: json.loads(value) for key, value in values}, "tables": tables},
                "mailbox": [job_facts(job, name) for job in snapshot.jobs.listed(name, "mailbox", most)],
                "work": [job_facts(job, name) for job in snapshot.jobs.listed(name, "work", most)],
                "timer_at": snapshot.jobs.timer_at(name),
                "timers": [timer_facts(timer) for timer in snapshot.jobs.timers(name, most)],
                "suspension": suspension and suspension_facts(snapshot, name, suspension),
                "path": db.path,
            }

    @_operator_call()
    def sql(
        self, cls: ClassArg, id: str | tuple[str, ...], sql: str, *, limit: int | None = None, write: bool = False
    ) -> list[AnyDict]:
        """The rows of SQL on one object's database. It has 30 seconds, and only reads unless it may `write`."""
        if write:
            return self._edit(self._name(cls, id), sql, limit)
        with object_snapshot(self._worker.store, name := self._name(cls, id)) as (_, db):
            if db is None:
                raise NotFound(f"There is no {name}.")
            with operator_sql(db):
                return select_rows(db, sql, limit)

    def _edit(self, name: str, sql: str, limit: int | None) -> list[AnyDict]:
        """A step that runs none of the object's code, so it can mend one that is suspended or cannot be migrated."""
        worker = self._worker
        with Visit(worker.objects, name) as obj:
            try:
                worker.steps.catch_up(obj)
            except Outage as outage:
                if outage.remote_class != "MigrationError":
                    raise
            if obj.number is None:
                raise NotFound(f"There is no {name}.")
            db, obj.instance = worker.objects.open_file(obj).db, None
            with operator_sql(db), Commit(worker.objects, obj) as effects:
                if is_vacuum(sql):
                    db.vacuum()
                    return []
                db.begin()
                rows = select_rows(db, sql, limit, write=True)
                check_edited_values(db)
                if obj.wrote() and obj.shape:
                    effects.update(projection=obj.projection, shape="")  # which has it rebuilt before it is next read
                    effects.tasks.append(Task("projections", obj.turn.class_name))
            return rows

    @_operator_call(is_long=True, needs_code=True)
    def check(self, cls: ClassArg | None = None, limit: int = 10) -> AnyDict:
        """Tries the running code on a copy of each stored object."""
        worker = self._worker
        self._refuse_unknown(cls)
        check = Check(worker.program, worker.now)
        report = check.run(worker.folder.path, cast(str | None, cls), limit)
        worker.survey.confirm(check.damaged)
        return report

    @_operator_call(is_long=True)
    def _confirm_damage(self, damaged_parts: list[str]) -> None:
        """Has the owner look at what `melee check` has found, so that it acknowledges nothing on top of that."""
        self._worker.survey.confirm(map(str, damaged_parts))

    @_operator_call()
    def consumers(self) -> list[AnyDict]:
        """Each consumer of the log, with how many entries it has not read, and the time of the oldest."""
        worker, found, stored = self._worker, [], {}
        declared, app_db = worker.program.consumers, worker.app_db
        if app_db.exists():  # through a connection of its own, since the app's would migrate the file
            app_db.refuse_damage()
            with worker.folder.open_untouched(app_db.path) as db:
                stored = {(each.name, each.topic): (each.position, each.cause) for each in Cursors(db.run).all()}
        cursors = {(name, topic): (0, None) for name, (topic, _) in declared.items()} | stored
        waiting = waiting_consumers(stored, worker.program)
        for (name, topic), (position, cause) in sorted(cursors.items()):
            count, oldest = worker.store.log.backlog(topic, position)
            is_gone = declared.get(name, ())[:1] != (topic,) and not worker.program.blank
            status = "gone" if is_gone else "failing" if cause else "ok"
            if status == "ok" and name in waiting:
                status, cause = "waiting", why_waiting(topic, waiting[name])
            behind = {"unread": count, "oldest_unread_at": oldest}
            found.append({"name": name, "topic": topic, "status": status, **behind, "cause": cause})
        return found

    @_operator_call()
    def status(self) -> AnyDict:
        """The numbers that say how the app is doing, with a sentence for each `trouble`."""
        worker, backups = self._worker, self._worker.backups.backup_folder
        damage = worker.survey.damage(FILES_AT_ONCE)
        consumers = [] if APP_DB in damage else self.consumers()
        counts = trouble_counts(worker.store, damage.keys() - {APP_DB})
        found: AnyDict = {
            "objects": worker.store.objects.count(),
            "failing": counts["failing"] + counts["damaged"],
            "suspended": counts["suspended"],
            "stuck": counts["stuck"],
            "late": lateness(worker),
            "consumers": consumers,
            "damage": list(damage.values())[:10],
            "bytes": size_of(worker.folder.path, but="backups"),
            "backups": len(backups.names()),
            "backup_bytes": backups.size(),
        }
        trouble = [
            f"{what}: {counts[name]:,}. See `melee {command}`." for name, what, command in _TROUBLES if counts[name]
        ]
        trouble += found["damage"][:3]
        if worker.folder.is_full():
            trouble.append(f"The disk of {worker.folder.path} is full, so steps that write fail.")
        elif failure := worker.store.write_failure:
            trouble.append(f"The latest step that wrote has failed on the disk: {failure}")
        if found["late"] > _LATE_SECONDS:
            trouble.append(f"Due work has waited for {span_text(found['late'])}.")
        for each in consumers:
            is_behind = each["status"] == "ok" and each["unread"]
            is_late = is_behind and worker.now() - each["oldest_unread_at"] > _LATE_SECONDS
            if is_late or each["status"] in ("failing", "waiting"):
                trouble.append(f"The consumer {each['name']} is {'late' if is_late else each['status']}.")
        return found | {"trouble": trouble}

    @_operator_call()
    def _classes(self) -> AnyDict:
        """The number of objects of each class, whether that is stored or in the code."""
        counts = self._worker.store.objects.counts_by_class()
        return dict(sorted((dict.fromkeys(self._worker.program.classes, 0) | counts).items()))

    @_operator_call()
    def _clock(self) -> AnyDict:
        return {"now": self._worker.now(), "ahead": self._worker.clock.ahead}

    # Acting on one object

    @_operator_call(needs_code=True, syncs_itself=True)
    def call(
        self, cls: ClassArg, id: str | tuple[str, ...], method: str, args: Sequence[Any] = (), create: bool = True
    ) -> Any:
        """Calls a method by name, as a handle would."""
        return self._worker.call(self._name(cls, id), method, self._arguments(cls, method, args), create)

    @_operator_call(needs_code=True, syncs_itself=True)
    def _send(self, cls: ClassArg, id: str, message: SentMessage) -> Any:
        self._arguments(cls, message["method"], message["args"])
        return self._worker.send(self._name(cls, id), message)

    @_operator_call(syncs_itself=True)
    def _query(self, cls: ClassArg, question: Question) -> Any:
        return self._worker.query(str(cls), question)

    def _arguments(self, cls: ClassArg, method: str, args: Sequence[Any]) -> list[Any]:
        try:
            return self._worker.program.class_named(str(cls)).method(method).arguments(args, limit=MAX_CALL)
        except (Error, AttributeError, TypeError) as error:
            raise BadInput(str(error)) from None

    @_operator_call(needs_code=True)
    def fire(self, cls: ClassArg, id: str | tuple[str, ...], key: str | None = None) -> AnyDict:
        """Fires the timer under a key, or the soonest. `fired` says if there was one, and `cause` what it raised."""
        result = self._fire_timer(cls, id, key)
        return {"fired": bool(result["method"]), "cause": result["cause"]}

    @_operator_call(needs_code=True)
    def _fire_timer(self, cls: ClassArg, id: str | tuple[str, ...], key: str | None = None) -> AnyDict:
        """Does the work of `fire`, and gives the name of the `method` that ran, or None if no timer was set."""
        worker = self._worker
        with Visit(worker.objects, self._name(cls, id)) as obj:
            worker.steps.admit(obj, create=False)
            if key is None:
                timer = next(iter(worker.store.jobs.timers(obj.name, limit=1)), None)
            else:
                timer = worker.store.jobs.timer(obj.name, checked_text(key, "A timer's key"))
            if timer is None:
                return {"method": None, "cause": None}
            reply = worker.steps.perform(obj, timer)
            cause = (json.loads(obj.suspension) if obj.suspension else reply).get("cause")
            return {"method": timer.method, "cause": cause}

    @_operator_call()
    def destroy(self, cls: ClassArg, id: str | tuple[str, ...]) -> AnyDict:
        """Destroys an object, even a suspended or orphaned one, or one whose file is corrupt."""
        worker, name = self._worker, self._name(cls, id)
        with worker.checkpointer.deleting(), Visit(worker.objects, name) as obj:
            if obj.number is None and not (self._has_own_folder(str(cls)) and unknown_file(worker.store, name)):
                raise NotFound(f"There is no {name}.")
            if not obj.suspension and not worker.steps.is_orphan(obj) and self._is_readable(obj):
                obj.effects.refuse_dropping_operation(name, f"Destroying {name}")
            with Commit(worker.objects, obj) as effects:
                effects.destroy()
            worker.store.note_damage(name, None)
        return {"destroyed": True}

    def _is_readable(self, obj: LoadedObject) -> bool:
        try:
            return obj.number is not None and bool(self._worker.objects.open_file(obj))
        except Outage:
            return False

    def _has_own_folder(self, class_name: str) -> bool:
        """Whether no other class shares this one's folder, as can happen on a disk that ignores case."""
        worker = self._worker
        others = [*worker.program.classes, *worker.store.objects.counts_by_class()]
        return not any(worker.folder.share_a_folder(class_name, other) for other in others)

    @_operator_call(needs_code=True)
    def resume(self, cls: ClassArg, id: str | tuple[str, ...]) -> AnyDict:
        """Activates a suspended object again. The message that it died on is handled next."""
        return self._revive(self._name(cls, id), "Resumed")

    @_operator_call(needs_code=True)
    def discard(self, cls: ClassArg, id: str | tuple[str, ...]) -> AnyDict:
        """Drops the inbound message that an object died on, and activates the object again."""
        return self._revive(self._name(cls, id), "Discarded")

    def _revive(self, name: str, answer: str, since: float | None = None) -> AnyDict:
        """Resumes or discards, as the hoped-for `answer` says. `since` limits a discard to one suspension."""
        worker = self._worker
        with Visit(worker.objects, name) as obj:
            if not obj.suspension:
                return {"answer": "NotFound" if obj.number is None else "NotSuspended", "cause": None}
            suspension = json.loads(obj.suspension)
            is_discardable = suspension["on"].get("kind") == "Inbound" and since in (None, suspension["since"])
            if answer == "Discarded" and not is_discardable:
                return {"answer": "NotDiscarded", "cause": suspension["cause"]}
            try:
                self._activate_again(obj, discard=answer == "Discarded")
            except BaseException as error:
                if not is_codes_fault(error) and getattr(error, "remote_class", "") != "MigrationError":
                    raise
                with Commit(worker.objects, obj) as effects:
                    effects.update(suspension=dumps(suspension | {"cause": explain_error(error)}))
                return {"answer": "StillSuspended", "cause": explain_error(error)}
            worker.clients.report_departed(obj)
            return {"answer": answer, "cause": None}

    def _activate_again(self, obj: LoadedObject, *, discard: bool) -> None:
        worker = self._worker
        discarded = worker.store.jobs.suspended_on(obj.name) if discard else None
        worker.steps.instantiate(obj)
        with Commit(worker.objects, obj) as effects:
            worker.steps.fill_caches(obj)
            refuse_unfit_work(worker.program, worker.store, obj.name, but=discarded.seq if discarded else None)
            if isinstance(discarded, Message):
                effects.remove(discarded)
                # An object is told. A `melee.send` gets no receipt, so that its retry is applied.
                if discarded.sender:
                    refusal = StoredReply(status="Rejected", reason="An operator discarded the message.")
                    effects.reply(discarded, refusal, worker.now())
            effects.update(suspension=None)
            effects.tasks.append(Task("inbox", obj.name))
            effects.tasks += [Task("operation", seq) for seq in worker.store.jobs.operations_of(obj.name)]

    # Keeping house

    @_operator_call(is_long=True)
    def expire(self) -> AnyDict:
        """Deletes the stored replies that are past their `keep`."""
        return {"expired": self._worker.sweep.expire()}

    @_operator_call(is_long=True)
    def prune(self) -> AnyDict:
        """Drops the entries of the log that every consumer of their topic has read."""
        return {"pruned": self._worker.sweep.prune()}

    @_operator_call(needs_code=True)
    def forget(self, name: str) -> AnyDict:
        """Drops the cursor of a consumer that is gone from the code, or from a topic, so that `prune` passes it."""
        worker = self._worker
        topic, _ = worker.program.consumers.get(name, (None, None))
        gone = worker.app_db.exists() and Cursors(worker.app_db.run).forget(name, but_topic=topic)
        if topic and not gone:
            raise BadInput(f"The code still has the consumer {name}. Remove it there first.", 409)
        for other in worker.program.consumers:  # one may have been waiting for this
            worker.agenda.plan(Task("consumer", other), 0)
        worker.objects.sweeps.plan(worker.now())
        return {"forgotten": bool(gone)}

    @_operator_call(is_long=True, needs_code=True)
    def reindex(self, cls: ClassArg | None = None, *, part: int = 0, parts: int = 1) -> AnyDict:
        """Opens each object and stores its projection again, or does one of `parts` shares of that."""
        worker, count, failed = self._worker, 0, []
        self._refuse_unknown(cls)
        if part >= parts:
            raise BadArguments(f"reindex takes a part from 0 to parts - 1, not {part} of {parts}.")
        for class_name in worker.program.classes if cls is None else [str(cls)]:
            ids = worker.store.objects.ids(class_name, part, parts)
            count += len(ids)
            failed += ReadModel(worker.steps, class_name).rebuild(ids, even_fresh=True)
        return {"reindexed": count - len(failed), "failed": failed}

    @_operator_call(is_long=True)
    def reset(self, cls: ClassArg | None = None) -> AnyDict:
        """Deletes every object of a class, with all that it owes. With no class, deletes all of them and app.db."""
        with contextlib.nullcontext() if cls else time_travelling(self._worker, may_be_in_step=True):
            return self._delete(cast(str | None, cls))

    def _delete(self, cls: str | None) -> AnyDict:
        worker = self._worker
        has_own_folder = cls is None or self._has_own_folder(cls)
        if not has_own_folder and cls not in worker.program.classes and not self.objects(cls, limit=1):
            raise BadInput(f"On this disk, {cls} names the files of another class. Nothing was deleted.", 409)
        files = worker.folder.object_paths(cls) if has_own_folder else []
        with worker.checkpointer.deleting():
            count = worker.objects.reset(worker.store, cls, [path for _, path in files])
        if built := worker.program.classes.get(cls or ""):
            worker.backups.forget(lambda version: version.startswith(versions_of(built.schema)))
        if cls is None:
            worker.clock.ahead = 0
            worker.share_clock(worker.program)
            worker.store.sync()  # before the backups go, or a crash could leave a setting that names one of them
            worker.backups.prune(kept=0)
        if cls is None and worker.app_db.exists():
            with worker.checkpointer.deleting():
                worker.app_db.empty(migrate=not worker.driver.has_stale_code())
        worker.driver.data_was_reset()
        return {"deleted": count}

    # Backups, and the clock

    @_operator_call(is_long=True)
    def backup(self, path: str | os.PathLike[str] | None = None) -> AnyDict:
        """Copies all the data as of one moment, to a new or empty folder, or else under backups/. Work goes on.

        If the data is damaged, the result has `damage`, with a sentence for each part that the backup lacks.
        """
        made, damage = self._worker.backups.take(cast(str | None, path))
        return {"path": made, "damage": damage} if damage else {"path": made}

    @_operator_call(is_long=True, syncs_itself=True)
    def restore(self, path: str | os.PathLike[str], *, damaged: bool = False) -> AnyDict:
        """Puts a backup back. What it replaces is `kept` as a backup. One that is not whole needs `damaged`."""
        return self._put_back(str(path), damaged)

    @_operator_call(is_long=True, syncs_itself=True)
    def rewind(self, *, keep_data: bool = False, damaged: bool = False) -> AnyDict:
        """Goes back to the real time, and unless it is to `keep_data`, to the data as it was before the clock moved."""
        if not keep_data:
            return self._put_back(None, damaged)
        with time_travelling(worker := self._worker):
            worker.return_to_real_time()
        return {"restored": None, "kept": None}

    def _put_back(self, source: str | None, damaged: bool) -> AnyDict:
        worker = self._worker

        def vet(backup: Folder, settings: AnyDict, has_whole_app_db: bool) -> None:
            if not worker.driver.may_be_ahead:
                refuse_ahead(str(source), settings.get("ahead", 0), is_backup=True)
            # `melee dev` takes such a backup and then shows the build's fault.
            if not worker.driver.is_dev and has_whole_app_db and backup.exists(backup / "app.sqlite"):
                refuse_other_history(backup, worker.program.schema)

        with time_travelling(worker):
            result = Restore(worker.folder).run(source, vet, worker.driver.replace_worker, damaged=damaged)
        logger.info("The data is now that of %s.", result["restored"])
        return result

    @_operator_call(is_long=True)
    def advance(self, when: str | float | timedelta | datetime) -> AnyDict:
        """Moves the clock of `melee dev`, and runs all that falls due on the way. `when` is as for the command."""
        with time_travelling(worker := self._worker):
            return dict(worker.driver.advance_data_clock(cast(Any, when), None, math.inf))

    @_operator_call(is_long=True)
    def _advance_a_stretch(self, when: str | float = "", to: float | None = None) -> AnyDict:
        """Advances for a quarter of a real second. Until it is `done`, call it again for the rest of the way."""
        with time_travelling(worker := self._worker):
            return dict(worker.driver.advance_data_clock(when, to, 0.25))
