from app import Guestbook


def test_the_timer_fires_every_ten_seconds(sandbox):
    book = Guestbook.get("main")
    assert book.page()["ticks"] == 0
    sandbox.advance(60)
    assert book.page()["ticks"] == 6


def test_a_note_shows_on_the_page(sandbox):
    sandbox.client.post("/sign", data={"text": "Hello"})
    assert "Hello" in sandbox.client.get("/").text
