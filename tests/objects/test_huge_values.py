"""A value that is small in memory and vast as JSON is refused before it is written out or copied."""

import contextlib
import json
import sys

import pytest
from contract_app import Probe, Tally, inside

from melee import App, RemoteError

MIB = 2**20
PROGRAM = """
    import functools, json, resource, sys

    import melee

    # Should a refusal fail, the machine is not to suffer for it.
    resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
    HUGE = eval(sys.argv[1])

    @melee.operation
    def produce(*args):
        return HUGE

    class Box(melee.Durable):
        def take(self, value):
            pass

        def run(self, place):
            return STEPS[place](self)

        def refuse(self):
            raise melee.Reject(HUGE)

        def note(self, outcome):
            self.storage.put("outcome", outcome)

        def outcome(self):
            return self.storage.get("outcome")

        @melee.projection
        def view(self):
            return {"value": HUGE if self.storage.get("shown") else None}

    STEPS = {
        "put": lambda self: self.storage.put("k", HUGE),
        "message": lambda self: self.outbox.send(Box.get("other").take, HUGE),
        "message to self": lambda self: self.outbox.send(self.take, HUGE, after=1),
        "publish": lambda self: self.outbox.publish("topic", HUGE),
        "projection": lambda self: self.storage.put("shown", True),
        "operation's argument": lambda self: self.outbox.start("k", produce, HUGE),
        "operation's result": lambda self: self.outbox.start("k", produce, failed=self.note),
        "call's result": lambda self: HUGE,
    }
    CALLS = {
        "call's argument": lambda handle: handle.take(HUGE),
        "send": lambda handle: melee.send(handle.take, HUGE, request_id="1"),
        "message's reason": lambda handle: handle.note(melee.send(handle.refuse, request_id="1").reason),
        "call's reason": lambda handle: handle.refuse(),
    }
    with melee.App(classes=[Box]).sandbox() as box:
        for place in sys.argv[2:]:
            handle = Box.get(place)
            try:
                CALLS[place](handle) if place in CALLS else handle.run(place)
                box.settle(raises=False)
                causes = [each["cause"] for each in box.operator.suspended() if each["id"] == place]
                outcome = causes[0] if causes else handle.outcome() or "accepted"
            except melee.Reject:
                outcome = "passed on"
            except Exception as error:
                outcome = f"{type(error).__name__}: {error}"
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            if sys.platform == "linux":  # where that figure starts from the parent's
                peak = 1024 * int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
            print(json.dumps([place, {"outcome": outcome[-2000:], "peak": peak}]), flush=True)
"""
VALUES = {
    "one string many times": '["x" * 10**6] * 10**4',
    "a list doubled forty times": "functools.reduce(lambda a, _: [a, a], range(40), [])",
    "a dict doubled forty times": 'functools.reduce(lambda a, _: {"l": a, "r": a}, range(40), {})',
    "one list many times": "[[0] * 10**6] * 10**4",
    "one key many times": '[{"k" * 10**6: n} for n in range(10)] * 10**3',
}
STORED = ["put", "message", "message to self", "send", "publish", "projection"]
STORED += ["operation's argument", "operation's result", "message's reason"]
PASSED = ["call's argument", "call's result", "call's reason"]
LIMITS_MEMORY = pytest.mark.posix("it limits a process's memory")


@pytest.fixture
def melee_app():
    return App(classes=[Probe, Tally])


def assert_cheap(project, value, places, outcome):
    done = project.run(sys.executable, project.write("program.py", PROGRAM), value, *places)
    results = dict(map(json.loads, done.stdout.splitlines()))
    for place, result in results.items():
        assert outcome in result["outcome"] and "MemoryError" not in result["outcome"], (place, result)
        assert result["peak"] < 200 * MIB, (place, result)
    assert list(results) == places, done.stderr


@pytest.mark.parametrize("value", VALUES)
@pytest.mark.slow
@LIMITS_MEMORY
def test_a_huge_value_is_refused_everywhere_at_little_cost(project, value):
    assert_cheap(project, VALUES[value], [*STORED, *PASSED], "limit")


@pytest.mark.parametrize("value", ["[chr(0x1F642) * 10**6] * 60", "[[1.2345678901234567e100] * 10**6] * 30"])
@pytest.mark.slow
@LIMITS_MEMORY
def test_so_is_one_whose_parts_are_many_times_as_long_in_json(project, value):
    assert_cheap(project, value, ["put"], "limit")


@LIMITS_MEMORY
def test_a_call_does_not_copy_strings(project):
    assert_cheap(project, '["x" * 10**6] * 900', ["call's argument", "call's result"], "accepted")


def test_a_call_may_pass_more_than_can_be_stored(sandbox):
    value = ["x" * MIB] * 100
    assert Tally.get("a").echo(value) == value
    with pytest.raises(RemoteError, match="limit"):
        Tally.get("a").keep(value)


def test_arguments_that_fit_one_by_one_are_refused_if_together_they_do_not(sandbox):
    with pytest.raises(RemoteError, match="limit"):
        inside(lambda self: self.outbox.send(Tally.get("a").ask, *[["x" * MIB] * 30] * 3))


def test_shared_parts_within_the_limit_come_out_as_separate_copies(sandbox):
    value = [1]
    for _ in range(12):
        value = [value, {"again": value}]

    def parts(value):
        yield value
        for each in value.values() if isinstance(value, dict) else value:
            yield from parts(each) if each != 1 else ()

    Tally.get("a").keep(value)
    for copy in (Tally.get("a").echo(value), Tally.get("a").kept()):
        assert copy == value
        assert len({id(part) for part in parts(copy)}) == len(list(parts(value)))


@pytest.mark.parametrize("letter", ["k", "é"])
def test_a_key_may_be_1_mib_and_no_more(sandbox, letter):
    key = letter * (MIB // len(letter.encode()))
    assert inside(lambda self: self.storage.put(key, 1) and self.storage.get(key)) == 1
    with pytest.raises(RemoteError, match="key") as caught:
        inside(lambda self: self.storage.put(key + "k", 1))
    assert len(str(caught.value)) < 500


def test_a_refusal_that_is_caught_leaves_the_step_sound(sandbox):
    def write(self):
        self.storage.put("k", "kept")
        with contextlib.suppress(ValueError):
            self.storage.put("k", ["x" * MIB] * 65)

    inside(write)
    assert inside(lambda self: self.storage.get("k")) == "kept"
