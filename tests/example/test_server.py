"""A copy of the example under a real `melee dev`, and in a real browser."""

import re
import socket
import sys
import time

import pytest
from browsing import press
from playwright.sync_api import expect
from support import REPO, Project, wait_for

from example.visitor import edit

FIRING = "timer Household/home -> on_timer"
CATCH_SUBMIT = "addEventListener('submit', event => (window.sent = true, event.preventDefault()))"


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


@pytest.mark.slow
def test_a_newcomer_watches_hours_of_timers_fire_and_rewinds_them(example):
    server = example.start()
    display = server.get("/").headers["location"]
    server.post("/board", data={"text": "Written today"})
    assert example.json("advance", "3h")["firings"] >= 180
    server.wait_for_output(FIRING, count=180)
    server.post("/board", data={"text": "Written in the future"})
    assert "Written in the future" in server.get("/board").text

    assert example.melee("rewind", "--yes").returncode == 0
    board = server.get("/board").text
    assert "Written today" in board and "Written in the future" not in board
    assert server.get("/").headers["location"] == display
    [home] = example.json("objects", "Household")
    assert home["timer_at"] <= time.time() + 60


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


def test_five_taps_are_one_vote_and_a_page_that_fell_behind_is_refused_on_the_poll(example, page):
    server = example.start("serve")
    page.goto(f"{server.url}/poll")
    wait_for(lambda: "You run this poll" not in server.get("/poll").text)  # since that page's browser does
    with page.context.browser.new_context() as context:
        student = context.new_page()
        student.add_init_script("window.EventSource = class { addEventListener() {} close() {} }")  # it hears no news
        student.goto(f"{server.url}/poll")
        for choice in ["Tabs"] * 5 + ["Spaces"]:
            press(student, choice)
        expect(student.get_by_role("button", pressed=True)).to_contain_text("Spaces")
        page.get_by_role("button", name="Spaces 1").wait_for()
        assert page.locator(".choices b").all_inner_texts() == ["0", "1", "0"]
        assert student.get_by_text("Ask a new question").count() == 0

        page.get_by_text("Ask a new question").click()
        page.get_by_label("Question").fill("And in YAML?")
        page.get_by_label("Choices").fill("Tabs\nSpaces")
        press(page, "Ask")
        press(student, "Tabs")
        assert "earlier question" in student.get_by_role("alert").inner_text()
        assert student.locator("h1, .choices b").all_inner_texts() == ["And in YAML?", "0", "0"]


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
    page.locator("#trouble").get_by_text("NameError: name 'MINUTE_CENT' is not defined").wait_for()
    assert "Riding" in page.locator("#state").inner_text()

    edit(rental, "minutes * MINUTE_CENT", "minutes * MINUTE_CENTS")
    server.wait_for_output("reloaded")
    page.get_by_role("button", name="Resume").click()
    page.locator("#state").get_by_text("Ended").wait_for()

    page.goto(ride)
    page.get_by_text("Fare").wait_for()
    wait_for(lambda: example.json("call", "Bike", "bike-7", "summary") == {"status": "Docked", "rides": 1})


def test_the_example_needs_only_the_four_packages(example):
    missing = ["cronsim", "time_machine", "wsproto", "pydantic", "icalendar", "recurring_ical_events"]
    code = f"import sys; sys.modules.update(dict.fromkeys({missing})); import melee; melee._main()"
    server = example.start(program=[sys.executable, "-c", code])
    display = server.get("/").headers["location"]
    wait_for(lambda: "Pizza night" in server.get(display).text)
    assert {server.get(path).status for path in ("/c/melee", "/board", "/poll", "/chat", "/rides")} == {200}


EARLIER_APP = """
    from melee import App, Durable

    app = App()

    class Course(Durable):
        def open(self):
            for name, following, done in [("intro", "steps", 1), ("steps", "routes", 0), ("routes", "intro", 0)]:
                Lesson.get(("melee", name)).write(name, following, done)
            Poll.get("class").ask()

    class Lesson(Durable):
        def write(self, title, following, done):
            self.storage.run("INSERT INTO lesson VALUES (1, ?, '', ?, ?)", title, following, done)

    class Poll(Durable):
        def ask(self):
            for key, value in {"question": "Tea?", "votes": {"Yes": 3, "No": 1}, "open_until": "12:00:00"}.items():
                self.storage.put(key, value)
"""


