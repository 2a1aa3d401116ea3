"""Each fault gives a clear error, harms no other object, suspends nothing, and ends with its cause."""

import contextlib
import ctypes
import errno
import http.client
import os
import random
import re
import resource
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import wait_for

import melee
from melee import App, Durable, RemoteError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses /proc, tmpfs and capabilities")
PAGE = 4096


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


@pytest.fixture
def served(project):
    project.write("app.py", SERVED)
    return project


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


# A full disk


class SmallDisk:
    def __init__(self, path):
        self.path, self._filler = path, path / "filler"

    def fill(self, but_pages=0):
        with self._filler.open("wb") as filler:
            os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(self.path).free - but_pages * PAGE)

    def free(self):
        self._filler.unlink()


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """A real file system of 4 MB, on which sandboxes keep their data."""
    path = tmp_path / "disk"
    path.mkdir()
    mounting = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", path], capture_output=True, text=True)
    if mounting.returncode:
        pytest.skip(f"a tmpfs cannot be mounted here: {mounting.stderr.strip()}")
    monkeypatch.setattr(tempfile, "tempdir", str(path))
    yield SmallDisk(path)
    subprocess.run(["umount", "--lazy", path], check=True)


def test_a_full_disk_fails_calls_and_messages_and_holds_timers_until_there_is_room(disk):
    with app.sandbox() as box:
        counter, reader, timed = map(Counter.get, ("counter", "reader", "timed"))
        counter.add(), reader.add(), timed.arm(10)
        disk.fill()
        with storage_error("counter.sqlite", "full"):
            counter.add(100_000)
        with storage_error("counter.sqlite", "full"):
            melee.send(counter.add, 100_000, request_id="once")
        with storage_error(box.data):
            Counter.get("new").add()
        box.advance(60, raises=False)
        assert (counter.value(), reader.value()) == (1, 1)

        disk.free()
        assert [str(firing) for firing in box.advance(600)] == ["timer Counter/timed -> on_timer"]
        assert melee.send(counter.add, 100_000, request_id="once").value == 2
        assert statuses(box.operator) == dict.fromkeys(("counter", "reader", "timed"), "ok")
        assert (timed.value(), Counter.get("new").add()) == (1, 1)


@pytest.mark.parametrize("ending", ["unload", "restart", "crash"])
def test_wherever_the_disk_fills_up_each_step_happens_whole_or_not_at_all(disk, ending):
    outcomes = set()
    for pages in range(["unload", "restart", "crash"].index(ending), 150, 6):
        with app.sandbox() as box:
            Counter.get("old").add()
            box.unload()
            disk.fill(but_pages=pages)
            told = {"old": 0, "new": 0}
            for id in [*told, *told]:
                try:
                    Counter.get(id).tell("sink", 5 * told[id])
                    told[id] += 1
                except RemoteError as error:
                    assert error.remote_class == "StorageError"
                box.advance(10, raises=False)
            box.unload()
            disk.free()
            getattr(box, ending)()
            box.advance(3600)
            wanted = {"old": 1 + told["old"], "new": told["new"], "sink": sum(told.values())}
            assert {id: Counter.get(id).value() for id in wanted} == wanted, pages
            assert {row.id: row.projection["n"] for row in Counter.list() if row.status == "ok"} == wanted, pages
            assert not [id for id in wanted if box.operator.inspect(Counter, id)["work"]]
            outcomes.add(wanted["sink"])
    assert {0, 4} < outcomes


def test_a_server_on_a_full_disk_answers_500_says_why_and_recovers(served, disk):
    data = ("--data", str(disk.path / "data"))
    server = served.start("serve", *data)
    assert call(server, "add", "a") == call(server, "add", "b") == 1
    disk.fill()
    assert server.post("/add/a").status == server.post("/add/new").status == 500
    server.wait_for_output("a.sqlite: database or disk is full")
    assert call(server, "value", "b") == 1
    disk.free()
    assert (call(server, "add", "a"), call(server, "add", "new")) == (2, 1)
    disk.fill()
    server.kill()
    disk.free()
    assert served.json("call", *data, "Counter", "a", "value") == 2


def test_starting_on_a_full_disk_is_a_sentence(served, disk):
    disk.fill()
    done = served.melee("serve", "--port", "0", "--data", str(disk.path / "data"))
    assert done.returncode == 1
    assert "No space left" in done.stderr and str(disk.path) in done.stderr and "Traceback" not in done.stderr


# A failed fsync


@pytest.fixture
def failing_syncs(monkeypatch):
    """A set of file names. Each sync of such a file fails, as it does on a dying disk."""
    names, real = set(), os.fdatasync

    def sync(descriptor):
        if Path(os.readlink(f"/proc/self/fd/{descriptor}")).name in names:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        real(descriptor)

    monkeypatch.setattr(os, "fdatasync", sync)
    return names


