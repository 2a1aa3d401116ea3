"""An object that is given the connection of one that was unloaded cannot tell it from a fresh one."""

import pytest

from melee import App, Durable

CROWD = 440  # more than stay loaded
TABLE = "CREATE TABLE t (a, b); CREATE INDEX by_a ON t (a); CREATE INDEX by_b ON t (b);"
NUMBERS = "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 50)"
COUNTS = "SELECT changes(), total_changes(), last_insert_rowid()"
PLAN = "EXPLAIN QUERY PLAN SELECT * FROM t WHERE a = 1 AND b = 1"


class Cell(Durable):
    def sql(self, query, afterwards=""):
        rows = [list(row.values()) for row in self.storage.query(query)]
        self.storage.exec(afterwards)
        return rows


cells = [Cell.get(str(n)) for n in range(CROWD)]


@pytest.fixture
def melee_app():
    return App(classes=[Cell])


def test_a_stored_object_sees_none_of_the_changes_that_another_made(sandbox):
    for cell in cells:
        cell.sql("", TABLE)
    sandbox.restart()
    counts = [cell.sql(COUNTS, f"{NUMBERS} INSERT INTO t SELECT n, n FROM numbers") for cell in cells]
    assert counts[-1] == counts[0] and counts == [counts[0]] * CROWD


def test_neither_does_a_new_object(sandbox):
    write = "INSERT INTO t VALUES (1, 1), (2, 2), (3, 3)"
    counts = [cell.sql(COUNTS, f"{TABLE} {write}; DROP TABLE t") for cell in cells]
    assert counts[-1] == counts[0] and counts == [counts[0]] * CROWD


def test_the_counts_go_on_from_there_as_on_a_fresh_connection(sandbox):
    for cell in cells:
        cell.sql("", TABLE)
    sandbox.restart()
    counts = []
    for cell in cells:
        cell.sql("", "INSERT INTO t VALUES (1, 1), (2, 2), (3, 3)")
        counts.append(cell.sql(COUNTS))
    assert counts[-1] == counts[0] and counts == [counts[0]] * CROWD


def test_each_objects_queries_are_planned_by_its_own_statistics(sandbox):
    telling = ["a" if n % 3 else "b" for n in range(CROWD)]  # the column whose index is worth using
    for cell, column in zip(cells, telling, strict=True):
        cell.sql(
            "", f"{TABLE} {NUMBERS} INSERT INTO t SELECT {'n, 1' if column == 'a' else '1, n'} FROM numbers; ANALYZE"
        )
    sandbox.restart()
    assert [cell.sql(PLAN)[0][-1].partition("INDEX by_")[2][0] for cell in cells] == telling
