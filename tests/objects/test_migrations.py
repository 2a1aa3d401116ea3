"""Migrations of objects and of app.db."""

import pytest
from contract_app import Probe, assert_refused, inside, remote_error, tally_project

from melee import App, BuildError, Durable, Error

FEEDS = "CREATE TABLE feeds (id INTEGER PRIMARY KEY, name TEXT DEFAULT 'a  -- b');\n"


class Home:
    """A database under migration: an object's, or the app's."""

    def __init__(self, kind, project, app, box):
        self.kind, self.project, self.app, self.box = kind, project, app, box
        self.folder = "db/objects/probe" if kind == "object" else "db/migrations"

    def save(self, files):
        for name, sql in files.items():
            self.project.write(f"{self.folder}/{name}", sql if isinstance(sql, bytes) else sql.encode())

    def deploy(self, files):
        self.save(files)
        self.box.restart()

    def remove(self, *names):
        for name in names:
            (self.project.root / self.folder / name).unlink()

    def refuses(self, words):
        """A restart, or else the first use after it, fails with these words."""
        with pytest.raises(Error, match=words):
            self.box.restart()
            self.query("SELECT 1")

    def query(self, sql):
        return inside(lambda self: self.storage.query(sql)) if self.kind == "object" else self.app.db.query(sql)

    def column(self, sql):
        return [next(iter(row.values())) for row in self.query(sql)]


@pytest.fixture
def melee_app(project):
    return App(classes=[Probe], root=project.root)


@pytest.fixture(params=["object", "app"])
def home(request, project, melee_app, sandbox):
    return Home(request.param, project, melee_app, sandbox)


@pytest.fixture
def objects(project, melee_app, sandbox):
    return Home("object", project, melee_app, sandbox)


def test_migrations_run_once_in_the_order_of_their_numbers(home):
    home.deploy({"1.sql": "CREATE TABLE log (n)", **{f"{n}_x.sql": f"INSERT INTO log VALUES ({n})" for n in (10, 9)}})
    assert home.column("SELECT n FROM log") == [9, 10]
    home.deploy({"20300101120000_later.sql": "INSERT INTO log VALUES (11)"})
    assert home.column("SELECT n FROM log") == [9, 10, 11]


@pytest.mark.parametrize(
    "sql",
    [
        b"\xef\xbb\xbfCREATE TABLE t (x);\r\nINSERT INTO t VALUES ('ok')\r\n",
        "-- it's a comment; really\nCREATE TABLE t (x); /* ; ' */ ;; INSERT INTO t VALUES ('ok') -- no newline",
        "PRAGMA foreign_keys=OFF;\nBEGIN TRANSACTION;\nCREATE TABLE t (x);\nINSERT INTO t VALUES ('ok');\nCOMMIT;\n",
        "PRAGMA journal_mode = WAL; BEGIN IMMEDIATE; CREATE TABLE t (x); SELECT 1; INSERT INTO t VALUES ('ok'); END;",
        "CREATE TABLE t (x); CREATE TRIGGER fix AFTER INSERT ON t BEGIN\n"
        "  UPDATE t SET x = CASE x WHEN 'a;''b' THEN 'ok' END;\n  SELECT 1;\nEND; INSERT INTO t VALUES ('a;''b');",
        "CREATE VIRTUAL TABLE t USING fts5(x); INSERT INTO t VALUES ('ok'); CREATE TABLE [é;] (`;`, \"'\");",
        "CREATE VIEW t AS SELECT 'ok' AS x; PRAGMA user_version = 3; ANALYZE;",
    ],
    ids=["windows", "comments", "dump", "pragmas", "trigger", "search", "view"],
)
def test_scripts_apply_as_people_write_them(home, sql):
    home.deploy({"001_first.sql": sql})
    assert home.column("SELECT x FROM t") == ["ok"]


