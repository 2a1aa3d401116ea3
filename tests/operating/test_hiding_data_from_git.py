"""git never stages the token, the secret or the data, whatever the data folder held when melee first came to it."""

import shutil

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="there is no git on PATH")

APP = """
import melee

app = melee.App()

class Counter(melee.Durable):
    def add(self):
        app.db.run("CREATE TABLE rows (n)")

app.post("/login")(lambda request: request.session.update(user="ann"))
"""


def staged_after_serving(project, data):
    project.write("app.py", APP)
    project.env = {name: value for name, value in project.env.items() if not name.startswith("GIT_")}
    project.env |= {"MELEE_DATA": data, "PYTHONDONTWRITEBYTECODE": "1"}
    project.data = project.root / data
    project.run("git", "init").check_returncode()
    server = project.start("serve")
    assert server.post("/login").status == 204
    assert project.ask(server, "call", cls="Counter", id="a", method="add").status == 200
    assert project.ask(server, "backup").status == 200
    server.kill()
    return set(project.run("git", "ls-files", "--others", "--exclude-standard").stdout.split())


@pytest.mark.parametrize("name", [".gitkeep", ".DS_Store", "README", "lost+found/.keep"])
def test_a_folder_that_already_held_something_is_ignored(project, name):
    project.write(f"data/{name}", "")
    assert staged_after_serving(project, "data") - {f"data/{name}", "data/.gitignore"} == {"app.py"}


def test_data_that_is_kept_among_the_code_is_ignored_and_the_code_is_not(project):
    assert staged_after_serving(project, ".") - {".gitignore"} == {"app.py"}


def test_the_rules_that_the_folder_already_had_are_kept(project):
    rules = project.write("data/.gitignore", "*.log\n")
    staged = staged_after_serving(project, "data")
    assert rules.read_text().startswith("*.log\n")
    assert not staged & {"data/token", "data/secret"}
