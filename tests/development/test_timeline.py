"""What the timeline knows of each step, as the inspector's pages give it over HTTP."""

import contextlib
import html
import http.client
import re
from urllib.parse import urlencode

import pytest
from support import wait_for
from websockets.sync.client import connect

from development.inspecting import call, text_of, words

MARKUP = "<img src=x onerror=alert(1)>\"'</title></script>&amp;{{ 1 }}"
APP = """
import gc
import tracemalloc
from pathlib import Path
from time import sleep

import melee
from melee import App, Durable, Reject

app = App()

@melee.operation
def charge(ride):
    return {"receipt": ride}

@melee.operation(cancellable=True)
def stream():
    Ride.get("streaming").hang_up()
    return "unheard"

class Ride(Durable):
    def listen(self):
        self.outbox.start("call", stream)

    def hang_up(self):
        self.outbox.cancel("call")

    def start(self, bike):
        self.outbox.send(Bike.get(bike).reserve, self.id, then=self.reserved)
        return "started"

    def reserved(self, reply):
        self.outbox.start("pay", charge, self.id, then=self.paid)

    def paid(self, result, ride):
        self.outbox.publish("rides", ride)

    def arm(self):
        self.timer(self.expire, "late", after=0)

    def expire(self, why):
        pass

class Bike(Durable):
    def reserve(self, ride):
        return Till.get("fleet").echo(ride)

class Till(Durable):
    def echo(self, value):
        return value

    def change(self):
        self.storage.put("cents", 250)
        self.storage.delete("cents")
        self.storage.run("INSERT INTO sales VALUES (?), (?)", "tea", "bun")
        self.timer(self.echo, 1, key="close", after=3600)
        self.outbox.send(Till.get("other").echo, "hello", after=7200)

    def put(self, keys):
        for key in keys:
            self.storage.put(key, key)

    def fail(self, text):
        self.storage.put(text, text)
        raise ValueError(text)

    def refuse(self):
        raise Reject("We are closed.")

    def hold(self):
        while not Path("release").exists():
            sleep(0.01)

    def total(self):
        if self.storage.get("broken"):
            raise ValueError("cannot count")
        return self.storage.get("sale", "none")

    def page(self):
        return {}

    def on_message(self, client, message):
        client.send(message)

    def relay(self, value):
        self.storage.put("value", value)
        self.outbox.send(self.echo, value)
        return value

@app.consumer("rides")
def takings(entry):
    Till.get("takings").echo(entry.value)

@app.post("/call/:cls/:method")
def call(request):
    for id, *args in request.json():
        getattr(globals()[request.params["cls"]].get(id), request.params["method"])(*args)

@app.post("/send/:id")
def send(request):
    melee.send(Till.get(request.params["id"]).echo, "sent", request_id="once")

app.get("/join/:id")(lambda request: melee.join(Till.get(request.params["id"])))
app.get("/total/:id")(lambda request: melee.live(Till.get(request.params["id"]).total))
app.get("/page/:id", to=Till.page, view="page", live=True)

@app.before
def guard(request):
    if request.path.startswith("/page/"):
        Bike.get("guard").reserve("guarded")

@app.post("/weigh")
def weigh(request):
    tracemalloc.start()
    for number in range(40):
        Till.get("heavy").relay([f"{number:<100000}", {f"{number:<100000}": list(range(1000))}])
    Till.get("heavy").relay(None)
    gc.collect()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return [kept]

@app.post("/growth")
def growth(request):
    counts = []
    for steps in request.json():
        for _ in range(steps):
            Till.get("busy").echo([])
        gc.collect()
        counts.append(len(gc.get_objects()))
    return [counts[1] - counts[0]]
"""


def write_app(project):
    project.write("app.py", APP)
    project.write("views/page.html", "<p data-live>")
    project.write("db/objects/till/001_sales.sql", "CREATE TABLE sales (item TEXT);")


@pytest.fixture(scope="module")
def site(module_project):
    write_app(module_project)
    return module_project


@pytest.fixture(scope="module")
def server(site):
    server = site.start("dev")
    assert call(server, "Till", "echo").status == 204, server.output
    return server


@pytest.fixture(scope="module")
def rides(server):
    """Two rides, started one straight after the other, that have run to their ends."""
    for ride, bike in (("ann", "b1"), ("bob", "b2")):
        call(server, "Ride", "start", [ride, bike])
    wait_for(lambda: len(listed(server, filter="Till/takings")) == 2)
    return server


def rows(reply):
    """The text of each step in a page's list, by its number."""
    assert reply.status == 200
    return {int(number): text_of(row) for number, row in re.findall(r'(?s)<tr id="step-(\d+)">(.*?)</tr>', reply.text)}


def listed(server, **query):
    return rows(server.get(f"/_melee/steps?{urlencode(query)}"))


