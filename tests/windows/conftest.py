"""The fixtures of these tests, which use nothing of tests/conftest.py."""

import contextlib

import pytest

pytest.register_assert_rewrite("windows.programs")

from windows.programs import Home  # noqa: E402

MONITOR = """
    from melee import Durable, now, stored

    class Monitor(Durable):
        pings = stored(0)

        def ping(self, within=3600):
            self.storage.run("UPDATE outages SET ended = ? WHERE ended IS NULL", now())
            self.timer(after=within)
            self.pings += 1
            return self.pings

        def on_timer(self):
            self.storage.run("INSERT INTO outages (began) VALUES (?)", now())

        def report(self):
            outages = self.storage.query("SELECT ended FROM outages")
            late = any(outage["ended"] is None for outage in outages)
            return {"name": self.id, "late": late, "pings": self.pings}

        def on_message(self, client, message):
            client.send(f"{message} {self.ping()}")
"""
ROUTES = """
import melee
from lib.monitor import Monitor

app.get("/monitors/:name", to=Monitor.report, view="monitor", live=True)
app.get("/sockets/:name")(lambda request: melee.join(Monitor.get(request.params["name"])))
"""
VIEW = """
    {# locals: name, late, pings #}
    <!doctype html>
    <p data-live>{{ name }} is {{ "late" if late else "on time" }}. Pings: {{ pings }}.</p>
"""


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: is left out of the short form of .ci/windows")


@pytest.fixture
def home(tmp_path):
    with contextlib.closing(Home(tmp_path)) as home:
        yield home


@pytest.fixture(scope="package")
def pulse(tmp_path_factory):
    """The app of `melee new` and a heartbeat monitor, in a folder whose name is neither one word nor ASCII."""
    with contextlib.closing(Home(tmp_path_factory.mktemp("pulse é 雪"))) as home:
        assert "Made an app" in home.run("new", ".").output
        home.write("db/objects/monitor/001_outages.sql", "CREATE TABLE outages (began REAL NOT NULL, ended REAL);")
        home.write("db/migrations/001_notes.sql", "CREATE TABLE notes (text TEXT);")
        home.write("lib/monitor.py", MONITOR)
        home.write("views/monitor.html", VIEW)
        home.write("app.py", (home.root / "app.py").read_text("utf-8") + ROUTES)
        yield home


@pytest.fixture(scope="package")
def dev(pulse):
    """One server for all that can share it. Its output is piped, in the code page of an American console."""
    return pulse.serve("dev", PYTHONIOENCODING="cp437")
