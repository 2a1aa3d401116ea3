"""The inspector's pages stay true while the app, the clock and the data change under them. In headless Chromium."""

import re
import time

import pytest
from browsing import MARKUP, press, see

from development.inspecting import address, call

APP = """
import time

import melee
from melee import App, Durable, Reject

app = App()
mended = {}  # what `charge` is to do about each note, in place of raising
released = set()

def hold(name):
    while name not in released:
        time.sleep(0.01)

class Ride(Durable):
    def note(self, text):
        self.storage.put("note", text)

    def charge(self, note):
        if note not in mended:
            raise ValueError(f"the reader is down: {note}")
        if mended[note] == "reject":
            raise Reject("the card has expired")
        self.storage.put("paid", note)

    def slow(self):
        self.storage.put("runs", self.storage.get("runs", 0) + 1)
        hold(self.id)

    def plan(self, method, args, key, after):
        self.timer(getattr(self, method), *args, key=key, after=after)

    def announce(self):
        self.outbox.publish("rides", 1)

class Depot(Durable):
    def bill(self, ride, notes):
        for note in notes:
            self.outbox.send(Ride.get(ride).charge, note)

    def order(self):
        self.outbox.send(Fussy.get("picky").take)

class Alarm(Durable):
    def on_load(self):
        pass

    def set(self):
        self.timer(after=3600)

    def on_timer(self):
        pass

class Fussy(Durable):
    def setup(self):
        raise ValueError("no licence")

    def take(self):
        pass

@app.consumer("rides")
def takings(entry):
    if "takings" not in mended:
        raise ValueError("the ledger is locked")

@app.post("/call/:cls/:method")
def call(request):
    for id, *args in request.json():
        getattr(globals()[request.params["cls"]].get(id), request.params["method"])(*args)

@app.post("/pay/:id")
def pay(request):
    melee.send(Ride.get(request.params["id"]).charge, request.params["id"], request_id="once")

app.post("/mend")(lambda request: mended.update(request.json()))
app.post("/release/:name")(lambda request: released.add(request.params["name"]))
"""
TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
# Playwright cannot reach a page that is waiting for the next one, so the page presses the button by itself.
PRESS_TWICE = """(button, held) => {
    button.click();
    setTimeout(() => {
        sessionStorage.shown = [button.ariaBusy, document.getElementById("working")?.checkVisibility()];
        button.click();
        setTimeout(() => fetch(`/release/${held}`, {method: "POST"}), 200);
    }, 2500);
}"""


@pytest.fixture(scope="module")
def site(browser, module_project):
    module_project.write("app.py", APP)
    module_project.start("dev")
    return module_project


@pytest.fixture
def server(site):
    """At the real time. A test may have restarted it."""
    server = site.servers[-1]
    yield server
    site.ask(server, "rewind", keep_data=True)


@pytest.fixture
def page(strict_page):
    return strict_page


def visit(page, server, id, cls="Ride"):
    page.goto(server.url + address(id, cls))


def follow(page, name, where):
    with page.expect_navigation():
        page.locator(where).get_by_role("link", name=name).first.click()


def agree(page, name):
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, name)


def restart(site):
    server = site.servers[-1]
    server.stop()
    return site.start("dev", "--port", str(server.port))


def outcome(page):
    """What the outcome's box says, and whether it looks like a failure."""
    return page.inner_text("#outcome h2"), page.get_attribute("#outcome", "class") == "bad"


def fact(page, name):
    return page.inner_text(f"#step dt:text-is('{name}') + dd")


# A button waits for its answer


def test_a_slow_call_runs_once_though_its_button_is_pressed_again_and_shows_that_it_is_working(server, page):
    call(server, "Ride", "note", ["slow", ""])
    visit(page, server, "slow")
    with page.expect_navigation():
        page.get_by_role("button", name="slow").evaluate(PRESS_TWICE, "slow")
    assert page.inner_text("#state tr:has-text('runs') code") == "1"
    assert page.evaluate("sessionStorage.shown") == "true,true" and not page.is_visible("#working")


def test_so_does_a_slow_move_of_the_clock(server, page):
    call(server, "Ride", "plan", ["day", "slow", [], "slow", 3600])
    visit(page, server, "day")
    with page.expect_navigation():
        page.get_by_role("button", name="+1 day").evaluate(PRESS_TWICE, "day")
    assert re.search(r" (1 d|2[34] h.*) ahead", page.inner_text("#time"))
    assert page.evaluate("sessionStorage.shown") == "true,true"


def test_the_buttons_work_again_once_the_browser_is_told_to_stop_waiting(server, page):
    call(server, "Ride", "note", ["stopped", ""])
    visit(page, server, "stopped")
    page.get_by_role("button", name="slow").evaluate("button => { button.click(); setTimeout(stop, 300) }")
    see(page, "running", "#steps")
    assert not page.is_visible("#working")
    server.post("/release/stopped")
    press(page, "slow")
    assert outcome(page) == ("slow answered", False)


