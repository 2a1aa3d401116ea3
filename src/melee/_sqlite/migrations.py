"""Reads migrations, and applies them.

A database remembers the number and fingerprint of each migration that it has had, and that history must be the
start of the list in the folder. What another tool marks as a down migration, in a name or a comment, never runs.
"""

from __future__ import annotations

import functools
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import apsw

from .._base import Error, Fault, Outage, digest
from .database import Database
from .stored_values import refuse_unfit_values

MIGRATIONS_TABLE = "CREATE TABLE _melee_migrations (number INTEGER PRIMARY KEY, fingerprint TEXT);"
_SQL_TOKEN = re.compile(  # a comment, or else a token of SQL, which is group 1
    r"""--[^\n]* | /\*.*?(?:\*/|\Z)
    | ( [xX]?(?:'[^']*')+ | (?:"[^"]*")+ | `[^`]*` | \[[^\]\[]*\] | (?:[\w$]|[^\0-\x7f])+ | \S )""",
    re.ASCII | re.DOTALL | re.VERBOSE,
)


_TOOLS_MARK = re.compile(  # as goose, sql-migrate, dbmate, rambler, MyBatis, Play, tern and Atlas write them
    r"--\s*(?:\+[a-z]+\s+|migrate:|rambler\s+|//\s*@|(?:[-#][-# ]*)?!|-+ create above / (?=drop)|(?=\w+\.sql --\s*$))"
    r"(up|down|undo|(?<=/ )drop|migration(?=\.sql --))s?\b",
    re.IGNORECASE,
)
_HEADING = re.compile(  # a comment that opens with a direction, and whatever follows that
    r"[-/][^\w;\n]*(?:\w+:\s*|migrat\w+\s+)?(up|down|undo|rollback|revert)\b(?:\s+migration\b)?[^\w;]*(.*)",
    re.IGNORECASE | re.DOTALL,
)
NOT_SQL = (".go", ".java", ".kt", ".js", ".ts", ".sql.txt")  # a numbered file of these kinds is meant to run
_RETIRED = "-- melee: retired"
_ODD_SPACE = re.compile(r"[^\S\0-\x7f]|[\u00ad\u180e\u200b\u2060\ufeff]")


class Migration(NamedTuple):
    number: int
    path: str
    statements: tuple[tuple[int, str], ...]  # each with its line, and without the down migration
    fingerprint: str  # of their tokens, so that comments, spacing and line ends do not count
    whole_fingerprint: str  # with the down migration too, which is what version 0.2 stored
    retired: bool  # it stands in for a file that was removed on purpose
    is_finished: bool  # whether its last statement has its semicolon
    held_by: Fault | None = None  # if the file has a newer text, why that has yet to take the place of this one

    def failure(self, line: int, cause: str, applied: str | None = None) -> MigrationFailed:
        """What is wrong with a text that is no longer in the file would only mislead, so that is not told."""
        if self.held_by:
            return MigrationFailed(self.held_by.path, self.held_by.line, self.held_by.message)
        return MigrationFailed(self.path, line, cause, applied)


class Schema(NamedTuple):
    """The migrations of app.db or of one class."""

    folder: str | None = None  # None if the app reads no folder, and so knows nothing of them
    reset: str = ""  # the command that starts these databases anew
    migrations: tuple[Migration, ...] = ()


class MigrationFailed(Exception):
    """A migration failed, or the files disagree with the history that a database has."""

    def __init__(self, path: str, line: int, cause: str, applied: str | None = None) -> None:
        self.fault = Fault(path, line, cause)
        self.applied = applied  # the version that a database has had, if the file is no longer that


def versions_of(schema: Schema) -> str:
    """What each `migration_version` of a schema starts with."""
    return f"migration {os.path.basename(schema.folder or '')}/"


def migration_version(schema: Schema, number: int, fingerprint: str) -> str:
    """A name for one text of one migration."""
    return f"{versions_of(schema)}{number} {fingerprint}"


def is_vacuum(sql: str) -> bool:
    """Whether SQL is a lone VACUUM, which SQLite runs only outside a transaction."""
    if len(sql) > 1000 or "vacuum" not in sql.lower():
        return False
    words = [word.lower() for word in _SQL_TOKEN.findall(sql) if word not in ("", ";")]
    return words in (["vacuum"], ["vacuum", "main"])