def test_what_could_not_be_synced_is_neither_acknowledged_nor_shown(tmp_path, failing_syncs):
    with app.open(data=tmp_path):
        sick, well = Counter.get("sick"), Counter.get("well")
        sick.add(), well.add()
        failing_syncs.add("sick.sqlite-wal")
        with storage_error("sick.sqlite", "Input/output error"):
            melee.send(sick.add, request_id="once")
        with contextlib.suppress(RemoteError):  # it may answer only from what it has since put on disk
            assert sick.value() == 1 or not Path(f"{path_of(app.operator, 'sick')}-wal").stat().st_size
        assert well.add() == 2

        failing_syncs.clear()
        assert melee.send(sick.add, request_id="once").value == sick.value() == 2
        assert statuses(app.operator) == {"sick": "ok", "well": "ok"}


def test_the_read_model_does_not_show_what_could_not_be_synced(tmp_path, failing_syncs):
    with app.open(data=tmp_path):
        sick = Counter.get("sick")
        sick.add()
        failing_syncs.add("sick.sqlite-wal")
        with storage_error("Input/output error"):
            sick.add()
        with contextlib.suppress(RemoteError):  # it may answer only from what it has since put on disk
            assert melee.read(sick) == {"n": 1} or not (tmp_path / "objects/Counter/sick.sqlite-wal").stat().st_size
        failing_syncs.clear()
        assert sick.value() == melee.read(sick)["n"]


@pytest.mark.parametrize("name", ["registry.sqlite-wal", "new.sqlite.new", "new.sqlite-wal"])
def test_a_failed_sync_while_an_object_is_created_can_be_retried(tmp_path, failing_syncs, name):
    with app.open(data=tmp_path):
        old, new = Counter.get("old"), Counter.get("new")
        old.add()
        failing_syncs.add(name)
        with storage_error("Input/output error"):
            melee.send(new.add, request_id="once")
        assert old.add() == 2
        failing_syncs.clear()
        assert melee.send(new.add, request_id="once").value == new.value() == 1
        assert statuses(app.operator) == {"old": "ok", "new": "ok"}


def test_a_message_whose_receiver_could_not_be_synced_is_applied_once(tmp_path, failing_syncs, caplog):
    with app.open(data=tmp_path):
        source, sink = Counter.get("source"), Counter.get("sink")
        sink.value()
        failing_syncs.add("sink.sqlite-wal")
        source.tell("sink")
        wait_for(lambda: "sink.sqlite could not be synced" in caplog.text)
        assert "Message" in [job["type"] for job in app.operator.inspect(Counter, "source")["work"]]
        failing_syncs.clear()
    with app.open(data=tmp_path):
        wait_for(lambda: not app.operator.inspect(Counter, "source")["work"])
        assert sink.value() == 1
        assert statuses(app.operator) == {"source": "ok", "sink": "ok"}


# A read-only folder


def obeying_permissions():
    """For a child process: gives up root's right to write whatever a file's mode says."""
    if os.geteuid() == 0:
        capbset_drop, dac_override = 24, 1
        assert ctypes.CDLL(None).prctl(capbset_drop, dac_override) == 0


@contextlib.contextmanager
def read_only(*paths):
    modes = {path: path.stat().st_mode for path in paths}
    for path, mode in modes.items():
        path.chmod(mode & ~0o222)
    try:
        yield
    finally:
        for path, mode in modes.items():
            path.chmod(mode)


def test_a_read_only_folder_or_file_fails_only_what_needs_it_and_only_while_it_is_so(served):
    for id in ("closed", "locked"):
        assert served.json("call", "Counter", id, "add") == 1
    server, folder = served.start("serve", preexec_fn=obeying_permissions), served.data / "objects/Counter"
    assert call(server, "add", "open") == 1
    with read_only(folder):
        assert server.post("/add/new").status == server.post("/add/closed").status == 500
        server.wait_for_output("new.sqlite: Permission denied")
        assert call(server, "add", "open") == 2
    assert (call(server, "add", "new"), call(server, "add", "closed")) == (1, 2)
    with read_only(folder / "locked.sqlite"):
        assert server.post("/add/locked").status == 500
        server.wait_for_output("locked.sqlite: ")
    assert call(server, "add", "locked") == 2
    assert {row["status"] for row in served.json("objects")} == {"ok"}


def test_starting_on_read_only_data_is_a_sentence(served):
    assert served.json("call", "Counter", "a", "add") == 1
    with read_only(served.data, *served.data.rglob("*")):
        done = served.melee("serve", "--port", "0", preexec_fn=obeying_permissions)
    assert done.returncode == 1
    assert "Permission denied" in done.stderr and str(served.data) in done.stderr and "Traceback" not in done.stderr


