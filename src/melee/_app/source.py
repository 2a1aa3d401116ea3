"""Tells whether the code that a process runs is still the code on disk, which decides who hosts."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from typing import cast

from .._base import python_clocks
from .._objects import Program, is_users_module, source_files
from .._server import file_checksum, our_checksums


class Source:
    """The files behind this process's code, as they were when it made its app."""

    def __init__(self, program: Program, made_at: float) -> None:
        self._app = program.app
        self._time = made_at
        self._checksums = {path: file_checksum(path) for path in self._listed_files()}
        # The modules that define the classes count even if they are installed, unlike other libraries.
        homes = [sys.modules.get(built.type.__module__) for built in program.classes.values()]
        class_files = filter(None, (getattr(home, "__file__", None) for home in homes))
        imported = {path: file_checksum(path) for path in [*class_files, *self._modules()]} | our_checksums()
        for path, checksum in imported.items():
            # A file that was saved after it was imported gets a checksum that never matches.
            self._checksums[path] = -1 if self._is_saved_since(path) else checksum

    @staticmethod
    def _modules() -> list[str]:
        return [cast(str, module.__file__) for module in list(sys.modules.values()) if is_users_module(module)]

    def _listed_files(self) -> list[str]:
        """Those that the build finds by listing a folder, where a new one is a change too."""
        root = self._app.root
        if not root:
            return []
        kinds = [("db", ".sql")]
        if self._app.namespace is not None:  # an app with `classes=` has no lib/
            kinds.append(("lib", ".py"))
        return [str(path) for name, suffix in kinds for path in source_files(root / name, suffix, lambda error: None)]

    def changed_file(self) -> str | None:
        """A file that has changed or been added, if any. A module imported later is judged by its time alone."""
        changed = (path for path, checksum in self._checksums.items() if file_checksum(path) != checksum)
        added = (path for path in self._listed_files() if path not in self._checksums)
        later = (path for path in self._modules() if path not in self._checksums and self._is_saved_since(path))
        return next(itertools.chain(changed, added, later), None)

    def _is_saved_since(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            return self._time < os.path.getmtime(path) <= python_clocks.real_time()
        return False
