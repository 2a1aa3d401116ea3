"""Ctrl-C at each place where it can land in a script's call: the step is whole or undone, and nothing is left held."""

import itertools
import sys

import pytest
from stored_data import LONG

import melee
from melee import App, Durable


class Alarm(Durable):
    def arm(self, after):
        self.storage.put("at", melee.now() + after)
        self.timer(after=after)

    def at(self):
        return self.storage.get("at")

    def on_timer(self):
        pass


def is_interrupted(place, call):
    """Raises KeyboardInterrupt as Python would: as a function of melee's begins, or a call in one returns."""
    places = itertools.count()

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and frame.f_code.co_filename == melee.__file__ and next(places) == place:
            raise KeyboardInterrupt  # which also ends the profiling

    sys.setprofile(interrupt)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # it may land in a generator's close
@pytest.mark.parametrize("restart", [False, True], ids=["going on", "after a restart"])
@pytest.mark.parametrize("way", ["call", "send"])
def test_the_timer_that_was_stored_is_the_one_that_fires(way, restart):
    alarm = Alarm.get("a")
    call = {"call": lambda: alarm.arm(10), "send": lambda: melee.send(alarm.arm, 10, request_id="r")}[way]
    for place in itertools.count(step=1 if LONG or way == "call" else 3):
        with App(classes=[Alarm]).sandbox() as box:
            alarm.arm(100)
            if not is_interrupted(place, call):
                break
            if restart:
                box.restart()
            assert [firing.at for firing in box.advance(100)] == [alarm.at()], f"at place {place}"
    assert place > 50
