"""The inspector's pages, and who gets to them. Its buttons are pressed in test_inspector_browser.py."""

import contextlib
import fcntl
import html
import http.client
import re
import socket
from urllib.parse import urlencode

import pytest
from support import Project, wait_for

from development.inspecting import address, text_of, words

SIOCGIFADDR = 0x8915
APP = """
import time

import melee
from melee import App, Durable

app = App()

class Ride(Durable):
    def on_load(self):
        self.log.info("loaded", id=self.id)

    def start(self, rider, minutes=10):
        self.storage.put("rider", rider)
        self.storage.run("INSERT INTO stops (items, photo) VALUES ('harbour', x'00ff')")
        self.timer(after=minutes * 60)
        self.outbox.send(self.remind, "helmet", after=7200, key="reminder")

    def remind(self, what):
        pass

    def charge(self, cents):
        raise ValueError("the card reader is down")

    def announce(self):
        self.outbox.publish("rides", 1)
        self.outbox.start("photo", develop, then=self.remind)

    def on_timer(self):
        raise OSError("the lock is jammed")

class Dock(Durable):
    def open(self):
        pass

@melee.operation
def develop():
    time.sleep(600)

@app.consumer("rides")
def items(entry):
    pass

@app.post("/fill")
def fill(request):
    for number in range(30):
        Dock.get(f"d{number:02}").open()
    for id in ("fine", "stuck", "busy"):
        Ride.get(id).start("zoë")
    Ride.get("jammed").start("zoë", 0)
    melee.send(Ride.get("stuck").charge, 250, request_id="pay-1")

app.post("/announce/:id", to=Ride.announce, redirect="/")
"""
BUSY_APP = """
import contextlib
import gc
import weakref

from melee import App, Durable, RemoteError

app = App()
locals_seen = []

class Local:
    pass

class Till(Durable):
    def early(self):
        pass

    def late(self):
        pass

    def fail(self, argument):
        local = Local()
        locals_seen.append(weakref.ref(local))
        raise ValueError("the drawer is stuck")

@app.post("/repeat/:method")
def repeat(request):
    for _ in range(request.json()):
        getattr(Till.get("a"), request.params["method"])()

@app.post("/fail")
def fail(request):
    with contextlib.suppress(RemoteError):
        Till.get("a").fail({"an argument": list(range(1000))})

@app.get("/alive")
def alive(request):
    gc.collect()
    arguments = [len(each["an argument"]) for each in gc.get_objects() if type(each) is dict and "an argument" in each]
    return {"locals": [local() is not None for local in locals_seen], "arguments": arguments}
"""
CROWDED_APP = """
from melee import App, Durable

app = App()

class Seat(Durable):
    def book(self):
        pass

class Hall(Durable):
    def fill(self):
        for number in range(60):
            self.storage.run("INSERT INTO guests VALUES (?)", f"guest{number}")
            self.timer(self.take, "bell", key=f"alarm{number}", after=3600)
            self.outbox.send(Hall.get("stuck").take, f"letter{number} parcel{number}")

    def take(self, text):
        raise ValueError("the door is locked")

@app.post("/fill")
def fill(request):
    Hall.get("main").fill()
    for number in reversed(range(2000)):
        Seat.get(str(number)).book()
"""


def write_app(project):
    project.write("app.py", APP)
    project.write("db/objects/ride/001_stops.sql", "CREATE TABLE stops (items TEXT, photo BLOB);")


@pytest.fixture(scope="module")
def rides(module_project):
    write_app(module_project)
    return module_project


@pytest.fixture(scope="module")
def server(rides):
    server = rides.start("dev", "--allow-host", "demo.test")
    assert server.post("/fill").status == 204
    wait_for(lambda: "failing" in words(server.get("/_melee?q=jammed"), "objects"))
    return server


