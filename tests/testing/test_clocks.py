"""In a sandbox, and under Trio's MockClock, Python's and SQL's clocks tell the test's time."""

import asyncio
import contextlib
import sqlite3
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta

import freezegun
import jwt
import pytest
import time_machine
import trio
from support import wait_for

import melee
from melee import App, Durable, now

DAY = 86_400
START = datetime(2001, 2, 3, 12, tzinfo=UTC).timestamp()
ELSEWHEN = datetime(1990, 1, 1, tzinfo=UTC)
SECRET = "a secret that is long enough for HS256"
SQL_CLOCKS = "SELECT unixepoch('now', 'subsec') AS now, CURRENT_TIMESTAMP AS stamp"


def real_time():
    """As told by another SQLite than melee's, which no one patches."""
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        return db.execute("SELECT (julianday('now') - 2440587.5) * 86400").fetchone()[0]


def is_real(moment):
    return abs(moment - real_time()) < DAY


def stamp(moment):
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%d %H:%M:%S")


def python_clocks():
    return [now(), time.time(), time.time_ns() / 10**9, datetime.now(UTC).timestamp(), date.today().isoformat()]


def python_clocks_at(moment):
    return [moment] * 4 + [date.fromtimestamp(moment).isoformat()]


def sql_clocks_at(moment):
    return {"now": moment, "stamp": stamp(moment)}


@melee.operation
def look():
    return python_clocks()


class Watch(Durable):
    def on_load(self):
        self.calls = 0

    def use(self):
        self.calls += 1
        return self.calls

    def clocks(self):
        return [python_clocks(), dict(self.storage.query(SQL_CLOCKS)[0])]

    def rows(self, sql):
        return [list(row.values()) for row in self.storage.query(sql)]

    def arm(self, options):
        self.timer(**options)

    def on_timer(self):
        self.note(self.clocks())

    def poll(self):
        self.timer(self.poll, at=time.time() + 60)

    def wait(self, seconds):
        self.timer(self._expire, deadline := time.time() + seconds, at=deadline)

    def _expire(self, deadline):
        self.note(time.time() - deadline)

    def operate(self):
        self.outbox.start("look", look, then=self.note)

    def note(self, value):
        self.storage.put("notes", [*self.notes(), value])

    def notes(self):
        return self.storage.get("notes", [])


class Trial(Durable):
    def setup(self):
        self.storage.put("ends", (datetime.now() + timedelta(days=14)).isoformat())

    def is_over(self):
        return datetime.now() > datetime.fromisoformat(self.storage.get("ends"))

    def token(self):
        return jwt.encode({"exp": datetime.now(UTC) + timedelta(hours=1)}, SECRET)

    def accepts(self, token):
        with contextlib.suppress(jwt.ExpiredSignatureError):
            return bool(jwt.decode(token, SECRET, ["HS256"]))
        return False


watch = Watch.get("w")


@pytest.fixture
def app(project):
    table = "CREATE TABLE made (at DEFAULT CURRENT_TIMESTAMP); INSERT INTO made DEFAULT VALUES;"
    project.write("db/migrations/001_made.sql", table)
    project.write("db/objects/watch/001_made.sql", table)
    return App(classes=[Watch, Trial], root=project.root)


@pytest.fixture
def box(app):
    with app.sandbox(START) as box:
        yield box


# What follows the sandbox


@pytest.mark.parametrize(("move", "seconds"), [("advance", 0), ("advance", 3 * DAY + 0.25), ("jump", -DAY)])
def test_every_clock_agrees_in_the_test_an_object_app_db_and_another_thread(app, box, move, seconds):
    def everywhere():
        return [python_clocks(), dict(app.db.query(SQL_CLOCKS)[0]), *watch.clocks()]

    everywhere()
    getattr(box, move)(seconds)
    expected = [python_clocks_at(START + seconds), sql_clocks_at(START + seconds)] * 2
    assert everywhere() == expected
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(everywhere).result() == expected


def test_each_firing_reads_its_own_time_on_every_clock(box):
    watch.arm({"every": DAY})
    box.advance(2.5 * DAY)
    assert watch.notes() == [[python_clocks_at(at), sql_clocks_at(at)] for at in (START + DAY, START + 2 * DAY)]


def test_an_operation_reads_the_sandboxs_time(box):
    watch.operate()
    box.jump(DAY)
    box.settle()
    assert watch.notes() == [python_clocks_at(START + DAY)]


