"""A stop takes no more work, gives what is running its grace, and names what it has to leave."""

import json
import re
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from urllib.request import urlopen

import pytest
from operating_app import Site
from support import is_listening, wait_for
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from melee import App

FOR_EVER = "3600"  # a grace that no test outlasts
WARNING = "The stop did not wait any longer for "


@pytest.fixture
def site(project):
    return Site(project)


@pytest.fixture
def threads(site):
    with ThreadPoolExecutor(4) as threads:
        yield threads
        site.project.close()


def begin_stop(server, how=signal.SIGTERM):
    server.process.send_signal(how)
    wait_for(lambda: not is_listening(server.port))


def ended(server):
    """The exit code, once all of the output has been read."""
    server.process.wait(30)
    return server.stop()


def left(server):
    [names] = re.findall(f"{WARNING}(.*)\\.$", server.output, re.MULTILINE)
    return sorted(names.split(", "))


def done(site, id):
    return site.project.json("inspect", "Job", id)["state"]["values"].get("done", [])


def script(site, text, **options):
    site.project.env["APP_OPTIONS"] = json.dumps(options)
    site.project.write("script.py", f"import time, trio, melee\nfrom app import *\n{text}")
    return site.launch(sys.executable, "-u", "script.py")


def test_a_request_a_stream_a_firing_a_message_and_a_charge_all_end_within_the_grace(site, threads):
    jobs = {"a": "timer", "b": "message", "c": "charge"}
    site.mark("hold", "request", "stream", *jobs)
    server = site.project.start("serve")
    request = threads.submit(server.post, "/jobs/request/do", json_body=["request"])
    stream = threads.submit(server.get, "/stream/stream")
    server.post("/plan", json_body=[(kind, name) for name, kind in jobs.items()])
    site.wait_until_begun("request", "stream", *jobs)
    begin_stop(server)
    site.unmark("hold", "request")
    assert (request.result().status, request.result().headers["Connection"]) == (200, "close")
    site.unmark("hold", *jobs)
    server.wait_for_output("timer Job/a")
    site.unmark("hold", "stream")
    assert stream.result().text == "first stream"
    assert ended(server) == 0
    assert WARNING not in server.output

    server = site.project.start("serve")
    assert [site.done(server, name) for name in ("request", *jobs)] == [["request"], ["a"], ["b"], ["c"]]
    assert sorted(site.begun()) == ["a", "b", "c", "request", "stream"]


def test_what_outlasts_the_grace_is_named_and_is_done_after_the_next_start(site, threads):
    jobs = {"a": "timer", "b": "message", "c": "mail", "d": "charge"}
    site.mark("hold", "request", *jobs)
    server = site.project.start("serve", "--grace", "0.1")
    request = threads.submit(server.post, "/jobs/request/do", json_body=["request"])
    server.post("/plan", json_body=[(kind, name) for name, kind in jobs.items()])
    site.wait_until_begun("request", *jobs)
    assert server.stop() == 0
    assert request.result().status == 503
    assert left(server) == [
        "POST /jobs/request/do",
        "the message do to Job/b",
        "the operation charge of Job/d",
        "the operation mail of Job/c",
        "the timer do of Job/a",
    ]

    site.unmark("hold", "request", *jobs)
    server = site.project.start("serve")
    wait_for(lambda: [site.done(server, name) for name in jobs] == [["a"], ["b"], ["c"], ["unknown"]])
    assert site.done(server, "request") == []


def test_a_consumer_and_a_streamed_response_that_outlast_the_grace_are_named(site):
    site.mark("hold", "a", "stream")
    server = site.project.start("serve", "--grace", "0")
    server.post("/plan", json_body=[("entry", "a")])
    with urlopen(f"{server.url}/stream/stream"):
        site.wait_until_begun("a", "stream")
        assert server.stop() == 0
    assert left(server) == ["GET /stream/stream", "the consumer reader"]


