"""An app that notes what every clock says, for the tests of `melee advance` and `melee rewind`."""

import time

import pytest

HOUR, DAY = 3600, 86_400
APP = """
import os
import time
from datetime import datetime

import melee
from melee import App, Durable, now

app = App()
SQL_NOW = "SELECT unixepoch('now', 'subsec') AS now"

def clocks(db):
    return [now(), time.time(), datetime.now().timestamp(), db.first(SQL_NOW)["now"], app.db.first(SQL_NOW)["now"]]

@melee.operation(retries=1)
def mail(text):
    if text == "bounces" and melee.attempt() == 1:
        raise OSError("the mailbox is full")
    while text == "slow" and not os.path.exists("released"):
        time.sleep(0.01)
    print(f"mailed: {text}", flush=True)

class Diary(Durable):
    def note(self, text):
        self.storage.put("notes", [*self.notes(), [text, clocks(self.storage)]])

    def times(self):
        return clocks(self.storage)

    def notes(self):
        return self.storage.get("notes", [])

    def remind(self, text, options):
        self.timer(self.note, text, key=text, **options)
        return now()

    def write_later(self, text, after):
        self.outbox.send(self.note, text, after=after)

    def mail_later(self, text, after):
        self.timer(self.post, text, after=after)

    def post(self, text):
        self.outbox.start(text, mail, text, then=self._posted)

    def _posted(self, result, text):
        self.note(text)

    def announce(self, text, after):
        self.timer(self._announce, text, after=after)

    def _announce(self, text):
        self.outbox.publish("news", text)

    def break_down(self):
        self.outbox.send(self._fail)

    def fail_later(self, after):
        self.timer(self._fail, after=after)

    def _fail(self):
        raise OSError("the pen is dry")

    def tick(self, every):
        self.timer(every=every)

    def on_timer(self):
        self.storage.put("ticks", self.ticks() + 1)

    def ticks(self):
        return self.storage.get("ticks", 0)

    def wait_for_release(self):
        print("waiting", flush=True)
        while not os.path.exists("released"):
            time.sleep(0.01)
        return "released"

@app.consumer("news")
def read(entry):
    if entry.value == "unreadable" and not os.path.exists("released"):
        raise OSError("the ink has run")
    Diary.get(entry.id).note(entry.value)

app.get("/clocks")(lambda request: {"clocks": clocks(app.db)})
app.get("/wait")(lambda request: Diary.get("waiter").wait_for_release())

@app.post("/receipt")
def receipt(request):
    melee.send(Diary.get("a").note, "paid", request_id="once", keep=60)
"""


class Dev:
    """The app above under `melee dev`."""

    def __init__(self, project, **options):
        project.write("app.py", APP)
        self.project, self.server = project, project.start("dev", **options)

    def ask(self, name, **arguments):
        reply = self.project.ask(self.server, name, **arguments)
        assert reply.status == 200, reply.text
        return reply.json()

    def refusal(self, name, **arguments):
        reply = self.project.ask(self.server, name, **arguments)
        assert 400 <= reply.status < 500, reply.text
        return reply.json()["message"]

    def call(self, method, *args, id="a"):
        return self.ask("call", cls="Diary", id=id, method=method, args=args)

    def advance(self, when):
        return self.ask("advance", when=when)

    def notes(self, id="a"):
        return [text for text, _ in self.call("notes", id=id)]

    def clocks(self):
        return self.server.get("/clocks").json()["clocks"]


def ahead_by(seconds):
    """The real time and some more, give or take far longer than a test runs."""
    return pytest.approx(time.time() + seconds, abs=25)
