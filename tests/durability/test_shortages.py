"""A shortage of descriptors, threads or room fails only what needs them just then, and nothing once it is over."""

import contextlib
import http.client
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from development.test_reload import APP, at_version, save, version
from faults_app import answer, call, connect, limited, posting
from support import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it sets another process's limits")


@contextlib.contextmanager
def lowered(server, limit, value):
    before = resource.prlimit(server.process.pid, limit)
    resource.prlimit(server.process.pid, limit, (value, before[1]))
    try:
        yield
    finally:
        resource.prlimit(server.process.pid, limit, before)


def test_a_save_that_is_made_while_there_are_no_descriptors_is_served_once_there_are(project):
    telling = """
import sys
sys.addaudithook(lambda event, _: event in ("os.listdir", "os.scandir") and os.write(1, b"listing\\n"))
app.get("/mark")(lambda request: None)
"""
    project.write("app.py", APP + telling)
    server = project.start("dev")
    server.get("/mark")
    server.wait_for_output("GET /mark")
    with lowered(server, resource.RLIMIT_NOFILE, 3):
        listings = server.output.count("listing")
        save(project, "app.py", at_version(2))
        wait_for(lambda: server.output.count("listing") > listings + 10 or "Too many open files" in server.output)
    wait_for(lambda: version(server) == 2)


@pytest.mark.slow
def test_a_reload_whose_migration_found_no_room_is_tried_again_with_no_save(project):
    project.write("app.py", APP + "app.get('/rows')(lambda request: app.db.query('SELECT count(*) AS n FROM t'))")
    project.write("db/migrations/001.sql", "CREATE TABLE t (x);")
    server = project.start("dev")
    with lowered(server, resource.RLIMIT_FSIZE, 500_000):
        save(project, "db/migrations/002.sql", "INSERT INTO t VALUES (zeroblob(1000000));")
        server.wait_for_output("app.sqlite")
    server.wait_for_output("reloaded in")
    assert server.get("/rows").json() == [{"n": 1}]


def test_however_few_descriptors_are_left_app_open_either_raises_or_fires_timers(project):
    script = """
        import contextlib, itertools, os, resource, threading, melee

        class Bell(melee.Durable):
            def arm(self):
                self.timer(after=0)

            def on_timer(self):
                rung.set()

        app, rung = melee.App(classes=[Bell]), threading.Event()
        app.open().close()
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        for left in itertools.count():
            hoard = []
            with contextlib.suppress(OSError):
                while True:
                    hoard.append(os.open(os.devnull, os.O_RDONLY))
            for _ in range(left):
                os.close(hoard.pop())
            try:
                app.open()
                break
            except (melee.Error, OSError) as error:
                assert "already" not in str(error), error
            finally:
                while hoard:
                    os.close(hoard.pop())
        Bell.get("b").arm()
        print(left > 0, rung.wait(15))
    """
    project.write("script.py", script)
    done = project.run(sys.executable, "script.py", timeout=30)
    assert (done.returncode, done.stdout) == (0, "True True\n"), done.stderr


def test_a_large_file_for_which_no_thread_can_be_started_costs_only_its_own_connection(project):
    source = """
        import os, threading, melee

        def start(thread, start=threading.Thread.start):
            if os.path.exists("short"):
                raise RuntimeError("can't start new thread")
            start(thread)

        app, threading.Thread.start = melee.App(), start
    """
    project.write("app.py", source)
    project.write("public/film.mp4", film := bytes(3 * 2**20))
    server = project.start("serve")
    assert server.get("/").status == 404  # after which there is a thread for requests
    short = project.write("short", "")
    with pytest.raises(http.client.IncompleteRead):
        server.get("/film.mp4")
    short.unlink()
    assert server.get("/film.mp4").body == film


def test_with_128_descriptors_it_serves_more_objects_than_that_and_outlasts_a_leak(served):
    server, ids = served.start("serve", preexec_fn=limited(128)), range(130)
    with ThreadPoolExecutor(16) as pool:
        for count in (1, 2):
            assert set(pool.map(lambda id: call(server, "add", id), ids)) == {count}

    with connect(server) as client:

        def post(path):
            client.sendall(posting(path))
            return answer(client)

        assert post("/hoard")[0] == 204
        assert post("/add/0") == (200, b"[3]")  # by unloading the others
        assert post("/hoard")[0] == post("/hoard")[0] == 204
        with connect(server, posting("/add/1")) as latecomer:
            assert post("/release")[0] == 204
            status, body = answer(latecomer)
    assert (status, body) == (200, b"[3]") or status == 500
    assert (call(server, "value", "1"), call(server, "add", "2")) == (2 + (status == 200), 3)
    assert {row["status"] for row in served.json("objects")} == {"ok"}
