"""The example's pages, through the sandbox's client. Feeds come from a real server on the loopback."""

import json
import re
import threading
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import melee
from lib.household import Household
from lib.lessons import Lesson
from lib.poll import Poll
from lib.rental import Bike, Ride


@pytest.fixture
def sandbox(melee_app, melee_seed):
    with melee_app.sandbox(start=datetime(2030, 5, 17, 9).astimezone(), seed=melee_seed) as box:
        yield box


@pytest.fixture
def feed():
    """A server that gives each request its `status`, `headers` and `body`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(server.status)
            for header in server.headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(server.body)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.status, server.headers = f"http://127.0.0.1:{server.server_port}/", 200, {}
        server.body = json.dumps([{"title": "Sports <day>", "starts_at": "2030-05-17T14:00"}]).encode()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def display(sandbox):
    """The path of the household's display."""
    return sandbox.client.get("/").headers["location"]


def words(sandbox, path):
    """A page's text, once all that is due has run."""
    sandbox.settle()
    reply = sandbox.client.get(path)
    assert reply.status == 200, reply
    return " ".join(re.sub(r"<script>.*?</script>|<[^>]*>", " ", reply.text, flags=re.DOTALL).split())


def test_the_display_shows_the_sample_with_no_network(sandbox, display):
    page = words(sandbox, display)
    assert "09:00 Friday 17 May Today 07:45 Bins out" in page
    assert "Tomorrow 10:00 Farmers" in page
    assert [(row["class"], row["id"]) for row in sandbox.operator.objects()] == [("Household", "home")]


def test_every_link_on_the_display_leads_somewhere(sandbox, display):
    links = set(re.findall(r'href="(/[^"]+)"', sandbox.client.get(display).text))
    assert links >= {"/c/melee", "/board", "/poll", "/rides"}
    assert {link: sandbox.client.get(link).status for link in links} == dict.fromkeys(links, 200)


def test_a_wrong_token_neither_shows_nor_changes_the_display(sandbox, display, feed):
    assert sandbox.client.get("/d/wröng").status == 404
    assert sandbox.client.post("/d/wrong/feeds", data={"name": "School", "url": feed.url}).status == 404
    assert sandbox.client.post("/d/wrong/feeds/1/remove").status == 404
    assert "Feeds Sample fetched × Add a feed" in words(sandbox, display)


def test_a_feed_is_added_in_order_of_time_and_removed_with_its_events(sandbox, display, feed):
    sandbox.client.post(f"{display}/feeds", data={"name": "School", "url": feed.url})
    assert "Boiler service 14:00 Sports &lt;day&gt; 16:30" in words(sandbox, display)
    sandbox.client.post(f"{display}/feeds/2/remove")
    assert "Boiler service 16:30" in words(sandbox, display)


def test_a_feed_can_be_removed_while_it_is_being_fetched(sandbox, display, feed):
    sandbox.client.post(f"{display}/feeds", data={"name": "School", "url": feed.url})
    assert "fetching…" in sandbox.client.get(display).text
    sandbox.client.post(f"{display}/feeds/2/remove")
    assert "Sports" not in words(sandbox, display)


def test_the_sample_that_the_app_serves_is_a_feed(sandbox, display, feed):
    feed.body = sandbox.client.get("/sample-feed.json").body
    sandbox.client.post(f"{display}/feeds", data={"name": "Copy", "url": feed.url})
    assert words(sandbox, display).count("Pizza night") == 2


def test_a_dead_feed_keeps_its_events_goes_stale_and_recovers(sandbox, display, feed):
    sandbox.client.post(f"{display}/feeds", data={"name": "School", "url": feed.url})
    sandbox.settle()
    feed.status = 503
    sandbox.advance(60)
    page = words(sandbox, display)
    assert "School HTTP Error 503" in page and "Sports" in page and "Stale" not in page
    sandbox.jump(3600)
    assert "Stale" in words(sandbox, display)
    feed.status = 200
    sandbox.advance(60)
    page = words(sandbox, display)
    assert "School fetched" in page and "Stale" not in page


@pytest.mark.parametrize(
    "body",
    [
        b"<html>",
        b"\xff\xfe\xfd",
        b"null",
        b"{}",
        b'{"title": "One"}',
        b'[{"title": "No time"}]',
        b'[{"title": "Vague", "starts_at": "soon"}]',
        b'[{"title": {}, "starts_at": "2030-05-17T14:00"}]',
        b'[{"title": "\\ud800", "starts_at": "2030-05-17T14:00"}]',
        pytest.param(b"[" * 100_000, id="deep"),
        pytest.param(b"[]".ljust(1_000_001), id="large"),
    ],
)
def test_a_malformed_feed_is_shown_beside_its_name_and_breaks_nothing(sandbox, display, feed, body):
    feed.body = body
    sandbox.client.post(f"{display}/feeds", data={"name": "School", "url": feed.url})
    page = words(sandbox, display)
    assert re.search("School (This is not a JSON list of events|The feed is larger)", page)
    assert "Pizza night" in page
    assert Household.list()[0].status == "ok"


