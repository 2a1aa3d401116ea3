"""A folder of format 1 that kill -9 left is upgraded whole, whatever happens to the upgrade."""

import contextlib
import os
import pty
import re
import resource
import shutil
import signal
import sqlite3
import sys
import tempfile
import time
from pathlib import Path

import pytest
from format_1_killed.make import HERE, START, load
from simulated_disk import CRASHES, Recorder, crash_at, history_of, points_of, restarted, some_points
from stored_data import read_files, sandbox_on, unpack
from support import LONG, wait_for

import melee

FROZEN = load()
app, Peer = FROZEN["app"], FROZEN["Peer"]

# Once everything has arrived. Replies from different objects come in no particular order, so these two are sorted.
REPLIES = {
    "applied": ["accepted 2", "accepted 4", "accepted None", "rejected"],
    "waiting": ["accepted 2", "accepted 2", "accepted 3", "rejected"],
}
NOTES = REPLIES | {
    "delayed": ["accepted 3"],
    "discarded": ["began"],
    "heir": ["applied before its sender went", "unsent when its sender went", "not due when its sender went"],
    "idle": ["once", "rang"],
    "midwife": ["from the first life"],
    "newcomer": ["first", "second", "not yet due"],
    "reborn": ["second life"],
    "receiver": ["let go", "applied", "delayed and applied", "behind the applied"],
    "released": ["accepted 1"],
    "resumed": ["began", "risked"],
    "suspended": ["began", "risked", "behind"],
    "unread": [],
    "unsent": ["accepted 1", "accepted 2", "accepted 3"],
    "witness": ["the mayfly lived", "gone went"],
}
LOGGED = ["idle: read", "released: let go", "applied: read, and not let go", "unread: in the log, and not let go"]
UNLOGGED = ["applied: behind the read", "gone: last words", "unsent: in the outbox"]
NOT_YET_MADE = {"midwife", "newcomer"}

# Runs a command that kills itself just before it does something, such as "os.rename format.new", or the nth thing.
DYING = """
import itertools, os, sys, melee
moment, count = sys.argv.pop(1), itertools.count()

def watch(event, args):
    if event in ("open", "os.rename", "os.remove") and "/data/" in str(args[0]):
        verb = "write" if event == "open" and args[2] & os.O_RDWR else event
        if moment in (f"{verb} {os.path.basename(args[0])}", str(next(count))):
            os.kill(os.getpid(), 9)

sys.addaudithook(watch)
sys.exit(melee._main())
"""

# Runs a command whose upgrade takes that many seconds over one of the first files.
DAWDLING = """
import sys, time, melee
pauses = [float(sys.argv.pop(1))]

def watch(event, args):
    if event == "open" and str(args[0]).endswith("heir.sqlite") and pauses:
        time.sleep(pauses.pop())

sys.addaudithook(watch)
sys.exit(melee._main())
"""


@pytest.fixture
def data(project):
    """The old data, in a project that has its app."""
    shutil.copytree(HERE, project.root, dirs_exist_ok=True)
    unpack(HERE, project.root)
    return project.root / "data"


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    """The old folder, then its upgrade and the deliveries that follow. Also gives the point at which those begin."""
    unpack(HERE, old := tmp_path_factory.mktemp("old"))
    (old / "outside.json").unlink()
    history = history_of(old)
    with Recorder(tmp_path_factory.mktemp("record") / "disk", history) as recorder:
        deliver(recorder.root / "data")
    return recorder.events, len(history)


def deliver(data):
    with app.open(data):
        wait_for(lambda: len(app.db.query("SELECT * FROM entries")) >= len(LOGGED + UNLOGGED))
        wait_for(lambda: len(app.operator.call("Peer", "unsent", "notes")) >= len(NOTES["unsent"]))


def contents(folder):
    """SQLite writes to a -shm even to read, and makes an empty -wal."""
    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    return {
        path.relative_to(folder).as_posix(): content
        for path, content in files.items()
        if not path.name.endswith("-shm") and (content or not path.name.endswith("-wal"))
    }


