"""Around each change of a zone's clocks, `cron=` fires just when one who looked at the clock every minute would.

With MELEE_LONG=1 this covers every zone.
"""

import signal
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, available_timezones

import pytest
from support import LONG

from melee import App, Durable

MINUTE, HOUR, DAY = 60, 3600, 86_400
EXPRESSIONS = [
    *("*/15 * * * *", "0 * * * *", "30 * * * *", "50 * * * *", "0 */2 * * *", "0 */6 * * *", "45 */3 * * *"),
    *("*/15 0 * * *", "*/20 1 * * *", "*/15 2 * * *", "*/15 3 * * *", "*/30 4 * * *", "*/20 23 * * *"),
    *("0 0 * * *", "30 0 * * *", "30 1 * * *", "0 2 * * *", "15 2 * * *", "50 2 * * *", "0 3 * * *", "30 3 * * *"),
    *("0 6 * * *", "30 23 * * *", "0,30 0-4 * * *", "15 0-23 * * *"),
    *("0 0 * * 0", "*/30 0 * * 0", "30 23 * * 6", "*/30 23 * * 6", "0 12 * * 5"),
]
ODD_ZONES = {
    ("Europe/Berlin", 2027): "an ordinary one",
    ("Pacific/Chatham", 2027): "it changes at 02:45",
    ("Australia/Lord_Howe", 2027): "by half an hour",
    ("Antarctica/Troll", 2027): "by two hours",
    ("America/Santiago", 2027): "at midnight, and back into the day before",
    ("America/Havana", 2027): "it has midnight twice",
    ("America/Nuuk", 2027): "it skips the last hour of a day",
    ("America/St_Johns", 2010): "at a minute past midnight",
    ("Pacific/Apia", 2011): "it skips a whole day",
    ("Asia/Kathmandu", 1985): "by a quarter of an hour",
}


class Clock(Durable):
    def set(self, tz):
        for cron in EXPRESSIONS:
            self.timer(key=cron, cron=cron, tz=tz)
        return {timer["key"]: timer["at"] for timer in self.timers()}

    def on_timer(self):
        pass


def local(moment, tz):
    return datetime.fromtimestamp(moment, ZoneInfo(tz))


def changes(tz, year):
    """The moments of a year at which a zone's offset changes."""
    start = int(datetime(year, 1, 1, tzinfo=UTC).timestamp())
    for day in range(start, start + 366 * DAY, DAY):
        if (offset := local(day, tz).utcoffset()) != local(day + DAY, tz).utcoffset():
            yield next(at for at in range(day, day + DAY + 1, MINUTE) if local(at, tz).utcoffset() != offset)


def distinct_changes():
    """Zones that change at one moment, between the same offsets, are tried once."""
    everywhere = [(tz, year) for tz in sorted(available_timezones()) for year in (2011, 2027)] if LONG else []
    found = {}
    for tz, year in [*ODD_ZONES, *everywhere]:
        for at in changes(tz, year):
            case = pytest.param(tz, at, id=f"{tz} {local(at, tz):%Y-%m-%d}")
            found.setdefault((at, local(at - 1, tz).utcoffset(), local(at, tz).utcoffset()), case)
    return list(found.values())


def values(field, limit):
    found = set()
    for term in field.split(","):
        span, _, step = term.partition("/")
        low, _, high = span.replace("*", f"0-{limit - 1}").partition("-")
        found.update(range(int(low), int(high or low) + 1, int(step or 1)))
    return found


def reference(tz, start, end):
    """Each expression's firings after `start`, up to `end`.

    One with a `*` for its minute or hour fires whenever the clock shows a time that matches. Any other names times of
    the day, and fires when the clock first reaches or passes one of them.
    """
    minutes, latest = [], local(start, tz).replace(tzinfo=None)
    for at in range(start + MINUTE, end + 1, MINUTE):
        shown, reached = local(at, tz).replace(tzinfo=None), []
        while latest < shown:
            latest += timedelta(minutes=1)
            reached.append(latest)
        minutes.append((at, shown, reached))

    def firings(cron):
        minute, hour, _, _, weekday = cron.split()
        wanted_minutes, hours, weekdays = values(minute, 60), values(hour, 24), values(weekday, 7)
        return [
            at
            for at, shown, reached in minutes
            for time in ([shown] if "*" in minute + hour else reached)
            if time.minute in wanted_minutes and time.hour in hours and time.isoweekday() % 7 in weekdays
        ]

    return {cron: sorted(set(firings(cron))) for cron in EXPRESSIONS}


@pytest.fixture(autouse=True)
def an_endless_search_fails():
    def give_up(*_):
        raise TimeoutError("the search for the next time does not end")

    if not hasattr(signal, "setitimer"):  # Windows has no such alarm, so there an endless search would hang
        yield
        return
    former = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, 10, 1)
    yield
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, former)


@pytest.mark.parametrize(("tz", "change"), distinct_changes())
def test_timers_fire_as_the_reference_says_through_a_change_and_when_they_are_set_near_it(tz, change):
    start, end = change - 7 * HOUR, change + 7 * HOUR
    expected = reference(tz, start, end + 8 * DAY)

    def text(moments):
        return [local(at, tz).isoformat(" ", "minutes") for at in moments]

    with App(classes=[Clock]).sandbox(start) as box:
        Clock.get("c").set(tz)
        firings = box.advance(to=end)
    fired = {cron: text(firing.at for firing in firings if firing.key == cron) for cron in EXPRESSIONS}
    assert fired == {cron: text(at for at in expected[cron] if at <= end) for cron in EXPRESSIONS}

    with App(classes=[Clock]).sandbox(start) as box:
        moment = start
        for later in sorted([change - 1, change, *range(change - 130 * MINUTE, change + 130 * MINUTE, 17 * MINUTE)]):
            box.jump(later - moment)
            moment = later
            coming = {cron: text([at]) for cron, at in Clock.get(str(moment)).set(tz).items()}
            soonest = {cron: text([min(at for at in expected[cron] if at > moment)]) for cron in EXPRESSIONS}
            assert coming == soonest, f"set at {local(moment, tz)}"
