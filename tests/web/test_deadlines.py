"""A request past its timeout is answered 504, and what it was doing is cut off."""

import contextlib
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from contract_app import Tally, remote_error, tally_project, wait_at
from form import OUR_CODE
from support import wait_for

from melee import App, Durable, Reject

SOURCE = """
    class Stuck(Durable):
        def setup(self):
            if self.id == "setup" and not os.path.exists("setup.open"):
                self.storage.put("written", True)
                wait_at("setup")

        def stick(self):
            self.storage.put("written", True)
            self.timer(after=3600)
            self.cached = True
            try:
                getattr(self, f"_{self.id}")()
            finally:
                Path(f"{self.id}.ended").touch()

        def _sleep(self):
            wait_at("sleep")

        def _spin(self):
            while True:
                pass

        def _sql(self):
            self.storage.query("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n")

        def _nested(self):
            Tally.get("inner").hang("nested")

        def _shared(self):
            with app.db.transaction():
                app.db.exec("CREATE TABLE lost (x)")
                wait_at("shared")

        def _stubborn(self):
            wait_at("stubborn")
            late = [lambda: self.storage.put("written", True), lambda: self.timer(after=0), self.destroy]
            for write in [*late, Tally.get("late").add, lambda: app.db.exec("CREATE TABLE lost (x)")]:
                try:
                    write()
                except Exception:
                    pass

        def traces(self):
            return [self.storage.get("written"), hasattr(self, "cached")]

    class Busy(Durable):
        def start(self):
            self.timer(after=0.05)

        def on_timer(self):
            wait_at("firing")
            self.storage.put("fired", True)

        def mark(self):
            self.storage.put("marked", True)

    @app.post("/stuck/:id")
    def stuck(request):
        Stuck.get(request.params["id"]).stick()

    @app.post("/busy")
    def busy(request):
        Busy.get("b").mark()

    @app.post("/route")
    def route(request):
        Tally.get("earlier").add()
        wait_at("route")

    @app.post("/tables")
    def tables(request):
        app.db.exec("CREATE TABLE IF NOT EXISTS kept (x)")
        return app.db.query("SELECT name FROM sqlite_schema WHERE name IN ('kept', 'lost')")
"""
KINDS = ["sleep", "spin", "sql", "nested", "shared", "stubborn", "setup"]
APP = App(classes=[Tally])


@pytest.fixture(scope="module")
def late(tmp_path_factory):
    """A server on which every kind of stuck request has been made at once, and the statuses that they got."""
    with contextlib.closing(tally_project(tmp_path_factory.mktemp("deadlines"), SOURCE)) as project:
        server = project.start("serve", "--timeout", "2")
        with APP.connect(data=project.data), ThreadPoolExecutor(16) as threads:
            APP.operator.call("Busy", "b", "start")
            wait_for((project.root / "firing.reached").exists)
            paths = ["/busy", "/route", *(f"/stuck/{kind}" for kind in KINDS)]
            remote = threads.submit(Tally.get("remote").hang, "remote")
            statuses = dict(zip(paths, threads.map(lambda path: server.post(path).status, paths), strict=True))
            yield project, server, statuses, remote


def stored(cls, id):
    return APP.operator.inspect(cls, id)["state"]["values"]


def test_every_kind_of_stuck_request_is_answered_504(late):
    _, server, statuses, _ = late
    assert set(statuses.values()) == {504}, statuses
    server.wait_for_output("POST /stuck/sleep 504")
    assert OUR_CODE not in server.output


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_a_running_call_is_rolled_back_and_its_object_serves_the_next_caller(late, kind):
    assert APP.operator.call("Stuck", kind, "traces") == [None, False]
    assert APP.operator.inspect("Stuck", kind)["timer_at"] is None


@pytest.mark.parametrize("kind", ["spin", "sql"])
def test_a_call_that_would_keep_a_processor_busy_is_ended(late, kind):
    wait_for((late[0].root / f"{kind}.ended").exists)


def test_every_object_in_a_chain_is_freed(late):
    assert Tally.get("inner").add() == 1


