"""What the example's tests share."""

import html
import re
from dataclasses import dataclass


@dataclass
class Page:
    path: str
    status: int
    text: str

    @property
    def words(self):
        return " ".join(re.sub(r"<script>.*?</script>|<[^>]*>", " ", self.text, flags=re.DOTALL).split())

    def form(self, action):
        """The fields of the form that posts to `action`."""
        form = re.search(rf'action="{re.escape(action)}".*?</form>', self.text, re.DOTALL)[0]
        fields = re.findall(r'<input[^>]* name="(\w+)"[^>]* value="([^"]*)"', form)
        fields += re.findall(r'<textarea name="(\w+)"[^>]*>(.*?)</textarea>', form, re.DOTALL)
        return {name: html.unescape(value) for name, value in fields}


class Visitor:
    """A browser with cookies of its own. It follows redirects, and gets each page once all that is due has run."""

    def __init__(self, sandbox):
        self.sandbox, self.cookies = sandbox, {}

    @property
    def client(self):
        self.sandbox.client.cookies = self.cookies
        return self.sandbox.client

    def get(self, path):
        self.sandbox.settle()
        return self._follow(path, self.client.get(path))

    def post(self, path, form=None):
        return self._follow(path, self.client.post(path, data=form))

    def form(self, path, action):
        return self.get(path).form(action)

    def open(self, path):
        """As a browser opens a page: that sends requests of its own, which bring its cookie back."""
        self.get(path)
        self.get("/remember")
        return self.get(path)

    def close_browser(self):
        self.cookies = {"visitor": self.cookies["visitor"]}  # the only one that has a Max-Age

    def _follow(self, path, reply):
        return self.get(reply.headers["location"]) if reply.status == 303 else Page(path, reply.status, reply.text)


def words(sandbox, path):
    """A page's text, once all that is due has run."""
    sandbox.settle()
    reply = sandbox.client.get(path)
    assert reply.status == 200, reply
    return Page(path, reply.status, reply.text).words


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def calendar(*events):
    """Each event is its properties, with a | between them."""
    lines = [
        f"BEGIN:VEVENT|{'' if 'UID' in event else f'UID:{n}|'}{event}|END:VEVENT" for n, event in enumerate(events)
    ]
    return "|".join(["BEGIN:VCALENDAR", "VERSION:2.0", *lines, "END:VCALENDAR", ""]).replace("|", "\r\n").encode()
