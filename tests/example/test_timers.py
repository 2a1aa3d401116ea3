"""Two ways to test a timer without waiting for it: the `sandbox` fixture, and Trio's mock clock."""

import pytest
import trio

import melee
from app import app
from lib.household import Household
from lib.poll import Poll


def test_a_new_household_refreshes_at_once_and_then_every_minute(sandbox):
    home = Household.get("home")
    home.token()  # the first call creates it
    sandbox.settle()
    assert home.display()["feeds"][0]["fetched_at"] == melee.now()
    assert [str(firing) for firing in sandbox.advance(600)] == ["timer Household/home -> on_timer"] * 10


def test_a_household_catches_up_with_one_firing_after_a_night_asleep(sandbox):
    Household.get("home").token()
    sandbox.settle()
    sandbox.jump(8 * 3600)
    assert len(sandbox.settle()) == 1
    assert not Household.get("home").stale()


def test_the_poll_closes_after_a_minute_even_through_a_crash(sandbox):
    poll = Poll.get("class")
    poll.vote({"choice": "Tabs"})
    sandbox.crash()
    sandbox.advance(59)
    assert poll.results()["open_until"]
    sandbox.advance(1)
    assert not poll.results()["open_until"]


def test_a_late_vote_does_not_beat_the_timer(sandbox):
    poll = Poll.get("class")
    poll.vote({"choice": "Tabs"})
    sandbox.jump(61)  # the timer is due, and has not fired yet
    with pytest.raises(melee.Reject, match="closed"):
        poll.vote({"choice": "Tabs"})
    assert poll.results()["votes"]["Tabs"] == 1


async def test_the_poll_closes_after_a_minute_of_trio_time(autojump_clock):
    async with app.running():
        poll = Poll.get("class")
        await melee.call(poll.vote, {"choice": "Spaces"})
        await trio.sleep(59)
        assert (await melee.call(poll.results))["open_until"]
        await trio.sleep(2)
        assert not (await melee.call(poll.results))["open_until"]


async def test_the_sample_feed_stays_fresh_through_ten_minutes_of_trio_time(autojump_clock):
    async with app.running():
        home = Household.get("home")
        await melee.call(home.token)
        await trio.sleep(600)
        (feed,) = (await melee.call(home.display))["feeds"]
        assert melee.now() - feed["fetched_at"] <= 60
