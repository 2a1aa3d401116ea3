"""`status` and `check` exit 1 for any damage, and `status` also while steps fail on the disk."""

import contextlib
import resource
import shutil
import sys

import pytest
from audit import assert_exits_0, assert_exits_1
from faults_app import DAMAGES, Counter, app, call
from support import LONG, wait_for
from test_full_disk import disk  # noqa: F401


@pytest.fixture
def folder(served):
    """That of the files of the counters "a", "b" and "c", in a stopped data folder."""
    with app.open(data=served.data):
        for id in "abc":
            Counter.get(id).add()
    return served.data / "objects/Counter"


HARMS = {
    "every file removed": (lambda folder: [path.unlink() for path in folder.iterdir()], "abc"),
    "the folder of objects removed": (lambda folder: shutil.rmtree(folder.parent), "abc"),
    "one file removed": (lambda folder: (folder / "b.sqlite").unlink(), "b"),
    "one file emptied": (lambda folder: (folder / "b.sqlite").write_bytes(b""), "b"),
    "another object's file": (lambda folder: shutil.copy(folder / "a.sqlite", folder / "b.sqlite"), "b"),
}


@pytest.mark.parametrize("harm", HARMS)
def test_status_and_check_name_each_damaged_object_though_nothing_has_called_it(served, folder, harm):
    spoil, hurt = HARMS[harm]
    spoil(folder)
    with app.open(data=served.data):
        status = app.operator.status()
        assert status["trouble"] and all(f"{id}.sqlite" in str(status["damage"]) for id in hurt)
        assert status["failing"] == len(hurt)
        failing = {row["id"]: row["cause"] for row in app.operator.objects(only="failing")}
        assert sorted(failing) == list(hurt) and all(f"{id}.sqlite" in failing[id] for id in hurt)
        assert sorted(each["id"] for each in app.operator.check()["active"]["failed"]) == list(hurt)


@pytest.mark.parametrize("serving", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["stopped", "serving"])
def test_the_commands_exit_1_while_the_files_are_gone_and_0_once_they_are_back(served, folder, serving):
    if serving:
        served.start("serve")
    aside = folder.rename(served.root / "aside")
    assert "a.sqlite" in assert_exits_1(served, "status")
    assert "a.sqlite" in assert_exits_1(served, "check")
    aside.rename(folder)
    assert "All is well" in assert_exits_0(served, "status")
    assert_exits_0(served, "check")


def test_a_file_that_the_store_does_not_know_is_damage_until_it_is_destroyed(served, folder):
    saved = (folder / "b.sqlite").read_bytes()
    with app.open(data=served.data):
        app.operator.destroy(Counter, "b")
    (folder / "b.sqlite").write_bytes(saved)
    assert "b.sqlite" in assert_exits_1(served, "status")
    assert "b.sqlite" in assert_exits_1(served, "check")
    assert_exits_0(served, "objects", "Counter", "b", "--destroy")
    assert_exits_0(served, "status")


def test_litter_among_the_files_is_no_damage(served, folder):
    for place in (folder, folder.parent, served.data):
        (place / ".DS_Store").write_bytes(b"litter")
    assert served.json("status")["damage"] == []


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_once_check_has_found_a_corrupt_file_status_tells_of_it_too(served, folder, damage):
    (folder / "b.sqlite").write_bytes(damage((folder / "b.sqlite").read_bytes()))
    with app.open(data=served.data):
        assert [each["id"] for each in app.operator.check()["active"]["failed"]] == ["b"]
        assert "b.sqlite" in str(app.operator.status()["damage"])


def test_check_looks_at_the_files_of_a_class_that_the_code_has_lost(served, folder):
    (folder / "b.sqlite").unlink()
    served.write("app.py", "import melee\napp = melee.App()")
    assert "b.sqlite" in assert_exits_1(served, "check")


@pytest.mark.slow
def test_among_many_objects_check_finds_one_wrong_file_at_once_and_a_servers_status_in_time(served):
    count = 20_000 if LONG else 300
    with app.open(data=served.data):
        for id in range(count):
            Counter.get(str(id)).add()
    server = served.start("serve")
    (served.data / f"objects/Counter/{count - 2}.sqlite").unlink()
    assert f"{count - 2}.sqlite" in str(wait_for(lambda: served.ask(server, "status").json()["damage"], timeout=60))
    assert f"{count - 2}.sqlite" in assert_exits_1(served, "check")


def assert_status_follows_the_disk(served, server, filled):
    assert call(server, "add", "a") == 1
    with filled():
        wait_for(lambda: server.post("/add/a").status == 500)
        assert_exits_1(served, "status")
    call(server, "add", "a")
    wait_for(lambda: served.melee("status").returncode == 0)


@pytest.mark.slow
def test_status_exits_1_while_steps_fail_on_a_full_disk(served, disk):  # noqa: F811
    @contextlib.contextmanager
    def filled():
        disk.fill()
        yield
        disk.free()

    served.env["MELEE_DATA"] = str(disk.path / "data")
    assert_status_follows_the_disk(served, served.start("serve"), filled)


@pytest.mark.skipif(sys.platform != "linux", reason="it sets another process's limits")
def test_status_exits_1_while_steps_fail_because_no_file_may_grow(served):
    server = served.start("serve")

    @contextlib.contextmanager
    def filled():
        before = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (4096, before[1]))
        yield
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, before)

    assert_status_follows_the_disk(served, server, filled)
