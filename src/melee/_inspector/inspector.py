"""Answers the inspector's requests.

What `melee dev` shows to this machine alone. Looking is a GET, whose address says all that it shows, and which takes
no turn and runs none of the app's code. Acting is a POST that goes through the operator and then redirects.
"""

from __future__ import annotations

import functools
import json
import os
from collections import deque
from typing import NamedTuple

import apsw

from .._base import (
    AnyDict,
    BadInput,
    BuildError,
    Error,
    Outage,
    checked_text,
    explain_error,
    parse_json,
    span_text,
    time_text,
)
from .._objects import CLIENT_HOOKS
from .._operator import Listing, Operator, job_facts, select_rows, suspension_facts, timer_facts
from .._sqlite import Database, sql_identifier
from .._storage import JobList, Message, ObjectQuery, Snapshot, object_snapshot
from .._web import (
    MORPH_SCRIPT,
    PAGE_HEADERS,
    Fields,
    Request,
    Response,
    add_script,
    local_path,
    plain_response,
    redirect,
    refuse_cross_origin,
)
from .._worker import Owner, Timeline, Visit, abridged, describe_on
from .lanes import Lanes
from .pages import (
    INSPECTOR_SCRIPT,
    call_text,
    describe_backup,
    duration_text,
    inspector_views,
    object_url,
    readable_json,
    relative_time,
)
from .paging import COUNTED_AHEAD, PagedList, PageView


class _Outcome(NamedTuple):
    """What a button of an object's page did."""

    heading: str
    text: str
    has_failed: bool
    form: dict[str, str]


