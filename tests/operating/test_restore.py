"""A restore puts a backup in the place of the data, keeps what it replaces, and lets nothing from before commit."""

import http.client
import json
import os
import pty
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import apsw
import pytest
from contract_app import Tally, assert_refused, inside, tally_project, wait_at
from durability.faults_app import DAMAGES
from durability.format_1 import make as format_1
from durability.format_1_killed import make as format_1_killed
from durability.stored_data import unpack
from internals import internals
from support import LONG, wait_for

import melee
from melee import App
from operating.shop_app import World, app, contents, read, read_from, shelved, shop, write

OLD, NEW = ("old", "old"), ("new", "new")  # the data that is replaced, and that of the backup
ROUTES = """
@app.get("/visit")
def visit(request):
    request.session["visits"] = request.session.get("visits", 0) + 1
    return [request.session["visits"], Tally.get("a").kept()]

app.get("/live")(lambda request: live(Tally.get("a").kept))
"""


@pytest.fixture
def melee_app():
    World.runs.clear()
    return app


@pytest.fixture
def backup(tmp_path):
    with app.sandbox() as box:
        write("new")
        box.operator.backup(tmp_path / "backup")
    return tmp_path / "backup"


@pytest.fixture
def data(project):
    """The data folder of a project, which nothing has open."""
    tally_project(project.root, ROUTES)
    with app.open(project.data):
        write("old")
    return project.data


# With each kind of host


@pytest.mark.parametrize(
    ("command", "way"), [("dev", "commands"), ("serve", "app.connect()"), *[("worker", "app.connect()")] * LONG]
)
def test_the_same_server_goes_on_through_a_backup_and_a_restore(command, way, project, data):
    server = project.start(command)
    with app.connect(data):
        write("new")
        backup = (project.json("backup") if way == "commands" else app.operator.backup())["path"]
        write("old")
        Tally.get("younger").add()
        own = {name: ((data / name).stat().st_ino, (data / name).read_text().strip()) for name in ("lock", "token")}
        result = project.json("restore", backup, "--yes") if way == "commands" else app.operator.restore(backup)
        assert (read(), [row.id for row in Tally.list()]) == (NEW, ["a"])
        for name, (inode, text) in own.items():
            assert (data / name).stat().st_ino == inode and text.rstrip("}") in (data / name).read_text()
        write("afterwards")
    assert (result["restored"], read_from(result["kept"])) == (backup, OLD)
    assert shelved(data) == [os.path.basename(backup), os.path.basename(result["kept"])]
    server.kill()
    with app.open(data):
        assert read() == ("afterwards", "afterwards")


@pytest.mark.parametrize("way", ["open", "sandbox"])
def test_a_restore_can_be_undone_and_leaves_its_source_unchanged(way, data, backup):
    before = contents(backup)
    with getattr(app, way)(data=data) as host:
        kept = host.operator.restore(backup)["kept"]
        assert read() == NEW
        write("afterwards")
        host.operator.restore(kept)
        assert read() == OLD
    assert contents(backup) == before


def test_with_no_server_what_a_killed_one_left_is_kept_even_if_the_code_is_broken(project, data, backup):
    server = project.start("worker")
    with app.connect(data):
        write("latest")
        server.kill()
    project.write("app.py", "this is no Python")
    done = project.melee("restore", "backup", "--yes")
    [kept] = (data / "backups").iterdir()
    assert done.stdout == f"Restored {backup}. What it replaced is kept in {kept}\n"
    for folder, expected in ((data, NEW), (kept, ("latest", "latest"))):
        with app.open(folder):
            assert read() == expected


def test_a_restore_into_a_new_folder_keeps_nothing_and_brings_the_secret(project, backup):
    (backup / "secret").write_text("of the lost machine")
    assert project.json("restore", "backup", "--yes", "--data", "fresh") == {"restored": str(backup), "kept": None}
    assert (project.root / "fresh/secret").read_text() == "of the lost machine"
    assert (project.root / "fresh/.gitignore").read_text() == "*\n"
    with app.open(project.root / "fresh"):
        assert read() == NEW


