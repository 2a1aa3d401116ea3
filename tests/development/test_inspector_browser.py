"""The inspector in headless Chromium. Its clock is in test_clock_buttons.py."""

import contextlib
import re

import pytest
from browsing import MARKUP, press, see
from support import Project, wait_for

from development.inspecting import address, call

APP = """
import melee
from melee import App, Durable

app = App()

class Ride(Durable):
    def start(self, rider):
        self.storage.put(rider, rider)
        self.storage.run("INSERT INTO stops VALUES (?)", rider)
        self.timer(after=3600)
        return f"started for {rider}"

    def on_timer(self):
        self.storage.put("timer", "has fired")

    def charge(self, note):
        if not app.db.first("SELECT * FROM repairs WHERE ride = ?", self.id):
            raise ValueError(f"the reader is down: {note}")
        self.storage.put("fare", "is paid")

    def jam(self):
        self.timer(self.charge, "at the dock", after=3600)

    def rent(self, bike):
        self.outbox.send(Bike.get(bike).reserve, self.id, then=self.reserved)

    def reserved(self, reply):
        pass

class Bike(Durable):
    def reserve(self, ride):
        return User.get("owner").add()

class User(Durable):
    def add(self):
        return self.storage.put("count", self.storage.get("count", 0) + 1)

    def fail(self):
        raise ValueError("the card is blocked")

    def fill(self):
        for number in range(44):
            self.storage.put(f"key{number:02}", "x" * 897 + "end" if number == 30 else number)
        for number in range(31):
            self.outbox.send(self.remind, number, after=9000 - 100 * number)

    def bill(self, rides):
        for ride in rides:
            self.outbox.send(Ride.get(ride).charge, "first")
            self.outbox.send(Ride.get(ride).charge, "second")

    def remind(self, number):
        pass

    def tick(self):
        self.timer(self.add, every=10**6)

class SuperUser(Durable):
    def add(self):
        pass

@app.post("/call/:cls/:method")
def call(request):
    for id, *args in request.json():
        getattr(globals()[request.params["cls"]].get(id), request.params["method"])(*args)

@app.post("/suspend")
def suspend(request):
    ride = Ride.get(request.json())
    ride.start(ride.id)
    melee.send(ride.charge, ride.id, request_id=ride.id)

@app.post("/repair")
def repair(request):
    app.db.run("INSERT INTO repairs VALUES (?)", request.json())
"""
NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {}) SELECT i FROM n"


def write_app(project):
    project.write("app.py", APP)
    project.write("db/migrations/001_repairs.sql", "CREATE TABLE repairs (ride TEXT);")
    project.write("db/objects/ride/001_stops.sql", "CREATE TABLE stops (place TEXT);")


@contextlib.contextmanager
def running(folder):
    with contextlib.closing(Project(folder)) as project:
        write_app(project)
        project.start("dev")
        yield project


@pytest.fixture(scope="module")
def site(browser, tmp_path_factory):
    with running(tmp_path_factory.mktemp("site")) as project:
        yield project


@pytest.fixture(scope="module")
def server(site):
    return site.servers[0]


@pytest.fixture(scope="module")
def crowd(browser, tmp_path_factory):
    """A server with more objects than fit on a page, of which 34 are suspended."""
    with running(tmp_path_factory.mktemp("crowd")) as project:
        [server] = project.servers
        call(server, "User", "add", *([id] for id in [*(f"7{n}" for n in range(60)), "7", "Émile"]))
        call(server, "SuperUser", "add", ["root"])
        call(server, "User", "bill", ["7", [f"r{n}" for n in range(34)]])
        wait_for(lambda: "1–10 of 34" in " ".join(server.get("/_melee").text.split()))
        yield server


@pytest.fixture
def page(strict_page):
    return strict_page


def inspector(server, id, cls="Ride"):
    return server.url + address(id, cls)


def follow(page, name, where):
    with page.expect_navigation():
        page.locator(where).get_by_role("link", name=name).first.click()


def run(page, sql):
    page.get_by_label("SQL").fill(sql)
    press(page, "Run")


def search(page, text):
    page.get_by_role("searchbox").fill(text)
    press(page, "Search")
    return page.locator("#objects td a").all_inner_texts()


