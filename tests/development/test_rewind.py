"""The moved clock is kept with the data, only `melee dev` runs on it, and `melee rewind` goes back."""

import os
import pty
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from support import LONG, Project

import melee
from development.diary_app import APP, DAY, Dev, ahead_by


@pytest.fixture(scope="module")
def shared(module_project):
    return Dev(module_project)


@pytest.fixture
def dev(shared):
    """At the real time, with no data."""
    shared.ask("reset")
    return shared


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """An app whose server was killed two days ahead, with one note from before the move and one from after it."""
    project = Project(tmp_path_factory.mktemp("killed"))
    dev = Dev(project)
    try:
        dev.call("note", "before")
        dev.call("remind", "tomorrow", {"after": DAY})
        dev.advance("2d")
        dev.ask("backup", path=str(project.root / "ahead"))
    finally:
        project.close()
    return project


@pytest.fixture
def ahead(killed, project):
    """A copy of that app."""
    shutil.copytree(killed.root, project.root, dirs_exist_ok=True)
    return project


def backups(project):
    return sorted(path.name.partition("Z")[2] for path in (project.data / "backups").iterdir())


# With a server


def test_a_rewind_goes_back_to_before_the_first_move_and_its_timers_are_to_come_again(dev):
    dev.call("note", "before")
    dev.call("remind", "tomorrow", {"after": DAY})
    dev.advance("2d")
    dev.call("note", "made in the future", id="b")
    dev.advance("1w")
    done = dev.project.melee("rewind", "--yes")
    assert done.returncode == 0 and "Back at the real time" in done.stdout
    assert dev.clocks() == [ahead_by(0)] * 5
    assert dev.notes() == ["before"] and [row["id"] for row in dev.ask("objects")] == ["a"]
    dev.advance("next")
    assert dev.notes() == ["before", "tomorrow"]


def test_each_journey_has_its_own_way_back(dev):
    for text in ("first", "second"):
        dev.call("note", text)
        dev.advance("1d")
        dev.call("note", "lost")
        dev.ask("rewind")
    assert dev.notes() == ["first", "second"]
    assert "nothing to rewind" in dev.refusal("rewind")


def test_an_advance_that_did_not_move_the_clock_is_not_where_a_later_rewind_goes(dev):
    dev.advance("0s")
    dev.call("note", "written at the real time")
    assert "nothing to rewind" in dev.refusal("rewind")
    dev.advance("1d")
    dev.ask("rewind")
    assert dev.notes() == ["written at the real time"]


def test_what_a_rewind_replaced_can_be_restored_with_its_clock_and_rewound_again(dev):
    dev.advance("1d")
    dev.call("note", "future")
    dev.ask("restore", path=dev.ask("rewind")["kept"])
    assert dev.notes() == ["future"] and dev.clocks() == [ahead_by(DAY)] * 5
    dev.ask("rewind")
    assert dev.notes() == [] and dev.clocks() == [ahead_by(0)] * 5


def test_restoring_a_backup_from_the_real_time_brings_the_real_time_back(dev, tmp_path):
    dev.call("note", "saved")
    dev.ask("backup", path=str(tmp_path))
    dev.advance("1d")
    dev.ask("restore", path=str(tmp_path))
    assert dev.notes() == ["saved"] and dev.clocks() == [ahead_by(0)] * 5
    assert "nothing to rewind" in dev.refusal("rewind")


def test_a_users_backup_on_a_moved_clock_keeps_its_way_back_through_later_journeys(dev):
    dev.call("note", "before")
    dev.advance("1d")
    mine = dev.ask("backup")["path"]
    for _ in range(4):
        dev.ask("rewind")
        dev.call("note", "later")
        dev.advance("1d")
    dev.ask("restore", path=mine)
    shutil.rmtree(mine)
    dev.ask("rewind")
    assert dev.notes() == ["before"]