def test_a_stuck_setup_leaves_no_object(late):
    assert APP.operator.inspect("Stuck", "setup") is None
    (late[0].root / "setup.open").touch()
    assert APP.operator.call("Stuck", "setup", "traces") == [None, False]


def test_a_stuck_transaction_on_app_db_is_rolled_back_and_frees_it(late):
    assert late[1].post("/tables").json() == [{"name": "kept"}]


def test_a_call_that_wakes_after_it_was_cut_off_can_change_nothing(late):
    project, server, *_ = late
    APP.operator.call("Stuck", "stubborn", "traces")
    (project.root / "stubborn.open").touch()
    wait_for((project.root / "stubborn.ended").exists)
    assert (stored("Stuck", "stubborn"), APP.operator.inspect(Tally, "late")) == ({}, None)
    assert server.post("/tables").json() == [{"name": "kept"}]


def test_a_call_that_was_still_waiting_never_runs_and_the_firing_ahead_of_it_goes_on(late):
    (late[0].root / "firing.open").touch()
    late[1].wait_for_output("timer Busy/b -> on_timer\n")
    APP.operator.fire("Busy", "b")  # which takes its turn behind whatever still waits
    assert stored("Busy", "b") == {"fired": True}


def test_steps_that_had_committed_stay(late):
    assert Tally.get("earlier").total() == 1


def test_a_call_from_another_process_times_out_too(late):
    with remote_error("Timeout"):
        late[3].result()
    assert Tally.get("remote").total() == 0


class Slow(Durable):
    def start(self, gate):
        self.storage.put("gate", gate)
        self.timer(after=0.01)

    def on_timer(self):
        self.storage.put("written", True)
        wait_at(self.storage.get("gate"))


def test_a_step_with_no_request_has_five_minutes(tmp_path, monkeypatch):
    app, real, skipped = App(classes=[Slow]), time.monotonic, [0]
    monkeypatch.setattr(time, "monotonic", lambda: real() + skipped[0])
    with app.open(data=tmp_path):
        for id, seconds in (("first", 200), ("second", 101)):
            Slow.get(id).start(str(tmp_path / id))
            wait_for((tmp_path / f"{id}.reached").exists)
            skipped[0] += seconds
        wait_for(lambda: Slow.list()[0]["status"] == "failing")
        assert "written" not in app.operator.inspect(Slow, "first")["state"]["values"]
        for id in ("first", "second"):
            (tmp_path / f"{id}.open").touch()
        wait_for(lambda: "written" in app.operator.inspect(Slow, "second")["state"]["values"])
        assert Slow.list()[1]["timer_at"] is None


def test_a_collection_that_frees_a_thread_local_does_not_hang_the_server_at_a_deadline(project):
    # Python 3.11 can collect inside sys._current_frames(), under a lock that freeing a threading.local takes too.
    source = """
        import gc, threading

        @app.post("/spin")
        def spin(request):
            gc.callbacks.append(lambda *_: threading.local())
            gc.set_threshold(1)
            try:
                while True:
                    pass
            finally:
                Path("ended").touch()
    """
    tally_project(project.root, source)
    assert project.start("serve", "--timeout", "1").post("/spin").status == 504
    wait_for((project.root / "ended").exists)


def test_no_collection_happens_while_the_watchdog_reads_another_threads_stack(project):
    # In Python 3.11 a finalizer could then let that thread run on, and free the frame that is being read.
    source = """
        import gc, pdb, sys

        def look(*_):
            if sys._getframe(1).f_code.co_name == "walk_stack":
                Path("collected").touch()

        @app.post("/spin")
        def spin(request):
            gc.callbacks.append(look)
            gc.set_threshold(1)
            while True:
                pass
    """
    tally_project(project.root, source)
    assert project.start("serve", "--timeout", "1").post("/spin").status == 504
    assert not (project.root / "collected").exists()


def when_this_task_ends(notify):
    """Calls `notify` once this thread is back in the loop of melee's that gave it its work."""
    *_, task, _loop = (frame for frame, _ in traceback.walk_stack(None) if OUR_CODE in frame.f_code.co_filename)
    sys.setprofile(lambda frame, event, _: frame is task and event == "return" and notify())