def step(server, text):
    """What the page of the latest step with that text in its row says, once it has ended."""

    def ended():
        return [number for number, row in listed(server).items() if text in row and "running" not in row]

    number = wait_for(ended)[0]
    markup = server.get(f"/_melee/step?number={number}").text
    facts = {name: text_of(value) for name, value in re.findall(r"(?s)<dt>(.*?)</dt>\s*<dd>(.*?)</dd>", markup)}
    arrows = re.findall(r'(?s)<a id="arrow-.*?<code>(.*?)</code>', markup)
    chain = re.search(r">(#\d+)<", markup)[1]
    return facts | {"number": number, "chain": chain, "arrows": [text_of(arrow) for arrow in arrows]}


# Causes


def test_a_call_from_a_handler_has_its_request_arguments_and_result(rides):
    facts = step(rides, 'start("b1")')
    assert (facts["Step"], facts["Cause"]) == ('call Ride/ann → start("b1")', "POST /call/Ride/start")
    assert facts["Result"] == '"started"' and re.search(r"It took [\d.]+ ms", facts["When"])


@pytest.mark.parametrize(
    ("kind", "effect", "party", "cause"),
    [
        ("message", 'reserve("ann")', "Ride/ann", 'start("b1")'),
        ("call", 'Till/fleet → echo("ann")', "Bike/b1", 'reserve("ann")'),
        ("message", "Ride/ann → reserved(", "Bike/b1", 'reserve("ann")'),
        ("operation", 'charge("ann")', "Ride/ann", "Ride/ann → reserved("),
        ("message", "Ride/ann → paid(", "charge", 'charge("ann")'),
        ("consumer", 'takings → rides("ann")', "Ride/ann", "Ride/ann → paid("),
        ("call", 'Till/takings → echo("ann")', "takings", 'takings → rides("ann")'),
    ],
)
def test_a_step_names_the_step_that_caused_it(rides, kind, effect, party, cause):
    facts = step(rides, effect)
    assert facts["Step"].startswith(kind)
    assert facts["Cause"] == f"{party} , in step {step(rides, cause)['number']}"


def test_two_rides_have_a_chain_each_which_any_of_its_steps_shows(rides):
    ann, bob = step(rides, 'start("b1")'), step(rides, 'Till/takings → echo("bob")')
    assert ann["chain"] != bob["chain"]
    for facts, own, other in ((ann, "ann", "bob"), (bob, "bob", "ann")):
        methods = [arrow.partition("(")[0] for arrow in facts["arrows"]]
        assert methods == ["start", "reserve", "echo", "reserved", "charge", "paid", "rides", "echo"]
        assert all(own in arrow and other not in arrow for arrow in facts["arrows"][1:])


def test_the_calls_of_one_request_share_a_chain_and_those_of_the_next_do_not(server):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=15)) as connection:
        for body in ('[["a", "first"], ["b", "second"]]', '[["a", "third"]]'):
            connection.request("POST", "/call/Till/echo", body, {"Content-Type": "application/json"})
            connection.getresponse().read()
    assert step(server, 'echo("first")')["arrows"] == ['echo("first")', 'echo("second")']
    assert step(server, 'echo("third")')["arrows"] == ['echo("third")']


def test_a_long_chain_states_its_length_and_opens_at_the_picked_step(project):
    write_app(project)
    server = project.start("dev")
    call(server, "Till", "echo", *(["chained", f"link {number}"] for number in range(90)))
    facts = step(server, 'echo("link 45")')
    assert facts["arrows"] == [f'echo("link {number}")' for number in range(40, 80)]
    assert "41–80 of 90 Previous Next" in words(server.get(f"/_melee/step?number={facts['number']}"), "chain")


def test_a_firing_starts_a_chain_and_names_the_step_that_set_its_timer(server):
    call(server, "Ride", "arm", ["timed"])
    facts = step(server, 'expire("late")')
    assert facts["Cause"] == f"timer , set by step {step(server, 'arm()')['number']}"
    assert facts["arrows"] == ['expire("late")']


def test_a_message_from_a_handler_names_its_request(server):
    server.post("/send/posted")
    assert step(server, 'echo("sent")')["Cause"] == "POST /send/posted"


def test_a_clients_message_names_the_client_which_its_objects_page_lists(server):
    with connect(f"ws://127.0.0.1:{server.port}/join/room", proxy=None) as socket:
        socket.send("hello there")
        assert socket.recv(15) == "hello there"
        facts = step(server, "Till/room → on_message(")
        id = facts["Cause"].removeprefix("client ")
        assert f"Clients {id}" in words(server.get("/_melee/object?class=Till&id=room"), "work")
    assert facts["Step"].startswith("client") and facts["Changes"] == f'sent to the client {id} "hello there"'


