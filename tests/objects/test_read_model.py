"""The read model: projections, and questions across objects that load none of them."""

import itertools
import operator
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import crash_at_every_commit

import melee
from melee import App, Durable, RemoteError

SERVED_APP = """
import time
from pathlib import Path

import melee
from melee import App, Durable

app = App()

class Ride(Durable):
    def add(self):
        self.storage.put("fare", self.storage.get("fare", 0) + 1)

    @melee.projection(index=("fare",))
    def view(self):
        fare = self.storage.get("fare", 0)
        if Path("pause").exists():
            time.sleep(float(Path("pause").read_text()))
        return {"fare": fare}

app.post("/:id")(lambda request: Ride.get(request.params["id"]).add())
app.get("/")(lambda request: {row.id: row.projection for row in Ride.list(order_by="fare")})

@app.get("/files")
def files(request):
    return {row.id: app.operator.inspect(Ride, row.id)["state"]["values"] for row in Ride.list()}
"""
loads = []
versions = itertools.count(1)


class Base(Durable):
    def on_load(self):
        loads.append(self.id)

    def set(self, fields):
        self.storage.put("fields", fields)

    def fields(self):
        return self.storage.get("fields", {})

    def set_and_raise(self, fields):
        self.set(fields)
        raise ValueError

    def set_later(self, fields):
        self.outbox.send(self.set, fields, after=10)

    def peers(self):
        return type(self).count(where={"status": self.fields()["status"].upper()})

    def leave(self):
        self.destroy()


class Ride(Base):
    @melee.projection(index=("status", "fare"))
    def view(self):
        return self.fields()


def version(view=None, index=("status", "fare"), **members):
    """The app with another projection of Ride, or with none. They share this file, so each needs a version."""
    members |= {"view": melee.projection(index=index, version=next(versions))(view)} if view else {}
    return App(classes=[type("Ride", (Base,), members)])


def shouting(self):
    return {name: str(value).upper() for name, value in self.fields().items()}


app = App(classes=[Ride])
ride = Ride.get("r")


@pytest.fixture
def melee_app():
    return app


@pytest.fixture
def rides(sandbox):
    for id, status, fare in [("a", "riding", 5), ("b", "ended", 2), ("c", "riding", 9), ("d", "void", 2)]:
        Ride.get(id).set({"status": status, "fare": fare, "note": id})
    return sandbox


def ids(**question):
    return "".join(row.id for row in Ride.list(**question))


def test_a_caller_sees_its_own_writes_and_none_that_rolled_back(sandbox):
    assert melee.read(ride) is None
    assert Ride.count() == 0
    ride.set({"status": "riding"})
    with pytest.raises(RemoteError):
        ride.set_and_raise({"status": "ended"})
    assert melee.read(ride) == Ride.list()[0].projection == {"status": "riding"}
    assert Ride.count(where={"status": "riding"}) == 1
    ride.leave()
    assert (melee.read(ride), Ride.count(where={"status": "riding"})) == (None, 0)


def test_setup_and_messages_store_the_projection_too(sandbox):
    ride.set_later({"status": "ended"})
    assert melee.read(ride) == {}
    sandbox.advance(10)
    assert melee.read(ride) == {"status": "ended"}


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ({"where": {"status": "riding"}}, "ac"),
        ({"where": {"status": "riding", "fare": 9}}, "c"),
        ({"where": {"status": ["void", "ended"]}}, "bd"),
        ({"where": {"status": []}}, ""),
        ({"where": {"fare": {">": 2, "<=": 9}}}, "ac"),
        ({"where": {"status": "it's"}}, ""),
        ({"order_by": "fare"}, "bdac"),
        ({"order_by": "-fare", "limit": 2}, "ca"),
        ({"order_by": "-created_at"}, "dcba"),
        ({"limit": 0}, ""),
    ],
)
def test_where_order_by_and_limit(rides, question, expected):
    assert ids(**question) == expected


COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
VALUES = {"status": st.sampled_from(["a", "B", "é", "1"]), "fare": st.sampled_from([-1, 0, 1, 1.5, 10, 2**40])}
CONDITIONS = {
    name: st.one_of(
        st.none(),
        values,
        st.lists(values | st.none(), max_size=3),
        st.dictionaries(st.sampled_from(list(COMPARISONS)), values, min_size=1, max_size=2),
    )
    for name, values in VALUES.items()
}


def matches(value, wanted):
    if isinstance(wanted, dict):
        return value is not None and all(COMPARISONS[sign](value, bound) for sign, bound in wanted.items())
    return value in wanted if isinstance(wanted, list) else value == wanted


