"""Data that cannot be written fails no more than it must, and says why."""

import contextlib
import ctypes
import os
import sys

import pytest
from faults_app import (
    call,
)
from support import stored_values, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses capabilities")


def obeying_permissions():
    """For a child process: gives up root's right to write whatever a file's mode says."""
    if os.geteuid() == 0:
        capbset_drop, dac_override = 24, 1
        assert ctypes.CDLL(None).prctl(capbset_drop, dac_override) == 0


@contextlib.contextmanager
def read_only(*paths):
    modes = {path: path.stat().st_mode for path in paths}
    for path, mode in modes.items():
        path.chmod(mode & ~0o222)
    try:
        yield
    finally:
        for path, mode in modes.items():
            path.chmod(mode)


@pytest.mark.slow
def test_a_read_only_folder_or_file_fails_no_call_and_is_brought_up_to_date_once_it_can_be(served):
    assert served.json("call", "Counter", "old", "add") == 1
    server, folder = served.start("serve", preexec_fn=obeying_permissions), served.data / "objects/Counter"
    with read_only(folder, folder / "old.sqlite"):
        assert (call(server, "add", "new"), call(server, "add", "old")) == (1, 2)
        server.wait_for_output(".sqlite: Permission denied")
        assert (call(server, "add", "new"), call(server, "add", "old")) == (2, 3)
        assert {row["status"] for row in served.json("objects")} == {"ok"}
    wait_for(lambda: [stored_values(folder / f"{id}.sqlite") for id in ("new", "old")] == [{"n": 2}, {"n": 3}])


def test_starting_on_read_only_data_is_a_sentence(served):
    assert served.json("call", "Counter", "a", "add") == 1
    with read_only(served.data, *served.data.rglob("*")):
        done = served.melee("serve", "--port", "0", preexec_fn=obeying_permissions)
    assert done.returncode == 1
    assert "Permission denied" in done.stderr and str(served.data) in done.stderr and "Traceback" not in done.stderr
