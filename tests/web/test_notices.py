"""The answers of melee's own: what a browser gets, what other clients get, and what a developer sees of the cause."""

import html
import re

import pytest
from support import wait_for

from melee import App, Reject, Response, halt

BROWSER = {"Accept": "text/html,application/xhtml+xml,*/*;q=0.8", "Sec-Fetch-Dest": "document"}
TUNNEL = BROWSER | {"X-Forwarded-For": "192.0.2.7"}
APP = """
import threading
from melee import App, Durable, Reject, render

app = App()

class Shop(Durable):
    def buy(self, params):
        raise Reject(f"We are out of {params['item']}.")

    def fill(self):
        self.storage.run("INSERT INTO items VALUES ('tea'), ('tea')")

    def haggle(self):
        raise Reject({"lowest": 7})

    def forgets(self):
        self.storage.get("stock")

    def note(self, params):
        self.storage.put("note", params["note"])

    def page(self):
        return {"note": self.storage.get("note")}

class Cache(Durable):
    def on_load(self):
        self.size = undefined_size

    def page(self):
        return {"note": self.size}

app.post("/buy", to=Shop.buy, id="a", create=True, redirect="/")
app.post("/haggle", to=Shop.haggle, id="a", create=True, redirect="/")
app.post("/fill", to=Shop.fill, id="a", create=True, redirect="/")
app.get("/forgets", to=Shop.forgets, id="a", create=True, view="note")
app.get("/notes/:id", to=Shop.page, view="note")
app.post("/notes/:id", to=Shop.note, create=True, redirect="/notes/:id")
app.get("/cache", to=Cache.page, id="a", create=True, view="note")
app.get("/greet")(lambda request: request.params["name"])
app.get("/framed")(lambda request: render("frame"))
app.get("/views/:name")(lambda request: render(request.params["name"]))
app.get("/stuck")(lambda request: threading.Event().wait())
"""
VIEWS = {
    "note": "note: {{ note }}",
    "frame": '<h1>Shop</h1>\n{% include "footer" %}',
    "footer": "<hr>\n<p>\n{{ telephone }}",
    "child": '{% extends "footer" %}',
    "layout": "{% block main %}{% endblock %}",
    "filler": '{% extends "layout" %}{% block main %}\n{{ telephone }}\n{% endblock %}',
    "macros": "{% macro contact() %}\n{{ telephone }}\n{% endmacro %}",
    "importer": '{% import "macros" as macros %}{{ macros.contact() }}',
}
SUSPENDED = "The object is suspended."


def write_app(project, app=APP):
    project.write("app.py", app)
    for name, source in VIEWS.items():
        project.write(f"views/{name}.html", source)


@pytest.fixture(scope="module")
def shop(module_project):
    write_app(module_project)
    return module_project


@pytest.fixture(scope="module")
def dev(shop):
    return shop.start("dev")


@pytest.fixture(scope="module")
def served(shop):
    return shop.start("serve", "--data", "served")


def shown(reply):
    """The text that a browser shows of a page."""
    assert reply.headers["Content-Type"] == "text/html; charset=utf-8"
    text = re.sub(r'<(style|title|script)\b.*?</\1>|<("[^"]*"|[^>])*>', " ", reply.text, flags=re.DOTALL)
    return " ".join(html.unescape(text).split())


def marked(reply):
    """The lines of source that a page points at, the nearest to the fault first."""
    return [html.unescape(line).split(None, 1)[1] for line in re.findall(r"<mark>(.*?)</mark>", reply.text)]


def way_back(reply):
    return html.unescape(re.search(r'<a id="back"[^>]* href="([^"]*)"', reply.text)[1])


def multipart(filename, content):
    parts = [('name="note"', "hello"), (f'name="photo"; filename="{filename}"', content)]
    body = "".join(f"--edge\r\nContent-Disposition: form-data; {names}\r\n\r\n{text}\r\n" for names, text in parts)
    return {"data": f"{body}--edge--\r\n", "headers": {"Content-Type": "multipart/form-data; boundary=edge"}}


@pytest.mark.parametrize("mode", ["dev", "served"])
def test_a_refusal_is_a_page_with_its_reason_and_no_source(request, mode):
    reply = request.getfixturevalue(mode).post("/buy", data={"item": "<b>thé</b>"}, headers=BROWSER)
    assert (reply.status, shown(reply)) == (422, "Not done We are out of <b>thé</b>. ← Back")


def test_a_reason_that_is_no_string_is_shown_too(served):
    reply = served.post("/haggle", headers=BROWSER)
    assert (reply.status, shown(reply)) == (422, 'Not done { "lowest": 7 } ← Back')


