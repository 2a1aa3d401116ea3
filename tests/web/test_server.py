"""The server on the wire, in the terminal, and as a process."""

import contextlib
import email.utils
import http.client
import os
import pty
import re
import select
import signal
import socket
import struct
import subprocess
import time
from urllib.parse import quote

import pytest
from contract_app import ODD_IDS, assert_refused, tally_project
from form import OUR_CODE
from support import MELEE, Reply, is_listening, wait_for

ROUTES = """
    app = App(max_body=int(os.environ.get("MAX_BODY", 16 * 2**20)))

    @app.get("/")
    def home(request):
        return "héllo"

    @app.post("/echo")
    def echo(request):
        return request.body

    @app.get("/bytes/:size")
    def many(request):
        return b"x" * int(request.params["size"])

    @app.get("/status/:code")
    def status(request):
        return Response("body", status=int(request.params["code"]))

    @app.get("/boom")
    def boom(request):
        Tally.get("boom").fail("it broke")

    @app.get("/wait/:gate")
    def wait(request):
        wait_at(request.params["gate"])
        return "waited"

    @app.post("/tally/:id/:method")
    def tally(request):
        return [getattr(Tally.get(request.params["id"]), request.params["method"])(*request.json())]

    @app.post("/skip")
    def skip(request):
        real = time.monotonic
        time.monotonic = lambda: real() + 60

    class Sleeper(Durable):
        def start(self):
            self.timer(after=0.01)

        def on_timer(self):
            self.storage.put("firings", self.firings() + 1)
            wait_at("firing")

        def firings(self):
            return self.storage.get("firings", 0)

    @app.get("/sleeper/:method")
    def sleeper(request):
        return [getattr(Sleeper.get("s"), request.params["method"])()]
"""


class Wire:
    """A raw connection to a server."""

    def __init__(self, server):
        self.sock = socket.create_connection(("127.0.0.1", server.port), 15)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.stream = self.sock.makefile("rb")
        self.send = self.sock.sendall

    def reply(self, *, head=False):
        version, status, _ = self.stream.readline().split(b" ", 2)
        assert version == b"HTTP/1.1"
        headers = http.client.parse_headers(self.stream)
        return Reply(int(status), headers, b"" if head else self.stream.read(int(headers["content-length"] or 0)))

    def ask(self, data, **options):
        self.send(data)
        return self.reply(**options)

    def is_closed(self):
        return self.stream.read(1) == b""

    def close(self):
        self.stream.close()
        self.sock.close()


def head(line, *headers):
    return "\r\n".join([f"{line} HTTP/1.1", "Host: localhost", *headers, "", ""]).encode()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with contextlib.closing(tally_project(tmp_path_factory.mktemp("server"), ROUTES)) as project:
        yield project, project.start("serve")


@pytest.fixture
def server(shared):
    yield shared[1]
    assert OUR_CODE not in shared[1].output


@pytest.fixture
def project(project):
    tally_project(project.root, ROUTES)
    return project


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:
        yield lambda server: stack.enter_context(contextlib.closing(Wire(server)))


@pytest.fixture
def wire(server, connect):
    return connect(server)


def test_a_response_has_its_length_in_bytes_and_the_date(wire):
    reply = wire.ask(head("GET /"))
    assert (reply.status, reply.text, reply.headers["content-length"]) == (200, "héllo", "6")
    assert abs(email.utils.parsedate_to_datetime(reply.headers["date"]).timestamp() - time.time()) < 60


def test_a_connection_is_kept_through_every_kind_of_answer(wire):
    lines = {"GET /": 200, "GET /nowhere": 404, "PUT /": 405, "GET /boom": 500, "GET /status/204": 204}
    lines |= {"GET /status/304": 304, "GET /bytes/0": 200, "POST /echo": 200, "GET /bytes/8000000": 200, "GET /?": 200}
    assert {line: wire.ask(head(line)).status for line in lines} == lines


def test_a_body_that_no_route_reads_does_not_spill_into_the_next_request(wire):
    inner = head("GET /boom")
    assert wire.ask(head("POST /nowhere", f"Content-Length: {len(inner)}") + inner + b"\r\n").status == 404
    assert wire.ask(head("GET /")).status == 200


@pytest.mark.parametrize(
    "asked", [head("GET /", "Connection: close"), head("GET /", "Connection: TE, Close"), b"GET / HTTP/1.0\r\n\r\n"]
)
def test_the_connection_closes_when_the_client_asks(wire, asked):
    reply = wire.ask(asked)
    assert (reply.text, reply.headers["connection"], wire.is_closed()) == ("héllo", "close", True)