@pytest.mark.parametrize("how", ["unload", "restart", "crash"])
def test_the_clocks_still_follow_after_an_interruption(app, box, how):
    watch.clocks()
    getattr(box, how)()
    box.advance(5)
    assert watch.clocks() == [python_clocks_at(START + 5), sql_clocks_at(START + 5)]
    assert app.db.query(SQL_CLOCKS) == [sql_clocks_at(START + 5)]


def test_a_timer_that_rearms_by_time_time_fires_ten_times_in_ten_minutes(box):
    watch.poll()
    assert [firing.at - START for firing in box.advance(600)] == list(range(60, 601, 60))


def test_a_timer_is_not_early_by_time_time_even_at_an_odd_fraction_of_a_second(box):
    for seconds in (0.1, 0.1, 0.1, 0.7, 1 / 3, 100 / 7):
        watch.wait(seconds)
        box.advance(to=now() + seconds + 0.1)
    assert [lateness for lateness in watch.notes() if lateness < 0] == []
    assert len(watch.notes()) == 6


def test_a_trial_that_reads_datetime_now_ends_after_fourteen_days(box):
    trial = Trial.get("t")
    assert not trial.is_over()
    box.advance(timedelta(days=13))
    assert not trial.is_over()
    box.advance(timedelta(days=2))
    assert trial.is_over()


def test_a_jwt_of_one_hour_expires_after_one_hour(box):
    token = Trial.get("t").token()
    box.advance(3599)
    assert Trial.get("t").accepts(token)
    box.advance(1)
    assert not Trial.get("t").accepts(token)


def test_an_objects_migration_reads_the_time_at_which_it_runs(project, box):
    watch.use()
    box.advance(DAY)
    assert Watch.get("later").rows("SELECT at FROM made") == [[stamp(START + DAY)]]
    project.write("db/objects/watch/002_again.sql", "INSERT INTO made DEFAULT VALUES;")
    box.restart()
    assert watch.rows("SELECT at FROM made") == [[stamp(START)], [stamp(START + DAY)]]


def test_app_dbs_migrations_and_defaults_read_the_time_of_each_sandbox(app):
    for start in (START, START + DAY):
        with app.sandbox(start) as box:
            app.db.run("INSERT INTO made DEFAULT VALUES")
            box.advance(60)
            app.db.run("INSERT INTO made DEFAULT VALUES")
            assert [row["at"] for row in app.db.query("SELECT at FROM made")] == [stamp(start + n) for n in (0, 0, 60)]


# What does not


def test_monotonic_time_and_sleeping_stay_real(box):
    before = time.monotonic()
    box.advance(365 * DAY)
    time.sleep(0.001)
    asyncio.run(asyncio.sleep(0.001))
    assert before < time.monotonic() < before + DAY
    assert time.time() == START + 365 * DAY


def test_patch_time_false_leaves_pythons_clocks_alone_and_still_moves_sqls(app):
    with app.sandbox(START, patch_time=False) as box:
        box.advance(DAY)
        (melees, *pythons, _), sql = watch.clocks()
        assert (melees, sql) == (START + DAY, sql_clocks_at(START + DAY))
        assert all(map(is_real, pythons))


def test_an_app_that_is_really_open_beside_a_sandbox_keeps_the_real_time(tmp_path):
    seen = []

    class Real(Durable):
        def arm(self):
            self.timer(every=0.01)

        def on_timer(self):
            if time.time() == START:
                seen.extend([now(), self.storage.query(SQL_CLOCKS)[0]["now"], real.db.query(SQL_CLOCKS)[0]["now"]])

    with App(classes=[Real]).open(tmp_path) as real:
        Real.get("r").arm()
        with App(classes=[Watch]).sandbox(START):
            assert all(map(is_real, wait_for(lambda: seen[:])))


# The real clock comes back


def test_the_real_clock_is_back_after_a_close_and_after_a_second_one(app):
    box = app.sandbox(START)
    for _ in range(2):
        box.close()
        assert is_real(time.time()) and is_real(now())


def test_the_real_clock_is_back_after_an_error(app):
    with pytest.raises(KeyError), app.sandbox(START):
        raise KeyError
    assert is_real(time.time())


