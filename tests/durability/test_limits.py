"""Each limit lets through what is just within it, and refuses the rest at a bounded cost in memory and time."""

import contextlib
import itertools
import json
import os
import re
import resource
import select
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import quote

import pytest
from faults_app import SERVED, answer, call, connect, connections, limited, posting, stuck_callers
from support import LONG, Project, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads costs from /proc")
MIB = 2**20
HEAD, BODY, FIELDS, NESTING, VALUE, ID, QUEUE = 64 * 1024, 16 * MIB, 10_000, 200, 64 * MIB, 1024, 1024

ROUTES = """
class Store(melee.Durable):
    def keep(self, size):
        self.storage.put("value", "x" * size)

    def post(self, size):
        self.outbox.send(self.keep, "x" * size)

    def size(self):
        return len(self.storage.get("value", ""))

@app.post("/body")
def body(request):
    return [len(request.body)]

@app.post("/fields")
def fields(request):
    return [len(request.params.getall("a"))]

@app.post("/json")
def parse(request):
    return [len(request.json())]

@app.post("/store/:method/:id")
def store(request):
    return [getattr(Store.get(request.params["id"]), request.params["method"])(*request.json())]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("limits"))
    project.write("app.py", SERVED + ROUTES)
    yield project.start("serve")
    project.close()


def memory(server, field):
    """VmRSS or VmHWM, in bytes."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


def processor_seconds(server):
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def capped(server, mebibytes, seconds=2):
    """Fails if the block costs the server more. It counts processor time, which other programs do not add to."""
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak
    resident, spent = memory(server, "VmRSS"), processor_seconds(server)
    yield
    assert memory(server, "VmHWM") - resident < mebibytes * MIB
    assert processor_seconds(server) - spent < seconds
    assert call(server, "value", "bystander") == 0


def exchange(server, start, endlessly=b""):
    """Sends a request that may have no end, until it is answered."""
    with connect(server, start) as client:
        for sent in itertools.count(0, len(endlessly)) if endlessly else ():
            if select.select([client], [], [], 0)[0]:
                break
            assert sent < 4 * BODY, "the server reads without end"
            client.sendall(endlessly)
        return answer(client)


def head_of(size):
    return posting("/body", f"X: {'x' * (size - len(posting('/body', 'X: ..')))}\r\n")


def multipart(*dispositions):
    parts = b"".join(b"--b\r\nContent-Disposition: form-data%s\r\n\r\n\r\n" % each for each in dispositions)
    return {"data": parts + b"--b--\r\n", "headers": {"Content-Type": "multipart/form-data; boundary=b"}}


def urlencoded(body):
    return {"data": body, "headers": {"Content-Type": "application/x-www-form-urlencoded"}}


def test_a_head_may_be_64_kib_and_no_more(server):
    assert exchange(server, head_of(HEAD))[0] == 200
    status, text = exchange(server, head_of(HEAD + 1))
    assert status == 431 and b"65,536" in text


CHUNKED = posting("/body", "Transfer-Encoding: chunked\r\n")


@pytest.mark.parametrize(
    ("start", "endlessly"),
    [
        pytest.param(b"GET /", b"x", id="a path"),
        pytest.param(posting("/body")[:-2] + b"X: ", b"x", id="a header"),
        pytest.param(posting("/body")[:-2], b"X: x\r\n", id="headers"),
        pytest.param(CHUNKED + b"1;", b"x", id="a chunk's extension"),
        pytest.param(CHUNKED + b"0\r\n", b"X: x\r\n", id="trailers"),
    ],
)
def test_a_head_without_end_is_refused(server, start, endlessly):
    with capped(server, 8):
        assert exchange(server, start, endlessly * 10_000)[0] == 431


def test_a_body_may_be_16_mib(server):
    with capped(server, 3 * 16):
        assert server.post("/body", data=bytes(BODY)).json() == [BODY]


@pytest.mark.parametrize("expecting", ["", "Expect: 100-continue\r\n"])
@pytest.mark.parametrize("length", [BODY + 1, 10**19])
def test_a_longer_body_is_refused_before_it_is_sent(server, length, expecting):
    with capped(server, 8), connect(server, posting("/body", f"Content-Length: {length}\r\n{expecting}")) as client:
        assert client.recv(100).startswith(b"HTTP/1.1 413 ")


def test_a_chunked_body_without_end_is_refused_at_the_limit(server):
    with capped(server, 3 * 16):
        status, text = exchange(server, CHUNKED, b"10000\r\n%s\r\n" % bytes(0x10000))
    assert status == 413 and b"max_body" in text


@pytest.mark.parametrize(
    "post",
    [
        pytest.param(lambda server, count: server.post("/fields?" + "&".join("a" * count)), id="query"),
        pytest.param(lambda server, count: server.post("/fields", **urlencoded("&".join("a" * count))), id="form"),
        pytest.param(lambda server, count: server.post("/fields", **multipart(*[b"; name=a"] * count)), id="multipart"),
    ],
)
def test_a_query_or_form_may_have_10_000_fields_and_no_more(server, post):
    with capped(server, 16):
        assert post(server, FIELDS).json() == [FIELDS]
        reply = post(server, FIELDS + 1)
    assert reply.status == 413 and "10,000" in reply.text


