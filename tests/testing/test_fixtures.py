"""The pytest fixtures `sandbox`, `melee_app` and `melee_seed`, in a user's own project."""

import os
import re
import shutil
import sys

import pytest
from form import FORM, HOME
from support import REPO

pytestmark = pytest.mark.slow

APP = """
    import melee

    app = melee.App()

    class Counter(melee.Durable):
        def add(self):
            self.timer(after=1)
            return self.storage.put("n", self.storage.get("n", 0) + 1)

    @app.get("/")
    def which(request):
        return "app.py"
"""

OWN_APP = """
    import melee, pytest

    @pytest.fixture
    def melee_app():
        app = melee.App(classes=[])
        app.get("/")(lambda request: "{name}")
        return app
"""

EXPECTS = """
    def test_which_app(sandbox):
        assert sandbox.client.get("/").text == "{name}"
"""


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """A folder that holds melee with no app.py beside it, as site-packages does."""
    folder = tmp_path_factory.mktemp("site")
    if FORM == "package":
        shutil.copytree(HOME / "melee", folder / "melee")
    else:
        shutil.copy(REPO / "melee.py", folder)
    return folder


@pytest.fixture(params=["entry point", "pytest_plugins", "both"])
def run_pytest(request, project, alone):
    """Runs pytest in the project, with melee installed, or copied and named in conftest.py, or both."""
    site, options = project.root / ".site", ["-W", "error", "-p", "no:cacheprovider"]
    project.env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": f"{alone}{os.pathsep}{site}"}
    if request.param != "pytest_plugins":
        project.write(".site/melee_objects-0.dist-info/METADATA", "Name: melee-objects\nVersion: 0\n")
        project.write(".site/melee_objects-0.dist-info/entry_points.txt", "[pytest11]\nmelee = melee\n")
        options += ["-p", "melee"]

    def run(*args, **popen):
        if request.param != "entry point":
            with open(project.root / "conftest.py", "a") as conftest:
                conftest.write('\npytest_plugins = ["melee"]\n')
        # -P keeps the working folder off the path, as the pytest command does.
        done = project.run(sys.executable, "-P", "-m", "pytest", "-q", *options, *args, **popen)
        return done.stdout + done.stderr

    return run


@pytest.mark.parametrize("run_pytest", ["entry point", "pytest_plugins"], indirect=True)
def test_the_sandbox_runs_app_py_unless_a_folder_or_module_has_its_own_app(project, run_pytest):
    project.write("app.py", APP)
    project.write("lib/extra.py", "import melee\nclass Extra(melee.Durable):\n    def ping(self): return 1\n")
    project.write("tests/test_a.py", EXPECTS.format(name="app.py"))
    project.write("tests/test_b.py", (OWN_APP + EXPECTS).format(name="a module's"))
    project.write("tests/folder/conftest.py", OWN_APP.format(name="a folder's"))
    project.write("tests/folder/test_c.py", EXPECTS.format(name="a folder's"))
    project.write(
        "tests/test_d.py",
        """
        import app, pytest
        from lib.extra import Extra

        @pytest.mark.parametrize("again", [1, 2])
        def test_nothing_carries_over(sandbox, melee_app, again):
            assert melee_app is app.app
            assert sandbox.advance(5) == []
            assert app.Counter.get("c").add() == Extra.get("e").ping() == 1
        """,
    )
    output = run_pytest()
    assert "5 passed" in output, output
    assert not project.data.exists()


def test_the_top_conftests_own_app_wins(project, run_pytest):
    project.write("app.py", APP)
    project.write("conftest.py", OWN_APP.format(name="the conftest's"))
    project.write("tests/test_a.py", EXPECTS.format(name="the conftest's"))
    output = run_pytest()
    assert "1 passed" in output, output


@pytest.mark.parametrize("run_pytest", ["entry point"], indirect=True)
def test_the_app_can_be_imported_when_pytest_runs_in_the_tests_folder(project, run_pytest):
    project.write("app.py", APP)
    project.write("tests/test_a.py", "    import app\n" + EXPECTS.format(name="app.py"))
    output = run_pytest(cwd=project.root / "tests")
    assert "1 passed" in output, output


@pytest.mark.parametrize("run_pytest", ["entry point"], indirect=True)
@pytest.mark.parametrize(("folder", "args"), [("inner", []), (".", ["inner/tests/test_a.py::test_which_app"])])
def test_an_app_inside_another_apps_project_is_the_one_that_its_tests_import(project, run_pytest, folder, args):
    project.write("pyproject.toml", "[tool.pytest.ini_options]\n")
    project.write("app.py", APP)
    project.write("inner/app.py", APP.replace("app.py", "inner").replace("Counter", "Inner"))
    project.write("inner/tests/test_a.py", "    from app import Inner\n" + EXPECTS.format(name="inner"))
    output = run_pytest(*args, cwd=project.root / folder)
    assert "1 passed" in output, output