def in_view(page, selector):
    """Whether the top of an element is on the screen, and clear of the clock."""
    top = page.locator(selector).first.bounding_box()["y"]
    clock = page.locator("#clock").bounding_box()
    return clock["y"] + clock["height"] <= top < page.viewport_size["height"] - 20


def looks_like_a_failure(page):
    colours = "() => [getComputedStyle(outcome).borderColor, getComputedStyle(document.querySelector('.danger')).color]"
    border, danger = page.evaluate(colours)
    return border == danger


def await_refresh(page):
    """Returns once an answer that was asked for after this call has been shown."""
    for _ in range(2):
        page.wait_for_event("request", lambda request: request.resource_type == "fetch")


def tab_to(page, target):
    """Presses Tab until the target has the focus, and checks that this shows."""
    target.wait_for()
    for _ in range(200):
        page.keyboard.press("Tab")
        if has_focus(target):
            assert target.evaluate("node => getComputedStyle(node).outlineStyle") != "none"
            return
    pytest.fail(f"Tab never reaches {target}")


def has_focus(target):
    return target.evaluate("node => node == document.activeElement")


def enter(page, text=""):
    page.keyboard.type(text)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def test_a_suspended_object_appears_by_itself_and_is_inspected_and_resumed_by_clicks(server, page):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(f"{server.url}/_melee")
    page.get_by_role("searchbox").fill("half typed")
    server.post("/suspend", json_body="stuck")
    see(page, "Ride/stuck", "#timeline")
    assert page.get_by_role("searchbox").input_value() == "half typed"
    page.locator("#troubled").get_by_role("link", name="Ride/stuck").click()
    see(page, "ValueError: the reader is down", "#trouble")
    server.post("/repair", json_body="stuck")
    press(page, "Resume")
    see(page, "Resumed", "[role=status]")
    see(page, "is paid", "#state")
    assert "suspended" not in page.inner_text("#head")
    assert all(url.startswith(server.url) for url in fetched)


def test_the_other_buttons_discard_call_query_fire_and_destroy(server, page):
    server.post("/suspend", json_body="buttons")
    page.goto(inspector(server, "buttons"))
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Discard")
    see(page, "Discarded", "[role=status]")

    page.get_by_label("Arguments of start").fill('"zoë"')
    enter(page)
    see(page, "started for zoë", "[role=status]")

    page.get_by_label("SQL").fill("SELECT count(*) || ' stops' AS total FROM stops")
    press(page, "Run")
    see(page, "2 stops", "td")

    press(page, "Fire now")
    see(page, "has fired", "#state")
    assert page.get_by_role("button", name="Fire now").count() == 0

    path = address("buttons")
    page.once("dialog", lambda dialog: dialog.dismiss())
    page.get_by_role("button", name="Destroy").click()
    assert server.get(path).status == 200
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Destroy")
    assert server.get(path).status == 404


def test_the_inspector_is_used_by_keyboard_alone_and_the_focus_stays_put_as_it_refreshes(server, page):
    server.post("/suspend", json_body="keys")
    page.goto(f"{server.url}/_melee")
    tab_to(page, page.get_by_role("searchbox"))
    enter(page, "keys")
    link = page.locator("#objects").get_by_role("link", name="Ride/keys", exact=True)
    tab_to(page, link)
    server.post("/suspend", json_body="keys too")
    see(page, "Ride/keys too", "#objects")
    assert has_focus(link)
    enter(page)

    resume = page.get_by_role("button", name="Resume")
    tab_to(page, resume)
    server.post("/repair", json_body="keys")
    shown = page.inner_text("#trouble h2")  # which counts the seconds
    page.wait_for_function("shown => document.querySelector('#trouble h2').innerText != shown", arg=shown)
    assert has_focus(resume)
    enter(page)
    see(page, "is paid", "#state")

    tab_to(page, page.get_by_label("Arguments of start"))
    enter(page, '"ann"')
    see(page, "started for ann", "[role=status]")
    tab_to(page, page.get_by_role("button", name="Fire now"))
    enter(page)
    see(page, "has fired", "#state")
    tab_to(page, page.get_by_label("SQL"))
    enter(page, "SELECT count(*) || ' stops' FROM stops")
    see(page, "2 stops", "td")
    tab_to(page, page.get_by_role("button", name="Destroy"))
    page.once("dialog", lambda dialog: dialog.accept())
    enter(page)
    see(page, "There is no such object")