def migration_number(name: str, *, is_folder: bool) -> int | None:
    """The number that a name starts with: 001_feeds.sql, V1__feeds.sql, or a folder 2024-01-31-120000_feeds."""
    dated = re.match(r"\d{4}[-_]\d\d[-_]\d\d[-_]\d{6}(?!\d)", name, re.ASCII) if is_folder else None
    found = dated or re.match(r"\d{1,18}(?!\d)|V\d{1,18}(?=__|\.sql$)", name, re.ASCII)
    return int(re.sub(r"\D", "", found[0])) if found else None


def is_down_migration(path: Path, folder: Path) -> bool:
    """Whether a file's name says so. 003_mark_down.sql is one only beside 003_mark_up.sql or 003_mark.sql."""
    name = path.relative_to(folder).as_posix()
    if re.search(r"(?i:(^|[./])(down|undo|rollback)[./])|^U\d[\d._]*(__|\.sql$)", name):
        return True
    stem = re.fullmatch(r"(.+)([-_])(?:down|undo|rollback)\.sql", path.name)
    if not stem:
        return False
    return any(path.with_name(stem.expand(twin)).is_file() for twin in (r"\1\2up.sql", r"\1.sql"))


def number_of_down_migration(path: Path, folder: Path) -> int | None:
    """The migration that it undoes, as in 003_x.down.sql, 003_x/down.sql, down/003_x.sql and Flyway's U3__x.sql."""
    *folders, name = path.relative_to(folder).parts
    numbers = [migration_number(each, is_folder=True) for each in folders]
    numbers.append(migration_number(re.sub("^U", "V", name), is_folder=False))
    return next((number for number in numbers if number is not None), None)


class _DirectionReader:
    """Finds the comments that divide a script into its up and down migrations.

    A tool's own mark always counts. A bare `-- Down` may be a mere heading, so it counts only in a file that opens with
    `-- Up` or has had a mark. Any other comment that looks like the start of a down migration is doubtful, and SQL
    after it is refused, since either guess could lose data.
    """

    def __init__(self, path: str, sql: str) -> None:
        self._path = path
        self._sql = sql
        self._is_up = True
        self._has_marks = False
        self._last: re.Match[str] | None = None  # the last token that was no comment
        self._doubtful: re.Match[str] | None = None
        self._opposites: set[str] = set()  # the opening comments that have the word "up", with "down" in its place

    def marks(self) -> Iterator[tuple[int, bool]]:
        """Where each mark starts, and whether what follows it is the up migration."""
        for token in _SQL_TOKEN.finditer(self._sql):
            if token[1]:
                self._refuse_doubt()
                self._last = token
                continue
            mark = _TOOLS_MARK.match(token[0])
            is_between_statements = not self._last or self._last[1] == ";"
            if not mark and is_between_statements:
                self._compare_with_opening(token)
                mark = self._heading_as_mark(token)
            if mark:
                self._is_up = mark[1].lower() in ("up", "migration")
                self._has_marks = True
                self._doubtful = None
                yield token.start(), self._is_up

    def _compare_with_opening(self, comment: re.Match[str]) -> None:
        """In a file that opens with `-- going up`, a later `-- going down` is doubtful."""
        if not self._is_up:
            return
        text = comment[0].strip().lower()
        if text in self._opposites:
            self._doubtful = comment
        elif not self._last:
            opposite = re.sub(r"\bup\b", "down", text)
            if opposite != text:
                self._opposites.add(opposite)

    def _heading_as_mark(self, comment: re.Match[str]) -> re.Match[str] | None:
        heading = _HEADING.match(comment[0])
        if not heading:
            return None
        says_up = heading[1].lower() == "up"
        starts_line = not self._last or self._sql.find("\n", self._last.end(), comment.start()) >= 0
        is_bare = starts_line and not heading[2]
        if is_bare and (self._has_marks or (says_up and not self._last)):
            return heading
        if self._is_up and not says_up and (self._has_marks or is_bare):
            self._doubtful = comment
        return None

    def _refuse_doubt(self) -> None:
        if self._doubtful:
            raise MigrationFailed(
                self._path,
                self._sql.count("\n", 0, self._doubtful.start()) + 1,
                f"`{self._doubtful[0].strip()}` may mark a way down, and SQL follows it. "
                "If that SQL must not run, write `-- migrate:down`. If it must, reword the comment.",
            )