def finish(box):
    """Lets everything arrive, and gives the consumer's entries."""
    box.settle()
    assert [(each["id"], each["waiting"]) for each in box.operator.suspended()] == [("suspended", ["Peer/waiting"])]
    assert box.operator.resume("Peer", "suspended")["answer"] == "Resumed"
    box.advance(1000)
    return [row["line"] for row in app.db.query("SELECT line FROM entries ORDER BY rowid")]


def notes_of(box, ids):
    found = {id: box.operator.call("Peer", id, "notes", create=False) for id in ids}
    return {id: sorted(notes) if id in REPLIES else notes for id, notes in found.items()}


def assert_whole(box):
    entries = finish(box)
    assert (entries[: len(LOGGED)], sorted(entries[len(LOGGED) :])) == (LOGGED, UNLOGGED)
    assert notes_of(box, [row["id"] for row in box.operator.objects()]) == NOTES
    assert melee.send(Peer.get("idle").note, "once", request_id="kept") == melee.Accepted(1)
    for id in NOTES:
        stored = box.operator.inspect("Peer", id)
        assert not (stored["mailbox"] or stored["work"] or stored["timer_at"]), f"work was left undone: {stored}"
    box.unload()
    files = {id: sorted(values.get("notes", [])) for (_, id), values in read_files(box.data).items()}
    assert files == {id: sorted(notes) for id, notes in NOTES.items()}
    assert (box.data / "format").read_text() == "2\n"
    left = [*box.data.glob("registry*"), *box.data.glob("store.draft*"), *box.data.glob("objects/*/*-wal")]
    assert left == [], "something of format 1 or of the upgrade is left"


def check_copy(data):
    with sandbox_on(app, shutil.copytree(data, data.with_name("copy")), START + 1) as box:
        assert_whole(box)


def check_image(image, events):
    with restarted(app, image, max(START + 1, time.time())) as box:
        assert_whole(box)


@pytest.mark.parametrize("registry", ["with its registry", "without its registry"])
def test_each_message_and_publication_is_applied_once_at_whatever_stage_it_was_caught(registry, data):
    assert len([path for path in data.glob("objects/*/*-wal") if path.stat().st_size]) > 10
    for path in data.glob("registry.*") if registry == "without its registry" else ():
        path.unlink()
    with sandbox_on(app, data, START + 1) as box:
        assert {row["id"] for row in box.operator.objects()} == NOTES.keys() - NOT_YET_MADE
        assert_whole(box)


@pytest.mark.parametrize("crash", CRASHES)
def test_the_folder_opens_whole_when_its_upgrade_ends_in(crash, record):
    events, start = record
    points = some_points(events, 12, after=start) + points_of(events, "rename") + points_of(events, "unlink")
    count = crash_at(points, events, crash, check_image)
    print(f"\n{count:,} crash points in the upgrade for {crash}")


@pytest.mark.slow
def test_an_upgrade_that_goes_on_after_a_dead_process_survives_lost_power(record, tmp_path):
    """The second process finds writes and names that the first never synced, and must not take them for safe."""
    events, start = record
    points = some_points(events, 2, after=start)[:: 10 if LONG else 1] + points_of(events, "rename", "*.new")
    points += points_of(events, "rename", "store.draft")
    for point in sorted(set(points)):
        with (
            tempfile.TemporaryDirectory(dir=tmp_path) as scratch,
            Recorder(Path(scratch, "disk"), events[:point]) as recorder,
        ):
            deliver(recorder.root / "data")
        later = recorder.events
        ends = [end for end in [*points_of(later, "unlink"), len(later)] if end > point]
        crash_at(ends if LONG else ends[-2:], later, "lost power", check_image)
    print(f"\n{len(set(points)):,} crash points in the upgrade for a dead process, a restart and then lost power")


def test_an_upgrade_that_is_killed_again_and_again_loses_nothing(project, data):
    moments = ["open receiver.sqlite", "os.rename format.new", "write heir.sqlite", "os.remove registry.sqlite"]
    for moment in moments:
        done = project.run(sys.executable, "-c", DYING, moment, "objects", "--data", data)
        assert done.returncode == -signal.SIGKILL, f"it lived past {moment}: {done.stderr}"
        check_copy(data)


