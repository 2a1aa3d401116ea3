"""A file that is named as a way down, with no migration of its number, may be a migration that would be skipped."""

import pytest
from contract_app import assert_refused

from objects.migrating import FOLDERS, fault, rows

CREATE, DROP = "CREATE TABLE notes (text);", "DROP TABLE notes;"
WAYS_DOWN = [
    *("003_shut.down.x.sql", "003_add.undo.sql", "003_add.down.sql", "003_add.rollback.sql", "003_ADD.DOWN.SQL"),
    *("3.down.sql", "U3__add.sql", "down/003_add.sql", "003_add/down.sql"),
]


@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.parametrize("name", WAYS_DOWN)
def test_a_way_down_with_no_migration_of_its_number_is_a_fault_that_names_it(project, name, folder):
    assert f"{folder}/{name}" in fault(project, {"001_notes.sql": CREATE, name: DROP}, folder)


@pytest.mark.parametrize("name", ["001_shut.down.x.sql", "20300101120000_add.down.sql", "2030-01-01-120000_a/down.sql"])
def test_it_is_a_fault_when_it_is_the_only_file(project, name):
    assert name in fault(project, {name: CREATE})


def test_a_migration_of_that_number_in_another_folder_does_not_count(project):
    project.write("db/objects/probe/003_add.sql", CREATE)
    assert "db/migrations/003_add.down.sql" in fault(project, {"003_add.down.sql": DROP})


@pytest.mark.parametrize("up", ["003_add.sql", "3_other_words.up.sql", "V3__add.sql", "003_add/up.sql"])
@pytest.mark.parametrize("name", WAYS_DOWN[1:])
def test_beside_a_migration_of_its_number_it_is_no_fault_and_does_not_run(project, name, up):
    assert rows(project, {up: CREATE, name: DROP}, "SELECT * FROM notes") == []


def test_the_command_does_not_say_that_there_are_no_faults(project):
    project.write("app.py", "import melee\napp = melee.App()")
    project.write("db/migrations/001_shut.down.x.sql", CREATE)
    assert_refused(project.melee("build"), "001_shut.down.x.sql")
