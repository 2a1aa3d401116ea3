"""A feed is an .ics calendar, or a JSON list such as [{"title": "Swimming", "starts_at": "2030-05-17T16:30"}]."""

import json
from contextlib import suppress
from datetime import date, datetime, timedelta
from typing import Any

from lib.download import download
from melee import Reject, now, operation

DAYS = 7  # how far ahead a calendar is read
MAX_EVENTS = 5000


@operation
def fetch_feed(feed: dict[str, Any]) -> list[list[str]]:
    """Each event's local day, time and title, and from a calendar its end. A feed with no address is the sample."""
    body = download(feed["url"]) if feed["url"] else json.dumps(sample_events()).encode()
    is_calendar = body.lstrip(b"\xef\xbb\xbf \r\n")[:15].upper() == b"BEGIN:VCALENDAR"
    events = read_calendar(body) if is_calendar else read_json(body)
    if len(events) > MAX_EVENTS:
        raise Reject(f"The feed has more than {MAX_EVENTS:,} events.")
    return events


def read_calendar(body: bytes) -> list[list[str]]:
    try:
        import icalendar
        import recurring_ical_events
    except ImportError:
        raise Reject("To read calendars, run: pip install icalendar recurring-ical-events") from None
    days = [date.fromtimestamp(now()) + timedelta(ahead) for ahead in range(DAYS)]
    try:
        calendar = icalendar.Calendar.from_ical(body.strip())
        calendar.subcomponents = [part for part in calendar.subcomponents if part.name != "VEVENT" or is_usable(part)]
        series = recurring_ical_events.of(calendar, skip_bad_series=True)
        events = series.between(days[0] - timedelta(2), days[-1] + timedelta(2))  # a margin, for other time zones
        return [row for event in events if event.get("STATUS") != "CANCELLED" for row in rows_of(event, days)]
    except Exception as error:  # the libraries raise errors of many kinds
        raise Reject("The calendar is damaged, and cannot be read.") from error


def is_usable(event: Any) -> bool:
    """An event needs a start, and no rule that would take minutes, or for ever, to spell out."""
    rule = event.get("RRULE")
    is_endless = isinstance(rule, dict) and (
        rule.get("FREQ") in (["SECONDLY"], ["MINUTELY"]) or rule.get("INTERVAL") == [0]
    )
    return "DTSTART" in event and not is_endless


def rows_of(event: Any, days: list[date]) -> list[list[str]]:
    """A row for each day that the event reaches into. Only the first has its time, and only the last its end."""
    start, end, title = local(event.start), local(event.end), str(event.get("SUMMARY") or "Busy")
    has_times = isinstance(event.start, datetime)
    rows = []
    for day in days:
        if day == start.date() or start < local(day) < end:
            time = f"{start:%H:%M}" if has_times and day == start.date() else ""
            until = f"{end:%H:%M}" if has_times and day == end.date() else "24:00"
            rows.append([str(day), time, title, until])
    return rows


def local(moment: date) -> datetime:
    """In the local zone. A date stands for the midnight that begins it."""
    if not isinstance(moment, datetime):
        moment = datetime(moment.year, moment.month, moment.day)
    return moment.astimezone()


def read_json(body: bytes) -> list[list[str]]:
    with suppress(ValueError, OverflowError, RecursionError):
        if isinstance(events := json.loads(body), list):
            return [parse_event(event) for event in events]
    raise Reject("This is not a JSON list of events, nor an .ics calendar.")


def parse_event(event: object) -> list[str]:
    match event:
        case {"title": str(title), "starts_at": str(starts_at)}:
            start = datetime.fromisoformat(starts_at).astimezone()
            time = start.time().isoformat("minutes") if len(starts_at) > len("2030-05-17") else ""
            return [str(start.date()), time, title.encode().decode()]  # JSON can hold what UTF-8 cannot
    raise ValueError(event)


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
