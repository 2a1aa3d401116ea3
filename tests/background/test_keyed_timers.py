"""An object has any number of timers, each under a key, and each with a method and its arguments."""

import contextlib

import pytest
from contract_app import Tally, remote_error
from support import crash_at_every_commit

import melee
from melee import App, Defect, Durable, Suspended

START = 1_900_000_000
ONCE = {"every": None, "cron": None, "tz": None}


class Plan(Durable):
    """A test sets `action` to a step, and `trouble` to what the firings of some texts raise."""

    action, trouble = None, None

    def act(self):
        return Plan.action(self)

    def on_timer(self):
        self.remind("on_timer")

    def remind(self, text):
        self.storage.put("notes", [*self.notes(), text])
        if Plan.trouble and text in Plan.trouble:
            raise Plan.trouble[text](f"no {text}")

    def _end_trial(self):
        self.remind("trial")

    def _note_timers(self):
        self.remind([[timer["key"], timer["at"] - START] for timer in self.timers()])

    def _cancel(self, key):
        self.cancel_timer(key)

    def _grow(self, items):
        items.append("more")
        self.remind(str(items))

    def _close(self):
        self.destroy()

    async def _fetch(self):
        pass

    def notes(self):
        return self.storage.get("notes", [])

    @melee.projection
    def summary(self):
        return {"timers": len(self.timers())}


APP, plan = App(classes=[Plan, Tally]), Plan.get("p")


@pytest.fixture
def box():
    with APP.sandbox(start=START) as box:
        yield box
    Plan.trouble = None


def step(*actions):
    """Runs each `action(self)` in one step, and gives the last one's result."""
    Plan.action = lambda self: [action(self) for action in actions][-1]
    return plan.act()


def reminder(text, **when):
    """An action that sets a timer, under the text as its key."""
    return lambda self: self.timer(self.remind, text, key=text, **when)


def keys(self):
    return [timer["key"] for timer in self.timers()]


def fired(firings):
    return [(firing.key, firing.at - START) for firing in firings]


def test_each_timer_runs_its_method_with_its_arguments_under_its_key(box, caplog):
    caplog.set_level("INFO", "melee")
    step(lambda self: self.timer(self._end_trial, after=30), reminder("weekly", after=20))
    step(lambda self: self.timer(after=10), lambda self: self.timer(key="again", after=40))
    firings = box.advance(100)
    assert fired(firings) == [("on_timer", 10), ("weekly", 20), ("_end_trial", 30), ("again", 40)]
    assert [firing.method for firing in firings] == ["on_timer", "remind", "_end_trial", "on_timer"]
    assert plan.notes() == ["on_timer", "weekly", "trial", "on_timer"]
    assert [str(firing) for firing in firings] == [f"timer Plan/p -> {firing.method}" for firing in firings]
    assert caplog.messages == [str(firing) for firing in firings]


def test_setting_a_key_replaces_that_timer_alone_with_its_method_arguments_and_schedule(box):
    step(reminder("a", every=10), reminder("b", after=20))
    step(lambda self: self.timer(self._end_trial, key="a", after=30))
    assert fired(box.advance(100)) == [("b", 20), ("a", 30)]
    assert plan.notes() == ["b", "trial"]


def test_a_method_has_one_timer_whatever_its_arguments_unless_keys_are_given(box):
    step(lambda self: self.timer(self.remind, "first", after=1), lambda self: self.timer(self.remind, "last", after=2))
    assert (fired(box.advance(100)), plan.notes()) == ([("remind", 2)], ["last"])


def test_the_timer_that_names_no_method_is_the_timer_on_timer(box):
    step(lambda self: self.timer(after=10), lambda self: self.timer(self.on_timer, after=20))
    assert fired(box.advance(100)) == [("on_timer", 20)]


