"""A second fault during the recovery from a first loses nothing, once both have passed."""

import contextlib

import pytest
from contract_app import remote_error
from test_faults import Counter, app

from melee import Error

IDS = ["a", "b", "c"]


@contextlib.contextmanager
def unreachable(path):
    """Puts a link to itself in a path's place, which even root cannot open."""
    aside = path.rename(path.with_name(".aside"))
    path.symlink_to(path)
    try:
        yield
    finally:
        path.unlink()
        aside.rename(path)


@pytest.fixture
def melee_app():
    return app


@pytest.fixture
def box(sandbox):
    """A sandbox with three timers, whose registry is gone."""
    for id in IDS:
        Counter.get(id).arm(60)
    sandbox.restart()
    sandbox.unload()
    for path in sandbox.data.glob("registry.sqlite*"):
        path.unlink()
    return sandbox


def assert_every_timer_fires(box):
    assert sorted(row.id for row in Counter.list()) == IDS
    assert sorted(firing.name for firing in box.advance(60)) == [f"Counter/{id}" for id in IDS]


@pytest.mark.parametrize("name", ["objects", "objects/Counter", "objects/Counter/b.sqlite"])
def test_a_registry_that_was_rebuilt_while_files_were_unreachable_is_whole_at_the_next_start(box, name):
    with unreachable(box.data / name), contextlib.suppress(Error):
        box.crash()
    box.crash()
    assert_every_timer_fires(box)


def test_a_file_that_a_rebuild_of_the_registry_could_not_open_is_found_with_no_restart(box):
    with unreachable(box.data / "objects/Counter/b.sqlite"):
        box.crash()
        with remote_error("StorageError", "b.sqlite"):
            Counter.count()
    assert_every_timer_fires(box)
