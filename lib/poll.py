"""A classroom poll. Its timer closes it, and its live route keeps every open browser current."""

from datetime import datetime
from typing import Any

from melee import Durable, Reject, now


class Poll(Durable):
    def setup(self) -> None:
        self.ask({"question": "Tabs or spaces?", "choices": "Tabs, Spaces, Whatever the formatter says"})

    def ask(self, params: dict[str, str]) -> None:
        choices = [choice.strip() for choice in params.get("choices", "").split(",") if choice.strip()]
        question, seconds = params.get("question"), params.get("seconds", "60")
        if not question or len(set(choices)) < 2 or not seconds.isdecimal() or len(seconds) > 4:
            raise Reject("A poll needs a question, two choices or more, and up to 9999 seconds.")
        self.storage.put("question", question)
        self.storage.put("votes", dict.fromkeys(choices, 0))
        closes_at = now() + int(seconds)
        self.storage.put("open_until", f"{datetime.fromtimestamp(closes_at):%H:%M:%S}")
        self.timer(at=closes_at)

    def vote(self, params: dict[str, str]) -> None:
        votes = self.storage.get("votes")
        if not self.storage.get("open_until"):  # an overdue timer fires first, so no late vote counts
            raise Reject("The poll has closed.")
        if params.get("choice") not in votes:
            raise Reject("That is not one of the choices.")
        votes[params["choice"]] += 1
        self.storage.put("votes", votes)

    def on_timer(self) -> None:
        self.storage.delete("open_until")

    def results(self) -> dict[str, Any]:
        return {key: self.storage.get(key) for key in ("question", "votes", "open_until")}
