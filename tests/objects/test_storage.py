"""SQL, which is the same on `self.storage` and `app.db`, and the keys and values of `storage`."""

import contextlib
from datetime import datetime

import apsw
import pytest
from contract_app import Probe, inside, remote_error

from melee import App, Durable, Error

SCHEMA = """
CREATE TABLE lists (id INTEGER PRIMARY KEY, name TEXT UNIQUE);
CREATE TABLE items (list INTEGER REFERENCES lists ON DELETE CASCADE, text);
CREATE TABLE pins (list INTEGER REFERENCES lists DEFERRABLE INITIALLY DEFERRED);
"""


@pytest.fixture
def melee_app():
    return App(classes=[Probe])


@pytest.fixture(params=["storage", "app.db"])
def on_db(request, melee_app, sandbox):
    """Runs a function on a database: in a step on its storage, or on app.db."""

    def run(action):
        return inside(lambda self: action(self.storage)) if request.param == "storage" else action(melee_app.db)

    run(lambda db: db.exec(SCHEMA))
    return run


def add(db, name):
    return db.run("INSERT INTO lists (name) VALUES (?)", name)


def names(db):
    return [row["name"] for row in db.query("SELECT name FROM lists ORDER BY id")]


def test_query_gives_dicts_and_first_gives_one_or_none(on_db):
    on_db(lambda db: [add(db, "a"), add(db, "b")])
    assert on_db(lambda db: db.query("SELECT * FROM lists")) == [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}]
    assert on_db(lambda db: db.first("SELECT name FROM lists WHERE id > ? ORDER BY id DESC;", 0)) == {"name": "b"}
    assert on_db(lambda db: [db.first("SELECT 1 WHERE 0"), db.query("SELECT 1 WHERE 0")]) == [None, []]


def test_run_counts_the_rows_of_its_own_statement(on_db):
    statements = {
        "INSERT INTO lists (name) VALUES ('a'), ('b'), ('c')": 3,
        "CREATE TABLE other (x)": 0,
        "SELECT * FROM lists": 0,
        "INSERT OR IGNORE INTO lists (name) VALUES ('a')": 0,
        "INSERT INTO items VALUES (1, 'x'), (1, 'y') RETURNING text": 2,
        "UPDATE lists SET name = name WHERE id = 9": 0,
        "DELETE FROM lists WHERE id = 1 -- and its items;": 1,
        "": 0,
    }
    assert on_db(lambda db: {sql: db.run(sql) for sql in statements}) == statements


def test_first_with_returning_writes_every_row(on_db):
    assert on_db(lambda db: db.first("INSERT INTO lists (name) VALUES ('a'), ('b') RETURNING id")) == {"id": 1}
    assert on_db(names) == ["a", "b"]


def test_a_script_runs_past_statements_that_give_rows(on_db):
    on_db(lambda db: db.exec("INSERT INTO lists VALUES (1, ';'); SELECT 1; INSERT INTO lists VALUES (2, 'b'); -- end"))
    assert on_db(names) == [";", "b"]


def test_rows_of_several_statements_keep_their_own_names(on_db):
    assert on_db(lambda db: db.query("SELECT 1 AS a; SELECT 2 AS b, 3 AS c")) == [{"a": 1}, {"b": 2, "c": 3}]


def test_last_id_is_the_last_insert(on_db):
    assert on_db(lambda db: [add(db, "a"), add(db, "b"), names(db), db.last_id])[-1] == 2


def test_parameters_keep_their_types(on_db):
    def check(db):
        for value in (None, 2**63 - 1, 1.5, "", "a\0b'; --🏠", b"\0\xff"):
            assert db.first("SELECT ? AS value", value) == {"value": value}

    on_db(check)


@pytest.mark.parametrize("value", [float("nan"), datetime(2030, 1, 1), 2**63, ["a"]], ids=repr)
def test_a_parameter_that_sqlite_would_mangle_is_refused(on_db, value):
    def check(db):
        with pytest.raises((TypeError, ValueError, OverflowError)):
            add(db, value)

    on_db(check)
    assert on_db(names) == []


def test_foreign_keys_are_on_and_stay_on(on_db):
    def check(db):
        db.exec("PRAGMA foreign_keys = OFF")
        db.query("PRAGMA foreign_keys = OFF")
        with pytest.raises(apsw.ConstraintError, match="FOREIGN KEY"):
            db.run("INSERT INTO items VALUES (9, 'stray')")
        db.exec("INSERT INTO lists VALUES (1, 'a'); INSERT INTO items VALUES (1, 'x'); DELETE FROM lists")
        assert db.query("SELECT * FROM items") == []

    on_db(check)


