"""Judges a data folder of the bank: either it serves one real moment, or it refuses the damaged part, for good."""

import contextlib
import itertools
import math
import shutil
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from bank.app import Account, Probe, app, has_reminder, note, way_of
from support import stored_values, wait_for

import melee

BANK = Path(__file__).resolve().parent / "bank"
ACCOUNTS = ["ann", "bob", "cy", "di", "fat-ed", "fat-flo"]
# app.db is tied to the store every 0.2 s, by a thread that a busy machine may delay. Its own writes between two ties
# may be of another moment than the store.
TIE = 2 * 0.2
WHOLE, SKEWED = "served whole", "served with app.db's own writes off since its last stamp"
OBJECTS_REFUSED, FOLDER_REFUSED = "objects refused", "folder refused"
_numbers = itertools.count()


def lay_out(project):
    shutil.copytree(BANK, project.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    return project


@dataclass
class Event:
    """A payment, or with no payer a note, which a route writes straight to app.db."""

    payer: str | None = None
    payee: str | None = None
    amount: int = 0
    number: str = field(default_factory=lambda: f"n{next(_numbers)}")
    asked: float = field(default_factory=time.monotonic)
    answered: float = math.inf

    @classmethod
    def chosen(cls, choose):
        return cls() if choose.random() < 0.25 else cls(*choose.sample(ACCOUNTS, 2), choose.randint(1, 50))

    def post(self, server):
        if self.payer:
            reply = server.post("/pay", json_body=[self.payer, self.number, self.payee, self.amount])
        else:
            reply = server.post("/note", json_body=[self.number])
        assert reply.status == 204, server.output[-3000:]
        self.answered = time.monotonic()
        return self

    def call(self):
        Account.get(self.payer).pay(self.number, self.payee, self.amount) if self.payer else note(self.number)
        self.answered = time.monotonic()
        return self


@dataclass
class Served:
    """What the open app gives. `refused` has the cause for each (class, id) that it does not."""

    books: dict
    refused: dict
    ledger: list
    notes: list
    couriers: set

    @classmethod
    def now(cls):
        books, refused = {}, {}
        for id in ACCOUNTS:
            try:
                books[id] = Account.get(id, create=False).books()
            except melee.NotFound:
                pass
            except melee.RemoteError as error:
                assert error.remote_class == "StorageError", error
                refused["Account", id] = error.message
        refused = {(row["class"], row["id"]): row["cause"] for row in app.operator.objects(only="troubled")} | refused
        assert not [id for id in books if ("Account", id) in refused], f"served, and listed as failing: {refused}"
        ledger, notes = ([row["number"] for row in app.db.query(f"SELECT * FROM {of}")] for of in ("ledger", "notes"))
        return cls(books, refused, ledger, notes, {row["id"] for row in app.operator.objects("Courier")})

    @property
    def numbers(self):
        return {*self.ledger, *self.notes}

    def check_books(self, history):
        """Each payment in the ledger has happened once in every account that is served, and no other has."""
        twice = [number for number, count in Counter(self.ledger + self.notes).items() if count > 1]
        assert not twice, f"app.db has {twice} twice"
        ledger = set(self.ledger)
        payments = [event for event in history if event.number in ledger]
        held = {event.number for event in payments if self._may_be_held(event)}
        for id in ACCOUNTS:
            if ("Account", id) in self.refused:
                continue
            books = self.books.get(id, {"balance": 0, "changes": [], "reminders": [], "garbled": []})
            due = Counter((event.number, -event.amount) for event in payments if event.payer == id)
            due += Counter((event.number, event.amount) for event in payments if event.payee == id)
            found = Counter(map(tuple, books["changes"]))
            lacking = [(number, change) for number, change in due - found if change < 0 or number not in held]
            assert not lacking, f"{id} lacks {lacking}, which the ledger has"
            assert not found - due, f"{id} has {list(found - due)} twice, or the ledger does not"
            assert books["balance"] == sum(change for _, change in books["changes"]), f"{id} has half of a step"
            assert not books["garbled"], f"{id} has garbled rows"
            reminders = [event.number for event in payments if event.payer == id and has_reminder(event.amount)]
            assert books["reminders"] == sorted(reminders), f"{id} has the timers of another moment"
        assert not [id for id in self.couriers if ("Courier", id) not in self.refused], "couriers are left"

    def _may_be_held(self, payment):
        holders = {"timer": ("Account", payment.payer), "courier": ("Courier", payment.number)}
        return holders.get(way_of(payment.amount)) in self.refused

    def is_exact(self, histories):
        """Two histories that share what is served differ in what came next, and one real moment in either will do."""
        outcomes, errors = [], []
        for history in histories:
            try:
                outcomes.append(self._check_moment(history))
            except AssertionError as error:
                errors.append(error)
        if not outcomes:
            raise errors[0]
        return any(outcomes)

    def _check_moment(self, history):
        """Whatever was answered before something that is there was asked, is there too. Gives whether app.db is."""
        numbers = self.numbers
        for kind in ([event for event in history if event.payer], [event for event in history if not event.payer]):
            last_there, first_lacking = _edges(kind, numbers)
            assert last_there <= first_lacking, "there is a gap in the history"
        last_there, first_lacking = _edges([event for event in history if event.payer], numbers)
        notes = [event for event in history if not event.payer]
        off = [event for event in notes if event.number in numbers and event.asked > first_lacking]
        off += [event for event in notes if event.number not in numbers and event.answered < last_there]
        span = max(event.asked for event in off) - min(event.answered for event in off) if off else 0
        assert span <= TIE, f"{len(off)} notes in app.db, over {span:.2f} s, are of another moment than the store"
        return not off


def _edges(events, numbers):
    """When the last of the events that are there was asked, and when the first of the others was answered."""
    last_there = max((event.asked for event in events if event.number in numbers), default=-math.inf)
    return last_there, min((event.answered for event in events if event.number not in numbers), default=math.inf)


def settled(histories, patience=10):
    """What is served once all that is on its way has arrived, and the history that it is a part of."""
    deadline = time.monotonic() + patience
    while True:
        try:
            assert all(row["unread"] == 0 for row in app.operator.consumers()), app.operator.consumers()
            served = Served.now()
            numbers = served.numbers
            fitting = [history for history in histories if numbers <= {event.number for event in history}]
            assert fitting, "app.db mixes two histories"
            served.check_books(fitting[0])
            return served, fitting
        except AssertionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def glance(data, histories):
    """The verdict on what a folder serves at its first start."""
    with contextlib.closing(app):
        try:
            app.open(data=data)
        except melee.Error:
            return FOLDER_REFUSED
        served, fitting = settled(histories, patience=3)
        is_exact = served.is_exact(fitting)
        return OBJECTS_REFUSED if served.refused else WHOLE if is_exact else SKEWED


def let_checkpoints_run(count=1):
    probe = Probe.get(f"probe{next(_numbers)}")
    for _ in range(count):
        ticks = probe.tick()
        path = Path(app.operator.objects(Probe, probe.id)[0]["path"])
        wait_for(lambda path=path, ticks=ticks: stored_values(path).get("ticks") == ticks)


def failed_checks():
    return {(each["class"], each["id"]): each["cause"] for each in app.operator.check(limit=10_000)["active"]["failed"]}


def assert_exits_1(project, *command):
    done = project.melee(*command)
    said = done.stdout + done.stderr
    assert done.returncode == 1, f"`melee {' '.join(command)}` exits {done.returncode}:\n{said}"
    assert "All is well" not in said and "Traceback" not in done.stderr, said
    return said


def assert_exits_0(project, *command):
    done = project.melee(*command)
    assert done.returncode == 0, f"`melee {' '.join(command)}` exits {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


class Audit:
    """Serves, waits, restarts, backs up and restores `project.data`, and then takes a way out of any damage.

    `histories` are all the lists of events that really happened, and `good` is a sound backup with its events' numbers.
    With `by_commands`, the commands are asked as well wherever the operator's calls are.
    """

    def __init__(self, project, histories, good, choose, by_commands=False):
        self.project, self.data, self.histories, self.choose = project, project.data, histories, choose
        (self.good, self.good_numbers), self.by_commands = good, by_commands
        self.as_found = shutil.copytree(self.data, project.root / "as found")

    def verdict(self):
        refusal = self._refusal()
        if refusal:
            self._judge_a_refused_folder(refusal)
            return FOLDER_REFUSED
        return self._judge_an_open_folder()

    def _refusal(self):
        """The error of opening the folder, or else None, and the app is open."""
        try:
            app.open(data=self.data)
        except melee.Error as error:
            return str(error)

    def _judge_a_refused_folder(self, refusal):
        assert "melee restore" in refusal and "melee reindex --from-files" in refusal, refusal
        assert_exits_1(self.project, "status")
        assert_exits_1(self.project, "check")
        if self.by_commands:
            assert "melee restore" in assert_exits_1(self.project, "serve", "--port", "0")
            backup = self.project.root / "backup"
            assert_exits_1(self.project, "backup", str(backup))
            kept = {path.relative_to(backup) for path in backup.glob("objects/*/*.sqlite")}
            assert kept or not list(self.data.glob("objects/Account/*.sqlite")), "the backup kept no object"
            self._assert_is_not_restored(backup)
        self._assert_is_not_restored(self.as_found)
        with contextlib.closing(app):
            assert self._refusal(), f"the refusal did not last: {refusal}"
        self._take_a_way_out([refusal])

    def _assert_is_not_restored(self, backup):
        """Nor does insisting turn it into data that is served."""
        elsewhere = shutil.copytree(self.good, self.project.root / f"elsewhere{next(_numbers)}")
        with app.open(data=elsewhere):
            with pytest.raises(melee.Error):
                app.operator.restore(backup)
            assert settled(self.histories)[0].numbers == self.good_numbers
            with contextlib.suppress(melee.Error):
                app.operator.restore(backup, damaged=True)
        with contextlib.suppress(melee.Error), app.open(data=elsewhere):
            assert settled(self.histories)[0].numbers == self.good_numbers, "a refused folder is served once restored"

    def _judge_an_open_folder(self):
        with contextlib.closing(app):
            first, fitting = settled(self.histories)
            is_exact = first.is_exact(fitting)
            self.found = first.numbers
            damage = failed_checks()
            assert first.refused.keys() <= damage.keys(), f"check passes {first.refused}"
            self._assert_health_is_told(damage)

            history = [event for event in fitting[0] if event.number in self.found]
            if len(first.books) > 1:  # the bank goes on, and pays to an account that is refused too
                payer = self.choose.choice(sorted(first.books))
                history += [Event(payer, payee, 2).call() for payee in ACCOUNTS if payee != payer]
            history.append(Event().call())
            let_checkpoints_run(8 if self.by_commands and damage else 1)
            self._assert_is_the_same(first, history, damage)
        if self.by_commands:
            for command in ("status", "check"):
                (assert_exits_1 if damage else assert_exits_0)(self.project, command)
        for _ in range(3 if damage else 1):
            with app.open(data=self.data):
                self._assert_is_the_same(first, history, damage)

        with app.open(data=self.data):
            backup = app.operator.backup(self.project.root / "backup")
            assert bool(backup.get("damage")) == bool(damage), (backup, damage)
        for source, events in ((backup["path"], history), (self.as_found, history_of(history, self.found))):
            with app.open(data=shutil.copytree(self.good, self.project.root / f"elsewhere{next(_numbers)}")):
                self._restore(source, first)
                self._assert_is_the_same(first, events)
        if not damage:
            return WHOLE if is_exact else SKEWED
        self._take_a_way_out(list((damage | first.refused).values()))
        return OBJECTS_REFUSED

    def _restore(self, source, first):
        try:
            app.operator.restore(source)
        except melee.Error as error:
            assert "--damaged" in str(error), error
            assert self.is_damaged, f"a folder that is served whole is not restored: {error}"
            app.operator.restore(source, damaged=True)
        else:
            known = [id for kind, id in first.refused if kind == "Account" and Account.count() == len(ACCOUNTS)]
            assert not known, f"a backup with {known} damaged is restored without a word"

    def _assert_health_is_told(self, damage):
        self.is_damaged, status = bool(damage), app.operator.status()
        assert bool(status["damage"]) == bool(status["trouble"]) == bool(damage), (status, damage)

    def _assert_is_the_same(self, first, history, damage=None):
        served, _ = settled([history])
        assert served.numbers == {event.number for event in history}
        healed = [id for id in served.books if ("Account", id) in first.refused]
        assert not healed, f"{healed} was refused, and now is served"
        spoiled = [id for id in first.books if id not in served.books]
        assert not spoiled, f"{spoiled} was served, and now is not: {served.refused}"
        if damage is not None:
            assert failed_checks().keys() == damage.keys()
            self._assert_health_is_told(damage)

    def _take_a_way_out(self, errors):
        ways = [way for way in ("melee restore", "--from-files", "--destroy") if all(way in each for each in errors)]
        assert all("melee " in each for each in errors), f"an error names no way out: {errors}"
        way = self.choose.choice(ways or ["--from-files"])
        if way == "melee restore":
            assert_exits_0(self.project, "restore", str(self.good), "--yes")
            with app.open(data=self.data):
                assert settled(self.histories)[0].numbers == self.good_numbers
                assert failed_checks() == {}
        elif way == "--from-files":
            done = self.project.melee("reindex", "--from-files")
            assert done.stdout and "Traceback" not in done.stderr, done.stderr
        with app.open(data=self.data):
            for (kind, id), cause in failed_checks().items():  # after a rebuild, the files that could not be read
                assert "--destroy" in cause, cause
                app.operator.destroy(kind, id)
            self._assert_works()
        with app.open(data=self.data):
            self._assert_works()
        if self.by_commands:
            assert_exits_0(self.project, "status")
            assert_exits_0(self.project, "check")

    def _assert_works(self):
        for payer, payee in itertools.pairwise([*ACCOUNTS, ACCOUNTS[0]]):
            number = Event(payer, payee, 2).call().number
            wait_for(lambda payee=payee, number=number: [number, 2] in Account.get(payee).books()["changes"])
            wait_for(lambda number=number: app.db.first("SELECT 1 FROM ledger WHERE number = ?", number))
        assert failed_checks() == {}
        assert app.operator.status()["damage"] == []
        assert "damage" not in app.operator.backup()


def history_of(events, numbers):
    return [event for event in events if event.number in numbers]
