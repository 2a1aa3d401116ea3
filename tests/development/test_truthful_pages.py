"""What the pages of `melee dev` say of failing work, drafts and backups is true, in headless Chromium."""

import time
from datetime import datetime
from urllib.parse import urlencode

import pytest
from browsing import MARKUP, press, see

APP = """
import threading

import melee
from melee import App, Durable, halt, render, stored

app = App()

class Shop(Durable):
    stock = stored(0)

    def deliver(self):
        self.stock += undefined_amount

    def wind(self):
        self.timer(after=0)

    def on_timer(self):
        self.stock = undefined_count

    def hang(self):
        threading.Event().wait()

    def hang_later(self):
        self.timer(self.hang, after=0)

    def page(self):
        return {"title": f"Stock: {self.stock}"}

class Till(Durable):
    def page(self, params):
        return Shop.get(params["id"]).page()

    def order(self):
        self.outbox.send(Depot.get("a").ship)

    def announce(self):
        self.outbox.publish("sales", 1)

class Depot(Durable):
    def setup(self):
        undefined_amount

    def ship(self):
        pass

@app.consumer("sales")
def takings(entry):
    undefined_count

app.post("/order")(lambda request: Till.get("a").order())
app.post("/announce")(lambda request: Till.get("a").announce())
app.get("/shop")(lambda request: render("page", **Shop.get(request.params["id"]).page()))
app.get("/till", to=Till.page, id="a", create=True, view="page")
app.get("/live/:id", to=Shop.page, create=True, view="page", live=True)
app.get("/hang/:id", to=Shop.hang, create=True, view="page")
app.post("/hang/:id", to=Shop.hang_later, create=True, redirect="/")
app.post("/wind/:id", to=Shop.wind, create=True, redirect="/")
app.post("/refuse")(lambda request: halt(422, render("page", title="Refused")))
app.post("/upload")(lambda request: request.files["photo"].filename)

@app.post("/deliver")
def deliver(request):
    melee.send(Shop.get(request.form["id"]).deliver, request_id="first")
"""
PAGE = """<!doctype html><meta name="viewport" content="width=device-width">
<link rel="stylesheet" href="/style.css"><script src="/script.js"></script>
<h1 data-live>{{ title }}</h1>
<form method="post" action="/refuse"><input name="note"><button>Order</button></form>
<form method="post" action="/upload" enctype="multipart/form-data">
<input type="file" name="photo"><button>Upload</button></form>
<form method="post" action="/upload"><input type="file" name="photo" id="plain"><button>Send plainly</button></form>"""
MENDED = APP.replace("undefined_amount", "5").replace("undefined_count", "7")


@pytest.fixture
def project(project):
    project.write("app.py", APP)
    project.write("views/page.html", PAGE)
    project.write("public/style.css", "h1 { order: 1 }")
    project.write("public/script.js", "")
    return project


@pytest.fixture
def page(strict_page):
    return strict_page


def save(project, page, name, text):
    """Saves a file in one move, and waits for the page to be loaded again."""
    draft = project.write("draft", text)
    with page.expect_navigation():
        draft.rename(project.root / name)


def marked(page):
    return [line.split(None, 1)[1].strip() for line in page.locator("mark").all_inner_texts()]


def test_a_suspended_objects_page_promises_nothing_of_a_save_and_follows_melee_resume(project, page):
    server = project.start("dev")
    server.post("/deliver", data={"id": "a"})
    assert page.goto(f"{server.url}/till?id=a").status == 409
    assert "A save does not resume it" in page.inner_text("body") and "at once" not in page.inner_text("body")
    save(project, page, "app.py", MENDED)
    see(page, "A save does not resume it")
    project.melee("resume", "Shop", "a").check_returncode()
    see(page, "Stock: 5")


def test_its_resume_button_shows_a_failure_that_comes_again_and_then_the_mended_page(project, page):
    server = project.start("dev")
    server.post("/deliver", data={"id": MARKUP})
    page.goto(f"{server.url}/shop?{urlencode({'id': MARKUP})}")
    save(project, page, "app.py", APP.replace("undefined_amount", "another_mistake"))
    assert "undefined_amount" in page.get_by_role("alert").inner_text()
    press(page, "Resume")
    see(page, "'another_mistake' is not defined")
    save(project, page, "app.py", "broken(")
    save(project, page, "app.py", MENDED)
    press(page, "Resume")
    see(page, "Stock: 5")


