"""The data folder: where it is, its one owner and its format."""

import contextlib
import errno
import os
import shutil
import sqlite3
import sys
import threading

import pytest
from contract_app import Tally, assert_refused, remote_error, tally_project
from form import PYTHONPATH
from support import wait_for

from melee import App, Error

APP = App(classes=[Tally])


@pytest.fixture
def project(project):
    tally_project(project.root)
    return project


@pytest.fixture
def data(project):
    """A closed data folder with the tallies "home", at 1, and "A/b 🏠", at 2 and with a timer."""
    with APP.open(data=project.data):
        Tally.get("home").add(1)
        Tally.get("A/b 🏠").add(2)
        Tally.get("A/b 🏠").arm(3600)
    return project.data


def listing(data):
    with APP.open(data=data):
        return [(row["id"], row["created_at"], row["timer_at"], row["status"]) for row in Tally.list()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_making_an_app_opens_no_file_thread_or_socket(tmp_path):
    threads, descriptors = set(threading.enumerate()), set(os.listdir("/dev/fd"))
    App(root=tmp_path, data=tmp_path / "data")
    assert set(threading.enumerate()) <= threads and set(os.listdir("/dev/fd")) <= descriptors
    assert list(tmp_path.iterdir()) == []


def test_the_folder_is_beside_app_py_wherever_a_script_runs(project):
    elsewhere = project.write("elsewhere/empty", "").parent
    project.env["PYTHONPATH"] = f"{project.root}:{PYTHONPATH}"
    script = "from app import *\nwith app.open(): Tally.get('home').add()"
    assert project.run(sys.executable, "-c", script, cwd=elsewhere).stderr == ""
    assert (project.data / "objects/Tally/home.sqlite").exists()


@pytest.mark.skipif(not shutil.which("git"), reason="there is no git on PATH")
def test_git_ignores_the_folder(project, data):
    project.run("git", "init")
    assert project.run("git", "status", "--porcelain", "--untracked-files=all").stdout == "?? app.py\n"


def test_the_option_wins_over_the_variable_and_either_moves_the_folder(project):
    project.env["MELEE_DATA"] = "by variable/é"
    assert project.json("call", "Tally", "a", "add") == 1
    assert project.json("call", "Tally", "a", "add", "--data", "by?option#%20") == 1
    found = {str(path.relative_to(project.root)) for path in project.root.rglob("a.sqlite")}
    assert found == {"by variable/é/objects/Tally/a.sqlite", "by?option#%20/objects/Tally/a.sqlite"}


def test_commands_find_the_server_of_an_app_that_names_its_folder(project):
    source = project.root / "app.py"
    source.write_text(source.read_text().replace("App()", "App(data='state')"))
    project.start("serve")
    assert project.json("call", "Tally", "a", "add") == 1
    wait_for((project.root / "state/objects/Tally/a.sqlite").exists)
    assert not project.data.exists()


def test_a_folder_with_other_files_in_it_is_not_hidden_from_git(project):
    with APP.open(data=project.root):
        Tally.get("a").add()
    assert not (project.root / ".gitignore").exists()


def test_a_file_in_place_of_the_folder_gets_a_sentence(project):
    assert_refused(project.melee("serve", "--port", "0", "--data", "app.py"), "app.py", "directory")


def test_a_folder_can_be_moved(data, tmp_path):
    before = listing(data)
    assert listing(data.rename(tmp_path / "moved")) == before


def test_an_object_whose_file_was_deleted_by_hand_leaves_the_listing_when_it_is_destroyed(data):
    (data / "objects/Tally/home.sqlite").unlink()
    with APP.open(data=data):
        APP.operator.destroy(Tally, "home")
        assert [row["id"] for row in Tally.list()] == ["A/b 🏠"]


@pytest.mark.parametrize("damage", [b"", b"not a database" * 500], ids=["emptied", "overwritten"])
def test_a_damaged_file_fails_its_object_alone_and_is_kept_until_destroyed(data, damage):
    file = data / "objects/Tally/home.sqlite"
    file.write_bytes(damage)
    with APP.open(data=data):
        with remote_error("StorageError", "home.sqlite"):
            Tally.get("home").total()
        assert (Tally.get("A/b 🏠").total(), file.read_bytes()) == (2, damage)
        APP.operator.destroy(Tally, "home")
        assert Tally.get("home").total() == 0


def test_a_kill_loses_no_write_no_listing_and_no_destroy_and_frees_the_lock(project):
    server = project.start("worker")
    with APP.connect(data=project.data):
        for id in "abc":
            Tally.get(id).add(5)
        Tally.list()
        Tally.get("a").close()
        Tally.get("b").arm(3600)
        Tally.get("d").add(5)
        server.kill()
        with remote_error("WorkerError"):
            Tally.get("b").total()
    with APP.open(data=project.data):
        assert [(row["id"], bool(row["timer_at"])) for row in Tally.list()] == [("b", True), ("c", False), ("d", False)]
        assert [Tally.get(id).total() for id in "bcd"] == [5, 5, 5]


def test_a_folder_that_cannot_be_searched_for_a_moment_is_not_taken_for_deleted(data, monkeypatch, caplog):
    def refuse(path, **options):
        if str(path) != str(data / "lock"):
            return stat(path, **options)
        refusals.append(path)
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), path)

    stat, refusals = os.stat, []
    with APP.open(data=data):
        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", refuse)  # since root pays no heed to a folder's mode
            wait_for(lambda: len(refusals) > 1 or "deleted" in caplog.text)
        assert Tally.get("home").add() == 2


def test_a_token_that_was_deleted_under_a_server_is_named(project):
    project.start()
    (project.data / "token").unlink()
    assert_refused(project.melee("call", "Tally", "a", "add"), str(project.data / "token"))


@pytest.mark.slow
def test_a_second_owner_is_refused_and_told_of_the_first(project):
    server = project.start()
    owner = ["melee dev", f"pid {server.process.pid}", server.url]
    assert_refused(project.melee("dev", "--port", str(server.port)), *owner)
    (project.root / "link").symlink_to(project.data)
    assert_refused(project.melee("serve", "--port", "0", "--data", "link"), *owner)
    assert project.json("call", "Tally", "a", "add") == 1


def test_a_child_that_outlives_the_server_does_not_keep_the_lock(project):
    tally_project(
        project.root,
        """
        @app.post("/fork")
        def fork(request):
            if os.fork() == 0:
                os.closerange(0, 3)
                wait_at("child")
                os._exit(0)
        """,
    )
    server = project.start("serve")
    try:
        server.post("/fork")
        wait_for((project.root / "child.reached").exists)
        server.kill()
        assert listing(project.data) == []
    finally:
        (project.root / "child.open").touch()


@pytest.mark.parametrize("command", [["dev", "--port", "0"], ["objects"], ["reset", "--yes"], ["build"]], ids=str)
def test_a_newer_format_is_refused_untouched(project, data, command):
    (data / "format").write_text("99\n")
    before = contents(data)
    assert_refused(project.melee(*command), "format 99", "Upgrade")
    assert contents(data) == before


def test_a_store_of_a_newer_format_is_refused_untouched(data):
    with contextlib.closing(sqlite3.connect(data / "store.sqlite")) as db:
        db.execute("PRAGMA user_version = 99")
    before = contents(data)
    with pytest.raises(Error, match="format 99"):
        APP.open(data=data)
    assert contents(data) == before