@pytest.mark.parametrize("answer", ["y", None, *[""] * LONG])  # None is for no terminal
def test_the_command_says_that_later_receipts_go_and_needs_a_yes(answer, project, data, backup):
    ours, theirs = pty.openpty()
    with open(ours, "wb", 0) as keyboard, open(theirs) as terminal:
        keyboard.write(f"{answer}\n".encode())
        done = project.melee("restore", "backup", **({} if answer is None else {"stdin": terminal}))
    assert "Later receipts will be gone" in done.stderr and ("[y/N]" in done.stderr) == (answer is not None)
    if answer != "y":
        assert_refused(done, "Nothing was changed", "--yes")
    assert read_from(data) == (NEW if answer == "y" else OLD)


def test_a_restore_ends_the_streams_and_keeps_the_sessions(project, data, backup):
    (backup / "secret").write_text("of another folder")
    server = project.start("serve")
    cookie = {"Cookie": server.get("/visit").headers["Set-Cookie"].partition(";")[0]}
    secret = (data / "secret").read_bytes()
    with app.connect(data), closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=15)) as viewer:
        viewer.request("GET", "/live", headers={"Accept": "text/event-stream"})
        stream = viewer.getresponse()
        wait_for(lambda: stream.readline() == b'data: "old"\n')
        app.operator.restore(backup)
        assert b"data:" not in b"".join(iter(stream.readline, b""))
    assert server.get("/visit", headers=cookie).json() == [2, "new"]
    assert (data / "secret").read_bytes() == secret


# What goes on afterwards


def test_instances_are_dropped(sandbox):
    inside(lambda self: self.storage.put("stored", 1))
    backup = sandbox.operator.backup()["path"]
    inside(lambda self: setattr(self, "cached", 1))
    assert inside(lambda self: hasattr(self, "cached"))
    sandbox.operator.restore(backup)
    assert not inside(lambda self: hasattr(self, "cached"))


def test_the_timers_and_messages_of_the_backup_run_with_no_call(data, tmp_path):
    with app.sandbox(start=1_000_000_000) as box:
        Tally.get("timed").arm(1)
        Tally.get("sender").tell("receiver", 7)
        box.operator.backup(tmp_path / "backup")
    with app.open(data):
        app.operator.restore(tmp_path / "backup")
        wait_for(
            lambda: {row.id: row.timer_at for row in Tally.list()} == dict.fromkeys(["timed", "sender", "receiver"])
        )
        assert (Tally.get("timed").total(), Tally.get("receiver").total()) == (100, 7)


def test_later_timers_messages_and_receipts_are_gone(sandbox):
    tally = Tally.get("a")
    melee.send(tally.add, 1, request_id="earlier")
    backup = sandbox.operator.backup()["path"]
    melee.send(tally.add, 10, request_id="later")
    tally.arm(60), tally.tell("b", 7)
    sandbox.operator.restore(backup)
    assert not sandbox.advance(3600)
    assert [row.id for row in Tally.list()] == ["a"]
    assert melee.send(tally.add, 1, request_id="earlier") == melee.Accepted(1) and tally.total() == 1
    assert melee.send(tally.add, 10, request_id="later") == melee.Accepted(11) and tally.total() == 11


@pytest.mark.parametrize("source", ["a backup", "what a restore kept", "a copied folder"])
def test_a_pending_at_most_once_operation_gives_unknown_and_another_runs_under_its_key(source, melee_app, data, backup):
    with app.sandbox() as box:
        shop.start("charge"), shop.start("quote")
        if source == "a backup":
            path = box.operator.backup()["path"]
        elif source == "what a restore kept":
            path = box.operator.restore(backup)["kept"]
        else:
            path = box.data
        pending = shutil.copytree(path, data.parent / "pending")
    with app.open(data):
        for _ in range(2):
            app.operator.restore(pending)
            wait_for(lambda: len(shop.results()) == 2)
            assert shop.results() == ["UNKNOWN", "quoted"]
    assert [name for name, _ in World.runs] == ["quote", "quote"] and len(set(World.runs)) == 1


def test_new_work_never_has_the_idempotency_key_of_work_that_the_restore_undid(sandbox):
    shop.results()
    backup = sandbox.operator.backup()["path"]
    for _ in range(3):
        shop.start("charge")
        sandbox.settle()
        assert shop.results() == ["charged"]
        sandbox.operator.restore(backup)
    assert len(set(World.runs)) == 3


