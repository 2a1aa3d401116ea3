"""A store that is missing or corrupt is refused untouched, and `melee reindex --from-files` is the way out."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

import pytest
from contract_app import ODD_IDS, Tally, assert_refused, tally_project
from faults_app import DAMAGES, contents, storage_error
from stored_data import unprotect
from support import wait_for

from melee import App, Error

pytestmark = pytest.mark.slow

APP = App(classes=[Tally])


@pytest.fixture
def data(project):
    """A closed data folder with the tallies "a", at 1, and "b", at 2 and with a timer."""
    tally_project(project.root)
    with APP.open(data=project.data):
        Tally.get("a").add(1)
        Tally.get("b").add(2)
        Tally.get("b").arm(3600)
    return project.data


def state(data):
    """Each tally's total, and whether it has a timer."""
    with APP.open(data=data):
        return {row.id: (Tally.get(row.id).total(), bool(row.timer_at)) for row in Tally.list()}


def from_files(project):
    return project.json("reindex", "--from-files")


@pytest.mark.parametrize("damage", [None, *DAMAGES.values()], ids=["deleted", *DAMAGES])
def test_a_lost_store_is_refused_untouched_and_can_be_rebuilt_from_the_files(project, data, damage):
    store = data / "store.sqlite"
    store.write_bytes(damaged := damage(store.read_bytes())) if damage else store.unlink()
    before = contents(data)
    with pytest.raises(Error, match=r"store.sqlite is (missing|corrupt).*backup.*melee reindex --from-files"):
        APP.open(data=data)
    assert contents(data) == before

    report = from_files(project)
    assert (report["taken"], report["reindexed"], "timer" in report["lost"][0]) == (2, 2, True)
    assert Path(report["old_store"]).read_bytes() == damaged if damage else report["old_store"] is None
    assert state(data) == {"a": (1, False), "b": (2, False)}


@pytest.mark.parametrize("command", ["serve --port 0", "objects", "call Tally a add", "check", "reindex"])
def test_a_command_on_a_folder_without_its_store_gets_a_sentence(project, data, command):
    (data / "store.sqlite").unlink()
    before = contents(data)
    assert_refused(project.melee(*command.split()), "store.sqlite is missing", "melee reindex --from-files")
    assert contents(data) == before


@pytest.mark.parametrize("damage", [None, b"", b"junk" * 4096], ids=["deleted", "emptied", "overwritten"])
def test_the_log_that_a_kill_left_beside_a_lost_store_is_kept(project, data, damage):
    server = project.start("worker")
    with APP.connect(data=data):
        Tally.get("a").add()
    server.kill()
    (data / "store.sqlite").unlink() if damage is None else (data / "store.sqlite").write_bytes(damage)
    before = contents(data)
    with pytest.raises(Error, match="store.sqlite is (missing|corrupt)"):
        APP.open(data=data)
    assert contents(data) == before
    from_files(project)
    assert (data / "store.1.old-wal").read_bytes() == before[data / "store.sqlite-wal"]


def test_whichever_page_of_the_store_is_lost_it_is_refused_or_nothing_is(data, tmp_path):
    whole, right, size = (data / "store.sqlite").read_bytes(), state(data), 8192
    for start in range(0, len(whole), size):
        copy = shutil.copytree(data, tmp_path / str(start))
        (copy / "store.sqlite").write_bytes(whole[:start] + bytes(size) + whole[start + size :])
        try:
            assert state(copy) == right
        except Error as error:
            assert "melee reindex --from-files" in str(error)


def test_a_rebuild_finds_each_id_in_its_file_and_leaves_out_what_is_no_objects_file(project, data):
    ids, folder = [*ODD_IDS, "a\0b"], data / "objects/Tally"
    with APP.open(data=data):
        for id in ids:
            Tally.get(id).add(7)
    (folder / ".DS_Store").write_bytes(b"litter")
    (folder / "junk.sqlite").write_bytes(b"junk" * 4096)
    shutil.copy(folder / "a.sqlite", folder / "a copy.sqlite")
    (data / "store.sqlite").unlink()
    said = project.melee("reindex", "--from-files")
    assert said.returncode == 0 and "junk.sqlite" in said.stdout and "a copy.sqlite" in said.stdout
    assert (folder / "junk.sqlite").read_bytes() == b"junk" * 4096
    assert state(data) == {"a": (1, False), "b": (2, False)} | dict.fromkeys(ids, (7, False))


