"""Handles, ids, listing, the hooks, and what lives only in memory."""

import copy
import enum
import functools
import logging
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from contract_app import ODD_IDS, Probe, Tally, inside, remote_error
from support import wait_for

from melee import App, Durable, NotFound, Reject, Suspended

events = []


def doubled(method):
    @functools.wraps(method)
    def wrapper(self, *args, **named):
        return 2 * method(self, *args, **named)

    return wrapper


class Cached(Durable):
    LIMIT = 3

    def setup(self):
        events.append("setup")
        self.storage.put("seed", 10)
        self.timer(after=60)
        if "bad setup" in events:
            raise KeyError("seed")
        if self.id == "unwanted":
            raise Reject("not that one")

    def on_load(self):
        events.append("on_load")
        self.hits = self.storage.get("seed")
        if self.id == "writer":
            self.storage.put("loaded", True)

    def hit(self):
        events.append("hit")
        self.hits += 1
        return self.hits

    def spoil(self):
        self.hits = -1
        raise ValueError

    @doubled
    def twice(self, number):
        return number

    def send(self, name="name", method="method", create=True, handle=None, args=()):
        return [name, method, create, handle]

    @property
    def size(self):
        return 1


class Loud:
    def shout(self):
        return self.id.upper()


class Subtotal(Loud, Tally):
    def add(self, amount=1):
        return super().add(10 * amount)


@pytest.fixture
def melee_app():
    events.clear()
    return App(classes=[Cached, Probe, Subtotal, Tally])


def test_getting_a_handle_needs_no_app_and_touches_nothing(melee_app):
    assert Tally.get("a").id == "a"
    with melee_app.sandbox() as box:
        Tally.get("a")
        assert not (box.data / "objects").exists()


def test_a_call_with_no_app_open_says_how_to_open_one(project):
    script = "import melee\nclass A(melee.Durable):\n def f(self): pass\nA.get('a').f()"
    error = project.run(sys.executable, "-c", script).stderr.splitlines()[-1]
    assert "app.open()" in error and "app.sandbox()" in error


@pytest.mark.parametrize(
    "name", ["refrsh", "setup", "on_load", "on_timer", "storage", "timer", "destroy", "log", "hits", "LIMIT", "size"]
)
def test_a_handle_has_only_its_id_and_the_public_methods(name):
    with pytest.raises(AttributeError, match=f"'{name}'.*hit"):
        getattr(Cached.get("a"), name)


def test_a_private_method_is_not_on_the_handle():
    assert not hasattr(Tally.get("a"), "_private")


@pytest.mark.parametrize("name", ["id", "hits", "hit"])
def test_nothing_can_be_assigned_through_a_handle(name):
    with pytest.raises(AttributeError):
        setattr(Cached.get("a"), name, 1)


@pytest.mark.parametrize("args, named", [((), {}), ((1, 2), {}), ((1,), {"value": 2}), ((), {"valeu": 1})])
def test_wrong_arity_is_a_type_error_before_the_object_is_touched(sandbox, args, named):
    with pytest.raises(TypeError, match=r"Tally\.echo\(value\)"):
        Tally.get("a").echo(*args, **named)
    assert Tally.count() == 0


def test_arguments_may_be_named_whatever_their_names_and_defaults(sandbox):
    assert Cached.get("a").send(handle=1, create=2, name=3) == [3, "method", 2, 1]


def test_a_decorated_method_keeps_its_decorator_and_its_arity(sandbox):
    assert Cached.get("a").twice(4) == 8
    with pytest.raises(TypeError):
        Cached.get("a").twice()


def test_handles_to_one_object_are_equal_and_can_be_copied(sandbox):
    handle = Tally.get("a")
    assert len({handle, Tally.get("a"), Tally.get("b"), Subtotal.get("a")}) == 3
    assert copy.deepcopy({"tally": handle})["tally"].add() == 1
    assert repr(handle) == "Tally.get('a')"


def test_a_copy_of_a_handle_works_though_it_was_made_before_the_app_was_opened():
    class Early(Durable):
        def greet(self):
            return "hello"

    handle = copy.deepcopy(Early.get("a"))
    with App(classes=[Early]).sandbox():
        assert handle.greet() == "hello"


def test_calling_the_class_points_to_get():
    with pytest.raises(TypeError, match=r"Tally\.get\("):
        Tally("a")


@pytest.mark.parametrize("id", [7, None, b"a", 1.5, ["a"], ("a", 7)])
def test_an_id_that_is_no_string_is_a_type_error(id):
    with pytest.raises(TypeError, match="string"):
        Tally.get(id)


@pytest.mark.parametrize("id", ["", "x" * 1025, "é" * 513, "\udcff", ()], ids=range(5))
def test_an_id_is_valid_text_of_one_to_1024_bytes(id):
    with pytest.raises(ValueError, match="An id"):
        Tally.get(id)


def test_an_id_from_a_string_enum_is_its_value(sandbox):
    class Room(str, enum.Enum):  # noqa: UP042 (this older form prints as Room.HALL)
        HALL = "hall"

    Tally.get(Room.HALL).add()
    assert Tally.get("hall").total() == 1


