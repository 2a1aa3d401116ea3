"""Saving a file under `melee dev`."""

import os
import threading
import time

import pytest
from form import OUR_CODE
from support import wait_for

APP = """\
import os
import time
from pathlib import Path

from melee import App, Durable, render

app = App()
VERSION = 1


class Clock(Durable):
    def arm(self, seconds, again=False):
        self.storage.put("again", again)
        self.timer(after=seconds)

    def on_timer(self):
        self.storage.put("fired", [*self.fired(), VERSION])
        self.log.info("fired", version=VERSION, count=len(self.fired()))
        if self.storage.get("again"):
            self.timer(after=0.02)

    def fired(self):
        return self.storage.get("fired", [])

    def slow(self):
        self.log.info("waiting")
        while not Path("go").exists():
            time.sleep(0.01)
        return self.storage.put("slow", VERSION)

    def sql(self, sql):
        return self.storage.query(sql)


app.get("/")(lambda request: {"version": VERSION, "pid": os.getpid()})
app.get("/page")(lambda request: render("page"))
app.post("/:method")(lambda request: [getattr(Clock.get("a"), request.params["method"])(*request.json())])
"""
HELPED = APP.replace("VERSION = 1", "from lib.deep.helper import VERSION")
# Some releases of Python 3.11 raise SystemError from a parse if another parse happens while its tree is being made.
# A collection is where threads can switch in there, so this lets another thread parse at some of them.
MEDDLING = """
import ast
import gc
import sys
import threading

parses = []


def meddle(text, frame):
    is_parsing = frame and frame.f_code is ast.parse.__code__ and text in frame.f_locals["source"]
    if is_parsing and frame not in parses and len(parses) < 3:
        parses.append(frame)
        other = threading.Thread(target=compile, args=("1", "other", "eval", ast.PyCF_ONLY_AST))
        other.start()
        other.join()
        Path("meddled").touch()


@app.post("/meddle/now")
def start_meddling(request):
    gc.set_threshold(1)
    gc.callbacks.append(lambda *_, text=request.json(): meddle(text, sys._getframe().f_back))
"""


def save(project, name, text):
    """Saves by rename, so that the file is never half written."""
    (project.root / name).parent.mkdir(parents=True, exist_ok=True)
    os.replace(project.write(".saving", text), project.root / name)


def at_version(number):
    return APP.replace("VERSION = 1", f"VERSION = {number}")


def version(server):
    reply = server.get("/")
    return reply.status == 200 and reply.json()["version"]


def call(server, method, *args):
    reply = server.post(f"/{method}", json_body=args)
    assert reply.status == 200, server.output
    return reply.json()[0]


def wait_for_fault(server, place):
    wait_for(lambda: place in server.get("/").text)
    server.wait_for_output(place)
    assert server.get("/").status == 500


@pytest.fixture
def server(project):
    project.write("app.py", APP)
    return project.start("dev")


def test_the_last_of_several_quick_saves_is_served_by_the_same_process(project, server):
    path = project.root / "app.py"
    saved = path.stat()
    for number in (2, 3):  # one size and one time, which would fool cached bytecode
        path.write_text(at_version(number))
        os.utime(path, ns=(saved.st_atime_ns, saved.st_mtime_ns))
        wait_for(lambda number=number: version(server) == number)
    for number in (4, 5, 6):
        save(project, "app.py", at_version(number))
    wait_for(lambda: version(server) == 6)
    assert server.get("/").json()["pid"] == server.process.pid


def test_a_save_that_empties_the_file_and_writes_it_in_parts_is_served_and_loses_no_timer(project, server):
    source = at_version(2).encode()
    cut, cut_in_a_call = source.index(b"class Clock"), source.index(b"[*self.fired()")
    call(server, "arm", 0, True)
    with open(project.root / "app.py", "wb", buffering=0) as file:
        wait_for_fault(server, "app.py:1")
        file.write(source[:cut])  # an app that builds, but has no class for the timer
        wait_for(lambda: server.get("/").status == 404)
        wait_for(lambda: project.json("objects")[0]["timer_at"] < time.time() - 0.1)  # it was re-armed every 0.02 s
        file.write(source[cut:cut_in_a_call])
        wait_for_fault(server, "SyntaxError")
        file.write(source[cut_in_a_call:])
    wait_for(lambda: version(server) == 2)
    server.wait_for_output("version=2", count=3)


