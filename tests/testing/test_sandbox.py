"""The sandbox: temporary data, a stopped clock, and nothing running until the test says so."""

import ctypes
import gc
import os
import sys
import tempfile
import threading
import time
import traceback
from datetime import UTC, datetime, timedelta

import pytest
from support import POSIX

import melee
from melee import App, Durable, Reject, live, now, redirect

HOUR = 3600


class Clock(Durable):
    def on_load(self):
        self.calls = 0

    def arm(self, options, then=None):
        self.timer(**options)
        self.storage.put("then", then)

    def on_timer(self):
        then = self.storage.get("then")
        if then == "spin":
            return self.timer(after=0)
        self.storage.put("seen", [*self.seen(), now()])
        if then == "raise":
            raise ValueError("the spring broke")

    def seen(self):
        return self.storage.get("seen", [])

    def calls_since_load(self):
        self.calls += 1
        return self.calls

    def tell(self, method):
        self.outbox.send(getattr(Clock.get("other"), method))

    def refuse(self):
        raise Reject("no")

    def fail(self):
        raise KeyError("lost")


app = App(classes=[Clock])
clock = Clock.get("c")


@app.post("/login")
def log_in(request):
    request.session["user"] = request.form["user"]
    return redirect("/me")


@app.get("/me")
def me(request):
    return {"user": request.session.get("user"), "agent": request.headers.get("user-agent"), "now": now()}


@app.put("/echo")
def echo(request):
    return request.json()


@app.get("/seen")
def seen(request):
    return live(clock.seen)


@pytest.fixture
def box():
    with app.sandbox(start=0) as box:
        yield box


@pytest.mark.parametrize("start", [1_700_000_000, datetime.fromtimestamp(1_700_000_000, UTC)])
def test_the_clock_stands_at_start(start):
    with app.sandbox(start=start):
        clock.seen()
        assert now() == Clock.list()[0].created_at == 1_700_000_000


def test_with_no_start_the_clock_stands_at_now_and_is_the_real_one_afterwards():
    before = time.time()
    with app.sandbox() as box:
        assert before - 1 <= now() == now() <= time.time()
        box.advance(HOUR)
    assert before <= now() <= time.time()


def test_a_naive_start_is_refused():
    with pytest.raises(ValueError, match="timezone"):
        app.sandbox(start=datetime(2030, 1, 1))


def test_an_hourly_timer_fires_24_times_in_a_day_each_at_its_own_time(box):
    clock.arm({"every": HOUR})
    assert box.advance(timedelta(minutes=59)) == []
    firings = box.advance(24 * HOUR - 59 * 60)
    assert clock.seen() == [firing.at for firing in firings] == [hour * HOUR for hour in range(1, 25)]
    assert {(str(firing), firing.error) for firing in firings} == {("timer Clock/c -> on_timer", None)}
    assert now() == 24 * HOUR


def test_the_timers_of_several_objects_fire_in_order_of_time(box):
    Clock.get("slow").arm({"every": 5})
    Clock.get("fast").arm({"every": 3})
    assert [(firing.name, firing.at) for firing in box.advance(10)] == [
        ("Clock/fast", 3),
        ("Clock/slow", 5),
        ("Clock/fast", 6),
        ("Clock/fast", 9),
        ("Clock/slow", 10),
    ]


@pytest.mark.parametrize("steps", [10, 100])
def test_small_advances_add_up_to_the_end(steps):
    with app.sandbox(start=1_700_000_000) as box:
        clock.arm({"after": steps / 10})
        assert [len(box.advance(0.1)) for _ in range(steps)] == [0] * (steps - 1) + [1]


def test_nothing_runs_until_the_test_says_so(box):
    threads = set(threading.enumerate())
    clock.arm({"after": 0})
    assert box.operator.inspect(Clock, "c")["timer_at"] == 0
    assert set(threading.enumerate()) <= threads
    assert [firing.at for firing in box.settle()] == [0]


def test_jump_runs_nothing_and_the_missed_periods_fire_once(box):
    clock.arm({"every": HOUR})
    box.jump(timedelta(hours=5.5))
    assert "seen" not in box.operator.inspect(Clock, "c")["state"]["values"]
    assert [firing.at / HOUR for firing in box.advance(HOUR)] == [5.5, 6]


def test_time_goes_back_only_by_a_jump_and_nothing_fires_early(box):
    clock.arm({"after": 10})
    with pytest.raises(ValueError, match="jump"):
        box.advance(-1)
    box.jump(-100)
    assert box.advance(109) == []
    assert len(box.advance(1)) == 1