# Damaged files

DAMAGES = {
    "noise": lambda data: random.Random(0).randbytes(len(data)),
    "emptied": lambda data: b"",
    "cut short": lambda data: data[: PAGE + 100],
    "zeroed after its first page": lambda data: data[:PAGE].ljust(len(data), b"\0"),
    "a garbled schema": lambda data: data.replace(b"CREATE TABLE", b"CREATE TAB!E"),
    "renamed tables": lambda data: data.replace(b"_melee_", b"_other_").replace(b"objects", b"objecta"),
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_corrupt_file_fails_its_object_alone_and_its_work_waits_for_the_restored_file(damage):
    with app.sandbox() as box:
        hurt, well = Counter.get("hurt"), Counter.get("well")
        hurt.arm(10), well.arm(10)
        box.unload()
        backup = (path := path_of(box.operator, "hurt")).read_bytes()
        path.write_bytes(damage(backup))
        well.tell("hurt")
        for _ in range(2):
            with storage_error(path):
                hurt.value()
            with storage_error(path):
                melee.send(hurt.add, request_id="once")
            box.advance(60, raises=False)
            box.crash()
        assert well.value() == 2
        assert [failure["id"] for failure in box.operator.check()["active"]["failed"]] == ["hurt"]
        assert path.read_bytes() == damage(backup)

        path.write_bytes(backup)
        assert [str(firing) for firing in box.advance(600)] == ["timer Counter/hurt -> on_timer"]
        assert hurt.value() == 2
        assert statuses(box.operator) == {"hurt": "ok", "well": "ok"}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_an_object_whose_file_is_corrupt_can_be_destroyed_and_made_anew(damage):
    with app.sandbox() as box:
        Counter.get("hurt").add()
        box.unload()
        path = path_of(box.operator, "hurt")
        path.write_bytes(damage(path.read_bytes()))
        box.operator.destroy(Counter, "hurt")
        assert Counter.count() == 0
        assert Counter.get("hurt").add() == 1


@pytest.fixture
def stopped(tmp_path):
    """The data of an app that stopped an hour ago, with a timer and a message that have since come due."""
    with app.sandbox(start=time.time() - 3600) as box:
        Counter.get("Timed one").arm(10)
        Counter.get("source").tell("sink", 10)
        box.restart()
        box.unload()
        return shutil.copytree(box.data, tmp_path / "data", ignore=shutil.ignore_patterns("*-shm"))


def assert_all_is_found(data):
    with app.open(data=data):
        wait_for(lambda: Counter.count(where={"n": 1}) == 3)
        assert statuses(app.operator) == dict.fromkeys(("Timed one", "source", "sink"), "ok")


@pytest.mark.parametrize("damage", [None, *DAMAGES.values()], ids=["deleted", *DAMAGES])
def test_a_lost_registry_is_rebuilt_with_its_timers_messages_and_projections(stopped, damage):
    registry = stopped / "registry.sqlite"
    Path(f"{registry}-wal").unlink(missing_ok=True)
    registry.write_bytes(damage(registry.read_bytes())) if damage else registry.unlink()
    assert_all_is_found(stopped)


def test_the_registry_is_rebuilt_whichever_of_its_pages_is_lost(stopped, tmp_path):
    whole = (stopped / "registry.sqlite").read_bytes()
    for start in range(0, len(whole), PAGE):
        data = shutil.copytree(stopped, tmp_path / str(start))
        (data / "registry.sqlite-wal").unlink(missing_ok=True)
        (data / "registry.sqlite").write_bytes(whole[:start] + bytes(PAGE) + whole[start + PAGE :])
        assert_all_is_found(data)


def test_a_corrupt_file_does_not_stop_the_rebuilding_of_the_registry(stopped, caplog):
    for path in stopped.glob("registry.sqlite*"):
        path.unlink()
    (junk := stopped / "objects/Counter/junk.sqlite").write_bytes(b"junk" * PAGE)
    assert_all_is_found(stopped)
    assert str(junk) in caplog.text and junk.exists()


def test_a_registry_deleted_under_a_running_app_loses_no_timer():
    with app.sandbox() as box:
        Counter.get("before").arm(10)
        for path in box.data.glob("registry.sqlite*"):
            path.unlink()
        Counter.get("after").arm(20)
        box.crash()
        assert [firing.name for firing in box.advance(20)] == ["Counter/before", "Counter/after"]


# Few descriptors


def test_with_128_descriptors_it_serves_more_objects_than_that_and_outlasts_a_leak(served):
    server, ids = served.start("serve", preexec_fn=limited(128)), range(130)
    with ThreadPoolExecutor(16) as pool:
        for count in (1, 2):
            assert set(pool.map(lambda id: call(server, "add", id), ids)) == {count}

    with connect(server) as client:

        def post(path):
            client.sendall(posting(path))
            return answer(client)

        assert post("/hoard")[0] == 204
        assert post("/add/0") == (200, b"[3]")  # by unloading the others
        assert post("/hoard")[0] == post("/hoard")[0] == 204
        with connect(server, posting("/add/1")) as latecomer:
            assert post("/release")[0] == 204
            status, body = answer(latecomer)
    assert (status, body) == (200, b"[3]") or status == 500
    assert (call(server, "value", "1"), call(server, "add", "2")) == (2 + (status == 200), 3)
    assert {row["status"] for row in served.json("objects")} == {"ok"}


# Stuck callers


@contextlib.contextmanager
def stuck_callers(server, count):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(connect(server, posting("/stick/stuck"))) for _ in range(count)]