def test_each_kind_of_source_is_reloaded_when_it_is_made_changed_or_removed(project, server):
    call(server, "sql", "SELECT 1")
    for text in ("one", "two"):
        save(project, "views/page.html", text)
        wait_for(lambda text=text: server.get("/page").text == text)

    save(project, "lib/routes.py", "from app import app\napp.get('/extra')(lambda request: 'extra')")
    wait_for(lambda: server.get("/extra").text == "extra")
    (project.root / "lib/routes.py").unlink()
    wait_for(lambda: server.get("/extra").status == 405)

    save(project, "db/objects/clock/001_chimes.sql", "CREATE TABLE chimes (n); INSERT INTO chimes VALUES (7);")
    wait_for(lambda: server.post("/sql", json_body=["SELECT n FROM chimes"]).text == '[[{"n": 7}]]')

    save(project, "beside.py", "VERSION = 2")
    save(project, "app.py", APP.replace("VERSION = 1", "from beside import VERSION"))
    wait_for(lambda: version(server) == 2)
    save(project, "beside.py", "VERSION = 3")
    wait_for(lambda: version(server) == 3)


def test_a_module_that_a_route_imports_as_it_runs_is_reloaded_too(project):
    project.env.pop("PYTHONDONTWRITEBYTECODE", None)
    project.write("app.py", APP + "app.get('/late')(lambda request: __import__('beside').TEXT)")
    path = project.write("beside.py", "TEXT = 'one'")
    saved, server = path.stat(), project.start("dev")
    assert server.get("/late").text == "one"
    path.write_text("TEXT = 'two'")
    os.utime(path, ns=(saved.st_atime_ns, saved.st_mtime_ns))
    wait_for(lambda: server.get("/late").text == "two")


def test_data_and_what_editors_leave_behind_cause_no_reload(project, server):
    for name in (".app.py.swp", "app.py~", ".#app.py", "#app.py#", "notes.txt", "lib/.#a.py", "tests/test_a.py"):
        project.write(name, "not ( python")
    call(server, "arm", 0, True)
    server.wait_for_output("count=15")
    assert "reloaded" not in server.output and version(server) == 1


def test_no_request_is_refused_and_no_firing_lost_or_doubled_across_saves(project, server):
    done, versions = threading.Event(), []

    def ask():
        while not done.wait(0.002):
            versions.append(False)
            versions[-1] = version(server)

    call(server, "arm", 0, True)
    asker = threading.Thread(target=ask)
    asker.start()
    try:
        for number in range(2, 7):
            save(project, "app.py", at_version(number))
            server.wait_for_output(f"version={number}")
    finally:
        done.set()
        asker.join()
    assert all(versions) and versions == sorted(versions)
    call(server, "arm", 3600)
    fired = call(server, "fired")
    server.stop()
    assert fired == sorted(fired) and set(fired) >= {2, 3, 4, 5, 6}
    assert server.output.count("timer Clock/a -> on_timer") == server.output.count("count=") == len(fired)


def test_firings_go_on_under_new_code_with_no_request(project, server):
    call(server, "arm", 0, True)
    server.wait_for_output("version=1")
    save(project, "app.py", APP.replace('"fired", version', '"edited", version'))
    server.wait_for_output("edited", count=3)


def test_a_running_step_ends_on_the_old_code_and_the_next_takes_the_new(project, server):
    results = []
    caller = threading.Thread(target=lambda: results.append(call(server, "slow")))
    caller.start()
    server.wait_for_output("waiting")
    save(project, "app.py", at_version(2))
    wait_for(lambda: version(server) == 2)
    project.write("go", "")
    caller.join()
    assert [*results, call(server, "slow")] == [1, 2]


def test_a_broken_helper_is_shown_timers_wait_and_fixing_it_alone_heals(project, server):
    call(server, "arm", 0, True)
    save(project, "lib/deep/helper.py", "# a helper\nVERSION = (2")
    save(project, "app.py", HELPED)
    wait_for_fault(server, "lib/deep/helper.py:2")
    wait_for(lambda: project.json("objects")[0]["timer_at"] < time.time() - 0.5)  # it was re-armed every 0.02 s
    save(project, "lib/deep/helper.py", "VERSION = 2")
    server.wait_for_output("version=2", count=2)
    assert version(server) == 2


