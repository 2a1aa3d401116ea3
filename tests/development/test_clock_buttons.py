"""The inspector's clock and backups: their buttons in headless Chromium, and who may press them."""

import re

import pytest
from browsing import see
from support import LONG

APP = """
from melee import App, Durable, now

app = App()

class Trial(Durable):
    def setup(self):
        self.storage.put("began", now())
        self.timer(after=14 * 86_400)

    def on_timer(self):
        self.storage.put("state", "over")

    def page(self):
        minutes = (now() - self.storage.get("began")) // 60
        return {"state": self.storage.get("state", "running"), "minutes": int(minutes)}

app.get("/trial/:id", to=Trial.page, view="live", live=True, create=True)
app.get("/still/:id", to=Trial.page, view="still", create=True)
app.get("/users")(lambda request: f"<h1>{len(app.db.query('SELECT * FROM users'))} users</h1>")
"""
BUTTONS = [{"advance": "1d"}, {"rewind": "yes"}, {"backup": "yes"}, {"restore": "mine"}]


@pytest.fixture(scope="module")
def site(module_project):
    module_project.write("app.py", APP)
    module_project.write(
        "views/live.html", "<!doctype html><h1 data-live>{{ state }} after {{ minutes }} min</h1><input>"
    )
    module_project.write("views/still.html", "<!doctype html><h1>{{ state }}</h1>")
    module_project.write("db/migrations/001_users.sql", "CREATE TABLE users (name TEXT);")
    module_project.start("dev", "--allow-host", "demo.test")
    return module_project


@pytest.fixture
def server(site):
    """At the real time, with no data."""
    [server] = site.servers
    reloads = server.output.count("reloaded")
    site.ask(server, "reset")
    server.wait_for_output("reloaded", reloads + 1)
    return server


def press_first(page, name, where="body"):
    with page.expect_navigation():
        page.locator(where).get_by_role("button", name=name).first.click()


def open_tab(page, url):
    tab = page.context.new_page()
    tab.goto(url)
    return tab


def test_the_buttons_move_the_clock_and_rewind_it_and_open_pages_follow(server, page):
    live, still = open_tab(page, f"{server.url}/trial/a"), open_tab(page, f"{server.url}/still/a")
    live.fill("input", "half typed")
    page.goto(f"{server.url}/_melee")
    see(page, "real time", "#clock")
    assert page.get_by_role("button", name="Rewind").count() == 0
    plain = page.evaluate("getComputedStyle(clock).backgroundColor")

    for button, minutes in (("+1 minute", 1), ("+1 hour", 61), ("+1 day", 1501)):
        press_first(page, button)
        see(page, " ahead", "#clock")  # by less than was added, since the real time ran on during the move
        see(live, f"running after {minutes} min", "h1")
    see(page, "1 d 1 h ahead", "#clock")
    assert page.evaluate("getComputedStyle(clock).backgroundColor") != plain
    press_first(page, "next")
    see(live, "over after 20160 min", "h1")
    see(still, "over", "h1")
    assert live.input_value("input") == "half typed"

    press_first(page, "next")
    see(page, "No timer, delayed message or retry is waiting", "[role=alert]")
    page.get_by_role("link", name="Back").click()
    page.once("dialog", lambda dialog: dialog.dismiss())
    page.get_by_role("button", name="Rewind").click()
    assert "over" in server.get("/still/a").text
    page.once("dialog", lambda dialog: dialog.accept())
    press_first(page, "Rewind")
    see(page, "real time", "#clock")
    see(live, "running after 0 min", "h1")
    see(still, "running", "h1")


def test_the_clock_stays_in_view_on_a_phone_and_a_button_leads_back_to_the_objects_page(site, server, page):
    server.get("/trial/a")
    page.set_viewport_size({"width": 360, "height": 500})
    page.goto(url := f"{server.url}/_melee/object?class=Trial&id=a")
    site.ask(server, "advance", when="1w")
    see(page, "7 d ahead", "#clock")
    page.evaluate("scrollTo(0, 99999)")
    assert page.evaluate("[scrollY > 0, clock.getBoundingClientRect().top]") == [True, 0]
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    press_first(page, "next")
    see(page, "over", "#state")
    assert page.url == url


