"""Answers the inspector's requests, and gathers what each of its pages shows.

`melee dev` shows the inspector to this machine alone. Looking is a GET, whose address says all that it shows, and which
takes no turn and runs none of the app's code. Acting is a POST, which goes to `Buttons`.
"""

from __future__ import annotations

import functools
import json
from typing import Literal, NamedTuple

import apsw

from .._base import BuildError, Error, Json, Outage, checked_text, printable, span_text, time_text
from .._operator import DataBrowser, InternalOperator, JobFacts, StoredObject
from .._web import (
    MORPH_SCRIPT,
    PAGE_HEADERS,
    Request,
    Response,
    add_script,
    plain_response,
    redirect,
    refuse_cross_origin,
)
from .._worker import Owner, Timeline, abridged, describe_on
from .buttons import Buttons, Outcomes
from .lanes import Lanes
from .pages import (
    INSPECTOR_SCRIPT,
    call_text,
    describe_backup,
    duration_text,
    exact_time,
    inspector_views,
    object_url,
    readable_json,
    relative_time,
)
from .paging import PagedList, PageView

_COUNTED_AHEAD = 200_000  # the rows past a page at which counting stops, since a table may be vast
_QUERY_PAGE_SIZE = 100
_QUERY_ROWS_AHEAD = 1000  # the rows past a page that the SQL form fetches, in order to count them


class _InspectorPage(NamedTuple):
    values: dict[str, object]  # for its template
    status: int = 200


