"""A request that reuses the verdict on an earlier block of headers is read just as h11 reads it by itself."""

import contextlib
import json
import random
import re

import pytest
from faults_app import connect
from internals import internals
from support import LONG, Project, with_prelude

MAX_BODY = 40
LINES = [
    *[f"{method} /echo HTTP/1.1" for method in ("GET", "POST", "PUT", "PATCH", "DELETE", "HEAD")] * 4,
    *["POST /echo?a=1&b=%20 HTTP/1.1", "GET /%65cho/%2F HTTP/1.1", "GET //echo#top HTTP/1.1", "GET /%ff HTTP/1.1"] * 2,
    *["OPTIONS /echo HTTP/1.1", "CONNECT /echo HTTP/1.1", "get /echo HTTP/1.1", "GET echo HTTP/1.1"],
    *["GET /echo HTTP/1.0", "GET /echo HTTP/1.10", "GET /echo HTTP/1.1 ", "GET /echo HTTP/2.0", "GET /echo"],
    *["GET  /echo HTTP/1.1", "GET /e cho HTTP/1.1", "GET /\xe9 HTTP/1.1", "GET /\x7f HTTP/1.1", "GET /\t HTTP/1.1"],
    *["GET http://localhost:1/echo HTTP/1.1", "\r\nGET /echo HTTP/1.1", " GET /echo HTTP/1.1"],
]
HEADERS = [
    *["Accept: */*", "ACCEPT: text/html", "Cookie: a=1", "cookie: b=2", "X-Empty:", "X-Spaced: \t a  b \t"] * 3,
    *["X-Latin: caf\xe9", "X-Folded: a\r\n b", " folded", "X-Bare: a\nX-Next: b", "X-Ends: a\n", "X-Return: a\rb"],
    *["X Space: a", "X-Space : a", "No colon", ": no name", "X-Nul: \0", "Host: 127.0.0.1", f"X-Long: {'x' * 8200}"],
    *["Connection: close", "Connection: keep-alive", "Connection: keep-alive, Close", "Connection: Upgrade"],
    *["Upgrade: h2c", "Expect: 100-continue", "Transfer-Encoding: chunked", "Transfer-Encoding: gzip"],
    *["Content-Length: 0", "Content-Length: 3"],
]
LENGTHS = [*["{0}"] * 8, "0{0}", "{0}, {0}", "{0},1", "+{0}", "-{0}", "{0}.0", "", "{0}\r\nContent-Length: {0}"]
BODIES = ["", "", "abc", "a\r\n\r\nb", "GET /echo HTTP/1.1\r\nHost: localhost\r\n\r\n", "x" * MAX_BODY, "x" * 41]


def generated(choose):
    headers = ["Host: localhost"] * (choose.random() < 0.95) + choose.choices(HEADERS, k=choose.randint(0, 2))
    body = choose.choice(BODIES)
    if choose.random() < 0.1:
        headers.append("Transfer-Encoding: chunked")
        body = f"{len(body):x}\r\n{body}\r\n" * bool(body) + "0\r\n\r\n"
    elif body:
        headers.append(f"Content-Length: {choose.choice(LENGTHS).format(len(body))}")
    choose.shuffle(headers)
    lines = [choose.choice(LINES), *headers, ""]
    request = "".join(line + ("\n" if choose.random() < 0.03 else "\r\n") for line in lines) + body
    if choose.random() < 0.15:
        at = choose.randrange(len(request))
        request = request[:at] + choose.choice(["", *"\r\n :,\t\0a1"]) + request[at + choose.randint(0, 1) :]
    return request.encode("latin-1")


