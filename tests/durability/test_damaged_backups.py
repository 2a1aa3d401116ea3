"""A backup keeps all that it can and names what it lacks. A restore names it too, before it replaces anything."""

import contextlib
import shutil
from pathlib import Path

import pytest
from audit import assert_exits_0, assert_exits_1, lay_out
from bank.app import Account, app, note
from faults_app import contents, storage_error
from support import stored_values, wait_for

import melee

ann, bob = Account.get("ann"), Account.get("bob")
ANN = "objects/Account/ann.sqlite"
HARMS = {
    "removed": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "another object's": lambda path: shutil.copy(path.with_name("bob.sqlite"), path),
}
EACH_HARM = pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)


@pytest.fixture
def data(project):
    """A stopped folder in which ann and bob have 10 each, and its backup "good"."""
    with app.open(data=lay_out(project).data):
        ann.receive("a", 10), bob.receive("b", 10), note("first")
        assert list(app.operator.backup(project.root / "good")) == ["path"]
    return project.data


@EACH_HARM
def test_a_backup_names_what_it_lacks_and_has_the_rest(data, harm):
    harm(data / ANN)
    with app.open(data=data):
        bob.receive("c", 1)
        backup = app.operator.backup()
    assert ["Account/ann" in sentence for sentence in backup["damage"]] == [True]
    assert stored_values(Path(backup["path"]) / "objects/Account/bob.sqlite") == {"balance": 11}
    with app.open(data=backup["path"]), storage_error("ann.sqlite"):
        assert app.db.query("SELECT * FROM notes") == [{"number": "first"}]
        ann.books()


@pytest.mark.parametrize("serving", [False, True], ids=["stopped", "serving"])
def test_the_command_exits_1_and_names_the_objects_when_every_file_is_gone(project, data, serving):
    if serving:
        project.start("serve")
    shutil.rmtree(data / "objects")
    said = assert_exits_1(project, "backup", "partial")
    assert "Account/ann" in said and "Account/bob" in said
    assert (project.root / "partial/store.sqlite").exists() and (project.root / "partial/app.sqlite").exists()


@pytest.mark.parametrize("name", ["store.sqlite", "app.sqlite"])
def test_a_folder_that_lacks_a_database_still_has_its_files_backed_up(project, data, name):
    (data / name).unlink()
    assert name in assert_exits_1(project, "backup", "partial")
    assert stored_values(project.root / "partial" / ANN) == {"balance": 10}
    assert not (data / name).exists() and not (project.root / "partial" / name).exists()


def test_a_backup_with_no_store_is_not_restored_even_if_one_insists(project, data):
    (project.root / "good/store.sqlite").unlink()
    before = contents(data)
    assert "store.sqlite" in assert_exits_1(project, "restore", "good", "--yes", "--damaged")
    assert contents(data) == before


@EACH_HARM
def test_a_restore_names_a_wrong_file_and_replaces_nothing_unless_one_insists(project, data, harm):
    harm(project.root / "good" / ANN)
    with app.open(data=data):
        bob.receive("c", 1)
        with pytest.raises(melee.Error, match=r"(?s)Account/ann.*--damaged"):
            app.operator.restore(project.root / "good")
        assert (ann.books()["balance"], bob.books()["balance"], list(data.glob("backups/*"))) == (10, 11, [])

        app.operator.restore(project.root / "good", damaged=True)
        assert bob.books()["balance"] == 10 and "Account/ann" in str(app.operator.status()["damage"])
        with storage_error("ann.sqlite"):
            ann.books()


@pytest.mark.parametrize("serving", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["stopped", "serving"])
def test_the_command_needs_damaged_to_go_on(project, data, serving):
    (project.root / "good" / ANN).unlink()
    if serving:
        project.start("serve")
    said = assert_exits_1(project, "restore", "good", "--yes")
    assert "Account/ann" in said and "--damaged" in said and (data / ANN).exists()
    assert_exits_0(project, "restore", "good", "--yes", "--damaged")
    assert not (data / ANN).exists()


def test_a_backup_that_has_lost_its_app_db_is_not_restored_in_silence(project, data):
    (project.root / "good/app.sqlite").unlink()
    with app.open(data=data):
        with pytest.raises(melee.Error, match="app.sqlite"):
            app.operator.restore(project.root / "good")
        assert app.db.query("SELECT * FROM notes") == [{"number": "first"}]


def test_a_sound_backup_replaces_damaged_data_and_the_damage_is_kept_as_it_was(project, data):
    (data / ANN).write_bytes(b"junk" * 1024)
    with app.open(data=data):
        assert app.operator.status()["damage"]
        kept = Path(app.operator.restore(project.root / "good")["kept"])
        assert (ann.books()["balance"], app.operator.status()["trouble"]) == (10, [])
    assert (kept / ANN).read_bytes() == b"junk" * 1024


def balance(project, server, id):
    return project.ask(server, "call", cls="Account", id=id, method="books").json().get("balance")


def advance_and_pay_bob(project):
    server = project.start("dev")
    assert project.ask(server, "advance", when="1d").status == 200, server.output
    assert project.ask(server, "call", cls="Account", id="bob", method="receive", args=["c", 1]).status == 200
    return server


@pytest.mark.parametrize("serving", [False, True], ids=["stopped", "serving"])
def test_a_rewind_is_not_held_up_by_damage_that_the_present_data_shares(project, data, serving):
    (data / ANN).unlink()
    server = advance_and_pay_bob(project)
    if not serving:
        server.stop()
    assert_exits_0(project, "rewind", "--yes")
    assert project.json("call", "Account", "bob", "books")["balance"] == 10
    assert "Account/ann" in assert_exits_1(project, "status")


def test_a_rewind_to_damage_that_the_present_data_lacks_needs_damaged(project, data):
    server = advance_and_pay_bob(project)
    next(data.glob(f"backups/*-before-advance/{ANN}")).unlink()
    said = assert_exits_1(project, "rewind", "--yes")
    assert "Account/ann" in said and "--damaged" in said
    assert (balance(project, server, "ann"), balance(project, server, "bob")) == (10, 11)
    assert_exits_0(project, "rewind", "--yes", "--damaged")
    assert (balance(project, server, "ann"), balance(project, server, "bob")) == (None, 10)


@pytest.mark.slow
@pytest.mark.parametrize("by", ["command", "button"])
def test_the_way_back_from_a_migration_is_not_held_up_by_damage_that_the_present_data_shares(project, data, by):
    (data / ANN).unlink()
    server = project.start("dev")
    migration = project.write("db/objects/account/002_oops.sql", "DELETE FROM changes;")

    def changes():
        with contextlib.suppress(OSError, ValueError):
            return project.ask(server, "call", cls="Account", id="bob", method="books").json().get("changes")

    wait_for(lambda: changes() == [])
    migration.unlink()
    wait_for(lambda: changes() is None)
    [backup] = data.glob("backups/*-before-migration")
    if by == "command":
        assert_exits_0(project, "restore", str(backup), "--yes")
    else:
        assert server.post("/_melee/time", data={"restore": backup.name}).status < 400
    wait_for(lambda: changes() == [["b", 10]])
    assert "Account/ann" in assert_exits_1(project, "status")
