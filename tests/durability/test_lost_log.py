"""A `-shm` with no `-wal` beside it means that commits may be lost. melee refuses that, and never leaves it itself."""

import contextlib
import ctypes
import itertools
import os
import shutil
import signal
import sqlite3
import struct
import sys

import pytest
from audit import Event, assert_exits_0, assert_exits_1, lay_out
from bank.app import Account, app, note
from faults_app import contents
from support import LONG, Project, with_prelude

import melee

ann = Account.get("ann")


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """The timer "early" is in the store itself, and the timer "late" only in its log."""
    with contextlib.closing(lay_out(Project(tmp_path_factory.mktemp("killed")))) as project:
        with app.open(data=project.data):
            ann.pay("early", "bob", 3)
            app.operator.backup(project.root / "good")
        server = project.start("serve")
        Event("ann", "bob", 3, "late").post(server)
    return project.root


@pytest.fixture
def data(killed, project):
    shutil.copytree(killed, project.root, dirs_exist_ok=True)
    return project.data


def assert_is_refused_untouched(data):
    before = contents(data)
    for _ in range(3):
        with contextlib.closing(app), pytest.raises(melee.Error, match=r"(?s)store.sqlite-wal.*reindex --from-files"):
            app.open(data=data)
    assert contents(data) == before


def test_a_store_whose_log_was_removed_after_a_kill_is_refused_until_the_log_is_back(data):
    log = (data / "store.sqlite-wal").rename(data.with_name("log"))
    assert_is_refused_untouched(data)
    log.rename(data / "store.sqlite-wal")
    with app.open(data=data):
        assert ann.books()["reminders"] == ["early", "late"]


def test_a_store_whose_log_was_emptied_after_a_kill_is_refused(data):
    (data / "store.sqlite-wal").write_bytes(b"")
    assert_is_refused_untouched(data)


def test_a_store_that_lacks_only_its_shm_is_whole(data):
    for path in data.glob("*-shm"):
        path.unlink()
    with app.open(data=data):
        assert (ann.books()["reminders"], app.operator.status()["damage"]) == (["early", "late"], [])


@pytest.mark.slow
def test_no_command_takes_the_evidence_away_and_a_rebuild_keeps_the_store_and_says_what_may_be_gone(project, data):
    (data / "store.sqlite-wal").unlink()
    for command in ("status", "check", "objects", "backup", "serve --port 0", "call Account ann books", "status"):
        assert "store.sqlite-wal" in assert_exits_1(project, *command.split())
    assert any("may" in line for line in project.json("reindex", "--from-files")["lost"])
    assert_exits_0(project, "status")
    assert project.json("call", "Account", "ann", "books")["reminders"] == ["early"]


@pytest.mark.parametrize("name", ["store.sqlite", "app.sqlite"])
def test_a_rebuild_gets_past_a_database_that_is_cut_short_beside_an_empty_log(project, data, name):
    os.truncate(data / name, (data / name).stat().st_size * 2 // 3)
    (data / f"{name}-wal").write_bytes(b"")
    assert_exits_0(project, "reindex", "--from-files")
    with app.open(data=data):
        assert (ann.books()["changes"][0], app.operator.status()["damage"]) == (["early", -3], [])


def test_a_restore_is_the_other_way_out(project, data):
    (data / "store.sqlite-wal").unlink()
    assert_is_refused_untouched(data)
    assert_exits_0(project, "restore", "good", "--yes")
    with app.open(data=data):
        assert (ann.books()["reminders"], app.operator.status()["damage"]) == (["early"], [])


@pytest.mark.parametrize("name", ["store.sqlite", "app.sqlite"])
def test_after_an_exclusive_reader_has_left_a_shm_alone_a_rebuild_loses_nothing(project, data, name):
    with contextlib.closing(sqlite3.connect(data / name)) as db:
        db.executescript("PRAGMA locking_mode = EXCLUSIVE; SELECT * FROM sqlite_schema")
    assert [path.name for path in data.glob(f"{name}-*")] == [f"{name}-shm"]
    with contextlib.closing(app), pytest.raises(melee.Error, match=r"(?s)\bmay\b.*reindex --from-files"):
        app.open(data=data)
    assert_exits_0(project, "reindex", "--from-files")
    with app.open(data=data):
        assert (ann.books()["reminders"], app.operator.status()["damage"]) == (["early", "late"], [])


@contextlib.contextmanager
def listings(folder):
    """Gives a list, which ends up with each set of names that the folder has had."""
    libc, seen, names = ctypes.CDLL(None), [], {path.name for path in folder.iterdir()}
    moved_from, moved_to, created, deleted = 0x40, 0x80, 0x100, 0x200
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as watch:
        assert libc.inotify_add_watch(watch.fileno(), bytes(folder), moved_from | moved_to | created | deleted) > 0
        yield seen
        events = watch.read(2**20)
    while events:
        _, kind, _, size = struct.unpack_from("iIII", events)
        name, events = events[16 : 16 + size].rstrip(b"\0").decode(), events[16 + size :]
        names = names | {name} if kind & (moved_to | created) else names - {name}
        seen.append(names)


@pytest.mark.skipif(sys.platform != "linux", reason="it uses inotify")
@pytest.mark.parametrize(
    "command", ["call Account ann books", "status", "restore good --yes", "reset --yes", "reindex --from-files"]
)
def test_at_no_instant_does_melee_leave_a_shm_without_its_wal(project, data, command):
    with listings(data) as seen:
        assert_exits_0(project, *command.split())
    for names in seen:
        assert all(f"{db}.sqlite-wal" in names for db in ("store", "app") if f"{db}.sqlite-shm" in names), names


def dying_at(count):
    """The command, which is killed just before it has renamed or removed that many files."""
    hook = "lambda event, _: event in ('os.rename', 'os.remove') and next(left) == 0 and os.kill(os.getpid(), 9)"
    return with_prelude(f"import os, itertools\nleft = itertools.count({count}, -1)\nsys.addaudithook({hook})")


@pytest.mark.slow
def test_a_restore_that_was_killed_is_finished_before_the_folder_is_judged(killed, project):
    outcomes = set()
    for count in itertools.count(0, 1 if LONG else 3):
        shutil.rmtree(project.data, ignore_errors=True)
        shutil.copytree(killed, project.root, dirs_exist_ok=True)
        done = project.run(*dying_at(count), "restore", "good", "--yes")
        assert done.returncode in (0, -signal.SIGKILL), done.stderr
        assert_exits_0(project, ("status", "check", "backup")[count // (1 if LONG else 3) % 3])
        with app.open(data=project.data):
            note("after")
            outcomes.add(tuple(ann.books()["reminders"]))
            assert app.operator.status()["damage"] == []
        if done.returncode == 0:
            break
    assert ("early",) in outcomes and outcomes <= {("early",), ("early", "late")}