def test_ids_and_values_full_of_markup_stay_text_in_the_inspector(server, page):
    server.post("/suspend", json_body=MARKUP)
    page.goto(f"{server.url}/_melee")
    page.get_by_role("searchbox").fill(MARKUP)
    press(page, "Search")
    assert page.get_by_role("searchbox").input_value() == MARKUP and page.locator("img").count() == 0
    page.locator("#objects").get_by_role("link").click()
    see(page, f"Ride/{MARKUP}", "h1")
    assert page.inner_text("#state").count(MARKUP) >= 2 and MARKUP in page.inner_text("#trouble")
    page.get_by_label("SQL").fill("SELECT place, 1 AS '<img>' FROM stops")
    press(page, "Run")
    assert page.locator("img").count() == 0


def test_the_inspector_fits_a_phone_and_follows_the_colour_scheme(server, page):
    server.post("/suspend", json_body="w" * 200)
    page.set_viewport_size({"width": 360, "height": 700})
    for url in (f"{server.url}/_melee", inspector(server, "w" * 200)):
        page.goto(url)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


@pytest.mark.parametrize("part", ["#timeline", "#steps"])
def test_the_focus_stays_on_its_link_when_another_appears_above_it(project, page, part):
    write_app(project)
    server = project.start("dev")
    server.post("/suspend", json_body="m")
    page.goto(f"{server.url}/_melee")
    tab_to(page, page.locator(part).get_by_role("link", name="Ride/m").first)
    server.post("/suspend", json_body="a")
    see(page, "Ride/a", part)
    assert page.evaluate("document.activeElement.textContent") == "Ride/m"


# Nothing is cut in silence


def test_every_value_and_delayed_message_can_be_reached_and_the_next_one_due_is_first(server, page):
    call(server, "User", "fill", ["full"])
    page.goto(inspector(server, "full", "User"))
    assert "1–25 of 44" in page.inner_text("#state") and "1–25 of 31" in page.inner_text("#work")
    keys, due = re.findall(r"key\d+", page.inner_text("#state")), page.locator("#work p code").all_inner_texts()
    follow(page, "Next", "#state")
    follow(page, "Next", "#work")
    assert keys + re.findall(r"key\d+", page.inner_text("#state")) == [f"key{n:02}" for n in range(44)]
    assert due + page.locator("#work p code").all_inner_texts() == [f"remind({n})" for n in range(30, -1, -1)]
    assert "xend" not in page.inner_text("#state")
    follow(page, "all 902 characters", "#state")
    assert "x" * 897 + "end" in page.inner_text("#state")


def test_every_suspended_object_can_be_reached(crowd, page):
    page.goto(f"{crowd.url}/_melee")
    names = page.locator("#troubled td a").all_inner_texts()
    for shown in ("11–20", "21–30", "31–34"):
        follow(page, "Next", "#troubled")
        assert f"{shown} of 34" in page.inner_text("#troubled")
        names += page.locator("#troubled td a").all_inner_texts()
    assert sorted(names) == sorted(f"Ride/r{n}" for n in range(34))


def test_a_querys_rows_are_in_view_and_paged_and_one_too_long_to_count_says_so(server, page):
    call(server, "User", "fill", ["queried"])
    page.goto(inspector(server, "queried", "User"))
    run(page, NUMBERS.format(700))
    assert "1–100 of 700" in page.inner_text("#rows") and in_view(page, "#rows td")
    follow(page, "Last", "#rows")
    assert page.locator("#rows td").all_inner_texts() == [str(n) for n in range(601, 701)] and in_view(page, "#rows td")
    run(page, NUMBERS.format(10**12))
    assert "1–100 of more than 1,100" in page.inner_text("#rows")


@pytest.mark.parametrize("size", [(360, 640), (1280, 720)], ids=["phone", "projector"])
def test_the_next_page_of_any_list_is_in_view(crowd, page, size):
    page.set_viewport_size({"width": size[0], "height": size[1]})
    call(crowd, "User", "fill", *[["Émile"]] * 11)
    lists = {
        f"{crowd.url}/_melee": {"#troubled": "td", "#steps": "td", "#objects": "td"},
        inspector(crowd, "Émile", "User"): {"#state": "td", "#work": "p code", "#steps": "td"},
    }
    for url, parts in lists.items():
        for part, row in parts.items():
            page.goto(url)
            follow(page, "Next", part)
            assert in_view(page, f"{part} {row}"), part


