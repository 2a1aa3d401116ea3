"""Other versions of Python and of the packages. `.ci/run` runs this on the oldest packages and the newest Python."""

import os
import sys
import tomllib

import pytest
from support import MELEE, REPO

DEPENDENCIES = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]["dependencies"]
# `.ci/run` pins each, so each must have one, but for those of other systems.
MINIMUMS = dict(dependency.split(">=") for dependency in DEPENDENCIES if ";" not in dependency)
# An interpreter of another version, with melee's dependencies.
OTHER_PYTHON = os.environ.get("MELEE_TEST_OTHER_PYTHON")

ANNOTATED_APP = """
from typing import TYPE_CHECKING

import melee
from melee import App, Durable

if TYPE_CHECKING:
    from only_for_types import Hint

app = App()
consumed = []

@melee.operation
def charge(cents: Hint) -> Hint:
    return f"receipt for {cents}"

class Account(Durable):
    currency: Hint = "EUR"

    def setup(self) -> Hint:
        self.storage.put("receipt", None)

    def pay(self, cents: Hint) -> Hint:
        self.outbox.start("card", charge, cents, then=self.charged)
        return self.currency

    def charged(self, receipt: Hint, cents: Hint) -> Hint:
        self.outbox.send(self.keep, receipt)

    def keep(self, receipt: Hint) -> Hint:
        self.storage.put("receipt", receipt)
        self.outbox.publish("receipts", receipt)

    def echo(self, params: Hint) -> Hint:
        return {"word": params["word"]}

    @melee.projection(index=("receipt",))
    def summary(self) -> Hint:
        return {"receipt": self.storage.get("receipt")}

@app.consumer("receipts")
def consume(entry: Hint) -> Hint:
    consumed.append(entry.value)

@app.before
def guard(request: Hint) -> Hint:
    return "closed" if request.path == "/closed" else None

@app.post("/pay")
def pay(request: Hint) -> Hint:
    return Account.get("a").pay(5)

app.get("/echo/:id", to=Account.echo, view="echo")

@app.get("/broken")
def broken(request: Hint) -> Hint:
    raise ValueError("broken")

@app.not_found
def missing(request: Hint) -> Hint:
    return "missing"

@app.error
def failed(request: Hint, error: Hint) -> Hint:
    return f"failed: {error}"
"""
A_TEST_OF_THE_ANNOTATED_APP = """
import melee
from app import Account, consumed

def test_every_kind_of_function_runs(sandbox):
    assert sandbox.client.post("/pay").text == "EUR"
    assert sandbox.settle() == []
    assert melee.read(Account.get("a")) == {"receipt": "receipt for 5"}
    assert consumed == ["receipt for 5"]
    assert sandbox.client.get("/echo/a?word=hi").text == "hi"
    answers = [sandbox.client.get(path).text for path in ("/closed", "/broken", "/nowhere")]
    assert answers == ["closed", "failed: broken", "missing"]
"""
# Its tokens, syntax tree and bytecode each differ between versions of Python.
PROJECTED_APP = r'''
import functools
import os
from dataclasses import dataclass

import melee
from melee import App, Durable

app = App()

@dataclass(frozen=True)
class Fare:
    """A docstring
    of two lines, whose indentation newer compilers strip."""

    cents: int = 0

@functools.cache
def label(fare: Fare, /, *, width=8) -> str:
    match fare:
        case Fare(cents=0 | None):
            return f"{'free'!r:>{width}}" f"" u"\N{EM DASH} {{gratis}}"
        case Fare(cents=cents) if cents > 1_000:
            return "dear " f"{cents=}" rf"\d{cents / 100:.2f}" f'{f"{cents:,}"}'
        case _:
            return f"""{fare.cents:{""}{width}d}
            cents{fare.cents:}"""

async def unused(*rows, **options):
    try:
        return [row[1:, ...] async for row in rows if (size := len(row))], lambda: -1j, b"\xff", "\U0001fae9"
    except* (OSError, ValueError):
        pass

class Ride(Durable):
    def charge(self, cents):
        self.storage.put("cents", cents)

    @melee.projection(index=("made_by",))
    def summary(self):
        return {"label": label(Fare(self.storage.get("cents", 0))), "made_by": os.environ["RUN"]}
'''
A_QUERY = """
from app import Ride, app

with app.open():
    print(*[row.projection["made_by"] for row in Ride.list(order_by="made_by")])
"""


@pytest.mark.parametrize("version", ["3.9.2.0", "3.47.0.0", "3.53.4.0"])
def test_an_old_apsw_is_refused_on_import_with_the_command_that_upgrades_it(project, version):
    program = f"import apsw; apsw.apsw_version = apsw.apswversion = lambda: {version!r}; import melee"
    error = project.run(sys.executable, "-c", program).stderr.strip().rpartition("\n")[2]
    assert error.startswith(f"ImportError: melee needs apsw {MINIMUMS['apsw']} or later, not {version}")
    assert "pip install --upgrade apsw" in error


@pytest.mark.parametrize(
    "first_line",
    [
        pytest.param("from __future__ import annotations", id="as strings"),
        pytest.param("", id="lazy", marks=pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")),
    ],
)
def test_annotations_may_use_a_name_that_is_imported_only_for_type_checkers(project, first_line):
    project.write("app.py", first_line + ANNOTATED_APP)
    project.write("views/echo.html", "{{ word }}")
    project.write("test_app.py", A_TEST_OF_THE_ANNOTATED_APP)
    for command in (["build"], ["call", "Account", "b", "pay", "1"], ["check"]):
        done = project.melee(*command)
        assert done.returncode == 0, done.stdout + done.stderr
    project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    tested = project.run(sys.executable, "-m", "pytest", "-p", "melee")
    assert tested.returncode == 0, tested.stdout + tested.stderr


@pytest.mark.skipif(not OTHER_PYTHON, reason="MELEE_TEST_OTHER_PYTHON names no other interpreter")
@pytest.mark.parametrize(
    "writer, reader", [(OTHER_PYTHON, sys.executable), (sys.executable, OTHER_PYTHON)], ids=["from it", "to it"]
)
def test_another_version_of_python_rebuilds_no_projection(project, writer, reader):
    def run(name, python, *args):
        done = project.run(python, *args, env=project.env | {"RUN": name})
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    project.write("app.py", PROJECTED_APP)
    run("writer", writer, *MELEE[1:], "call", "Ride", "a", "charge", "5")
    assert run("reader", reader, "-c", A_QUERY) == "writer"
    project.write("app.py", PROJECTED_APP.replace("{cents / 100:.2f}", "{cents / 100:.3f}"))
    assert run("reader", reader, "-c", A_QUERY) == "reader"