def test_odd_ids_get_distinct_files_inside_the_class_folder(sandbox):
    for number, id in enumerate(ODD_IDS):
        Tally.get(id).add(number)
        Tally.get(id).arm(5)
    sandbox.restart()
    assert [firing.name for firing in sandbox.advance(5)] == [f"Tally/{id}" for id in ODD_IDS]
    assert [Tally.get(id).total() - 100 for id in ODD_IDS] == list(range(len(ODD_IDS)))
    files = [path for path in sandbox.data.rglob("*.sqlite") if path.parent != sandbox.data]
    assert {path.parent for path in files} == {sandbox.data / "objects/Tally"}
    assert len({path.name.lower() for path in files if path.name.isascii()}) == len(ODD_IDS)


def test_setup_then_on_load_run_before_the_first_call(sandbox):
    assert [Cached.get("a").hit(), Cached.get("a").hit()] == [11, 12]
    assert events == ["setup", "on_load", "hit", "hit"]


@pytest.mark.parametrize("event", ["unload", "restart", "crash"])
def test_attributes_are_a_cache_that_on_load_fills_again(sandbox, event):
    Cached.get("a").hit()
    getattr(sandbox, event)()
    assert Cached.get("a").hit() == 11
    assert events == ["setup", "on_load", "hit", "on_load", "hit"]


def test_a_step_that_raises_drops_the_instance(sandbox):
    with remote_error("ValueError"):
        Cached.get("a").spoil()
    assert Cached.get("a").hit() == 11


def test_setup_is_a_step_of_its_own_and_outlives_a_first_call_that_raises(sandbox):
    with remote_error("ValueError"):
        Tally.get("a").fail("first")
    assert Tally.get("a", create=False).setups() == 1


def test_if_setup_raises_no_object_exists_and_the_next_call_tries_again(sandbox):
    events.append("bad setup")
    with remote_error("KeyError"):
        Cached.get("a").hit()
    assert (Cached.list(), list(sandbox.data.glob("objects/*/*")), sandbox.advance(120)) == ([], [], [])
    with pytest.raises(NotFound):
        Cached.get("a", create=False).hit()
    events.clear()
    assert Cached.get("a").hit() == 11


def test_setup_can_reject_an_id(sandbox):
    with pytest.raises(Reject, match="not that one"):
        Cached.get("unwanted").hit()
    assert Cached.count() == 0


def test_on_load_may_only_read(sandbox):
    with pytest.raises(Suspended, match="on_load may only read"):
        Cached.get("writer").hit()
    assert "loaded" not in sandbox.operator.inspect(Cached, "writer")["state"]["values"]


def test_a_subclass_inherits_methods_and_is_a_class_of_its_own(sandbox):
    assert (Subtotal.get("a").add(), Subtotal.get("a").setups(), Subtotal.get("a").shout()) == (10, 1, "A")
    assert (Subtotal.count(), Tally.count(), Tally.get("a").total()) == (1, 0, 0)


def test_a_class_that_the_app_lacks_is_named_beside_those_it_has(sandbox):
    class Stray(Durable):
        def hello(self):
            return "hello"

    for use in (Stray.get("a").hello, Stray.list, Stray.count):
        with pytest.raises(Exception, match="no durable class Stray.*Tally"):
            use()


def test_the_listing_has_times_that_survive_a_restart(melee_app):
    with melee_app.sandbox(start=1000) as box:
        Tally.get("a").arm(600)
        box.advance(5)
        Tally.get("a").total()
        box.restart()
        times = {"created_at": 1000, "last_call_at": 1005, "timer_at": 1600}
        assert Tally.list() == [{"id": "a", **times, "status": "ok", "projection": None}]


def test_listing_loads_and_fires_nothing(sandbox):
    Cached.get("a").hit()
    sandbox.unload()
    sandbox.jump(120)
    events.clear()
    assert (Cached.count(), events) == (1, [])
    assert Cached.list()[0]["timer_at"] is not None


def test_a_method_can_list_its_own_class(sandbox):
    inside(lambda self: None, "other")
    assert inside(lambda self: [row["id"] for row in Probe.list()]) == ["other", "p"]


def test_the_log_names_the_object_and_takes_any_keys(sandbox, caplog):
    with caplog.at_level(logging.INFO):
        inside(lambda self: self.log.info("100% done", feeds=3, message="a\nb", level="x", name=None))
        inside(lambda self: self.log.error("failed"))
        inside(lambda self: self.log.debug("hidden"))
    lines = [(record.levelname, record.getMessage()) for record in caplog.records]
    assert lines == [("INFO", r"Probe/p 100% done feeds=3 message=a\nb level=x name=None"), ("ERROR", "Probe/p failed")]


def test_a_sandbox_wins_over_an_open_app_from_any_thread(melee_app, tmp_path):
    with melee_app.open(data=tmp_path), ThreadPoolExecutor(1) as thread:
        handle = Tally.get("a")
        handle.add(5)
        with melee_app.sandbox():
            assert thread.submit(handle.add).result() == 1
        assert thread.submit(handle.total).result() == 5


def test_an_idle_object_is_unloaded(melee_app, tmp_path, monkeypatch):
    def hit_an_hour_later():
        hours.append(3600)
        time.sleep(0.3)  # for the host to notice
        return Cached.get("a").hit()

    real, hours = time.monotonic, []
    with melee_app.open(data=tmp_path):
        assert [Cached.get("a").hit(), Cached.get("a").hit()] == [11, 12]
        monkeypatch.setattr(time, "monotonic", lambda: real() + sum(hours))
        wait_for(lambda: hit_an_hour_later() == 11, timeout=50 * 3600)
