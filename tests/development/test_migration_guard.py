"""Under `melee dev` a save never costs data: a migration waits for its semicolon, and has a backup to go back to."""

import html
import re
import shlex
import shutil
import sys

import pytest
from support import LONG, Project, wait_for

APP = """
from melee import App, Durable

app = App()
MEND = "UPDATE users SET name = 'di' WHERE rowid = 4"

class Club(Durable):
    def join(self, name):
        self.storage.run("INSERT INTO users VALUES (?)", name)

    def mend(self):
        self.storage.run(MEND)

    def names(self):
        return [row["name"] for row in self.storage.query("SELECT name FROM users")]

@app.post("/join/:name")
def join(request):
    Club.get("chess").join(request.params["name"])
    app.db.run("INSERT INTO users VALUES (?)", request.params["name"])

@app.post("/mend")
def mend(request):
    Club.get("chess").mend()
    app.db.run(MEND)

app.get("/object")(lambda request: {"names": Club.get(request.query.get("id", "chess")).names()})
app.get("/app.db")(lambda request: {"names": [row["name"] for row in app.db.query("SELECT name FROM users")]})
"""
FOLDERS = {"object": "db/objects/club", "app.db": "db/migrations"}
EVERYONE = ["ann", "bob", "cy"]
BOTH = pytest.mark.parametrize("site", FOLDERS, indirect=True)


class Site:
    """The app above under `melee dev`, and one of its two folders of migrations."""

    def __init__(self, project, kind="app.db"):
        project.write("app.py", APP)
        for folder in FOLDERS.values():
            project.write(f"{folder}/001_users.sql", "CREATE TABLE users (name TEXT);")
        self.project, self.kind, self.server = project, kind, project.start("dev")

    def fill(self):
        for name in EVERYONE:
            assert self.server.post(f"/join/{name}").status == 204

    def change(self, work):
        """Changes files in one move, and gives what the server prints as it takes that in."""
        start = len(self.server.output)
        work()
        wait_for(lambda: re.search("reloaded in|does not build", self.server.output[start:]))
        return self.server.output[start:]

    def path(self, name):
        return f"{FOLDERS[self.kind]}/{name}"

    def save(self, name, sql):
        draft = self.project.write("draft", sql)
        return self.change(lambda: draft.rename(self.project.root / self.path(name)))

    def delete(self, name):
        return self.change((self.project.root / self.path(name)).unlink)

    def page(self):
        return self.server.get(f"/{self.kind}")

    def names(self):
        assert (reply := self.page()).status == 200, self.server.output
        return reply.json()["names"]

    def go_back(self, restore):
        """A history of app.db that does not fit is a fault of the build, which only the reload afterwards ends."""
        self.change(restore) if self.kind == "app.db" else restore()

    def backups(self):
        return sorted(self.project.data.glob("backups/*-before-migration"))

    def offered_command(self):
        return shlex.split(html.unescape(re.search("type: melee (restore [^<]*)", self.page().text)[1]))

    def press_the_button(self):
        [backup] = re.findall('<button name="restore" value="(.*?)"', self.page().text)
        self.go_back(lambda: self.server.post("/_melee/time", data={"restore": backup}))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("guard it"))  # the space is for the error's command to quote
    yield Site(project)
    project.close()


@pytest.fixture
def site(shared, request):
    """With three users in an object and in app.db, and only the migration that made their tables."""
    for path in shared.project.root.glob("db/**/00[2-9]*.sql"):
        shared.change(path.unlink)
    shared.change(lambda: shared.project.ask(shared.server, "reset"))
    shared.kind = getattr(request, "param", "app.db")
    shared.fill()
    return shared


# Waiting for the semicolon


