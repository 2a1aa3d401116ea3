"""Every version must open, whole, the data folders that the make.py of each format once wrote."""

import shutil
from types import SimpleNamespace

import pytest
from format_1.make import HERE, IDS, START, VALUE, load
from format_2 import make as format_2
from stored_data import sandbox_on, unpack

import melee

DAY = 86_400
SUSPENDED = {
    "unloadable": {"type": "Activation"},
    "inbound": {"type": "Message", "kind": "Inbound", "method": "risk"},
    "internal": {"type": "Message", "kind": "Internal", "method": "risk"},
    "delivered": {"type": "Message", "kind": "Inbound", "method": "risk"},
    "operation": {"type": "Operation", "key": "weigh"},
}
TIMERS = {"once": START + 1000, "repeating": START + 401, "failing": START + 3, "sending": START + 301}
OTHERS = ["full", "replies", "delayed", "paying", "waiting", "retrying", "unsure", *IDS[:-1], "math/a%2Fb"]


@pytest.fixture(params=["format 1", "format 1 without its registry", "format 2"])
def old(request, tmp_path):
    """The frozen app's names, its sandbox on the old data at the moment that the data was left, and `outside`."""
    frozen, outside = load(), unpack(format_2.HERE if request.param == "format 2" else HERE, tmp_path)
    if request.param == "format 1 without its registry":
        for path in tmp_path.glob("data/registry.*"):
            path.unlink()
    with sandbox_on(frozen["app"], tmp_path / "data", START + 1) as box:
        yield SimpleNamespace(**frozen, box=box, outside=outside)


def assert_everything_is_listed(rows):
    expected = {id: ("ok", None) for id in OTHERS} | {id: ("suspended", None) for id in SUSPENDED}
    expected |= {id: ("failing" if id == "failing" else "ok", at) for id, at in TIMERS.items()}
    assert {row["id"]: (row["status"], row["timer_at"]) for row in rows} == expected
    assert {row["created_at"] for row in rows} == {START, START + 1}


def test_objects_keep_their_ids_values_rows_and_projections(old):
    assert_everything_is_listed(old.Ride.list())
    assert old.Ride.count(where={"last": "odd id"}) == len(IDS)
    for id in IDS:
        assert old.Ride.get(id, create=False).notes() == ["setup", "odd id"]
    assert old.box.operator.inspect("Ride", "full")["state"] == {
        "values": {"notes": ["setup"], "value": VALUE},
        "tables": {
            "legs": [{"id": 1, "place": "Évora", "note": "-- none;"}],
            "photos": [{"leg": 1, "data": "x'00ff'"}],
        },
    }
    report = old.box.operator.check()
    assert report["active"] == {"checked": len(OTHERS) + len(TIMERS), "failing": 0, "failed": []}
    assert report["suspended"] == {"checked": len(SUSPENDED), "failing": 0, "failed": []}


def test_stored_replies_are_given_until_they_expire(old):
    replies = old.Ride.get("replies")
    assert melee.send(replies.note, "kept", request_id="forever", sender="ann") == melee.Accepted(2)
    assert melee.send(replies.note, "other", request_id="forever", sender="ann").status == "Reused"
    assert melee.send(replies.notes, request_id="refused").status == "Reused"
    assert melee.send(replies.refuse, request_id="refused") == melee.Rejected({"code": 7})
    assert melee.send(old.Ride.get("destroyed", create=False).vanish, "heir", request_id="last") == melee.Accepted(
        "gone"
    )
    old.box.jump(2 * DAY)
    assert old.box.operator.expire() == {"expired": 2}
    assert melee.send(replies.note, "kept", request_id="forever", sender="ann") == melee.Accepted(2)


def test_timers_messages_and_operations_go_on_by_themselves(old):
    old.box.advance(1000)
    expected = {
        "once": ["timer at 1000"],
        "repeating": ["timer at 1", "timer at 401", "timer at 801"],
        "failing": ["timer at 1"],
        "delayed": ["to self", "reply Accepted"],
        "full": ["from afar"],
        "heir": ["bequest"],
        "sending": ["reply Accepted", "timer at 301"],
        "newcomer": ["hello"],
        "retrying": ["faro: FARO"],
        "unsure": ["receipt: unknown"],
        "waiting": [],
    }
    assert {id: old.Ride.get(id, create=False).notes()[1:] for id in expected} == expected
    assert old.world["keys"] == [old.outside["idempotency_key"]]


def test_suspended_objects_stay_so_and_resume_where_they_died(old):
    old.box.settle()
    suspended = {each["id"]: each for each in old.box.operator.suspended()}
    assert {id: each["on"] for id, each in suspended.items()} == SUSPENDED
    assert suspended["delivered"]["waiting"] == ["Ride/waiting"]
    for id, each in suspended.items():
        assert each["since"] == START and each["cause"].endswith("ValueError: the world is broken")
        assert old.box.operator.resume("Ride", id)["answer"] == "Resumed"
    old.box.settle()
    assert {id: old.Ride.get(id).notes()[1:] for id in [*SUSPENDED, "waiting"]} == {
        "unloadable": [],
        "inbound": ["risked by ann"],
        "internal": ["risked by Ride/internal"],
        "delivered": ["risked by Ride/waiting", "behind"],
        "operation": ["bike: 14"],
        "waiting": ["reply Accepted"] * 2,
    }
    assert melee.send(old.Ride.get("inbound").risk, request_id="risk", sender="ann") == melee.Accepted(2)


def test_a_consumer_goes_on_from_its_cursor(old):
    [consumer] = old.box.operator.consumers()
    assert (consumer["name"], consumer["status"], consumer["unread"]) == ("bill", "failing", 2)
    old.box.settle()
    assert old.app.db.query("SELECT * FROM fares") == [{"ride": "paying", "cents": cents} for cents in (50, 150, 250)]


def test_a_session_cookie_is_still_good(old):
    old.box.client.cookies.update(old.outside["cookies"])
    assert old.box.client.get("/visit").json() == {"visits": 2}


@pytest.mark.parametrize("fixture", [HERE, format_2.HERE], ids=["format 1", "format 2"])
def test_the_commands_open_it(project, fixture):
    shutil.copytree(HERE, project.root, dirs_exist_ok=True)
    unpack(fixture, project.root)
    assert_everything_is_listed(project.json("objects", "--data", "data"))


def test_keyed_timers_a_huge_step_and_a_backup_of_format_2_are_whole(tmp_path):
    frozen = format_2.load()
    unpack(format_2.HERE, tmp_path)
    plan = frozen["Plan"].get("a", create=False)
    with sandbox_on(frozen["app"], tmp_path / "plans", START) as box:
        assert plan.size() == 300 * 4000
        assert [firing.key for firing in box.advance(14 * DAY)] == ["trial", "digest", "digest"]
        assert plan.notes() == ["backed up", "trial over", "digest", "digest"]
        box.operator.restore(box.data / "backups/early")
        assert plan.notes() == ["backed up"]


def test_a_clock_of_format_2_is_still_ahead_and_can_be_rewound(project):
    shutil.copy(format_2.HERE / "app.py", project.root)
    unpack(format_2.HERE, project.root)
    project.env["MELEE_DATA"] = "ahead"
    assert "3 d ahead" in project.melee("worker", "--port", "0").stderr
    assert project.json("call", "Plan", "a", "notes") == ["at the real time", "ahead"]
    project.json("rewind", "--yes")
    assert project.json("call", "Plan", "a", "notes") == ["at the real time"]
