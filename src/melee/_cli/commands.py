"""What each command does.

Most commands are one operator's call, sent to the folder's owner if it has one. The longer texts are in `reports.py`.
"""

from __future__ import annotations

import contextlib
import functools
import json

from .._base import Error, NotFound, logger, parse_json, progress_line, system, with_progress
from .._operator import Check, InternalOperator, ReviveResult, absolute_path, backup_text
from .._server import write_stubs
from .._worker import AdvanceReport, clock_text, span_of
from .invocation import Invocation
from .printing import brief_row, is_confirmed, table_text
from .reports import (
    INSPECTED_ROWS,
    check_text,
    failures_text,
    inspection_text,
    objects_text,
    status_text,
    stuck_text,
    suspensions_text,
)
from .serving import serve_app
from .signals import INTERRUPTED_STATUS, signal_handlers
from .starter_app import write_starter_app

# Every command, as `melee --help` lists them: by what one is doing, with the everyday ones first.
COMMAND_GROUPS = {
    "Write an app": ("new", "dev", "build"),
    "Try its objects": ("call", "objects", "inspect", "sql", "reset"),
    "Move time": ("advance", "rewind"),
    "Deploy": ("serve", "worker", "check", "backup", "restore"),
    "Find and mend trouble": ("status", "suspended", "resume", "discard"),
    "Look after the data": ("reindex", "consumers", "forget", "prune", "expire"),
}
_REINDEX_PARTS = 20  # each is one call, so that the progress can be shown


