"""`check`: new code is tried on copies of the stored objects before it is deployed."""

import os
import pty

import pytest

import melee
from melee import App, Durable

NONE = {"checked": 0, "failing": 0, "failed": []}


def version(root=None, *, without=None, on_load=lambda self: None):
    """The app, perhaps with a piece left out or another `on_load`."""

    def fetch():
        return 1

    fetch.__name__ = "renamed" if without == "fetch" else "fetch"
    fetch = melee.operation(fetch)

    class Ride(Durable):
        def put(self, value):
            self.storage.put("value", value)

        def stop_at(self, place):
            self.storage.run("INSERT INTO stops VALUES (?)", place)

        def stops(self):
            return len(self.storage.query("SELECT * FROM stops"))

        def plan(self):
            self.outbox.send(self.remind, after=60)
            self.outbox.send(Bike.get("b").dock, after=60, then=self.docked)
            self.outbox.start("k", fetch, then=self.fetched, failed=self.gave_up)

        def arm(self):
            self.timer(after=60)
            self.timer(self._expire, key="trial", cron="0 9 * * *")

        def _expire(self): ...
        def remind(self): ...
        def docked(self, reply): ...
        def fetched(self, result): ...
        def gave_up(self, error): ...

        def poison(self):
            raise ValueError("poison")

    class Bike(Durable):
        def dock(self):
            return self.storage.put("docks", self.storage.get("docks", 0) + 1)

    Ride.on_load = on_load
    for cls in (Ride, Bike):
        if without in vars(cls):
            delattr(cls, without)
    return App(classes=[Ride, Bike], root=root), Ride, Bike


app, Ride, Bike = version()


@pytest.fixture
def melee_app():
    return app


def failures(tally):
    return [(each["class"], each["id"], each["on"]) for each in tally["failed"]]


def test_with_no_objects_nothing_is_checked(sandbox):
    assert sandbox.check(app) == sandbox.operator.check() == {"active": NONE, "suspended": NONE}


def test_active_and_suspended_objects_are_counted_apart_and_the_first_failures_shown(sandbox):
    for n in range(15):
        Ride.get(f"r{n:02}").put(0 if n < 13 else 1)
    melee.send(Ride.get("r00").poison, request_id="1")
    Bike.get("b").dock()
    divides, _, _ = version(on_load=lambda self: 1 / self.storage.get("value"))

    report = sandbox.check(divides)
    assert [(tally["checked"], tally["failing"]) for tally in report.values()] == [(15, 12), (1, 1)]
    assert failures(report["active"]) == [("Ride", f"r{n:02}", "Activation") for n in range(1, 11)]
    assert failures(report["suspended"]) == [("Ride", "r00", "Activation")]
    assert "ZeroDivisionError" in report["suspended"]["failed"][0]["cause"]

    limited = sandbox.check(divides, limit=2)["active"]
    assert (limited["failing"], len(limited["failed"])) == (12, 2)
    assert sandbox.check(divides, Bike) == {"active": NONE | {"checked": 1}, "suspended": NONE}
    assert [each["id"] for each in sandbox.operator.suspended()] == ["r00"]


def test_the_message_that_an_object_died_on_is_not_handled(sandbox):
    melee.send(Ride.get("r").poison, request_id="1")
    assert sandbox.check(app)["suspended"] == NONE | {"checked": 1}


@pytest.mark.parametrize("missing", ["remind", "dock", "docked", "fetch", "fetched", "gave_up", "poison"])
def test_whatever_stored_work_names_must_still_be_there(sandbox, missing):
    Ride.get("idle").put(1)
    Ride.get("r").plan()
    melee.send(Ride.get("r").poison, request_id="1")
    report = sandbox.check(version(without=missing)[0])
    assert report["active"] == NONE | {"checked": 1}
    assert failures(report["suspended"]) == [("Ride", "r", "Activation")]
    assert missing in report["suspended"]["failed"][0]["cause"]


def test_a_timer_whose_method_is_gone_is_found_and_after_a_deploy_fails_until_it_is_back(sandbox):
    Ride.get("r").arm()
    assert sandbox.check(app)["active"] == NONE | {"checked": 1}
    without = version(without="_expire")[0]
    report = sandbox.check(without)["active"]
    assert failures(report) == [("Ride", "r", "Activation")] and "_expire" in report["failed"][0]["cause"]

    sandbox.restart(without)
    assert "_expire" in sandbox.operator.fire("Ride", "r", "trial")["cause"]
    assert sandbox.operator.objects()[0]["status"] == "failing"
    sandbox.restart(app)
    assert [(firing.key, firing.error) for firing in sandbox.settle()] == [("trial", None)]


def test_a_migration_that_one_objects_rows_violate_fails_on_load_and_is_applied_to_none(sandbox, project):
    project.write("db/objects/ride/001_stops.sql", "CREATE TABLE stops (place);")
    sandbox.restart(version(project.root)[0])
    for id in ("once", "Twice/over", "Twice/over"):
        Ride.get(id).stop_at("park")
    project.write("db/objects/ride/002_unique.sql", "CREATE UNIQUE INDEX one_each ON stops (place);")

    report = sandbox.check(version(project.root)[0])["active"]
    assert (report["checked"], failures(report)) == (2, [("Ride", "Twice/over", "Load")])
    assert "002_unique.sql" in report["failed"][0]["cause"]
    Ride.get("once").stop_at("park")


