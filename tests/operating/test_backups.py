"""A backup is a data folder that holds one moment, and it appears whole or not at all."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from contract_app import Tally, assert_refused, inside, tally_project
from internals import internals
from support import LONG, stored_values, wait_for

import melee
from melee import App
from operating.shop_app import World, app, charge, contents, quote, read, read_from, shelved, shop, write


@pytest.fixture
def melee_app():
    World.runs.clear()
    return app


# What a backup holds


def test_a_backup_has_the_objects_their_timers_messages_and_receipts_and_app_db(sandbox, tmp_path):
    write("before")
    Tally.get("a").arm(60)
    melee.send(Tally.get("a").add, 1, request_id="once")
    Tally.get("a").tell("b", 7)
    assert sandbox.operator.backup(tmp_path / "backup") == {"path": str(tmp_path / "backup")}
    write("after")
    with app.sandbox(melee.now(), data=tmp_path / "backup") as box:
        assert read() == ("before", "before")
        assert melee.send(Tally.get("a").add, 1, request_id="once") == melee.Accepted(1)
        box.advance(60)
        assert (Tally.get("a").total(), Tally.get("b").total()) == (101, 7)
    assert read() == ("after", "after")


def test_a_backup_has_nothing_of_a_destroyed_object_whose_file_is_still_there(tmp_path, monkeypatch):
    monkeypatch.setattr(internals.Checkpointer, "_TICK", 3600)  # since its next round would delete the file
    with app.open(tmp_path / "data"):
        Tally.get("gone").add()
    with app.open(tmp_path / "data"):
        Tally.get("gone").close()
        assert (tmp_path / "data/objects/Tally/gone.sqlite").exists()
        app.operator.backup(tmp_path / "backup")
    assert list(tmp_path.glob("backup/objects/*/*")) == []


def test_a_backup_neither_waits_for_a_step_or_a_transaction_nor_holds_any_of_them(tmp_path):
    entered, leave = threading.Event(), threading.Event()

    def linger(self):
        self.storage.put("huge", "x" * 3_000_000)  # which is put in the store before it commits
        with app.db.transaction():
            app.db.run("UPDATE notes SET text = 'half done'")
            entered.set()
            assert leave.wait(15)

    with app.open(tmp_path / "data"), ThreadPoolExecutor(1) as thread:
        write("before")
        inside(lambda self: self.storage.put("huge", "not yet"))
        step = thread.submit(inside, linger)
        assert entered.wait(15)
        app.operator.backup(tmp_path / "backup")
        leave.set()
        step.result()
        assert read() == ("before", "half done")
    assert read_from(tmp_path / "backup") == ("before", "before")
    assert stored_values(tmp_path / "backup/objects/Probe/p.sqlite") == {"huge": "not yet"}


def test_a_backup_has_the_secret_but_no_lock_no_token_and_no_other_backups(tmp_path):
    served = App(classes=[])
    served.get("/")(lambda request: request.session.setdefault("who", "ann"))
    with served.sandbox() as box:
        box.client.get("/")
        (box.data / "token").write_text("of a server")
        box.operator.backup()
        box.operator.backup(backup := tmp_path / "backup")
        assert (backup / "secret").read_bytes() == (box.data / "secret").read_bytes()
    assert not {"lock", "token", "backups"} & set(os.listdir(backup))
    assert (backup / ".gitignore").read_text() == "*\n"
    assert (backup / "secret").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("private", ["the data folder", "the empty destination"])
def test_a_backup_is_no_more_open_to_other_users_than(private, sandbox, tmp_path):
    (backup := tmp_path / "backup").mkdir()
    sandbox.data.chmod(0o700 if private == "the data folder" else 0o755)
    backup.chmod(0o755 if private == "the data folder" else 0o700)
    sandbox.operator.backup(backup)
    assert backup.stat().st_mode & 0o077 == 0


# Where it goes


def test_backups_without_a_path_go_under_backups_in_the_order_of_their_age(sandbox):
    paths = []
    for text in "abc":
        write(text)
        paths.append(Path(sandbox.operator.backup()["path"]))
    assert paths == [sandbox.data / "backups" / name for name in shelved(sandbox.data)]
    assert [read_from(path) for path in paths] == [(text, text) for text in "abc"]


@pytest.mark.parametrize("place", ["empty", "link", "new/parents/too", "with space/é?#%41"])
def test_a_backup_goes_to_a_folder_that_is_new_or_empty(place, sandbox, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    write("kept")
    sandbox.operator.backup(tmp_path / place)
    assert read_from(tmp_path / place) == ("kept", "kept")
    assert (tmp_path / "link").is_symlink() and not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize(
    ("place", "complaint"),
    [
        ("full", "is not an empty folder"),
        ("full/file", "is not an empty folder"),
        ("earlier", "is not an empty folder"),
        ("full/file/below", "full/file"),
        ("data", "is not an empty folder"),
        ("data/objects/Tally/copy", "is inside the data folder"),
        ("data/backups/deeper/copy", "is inside the data folder"),
    ],
)
def test_a_destination_that_will_not_do_is_refused_and_left_as_it_is(place, complaint, sandbox, tmp_path):
    write("kept")
    sandbox.operator.backup(tmp_path / "earlier")
    (tmp_path / "full").mkdir()
    (tmp_path / "full/file").write_text("someone's own")
    (tmp_path / "data").symlink_to(sandbox.data)
    before = contents(tmp_path), set(sandbox.data.rglob("*"))
    with pytest.raises(melee.Error, match=complaint):
        sandbox.operator.backup(tmp_path / place)
    assert (contents(tmp_path), set(sandbox.data.rglob("*"))) == before


def test_of_two_backups_to_one_place_at_once_the_second_is_refused(tmp_path):
    with app.open(tmp_path / "data"), ThreadPoolExecutor(2) as threads:
        write("kept")
        attempts = [threads.submit(app.operator.backup, tmp_path / "backup") for _ in range(2)]
        [error] = [attempt.exception() for attempt in attempts if attempt.exception()]
    assert "is not an empty folder" in str(error)
    assert read_from(tmp_path / "backup") == ("kept", "kept")


# The command


def test_the_command_backs_up_what_a_killed_server_left_even_if_the_code_is_broken(project):
    tally_project(project.root)
    server = project.start("worker")
    with app.connect(project.data):
        write("kept")
    server.kill()
    project.write("app.py", "this is no Python")
    path = Path(project.json("backup")["path"])
    assert path.parent == project.data / "backups" and read_from(path) == ("kept", "kept")


def test_the_command_says_where_the_backup_is_and_data_opens_it(project):
    tally_project(project.root)
    (project.root / "elsewhere").mkdir()
    with app.open(project.data):
        write("kept")
        done = project.melee("backup", "copy", "--data", str(project.data), cwd=project.root / "elsewhere")
        assert done.stdout == f"Backed up to {project.root / 'elsewhere/copy'}\n"
        write("later")
    assert project.json("call", "--data", "elsewhere/copy", "Tally", "a", "kept") == "kept"


def test_the_command_refuses_a_folder_with_no_data_and_makes_none(project):
    assert_refused(project.melee("backup", "copy", "--data", "mistyped"), "mistyped", "nothing to back up")
    assert os.listdir(project.root) == []


# Which are kept


def test_the_last_five_that_melee_took_are_kept_and_all_that_a_user_asked_for(sandbox):
    write("first")
    asked = [sandbox.operator.backup()["path"], sandbox.operator.backup(sandbox.data / "backups/named")["path"]]
    os.rename(sandbox.operator.restore(asked[0])["kept"], renamed := sandbox.data / "backups/renamed")
    taken = []
    for number in range(7):
        write(number)
        taken.append(sandbox.operator.restore(asked[0])["kept"])
    asked += [renamed, *(sandbox.operator.backup()["path"] for _ in range(6))]
    assert shelved(sandbox.data) == sorted(os.path.basename(path) for path in asked + taken[2:])
    assert [read_from(path) for path in taken[2:]] == [(number, number) for number in range(2, 7)]

    sandbox.operator.restore(taken[2])  # the oldest, which this very restore makes the sixth
    assert read() == (2, 2)


def test_a_full_reset_deletes_only_those_that_melee_took_and_that_of_a_class_deletes_none(sandbox):
    write("kept")
    sandbox.operator.restore(asked := sandbox.operator.backup()["path"])
    sandbox.operator.reset(Tally)
    assert len(shelved(sandbox.data)) == 2
    sandbox.operator.reset()
    assert shelved(sandbox.data) == [os.path.basename(asked)]
    sandbox.operator.restore(asked)
    assert read() == ("kept", "kept")


def test_a_backup_that_is_open_is_not_pruned(sandbox):
    write("kept")
    kept = sandbox.operator.restore(sandbox.operator.backup()["path"])["kept"]
    with App(classes=[Tally]).open(kept):
        sandbox.operator.reset()
    assert read_from(kept) == ("kept", "kept")


# Opening one


@pytest.fixture
def pending(melee_app, tmp_path):
    """A backup with two operations that had not begun. The world has seen both run since."""
    with app.sandbox() as box:
        write("kept")
        shop.start("charge"), shop.start("quote")
        box.operator.backup(tmp_path / "pending")
        box.settle()
        assert shop.results() == ["charged", "quoted"]
    return tmp_path / "pending"


@pytest.mark.parametrize("first", ["hosted", *["only looked at"] * LONG])
def test_in_an_opened_backup_an_at_most_once_operation_gives_unknown_and_another_keeps_its_key(first, pending, project):
    earlier = dict(World.runs)
    if first == "only looked at":
        assert len(tally_project(project.root).json("objects", "--data", str(pending))) == 2
    with app.open(pending):
        wait_for(lambda: len(shop.results()) == 2)
        assert shop.results() == ["UNKNOWN", "quoted"]
        assert World.runs[2:] == [("quote", earlier["quote"])]


def test_work_begun_in_an_opened_backup_is_not_taken_for_stored_work_at_the_next_start(sandbox, tmp_path):
    sandbox.operator.backup(tmp_path / "backup")
    with app.sandbox(data=tmp_path / "backup") as box:
        shop.start("quote")
        box.restart()
        box.settle()
        assert shop.results() == ["quoted"]


def test_new_work_in_an_opened_backup_has_no_idempotency_key_that_the_original_has_used_since(tmp_path):
    World.runs.clear()
    with app.open(tmp_path / "data"):
        shop.results()
        app.operator.backup(tmp_path / "backup")
    for folder in ("data", "backup"):
        with app.open(tmp_path / folder):
            shop.start("charge")
            assert wait_for(shop.results) == ["charged"]
    assert len(set(World.runs)) == 2


def test_a_sandbox_works_on_a_copy_and_leaves_the_backup_unchanged(pending):
    before = contents(pending)
    with app.sandbox(data=pending) as box:
        write("changed")
        box.restart()
        assert read() == ("changed", "changed")
    assert contents(pending) == before


def test_a_sandbox_runs_a_stored_operation_only_once_it_is_stubbed(pending):
    with app.sandbox(data=pending) as box:
        box.advance(3600)
        box.restart()
        box.advance(3600)
        assert shop.results() == ["UNKNOWN"]
        box.stub(quote, lambda what: "stubbed")
        box.settle()
        assert shop.results() == ["UNKNOWN", "stubbed"]
    assert len(World.runs) == 2


def test_resuming_an_object_does_not_make_a_sandbox_run_its_stored_operation(sandbox, tmp_path):
    sandbox.stub(quote, lambda what: 1 / 0)
    shop.start("quote")
    sandbox.advance(86_400)
    assert sandbox.operator.suspended()
    sandbox.operator.backup(tmp_path / "backup")
    with app.sandbox(melee.now(), data=tmp_path / "backup") as box:
        box.operator.resume("Shop", "shop")
        box.advance(3600)
        assert (World.runs, shop.results()) == ([], [])
        box.stub(quote, lambda what: "stubbed")
        box.settle()
        assert shop.results() == ["stubbed"]


def test_a_stub_does_not_make_a_stored_at_most_once_operation_run(pending):
    with app.sandbox(data=pending) as box:
        box.stub(charge, lambda what: "stubbed")
        box.settle()
        assert shop.results() == ["UNKNOWN"]


def test_a_sandbox_refuses_what_is_no_backup_or_is_in_use(tmp_path):
    with pytest.raises(melee.Error, match="is not a backup: there is no such folder"):
        app.sandbox(data=tmp_path / "data")
    with app.open(tmp_path / "data"), pytest.raises(melee.Error, match="in use.*melee backup"):
        app.sandbox(data=tmp_path / "data")