def test_200_callers_stuck_on_one_object_delay_no_other_call_timer_or_command(served):
    server = served.start("serve")
    with stuck_callers(server, 200) as clients:
        wait_for(lambda: server.get("/arrived").json() == [200])
        call(server, "arm", "other")
        server.wait_for_output("timer Counter/other -> on_timer")
        assert call(server, "add", "other") == 2
        assert served.json("inspect", "Counter", "stuck")["suspension"] is None
        server.post("/release")
        assert {answer(client) for client in clients} == {(200, b"[%d]" % n) for n in range(1, 201)}


def test_200_stuck_callers_past_the_timeout_get_504_and_none_of_their_calls_happens(served):
    server = served.start("serve", "--timeout", "1.5")
    with stuck_callers(server, 200) as clients:
        assert {answer(client)[0] for client in clients} == {504}
    server.post("/release")
    assert call(server, "add", "stuck") == 1


# Clients that stall or vanish

HALF_REQUESTS = [
    b"POST /add/a HT",
    posting("/add/a")[:-2],
    posting("/add/a", "Content-Length: 10\r\n") + b"half",
    posting("/add/a", "Transfer-Encoding: chunked\r\n") + b"4\r\nhalf\r\n",
]


def reset(client):
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    client.close()


def test_clients_that_vanish_leave_nothing_half_done_or_open(served):
    server = served.start("serve")
    for leave in (reset, socket.socket.close):
        for request in HALF_REQUESTS:
            leave(connect(server, request))
        reader = connect(server, posting("/large/b"))
        assert reader.recv(100)
        leave(reader)
    with stuck_callers(server, 2) as (first, second):
        wait_for(lambda: server.get("/arrived").json() == [4])
        reset(first), second.close()
    server.post("/release")
    wait_for(lambda: connections(server) == 0)
    assert (call(server, "value", "a"), call(server, "value", "stuck")) == (0, 2)
    assert server.stop() == 0
    assert "Traceback" not in server.output


def test_clients_that_stall_are_dropped_and_delay_nobody(served):
    server = served.start("serve", "--timeout", "1.5")
    with contextlib.ExitStack() as stack:
        requests = [b"", posting("/large/b"), posting("/add/a")[:-2] + b"X-Slow: ", *HALF_REQUESTS]
        silent, _deaf, dripping, *halves = (stack.enter_context(connect(server, request)) for request in requests)
        assert call(server, "add", "other") == 1

        def drip():
            with contextlib.suppress(OSError):
                dripping.send(b"x")
            return connections(server) == 0

        wait_for(drip)
        assert [answer(client)[0] for client in halves] == [408] * len(halves)
        assert silent.recv(100) == b""
    assert call(server, "value", "a") == 0
    assert "Traceback" not in server.output


# Forks


def test_a_child_forked_in_a_step_keeps_neither_the_data_nor_the_port_from_the_next_server(served):
    server = served.start("serve")
    child = call(server, "fork", "a")
    try:
        assert call(server, "add", "a") == 2
        server.process.kill()
        server.process.wait()
        successor = served.start("serve", "--port", str(server.port))
        assert call(successor, "add", "a") == 3
    finally:
        os.kill(child, signal.SIGKILL)
    successor.kill()
    assert served.json("call", "Counter", "a", "value") == 3


def test_a_child_forked_in_a_step_is_refused_that_steps_storage(served):
    server = served.start("serve")
    assert call(server, "share", "a") == 1
    server.wait_for_output("is a fork")
    assert call(server, "add", "a") == 2


def test_a_child_that_leaves_its_step_ends_without_answering_the_parents_client(served):
    server = served.start("serve")
    assert call(server, "split", "a") == 1
    assert call(server, "add", "a") == 2
