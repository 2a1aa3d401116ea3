"""An object's clients, as a test in a sandbox has them. What a session does to them is in test_client_sessions.py."""

import contextlib
import gc
import logging
import weakref

import pytest

import melee
from melee import App, Defect, Durable, Reject, Response, join
from web.room_app import Bare, Room, departures, fail, fetch, heard, inside, make_app, objects, plans, room
from web.room_app import enter as enter
from web.room_app import melee_app as melee_app


@pytest.fixture(params=["a WebSocket", "a stream of events"])
def status_of(request, client):
    """Asks to join in one of the two ways. It gives 200 for a client that is let in."""

    def status_of(path, **headers):
        if request.param == "a stream of events":
            return client.get(path, headers=headers).status
        try:
            client.websocket(path, headers=headers)
        except melee.Error as refusal:
            return refusal.status
        return 200

    return status_of


# The hooks


def test_a_hook_with_the_wrong_parameters_fails_the_join_with_the_right_ones(caplog):
    class Forgetful(Durable):
        def on_message(self, message):
            return message

    app = App(classes=[Forgetful])
    app.get("/")(lambda request: join(Forgetful.get("a")))
    with app.sandbox() as box:
        with pytest.raises(melee.Error, match="500"):
            box.client.websocket("/")
        assert "Forgetful.on_message is a hook, so write def on_message(self, client, message)" in caplog.text
        assert Forgetful.get("a").on_message("as a plain method") == "as a plain method"


def test_the_hooks_run_in_order_and_a_client_is_listed_from_its_connect_until_just_before_its_disconnect(enter):
    ann, bob = enter("ann"), enter("bob")
    ann.send("hello")
    ann.close()
    bob.close()
    assert heard == [
        ("connect", "ann", ["ann"]),
        ("connect", "bob", ["ann", "bob"]),
        ("message", "ann", "hello"),
        ("disconnect", "ann", ["bob"]),
        ("disconnect", "bob", []),
    ]


def test_a_class_with_no_hooks_has_clients_and_ignores_what_they_say(client):
    socket = client.websocket("/bare")
    socket.send("anybody there?")
    Bare.get("a").say("news")
    assert (socket.received(), socket.close_code, Bare.get("a").size()) == (["news"], None, 1)
    socket.close()
    assert Bare.get("a").size() == 0


def test_messages_come_as_the_str_or_bytes_that_was_sent(enter):
    ann, messages = enter("ann"), ["", b"", '{"a": 1}', "žluť 🐝", b"\xff\x00", "\0\r\n"]
    for message in messages:
        ann.send(message)
    assert [(type(each), each) for _, _, each in heard[1:]] == [(type(each), each) for each in messages]


def test_what_each_hook_writes_survives_a_crash(sandbox, enter):
    for hook in ("on_connect", "on_message", "on_disconnect"):
        plans[hook] = lambda self, *_, hook=hook: self.post(hook)
    ann = enter("ann")
    ann.send("")
    ann.close()
    sandbox.crash()
    assert room.posts() == ["on_connect", "on_message", "on_disconnect"]


def test_what_a_hook_returns_is_ignored(enter):
    plans["on_connect"] = plans["on_message"] = lambda *_: object()
    ann = enter("ann")
    ann.send("hello")
    assert (ann.received(), ann.close_code) == ([], None)


def test_an_overdue_timer_fires_before_a_hook(sandbox, enter):
    plans["on_timer"] = lambda self: self.post("timer")
    plans["on_connect"] = plans["on_message"] = lambda self, *_: (self.post("hook"), self.timer(after=5))
    ann = enter("ann")
    sandbox.jump(10)
    ann.send("")
    sandbox.jump(10)
    enter("bob")
    assert ann.received() == ["hook", "timer", "hook", "timer", "hook"]


def test_a_hook_keeps_the_projection_current():
    class Tally(Durable):
        def on_message(self, client, message):
            self.storage.put("last", message)

        @melee.projection
        def view(self):
            return {"last": self.storage.get("last")}

    with make_app(Tally).sandbox() as box:
        box.client.websocket("/rooms/a/ann").send("hello")
        assert [row.projection for row in Tally.list()] == [{"last": "hello"}]


