"""What melee promises, in plain lists and dicts.

No order is promised between objects, so the model does not predict the next step. It is shown each step that ran,
refuses one that had no right to run, and works out what follows from the rest.

Under a seed it allows three things more: a step that is cut short and at once run again, an operation whose result is
lost and that is run again, and UNKNOWN from an at-most-once operation with no crash.
"""

from collections import Counter
from dataclasses import dataclass, field

from model_app import READ_ALL, World, json_of


@dataclass(eq=False)
class Message:
    line: str  # what its step writes
    to: str
    plan: dict | None = None
    sender: str | None = None  # an object's id
    due: float | None = None  # None unless it is delayed
    key: str | None = None
    then: bool = False
    receipt: tuple | None = None
    keep: float = 0
    outcome: str | None = None
    may_be_lost: bool = False  # it is the result of an at-most-once operation


@dataclass
class Timer:
    due: float
    first: float
    every: float | None
    fragile: bool
    failures: int = 0


@dataclass
class Operation:
    name: str
    due: float = 0
    failures: int = 0
    held: bool = False  # it has not run since the last start, or it died, so it waits while its object is suspended
    died: bool = False
    idempotency_key: str | None = None


@dataclass
class Object:
    created_at: float
    lines: list = field(default_factory=list)
    values: dict = field(default_factory=dict)  # the JSON of each field that is stored
    timer: Timer | None = None
    operations: dict = field(default_factory=dict)
    suspended: str | None = None  # on "Inbound", "Internal" or "Operation"
    fatal: Message | None = None


class Edits:
    """What one step's edits leave of an object's values, and what they are shown. Each change is stored at once."""

    def __init__(self, values, edits):
        self.values = dict(values)
        self.shown = []
        self.attached = set()  # the fields whose kept value is still the field's own
        self.run(edits)

    def run(self, edits):
        for verb, *args in edits:
            getattr(self, verb)(*args)

    def value(self, name):
        return self.values.get(name, 0 if name == "tally" else [])

    def block(self, edits, undone):
        before = dict(self.values)
        self.run(edits)
        if undone:
            self.values = before
            self.attached.clear()

    def read(self, name, number):
        self.shown.append(self.value(name))
        self.attached.add(name)

    def assign(self, name, number):
        self.values[name] = json_of(name, number)
        self.attached.discard(name)

    def assign_and_keep(self, name, number):
        self.assign(name, number)
        self.attached.add(name)

    def add(self, name, number):
        self.values[name] = self.value(name) + json_of(name, number)

    def append(self, name, number):
        self.add(name, number)
        self.attached.add(name)

    def append_to_kept(self, name, number):
        if name in self.attached:
            self.add(name, number)

    def raise_worth(self, name, number):
        if coins := self.value(name):
            self.values[name] = [{"worth": str(int(coin["worth"]) + number)} for coin in coins]

    def reset(self, name, number):
        self.values.pop(name, None)
        self.attached.discard(name)

    def delete(self, name, number):
        self.shown.append(name in self.values)
        self.reset(name, number)

    def get(self, name, number):
        self.shown.append(self.values.get(name))

    put = assign
    select = get


