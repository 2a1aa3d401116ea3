"""A household's display. Its timer refreshes the feeds, whether or not anyone is looking."""

import secrets
from datetime import datetime, timedelta
from typing import Any

from lib.download import SCHEMES
from lib.feeds import fetch_feed
from melee import Durable, Reject, now

PERIOD = 60  # seconds from one refresh to the next


class Household(Durable):
    def setup(self) -> None:
        self.storage.put("token", secrets.token_urlsafe(9))
        self.storage.run("INSERT INTO feeds (name) VALUES ('Sample')")
        self.timer(after=0)

    def on_timer(self) -> None:
        self.refresh()
        self.timer(at=(now() // PERIOD + 1) * PERIOD)  # on the minute, so the display's clock turns with it

    # The network is slow, so each fetch is an operation, and the household answers meanwhile.

    def refresh(self) -> None:
        for feed in self.storage.query("SELECT id, url FROM feeds"):
            if (key := f"feed {feed['id']}") not in self.outbox.pending():
                self.outbox.start(key, fetch_feed, feed, then=self._fetched, failed=self._failed)

    def _fetched(self, events: list[list[str]], feed: dict[str, Any]) -> None:
        if not self.storage.run("UPDATE feeds SET fetched_at = ?, error = NULL WHERE id = ?", now(), feed["id"]):
            return  # it was removed meanwhile
        self.storage.run("DELETE FROM events WHERE feed = ?", feed["id"])
        for day, time, title, *end in events:
            until = end[0] if end else time or "24:00"  # with no end, it is over once it has begun, or with its day
            self.storage.run("INSERT INTO events VALUES (?, ?, ?, ?, ?)", feed["id"], day, time, title, until)

    def _failed(self, error: str, feed: dict[str, Any]) -> None:
        self.storage.run("UPDATE feeds SET error = ? WHERE id = ?", error.removeprefix("Reject: "), feed["id"])

    # What it knows.

    def token(self) -> str:
        return str(self.storage.get("token"))

    def events_for(self, day: str) -> list[dict[str, Any]]:
        """An event that lasts all day, or began on an earlier one, has an empty time, and so comes first."""
        return self.storage.query("SELECT feed, time, until, title FROM events WHERE day = ? ORDER BY time, feed", day)

    def stale(self) -> bool:
        """Whether some feed's events are more than an hour old."""
        return self.storage.first("SELECT 1 FROM feeds WHERE fetched_at < ?", now() - 3600) is not None

    # Its page, and the forms on it.

    def display(self) -> dict[str, Any]:
        moment = datetime.fromtimestamp(now())
        days = [moment.date() + timedelta(days=ahead) for ahead in range(4)]
        return {
            "token": self.token(),
            "clock": f"{moment:%H:%M}",
            "date": f"{moment:%A} {moment.day} {moment:%B}",
            "days": [{"name": f"{day:%A}", "events": self.events_for(day.isoformat())} for day in days],
            "feeds": self.storage.query("SELECT id, name, fetched_at, error FROM feeds"),
            "stale": self.stale(),
        }

    def add_feed(self, params: dict[str, str]) -> None:
        name, url = params.get("name", "").strip(), params.get("url", "").strip()
        if not name or "://" not in url or url.lower().partition("://")[0] not in SCHEMES:
            raise Reject("A feed needs a name, and an address that starts with https://, http:// or webcal://.")
        self.storage.run("INSERT INTO feeds (name, url) VALUES (?, ?)", name, url)
        self.refresh()

    def remove_feed(self, params: dict[str, str]) -> None:
        self.storage.run("DELETE FROM feeds WHERE id = ?", params["feed"])
