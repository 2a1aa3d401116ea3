"""A real server runs a script once while its disk is recorded. Then each moment of the record becomes a crash."""

import itertools
import random
import resource
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import trio
import trio.testing
from crash_scenario import DAY, FIRST_VERSION, SCRIPT, SECOND_VERSION, Account, Book, World, make_app, outcomes, post
from simulated_disk import Disk, Recorder, lay_out
from stored_data import LONG, read_files, sandbox_on

import melee

CRASHES = {
    "a dead process": lambda disk, point: disk.after_death(),
    "lost power": lambda disk, point: disk.after_power_loss(),
    "lost power with torn writes": lambda disk, point: disk.after_power_loss(random.Random(point)),
}


@pytest.fixture(scope="module")
def apps(tmp_path_factory):
    return [make_app(tmp_path_factory.mktemp("app"), version) for version in (1, 2)]


def serve(app, recorder, client):
    """Runs `await client(url)` against the app in virtual time, with room for so few objects that some are unloaded."""

    async def main():
        async with trio.open_nursery() as nursery:
            await client(await nursery.start(partial(app.serve, 0, data=recorder.root / "data")))
            nursery.cancel_scope.cancel()

    World.ran = partial(recorder.note, "ran")
    with mock.patch.object(resource, "getrlimit", return_value=(64, 64)):
        trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


@pytest.fixture(scope="module")
def record(apps, tmp_path_factory):
    async def play(app, actions, url):
        for action in actions:
            await trio.to_thread.run_sync(lambda do=action.do: recorder.note("answered", do(app, url)))
            if action.wait:
                await trio.sleep(action.wait)

    with Recorder(tmp_path_factory.mktemp("record") / "disk") as recorder:
        for app, actions in zip(apps, (FIRST_VERSION, SECOND_VERSION), strict=True):
            World.mended = actions is SECOND_VERSION
            serve(app, recorder, partial(play, app, actions))
    return recorder.events


def notes(events, what):
    return [event.args for event in events if event.kind == "note" and event.path == what]


def points_after(events, what):
    return [point for point, event in enumerate(events, 1) if (event.kind, event.path) == ("note", what)]


