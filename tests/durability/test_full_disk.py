"""A full disk fails only the steps that need room, each of them whole, and deleting still makes room."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from contract_app import Tally, tally_project
from faults_app import PAGE, Counter, app, call, statuses, storage_error
from support import wait_for

import melee
from melee import App, RemoteError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it mounts a tmpfs")


class SmallDisk:
    def __init__(self, path):
        self.path, self._filler = path, path / "filler"

    def fill(self, but_pages=0):
        with self._filler.open("wb") as filler:
            if size := shutil.disk_usage(self.path).free - but_pages * PAGE:
                os.posix_fallocate(filler.fileno(), 0, size)

    def free(self):
        self._filler.unlink()


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """A real file system of 4 MB, on which sandboxes keep their data."""
    path = tmp_path / "disk"
    path.mkdir()
    mounting = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", path], capture_output=True, text=True)
    if mounting.returncode:
        pytest.skip(f"a tmpfs cannot be mounted here: {mounting.stderr.strip()}")
    monkeypatch.setattr(tempfile, "tempdir", str(path))
    yield SmallDisk(path)
    subprocess.run(["umount", "--lazy", path], check=True)


def test_a_full_disk_fails_calls_and_messages_and_holds_timers_until_there_is_room(disk):
    with app.sandbox() as box:
        counter, reader, timed = map(Counter.get, ("counter", "reader", "timed"))
        counter.add(), reader.add(), timed.arm(10)
        disk.fill()
        with storage_error("counter.sqlite", "full"):
            counter.add(100_000)
        with storage_error("counter.sqlite", "full"):
            melee.send(counter.add, 100_000, request_id="once")
        with storage_error(box.data):
            Counter.get("new").add()
        box.advance(60, raises=False)
        assert (counter.value(), reader.value()) == (1, 1)

        disk.free()
        assert [str(firing) for firing in box.advance(600)] == ["timer Counter/timed -> on_timer"]
        assert melee.send(counter.add, 100_000, request_id="once").value == 2
        assert statuses(box.operator) == dict.fromkeys(("counter", "reader", "timed"), "ok")
        assert (timed.value(), Counter.get("new").add()) == (1, 1)


@pytest.mark.parametrize("ending", ["unload", "restart", "crash"])
def test_wherever_the_disk_fills_up_each_step_happens_whole_or_not_at_all(disk, ending):
    outcomes = set()
    for pages in range(["unload", "restart", "crash"].index(ending), 150, 6):
        with app.sandbox() as box:
            Counter.get("old").add()
            box.unload()
            disk.fill(but_pages=pages)
            told = {"old": 0, "new": 0}
            for id in [*told, *told]:
                try:
                    Counter.get(id).tell("sink", 5 * told[id])
                    told[id] += 1
                except RemoteError as error:
                    assert error.remote_class == "StorageError"
                box.advance(10, raises=False)
            box.unload()
            disk.free()
            getattr(box, ending)()
            box.advance(3600)
            wanted = {"old": 1 + told["old"], "new": told["new"], "sink": sum(told.values())}
            assert {id: Counter.get(id).value() for id in wanted} == wanted, pages
            assert {row.id: row.projection["n"] for row in Counter.list() if row.status == "ok"} == wanted, pages
            assert not [id for id in wanted if box.operator.inspect(Counter, id)["work"]]
            outcomes.add(wanted["sink"])
    assert 4 in outcomes and len(outcomes) > 2


def test_a_server_on_a_full_disk_answers_500_says_why_and_recovers(served, disk):
    data = ("--data", str(disk.path / "data"))
    server = served.start("serve", *data)
    assert call(server, "add", "a") == call(server, "add", "b") == 1
    disk.fill()
    assert server.post("/add/a").status == server.post("/add/new").status == 500
    server.wait_for_output("a.sqlite: database or disk is full")
    assert call(server, "value", "b") == 1
    disk.free()
    assert (call(server, "add", "a"), call(server, "add", "new")) == (2, 1)
    disk.fill()
    server.kill()
    disk.free()
    assert served.json("call", *data, "Counter", "a", "value") == 2


def test_starting_on_a_full_disk_is_a_sentence(served, disk):
    disk.fill()
    done = served.melee("serve", "--port", "0", "--data", str(disk.path / "data"))
    assert done.returncode == 1
    assert "No space left" in done.stderr and str(disk.path) in done.stderr and "Traceback" not in done.stderr


TALLIES = App(classes=[Tally], sweep=None)


def write_until_refused():
    """Fills the disk with objects, large ones first. Gives what each was told that it keeps."""
    kept = {}
    for size in (100_000, 10_000, 10):
        with storage_error():
            for id in map(str, range(len(kept), 2000)):
                Tally.get(id).keep("x" * size)
                kept[id] = "x" * size
    return kept


@pytest.mark.parametrize("filler", ["another program", "melee"])
@pytest.mark.parametrize("serving", [True, False], ids=["server up", "server down"])
@pytest.mark.parametrize(
    "command", ["objects Tally large --destroy", "expire", "reset Tally --yes", "reset --yes"], ids=str
)
@pytest.mark.slow
def test_a_command_that_deletes_makes_room_on_a_full_disk(project, disk, command, serving, filler):
    source = tally_project(project.root).root / "app.py"
    source.write_text(source.read_text().replace("App()", "App(sweep=None)"))
    data, kept, count = disk.path / "data", {}, 6 if filler == "melee" else 2
    if serving:
        project.start("worker", "--data", str(data))
    reach = TALLIES.connect if serving else TALLIES.open
    with reach(data=data):
        Tally.get("large").keep("x" * 100_000 * count)
        for n in range(count):
            melee.send(Tally.get(f"asked {n}").echo, "x" * 100_000, request_id="1", keep=0.01)
        wait_for(lambda: all(Path(row["path"]).exists() for row in TALLIES.operator.objects()))
        if filler == "melee":
            kept = write_until_refused()
    if filler != "melee":
        disk.fill()

    done = project.melee(*command.split(), "--data", str(data))
    assert done.returncode == 0, done.stderr
    with reach(data=data):
        Tally.get("after").keep("x" * 20_000)
        assert Tally.get("after").kept() == "x" * 20_000
        if command.startswith("reset"):
            assert Tally.count() == 1
        else:
            assert {id: Tally.get(id).kept() for id in kept} == kept
