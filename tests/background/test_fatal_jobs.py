"""A firing, message or operation that kills the process costs one object, and no other work is blamed for it."""

import json
import os
import sys
import threading

import pytest
from internals import internals
from operating_app import APP, Site
from support import POSIX, SEGFAULT, Server, wait_for

from melee import App, Durable

SUSPENDED = " is suspended on "


@pytest.fixture
def site(project):
    return Site(project)


def leave(site, *jobs):
    """Stores work for the next server."""
    done = site.project.melee("call", "Boss", "boss", "plan", json.dumps(jobs))
    assert done.returncode == 0, done.stderr


def die(site):
    server = site.launch()
    assert server.process.wait(30) == SEGFAULT, server.output


def supervise(site, is_over=lambda server: SUSPENDED in server.output):
    """Starts the server again after each death. Gives the one that gets that far, and the number of deaths."""
    for deaths in range(12):
        server = site.launch()
        wait_for(lambda server=server: server.process.poll() is not None or is_over(server), timeout=40)
        if server.process.poll() is None:
            server.wait_until_listening()
            return server, deaths
        assert server.process.returncode == SEGFAULT, server.output
    raise AssertionError("every start dies")


def suspended(site, server):
    return {f"{each['class']}/{each['id']}": each for each in site.ask(server, "suspended")}


@pytest.mark.parametrize(
    ("kind", "on", "words"),
    [
        ("timer", {"type": "Message", "kind": "Internal", "method": "do"}, "the timer do of Job/a"),
        ("message", {"type": "Message", "kind": "Inbound", "method": "do"}, "the message do to Job/a"),
        ("mail", {"type": "Operation", "key": "a"}, "the operation mail of Job/a"),
    ],
    ids=["a firing", "a message", "an operation"],
)
def test_a_job_that_segfaults_three_times_suspends_its_object_and_is_done_after_a_resume(site, kind, on, words):
    site.mark("fatal", "a")
    leave(site, (kind, "a"))
    server, deaths = supervise(site)
    assert (deaths, site.begun()) == (3, ["a"] * 3)
    [(name, facts)] = wait_for(lambda: suspended(site, server)).items()
    assert (name, facts["on"]) == ("Job/a", on)
    assert f"The process died three times during {words}." in facts["cause"]
    assert "melee resume Job a" in server.output
    assert server.post("/jobs/a/done", json_body=[]).status == 409
    assert server.post("/jobs/b/done", json_body=[]).json() == [[]]

    site.unmark("fatal", "a")
    assert site.ask(server, "resume", cls="Job", id="a")["answer"] == "Resumed"
    assert wait_for(lambda: site.done(server, "a")) == ["a"]
    assert suspended(site, server) == {}


def test_an_at_most_once_operation_that_kills_the_process_never_runs_again_and_suspends_nothing(site):
    site.mark("fatal", "a")
    leave(site, ("charge", "a"))
    die(site)
    server = site.project.start("serve")
    assert wait_for(lambda: site.done(server, "a")) == ["unknown"]
    assert (site.begun(), suspended(site, server)) == (["a"], {})


def test_work_that_was_running_at_a_death_is_run_again_one_job_at_a_time_and_beside_new_work(site):
    jobs = {"a": "timer", "b": "message", "c": "mail", "d": "own message"}
    site.mark("hold", *jobs)
    server = site.project.start("serve")
    server.post("/plan", json_body=[(kind, name) for name, kind in jobs.items()])
    site.wait_until_begun(*jobs)
    server.kill()

    server = site.project.start("serve")
    for turn in range(1, len(jobs) + 1):
        wait_for(lambda turn=turn: sum(name in jobs for name in site.begun()) >= len(jobs) + turn)
        server.post("/plan", json_body=[("mail", f"new{turn}")])
        wait_for(lambda turn=turn: site.done(server, f"new{turn}"))
        again = [name for name in site.begun() if name in jobs][len(jobs) :]
        assert len(again) == turn
        site.unmark("hold", again[-1])
    wait_for(lambda: all(site.done(server, name) == [name] for name in jobs))
    assert suspended(site, server) == {}


