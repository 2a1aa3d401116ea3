"""What an open page does at a save under `melee dev`, and the way back from a notice, in headless Chromium."""

import pytest
from browsing import see

APP = """
import threading
from pathlib import Path
from melee import App, Durable, Reject, render

app = App()

class Shop(Durable):
    def order(self, params):
        if params["item"] == "tea":
            raise Reject("We are out of tea until " + "Monday" * 20)
        self.storage.put("item", params["item"] + undefined_suffix)

    def page(self):
        return {"title": self.storage.get("item", "Orders")}

    def forgets(self):
        {"title": "Mended"}

class Cache(Durable):
    def on_load(self):
        self.title = undefined_title

    def page(self):
        return {"title": self.title}

app.get("/", to=Shop.page, id="a", create=True, view="form")
app.post("/order", to=Shop.order, id="a", create=True, redirect="/")
app.get("/forgets", to=Shop.forgets, id="a", create=True, view="form")
app.get("/cache", to=Cache.page, id="a", create=True, view="form")
app.get("/greet")(lambda request: render("form", title=request.params["name"]))
app.get("/stuck")(lambda request: threading.Event().wait())

@app.post("/publish/:name")
def publish(request):
    Path("public", request.params["name"]).write_bytes(request.body)
"""
FORM = """<!doctype html><link rel="stylesheet" href="/style.css?v=2"><script src="/script.js"></script>
<h1>{{ title }}</h1>
<form method="post" action="/order"><input name="item"><textarea name="note"></textarea>
<input type="checkbox" name="gift"><select name="size"><option>S</option><option>L</option></select>
<input type="password" name="pin"><button>Order</button></form>"""
DRAFT = {"item": "jam", "note": "two\nlines", "gift": "on", "size": "L", "pin": ""}


@pytest.fixture
def project(project):
    project.write("app.py", APP)
    project.write("views/form.html", FORM)
    project.write("public/style.css", "h1 { order: 1 }")
    project.write("public/script.js", "window.edition = 1")
    return project


@pytest.fixture
def page(strict_page):
    return strict_page


def type_draft(page):
    """Fills in the form, and marks the window so that a reload can be told."""
    page.fill("[name=item]", DRAFT["item"])
    page.check("[name=gift]")
    page.select_option("select", DRAFT["size"])
    page.fill("textarea", DRAFT["note"])
    page.evaluate("window.isOriginal = true")


def wait_for_reload(page):
    page.wait_for_function("!window.isOriginal && document.readyState == 'complete'")


def draft(page):
    page.wait_for_load_state()
    return page.evaluate("Object.fromEntries(new FormData(document.forms[0]))")


def test_a_refusal_can_be_read_on_a_phone_and_leads_back_to_what_was_typed(project, page):
    server = project.start("serve")
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(server.url)
    type_draft(page)
    page.fill("[name=item]", "tea")
    page.click("button")
    reason = page.get_by_role("alert")
    assert reason.inner_text().startswith("We are out of tea")
    assert reason.evaluate("node => parseFloat(getComputedStyle(node).fontSize)") >= 16
    assert "width=device-width" in page.get_attribute("meta[name=viewport]", "content")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.get_by_role("link", name="Back").click()
    see(page, "Orders")
    assert draft(page) == DRAFT | {"item": "tea"}


def test_the_error_page_of_a_post_goes_back_to_the_form_after_the_fix_and_posts_nothing(project, page):
    server = project.start("dev")
    page.goto(server.url)
    type_draft(page)
    page.click("button")
    see(page, "undefined_suffix")
    project.write("app.py", APP.replace("undefined_suffix", "' is ordered'"))
    see(page, "Orders")
    assert (page.url, draft(page)) == (f"{server.url}/", DRAFT)
    project.write("views/form.html", f"{FORM}<p>Saved again")
    see(page, "Saved again")
    assert draft(page) == DRAFT
    page.click("button")
    see(page, "jam is ordered")


def test_each_kind_of_notice_shows_its_cause_and_follows_the_fix(project, page):
    server = project.start("dev", "--timeout", "1")
    cases = [
        ("/stuck", 504, "Event().wait()", "threading.Event().wait()", "'Mended'"),
        ("/greet", 400, "'name'", 'request.params["name"]', "'Mended'"),
        ("/forgets", 404, "returned None", '{"title": "Mended"}', 'return {"title": "Mended"}'),
        ("/new", 404, "No route answers", "app = App()", "app = App()\napp.get('/new')(lambda request: 'Mended')"),
        ("/cache", 409, "app.py:21", "undefined_title", "'Mended'"),
    ]
    tabs, mended = [], APP
    for path, status, cause, fault, fix in cases:
        tabs.append(tab := page.context.new_page())
        assert tab.goto(server.url + path).status == status
        assert cause in tab.inner_text("body")
        mended = mended.replace(fault, fix)
    project.write("app.py", mended)
    for tab in tabs:
        tab.wait_for_function("document.body?.innerText.startsWith('Mended')")


def test_what_is_typed_stays_through_a_restart_and_through_code_that_does_not_build(project, page):
    server = project.start("dev")
    page.goto(server.url)
    page.fill("[name=pin]", "1234")  # which alone is not kept, since that would store it
    type_draft(page)
    server.stop()
    project.start("dev", "--port", str(server.port))
    wait_for_reload(page)
    assert (draft(page), page.evaluate("document.activeElement.name")) == (DRAFT, "note")

    project.write("app.py", "broken(")
    see(page, "The app does not build")
    project.write("app.py", APP.replace("Orders", "Mended"))
    see(page, "Mended")
    assert draft(page) == DRAFT


def test_a_file_in_public_reloads_a_page_only_if_it_must(project, page):
    server = project.start("dev")
    page.goto(server.url)
    type_draft(page)
    for order in (2, 3):
        assert server.post(f"/publish/upload{order}.txt", data="of no use to the page").status == 204
        project.write("public/style.css", f"h1 {{ order: {order} }}")
        page.wait_for_function(f"getComputedStyle(document.querySelector('h1')).order == {order}")
    assert page.evaluate("window.isOriginal") and draft(page) == DRAFT
    assert "?v=2&" in page.get_attribute("link[rel=stylesheet]", "href")

    server.post("/publish/script.js", data="window.edition = 22")
    wait_for_reload(page)
    assert (page.evaluate("window.edition"), draft(page)) == (22, DRAFT)


def test_a_draft_stays_with_its_row_through_a_reload(project, page):
    def rows(*names):
        return "".join(f'<li>{name}<form action="/reply"><input name="reply"></form></li>' for name in names)

    project.write("views/form.html", rows("ann", "bob"))
    page.goto(project.start("dev").url)
    page.locator("li", has_text="bob").locator("input").fill("for bob")
    project.write("views/form.html", rows("bob", "cat", "ann"))
    see(page, "cat")
    page.wait_for_load_state()
    assert page.eval_on_selector_all("input", "fields => fields.map(field => field.value)") == ["for bob", "", ""]


def test_a_field_that_nobody_touched_follows_the_save_and_a_draft_outlasts_every_save(project, page):
    form = """<form><h1>{0}</h1><input name="item"><input type="range" name="level" {1}>
        <select name="size"><option>S</option><option {2}>L</option></select></form>"""
    project.write("views/form.html", form.format("First", "", ""))
    page.goto(project.start("dev").url)
    page.fill("[name=item]", "jam")
    for title in ("Second", "Third"):
        project.write("views/form.html", form.format(title, 'value="7"', "selected"))
        see(page, title)
        assert draft(page) == {"item": "jam", "level": "7", "size": "L"}
