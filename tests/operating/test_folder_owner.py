"""Whatever root writes in a service's data folder belongs to the folder's owner, so that the service still starts."""

import os
import shutil

import pytest
from support import wait_for

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")

SERVICE = (4321, 8765)
APP = """
import melee

app = melee.App()

class Counter(melee.Durable):
    def add(self):
        app.db.run("INSERT INTO rows VALUES (1)")
        return self.storage.put("n", self.storage.get("n", 0) + 1)

class Other(Counter):
    pass

app.post("/login")(lambda request: request.session.update(user="ann"))
"""


def give_away(folder):
    for path in (folder, *folder.rglob("*")):
        os.chown(path, *SERVICE)


def strangers(folder):
    """The files and folders in it that are not the service's."""
    owners = {path: path.lstat() for path in (folder, *folder.rglob("*"))}
    return [str(path.relative_to(folder)) for path, stat in owners.items() if (stat.st_uid, stat.st_gid) != SERVICE]


@pytest.fixture(scope="module")
def made(module_project):
    module_project.write("app.py", APP)
    module_project.write("db/migrations/001_rows.sql", "CREATE TABLE rows (n);")
    module_project.json("call", "Counter", "a", "add")
    module_project.json("backup", "roots")
    return module_project.root


@pytest.fixture
def data(made, project):
    """The service's folder, beside a backup "roots" that root owns."""
    shutil.copytree(made, project.root, dirs_exist_ok=True)
    give_away(project.data)
    return project.data


@pytest.mark.parametrize(
    "command",
    ["restore roots --yes", "backup", "call Other new add", "reindex --from-files", "reset --yes", "status", "check"],
)
def test_a_command_leaves_nothing_that_is_roots(project, data, command):
    project.melee(*command.split()).check_returncode()
    assert strangers(data) == []


@pytest.mark.parametrize("command", ["restore roots --yes", "call Counter a add", "build"])
def test_a_command_on_the_services_empty_folder_leaves_nothing_that_is_roots(project, data, command):
    shutil.rmtree(data)
    data.mkdir()
    give_away(data)
    project.melee(*command.split()).check_returncode()
    assert strangers(data) == []


def test_a_server_that_root_ran_and_killed_leaves_nothing_that_is_roots(project, data):
    server = project.start("serve")
    assert project.ask(server, "restore", path=str(project.root / "roots")).status == 200
    assert project.ask(server, "call", cls="Other", id="new", method="add").json() == 1
    assert server.post("/login").status == 204
    wait_for(lambda: [path for path in data.glob("objects/Other/new.sqlite") if path.stat().st_size])
    server.kill()
    assert strangers(data) == []


def test_a_backup_that_root_takes_outside_the_folder_changes_no_owner_there(project, data):
    project.melee("backup", "outside/monday").check_returncode()
    assert (strangers(data), project.root.stat().st_uid) == ([], 0)
