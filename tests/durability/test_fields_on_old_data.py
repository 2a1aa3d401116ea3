"""What `put` stored under version 0.3.0 is read, and then changed, by a stored field of that name."""

import shutil
from dataclasses import dataclass

import pytest
from format_1.make import HERE as FORMAT_1
from format_1.make import START, VALUE
from format_2.make import HERE
from stored_data import sandbox_on, unpack

from melee import App, Durable, stored


@dataclass
class Value:
    text: str
    list: list[bool | int | float | None]
    empty: dict[str, int]


class Ride(Durable):
    """The frozen app's class, as it might be rewritten. The tests use only objects that have no work left."""

    notes: list[str] = stored(["the default"])
    value: Value | None = stored(None)

    def read(self) -> tuple[list[str], Value | None]:
        return self.notes, self.value

    def change(self):
        self.notes.append("changed")
        self.value.empty["filled"] = 1


class Plan(Durable):
    notes: list[str] = stored(["the default"])

    def note(self, text):
        self.notes.append(text)

    def read(self):
        return self.notes


@pytest.fixture
def old(tmp_path):
    unpack(HERE, tmp_path)
    return tmp_path


def test_a_plain_and_a_typed_field_read_old_values_and_change_them_in_place(old):
    shutil.copytree(FORMAT_1 / "db", old / "db")
    with sandbox_on(App(classes=[Ride], root=old), old / "data", START + 1) as box:
        ride = Ride.get("full", create=False)
        assert ride.read() == (["setup"], Value(**VALUE))
        ride.change()
        box.crash()
        changed = VALUE | {"empty": {"filled": 1}}
        assert ride.read() == (["setup", "changed"], Value(**changed))
        assert box.operator.inspect(Ride, "full")["state"]["values"] == {
            "notes": ["setup", "changed"],
            "value": changed,
        }


def test_old_timers_append_to_a_field_and_an_old_backup_takes_it_back(old):
    with sandbox_on(App(classes=[Plan], root=old), old / "plans", START) as box:
        plan = Plan.get("a", create=False)
        assert plan.read() == ["backed up"]
        box.advance(500)
        box.crash()
        assert plan.read() == ["backed up", "trial over"]
        box.operator.restore(box.data / "backups/early")
        assert plan.read() == ["backed up"]
