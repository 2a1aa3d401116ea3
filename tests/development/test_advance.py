"""`melee advance` moves the clock of a running `melee dev`. Going back is in test_rewind.py."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime

import pytest
from support import MELEE, wait_for, with_prelude

from development.diary_app import APP, DAY, HOUR, Dev, ahead_by


@pytest.fixture(scope="module")
def shared(module_project):
    module_project.env["TZ"] = "XST-5"  # five hours east of UTC
    # Nobody need sit through the five seconds that an advance gives an operation.
    return Dev(module_project, program=with_prelude("internals._OPERATION_SECONDS /= 5"))


@pytest.fixture
def dev(shared):
    """At the real time, with no data."""
    shared.server.lines.clear()
    shared.ask("reset")
    shared.server.wait_for_output("reloaded")
    shared.server.lines.clear()
    (shared.project.root / "released").unlink(missing_ok=True)
    return shared


# Where to


@pytest.mark.parametrize(
    ("when", "seconds"),
    [("90s", 90), ("10m", 600), ("3h", 3 * HOUR), ("2d", 2 * DAY), ("1w", 7 * DAY), ("1h30m", 5400), ("1.5d", 129_600)],
)
def test_a_span_moves_the_clock_by_that_much(dev, when, seconds):
    before = dev.clocks()[0]
    result = dev.advance(when)
    assert before + seconds <= result["to"] <= time.time() + seconds
    assert dev.clocks()[0] >= result["to"] and dev.clocks()[0] == ahead_by(seconds)


@pytest.mark.parametrize("when", ["2131-01-31T19:00Z", "2131-01-31T21:00+02:00", "2131-02-01T00:00", "2131-02-01"])
def test_an_iso_time_is_gone_to_and_is_local_unless_it_names_its_offset(dev, when):
    moment = datetime(2131, 1, 31, 19, tzinfo=UTC).timestamp()
    assert dev.advance(when)["to"] == moment
    assert moment <= dev.clocks()[0] < moment + 60


@pytest.mark.parametrize(
    ("when", "complaint"),
    [
        ("2001-01-01", "in the past.*melee rewind"),
        (-1, "in the past"),
        *((when, "90s, 10m, 3h, 2d or 1w, an ISO time.*or next") for when in ("", "3", "-1h", "3y", "soon", "1e9s")),
        ("99999999w", "1,000 years"),
    ],
)
def test_the_past_and_what_is_no_time_are_refused_and_leave_nothing_to_rewind(dev, when, complaint):
    assert re.search(complaint, dev.refusal("advance", when=when))
    assert dev.clocks() == [ahead_by(0)] * 5
    assert "nothing to rewind" in dev.refusal("rewind")


def test_the_past_is_that_of_the_moved_clock(dev):
    dev.advance("2d")
    assert "in the past" in dev.refusal("advance", when=(datetime.now(UTC) + timedelta(days=1)).isoformat())


def test_next_is_the_soonest_timer_or_delayed_message_one_at_a_time(dev):
    dev.call("remind", "third", {"after": 3 * HOUR})
    dev.call("write_later", "second", 2 * HOUR)
    dev.call("remind", "first", {"after": HOUR})
    for hours in (1, 2, 3):
        assert dev.advance("next")["now"] == ahead_by(hours * HOUR)
        assert dev.notes() == ["first", "second", "third"][:hours]


def test_next_is_also_the_retry_of_a_timer(dev):
    dev.call("fail_later", 60)
    dev.advance("1h")  # by when the waits are minutes long
    [timer] = dev.ask("inspect", cls="Diary", id="a")["timers"]
    result = dev.advance("next")
    assert result["firings"] == 1 and result["to"] == timer["at"]


def test_next_is_also_the_retry_of_an_operation(dev):
    dev.call("mail_later", "bounces", 60)
    assert dev.advance("next")["operations"] == 1
    dev.project.ask(dev.server, "advance", when="next")  # refused, if this machine has taken the 2 s to get here
    assert dev.notes() == ["bounces"]


def test_next_is_never_the_sweep_and_with_nothing_else_to_come_the_clock_stays(dev):
    assert dev.server.post("/receipt").status == 204
    assert "No timer, delayed message or retry is waiting" in dev.refusal("advance", when="next")
    assert dev.clocks()[0] == ahead_by(0)
    dev.call("remind", "far", {"after": 30 * DAY})
    assert dev.advance("next")["now"] == ahead_by(30 * DAY)


def test_next_is_also_the_retry_of_a_consumer(dev):
    dev.call("announce", "unreadable", 60)
    dev.advance("1h")  # by when the waits are minutes long
    before = dev.clocks()[0]
    assert [each["unread"] for each in dev.ask("consumers")] == [1]
    dev.project.write("released", "")
    assert dev.advance("next")["to"] > before
    assert dev.notes() == ["unreadable"]


def test_next_passes_over_the_timers_of_a_suspended_object(dev):
    dev.call("remind", "held up", {"after": HOUR}, id="b")
    dev.call("write_later", "held up", HOUR, id="b")
    dev.call("remind", "free", {"after": DAY})
    dev.call("break_down", id="b")
    wait_for(lambda: dev.ask("suspended"))
    assert dev.advance("next")["now"] == ahead_by(DAY)


def test_next_passes_over_a_timer_that_was_cancelled_or_put_off(dev):
    dev.call("remind", "moved", {"after": HOUR})
    dev.call("remind", "moved", {"after": DAY})
    dev.call("remind", "gone", {"after": 60}, id="b")
    dev.ask("destroy", cls="Diary", id="b")
    assert dev.advance("next")["now"] == ahead_by(DAY)


# On the way


def test_each_firing_comes_in_order_and_every_clock_in_it_says_its_own_time(dev):
    start = dev.call("remind", "daily", {"every": DAY})
    dev.call("remind", "once", {"after": 1.5 * DAY}, id="b")
    dev.call("write_later", "message", 2.5 * DAY)
    dev.call("remind", "too late", {"after": 3.1 * DAY})
    assert dev.advance("3d")["firings"] == 4
    expected = [("daily", 1), ("daily", 2), ("message", 2.5), ("daily", 3), ("once", 1.5)]
    assert dev.call("notes") + dev.call("notes", id="b") == [
        [text, [pytest.approx(start + days * DAY, abs=25)] * 5] for text, days in expected
    ]
    dev.server.wait_for_output("is 3 d ahead")
    assert re.findall(r"^timer Diary/(\w)", dev.server.output, re.MULTILINE) == ["a", "b", "a", "a"]


def test_afterwards_every_clock_of_a_handler_runs_on_from_there_and_timers_fire_by_themselves(dev):
    dev.clocks()  # so that app.db is open on the real time
    dev.advance("1w")
    before = dev.clocks()
    assert before == [ahead_by(7 * DAY)] * 5
    dev.call("remind", "soon", {"after": 0.05})
    wait_for(dev.notes)
    assert all(later > earlier for earlier, later in zip(before, dev.clocks(), strict=True))


def test_a_consumer_reads_an_entry_at_the_time_of_its_publishing(dev):
    dev.call("announce", "news", DAY)
    dev.advance("1w")
    assert dev.call("notes") == [["news", [ahead_by(DAY)] * 5]]


def test_a_stored_reply_expires_on_the_way(dev):
    for _ in range(2):
        dev.server.post("/receipt")
    dev.advance("1d")
    dev.server.post("/receipt")
    assert dev.notes() == ["paid", "paid"]


def test_http_dates_and_the_deadline_of_a_request_stay_real(dev):
    script = (
        f"import urllib.request as r; print(r.build_opener(r.ProxyHandler({{}})).open('{dev.server.url}/wait').read())"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as client:
        try:
            dev.server.wait_for_output("waiting")
            dev.advance("1w")
            date = dev.server.get("/clocks").headers["Date"]
            dev.call("remind", "the deadlines have been looked at", {"after": 0.25})
            wait_for(dev.notes)
        finally:
            dev.project.write("released", "")
        assert "released" in client.stdout.read()
    assert parsedate_to_datetime(date).timestamp() == ahead_by(0)


def test_operations_really_run_at_their_own_time_and_the_command_says_so(dev):
    dev.call("mail_later", "your trial has ended", DAY)
    done = dev.project.melee("advance", "2d")
    assert done.returncode == 0 and "Timers fired: 1. Operations, which really ran: 1." in done.stdout
    assert "is 2 d ahead" in done.stdout and "melee rewind" in done.stdout
    assert dev.call("notes") == [["your trial has ended", [ahead_by(DAY)] * 5]]
    dev.server.wait_for_output("mailed: your trial has ended")


def test_the_clock_goes_on_past_a_slow_operation_whose_result_comes_later(dev):
    dev.call("mail_later", "slow", HOUR)
    dev.call("remind", "after it", {"after": 2 * HOUR})
    dev.advance("1d")
    dev.server.wait_for_output("An operation is still running")
    assert dev.notes() == ["after it"]
    dev.project.write("released", "")
    wait_for(lambda: dev.notes() == ["after it", "slow"])


@pytest.mark.slow
def test_an_operation_is_waited_for_five_seconds(project):
    dev = Dev(project)
    dev.call("mail_later", "slow", HOUR)
    start = time.monotonic()
    assert dev.advance("1d")["operations"] == 1
    assert time.monotonic() - start >= 5
    dev.server.wait_for_output("An operation is still running after 5 s")


def test_a_timer_that_fails_stops_no_other(dev):
    dev.call("fail_later", 60)
    dev.call("remind", "unharmed", {"after": HOUR})
    assert dev.advance("2h")["done"] and dev.notes() == ["unharmed"]
    dev.server.wait_for_output("the pen is dry")


def test_a_backup_in_the_middle_of_an_advance_has_the_clock_that_goes_with_its_work(dev, tmp_path):
    start = dev.call("times")[0]
    dev.call("tick", DAY)
    options = {"cwd": dev.project.root, "env": dev.project.env, "stdout": subprocess.DEVNULL}
    with subprocess.Popen([*MELEE, "advance", "40000w"], **options) as command:
        try:
            dev.server.wait_for_output("timer Diary/a", 20)
            dev.ask("backup", path=str(tmp_path))
        finally:
            command.send_signal(signal.SIGINT)
    dev.ask("restore", path=str(tmp_path))
    ticks = dev.call("ticks")
    assert ticks >= 19 and dev.clocks()[0] == pytest.approx(start + ticks * DAY, abs=60)


def test_long_work_shows_its_progress_and_ctrl_c_leaves_the_clock_where_it_got_to(dev):
    dev.call("tick", HOUR)
    ours, theirs = pty.openpty()
    options = {"cwd": dev.project.root, "env": dev.project.env, "stdout": subprocess.PIPE, "stderr": theirs}
    with subprocess.Popen([*MELEE, "advance", "--json", "40000w"], **options) as command:
        try:
            assert select.select([ours], [], [], 15)[0] and re.search(rb"Advancing: \d+% done", os.read(ours, 999))
        finally:
            command.send_signal(signal.SIGINT)
        result = json.load(command.stdout)
    os.close(ours)
    os.close(theirs)
    assert command.returncode == 130 and not result["done"]
    assert dev.clocks()[0] == ahead_by(result["ahead"])
    assert dev.call("ticks") == result["firings"] == round(result["ahead"] / HOUR) > 0


# Around the server


def test_commands_use_the_moved_clock(dev):
    dev.call("note", "made")
    dev.advance("1w")
    [row] = dev.project.json("sql", "Diary", "a", "SELECT unixepoch() AS now")
    assert row["now"] == ahead_by(7 * DAY)


def test_a_connected_process_follows_the_clock_there_and_back(dev):
    script = """
