"""Answers questions across a class from the store. It loads an object only if older code made its stored projection."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import TypedDict

from .._base import Error, Json, Outage, explain_error, is_ctrl_c, seen_by_users
from .._storage import ListedObject, ProjectionQuery
from .._turns import ObjectSummary, QueryAnswer, SummaryPage, this_thread
from .loaded import Visit
from .steps import Steps


@seen_by_users
class Reloaded(Error):
    """The code changed during a rebuild, which must start again."""

    def __str__(self) -> str:
        return "The app was reloaded while its projections were being rebuilt. Try again."


# A projection that could not be rebuilt. Its key "class" is a keyword, which rules out the usual syntax.
RebuildFailure = TypedDict("RebuildFailure", {"class": str, "id": str, "cause": str})


class ReadModel:
    """Answers `list`, `count` and `read` for one class, and never from a projection of other code."""

    def __init__(self, steps: Steps, class_name: str) -> None:
        self._instances = steps.instances
        self._objects = steps.objects
        self._host = steps.objects.host
        self._store = steps.objects.store
        self._class_name = class_name
        self._built = self._host.program.class_named(class_name)

    def answer(
        self,
        id: str | None = None,
        count: bool = False,
        where: Mapping[str, Json] | None = None,
        order_by: str | None = None,
        limit: int | None = None,
        cursor: str | None = None,
    ) -> QueryAnswer:
        query = ProjectionQuery(self._class_name, self._built.index, where, order_by)
        if id is not None:
            return self._read(id)
        if query.fields:
            self._refuse_if_failed(self.freshen())
        if count:
            return query.count(self._store)
        self._objects.store_calls()
        rows, following = query.page(self._store, limit, cursor)
        shape = self._built.shape
        stale = [row.id for row in rows if row.shape != shape] if shape else None
        if stale:
            self.rebuild(stale)  # the order does not depend on projections, so only this page's are waited for
            rows, following = query.page(self._store, limit, cursor)
        return SummaryPage(rows=list(map(self._summary, rows)), cursor=following)

    def _summary(self, row: ListedObject) -> ObjectSummary:
        is_current = row.shape == self._built.shape
        status = row.status
        if self._store.damage and status == "ok" and f"{self._class_name}/{row.id}" in self._store.damage:
            status = "failing"
        return {
            "id": row.id,
            "created_at": row.created_at,
            "last_call_at": row.last_call_at,
            "timer_at": row.timer_at,
            "status": status,
            "projection": json.loads(row.projection) if row.projection and is_current else None,
        }

    def _read(self, id: str) -> Mapping[str, Json] | None:
        if self._built.projection is None:
            raise Error(
                f"{self._class_name} has no projection. Mark a method that returns a dict with @melee.projection."
            )
        name = f"{self._class_name}/{id}"
        stored = self._store.objects.projection(name)
        if stored and stored[1] != self._built.shape:
            self._refuse_if_failed(self.rebuild([id]))
            stored = self._store.objects.projection(name)
        return json.loads(stored[0]) if stored and stored[0] else None

    def freshen(self) -> list[RebuildFailure]:
        """Rebuilds every stale projection, and gives the failures."""
        if not self._built.shape:
            return []
        return self.rebuild(self._store.objects.ids_of_other_shape(self._class_name, self._built.shape))

    def _refuse_if_failed(self, failed: list[RebuildFailure]) -> None:
        if failed:
            raise Outage(
                "StaleProjection",
                f"The projection of {self._class_name}/{failed[0]['id']} could not be rebuilt. Mend the cause, "
                f"then run `melee reindex {self._class_name}`.\n{failed[0]['cause']}",
            )

    def rebuild(self, ids: Iterable[str], *, even_fresh: bool = False) -> list[RebuildFailure]:
        """Stores these objects' projections again, and gives the failures."""
        failed: list[RebuildFailure] = []
        for id in ids:
            if self._host.program.classes.get(self._class_name) is not self._built:
                raise Reloaded
            try:
                with Visit(self._objects, f"{self._class_name}/{id}") as obj:
                    if obj.number is None or not (even_fresh or obj.shape != self._built.shape):
                        continue
                    if self._built.projection:
                        self._instances.reproject(obj)
                    else:
                        self._objects.open_file(obj)  # there is nothing to store, but a wrong file is reported
            except BaseException as error:
                lease = this_thread.lease
                if is_ctrl_c(error) or self._host.closed or (lease and lease.cancellation):
                    raise
                failed.append({"class": self._class_name, "id": id, "cause": explain_error(error)})
        return failed