def test_lessons_and_votes_that_were_stored_before_visitors_were_known_are_kept(example):
    earlier = Project(example.root / "earlier")
    earlier.write("app.py", EARLIER_APP)
    earlier.write("db/objects/lesson/001_lesson.sql", (REPO / "db/objects/lesson/001_lesson.sql").read_bytes())
    earlier.json("call", "Course", "melee", "open")
    server = example.start("serve", "--data", str(earlier.data))
    assert server.get("/c/melee").text.count(">Done<") == 1
    assert server.post("/c/melee/l/routes/done").headers["location"] == "/c/melee/l/done"
    cookie = {"Cookie": server.get("/poll").headers["set-cookie"].partition(";")[0]}
    server.post("/poll/vote", data={"number": "0", "choice": "No"}, headers=cookie)
    assert "5 votes" in server.get("/poll").text


def double_click_slowly(page, button):
    """The second click comes once the first has brought a new page. Says whether it sent a form too."""
    button.hover()
    with page.expect_navigation():
        page.mouse.down(), page.mouse.up()
    page.evaluate(CATCH_SUBMIT)
    page.mouse.down(click_count=2), page.mouse.up(click_count=2)
    return bool(page.evaluate("window.sent"))


def test_a_double_click_pins_removes_or_completes_only_one(example, page):
    server = example.start("serve")
    page.goto(f"{server.url}/board")
    page.get_by_label("Note", exact=True).fill("Tea")
    with page.expect_navigation():
        page.get_by_role("button", name="Pin it").dblclick()
    assert page.get_by_role("listitem").count() == 4
    assert not double_click_slowly(page, page.get_by_label("Remove this note").first)
    assert page.get_by_role("listitem").count() == 3

    page.goto(f"{server.url}/c/melee/l/intro")
    assert not double_click_slowly(page, page.get_by_role("button"))
    assert page.url.endswith("/steps")


def test_a_double_click_adds_or_removes_only_one_feed(example, page):
    server = example.start("serve")
    page.goto(server.url)
    page.get_by_label("Name").fill("Copied")
    page.get_by_label("Address").fill(f"{server.url}/sample-feed.json")
    with page.expect_navigation():
        page.get_by_role("button", name="Add a feed").dblclick()
    assert page.locator(".feeds li b").all_inner_texts() == ["Sample", "Copied"]
    expect(page.locator(".feeds li", has_text="fetched")).to_have_count(2)
    assert not double_click_slowly(page, page.get_by_label("Remove Sample"))
    assert page.locator(".feeds li b").all_inner_texts() == ["Copied"]


def test_a_double_tap_that_is_not_counted_as_one_removes_only_one_note(example, page):
    page.clock.set_fixed_time(1e9)  # so that the taps are close in time on any machine
    page.goto(f"{example.start('serve').url}/board")
    page.get_by_label("Remove this note").first.hover()
    with page.expect_navigation():
        page.mouse.down(), page.mouse.up()
    page.evaluate(CATCH_SUBMIT)
    page.mouse.down(), page.mouse.up()
    assert not page.evaluate("window.sent")
    page.clock.set_fixed_time(1e9 + 1)
    page.reload()
    page.get_by_label("Remove this note").first.click()
    expect(page.get_by_role("listitem")).to_have_count(1)


