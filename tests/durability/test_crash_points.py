"""A real server runs a script once while its disk is recorded. Then each moment of the record becomes a crash."""

import itertools
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import trio
import trio.testing
from crash_scenario import (
    DAY,
    ENROL,
    FIRST_VERSION,
    HUGE_STEPS,
    SCRIPT,
    SECOND_VERSION,
    Account,
    Book,
    World,
    make_app,
    outcomes,
    post,
)
from simulated_disk import (
    CRASHES,
    Disk,
    Recorder,
    crash_at,
    notes,
    points_after,
    points_in_shared_commits,
    points_of,
    restarted,
    some_points,
)
from stored_data import read_files
from support import LONG, wait_for

import melee

STORES_LOG, OBJECTS_FILES = "data/store.sqlite-wal", "data/objects/*/*.sqlite"
BACKGROUND = ("melee sync", "melee checkpoints")  # the threads that sync what no answer waits for


@pytest.fixture(scope="module")
def apps(tmp_path_factory):
    return [make_app(tmp_path_factory.mktemp("app"), version) for version in (1, 2)]


def serve(app, recorder, client):
    """Runs `await client(url)` against the app in virtual time."""

    async def main():
        async with trio.open_nursery() as nursery:
            await client(await nursery.start(partial(app.serve, 0, data=recorder.root / "data")))
            nursery.cancel_scope.cancel()

    World.ran = partial(recorder.note, "ran")
    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


async def play(app, recorder, actions, url):
    for action in actions:
        await trio.to_thread.run_sync(lambda do=action.do: recorder.note("answered", do(app, url)))
        if action.wait:
            await trio.sleep(action.wait)
        wait_for(partial(action.until, recorder))  # checkpoints go by real time, and virtual time stands still here


@pytest.fixture(scope="module")
def record(apps, tmp_path_factory):
    with Recorder(tmp_path_factory.mktemp("record") / "disk") as recorder:
        for app, actions in zip(apps, (FIRST_VERSION, SECOND_VERSION), strict=True):
            World.mended = actions is SECOND_VERSION
            serve(app, recorder, partial(play, app, recorder, actions))
    return recorder.events


@pytest.fixture(scope="module")
def huge_record(apps, tmp_path_factory):
    is_copied = threading.Event()

    def before_sync(path):
        if Path(path).match(OBJECTS_FILES):
            is_copied.set()
            wait_for(lambda: len(notes(recorder.events, "answered")) >= 2)

    async def client(url):
        await play(apps[1], recorder, HUGE_STEPS[:1], url)
        wait_for(is_copied.is_set)
        await play(apps[1], recorder, HUGE_STEPS[1:], url)

    with Recorder(tmp_path_factory.mktemp("record") / "disk") as recorder:
        recorder.before_sync = before_sync
        serve(apps[1], recorder, client)
    return recorder.events


def read_lines(app):
    listed = app.operator.objects()
    lines = {(row["class"], row["id"]): app.operator.call(row["class"], row["id"], "lines") for row in listed}
    return lines | {"app.db": [row["line"] for row in app.db.query("SELECT line FROM lines ORDER BY rowid")]}


def tally(lines):
    return Counter(itertools.chain(*lines.values()))


def resume_all(app):
    for each in app.operator.suspended():
        assert app.operator.resume(each["class"], each["id"])["answer"] == "Resumed"


def check_listing(box):
    """The listing and the read model, against the files. Nothing is loaded until they have been asked."""
    listed = {(row["class"], row["id"]): row for row in box.operator.objects()}
    box.unload()
    files = read_files(box.data)
    assert set(listed) == set(files), "the listing and the files disagree"
    views = {row.id: row.projection for row in Account.list()}
    for (cls, id), row in listed.items():
        stored = box.operator.inspect(cls, id)
        status = "suspended" if stored["suspension"] else "ok"
        assert (row["timer_at"], row["status"]) == (stored["timer_at"], status), "the listing and the object disagree"
        is_current = files[cls, id] == stored["state"]["values"]  # too large for pytest to compare in words
        assert is_current, f"the file of {cls}/{id} is behind"
        if cls == "Account":
            assert views[id] == {"count": files[cls, id]["count"]}, "the read model and the files disagree"