def test_a_button_stays_under_the_pointer_once_the_clock_is_ahead(server, page):
    server.get("/trial/a")
    page.goto(f"{server.url}/_melee")
    before = page.get_by_role("button", name="next").bounding_box()
    press_first(page, "+1 minute")
    assert page.get_by_role("button", name="next").bounding_box() == pytest.approx(before, abs=3)


def test_a_backup_is_saved_and_gone_back_to(server, page):
    server.get("/trial/early")
    page.goto(f"{server.url}/_melee")
    press_first(page, "Save a backup")
    see(page, "saved by you", "#backups")
    server.get("/trial/late")
    see(page, "Trial/late", "#objects")
    page.once("dialog", lambda dialog: dialog.accept())
    press_first(page, "Go back to it", "#backups")
    see(page, "before the restore", "#backups")
    assert re.findall(r"Trial/\w+", page.inner_text("#objects")) == ["Trial/early"]


@pytest.mark.skipif(not LONG, reason="it runs with MELEE_LONG=1")
def test_the_error_pages_button_leads_back_to_the_page_with_its_data(site, server, page):
    site.write("db/migrations/002_ann.sql", "INSERT INTO users VALUES ('ann');")
    page.goto(f"{server.url}/users")
    see(page, "1 users", "h1")
    migration = site.write("db/migrations/003_tidy.sql", "DELETE FROM users;")
    see(page, "0 users", "h1")
    migration.unlink()
    page.once("dialog", lambda dialog: dialog.accept())
    press_first(page, "Go back to it")
    see(page, "1 users", "h1")


# The guards


@pytest.mark.parametrize(
    ("method", "headers", "status"),
    [
        ("GET", {}, 404),
        ("POST", {"Origin": "http://localhost:1"}, 403),
        ("POST", {"Sec-Fetch-Site": "same-site"}, 403),
        ("POST", {"Host": "demo.test"}, 404),
        ("POST", {"X-Forwarded-For": "127.0.0.1"}, 404),
    ],
    ids=str,
)
def test_the_buttons_need_a_post_from_the_inspectors_own_origin_on_this_machine(site, server, method, headers, status):
    site.ask(server, "backup", path=str(site.data / "backups/mine"))
    site.ask(server, "advance", when="3d")
    backups = set(site.data.glob("backups/*"))
    assert site.data / "backups/mine" in backups
    for form in BUTTONS:
        query = "?{}={}".format(*next(iter(form.items())))
        assert server.request(method, f"/_melee/time{query}", data=form, headers=headers).status == status
    assert "3 d ahead" in server.get("/_melee").text and set(site.data.glob("backups/*")) == backups


@pytest.mark.parametrize("name", ["advance", "rewind", "backup", "restore"])
def test_the_operators_calls_need_the_token(site, name):
    assert site.servers[0].post(f"/_melee/{name}", json_body={}).status == 401


def test_melee_serve_has_none_of_the_buttons(project):
    project.write("app.py", "import melee\napp = melee.App()")
    server = project.start("serve")
    assert [server.post("/_melee/time", data=form).status for form in BUTTONS] == [404] * 4


def test_the_button_restores_only_a_backup_on_the_list(site, server):
    assert site.ask(server, "backup", path=str(site.root / "elsewhere")).status == 200
    for name in (str(site.root / "elsewhere"), "../../elsewhere", "", "<b>"):
        reply = server.post("/_melee/time", data={"restore": name}, headers={"Accept": "text/html"})
        assert reply.status == 404 and "There is no backup named" in reply.text and "named <b>" not in reply.text
        reply = server.post("/_melee/time", data={"restore": name})
        assert (reply.status, reply.headers.get_content_type()) == (404, "text/plain")
        assert f"There is no backup named {name}." in reply.text


@pytest.mark.parametrize("back", ["//demo.test/", "/\\demo.test", "http://demo.test/", "javascript:1", "/\t/demo.test"])
def test_a_button_leads_back_only_to_this_server(site, back):
    reply = site.servers[0].post("/_melee/time", data={"advance": "1m", "back": back})
    assert (reply.status, reply.headers["Location"]) == (303, "/_melee")
