"""A class is renamed under `melee dev` while its objects are busy."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
from contract_app import Tally, wait_at
from support import stored_values, wait_for

from development.test_reload import save

SOURCE = f"""\
import os, time
from pathlib import Path
from melee import App, Durable

app = App(renames=RENAMES)

{inspect.getsource(wait_at)}

class NAME(Durable):
    def add(self):
        return self.storage.put("n", self.storage.get("n", 0) + 1)

    def hang(self):
        wait_at("step")

    def work(self, size):
        self.add()
        self.storage.put("padding", "x" * size)
        self.outbox.send(self.add)
        wait_at("step")
        return self.add()

    def tell(self):
        for n in range(200):
            self.outbox.send(Sink.get("s").take, n)

class Sink(Durable):
    def take(self, n):
        if n == 199:
            wait_at("delivery")
        self.storage.put("taken", [*self.storage.get("taken", []), n])

app.post("/work/:id")(lambda request: [NAME.get(request.params["id"]).work(request.json())])
app.get("/name")(lambda request: "NAME")
app.get("/inspect/:cls/:id")(lambda request: app.operator.inspect(request.params["cls"], request.params["id"]))
app.post("/:method/:id")(lambda request: [getattr(NAME.get(request.params["id"]), request.params["method"])()])
"""
BEFORE = SOURCE.replace("RENAMES", "{}").replace("NAME", "Old")
AFTER = SOURCE.replace("RENAMES", "{'Old': 'New'}").replace("NAME", "New")


@pytest.fixture
def server(project):
    project.write("app.py", BEFORE)
    return project.start("dev")


def test_a_rename_waits_for_no_running_step(project, server):
    assert server.post("/add/first").json() == server.post("/add/second").json() == [1]
    with ThreadPoolExecutor(1) as thread:
        thread.submit(server.post, "/hang/first")
        wait_for((project.root / "step.reached").exists)
        save(project, "app.py", AFTER)
        try:
            wait_for(lambda: server.get("/name").text == "New")
            assert server.post("/add/second").json() == [2]
        finally:
            project.write("step.open", "")
    server.wait_for_output("reloaded")
    assert (server.post("/add/first").json(), server.post("/add/second").json()) == ([2], [3])
    assert "orphaned" not in server.output


def test_messages_that_are_being_delivered_as_their_sender_is_renamed_are_applied_once(project, server):
    server.post("/tell/a")
    wait_for((project.root / "delivery.reached").exists)
    save(project, "app.py", AFTER)
    server.wait_for_output("reloaded")
    project.write("delivery.open", "")
    wait_for(lambda: not server.get("/inspect/New/a").json()["work"])
    assert server.get("/inspect/Sink/s").json()["state"]["values"]["taken"] == list(range(200))


def test_a_rename_whose_files_cannot_be_moved_yet_loses_no_data_and_holds_up_no_timer(project):
    project.write("app.py", BEFORE + inspect.getsource(Tally))
    project.json("call", "Tally", "t", "arm", "0")
    project.write("app.py", BEFORE)
    server = project.start("dev")
    server.post("/add/a")
    wait_for((project.data / "objects/Old/a.sqlite").exists)
    obstacle = project.write(".melee/objects/New", "a file, where the renamed class needs a folder")
    both = AFTER + "from melee import now\n" + inspect.getsource(Tally)
    save(project, "app.py", both)
    server.wait_for_output("objects/New")
    server.wait_for_output("timer Tally/t -> on_timer")
    assert server.post("/add/a").json() == [2]
    obstacle.unlink()
    wait_for(lambda: stored_values(project.data / "objects/New/a.sqlite") == {"n": 2})
    assert not (project.data / "objects/Old/a.sqlite").exists()


def test_a_message_does_not_overtake_those_sent_before_its_receiver_was_renamed(project):
    source = BEFORE.replace("n == 199", "n == 0") + 'app.get("/receiver")(lambda request: "Sink")'
    project.write("app.py", source)
    server = project.start("dev")
    server.post("/tell/a")
    wait_for((project.root / "delivery.reached").exists)
    save(project, "app.py", source.replace("Sink", "Drain").replace("renames={}", "renames={'Sink': 'Drain'}"))
    try:
        wait_for(lambda: server.get("/receiver").text == "Drain")
        server.post("/tell/a")
    finally:
        project.write("delivery.open", "")
    wait_for(lambda: not server.get("/inspect/Old/a").json()["work"])
    assert server.get("/inspect/Drain/s").json()["state"]["values"]["taken"] == [*range(200)] * 2


@pytest.mark.parametrize("size", [10, 3_000_000], ids=["small", "huge"])
@pytest.mark.parametrize("stored", [True, False], ids=["stored", "new"])
def test_a_step_that_runs_through_a_rename_commits_under_the_new_name(project, stored, size):
    project.write("app.py", BEFORE)
    before = project.json("call", "Old", "a", "add") if stored else 0
    server = project.start("dev")
    with ThreadPoolExecutor(2) as threads:
        running = threads.submit(server.post, "/work/a", json_body=size)
        try:
            wait_for((project.root / "step.reached").exists)
            save(project, "app.py", AFTER)
            wait_for(lambda: server.get("/name").text == "New")
            waiting = threads.submit(server.post, "/add/a")
        finally:
            project.write("step.open", "")
    assert (running.result().json(), waiting.result().json()) == ([before + 2], [before + 4])
    assert server.stop() == 0
    assert list(project.data.glob("objects/*/*")) == [file := project.data / "objects/New/a.sqlite"]
    assert stored_values(file) == {"n": before + 4, "padding": "x" * size}
