"""Makes data.tar.xz, which has three data folders:

    data    format 1's scenario, as a dead process leaves it
    plans   keyed timers, a huge step that no file has yet, and a backup
    ahead   what a killed `melee dev` leaves after `melee advance`

Run it from the repository's root as
`PYTHONPATH=src:tests:tests/startup:tests/durability python tests/durability/format_2/make.py`,
and only with a melee that writes format 2. A released format's archive is never made again.
"""

import json
import logging
import runpy
import shutil
import tempfile
from pathlib import Path

from durability.stored_data import pack
from format_1 import make as format_1
from support import Project

HERE = Path(__file__).resolve().parent
START = format_1.START


def load():
    return runpy.run_path(str(HERE / "app.py"))


def files_of(folder, name):
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file() and not path.name.endswith("-shm")]
    kept = [path for path in paths if path.name not in ("lock", "token", "reserve")]
    return {f"{name}/{path.relative_to(folder)}": path.read_bytes() for path in kept}


def rides():
    frozen = format_1.load()
    with frozen["app"].sandbox(START) as box:
        folder = box.data  # asked for now, since that brings the files up to date
        outside = format_1.fill(box, frozen["Ride"], frozen["world"])
        box.crash()  # which counts the operation that is at most once as begun
        return {"outside.json": json.dumps(outside).encode()} | files_of(folder, "data")


def plans():
    frozen = load()
    with frozen["app"].sandbox(START) as box:
        plan, folder = frozen["Plan"].get("a"), box.data
        plan.note("backed up")
        box.operator.backup(folder / "backups/early")
        box.unload()
        plan.arrange()
        plan.grow()
        return files_of(folder, "plans")


def ahead():
    with tempfile.TemporaryDirectory() as root:
        project = Project(root)
        shutil.copy(HERE / "app.py", root)
        project.start("dev")
        try:
            project.json("call", "Plan", "a", "note", '"at the real time"')
            project.json("advance", "3d")
            project.json("call", "Plan", "a", "note", '"ahead"')
        finally:
            project.close()
        return files_of(project.data, "ahead")


def main():
    logging.disable()
    pack(HERE, rides() | plans() | ahead())


if __name__ == "__main__":
    main()