def test_a_table_rebuild_keeps_its_childrens_rows(home):
    home.deploy({"001.sql": FEEDS + "CREATE TABLE events (feed REFERENCES feeds ON DELETE CASCADE);"})
    home.query("INSERT INTO feeds (id) VALUES (1); INSERT INTO events VALUES (1)")
    rebuild = """
        PRAGMA foreign_keys = OFF;
        CREATE TABLE new_feeds (id INTEGER PRIMARY KEY, name TEXT NOT NULL);
        INSERT INTO new_feeds SELECT * FROM feeds;
        DROP TABLE feeds;
        ALTER TABLE new_feeds RENAME TO feeds;
        PRAGMA foreign_keys = ON;
    """
    home.deploy({"002.sql": rebuild})
    assert home.column("SELECT feed FROM events") == [1]
    home.query("DELETE FROM feeds")
    assert home.column("SELECT feed FROM events") == []


def test_a_table_rebuild_that_renames_first_is_a_fault_at_the_rename(home):
    home.deploy({"001.sql": FEEDS + "CREATE TABLE events (feed REFERENCES feeds ON DELETE CASCADE);"})
    rebuild = f"""-- the key of events follows the rename
        ALTER TABLE feeds RENAME TO old_feeds;
        {FEEDS}
        INSERT INTO feeds SELECT * FROM old_feeds;
        DROP TABLE old_feeds;
    """
    with pytest.raises(BuildError, match="002.sql:2: .*foreign key of events.*old_feeds"):
        home.deploy({"002.sql": rebuild})


def test_a_foreign_key_may_name_a_table_that_setup_creates(project):
    class Reader(Durable):
        def setup(self):
            self.storage.exec(FEEDS + "INSERT INTO feeds (id) VALUES (1);")

        def add(self, feed):
            return self.storage.query("INSERT INTO events VALUES (?) RETURNING feed", feed)

    project.write("db/objects/reader/001.sql", "CREATE TABLE events (feed REFERENCES feeds);")
    with App(classes=[Reader], root=project.root).sandbox():
        assert Reader.get("r").add(1) == [{"feed": 1}]
        with remote_error("ConstraintError", "FOREIGN KEY"):
            Reader.get("r").add(2)


@pytest.mark.parametrize(
    "edit",
    [
        FEEDS.replace("\n", "\r\n"),
        "-- The feeds.\n" + FEEDS + "/* done */",
        FEEDS.replace("(", "(\n\t").replace(", ", " ,\n\t").replace(")", "\n)"),
        FEEDS.rstrip(";\n"),
        "\ufeff" + FEEDS,
    ],
    ids=["line ends", "comments", "spacing", "last semicolon", "byte order mark"],
)
def test_an_applied_file_can_be_laid_out_anew(home, edit):
    home.deploy({"001.sql": FEEDS})
    home.query("INSERT INTO feeds (id) VALUES (1)")
    home.deploy({"001.sql": edit})
    assert home.column("SELECT id FROM feeds") == [1]


@pytest.mark.parametrize(
    "edit", [FEEDS.replace(")", ", url)"), FEEDS.replace("a  --", "a --"), FEEDS.replace(" b", " c")]
)
def test_changing_an_applied_files_sql_is_an_error_with_ways_out(home, edit):
    home.deploy({"001_feeds.sql": FEEDS})
    home.query("INSERT INTO feeds (id) VALUES (1)")
    with pytest.raises(Exception, match=r"001_feeds\.sql.*changed.*new migration.*melee reset"):
        home.deploy({"001_feeds.sql": edit})
        home.query("SELECT 1")
    home.deploy({"001_feeds.sql": FEEDS})
    assert home.column("SELECT id FROM feeds") == [1]


@pytest.fixture
def applied(home):
    """A database that has had 001 and 003, and holds a row."""
    home.deploy({"001_feeds.sql": FEEDS, "003_tags.sql": "CREATE TABLE tags (x);"})
    home.query("INSERT INTO feeds (id) VALUES (1)")
    return home