def test_a_clients_message_names_the_client_though_its_object_had_to_be_loaded_first(project):
    source = """
        import melee

        app = melee.App()

        class Room(melee.Durable):
            def on_load(self):
                pass

            def on_message(self, client, message):
                client.send(message)

        app.get("/join")(lambda request: melee.join(Room.get("a")))
    """
    project.write("app.py", source)
    server = project.start("dev")
    with connect(f"ws://127.0.0.1:{server.port}/join", proxy=None) as socket:
        project.json("sql", "Room", "a", "SELECT 1", "--write")  # which drops the instance
        socket.send("hello")
        assert socket.recv(15) == "hello"
        assert step(server, "Room/a → on_message(")["Cause"].startswith("client ")


def test_a_command_is_another_process_and_a_button_is_the_operator(site, server):
    site.json("call", "Till", "operated", "echo", '"by command"')
    server.post("/_melee/object?class=Till&id=operated", data={"action": "call", "method": "echo", "args": '"by hand"'})
    assert [step(server, text)["Cause"] for text in ("by command", "by hand")] == ["another process", "the operator"]


# What a step did


def test_a_steps_changes_are_listed_in_order(server):
    call(server, "Till", "change", ["changed"])
    assert step(server, "change()")["Changes"] == (
        'put cents 250 deleted cents changed 2 rows by INSERT INTO sales VALUES (?), (?) ["tea", "bun"]'
        ' set the timer close for 1 h later sent Till/other → echo ["hello"] for 2 h later'
    )


def test_a_cancel_shows_in_its_step_and_in_the_attempt_that_it_drops(project):
    write_app(project)
    server = project.start("dev")
    call(server, "Ride", "listen", ["streaming"])
    wait_for(lambda: listed(server, filter="hang_up") and "was dropped" in step(server, "stream()")["Changes"])
    assert step(server, "hang_up()")["Changes"] == "cancelled the operation under call"


def test_starting_an_operation_and_publishing_are_changes_too(rides):
    assert re.search(r'started .*charge.*\["ann"\]', step(rides, "Ride/ann → reserved(")["Changes"])
    assert step(rides, "Ride/ann → paid(")["Changes"] == 'published to rides "ann"'


def test_a_failure_has_its_traceback_and_what_was_rolled_back_and_a_refusal_is_no_failure(server):
    call(server, "Till", "fail", ["unlucky", "jammed"])
    call(server, "Till", "refuse", ["unlucky"])
    failed, refused = step(server, 'fail("jammed")'), step(server, "refuse()")
    assert failed["Error"].startswith("ValueError: jammed") and re.search(
        r'app.py", line \d+, in fail', failed["Error"]
    )
    assert failed["Rolled back"] == 'put jammed "jammed"' and "Result" not in failed
    assert "We are closed." in refused["Error"] and "app.py" not in refused["Error"]
    assert list(listed(server, filter="unlucky", kind="failure")) == [failed["number"]]


def test_a_step_that_is_running_shows_and_does_not_hold_up_its_objects_page(site, server):
    call(server, "Till", "put", ["held", ["earlier"]])
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=15)) as connection:
        connection.request("POST", "/call/Till/hold", '[["held"]]', {"Content-Type": "application/json"})
        try:
            wait_for(lambda: "hold() running" in words(server.get("/_melee/object?class=Till&id=held"), "steps"))
        finally:
            site.write("release", "")
        assert connection.getresponse().status == 204


def test_each_cut_is_stated(server):
    call(server, "Till", "echo", ["long-text", "x" * 50_000], ["long-list", list(range(5000))])
    call(server, "Till", "put", ["many-changes", list("abcdefghijklmno")])
    text, numbers = step(server, "Till/long-text"), step(server, "Till/long-list")
    for part in ("Step", "Result"):
        assert "… (50,000 characters)" in text[part] and len(text[part]) < 2000
        assert "8, 9, " in numbers[part] and "… 4,990 more" in numbers[part]
    assert step(server, "Till/many-changes")["Changes"].endswith('put l "l" And 3 more.')


def test_text_stays_text(server):
    call(server, "Till", "fail", [MARKUP, MARKUP])
    [number] = listed(server, filter=MARKUP)
    query = urlencode({"filter": MARKUP, "class": "Till", "id": MARKUP, "number": number})
    for page in ("", "/steps", "/step", "/object"):
        markup = server.get(f"/_melee{page}?{query}").text
        assert MARKUP in html.unescape(markup) and "<img" not in markup, page


# The list


