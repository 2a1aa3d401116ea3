"""Whatever is done to the data folder under its owner, no write is acknowledged that the folder does not have."""

import contextlib
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from contract_app import tally_project
from faults_app import Counter, app, contents, storage_error
from stored_data import sandbox_on
from support import stored_values, wait_for

from melee import App, RemoteError

ROUTES = """
    import shutil, sqlite3

    @app.post("/add")
    def add(request):
        return [Tally.get("a").add()]

    @app.post("/row")
    def row(request):
        app.db.run("INSERT INTO rows VALUES (1)")

    @app.get("/rows")
    def count_rows(request):
        return [app.db.first("SELECT count(*) AS n FROM rows")["n"]]

    @app.post("/linger/:what")
    def linger(request):
        {"add": add, "row": row}[request.params["what"]](request)
        wait_at("gate")

    @app.post("/open")
    def open_them(request):
        for name in ("app.sqlite", "store.sqlite"):
            db = sqlite3.connect(f".melee/{name}")
            db.execute("SELECT * FROM sqlite_schema").fetchall()
            db.close()

    @app.post("/copy")
    def copy_them(request):
        shutil.copytree(".melee", "copy")
"""


@pytest.fixture
def server(project):
    """A server that has written once to an object, and once to app.db."""
    tally_project(project.root, ROUTES)
    project.write("db/migrations/001.sql", "CREATE TABLE rows (n);")
    server = project.start("serve")
    assert (server.post("/add").json(), server.post("/row").status) == ([1], 204)
    return server


def rows(project):
    with contextlib.closing(sqlite3.connect(project.data / "app.sqlite")) as db:
        return db.execute("SELECT count(*) FROM rows").fetchone()[0]


def is_acknowledged(server, path):
    with contextlib.suppress(OSError):  # it may have stopped
        return server.post(path).status < 500
    return False


def swap(path):
    """Puts a copy in the place of a file or a folder."""
    aside = path.rename(path.with_name("aside"))
    (shutil.copytree if aside.is_dir() else shutil.copy)(aside, path)


def delete(path):
    gone = path.rename(path.with_name("gone"))  # or a checkpoint could add a file while the folder is being emptied
    shutil.rmtree(gone) if gone.is_dir() else gone.unlink()


@pytest.mark.parametrize("meddle", [delete, swap])
@pytest.mark.parametrize("name", ["", "store.sqlite", "store.sqlite-wal"], ids=["folder", "store", "log"])
@pytest.mark.slow
def test_a_server_whose_data_is_deleted_or_swapped_acknowledges_nothing_and_stops(project, server, name, meddle):
    meddle(project.data / name)
    assert not is_acknowledged(server, "/add")
    assert name or not is_acknowledged(server, "/row")
    assert server.process.wait(15) == 1
    server.wait_for_output(f"{project.data} was deleted or replaced")
    assert (project.data / name).exists() == (meddle is swap)


def test_a_backup_that_is_copied_in_under_a_server_is_not_touched_and_the_next_server_has_it(project, server):
    assert server.stop() == 0
    backup = shutil.copytree(project.data, project.root / "backup")
    server = project.start("serve")
    assert (server.post("/add").json(), server.post("/row").status) == ([2], 204)
    delete(project.data)
    before = contents(shutil.copytree(backup, project.data))
    assert server.process.wait(15) == 1
    assert contents(project.data) == before
    assert (project.start("serve").post("/add").json(), rows(project)) == ([2], 1)


@pytest.mark.parametrize("what", ["add", "row"])
def test_a_handler_whose_folder_is_swapped_after_its_write_was_synced_is_not_acknowledged(project, server, what):
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(is_acknowledged, server, f"/linger/{what}")
        wait_for((project.root / "gate.reached").exists)
        if what == "add":  # a file is never ahead of the store's sync
            file = project.data / "objects/Tally/a.sqlite"
            wait_for(lambda: stored_values(file).get("total") == 2)
        swap(project.data)
        (project.root / "gate.open").touch()
        assert not answer.result()


@pytest.mark.parametrize("made_by", ["melee backup", "cp"])
def test_a_server_stops_when_a_backup_is_copied_over_its_files_and_a_restore_mends_them(project, server, made_by):
    assert server.stop() == 0
    backup = project.root / "backup"
    shutil.copytree(project.data, backup) if made_by == "cp" else project.json("backup", str(backup))
    server = project.start("serve")
    assert server.post("/add").json() == [2]
    shutil.copytree(backup, project.data, dirs_exist_ok=True)
    assert server.process.wait(15) == 1
    server.wait_for_output("Put that backup back with `melee restore`")
    project.json("restore", str(backup), "--yes")
    assert (project.start("serve").post("/add").json(), rows(project)) == ([2], 1)


