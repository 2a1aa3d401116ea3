"""A process that gevent has patched cannot host objects. It is told so, and it can connect to a worker."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
from support import Server

pytestmark = pytest.mark.skipif(not find_spec("gevent"), reason="gevent is not installed")

OBJECTS = """
    import os, time, melee

    class Counter(melee.Durable):
        def add(self):
            return self.storage.put("n", self.value() + 1)

        def value(self):
            return self.storage.get("n", 0)

        def refuse(self):
            raise melee.Reject("no")

        def wait_for_release(self):
            while not os.path.exists("released"):
                time.sleep(0.01)
            return "released"

    app, counter = melee.App(classes=[Counter], root="."), Counter.get("c")
"""
PATCH = "from gevent import monkey; monkey.patch_all()"
ORDERS = {
    "patched first": f"{PATCH}\nfrom objects import *\n",
    "imported first": f"from objects import *\n{PATCH}\n",
}
SHOP = """
    from flask import Flask
    from objects import app, counter

    app.{}()
    web = Flask(__name__)
    web.get("/")(lambda: {{"visit": counter.add()}})
"""


@pytest.fixture
def project(project):
    project.write("objects.py", OBJECTS)
    project.write("db/migrations/001_marks.sql", "CREATE TABLE marks (n);")
    return project


def run(project, order, code):
    done = project.run(sys.executable, project.write("script.py", ORDERS[order] + textwrap.dedent(code)), timeout=30)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("order", ORDERS)
def test_open_says_in_one_sentence_to_connect_instead(project, order):
    code = """
        try:
            app.open()
        except melee.Error as error:
            print(error)
    """
    [line] = run(project, order, code).splitlines()
    assert "gevent" in line and "app.connect()" in line and "melee worker" in line


def test_gevent_that_is_imported_and_has_patched_nothing_is_no_obstacle(project):
    code = "import gevent.monkey\nfrom objects import *\nwith app.open(): print(counter.add())"
    assert project.run(sys.executable, "-c", code).stdout == "1\n"


@pytest.mark.parametrize("order", ORDERS)
def test_connect_works_from_many_greenlets_and_a_slow_call_holds_up_no_other(project, order):
    code = """
        import gevent

        with app.connect():
            slow = gevent.spawn(Counter.get("slow").wait_for_release)
            adders = [gevent.spawn(counter.add) for _ in range(30)]
            assert sorted(adder.get() for adder in adders) == list(range(1, 31))
            open("released", "w").close()
            assert slow.get() == "released"

            assert melee.send(counter.refuse, request_id="1").reason == "no"
            assert Counter.count() == len(app.operator.objects()) == 2
            app.db.run("INSERT INTO marks VALUES (1)")
            assert app.db.query("SELECT * FROM marks") == [{"n": 1}]
            for value in melee.watch(counter.value):
                if value == 32:
                    break
                gevent.spawn(counter.add)
        print("done")
    """
    project.start("worker", "--app", "objects:app")
    assert run(project, order, code) == "done\n"


@contextlib.contextmanager
def gunicorn(project, how):
    project.write("shop.py", SHOP.format(how))
    command = [sys.executable, "-m", "gunicorn", "shop:web", "-k", "gevent", "-b", "127.0.0.1:0", "--no-control-socket"]
    site = Server(command, cwd=project.root, env=project.env, stdin=subprocess.DEVNULL, start_new_session=True)
    try:
        site.wait_for_output("Listening at")
        site.port = int(re.search(r"Listening at: http://\S+:(\d+)", site.output)[1])
        yield site
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(site.process.pid, signal.SIGKILL)
        site.process.wait()


@pytest.mark.slow
def test_under_gunicorn_the_flask_recipe_gives_the_way_out(project):
    with gunicorn(project, "open") as site:
        site.wait_for_output("app.connect()")
        assert "epoll" not in site.output


@pytest.mark.slow
def test_and_the_way_out_works_there(project):
    project.start("worker", "--app", "objects:app")
    with gunicorn(project, "connect") as site, ThreadPoolExecutor(8) as threads:
        assert sorted(threads.map(lambda _: site.get("/").json()["visit"], range(40))) == list(range(1, 41))
