"""`melee new DIR`."""

import shutil
import sys

import pytest
from support import REPO, Project, Server


def files(root):
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def assert_its_tests_pass(app):
    done = app.run(sys.executable, "-m", "pytest", "-q", env=app.env | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr


def test_a_new_app_serves_a_page_keeps_a_note_has_a_timer_and_passes_its_tests(project):
    done = project.melee("new", "my shop")
    assert done.returncode == 0 and "cd 'my shop'\n  melee dev" in done.stdout
    app = Project(project.root / "my shop")
    assert {name.rpartition(".")[2] for name in files(app.root)} >= {"py", "sql", "html"}
    assert not (app.root / "melee.py").exists()
    assert_its_tests_pass(app)
    assert not app.data.exists()

    server = project.start("dev", cwd=app.root)
    assert server.post("/sign", data={"text": "<Hello>"}).status == 303
    assert "&lt;Hello&gt;" in server.get("/").text
    [row] = app.json("objects")
    assert row["timer_at"] > row["created_at"]


@pytest.mark.slow
def test_a_copied_melee_py_comes_along_and_is_all_that_the_app_needs(project):
    shutil.copy(REPO / "melee.py", project.root)
    app = Project(project.root / "shop")
    del project.env["PYTHONPATH"], app.env["PYTHONPATH"]
    done = project.run(sys.executable, "melee.py", "new", "shop")
    assert "cd shop\n  python melee.py" in done.stdout
    assert (app.root / "melee.py").read_bytes() == (project.root / "melee.py").read_bytes()
    assert_its_tests_pass(app)

    server = Server([sys.executable, "melee.py", "--port", "0"], cwd=app.root, env=app.env)
    project.servers.append(server)
    server.wait_until_listening()
    assert server.get("/").status == 200


def test_an_app_can_be_made_around_the_copied_file(project):
    shutil.copy(REPO / "melee.py", project.root)
    project.write("notes.txt", "mine")
    before = files(project.root)
    assert project.run(sys.executable, "melee.py", "new", ".").returncode == 0
    after = files(project.root)
    assert "app.py" in after and before.items() <= after.items()


@pytest.mark.parametrize("taken", ["shop/app.py", "shop/views/guestbook.html", "shop/tests", "shop"])
def test_nothing_is_overwritten_and_nothing_half_written(project, taken):
    project.write(taken, "mine")
    done = project.melee("new", "shop")
    assert done.returncode == 1 and taken in done.stderr and "Traceback" not in done.stderr
    assert files(project.root) == {taken: b"mine"}
