"""Which changes make stored projections stale, and how they are then rebuilt."""

import importlib
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import wait_for

import melee
from melee import App, Durable

# Each projection carries the number of the deploy that made it, which is no part of the source.
SOURCES = {
    "depot/__init__.py": "",
    "depot/rides.py": """
        import os
        import melee
        import tariffs
        import depot.units.metric
        from depot.labels import Label
        from . import zones
        from .bases import Base

        CURRENCY = "EUR"

        class Ride(Base):
            def start(self):
                return self.storage.put("km", 3)

            @melee.projection(index=("deploy",))
            def view(self):
                from depot.late import TIP

                return {"deploy": int(os.environ["DEPLOY"]), "label": Label().text(), "tip": TIP, "of": f"{self.id!r}"}
    """,
    "depot/bases.py": "import melee\nclass Base(melee.Durable):\n    RATE = 1\n",
    "depot/labels.py": """
        from .deep.words import WORD

        class Label:
            def text(self, missing=object()):
                return WORD + " ride"
    """,
    "depot/deep/__init__.py": "DEPTH = 1\n",
    "depot/deep/words.py": "from ..circle import *\nWORD = 'short'\n",
    "depot/circle.py": "import depot.rides\nROUND = 1\n",
    "depot/units/metric.py": "METRES = 1\n",
    "depot/zones.py": "ZONES = 1\n",
    "depot/late.py": "TIP = 1\n",
    "depot/pages.py": "from depot.rides import Ride\nPAGE = 1\n",
    "tariffs.py": "FARE = 1\n",
}


class Depot:
    """An app's folder, which each deploy imports afresh, as a new process would."""

    def __init__(self, project, monkeypatch):
        self.project, self.monkeypatch, self.deploys = project, monkeypatch, 0
        for name, source in SOURCES.items():
            project.write(name, source)

    def edit(self, name, old, new):
        source = (self.project.root / name).read_text("utf-8")
        assert old in source
        self.project.write(name, source.replace(old, new).encode())

    def forget(self):
        for name in [name for name in sys.modules if name.partition(".")[0] in ("depot", "tariffs")]:
            del sys.modules[name]

    def deploy(self, root=None):
        root = root or self.project.root
        self.forget()
        self.deploys += 1
        self.monkeypatch.setenv("DEPLOY", str(self.deploys))
        self.monkeypatch.syspath_prepend(root)
        self.Ride = importlib.import_module("depot.pages").Ride
        return App(classes=[self.Ride], root=root)

    def rebuilds_after(self, change):
        with self.deploy().sandbox() as box:
            self.Ride.get("r").start()
            change()
            box.restart(self.deploy())
            box.settle()
            return self.Ride.count(where={"deploy": self.deploys}) == 1


