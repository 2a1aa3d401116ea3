"""Live streams and live pages, as a client that is no browser sees them."""

import http.client
import json
import os

import pytest
from support import wait_for

import melee
from melee import App, Durable, Reject, halt, live

STREAM = {"Accept": "text/event-stream"}
evaluations = []


class Score(Durable):
    def add(self, team, then=None):
        self.storage.put(team, self.storage.get(team, 0) + 1)
        if then == "refuse":
            raise Reject("no goal")

    def of(self, team):
        evaluations.append(team)
        if self.storage.get("own goal") == 1:
            raise ValueError("cannot count")
        return self.storage.get(team, 0)

    def page(self):
        return {"red": self.of("red"), "motto": "<two\nlines>"}

    def counts_viewers(self, team):
        return self.storage.put("looks", self.storage.get("looks", 0) + 1)

    def arm(self):
        self.timer(after=60)

    def on_timer(self):
        self.add("red")

    def end(self):
        self.destroy()


score = Score.get("final")


@pytest.fixture
def melee_app(project):
    evaluations.clear()
    project.write("views/score.html", "<body><b data-live>{{ red }} {{ motto }}</b></body>")
    app = App(classes=[Score], root=project.root)
    app.before(lambda request: halt(401) if "stranger" in request.query else None)
    app.get("/of/:team")(lambda request: live(score.of, request.params["team"]))
    app.get("/existing/:id")(lambda request: live(Score.get(request.params["id"], create=False).of, "red"))
    app.get("/writes")(lambda request: live(score.counts_viewers, "red"))
    app.get("/page/:id", to=Score.page, view="score", live=True)
    app.get("/still/:id", to=Score.page, view="score")
    return app


def test_a_stream_has_the_value_at_once_and_again_whenever_it_changes(client):
    score.add("red")
    stream = client.get("/of/red")
    assert (stream.status, stream.headers["Content-Type"], stream.text) == (200, "text/event-stream", "data: 1\n\n")
    score.add("red")
    assert stream.events() == [1, 2]
    score.add("blue")
    assert stream.events() == [1, 2]
    score.add("red")
    assert stream.events() == [1, 2, 3]


def test_every_kind_of_step_reaches_a_stream(sandbox):
    stream = sandbox.client.get("/of/red")
    melee.send(score.add, "red", request_id="1")
    assert stream.events() == [0, 1]
    score.arm()
    sandbox.unload()
    sandbox.advance(3600)
    assert stream.events() == [0, 1, 2]


def test_a_step_that_is_rolled_back_is_never_shown(client):
    stream = client.get("/of/red")
    with pytest.raises(Reject):
        score.add("red", "refuse")
    assert stream.events() == [0]


def test_viewers_of_one_value_share_one_evaluation(sandbox):
    reds, blue = [sandbox.client.get("/of/red") for _ in range(20)], sandbox.client.get("/of/blue")
    score.add("red")
    sandbox.settle()
    assert [stream.events() for stream in reds] == [[0, 1]] * 20 and blue.events() == [0]
    assert sorted(evaluations) == ["blue", "blue", "red", "red"]


def test_a_watched_method_that_writes_does_not_wake_itself_for_ever(sandbox):
    stream = sandbox.client.get("/writes")
    sandbox.advance(60)
    assert stream.events() == [1]


def test_a_method_that_raises_is_a_500_at_first_and_later_only_a_gap(sandbox):
    stream = sandbox.client.get("/of/red")
    score.add("own goal")
    assert sandbox.client.get("/of/blue").status == 500
    score.add("red")
    score.add("own goal")
    sandbox.settle(raises=False)
    assert stream.events() == [0, 1]


def test_a_stream_waits_out_a_suspension(sandbox):
    stream = sandbox.client.get("/of/red")
    melee.send(score.add, ["no key"], request_id="1")
    assert sandbox.client.get("/of/red").status == 409
    sandbox.operator.discard(Score, "final")
    score.add("red")
    assert stream.events() == [0, 1]


def test_a_stream_creates_its_object_or_not_as_the_handle_says(client):
    assert client.get("/existing/final").status == client.get("/page/final", headers=STREAM).status == 404
    assert Score.count() == 0
    client.get("/of/red")
    assert client.get("/existing/final").events() == [0]


def test_a_stream_does_not_bring_a_destroyed_object_back(sandbox):
    stream = sandbox.client.get("/of/red")
    score.end()
    sandbox.advance(60)
    assert (stream.events(), Score.count()) == ([0], 0)