# Work from before


def test_no_step_transaction_or_operation_from_before_commits(data, backup):
    gates = {name: str(data.parent / name) for name in ("step", "transaction", "operation")}

    def transact():
        with app.db.transaction():
            app.db.run("UPDATE notes SET text = 'late'")
            wait_at(gates["transaction"])

    with app.open(data), ThreadPoolExecutor(2) as threads:
        try:
            shop.start("dawdle", gates["operation"])
            slow = [threads.submit(Tally.get("a").hang, gates["step"]), threads.submit(transact)]
            wait_for(lambda: all(os.path.exists(f"{gate}.reached") for gate in gates.values()))
            kept = app.operator.restore(backup)["kept"]
        finally:
            for gate in gates.values():
                Path(f"{gate}.open").touch()
        assert [isinstance(each.exception(15), melee.Error) for each in slow] == [True, True]
        wait_for((ended := Path(f"{gates['operation']}.ended")).exists)
        assert json.loads(ended.read_text()) == ["refused", "refused"]
        assert (read(), Tally.get("a").total(), shop.results()) == (NEW, 0, [])
    with app.sandbox(data=kept):
        assert (read(), Tally.get("a").total(), shop.results()) == (OLD, 0, [])


@pytest.mark.parametrize("round", range(20 if LONG else 1))
def test_each_write_that_was_answered_beside_a_restore_is_in_the_data_or_in_what_it_kept(round, data, backup):
    answered, results = [], []

    def keep_adding():
        while not results:
            try:
                answered.append(Tally.get("a").add())
            except melee.RemoteError as error:
                assert error.remote_class == "WorkerError"
                time.sleep(0.0002)  # or it would starve the restore

    with app.open(data), ThreadPoolExecutor(3) as threads:
        writers = [threads.submit(keep_adding) for _ in range(3)]
        try:
            wait_for(lambda: answered)
            kept = app.operator.restore(backup)["kept"]
        finally:
            results.append("ended")
        for writer in writers:
            writer.result()
        after = Tally.get("a").total()
    with app.sandbox(data=kept):
        assert 0 <= Tally.get("a").total() + after - len(answered) <= len(writers)


def test_a_step_cannot_restore_the_data_that_it_runs_on(sandbox, backup):
    write("old")
    with pytest.raises(melee.Error, match="cannot move the clock or restore"):
        inside(lambda self: sandbox.operator.restore(backup))
    assert read() == OLD


# app.db


@pytest.mark.parametrize("serving", [True, *[False] * LONG])
def test_another_process_that_has_app_db_open_sees_the_restored_rows_and_goes_on_writing(
    serving, project, data, backup
):
    with closing(sqlite3.connect(data / "app.sqlite", isolation_level=None)) as other:
        if serving:
            project.start("worker")
        other.execute("UPDATE notes SET text = 'by the other'")
        with closing(sqlite3.connect(data / "app.sqlite", isolation_level=None)) as reader:
            reader.execute("BEGIN").execute("SELECT * FROM notes").fetchall()
            kept = project.json("restore", "backup", "--yes")["kept"]
            assert reader.execute("SELECT text FROM notes").fetchall() == [("by the other",)]
        assert other.execute("SELECT text FROM notes").fetchall() == [("new",)]
        other.execute("UPDATE notes SET text = 'afterwards'")
    assert read_from(kept) == ("old", "by the other")
    with (app.connect if serving else app.open)(data):
        assert read() == ("new", "afterwards")


def test_while_another_connection_is_writing_app_db_a_restore_changes_nothing(data, backup, monkeypatch):
    monkeypatch.setattr(internals, "LOCK_MILLISECONDS", 50)
    with app.open(data):
        with closing(apsw.Connection(str(data / "app.sqlite"))) as other:  # in one process, only apsw's lock counts
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(melee.Error, match="app.sqlite.*locked"):
                app.operator.restore(backup)
        assert (read(), shelved(data)) == (OLD, [])
        app.operator.restore(backup)
        assert read() == NEW


def test_a_backup_from_before_app_db_was_used_leaves_it_empty(sandbox):
    backup = sandbox.operator.backup()["path"]
    write("old")
    sandbox.operator.restore(backup)
    assert app.db.query("SELECT name FROM sqlite_schema WHERE name = 'notes'") == []
    write("afterwards")
    assert read() == ("afterwards", "afterwards")


