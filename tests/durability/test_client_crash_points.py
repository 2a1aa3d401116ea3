"""No client receives what lost power would undo. A real server talks to real sockets while its disk is recorded.

Each fact that a step stores is a word such as <message-3>, so whatever carries one to a client is found in its bytes.
"""

import contextlib
import errno
import os
import re
import socket
import threading
from functools import partial
from unittest import mock

import pytest
import trio
from internals import internals
from simulated_disk import (
    CRASHES,
    Recorder,
    crash_at,
    notes,
    points_after,
    points_in_shared_commits,
    restarted,
    some_points,
)
from support import LONG, wait_for

import melee
from melee import App, Durable, Reject, join

ROUNDS = 8 if LONG else 2
STORES_LOG = "data/store.sqlite-wal"
KEY = "dGhlIHNhbXBsZSBub25jZQ=="
HANDSHAKE = f"Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {KEY}\r\n"


@melee.operation
def fetch(word):
    return word


class Room(Durable):
    def on_connect(self, client):
        if client.state:
            self.write(client.state)
            client.send(self.words())

    def on_message(self, client, message):
        method, *args = message.split()
        getattr(self, method)(*args)

    def on_disconnect(self, client):
        if client.state and "disconnect" in client.state:
            self.post(client.state.replace("-", "-left-"))

    def write(self, word):
        self.storage.put("words", [*self.words(), f"<{word}>"])

    def words(self):
        return self.storage.get("words", [])

    @melee.projection
    def view(self):
        return {"words": self.words()}

    def post(self, word, _=None):
        self.write(word)
        self.broadcast(f"<{word}>")

    def later(self, word):
        self.timer(self.post, word, after=0)

    def relay(self, word):
        self.outbox.send(Room.get("lobby").post, word)

    def operate(self, word):
        self.outbox.start(word, fetch, word, then=self.post)

    def repeat(self):
        self.broadcast(self.words()[-1])

    def quote(self, word):
        (other := Room.get("attic")).write(word)
        self.broadcast(other.words()[-1])

    def look_up(self, word):
        Room.get("attic").write(word)
        self.broadcast([row.projection for row in Room.list()])

    def refuse(self):
        raise Reject(self.words()[-1])

    def turn_out(self, word):
        self.write(word)
        self.clients()[-1].close(4000, f"<{word}>")

    def end(self):
        self.destroy()


app = App(classes=[Room])
app.get("/rooms/:id")(lambda request: join(Room.get(request.params["id"]), request.query.get("word")))


@app.get("/streamed/:word")
def streamed(request):
    Room.get("attic").write(request.params["word"])
    yield Room.get("attic").words()[-1]


class Audience:
    """Sockets that are read before each sync, so that what has left ahead of one is noted ahead of it."""

    def __init__(self, recorder):
        self.recorder, self.received, self.known, self.lock = recorder, {}, set(), threading.Lock()
        self.port, self.rooms = 0, {}
        recorder.before_sync = lambda path: self.read()

    def open(self, path, headers=HANDSHAKE):
        sock = socket.create_connection(("127.0.0.1", self.port))
        with self.lock:
            self.received[sock], self.rooms[sock] = b"", path.rpartition("/")[2]
        sock.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n".encode())
        wait_for(lambda: self.has(sock, b"\r\n\r\n"))
        return sock

    def read(self):
        with self.lock:
            for sock in self.received:
                with contextlib.suppress(BlockingIOError):
                    self.received[sock] += (data := sock.recv(2**20, socket.MSG_DONTWAIT))
                    words = set(re.findall(r"<[a-z0-9_-]+>", self.received[sock].decode("latin-1") if data else ""))
                    if b"was destroyed" in data:
                        words.add(f"<{self.rooms[sock]}>")
                    if words - self.known:
                        self.recorder.note("received", words - self.known)
                    self.known |= words

    def has(self, sock, data):
        self.read()
        return data in self.received[sock]

    def wait_for(self, word):
        wait_for(lambda: self.read() or f"<{word}>" in self.known)


def say(sock, *messages):
    sock.sendall(b"".join(b"\x81%c\0\0\0\0%s" % (128 + len(each), each.encode()) for each in messages))


def leave(audience, word):
    audience.open(f"/rooms/lobby?word={word}").shutdown(socket.SHUT_WR)
    audience.wait_for(word.replace("-", "-left-"))


def crowd(audience, word):
    for number, sock in enumerate([audience.open("/rooms/lobby") for _ in range(3)]):
        say(sock, *(f"post {word}-{number}-{each}" for each in range(4)), *[f"post {word}"] * (number == 2))


def saying(*messages, room="lobby"):
    def way(audience, word):
        say(audience.open(f"/rooms/{room.format(word)}"), *(message.format(word) for message in messages))

    return way