@BOTH
def test_a_migration_waits_for_its_semicolon_and_the_terminal_names_it_then_and_when_it_comes(site):
    printed = site.save("002_tidy.sql", "DELETE FROM users ")
    assert f"{site.path('002_tidy.sql')} waits until its last statement ends with a semicolon" in printed
    assert "migration db/" not in printed
    assert site.names() == EVERYONE and not site.backups()
    printed = site.save("002_tidy.sql", "DELETE FROM users WHERE name = 'bob';")
    assert re.findall("^migration (.*)", printed, re.MULTILINE) == [site.path("002_tidy.sql")]
    assert "waits" not in printed and site.names() == ["ann", "cy"]


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM users WHERE name = 'bob';\nDELETE FROM users\n",
        "DELETE FROM users -- all of them?;\n",
        "DELETE FROM users WHERE name <> ';",
        "DELETE FROM users; CREATE TRIGGER tidy AFTER INSERT ON users BEGIN SELECT 1;",
        "-- +goose Up\nDELETE FROM users\n-- +goose Down\nDROP TABLE users;\n",
    ],
    ids=["of an earlier statement", "in a comment", "in a string", "inside a trigger", "of a way down"],
)
def test_another_semicolon_does_not_end_the_wait(site, sql):
    assert "waits" in site.save("002_tidy.sql", sql)
    assert site.names() == EVERYONE


@pytest.mark.parametrize("rest", ["\n-- done", " /* done */\n", "\n-- migrate:down\nDROP TABLE users"], ids=repr)
def test_a_comment_or_a_way_down_after_the_semicolon_needs_none(site, rest):
    site.save("002_tidy.sql", "-- migrate:up\nDELETE FROM users WHERE name = 'bob';" + rest)
    assert site.names() == ["ann", "cy"]


def test_other_code_takes_effect_while_it_waits(site):
    site.save("002_tidy.sql", "DELETE FROM users ")
    draft = site.project.write("draft", APP + "app.get('/new')(lambda request: 'new')")
    assert "waits" in site.change(lambda: draft.rename(site.project.root / "app.py"))
    assert site.server.get("/new").text == "new" and site.names() == EVERYONE


@BOTH
def test_a_later_migration_waits_behind_it_and_then_both_run_in_order(site):
    site.save("002_tidy.sql", "DELETE FROM users ")
    site.save("003_shout.sql", "UPDATE users SET name = upper(name);")
    assert site.names() == EVERYONE
    printed = site.save("002_tidy.sql", "DELETE FROM users WHERE name = 'bob';")
    assert re.findall("^migration .*/(.*)", printed, re.MULTILINE) == ["002_tidy.sql", "003_shout.sql"]
    assert site.names() == ["ANN", "CY"]


@BOTH
def test_an_applied_migration_that_is_being_edited_counts_as_it_was(site):
    applied = "DELETE FROM users WHERE name = 'bob';"
    site.save("002_tidy.sql", applied)
    assert site.names() == ["ann", "cy"]
    assert "waits" in site.save("002_tidy.sql", applied + "\nDELETE FROM users ")
    assert site.names() == ["ann", "cy"]


def test_it_waits_even_if_an_earlier_migration_has_those_very_words(site):
    site.save("002_start_over.sql", "DELETE FROM users;")
    site.fill()
    assert "waits" in site.save("003_tidy.sql", "DELETE FROM users ")
    assert site.names() == EVERYONE


@BOTH
def test_a_deleted_migration_does_not_stand_in_for_a_new_draft_of_its_name(site):
    site.save("002_tidy.sql", "DELETE FROM users;")
    assert site.names() == []
    site.delete("002_tidy.sql")
    site.press_the_button()
    assert site.names() == EVERYONE
    for draft in ("DELETE FROM", "DELETE FROM users "):
        site.save("002_tidy.sql", draft)
        assert site.names() == EVERYONE


@BOTH
def test_a_migration_in_a_folder_waits_too(site):
    (folder := site.project.root / site.path("002_tidy")).mkdir()
    try:
        site.save("002_tidy/up.sql", "DELETE FROM users ")
        site.server.wait_for_output(f"{site.path('002_tidy/up.sql')} waits")
        assert site.names() == EVERYONE
        site.save("002_tidy/up.sql", "DELETE FROM users WHERE name = 'bob';")
        wait_for(lambda: site.names() == ["ann", "cy"])
    finally:
        site.change(lambda: shutil.rmtree(folder))


