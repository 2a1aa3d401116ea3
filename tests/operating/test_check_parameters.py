"""`check` fails when stored work no longer fits the parameters of the method or operation that it names."""

import functools

import pytest

import melee
from melee import App, Durable

# Each name's parameters as the work was stored.
PARAMETERS = {
    "expire": "plan, days",  # a timer
    "remind": "text",  # a message to self
    "dock": "station",  # a message to another object
    "docked": "reply",  # its `then`
    "fetch": "url, tries",  # an operation
    "fetched": "result, url, tries",
    "gave_up": "error, url, tries",
    "poison": "dose",  # the message that an object died on
}
SOURCE = """
import melee

@melee.operation(retries=5)
def fetch({fetch}):
    raise OSError("the site is down")

class Ride(melee.Durable):
    def plan(self):
        self.timer(self.expire, "trial", 14, after=60)
        self.outbox.send(self.remind, "soon", after=60)
        self.outbox.send(Bike.get("b").dock, "park", after=60, then=self.docked)
        self.outbox.start("k", fetch, "url", 3, then=self.fetched, failed=self.gave_up)

    def send_now(self):
        self.outbox.send(Bike.get("b").dock, "park", then=self.docked)

    def expire(self, {expire}): ...
    def remind(self, {remind}): ...
    def docked(self, {docked}): ...
    def fetched(self, {fetched}): ...
    def gave_up(self, {gave_up}): ...

    def poison(self, {poison}):
        raise ValueError("poison")

class Bike(melee.Durable):
    def dock(self, {dock}): ...

    def jam(self):
        raise ValueError("jammed")

app = melee.App(classes=[Ride, Bike])
"""


def source(**changes):
    return SOURCE.format(**PARAMETERS | changes)


def version(**changes):
    exec(source(**changes), names := {"__name__": "rides"})
    return names


first = version()
ride, bike = first["Ride"].get("r"), first["Bike"].get("b")


@pytest.fixture
def melee_app():
    return first["app"]


def failures(sandbox, **changes):
    report = sandbox.check(version(**changes)["app"])
    return [(each["class"], each["on"], each["cause"]) for tally in report.values() for each in tally["failed"]]


def with_more(name, parameter):
    return {name: f"{PARAMETERS[name]}, {parameter}"}


def store_work():
    ride.plan()
    melee.send(first["Ride"].get("sick").poison, 1, request_id="1")


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_new_parameter_with_no_default_fails(sandbox, name):
    store_work()
    [(cls, on, cause)] = failures(sandbox, **with_more(name, "extra"))
    assert (cls, on) == ("Ride", "Activation") and name in cause


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_parameter_less_fails(sandbox, name):
    store_work()
    [(cls, on, cause)] = failures(sandbox, **{name: PARAMETERS[name].rpartition(",")[0]})
    assert (cls, on) == ("Ride", "Activation") and name in cause


def test_new_parameters_with_defaults_and_new_names_for_the_old_ones_pass(sandbox):
    store_work()
    changes = {name: with_more(name, "extra=None")[name].upper().replace("NONE", "None") for name in PARAMETERS}
    assert failures(sandbox) == failures(sandbox, **changes) == []


def test_an_operation_that_takes_any_arguments_passes_and_one_that_needs_a_keyword_fails(sandbox):
    store_work()
    assert failures(sandbox, fetch="*args, **options") == []
    assert len(failures(sandbox, fetch="url, tries, *, timeout")) == 1


def test_a_change_to_a_method_that_no_stored_work_names_passes(sandbox):
    ride.send_now()
    sandbox.settle()
    assert failures(sandbox, dock="", docked="", expire="") == []


@pytest.mark.parametrize("name", ["dock", "docked"])
@pytest.mark.parametrize("is_held", [False, True], ids=["that has just left", "that waits for a suspended object"])
def test_a_message_on_its_way_must_fit_and_so_must_its_then(sandbox, name, is_held):
    if is_held:
        melee.send(bike.jam, request_id="1")
    ride.send_now()
    if is_held:
        sandbox.settle()
    assert failures(sandbox) == []
    [(_, _, cause)] = failures(sandbox, **with_more(name, "extra"))
    assert name in cause


@pytest.mark.parametrize("name", ["docked", "fetched", "gave_up"])
def test_a_reply_or_an_outcome_that_waits_in_a_mailbox_must_fit(sandbox, name):
    if name == "fetched":
        sandbox.stub(first["fetch"], lambda url, tries: "page")
    ride.send_now() if name == "docked" else ride.plan()
    sandbox.restart(version(**with_more(name, "extra"))["app"])  # a deploy with no check, which suspends the ride
    if name == "fetched":
        sandbox.stub(first["fetch"], lambda url, tries: "page")
    sandbox.advance(3600, raises=False)
    assert [each["on"]["method"] for each in sandbox.operator.suspended()] == [name]
    assert failures(sandbox) == []
    [(_, _, cause)] = failures(sandbox, **with_more(name, "extra"))
    assert name in cause


def test_a_decorator_that_supplies_an_argument_is_no_misfit(sandbox):
    def with_clock(method):
        @functools.wraps(method)
        def wrapper(self, text):
            return method(self, melee.now(), text)

        return wrapper

    class Alarm(Durable):
        def arm(self):
            self.timer(self._ring, "wake up", after=60)

        def _ring(self, text): ...

    sandbox.restart(App(classes=[Alarm]))
    Alarm.get("a").arm()

    class Alarm(Durable):
        @with_clock
        def _ring(self, moment, text): ...

    decorated = App(classes=[Alarm])
    assert sandbox.check(decorated)["active"]["failed"] == []
    sandbox.restart(decorated)
    assert [firing.error for firing in sandbox.advance(60)] == [None]


@pytest.mark.slow
def test_the_command_exits_1_and_names_the_method(project):
    project.write("app.py", source())
    assert project.melee("call", "Ride", "r", "plan").returncode == 0
    assert project.melee("check").returncode == 0
    project.write("app.py", source(remind="text, channel"))
    done = project.melee("check")
    assert done.returncode == 1 and "Ride/r" in done.stdout and "remind" in done.stdout