def test_a_deferred_foreign_key_fails_the_commit_and_nothing_stays(on_db):
    with pytest.raises(Exception, match="FOREIGN KEY"):
        on_db(lambda db: db.exec("INSERT INTO lists VALUES (1, 'a'); INSERT INTO pins VALUES (9)"))
    on_db(lambda db: add(db, "b"))
    assert on_db(names) == ["b"]


def test_transactions_nest_and_each_undoes_its_own_part(on_db):
    def write(db):
        with db.transaction():
            add(db, "outer")
            with contextlib.suppress(KeyError), db.transaction():
                add(db, "undone")
                with db.transaction():
                    add(db, "undone with it")
                raise KeyError
            with db.transaction():
                add(db, "inner")
            assert names(db) == ["outer", "inner"]

    on_db(write)
    assert on_db(names) == ["outer", "inner"]


def test_a_caught_constraint_error_leaves_the_rest_standing(on_db):
    def write(db):
        with db.transaction():
            add(db, "a")
            with pytest.raises(apsw.ConstraintError):
                add(db, "a")
            add(db, "b")

    on_db(write)
    assert on_db(names) == ["a", "b"]


@pytest.mark.parametrize("afterwards", [lambda db: add(db, "b"), lambda db: None], ids=["write", "return"])
def test_a_caught_insert_or_rollback_cannot_commit_half_a_transaction(on_db, afterwards):
    def write(db):
        with db.transaction():
            add(db, "a")
            with contextlib.suppress(apsw.ConstraintError):
                db.run("INSERT OR ROLLBACK INTO lists (name) VALUES ('a')")
            afterwards(db)

    with pytest.raises(Error, match="rolled back"):
        on_db(write)
    assert on_db(names) == []


SAVEPOINTS = ["SAVEPOINT s", "RELEASE s", "ROLLBACK TO s", "SELECT 1; rollback transaction to savepoint s"]
FORBIDDEN = [
    *SAVEPOINTS,
    *("COMMIT", "end transaction", "ROLLBACK", "BEGIN", "SELECT 1; /* then */ COMMIT", "RELEASE _melee_savepoint"),
    *(
        "DELETE FROM _melee_migrations",
        'DROP TABLE "_MELEE_migrations"',
        "UPDATE main._melee_migrations SET number = 2",
    ),
    *(
        "CREATE TABLE _melee_mine (x)",
        "ALTER TABLE _melee_migrations ADD x",
        "CREATE INDEX spy ON _melee_migrations (number)",
    ),
    "CREATE TRIGGER spy AFTER INSERT ON _melee_migrations BEGIN SELECT 1; END",
    *(
        "PRAGMA synchronous = OFF",
        "PRAGMA journal_mode = DELETE",
        "PRAGMA writable_schema = 1",
        "ATTACH ':memory:' AS x",
    ),
]


@pytest.mark.parametrize("call", ["run", "query", "exec"])
def test_sql_cannot_end_the_transaction_or_touch_what_is_melees(on_db, call):
    def check(db):
        for sql in FORBIDDEN:
            with pytest.raises(Error, match="SQL cannot"):
                getattr(db, call)(sql)

    on_db(check)


def test_sqlites_own_features_are_there(on_db):
    def check(db):
        db.exec("CREATE VIRTUAL TABLE search USING fts5(text); INSERT INTO search VALUES ('oat milk'); ANALYZE")
        db.exec("ALTER TABLE items RENAME TO things; ALTER TABLE things RENAME text TO label")
        assert db.query("SELECT * FROM search('milk')") == [{"text": "oat milk"}]
        assert db.first("SELECT ? ->> 'a' AS a", '{"a": 1}') == {"a": 1}
        assert [column["name"] for column in db.query("PRAGMA table_info(things)")] == ["list", "label"]

    on_db(check)


def test_a_temporary_table_can_be_read_back(on_db):
    def check(db):
        db.exec("CREATE TEMP TABLE scratch AS SELECT 1 AS one")
        return db.query("SELECT * FROM scratch")

    assert on_db(check) == [{"one": 1}]


def test_bad_sql_says_what_sqlite_said(on_db):
    with pytest.raises(Exception, match="no such table: feeds"):
        on_db(lambda db: db.query("SELECT * FROM feeds"))
    with pytest.raises(Exception, match="bindings"):
        on_db(lambda db: db.query("SELECT ?, ?", 1))


def test_each_object_and_the_app_have_separate_databases(melee_app, sandbox):
    inside(lambda self: self.storage.exec(SCHEMA), "a")
    with remote_error("SQLError", "no such table"):
        inside(lambda self: names(self.storage), "b")
    with pytest.raises(apsw.SQLError, match="no such table"):
        names(melee_app.db)


