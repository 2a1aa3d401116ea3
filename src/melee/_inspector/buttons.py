"""What the inspector's buttons do.

Each is a POST that goes through the operator and then redirects, so that reloading the next page does nothing twice.
"""

from __future__ import annotations

import json
import os
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from .._base import BadInput, BuildError, Error, checked_text, explain_error, parse_json
from .._operator import DataBrowser, InternalOperator, SuspensionFacts
from .._web import Fields, Response, local_path, plain_response, redirect
from .._worker import abridged
from .paging import PageView

_WHY_NOT_REVIVED = {
    "NotFound": "There is no such object",
    "NotSuspended": "It was no longer suspended, so nothing was done",
    "NotDiscarded": "It is now suspended on something else, so nothing was discarded",
    "StillSuspended": "That failed, and it is still suspended",
}


class _Outcome(NamedTuple):
    """What a button of an object's page did."""

    heading: str
    text: str = ""
    has_failed: bool = False
    form: Mapping[str, str] = {}  # what was posted


class Buttons:
    def __init__(self, operator: InternalOperator, data: DataBrowser) -> None:
        self._operator = operator
        self._data = data
        # What the latest buttons did, each under a token in the redirect. Any thread appends, so a reader copies it.
        self._outcomes: deque[tuple[str, _Outcome]] = deque(maxlen=20)

    def outcome(self, token: str, suspension: SuspensionFacts | None) -> _Outcome | None:
        """What a button did. A resume is shown as failed if the object has been suspended again since."""
        outcome = dict(self._outcomes.copy()).get(token)
        if outcome and outcome.heading == "Resumed" and suspension:
            heading = "It was tried, and the object is suspended again"
            return _Outcome(heading, suspension["cause"], has_failed=True, form=outcome.form)
        return outcome

    def travel(self, form: Fields[str]) -> Response:
        """Does what a button of the clock or the backups asks for, and goes back to the page that has the button."""
        try:
            if "advance" in form:
                self._operator.advance(form["advance"])
            elif "rewind" in form:
                self._operator.rewind()
            elif "backup" in form:
                self._operator.backup()
            elif form["restore"] in self._data.backups():
                self._operator.restore(self._data.backup_path(form["restore"]))
            else:
                raise BadInput(f"There is no backup named {form['restore']}.", 404)
        except Error as error:
            return plain_response(error.status, str(error))
        return redirect(local_path(form.get("back", ""), "/_melee"))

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
        token = os.urandom(4).hex()
        self._outcomes.append((token, outcome._replace(text=abridged(outcome.text, 10**6), form=dict(form))))
        return redirect(view.url("outcome", outcome=token))

    def _call(self, cls: str, id: str, form: Fields[str]) -> _Outcome:
        args = parse_json(f"[{form.get('args', '')}]", 'The list of arguments (text needs "quotes")')
        result = self._operator.call(cls, id, form["method"], args, create=False)
        return _Outcome(f"{form['method']} answered", json.dumps(result, indent=2, ensure_ascii=False))

    def _fire(self, cls: str, id: str, form: Fields[str]) -> _Outcome:
        fired = self._operator.fire_timer(cls, id, form.get("key"))
        if not fired["method"]:
            return _Outcome("Nothing was fired", "That timer is no longer set.", has_failed=True)
        if fired["cause"]:
            return _Outcome(f"{fired['method']} failed", fired["cause"], has_failed=True)
        return _Outcome(f"{fired['method']} has fired")

    def _revive(self, cls: str, id: str, form: Fields[str]) -> _Outcome:
        name = f"{cls}/{checked_text(id, 'An id')}"
        discard = form["action"] == "discard"
        since = parse_json(form["since"], "since") if discard else None
        result = self._operator.revive(name, discard=discard, since=since)
        if result["answer"] in _WHY_NOT_REVIVED:
            return _Outcome(_WHY_NOT_REVIVED[result["answer"]], result["cause"] or "", has_failed=True)
        return _Outcome(result["answer"], form.get("message", ""))
