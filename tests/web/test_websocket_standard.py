"""Handshakes and close codes, as RFC 6455 and its registry have them."""

import base64
import contextlib
import http.client
import socket

import pytest
from support import wait_for
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import melee

APP = """
    from melee import App, Durable, join

    app = App()

    class Room(Durable):
        def on_connect(self, client):
            client.send("welcome")

        def on_message(self, client, message):
            client.close(int(message), "as asked")

        def on_disconnect(self, client):
            self.storage.put("left", self.left() + 1)

        def left(self):
            return self.storage.get("left", 0)

    app.get("/rooms/:id")(lambda request: join(Room.get(request.params["id"])))
    app.get("/left/:id")(lambda request: {"left": Room.get(request.params["id"], create=False).left()})
"""
KEY, ACCEPT = "dGhlIHNhbXBsZSBub25jZQ==", "s3pPLMBiTxaQ9kYGzzhZRbK+xOo="  # the example of RFC 6455
WELCOME = b"\x81\x07welcome"


@pytest.fixture(scope="module")
def server(module_project):
    module_project.write("app.py", APP)
    return module_project.start("serve")


@contextlib.contextmanager
def handshake(server, room, *, keys=(KEY,), upgrades=("websocket",)):
    """Gives the answer's status and headers, and the connection as a file."""
    lines = [f"GET /rooms/{room} HTTP/1.1", "Host: localhost", "Connection: Upgrade", "Sec-WebSocket-Version: 13"]
    lines += [f"Sec-WebSocket-Key: {key}" for key in keys] + [f"Upgrade: {upgrade}" for upgrade in upgrades]
    with socket.create_connection(("127.0.0.1", server.port), 15) as sock, sock.makefile("rwb", 0) as file:
        sock.sendall("\r\n".join([*lines, "", ""]).encode("latin-1"))
        yield int(file.readline().split()[1]), http.client.parse_headers(file), file


def read(file, size):
    return b"".join(file.read(1) for _ in range(size))


def close_frame(code, reason=b""):
    """A client's. Its mask is of zeros, which leaves the payload as it is."""
    return bytes([0x88, 0x80 | 2 + len(reason), 0, 0, 0, 0]) + code.to_bytes(2) + reason


def answer_to_close(server, room, *frames):
    with handshake(server, room) as (_, _, file):
        assert read(file, len(WELCOME)) == WELCOME
        file.write(b"".join(frames))
        answer = file.read()
    assert answer[0] == 0x88
    return int.from_bytes(answer[2:4])


@pytest.mark.parametrize(
    "keys",
    [
        pytest.param(["x"], id="one letter"),
        pytest.param([""], id="empty"),
        pytest.param([], id="none"),
        pytest.param([base64.b64encode(bytes(15)).decode()], id="15 bytes"),
        pytest.param([base64.b64encode(bytes(17)).decode()], id="17 bytes"),
        pytest.param([KEY.rstrip("=")], id="no padding"),
        pytest.param([KEY[:5] + "!" + KEY[5:]], id="a stray character"),
        pytest.param(["é" * 22 + "=="], id="not ASCII"),
        pytest.param([KEY, KEY], id="two"),
    ],
)
def test_a_key_that_is_not_16_bytes_in_base64_is_400_and_joins_nothing(server, keys):
    with handshake(server, "refused", keys=keys) as (status, _, _):
        assert status == 400
    assert server.get("/left/refused").status == 404


@pytest.mark.parametrize(
    "upgrades",
    [["websocket, foo"], ["foo, websocket"], ["foo/2,WebSocket"], ["foo", "websocket"], ["WEBSOCKET"]],
    ids=" and ".join,
)
def test_websocket_may_be_one_of_several_upgrades_that_are_offered(server, upgrades):
    with handshake(server, "a", upgrades=upgrades) as (status, headers, file):
        assert (status, headers["Upgrade"].lower(), headers["Sec-WebSocket-Accept"]) == (101, "websocket", ACCEPT)
        assert read(file, len(WELCOME)) == WELCOME


@pytest.mark.parametrize("upgrade", ["websockets", "not-websocket, foo"])
def test_an_upgrade_that_only_has_the_word_in_it_is_no_websocket(server, upgrade):
    with handshake(server, "a", upgrades=[upgrade]) as (status, _, _):
        assert status in (200, 400)


@pytest.mark.parametrize("reason", [b"", "bad gateway ž".encode()], ids=["alone", "with a reason"])
@pytest.mark.parametrize("code", [1000, 1003, 1007, 1011, 1012, 1013, 1014, 3000, 4999])
def test_a_close_with_a_registered_code_is_echoed(server, code, reason):
    room = f"closed{code}-{len(reason)}"
    assert answer_to_close(server, room, close_frame(code, reason)) == code
    wait_for(lambda: server.get(f"/left/{room}").json() == {"left": 1})


@pytest.mark.parametrize("code", [0, 999, 1004, 1005, 1006, 1015, 1016, 2999, 5000])
def test_one_that_may_not_be_sent_is_answered_1002(server, code):
    assert answer_to_close(server, "a", close_frame(code)) == 1002


def test_the_reason_of_a_close_with_1014_must_be_text_too(server):
    assert answer_to_close(server, "a", close_frame(1014, b"\xff")) == 1007


def test_an_object_can_close_a_client_with_1014(server):
    with connect(f"ws://127.0.0.1:{server.port}/rooms/a", proxy=None) as client:
        assert client.recv(15) == "welcome"
        client.send("1014")
        with pytest.raises(ConnectionClosed) as closed:
            client.recv(15)
    assert (closed.value.rcvd.code, closed.value.rcvd.reason) == (1014, "as asked")


class Hall(melee.Durable):
    def on_message(self, client, message):
        client.close(1014, "as asked")


def test_in_a_sandbox_either_end_can_close_with_1014():
    app = melee.App(classes=[Hall])
    app.get("/hall")(lambda request: melee.join(Hall.get("h")))
    with app.sandbox() as box:
        ann, bob = box.client.websocket("/hall"), box.client.websocket("/hall")
        ann.send("close me")
        bob.close(1014)
        assert (ann.close_code, ann.close_reason, bob.close_code) == (1014, "as asked", 1014)