def test_a_class_keeps_methods_of_its_own_that_have_the_new_names():
    class Agency(Durable):
        def clients(self):
            return ["Acme"]

        def broadcast(self, channel):
            return f"on {channel}"

        def on_message(self, text):
            return f"got {text}"

    with App(classes=[Agency]).sandbox():
        agency = Agency.get("a")
        assert (agency.clients(), agency.broadcast("TV"), agency.on_message("it")) == (["Acme"], "on TV", "got it")


# A client


def test_each_client_has_an_id_of_its_own_that_lasts(sandbox, enter):
    enter("ann"), enter("ann")
    ids = inside(lambda self: [client.id for client in self.clients()])
    sandbox.unload()
    assert len(set(ids)) == 2 and inside(lambda self: [client.id for client in self.clients()]) == ids


def test_the_client_that_a_hook_gets_equals_the_one_that_is_listed(enter):
    plans["on_message"] = lambda self, client, _: client.send(
        [isinstance(client, melee.Client), self.clients().index(client), len({client, *self.clients()})]
    )
    _, bob = enter("ann"), enter("bob")
    bob.send("")
    assert bob.received() == ["[true,1,2]"]


def test_the_state_is_a_copy_that_neither_the_route_nor_a_step_can_change(client):
    state = {"tags": ["a"]}
    plans["route"] = lambda request: join(room, state)
    client.websocket("/planned")
    state["tags"].append("by the route")
    inside(lambda self: self.clients()[0].state["tags"].append("by a step"))
    assert room.here() == [{"tags": ["a"]}]


def test_the_state_is_none_unless_it_is_given(client):
    plans["route"] = lambda request: join(room)
    client.websocket("/planned")
    assert room.here() == [None]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [((room, {"when": object()}), "state"), ((Room,), "takes a handle"), (("lobby",), "takes a handle")],
)
def test_join_refuses_what_is_no_handle_or_no_json(arguments, complaint, sandbox):
    with pytest.raises(TypeError, match=complaint):
        join(*arguments)


def test_a_client_cannot_be_sent_to_once_the_step_has_ended(enter):
    kept = []
    plans["on_connect"] = lambda self, client: kept.append(client)
    ann = enter("ann")
    for use in (lambda: kept[0].send("late"), kept[0].close):
        with pytest.raises(melee.Error, match="after its step had ended"):
            use()
    assert (ann.received(), ann.close_code) == ([], None)


@pytest.mark.parametrize("arguments", [(), (1001, "going"), (1008, ""), (1013, "later"), (3000, "é"), (4999, "x")])
def test_a_close_follows_what_was_sent_and_nothing_follows_it(arguments, enter):
    def turn_out(self):
        ann = self.clients()[0]
        ann.send("before")
        ann.close(*arguments)
        ann.send("after")
        ann.close(4000, "again")
        self.broadcast(self.here())

    ann, bob = enter("ann"), enter("bob")
    inside(turn_out)
    assert (ann.received(), bob.received()) == (["before"], ['["bob"]'])
    assert (ann.close_code, ann.close_reason) == (arguments or (1000, ""))
    assert departures() == ["ann"]


@pytest.mark.parametrize("arguments", [(999,), (1005,), (1006,), (1015,), (2999,), (5000,), ("1000",), (1000, None)])
def test_a_close_that_the_protocol_forbids_is_refused(arguments, enter):
    ann = enter("ann")
    with pytest.raises(melee.RemoteError, match="close"):
        inside(lambda self: self.clients()[0].close(*arguments))
    assert ann.close_code is None


def test_a_long_reason_is_cut_between_characters(enter):
    ann = enter("ann")
    inside(lambda self: self.clients()[0].close(4000, "é" * 100))
    assert ann.close_reason == "é" * 61


def test_a_client_that_on_connect_closes_gets_its_farewell_and_its_disconnect(enter):
    plans["on_connect"] = lambda self, client: (client.send("full"), client.close(4001))
    ann = enter("ann")
    assert (ann.received(), ann.close_code, departures(), room.here()) == (["full"], 4001, ["ann"], [])


# Sending

VALUES = ["plain", '"quoted"', b"\x00\xff", bytearray(b"ab"), {"a": [1, None]}, [], 1.5, None, True, ["\ud83d"]]
ON_THE_WIRE = ["plain", '"quoted"', b"\x00\xff", b"ab", '{"a":[1,null]}', "[]", "1.5", "null", "true", '["\\ud83d"]']


