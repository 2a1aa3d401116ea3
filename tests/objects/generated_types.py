"""Makes random annotations and values, as source, so that a second process can import the very same."""

import random

PRELUDE = """
import dataclasses, enum, math
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Generic, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic

import melee
from melee import Durable, Reply, stored

T = TypeVar("T")
Colour = enum.Enum("Colour", {"RED": 1, "BLUE": "blue"})
Status = enum.StrEnum("Status", ["TRIAL", "PAID"])


@dataclasses.dataclass(frozen=True)
class Box(Generic[T]):
    item: T
    label: str = "box"


@dataclasses.dataclass(frozen=True)
class BiggerBox(Box):
    more: int = 1


class Model(pydantic.BaseModel, Generic[T]):
    the_item: T = pydantic.Field(alias="theItem")


class Pair(NamedTuple):
    when: date
    data: bytes
"""

# Every route that a value can take. `seen` has what the far end of each got.
ROUTES = """

Type{n} = {hint}
GOOD{n} = [{good}]
DOUBTFUL{n} = [{doubtful}]


@melee.operation
def operate{n}(value: Type{n}) -> Type{n}:
    return value


class Holder{n}(Durable):
    value: Type{n} = stored(GOOD{n}[0])
    seen: dict[str, Type{n}] = stored({{}})

    def echo(self, value: Type{n}) -> Type{n}:
        return value

    def keep(self, value: Type{n}) -> None:
        self.value = value
        self.seen = {{}}
        self.timer(self._note, value, "timer", after=0)
        self.outbox.send(self._note, value, "own message")
        self.outbox.send(Holder{n}.get("other").echo, value, then=self._replied)
        self.outbox.start("key", operate{n}, value, then=self._operated)

    def kept(self) -> Type{n}:
        return self.value

    def report(self) -> dict[str, Type{n}]:
        return self.seen

    def _note(self, value: Type{n}, route: str):
        self.seen[route] = value

    def _replied(self, reply: Reply[Type{n}]):
        self.seen["reply"] = reply.value

    def _operated(self, result: Type{n}, value: Type{n}):
        self.seen |= {{"result": result, "argument of then": value}}

    def assign_doubtful(self, index):
        self.value = DOUBTFUL{n}[index]

    def give_doubtful(self, index) -> Type{n}:
        return DOUBTFUL{n}[index]
"""

LEAVES = {
    "int": ["0", "-7", "2**70"],
    "str": ["''", "'é\\n😀'", "'12'"],
    "float": ["0.1", "1e300", "-2.0"],
    "bool": ["True", "False"],
    "Decimal": ["Decimal('1.10')", "Decimal('-1E+30')", "Decimal('0.1234567890123456789012345678901234')"],
    "bytes": ["b''", "b'\\xfb\\xff\\x00'", "b'text'"],
    "UUID": ["UUID(int=5)", "UUID(int=2**128 - 1)"],
    "date": ["date.min", "date(2028, 2, 29)"],
    "time": ["time(0)", "time(23, 59, 59, 999999)", "time(9, tzinfo=UTC)"],
    "timedelta": ["timedelta(0)", "timedelta(days=-400, microseconds=1)", "timedelta(days=10**5, seconds=1)"],
    "datetime": [
        "datetime(2027, 1, 4, 9, 0, 0, 1)",
        "datetime(2027, 7, 4, tzinfo=ZoneInfo('Asia/Kathmandu'))",
        "datetime(1, 1, 2, tzinfo=timezone(timedelta(hours=-3)))",
    ],
    "Colour": ["Colour.RED", "Colour.BLUE"],
    "Status": ["Status.TRIAL", "Status.PAID"],
    "Pair": ["Pair(date.max, b'\\xfe')"],
}
# What a careless program might put anywhere. None is JSON, so none can pass as the JSON form of another value.
STRAYS = ["math.nan", "math.inf", "BiggerBox(1)", "object()", "(1, (2,))", "{1}", "Decimal(3)", "b'x'", "date.max"]


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.has_strays = False

    def annotation(self, depth, hashable=False):
        """An annotation, and a function that gives a value of it."""
        choose = self.random.choice
        kinds = ["tuple", "pair", "frozenset", "Box", "optional"]
        if not hashable:
            kinds += ["list", "set", "dict", "keyed", "Model", "union"]
        if depth == 0:
            leaf = choose(list(LEAVES))
            return leaf, lambda: self.or_stray(choose(LEAVES[leaf]))
        kind = choose(kinds)
        inner, value = self.annotation(self.random.randrange(depth), hashable or kind in ("set", "frozenset"))

        def some(make=value):
            return "".join(f"{make()}, " for _ in range(self.random.randrange(4)))

        key = choose(["int", "UUID", "date", "Status", "Decimal"])
        hint, make = {
            "tuple": (f"tuple[{inner}, ...]", lambda: f"({some()})"),
            "pair": (f"tuple[int, {inner}]", lambda: f"(1, {value()})"),
            "frozenset": (f"frozenset[{inner}]", lambda: f"frozenset([{some()}])"),
            "set": (f"set[{inner}]", lambda: f"set([{some()}])".replace("{1}", "1j")),
            "list": (f"list[{inner}]", lambda: f"[{some()}]"),
            "dict": (f"dict[str, {inner}]", lambda: f"{{'a': {value()}, '': {value()}}}"),
            "keyed": (f"dict[{key}, {inner}]", lambda: f"{{{choose(LEAVES[key])}: {value()}}}"),
            "Box": (f"Box[{inner}]", lambda: f"Box({value()})"),
            "Model": (f"Model[{inner}]", lambda: f"Model[{inner}].model_construct(theItem={value()})"),
            "optional": (f"{inner} | None", lambda: choose(["None", value()])),
            "union": (f"list[{inner}] | Box[{inner}]", lambda: choose([f"[{value()}]", f"Box({value()})"])),
        }[kind]
        return hint, lambda: self.or_stray(make())

    def or_stray(self, value):
        return self.random.choice(STRAYS) if self.has_strays and self.random.random() < 0.3 else value

    def values(self, make, count, has_strays):
        self.has_strays = has_strays
        texts = [make() for _ in range(count)]
        return [text for text in texts if can_be_made(text)]


def can_be_made(text, namespace={}):  # noqa: B006 (it is a cache)
    if not namespace:
        namespace["__name__"] = __name__
        exec(PRELUDE, namespace)
    try:
        eval(text, namespace)
    except TypeError:  # a stray set has landed in a set
        return False
    return True


def module_source(seed, count):
    generator = Generator(seed)
    source = PRELUDE
    for n in range(count):
        hint, make = generator.annotation(n % 4)
        if hint in ("int", "str", "float", "bool"):
            hint = f"{hint} | Pair"  # so that every type is converted
        good = generator.values(make, 3, has_strays=False)
        doubtful = generator.values(make, 6, has_strays=True)
        source += ROUTES.format(n=n, hint=hint, good=", ".join(good), doubtful=", ".join(doubtful))
    cases = ", ".join(f"(Holder{n}, Type{n}, GOOD{n}, DOUBTFUL{n})" for n in range(count))
    return f"{source}\n\nCASES = [{cases}]\napp = melee.App(classes=[case[0] for case in CASES])\n"
