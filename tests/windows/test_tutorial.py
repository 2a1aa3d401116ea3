"""What a newcomer does first. Each test has a monitor of its own."""

import json

import pytest
from websockets.sync.client import connect

from windows.programs import PATIENCE, wait_for

pytestmark = pytest.mark.slow


def is_late(dev, name):
    return dev.call("Monitor", name, "report")["late"]


def test_the_starter_app_takes_a_form_and_shows_it(dev):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert dev.request("POST", "/sign", "text=Zo%C3%AB", form)[0] == 303
    assert "<li>Zoë</li>" in dev.get("/")


def test_a_command_sets_a_timer_whose_firing_is_logged_and_is_seen_by_sql(pulse, dev):
    assert pulse.run("call", "Monitor", "backup", "ping", "0.5").output == "1\n"
    dev.process.wait_for_output("timer Monitor/backup -> on_timer")
    query = "SELECT count(*) AS open FROM outages WHERE ended IS NULL"
    assert pulse.run("sql", "Monitor", "backup", query).output == "open\n1\n"


def test_a_saved_class_is_served_without_a_restart(pulse, dev):
    source = "import melee\n\nclass Saved(melee.Durable):\n    def word(self):\n        return {!r}\n"
    for word in ("first", "and naïve"):
        pulse.write("lib/saved.py", source.format(word))
        wait_for(lambda word=word: dev.try_operator("call", cls="Saved", id="a", method="word") == (200, word))
    dev.process.wait_for_output("reloaded in")
    assert dev.process.output.count("is listening on") == 1


def test_a_live_pages_stream_follows_its_object(dev):
    dev.call("Monitor", "live", "ping")
    assert "live is on time. Pings: 1." in dev.get("/monitors/live")
    with dev.response("GET", "/monitors/live", headers={"Accept": "text/event-stream"}) as stream:
        for pings in (2, 3):
            dev.call("Monitor", "live", "ping")
            assert any(b"Pings: %d." % pings in line for line in stream)


def test_a_websocket_carries_messages_both_ways(dev):
    address = f"ws://127.0.0.1:{dev.port}/sockets/socket"
    with connect(address, proxy=None, open_timeout=PATIENCE, ping_interval=None) as socket:
        for pings in (1, 2):
            socket.send("雪")
            assert socket.recv(PATIENCE) == f"雪 {pings}"


def test_the_inspector_lists_an_object_and_shows_its_tables(dev):
    dev.call("Monitor", "inspected", "ping")
    assert "inspected" in dev.get("/_melee")
    assert "outages" in dev.get("/_melee/object?class=Monitor&id=inspected")


@pytest.mark.thorough
def test_the_commands_back_up_and_restore_beside_the_server(pulse, dev, tmp_path):
    dev.call("Monitor", "restored", "ping")
    pulse.run("backup", str(tmp_path / "monday"))
    assert dev.call("Monitor", "restored", "ping") == 2
    kept = json.loads(pulse.run("restore", str(tmp_path / "monday"), "--yes", "--json").output)["kept"]
    assert dev.call("Monitor", "restored", "report")["pings"] == 1
    assert "2" in pulse.run("sql", "--data", kept, "Monitor", "restored", "SELECT * FROM _melee_values").output


@pytest.mark.thorough
def test_the_clock_is_advanced_and_rewound(pulse, dev):
    dev.operator("reset", cls="Guestbook")  # which would fire every ten seconds of the way
    dev.call("Monitor", "advanced", "ping")
    assert "is 2 h ahead" in pulse.run("advance", "2h").output
    assert is_late(dev, "advanced")
    assert "Back at the real time" in pulse.run("rewind", "--yes").output
    assert not is_late(dev, "advanced")
