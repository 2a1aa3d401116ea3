"""Patterns, what a handler returns, filters, and the handlers for what is missing or goes wrong."""

import pytest

import melee
from melee import App, BuildError, Durable, Reject, Response, halt, redirect


class Till(Durable):
    def total(self):
        return 0

    def refuse(self, reason):
        raise Reject(reason)

    def crash(self):
        raise ValueError("the drawer is stuck")


@pytest.fixture
def app():
    return App(classes=[Till])


def ask(app, path="/", method="GET", **options):
    with app.sandbox() as box:
        return box.client.request(method, path, **options)


def declare(app, kind):
    return app.get("/") if kind == "route" else getattr(app, kind)


def says(text):
    return lambda request: text


def echo(request):
    return dict(request.params)


@pytest.mark.parametrize("verb", ["GET", "POST", "PUT", "PATCH", "DELETE"])
def test_each_verb_has_its_own_route(app, verb):
    for name in ("get", "post", "put", "patch", "delete"):
        getattr(app, name)("/")(says(name))
    assert ask(app, "/", verb).text == verb.lower()


@pytest.mark.parametrize(
    ("pattern", "path", "params"),
    [
        ("/u/:name", "/u/ann", {"name": "ann"}),
        ("/u/:name/p/:post", "/u/ann/p/7", {"name": "ann", "post": "7"}),
        ("/u/:name", "/u/a%2Fb%20c+d%25", {"name": "a/b c+d%"}),
        ("/u/:name", "/u/%2541", {"name": "%41"}),
        ("/u/:name", "/u/zoë🙂", {"name": "zoë🙂"}),
        ("/u/:name", "/u/v1.2", {"name": "v1.2"}),
        ("/f/*rest", "/f/a/b/c.txt", {"rest": "a/b/c.txt"}),
        ("/f/*rest", "/f/", {"rest": ""}),
        ("/:top/*rest", "/a/b/c", {"top": "a", "rest": "b/c"}),
        ("/café", "/caf%C3%A9", {}),
    ],
)
def test_a_pattern_gives_its_parameters_decoded_once(app, pattern, path, params):
    app.get(pattern)(echo)
    assert ask(app, path).json() == params


@pytest.mark.parametrize("path", ["/u", "/u/", "/u/ann/", "/u/ann/more", "/U/ann", "//u/ann"])
def test_a_parameter_is_exactly_one_part_of_the_path(app, path):
    app.get("/u/:name")(echo)
    assert ask(app, path).status == 404


def test_text_wins_over_a_parameter_and_a_parameter_over_the_rest(app):
    for pattern in ("/a/*rest", "/a/:name", "/a/new", "/a/:name/edit"):
        app.get(pattern)(says(pattern))
    answers = [ask(app, path).text for path in ("/a/new", "/a/x", "/a/x/y", "/a/new/edit")]
    assert answers == ["/a/new", "/a/:name", "/a/*rest", "/a/:name/edit"]


def test_one_function_can_answer_two_routes(app):
    app.get("/a")(app.post("/b")(says("both")))
    assert (ask(app, "/a").text, ask(app, "/b", "POST").text) == ("both", "both")


def test_a_wrong_verb_is_405_with_the_verbs_of_every_route_that_fits(app):
    app.get("/a/new")(echo)
    app.delete("/a/:name")(echo)
    reply = ask(app, "/a/new", "PUT")
    assert (reply.status, reply.headers["Allow"]) == (405, "DELETE, GET, HEAD")
    assert ask(app, "/a/old").headers["Allow"] == "DELETE"


def test_head_is_get_without_the_body(app):
    app.get("/")(says("héllo"))
    reply = ask(app, "/", "HEAD")
    assert (reply.status, reply.headers["Content-Length"], reply.text) == (200, "6", "")


