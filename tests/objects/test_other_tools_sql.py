"""SQL that only another tool can run is a fault that says what to do."""

import re

import pytest

from objects.migrating import FOLDERS, fault, rows

NOTES = 'CREATE TABLE IF NOT EXISTS "notes" ("id" integer PRIMARY KEY AUTOINCREMENT NOT NULL, text);\n'


@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.parametrize(
    "statement",
    [
        "CREATE TABLE sqlite_sequence(name,seq);",
        'CREATE TABLE IF NOT EXISTS "sqlite_sequence" (name, seq);',
        "create table SQLITE_SEQUENCE (name, seq);",
        "CREATE TABLE sqlite_stat1(tbl,idx,stat);",
    ],
)
def test_a_dump_that_creates_a_table_of_sqlites_own_is_told_to_remove_that_statement(project, statement, folder):
    text = fault(project, {"001_structure.sql": NOTES + statement}, folder)
    assert f"{folder}/001_structure.sql:2: " in text and re.search(r"(?i)\bremove\b", text)


@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.parametrize(
    "statement",
    [
        "CREATE TABLE ${table} (x);",
        "CREATE TABLE ${schema}.tags (x);",
        "CREATE TABLE tags_${suffix} (x);",
        "INSERT INTO notes (text) VALUES (${first_note});",
        "CREATE TABLE tags (x DEFAULT ${flyway:timestamp});",
    ],
)
def test_a_placeholder_is_called_one(project, statement, folder):
    text = fault(project, {"V1__notes.sql": NOTES + statement}, folder)
    assert f"{folder}/V1__notes.sql:2: " in text and "placeholder" in text.lower()


def test_what_looks_like_a_placeholder_in_a_string_or_a_comment_is_plain_text(project):
    sql = NOTES + "-- Fills in ${name}.\nINSERT INTO notes (text) VALUES ('Dear ${name}');"
    assert rows(project, {"001.sql": sql}, "SELECT text FROM notes") == [{"text": "Dear ${name}"}]


def test_another_mistake_beside_such_a_string_is_not_blamed_on_it(project):
    text = fault(project, {"001.sql": NOTES + "INSERT INTO nots (text) VALUES ('Dear ${name}');"})
    assert "nots" in text and "placeholder" not in text.lower()