@pytest.mark.parametrize(
    ("cancel", "left"),
    [
        (lambda self: self.cancel_timer(), ["_end_trial", "a"]),
        (lambda self: self.cancel_timer(self.on_timer), ["_end_trial", "a"]),
        (lambda self: self.cancel_timer(self._end_trial), ["on_timer", "a"]),
        (lambda self: self.cancel_timer("_end_trial"), ["on_timer", "a"]),
        (lambda self: self.cancel_timer(key="a"), ["on_timer", "_end_trial"]),
        (lambda self: self.cancel_timer(self.remind), ["on_timer", "_end_trial", "a"]),
        (lambda self: self.cancel_timer("never set"), ["on_timer", "_end_trial", "a"]),
    ],
    ids=["nothing", "on_timer", "a method", "its name", "a key", "a method under another key", "an unknown key"],
)
def test_cancelling_takes_a_key_or_a_method_and_leaves_the_other_timers(box, cancel, left):
    step(lambda self: self.timer(after=1), lambda self: self.timer(self._end_trial, after=2), reminder("a", after=3))
    assert step(cancel, keys) == left
    assert [firing.key for firing in box.advance(100)] == left


def test_timers_are_listed_soonest_first_with_all_that_was_given(box):
    expected = [
        {"key": "on_timer", "method": "on_timer", "args": [], "at": START + 5} | ONCE,
        {"key": "_grow", "method": "_grow", "args": [["é", {"n": None}]], "at": START + 60} | ONCE | {"every": 60},
        {"key": "digest", "method": "remind", "args": ["digest"], "at": 1_900_051_200}
        | {"every": None, "cron": "0 9 * * *", "tz": "Europe/Berlin"},
    ]
    setting = (
        reminder("digest", cron="0 9 * * *", tz="Europe/Berlin"),
        lambda self: self.timer(self._grow, ["é", {"n": None}], every=60),
        lambda self: self.timer(after=5),
    )
    assert step(*setting, Plan.timers) == expected
    box.crash()
    assert step(Plan.timers) == box.operator.inspect(Plan, "p")["timers"] == expected
    assert Plan.list()[0]["timer_at"] == box.operator.inspect(Plan, "p")["timer_at"] == START + 5


def test_a_step_sees_its_own_changes_among_the_stored_timers(box):
    step(reminder("a", after=10), reminder("b", after=20), reminder("c", after=30))
    changes = (reminder("a", after=40), lambda self: self.cancel_timer("b"), reminder("d", after=1))
    assert step(*changes, keys) == step(keys) == ["d", "c", "a"]


def test_a_firing_sees_its_own_timer_gone_or_at_its_next_time(box):
    step(lambda self: self.timer(self._note_timers, key="once", after=1))
    step(lambda self: self.timer(self._note_timers, key="often", every=10))
    box.advance(10)
    assert plan.notes() == [[["often", 10]], [["often", 20]]]


def test_a_projection_follows_a_step_that_changes_only_timers(box):
    step(reminder("a", after=10), reminder("b", after=20))
    assert Plan.list()[0]["projection"] == {"timers": 2}
    step(lambda self: self.cancel_timer("a"))
    assert Plan.list()[0]["projection"] == {"timers": 1}


def test_a_nested_transaction_that_is_rolled_back_takes_its_timer_changes_with_it(box):
    def fail_inside(self):
        with contextlib.suppress(ZeroDivisionError), self.storage.transaction():
            self.cancel_timer("stored")
            reminder("before", after=99)(self)
            reminder("inside", after=1)(self)
            assert keys(self) == ["inside", "before"]
            raise ZeroDivisionError

    step(reminder("stored", after=10))
    assert step(reminder("before", after=20), fail_inside, keys) == ["stored", "before"]
    assert fired(box.advance(100)) == [("stored", 10), ("before", 20)]


def test_a_step_that_raises_changes_no_timer(box):
    step(reminder("a", after=10))
    with remote_error("ZeroDivisionError"):
        step(lambda self: self.cancel_timer("a"), reminder("b", after=1), lambda self: 1 / 0)
    assert fired(box.advance(100)) == [("a", 10)]