def test_only_http_is_fetched_even_after_a_redirect(sandbox, display, feed, tmp_path):
    (tmp_path / "feed.json").write_bytes(feed.body)
    refused = sandbox.client.post(f"{display}/feeds", data={"name": "Disk", "url": (tmp_path / "feed.json").as_uri()})
    assert refused.status == 422
    feed.status, feed.headers = 302, {"Location": feed.url.replace("http", "ftp")}
    sandbox.client.post(f"{display}/feeds", data={"name": "Moved", "url": feed.url})
    assert re.search("Moved .*unknown url type: ftp", words(sandbox, display))


def test_a_lesson_is_completed_and_leads_to_the_next(sandbox):
    assert "Done" not in words(sandbox, "/c/melee")
    following = sandbox.client.post("/c/melee/l/intro/done").headers["location"]
    assert "A step is a transaction" in words(sandbox, following)
    assert "An object is a file Done 2 A step is a transaction 3" in words(sandbox, "/c/melee")


def test_a_typed_address_makes_no_lesson(sandbox):
    reply = sandbox.client.get("/c/maths/l/intro")
    assert (reply.status, Lesson.count()) == (404, 0)
    assert "Nothing here" in reply.text


def test_a_note_is_pinned_and_removed(sandbox):
    assert sandbox.client.post("/board", data={"text": " "}).status == 422
    sandbox.client.post("/board", data={"text": "Water the <basil>"})
    assert "Water the &lt;basil&gt;" in words(sandbox, "/board")
    sandbox.client.post("/board/4/remove")
    assert "basil" not in words(sandbox, "/board")


@pytest.mark.parametrize("fault", [{"question": ""}, {"choices": "Yes, Yes"}, {"seconds": "-1"}, {"seconds": "9" * 20}])
def test_a_faulty_question_leaves_the_poll_as_it_was(sandbox, fault):
    assert sandbox.client.post("/poll", data={"question": "Lunch?", "choices": "Yes, No"} | fault).status == 422
    assert sandbox.client.post("/poll/vote", data={"choice": "Yes"}).status == 422
    assert Poll.get("class").results()["question"] == "Tabs or spaces?"


def act(sandbox, ride, action, request_id=None):
    form = {"bike": "bike-7", "address": "you@example.com", "request_id": request_id or action}
    return sandbox.client.post(f"/rides/{ride}/{action}", data=form)


def test_a_ride_whose_forms_are_sent_twice_is_emailed_docked_and_paid_once(sandbox, capsys):
    assert [act(sandbox, "r1", "start").status for _ in range(2)] == [303, 303]
    email = re.search(r"bike-7 Riding Start email (\w+)", words(sandbox, "/rides/r1"))[1]
    assert "bike-7 Out" in words(sandbox, "/rides")
    sandbox.advance(600)
    assert [act(sandbox, "r1", "end").status for _ in range(2)] == [303, 303]
    assert act(sandbox, "r1", "end", request_id="another").text == "This ride is ended.\n"
    assert "Fare €2.50" in words(sandbox, "/rides/r1")
    assert melee.read(Bike.get("bike-7")) == {"status": "Docked", "rides": 1}
    outcome = email, capsys.readouterr().out.count("email to 'you@example.com'")
    assert outcome == ("Sent", 1) or (sandbox.seed is not None and outcome in [("Unsure", 0), ("Unsure", 1)])


def test_the_dashboard_counts_rides_by_status_and_takings_by_day(sandbox):
    for ride, hours in [("r1", 0), ("r2", 0), ("r3", 24)]:
        sandbox.jump(hours * 3600)
        act(sandbox, ride, "start")
        sandbox.advance(60)
        act(sandbox, ride, "end")
        sandbox.settle()
    act(sandbox, "r4", "start")
    act(sandbox, "r5", "start")  # for the same bike
    page = words(sandbox, "/rides")
    assert "Unlocking 0 Riding 1 Ended 3 Cancelled 0 Refused 1" in page
    assert "2030-05-18 1 ride €1.15 2030-05-17 2 rides €2.30" in page


@pytest.mark.parametrize(("seconds", "status", "bike"), [(119, "Cancelled", "Docked"), (120, "Riding", "Out")])
def test_cancelling_is_free_for_two_minutes(sandbox, seconds, status, bike):
    act(sandbox, "r1", "start")
    sandbox.advance(seconds)
    act(sandbox, "r1", "cancel")
    assert "None yet. End a ride." in words(sandbox, "/rides")
    assert melee.read(Ride.get("r1"))["status"] == status
    assert melee.read(Bike.get("bike-7")) == {"status": bike, "rides": 0}


def test_a_ride_that_was_never_started_is_not_made_by_ending_it(sandbox):
    assert sandbox.client.get(act(sandbox, "r1", "end").headers["location"]).status == 404
    assert act(sandbox, "r1", "steal").status == 404
    assert Ride.count() == 0