def test_a_job_whose_trial_another_cut_short_has_its_last_one_alone_and_is_cleared(site):
    site.mark("hold", "innocent")
    site.mark("fatal", "killer")
    server = site.project.start("serve")
    server.post("/plan", json_body=[("timer", "innocent")])
    site.wait_until_begun("innocent")
    server.kill()
    leave(site, ("mail", "killer"))
    site.mark("hold", "killer")
    server = site.launch()
    site.wait_until_begun("innocent", times=2)
    site.unmark("hold", "killer")
    assert server.process.wait(30) == SEGFAULT

    server = site.project.start("serve")
    site.wait_until_begun("innocent", times=3)
    assert server.post("/plan", json_body=[("timer", "other")]).status == 204
    assert site.ask(server, "status")["late"] > 0
    assert (site.begun().count("killer"), site.begun().count("other")) == (1, 0)
    site.unmark("fatal", "killer")
    site.unmark("hold", "innocent")
    wait_for(lambda: all(site.done(server, name) == [name] for name in ("innocent", "killer", "other")))
    assert suspended(site, server) == {}


NEIGHBOURS = """
import threading
is_firing = threading.Event()

class Busy(Durable):
    def setup(self):
        self.timer(every=0.001)

    def on_timer(self):
        is_firing.set()
        time.sleep(0.1)

    def ask(self):
        is_firing.clear()

class Killer(Durable):
    def start(self):
        self.timer(at=1)
        Busy.get("b").ask()

    def on_timer(self):
        time.sleep(PAUSE)
        Busy.get("b").ask()
        is_firing.wait(0.3)
        faulthandler._sigsegv()
"""


@pytest.mark.parametrize("pause", [0.05, 0])
@pytest.mark.slow
def test_a_fatal_job_that_calls_an_object_which_is_busy_at_every_death_is_still_found(site, pause):
    site.project.write("app.py", f"{APP}{NEIGHBOURS}PAUSE = {pause}")
    assert site.project.melee("call", "Killer", "k", "start").returncode == 0
    for _ in range(3):
        die(site)
    server = site.launch()
    server.wait_for_output("Killer/k is suspended")
    assert server.output.count(SUSPENDED) == 1


@pytest.mark.slow
def test_a_clean_stop_that_cuts_a_job_short_is_no_death(site):
    site.mark("hold", "a")
    leave(site, ("timer", "a"))
    for times, end in enumerate([Server.kill, Server.kill, Server.stop], 1):
        server = site.project.start("serve", "--grace", "0")
        site.wait_until_begun("a", times=times)
        end(server)
    site.unmark("hold", "a")
    server = site.project.start("serve")
    wait_for(lambda: site.done(server, "a") or suspended(site, server))
    assert (site.done(server, "a"), suspended(site, server)) == (["a"], {})


@pytest.mark.slow
def test_commands_and_clean_stops_between_the_deaths_neither_add_to_the_count_nor_clear_it(site):
    site.mark("fatal", "a")
    leave(site, ("message", "a"))
    for _ in range(2):
        die(site)
        assert site.project.json("suspended") == []
        site.mark("hold", "a")
        times = len(site.begun()) + 1
        server = site.project.start("serve", "--grace", "0")
        site.wait_until_begun("a", times=times)
        assert server.stop() == 0
        site.unmark("hold", "a")
    die(site)
    assert site.project.melee("call", "Job", "b", "done").returncode == 0
    server, deaths = supervise(site)
    assert deaths == 0

    wait_for(lambda: suspended(site, server))
    assert site.ask(server, "discard", cls="Job", id="a")["answer"] == "Discarded"
    assert wait_for(lambda: site.done(server, "boss", "Boss")) == ["Rejected"]
    assert server.post("/jobs/a/done", json_body=[]).json() == [[]]