def test_a_long_text_in_a_querys_result_can_be_read_whole(server, page):
    call(server, "User", "add", ["wordy"])
    page.goto(inspector(server, "wordy", "User"))
    run(page, "SELECT hex(zeroblob(450)) || 'end'")
    assert "0end" not in page.inner_text("#rows td")
    follow(page, "all 903 characters", "#rows")
    assert page.inner_text("#rows td") == "0" * 900 + "end"


def test_columns_of_one_name_are_both_shown_and_null_differs_from_none(site, server, page):
    call(server, "User", "add", ["columns"])
    sql = "SELECT p.name, t.name FROM (SELECT NULL AS name) p, (SELECT 'None' AS name) t"
    page.goto(inspector(server, "columns", "User"))
    run(page, sql)
    assert page.locator("#rows td").all_inner_texts() == ["NULL", "None"] and page.locator("#rows th").count() == 2
    assert site.melee("sql", "User", "columns", sql).stdout.splitlines()[-1].split() == ["-", "None"]
    assert [list(row.values()) for row in site.json("sql", "User", "columns", sql)] == [[None, "None"]]
    run(page, "SELECT 1 AS a, 2 AS a, 3 AS a, 4 AS 'a:1'")
    assert page.locator("#rows td").all_inner_texts() == ["1", "2", "3", "4"]


def test_run_asks_anew_though_the_query_is_the_same(server, page):
    call(server, "Ride", "start", ["again", "ann"])
    page.goto(inspector(server, "again"))
    run(page, "SELECT count(*) || ' stops' FROM stops")
    see(page, "1 stops", "#rows td")
    call(server, "Ride", "start", ["again", "bob"])
    press(page, "Run")
    assert page.inner_text("#rows td") == "2 stops"


def test_search_puts_exact_matches_first_and_a_class_lists_only_its_own(crowd, page):
    page.goto(f"{crowd.url}/_melee")
    assert search(page, "7")[:2] == ["User/7", "User/70"] and in_view(page, "#objects td")
    assert search(page, "7 ")[0] == "User/7"
    assert search(page, "émile") == ["User/Émile"]
    with page.expect_navigation():
        page.locator("#classes").get_by_role("link", name="User", exact=True).click()
    assert "1–25 of 62" in page.inner_text("#objects")
    follow(page, "Next", "#objects")
    assert "26–50 of 62" in page.inner_text("#objects") and in_view(page, "#objects td")
    assert search(page, "root") == []


# Actions


def test_a_reload_does_not_call_again(server, page):
    call(server, "User", "add", ["reloaded"])
    page.goto(inspector(server, "reloaded", "User"))
    press(page, "add")
    assert in_view(page, "#outcome") and not looks_like_a_failure(page)
    page.reload()
    assert page.inner_text("#outcome pre") == "2" and page.inner_text("#state code") == "2"


def test_a_reload_does_not_fire_a_timer_save_a_backup_or_move_the_clock_again(project, page):
    write_app(project)
    server = project.start("dev")
    call(server, "User", "tick", ["ticking"])
    page.goto(inspector(server, "ticking", "User"))
    press(page, "Fire now")
    page.reload()
    assert page.inner_text("#state code") == "1"

    page.goto(f"{server.url}/_melee")
    press(page, "Save a backup")
    page.reload()
    assert page.inner_text("#backups").count("saved by you") == 1
    press(page, "+1 day")
    page.reload()
    assert re.search(r"(1 d|2[34] h.*) ahead", page.inner_text("#time"))


def test_discard_names_its_message_asks_first_and_drops_only_that_one(server, page):
    call(server, "User", "bill", ["biller", ["twice"]])
    page.goto(inspector(server, "twice"))
    see(page, 'charge("first")', "#trouble")
    form = page.evaluate("Object.fromEntries(new FormData(document.querySelector('[value=discard]').form))")
    questions = []
    page.once("dialog", lambda dialog: (questions.append(dialog.message), dialog.dismiss()))
    page.get_by_role("button", name="Discard").click()
    assert 'charge("first")' in questions[0]
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Discard")
    assert page.inner_text("#outcome") == 'Discarded charge("first"), which was not applied'
    see(page, 'charge("second")', "#trouble")
    page.reload()

    stale = server.post(address("twice"), data=form | {"action": "discard"})
    page.goto(server.url + stale.headers["Location"])
    assert "nothing was discarded" in page.inner_text("#outcome") and 'charge("second")' in page.inner_text("#trouble")


