"""Routes that name an object's method in place of a function."""

from urllib.parse import quote, urljoin, urlsplit

import pytest

import melee
from melee import App, BuildError, Durable, Reject, halt


class Lesson(Durable):
    def give(self, result):
        self.storage.put("result", result)

    def show(self):
        return self.storage.get("result")

    def name(self):
        return {"title": self.id}

    def echo(self, params):
        self.storage.put("result", params)
        return {"title": "kept"}

    def optional(self, params=None):
        return {"title": params["lesson"]}

    def refuse(self):
        self.storage.put("result", "spoiled")
        raise Reject("not yet")

    def pair(self, first, second):
        raise ValueError(first)

    def on_timer(self):
        pass

    def _private(self):
        pass


class Quiz(Lesson):
    pass


class Stranger(Durable):
    def show(self):
        pass


@pytest.fixture
def app(project):
    project.write("views/lesson.html", "{# locals: title #}{{ title }}")
    project.write("views/long.html", "{# locals: title, body #}{% if title %}{{ body }}{% endif %}")
    app = App(classes=[Lesson, Quiz], root=project.root)
    app.not_found(lambda request: "No such lesson")
    return app


@pytest.fixture
def melee_app(app):
    app.get("/show/:lesson", to=Lesson.show, view="lesson")
    app.get("/long/:lesson", to=Lesson.show, view="long")
    app.get("/name/:lesson", to=Lesson.name, view="lesson", create=True)
    app.get("/rest/*lesson", to=Lesson.name, view="lesson", create=True)
    app.get("/optional/:lesson", to=Lesson.optional, view="lesson", create=True)
    app.get("/quiz/:quiz", to=Quiz.name, view="lesson", create=True)
    app.get("/named/:course/:lesson", to=Lesson.name, view="lesson", id=":lesson", create=True)
    app.get("/both/:course/:lesson", to=Lesson.name, view="lesson", id=(":course", ":lesson"), create=True)
    app.get("/mixed/:lesson", to=Lesson.name, view="lesson", id=("math", ":lesson"), create=True)
    app.get("/fixed/:ignored", to=Lesson.name, view="lesson", id="main", create=True)
    app.get("/board", to=Lesson.name, view="lesson", id="board")
    app.post("/echo/:course/:lesson", to=Lesson.echo, view="lesson", id=(":course", ":lesson"), create=True)
    app.post("/done/:lesson", to=Lesson.show, redirect="/l/:lesson/:next?from=:lesson")
    app.post("/go/:lesson", to=Lesson.show, redirect="/:first/:second")
    app.post("/away/:lesson", to=Lesson.show, redirect="https://school.test:8443/:lesson")
    app.post("/refuse/:lesson", to=Lesson.refuse, redirect="/")
    app.before(lambda request: halt(401) if "stranger" in request.query else None)
    return app


def ids(cls=Lesson):
    return [row["id"] for row in cls.list()]


def test_the_results_keys_are_the_views_locals(client):
    Lesson.get("intro").give({"title": "<Sums>", "unused": 1})
    reply = client.get("/show/intro")
    assert (reply.status, reply.text) == (200, "&lt;Sums&gt;")


@pytest.mark.parametrize(
    ("method", "path"),
    [("GET", "/show/typed"), ("HEAD", "/show/typed"), ("GET", "/board"), ("POST", "/done/typed?next=1")],
)
def test_a_typed_url_makes_no_object(sandbox, method, path):
    reply = sandbox.client.request(method, path)
    assert (reply.status, reply.text) == (404, "" if method == "HEAD" else "No such lesson")
    assert ids() == [] and not list(sandbox.data.glob("objects/*/*"))


def test_with_create_the_first_visit_makes_the_object(client):
    assert [client.get("/name/intro").text for _ in range(2)] == ["intro", "intro"]
    assert ids() == ["intro"]


def test_a_destroyed_object_is_not_found_again(sandbox):
    Lesson.get("intro").give({"title": "Sums"})
    sandbox.operator.destroy(Lesson, "intro")
    assert (sandbox.client.get("/show/intro").status, ids()) == (404, [])


