"""`melee dev` keeps a bounded number of the backups that it takes before migrations, and `status` counts backups."""

from pathlib import Path

import pytest
from support import LONG, wait_for

APP = """
import melee

app = melee.App()

class Club(melee.Durable):
    def fill(self, size):
        self.storage.put("padding", "x" * size)

    def steps(self):
        return [row["n"] for row in self.storage.query("SELECT n FROM steps")]
"""


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def club(project):
    project.write("app.py", APP)
    project.write("db/objects/club/001_steps.sql", "CREATE TABLE steps (n);")
    return project


@pytest.mark.slow
def test_only_the_newest_are_kept_with_those_that_were_asked_for_and_the_last_is_a_way_back(club):
    server, taken, last = club.start("dev"), [], 26 if LONG else 9

    def steps():
        return club.ask(server, "call", cls="Club", id="a", method="steps").json()

    club.ask(server, "call", cls="Club", id="a", method="fill", args=[1_000_000])
    mine = Path(club.ask(server, "backup").json()["path"])
    for number in range(2, last + 1):
        migration = club.root / f"db/objects/club/{number:03}_step.sql"
        club.write("draft", f"INSERT INTO steps VALUES ({number});").rename(migration)
        wait_for(lambda number=number: steps() == list(range(2, number + 1)))
        taken += set(club.data.glob("backups/*-before-migration")) - set(taken)
    assert len(taken) == last - 1
    assert set(club.data.glob("backups/*")) == {mine, *taken[-5:]}
    status = club.json("status")
    assert (status["backups"], status["backup_bytes"]) == (6, size_of(club.data / "backups"))

    migration.unlink()
    assert str(taken[-1]) in wait_for(lambda: "melee restore" in str(steps()) and str(steps()))
    assert club.ask(server, "restore", path=str(taken[-1])).status == 200
    assert steps() == list(range(2, last))

    (club.root / "db/objects/club/002_step.sql").unlink()  # whose backup is gone
    assert "melee restore" not in wait_for(lambda: "gone" in str(steps()) and str(steps()))


@pytest.mark.slow
def test_status_counts_the_backups_and_their_size_apart_from_the_data(club):
    club.json("call", "Club", "a", "steps")
    status = club.json("status")
    assert (status["backups"], status["backup_bytes"]) == (0, 0)
    club.json("backup"), club.json("backup")
    status = club.json("status")
    assert (status["backups"], status["backup_bytes"]) == (2, size_of(club.data / "backups"))
    assert "backups" in club.melee("status").stdout
