"""What the inspector's buttons do.

Each is a POST that goes through the operator and then redirects, so that reloading the next page does nothing twice.
"""

from __future__ import annotations

import json
import os
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote

from .._base import BadInput, BuildError, Error, checked_text, explain_error, parse_json
from .._operator import DataBrowser, InternalOperator
from .._web import Fields, Response, local_path, plain_response, redirect
from .._worker import abridged, describe_on
from .pages import call_text, describe_backup, readable_json
from .paging import PageView

_WHY_NOT_REVIVED = {
    "NotFound": "There was no such object",
    "NotSuspended": "It was no longer suspended, so nothing was done",
    "NotDiscarded": "It was by then suspended on something else, so nothing was discarded",
    "StillSuspended": "That failed, and it stayed suspended",
}


# How the timer or message that had suspended an object ended when Resume tried it again, and whether that is a failure.
_RETRY_HEADINGS = {
    "Accepted": ("Resumed, and {} was applied", False),
    "Rejected": ("Resumed, but {} was rejected, and so was not applied", True),
    "Suspended": ("{} failed again and was not applied, so the object was suspended again", True),
    "Failing": ("Resumed, but {} failed and was left to be tried again", True),
}


class _Outcome(NamedTuple):
    """What a button did. It is worded once and in the past tense, so that it stays true whatever happens next."""

    heading: str
    text: str = ""
    has_failed: bool = False
    form: Mapping[str, str] = {}  # what was posted


# What the latest buttons did, each under a token in the redirect. Any thread appends, so a reader copies it.
Outcomes = deque[tuple[str, _Outcome]]


class Buttons:
    def __init__(self, operator: InternalOperator, data: DataBrowser, outcomes: Outcomes) -> None:
        self._operator = operator
        self._data = data
        self._outcomes = outcomes

    def outcome(self, token: str) -> _Outcome | None:
        return dict(self._outcomes.copy()).get(token)

    def _show(self, outcome: _Outcome, page: str) -> Response:
        """Keeps an outcome, and sends the browser to see it on one of the inspector's pages."""
        token = os.urandom(4).hex()
        self._outcomes.append((token, outcome._replace(text=abridged(outcome.text, 10**6))))
        address = page.partition("#")[0]
        return redirect(f"{address}{'&' if '?' in address else '?'}outcome={token}#outcome")

    def travel(self, form: Fields[str]) -> Response:
        """Does what a button of the clock or the backups asks for, and goes back to the page that has the button."""
        back = local_path(form.get("back", ""), "/_melee")
        outcome = None  # an advance shows in the clock, and a new backup in the list
        try:
            if "advance" in form:
                self._operator.advance(form["advance"])
            elif "rewind" in form:
                outcome = _restored("Rewound to the real time", **self._operator.rewind())
            elif "backup" in form:
                self._operator.backup()
            elif form["restore"] in self._data.backups():
                path = self._data.backup_path(form["restore"])
                outcome = _restored("Went back to a backup", **self._operator.restore(path))
            else:
                raise BadInput(f"There is no backup named {form['restore']}.", 404)
        except Error as error:
            return plain_response(error.status, str(error))
        return self._show(outcome, back) if outcome and back.startswith("/_melee") else redirect(back)

    def act(self, view: PageView, form: Fields[str], fault: BuildError | None) -> Response:
        """Does what a button of an object's page asks for, and goes back to that page, which shows the outcome."""
        action = form["action"]
        cls = view.get("class")
        id = view.get("id")
        needing_code = {"call": self._call, "fire": self._fire, "resume": self._revive, "discard": self._revive}
        try:
            if action == "destroy":
                self._operator.destroy(cls, id)
                outcome = _Outcome("Destroyed")
            elif action not in needing_code:
                raise BadInput(f"There is no action {action!r}.")
            elif fault:
                raise BuildError(fault.faults)
            else:
                outcome = needing_code[action](cls, id, form)
        except Error as error:
            outcome = _Outcome(f"{form.get('method', action)} failed", explain_error(error), has_failed=True)
        return self._show(outcome._replace(form=dict(form)), view.url("", outcome=None))

    def _call(self, cls: str, id: str, form: Fields[str]) -> _Outcome:
        args = parse_json(f"[{form.get('args', '')}]", 'The list of arguments (text needs "quotes")')
        result = self._operator.call(cls, id, form["method"], args, create=False)
        return _Outcome(f"{form['method']} answered", json.dumps(result, indent=2, ensure_ascii=False))

    def _fire(self, cls: str, id: str, form: Fields[str]) -> _Outcome:
        key = form.get("key")  # it is percent-encoded, since a browser changes the line ends in what it posts
        fired = self._operator.fire_timer(cls, id, key and unquote(key))
        if not fired["method"]:
            return _Outcome("Nothing was fired", "That timer was no longer set.", has_failed=True)
        if fired["cause"]:
            return _Outcome(f"{fired['method']} failed", fired["cause"], has_failed=True)
        return _Outcome(f"{fired['method']} has fired")

    def _revive(self, cls: str, id: str, form: Fields[str]) -> _Outcome:
        name = f"{cls}/{checked_text(id, 'An id')}"
        discard = form["action"] == "discard"
        since = parse_json(form["since"], "since") if discard else None
        result, on, job, reply = self._operator.revive(name, discard=discard, since=since)
        if result["answer"] in _WHY_NOT_REVIVED:
            return _Outcome(_WHY_NOT_REVIVED[result["answer"]], result["cause"] or "", has_failed=True)
        if job is None:
            if on and on["type"] == "Operation":
                return _Outcome(f"Resumed, and {describe_on(on)} was queued to run again")
            return _Outcome(result["answer"])
        call = call_text(job.method, abridged(job.args, 200))
        if reply is None:
            return _Outcome(f"Discarded {call}, which was not applied")
        heading, has_failed = _RETRY_HEADINGS[reply["status"]]
        text = readable_json(reply["reason"]) if "reason" in reply else reply.get("cause", "")
        return _Outcome(heading.format(call), text, has_failed)


def _restored(heading: str, *, restored: str | None, kept: str | None) -> _Outcome:
    name = os.path.basename(restored or "")
    lines = [f"The data was replaced by this backup: {describe_backup(name)}."]
    if kept:
        lines.append(f"What it replaced was kept as backups/{os.path.basename(kept)}.")
    return _Outcome(heading, "\n".join(lines))