def test_any_question_read_page_by_page_agrees_with_plain_python(sandbox):
    stored = [
        {name: value for name, value in [("status", status), ("fare", fare)] if value is not None}
        for fare in (10, None, 1.5, -1, 1, 2**40, 0, 1)
        for status in ("é", "B", None, "a")
    ]
    for id, fields in enumerate(stored):
        Ride.get(str(id)).set(fields)

    @settings(max_examples=120, deadline=None, derandomize=True, database=None)
    @given(
        st.fixed_dictionaries({}, optional=CONDITIONS),
        st.sampled_from([None, "status", "-status", "fare", "-fare"]),
        st.integers(2, 20),
    )
    def agrees(where, order_by, limit):
        expected = [id for id, each in enumerate(stored) if all(matches(each.get(k), v) for k, v in where.items())]
        if order_by:
            name = order_by.lstrip("-")
            expected.sort(key=lambda id: (name in stored[id], stored[id].get(name, 0), id), reverse=name != order_by)
        pages = [Ride.list(where=where, order_by=order_by, limit=limit)]
        while pages[-1].cursor:
            pages.append(Ride.list(where=where, order_by=order_by, limit=limit, cursor=pages[-1].cursor))
        assert [int(row.id) for page in pages for row in page] == expected
        assert Ride.count(where=where) == len(expected)

    agrees()


def test_a_cursor_keeps_its_place_while_objects_come_and_go(rides):
    cursor = Ride.list(order_by="fare", limit=2).cursor
    Ride.get("d").leave()
    Ride.get("early").set({"fare": 1})
    Ride.get("e").set({"fare": 7})
    rides.restart()
    assert ids(order_by="fare", cursor=cursor) == "aec"


def test_a_lone_surrogate_in_an_indexed_field_lists_filters_and_pages(sandbox):
    statuses = ["a", "a\ud83d", "a\ud83e", "b", "\ud83d", "\ud83d", "\udcff"]
    for id, status in enumerate(statuses):
        Ride.get(str(id)).set({"status": status})
    assert [row.projection["status"] for row in Ride.list(order_by="status")] == statuses
    assert ids(where={"status": "\ud83d"}) == "45"
    assert ids(where={"status": ["a\ud83e", "\udcff", "?", "\ufffd"]}) == "26"
    assert ids(where={"status": {">": "a\ud83d", "<": "\udcff"}}) == "2345"
    for order_by, expected in [("status", "0123456"), ("-status", "6543210")]:
        pages = [Ride.list(order_by=order_by, limit=1)]
        while pages[-1].cursor and len(pages) < 10:
            pages.append(Ride.list(order_by=order_by, limit=1, cursor=pages[-1].cursor))
        assert "".join(row.id for page in pages for row in page) == expected


def test_a_range_of_numbers_matches_no_text(rides):
    ride.set({"fare": "unpaid"})
    assert ids(where={"fare": {">": 5}}) == "c"
    assert ids(where={"fare": {"<": "z"}}) == "r"


@pytest.mark.parametrize(
    ("question", "words"),
    [
        ({"where": {"note": "a"}}, r"no index on.*'note'.*@melee.projection\(index=\('status', 'fare', 'note'\)\)"),
        ({"order_by": "note"}, "no index on.*'note'"),
        ({"where": {"fare": {"!=": 2}}}, "A range is"),
        ({"where": {"fare": [[2]]}}, "compared with"),
        ({"where": "status = 'riding'"}, "where"),
        ({"order_by": ["fare"]}, "order_by"),
        ({"limit": -1}, "limit"),
        ({"cursor": "nonsense"}, "not a cursor"),
    ],
)
def test_a_malformed_question_is_explained(rides, question, words):
    with pytest.raises((melee.Error, TypeError), match=words):
        Ride.list(**question)


def test_a_cursor_belongs_to_its_order(rides):
    with pytest.raises(melee.Error, match="not a cursor"):
        Ride.list(order_by="-fare", cursor=Ride.list(order_by="fare", limit=1).cursor)


@pytest.mark.parametrize("how", ["unload", "restart", "crash"])
def test_questions_load_no_object_and_answer_for_suspended_ones(rides, how):
    melee.send(Ride.get("a").set_and_raise, {}, request_id="1")
    getattr(rides, how)()
    loads.clear()
    assert [(row.id, row.status) for row in Ride.list(where={"status": "riding"})] == [("a", "suspended"), ("c", "ok")]
    assert (melee.read(Ride.get("a"))["fare"], Ride.count(where={"fare": 2})) == (5, 2)
    assert loads == []


@pytest.mark.parametrize(
    ("view", "words"),
    [
        (lambda self: self.fields() and 1 / 0 or {}, "ZeroDivisionError"),
        (lambda self: [1] if self.fields() else {}, "returns a dict"),
        (lambda self: {"tags": {1}} if self.fields() else {}, r'projection\["tags"\]'),
        (lambda self: self.storage.put("x", {}) if self.fields() else {}, "may only read"),
    ],
)
def test_a_projection_that_fails_takes_its_step_with_it(view, words):
    with version(view).sandbox():
        with pytest.raises(RemoteError, match=words):
            ride.set({"status": "riding"})
        assert ride.fields() == melee.read(ride) == {}