@pytest.mark.parametrize(
    ("form", "status"),
    [
        pytest.param(lambda: urlencoded(b"a&" * (BODY // 2)), 413, id="fields"),
        pytest.param(lambda: urlencoded(b"a=" + b"%41" * (BODY // 3 - 1)), 200, id="escapes"),
        pytest.param(lambda: urlencoded(b"a=" + b"%" * (BODY - 2)), 200, id="percent signs"),
        pytest.param(lambda: urlencoded(b"a=" + b"%%41" * (BODY // 4 - 1)), 200, id="percent signs among escapes"),
        pytest.param(lambda: multipart(*[b"; name=a"] * (BODY // 60)), 413, id="parts"),
        pytest.param(lambda: multipart(b"; name=" + b"a" * (BODY - 100)), 400, id="one part's head"),
        pytest.param(lambda: multipart(*[b'; name=a; b="' + b'\\" ' * 20_000] * 250), None, id="open quotes"),
        pytest.param(lambda: multipart(*[b"; name=a" + b";b=" * 20_000] * 250), None, id="options"),
        pytest.param(lambda: multipart(*[b"; name=a" + b"\r\nb:" * 15_000] * 250), None, id="parts' headers"),
        pytest.param(lambda: multipart() | {"data": b"\r\n--b " * (BODY // 6)}, 400, id="near boundaries"),
    ],
)
@pytest.mark.slow
def test_a_form_that_fills_the_body_has_a_bounded_cost(server, form, status):
    with capped(server, 6 * 16):
        assert server.post("/fields", **form()).status in ([status] if status else [200, 400, 413])


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_json_may_nest_200_deep_and_no_more(server, opening, closing):
    assert server.post("/json", data=opening * NESTING + "1" + closing * NESTING).json() == [1]
    for depth in (NESTING + 1, BODY // 7):
        with capped(server, 4 * 16):
            reply = server.post("/json", data=opening * depth + "1" + closing * depth)
        assert reply.status == 400 and "200 levels" in reply.text


def test_a_json_number_that_fills_the_body_is_refused(server):
    with capped(server, 5 * 16):
        assert server.post("/json", data=b"9" * BODY).status == 400


@pytest.mark.parametrize("method", ["keep", "post"])
def test_a_value_or_message_of_over_64_mib_is_refused_and_leaves_the_old_one(server, method):
    server.post(f"/store/keep/{method}", json_body=[5])
    refusals = server.output.count(refusal := "past the limit of 67,108,864")  # other tests share the server
    with capped(server, 4 * 64):
        assert server.post(f"/store/{method}/{method}", json_body=[VALUE - len(json.dumps("")) + 1]).status >= 400
    server.wait_for_output(refusal, count=refusals + 1)
    assert server.post(f"/store/size/{method}", json_body=[]).json() == [5]


@pytest.mark.skipif(not LONG, reason="it runs with MELEE_LONG=1")
def test_a_value_may_be_64_mib(server):
    size = VALUE - len(json.dumps(""))
    assert server.post("/store/keep/full", json_body=[size]).status == 200
    assert server.post("/store/size/full", json_body=[]).json() == [size]


@pytest.mark.parametrize("letter", ["a", "é", "🙂"])
def test_an_id_may_be_1024_bytes_and_no_more(server, letter):
    id = quote(letter * (ID // len(letter.encode())))
    assert call(server, "add", id) == 1
    with capped(server, 8):
        reply = server.post(f"/add/{id}a")
    assert reply.status == 400 and "1,024" in reply.text


@pytest.fixture
def descriptors():
    """How many this process and its servers may open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most := min(hard, 2**15), hard))
    yield most
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.slow
def test_1024_callers_may_wait_for_an_object_and_the_rest_get_503_at_once(server, descriptors):
    if descriptors < 4 * QUEUE:
        pytest.skip("too few descriptors are allowed here")
    with capped(server, 100, seconds=10), stuck_callers(server, 1 + QUEUE + 20) as clients:
        poller = select.poll()
        for client in clients:
            poller.register(client, select.POLLIN)
        wait_for(lambda: len(poller.poll(0)) >= 20, timeout=25)
        server.post("/release")
        assert Counter(answer(client)[0] for client in clients) == {200: 1 + QUEUE, 503: 20}
    assert call(server, "value", "stuck") == 1 + QUEUE


@pytest.mark.parametrize(("allowed", "tried"), [(256, 256), (16_384, 12_288)])
def test_connections_past_the_limit_get_503_while_the_open_ones_are_served(project, descriptors, allowed, tried):
    if allowed > (descriptors if LONG else 256):
        pytest.skip("it runs with MELEE_LONG=1, where enough descriptors are allowed")
    project.write("app.py", SERVED)
    server = project.start("serve", preexec_fn=limited(allowed))
    with capped(server, 150, seconds=10):
        with contextlib.ExitStack() as stack:
            first, *_, last = (stack.enter_context(connect(server)) for _ in range(tried))
            status, text = answer(last)
            assert status == 503 and b"too many connections" in text
            assert allowed // 3 < connections(server) < tried
            for id in range(40):
                first.sendall(posting(f"/add/{id}"))
                assert answer(first) == (200, b"[1]")
        wait_for(lambda: connections(server) == 0)
