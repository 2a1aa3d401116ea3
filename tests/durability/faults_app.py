"""What the tests of faults share: one app to open and one to serve, and raw clients."""

import contextlib
import http.client
import os
import random
import re
import resource
import socket
from pathlib import Path

import pytest

import melee
from melee import App, Durable, RemoteError

PAGE = 4096
DAMAGES = {
    "noise": lambda data: random.Random(0).randbytes(len(data)),
    "emptied": lambda data: b"",
    "cut short": lambda data: data[: PAGE + 100],
    "zeroed after its first page": lambda data: data[:PAGE].ljust(len(data), b"\0"),
    "a garbled schema": lambda data: data.replace(b"CREATE TABLE", b"CREATE TAB!E"),
    "renamed tables": lambda data: data.replace(b"_melee_", b"_other_").replace(b"objects", b"objecta"),
}


class Counter(Durable):
    def value(self):
        return self.storage.get("n", 0)

    def add(self, padding=0):
        self.storage.put("padding", "x" * padding)
        return self.storage.put("n", self.value() + 1)

    def arm(self, after):
        self.timer(after=after)

    def on_timer(self):
        self.add()

    def tell(self, id, after=None):
        self.outbox.send(Counter.get(id).add, after=after)
        self.outbox.publish("told", id)
        return self.add()

    @melee.projection(index=("n",))
    def summary(self):
        return {"n": self.value()}


app = App(classes=[Counter])

SERVED = """
import multiprocessing, os, signal, threading, time
import melee

app = melee.App()
gate, hoard, arrived = threading.Event(), [], []

class Counter(melee.Durable):
    def value(self):
        return self.storage.get("n", 0)

    def add(self):
        return self.storage.put("n", self.value() + 1)

    def stick(self):
        gate.wait()
        return self.add()

    def arm(self):
        self.timer(after=0.01)

    def on_timer(self):
        self.add()

    def large(self):
        return "x" * 2**24

    def fork(self):
        self.add()
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        child.start()
        return child.pid

    def share(self):
        self.add()
        child = multiprocessing.get_context("fork").Process(target=self.add)
        child.start()
        child.join()
        return child.exitcode

    def split(self):
        self.add()
        if (child := os.fork()) == 0:
            signal.alarm(40)  # in case it never ends
            raise SystemExit  # which unwinds through the request's handler
        os.waitpid(child, 0)
        return self.value()

@app.post("/:method/:id")
def call(request):
    arrived.append(request.path)
    return [getattr(Counter.get(request.params["id"]), request.params["method"])()]

@app.get("/arrived")
def count_arrived(request):
    return [len(arrived)]

@app.post("/release")
def release(request):
    gate.set()
    while hoard:
        os.close(hoard.pop())

@app.post("/hoard")
def hoard_descriptors(request):
    try:
        while True:
            hoard.append(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return None
"""


def call(server, method, id):
    reply = server.post(f"/{method}/{id}")
    assert reply.status == 200, server.output
    return reply.json()[0]


def connect(server, data=b""):
    client = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    client.sendall(data)
    return client


def posting(path, headers=""):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n".encode()


def answer(client):
    """The status and body of the next response."""
    with http.client.HTTPResponse(client) as response:
        response.begin()
        return response.status, response.read()


def limited(descriptors):
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))


def connections(server):
    """How many clients' sockets the server holds: all but its listener and Trio's own, which are Unix sockets."""
    inodes, process = set(), Path(f"/proc/{server.process.pid}")
    for link in (process / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            inodes.update(re.findall(r"^socket:\[(\d+)", os.readlink(link)))
    return len(inodes - set((process / "net/unix").read_text().split())) - 1


def statuses(operator):
    return {row["id"]: row["status"] for row in operator.objects()}


def path_of(operator, id):
    return Path(operator.objects(Counter, id)[0]["path"])


@contextlib.contextmanager
def storage_error(*mentions):
    with pytest.raises(RemoteError) as raised:
        yield
    assert raised.value.remote_class == "StorageError"
    for mention in mentions:
        assert str(mention) in raised.value.message


@contextlib.contextmanager
def stuck_callers(server, count):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(connect(server, posting("/stick/stuck"))) for _ in range(count)]


def contents(folder):
    """Every file in a data folder, but for the lock and SQLite's shared memory, which hold no data."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path: path.read_bytes() for path in files if path.name != "lock" and not path.name.endswith("-shm")}