def test_a_stopping_server_begins_no_work_and_no_more_of_a_backlog(site):
    site.mark("hold", "a.1", "b.1", "c.1", "d.1")
    server = site.project.start("serve", "--grace", FOR_EVER)
    server.post("/plan", json_body=[("message", "a.1"), ("message", "a.2")])
    for id, kind in {"b": "timer", "c": "own message", "d": "entry"}.items():
        server.post(f"/jobs/{id}/give_several", json_body=[kind, [f"{id}.1", f"{id}.2"]])
    site.wait_until_begun("a.1", "b.1", "c.1", "d.1")
    begin_stop(server)
    site.unmark("hold", "a.1", "b.1", "c.1", "d.1")
    assert ended(server) == 0
    assert sorted(site.begun()) == ["a.1", "b.1", "c.1", "d.1"]

    server = site.project.start("serve")
    site.wait_until_begun("a.2", "b.2", "c.2", "d.2")
    assert len(site.begun()) == 8


def test_idle_connections_and_clients_do_not_hold_up_a_stop(site):
    server = site.project.start("serve", "--grace", FOR_EVER)
    with (
        socket.create_connection(("127.0.0.1", server.port)),
        urlopen(f"{server.url}/join/a"),
        connect(f"ws://127.0.0.1:{server.port}/join/a", proxy=None) as websocket,
    ):
        assert server.stop() == 0
        with pytest.raises(ConnectionClosed):
            websocket.recv(15)
    assert websocket.close_code == 1001
    assert WARNING not in server.output


def test_a_second_signal_ends_the_wait_and_the_option_wins_over_the_app(site):
    site.mark("hold", "a")
    site.project.env["APP_OPTIONS"] = '{"grace": 0}'
    server = site.project.start("serve", "--grace", FOR_EVER)
    site.mark("hold", "b")
    server.post("/plan", json_body=[("mail", "a"), ("timer", "b")])
    site.wait_until_begun("a", "b")
    begin_stop(server)
    site.unmark("hold", "b")
    server.wait_for_output("timer Job/b")
    assert server.stop(signal.SIGINT) == 0
    assert left(server) == ["the operation mail of Job/a"]


def test_a_worker_answers_the_call_that_a_connected_process_has_under_way(site):
    site.mark("hold", "a")
    worker = site.project.start("worker", "--grace", FOR_EVER)
    caller = script(site, "app.connect()\nJob.get('a').do('a')\nprint('answered')")
    site.wait_until_begun("a")
    begin_stop(worker, signal.SIGINT)
    site.unmark("hold", "a")
    assert (ended(caller), caller.output) == (0, "answered\n")
    assert ended(worker) == 0


def test_melee_dev_does_not_wait_for_the_grace(site):
    site.mark("hold", "a")
    site.project.env["APP_OPTIONS"] = f'{{"grace": {FOR_EVER}}}'
    server = site.project.start("dev")
    server.post("/plan", json_body=[("mail", "a")])
    site.wait_until_begun("a")
    assert server.stop() == 0
    assert left(server) == ["the operation mail of Job/a"]


@pytest.mark.slow
def test_the_grace_is_eight_seconds_by_default(site):
    site.mark("hold", "a")
    server = site.project.start("serve")
    server.post("/plan", json_body=[("mail", "a")])
    site.wait_until_begun("a")
    started = time.monotonic()
    assert server.stop() == 0  # within 15 s
    assert time.monotonic() - started >= 8
    assert left(server) == ["the operation mail of Job/a"]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["serve", "worker"])
def test_a_server_with_no_option_has_the_apps_grace(site, command):
    site.mark("hold", "a")
    site.project.env["APP_OPTIONS"] = '{"grace": 0.3}'
    server = site.project.start(command)
    site.ask(server, "call", cls="Job", id="a", method="give", args=["mail", "a"])
    site.wait_until_begun("a")
    started = time.monotonic()
    assert server.stop() == 0
    assert 0.3 <= time.monotonic() - started < 8
    assert left(server) == ["the operation mail of Job/a"]


