"""Firings, messages and clients' hooks share a commit. Nothing can tell, short of a death or a failed disk."""

import contextlib
import json
import resource
import sys

import pytest
from faults_app import connect
from support import KILLED, wait_for, with_prelude

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it uses prlimit")]

# Without its background work, a server leaves a shared commit open until something needs it.
HOLDING = with_prelude(
    "internals.Store._sync_soon = internals.Checkpointer.start = internals.Owner.tidy = lambda self: None"
)
IDS = ["a", "b", "c"]

APP = """
    import os, threading
    import melee
    from internals import internals

    app = melee.App()
    gate, runs = threading.Event(), []

    def die():
        os.kill(os.getpid(), 9)

    @melee.operation(at_most_once=True)
    def process_id():
        return os.getpid()

    class Cell(melee.Durable):
        def marks(self):
            return self.storage.get("marks", [])

        def mark(self, word):
            self.storage.put("marks", [*self.marks(), word])

        def prepare(self, kind, method):
            if kind == "firing":
                self.timer(getattr(self, method), after=0)
            else:
                Cell.get("post office").forward(self.id, method)

        def operate(self):
            self.outbox.start("key", process_id, then=self.report)

        def report(self, result):
            self.mark([result, os.getpid()])

        def forward(self, id, method):
            self.outbox.send(getattr(Cell.get(id), method))

        def work(self):
            gate.wait()
            runs.append(self.id)
            self.mark(os.getpid())

        def fail(self):
            self.work()
            self.outbox.send(Cell.get("a").mark, "undone")
            raise ValueError("a defect")

        def on_connect(self, client):
            pass

        def on_message(self, client, message):
            self.mark(message)
            if message == "last":
                client.send("counted")

        def relay(self, hops, way):
            if not hops:
                die()
            self.mark(hops)
            if way == "timers":
                self.timer(self.relay, hops - 1, way, after=0)
            elif way == "a repeating timer":
                self.timer(self.tick, every=0.001)
            else:
                id = {"own messages": self.id, "new objects": f"new-{hops}"}.get(way, "abc"[hops % 3])
                self.outbox.send(Cell.get(id).relay, hops - 1, way, after=0.001 if "delayed" in way else None)

        def tick(self):
            self.mark("tick")
            if len(self.marks()) > 6:
                die()

    @app.post("/call/:id/:method")
    def call(request):
        return [getattr(Cell.get(request.params["id"]), request.params["method"])(*request.json())]

    @app.get("/join/:id")
    def join(request):
        return melee.join(Cell.get(request.params["id"]))

    @app.post("/open")
    def open_gate(request):
        gate.set()

    @app.get("/sharing")
    def count_sharing(request):
        wal = internals.open_hosts[-1].store.wal
        return [wal.commits - wal.written]

    @app.get("/has-failed")
    def has_failed(request):
        return [bool(internals.open_hosts[-1].store.wal.failure) or len(runs) > 1]

    @app.post("/die-after/:what")
    def die_after(request):
        {
            "nothing": lambda: None,
            "a call that reads": lambda: Cell.get("a").marks(),
            "a call that writes": lambda: Cell.get("other").mark("called"),
            "a write to app.db": lambda: app.db.run("INSERT INTO rows VALUES (1)"),
        }[request.params["what"]]()
        die()
"""


@pytest.fixture
def project(project):
    project.write("app.py", APP)
    project.write("db/migrations/001_rows.sql", "CREATE TABLE rows (n);")  # making app.db later would itself commit
    return project


def call(server, id, method, *args):
    reply = server.post(f"/call/{id}/{method}", json_body=args)
    assert reply.status == 200, server.output
    return reply.json()[0]


def wait_until_sharing(server, count):
    wait_for(lambda: server.get("/sharing").json() == [count])


def start_sharing(project, kind, methods=("work", "work", "work")):
    """A server in which each of `IDS` has taken a step, all in a commit that is still open."""
    server = project.start("serve", program=HOLDING)
    for id, method in zip(IDS, methods, strict=True):
        call(server, id, "prepare", kind, method)
    server.post("/open")
    wait_until_sharing(server, len(IDS))
    return server


def restart(project):
    server = project.start("serve")
    server.post("/open")
    return server


def marks_of_all(server):
    return [wait_for(lambda id=id: call(server, id, "marks")) for id in IDS]


@contextlib.contextmanager
def failing_writes(server):
    limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1, limits[1]))
    yield
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)


def die_after(server, what):
    with pytest.raises(ConnectionError):
        server.post(f"/die-after/{what.replace(' ', '%20')}")
    assert server.process.wait(15) == KILLED


