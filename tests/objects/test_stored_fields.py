"""A stored field is the value under its name in `storage`, and its changes commit with the step."""

import dataclasses
import enum
import json
from collections import Counter, deque
from datetime import date
from decimal import Decimal
from typing import Final

import pytest

import melee
from melee import App, BuildError, Durable, stored

Level = enum.IntEnum("Level", "LOW HIGH")


@dataclasses.dataclass
class Line:
    name: str
    price: Decimal


class Cart(Durable):
    visits: int = stored(0)
    notes: list[str] = stored([])
    lines: list[Line] = stored([])
    total: Decimal = stored(Decimal(0))
    _anything = stored(None)

    work = None  # what the next `do` runs

    def do(self):
        return Cart.work(self)

    def add(self, note):
        self.notes.append(note)

    def show(self):
        return {"notes": self.notes}

    @melee.projection
    def summary(self):
        Cart.projected += 1
        return {"notes": len(self.notes)}

    projected = 0


APP = App(classes=[Cart])
cart = Cart.get("c")


@pytest.fixture
def melee_app():
    return APP


@pytest.fixture(autouse=True)
def box(sandbox):
    return sandbox


def step(work):
    """Runs a function as one step of the cart, and raises what that raised."""
    Cart.work = work
    try:
        return cart.do()
    except melee.RemoteError as error:
        raise error.__cause__ or error from None


def rows():
    found = APP.operator.sql(Cart, "c", "SELECT key, value FROM _melee_values")
    return {row["key"]: json.loads(row["value"]) for row in found}


def test_an_assignment_and_a_change_in_place_survive_a_crash(box):
    @step
    def _(self):
        self.visits += 1
        self.lines.append(Line("tea", Decimal("3.50")))
        self.lines[0].price += 1

    box.crash()
    assert rows() == {"visits": 1, "lines": [{"name": "tea", "price": "4.50"}]}
    assert step(lambda self: self.visits == 1 and self.lines == [Line("tea", Decimal("4.50"))])


def test_a_step_that_raises_leaves_the_fields_as_they_were():
    cart.add("kept")

    def fail(self):
        self.visits = 5
        self.notes.append("lost")
        raise melee.Reject("no")

    with pytest.raises(melee.Reject):
        step(fail)
    assert step(lambda self: [self.visits, self.notes]) == [0, ["kept"]]


def test_a_default_is_a_private_copy_which_is_not_stored_and_which_del_brings_back():
    Cart.get("other").add("theirs")
    assert step(lambda self: [self.notes, self.visits, self.storage.get("notes", "absent")]) == [[], 0, "absent"]
    assert rows() == {}
    cart.add("mine")

    @step
    def after_del(self):
        del self.notes
        del self.visits
        return self.notes

    assert (after_del, rows()) == ([], {})


def test_a_step_that_changes_nothing_writes_nothing(box):
    step(lambda self: setattr(self, "visits", 3))
    spaced = """INSERT INTO _melee_values VALUES ('notes', '[ "é" ]'), ('lines', '[{"price": 1, "name": "x"}]')"""
    box.operator.sql(Cart, "c", spaced, write=True)
    melee.read(cart)
    before = Cart.projected

    @step
    def _(self):
        self.visits = 3
        self.notes.append(self.lines[0].name)
        self.notes.pop()

    assert Cart.projected == before  # it would run after any write


def test_a_change_is_found_by_its_text_and_not_by_equality():
    step(lambda self: setattr(self, "_anything", [1]))
    step(lambda self: self._anything.__setitem__(0, True))
    step(lambda self: self.lines.append(Line("tea", Decimal("1.0"))))
    step(lambda self: setattr(self.lines[0], "price", Decimal("1.00")))
    assert json.dumps(rows()["_anything"]) == "[true]"
    assert rows()["lines"][0]["price"] == "1.00"


