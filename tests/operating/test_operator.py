"""The operator's calls, the same in Python, through `connect()`, as commands and over HTTP."""

import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support import Project, wait_for

import melee

APP = """
    import os, time, melee

    app = melee.App(sweep=None)

    def flag(name):
        return os.path.join(os.path.dirname(__file__), name)

    class Ride(melee.Durable):
        def on_load(self):
            if os.path.exists(flag(f"{self.id}.unloadable")):
                raise ValueError("it cannot be loaded")

        def end(self):
            if not os.path.exists(flag(f"{self.id}.fixed")):
                raise ValueError("it cannot be ended")
            return self.storage.put("ends", self.storage.get("ends", 0) + 1)

        def end_later(self, seconds):
            self.outbox.send(self.end, after=seconds, key="end")

        def arm(self):
            self.timer(after=3600)

        def on_timer(self):
            self.storage.put("fired", True)

        def visit(self, place):
            self.storage.run("INSERT INTO stops VALUES (?, x'00ff')", place)
            self.storage.put("last", place)

        def linger(self):
            self.visit("half way")
            open(flag("lingering"), "w").close()
            while os.path.exists(flag("lingering")):
                time.sleep(0.01)

        def announce(self):
            self.outbox.publish("rides", self.id)

        @melee.projection
        def view(self):
            return {"last": self.storage.get("last")}

    class Bike(Ride):
        def visit(self, place):
            pass

    @app.consumer("rides")
    def takings(entry):
        if entry.value == "unreadable":
            raise ValueError("it cannot be read")
"""
EXPECTED_STATUS = {
    "Resumed": 200,
    "Discarded": 200,
    "NotDiscarded": 409,
    "StillSuspended": 409,
    "NotSuspended": 409,
    "NotFound": 404,
}


def load(project):
    project.write("db/objects/ride/001_stops.sql", "CREATE TABLE stops (place, photo);")
    return SimpleNamespace(project=project, **runpy.run_path(str(project.write("app.py", APP))))


def suspend(handle):
    assert melee.send(handle.end, request_id="end", sender="customer").status == "Suspended"


@pytest.fixture
def local(project):
    """The app in a sandbox."""
    local = load(project)
    with local.app.sandbox(start=1000) as local.box:
        yield local


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    served = load(Project(tmp_path_factory.mktemp("operator")))
    served.server = served.project.start("serve")
    served.bearer = {"Authorization": f"Bearer {(served.project.data / 'token').read_text()}"}
    yield served
    served.project.close()


@pytest.fixture
def served(server):
    """The app under `melee serve`, with this process connected to it."""
    with server.app.connect():
        yield server


def post(served, call, **arguments):
    return served.server.post(f"/_melee/{call}", json_body=arguments, headers=served.bearer)


def test_suspended_lists_the_longest_suspended_first_from_what_is_stored(local):
    handles = [local.Ride.get("b"), local.Bike.get("c"), local.Ride.get("a")]
    for handle in reversed(handles):
        handle.visit("start")
    for handle in handles:
        suspend(handle)
        local.box.advance(10)
    local.box.crash()
    operator = local.app.operator
    assert [(each["id"], each["since"]) for each in operator.suspended()] == [("b", 1000), ("c", 1010), ("a", 1020)]
    assert [each["id"] for each in operator.suspended(local.Ride)] == ["b", "a"]
    assert [each["id"] for each in operator.suspended("Bike")] == ["c"]


def test_inspect_gives_everything_stored_of_an_object_that_is_not_suspended(local):
    ride = local.Ride.get("r")
    ride.visit("park")
    ride.arm()
    ride.end_later(60)
    ride.announce()
    stored = local.app.operator.inspect(local.Ride, "r")
    work = stored.pop("work")
    assert stored == {
        "state": {"values": {"last": "park"}, "tables": {"stops": [{"place": "park", "photo": "x'00ff'"}]}},
        "mailbox": [],
        "timer_at": 4600,
        "timers": [
            {"key": "on_timer", "method": "on_timer", "args": [], "at": 4600} | dict.fromkeys(("every", "cron", "tz"))
        ],
        "suspension": None,
        "path": str(local.box.data / "objects/Ride/r.sqlite"),
    }
    assert [(each["type"], each["key"], each["at"]) for each in work] == [("Message", "end", 1060)]


