"""An annotation says how to read the JSON, and nothing is lost in silence."""

import collections
import dataclasses
import enum
import itertools
import sys
import typing
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, NewType, TypedDict
from zoneinfo import ZoneInfo

import pydantic
import pytest

import melee
from melee import App, Durable, Reply

Status = enum.StrEnum("Status", "TRIAL PAID")


@dataclasses.dataclass
class Line:
    name: str
    price: Decimal = Decimal(0)


@dataclasses.dataclass
class Discounted(Line):
    percent: int = 10


@dataclasses.dataclass
class Namesake:
    name: str
    price: Decimal


@dataclasses.dataclass(eq=False)
class Unequal:
    at: datetime
    ratio: float | None = None


@dataclasses.dataclass
class Derived:
    name: str
    shouted: str = dataclasses.field(init=False)
    uses: list[int] = dataclasses.field(init=False, default_factory=list)

    def __post_init__(self):
        self.shouted = self.name.upper()


def used(derived):
    derived.uses.append(1)
    return derived


class Priced(TypedDict):
    price: Decimal


class Blob(pydantic.BaseModel):
    data: bytes
    tags: set[int] = set()
    default: bytes = b""  # a name that pydantic's schemas use too


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Aliased(pydantic.BaseModel):
    one: int = pydantic.Field(alias="One")
    two: int = pydantic.Field(serialization_alias="Two")


class Hiding(pydantic.BaseModel):
    hidden: int = pydantic.Field(0, exclude=True)
    _private: int = 0


class Lenient(pydantic.BaseModel, extra="allow"):
    at: datetime

    @pydantic.model_validator(mode="before")
    @classmethod
    def as_it_is(cls, data):
        return data


class Foreign:
    pass


@dataclasses.dataclass
class HasForeign:
    foreign: Foreign


@dataclasses.dataclass
class Ranked:
    rank: int
    item: Any = dataclasses.field(compare=False)


class Account(pydantic.BaseModel):
    id: int
    password: pydantic.SecretStr

    def __eq__(self, other):
        return self.id == other.id


class Patch(pydantic.BaseModel):
    name: str | None = None
    email: str | None = None
    tags: list[str] = []


def with_private():
    hiding = Hiding()
    hiding._private = 1
    return hiding


@pytest.fixture
def echo():
    """Gives a handle whose `echo` takes and returns a type, and the list of what that method received."""
    received = []
    names = (f"Echo{number}" for number in itertools.count())
    boxes = []

    def make(hint):
        def echo(self, value):
            received.append(value)
            return value

        echo.__annotations__ = {"value": hint, "return": hint}
        cls = type(next(names), (Durable,), {"echo": echo})
        boxes.append(box := App(classes=[cls]).sandbox())
        return cls.get("it").echo, lambda value: box.operator.call(cls, "it", "echo", [value]), received

    yield make
    for box in reversed(boxes):
        box.close()


@pytest.mark.parametrize(
    ("hint", "value", "as_json"),
    [
        (Status, Status.TRIAL, "trial"),
        ("Decimal", Decimal("1.10"), "1.10"),
        (list["Line"], [Line("tea", Decimal(3))], [{"name": "tea", "price": "3"}]),
        (bytes, b"\xfb\xff", "-_8="),
        (
            list[Blob],
            [Blob(data=b"\xfb\xff", tags={10, 9, -1})],
            [{"data": "-_8=", "tags": [-1, 9, 10], "default": ""}],
        ),
        (set[str | None], {"b", None, "a"}, ["a", "b", None]),
        (set[int] | list[str], ["b", "a"], ["b", "a"]),
        (Status | str, Status.PAID, "paid"),
        (tuple[Status | str, Status | int], (Status.PAID, 1), ["paid", 1]),
        (typing.Iterable[Line], [Line("a")], [{"name": "a", "price": "0"}]),
        (typing.Collection[Line], [Line("a")], [{"name": "a", "price": "0"}]),
        (dict[NewType("Id", int), str], {1: "a"}, {"1": "a"}),
        (typing.TypeVar("L", bound=Line), Line("a"), {"name": "a", "price": "0"}),
        (Ranked, Ranked(1, {"a": [1]}), {"rank": 1, "item": {"a": [1]}}),
        (dict[int, str], {1: "a"}, {"1": "a"}),
        (Literal[Status.PAID], Status.PAID, "paid"),
        (NewType("Money", Decimal), Decimal(1), "1"),
        (timedelta | None, timedelta(days=1), "P1D"),
        (Aliased, Aliased(One=1, two=2), {"one": 1, "two": 2}),
        (Derived, used(Derived("a")), {"name": "a", "uses": [1]}),
        (list[Priced], [{"price": Decimal(1)}], [{"price": "1"}]),
        (Lenient, Lenient(at=datetime(2027, 1, 4), more=[1]), {"at": "2027-01-04T00:00:00", "more": [1]}),
    ],
)
def test_the_receiver_gets_the_type_and_the_operator_its_json(echo, hint, value, as_json):
    call, call_as_operator, received = echo(hint)
    assert call(value) == call(as_json) == value
    assert call_as_operator(as_json) == as_json
    assert [(each, type(each)) for each in received] == [(value, type(value))] * 3


