"""Every question about the objects' rows, as `store.objects`, and the statements that rename and delete objects."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from .._base import dumps
from .job_table import FAILING_TIMERS, FIRST_DUE
from .jobs import AT_ONCE
from .schema import StoreAccess, names_in, sql_class_of, sql_tail

STATUS = f"""CASE WHEN suspension NOT NULL THEN 'suspended'
    WHEN EXISTS (SELECT 1 FROM {FAILING_TIMERS} AND object = name) THEN 'failing'
    ELSE 'ok' END"""
# The join is a LEFT JOIN because a stuck message, or a file, may be for an object that has yet to be made.
TROUBLED = f"""SELECT name, {sql_class_of("name")} AS class,
        {sql_tail("name", "substr(name, 1, instr(name, '/'))")} AS id, number, created_at, last_call_at, suspension,
        coalesce(suspension ->> 'cause', (SELECT cause FROM jobs WHERE object = name AND cause NOT NULL)) AS cause
    FROM (SELECT name FROM objects INDEXED BY objects_suspended WHERE suspension NOT NULL
        UNION SELECT object FROM jobs INDEXED BY jobs_failing WHERE cause NOT NULL
        UNION SELECT value FROM json_each(:damaged)) LEFT JOIN objects USING (name)"""


class ObjectRow(NamedTuple):
    """What a loaded object keeps of its row."""

    number: int | None  # None if there is no such object
    suspension: str | None  # as JSON
    projection: str | None  # as JSON
    shape: str  # a fingerprint of the code that made the projection
    due: float | None  # of the first job in its own queue


def forget_objects(objects: str, jobs: str) -> list[str]:
    """The statements that delete some objects, given as conditions. What others have sent them stays."""
    return [
        f"UPDATE moves SET target = NULL WHERE target IN (SELECT file_of(name) FROM objects WHERE {objects})",
        f"INSERT OR IGNORE INTO moves SELECT file_of(name), NULL FROM objects WHERE {objects}",
        f"UPDATE layers SET object = NULL WHERE object IN (SELECT number FROM objects WHERE {objects})",
        f"DELETE FROM objects WHERE {objects}",
        f"UPDATE jobs SET queue = 'inbox', due = {AT_ONCE} WHERE {jobs} AND queue = 'own' AND sender <> object",
        f"DELETE FROM jobs WHERE {jobs} AND receiver IS NULL AND (sender <> object) IS NOT TRUE",
    ]


class ObjectTable:
    def __init__(self, store: StoreAccess) -> None:
        self._store = store

    def row(self, name: str) -> ObjectRow:
        sql = f"""SELECT number, suspension, projection, coalesce(shape, ''), ({FIRST_DUE})
            FROM (SELECT 1) LEFT JOIN objects ON name = ?1"""
        return ObjectRow._make(self._store.run(sql, name)[0])

    def name_of(self, number: int) -> str | None:
        rows = self._store.run("SELECT name FROM objects WHERE number = ?", number)
        return rows[0][0] if rows else None

    def projection(self, name: str) -> tuple[str | None, str] | None:
        """An object's stored projection and its shape, or None if there is no such object."""
        return next(iter(self._store.run("SELECT projection, shape FROM objects WHERE name = ?", name)), None)

    def names(self) -> list[str]:
        return [name for (name,) in self._store.scan("SELECT name FROM objects ORDER BY name")]

    def count(self) -> int:
        return int(self._store.scan("SELECT count(*) FROM objects")[0][0])

    def counts_by_class(self) -> dict[str, int]:
        return dict(self._store.scan("SELECT class, count(*) FROM objects GROUP BY class"))

    def ids(self, class_name: str, part: int, parts: int) -> list[str]:
        """One of several equal shares of a class's ids."""
        sql = "SELECT id FROM objects WHERE class = ? AND number % ? = ?"
        return [id for (id,) in self._store.scan(sql, class_name, parts, part)]

    def ids_of_other_shape(self, class_name: str, shape: str) -> list[str]:
        """The ids of a class's objects whose projections other code has made, the oldest first."""
        mine = f"class = '{class_name}'"
        ids = f"SELECT number, id FROM objects {self._store.indexed_by('shape', mine)} WHERE {mine}"
        return [id for _, id in sorted(self._store.scan(f"{ids} AND shape < ?1 UNION ALL {ids} AND shape > ?1", shape))]

    def last_used(self, class_name: str) -> str | None:
        """The name of the object of a class that was called or made last."""
        sql = "SELECT name FROM objects WHERE class = ? ORDER BY coalesce(last_call_at, created_at) DESC LIMIT 1"
        rows = self._store.scan(sql, class_name)
        return rows[0][0] if rows else None

    def suspensions(self, class_name: str | None) -> list[tuple[str, str]]:
        """The suspended objects of a class, or of all, each with its suspension as JSON."""
        sql = "SELECT name, suspension FROM objects WHERE suspension NOT NULL AND +class = coalesce(?, class)"
        return self._store.scan(sql, class_name)

    def troubled(self, damaged: Iterable[str]) -> list[tuple[str, str]]:
        """The name and the status of each object that is in trouble, including those whose files are `damaged`."""
        return self._store.scan(f"SELECT name, {STATUS} FROM ({TROUBLED})", dumps(list(damaged)))

    def gone(self, numbers: list[int]) -> list[int]:
        """Those of some numbers that no object has."""
        sql = "SELECT value FROM json_each(?) WHERE value NOT IN (SELECT number FROM objects)"
        return [number for (number,) in self._store.run(sql, dumps(numbers))]

    def clashes(self, old_class: str, new_class: str) -> list[str]:
        """The objects of one class whose ids the other has too."""
        sql = "SELECT old.name FROM objects AS old JOIN objects ON objects.name = ?2 || old.id WHERE old.class = ?1"
        return [name for (name,) in self._store.run(sql, old_class, f"{new_class}/")]

    def note_calls(self, times: dict[str, float]) -> None:
        """Stores when some objects were last called. No answer waits for that to be on disk."""
        sql = "UPDATE objects SET last_call_at = value FROM json_each(?) WHERE name = key"
        self._store.change(sql, dumps(times), awaited=False)

    def rename_class(self, old: str, new: str, clashes: list[str]) -> None:
        """An object that clashes keeps its name, and loses only the messages from others."""
        self._store.write(functools.partial(_rename_class, self._store, old, new, clashes))

    def reset(self, class_name: str | None, files: list[str]) -> int:
        """Deletes a class's objects or all, and gives their number. `files` may have some that the store lacks."""
        return self._store.write(functools.partial(_reset_class, self._store, class_name, files))