def test_a_migration_numbered_below_an_applied_one_is_an_error_until_it_is_renumbered(applied):
    applied.save({"002_merged.sql": "INSERT INTO feeds (id) VALUES (2);"})
    applied.refuses(r"002_merged\.sql.*3.*melee reset")
    applied.remove("002_merged.sql")
    applied.deploy({"004_merged.sql": "INSERT INTO feeds (id) VALUES (2);"})
    assert applied.column("SELECT id FROM feeds") == [1, 2]


def test_no_new_object_takes_a_migration_that_the_others_have_passed_over(objects):
    objects.deploy({"001_feeds.sql": FEEDS, "003_three.sql": "INSERT INTO feeds (id) VALUES (3);"})
    assert objects.column("SELECT id FROM feeds") == [3]
    objects.deploy({"002_merged.sql": "UPDATE feeds SET id = 10 * id;"})
    with remote_error("MigrationError", r"002_merged\.sql"):
        inside(lambda self: None, "new")
    objects.remove("002_merged.sql")
    objects.deploy({"004_merged.sql": "UPDATE feeds SET id = 10 * id;"})
    assert inside(lambda self: self.storage.query("SELECT id FROM feeds"), "new") == [{"id": 30}]
    assert objects.column("SELECT id FROM feeds") == [30]


def test_a_file_left_empty_cannot_be_filled_in_once_a_later_one_is_applied(applied):
    applied.deploy({"002_later.sql": "-- to do\n"})
    assert applied.column("SELECT id FROM feeds") == [1]
    applied.save({"002_later.sql": "DELETE FROM feeds;"})
    applied.refuses(r"002_later\.sql")


@pytest.mark.parametrize("names", [["001_feeds.sql"], ["003_tags.sql"], ["001_feeds.sql", "003_tags.sql"]], ids=str)
def test_an_applied_migration_that_is_gone_is_an_error_until_it_is_retired(applied, names):
    applied.remove(*names)
    applied.refuses("(?=.*-- melee: retired)(?=.*melee reset)")
    applied.deploy({f"{name[:3]}_retired.sql": "-- melee: retired\n" for name in names})
    assert applied.column("SELECT id FROM feeds") == [1]
    applied.deploy({"004_next.sql": "CREATE TABLE next (x);"})
    assert applied.query("SELECT * FROM next") == []


def test_a_folder_of_applied_migrations_that_is_gone_is_an_error_until_it_is_back(applied):
    folder = applied.project.root / applied.folder
    away = folder.rename(applied.project.root / "away")
    applied.refuses("-- melee: retired")
    away.rename(folder)
    applied.box.restart()
    assert applied.column("SELECT id FROM feeds") == [1]


def test_nothing_new_is_applied_while_an_applied_migration_is_gone(applied):
    applied.remove("003_tags.sql")
    applied.save({"004_clear.sql": "DELETE FROM feeds;"})
    applied.refuses("-- melee: retired")
    applied.remove("004_clear.sql")
    applied.deploy({"003_tags.sql": "CREATE TABLE tags (x);"})
    assert applied.column("SELECT id FROM feeds") == [1]


@pytest.mark.parametrize("text", ["-- melee: retired", "\ufeff-- melee: retired\r\n", "\n-- melee: retired \n\n"])
def test_a_file_is_retired_however_an_editor_saves_the_line(applied, text):
    applied.deploy({"003_tags.sql": text})
    assert applied.query("SELECT * FROM tags") == []


@pytest.mark.parametrize("text", ["", "-- CREATE TABLE tags (x);", "-- melee: retired\nDROP TABLE tags;"])
def test_an_applied_file_is_not_retired_by_emptying_it_or_while_it_holds_sql(applied, text):
    applied.save({"003_tags.sql": text})
    applied.refuses(r"003_tags\.sql")