def some_points(events, count):
    """A point is the number of events that came before the crash. The long form takes them all."""
    points = [point for point, event in enumerate(events, 1) if event.kind != "note"]
    if LONG:
        return points
    rare = [point for point in points if events[point - 1].kind != "write"]  # writes outnumber all the rest
    return random.Random(0).sample(points, count // 3) + random.Random(0).sample(rare, count - count // 3)


def crash_at(points, events, crash, check):
    """Calls `check(image, the events so far)` for each point, and gives how many there were."""
    disk, points = Disk(), set(points)
    for point, event in enumerate(events, 1):
        disk.apply(event)
        if point in points:
            try:
                check(CRASHES[crash](disk, point), events[:point])
            except Exception as error:
                error.add_note(f"After {crash}, at event {point} of {len(events)}: {event.kind} {event.path}")
                raise
    return len(points)


def restarted(app, image):
    """The app, started on what a crash left."""
    with tempfile.TemporaryDirectory() as scratch:
        lay_out(image | {"data": None}, Path(scratch, "disk"))
        data = Path(scratch, "disk/data").rename(f"{scratch}-data")
    return sandbox_on(app, data)


def read_lines(app):
    listed = app.operator.objects()
    lines = {(row["class"], row["id"]): app.operator.call(row["class"], row["id"], "lines") for row in listed}
    return lines | {"app.db": [row["line"] for row in app.db.query("SELECT line FROM lines ORDER BY rowid")]}


def tally(lines):
    return Counter(itertools.chain(*lines.values()))


def resume_all(app):
    for each in app.operator.suspended():
        assert app.operator.resume(each["class"], each["id"])["answer"] == "Resumed"


def check_registry(box):
    """The listing and the read model, against the files. Nothing is loaded until they have been asked."""
    listed = {(row["class"], row["id"]): row for row in box.operator.objects()}
    box.unload()
    assert set(listed) == set(read_files(box.data)), "the registry and the files disagree"
    views = {row.id: row.projection for row in Account.list()}
    for (cls, id), row in listed.items():
        stored = box.operator.inspect(cls, id)
        status = "suspended" if stored["suspension"] else "ok"
        assert (row["timer_at"], row["status"]) == (stored["timer_at"], status), "the registry and the files disagree"
        if cls == "Account":
            assert views[id] == {"count": stored["state"]["values"]["count"]}, "the read model and the files disagree"


def check_recovery(app, image, events, possible=None, look_first=False):
    answers, runs = [answer for (answer,) in notes(events, "answered")], notes(events, "ran")
    # An operation that has begun tells the world that its step committed, as an answer does.
    begun = [number + 1 for number, action in enumerate(SCRIPT) if action.starts in dict(runs)]
    possible = possible or outcomes(max([len(answers), *begun]))
    World.mended, World.ran = True, lambda *run: runs.append(run)
    with restarted(app, image) as box:
        if look_first or len(events) % 2:  # not always, since loading an object reminds the registry of its work
            check_registry(box)
        resume_all(app)
        box.advance(3 * DAY)
        for row in box.operator.objects():
            stored = box.operator.inspect(row["class"], row["id"])
            assert not (stored["mailbox"] or stored["work"] or stored["timer_at"]), f"work was left undone: {stored}"
        for action, answer in zip(SCRIPT, answers, strict=False):
            if action.repeatable:
                assert action.do(app, None) == answer, "a stored reply was lost"
        lines = read_lines(app)
        found = tally(lines)
        assert found in possible, f"lost: {[*(possible[0] - found)]}, unexpected: {[*(found - possible[0])]}"
        for each in lines.values():
            for kind in ("bob received", "log ann"):
                ordered = [line for line in each if line.startswith(kind)]
                assert ordered == sorted(ordered), "messages or entries are out of order"
        assert len(set(runs)) == len(dict(runs)), "an operation ran again under another idempotency key"
        assert [name for name, _ in runs].count("charge") <= 1, "an at-most-once operation ran twice"
        check_registry(box)
        assert len(list(box.data.glob("objects/*/*.sqlite"))) == len(lines) - 1, "a destroyed object's file is left"


def test_the_script_does_all_that_it_says_when_nothing_crashes(apps, record):
    assert len(notes(record, "answered")) == len(SCRIPT)
    assert Counter(name for name, _ in notes(record, "ran")) == {"quote": 1, "charge": 1, "phone": 2}
    assert {event.kind for event in record} >= {"write", "sync", "sync_folder", "create", "mkdir", "rename", "unlink"}
    check_recovery(apps[1], Disk(record).after_death(), record)


@pytest.mark.parametrize("crash", CRASHES)
def test_nothing_is_lost_or_applied_twice_after(crash, apps, record):
    points = some_points(record, 30)
    if crash == "a dead process":  # between the steps of removing or moving an object's files
        moves = [("unlink", "melee"), ("rename", "melee")]
        points += [point for point, event in enumerate(record, 1) if (event.kind, event.by) in moves]
    if crash == "lost power":  # it costs most just after something has left
        points += points_after(record, "answered") + points_after(record, "ran")
    count = crash_at(points, record, crash, partial(check_recovery, apps[1]))
    print(f"\n{count:,} crash points for {crash}")


def test_a_write_from_inside_a_step_waits_for_the_steps_before_it(apps, record):
    points = [point for point, event in enumerate(record, 1) if event.kind == "sync" and "members" in event.path]
    assert crash_at(points[:4], record, "lost power", partial(check_recovery, apps[1])) == 4


@pytest.mark.parametrize("crash", CRASHES)
def test_the_data_stays_hidden_from_git_after(crash, apps, record):
    def check(image, events):
        with restarted(apps[1], image) as box:
            assert (box.data / ".gitignore").read_text() == "*\n"

    crash_at([*range(1, 16), len(record)], record, crash, check)


def test_what_is_served_after_a_dead_process_survives_lost_power(apps, record, tmp_path):
    """The second process finds writes and folders that the first never synced, and must not take them for safe."""
    app = apps[1]

    def look():
        Account.get("new").lines()
        Book.get("new").write("written")
        recorder.note("seen", tally(read_lines(app)))

    async def client(url):
        await trio.to_thread.run_sync(resume_all, app)
        await trio.sleep(3 * DAY)
        await trio.to_thread.run_sync(look)

    points = some_points(record, 3)[:: 5 if LONG else 1]
    points += [point for point, event in enumerate(record, 1) if event.kind == "mkdir"]
    gates = [point for point, event in enumerate(record) if (event.kind, event.by) == ("sync", "melee")]
    points += [point for point in gates if record[point].path.endswith("members.sqlite-wal")]
    for point in sorted(set(points)):
        with (
            tempfile.TemporaryDirectory(dir=tmp_path) as scratch,
            Recorder(Path(scratch, "disk"), record[:point]) as recorder,
        ):
            World.mended = True
            serve(app, recorder, client)
        [(seen,)] = notes(recorder.events, "seen")
        assert seen - Counter(["new opened", "new written"]) in outcomes(len(notes(record[:point], "answered")))
        check = partial(check_recovery, app, possible=[seen])
        crash_at(points_after(recorder.events, "seen"), recorder.events, "lost power", check)
    print(f"\n{len(set(points)):,} crash points for a dead process, a restart and then lost power")


def test_no_caller_among_many_is_told_of_a_write_that_lost_power_would_undo(apps, tmp_path):
    """Steps share syncs, and readers see writes that are not theirs."""
    app, ann = apps[0], Account.get("ann")

    def crowd(url):
        ann.lines()
        callers = [
            *[lambda: post(url, "/Account/ann/write", "posted")] * 4,
            lambda: ann.write("called"),
            lambda: len(post(url, "/Account/ann/lines")),
            lambda: melee.read(ann)["count"],
            lambda: app.operator.inspect("Account", "ann")["state"]["values"]["count"],
        ]
        with ThreadPoolExecutor(len(callers)) as threads:
            list(threads.map(lambda caller: recorder.note("told", caller()), callers * (200 if LONG else 10)))

    def check(image, events):
        with restarted(app, image):
            assert len(ann.lines()) >= notes(events, "told")[-1][0]

    with Recorder(tmp_path / "disk") as recorder:
        serve(app, recorder, partial(trio.to_thread.run_sync, crowd))
    count = crash_at(points_after(recorder.events, "told"), recorder.events, "lost power", check)
    print(f"\n{count:,} crash points for lost power among concurrent callers")


@pytest.mark.parametrize(
    ("kind", "path", "complaint"),
    [
        pytest.param("sync", "data/objects/*/*-wal", "lost: .*ann", id="the gate's sync"),
        pytest.param("sync", "data/registry.sqlite-wal", "disagree", id="the sync of the registry's marks"),
        pytest.param("sync_folder", "data/objects", "lost: .*ann", id="the sync of a new folder"),
    ],
)
def test_the_check_fails_without(kind, path, complaint, apps, record):
    kept = [event for event in record if (event.kind, event.by) != (kind, "melee") or not Path(event.path).match(path)]
    with pytest.raises(AssertionError, match=complaint):
        crash_at(points_after(kept, "answered"), kept, "lost power", partial(check_recovery, apps[1], look_first=True))