def test_a_firing_that_raises_fails_the_test_with_the_users_traceback(box):
    clock.arm({"after": 5}, "raise")
    with pytest.raises(ValueError, match="the spring broke") as caught:
        box.advance(60)
    last = traceback.extract_tb(caught.value.__traceback__)[-1]
    assert (last.filename, last.name) == (__file__, "on_timer")
    assert "raises=False" in caught.value.__notes__[0]
    assert now() == 5


def test_with_raises_false_each_failed_firing_carries_its_error(box):
    clock.arm({"after": 5}, "raise")
    firings = box.advance(20, raises=False)
    assert [(firing.at, type(firing.error)) for firing in firings] == [(at, ValueError) for at in (5, 7, 11, 19)]
    assert clock.seen() == []


def test_a_message_that_raises_fails_the_test_but_a_rejection_does_not(box):
    clock.tell("refuse")
    box.settle()
    clock.tell("fail")
    with pytest.raises(KeyError, match="lost"):
        box.settle()


@pytest.mark.slow
def test_a_timer_that_rearms_for_ever_at_one_instant_fails_with_a_sentence(box):
    clock.arm({"after": 0}, "spin")
    with pytest.raises(melee.Error, match="Clock/c re-arms its timer for ever"):
        box.advance(1)


@pytest.mark.parametrize("how", ["unload", "restart", "crash"])
def test_an_interruption_drops_the_instance_and_keeps_the_data_timer_and_clock(box, how):
    clock.arm({"every": 10})
    box.advance(15)
    assert [clock.calls_since_load(), clock.calls_since_load()] == [1, 2]
    getattr(box, how)()
    assert (clock.calls_since_load(), now()) == (1, 15)
    getattr(box, how)()
    assert [firing.at for firing in box.advance(5)] == [20]
    assert clock.seen() == [10, 20]


def test_a_crash_skips_what_a_clean_stop_does(box):
    def in_the_main_file(text):
        return text.encode() in (box.data / "objects/Clock/c.sqlite").read_bytes()

    clock.arm({"after": 1}, "before the restart")
    box.restart()
    assert in_the_main_file("before the restart")
    clock.arm({"after": 1}, "before the crash")
    box.crash()
    assert not in_the_main_file("before the crash")
    assert box.operator.inspect(Clock, "c")["state"]["values"]["then"] == "before the crash"


def test_restart_deploys_another_version_and_one_that_does_not_build_changes_nothing(box):
    def version(**members):
        return App(classes=[type("Clock", (Clock,), members)])

    clock.arm({"after": 1})
    with pytest.raises(melee.BuildError):
        box.restart(version(storage=1))
    box.restart(version(on_timer=lambda self: self.storage.put("seen", "the new code")))
    box.crash()
    box.advance(1)
    assert clock.seen() == "the new code"


def test_the_client_sends_forms_json_and_headers_and_keeps_cookies_through_a_restart(box):
    reply = box.client.post("/login", data={"user": "é & co"})
    assert (reply.status, reply.headers["Location"]) == (303, "/me")
    box.restart()
    box.advance(7)
    assert box.client.get("/me", headers={"User-Agent": "test"}).json() == {"user": "é & co", "agent": "test", "now": 7}
    assert box.client.put("/echo", json={"a": [1]}).json() == {"a": [1]}
    assert box.client.put("/echo", data="{").status == 400
    assert box.client.get("/nowhere").status == 404


def test_the_client_sees_what_a_stream_has_sent_so_far(box):
    stream = box.client.get("/seen")
    clock.arm({"every": 10})
    assert stream.events() == [[]]
    box.advance(20)
    assert stream.events() == [[], [10], [10, 20]]


def test_the_innermost_sandbox_wins_over_others_and_over_an_open_app(tmp_path):
    with app.sandbox(start=1), app.open(data=tmp_path):
        clock.seen()
        with app.sandbox(start=2):
            assert (now(), Clock.count()) == (2, 0)
        assert (now(), Clock.count()) == (1, 1)
    assert not (tmp_path / "objects").exists()


def test_a_handle_reaches_the_sandbox_from_another_thread(box):
    thread = threading.Thread(target=clock.arm, args=({"after": 5},))
    thread.start()
    thread.join()
    assert [firing.at for firing in box.advance(5)] == [5]


