"""Makes data.tar.xz: a data folder with a little of everything, as a dead process leaves it.

Run it from the repository's root as `PYTHONPATH=.:tests python tests/durability/format_1/make.py`, and only with a
melee that writes format 1. A released format's archive is never made again.
"""

import json
import logging
import os
from pathlib import Path

from durability.stored_data import pack

import melee

HERE = Path(__file__).resolve().parent
START = 1_800_000_000
IDS = ["Plain", "con", "a b/../ü 🚲", "x" * 1024, ("math", "a/b")]
VALUE = {"text": "é\n🚲", "list": [1, -2.5, 2**63, True, None], "empty": {}}


def load():
    """The namespace of the frozen app. Its file's name is relative, so that stored tracebacks name no machine."""
    namespace = {"__name__": "frozen_app", "__file__": str(HERE / "app.py")}
    exec(compile((HERE / "app.py").read_text(), "format_1/app.py", "exec"), namespace)
    return namespace


def fill(box, Ride, world):
    """Gives what the outside world knows afterwards."""
    get = Ride.get
    for id in IDS:
        get(id).note("odd id")
    get("full").fill(VALUE)
    melee.send(get("replies").note, "kept", request_id="forever", sender="ann", keep=melee.FOREVER)
    melee.send(get("replies").refuse, request_id="refused")
    melee.send(get("destroyed").vanish, "heir", request_id="last")
    get("once").arm(1000, None)
    get("repeating").arm(1, 400)
    get("failing").arm(1, None)
    get("delayed").tell("delayed", "note", ["to self"], 700, "own")
    get("delayed").tell("full", "note", ["from afar"], 800, "other")
    get("unloadable").notes()
    get("paying").end(50)
    box.settle()
    box.client.get("/visit")

    world["broken"] = True
    box.unload()
    melee.send(get("unloadable").notes, request_id="load")
    melee.send(get("inbound").risk, request_id="risk", sender="ann")
    get("internal").tell("internal", "risk", [])
    get("waiting").tell("delivered", "risk", [])
    get("waiting").tell("delivered", "note", ["behind"])
    get("operation").begin("weigh", "bike")
    get("retrying").begin("geocode", "faro")
    get("paying").end(150)
    box.advance(1, raises=False)
    box.restart()

    # From here on nothing is closed or handed over: these steps are in -wal files, ahead of the registry.
    get("unsure").begin("email", "receipt")
    get("paying").end(250)
    get("sending").tell("newcomer", "note", ["hello"])
    get("sending").arm(300, None)
    return {"cookies": box.client.cookies, "idempotency_key": world["keys"][0]}


def main():
    logging.disable()
    frozen = load()
    with frozen["app"].sandbox(START) as box:
        files = {"outside.json": json.dumps(fill(box, frozen["Ride"], frozen["world"])).encode()}
        for path in sorted(box.data.rglob("*")):
            if path.is_file() and path.name != "lock" and not path.name.endswith("-shm"):
                files[f"data/{os.path.relpath(path, box.data)}"] = path.read_bytes()
    pack(HERE, files)


if __name__ == "__main__":
    main()