@BOTH
def test_it_goes_on_waiting_through_an_advance_and_a_rewind(site):
    site.save("002_tidy.sql", "DELETE FROM users ")
    assert site.project.ask(site.server, "advance", when="1d").status == 200
    assert site.project.ask(site.server, "rewind").status == 200
    assert site.names() == EVERYONE


def test_a_connected_process_does_not_run_a_migration_that_waits(site):
    site.save("002_tidy.sql", "DELETE FROM users ")
    script = "from app import app; app.connect(); print(len(app.db.query('SELECT * FROM users')))"
    done = site.project.run(sys.executable, "-c", script)
    assert site.names() == EVERYONE
    assert done.stdout == "3\n", done.stderr


def test_one_that_was_there_at_the_start_needs_no_semicolon_and_has_a_backup_all_the_same(site, project):
    site.project.ask(site.server, "backup", path=str(project.data))
    migration = project.write("db/migrations/002_tidy.sql", "DELETE FROM users")
    other = Site(project)
    assert other.names() == [] and len(other.backups()) == 1
    other.change(lambda: migration.rename(migration.with_name("002_renamed.sql")))
    other.save("003_more.sql", "INSERT INTO users VALUES ('di');")
    assert other.names() == ["di"]


# The way back


@BOTH
def test_one_backup_is_taken_before_a_migration_first_touches_stored_data(site):
    assert not site.backups()
    site.server.get("/object?id=darts")
    site.save("002_tidy.sql", "DELETE FROM users;")
    assert site.names() == [] and site.server.get("/object?id=darts").status == 200
    [backup] = site.backups()
    site.server.wait_for_output(f"backed up in {backup}, before {site.path('002_tidy.sql')} runs")


@BOTH
def test_once_the_file_has_changed_the_errors_command_brings_the_data_back_and_runs_the_new_text(site):
    site.save("002_tidy.sql", "DELETE FROM users;")
    assert site.names() == []
    site.save("002_tidy.sql", "DELETE FROM users WHERE name = 'bob';")
    command = site.offered_command()
    site.server.wait_for_output(f"type: melee {shlex.join(command)}")
    site.go_back(lambda: site.project.melee(*command, "--yes").check_returncode())
    assert site.names() == ["ann", "cy"]


@BOTH
def test_once_the_file_has_gone_the_pages_button_brings_the_data_back(site):
    site.save("002_tidy.sql", "DELETE FROM users;")
    assert site.names() == []
    site.delete("002_tidy.sql")
    site.press_the_button()
    assert site.names() == EVERYONE
    assert site.server.post("/join/di").status == 204


@BOTH
def test_the_reset_that_the_error_also_offers_runs_the_new_text_and_not_the_old(site):
    site.save("002_first.sql", "INSERT INTO users VALUES ('old');")
    assert site.names() == [*EVERYONE, "old"]
    site.save("002_first.sql", "INSERT INTO users VALUES ('new');")
    assert "melee reset" in site.page().text
    site.change(lambda: site.project.ask(site.server, "reset"))
    assert site.names() == ["new"]


@BOTH
def test_of_two_migrations_the_way_back_is_to_before_the_one_that_changed(site):
    site.save("002_tidy.sql", "DELETE FROM users WHERE name = 'bob';")
    site.server.post("/join/di")
    site.save("003_tidy.sql", "DELETE FROM users;")
    assert site.names() == []
    site.delete("003_tidy.sql")
    site.press_the_button()
    assert site.names() == ["ann", "cy", "di"]


@pytest.mark.parametrize("site", ["object"], indirect=True)
def test_a_migration_that_only_a_new_object_has_had_has_a_way_back_too(site):
    site.save("002_age.sql", "ALTER TABLE users ADD age;")
    assert site.server.get("/object?id=darts").status == 200
    site.delete("002_age.sql")
    assert 'name="restore"' in site.server.get("/object?id=darts").text