def test_a_sandbox_ignores_the_apps_own_data(tmp_path, monkeypatch):
    monkeypatch.setenv("MELEE_DATA", str(tmp_path / "from-env"))
    with App(classes=[Clock], root=tmp_path, data=tmp_path / "given").sandbox() as box:
        clock.seen()
        assert (box.data / "objects/Clock/c.sqlite").is_file()
    assert list(tmp_path.iterdir()) == []


def test_a_closed_sandbox_says_so_and_does_not_pretend_that_time_passed():
    with app.sandbox() as box:
        clock.arm({"after": 1})
    with pytest.raises(melee.Error, match="No app is open"):
        clock.seen()
    for use in (box.settle, box.restart, box.crash):
        with pytest.raises(melee.Error, match="closed"):
            use()
    assert not box.data.exists()


def count_descriptors():
    if POSIX:
        return len(os.listdir("/dev/fd"))
    count, this_process = ctypes.c_ulong(), ctypes.c_void_p(-1)
    assert ctypes.windll.kernel32.GetProcessHandleCount(this_process, ctypes.byref(count))
    return count.value


@pytest.mark.slow
def test_a_thousand_sandboxes_leave_no_data_thread_descriptor_or_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gc.collect()
    threads, descriptors, boxes = set(threading.enumerate()), count_descriptors(), []
    for _ in range(1000):
        with app.sandbox() as box:
            boxes.append(box)  # so that it is closing that frees things, and not the collector
            assert Clock.count() == 0
            clock.arm({"after": 1})
    assert set(threading.enumerate()) <= threads
    assert count_descriptors() <= descriptors
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_same_test_takes_the_same_steps_whatever_the_hash_seed(project):
    script = """
        import melee

        app = melee.App()

        @melee.operation
        def work(id):
            print("work", id)

        @app.consumer("ticks")
        def first(entry):
            print("first", entry.id)

        @app.consumer("ticks")
        def second(entry):
            print("second", entry.id)

        class Ant(melee.Durable):
            def setup(self):
                self.timer(every=10)

            def on_timer(self):
                print("timer", type(self).__name__, self.id, melee.now())
                self.outbox.start("work", work, self.id, then=self.hear)
                self.outbox.publish("ticks", 1)
                for id in "xyz":
                    self.outbox.send(Bee.get(id).hear, self.id, then=self.hear)

            def hear(self, what, id=None):
                print("hear", self.id, what)

        class Bee(Ant):
            pass

        with app.sandbox(start=0) as box:
            for id in "abcde":
                Ant.get(id).hear("hello")
            for interruption in (box.unload, box.crash, box.restart):
                box.advance(10)
                box.jump(10)
                Ant.get("c").hear("late")
                interruption()
            box.settle()
    """
    project.write("steps.py", script)
    runs = [project.run(sys.executable, "steps.py", env=project.env | {"PYTHONHASHSEED": seed}) for seed in "12"]
    assert runs[0].stdout.count("\n") > 300, runs[0].stderr
    assert runs[0].stdout == runs[1].stdout


@melee.operation(retries=3)
def charge(cents):
    raise ConnectionError("there is no bank")


class Payer(Durable):
    def pay(self):
        self.outbox.start("charge", charge, 100, then=self._ended, failed=self._ended)

    def _ended(self, outcome, cents):
        self.storage.put("outcome", outcome)

    def outcome(self):
        return self.storage.get("outcome")


def expect_200(cents):
    assert cents == 200


async def expect_200_later(cents):
    expect_200(cents)


@pytest.mark.parametrize("raises", [True, False])
@pytest.mark.parametrize("stub", [expect_200, expect_200_later, lambda cents: pytest.fail("100 == 200")])
def test_a_failed_assertion_in_a_stub_fails_the_test_and_is_not_retried_away(stub, raises):
    with App(classes=[Payer]).sandbox() as box:
        box.stub(charge, stub)
        Payer.get("p").pay()
        with pytest.raises((AssertionError, pytest.fail.Exception), match="100 == 200") as caught:
            box.advance(HOUR, raises=raises)
    assert caught.value.__notes__ == ["It was raised in the stub of charge, for Payer/p."]


def test_another_error_in_a_stub_is_the_operations_failure():
    with App(classes=[Payer]).sandbox() as box:
        box.stub(charge, lambda cents: cents / 0)
        Payer.get("p").pay()
        box.advance(HOUR)
        assert "ZeroDivisionError" in Payer.get("p").outcome()
