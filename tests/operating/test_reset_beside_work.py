"""A reset beside steps, deliveries, consumers and other processes: nothing old comes back, nothing new is lost."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import apsw
import pytest
from contract_app import remote_error
from support import wait_for

from melee import App, Durable

at_gate, gate = threading.Event(), threading.Event()


def pause():
    at_gate.set()
    assert gate.wait(15)


class Sink(Durable):
    def take(self, n):
        if n == 1:
            pause()
        return self.storage.put("taken", [*self.storage.get("taken", []), n])


class Source(Durable):
    def tell(self, numbers):
        for n in numbers:
            self.outbox.send(Sink.get("s").take, n)

    def work(self, size):
        self.storage.put("padding", "x" * size)
        self.timer(after=3600)
        self.tell([2])
        self.publish([2])
        pause()
        self.storage.put("more", "x" * size)

    def on_timer(self):
        pass

    def publish(self, numbers):
        for n in numbers:
            self.outbox.publish("numbers", n)


@pytest.fixture
def app(project):
    project.write("db/migrations/001_seen.sql", "CREATE TABLE seen (n);")
    app = App(classes=[Sink, Source], root=project.root)

    @app.consumer("numbers")
    def keep(entry):
        if entry.value == 1:
            pause()
        app.db.run("INSERT INTO seen VALUES (?)", 100 // entry.value)

    at_gate.clear(), gate.clear()
    with app.open():
        yield app
        gate.set()


def test_a_delivery_that_is_under_way_ends_with_its_sender(app):
    Source.get("a").tell([1, 2, 3])
    assert at_gate.wait(15)
    app.operator.reset(Source)
    gate.set()
    Source.get("a").tell([4, 5, 6])
    wait_for(lambda: not app.operator.inspect(Source, "a")["work"])
    assert Sink.get("s").take(7) == [1, 4, 5, 6, 7]


def test_a_consumer_that_is_under_way_writes_no_old_entry_into_the_new_database(app):
    Source.get("a").publish([1, 2, 4])
    assert at_gate.wait(15)
    app.operator.reset()
    gate.set()
    Source.get("a").publish([5])
    wait_for(lambda: app.db.query("SELECT n FROM seen WHERE n = 20"))
    assert app.db.query("SELECT n FROM seen") == [{"n": 20}]


def test_a_consumer_that_raises_after_a_reset_is_listed_as_failing(app):
    app.operator.reset()
    Source.get("a").publish([0])
    assert "ZeroDivisionError" in wait_for(lambda: app.operator.consumers()[0]["cause"])


@pytest.mark.slow
def test_an_app_db_that_another_connection_is_writing_to_is_not_deleted_under_it(app, project):
    with contextlib.closing(apsw.Connection(str(project.data / "app.sqlite"))) as other, other:
        other.set_busy_timeout(15_000)
        other.execute("INSERT INTO seen VALUES (7)")
        with remote_error("StorageError", "locked"):
            app.operator.reset()
    assert app.db.query("SELECT n FROM seen") == [{"n": 7}]


@pytest.mark.parametrize("size", [10, 3_000_000], ids=["small", "huge"])
@pytest.mark.parametrize("cls", [Source, None], ids=["its class", "everything"])
def test_a_reset_waits_for_no_running_step_and_nothing_of_that_step_comes_back(app, project, cls, size):
    Source.get("a").tell([])
    wait_for((project.data / "objects/Source/a.sqlite").exists)
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(Source.get("a").work, size)
        assert at_gate.wait(15)
        app.operator.reset(cls)
        gate.set()
        running.result()
    assert (app.operator.objects(), list(project.data.glob("objects/*/*"))) == ([], [])
    Source.get("a").publish([5])
    stored = app.operator.inspect(Source, "a")
    assert (stored["state"]["values"], stored["timer_at"], Sink.get("s").take(7)) == ({}, None, [7])
    assert wait_for(lambda: app.db.query("SELECT n FROM seen")) == [{"n": 20}]


def test_a_running_step_of_another_class_commits_after_a_reset(app):
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(Source.get("a").work, 3_000_000)
        assert at_gate.wait(15)
        app.operator.reset(Sink)
        gate.set()
        running.result()
    wait_for(lambda: not app.operator.inspect(Source, "a")["work"])
    assert app.operator.inspect(Source, "a")["state"]["values"] == dict.fromkeys(("more", "padding"), "x" * 3_000_000)
    assert Sink.get("s").take(7) == [2, 7]