def test_a_retired_migration_holds_up_no_database_that_never_had_it(objects):
    objects.deploy({"001.sql": FEEDS, "003.sql": "INSERT INTO feeds (id) VALUES (3);"})
    objects.query("SELECT 1")
    objects.deploy({"002.sql": "-- melee: retired\n", "004.sql": "INSERT INTO feeds (id) VALUES (4);"})
    for id in ("p", "new"):
        assert inside(lambda self: self.storage.query("SELECT id FROM feeds"), id) == [{"id": 3}, {"id": 4}]


def test_an_app_with_no_root_reads_no_migrations_and_misses_none(applied):
    applied.box.restart(App(classes=[Probe]))
    assert applied.column("SELECT id FROM feeds") == [1]


def test_an_applied_file_can_be_moved_into_a_folder_of_its_number(applied):
    applied.remove("001_feeds.sql")
    applied.deploy({"001_feeds/up.sql": FEEDS, "001_feeds/down.sql": "DROP TABLE feeds;"})
    assert applied.column("SELECT id FROM feeds") == [1]


def test_an_applied_file_can_be_renamed(home):
    home.deploy({"001_feds.sql": FEEDS})
    home.query("INSERT INTO feeds (id) VALUES (1)")
    (home.project.root / home.folder / "001_feds.sql").unlink()
    home.deploy({"1_feeds.sql": FEEDS})
    assert home.column("SELECT id FROM feeds") == [1]


def test_a_file_saved_empty_can_be_filled_in_later(home):
    home.deploy({"001.sql": "-- to do\n"})
    home.query("SELECT 1")
    home.deploy({"001.sql": FEEDS})
    assert home.query("SELECT * FROM feeds") == []


def test_what_editors_leave_beside_migrations_is_ignored(home):
    litter = ["001.sql~", ".001.sql.swp", "#001.sql#", "._001.sql", "001.sql.orig", "README.md", ".DS_Store"]
    home.deploy({"001.sql": FEEDS, **dict.fromkeys(litter, b"\xff not SQL")})
    assert home.query("SELECT * FROM feeds") == []


def test_an_object_is_migrated_when_it_is_next_opened_and_not_by_looking(objects):
    objects.deploy({"001.sql": FEEDS})
    inside(lambda self: self.timer(after=10))
    objects.deploy({"002.sql": "CREATE TABLE events (x)"})
    assert (Probe.count(), list(objects.box.operator.inspect(Probe, "p")["state"]["tables"])) == (1, ["feeds"])
    objects.box.advance(10)
    assert list(objects.box.operator.inspect(Probe, "p")["state"]["tables"]) == ["feeds", "events"]


def test_each_object_gets_seed_rows_of_its_own(objects):
    objects.deploy({"001.sql": "CREATE TABLE secrets (token); INSERT INTO secrets VALUES (hex(randomblob(16)))"})
    assert len({inside(lambda self: self.storage.first("SELECT * FROM secrets")["token"], id) for id in "abc"}) == 3


def test_a_migration_that_fails_on_one_objects_rows_fails_that_object_alone(objects):
    objects.deploy({"001.sql": FEEDS})
    inside(lambda self: [self.storage.run("INSERT INTO feeds (id) VALUES (1), (2)"), self.timer(after=5)])
    inside(lambda self: None, "clean")
    before = objects.box.operator.inspect(Probe, "p")
    objects.deploy({"002_unique.sql": "CREATE TABLE half (x);\nCREATE UNIQUE INDEX names ON feeds (name);"})
    for _ in range(2):
        with remote_error("MigrationError", r"Probe/p.*002_unique\.sql:2.*UNIQUE"):
            objects.query("SELECT 1")
    assert objects.box.advance(60) == []
    assert (objects.box.operator.inspect(Probe, "p"), objects.box.operator.suspended()) == (before, [])
    assert inside(lambda self: self.storage.query("SELECT * FROM half"), "clean") == []

    objects.deploy({"002_unique.sql": "CREATE TABLE half (x);"})
    assert len(objects.box.settle()) == 1


