"""An `app.sqlite` that is gone, corrupt, without its log or of another moment is refused, and never made anew."""

import contextlib
import re
import shutil
import sqlite3

import pytest
from audit import Event, assert_exits_0, assert_exits_1, lay_out
from bank.app import Account, app, note
from faults_app import DAMAGES, Counter, storage_error
from support import wait_for

import melee

WAYS_OUT = ("app.sqlite", "melee restore", "melee reindex --from-files")


def notes():
    return [row["number"] for row in app.db.query("SELECT * FROM notes")]


@pytest.fixture
def data(project):
    """A stopped folder with two notes. "early" is a copy from when it had one, and "good" a backup of both."""
    with app.open(data=lay_out(project).data):
        Account.get("ann").receive("first", 10), note("first")
    shutil.copytree(project.data, project.root / "early")
    with app.open(data=project.data):
        note("second")
        app.operator.backup(project.root / "good")
    return project.data


def overwrite(damage):
    return lambda path: path.write_bytes(damage(path.read_bytes()))


HARMS = {
    "removed": lambda path: path.unlink(),
    "older": lambda path: shutil.copy(path.parent.with_name("early") / "app.sqlite", path),
    **{name: overwrite(DAMAGES[name]) for name in ("emptied", "noise", "cut short", "zeroed after its first page")},
}


@pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)
def test_a_stopped_folder_is_refused_each_time_and_opens_once_the_right_file_is_back(data, harm):
    right = (path := data / "app.sqlite").read_bytes()
    harm(path)
    left = path.read_bytes() if path.exists() else None
    for _ in range(3):
        with contextlib.closing(app), storage_error(*WAYS_OUT):
            app.open(data=data)
        assert (path.read_bytes() if path.exists() else None) == left
    path.write_bytes(right)
    with app.open(data=data):
        assert notes() == ["first", "second"]


def test_an_app_db_that_is_newer_than_the_store_is_refused(project, data):
    shutil.copy(data / "app.sqlite", project.root / "early")
    with contextlib.closing(app), storage_error(*WAYS_OUT):
        app.open(data=project.root / "early")


def test_the_app_db_of_another_folder_is_refused(project, data):
    with app.open(data=project.root / "other"):
        note("other")
    shutil.copy(project.root / "other/app.sqlite", data)
    with contextlib.closing(app), storage_error(*WAYS_OUT):
        app.open(data=data)


def test_an_app_with_no_migrations_finds_the_loss_when_it_first_uses_app_db(tmp_path):
    plain = melee.App(classes=[Counter])
    with plain.open(data=tmp_path):
        plain.db.run("CREATE TABLE rows (n)")
    (tmp_path / "app.sqlite").unlink()
    with contextlib.closing(plain), storage_error(*WAYS_OUT):
        plain.open(data=tmp_path)
        plain.db.run("CREATE TABLE IF NOT EXISTS rows (n)")
    assert not (tmp_path / "app.sqlite").exists()


def test_an_app_that_never_had_an_app_db_lacks_nothing(tmp_path):
    with (plain := melee.App(classes=[Counter])).open(data=tmp_path):
        Counter.get("a").add()
    with plain.open(data=tmp_path):
        assert plain.operator.status()["damage"] == []
        plain.db.run("CREATE TABLE rows (n)")


def test_a_connected_process_does_not_make_it_anew(data):
    (data / "app.sqlite").unlink()
    with app.connect(data=data), storage_error(*WAYS_OUT):
        note("lost")
    assert not (data / "app.sqlite").exists()


def test_what_another_program_writes_to_app_db_is_no_damage(data):
    with contextlib.closing(sqlite3.connect(data / "app.sqlite")) as db:
        db.executescript("INSERT INTO notes VALUES ('by hand'); VACUUM")
    with app.open(data=data):
        assert (notes(), app.operator.status()["damage"]) == (["first", "second", "by hand"], [])


def test_a_full_reset_leaves_a_whole_folder(data):
    with app.open(data=data):
        app.operator.reset()
    with app.open(data=data):
        assert (notes(), app.operator.status()["damage"]) == ([], [])


@pytest.mark.slow
@pytest.mark.parametrize(("harm", "way"), [("removed", "restore"), ("removed", "reindex"), ("noise", "reindex")])
def test_the_commands_tell_of_it_and_each_way_out_works(project, data, harm, way):
    HARMS[harm](path := data / "app.sqlite")
    left = path.read_bytes() if path.exists() else None
    for command in ("serve --port 0", "status", "check", "backup"):
        assert "app.sqlite" in assert_exits_1(project, *command.split())
    if way == "restore":
        assert_exits_0(project, "restore", "good", "--yes")
    else:
        assert "app." in assert_exits_0(project, "reindex", "--from-files")
        assert not left or left in [path.read_bytes() for path in data.iterdir() if path.is_file()]
    assert_exits_0(project, "status")
    with app.open(data=data):
        assert notes() == (["first", "second"] if way == "restore" else [])
        Account.get("ann").pay("later", "bob", 2)
        wait_for(lambda: app.db.query("SELECT * FROM ledger") == [{"number": "later"}])
        assert Account.get("ann").books()["balance"] == 8


def is_acknowledged(server, number):
    with contextlib.suppress(OSError):  # it may have stopped
        return server.post("/note", json_body=[number]).status == 204
    return False


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["stop", "kill"])
@pytest.mark.parametrize("removed", ["app.sqlite", "app.sqlite-wal", "app.sqlite*"])
def test_when_it_is_removed_under_a_server_no_answered_row_is_lost_in_silence(project, removed, ending):
    server = lay_out(project).start("serve")
    answered = [Event().post(server).number for _ in range(20)]
    for path in project.data.glob(removed):
        path.unlink()
    later = [number for number in map(str, range(20)) if is_acknowledged(server, number)]
    was_well = project.melee("status").returncode == 0
    getattr(server, ending)()
    try:
        with app.open(data=project.data):
            assert notes() == answered + later
    except melee.Error as error:
        assert all(words in str(error) for words in WAYS_OUT), error
        assert not later and not was_well


def test_a_log_that_is_removed_after_a_kill_is_refused(project):
    server = lay_out(project).start("serve")
    Event().post(server)
    server.kill()
    (project.data / "app.sqlite-wal").unlink()
    for _ in range(2):
        with contextlib.closing(app), storage_error(*WAYS_OUT):
            app.open(data=project.data)


def test_a_stamp_that_a_torn_checkpoint_has_garbled_is_no_damage_while_the_log_has_its_page(project, data):
    project.start("worker").kill()  # its new stamp is in the log alone
    main_file = data / "app.sqlite"
    garbled, count = re.subn(rb"[0-9]{15}-[0-9a-f]{12}", b"z" * 28, main_file.read_bytes())
    assert count
    main_file.write_bytes(garbled)
    with app.open(data=data):
        assert notes() == ["first", "second"]
