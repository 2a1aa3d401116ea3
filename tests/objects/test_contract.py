"""One suite of object behaviour, run unchanged under every way of hosting objects.

Under `melee dev` each test's body runs inside a route of the real server, which imports this file.
"""

import contextlib
import traceback
from datetime import datetime
from pathlib import Path

import pytest
from contract_app import ODD_IDS, Tally, remote_error
from form import OUR_CODE
from support import Project, wait_for

import melee
from melee import App, Durable, NotFound, Reject, Suspended

BODIES = {}
APP = """
    import melee
    from objects.test_contract import Crate, Tally, run_body

    app = melee.App()

    @app.post("/run/:name")
    def run(request):
        return {"failure": run_body(app, request.params["name"])}
"""


class Crate(Durable):
    def pack(self, item):
        self.storage.run("INSERT INTO items (name) VALUES (?)", item)
        return self.storage.last_id


class Way:
    """What a test's body is given: the app, and a way to let time pass."""

    def __init__(self, app, box=None):
        self.app, self.operator, self.box = app, app.operator, box

    def until(self, condition):
        def passed():
            if self.box:
                self.box.advance(0.01, raises=False)
            return condition()

        return wait_for(passed)

    def stored(self, id):
        """A tally's values, read without giving an overdue timer the chance to fire."""
        found = self.operator.inspect(Tally, id)
        return found["state"]["values"] if found else {}

    def row(self, id):
        return next(row for row in Tally.list() if row["id"] == id)


def run_body(app, name, box=None):
    """Gives the traceback of a test's failure, or None."""
    try:
        app.operator.reset()
        BODIES[name](Way(app, box))
    except BaseException:
        return traceback.format_exc()


@pytest.fixture(scope="module", params=["sandbox", "open", "dev", "connect"])
def run(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp(request.param))
    project.env["PYTHONPATH"] += f":{Path(__file__).parent.parent}"
    project.write("app.py", APP)
    project.write("db/migrations/001_people.sql", "CREATE TABLE people (id INTEGER PRIMARY KEY, name TEXT UNIQUE);")
    project.write("db/objects/crate/001_items.sql", "CREATE TABLE items (id INTEGER PRIMARY KEY, name TEXT NOT NULL);")
    app = App(classes=[Crate, Tally], root=project.root)
    with contextlib.closing(project), contextlib.ExitStack() as stack:
        if request.param == "dev":
            server = project.start("dev")
            yield lambda name: server.post(f"/run/{name}").json()["failure"]
        elif request.param == "sandbox":
            box = stack.enter_context(app.sandbox())
            yield lambda name: run_body(app, name, box)
        else:
            if request.param == "connect":
                project.start("worker")
            stack.enter_context(getattr(app, request.param)(data=project.data))
            yield lambda name: run_body(app, name)


def everywhere(body):
    """Makes a test that runs `body(way)`, with no objects, wherever the fixture says."""
    BODIES[body.__name__] = body

    def test(run):
        if failure := run(body.__name__):
            pytest.fail(failure, pytrace=False)

    return test


@everywhere
def test_state_stays_with_its_object(way):
    assert [Tally.get("a").add(), Tally.get("a").add(2), Tally.get("a").add(amount=3)] == [1, 3, 6]
    assert Tally.get("b").total() == 0
    assert Tally.get("a").setups() == 1


@everywhere
def test_only_a_call_creates_an_object(way):
    handle = Tally.get("a")
    with pytest.raises(NotFound, match="Tally/a"):
        Tally.get("a", create=False).total()
    with pytest.raises(TypeError, match="Tally.add"):
        handle.add(1, 2)
    with pytest.raises(AttributeError, match="refrsh"):
        handle.refrsh()
    assert Tally.count() == 0
    handle.add()
    assert Tally.get("a", create=False).total() == 1


@everywhere
def test_odd_ids_name_objects_of_their_own(way):
    ids = [*ODD_IDS, "nul\0byte"]
    assert [Tally.get(id).name() for id in ids] == ids
    assert [row["id"] for row in Tally.list()] == ids
    assert Tally.get(("a b", "c/d")).name() == "a%20b/c%2Fd"