@pytest.fixture
def depot(project, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # which would hide an edit made within the second
    depot = Depot(project, monkeypatch)
    yield depot
    depot.forget()


@pytest.mark.parametrize(
    "name, old, new",
    [
        ("depot/rides.py", "EUR", "GBP"),
        ("depot/rides.py", '"km", 3', '"km", 4'),
        ("depot/rides.py", "!r}", "!s}"),
        ("depot/bases.py", "1", "2"),
        ("depot/labels.py", '" ride"', '"  ride"'),
        ("depot/deep/words.py", "short", "long"),
        ("depot/deep/__init__.py", "1", "2"),
        ("depot/circle.py", "1", "2"),
        ("depot/units/metric.py", "1", "2"),
        ("depot/zones.py", "1", "1.0"),
        ("depot/late.py", "1", "2"),
        ("tariffs.py", "1", "True"),
    ],
    ids=[
        "a constant",
        "another method",
        "an f-string",
        "a base class",
        "a helper class",
        "an import of an import",
        "a package on the way",
        "a star import in a circle",
        "a dotted import",
        "from . import",
        "an import in a function",
        "a module beside the app",
    ],
)
def test_a_change_to_the_classs_module_or_one_that_it_imports_rebuilds(depot, name, old, new):
    assert depot.rebuilds_after(lambda: depot.edit(name, old, new))


@pytest.mark.parametrize(
    "name, old, new",
    [
        ("depot/rides.py", "EUR", "EUR"),
        ("depot/rides.py", "class Ride(Base):", "# A ride.\n\n\nclass Ride(Base):  # of a bike"),
        ("depot/rides.py", '("km", 3)', "(\n            'km',\n            3,\n        )"),
        ("depot/rides.py", 'f"{self.id!r}"', "f'{ self.id!r}'"),
        ("depot/rides.py", "\n", "\r\n"),
        ("depot/labels.py", "    ", "\t"),
        ("depot/late.py", "TIP", "\ufeffTIP"),
        ("depot/pages.py", "1", "2"),
    ],
    ids=["nothing", "comments", "layout", "f-string", "line ends", "tabs", "byte order mark", "an importer of it"],
)
def test_comments_layout_and_modules_that_the_class_does_not_import_rebuild_nothing(depot, name, old, new):
    assert not depot.rebuilds_after(lambda: depot.edit(name, old, new))


def test_a_change_to_a_name_taken_from_the_classs_own_package_rebuilds(depot):
    depot.project.write("depot/__init__.py", "VAT = 1\n")
    depot.project.write("depot/rides.py", SOURCES["depot/rides.py"].replace("import zones", "import VAT"))
    depot.edit("depot/rides.py", "import depot.units.metric", "")
    depot.edit("depot/rides.py", "from depot.", "from .")
    depot.edit("depot/circle.py", "import depot.rides", "")
    assert depot.rebuilds_after(lambda: depot.edit("depot/__init__.py", "1", "2"))


def test_a_change_of_indentation_that_changes_the_meaning_rebuilds(depot):
    depot.project.write("tariffs.py", "FARE = 1\nif not FARE:\n    FARE = 2\n    FARE = 3\n")
    assert depot.rebuilds_after(lambda: depot.edit("tariffs.py", "    FARE = 3", "FARE = 3"))


def test_an_app_that_is_deployed_to_another_folder_rebuilds_nothing(depot, tmp_path_factory):
    with depot.deploy().sandbox() as box:
        depot.Ride.get("r").start()
        box.restart(depot.deploy(shutil.copytree(depot.project.root, tmp_path_factory.mktemp("next") / "release")))
        assert depot.Ride.count(where={"deploy": 1}) == 1


def test_the_projections_in_a_backup_from_before_a_change_are_rebuilt_when_it_is_restored(depot):
    with depot.deploy().sandbox() as box:
        depot.Ride.get("r").start()
        backup = box.operator.backup()["path"]
        depot.edit("depot/late.py", "1", "2")
        box.restart(depot.deploy())
        box.settle()
        box.operator.restore(backup)
        assert [row.projection["tip"] for row in depot.Ride.list()] == [2]


def test_an_import_that_never_runs_may_name_a_module_that_is_missing_or_broken(depot):
    depot.project.write("depot/broken.py", "def (")
    unused = "def unused():\n    import absent, depot.broken\n    from .... import far\nFARE"
    assert depot.rebuilds_after(lambda: depot.edit("tariffs.py", "FARE", unused))


@pytest.mark.parametrize("arguments", ["", "version=1, "])
def test_a_new_migration_rebuilds(depot, arguments):
    depot.edit("depot/rides.py", "projection(", f"projection({arguments}")
    assert depot.rebuilds_after(lambda: depot.project.write("db/objects/ride/001.sql", "CREATE TABLE stops (place);"))


@pytest.mark.parametrize("version", ["0", "1", "'a'"])
def test_a_version_takes_the_place_of_the_source(depot, version):
    depot.edit("depot/rides.py", "projection(", f"projection(version={version}, ")
    assert not depot.rebuilds_after(lambda: depot.edit("depot/rides.py", "EUR", "GBP"))
    assert not depot.rebuilds_after(lambda: depot.edit("depot/late.py", "1", "2"))
    assert depot.rebuilds_after(lambda: depot.edit("depot/rides.py", f"version={version}", "version=2"))


def test_a_field_that_is_newly_indexed_under_the_same_version_can_be_asked_for(depot):
    depot.edit("depot/rides.py", "projection(", "projection(version=1, ")
    with depot.deploy().sandbox() as box:
        depot.Ride.get("r").start()
        depot.edit("depot/rides.py", '("deploy",)', '("deploy", "tip")')
        box.restart(depot.deploy())
        assert depot.Ride.count(where={"tip": 1}) == 1


def test_on_load_runs_before_a_projection_is_rebuilt():
    def version(number):
        class Ride(Durable):
            def on_load(self):
                vars(self).update(rate=number)

            def start(self): ...

            @melee.projection(version=number)
            def view(self):
                return {"rate": vars(self).get("rate")}

        return App(classes=[Ride]), Ride.get("r")

    app, ride = version(1)
    with app.sandbox() as box:
        ride.start()
        box.restart(version(2)[0])
        assert melee.read(ride) == {"rate": 2}


SERVED = {
    "app.py": """
        import melee
        from lib.rides import Ride

        app = melee.App()
        app.post("/:id")(lambda request: Ride.get(request.params["id"]).start())
        app.get("/")(lambda request: [row.projection["label"] for row in Ride.list(order_by="label")])
    """,
    "lib/rides.py": """
        import os, time
        import melee
        from lib.labels import Label

        class Ride(melee.Durable):
            def start(self): ...

            @melee.projection(index=("label",))
            def view(self):
                open(f"{Label().text()}.{self.id}", "w").close()
                while os.path.exists("hold"):
                    time.sleep(0.005)
                return {"label": Label().text()}
    """,
    "lib/labels.py": "class Label:\n    def text(self):\n        return 'old'\n",
}


@pytest.fixture
def served(project):
    """Starts a command on an app, and gives it three objects."""
    for name, source in SERVED.items():
        project.write(name, source)

    def start(command):
        server = project.start(command)
        for id in "abc":
            server.post(f"/{id}")
        assert server.get("/").json() == ["old"] * 3
        return server

    return start


def relabel(project):
    project.write("lib/labels.py", SERVED["lib/labels.py"].replace("old", "newer"))


def rebuilt(project):
    return len(list(project.root.glob("newer.*")))


def test_a_start_rebuilds_in_the_background_and_a_question_waits_for_it(project, served):
    served("serve").stop()
    relabel(project)
    hold = project.write("hold", "")
    server = project.start("serve")
    wait_for(lambda: rebuilt(project))
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(server.get, "/")
        assert server.get("/no/such/page").status == 404
        assert not answer.done()
        hold.unlink()
        assert answer.result().json() == ["newer"] * 3


def test_a_saved_helper_rebuilds_every_projection_with_no_question_asked(project, served):
    server = served("dev")
    relabel(project)
    wait_for(lambda: rebuilt(project) == 3)
    assert server.get("/").json() == ["newer"] * 3


def test_a_server_answers_for_the_code_that_it_runs_and_not_the_code_on_disk(project, served):
    server = served("serve")
    relabel(project)
    server.post("/d")
    assert server.get("/").json() == ["old"] * 4
    server.stop()
    assert project.start("serve").get("/").json() == ["newer"] * 4