class Model:
    def __init__(self, ids, seeded=False):
        self.seeded, self.liberties = seeded, Counter()
        self.objects, self.messages, self.upgrades = {}, [], []
        self.receipts = {id: {} for id in ids}  # these two outlive their objects
        self.published = {id: [] for id in ids}
        self.second_chances = set()  # after a start, a failing timer is tried once without waiting
        self.request = None  # the call or message from outside that is under way
        self.resumed_at = float("-inf")  # nothing is late by waiting until the test last let time run

    def follow(self, journal):
        while journal:
            entry = journal.pop(0)
            was_cut = self._skip_cut_runs(entry, journal)
            if entry.kind == "setup":
                assert entry.id not in self.objects, "setup ran again"
                self.objects[entry.id] = Object(entry.at)
            obj = self.objects[entry.id]
            if entry.kind == "operation":
                self._operate(obj, entry, journal)
                continue
            assert not obj.suspended, f"{entry} ran on a suspended object"
            assert (entry.saw["lines"], entry.saw["upgrades"]) == (obj.lines, self.upgrades)
            self._check_pending(obj, entry)
            if entry.kind != "act":
                assert entry.saw["fields"] == Edits(obj.values, READ_ALL).shown
            if entry.kind == "setup":
                obj.lines.append("setup")
            elif entry.kind == "timer":
                self._fire(obj, entry)
            else:
                self._apply(obj, self._find_message(obj, entry), entry)
            assert not was_cut or obj.lines != entry.saw["lines"], f"{entry} raised, and yet it was run again"
        for obj in self.objects.values():  # an operation's death counts only after the steps that were overdue
            for operation in obj.operations.values():
                if operation.died:
                    obj.suspended, operation.died, operation.held = obj.suspended or "Operation", False, True

    def _skip_cut_runs(self, entry, journal):
        """A run that was cut short has left nothing behind, so the next one finds just the same, at the same time."""
        was_cut = False
        while self.seeded and entry.kind not in ("setup", "operation") and journal[:1] == [entry]:
            was_cut = True
            self.liberties[f"cut {journal.pop(0).kind}"] += 1
        return was_cut

    def _may_be_unknown(self, operation):
        return operation.name == "unknown" or (self.seeded and operation.name == "once")

    def _check_pending(self, obj, entry):
        keyed = [message for message in self.messages if message.sender == entry.id and message.key]
        for message in keyed:
            if message.key not in entry.saw["pending"]:
                assert message.due <= entry.at, f"{message} left early"
                message.key = None
        must = {message.key for message in keyed if message.key}
        must |= {tag for tag, operation in obj.operations.items() if not self._may_be_unknown(operation)}
        reporting = {message.line.split()[1] for message in self.messages if message.line.startswith("finished")}
        assert must <= set(entry.saw["pending"]) <= must | reporting | set(obj.operations)

    def _fire(self, obj, entry):
        timer = obj.timer
        assert timer and not obj.fatal, f"{entry} had no right to run"
        if timer.failures and timer.due > entry.at and entry.id in self.second_chances:
            self.second_chances.remove(entry.id)
        else:
            assert entry.at == max(timer.due, self.resumed_at), f"{entry} was due at {timer.due}"
        if timer.fragile and World.broken:
            timer.failures += 1
            timer.due = entry.at + min(2**timer.failures, 600)
            return
        obj.lines.append("timer")
        if timer.every:
            timer.due, timer.failures = entry.at + timer.every - (entry.at - timer.first) % timer.every, 0
        else:
            obj.timer = None

    def _operate(self, obj, entry, journal):
        [tag] = entry.details
        operation = obj.operations[tag]
        assert operation.name != "unknown", "an at-most-once operation ran after a crash"
        assert not operation.died and not (operation.held and obj.suspended) and operation.due <= entry.at
        assert operation.idempotency_key in (None, entry.saw), "the idempotency key changed"
        operation.idempotency_key, fails = entry.saw, World.broken and operation.name in ("fragile", "retried")
        operation.held = False
        if fails and operation.name == "fragile":
            operation.died = True
        elif fails and operation.failures < 2:
            operation.failures += 1
            operation.due = entry.at + 2**operation.failures
        elif self.seeded and not fails and operation.name != "once" and entry in journal:
            self.liberties["run again"] += 1
        else:
            del obj.operations[tag]
            line = f"finished {tag} {'failed' if fails else 'ran'}"
            self.messages.append(Message(line, entry.id, may_be_lost=operation.name == "once"))

    def _find_message(self, obj, entry):
        line = " ".join([entry.kind, *entry.details])
        if obj.fatal:
            assert obj.fatal.line == line, "a message overtook the one that the object died on"
            return obj.fatal
        if line.endswith("unknown"):
            return self._unknown(obj, entry, line)
        waiting = [each for each in [*self.messages, self.request] if each and each.to == entry.id and not each.outcome]
        message = next((each for each in waiting if each.line == line), None)
        assert message, f"{entry} was never sent, or has been applied before"
        if message.due is not None:
            assert message.due <= entry.at, f"{message} came early"
        elif message.sender:
            in_line = [each for each in waiting if each.sender == message.sender and each.due is None]
            assert message is in_line[0], f"{message} overtook {in_line[0]}"
        if message.plan and message.sender != entry.id:
            assert not obj.timer or obj.timer.due > entry.at, f"{message} overtook an overdue timer"
        if stored := self.receipts[entry.id].pop(message.receipt, None):
            assert stored["expires"] <= entry.at, f"{message} was applied again while its reply was kept"
        return message

    def _unknown(self, obj, entry, line):
        tag = entry.details[0]
        if tag in obj.operations:
            assert self._may_be_unknown(operation := obj.operations.pop(tag))
            self.liberties["unknown, not run"] += operation.name == "once"
            return Message(line, entry.id)
        lost = next((each for each in self.messages if each.line == f"finished {tag} ran"), None)
        assert self.seeded and lost and lost.may_be_lost, f"{entry} had no right to run"
        self.liberties["unknown, run"] += 1
        lost.line = line
        return lost

    def _apply(self, obj, message, entry):
        plan = message.plan or {"edits": READ_ALL, "actions": [], "ending": "return"}
        edits = Edits(obj.values, plan["edits"])
        assert entry.saw["fields"] == edits.shown, f"{plan['edits']} began with {obj.values}"
        operating = any(key.startswith("#") for key in entry.saw["pending"])
        operating |= any(verb == "start" for verb, *_ in plan["actions"])
        if World.broken and (plan["ending"] == "fragile" or (plan["ending"] == "destroy" and operating)):
            if message is self.request and not message.receipt:
                message.outcome = "Raised"
            else:
                obj.suspended, obj.fatal = "Internal" if message.sender == entry.id else "Inbound", message
                message.key = None
            return
        self._finish(obj, message, "Rejected" if plan["ending"] == "reject" else "Accepted")
        if message.receipt:
            stored = {"plan": plan, "status": message.outcome, "expires": entry.at + message.keep}
            self.receipts[entry.id][message.receipt] = stored
        if message.outcome == "Accepted":
            obj.lines.append(message.line)
            obj.values = edits.values
            for verb, *args in plan["actions"]:
                getattr(self, f"_{verb}")(entry.id, entry.at, *args)
            if plan["ending"] == "destroy" and not operating:
                self.destroy(entry.id)

    def _finish(self, obj, message, outcome):
        obj.fatal, message.outcome = None, outcome
        self.messages = [each for each in self.messages if each is not message]
        if message.then:
            reply = message.plan["tag"] if outcome == "Accepted" else "refused"
            self.messages.append(Message(f"reply {reply}", message.sender))

    # What a plan can ask for

    def _send(self, id, now, to, plan, after, key, then):
        self._cancel(id, now, key)
        due = None if after is None else now + after
        self.messages.append(Message(f"act {plan['tag']}", to, plan, id, due, None if due is None else key, then))

    def _cancel(self, id, now, key):
        self.messages = [each for each in self.messages if key is None or (each.sender, each.key) != (id, key)]

    def _publish(self, id, now, tag):
        self.published[id].append(tag)

    def _start(self, id, now, tag, name):
        self.objects[id].operations[tag] = Operation(name)

    def _arm(self, id, now, after, every, fragile):
        self.objects[id].timer = Timer(now + after, now + after, every, fragile)

    def _disarm(self, id, now):
        self.objects[id].timer = None

    # What an operator can do

    def destroy(self, id):
        del self.objects[id]
        self.messages = [each for each in self.messages if each.to != id or each.sender not in (id, None)]
        for message in self.messages:
            if message.sender == id:
                message.key, message.then = None, False

    def revive(self, id, answer):
        obj = self.objects.get(id)
        if not obj or not obj.suspended:
            return "NotSuspended" if obj else "NotFound"
        if answer == "Discarded":
            if obj.suspended != "Inbound":
                return "NotDiscarded"
            self._finish(obj, obj.fatal, "Rejected")
        obj.suspended = None
        return answer

    def restart(self):
        self.second_chances = {id for id, obj in self.objects.items() if obj.timer and obj.timer.failures}
        for obj in self.objects.values():
            for operation in obj.operations.values():
                operation.held = True
                if operation.name == "once":
                    operation.name = "unknown"

    def overdue(self, now):
        """What should have happened by now, once everything has had its chance to run."""
        suspended = {id for id, obj in self.objects.items() if obj.suspended}
        for message in self.messages:
            disarmed = message.due is not None and message.sender in suspended
            if message.to not in suspended and not disarmed and (message.due is None or message.due <= now):
                yield message
        for obj in self.objects.values():
            if not obj.suspended and obj.timer and obj.timer.due <= now:
                yield obj.timer
            if not obj.suspended and obj.fatal:
                yield obj.fatal
            for each in obj.operations.values():  # an UNKNOWN waits, unseen, for its object to be resumed
                if each.due <= now and not (obj.suspended and (each.held or self._may_be_unknown(each))):
                    yield each