def test_pipelined_requests_are_answered_in_order(shared, wire):
    posts = [head("POST /echo", "Content-Length: 3") + b"%03d" % number for number in range(200)]
    wire.send(head("GET /wait/pipeline") + head("GET /bytes/5000000") + b"".join(posts))
    wait_for((shared[0].root / "pipeline.reached").exists)
    (shared[0].root / "pipeline.open").touch()
    assert (wire.reply().text, len(wire.reply().body)) == ("waited", 5_000_000)
    assert [int(wire.reply().body) for _ in posts] == list(range(200))


def test_requests_before_a_malformed_one_are_answered_first(wire):
    wire.send(head("GET /") + b"nonsense\r\n\r\n" + head("GET /"))
    assert (wire.reply().status, wire.reply().status, wire.is_closed()) == (200, 400, True)


@pytest.mark.parametrize("size", [5, 8_000_000])
def test_a_client_that_has_finished_sending_still_gets_its_answer(wire, size):
    wire.send(head(f"GET /bytes/{size}"))
    wire.sock.shutdown(socket.SHUT_WR)
    assert (len(wire.reply().body), wire.is_closed()) == (size, True)


@pytest.mark.parametrize("path", ["/", "/nowhere", "/boom", "/bytes/3000000"])
def test_head_has_the_headers_of_get_and_no_body(wire, path):
    asked, got = wire.ask(head(f"HEAD {path}"), head=True), wire.ask(head(f"GET {path}"))
    assert (asked.status, asked.headers["content-length"]) == (got.status, str(len(got.body)))
    assert asked.headers["content-type"] == got.headers["content-type"]


CHUNKED = (
    head("POST /echo", "Transfer-Encoding: chunked") + b"3;note=x\r\nabc\r\nA\r\n0\r\n\r\n56789\r\n0\r\nSum: 1\r\n\r\n"
)


def test_a_chunked_body_may_have_extensions_and_trailers(wire):
    assert [wire.ask(CHUNKED).body for _ in range(2)] == [b"abc0\r\n\r\n56789"] * 2


def test_a_request_may_arrive_a_byte_at_a_time(wire):
    for byte in CHUNKED:
        wire.send(bytes([byte]))
        time.sleep(0.0005)
    assert wire.reply().body == b"abc0\r\n\r\n56789"


@pytest.mark.parametrize(
    "framing, body", [("Content-Length: 2", b"hi"), ("Transfer-Encoding: chunked", b"2\r\nhi\r\n0\r\n\r\n")]
)
def test_a_client_that_expects_100_continue_is_told_to_go_on(wire, framing, body):
    for _ in range(2):
        assert wire.ask(head("POST /echo", "Expect: 100-Continue", framing)).status == 100
        assert wire.ask(body).body == b"hi"


def test_a_request_typed_with_bare_newlines_or_a_full_url_is_understood(wire):
    assert wire.ask(b"GET / HTTP/1.1\nHost: localhost\n\n").status == 200
    assert wire.ask(head("GET http://localhost/bytes/3")).body == b"xxx"


