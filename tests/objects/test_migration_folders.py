"""Migration folders as people bring them from other tools: the right schema, or one short error."""

import contextlib
import re
import sqlite3

import pytest
from contract_app import Probe, inside

from melee import App, BuildError

CREATE = "CREATE TABLE IF NOT EXISTS notes (text);\n"
SEED = "INSERT INTO notes VALUES ('kept');\n"
DROP = "DROP TABLE notes;\n"
CLEAR = "DELETE FROM notes;\n"
KEPT = [{"text": "kept"}]
GOOSE = f"-- +goose Up\n{CREATE}{SEED}\n-- +goose Down\n{DROP}"
FOLDERS = ["db/migrations", "db/objects/probe"]


def build(project, files, folder="db/migrations"):
    for name, sql in files.items():
        project.write(f"{folder}/{name}", sql.encode())
    return App(classes=[Probe], root=project.root)


def notes(project, files, folder="db/migrations"):
    """The rows that these migrations leave in `notes`."""
    app = build(project, files, folder)
    with app.sandbox():
        if folder == "db/migrations":
            return app.db.query("SELECT * FROM notes")
        return inside(lambda self: self.storage.query("SELECT * FROM notes"))


def faults(project, files, folder="db/migrations"):
    with pytest.raises(BuildError) as caught:
        build(project, files, folder).sandbox().close()
    return str(caught.value).splitlines()


TOOLS = {
    "D1": {"0001_notes.sql": f"-- Migration number: 0001 \t 2030-01-01T12:00:00.000Z\n{CREATE}", "0002_seed.sql": SEED},
    "Drizzle": {
        "0000_calm_heron.sql": f"{CREATE}--> statement-breakpoint\n{SEED}",
        "0001_odd_finch.sql": "PRAGMA foreign_keys=OFF;--> statement-breakpoint\n"
        "CREATE TABLE `__new_notes` (`text` text NOT NULL);\n--> statement-breakpoint\n"
        'INSERT INTO `__new_notes`("text") SELECT "text" FROM `notes`;--> statement-breakpoint\n'
        "DROP TABLE `notes`;--> statement-breakpoint\n"
        "ALTER TABLE `__new_notes` RENAME TO `notes`;--> statement-breakpoint\nPRAGMA foreign_keys=ON;",
        "meta/_journal.json": "{}",
        "meta/0000_snapshot.json": "{}",
        "migrations.js": "export default {}",
    },
    "Drizzle, in folders": {
        "20300101120000_calm_heron/migration.sql": CREATE + SEED,
        "20300101120000_calm_heron/snapshot.json": "{}",
    },
    "Prisma": {
        "0_init/migration.sql": CREATE,
        "20300101120000_/migration.sql": SEED,
        "20300101120000_/down.sql": CLEAR,
        "20300102120000_required/migration.sql": "/*\n  Warnings:\n\n  - It's required now.\n\n*/\n"
        "PRAGMA defer_foreign_keys=ON;\nPRAGMA foreign_keys=OFF;\nCREATE TABLE new_notes (text NOT NULL);\n"
        f"INSERT INTO new_notes SELECT text FROM notes;\n{DROP}ALTER TABLE new_notes RENAME TO notes;\n"
        "PRAGMA foreign_key_check;\nPRAGMA foreign_keys=ON;\nPRAGMA defer_foreign_keys=OFF;\n",
        "migration_lock.toml": 'provider = "sqlite"',
    },
    "goose": {
        "00001_notes.sql": f"-- +goose Up\n{CREATE}\n-- +goose Down\n{DROP}",
        "00002_seed.sql": f"-- +goose NO TRANSACTION\n-- +goose Up\n-- +goose StatementBegin\n{SEED}"
        f"-- +goose StatementEnd\n\n-- +goose Down\n-- +goose StatementBegin\n{CLEAR}-- +goose StatementEnd\n",
        "embed.go": "package migrations",
    },
    "dbmate": {"20300101120000_notes.sql": f"-- migrate:up\n{CREATE}{SEED}\n-- migrate:down\n{DROP}"},
    "sqlx": {
        "20300101120000_notes.up.sql": f"-- Add up migration script here\n{CREATE}{SEED}",
        "20300101120000_notes.down.sql": f"-- Add down migration script here\n{DROP}",
    },
    "golang-migrate": {"9_a.up.sql": CREATE, "9_a.down.sql": DROP, "10_b.up.sql": SEED, "10_b.down.sql": CLEAR},
    "diesel": {
        "2030-01-01-120000_notes/up.sql": f"-- Your SQL goes here\n{CREATE}",
        "2030-01-01-120000_notes/down.sql": DROP,
        "2030-01-01-120001-0000_seed/up.sql": SEED,
        "2030-01-01-120001-0000_seed/down.sql": CLEAR,
        "2030-01-01-120001-0000_seed/metadata.toml": "run_in_transaction = false",
        ".keep": "",
    },
    "Flyway": {"V9__notes.sql": CREATE, "U9__notes.sql": DROP, "V10__seed.sql": SEED, "U10__seed.sql": CLEAR},
}


