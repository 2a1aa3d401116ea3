"""Arguments, results and stored values cross as JSON."""

import collections
import dataclasses
import decimal
import enum
import json
import pathlib
import re
import uuid
from datetime import date, datetime, timedelta

import pytest
from contract_app import Probe, Tally, inside, remote_error
from hypothesis import given, settings
from hypothesis import strategies as st

import melee
from melee import App

APP = App(classes=[Probe, Tally])
Point = dataclasses.make_dataclass("Point", ["x"])
UNFIT = [
    *(datetime(2030, 1, 1), date(2030, 1, 1), timedelta(1), (1, 2), (), {1}, b"x", bytearray(), range(2), 1j),
    *(float("nan"), float("inf"), -float("inf"), {1: "a"}, {None: 1}, {True: 1}, {("a",): 1}, {"a": 1}.keys()),
    *(decimal.Decimal(1), uuid.UUID(int=1), pathlib.Path("a"), Point(1), enum.Enum("Colour", "RED").RED),
    *(collections.deque(), collections.namedtuple("Pair", "a b")(1, 2), iter([]), Tally.get("a"), len),
]
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()


@pytest.fixture
def melee_app():
    return APP


def test_any_json_value_survives_a_call_and_storage(sandbox):
    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(st.recursive(scalars, lambda each: st.lists(each) | st.dictionaries(st.text(), each), max_leaves=8))
    def check(value):
        Tally.get("a").keep(value)
        assert repr(Tally.get("a").kept()) == repr(value)

    check()


@pytest.mark.parametrize("value", UNFIT, ids=lambda value: type(value).__name__)
def test_anything_else_is_a_type_error_that_says_where(sandbox, value):
    nested, where = {"events": [1, 2, value]}, re.escape('["events"][2]')
    with pytest.raises(TypeError, match=f"Tally.echo.*value{where}"):
        Tally.get("a").echo(nested)
    with pytest.raises(TypeError, match=f"result{where}"):
        inside(lambda self: nested)
    with remote_error("TypeError", f"value{where}"):
        inside(lambda self: self.storage.put("k", nested))


def test_the_error_for_a_datetime_gives_a_way_out(sandbox):
    with pytest.raises(TypeError, match=r"is a datetime.*\.timestamp\(\)"):
        Tally.get("a").echo(datetime(2030, 1, 1))


def test_a_value_that_contains_itself_is_a_type_error(sandbox):
    loop = {}
    loop["self"] = [loop, loop]
    with pytest.raises(TypeError, match="contains itself") as caught:
        Tally.get("a").echo(loop)
    assert len(str(caught.value)) < 500


@melee.operation
def pass_on(value):
    Tally.get("a").keep(value)


@pytest.mark.parametrize(
    "hand_over",
    [
        lambda value: melee.send(Tally.get("a").keep, value, request_id="1"),
        lambda value: inside(lambda self: self.outbox.send(Tally.get("a").keep, value)),
        lambda value: inside(lambda self: self.outbox.start("k", pass_on, value)),
    ],
    ids=["send", "outbox", "operation"],
)
def test_an_argument_that_is_nested_to_the_limit_arrives(sandbox, hand_over):
    value = json.loads("[" * 200 + "1" + "]" * 200)
    with pytest.raises(TypeError, match="nested"):
        Tally.get("a").echo([value])
    hand_over(value)
    sandbox.settle()
    assert Tally.get("a").kept() == value


def test_subclasses_that_equal_their_json_cross_as_plain_values(sandbox):
    size, colour = enum.IntEnum("Size", "S").S, enum.StrEnum("Colour", "RED").RED
    value = collections.defaultdict(list, {colour: [size, colour, collections.Counter("aa")]})
    assert repr(Tally.get("a").echo(value)) == "{'red': [1, 'red', {'a': 2}]}"


def test_an_argument_is_a_copy(sandbox):
    value = {"list": [1]}
    Tally.get("a").echo(value)["list"].append(2)
    assert value == {"list": [1]}


def test_a_result_is_a_copy_of_what_the_object_caches(sandbox):
    inside(lambda self: vars(self).setdefault("cache", {"list": [1]}))["list"].append(2)
    assert inside(lambda self: self.cache) == {"list": [1]}


def test_a_stored_value_is_a_copy(sandbox):
    def change(self):
        self.storage.put("k", [1]).append(2)
        self.storage.get("k").append(3)
        return self.storage.get("k")

    assert inside(change) == [1]


def test_one_list_given_twice_becomes_two(sandbox):
    first, second = Tally.get("a").echo([[1]] * 2)
    assert first == second and first is not second


def test_rows_of_a_listing_are_json(sandbox):
    Tally.get("a").add()
    assert inside(lambda self: Tally.list()) == json.loads(json.dumps(Tally.list()))


def test_a_row_with_a_blob_cannot_be_returned(sandbox):
    with pytest.raises(TypeError, match=r'result\[0\]\["photo"\] is a bytes'):
        inside(lambda self: self.storage.query("SELECT x'00' AS photo"))