@pytest.mark.parametrize(
    ("result", "status", "kind", "body"),
    [
        ("<b>é</b>", 200, "text/html; charset=utf-8", "<b>é</b>".encode()),
        ("", 200, "text/html; charset=utf-8", b""),
        ({"a": [1, None]}, 200, "application/json", b'{"a": [1, null]}'),
        ([], 200, "application/json", b"[]"),
        (b"\x00\xff", 200, "application/octet-stream", b"\x00\xff"),
        (None, 204, None, b""),
        (Response("a,b", status=201, headers={"Content-Type": "text/csv"}), 201, "text/csv", b"a,b"),
        (Response("whole", headers={"Content-Length": "2"}), 200, "text/html; charset=utf-8", b"whole"),
    ],
)
def test_what_a_handler_returns_decides_the_response(app, result, status, kind, body):
    app.get("/")(says(result))
    reply = ask(app)
    assert (reply.status, reply.headers.get("Content-Type"), reply.body) == (status, kind, body)


@pytest.mark.parametrize("result", [42, ("body", 200), True])
def test_any_other_result_is_an_error_that_lists_the_right_ones(app, caplog, result):
    app.get("/")(says(result))
    assert ask(app).status == 500
    assert "returns a str, dict, list, bytes, None or Response" in caplog.text


def test_a_redirect_is_303_and_encodes_only_what_a_url_cannot_hold(app):
    app.post("/")(says(redirect("/café au lait?q=a%20b&n=1#top")))
    reply = ask(app, "/", "POST")
    assert (reply.status, reply.headers["Location"]) == (303, "/caf%C3%A9%20au%20lait?q=a%20b&n=1#top")


@pytest.mark.parametrize(("body", "text"), [(None, "Forbidden\n"), ("No.", "No."), ({"no": 1}, '{"no": 1}')])
def test_halt_ends_the_request_with_its_status(app, body, text):
    app.get("/")(lambda request: [halt(403, body), "not reached"])
    reply = ask(app)
    assert (reply.status, reply.text) == (403, text)


def test_filters_run_in_order_before_the_route_and_see_its_parameters(app):
    seen = []
    app.before(lambda request: seen.append(f"first {request.params['name']}"))
    app.before(lambda request: seen.append("second"))
    app.get("/:name")(lambda request: seen.append("route"))
    ask(app, "/ann")
    assert seen == ["first ann", "second", "route"]


@pytest.mark.parametrize(("guard", "status"), [(lambda request: halt(401), 401), (says(redirect("/login")), 303)])
@pytest.mark.parametrize("path", ["/", "/no/such/page"])
def test_a_filter_that_halts_or_answers_stops_all_that_follows(app, guard, status, path):
    seen = []
    app.before(guard)
    app.before(seen.append)
    app.get("/")(seen.append)
    assert (ask(app, path).status, seen) == (status, [])


@pytest.mark.parametrize("path", ["/no-route", "/halts", "/no-object"])
def test_not_found_answers_everything_that_is_missing(app, path):
    app.get("/halts")(lambda request: halt(404))
    app.get("/no-object")(lambda request: Till.get("none", create=False).total())
    assert ask(app, path).status == 404
    app.not_found(lambda request: f"Nothing at {request.path}")
    reply = ask(app, path)
    assert (reply.status, reply.text) == (404, f"Nothing at {path}")


@pytest.mark.parametrize(
    ("answer", "status"),
    [(Response("gone", status=410), 410), (Response("ok", status=200), 200), (redirect("/"), 303), (Response(), 404)],
)
def test_not_found_is_404_unless_it_says_otherwise(app, answer, status):
    app.not_found(says(answer))
    assert ask(app, "/missing").status == status


def test_an_uncaught_error_is_500_with_the_detail_in_the_log_alone(app, caplog):
    app.get("/")(lambda request: Till.get("a").crash())
    reply = ask(app)
    assert (reply.status, reply.text) == (500, "Internal Server Error\n")
    assert "ValueError: the drawer is stuck" in caplog.text


