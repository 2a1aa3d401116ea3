"""A folder that kill -9 left under version 0.3.0 opens whole, and its files gain the read-only mark when written."""

import contextlib
import shutil

import pytest
from faults_app import storage_error
from format_2_killed.make import HERE, LATER, load
from stored_data import sandbox_on, unpack
from support import wait_for

FROZEN = load()
app, Peer = FROZEN["app"], FROZEN["Peer"]
NOTES = {
    "synced": ["first"],
    "copied": ["first", "second"],
    "behind": ["first", "second"],
    "oversized": ["wasted"],
    "fileless": ["first"],
}


@pytest.fixture
def data(project):
    shutil.copytree(HERE, project.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    unpack(HERE, project.root)
    return (project.root / "data").rename(project.data)


def notes():
    return {row.id: Peer.get(row.id).notes() for row in Peer.list()}


def entries():
    return [row["line"] for row in app.db.query("SELECT * FROM entries")]


def marked(data):
    return {path.stem for path in data.glob("objects/Peer/*.sqlite") if path.read_bytes()[18] == 3}


def assert_is_whole():
    assert notes() == NOTES
    wait_for(lambda: entries() == ["before the stop", "read", "unread"])
    assert app.operator.check()["active"] == {"checked": len(NOTES), "failing": 0, "failed": []}
    assert app.operator.status()["damage"] == []


def test_it_opens_with_all_that_was_answered_and_again_after_a_stop(data):
    for _ in range(2):
        with app.open(data=data):
            assert_is_whole()


def test_its_timer_and_its_delayed_message_come_once(project, data):
    now = unpack(HERE, project.root)["now"]
    with sandbox_on(app, data, now + LATER) as box:
        box.settle()
        assert notes() == NOTES | {"behind": ["first", "second", "rang"], "newcomer": ["delayed"]}


@pytest.mark.parametrize("command", ["status", "check", "backup"])
def test_a_command_that_is_the_first_to_see_it_finds_no_damage(project, data, command):
    report = project.json(command)
    assert not report.get("damage") and not report.get("active", {}).get("failed"), report
    with app.open(data=data):
        assert_is_whole()


def test_it_and_its_backup_can_be_restored(data, tmp_path):
    with app.open(data=tmp_path / "elsewhere"):
        app.operator.restore(data)
        assert_is_whole()
        app.operator.restore(data / "backups/early")
        assert (notes()["destroyed"], entries(), app.operator.status()["damage"]) == (
            ["first"],
            ["before the stop"],
            [],
        )


def test_each_file_gains_the_mark_when_it_is_next_written(data):
    assert marked(data) == set()
    with app.open(data=data):
        assert_is_whole()
    assert {"behind", "fileless"} <= marked(data) and "synced" not in marked(data)
    with app.open(data=data):
        for id in NOTES:
            Peer.get(id).note("new")
    assert marked(data) == set(NOTES)
    assert (data / "objects/Peer/oversized.sqlite").stat().st_size < 100_000
    with app.open(data=data):
        assert notes() == {id: [*texts, "new"] for id, texts in NOTES.items()}


def test_once_it_has_been_opened_the_loss_of_its_app_db_is_seen(data):
    with app.open(data=data):
        assert_is_whole()
    (data / "app.sqlite").unlink()
    with contextlib.closing(app), storage_error("app.sqlite"):
        app.open(data=data)
