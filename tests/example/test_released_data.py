"""What the released example stored opens whole in today's, and its unfinished work is done."""

import json
from pathlib import Path

import pytest
from durability.stored_data import sandbox_on, unpack

from example.visitor import Visitor
from lib.household import Household


@pytest.fixture
def outside(tmp_path):
    return unpack(Path(__file__).parent / "released", tmp_path)


@pytest.fixture
def sandbox(melee_app, tmp_path, outside, monkeypatch):
    monkeypatch.setattr("lib.chat.WORD_SECONDS", 0)
    with sandbox_on(melee_app, tmp_path / "data", outside["start"]) as box:
        yield box


@pytest.fixture
def ann(sandbox, outside):
    """The visitor who made that data, with the cookie that she got then."""
    ann = Visitor(sandbox)
    ann.cookies |= outside["cookies"]
    return ann


def test_the_display_keeps_its_address_its_events_and_its_timer(sandbox, ann, outside):
    assert ann.get("/").path == outside["display"]
    event = {"feed": 1, "time": "19:00", "until": "19:00", "title": "Pizza night"}
    assert event in Household.get("home").events_for("2030-05-17")
    assert "timer Household/home -> on_timer" in map(str, sandbox.advance(60))


def test_a_visitor_keeps_her_lessons_her_note_her_vote_and_her_poll(sandbox, ann):
    ann.open("/board")
    ann.close_browser()
    assert "An object is a file Done 2" in ann.get("/c/melee").words
    assert "An old note" in ann.get("/board").words
    assert "Closes in 60 s 1 vote Tabs 1 ✓ Your vote" in ann.get("/poll").words
    sandbox.advance(60)
    assert "Closed" in ann.get("/poll").words and "You run this poll" in ann.get("/poll").words
    assert "You run this poll" not in Visitor(sandbox).open("/poll").words


def test_the_chat_keeps_its_posts_and_the_bot_gives_the_answer_that_it_owed(sandbox, ann):
    sandbox.settle()
    question, answer = json.loads(ann.client.websocket("/chat/socket").received()[0])["history"]
    assert (question["who"], question["text"]) == ("Ann", "@bot old question")
    assert answer["text"].endswith("backwards: question old")


def test_rides_go_on_from_where_they_were(melee_app, sandbox, ann):
    assert "bike-4 Riding" in ann.get("/rides/unlocking").words
    sandbox.advance(120)
    assert "Free cancellation Over" in ann.get("/rides/riding").words
    sandbox.operator.resume("Ride", "stuck")
    sandbox.advance(1)
    assert "bike-2 Ended" in ann.post("/rides/riding/end").words
    page = ann.get("/rides").words
    assert "Latest finished bike-2 Ended €1.45 bike-3 Ended €1.30 bike-1 Ended €1.00" in page
    assert melee_app.db.first("SELECT sum(cents) AS cents FROM takings") == {"cents": 375}
