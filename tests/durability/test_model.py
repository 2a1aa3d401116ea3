"""Random histories in the sandbox, each step of which is held against a plain model."""

import contextlib
import itertools
import logging
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from model_app import FIELDS, OPERATIONS, Cell, World, add_migration, make_app
from plain_model import Message, Model
from support import LONG

import melee

IDS = ("a", "B b", "c/ü")
DAY = 86_400

ids, keys, delays = st.sampled_from(IDS), st.sampled_from(["k", "l"]), st.sampled_from([1, 5, 90, 2 * DAY])


VERBS = ("read", "get", "select", "assign", "add", "reset", "put", "delete")
LIST_VERBS = (*VERBS, "assign_and_keep", "append", "append", "append_to_kept", "append_to_kept")
FIELD_VERBS = {"tally": VERBS, "numbers": LIST_VERBS, "coins": (*LIST_VERBS, "raise_worth")}


def random_edits(chance, names, depth=2):
    """The numbers are few, so that a field is often given its default, or the value that it has."""
    edits = []
    for _ in range(chance.randint(1, 4 + 2 * depth)):
        if depth and chance.random() < 0.2:
            edits.append(["block", random_edits(chance, names, depth - 1), chance.random() < 0.5])
        else:
            name = chance.choice(names)
            edits.append([chance.choice(FIELD_VERBS[name]), name, chance.randrange(3)])
    return edits


def edits_from(number):
    """Hypothesis draws only this number, since drawing each edit would take longer than all the rest of the test."""
    chance = random.Random(number)
    return random_edits(chance, chance.sample(FIELDS, chance.randint(1, 3))) if number else []


def plans(depth):
    """A message's plan may hold the plans of the messages that it sends. The machine gives each "#" a number."""
    actions = [
        st.tuples(st.just("arm"), delays, st.sampled_from([None, 70]), st.booleans()),
        st.tuples(st.just("start"), st.just("#"), st.sampled_from(list(OPERATIONS))),
        st.sampled_from([("publish", "#"), ("publish", "#"), ("cancel", "k"), ("cancel", "l"), ("disarm",)]),
    ]
    if depth:
        for after, key in ((st.none(), st.none()), (st.none(), st.none() | keys), (delays, st.none() | keys)):
            actions.append(st.tuples(st.just("send"), ids, plans(depth - 1), after, key, st.booleans()))
    endings = st.sampled_from(["return"] * 5 + ["reject", "fragile", "destroy"])
    return st.fixed_dictionaries(
        {
            "tag": st.just("#"),
            "edits": st.integers(0, 10**6).map(edits_from),
            "actions": st.lists(st.one_of(actions), max_size=1 + depth),
            "ending": endings,
        }
    )