def test_looking_creates_loads_migrates_and_fires_nothing(local):
    local.Ride.get("r").arm()
    suspend(local.Ride.get("s"))
    local.project.write("db/objects/ride/002_more.sql", "CREATE TABLE more (n);")
    local.project.write("r.unloadable", "")
    local.box.restart()
    local.box.jump(7200)

    def files():
        return {path.name: path.read_bytes() for path in local.box.data.glob("objects/*/*")}

    before, operator = files(), local.app.operator
    assert operator.inspect("Ride", "absent") is None
    assert operator.inspect("Ride", "r")["state"]["values"] == {}
    assert operator.check()["active"]["failing"] == 1
    assert [each["id"] for each in operator.suspended()] == ["s"]
    assert [row["status"] for row in operator.objects()] == ["ok", "suspended"]
    assert files() == before


def test_fire_fires_the_pending_timer_now_and_only_once(local):
    operator = local.app.operator
    local.Ride.get("r").arm()
    assert [operator.fire("Ride", "r")["fired"] for _ in range(2)] == [True, False]
    assert operator.inspect("Ride", "r")["state"]["values"] == {"fired": True}
    assert local.box.advance(7200) == []
    with pytest.raises(melee.NotFound):
        operator.fire("Ride", "absent")


def test_a_suspended_object_cannot_be_fired_but_can_be_destroyed(local):
    operator, ride = local.app.operator, local.Ride.get("r")
    ride.arm()
    suspend(ride)
    with pytest.raises(melee.Suspended):
        operator.fire("Ride", "r")
    operator.destroy("Ride", "r")
    assert (operator.suspended(), operator.inspect("Ride", "r"), local.box.advance(7200)) == ([], None, [])
    assert list(local.box.data.glob("objects/*/*")) == []
    with pytest.raises(melee.NotFound):
        operator.destroy("Ride", "r")


def test_a_composite_id_names_the_same_object_as_in_a_handle(local):
    suspend(local.Ride.get(("a/b", "c")))
    [suspension] = local.app.operator.suspended()
    assert local.app.operator.inspect("Ride", suspension["id"])["suspension"] == suspension
    assert local.app.operator.discard("Ride", ("a/b", "c"))["answer"] == "Discarded"


def by_python(served, call, id):
    return getattr(served.app.operator, call)(served.Ride, id)


def by_http(served, call, id):
    reply = post(served, call, cls="Ride", id=id)
    assert reply.status == EXPECTED_STATUS[reply.json()["answer"]]
    return reply.json()


def by_command(served, call, id):
    done = served.project.melee(call, "Ride", id)
    answer, _, cause = done.stdout.strip().partition("\n")
    assert (done.returncode == 0) == (answer in ("Resumed", "Discarded")), done.stderr
    return {"answer": answer, "cause": cause or None}


@pytest.mark.parametrize("way", [by_python, by_http, by_command])
def test_all_six_answers_can_be_reached(served, way):
    inbound, internal = (served.Ride.get(f"{way.__name__}-{kind}") for kind in ("inbound", "internal"))
    suspend(inbound)
    internal.end_later(0)
    wait_for(lambda: served.app.operator.inspect("Ride", internal.id)["suspension"])

    assert way(served, "resume", "absent") == {"answer": "NotFound", "cause": None}
    assert way(served, "discard", inbound.id) == {"answer": "Discarded", "cause": None}
    assert way(served, "resume", inbound.id) == {"answer": "NotSuspended", "cause": None}
    assert way(served, "discard", internal.id)["answer"] == "NotDiscarded"

    unloadable = served.project.write(f"{internal.id}.unloadable", "")
    still = way(served, "resume", internal.id)
    assert (still["answer"], still["cause"].splitlines()[-1]) == ("StillSuspended", "ValueError: it cannot be loaded")

    unloadable.rename(unloadable.with_suffix(".fixed"))
    assert way(served, "resume", internal.id) == {"answer": "Resumed", "cause": None}
    wait_for(lambda: served.app.operator.inspect("Ride", internal.id)["state"]["values"] == {"ends": 1})


def test_of_two_operators_at_once_each_is_told_what_their_own_call_did(served):
    together = threading.Barrier(2)

    def act(call, id):
        together.wait()
        return by_http(served, call, id)["answer"]

    with ThreadPoolExecutor(2) as operators:
        for id in (f"contested-{n}" for n in range(8)):
            suspend(served.Ride.get(id))
            served.project.write(f"{id}.fixed", "")
            answers = tuple(operators.map(act, ["resume", "discard"], [id, id]))
            ends = served.Ride.get(id).end() - 1
            assert (*answers, ends) in [("Resumed", "NotSuspended", 1), ("NotSuspended", "Discarded", 0)]


