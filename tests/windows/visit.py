"""One visit to a data folder that travels between systems: `python visit.py FOLDER NUMBER`, counting from 0.

It checks all that the earlier visits stored, and adds to it. It ends as a crash would, so that the folder travels with
some writes in the objects' files, and some in the logs.
"""

import os
import sys
from pathlib import Path

import melee

IDS = [
    "plain",
    "CON",
    "con",
    "nul.txt",
    "a",
    "A",
    "a.",
    "a ",
    "É",
    "é",
    "e\u0301",
    "a:b",
    "a\\b",
    "a/b",
    "..",
    "x" * 200,
]
TEXT = "line\r\nline\n\x1a雪"  # which a file in text mode would change
FAR_OFF = 4_000_000_000


class Place(melee.Durable):
    def note(self, visit):
        self.storage.put("notes", [*self.storage.get("notes", []), [self.id, visit, TEXT]])
        self.timer(at=FAR_OFF + visit, key=str(visit))

    def on_timer(self):
        pass

    def contents(self):
        return [self.storage.get("notes", []), sorted(timer["at"] for timer in self.timers())]


def new_id(visit):
    return f"COM1: made at visit {visit}."


def check(app, visits):
    for id in IDS:
        expected = [[[id, visit, TEXT] for visit in range(visits)], [FAR_OFF + visit for visit in range(visits)]]
        assert Place.get(id).contents() == expected, ascii(id)
    for visit in range(visits):
        assert Place.get(new_id(visit)).contents() == [[[new_id(visit), visit, TEXT]], [FAR_OFF + visit]]
    rows = app.db.query("SELECT visit, text FROM visits ORDER BY visit")
    assert rows == [{"visit": visit, "text": TEXT} for visit in range(visits)]
    report = app.operator.check()["active"]
    assert report["failed"] == []
    assert len(app.operator.objects()) == len(IDS) + visits
    assert app.operator.status()["damage"] == []


def main(root, visit):
    (root / "db/migrations").mkdir(parents=True, exist_ok=True)
    # It gets this system's line endings, as it may from git.
    (root / "db/migrations/001_visits.sql").write_text("CREATE TABLE visits (\n  visit INTEGER, text TEXT\n);\n")
    app = melee.App(classes=[Place], root=root, timeout=300, grace=300)
    with app.open():
        check(app, visit)
        for id in [*IDS[::2], new_id(visit)]:
            Place.get(id).note(visit)
    app.open()
    for id in IDS[1::2]:
        Place.get(id).note(visit)
    app.db.run("INSERT INTO visits VALUES (?, ?)", visit, TEXT)
    print(f"Visit {visit}, on {sys.platform}, found the data whole.", flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