class Inspector:
    """The pages under /_melee."""

    def __init__(self, worker: Owner, earlier: Inspector | None = None) -> None:
        """`earlier` is the inspector of the worker that a restore has replaced."""
        self._worker = worker
        self._operator = InternalOperator(lambda: worker)
        self._data = DataBrowser(worker)
        # The outcome of a restore is added by the earlier inspector's buttons, after this one has been made.
        self.outcomes: Outcomes = earlier.outcomes if earlier else Outcomes(maxlen=50)
        self._buttons = Buttons(self._operator, self._data, self.outcomes)
        self._restored_at = worker.now() if earlier else None

    def respond(self, request: Request, fault: BuildError | None) -> Response:
        refuse_cross_origin(request, even_safe="sql" in request.query)
        name = request.path.removeprefix("/_melee").strip("/")
        view = PageView(request, self._worker)
        if request.method == "POST" and name == "time":
            return self._buttons.travel(request.form)
        if request.method == "POST" and name == "object":
            return self._buttons.act(view, request.form, fault)
        if view.get("paused") == "now":
            return redirect(view.url("", paused=view.pause))
        look = {"": self._overview, "steps": self._steps, "step": self._step, "object": self._object}.get(name)
        if look is None:
            return plain_response(404)
        page = look(view)
        frame = self._frame(view, fault)  # it reads the clock last, so that nothing on the page seems yet to happen
        response = Response(
            inspector_views().render(name or "overview", frame | page.values), page.status, PAGE_HEADERS
        )
        add_script(response, MORPH_SCRIPT + INSPECTOR_SCRIPT)
        return response

    def _frame(self, view: PageView, fault: BuildError | None) -> dict[str, object]:
        """What every template is given."""
        worker = self._worker
        now = worker.now()
        return {
            "view": view,
            "fault": fault,
            "kept": Timeline.SIZE,
            "program": worker.program,
            "time": time_text(now),
            "outcome": self._buttons.outcome(view.get("outcome")),
            "restored_at": self._restored_at,
            "ahead": worker.clock.ahead,
            "can_advance": worker.driver.may_be_ahead,
            # The functions that the templates call
            "when": functools.partial(relative_time, now),
            "span": span_text,
            "exact": exact_time,
            "number": "{:,}".format,
            "took": duration_text,
            "json": readable_json,
            "printable": printable,
            "call_text": call_text,
            "object_url": object_url,
            "describe_on": describe_on,
            "describe_backup": describe_backup,
            "methods": self._methods,
            "is_suspended": self._data.is_suspended,
        }

    def _methods(self, class_name: str) -> dict[str, str]:
        """The methods that a form can call, each with its parameters."""
        built = self._worker.program.classes.get(class_name)
        methods = built.interface.public.values() if built else ()
        offered = [method for method in methods if not method.has_client_hooks_name]  # no form can give a client
        return {method.name: ", ".join(method.signature.parameters) for method in offered}

    def _overview(self, view: PageView) -> _InspectorPage:
        program = self._worker.program
        steps = view.steps()
        text = view.get("q").strip()
        found = self._data.search(view.get("class") or None, text)
        objects = view.paged("objects", lambda _: found.count(), found.rows)
        may_be_elsewhere = text and view.get("class") and not objects.rows
        troubled = self._data.troubled()
        consumers, troubles = self._data.health()
        lanes = Lanes(self._worker, view, steps)
        titles = {route: target.method.title for route, target in program.targets.items()}
        routes = [(route, titles.get(route) or getattr(route.handler, "__name__", "")) for route in program.app.routes]
        values: dict[str, object] = {
            "title": "Inspector",
            "troubled": view.paged("troubled", lambda _: troubled.count(), troubled.rows, size=10),
            "lanes": view.paged("lanes", lambda _: len(lanes.names), lanes.rows, size=16),
            "steps": view.history(steps, 10),
            "troubles": troubles,
            "objects": objects,
            "in_other_classes": self._data.search(None, text).count() if may_be_elsewhere else 0,
            "classes": view.slice("classes", list(self._operator.classes().items())),
            "routes": view.slice("routes", routes),
            "consumers": view.slice("consumers", consumers),
            "rewinds_to": self._data.rewinds_to(),
            "backups": view.slice("backups", self._data.backups(), size=10),
        }
        return _InspectorPage(values)

    def _steps(self, view: PageView) -> _InspectorPage:
        return _InspectorPage({"title": "Steps", "steps": view.history(view.steps(), 100)})

    def _step(self, view: PageView) -> _InspectorPage:
        is_of_this_run = view.get("run") in ("", view.run)
        steps = view.steps() if is_of_this_run else []
        number = view.number("number")
        step = next((step for step in steps if step.number == number), None)
        if step is None:
            return _InspectorPage({"title": f"Step {number}", "step": None, "is_of_this_run": is_of_this_run}, 404)
        members = sorted((each for each in steps if each.chain == step.chain), key=lambda each: each.number)
        chain = view.slice("chain", members, size=40, start=members.index(step))
        parties = list(dict.fromkeys(party for each in chain.rows for party in (each.source, each.party)))
        return _InspectorPage({"title": f"Step {number}", "step": step, "chain": chain, "parties": parties})

    def _object(self, view: PageView) -> _InspectorPage:
        cls = view.get("class")
        id = checked_text(view.get("id"), "An id")
        name = f"{cls}/{id}"
        rows = self._operator.objects(cls, id)
        failing = self._operator.objects(cls, id, only="failing")
        steps = [step for step in view.steps() if step.name == name]
        clients = self._data.clients(name)
        suspended = self._data.suspended(name)
        fatal = suspended.discardable if suspended else None
        contents = None
        damage = self._data.damage(name)
        try:
            with self._data.stored(name) as stored:
                if stored:
                    contents = _page_contents(view, stored)
        except (Outage, apsw.Error) as error:
            damage = str(error)
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            damage = f"A stored text is malformed: {error}"
        query = self._query(view, cls, id) if contents and view.get("sql") else None
        outcome = self._buttons.outcome(view.get("outcome"))
        values: dict[str, object] = {
            "title": name,
            "row": rows[0] if rows else None,
            "failure": failing[0]["cause"] if failing else None,
            "path": self._data.object_path(name),
            "steps": view.history(steps, 10),
            "clients": view.slice("clients", clients),
            "suspension": suspended.facts if suspended else None,
            "fatal": call_text(fatal.method, abridged(fatal.args, 200)) if fatal else None,
            "stored": contents,
            "damage": damage,
            "query": query,
        }
        return _InspectorPage(values, 200 if rows or outcome or damage else 404)

    def _query(self, view: PageView, cls: str, id: str) -> PagedList[dict[str, Json]] | str:
        """The rows of the operator's SQL, or else why it failed."""
        limit = (view.number("rows") + 1) * _QUERY_PAGE_SIZE + _QUERY_ROWS_AHEAD + 1
        try:
            rows = self._operator.sql(cls, id, view.get("sql"), limit=limit)
        except Error as error:
            return str(error)
        return view.slice("rows", rows, size=_QUERY_PAGE_SIZE, ahead=_QUERY_ROWS_AHEAD)


def _page_contents(view: PageView, stored: StoredObject) -> dict[str, object]:
    """A page of each of an object's lists."""
    paged = functools.partial(view.paged, ahead=_COUNTED_AHEAD)

    def values(limit: int, offset: int) -> list[tuple[str, str]]:
        return [(key, readable_json(value)) for key, value in stored.values(limit, offset)]

    def table(id: str, name: str) -> PagedList[dict[str, Json]]:
        return paged(id, functools.partial(stored.count_rows, name), functools.partial(stored.rows, name))

    def jobs(id: str, which: Literal["delayed", "arrived", "started"]) -> PagedList[JobFacts]:
        return paged(id, functools.partial(stored.count_jobs, which), functools.partial(stored.jobs, which))

    return {
        "values": paged("values", stored.count_values, values),
        "tables": {name: table(f"table{place}", name) for place, name in enumerate(stored.tables())},
        "timers": paged("timers", functools.partial(stored.count_jobs, "timers"), stored.timers),
        "delayed": jobs("delayed", "delayed"),
        "mailbox": jobs("mailbox", "arrived"),
        "started": jobs("started", "started"),
    }