@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.parametrize("tool", TOOLS)
def test_another_tools_folder_gives_the_schema_that_it_gives_there(project, tool, folder):
    assert notes(project, TOOLS[tool], folder) == KEPT


@pytest.mark.parametrize(
    "names",
    [
        ["2.sql", "V3__b.sql", "04_c/up.sql", "10_d.up.sql"],
        ["2030-01-01-120000_z/up.sql", "2030-01-02-090000_y/up.sql", "2030-02-01-000000_x/up.sql"],
        ["2030-01-01-120000-0000_a/up.sql", "2030-01-02-120000_b/up.sql", "2030-01-03-120000-0000_c/up.sql"],
        ["2030-01-01-120000_a/up.sql", "2030-01-02_120000_b/up.sql", "2030-01-03-120000_c/up.sql"],
        ["00000000000000_setup/up.sql", "20300101120000_a/up.sql", "2030-01-02-120000_b/up.sql"],
        ["001-2fa.sql", "002_2030_rates.sql", "003-10-more.sql", "004.sql"],
    ],
    ids=["mixed", "dates", "dates with a counter", "a date with an underscore", "with no dashes", "digits in names"],
)
def test_files_and_folders_run_in_the_order_of_their_numbers(project, names):
    files = {name: f"{CREATE}INSERT INTO notes VALUES ('{name}');" for name in names}
    assert [row["text"] for row in notes(project, files)] == names


@pytest.mark.parametrize(
    "up, down",
    [
        ("1_a.sql", "1_a.down.sql"),
        ("1_a.do.sql", "1_a.undo.sql"),
        ("1_a.sql", "1_a.rollback.sql"),
        ("1_a_up.sql", "1_a_down.sql"),
        ("1-a-up.sql", "1-a-down.sql"),
        ("1_a.UP.SQL", "1_a.DOWN.SQL"),
        ("1_a.sql", "down/1_a.sql"),
        ("1_a.sql", "01_b.down.sql"),
    ],
)
def test_a_file_that_is_named_as_a_way_down_never_runs(project, up, down):
    assert notes(project, {up: CREATE + SEED, down: DROP}) == KEPT


@pytest.mark.parametrize(
    "name", ["003_mark_server_down.sql", "003-drop-down.sql", "003_countdown.sql", "003_undo.sql", "003_down/up.sql"]
)
def test_a_migration_whose_name_only_ends_in_such_a_word_is_applied(project, name):
    assert notes(project, {"001_set_up.sql": CREATE, name: SEED}) == KEPT


