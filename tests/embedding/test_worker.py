"""The production shape: `melee worker` hosts the objects, and other processes reach them with `app.connect()`."""

import os
import runpy
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support import Project, wait_for

import melee
from melee import Accepted, Rejected, RemoteError, Unapplied

APP = """
    import os, time, melee

    app = melee.App()

    @melee.operation
    def whose():
        return os.getpid()

    class Counter(melee.Durable):
        def add(self, amount=1):
            if amount < 0:
                raise melee.Reject({"amount": amount})
            return self.storage.put("n", self.value() + amount)

        def value(self):
            return self.storage.get("n", 0)

        @melee.projection(index=("n",))
        def view(self):
            return {"n": self.value()}

        def arm(self):
            self.timer(after=0)

        def on_timer(self):
            self.outbox.start("whose", whose, then=self.report)

        def report(self, pid):
            self.outbox.publish("pids", pid)

        def die(self):
            with open("attempts", "a") as attempts:
                attempts.write("x")
            os._exit(1)

        def hang(self):
            self.add()
            time.sleep(30)

    @app.consumer("pids")
    def record(entry):
        app.db.run("INSERT INTO pids VALUES (?)", entry.value)

    @app.get("/")
    def home(request):
        return "a page"
"""


def load(project):
    """Writes the app, and gives this process's own copy of its module."""
    project.write("db/migrations/001_pids.sql", "CREATE TABLE pids (pid);")
    return SimpleNamespace(**runpy.run_path(str(project.write("app.py", APP))))


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("worker"))
    module = load(project)
    module.project, module.worker = project, project.start("worker")
    yield module
    project.close()


@pytest.fixture
def shared(running):
    with running.app.connect():
        yield running


def test_the_worker_serves_no_pages(running):
    assert running.worker.get("/").status == 404


@pytest.mark.parametrize("token", [{}, {"Authorization": "Bearer wrong"}], ids=["none", "a wrong one"])
def test_the_connection_that_calls_use_needs_the_token(running, token):
    headers = {"Connection": "upgrade", "Upgrade": "melee-calls"} | token
    assert running.worker.get("/_melee/line", headers=headers).status == 401


def test_every_status_of_send_crosses(shared):
    counter = shared.Counter.get("send")
    assert melee.send(counter.add, 2, request_id="1", keep=melee.FOREVER) == Accepted(2)
    assert melee.send(counter.add, 2, request_id="1") == Accepted(2)
    assert melee.send(counter.add, 3, request_id="1") == Unapplied("Reused")
    assert melee.send(counter.add, -1, request_id="1", sender="other") == Rejected({"amount": -1})
    assert melee.send(shared.Counter.get("absent", create=False).add, request_id="1") == Unapplied("NotFound")
    assert melee.send(counter.add, "text", request_id="2") == Unapplied("Suspended")
    with pytest.raises(melee.Suspended):
        counter.value()
    assert shared.app.operator.discard(shared.Counter, "send")["answer"] == "Discarded"
    assert counter.value() == 2


def test_timers_operations_and_consumers_run_in_the_worker_and_app_db_is_shared(shared):
    shared.Counter.get("timed").arm()
    assert wait_for(lambda: shared.app.db.query("SELECT pid FROM pids")) == [{"pid": shared.worker.process.pid}]


def test_the_read_model_shows_the_callers_own_writes(shared):
    for n in (1001, 1003, 1002):
        shared.Counter.get(f"read-{n}").add(n)
    question = {"where": {"n": {">": 1000}}, "order_by": "-n", "limit": 2}
    page = shared.Counter.list(**question)
    assert [row.projection["n"] for row in page + shared.Counter.list(**question, cursor=page.cursor)] == [
        1003,
        1002,
        1001,
    ]
    assert melee.read(shared.Counter.get("read-1001")) == {"n": 1001}
    with pytest.raises(melee.Error, match="no index on.*'colour'"):
        shared.Counter.count(where={"colour": "red"})


def test_threads_and_processes_at_once_lose_no_update(shared):
    code = "from app import *; app.connect(); [Counter.get('busy').add() for _ in range(50)]"
    options = {"cwd": shared.project.root, "env": shared.project.env}
    processes = [subprocess.Popen([sys.executable, "-c", code], **options) for _ in range(2)]
    with ThreadPoolExecutor(4) as threads:
        counts = list(threads.map(lambda _: shared.Counter.get("busy").add(), range(100)))
    assert [process.wait(30) for process in processes] == [0, 0]
    assert (len(set(counts)), shared.Counter.get("busy").value()) == (100, 200)


def test_calls_share_one_connection_and_closing_ends_it(running, monkeypatch):
    connections, connect = [], socket.socket.connect
    monkeypatch.setattr(socket.socket, "connect", lambda *args: (connections.append(args[1]), connect(*args)))
    descriptors = len(os.listdir("/dev/fd"))
    with running.app.connect():
        assert [running.Counter.get("kept").add() for _ in range(20)][-1] == 20
    assert len(connections) == 1
    assert len(os.listdir("/dev/fd")) <= descriptors


def test_forked_children_get_connections_of_their_own(running):
    script = """
        import os
        from app import *

        app.connect()
        Counter.get("parent").add(0)
        name, amount = ("parent", 1) if os.fork() else ("child", 7)
        print([Counter.get(name).add(amount) // amount for _ in range(10)] == list(range(1, 11)), end=" ")
    """
    running.project.write("forks.py", script)
    assert running.project.run(sys.executable, "forks.py").stdout == "True True "


def test_a_worker_is_found_whenever_it_runs_and_a_call_that_may_have_run_is_not_repeated(project):
    module = load(project)
    counter = module.Counter.get("c")

    def assert_unreachable(call, words):
        with pytest.raises(RemoteError, match=words) as caught:
            call()
        assert caught.value.remote_class == "WorkerError"

    with module.app.connect():
        assert_unreachable(counter.add, "melee worker")
        assert not project.data.exists()
        worker = project.start("worker")
        assert counter.add() == 1
        worker.kill()
        worker = project.start("worker")
        assert counter.add() == 2
        assert_unreachable(counter.die, "may or may not have run")
        worker.process.wait(15)
        assert_unreachable(module.Counter.count, "melee worker")
        project.start("worker")
        assert counter.value() == 2
    assert (project.root / "attempts").read_text() == "x"


def test_a_call_past_the_workers_timeout_is_rolled_back(project):
    module = load(project)
    project.start("worker", "--timeout", "1")
    with module.app.connect():
        with pytest.raises(RemoteError) as caught:
            module.Counter.get("c").hang()
        assert caught.value.remote_class == "Timeout"
        assert module.Counter.get("c").value() == 0