from datetime import UTC, datetime, timedelta
import melee
from app import SQL_NOW, app
def show():
    print(melee.now(), app.db.first(SQL_NOW)["now"])
app.connect()
show()
app.operator.advance(timedelta(days=1))
show()
app.operator.advance(datetime.fromtimestamp(melee.now() + 86_400, UTC))
show()
app.operator.rewind()
show()
"""
    done = dev.project.run(sys.executable, "-c", script)
    assert list(map(float, done.stdout.split())) == [ahead_by(days * DAY) for days in (0, 0, 1, 1, 2, 2, 0, 0)], done


def test_the_clock_stays_while_the_app_does_not_build_and_is_kept_through_a_reload(dev):
    dev.advance("1d")
    dev.project.write("app.py", APP + "broken(")
    try:
        dev.server.wait_for_output("does not build")
        assert "does not build" in dev.refusal("advance", when="1d")
    finally:
        dev.project.write("app.py", APP)
        dev.server.wait_for_output("reloaded")
    assert dev.clocks() == [ahead_by(DAY)] * 5


def test_without_time_machine_only_a_class_that_reads_pythons_clock_keeps_the_clock_from_moving(project):
    plain = (
        "import time, melee\napp = melee.App()\nclass Watch(melee.Durable):\n    def read(self):\n        return {}\n"
    )
    project.write("app.py", plain.format("time.time()"))
    server = project.start(program=[*MELEE[:2], "import sys; sys.modules['time_machine'] = None; " + MELEE[2]])
    message = project.ask(server, "advance", when="1d").json()["message"]
    assert "app.py:5: Watch calls time.time()" in message and "pip install time-machine" in message
    assert "nothing to rewind" in project.ask(server, "rewind").text

    project.write("app.py", plain.format("[melee.now(), self.storage.first('SELECT unixepoch() AS now')['now']]"))
    server.wait_for_output("reloaded")
    assert project.ask(server, "advance", when="1d").status == 200
    assert project.ask(server, "call", cls="Watch", id="w", method="read").json() == [ahead_by(DAY)] * 2

    project.write("app.py", plain.format("time.time()"))
    server.wait_for_output("pip install time-machine")
    assert server.get("/").status == 500
    assert project.ask(server, "rewind").status == 200
    wait_for(lambda: server.get("/").status == 404)


def test_the_terminal_lists_the_first_firings_of_a_long_advance_and_counts_the_rest(dev):
    dev.call("tick", 60)
    fired = dev.advance("1d")["firings"]
    dev.server.wait_for_output("The clock says")
    output = dev.server.output
    counted = re.findall(r"More timers fired, until .*: ([\d,]+) of Diary\.\w+\.$", output, re.MULTILINE)
    assert output.count("timer Diary/a -> ") == 30
    assert 30 + sum(int(count.replace(",", "")) for count in counted) == fired >= 1440

    dev.advance("2m")
    dev.server.wait_for_output("timer Diary/a -> ", 32)


def test_an_advance_says_how_many_tries_failed_and_the_terminal_has_only_a_few_tracebacks(dev):
    assert "failures" not in dev.advance("1s")
    dev.call("fail_later", 60)
    done = dev.project.melee("advance", "1d")
    dev.server.wait_for_output(r"that failed")
    fired, failed = re.match(r"Timers fired: (\d+)\..*\nTries that failed: (\d+)\.", done.stdout).groups()
    assert done.returncode == 0 and int(fired) == int(failed) > 140
    assert 0 < dev.server.output.count("OSError: the pen is dry") < 50