def test_a_timer_that_raises_and_a_resume_with_no_fix_look_like_failures(server, page):
    call(server, "Ride", "jam", ["jammed"])
    page.goto(inspector(server, "jammed"))
    press(page, "Fire now")
    assert looks_like_a_failure(page) and in_view(page, "#outcome")
    assert page.inner_text("#outcome pre").splitlines()[-1] == "ValueError: the reader is down: at the dock"

    server.post("/suspend", json_body="unfixed")
    page.goto(inspector(server, "unfixed"))
    press(page, "Resume")
    assert looks_like_a_failure(page) and "Resumed" not in page.inner_text("#outcome")
    assert "the reader is down: unfixed" in page.inner_text("#outcome")


def test_a_call_with_bad_json_looks_like_a_failure_and_keeps_its_input(server, page):
    call(server, "Ride", "start", ["typed", "ann"])
    page.goto(inspector(server, "typed"))
    page.get_by_label("Arguments of start").focus()
    enter(page, '"zoë')
    assert looks_like_a_failure(page) and in_view(page, "#outcome") and "quotes" in page.inner_text("#outcome")
    assert page.get_by_label("Arguments of start").input_value() == '"zoë'


@pytest.mark.parametrize("width", [320, 390])
def test_on_a_phone_the_clock_covers_neither_a_failed_call_nor_its_input(project, page, width):
    write_app(project)
    server = project.start("dev")
    call(server, "Ride", "start", *[["typed", "ann"]] * 10)
    project.ask(server, "advance", when="1m")
    page.set_viewport_size({"width": width, "height": 640})
    page.goto(inspector(server, "typed"))
    page.get_by_label("Arguments of start").focus()
    enter(page, '"zoë')
    assert in_view(page, "#outcome") and in_view(page, "[aria-label='Arguments of start']")


def test_a_number_in_a_wide_table_is_not_broken_across_lines(server, page):
    call(server, "User", "add", ["wide"])
    page.goto(inspector(server, "wide", "User"))
    run(page, "SELECT 1799038020.0051613 AS at, hex(zeroblob(150)) AS a, hex(zeroblob(150)) AS b")
    lines = "node => { const all = new Range(); all.selectNodeContents(node); return all.getClientRects().length }"
    assert page.locator("#rows td").first.evaluate(lines) == 1


# What happens elsewhere


def test_an_open_page_says_that_its_object_was_destroyed_or_the_server_has_stopped(project, page):
    write_app(project)
    server = project.start("dev")
    call(server, "User", "add", ["doomed"], ["kept"])
    page.goto(inspector(server, "doomed", "User"))
    server.post("/_melee/object?class=User&id=doomed", data={"action": "destroy"})
    see(page, "It has been destroyed", "#trouble")
    assert page.inner_text("#head .pill") == "gone"

    page.goto(inspector(server, "kept", "User"))
    server.stop()
    page.get_by_text("The server has stopped").wait_for()
    assert not page.locator("#head .pill").is_visible()
    project.start("dev", "--port", str(server.port))
    page.get_by_text("The server has stopped").wait_for(state="hidden")
    assert page.inner_text("#head .pill") == "ok"


def test_a_corrupt_object_shows_the_cause_and_can_be_destroyed(project, page):
    write_app(project)
    project.json("call", "User", "ruined", "add")
    (project.data / "objects/User/ruined.sqlite").write_bytes(b"not a database" * 1000)
    server = project.start("dev")
    assert page.goto(inspector(server, "ruined", "User")).status == 200
    assert page.inner_text("#head .pill") == "damaged" and "ruined.sqlite" in page.inner_text("#trouble")
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Destroy")
    see(page, "Destroyed", "#outcome")
    assert call(server, "User", "add", ["ruined"]).status == 204


# The timeline


