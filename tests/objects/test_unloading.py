"""With more objects in use than stay loaded, each still sees its own database and nothing of another's."""

import pytest

from melee import App, Durable

CROWD = 520  # more than stay loaded


class Cell(Durable):
    def sql(self, script, query):
        self.storage.exec(script)
        return [list(row.values()) for row in self.storage.query(query)]

    def swap(self, value):
        before = self.storage.get("value")
        self.storage.put("value", value)
        return before


@pytest.fixture
def melee_app():
    return App(classes=[Cell])


def test_each_object_gets_back_its_own_value_round_after_round(sandbox):
    for round in range(3):
        found = [Cell.get(str(n)).swap([n, round]) for n in range(CROWD)]
        assert found == [[n, round - 1] if round else None for n in range(CROWD)]
        if round == 1:
            sandbox.unload()  # so that the last round reads the files


def test_objects_of_one_class_may_have_different_tables(sandbox):
    for n in range(CROWD):
        first, second = ("a", "b") if n % 3 else ("b", "a")
        Cell.get(str(n)).sql(f"CREATE TABLE {first} (x); CREATE TABLE {second} (x); INSERT INTO a VALUES ({n})", "")
    assert [Cell.get(str(n)).sql("", "SELECT x FROM a") for n in range(CROWD)] == [[[n]] for n in range(CROWD)]


@pytest.mark.parametrize(
    ("script", "query", "untouched"),
    [
        ("CREATE TEMP TABLE secret AS SELECT 1", "SELECT name FROM temp.sqlite_schema", []),
        ("PRAGMA recursive_triggers = ON", "SELECT * FROM pragma_recursive_triggers", [[0]]),
        ("PRAGMA cache_size = 5", "SELECT * FROM pragma_cache_size", [[-2000]]),
        ("CREATE TABLE t (x); INSERT INTO t VALUES (1)", "SELECT last_insert_rowid()", [[0]]),
    ],
)
def test_what_one_object_did_to_its_connection_reaches_no_other(sandbox, script, query, untouched):
    Cell.get("first").sql(script, "")
    assert all(Cell.get(str(n)).sql("", query) == untouched for n in range(CROWD))
