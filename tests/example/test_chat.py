"""The example's chat room, through the sandbox's WebSockets."""

import json

import pytest

from example.visitor import Visitor
from lib.chat import answer


@pytest.fixture
def enter(sandbox, monkeypatch):
    """Gives the socket of a new visitor of that name."""
    monkeypatch.setattr("lib.chat.WORD_SECONDS", 0)

    def enter(name):
        visitor = Visitor(sandbox)
        visitor.post("/chat/name", {"name": name})
        return visitor.client.websocket("/chat/socket")

    return enter


def say(socket, id, text):
    socket.send(json.dumps({"id": id, "text": text}))


def heard(socket, kind):
    return [message[kind] for message in map(json.loads, socket.received()) if kind in message]


def test_everyone_hears_each_post_once_and_in_order(enter):
    ann, bob = enter("Ann"), enter("Bob")
    say(ann, "b", "Hello")
    say(bob, "a", "Hi")
    say(ann, "b", "Hello")
    posts = heard(ann, "post")
    assert posts == heard(bob, "post")
    assert [(post["id"], post["who"], post["text"]) for post in posts] == [("b", "Ann", "Hello"), ("a", "Bob", "Hi")]


def test_a_post_that_is_sent_again_is_confirmed_again_to_its_sender(enter):
    ann, bob = enter("Ann"), enter("Bob")
    say(ann, "a", "Hello")
    say(ann, "a", "Hello")
    assert (heard(ann, "stored"), heard(bob, "stored")) == (["a", "a"], [])


def test_two_people_of_one_name_are_two_and_one_who_is_renamed_is_the_same(sandbox, enter):
    first, second = enter("Sam"), enter("Sam")
    assert heard(first, "here")[-1] == ["Sam", "Sam"]
    say(first, "a", "One")
    say(second, "b", "Two")
    sandbox.client.post("/chat/name", data={"name": "Samuel"})
    say(sandbox.client.websocket("/chat/socket"), "c", "Three")
    one, two, three = (post["person"] for post in heard(first, "post"))
    assert one != two == three


def test_the_room_never_hears_the_id_that_a_visitors_cookie_holds(sandbox):
    sandbox.client.get("/remember")
    socket = sandbox.client.websocket("/chat/socket")
    say(socket, "a", "Hello")
    assert sandbox.client.cookies["visitor"] not in "".join(socket.received())


@pytest.mark.parametrize(
    ("texts", "answers"),
    [
        (
            [
                "bob@bottle.org",
                "bob@bot.org",
                "bob@bot",
                "@bottle",
                "@bot-fan",
                "@bot_",
                "example.com/@bot",
                "@bot@x.org",
            ],
            0,
        ),
        (["@bot", "Hello, @BOT.", "(@bot)", "@bot: hi", "so,@bot?"], 5),
    ],
)
def test_the_bot_answers_only_to_its_own_name(enter, texts, answers):
    ann = enter("Ann")
    for number, text in enumerate(texts):
        say(ann, str(number), text)
    assert len({post["id"] for post in heard(ann, "post") if post["who"] == "Bot"}) == answers


def test_a_newcomer_gets_the_last_fifty_posts_even_after_a_crash(sandbox, enter):
    ann = enter("Ann")
    for number in range(52):
        say(ann, str(number), f"Post {number}")
    sandbox.crash()
    [history] = heard(enter("Bob"), "history")
    assert [post["text"] for post in history] == [f"Post {number}" for number in range(2, 52)]


def test_the_room_says_who_is_here_as_they_come_and_go(sandbox, enter):
    ann, bob = enter("Ann"), enter("Bob")
    sandbox.client.websocket("/chat/socket").close()  # Bob's second tab
    sandbox.unload()
    bob.close()
    assert heard(ann, "here") == [["Ann"], *[["Ann", "Bob"]] * 3, ["Ann"]]


def test_the_others_hear_who_is_typing_and_nothing_is_stored(sandbox, enter):
    ann, bob = enter("Ann"), enter("Bob")
    before = sandbox.operator.inspect("Room", "lobby")["state"]
    ann.send('{"typing": true}')
    assert (heard(ann, "typing"), heard(bob, "typing")) == ([], ["Ann"])
    assert sandbox.operator.inspect("Room", "lobby")["state"] == before


def test_a_new_name_closes_the_socket_that_has_the_old_one(sandbox):
    sandbox.client.get("/chat")
    socket = sandbox.client.websocket("/chat/socket")
    assert heard(socket, "here")[0][0].startswith("Guest ")
    sandbox.client.post("/chat/name", data={"name": " Ann "})
    assert socket.close_code == 1008
    assert heard(sandbox.client.websocket("/chat/socket"), "here") == [["Ann"]]


def test_the_bots_answer_grows_word_by_word_and_is_kept_whole(sandbox, enter):
    ann = enter("Ann")
    say(ann, "q", "@bot how are you")
    sandbox.settle()
    texts = [post["text"] for post in heard(ann, "post") if post["who"] == "Bot"]
    assert texts[:4] == ["…", "I …", "I am …", "I am no …"]
    assert "made up" in texts[-1] and texts[-1].endswith("backwards: you are how")
    assert [post["text"] for post in heard(enter("Bob"), "history")[0]] == ["@bot how are you", texts[-1]]


def test_the_bot_answers_each_of_two_questions_through_a_crash(sandbox, enter):
    ann = enter("Ann")
    say(ann, "a", "@bot one")
    say(ann, "b", "@Bot, two")
    sandbox.crash()
    sandbox.settle()
    [history] = heard(enter("Bob"), "history")
    assert [post["text"].partition("backwards: ")[2] for post in history] == ["", "one", "", "two @Bot,"]


def test_a_bot_that_fails_says_so_and_the_room_goes_on(sandbox, enter):
    sandbox.stub(answer, lambda *args: 1 / 0)
    ann = enter("Ann")
    say(ann, "q", "@bot?")
    sandbox.settle()
    say(ann, "r", "Never mind")
    assert [post["text"] for post in heard(ann, "post")][-2:] == ["Sorry, I could not answer that.", "Never mind"]


@pytest.mark.parametrize(
    "message",
    ["hello", b"\xff", "[]", '{"text": "No id"}', '{"id": "a", "text": ""}', '{"id": "a-answer", "text": "Hi"}']
    + [pytest.param("[" * 100_000, id="deep"), pytest.param(json.dumps({"id": "a", "text": "x" * 501}), id="long")],
)
def test_a_malformed_message_closes_only_its_sender(enter, message):
    ann, bob = enter("Ann"), enter("Bob")
    ann.send(message)
    assert (ann.close_code, bob.close_code, heard(bob, "post")) == (1008, None, [])


def test_half_of_an_emoji_does_not_cost_the_post(enter):
    ann = enter("Ann")
    say(ann, "a", "Cut \ud83d")
    assert heard(ann, "post")[0]["text"] == "Cut ?"
