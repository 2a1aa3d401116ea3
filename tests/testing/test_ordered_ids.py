"""`uuid.uuid7()` counts up within a millisecond, and a sandbox stays in one millisecond for as long as it likes."""

import sys
import uuid

import pytest

from melee import App, Durable

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="uuid7 is new in Python 3.14")


class Ledger(Durable):
    def note(self):
        self.storage.put("ids", [*self.ids(), str(uuid.uuid7())])

    def ids(self):
        return self.storage.get("ids", [])

    def plan(self, count):
        for number in range(count):
            self.timer(self.note, key=str(number), after=60)
            self.outbox.send(self.note)


ledger = Ledger.get("l")


@pytest.fixture
def melee_app():
    return App(classes=[Ledger])


@pytest.mark.parametrize(
    "between",
    [
        pytest.param(lambda box: box.settle(), id="settle"),
        pytest.param(lambda box: box.advance(0.00001), id="an advance within the millisecond"),
        pytest.param(lambda box: box.advance(1), id="an advance"),
        pytest.param(lambda box: box.jump(0), id="a jump"),
        pytest.param(lambda box: box.restart(), id="restart"),
        pytest.param(lambda box: box.crash(), id="crash"),
    ],
)
@pytest.mark.parametrize("fraction", [0, 0.1, 0.75])
def test_ids_are_in_the_order_of_their_making(sandbox, between, fraction):
    sandbox.advance(fraction)
    for _ in range(12):
        ledger.note()
        between(sandbox)
    assert ledger.ids() == sorted(ledger.ids())


def test_so_are_those_of_messages_and_firings_at_one_moment(sandbox):
    sandbox.advance(0.5)
    ledger.plan(12)
    sandbox.advance(60)
    assert len(ledger.ids()) == 24 and ledger.ids() == sorted(ledger.ids())


def test_an_id_has_the_sandboxs_time_also_after_a_jump_back(melee_app):
    with melee_app.sandbox(1_000_000_000) as box:
        assert uuid.uuid7().time == 1_000_000_000_000
        box.jump(-60)
        assert uuid.uuid7().time == 999_999_940_000