def test_an_older_backup_is_migrated_and_one_with_another_history_is_refused(project):
    def version(name, *migrations):
        for number, sql in enumerate(migrations, 1):
            project.write(f"{name}/db/migrations/{number:03}_step.sql", sql)
        return App(classes=[], root=project.root / name)

    first, second = "CREATE TABLE t (a); INSERT INTO t VALUES (1);", "ALTER TABLE t ADD b DEFAULT 2;"
    for name, migrations in {"older": [first], "other": ["CREATE TABLE u (a);"]}.items():
        with version(name, *migrations).open(project.root / name / "data") as earlier:
            earlier.operator.backup(project.root / name / "backup")
    with version("now", first, second).open(project.data) as present:
        present.db.run("UPDATE t SET a = 5")
        with pytest.raises(melee.Error, match="does not suit the running code, so nothing was changed"):
            present.operator.restore(project.root / "other/backup")
        assert present.db.query("SELECT * FROM t") == [{"a": 5, "b": 2}]
        present.operator.restore(project.root / "older/backup")
        assert present.db.query("SELECT * FROM t") == [{"a": 1, "b": 2}]


# Data that is lost or corrupt


def harm(path, damage):
    path.unlink() if damage == "deleted" else path.write_bytes(DAMAGES[damage](path.read_bytes()))


@pytest.mark.parametrize("damage", ["deleted", *DAMAGES] if LONG else ["noise"])
def test_a_lost_store_is_replaced_and_what_was_left_is_kept(damage, project, data, backup):
    harm(data / (name := "store.sqlite"), damage)
    left = {path: content for path, content in contents(data).items() if path.parts[0] in (name, "objects")}
    with pytest.raises(melee.Error, match="melee restore"):
        app.open(data)
    assert left.items() <= contents(project.json("restore", "backup", "--yes")["kept"]).items()
    with app.open(data):
        assert read() == NEW


@pytest.mark.parametrize("damage", ["deleted", *DAMAGES])
@pytest.mark.parametrize("name", ["app.sqlite", "objects/Tally/a.sqlite"])
def test_a_file_that_is_lost_or_corrupt_is_replaced(name, damage, backup, sandbox):
    write("old")
    sandbox.restart()
    harm(sandbox.data / name, damage)
    sandbox.operator.restore(backup)
    assert read() == NEW


# Sources that will not do


def assert_nothing_comes_of(source, complaint, box):
    write("old")
    before = contents(source.parent)
    inside(lambda self: setattr(self, "cached", self.storage.put("stored", 1)))
    with pytest.raises(melee.Error, match=complaint) as refusal:
        box.operator.restore(source)
    assert str(source) in str(refusal.value) and ".restoring" not in str(refusal.value)
    assert read() == OLD and inside(lambda self: self.cached), "the running work was disturbed"
    assert contents(source.parent) == before
    assert not [*box.data.glob("backups/*"), *box.data.glob(".restoring")]


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("missing", "is not a backup: there is no such folder"),
        ("backup/store.sqlite", "is not a backup"),
        ("backup/objects", "is not a backup: it has no file named format"),
    ],
)
def test_a_source_that_is_no_backup_is_refused(source, complaint, backup, sandbox):
    assert_nothing_comes_of(backup.parent / source, complaint, sandbox)


@pytest.mark.parametrize(("text", "complaint"), [("3\n", "newer than this melee's"), ("A4", "a format's number")])
def test_a_source_of_a_newer_or_unknown_format_is_refused(text, complaint, backup, sandbox):
    (backup / "format").write_text(text)
    assert_nothing_comes_of(backup, complaint, sandbox)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *(("store.sqlite", damage) for damage in ["deleted", *DAMAGES]),
        *(("app.sqlite", damage) for damage in DAMAGES),
    ],
)
def test_a_source_with_a_damaged_database_is_refused(name, damage, backup, sandbox):
    harm(backup / name, damage)
    assert_nothing_comes_of(backup, f"is damaged.*{name}", sandbox)