def _up_migration(path: str, sql: str, joint: str = ";") -> str:
    """A script with `joint` in place of each part that is marked as a down migration. Each line keeps its number."""
    pieces = []
    start = 0
    is_up = True
    for end, next_is_up in _DirectionReader(path, sql).marks():
        piece = sql[start:end]
        pieces.append(piece if is_up else joint + "\n" * piece.count("\n"))
        start = end
        is_up = next_is_up
    if is_up:
        pieces.append(sql[start:])
    return "".join(pieces)


def _split_script(sql: str) -> tuple[tuple[tuple[int, str], ...], str]:
    """A script's statements, each with its line, and the fingerprint of their tokens."""
    tokens = []
    statements = []
    start: int | None = None  # of the statement under way
    line = 1
    counted = 0  # the position up to which `line` has counted
    for token in _SQL_TOKEN.finditer(sql + "\n;"):
        if not token[1] or (token[1] == ";" and start is None):
            continue
        tokens.append(token[1])
        if start is None:
            start = token.start()
            line += sql.count("\n", counted, start)
            counted = start
        if token[1] == ";" and apsw.complete(sql[start : token.start()] + "\n;"):
            statements.append((line, sql[start : token.start()]))
            start = None
    if start is not None:  # unfinished, which SQLite will say
        statements.append((line, sql[start:]))
    return tuple(statements), digest(tokens)


def _refuse_odd_spaces(path: str, sql: str) -> None:
    """SQLite takes any character beyond ASCII for a letter, so such a space would join two words into one name."""
    if sql.isascii():
        return
    for token in _SQL_TOKEN.finditer(sql):
        if not token[1] or token[1].endswith(("'", '"', "`", "]")):  # a comment, or something quoted
            continue
        if space := _ODD_SPACE.search(token[1].lstrip("\ufeff")):  # SQLite skips a BOM before a word
            name = f"U+{ord(space[0]):04X}, {unicodedata.name(space[0], 'a control character').lower()}"
            problem = (
                f"this line has an invisible character ({name}), which SQL takes for a letter. Type a plain space."
            )
            raise MigrationFailed(path, sql.count("\n", 0, token.start()) + 1, problem)


@functools.lru_cache(maxsize=512)
def parse_migration(number: int, path: str, sql: str) -> Migration:
    up = _up_migration(path, sql)
    _refuse_odd_spaces(path, up)
    statements, fingerprint = _split_script(up)
    whole_fingerprint = fingerprint if up == sql else _split_script(sql)[1]
    retired = not statements and _RETIRED in " ".join(sql.split())
    is_finished = not statements or apsw.complete(_up_migration(path, sql, joint="") + "\n")
    return Migration(number, path, statements, fingerprint, whole_fingerprint, retired, is_finished)


# Called before migrations run. It may return a function, which is called once they have committed.
BeforeMigration = Callable[[Schema, list[Migration]], Callable[[], None] | None]


def apply_migrations(db: Database, schema: Schema, before: BeforeMigration | None = None) -> None:
    """Applies every migration that the database lacks, or none. `before` hears of them first."""
    lacking = unapplied_migrations(db, schema)
    if not lacking:
        return
    after = before(schema, lacking) if before else None
    # With foreign keys on, rebuilding a table would cascade into its children.
    db.connection.config(apsw.SQLITE_DBCONFIG_ENABLE_FKEY, 0)
    try:
        with db.transaction():
            for migration in unapplied_migrations(db, schema):  # another process may have been first
                _apply_migration(db, migration)
    finally:
        db.connection.config(apsw.SQLITE_DBCONFIG_ENABLE_FKEY, 1)
    if after:
        after()


def applied_migrations(db: Database) -> dict[int, str]:
    """The fingerprint of each migration that a database has had, by its number."""
    return dict(db.run("SELECT number, fingerprint FROM _melee_migrations"))


