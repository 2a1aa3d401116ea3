"""A parameter that SQLite cannot store is refused with its place, and with what to pass instead."""

import dataclasses
import enum
import json
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import apsw
import pytest
from contract_app import Probe, inside, remote_error

from melee import App


class Color(enum.Enum):
    RED = "red"


class Size(enum.StrEnum):
    LARGE = "large"


class Birthday(date):
    pass


@dataclasses.dataclass
class Point:
    x: int


@pytest.fixture
def app():
    app = App(classes=[Probe])
    with app.sandbox():
        yield app


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (Decimal("1.10"), "str(value)"),
        (UUID(int=1), "str(value)"),
        (Path("a"), "str(value)"),
        (datetime(2030, 1, 1, tzinfo=UTC), "value.timestamp()"),
        (date(2030, 1, 1), "value.isoformat()"),
        (Birthday(2030, 1, 1), "value.isoformat()"),
        (time(9), "value.isoformat()"),
        (timedelta(days=1), "value.total_seconds()"),
        (Color.RED, "value.value"),
        (Point(1), "json.dumps(dataclasses.asdict(value))"),
        ([1], "json.dumps(value)"),
        ((1,), "json.dumps(value)"),
        ({1}, "json.dumps(list(value))"),
        ({"a": 1}, "json.dumps(value)"),
    ],
    ids=lambda value: "" if isinstance(value, str) else type(value).__name__,
)
def test_a_value_of_another_type_is_refused_with_a_spelling_that_works(app, value, advice):
    with remote_error("TypeError", f"SQL parameter 2 is of type {type(value).__name__},") as caught:
        inside(lambda self: self.storage.query("SELECT ?, ?", 1, value))
    assert advice in caught.value.message
    assert app.db.first("SELECT ?", eval(advice, {"value": value, "json": json, "dataclasses": dataclasses}))


@pytest.mark.parametrize(
    ("value", "error", "problem"),
    [
        (object(), TypeError, "is of type object.*Pass a str, int, float, bytes or None"),
        (2**63, OverflowError, r"is past the 64 bits.*str\(value\)"),
        (-(10**5000), OverflowError, r"is past the 64 bits"),
        ("a\ud800", UnicodeEncodeError, "has a lone surrogate.*Pass"),
        (float("nan"), ValueError, "is NaN.*None"),
    ],
    ids=["object", "large", "vast", "surrogate", "nan"],
)
@pytest.mark.parametrize("call", ["query", "first", "run"])
def test_app_db_names_the_parameter_however_it_was_passed(app, call, value, error, problem):
    run = getattr(app.db, call)
    with pytest.raises(error, match=f"SQL parameter 3 {problem}"):
        run("SELECT ?, ?, ?", Size.LARGE, b"", value)
    with pytest.raises(error, match=f"SQL parameter 2 {problem}"), app.db.transaction():
        run("SELECT ?, ?", (None, value))
    with pytest.raises(error, match=f"SQL parameter :price {problem}"):
        run("SELECT :id, :price", {"id": 1, "price": value})


def test_a_key_that_the_sql_does_not_use_is_not_blamed(app):
    row = {"price": Decimal(1), "price_at": date(2030, 1, 1)}
    with pytest.raises(TypeError, match="SQL parameter :price_at is of type date"):
        app.db.query("SELECT :price_at", row)


def test_the_parameters_of_several_statements_are_counted_together(app):
    with pytest.raises(TypeError, match="SQL parameter 2 is of type Decimal"):
        app.db.run("SELECT ?; SELECT ?", 1, Decimal(1))


def test_a_list_of_all_the_parameters_is_told_to_be_unpacked(app):
    with pytest.raises(apsw.BindingsError, match=r"\*values"):
        app.db.query("SELECT ?, ?", [1, 2])
    with pytest.raises(TypeError, match=r"\*values"):
        app.db.query("SELECT ?", [1])


def test_one_dict_for_a_question_mark_is_told_to_be_json(app):
    with pytest.raises(apsw.BindingsError, match=r"json\.dumps"):
        app.db.query("SELECT ?", {"a": 1})


def test_a_step_that_catches_the_error_goes_on(app):
    def work(self):
        self.storage.exec("CREATE TABLE prices (price)")
        with pytest.raises(TypeError, match="SQL parameter 1"):
            self.storage.run("INSERT INTO prices VALUES (?)", Decimal(1))
        self.storage.run("INSERT INTO prices VALUES (?)", "1")

    inside(work)
    assert inside(lambda self: self.storage.query("SELECT * FROM prices")) == [{"price": "1"}]