def test_the_way_back_outlasts_five_later_backups_of_melees(dev):
    dev.call("note", "before")
    dev.advance("1d")
    path = dev.ask("backup", path=str(dev.project.root / "outside"))["path"]
    for _ in range(6):
        dev.ask("restore", path=path)
    assert backups(dev.project) == ["-before-advance", *["-before-restore"] * 5]
    dev.ask("rewind")
    assert dev.notes() == ["before"] and dev.clocks()[0] == ahead_by(0)


def test_a_rewind_asks_first_and_says_that_later_receipts_are_gone(dev):
    dev.advance("1d")
    done = dev.project.melee("rewind")
    assert done.returncode == 1 and "--yes" in done.stderr and dev.clocks()[0] == ahead_by(DAY)
    ours, theirs = pty.openpty()
    os.write(ours, b"y\n")
    done = dev.project.melee("rewind", stdin=theirs)
    os.close(ours)
    os.close(theirs)
    assert "Later receipts will be gone" in done.stderr and dev.clocks()[0] == ahead_by(0)


def test_a_rewind_whose_backup_was_deleted_changes_nothing_and_names_the_ways_out(dev):
    dev.advance("1d")
    dev.call("note", "future")
    shutil.rmtree(dev.project.data / "backups")
    assert "melee reset" in dev.refusal("rewind")
    assert dev.notes() == ["future"] and dev.clocks()[0] == ahead_by(DAY)


def test_the_clock_stays_while_its_way_back_cannot_be_made(project):
    dev = Dev(project)
    dev.call("remind", "tomorrow", {"after": DAY})
    project.write(".melee/backups", "not a folder")
    assert "-before-advance" in project.ask(dev.server, "advance", when="2d").json()["message"]
    assert dev.notes() == [] and dev.clocks() == [ahead_by(0)] * 5


def test_a_full_reset_returns_to_the_real_time_and_deletes_only_melees_own_backups(dev):
    dev.call("note", "before")
    dev.advance("1d")
    mine = dev.ask("backup")["path"]
    dev.ask("reset", cls="Diary")
    assert dev.clocks() == [ahead_by(DAY)] * 5 and backups(dev.project) == ["", "-before-advance"]
    dev.ask("reset")
    assert dev.clocks() == [ahead_by(0)] * 5 and backups(dev.project) == [""]
    assert "nothing to rewind" in dev.refusal("rewind")
    shutil.rmtree(mine)


# After it has stopped


def test_the_moved_clock_survives_kill_9_and_a_restart_and_each_start_says_how_far_ahead_it_is(ahead):
    for days, how in ((2, signal.SIGTERM), (3, signal.SIGKILL)):
        dev = Dev(ahead)
        dev.server.wait_for_output(f"is {days} d ahead. `melee rewind` goes back.")
        assert dev.clocks() == [ahead_by(days * DAY)] * 5 and dev.notes() == ["before", "tomorrow"]
        dev.advance("1d")
        dev.server.stop(how)


@pytest.mark.slow
def test_a_calendar_timer_keeps_its_local_time_through_advances_and_kills_over_both_changes_of_the_year(project):
    dev = Dev(project)
    dev.advance("2132-01-01T00:00Z")
    dev.call("remind", "month's end", {"cron": "0 9 L * *", "tz": "Europe/Berlin"})
    for moment in ("2132-03-30T00:30Z", "2132-10-26T01:30Z"):  # each in the night of a change
        dev.advance(moment)
        dev.server.kill()
        dev = Dev(project)
    dev.advance("2132-11-01T00:00Z")
    fired = [f"{datetime.fromtimestamp(clocks[0], UTC):%m-%d %H}" for _, clocks in dev.call("notes")]
    summer = ["03-31", "04-30", "05-31", "06-30", "07-31", "08-31", "09-30"]
    assert fired == ["01-31 08", "02-29 08", *(f"{day} 07" for day in summer), "10-31 08"]


