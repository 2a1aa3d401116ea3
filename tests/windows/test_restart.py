"""Windows has no exec, so there the first process of `melee dev` is the parent of each server in turn."""

import contextlib
import socket

import pytest

from windows.programs import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

# The port can be bound only once in a process.
APP = """
    import socket
    import melee

    app = melee.App()
    socket.exporter = socket.create_server(("127.0.0.1", {port}))
    app.get("/")(lambda request: "version {version}")
"""


def test_a_server_that_restarts_keeps_its_port_and_ends_when_the_first_process_is_killed(home):
    def answer():
        """A connection is never refused. One that has yet to be read as the old server stops is closed."""
        with contextlib.suppress(ConnectionResetError, ConnectionAbortedError):
            return server.get("/")

    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    home.write("app.py", APP.format(port=port, version=1))
    server = home.serve("dev")
    for version in (2, 3):
        home.write("app.py", APP.format(port=port, version=version))
        wait_for(lambda version=version: answer() == f"version {version}")
        server.process.wait_for_output("is listening on", count=version)

    server.process.kill()  # which waits for all that share its output
    with pytest.raises(ConnectionError):
        server.get("/")
