"""Makes data.tar.xz: the data folder of a real server of version 0.3.0, just as kill -9 left it, logs and all.

Its objects' files are at each stage of a checkpoint: synced, copied and not yet synced, behind, and not yet made.

Run it from the repository's root as
`PYTHONPATH=src:tests:tests/startup python tests/durability/format_2_killed/make.py`, and only
with version 0.3.0, whose files have no read-only mark. A released version's archive is never made again.
"""

import json
import runpy
import shutil
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

from durability.stored_data import pack
from support import Project, stored_values, wait_for

HERE = Path(__file__).resolve().parent
LATER = 20 * 365 * 86_400


def load():
    return runpy.run_path(str(HERE / "app.py"))


def fill(project):
    def call(id, method, *args):
        reply = project.ask(server, "call", cls="Peer", id=id, method=method, args=args)
        assert reply.status == 200, reply.text

    def file_of(id):
        return project.data / f"objects/Peer/{id}.sqlite"

    server = project.start("serve")
    for id in ("synced", "copied", "behind", "destroyed"):
        call(id, "note", "first")
    call("oversized", "waste")
    call("synced", "publish", "before the stop")
    assert server.stop() == 0

    server = project.start("serve")
    assert project.ask(server, "backup", path=str(project.data / "backups/early")).status == 200
    call("copied", "publish", "read")
    call("copied", "note", "second")
    wait_for(lambda: stored_values(file_of("copied")) == {"count": 2})
    wait_for(lambda: project.ask(server, "consumers").json()[0]["unread"] == 0)
    with closing(sqlite3.connect(file_of("behind"))) as reader:
        reader.executescript("BEGIN; SELECT * FROM notes")  # a lock, which keeps the file behind
        call("behind", "note", "second")
        call("behind", "arm", LATER)
        call("behind", "tell", "newcomer", "delayed", LATER)
        call("behind", "publish", "unread")
        call("destroyed", "vanish")
        call("fileless", "note", "first")
        server.kill()
    assert not file_of("fileless").exists(), "a checkpoint came too soon, so run this again"


def main():
    with tempfile.TemporaryDirectory() as root, closing(Project(root)) as project:
        shutil.copytree(HERE, root, dirs_exist_ok=True)
        project.env["PEERS_ARE_DEAF"] = "1"
        fill(project)
        files = {"outside.json": json.dumps({"now": time.time()}).encode()}
        for path in sorted(filter(Path.is_file, project.data.rglob("*"))):
            if path.name not in ("token", "secret"):
                files[f"data/{path.relative_to(project.data)}"] = path.read_bytes()
    pack(HERE, files)


if __name__ == "__main__":
    main()
