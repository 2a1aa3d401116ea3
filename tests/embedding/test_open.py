"""`app.open()`: objects inside a sync program, which stays the master of its own process."""

import contextlib
import gc
import http.client
import json
import os
import shutil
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


def test_a_second_open_of_one_app_is_refused_and_harms_nothing(app):
    with app.open():
        with pytest.raises(melee.Error, match="already open"):
            app.open()
        assert counter.add() == 1


def cell(step):
    """What each run of a notebook's cell defines."""

    class Tally(Durable):
        def add(self):
            return self.storage.put("n", self.storage.get("n", 0) + step)

    return Tally


def test_a_new_app_on_the_same_data_replaces_the_old_even_for_old_handles(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    with App(classes=[first := cell(1)]).open(tmp_path / "data") as old:
        assert (handle := first.get("t")).add() == 1
        with App(classes=[second := cell(10)]).open(tmp_path / "link/data"):
            old.close()
            assert [second.get("t").add(), handle.add()] == [11, 21]
        with pytest.raises(melee.Error, match="No app is open"):
            handle.add()


def test_a_class_that_is_defined_again_is_refused_until_a_new_app_has_it(tmp_path):
    with App(classes=[cell(1)]).open(tmp_path / "data"), pytest.raises(melee.Error, match="defined again"):
        cell(10).get("t").add()


def test_a_new_app_that_cannot_start_leaves_the_old_one_working(app, project):
    project.write("db/migrations/001_broken.sql", "INSERT INTO absent VALUES (1);")
    with app.open(project.data):
        with pytest.raises(melee.BuildError, match="absent"):
            App(classes=[Counter], root=project.root).open()
        assert counter.add() == 1


def test_a_cell_that_deletes_the_data_and_opens_a_new_app_starts_afresh(app, tmp_path):
    with app.open():
        counter.add()
        shutil.rmtree(tmp_path / "data")
        with App(classes=[Counter]).open(tmp_path / "data"):
            assert counter.add() == 1


def test_the_inspector_is_served_only_if_it_is_asked_for(app, tmp_path, caplog):
    def get(**headers):
        port = json.loads((tmp_path / "data/lock").read_text())["port"]
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/_melee", headers=headers)
            response = connection.getresponse()
            return f"http://127.0.0.1:{port}/_melee", response.status, response.read().decode()

    with app.open():
        assert (get()[1], caplog.messages) == (404, [])
    with app.open(inspector=True):
        counter.add()
        url, status, page = get()
        assert (status, "Counter" in page, caplog.messages) == (200, True, [f"The inspector is at {url}"])
        assert get(Forwarded="for=192.0.2.1")[1] == 404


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


FORKS = """
    import os, warnings
    warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads
"""
SLOW_IMPORTS = """
    import signal, threading, time

    def slow_import(package):
        def hold(event, args):
            if event == "import" and args[0].startswith(f"{package}.") and not is_loading.is_set():
                is_loading.set()
                time.sleep(0.3)  # a slow disk, which leaves time for a fork

        is_loading = threading.Event()
        sys.addaudithook(hold)
        return is_loading
"""


def test_a_forked_child_is_connected_and_leaves_the_parent_working(project):
    script = """
    import asyncio

    with app.open():
        asyncio.run(melee.call(counter.add))
        if os.fork() == 0:
            print(counter.add(), asyncio.run(melee.call(counter.add)))
            sys.exit()
        os.wait()
        print(counter.add())
    """
    assert run_script(project, FORKS + script) == ["2 3", "4"]


def test_a_forked_child_of_the_host_does_not_host_even_if_it_opens_the_app_itself(project):
    script = """
    from internals import internals
    internals.HANDOVER_SECONDS = 0.3
    app.open()
    counter.add()
    reading, writing = os.pipe()
    if os.fork() == 0:
        os.close(writing)
        os.read(reading, 1)  # which returns when the parent is dead
        try:
            app.open()
            print(counter.add())
        except melee.RemoteError as error:
            print("it is a fork" in error.message)
    """
    assert run_script(project, FORKS + script) == ["True"]


def test_a_child_that_is_forked_during_a_look_for_the_host_does_not_keep_the_folder_locked(project):
    script = """
    from internals import internals
    def fork(event, args):
        if event == "fcntl.flock" and not children:
            children.append(os.fork())
            if children == [0]:
                os.close(writing)
                os.read(reading, 1)  # which returns when the parent is dead
                os._exit(0)

    app.open().close()
    children, (reading, writing), internals.HANDOVER_SECONDS = [], os.pipe(), 0
    sys.addaudithook(fork)
    app.connect().close()
    with app.open():
        print(len(children), counter.add())
    """
    assert run_script(project, FORKS + script) == ["1 1"]


def test_a_child_that_is_forked_while_the_host_loads_a_package_can_use_that_package(project):
    script = """
    import subprocess

    is_loading = slow_import("h11")
    with app.open():
        # The host loads h11 at the first request, as gunicorn's master does while it forks its second worker.
        command = [sys.executable, "-m", "melee", "call", "Counter", "c", "add"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL):
            print(is_loading.wait(20), flush=True)
            if os.fork() == 0:
                signal.alarm(10)
                counter.add()
                os._exit(0)
            print(os.wait4(-1, 0)[1], os.wait4(-1, 0)[1], counter.add())
    """
    assert run_script(project, FORKS + SLOW_IMPORTS + script) == ["True", "0 0 3"]


@pytest.mark.slow
def test_each_child_of_a_busy_host_can_call_and_watch_and_then_exits(project):
    script = """
    import asyncio, signal, threading, trio

    def work(id):
        while not is_done.is_set():
            asyncio.run(melee.call(Counter.get(id).add))
            Counter.count()

    ways = [
        counter.add,
        lambda: asyncio.run(melee.call(counter.add)),
        lambda: trio.run(melee.call, counter.add),
        lambda: next(melee.watch(counter.add)),
    ]
    is_done, statuses = threading.Event(), set()
    app.open()
    [way() for way in ways]
    threads = [threading.Thread(target=work, args=[id]) for id in "ab"]
    [thread.start() for thread in threads]
    for way in ways * 5:
        if os.fork() == 0:
            signal.alarm(20)
            way()
            sys.exit()
        statuses.add(os.wait()[1])
    is_done.set()
    [thread.join() for thread in threads]
    print(statuses)
    """
    assert run_script(project, FORKS + script) == ["{0}"]


def test_a_forked_child_that_outlives_its_parent_leaves_the_parents_databases_unclosed(project):
    script = """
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
    assert run_script(project, FORKS + script) == ["2"]
    # Closing the last connection would have made a checkpoint, with no right to the folder, and deleted this.
    assert (project.data / "store.sqlite-wal").exists()


def test_a_child_that_is_forked_while_its_parent_begins_to_host_is_connected(project):
    script = """
    is_loading = slow_import("trio")
    (opening := threading.Thread(target=app.open)).start()  # as a takeover does, on a thread of its own
    assert is_loading.wait(20)
    if os.fork() == 0:
        signal.alarm(20)
        print(counter.add(), flush=True)
        os._exit(0)
    opening.join()
    print(os.wait()[1], counter.add())
    """
    assert run_script(project, FORKS + SLOW_IMPORTS + script) == ["1", "0 2"]


def test_a_forked_child_can_connect_to_its_parent(project):
    script = """
    with app.open():
        counter.add()
        if os.fork() == 0:
            with app.connect():
                print(counter.add())
            sys.exit()
        os.wait()
        print(counter.add())
    """
    assert run_script(project, FORKS + script) == ["2", "3"]


def test_the_commands_see_its_objects_while_it_runs(project):
    project.write("script.py", EMBEDS + "\n    app.open()\n    print(counter.add(), flush=True)\n    sys.stdin.read()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "script.py"], cwd=project.root, env=project.env, **pipes) as script:
        assert script.stdout.readline() == b"1\n"
        assert [(row["id"], row["status"]) for row in project.json("objects")] == [("c", "ok")]
        assert project.json("call", "Counter", "c", "add") == 2
