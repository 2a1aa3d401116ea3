"""One run of a command: its options, its app and data, its way to the operator, and where its result goes.

What a command opens stays open until `cleanup` is left.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from .._app import AppModule
from .._base import Error, argparse, tempfile
from .._objects import Program
from .._operator import DataFolder, InternalOperator, survey_files
from .._server import Console, Remote
from .._turns import register_host
from .._worker import Owner
from .printing import print_safely

SERVERS = ("dev", "serve", "worker")


class Invocation:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self._out = sys.stdout  # which is about to be redirected, for what the app prints
        data = options.data or os.environ.get("MELEE_DATA")
        self.data = os.path.abspath(data) if data else None  # the app may change the working folder
        self.cleanup = contextlib.ExitStack()
        self._pid = os.getpid()
        self._successor: Callable[[], None] | None = None
        atexit.register(self.hand_over)
        self.is_deployed = options.command in ("serve", "worker")
        self.console = Console(sys.stdout if options.command in SERVERS else sys.stderr, is_log=self.is_deployed)
        self.cleanup.callback(self.console.flush)
        self._cwd = Path.cwd()
        if not self.is_deployed:
            self.console.take_records()

    @functools.cached_property
    def module(self) -> AppModule:
        return AppModule(self._cwd, self.options.app)

    def report(self, result: object, text: str, *, ok: bool = True) -> int:
        """Prints the text, or with --json the result, and gives the exit status."""
        print_safely(json.dumps(result, indent=2) if self.options.json else text, self._out)
        return 0 if ok else 1

    # Finding the data

    def usual_folder(self) -> DataFolder:
        """The data folder, unless the app itself names another."""
        return DataFolder(self.data or self.module.home / ".melee")

    def folder_of(self, program: Program) -> DataFolder:
        return DataFolder.of_app(program, self.data)

    def folder(self) -> DataFolder:
        """The data folder, for a command that needs no code."""
        return DataFolder(self.data) if self.data else self._find_data(looking=True)[0]

    def load_objects(self) -> Program:
        """The app's code, without its routes and views."""
        return self.module.load(web=False)

    def _find_data(self, *, looking: bool) -> tuple[DataFolder, Program]:
        """The data folder, and the code if nobody owns the folder. A broken app does not prevent `looking` at data."""
        folder = self.usual_folder()
        if not folder.is_owned():
            try:
                program = self.load_objects()
                return self.folder_of(program), program
            except Error:
                if not looking or not folder.has_data():
                    raise
        return folder, Program.stand_in()

    def warn_of_no_data(self) -> None:
        """A folder that was named and has no data may be a typing error."""
        if self.data and self.options.command in ("status", "check"):  # a monitor or a deploy must not pass on it
            raise Error(f"There is no data in {self.data} yet. Is that the right folder?")
        if self.data:
            print_safely(f"There is no data in {self.data} yet.", sys.stderr)

    # Reaching the operator

    def operator(self, *, looking: bool = False) -> InternalOperator:
        """A command that is only `looking` makes no data folder, and migrates nothing."""
        folder, program = self._find_data(looking=looking)
        if looking and not folder.has_data():
            self.warn_of_no_data()
            folder = DataFolder(self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="melee-")), durable=False)
        return self.operator_of(folder, program, looking=looking)

    def operator_of(
        self, folder: DataFolder, program: Program | None = None, *, looking: bool = True
    ) -> InternalOperator:
        host = folder.find_host(program or Program.stand_in(), self.load_objects, Remote, looking=looking)
        register_host(host)
        self.cleanup.callback(host.close)
        if isinstance(host, Owner) and self.options.command in ("status", "objects"):
            survey_files(host, every_file=self.options.command == "status")
        return InternalOperator(lambda: host)

    # Restarting

    def replace_process_at_exit(self, successor: Callable[[], None]) -> None:
        self._successor = successor

    def hand_over(self) -> None:
        """The last thing that the process does, after the app's own exit handlers. A forked child does nothing."""
        if self._successor and os.getpid() == self._pid:
            self._successor()
