"""A timer with `cron=` follows the calendar of its zone."""

import sys
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from contract_app import Probe, inside, remote_error

import melee
from melee import App, Durable

BERLIN = "Europe/Berlin"  # in 2027 it skips from 02:00 to 03:00 on 28 March, and has that hour twice on 31 October


class Billing(Durable):
    is_broken = False

    def schedule(self, cron, tz=None):
        self.timer(self._bill, cron=cron, tz=tz)

    def _bill(self):
        if Billing.is_broken:
            raise ConnectionError("the bank is down")
        self.storage.put("bills", [*self.bills(), melee.now()])

    def bills(self):
        return self.storage.get("bills", [])


APP, billing = App(classes=[Billing, Probe]), Billing.get("b")


def moment(text):
    return datetime.fromisoformat(text).timestamp()


def bills(tz=BERLIN):
    return [datetime.fromtimestamp(at, ZoneInfo(tz)).isoformat(" ", "minutes") for at in billing.bills()]


# The expression, its zone, when it is set, and its next firings.
CALENDARS = {
    "nine o'clock into summer": (
        "0 9 * * *",
        BERLIN,
        "2027-03-27 00:00+01:00",
        "2027-03-27 09:00+01:00",
        "2027-03-28 09:00+02:00",
        "2027-03-29 09:00+02:00",
    ),
    "nine o'clock into winter": (
        "0 9 * * *",
        BERLIN,
        "2027-10-30 00:00+02:00",
        "2027-10-30 09:00+02:00",
        "2027-10-31 09:00+01:00",
        "2027-11-01 09:00+01:00",
    ),
    "a skipped time fires as the gap ends": (
        "30 2 * * *",
        BERLIN,
        "2027-03-27 00:00+01:00",
        "2027-03-27 02:30+01:00",
        "2027-03-28 03:00+02:00",
        "2027-03-29 02:30+02:00",
    ),
    "several skipped times are one firing": (
        "0,30 2,3 * * *",
        BERLIN,
        "2027-03-28 00:00+01:00",
        "2027-03-28 03:00+02:00",
        "2027-03-28 03:30+02:00",
        "2027-03-29 02:00+02:00",
    ),
    "a repeated time fires once": (
        "30 2 * * *",
        BERLIN,
        "2027-10-31 00:00+02:00",
        "2027-10-31 02:30+02:00",
        "2027-11-01 02:30+01:00",
    ),
    "set in the second pass of a repeated hour": (
        "30 2 * * *",
        BERLIN,
        "2027-10-31 02:10+01:00",
        "2027-11-01 02:30+01:00",
    ),
    "every half hour through the gap": (
        "*/30 * * * *",
        BERLIN,
        "2027-03-28 01:00+01:00",
        "2027-03-28 01:30+01:00",
        "2027-03-28 03:00+02:00",
        "2027-03-28 03:30+02:00",
    ),
    "every hour through both passes": (
        "30 * * * *",
        BERLIN,
        "2027-10-31 02:00+02:00",
        "2027-10-31 02:30+02:00",
        "2027-10-31 02:30+01:00",
        "2027-10-31 03:30+01:00",
    ),
    "a skipped midnight": (
        "0 0 * * *",
        "America/Santiago",
        "2027-09-04 12:00-04:00",
        "2027-09-05 01:00-03:00",
        "2027-09-06 00:00-03:00",
    ),
    "a change of half an hour": (
        "0 9 * * *",
        "Australia/Lord_Howe",
        "2027-04-03 00:00+11:00",
        "2027-04-03 09:00+11:00",
        "2027-04-04 09:00+10:30",
    ),
    "weekdays": (
        "0 9 * * MON-FRI",
        BERLIN,
        "2027-01-07 12:00+01:00",
        "2027-01-08 09:00+01:00",
        "2027-01-11 09:00+01:00",
    ),
    "the last of the month": (
        "0 0 L * *",
        "UTC",
        "2028-01-01 00:00+00:00",
        "2028-01-31 00:00+00:00",
        "2028-02-29 00:00+00:00",
        "2028-03-31 00:00+00:00",
        "2028-04-30 00:00+00:00",
    ),
    "the 31st skips short months": (
        "0 0 31 * *",
        "UTC",
        "2027-12-31 00:00+00:00",
        "2028-01-31 00:00+00:00",
        "2028-03-31 00:00+00:00",
        "2028-05-31 00:00+00:00",
    ),
    "a leap day": ("0 12 29 2 *", BERLIN, "2095-01-01 00:00+01:00", "2096-02-29 12:00+01:00", "2104-02-29 12:00+01:00"),
}


@pytest.mark.parametrize("event", ["settle", "restart", "crash"])
@pytest.mark.parametrize("name", CALENDARS)
def test_a_calendar_timer_fires_at_its_local_times(name, event):
    cron, tz, start, *expected = CALENDARS[name]
    with APP.sandbox(start=moment(start)) as box:
        billing.schedule(cron, tz)
        for due in expected:
            box.advance(to=moment(due) - 1)
            getattr(box, event)()
            box.advance(1)
        assert bills(tz) == expected


