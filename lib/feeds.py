"""A feed is a JSON list of events, such as [{"title": "Swimming", "starts_at": "2030-05-17T16:30"}]."""

import json
from contextlib import suppress
from datetime import date, datetime, timedelta
from typing import Any
from urllib import request

from melee import now, operation

MAX_BYTES = 1_000_000


@operation
def fetch_feed(feed: dict[str, Any]) -> list[list[str]]:
    """The local day, the time and the title of each event. A feed with no address is the sample."""
    body = download(feed["url"]) if feed["url"] else json.dumps(sample_events())
    with suppress(ValueError, RecursionError):
        if isinstance(events := json.loads(body), list):
            return [parse_event(event) for event in events]
    raise ValueError("This is not a JSON list of events, each with a title and a starts_at.")


def parse_event(event: object) -> list[str]:
    match event:
        case {"title": str(title), "starts_at": str(starts_at)}:
            start = datetime.fromisoformat(starts_at).astimezone()
            return [f"{start:%Y-%m-%d}", f"{start:%H:%M}", title.encode().decode()]  # JSON can hold what UTF-8 cannot
    raise ValueError(event)


def download(url: str) -> bytes:
    opener = request.OpenerDirector()  # unlike urlopen, it opens no file: or ftp: address, even after a redirect
    for handler in (
        request.HTTPHandler(),
        request.HTTPSHandler(),
        request.HTTPRedirectHandler(),
        request.HTTPErrorProcessor(),
        request.HTTPDefaultErrorHandler(),
        request.UnknownHandler(),
    ):
        opener.add_handler(handler)
    with opener.open(url, timeout=10) as response:
        body: bytes = response.read(MAX_BYTES + 1)
    if len(body) > MAX_BYTES:
        raise ValueError(f"The feed is larger than {MAX_BYTES:,} bytes.")
    return body


SAMPLE = [  # days from today, time, title
    (0, "07:45", "Bins out: paper and glass"),
    (0, "08:30", "Walk the dog"),
    (0, "12:30", "Boiler service"),
    (0, "16:30", "Swimming lesson"),
    (0, "19:00", "Pizza night"),
    (1, "10:00", "Farmers' market"),
    (1, "15:00", "Football in the park"),
    (2, "09:15", "Dentist"),
    (2, "18:30", "Choir practice"),
    (3, "17:00", "Library books due"),
]


def sample_events() -> list[dict[str, str]]:
    """A feed that needs no network, and always has something on today."""
    today = date.fromtimestamp(now())
    return [{"title": title, "starts_at": f"{today + timedelta(days)}T{time}"} for days, time, title in SAMPLE]