def read_all(data, *, whole):
    """What a connection's reader makes of some bytes. A request that begins with one byte alone is left to h11."""
    reader, found = internals.RequestReader(lambda request: MAX_BODY), []
    try:
        while data := data.lstrip(b"\r\n"):
            exchange = reader.read(data) if whole else reader.read(data[:1]) or (data[1:] and reader.read(data[1:]))
            if not exchange:
                return [*found, ("waiting", reader.owes_continue)]
            request = exchange.request
            facts = request.method, request.path, exchange.context.target, list(request.headers.items()), request.body
            found.append((*facts, exchange.is_http_11, exchange.keep_alive))
            request.headers["x-left-over"] = "from an earlier request"
            data, reader.unread = reader.unread, b""
    except internals.BadInput as bad:
        found.append(("refused", bad.status))
    return found


def test_the_two_ways_of_reading_agree_on_generated_and_damaged_requests():
    choose = random.Random(0)
    reused_before = internals._reusable_head.cache_info().hits
    for _ in range(100_000 if LONG else 600):
        data = b"".join(generated(choose) for _ in range(choose.randint(1, 3)))
        assert read_all(data, whole=True) == read_all(data, whole=True) == read_all(data, whole=False), data
    assert internals._reusable_head.cache_info().hits > reused_before + 400


APP = f"""
    import melee

    app = melee.App(max_body={MAX_BODY})

    def echo(request):
        seen = [request.method, request.path, request.query.pairs, dict(request.headers), request.body.hex()]
        request.headers["x-left-over"] = "from an earlier request"
        request.headers.pop("origin", None)
        request.headers["host"] = "localhost"
        return seen

    for declare in (app.get, app.post, app.put, app.patch, app.delete):
        declare("/echo")(echo)
"""
LAST = b"GET /echo HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"


@pytest.fixture(scope="module")
def server(module_project):
    module_project.write("app.py", APP)
    return module_project.start("serve")


@pytest.fixture(scope="module")
def h11_server(tmp_path_factory):
    """A server that reuses no verdict. How a real connection cuts up its bytes cannot be relied on for that."""
    with contextlib.closing(Project(tmp_path_factory.mktemp("h11"))) as project:
        project.write("app.py", APP)
        yield project.start("serve", program=with_prelude("internals._reusable_head = lambda block: None"))


def answers(server, data):
    """All that the server says to some bytes, which have to end with its closing the connection."""
    with connect(server, data) as client, client.makefile("rb") as stream:
        return re.sub(rb"Date: .*\r\n|HTTP/1.1 100 Continue\r\n\r\n", b"", stream.read())


@pytest.mark.slow
def test_a_route_sees_the_same_and_a_client_gets_the_same_either_way(server, h11_server):
    choose, statuses = random.Random(1), set()
    for _ in range(3000 if LONG else 300):
        data = generated(choose) * 2 + LAST
        if read_all(data, whole=False)[-1][0] != "waiting":
            expected = answers(h11_server, data)
            assert answers(server, data) == expected, data
            statuses.add(expected[9:12])
    assert statuses >= {b"200", b"400", b"413"}


def test_each_request_gets_its_own_headers(server):
    request = b"GET /echo HTTP/1.1\r\nHost: 127.0.0.1\r\nOrigin: null\r\nConnection: close\r\n\r\n"
    for _ in range(3):
        seen = json.loads(answers(server, request).partition(b"\r\n\r\n")[2])
        assert seen[3] == {"host": "127.0.0.1", "origin": "null", "connection": "close"}


def test_the_checks_of_host_and_origin_run_on_a_block_that_is_reused(server):
    def statuses(headers):
        requests = [f"{method} /echo HTTP/1.1\r\n{headers}\r\n\r\n".encode() for method in ("GET", "POST") * 2]
        return list(map(int, re.findall(rb"HTTP/1.1 (\d+)", answers(server, b"".join(requests) + LAST))))[:-1]

    assert statuses("Host: localhost\r\nOrigin: http://localhost") == [200] * 4
    assert statuses("Host: localhost\r\nOrigin: http://elsewhere.example") == [200, 403] * 2
    assert statuses("Host: localhost\r\nSec-Fetch-Site: cross-site") == [200, 403] * 2
    assert statuses("Host: elsewhere.example") == [403] * 4
