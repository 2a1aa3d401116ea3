"""What `melee dev` shows of an error, to whom, and stopping at a breakpoint."""

import html
import re
import subprocess
import threading

import pytest
from form import OUR_CODE
from support import Project

FILES = {
    "app.py": """
        import json
        from lib.shop import Shop
        from melee import App, render

        app = App()

        @app.get("/sell")
        def sell(request):
            return Shop.get("a").sell(request.params.get("item", "tea"))

        @app.get("/page")
        def page(request):
            return render("page", price=None)

        @app.get("/library")
        def library(request):
            return json.loads("{")

        @app.get("/chained")
        def chained(request):
            try:
                return {}["the first cause"]
            except KeyError as error:
                raise RuntimeError("the second") from error

        @app.get("/endless")
        def endless(request):
            return endless(request)

        app.get("/forgets", to=Shop.forgets, view="page", id="a", create=True)
        app.get("/number")(lambda request: 42)
        app.get("/exits")(lambda request: exit(3))
    """,
    "lib/shop.py": """
        from melee import Durable

        class Shop(Durable):
            def sell(self, item):
                return Stock.get("a").take(item)

            def forgets(self):
                return {}

        class Stock(Durable):
            def take(self, item):
                raise LookupError(f"out of {item}")  # <i>remark</i>
    """,
    "views/page.html": '{# locals: price #}\n{% include "part" %}',
    "views/part.html": "<h1>Price</h1>\n<p>\n{{ price + 1 }}",
}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("shop"))
    for name, text in FILES.items():
        project.write(name, text)
    yield project
    project.close()


@pytest.fixture(scope="module")
def server(shop):
    return shop.start("dev")


def places(reply):
    assert reply.status == 500
    return re.findall(r"[\w/.]+\.(?:py|html):\d+", reply.text)


def marked(reply):
    return [html.unescape(line).split(None, 1)[1] for line in re.findall(r"<mark>(.*?)</mark>", reply.text)]


def test_the_page_follows_the_users_frames_across_handles_with_their_source(server):
    reply = server.get("/sell")
    assert sorted(places(reply)) == ["app.py:9", "lib/shop.py:12", "lib/shop.py:5"]
    assert 'return Stock.get("a").take(item)' in marked(reply)
    assert "LookupError" in reply.text and "out of tea" in reply.text and "GET /sell" in reply.text


def test_the_terminal_has_the_same_frames_and_none_of_ours(server):
    server.get("/sell?item=jam")
    server.wait_for_output("LookupError: out of jam")
    assert 'shop.py", line 12, in take' in server.output and OUR_CODE not in server.output


def test_the_page_reaches_the_line_of_a_template(server):
    reply = server.get("/page")
    assert sorted(places(reply)) == ["app.py:13", "views/page.html:2", "views/part.html:3"]
    assert "{{ price + 1 }}" in marked(reply)


def test_a_librarys_frames_are_folded_away(server):
    reply = server.get("/library")
    assert places(reply) == ["app.py:17"] and "JSONDecodeError" in reply.text


def test_the_page_shows_what_an_error_was_raised_from(server):
    reply = server.get("/chained")
    assert "app.py:22" in places(reply) and "KeyError" in reply.text


def test_an_error_with_no_frame_of_the_users_points_at_the_route(server):
    forgets, number = server.get("/forgets"), server.get("/number")
    assert all(part in forgets.text for part in ("Shop.forgets", "price", "views/page.html"))
    assert "app.py:30" in places(forgets) and "app.py:31" in places(number)


@pytest.mark.parametrize(("path", "name"), [("/endless", "RecursionError"), ("/exits", "SystemExit")])
def test_runaway_recursion_and_exit_are_pages_like_any_other(server, path, name):
    reply = server.get(path)
    assert name in reply.text and 0 < len(places(reply)) < 50


def test_markup_in_a_message_or_in_source_stays_text(server):
    reply = server.get("/sell?item=%3Cimg%20src=x%3E")
    assert "out of &lt;img src=x&gt;" in reply.text and "&lt;i&gt;remark" in reply.text
    assert "<img" not in reply.text and "<i>" not in reply.text


@pytest.mark.parametrize("headers", [{"X-Forwarded-For": "192.0.2.7"}, {"Host": "192.0.2.7"}], ids=str)
def test_a_visitor_through_a_tunnel_sees_no_detail(server, headers):
    reply = server.get("/sell", headers=headers)
    assert (reply.status, reply.text) == (500, "Internal Server Error\n")


def test_a_visitor_sees_nothing_of_code_that_does_not_build(project):
    project.write("app.py", "secret = (")
    server = project.start("dev")
    assert "secret" in server.get("/").text
    assert server.get("/", headers={"Via": "1.1 tunnel"}).text == "Internal Server Error\n"


def test_melee_serve_shows_the_detail_in_the_terminal_alone(shop):
    server = shop.start("serve", "--data", "served")
    reply = server.get("/sell")
    assert (reply.status, reply.text) == (500, "Internal Server Error\n")
    page = server.get("/sell", headers={"Accept": "text/html", "Sec-Fetch-Dest": "document"})
    words = re.sub(r"<(style|title)>.*?</\1>|<(\"[^\"]*\"|[^>])*>", "", page.text, flags=re.DOTALL).split()
    assert (page.status, " ".join(words)) == (500, "Internal Server Error ← Back")
    assert not re.search(r"LookupError|out of tea|\.py|_melee|<script", page.text)
    server.wait_for_output("LookupError: out of tea", count=2)


@pytest.mark.slow
def test_a_breakpoint_in_a_route_or_a_method_is_held_past_the_deadline(project):
    project.write(
        "app.py",
        """
        import pdb  # now, since a busy machine could take the whole timeout over it
        from melee import App, Durable

        app = App()

        class Safe(Durable):
            def open(self, code):
                breakpoint()
                return self.storage.put("code", code)

        @app.get("/")
        def home(request):
            code = 41
            breakpoint()
            return [Safe.get("a").open(code + 1)]

        app.get("/other")(lambda request: "served")
        """,
    )
    project.env.pop("PYTHONBREAKPOINT", None)
    server, replies = project.start("dev", "--timeout", "1", stdin=subprocess.PIPE), []
    visitor = threading.Thread(target=lambda: replies.append(server.get("/")))
    visitor.start()
    with server.process.stdin as keyboard:
        for function, code in (("home", 41), ("open", 42)):
            server.wait_for_output(f"){function}()")
            assert server.get("/other").text == "served"
            keyboard.write(b"!import time; time.sleep(1.2)\np f'the code is {code}'\ncontinue\n")
            keyboard.flush()
            server.wait_for_output(f"the code is {code}")
        visitor.join()
    assert [(reply.status, reply.text) for reply in replies] == [(200, "[42]")]
