"""The manual's recipes for embedding, under the real uvicorn, gunicorn, Django, Flask and IPython."""

import contextlib
import http.client
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from doc_runner import FENCE, FILE_NAME
from support import REPO, Server, wait_for

pytestmark = pytest.mark.slow

# In place of the manual's, so that each answer says which code ran, and where.
OBJECTS = """
    import os, melee

    VERSION = "old"

    class Counter(melee.Durable):
        def setup(self):
            self.storage.exec("CREATE TABLE firings (number, pid)")
            self.timer(self.fire, 1, after=0)

        def fire(self, number):
            self.storage.run("INSERT INTO firings VALUES (?, ?)", number, os.getpid())
            self.timer(self.fire, number + 1, after=0.01)

        def firings(self):
            return self.storage.query("SELECT * FROM firings ORDER BY rowid")

        def add(self):
            count = self.storage.put("count", self.storage.get("count", 0) + 1)
            return {"count": count, "host": os.getpid(), "version": VERSION}

    app = melee.App(classes=[Counter])
"""
DJANGO = {
    "manage.py": """
        import os
        from django.core.management import execute_from_command_line

        os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
        execute_from_command_line()
    """,
    "settings.py": "DEBUG, SECRET_KEY, ROOT_URLCONF, INSTALLED_APPS = True, 'test', 'urls', ['visits']",
    "urls.py": "from django.urls import path\nfrom visits import views\nurlpatterns = [path('', views.home)]",
    "visits/__init__.py": "",
}
COMMANDS = {
    "uvicorn": "-m uvicorn api:api --port PORT --workers 2 --no-access-log",
    "uvicorn --reload": "-m uvicorn api:api --port PORT --reload --no-access-log",
    "gunicorn": "-m gunicorn shop:web --bind 127.0.0.1:PORT --workers 2 --no-control-socket",
    "gunicorn --preload": "-m gunicorn shop:web --bind 127.0.0.1:PORT --workers 2 --no-control-socket --preload",
    "django": "manage.py runserver 127.0.0.1:PORT",
    "flask": "-m flask --app shop:web run --debug --port PORT",
}
NEW_PROCESS = re.compile("started server process|watching for file changes|restarting with")  # as each reloader says


