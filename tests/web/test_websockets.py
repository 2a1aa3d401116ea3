"""Clients of a real server: the `websockets` package, bare sockets that do what it would not, and a browser."""

import contextlib
import http.client
import itertools
import os
import signal
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import LONG, Project, is_listening, up_to, wait_for, with_prelude
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

long_only = pytest.mark.skipif(not LONG, reason="it waits for a deadline, so it needs MELEE_LONG=1")
MAX_BODY = 2**20
CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG = 0, 1, 2, 8, 9, 10
APP = f"""\
import os
import threading
import time
import weakref
from pathlib import Path

from melee import App, Durable, Reject, halt, join

app = App(max_body={MAX_BODY})
VERSION = 1
loaded = weakref.WeakValueDictionary()


class Room(Durable):
    def on_load(self):
        loaded[self.id] = self

    def on_connect(self, client):
        if client.state == "unwelcome":
            raise Reject("The room is full.")
        if client.state == "held":
            self.hold(client)

    def on_message(self, client, message):
        if isinstance(message, bytes) or not message.startswith("/"):
            return client.send(message)
        command, *args = message[1:].split()
        getattr(self, command)(client, *args)

    def on_disconnect(self, client):
        self.storage.put("left", [*self.facts()["left"], client.state])

    def facts(self):
        stored = {{key: self.storage.get(key, []) for key in ("left", "posts")}}
        return stored | {{"here": [client.state for client in self.clients()]}}

    def post(self, client, text):
        self.storage.put("posts", [*self.storage.get("posts", []), text])
        self.broadcast(text)

    def flood(self, client, number):
        self.broadcast(f"{{number}} ".ljust(2**20))

    def burst(self, client):
        for number in range(32):
            self.flood(client, number)

    def hold(self, client):
        self.broadcast("held")
        os.write(1, f"holding {{self.id}}\\n".encode())  # in one piece, beside the server's own lines
        while not Path(f"release-{{self.id}}").exists():
            time.sleep(0.01)

    def busy(self, client):
        self.timer(self.hold, None, after=0)

    def close(self, client, code, reason=""):
        for other in self.clients():
            other.send("goodbye")
            other.close(int(code), reason)

    def reject(self, client):
        raise Reject("Too rude.")

    def fail(self, client):
        raise ValueError("a secret")

    def end(self, client):
        self.destroy()

    def version(self, client):
        client.send([VERSION, client.state, type(self).__name__])


@app.before
def guard(request):
    if "stranger" in request.query or ("members" in request.query and not request.session.get("user")):
        halt(401)


@app.get("/rooms/:room/:name")
@app.post("/rooms/:room/:name")
@app.get("/open/:room/:name", csrf=False)
def enter(request):
    response = join(Room.get(request.params["room"]), request.params["name"])
    if "extras" in request.query:
        response.headers["Sec-WebSocket-Protocol"] = "chat"
        response.set_cookie("seat", "7")
    return response


@app.post("/session")
def change_session(request):
    request.session.clear()
    request.session.update(request.json())


app.get("/")(lambda request: "<p>A page</p>")
app.get("/facts/:room")(lambda request: Room.get(request.params["room"], create=False).facts())
app.get("/process")(lambda request: {{"threads": threading.active_count(), "loaded": list(loaded)}})
app.post("/operator/:call")(lambda request: getattr(app.operator, request.params["call"])(*request.json()))
"""


class Bare:
    """A WebSocket that does only what it is told: it reads nothing and answers no ping by itself."""

    def __init__(self, room, name, *, verb="GET", version="1.1", early=b"", waits=True, **headers):
        self.sock = socket.socket()
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        self.sock.settimeout(15)
        self.sock.connect(("127.0.0.1", room.server.port))
        self.file = room.opened.enter_context(room.opened.enter_context(self.sock).makefile("rb"))
        asked = {"host": "localhost", "connection": "Upgrade", "upgrade": "websocket"}
        asked |= {"sec_websocket_key": "dGhlIHNhbXBsZSBub25jZQ==", "sec_websocket_version": "13"} | headers
        lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in asked.items() if value)
        self.sock.sendall(f"{verb} /rooms/{room.id}/{name} HTTP/{version}\r\n{lines}\r\n".encode() + early)
        if waits:
            self.status, self.headers = int(self.file.readline().split()[1]), http.client.parse_headers(self.file)

    def send(self, *frames):
        self.sock.sendall(b"".join(frames))

    def receive(self):
        """The next frame's kind and payload."""
        first, size = self.file.read(2)
        size = size if size < 126 else int.from_bytes(self.file.read(2 if size == 126 else 8))
        return first & 15, self.file.read(size)

    def until_closed(self):
        """The messages that are yet to be read, and the code of the close after which the server has hung up."""
        frames = [self.receive()]
        while frames[-1][0] != CLOSE:
            frames.append(self.receive())
        assert self.file.read() == b""
        return [payload for kind, payload in frames if kind in (TEXT, BINARY)], int.from_bytes(frames[-1][1][:2])

    def vanish(self, *, reset=False):
        if reset:
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.file.close(), self.sock.close()