def test_reading_a_class_with_no_projection_says_how_to_add_one():
    with version().sandbox(), pytest.raises(melee.Error, match="@melee.projection"):
        melee.read(ride)


@pytest.mark.parametrize(
    "question",
    [
        lambda: melee.read(Ride.get("a"))["status"] == "RIDING",
        lambda: ids(where={"status": "RIDING"}) == "ac",
        lambda: Ride.count(where={"status": "riding"}) == 0,
        lambda: Ride.list()[0].projection["status"] == "RIDING",
    ],
)
def test_the_first_question_after_a_change_of_projection_is_not_stale(rides, question):
    melee.send(Ride.get("a").set_and_raise, {}, request_id="1")
    rides.restart(version(shouting))
    assert question()


def test_a_newly_indexed_field_can_be_asked_for_at_once(rides):
    rides.restart(version(lambda self: self.fields(), index=("note",)))
    assert ids(where={"note": ["b", "d"]}, order_by="-note") == "db"


def test_writes_made_while_the_projection_was_out_of_the_code_show_once_it_is_back(rides):
    rides.restart(version())
    Ride.get("a").set({"status": "ended"})
    rides.restart(app)
    assert ids(where={"status": "ended"}) == "ab"


def test_a_step_can_ask_about_its_own_class_after_a_change_of_projection(rides):
    rides.restart(version(shouting))
    assert Ride.get("a").peers() == 2


def test_a_projection_that_cannot_be_rebuilt_refuses_questions_and_reindex_names_the_object(rides):
    rides.restart(version(lambda self: {"fare": 1 / (self.fields()["fare"] - 9)}))
    for question in (lambda: ids(order_by="fare"), lambda: melee.read(Ride.get("c"))):
        with pytest.raises(melee.Error, match="(?s)Ride/c.*melee reindex Ride.*ZeroDivisionError"):
            question()
    report = rides.operator.reindex(Ride)
    assert (report["reindexed"], [each["id"] for each in report["failed"]]) == (3, ["c"])
    Ride.get("c").set({"fare": 10})
    assert ids(order_by="fare") == "abdc"


def test_a_question_waits_for_the_rebuild_however_many_objects_there_are(sandbox):
    for n in range(1001):
        Ride.get(str(n)).set({"status": "riding"})
    sandbox.restart(version(shouting))
    assert Ride.count(where={"status": "RIDING"}) == 1001


@pytest.mark.posix("it opens a pseudo-terminal")
def test_reindex_shows_its_progress_on_a_terminal_and_not_in_a_pipe(project):
    project.write("app.py", SERVED_APP)
    project.json("call", "Ride", "a", "add")
    project.write("pause", "0.25")  # quick work shows no progress anywhere
    piped = project.melee("reindex")
    assert (piped.stdout, piped.stderr) == ("Objects reindexed: 1. Failed: 0.\n", "")

    ours, theirs = os.openpty()
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb", buffering=0) as screen:
        assert project.melee("reindex", preexec_fn=lambda: os.dup2(theirs, 2)).stdout == piped.stdout
        screen.write(b"$")
        shown = b""
        while not shown.endswith(b"$"):
            shown += terminal.read(1000)
    assert b"% done" in shown and shown.endswith(b"\r\x1b[K$")


def test_reindex_beside_a_stream_of_writes_leaves_the_read_model_equal_to_the_files(project):
    project.write("app.py", SERVED_APP)
    project.write("pause", "0.01")
    server, fares = project.start("serve"), dict.fromkeys("abcdef", 1)
    for id in fares:
        server.post(f"/{id}")

    def write_until(done, id):
        while not done():
            assert server.post(f"/{id}").status == 204
            fares[id] += 1
            assert server.get("/").json()[id] == {"fare": fares[id]}  # or the next write would hide a stale row

    with ThreadPoolExecutor(1 + len(fares)) as threads:
        report = threads.submit(project.json, "reindex")
        list(threads.map(write_until, itertools.repeat(report.done), fares))
    assert report.result() == {"reindexed": 6, "failed": []}
    assert server.get("/").json() == {id: {"fare": fare} for id, fare in fares.items()}
    assert server.get("/files").json() == server.get("/").json()


def test_the_read_model_agrees_with_the_files_whichever_commit_a_crash_follows():
    def scenario(box):
        for status in ("riding", "ended"):
            ride.set({"status": status})
            Ride.get("other").set({"status": status})
            Ride.count(where={"status": status})
            box.unload()
        ride.leave()
        Ride.count()

    def verify(box):
        listed = {row.id: row.projection for row in Ride.list(order_by="status")}
        files = {id: box.operator.inspect(Ride, id) for id in ("r", "other")}
        assert listed == {id: file["state"]["values"].get("fields", {}) for id, file in files.items() if file}

    crash_at_every_commit(app, scenario, verify)
