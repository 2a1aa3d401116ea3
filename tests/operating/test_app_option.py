"""`--app` and MELEE_APP: commands for an app that is not in app.py."""

import sys

import pytest
from support import wait_for

OBJECTS = """
    import melee
    from .words import WORD

    class Note(melee.Durable):
        def add(self):
            self.storage.run("INSERT INTO notes VALUES (?)", WORD)
            return [row["text"] for row in self.storage.query("SELECT text FROM notes")]

    durable = melee.App()
    durable.get("/")(lambda request: WORD)
    durable.open()
"""


@pytest.fixture
def package(project):
    """The usual layout of a FastAPI project, with the objects in its package app/."""
    project.write("app/__init__.py", "")
    project.write("app/words.py", "WORD = 'old'")
    project.write("app/objects.py", OBJECTS)
    project.write("app/db/objects/note/001_notes.sql", "CREATE TABLE notes (text);")
    return project


def test_the_option_and_the_variable_name_the_app_and_the_option_wins(package):
    package.env["MELEE_APP"] = "app.objects"
    assert package.json("call", "Note", "n", "add") == ["old"]
    package.env["MELEE_APP"] = "elsewhere"
    assert package.json("call", "Note", "n", "add", "--app", "app/objects.py:durable") == ["old", "old"]
    assert (package.root / "app/.melee").is_dir() and not package.data.exists()


COMMANDS = [
    *("call Note n add", "build", "objects", "status", "suspended", "inspect Note n", "sql Note n VALUES(1)"),
    *("check", "reindex", "expire", "prune", "consumers", "backup saved", "restore saved --yes", "reset Note --yes"),
]


@pytest.mark.slow
@pytest.mark.parametrize("by", ["the option", "the variable"])
def test_every_command_finds_the_app_and_its_data(package, by):
    option = ["--app", "app.objects:durable"] if by == "the option" else []
    package.env["MELEE_APP"] = "elsewhere" if option else "app.objects:durable"
    for command in COMMANDS:
        done = package.melee(*command.split(), *option)
        assert (done.returncode, done.stderr) == (0, ""), command
    assert package.json("call", "Note", "n", "add", *option) == ["old"]
    for command in ("resume", "discard"):
        assert package.json(command, "Note", "n", *option)["answer"] == "NotSuspended"
    assert not package.data.exists()


def test_dev_serves_it_and_reloads_its_package_and_commands_reach_that(package):
    server = package.start("dev", "--app", "app.objects:durable")
    assert server.get("/").text == "old"
    package.write("app/words.py", "WORD = 'newer'")
    wait_for(lambda: server.get("/").text == "newer")
    assert package.json("call", "Note", "n", "add", "--app=app.objects:durable") == ["newer"]


@pytest.mark.slow
def test_a_module_on_pythons_path_is_found_from_another_folder(package):
    (elsewhere := package.root / "elsewhere").mkdir()
    package.env["PYTHONPATH"] = f"{package.root}:{package.env['PYTHONPATH']}"
    done = package.melee("--app", "app.objects", "call", "Note", "n", "add", cwd=elsewhere)
    assert (done.returncode, done.stderr) == (0, "")
    assert (package.root / "app/.melee").is_dir() and not list(elsewhere.iterdir())


@pytest.mark.slow
def test_the_pytest_fixtures_follow_the_variable(package):
    package.write("app/objects.py", OBJECTS.replace("durable.open()", ""))
    package.write("tests/test_it.py", "from app.objects import Note\ndef test_it(sandbox): assert Note.get('n').add()")
    env = package.env | {"MELEE_APP": "app.objects:durable", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert "1 passed" in package.run(sys.executable, "-m", "pytest", "-p", "melee", env=env).stdout


def test_app_py_beside_a_package_of_that_name_names_the_clash_and_the_way_out(package):
    package.write("app.py", "import melee\napp = melee.App()")
    done = package.melee("build")
    assert done.returncode == 1
    assert "package app/" in done.stderr and "--app" in done.stderr


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("app.objects:missing", "has no App named missing. It has: durable."),
        ("app.absent:app", "there is no module app.absent"),
        pytest.param("app.words", "this file makes no app", marks=pytest.mark.slow),
        pytest.param("app:objects:durable", "take a module and a name", marks=pytest.mark.slow),
    ],
)
def test_a_wrong_name_is_explained(package, given, words):
    done = package.melee("build", "--app", given)
    assert done.returncode == 1
    assert words in done.stderr and "Traceback" not in done.stderr
