"""Packages beside app.py under `melee dev`."""

import os

import pytest
from support import wait_for

from development.test_reload import APP, save, version, wait_for_fault

USES_A_PACKAGE = APP.replace("VERSION = 1", "from shop import prices\nVERSION = prices.VERSION")


@pytest.mark.parametrize("kind", ["regular", "namespace"])
def test_a_module_in_a_package_is_reloaded_when_it_alone_is_edited_broken_or_fixed(project, kind):
    project.write("app.py", USES_A_PACKAGE)
    project.write("shop/prices.py", "VERSION = 1")
    if kind == "regular":
        project.write("shop/__init__.py", "")
    server = project.start("dev")
    assert version(server) == 1
    save(project, "shop/prices.py", "VERSION = 2")
    wait_for(lambda: version(server) == 2)
    save(project, "shop/prices.py", "VERSION = (3")
    wait_for_fault(server, "shop/prices.py:1")
    save(project, "shop/prices.py", "VERSION = 3")
    wait_for(lambda: version(server) == 3)


def test_a_package_that_is_made_only_after_its_import_failed_heals_the_app(project):
    project.write("app.py", USES_A_PACKAGE)
    server = project.start("dev")
    wait_for_fault(server, "ModuleNotFoundError")
    (project.root / "shop").mkdir()
    wait_for_fault(server, "cannot import name")
    save(project, "shop/prices.py", "VERSION = 2")
    wait_for(lambda: version(server) == 2)


def test_an_installed_package_wins_over_a_mere_folder_of_its_name(project, tmp_path_factory):
    installed = tmp_path_factory.mktemp("installed")
    project.write(installed / "shop/__init__.py", "print('the installed shop is imported')")
    project.write(installed / "shop/prices.py", "VERSION = 7")
    project.env["PYTHONPATH"] += os.pathsep + str(installed)
    project.write("shop/prices.py", "VERSION = 1")
    project.write("app.py", USES_A_PACKAGE)
    server = project.start("dev")
    assert version(server) == 7
    save(project, "app.py", USES_A_PACKAGE + "VERSION += 1")
    server.wait_for_output("reloaded")
    assert version(server) == 8
    assert server.output.count("the installed shop is imported") == 1


def test_a_package_with_a_compiled_extension_is_imported_once(project):
    project.write("app.py", USES_A_PACKAGE)
    project.write("shop/prices.py", "print('the prices are imported')\nVERSION = 1")
    project.write("shop/_fast.so", b"")
    server = project.start("dev")
    save(project, "app.py", USES_A_PACKAGE + "VERSION += 1")
    wait_for(lambda: version(server) == 2)
    server.wait_for_output("reloaded")
    assert server.output.count("the prices are imported") == 1


def test_a_folder_of_data_can_be_read_as_a_packages_resources(project):
    reading = "import importlib.resources\nVERSION = int((importlib.resources.files('shop') / 'version').read_text())"
    project.write("app.py", APP.replace("VERSION = 1", reading))
    project.write("shop/version", "5")
    assert version(project.start("dev")) == 5
