"""What the tests share: an app's folder, the real command, and a real server."""

import contextlib
import http.client
import json
import locale
import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import textwrap
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode

import apsw
from form import PYTHONPATH
from internals import internals

import melee

REPO = Path(__file__).resolve().parent.parent
# Imported rather than run as a script, so that each process starts from cached bytecode.
MELEE = [sys.executable, "-c", "import sys, melee; sys.exit(melee._main())"]
LONG = os.environ.get("MELEE_LONG") == "1"
POSIX = os.name == "posix"
# The exit codes of a process that has called `os.kill(os.getpid(), 9)`, and of one that has had SIGSEGV.
KILLED, SEGFAULT = (-9, -signal.SIGSEGV) if POSIX else (9, 3)
EMULATED = os.environ.get("MELEE_EMULATED") == "1"  # as under Wine and qemu, where melee takes many seconds to start


def _skip_if_emulated():
    if EMULATED:
        import pytest  # only here, since the processes that tests start import this module too

        pytest.skip("it starts a process, and MELEE_EMULATED=1 leaves it out")


def with_prelude(code):
    """The command, after some code that has `sys`, `melee` and `internals`."""
    return [*MELEE[:2], MELEE[2].replace("; ", f"; from internals import internals; {code}; ")]


def wait_for(condition, timeout=15):
    """Gives the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def up_to(last, values):
    """The values that come before `last`, which must come too."""
    seen = []
    for value in values:
        if value == last:
            return seen
        seen.append(value)
    raise AssertionError(f"{last!r} never came, only {seen!r}")


def is_listening(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


def stored_values(path):
    """What `storage.put` has left in an object's file, as another program reads it."""
    if not path.exists():
        return {}
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
        if not db.execute("SELECT 1 FROM sqlite_schema").fetchall():  # it is just being made
            return {}
        return {key: json.loads(value) for key, value in db.execute("SELECT key, value FROM _melee_values")}


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    def json(self):
        return json.loads(self.body)


class Server:
    """A running `melee dev`, `serve` or `worker`. `output` is what it has printed so far."""

    def __init__(self, command, **options):
        _skip_if_emulated()
        if not POSIX:  # so that Ctrl-Break can be sent to it alone
            options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
        self.lines = []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self.process.stdout as stream:
            for line in stream:
                self.lines.append(line.decode(locale.getpreferredencoding(False)).replace(os.linesep, "\n"))

    @property
    def output(self):
        return "".join(self.lines)

    def wait_for_output(self, text, count=1):
        try:
            wait_for(lambda: self.output.count(text) >= count or not self._reader.is_alive())
        finally:
            assert self.output.count(text) >= count, f"{text!r} was not printed:\n{self.output}"

    def wait_until_listening(self):
        self.wait_for_output("listening on")
        self.url, port = re.search(r"listening on (http://\S+:(\d+))", self.output).groups()
        self.port = int(port)

    def request(self, method, path, *, headers=None, data=None, json_body=None):
        headers = dict(headers or {})
        if json_body is not None:
            data, headers = json.dumps(json_body), {"Content-Type": "application/json"} | headers
        elif isinstance(data, dict):
            data, headers = urlencode(data), {"Content-Type": "application/x-www-form-urlencoded"} | headers
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            connection.request(method, path, data, headers)
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())
        finally:
            connection.close()

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, **options):
        return self.request("POST", path, **options)

    def stop(self, how=signal.SIGTERM):
        """Sends a signal, and gives the exit code."""
        if how == signal.SIGTERM and not POSIX:  # there it would be a kill
            how = signal.CTRL_BREAK_EVENT
        if self.process.poll() is None:
            self.process.send_signal(how)
        return self._exit_code()

    def kill(self):
        self.process.kill()
        self._exit_code()

    def _exit_code(self):
        code = self.process.wait(15)
        self._reader.join(5)
        return code


class Project:
    """An app's folder."""

    def __init__(self, root):
        self.root, self.data = Path(root), Path(root) / ".melee"
        self.env = {name: value for name, value in os.environ.items() if name != "MELEE_DATA"}
        self.env["PYTHONPATH"] = PYTHONPATH
        self.servers = []

    def write(self, name, content):
        """Saves a file. Text is dedented, and bytes are written as they are."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode())
        return path

    def run(self, *command, **options):
        _skip_if_emulated()
        options = {"cwd": self.root, "env": self.env, "stdin": subprocess.DEVNULL, "timeout": 60} | options
        return subprocess.run(command, capture_output=True, text=True, **options)

    def melee(self, *args, **options):
        """Runs a command, and gives the finished process."""
        return self.run(*MELEE, *args, **options)

    def json(self, *args):
        """What a command prints with --json."""
        done = self.melee(args[0], "--json", *args[1:])
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    def start(self, command="dev", *args, program=MELEE, **options):
        """Starts a server on a free port. Options go to Popen."""
        options = {"cwd": self.root, "env": self.env, "stdin": subprocess.DEVNULL} | options
        server = Server([*program, command, "--port", "0", *args], **options)
        self.servers.append(server)
        server.wait_until_listening()
        return server

    def ask(self, server, name, **arguments):
        """Gives the reply to an operator's call over HTTP, which is quicker than a command."""
        headers = {"Authorization": f"Bearer {(self.data / 'token').read_text()}"}
        return server.post(f"/_melee/{name}", headers=headers, json_body=arguments)

    def host_port(self):
        """The port of the process that hosts the data."""
        return json.loads((self.data / "lock").read_text())["port"]

    def close(self):
        for server in self.servers:
            server.kill()


def crash_at_every_commit(app, scenario, verify):
    """Runs `scenario(box)`. Then, for each commit in it, gives `verify` the app restarted after dying just there."""
    moments, recording = [], []

    def record():
        for folder in recording:
            paths = [path for path in folder.rglob("*") if path.is_file() and not path.name.endswith("-shm")]
            moments.append((melee.now(), {path.relative_to(folder): path.read_bytes() for path in paths}))
        return False  # as a commit hook, this lets the commit go ahead

    apsw.connection_hooks.append(lambda connection: connection.set_commit_hook(record))
    try:
        with app.sandbox() as box:
            recording.append(box.data)
            scenario(box)
            record()
            recording.clear()
    finally:
        apsw.connection_hooks.pop()
    assert len(moments) > 1, "the scenario committed nothing"
    for moment, files in moments:
        with app.sandbox(start=moment) as box:
            _crash_leaving(box, files)
            verify(box)


def _crash_leaving(box, files):
    """The files change between the death and the next start, since Windows deletes none that is open."""
    folder, start_worker = box.data, internals.start_worker

    def start_on_files(*args, **options):
        shutil.rmtree(folder)
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return start_worker(*args, **options)

    internals.start_worker = start_on_files
    try:
        box.crash()
    finally:
        internals.start_worker = start_worker