def test_destroying_ends_every_timer_and_the_next_object_has_none(box):
    step(reminder("a", every=10), reminder("b", cron="* * * * *"))
    with remote_error("Destroyed"):
        step(Plan.destroy, keys)
    step(reminder("c", after=1), Plan.destroy)
    assert (step(keys), box.advance(100)) == ([], [])


@pytest.mark.parametrize(
    "ending", [lambda self: [self._cancel, "b"], lambda self: [self._close]], ids=["cancel", "end"]
)
def test_a_firing_can_prevent_another_that_is_due_at_the_same_time(box, ending):
    step(lambda self: self.timer(*ending(self), key="a", after=10), reminder("b", after=10))
    assert fired(box.advance(100)) == [("a", 10)]


def test_each_firing_gets_the_arguments_as_they_were_when_the_timer_was_set(box):
    items = ["tea"]
    step(lambda self: self.timer(self._grow, items, every=10), lambda self: items.clear())
    box.advance(20)
    assert plan.notes() == ["['tea', 'more']"] * 2


def test_every_overdue_timer_fires_in_order_of_time_before_a_call(box):
    step(reminder("c", after=30), reminder("a", after=10), reminder("b", every=20), reminder("later", after=101))
    box.jump(100)
    box.crash()
    assert plan.notes() == ["a", "b", "c"]


def test_each_timer_fires_once_wherever_the_process_dies():
    def scenario(box):
        step(reminder("a", after=10), reminder("b", after=10), reminder("c", every=60))
        box.advance(60)

    def verify(box):
        was_set = step(keys)
        box.advance(to=Plan.list()[0]["created_at"] + 60)
        assert plan.notes() == (["a", "b", "c"] if was_set else [])

    crash_at_every_commit(APP, scenario, verify)


def test_the_keys_of_timers_are_apart_from_those_of_the_outbox_and_of_other_objects(box):
    step(reminder("on_timer", after=10), lambda self: self.outbox.send(self.remind, "sent", after=20, key="on_timer"))
    Tally.get("t").arm(30)
    assert step(lambda self: [self.outbox.pending(), keys(self)]) == [["on_timer"], ["on_timer"]]
    assert step(lambda self: [self.outbox.cancel("on_timer"), self.outbox.cancel("on_timer")]) == [True, False]
    assert step(lambda self: self.outbox.pending()) == []
    assert (fired(box.advance(100)), plan.notes()) == ([("on_timer", 10), ("on_timer", 30)], ["on_timer"])


def test_a_failing_timer_backs_off_with_its_arguments_and_holds_up_no_other(box):
    Plan.trouble = {"bad": ValueError}
    step(reminder("bad", after=1), reminder("good", every=5))
    assert fired(box.advance(10, raises=False)) == [("bad", 1), ("bad", 3), ("good", 5), ("bad", 7), ("good", 10)]
    assert (plan.notes(), Plan.list()[0]["status"]) == (["good", "good"], "failing")
    bad, good = sorted(box.operator.inspect(Plan, "p")["timers"], key=lambda timer: timer["key"])
    assert bad["cause"].endswith("ValueError: no bad") and "cause" not in good

    Plan.trouble = None
    box.advance(5)
    assert (sorted(plan.notes()), Plan.list()[0]["status"]) == (["bad", "good", "good", "good"], "ok")


def test_an_object_is_failing_until_the_last_failing_timer_is_replaced_or_cancelled(box):
    Plan.trouble = {"a": ValueError, "b": ValueError}
    step(reminder("a", after=0), reminder("b", after=0))
    box.settle(raises=False)
    assert [row["id"] for row in box.operator.objects(only="failing")] == ["p"]
    step(reminder("a", after=100))
    assert box.operator.objects(only="failing")[0]["cause"].endswith("no b")
    step(lambda self: self.cancel_timer("b"))
    assert box.operator.objects(only="troubled") == []


