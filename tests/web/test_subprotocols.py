"""A browser that offers subprotocols closes unless the answer names one, so `join` takes `protocol=`."""

import contextlib
import http.client
import itertools

import pytest
from websockets.sync.client import connect

APP = """
    from melee import App, Durable, join

    app = App()

    class Room(Durable):
        def on_connect(self, client):
            client.send("welcome")

    app.get("/")(lambda request: "<p>A page</p>")
    app.get("/chat/:id")(lambda request: join(Room.get("a"), "ann", protocol="chat.v1"))
    app.get("/plain/:id")(lambda request: join(Room.get("a")))

    @app.get("/by-hand/:id")
    def by_hand(request):
        response = join(Room.get("a"))
        response.headers["Sec-WebSocket-Protocol"] = "chat.v1"
        return response
"""
OPEN = """new Promise(resolve => {
    const socket = new WebSocket(`ws://${location.host}/%s/browser`, ["chat.v2", "chat.v1"]);
    socket.onmessage = event => resolve([socket.protocol, event.data]);
    socket.onclose = event => resolve(event.code);
})"""
numbers = itertools.count()


@pytest.fixture(scope="module")
def server(module_project):
    module_project.write("app.py", APP)
    return module_project.start("serve")


def visit(server, route, offers):
    """The subprotocol that was answered, and the warnings about it."""
    path, seen = f"/{route}/{next(numbers)}", len(server.lines)
    with connect(f"ws://127.0.0.1:{server.port}{path}", proxy=None, subprotocols=offers or None) as client:
        assert client.recv(15) == "welcome"
    server.get(f"{path}/end")  # whose line in the log comes after any about the socket
    server.wait_for_output(f"{path}/end")
    return client.subprotocol, [line for line in server.lines[seen:] if "protocol=" in line]


@pytest.mark.parametrize("offers", [["chat.v1"], ["chat.v2", "chat.v1"], ["chat.v1", "token.abc"]], ids=", ".join)
def test_the_routes_subprotocol_is_answered_when_the_client_offers_it(server, offers):
    assert visit(server, "chat", offers) == ("chat.v1", [])


@pytest.mark.parametrize("route", ["chat", "plain"])
def test_a_client_that_offers_none_is_answered_none_with_no_warning(server, route):
    assert visit(server, route, []) == (None, [])


@pytest.mark.parametrize(
    ("route", "offer"), [("plain", "chat.v1"), ("chat", "chat.v2"), ("chat", "chat.v10"), ("chat", "CHAT.V1")]
)
def test_when_none_of_the_offers_is_answered_the_log_says_that_a_browser_will_close(server, route, offer):
    answered, [warning] = visit(server, route, [offer])
    assert answered is None and "browser" in warning


def test_a_route_that_sets_the_header_itself_gets_no_warning(server):
    assert visit(server, "by-hand", ["chat.v1"]) == ("chat.v1", [])


def test_a_stream_of_events_from_the_same_route_has_no_subprotocol(server):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=15)) as connection:
        connection.request("GET", "/chat/events")
        response = connection.getresponse()
        assert (response.status, response.headers["Sec-WebSocket-Protocol"]) == (200, None)
        assert response.readline() == b"data: welcome\n"


def test_a_browser_stays_when_its_subprotocol_is_answered(server, tab):
    tab.goto(server.url)
    assert tab.evaluate(OPEN % "chat") == ["chat.v1", "welcome"]


def test_when_it_is_not_the_log_has_said_why_the_browser_leaves(project, tab):
    project.write("app.py", APP)
    server = project.start("serve")
    tab.goto(server.url)
    assert tab.evaluate(OPEN % "plain") in (1006, ["", "welcome"])  # Firefox is more lenient than the standard
    server.wait_for_output("protocol=")