def marks(server):
    """The titles of the timeline's marks, from each page of its lanes."""
    titles, path = [], "/_melee"
    while path:
        markup = server.get(path).text.partition("<svg")[2]
        titles += re.findall(r"<title>(.*?)</title>", markup)
        path = next(iter(re.findall(r'href="([^"]*)#lanes">Next', markup)), None)
    return titles


def act(server, path, **form):
    """Posts a form, and gives the page that it leads to."""
    reply = server.post(path, data=form)
    assert reply.status == 303, reply.text
    return server.get(reply.headers["Location"].partition("#")[0])


def query(server, id, sql):
    return words(server.get(f"{address(id)}&{urlencode({'sql': sql})}"), "rows")


def test_its_address_is_printed_at_the_start(server):
    server.wait_for_output(f"{server.url}/_melee")


def test_the_overview_has_classes_with_their_methods_routes_and_consumers(server):
    reply = server.get("/_melee")
    assert "Dock 30 open()" in words(reply, "classes") and "start(rider, minutes)" in words(reply, "classes")
    assert "on_timer" not in words(reply, "classes")
    assert "POST /fill fill" in words(reply) and "POST /announce/:id Ride.announce" in words(reply)
    assert "items rides ok" in words(reply)


def test_the_failing_and_suspended_come_first(server):
    listed = re.findall(r"(?:Ride|Dock)/\w+", words(server.get("/_melee")))
    assert sorted(listed[:2]) == ["Ride/jammed", "Ride/stuck"]


def test_objects_are_paged_and_searchable_with_a_countdown_to_each_timer(server):
    first, second = (words(server.get(f"/_melee?q=dock/&objects={page}"), "objects") for page in (0, 1))
    assert re.findall(r"Dock/d(\d+)", first + second) == [f"{number:02}" for number in range(30)]
    assert ("Next" in first, "Previous" in first, "Next" in second, "Previous" in second) == (True, False, False, True)
    assert "1–25 of 30" in first and "26–30 of 30" in second
    assert re.search(r"Ride/fine ok in \d+ min", words(server.get("/_melee?q=FINE"), "objects"))
    assert "Dock/" not in words(server.get("/_melee?q=%25"), "objects")


@pytest.mark.parametrize("value", ["-1", "x", "999999999", "999999999999", "9" * 30, "1.5", "%00", "'%22", "%C3%A9["])
def test_an_odd_query_still_gives_the_page(server, value):
    pages = {
        "/_melee?": "objects troubled lanes steps classes routes consumers backups q class filter kind paused",
        "/_melee/steps?": "steps filter kind paused",
        "/_melee/step?number=1&": "chain",
        address("fine") + "&": "values table0 timers delayed mailbox started clients steps whole outcome sql",
        address("fine") + "&sql=SELECT+1&": "rows",
    }
    paths = [f"{page}{name}={value}" for page, names in pages.items() for name in names.split()]
    assert [path for path in paths if server.get(path).status != 200] == []


def test_an_object_shows_its_values_tables_timer_work_and_file(rides, server):
    shown = words(server.get(address("fine")))
    for part in ('rider "zoë"', "items photo harbour x'00ff'", "helmet", "reminder", "Fire now"):
        assert part in shown
    assert str(rides.data / "objects/Ride/fine.sqlite") in shown


