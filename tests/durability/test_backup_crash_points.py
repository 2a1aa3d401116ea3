"""Whatever stops a backup or a restore, the backup is whole or absent, and the data is wholly old or wholly new."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from functools import partial
from typing import NamedTuple

import apsw
import pytest
from contract_app import Tally, tally_project
from simulated_disk import (
    CRASHES,
    Disk,
    Recorder,
    crash_at,
    history_of,
    lay_out,
    notes,
    points_after,
    points_of,
    restarted,
    some_points,
)
from support import LONG
from test_full_disk import disk as disk
from test_upgrade import DYING

import melee
from melee import App

app = App(classes=[Tally], sweep=None)
START = 1_000_000_000  # of the sandboxes that judge, so that no timer is due in them


def write(age):
    """Leaves the data's age in an object that both have, in one that only this has, in the store and in app.db."""
    Tally.get("both").keep(age * 2000)
    melee.send(Tally.get(age).arm, 86_400, request_id=age)
    app.db.run("CREATE TABLE IF NOT EXISTS notes (text); DELETE FROM notes; INSERT INTO notes VALUES (?)", age * 2000)


def age_of_data():
    """Old or new, and it fails on any mixture. An app.db that cannot be read counts as old."""
    age = Tally.get("both", create=False).kept()[:3]
    assert Tally.get("both").kept() == age * 2000
    assert {row.id: bool(row.timer_at) for row in Tally.list()} == {"both": False, age: True}, "a mixture"
    assert Tally.get(age).setups() == 1
    try:
        assert app.db.query("SELECT * FROM notes") == [{"text": age * 2000}], "a mixture"
    except melee.RemoteError as error:
        assert age == "old" and "not a database" in error.message, error.message
    return age


def as_data(image):
    return {"": None, "data": None} | {f"data/{path}": content for path, content in image.items() if path}


def age_in(image, folder):
    part = as_data({path.removeprefix(f"{folder}/"): image[path] for path in image if path.startswith(f"{folder}/")})
    assert "data/format" in part, f"{folder} is not a data folder"
    with restarted(app, part, START):
        return age_of_data()


def image_of(root):
    return Disk(history_of(root)).after_death()


def make(root, age):
    with app.open(root):
        write(age)
    (root / "reserve").unlink()
    return root


# Crashes on a simulated disk


class Record(NamedTuple):
    events: list
    check: object

    @property
    def start(self):
        return points_after(self.events, "asked")[0]

    def points(self, count):
        """Some, and all at which names move or the caller has been answered."""
        landmarks = [*points_of(self.events, "rename"), *points_after(self.events, "answered")]
        return [point for point in [*some_points(self.events, count, self.start), *landmarks] if point > self.start]


def check_backup(image, events):
    assert age_in(image, "data") == "new"
    if notes(events, "answered") or "far/away" in image:
        assert age_in(image, "far/away") == "new"
        assert "far/away/backup.txt" in image, "its operations would be run again"


def check_restore(image, events):
    with restarted(app, image, START) as box:
        age = age_of_data()
        assert age == "new" or not notes(events, "answered"), "an answered restore was undone"
        assert not (box.data / ".restoring").exists() and (box.data / "secret").read_text() == "ours"
        kept = [path.name for path in box.data.glob("backups/[!.]*")]
        assert len(kept) == (age == "new"), f"the data is {age}, and backups/ has {kept}"
        after = image_of(box.data)
    for name in kept:
        assert age_in(after, f"backups/{name}") == "old"
        assert f"backups/{name}/backup.txt" in after, "its operations would be run again"


def record_backup(scratch):
    make(scratch / "before/data", "old")
    with Recorder(scratch / "disk", history_of(scratch / "before")) as recorder, app.open(recorder.root / "data"):
        app.operator.destroy(Tally, "old")
        write("new")  # so that the files are behind the store
        recorder.note("asked")
        app.operator.backup(recorder.root / "far/away")
        recorder.note("answered")
    return Record(recorder.events, check_backup)


def record_restore(scratch, app_db=None):
    source, data = make(scratch / "source", "new"), make(scratch / "before/data", "old")
    (data / "secret").write_text("ours")
    if app_db:
        (data / "app.sqlite").write_bytes(app_db)
    with Recorder(scratch / "disk", history_of(scratch / "before")) as recorder, app.open(recorder.root / "data"):
        recorder.note("asked")
        app.operator.restore(source)
        recorder.note("answered")
    return Record(recorder.events, check_restore)


BACKUP, RESTORE, REPLACING = "a backup", "a restore", "a restore over a corrupt app.db"


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    ways = {BACKUP: record_backup, RESTORE: record_restore, REPLACING: partial(record_restore, app_db=b"noise" * 999)}
    return {work: record(tmp_path_factory.mktemp("record")) for work, record in ways.items()}