class Inspector:
    """The pages under /_melee, and what their buttons do."""

    def __init__(self, worker: Owner) -> None:
        self.worker, self.operator = worker, Operator(lambda: worker)
        # What the latest buttons did, each under a token in the redirect. Any thread appends, so a reader copies it.
        self._outcomes: deque[tuple[str, _Outcome]] = deque(maxlen=20)

    def respond(self, request: Request, fault: BuildError | None) -> Response:
        refuse_cross_origin(request, even_safe="sql" in request.query)
        page, view = request.path.removeprefix("/_melee").strip("/"), PageView(request, self.worker.now())
        if request.method == "POST" and page in ("object", "time"):
            return self._travel(request.form) if page == "time" else self._act(view, request.form, fault)
        if view.get("paused") == "now":
            return redirect(view.url("", paused=f"{view.now:.6f}"))
        look = {"": self._overview, "steps": self._steps, "step": self._step, "object": self._object}.get(page)
        if look is None:
            return plain_response(404)
        facts: AnyDict = {**self._frame(view), "fault": fault, **look(view)}
        response = Response(inspector_views().render(page or "overview", facts), facts["status"], PAGE_HEADERS)
        add_script(response, MORPH_SCRIPT + INSPECTOR_SCRIPT)
        return response

    def _frame(self, view: PageView) -> AnyDict:
        """What every page is given."""
        worker = self.worker
        facts = {"view": view, "status": 200, "kept": Timeline.SIZE, "program": worker.program}
        facts |= {"time": time_text(view.now), "ahead": worker.clock.ahead, "can_advance": worker.driver.may_be_ahead}
        facts |= {"when": functools.partial(relative_time, view.until), "span": span_text, "time_text": time_text}
        facts |= {"number": "{:,}".format, "took": duration_text, "json": readable_json, "call_text": call_text}
        facts |= {"object_url": object_url, "describe_on": describe_on, "describe_backup": describe_backup}
        return facts | {"methods": self._methods}

    def _methods(self, class_name: str) -> dict[str, str]:
        built = self.worker.program.classes.get(class_name)
        methods = built.interface.public.values() if built else ()
        offered = [method for method in methods if method.name not in CLIENT_HOOKS]  # no form can give a client
        return {method.name: ", ".join(method.signature.parameters) for method in offered}

    # Looking

    def _overview(self, view: PageView) -> AnyDict:
        worker, program, steps = self.worker, self.worker.program, view.steps(self.worker.timeline)
        query = ObjectQuery(class_name=view.get("class") or None, search=view.get("q").strip(), for_browsing=True)
        objects = Listing(worker, query)
        troubled = Listing(worker, ObjectQuery("troubled"))
        lanes, titles = Lanes(worker, view, steps), {route: to[1].title for route, to in program.targets.items()}
        routes = [(route, titles.get(route) or getattr(route.handler, "__name__", "")) for route in program.app.routes]
        return {
            "title": "Inspector",
            "troubled": view.paged("troubled", lambda _: troubled.count(), troubled.rows, size=10),
            "lanes": view.paged("lanes", lambda _: len(lanes.names), lanes.rows, size=16),
            "steps": view.history(steps, 10),
            "objects": view.paged("objects", lambda _: objects.count(), objects.rows),
            "classes": view.slice("classes", list(self.operator._classes().items())),
            "routes": view.slice("routes", routes),
            "consumers": view.slice("consumers", self.operator.consumers()),
            "rewinds_to": worker.clock.ahead and worker.store.settings().get("rewind"),
            "backups": view.slice("backups", worker.backups.backup_folder.names()[::-1], size=10),
        }

    def _steps(self, view: PageView) -> AnyDict:
        return {"title": "Steps", "steps": view.history(view.steps(self.worker.timeline), 100)}

    def _step(self, view: PageView) -> AnyDict:
        steps, number = view.steps(self.worker.timeline), view.number("number")
        step = next((step for step in steps if step.number == number), None)
        if step is None:
            return {"title": f"Step {number}", "step": None, "status": 404}
        members = sorted((each for each in steps if each.chain == step.chain), key=lambda each: each.number)
        chain = view.slice("chain", members, size=40, start=members.index(step))
        parties = list(dict.fromkeys(party for each in chain.rows for party in (each.source, each.party)))
        return {"title": f"Step {number}", "step": step, "chain": chain, "parties": parties}

    def _object(self, view: PageView) -> AnyDict:
        worker, cls, id = self.worker, view.get("class"), checked_text(view.get("id"), "An id")
        name, rows = f"{cls}/{id}", self.operator.objects(cls, id)
        failing = self.operator.objects(cls, id, only="failing")
        steps = [step for step in view.steps(worker.timeline) if step.name == name]
        facts: AnyDict = {"title": name, "row": rows[0] if rows else None, "failure": failing and failing[0]["cause"]}
        facts |= {"path": worker.folder.object_path(name), "steps": view.history(steps, 10)}
        number = worker.store.objects.row(name).number or 0
        facts |= {"clients": view.slice("clients", list(worker.objects.rooms.members(number).values()))}
        facts |= self._suspension(name) | {"stored": None, "damage": None, "query": None}
        try:
            with object_snapshot(worker.store, name) as (snapshot, db):
                if db:
                    facts["stored"] = self._state(view, db) | self._jobs(view, snapshot, name)
        except (Outage, apsw.Error) as error:
            facts["damage"] = str(error)
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            facts["damage"] = f"A stored text is malformed: {error}"
        if facts["stored"] and view.get("sql"):
            facts["query"] = self._query(view, cls, id)
        outcome = facts["outcome"] = self._outcome(view, facts["suspension"])
        return facts | {"status": 200 if rows or outcome or facts["damage"] else 404}

    def _suspension(self, name: str) -> AnyDict:
        """An object's suspension, and as `fatal` the text of the message that Discard would drop."""
        with self.worker.store.snapshot() as snapshot:
            text = snapshot.objects.row(name).suspension
            if text is None:
                return {"suspension": None, "fatal": None}
            job = snapshot.jobs.suspended_on(name)
            is_inbound = isinstance(job, Message) and job.is_inbound
            fatal = call_text(job.method, abridged(job.args, 200)) if job and is_inbound else None
            return {"suspension": suspension_facts(snapshot, name, text), "fatal": fatal}

    @staticmethod
    def _state(view: PageView, db: Database) -> AnyDict:
        values = view.selection("values", db.run, "SELECT key, value FROM _melee_values", "ORDER BY key")
        values = values._replace(rows=[(key, readable_json(json.loads(value))) for key, value in values.rows])
        run = functools.partial(select_rows, db, limit=None)
        tables = {
            table: view.selection(f"table{place}", run, f"SELECT * FROM {sql_identifier(table)}")
            for place, table in enumerate(db.user_schema("table"))
        }
        return {"values": values, "tables": tables}

    @staticmethod
    def _jobs(view: PageView, snapshot: Snapshot, name: str) -> dict[str, PagedList]:
        def page_of(id: str, which: JobList) -> PagedList:
            count = functools.partial(snapshot.jobs.count_listed, name, which)
            page = view.paged(id, count, functools.partial(snapshot.jobs.listed, name, which), ahead=COUNTED_AHEAD)
            return page._replace(
                rows=[timer_facts(job) if id == "timers" else job_facts(job, name) for job in page.rows]
            )

        lists: dict[str, JobList] = {
            "timers": "timers",
            "delayed": "delayed",
            "mailbox": "arrived",
            "started": "started",
        }
        return {id: page_of(id, which) for id, which in lists.items()}

    def _query(self, view: PageView, cls: str, id: str) -> PagedList | str:
        """The rows of the operator's SQL, or else why it failed."""
        size, ahead = 100, 1000
        try:
            rows = self.operator.sql(cls, id, view.get("sql"), limit=(view.number("rows") + 1) * size + ahead + 1)
        except Error as error:
            return str(error)
        return view.slice("rows", rows, size=size, ahead=ahead)

    def _outcome(self, view: PageView, suspension: AnyDict | None) -> _Outcome | None:
        """What the last button did. A resume is shown as failed if the object has been suspended again since."""
        outcome = dict(self._outcomes.copy()).get(view.get("outcome"))
        if outcome and outcome.heading == "Resumed" and suspension:
            return _Outcome("It was tried, and the object is suspended again", suspension["cause"], True, outcome.form)
        return outcome

    # Acting

    def _travel(self, form: Fields[str]) -> Response:
        """Does what a button of the clock or the backups asks for, and goes back to the page that has it."""
        operator, backup_folder = self.operator, self.worker.backups.backup_folder
        try:
            if "advance" in form:
                operator.advance(form["advance"])
            elif "rewind" in form:
                operator.rewind()
            elif "backup" in form:
                operator.backup()
            elif form["restore"] in backup_folder.names():
                operator.restore(backup_folder / form["restore"])
            else:
                raise BadInput(f"There is no backup named {form['restore']}.", 404)
        except Error as error:
            return plain_response(error.status, str(error))
        return redirect(local_path(form.get("back", ""), "/_melee"))

    def _act(self, view: PageView, form: Fields[str], fault: BuildError | None) -> Response:
        action, cls, id = form["action"], view.get("class"), view.get("id")
        actions = {"call": self._call, "fire": self._fire, "resume": self._revive, "discard": self._revive}
        try:
            if action == "destroy":
                self.operator.destroy(cls, id)
                heading, text, has_failed = "Destroyed", "", False
            elif action not in actions:
                raise BadInput(f"There is no action {action!r}.")
            elif fault:
                raise BuildError(fault.faults)
            else:
                heading, text, has_failed = actions[action](cls, id, form)
        except Error as error:
            heading, text, has_failed = f"{form.get('method', action)} failed", explain_error(error), True
        token, text = os.urandom(4).hex(), abridged(text, 10**6)
        self._outcomes.append((token, _Outcome(heading, text, has_failed, dict(form))))
        return redirect(view.url("outcome", outcome=token))

    def _call(self, cls: str, id: str, form: Fields[str]) -> tuple[str, str, bool]:
        args = parse_json(f"[{form.get('args', '')}]", 'The list of arguments (text needs "quotes")')
        result = self.operator.call(cls, id, form["method"], args, create=False)
        return f"{form['method']} answered", json.dumps(result, indent=2, ensure_ascii=False), False

    def _fire(self, cls: str, id: str, form: Fields[str]) -> tuple[str, str, bool]:
        fired = self.operator._fire_timer(cls, id, form.get("key"))
        if not fired["method"]:
            return "Nothing was fired", "That timer is no longer set.", True
        if fired["cause"]:
            return f"{fired['method']} failed", fired["cause"], True
        return f"{fired['method']} has fired", "", False

    def _revive(self, cls: str, id: str, form: Fields[str]) -> tuple[str, str, bool]:
        name, answer = f"{cls}/{checked_text(id, 'An id')}", "Resumed" if form["action"] == "resume" else "Discarded"
        since = parse_json(form["since"], "since") if answer == "Discarded" else None
        result = self.operator._revive(name, answer, since)
        if result["answer"] != answer:
            return _WHY_NOT_REVIVED[result["answer"]], result["cause"] or "", True
        with Visit(self.worker.objects, name) as obj:  # its waiting work runs now, so the next page shows the result
            self.worker.steps.catch_up(obj)
        return answer, form.get("message", ""), False


_WHY_NOT_REVIVED = {
    "NotFound": "There is no such object",
    "NotSuspended": "It was no longer suspended, so nothing was done",
    "NotDiscarded": "It is now suspended on something else, so nothing was discarded",
    "StillSuspended": "That failed, and it is still suspended",
}