def test_a_migration_that_would_orphan_rows_is_not_applied(objects):
    objects.deploy({"001.sql": FEEDS + "CREATE TABLE events (feed REFERENCES feeds)"})
    objects.query("INSERT INTO feeds (id) VALUES (1); INSERT INTO events VALUES (1)")
    objects.deploy({"002.sql": "DELETE FROM feeds"})
    with remote_error("MigrationError", "foreign key"):
        objects.query("SELECT 1")


def test_a_new_object_in_a_destroyed_ones_file_is_migrated_from_the_start(objects):
    objects.deploy({"001.sql": FEEDS + "INSERT INTO feeds (id) VALUES (7)"})
    inside(lambda self: [self.outbox.send(Probe.get("other").run, 0, after=60), self.destroy()])
    assert objects.column("SELECT id FROM feeds") == [7]


@pytest.mark.parametrize(
    "name, folder",
    [("FeedReader", "feed_reader"), ("HTTPCache", "http_cache"), ("S3Bucket", "s3_bucket"), ("Room_2", "room_2")],
)
def test_a_class_has_its_own_folder_named_in_snake_case(project, name, folder):
    class Base(Durable):
        def tables(self):
            return self.storage.query("SELECT name FROM sqlite_schema WHERE name IN ('own', 'parents')")

    child = type(name, (Base,), {})
    project.write("db/objects/base/001.sql", "CREATE TABLE parents (x)")
    project.write(f"db/objects/{folder}/001.sql", "CREATE TABLE own (x)")
    with App(classes=[Base, child], root=project.root).sandbox():
        assert child.get("a").tables() == [{"name": "own"}]


@pytest.mark.parametrize(
    "sql, fault",
    [
        ("CREATE TABLE a (x);\n\n-- next\nCREATE TABEL b (x);", "001.sql:4: .*syntax error"),
        ("CREATE TABLE a (x)\nCREATE TABLE b (x)", "001.sql:2: .*syntax error"),
        ("CREATE TABLE a (x);\nINSERT INTO a VALUES ('open", "001.sql:2: .*unrecognized token"),
        ("CREATE TABLE a (x);\nINSERT INTO a VALUES (?);", "001.sql:2: .*bindings"),
        ("CREATE TABLE a (x);\nROLLBACK;", "001.sql:2: .*ROLLBACK"),
        ("CREATE TABLE a (x);\nVACUUM;", "001.sql:2: .*VACUUM"),
        ("DROP TABLE _melee_migrations;", "001.sql:1: .*_melee_"),
        ("CREATE TABLE a (x);".encode("utf-16"), "001.sql:1: .*UTF-8"),
        ("CREATE TABLE a (x);\n-- café".encode("latin-1"), "001.sql:2: .*UTF-8"),
    ],
    ids=range(9),
)
def test_sql_that_does_not_apply_to_an_empty_database_is_a_fault_at_its_line(home, sql, fault):
    with pytest.raises(BuildError, match=fault):
        home.deploy({"001.sql": sql})


def test_a_migration_that_fails_on_app_dbs_rows_stops_the_start_with_a_sentence(project):
    tally_project(project.root)
    project.write("db/migrations/001.sql", FEEDS + "INSERT INTO feeds (id) VALUES (1);")
    app = App(classes=[], root=project.root)
    with app.open():
        app.db.run("INSERT INTO feeds (id) VALUES (2)")
    unique = project.write("db/migrations/002.sql", "CREATE TABLE half (x);\nCREATE UNIQUE INDEX n ON feeds (name);")
    assert_refused(project.melee("serve", "--port", "0"), "db/migrations/002.sql:2:", "UNIQUE")
    unique.unlink()
    with app.open():
        assert app.db.query("SELECT name FROM sqlite_schema WHERE name IN ('feeds', 'half')") == [{"name": "feeds"}]
