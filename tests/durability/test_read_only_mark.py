"""Other programs can read an object's file and copy it, but SQLite lets none of them write to it."""

import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import apsw
import pytest
from bank.app import Account, app
from support import stored_values, wait_for

ann = Account.get("ann")
EDITS = [
    "CREATE INDEX by_number ON changes (number)",
    "ANALYZE",
    "VACUUM",
    "DELETE FROM changes",
    "PRAGMA user_version = 7",
]


def is_marked(path):
    return path.read_bytes()[18] == 3


@pytest.fixture
def file(tmp_path):
    """The file of an object that is loaded."""
    with app.open(data=tmp_path / "data"):
        ann.receive("first", 10)
        path = tmp_path / "data/objects/Account/ann.sqlite"
        wait_for(lambda: stored_values(path).get("balance") == 10)
        yield path


def assert_takes_a_transfer_and_keeps_it(file):
    ann.receive("second", 10)
    app.close()
    with app.open(data=file.parents[2]):
        assert ann.books()["balance"] == stored_values(file)["balance"] == 20
    assert is_marked(file)


@pytest.mark.parametrize("sql", EDITS)
@pytest.mark.parametrize("connect", [sqlite3.connect, apsw.Connection], ids=["sqlite3", "apsw"])
def test_another_program_cannot_write_and_the_next_transfer_is_kept(file, connect, sql):
    before = file.read_bytes()
    with closing(connect(str(file))) as db, pytest.raises((sqlite3.OperationalError, apsw.Error), match="readonly"):
        db.execute(sql)
    assert file.read_bytes() == before
    assert_takes_a_transfer_and_keeps_it(file)


def test_another_program_cannot_give_the_file_a_log(file):
    before = file.read_bytes()
    with closing(sqlite3.connect(file)) as db, pytest.raises(sqlite3.OperationalError, match="readonly"):
        db.executescript("PRAGMA journal_mode = WAL; DELETE FROM changes")
    assert (file.read_bytes(), list(file.parent.iterdir())) == (before, [file])
    assert_takes_a_transfer_and_keeps_it(file)


@pytest.mark.skipif(not shutil.which("sqlite3"), reason="there is no sqlite3 on PATH")
def test_the_shell_reads_and_cannot_write(file):
    script = "SELECT number FROM changes; ANALYZE"
    done = subprocess.run(["sqlite3", file, script], capture_output=True, text=True)
    assert (done.stdout, "readonly" in done.stderr) == ("first\n", True)
    assert_takes_a_transfer_and_keeps_it(file)


def test_vacuum_into_gives_a_copy_that_can_be_written_and_a_plain_copy_cannot(file, tmp_path):
    with closing(sqlite3.connect(file)) as db:
        db.execute("VACUUM INTO ?", [str(tmp_path / "writable")])
    with closing(sqlite3.connect(tmp_path / "writable")) as db, db:
        assert db.execute("DELETE FROM changes").rowcount == 1
    with closing(sqlite3.connect(shutil.copy(file, tmp_path / "plain"))) as db:
        assert db.execute("SELECT number FROM changes").fetchall() == [("first",)]
        with pytest.raises(sqlite3.OperationalError, match="readonly"):
            db.execute("DELETE FROM changes")


def test_melee_itself_still_edits_inspects_and_checks_a_marked_file(file):
    app.close()
    with app.open(data=file.parents[2]):
        assert is_marked(file)
        app.operator.sql(Account, "ann", "CREATE INDEX by_number ON changes (number)", write=True)
        assert app.operator.inspect(Account, "ann")["state"]["values"] == {"balance": 10}
        assert app.operator.check()["active"] == {"checked": 1, "failing": 0, "failed": []}
        assert_takes_a_transfer_and_keeps_it(file)


def test_the_files_of_a_backup_and_of_a_restored_folder_are_marked(file):
    Account.get("new").receive("first", 1)
    backup = Path(app.operator.backup()["path"])
    assert [is_marked(path) for path in backup.glob("objects/Account/*.sqlite")] == [True, True]
    app.operator.restore(backup)
    assert [is_marked(path) for path in file.parent.iterdir()] == [True, True]


def test_a_huge_step_leaves_its_file_marked(file):
    sql = "INSERT INTO changes VALUES ('huge', 0, hex(zeroblob(2000000)))"
    app.operator.sql(Account, "ann", sql, write=True)
    app.close()
    assert file.stat().st_size > 4_000_000 and is_marked(file)