def test_an_open_page_tells_of_a_suspension_and_resumes_it(project, page):
    server = project.start("dev")
    server.post("/deliver", data={"id": MARKUP})
    page.goto(f"{server.url}/live/a")
    see(page, f"Shop/{MARKUP} is suspended", "[role=status]")
    save(project, page, "app.py", MENDED)
    page.fill("[name=note]", "kept")
    press(page, "Resume")
    page.wait_for_load_state()
    assert page.input_value("[name=note]") == "kept"
    assert project.ask(server, "suspended").json() == []


def test_an_open_page_tells_of_a_failing_timer_until_that_is_hidden_or_mended(project, page):
    server = project.start("dev")
    other = page.context.new_page()
    for tab in (page, other):
        tab.goto(f"{server.url}/live/a")
    server.post("/wind/a")
    see(page, "Shop/a is failing", "[role=status]")
    assert "app.py:18, in on_timer: NameError" in page.get_by_role("status").inner_text()
    other.get_by_role("button", name="Hide").click()
    assert other.get_by_role("status").count() == 0
    project.write("app.py", MENDED)
    see(page, "Stock: 7")
    page.get_by_role("status").wait_for(state="detached")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "title", "cause"),
    [
        ("/order", "Depot/a is failing", "in setup: NameError: name 'undefined_amount'"),
        ("/announce", "The consumer takings is failing", "in takings: NameError: name 'undefined_count'"),
    ],
    ids=["a stuck message", "a failing consumer"],
)
def test_an_open_page_tells_of_other_work_that_fails_until_that_is_mended(project, page, path, title, cause):
    server = project.start("dev")
    page.goto(f"{server.url}/live/a")
    server.post(path)
    see(page, title, "[role=status]")
    assert cause in page.get_by_role("status").inner_text()
    save(project, page, "app.py", MENDED)
    project.ask(server, "advance", when="1m")
    page.wait_for_event("response", lambda reply: "/_melee/trouble" in reply.url and not reply.json()["troubles"])
    page.get_by_role("status").wait_for(state="detached")


@pytest.mark.slow
@pytest.mark.posix("Windows deletes no file that is open")
def test_an_open_page_tells_of_a_lost_app_db_beside_its_other_troubles(project, page):
    server = project.start("dev")
    page.goto(f"{server.url}/live/a")
    server.post("/deliver", data={"id": "b"})
    (project.data / "app.sqlite").unlink()
    see(page, "app.db cannot be read", "[role=status]")
    assert "Shop/b is suspended" in page.get_by_role("status").inner_text()


@pytest.mark.slow
def test_only_a_developers_own_pages_hear_of_trouble_or_resume(project):
    server = project.start("dev")
    server.post("/deliver", data={"id": "a"})
    assert server.get("/_melee/trouble", headers={"Via": "1.1 tunnel"}).status == 404
    assert server.post("/_melee/trouble", json_body="Shop/a", headers={"Origin": "http://localhost:1"}).status == 403


def test_a_timeout_shows_the_line_of_the_method_that_sticks_even_if_the_request_only_waited_for_it(project, page):
    server = project.start("dev", "--timeout", "1")
    assert page.goto(f"{server.url}/hang/own").status == 504
    assert marked(page) == ["threading.Event().wait()"]
    server.post("/hang/held")
    for path in ("/live/held", "/till?id=held"):
        assert page.goto(server.url + path).status == 504
        assert marked(page)[0] == "threading.Event().wait()"
        assert "This was holding Shop/held" in page.inner_text("body")
    assert marked(page)[1:] == ['return Shop.get(params["id"]).page()']


