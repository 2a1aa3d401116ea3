"""mypy and pyright accept the manual's typed examples and the right calls, and refuse each wrong one on its line."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from doc_runner import files_of
from form import FORM, MELEE_FILE
from support import REPO

pytestmark = pytest.mark.slow

PYRIGHT = REPO / ".ci/pyright/node_modules/.bin/pyright"

# A line that both must refuse ends in "# wrong".
CALLS = """\
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, TypedDict, assert_type

import melee
from melee import Durable, Reply, stored


@dataclass
class Line:
    price: Decimal


class Options(TypedDict):
    times: int


@melee.operation
def charge(cents: int) -> str:
    return "receipt"


@melee.operation(cancellable=True, timeout=5)
async def charge_async(cents: int) -> str:
    return "receipt"


@melee.operation(retries=2)
def charge_in(cents: int, currency: str = "EUR") -> str:
    return "receipt"


@melee.operation
async def charge_in_async(cents: int, currency: str = "EUR") -> str:
    return "receipt"


@melee.operation(at_most_once=True)
def charge_once(cents: int) -> str:
    return "receipt"


class Account(Durable):
    lines: list[Line] = stored([])
    note: str | None = stored(None)
    visits: int = stored(0)
    total: Decimal = stored(0.5)  # wrong

    def add(self, cents: int) -> int:
        return cents

    def remind(self, text: str = "Hello", times: int = 1) -> None: ...
    def configure(self, options: Options) -> None: ...
    def takes_nothing(self) -> None: ...
    def takes_text(self, text: str) -> None: ...
    def takes_numbers(self, first: int, second: int) -> None: ...
    def takes_texts(self, first: str, second: str) -> None: ...
    def replied(self, reply: Reply[int]) -> None: ...
    def replied_text(self, reply: Reply[str]) -> None: ...
    def charged(self, receipt: str, cents: int) -> None: ...
    def charged_in(self, receipt: str, cents: int, currency: str) -> None: ...
    def charged_in_any(self, receipt: str, cents: int, currency: str = "EUR") -> None: ...
    def declined(self, error: str, cents: int) -> None: ...
    def declined_with_reason(self, error: Any, cents: int) -> None: ...
    def declined_with_exception(self, error: Exception, cents: int) -> None: ...
    def bare_reply(self, reply): ...  # type: ignore[no-untyped-def]
    def bare_outcome(self, outcome, cents): ...  # type: ignore[no-untyped-def]

    def perhaps_charged(self, receipt: str, cents: int) -> None:
        if receipt is melee.UNKNOWN or receipt == melee.UNKNOWN:
            self.note = "Ask the bank."
        else:
            assert_type(receipt, str)

    def fields(self) -> None:
        self.lines.append(Line(Decimal(1)))
        self.note = "paid"
        self.visits += 1
        self.lines.append("tea")  # wrong
        self.note = 5  # wrong
        self.visits = "many"  # wrong
        self.total = 0.5  # wrong

    def handles(self) -> None:
        assert_type(Account.get("a").add(5), int)
        Account.get("a").remind(times=2)
        Account.get("a").add("5")  # wrong
        Account.get("a").add()  # wrong
        Account.get("a").add(5, 6)  # wrong

    def set_timers(self) -> None:
        self.timer(after=5)
        self.timer(self.add, 5, after=5)
        self.timer(self.remind, after=5)
        self.timer(self.remind, "Hi", every=5)
        self.timer(self.remind, "Hi", 2, cron="@daily")
        self.timer(self.configure, Options(times=2), after=5)
        self.timer(method=self.takes_nothing, after=5)
        self.timer(self.add, "5", after=5)  # wrong
        self.timer(self.add, after=5)  # wrong
        self.timer(self.add, 5, 6, after=5)  # wrong
        self.timer(self.remind, 5, after=5)  # wrong

    def messages(self, other: "Account") -> None:
        self.outbox.send(other.add, 5)
        self.outbox.send(other.remind)
        self.outbox.send(self.remind, "Hi", after=5, key="reminder")
        self.outbox.send(other.add, 5, then=self.replied)
        self.outbox.send(other.add, 5, then=self.bare_reply)
        self.outbox.send(other.add, "5")  # wrong
        self.outbox.send(other.add)  # wrong
        self.outbox.send(other.add, 5, 6)  # wrong
        self.outbox.send(other.add, 5, then=self.takes_nothing)  # wrong
        self.outbox.send(other.add, 5, then=self.add)  # wrong
        self.outbox.send(other.add, 5, then=self.replied_text)  # wrong
        self.outbox.send(other.add, 5, then=self.bare_outcome)  # wrong
        self.outbox.send(other.add, 5, failed=self.takes_text)  # wrong

    def at_most_once(self) -> None:
        self.outbox.start("k", charge_once, 5, then=self.perhaps_charged)