@everywhere
def test_values_come_back_as_they_went(way):
    deep = []
    for _ in range(150):
        deep = [deep]
    values = [
        None,
        True,
        0,
        -(2**80),
        1.0,
        -0.0,
        1e308,
        5e-324,
        "",
        "\0\u2028é🏠",
        "\ud83d",
        {"b": {}, "a": [[]]},
        deep,
    ]
    for value in [*values, "x" * 300_000]:
        Tally.get("a").keep(value)
        assert repr(Tally.get("a").kept()) == repr(Tally.get("a").echo(value)) == repr(value)


@everywhere
def test_an_argument_that_is_not_json_is_a_type_error(way):
    with pytest.raises(TypeError, match=r'value\["at"\] is a datetime'):
        Tally.get("a").echo({"at": datetime(2030, 1, 1)})
    assert Tally.count() == 0


@everywhere
def test_a_number_too_long_for_json_cannot_be_stored(way):
    with pytest.raises((TypeError, melee.RemoteError), match="too many digits"):
        Tally.get("a").keep([10**5000])


@everywhere
def test_a_result_that_is_not_json_is_a_type_error_and_rolls_back(way):
    with pytest.raises(TypeError, match=r'result\["events"\]\[2\]'):
        Tally.get("a").today()
    with remote_error("TypeError"):
        Tally.get("a").today()
    assert Tally.get("a").total() == 0


@everywhere
def test_an_error_arrives_with_its_class_message_and_traceback(way):
    with remote_error("ValueError") as caught:
        Tally.get("a").fail("no milk\n🥛")
    assert caught.value.message == "no milk\n🥛"
    assert "raise ValueError(message)" in caught.value.traceback
    assert OUR_CODE not in caught.value.traceback
    assert Tally.get("a").total() == 0


@everywhere
def test_nested_calls_keep_the_innermost_error(way):
    assert Tally.get("a").ask(["b", "c"], "add", [5]) == 5
    with remote_error("ValueError") as caught:
        Tally.get("a").ask(["b", "c"], "fail", ["deep"])
    assert caught.value.message == "deep"
    assert "in fail" in caught.value.traceback


@everywhere
def test_a_rejection_arrives_as_itself_and_rolls_back(way):
    for reason in ("too low", {"minimum": [5]}, None):
        with pytest.raises(Reject) as caught:
            Tally.get("a").ask(["b"], "refuse", [reason])
        assert caught.value.reason == reason
    assert Tally.get("b").total() == 0


@everywhere
def test_a_cycle_of_calls_fails_by_name(way):
    for path, cycle in ((["a"], "Tally/a -> Tally/a"), (["b", "a"], "Tally/a -> Tally/b -> Tally/a")):
        with remote_error("CycleError", cycle):
            Tally.get("a").ask(path, "add", [])
    assert Tally.get("a").ask(["b"], "add", []) == 1


@everywhere
def test_sql_runs_on_the_migrated_schema(way):
    assert [Crate.get("a").pack("nails"), Crate.get("a").pack("glue"), Crate.get("b").pack("tape")] == [1, 2, 1]
    with remote_error("ConstraintError", "items.name"):
        Crate.get("a").pack(None)


@everywhere
def test_a_timer_fires_by_itself_once_and_not_early(way):
    armed = melee.now()
    Tally.get("a").arm(0.03)
    assert way.until(lambda: way.stored("a").get("fired_at")) >= armed + 0.03
    assert Tally.get("a").total() == 100
    assert way.row("a")["timer_at"] is None


@everywhere
def test_a_timer_is_listed_replaced_and_cancelled(way):
    Tally.get("a").arm(600)
    before = melee.now()
    Tally.get("a").arm(3600)
    assert before + 3600 <= way.row("a")["timer_at"] <= melee.now() + 3600
    Tally.get("a").disarm()
    assert way.row("a")["timer_at"] is None


@everywhere
def test_an_overdue_timer_fires_before_the_next_call(way):
    Tally.get("a").arm(-1)
    assert Tally.get("a").add() == 101


@everywhere
def test_a_timer_that_raises_leaves_its_object_failing_but_answering(way):
    Tally.get("a").arm(0, True)
    way.until(lambda: way.row("a")["status"] == "failing")
    assert Tally.get("a").add() == 1
    Tally.get("a").arm(0)
    assert Tally.get("a").total() == 101
    assert way.row("a")["status"] == "ok"