@pytest.mark.parametrize(
    "up, down",
    [
        ("-- +goose Up", "-- +goose Down"),
        ("--+goose up", "--  +goose down  "),
        ("-- migrate:up transaction:false", "-- migrate:down transaction:false"),
        ("-- +migrate Up notransaction", "-- +migrate Down notransaction"),
        ("-- +micrate Up", "-- +micrate Down"),
        ("-- rambler up", "-- rambler down"),
        ("-- atlas:txtar\n\n-- migration.sql --", "-- down.sql --"),
        ("--- !Ups", "--- !Downs"),
        ("-- Up", "-- Down"),
        ("-- The notes.\n--------\n-- UP\n--------", "--------\n-- DOWN\n--------"),
        ("-- Up Migration", "-- Down Migration"),
        ("\ufeff-- Up", "-- Down"),
        ("", "-- +goose Down"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["LF", "CRLF"])
def test_the_part_of_a_file_that_is_marked_as_the_way_down_never_runs(project, up, down, newline):
    assert notes(project, {"001.sql": f"{up}\n{CREATE}{SEED}\n{down}\n{DROP}".replace("\n", newline)}) == KEPT


@pytest.mark.parametrize(
    "sql",
    [
        f"-- +goose Down\n{DROP}-- +goose Up\n{CREATE}{SEED}",
        f"-- migrate:up\n{CREATE}-- migrate:down\n{DROP}-- migrate:up\n{SEED}-- migrate:down\n{CLEAR}",
        f"-- migrate:up\n{CREATE}INSERT INTO notes VALUES ('kept')\n\n-- migrate:down\nDROP TABLE notes\n",
        f"-- migrate:up\n{CREATE}{SEED}-- migrate:down\nThis can't be undone.\n",
        f"-- migrate:up\n{CREATE}{SEED}-- migrate:down",
        f"-- atlas:txtar\n-- down.sql --\n{DROP}-- migration.sql --\n{CREATE}{SEED}",
    ],
    ids=["down first", "two of each", "no semicolons", "a way down that is not SQL", "an empty way down", "Atlas"],
)
def test_a_way_down_ends_at_the_next_way_up_or_with_the_file(project, sql):
    assert notes(project, {"001.sql": sql}) == KEPT


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT '\n-- +goose Down\n';",
        "/*\n-- migrate:down\n*/",
        "CREATE TABLE votes (\n  yes, -- up\n  no -- down\n);",
        "CREATE TABLE votes (\n  -- up\n  yes,\n  -- down\n  no\n);",
        "CREATE TABLE votes (yes); ALTER TABLE votes ADD no; -- down",
        "-- Down the line, this needs an index.",
        "-- downloads",
    ],
    ids=["string", "block comment", "beside a column", "above a column", "beside a statement", "prose", "a word"],
)
def test_what_only_looks_like_a_mark_hides_no_sql(project, sql):
    assert notes(project, {"001.sql": f"{CREATE}{sql}\n{SEED}"}) == KEPT


def test_a_bare_down_in_a_file_that_did_not_begin_with_up_is_a_fault_that_asks(project):
    (fault,) = faults(project, {"001.sql": f"{CREATE}{SEED}-- Down\n{DROP}"})
    assert "001.sql:3: " in fault and "down" in fault.lower()


@pytest.mark.parametrize(
    "up, down",
    [
        ("", "---- create above / drop below ----"),
        ("-- SQL: up", "-- SQL: down"),
    ],
)
def test_a_way_down_with_a_less_common_mark_is_skipped_or_asked_about_but_never_run(project, up, down):
    with contextlib.suppress(BuildError):
        assert notes(project, {"001.sql": f"{up}\n{CREATE}{SEED}{down}\n{CLEAR}"}) == KEPT


def test_a_fault_after_a_way_down_is_reported_at_its_own_line(project):
    (fault,) = faults(project, {"001.sql": f"-- +goose Down\n{DROP}\n-- +goose Up\n{CREATE}CREATE TABEL b (x);"})
    assert "001.sql:6: " in fault


@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.parametrize(
    "names",
    [
        ["schema.sql"],
        ["V1.1__seed.sql"],
        ["V1_1__seed.sql"],
        ["R__views.sql"],
        ["seeds/002_seed.sql"],
        ["002_seed/sqlite/up.sql"],
        ["002_seed/a.sql", "002_seed/b.sql"],
        ["002_seed.go"],
        ["V2__Seed.java"],
        ["V2__Seed.kt"],
        ["002_seed.sql.txt"],
    ],
    ids=lambda names: names[0],
)
def test_a_file_that_would_be_skipped_is_one_fault_that_names_it(project, names, folder):
    (fault,) = faults(project, {"000.sql": CREATE, **dict.fromkeys(names, SEED)}, folder)
    assert f"{folder}/{names[0].split('/')[0]}" in fault


@pytest.mark.parametrize("name", ["V1.{}__step.sql", "R__view_{}.sql", "sqlite/{}_step.sql", "{}_step.go"])
def test_many_files_with_one_fault_are_reported_once_with_a_count(project, name):
    (fault,) = faults(project, {name.format(n): CREATE for n in range(100, 186)})
    message = fault.replace(project.root.as_posix(), "")
    assert re.search(r"\b85\b", message) and len(message) < 400


