"""Stored data that no longer fits its type is an error, `check` finds it, and a migration mends it."""

import dataclasses
from decimal import Decimal
from types import SimpleNamespace
from uuid import UUID, uuid4

import pytest

import melee
from melee import App, Durable, stored

Old = dataclasses.make_dataclass("Line", [("name", str), ("price", Decimal)])
Narrower = dataclasses.make_dataclass("Line", [("name", str)])
Wider = dataclasses.make_dataclass("Line", [("id", UUID, dataclasses.field(default_factory=uuid4))], bases=(Old,))
Noted = dataclasses.make_dataclass("Line", [("note", str, "none")], bases=(Old,))
PLACES = ["field", "timer", "message", "reply", "operation", "then"]


def version(changed=None, kind=Old, root=None):
    """An app in which a Line is of another kind in one place."""
    types = SimpleNamespace(**{place: kind if place == changed else Old for place in PLACES})

    @melee.operation
    def ship(line: types.operation):
        pass

    class Cart(Durable):
        lines: list[types.field] = stored([])

        def on_load(self):
            if self.id == "eager":
                self.lines  # noqa: B018

        def fill(self):
            line = Old("tea", Decimal(3))
            self.lines.append(line)
            self.timer(self._remind, line, after=60)
            self.outbox.send(Cart.get("other").take, line, after=60)
            self.outbox.start("ship", ship, line, then=self._shipped)

        def ask(self):
            self.outbox.send(Cart.get("other").give, then=self._given)

        def names(self):
            return [line.name for line in self.lines]

        def ids(self):
            return [str(line.id) for line in self.lines]

        def give(self) -> Old:
            return Old("tea", Decimal(3))

        def _remind(self, line: types.timer): ...
        def take(self, line: types.message): ...
        def _given(self, reply: melee.Reply[types.reply]): ...
        def _shipped(self, result, line: types.then): ...

    return App(classes=[Cart], root=root), Cart


def failures(report):
    return [each["cause"] for tally in report.values() for each in tally["failed"]]


@pytest.mark.parametrize(
    ("place", "named"),
    [
        ("field", "field Cart.lines[0]"),
        ("timer", "Cart._remind, line"),
        ("message", "Cart.take, line"),
        ("operation", "ship, line"),
        ("then", "Cart._shipped, line"),
    ],
)
def test_check_finds_a_key_that_a_type_has_lost(place, named):
    app, cls = version()
    with app.sandbox() as box:
        cls.get("c").fill()
        assert failures(box.check(version(place, Wider)[0])) == []
        [cause] = failures(box.check(version(place, Narrower)[0]))
        assert f'{named}["price"] does not fit' in cause and "no such key" in cause


def test_check_finds_a_waiting_reply_that_no_longer_fits():
    app, cls = version()
    with app.sandbox() as box:
        cls.get("c").ask()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                cls, "_given", lambda self, reply: 1 / 0
            )  # so that the reply stays, with its object suspended
            box.settle(raises=False)
        assert failures(box.check(app)) == []
        [cause] = failures(box.check(version("reply", Narrower)[0]))
        assert 'Cart._given, reply.value["price"] does not fit' in cause


def test_a_type_that_gains_a_field_reads_old_data_and_writes_nothing():
    app, cls = version()
    with app.sandbox() as box:
        cls.get("eager").fill()
        before = box.operator.sql(cls, "eager", "SELECT * FROM _melee_values")
        wider, cls = version("field", Noted)
        box.restart(wider)
        assert cls.get("eager").names() == ["tea"]
        assert box.operator.sql(cls, "eager", "SELECT * FROM _melee_values") == before


def test_what_a_factory_makes_for_a_new_field_stays_the_same_from_its_first_step():
    app, cls = version()
    with app.sandbox() as box:
        cls.get("eager").fill()
        wider, cls = version("field", Wider)
        box.restart(wider)
        first = cls.get("eager").ids()
        box.restart()
        assert cls.get("eager").ids() == first


def test_a_migration_mends_a_field_that_has_lost_a_key(project):
    app, cls = version(root=project.root)
    with app.sandbox() as box:
        cls.get("c").fill()
        narrower, cls = version("field", Narrower, project.root)
        box.restart(narrower)
        with pytest.raises(melee.RemoteError, match=r'field Cart\.lines\[0\]\["price"\].*A migration can change it'):
            cls.get("c").names()
        mend = """UPDATE _melee_values SET value = (
            SELECT json_group_array(json_remove(line.value, '$.price')) FROM json_each(_melee_values.value) line
        ) WHERE key = 'lines';"""
        project.write("db/objects/cart/001_no_price.sql", mend)
        assert failures(box.check(narrower)) == []
        box.restart(narrower)
        assert cls.get("c").names() == ["tea"]


def test_a_migration_cannot_leave_a_value_that_is_not_json_nor_change_the_table(project):
    app, cls = version(root=project.root)
    with app.sandbox() as box:
        cls.get("c").fill()
        project.write("db/objects/cart/001_bad.sql", "UPDATE _melee_values SET value = 'bare';")
        box.restart()
        with pytest.raises(melee.RemoteError, match="MigrationError.*under 'lines' would not be JSON"):
            cls.get("c").names()
        project.write("db/objects/cart/001_bad.sql", "DROP TABLE _melee_values;")
        with pytest.raises(melee.BuildError, match="melee's own"):
            box.restart()


def test_a_value_that_a_migration_inserts_is_made_anew_for_each_object(project):
    project.write("db/objects/cart/001_seed.sql", "INSERT INTO _melee_values VALUES ('seed', random());")
    app, cls = version(root=project.root)
    with app.sandbox() as box:
        assert cls.get("a").names() == cls.get("b").names() == []
        first, second = (box.operator.sql(cls, id, "SELECT value FROM _melee_values") for id in "ab")
        assert first != second
