"""Room that the data no longer needs can be given back, and a file is no larger than its database."""

import sqlite3
from contextlib import closing, suppress

import pytest
from support import wait_for

import melee
from melee import App, Durable

MB = 2**20
FILL = """
CREATE TABLE bulk AS WITH RECURSIVE counted(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counted WHERE n < {})
SELECT zeroblob(10000) AS padding FROM counted
"""


class Shed(Durable):
    def keep(self, value):
        self.storage.put("kept", value)

    def kept(self):
        return self.storage.get("kept")

    def run(self, sql):
        self.storage.exec(sql)

    def change_its_mind(self, rows):
        with suppress(KeyError), self.storage.transaction():
            self.storage.exec(FILL.format(rows))
            raise KeyError
        self.keep("after")

    def remind(self):
        self.timer(after=3600)


app, shed = App(classes=[Shed]), Shed.get("s")
SOURCE = "import melee\napp = melee.App()\nclass Shed(melee.Durable):\n    pass"


def file_of(data):
    return data / "objects/Shed/s.sqlite"


def assert_is_small_and_sound(path):
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        [(size,)] = db.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
    assert path.stat().st_size == size < MB / 10


def fill_and_drop():
    shed.keep("before"), shed.remind()
    shed.run(FILL.format(2000))
    shed.run("DROP TABLE bulk")


@pytest.mark.parametrize("serving", [False, True], ids=["stopped", "serving"])
@pytest.mark.slow
def test_vacuum_by_hand_shrinks_an_objects_file(project, serving):
    project.write("app.py", SOURCE)
    with app.open(data=project.data):
        fill_and_drop()
    assert file_of(project.data).stat().st_size > 19 * MB
    server = project.start("serve") if serving else None
    done = project.melee("sql", "--write", "Shed", "s", "VACUUM")
    assert done.returncode == 0, done.stderr
    wait_for(lambda: file_of(project.data).stat().st_size < MB)
    if server:
        server.kill()
    with app.open(data=project.data):
        assert (shed.kept(), app.operator.status()["damage"]) == ("before", [])
        assert len(app.operator.inspect(Shed, "s")["timers"]) == 1
    assert_is_small_and_sound(file_of(project.data))
    assert file_of(project.data).read_bytes()[18] == 3


@pytest.mark.parametrize("then", ["crash", "restart", "unload"])
@pytest.mark.parametrize("in_file", [False, True], ids=["in the store", "in the file"])
def test_an_object_goes_on_after_a_vacuum_and_can_grow_again(then, in_file):
    with app.sandbox() as box:
        fill_and_drop()
        if in_file:
            box.unload()
        box.operator.sql(Shed, "s", "VACUUM", write=True)
        getattr(box, then)()
        assert shed.kept() == "before"
        shed.keep("after")
        box.restart()
        assert_is_small_and_sound(file_of(box.data))
        shed.run(FILL.format(100))
        box.crash()
        assert box.operator.sql(Shed, "s", "PRAGMA integrity_check") == [{"integrity_check": "ok"}]
        assert (shed.kept(), box.operator.sql(Shed, "s", "SELECT count(*) AS n FROM bulk")) == ("after", [{"n": 100}])


def test_a_vacuum_inside_a_step_is_refused_and_the_error_gives_the_command():
    with app.sandbox(), pytest.raises(melee.RemoteError, match="melee sql --write"):
        shed.run("VACUUM")


def test_vacuum_shrinks_app_db_while_it_is_open(tmp_path):
    with app.open(data=tmp_path):
        app.db.exec(f"CREATE TABLE kept (n); INSERT INTO kept VALUES (1); {FILL.format(2000)}; DROP TABLE bulk")
        app.db.run("VACUUM")
        wait_for(lambda: sum(path.stat().st_size for path in tmp_path.glob("app.sqlite*")) < 5 * MB, timeout=5)
        app.db.run("INSERT INTO kept VALUES (2)")
    assert_is_small_and_sound(tmp_path / "app.sqlite")
    with app.open(data=tmp_path):
        assert (app.db.query("SELECT n FROM kept"), app.operator.status()["damage"]) == ([{"n": 1}, {"n": 2}], [])


@pytest.mark.parametrize("rows", [2000, 300, 20], ids=["20 MB", "3 MB", "200 KB"])
def test_a_large_write_that_is_undone_leaves_the_file_at_its_true_size(tmp_path, rows):
    with app.open(data=tmp_path):
        shed.keep("before")
        shed.change_its_mind(rows)
    assert_is_small_and_sound(file_of(tmp_path))
    with app.open(data=tmp_path):
        assert (shed.kept(), app.operator.check()["active"]["failed"]) == ("after", [])
