"""Destroying an object, from inside it."""

import contextlib

import pytest
from contract_app import Probe, Tally, inside, remote_error

import melee
from melee import App, Destroyed, Durable, NotFound


class Mayfly(Durable):
    def setup(self):
        self.storage.put("born", melee.now())
        self.timer(every=10)
        if self.id == "stillborn":
            self.destroy()

    def on_timer(self):
        self.destroy()

    def born(self):
        return self.storage.get("born")


@pytest.fixture
def melee_app():
    return App(classes=[Mayfly, Probe, Tally])


def files(box):
    return list(box.data.glob("objects/*/*"))


def test_the_data_the_row_the_timer_and_the_file_go(sandbox):
    Tally.get("a").arm(5)
    Tally.get("a").close()
    assert (files(sandbox), Tally.list()) == ([], [])
    sandbox.crash()
    assert (sandbox.advance(60), Tally.count()) == ([], 0)
    with pytest.raises(NotFound):
        Tally.get("a", create=False).total()


def test_the_next_call_makes_a_new_object_with_no_old_attributes(sandbox):
    inside(lambda self: [self.storage.put("k", 1), setattr(self, "cache", 1)])
    inside(lambda self: None, "younger")
    inside(lambda self: self.destroy())
    sandbox.advance(5)
    assert inside(lambda self: [self.storage.get("k"), hasattr(self, "cache")]) == [None, False]
    assert [row["id"] for row in Probe.list()] == ["younger", "p"]


@pytest.mark.parametrize(
    "use",
    [
        lambda self: self.storage.get("k"),
        lambda self: self.storage.put("k", 1),
        lambda self: self.storage.delete("k"),
        lambda self: self.storage.query("SELECT 1"),
        lambda self: self.storage.exec("SELECT 1"),
        lambda self: self.storage.transaction(),
        lambda self: self.storage.last_id,
        lambda self: self.timer(after=1),
        lambda self: self.cancel_timer(),
    ],
)
def test_storage_and_the_timer_raise_destroyed_afterwards(sandbox, use):
    def step(self):
        self.destroy()
        with pytest.raises(Destroyed, match="Probe/p"):
            use(self)
        self.destroy()
        self.log.info("gone")
        return self.id

    assert inside(step) == "p"
    assert Probe.count() == 0


def test_a_step_that_destroys_and_then_raises_destroys_nothing(sandbox):
    inside(lambda self: [self.storage.put("k", 1), self.timer(after=5)])
    with remote_error("Destroyed"):
        inside(lambda self: [self.destroy(), self.storage.get("k")])
    with pytest.raises(TypeError):
        inside(lambda self: (self.destroy(), "a tuple is no result"))
    assert inside(lambda self: self.storage.get("k")) == 1
    assert len(sandbox.advance(5)) == 1


def test_a_destroy_inside_a_transaction_goes_as_the_transaction_goes(sandbox):
    def undone(self):
        with contextlib.suppress(KeyError), self.storage.transaction():
            self.destroy()
            raise KeyError

    def kept(self):
        with self.storage.transaction():
            self.destroy()

    inside(undone, "undone")
    inside(kept, "kept")
    assert [row["id"] for row in Probe.list()] == ["undone"]


def test_destroying_in_a_firing_leaves_no_retry_row_or_file(sandbox):
    Mayfly.get("a").born()
    assert [firing.error for firing in sandbox.advance(3600)] == [None]
    assert (Mayfly.list(), files(sandbox)) == ([], [])


def test_a_call_behind_an_overdue_firing_that_destroys_finds_no_object(sandbox):
    born = Mayfly.get("a").born()
    Mayfly.get("b").born()
    sandbox.jump(10)
    assert Mayfly.get("a").born() == born + 10
    with pytest.raises(NotFound):
        Mayfly.get("b", create=False).born()


def test_an_object_that_its_own_setup_destroys_fails_the_call(sandbox):
    with remote_error("Destroyed", "setup"):
        Mayfly.get("stillborn").born()
    assert files(sandbox) == []


SCHEMAS = {
    "restrict": "CREATE TABLE a (id PRIMARY KEY); CREATE TABLE b (a REFERENCES a ON DELETE RESTRICT);"
    "INSERT INTO a VALUES (1); INSERT INTO b VALUES (1)",
    "mutual": "CREATE TABLE a (id PRIMARY KEY, b REFERENCES b); CREATE TABLE b (id PRIMARY KEY, a REFERENCES a);"
    "INSERT INTO a VALUES (1, NULL); INSERT INTO b VALUES (1, 1); UPDATE a SET b = 1",
    "set null": "CREATE TABLE a (id PRIMARY KEY); CREATE TABLE b (a NOT NULL REFERENCES a ON DELETE SET NULL);"
    "INSERT INTO a VALUES (1); INSERT INTO b VALUES (1)",
    "append only": "CREATE TABLE a (x); INSERT INTO a VALUES (1); CREATE VIEW v AS SELECT * FROM a;"
    "CREATE TRIGGER keep BEFORE DELETE ON a BEGIN SELECT raise(ABORT, 'no'); END",
    "search": "CREATE VIRTUAL TABLE a USING fts5(text); INSERT INTO a VALUES ('x');"
    "CREATE VIRTUAL TABLE r USING rtree(id, a, b)",
    "odd names": 'CREATE TABLE "order" (id INTEGER PRIMARY KEY AUTOINCREMENT); CREATE TABLE "a ""b" (x);'
    'INSERT INTO "order" DEFAULT VALUES; ANALYZE',
    "temporary": "CREATE TEMP TABLE a (x)",
}


@pytest.mark.parametrize("schema", SCHEMAS.values(), ids=SCHEMAS)
@pytest.mark.parametrize("owes", [False, True], ids=["free", "owing"])
def test_any_schema_can_be_destroyed_and_made_again(sandbox, schema, owes):
    for _ in range(2):
        inside(lambda self: self.storage.exec(schema))
        inside(lambda self: [owes and self.outbox.send(Tally.get("a").add), self.destroy()])
        assert Probe.count() == 0


def test_the_file_stays_only_until_its_last_message_has_left(sandbox):
    inside(lambda self: [self.storage.put("k", 1), self.outbox.send(Tally.get("heir").add, 5), self.destroy()])
    assert (Probe.count(), sandbox.operator.inspect(Probe, "p")) == (0, None)
    sandbox.crash()
    sandbox.settle()
    assert Tally.get("heir").total() == 5
    assert list(sandbox.data.glob("objects/Probe/*")) == []


def test_the_file_stays_only_until_its_stored_reply_expires(sandbox):
    for _ in range(2):
        assert melee.send(Tally.get("a").close, request_id="1", keep=60).value == "closed"
        assert Tally.count() == 0
    sandbox.advance(600)
    assert files(sandbox) == []


def test_an_object_that_is_never_destroyed_lives_on(sandbox):
    Tally.get("a").add()
    sandbox.advance(100 * 365 * 86400)
    assert Tally.get("a", create=False).total() == 1
