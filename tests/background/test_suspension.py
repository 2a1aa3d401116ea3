"""A defect parks one object, whole, until an operator resumes it or discards its message."""

import logging
import threading

import pytest
from form import OUR_CODE
from support import crash_at_every_commit, wait_for

import melee
from melee import Accepted, App, Defect, Durable, RemoteError, Suspended, Unapplied

bugs = set()  # where the code raises; emptying it stands for a fix
SUSPENDED = Unapplied("Suspended")
RESUMED, DISCARDED = {"answer": "Resumed", "cause": None}, {"answer": "Discarded", "cause": None}


def trip(place, kind=ValueError):
    if place in bugs:
        raise kind(f"a bug in {place}")


@melee.operation
def charge(name):
    trip("charge")
    return name


@melee.operation(at_most_once=True)
def email(name):
    trip("email")
    return name


class Order(Durable):
    def on_load(self):
        trip("on_load")

    def on_timer(self):
        self.note("timer", Defect)

    def note(self, value, kind=None):
        self.storage.put("notes", [*self.notes(), str(value)])
        trip(value, kind or ValueError)
        return len(self.notes())

    def notes(self):
        return self.storage.get("notes", [])

    def arm(self, seconds):
        self.timer(after=seconds)

    def tell(self, to, value, after=None):
        self.outbox.send(Order.get(to).note, value, after=after)

    def ask(self, to, value):
        self.outbox.send(Order.get(to).note, value, then=self.answered)

    def answered(self, reply):
        self.note(reply.status)

    def start(self, name):
        self.outbox.start(name, globals()[name], f"{name} done", then=self.completed)

    def completed(self, result, name):
        self.note(result)


app = App(classes=[Order])
order, other = Order.get("o"), Order.get("other")


@pytest.fixture
def melee_app():
    return app


@pytest.fixture(autouse=True)
def no_bugs():
    bugs.clear()


def send(value, handle=order):
    return melee.send(handle.note, value, request_id=value)


def suspend(handle=order):
    bugs.add("poison")
    assert send("poison", handle) == SUSPENDED


def fix_and_resume(box):
    bugs.clear()
    assert box.operator.resume(Order, "o") == RESUMED
    box.settle()


def stored(box):
    return box.operator.inspect(Order, "o")


def test_a_message_that_raises_suspends_its_object_with_state_and_message_as_they_were(sandbox):
    order.note("before")
    suspend()
    assert stored(sandbox)["state"]["values"] == {"notes": ["before"]}
    assert [(each["method"], each["args"]) for each in stored(sandbox)["mailbox"]] == [("note", ["poison"])]
    [suspension] = sandbox.operator.suspended()
    assert suspension == {
        "class": "Order",
        "id": "o",
        "on": {"type": "Message", "kind": "Inbound", "method": "note"},
        "cause": suspension["cause"],
        "since": melee.now(),
        "waiting": [],
    }
    assert suspension["cause"].endswith("ValueError: a bug in poison")
    assert __file__ in suspension["cause"]
    assert OUR_CODE not in suspension["cause"]
    assert [row.status for row in Order.list()] == ["suspended"]
    assert other.note("unaffected") == 1


def test_a_call_that_raises_suspends_nothing_even_with_a_defect(sandbox):
    order.start("charge")
    with pytest.raises(RemoteError, match="Defect"):
        order.start("charge")
    assert sandbox.operator.suspended() == []


def test_a_suspended_object_refuses_calls_and_stores_no_new_message(sandbox):
    suspend()
    with pytest.raises(Suspended, match="melee inspect Order o"):
        order.notes()
    assert [send("new"), send("poison")] == [SUSPENDED, SUSPENDED]
    fix_and_resume(sandbox)
    assert order.notes() == ["poison"]


def test_a_reply_stored_earlier_is_still_given_while_suspended(sandbox):
    send("before")
    suspend()
    assert send("before") == Accepted(1)


