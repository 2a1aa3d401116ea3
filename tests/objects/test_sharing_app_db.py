"""app.db among several processes and tasks: none of them loses what another has committed."""

import sys

import pytest
import trio
import trio.testing

from melee import App, Error

# Each process is held just before it would put its new file in place, until the other is there too or must be waiting.
FIRST_USE = """
    import os, subprocess, sys, time
    from pathlib import Path
    import melee

    def hold(event, args):
        if event == "os.rename" and args[1].endswith("app.sqlite"):
            Path(f"{os.getpid()}.ready").touch()
            patience = time.monotonic() + 0.5
            while len(list(Path().glob("*.ready"))) < 2 and time.monotonic() < patience:
                time.sleep(0.005)

    sys.addaudithook(hold)
    children = [] if sys.argv[1:] else [subprocess.Popen([sys.executable, __file__, "child"])]
    Path(f"{os.getpid()}.started").touch()
    while len(list(Path().glob("*.started"))) < 2:
        time.sleep(0.005)
    with melee.App(classes=[]).connect("data") as app:
        app.db.exec("CREATE TABLE IF NOT EXISTS t (x); INSERT INTO t VALUES (1)")
    sys.exit(any(child.wait() for child in children))
"""


def test_two_processes_that_first_use_it_at_once_both_keep_their_rows_out_of_gits_sight(project):
    project.write("script.py", FIRST_USE)
    done = project.run(sys.executable, "script.py")
    assert (done.returncode, done.stderr) == (0, "")
    with App(classes=[]).open(project.root / "data") as app:
        assert len(app.db.query("SELECT * FROM t")) == 2
    assert (project.root / "data/.gitignore").read_text() == "*\n"


@pytest.mark.parametrize(
    ("start", "parent", "child"),
    [
        ("open", 'app.db.exec("CREATE TABLE t (x)")', 'app.connect("data").db.run("INSERT INTO t VALUES (1)")'),
        ("open", "pass", 'app.db.query("SELECT 1")'),  # a thread of the host may have held a lock of SQLite's
        ("connect", 'app.db.exec("CREATE TABLE t (x)")', 'app.db.query("SELECT 1")'),
    ],
    ids=["a host that used it", "a host that never did", "a connected process that used it"],
)
@pytest.mark.posix("it forks")
def test_a_forked_child_is_refused_the_file_if_its_parent_hosted_or_had_it_open(project, start, parent, child):
    script = f"""
        import os, melee
        with melee.App(classes=[]).{start}("data") as app:
            {parent}
            if os.fork() == 0:
                try:
                    {child}
                except melee.Error as error:
                    print(error, flush=True)
                os._exit(0)
            os.wait()
    """
    project.write("script.py", script)
    assert "SQLite cannot follow a fork" in project.run(sys.executable, "script.py").stdout


async def test_a_task_does_not_join_the_transaction_that_another_awaits_in(tmp_path):
    app, done = App(classes=[]), trio.Event()

    async def hold():
        with app.db.transaction():
            app.db.run("INSERT INTO t VALUES ('held')")
            await done.wait()

    async with app.running(tmp_path):
        app.db.exec("CREATE TABLE t (x)")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(hold)
            await trio.testing.wait_all_tasks_blocked()
            done.set()
            with pytest.raises(Error, match="Another task awaits"):
                app.db.run("INSERT INTO t VALUES ('other')")
        assert app.db.query("SELECT x FROM t") == [{"x": "held"}]


async def test_a_task_that_is_started_inside_a_transaction_is_part_of_it(tmp_path):
    async def insert():
        app.db.run("INSERT INTO t VALUES ('child')")

    async with (app := App(classes=[])).running(tmp_path):
        app.db.exec("CREATE TABLE t (x)")
        with app.db.transaction():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(insert)
        assert app.db.query("SELECT x FROM t") == [{"x": "child"}]


def test_listing_the_consumers_applies_no_migration(project):
    project.write("app.py", "import melee\napp = melee.App()")
    project.write("db/migrations/001_t.sql", "CREATE TABLE t (x);")
    project.start("serve").stop()
    project.write("db/migrations/002_draft.sql", "DROP TABLE t;")
    assert project.json("consumers") == []
    with App(classes=[]).open(project.data) as app:
        assert app.db.query("SELECT * FROM t") == []
