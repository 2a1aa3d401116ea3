"""What the example's visitors see in their browsers, when there are several of them or things go awry."""

import re
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta, timezone

import pytest
from browsing import press, see
from playwright.sync_api import expect
from support import wait_for

from example.visitor import calendar


@pytest.fixture
def page(strict_page):
    return strict_page


@pytest.fixture
def visit(browser):
    """Opens an address in a browser of its own, which starts with the given cookies."""
    with ExitStack() as stack:

        def visit(url, cookies=()):
            context = stack.enter_context(browser.new_context())
            context.set_default_timeout(15_000)
            context.add_cookies(list(cookies))
            page = context.new_page()
            page.goto(url)
            return page

        yield visit


def close_browser(page):
    """Gives the cookies that outlast it."""
    cookies = wait_for(lambda: [cookie for cookie in page.context.cookies() if cookie["expires"] > 0])
    page.context.close()
    return cookies


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def rename(page, name):
    page.get_by_label("Your name").fill(name)
    press(page, "Change")


def test_a_post_that_is_written_while_melee_dev_restarts_arrives_once(example, page, visit):
    server = example.start()
    page.goto(f"{server.url}/chat")
    see(page, "1 here")
    page.evaluate("window.neverReloaded = true")
    server.stop()
    see(page, "Reconnecting…")
    page.evaluate("WebSocket.prototype.send = () => {}")  # so that the reload wins its race with the new socket
    say(page, "One")
    say(page, "Two")
    see(page, "Sending… Two")
    example.start("dev", "--port", str(server.port))
    page.wait_for_function("!window.neverReloaded")
    posts = [re.compile(r"^Guest \w+ One$"), re.compile(r"^Guest \w+ Two$")]
    expect(page.get_by_role("listitem")).to_have_text(posts, timeout=15_000)
    page.reload()
    for tab in (page, visit(page.url)):
        see(tab, " here: ")
        expect(tab.get_by_role("listitem")).to_have_text(posts)


def test_two_people_called_sam_each_have_their_own_posts_even_after_a_rename(example, page, visit):
    page.goto(f"{example.start('serve').url}/chat")
    other = visit(page.url)
    for tab, text in [(page, "First"), (other, "Second")]:
        rename(tab, "Sam")
        say(tab, text)
        see(tab, f"Sam {text}")
    see(page, "2 here: Sam, Sam")
    expect(page.locator("#posts .mine")).to_have_text(["Sam First"])
    rename(page, "Samuel")
    expect(page.locator("#posts .mine")).to_have_text(["Sam First"])
    expect(other.locator("#posts .mine")).to_have_text(["Sam Second"])

    third = visit(page.url)
    see(third, "Sam Second")
    tags = third.locator("#posts b").evaluate_all(
        "names => names.map(name => getComputedStyle(name, '::after').content)"
    )
    assert len(set(tags)) == 2


def test_an_email_address_does_not_wake_the_bot(example, page):
    page.goto(f"{example.start('serve').url}/chat")
    say(page, "bob@bottle.org")
    say(page, "@bot hello")
    expect(page.get_by_role("listitem")).to_contain_text(["bob@bottle.org", "@bot hello", "Bot "])
    assert page.get_by_role("listitem").count() == 3


def test_a_lesson_that_a_script_completes_is_not_done_for_a_visitor(example, page):
    server = example.start("serve")
    page.goto(f"{server.url}/c/melee/l/steps")
    press(page, "Done")
    server.post("/c/melee/l/intro/done")
    page.goto(f"{server.url}/c/melee")
    assert page.locator(".lessons li:has(.pill) b").all_inner_texts() == ["A step is a transaction"]


def test_the_display_shows_a_private_calendars_long_events_and_long_titles(example, page, feed):
    hours = 12 - datetime.now(UTC).hour  # the server is in a zone where it is between 12:00 and 13:00
    today = datetime.now(timezone(timedelta(hours=hours)))
    tomorrow = today + timedelta(days=1)
    title = "Parents' evening in the main hall, then the class play, and please bring a cake and a folding chair"
    feed.body = calendar(
        f"SUMMARY:Fair|DTSTART:{today:%Y%m%d}T060000|DTEND:{today:%Y%m%d}T180000",
        f"SUMMARY:Night shift|DTSTART:{today:%Y%m%d}T220000|DTEND:{tomorrow:%Y%m%d}T170000",
        *(f"SUMMARY:{title} {title}|DTSTART:{day:%Y%m%d}T190000" for day in (today, tomorrow)),
        *(f"DTSTART:{today:%Y%m%d}T07{minute}000" for minute in range(6)),
    )
    example.env["TZ"] = f"ANY{-hours:+}"
    page.goto(example.start("serve").url)
    press(page, "Remove Sample")
    page.get_by_label("Name").fill("Family")
    page.get_by_label("Address").fill(feed.url.replace("://", "://ann:secret@"))
    press(page, "Add a feed")
    expect(page.locator(".ahead li").first).to_have_text("Until 17:00 Night shift")
    assert feed.logins == {"/": "Basic YW5uOnNlY3JldA=="}
    expect(page.locator(".today li:not(.past)", has_text="Fair")).to_be_visible()
    is_whole = "nodes => nodes.every(node => node.scrollHeight <= node.clientHeight + 4)"
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 720})
        assert page.locator(".agenda, .agenda span").evaluate_all(is_whole)