def test_a_firing_that_is_cut_off_during_a_delivery_commits_no_part_of_a_later_step(tmp_path, monkeypatch):
    class Till(Durable):
        def start(self):
            self.timer(after=3600)
            self.outbox.send(Till.get("other").pass_an_hour)

        def pass_an_hour(self):  # so that the delivery is the first to find its sender's timer due
            skipped["time"] = 3600

        def on_timer(self):
            if not (tmp_path / "firing.reached").exists():
                when_this_task_ends(unwound.set)
                wait_at(tmp_path / "firing")

        def refuse(self):
            self.storage.put("half", True)
            wait_at(tmp_path / "step")
            raise Reject("no")

    app, unwound, skipped = App(classes=[Till]), threading.Event(), {"time": 0, "monotonic": 0}
    for clock, real in (("time", time.time), ("monotonic", time.monotonic)):
        monkeypatch.setattr(time, clock, lambda clock=clock, real=real: real() + skipped[clock])
    with ThreadPoolExecutor(1) as thread, app.open(data=tmp_path / "data"), contextlib.ExitStack() as stack:
        for gate in ("firing", "step"):
            stack.callback((tmp_path / f"{gate}.open").touch)
        Till.get("t").start()
        wait_for((tmp_path / "firing.reached").exists)
        skipped["monotonic"] = 301
        wait_for(lambda: Till.list()[0]["status"] == "failing")
        refusal = thread.submit(Till.get("t").refuse)
        wait_for((tmp_path / "step.reached").exists)
        (tmp_path / "firing.open").touch()
        wait_for(unwound.is_set)
        (tmp_path / "step.open").touch()
        assert isinstance(refusal.exception(), Reject)
        assert app.operator.inspect(Till, "t")["state"]["values"] == {}


def test_a_deadline_that_passes_while_a_reply_is_being_stored_suspends_nothing(project):
    source = """
        import json, types

        def dawdle(encoder, value, encode=json.JSONEncoder.iterencode, clock=time.monotonic, **options):
            end = clock() + 1.5 * ("a huge reply" in str(value))
            while clock() < end:
                pass
            return encode(encoder, value, **options)

        # With json's globals it passes for the standard library, at work on a value that takes this long.
        json.JSONEncoder.iterencode = types.FunctionType(dawdle.__code__, vars(json), argdefs=dawdle.__defaults__)

        class Report(Durable):
            def build(self):
                return "a huge reply"

        @app.post("/")
        def build(request):
            send(Report.get("r").build, request_id="1")
    """
    tally_project(project.root, source)
    server = project.start("serve", "--timeout", "1")
    assert server.post("/").status in (204, 504)
    assert server.stop() == 0
    assert project.json("suspended") == []


@pytest.mark.parametrize("log", ["logging.getLogger('chatter').warning", "self.log.info"])
@pytest.mark.slow
def test_loops_that_log_end_at_their_deadline_and_others_go_on_logging(project, log):
    source = f"""
        import logging

        logging.getLogger("chatter").addHandler(logging.FileHandler(os.devnull))
        logging.getLogger("chatter").propagate = False

        class Chatter(Durable):
            def loop(self):
                try:
                    while True:
                        {log}("again")
                finally:
                    Path(self.id + ".ended").touch()

            def once(self):
                {log}("once")

        app.post("/loop/:id")(lambda request: Chatter.get(request.params["id"]).loop())
        app.post("/once")(lambda request: Chatter.get("other").once())
    """
    tally_project(project.root, source)
    server, ids = project.start("serve", "--timeout", "1"), "abcd"  # several, so that they wait for the handler's lock
    with ThreadPoolExecutor(len(ids)) as threads:
        assert set(threads.map(lambda id: server.post(f"/loop/{id}").status, ids)) == {504}
    wait_for(lambda: all((project.root / f"{id}.ended").exists() for id in ids))
    assert server.post("/once").status == 204
    server.wait_for_output("POST /once 204")
    assert server.stop() == 0
