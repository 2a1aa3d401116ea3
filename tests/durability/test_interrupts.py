"""Ctrl-C at each place where it can land in a script's call: the step is whole or undone, and nothing is left held."""

import contextlib
import itertools
import sys

import pytest
from form import OUR_CODE
from support import LONG

import melee
from melee import App, Durable


class Alarm(Durable):
    def arm(self, after):
        self.storage.put("at", melee.now() + after)
        self.timer(after=after)

    def on_timer(self):
        self.arm(1000)


def is_interrupted(place, call):
    """Raises KeyboardInterrupt as Python would: as a function of melee's begins, or a call in one returns."""
    places = itertools.count()

    def interrupt(frame, event, argument):
        if event == "c_return" and argument.__name__ == "__enter__":
            return  # only Python 3.14 can be interrupted here, where it then skips __exit__ of any `with`
        if event in ("call", "c_return") and OUR_CODE in frame.f_code.co_filename and next(places) == place:
            raise KeyboardInterrupt  # which also ends the profiling

    sys.setprofile(interrupt)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            call()
    finally:
        sys.setprofile(None)
    return next(places) > place


def use_app_db():
    with app.db.transaction():
        app.db.run("INSERT INTO t VALUES (1)")
        alarm.arm(10)
        app.db.run("INSERT INTO t VALUES (-1)")


app, alarm = App(classes=[Alarm]), Alarm.get("a")
WAYS = {
    "call": lambda: alarm.arm(10),
    "send": lambda: melee.send(alarm.arm, 10, request_id="r"),
    "fire": lambda: app.operator.fire(Alarm, "a"),
    "list": Alarm.list,
    "app.db": use_app_db,
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # it may land in a generator's close
@pytest.mark.parametrize(
    "restart", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["going on", "after a restart"]
)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_the_timer_that_was_stored_is_the_one_that_fires(way, restart):
    for place in itertools.count(step=1 if LONG or way == "call" else 3):
        with app.sandbox() as box:
            app.db.exec("CREATE TABLE t (n); INSERT INTO t VALUES (0)")
            alarm.arm(100)
            if not is_interrupted(place, WAYS[way]):
                break
            if restart:
                box.restart()
            at = app.operator.inspect(Alarm, "a")["state"]["values"]["at"]  # which loads nothing
            assert [firing.at for firing in box.advance(at - melee.now())] == [at], f"at place {place}"
            app.db.run("INSERT INTO t VALUES (0)")
            assert app.db.first("SELECT sum(n) AS n FROM t") == {"n": 0}, f"at place {place}"
    assert place > 50