START = "Boss.get('boss').plan([['mail', 'a'], ['message', 'b'], ['charge', 'c'], ['entry', 'd']])"
ENDINGS = {
    "exit": f"app.open()\n{START}",
    "running": f"async def main():\n async with app.running():\n  await trio.to_thread.run_sync(lambda: {START})\n"
    "trio.run(main)",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_script_finishes_the_work_that_it_started_and_what_that_brings(site, ending):
    slowly = "import app as module\nquick = work\nmodule.work = lambda name: time.sleep(0.1) or quick(name)\n"
    process = script(site, slowly + ENDINGS[ending], grace=3600)
    assert (ended(process), process.output) == (0, "")
    assert sorted(site.begun()) == ["a", "b", "c", "d"]
    assert site.project.json("inspect", "Boss", "boss")["state"]["values"] == {"done": ["Accepted"]}


@pytest.mark.slow
def test_the_end_of_running_names_what_outlasts_the_grace(site):
    site.mark("hold", "a")
    process = script(site, ENDINGS["running"], grace=2)
    assert ended(process) == 0
    assert "the operation mail of Job/a" in left(process)


@pytest.mark.slow
def test_five_short_scripts_send_five_mails(site):
    slowly = "import app as module\nquick = work\nmodule.work = lambda name: (quick(name), time.sleep(0.2))[0]\n"
    for number in range(5):
        assert ended(script(site, f"{slowly}app.open()\nJob.get('a').give('mail', 'a.{number}')")) == 0
    assert site.begun() == done(site, "a") == [f"a.{number}" for number in range(5)]


def test_a_script_waits_for_no_timer_that_is_yet_to_fall_due_and_for_no_retry(site):
    site.mark("fail", "b")
    text = """
class Clock(Durable):
    def start(self):
        self.timer(every=0.001)
        self.outbox.send(self.start, after=600)

    def on_timer(self):
        time.sleep(0.002)

with App(classes=[Clock, Job], grace=3600).open():
    Clock.get("a").start()
    Job.get("b").give("timer", "b")
"""
    process = script(site, text)
    assert ended(process) == 0
    assert site.begun() == ["b"] and WARNING not in process.output


def test_a_script_names_the_due_work_that_it_never_began(site):
    site.mark("hold", "a.1")
    process = script(site, "app.open()\nJob.get('a').give_several('timer', ['a.1', 'a.2'])", grace=0.2)
    assert ended(process) == 0
    assert left(process) == ["the timer do of Job/a"] * 2


def test_a_long_list_of_what_is_left_is_cut_and_counted(site):
    site.mark("hold", "a.0")
    process = script(site, "app.open()\nBoss.get('boss').plan([['message', f'a.{n}'] for n in range(25)])", grace=0.1)
    assert ended(process) == 0
    assert left(process) == ["and 15 more", *["the message do to Job/a"] * 10]


def test_ctrl_c_ends_a_scripts_wait_and_the_files_are_still_closed(site):
    site.mark("hold", "a")
    text = "app.open()\nJob.get('a').give('mail', 'a')\nprint(open('.melee/lock').read())\napp.close()"
    process = script(site, text, grace=3600)
    site.wait_until_begun("a")
    process.wait_for_output("port")
    process.port = json.loads(process.lines[0])["port"]
    wait_for(lambda: not is_listening(process.port))
    assert process.stop(signal.SIGINT) == -signal.SIGINT
    assert left(process) == ["the operation mail of Job/a"]
    assert not (site.project.data / "store.sqlite-wal").exists()


def test_a_block_that_ends_by_ctrl_c_waits_for_what_is_running_and_not_for_what_is_due(site):
    site.mark("hold", "a.1")
    text = "with app.open():\n Boss.get('boss').plan([['message', 'a.1'], ['message', 'a.2']])\n time.sleep(60)"
    process = script(site, text, grace=3600)
    site.wait_until_begun("a.1")
    process.port = site.project.host_port()
    begin_stop(process, signal.SIGINT)
    site.unmark("hold", "a.1")
    assert ended(process) == -signal.SIGINT
    assert site.begun() == done(site, "a") == ["a.1"]


def test_a_grace_is_a_time_that_is_not_negative(site):
    App(classes=[], grace=timedelta(seconds=1))
    for wrong in (-1, float("nan"), "8", None):
        with pytest.raises((TypeError, ValueError), match="grace"):
            App(classes=[], grace=wrong)
    refused = site.project.melee("serve", "--grace", "-1")
    assert refused.returncode == 2 and "number of seconds" in refused.stderr
