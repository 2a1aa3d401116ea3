"""For generated types, what is accepted comes back equal by every route. The rest is refused where it is written."""

import dataclasses
import importlib.util
import sys
from collections import Counter

import pytest
import trio
from support import LONG

import melee

from .generated_types import module_source

pytest.importorskip("pydantic")

COUNT = 24
ROUTES = {"timer", "own message", "reply", "result", "argument of then"}
SECOND_PROCESS = """
    import melee
    from generated import CASES, app

    with app.connect():
        for holder, hint, good, _ in CASES:
            handle = holder.get("it")
            assert handle.kept() == next(melee.watch(handle.kept)) == good[-1], hint
            for number, value in enumerate(good):
                assert handle.echo(value) == value, hint
                # The first process has sent the same, and its sets have another order.
                assert melee.send(handle.echo, value, request_id=str(number)) == melee.Accepted(value), hint
    print("checked", len(CASES))
"""


@pytest.fixture(params=range(40 if LONG else 2))
def generated(request, project, monkeypatch):
    path = project.write("generated.py", module_source(request.param, COUNT))
    spec = importlib.util.spec_from_file_location("generated", path)
    monkeypatch.setitem(sys.modules, "generated", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


def kinds(value):
    """The types in a value, since a plain str is equal to a StrEnum, and a set to a frozenset."""
    if dataclasses.is_dataclass(value) or hasattr(value, "model_dump"):
        parts = vars(value).values()
    elif isinstance(value, dict):
        parts = [*value, *value.values()]
    else:
        parts = value if isinstance(value, list | tuple | set | frozenset) else ()
    return sum(map(kinds, parts), Counter([type(value)]))


def test_a_value_of_the_type_comes_back_equal_by_every_route(generated):
    with generated.app.sandbox() as box:
        for holder, hint, good, _ in generated.CASES:
            handle = holder.get("it")
            for number, value in enumerate(good):
                handle.keep(value)
                box.crash()
                box.settle()
                assert set(seen := handle.report()) == ROUTES, hint
                seen["call"], seen["field"] = handle.echo(value), handle.kept()
                seen["send"] = melee.send(handle.echo, value, request_id=str(number)).value
                seen["receipt"] = melee.send(handle.echo, value, request_id=str(number)).value
                seen["watch"] = next(melee.watch(handle.echo, value))
                seen["async"] = trio.run(melee.call, handle.echo, value)
                as_json = box.operator.call(holder, "it", "kept")
                seen["JSON form"] = handle.echo(as_json)
                for route, got in seen.items():
                    assert (got, kinds(got)) == (value, kinds(value)), (hint, route)


def test_any_other_value_comes_back_equal_or_is_refused_where_it_is_written(generated):
    outcomes = Counter()
    with generated.app.sandbox() as box:
        for holder, hint, _, doubtful in generated.CASES:
            handle = holder.get("it")
            for index, value in enumerate(doubtful):
                try:
                    handle.keep(value)
                except TypeError as error:
                    outcomes["refused"] += 1
                    assert f"{holder.__name__}.keep, value" in str(error)
                    before = handle.kept()
                    with pytest.raises(melee.RemoteError, match=rf"TypeError: The field {holder.__name__}\.value"):
                        handle.assign_doubtful(index)
                    with pytest.raises(TypeError, match=rf"From {holder.__name__}\.give_doubtful, result"):
                        handle.give_doubtful(index)
                    assert handle.kept() == before
                else:
                    outcomes["accepted"] += 1
                    box.restart()
                    box.settle()
                    assert handle.report() == dict.fromkeys(ROUTES, value), hint
                    assert handle.kept() == handle.give_doubtful(index) == value, hint
    assert min(outcomes["refused"], outcomes["accepted"]) > 20


def test_a_second_process_gets_the_same_values_after_a_restart(generated, project):
    with generated.app.open(project.root / ".melee"):
        for holder, _, good, _ in generated.CASES:
            holder.get("it").keep(good[-1])
            for number, value in enumerate(good):
                melee.send(holder.get("it").echo, value, request_id=str(number))
    project.write("second.py", SECOND_PROCESS)
    with generated.app.open(project.root / ".melee"):
        result = project.run(sys.executable, "second.py")
    assert result.stdout == f"checked {COUNT}\n", result.stderr