def test_after_back_the_rentals_form_starts_a_new_ride_and_the_dashboard_follows(example, page):
    server = example.start("serve")
    dashboard = page.context.new_page()
    dashboard.goto(f"{server.url}/rides")
    page.add_init_script("window.EventSource = class {}")  # so that this tab does not hear that a bike has gone
    page.goto(f"{server.url}/rides")
    server.post("/rides", data={"bike": "bike-1", "address": "other@example.com"})
    dashboard.get_by_role("button", name="bike-1 Out").wait_for()
    page.get_by_role("button", name="bike-1").click()
    page.get_by_text("Someone else got to this bike first.").wait_for()

    page.go_back()
    form_id = page.locator("[name=request_id]").input_value()
    page.evaluate("dispatchEvent(new Event('pageshow'))")  # all that Back does where the browser has kept the page
    assert page.locator("[name=request_id]").input_value() != form_id
    page.get_by_role("button", name="bike-2 Unlock").dblclick()
    page.get_by_role("button", name="End the ride").click()
    dashboard.get_by_role("cell", name="1 ride").wait_for()
    assert dashboard.locator(".counts dd").all_inner_texts() == ["0", "1", "1", "0", "1"]


def test_a_page_that_shows_a_refusal_keeps_the_draft_stays_current_and_can_be_reloaded(example, page):
    server = example.start("serve")
    page.goto(server.url)
    display = page.url
    page.get_by_label("Name").fill("School")
    page.get_by_label("Address").fill("school")
    page.get_by_role("button", name="Add a feed").click()
    page.get_by_role("alert").get_by_text("A feed needs").wait_for()
    server.post(f"{display.removeprefix(server.url)}/feeds/1/remove")
    expect(page.get_by_label("Remove Sample")).to_have_count(0)
    assert page.get_by_label("Address").input_value() == "school"
    assert (page.reload().status, page.url) == (200, display)


def test_on_a_phone_a_refused_form_is_in_view_with_its_reason(example, page):
    server = example.start("serve")
    page.set_viewport_size({"width": 360, "height": 400})
    page.goto(server.url)
    page.get_by_label("Name").fill("School")
    page.get_by_label("Address").fill("school")
    press(page, "Add a feed")
    expect(page.get_by_label("Address")).to_be_in_viewport()
    expect(page.get_by_role("alert")).to_be_in_viewport()

    page.goto(f"{server.url}/poll")
    page.get_by_text("Ask a new question").click()
    page.get_by_label("Question").fill(" ")
    press(page, "Ask")
    expect(page.get_by_label("Question")).to_be_in_viewport()
    expect(page.get_by_role("alert")).to_be_in_viewport()


def test_every_page_fits_a_phone_and_a_bike_keeps_its_colour_on_its_ride(example, page):
    server = example.start("serve")
    server.post("/board", data={"text": "w" * 140})
    page.set_viewport_size({"width": 360, "height": 640})
    for path in ("/", "/c/melee", "/c/melee/l/intro", "/board", "/poll", "/chat", "/" + "w" * 99, "/rides"):
        page.goto(server.url + path)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
    fill = "node => getComputedStyle(node).fill"
    docked = page.locator("[value=bike-7] circle").first.evaluate(fill)
    press(page, "bike-7")
    assert page.locator("circle").first.evaluate(fill) == docked
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_two_browsers_chat_with_the_bot_and_through_a_restart(example, page):
    edit(example.root / "lib/chat.py", "WORD_SECONDS = 0.08", "WORD_SECONDS = 0")
    server = example.start("serve")
    with page.context.browser.new_context() as context:
        other = context.new_page()
        for tab, name in [(page, "Ann"), (other, "<i>Bob")]:
            tab.goto(f"{server.url}/chat")
            tab.get_by_label("Your name").fill(name)
            with tab.expect_navigation():
                tab.get_by_role("button", name="Change").click()
        for tab in (page, other):
            tab.get_by_text("2 here: <i>Bob, Ann").wait_for()
        page.get_by_label("Message").fill("@bot <b>hello</b>")
        other.get_by_text("Ann is typing…").wait_for()
        page.keyboard.press("Enter")
        other.get_by_text("backwards: <b>hello</b>").wait_for()

        server.kill()
        page.get_by_text("Reconnecting…").wait_for()
        page.get_by_label("Message").fill("Still there?")
        page.keyboard.press("Enter")
        example.start("serve", "--port", str(server.port))
        for tab in (page, other):
            posts = [re.compile(text) for text in ("^Ann @bot", "^Bot I am", "^Ann Still there")]
            expect(tab.get_by_role("listitem")).to_have_text(posts, timeout=15_000)
