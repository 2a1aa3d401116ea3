"""What is overdue goes before what arrives, and one object's trouble stays its own."""

import pytest
from contract_app import corrupt

import melee
from melee import App, Durable, RemoteError, now


class Auction(Durable):
    def plan(self, how):
        self.storage.put("close_at", now() + 20)
        if how == "timer":
            self.timer(after=10)
        else:
            self.outbox.send(self._open, after=10)

    def on_timer(self):
        if self.storage.get("state") is None:
            self.storage.put("state", "open")
            self.timer(at=self.storage.get("close_at"))
        else:
            self._close()

    def _open(self):
        self.storage.put("state", "open")
        self.outbox.send(self._close, at=self.storage.get("close_at"))

    def _close(self):
        self.storage.put("state", "closed")

    def state(self):
        return self.storage.get("state")


class Neighbour(Durable):
    def ping(self):
        return "pong"

    def call_back(self):
        return Diary.get("a").notes()


class Diary(Durable):
    def arm(self, action):
        self.storage.put("action", action)
        self.timer(after=10)

    def on_timer(self):
        getattr(self, self.storage.get("action"))("timer")

    def later(self, action):
        self.outbox.send(getattr(self, action), "delayed", after=10)

    def ask(self):
        self.outbox.send(Neighbour.get("n").ping, then=self._answered)

    def _answered(self, reply):
        self.note("reply")

    def note(self, text):
        self.storage.put("notes", [*self.notes(), text])

    def visit(self, text):
        Neighbour.get("n").ping()
        self.note(text)

    def repeat(self, text):
        self.note(now())
        self.timer(after=10)

    def record(self, text):
        app.db.run("INSERT INTO records VALUES (?)", text)
        self.note(text)

    def notes(self):
        return self.storage.get("notes", [])

    def collect(self, item, items=[]):  # noqa: B006
        items.append(item)
        return items


app = App(classes=[Auction, Neighbour, Diary])


@pytest.fixture
def melee_app():
    return app


def corrupt_the_neighbour(sandbox):
    """Gives a function that mends it."""
    Neighbour.get("n").ping()
    return corrupt(sandbox, "Neighbour/n")


@pytest.mark.parametrize("how", ["timer", "message"])
def test_a_deadline_that_an_overdue_job_sets_is_not_beaten_either(sandbox, how):
    Auction.get("a").plan(how)
    sandbox.jump(100)
    assert Auction.get("a").state() == "closed"


def test_an_overdue_timer_goes_before_a_reply(sandbox):
    diary = Diary.get("a")
    diary.arm("note")
    diary.ask()
    sandbox.jump(100)
    sandbox.settle()
    assert diary.notes() == ["timer", "reply"]


def test_a_timer_that_meets_a_broken_neighbour_is_failing_and_its_object_answers(sandbox):
    mend, diary = corrupt_the_neighbour(sandbox), Diary.get("a")
    diary.arm("visit")
    sandbox.jump(10)
    assert (diary.notes(), Diary.list()[0]["status"]) == ([], "failing")
    mend()
    sandbox.advance(2)
    assert (diary.notes(), Diary.list()[0]["status"]) == (["timer"], "ok")


def test_a_message_that_meets_a_broken_neighbour_holds_up_messages_but_no_call(sandbox):
    mend, diary = corrupt_the_neighbour(sandbox), Diary.get("a")
    diary.later("visit")
    sandbox.advance(10, raises=False)
    assert (diary.notes(), Diary.list()[0]["status"]) == ([], "ok")
    with pytest.raises(RemoteError, match="n.sqlite"):
        melee.send(diary.note, "sent", request_id="1")
    mend()
    assert melee.send(diary.note, "sent", request_id="1").status == "Accepted"
    assert diary.notes() == ["delayed", "sent"]


def test_a_message_that_meets_a_broken_neighbour_does_not_put_the_timer_on_its_backoff(sandbox):
    corrupt_the_neighbour(sandbox)
    diary, start = Diary.get("a"), now()
    diary.arm("repeat")
    diary.later("visit")
    sandbox.advance(105, raises=False)
    assert diary.notes() == pytest.approx([start + seconds for seconds in range(10, 101, 10)], abs=0.001, rel=0)


def test_a_firing_ahead_of_a_call_is_no_part_of_the_callers_transaction(sandbox):
    app.db.exec("CREATE TABLE records (text)")
    diary = Diary.get("a")
    diary.arm("record")
    sandbox.jump(10)
    with pytest.raises(RemoteError, match="app.db -> Diary/a -> app.db"), app.db.transaction():
        app.db.run("INSERT INTO records VALUES ('caller')")
        diary.notes()
    sandbox.settle()
    assert (diary.notes(), app.db.query("SELECT * FROM records")) == (["timer"], [{"text": "timer"}])


def test_a_message_is_not_blamed_for_a_cycle_with_the_call_that_it_ran_ahead_of(sandbox):
    Diary.get("a").later("visit")
    sandbox.jump(10)
    with pytest.raises(RemoteError, match="cycle"):
        Neighbour.get("n").call_back()
    sandbox.settle()
    assert Diary.get("a").notes() == ["delayed"]


def test_a_list_as_a_default_is_not_shared(sandbox):
    assert [Diary.get(id).collect(id) for id in "aab"] == [["a"], ["a"], ["b"]]
