"""A classroom poll. Its timer closes it, and its live route keeps every open browser current."""

import secrets
from datetime import datetime
from typing import Any

from melee import Durable, Reject, now, stored


class Poll(Durable):
    host: str | None = stored(None)  # the visitor who runs it
    key: str | None = stored(None)  # of the invitation that is open
    number: int = stored(0)  # of the question
    question: str = stored("")
    votes: dict[str, int] = stored({})
    open_until: str | None = stored(None)

    def setup(self) -> None:
        self.ask({"question": "Tabs or spaces?", "choices": "Tabs\nSpaces\nWhatever the formatter says"})

    def enter(self, params: dict[str, str]) -> None:
        """The first visitor runs the poll, until another comes with a link from `invite`."""
        invited = self.key and secrets.compare_digest(self.key.encode(), params.get("key", "").encode())
        if params["visitor"] and (invited or not self.host):
            self.host = params["visitor"]
            del self.key
            self.log.info("a browser now runs the poll. For a link that takes over: melee call Poll class invite")

    def invite(self) -> str:
        """No route leads here. It is for whoever has the terminal: melee call Poll class invite"""
        self.key = secrets.token_urlsafe(9)
        return f"/poll?key={self.key}"

    def ask(self, params: dict[str, str]) -> None:
        if "visitor" in params and params["visitor"] != self.host:  # a request always has a visitor
            raise Reject("Only whoever runs the poll can ask a question.")
        choices = [choice.strip() for choice in params.get("choices", "").splitlines() if choice.strip()]
        question, seconds = params.get("question", "").strip(), params.get("seconds", "60")
        if not question or len(set(choices)) < 2 or not seconds.isdecimal() or len(seconds) > 4:
            raise Reject("A poll needs a question, two choices or more on a line each, and up to 9999 seconds.")
        self.number += 1
        self.question = question
        self.votes = dict.fromkeys(choices, 0)
        self.storage.run("DELETE FROM ballots")
        closes_at = now() + int(seconds)
        self.open_until = f"{datetime.fromtimestamp(closes_at):%H:%M:%S}"
        self.timer(at=closes_at)

    def vote(self, params: dict[str, str]) -> None:
        number = str(self.number)
        visitor, choice = params.get("visitor", "terminal"), params.get("choice", "")
        if not visitor:
            raise Reject("Your vote was not counted: voting needs cookies.")
        if params.get("number", number) != number:
            raise Reject("Your vote was not counted: it was for an earlier question.")
        if not self.open_until:  # an overdue timer fires first, so no late vote counts
            raise Reject("Your vote was not counted: the poll had closed.")
        if choice not in self.votes:
            raise Reject("Your vote was not counted: that is not one of the choices.")
        if earlier := self._choice_of(visitor):
            self.votes[earlier] -= 1
        self.votes[choice] += 1
        self.storage.run("REPLACE INTO ballots VALUES (?, ?)", visitor, choice)

    def _choice_of(self, visitor: str) -> str | None:
        ballot = self.storage.first("SELECT choice FROM ballots WHERE visitor = ?", visitor)
        return ballot["choice"] if ballot else None

    def on_timer(self) -> None:
        del self.open_until

    def results(self, params: dict[str, str] | None = None) -> dict[str, Any]:
        visitor = (params or {}).get("visitor", "")
        return {
            "question": self.question,
            "votes": self.votes,
            "open_until": self.open_until,
            "seconds_left": next((timer["at"] - now() for timer in self.timers()), 0),
            "number": self.number,
            "mine": self._choice_of(visitor),
            "is_host": self.host in (visitor, None),  # if nobody is yet, this visitor is about to be
        }