@pytest.mark.parametrize(
    ("query", "methods"),
    [
        ({"filter": " RIDE/ann "}, ["rides", "paid", "charge", "reserved", "reserve", "start"]),
        ({"filter": "reserved"}, ["reserved"] * 2),
        ({"filter": "POST /call/Ride/start"}, ["start"] * 2),
        ({"kind": "operation"}, ["charge"] * 2),
        ({"filter": "Ride/bob", "kind": "message"}, ["paid", "reserved", "reserve"]),
        ({"filter": "nothing like it"}, []),
    ],
    ids=str,
)
def test_the_filter_takes_an_object_a_method_a_cause_and_a_kind(rides, query, methods):
    assert [re.search(r"→ (\w+)\(", row)[1] for row in listed(rides, **query).values()] == methods


def test_a_chains_number_finds_that_chain_alone(project):
    write_app(project)
    server = project.start("dev")
    for number in range(12):
        call(server, "Till", "echo", ["a", number])
    assert [row.split()[0] for row in listed(server, filter="#1").values()] == ["#1"]


def test_chains_that_begin_one_after_another_differ_in_colour_however_long_they_are(project):
    write_app(project)
    server = project.start("dev")
    for length in (8, 13, 21, 1):
        call(server, "Till", "echo", *[["a", 1]] * length)
    hues = [float(hue) for hue in dict.fromkeys(re.findall(r"--hue: ([\d.]+)", server.get("/_melee/steps").text))]
    assert len(hues) == 4 and all(90 < abs(one - other) < 270 for one, other in zip(hues, hues[1:], strict=False))


def test_an_objects_history_has_its_own_steps_alone(rides):
    call(rides, "Bike", "reserve", ["b10", "cy"])
    history = rows(rides.get("/_melee/object?class=Bike&id=b1"))
    assert list(history) == [step(rides, 'reserve("ann")')["number"]]


def test_scrolling_back_neither_skips_nor_repeats_a_step_while_more_arrive(server):
    call(server, "Till", "echo", *(["scrolled", number] for number in range(250)))
    seen, path = [], "/_melee/steps?filter=scrolled"
    while path:
        reply = server.get(html.unescape(path))
        seen += [int(re.search(r"echo\((-?\d+)\)", row)[1]) for row in rows(reply).values()]
        path = next(iter(re.findall(r'href="([^"]*)#steps">Next', reply.text)), None)
        call(server, "Till", "echo", *[["scrolled", -1]] * 7)
    assert seen == list(range(249, -1, -1))


def test_the_refreshes_of_a_live_page_are_left_out_unless_they_fail(server):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=15)) as connection:
        connection.request("GET", "/total/watched", headers={"Accept": "text/event-stream"})
        stream = connection.getresponse()
        assert any(b"none" in line for line in stream)
        before = listed(server, filter="Till/watched")
        call(server, "Till", "put", ["watched", ["sale"]])
        assert any(b"sale" in line for line in stream)
        [added] = [row for number, row in listed(server, filter="Till/watched").items() if number not in before]
        assert 'put(["sale"])' in added
        call(server, "Till", "put", ["watched", ["broken"]])
        assert "cannot count" in step(server, "total() ValueError")["Error"]


def test_so_are_the_calls_of_a_filter_when_a_live_page_connects_again(server):
    """From the fourth window on, that is twice a second."""
    call(server, "Till", "echo", ["paged", 1])
    assert server.get("/page/paged").status == 200
    before = listed(server, filter="Bike/guard").keys()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=15)) as connection:
        connection.request("GET", "/page/paged", headers={"Accept": "text/event-stream"})
        assert any(b"data-live" in line for line in connection.getresponse())
    assert before and listed(server, filter="Bike/guard").keys() == before


def test_lanes_with_a_failure_are_on_the_first_page(server):
    call(server, "Till", "echo", *([f"lane{number:02}", 1] for number in range(20)))
    call(server, "Till", "fail", ["lane19", "jammed"])
    lanes = words(server.get("/_melee?filter=Till/lane"), "lanes")
    assert "1–16 of 20" in lanes and "ValueError: jammed" in lanes


# Memory


def test_large_values_are_not_kept(project):
    write_app(project)
    [kept] = project.start("dev").post("/weigh").json()
    assert kept < 2_000_000, "8 MB went through as arguments, results, values and messages"


def test_a_full_timeline_grows_no_more_and_says_that_a_step_has_gone(project):
    write_app(project)
    server = project.start("dev")
    assert server.post("/growth", json_body=[5000, 2000]).json()[0] < 200
    reply = server.get("/_melee/step?number=1")
    assert reply.status == 404 and "not in the timeline, which has the last 5,000" in reply.text


@pytest.mark.parametrize(("command", "is_kept"), [("dev", True), ("serve", False)])
def test_only_melee_dev_keeps_steps(project, command, is_kept):
    write_app(project)
    server = project.start(command)
    assert (server.post("/growth", json_body=[10, 1000]).json()[0] > 500) == is_kept
    assert [server.get(path).status for path in ("/_melee/steps", "/_melee/step?number=1")] == [
        200 if is_kept else 404
    ] * 2
