"""Timers: in virtual time for their rules, and in real servers for crashes, load and a clock that steps."""

import copy
import os
import shutil
import tempfile
import time
from datetime import UTC, date, datetime, timedelta, timezone

import pytest
from contract_app import Probe, Tally, inside, remote_error, tally_project
from form import OUR_CODE
from support import wait_for

import melee
from melee import App, Defect, Durable, Reject, Suspended

START = 1_900_000_000


class Alarm(Durable):
    """A test sets `ring` to what a firing does."""

    ring = None

    def arm(self, when):
        self.timer(**when)

    def on_timer(self):
        self.storage.put("rings", [*self.rings(), melee.now()])
        if Alarm.ring:
            Alarm.ring(self)

    def rings(self):
        return self.storage.get("rings", [])


class Seeded(Durable):
    def setup(self):
        self.storage.exec("CREATE TABLE IF NOT EXISTS seeds (x); INSERT INTO seeds VALUES (1)")
        self.timer(after=100)

    def seeds(self):
        return len(self.storage.query("SELECT * FROM seeds"))


APP = App(classes=[Alarm, Probe, Seeded, Tally])


@pytest.fixture
def box():
    with APP.sandbox(start=START) as box:
        yield box


@pytest.fixture
def ring(monkeypatch):
    return lambda action: monkeypatch.setattr(Alarm, "ring", action)


def raising(error):
    def action(self):
        self.timer(after=1)
        raise copy.copy(error)

    return action


def times(firings):
    return [firing.at - START for firing in firings]


@pytest.mark.parametrize(
    "when, expected",
    [
        ({"after": 90}, [90]),
        ({"after": 0}, [0]),
        ({"after": -5}, [0]),
        ({"after": 0.25}, [0.25]),
        ({"after": timedelta(minutes=2)}, [120]),
        ({"at": START + 30}, [30]),
        ({"at": 0}, [0]),
        ({"at": -1}, [0]),
        ({"at": datetime.fromtimestamp(START + 45, timezone(timedelta(hours=-7)))}, [45]),
        ({"at": datetime.max.replace(tzinfo=UTC)}, []),
        ({"at": START * 1000}, []),
        ({"every": 100}, [100, 200, 300]),
        ({"every": timedelta(minutes=2)}, [120, 240]),
        ({"every": 100, "after": 0}, [0, 100, 200, 300]),
        ({"every": 100, "after": 250}, [250]),
        ({"every": 100, "at": START + 30}, [30, 130, 230]),
        ({"every": 100, "at": START - 1030}, [0, 70, 170, 270]),
        ({"every": 200, "at": 0}, [0, 200]),
    ],
    ids=str,
)
def test_a_timer_fires_when_it_was_told_to(box, when, expected):
    inside(lambda self: self.timer(**when))
    assert times(box.advance(300)) == expected


@pytest.mark.parametrize(
    "when, error, advice",
    [
        ({}, "TypeError", "after=, at= or every="),
        ({"after": None}, "TypeError", "after=, at= or every="),
        ({"after": 1, "at": START}, "TypeError", "not both"),
        ({"after": "600"}, "TypeError", "seconds or a timedelta"),
        ({"after": True}, "TypeError", "seconds or a timedelta"),
        ({"after": datetime(2030, 1, 1, tzinfo=UTC)}, "TypeError", "seconds or a timedelta"),
        ({"after": float("nan")}, "ValueError", "finite"),
        ({"at": float("inf")}, "ValueError", "finite"),
        ({"at": datetime(2030, 1, 1)}, "ValueError", "naive"),
        ({"at": date(2030, 1, 1)}, "TypeError", "aware datetime"),
        ({"at": "2030-01-01"}, "TypeError", "aware datetime"),
        ({"at": timedelta(1)}, "TypeError", "after="),
        ({"every": 0}, "ValueError", "positive"),
        ({"every": -1}, "ValueError", "positive"),
    ],
    ids=str,
)
def test_a_time_that_makes_no_sense_is_refused(box, when, error, advice):
    with remote_error(error, advice):
        inside(lambda self: self.timer(**when))


def test_now_is_unix_seconds_and_follows_the_test_clock(box):
    box.advance(5)
    assert melee.now() == inside(lambda self: melee.now()) == START + 5


@pytest.mark.parametrize("first, second", [({"after": 10}, 50), ({"after": 90}, 50), ({"every": 10}, 50)])
def test_setting_the_timer_replaces_it(box, first, second):
    Alarm.get("a").arm(first)
    Alarm.get("a").arm({"after": second})
    assert times(box.advance(200)) == [second]


def test_cancelling_clears_the_timer_and_is_harmless_without_one(box):
    inside(lambda self: self.timer(every=10))
    for _ in range(2):
        inside(lambda self: self.cancel_timer())
    box.crash()
    assert box.advance(100) == []