def test_get_put_and_delete_agree_with_the_field_within_a_step():
    @step
    def _(self):
        self.lines.append(Line("tea", Decimal(2)))
        assert self.storage.get("lines") == [{"name": "tea", "price": "2"}]
        assert self.visits == 0
        self.storage.put("visits", 9)
        assert self.visits == 9
        detached = self.notes
        self.storage.put("notes", ["put"])
        detached.append("lost")
        assert self.notes == ["put"]
        self._anything = {}
        self._anything["a"] = 1
        assert self.storage.delete("_anything") and self._anything is None

    assert rows() == {"lines": [{"name": "tea", "price": "2"}], "visits": 9, "notes": ["put"]}


@pytest.mark.parametrize("source", ["_melee_values", "_MELEE_VALUES", "kept", "temporary"])
def test_sql_sees_a_change_in_place_even_through_a_view(source):
    view = {"kept": "CREATE VIEW kept", "temporary": "CREATE TEMP VIEW temporary"}.get(source)
    if view:
        step(lambda self: self.storage.exec(f"{view} AS SELECT * FROM _melee_values"))

    def look(self):
        self.notes.append("a")
        return self.storage.query(f"SELECT value FROM {source}")

    assert step(look) == [{"value": '["a"]'}]


def test_a_block_that_is_undone_takes_back_only_its_own_changes_and_detaches_the_values():
    @step
    def seen(self):
        notes = self.notes
        notes.append("before")
        with self.storage.transaction():
            notes.append("outer")
            self.visits = 1
            with pytest.raises(KeyError), self.storage.transaction():
                notes.append("inner")
                self.visits = 2
                raise KeyError
        notes.append("detached")
        return [self.notes, self.visits]

    assert seen == [["before", "outer"], 1]
    assert rows() == {"notes": ["before", "outer"], "visits": 1}


def test_a_mutable_value_belongs_to_the_step_that_read_it():
    step(lambda self: setattr(self, "kept", self.notes))
    assert step(lambda self: self.kept.append("stale") or self.notes) == []
    assert rows() == {}


def test_an_assigned_list_stays_the_fields_value_for_the_step():
    @step
    def _(self):
        self.notes = mine = []
        mine.append("later")
        self.notes += ["more"]

    assert rows() == {"notes": ["later", "more"]}


def test_the_next_step_gets_what_a_restart_would_give():
    @step
    def _(self):
        self.visits = Level.HIGH
        self.total = sum([])

    assert step(lambda self: [type(self.visits).__name__, repr(self.total)]) == ["int", "Decimal('0')"]


def test_an_edit_by_hand_reaches_a_cached_field(box):
    step(lambda self: setattr(self, "visits", 1))
    box.operator.sql(Cart, "c", "UPDATE _melee_values SET value = 7", write=True)
    assert step(lambda self: self.visits) == 7


def test_the_projection_and_a_watch_follow_a_change_in_place(box):
    watch = melee.watch(cart.show)
    assert next(watch) == {"notes": []}
    cart.add("a")
    box.settle()
    assert (next(watch), melee.read(cart)) == ({"notes": ["a"]}, {"notes": 1})


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda self: setattr(self, "visits", Decimal(1)), r"field Cart\.visits is a Decimal.*annotate"),
        (lambda self: self.notes.append({1}), r"field Cart\.notes\[0\] is a set"),
        (lambda self: self.notes.append(self.notes), "contains itself"),
        (lambda self: setattr(self, "total", "9.99"), r"field Cart\.total does not fit Decimal.*not equal"),
        (lambda self: self.lines.append(Line("tea", 0.1)), r"Cart\.lines does not fit list\[Line\].*price.*float 0.1"),
        (lambda self: self.lines.append({"name": "tea", "price": "1"}), r"field Cart\.lines"),
        (lambda self: self.lines.append(object()), r"field Cart\.lines"),
    ],
)
def test_a_value_that_would_not_come_back_fails_its_step(work, message):
    with pytest.raises(TypeError, match=message):
        step(work)
    assert rows() == {}


def test_a_change_that_the_json_would_not_show_is_refused_too():
    step(lambda self: self.lines.append(Line("tea", Decimal(1))))
    special = dataclasses.make_dataclass("Special", ["more"], bases=(Line,))("tea", Decimal(1), "lost")
    with pytest.raises(TypeError, match=r"field Cart\.lines\[0\].*would come back"):
        step(lambda self: self.lines.__setitem__(0, special))


