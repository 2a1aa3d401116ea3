"""`self.outbox.send`: messages leave when their step commits, and arrive exactly once, in order."""

from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import crash_at_every_commit, wait_for

import melee
from melee import App, Durable, Reject, RemoteError


class Node(Durable):
    def tell(self, to, values, options=None):
        for value in values:
            self.outbox.send(Node.get(to).note, value, **options or {})

    def ask(self, to, method, args, create=True):
        self.outbox.send(getattr(Node.get(to, create=create), method), *args, then=self.answered)

    def answered(self, reply):
        self.note(vars(reply))

    def note(self, value):
        self.storage.put("notes", [*self.notes(), value])
        self.storage.put("last", {"sender": melee.sender(), "at": melee.now()})
        return len(self.notes())

    def refuse(self, outcome=None):
        self.note("rolled back")
        raise Reject("out of stock")

    def notes(self):
        return self.storage.get("notes", [])

    def last(self):
        return self.storage.get("last")

    def cancel(self, key):
        return self.outbox.cancel(key)

    def pending(self):
        return self.outbox.pending()

    def leave(self):
        self.destroy()

    def run(self, name):
        """Runs a test's own function as a step."""
        return scripts[name](self)

    def _private(self):
        self.note("private")


app = App(classes=[Node])
a, b, c = map(Node.get, "abc")
scripts = {}


def step(handle, script):
    scripts["script"] = script
    return handle.run("script")


@pytest.fixture
def melee_app():
    return app


def test_a_message_arrives_after_its_step_and_names_its_sender(sandbox):
    a.tell("b", [1])
    assert [row.id for row in Node.list()] == ["a"]
    sandbox.settle()
    assert b.notes() == [1]
    assert b.last()["sender"] == "Node/a"


def test_a_step_that_raises_sends_and_cancels_nothing(sandbox):
    a.tell("b", ["kept"], {"after": 5, "key": "k"})

    def script(self):
        self.tell("b", ["at once"])
        self.tell("a", ["to self"])
        self.tell("b", ["delayed"], {"after": 1, "key": "other"})
        self.cancel("k")
        raise ValueError

    with pytest.raises(RemoteError):
        step(a, script)
    assert a.pending() == ["k"]
    sandbox.advance(10)
    assert (a.notes(), b.notes()) == ([], ["kept"])


def test_a_nested_transaction_that_raises_takes_back_only_its_own_messages(sandbox):
    def script(self):
        self.tell("b", [1])
        with pytest.raises(ValueError), self.storage.transaction():
            self.tell("b", [2])
            raise ValueError
        self.tell("b", [3])

    step(a, script)
    sandbox.settle()
    assert b.notes() == [1, 3]


def test_arguments_are_copied_as_they_are_sent(sandbox):
    def script(self):
        value = [1]
        self.outbox.send(b.note, value)
        value.append(2)

    step(a, script)
    sandbox.settle()
    assert b.notes() == [[1]]


@pytest.mark.parametrize("to", ["a", "b"])
def test_hundreds_of_messages_arrive_in_order(sandbox, to):
    a.tell(to, list(range(300)))
    a.tell(to, list(range(300, 400)))
    sandbox.settle()
    assert Node.get(to).notes() == list(range(400))


def test_a_call_does_not_overtake_what_an_object_sent_itself(sandbox):
    step(a, lambda self: self.outbox.send(self._private))
    assert a.notes() == ["private"]


def test_two_objects_can_send_to_each_other(sandbox):
    a.ask("b", "tell", ["a", ["back"]])
    sandbox.settle()
    assert "back" in a.notes()


@pytest.mark.parametrize("to", ["b", "a"], ids=["another object", "itself"])
def test_then_gets_the_reply(sandbox, to):
    a.ask(to, "cancel", ["k"])
    a.ask(to, "refuse", [])
    sandbox.settle()
    assert a.notes() == [{"status": "Accepted", "value": False}, {"status": "Rejected", "reason": "out of stock"}]


def test_then_hears_that_there_is_no_such_object(sandbox):
    a.ask("b", "note", [1], False)
    sandbox.settle()
    assert a.notes() == [{"status": "NotFound"}]
    assert Node.count() == 1


def test_a_rejected_message_is_rolled_back_and_holds_up_no_other(sandbox):
    step(a, lambda self: self.outbox.send(b.refuse))
    a.tell("b", [1])
    sandbox.settle()
    assert b.notes() == [1]


@pytest.mark.parametrize("to", ["a", "b"])
@pytest.mark.parametrize(
    "when", [{"after": 60}, {"after": timedelta(minutes=1)}, {"at": 1060}, {"at": datetime.fromtimestamp(1060, UTC)}]
)
def test_a_delayed_message_arrives_at_its_time_through_a_crash(to, when):
    with app.sandbox(start=1000) as box:
        step(a, lambda self: self.tell(to, [1], when))
        box.crash()
        box.advance(59)
        assert Node.get(to).notes() == []
        box.advance(100)
        assert Node.get(to).notes() == [1]
        assert Node.get(to).last()["at"] == 1060