@pytest.mark.parametrize("settled", [True, False])
def test_after_a_resume_the_message_is_applied_once_whichever_retry_finds_it(sandbox, settled):
    suspend()
    bugs.clear()
    assert sandbox.operator.resume(Order, "o") == RESUMED
    if settled:
        sandbox.settle()
    assert [send("next"), send("poison"), send("poison")] == [Accepted(2), Accepted(1), Accepted(1)]
    assert order.notes() == ["poison", "next"]


@pytest.mark.parametrize("how", ["unload", "restart", "crash"])
def test_a_fix_alone_resumes_nothing(sandbox, how):
    suspend()
    before = sandbox.operator.suspended()
    bugs.clear()
    getattr(sandbox, how)()
    sandbox.advance(365 * 86_400)
    assert sandbox.operator.suspended() == before
    assert send("poison") == SUSPENDED


def test_the_terminal_says_once_what_was_suspended_why_and_what_to_type(sandbox, caplog):
    caplog.set_level(logging.INFO, "melee")
    order.arm(1)
    other.tell("o", "waits")
    suspend()
    send("poison")
    sandbox.advance(86_400)
    sandbox.restart()
    sandbox.advance(86_400)
    [line] = caplog.messages
    for part in ("Order/o is suspended", "message note", "a bug in poison", "melee resume Order o"):
        assert part in line


def test_timers_and_delayed_messages_are_disarmed_until_the_resume(sandbox):
    order.arm(10)
    order.tell("o", "to itself", 5)
    order.tell("other", "to another", 5)
    order.tell("o", "still to come", 500)
    suspend()
    assert sandbox.advance(100) == []
    assert other.notes() == []
    fix_and_resume(sandbox)
    assert (order.notes(), other.notes()) == (["poison", "to itself", "timer"], ["to another"])
    sandbox.advance(400)
    assert order.notes()[-1] == "still to come"


def test_operations_run_to_their_end_and_their_results_queue_behind_the_message(sandbox):
    order.start("charge")
    order.start("email")
    suspend()
    sandbox.settle()
    assert [(each["kind"], each["args"][0]) for each in stored(sandbox)["mailbox"]] == [
        ("Inbound", "poison"),
        ("Internal", "charge done"),
        ("Internal", "email done"),
    ]
    sandbox.stub(charge, lambda name: "charged twice")
    sandbox.crash()
    fix_and_resume(sandbox)
    assert order.notes() == ["poison", "charge done", "email done"]


def test_results_queue_behind_a_firing_that_the_object_died_on(sandbox):
    bugs.add("timer")
    order.start("charge")
    order.arm(0)
    with pytest.raises(Suspended):
        order.notes()
    sandbox.settle()
    assert [each["method"] for each in stored(sandbox)["mailbox"]] == ["on_timer", "completed"]
    fix_and_resume(sandbox)
    assert order.notes() == ["timer", "charge done"]


def test_what_was_sent_before_the_suspension_is_still_delivered(sandbox):
    order.ask("other", "hello")
    suspend()
    sandbox.settle()
    assert other.notes() == ["hello"]
    fix_and_resume(sandbox)
    assert order.notes() == ["poison", "Accepted"]


def test_messages_wait_in_their_senders_which_are_listed_and_not_held_up(sandbox):
    bugs.add("poison")
    for value in ("first", "poison", "last"):
        other.ask("o", value)
    Order.get("third").tell("o", "from third")
    other.tell("third", "elsewhere")
    sandbox.settle(raises=False)
    assert sandbox.operator.suspended()[0]["waiting"] == ["Order/other", "Order/third"]
    assert (other.notes(), Order.get("third").notes()) == (["Accepted"], ["elsewhere"])
    sandbox.crash()
    sandbox.advance(30 * 86_400)
    assert sandbox.operator.suspended()[0]["waiting"] == ["Order/other", "Order/third"]
    fix_and_resume(sandbox)
    assert [note for note in order.notes() if note != "from third"] == ["first", "poison", "last"]
    assert order.notes().count("from third") == 1
    assert other.notes() == ["Accepted"] * 3


def test_a_resume_with_no_fix_is_resumed_and_suspends_again(sandbox):
    suspend()
    sandbox.advance(10)
    assert sandbox.operator.resume(Order, "o") == RESUMED
    sandbox.settle(raises=False)
    assert [each["since"] for each in sandbox.operator.suspended()] == [melee.now()]
    assert len(stored(sandbox)["mailbox"]) == 1


