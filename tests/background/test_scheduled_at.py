"""A firing can learn the time that it was set for."""

import pytest

import melee
from melee import App, Durable

MIDNIGHT, HOUR = 1_800_057_600, 3600
errors = []  # that the next firings raise


class Alarm(Durable):
    def set(self, options):
        self.timer(**options)

    def on_timer(self):
        if errors:
            raise errors.pop()
        self.storage.put("seen", [*self.seen(), melee.scheduled_at() - MIDNIGHT])
        self.storage.put("elsewhere", [Alarm.get("other").ask()])
        self.outbox.send(self.hear, after=1)

    def hear(self):
        self.storage.put("elsewhere", [*self.elsewhere(), self.ask()])

    def ask(self):
        return melee.scheduled_at()

    def seen(self):
        return self.storage.get("seen", [])

    def elsewhere(self):
        return self.storage.get("elsewhere")


alarm = Alarm.get("a")


@pytest.fixture
def box():
    errors.clear()
    with App(classes=[Alarm]).sandbox(start=MIDNIGHT) as box:
        yield box


@pytest.mark.parametrize("options", [{"after": 9 * HOUR}, {"every": 9 * HOUR}, {"cron": "0 9 * * *"}])
def test_a_late_firing_knows_the_first_time_that_it_missed(box, options):
    alarm.set(options)
    box.jump(100 * HOUR)
    assert alarm.seen() == [9 * HOUR]


def test_it_lasts_through_retries_and_a_crash_and_then_moves_on(box):
    errors.extend([ValueError(), ValueError()])
    alarm.set({"every": 100})
    box.advance(103, raises=False)
    box.crash()
    box.advance(100)
    assert alarm.seen() == [100, 200]


def test_it_lasts_through_a_suspension_even_of_a_timer_that_was_fired_early(box):
    errors.append(melee.Defect("wrong"))
    alarm.set({"after": 100})
    box.operator.fire(Alarm, "a")
    box.advance(500)
    box.operator.resume(Alarm, "a")
    assert alarm.seen() == [100]


def test_elsewhere_it_is_none(box):
    alarm.set({"after": 1})
    box.advance(2)
    assert (alarm.elsewhere(), alarm.ask(), melee.scheduled_at()) == ([None, None], None, None)