@pytest.fixture
def box():
    with APP.sandbox(start=moment("2027-03-27 00:00+01:00")) as box:
        yield box


def test_a_period_of_a_day_is_24_hours_and_so_moves_with_daylight_saving(box):
    inside(lambda self: self.timer(at=datetime(2027, 3, 27, 9, tzinfo=ZoneInfo(BERLIN)), every=timedelta(days=1)))
    assert [datetime.fromtimestamp(each.at, ZoneInfo(BERLIN)).hour for each in box.advance(2 * 86400)] == [9, 10]


@pytest.mark.parametrize(("tz", "name", "hour"), [(None, "UTC", 9), (ZoneInfo("Asia/Tokyo"), "Asia/Tokyo", 0)])
def test_the_zone_is_utc_unless_it_is_given_and_may_be_a_zoneinfo(box, tz, name, hour):
    [timer] = inside(lambda self: self.timer(cron="0 9 * * *", tz=tz) or self.timers())
    assert (timer["tz"], timer["at"]) == (name, datetime(2027, 3, 27, hour, tzinfo=UTC).timestamp())


@pytest.mark.parametrize(("offset", "wait"), [(-0.5, 0.5), (0, 3600), (0.5, 3599.5)])
def test_the_first_firing_is_the_first_time_after_it_is_set(box, offset, wait):
    box.jump(offset)
    assert inside(lambda self: self.timer(cron="0 * * * *") or self.timers()[0]["at"] - melee.now()) == wait


@pytest.mark.parametrize("event", ["unload", "restart", "crash"])
def test_any_number_of_missed_times_is_one_firing(box, event):
    billing.schedule("0 9 * * *", BERLIN)
    box.jump(timedelta(days=30))
    getattr(box, event)()
    box.advance(timedelta(days=1))
    assert bills() == ["2027-04-26 01:00+02:00", "2027-04-26 09:00+02:00"]


def test_a_calendar_timer_that_fails_is_retried_and_then_returns_to_its_calendar(box, monkeypatch):
    billing.schedule("0 9 * * *", BERLIN)
    with monkeypatch.context() as patch:
        patch.setattr(Billing, "is_broken", True)
        assert len(box.advance(to=moment("2027-03-27 09:01+01:00"), raises=False)) == 5
    box.advance(timedelta(days=1))
    assert bills() == ["2027-03-27 09:01+01:00", "2027-03-28 09:00+02:00"]


def test_firing_it_by_hand_leaves_its_next_time(box):
    billing.schedule("0 9 * * *", BERLIN)
    box.operator.fire(Billing, "b")
    box.advance(timedelta(days=1))
    assert bills() == ["2027-03-27 00:00+01:00", "2027-03-27 09:00+01:00"]


@pytest.mark.parametrize(
    ("when", "error", "advice"),
    [
        ({"cron": "61 * * * *"}, "ValueError", r"'61 \* \* \* \*' is not valid.*minute"),
        ({"cron": "0 9 * * Monday"}, "ValueError", "not valid.*day-of-week"),
        ({"cron": "0 0 9 * * *"}, "ValueError", "five fields"),
        ({"cron": "0 0 30 2 *"}, "ValueError", "never comes"),
        ({"cron": "0 0 */30 2 MON#5"}, "ValueError", "never comes"),
        ({"cron": 9}, "TypeError", "cron= is a string"),
        *(
            ({"cron": "0 9 * * *", "tz": tz}, "ValueError", "is no time zone.*Europe/Berlin")
            for tz in ("Berlin", "Europe", "+02:00", "", "../UTC", "x" * 300)
        ),
        ({"cron": "0 9 * * *", "tz": 2}, "TypeError", "IANA name"),
        ({"every": 86400, "tz": BERLIN}, "TypeError", "zone of cron="),
        *(({"cron": "0 9 * * *", other: 60}, "TypeError", "takes the place") for other in ("after", "at", "every")),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_schedule_that_makes_no_sense_is_an_error_at_the_call_that_names_it(box, when, error, advice):
    with remote_error(error, advice):
        inside(lambda self: self.timer(**when))


def test_without_cronsim_cron_says_what_to_install_and_other_timers_work(project):
    script = """
        import sys
        sys.modules["cronsim"] = None
        import melee

        class Alarm(melee.Durable):
            def arm(self, when):
                self.timer(self.ring, **when)

            def ring(self):
                pass

        with melee.App(classes=[Alarm]).sandbox() as box:
            Alarm.get("a").arm({"every": 60})
            print(len(box.advance(120)))
            try:
                Alarm.get("a").arm({"cron": "0 9 * * *"})
            except melee.RemoteError as error:
                print(error.message)
    """
    done = project.run(sys.executable, project.write("script.py", script))
    assert done.stdout.startswith("2\ncron= needs the package cronsim"), done.stderr
    assert done.stdout.endswith("Run: pip install cronsim\n")
