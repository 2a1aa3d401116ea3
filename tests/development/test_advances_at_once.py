"""Advances that overlap take turns, and each counts from where the one before it ended."""

import contextlib
import http.client
import json
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import MELEE, Server, wait_for

from development.diary_app import DAY, HOUR, Dev, ahead_by


@pytest.fixture
def dev(project):
    return Dev(project)


def begin_advance(dev, opened, when):
    """Sends the request, and gives a function that waits for its answer."""
    connection = opened.enter_context(contextlib.closing(http.client.HTTPConnection("127.0.0.1", dev.server.port)))
    token = (dev.project.data / "token").read_text()
    connection.request("POST", "/_melee/advance", json.dumps({"when": when}), {"Authorization": f"Bearer {token}"})
    return lambda: json.load(connection.getresponse())


@pytest.mark.parametrize(("second", "total"), [("1d", 2 * DAY), ("1h", DAY + HOUR), ("next", 3 * DAY)])
def test_one_that_comes_while_another_is_under_way_adds_to_it(dev, second, total):
    dev.call("mail_later", "slow", 60)  # which holds the first advance, a minute in
    dev.call("remind", "on the way", {"after": 2 * HOUR})
    dev.call("remind", "later", {"after": 3 * DAY})
    with contextlib.ExitStack() as opened:
        answers = [begin_advance(dev, opened, "1d")]
        wait_for(lambda: dev.clocks()[0] == ahead_by(60))
        answers.append(begin_advance(dev, opened, second))
        for _ in range(10):  # by when the server has long since read that request
            dev.clocks()
        (dev.project.root / "released").touch()
        assert [answer()["to"] for answer in answers] == [ahead_by(DAY), ahead_by(total)]
    assert dev.clocks()[0] == ahead_by(total)


def test_many_at_once_add_up_and_each_firing_runs_once(dev):
    dev.call("tick", 5 * HOUR)
    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(dev.advance, ["1d"] * 6))
    assert sorted(result["to"] for result in results) == [ahead_by(days * DAY) for days in range(1, 7)]
    assert sum(result["firings"] for result in results) == dev.call("ticks") == 6 * 24 // 5


def begin_command(dev, when):
    command = Server([*MELEE, "advance", when], cwd=dev.project.root, env=dev.project.env, stdin=subprocess.DEVNULL)
    dev.project.servers.append(command)
    return command


def begin_long_command(dev, every):
    """A day's advance that has begun, and that has many firings to go."""
    dev.call("tick", every)
    command = begin_command(dev, "1d")
    wait_for(lambda: dev.clocks()[0] > time.time() + HOUR / 2)
    return command


@pytest.mark.slow
def test_two_commands_of_a_day_each_make_two_days(dev):
    dev.call("mail_later", "slow", 60)  # the first advance waits five seconds for it, and the second comes meanwhile
    commands = [begin_command(dev, "1d") for _ in range(2)]
    assert [command.process.wait(60) for command in commands] == [0, 0]
    assert dev.clocks()[0] == ahead_by(2 * DAY)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["commands", "requests"])
def test_others_that_come_in_the_middle_of_a_long_command_add_to_its_day(dev, way):
    commands = [begin_long_command(dev, every=20)]
    for when in ("1h", "2h"):
        commands.append(begin_command(dev, when)) if way == "commands" else dev.advance(when)
    assert {command.process.wait(60) for command in commands} == {0}
    assert dev.clocks()[0] == ahead_by(DAY + 3 * HOUR)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill -9"])
def test_the_next_advance_counts_from_where_an_interrupted_one_stopped(dev, how):
    begin_long_command(dev, every=2).stop(how)
    assert begin_command(dev, "1h").process.wait(60) == 0
    assert 1.25 * HOUR < dev.clocks()[0] - time.time() < DAY
