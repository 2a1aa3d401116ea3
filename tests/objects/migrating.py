"""Builds an app from a few migrations, for the tests of what is wrong with them."""

import pytest
from contract_app import Probe, inside

from melee import App, BuildError

FOLDERS = ["db/migrations", "db/objects/probe"]


def build(project, files, folder):
    for name, sql in files.items():
        project.write(f"{folder}/{name}", sql.encode())
    return App(classes=[Probe], root=project.root)


def rows(project, files, query, folder="db/migrations"):
    """What a query gives after these migrations."""
    app = build(project, files, folder)
    with app.sandbox():
        return app.db.query(query) if folder == "db/migrations" else inside(lambda self: self.storage.query(query))


def fault(project, files, folder="db/migrations"):
    """The text of the build's error, without the project's path, which has the test's name in it."""
    with pytest.raises(BuildError) as caught:
        build(project, files, folder).sandbox().close()
    return str(caught.value).replace(project.root.as_posix(), "")
