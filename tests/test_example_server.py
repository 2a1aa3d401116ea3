"""A copy of the example under a real `melee dev`, and in a real browser."""

import shutil
import socket

import pytest
from support import REPO, wait_for

FIRING = "timer Household/home -> on_timer"


@pytest.fixture
def example(project):
    shutil.copy(REPO / "app.py", project.root)
    for folder in ("lib", "db", "views", "public"):
        shutil.copytree(REPO / folder, project.root / folder)
    return project


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_newcomer_sees_the_timer_fire_kills_the_server_and_loses_nothing(example):
    edit(example.root / "lib/household.py", "PERIOD = 60", "PERIOD = 0.25")  # rather than wait a minute
    server = example.start()
    display = server.get("/").headers["location"]
    server.wait_for_output(FIRING)
    wait_for(lambda: "Pizza night" in server.get(display).text)
    server.post("/board", data={"text": "Written before the crash"})
    server.kill()

    server = example.start()  # on another port
    server.wait_for_output(FIRING, count=2)  # with no request
    assert server.get("/").headers["location"] == display
    assert "Pizza night" in server.get(display).text
    assert "Written before the crash" in server.get("/board").text


def test_a_feed_that_never_answers_does_not_delay_the_display(example):
    server = example.start()
    display = server.get("/").headers["location"]
    with socket.create_server(("127.0.0.1", 0)) as feed:
        feed.settimeout(15)
        server.post(f"{display}/feeds", data={"name": "Slow", "url": f"http://127.0.0.1:{feed.getsockname()[1]}/"})
        with feed.accept()[0]:
            wait_for(lambda: "Pizza night" in server.get(display).text)
            assert "fetching…" in server.get(display).text
    wait_for(lambda: "fetching…" not in server.get(display).text)
    assert 'class="warning"' in server.get(display).text


def test_a_vote_and_then_the_timers_close_appear_in_another_tab(example, page):
    server = example.start()
    other = page.context.new_page()
    for tab in (other, page):
        tab.goto(f"{server.url}/poll")
    other.evaluate("window.neverReloaded = true")

    page.get_by_role("button", name="Spaces 0").click()
    other.get_by_role("button", name="Spaces 1").wait_for()

    page.get_by_text("Ask a new question").click()
    page.get_by_label("Question").fill("Time for lunch?")
    page.get_by_label("Seconds").fill("1")
    page.get_by_role("button", name="Ask").click()
    other.get_by_text("Closed").wait_for()
    assert other.get_by_role("heading").inner_text() == "Time for lunch?"
    assert other.get_by_role("button", name="Yes").is_disabled()
    assert other.evaluate("window.neverReloaded")
    server.wait_for_output("timer Poll/class -> on_timer")


def test_a_suspended_ride_is_found_inspected_and_resumed_by_clicks(example, page):
    rental = example.root / "lib/rental.py"
    edit(rental, "minutes * MINUTE_CENTS", "minutes * MINUTE_CENT")  # the bug
    server = example.start()
    page.goto(f"{server.url}/rides")
    page.get_by_role("button", name="bike-7").click()
    with page.expect_response(lambda response: response.status == 409) as refused:
        page.get_by_role("button", name="End the ride").click()
    ride = refused.value.url

    page.goto(f"{server.url}/_melee")
    page.locator("#troubled").get_by_role("link", name="Ride/").click()
    page.get_by_text("NameError: name 'MINUTE_CENT' is not defined").wait_for()
    assert "Riding" in page.locator("#state").inner_text()

    edit(rental, "minutes * MINUTE_CENT", "minutes * MINUTE_CENTS")
    server.wait_for_output("reloaded")
    page.get_by_role("button", name="Resume").click()
    page.locator("#state").get_by_text("Ended").wait_for()

    page.goto(ride)
    page.get_by_text("Fare").wait_for()
    wait_for(lambda: example.json("call", "Bike", "bike-7", "summary") == {"status": "Docked", "rides": 1})