def ask(page, question, choices, seconds):
    page.get_by_text("Ask a new question").click()
    page.get_by_label("Question").fill(question)
    page.get_by_label("Choices").fill(choices)
    page.get_by_label("Seconds").fill(str(seconds))
    press(page, "Ask")


def open_poll(server, visit):
    """Gives the page of the first browser, once that runs the poll."""
    teacher = visit(f"{server.url}/poll")
    wait_for(lambda: "Ask a new question" not in server.get("/poll").text)
    return teacher


def test_a_late_votes_refusal_goes_with_the_next_question_whose_choices_may_have_commas(example, page, visit):
    server = example.start()
    teacher = open_poll(server, visit)
    page.goto(teacher.url)
    example.json("advance", "1m")
    see(page, "Closed")
    with page.expect_navigation():
        page.locator("[value=Tabs]").evaluate("button => (button.disabled = false, button.click())")  # just too late
    see(page, "the poll had closed", "[role=alert]")

    ask(teacher, "How many?", "100\n1,000", 600)
    expect(page.locator(".choices span")).to_have_text(["100", "1,000"])
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_refusal_stays_while_others_vote_on_its_question(example, page, visit):
    server = example.start("serve")
    teacher = open_poll(server, visit)
    ask(teacher, "Lunch?", "Yes\nNo", 600)
    page.goto(teacher.url)
    with page.expect_navigation():
        page.locator("[value=No]").evaluate("button => (button.value = 'Maybe', button.click())")
    press(teacher, "Yes")
    see(page, "1 vote")
    expect(page.get_by_role("alert")).to_contain_text("not one of the choices")


def test_the_teacher_keeps_the_poll_after_a_script_came_first_and_after_closing_the_browser(example, visit):
    server = example.start("serve")
    server.get("/poll")
    cookies = close_browser(open_poll(server, visit))
    student = visit(f"{server.url}/poll")
    assert not re.search("Ask a new question|melee call", student.locator("main").inner_text())
    teacher = visit(student.url, cookies)
    ask(teacher, "Back again?", "Yes\nNo", 600)
    see(student, "Back again?")

    server.wait_for_output("melee call Poll class invite")
    substitute = visit(server.url + example.json("call", "Poll", "class", "invite"))
    ask(substitute, "Who am I?", "Yes\nNo", 600)
    expect(teacher.get_by_text("Ask a new question")).to_have_count(0)


def test_the_poll_counts_down_in_a_browser_whose_clock_is_wrong(example, page, visit):
    server = example.start("serve")
    teacher = open_poll(server, visit)
    ask(teacher, "Ready?", "Yes\nNo", 900)
    page.clock.install(time=1e9)
    page.goto(teacher.url)
    expect(page.locator(".pill")).to_have_text(re.compile(r"Closes in (900|8\d\d) s"))
    page.clock.fast_forward(500_000)
    expect(page.locator(".pill")).to_have_text(re.compile(r"Closes in (400|3\d\d) s"), timeout=15_000)
    ask(teacher, "Steady?", "Yes\nNo", 2000)
    expect(page.locator(".pill")).to_have_text(re.compile(r"Closes in (2000|19\d\d) s"), timeout=15_000)


def test_only_its_rider_can_end_a_ride_which_is_then_the_latest_finished(example, page, visit):
    server = example.start("serve")
    rider = visit(f"{server.url}/rides")
    press(rider, "bike-7")
    see(rider, "End the ride")
    ride, cookies = rider.url, close_browser(rider)

    page.goto(ride)
    see(page, "someone else's ride")
    assert page.get_by_role("button").count() == 0
    assert page.request.post(f"{ride}/end").status == 422
    for number in range(8):
        server.post(f"/rides/short-{number}/start", data={"bike": "bike-1", "address": "a@example.com"})
        wait_for(lambda path=f"/rides/short-{number}": "Unlocking" not in server.get(path).text)
        server.post(f"/rides/short-{number}/end")

    page.goto(f"{server.url}/rides")
    press(visit(ride, cookies), "End the ride")
    expect(page.locator("section", has_text="Latest finished").get_by_role("link").first).to_have_text("bike-7")


def test_enter_in_the_email_field_rents_nothing(example, page):
    page.goto(f"{example.start('serve').url}/rides")
    page.evaluate("addEventListener('submit', event => (window.bike = event.submitter?.value, event.preventDefault()))")
    page.get_by_label("Your email").press("Enter")
    assert page.evaluate("'bike' in window") is False
    page.get_by_role("button", name="bike-3").press("Enter")
    assert page.evaluate("window.bike") == "bike-3"