def frame(kind, payload=b"", *, last=True, masked=True, size=None):
    """A client's frame. Its mask is of zeros, which leaves the payload as it is."""
    size = len(payload) if size is None else size
    short, rest = (size, b"") if size < 126 else (126, size.to_bytes(2)) if size < 2**16 else (127, size.to_bytes(8))
    return bytes([last << 7 | kind, masked << 7 | short]) + rest + bytes(4 * masked) + payload


class Room:
    """A test's own room on a server, and the connections that it has opened."""

    ids = itertools.count()

    def __init__(self, server, opened):
        self.server, self.opened, self.id = server, opened, f"room{next(self.ids)}"

    def url(self, name, route="rooms"):
        return f"ws://127.0.0.1:{self.server.port}/{route}/{self.id}/{name}"

    def enter(self, name, route="rooms", **options):
        options = {"proxy": None, "max_size": None, "max_queue": None, "ping_interval": None} | options
        return self.opened.enter_context(connect(self.url(name, route), **options))

    def listen(self, name, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=15)
        connection.request("GET", f"/rooms/{self.id}/{name}", headers=headers)
        return self.opened.enter_context(connection.getresponse())

    def facts(self):
        reply = self.server.get(f"/facts/{self.id}")
        return reply.json() if reply.status == 200 else None

    def wait_until_gone(self, *names):
        wait_for(lambda: len(self.facts()["left"]) >= len(names))
        facts = self.facts()
        assert sorted(facts["left"]) == sorted(names) and not set(names) & set(facts["here"])

    def wait_until_held(self):
        self.server.wait_for_output(f"holding {self.id}\n")

    def release(self):
        (self.server.root / f"release-{self.id}").touch()


def start(project, *args, **options):
    project.write("app.py", APP)
    server = project.start(*args, **options)
    server.root = project.root
    return server


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Starts servers that the whole file shares."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: start(
            stack.enter_context(contextlib.closing(Project(tmp_path_factory.mktemp("app")))), "serve", *args, **options
        )


@pytest.fixture(scope="module")
def server(servers):
    return servers()


@pytest.fixture(scope="module")
def hasty_server(servers):
    """It pings, unloads and gives up within a second or so."""
    return servers(
        "--timeout", "1", program=with_prelude("internals.KEEP_ALIVE_SECONDS = internals.IDLE_SECONDS = 0.5")
    )


@pytest.fixture
def room_on():
    with contextlib.ExitStack() as opened:
        yield lambda server: Room(server, opened)


@pytest.fixture
def room(server, room_on):
    yield room_on(server)
    assert "of melee's own" not in server.output


@pytest.fixture
def hasty_room(hasty_server, room_on):
    return room_on(hasty_server)


def ask(client, message):
    client.send(message)
    return client.recv(15)


def until_closed(client):
    """The messages that are yet to be read, and the code and reason that the server closes with."""
    messages = []
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            messages.append(client.recv(15))
    assert closed.value.rcvd, "the server hung up with no close"
    return messages, closed.value.rcvd.code, closed.value.rcvd.reason


def next_event(stream):
    return b"".join(itertools.takewhile(b"\n".__ne__, stream))


def sign_in(server, cookie="", **session):
    """Gives the cookie of a session that has just these values."""
    return server.post("/session", json_body=session, headers={"Cookie": cookie}).headers["set-cookie"].split(";")[0]


# Messages