def test_each_timer_is_shown_with_its_own_button_and_a_delayed_message_counts_as_coming(project):
    project.write(
        "app.py",
        """
        from melee import App, Durable

        app = App()

        class Ride(Durable):
            def plan(self):
                self.timer(self.note, "<i>", key='"monthly"', every=30 * 86400)
                self.timer(self.note, "digest", key="yearly", cron="0 9 1 1 *", tz="Europe/Berlin")
                self.timer(self.note, "last", after=10**9)

            def send(self):
                self.outbox.send(self.note, "sent", after=1800)

            def note(self, text):
                self.storage.put("note", text)

        app.post("/plan")(lambda request: Ride.get("r").plan() or Ride.get("s").send())
        """,
    )
    server = project.start()
    server.post("/plan")
    reply = server.get(address("r"))
    shown = words(reply, "work")
    for part in ('note("<i>")', '"monthly"', "every", "0 9 1 1 *", "Europe/Berlin"):
        assert part in shown
    keys = [html.unescape(key) for key in re.findall(r'name="key" value="(.*?)"', reply.text)]
    assert (sorted(keys), shown.count("Fire now")) == (["%22monthly%22", "note", "yearly"], 3)

    server.post(address("r"), data={"action": "fire", "key": "note"})
    assert 'note "last"' in words(server.get(address("r")), "state")
    assert re.search(r"Ride/s ok message in \d+ min", words(server.get("/_melee"), "objects"))
    assert any(re.match(r"message in \d+ min, at ", mark) for mark in marks(server))
    assert "e+06" not in shown, "a period of a month is unreadable"


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """A server with 2,000 seats, and a hall that has 60 of everything."""
    with contextlib.closing(Project(tmp_path_factory.mktemp("crowded"))) as project:
        project.write("app.py", CROWDED_APP)
        project.write("db/objects/hall/001_rows.sql", "CREATE TABLE guests (name TEXT);")
        server = project.start("dev")
        assert server.post("/fill").status == 204
        wait_for(lambda: "Hall/stuck" in words(server.get("/_melee"), "troubled"))
        yield server


@pytest.mark.parametrize(
    ("part", "item"), [("table0", "guest"), ("timers", "alarm"), ("mailbox", "letter"), ("started", "parcel")]
)
def test_each_list_of_an_object_states_its_length_and_leads_to_all_of_it(crowded, part, item):
    seen, path = [], address("stuck" if part == "mailbox" else "main", "Hall")
    while path:
        reply = crowded.get(html.unescape(path))
        pager = re.search(rf'(?s)id="{part}".*?<p class="pager">(.*?)</p>', reply.text)
        assert f"{len(seen) + 1}–{min(len(seen) + 25, 60)} of 60" in text_of(pager[1])
        seen += dict.fromkeys(re.findall(rf"{item}(\d+)", text_of(pager[0])))
        path = next(iter(re.findall(r'href="([^"#]*)[^"]*">Next', pager[1])), None)
    assert sorted(map(int, seen)) == list(range(60))