@BOTH
def test_a_migration_that_failed_and_is_saved_again_has_a_backup_of_the_data_as_it_is_then(site):
    sql = "CREATE UNIQUE INDEX once ON users (name); DELETE FROM users;"
    site.server.post("/join/cy")
    site.save("002_tidy.sql", sql)
    assert "UNIQUE" in site.page().text
    site.delete("002_tidy.sql")
    assert site.server.post("/mend").status == 204
    site.save("002_tidy.sql", sql)
    assert site.names() == []
    site.delete("002_tidy.sql")
    site.press_the_button()
    assert site.names() == [*EVERYONE, "di"]


@pytest.mark.parametrize("site", ["object"], indirect=True)
def test_a_migration_that_comes_again_after_its_class_was_reset_has_a_new_backup(site):
    site.save("002_tidy.sql", "DELETE FROM users;")
    assert site.names() == []
    site.delete("002_tidy.sql")
    site.change(lambda: site.project.ask(site.server, "reset", cls="Club"))
    site.server.post("/join/di")
    site.save("002_tidy.sql", "DELETE FROM users;")
    assert site.names() == []
    site.delete("002_tidy.sql")
    site.press_the_button()
    assert site.names() == ["di"]


@BOTH
def test_a_migration_that_ran_on_a_moved_clock_runs_again_after_a_rewind_and_has_a_new_way_back(site):
    site.project.ask(site.server, "advance", when="1d")
    site.server.post("/join/di")
    site.save("002_tidy.sql", "DELETE FROM users WHERE name = 'bob';")
    assert site.names() == ["ann", "cy", "di"]
    site.project.ask(site.server, "rewind")
    assert site.names() == ["ann", "cy"]
    site.delete("002_tidy.sql")
    site.press_the_button()
    assert site.names() == EVERYONE


def test_the_way_back_outlasts_five_later_backups_of_melees(site, tmp_path):
    site.save("002_tidy.sql", "DELETE FROM users;")
    site.project.ask(site.server, "backup", path=str(tmp_path))
    for _ in range(6):
        assert site.project.ask(site.server, "restore", path=str(tmp_path)).status == 200
    site.delete("002_tidy.sql")
    site.press_the_button()
    assert site.names() == EVERYONE


@pytest.mark.parametrize("kind", FOLDERS)
def test_a_migration_does_not_run_while_its_backup_cannot_be_taken(project, kind):
    site = Site(project, kind)
    site.fill()
    obstacle = project.write(".melee/backups", "not a folder")
    migration = project.write(site.path("002_tidy.sql"), "DELETE FROM users;")
    wait_for(lambda: site.page().status == 500)
    site.server.wait_for_output("-before-migration")
    migration.unlink()
    wait_for(lambda: site.page().status == 200)
    assert obstacle.is_file() and site.names() == EVERYONE


def test_with_its_backup_deleted_the_error_offers_none(site):
    site.save("002_tidy.sql", "DELETE FROM users;")
    shutil.rmtree(*site.backups())
    site.delete("002_tidy.sql")
    text = site.page().text
    assert "its file is gone" in text and "melee restore" not in text and "<button" not in text


@pytest.mark.skipif(not LONG, reason="it runs with MELEE_LONG=1")
def test_the_way_back_is_offered_after_a_restart_and_works_with_no_server(project):
    site = Site(project)
    site.fill()
    site.save("002_tidy.sql", "DELETE FROM users;")
    site.server.kill()
    project.write("db/migrations/002_tidy.sql", "DELETE FROM users WHERE name = 'bob';")
    site.server = project.start("dev")
    command = site.offered_command()
    site.server.kill()
    assert project.melee(*command, "--yes").returncode == 0
    site.server = project.start("dev")
    assert site.names() == ["ann", "cy"]
