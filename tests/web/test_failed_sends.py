"""When the system refuses to send a part of a stream, the connection ends there, and the stream never has a gap."""

import contextlib
import http.client
import itertools

import pytest
from support import wait_for
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

APP = """
    import errno, socket

    import melee
    from melee import App, Durable, join

    app, real_send = App(), socket.socket.send

    def send(self, data, *flags):
        '''Fails on what has an error's name in it. With "MIDWAY", it first takes all that comes before that word.'''
        data = bytes(data)
        if (at := data.find(b"MIDWAY")) > 0:
            return real_send(self, data[:at], *flags)
        for name in ("ENOBUFS", "ENOMEM"):
            if name.encode() in data:
                raise OSError(getattr(errno, name), "The system is short of memory")
        return real_send(self, data, *flags)

    socket.socket.send = send

    class Room(Durable):
        def say(self, text):
            self.broadcast(self.storage.put("latest", text))

        def latest(self):
            return self.storage.get("latest", "first")

        def on_disconnect(self, client):
            self.storage.put("left", [*self.left(), client.state])

        def left(self):
            return self.storage.get("left", [])

    app.get("/rooms/:id")(lambda request: join(Room.get(request.params["id"]), "ann"))
    app.get("/latest/:id")(lambda request: melee.live(Room.get(request.params["id"]).latest))
    app.get("/left/:id")(lambda request: Room.get(request.params["id"]).left())
    app.post("/say/:id")(lambda request: Room.get(request.params["id"]).say(request.form["text"]))
    app.post("/pieces")(lambda request: iter(["first", request.form["text"], "third"]))

    @app.get("/unanswered/:id")
    def unanswered(request):
        response = join(Room.get(request.params["id"]), "ann")
        response.headers["X-Note"] = "ENOBUFS"
        return response
"""
FAILURES = pytest.mark.parametrize("second", ["ENOBUFS", "ENOMEM", "half MIDWAY ENOBUFS"])
numbers = itertools.count()


@pytest.fixture(scope="module")
def server(module_project):
    module_project.write("app.py", APP)
    return module_project.start("serve")


@pytest.fixture
def room():
    return f"room{next(numbers)}"


def say(server, room, *texts):
    for text in texts:
        assert server.post(f"/say/{room}", data={"text": text}).status == 204


@contextlib.contextmanager
def asked(server, method, path, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=5)) as connection:
        connection.request(method, path, body, {"Content-Type": "application/x-www-form-urlencoded"} if body else {})
        yield connection


def until_broken_off(response):
    """What came of a chunked body, which must not end as if it were whole."""
    with pytest.raises((http.client.IncompleteRead, ConnectionResetError)) as caught:
        response.read()
    return getattr(caught.value, "partial", b"")


def assert_has_left(server, room):
    assert wait_for(lambda: server.get(f"/left/{room}").json(), timeout=5) == ["ann"]


@FAILURES
def test_a_websocket_is_closed_and_its_object_hears_of_it(server, room, second):
    with connect(f"ws://127.0.0.1:{server.port}/rooms/{room}", proxy=None) as ann:
        say(server, room, "first")
        assert ann.recv(5) == "first"
        say(server, room, second, "third, which is long enough to fill the rest of a frame")
        with pytest.raises(ConnectionClosed) as closed:
            print(ann.recv(5))
        assert closed.value.rcvd or not closed.value.sent, "it was the client that closed, on a garbled frame"
        assert_has_left(server, room)


@FAILURES
def test_a_stream_of_events_is_broken_off_and_its_object_hears_of_it(server, room, second):
    with asked(server, "GET", f"/rooms/{room}") as connection:
        response = connection.getresponse()
        say(server, room, "first")
        assert response.readline() == b"data: first\n"
        say(server, room, second, "third")
        assert b"third" not in until_broken_off(response)
        assert_has_left(server, room)


@FAILURES
def test_a_stream_of_results_is_broken_off_and_does_not_stay_behind(server, room, second):
    with asked(server, "GET", f"/latest/{room}") as connection:
        response = connection.getresponse()
        assert b"first" in response.readline()
        say(server, room, second)
        until_broken_off(response)


@FAILURES
def test_a_streamed_response_is_broken_off_and_does_not_pass_for_whole(server, second):
    with asked(server, "POST", "/pieces", f"text={second}") as connection:
        assert b"third" not in until_broken_off(connection.getresponse())


def test_a_stream_whose_head_could_not_be_sent_is_closed(server, room):
    with asked(server, "GET", f"/unanswered/{room}") as connection:
        with pytest.raises(ConnectionError):
            connection.getresponse()
        assert_has_left(server, room)