def test_a_discarded_message_stores_no_reply_so_its_retry_is_new(sandbox):
    order.start("charge")
    suspend()
    sandbox.settle()
    assert sandbox.operator.discard(Order, "o") == DISCARDED
    assert order.notes() == ["charge done"]
    bugs.clear()
    assert send("poison") == Accepted(2)


def test_a_discarded_message_of_another_object_is_not_delivered_again(sandbox):
    bugs.add("poison")
    other.ask("o", "poison")
    other.ask("o", "next")
    sandbox.settle(raises=False)
    assert sandbox.operator.discard(Order, "o") == DISCARDED
    sandbox.crash()
    sandbox.settle()
    assert (order.notes(), other.notes()) == (["next"], ["Rejected", "Accepted"])


def test_destroying_a_suspended_object_lets_the_waiting_messages_through_to_a_new_one(sandbox):
    order.note("before")
    suspend()
    other.tell("o", "waited")
    sandbox.settle()
    sandbox.operator.destroy(Order, "o")
    sandbox.settle()
    assert order.notes() == ["waited"]


def internal(method):
    return {"type": "Message", "kind": "Internal", "method": method}


@pytest.mark.parametrize(
    ("bug", "cause", "on", "notes"),
    [
        ("timer", lambda: order.arm(0), internal("on_timer"), ["timer"]),
        ("own", lambda: order.tell("o", "own", 0), internal("note"), ["own"]),
        ("Accepted", lambda: order.ask("other", "hello"), internal("answered"), ["Accepted"]),
        ("charge done", lambda: order.start("charge"), internal("completed"), ["charge done"]),
        ("charge", lambda: order.start("charge"), {"type": "Operation", "key": "charge"}, ["charge done"]),
        ("email", lambda: order.start("email"), {"type": "Operation", "key": "email"}, ["melee.UNKNOWN"]),
        ("on_load", lambda: send("refused"), {"type": "Activation"}, []),
    ],
)
def test_what_is_not_an_inbound_message_is_never_discarded_only_resumed(sandbox, bug, cause, on, notes):
    bugs.add(bug)
    cause()
    sandbox.advance(3600, raises=False)
    [suspension] = sandbox.operator.suspended()
    assert suspension["on"] == on
    assert f"a bug in {bug}" in suspension["cause"]
    assert sandbox.operator.discard(Order, "o")["answer"] == "NotDiscarded"
    assert sandbox.operator.suspended() == [suspension]
    fix_and_resume(sandbox)
    assert order.notes() == notes


def test_an_operation_that_died_runs_again_under_its_key_and_only_once_resumed(sandbox):
    keys = []
    sandbox.stub(charge, lambda name: (keys.append(melee.idempotency_key()), charge(name))[1])
    bugs.add("charge")
    order.start("charge")
    sandbox.settle(raises=False)
    sandbox.restart()
    sandbox.advance(3600)
    assert len(keys) == 1
    fix_and_resume(sandbox)
    assert keys == [keys[0]] * 2


def test_an_operation_that_dies_meanwhile_leaves_the_first_cause_standing(sandbox):
    order.start("charge")
    suspend()
    before = sandbox.operator.suspended()
    bugs.add("charge")
    sandbox.settle(raises=False)
    assert sandbox.operator.suspended() == before
    fix_and_resume(sandbox)
    assert order.notes() == ["poison", "charge done"]


def test_an_on_load_that_raises_on_stored_state_suspends_and_keeps_the_timer(sandbox):
    order.arm(10)
    sandbox.unload()
    bugs.add("on_load")
    sandbox.advance(60, raises=False)
    assert sandbox.operator.suspended()[0]["on"] == {"type": "Activation"}
    fix_and_resume(sandbox)
    assert order.notes() == ["timer"]


