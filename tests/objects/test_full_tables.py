"""SQLite says "database or disk is full" of a spent AUTOINCREMENT and of `max_page_count` too. Those are no outage."""

import contextlib

import apsw
import pytest

import melee
from melee import App, Durable, RemoteError

LIMITS = {
    "a spent AUTOINCREMENT": f"INSERT INTO notes (id) VALUES ({2**63 - 1})",
    "max_page_count": "PRAGMA max_page_count = 30",
}
TABLE = "CREATE TABLE IF NOT EXISTS notes (id INTEGER PRIMARY KEY AUTOINCREMENT, data)"


def overfill(db, limit):
    db.exec(f"{TABLE}; {LIMITS[limit]}")
    db.run("INSERT INTO notes (data) VALUES (zeroblob(1000000))")


class Book(Durable):
    def fill(self, limit):
        self.storage.put("before", True)
        overfill(self.storage, limit)

    def fill_shared(self, limit):
        overfill(app.db, limit)

    def fill_later(self, limit):
        self.timer(self.fill, limit, after=1)

    def tell(self, limit):
        self.outbox.send(Book.get("b").fill, limit)

    def carry_on(self, limit):
        with contextlib.suppress(apsw.FullError):
            self.fill(limit)
        self.storage.put("after", True)

    def marks(self):
        return [self.storage.get("before"), self.storage.get("after")]


app, book = App(classes=[Book]), Book.get("b")
pytestmark = pytest.mark.parametrize("limit", LIMITS)


@pytest.fixture
def melee_app():
    return app


@pytest.mark.parametrize("method", ["fill", "fill_shared"], ids=["in its storage", "in app.db"])
def test_a_call_fails_with_sqlites_own_error_and_is_rolled_back(sandbox, limit, method):
    with pytest.raises(RemoteError) as caught:
        getattr(book, method)(limit)
    assert caught.value.remote_class == "FullError"
    assert book.marks() == [None, None]


@pytest.mark.parametrize("method", ["fill", "fill_shared"], ids=["in its storage", "in app.db"])
def test_a_message_suspends_its_object(sandbox, limit, method):
    assert melee.send(getattr(book, method), limit, request_id="1").status == "Suspended"
    [suspended] = sandbox.operator.suspended()
    assert suspended["on"] == {"type": "Message", "kind": "Inbound", "method": method}
    assert sandbox.operator.discard(Book, "b")["answer"] == "Discarded"
    assert book.marks() == [None, None]


def test_so_does_one_from_another_object_which_is_not_tried_for_ever(sandbox, limit):
    Book.get("other").tell(limit)
    sandbox.advance(60, raises=False)
    assert [each["id"] for each in sandbox.operator.suspended()] == ["b"]


def test_a_firing_fails_the_test_with_sqlites_own_error(sandbox, limit):
    book.fill_later(limit)
    with pytest.raises(apsw.FullError):
        sandbox.advance(1)


def test_outside_a_step_app_db_raises_sqlites_own_error(sandbox, limit):
    with pytest.raises(apsw.FullError):
        overfill(app.db, limit)
    assert app.db.query("SELECT data FROM notes WHERE data NOT NULL") == []


def test_a_step_that_catches_it_is_still_whole_or_undone(sandbox, limit):
    try:
        book.carry_on(limit)
        expected = [True, True]
    except RemoteError as error:  # SQLite may have ended the transaction
        assert error.remote_class != "StorageError"
        expected = [None, None]
    sandbox.crash()
    assert book.marks() == expected