@pytest.mark.slow
def test_each_kind_of_fault_is_shown_at_its_line_and_healed_by_the_next_good_save(project, server):
    last = APP.count("\n") + 1
    faults = [
        ("app.py", APP + "def broken(:", f"app.py:{last}", APP),
        ("app.py", APP + "\nimport nonesuch", f"app.py:{last + 1}", APP),
        ("app.py", APP + "\n\nraise SystemExit(3)", f"app.py:{last + 2}", APP),
        ("app.py", APP + "\n\n\napp.get('/x', veiw='x')", f"app.py:{last + 3}", APP),
        ("app.py", APP + "\n\n\n\nraise KeyboardInterrupt", f"app.py:{last + 4}", APP),
        ("app.py", "", "app.py:1", APP),
        ("views/page.html", "<p>\n{% if %}", "views/page.html:2", ""),
        ("db/migrations/001_a.sql", "-- a table\n\nCREATE TABEL a (n);", "001_a.sql:3", "CREATE TABLE a (n);"),
    ]
    for name, broken, place, good in faults:
        save(project, name, broken)
        wait_for_fault(server, place)
        save(project, name, good)
        wait_for(lambda: version(server) == 1)
    assert OUR_CODE not in server.output


@pytest.mark.parametrize(
    ("parsed", "name", "text"),
    [
        ("VERSION = 2", "app.py", at_version(2)),
        ("1.5", "views/page.html", "{{ 1.5 }}"),  # Jinja has Python parse a float
        ("def foo", "app.py", at_version(2) + "app.get('/builtin')(repr)"),  # and so does inspect a C signature
    ],
    ids=["a module", "a view", "a builtin as a handler"],
)
def test_a_reload_is_not_upset_by_another_thread_that_parses_meanwhile(project, parsed, name, text):
    project.write("app.py", APP + MEDDLING)
    server = project.start("dev")
    assert server.post("/meddle/now", json_body=parsed).status == 204
    save(project, name, text)
    wait_for(lambda: "reloaded" in server.output or "does not build" in server.output)
    assert "does not build" not in server.output
    assert (project.root / "meddled").exists()


def test_an_app_py_that_goes_away_and_comes_back_heals(project, server):
    (project.root / "app.py").unlink()
    wait_for_fault(server, "There is no app.py")
    save(project, "app.py", at_version(2))
    wait_for(lambda: version(server) == 2)


def test_a_change_of_data_folder_asks_for_a_restart(project, server):
    save(project, "app.py", APP.replace("App()", "App(data='elsewhere')"))
    wait_for_fault(server, "Restart the server")


def test_an_app_that_changes_its_working_folder_keeps_a_data_folder_given_by_a_relative_path(project):
    project.write("app.py", APP + "app.get('/leave')(lambda request: os.chdir('elsewhere'))")
    (project.root / "elsewhere").mkdir()
    server = project.start("dev", "--data", "data")
    assert server.get("/leave").status == 204
    save(project, "app.py", at_version(2))
    wait_for(lambda: version(server) == 2)


def test_a_server_started_on_broken_code_shows_it_and_then_fires_what_was_due(project):
    project.write("app.py", APP)
    project.json("call", "Clock", "a", "arm", "0")
    project.write("app.py", APP + "def broken(:")
    server = project.start("dev")
    wait_for_fault(server, f"app.py:{APP.count(chr(10)) + 1}")
    save(project, "app.py", at_version(2))
    server.wait_for_output("version=2")
    assert call(server, "fired") == [2]


def test_a_failing_timer_is_tried_again_as_soon_as_it_is_fixed(project):
    project.write("app.py", APP.replace("*self.fired(), VERSION", "1 / 0"))
    server = project.start("dev")
    call(server, "arm", 3600)
    for _ in range(6):  # after which it would wait for a minute
        server.post("/_melee/object?class=Clock&id=a", data={"action": "fire"})
    assert project.json("objects")[0]["status"] == "failing"
    save(project, "app.py", at_version(2))
    server.wait_for_output("version=2")
    assert call(server, "fired") == [2] and project.json("objects")[0]["status"] == "ok"


def test_setup_runs_once_and_its_timer_keeps_its_time_through_reloads(project):
    source = APP.replace(
        "    def arm(", "    def setup(self):\n        self.log.info('set up')\n        self.arm(3600)\n\n    def arm("
    )
    project.write("app.py", source)
    server = project.start("dev")
    call(server, "fired")
    before = project.json("objects")[0]["timer_at"]
    for number in range(2, 12):
        save(project, "app.py", source.replace("VERSION = 1", f"VERSION = {number}"))
        wait_for(lambda number=number: version(server) == number)
        assert call(server, "fired") == []
    assert project.json("objects")[0]["timer_at"] == before
    assert server.output.count("set up") == 1


def test_melee_serve_neither_reloads_nor_starts_on_broken_code(project):
    project.write("app.py", APP)
    server = project.start("serve")
    save(project, "app.py", "def broken(:")
    refused = project.melee("serve", "--port", "0", "--data", "other")
    assert refused.returncode == 1 and refused.stderr.startswith("app.py:1: SyntaxError")
    assert version(server) == 1
