"""What other crons take is taken, or refused with the spelling that is."""

import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from contract_app import Probe, inside, remote_error

from melee import App

MONDAY = datetime(2027, 3, 1, tzinfo=UTC)  # so that the days of the month are also those of the week


def days(cron):
    """The days of the next two weeks on which it fires."""
    with App(classes=[Probe]).sandbox(MONDAY) as box:
        assert inside(lambda self: self.timer(cron=cron) or self.timers()[0]["cron"]) == cron
        box.restart()
        return [datetime.fromtimestamp(firing.at, UTC).day for firing in box.advance(timedelta(days=14))]


@pytest.mark.parametrize(
    ("weekdays", "expected"),
    [
        *((weekend, [6, 7]) for weekend in ("SAT-SUN", "sat-sun", "6-0", "SAT-0", "6-SUN", "6-7")),
        ("5-0", [5, 6, 7]),
        ("MON-SUN", [1, 2, 3, 4, 5, 6, 7]),
        ("WED,SAT-SUN", [3, 6, 7]),
        ("SAT-SUN,TUE", [2, 6, 7]),
        ("MON-SUN/2", [1, 3, 5, 7]),
        ("SUN-TUE", [1, 2, 7]),
        *((sunday, [7]) for sunday in ("SUN-SUN", "0-0")),
    ],
)
def test_a_range_of_weekdays_may_end_on_sunday(weekdays, expected):
    assert days(f"0 9 * * {weekdays}") == expected + [day + 7 for day in expected]


@pytest.mark.parametrize(
    ("cron", "expected"),
    [
        ("0 9 ? * MON", [1, 8]),
        ("0 9 3 * ?", [3]),
        ("0 9 ? * SAT-SUN", [6, 7, 13, 14]),
        ("0 9 ? * FRI#2", [12]),
        *((cron, list(range(1, 15))) for cron in ("0 9 ? * *", "0 9 * * ?", "0 9 ? * ?")),
    ],
)
def test_a_question_mark_for_either_day_leaves_it_to_the_other(cron, expected):
    assert days(cron) == expected


@pytest.mark.parametrize("cron", ["? 9 * * *", "0 ? * * *", "0 9 * ? *"])
def test_a_question_mark_in_another_field_is_refused(cron):
    with remote_error("ValueError", re.escape(cron)):
        days(cron)


@pytest.mark.parametrize("weekdays", ["FRI-MON", "5-1", "WED,SAT-TUE"])
def test_a_range_that_wraps_is_refused_with_a_spelling_that_works(weekdays):
    with remote_error("ValueError") as caught:
        days(f"0 9 * * {weekdays}")
    spelling = re.search(r"\bFRI-\w+,[\w,-]*\w", caught.value.message)
    assert spelling, caught.value.message
    assert days(f"0 9 * * {spelling[0]}") == [1, 5, 6, 7, 8, 12, 13, 14]


@pytest.mark.parametrize(
    ("cron", "first", "second"),
    [
        ("@hourly", "2027-03-01 02:00", "2027-03-01 03:00"),
        ("@daily", "2027-03-02 00:00", "2027-03-03 00:00"),
        (" @Daily\n", "2027-03-02 00:00", "2027-03-03 00:00"),
        ("@weekly", "2027-03-07 00:00", "2027-03-14 00:00"),
        ("@monthly", "2027-04-01 00:00", "2027-05-01 00:00"),
        ("@yearly", "2028-01-01 00:00", "2029-01-01 00:00"),
    ],
)
def test_a_nickname_fires_as_its_period_begins_in_the_zone_and_is_listed_as_given(cron, first, second):
    zone = ZoneInfo("Europe/Berlin")
    with App(classes=[Probe]).sandbox(MONDAY) as box:
        inside(lambda self: self.timer(cron=cron, tz=zone))
        box.restart()
        moments = [datetime.fromisoformat(wall).replace(tzinfo=zone).timestamp() for wall in (first, second)]
        assert [firing.at for firing in box.advance(to=moments[-1])] == moments
        assert inside(lambda self: self.timers()[0]["cron"]) == cron


def test_hourly_fires_in_both_passes_of_a_repeated_hour():
    with App(classes=[Probe]).sandbox(datetime(2027, 10, 30, 22, tzinfo=UTC)) as box:
        inside(lambda self: self.timer(cron="@hourly", tz="Europe/Berlin"))
        assert len(box.advance(timedelta(hours=6))) == 6


@pytest.mark.parametrize("cron", ["@reboot", "@annually", "@every 5m", "@daily 9 * * *", "@", "daily"])
def test_another_nickname_is_refused_with_those_that_there_are(cron):
    with remote_error("ValueError", f"@hourly, @daily, @weekly, @monthly or @yearly, not '{re.escape(cron)}'"):
        days(cron)