@pytest.mark.slow
def test_several_fatal_jobs_at_once_are_each_found_and_the_work_beside_them_is_done_once(site):
    fatal = {"a": "timer", "b": "message", "c": "mail"}
    innocent = {f"{kind[0]}{number}": kind for kind in ("timer", "message", "own message") for number in range(3)}
    innocent["letter"] = "mail"
    site.mark("fatal", *fatal)
    site.mark("hold", *fatal, *innocent)
    server = site.project.start("serve")
    server.post("/plan", json_body=[(kind, name) for name, kind in (fatal | innocent).items()])
    site.wait_until_begun(*fatal, *innocent)
    server.kill()
    site.unmark("hold", *fatal, *innocent)

    def is_over(server):
        return "listening" in server.output and all(site.begun().count(name) == 3 for name in fatal) and is_up(server)

    def is_up(server):
        server.wait_until_listening()
        try:
            return len(suspended(site, server)) >= len(fatal)
        except (OSError, ValueError):
            return False

    server, deaths = supervise(site, is_over)
    assert deaths == 2 * len(fatal)
    wait_for(lambda: all(site.done(server, name) == [name] for name in innocent))
    assert sorted(suspended(site, server)) == [f"Job/{name}" for name in fatal]


@pytest.mark.slow
def test_an_on_load_that_kills_the_process_before_a_firing_suspends_its_object(site):
    leave(site, ("timer", "Fragile/a"))
    site.mark("fatal", "on_load")
    server, deaths = supervise(site)
    assert (deaths, list(wait_for(lambda: suspended(site, server)))) == (3, ["Fragile/a"])
    assert "a" not in site.begun()


@pytest.mark.slow
def test_a_message_whose_receivers_setup_kills_the_process_is_stuck_until_a_start_with_a_fix(site):
    site.mark("fatal", "setup")
    leave(site, ("message", "Fragile/a"))
    server, deaths = supervise(site, lambda server: "died three times" in server.output)
    [stuck] = wait_for(lambda: site.ask(server, "objects", only="troubled"))
    assert (deaths, stuck["class"], stuck["id"]) == (3, "Fragile", "a")
    assert "died three times during the message do to Fragile/a" in stuck["cause"]
    assert site.ask(server, "status")["stuck"] == 1
    assert server.stop() == 0

    site.unmark("fatal", "setup")
    server = site.project.start("serve")
    assert wait_for(lambda: site.done(server, "a", "Fragile")) == ["a"]


@pytest.mark.slow
def test_a_fatal_message_that_is_resumed_with_no_fix_has_three_more_lives(site):
    site.mark("fatal", "a")
    leave(site, ("own message", "a"))
    server, _ = supervise(site)
    wait_for(lambda: suspended(site, server))
    server.kill()
    assert site.project.json("resume", "Job", "a")["answer"] == "Resumed"
    assert supervise(site)[1] == 3


@pytest.mark.slow
def test_a_slow_job_that_outlives_its_trial_is_cleared_and_lets_the_next_have_its_own(site):
    site.mark("hold", "slow", "killer")
    site.mark("fatal", "killer")
    server = site.project.start("serve")
    server.post("/plan", json_body=[("timer", "slow")])
    site.wait_until_begun("slow")
    server.kill()
    server = site.project.start("serve")
    site.wait_until_begun("slow", times=2)
    server.post("/plan", json_body=[("mail", "killer")])
    site.wait_until_begun("killer")
    server.kill()  # one more death within its trial would have the slow job suspended

    site.unmark("hold", "killer")
    die(site)
    assert (site.begun().count("slow"), site.begun().count("killer")) == (3, 2)
    site.unmark("hold", "slow")
    server, _ = supervise(site)
    assert wait_for(lambda: site.done(server, "slow")) == ["slow"]
    assert list(wait_for(lambda: suspended(site, server))) == ["Job/killer"]


OPENS = "import time\nfrom app import *\napp.open()\nprint('open', flush=True)\ntime.sleep(600)"


