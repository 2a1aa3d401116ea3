"""A live page on a real server follows a stored field that is changed in place."""

import json
import re

import pytest
import requests

APP = """
from dataclasses import dataclass
from decimal import Decimal

from melee import App, Durable, Reject, stored

app = App()

@dataclass
class Line:
    price: Decimal

class Cart(Durable):
    notes: list[str] = stored([])
    lines: list[Line] = stored([Line(Decimal("1.50"))])

    def note(self, params):
        self.notes.append(params["text"])
        if params["text"] == "refused":
            raise Reject("No.")

    def double(self):
        self.lines[0].price *= 2

    def page(self) -> dict[str, list[str] | list[Line]]:
        return {"notes": self.notes, "lines": self.lines}

app.get("/:id", to=Cart.page, id=":id", view="cart", live=True, create=True)
app.post("/:id/note/:text", to=Cart.note, id=":id", redirect="/:id")
app.post("/:id/double", to=Cart.double, id=":id", redirect="/:id")
"""


@pytest.fixture(scope="module")
def url(module_project):
    module_project.write("app.py", APP)
    module_project.write("views/cart.html", "<p data-live>{{ notes|join(' ') }}: {{ lines[0].price }}</p>")
    return f"http://127.0.0.1:{module_project.start('serve').port}"


@pytest.fixture
def visitor():
    with requests.Session() as session:
        session.trust_env = False  # so that no proxy of this machine's is used
        yield session


def texts(visitor, url):
    """The text of the page's paragraph, each time that its stream sends it."""
    assert visitor.get(url).status_code == 200
    with visitor.get(url, headers={"Accept": "text/event-stream"}, stream=True, timeout=15) as response:
        for line in response.iter_lines():
            if line.startswith(b"data: "):
                yield re.search("<p data-live>(.*?)</p>", json.loads(line[6:]))[1]


def test_a_page_follows_an_append_but_not_one_that_is_rolled_back(visitor, url):
    page = texts(visitor, f"{url}/plain")
    assert next(page) == ": 1.50"
    visitor.post(f"{url}/plain/note/tea")
    assert next(page) == "tea: 1.50"
    assert visitor.post(f"{url}/plain/note/refused").status_code == 422
    visitor.post(f"{url}/plain/note/milk")
    assert next(page) == "tea milk: 1.50"


def test_a_page_follows_a_change_inside_a_typed_value(visitor, url):
    page = texts(visitor, f"{url}/typed")
    assert next(page) == ": 1.50"
    for price in ("3.00", "6.00"):
        visitor.post(f"{url}/typed/double")
        assert next(page) == f": {price}"