def test_inspect_sees_a_running_step_not_at_all_and_does_not_wait_for_it(served):
    ride, lingering = served.Ride.get("lingers"), served.project.root / "lingering"
    ride.visit("start")
    before = served.app.operator.inspect("Ride", ride.id)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(ride.linger)
        try:
            wait_for(lingering.exists)
            assert served.app.operator.inspect("Ride", ride.id) == before
        finally:
            lingering.unlink()
    assert served.app.operator.inspect("Ride", ride.id) != before


@pytest.mark.parametrize(
    ("call", "arguments"),
    [("suspended", {"cls": "Bike"}), ("inspect", {"cls": "Bike", "id": "b"}), ("check", {"cls": "Bike"})],
)
def test_python_http_and_json_give_the_same_result(served, call, arguments):
    suspend(served.Bike.get("b"))
    result = getattr(served.app.operator, call)(**arguments)
    assert ("'checked': 1" if call == "check" else "it cannot be ended") in str(result)
    assert post(served, call, **arguments).json() == result
    assert served.project.json(call, *arguments.values()) == result


def test_the_commands_and_the_terminal_say_what_died_on_what_and_why(served):
    suspend(served.Ride.get("with a space"))
    served.server.wait_for_output("melee resume Ride 'with a space'")
    listed = served.project.melee("suspended", "Ride").stdout
    inspected = served.project.melee("inspect", "Ride", "with a space").stdout
    for output in (listed, inspected):
        assert "Ride/with a space, on the inbound message end" in output
        assert "ValueError: it cannot be ended" in output
    assert "customer" in inspected
    assert served.server.output.count("Ride/with a space is suspended") == 1


def test_the_sweeps_calls_work_over_http_and_as_commands(served):
    def unread():
        return post(served, "consumers").json()[0]["unread"]

    for via in (lambda call: post(served, call).json(), served.project.json):
        melee.send(served.Ride.get("swept").announce, request_id="1", keep=0.001)
        wait_for(lambda: not served.app.operator.inspect("Ride", "swept")["work"] and unread() == 0)
        assert [via("expire"), via("prune")] == [{"expired": 1}, {"pruned": 1}]
    assert post(served, "reindex", cls="Ride").json() == served.project.json("reindex", "Ride")
    assert post(served, "forget", name="takings").status == 409
    assert post(served, "forget", name="unheard_of").json() == {"forgotten": False}


@pytest.mark.parametrize("authorization", [None, "Bearer wrong", "Bearer ", "Bearer é"])
def test_without_the_token_no_call_is_answered(served, authorization):
    suspend(served.Ride.get("guarded"))
    headers = {"Authorization": authorization} if authorization else {}
    reply = served.server.post("/_melee/discard", json_body={"cls": "Ride", "id": "guarded"}, headers=headers)
    assert reply.status == 401
    assert served.app.operator.inspect("Ride", "guarded")["suspension"]


def test_only_the_folders_owner_can_read_the_token(server):
    assert (server.project.data / "token").stat().st_mode & 0o077 == 0


def test_an_unknown_call_or_object_is_404_and_a_get_is_405(server):
    unknown = post(server, "explode")
    assert (unknown.status, "resume" in unknown.json()["message"]) == (404, True)
    assert post(server, "inspect", cls="Ride", id="absent").status == 404
    assert server.server.get("/_melee/suspended", headers=server.bearer).status == 405


@pytest.mark.parametrize(
    ("call", "body"),
    [
        ("resume", "{"),
        ("resume", "[]"),
        ("resume", '{"cls": "Ride"}'),
        ("resume", '{"cls": "Ride", "id": "r", "force": true}'),
        ("resume", '{"cls": "../Ride", "id": "r"}'),
        ("resume", '{"cls": "Ride", "id": ""}'),
        ("resume", '{"cls": "Ride", "id": 7}'),
        ("suspended", '{"cls": true}'),
        ("check", '{"cls": "Unheard"}'),
        ("check", '{"limit": "ten"}'),
        ("reindex", '{"cls": "Unheard"}'),
        ("forget", '{"name": []}'),
    ],
)
def test_malformed_arguments_are_the_callers_fault(server, call, body):
    reply = server.server.post(f"/_melee/{call}", data=body, headers=server.bearer)
    assert reply.status in (400, 404), reply.text