@pytest.mark.parametrize("damage", ["deleted", "emptied", "cut short"])
def test_a_source_with_an_objects_file_damaged_can_be_restored_and_only_that_object_fails(
    damage, sandbox, tmp_path, caplog
):
    write("new")
    Tally.get("b").keep("sound")
    sandbox.operator.backup(backup := tmp_path / "backup")
    sandbox.operator.reset()
    harm(backup / "objects/Tally/a.sqlite", damage)
    sandbox.operator.restore(backup, damaged=True)
    assert app.db.first("SELECT text FROM notes") == {"text": "new"} and Tally.get("b").kept() == "sound"
    with pytest.raises(melee.Error, match="a.sqlite"):
        Tally.get("a").kept()
    assert "The restored data is damaged" in caplog.text and "Tally/a.sqlite" in caplog.text


def test_a_source_that_is_in_use_is_refused_and_so_is_the_data_folder_itself(data, backup):
    with App(classes=[Tally]).open(backup), app.open(data):
        for source in (backup, data):
            with pytest.raises(melee.Error, match="is a data folder in use.*melee backup"):
                app.operator.restore(source)
        assert read() == OLD


def test_the_command_refuses_a_damaged_source_in_a_sentence(project, data, backup):
    harm(backup / "store.sqlite", "noise")
    before = contents(data)
    assert_refused(project.melee("restore", "backup", "--yes"), f"{backup} is damaged")
    assert contents(data) == before


# Format 1, whose backups were copied folders


def test_a_folder_of_format_1_is_restored_with_its_timers_receipts_and_consumer(tmp_path):
    frozen, outside = format_1.load(), unpack(format_1.HERE, tmp_path)
    before, Ride = contents(tmp_path), frozen["Ride"]
    with frozen["app"].sandbox(format_1.START + 1) as box:
        Ride.get("replaced").note("old")
        box.operator.restore(tmp_path / "data")
        box.stub(frozen["geocode"], frozen["geocode"])
        box.advance(1000)
        assert box.operator.objects(Ride, "replaced") == []
        assert box.operator.inspect(Ride, "full")["state"]["values"]["value"] == format_1.VALUE
        assert melee.send(Ride.get("replies").note, "kept", request_id="forever", sender="ann") == melee.Accepted(2)
        notes = [Ride.get(id).notes()[1:] for id in ("once", "heir", "retrying", "unsure")]
        assert notes == [["timer at 1000"], ["bequest"], ["faro: FARO"], ["receipt: unknown"]]
        assert frozen["world"]["keys"] == [outside["idempotency_key"]]
        assert [row["cents"] for row in frozen["app"].db.query("SELECT * FROM fares")] == [50, 150, 250]
        assert (box.data / "format").read_text() == "2\n" and not list(box.data.glob("registry*"))
    assert contents(tmp_path) == before


def test_a_killed_folder_of_format_1_replaces_one_of_format_1_which_is_kept_as_it_was(project):
    frozen = format_1_killed.load()
    unpack(format_1_killed.HERE, project.root / "source")
    unpack(format_1.HERE, project.root)
    objects = contents(project.root / "data/objects")
    kept = Path(project.json("restore", "source/data", "--yes", "--data", "data")["kept"])
    assert ((kept / "format").read_text().strip(), contents(kept / "objects")) == ("1", objects)
    with frozen["app"].sandbox(format_1_killed.START, data=project.root / "data") as box:
        box.advance(1000)
        notes = frozen["Peer"].get("receiver").notes()
        assert notes == ["let go", "applied", "delayed and applied", "behind the applied"]
        assert len(frozen["app"].db.query("SELECT * FROM entries")) == 7


def test_a_backup_of_format_1_leaves_the_folder_as_it_is_and_is_of_that_format_too(project):
    frozen = format_1_killed.load()
    unpack(format_1_killed.HERE, project.root)
    objects = contents(project.root / "data/objects")
    assert project.json("backup", "copy", "--data", "data") == {"path": str(project.root / "copy")}
    for folder in (project.root / "data", project.root / "copy"):
        assert ((folder / "format").read_text().strip(), contents(folder / "objects")) == ("1", objects)
    with frozen["app"].sandbox(format_1_killed.START, data=project.root / "copy") as box:
        box.advance(1000)
        assert len(frozen["Peer"].get("receiver").notes()) == 4
        assert len(frozen["app"].db.query("SELECT * FROM entries")) == 7