def test_a_model_as_an_argument_keeps_which_of_its_fields_were_set(echo):
    call, _, received = echo(Patch)
    call(Patch(name="Bo"))
    assert received[0].model_dump(exclude_unset=True) == {"name": "Bo"}
    (changed := Patch()).tags.append("in place")
    assert call(changed).tags == ["in place"]


def test_the_receiver_gets_a_copy(echo):
    call, _, received = echo(list[Line])
    back = call(sent := [Line("tea")])
    assert len({id(sent[0]), id(received[0][0]), id(back[0])}) == 3


@pytest.mark.parametrize(
    ("hint", "value", "message"),
    [
        (Line, Discounted("tea"), r"value does not fit Line: Discounted.* would come back as Line"),
        (list[Line], [Line("tea"), Discounted("tea")], r"value\[1\] does not fit list\[Line\]"),
        (Line, Line(5), "its field name has the int 5"),
        (Line, Line("tea", 1.5), "its field price has the float 1.5"),
        (Line, {"name": "tea", "colour": "red"}, r'value\["colour"\] does not fit Line: the type has no such key'),
        (Line, {"price": "1"}, r'value\["name"\] does not fit Line: Field required'),
        (Line | Namesake, Namesake("tea", Decimal(1)), "would come back as Line"),
        (Unequal, Unequal(datetime.min, float("nan")), r'value\["ratio"\].*nan would come back as None'),
        (tuple[int, int], ["1", 2], "valid integer"),
        (tuple, (1, (2,)), r"value\[1\].*would come back as \[2\]"),
        (datetime, 12345, "valid datetime"),
        (Decimal, "a lot", "valid decimal"),
        (Decimal, None, "does not fit Decimal"),
        (Status, "gone", "'trial' or 'paid'"),
        (bytes | str, "abcd", "would come back"),
        (tuple[str], ("\ud800",), "does not fit"),
        (Login, Login(password="hunter2"), r"(?!.*hunter2).*would come back"),
        (Hiding, Hiding(hidden=1), r'value\["hidden"\]'),
        (Hiding, with_private(), r'value\["_private"\]'),
        (HasForeign, HasForeign(Foreign()), "cannot be converted as HasForeign. Unable to generate"),
        (Ranked, Ranked(1, float("nan")), r'value\["item"\].*nan would come back as None'),
        (Account, Account(id=1, password="hunter2"), r'value\["password"\]'),
        (
            "Missing",
            Decimal(1),
            r"whose annotation cannot be evaluated \(name 'Missing' is not defined\), is a Decimal",
        ),
    ],
)
def test_what_would_not_come_back_is_refused_before_the_object_is_touched(echo, hint, value, message):
    call, _, received = echo(hint)
    with pytest.raises(TypeError, match=message) as caught:
        call(value)
    assert str(caught.value).startswith("In the call of Echo0.echo, value") and "\n" not in str(caught.value)
    assert not received


def test_an_aware_datetime_keeps_its_instant_and_offset_even_in_a_repeated_hour(echo):
    second_pass = datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))
    [back] = echo(set[Unequal])[0]({Unequal(second_pass)})
    assert (back.at.astimezone(UTC), back.at.utcoffset()) == (second_pass.astimezone(UTC), timedelta(hours=1))


class Tree(TypedDict):
    name: str
    children: list["Tree"]


class Named(typing.Protocol):
    name: str


