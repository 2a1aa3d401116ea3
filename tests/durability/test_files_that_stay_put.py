"""A restore where an open file can be neither deleted nor renamed, and nor can its folder, as on Windows."""

import itertools
import shutil

import pytest
from support import with_prelude

# Wine renames such a folder, so Microsoft's rule is put on this system's calls. The process may also die at one.
RULES = """
    import itertools, os, shutil
    from internals import internals

    HELD = [os.path.abspath(f".melee/{name}") for name in os.environ["HELD"].split()]
    changes = itertools.count(1)

    def ruled(change, refuses):
        def call(*args, **named):
            paths = [f"{os.path.abspath(arg)}/" for arg in args if isinstance(arg, str)]
            if refuses and any(f"{held}/".startswith(path) for held in HELD for path in paths):
                raise PermissionError(13, "The file is being used by another process")
            if any("/objects/" in path for path in paths) and str(next(changes)) == os.environ.get("DIE_AT"):
                os._exit(9)
            return change(*args, **named)

        return call

    internals.system.open_files_stay_put = True
    internals.system.is_held = lambda path: os.path.abspath(path) in HELD
    os.rename, os.unlink = ruled(os.rename, True), ruled(os.unlink, True)
    os.truncate, shutil.copyfile = ruled(os.truncate, False), ruled(shutil.copyfile, False)
"""
APP = """
    import melee

    app = melee.App()

    class Note(melee.Durable):
        text = melee.stored("")

        def write(self, text):
            self.text = text

        def write_all(self, ids, text):
            for id in ids:
                Note.get(id).write(text)

        def read(self):
            return self.text

        def read_all(self):
            return {row.id: Note.get(row.id).read() for row in Note.list() if row.id != self.id}
"""
HELD = "objects/Note/held.sqlite objects/Note/newer.sqlite"
THEN = {"held": "then", "free": "then"}
NOW = {"held": "now", "free": "now", "newer": "now"}


def notes(project, *options):
    assert project.melee("check", *options).returncode == 0
    return project.json("call", "Note", "clerk", "read_all", *options)


def run(project, *command, **environment):
    return project.run(*with_prelude("import rules"), *command, env=project.env | {"HELD": HELD} | environment)


@pytest.fixture(autouse=True)
def data(project):
    project.write("rules.py", RULES)
    project.write("app.py", APP)
    project.json("call", "Note", "clerk", "write_all", '["held", "free"]', '"then"')
    project.json("backup", "then")
    project.json("call", "Note", "clerk", "write_all", '["held", "free", "newer"]', '"now"')


def assert_restored(project):
    assert notes(project) == THEN
    [kept] = (project.data / "backups").iterdir()
    assert notes(project, "--data", str(kept)) == NOW


def test_a_restore_writes_over_open_files_and_keeps_what_they_held(project):
    assert run(project, "restore", "then", "--yes").returncode == 0
    assert_restored(project)
    assert run(project, "call", "Note", "newer", "write", '"anew"').returncode == 0
    assert notes(project) == THEN | {"newer": "anew"}


@pytest.mark.slow
def test_the_next_start_finishes_such_a_restore_wherever_it_was_killed(project):
    shutil.copytree(project.data, project.root / "before")
    for point in itertools.count(1):
        shutil.rmtree(project.data)
        shutil.copytree(project.root / "before", project.data)
        status = run(project, "restore", "then", "--yes", DIE_AT=str(point)).returncode
        assert run(project, "status").returncode == 0
        assert_restored(project)
        if status != 9:
            break
    assert point > 8


def test_a_restore_is_refused_and_changes_nothing_while_the_store_is_open(project):
    refused = run(project, "restore", "then", "--yes", HELD="store.sqlite")
    assert refused.returncode == 1 and "store.sqlite is open in another program" in refused.stderr
    assert notes(project) == NOW
