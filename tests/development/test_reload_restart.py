"""Code that can be imported only once in a process: `melee dev` restarts itself to serve a new version of it."""

import contextlib
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import pytest
from support import wait_for

from development.test_reload import save, version, wait_for_fault

pytestmark = pytest.mark.slow

# An installed package with a global registry, as prometheus_client has.
METRICS = """
    import os

    PROCESS = os.urandom(8).hex()  # which is new after a restart, as the pid is not
    names = set()

    def counter(name):
        if name in names:
            raise ValueError(f"Duplicated timeseries: {name}")
        names.add(name)
"""
APP = """\
import os, time
from pathlib import Path

import melee
import metrics

app = melee.App()
VERSION = {version}
{once}

def wait_at(gate):
    with open(f"{{gate}}.reached", "a") as file:
        file.write("x")
    while not os.path.exists(f"{{gate}}.open"):
        time.sleep(0.005)
    return VERSION

@melee.operation(at_most_once=True)
def mail():
    return wait_at("operation")

class Job(melee.Durable):
    def add(self):
        return self.storage.put("count", self.storage.get("count", 0) + 1)

    def slow(self):
        return self.storage.put("slow", wait_at("request"))

    def start(self):
        self.outbox.start("mail", mail, then=self._mailed)

    def _mailed(self, result):
        self.storage.put("mailed", "unknown" if result is melee.UNKNOWN else result)

    def mailed(self):
        return self.storage.get("mailed")

app.get("/")(lambda request: dict(version=VERSION, pid=os.getpid(), process=metrics.PROCESS))
app.post("/:method")(lambda request: [getattr(Job.get(request.query["id"]), request.params["method"])()])
"""
REGISTERS = 'metrics.counter("hits")'
BINDS = """
import http.server, threading
exporter = http.server.HTTPServer(("127.0.0.1", {port}), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=exporter.serve_forever, daemon=True).start()
"""


@pytest.fixture
def start(project, tmp_path_factory):
    installed = tmp_path_factory.mktemp("installed")
    project.write(installed / "metrics.py", METRICS)
    project.env["PYTHONPATH"] += os.pathsep + str(installed)

    def start(once, *args):
        edit(project, 1, once)
        return project.start("dev", *args)

    return start


def edit(project, version, once):
    save(project, "app.py", APP.format(version=version, once=once))


def call(server, method, id="a"):
    reply = server.post(f"/{method}?id={id}")
    assert reply.status == 200, server.output
    return reply.json()[0]


@contextlib.contextmanager
def steady_calls(server):
    """Calls an object for the length of the block. Each call must be answered, and counted once."""
    done = threading.Event()

    def keep_calling():
        counts = [call(server, "add", "steady")]
        while not done.wait(0.01):
            counts.append(call(server, "add", "steady"))
        assert counts == list(range(1, len(counts) + 1))

    with ThreadPoolExecutor(1) as thread:
        calls = thread.submit(keep_calling)
        try:
            yield
        finally:
            done.set()
            calls.result()


def test_each_save_is_served_on_the_same_port_and_pid_and_no_request_fails_meanwhile(project, start):
    server = start(REGISTERS)
    with steady_calls(server):
        for number in (2, 3):
            edit(project, number, REGISTERS)
            wait_for(lambda number=number: version(server) == number)
    server.wait_for_output("restart", count=2)
    assert server.get("/").json()["pid"] == server.process.pid
    assert server.stop() == 0


def test_a_running_request_and_a_running_operation_end_before_the_restart(project, start):
    server = start(REGISTERS)
    call(server, "start")
    with ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as stack:
        stack.callback((project.root / "request.open").touch)
        slow = thread.submit(call, server, "slow", "b")
        wait_for(lambda: all((project.root / f"{gate}.reached").exists() for gate in ("request", "operation")))
        edit(project, 2, REGISTERS)
        server.wait_for_output("restart")
    assert slow.result() == 1
    (project.root / "operation.open").touch()
    wait_for(lambda: version(server) == 2)
    assert wait_for(lambda: call(server, "mailed")) == 1
    assert (project.root / "operation.reached").read_text() == "x"


def test_a_server_that_waits_to_restart_can_be_stopped(project, start):
    server = start(REGISTERS)
    call(server, "start")
    wait_for((project.root / "operation.reached").exists)
    edit(project, 2, REGISTERS)
    server.wait_for_output("restart")
    assert server.stop() == 0


def test_an_import_that_binds_a_port_is_served_after_a_save(project, start):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    server = start(BINDS.format(port=port))
    with steady_calls(server):
        edit(project, 2, BINDS.format(port=port))
        wait_for(lambda: version(server) == 2)
    server.wait_for_output("restart")
    with urlopen(f"http://127.0.0.1:{port}/", timeout=15) as page:
        assert page.status == 200


def test_a_port_that_another_program_holds_is_a_fault_and_no_endless_restart(project, start):
    server = start("")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        edit(project, 2, BINDS.format(port=taken.getsockname()[1]))
        wait_for_fault(server, "Address already in use")
        edit(project, 3, "")
        wait_for(lambda: version(server) == 3)
    assert server.output.count("listening on") <= 2


def test_the_options_of_the_command_and_the_operators_commands_outlast_a_restart(project, start):
    server = start(REGISTERS, "--data", "elsewhere")
    assert call(server, "add") == 1
    edit(project, 2, REGISTERS)
    wait_for(lambda: version(server) == 2)
    assert project.json("call", "--data", "elsewhere", "Job", "a", "add") == 2
    assert call(server, "add") == 3


def test_an_ordinary_error_in_an_import_restarts_nothing(project, start):
    server = start("")
    process = server.get("/").json()["process"]
    edit(project, 2, "raise ValueError('a slip')")
    wait_for_fault(server, "a slip")
    edit(project, 3, "")
    wait_for(lambda: version(server) == 3)
    assert server.get("/").json()["process"] == process
    assert "restart" not in server.output


def test_an_error_behind_the_registrys_is_the_one_that_is_shown_and_its_fix_is_served(project, start):
    server = start(REGISTERS)
    edit(project, 2, f"{REGISTERS}\nraise ValueError('a slip')")
    wait_for_fault(server, "ValueError: a slip")
    edit(project, 3, REGISTERS)
    wait_for(lambda: version(server) == 3)