def test_a_defect_suspends_the_object_with_all_its_timers_and_a_resume_starts_with_that_one(box):
    Plan.trouble = {"bad": Defect}
    step(reminder("bad", every=100), reminder("other", after=150))
    assert fired(box.advance(250, raises=False)) == [("bad", 100)]
    with pytest.raises(Suspended, match="no bad"):
        plan.notes()
    box.crash()
    stored = box.operator.inspect(Plan, "p")
    assert stored["suspension"]["on"] == {"type": "Message", "kind": "Internal", "method": "remind"}
    assert [(timer["key"], timer["at"] - START) for timer in stored["timers"]] == [("bad", 100), ("other", 150)]

    Plan.trouble = None
    assert box.operator.resume(Plan, "p")["answer"] == "Resumed"
    box.advance(50)
    assert plan.notes() == ["bad", "other", "bad"]
    assert step(Plan.timers)[0]["at"] == START + 400


def test_the_operator_fires_the_timer_under_a_key_or_else_the_soonest(box):
    step(reminder("late", after=30), reminder("soon", after=10), reminder("beat", every=20))
    answers = [box.operator.fire(Plan, "p", key)["fired"] for key in ("late", "late", None, None)]
    assert (answers, plan.notes()) == ([True, False, True, True], ["late", "soon", "beat"])
    assert fired(box.advance(40)) == [("beat", 20), ("beat", 40)]


def test_a_class_may_have_a_method_of_its_own_named_timers():
    class Kitchen(Durable):
        def timers(self):
            self.timer(after=60)
            return ["egg", *(timer["key"] for timer in super().timers())]

    with App(classes=[Kitchen]).sandbox() as box:
        assert Kitchen.get("k").timers() == ["egg", "on_timer"]
        assert [timer["key"] for timer in box.operator.inspect(Kitchen, "k")["timers"]] == ["on_timer"]


def test_a_handle_does_not_have_the_timers_of_durable(box):
    with pytest.raises(AttributeError, match="timers"):
        plan.timers()


MISTAKES = {
    "a delay with no name": (lambda self: self.timer(60), "TypeError", "after=60"),
    "a name for a method": (lambda self: self.timer("remind", after=1), "TypeError", "takes a method"),
    "a lambda": (lambda self: self.timer(lambda: None, after=1), "TypeError", "takes a method"),
    "a method that was called": (lambda self: self.timer(self._end_trial(), after=1), "TypeError", "uncalled"),
    "a method of Durable's": (lambda self: self.timer(self.destroy, after=1), "TypeError", "^(?!.*of a handle)"),
    "another class's method": (lambda self: self.timer(Tally.get("p").add, after=1), "TypeError", "this object"),
    "another object's method": (lambda self: self.timer(Plan.get("q").notes, after=1), "TypeError", "this object"),
    "an async method": (lambda self: self.timer(self._fetch, after=1), "TypeError", "plain def"),
    "too few arguments": (lambda self: self.timer(self.remind, after=1), "TypeError", "missing .* 'text'"),
    "too many arguments": (lambda self: self.timer(self.remind, 1, 2, after=1), "TypeError", "too many"),
    "an argument for on_timer": (lambda self: self.timer(self.on_timer, 1, after=1), "TypeError", "too many"),
    "an argument that is not JSON": (lambda self: self.timer(self.remind, {1}, after=1), "TypeError", "JSON"),
    "no time": (lambda self: self.timer(self._end_trial), "TypeError", "after=, at= or every=, or else cron="),
    "a number for a key": (lambda self: self.timer(key=7, after=1), "TypeError", "key is a string"),
    "an empty key": (lambda self: self.timer(key="", after=1), "ValueError", "empty"),
    "a long key": (lambda self: self.timer(key="k" * 1025, after=1), "ValueError", "1,024 bytes"),
    "cancelling None": (lambda self: self.cancel_timer(None), "TypeError", "key is a string"),
    "cancelling another object's": (lambda self: self.cancel_timer(Plan.get("q").remind), "TypeError", "this object"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_an_error_at_the_call_that_makes_it(box, name):
    mistake, error, advice = MISTAKES[name]
    with remote_error(error, advice):
        step(mistake)
