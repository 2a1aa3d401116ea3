"""What an operation's error leads to: the wait that a Retry sets, and what `failed` is told."""

import asyncio
import contextlib
import sqlite3
from datetime import timedelta

import pytest

import melee
from melee import Reject, RemoteError, Retry

from .dropping_app import Chat, World, app, chat


@pytest.fixture
def melee_app():
    return app


def raising(error, times=None):
    def act(value):
        if times is not None:
            times.append(melee.now())
        raise error

    return act


@pytest.mark.parametrize(("after", "waits"), [(30, [30, 60]), (timedelta(hours=1), [3600, 7200]), (0, [0, 0])])
def test_a_retry_sets_the_wait_and_with_none_left_is_a_failure(sandbox, after, waits):
    times = []
    World.act = raising(Retry(after=after), times)
    chat.start("stream")
    sandbox.settle()
    sandbox.crash()
    sandbox.advance(86400)
    assert [time - times[0] for time in times[1:]] == waits
    assert chat.results() == [[f"Retry: The operation asked for another try in {waits[0]} s.", "Retry", None]]


def test_the_wait_of_a_retry_starts_again_when_the_clock_is_set_back(sandbox):
    times = []
    World.act = raising(Retry(after=30), times)
    chat.start("stream")
    sandbox.settle()
    sandbox.jump(-1000)
    sandbox.advance(30)
    assert [time - times[0] for time in times] == [0, -970]


@pytest.mark.parametrize(("after", "error"), [(-1, ValueError), (float("inf"), ValueError), ("30", TypeError)])
def test_a_retry_takes_a_span(after, error):
    with pytest.raises(error, match="after="):
        Retry(after=after)


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (KeyError("k"), ["KeyError: 'k'", "KeyError", None]),
        (Reject({"code": 402}), ["Reject: {'code': 402}", "Reject", {"code": 402}]),
        (Reject({1}), ["Reject: {1}", "Reject", "{1}"]),
        (RemoteError("OSError", "full"), ["OSError: full", "OSError", None]),
    ],
)
def test_failed_gets_a_string_that_has_the_class_and_the_reason(sandbox, error, told):
    World.act = raising(error)
    chat.start("refund")
    sandbox.settle()
    assert chat.results() == [told]


def test_an_error_that_was_stored_as_text_alone_has_them_too(tmp_path):
    def act(value):
        raise ValueError if value == "then" else Reject("declined")

    World.act = act
    with app.open(data=tmp_path):
        chat.start("refund", "fragile")
    with contextlib.closing(sqlite3.connect(tmp_path / "store.sqlite")) as db, db:
        assert db.execute("UPDATE jobs SET body = json_remove(body, '$.failure')").rowcount == 1
    World.act = str
    with app.open(data=tmp_path):
        app.operator.resume(Chat, "c")
        assert chat.results() == [["Reject: declined", "Reject", "declined"]]


@pytest.mark.parametrize("seconds", [0, 1])
def test_an_operation_that_awaits_asyncio_is_told_that_this_is_trio(sandbox, seconds):
    World.act = lambda value: asyncio.sleep(seconds)
    chat.start("refund")
    sandbox.settle()
    [[text, _, _]] = chat.results()
    assert "runs under Trio" in text and "asyncio.run" in text
