"""A handler may use multiprocessing, whose children take nothing of the server's with them."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import Project, wait_for

SOURCE = """
    import multiprocessing, os, time
    from concurrent.futures import ProcessPoolExecutor
    from pathlib import Path

    from melee import App, Durable

    app = App()

    def square(number):
        return number * number

    def linger(name):
        Path(f"{name}.new").write_text(str(os.getpid()))
        os.rename(f"{name}.new", name)
        time.sleep(60)

    def wait_for_file(name):
        while not os.path.exists(name):
            time.sleep(0.005)

    def squares(how, name):
        others = set(multiprocessing.active_children())
        with multiprocessing.get_context(how).Pool(2) as pool:
            children = [child.pid for child in set(multiprocessing.active_children()) - others]
            pool.apply_async(linger, [name])  # so that leaving the block has to end a busy child
            wait_for_file(name)
            return {"squares": pool.map(square, [1, 2, 3]), "children": children}

    class Sums(Durable):
        def squares(self, how, name):
            return self.storage.put("last", squares(how, name))

    app.post("/handler")(lambda request: squares(*request.json()))
    app.post("/step")(lambda request: Sums.get("a").squares(*request.json()))
    app.get("/")(lambda request: "alive")

    @app.post("/executor")
    def executor(request):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return list(pool.map(square, [1, 2, 3]))

    @app.post("/terminate")
    def terminate(request):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        child.start()
        child.terminate()  # at once, before the child has run any code of its own
        child.join()
        return [child.exitcode]

    @app.post("/stuck")
    def stuck(request):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(linger, ["stuck"])
"""


@contextlib.contextmanager
def serving(project, command="serve", *options):
    """A server in a process group of its own, which is killed with any children that it leaves."""
    project.write("app.py", SOURCE)
    server = project.start(command, "--timeout", "15", *options, start_new_session=True)
    try:
        yield server
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.process.pid, signal.SIGKILL)
        project.close()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("children"))
    with serving(project, "dev") as server:
        yield project, server


def has_ended(project, pid):
    return project.run("ps", "-o", "stat=", "-p", str(pid)).stdout.strip()[:1] in ("", "Z")


@pytest.mark.parametrize(
    ("place", "how"), [("handler", "fork"), ("handler", "spawn"), ("handler", "forkserver"), ("step", "fork")]
)
def test_a_pool_ends_and_none_of_its_children_outlives_it(shared, place, how):
    project, server = shared
    reply = server.post(f"/{place}", json_body=[how, f"{place}-{how}"])
    assert reply.status == 200, server.output
    assert reply.json()["squares"] == [1, 4, 9]
    assert [has_ended(project, pid) for pid in reply.json()["children"]] == [True, True]
    assert server.get("/").text == "alive"


def test_a_process_pool_executor_works(shared):
    assert shared[1].post("/executor").json() == [1, 4, 9]


def test_a_child_that_is_terminated_as_it_starts_ends_and_the_server_goes_on(shared):
    for _ in range(5):
        assert shared[1].post("/terminate").json() == [-signal.SIGTERM]
    assert shared[1].get("/").text == "alive"


def test_a_server_that_is_stopped_leaves_no_child_of_a_pool_behind(project):
    with ThreadPoolExecutor(1) as thread, serving(project, "serve", "--grace", "0.2") as server:
        thread.submit(server.post, "/stuck")
        wait_for((project.root / "stuck").exists)
        assert server.stop() == 0
        wait_for(lambda: has_ended(project, (project.root / "stuck").read_text()))


def test_the_child_of_a_killed_server_holds_neither_its_port_nor_its_data(project):
    with ThreadPoolExecutor(1) as thread, serving(project) as server:
        thread.submit(server.post, "/stuck")
        wait_for((project.root / "stuck").exists)
        server.process.kill()
        server.process.wait()
        assert project.start("serve", "--port", str(server.port)).get("/").text == "alive"
