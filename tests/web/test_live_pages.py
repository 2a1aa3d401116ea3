"""Live pages in Chromium and Firefox stay current, and say when they are stale or have ended.

With MELEE_LONG=1 more of them run in Firefox too.
"""

import json
import random
import signal

import pytest

from web.board_app import A, B, C, in_both_browsers, run, visit, write_app


@pytest.fixture(scope="module")
def server(module_project):
    write_app(module_project)
    return module_project.start("serve")


def until(tab, condition):
    tab.evaluate(f"until(() => {condition})")


def test_twenty_visible_pages_stay_current_and_leave_room_for_other_requests(server, tab):
    tab.goto(f"{server.url}/helpers.html")
    ids = [f"{random.random()}" for _ in range(20)]
    frames = "".join(f'<iframe src="/definitions/{id}"></iframe>' for id in ids)
    tab.evaluate(f"document.body.innerHTML = {json.dumps(frames)}")
    pages = "[...document.querySelectorAll('iframe')].map(frame => frame.contentDocument)"
    until(tab, f"{pages}.every(page => revision(page))")
    for revision in ("first", "second"):
        tab.evaluate(f"Promise.all({json.dumps(ids)}.map(id => post(`/set/${{id}}`, {{revision: '{revision}'}})))")
        until(tab, f"{pages}.every(page => revision(page) == '{revision}')")
    assert not tab.evaluate(f"{pages}.some(page => page.documentElement.hasAttribute('data-stale'))")
    server.post(f"/end/{ids[-1]}")  # whose page is too young to have kept its stream
    until(tab, f"{pages}.at(-1).documentElement.hasAttribute('data-ended')")
    assert server.get(f"/exists/{ids[-1]}").json() == [False]


def test_a_guarded_page_stops_at_a_sign_out_and_goes_on_at_a_sign_in(server, tab):
    tab.goto(f"{server.url}/helpers.html")
    run(tab, "post", "/login")
    tab.goto(f"{server.url}/definitions/private")
    run(tab, "change", [A])
    run(tab, "post", "/logout")
    until(tab, "has('data-stale')")
    tab.evaluate(
        """window.EventSource = class extends EventSource {
            constructor(url) { super(url), this.addEventListener("error", () => window.wasRefused = true) }
        }, null"""
    )
    server.post("/set/private", json_body={"rows": [B], "revision": "secret"})
    until(tab, "window.wasRefused")
    assert tab.evaluate("[document.querySelector('dt').textContent, has('data-stale')]") == ["apple", True]
    run(tab, "post", "/login")
    until(tab, "revision() == 'secret' && !has('data-stale')")


def test_a_page_says_that_it_is_stale_while_its_server_is_down_and_keeps_its_draft(project, tab):
    write_app(project)
    server = project.start("serve")
    visit(tab, server, "items_with_ids")
    run(tab, "change", [A, B])
    run(tab, "fill", 1, "mine")
    assert not run(tab, "has", "data-stale")
    server.kill()
    until(tab, "has('data-stale')")
    project.start("serve", "--port", str(server.port))
    until(tab, "!has('data-stale')")
    run(tab, "change", [B | {"title": "reworded"}, C])
    assert run(tab, "entered") == ["mine", ""]
    tab.goto("about:blank")  # so that it does not go on asking a port that is free again


def test_a_page_says_that_it_is_stale_when_its_server_falls_silent(server, page):
    page.clock.install()
    visit(page, server, "definitions")
    run(page, "change", [A])
    server.process.send_signal(signal.SIGSTOP)
    try:
        page.clock.fast_forward(60_000)
        assert run(page, "has", "data-stale")
    finally:
        server.process.send_signal(signal.SIGCONT)
    page.wait_for_selector("html:not([data-stale])")


@pytest.mark.parametrize("rows", ["raise", [{}], None], ids=["its method raises", "its view fails", "it is not found"])
def test_a_page_that_can_no_longer_be_made_is_stale_and_tells_a_visitor_no_more(server, tab, rows):
    id = visit(tab, server, "definitions")
    run(tab, "change", [A])
    server.post(f"/set/{id}", json_body={"rows": rows})
    until(tab, "has('data-stale')")
    assert tab.evaluate("document.documentElement.innerText.trim()") == "apple"
    run(tab, "change", [B])
    assert not run(tab, "has", "data-stale")


def test_under_melee_dev_a_page_shows_its_error_as_text_until_that_is_mended(project, chromium):
    write_app(project)
    server = project.start("dev")
    id = visit(chromium, server, "definitions")
    run(chromium, "change", [A])
    server.post(f"/set/{id}", json_body={"rows": "raise"})
    assert "ValueError: the <b>ledger</b> is torn" in chromium.get_by_role("alert").inner_text()
    assert run(chromium, "has", "data-stale")
    run(chromium, "change", [B])
    assert chromium.get_by_role("alert").count() == 0 and not run(chromium, "has", "data-stale")
    chromium.goto("about:blank")


@in_both_browsers
def test_a_page_ends_with_its_object(server, tab):
    id = visit(tab, server, "definitions")
    run(tab, "change", [A])
    server.post(f"/end/{id}")
    until(tab, "has('data-ended')")
    assert server.get(f"/exists/{id}").json() == [False]


def test_a_scripts_own_event_source_stops_and_does_not_make_a_destroyed_object_again(server, firefox):
    firefox.goto(f"{server.url}/helpers.html")
    firefox.evaluate("window.seen = [], (window.source = new EventSource('/events/own')).onmessage = e => seen.push(e)")
    until(firefox, "seen.length")
    assert server.get("/exists/own").json() == [True]
    server.post("/end/own")
    until(firefox, "source.readyState == EventSource.CLOSED")
    assert firefox.evaluate("seen.length") == 1 and server.get("/exists/own").json() == [False]