def test_a_firing_can_set_the_timer_again(box, ring):
    ring(lambda self: self.timer(after=10 * len(self.rings())))
    Alarm.get("a").arm({"every": 1})
    assert times(box.advance(70)) == [1, 11, 31, 61]


def test_a_firing_can_end_a_repeating_timer(box, ring):
    ring(lambda self: len(self.rings()) == 2 and self.cancel_timer())
    Alarm.get("a").arm({"every": 10})
    assert times(box.advance(100)) == [10, 20]


def test_a_repeating_timer_does_not_drift(box):
    inside(lambda self: self.timer(every=0.1))
    assert times(box.advance(100)) == pytest.approx([count / 10 for count in range(1, 1001)], abs=1e-6, rel=0)


def test_a_repeating_timer_fires_once_for_all_that_it_missed_and_keeps_its_beat(box):
    Alarm.get("a").arm({"every": 60})
    box.jump(3600 + 25)
    assert times(box.advance(100)) == [3625, 3660, 3720]


def test_timers_of_different_objects_fire_in_order_of_time(box):
    for id, after in (("c", 30), ("a", 10), ("b", 20)):
        Alarm.get(id).arm({"after": after})
    assert [str(firing) for firing in box.advance(30)] == [f"timer Alarm/{id} -> on_timer" for id in "abc"]


@pytest.mark.parametrize("event", ["unload", "restart", "crash"])
def test_an_overdue_timer_fires_once_before_the_next_call_or_message(box, event):
    for id in "ab":
        Tally.get(id).arm(10)
    box.jump(10)
    getattr(box, event)()
    assert Tally.get("a").add() == melee.send(Tally.get("b").add, request_id="1").value == 101
    assert box.advance(100) == []


def test_a_timer_that_is_not_due_waits_through_calls(box):
    Tally.get("a").arm(10)
    box.jump(9.999)
    assert Tally.get("a").add() == 1


def test_setup_runs_and_arms_once_through_unloads_restarts_and_crashes(box):
    for _ in range(10):
        for event in (box.unload, box.restart, box.crash):
            assert Seeded.get("a").seeds() == 1
            assert box.advance(1) == []
            event()
    assert times(box.advance(1000)) == [100]


@pytest.mark.parametrize("error", [ValueError("bug"), Reject("no"), SystemExit(1)], ids=repr)
def test_a_firing_that_raises_is_rolled_back_and_retried_with_backoff(box, ring, error):
    ring(raising(error))
    Alarm.get("a").arm({"after": 0})
    tries = times(box.advance(3000, raises=False))
    gaps = [later - earlier for earlier, later in zip(tries, tries[1:], strict=False)]
    assert gaps == [2, 4, 8, 16, 32, 64, 128, 256, 512, 600, 600, 600]
    assert (Alarm.get("a").rings(), Alarm.list()[0]["status"]) == ([], "failing")


def test_a_failing_timer_is_never_given_up_and_a_fix_heals_it(box, ring):
    ring(raising(ValueError()))
    Alarm.get("a").arm({"after": 0})
    assert len(box.advance(86400, raises=False)) > 144
    ring(None)
    assert [firing.error for firing in box.advance(86400)] == [None]
    assert (len(Alarm.get("a").rings()), Alarm.list()[0]["status"]) == (1, "ok")


def test_a_timer_that_is_backing_off_does_not_fire_before_a_call(box, ring):
    ring(raising(ValueError()))
    Alarm.get("a").arm({"after": 0})
    box.advance(1, raises=False)
    ring(None)
    assert Alarm.get("a").rings() == []


def test_an_overdue_firing_that_raises_does_not_fail_the_call(box):
    Tally.get("a").arm(0, True)
    assert Tally.get("a").add() == 1


def test_a_failing_timer_is_tried_at_once_under_new_code(box, ring):
    ring(raising(ValueError()))
    Alarm.get("a").arm({"after": 0})
    box.advance(100, raises=False)
    ring(None)
    box.restart()
    assert times(box.settle()) == [100]


def test_a_repeating_timer_finds_its_beat_again_after_failing(box, ring):
    ring(raising(ValueError()))
    Alarm.get("a").arm({"every": 60})
    box.advance(61, raises=False)
    ring(None)
    assert times(box.advance(120)) == [62, 120, 180]


def test_a_failed_firing_is_logged_with_the_users_traceback_alone(box, caplog):
    Tally.get("a").arm(0, True)
    box.settle(raises=False)
    [message] = caplog.messages
    assert "Tally/a" in message and "in on_timer" in message and "ValueError: the timer is broken" in message
    assert OUR_CODE not in message


