"""Runs an operator's SQL on one object's database.

A query reads a snapshot and takes no turn. An edit is a step that runs none of the object's code, so it can mend an
object that is suspended or cannot be migrated.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator

import apsw

from .._base import BadInput, Error, Json, NotFound, Outage
from .._sqlite import Database, OnlyReads, is_vacuum, refuse_unfit_values
from .._storage import Store, Task, object_snapshot
from .._worker import Commit, Owner, Visit

_SQL_SECONDS = 30


def _shown(value: bytes | float | str | None) -> Json:
    """An SQL value as JSON."""
    if isinstance(value, bytes):
        return f"x'{value.hex()}'"
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def select_rows(db: Database, sql: str, limit: int | None, *, write: bool = False) -> list[dict[str, Json]]:
    rows = db.execute(sql, limit=limit, reader=None if write else "This SQL", guard="edit")
    return [{column: _shown(value) for column, value in row.items()} for row in rows]


def query_object(store: Store, name: str, sql: str, limit: int | None) -> list[dict[str, Json]]:
    with object_snapshot(store, name) as (_, db):
        if db is None:
            raise NotFound(f"There is no {name}.")
        with _operator_sql(db):
            return select_rows(db, sql, limit)


def edit_object(worker: Owner, name: str, sql: str, limit: int | None) -> list[dict[str, Json]]:
    with Visit(worker.objects, name) as obj:
        try:
            worker.steps.catch_up(obj)
        except Outage as outage:
            if outage.remote_class != "MigrationError":
                raise
        if obj.number is None:
            raise NotFound(f"There is no {name}.")
        db = worker.objects.open_file(obj).db
        obj.instance = None  # its caches would not show the edit
        db.forget_values()
        with _operator_sql(db), Commit(worker.objects, obj) as effects:
            if is_vacuum(sql):
                db.vacuum()
                return []
            db.begin()
            rows = select_rows(db, sql, limit, write=True)
            if db.wrote():
                refuse_unfit_values(db)
            if obj.wrote() and obj.shape:
                # A projection with no shape is rebuilt before it is next read.
                effects.update(projection=obj.projection, shape="")
                effects.tasks.append(Task("projections", obj.turn.class_name))
        return rows


@contextlib.contextmanager
def _operator_sql(db: Database) -> Iterator[None]:
    """Stops an operator's SQL that runs too long, and reports its errors as bad input."""
    deadline = time.monotonic() + _SQL_SECONDS
    db.connection.set_progress_handler(lambda: time.monotonic() > deadline, 100_000)
    try:
        yield
    except apsw.InterruptError:
        raise BadInput(f"The query ran for over {_SQL_SECONDS} seconds, and was stopped.") from None
    except OnlyReads as error:
        raise BadInput(f"{error}\nTo change the object, use `melee sql --write`.") from None
    except Outage:
        raise
    except (apsw.Error, Error, ValueError) as error:
        raise BadInput(str(error)) from None
    finally:
        with contextlib.suppress(apsw.ConnectionClosedError):
            db.connection.set_progress_handler(None)
