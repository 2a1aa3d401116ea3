"""A process that gave way to newer code hosts again once no host is left, if the code that it has still fits."""

import shutil
import sys
from pathlib import Path

import pytest
from support import wait_for

import melee
from embedding.programs import Failed, opened

pytestmark = pytest.mark.slow

OBJECTS = """
    import os, time, melee
    import helper

    VERSION = "old"

    @melee.operation(retries=9)
    def fetch(url):
        raise OSError("the site is down")

    class Counter(melee.Durable):
        def add(self):
            return self.storage.put("n", self.storage.get("n", 0) + 1)

        def where(self):
            return [os.getpid(), VERSION]

        def arm(self, seconds):
            self.timer(self.ring, "rang", after=seconds)

        def ring(self, name):
            with open(name, "a") as file:
                file.write(f"{os.getpid()} ")

        # more methods

    # more classes
    app, counter = melee.App(classes=[Counter], root="."), Counter.get("c")
"""
IMPATIENT = {"PATIENCE": "2.5"}  # for a process whose calls are to find no host


@pytest.fixture
def start(start, project):
    project.write("objects.py", OBJECTS)
    project.write("helper.py", "TITLE = 'A shop'")
    project.write("db/objects/counter/001_notes.sql", "CREATE TABLE notes (text);")
    return start


def edit(project, *replacements):
    text = (project.root / "objects.py").read_text()
    for old, new in [('"old"', '"newer"'), *replacements]:
        text = text.replace(old, new)
    project.write("objects.py", text)


def add_methods(project, *lines):
    edit(project, ("# more methods", "\n    ".join(lines)))


def run_script(project, line="counter.add()", **options):
    """Runs a script that takes over the objects, and ends."""
    code = f"from objects import *\nwith app.open():\n    assert counter.where()[0] == os.getpid()\n    {line}"
    done = project.run(sys.executable, "-B", "-c", code, **options)
    assert done.returncode == 0, done.stderr


def assert_told_to_restart(program):
    with pytest.raises(Failed, match="Restart"):
        program("counter.add()")


@pytest.mark.parametrize("name", ["helper.py", "objects.py"])
def test_after_an_edit_and_a_script_the_first_process_hosts_on_the_code_that_it_has(project, start, name):
    [server] = opened(start())
    server("counter.add()")
    project.write(name, "TITLE = 'A better shop'") if name == "helper.py" else edit(project)
    for count in (3, 5):  # it gives way, and comes back, as often as need be
        run_script(project)
        assert server("[counter.add(), *counter.where()]") == [count, server.pid, "old"]


def test_timers_fire_again_though_nobody_calls(project, start):
    [server] = opened(start())
    project.write("helper.py", "TITLE = 'A better shop'")
    run_script(project, "counter.arm(1)")
    rang = project.root / "rang"
    assert wait_for(lambda: rang.exists() and rang.read_text(), timeout=8).split() == [str(server.pid)]


def test_it_comes_back_after_a_newer_host_that_was_killed(project, start):
    [server] = opened(start())
    edit(project)
    [newer] = opened(start())
    assert newer("counter.add()") == 1
    newer.kill()
    assert server("[counter.add(), *counter.where()]") == [2, server.pid, "old"]


def test_of_two_outdated_processes_one_hosts_and_then_the_other(project, start):
    servers = {server.pid: server for server in opened(start(), start())}
    edit(project)
    run_script(project)
    [host] = {server("counter.where()[0]") for server in servers.values()}
    servers.pop(host).exit()
    [last] = servers.values()
    assert last("[counter.add(), counter.where()[0]]") == [2, last.pid]


def test_a_process_with_the_present_source_goes_before_an_outdated_one(project, start):
    [server] = opened(start())
    edit(project)
    first, second = opened(start(), start())
    first.exit()
    assert server("counter.where()") == [second.pid, "newer"]


def test_a_new_method_that_no_stored_work_names_is_no_obstacle(project, start):
    [server] = opened(start())
    add_methods(project, "def plan(self): self.arm(3600)")
    run_script(project, "counter.plan()")
    assert server("counter.where()") == [server.pid, "old"]


@pytest.mark.parametrize(
    "work",
    [
        "self.timer(self.novel, after=3600)",
        "self.outbox.send(self.novel, after=3600)",
        "self.outbox.send(Counter.get('other').novel, after=3600)",
        "self.outbox.send(Counter.get('other').add, after=3600, then=self.novel)",
        "self.outbox.start('k', fetch, 'url', failed=self.novel)",
    ],
    ids=["a timer", "a message to self", "a message to another", "then", "failed"],
)
def test_stored_work_that_names_a_method_which_it_lacks_keeps_it_from_hosting(project, start, work):
    [server] = opened(start(IMPATIENT))
    add_methods(project, "def novel(self, a=None, b=None): pass", f"def plan(self): {work}")
    run_script(project, "counter.plan()")
    assert_told_to_restart(server)


@pytest.mark.parametrize(
    "changes",
    [
        [("def ring(self, name)", "def ring(self, name, times)"), ('"rang", after', '"rang", 2, after')],
        [("def fetch", "def download"), ('self.timer(self.ring, "rang", after=seconds)', "START(download, 'url')")],
        [("def fetch(url)", "def fetch()"), ('self.timer(self.ring, "rang", after=seconds)', "START(fetch)")],
    ],
    ids=["a method's parameters", "an operation's name", "an operation's parameters"],
)
def test_so_does_stored_work_that_its_code_does_not_fit_in_another_way(project, start, changes):
    [server] = opened(start(IMPATIENT))
    edit(project, *changes, ("START(", "self.outbox.start('k', "))
    run_script(project, "counter.arm(3600)")
    assert_told_to_restart(server)


def test_it_hosts_once_a_later_script_has_removed_the_work_that_did_not_fit(project, start):
    [server] = opened(start(IMPATIENT))
    add_methods(
        project,
        "def novel(self): pass",
        "def plan(self): self.timer(self.novel, after=3600)",
        "def drop(self): self.cancel_timer(self.novel)",
    )
    run_script(project, "counter.plan()")
    assert_told_to_restart(server)
    run_script(project, "counter.drop()")
    assert server("counter.where()") == [server.pid, "old"]


@pytest.mark.parametrize("name", ["db/objects/counter/002_tags.sql", "db/migrations/001_tags.sql"])
def test_a_migration_that_it_lacks_keeps_it_from_hosting(project, start, name):
    [server] = opened(start(IMPATIENT))
    project.write(name, "CREATE TABLE tags (text);")
    run_script(project)
    assert_told_to_restart(server)


def test_a_class_that_it_lacks_keeps_it_from_hosting(project, start):
    [server] = opened(start(IMPATIENT))
    edit(project, ("# more classes", "class Extra(melee.Durable): pass"), ("[Counter]", "[Counter, Extra]"))
    run_script(project)
    assert_told_to_restart(server)


def test_another_version_of_melee_in_the_last_host_keeps_it_from_hosting(project, start):
    [server] = opened(start(IMPATIENT))
    installed, folder = Path(melee.__file__), project.root / "upgraded"
    folder.mkdir()
    if installed.stem == "__init__":
        shutil.copytree(installed.parent, folder / "melee", ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy(installed, folder)
    for path in folder.rglob("*.py"):
        path.write_bytes(path.read_bytes().replace(f'"{melee.__version__}"'.encode(), b'"99.0.0"'))
    edit(project)
    run_script(project, "assert melee.__version__ == '99.0.0'", env=project.env | {"PYTHONPATH": str(folder)})
    assert_told_to_restart(server)
