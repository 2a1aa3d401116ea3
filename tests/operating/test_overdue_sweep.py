"""A sweep that is overdue runs at a start, so that data which only brief scripts open stops growing too."""

import time

import pytest
from support import wait_for

import melee
from melee import App, Durable


class Ride(Durable):
    def act(self):
        self.outbox.publish("rides", "done")


def left_after_a_script(data, ago, keep, **options):
    """The expired replies and the entries that are left, once a script has opened data from so many seconds ago."""
    unswept = App(classes=[Ride], sweep=None)
    with unswept.sandbox(start=time.time() - ago) as box:
        melee.send(Ride.get("r").act, request_id="once", keep=keep)
        box.operator.backup(data)
    with App(classes=[Ride], **options).open(data=data):
        pass
    with unswept.open(data=data):
        return unswept.operator.expire()["expired"], unswept.operator.prune()["pruned"]


def test_a_script_that_ends_at_once_sweeps_expired_replies_and_old_entries(tmp_path):
    assert left_after_a_script(tmp_path, ago=3600, keep=60) == (0, 0)


def test_old_entries_alone_make_a_sweep_overdue(tmp_path):
    assert left_after_a_script(tmp_path, ago=3600, keep=melee.FOREVER) == (0, 0)


def test_an_expired_reply_alone_makes_a_sweep_overdue(tmp_path):
    assert left_after_a_script(tmp_path, ago=60, keep=1)[0] == 0


def test_a_recent_entry_waits_for_a_consumer_that_may_yet_come(tmp_path):
    assert left_after_a_script(tmp_path, ago=60, keep=melee.FOREVER) == (0, 1)


@pytest.mark.parametrize(("options", "left"), [({"sweep": None}, (1, 1)), ({"prune": False}, (0, 1))], ids=str)
def test_the_sweep_at_a_start_keeps_to_the_apps_options(tmp_path, options, left):
    assert left_after_a_script(tmp_path, ago=3600, keep=60, **options) == left


def test_the_sweep_at_a_start_takes_no_entry_from_a_new_consumer(tmp_path):
    with App(classes=[Ride]).sandbox(start=time.time() - 3600) as box:
        Ride.get("r").act()
        box.operator.backup(tmp_path)
    app, heard = App(classes=[Ride]), []
    app.consumer("rides", name="listen")(lambda entry: heard.append(entry.value))
    with app.open(data=tmp_path):
        wait_for(lambda: heard == ["done"])