WAYS = {  # in which a word comes to a client
    "message": saying("post {}"),
    "crowd": crowd,
    "steps_that_share_a_commit": saying(*["write {}-quietly"] * 12, "post {}"),
    "call": lambda audience, word: Room.get("lobby").post(word),
    "timer": saying("later {}"),
    "outbox": saying("relay {}", room="attic"),
    "operation": saying("operate {}"),
    "later_step_that_only_sends": saying("write {}", "repeat"),
    "another_objects_answer": saying("quote {}"),
    "read_model": saying("look_up {}"),
    "reject": saying("write {}", "refuse"),
    "close": saying("turn_out {}"),
    "connect": lambda audience, word: audience.open(f"/rooms/lobby?word={word}", ""),
    "disconnect": leave,
    "destruction": saying("end", room="{}"),
    "streamed_response": lambda audience, word: audience.open(f"/streamed/{word}", ""),
}


def record_of(root, script):
    """The events of a server that runs beside `script(audience)`."""

    async def main():
        async with trio.open_nursery() as nursery:
            url = await nursery.start(partial(app.serve, 0, data=root / "data"))
            audience.port = int(url.rpartition(":")[2])
            await trio.to_thread.run_sync(script, audience)
            nursery.cancel_scope.cancel()

    with Recorder(root) as recorder:
        audience = Audience(recorder)
        try:
            trio.run(main)
        finally:
            for sock in audience.received:
                sock.close()
    return recorder.events


def play(ways, rounds, audience):
    audience.open("/rooms/lobby"), audience.open("/rooms/lobby", "")
    for number in range(rounds):
        for way in ways:
            WAYS[way](audience, f"{way}-{number}")
            audience.wait_for(f"{way}-{number}")


def check(image, events):
    received = set().union(*(words for (words,) in notes(events, "received")))
    with restarted(app, image) as box:
        ids = {row["id"] for row in box.operator.objects()}
        # What is stored is read from the projections, since a call would first do the work that is still to do.
        stored = {word for row in Room.list() for word in row.projection["words"]}
    destroyed = {word for word in received if word.startswith("<destruction") and word[1:-1] not in ids}
    assert received <= stored | destroyed, f"received, and then lost: {sorted(received - stored - destroyed)}"


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    return record_of(tmp_path_factory.mktemp("record") / "disk", partial(play, WAYS, ROUNDS))


@pytest.mark.parametrize("crash", CRASHES)
@pytest.mark.slow
def test_no_client_has_received_what_is_lost_after(crash, record):
    shared = points_in_shared_commits(record)
    points = some_points(record, 6) + shared[:: len(shared) // 3 + 1]
    if crash == "lost power":  # it costs most just after something has left
        points += points_after(record, "received")
        assert len(points) >= len(WAYS) * ROUNDS
    count = crash_at(points, record, crash, check)
    print(f"\n{count:,} crash points with clients for {crash}")


# In the other ways a request waits for the disk on its own account.
SENT_BY_STEPS_ALONE = [way for way in WAYS if way not in ("call", "connect", "streamed_response")]


@pytest.mark.parametrize("way", SENT_BY_STEPS_ALONE if LONG else ["message", "later_step_that_only_sends"])
def test_the_check_fails_if_sends_leave_before_the_sync(way, tmp_path):
    send = internals.Broadcaster.send
    with mock.patch.object(internals.Broadcaster, "send", lambda self, sends, *_: send(self, sends)):
        record = record_of(tmp_path / "disk", partial(play, [way], 10))
    with pytest.raises(AssertionError, match=f"received, and then lost: .*<{way}-"):
        crash_at(points_after(record, "received"), record, "lost power", check)


def test_steps_that_only_send_make_no_syncs(tmp_path):
    def script(audience):
        say(sock := audience.open("/rooms/lobby"), "post word")
        audience.wait_for("word")
        audience.recorder.note("begun")
        for count in range(2, 52):
            say(sock, "repeat")
            wait_for(lambda count=count: audience.read() or audience.received[sock].count(b"<word>") == count)
        audience.recorder.note("ended")

    record = record_of(tmp_path / "disk", script)
    between = record[points_after(record, "begun")[0] : points_after(record, "ended")[0]]
    # A checkpoint may still be on its way, and the time of the object's last use is stored once a second.
    assert len([event for event in between if (event.kind, event.path) == ("sync", STORES_LOG)]) < 10


def test_a_client_is_closed_with_1011_rather_than_sent_what_could_not_be_synced(tmp_path):
    is_failing = threading.Event()

    def script(audience):
        def before_sync(path):
            if is_failing.is_set() and path == STORES_LOG:
                raise OSError(errno.EIO, os.strerror(errno.EIO))

        listener, talker = audience.open("/rooms/lobby"), audience.open("/rooms/lobby")
        audience.recorder.before_sync = before_sync
        is_failing.set()
        say(talker, "post unsafe")
        wait_for(lambda: audience.has(listener, (1011).to_bytes(2)))
        is_failing.clear()
        assert audience.known == set()
        say(wait_for(partial(enter_again, audience)), "post safe")
        audience.wait_for("safe")

    def enter_again(audience):
        return audience.has(sock := audience.open("/rooms/lobby"), b"HTTP/1.1 101") and sock

    record_of(tmp_path / "disk", script)