def test_a_kill_in_an_advance_leaves_the_clock_with_the_work_that_was_done_and_a_way_back(project):
    dev = Dev(project)
    start = dev.call("times")[0]
    dev.call("tick", DAY)
    with ThreadPoolExecutor(1) as thread:
        advancing = thread.submit(dev.advance, "40000w")
        try:
            dev.server.wait_for_output("timer Diary/a", 20)
        finally:
            dev.server.kill()
    assert isinstance(advancing.exception(), OSError)
    dev = Dev(project)
    ticks = dev.call("ticks")
    assert ticks >= 19 and dev.clocks()[0] == pytest.approx(start + ticks * DAY, abs=60)
    dev.ask("rewind")
    assert dev.call("ticks") == 0 and dev.clocks()[0] == ahead_by(0)


@pytest.mark.parametrize("command", ["serve", *["worker"] * LONG])
def test_only_melee_dev_serves_data_that_is_ahead(ahead, command):
    done = ahead.melee(command, "--port", "0", timeout=15)
    assert done.returncode == 1 and "2 d ahead" in done.stderr and "melee rewind" in done.stderr
    assert "Traceback" not in done.stderr


def test_app_open_neither_hosts_nor_restores_data_that_is_ahead_and_moves_no_clock(ahead):
    script = """
import melee
from app import app
def attempt(work):
    try:
        work()
    except melee.Error as error:
        print(error)
attempt(app.open)
with app.open("other"):
    attempt(lambda: app.operator.restore("ahead"))
    attempt(lambda: app.operator.advance("1d"))
    print(app.operator.objects())
"""
    done = ahead.run(sys.executable, "-c", script)
    hosting, restoring, advancing, objects = done.stdout.splitlines()
    assert all("2 d ahead" in line and "melee rewind" in line for line in (hosting, restoring))
    assert "Only a running `melee dev`" in advancing and objects == "[]"


@pytest.mark.parametrize("command", ["serve", *["worker"] * LONG])
def test_another_server_neither_moves_its_clock_nor_restores_data_that_is_ahead(killed, project, command):
    project.write("app.py", APP)
    server = project.start(command)
    assert "Only a running `melee dev`" in project.ask(server, "advance", when="1d").text
    refusal = project.ask(server, "restore", path=str(killed.root / "ahead"))
    assert refusal.status == 409 and "melee rewind" in refusal.text
    assert project.ask(server, "objects").json() == []


def test_with_no_server_a_command_uses_the_moved_clock_and_cannot_move_it(ahead):
    assert ahead.json("call", "Diary", "a", "times") == [ahead_by(2 * DAY)] * 5
    assert ahead.json("sql", "Diary", "a", "SELECT unixepoch() AS now") == [{"now": ahead_by(2 * DAY)}]
    done = ahead.melee("advance", "1d")
    assert done.returncode == 1 and "Only a running `melee dev`" in done.stderr


def test_a_sandbox_on_a_backup_that_is_ahead_starts_at_its_time(killed):
    with melee.App(classes=[]).sandbox(data=killed.root / "ahead"):
        start = melee.now()
    assert start == ahead_by(2 * DAY)


def test_a_rewind_needs_no_server_and_no_working_code_and_then_any_server_takes_the_data(ahead):
    ahead.write("app.py", "broken(")
    assert ahead.melee("rewind", "--yes").returncode == 0
    ahead.write("app.py", APP)
    server = ahead.start("serve")
    assert server.get("/clocks").json()["clocks"] == [ahead_by(0)] * 5
    notes = ahead.ask(server, "call", cls="Diary", id="a", method="notes").json()
    assert [text for text, _ in notes] == ["before"]


@pytest.mark.skipif(not LONG, reason="it runs with MELEE_LONG=1")
def test_with_no_server_a_full_reset_returns_to_the_real_time_too(ahead):
    ahead.json("reset", "--yes")
    assert ahead.json("call", "Diary", "a", "times") == [ahead_by(0)] * 5
    assert backups(ahead) == []
