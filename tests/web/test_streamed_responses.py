"""A handler that returns an iterator, in a sandbox and on a real server."""

import contextlib
import http.client
import io
import itertools
import socket

import pytest
from support import wait_for

from melee import App, Durable, Response, halt

# In a sandbox


class Counter(Durable):
    def add(self):
        return self.storage.put("count", self.value() + 1)

    def value(self):
        return self.storage.get("count", 0)


@pytest.fixture
def answer_with():
    """Makes a function the handler of /, and gives a sandbox's client."""
    with contextlib.ExitStack() as stack:

        def answer_with(handler):
            app = App(classes=[Counter])
            app.get("/")(handler)
            return stack.enter_context(app.sandbox()).client

        yield answer_with


def test_an_iterator_of_str_and_bytes_is_sent_as_plain_text(answer_with):
    reply = answer_with(lambda request: iter(["ž", b"\xff", "", bytearray(b"!")])).get("/")
    assert (reply.status, reply.headers["content-type"]) == (200, "text/plain; charset=utf-8")
    assert reply.body == "ž".encode() + b"\xff!" and "content-length" not in reply.headers


def test_it_may_be_the_body_of_a_response_or_of_a_halt(answer_with):
    reply = answer_with(lambda request: Response(map(str, range(3)), 201, {"Content-Type": "text/csv"})).get("/")
    assert (reply.status, reply.headers["content-type"], reply.text) == (201, "text/csv", "012")
    reply = answer_with(lambda request: halt(403, iter("no"))).get("/")
    assert (reply.status, reply.text) == (403, "no")


def test_a_list_is_still_json_and_another_iterable_is_refused(answer_with, caplog):
    assert answer_with(lambda request: ["a", "b"]).get("/").json() == ["a", "b"]
    assert answer_with(lambda request: range(3)).get("/").status == 500
    assert "an iterator of str or bytes" in caplog.text


def test_each_chunk_is_made_when_it_is_asked_for_and_may_call_objects(answer_with):
    counter = Counter.get("a")
    reply = answer_with(lambda request: (str(counter.add()) for _ in range(3))).get("/")
    assert (counter.value(), next(reply.chunks()), counter.value()) == (0, b"1", 1)
    assert reply.text == "123"


@pytest.mark.parametrize("taken", [0, 1, 3], ids=["before the first chunk", "midway", "at the end"])
def test_the_iterator_is_closed_when_the_client_goes(taken, answer_with):
    lines = io.StringIO("a\nb\n")
    reply = answer_with(lambda request: lines).get("/")
    assert list(itertools.islice(reply.chunks(), taken)) == [b"a\n", b"b\n"][:taken]
    reply.close()
    assert lines.closed


@pytest.mark.parametrize(("verb", "status"), [("HEAD", 200), ("GET", 204), ("GET", 304)])
def test_a_response_that_has_no_body_closes_the_iterator(verb, status, answer_with):
    lines = io.StringIO("a\n")
    reply = answer_with(lambda request: Response(lines, status)).request(verb, "/")
    assert (reply.status, lines.closed, reply.body) == (status, True, b"")


def test_the_session_is_saved_as_the_handler_left_it(answer_with):
    def handler(request):
        request.session["visits"] = request.session.get("visits", 0) + 1
        return iter([str(request.session["visits"])])

    client = answer_with(handler)
    assert [client.get("/").text for _ in range(2)] == ["1", "2"]


def test_a_test_gets_the_iterators_error_as_it_reads(answer_with):
    chunks = answer_with(lambda request: iter(["fine", {"a": 1}])).get("/").chunks()
    assert next(chunks) == b"fine"
    with pytest.raises(TypeError, match="yields str or bytes"):
        next(chunks)


# On a server

APP = """
    import itertools
    import os
    import time
    from pathlib import Path

    from melee import App, Durable, Response

    app = App()
    made = {}


    class Counter(Durable):
        def add(self):
            return self.storage.put("count", self.storage.get("count", 0) + 1)


    def wait(name):
        while not Path(name).exists():
            time.sleep(0.01)


    @app.get("/gated/:name")
    def gated(request):
        for word in ("first", "second"):
            wait(f"{request.params['name']}-{word}")
            yield f"{word} {Counter.get(request.params['name']).add()}\\n"


    @app.get("/endless/:name/:size")
    def endless(request):
        try:
            for made[request.params["name"]] in itertools.count():
                yield b"%d" % (made[request.params["name"]] % 10) * int(request.params["size"])
        finally:
            os.write(1, f"closed {request.params['name']}\\n".encode())  # in one piece


    @app.get("/broken/:how")
    def broken(request):
        yield "fine"
        yield 5 if request.params["how"] == "value" else 1 / 0


    class Cursor(itertools.count):
        def close(self):
            os.write(1, b"closed the cursor\\n")


    app.get("/late/:name")(lambda request: wait(request.params["name"]) or Cursor())
    app.get("/made")(lambda request: made)
    app.get("/words")(lambda request: Response(iter(["ab", "", b"c"]), headers={"Content-Length": "1"}))
    app.get("/empty")(lambda request: iter(()))
    app.get("/html")(lambda request: Response(iter(["<body>", "</body>"]), headers={"Content-Type": "text/html"}))
"""