@pytest.mark.parametrize("kind", ["firing", "message"])
def test_shared_steps_that_a_death_takes_back_run_again_and_commit_once(project, kind):
    die_after(start_sharing(project, kind), "nothing")
    server = restart(project)
    assert marks_of_all(server) == [[server.process.pid]] * 3


def test_a_death_that_takes_back_a_then_keeps_the_result_of_its_operation(project):
    first = project.start("serve", program=HOLDING)
    call(first, "a", "operate")
    wait_until_sharing(first, 1)
    die_after(first, "nothing")
    second = restart(project)
    assert call(second, "a", "marks") == [[first.process.pid, second.process.pid]]


@pytest.mark.parametrize("what", ["a call that reads", "a call that writes", "a write to app.db"])
def test_shared_steps_survive_a_death_inside_a_request_just_after(project, what):
    first = start_sharing(project, "message")
    die_after(first, what)
    assert marks_of_all(restart(project)) == [[first.process.pid]] * 3


def test_a_stop_keeps_shared_steps(project):
    first = start_sharing(project, "firing")
    assert first.stop() == 0
    assert marks_of_all(restart(project)) == [[first.process.pid]] * 3


def test_a_backup_of_a_running_server_has_its_shared_steps(project):
    first = start_sharing(project, "firing")
    assert project.melee("backup", "saved").returncode == 0
    first.kill()
    assert project.melee("restore", "saved", "--yes").returncode == 0
    assert marks_of_all(restart(project)) == [[first.process.pid]] * 3


def test_sql_on_a_running_server_sees_its_shared_steps(project):
    server = start_sharing(project, "firing")
    [row] = project.json("sql", "Cell", "b", "SELECT value FROM _melee_values")
    assert json.loads(row["value"]) == [server.process.pid]


@pytest.mark.parametrize("kind", ["firing", "message"])
def test_a_step_that_raises_among_shared_ones_undoes_only_itself(project, kind):
    server = start_sharing(project, kind, ["work", "fail", "work"])
    assert [call(server, id, "marks") for id in "ac"] == [[server.process.pid]] * 2
    assert project.json("sql", "Cell", "b", "SELECT value FROM _melee_values") == []


@pytest.mark.parametrize("kind", ["firing", "message"])
def test_a_shared_commit_that_fails_shows_nothing_and_each_of_its_steps_then_commits_once(project, kind):
    server = start_sharing(project, kind)
    with failing_writes(server):
        assert server.post("/call/a/marks", json_body=[]).status >= 500
    assert marks_of_all(server) == [[server.process.pid]] * 3
    assert project.json("suspended") == []
    server.kill()
    assert marks_of_all(restart(project)) == [[server.process.pid]] * 3


def test_a_firing_whose_shared_commit_failed_in_the_background_fires_again_though_nobody_calls(project):
    server = project.start("serve")
    call(server, "a", "prepare", "firing", "work")
    with failing_writes(server):
        server.post("/open")
        wait_for(lambda: server.get("/has-failed").json() == [True])
    file = project.data / "objects/Cell/a.sqlite"
    wait_for(lambda: file.exists() and b"[%d]" % server.process.pid in file.read_bytes())
    assert call(server, "a", "marks") == [server.process.pid]


def test_a_client_whose_message_a_failed_commit_took_back_is_closed_rather_than_answered_later(project):
    server = project.start("serve", program=HOLDING)
    handshake = (
        b"GET /join/room HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n"
    )
    with connect(server, handshake) as client:
        assert client.recv(1000).startswith(b"HTTP/1.1 101")
        client.sendall(b"\x81\x85\0\0\0\0first")
        wait_until_sharing(server, 1)
        with failing_writes(server):
            assert server.post("/call/other/mark", json_body=["x"]).status >= 500
        assert call(server, "room", "marks") == []
        client.sendall(b"\x81\x84\0\0\0\0last")
        frame = client.recv(1000)
    assert (frame[0], int.from_bytes(frame[2:4])) == (0x88, 1011), f"it lost a message unawares, and then got {frame}"


@pytest.mark.parametrize(
    "way", ["messages", "own messages", "delayed messages", "new objects", "timers", "a repeating timer"]
)
def test_a_fatal_job_is_found_after_three_deaths_at_the_end_of_a_chain_of(project, way):
    server = project.start("serve", program=HOLDING)
    for id in IDS:
        call(server, id, "marks")
    with contextlib.suppress(ConnectionError):
        server.post("/call/a/relay", json_body=[6, way])
    assert server.process.wait(15) == KILLED
    for _ in range(2):
        assert project.run(*HOLDING, "serve", "--port", "0").returncode == KILLED
    server = project.start("serve", program=HOLDING)
    server.wait_for_output("died three times")
    assert len(project.json("suspended")) == 1
