"""A folder that holds no data is not healthy: it is most likely a mistake in the path."""

import pytest


@pytest.mark.parametrize("command", ["status", "check", "status --json"])
@pytest.mark.parametrize("exists", [False, True], ids=["no folder", "an empty folder"])
def test_status_and_check_exit_1_name_the_folder_and_make_nothing(project, command, exists):
    project.write("app.py", "import melee\napp = melee.App()")
    folder = project.root / "tpyo"
    if exists:
        folder.mkdir()
    done = project.melee(*command.split(), "--data", "tpyo")
    assert done.returncode == 1 and "tpyo" in done.stdout + done.stderr
    assert "All is well" not in done.stdout and "Traceback" not in done.stderr
    assert (folder.exists(), list(folder.glob("*"))) == (exists, [])


@pytest.mark.parametrize("command", ["status", "check"])
def test_the_same_holds_for_a_folder_that_the_environment_names(project, command):
    project.write("app.py", "import melee\napp = melee.App()")
    project.env["MELEE_DATA"] = "tpyo"
    assert project.melee(command).returncode == 1
