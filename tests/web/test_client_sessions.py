"""A client is closed when a value of the session that let it in changes."""

import copy
import json

import pytest

import melee
from melee import Reject, join, live
from web.room_app import departures, fail, plans, room
from web.room_app import enter as enter
from web.room_app import melee_app as melee_app


@pytest.fixture
def change(client):
    """Changes the session, in which None removes a value. It starts with a user and a theme."""

    def change(**values):
        assert client.post("/session", json=values).status == 204

    change(user="ann", theme="dark")
    plans["route"] = lambda request: join(room, request.session["user"])
    return change


@pytest.mark.parametrize("user", ["bob", None])
def test_changing_or_removing_a_value_closes_the_clients_whose_handler_read_it(user, client, change, enter):
    socket, stream, unconcerned = client.websocket("/planned"), client.get("/planned"), enter("cy")
    change(user=user)
    room.post("private")
    assert (socket.close_code, socket.received(), stream.body) == (1008, [], b"")
    assert (unconcerned.received(), departures()) == (["private"], ["ann", "ann"])


def test_other_values_and_the_same_value_written_again_close_nobody(client, change):
    socket = client.websocket("/planned")
    change(theme="light"), change(theme=None), change(user="ann"), change(basket=[1])
    assert socket.close_code is None
    change(user=None)
    assert socket.close_code == 1008


def test_a_value_that_a_filter_read_counts_and_a_page_that_reconnects_is_checked_afresh(client, change):
    change(staff=True)
    socket = client.websocket("/rooms/lobby/ann?staff")
    change(staff=None)
    assert socket.close_code == 1008
    with pytest.raises(melee.Error, match="401"):
        client.websocket("/rooms/lobby/ann?staff")
    change(staff=True)
    assert client.websocket("/rooms/lobby/ann?staff").close_code is None


def test_a_page_that_reconnects_before_its_new_cookie_has_come_is_closed_again(client, change):
    """The close leaves ahead of the response that changes the cookie."""
    old = dict(client.cookies)
    change(user=None)
    client.cookies = old
    assert client.websocket("/planned").close_code == 1008


def test_a_page_whose_new_cookie_never_came_is_not_kept_out_for_ever(sandbox, client, change):
    old = dict(client.cookies)
    change(user="bob")
    client.cookies = old
    sandbox.advance(60)
    assert client.websocket("/planned").close_code is None


READINGS = {
    "get": lambda session: session.get("user"),
    "in": lambda session: "user" in session,
    "setdefault": lambda session: session.setdefault("user", "guest"),
    "truth": bool,
    "dict": dict,
    "unpacking": lambda session: {**session},
    "a union": lambda session: session | {},
    "copy": lambda session: session.copy(),
    "deepcopy": lambda session: dict(copy.deepcopy(session)),
    "values": lambda session: list(session.values()),
    "json": json.dumps,
    "equality": lambda session: session == {},
    "inequality": lambda session: session != {},
    "the session itself": lambda session: session,
}


@pytest.mark.parametrize("way", READINGS)
def test_every_way_of_reading_a_value_counts(way, client, change):
    plans["route"] = lambda request: join(room, READINGS[way](request.session))
    socket = client.websocket("/planned")
    assert socket.close_code is None
    change(user=None)
    assert socket.close_code == 1008


def test_a_change_deep_in_a_value_counts(client, change):
    change(user={"roles": ["admin"]})
    socket = client.websocket("/planned")
    plans["route"] = lambda request: request.session["user"]["roles"].clear()
    client.get("/planned")
    assert socket.close_code == 1008


def test_another_browser_with_the_same_values_is_left_alone(client, change):
    first = client.websocket("/planned")
    client.cookies.clear()
    change(user="ann", theme="dark")
    second = client.websocket("/planned")
    change(user=None, theme=None)
    assert (first.close_code, second.close_code) == (None, 1008)


def test_a_join_may_write_the_session_and_is_not_closed_by_its_own_change(client):
    def visit(request):
        request.session["visits"] = request.session.get("visits", 0) + 1
        return join(room, request.session["visits"])

    plans["route"] = visit
    first = client.websocket("/planned")
    assert first.close_code is None
    second = client.websocket("/planned")
    assert (first.close_code, second.close_code, room.here()) == (1008, None, [2])


@pytest.mark.parametrize("failure", ["in the handler", "in on_connect"])
def test_a_request_that_fails_changes_no_session_and_so_closes_nobody(failure, client, change):
    def switch_user(request):
        request.session["user"] = "bob"
        return join(room) if failure == "in on_connect" else fail(Reject("no"))

    socket, cookies = client.websocket("/planned"), dict(client.cookies)
    plans["route"], plans["on_connect"] = switch_user, lambda *_: fail(Reject("no"))
    assert client.get("/planned").status == 422
    assert (client.cookies, socket.close_code) == (cookies, None)


def test_a_first_write_to_the_session_closes_no_client_of_another_visitor_who_has_none(client):
    plans["route"] = lambda request: join(room, request.session.get("user"))
    guest = client.websocket("/planned")
    client.cookies.clear()
    client.post("/session", json={"user": "ann"})
    client.post("/session", json={"user": None})
    assert guest.close_code is None


def test_a_session_keeps_its_id_through_a_restart_and_a_restore(sandbox, client, change, tmp_path):
    sandbox.operator.backup(tmp_path / "backup")
    for user, interrupt in [("bob", sandbox.restart), ("cy", lambda: sandbox.operator.restore(tmp_path / "backup"))]:
        interrupt()
        socket = client.websocket("/planned")
        change(theme=user)
        assert socket.close_code is None
        change(user=user)
        assert socket.close_code == 1008


def test_a_sign_out_that_ends_in_a_halt_closes_too(client, change):
    socket = client.websocket("/planned")
    plans["route"] = lambda request: (request.session.clear(), melee.halt(403))
    assert (client.get("/planned").status, socket.close_code) == (403, 1008)


def test_a_live_stream_ends_too(client, change):
    plans["route"] = lambda request: request.session["user"] and live(room.posts)
    stream = client.get("/planned")
    room.post("seen")
    assert stream.events()[-1] == ["seen"]
    change(user=None)
    room.post("private")
    assert stream.events()[-1] == ["seen"]