@pytest.mark.parametrize(
    "hint",
    [
        *(int, str | None, list[int], dict[str, Any], Any, object, Tree, Literal["a", 1], NewType("Id", str), Named),
        *(Sequence[int], Mapping[str, list[str]], typing.List[int], Annotated[int, "note"], typing.TypeVar("T")),  # noqa: UP006
        *(collections.Counter[str], "Undefined", list["Undefined"], "not Python", melee.Client, Reply[int], 5),  # noqa: F821
    ],
    ids=str,
)
def test_an_annotation_of_plain_json_changes_and_validates_nothing(echo, hint):
    call, _, received = echo(hint)
    assert call({"any": [1.5]}) == received[0] == {"any": [1.5]}
    with pytest.raises(TypeError, match="is a Decimal.*annotate"):
        call(Decimal(1))


def test_a_typed_value_has_the_limits_of_any_other(echo):
    nested = []
    for _ in range(198):
        nested = [nested]
    call, _, _ = echo(tuple)
    assert call((nested,)) == (nested,)
    with pytest.raises(TypeError, match="nested more than 200"):
        call(([nested],))

    class Sink(Durable):
        def take(self, data: bytes):
            pass

    with App(classes=[Sink]).sandbox(), pytest.raises(ValueError, match="past the limit"):
        melee.send(Sink.get("s").take, bytes(50 * 2**20), request_id="r")


@melee.operation(at_most_once=True)
def charge(amount: Decimal) -> Line:
    return Line("charged", amount)


class Till(Durable):
    heard = staticmethod(print)

    class Coin(enum.Enum):
        PENNY = 1

    def pay(self, amount: Decimal):
        self.outbox.start("charge", charge, amount, then=self._paid, failed=self._failed)

    def _paid(self, result: Line, amount: Decimal):
        Till.heard([result, amount])

    def _failed(self, error: str, amount: Decimal):
        Till.heard([error, amount])

    def pay_wrongly(self):
        self.outbox.start("charge", charge, Decimal(1), then=self._takes_a_line)

    def _takes_a_line(self, result: Line, line: Line):
        pass

    def ask(self, name):
        self.outbox.send(Till.get("other").line, name, then=self._answered)
        self.outbox.send(Till.get("other").line, name, then=self._answered_as_json)
        self.timer(self._many, Decimal(1), Decimal(2), after=0)

    def line(self, name) -> Line:
        if not name:
            raise melee.Reject("no name")
        return Line(name)

    def _answered(self, reply: "Reply[Line]"):
        Till.heard(reply)

    def _answered_as_json(self, reply):
        Till.heard(reply)

    def _many(self, *amounts: Decimal):
        Till.heard(amounts)

    def datetime(self, at: "datetime" = None, coin: "Coin" = None, line: Line = None):
        return repr([at, coin, line])

    def defaults(self, status: Status = Status.PAID, price: Decimal = Decimal("0.5"), note=None):
        return repr([status, price])

    def old_style(self) -> tuple[Status, int]:
        return ["paid", 1]

    def on_message(self, client, message: bytes):
        Till.heard(message)

    def order(self, line: Line):
        Till.heard(line)

    @melee.projection
    def summary(self) -> dict[str, Decimal]:
        return {"float": Decimal("0.10")}


APP = App(classes=[Till])
APP.post("/tills/:till", to=Till.order, redirect="/", create=True, csrf=False)
APP.get("/socket")(lambda request: melee.join(Till.get("t")))
till = Till.get("t")


@pytest.fixture
def melee_app():
    return APP


@pytest.fixture
def heard(sandbox, monkeypatch):
    monkeypatch.setattr(Till, "heard", (heard := []).append)
    return heard


def test_a_stub_and_both_callbacks_get_the_types(sandbox, heard):
    sandbox.stub(charge, lambda amount: Line("stub", 1 / amount))
    for amount in (4, 0):
        till.pay(Decimal(amount))
        sandbox.settle()
    assert heard[0] == [Line("stub", Decimal("0.25")), 4]
    assert heard[1][0].startswith("DivisionByZero") and type(heard[1][1]) is Decimal


def test_unknown_passes_any_annotation(sandbox, heard):
    till.pay(Decimal(1))
    sandbox.crash()
    sandbox.settle()
    assert heard == [[melee.UNKNOWN, Decimal(1)]]