@pytest.mark.parametrize("send", [lambda self, value: self.clients()[0].send(value), Room.broadcast])
def test_a_str_or_bytes_goes_as_it_is_and_any_other_value_as_json(send, enter):
    ann = enter("ann")
    inside(lambda self: [send(self, value) for value in VALUES])
    assert ann.received() == ON_THE_WIRE


def test_a_value_is_sent_as_it_was_at_the_call(enter):
    def change_afterwards(self):
        for value in ([1], bytearray(b"1")):
            self.broadcast(value)
            value.append(2)

    ann = enter("ann")
    inside(change_afterwards)
    assert ann.received() == ["[1]", b"1"]


@pytest.mark.parametrize("value", [object(), {1, 2}, float("nan"), "\ud83d"], ids=["object", "set", "nan", "surrogate"])
def test_a_value_that_cannot_be_sent_fails_its_step_whether_or_not_anyone_listens(value, enter):
    for listeners in ([], ["ann"]):
        sockets = [enter(name) for name in listeners]
        with pytest.raises(melee.RemoteError):
            inside(lambda self: (self.post("first"), self.broadcast(value)))
    room.post("next")
    assert (sockets[0].received(), room.posts()) == (["next"], ["next"])


def test_a_broadcast_reaches_both_kinds_of_client_of_its_own_object_only(client, enter):
    ann, bob, elsewhere = enter("ann"), client.get("/rooms/lobby/bob"), enter("cy", "attic")
    room.post("news")
    assert (ann.received(), bob.events(), elsewhere.received()) == (["news"], ["news"], [])


def test_a_broadcast_skips_a_client_or_several(enter):
    sockets = [enter(name) for name in ("ann", "bob", "cy")]
    inside(lambda self: self.broadcast("one", skip=self.clients()[0]))
    inside(lambda self: self.broadcast("two", skip=self.clients()[1:]))
    assert [each.received() for each in sockets] == [["two"], ["one"], ["one"]]
    with pytest.raises(melee.RemoteError, match="skip= takes a client"):
        inside(lambda self: self.broadcast("three", skip=self.clients()[0].id))


