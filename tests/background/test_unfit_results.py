"""An operation that returns what is not JSON has done its work, so it is a defect and is never tried again."""

from datetime import datetime
from decimal import Decimal

import pytest
from support import wait_for

import melee
from melee import App, Defect, Durable

DAY = 86_400
charges = []


def holding_itself():
    value = []
    value.append(value)
    return value


RESULTS = {
    "an object": object,
    "a Decimal": lambda: Decimal("9.99"),
    "a tuple": lambda: ("receipt", 1),
    "bytes": lambda: b"receipt",
    "a generator": lambda: (line for line in "receipt"),
    "nan": lambda: float("nan"),
    "a key that is a number": lambda: {1: "receipt"},
    "a datetime deep inside": lambda: {"receipts": [{"at": datetime(2030, 1, 1)}]},
    "a list that holds itself": holding_itself,
    "too large": lambda: ["x" * 2**20] * 65,
}


def charge(kind):
    charges.append(kind)
    return RESULTS[kind]()


@melee.operation
def plain(kind):
    return charge(kind)


@melee.operation(retries=3)
def retried(kind):
    return charge(kind)


@melee.operation(retries=3)
async def awaited(kind):
    return charge(kind)


@melee.operation(at_most_once=True)
def once(kind):
    return charge(kind)


@melee.operation(retries=3)
def second_time_lucky(kind):
    if melee.attempt() == 1:
        raise ConnectionError("the bank is busy")
    return charge(kind)


@melee.operation(retries=3)
def mistyped(kind):
    charges.append(kind)
    raise TypeError("its own")


@melee.operation(retries=3)
def asking(kind):
    return Order.get("other").give(kind)


OPERATIONS = {each.__name__: each for each in (plain, retried, awaited, once, second_time_lucky, mistyped, asking)}


class Order(Durable):
    def pay(self, operation="retried", kind="a Decimal", has_failed=True):
        failed = self._declined if has_failed else None
        self.outbox.start("card", OPERATIONS[operation], kind, then=self._charged, failed=failed)

    def give(self, kind):
        return charge(kind)

    def _charged(self, receipt, kind):
        self.storage.put("outcome", "charged")

    def _declined(self, error, kind):
        self.storage.put("outcome", "declined")


app, order = App(classes=[Order]), Order.get("o")


@pytest.fixture
def melee_app():
    charges.clear()
    return app


def outcome():
    return app.operator.inspect(Order, "o")["state"]["values"].get("outcome")


def assert_charged_once_and_suspended():
    assert (len(charges), outcome()) == (1, None)
    [suspended] = app.operator.suspended()
    assert (suspended["id"], suspended["on"]) == ("o", {"type": "Operation", "key": "card"})


@pytest.mark.parametrize("kind", RESULTS)
def test_whatever_is_wrong_with_the_result_the_operation_runs_once_and_its_object_is_suspended(sandbox, kind):
    order.pay("retried", kind)
    sandbox.advance(DAY, raises=False)
    assert_charged_once_and_suspended()


@pytest.mark.parametrize("has_failed", [True, False], ids=["with failed", "without failed"])
@pytest.mark.parametrize("operation", ["plain", "retried", "awaited", "once", "second_time_lucky"])
def test_no_kind_of_operation_is_tried_again_or_said_to_have_failed(sandbox, operation, has_failed):
    order.pay(operation, "a Decimal", has_failed)
    sandbox.advance(DAY, raises=False)
    assert_charged_once_and_suspended()


def test_the_cause_names_the_operation_and_the_part_that_is_not_json(sandbox):
    order.pay("retried", "a datetime deep inside")
    sandbox.settle(raises=False)
    [suspended] = sandbox.operator.suspended()
    assert "retried" in suspended["cause"] and '["receipts"][0]["at"]' in suspended["cause"]


@pytest.mark.parametrize("event", ["unload", "restart", "crash"])
@pytest.mark.parametrize("operation", ["retried", "once"])
def test_it_is_not_run_again_while_the_object_stays_suspended(sandbox, operation, event):
    order.pay(operation)
    sandbox.settle(raises=False)
    getattr(sandbox, event)()
    sandbox.advance(DAY, raises=False)
    assert_charged_once_and_suspended()


@pytest.mark.parametrize("kind", ["a Decimal", "nan", "too large"])
@pytest.mark.parametrize("run", [lambda box: box.settle(), lambda box: box.advance(DAY)], ids=["settle", "advance"])
def test_a_sandbox_fails_the_test(sandbox, run, kind):
    order.pay("retried", kind)
    with pytest.raises(Defect) as caught:
        run(sandbox)
    assert isinstance(caught.value, TypeError)
    sandbox.advance(DAY, raises=False)
    assert_charged_once_and_suspended()


def test_a_stub_that_returns_what_is_not_json_fails_the_test_too(sandbox):
    sandbox.stub(retried, lambda kind: {"receipt"})
    order.pay()
    with pytest.raises(Defect, match="set"):
        sandbox.settle()


@pytest.mark.parametrize("operation", ["mistyped", "asking"], ids=["its own", "that of a method which it calls"])
def test_a_type_error_that_the_operation_raises_is_still_a_failure_like_any_other(sandbox, operation):
    order.pay(operation)
    sandbox.advance(DAY, raises=False)
    assert (len(charges), outcome(), sandbox.operator.suspended()) == (4, "declined", [])


def test_a_real_host_suspends_the_object_at_the_first_run(melee_app, tmp_path):
    with app.open(tmp_path / "data"):
        order.pay()
        wait_for(lambda: app.operator.suspended() or len(charges) > 1)
        assert_charged_once_and_suspended()
