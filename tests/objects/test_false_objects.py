"""An object may be false, as one is whose class has `__len__` and that holds nothing."""

import pytest

from melee import App, Durable, join


class Basket(Durable):
    def __len__(self):
        return len(self.storage.get("items", []))

    def size(self):
        return len(self)

    def fill_later(self):
        self.timer(after=1)

    def on_timer(self):
        self.storage.put("items", ["pear"])

    def on_message(self, client, message):
        client.send(len(self))


APP = App(classes=[Basket])
APP.get("/basket")(lambda request: join(Basket.get("a")))


@pytest.fixture
def melee_app():
    return APP


def test_an_empty_object_takes_calls_and_firings(sandbox):
    basket = Basket.get("a")
    assert basket.size() == 0
    basket.fill_later()
    sandbox.advance(1)
    assert basket.size() == 1


def test_an_empty_object_takes_clients(sandbox):
    socket = sandbox.client.websocket("/basket")
    socket.send("how many?")
    assert socket.received() == ["0"]