"""
STARTS = """
    def start_{charge}(self) -> None:
        self.outbox.start("k", {charge}, 5)
        self.outbox.start("k", {charge}, 5, then=self.charged, failed=self.declined)
        self.outbox.start("k", {charge}, 5, failed=self.declined_with_reason)
        self.outbox.start("k", {charge}, 5, then=self.bare_outcome, failed=self.bare_outcome)
        self.outbox.start("k", {charge}, 5, then=self.charged_in_any)
        self.outbox.start("k", {charge_in}, 5)
        self.outbox.start("k", {charge_in}, 5, then=self.charged, failed=self.declined)
        self.outbox.start("k", {charge_in}, 5, then=self.charged_in_any)
        self.outbox.start("k", {charge_in}, 5, "USD", then=self.charged_in)
        self.outbox.start("k", {charge}, "5")  # wrong
        self.outbox.start("k", {charge})  # wrong
        self.outbox.start("k", {charge}, 5, 6)  # wrong
        self.outbox.start("k", {charge_in}, 5, 6)  # wrong
        self.outbox.start("k", {charge_in}, 5, then=self.charged_in)  # wrong
        self.outbox.start("k", {charge}, 5, then=self.takes_text)  # wrong
        self.outbox.start("k", {charge}, 5, then=self.takes_numbers)  # wrong
        self.outbox.start("k", {charge}, 5, then=self.takes_texts)  # wrong
        self.outbox.start("k", {charge}, 5, then=self.bare_reply)  # wrong
        self.outbox.start("k", {charge}, 5, failed=self.takes_text)  # wrong
        self.outbox.start("k", {charge}, 5, failed=self.takes_texts)  # wrong
        self.outbox.start("k", {charge}, 5, failed=self.declined_with_exception)  # wrong
"""
CALLS += STARTS.format(charge="charge", charge_in="charge_in")
CALLS += STARTS.format(charge="charge_async", charge_in="charge_in_async")

EXAMPLES = {name: text for name, text in files_of(REPO / "docs/recipes.md").items() if name.endswith(".py")}
EXAMPLES["values/app.py"] = files_of(REPO / "docs/values.md")["app.py"]
PROGRAMS = EXAMPLES | {"calls.py": CALLS, "wallet.py": files_of(REPO / "docs/debugging.md")["wallet.py"]}


def run(folder, *command):
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MYPYPATH")}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 1, done.stdout + done.stderr  # as it has found the wrong lines
    return done.stdout


def mypy(folder):
    if importlib.util.find_spec("mypy") is None:
        pytest.skip("mypy comes with the lint extra")
    output = run(folder, sys.executable, "-m", "mypy", "--strict", "--explicit-package-bases", *PROGRAMS)
    return [(name, int(line), text) for name, line, text in re.findall(r"(?m)^(.+?):(\d+): error: (.*)", output)]


def pyright(folder):
    if not (PYRIGHT.exists() and shutil.which("node")):
        pytest.skip("pyright needs node, and: npm install --prefix .ci/pyright --no-package-lock")
    output = run(folder, PYRIGHT, "--outputjson", "--pythonpath", sys.executable, *PROGRAMS)
    return [
        (os.path.relpath(each["file"], folder), each["range"]["start"]["line"] + 1, each["message"])
        for each in json.loads(output)["generalDiagnostics"]
    ]


@pytest.fixture(scope="module", params=[mypy, pyright])
def complaints(request, tmp_path_factory):
    """What a checker says of all the programs, each as (file, line, text)."""
    folder = tmp_path_factory.mktemp("typed")
    for name, text in PROGRAMS.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, "utf-8")
    # Both look in the project before they look at what is installed, so this decides the form.
    if FORM == "package":
        shutil.copytree(MELEE_FILE.parent, folder / "melee", ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy(MELEE_FILE, folder)
    return request.param(folder)


def test_the_examples_pass_and_just_the_wrong_calls_are_refused(complaints):
    assert len(EXAMPLES) == 5
    lines = {(name, number): line for name in PROGRAMS for number, line in enumerate(PROGRAMS[name].splitlines(), 1)}
    wrong = {place for place, line in lines.items() if line.endswith("# wrong")}
    refused = {(name, number): text for name, number, text in complaints}
    mistaken = [f"{place} {lines.get(place)}: {refused.get(place, 'passed')}" for place in sorted(wrong ^ set(refused))]
    assert not mistaken, "\n".join(mistaken)