class Commands:
    """Each method that COMMAND_GROUPS names is a command, and its parameters are its arguments.

    Its docstring is its help. `melee --help` shows only the first line, which must fit in 80 columns beside the name.
    """

    def __init__(self, invocation: Invocation) -> None:
        self._run = invocation
        self._operator = invocation.operator
        self._report = invocation.report

    def dev(self) -> int:
        """Serve the app with reloading and the inspector (the default).

        It also shows an error in the app as a page.
        """
        return serve_app(self._run, "dev")

    def serve(self) -> int:
        """Serve the app, with no reloading, error pages or inspector."""
        return serve_app(self._run, "serve")

    def worker(self) -> int:
        """Host the objects and timers for other processes.

        Those reach it with app.connect().
        """
        return serve_app(self._run, "worker")

    def new(self, dir: str) -> int:
        """Write a small working app into a folder.

        Nothing is overwritten.
        """
        files, command = write_starter_app(dir)
        steps = f"  cd {system.command_line(dir)}\n  {command}"  # on two lines, since PowerShell 5 has no &&
        return self._report({"files": files}, f"Made an app in {dir}. Start it with:\n{steps}")

    def build(self) -> int:
        """Report every fault in the app.

        It also writes the callable methods to objects.pyi.
        """
        program = self._run.module.load()
        folder = self._run.folder_of(program).files
        folder.prepare()
        write_stubs(folder, program)
        result = {
            "classes": list(program.classes),
            "routes": len(program.app.routes),
            "views": len(program.views.sources),
        }
        return self._report(result, f"No faults. Classes: {', '.join(program.classes) or 'none'}.")

    def reset(self, cls: str | None = None, *, yes: bool = False) -> int:
        """Delete the objects of one class, or all objects and app.db.

        --yes skips the question.
        """
        operator = self._operator(looking=True)
        _refuse_unknown_class(operator, cls)
        what = f"every {cls} object" if cls else "every object and app.db"
        if not yes and not is_confirmed(f"Delete {what}?"):
            raise Error(f"Nothing was deleted. To delete {what}, add --yes.")
        result = operator.reset(cls)
        return self._report(result, f"Deleted {what}. Objects: {result['deleted']:,}.")

    def backup(self, dir: str | None = None) -> int:
        """Copy all the data as of one moment, while any server goes on.

        Without DIR the copy goes under backups/.
        """
        path = None if dir is None else absolute_path(dir)
        folder = self._run.folder()
        if not folder.has_data():
            raise Error(f"There is no data in {folder.path} yet, so there is nothing to back up.")
        result = folder.backup(path, lambda: self._run.operator_of(folder))
        return self._report(result, backup_text(result), ok=not result.get("damage"))

    def restore(self, dir: str, *, yes: bool = False, damaged: bool = False) -> int:
        """Put a backup back, and keep what it replaces as a backup.

        --damaged takes one that is not whole.
        """
        return self._put_back(absolute_path(dir), f"Replace the data with the backup {dir}", yes, damaged)

    def rewind(self, *, yes: bool = False, keep_data: bool = False, damaged: bool = False) -> int:
        """Go back to the time and the data from before `melee advance`.

        --keep-data goes back to the real time, and leaves the data as it is.
        """
        if keep_data:
            result = self._operator(looking=True).rewind(keep_data=True)
            return self._report(result, "Back at the real time, with the data as it is.")
        what = "Go back to the real time, and to the data as it was before the clock moved"
        return self._put_back(None, what, yes, damaged)

    def _put_back(self, source: str | None, what: str, yes: bool, damaged: bool) -> int:
        folder = self._run.folder()
        folder.vet_restore(source)  # before the question
        caution = (
            "The present data is replaced, and kept as a backup. Later receipts will be gone, "
            "so a melee.send that has been answered since is applied again if it is retried."
        )
        if not yes and not is_confirmed(f"{caution}\n{what}?"):
            raise Error(f"Nothing was changed. To go ahead, add --yes.\n{caution}")
        if folder.is_served():
            operator = self._run.operator_of(folder)
            options = {"damaged": True} if damaged else {}  # a server of an earlier melee takes no such option
            result = operator.restore(source, **options) if source else operator.rewind(**options)
        else:
            result = folder.restore(source, damaged=damaged)
        text = f"Restored {source}." if source else "Back at the real time, with the data as it was."
        if result["kept"]:
            text += f" What it replaced is kept in {result['kept']}"
        return self._report(result, text)

    def advance(self, when: str) -> int:
        """Move the clock of a running `melee dev`, and fire its timers.

        WHEN is a span such as 90s, 10m, 3h, 2d or 1w, an ISO time, or `next` for whatever is due soonest.
        """
        folder = self._run.folder()
        if not folder.is_served():
            raise Error("Only a running `melee dev` can move its clock. Start that first, in another terminal.")
        result = _advance_in_stretches(self._run.operator_of(folder), when)
        ran = f"Timers fired: {result['firings']:,}. Operations, which really ran: {result['operations']:,}."
        if failures := result.get("failures"):
            ran += f"\nTries that failed: {failures:,}. The server's terminal says why."
        stopped = "" if result["done"] else "Stopped on the way. "
        self._report(result, f"{stopped}{ran}\n{clock_text(result['now'], result['ahead'])}")
        return 0 if result["done"] else INTERRUPTED_STATUS

    def objects(
        self,
        cls: str | None = None,
        id: str | None = None,
        key: str | None = None,
        *,
        destroy: bool = False,
        fire: bool = False,
    ) -> int:
        """List the objects, oldest first.

        Given one object, --destroy deletes it, and --fire fires its next timer, or the timer under KEY.
        """
        if destroy or fire or key is not None:
            if cls is None or id is None or destroy == fire or (destroy and key is not None):
                example = "melee objects CLASS ID --fire [KEY]"
                raise Error(f"Use either --destroy or --fire, with a class and an id: {example}.")
            if destroy:
                return self._report(self._operator().destroy(cls, id), f"Destroyed {cls}/{id}.")
            return self._fire(cls, id, key)
        operator = self._operator(looking=True)
        rows = operator.objects(cls, id)
        if not rows:
            _refuse_unknown_class(operator, cls)
        if self._run.options.json:
            return self._report(rows, "")
        trouble = stuck_text(rows, operator.objects(cls, id, only="failing"))
        if id is not None and not rows:
            raise NotFound(f"There is no {cls}/{id}.{trouble}")
        return self._report(rows, objects_text(rows, with_path=bool(id)) + trouble)

    def _fire(self, cls: str, id: str, key: str | None) -> int:
        logger.addFilter(lambda record: not record.getMessage().startswith("timer "))  # the report says it
        fired = self._operator().fire_timer(cls, id, key)
        method = fired["method"]
        cause = fired["cause"]
        which = "set" if key is None else f"under the key {key!r}"
        text = f"timer {cls}/{id} -> {method}" if method else f"{cls}/{id} has no timer {which}."
        result = {"fired": bool(method), "cause": cause}
        return self._report(result, f"{text}\n{cause or ''}".strip(), ok=bool(method) and not cause)

    def call(self, cls: str, id: str, method: str, *json_: str) -> int:
        """Call a method, and print its result.

        Each argument is JSON, so text needs quotes: '"like this"'.
        """
        args = [parse_json(text, f"The argument {text[:40]} (text needs quotes, as in '\"text\"')") for text in json_]
        result = self._operator().call(cls, id, method, args)
        return self._report(result, json.dumps(result, indent=2, ensure_ascii=False))

    def sql(self, cls: str, id: str, sql: str, *, write: bool = False) -> int:
        """Run SQL on one object's database.

        It only reads, unless --write makes it a step of that object.
        """
        rows = self._operator(looking=not write).sql(cls, id, sql, write=write)
        return self._report(rows, table_text(rows, "Done." if write else "No rows."))

    def status(self) -> int:
        """Say how the app is doing.

        It exits with 1 if anything is in trouble.
        """
        found = self._operator(looking=True).status()
        return self._report(found, status_text(found), ok=not found["trouble"])

    def suspended(self, cls: str | None = None) -> int:
        """List the suspended objects, the longest suspended first."""
        operator = self._operator(looking=True)
        _refuse_unknown_class(operator, cls)
        found = operator.suspended(cls)
        return self._report(found, f"{len(found)} suspended.{suspensions_text(found)}")

    def inspect(self, cls: str, id: str) -> int:
        """Show what is stored of one object, without loading it."""
        stored = self._operator(looking=True).inspect(cls, id, limit=None if self._run.options.json else INSPECTED_ROWS)
        if stored is None:
            return self._report(None, f"There is no {cls}/{id}.", ok=False)
        return self._report(stored, inspection_text(f"{cls}/{id}", stored))

    def resume(self, cls: str, id: str) -> int:
        """Activate a suspended object again.

        The message that it died on is handled next.
        """
        return self._answer(self._operator().resume(cls, id))

    def discard(self, cls: str, id: str) -> int:
        """Drop the message that suspended an object, and activate it.

        Only an inbound message can be dropped.
        """
        return self._answer(self._operator().discard(cls, id))

    def _answer(self, result: ReviveResult) -> int:
        text = f"{result['answer']}\n{result['cause'] or ''}".strip()
        return self._report(result, text, ok=result["answer"] in ("Resumed", "Discarded"))

    def check(self, cls: str | None = None, *, limit: int = 10) -> int:
        """Try the code on disk on a copy of each stored object.

        --limit is how many failures to show.
        """
        program = self._run.module.load()
        check = Check(program)
        folder = self._run.folder_of(program)
        if not folder.has_data():
            self._run.warn_of_no_data()
        report = check.run(folder.path, cls, limit, with_progress)
        if check.damaged and not folder.needs_upgrade():
            with contextlib.suppress(Error):  # the report matters more
                self._run.operator_of(folder).confirm_damage(check.damaged)
        text = check_text(report, orphans=check.orphans if cls is None else ())
        return self._report(report, text, ok=not any(tally["failing"] for tally in report.values()))

    def reindex(self, cls: str | None = None, *, from_files: bool = False) -> int:
        """Store each object's projection again.

        --from-files first rebuilds the store around the objects' files as they are.
        """
        rebuilt = self._run.folder_of(self._run.load_objects()).rebuild() if from_files else None
        operator = self._operator()
        parts = with_progress(list(range(_REINDEX_PARTS)))
        shares = [operator.reindex(cls, part=part, parts=_REINDEX_PARTS) for part in parts]
        count = sum(share["reindexed"] for share in shares)
        failed = [each for share in shares for each in share["failed"]]
        result: dict[str, object] = {"reindexed": count, "failed": failed}
        text = f"Objects reindexed: {count:,}. Failed: {len(failed):,}.{failures_text(failed[:10])}"
        if rebuilt:
            result.update(rebuilt)
            kept = f"The old store is kept as {rebuilt['old_store']}. " if rebuilt["old_store"] else ""
            lost = "".join(f"\n  {line}" for line in rebuilt["lost"]) or " nothing."
            text = f"{kept}Files taken as they are: {rebuilt['taken']:,}. Lost:{lost}\n{text}"
        return self._report(result, text, ok=not failed)

    def expire(self) -> int:
        """Delete the stored replies that are past their time."""
        result = self._operator().expire()
        return self._report(result, f"Replies expired: {result['expired']:,}.")

    def prune(self) -> int:
        """Drop the log's entries that every consumer has read."""
        result = self._operator().prune()
        return self._report(result, f"Entries pruned: {result['pruned']:,}.")

    def consumers(self) -> int:
        """List the log's consumers, and how far behind each is."""
        found = self._operator(looking=True).consumers()
        return self._report(found, table_text(list(map(brief_row, found)), "No consumers."))

    def forget(self, name: str) -> int:
        """Forget a consumer that is gone from the code.

        It then no longer holds back pruning.
        """
        result = self._operator().forget(name)
        text = f"Forgot {name}." if result["forgotten"] else f"There is no consumer {name}. See `melee consumers`."
        return self._report(result, text, ok=result["forgotten"])


