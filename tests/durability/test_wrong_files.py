"""An object's file that is missing, older, edited or unknown fails that object alone, and is left as it is."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys

import pytest
from faults_app import (
    DAMAGES,
    Counter,
    app,
    contents,
    path_of,
    statuses,
    storage_error,
)
from stored_data import unprotect
from support import stored_values, wait_for

import melee


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_corrupt_file_fails_its_object_alone_and_its_work_waits_for_the_restored_file(damage):
    with app.sandbox() as box:
        hurt, well = Counter.get("hurt"), Counter.get("well")
        hurt.arm(10), well.arm(10)
        box.unload()
        backup = (path := path_of(box.operator, "hurt")).read_bytes()
        path.write_bytes(damage(backup))
        well.tell("hurt")
        for _ in range(2):
            with storage_error(path):
                hurt.value()
            with storage_error(path):
                melee.send(hurt.add, request_id="once")
            box.advance(60, raises=False)
            box.crash()
        assert well.value() == 2
        assert [failure["id"] for failure in box.operator.check()["active"]["failed"]] == ["hurt"]
        assert path.read_bytes() == damage(backup)

        path.write_bytes(backup)
        assert [str(firing) for firing in box.advance(600)] == ["timer Counter/hurt -> on_timer"]
        assert hurt.value() == 2
        assert statuses(box.operator) == {"hurt": "ok", "well": "ok"}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_an_object_whose_file_is_corrupt_can_be_destroyed_and_made_anew(damage):
    with app.sandbox() as box:
        Counter.get("hurt").add()
        box.unload()
        path = path_of(box.operator, "hurt")
        path.write_bytes(damage(path.read_bytes()))
        box.operator.destroy(Counter, "hurt")
        assert Counter.count() == 0
        assert Counter.get("hurt").add() == 1


def edit(path, _older=None):
    with contextlib.closing(sqlite3.connect(unprotect(path))) as db, db:
        db.execute("UPDATE _melee_values SET value = '9' WHERE key = 'n'")


def running(script):
    def meddle(path, older):
        with contextlib.closing(sqlite3.connect(unprotect(path))) as db:
            db.executescript(script)

    return meddle


MEDDLING = {
    "missing": lambda path, older: path.unlink(),
    "older": lambda path, older: path.write_bytes(older),
    "edited": edit,
    "shorter": lambda path, older: path.write_bytes(path.read_bytes()[:-100]),
    "vacuumed": running("VACUUM"),
    "edited through a log": running("PRAGMA journal_mode = WAL; DELETE FROM _melee_values"),
    "another object's": lambda path, older: shutil.copy(path.with_name("well.sqlite"), path),
}


@pytest.mark.parametrize("behind", [False, True], ids=["current", "behind the store"])
@pytest.mark.parametrize("meddle", MEDDLING.values(), ids=MEDDLING)
def test_a_file_that_is_not_as_melee_left_it_is_neither_merged_nor_made_anew(meddle, behind):
    with app.sandbox() as box:
        hurt, well, folder = Counter.get("hurt"), Counter.get("well"), box.data / "objects"
        path = folder / "Counter/hurt.sqlite"
        hurt.add(), well.add(), box.unload()
        older = path.read_bytes()
        hurt.add(), well.add(), box.unload()
        right = path.read_bytes()
        if behind:
            hurt.add()
            box.crash()
        meddle(path, older)
        left = contents(folder)
        for event in (box.settle, box.restart, box.crash):
            for use in (hurt.value, hurt.add, lambda: box.operator.inspect(Counter, "hurt")):
                with storage_error(path, "melee reindex --from-files"):
                    use()
            event()
        assert (well.value(), Counter.count(), contents(folder)) == (2, 2, left)

        path.write_bytes(right)
        assert hurt.value() == 2 + behind


@pytest.mark.parametrize("name", ["missing", "older", "edited"])
def test_a_file_that_is_changed_under_a_running_app_soon_fails_its_calls_and_is_left_so(tmp_path, name):
    hurt, path = Counter.get("hurt"), tmp_path / "objects/Counter/hurt.sqlite"
    with app.open(data=tmp_path):
        hurt.add()
    older = path.read_bytes()
    with app.open(data=tmp_path):
        hurt.add()
    with app.open(data=tmp_path):
        hurt.add()
        wait_for(lambda: stored_values(path).get("n") == 3)
        MEDDLING[name](path, older)
        left = contents(path.parent)
        with storage_error(path):
            wait_for(lambda: not hurt.add())
    assert contents(path.parent) == left


def test_a_file_that_the_store_does_not_know_is_not_written_over_until_it_is_destroyed():
    with app.sandbox() as box:
        Counter.get("a").add(), box.unload()
        saved = (path := path_of(box.operator, "a")).read_bytes()
        box.operator.destroy(Counter, "a")
        path.write_bytes(saved)
        with storage_error(path, "does not know", "melee reindex --from-files"):
            Counter.get("a").add()
        box.restart()
        assert (Counter.count(), path.read_bytes()) == (0, saved)
        box.operator.destroy(Counter, "a")
        assert Counter.get("a").value() == 0


def test_the_file_of_an_earlier_object_of_the_same_name_is_not_taken_for_the_present_ones():
    with app.sandbox() as box:
        Counter.get("a").add(), box.unload()
        saved = (path := path_of(box.operator, "a")).read_bytes()
        box.operator.destroy(Counter, "a")
        Counter.get("a").add(), box.unload()
        path.write_bytes(saved)
        with storage_error(path):
            Counter.get("a").value()


def test_a_file_that_is_newer_than_a_store_that_was_put_back_is_refused(tmp_path):
    stores = []
    for _ in range(2):
        with app.open(data=tmp_path):
            Counter.get("a").add()
        stores.append((tmp_path / "store.sqlite").read_bytes())
    (tmp_path / "store.sqlite").write_bytes(stores[0])
    left = contents(tmp_path / "objects")
    with app.open(data=tmp_path), storage_error("a.sqlite", "melee reindex --from-files"):
        Counter.get("a").add()
    assert contents(tmp_path / "objects") == left


def test_a_file_is_not_known_by_its_inode_or_its_time():
    with app.sandbox() as box:
        Counter.get("a").add(), box.unload()
        path = path_of(box.operator, "a")
        os.replace(shutil.copy(path, box.data / "copy"), path)
        os.utime(path, (0, 0))
        assert Counter.get("a").add() == 2


@pytest.mark.parametrize("name", ["objects", "objects/Counter", "objects/Counter/a.sqlite"])
def test_a_file_that_cannot_be_reached_at_the_start_is_listed_and_its_timer_fires_once_it_can(name):
    with app.sandbox() as box:
        Counter.get("a").arm(60), box.unload()
        path = box.data / name
        aside = path.rename(path.with_name(".aside"))
        path.symlink_to(path)  # which even root cannot open
        box.crash()
        assert box.advance(100, raises=False) == []
        assert [(row["id"], "a.sqlite" in row["cause"]) for row in box.operator.objects(only="troubled")] == [
            ("a", True)
        ]
        path.unlink()
        aside.rename(path)
        assert [str(firing) for firing in box.advance(600)] == ["timer Counter/a -> on_timer"]
        assert box.operator.objects(only="troubled") == []


def test_the_journal_of_an_editor_that_died_undoes_no_later_write(tmp_path):
    with app.open(data=tmp_path):
        Counter.get("a").add()
        path = path_of(app.operator, "a")
    unprotect(path)
    # With no sync, SQLite completes the journal's header at once, as it otherwise does only during the commit.
    edit = "db.executescript('PRAGMA synchronous = OFF; BEGIN; UPDATE _melee_values SET value = 9')"
    editor = f"import os, sqlite3; db = sqlite3.connect({str(path)!r}); {edit}; os._exit(0)"
    subprocess.run([sys.executable, "-c", editor], check=True)
    assert os.path.exists(f"{path}-journal")
    with app.open(data=tmp_path):
        assert Counter.get("a").add() == 2
    with contextlib.closing(sqlite3.connect(path)) as reader:
        reader.execute("SELECT * FROM _melee_values").fetchall()
    with app.open(data=tmp_path):
        assert Counter.get("a").value() == 2