@pytest.mark.parametrize("crash", CRASHES)
@pytest.mark.parametrize("work", [BACKUP, RESTORE, REPLACING])
def test_everything_is_whole_after(work, crash, records):
    record = records[work]
    count = crash_at(record.points(6), record.events, crash, record.check)
    print(f"\n{count:,} crash points in {work} for {crash}")


@pytest.mark.parametrize("work", [BACKUP, RESTORE, REPLACING])
def test_everything_is_whole_if_a_rename_reaches_the_disk_before_the_other_names_do(work, records):
    """Torn writes try such orders at random, and this is the one that most needs a sync to rule it out."""
    record, count = records[work], 0
    for point in [point for point in points_of(record.events, "rename") if point > record.start]:
        simulated = Disk(record.events[:point])
        simulated.hasten_last_name()
        try:
            record.check(simulated.after_power_loss(), record.events[:point])
        except Exception as error:
            error.add_note(f"At the rename of {record.events[point - 1].path}")
            raise
        count += 1
    assert count
    print(f"\n{count:,} crash points in {work} for a rename that overtakes")


@pytest.mark.parametrize("work", [RESTORE, REPLACING])
def test_a_restore_that_the_next_open_finishes_is_whole_after_lost_power_in_that_too(work, records, tmp_path):
    record, count = records[work], 0
    [planned], [ended] = (points_of(record.events, kind, "plan*") for kind in ("rename", "unlink"))
    deaths = [point for point in range(planned, ended + 1) if record.events[point - 1].kind != "write"]
    for death in deaths if LONG else [planned, *points_of(record.events, "rename", ".restoring/old")]:
        with Recorder(tmp_path / str(death), record.events[:death]) as recorder, app.open(recorder.root / "data"):
            assert age_of_data() == "new"
            recorder.note("answered")
        events = recorder.events
        syncs = [point for point, event in enumerate(events, 1) if point > death and event.kind.startswith("sync")]
        points = (syncs if LONG else syncs[:6]) + points_after(events, "answered")
        count += crash_at(points, events, "lost power", check_restore)
    print(f"\n{count:,} crash points in {work} for a dead process, a restart and then lost power")


@pytest.mark.parametrize(
    ("work", "kind", "pattern", "complaint"),
    [
        pytest.param(
            BACKUP, "sync", "*.partial/store.sqlite", "store.sqlite is corrupt", id="the sync of a backup's store"
        ),
        pytest.param(BACKUP, "sync", "*.partial/objects/*/*", "both.sqlite", id="the sync of a backup's objects"),
        pytest.param(BACKUP, "sync_folder", "/far", "is not a data folder", id="the sync of a backup's name"),
        pytest.param(RESTORE, "sync", "new/objects/*/*", "both.sqlite", id="the sync of the restored objects"),
        pytest.param(
            RESTORE, "sync", "old/app.sqlite", "app.sqlite is corrupt", id="the sync of the app.db that is kept"
        ),
        pytest.param(RESTORE, "sync", "plan.new", "Expecting value", id="the sync of the plan"),
        pytest.param(
            RESTORE, "sync_folder", ".restoring", "a mixture|older or newer", id="the sync of the plan's name"
        ),
    ],
)
def test_the_check_fails_without(work, kind, pattern, complaint, records):
    dropped = set(points_of(records[work].events, kind, pattern))
    record = records[work]._replace(
        events=[event for point, event in enumerate(records[work].events, 1) if point not in dropped]
    )
    assert dropped
    with pytest.raises((AssertionError, melee.Error, apsw.Error, ValueError), match=complaint):
        crash_at(record.points(0), record.events, "lost power", record.check)


# Real kills


def kill_at(moment, project, *command):
    done = project.run(sys.executable, "-c", DYING, str(moment), *command, "--data", str(project.root / "data"))
    assert done.returncode in (0, -signal.SIGKILL), done.stderr
    return done.returncode != 0


def moments(*quick):
    return range(1000) if LONG else quick


def test_a_killed_backup_leaves_no_backup_and_the_next_one_clears_its_remains_away(project):
    data, kills = make(project.root / "data", "old"), 0
    for moment in moments("os.rename backup.txt.new"):
        if not kill_at(moment, project, "backup", "data/backups/named"):
            break
        kills += 1
        with app.open(data):
            if not (data / "backups/named").exists():
                app.operator.backup(data / "backups/named")
            assert os.listdir(data / "backups") == ["named"]
        with app.sandbox(START, data=data / "backups/named"):
            assert age_of_data() == "old"
        shutil.rmtree(data / "backups")
    assert kills
    print(f"\n{kills} kills in a backup")


