"""A file that is refused stays refused, whatever time, retries and restarts do, and nothing is stored on top of it."""

import os
import shutil
import signal

import pytest
from audit import assert_exits_0, assert_exits_1, lay_out, let_checkpoints_run
from bank.app import Account, app
from faults_app import storage_error
from support import LONG, stored_values, wait_for

import melee

ann, bob = Account.get("ann"), Account.get("bob")


def file_of(data, id="ann"):
    return data / f"objects/Account/{id}.sqlite"


def failing():
    return {row["id"]: row["cause"] for row in app.operator.objects(only="failing")}


@pytest.fixture
def torn(project):
    """A copy of a running folder: first the store, and then, one step later, the objects' files."""
    server, copy = lay_out(project).start("serve"), project.root / "copy"

    def receive(number, balance):
        project.ask(server, "call", cls="Account", id="ann", method="receive", args=[number, 10])
        wait_for(lambda: stored_values(file_of(project.data)).get("balance") == balance)

    project.ask(server, "call", cls="Account", id="bob", method="receive", args=["b", 10])
    receive("first", 10)
    server.process.send_signal(signal.SIGSTOP)
    os.waitpid(server.process.pid, os.WUNTRACED)
    shutil.copytree(project.data, copy)
    server.process.send_signal(signal.SIGCONT)
    receive("second", 20)
    server.kill()
    shutil.copy(file_of(project.data), file_of(copy))
    return copy


def assert_only_ann_is_refused():
    with storage_error("ann.sqlite", "melee reindex --from-files"):
        ann.books()
    assert bob.books()["balance"] == 10
    assert list(failing()) == ["ann"]


@pytest.mark.slow
def test_a_file_that_is_newer_than_the_store_is_still_refused_after_many_checkpoints(torn):
    left = file_of(torn).read_bytes()
    with app.open(data=torn):
        for _ in range(40 if LONG else 12):
            with storage_error("ann.sqlite"):
                ann.books()
            let_checkpoints_run()
        assert_only_ann_is_refused()
    assert file_of(torn).read_bytes() == left


def test_a_file_that_is_newer_than_the_store_is_still_refused_after_many_restarts(torn):
    left = file_of(torn).read_bytes()
    for _ in range(8):
        with app.open(data=torn), storage_error("ann.sqlite"):
            ann.books()
    with app.open(data=torn):
        assert_only_ann_is_refused()
    assert file_of(torn).read_bytes() == left


def test_a_file_that_is_newer_than_the_store_is_still_refused_after_backups_and_restores(torn, tmp_path):
    with app.open(data=tmp_path / "elsewhere"):
        with pytest.raises(melee.Error, match=r"(?s)Account/ann.*--damaged"):
            app.operator.restore(torn)
        backup = torn
        for _ in range(4):
            app.operator.restore(backup, damaged=True)
            assert_only_ann_is_refused()
            backup = app.operator.backup()["path"]


@pytest.mark.slow
def test_commands_do_not_wear_a_refusal_down_and_the_way_out_gives_the_whole_step(project, torn):
    project.env["MELEE_DATA"] = str(torn)
    for command in ("call Account ann books", "status", "check", "reindex", "backup", "call Account ann books"):
        assert_exits_1(project, *command.split())
    assert_exits_0(project, "reindex", "--from-files")
    books = project.json("call", "Account", "ann", "books")
    assert (books["balance"], books["changes"]) == (20, [["first", 10], ["second", 10]])
    assert_exits_0(project, "status")


@pytest.fixture
def loaded(tmp_path):
    """The app is open, and ann is loaded, with a file that is current. This is an older one."""
    for number in ("first", "second"):
        with app.open(data=tmp_path):
            older = file_of(tmp_path).read_bytes() if number == "second" else None
            ann.receive(number, 10)
    with app.open(data=tmp_path):
        ann.receive("third", 10), bob.receive("b", 10)
        wait_for(lambda: stored_values(file_of(tmp_path)).get("balance") == 30)
        yield older


def replace(path, content):
    path.with_name("new").write_bytes(content)
    path.with_name("new").replace(path)


HARMS = {
    "removed": lambda path, older: path.unlink(),
    "replaced": replace,
    "overwritten": lambda path, older: path.write_bytes(older),
    "emptied": lambda path, older: path.write_bytes(b""),
}


@pytest.mark.parametrize("finder", ["status", "check", "backup"])
@pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)
def test_once_the_host_has_found_a_loaded_objects_file_wrong_it_acknowledges_nothing(tmp_path, loaded, harm, finder):
    right = file_of(tmp_path).read_bytes()
    harm(file_of(tmp_path), loaded)
    assert "Account/ann" in str(getattr(app.operator, finder)())
    with storage_error("ann.sqlite"):
        ann.receive("lost", 1)
    with storage_error("ann.sqlite"):
        melee.send(ann.receive, "lost", 1, request_id="once")
    assert "ann.sqlite" in failing()["ann"]

    replace(file_of(tmp_path), right)
    wait_for(lambda: not app.operator.check()["active"]["failed"])
    assert ann.books()["balance"] == 30
    wait_for(lambda: not failing() and not app.operator.status()["trouble"])


@pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)
def test_once_a_checkpoint_has_found_a_file_wrong_the_object_is_listed_and_acknowledges_nothing(tmp_path, loaded, harm):
    right, acknowledged = file_of(tmp_path).read_bytes(), 30
    harm(file_of(tmp_path), loaded)
    try:
        ann.receive("unsuspecting", 1)
        acknowledged += 1
    except melee.RemoteError:
        pass
    assert "ann.sqlite" in wait_for(failing, timeout=5)["ann"]
    for _ in range(3):
        with storage_error("ann.sqlite"):
            ann.receive("lost", 1)
        let_checkpoints_run()
    app.close()
    replace(file_of(tmp_path), right)
    with app.open(data=tmp_path):
        assert ann.books()["balance"] == acknowledged