def test_none_is_answered_by_not_found(client):
    Lesson.get("intro").give(None)
    reply = client.get("/show/intro")
    assert (reply.status, reply.text) == (404, "No such lesson")


@pytest.mark.parametrize("result", [{"title": ""}, {}])
def test_a_missing_local_is_an_error_that_names_method_key_and_template(client, caplog, result):
    Lesson.get("intro").give(result)
    assert client.get("/long/intro").status == 500
    assert all(part in caplog.text for part in ("Lesson.show", "'body'", "views/long.html"))


@pytest.mark.parametrize("result", [[], "text", 0, False])
def test_a_view_needs_a_dict(client, caplog, result):
    Lesson.get("intro").give(result)
    assert client.get("/show/intro").status == 500
    assert "Lesson.show" in caplog.text and "a dict or None" in caplog.text


def test_filters_and_the_cross_origin_check_come_before_the_object(client):
    assert client.post("/echo/a/b?stranger").status == 401
    assert client.post("/echo/a/b", headers={"Sec-Fetch-Site": "cross-site"}).status == 403
    assert client.post("/echo/a/b?bad=%ff").status == 400
    assert ids() == []


def test_a_method_with_a_parameter_gets_the_merged_params(client):
    client.post("/echo/math/intro?lesson=query&a=query", data={"course": "form", "a": "form", "b": "form"})
    assert Lesson.get(("math", "intro")).show() == {"course": "math", "lesson": "intro", "a": "query", "b": "form"}
    assert client.get("/optional/intro").text == "intro"


def test_a_json_body_is_not_among_the_params(client):
    client.post("/echo/math/intro", json={"a": "json"})
    assert Lesson.get(("math", "intro")).show() == {"course": "math", "lesson": "intro"}


@pytest.mark.parametrize(
    ("path", "id"),
    [
        ("/name/intro?lesson=other", "intro"),
        ("/rest/a/b", "a/b"),
        ("/named/math/intro", "intro"),
        ("/both/math/intro", "math/intro"),
        ("/both/a%2Fb/c%20d", "a%2Fb/c%20d"),
        ("/mixed/intro", "math/intro"),
        ("/fixed/anything", "main"),
    ],
)
def test_the_id_is_a_parameter_several_or_fixed(client, path, id):
    assert (client.get(path).text, ids()) == (id, [id])


def test_composite_ids_do_not_collide_and_a_handle_reaches_the_same_objects(client):
    pairs = [("a/b", "c"), ("a", "b/c"), ("a%2Fb", "c")]
    for course, lesson in pairs:
        client.post(f"/echo/{quote(course, safe='')}/{quote(lesson, safe='')}")
    assert [tuple(Lesson.get(pair, create=False).show().values()) for pair in pairs] == pairs


@pytest.mark.parametrize("id", ["a b", "a+b", "100%", "a/b", "..", "../../x", "-rf", "🙂", "a\nb", "a\0b", "x" * 1024])
def test_any_id_works_through_a_route_inside_the_data_folder(sandbox, id):
    assert sandbox.client.get(f"/name/{quote(id, safe='')}").text == Lesson.get(id, create=False).name()["title"] == id
    assert len(list(sandbox.data.glob("objects/Lesson/*.sqlite"))) == 1


@pytest.mark.parametrize("path", ["/rest/", "/name/" + "x" * 1025], ids=["empty", "long"])
def test_what_cannot_be_an_id_is_not_found(client, path):
    assert (client.get(path).text, ids()) == ("No such lesson", [])


def test_an_inherited_method_reaches_the_subclass(client):
    client.get("/quiz/first")
    assert (ids(Quiz), ids(Lesson)) == (["first"], [])