@pytest.mark.skipif(not LONG, reason="it is one of the long forms, which MELEE_LONG=1 chooses")
def test_an_upgrade_may_be_killed_before_any_use_of_a_file(project, data):
    for count in range(1000):
        done = project.run(sys.executable, "-c", DYING, str(count), "objects", "--data", data)
        check_copy(data)
        if done.returncode == 0:
            break
        assert done.returncode == -signal.SIGKILL, done.stderr
        shutil.rmtree(data)
        unpack(HERE, project.root)
    assert 20 < count < 999
    print(f"\n{count:,} kills of the upgrade")


@pytest.mark.parametrize(
    ("id", "damage"),
    [
        pytest.param("idle", lambda content: b"garbage!" * 512, id="overwritten"),
        pytest.param("idle", lambda content: content[:1500], id="cut short"),
        pytest.param("idle", lambda content: b"", id="emptied"),
        pytest.param("released", lambda content: b"garbage!" * 512, id="overwritten, beside its -wal"),
        pytest.param("released", lambda content: b"", id="emptied, beside its -wal"),
    ],
)
def test_a_corrupt_file_is_named_and_kept_and_the_rest_is_upgraded(id, damage, data, caplog):
    path = data / f"objects/Peer/{id}.sqlite"
    path.write_bytes(damage(path.read_bytes()))

    def its_files():
        return {name: content for name, content in contents(path.parent).items() if name.startswith(path.name)}

    before, others = its_files(), {other: notes for other, notes in NOTES.items() if other != id}
    with sandbox_on(app, data, START + 1) as box:
        assert f"{path} is left out" in caplog.text
        assert sorted(finish(box)) == sorted(LOGGED + UNLOGGED)
        assert notes_of(box, others) == others
        with pytest.raises(melee.RemoteError, match=path.name) as caught:
            box.operator.call("Peer", id, "note", ["made anew"])
        assert caught.value.remote_class == "StorageError"
        box.restart()
        assert its_files() == before
        box.operator.destroy("Peer", id)
        assert box.operator.call("Peer", id, "note", ["made anew"]) == 1


@pytest.mark.slow
def test_a_long_upgrade_shows_its_progress_in_a_servers_log_and_the_server_then_has_the_data(project, data):
    server = project.start("serve", "--data", "data", program=[sys.executable, "-c", DAWDLING, "2.1"])
    assert re.search(rf"{re.escape(str(data))}: [1-9]\d?% done\n", server.output.partition("listening on")[0])
    assert (data / "format").read_text() == "2\n"
    assert project.json("call", "--data", "data", "Peer", "reborn", "notes") == NOTES["reborn"]


def test_on_a_terminal_an_upgrade_shows_its_progress_in_place(project, data):
    command = [sys.executable, "-c", DAWDLING, "0.25", "objects", "--data", data]
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb", buffering=0) as screen:
        done = project.run(*command, preexec_fn=lambda: os.dup2(theirs, 2))
        screen.write(b"$")
        shown = b""
        while not shown.endswith(b"$"):
            shown += terminal.read(1000)
    assert "reborn" in done.stdout and "% done" not in done.stdout
    assert re.search(rb": [1-9]\d?% done\r", shown) and shown.endswith(b"\r\x1b[K$")


def test_check_reads_the_folder_and_changes_nothing(project, data):
    before = contents(data)
    report = project.json("check", "--data", "data")
    assert report["active"] == {"checked": len(NOTES) - len(NOT_YET_MADE) - 1, "failing": 0, "failed": []}
    assert report["suspended"] == {"checked": 1, "failing": 0, "failed": []}
    after = contents(data)
    assert [name for name in sorted(before | after) if before.get(name) != after.get(name)] == []


def test_check_blames_no_object_when_there_is_no_room_for_its_copy(project, data):
    with contextlib.closing(sqlite3.connect(data / "objects/Peer/idle.sqlite")) as db:
        db.executescript("CREATE TABLE large AS SELECT zeroblob(2000000)")
    done = project.melee(
        "check", "--data", "data", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert "idle.sqlite" in done.stderr and "TMPDIR" in done.stderr
