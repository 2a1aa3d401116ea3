"""A step that writes more than is kept in memory is still one transaction, and leaves nothing behind if it fails."""

import contextlib
import inspect
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from contract_app import remote_error, tally_project, wait_at
from support import wait_for
from test_limits import memory

from melee import App, Durable

pytestmark = pytest.mark.slow

MB = 10**6


class Archive(Durable):
    """Rows of 10 kB, each of one letter."""

    def setup(self):
        self.storage.exec("CREATE TABLE rows (id INTEGER PRIMARY KEY, text)")

    def write(self, letter, megabytes, then=None):
        """Writes over the first rows, and adds those that are missing."""
        for id in range(int(megabytes * 100)):
            self.storage.run("REPLACE INTO rows VALUES (?, ?)", id, letter * 10_000)
        if then == "raise":
            raise ValueError("too late")
        if then == "wait":
            try:
                wait_at("gate")
            finally:
                Path("gate.passed").touch()
        if then == "destroy":
            return self.destroy()
        return None if then == "return" else self.letters()

    def write_and_undo(self, megabytes):
        self.write("b", 2)
        try:
            with self.storage.transaction():
                self.write("c", megabytes, "raise")
        except ValueError:
            return self.write("d", 1)

    def letters(self):
        """The megabytes of each."""
        assert self.storage.first("PRAGMA integrity_check") == {"integrity_check": "ok"}
        sql = "SELECT count(*) / 100.0 AS size FROM rows WHERE text = ?"
        return {each: size for each in "abcd" if (size := self.storage.first(sql, each * 10_000)["size"])}


APP, archive = App(classes=[Archive]), Archive.get("a")


@pytest.fixture
def melee_app():
    return APP


@pytest.fixture
def project(project):
    tally_project(project.root, inspect.getsource(Archive))
    return project


def assert_lasts(box, letters):
    assert archive.letters() == letters
    for event in (box.crash, box.restart):
        event()
        assert archive.letters() == letters
    with contextlib.closing(sqlite3.connect(box.data / "objects/Archive/a.sqlite")) as db:
        assert dict(db.execute("SELECT substr(text, 1, 1), count(*) / 100.0 FROM rows GROUP BY 1")) == letters
    assert store_size(box.data) < MB


def store_size(data):
    return sum(path.stat().st_size for path in data.glob("store.sqlite*"))


def test_two_in_a_row_commit_with_small_steps_around_them(sandbox):
    archive.write("a", 0.5)
    assert archive.write("b", 4) == {"b": 4}
    assert archive.write("c", 3) == {"c": 3, "b": 1}
    archive.write("d", 0.5)
    assert_lasts(sandbox, {"d": 0.5, "c": 2.5, "b": 1})


@pytest.mark.parametrize("before", [1, 10], ids=["of a small object", "of a large object"])
def test_one_that_raises_is_undone(sandbox, before):
    archive.write("a", before)
    sandbox.unload()
    archive.write("b", 0.5)
    with remote_error("ValueError"):
        archive.write("c", 4, "raise")
    assert_lasts(sandbox, {"b": 0.5, "a": before - 0.5})


@pytest.mark.parametrize("before", [3, 10], ids=["of a small object", "of a large object"])
def test_a_huge_part_of_one_is_undone_to_its_savepoint(sandbox, before):
    archive.write("a", before)
    assert archive.write_and_undo(6) == {"d": 1, "b": 1, "a": before - 2}
    assert_lasts(sandbox, {"d": 1, "b": 1, "a": before - 2})


def test_one_that_destroys_its_object_leaves_nothing(sandbox):
    archive.write("a", 4, "destroy")
    archive.write("b", 0.5)
    assert_lasts(sandbox, {"b": 0.5})


@pytest.mark.parametrize("ending", ["commit", "kill"])
def test_nobody_sees_one_before_its_commit_or_waits_for_it(project, ending):
    server = project.start("worker")
    with APP.connect(data=project.data), ThreadPoolExecutor(1) as thread:
        archive.write("a", 2)
        step = thread.submit(archive.write, "b", 5, "wait")
        try:
            wait_for((project.root / "gate.reached").exists)
            assert Archive.get("other").write("c", 2) == {"c": 2}
            wait_for((project.data / "objects/Archive/other.sqlite").exists)  # so a checkpoint has come between
            assert APP.operator.sql(Archive, "a", "SELECT substr(max(text), 1, 1) AS last FROM rows") == [{"last": "a"}]
            if ending == "kill":
                server.kill()
        finally:
            project.write("gate.open", "")
        assert bool(step.exception()) == (ending == "kill")
    server.kill()
    assert project.json("call", "Archive", "a", "letters") == ({"a": 2} if ending == "kill" else {"b": 5})
    assert store_size(project.data) < MB


@pytest.mark.skipif(sys.platform != "linux", reason="it reads memory from /proc")
def test_it_is_not_held_in_memory(project):
    server = project.start("worker")
    with APP.connect(data=project.data):
        archive.write("a", 2)
        before = memory(server, "VmHWM")
        archive.write("b", 40, "return"), archive.write("c", 40, "return")
        assert APP.operator.sql(Archive, "a", "SELECT count(*) AS n FROM rows WHERE text > 'c'") == [{"n": 4000}]
    assert memory(server, "VmHWM") - before < 30 * MB


def test_one_that_is_cut_off_at_its_deadline_commits_nothing_and_leaves_nothing(project):
    server = project.start("serve", "--timeout", "2")
    with APP.connect(data=project.data):
        archive.write("a", 0.5)
        with remote_error("Timeout"):
            archive.write("b", 3, "wait")
        assert (project.root / "gate.reached").exists()
        assert archive.write("c", 0.25) == {"a": 0.25, "c": 0.25}
        project.write("gate.open", "")
        wait_for((project.root / "gate.passed").exists)
        assert archive.letters() == {"a": 0.25, "c": 0.25}
    assert server.stop() == 0
    assert project.json("call", "Archive", "a", "letters") == {"a": 0.25, "c": 0.25}
    assert store_size(project.data) < MB


def test_its_pages_take_under_half_as_much_room_again_in_the_store_as_in_the_file(project):
    project.start("worker")
    file = project.data / "objects/Archive/a.sqlite"
    with APP.connect(data=project.data):
        archive.write("a", 0.5)
        wait_for(lambda: file.exists() and file.stat().st_size > 0.5 * MB)
        with contextlib.closing(sqlite3.connect(file)) as reader:
            reader.execute("BEGIN").execute("SELECT * FROM sqlite_schema").fetchall()  # which keeps the file behind
            archive.write("b", 10, "return")
            with contextlib.closing(sqlite3.connect(project.data / "store.sqlite")) as store:
                [(size,)] = store.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
    assert 10 * MB < size < 15 * MB