def test_put_gives_the_value_get_a_default_and_delete_whether_a_row_went(sandbox):
    def check(self):
        storage = self.storage
        assert (storage.get("k"), storage.get("k", 5), storage.delete("k")) == (None, 5, False)
        assert (storage.put("k", [1]), storage.put("k", [2]), storage.get("k")) == ([1], [2], [2])
        assert (storage.delete("k"), storage.delete("k"), storage.get("k")) == (True, False, None)

    inside(check)


@pytest.mark.parametrize("value", [None, False, 0, "", [], {}, "1", "null", 1.0, 2**70], ids=repr)
def test_a_stored_value_is_never_taken_for_a_missing_one_or_another_type(sandbox, value):
    inside(lambda self: self.storage.put("k", value))
    sandbox.restart()
    assert repr(inside(lambda self: self.storage.get("k", "missing"))) == repr(value)


def test_keys_are_exact_strings(sandbox):
    keys = ["", "a", "A", "a ", "a\0b", "1", "01", "1.0", "%", "🏠", "_melee_timer", "k" * 5000]
    inside(lambda self: [self.storage.put(key, number) for number, key in enumerate(keys)])
    assert inside(lambda self: [self.storage.get(key) for key in keys]) == list(range(len(keys)))
    with remote_error("TypeError", "key is a string"):
        inside(lambda self: self.storage.put(1, "one"))


def test_a_put_or_a_timer_does_not_change_last_id(sandbox):
    def write(self):
        self.storage.exec(SCHEMA + "INSERT INTO lists VALUES (41, 'a')")
        self.storage.put("k", 1)
        self.timer(after=5)
        with self.storage.transaction():
            self.storage.query("SELECT 1")
        return self.storage.last_id

    assert inside(write) == 41


def test_a_nested_transaction_undoes_values_the_timer_and_the_outbox(sandbox):
    def write(self):
        self.storage.put("k", "kept")
        self.timer(after=10)
        with contextlib.suppress(KeyError), self.storage.transaction():
            self.storage.put("k", "undone")
            self.timer(after=1)
            self.outbox.send(Probe.get("other").run, 0)
            raise KeyError
        return self.storage.get("k")

    assert inside(write) == "kept"
    assert [len(sandbox.advance(9)), len(sandbox.advance(1)), Probe.count()] == [0, 1, 1]


def test_storage_that_is_kept_past_its_step_refuses_to_work(sandbox):
    kept = []
    inside(lambda self: kept.append(self.storage))
    with pytest.raises(Error, match="after its step"):
        kept[0].put("k", 1)


def test_parameters_may_come_as_one_tuple(on_db):
    def check(db):
        assert db.first("SELECT ? AS a, ? AS b", (1, "x")) == {"a": 1, "b": "x"}

    on_db(check)


def test_a_savepoint_cannot_be_reached_from_within_a_transaction_either(on_db):
    def check(db):
        with db.transaction():
            add(db, "kept")
            for sql in SAVEPOINTS:
                with pytest.raises(Error, match=r"SQL cannot.*transaction\(\)"):
                    db.exec(sql)

    on_db(check)
    assert on_db(names) == ["kept"]


def test_a_migration_may_use_savepoints(project):
    script = "CREATE TABLE t (n); SAVEPOINT s; INSERT INTO t VALUES (1); ROLLBACK TO s; RELEASE s;"
    for folder in ("migrations", "objects/probe"):
        project.write(f"db/{folder}/001_t.sql", script + "INSERT INTO t VALUES (2);")
    app = App(classes=[Probe], root=project.root)
    with app.sandbox():
        assert (
            app.db.query("SELECT n FROM t") == inside(lambda self: self.storage.query("SELECT n FROM t")) == [{"n": 2}]
        )


SEARCH = "CREATE VIRTUAL TABLE search USING fts5(text, content=''); INSERT INTO search (rowid, text) VALUES (1, 'milk')"
WRONG_DELETE = "INSERT INTO search (search, rowid, text) VALUES ('delete', 1, 'never was put there')"


def test_a_wrong_delete_from_a_search_table_is_the_codes_error(on_db):
    on_db(lambda db: db.exec(SEARCH))
    with pytest.raises((Error, apsw.Error)) as caught:
        on_db(lambda db: db.run(WRONG_DELETE))
    assert getattr(caught.value, "remote_class", None) != "StorageError"
    assert on_db(lambda db: db.query("SELECT rowid FROM search('milk')")) == [{"rowid": 1}]


def test_a_wrong_delete_from_a_search_table_in_a_message_suspends_its_object():
    class Index(Durable):
        def fill(self):
            self.storage.exec(SEARCH)
            self.outbox.send(self.remove)

        def remove(self):
            self.storage.run(WRONG_DELETE)

    with App(classes=[Index]).sandbox() as box:
        Index.get("a").fill()
        box.settle(raises=False)
        [suspended] = box.operator.suspended()
        assert suspended["on"]["method"] == "remove" and "StorageError" not in suspended["cause"]