def _refuse_unknown_class(operator: InternalOperator, cls: str | None) -> None:
    if cls is None or operator.objects(cls, limit=1):
        return
    known = operator.classes()
    if cls not in known:
        raise Error(f"There is no class {cls}. The classes are: {', '.join(known) or 'none'}.")


def _advance_in_stretches(operator: InternalOperator, when: str) -> AdvanceReport:
    """Short stretches let the command show its progress, and end soon after a Ctrl-C. The counts are of them all."""
    start = operator.clock()["now"]
    firings = 0
    operations = 0
    failures = 0
    next_stretch = functools.partial(operator.advance_a_stretch, when=when)
    with progress_line("Advancing") as show, signal_handlers.noting_interrupt() as interrupts:
        while True:
            result = next_stretch()
            firings += result["firings"]
            operations += result["operations"]
            failures += result.get("failures", 0)
            if result["done"] or interrupts:
                result.update({"firings": firings, "operations": operations})
                if failures:
                    result["failures"] = failures
                return result
            show(min(1, (result["now"] - start) / max(1e-6, result["to"] - start)))
            if span_of(when) is None:
                next_stretch = functools.partial(operator.advance_a_stretch, to=result["to"])
            else:  # a span goes on by what is left of it, so that it adds to any other advance that comes in between
                left = max(0.0, result["to"] - result["now"])
                next_stretch = functools.partial(operator.advance_a_stretch, when=left)