@pytest.mark.parametrize(
    "data, status",
    [
        (b"hello\r\n\r\n", 400),
        (b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03", 400),
        (b"GET / HTTP/1.1\r\n\r\n", 400),
        (head("GET /two words"), 400),
        (head("GET /", "Host: localhost"), 400),
        (head("GET /", "No colon"), 400),
        (head("POST /echo", "Content-Length: -1"), 400),
        (head("POST /echo", "Content-Length: 1", "Content-Length: 2"), 400),
        (head("POST /echo", "Content-Length: 5", "Transfer-Encoding: chunked") + b"0\r\n\r\n", 400),
        (head("POST /echo", "Transfer-Encoding: chunked") + b"xyz\r\n", 400),
        (head("POST /echo", "Transfer-Encoding: gzip"), 501),
        (head("GET /", "Cookie: " + "x" * 2**16), 431),
        (head("GET /" + "x" * 2**16), 431),
        (b"GET / HTTP/1.1\r\n" + b"More: headers\r\n" * 10_000, 431),
        (head("POST /echo", f"Content-Length: {16 * 2**20 + 1}", "Expect: 100-continue"), 413),
        (head("POST /echo", f"Content-Length: {10**19}"), 413),
    ],
    ids=lambda value: repr(value)[:60],
)
def test_a_bad_request_gets_its_status_and_the_connection_closes(wire, data, status):
    reply = wire.ask(data)
    assert (reply.status, reply.headers["connection"], wire.is_closed()) == (status, "close", True)


@pytest.mark.parametrize(
    "line", ["OPTIONS *", "CONNECT localhost:1", "GET /%", "GET /%ff", "GET /%00", "GET //", "BREW /"]
)
def test_an_odd_target_is_the_clients_error(wire, line):
    assert 400 <= wire.ask(head(line)).status < 500


def test_an_offer_to_upgrade_is_passed_over(wire):
    for _ in range(2):
        assert wire.ask(head("GET /", "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c")).text == "héllo"


def test_a_head_of_64_kib_is_the_largest(wire):
    room = 2**16 - len(head("GET /", "Cookie: "))
    assert [wire.ask(head("GET /", "Cookie: " + "x" * size)).status for size in (room, room + 1)] == [200, 431]


def test_a_body_of_16_mib_is_the_largest_and_its_sender_hears_why(server):
    body = os.urandom(2**10) * 2**14
    assert server.post("/echo", data=body).body == body
    refused = server.post("/echo", data=body + b"x")
    assert refused.status == 413 and "max_body" in refused.text


def test_the_limit_on_bodies_can_be_set_and_holds_for_chunks(project):
    server = project.start("serve", env=project.env | {"MAX_BODY": "10"})
    bodies = [b"x" * 10, b"x" * 11, iter([b"x" * 5] * 2), iter([b"x" * 5] * 3)]
    assert [server.post("/echo", data=body).status for body in bodies] == [200, 413, 200, 413]


def test_a_request_that_is_cut_short_never_reaches_its_route(server, wire):
    wire.send(head("POST /tally/short/add", "Content-Length: 10") + b"[1]")
    wire.sock.shutdown(socket.SHUT_WR)
    wire.stream.read()
    assert server.post("/tally/short/total", json_body=[]).json() == [0]


def test_clients_that_vanish_disturb_nothing(shared, server, connect):
    for data in (b"", b"GET / HT", head("GET /wait/vanish"), head("GET /bytes/9000000"), head("GET /") * 50):
        wire = connect(server)
        wire.send(data)
        wire.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        wire.close()
    (shared[0].root / "vanish.open").touch()
    assert server.get("/").status == 200


def test_a_hundred_blocked_routes_and_silent_clients_delay_nobody(shared, server, connect):
    blocked = [connect(server) for _ in range(100)]
    for wire in blocked:
        wire.send(head("GET /wait/crowd"))
    for _ in range(50):
        connect(server).send(b"GET / HT")
    assert server.get("/").status == 200
    (shared[0].root / "crowd.open").touch()
    assert {wire.reply().text for wire in blocked} == {"waited"}


def test_idle_and_slow_clients_are_dropped(project, connect):
    server = project.start("serve")
    silent, idle, slow_head, slow_body, deaf = (connect(server) for _ in range(5))
    slow_head.send(b"GET / HTTP/1.1\r\nHo")
    slow_body.send(head("POST /echo", "Content-Length: 10") + b"abc")
    deaf.ask(head("GET /bytes/30000000"), head=True)
    idle.ask(head("GET /"))
    while not select.select([idle.sock], [], [], 0.2)[0]:
        connect(server).send(head("POST /skip"))  # a minute passes for the server
    assert silent.is_closed() and idle.is_closed()
    assert (slow_head.reply().status, slow_body.reply().status) == (408, 408)
    assert len(deaf.stream.read()) < 30_000_000


def test_a_head_that_trickles_in_for_ever_is_dropped(project, connect):
    wire = connect(project.start("serve", "--timeout", "0.3"))
    wire.send(b"GET / HTTP/1.1\r\nSlow: ")
    wait_for(lambda: select.select([wire.sock], [], [], 0)[0] or wire.send(b"x"))
    assert wire.reply().status == 408


def test_odd_ids_work_through_a_route(server):
    assert [server.post(f"/tally/{quote(id, safe='')}/name", json_body=[]).json()[0] for id in ODD_IDS] == ODD_IDS


def test_each_request_and_firing_is_one_plain_line(server):
    server.get("/status/418?password=secret")
    server.get("/line%0Abreak%1B[31m")
    server.post("/tally/log%0A%F0%9F%8F%A0/arm", json_body=[0])
    server.wait_for_output("timer Tally/log\\n🏠 -> on_timer\n")
    server.wait_for_output("/arm")
    assert len(re.findall(r"^\S+Z GET /status/418 418 [\d.]+ ms$", server.output, re.MULTILINE)) == 1
    assert re.search(r"^\S+Z GET /line\S+break\S+ 404 ", server.output, re.MULTILINE)
    assert "\x1b" not in server.output and "secret" not in server.output


def test_an_error_is_printed_with_the_users_traceback_and_kept_from_the_client(server):
    assert "it broke" not in server.get("/boom").text
    server.wait_for_output("ValueError: it broke")
    assert "in boom" in server.output and "in fail" in server.output


@pytest.mark.parametrize("variables, coloured", [({}, True), ({"NO_COLOR": "1"}, False)])
def test_a_terminal_gets_colour_unless_it_declines(project, variables, coloured):
    ours, theirs = pty.openpty()
    env = {name: value for name, value in project.env.items() if name != "NO_COLOR"} | {"TERM": "xterm"} | variables
    command = [*MELEE, "serve", "--port", "0"]
    with subprocess.Popen(command, cwd=project.root, env=env, stdout=theirs) as process, open(ours, "rb") as terminal:
        os.close(theirs)
        line = terminal.readline()
        process.kill()
    assert b"listening on" in line and (b"\x1b[" in line) == coloured


def test_what_a_route_prints_shows_at_once_through_a_pipe(project):
    tally_project(project.root, "@app.get('/')\ndef home(request):\n    print('debugging')")
    project.env.pop("PYTHONUNBUFFERED", None)
    server = project.start()
    server.get("/")
    server.wait_for_output("GET / 204")
    assert "debugging" in server.output


def test_the_server_listens_on_loopback_alone(server):
    assert server.url == f"http://127.0.0.1:{server.port}"
    with pytest.raises(OSError):
        socket.create_connection(("127.0.0.2", server.port), 1).close()


def test_a_busy_port_is_one_line_and_no_timer_runs(project, server):
    project.json("call", "Tally", "a", "arm", "0")
    done = project.melee("--port", str(server.port))
    assert_refused(done, f"Port {server.port}", "--port")
    assert len((done.stdout + done.stderr).splitlines()) == 1
    assert project.json("objects")[0]["timer_at"] is not None


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
@pytest.mark.slow
def test_one_signal_stops_a_busy_server_and_the_firing_commits_once_after_a_restart(project, connect, how):
    server = project.start()
    idle, stuck = connect(server), connect(server)
    idle.ask(head("GET /sleeper/start"))
    stuck.send(head("GET /wait/route"))
    wait_for(lambda: (project.root / "firing.reached").exists() and (project.root / "route.reached").exists())
    assert server.stop(how) == 0
    assert "Traceback" not in server.output and idle.is_closed()
    (project.root / "firing.open").touch()
    again = project.start("serve", "--port", str(server.port))
    again.wait_for_output("timer Sleeper/s -> on_timer")
    assert (again.port, again.get("/sleeper/firings").json()) == (server.port, [1])


def test_a_firing_that_ends_while_the_server_stops_commits_once(project, connect):
    server = project.start()

    connect(server).ask(head("GET /sleeper/start"))
    wait_for((project.root / "firing.reached").exists)
    server.process.send_signal(signal.SIGINT)
    wait_for(lambda: not is_listening(server.port))
    (project.root / "firing.open").touch()
    assert server.process.wait(15) == 0
    assert project.json("call", "Sleeper", "s", "firings") == 1  # a firing that was left over would go first
    assert "Traceback" not in server.output


def test_impatient_ctrl_cs_bring_no_traceback(project):
    server = project.start()
    server.get("/sleeper/start")
    wait_for((project.root / "firing.reached").exists)
    wait_for(lambda: server.process.send_signal(signal.SIGINT) or server.process.poll() is not None)
    server.stop()
    assert "Traceback" not in server.output and "KeyboardInterrupt" not in server.output


@pytest.mark.slow
def test_a_thread_that_the_app_left_running_does_not_hold_up_ctrl_c(project):
    source = """
        from concurrent.futures import ThreadPoolExecutor

        @app.get("/")
        def fetch_all(request):
            with ThreadPoolExecutor() as pool:
                pool.submit(wait_at, "fetch").result()
    """
    tally_project(project.root, source)
    server = project.start()
    with contextlib.closing(Wire(server)) as wire:
        wire.send(head("GET /"))
        wait_for((project.root / "fetch.reached").exists)
        assert server.stop(signal.SIGINT) == 0


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_localhost_is_both_loopback_addresses(project, address):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    server = project.start("serve", "--host", "localhost")
    with contextlib.closing(http.client.HTTPConnection(address, server.port, timeout=15)) as connection:
        connection.request("GET", "/")
        assert connection.getresponse().read().decode() == "héllo"
    assert project.json("call", "Tally", "a", "add") == 1
    assert server.stop() == 0
