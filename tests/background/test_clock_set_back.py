"""A repeating timer is never more than a period away, nor a retry more than its backoff, whatever the clock does."""

import time

import pytest
from support import wait_for

import melee
from melee import App, Durable

START, YEAR = 1_899_999_960, 365 * 86400  # a whole minute
REPEATING = pytest.mark.parametrize("when", [{"every": 60}, {"cron": "* * * * *"}], ids=["every", "cron"])


class Pulse(Durable):
    is_broken = False

    def arm(self, when, sets_itself=False):
        self.timer(self._beat, when, sets_itself, **when)

    def _beat(self, when, sets_itself):
        if Pulse.is_broken:
            raise ValueError("no beat")
        self.storage.put("beats", self.storage.get("beats", 0) + 1)
        if sets_itself:
            self.arm(when, sets_itself)


tries = []


def fail_once():
    tries.append(melee.now() - START)
    if len(tries) == 1:
        raise ValueError("not yet")


@melee.operation(retries=1)
def fetch():
    fail_once()


class Errand(Durable):
    def begin(self, kind):
        if kind == "timer":
            self.timer(after=0)
        elif kind == "operation":
            self.outbox.start("fetch", fetch)
        else:
            self.outbox.publish("errands", 1)

    def on_timer(self):
        fail_once()


APP, pulse = App(classes=[Pulse, Errand]), Pulse.get("p")


@APP.consumer("errands")
def run_errand(entry):
    fail_once()


@pytest.fixture
def box():
    with APP.sandbox(start=START) as box:
        yield box


def times(firings):
    return [firing.at - START for firing in firings]


@REPEATING
@pytest.mark.parametrize("sets_itself", [False, True], ids=["set once", "set by each firing"])
def test_it_goes_on_after_the_clock_has_gone_a_year_on_and_come_back(box, when, sets_itself):
    pulse.arm(when, sets_itself)
    box.jump(YEAR)
    assert times(box.settle()) == [YEAR]
    box.jump(-YEAR)
    assert Pulse.list()[0]["timer_at"] == START + 60
    assert times(box.advance(120)) == [60, 120]


@REPEATING
def test_one_that_failed_while_the_clock_was_ahead_is_tried_again(box, when, monkeypatch):
    pulse.arm(when)
    box.jump(YEAR)
    with monkeypatch.context() as patch:
        patch.setattr(Pulse, "is_broken", True)
        box.settle(raises=False)
    box.jump(-YEAR)
    assert times(box.advance(120)) == [2, 60, 120]


@pytest.mark.parametrize("kind", ["timer", "operation", "consumer"])
def test_other_work_that_failed_while_the_clock_was_ahead_is_tried_again_after_its_usual_wait(box, kind):
    tries.clear()
    box.jump(YEAR)
    Errand.get("e").begin(kind)
    box.settle(raises=False)
    box.jump(-YEAR)
    box.advance(60)
    assert tries == [YEAR, 2]


def test_a_period_is_counted_anew_from_when_the_clock_was_set_back(box):
    pulse.arm({"every": 60})
    box.advance(60)
    box.jump(-25)
    assert times(box.advance(120)) == [95, 155]


def test_a_step_back_that_stays_after_the_last_firing_keeps_the_beat(box):
    pulse.arm({"every": 60})
    box.advance(100)
    box.jump(-25)
    assert times(box.advance(120)) == [120, 180]


def test_a_first_firing_that_was_given_its_time_is_not_brought_forward(box):
    pulse.arm({"every": 60, "at": START + 3600})
    box.jump(-100)
    assert times(box.advance(3700)) == [3600]


@pytest.mark.parametrize(("back", "expected"), [(59, [120]), (61, [0, 60, 120])])
def test_a_calendar_timer_repeats_no_firing_for_a_step_back_of_under_a_minute(box, back, expected):
    pulse.arm({"cron": "* * * * *"})
    box.advance(60)
    box.jump(-back)
    assert times(box.advance(to=START + 120)) == expected


@REPEATING
@pytest.mark.parametrize("is_running", [True, False], ids=["while it runs", "between two runs"])
def test_the_real_timer_loop_brings_it_in_when_the_wall_clock_comes_back(tmp_path, monkeypatch, when, is_running):
    real, offset = time.time, [0]
    monkeypatch.setattr(time, "time", lambda: real() + offset[0])

    def stored():
        return APP.operator.inspect(Pulse, "p")

    def step_the_clock(ahead):
        offset[0] = ahead
        Pulse.get("other").arm({"after": 0})  # which wakes the loop, so that it need not be waited for

    APP.open(data=tmp_path)
    try:
        pulse.arm(when)
        step_the_clock(YEAR)
        wait_for(lambda: stored()["timer_at"] > real() + YEAR / 2)
        if is_running:
            step_the_clock(0)
        else:
            APP.close()
            offset[0] = 0
            APP.open(data=tmp_path)
        wait_for(lambda: stored()["timer_at"] <= real() + 60)
        beats = stored()["state"]["values"]["beats"]
        step_the_clock(61)
        wait_for(lambda: stored()["state"]["values"]["beats"] > beats)
    finally:
        APP.close()
