"""A call costs what it asks for, however much else is loaded, stored or waiting."""

import inspect
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import apsw
import pytest
from contract_app import tally_project
from support import LONG, wait_for
from test_limits import memory

import melee
from melee import App, Durable

MB = 10**6
opened = threading.Event()


@melee.operation
def nothing():
    pass


class Node(Durable):
    def add(self, padding=""):
        return self.storage.put("n", self.value() + 1)

    def value(self):
        return self.storage.get("n", 0)

    def tell(self, method, count, size=0, after=None):
        for _ in range(count):
            self.outbox.send(getattr(Node.get("sink"), method), "x" * size, after=after)

    def add_slowly(self, padding):
        assert opened.wait(60)
        time.sleep(0.01)
        self.add()

    def fail(self, padding):
        raise ValueError("a defect")

    def begin(self):
        self.outbox.start("key", nothing)

    @melee.projection
    def summary(self):
        return {"n": self.value()}


APP, sink = App(classes=[Node]), Node.get("sink")


@pytest.mark.slow
def test_a_backlog_from_many_senders_takes_no_thread_for_each_and_calls_take_turns_with_it(tmp_path):
    senders = 2000 if LONG else 300
    opened.clear()
    with APP.open(data=tmp_path):
        sink.value()
        threads = threading.active_count()
        for id in range(senders):
            Node.get(str(id)).tell("add_slowly", 1)
        assert threading.active_count() < threads + 20
        opened.set()
        wait_for(sink.value)
        counts = [sink.value() for _ in range(10)]
        wait_for(lambda: sink.value() > counts[-1])
        assert sink.value() < senders


def test_calls_take_turns_with_a_backlog_from_one_sender_that_a_start_finds(tmp_path):
    opened.set()
    with APP.sandbox() as box:
        Node.get("a").tell("add_slowly", 200)
        box.operator.backup(tmp_path / "data")
    with App(classes=[Node], grace=0).open(data=tmp_path / "data"):
        wait_for(sink.value)
        counts = [sink.value() for _ in range(10)]
        assert counts[0] < counts[-1] < 200


def test_a_slow_listing_holds_up_no_write(tmp_path):
    lister, under_way, may_end = threading.local(), threading.Event(), threading.Event()

    def stall():
        """Stops the lister in the middle of its query, which alone takes SQLite that many instructions."""
        lister.left = getattr(lister, "left", 0) - 1
        if lister.left == 0:
            under_way.set()
            may_end.wait(30)
        return False

    def list_slowly():
        lister.left = 500
        return len(Node.list())

    apsw.connection_hooks.append(lambda connection: connection.set_progress_handler(stall, 1))
    try:
        with APP.open(data=tmp_path), ThreadPoolExecutor(2) as threads:
            for id in range(50):
                Node.get(str(id)).add()
            Node.list()  # which builds its index
            listing = threads.submit(list_slowly)
            try:
                assert under_way.wait(15)
                assert threads.submit(sink.add).result(15) == 1
            finally:
                may_end.set()
            assert listing.result() == 50
    finally:
        apsw.connection_hooks.pop()


@pytest.fixture
def cost():
    """Gives the work of a function: how many calls Python makes for it, and instructions SQLite runs."""
    work = [0]

    def count(*_):
        work[0] += 1
        return False  # which lets SQLite go on

    def cost(function):
        function()  # which fills the caches
        before = work[0]
        sys.setprofile(count)
        try:
            function()
        finally:
            sys.setprofile(None)
        return work[0] - before

    apsw.connection_hooks.append(lambda connection: connection.set_progress_handler(count, 1))
    yield cost
    apsw.connection_hooks.pop()


def test_a_read_costs_no_more_with_many_objects_loaded(cost):
    with APP.sandbox():
        sink.add()
        alone = cost(lambda: melee.read(sink))
        for id in range(4000 if LONG else 200):
            Node.get(str(id)).add()
        assert cost(lambda: melee.read(sink)) < 1.2 * alone


def test_a_write_costs_no_more_beside_an_operation_and_many_delayed_messages(cost):
    with APP.sandbox():
        node = Node.get("a")
        node.begin(), node.tell("add", 1, 0, 3600)
        writes = [node.add, lambda: node.tell("add", 1, 0, 3600)]
        before = list(map(cost, writes))
        node.tell("add", 100_000 if LONG else 1000, 0, 3600)
        assert all(cost(write) < 1.2 * alone for write, alone in zip(writes, before, strict=True))


def test_a_message_to_a_suspended_object_costs_no_more_behind_a_long_mailbox(cost):
    with APP.sandbox() as box:
        node = Node.get("a")
        node.tell("fail", 1), box.settle(raises=False)
        assert [each["id"] for each in box.operator.suspended()] == ["sink"]

        def send():
            node.tell("add", 1), box.advance(1)

        node.tell("add", 1000), box.settle()  # more than a batch, which it may look at
        before = cost(send)
        node.tell("add", 100_000 if LONG else 3000), box.settle()
        assert cost(send) < 1.2 * before


@pytest.mark.skipif(sys.platform != "linux", reason="it reads memory from /proc")
def test_large_messages_are_not_held_in_memory_all_at_once(project):
    tally_project(project.root, "import melee\n" + inspect.getsource(Node))
    server, count = project.start("worker"), 250 if LONG else 60
    with APP.connect(data=project.data):
        sink.value()
        before = memory(server, "VmHWM")
        Node.get("a").tell("add", count, MB)
        wait_for(lambda: sink.value() == count, timeout=60)
    assert memory(server, "VmHWM") - before < 40 * MB
