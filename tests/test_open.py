"""`app.open()`: objects inside a sync program, which stays the master of its own process."""

import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio
from support import wait_for

import melee
from melee import App, Durable

rings = []


class Counter(Durable):
    def add(self):
        return self.storage.put("n", self.storage.get("n", 0) + 1)

    def arm(self, seconds):
        self.timer(after=seconds)

    def on_timer(self):
        rings.append(self.id)


counter = Counter.get("c")

EMBEDS = """
    import sys, melee

    class Counter(melee.Durable):
        def add(self):
            self.timer(after=3600)
            return self.storage.put("n", self.storage.get("n", 0) + 1)

    app, counter = melee.App(classes=[Counter]), Counter.get("c")
"""


@pytest.fixture
def app(tmp_path):
    app = App(classes=[Counter], data=tmp_path / "data")
    yield app
    app.close()


def run_script(project, code):
    project.write("script.py", EMBEDS + code)
    done = project.run(sys.executable, "-W", "error", "script.py")
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_it_works_with_or_without_with_and_keeps_the_data(app):
    app.open()
    assert counter.add() == 1
    app.close()
    with pytest.raises(melee.Error, match=r"No app is open.*app\.open\(\)"):
        counter.add()
    with app.open():
        assert counter.add() == 2


def test_timers_fire_in_the_background(app):
    with app.open():
        Counter.get("background").arm(0.01)
        wait_for(lambda: "background" in rings)


def test_any_thread_can_call(app):
    with app.open(), ThreadPoolExecutor(8) as threads:
        assert sorted(threads.map(lambda _: counter.add(), range(80))) == list(range(1, 81))


def test_it_opens_and_closes_on_any_thread_and_beside_a_trio_run(app):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(app.open).result()
    assert trio.run(melee.call, counter.add) == 1


def test_closing_leaves_no_thread_or_descriptor(app):
    gc.collect()
    threads, descriptors = set(threading.enumerate()), len(os.listdir("/dev/fd"))
    for _ in range(5):
        with app.open():
            counter.arm(0)
            counter.add()
            app.db.query("SELECT 1")
    wait_for(lambda: set(threading.enumerate()) <= threads)
    assert len(os.listdir("/dev/fd")) <= descriptors


def test_a_second_open_is_refused_and_harms_nothing(app, tmp_path):
    with app.open():
        with pytest.raises(melee.Error, match="already open"):
            app.open()
        with pytest.raises(melee.Error, match=rf"already owned by app\.open\(\) \(pid {os.getpid()}\)"):
            App(classes=[Counter]).open(data=tmp_path / "data")
        assert counter.add() == 1


def test_two_open_apps_each_get_their_own_classes_and_database(app, tmp_path):
    class Other(Durable):
        def ping(self):
            return counter.add()

    with app.open(), App(classes=[Other]).open(data=tmp_path / "other") as other:
        assert Other.get("o").ping() == 1
        app.db.run("CREATE TABLE mine (n)")
        assert other.db.query("SELECT 1 FROM sqlite_schema WHERE name = 'mine'") == []
        assert [[row["class"] for row in each.operator.objects()] for each in (app, other)] == [["Counter"], ["Other"]]


def test_it_takes_over_nothing_of_the_host_program(project):
    project.write("lib/boom.py", "raise SystemExit('lib/ was imported')")
    project.write("db/migrations/001_broken.sql", "NOT SQL")
    project.write("views/broken.html", "{% if")
    script = """
    import apsw, gc, logging, os, resource, signal, threading, warnings

    def settings():
        loggers = [logging.getLogger(name) for name in (None, "melee", "melee.app")]
        wakeup = signal.set_wakeup_fd(-1)
        return {
            "signals": [signal.getsignal(number) for number in signal.valid_signals()] + [wakeup],
            "logging": [(each.level, each.handlers[:], each.propagate) for each in loggers],
            "apsw": apsw.connection_hooks[:],
            "hooks": [sys.excepthook, sys.unraisablehook, threading.excepthook, sys.stdout, sys.stderr],
            "imports": [sys.path[:], sys.meta_path[:], "lib" in sys.modules],
            "tuning": [sys.getswitchinterval(), gc.get_threshold(), gc.get_freeze_count(), warnings.filters[:]],
            "process": [os.getcwd(), dict(os.environ), resource.getrlimit(resource.RLIMIT_NOFILE)],
            "threads": [thread for thread in threading.enumerate() if not thread.daemon],
        }

    before = settings()
    assert threading.active_count() == 1 and not os.path.exists(".melee")
    with app.open():
        counter.add()
        print([name for name, value in settings().items() if value != before[name]])
    """
    assert run_script(project, script) == ["[]"]
    assert sorted(path.name for path in project.root.iterdir()) == [".melee", "db", "lib", "script.py", "views"]


def test_a_script_that_never_closes_exits_and_keeps_its_writes(project):
    assert [run_script(project, "\n    app.open()\n    print(counter.add())") for _ in range(2)] == [["1"], ["2"]]


def test_a_class_with_no_source_file_works_as_in_a_notebook(project):
    source = project.write("cell.txt", EMBEDS + "\n    app.open()\n    print(counter.add())").read_text()
    assert project.run(sys.executable, "-c", source).stdout == "1\n"
    assert (project.data / "objects/Counter/c.sqlite").is_file()


def test_a_forked_child_is_told_what_to_do_and_leaves_the_parent_working(project):
    script = """
    import os, warnings
    warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads

    with app.open():
        counter.add()
        if os.fork() == 0:
            try:
                counter.add()
            except melee.RemoteError as error:
                print(error.remote_class, "app.connect()" in error.message)
            sys.exit()
        os.wait()
        print(counter.add())
    """
    assert run_script(project, script) == ["WorkerError True", "2"]


def test_a_forked_child_that_outlives_its_parent_leaves_the_parents_databases_unclosed(project):
    script = """
    import os, warnings
    warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads

    app.open()
    counter.add()
    reading, writing = os.pipe()
    if os.fork() == 0:
        os.close(writing)
        os.read(reading, 1)  # which returns when the parent is dead
        sys.exit()
    print(counter.add(), flush=True)
    os._exit(0)
    """
    assert run_script(project, script) == ["2"]
    # Closing the last connection would have made a checkpoint, with no right to the folder, and deleted this.
    assert (project.data / "store.sqlite-wal").exists()


def test_a_forked_child_can_connect_to_its_parent(project):
    script = """
    import os, warnings
    warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads

    with app.open():
        counter.add()
        if os.fork() == 0:
            with app.connect():
                print(counter.add())
            sys.exit()
        os.wait()
        print(counter.add())
    """
    assert run_script(project, script) == ["2", "3"]


def test_the_commands_see_its_objects_while_it_runs(project):
    project.write("script.py", EMBEDS + "\n    app.open()\n    print(counter.add(), flush=True)\n    sys.stdin.read()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "script.py"], cwd=project.root, env=project.env, **pipes) as script:
        assert script.stdout.readline() == b"1\n"
        assert [(row["id"], row["status"]) for row in project.json("objects")] == [("c", "ok")]
        assert project.json("call", "Counter", "c", "add") == 2