@pytest.mark.parametrize("name", ["objects", "objects/Tally", "objects/Tally/b.sqlite"])
def test_a_rebuild_that_could_not_reach_a_file_does_not_pass_for_whole(project, data, name):
    (data / "store.sqlite").unlink()
    path = data / name
    aside = path.rename(path.with_name(".aside"))
    path.symlink_to(path)  # which even root cannot open
    assert_refused(project.melee("reindex", "--from-files"), str(path))
    path.unlink()
    aside.rename(path)
    from_files(project)
    assert state(data) == {"a": (1, False), "b": (2, False)}


def test_one_file_is_enough_to_bring_an_object_to_another_folder(project, data, tmp_path):
    (other := tmp_path / "other/objects/Tally").mkdir(parents=True)
    shutil.copy(data / "objects/Tally/b.sqlite", other)
    with pytest.raises(Error, match="melee reindex --from-files"):
        APP.open(data=tmp_path / "other")
    assert project.json("reindex", "--from-files", "--data", "other")["taken"] == 1
    assert state(tmp_path / "other") == {"b": (2, False)}


def test_a_file_that_was_put_back_is_accepted_and_all_else_is_kept(project, data):
    older = (file := data / "objects/Tally/a.sqlite").read_bytes()
    server = project.start("worker")
    with APP.connect(data=data):
        Tally.get("a").keep("x" * 50_000)
        Tally.get("a").add(10)
        Tally.get("b").add(10)
    assert server.stop() == 0
    file.write_bytes(older)
    report = from_files(project)
    assert [line.partition(":")[0] for line in report["lost"]] == ["Tally/a"] and Path(report["old_store"]).exists()
    assert state(data) == {"a": (1, False), "b": (12, True)}


def test_a_file_that_was_edited_is_accepted_without_the_newer_pages_in_the_store(project, data):
    file = data / "objects/Tally/a.sqlite"
    with contextlib.closing(sqlite3.connect(unprotect(file))) as db:
        db.execute("BEGIN")
        db.execute("SELECT * FROM _melee_values").fetchall()  # a lock, which keeps the file behind
        project.json("call", "Tally", "a", "keep", f'"{"x" * 50_000}"')
        db.execute("UPDATE _melee_values SET value = '5' WHERE key = 'total'")
        db.commit()
    assert from_files(project)["taken"] == 1
    with APP.open(data=data):
        assert (Tally.get("a").add(), Tally.get("a").kept()) == (6, None)
        assert APP.operator.sql(Tally, "a", "PRAGMA integrity_check") == [{"integrity_check": "ok"}]


def test_a_file_of_a_destroyed_object_is_accepted(project, data):
    saved = (file := data / "objects/Tally/a.sqlite").read_bytes()
    project.json("objects", "Tally", "a", "--destroy")
    file.write_bytes(saved)
    assert from_files(project)["lost"] == []
    assert state(data) == {"a": (1, False), "b": (2, True)}


def test_an_object_whose_file_is_missing_is_named_and_gone(project, data):
    (data / "objects/Tally/b.sqlite").unlink()
    said = project.melee("reindex", "--from-files").stdout
    assert "Tally/b: its file is missing" in said and str(data / "store.1.old") in said
    assert state(data) == {"a": (1, False)}


def test_a_file_that_cannot_be_read_is_named_and_left_as_it_is(project, data):
    (file := data / "objects/Tally/a.sqlite").write_bytes(b"junk" * 4096)
    report = from_files(project)
    assert [str(file) in line for line in report["lost"]] == [True] and file.read_bytes() == b"junk" * 4096
    with APP.open(data=data), storage_error(file):
        Tally.get("a").total()


def test_after_a_kill_a_sound_folder_loses_nothing_and_each_old_store_is_kept(project, data):
    server = project.start("worker")
    assert_refused(project.melee("reindex", "--from-files"), "already owned")
    with APP.connect(data=data):
        Tally.get("a").add(), Tally.get("new").add()
    server.kill()
    reports = [from_files(project), from_files(project)]
    assert [(report["lost"], Path(report["old_store"]).name) for report in reports] == [
        ([], "store.1.old"),
        ([], "store.2.old"),
    ]
    assert state(data) == {"a": (2, False), "b": (2, True), "new": (1, False)}


def test_a_consumer_skips_nothing_that_is_published_after_a_rebuild(project):
    source = """
        class Crier(Durable):
            def cry(self, news):
                self.outbox.publish("news", news)

        @app.consumer("news")
        def listen(entry):
            print("heard", entry.value, flush=True)
    """
    tally_project(project.root, source)
    for news in ("1", "2"):
        server = project.start("worker")
        project.json("call", "Crier", "c", "cry", news)
        server.wait_for_output(f"heard {news}")
        wait_for(lambda: project.json("consumers")[0]["unread"] == 0)
        assert server.stop() == 0 and server.output.count("heard") == 1
        (project.data / "store.sqlite").unlink()
        from_files(project)