def test_the_real_clock_is_back_after_an_opening_that_failed(app, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(FileNotFoundError):
        app.sandbox(START)
    assert is_real(time.time())


@pytest.mark.parametrize("first", [0, 1])
def test_of_two_sandboxes_the_later_has_the_clocks_and_they_may_close_in_either_order(app, first):
    starts = [START, START + DAY]
    with app.sandbox(starts[0]) as one, app.sandbox(starts[1]) as two:
        one.advance(0)
        assert python_clocks() == python_clocks_at(starts[1])
        [one, two][first].close()
        [two, one][first].advance(5)
        assert python_clocks() == python_clocks_at(starts[1 - first] + 5)
    assert is_real(time.time())


def test_a_step_reads_its_own_sandboxs_time_while_a_later_one_is_open(box):
    watch.arm({"after": 60})
    with App(classes=[Trial]).sandbox(START - DAY):
        box.advance(60)
        assert time.time() == START - DAY
    assert watch.notes() == [[python_clocks_at(START + 60), sql_clocks_at(START + 60)]]


def test_time_machine_and_cronsim_are_each_loaded_only_at_their_first_use(project):
    script = """
        import sys, melee

        class Alarm(melee.Durable):
            def arm(self, when):
                self.timer(self.arm, when, **when)

        def show():
            print([name for name in ("cronsim", "time_machine") if name in sys.modules])

        app = melee.App(classes=[Alarm])
        with app.open():
            Alarm.get("a").arm({"every": 60})
        show()
        with app.sandbox():
            show()
            Alarm.get("a").arm({"cron": "0 9 * * *"})
            show()
    """
    done = project.run(sys.executable, project.write("script.py", script))
    assert done.stdout.splitlines() == ["[]", "['time_machine']", "['cronsim', 'time_machine']"], done.stderr


# Without time-machine


@pytest.fixture
def no_time_machine(monkeypatch):
    monkeypatch.setitem(sys.modules, "time_machine", None)


def test_without_time_machine_an_app_that_reads_only_melees_and_sqls_clocks_is_tested_as_ever(no_time_machine):
    class Plain(Durable):
        def clocks(self):
            time.monotonic()
            return [now(), self.storage.query(SQL_CLOCKS)[0]["now"]]

    with App(classes=[Plain]).sandbox(START) as box:
        box.advance(5)
        assert Plain.get("p").clocks() == [START + 5] * 2
        assert is_real(time.time())


@pytest.mark.parametrize(
    ("imports", "call"),
    [
        ("import time", "time.time()"),
        ("from time import time as clock", "clock()"),
        ("from datetime import datetime", "datetime.now()"),
        ("import datetime as dt", "dt.datetime.now()"),
        ("from datetime import date", "date.today()"),
    ],
)
def test_without_time_machine_a_class_that_reads_pythons_clock_is_an_error_with_its_line(
    no_time_machine, project, imports, call
):
    source = f"{imports}\nimport melee\nclass Reader(melee.Durable):\n    def read(self):\n        return str({call})\n"
    names = {"__name__": "reader"}
    exec(compile(source, project.write("reader.py", source), "exec"), names)
    app = App(classes=[names["Reader"]])
    with pytest.raises(melee.Error, match="pip install time-machine") as caught:
        app.sandbox()
    assert f"reader.py:5: Reader calls {call}" in str(caught.value)
    app.sandbox(patch_time=False).close()


# Beside a test's own patches

PATCHES = pytest.mark.parametrize(
    "patch", [freezegun.freeze_time, lambda to: time_machine.travel(to, tick=False)], ids=["freezegun", "time-machine"]
)


def run_a_minute(box):
    watch.arm({"every": 20})
    watch.operate()
    start = now()
    assert [firing.at - start for firing in box.advance(60)] == [20, 40, 60]
    box.restart()
    assert len(watch.notes()) == 4


@PATCHES
def test_a_sandbox_inside_a_tests_own_patch_starts_at_its_time_and_gives_it_back(app, patch):
    with patch(ELSEWHEN):
        with app.sandbox() as box:
            assert now() == ELSEWHEN.timestamp()
            run_a_minute(box)
            assert time.time() == ELSEWHEN.timestamp() + (0 if patch is freezegun.freeze_time else 60)
        assert time.time() == ELSEWHEN.timestamp()
    assert is_real(time.time())


@PATCHES
def test_a_tests_own_patch_inside_a_sandbox_has_pythons_clocks_until_it_ends(box, patch):
    with patch(ELSEWHEN):
        run_a_minute(box)
        assert (time.time(), now()) == (ELSEWHEN.timestamp(), START + 60)
    assert python_clocks() == python_clocks_at(START + 60)


@PATCHES
def test_the_real_clock_is_back_when_a_tests_own_patch_outlasts_the_sandbox(box, patch):
    with patch(ELSEWHEN):
        box.close()
    assert is_real(time.time())


@PATCHES
def test_an_async_operation_can_sleep_under_a_tests_own_patch(app, patch):
    async def nap():
        before = trio.current_time()
        time.sleep(0.001)
        assert trio.current_time() > before, "Trio's clock stands still, so a sleep would never end"
        await trio.sleep(0.001)
        return "awake"

    with patch(ELSEWHEN), app.sandbox() as box:
        box.stub(look, nap)
        watch.operate()
        box.settle()
        assert watch.notes() == ["awake"]


# Under Trio's MockClock


async def test_every_clock_agrees_under_autojump_clock_and_is_real_afterwards(app, autojump_clock):
    async with app.running():
        start = now()
        await melee.call(watch.arm, {"after": 10 * DAY})
        await trio.sleep(30 * DAY)
        assert python_clocks() == python_clocks_at(start + 30 * DAY)
        assert await melee.call(app.db.query, SQL_CLOCKS) == [sql_clocks_at(start + 30 * DAY)]
        assert await melee.call(watch.notes) == [[python_clocks_at(start + 10 * DAY), sql_clocks_at(start + 10 * DAY)]]
    assert is_real(time.time())


async def test_a_calendar_timer_fires_at_its_local_time_under_autojump_clock(app, autojump_clock):
    async with app.running():
        await melee.call(watch.arm, {"cron": "30 9 * * *", "tz": "Asia/Kolkata"})
        await trio.sleep(3 * DAY + 0.5)
        notes = await melee.call(watch.notes)
    assert [(python[1] % DAY, sql["stamp"][11:]) for python, sql in notes] == [(4 * 3600, "04:00:00")] * 3


@pytest.mark.parametrize("again", range(8))  # since Trio runs the tasks of one tick in either order
async def test_pythons_clocks_follow_a_mock_clock_moved_by_hand_from_the_next_await(app, mock_clock, again):
    async with app.running():
        start = now()
        for days in (1, 2):
            mock_clock.jump(DAY)
            await trio.lowlevel.checkpoint()
            assert python_clocks() == python_clocks_at(start + days * DAY)


async def test_a_call_just_after_a_jump_by_hand_reads_the_new_time(app, mock_clock):
    async with app.running():
        start = now()
        mock_clock.jump(DAY)
        assert await melee.call(watch.clocks) == [python_clocks_at(start + DAY), sql_clocks_at(start + DAY)]


# The idle minute


@pytest.mark.parametrize("move", ["advance", "jump"])
def test_an_instance_is_dropped_after_an_idle_minute_and_not_while_it_is_used(box, move):
    counts = [watch.use()]
    for seconds in (59, 59, 60, 1):
        getattr(box, move)(seconds)
        counts.append(watch.use())
    assert counts == [1, 2, 3, 1, 2]


@pytest.mark.parametrize(("every", "counts"), [(59, [1, 2, 3]), (61, [1, 1, 1])])
def test_an_instance_is_dropped_between_the_firings_of_one_advance_too(every, counts):
    class Clock(Watch):
        def on_timer(self):
            self.note(self.use())

    with App(classes=[Clock]).sandbox() as box:
        Clock.get("c").arm({"every": every})
        box.advance(3 * every)
        assert Clock.get("c").notes() == counts


# Going to a moment


@pytest.mark.parametrize("moment", [START + DAY, datetime.fromtimestamp(START + DAY, UTC)])
def test_advance_to_a_moment_runs_all_until_then_that_moment_included(box, moment):
    watch.arm({"every": DAY / 2})
    assert [firing.at for firing in box.advance(to=moment)] == [START + DAY / 2, START + DAY]
    assert box.advance(to=moment) == []
    assert now() == START + DAY


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({}, TypeError, "either"),
        ({"seconds": 1, "to": START + 1}, TypeError, "either"),
        ({"to": START - 1}, ValueError, "use jump"),
        ({"to": datetime(2030, 1, 1)}, (TypeError, ValueError), "aware|time ?zone"),
        ({"to": "2030-01-01"}, TypeError, "to= takes Unix seconds or an aware datetime"),
        ({"to": timedelta(days=20_000)}, TypeError, "to= takes a moment"),
    ],
)
def test_advance_refuses_what_is_no_moment_ahead(box, arguments, error, words):
    with pytest.raises(error, match=words):
        box.advance(**arguments)
    assert now() == START