@pytest.mark.parametrize(
    ("referer", "back"),
    [
        ("{url}/menu?table=4&seat=2", "/menu?table=4&seat=2"),
        ("{url}//elsewhere.example/", "/"),
        ("http://elsewhere.example/menu", "/"),
        ("", "/"),
    ],
)
def test_the_way_back_stays_on_this_site(served, referer, back):
    assert way_back(served.post("/haggle", headers=BROWSER | {"Referer": referer.format(url=served.url)})) == back


@pytest.mark.parametrize("mode", ["dev", "served"])
@pytest.mark.parametrize("accept", [{}, {"Accept": "*/*"}, {"Accept": "application/json"}], ids=str)
def test_other_clients_get_no_page(request, mode, accept):
    server = request.getfixturevalue(mode)
    replies = [server.post("/buy", data={"item": "tea"}, headers=accept)]
    replies += [server.get(path, headers=accept) for path in ("/nowhere", "/forgets", "/buy", "/cache")]
    assert [(reply.status, reply.text) for reply in replies] == [
        (422, "We are out of tea.\n"),
        (404, "Not Found\n"),
        (404, "Not Found\n"),
        (405, "Method Not Allowed\n"),
        (409, f"{SUSPENDED}\n"),
    ]
    assert {reply.headers["Content-Type"] for reply in replies} == {"text/plain; charset=utf-8"}
    assert server.post("/haggle", headers=accept).json() == {"reason": {"lowest": 7}}


@pytest.mark.parametrize("mode", ["dev", "served"])
@pytest.mark.parametrize(
    ("headers", "status", "cause"),
    [
        ({"Origin": "http://localhost:1"}, 403, "cross-origin POST"),
        ({"Host": "demo.test"}, 403, "--allow-host"),
        ({"Content-Length": "999999999"}, 413, "max_body"),
    ],
    ids=["another origin", "another host", "too large"],
)
def test_a_request_that_reaches_no_handler_gets_the_same_page(request, mode, headers, status, cause):
    reply = request.getfixturevalue(mode).post("/buy", headers=BROWSER | headers)
    assert reply.status == status and cause in shown(reply) and "← Back" in shown(reply)


def test_a_page_keeps_the_headers_of_its_answer(served):
    reply = served.get("/buy", headers=BROWSER)
    assert (reply.status, reply.headers["Allow"], shown(reply)) == (405, "POST", "Method Not Allowed ← Back")


@pytest.mark.parametrize(
    ("path", "status", "cause", "line"),
    [
        ("/greet", 400, "'name'", 'app.get("/greet")(lambda request: request.params["name"])'),
        ("/nowhere", 404, "No route answers GET /nowhere", None),
        ("/notes/nobody", 404, "Shop/nobody", 'app.get("/notes/:id", to=Shop.page, view="note")'),
        ("/forgets", 404, "Shop.forgets returned None", "def forgets(self):"),
        ("/buy", 405, "No route answers GET /buy, which takes only POST", None),
        ("/cache", 409, "undefined_size", "self.size = undefined_size"),
    ],
    ids=["a missing field", "no route", "no object", "no return", "another method", "a failed on_load"],
)
def test_only_a_developer_sees_the_cause(dev, served, path, status, cause, line):
    for _ in range(2):  # the first request suspends the object, and the second finds it so
        reply = dev.get(path, headers=BROWSER)
        assert reply.status == status and cause in shown(reply)
        assert marked(reply)[:1] == ([line] if line else [])
    for reply in (dev.get(path, headers=TUNNEL), served.get(path, headers=BROWSER)):
        assert reply.status == status and shown(reply).endswith("← Back")
        assert not re.search(r"app\.py|_melee|<script", reply.text)
        assert status == 400 or cause not in shown(reply)


def test_a_timeout_shows_a_developer_where_the_request_was(shop):
    server = shop.start("dev", "--data", "hasty", "--timeout", "0.3")
    reply = server.get("/stuck", headers=BROWSER)
    assert (reply.status, marked(reply)) == (504, ['app.get("/stuck")(lambda request: threading.Event().wait())'])
    visitors, plain = server.get("/stuck", headers=TUNNEL), server.get("/stuck")
    assert visitors.status == plain.status == 504 and plain.headers["Content-Type"].startswith("text/plain")
    assert "app.py" not in shown(visitors) + plain.text


def test_an_undefined_name_is_blamed_on_the_included_view_that_has_it(dev):
    reply = dev.get("/framed", headers=BROWSER)
    message = html.unescape(re.search(r'role="alert">(.*?)</section>', reply.text, re.DOTALL)[1])
    assert "telephone" in message and "views/footer.html" in message
    assert (reply.status, marked(reply)[0]) == (500, "{{ telephone }}")


