"""Live streams through other people's clients and proxies, and what makes them send or stop."""

import json
import shutil
import socket
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from support import up_to, wait_for

import melee
from melee import App, Durable, live

STREAM = {"Accept": "text/event-stream"}
APP = """
import melee
from melee import App, Durable, halt, live

app = App()

class Counter(Durable):
    def add(self):
        self.storage.put("n", self.value() + 1)
        self.broadcast(self.value())

    def on_connect(self, client):
        client.send(self.value())

    def value(self):
        return self.storage.get("n", 0)

    def page(self):
        return {"n": self.value()}

    def seen_by(self, who):
        self.storage.put("looks", self.looks() + 1)
        return self.value()

    def looks(self):
        return self.storage.get("looks", 0)

def counter(request):
    return Counter.get(request.params["id"])

@app.before
def guard(request):
    if "private" in request.query and not request.session.get("user"):
        halt(401)

app.get("/page/:id", to=Counter.page, view="count", live=True, create=True)
app.get("/live/:id")(lambda request: live(counter(request).value))
app.get("/join/:id")(lambda request: melee.join(counter(request)))
app.get("/seen/:id/:who")(lambda request: live(counter(request).seen_by, request.params["who"]))
app.get("/looks/:id")(lambda request: [counter(request).looks()])
app.post("/add/:id")(lambda request: counter(request).add())
app.post("/end/:id")(lambda request: app.operator.destroy(Counter, request.params["id"]))
app.post("/session")(lambda request: request.session.update(request.json()))
app.post("/logout")(lambda request: request.session.clear())
"""
NGINX = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server { listen 127.0.0.1:%d; location / { proxy_pass http://127.0.0.1:%d; } }
}
"""
KINDS = ["live", "page", "join"]


@pytest.fixture(scope="module")
def server(module_project):
    module_project.write("app.py", APP)
    module_project.write("views/count.html", "{{ n }}")
    return module_project.start("serve")


@pytest.fixture(scope="module")
def direct(server):
    return f"http://127.0.0.1:{server.port}"


@pytest.fixture(scope="module")
def nginx(server, tmp_path_factory):
    """The address of a proxy that has no settings for streams."""
    if shutil.which("nginx") is None:
        pytest.skip("there is no nginx on PATH")
    folder = tmp_path_factory.mktemp("nginx")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    (folder / "nginx.conf").write_text(NGINX % (port, server.port))
    with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_for(lambda: (folder / "nginx.pid").exists() or process.poll() is not None)  # it is listening by then
            assert process.poll() is None
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(params=["direct", "nginx"])
def url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def visitor():
    with requests.Session() as session:
        session.trust_env = False  # so that no proxy of this machine's is used
        yield session


@pytest.fixture
def id():
    return uuid.uuid4().hex


def values(visitor, url):
    """The counts in a stream, as they come."""
    response = visitor.get(url, headers=STREAM, stream=True, timeout=15)
    assert response.status_code == 200
    return (int(json.loads(line[6:])) for line in response.iter_lines() if line.startswith(b"data: "))


@pytest.mark.parametrize("kind", KINDS)
def test_each_event_reaches_requests_as_it_happens_and_the_stream_ends_cleanly(visitor, url, kind, id):
    visitor.post(f"{url}/add/{id}")
    stream = values(visitor, f"{url}/{kind}/{id}")
    for count in range(1, 4):
        assert next(stream) == count
        visitor.post(f"{url}/add/{id}")
    assert next(stream) == 4
    visitor.post(f"{url}/end/{id}")
    assert list(stream) == []


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_is_chunked_and_asks_not_to_be_buffered_or_kept(visitor, direct, kind, id):
    visitor.post(f"{direct}/add/{id}")
    with visitor.get(f"{direct}/{kind}/{id}", headers=STREAM, stream=True, timeout=15) as response:
        names = ("Transfer-Encoding", "X-Accel-Buffering", "Cache-Control", "Content-Length")
        assert [response.headers.get(name) for name in names] == ["chunked", "no", "no-store", None]


@pytest.mark.parametrize("kind", KINDS)
def test_the_last_event_has_data_so_that_firefox_keeps_its_id_and_is_then_turned_away(visitor, direct, kind, id):
    visitor.post(f"{direct}/add/{id}")
    with visitor.get(f"{direct}/{kind}/{id}", headers=STREAM, stream=True, timeout=15) as response:
        visitor.post(f"{direct}/end/{id}")
        last = dict(line.partition(":")[::2] for line in response.text.split("\n\n")[-2].splitlines())
    assert last.keys() == {"event", "data", "id"}
    again = STREAM | {"Last-Event-ID": last["id"].strip()}
    assert visitor.get(f"{direct}/{kind}/{id}", headers=again, stream=True, timeout=15).status_code == 204


def test_a_client_of_http_1_0_gets_its_events_with_no_chunks(server, id):
    with socket.create_connection(("127.0.0.1", server.port), timeout=15) as sock, sock.makefile("rb") as lines:
        sock.sendall(f"GET /live/{id} HTTP/1.0\r\n\r\n".encode())
        assert b"chunked" not in b"".join(iter(lines.readline, b"\r\n"))
        assert lines.read(9) == b"data: 0\n\n"
        server.post(f"/add/{id}")
        assert lines.read(9) == b"data: 1\n\n"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("path", "change"), [("logout", None), ("session", {"user": "bob"})])
def test_a_guarded_stream_stops_when_its_user_signs_out_or_changes(visitor, direct, kind, path, change, id):
    with requests.Session() as other:
        other.trust_env = False
        for each in (visitor, other):
            each.post(f"{direct}/session", json={"user": "ann"})
        visitor.post(f"{direct}/add/{id}")
        guarded, public = (values(visitor, f"{direct}/{kind}/{id}{query}") for query in ("?private", ""))
        elsewhere = values(other, f"{direct}/{kind}/{id}?private")
        assert next(guarded) == next(public) == next(elsewhere) == 1

        visitor.post(f"{direct}/session", json={"theme": "dark"})  # which the guard does not read
        visitor.post(f"{direct}/add/{id}")
        assert next(guarded) == next(public) == next(elsewhere) == 2

        visitor.post(f"{direct}/{path}", json=change)
        visitor.post(f"{direct}/add/{id}")
        assert next(public) == next(elsewhere) == 3
        assert list(guarded) == []


def test_viewers_of_a_method_that_writes_cost_one_step_each_for_each_change(visitor, direct, id):
    streams = [values(visitor, f"{direct}/seen/{id}/{who}") for who in ("ann", "bob", "cy")]
    for count in range(10):
        assert [next(stream) for stream in streams] == [count] * 3
        assert visitor.get(f"{direct}/looks/{id}").json() == [3 * (count + 1)]
        visitor.post(f"{direct}/add/{id}")


def test_quick_writes_reach_a_stream_in_order_and_end_with_the_latest(visitor, direct, id):
    stream = values(visitor, f"{direct}/live/{id}")
    with ThreadPoolExecutor(10) as pool:
        list(pool.map(lambda _: visitor.post(f"{direct}/add/{id}"), range(50)))
    seen = up_to(50, stream)
    assert seen[0] == 0 and seen == sorted(set(seen))


class Tally(Durable):
    def add(self):
        return self.storage.put("n", self.value() + 1)

    def value(self):
        return self.storage.get("n", 0)

    def seen_by(self, who):
        self.add()
        return who

    def greets(self, other):
        """Writes to an object whose own viewer writes back to this one."""
        return Tally.get(other).add()


@pytest.fixture
def melee_app(project):
    app = App(classes=[Tally], root=project.root)
    app.get("/value/:id")(lambda request: live(Tally.get(request.params["id"]).value))
    app.get("/seen_by/:id/:who")(lambda request: live(Tally.get(request.params["id"]).seen_by, request.params["who"]))
    app.get("/greets/:id/:other")(lambda request: live(Tally.get(request.params["id"]).greets, request.params["other"]))
    app.post("/add/:id")(lambda request: [Tally.get(request.params["id"]).add()])
    return app


@pytest.mark.parametrize("paths", [("/seen_by/a/ann", "/seen_by/a/bob"), ("/greets/a/b", "/greets/b/a")])
def test_live_methods_that_write_do_not_wake_each_other(sandbox, paths):
    streams = [sandbox.client.get(path) for path in paths]
    sandbox.advance(60)
    assert [len(stream.events()) for stream in streams] == [1, 1]
    assert Tally.get("a").value() + Tally.get("b").value() == 2


def test_a_test_cannot_count_on_an_event_for_each_of_many_quick_writes(sandbox):
    stream = sandbox.client.get("/value/a")
    for _ in range(50):
        Tally.get("a").add()
    assert stream.events() == [0, 50]


def test_quick_requests_and_messages_also_reach_a_tests_stream_as_one_event(sandbox):
    stream = sandbox.client.get("/value/a")
    for count in range(25):
        melee.send(Tally.get("a").add, request_id=str(count))
        sandbox.client.post("/add/a")
    assert stream.events() == [0, 50]