@pytest.fixture(scope="module")
def folder(module_project):
    module_project.write("app.py", APP)
    return module_project


@pytest.fixture(scope="module")
def server(folder):
    return folder.start("dev", "--timeout", "1")


def begin(server, path):
    """The response, once its head has come."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=15)
    connection.request("GET", path)
    return connection.getresponse()


def exchange(server, request):
    """The head and the body as they are on the wire."""
    with socket.create_connection(("127.0.0.1", server.port), 15) as sock, sock.makefile("rb") as file:
        sock.sendall(request)
        head, _, body = file.read().partition(b"\r\n\r\n")
    return head.decode().lower(), body


def test_the_head_and_each_chunk_leave_before_the_next_is_made_however_long_that_takes(server, folder):
    with begin(server, "/gated/a") as response:
        folder.write("a-first", "")
        assert response.readline() == b"first 1\n"
        assert server.get("/late/never").status == 504  # so a request's time has passed
        folder.write("a-second", "")
        assert response.read() == b"second 2\n"


def test_streams_that_wait_hold_up_neither_each_other_nor_other_requests(server, folder):
    with contextlib.ExitStack() as stack:
        responses = [stack.enter_context(begin(server, "/gated/b")) for _ in range(20)]
        assert server.get("/words").text == "abc"
        folder.write("b-first", ""), folder.write("b-second", "")
        assert sorted(int(line.split()[1]) for each in responses for line in each) == list(range(1, 41))


def test_an_empty_chunk_does_not_end_the_body_and_the_handler_cannot_give_a_length(server):
    head, body = exchange(server, b"GET /words HTTP/1.1\r\nHost: localhost\r\n\r\n")
    assert body == b"2\r\nab\r\n1\r\nc\r\n0\r\n\r\n"
    assert "transfer-encoding: chunked" in head and "x-accel-buffering: no" in head and "content-length" not in head
    assert server.get("/empty").body == b""


def test_http_1_0_gets_no_chunks_and_head_gets_no_body(server):
    head, body = exchange(server, b"GET /words HTTP/1.0\r\n\r\n")
    assert body == b"abc" and "transfer-encoding" not in head
    assert exchange(server, b"HEAD /endless/head/1 HTTP/1.1\r\nHost: localhost\r\n\r\n")[1] == b""
    assert "head" not in server.get("/made").json()


def test_a_request_that_is_sent_behind_a_stream_does_not_get_into_it(server):
    head, body = exchange(server, b"GET /words HTTP/1.1\r\nHost: localhost\r\n\r\n" * 2)
    assert body == b"2\r\nab\r\n1\r\nc\r\n0\r\n\r\n" and "connection: close" in head


def test_melee_dev_adds_no_script_to_a_streamed_page(server):
    assert server.get("/html", headers={"Sec-Fetch-Dest": "document"}).text == "<body></body>"


@pytest.mark.parametrize(
    ("how", "complaint"), [("error", "ZeroDivisionError"), ("value", "yields str or bytes, not 5")]
)
def test_a_failure_midway_is_logged_and_the_client_can_tell_that_the_body_is_short(how, complaint, server):
    with begin(server, f"/broken/{how}") as response, pytest.raises(http.client.IncompleteRead) as short:
        response.read()
    assert short.value.partial == b"fine"
    server.wait_for_output(f"GET /broken/{how} failed while it was being sent")
    server.wait_for_output(complaint)


@pytest.mark.parametrize("size", [0, 1, 2**20], ids=["empty chunks", "small chunks", "large chunks"])
def test_the_iterator_is_closed_when_the_connection_is(size, server):
    with begin(server, f"/endless/gone{size}/{size}") as response:
        wait_for(lambda: server.get("/made").json().get(f"gone{size}"))
        assert not size or response.read(size) == b"0" * size
    server.wait_for_output(f"closed gone{size}\n")


def test_an_iterator_that_comes_too_late_to_be_sent_is_closed(server, folder):
    assert server.get("/late/cursor").status == 504
    folder.write("cursor", "")
    server.wait_for_output("closed the cursor")


def test_chunks_larger_than_the_socket_takes_come_whole_and_in_order(server):
    with begin(server, f"/endless/large/{2**22}") as response:
        for number in range(8):
            assert response.read(2**22).count(b"%d" % number) == 2**22


def test_a_client_that_never_reads_stops_the_iterator_and_is_dropped_in_the_end(server):
    with begin(server, f"/endless/deaf/{2**20}") as response:
        server.wait_for_output("closed deaf")
        assert server.get("/made").json()["deaf"] < 16
        with pytest.raises(http.client.IncompleteRead):
            response.read()


def test_a_stream_goes_on_through_a_save_and_is_broken_off_by_a_stop(project):
    project.write("app.py", APP)
    server = project.start("dev")
    with begin(server, "/gated/a") as response:
        project.write("app.py", APP.replace('"count", 0', '"count", 100').replace("/empty", "/new"))
        wait_for(lambda: server.get("/new").status == 200)
        project.write("a-first", "")
        assert response.readline() == b"first 101\n"
        assert server.stop() == 0 and "Traceback" not in server.output
        with pytest.raises(http.client.IncompleteRead):
            response.read()