@pytest.mark.parametrize(
    ("result", "location"),
    [
        ({"next": 7}, "/l/intro/7?from=intro"),
        ({"next": 0, "lesson": "made"}, "/l/made/0?from=made"),
        ({"next": "a/b?c#d é%:lesson"}, "/l/intro/a%2Fb%3Fc%23d%20%C3%A9%25%3Alesson?from=intro"),
        ({"other": 1}, "/l/intro/form?from=intro"),
        (None, "/l/intro/form?from=intro"),
        (True, "/l/intro/form?from=intro"),
    ],
)
def test_a_redirect_is_filled_from_the_result_and_then_the_params(client, result, location):
    Lesson.get("intro").give(result)
    reply = client.post("/done/intro", data={"next": "form"})
    assert (reply.status, reply.headers["Location"]) == (303, location)


def test_a_redirect_may_name_a_fixed_host(client):
    Lesson.get("intro").give(None)
    assert client.post("/away/intro").headers["Location"] == "https://school.test:8443/intro"


def test_a_name_that_nothing_fills_is_an_error_that_names_it(client, caplog):
    Lesson.get("intro").give(None)
    assert client.post("/done/intro").status == 500
    assert ":next" in caplog.text and "Lesson.show" in caplog.text


@pytest.mark.parametrize("first", ["", "/", "//other.test", "\\", "\t", "https://other.test", "\r\nX: 1"], ids=repr)
def test_a_redirect_filled_from_params_cannot_leave_the_site(client, first):
    Lesson.get("intro").give(None)
    location = client.post("/go/intro", data={"first": first, "second": "other.test"}).headers["Location"]
    assert urlsplit(urljoin("http://localhost/", location.replace("\\", "/"))).netloc == "localhost"


def test_a_refusal_is_422_and_a_suspended_object_409(client):
    lesson = Lesson.get("intro")
    lesson.give({"title": "Sums"})
    assert (client.post("/refuse/intro").status, client.get("/show/intro").text) == (422, "Sums")
    melee.send(lesson.pair, 1, 2, request_id="1")
    assert client.get("/show/intro").status == 409


@pytest.mark.parametrize(
    ("pattern", "options", "fault"),
    [
        ("/:a", {"view": None}, "exactly one of view= and redirect="),
        ("/:a", {"redirect": "/"}, "exactly one of view= and redirect="),
        ("/:a", {"view": "absent"}, "views/absent.html"),
        ("/:a", {"view": None, "redirect": ":a"}, "redirect= is a path"),
        ("/:a", {"view": None, "redirect": "//:a"}, "redirect= is a path"),
        ("/:a", {"view": None, "redirect": "https://school.test:a"}, "fixed host"),
        ("/:a", {"view": None, "redirect": "/", "live": True}, "live=True"),
        ("/", {}, "id="),
        ("/:a/:b", {}, "id="),
        ("/:a", {"id": ":b"}, "':b'"),
        ("/:a", {"id": (":a", ":b")}, "':b'"),
        ("/:a", {"id": ""}, "id="),
        ("/:a", {"id": ()}, "id="),
        ("/:a", {"id": 1}, "id="),
        ("/:a", {"id": "x" * 1025}, "id"),
        ("/:a", {"to": Lesson.pair}, "Lesson.pair must take no argument, or one"),
        ("/:a", {"to": Lesson._private}, "public method"),
        ("/:a", {"to": Lesson.on_timer}, "public method"),
        ("/:a", {"to": Stranger.show}, "Stranger.show"),
        ("/:a", {"to": "Lesson#show"}, "to=Lesson.show"),
        ("/:a", {"to": None}, "to="),
    ],
)
def test_what_can_be_wrong_before_a_request_is_a_build_fault(app, pattern, options, fault):
    app.get(pattern, **{"to": Lesson.show, "view": "lesson", **options})
    with pytest.raises(BuildError, match=r"test_object_routes\.py:\d+: GET /") as raised:
        app.sandbox().close()
    assert fault in str(raised.value)


@pytest.mark.parametrize(("to", "fault"), [(Lesson.show, "never both"), (None, "belong to a route with to=")])
def test_a_route_with_a_function_takes_none_of_an_object_routes_options(app, to, fault):
    app.get("/:a", to=to, view="lesson")(lambda request: "")
    with pytest.raises(BuildError, match=fault):
        app.sandbox()