@pytest.mark.parametrize("to", ["a", "b"])
def test_overdue_messages_arrive_in_order_of_time_and_then_of_sending(sandbox, to):
    a.tell(to, ["c"], {"after": 30})
    a.tell(to, ["a1", "a2"], {"after": 10})
    a.tell(to, ["b"], {"after": 20})
    sandbox.jump(60)
    sandbox.settle()
    assert Node.get(to).notes() == ["a1", "a2", "b", "c"]


def test_keys_are_named_timers(sandbox):
    a.tell("a", ["first"], {"after": 10, "key": "remind"})
    a.tell("b", ["other"], {"after": 15, "key": "close"})
    a.tell("a", ["second"], {"after": 20, "key": "remind"})
    assert a.pending() == ["close", "remind"]
    sandbox.advance(15)
    assert (a.notes(), b.notes(), a.pending()) == ([], ["other"], ["remind"])
    sandbox.advance(5)
    assert (a.notes(), a.pending()) == (["second"], [])


def test_a_message_sent_at_once_replaces_the_delayed_one_under_its_key(sandbox):
    a.tell("b", ["later"], {"after": 10, "key": "k"})
    a.tell("b", ["now", "now again"], {"key": "k"})
    sandbox.advance(10)
    assert b.notes() == ["now", "now again"]


def test_cancel_drops_a_delayed_message_and_says_whether_there_was_one(sandbox):
    a.tell("b", [1], {"after": 10, "key": "k"})
    assert (a.cancel("k"), a.cancel("k"), a.pending()) == (True, False, [])
    sandbox.advance(10)
    assert b.notes() == []


def test_a_late_cancel_does_not_beat_an_overdue_message(sandbox):
    a.tell("b", [1], {"after": 10, "key": "k"})
    sandbox.jump(10)
    assert a.cancel("k") is False
    sandbox.settle()
    assert b.notes() == [1]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (lambda self: self.outbox.send(b.note), "value"),
        (lambda self: self.outbox.send(b.note, {1}), "set"),
        (lambda self: self.outbox.send(Node.note, 1), "a method of a handle"),
        (lambda self: self.outbox.send(b.note, 1, after=1, at=1), "not both"),
        (lambda self: self.outbox.send(b.note, 1, after=1, key=1), "key"),
        (lambda self: self.outbox.send(b.note, 1, then=b.note), "a method of this object"),
        (lambda self: self.outbox.send(b.note, 1, then=self.notes), "1 argument"),
        (lambda self: self.outbox.send(b.note, 1, then=lambda reply: None), "then="),
    ],
)
def test_a_malformed_message_fails_the_step_that_sends_it(sandbox, script, words):
    with pytest.raises(RemoteError, match=f"TypeError.*{words}"):
        step(a, script)


def test_messages_wait_in_order_for_a_receiver_that_cannot_be_created_yet(sandbox):
    def broken_setup(self):
        raise ValueError("not yet")

    a.tell("b", [1, 2])
    sandbox.restart(App(classes=[type("Node", (Node,), {"setup": broken_setup})]))
    sandbox.advance(3600, raises=False)
    assert [(row.id, row.status) for row in Node.list()] == [("a", "ok")]
    sandbox.restart(app)
    sandbox.settle()
    assert b.notes() == [1, 2]


def test_a_destroyed_sender_still_delivers_and_then_its_file_goes(sandbox):
    a.tell("b", ["at once"])
    a.tell("b", ["delayed"], {"after": 10})
    a.tell("a", ["to itself"], {"after": 10})
    a.leave()
    sandbox.crash()
    sandbox.advance(10)
    assert b.notes() == ["at once", "delayed"]
    assert [row.id for row in Node.list()] == ["b"]
    assert [path.stem for path in sandbox.data.glob("objects/*/*.sqlite")] == ["b"]


def test_a_recreated_sender_keeps_the_order_and_gets_no_reply_meant_for_the_old_one(sandbox):
    a.ask("b", "note", [1])
    a.tell("b", [3], {"after": 5, "key": "k"})
    a.leave()
    assert a.pending() == []
    a.tell("b", [2])
    sandbox.advance(5)
    assert (a.notes(), b.notes()) == ([], [1, 2, 3])


def test_a_recreated_sender_is_not_mistaken_for_a_repeat(sandbox):
    for _ in range(3):
        a.tell("b", ["hello"])
        a.leave()
        sandbox.settle()
    assert b.notes() == ["hello"] * 3