@pytest.mark.parametrize("text", ["7", " 7 ", "Seat/7", "SEAT/7"])
def test_an_exact_match_is_first_among_2000_objects(crowded, text):
    assert re.search(r"\w+/\d+", words(crowded.get(f"/_melee?{urlencode({'q': text})}"), "objects"))[0] == "Seat/7"


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda path, data: path.unlink(), id="missing"),
        pytest.param(lambda path, data: path.write_bytes(b""), id="empty"),
        pytest.param(lambda path, data: path.write_bytes(data[: len(data) // 2]), id="cut short"),
        pytest.param(lambda path, data: path.write_bytes(data[:1024].ljust(len(data), b"\xff")), id="overwritten"),
    ],
)
def test_a_damaged_file_has_its_cause_and_destroy(project, damage):
    write_app(project)
    project.json("call", "Ride", "ruined", "start", '"ann"')
    path = project.data / "objects/Ride/ruined.sqlite"
    damage(path, path.read_bytes())
    server = project.start("dev")
    reply = server.get(address("ruined"))
    assert "Its data cannot be read" in words(reply, "trouble") and "ruined.sqlite" in words(reply, "trouble")
    assert 'value="destroy"' in reply.text
    assert "Destroyed" in words(act(server, address("ruined"), action="destroy"))
    assert server.get(address("ruined")).status == 404


@pytest.mark.parametrize("garbage", [b"{ann", b'"\xff\xff\xff'], ids=["no JSON", "no UTF-8"])
def test_so_has_a_file_in_which_only_a_value_is_damaged(project, garbage):
    write_app(project)
    project.json("call", "Ride", "ruined", "start", '"ann"')
    path = project.data / "objects/Ride/ruined.sqlite"
    path.write_bytes(path.read_bytes().replace(b'"ann', garbage))
    reply = project.start("dev").get(address("ruined"))
    assert "A stored text is malformed" in words(reply, "trouble") and 'value="destroy"' in reply.text


def test_a_suspended_objects_timer_does_not_count_down(server):
    troubled = words(server.get("/_melee"), "troubled")
    assert "Ride/stuck ValueError: the card reader is down suspended disarmed" in troubled
    assert "Fire now" not in words(server.get(address("stuck")))


def test_a_troubled_object_shows_its_traceback(server):
    stuck, jammed = words(server.get(address("stuck"))), words(server.get(address("jammed")))
    for part in ("in charge", "ValueError: the card reader is down", "charge(250)", "pay-1", "Resume", "Discard"):
        assert part in stuck
    assert "in on_timer" in jammed and "OSError: the lock is jammed" in jammed and "Resume" not in jammed


@pytest.mark.parametrize(
    ("path", "status"),
    [(address("typed"), 404), (address("a", "Nonesuch"), 404), (address("a", "../x"), 400), (address(""), 400)],
)
def test_an_object_that_is_not_there_is_not_made(rides, server, path, status):
    assert server.get(path).status == status
    assert server.post(path, data={"action": "call", "method": "announce"}).status < 500
    assert len(rides.json("objects")) == 34


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM stops",
        "SELECT 1; DROP TABLE stops",
        "COMMIT; DELETE FROM stops",
        "PRAGMA user_version = 7",
        "ATTACH 'copy.db' AS copy",
        "VACUUM INTO 'copy.db'",
        "SELEKT",
    ],
)
def test_the_sql_box_only_reads(rides, server, sql):
    assert "The query failed" in query(server, "fine", sql)
    assert query(server, "fine", "SELECT count(*) total FROM stops").endswith("total 1")
    assert not (rides.root / "copy.db").exists()


@pytest.mark.parametrize(
    ("form", "complaint"),
    [
        ({"method": "start", "args": "zoë"}, "quotes"),
        ({"method": "start", "args": ""}, "rider"),
        ({"method": "on_timer"}, "no method"),
        ({"method": "charge", "args": "1"}, "the card reader is down"),
        ({"action": "reset"}, "no action"),
    ],
)
def test_an_action_that_fails_says_why(server, form, complaint):
    assert complaint in words(act(server, address("fine"), **{"action": "call", **form})).partition("failed")[2]


def test_the_timeline_draws_each_kind_of_step_and_the_timers_to_come(project):
    write_app(project)
    server = project.start("dev")
    server.post("/fill")
    server.post("/announce/busy")
    wait_for(lambda: any(mark.startswith("consumer rides") for mark in marks(server)))
    drawn = marks(server)
    for expected in (r"call start, [\d.]+ ms", "message charge.*card reader", "timer on_timer.*jammed", "timer in "):
        assert any(re.match(expected, mark) for mark in drawn), (expected, drawn)
    assert "operation develop()" in words(server.get(address("busy")))


def test_the_timeline_keeps_the_last_5000_steps_and_those_of_one_second_share_a_mark(project):
    project.write("app.py", BUSY_APP)
    server = project.start("dev")
    server.post("/repeat/early", json_body=100)
    server.post("/repeat/late", json_body=4999)
    assert "1–100 of 5,000" in words(server.get("/_melee/steps"))
    assert re.findall(r"(early|late)\(\)", words(server.get("/_melee/steps?steps=49"))) == ["late"] * 99 + ["early"]
    drawn = marks(server)
    merged = [int(count.replace(",", "")) for count in re.findall(r"And ([\d,]+) more in that second", "".join(drawn))]
    assert len(drawn) + sum(merged) == 5000 and len(drawn) <= 61


def test_the_timeline_keeps_a_failed_steps_error_but_not_its_frames_or_whole_arguments(project):
    project.write("app.py", BUSY_APP)
    server = project.start("dev")
    server.post("/fail")
    assert "ValueError: the drawer is stuck" in marks(server)[-1]
    alive = server.get("/alive").json()
    assert alive["locals"] == [False] and max(alive["arguments"]) < 20


