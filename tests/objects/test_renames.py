"""A class that is gone from the code leaves orphans, which `App(renames=)` adopts."""

import pytest
from contract_app import corrupt, remote_error
from support import crash_at_every_commit, wait_for

import melee
from melee import Accepted, App, Durable


class Old(Durable):
    def arm(self):
        self.timer(after=60)

    def on_timer(self):
        self.note("fired")

    def note(self, value):
        self.storage.put("notes", [*self.notes(), value])
        return type(self).__name__

    def notes(self):
        return self.storage.get("notes", [])

    def tell(self, class_name, id, values, after=None):
        for value in values:
            self.outbox.send(globals()[class_name].get(id).note, value, after=after)

    def poison(self):
        if type(self) is Old:
            raise ValueError("poison")
        self.note("cured")

    @melee.projection(index=("notes",))
    def view(self):
        return {"notes": len(self.notes())}


class New(Old):
    pass


class Peer(Old):
    pass


before, forgetful = App(classes=[Old, Peer]), App(classes=[New, Peer])
after = App(classes=[New, Peer], renames={"Old": "New"})
old, new, peer = Old.get("x"), New.get("x"), Peer.get("p")


@pytest.fixture
def melee_app():
    return before


def listing(box):
    return [(row["class"], row["id"], row["status"]) for row in box.operator.objects()]


def test_orphans_are_kept_whole_and_wake_when_their_class_is_back(sandbox):
    old.arm()
    peer.tell("Old", "x", ["waited"])
    sandbox.restart(forgetful)
    assert sandbox.advance(7 * 86_400) == []
    assert listing(sandbox) == [("Old", "x", "orphaned"), ("Peer", "p", "ok")]
    sandbox.restart(before)
    assert len(sandbox.advance(86_400)) == 1
    assert old.notes() == ["fired", "waited"]


def test_a_rename_adopts_state_timers_replies_and_projections(sandbox):
    old.arm()
    melee.send(old.note, "before", request_id="1")
    created = Old.list()[0].created_at
    sandbox.advance(10)
    sandbox.restart(after)
    assert listing(sandbox) == [("New", "x", "ok")]
    assert [row.created_at for row in New.list(where={"notes": 1})] == [created]
    assert melee.send(new.note, "before", request_id="1") == Accepted("Old")
    assert [str(firing) for firing in sandbox.advance(50)] == ["timer New/x -> on_timer"]
    sandbox.restart(forgetful)
    assert new.notes() == ["before", "fired"]


def test_stored_messages_to_and_from_the_old_name_arrive(sandbox):
    peer.tell("Old", "x", ["to an adopted object"], 5)
    peer.tell("Old", "unborn", ["to a new object"], 5)
    old.tell("Old", "x", ["to itself"], 6)
    old.tell("Peer", "p", ["from an adopted object"])
    sandbox.restart(after)
    sandbox.advance(6)
    assert new.notes() == ["to an adopted object", "to itself"]
    assert (New.get("unborn").notes(), peer.notes()) == (["to a new object"], ["from an adopted object"])


def test_messages_to_the_new_name_do_not_overtake_those_to_the_old(sandbox):
    peer.tell("Old", "x", list(range(300)))
    sandbox.restart(after)
    peer.tell("New", "x", [300])
    sandbox.settle()
    assert new.notes() == list(range(301))


def test_a_suspended_object_is_checked_and_resumed_under_its_new_name(sandbox):
    melee.send(old.poison, request_id="1")
    peer.tell("Old", "x", ["waited"])
    assert sandbox.check(forgetful)["active"]["failing"] == 1
    assert [(tally["checked"], tally["failing"]) for tally in sandbox.check(after).values()] == [(1, 0), (1, 0)]
    assert listing(sandbox)[0] == ("Old", "x", "suspended")
    sandbox.restart(after)
    sandbox.settle()
    assert [(each["class"], each["waiting"]) for each in sandbox.operator.suspended()] == [("New", ["Peer/p"])]
    assert sandbox.operator.resume(New, "x")["answer"] == "Resumed"
    sandbox.settle()
    assert new.notes() == ["cured", "waited"]


def test_an_object_under_both_names_is_overwritten_by_neither(sandbox, caplog):
    old.note("old")
    sandbox.restart(forgetful)
    new.note("new")
    sandbox.restart(after)
    assert "Old/x stays orphaned" in caplog.text
    assert new.notes() == ["new"]
    assert sandbox.operator.inspect("Old", "x")["state"]["values"] == {"notes": ["old"]}


@pytest.mark.parametrize("renames", [{"Old": "Missing"}, {"Peer": "New"}])
def test_a_rename_must_lead_from_a_class_that_is_gone_to_one_that_is_there(renames):
    with pytest.raises(melee.BuildError, match="renames"):
        App(classes=[New, Peer], renames=renames).sandbox()


def test_a_crash_at_any_commit_of_a_rename_loses_no_object():
    def scenario(box):
        for id in "xy":
            Old.get(id).arm()
        peer.note("both are armed")
        box.restart(after)

    def verify(box):
        box.restart(after)
        if peer.notes():
            fired.append(sorted(firing.name for firing in box.advance(60)))
            assert sorted(listing(box)) == [("New", "x", "ok"), ("New", "y", "ok"), ("Peer", "p", "ok")]

    fired = []
    crash_at_every_commit(before, scenario, verify)
    assert len(fired) > 2
    assert fired == [["New/x", "New/y"]] * len(fired)


def test_stored_work_survives_moving_its_class_and_operation_to_another_module(project):
    code = """
        @melee.operation
        def fetch():
            return __name__

        class Feed(melee.Durable):
            def setup(self):
                self.outbox.start("k", fetch, then=self.done)

            def done(self, result):
                self.storage.put("from", result)

            def source(self):
                return self.storage.get("from")
    """
    project.write("app.py", "        import melee\n        app = melee.App()\n" + code)
    assert project.json("call", "Feed", "f", "source") is None
    project.write("app.py", "import melee\napp = melee.App()\n")
    project.write("lib/feeds.py", "        import melee\n" + code)
    project.start("worker")
    assert wait_for(lambda: project.json("call", "Feed", "f", "source")) == "lib.feeds"


def test_a_corrupt_file_fails_its_own_object_alone_and_is_adopted_once_it_is_restored(sandbox):
    old.note("kept"), Old.get("y").note("sound")
    sandbox.unload()
    sound = (sandbox.data / "objects/Old/x.sqlite").read_bytes()
    corrupt(sandbox, "Old/x")
    sandbox.restart(after)
    assert New.get("y").notes() == ["sound"]
    with remote_error("StorageError", "New/x.sqlite"):
        new.notes()
    (sandbox.data / "objects/New/x.sqlite").write_bytes(sound)
    assert new.notes() == ["kept"]
