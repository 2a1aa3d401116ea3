"""`melee rewind --keep-data` drops the clock's offset alone, and each refusal of data that is ahead offers it."""

import contextlib
import shutil

import pytest
from development.diary_app import APP, DAY, HOUR, Dev, ahead_by
from support import Project, wait_for


def work_ahead(dev):
    dev.call("note", "before")
    dev.call("tick", HOUR)
    dev.advance("2d")
    dev.call("note", "ahead")
    dev.call("remind", "once", {"after": DAY})


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """An app that was left two days ahead, with the backup "meanwhile" outside its data folder."""
    with contextlib.closing(Project(tmp_path_factory.mktemp("ahead"))) as project:
        work_ahead(dev := Dev(project))
        dev.ask("backup", path=str(project.root / "meanwhile"))
        assert dev.server.stop() == 0
    return project.root


def assert_has_the_data_at_the_real_time(project, server):
    def ask(name, **arguments):
        return project.ask(server, name, cls="Diary", id="a", **arguments).json()

    assert server.get("/clocks").json()["clocks"] == [ahead_by(0)] * 5
    assert [text for text, _ in ask("call", method="notes")] == ["before", "ahead"]
    assert ask("call", method="ticks") == 48
    expected = {"on_timer": ahead_by(HOUR), "once": ahead_by(3 * DAY)}  # as when any clock is set back
    wait_for(lambda: {timer["key"]: timer["at"] for timer in ask("inspect")["timers"]} == expected)


def assert_offers_it(done):
    assert done.returncode == 1 and "melee rewind --keep-data" in done.stderr, done.stderr


def test_the_refusal_of_a_server_offers_it_and_it_keeps_all_the_work(stopped, project):
    shutil.copytree(stopped, project.root, dirs_exist_ok=True)
    assert_offers_it(project.melee("serve", "--port", "0"))
    project.melee("rewind", "--keep-data").check_returncode()
    assert_has_the_data_at_the_real_time(project, project.start("serve"))


def test_a_backup_that_is_restored_elsewhere_has_no_way_back_but_this_one(stopped, project):
    project.write("app.py", APP)
    project.melee("restore", str(stopped / "meanwhile"), "--yes").check_returncode()
    assert_offers_it(project.melee("rewind", "--yes"))
    project.melee("rewind", "--keep-data").check_returncode()
    assert_has_the_data_at_the_real_time(project, project.start("serve"))


def test_a_server_that_refuses_to_restore_such_a_backup_offers_it_and_then_takes_the_backup(stopped, project):
    project.write("app.py", APP)
    backup, server = shutil.copytree(stopped / "meanwhile", project.root / "backup"), project.start("serve")
    assert "--keep-data" in project.ask(server, "restore", path=str(backup)).json()["message"]
    project.melee("rewind", "--keep-data", "--data", str(backup)).check_returncode()
    assert project.ask(server, "restore", path=str(backup)).status == 200
    assert_has_the_data_at_the_real_time(project, server)


def test_it_works_under_melee_dev_and_outlasts_a_kill_and_leaves_nothing_to_rewind(project):
    work_ahead(dev := Dev(project))
    dev.ask("rewind", keep_data=True)
    assert_has_the_data_at_the_real_time(project, dev.server)
    assert "nothing to rewind" in dev.refusal("rewind")
    assert "nothing to rewind" in dev.refusal("rewind", keep_data=True)
    dev.server.kill()
    assert_has_the_data_at_the_real_time(project, project.start("serve"))


def test_a_later_journey_goes_back_to_the_data_that_was_kept(project):
    work_ahead(dev := Dev(project))
    dev.ask("rewind", keep_data=True)
    dev.advance("1h")
    dev.call("note", "lost")
    dev.ask("rewind")
    assert dev.notes() == ["before", "ahead"]