class Site(Server):
    """A framework's server, with a process group of its own."""

    def __init__(self, project, name):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        command = [sys.executable, *COMMANDS[name].replace("PORT", str(self.port)).split()]
        env = project.env | {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        super().__init__(command, cwd=project.root, env=env, stdin=subprocess.DEVNULL, start_new_session=True)
        self.answers, self.failures = [], []

    def visit(self):
        """What `add` answered, or None."""
        try:
            reply = self.get("/")
            if reply.status == 200:
                self.answers.append(answer := reply.json()["visit"])
                return answer
            self.failures.append(reply.status)
        except (OSError, http.client.HTTPException) as error:
            self.failures.append(error)

    def wait_for_answer(self, is_wanted=bool):
        return wait_for(lambda: (answer := self.visit()) and is_wanted(answer) and answer, timeout=30)

    def save(self, project, version):
        """Gives the new code's first answer. It saves until the reloader notices, which may not be looking yet."""
        reloads = self.output.lower().count("reloading")
        wait_for(lambda: self.output.lower().count("reloading") > reloads or edit(project, version))
        # Django and Flask take requests until their old process is gone, which is after its exit has closed the app.
        wait_for(lambda: NEW_PROCESS.search(self.output.lower().rpartition("reloading")[2]), timeout=30)
        return self.wait_for_answer(lambda answer: answer["version"] == version)

    @contextlib.contextmanager
    def under_load(self):
        """Four clients visit, from before the block until after it."""
        is_done = threading.Event()

        def visit():
            while not is_done.wait(0.002):
                self.visit()

        def wait_for_visits():
            goal = len(self.answers) + 40
            wait_for(lambda: len(self.answers) >= goal)

        self.failures.clear()
        with ThreadPoolExecutor(4) as threads:
            clients = [threads.submit(visit) for _ in range(4)]
            try:
                wait_for_visits()
                yield
                wait_for_visits()
            finally:
                is_done.set()
        for client in clients:
            client.result()

    @property
    def counts(self):
        return sorted(answer["count"] for answer in self.answers)


@pytest.fixture
def serve(project):
    for block in FENCE.finditer((REPO / "docs/embedding.md").read_text("utf-8")):
        if block[1] == "python":
            project.write(FILE_NAME.match(block[2])[1], block[2])
    for name, text in (DJANGO | {"objects.py": OBJECTS}).items():
        project.write(name, text)
    sites = []

    def serve(name):
        sites.append(site := Site(project, name))
        site.wait_for_answer()
        return site

    yield serve
    for site in sites:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(site.process.pid, signal.SIGKILL)
        site.process.wait()
        print(*(line for line in site.lines if '" 200 ' not in line))


def edit(project, version):
    project.write("draft", OBJECTS.replace('"old"', repr(version))).rename(project.root / "objects.py")


def assert_each_firing_commits_once(project, *hosts):
    def firings():
        rows = project.json("call", "Counter", "visits", "firings")
        return rows if {row["pid"] for row in rows} >= set(hosts) else None

    numbers = [row["number"] for row in wait_for(firings)]
    assert numbers == list(range(1, len(numbers) + 1))


@pytest.mark.parametrize("name", ["uvicorn --reload", "django", "flask"])
def test_after_each_edit_the_new_code_runs_on_the_same_data(project, serve, name):
    site = serve(name)
    site.save(project, "second")
    host = site.save(project, "the third")["host"]
    assert len(set(site.counts)) == len(site.counts)
    assert_each_firing_commits_once(project, host)
    assert "Traceback" not in site.output


def test_manage_py_works_beside_runserver(project, serve):
    host = (site := serve("django")).visit()["host"]
    code = "from objects import Counter; print(Counter.get('visits').add()['host'])"
    assert "no issues" in project.run(sys.executable, "manage.py", "check").stdout
    assert project.run(sys.executable, "manage.py", "shell", "-v0", "-c", code).stdout == f"{host}\n"
    assert site.visit() == {"count": 4, "host": host, "version": "old"}


@pytest.mark.parametrize("name", ["uvicorn", "gunicorn"])
def test_when_the_hosting_worker_is_killed_under_load_another_hosts_and_nothing_is_lost(project, serve, name):
    site = serve(name)
    with site.under_load():
        os.kill(first := site.wait_for_answer()["host"], signal.SIGKILL)
        second = site.wait_for_answer(lambda answer: answer["host"] != first)["host"]
    # A write that was lost would have had its count given out again. One whose answer was lost leaves a gap.
    assert len(set(site.counts)) == len(site.counts)
    assert site.counts[-1] <= len(site.answers) + len(site.failures)
    assert_each_firing_commits_once(project, first, second)


def test_no_request_fails_or_counts_twice_while_gunicorn_replaces_its_workers_with_new_code(project, serve):
    site = serve("gunicorn")
    site.wait_for_output("Booting worker", 2)
    with site.under_load():
        edit(project, "newer")
        site.process.send_signal(signal.SIGHUP)
        host = site.wait_for_answer(lambda answer: answer["version"] == "newer")["host"]
        site.wait_for_output("Worker exiting", 2)
    assert site.failures == []
    assert site.counts == list(range(1, len(site.counts) + 1))
    assert_each_firing_commits_once(project, host)


@pytest.mark.parametrize("name", ["uvicorn", "gunicorn --preload"])
def test_no_request_fails_or_counts_twice_when_a_server_with_new_code_starts_beside_the_old(project, serve, name):
    old = serve(name)
    with old.under_load():
        edit(project, "newer")
        new = serve(name)
        old.wait_for_answer(lambda answer: answer["version"] == "newer")
    assert old.failures == []
    assert sorted(old.counts + new.counts) == list(range(1, len(old.counts + new.counts) + 1))
    for site in (old, new):
        site.stop()
        assert "Traceback" not in site.output
    assert not (project.data / "store.sqlite-wal").exists()  # as a host that has closed leaves it


def test_with_preload_the_master_hosts_and_a_killed_worker_costs_nothing(project, serve):
    site = serve("gunicorn --preload")
    site.wait_for_output("Booting worker", 2)
    with site.under_load():
        os.kill(int(site.output.split("Booting worker with pid: ")[1].split()[0]), signal.SIGKILL)
        site.wait_for_output("Booting worker", 3)
    assert {answer["host"] for answer in site.answers} == {site.process.pid}
    assert len(set(site.counts)) == len(site.counts)
    assert_each_firing_commits_once(project, site.process.pid)


CLASS_CELL = """
import melee

class Tally(melee.Durable):
    def add(self):
        return self.storage.put("n", self.total() + STEP)

    def total(self):
        return self.storage.get("n", 0)
"""
OPEN_CELL = "\napp = melee.App(classes=[Tally]).open()"


def test_in_a_notebook_a_cell_that_is_run_again_runs_its_new_code(project):
    from jupyter_client import KernelManager

    def run(code):
        printed = []

        def hear(message):
            printed.append(message["content"].get("text") or message["content"].get("evalue") or "")

        client.execute_interactive(code, output_hook=hear, timeout=30)
        return "".join(printed).strip()

    manager = KernelManager(connection_file=str(project.root / "kernel.json"))
    with contextlib.ExitStack() as cleanup:
        manager.start_kernel(cwd=project.root, env=project.env | {"IPYTHONDIR": str(project.root / "ipython")})
        cleanup.callback(manager.shutdown_kernel, now=True)
        (client := manager.client()).start_channels()
        cleanup.callback(client.stop_channels)
        client.wait_for_ready(30)
        assert run(CLASS_CELL.replace("STEP", "1") + OPEN_CELL) == ""
        assert run("tally = Tally.get('t'); totals = melee.watch(tally.total); print(tally.add())") == "1"
        assert run("print(await anext(totals))") == "1"
        assert run(CLASS_CELL.replace("STEP", "10") + OPEN_CELL) == ""
        assert run("print(await melee.call(Tally.get('t').add), await anext(totals))") == "11 11"
        assert run(CLASS_CELL.replace("STEP", "100")) == ""
        assert "Tally has been defined again" in run("Tally.get('t').add()")
        assert "The inspector is at http://127.0.0.1:" in run(OPEN_CELL.replace("open()", "open(inspector=True)"))
        assert run("print(tally.add())") == "111"
        assert project.json("call", "Tally", "t", "total") == 111
