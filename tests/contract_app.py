"""The objects that the contract runs under every way of hosting, and that other tests of the core borrow."""

import contextlib
import inspect
import itertools
import os
import textwrap
import time
from datetime import datetime
from pathlib import Path

import pytest
from form import OUR_CODE
from support import Project

from melee import Durable, Reject, RemoteError, now, sender

ODD_IDS = [
    *("two words", " ", "a+b", "100%", "%2F", "a/b", "/", "/etc/passwd", "..", ".", "../../up", "-dash", "--json"),
    *("🏠", "Home", "home", "caf\u00e9", "cafe\u0301", "con", "home.sqlite", "a\\b", 'it\'s "so"', "a\nb", "?q=1#f"),
    *("007", "7", "*", "é" * 512),
]


class TooLow(Reject):
    """A program's own kind of refusal."""


class Tally(Durable):
    """A number, and a timer that adds a hundred to it."""

    def setup(self):
        self.storage.put("setups", self.storage.get("setups", 0) + 1)

    def add(self, amount=1):
        return self.storage.put("total", self.total() + amount)

    def total(self):
        return self.storage.get("total", 0)

    def setups(self):
        return self.storage.get("setups")

    def name(self):
        return self.id

    def echo(self, value):
        return value

    def keep(self, value):
        self.storage.put("kept", value)

    def kept(self):
        return self.storage.get("kept")

    def note(self, text):
        self.storage.exec("CREATE TABLE IF NOT EXISTS notes (id INTEGER PRIMARY KEY, text TEXT UNIQUE)")
        self.storage.run("INSERT INTO notes (text) VALUES (?)", text)
        return self.storage.query("SELECT * FROM notes ORDER BY id")

    def today(self):
        self.add()
        return {"events": [1, 2, datetime(2030, 1, 1)]}

    def fail(self, message):
        self.add()
        raise ValueError(message)

    def refuse(self, reason):
        self.add()
        raise TooLow(reason) if reason == "too low" else Reject(reason)

    def ask(self, path, method, args):
        """Passes a call along a path of other tallies."""
        other = Tally.get(path[0])
        return other.ask(path[1:], method, args) if path[1:] else getattr(other, method)(*args)

    def tell(self, other, amount):
        self.outbox.send(Tally.get(other).add, amount)

    def who(self):
        return sender()

    def arm(self, after, broken=False):
        self.storage.put("broken", broken)
        self.timer(after=after)

    def disarm(self):
        self.cancel_timer()

    def on_timer(self):
        self.add(100)
        self.storage.put("fired_at", now())
        if self.storage.get("broken"):
            raise ValueError("the timer is broken")

    def close(self):
        self.destroy()
        return "closed"

    def hang(self, gate):
        self.add(1000)
        wait_at(gate)
        return self.add(1000)

    def _private(self):
        return "secret"


def wait_at(gate):
    """Says that it has arrived, by making the file GATE.reached, and waits until the file GATE.open exists."""
    Path(f"{gate}.reached").touch()
    while not os.path.exists(f"{gate}.open"):
        time.sleep(0.005)


_actions, _numbers = {}, itertools.count()


class Probe(Durable):
    """Runs a test's function as a step. See `inside`."""

    def run(self, number):
        return _actions.pop(number)(self)


def inside(action, id="p"):
    """Runs `action(self)` as one step of a Probe in this process, and gives its result."""
    _actions[number := next(_numbers)] = action
    return Probe.get(id).run(number)


@contextlib.contextmanager
def remote_error(remote_class, match=None):
    with pytest.raises(RemoteError, match=match) as caught:
        yield caught
    assert caught.value.remote_class == remote_class, caught.value.traceback


def corrupt(sandbox, name):
    """Ruins the file of an object, such as "Tally/a". Gives a function that mends it."""
    sandbox.unload()
    path = sandbox.data / f"objects/{name}.sqlite"
    sound = path.read_bytes()
    path.write_bytes(b"not a database" * 1000)
    return lambda: path.write_bytes(sound)


def tally_project(root, source=""):
    """An app's folder that has Tally, and then `source`. Its processes import neither pytest nor the tests."""
    project = Project(root)
    head = "import os, time\nfrom datetime import datetime\nfrom pathlib import Path\nfrom melee import *\napp = App()"
    parts = [head, inspect.getsource(Tally), inspect.getsource(wait_at), textwrap.dedent(source)]
    project.write("app.py", "\n\n".join(parts).encode())
    return project


def assert_refused(done, *phrases):
    """A command ended on a user's mistake: a non-zero exit, these phrases, and no traceback."""
    assert done.returncode != 0, done.stdout
    assert "Traceback" not in done.stdout + done.stderr, done.stderr
    assert OUR_CODE not in done.stderr, done.stderr
    for phrase in phrases:
        assert phrase in done.stderr
