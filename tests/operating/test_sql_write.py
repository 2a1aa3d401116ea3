"""`melee sql --write` edits an object by hand, as a step of that object."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from contract_app import assert_refused, remote_error, tally_project
from support import stored_values

import melee
from melee import App, Durable, Error, NotFound

NOT_JSON = "'label'.*JSON|JSON.*'label'"
at_gate, gate = threading.Event(), threading.Event()


class Shelf(Durable):
    def on_load(self):
        self.label = self.storage.get("label")

    def stock(self, name):
        self.storage.run("INSERT INTO books VALUES (?)", name)

    def name(self, label):
        self.label = self.storage.put("label", label)

    def look(self):
        return [self.label, *(row["name"] for row in self.storage.query("SELECT name FROM books"))]

    def shout(self):
        self.name(self.label.upper())

    def arm(self):
        self.timer(after=60)

    def on_timer(self):
        self.stock("by the timer")

    def linger(self):
        at_gate.set()
        assert gate.wait(15)
        self.stock("slow")

    @melee.projection(index=("books",))
    def summary(self):
        return self.storage.first("SELECT count(*) AS books FROM books")


shelf = Shelf.get("s")


@pytest.fixture
def melee_app(project):
    project.write("db/objects/shelf/001.sql", "CREATE TABLE books (name TEXT NOT NULL);")
    app = App(classes=[Shelf], root=project.root)
    app.get("/live")(lambda request: melee.live(shelf.look))
    return app


@pytest.fixture
def edit(sandbox):
    """Runs SQL on a shelf that has the label "old" and the book "Emma"."""
    shelf.name("old"), shelf.stock("Emma")
    return lambda sql: sandbox.operator.sql(Shelf, "s", sql, write=True)


def set_label(value):
    return f"UPDATE _melee_values SET value = {value} WHERE key = 'label'"


@pytest.mark.parametrize("serving", [True, False], ids=["server up", "server down"])
@pytest.mark.slow
def test_the_command_writes_only_when_it_is_told_to(project, serving):
    tally_project(project.root)
    project.json("call", "Tally", "a", "add")
    server = serving and project.start("worker")
    sql = "UPDATE _melee_values SET value = 41 WHERE key = 'total'"
    assert_refused(project.melee("sql", "Tally", "a", "CREATE TABLE t (x)"), "melee sql --write")
    assert project.melee("sql", "--write", "Tally", "a", sql).stdout == "Done.\n"
    assert_refused(project.melee("sql", "--write", "Tally", "a", "DELETE FROM nowhere"), "no such table")
    if server:
        server.kill()
    assert project.json("call", "Tally", "a", "add") == 42


def test_an_edit_gives_its_rows_reaches_the_instance_and_the_file_and_survives_a_crash(sandbox, edit):
    assert edit("INSERT INTO books VALUES ('Kim') RETURNING name") == [{"name": "Kim"}]
    assert edit(set_label("json_quote('new')")) == []
    assert shelf.look() == ["new", "Emma", "Kim"]
    assert stored_values(sandbox.data / "objects/Shelf/s.sqlite") == {"label": "new"}
    edit("DELETE FROM _melee_values; DELETE FROM books WHERE name = 'Emma'")
    sandbox.crash()
    assert shelf.look() == [None, "Kim"]


def test_the_projection_and_live_pages_follow(edit, client):
    stream = client.get("/live")
    edit("INSERT INTO books VALUES ('Kim')")
    assert (melee.read(shelf), Shelf.count(where={"books": 2})) == ({"books": 2}, 1)
    assert stream.events() == [["old", "Emma"], ["old", "Emma", "Kim"]]


@pytest.mark.parametrize(
    ("sql", "why"),
    [
        ("INSERT INTO books VALUES (NULL)", "NOT NULL"),
        ("SELEC 1", "syntax error"),
        (set_label("'bare text'"), NOT_JSON),
        (set_label("NULL"), NOT_JSON),
        (set_label("'{a: 1}'"), NOT_JSON),
        (set_label("jsonb('[1]')"), NOT_JSON),
        (set_label("CAST('[1]' AS BLOB)"), NOT_JSON),
        (set_label("'1e999'"), NOT_JSON),
        ("INSERT INTO _melee_values VALUES (NULL, '1')", "key"),
        ("INSERT INTO _melee_values VALUES (x'00', '1')", "key"),
        ("DROP TABLE _melee_values", "SQL cannot"),
        ("DELETE FROM _melee_migrations", "SQL cannot"),
        ("UPDATE _melee_object SET id = 'other'", "SQL cannot"),
        ("COMMIT", "SQL cannot"),
        ("PRAGMA journal_mode = WAL", "SQL cannot"),
        ("VACUUM", "VACUUM"),
    ],
)
def test_an_edit_that_is_refused_is_undone_whole(edit, sql, why):
    with pytest.raises(Error, match=why):
        edit(f"DELETE FROM books; {sql}")
    assert (shelf.look(), Shelf.list()[0].status) == (["old", "Emma"], "ok")


def test_the_objects_own_sql_still_cannot_change_its_values_after_an_edit(sandbox, edit, monkeypatch):
    edit(sql := set_label("1"))
    monkeypatch.setattr(Shelf, "on_load", lambda self: self.storage.run(sql))
    with pytest.raises(Error, match="SQL cannot"):
        shelf.look()


def test_it_makes_no_object(sandbox):
    with pytest.raises(NotFound):
        sandbox.operator.sql(Shelf, "s", "CREATE TABLE t (x)", write=True)
    assert Shelf.list() == []


def test_an_overdue_timer_goes_first(sandbox, edit):
    shelf.arm()
    sandbox.jump(60)
    assert edit("DELETE FROM books RETURNING name") == [{"name": "Emma"}, {"name": "by the timer"}]


def test_it_takes_its_turn_after_a_running_step(melee_app):
    at_gate.clear(), gate.clear()
    with melee_app.open(), ThreadPoolExecutor(2) as threads:
        threads.submit(shelf.linger)
        assert at_gate.wait(15)
        edited = threads.submit(melee_app.operator.sql, Shelf, "s", "DELETE FROM books RETURNING name", write=True)
        assert melee_app.operator.sql(Shelf, "s", "SELECT * FROM books") == []
        gate.set()
        assert edited.result() == [{"name": "slow"}]


def test_it_mends_a_suspended_object_which_stays_so_until_it_is_resumed(sandbox, edit):
    shelf.name(7)
    assert melee.send(shelf.shout, request_id="1").status == "Suspended"
    edit(set_label("json_quote('seven')") + "; DELETE FROM books")
    assert [(row.status, row.projection) for row in Shelf.list()] == [("suspended", {"books": 0})]
    assert sandbox.operator.resume(Shelf, "s")["answer"] == "Resumed"
    assert shelf.look() == ["SEVEN"]


@pytest.mark.parametrize("overdue", [False, True], ids=["idle", "with an overdue timer"])
def test_it_mends_an_object_whose_migration_fails(project, sandbox, edit, overdue):
    shelf.stock("Emma"), shelf.arm()
    project.write("db/objects/shelf/002.sql", "CREATE UNIQUE INDEX once ON books (name);")
    sandbox.restart()
    sandbox.jump(60 * overdue)
    with remote_error("MigrationError", "UNIQUE"):
        shelf.look()
    edit("DELETE FROM books WHERE rowid = 2")
    assert shelf.look() == ["old", "Emma", *["by the timer"] * overdue]
    assert melee.read(shelf) == {"books": 1 + overdue}
