"""Python's `sqlite3` is a second copy of SQLite, and shares the locks of the process. It costs no answered write."""

import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support import LONG

from melee import App

APP = """
import sqlite3, threading
from contextlib import closing, contextmanager, nullcontext

import melee

app = melee.App()
PATH, OPTIONS = ".melee/app.sqlite", {"isolation_level": None, "timeout": 10, "check_same_thread": False}

def connect():
    return closing(sqlite3.connect(PATH, **OPTIONS))

@contextmanager
def ours(text):
    with app.db.transaction():
        app.db.run("INSERT INTO rows VALUES (?)", text)
        yield

@contextmanager
def theirs(text):
    with connect() as db, db:
        db.execute("BEGIN IMMEDIATE")
        db.execute("INSERT INTO rows VALUES (?)", [text])
        yield

def write(way, text, meanwhile=lambda: None):
    try:
        with {"ours": ours, "theirs": theirs}[way](text):
            meanwhile()
    except Exception as error:
        return str(error)
    return "stored"

@app.post("/write/:way/:text")
def write_one(request):
    return [write(request.params["way"], request.params["text"])]

@app.post("/overlap/:first/:second")
def overlap(request):
    outcomes = {}
    second = threading.Thread(target=lambda: outcomes.update(second=write(request.params["second"], "second")))
    # A second writer that waits for the first, as it should, does not end meanwhile.
    outcomes["first"] = write(request.params["first"], "first", lambda: (second.start(), second.join(0.3)))
    second.join() if second.ident else second.run()
    return outcomes

@app.get("/rows/:way")
def rows(request):
    if request.params["way"] == "ours":
        return [row["text"] for row in app.db.query("SELECT text FROM rows")]
    with connect() as db:
        return [text for (text,) in db.execute("SELECT text FROM rows")]
"""


CONNECTIONS = {
    "made by a route": "",
    "made by a uri": "connect = lambda: closing(sqlite3.dbapi2.connect(f'file:{PATH}?mode=rw', uri=True, **OPTIONS))",
    "made at import": "kept = sqlite3.connect(PATH, **OPTIONS); connect = lambda: nullcontext(kept)",
}


@pytest.fixture
def server(project, request):
    project.write("db/migrations/001_rows.sql", "CREATE TABLE rows (text);")
    with App(classes=[], root=project.root).open(data=project.data):
        pass
    project.write("app.py", APP + getattr(request, "param", ""))
    server = project.start("serve")
    assert server.post("/write/ours/opening").json() == ["stored"]
    return server


def assert_are_stored(project, server, outcomes):
    """Each write was stored, or refused with its reason. Both copies of SQLite read that, and so does a new server."""
    assert all(outcome == "stored" or "app.db" in outcome for outcome in outcomes.values()), set(outcomes.values())
    stored = sorted(["opening", *(text for text, outcome in outcomes.items() if outcome == "stored")])
    assert [sorted(server.get(f"/rows/{way}").json()) for way in ("ours", "theirs")] == [stored, stored]
    server.kill()
    assert sorted(project.start("serve").get("/rows/ours").json()) == stored
    with closing(sqlite3.connect(project.data / "app.sqlite")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.parametrize("server", CONNECTIONS.values(), ids=CONNECTIONS, indirect=True)
@pytest.mark.parametrize("order", ["ours/theirs", "theirs/ours"])
def test_of_two_writes_that_overlap_ours_is_stored_and_theirs_is_stored_or_refused(project, server, order):
    outcomes = server.post(f"/overlap/{order}").json()
    assert outcomes["first" if order.startswith("ours") else "second"] == "stored", outcomes
    assert_are_stored(project, server, outcomes)


@pytest.mark.slow
def test_no_answered_write_vanishes_while_both_write_on_busy_processors(project, server):
    def write(client):
        way = ("ours", "theirs")[client % 2]
        texts = [f"{way}-{client}-{number}" for number in range(2000 if LONG else 150)]
        return {text: server.post(f"/write/{way}/{text}").json()[0] for text in texts}

    spin = "import time\nend = time.monotonic() + 60\nwhile time.monotonic() < end: pass"
    with subprocess.Popen([sys.executable, "-c", spin]) as busy, ThreadPoolExecutor(6) as threads:
        try:
            outcomes = {text: outcome for each in threads.map(write, range(6)) for text, outcome in each.items()}
        finally:
            busy.kill()
    assert {outcome for text, outcome in outcomes.items() if text.startswith("ours")} == {"stored"}
    assert_are_stored(project, server, outcomes)
