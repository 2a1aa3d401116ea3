"""The session in its signed cookie, and other cookies."""

from datetime import timedelta

import pytest

from melee import App, Response, halt, redirect

app = App(classes=[])
WELCOME = redirect("/")

app.get("/")(lambda request: request.session)
app.get("/cookies")(lambda request: request.cookies)
app.post("/logout")(lambda request: request.session.clear())
app.post("/set")(lambda request: request.session.update(odd={1, 2}))
app.post("/add")(lambda request: request.session["cart"].append(request.json()))


@app.post("/login")
def login(request):
    request.session.update(request.json())
    if "halt" in request.query:
        halt(int(request.query["halt"]))
    return WELCOME


@app.post("/cookies")
def set_cookies(request):
    response = Response("set")
    for name, value in request.form.items():
        response.set_cookie(name, value, max_age=timedelta(days=1) if value else 0)
    return response


@pytest.fixture
def melee_app():
    return app


def test_a_session_starts_empty_and_sets_no_cookie_until_it_changes(client):
    first = client.get("/")
    assert first.json() == {} and "Set-Cookie" not in first.headers
    client.post("/login", json={"user": "zoë; 🙂", "n": 1.5})
    later = client.get("/")
    assert later.json() == {"user": "zoë; 🙂", "n": 1.5} and "Set-Cookie" not in later.headers


def test_a_change_deep_inside_the_session_is_kept(client):
    client.post("/login", json={"cart": []})
    client.post("/add", json="tea")
    assert client.get("/").json() == {"cart": ["tea"]}


@pytest.mark.parametrize("status", [403, 404])
def test_a_session_is_kept_when_the_handler_halts(client, status):
    assert client.post(f"/login?halt={status}", json={"tries": 1}).status == status
    assert client.get("/").json() == {"tries": 1}


def test_clearing_the_session_removes_its_cookie(client):
    client.post("/login", json={"user": "a"})
    client.post("/logout")
    assert client.cookies == {}


def test_the_cookie_is_http_only_and_lax_and_behind_https_secure(client):
    plain = client.post("/login", json={"n": 1}).headers["Set-Cookie"].split("; ")
    proxied = client.post("/login", json={"n": 2}, headers={"X-Forwarded-Proto": "https"}).headers["Set-Cookie"]
    assert sorted(plain[1:]) == ["HttpOnly", "Path=/", "SameSite=Lax"]
    assert "Secure" in proxied.split("; ")


def test_a_response_that_is_returned_again_does_not_carry_an_earlier_session(client):
    client.post("/login", json={"user": "a"})
    client.cookies.clear()
    assert "Set-Cookie" not in client.post("/login", json={}).headers


def test_a_tampered_cookie_gives_an_empty_session(client):
    client.post("/login", json={"user": "a"})
    [(name, value)] = client.cookies.items()
    changed = [value[:at] + ("A" if value[at] != "A" else "B") + value[at + 1 :] for at in range(len(value))]
    for forged in [*changed, value[:-1], value + "0", value.partition(".")[0], "", ".", "é.é", "%ff.%00"]:
        client.cookies[name] = forged
        assert client.get("/").json() == {}, forged


def test_a_session_survives_a_restart(sandbox):
    sandbox.client.post("/login", json={"user": "a"})
    sandbox.restart()
    assert sandbox.client.get("/").json() == {"user": "a"}


def test_each_data_folder_has_a_cookie_name_and_a_secret_of_its_own():
    with app.sandbox() as first:
        first.client.post("/login", json={"user": "a"})
    with app.sandbox() as second:
        second.client.post("/login", json={"user": "b"})
        [(first_name, first_value)], [second_name] = first.client.cookies.items(), second.client.cookies
        second.client.cookies[second_name] = first_value
        assert first_name != second_name
        assert second.client.get("/").json() == {}


@pytest.mark.parametrize("blank", [b"", b"\n"])
def test_an_empty_secret_is_replaced_and_signs_nothing(sandbox, client, blank):
    (secret := sandbox.data / "secret").write_bytes(blank)
    client.post("/login", json={"user": "a"})
    assert len(secret.read_bytes()) >= 32
    sandbox.restart()
    assert client.get("/").json() == {"user": "a"}


def test_a_session_too_large_for_a_cookie_is_an_error_and_the_old_one_stays(client, caplog):
    client.post("/login", json={"user": "a"})
    assert client.post("/login", json={"essay": "x" * 4000}).status == 500
    assert "more than a cookie holds" in caplog.text
    assert client.get("/").json() == {"user": "a"}


def test_a_session_value_that_is_not_json_is_an_error_that_says_where(client, caplog):
    assert client.post("/set").status == 500
    assert 'session["odd"]' in caplog.text


def test_cookies_hold_any_text_and_can_be_removed(client):
    sent = {"a": 'x; Path=/evil, "é" 100%\r\nX: y', "b": "2"}
    assert "Max-Age=86400" in client.post("/cookies", data=sent).headers["Set-Cookie"]
    assert client.get("/cookies").json() == sent
    client.post("/cookies", data={"a": ""})
    assert client.get("/cookies").json() == {"b": "2"}
