"""Makes data.tar.xz: the data of the example as version 0.3 released it, with work of each kind still to do.

Run it at the root of a checkout of that version, as `PYTHONPATH=.:TESTS python TESTS/example/released/make.py`,
where TESTS is this repository's tests folder. A release's archive is never made again.
"""

import json
from pathlib import Path
from unittest import mock

from durability.stored_data import pack

import melee
from app import app
from lib.rental import Ride

START = 1_905_249_600  # 17 May 2030, at noon in UTC


def fill(box):
    """Gives what the browser knows."""
    client = box.client
    display = client.get("/").headers["location"]
    for path in ("/c/melee", "/poll"):
        client.get(path)
    client.post("/c/melee/l/intro/done")
    client.post("/board", data={"text": "An old note"})
    client.post("/poll/vote", data={"choice": "Tabs"})
    for ride, bike in [("ended", "bike-1"), ("riding", "bike-2"), ("stuck", "bike-3")]:
        client.post(f"/rides/{ride}/start", data={"bike": bike, "address": "ann@example.com"})
    box.settle()
    client.post("/rides/ended/end")
    box.settle()
    with mock.patch("lib.rental.MINUTE_CENTS", None):  # a bug, so that the ride keeps its message
        melee.send(Ride.get("stuck").end, request_id="end")
    client.post("/rides/unlocking/start", data={"bike": "bike-4", "address": "ann@example.com"})
    client.post("/chat/name", data={"name": "Ann"})
    client.websocket("/chat/socket").send(json.dumps({"id": "q", "text": "@bot old question"}))
    return {"start": START, "display": display, "cookies": client.cookies}


if __name__ == "__main__":
    box = app.sandbox(START)
    folder = box.data
    files = {"outside.json": json.dumps(fill(box)).encode()}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and not path.name.endswith("-shm") and path.name not in ("lock", "token", "reserve"):
            files[f"data/{path.relative_to(folder)}"] = path.read_bytes()
    pack(Path(__file__).parent, files)