def test_sends_and_broadcasts_keep_their_order_and_none_is_skipped(enter):
    def count(self):
        for number in range(300):
            self.broadcast(number // 2) if number % 3 else self.clients()[0].send(number // 2)

    ann = enter("ann")
    inside(count), inside(count)
    assert ann.received() == [str(number // 2) for number in range(300)] * 2


def test_a_client_gets_nothing_from_before_it_joined(enter):
    room.post("early")
    plans["on_connect"] = lambda self, client: self.broadcast(f"{client.state} is here")
    assert enter("ann").received() == ["ann is here"]


def test_a_timer_a_message_and_an_operations_result_can_each_broadcast(sandbox, enter):
    def begin(self):
        self.timer(after=10)
        self.outbox.send(self.post, "message", after=20)
        self.outbox.start("fetch", fetch, then=self.post)

    plans["on_timer"] = lambda self: self.broadcast("timer")
    ann = enter("ann")
    inside(begin)
    assert ann.received() == []
    sandbox.advance(20)
    assert ann.received() == ["operation", "timer", "message"]


def test_on_load_may_list_the_clients_but_not_send(sandbox, enter):
    ann, seen = enter("ann"), []
    plans["on_load"] = lambda self: (seen.append(self.here()), self.broadcast("loaded"))
    sandbox.unload()
    with pytest.raises(melee.Suspended, match="may only read"):
        room.posts()
    assert (seen, ann.received()) == ([["ann"]], [])


@pytest.mark.parametrize("error", [Reject("no"), ValueError("no")])
def test_a_step_that_rolls_back_sends_nothing_and_closes_nobody(error, enter):
    ann = enter("ann")
    with pytest.raises(melee.Error):
        inside(lambda self: (self.post("lost"), self.clients()[0].send("lost"), self.clients()[0].close(), fail(error)))
    room.post("kept")
    assert (ann.received(), ann.close_code, room.here()) == (["kept"], None, ["ann"])


def test_a_call_whose_result_is_refused_sends_nothing(enter):
    ann = enter("ann")
    with pytest.raises(melee.Error):
        inside(lambda self: self.broadcast("lost") or object())
    assert ann.received() == []


def test_a_transaction_that_is_undone_takes_back_its_own_sends_and_closes(enter):
    def step(self):
        self.broadcast("before")
        with contextlib.suppress(KeyError), self.storage.transaction():
            self.broadcast("undone")
            self.clients()[0].close()
            raise KeyError
        self.broadcast(self.here())

    ann = enter("ann")
    inside(step)
    assert (ann.received(), ann.close_code) == (["before", '["ann"]'], None)


def test_what_another_object_has_sent_stands_when_its_caller_rolls_back(enter):
    ann, bob = enter("ann"), enter("bob", "attic")
    with pytest.raises(Reject):
        inside(lambda self: (self.post("lost"), Room.get("attic").post("kept"), fail(Reject("no"))))
    assert (ann.received(), bob.received()) == ([], ["kept"])


def test_steps_that_only_send_change_no_file(sandbox, enter):
    def files():
        return {path: path.read_bytes() for path in sandbox.data.rglob("*.sqlite*") if not path.name.endswith("-shm")}

    plans["on_message"] = lambda self, client, message: self.broadcast(message)
    ann, before = enter("ann"), files()
    bob = enter("bob")
    bob.send("typing")
    bob.close()
    assert ann.received() == ["typing"] and files() == before
    room.post("stored")
    assert files() != before


def test_a_check_of_new_code_sends_nothing(sandbox, melee_app, enter):
    plans["on_timer"] = lambda self: self.broadcast("timer")
    ann, loads = enter("ann"), []
    inside(lambda self: self.timer(after=0))
    sandbox.check(melee_app)
    plans["on_load"] = lambda self: (loads.append(self.id), self.broadcast("loaded"))  # the one hook that a check runs
    sandbox.check(melee_app)
    assert (loads, ann.received(), ann.close_code) == (["lobby"], [], None)


# Streams of events


def test_a_request_that_asks_for_no_websocket_gets_a_stream_of_events(client):
    plans["on_connect"] = lambda self, client: client.send({"hello": client.state})
    stream = client.get("/rooms/lobby/ann")
    assert (stream.status, stream.headers["content-type"]) == (200, "text/event-stream")
    assert (stream.headers["cache-control"], stream.body) == ("no-store", b'data: {"hello":"ann"}\n\n')
    stream.close()
    assert (departures(), room.here()) == (["ann"], [])


def test_each_value_is_one_event_whatever_lines_it_has(client):
    stream = client.get("/rooms/lobby/ann")
    values = ["a\n\nevent: forged\ndata: b", "c\r\rid: d", "e\r\nf", "", b"bytes", {"text": "g\nh"}]
    inside(lambda self: [self.broadcast(value) for value in values])
    assert stream.events() == ["a\n\nevent: forged\ndata: b", "c\n\nid: d", "e\nf", "", "bytes", {"text": "g\nh"}]
    assert all(line.startswith(b"data: ") for line in stream.body.splitlines() if line)


def test_a_stream_that_its_object_closes_is_told_to_stay_away(client):
    stream = client.get("/rooms/lobby/ann")
    inside(lambda self: self.clients()[0].close())
    assert stream.body.endswith(b"id: ended\n\n") and departures() == ["ann"]
    again = client.get("/rooms/lobby/ann", headers={"Accept": "text/event-stream", "Last-Event-ID": "ended"})
    assert (again.status, room.here()) == (204, [])


# Who gets in


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/rooms/lobby/ann", {"Host": "elsewhere.example"}, 403),
        ("/rooms/lobby/ann?stranger", {}, 401),
        ("/rooms/lobby/ann", {"Origin": "http://elsewhere.example"}, 403),
        ("/rooms/lobby/ann", {"Origin": "http://localhost:81"}, 403),
        ("/rooms/lobby/ann", {"Origin": "null"}, 403),
        ("/rooms/lobby/ann", {"Sec-Fetch-Site": "cross-site"}, 403),
        ("/rooms/lobby/ann", {"Sec-Fetch-Site": "same-site"}, 403),
        ("/open/lobby/ann", {"Host": "elsewhere.example"}, 403),
        ("/open/lobby/ann?stranger", {}, 401),
    ],
)
def test_the_host_the_filters_and_the_origin_are_checked_before_the_object_is_touched(
    path, headers, status, status_of, sandbox
):
    assert (status_of(path, **headers), objects(sandbox)) == (status, [])


@pytest.mark.parametrize(
    ("path", "headers"),
    [
        ("/rooms/lobby/ann", {"Origin": "http://localhost"}),
        ("/rooms/lobby/ann", {"Sec-Fetch-Site": "same-origin"}),
        ("/open/lobby/ann", {"Origin": "http://elsewhere.example", "Sec-Fetch-Site": "cross-site"}),
    ],
)
def test_a_page_of_the_same_origin_gets_in_and_with_csrf_off_any_page_does(path, headers, status_of):
    assert (status_of(path, **headers), room.here()) == (200, ["ann"])


def test_head_joins_nothing(sandbox, client):
    reply = client.head("/rooms/lobby/ann")
    assert (reply.status, reply.body, objects(sandbox)) == (200, b"", [])


def test_a_join_that_the_handler_does_not_return_does_nothing(sandbox, client):
    plans["route"] = lambda request: join(room) and "changed my mind"
    assert (client.get("/planned").text, objects(sandbox)) == ("changed my mind", [])


def test_a_handle_that_may_not_create_gives_404(sandbox, status_of):
    plans["route"] = lambda request: join(Room.get("lobby", create=False))
    assert (status_of("/planned"), objects(sandbox)) == (404, [])
    room.posts()
    assert status_of("/planned") == 200


def test_one_response_can_join_many_requests(client):
    shared = join(room, "guest")
    plans["route"] = lambda request: shared
    socket, stream = client.websocket("/planned"), client.get("/planned")
    room.post("news")
    assert (socket.received(), stream.status, stream.events()) == (["news"], 200, ["news"])


# Failures


@pytest.mark.parametrize(("error", "status"), [(Reject("full"), 422), (ValueError(), 500), (Defect("bug"), 500)])
def test_a_failure_in_on_connect_refuses_the_request_and_leaves_no_trace(error, status, status_of, enter):
    ann = enter("ann")
    plans["on_connect"] = lambda self, client: (self.post("lost"), fail(error))
    assert status_of("/rooms/lobby/bob") == status
    assert (room.here(), room.posts(), ann.received(), departures()) == (["ann"], [], [], [])


def test_a_refusal_gives_its_reason(client, enter):
    plans["on_connect"] = lambda self, client: fail(Reject("The room is full."))
    assert "The room is full." in client.get("/rooms/lobby/ann").text
    with pytest.raises(melee.Error, match="422.*The room is full."):
        enter("ann")


@pytest.mark.parametrize(
    ("reason", "given"),
    [("Too rude.", "Too rude."), ({"wait": 5}, '{"wait":5}'), ({1}, "{1}"), ("\ud83d", "?")],
    ids=ascii,
)
def test_reject_in_on_message_closes_that_client_with_1008_and_the_reason(reason, given, enter, caplog):
    plans["on_message"] = lambda self, client, message: (self.post(message), fail(Reject(reason)))
    ann, bob = enter("ann"), enter("bob")
    ann.send("lost")
    assert (ann.close_code, ann.close_reason, bob.close_code) == (1008, given, None)
    assert (ann.received(), bob.received(), room.posts(), heard[-1]) == ([], [], [], ("disconnect", "ann", ["bob"]))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("error", [ValueError("a secret"), Defect("a secret"), SystemExit("a secret")], ids=repr)
def test_another_error_in_on_message_is_logged_and_closes_that_client_with_1011(error, sandbox, enter, caplog):
    plans["on_message"] = lambda self, client, message: (self.post(message), message == "bad" and fail(error))
    ann, bob = enter("ann"), enter("bob")
    ann.send("bad")
    bob.send("good")
    assert (ann.close_code, departures(), sandbox.operator.suspended()) == (1011, ["ann"], [])
    assert "a secret" not in ann.close_reason and "a secret" in caplog.text
    assert "Room/lobby -> on_message failed" in caplog.text
    assert bob.received() == room.posts() == ["good"]


def test_an_error_in_on_disconnect_is_logged_and_the_client_is_gone_all_the_same(sandbox, enter, caplog):
    plans["on_disconnect"] = lambda self, client: (self.post("lost"), fail(ValueError("broken")))
    ann, bob = enter("ann"), enter("bob")
    ann.close()
    assert (room.here(), room.posts(), bob.received(), departures()) == (["bob"], [], [], ["ann"])
    assert "on_disconnect failed" in caplog.text and sandbox.operator.suspended() == []


def test_a_suspended_object_takes_no_client_and_no_message_and_keeps_its_listeners(sandbox, enter):
    ann, bob = enter("ann"), enter("bob")
    plans["act"] = lambda self: fail(ValueError("broken"))
    melee.send(room.act, request_id="broken")
    with pytest.raises(melee.Error, match="409"):
        enter("cy")
    ann.send("hello")
    plans["act"] = lambda self: self.broadcast(self.here())
    sandbox.operator.resume("Room", "lobby")
    sandbox.settle()
    assert (ann.close_code, bob.received()) == (1011, ['["bob"]'])


def test_a_suspended_object_hears_of_those_who_left_once_it_is_resumed(sandbox, enter):
    ann = enter("ann")
    plans["act"] = lambda self: fail(ValueError("broken"))
    melee.send(room.act, request_id="broken")
    ann.close()
    assert departures() == []
    sandbox.operator.discard("Room", "lobby")
    assert departures() == ["ann"]


def test_a_watched_list_of_the_clients_follows_them_though_nothing_is_stored(enter):
    here = melee.watch(room.here)
    assert next(here) == []
    ann = enter("ann")
    assert next(here) == ["ann"]
    ann.close()
    assert next(here) == []


@pytest.mark.parametrize("most", ["x" * 1000, b"x" * 1000, "é" * 500], ids=["text", "bytes", "wide text"])
def test_a_message_over_max_body_closes_with_1009(most, enter):
    ann = enter("ann")
    ann.send(most)
    ann.send(most + most[:1])
    assert (ann.close_code, heard[1:]) == (1009, [("message", "ann", most), ("disconnect", "ann", [])])


# How long clients last


@pytest.mark.parametrize("unload", [lambda box: box.unload(), lambda box: box.advance(3600)], ids=["unload", "an hour"])
def test_clients_outlive_the_instance(unload, sandbox, enter):
    loads = []
    plans["on_load"] = lambda self: loads.append(self.here())
    plans["on_message"] = lambda self, client, message: self.broadcast(message)
    ann, bob = enter("ann"), enter("bob")
    loads.clear()
    unload(sandbox)
    ann.send("still here")
    assert (loads, bob.received()) == ([["ann", "bob"]], ["still here"])
    unload(sandbox)
    ann.close()
    assert heard[-1] == ("disconnect", "ann", ["bob"])


def test_an_idle_client_keeps_no_instance_in_memory(sandbox, enter):
    instances = weakref.WeakSet()
    plans["on_connect"] = plans["on_message"] = lambda self, *_: instances.add(self)
    ann = enter("ann")
    ann.send("hello")
    assert instances
    sandbox.unload()
    gc.collect()
    assert not instances and ann.close_code is None


@pytest.mark.parametrize("way", ["restart", "crash"])
def test_a_restart_closes_the_clients_with_no_disconnect(way, sandbox, enter):
    ann = enter("ann")
    room.post("last")
    getattr(sandbox, way)()
    sandbox.settle()
    assert (ann.received(), ann.close_code, room.here(), departures()) == (["last"], 1001, [], [])
    bob = enter("bob")
    room.post("next")
    assert bob.received() == ["next"]


def test_a_restore_closes_the_clients_with_no_disconnect(sandbox, enter, tmp_path):
    ann = enter("ann")
    sandbox.operator.backup(tmp_path / "backup")
    sandbox.operator.restore(tmp_path / "backup")
    assert (ann.close_code, room.here(), departures()) == (1012, [], [])
    bob = enter("bob")
    room.post("next")
    assert bob.received() == ["next"]


@pytest.mark.parametrize("way", ["a call", "a hook", "a reset"])
def test_destruction_closes_the_clients_with_no_disconnect_and_does_not_bring_the_object_back(way, sandbox, enter):
    ann, stream, other = enter("ann"), sandbox.client.get("/rooms/lobby/bob"), sandbox.client.websocket("/bare")
    plans["on_message"] = lambda self, *_: self.destroy()
    {"a call": room.end, "a hook": lambda: ann.send(""), "a reset": lambda: sandbox.operator.reset("Room")}[way]()
    assert (ann.close_code, other.close_code, departures(), objects(sandbox)) == (1001, None, [], ["a"])
    assert stream.body.endswith(b"id: ended\n\n") and room.here() == []


def test_the_step_that_destroys_an_object_can_say_goodbye(enter):
    ann = enter("ann")
    inside(lambda self: [self.broadcast("goodbye"), self.destroy()])
    assert (ann.received(), ann.close_code) == (["goodbye"], 1001)


def test_the_last_to_leave_can_destroy_the_object(sandbox, enter):
    plans["on_disconnect"] = lambda self, client: self.clients() or self.destroy()
    ann, bob = enter("ann"), enter("bob")
    ann.close()
    assert objects(sandbox) == ["lobby"]
    bob.close()
    assert objects(sandbox) == []


@pytest.mark.parametrize("closed", [0, 1, 2])
def test_a_new_object_of_the_same_name_never_hears_of_the_old_ones_clients(closed, client, enter):
    def start_over(request):
        inside(lambda self: [*(each.close(4000) for each in self.clients()[:closed]), self.destroy()])
        room.post("a new game")

    sockets, plans["route"] = [enter("ann"), enter("bob")], start_over
    assert client.get("/planned").status == 204
    assert [each.close_code for each in sockets] == [4000] * closed + [1001] * (2 - closed)
    assert [each.received() for each in sockets] == [[], []] and departures() == []


# The sandbox's socket


def test_received_gives_what_came_since_the_last_time(enter):
    ann = enter("ann")
    room.post("one"), room.post("two")
    assert (ann.received(), ann.received()) == (["one", "two"], [])
    room.post("three")
    assert ann.received() == ["three"]


def test_a_closed_socket_has_its_code_closes_once_and_refuses_to_send(enter):
    ann = enter("ann")
    ann.close(), ann.close()
    assert (ann.close_code, departures()) == (1000, ["ann"])
    with pytest.raises(melee.Error, match="has been closed"):
        ann.send("late")


def test_a_socket_sends_only_str_and_bytes(enter):
    with pytest.raises(TypeError, match="json.dumps"):
        enter("ann").send({"a": 1})


def test_a_route_that_joins_nothing_opens_no_socket(client):
    plans["route"] = lambda request: Response("a page")
    with pytest.raises(melee.Error, match="answered 200, and opened no WebSocket"):
        client.websocket("/planned")


# Seeds


def play(app, seed):
    """A room with timers and messages from two others. Gives what a client got, what was stored, and what ran."""
    runs = []

    def tick(self):
        runs.append("timer")
        self.post(f"tick {len(self.posts())}")

    def relay(self, client, message):
        for number in range(3):
            self.outbox.send(room.post, f"{message} {number}")

    plans.update(on_timer=tick, on_message=relay, on_load=lambda self: runs.append("load"))
    with app.sandbox(seed=seed) as box:
        ann, *others = [box.client.websocket(f"/rooms/{name}/guest") for name in ("lobby", "attic", "cellar")]
        inside(lambda self: self.timer(every=0.25))
        for second in range(8):
            for number, other in enumerate(others):
                other.send(f"from{number} {second}")
            box.advance(1)
        return ann.received(), room.posts(), runs


@pytest.mark.parametrize("seed", range(1, 6))
def test_under_a_seed_a_client_gets_just_what_was_stored_though_steps_are_cut_short_and_run_again(seed, melee_app):
    received, stored, runs = play(melee_app, seed)
    assert received == stored and len(set(stored)) == 8 * 10
    assert runs.count("timer") > 32 and runs.count("load") > 3


def test_a_seed_decides_the_order_that_a_client_sees(melee_app):
    assert play(melee_app, 1) == play(melee_app, 1)
    assert play(melee_app, 1)[0] != play(melee_app, 2)[0]


def test_under_a_seed_a_hook_runs_once_though_its_instance_may_be_new(melee_app):
    loads = []
    plans.update(on_load=loads.append, on_message=lambda self, client, message: client.send(message))
    with melee_app.sandbox(seed=1) as box:
        ann, messages = box.client.websocket("/rooms/lobby/ann"), [str(number) for number in range(40)]
        for message in messages:
            ann.send(message)
        assert ann.received() == [message for _, _, message in heard[1:]] == messages and len(loads) > 1