class Histories(RuleBasedStateMachine):
    counts = Counter()
    seeds = st.none()

    def __init__(self):
        super().__init__()
        World.broken, World.journal = True, []
        self.scratch = tempfile.TemporaryDirectory()
        self.root = Path(self.scratch.name)
        self.app, self.box, self.tags = make_app(self.root), None, itertools.count(1)
        self.sent, self.expired = [], set()

    def numbered(self, part):
        if isinstance(part, dict):
            return {name: self.numbered(value) for name, value in part.items()}
        if isinstance(part, list | tuple):
            return [self.numbered(each) for each in part]
        return f"#{next(self.tags)}" if str(part).startswith("#") else part

    def follow(self, work, request=None):
        """Gives what `work` returns or raises, once the model has been shown the steps that it took."""
        self.model.request, self.model.resumed_at = request, melee.now()
        try:
            return work()
        except melee.Error as error:
            return error
        finally:
            self.counts.update(entry.kind for entry in World.journal)
            self.model.follow(World.journal)

    def refusal(self, id, create):
        """Why a request was not applied, which must have a reason."""
        obj = self.model.objects.get(id)
        assert obj.suspended if obj else not create, "the request was never applied"
        return "Suspended" if obj else "NotFound"

    @initialize(seed=st.runner().flatmap(lambda self: self.seeds), first=plans(2), second=plans(2))
    def begin(self, seed, first, second):
        self.box, self.model = self.app.sandbox(1_000_000, seed=seed), Model(IDS, seeded=seed is not None)
        self.call(IDS[0], first, create=True)
        self.call(IDS[1], second, create=True)

    @rule(id=ids, plan=plans(2), create=st.sampled_from([True, True, True, False]))
    def call(self, id, plan, create):
        plan = self.numbered(plan)
        request = Message(f"act {plan['tag']}", id, plan)
        result = self.follow(lambda: Cell.get(id, create=create).act(plan), request)
        if request.outcome == "Accepted":
            assert result == plan["tag"]
        else:
            errors = {"Rejected": "Reject", "Raised": "RemoteError"}
            assert type(result).__name__ == (errors.get(request.outcome) or self.refusal(id, create))

    @rule(
        id=ids,
        plan=plans(2),
        receipt=st.tuples(st.sampled_from([None, "ann"]), st.sampled_from("123456")),
        keep=st.sampled_from([10, DAY, melee.FOREVER]),
        create=st.sampled_from([True, True, True, False]),
    )
    def send(self, id, plan, receipt, keep, create):
        self.sent.append((id, self.numbered(plan), receipt, keep, create))
        self.retry(0)

    @precondition(lambda self: self.sent)
    @rule(back=st.integers(0, 5))
    def retry(self, back):
        id, plan, receipt, keep, create = self.sent[-1 - back % len(self.sent)]
        if self.model.receipts[id].get(receipt, {}).get("expires", melee.FOREVER) <= melee.now():
            self.expire()  # until a sweep, the reply may be there or not
        if plan["tag"] in self.expired:  # it will be applied again, and the model tells messages apart by their tags
            plan = self.numbered(plan)
        request = Message(f"act {plan['tag']}", id, plan, receipt=receipt, keep=keep)
        method = Cell.get(id, create=create).act
        reply = self.follow(
            lambda: melee.send(method, plan, sender=receipt[0], request_id=receipt[1], keep=keep), request
        )
        if not (stored := self.model.receipts[id].get(receipt)):
            assert reply == melee.Unapplied(self.refusal(id, create))
        elif stored["plan"] != plan:
            assert reply == melee.Unapplied("Reused")
        else:
            assert reply == getattr(melee, stored["status"])(plan["tag"])
        self.counts[reply.status] += 1

    @rule()
    def expire(self):
        self.box.operator.expire()
        self.box.operator.prune()
        for receipts in self.model.receipts.values():
            for key in [key for key, each in receipts.items() if each["expires"] <= melee.now()]:
                self.expired.add(receipts.pop(key)["plan"]["tag"])

    @rule(seconds=st.sampled_from([0, 0, 1, 4, 30, 400]))
    def advance(self, seconds):
        assert isinstance(self.follow(lambda: self.box.advance(seconds, raises=False)), list)
        assert not list(self.model.overdue(melee.now()))

    @rule(seconds=st.sampled_from([3, 100, 3 * DAY]))
    def jump(self, seconds):
        self.box.jump(seconds)

    @rule()
    def unload(self):
        self.box.unload()

    @rule(how=st.sampled_from(["crash", "crash", "restart", "migrate"]))
    def stop(self, how):
        if how == "migrate":
            self.model.upgrades.append(number := len(self.model.upgrades) + 2)
            add_migration(self.root, f"objects/cell/{number}.sql", f"INSERT INTO upgrades VALUES ({number});")
        self.box.crash() if how == "crash" else self.box.restart()
        self.model.restart()
        self.counts[how] += 1

    @rule(broken=st.booleans())
    def change_the_world(self, broken):
        World.broken = broken

    @rule(id=ids, how=st.sampled_from(["resume", "discard"]))
    def revive(self, id, how):
        suspended = [id for id, obj in self.model.objects.items() if obj.suspended]
        id = id if id in suspended or not suspended else suspended[0]
        answer = getattr(self.box.operator, how)(Cell, id)["answer"]
        assert answer == self.model.revive(id, {"resume": "Resumed", "discard": "Discarded"}[how])
        self.counts[answer] += 1

    @rule(id=ids)
    def destroy(self, id):
        obj, result = self.model.objects.get(id), self.follow(lambda: self.box.operator.destroy(Cell, id))
        if obj is None or (obj.operations and not obj.suspended):
            assert type(result) is (melee.Defect if obj else melee.NotFound)
        else:
            assert result == {"destroyed": True}
            self.model.destroy(id)

    @rule()
    def look(self):
        """A rule and not an invariant, since looking updates the files, which a crash should often find behind."""
        listed = {row.id: row for row in Cell.list()}
        assert set(listed) == set(self.model.objects)
        for id, obj in self.model.objects.items():
            row, stored = listed[id], self.box.operator.inspect(Cell, id)
            assert [each["line"] for each in stored["state"]["tables"]["lines"]] == obj.lines
            assert {name: value for name, value in stored["state"]["values"].items() if name in FIELDS} == obj.values
            summary = {"count": len(obj.lines), "coins": len(obj.values.get("coins", []))}
            assert row.projection == melee.read(Cell.get(id)) == summary
            assert row.timer_at == stored["timer_at"] == (obj.timer and obj.timer.due)
            status = "suspended" if obj.suspended else "failing" if obj.timer and obj.timer.failures else "ok"
            assert (row.status, row.created_at) == (status, obj.created_at)
            on = stored["suspension"] and stored["suspension"]["on"]
            assert (on and on.get("kind", on["type"])) == obj.suspended
        for id, published in self.model.published.items():
            assert (received := self.received(id)) == published[: len(received)]

    def received(self, id):
        return [row["tag"] for row in self.app.db.query("SELECT tag FROM received WHERE id = ? ORDER BY rowid", id)]

    @invariant()
    def no_code_ran_unasked(self):
        assert not World.journal
        self.counts["steps"] += 1

    def drain(self):
        """With the world mended and enough time, everything arrives."""
        World.broken = False
        for _ in range(10):
            for id in IDS:
                self.revive(id, "resume")
            self.jump(3 * DAY)
            self.advance(0)
            if not self.model.messages and not any(obj.suspended for obj in self.model.objects.values()):
                break
        self.look()
        assert not self.model.messages
        assert {id: self.received(id) for id in IDS} == self.model.published
        self.counts.update(self.model.liberties, histories=1)

    def teardown(self):
        with self.scratch, self.box or contextlib.nullcontext():
            if self.box and sys.exc_info()[0] is None:
                self.drain()