@pytest.mark.parametrize(("view", "culprit"), [("child", "footer"), ("filler", "filler"), ("importer", "macros")])
def test_so_is_one_in_a_layout_a_block_or_a_macro(dev, view, culprit):
    reply = dev.get(f"/views/{view}", headers=BROWSER)
    assert f"'telephone' is undefined in views/{culprit}.html" in shown(reply)
    assert marked(reply)[0] == "{{ telephone }}"


def test_a_migration_that_fails_on_an_objects_data_is_shown_at_its_line(project):
    write_app(project)
    project.write("db/objects/shop/001_items.sql", "CREATE TABLE items (name TEXT);")
    server = project.start("dev")
    assert server.post("/fill").status == 303
    unique = "CREATE UNIQUE INDEX one_each ON items (name);"
    project.write("db/objects/shop/002_unique.sql", f"ALTER TABLE items ADD price INTEGER;\n\n{unique}\n")
    server.wait_for_output("reloaded")
    for _ in range(2):
        reply = server.get("/notes/a", headers=BROWSER)
        assert marked(reply) == [unique]
        assert "db/objects/shop/002_unique.sql:3" in shown(reply) and "UNIQUE constraint failed" in shown(reply)


def test_a_file_that_is_posted_to_an_object_route_is_refused_with_the_way_out(served):
    reply = served.post("/notes/photo", **multipart("cat.png", "pixels"))
    assert reply.status == 400 and "Write a function" in reply.text and "request.files" in reply.text
    assert served.get("/notes/photo").status == 404


def test_a_file_field_that_was_left_empty_does_not_stop_an_object_route(served):
    assert served.post("/notes/empty", **multipart("", "")).status == 303
    assert served.get("/notes/empty").text == "note: hello"


def test_melee_dev_resumes_an_object_once_its_on_load_is_fixed(project):
    write_app(project)
    server = project.start("dev")
    assert server.get("/cache").status == 409
    project.write("app.py", APP.replace("undefined_size", "another_mistake"))
    server.wait_for_output("reloaded")
    wait_for(lambda: "name 'another_mistake' is not defined" in shown(server.get("/cache", headers=BROWSER)))
    project.write("app.py", APP.replace("undefined_size", "12"))
    server.wait_for_output("Cache/a loads again, and is resumed.")
    assert server.get("/cache").text == "note: 12"


def test_a_fix_that_was_saved_while_stopped_resumes_under_dev_and_not_under_serve(project):
    write_app(project)
    server = project.start("serve")
    assert server.get("/cache").status == 409
    server.stop()
    project.write("app.py", APP.replace("undefined_size", "12"))
    server = project.start("serve")
    assert server.get("/cache").status == 409
    server.stop()
    server = project.start("dev")
    assert wait_for(lambda: server.get("/cache").text == "note: 12")


@pytest.fixture
def refusing():
    """An app whose one route is refused."""
    app = App()

    @app.post("/buy")
    def buy(request):
        raise Reject("We are out of tea.")

    return app


@pytest.mark.parametrize("headers", [BROWSER, {}], ids=["a browser", "another client"])
@pytest.mark.parametrize(
    ("handler", "status", "text"),
    [
        (lambda request: f"Sorry. {request.error.reason}", 422, "Sorry. We are out of tea."),
        (lambda request, error: f"Alas. {error.reason}", 422, "Alas. We are out of tea."),
        (lambda request: Response("Later.", status=409), 409, "Later."),
        (lambda request: halt(403, "Never."), 403, "Never."),
    ],
    ids=["request.error", "a parameter", "a status", "a halt"],
)
def test_an_app_can_answer_a_refusal_itself(refusing, handler, status, text, headers):
    refusing.rejected(handler)
    with refusing.sandbox() as box:
        reply = box.client.post("/buy", headers=headers)
    assert (reply.status, reply.text) == (status, text)


def test_the_handler_of_refusals_hears_of_a_methods_and_can_use_the_session(project):
    handler = """
@app.rejected
def sorry(request, error):
    request.session["why"] = error.reason
    return redirect("/why")

app.get("/why")(lambda request: request.session["why"])
"""
    write_app(project, APP.replace("Reject, render", "Reject, redirect, render") + handler)
    server = project.start("serve")
    reply = server.post("/haggle", headers=BROWSER)
    assert (reply.status, reply.headers["Location"]) == (303, "/why")
    assert server.get("/why", headers={"Cookie": reply.headers["Set-Cookie"].split(";")[0]}).json() == {"lowest": 7}
    assert [server.get(path).status for path in ("/nowhere", "/greet", "/cache", "/framed")] == [404, 400, 409, 500]


def test_a_fault_in_the_handler_of_refusals_goes_to_the_handler_of_errors(refusing):
    refusing.rejected(lambda request: 1 / 0)
    refusing.error(lambda request, error: type(error).__name__)
    with refusing.sandbox() as box:
        reply = box.client.post("/buy")
    assert (reply.status, reply.text) == (500, "ZeroDivisionError")
