"""A start after a crash: it answers before it has read the files that were in use, and misses nothing in them."""

import contextlib
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
from contract_app import Tally, remote_error, tally_project
from support import wait_for

from melee import App

APP = App(classes=[Tally])


@pytest.fixture
def killed(project):
    """A data folder whose owner was killed just after it gave "slow" a timer, and made "quick"."""
    tally_project(project.root)
    server = project.start("worker")
    with APP.connect(data=project.data):
        Tally.get("slow").add(1)
        assert [row.timer_at for row in Tally.list()] == [None]
        Tally.get("slow").arm(3600)
        Tally.get("quick").add(2)
    server.kill()
    return project


@contextlib.contextmanager
def held_up(project, id):
    """Whoever opens this object's file meanwhile has to wait."""
    with contextlib.closing(sqlite3.connect(project.data / f"objects/Tally/{id}.sqlite")) as db:
        db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
        yield


def test_calls_do_not_wait_for_other_objects_files_and_a_listing_does(killed):
    with APP.connect(data=killed.data), ThreadPoolExecutor() as threads:
        with held_up(killed, "slow"):
            server = killed.start("worker")
            listing = threads.submit(Tally.list)
            assert (Tally.get("quick").add(1), Tally.get("new").add(1)) == (3, 1)
            assert not listing.done()
        assert [(row.id, bool(row.timer_at)) for row in listing.result()][:2] == [("slow", True), ("quick", False)]
    assert (server.stop(), len(server.lines)) == (0, 1), server.output


def test_a_second_kill_before_the_files_are_read_loses_nothing(killed):
    with held_up(killed, "slow"):
        server = killed.start("worker")
        assert killed.json("call", "Tally", "quick", "add") == 3
        server.kill()
    assert [(row["id"], bool(row["timer_at"])) for row in killed.json("objects")] == [("slow", True), ("quick", False)]


def test_each_object_is_soon_one_file_again_though_nobody_calls_it(killed):
    folder = killed.data / "objects/Tally"
    assert len(killed.json("objects")) == 2 and (folder / "slow.sqlite-wal").exists()
    with APP.open(data=killed.data):
        wait_for(lambda: {path.name for path in folder.iterdir()} == {"quick.sqlite", "slow.sqlite"})
        assert [Tally.get(id).total() for id in ("slow", "quick")] == [1, 2]


@pytest.mark.parametrize("asked", [True, False])
def test_a_file_that_cannot_be_read_at_the_start_fails_queries_and_its_timer_fires_once_it_can(asked):
    with APP.sandbox() as box:
        Tally.get("a").arm(60)
        file = box.data / "objects/Tally/a.sqlite"
        aside = file.rename(box.data / "aside")
        file.mkdir()
        box.crash()
        assert box.advance(100) == []
        for question in (Tally.list, Tally.count, box.operator.suspended):
            with remote_error("StorageError", "a.sqlite"):
                question()
        file.rmdir()
        aside.rename(file)
        if asked:  # which finds the file sooner
            assert Tally.count() == 1
        assert [str(firing) for firing in box.advance(600)] == ["timer Tally/a -> on_timer"]