def test_each_folder_and_each_cause_has_a_fault_of_its_own(project):
    files = {f"{folder}/{name}": CREATE for folder in FOLDERS for name in ("a.sql", "b.sql", "1_a.go", "2_b.go")}
    assert len(faults(project, files, ".")) == 4


def test_a_file_and_a_folder_with_one_number_are_a_fault(project):
    (fault,) = faults(project, {"001_a.sql": CREATE, "1_b/migration.sql": SEED})
    assert "same number" in fault


def test_folders_of_migrations_for_no_class_are_one_fault(project):
    (fault,) = faults(project, TOOLS["Prisma"], "db/objects/prob")
    assert "matches no durable class" in fault


@pytest.mark.parametrize("edit", [GOOSE.replace(DROP, CLEAR), GOOSE.replace(DROP, ""), CREATE + SEED])
def test_editing_only_the_way_down_of_an_applied_file_is_no_change(project, edit):
    app = build(project, {"001.sql": GOOSE})
    with app.sandbox() as box:
        app.db.run(SEED)
        box.restart(build(project, {"001.sql": edit}))
        assert app.db.query("SELECT * FROM notes") == KEPT * 2


def test_moving_a_statement_from_the_way_down_to_the_way_up_is_a_change(project):
    app = build(project, {"001.sql": GOOSE})
    with app.sandbox() as box:
        app.db.run(SEED)
        with pytest.raises(Exception, match=r"001\.sql.*changed"):
            box.restart(build(project, {"001.sql": GOOSE.replace("-- +goose Down\n", "")}))
            app.db.query("SELECT 1")


@pytest.mark.parametrize(
    "name, sql, number, fingerprint",
    [
        ("001_notes.sql", CREATE + SEED, 1, "a0e3e26da02a9898b25ff3fdb75adf00"),
        ("001_notes.sql", GOOSE, 1, "5e8a8b2bc0f13c2789accaadb0c561fc"),
        ("2030-01-01_notes.sql", CREATE + SEED, 2030, "a0e3e26da02a9898b25ff3fdb75adf00"),
        ("001_2_notes.sql", CREATE + SEED, 1, "a0e3e26da02a9898b25ff3fdb75adf00"),
    ],
    ids=["plain", "goose", "a date", "two numbers"],
)
def test_what_version_0_2_recorded_of_a_file_still_matches_it(project, name, sql, number, fingerprint):
    app = build(project, {name: sql})
    with app.open():
        app.db.run(SEED)
    with contextlib.closing(sqlite3.connect(project.data / "app.sqlite")) as db, db:
        db.execute("UPDATE _melee_migrations SET number = ?, fingerprint = ?", (number, fingerprint))
    with app.open():
        assert app.db.query("SELECT * FROM notes") == KEPT * 2


@pytest.mark.parametrize(
    "comment", ["-- Migrate: drop the old rows", "-- + also drop these", "-- migrate: down the line"]
)
def test_a_comment_that_only_has_the_words_of_a_mark_hides_no_sql(project, comment):
    assert notes(project, {"001.sql": f"{CREATE}{comment}\n{SEED}"}) == KEPT


def test_comments_on_things_that_go_up_and_down_hide_no_sql(project):
    assert notes(project, {"001.sql": f"{CREATE}-- thumbs up\n{SEED}-- thumbs down\n{SEED}"}) == KEPT * 2


@pytest.mark.parametrize(
    "up, down",
    [
        ("-- Up", "\n-- Down (rollback)"),
        ("-- Up", "\n-- Down: remove the table"),
        ("-- Up", " -- Down"),
        ("-- migrate up", "\n-- migrate down"),
        ("-- goose Up", "\n-- goose Down"),
        ("-- UP START", "\n-- DOWN START"),
        ("-- up.sql", "\n-- down.sql"),
        ("/* @migrate.up */", "\n/* @migrate.down */"),
        ("/* Up */", "\n/* Down */"),
    ],
)
def test_a_way_down_under_a_heading_of_ones_own_is_skipped_or_asked_about(project, up, down):
    try:
        assert notes(project, {"001.sql": f"{up}\n{CREATE}{SEED.strip()}{down}\n{CLEAR}"}) == KEPT
    except BuildError as error:
        assert "may mark a way down" in str(error)