def _rename_class(store: StoreAccess, old: str, new: str, clashes: list[str]) -> None:
    columns = "name", "object", "sender"
    to = {column: f"?3 || {sql_tail(column, '?4')}" for column in columns}
    goes = {each: f"{each} BETWEEN ?1 AND ?2 AND {each} NOT IN (SELECT value FROM json_each(?5))" for each in columns}
    files = f"(SELECT file_of(name) AS old, file_of({to['name']}) AS new FROM objects WHERE {goes['name']})"
    for sql in (
        f"INSERT OR IGNORE INTO moves SELECT * FROM {files} WHERE NOT EXISTS (SELECT 1 FROM moves WHERE target = old)",
        f"UPDATE moves SET target = new FROM {files} WHERE target = old",
        f"UPDATE objects SET name = {to['name']}, class = ?3 WHERE {goes['name']}",
        f"UPDATE OR IGNORE receipts SET object = {to['object']} WHERE {goes['object']}",
        f"UPDATE jobs SET sender = {to['sender']} WHERE {goes['sender']} AND sender <> object",
        f"UPDATE jobs SET sender = {to['sender']} WHERE {goes['object']} AND sender = object",
        f"UPDATE jobs SET object = {to['object']} WHERE {goes['object']}",
    ):
        store.run(sql, *names_in(old), new, old, dumps(clashes))
    sql = f"UPDATE jobs SET object = {to['object']} WHERE object BETWEEN ?1 AND ?2 AND queue = 'inbox'"
    store.run(f"{sql} AND sender NOT NULL", *names_in(old), new, old)
    store.run("DELETE FROM moves WHERE path = target")


def _reset_class(store: StoreAccess, class_name: str | None, files: list[str]) -> int:
    bounds = names_in(class_name)
    [(count,)] = store.run("SELECT count(*) FROM objects WHERE name BETWEEN ? AND ?", *bounds)
    for sql in (
        *forget_objects("name BETWEEN ?1 AND ?2", "object BETWEEN ?1 AND ?2"),
        "DELETE FROM jobs WHERE sender BETWEEN ?1 AND ?2 AND sender <> object",
        "DELETE FROM jobs WHERE object BETWEEN ?1 AND ?2 AND receiver NOT NULL",
        "DELETE FROM receipts WHERE object BETWEEN ?1 AND ?2",
    ):
        store.run(sql, *bounds)
    for path in files:
        store.run("INSERT OR IGNORE INTO moves VALUES (?, NULL)", path)
    if class_name is None:
        store.run("DELETE FROM log; DROP TABLE IF EXISTS settings")
    return int(count)