@pytest.mark.parametrize("run_pytest", ["entry point"], indirect=True)
def test_with_no_app_only_the_tests_that_ask_for_one_fail_and_are_told_what_to_do(project, run_pytest):
    project.write("test_a.py", "def test_plain(): pass\ndef test_boxed(sandbox): pass\n")
    output = run_pytest()
    assert "1 passed, 1 error" in output, output
    assert "Define a `melee_app` fixture" in output


@pytest.mark.parametrize("run_pytest", ["pytest_plugins"], indirect=True)
def test_with_a_copied_file_a_failing_step_shows_the_users_code_and_none_of_melees(project, run_pytest):
    shutil.copy(REPO / "melee.py", project.root)
    del project.env["PYTHONPATH"]
    project.write("app.py", APP.replace("def add", "def on_timer(self):\n            1 / 0\n\n        def add"))
    project.write("tests/test_a.py", "import app\ndef test_it(sandbox): app.Counter.get('c').add(); sandbox.advance(1)")
    output = run_pytest("--show-capture=no")
    assert "1 failed" in output and "1 / 0" in output and "app.py:7: ZeroDivisionError" in output, output
    assert "melee.py" not in output


@pytest.mark.parametrize("run_pytest", ["entry point"], indirect=True)
def test_installed_a_failing_step_shows_the_users_code_and_none_of_melees(project, run_pytest, alone):
    project.write("app.py", APP.replace("def add", "def on_timer(self):\n            1 / 0\n\n        def add"))
    project.write("tests/test_a.py", "import app\ndef test_it(sandbox): app.Counter.get('c').add(); sandbox.advance(1)")
    output = run_pytest("--show-capture=no")
    assert "1 failed" in output and "1 / 0" in output and "app.py:7: ZeroDivisionError" in output, output
    assert f"{alone.name}/melee" not in output


SEEDED = """
    import app, pytest

    def test_plain():
        print("<plain>")

    def test_boxed(sandbox, melee_seed):
        assert sandbox.seed == melee_seed
        print(f"<boxed {melee_seed}>")

    def test_own_sandbox(melee_seed):
        with app.app.sandbox(seed=melee_seed) as box:
            print(f"<own {box.seed}>")
"""


@pytest.mark.parametrize(
    ("run_pytest", "options", "seeds"),
    [
        ("entry point", [], [None]),
        ("entry point", ["--melee-seeds", "3"], [1, 2, 3]),
        ("both", ["--melee-seeds", "3", "--melee-seed", "0"], [0]),
    ],
    indirect=["run_pytest"],
)
def test_the_options_run_each_test_that_has_a_sandbox_under_their_seeds(project, run_pytest, options, seeds):
    project.write("app.py", APP)
    project.write("tests/test_a.py", SEEDED)
    output = run_pytest("-s", *options)
    expected = ["plain", *(f"{test} {seed}" for test in ("boxed", "own") for seed in seeds)]
    assert re.findall(r"<(.*?)>", output) == expected, output


@pytest.mark.parametrize("run_pytest", ["pytest_plugins"], indirect=True)
def test_with_a_copied_file_a_failure_shows_its_seed_and_liberties_and_that_seed_repeats_it(project, run_pytest):
    shutil.copy(REPO / "melee.py", project.root)
    del project.env["PYTHONPATH"]
    project.write(
        "app.py",
        APP.replace("def add", "def bump(self): self.n = getattr(self, 'n', 0) + 1; return self.n\n        def add"),
    )
    project.write(
        "tests/test_a.py",
        """
        import app, pytest

        @pytest.fixture
        def counter(sandbox):
            return app.Counter.get("c")

        def test_it(counter):
            assert [counter.bump(), counter.bump()] == [1, 2]
        """,
    )
    output = run_pytest("--melee-seeds", "20", "-x", "tests")
    [(report, seed)] = re.findall(r"(?ms)^E +(Under seed .*? --melee-seed (\d+))$", output)
    assert "at 0 s, the instance of Counter/c was dropped" in report and f"test_it[seed{seed}]" in output
    output = run_pytest("--melee-seed", seed)
    assert report in output and "1 failed in" in output, output


@pytest.mark.parametrize("run_pytest", ["entry point"], indirect=True)
def test_a_test_that_pins_its_seed_keeps_it_while_the_others_run_under_many(project, run_pytest):
    project.write("app.py", APP)
    project.write(
        "tests/test_a.py",
        """
        import pytest

        @pytest.mark.parametrize("melee_seed", [7])
        def test_pinned(sandbox):
            assert sandbox.seed == 7

        def test_other(sandbox):
            pass
        """,
    )
    output = run_pytest("--melee-seeds", "2")
    assert "3 passed" in output, output


def test_melee_itself_does_not_import_pytest(project):
    code = "import sys, melee; melee.App(classes=[]).sandbox(patch_time=False).close(); print('pytest' in sys.modules)"
    assert project.run(sys.executable, "-c", code).stdout == "False\n"