@pytest.mark.slow
def test_with_no_server_the_commands_act_on_the_files_and_fire_nothing(project):
    local = load(project)
    with local.app.open():
        local.Ride.get("unreadable").announce()
        wait_for(lambda: local.app.operator.consumers()[0]["status"] == "failing")
        suspend(local.Ride.get("r"))
    project.write("r.fixed", "")
    assert "takings  rides  failing  1" in project.melee("consumers").stdout
    assert [each["id"] for each in project.json("suspended")] == ["r"]
    assert project.json("resume", "Ride", "r") == {"answer": "Resumed", "cause": None}
    assert [each["method"] for each in project.json("inspect", "Ride", "r")["mailbox"]] == ["end"]

    project.write("app.py", APP.partition("@app.consumer")[0])
    assert project.json("prune") == {"pruned": 0}
    assert project.json("forget", "takings") == {"forgotten": True}
    assert project.json("prune") == {"pruned": 1}
    with local.app.open():
        wait_for(lambda: local.app.operator.inspect("Ride", "r")["state"]["values"] == {"ends": 1})


def test_objects_can_be_narrowed_to_each_kind_of_trouble_or_to_those_with_a_timer():
    class Alarm(melee.Durable):
        def arm(self, after):
            self.timer(after=after)

        def on_timer(self):
            raise ValueError("it cannot ring")

        def end(self):
            raise ValueError("it cannot be ended")

        def touch(self):
            pass

    with melee.App(classes=[Alarm]).sandbox() as box:
        Alarm.get("plain").touch()
        Alarm.get("later").arm(3600)
        Alarm.get("failing").arm(1)
        suspend(Alarm.get("suspended"))
        box.advance(1, raises=False)
        expected = {
            None: ["plain", "later", "failing", "suspended"],
            "failing": ["failing"],
            "suspended": ["suspended"],
            "troubled": ["failing", "suspended"],
            "timed": ["failing", "later"],
        }
        assert {only: [row["id"] for row in box.operator.objects(only=only)] for only in expected} == expected
        assert [row["id"] for row in box.operator.objects(Alarm, only="troubled", limit=1, offset=1)] == ["suspended"]
        assert box.operator.objects(limit=0) == []


def test_coming_work_is_timers_and_delayed_messages_and_lists_each_object_once_by_its_soonest():
    class Diary(melee.Durable):
        def plan(self, timers, messages):
            for after in timers:
                self.timer(self.ring, key=str(after), after=after)
            for after in messages:
                self.outbox.send(Diary.get("idle").ring, after=after)

        def ring(self):
            pass

    with melee.App(classes=[Diary]).sandbox(start=1000) as box:
        Diary.get("idle").plan([], [None])
        Diary.get("timers").plan([50, 30, 40], [])
        Diary.get("messages").plan([], [70, 20])
        Diary.get("both").plan([60], [10])
        rows = box.operator.objects(only="coming")
        assert [(row["id"], row["timer_at"], row.get("message_at")) for row in rows] == [
            ("both", 1060, 1010),
            ("messages", None, 1020),
            ("timers", 1030, None),
        ]
        assert box.operator.objects()[1:] == rows[::-1] and "message_at" not in box.operator.objects()[0]
        assert [row["id"] for row in box.operator.objects(only="timed")] == ["timers", "both"]
        assert [timer["key"] for timer in box.operator.inspect(Diary, "timers", limit=2)["timers"]] == ["30", "40"]
        box.advance(70)
        assert box.operator.objects(only="coming") == []


@pytest.mark.parametrize("only", ["broken", "", "FAILING", True, ["failing"]], ids=repr)
def test_an_unknown_kind_of_object_is_an_error_that_gives_the_choices(served, only):
    with pytest.raises((melee.Error, ValueError, TypeError)) as caught:
        served.app.operator.objects(only=only)
    reply = post(served, "objects", only=only)
    assert reply.status == 400
    for text in (str(caught.value), reply.json()["message"]):
        assert all(choice in text for choice in ("failing", "suspended", "troubled", "timed", "coming"))


@pytest.mark.parametrize("value", [-1, 2**63, 1.5, "3"], ids=repr)
@pytest.mark.parametrize("name", ["limit", "offset"])
def test_a_limit_or_offset_that_is_no_count_is_an_error_that_names_it(served, name, value):
    with pytest.raises((melee.Error, ValueError, TypeError), match=name):
        served.app.operator.objects(**{name: value})
    reply = post(served, "objects", **{name: value})
    assert reply.status == 400 and name in reply.json()["message"]


@pytest.mark.parametrize("limit", [-1, 2**63])
@pytest.mark.parametrize(
    ("call", "args"), [("inspect", ["Ride", "r"]), ("sql", ["Ride", "r", "SELECT 1"]), ("check", [])]
)
def test_the_limit_of_any_other_call_is_checked_in_the_same_way(local, call, args, limit):
    local.Ride.get("r").visit("park")
    with pytest.raises((melee.Error, ValueError), match="limit"):
        getattr(local.app.operator, call)(*args, limit=limit)