def unapplied_migrations(db: Database, schema: Schema) -> list[Migration]:
    """The migrations that a database lacks. It raises if its history is not the start of the schema's."""
    if schema.folder is None:
        return []
    applied = applied_migrations(db)
    last_resort = f"or delete the data with `{schema.reset}`."
    gone = applied.keys() - {migration.number for migration in schema.migrations}
    if gone:
        number = min(gone)
        raise MigrationFailed(
            schema.folder,
            1,
            f"migration {number} was applied, and its file is gone or marked as a way down. Restore it. If new data "
            f"needs none of it, keep the old data with a file {number:03}_retired.sql that holds only `{_RETIRED}`, "
            f"{last_resort}",
            migration_version(schema, number, applied[number]),
        )
    retired = {applied.get(migration.number): migration.number for migration in schema.migrations if migration.retired}
    refuse_gaps(applied, schema)
    lacking = []
    for migration in schema.migrations:
        if migration.number in applied:
            fingerprints = migration.fingerprint, migration.whole_fingerprint
            if applied[migration.number] not in fingerprints and not migration.retired:
                ways_out = f"Restore it and put the change in a new migration, {last_resort}"
                cause = f"this file has changed since it was applied. {ways_out}"
                version = migration_version(schema, migration.number, applied[migration.number])
                raise migration.failure(1, cause, version)
        elif migration.statements:  # a file that is still empty must not count, or filling it in would be a change
            if migration.fingerprint in retired:
                cause = f"this SQL was applied as migration {retired[migration.fingerprint]}, and would run twice."
                raise migration.failure(1, f"{cause} Give it that number again, {last_resort}")
            lacking.append(migration)
    return lacking


def refuse_gaps(applied: Collection[int], schema: Schema) -> None:
    """Raises if a database has skipped a migration, and has had a later one."""
    latest = max(applied, default=-1)
    for migration in schema.migrations:
        if migration.statements and migration.number < latest and migration.number not in applied:
            cause = f"this file is numbered below migration {latest}, which was applied without it."
            ways_out = f"Renumber it above {latest}, or delete the data with `{schema.reset}`."
            raise MigrationFailed(migration.path, 1, f"{cause} {ways_out}")


def _advice_on_statement(sql: str, error: str) -> str:
    """What to do about a failed statement that is right for the tool that it came from."""
    if "reserved for internal use" in error:
        return ". SQLite makes its sqlite_ tables by itself, and a dump merely lists them. Remove this statement."
    code = "".join(token for token in _SQL_TOKEN.findall(sql) if not token.endswith(("'", '"', "`")))
    if placeholder := re.search(r"\$\{[^{}]{1,100}\}", code):
        return f". {placeholder[0]} is another tool's placeholder, which melee does not fill in. Write its value there."
    return ""


def _apply_migration(db: Database, migration: Migration) -> None:
    line = 1
    sql = ""
    try:
        for line, sql in migration.statements:  # noqa: B007 (the handler reads it)
            db.execute(sql, limit=0, guard="migration")
        if any("_melee_values" in sql.lower() for _, sql in migration.statements):
            refuse_unfit_values(db)
        for table, _, parent, _ in db.run("SELECT * FROM pragma_foreign_key_check LIMIT 1"):
            raise Error(f"it leaves rows of {table} whose foreign key matches nothing in {parent}")
    except Outage:
        raise
    except (apsw.Error, Error, ValueError) as error:
        offset = max(0, getattr(error, "error_offset", 0))  # in bytes. It is -1 if SQLite blames no one token
        line += sql.encode()[:offset].count(b"\n")
        raise migration.failure(line, f"{error}{_advice_on_statement(sql, str(error))}") from None
    db.write("INSERT INTO _melee_migrations VALUES (?, ?)", migration.number, migration.fingerprint)


def refuse_lost_parents(db: Database, migrations: Sequence[Migration]) -> None:
    """Foreign keys follow a table that is renamed. If it is then dropped, every write to its children fails."""
    for child, parent in db.run(
        """SELECT child.name, key."table" FROM sqlite_schema child, pragma_foreign_key_list(child.name) key
        WHERE child.type = 'table' AND key."table" COLLATE NOCASE NOT IN (SELECT name FROM sqlite_schema)"""
    ):
        renaming = re.compile(rf"\bRENAME\s+TO\W+{re.escape(parent)}(?!\w)", re.IGNORECASE)
        for migration in reversed(migrations):
            for line in [line for line, sql in migration.statements if renaming.search(sql)]:
                raise migration.failure(
                    line,
                    f"this makes a foreign key of {child} name {parent}, which is later dropped. To rebuild a table, "
                    "create the new one, copy the rows, drop the old one, and only then rename the new one.",
                )
