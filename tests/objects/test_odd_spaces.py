"""SQLite takes a space that is not ASCII for a letter, so one that is pasted into a migration is a fault."""

import pytest

from objects.migrating import FOLDERS, fault, rows

SPACES = "\x85\xa0\u1680\u2002\u2003\u2007\u2009\u200a\u200b\u2028\u2029\u202f\u205f\u2060\u3000\ufeff"


@pytest.mark.parametrize("space", SPACES, ids=lambda space: f"U+{ord(space):04X}")
def test_each_is_a_fault_at_its_line(project, space):
    sql = f"-- The notes.\nCREATE TABLE notes (\n  text TEXT,\n  id{space}INTEGER PRIMARY KEY\n);"
    assert "001_notes.sql:4: " in fault(project, {"001_notes.sql": sql})


@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.parametrize(
    "line",
    [
        "CREATE TABLE b (id\xa0INTEGER\xa0PRIMARY\xa0KEY);",
        "CREATE TABLE b (\xa0\xa0id INTEGER);",
        "CREATE TABLE b\xa0(id);",
        "CREATE TABLE b (id INTEGER NOT\xa0NULL);",
        "CREATE TABLE b (x DEFAULT 'it''s', id\xa0INTEGER);",
        "CREATE TABLE b (x DEFAULT '--', id\xa0INTEGER);",
        "CREATE TABLE b (/* it's */ id\xa0INTEGER);",
        "CREATE TRIGGER b AFTER INSERT ON a BEGIN DELETE FROM a WHERE x\xa0= 1; END;",
    ],
    ids=["a column", "an indent", "a name", "a constraint", "after a quote", "after dashes", "after a comment", "body"],
)
def test_it_is_found_wherever_it_stands_in_the_sql(project, line, folder):
    assert f"{folder}/001.sql:2: " in fault(project, {"001.sql": f"CREATE TABLE a (x); -- it's first\n{line}"}, folder)


def test_where_sqlite_would_fail_on_it_too_the_fault_says_that_it_is_the_space(project):
    assert "space" in fault(project, {"001.sql": "CREATE\xa0TABLE a (x);"})


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["LF", "CRLF"])
def test_lines_are_counted_as_an_editor_does(project, newline):
    sql = "-- +goose Down\nDROP TABLE a;\n-- +goose Up\n/* one\u2028\ntwo */\nCREATE TABLE a (id\xa0INTEGER);"
    assert "001.sql:6: " in fault(project, {"001.sql": sql.replace("\n", newline)})


@pytest.mark.parametrize(
    "sql",
    [
        "CREATE TABLE a (x DEFAULT '10\xa0km');",
        "CREATE TABLE a (x DEFAULT 'it''s\n\u200bfar');",
        'CREATE TABLE a ("10\xa0km");',
        "CREATE TABLE a (`10\xa0km`);",
        "CREATE TABLE a ([10\xa0km]);",
        "CREATE TABLE a (x); -- 10\xa0km",
        "/* 10\xa0km\n\u3000 */ CREATE TABLE a (x);",
        "\ufeffCREATE TABLE a (x);",
        "CREATE TABLE a (größe, 名前);",
        "-- +goose Up\nCREATE TABLE a (x);\n-- +goose Down\nDROP\xa0TABLE a;",
    ],
    ids=["string", "long string", "quotes", "backticks", "brackets", "comment", "block", "BOM", "letters", "way down"],
)
def test_in_quotes_and_comments_and_in_what_never_runs_it_is_no_fault(project, sql):
    assert rows(project, {"001.sql": sql}, "SELECT * FROM a") == []