@pytest.mark.slow
def test_a_fatal_job_ends_three_of_the_processes_that_take_over_from_each_other_and_the_fourth_goes_on(site):
    site.mark("hold", "a")
    site.mark("fatal", "a")
    leave(site, ("message", "a"))
    programs = [site.launch(sys.executable, "-c", OPENS) for _ in range(4)]
    for program in programs:
        program.wait_for_output("open")
    site.unmark("hold", "a")
    wait_for(lambda: any(SUSPENDED in program.output for program in programs), timeout=40)
    assert sorted(program.process.poll() or 0 for program in programs) == [SEGFAULT] * 3 + [0]
    assert [each["id"] for each in site.project.json("suspended")] == ["a"]


@pytest.mark.slow
def test_a_fatal_job_ends_only_three_runs_of_a_short_script(site):
    site.mark("fatal", "a")
    leave(site, ("mail", "a"))
    runs = [site.project.run(sys.executable, "-c", "from app import *\napp.open()") for _ in range(4)]
    assert [run.returncode for run in runs] == [SEGFAULT] * 3 + [0]
    assert [each["id"] for each in site.project.json("suspended")] == ["a"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["timer", "message", "mail"])
def test_the_deaths_still_count_when_the_class_is_renamed_between_them(site, kind):
    site.mark("fatal", "a")
    leave(site, (kind, "a"))
    die(site), die(site)
    site.project.write("app.py", APP.replace("Job", "Task").replace("App(", 'App(renames={"Job": "Task"}, '))
    server, deaths = supervise(site)
    assert (deaths, list(wait_for(lambda: suspended(site, server)))) == (1, ["Task/a"])


@pytest.mark.slow
@pytest.mark.parametrize("death", ["os._exit(0)", "faulthandler._sigabrt()", "os.kill(os.getpid(), 9)"])
def test_any_sudden_end_is_a_death_even_in_the_method_that_gets_an_operations_result(site, death):
    site.project.write("app.py", APP.replace('self._note("unknown" if result is melee.UNKNOWN else result)', death))
    leave(site, ("mail", "a"))
    for _ in range(3):
        site.launch().process.wait(30)
    server = site.project.start("serve")
    facts = wait_for(lambda: suspended(site, server))["Job/a"]
    assert (facts["on"]["method"], site.begun()) == ("_ended", ["a"])


@pytest.mark.slow
@pytest.mark.parametrize("remedy", ["restore saved --yes", "reset --yes", "objects Job a --destroy"])
def test_a_new_job_is_not_blamed_for_the_deaths_of_one_that_has_been_removed(site, remedy):
    leave(site)
    assert site.project.melee("backup", "saved").returncode == 0
    site.mark("fatal", "a")
    leave(site, ("timer", "a"))
    die(site), die(site), die(site)
    assert site.project.melee(*remedy.split()).returncode == 0
    site.unmark("fatal", "a")
    leave(site, ("timer", "a"))
    server = site.project.start("serve")
    wait_for(lambda: site.done(server, "a") or suspended(site, server))
    assert (site.done(server, "a"), suspended(site, server)) == (["a"], {})


class Ticker(Durable):
    ended = threading.Event()

    def start(self, count):
        self.timer(self.start, count - 1, after=0) if count else self.ended.set()


def test_keeping_track_of_running_jobs_syncs_nothing(tmp_path, monkeypatch):
    synced = []

    def noting(sync):
        return lambda descriptor: (synced.append(os.fstat(descriptor).st_ino), sync(descriptor))

    for name in {"fsync", "fdatasync"} & set(vars(os)):
        monkeypatch.setattr(os, name, noting(getattr(os, name)))
    if not POSIX:  # where melee calls the system itself
        monkeypatch.setattr(internals.system, "sync", noting(internals.system.sync))
    with App(classes=[Ticker], data=tmp_path).open():
        Ticker.get("a").start(200)
        assert Ticker.ended.wait(30)
        store, running = ((tmp_path / name).stat().st_ino for name in ("store.sqlite-wal", "running"))
    assert store in synced and running not in synced


def test_a_damaged_list_of_running_jobs_suspends_nothing(site):
    leave(site, ("timer", "a"))
    (site.project.data / "running").write_bytes(b"\xff not what melee wrote" * 7)
    server = site.project.start("serve")
    assert wait_for(lambda: site.done(server, "a")) == ["a"]
    assert suspended(site, server) == {}
