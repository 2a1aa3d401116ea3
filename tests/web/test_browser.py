"""Forms, reloading and live pages, in headless Chromium."""

import hashlib
from urllib.parse import urlencode

import pytest
from browsing import MARKUP, press, see

APP = """
import hashlib

from melee import App, Durable, redirect, render

app = App()

class Board(Durable):
    def set(self, items):
        self.storage.put("items", items)

    def page(self):
        return {"items": self.storage.get("items", [])}

app.get("/")(lambda request: render("home", user=request.session.get("user", "nobody")))
app.get("/elsewhere")(lambda request: render("elsewhere", target=request.params["target"]))
for view in ("keyed", "by_action", "by_hidden_field", "unwrapped", "form"):
    app.get(f"/{view}/:id", to=Board.page, view=view, live=True, create=True)

@app.post("/login")
def login(request):
    request.session["user"] = request.form["user"]
    return redirect("/")

@app.post("/upload")
def upload(request):
    files = [f"{file.filename} {hashlib.sha256(file.data).hexdigest()}" for file in request.files.getall("file")]
    return render("home", user=" ".join([request.form["caption"], *files]))

@app.post("/set/:id")
def set_items(request):
    Board.get(request.params["id"]).set(request.json())

@app.post("/end/:id")
def end(request):
    app.operator.destroy(Board, request.params["id"])
"""


def board(item):
    return (
        '<!doctype html><h1 data-live>{{ items|join(" ") }}</h1><input id="outside">'
        "<div data-live>{% for item in items %}" + item + "{% endfor %}</div>"
    )


VIEWS = {
    "home": """<!doctype html><h1>{{ user }}</h1>
        <form method="post" action="/login"><input name="user"><button>Log in</button></form>
        <form method="post" action="/upload" enctype="multipart/form-data"><input name="caption">
        <input type="file" name="file" multiple><input type="file" name="left"><button>Upload</button></form>""",
    "elsewhere": '<form method="post" action="{{ target }}"><button name="action" value="destroy">Go</button></form>',
    "keyed": board('<p id="item-{{ item }}"><b>{{ item }}</b><input name="reply"></p>'),
    "by_action": board('<div><b>{{ item }}</b><form action="/reply/{{ item }}"><input name="reply"></form></div>'),
    "by_hidden_field": board(
        '<form><b>{{ item }}</b><input type="hidden" name="id" value="{{ item }}"><input name="reply">'
        '<button name="remove">Remove</button></form>'
    ),
    "unwrapped": """<!doctype html><main data-live><h1>{{ items|join(" ") }}</h1>
        {% for item in items %}<p>{{ item }}</p>{% endfor %}
        <form><input name="text"><textarea name="long"></textarea><input type="checkbox" name="tick">
        <select name="pick">{% for item in items %}<option>{{ item }}</option>{% endfor %}</select></form>
        {% for item in items %}<div>{{ item }}</div>{% endfor %}</main>""",
    "form": """<!doctype html><form data-live><h1>{{ items|join(" ") }}</h1><input name="id"></form>""",
}


def write_app(project):
    project.write("app.py", APP)
    for name, source in VIEWS.items():
        project.write(f"views/{name}.html", source)


@pytest.fixture(scope="module")
def site(module_project):
    write_app(module_project)
    return module_project


@pytest.fixture(scope="module")
def server(browser, site):
    return site.start("dev")


@pytest.fixture
def page(strict_page):
    return strict_page


def show_items(server, page, id, items):
    server.post(f"/set/{id}", json_body=list(items))
    page.wait_for_function("text => document.querySelector('h1').textContent == text", arg=" ".join(items))


def test_a_form_posts_with_no_token_and_its_session_is_hidden_from_scripts(server, page):
    page.goto(server.url)
    page.fill("[name=user]", "zoë & 100% 🙂")
    press(page, "Log in")
    page.reload()
    assert (page.url, page.inner_text("h1")) == (f"{server.url}/", "zoë & 100% 🙂")
    assert page.evaluate("document.cookie") == "" and len(page.context.cookies()) == 1


def test_files_are_uploaded_byte_for_byte(server, page):
    files = {'été "1"; a.bin': bytes(range(256)) * 1000 + b"\r\n--", "empty.txt": b""}
    page.goto(server.url)
    page.fill("[name=caption]", "Été")
    page.set_input_files("[name=file]", [{"name": name, "mimeType": "a/b", "buffer": files[name]} for name in files])
    press(page, "Upload")
    sums = [f"{name} {hashlib.sha256(data).hexdigest()}" for name, data in files.items()]
    assert page.inner_text("h1") == " ".join(["Été", *sums])