def test_after_destroy_a_field_is_refused_but_an_earlier_change_is_no_error():
    for late in (lambda self: setattr(self, "visits", 1), lambda self: self.visits, lambda self: self.held.append("x")):

        def work(self, late=late):
            self.held = self.notes
            self.visits  # noqa: B018 (it is then cached)
            self.destroy()
            late(self)

        with pytest.raises(melee.Destroyed):
            step(work)
    step(lambda self: [self.notes.append("x"), self.destroy()])
    assert Cart.count() == 0


@pytest.mark.parametrize("change", ["self.count_ = 0", "self.items.append(1)", "del self.items"])
def test_on_load_may_read_a_field_but_not_change_it(change):
    class Loader(Durable):
        count_ = stored(0)
        items = stored([])

        def on_load(self):
            assert (self.count_, self.items) == (0, [])
            if self.id == "changes":
                exec(change)

        def ping(self):
            return "pong"

    with App(classes=[Loader]).sandbox():
        assert Loader.get("reads").ping() == "pong"
        with pytest.raises(melee.Suspended, match=r"Loader\.on_load may only read"):
            Loader.get("changes").ping()


def test_a_field_cannot_be_used_once_its_step_has_ended():
    leaked = []
    step(lambda self: leaked.append(self) or [self.visits, self.notes])
    for use in (lambda self: self.visits, lambda self: self.notes, lambda self: setattr(self, "visits", 0)):
        with pytest.raises(melee.Error, match="after its step had ended"):
            use(leaked[0])


def test_a_field_is_not_on_the_handle():
    with pytest.raises(AttributeError, match="has no 'visits'"):
        cart.visits  # noqa: B018
    with pytest.raises(AttributeError):
        cart.visits = 1


def test_a_field_may_be_final_share_its_types_name_or_start_as_none():
    class Entry(Durable):
        date: date = stored(date.min)
        lines: "Final[list[Line]]" = stored([])
        price: Decimal = stored(None)
        latest: deque[int] = stored(deque(maxlen=2))

        def fill(self):
            self.lines.append(Line("tea", Decimal(1)))
            return repr([self.date, self.price])

        def note(self):
            self.latest.append(1)

    with App(classes=[Entry]).sandbox():
        assert Entry.get("e").fill() == repr([date.min, None])
        with pytest.raises(melee.RemoteError, match="would not behave as its deque"):
            Entry.get("e").note()


def test_a_subclass_and_a_mixin_bring_their_fields_and_annotations():
    class Priced:
        price: Decimal = stored(Decimal(1))

    class Base(Priced, Durable):
        def double(self) -> Decimal:
            self.price *= 2
            return self.price

    class Dear(Base):
        price = stored(Decimal(100))

    with App(classes=[Base, Dear]).sandbox():
        assert [Base.get("a").double(), Dear.get("a").double(), Dear.get("a").double()] == [2, 200, 400]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        *(({name: stored(0)}, "reserved name") for name in ("id", "count", "storage", "timer", "setup", "on_timer")),
        ({"votes": stored(Counter())}, "would not behave as its Counter"),
        (dict.fromkeys("ab", stored(0)), "field a needs a stored"),
        ({"price": stored(Decimal(1))}, r"field Faulty\.price is a Decimal.*annotate.*its default"),
    ],
)
def test_a_faulty_field_is_a_fault_of_the_build(members, message):
    with pytest.raises(BuildError, match=message):
        App(classes=[type("Faulty", (Durable,), members)]).sandbox()


def test_a_step_does_not_read_a_field_that_it_does_not_touch(box):
    cart.add("a")
    box.operator.sql(Cart, "c", "INSERT INTO _melee_values VALUES ('lines', '\"unreadable\"')", write=True)
    cart.add("b")
    with pytest.raises(TypeError, match=r"field Cart\.lines does not fit list\[Line\].*migration"):
        step(lambda self: self.lines)
    step(lambda self: setattr(self, "lines", []))
    assert rows() == {"notes": ["a", "b"], "lines": []}