def test_a_defect_in_a_firing_suspends_the_object(box, ring):
    ring(raising(Defect("broken rule")))
    Alarm.get("a").arm({"after": 0})
    assert len(box.advance(3600, raises=False)) == 1
    with pytest.raises(Suspended, match="broken rule"):
        Alarm.get("a").rings()


def test_a_renamed_class_keeps_its_timer_until_it_is_renamed_back(box):
    Alarm.get("a").arm({"after": 10})
    box.restart(App(classes=[Tally]))
    assert box.advance(100) == []
    assert [(row["class"], row["status"]) for row in box.operator.objects()] == [("Alarm", "orphaned")]
    box.restart(APP)
    assert times(box.advance(100)) == [100]


def test_a_clock_that_is_set_back_fires_nothing_early(box):
    Alarm.get("a").arm({"after": 120})
    box.advance(60)
    box.jump(-3600)
    assert times(box.advance(3600 + 60)) == [120]


@pytest.mark.slow
def test_the_timer_loop_follows_a_wall_clock_that_steps(tmp_path, monkeypatch):
    real, offset, readings = time.time, [0], []
    monkeypatch.setattr(time, "time", lambda: readings.append(1) or real() + offset[0])

    def rings(id):
        return APP.operator.inspect(Alarm, id)["state"]["values"].get("rings", [])

    with APP.open(data=tmp_path):
        Alarm.get("hourly").arm({"every": 3600})
        for count, step in enumerate([7200, 10 * 365 * 86400], 1):
            offset[0] += step
            wait_for(lambda count=count: len(rings("hourly")) >= count)
        Alarm.get("soon").arm({"after": 60})
        offset[0] -= 7200
        readings.clear()
        Alarm.get("marker").arm({"after": 0.3})
        wait_for(lambda: rings("marker"))
        assert (len(rings("hourly")), rings("soon")) == (2, [])
        assert len(readings) < 200


@pytest.fixture
def project(tmp_path):
    project = tally_project(
        tmp_path,
        """
        class Eager(Durable):
            def start(self):
                self.timer(after=0)

            def on_timer(self):
                if self.storage.put("rounds", self.rounds() + 1) < 100 or not self.storage.get("seen"):
                    self.timer(after=0)

            def rounds(self):
                return self.storage.get("rounds", 0)

            def see(self):
                return self.storage.put("seen", self.rounds())

        @app.post("/eager/:method")
        def eager(request):
            return [getattr(Eager.get("e"), request.params["method"])()]

        @app.post("/arm/:after")
        def arm(request):
            Tally.get("a").arm(float(request.params["after"]))

        @app.get("/total")
        def total(request):
            return [Tally.get("a").total()]
        """,
    )
    yield project
    project.close()


def test_a_timer_that_came_due_after_a_kill_fires_once_with_no_request(project):
    server = project.start()
    server.post("/arm/3600")
    server.kill()
    with (project.root / "app.py").open("a") as source:
        source.write("\nreal = time.time\ntime.time = lambda: real() + 7200\n")
    server = project.start()
    server.wait_for_output("timer Tally/a -> on_timer\n")
    server.kill()
    assert project.start().get("/total").json() == [100]


def test_a_timer_that_rearms_at_once_fires_every_time_and_lets_requests_in(project):
    server = project.start("serve")
    server.post("/eager/start")
    server.wait_for_output("timer Eager/e")
    [seen] = server.post("/eager/see").json()  # the firings go on until this has got in
    server.wait_for_output("timer Eager/e", max(100, seen + 1))
    assert server.post("/eager/rounds").json() == [max(100, seen + 1)]


@pytest.fixture
def quick_folder():
    """A folder in memory if there is room for one, since thousands of files take long to sync on a busy disk."""
    roomy = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 2**30
    with tempfile.TemporaryDirectory(dir="/dev/shm" if roomy else None) as folder:
        yield folder


@pytest.mark.slow
@pytest.mark.posix("it limits a process's descriptors")
def test_two_thousand_timers_due_at_once_fire_once_each_on_256_descriptors(quick_folder, project):
    import resource

    with APP.sandbox(start=time.time() - 60) as box:  # which makes the files without waiting for the disk
        for number in range(2000):
            Tally.get(str(number)).arm(30)
        box.restart()
        shutil.copytree(box.data, quick_folder, dirs_exist_ok=True)
    project.env["MELEE_DATA"] = quick_folder
    server = project.start("serve", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)))
    statuses = set()

    def all_fired():
        statuses.add(server.get("/total").status)
        return server.output.count("-> on_timer") >= 2000

    wait_for(all_fired, timeout=120)
    assert server.stop() == 0
    fired = [line.partition(" ")[2] for line in server.lines if "on_timer" in line]
    assert sorted(fired) == sorted(f"timer Tally/{number} -> on_timer\n" for number in range(2000))
    assert statuses == {200}
    assert "failed" not in server.output