@pytest.mark.parametrize("path", ["/of/red", "/page/final"])
def test_filters_guard_a_stream_as_they_guard_a_page(client, path):
    score.add("red")
    assert client.get(f"{path}?stranger", headers=STREAM).status == 401
    assert evaluations == []


def test_a_live_page_has_a_script_and_streams_itself_rendered(client):
    score.add("red")
    page, still = client.get("/page/final").text, client.get("/still/final", headers=STREAM).text
    assert page.startswith(still.removesuffix("</body>") + "<script>") and page.endswith("</script></body>")
    stream = client.get("/page/final", headers=STREAM)
    score.add("red")
    assert stream.events() == [f"<body><b data-live>{n} &lt;two\nlines&gt;</b></body>" for n in (1, 2)]


def test_live_says_what_it_takes(sandbox):
    with pytest.raises(TypeError, match="live"):
        live(score.of("red"))
    with pytest.raises(TypeError, match="team"):
        live(score.of)


SERVED = """
from melee import App, Durable, live

app = App()

class Counter(Durable):
    def add(self):
        return self.storage.put("n", self.storage.get("n", 0) + 1)

    def value(self, padding):
        self.log.info("evaluated", padding=padding)
        return ["old", self.storage.get("n", 0), "x" * padding]

    def end(self):
        self.destroy()

app.get("/:padding")(lambda request: live(Counter.get("a").value, int(request.params["padding"])))
app.post("/:method")(lambda request: [getattr(Counter.get("a"), request.params["method"])()])
"""


@pytest.fixture
def watch():
    """Opens a stream on a socket."""
    streams = []

    def watch(server, path="/0"):
        connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=15)
        connection.request("GET", path)
        streams.append(connection.getresponse())
        return streams[-1]

    yield watch
    for stream in streams:
        stream.close()


def read_until(stream, *last):
    """The values that come, without their padding, up to this one."""
    values = []
    for line in stream:
        if line.startswith(b"data: "):
            values.append(tuple(json.loads(line[6:])[:2]))
            if values[-1] == last:
                return values
    raise AssertionError(f"the stream ended after {values}")


def test_a_stream_outlives_the_timeout_and_reloads_and_ends_with_its_object(project, watch):
    project.write("app.py", SERVED + "app.get('/slow')(lambda request: __import__('time').sleep(5))")
    server = project.start("dev", "--timeout", "1")
    stream = watch(server)
    read_until(stream, "old", 0)
    assert server.get("/slow").status == 504
    project.write("app.py", SERVED + "broken(")
    server.wait_for_output("SyntaxError")
    project.write("app.py", SERVED.replace('"old"', '"new"'))
    read_until(stream, "new", 0)
    server.post("/add")
    read_until(stream, "new", 1)
    server.post("/end")
    farewell = stream.read().decode()
    assert "data:" not in farewell
    last_id = farewell.partition("id: ")[2].strip()
    again = {"Last-Event-ID": last_id, "Accept": "text/event-stream"}
    assert server.get("/0", headers=again).status == 204  # which stops a browser's retries
    assert project.json("objects") == []


def test_a_slow_viewer_delays_nobody_skips_values_and_gets_the_latest(project, watch):
    project.write("app.py", SERVED)
    server = project.start("serve")
    slow, quick = watch(server, "/2000000"), watch(server, "/2000000")
    for count in range(1, 31):
        server.post("/add")
        read_until(quick, "old", count)
    values = read_until(slow, "old", 30)
    assert values == sorted(set(values)) and len(values) < 20


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="it counts descriptors in /proc")
def test_viewers_that_vanish_leave_nothing_behind_and_cost_no_evaluation(project, watch):
    project.write("app.py", SERVED)
    server = project.start("serve")
    staying = watch(server)
    read_until(staying, "old", 0)
    descriptors = f"/proc/{server.process.pid}/fd"
    before = len(os.listdir(descriptors))
    for stream in [watch(server, "/1") for _ in range(30)]:
        stream.close()
    wait_for(lambda: len(os.listdir(descriptors)) <= before)
    for count in range(1, 11):
        server.post("/add")
        read_until(staying, "old", count)
    assert server.stop() == 0 and "Traceback" not in server.output
    assert server.output.count("padding=0") == 11 and server.output.count("padding=1") <= 2
