"""What each command does and prints.

Most commands are one operator's call, sent to the folder's owner if it has one.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from .._app import AppModule, Reloader
from .._base import (
    MELEE_MODULE,
    OUR_PATH,
    AnyDict,
    BuildError,
    Error,
    NotFound,
    argparse,
    ctypes,
    import_late,
    logger,
    parse_json,
    progress_line,
    shlex,
    signal,
    span_text,
    tempfile,
    trio,
    with_progress,
)
from .._objects import Importer, Program, blank_program
from .._operator import Check, Operator, absolute_path
from .._server import ANSWER_STATUS, Console, Mode, Remote, Server, ServerOptions, write_stubs
from .._storage import (
    FILES_AT_ONCE,
    BackupFolder,
    Folder,
    LostStore,
    Owned,
    Restore,
    claiming,
    copy_data,
    damage_text,
    finish_killed_restore,
    needs_upgrade,
    rebuild_store,
    vet_backup,
)
from .._turns import register_host
from .._worker import Driver, Owner, clock_text, span_of, start_worker
from .printing import brief_row, failures_text, is_confirmed, print_safely, table_text
from .signals import signal_handlers
from .starter_app import NEW_APP

SERVERS = ("dev", "serve", "worker")


class Commands:
    """Each public method is a command. Its docstring is its help, and its parameters are its arguments."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._out = options, sys.stdout
        data = options.data or os.environ.get("MELEE_DATA")
        self._data = os.path.abspath(data) if data else None  # the app may change the working folder
        self._cleanup, self._pid = contextlib.ExitStack(), os.getpid()
        self._successor: Callable[[], None] | None = None  # what replaces this process as it exits
        atexit.register(self._hand_over)
        self._is_deployed = options.command in ("serve", "worker")
        self._console = Console(sys.stdout if options.command in SERVERS else sys.stderr, is_log=self._is_deployed)
        self._cleanup.callback(self._console.flush)
        self._cwd = Path.cwd()
        if not self._is_deployed:
            self._console.take_records()

    @functools.cached_property
    def _module(self) -> AppModule:
        return AppModule(self._cwd, self._options.app)

    def _usual_folder(self) -> Folder:
        """The data folder, unless the app itself names another."""
        return Folder(self._data or self._module.home / ".melee")

    def _find_data(self, *, looking: bool) -> tuple[Folder, Program]:
        """The data folder, and the code if nobody owns that. For `looking` at data, a broken app is no obstacle."""
        folder = self._usual_folder()
        if not folder.owner():
            try:
                program = self._module.load(web=False)
                return program.app.data_folder(self._data), program
            except Error:
                if not looking or not folder.has_data():
                    raise
        return folder, blank_program()

    def _folder(self) -> Folder:
        return Folder(self._data) if self._data else self._find_data(looking=True)[0]

    def _operator(self, *, looking: bool = False) -> Operator:
        folder, program = self._find_data(looking=looking)
        if looking and not folder.has_data():
            self._warn_of_no_data()
            folder = Folder(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="melee-")), durable=False)
        return self._reach(folder, program, looking)

    def _warn_of_no_data(self) -> None:
        """A folder that was named and has no data may be a typing error."""
        if self._data and self._options.command in ("status", "check"):  # a monitor or a deploy must not pass on it
            raise Error(f"There is no data in {self._data} yet. Is that the right folder?")
        if self._data:
            print_safely(f"There is no data in {self._data} yet.", sys.stderr)

    def _reach(self, folder: Folder, program: Program | None = None, looking: bool = True) -> Operator:
        register_host(host := self._host(folder, program or blank_program(), looking))
        self._cleanup.callback(host.close)
        # With no server, nothing has been looking at the files in the background.
        if isinstance(host, Owner) and self._options.command == "status":
            host.survey.look()
        elif isinstance(host, Owner) and self._options.command == "objects":
            host.survey.look(FILES_AT_ONCE)
        return Operator(lambda: host)

    def _host(self, folder: Folder, program: Program, looking: bool) -> Owner | Remote:
        """The folder's owner, or else a worker of our own, whose agenda nobody drives."""
        deadline = time.monotonic() + 30
        while "port" not in (folder.owner() or {}):
            if program.blank and not looking and not folder.owner():  # the owner that we saw has gone
                program = self._module.load(web=False)
            try:
                if program.blank and not looking:
                    raise Owned(f"{folder.path} is owned by another process, which does not answer.")
                return start_worker(folder, program, Driver(), timeout=0, install=not looking)
            except Owned:  # by a server that is starting, or by another command
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)
        return Remote(folder, program)

    def _report(self, result: Any, text: str, *, ok: bool = True) -> int:
        print_safely(json.dumps(result, indent=2) if self._options.json else text, self._out)
        return 0 if ok else 1

    def dev(self) -> int:
        """Serve the app with reloading, error pages and the inspector (the default)."""
        return self._serve("dev")

    def serve(self) -> int:
        """Serve the app, with no reloading, error pages or inspector."""
        return self._serve("serve")

    def worker(self) -> int:
        """Host the objects and timers for other processes, which use app.connect()."""
        return self._serve("worker")

    def _serve(self, mode: Mode) -> int:
        options, console = self._options, self._console
        gc.disable()  # which would look through Trio again and again as that is imported
        import_late("trio")
        gc.freeze()
        gc.enable()
        reloader = Reloader(self._module, self._data) if mode == "dev" else None

        def start(folder: Folder, program: Program) -> Server:
            if self._is_deployed:
                console.take_records(unless_configured=True)
            grace = 0.5 if reloader else options.grace
            given = options.host, options.port, options.allow_host, options.timeout, grace
            return Server(folder, program, ServerOptions(f"melee {mode}", mode, *given, console=console))

        folder = self._usual_folder()
        try:
            program = reloader.load() if reloader else self._module.load()
            server = start(folder := program.app.data_folder(self._data), program)
        except BuildError as fault:
            if not reloader:
                raise
            server = start(folder, blank_program())
            reloader.report(server.gateway, fault)
        if reloader:
            # This is for what routes import as they run.
            self._cleanup.enter_context(Importer(self._module.root, reloader.code.follow))
        trio.run(self._serve_until_signalled, server, reloader)
        if server.lost:
            raise Error(server.lost)
        if reloader and server.shutdown.is_restart:
            self._successor = reloader.restart
        return 0

    async def _serve_until_signalled(self, server: Server, reloader: Reloader | None) -> None:
        signals: list[int] = []

        def on_signal(number: int, frame: object) -> None:
            server.shutdown.is_restart = False
            if signals:  # a second signal ends the wait for running work
                server.shutdown.grace = 0
            signals.append(number)
            server.request_stop()

        async with server.running():
            signal_handlers.handle(on_signal, signal.SIGINT, signal.SIGTERM)
            self._console.say(f"melee {server.gateway.mode} is listening on {server.url}", 1)
            if reloader:
                self._console.say(f"The inspector is at {server.url}/_melee")
                if server.worker.clock.ahead:
                    self._console.say(clock_text(server.worker.now(), server.worker.clock.ahead), 33)
                threading.Thread(target=reloader.watch, args=(server,), name="melee reloader", daemon=True).start()
            gc.freeze()  # the collector need not look at the libraries again
            with contextlib.suppress(AttributeError):  # compiling melee has left free memory, which glibc keeps
                ctypes.CDLL(None).malloc_trim(0)
            await server.wait_for_stop_request()
        # A second Ctrl-C is ignored during the exit, except before a restart, whose process would go on ignoring it.
        signal_handlers.handle(
            signal.SIG_DFL if server.shutdown.is_restart else signal.SIG_IGN, signal.SIGINT, signal.SIGTERM
        )

    def _hand_over(self) -> None:
        """The last thing that the process does, after the app's own exit handlers."""
        if self._successor and os.getpid() == self._pid:
            self._successor()

    def new(self, dir: str) -> int:
        """Write a small working app into DIR. Nothing is overwritten."""
        files, copied = dict(NEW_APP), MELEE_MODULE == "__main__" and "-packages" not in OUR_PATH
        if copied and Path(dir, "melee.py").resolve() != Path(OUR_PATH).resolve():
            files["melee.py"] = Path(OUR_PATH).read_text("utf-8")
        paths = [Path(dir, name) for name in files]
        paths += [folder for path in paths for folder in path.parents if not folder.is_dir()]
        if taken := [path for path in paths if os.path.lexists(path)]:
            raise Error(f"{taken[0]} already exists, so nothing was written. Choose another folder.")
        for name, text in files.items():
            Path(dir, name).parent.mkdir(parents=True, exist_ok=True)
            Path(dir, name).write_text(text, "utf-8")
        start = f"cd {shlex.quote(dir)} && {'python melee.py' if copied else 'melee dev'}"
        return self._report({"files": list(files)}, f"Made an app in {dir}. Start it with: {start}")

    def build(self) -> int:
        """Report every fault in the app, and write the callable methods to objects.pyi."""
        program = self._module.load()
        folder = program.app.data_folder(self._data)
        folder.prepare()
        write_stubs(folder, program)
        result = {
            "classes": list(program.classes),
            "routes": len(program.app.routes),
            "views": len(program.views.sources),
        }
        return self._report(result, f"No faults. Classes: {', '.join(program.classes) or 'none'}.")

    def reset(self, cls: str | None = None, *, yes: bool = False) -> int:
        """Delete the objects of one class, or all objects and app.db. --yes skips the question."""
        operator = self._operator(looking=True)
        self._refuse_unknown(operator, cls)
        what = f"every {cls} object" if cls else "every object and app.db"
        if not yes and not is_confirmed(f"Delete {what}?"):
            raise Error(f"Nothing was deleted. To delete {what}, add --yes.")
        result = operator.reset(cls)
        return self._report(result, f"Deleted {what}. Objects: {result['deleted']:,}.")

    def backup(self, dir: str | None = None) -> int:
        """Copy all the data as of one moment, while any server goes on. Without DIR it goes under backups/."""
        path, folder = None if dir is None else absolute_path(dir), self._folder()
        if not folder.has_data():
            raise Error(f"There is no data in {folder.path} yet, so there is nothing to back up.")
        try:
            # Opening a folder of format 1 would upgrade it, and this backup may be the way back to the earlier melee.
            result = (
                self._copy_as_it_is(folder, path) if folder.check_format() == 1 else self._reach(folder).backup(path)
            )
        except LostStore as lost:
            result = self._copy_as_it_is(folder, path) | {"damage": [str(lost)]}
        if damage := result.get("damage"):
            text = f"Backed up to {result['path']}, but the backup is not whole, since the data is not:\n  "
            return self._report(result, text + damage_text(damage), ok=False)
        return self._report(result, f"Backed up to {result['path']}")

    @staticmethod
    def _copy_as_it_is(folder: Folder, path: str | None) -> AnyDict:
        with claiming(folder, "melee backup"):
            return {"path": BackupFolder(folder).make(path, functools.partial(copy_data, folder, sync=True))}

    def restore(self, dir: str, *, yes: bool = False, damaged: bool = False) -> int:
        """Put a backup back, and keep what it replaces as a backup. --damaged takes one that is not whole."""
        return self._put_back(absolute_path(dir), f"Replace the data with the backup {dir}", yes, damaged)

    def rewind(self, *, yes: bool = False, keep_data: bool = False, damaged: bool = False) -> int:
        """Go back to the real time, and to the data as it was before `melee advance`, unless it is to --keep-data."""
        if keep_data:
            result = self._operator(looking=True).rewind(keep_data=True)
            return self._report(result, "Back at the real time, with the data as it is.")
        what = "Go back to the real time, and to the data as it was before the clock moved"
        return self._put_back(None, what, yes, damaged)

    def _put_back(self, source: str | None, what: str, yes: bool, damaged: bool) -> int:
        finish_killed_restore(folder := self._folder())
        vet_backup(source or Restore(folder).rewinds_backup())  # before the question
        caution = (
            "The present data is replaced, and kept as a backup. Later receipts will be gone, "
            "so a melee.send that has been answered since is applied again if it is retried."
        )
        if not yes and not is_confirmed(f"{caution}\n{what}?"):
            raise Error(f"Nothing was changed. To go ahead, add --yes.\n{caution}")
        if "port" in (folder.owner() or {}):
            operator = self._reach(folder)
            options = {"damaged": True} if damaged else {}  # a server of an earlier melee takes no such option
            result = operator.restore(source, **options) if source else operator.rewind(**options)
        else:  # with no worker, since the store that is being replaced may be lost
            with claiming(folder, "melee restore"):
                result = Restore(folder).run(source, damaged=damaged)
        text = f"Restored {source}." if source else "Back at the real time, with the data as it was."
        return self._report(result, text + f" What it replaced is kept in {result['kept']}" * bool(result["kept"]))

    def advance(self, when: str) -> int:
        """Move the clock of a running `melee dev`: by 90s, 10m, 3h, 2d or 1w, to an ISO time, or to what is `next`."""
        if "port" not in ((folder := self._folder()).owner() or {}):
            raise Error("Only a running `melee dev` can move its clock. Start that first, in another terminal.")
        operator, totals = self._reach(folder), {"firings": 0, "operations": 0}
        start, stretch = operator._clock()["now"], cast(AnyDict, {"when": when})
        # It goes in short stretches, so that it can show its progress, and ends soon after a Ctrl-C.
        with progress_line("Advancing") as show, signal_handlers.noting_interrupt() as interrupts:
            while True:
                result = operator._advance_a_stretch(**stretch)
                totals = {name: count + result[name] for name, count in totals.items()}
                if result["done"] or interrupts:
                    break
                show(min(1, (result["now"] - start) / max(1e-6, result["to"] - start)))
                # A span goes on by what is left of it, so that it adds to any other advance that comes in between.
                is_span = span_of(when) is not None
                stretch = {"when": max(0.0, result["to"] - result["now"])} if is_span else {"to": result["to"]}
        ran = f"Timers fired: {totals['firings']:,}. Operations, which really ran: {totals['operations']:,}."
        stopped = "" if result["done"] else "Stopped on the way. "
        self._report(result | totals, f"{stopped}{ran}\n{clock_text(result['now'], result['ahead'])}")
        return 0 if result["done"] else 130

    @staticmethod
    def _refuse_unknown(operator: Operator, cls: str | None) -> None:
        if cls is not None and not operator.objects(cls, limit=1) and cls not in (known := operator._classes()):
            raise Error(f"There is no class {cls}. The classes are: {', '.join(known) or 'none'}.")

    def objects(
        self,
        cls: str | None = None,
        id: str | None = None,
        key: str | None = None,
        *,
        destroy: bool = False,
        fire: bool = False,
    ) -> int:
        """List the objects, oldest first. Given one, --destroy deletes it, and --fire fires its next timer or KEY."""
        if destroy or fire or key is not None:
            if cls is None or id is None or destroy == fire or (destroy and key is not None):
                example = "melee objects CLASS ID --fire [KEY]"
                raise Error(f"Use either --destroy or --fire, with a class and an id: {example}.")
            if destroy:
                return self._report(self._operator().destroy(cls, id), f"Destroyed {cls}/{id}.")
            return self._fire(cls, id, key)
        operator = self._operator(looking=True)
        if not (rows := operator.objects(cls, id)):
            self._refuse_unknown(operator, cls)
        if self._options.json:
            return self._report(rows, "")
        columns = ["class", "id", "created_at", "last_call_at", "timer_at", "message_at", "status", "path"]
        columns = [column for column in columns if any(column in row for row in rows) and (column != "path" or id)]
        brief = [{column: row.get(column) for column in columns} for row in rows]
        listed = {(row["class"], row["id"]) for row in rows if row["status"] != "ok"}
        stuck = [row for row in operator.objects(cls, id, only="failing") if (row["class"], row["id"]) not in listed]
        trouble = f"\n\nMessages are stuck at {len(stuck):,}:{failures_text(stuck[:10])}" if stuck else ""
        if id is not None and not rows:
            raise NotFound(f"There is no {cls}/{id}.{trouble}")
        return self._report(rows, table_text(brief, "No objects yet.") + trouble)

    def _fire(self, cls: str, id: str, key: str | None) -> int:
        logger.addFilter(lambda record: not record.getMessage().startswith("timer "))  # the report says it
        fired = self._operator()._fire_timer(cls, id, key)
        method, cause = fired["method"], fired["cause"]
        which = "set" if key is None else f"under the key {key!r}"
        text = f"timer {cls}/{id} -> {method}" if method else f"{cls}/{id} has no timer {which}."
        result = {"fired": bool(method), "cause": cause}
        return self._report(result, f"{text}\n{cause or ''}".strip(), ok=bool(method) and not cause)

    def call(self, cls: str, id: str, method: str, *json_: str) -> int:
        """Call a method, and print its result. Each argument is JSON, so text needs quotes: '"like this"'."""
        args = [parse_json(text, f"The argument {text[:40]} (text needs quotes, as in '\"text\"')") for text in json_]
        result = self._operator().call(cls, id, method, args)
        return self._report(result, json.dumps(result, indent=2, ensure_ascii=False))

    def sql(self, cls: str, id: str, sql: str, *, write: bool = False) -> int:
        """Run SQL on one object's database. It only reads, unless --write makes it a step of that object."""
        rows = self._operator(looking=not write).sql(cls, id, sql, write=write)
        return self._report(rows, table_text(rows, "Done." if write else "No rows."))

    def status(self) -> int:
        """Say how the app is doing, and exit with 1 if anything is in trouble."""
        found = self._operator(looking=True).status()
        lines = [
            f"objects: {found['objects']:,} ({found['failing']:,} failing, {found['suspended']:,} suspended)",
            f"oldest due work: {span_text(found['late']) + ' late' if found['late'] else 'none'}",
            f"stuck deliveries: {found['stuck']:,}",
            *(f"consumer {each['name']}: {each['unread']:,} unread, {each['status']}" for each in found["consumers"]),
            f"data: {found['bytes'] / 10**6:,.1f} MB",
        ]
        if found.get("backups"):
            lines.append(f"backups: {found['backups']:,}, of {found['backup_bytes'] / 10**6:,.1f} MB")
        lines += found["trouble"] or ["All is well."]
        return self._report(found, "\n".join(lines), ok=not found["trouble"])

    def suspended(self, cls: str | None = None) -> int:
        """List the suspended objects, the longest suspended first."""
        self._refuse_unknown(operator := self._operator(looking=True), cls)
        found = operator.suspended(cls)
        return self._report(found, f"{len(found)} suspended.{failures_text(found)}")

    def inspect(self, cls: str, id: str) -> int:
        """Show what is stored of one object, without loading it."""
        stored = self._operator(looking=True).inspect(cls, id, limit=None if self._options.json else 50)
        if stored is None:
            return self._report(None, f"There is no {cls}/{id}.", ok=False)
        text = table_text([{"object": f"{cls}/{id}", "timer_at": stored["timer_at"], "path": stored["path"]}], "")
        values = [{"key": key, "value": value} for key, value in stored["state"]["values"].items()]
        tables = {f"Table {name}": rows for name, rows in stored["state"]["tables"].items()}
        timers = [brief_row(each) | {"every": each["every"] and span_text(each["every"])} for each in stored["timers"]]
        coming = {"Timers": timers, "Mailbox": stored["mailbox"], "Work": stored["work"]}
        for title, rows in {"Values": values, **tables, **coming}.items():
            text += f"\n\n{title}{' (the first 50; --json gives all)' * (len(rows) == 50)}:\n{table_text(rows, 'none')}"
        return self._report(stored, text + failures_text(filter(None, [stored["suspension"]])))

    def resume(self, cls: str, id: str) -> int:
        """Activate a suspended object again. The message that it died on is handled next."""
        return self._answer(self._operator().resume(cls, id))

    def discard(self, cls: str, id: str) -> int:
        """Drop the inbound message that an object died on, and activate it again."""
        return self._answer(self._operator().discard(cls, id))

    def _answer(self, result: AnyDict) -> int:
        text = f"{result['answer']}\n{result['cause'] or ''}".strip()
        return self._report(result, text, ok=ANSWER_STATUS[result["answer"]] == 200)

    def check(self, cls: str | None = None, *, limit: int = 10) -> int:
        """Try the code on disk on a copy of each stored object. --limit is how many failures to show."""
        program = self._module.load()
        check, folder = Check(program), program.app.data_folder(self._data)
        if not folder.has_data():
            self._warn_of_no_data()
        report = check.run(folder.path, cls, limit, with_progress)
        if check.damaged and not needs_upgrade(folder):
            with contextlib.suppress(Error):  # the report matters more
                self._reach(folder)._confirm_damage(check.damaged)
        lines = [f"{kind}: {each['checked']:,} checked, {each['failing']:,} failing" for kind, each in report.items()]
        if cls is None and check.orphans:
            lines.append(f"Not in the code, so their objects would be orphaned: {', '.join(sorted(check.orphans))}.")
        text = "\n".join(lines) + failures_text(each for tally in report.values() for each in tally["failed"])
        return self._report(report, text, ok=not any(tally["failing"] for tally in report.values()))

    def reindex(self, cls: str | None = None, *, from_files: bool = False) -> int:
        """Store each projection again. --from-files first rebuilds the store around the objects' files as they are."""
        result = self._rebuild_from_files() if from_files else {}
        operator = self._operator()
        shares = [operator.reindex(cls, part=part, parts=20) for part in with_progress(list(range(20)))]
        count = sum(share["reindexed"] for share in shares)
        failed = [each for share in shares for each in share["failed"]]
        text = f"Objects reindexed: {count:,}. Failed: {len(failed):,}.{failures_text(failed[:10])}"
        if from_files:
            kept = f"The old store is kept as {result['old_store']}. " if result["old_store"] else ""
            lost = "".join(f"\n  {line}" for line in result["lost"]) or " nothing."
            text = f"{kept}Files taken as they are: {result['taken']:,}. Lost:{lost}\n{text}"
        return self._report({"reindexed": count, "failed": failed} | result, text, ok=not failed)

    def _rebuild_from_files(self) -> AnyDict:
        folder = self._module.load(web=False).app.data_folder(self._data)
        with claiming(folder, "melee reindex --from-files"):
            return rebuild_store(folder)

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
        """Forget a consumer that is gone from the code, so that it no longer holds back pruning."""
        result = self._operator().forget(name)
        text = f"Forgot {name}." if result["forgotten"] else f"There is no consumer {name}. See `melee consumers`."
        return self._report(result, text, ok=result["forgotten"])