def check_recovery(app, image, events, possible=None, script=SCRIPT):
    answers, runs = [answer for (answer,) in notes(events, "answered")], notes(events, "ran")
    # An operation that has begun tells the world that its step committed, as an answer does.
    begun = [number + 1 for number, action in enumerate(script) if action.starts in dict(runs)]
    possible = possible or outcomes(max([len(answers), *begun]), script)
    World.mended, World.ran = True, lambda *run: runs.append(run)
    with restarted(app, image) as box:
        if len(events) % 2:  # not always, since it brings the files up to date before any step has read them
            check_listing(box)
        resume_all(app)
        box.advance(3 * DAY)
        for row in box.operator.objects():
            stored = box.operator.inspect(row["class"], row["id"])
            assert not (stored["mailbox"] or stored["work"] or stored["timer_at"]), f"work was left undone: {stored}"
        for action, answer in zip(script, answers, strict=False):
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
        for once in ("charge", "stall"):
            assert [name for name, _ in runs].count(once) <= 1, "an at-most-once operation ran twice"
        check_listing(box)
        assert len(list(box.data.glob("objects/*/*.sqlite"))) == len(lines) - 1, "a destroyed object's file is left"


def test_the_script_does_all_that_it_says_when_nothing_crashes(apps, record):
    assert len(notes(record, "answered")) == len(SCRIPT)
    runs = Counter(name for name, _ in notes(record, "ran"))
    assert runs == {"quote": 1, "charge": 1, "phone": 2, "stream": 1, "clean-up": 1, "stall": 1}
    assert {event.kind for event in record} >= {"write", "sync", "sync_folder", "create", "mkdir", "rename", "unlink"}
    assert points_of(record, "write", OBJECTS_FILES) and points_of(record, "sync", OBJECTS_FILES)
    check_recovery(apps[1], Disk(record).after_death(), record)


