"""Each recipe keeps its promise under seeds, in the cases that its transcript leaves out."""

import importlib
import json
import sys
import threading
from datetime import timedelta
from decimal import Decimal

import pytest
import trio
from doc_runner import files_of
from support import REPO

import melee

pytestmark = pytest.mark.slow

SEEDS = range(1, 51)


@pytest.fixture
def recipe(project, monkeypatch):
    """Imports the app in one of the page's folders."""
    for name, text in files_of(REPO / "docs/recipes.md").items():
        project.write(f"recipes/{name}", text)
    monkeypatch.syspath_prepend(project.root)
    yield lambda folder: importlib.import_module(f"recipes.{folder}.app")
    for name in [name for name in sys.modules if name.partition(".")[0] == "recipes"]:
        del sys.modules[name]


class Bank:
    """Gives each new reference the next outcome. Its first five answers are lost, which outlasts the retries."""

    def __init__(self, *outcomes):
        self.outcomes = iter(outcomes)
        self.charges = {}
        self.requests = []

    def charge(self, reference, amount):
        if reference not in self.charges:
            self.charges[reference] = amount if next(self.outcomes) else None
        self.requests.append(reference)
        if self.requests.count(reference) <= 5:
            raise ConnectionError("the answer was lost")
        return self.charges[reference] is not None


def test_a_subscription_recovers_from_a_decline_and_ends_after_four_and_a_lost_answer_costs_nothing(recipe):
    billing = recipe("billing")
    price = Decimal("9.90")
    for seed in SEEDS:
        with billing.app.sandbox(seed=seed) as box:
            bank = Bank(True, False, True, False, False, False, False)
            box.stub(billing.charge, bank.charge)
            ann = billing.Subscription.get("ann")
            ann.start(price)
            box.advance(timedelta(days=30, hours=12))
            assert ann.account() == ("past due", price), seed
            box.advance(timedelta(days=1))
            assert ann.account() == ("active", 2 * price), seed
            box.advance(timedelta(days=365))
            assert ann.account() == ("ended", 2 * price), seed
            assert list(bank.charges.values()) == [price, None, price, None, None, None, None], seed


def test_a_subscription_that_is_cancelled_during_a_charge_records_it_and_makes_no_other(recipe):
    billing = recipe("billing")
    for seed in SEEDS:
        with billing.app.sandbox(seed=seed) as box:
            ann = billing.Subscription.get("ann")
            ann.start(Decimal(5))
            ann.cancel()
            box.advance(timedelta(days=365))
            assert ann.account() == ("ended", Decimal(5)), seed


def shown(messages):
    """What a chat's page shows at the end, as [question, words, end] for each answer."""
    answers = []
    for message in map(json.loads, messages):
        if "question" in message:
            answers.append([message["question"], [], None])
        elif answers:
            assert answers[-1][2] is None, f"{message} came after the end"
            if "word" in message:
                assert message["word"].startswith(answers[-1][0]), f"{message} belongs to another answer"
                answers[-1][1][message["at"] :] = [message["word"]]
            else:
                answers[-1][2] = message["end"]
    return answers


def test_no_word_of_a_stopped_or_replaced_answer_appears_and_a_second_run_garbles_nothing(recipe):
    chat = recipe("chat")
    ann = chat.Chat.get("ann")

    def answer(name, turn, question):
        """Goes on after it has been dropped, as a word that is on its way does."""
        for position in range(3):
            if position == 1 and not melee.cancelled():
                interruptions.get(question, list)()
            ann.add_word(turn, position, f"{question}{position}")

    interruptions = {"a": ann.stop, "b": lambda: ann.ask("c")}
    for seed in SEEDS:
        with chat.app.sandbox(seed=seed) as box:
            box.stub(chat.answer, answer)
            page = box.client.websocket("/chats/ann")
            for question in "ab":
                page.send(question)
                box.settle()
            expected = [["a", ["a0"], "stopped"], ["b", ["b0"], "stopped"], ["c", ["c0", "c1", "c2"], "done"]]
            assert shown(page.received()) == expected, seed


def test_stop_ends_a_request_that_is_waiting_for_the_model(recipe, tmp_path):
    chat = recipe("chat")
    is_waiting = threading.Event()
    is_closed = threading.Event()

    async def model(question):
        try:
            yield "Well,"
            is_waiting.set()
            await trio.sleep_forever()
        finally:
            is_closed.set()

    chat.model = model
    with chat.app.open(data=tmp_path / "data"):
        chat.Chat.get("ann").ask("Why?")
        assert is_waiting.wait(30)
        assert not is_closed.is_set()
        chat.Chat.get("ann").stop()
        assert is_closed.wait(30)


def test_an_approval_pays_once_and_the_reminders_end_with_the_wait(recipe):
    approval = recipe("approval")
    emails = {}  # by idempotency key, since an operation may run twice
    for seed in SEEDS:
        emails.clear()
        with approval.app.sandbox(seed=seed) as box:
            box.stub(approval.email_manager, lambda expense: emails.update({melee.idempotency_key(): expense}))
            train, lunch, yacht = map(approval.Expense.get, ["train", "lunch", "yacht"])
            for expense in (train, lunch, yacht):
                expense.submit("ann", Decimal("42.50"))
            box.advance(60)
            lunch.refuse()
            box.advance(timedelta(days=3, seconds=-61))
            train.approve()
            box.crash()
            box.jump(1)
            for expense, status in [(train, "approved"), (lunch, "refused"), (yacht, "expired")]:
                with pytest.raises(melee.Reject, match=status):
                    expense.approve()
            box.advance(timedelta(days=30))
            assert approval.Wallet.get("ann").balance() == Decimal("42.50"), seed
            assert sorted(emails.values()) == ["lunch", *3 * ["train"], *3 * ["yacht"]], seed


def test_a_client_gets_each_post_once_whatever_the_length_of_its_backlog(recipe):
    news = recipe("news")
    news.BATCH = 3
    town = news.Channel.get("town")
    for seed in SEEDS:
        with news.app.sandbox(seed=seed) as box:
            seen = []
            for _ in range(seed % 10):
                town.post("missed")
            for _ in range(6):
                page = box.client.websocket(f"/channels/town?after={seen[-1] if seen else 0}")
                town.post("live")
                seen += [json.loads(post)["number"] for post in page.received()]
                page.close()
            assert seen == list(range(1, seed % 10 + 7)), seed