@pytest.mark.parametrize("where", ["before", "route", "not_found"])
def test_the_error_handler_is_given_what_was_raised(app, where):
    declare(app, where)(lambda request: 1 / 0)
    app.error(lambda request: f"Sorry: {type(request.error).__name__}")
    reply = ask(app)
    assert (reply.status, reply.text) == (500, "Sorry: ZeroDivisionError")


def test_the_error_handler_may_choose_the_status(app):
    app.get("/")(lambda request: Till.get("a").crash())
    app.error(lambda request: Response({"was": request.error.remote_class}, status=502))
    reply = ask(app)
    assert (reply.status, reply.json()) == (502, {"was": "ValueError"})


def test_an_error_handler_that_raises_gives_a_plain_500_and_both_errors_are_logged(app, caplog):
    app.get("/")(lambda request: 1 / 0)
    app.error(lambda request: [][0])
    assert ask(app).status == 500
    assert "ZeroDivisionError" in caplog.text and "IndexError" in caplog.text


def test_an_uncaught_reject_is_422_with_its_reason(app):
    app.post("/")(lambda request: Till.get("a").refuse(request.json()))
    app.error(says("not for refusals"))
    words, shaped = ask(app, "/", "POST", json="<b>closed</b>"), ask(app, "/", "POST", json={"short": 3})
    assert (words.status, words.text.strip()) == (422, "<b>closed</b>")
    assert words.headers["Content-Type"].startswith("text/plain")
    assert (shaped.status, shaped.json()) == (422, {"reason": {"short": 3}})


def test_an_uncaught_suspension_is_409_without_its_cause(app):
    app.get("/")(lambda request: {"total": Till.get("a").total()})
    with app.sandbox() as box:
        melee.send(Till.get("a").crash, request_id="1")
        reply = box.client.get("/")
    assert reply.status == 409
    assert "drawer" not in reply.text


@pytest.mark.parametrize(
    ("pattern", "fault"),
    [
        ("users", 'starts with "/"'),
        ("", 'starts with "/"'),
        ("/a?b=1", "no query"),
        ("/*rest/edit", "last part"),
        ("/:a/:a", "name of its own"),
        ("/:name.json", "whole part"),
        ("/_melee/x", "melee's own"),
        ("/taken/:other", "already answers"),
        ("/users/<name>", ":name"),
        ("/users/{name}", ":name"),
    ],
)
def test_a_pattern_that_cannot_work_is_a_build_fault(app, pattern, fault):
    app.get("/taken/:name")(echo)
    app.get(pattern)(echo)
    with pytest.raises(BuildError, match=r"test_routes\.py:\d+: ") as raised:
        app.sandbox().close()
    assert fault in str(raised.value)


def test_an_async_handler_is_a_build_fault(app):
    @app.get("/")
    async def home(request):
        pass

    with pytest.raises(BuildError, match="home is async"):
        app.sandbox()


@pytest.mark.parametrize("kind", ["route", "before", "not_found"])
def test_a_handler_that_takes_no_request_is_a_build_fault(app, kind):
    def home():
        pass

    declare(app, kind)(home)
    with pytest.raises(BuildError, match=r"home.*request"):
        app.sandbox().close()


@pytest.mark.parametrize(
    ("name", "values"), [("Vary", ["Cookie", "Accept"]), ("Link", ["</a.css>; rel=preload", "</b>; rel=next"])]
)
def test_a_header_that_is_given_twice_keeps_both_values(app, name, values):
    app.get("/")(says(Response("text", headers=[(name, values[0]), (name.lower(), values[1])])))
    assert ask(app).headers[name] == ", ".join(values)


def test_a_content_type_among_pairs_of_headers_replaces_the_implied_one(app):
    app.get("/")(says(Response("a,b", headers=[("Vary", "A"), ("Content-Type", "text/csv"), ("Vary", "B")])))
    assert ask(app).headers["Content-Type"] == "text/csv"
