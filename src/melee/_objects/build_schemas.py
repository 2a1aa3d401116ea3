"""The part of the build that reads the folders of migrations under db/, and tries each on an empty database.

No file that holds SQL is passed over in silence: it runs, it is a down migration, or it is a fault.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from .._sqlite import (
    NOT_SQL,
    Database,
    Migration,
    MigrationFailed,
    Schema,
    apply_migrations,
    empty_image,
    is_down_migration,
    migration_number,
    number_of_down_migration,
    parse_migration,
    refuse_lost_parents,
    sql_identifier,
)
from .._storage import APP_TABLES, OBJECT_TABLES
from .build_report import BuildReport
from .outlines import SourceLine


def _folder_name(class_name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", class_name).lower()


@functools.lru_cache(maxsize=256)
def _migrated_image(schema: Schema, tables: str) -> bytes:
    """Applies migrations to a database with only our tables, and gives the image that new files start from."""
    if not schema.migrations:
        return empty_image(tables)
    with contextlib.closing(Database.in_memory(tables=tables)) as db:
        apply_migrations(db, schema)
        refuse_lost_parents(db, schema.migrations)
        filled = [*db.user_schema("table"), *(["_melee_values"] if "_melee_values" in tables else [])]
        seeded = any(db.run(f"SELECT 1 FROM {sql_identifier(table)} LIMIT 1") for table in filled)
        return empty_image(tables) if seeded else db.image()  # seed rows may hold the time, or random()


_Stray = tuple[Path, str]  # a file that cannot be a migration where it is, and why


class SchemaBuild:
    """Makes the schema of app.db and of each class, with the image that a new database starts from."""

    def __init__(
        self, report: BuildReport, root: Path | None, sift: Callable[[list[Migration]], list[Migration]]
    ) -> None:
        self._report = report
        self._root = root
        self._sift = sift  # a reloader's, which holds back the migrations that are still being typed

    def of_app(self) -> Schema:
        schema, _ = self._schema("db/migrations", "melee reset", APP_TABLES)
        return schema

    def of_class(self, name: str) -> tuple[Schema, bytes]:
        return self._schema(f"db/objects/{_folder_name(name)}", f"melee reset {name}", OBJECT_TABLES)

    def check_folders(self, class_names: Iterable[str]) -> None:
        """Reports the SQL under db/objects that belongs to none of the classes."""
        if self._root is None or not self._report.is_complete:
            return
        objects = self._root / "db/objects"
        expected = sorted(map(_folder_name, class_names))
        strays: dict[Path, list[_Stray]] = {}  # by folder
        for path in self._report.files(objects, ".sql"):
            name, *inner = path.relative_to(objects).parts
            if name not in expected:
                problem = f"db/objects/{name} matches no durable class. Expected: {', '.join(expected) or 'none'}."
                strays.setdefault(objects / name if inner else objects, []).append((path, problem))
        self._report_first_of_each(strays.values())

    def _schema(self, place: str, reset: str, tables: str) -> tuple[Schema, bytes]:
        if self._root is None:
            return Schema(), empty_image(tables)
        report = self._report
        folder = self._root / place
        known_faults = len(report.faults)
        try:
            files = sorted(self._migration_files(folder).items())
            migrations = [parse_migration(number, str(path), report.read(path)) for number, path in files]
            schema = Schema(str(folder), reset, tuple(self._sift(migrations)))
            if len(report.faults) == known_faults:  # with a file left out, later ones would fail misleadingly
                return schema, _migrated_image(schema, tables)
        except MigrationFailed as failed:
            report.faults.append(failed.fault)
        return Schema(), b""

    def _migration_files(self, folder: Path) -> dict[int, Path]:
        """The files that are to run, by number."""
        files: dict[int, Path] = {}
        down_migrations: list[Path] = []
        strays: dict[str, list[_Stray]] = {}  # by kind of fault
        for path in self._report.files(folder, (".sql", *NOT_SQL)):
            name, *inner = path.relative_to(folder).parts
            number = migration_number(name, is_folder=bool(inner))
            if is_down_migration(path, folder):
                down_migrations.append(path)
            elif path.suffix.lower() != ".sql":
                if number is not None:
                    problem = "this is numbered as a migration, but only a .sql file can be one."
                    strays.setdefault("language", []).append((path, problem))
            elif number is None or len(inner) > 1:
                problem = (
                    "a migration's name starts with its number, a whole one, as in 001_feeds.sql or 001_feeds/up.sql, "
                    "and it lies in no other folder. Rename this file, or move it out."
                )
                strays.setdefault("name", []).append((path, problem))
            elif number in files:
                other = files[number].relative_to(folder).as_posix()
                problem = f"{other} has the same number. Renumber or remove one."
                strays.setdefault("number", []).append((path, problem))
            else:
                files[number] = path
        if not strays:  # or the migration that a down migration undoes may be a stray
            for path in down_migrations:
                number = number_of_down_migration(path, folder)
                if number is not None and number not in files:
                    problem = (
                        f"this is named as a way down, which never runs, and there is no migration {number} for it. "
                        "If it is meant to run, take down, undo or rollback out of its name. If not, remove it."
                    )
                    strays.setdefault("down", []).append((path, problem))
        self._report_first_of_each(strays.values())
        return files

    def _report_first_of_each(self, groups: Iterable[list[_Stray]]) -> None:
        """Only the first is named, so that a folder from another tool gets one short error."""
        for (path, problem), *others in groups:
            if others:
                problem += f" Other files like it: {len(others):,}."
            self._report.add(SourceLine(str(path)), problem)
