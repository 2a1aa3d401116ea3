"""What is refused with no setting: other hosts, other origins, and text that would split a response."""

import socket
import sys

import pytest

from melee import App, Response, redirect

app = App(classes=[])
UNSAFE = ["POST", "PUT", "PATCH", "DELETE"]

for declare in (app.get, app.post, app.put, app.patch, app.delete):
    declare("/")(lambda request: "done")
app.post("/hook", csrf=False)(lambda request: "done")
app.put("/hook")(lambda request: "done")
app.post("/redirect")(lambda request: redirect(request.form["to"]))
app.post("/header")(lambda request: Response("", headers={request.form["name"]: request.form["value"]}))


@app.post("/cookie")
def cookie(request):
    response = Response("")
    response.set_cookie(request.form["name"], "1")
    return response


@pytest.fixture
def melee_app():
    return app


@pytest.mark.parametrize(
    "host", ["localhost", "LOCALHOST:4567", "shop.localhost:1", "127.0.0.1:4567", "[::1]:4567", "192.0.2.7"]
)
def test_an_address_or_a_localhost_name_is_a_welcome_host(client, host):
    assert client.get("/", headers={"Host": host}).status == 200


@pytest.mark.parametrize(
    "host",
    ["shop.test", "localhost.shop.test", "notlocalhost", "127.0.0.1.shop.test", "localhost@shop.test", "[::1", ""],
)
@pytest.mark.parametrize("path", ["/", "/_melee"])
def test_any_other_host_is_refused_with_the_way_to_allow_it(client, host, path):
    reply = client.get(path, headers={"Host": host, "X-Forwarded-Host": "localhost"})
    assert reply.status == 403 and "--allow-host" in reply.text


def test_the_server_binds_loopback_and_answers_to_the_hosts_it_is_given(project):
    project.write("app.py", "from melee import App\napp = App()\napp.get('/')(lambda request: 'done')")
    server = project.start("serve", "--allow-host", "Shop.test", "--allow-host", "b.test:8080")
    hosts = ["shop.test", "SHOP.test:99", "b.test:8080", "sub.shop.test", "c.test"]
    assert [server.get("/", headers={"Host": host}).status for host in hosts] == [200, 200, 200, 403, 403]
    assert server.get("http://c.test/", headers={"Host": "localhost"}).status == 403
    assert server.url == f"http://127.0.0.1:{server.port}"
    if sys.platform == "linux":  # where a server on every address would have taken this one too
        socket.create_server(("127.0.0.2", server.port)).close()


@pytest.mark.parametrize(
    "headers",
    [
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "same-site", "Origin": "http://localhost:4567"},
        {"Origin": "http://localhost:3000"},
        {"Origin": "http://localhost"},
        {"Origin": "http://localhost:4567.shop.test"},
        {"Origin": "http://shop.localhost:4567"},
        {"Origin": "null"},
    ],
    ids=str,
)
def test_an_unsafe_method_from_another_origin_is_refused(client, headers):
    headers = {"Host": "localhost:4567", **headers}
    for method in UNSAFE:
        reply = client.request(method, "/", headers=headers)
        assert reply.status == 403 and "csrf=False" in reply.text
    assert [client.request(method, "/", headers=headers).status for method in ("GET", "HEAD")] == [200, 200]


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Sec-Fetch-Site": "same-origin"},
        {"Sec-Fetch-Site": "none"},
        {"Sec-Fetch-Site": "same-origin", "Origin": "https://proxy.test"},
        {"Origin": "http://localhost:4567"},
    ],
    ids=str,
)
def test_the_sites_own_pages_and_clients_that_are_no_browser_need_no_token(client, headers):
    replies = [client.request(method, "/", headers={"Host": "localhost:4567", **headers}) for method in UNSAFE]
    assert [reply.text for reply in replies] == ["done"] * 4


def test_csrf_false_exempts_one_route(client):
    foreign = {"Sec-Fetch-Site": "cross-site"}
    assert (client.post("/hook", headers=foreign).status, client.put("/hook", headers=foreign).status) == (200, 403)


def test_a_refused_request_reaches_no_filter():
    seen, guarded = [], App(classes=[])
    guarded.before(seen.append)
    guarded.post("/")(seen.append)
    with guarded.sandbox() as box:
        box.client.post("/", headers={"Sec-Fetch-Site": "cross-site"})
        box.client.post("/", headers={"Host": "shop.test"})
        assert seen == []
        box.client.post("/")
        assert len(seen) == 2


@pytest.mark.parametrize("ending", ["\r\n", "\n", "\r", "\0"], ids=repr)
def test_a_newline_cannot_split_a_response(client, ending):
    text = f"a{ending}X-Injected: 1"
    moved = client.post("/redirect", data={"to": f"/{text}"})
    assert moved.status == 303 and moved.headers["Location"].startswith("/a%0")
    refused = [
        client.post("/header", data={"name": "X-Name", "value": text}),
        client.post("/header", data={"name": text, "value": "1"}),
        client.post("/header", data={"name": f"X-Name{ending}", "value": "1"}),
        client.post("/cookie", data={"name": text}),
    ]
    assert [reply.status for reply in refused] == [400] * 4
    assert not any("X-Injected" in reply.headers for reply in [moved, *refused])


def test_a_header_may_hold_accents(client):
    reply = client.post("/header", data={"name": "Content-Disposition", "value": 'attachment; filename="é 🙂.txt"'})
    assert reply.headers["Content-Disposition"].encode("latin-1").decode() == 'attachment; filename="é 🙂.txt"'
