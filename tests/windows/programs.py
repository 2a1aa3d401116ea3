"""Runs melee's commands and servers on any system. Under emulation a process takes a long time, so waits are long."""

import contextlib
import http.client
import importlib.util
import json
import os
import re
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

PATIENCE = 300  # seconds
IS_WINDOWS = sys.platform == "win32"
# As the installed command does. melee.py as a script would be compiled at each start.
MELEE = ["-P", "-c", "import sys, melee; sys.exit(melee._main())"]


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(0.1)
    return found


def _import_path():
    spec = importlib.util.find_spec("melee")
    return str(Path(spec.origin).parents[1 if spec.submodule_search_locations else 0])


class Process:
    """A Python whose output is collected, as bytes, while it runs."""

    def __init__(self, args, folder, environment):
        self.popen = subprocess.Popen(
            [sys.executable, *args],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": _import_path()} | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self.raw = b""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self.popen.stdout as pipe:
            for line in pipe:
                self.raw += line

    @property
    def output(self):
        return self.raw.decode(errors="replace").replace("\r\n", "\n")

    def wait_for_output(self, text, count=1):
        wait_for(lambda: not self._reader.is_alive() or self.output.count(text) >= count)
        assert self.output.count(text) >= count, self.output

    def wait(self):
        """Gives the exit status, once the process has ended, and so has every child that shares its output."""
        self._reader.join(PATIENCE)
        assert not self._reader.is_alive(), self.output
        self.popen.stdin.close()
        return self.popen.wait(PATIENCE)

    def kill(self):
        self.popen.kill()
        self.wait()


class Server:
    def __init__(self, process, data):
        self.process = process
        self.data = data
        process.wait_for_output("is listening on")
        self.port = int(re.search(r"listening on http://127.0.0.1:(\d+)", process.output)[1])

    @contextlib.contextmanager
    def response(self, method, path, body=None, headers=None):
        """The path is sent as it is."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as connection:
            connection.request(method, path, body, headers or {})
            with connection.getresponse() as response:
                yield response

    def request(self, *args):
        with self.response(*args) as response:
            return response.status, response.read().decode()

    def get(self, path):
        status, text = self.request("GET", path)
        assert status == 200, text
        return text

    def try_operator(self, name, **arguments):
        """An operator's call over HTTP, which saves the process that a command would take."""
        headers = {"Authorization": f"Bearer {(self.data / 'token').read_text()}"}
        status, text = self.request("POST", f"/_melee/{name}", json.dumps(arguments), headers)
        return status, json.loads(text)

    def operator(self, name, **arguments):
        status, result = self.try_operator(name, **arguments)
        assert status == 200, result
        return result

    def call(self, cls, id, method, *args):
        return self.operator("call", cls=cls, id=id, method=method, args=args)


class Home:
    """An app's folder. `close` kills the processes that were started in it."""

    def __init__(self, root):
        self.root = root
        self.data = root / ".melee"
        self._processes = []

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), "utf-8")

    def python(self, *args, **environment):
        self._processes.append(Process(args, self.root, environment))
        return self._processes[-1]

    def run(self, *words, status=0, **environment):
        """Runs a command to its end."""
        process = self.python(*MELEE, *words, **environment)
        assert process.wait() == status, process.output
        assert "Traceback" not in process.output
        return process

    def serve(self, command, port=0, timeout=PATIENCE, **environment):
        process = self.python(*MELEE, command, f"--port={port}", f"--timeout={timeout}", **environment)
        return Server(process, self.data)

    def close(self):
        for process in self._processes:
            process.kill()
            print(process.output.encode("ascii", "backslashreplace").decode())  # which pytest shows after a failure
