"""An app whose every piece of work can be watched, held up or made fatal from outside, through files."""

from support import MELEE, Server, wait_for

APP = """
import faulthandler, json, os, time
from pathlib import Path

import melee
from melee import App, Durable

app = App(**json.loads(os.environ.get("APP_OPTIONS", "{}")))

def work(name):
    with open("begun", "a") as file:
        file.write(f"{name}\\n")
    while Path(f"hold-{name}").exists():
        time.sleep(0.005)
    if Path(f"fatal-{name}").exists():
        faulthandler._sigsegv()  # which leaves no core file
    if Path(f"fail-{name}").exists():
        raise ValueError(f"{name} is broken")
    return name

@melee.operation
def mail(name):
    return work(name)

@melee.operation(at_most_once=True)
def charge(name):
    return work(name)

class Job(Durable):
    def give(self, kind, name):
        if kind == "timer":
            self.timer(self.do, name, after=0, key=name)
        elif kind == "own message":
            self.outbox.send(self.do, name)
        elif kind == "entry":
            self.outbox.publish("news", name)
        else:
            self.outbox.start(name, {"mail": mail, "charge": charge}[kind], name, then=self._ended)

    def do(self, name):
        self._note(work(name))

    def _ended(self, result, name):
        self._note("unknown" if result is melee.UNKNOWN else result)

    def _note(self, what):
        self.storage.put("done", [*self.done(), what])

    def done(self):
        return self.storage.get("done", [])

    def give_several(self, kind, names):
        for name in names:
            self.give(kind, name)

class Fragile(Job):
    def setup(self):
        work("setup")

    def on_load(self):
        work("on_load")

class Boss(Job):
    def plan(self, jobs):
        for kind, name in jobs:
            class_name, _, id = name.rpartition("/")
            job = (Fragile if class_name else Job).get(id.partition(".")[0])
            if kind == "message":
                self.outbox.send(job.do, id, then=self._answered)
            else:
                job.give(kind, id)

    def _answered(self, reply):
        self._note(reply.status)

@app.consumer("news")
def reader(entry):
    work(entry.value)

@app.post("/plan")
def plan(request):
    Boss.get("boss").plan(request.json())

@app.post("/jobs/:id/:method")
def call(request):
    return [getattr(Job.get(request.params["id"]), request.params["method"])(*request.json())]

@app.get("/stream/:name")
def stream(request):
    def pieces():
        yield "first "
        yield work(request.params["name"])

    return pieces()

@app.get("/join/:id")
def join(request):
    return melee.join(Job.get(request.params["id"]))
"""


class Site:
    """A project with that app. Work is named after its object, as `a` or, to tell several apart, `a.1`."""

    def __init__(self, project):
        self.project, self.root = project, project.root
        project.write("app.py", APP)

    def mark(self, how, *names):
        """`how` is "hold", "fatal" or "fail"."""
        for name in names:
            (self.root / f"{how}-{name}").touch()

    def unmark(self, how, *names):
        for name in names:
            (self.root / f"{how}-{name}").unlink()

    def begun(self):
        path = self.root / "begun"
        return path.read_text().split() if path.exists() else []

    def wait_until_begun(self, *names, times=1):
        wait_for(lambda: all(self.begun().count(name) >= times for name in names), timeout=30)

    def launch(self, *command):
        """Starts a process, by default a server, which may die before it says anything."""
        command = command or [*MELEE, "serve", "--port", "0"]
        self.project.servers.append(server := Server(command, cwd=self.root, env=self.project.env))
        return server

    def ask(self, server, name, **arguments):
        """One of the operator's calls, over HTTP."""
        return self.project.ask(server, name, **arguments).json()

    def done(self, server, id, cls="Job"):
        """What the object has committed. Looking runs none of its work."""
        stored = self.ask(server, "inspect", cls=cls, id=id)
        return stored["state"]["values"].get("done", []) if stored else []