def test_a_form_that_came_back_refused_follows_its_style_sheet_and_is_never_posted_again(project, page):
    server = project.start("dev")
    page.goto(f"{server.url}/shop?id=a")
    press(page, "Order")
    page.evaluate("window.isOriginal = true")
    project.write("app.py", MENDED)
    server.wait_for_output("reloaded")
    for order in (2, 3):
        project.write("public/script.js", f"// {order}")
        project.write("public/style.css", f"h1 {{ order: {order} }}")
        page.wait_for_function(f"getComputedStyle(document.querySelector('h1')).order == {order}")
    assert page.evaluate("window.isOriginal") and server.output.count("POST /refuse") == 1


def test_an_upload_with_no_file_says_why_it_has_none(project, page):
    server = project.start("serve")
    for button in ("Upload", "Send plainly"):
        page.goto(f"{server.url}/shop?id=a")
        press(page, button)
        assert page.get_by_role("alert").inner_text() == "No file was chosen for 'photo'."
    page.goto(f"{server.url}/shop?id=a")
    page.set_input_files("#plain", {"name": "cat.png", "mimeType": "image/png", "buffer": b"pixels"})
    press(page, "Send plainly")
    assert 'enctype="multipart/form-data"' in page.get_by_role("alert").inner_text()
    assert server.post("/upload", data={"other": ""}).text == "The request has no field 'photo'.\n"


TABLE = "CREATE TABLE items (\n  id INTEGER, -- été, été, été\n  a TEXT,\n  b TEXT,\n  c TEXT,\n  d TEXT%s\n)%s\n"


def test_a_migrations_error_is_at_its_line_and_a_correction_with_no_semicolon_is_said_to_wait(project, page):
    path = "db/objects/shop/001_items.sql"
    project.write(path, TABLE % (",", ";"))
    page.goto(f"{project.start('dev').url}/shop?id=a")
    assert f"{path}:7" in page.inner_text("body") and marked(page) == [");"]
    save(project, page, path, TABLE % ("", ""))
    see(page, "waits until its last statement ends with a semicolon")
    assert marked(page) == [")"] and "syntax error" not in page.inner_text("body")
    save(project, page, path, TABLE % ("", ";"))
    see(page, "Stock: 0")
    save(project, page, "db/objects/shop/002_tidy.sql", "DELETE\nFROM items")
    see(page, "002_tidy.sql:2: this file waits", "[role=status]")


def test_the_button_that_goes_back_before_a_migration_gives_the_time_and_says_what_it_undoes(project, page):
    path = "db/objects/shop/001_items.sql"
    (project.root / path).parent.mkdir(parents=True)
    server = project.start("dev")
    page.goto(f"{server.url}/shop?id=a")
    save(project, page, path, TABLE % ("", ";"))
    save(project, page, path, TABLE % (", e TEXT", ";"))
    see(page, "undoes every write since then, in the objects of every class")
    [backup] = project.data.glob("backups/*-before-migration")
    moment = datetime.strptime(backup.name[:19] + "Z", "%Y-%m-%dT%H-%M-%S%z").timestamp()
    taken = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))
    assert f"in a backup of {taken}" in page.inner_text("body")
    questions = []
    page.on("dialog", lambda dialog: (questions.append(dialog.message), dialog.accept()))
    press(page, "Go back to it")
    see(page, "Stock: 0")
    assert questions == [f"Take all the data back to {taken}, and undo every later write?"]


def test_a_draft_in_a_row_with_an_id_outlasts_a_change_of_its_text_by_a_save_or_while_stopped(project, page):
    def rows(**texts):
        return "".join(f'<li id="{id}">{text}<form><input name="reply"></form></li>' for id, text in texts.items())

    def replies():
        page.wait_for_load_state()
        return page.eval_on_selector_all("input", "fields => fields.map(field => field.value)")

    project.write("views/page.html", rows(ann="tea", bob="jam"))
    server = project.start("dev")
    page.goto(f"{server.url}/shop?id=a")
    page.fill("#bob input", "for bob")
    save(project, page, "views/page.html", rows(bob="tea", cy="jam", ann="figs"))
    assert replies() == ["for bob", "", ""]
    server.stop()
    project.write("views/page.html", rows(cy="tea", bob="rice"))
    project.start("dev", "--port", str(server.port))
    see(page, "rice")
    assert replies() == ["", "for bob"]
    save(project, page, "views/page.html", rows(cy="tea", di="rice"))
    assert replies() == ["", ""]
