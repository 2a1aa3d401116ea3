"""A program's own kind of `Reject` is caught as that kind in every process that has it."""

import json
import subprocess
import sys

import pytest
from support import Server

import melee
from embedding.programs import Program

REFUSALS = """
    import dataclasses, melee

    class Declined(melee.Reject):
        pass

    class Expired(Declined):
        pass

    class OverLimit(Declined):
        def __init__(self, amount, *, limit):
            super().__init__(f"{amount} is over {limit}")
            self.amount, self.limit, self.details = amount, limit, {"tried": [amount, None]}

    class Tangled(Declined):
        def __init__(self):
            super().__init__("tangled")
            self.code, self.connection = 7, object()

    class Broke(melee.Reject, LookupError):
        status = 402

    class Card:
        class Declined(melee.Reject):
            pass

    @dataclasses.dataclass
    class Short(melee.Reject):
        reason: str
        missing: int

        def __str__(self):
            return f"{self.missing} short"
"""
OBJECTS = """
    import os, time, melee, refusals, shipping
    from refusals import *

    class Till(melee.Durable):
        def setup(self):
            if self.id == "closed":
                raise Expired("closed")

        def refuse(self, expression):
            raise eval(expression)

        def pass_on(self, expression):
            Till.get("other").refuse(expression)

    def caught(work, *args):
        try:
            work(*args)
        except melee.Reject as error:
            kind = type(error)
            attributes = {name: value for name, value in vars(error).items() if name[0] != "_" and name != "status"}
            return {"class": f"{kind.__module__}.{kind.__qualname__}", "text": str(error), **attributes}

    app, till = melee.App(classes=[Till]), Till.get("t")
"""
PROGRAM = """
    import asyncio, json, sys
    from objects import *

    for line in sys.stdin:
        print(json.dumps({"value": eval(line)}, default=repr), flush=True)
"""


def write_app(project):
    project.write("refusals.py", REFUSALS)
    project.write("shipping.py", "import melee\nclass Declined(melee.Reject): pass")
    project.write("secret.py", "import refusals\nclass Stolen(refusals.Expired): pass")
    project.write("apart.py", "import melee\nclass Declined(melee.Reject): pass")
    project.write("objects.py", OBJECTS)
    project.write("program.py", PROGRAM)


@pytest.fixture(scope="module")
def programs(module_project):
    """The host, and a process that is connected to it."""
    write_app(module_project)
    programs = [Program(module_project, {}), Program(module_project, {})]
    try:
        for program in programs:
            program("app.open()")
        yield programs
    finally:
        for program in programs:
            program.kill()


@pytest.mark.parametrize(
    ("expression", "name"),
    [
        ("Declined('no funds')", "refusals.Declined"),
        ("Expired({'month': 3})", "refusals.Expired"),
        ("OverLimit(120, limit=100)", "refusals.OverLimit"),
        ("Broke(None)", "refusals.Broke"),
        ("Short('short', 5)", "refusals.Short"),
        ("Card.Declined('nested')", "refusals.Card.Declined"),
        ("shipping.Declined('of the same name')", "shipping.Declined"),
    ],
)
def test_a_connected_process_catches_just_what_the_host_does(programs, expression, name):
    in_host, connected = (program(f"caught(till.refuse, {expression!r})") for program in programs)
    assert (connected["class"], connected) == (name, in_host)


@pytest.mark.parametrize(
    "work",
    [
        "lambda: till.pass_on('Expired(\"closed\")')",
        "lambda: Till.get('closed').refuse('')",
        "lambda: asyncio.run(melee.call(till.refuse, 'Expired(\"closed\")'))",
        "lambda: next(iter(melee.watch(till.refuse, 'Expired(\"closed\")')))",
        "lambda: app.operator.call(Till, 't', 'refuse', ['Expired(\"closed\")'])",
    ],
    ids=["through another object", "from setup", "melee.call", "melee.watch", "the operator's call"],
)
def test_it_keeps_its_class_by_every_way_of_calling(programs, work):
    assert programs[1](f"caught({work})") == {"class": "refusals.Expired", "reason": "closed", "text": "closed"}


def test_an_attribute_that_is_not_json_stays_behind_and_the_others_cross(programs):
    expected = {"class": "refusals.Tangled", "reason": "tangled", "text": "tangled", "code": 7}
    assert programs[1]("caught(till.refuse, 'Tangled()')") == expected


@pytest.mark.parametrize(
    ("expression", "name"),
    [
        ("__import__('secret').Stolen('no')", "refusals.Expired"),
        ("type('MadeUp', (Declined,), {})('no')", "refusals.Declined"),
        ("__import__('apart').Declined('no')", f"{melee.Reject.__module__}.Reject"),
    ],
    ids=["in a module that it has not imported", "made in the host", "with only its name in common"],
)
def test_a_class_that_the_caller_lacks_comes_as_its_nearest_base_and_nothing_is_imported(programs, expression, name):
    assert programs[1](f"caught(till.refuse, {expression!r})") == {"class": name, "reason": "no", "text": "no"}
    assert programs[1]("[name for name in ('secret', 'apart') if name in sys.modules]") == []


def test_it_crosses_from_melee_worker(project):
    write_app(project)
    project.start("worker", "--app", "objects:app")
    done = project.run(
        sys.executable, "program.py", stdin=None, input="app.connect() and caught(till.refuse, 'Expired(1)')"
    )
    assert json.loads(done.stdout)["value"]["class"] == "refusals.Expired", done.stderr


SHOP = """
    import sys, melee

    class Declined(melee.Reject):
        pass

    class Till(melee.Durable):
        def pay(self):
            raise Declined("no funds")

    def main():
        with app.open():
            try:
                Till.get("t").pay()
            except melee.Reject as error:
                print(type(error) is Declined, error.reason, flush=True)
            sys.stdin.read()

    app = melee.App(classes=[Till])
    if __name__ == "__main__":
        main()
"""
WAYS = {"a script": ["shop.py"], "a module": ["-m", "shop"], "imported": ["-c", "import shop; shop.main()"]}


@pytest.mark.parametrize(
    ("host", "caller"),
    [("a script", "imported"), ("imported", "a script"), ("a script", "a script"), ("a module", "imported")],
)
def test_it_crosses_when_its_module_is_the_main_one_on_either_side(project, host, caller):
    project.write("shop.py", SHOP)
    server = Server([sys.executable, *WAYS[host]], cwd=project.root, env=project.env, stdin=subprocess.PIPE)
    project.servers.append(server)
    with server.process.stdin:
        server.wait_for_output("True no funds")
        done = project.run(sys.executable, *WAYS[caller])
    assert done.stdout == "True no funds\n", done.stderr
