"""A sandbox that was opened inside a test's own `time_machine.travel` keeps Python's clocks when that ends."""

import contextlib
import time
from datetime import UTC, datetime

import pytest
import time_machine

from melee import App, Durable, now

START = datetime(2001, 2, 3, tzinfo=UTC).timestamp()
ELSEWHEN = datetime(1990, 1, 1, tzinfo=UTC)


class Watch(Durable):
    def arm(self):
        self.timer(every=60)

    def on_timer(self):
        self.storage.put("seen", [*self.seen(), time.time()])

    def read(self):
        return time.time()

    def seen(self):
        return self.storage.get("seen", [])


app, watch = App(classes=[Watch]), Watch.get("w")


@pytest.fixture
def opened():
    """For sandboxes. Once they are closed, the real clock must be back."""
    before = time.time()
    with contextlib.ExitStack() as stack:
        yield stack
    assert 0 <= time.time() - before < 3600 and not time_machine.escape_hatch.is_travelling()


@pytest.mark.parametrize("tick", [False, True], ids=["stopped", "ticking"])
@pytest.mark.parametrize("depth", [1, 2], ids=["one travel", "two travels"])
def test_pythons_clocks_follow_each_move_after_the_travel_has_ended(opened, depth, tick):
    with contextlib.ExitStack() as travels:
        for _ in range(depth):
            travels.enter_context(time_machine.travel(ELSEWHEN, tick=tick))
        box = opened.enter_context(app.sandbox(START))
        watch.arm()
    box.advance(120)
    assert watch.seen() == [START + 60, START + 120]
    assert time.time() == datetime.now(UTC).timestamp() == now() == START + 120
    box.jump(-30)
    assert time.time() == START + 90


def test_a_step_sees_the_sandboxs_time_before_the_sandbox_has_moved_again(opened):
    with time_machine.travel(ELSEWHEN, tick=False):
        opened.enter_context(app.sandbox(START))
    assert watch.read() == START


def test_a_sandbox_that_starts_at_the_travels_time_goes_on_from_there(opened):
    with time_machine.travel(ELSEWHEN, tick=False):
        box = opened.enter_context(app.sandbox())
    box.advance(60)
    assert time.time() == now() == ELSEWHEN.timestamp() + 60


def test_a_later_travel_still_has_the_clocks_until_it_ends(opened):
    with time_machine.travel(ELSEWHEN, tick=False):
        box = opened.enter_context(app.sandbox(START))
    box.advance(60)
    with time_machine.travel(ELSEWHEN, tick=False):
        box.advance(60)
        assert time.time() == ELSEWHEN.timestamp()
    assert time.time() == START + 120


def test_so_does_a_later_sandbox(opened):
    with time_machine.travel(ELSEWHEN, tick=False):
        box = opened.enter_context(app.sandbox(START))
    with app.sandbox(START + 1000):
        assert time.time() == START + 1000
    box.advance(60)
    assert time.time() == START + 60