def test_delivery_is_exactly_once_whichever_commit_a_crash_follows():
    def script(self):
        self.ask("b", "note", [1])
        self.ask("b", "refuse", [])
        self.ask("b", "tell", ["c", ["relayed"]])
        self.tell("b", [2], {"after": 5})
        self.storage.put("sent", True)

    def scenario(box):
        step(a, script)
        box.advance(5)

    def verify(box):
        box.advance(5)
        sent = step(a, lambda self: self.storage.get("sent"))
        statuses = [reply["status"] for reply in a.notes()]
        expected = (["Accepted", "Rejected", "Accepted"], [1, 2], ["relayed"]) if sent else ([], [], [])
        assert (statuses, b.notes(), c.notes()) == expected

    crash_at_every_commit(app, scenario, verify)


def test_a_message_that_destroys_its_receiver_is_applied_once_and_leaves_no_file():
    def script(self):
        self.outbox.send(b.tell, "c", ["last words"])
        self.outbox.send(b.leave)
        self.destroy()

    def verify(box):
        box.advance(timedelta(days=2))
        assert [(row.id, Node.get(row.id).notes()) for row in Node.list()] in ([], [("a", [])], [("c", ["last words"])])
        assert len(list(box.data.glob("objects/*/*.sqlite"))) == Node.count()

    crash_at_every_commit(app, lambda box: (step(a, script), box.settle()), verify)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(["a", "a", "b", "b", "leave", "settle", "unload", "restart", "crash"]), max_size=16))
def test_each_pair_keeps_its_order_through_any_interruptions(actions):
    with app.sandbox() as box:
        for count, action in enumerate(actions):
            if action in "ab":
                Node.get(action).tell("c", [[action, count]])
            else:
                getattr(a if action == "leave" else box, action)()
        box.settle()
        by_sender = sorted(c.notes(), key=lambda note: note[0])
        assert by_sender == sorted([action, count] for count, action in enumerate(actions) if action in "ab")


def test_senders_on_real_threads_each_keep_their_order(tmp_path):
    with app.open(data=tmp_path):
        for batch in range(4):
            for sender in (a, b):
                sender.tell("c", [[sender.id, batch * 10 + n] for n in range(10)])
        wait_for(lambda: len(c.notes()) >= 80)
        assert sorted(c.notes(), key=lambda note: note[0]) == [[id, n] for id in "ab" for n in range(40)]


class Gatherer(Durable):
    def begin(self, values):
        self.outbox.send(self._keep, *values)

    def _keep(self, first, *rest):
        self.storage.put("kept", [first, *rest])

    def kept(self):
        return self.storage.get("kept")


@pytest.mark.parametrize("values", [[1], [1, 2], [1, 2, 3]], ids=len)
def test_a_private_method_with_star_args_gets_every_argument(values):
    with App(classes=[Gatherer]).sandbox():
        Gatherer.get("g").begin(values)
        assert Gatherer.get("g").kept() == values


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if (each.name, each.levelname) == ("melee", "WARNING")]


@pytest.mark.parametrize("after", [None, 5])
@pytest.mark.parametrize("target", [lambda self: b, lambda self: a, lambda self: self], ids=["other", "own id", "self"])
def test_a_message_that_is_rejected_with_no_then_is_one_warning(sandbox, caplog, target, after):
    step(a, lambda self: self.outbox.send(target(self).refuse, after=after))
    sandbox.advance(60)
    [warning] = warnings(caplog)
    assert "Node/a" in warning and "refuse" in warning and "out of stock" in warning


def test_a_message_that_finds_no_object_with_no_then_is_one_warning(sandbox, caplog):
    step(a, lambda self: self.outbox.send(Node.get("absent", create=False).note, 1))
    sandbox.advance(60)
    [warning] = warnings(caplog)
    assert "Node/a" in warning and "Node/absent" in warning


@melee.operation
def succeed():
    pass


@melee.operation
def fail():
    raise ValueError


@pytest.mark.parametrize(
    "script",
    [
        lambda self: self.outbox.send(b.note, 1, then=self.refuse),
        lambda self: self.outbox.start("k", succeed, then=self.refuse),
        lambda self: self.outbox.start("k", fail, failed=self.refuse),
    ],
    ids=["a message's then", "an operation's then", "failed"],
)
def test_a_then_that_rejects_is_one_warning(sandbox, caplog, script):
    step(a, script)
    sandbox.advance(60)
    [warning] = [each for each in warnings(caplog) if "out of stock" in each]
    assert "Node/a" in warning and "refuse" in warning


def test_a_reply_that_somebody_gets_or_an_accepted_one_is_no_warning(sandbox, caplog):
    a.ask("b", "refuse", [])
    a.ask("absent", "note", [1], False)
    step(a, lambda self: self.outbox.send(self.refuse, then=self.answered))
    a.tell("b", [1])
    assert melee.send(b.refuse, request_id="1").status == "Rejected"
    sandbox.advance(60)
    assert (len(a.notes()), warnings(caplog)) == (3, [])