@everywhere
def test_a_destroyed_object_is_gone_until_its_next_call(way):
    Tally.get("a").note("old")
    Tally.get("a").arm(600)
    path = Path(way.operator.inspect(Tally, "a")["path"])
    way.until(path.exists)
    assert Tally.get("a").close() == "closed"
    assert (Tally.list(), way.operator.inspect(Tally, "a")) == ([], None)
    way.until(lambda: not path.exists())
    assert Tally.get("a").note("new") == [{"id": 1, "text": "new"}]
    assert way.row("a")["timer_at"] is None


@everywhere
def test_a_class_lists_and_counts_its_own_objects_oldest_first(way):
    before = melee.now()
    for id in ("z", "a", "m", "z"):
        Tally.get(id).add()
    Crate.get("other").pack("nails")
    rows = Tally.list()
    assert ([row["id"] for row in rows], Tally.count(), Crate.count()) == (["z", "a", "m"], 3, 1)
    for row in rows:
        assert set(row) == {"id", "created_at", "last_call_at", "timer_at", "status", "projection"}
        assert before <= row["created_at"] <= row["last_call_at"] <= melee.now()
        assert (row["status"], row["timer_at"], row["projection"]) == ("ok", None, None)


@everywhere
def test_a_message_is_applied_once(way):
    tally = Tally.get("a")
    assert [melee.send(tally.add, 5, request_id="1").value for _ in range(2)] == [5, 5]
    assert melee.send(tally.add, 6, request_id="1").status == "Reused"
    assert melee.send(tally.add, 5, request_id="1", sender="other").value == 10
    assert melee.send(tally.who, request_id="2", sender="till", keep=melee.FOREVER).value == "till"
    assert melee.send(tally.refuse, {"why": "no"}, request_id="3") == melee.Rejected({"why": "no"})
    assert melee.send(Tally.get("b", create=False).add, request_id="4").status == "NotFound"
    assert tally.total() == 10


@everywhere
def test_an_outbox_delivers_to_another_object(way):
    Tally.get("a").tell("b", 7)
    assert way.until(lambda: way.stored("b").get("total")) == 7


@everywhere
def test_a_message_that_raises_suspends_until_it_is_discarded(way):
    assert melee.send(Tally.get("a").fail, "bug", request_id="1").status == "Suspended"
    with pytest.raises(Suspended):
        Tally.get("a").total()
    [suspension] = way.operator.suspended(Tally)
    assert suspension["on"] == {"type": "Message", "kind": "Inbound", "method": "fail"}
    assert "ValueError: bug" in suspension["cause"]
    assert way.operator.check()["suspended"] == {"checked": 1, "failing": 0, "failed": []}
    answers = [way.operator.discard("Tally", id)["answer"] for id in ("a", "a", "b")]
    assert answers == ["Discarded", "NotSuspended", "NotFound"]
    assert Tally.get("a").total() == 0


@everywhere
def test_the_operator_inspects_fires_and_destroys(way):
    Tally.get("a").note("milk")
    Tally.get("a").arm(600)
    state = way.operator.inspect(Tally, "a")["state"]
    assert state == {"values": {"broken": False, "setups": 1}, "tables": {"notes": [{"id": 1, "text": "milk"}]}}
    assert [way.operator.fire(Tally, "a")["fired"] for _ in range(2)] == [True, False]
    assert Tally.get("a").total() == 100
    way.operator.destroy(Tally, "a")
    for act in (way.operator.fire, way.operator.destroy):
        with pytest.raises(NotFound):
            act(Tally, "a")
    assert Tally.count() == 0


@everywhere
def test_the_apps_database_is_migrated_and_has_transactions(way):
    db = way.app.db
    assert (db.run("INSERT INTO people (name) VALUES (?)", "first"), db.last_id) == (1, 1)
    with pytest.raises(Exception, match="UNIQUE"), db.transaction():
        db.run("INSERT INTO people (name) VALUES ('second')")
        db.run("INSERT INTO people (name) VALUES ('first')")
    assert db.query("SELECT * FROM people") == [{"id": 1, "name": "first"}]
    assert db.first("SELECT * FROM people WHERE id = 2") is None


@everywhere
def test_a_reset_empties_the_apps_database_for_everyone(way):
    way.app.db.run("INSERT INTO people (name) VALUES ('before')")
    way.operator.reset()
    assert way.app.db.query("SELECT * FROM people") == []
