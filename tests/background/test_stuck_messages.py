"""A message that cannot be delivered has its receiver listed among the troubled, with the cause, until it is."""

import pytest
from contract_app import Tally, corrupt, tally_project
from support import wait_for

from melee import App, Durable

faults = []


class Fussy(Durable):
    def setup(self):
        if faults:
            raise ValueError(faults[0])

    def take(self, n):
        self.storage.put("taken", [*self.taken(), n])

    def taken(self):
        return self.storage.get("taken", [])


class Sender(Durable):
    def tell(self, n, after=None):
        self.outbox.send(Fussy.get("f").take, n, after=after)


@pytest.fixture
def melee_app():
    faults.clear()
    return App(classes=[Fussy, Sender, Tally])


def troubled(sandbox, **options):
    return [(row["class"], row["id"], row["status"]) for row in sandbox.operator.objects(only="troubled", **options)]


def test_a_message_to_an_object_whose_setup_raises_is_listed_until_it_is_delivered(sandbox):
    faults.append("no licence")
    Sender.get("s").tell(1), Sender.get("s").tell(2)
    sandbox.settle(raises=False)
    for event in (sandbox.unload, sandbox.crash):
        event()
        assert troubled(sandbox) == troubled(sandbox, cls=Fussy, id="f") == [("Fussy", "f", "failing")]
        assert "ValueError: no licence" in sandbox.operator.objects(only="failing")[0]["cause"]
        assert "no licence" in sandbox.operator.inspect(Sender, "s")["work"][0]["cause"]
        assert (Fussy.list(), troubled(sandbox, cls=Sender)) == ([], [])
    faults.clear()
    sandbox.advance(60)
    assert (troubled(sandbox), Fussy.get("f").taken()) == ([], [1, 2])


def test_a_delayed_message_is_listed_from_its_time_on(sandbox):
    faults.append("no licence")
    Sender.get("s").tell(1, 10)
    sandbox.advance(9)
    assert troubled(sandbox) == []
    sandbox.advance(1, raises=False)
    assert troubled(sandbox) == [("Fussy", "f", "failing")]
    assert "no licence" in sandbox.operator.objects(only="troubled")[0]["cause"]


def test_a_message_to_an_object_whose_file_is_corrupt_is_listed_until_it_is_delivered(sandbox):
    Fussy.get("f").take(0)
    mend = corrupt(sandbox, "Fussy/f")
    Sender.get("s").tell(1)
    sandbox.settle(raises=False)
    assert troubled(sandbox) == [("Fussy", "f", "failing")]
    assert "f.sqlite" in sandbox.operator.objects(only="troubled")[0]["cause"]
    mend()
    sandbox.advance(60)
    assert (troubled(sandbox), Fussy.get("f").taken()) == ([], [0, 1])


def test_a_reset_of_its_sender_takes_it_off_the_list(sandbox):
    faults.append("no licence")
    Sender.get("s").tell(1)
    sandbox.settle(raises=False)
    sandbox.operator.reset(Sender)
    assert troubled(sandbox) == []


@pytest.mark.slow
def test_melee_objects_and_the_inspector_show_it(project):
    source = """
        class Fussy(Durable):
            def setup(self):
                raise ValueError("no licence")

            def take(self):
                pass

        class Sender(Durable):
            def tell(self):
                self.outbox.send(Fussy.get("picky").take)
    """
    server = tally_project(project.root, source) and project.start("dev")
    project.json("call", "Sender", "s", "tell")
    wait_for(lambda: "picky" in server.get("/_melee").text)
    assert "no licence" in server.get("/_melee").text
    server.kill()
    for arguments in ([], ["Fussy"]):
        done = project.melee("objects", *arguments)
        assert "Fussy/picky" in done.stdout and "ValueError: no licence" in done.stdout, (arguments, done.stderr)