class SeededHistories(Histories):
    counts = Counter()
    seeds = st.integers(1, 10**6)


KINDS = ("histories", "timer", "operation", "finished", "reply", "migrate", "Reused", "Resumed", "Discarded")
LIBERTIES = ("cut timer", "cut act", "cut reply", "cut finished", "run again", "unknown, run", "unknown, not run")


@pytest.mark.parametrize(
    ("machine", "wanted", "reached"),
    [
        pytest.param(Histories, 100_000 if LONG else 2_000, KINDS, id="no seed"),
        pytest.param(SeededHistories, 30_000 if LONG else 600, KINDS + LIBERTIES if LONG else LIBERTIES, id="seeds"),
    ],
)
def test_every_history_agrees_with_the_model(caplog, machine, wanted, reached):
    caplog.set_level(logging.CRITICAL, "melee")
    counts = machine.counts
    options = settings(
        max_examples=20,
        stateful_step_count=50,
        deadline=None,
        database=None,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    for number in itertools.count():
        run_state_machine_as_test(seed(number)(machine), settings=options)
        # Some kinds are rare, so a run that has missed one goes on for a while.
        if counts["steps"] >= (wanted if all(counts[kind] for kind in reached) else 4 * wanted):
            break
    print(f"\n{counts['steps']:,} model steps: {dict(counts)}")
    assert [kind for kind in reached if not counts[kind]] == []