def test_on_load_sees_all_that_a_migration_has_written_though_it_is_more_than_sqlite_caches(sandbox, project):
    project.write("db/objects/ride/001_stops.sql", "CREATE TABLE stops (place);")
    sandbox.restart(version(project.root)[0])
    Ride.get("a").stop_at("park")
    numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 5000)"
    project.write("db/objects/ride/002_fill.sql", f"{numbers} INSERT INTO stops SELECT zeroblob(1000) FROM n;")
    counts = []

    def on_load(self):
        counts.extend(self.storage.first("SELECT count(place) AS n FROM stops")["n"] for _ in range(2))

    report = sandbox.check(version(project.root, on_load=on_load)[0])["active"]
    assert (failures(report), counts) == ([], [5001, 5001])


@pytest.mark.parametrize("folder, name", [("db/objects/ride", "Ride"), ("db/migrations", "app.db")])
@pytest.mark.parametrize(
    "changes, words",
    [
        ({"002_merged.sql": "DELETE FROM stops;"}, "002_merged.sql"),
        ({"003_tags.sql": "CREATE TABLE tags (y);"}, "changed"),
        ({"003_tags.sql": None}, "-- melee: retired"),
        ({"001_stops.sql": None, "003_tags.sql": None}, "-- melee: retired"),
        ({"004_unique.sql": "CREATE UNIQUE INDEX one_each ON stops (place);"}, "UNIQUE"),
        ({"004_clear.sql": "DELETE FROM stops;"}, None),
        ({"003_tags.sql": "-- melee: retired"}, None),
    ],
    ids=["below", "changed", "gone", "all gone", "failing", "sound", "retired"],
)
def test_migrations_are_tried_against_those_applied_and_nothing_changes(sandbox, project, folder, name, changes, words):
    def stops():
        return len(app.db.query("SELECT * FROM stops")) if name == "app.db" else Ride.get("r").stops()

    project.write(f"{folder}/001_stops.sql", "CREATE TABLE stops (place); INSERT INTO stops VALUES (1);")
    project.write(f"{folder}/003_tags.sql", "CREATE TABLE tags (x);")
    sandbox.restart(version(project.root)[0])
    app.db.run("INSERT INTO stops VALUES (1)") if name == "app.db" else Ride.get("r").stop_at(1)
    for file, sql in changes.items():
        project.write(f"{folder}/{file}", sql) if sql else (project.root / folder / file).unlink()

    report = sandbox.check(version(project.root)[0])["active"]
    assert [(each["class"], words in each["cause"]) for each in report["failed"]] == [(name, True)] * bool(words)
    assert report["failing"] == bool(words)
    sandbox.crash()
    assert stops() == 2


def test_a_file_that_cannot_be_read_fails_on_load_and_the_rest_are_checked(sandbox):
    for id in "ab":
        Ride.get(id).put(1)
    sandbox.unload()
    (sandbox.data / "objects/Ride/a.sqlite").write_bytes(b"not a database" * 100)
    report = sandbox.check(app)["active"]
    assert (report["checked"], failures(report)) == (2, [("Ride", "a", "Load")])


def test_what_on_load_does_to_other_objects_and_app_db_happens_only_to_copies(sandbox):
    def meddle(self):
        assert (Bike.get("b").dock(), Bike.get("new").dock()) == (2, 1)
        app.db.run("INSERT INTO loads VALUES (1)")

    app.db.run("CREATE TABLE loads (n)")
    Ride.get("r").put(1)
    Bike.get("b").dock()
    assert sandbox.check(version(on_load=meddle)[0], Ride)["active"] == NONE | {"checked": 1}
    assert [path.stem for path in sandbox.data.glob("objects/Bike/*.sqlite")] == ["b"]
    assert (Bike.get("b").dock(), app.db.query("SELECT * FROM loads")) == (2, [])


APP = """
    import time, melee

    app = melee.App()

    class Ride(melee.Durable):
        def on_load(self):
            pass  # on_load

        def add(self):
            return self.storage.put("n", self.storage.get("n", 0) + 1)

    @app.get("/:id")
    def add(request):
        return {"n": Ride.get(request.params["id"]).add()}
"""


def test_the_command_tries_the_code_on_disk_while_the_old_code_serves(project):
    project.write("app.py", APP)
    assert project.json("check") == {"active": NONE, "suspended": NONE}
    assert not project.data.exists()

    server = project.start("serve")
    for id in "aabc":
        server.get(f"/{id}")
    project.write("app.py", APP.replace("pass  # on_load", "assert self.storage.get('n') == 1, 'too many'"))
    done = project.melee("check")
    assert done.returncode == 1
    for part in ("active: 3 checked, 1 failing", "Ride/a, on Activation", "too many"):
        assert part in done.stdout
    assert server.get("/a").json() == {"n": 3}

    project.write("app.py", APP.replace("pass  # on_load", "time.sleep(0.15)"))
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb"):
        done = project.melee("check", preexec_fn=lambda: os.dup2(theirs, 2))
        assert done.returncode == 0
        assert b"% done" in terminal.read(1000)


def test_the_command_fails_on_a_migration_that_app_db_would_refuse(project):
    project.write("app.py", APP)
    project.write("db/migrations/003_stops.sql", "CREATE TABLE stops (place);")
    App(classes=[], root=project.root).open().close()
    project.write("db/migrations/002_merged.sql", "CREATE TABLE merged (x);")
    done = project.melee("check")
    assert (done.returncode, done.stderr) == (1, "")
    assert "app.db" in done.stdout and "db/migrations/002_merged.sql" in done.stdout
    assert "None" not in done.stdout
