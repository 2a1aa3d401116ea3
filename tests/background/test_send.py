"""`melee.send`: a message is applied once, and a retry gets its stored reply."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from support import crash_at_every_commit

import melee
from melee import Accepted, App, Durable, Reject, Rejected, Unapplied

DAY = 86_400


class Account(Durable):
    def deposit(self, amount):
        return self.storage.put("balance", self.balance() + amount)

    def withdraw(self, amount):
        if self.deposit(-amount) < 0:
            raise Reject({"short": -self.balance()})

    def balance(self):
        return self.storage.get("balance", 0)

    def echo(self, value):
        return value

    def who(self):
        return melee.sender()

    def close(self):
        balance = self.balance()
        self.destroy()
        return balance


app = App(classes=[Account], sweep=None)
account = Account.get("a")


@pytest.fixture
def melee_app():
    return app


def test_an_accepted_message_gives_what_its_method_returned(sandbox):
    reply = melee.send(account.deposit, 5, request_id="1")
    assert (reply.status, reply.value) == ("Accepted", 5)


@pytest.mark.parametrize("interruption", ["settle", "unload", "restart", "crash"])
def test_a_retry_gets_the_stored_reply_and_applies_nothing(sandbox, interruption):
    melee.send(account.deposit, 5, request_id="1")
    account.deposit(100)
    getattr(sandbox, interruption)()
    assert melee.send(account.deposit, 5, request_id="1") == Accepted(5)
    assert account.balance() == 105


def test_a_rejection_is_rolled_back_and_stored_as_the_reply(sandbox):
    reply = melee.send(account.withdraw, 7, request_id="1")
    assert (reply.status, reply.reason) == ("Rejected", {"short": 7})
    assert account.deposit(100) == 100
    sandbox.crash()
    assert melee.send(account.withdraw, 7, request_id="1") == Rejected({"short": 7})
    assert account.balance() == 100


@pytest.mark.parametrize(("method", "amount"), [("deposit", 6), ("deposit", True), ("withdraw", 1)])
def test_a_request_id_used_for_anything_else_is_reused(sandbox, method, amount):
    melee.send(account.deposit, 1, request_id="1")
    assert melee.send(getattr(account, method), amount, request_id="1") == Unapplied("Reused")
    assert melee.send(account.deposit, 1, request_id="1") == Accepted(1)
    assert account.balance() == 1


def test_the_order_of_a_dicts_keys_does_not_make_another_request(sandbox):
    melee.send(account.echo, {"a": 1, "b": 2}, request_id="1")
    assert melee.send(account.echo, {"b": 2, "a": 1}, request_id="1") == Accepted({"a": 1, "b": 2})


def test_request_ids_are_each_senders_own(sandbox):
    pairs = [(None, "1"), ("null", "1"), ("None", "1"), ("a", "b/1"), ("a/b", "1"), ("a", "1")]
    for _ in range(2):
        replies = [melee.send(account.deposit, 1, request_id=id, sender=sender) for sender, id in pairs]
        assert [reply.value for reply in replies] == [1, 2, 3, 4, 5, 6]


def test_request_ids_are_each_objects_own(sandbox):
    melee.send(account.deposit, 1, request_id="1")
    assert melee.send(Account.get("b").deposit, 2, request_id="1") == Accepted(2)


def test_a_step_knows_who_sent_its_message(sandbox):
    assert melee.send(account.who, request_id="1", sender="customer-7").value == "customer-7"
    assert melee.send(account.who, request_id="1").value is None
    assert account.who() is None
    assert melee.sender() is None


def test_not_found_creates_nothing_and_is_not_stored(sandbox):
    existing = Account.get("a", create=False)
    assert melee.send(existing.deposit, 1, request_id="1") == Unapplied("NotFound")
    assert Account.count() == 0
    assert not list(sandbox.data.glob("objects/*/*"))
    account.deposit(10)
    assert melee.send(existing.deposit, 1, request_id="1") == Accepted(11)


def test_a_changed_reply_does_not_change_the_stored_one(sandbox):
    melee.send(account.echo, [1], request_id="1").value.append(2)
    assert melee.send(account.echo, [1], request_id="1").value == [1]


@pytest.mark.parametrize(("options", "seconds"), [({}, DAY), ({"keep": 60}, 60), ({"keep": timedelta(hours=2)}, 7200)])
def test_a_reply_is_kept_for_its_time_and_then_the_id_is_new(sandbox, options, seconds):
    melee.send(account.deposit, 1, request_id="1", **options)
    sandbox.advance(seconds - 1)
    assert sandbox.operator.expire() == {"expired": 0}
    assert melee.send(account.deposit, 1, request_id="1", **options) == Accepted(1)
    sandbox.advance(1)
    assert sandbox.operator.expire() == {"expired": 1}
    assert melee.send(account.deposit, 1, request_id="1", **options) == Accepted(2)


def test_a_reply_kept_for_ever_never_expires(sandbox):
    melee.send(account.deposit, 1, request_id="1", keep=melee.FOREVER)
    sandbox.advance(100 * 365 * DAY)
    assert sandbox.operator.expire() == {"expired": 0}
    assert melee.send(account.deposit, 1, request_id="1") == Accepted(1)


def test_the_reply_outlives_the_object_that_its_message_destroyed(sandbox):
    account.deposit(9)
    assert melee.send(account.close, request_id="1") == Accepted(9)
    sandbox.crash()
    assert melee.send(account.close, request_id="1") == Accepted(9)
    assert Account.count() == 0
    account.deposit(3)
    assert melee.send(account.close, request_id="1") == Accepted(9)
    assert account.balance() == 3


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        ((account.deposit,), {}, TypeError, "amount"),
        ((account.deposit, {1}), {}, TypeError, "set"),
        ((Account.deposit, 1), {}, TypeError, "a method of a handle"),
        ((5,), {}, TypeError, "uncalled"),
        ((account.deposit, 1), {"request_id": 1}, TypeError, "request id"),
        ((account.deposit, 1), {"request_id": ""}, ValueError, "request id"),
        ((account.deposit, 1), {"sender": 7}, TypeError, "sender"),
        ((account.deposit, 1), {"keep": "forever"}, TypeError, "keep"),
        ((account.deposit, 1), {"keep": -1}, ValueError, "keep"),
    ],
)
def test_a_malformed_message_is_refused_before_the_object_is_touched(sandbox, arguments, options, error, words):
    with pytest.raises(error, match=words):
        melee.send(*arguments, **{"request_id": "1"} | options)
    assert Account.count() == 0


def test_retries_after_a_crash_at_any_commit_apply_each_message_once():
    def send_all(box):
        assert melee.send(account.deposit, 5, request_id="1") == Accepted(5)
        assert melee.send(account.withdraw, 7, request_id="2") == Rejected({"short": 2})
        assert melee.send(account.deposit, 5, request_id="3") == Accepted(10)
        assert melee.send(account.close, request_id="4") == Accepted(10)
        assert Account.count() == 0

    crash_at_every_commit(app, send_all, send_all)


def test_one_request_id_from_many_threads_at_once_runs_once(tmp_path):
    together = threading.Barrier(8)

    def send_all(_):
        together.wait()
        return [melee.send(account.deposit, 1, request_id=str(n)).value for n in range(5)]

    with app.open(data=tmp_path), ThreadPoolExecutor(8) as threads:
        assert list(threads.map(send_all, range(8))) == [[1, 2, 3, 4, 5]] * 8
    with app.open(data=tmp_path):
        assert melee.send(account.deposit, 1, request_id="0") == Accepted(1)
        assert melee.send(account.deposit, 2, request_id="0") == Unapplied("Reused")
        assert account.balance() == 5
