"""A live page is one visitor's, and reloads whole when another signs in, in headless Chromium."""

import pytest
from browsing import see

APP = """
import itertools

from melee import App, Durable

app = App()
requests = itertools.count()

class Inbox(Durable):
    def page(self, params):
        return {"user": params["user"], "names": " ".join(params)}

@app.before
def identify(request):
    request.params["user"] = request.session.get("user") or request.cookies.get("user", "nobody")
    if "counted" in request.query:
        request.params["count"] = str(next(requests))
    if "restless" in request.query:
        request.session["count"] = request.params["count"]

app.get("/shared", to=Inbox.page, id="all", create=True, view="inbox", live=True)
app.get("/own/:user", to=Inbox.page, create=True, view="inbox", live=True)
app.get("/login/:name")(lambda request: request.session.update(user=request.params["name"]) or "Welcome")
"""
VIEW = """<!doctype html><h1>Signed in as {{ user }}</h1><input>
<p data-live>Mail for {{ user }}</p><p id="names" data-live>{{ names }}</p>"""
# Counts the times that a stream has given the page, since the page was loaded.
COUNT_UPDATES = """window.updates = 0;
window.EventSource = class extends EventSource {
    constructor(url) { super(url), this.addEventListener("message", () => window.updates++) }
}"""


@pytest.fixture(scope="module")
def server(module_project):
    module_project.write("app.py", APP)
    module_project.write("views/inbox.html", VIEW)
    return module_project.start("serve")


@pytest.fixture
def page(strict_page):
    strict_page.add_init_script(COUNT_UPDATES)
    return strict_page


def open_and_type(page, url):
    page.goto(url)
    page.wait_for_function("updates")
    page.fill("input", "private")


def come_back(page):
    page.evaluate("updates = 0, dispatchEvent(new Event('focus'))")


@pytest.mark.parametrize("path", ["/shared", "/own/me"])
def test_a_sign_in_in_another_tab_reloads_the_page_whole_and_drops_its_draft(server, page, path):
    other = page.context.new_page()
    other.goto(f"{server.url}/login/ann")
    open_and_type(page, server.url + path)
    other.goto(f"{server.url}/login/bob")
    see(page, "Signed in as bob")
    assert "Mail for bob" in page.inner_text("body") and page.input_value("input") == ""


def test_so_does_a_cookie_of_the_apps_own_once_the_visitor_comes_back(server, page):
    open_and_type(page, f"{server.url}/shared")
    page.context.add_cookies([{"name": "user", "value": "cy", "url": server.url}])
    come_back(page)
    see(page, "Signed in as cy")


def test_another_cookie_reloads_nothing_and_the_method_gets_no_param_of_melees(server, page):
    open_and_type(page, f"{server.url}/shared?tab=1#top")
    page.context.add_cookies([{"name": "theme", "value": "dark", "url": server.url}])
    come_back(page)
    page.wait_for_function("updates")
    assert (page.input_value("input"), page.inner_text("#names")) == ("private", "tab user")


@pytest.mark.parametrize("query", ["counted", "counted&restless"])
def test_a_filter_that_differs_at_each_request_does_not_keep_a_page_reloading(server, page, query):
    open_and_type(page, f"{server.url}/shared?{query}")
    come_back(page)
    page.wait_for_function("updates")
    assert page.input_value("input") == "private"