@pytest.mark.parametrize("call", ["resume", "discard"])
def test_code_that_dies_on_the_stored_state_is_still_suspended_and_keeps_the_message(sandbox, call):
    suspend()
    bugs.add("on_load")
    result = getattr(sandbox.operator, call)(Order, "o")
    assert result["answer"] == "StillSuspended"
    assert "a bug in on_load" in result["cause"]
    assert sandbox.operator.suspended()[0]["cause"] == result["cause"]
    fix_and_resume(sandbox)
    assert order.notes() == ["poison"]


@pytest.mark.parametrize("call", ["resume", "discard"])
def test_a_healthy_object_is_not_suspended_and_an_absent_one_not_found(sandbox, call):
    order.note("fine")
    assert getattr(sandbox.operator, call)(Order, "o") == {"answer": "NotSuspended", "cause": None}
    assert getattr(sandbox.operator, call)(Order, "absent") == {"answer": "NotFound", "cause": None}
    assert Order.count() == 1


def test_a_failure_of_the_runtime_suspends_nothing_and_loses_nothing(sandbox):
    class Tight(Durable):
        def limit(self, pages):
            self.storage.query(f"PRAGMA max_page_count = {pages}")  # SQLite then reports a full disk

        def fill(self):
            self.storage.put("big", "x" * 100_000)
            return self.storage.put("fills", self.storage.get("fills", 0) + 1)

        def pass_on(self):
            self.outbox.send(Tight.get("t").fill)

    sandbox.restart(App(classes=[Tight]))
    Tight.get("t").limit(1)
    with pytest.raises(RemoteError, match="full"):
        melee.send(Tight.get("t").fill, request_id="1")
    Tight.get("t").limit(1)
    Tight.get("sender").pass_on()
    sandbox.settle(raises=False)
    assert sandbox.operator.suspended() == []
    sandbox.unload()  # which lifts the limit
    sandbox.advance(2)
    assert melee.send(Tight.get("t").fill, request_id="1") == Accepted(2)


@pytest.mark.parametrize("call", ["resume", "discard"])
def test_a_crash_at_any_commit_of_a_suspension_neither_loses_nor_doubles_a_message(call):
    verdicts = set()

    def scenario(box):
        bugs.add("poison")
        other.tell("o", "poison")
        other.tell("o", "next")
        other.note("sent")
        box.settle(raises=False)
        if call == "resume":
            bugs.clear()
        getattr(box.operator, call)(Order, "o")
        box.settle()

    def verify(box):
        box.settle(raises=False)
        getattr(box.operator, call)(Order, "o")
        box.settle()
        if other.notes():
            verdicts.add(tuple(order.notes()))

    crash_at_every_commit(app, scenario, verify)
    assert verdicts == {("poison", "next") if call == "resume" else ("next",)}


def test_a_resume_keeps_an_operation_that_is_still_running(tmp_path):
    runs, go = [], threading.Event()

    @melee.operation(at_most_once=True)
    def slow():
        runs.append(go.wait(30))
        return "finished"

    class Patient(Order):
        def setup(self):
            self.outbox.start("slow", slow, then=self.note)

    patient = Patient.get("p")
    with App(classes=[Patient]).open(data=tmp_path) as opened:
        suspend(patient)
        bugs.clear()
        assert opened.operator.resume(Patient, "p") == RESUMED
        assert patient.notes() == ["poison"]
        go.set()
        wait_for(lambda: len(patient.notes()) > 1)
        assert (patient.notes(), runs) == (["poison", "finished"], [True])


def test_a_suspension_lasts_through_a_reload_and_the_resume_runs_the_new_code(project):
    code = """
        import melee

        app = melee.App()

        class Order(melee.Durable):
            def pay(self):
                return 1 / 0

        @app.get("/")
        def pay(request):
            return vars(melee.send(Order.get("o").pay, request_id="1"))
    """
    project.write("app.py", code)
    server = project.start()
    assert server.get("/").json() == {"status": "Suspended"}
    project.write("app.py", code.replace("1 / 0", "'paid'"))
    server.wait_for_output("reloaded")
    assert server.get("/").json() == {"status": "Suspended"}
    assert project.json("resume", "Order", "o") == RESUMED
    assert server.get("/").json() == {"status": "Accepted", "value": "paid"}