def test_a_good_call_does_not_hide_a_failure_and_each_busy_object_has_its_marks(server, page):
    call(server, "User", "fail", ["busy0"])
    call(server, "User", "add", *([f"busy{n}"] for n in range(9) for _ in range(60)))
    page.goto(f"{server.url}/_melee?filter=busy&paused=now")
    lanes = page.locator(".lane", has=page.locator("a.call"))
    assert lanes.locator("> a").all_inner_texts() == [f"User/busy{n}" for n in range(9)]
    with page.expect_navigation():
        page.locator(".lane a.failure").click()  # which Playwright does only if nothing covers it
    assert "ValueError: the card is blocked" in page.inner_text("#step")


def test_pause_holds_the_steps_still_through_a_filter_until_go_on(server, page):
    call(server, "User", "add", ["pause-before"])
    page.goto(f"{server.url}/_melee")
    press(page, "Pause")
    call(server, "User", "add", ["pause-after"])
    await_refresh(page)
    for part in ("#timeline", "#steps"):
        assert "pause-after" not in page.inner_text(part)
    page.get_by_label("Filter").fill("pause-")
    press(page, "Filter")
    assert re.findall(r"User/\S+", page.inner_text("#lanes")) == ["User/pause-before"]
    press(page, "Go on")
    assert re.findall(r"User/\S+", page.inner_text("#lanes")) == ["User/pause-after", "User/pause-before"]


def test_choosing_a_kind_does_not_end_a_pause(server, page):
    page.goto(f"{server.url}/_melee?paused=now")
    with page.expect_navigation():
        page.get_by_label("Kind of step").select_option("timer")
    assert "kind=timer" in page.url and page.inner_text("#timeline h2").startswith("Timeline paused")


def test_paging_an_objects_history_pauses_it_and_offers_to_go_on(server, page):
    call(server, "User", "add", *[["long"]] * 12)
    page.goto(inspector(server, "long", "User"))
    follow(page, "Next", "#steps")
    call(server, "User", "add", ["long"])
    page.reload()
    assert "11–12 of 12" in page.inner_text("#steps") and "paused" in page.inner_text("#steps")
    follow(page, "Go on", "#steps")
    assert "1–10 of 13" in page.inner_text("#steps")


def test_a_picked_step_shows_its_own_chain_with_arrows_between_the_lifelines(server, page):
    call(server, "Ride", "rent", ["one", "b1"])
    call(server, "Ride", "rent", ["two", "b2"])
    page.goto(f"{server.url}/_melee?filter=b1")
    follow(page, 'reserve("one")', "#steps")
    see(page, "reserved(", "#chain")
    parties = page.locator(".party").all_inner_texts()
    assert parties == ["POST /call/Ride/rent", "Ride/one", "Bike/b1", "User/owner"]
    lifelines = [line.bounding_box()["x"] for line in page.locator(".lifeline").all()]
    drawn = []
    for arrow in page.locator(".arrow").all():
        box, style = arrow.bounding_box(), arrow.evaluate("node => getComputedStyle(node).borderBottomStyle")
        ends = [lifelines.index(pytest.approx(x, abs=3)) for x in (box["x"], box["x"] + box["width"])]
        ends = ends[::-1] if "left" in arrow.get_attribute("class") else ends
        drawn.append((arrow.inner_text().partition("(")[0], style, *ends))
    expected = [("rent", "solid", 0, 1), ("reserve", "dashed", 1, 2), ("add", "solid", 2, 3)]
    assert drawn == [*expected, ("reserved", "dashed", 2, 1)]
    assert page.inner_text("[aria-current]").startswith("reserve(")
    follow(page, "add()", "#chain")
    assert page.inner_text("[aria-current]").startswith("add(") and "put count" in page.inner_text("#step")


def test_the_steps_of_one_ride_share_a_colour_that_those_of_the_next_do_not(server, page):
    for ride in ("hue1", "hue2"):
        call(server, "Ride", "rent", [ride, ride])
    page.goto(f"{server.url}/_melee/steps?filter=hue")
    colours = []
    for ride in ("hue1", "hue2"):
        see(page, f"Ride/{ride} → reserved(", "#steps")
        chains = page.locator("tr", has_text=ride).locator(".chain")
        colours.append(set(chains.evaluate_all("nodes => nodes.map(node => getComputedStyle(node).backgroundColor)")))
    assert [len(each) for each in colours] == [1, 1] and colours[0] != colours[1]