def test_a_killed_restore_is_finished_or_undone_at_the_next_open(project):
    make(project.root / "source", "new")
    (make(project.root / "before", "old") / "secret").write_text("ours")
    ages = []
    for moment in moments("os.rename plan.new", "os.rename store.sqlite"):
        data = shutil.copytree(project.root / "before", project.root / "data")
        if not kill_at(moment, project, "restore", "source", "--yes"):
            break
        check_restore(as_data(image_of(data)), [])
        with app.open(data):
            ages.append(age_of_data())
        shutil.rmtree(data)
    assert ages == sorted(ages, reverse=True) and set(ages) == {"old", "new"}
    print(f"\n{len(ages)} kills in a restore")


@pytest.mark.parametrize("command", ["check", "backup", "call Tally new setups"] if LONG else ["check"])
def test_a_command_finishes_a_restore_that_was_killed_with_no_store_in_place(command, records, project):
    events = records[RESTORE].events
    [point] = points_of(events, "rename", "data/store.sqlite")
    lay_out(Disk(events[:point]).after_death(), root := project.root / "disk")
    done = tally_project(project.root).melee(*command.split(), "--data", str(root / "data"))
    assert done.returncode == 0, done.stdout + done.stderr
    assert not (root / "data/.restoring").exists()
    with app.sandbox(START, data=root / "data"):
        assert age_of_data() == "new"


# Real disks


def assert_says_full(error):
    assert "full" in str(error) or "No space left" in str(error), error
    assert "damaged" not in str(error)


@pytest.mark.parametrize("filling", ["its own disk", "the data's disk"])
def test_a_backup_that_fills_a_disk_leaves_nothing_and_the_data_goes_on(filling, disk, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    data, backup, outcomes = (tmp_path if filling == "its own disk" else disk.path) / "data", disk.path / "backup", []
    with app.open(data):
        for pages in range(0, 400, 1 if LONG else 13):
            write("old")
            disk.fill(but_pages=pages)
            try:
                outcomes.append(app.operator.backup(backup))
            except melee.Error as error:
                assert_says_full(error)
                assert set(os.listdir(disk.path)) <= {"data", "filler"}
                outcomes.append(None)
            disk.free()
            assert age_of_data() == "old"
            if outcomes[-1]:
                with app.sandbox(START, data=backup):
                    assert age_of_data() == "old"
                shutil.rmtree(backup)
            if all(outcomes[-20 if LONG else -2 :]):
                break
    assert outcomes[-1] and not outcomes[0]
    print(f"\n{len(outcomes)} backups as {filling} filled, of which {outcomes.count(None)} were refused")


def test_a_restore_that_fills_the_disk_changes_nothing_and_the_data_goes_on(disk, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    source, before, data, ages = tmp_path / "source", make(tmp_path / "before", "old"), disk.path / "data", []
    with app.open(source):
        write("new")
        app.db.run("CREATE TABLE bulk AS SELECT zeroblob(300000)")  # so that writing app.db needs the most room
    for pages in range(0, 300, 1 if LONG else 19):
        with app.open(shutil.copytree(before, data)):
            disk.fill(but_pages=pages)
            try:
                kept = app.operator.restore(source)["kept"]
            except melee.Error as error:
                assert_says_full(error)
                kept = None
            disk.free()
            ages.append(age_of_data())
            assert ages[-1] == ("new" if kept else "old"), f"with {pages} pages free"
            assert Tally.get("both").add() == 1 and not (data / ".restoring").exists()
        if kept:
            with app.sandbox(START, data=kept):
                assert age_of_data() == "old"
        shutil.rmtree(data)
    assert set(ages) == {"old", "new"}
    print(f"\n{len(ages)} restores as the disk filled, of which {ages.count('old')} were refused")


@pytest.mark.parametrize("volume", ["of another disk", "of the same disk"])
def test_a_restore_loses_nothing_if_backups_is_a_volume(volume, disk, tmp_path):
    """Nothing can be renamed into a container's volume, even if it is on the same disk."""
    source, data = make(tmp_path / "source", "new"), make(disk.path / "data", "old")
    for folder in (data / "backups", outside := (tmp_path if volume == "of another disk" else disk.path) / "volume"):
        folder.mkdir()
    subprocess.run(["mount", "--bind", outside, data / "backups"], check=True)  # it goes with the disk
    with app.open(data):
        with pytest.raises(melee.Error, match="backups"):
            app.operator.restore(source)
        assert age_of_data() == "old"
    with app.open(data):
        assert age_of_data() == "old"
