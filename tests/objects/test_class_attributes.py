"""A mutable class attribute is a default, of which each instance has its own copy."""

import collections
import dataclasses
import threading

import pytest

from melee import App, Durable


@dataclasses.dataclass
class Basket:
    items: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Frozen:
    items: list


# For each kind: how to make one, and where in it a method adds things.
KINDS = {
    "list": (list, lambda value: value),
    "dict": (dict, lambda value: value),
    "set": (set, lambda value: value),
    "deque": (lambda: collections.deque(maxlen=5), lambda value: value),
    "Counter": (collections.Counter, lambda value: value),
    "defaultdict": (lambda: collections.defaultdict(list), lambda value: value["new"]),
    "dataclass": (Basket, lambda value: value.items),
    "list in a frozen dataclass": (lambda: Frozen([]), lambda value: value.items),
    "list in a dict": (lambda: {"a": {"b": []}}, lambda value: value["a"]["b"]),
    "list in a tuple": (lambda: ("a", []), lambda value: value[1]),
    "dataclass in a list": (lambda: [Basket()], lambda value: value[0].items),
    "list beside a lock": (lambda: {"lock": threading.Lock(), "items": []}, lambda value: value["items"]),
}


def add(items, item):
    if isinstance(items, dict):
        items[item] = 1
    else:
        (items.add if isinstance(items, set) else items.append)(item)
    return sorted(items)


@pytest.mark.parametrize("kind", KINDS)
def test_no_object_sees_what_another_put_in_a_class_attribute(kind):
    make, reach = KINDS[kind]

    class Cart(Durable):
        held = make()

        def add(self, item):
            return add(reach(self.held), item)

    with App(classes=[Cart]).sandbox() as box:
        assert [Cart.get("a").add("x"), Cart.get("b").add("y"), Cart.get("a").add("z")] == [["x"], ["y"], ["x", "z"]]
        box.unload()
        assert Cart.get("a").add("afresh") == ["afresh"]


@pytest.mark.parametrize("name", ["items", "_items", "ITEMS"])
def test_an_attribute_of_a_base_or_a_mixin_is_copied_too_whatever_its_name(name):
    def append(self, item):
        return add(getattr(self, name), item)

    Base, Mixin = type("Base", (Durable,), {name: ["first"], "append": append}), type("Mixin", (), {name: ["first"]})
    classes = [type("Child", (Base,), {}), type("Mixed", (Mixin, Durable), {"append": append})]
    with App(classes=classes).sandbox():
        for cls in classes:
            assert [cls.get(id).append(id) for id in "xy"] == [["first", "x"], ["first", "y"]]


def test_the_copy_is_there_for_setup_and_on_load_and_goes_with_a_step_that_fails():
    class Cart(Durable):
        calls = []

        def setup(self):
            self.calls.append(f"setup {self.id}")

        def on_load(self):
            self.calls.append(f"load {self.id}")

        def fail(self):
            self.calls.append("failed")
            raise ValueError

        def seen(self):
            return sorted(self.calls)

    with App(classes=[Cart]).sandbox():
        assert [Cart.get(id).seen() for id in "ab"] == [["load a", "setup a"], ["load b", "setup b"]]
        with pytest.raises(Exception, match="ValueError"):
            Cart.get("a").fail()
        assert Cart.get("a").seen() == ["load a"]


def test_a_subclass_may_override_a_list_with_anything():
    class Base(Durable):
        plain = computed = other = ["base"]

        def seen(self):
            return [self.plain, self.computed, self.other]

    class Child(Base):
        plain, other = None, ["child"]

        @property
        def computed(self):
            return self.id

    with App(classes=[Child]).sandbox():
        assert Child.get("a").seen() == [None, "a", ["child"]]


def test_a_copy_keeps_its_type_and_what_in_it_is_known_by_identity():
    marker, loop = object(), []
    loop.append(loop)

    class Cart(Durable):
        recent = collections.deque(maxlen=2)
        table = {"marker": marker, "class": Basket, "function": add}
        endless = loop

        def check(self):
            assert self.recent.maxlen == 2 and self.endless[0] is self.endless
            assert self.table == {"marker": marker, "class": Basket, "function": add}

    with App(classes=[Cart]).sandbox():
        Cart.get("a").check()


def test_only_a_name_in_capitals_with_over_a_thousand_items_is_taken_for_a_constant():
    class Words(Durable):
        LARGE, SMALL, large = list(range(1001)), list(range(1000)), list(range(1001))

        def shared(self):
            return [name for name in ("LARGE", "SMALL", "large") if getattr(self, name) is vars(Words)[name]]

    with App(classes=[Words]).sandbox():
        assert Words.get("a").shared() == ["LARGE"]


def test_a_descriptor_that_is_a_dataclass_goes_on_working():
    @dataclasses.dataclass
    class Stored:
        key: str

        def __get__(self, instance, owner):
            return instance.storage.get(self.key)

        def __set__(self, instance, value):
            instance.storage.put(self.key, value)

    class Page(Durable):
        title = Stored("title")

        def name(self, title):
            self.title = title
            return self.storage.get("title")

    with App(classes=[Page]).sandbox():
        assert Page.get("p").name("Home") == "Home"
