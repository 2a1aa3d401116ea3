"""A class is renamed under `melee dev` while its objects are busy."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
from contract_app import Tally, wait_at
from support import wait_for
from test_reload import save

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

    def tell(self):
        for n in range(200):
            self.outbox.send(Sink.get("s").take, n)

class Sink(Durable):
    def take(self, n):
        if n == 199:
            wait_at("delivery")
        self.storage.put("taken", [*self.storage.get("taken", []), n])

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


def test_a_call_that_comes_before_its_objects_file_was_moved_finds_that_objects_data(project, server):
    assert server.post("/add/first").json() == server.post("/add/second").json() == [1]
    with ThreadPoolExecutor(1) as thread:
        thread.submit(server.post, "/hang/first")  # which holds up the moving of the files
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


def test_a_class_that_comes_back_in_a_reload_whose_rename_fails_has_its_timers_after_the_next(project):
    project.write("app.py", BEFORE + inspect.getsource(Tally))
    project.json("call", "Tally", "t", "arm", "0")
    project.write("app.py", BEFORE)
    server = project.start("dev")
    server.post("/add/a")
    obstacle = project.write(".melee/objects/New", "a file, where the renamed class needs a folder")
    both = AFTER + "from melee import now\n" + inspect.getsource(Tally)
    save(project, "app.py", both)
    server.wait_for_output("objects/New")
    obstacle.unlink()
    save(project, "app.py", both + "\n")
    server.wait_for_output("timer Tally/t -> on_timer")
    assert server.post("/add/a").json() == [2]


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