def test_a_page_on_another_port_can_neither_post_to_the_app_nor_use_or_frame_the_inspector(site, server, page):
    other = site.start("serve", "--data", "other")
    server.post("/set/guarded", json_body=[])
    guarded = "/_melee/object?class=Board&id=guarded"
    for target in (f"{server.url}/login", server.url + guarded):
        page.goto(f"{other.url}/elsewhere?{urlencode({'target': target})}")
        press(page, "Go")
        assert "cross-origin POST is refused" in page.inner_text("body")
    assert server.get(guarded).status == 200

    page.goto(other.url)
    page.set_content(f'<iframe src="{server.url}/"></iframe><iframe src="{server.url}/_melee"></iframe>')
    assert [frame.url.startswith(server.url) for frame in page.main_frame.child_frames] == [True, False]


def test_an_open_page_follows_saves_through_a_fault_and_back(project, page):
    write_app(project)
    project.write("public/style.css", "h1 { order: 1 }")
    server = project.start("dev")
    page.goto(server.url)
    project.write("views/home.html", '<link rel="stylesheet" href="/style.css"><h1>Saved for {{ user }}</h1>')
    see(page, "Saved for nobody")
    project.write("public/style.css", "h1 { order: 2 }")
    page.wait_for_function("getComputedStyle(document.querySelector('h1') ?? document.documentElement).order == 2")
    project.write("app.py", "broken(")
    see(page, "app.py:1")
    project.write("app.py", APP.replace("nobody", "anybody"))
    see(page, "Saved for anybody")


def test_a_live_page_stays_current_in_two_tabs_and_its_markup_stays_text(server, page):
    tabs = [page, page.context.new_page()]
    for tab in tabs:
        tab.goto(f"{server.url}/unwrapped/tabs")
    for tab, items in zip(tabs * 2, (["a"], ["a", MARKUP], [], ["b"]), strict=True):
        show_items(server, tab, "tabs", items)
        assert tab.locator("main > p").all_inner_texts() == items and tab.locator("img").count() == 0


def test_a_form_is_left_alone_while_items_come_and_go_around_it(server, page):
    page.goto(f"{server.url}/unwrapped/around")
    show_items(server, page, "around", "bc")
    page.fill("textarea", "two\nlines")
    page.check("[name=tick]")
    page.select_option("select", "c")
    page.focus("[name=text]")
    page.keyboard.type("[]")
    page.keyboard.press("ArrowLeft")
    for count, items in enumerate(["abcd", "c", "xyzc"]):
        show_items(server, page, "around", items)
        page.keyboard.type(str(count))
        assert page.locator("main > p, main > div").all_inner_texts() == list(items * 2)
    form = page.evaluate("Object.fromEntries(new FormData(document.forms[0]))")
    assert form == {"text": "[012]", "long": "two\nlines", "tick": "on", "pick": "c"}


@pytest.mark.parametrize("view", ["keyed", "by_action", "by_hidden_field"])
def test_what_is_typed_in_an_items_form_stays_with_that_item(server, page, view):
    page.goto(f"{server.url}/{view}/{view}")
    show_items(server, page, view, "abc")
    page.fill("#outside", "kept")
    page.locator("[name=reply]").nth(1).focus()
    typed = ""
    for items in ["xabc", "bc", "ybz", "zyb", "bzy", "b"]:
        page.keyboard.type(items[0])
        typed += items[0]
        show_items(server, page, view, items)
        replies = page.eval_on_selector_all("[name=reply]", "fields => fields.map(field => field.value)")
        assert page.locator("b").all_inner_texts() == list(items)
        assert replies == [typed if item == "b" else "" for item in items]
    assert page.input_value("#outside") == "kept"


def test_a_form_can_itself_be_live_whatever_its_fields_are_called(server, page):
    page.goto(f"{server.url}/form/named")
    page.fill("[name=id]", "7")
    show_items(server, page, "named", "ab")
    assert page.input_value("[name=id]") == "7"


def test_a_live_page_reconnects_after_a_restart_and_stops_when_its_object_is_destroyed(project, page):
    write_app(project)
    server = project.start("serve")
    page.goto(f"{server.url}/keyed/a")
    show_items(server, page, "a", "ab")
    page.fill("#outside", "kept")
    server.kill()
    server = project.start("serve", "--port", str(server.port))
    show_items(server, page, "a", "abc")
    assert page.input_value("#outside") == "kept"

    page.evaluate(
        """() => {
            window.sources = [];
            window.EventSource = class extends EventSource { constructor(url) { super(url); sources.push(this) } };
            document.dispatchEvent(new Event("visibilitychange"));
        }"""
    )
    page.wait_for_function("sources.at(-1).readyState == EventSource.OPEN")
    server.post("/end/a")
    page.wait_for_function("sources.at(-1).readyState == EventSource.CLOSED")
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    assert page.evaluate("sources.length") == 1 and project.json("objects") == []


def test_live_elements_may_come_and_go(project, page):
    write_app(project)
    project.write(
        "views/form.html", "<body>{% if items %}<p data-live id=sold>Sold</p>{% else %}<b data-live>Open</b>{% endif %}"
    )
    server = project.start("serve")
    page.goto(f"{server.url}/form/a")
    server.post("/set/a", json_body=["a"])
    page.wait_for_selector("#sold")
    assert page.inner_text("body") == "Sold"
    server.post("/end/a")
    page.wait_for_selector("html[data-ended]")