def test_text_and_binary_messages_of_every_size_go_both_ways(room):
    ann = room.enter("ann")
    for size in (0, 1, 125, 126, 2**16 - 1, 2**16, MAX_BODY):
        for message in ("x" * size, os.urandom(size), "🐝" * (size // 4)):
            is_same = ask(ann, message) == message
            assert is_same, f"{type(message).__name__} of {size}"


def test_a_fragmented_message_is_one_message(room):
    ann = room.enter("ann")
    assert [ask(ann, parts) for parts in (["a", "", "ž"], [b"", b"\xff", b"c"], "whole")] == ["až", b"\xffc", "whole"]


def test_a_character_may_be_split_between_fragments_with_a_ping_between_them(room):
    ann, bee = Bare(room, "ann"), "🐝".encode()
    ann.send(frame(TEXT, bee[:1], last=False), frame(PING, b"there?"))
    assert ann.receive() == (PONG, b"there?")
    ann.send(frame(PONG, b"unasked"), frame(CONTINUATION, bee[1:]))
    assert ann.receive() == (TEXT, bee)


def test_frames_that_come_along_with_the_handshake_are_not_lost(room):
    second = frame(TEXT, b"second")
    ann = Bare(room, "ann", early=frame(TEXT, b"first") + second[:3])
    ann.send(second[3:])
    assert ann.headers["sec-websocket-accept"] == "s3pPLMBiTxaQ9kYGzzhZRbK+xOo="  # the example of RFC 6455
    assert [ann.receive(), ann.receive()] == [(TEXT, b"first"), (TEXT, b"second")]


def test_when_all_talk_at_once_each_gets_all_in_the_order_stored(room):
    count, clients = 300 if LONG else 30, {name: room.enter(name) for name in "abcdef"}

    def talk(name):
        for number in range(count):
            clients[name].send(f"/post {name}{number}")
        return [clients[name].recv(15) for _ in range(count * len(clients))]

    with ThreadPoolExecutor(len(clients)) as threads:
        received = list(threads.map(talk, clients))
    posts = room.facts()["posts"]
    assert received == [posts] * len(clients)
    for name in clients:
        assert [post for post in posts if post[0] == name] == [f"{name}{number}" for number in range(count)]


def test_clients_that_come_and_go_during_broadcasts_each_get_an_unbroken_stretch(room):
    talker, count = room.enter("talker"), 200 if LONG else 24

    def visit(number):
        with connect(room.url(f"v{number}"), proxy=None, max_queue=None) as visitor:
            return [int(visitor.recv(15)) for _ in range(3)]

    with ThreadPoolExecutor(4) as threads:
        visits = [threads.submit(visit, number) for number in range(count)]
        for number in itertools.takewhile(lambda _: not all(each.done() for each in visits), itertools.count()):
            assert ask(talker, f"/post {number}") == str(number)
    for first, *rest in (each.result() for each in visits):
        assert rest == [first + 1, first + 2]
    room.wait_until_gone(*(f"v{number}" for number in range(count)))


@pytest.mark.parametrize("farewell", [frame(CLOSE, (1000).to_bytes(2)), b""], ids=["with a close", "with none"])
def test_what_a_client_sends_just_before_it_leaves_is_handled_before_its_disconnect(farewell, room):
    ann = Bare(room, "ann")
    ann.send(*(frame(TEXT, b"/post %d" % number) for number in range(20)), farewell)
    ann.sock.shutdown(socket.SHUT_WR)
    room.wait_until_gone("ann")
    assert room.facts()["posts"] == [str(number) for number in range(20)]


def test_a_slow_object_delays_no_other_and_still_answers_pings(room, room_on):
    ann, elsewhere = room.enter("ann"), room_on(room.server).enter("bob")
    ann.send("/hold"), ann.send("next")
    room.wait_until_held()
    assert ask(elsewhere, "hello") == "hello" and ann.ping().wait(15)
    room.release()
    assert [ann.recv(15), ann.recv(15)] == ["held", "next"]


def test_a_client_that_outruns_its_object_is_made_to_wait_and_loses_nothing(room):
    ann, message = Bare(room, "ann"), frame(TEXT, b"/version".ljust(2**16))
    ann.send(frame(TEXT, b"/hold"))
    room.wait_until_held()
    ann.sock.settimeout(0.3)
    sent = 0
    with pytest.raises(TimeoutError):
        while sent < 2**26:
            sent += ann.sock.send(message[sent % len(message) :])
    ann.sock.settimeout(15)
    room.release()
    ann.send(message[sent % len(message) :], frame(TEXT, b"/close 1000"))
    assert ann.until_closed() == ([b"held", *[b'[1,"ann","Room"]'] * (sent // len(message) + 1), b"goodbye"], 1000)


def test_idle_clients_have_no_threads(room):
    before = room.server.get("/process").json()["threads"]
    for number in range(100):
        Bare(room, number), room.listen(number)
    assert len(room.facts()["here"]) == 200
    assert room.server.get("/process").json()["threads"] < before + 50


# Closing


@pytest.mark.parametrize(
    ("message", "ending"),
    [
        ("/close 1000", (["goodbye"], 1000, "")),
        ("/close 4321 över", (["goodbye"], 4321, "över")),
        ("/reject", ([], 1008, "Too rude.")),
        ("/fail", ([], 1011, "The server could not handle the message.")),
    ],
)
def test_a_client_that_a_step_closes_gets_the_code_and_its_later_messages_are_not_handled(message, ending, room):
    ann = room.enter("ann")
    for each in ("/hold", message, "/post late"):
        ann.send(each)
    room.release()
    assert ann.recv(15) == "held" and until_closed(ann) == ending
    room.wait_until_gone("ann")
    assert room.facts()["posts"] == [] and ask(room.enter("bob"), "hello") == "hello"


@pytest.mark.parametrize("code", [None, 1000, 1001, 1011, 3000, 4999])
def test_a_clients_close_is_answered_with_its_own_code(code, room):
    ann = Bare(room, "ann")
    ann.send(frame(CLOSE, code.to_bytes(2) + b"bye" if code else b""), frame(TEXT, b"/post late"))
    assert ann.until_closed() == ([], code or 0)
    room.wait_until_gone("ann")
    assert room.facts()["posts"] == []


def test_destroying_the_object_closes_with_1001_and_leaves_it_destroyed(room):
    ann, bob = room.enter("ann"), room.enter("bob")
    ann.send("/end")
    assert until_closed(ann) == until_closed(bob) == ([], 1001, "The object was destroyed.")
    assert room.facts() is None
    room.enter("cy").close()
    room.wait_until_gone("cy")


HALF = bytes(MAX_BODY // 2 + 1)
BROKEN = {
    "bad UTF-8": (frame(TEXT, b"\xff"), 1007),
    "a surrogate": (frame(TEXT, b"\xed\xa0\xbd"), 1007),
    "a character cut short": (frame(TEXT, b"a", last=False) + frame(CONTINUATION, b"\xf0\x9f"), 1007),
    "bad UTF-8 in a reason": (frame(CLOSE, b"\x03\xe8\xff"), 1007),
    "no mask": (frame(TEXT, b"a", masked=False), 1002),
    "an unknown kind": (frame(3), 1002),
    "a reserved bit": (frame(TEXT | 0x40), 1002),
    "a continuation of nothing": (frame(CONTINUATION, b"a"), 1002),
    "a message inside another": (frame(TEXT, b"a", last=False) + frame(TEXT, b"b"), 1002),
    "a long ping": (frame(PING, bytes(126)), 1002),
    "a fragmented ping": (frame(PING, last=False), 1002),
    "half a code": (frame(CLOSE, b"\x03"), 1002),
    "a forbidden code": (frame(CLOSE, (1006).to_bytes(2)), 1002),
    "a message over max_body": (frame(BINARY, bytes(MAX_BODY + 1)), 1009),
    "fragments over max_body": (frame(BINARY, HALF, last=False) + frame(CONTINUATION, HALF, last=False), 1009),
    "a message that would never end": (frame(BINARY, HALF * 2, size=2**62), 1009),
}


@pytest.mark.parametrize("what", BROKEN)
def test_only_its_sender_is_closed_for(what, room):
    ann, bob = Bare(room, "ann"), room.enter("bob")
    ann.send(BROKEN[what][0], frame(TEXT, b"/post late"))
    assert ann.until_closed() == ([], BROKEN[what][1])
    room.wait_until_gone("ann")
    assert ask(bob, "/post next") == "next"


@pytest.mark.parametrize("reset", [False, True], ids=["hangs up", "is reset"])
def test_a_client_that_vanishes_midway_through_a_message_gets_its_disconnect(reset, room):
    ann = Bare(room, "ann")
    ann.send(frame(TEXT, b"/post half", last=False))
    ann.vanish(reset=reset)
    room.wait_until_gone("ann")
    assert room.facts()["posts"] == []


def test_a_client_that_leaves_during_its_connect_gets_its_disconnect(room):
    held = Bare(room, "held", waits=False)
    room.wait_until_held()
    held.vanish()
    room.release()
    room.wait_until_gone("held")


def test_a_reset_during_a_connect_closes_that_client_too(room):
    with ThreadPoolExecutor(1) as thread:
        entering = thread.submit(room.enter, "held")
        room.wait_until_held()
        assert room.server.post("/operator/reset", json_body=["Room"]).status == 200
        room.release()
    assert until_closed(entering.result())[:2] == ([], 1001) and room.facts() is None


def test_a_client_that_never_reads_is_closed_with_1013_and_holds_up_no_other(room):
    deaf, deaf_stream, bob = Bare(room, "deaf"), room.listen("stream"), room.enter("bob")
    for number in range(32):
        assert ask(bob, f"/flood {number}").split() == [str(number)]
    room.wait_until_gone("deaf", "stream")
    messages, code = deaf.until_closed()
    assert code == 1013 and {len(each) for each in messages} == {2**20}
    assert [int(each) for each in messages] == list(range(len(messages)))
    events = deaf_stream.read().removesuffix(b"\n\n").split(b"\n\n")
    assert [int(each.removeprefix(b"data:")) for each in events] == list(range(len(events)))


@long_only
def test_a_client_that_one_step_has_put_16_mib_behind_is_closed_though_nothing_more_is_sent(room):
    deaf, bob = Bare(room, "deaf"), room.enter("bob")
    bob.send("/burst")
    assert [int(bob.recv(15)) for _ in range(32)] == list(range(32))
    room.wait_until_gone("deaf")
    assert deaf.until_closed()[1] == 1013


def test_a_client_that_is_less_than_16_mib_behind_catches_up_and_gets_its_close_last(room):
    slow, bob = Bare(room, "slow"), room.enter("bob")
    for number in range(15):
        ask(bob, f"/flood {number}")
    ask(bob, "/close 4000")
    (*messages, last), code = slow.until_closed()
    assert ([int(each) for each in messages], last, code) == (list(range(15)), b"goodbye", 4000)


# Deadlines


def test_a_client_that_answers_no_ping_is_dropped_and_one_that_answers_stays_while_its_object_unloads(hasty_room):
    room = hasty_room
    ann, stream, silent = room.enter("ann"), room.listen("stream"), Bare(room, "silent")
    assert room.id in room.server.get("/process").json()["loaded"]
    assert silent.receive()[0] == PING and silent.until_closed() == ([], 1011)
    room.wait_until_gone("silent")
    wait_for(lambda: room.id not in room.server.get("/process").json()["loaded"])
    assert ask(ann, "/post awake") == "awake"
    events = up_to(b"data: awake\n", iter(lambda: next_event(stream), b""))
    assert set(events) == {b": still here\n"}


@long_only
def test_a_client_that_takes_nothing_for_as_long_as_a_request_may_last_is_dropped(hasty_room):
    deaf = Bare(hasty_room, "deaf")
    deaf.send(*[frame(TEXT, b"/flood 1")] * 10)
    hasty_room.wait_until_gone("deaf")


def test_an_on_message_that_takes_too_long_is_cut_off_and_the_room_goes_on(hasty_room):
    ann, bob = hasty_room.enter("ann"), hasty_room.enter("bob")
    ann.send("/hold")
    hasty_room.wait_until_held()
    assert ask(bob, "/post next") == "next" and until_closed(ann)[:2] == ([], 1011)
    hasty_room.release()
    hasty_room.wait_until_gone("ann")
    assert ask(bob, "/post last") == "last"


def test_a_disconnect_waits_for_its_object_longer_than_a_request_would(hasty_room):
    ann = hasty_room.enter("ann")
    ann.send("/busy")
    hasty_room.wait_until_held()
    ann.close()
    assert hasty_room.server.get(f"/facts/{hasty_room.id}").status == 504
    hasty_room.release()
    hasty_room.wait_until_gone("ann")


def test_a_client_whose_on_connect_is_cut_off_was_never_there(hasty_room):
    bob = hasty_room.enter("bob")
    assert Bare(hasty_room, "held").status == 504
    assert hasty_room.facts() == {"here": ["bob"], "left": [], "posts": []}
    hasty_room.release()
    assert ask(bob, "/post next") == "next"


# The handshake


@pytest.mark.parametrize(
    ("name", "options", "status"),
    [
        ("ann", {"host": "elsewhere.example"}, 403),
        ("ann", {"origin": "http://elsewhere.example"}, 403),
        ("ann?stranger", {}, 401),
        ("ann", {"sec_websocket_version": "8"}, 426),
        ("ann", {"sec_websocket_version": None}, 400),
        ("ann", {"sec_websocket_key": None}, 400),
        ("ann", {"connection": None}, 400),
        ("ann", {"connection": "Upgrade, é"}, 400),
        ("ann", {"verb": "POST"}, 400),
        ("ann", {"version": "1.0"}, 400),
    ],
    ids=ascii,
)
def test_a_handshake_is_refused_before_the_object_is_touched(name, options, status, room):
    assert (Bare(room, name, **options).status, room.facts()) == (status, None)


def test_the_handshake_of_firefox_is_taken_and_no_extension_is_agreed(room):
    headers = {"connection": "keep-alive, Upgrade", "upgrade": "WebSocket", "origin": "http://localhost"}
    ann = Bare(room, "ann", sec_fetch_site="same-origin", sec_websocket_extensions="permessage-deflate", **headers)
    assert ann.status == 101 and "sec-websocket-extensions" not in ann.headers


def test_a_route_can_choose_a_subprotocol_and_set_a_cookie(room):
    ann = room.enter("ann?extras", subprotocols=["other", "chat"])
    assert (ann.subprotocol, ann.response.headers["set-cookie"].split(";")[0]) == ("chat", "seat=7")


def test_reject_in_on_connect_answers_the_handshake_with_422(room):
    with pytest.raises(InvalidStatus) as refused:
        room.enter("unwelcome")
    assert (refused.value.response.status_code, refused.value.response.body.strip()) == (422, b"The room is full.")
    assert room.facts() == {"here": [], "left": [], "posts": []}


def test_head_joins_nothing(room):
    reply = room.server.request("HEAD", f"/rooms/{room.id}/ann")
    assert (reply.status, reply.headers["content-type"], room.facts()) == (200, "text/event-stream", None)


# Streams of events


def test_a_stream_of_events_gets_each_broadcast_and_its_leaving_is_heard(room):
    stream, bob = room.listen("ann"), room.enter("bob")
    assert (stream.headers["content-type"], stream.headers["x-accel-buffering"]) == ("text/event-stream", "no")
    for text in ("one", "one", "two"):
        bob.send(f"/post {text}")
    assert [next_event(stream) for _ in range(3)] == [b"data: one\n", b"data: one\n", b"data: two\n"]
    stream.close()
    room.wait_until_gone("ann")


def test_a_stream_of_events_only_receives_and_is_not_chunked_for_http_1_0(room):
    ann = Bare(room, "ann", version="1.0", upgrade=None, early=frame(TEXT, b"/post early"))
    ann.send(frame(TEXT, b"/post late"))
    room.enter("bob").send("/close 1000")
    assert ann.file.read() == b"data: goodbye\n\nevent: ended\ndata\nid: ended\n\n"
    room.wait_until_gone("ann", "bob")
    assert room.facts()["posts"] == []


# Sessions


def test_signing_out_closes_the_clients_that_the_session_let_in(room):
    anns, bobs = sign_in(room.server, user="ann"), sign_in(room.server, user="bob")
    ann, stream = (
        room.enter("ann?members", additional_headers={"Cookie": anns}),
        room.listen("sse?members", Cookie=anns),
    )
    bob = room.enter("bob?members", additional_headers={"Cookie": bobs})
    anns = sign_in(room.server, anns, user="ann", theme="dark")
    assert ask(ann, "hello") == "hello"
    anns = sign_in(room.server, anns)
    assert ask(bob, "/post private") == "private"
    assert (until_closed(ann), stream.read()) == (([], 1008, "The session has changed."), b"")
    room.wait_until_gone("ann", "sse")
    assert Bare(room, "ann?members", cookie=anns).status == 401


def test_a_client_that_was_on_its_way_in_as_its_session_changed_is_closed_too(room):
    cookie = sign_in(room.server, user="ann")
    with ThreadPoolExecutor(1) as thread:
        entering = thread.submit(room.enter, "held?members", additional_headers={"Cookie": cookie})
        room.wait_until_held()
        sign_in(room.server, cookie)
        room.release()
    assert until_closed(entering.result())[1] == 1008
    room.wait_until_gone("held")


# The server's life


def test_clients_outlive_a_save_a_broken_save_and_a_rename(project, room_on):
    room = room_on(start(project, "dev"))
    ann, stream = room.enter("ann"), room.listen("stream")
    project.write("app.py", APP.replace("VERSION = 1", "VERSION = 2"))
    wait_for(lambda: ask(ann, "/version") == '[2,"ann","Room"]')
    project.write("app.py", APP + "def broken(:\n")
    wait_for(lambda: room.server.get("/").status == 500)
    assert ask(ann, "/version") == '[2,"ann","Room"]'
    project.write("app.py", APP.replace("Room", "Hall").replace("App(", 'App(renames={"Room": "Hall"}, '))
    wait_for(lambda: ask(ann, "/version") == '[1,"ann","Hall"]')
    wait_for(room.facts)
    assert ask(ann, "/post renamed") == "renamed" and next_event(stream) == b"data: renamed\n"
    ann.close()
    room.wait_until_gone("ann")


def test_a_client_that_sends_to_an_object_whose_class_has_gone_is_closed_and_a_listener_stays(project, room_on):
    room = room_on(start(project, "dev"))
    ann, bob = room.enter("ann"), room.enter("bob")
    project.write("app.py", APP.replace("Room", "Hall"))
    room.server.wait_for_output("reloaded")
    ann.send("/post unheard")
    assert until_closed(ann)[:2] == ([], 1011)
    room.server.wait_for_output("no durable class Room")
    project.write("app.py", APP)
    room.server.wait_for_output("reloaded", 2)
    assert ask(bob, "/post back") == "back"


@pytest.mark.slow
@pytest.mark.parametrize("command", ["", "/tell "], ids=["a send", "a broadcast"])
def test_no_message_is_lost_while_the_class_is_renamed_again_and_again(command, project, room_on):
    def save(old, new):
        source = APP.replace(
            "    def flood(", "    def tell(self, _, text):\n        self.broadcast(text)\n\n    def flood("
        )
        project.write("app.py", source.replace("Room", new).replace("App(", f"App(renames={ {old: new} }, "))

    def talk(client):
        while server.output.count("reloaded") < len(names) - 1 and server.process.poll() is None:
            for number in range(20):
                client.send(f"{command}{number}")
            assert [client.recv(15) for _ in range(20)] == [str(number) for number in range(20)]

    names = [f"Hall{number}" for number in range(60)]
    save("Room", names[0])
    server = project.start("dev")
    with ThreadPoolExecutor(3) as threads:
        talks = [threads.submit(talk, room_on(server).enter("ann")) for _ in range(3)]
        try:
            for count, pair in enumerate(itertools.pairwise(names), 1):
                save(*pair)
                server.wait_for_output("reloaded", count)
        except BaseException:
            server.kill()
            raise
    for each in talks:
        each.result()


def test_a_step_that_runs_through_a_rename_still_has_its_clients(project, room_on):
    room = room_on(start(project, "dev"))
    source = APP.replace("    def busy(", "        self.broadcast(len(self.clients()))\n\n    def busy(")
    project.write("app.py", source)
    room.server.wait_for_output("reloaded")
    (ann := room.enter("ann")).send("/hold")
    room.wait_until_held()
    project.write("app.py", source.replace("Room", "Hall").replace("App(", 'App(renames={"Room": "Hall"}, '))
    room.server.wait_for_output("reloaded", 2)
    room.release()
    ann.send("next")
    assert up_to("next", iter(lambda: ann.recv(15), None)) == ["held", "1"]


def test_a_restore_closes_with_1012_and_no_disconnect_and_clients_can_come_back(project, room_on):
    room = room_on(start(project, "serve"))
    ann, stream = room.enter("ann"), room.listen("stream")
    ask(ann, "/post kept")
    assert room.server.post("/operator/backup", json_body=["backup"]).status == 200
    ask(ann, "/post undone")
    assert room.server.post("/operator/restore", json_body=["backup"]).status == 200
    assert until_closed(ann)[:2] == ([], 1012) and stream.read() == b"data: kept\n\ndata: undone\n\n"
    assert ask(room.enter("bob"), "/post new") == "new"
    assert room.facts() == {"here": ["bob"], "left": [], "posts": ["kept", "new"]}


def test_a_stop_closes_every_client_with_1001_and_no_disconnect(project, room_on):
    room = room_on(start(project, "serve", "--grace", "0.1"))
    ann, stream, deaf = room.enter("ann"), room.listen("stream"), Bare(other := room_on(room.server), "deaf")
    deaf.send(*[frame(TEXT, b"/flood 1")] * 10, frame(TEXT, b"/post flooded"))
    wait_for(lambda: other.facts()["posts"])
    ask(ann, "/post kept")
    ann.send("/hold")
    room.wait_until_held()
    assert room.server.stop(signal.SIGINT) == 0 and "Traceback" not in room.server.output
    assert stream.read() == b"data: kept\n\n" and until_closed(ann)[:2] == ([], 1001)
    assert project.json("call", "Room", room.id, "facts") == {"here": [], "left": [], "posts": ["kept"]}


@pytest.mark.slow
def test_signing_out_closes_a_client_that_joined_before_a_save(project, room_on):
    room = room_on(start(project, "dev"))
    cookie = sign_in(room.server, user="ann")
    ann = room.enter("ann?members", additional_headers={"Cookie": cookie})
    project.write("app.py", APP.replace("VERSION = 1", "VERSION = 2"))
    wait_for(lambda: ask(ann, "/version") == '[2,"ann","Room"]')
    sign_in(room.server, cookie)
    assert until_closed(ann) == ([], 1008, "The session has changed.")
    room.wait_until_gone("ann")


@pytest.mark.slow
def test_a_message_whose_step_ends_within_the_grace_is_answered_to_all_before_the_close(project, room_on):
    room = room_on(start(project, "serve", "--grace", "3600"))
    ann, bob, stream = room.enter("ann"), room.enter("bob"), room.listen("stream")
    ann.send("/hold")
    room.wait_until_held()
    room.server.process.terminate()
    wait_for(lambda: not is_listening(room.server.port))
    room.release()
    assert until_closed(ann)[:2] == until_closed(bob)[:2] == (["held"], 1001)
    assert stream.read() == b"data: held\n\n"
    assert room.server.process.wait(15) == 0


@pytest.mark.slow
def test_a_call_from_another_process_reaches_the_clients(project, room_on):
    room = room_on(start(project, "serve"))
    ann, stream = room.enter("ann"), room.listen("stream")
    project.json("call", "Room", room.id, "post", "null", '"from afar"')
    assert (ann.recv(15), next_event(stream)) == ("from afar", b"data: from afar\n")


def test_without_wsproto_a_websocket_says_what_to_install_and_a_stream_of_events_works(project, room_on):
    project.write("wsproto.py", "raise ImportError('it is not installed')")
    room = room_on(start(project, "serve"))
    assert (Bare(room, "ann").status, room.facts()) == (500, None)
    room.server.wait_for_output("Run: pip install wsproto")
    assert room.listen("bob").status == 200 and room.facts()["here"] == ["bob"]


# A browser

OPEN = """url => new Promise(resolve => {
  window.got = [], window.socket = new WebSocket(url), socket.binaryType = "arraybuffer";
  socket.onmessage = ({data}) => got.push(typeof data == "string" ? data : [...new Uint8Array(data)]);
  socket.onclose = ({code, reason, wasClean}) => (window.ending = [code, reason, wasClean], resolve(false));
  socket.onopen = () => resolve(true);
})"""


def test_a_browser_sends_text_binary_and_a_message_that_it_fragments_and_is_closed_cleanly(room, page):
    page.goto(room.server.url)
    assert page.evaluate(OPEN, room.url("ann"))
    page.evaluate(
        "['žluť 🐝', new Uint8Array([0, 255]), 'é'.repeat(400000), '/close 4001 över'].map(m => socket.send(m))"
    )
    assert page.wait_for_function("window.ending").json_value() == [4001, "över", True]
    is_same = page.evaluate("got") == ["žluť 🐝", [0, 255], "é" * 400_000, "goodbye"]
    assert is_same


def test_closing_a_tab_is_a_disconnect(room, page):
    page.goto(room.server.url)
    assert page.evaluate(OPEN, room.url("ann"))
    page.close()
    room.wait_until_gone("ann")


@long_only
def test_a_browser_answers_pings(hasty_room, page):
    page.goto(hasty_room.server.url)
    assert page.evaluate(OPEN, hasty_room.url("ann"))
    Bare(hasty_room, "silent").until_closed()
    page.evaluate("socket.send('still here')")
    page.wait_for_function("got[0] == 'still here'")


def test_a_page_of_another_origin_gets_in_only_where_csrf_is_off(room, hasty_server, page):
    page.goto(hasty_server.url)
    assert not page.evaluate(OPEN, room.url("ann"))
    listen = "url => new Promise(resolve => new EventSource(url).onerror = () => resolve())"
    page.evaluate(listen, room.url("ann").replace("ws:", "http:"))
    assert room.facts() is None
    assert page.evaluate(OPEN, room.url("ann", "open"))


def test_an_event_source_gets_whole_events_and_stays_away_once_it_is_closed(room, page):
    page.goto(room.server.url)
    listen = """url => new Promise(resolve => {
      window.got = [], window.source = new EventSource(url);
      source.onmessage = ({data}) => got.push(data), source.onopen = () => resolve();
    })"""
    page.evaluate(listen, f"/rooms/{room.id}/ann")
    bob = room.enter("bob")
    bob.send("/post žluť"), bob.send("/close 1000")
    page.wait_for_function("got.length == 2")
    assert page.evaluate("got") == ["žluť", "goodbye"]
    page.wait_for_function("source.readyState == source.CLOSED")  # a browser waits three seconds before it asks again
    room.wait_until_gone("ann", "bob")


def test_a_page_that_signs_out_is_closed_and_then_refused_as_it_reconnects(room, page):
    page.goto(room.server.url)
    sign_out = """async url => {
      const post = body => fetch("/session", {method: "POST", body: JSON.stringify(body)});
      const enter = opened => {
        const socket = new WebSocket(url);
        socket.onopen = () => (socket.onclose = () => enter(() => {}), opened());
        socket.onerror = () => window.isRefused = true;
      };
      await post({user: "ann"}), await new Promise(enter), await post({});
    }"""
    page.evaluate(sign_out, room.url("ann?members"))
    page.wait_for_function("window.isRefused")
    wait_for(lambda: room.facts()["here"] == [])
