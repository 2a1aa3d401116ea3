"""A client that has stopped reading loses its connection, though shutting its socket wakes nobody."""

import contextlib
import os
import socket

import pytest

from windows.programs import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

# Wine shuts a socket as Linux does. Here that does only what Microsoft promises, which is to refuse later sends.
APP = """
    import itertools, selectors, socket
    import melee

    selectors.DefaultSelector = selectors.SelectSelector  # as on Windows
    shut = set()
    send, close = socket.socket.send, socket.socket.close

    def send_unless_shut(sock, data):
        if sock in shut:
            raise BrokenPipeError
        return send(sock, data)

    def close_and_tell(sock):
        if sock in shut:
            print("closed", sock.getpeername()[1], flush=True)
        close(sock)

    socket.socket.shutdown = lambda sock, how: shut.add(sock)
    socket.socket.send, socket.socket.close = send_unless_shut, close_and_tell

    app = melee.App()
    app.get("/endless")(lambda request: melee.Response(itertools.repeat(bytes(2**20))))
"""


def test_the_connections_of_a_stalled_download_and_of_a_stalled_stream_are_closed(home):
    home.write("app.py", APP)
    home.write("public/large.txt", "")
    os.truncate(home.root / "public/large.txt", 2**28)
    server = home.serve("serve", timeout=3)
    with contextlib.ExitStack() as stack:

        def stall(path):
            """Gives the client's port, or None if the request timed out while the server was loading its code."""
            client = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            client.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            return client.getsockname()[1] if client.recv(12) == b"HTTP/1.1 200" else None

        for port in [wait_for(lambda: stall("/large.txt")), wait_for(lambda: stall("/endless"))]:
            server.process.wait_for_output(f"closed {port}\n")