@pytest.mark.parametrize("crash", CRASHES)
def test_nothing_is_lost_or_applied_twice_after(crash, apps, record):
    shared = points_in_shared_commits(record)
    points = some_points(record, 30) + shared[:: len(shared) // 5 + 1]
    if crash == "a dead process":  # between the steps of removing or moving an object's files
        points += points_of(record, "unlink") + points_of(record, "rename")
    if crash == "lost power with torn writes":  # in the middle of a checkpoint
        points += points_of(record, "write", OBJECTS_FILES)[::4]
    if crash == "lost power":  # it costs most just after something has left
        points += points_after(record, "answered") + points_after(record, "ran")
    count = crash_at(points, record, crash, partial(check_recovery, apps[1]))
    print(f"\n{count:,} crash points for {crash}")


@pytest.mark.parametrize("crash", CRASHES)
@pytest.mark.slow
def test_a_huge_step_and_a_write_during_its_checkpoint_are_whole_after(crash, apps, huge_record):
    points = some_points(huge_record, 6)
    if crash == "lost power":  # among which are those that make the dropping of rows last
        points += points_of(huge_record, "sync", STORES_LOG) + points_after(huge_record, "answered")
    else:
        points += [point - 1 for point in points_of(huge_record, "sync", OBJECTS_FILES)]
    count = crash_at(points, huge_record, crash, partial(check_recovery, apps[1], script=HUGE_STEPS))
    print(f"\n{count:,} crash points in huge steps for {crash}")


@pytest.mark.parametrize("crash", ["lost power", "lost power with torn writes"])
def test_a_write_from_inside_a_step_never_outlasts_the_steps_before_it_after(crash, apps, record):
    start, end = points_after(record, "answered")[SCRIPT.index(ENROL) - 1 :][:2]
    points = range(start, end + 1, 1 if crash == "lost power" else 8)
    assert crash_at(points, record, crash, partial(check_recovery, apps[1])) > 1


@pytest.mark.parametrize("crash", CRASHES)
def test_the_data_stays_hidden_from_git_after(crash, apps, record):
    def check(image, events):
        with restarted(apps[1], image) as box:
            assert (box.data / ".gitignore").read_text() == "*\n"

    crash_at([*range(1, 16), len(record)], record, crash, check)


@pytest.mark.slow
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

    points = some_points(record, 3)[:: 10 if LONG else 1]
    points += points_of(record, "mkdir") + points_of(record, "rename", OBJECTS_FILES)
    for pattern in (STORES_LOG, OBJECTS_FILES, "data/objects/*"):  # just before a sync
        syncs = points_of(record, "sync_folder" if pattern.endswith("*") else "sync", pattern)
        points += [point - 1 for point in (syncs if LONG else [syncs[len(syncs) // 2]])]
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
        ends = [*points_after(recorder.events, "seen"), len(recorder.events)]  # the stop has dropped the store's rows
        crash_at(ends, recorder.events, "lost power", check)
    print(f"\n{len(set(points)):,} crash points for a dead process, a restart and then lost power")


@pytest.mark.slow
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


def test_a_consumers_place_and_writes_are_on_disk_before_its_entries_are_pruned(apps, tmp_path):
    app = apps[0]

    def pay_and_prune():
        Account.get("ann").pay("bob", [1, 2])
        recorder.note("paid")
        wait_for(lambda: len(app.db.query("SELECT * FROM lines")) == 2)
        assert app.operator.prune() == {"pruned": 2}
        recorder.note("pruned")

    def check(image, events):
        with restarted(app, image) as box:
            box.settle()
            assert read_lines(app)["app.db"] == ["log ann 1", "log ann 2"]

    with Recorder(tmp_path / "disk") as recorder:
        serve(app, recorder, lambda url: trio.to_thread.run_sync(pay_and_prune))
    [start], [end] = (points_after(recorder.events, what) for what in ("paid", "pruned"))
    crash_at(range(start, end + 1), recorder.events, "lost power", check)


@pytest.mark.parametrize(
    ("kind", "pattern", "complaint"),
    [
        pytest.param("sync", STORES_LOG, "lost: .*ann|newer than the store", id="the sync before an answer"),
        pytest.param(
            "sync", OBJECTS_FILES, "not as melee left it|is empty", id="the sync of a file before its rows are dropped"
        ),
        pytest.param("sync_folder", "data/objects/*", "is missing|disagree", id="the sync of a new file's name"),
        pytest.param("sync_folder", "data/objects", "is missing|disagree", id="the sync of a new folder"),
    ],
)
@pytest.mark.slow
def test_the_check_fails_without(kind, pattern, complaint, apps, record):
    dropped = set(points_of(record, kind, pattern))
    kept = [event for point, event in enumerate(record, 1) if point not in dropped]
    answers = points_after(kept, "answered")
    points = answers if pattern == STORES_LOG else answers[len(FIRST_VERSION) :]  # the stop has dropped the rows
    with pytest.raises((AssertionError, melee.Error), match=complaint):
        crash_at(points, kept, "lost power", partial(check_recovery, apps[1]))


def syncs_among(events):
    return [event for event in events if event.kind in ("sync", "sync_folder") and event.thread not in BACKGROUND]


@pytest.mark.parametrize("way", ["a call", "a request"])
def test_a_new_object_costs_at_most_one_sync_before_the_answer(way, apps, tmp_path):
    def create(url):
        Book.get("first").write("first")  # SQLite syncs the header of a log that it begins
        for id in "abcde":
            recorder.note("asked")
            count = Account.get(id).write("new") if way == "a call" else post(url, f"/Account/{id}/write", "new")
            recorder.note("answered", count)

    with Recorder(tmp_path / "disk") as recorder:
        serve(apps[0], recorder, partial(trio.to_thread.run_sync, create))
    events = recorder.events
    assert notes(events, "answered") == [(2,)] * 5
    for start, end in zip(points_after(events, "asked"), points_after(events, "answered"), strict=True):
        assert [event.path for event in syncs_among(events[start:end])] in ([], [STORES_LOG])


def test_no_hop_of_a_chain_of_messages_waits_for_a_sync_or_makes_one(apps, tmp_path):
    """From the first hop on, a sync takes until the last has run."""
    hops = 20

    def before_sync(path):
        wait_for(lambda: len(notes(recorder.events, "ran")) in (0, hops + 1))

    def relay():
        Book.get("first").relay(hops)
        wait_for(lambda: len(notes(recorder.events, "ran")) > hops)
        recorder.note("over", Book.get("relay-1").lines())

    with Recorder(tmp_path / "disk") as recorder:
        recorder.before_sync = before_sync
        serve(apps[0], recorder, lambda url: trio.to_thread.run_sync(relay))
    ran = points_after(recorder.events, "ran")
    assert notes(recorder.events, "ran") == [("hop", left) for left in range(hops, -1, -1)]
    assert syncs_among(recorder.events[ran[0] : ran[-1]]) == []
    assert len(syncs_among(recorder.events[ran[0] : points_after(recorder.events, "over")[0]])) <= 2  # the two calls'