def test_looking_loads_nothing_and_counts_as_no_call(project):
    write_app(project)
    project.json("call", "Ride", "quiet", "start", '"zoë"')
    before = project.json("objects")
    server = project.start("dev")
    assert "zoë" in words(server.get(address("quiet")))
    assert "harbour" in query(server, "quiet", "SELECT * FROM stops")
    assert "Ride/quiet" not in words(server.get("/_melee"), "steps")
    assert project.json("objects") == before
    server.stop()
    assert "loaded" not in server.output


def test_while_the_code_is_broken_it_says_so_and_still_shows_the_objects(project):
    write_app(project)
    project.json("call", "Ride", "quiet", "start", '"zoë"')
    project.write("app.py", "broken(")
    server = project.start("dev")
    assert "zoë" in words(server.get(address("quiet")))
    overview = words(server.get("/_melee"))
    assert "Ride/quiet" in overview and "app.py:1" in overview and "orphaned" not in overview


@pytest.mark.parametrize("host", ["localhost:1", "shop.localhost", "127.0.0.1", "[::1]:1"])
def test_a_loopback_client_that_asks_for_a_loopback_name_gets_in(server, host):
    assert server.get("/_melee", headers={"Host": host}).status == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "demo.test"},
        {"Host": "192.0.2.7:4567"},
        {"Host": "0.0.0.0"},
        *({name: "127.0.0.1"} for name in ("Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP", "Via")),
    ],
    ids=str,
)
def test_a_tunnel_or_a_shared_name_does_not(server, headers):
    for path in ("/_melee", "/%5Fmelee/", address("fine")):
        assert server.get(path, headers=headers).status == 404
    assert server.post(address("fine"), data={"action": "destroy"}, headers=headers).status == 404


def own_addresses():
    """Those of this machine's interfaces, on Linux."""
    for _, name in socket.if_nameindex():
        with socket.socket() as sock, contextlib.suppress(OSError):
            yield socket.inet_ntoa(fcntl.ioctl(sock, SIOCGIFADDR, name.encode().ljust(256, b"\0"))[20:24])


def test_a_client_whose_address_is_not_loopback_does_not(server):
    own = next((address for address in own_addresses() if not address.startswith("127.")), None)
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=3, source_address=(own or "", 0))
    with contextlib.closing(connection):
        with contextlib.suppress(OSError):
            connection.connect()
        if not own or not connection.sock:
            pytest.skip("this machine cannot reach loopback from another address of its own")
        connection.sock.settimeout(15)
        connection.request("GET", "/_melee")
        assert connection.getresponse().status == 404


def test_melee_serve_has_no_inspector(project):
    write_app(project)
    server = project.start("serve")
    assert server.get("/_melee").status == 404 and "inspector" not in server.output


@pytest.mark.parametrize("headers", [{"Sec-Fetch-Site": "same-site"}, {"Origin": "http://localhost:1"}], ids=str)
def test_its_actions_need_a_post_from_its_own_origin(server, headers):
    assert server.post(address("fine"), data={"action": "destroy"}, headers=headers).status == 403
    assert "zoë" in words(server.get(address("fine") + "&action=destroy"))


@pytest.mark.parametrize("headers", [{"Sec-Fetch-Site": "cross-site"}, {"Origin": "http://localhost:1"}], ids=str)
def test_another_origin_may_link_to_a_page_but_not_run_a_query(server, headers):
    assert server.get(address("fine"), headers=headers).status == 200
    assert server.get(address("fine") + "&sql=SELECT+1", headers=headers).status == 403


@pytest.mark.parametrize("path", ["/_melee", address("fine")])
def test_it_cannot_be_framed(server, path):
    headers = server.get(path).headers
    assert headers["X-Frame-Options"] == "DENY" and "frame-ancestors 'none'" in headers["Content-Security-Policy"]
