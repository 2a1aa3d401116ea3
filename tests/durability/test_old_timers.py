"""The timer of an object of format 1 is now its timer `on_timer`."""

import pytest
from format_1.make import HERE, START, load
from stored_data import sandbox_on, unpack


@pytest.fixture
def box(tmp_path):
    unpack(HERE, tmp_path)
    with sandbox_on(load()["app"], tmp_path / "data", START + 1) as box:
        yield box


def timers(box, id):
    return box.operator.inspect("Ride", id)["timers"]


def test_it_is_listed_replaced_and_fired_under_that_key(box):
    plain = {"key": "on_timer", "method": "on_timer", "args": [], "every": None, "cron": None, "tz": None}
    assert timers(box, "once") == [plain | {"at": START + 1000}]
    assert timers(box, "repeating") == [plain | {"at": START + 401, "every": 400}]
    box.operator.call("Ride", "repeating", "arm", [5, None])
    assert timers(box, "repeating") == [plain | {"at": START + 6}]
    assert box.operator.fire("Ride", "once", "on_timer") == {"fired": True, "cause": None}


def test_a_repeating_one_follows_a_clock_that_is_set_back(box):
    box.jump(-10_001)
    assert [timers(box, id)[0]["at"] for id in ("repeating", "once")] == [START - 10_000 + 400, START + 1000]