# What Resume did


def test_a_resume_that_applied_its_message_says_so_though_the_next_one_suspends_the_object(server, page):
    call(server, "Depot", "bill", ["d", "two", ["first", "second"]])
    visit(page, server, "two")
    see(page, 'charge("first")', "#trouble")
    server.post("/mend", json_body={"first": "pay"})
    press(page, "Resume")
    see(page, 'charge("second")', "#trouble")
    page.reload()
    assert outcome(page) == ('Resumed, and charge("first") was applied', False)


def test_a_resume_that_failed_says_so_though_its_message_is_then_discarded(site, server, page):
    server.post("/pay/unpaid")
    visit(page, server, "unpaid")
    press(page, "Resume")
    failure = ('charge("unpaid") failed again and was not applied, so the object was suspended again', True)
    assert outcome(page) == failure
    site.ask(server, "discard", cls="Ride", id="unpaid")
    see(page, "ok", "#head .pill")
    assert outcome(page) == failure
    page.reload()
    assert outcome(page) == failure


def test_a_resume_whose_message_is_rejected_does_not_say_that_it_was_applied(server, page):
    server.post("/pay/expired")
    server.post("/mend", json_body={"expired": "reject"})
    visit(page, server, "expired")
    press(page, "Resume")
    assert outcome(page) == ('Resumed, but charge("expired") was rejected, and so was not applied', True)
    assert "the card has expired" in page.inner_text("#outcome")


def test_a_resumed_send_has_its_request_as_its_cause_and_is_in_the_chain_of_its_earlier_tries(server, page):
    server.post("/pay/sent")
    visit(page, server, "sent")
    press(page, "Resume")
    server.post("/mend", json_body={"sent": "pay"})
    press(page, "Resume")
    follow(page, 'charge("sent")', "#steps")
    assert fact(page, "Cause") == "POST /pay/sent" and fact(page, "Result") == "null"
    assert page.locator(".party").all_inner_texts() == ["POST /pay/sent", "Ride/sent"]
    assert page.locator(".arrow").count() == 3


def test_a_firing_names_the_step_that_set_it_though_its_object_had_to_be_loaded_first(site, server, page):
    call(server, "Alarm", "set", ["loaded"])
    reloads = server.output.count("reloaded")
    site.write("app.py", f"{APP}# A save has each object loaded anew.\n")
    server.wait_for_output("reloaded", reloads + 1)
    visit(page, server, "loaded", "Alarm")
    press(page, "+1 hour")
    follow(page, "on_timer()", "#steps")
    follow(page, "step", "#step")
    assert fact(page, "Step") == "call Alarm/loaded → set()"


# Times


def test_times_follow_the_clock_on_a_later_page_of_the_history_and_each_can_be_read_exactly(site, server, page):
    call(server, "Ride", "note", *[["paged", ""]] * 12)
    call(server, "Ride", "plan", ["paged", "note", [""], "later", 3 * 3600 + 1800])
    visit(page, server, "paged")
    follow(page, "Next", "#steps")
    site.ask(server, "advance", when="3h")
    see(page, re.compile(r"in (30|29) min"), "#work")
    see(page, "3 h ago", "#steps")
    [row] = site.ask(server, "objects", cls="Ride", id="paged").json()
    assert page.inner_text("#work time") == time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(row["timer_at"]))
    assert re.fullmatch(TIME, page.locator("#steps td time").first.get_attribute("title"))


def test_steps_stay_listed_when_the_clock_is_set_back_behind_them(site, server, page):
    site.ask(server, "advance", when="1h")
    call(server, "Ride", "note", *[["early", ""]] * 12)
    assert site.ask(server, "rewind", keep_data=True).status == 200
    visit(page, server, "early")
    see(page, "real time", "#clock")
    follow(page, "Next", "#steps")
    assert "11–12 of 12" in page.inner_text("#steps")


# Queries, keys and searches


def test_each_statement_of_a_query_has_its_values_under_its_own_headings(server, page):
    call(server, "Ride", "note", ["queried", ""])
    visit(page, server, "queried")
    page.get_by_label("SQL").fill("SELECT 1 AS a, 2 AS b; SELECT 3 AS b, 4 AS a; SELECT 5 AS c UNION SELECT 6")
    press(page, "Run")
    shown = [row.split() for row in page.locator("#rows tr").all_inner_texts()]
    assert shown == [["a", "b"], ["1", "2"], ["b", "a"], ["3", "4"], ["c"], ["5"], ["6"]]


def test_a_timer_is_fired_and_a_query_is_run_whatever_is_in_the_key_and_the_id(server, page):
    keys = ["a\nb", "a\rb", "a\r\nb", "a%0Ab", "a\0b", "é +", MARKUP]
    id = "two\nlines\r"
    call(server, "Ride", "plan", *([id, "note", [f"key {n}"], key, 10**6 + n] for n, key in enumerate(keys)))
    visit(page, server, id)
    for number in range(len(keys)):
        with page.expect_navigation():
            page.get_by_role("button", name="Fire now").first.click()
        assert (outcome(page), page.inner_text("#state code")) == (("note has fired", False), f'"key {number}"')
    page.get_by_label("SQL").fill("SELECT 7")
    press(page, "Run")
    assert page.inner_text("#rows td") == "7"


