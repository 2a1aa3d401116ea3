"""Holds back a migration that is being typed. An editor may save `DELETE FROM users ` before its WHERE is there."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

from .._base import BuildError, Fault, dumps, logger, short_path
from .._objects import read_text, source_files
from .._sqlite import Migration, MigrationFailed, parse_migration

_WAITS = "waits until its last statement ends with a semicolon (;)."


class Drafts:
    """A migration is *finished* once its last statement ends with a semicolon. Until then it is a draft."""

    _INHERITED = "MELEE_DRAFTS"  # in the environment of a `melee dev` that has restarted itself

    def __init__(self, root: Path) -> None:
        self._accepted: dict[str, Migration] = {}  # by path: as it was at the start, or as it was last finished
        self._moved: set[str] = set()  # the fingerprints of those that were accepted unfinished, and have gone
        self._unfinished: dict[str, Fault] = {}  # by path: the drafts that are held back, each with its last line
        self.waiting: set[str] = set(json.loads(os.environ.pop(self._INHERITED, "[]")))
        for path in source_files(root / "db", ".sql", lambda error: None):
            with contextlib.suppress(BuildError, MigrationFailed):  # the build reports it
                if str(path) not in self.waiting:
                    self._accepted[str(path)] = parse_migration(0, str(path), read_text(path))

    def environment(self) -> dict[str, str]:
        return {self._INHERITED: dumps(sorted(self.waiting))}

    def faults(self) -> list[Fault]:
        """Says of each draft that it waits."""
        return [fault for path, fault in sorted(self._unfinished.items()) if os.path.exists(path)]

    def sift(self, migrations: list[Migration]) -> list[Migration]:
        """The migrations of one folder that may run now.

        One that is unfinished is held back, with any change after it. Each is replaced by its earlier text, if any.
        """
        for path in [path for path in self._accepted if not os.path.exists(path)]:
            gone = self._accepted.pop(path)
            if not gone.is_finished:  # it may come back under another name
                self._moved.add(gone.fingerprint)
        sifted = []
        held_by = None
        for migration in migrations:
            path = migration.path
            earlier = self._accepted.get(path)
            is_new = migration.fingerprint not in (earlier and earlier.fingerprint, *self._moved)
            self._unfinished.pop(path, None)
            if is_new and not migration.is_finished:
                line, sql = migration.statements[-1]
                held_by = Fault(path, line + sql.rstrip().count("\n"), f"this file {_WAITS}")
                self._unfinished[path] = held_by
                logger.warning("%s %s", short_path(path), _WAITS)
            if held_by and (is_new or not earlier):
                self.waiting.add(path)
                if earlier:
                    sifted.append(earlier._replace(number=migration.number, held_by=held_by))
            else:
                self.waiting.discard(path)
                self._accepted[path] = migration if migration.is_finished else earlier or migration
                sifted.append(migration)
        return sifted