def test_no_read_comes_from_an_app_db_that_has_been_deleted(project, server):
    assert server.get("/rows").json() == [1]
    for path in project.data.glob("app.sqlite*"):
        path.unlink()
    wait_for(lambda: server.get("/rows").status == 500)
    server.wait_for_output("app.sqlite is missing")


def test_an_open_app_whose_folder_is_swapped_fails_every_call(tmp_path):
    with app.open(data=tmp_path / "data"):
        Counter.get("a").add()
        swap(tmp_path / "data")
        for _ in range(3):
            with pytest.raises(RemoteError, match="deleted or replaced|stopped"):
                Counter.get("a").add()
    with app.open(data=tmp_path / "data"):
        assert Counter.get("a").value() == 1


@pytest.mark.parametrize("meddle", [delete, swap])
@pytest.mark.parametrize("name", ["app.sqlite", "app.sqlite-wal"])
def test_a_transaction_whose_app_db_is_deleted_or_swapped_before_its_commit_fails(tmp_path, name, meddle):
    with app.open(data=tmp_path):
        app.db.run("CREATE TABLE rows (n)")
        with storage_error(name, "deleted or replaced"), app.db.transaction():
            app.db.run("INSERT INTO rows VALUES (1)")
            meddle(tmp_path / name)


def test_a_write_goes_to_a_whole_copy_of_app_db_that_has_taken_its_place(project, server):
    swap(project.data / "app.sqlite")
    wait_for(lambda: server.post("/row").status == 204)
    server.kill()
    assert rows(project) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="only there can a lock outlast the closing of another descriptor")
@pytest.mark.parametrize("path", ["/open", "/copy"])
def test_a_handler_that_opens_the_databases_itself_costs_no_later_write(project, server, path):
    assert server.post(path).status == 204
    for name in ("app.sqlite", "store.sqlite"):  # as their last user, this process would delete their logs
        with contextlib.closing(sqlite3.connect(project.data / name)) as db:
            db.execute("SELECT * FROM sqlite_schema").fetchall()
    for total in range(2, 7):
        assert (server.post("/add").json(), server.post("/row").status) == ([total], 204)
    server.kill()
    assert (project.json("call", "Tally", "a", "total"), rows(project)) == (6, 6)


def test_a_transaction_that_has_lost_its_lock_does_not_overwrite_another_process(tmp_path):
    path = tmp_path / "app.sqlite"
    other = f"import sqlite3; sqlite3.connect({str(path)!r}).executescript('INSERT INTO rows VALUES (2)')"
    with app.open(data=tmp_path):
        app.db.run("CREATE TABLE rows (n)")
        with storage_error("written by another process"), app.db.transaction():
            app.db.run("INSERT INTO rows VALUES (1)")
            path.with_name("app.sqlite-shm").read_bytes()  # closing any descriptor drops the process's locks
            subprocess.run([sys.executable, "-c", other], check=True)
        app.db.run("INSERT INTO rows VALUES (3)")
        assert app.db.query("SELECT n FROM rows") == [{"n": 2}, {"n": 3}]


def test_an_app_db_that_is_newer_than_the_store_is_refused_and_once_accepted_its_consumer_skips_nothing(project):
    tmp_path = project.root
    consuming, told = App(classes=[Counter]), []

    @consuming.consumer("told")
    def listen(entry):
        told.append(entry.value)

    def tell(data, ids):
        with sandbox_on(consuming, shutil.copytree(data, tmp_path / "box"), 1e9) as box:
            for id in ids:
                Counter.get("a").tell(id)
            box.settle()
            shutil.rmtree(data)
            shutil.copytree(box.data, data)

    (new := tmp_path / "new").mkdir()
    tell(new, "b")
    old = shutil.copytree(new, tmp_path / "old")
    tell(new, "cde")
    for path in new.glob("app.sqlite*"):
        shutil.copy(path, old)
    with storage_error("app.sqlite", "newer than the store"):
        consuming.open(old)
    tally_project(project.root)
    assert "app.db" in project.json("reindex", "--from-files", "--data", "old")["lost"][0]
    tell(old, "fghij")
    assert "".join(told) == "bcdefghij"