def test_an_unfit_result_of_an_operation_is_a_defect_and_is_not_tried_again(sandbox, heard):
    sandbox.stub(charge, lambda amount: heard.append("ran") or Discounted("x"))
    till.pay(Decimal(1))
    with pytest.raises(melee.Defect, match="result does not fit Line"):
        sandbox.settle()
    assert heard == ["ran"]


def test_arguments_that_then_could_not_take_are_refused_before_the_operation_runs(sandbox):
    with pytest.raises(melee.RemoteError, match=r"Till\._takes_a_line, line does not fit Line"):
        till.pay_wrongly()


def test_each_receiver_gets_what_its_own_annotation_says(sandbox, heard):
    till.ask("tea")
    sandbox.settle()
    till.ask("")
    sandbox.settle()
    replies = [each for each in heard if not isinstance(each, tuple)]
    as_json = melee.Accepted({"name": "tea", "price": "0"})
    assert replies == [melee.Accepted(Line("tea")), as_json, *[melee.Rejected("no name")] * 2]
    assert repr(heard[0]) == "(Decimal('1'), Decimal('2'))"


def test_a_name_in_an_annotation_is_an_inner_class_or_a_global_and_a_default_of_none_passes(sandbox):
    assert till.datetime("2027-01-04T09:00", 1) == repr([datetime(2027, 1, 4, 9), Till.Coin.PENNY, None])
    assert till.datetime(line=Line("a")) == repr([None, None, Line("a")])


def test_an_enums_member_and_a_decimal_may_be_defaults(sandbox):
    assert till.defaults() == till.defaults(note="later") == repr([Status.PAID, Decimal("0.5")])


def test_a_method_may_return_the_json_form_and_a_projection_is_stored_as_json(sandbox):
    assert repr(till.old_style()) == repr((Status.PAID, 1))
    assert melee.read(till) == {"float": "0.10"}


def test_a_clients_message_is_never_converted(sandbox, client, heard):
    client.websocket("/socket").send("YQ==")
    sandbox.settle()
    assert heard == ["YQ=="]


def test_an_object_route_makes_the_type_of_its_params_or_answers_400(client, heard):
    assert client.post("/tills/t", data={"name": "tea", "price": "1.50", "button": "Add"}).status == 303
    refused = client.post("/tills/t", data={"name": "tea", "price": "a lot"})
    assert (refused.status, heard) == (400, [Line("tea", Decimal("1.50"))])
    assert "price" in refused.text
    assert client.post("/tills/t", data={"name": "free", "price": ""}).status == 303
    assert heard[-1] == Line("free")


PROGRAM = """
    from __future__ import annotations
    import sys
    from decimal import Decimal
    from typing import Any, Literal

    import melee

    class Plain(melee.Durable):
        names: list[str] = melee.stored([])
        price: Decimal = melee.stored(Decimal(0))

        def add(self, name: str, how: Literal["a"] | None = None) -> dict[str, Any]:
            self.names.append(name)
            self.outbox.send(self.add_nothing, then=self.hear)
            return {"names": self.names}

        def add_nothing(self) -> None: ...
        def hear(self, reply: melee.Reply[None]) -> None: ...
        def on_message(self, client: melee.Client, message: str | bytes) -> None: ...
        def failed(self, error: Exception, other: Plain = None) -> None: ...
        def typed(self, price: Decimal) -> None: ...

    app = melee.App(classes=[Plain])
    app.get("/")(lambda request: melee.join(Plain.get("p")))
    if sys.argv[1] == "missing":
        sys.modules["pydantic"] = None
    with app.sandbox() as box:
        Plain.get("p").add("a", "a")
        Plain.get("p").failed("text", "id")
        box.client.websocket("/").send(b"bytes")
        box.settle()
        print(bool(sys.modules.get("pydantic")))
        Plain.get("p").typed(Decimal(1))
        print(bool(sys.modules.get("pydantic")))
"""


def test_pydantic_is_imported_for_the_first_typed_value_and_named_if_it_is_missing(project):
    project.write("program.py", PROGRAM)
    assert project.run(sys.executable, "program.py", "present").stdout.split() == ["False", "True"]
    missing = project.run(sys.executable, "program.py", "missing")
    assert missing.stdout == "False\n" and missing.stderr.endswith("Run: pip install pydantic\n")