def test_a_search_within_a_class_says_that_another_class_has_the_id(server, page):
    call(server, "Ride", "note", ["elsewhere", ""])
    page.goto(f"{server.url}/_melee?class=Depot")
    page.get_by_role("searchbox").fill("elsewhere")
    press(page, "Search")
    assert page.inner_text("#objects") == "No objects of Depot match “elsewhere”. Other classes have 1 that does."
    follow(page, "Other classes", "#objects")
    assert page.locator("#objects td a").all_inner_texts() == ["Ride/elsewhere"]


# Trouble


def test_a_failing_consumer_is_among_the_troubled_as_status_says(site, server, page):
    page.goto(f"{server.url}/_melee")
    call(server, "Ride", "announce", ["announced"])
    see(page, "ValueError: the ledger is locked", "#troubled")
    [sentence] = [each for each in site.ask(server, "status").json()["trouble"] if "consumer" in each]
    assert sentence in page.inner_text("#troubled")
    server.post("/mend", json_body={"takings": "run"})
    site.ask(server, "advance", when="1m")
    page.locator("#troubled", has_text="consumer").wait_for(state="detached")


@pytest.mark.posix("Windows deletes no file that is open")
def test_a_lost_app_db_is_among_the_troubled(project, page):
    project.write("app.py", APP)
    server = project.start("dev")
    page.goto(f"{server.url}/_melee")
    (project.data / "app.sqlite").unlink()
    see(page, "app.db cannot be read", "#troubled")
    assert "app.sqlite" in page.inner_text("#troubled")


def test_a_sender_shows_why_its_message_waits(site, server, page):
    call(server, "Depot", "order", ["sender"])
    call(server, "Depot", "bill", ["sender", "debtor", ["debt"]])
    visit(page, server, "sender", "Depot")
    see(page, "to Ride/debtor suspended", "#work")
    see(page, "no licence", "#work pre")
    cause = site.ask(server, "inspect", cls="Depot", id="sender").json()["work"][0]["cause"]
    assert page.inner_text("#work pre") == cause


# Saves, restores and restarts


def test_a_method_that_is_saved_is_listed_and_what_was_typed_for_another_stays(site, server, page):
    call(server, "Ride", "note", ["saved", ""])
    visit(page, server, "saved")
    page.get_by_label("Arguments of note").fill('"half typed')
    site.write("app.py", APP.replace("    def note(", "    def added(self, text):\n        pass\n\n    def note("))
    page.get_by_role("button", name="added").wait_for()
    assert page.get_by_label("Arguments of note").input_value() == '"half typed'
    assert page.get_by_label("Arguments of added").input_value() == ""


def test_a_rewind_and_a_return_to_a_backup_say_what_they_did(site, server, page):
    call(server, "Ride", "note", ["rewound", ""])
    visit(page, server, "rewound")
    press(page, "+1 minute")
    agree(page, "Rewind")
    assert outcome(page) == ("Rewound to the real time", False)
    assert re.search(rf"this backup: {TIME}, before the advance", page.inner_text("#outcome"))
    assert "A backup was put back" in page.inner_text("#steps")
    kept = re.search(r"kept as (backups/\S+)\.", page.inner_text("#outcome"))[1]
    assert (site.data / kept).is_dir()

    page.goto(f"{server.url}/_melee")
    page.once("dialog", lambda dialog: dialog.accept())
    with page.expect_navigation():
        page.locator("#backups tr", has_text=kept).get_by_role("button").click()
    assert outcome(page) == ("Went back to a backup", False) and "before the rewind" in page.inner_text("#outcome")


def test_after_a_restart_no_page_takes_another_step_for_one_that_is_gone(site, page):
    server = restart(site)
    call(server, "Ride", "note", ["before", "old"])
    server.post("/pay/overnight")
    page.goto(f"{server.url}/_melee/steps?filter=Ride/before&paused=now")
    clicked, typed = page.context.new_page(), page.context.new_page()
    clicked.goto(page.url)
    follow(clicked, 'note("old")', "#steps")
    number = int(re.search(r"number=(\d+)", clicked.url)[1])
    typed.goto(f"{server.url}/_melee/step?number={number}")

    server = restart(site)
    call(server, "Ride", "note", *[["before", "new"]] * number)
    for tab in (clicked, typed):
        see(tab, "This step is gone", "#step")
        tab.reload()
        assert "This step is gone" in tab.inner_text("#step")
    see(page, "The steps from before the pause are gone", "#steps")

    visit(page, server, "overnight")
    press(page, "Resume")
    follow(page, 'charge("overnight")', "#steps")
    assert fact(page, "Cause") == "an earlier melee.send"
