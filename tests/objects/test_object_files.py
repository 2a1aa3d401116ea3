"""An object's file follows its data by itself. Other programs can read it at any time, and delay nobody."""

import contextlib
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from contract_app import Tally, tally_project
from support import stored_values, wait_for

from melee import App

APP = App(classes=[Tally])
TOTAL = "SELECT value FROM _melee_values WHERE key = 'total'"


@pytest.fixture
def project(project):
    tally_project(project.root)
    return project


@pytest.fixture
def server(project):
    """A worker that this process is connected to. Tally/a is at 1, and so is its file."""
    server = project.start("worker")
    with APP.connect(data=project.data):
        Tally.get("a").add()
        wait_for(lambda: total_in_file(project) == 1)
        yield server


def total_in_file(project, id="a"):
    return stored_values(project.data / f"objects/Tally/{id}.sqlite").get("total")


def reader(project):
    return contextlib.closing(sqlite3.connect(project.data / "objects/Tally/a.sqlite"))


def test_the_files_become_current_once_the_server_is_quiet_with_nothing_beside_them(project, server):
    ids = ["a", *map(str, range(40))]
    totals = [Tally.get(id).add(5) for id in ids]
    Tally.get("a").note("milk"), Tally.get("0").close()
    wait_for(lambda: [total_in_file(project, id) for id in ids] == [totals[0], None, *totals[2:]])
    with reader(project) as db:
        wait_for(lambda: db.execute("SELECT 1 FROM sqlite_schema WHERE name = 'notes'").fetchall())
        assert db.execute("SELECT text FROM notes").fetchall() == [("milk",)]
        tables = {name for (name,) in db.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")}
        assert {name for name in tables if not name.startswith("_melee_")} == {"notes"}
    assert {path.suffix for path in project.data.glob("objects/*/*")} == {".sqlite"}


def test_the_files_are_current_within_a_second_of_the_last_write_of_a_burst(project, server):
    def lag():
        totals = {id: Tally.get(id).add() for id in map(str, range(100))}
        quiet = time.monotonic()
        wait_for(lambda: all(total_in_file(project, id) == total for id, total in totals.items()))
        return time.monotonic() - quiet

    assert any(lag() < 1 for _ in range(3))  # a busy machine may need another try


def test_pythons_own_sqlite_reads_a_files_search_index_and_views_without_writing(project, server):
    APP.operator.sql(
        Tally,
        "a",
        """CREATE VIRTUAL TABLE search USING fts5(text); INSERT INTO search VALUES ('oat milk'), ('rye');
        CREATE VIEW found AS SELECT text FROM search('milk')""",
        write=True,
    )
    Tally.get("a").add()
    wait_for(lambda: total_in_file(project) == 2)
    uri = (project.data / "objects/Tally/a.sqlite").as_uri()
    with contextlib.closing(sqlite3.connect(f"{uri}?mode=ro", uri=True)) as db:
        assert db.execute("SELECT * FROM found").fetchall() == [("oat milk",)]
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert Tally.get("a").add() == 3


def test_the_files_are_current_after_a_stop_a_command_and_a_script(project):
    server = project.start("worker")
    with APP.connect(data=project.data):
        Tally.get("a").add()
    assert (server.stop(), total_in_file(project)) == (0, 1)
    assert project.json("call", "Tally", "a", "add") == total_in_file(project) == 2
    with APP.open(data=project.data):
        Tally.get("a").add()
    assert total_in_file(project) == 3


@pytest.mark.parametrize("successor", ["a server", "a command that only looks"])
def test_a_file_that_a_kill_left_behind_catches_up_though_nobody_calls_its_object(project, server, successor):
    with reader(project) as db:
        db.execute("BEGIN").execute(TOTAL).fetchall()
        Tally.get("a").add()
        server.kill()
    assert total_in_file(project) == 1
    project.start("worker") if successor == "a server" else project.json("objects")
    wait_for(lambda: total_in_file(project) == 2)


def test_a_reader_keeps_its_view_while_sql_and_inspect_are_current_and_then_the_file_catches_up(project, server):
    with reader(project) as db:
        db.execute("BEGIN").execute("SELECT * FROM sqlite_schema").fetchall()
        assert (Tally.get("a").add(), Tally.get("b").add()) == (2, 1)
        wait_for(lambda: total_in_file(project, "b") == 1)
        assert db.execute(TOTAL).fetchall() == [("1",)]
        assert project.json("sql", "Tally", "a", TOTAL) == [{"value": "2"}]
        assert project.json("inspect", "Tally", "a")["state"]["values"]["total"] == 2
        db.rollback()
        wait_for(lambda: db.execute(TOTAL).fetchall() == [("2",)])


@pytest.mark.parametrize("lock", ["BEGIN", "BEGIN EXCLUSIVE"])
@pytest.mark.slow
def test_a_lock_on_one_file_holds_up_no_call_no_listing_no_other_file_and_no_stop(project, server, lock):
    ids = list(map(str, range(300)))
    with open(project.data / "objects/Tally/a.sqlite", "r+b") as file:  # a file of version 0.3 can be locked to write
        file.seek(18)
        file.write(b"\1")
    with reader(project) as db:
        db.execute(lock).execute(TOTAL).fetchall()
        assert Tally.get("a").add() == 2
        assert {Tally.get(id).add() for id in ids} == {1}
        assert Tally.count() == 301
        wait_for(lambda: total_in_file(project, ids[-1]) == 1)
        assert server.stop() == 0
        assert project.json("call", "Tally", "a", "add") == 3
    assert project.json("call", "Tally", "a", "total") == total_in_file(project) == 3


def test_a_reader_beside_steady_writes_sees_only_whole_steps(project, server):
    def write():
        while not done.is_set():
            APP.operator.sql(Tally, "a", "UPDATE wide SET n = n + 1, padding = randomblob(1000)", write=True)

    rows = (
        "WITH RECURSIVE each(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM each LIMIT 100) SELECT 0 AS n, '' AS padding"
    )
    APP.operator.sql(Tally, "a", f"CREATE TABLE wide AS {rows} FROM each", write=True)
    done, seen = threading.Event(), set()

    def look():
        with reader(project) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            if db.execute("SELECT 1 FROM sqlite_schema WHERE name = 'wide'").fetchall():
                [(n, count)] = db.execute("SELECT n, count(*) FROM wide GROUP BY n")
                seen.add((n, count))
        return len(seen) >= 4

    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(write)
        try:
            wait_for(look)
        finally:
            done.set()
    writing.result()
    assert {count for _, count in seen} == {100}
