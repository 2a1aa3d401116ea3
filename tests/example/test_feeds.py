"""The example's display. Its feeds come from real servers on the loopback."""

import json
import re
import socket
import sys
import time
import tomllib
from base64 import b64encode
from datetime import datetime

import pytest
from support import REPO

from example.visitor import Page, Visitor, calendar, words
from lib.household import Household


@pytest.fixture
def sandbox(melee_app, melee_seed):
    """Friday 17 May 2030, at nine in the morning in Berlin."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        with melee_app.sandbox(start=datetime(2030, 5, 17, 9).timestamp(), seed=melee_seed) as box:
            yield box
    time.tzset()


@pytest.fixture
def display(sandbox):
    """The path of the household's display."""
    return sandbox.client.get("/").headers["location"]


@pytest.fixture
def follow(sandbox, display):
    """Puts a feed in the sample's place, and gives the display's text."""

    def follow(url):
        sandbox.client.post(f"{display}/feeds/1/remove")
        assert sandbox.client.post(f"{display}/feeds", data={"name": "Family", "url": url}).status == 303
        return words(sandbox, display)

    return follow


def test_the_display_shows_the_sample_with_no_network(sandbox, display):
    page = words(sandbox, display)
    assert "09:00 Friday 17 May Today 07:45 Bins out" in page
    assert "Tomorrow 10:00 Farmers" in page
    assert [(row["class"], row["id"]) for row in sandbox.operator.objects()] == [("Household", "home")]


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


def test_events_at_one_time_keep_their_order_whichever_feed_answered_last(sandbox, display, feed):
    feed.body = json.dumps([{"title": "Choir", "starts_at": "2030-05-17T19:00"}]).encode()
    sandbox.client.post(f"{display}/feeds", data={"name": "School", "url": feed.url})
    assert "19:00 Pizza night 19:00 Choir" in words(sandbox, display)
    feed.status = 503
    sandbox.advance(60)
    assert "19:00 Pizza night 19:00 Choir" in words(sandbox, display)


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
    assert "School The server could not give the feed (503)." in page and "Sports" in page and "Stale" not in page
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
        b'[{"title": "Early", "starts_at": "0001-01-01T00:00+23:00"}]',
        pytest.param(b"[" * 100_000, id="deep"),
        pytest.param(b"[]".ljust(5_000_001), id="large"),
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
    assert "Moved This address leads to no web page." in words(sandbox, display)


def test_a_feed_whose_form_is_sent_twice_is_added_once(sandbox, display, feed):
    ann = Visitor(sandbox)
    form = ann.form(display, f"{display}/feeds") | {"name": "School", "url": feed.url}
    for _ in range(2):
        ann.post(f"{display}/feeds", form)
    assert words(sandbox, display).count("School") == 1


@pytest.mark.parametrize("url", ["school.example/feed", "https", "ftp://127.0.0.1/"])
def test_a_refused_feed_is_shown_on_the_display_with_what_was_typed(sandbox, display, url):
    reply = sandbox.client.post(f"{display}/feeds", data={"name": "School", "url": url})
    assert reply.status == 422
    assert all(text in reply.text for text in ("A feed needs a name", "Friday 17 May", f'value="{url}"'))


@pytest.mark.parametrize("scheme", ["http", "webcal", "WEBCAL"])
def test_a_familys_calendar_shows_its_repeating_moved_and_all_day_events_in_local_time(follow, feed, scheme):
    feed.body = b"\xef\xbb\xbf" + calendar(
        "UID:swim|SUMMARY:Swim|DTSTART;TZID=Europe/Berlin:20300104T163000|RRULE:FREQ=DAILY"
        "|EXDATE;TZID=Europe/Berlin:20300518T163000",
        "UID:swim|SUMMARY:Late swim|RECURRENCE-ID;TZID=Europe/Berlin:20300519T163000"
        "|DTSTART;TZID=Europe/Berlin:20300519T180000",
        "SUMMARY:Zoë\\, 7|DTSTART;VALUE=DATE:20230517|RRULE:FREQ=YEARLY",
        "SUMMARY:Camp|DTSTART;VALUE=DATE:20300518|DTEND;VALUE=DATE:20300520",
        "SUMMARY:Night train|DTSTART:20300517T223000Z|DTEND:20300518T060000Z",
        "SUMMARY:Party|DTSTART:20300517T220000|DTEND:20300518T010000",
        "SUMMARY:Called off|DTSTART:20300517T120000|STATUS:CANCELLED",
        "DTSTART:20300520T080000",
    )
    page = follow(feed.url.replace("http", scheme))
    assert "Today All day Zoë, 7 16:30 Swim 22:00 Party Feeds Family fetched" in page
    assert "Tomorrow All day Camp Until 01:00 Party 00:30 Night train Sunday" in page
    assert "Sunday All day Camp 18:00 Late swim Monday 08:00 Busy 16:30 Swim" in page


@pytest.mark.parametrize(
    "broken",
    ["SUMMARY:No start", "DTSTART:soon"]
    + [f"DTSTART:20000101T100000|RRULE:FREQ={rule}" for rule in ("SOMETIMES", "SECONDLY", "DAILY;INTERVAL=0")],
)
def test_one_broken_event_does_not_hide_the_rest_of_a_calendar(follow, feed, broken):
    feed.body = calendar(broken, "SUMMARY:Choir|DTSTART:20300517T180000")
    assert "18:00 Choir" in follow(feed.url)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (b"BEGIN:VCALENDAR\r\nBEGIN:VEV", "The calendar is damaged"),
        (json.dumps([{"title": "", "starts_at": "2030-05-17"}] * 5001).encode(), "The feed has more than 5,000"),
    ],
    ids=["cut short", "too many"],
)
def test_a_feed_that_cannot_be_shown_says_why(follow, feed, body, reason):
    feed.body = body
    assert f"Family {reason}" in follow(feed.url)


@pytest.mark.parametrize("library", ["icalendar", "recurring_ical_events"])
def test_without_its_libraries_a_calendar_says_what_to_install(follow, feed, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    feed.body = calendar()
    assert "Family To read calendars, run: pip install icalendar recurring-ical-events" in follow(feed.url)


def test_the_readmes_first_command_installs_those_libraries():
    command = re.search(r"```sh\n(.*)", (REPO / "README.md").read_text("utf-8"))[1]
    extra = re.search(r'pip install .*"\.\[(\w+)\]"', command)[1]
    needs = tomllib.loads((REPO / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"][extra]
    assert {re.match(r"[\w-]+", need)[0] for need in needs} >= {"icalendar", "recurring-ical-events"}


def test_an_address_and_a_redirect_may_have_accents_and_spaces(follow, feed):
    feed.status, feed.headers = 301, {"Location": "/moved/été".encode().decode("latin-1")}
    assert "Sports" in follow(f"{feed.url}école 1%2F2.ics?who=Zoë#top")
    assert feed.paths == {"/%C3%A9cole%201%2F2.ics?who=Zo%C3%AB", "/moved/%C3%A9t%C3%A9"}


@pytest.mark.parametrize(
    ("status", "reason"),
    [(404, "There is no feed at this address"), (401, "This feed is private"), (302, "This address leads to no web")],
)
def test_a_servers_refusal_or_endless_redirect_is_told_in_plain_words(follow, feed, status, reason):
    feed.status, feed.headers = status, {"Location": "/"}
    assert f"Family {reason}" in follow(feed.url)


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("http://127.0.0.1:{dead}/", "The server cannot be reached"),
        ("webcal://127.0.0.1:{dead}/", "The server cannot be reached"),
        ("https://127.0.0.1:{plain}/", "No secure connection"),
        ("http://127.0.0.1:port/", "This is not a valid address"),
        ("http://[::1/", "This is not a valid address"),
        ("http:///feed", "This address leads to no web page"),
    ],
)
def test_an_address_that_leads_nowhere_is_told_in_plain_words(follow, feed, url, reason):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        assert f"Family {reason}" in follow(url.format(dead=dead.getsockname()[1], plain=feed.server_port))


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nServer: ", b"HTTP/1.1 200 OK\r\n\r\n[]"], ids=["head", "body"])
def test_a_feed_that_trickles_is_given_up(follow, feed, monkeypatch, start):
    monkeypatch.setattr("lib.download.SECONDS", 0.1)
    feed.trickle = start
    assert "Family The server took too long" in follow(feed.url)


@pytest.mark.parametrize(
    ("hours", "shown"),
    [
        (0, "Today 6 earlier 06:00 All day Holiday 09:00 09:30 10:00 10:30 11:00 9 more"),
        (12, "Today 15 earlier 06:00 All day Holiday 13:30 14:00 14:30 15:00 15:30 Feeds"),
    ],
)
def test_a_crowded_day_shows_what_is_next_and_folds_the_rest_away(sandbox, follow, feed, hours, shown):
    starts = [f"2030-05-17T{half // 2:02}:{half % 2 * 30:02}" for half in range(12, 32)]
    events = [{"title": "", "starts_at": start} for start in starts] + [{"title": "Holiday", "starts_at": "2030-05-17"}]
    feed.body = json.dumps(events).encode()
    sandbox.jump(hours * 3600)
    page = follow(feed.url)
    assert shown in re.sub(r"(?<=earlier 06:00).*?(?= All day)", "", page)
    assert all(start[-5:] in page for start in starts)


@pytest.mark.parametrize(
    ("end", "later"),
    [
        ("DTEND:20300517T220000Z", "Tomorrow Nothing planned Sunday Nothing planned"),
        ("DTEND:20300518T150000Z", "Tomorrow Until 17:00 Trip Sunday Nothing planned"),
        ("DTEND:20300518T223000Z", "Tomorrow All day Trip Sunday Until 00:30 Trip"),
        ("DTEND:20300518T220000Z", "Tomorrow All day Trip Sunday Nothing planned"),
        ("DURATION:PT36H", "Tomorrow All day Trip Sunday Until 10:00 Trip Monday Nothing planned"),
    ],
)
def test_an_event_is_shown_on_each_day_that_it_reaches_into(follow, feed, end, later):
    feed.body = calendar(f"SUMMARY:Trip|DTSTART;TZID=Europe/Berlin:20300517T220000|{end}")
    page = follow(feed.url)
    assert "Today 22:00 Trip Feeds" in page and later in page


@pytest.mark.parametrize(
    ("times", "shown"),
    [
        ("DTSTART:20300517T050000|DTEND:20300517T170000", "05:00 Fair"),
        ("DTSTART:20300517T050000|DTEND:20300518T060000", "05:00 Fair"),
        ("DTSTART:20300501T220000|DTEND:20300517T170000", "Until 17:00 Fair"),
        ("DTSTART:20300517T050000|DTEND:20300517T085900", None),
        ("DTSTART:20300516T220000|DTEND:20300517T060000", None),
    ],
)
def test_a_crowded_day_folds_an_event_away_only_once_it_has_ended(sandbox, display, follow, feed, times, shown):
    feed.body = calendar(f"SUMMARY:Fair|{times}", *(f"DTSTART:20300517T07{minute}000" for minute in range(6)))
    assert "Today 1 earlier" in follow(feed.url)
    folded, _, rest = sandbox.client.get(display).text.partition("</details>")
    assert ("Fair" in folded) == (shown is None)
    assert shown is None or Page(display, 200, rest).words.startswith(shown)


def basic(login):
    return f"Basic {b64encode(login.encode()).decode()}"


@pytest.mark.parametrize(
    ("typed", "login"),
    [
        ("ann:s3cret", "ann:s3cret"),
        ("ann%40home:a%2Fb", "ann@home:a/b"),
        ("zoë@home:a:b", "zoë@home:a:b"),
        ("key", "key:"),
    ],
)
def test_a_login_in_a_feeds_address_is_used_and_not_shown(follow, feed, typed, login):
    page = follow(feed.url.replace("://", f"://{typed}@"))
    assert feed.logins == {"/": basic(login)}
    assert "Sports" in page and typed not in page


@pytest.mark.parametrize(
    ("location", "login"),
    [("/moved", basic("ann:a")), ("http://127.0.0.1:{port}/moved", basic("ann:a")), ("//localhost:{port}/moved", None)],
)
def test_a_login_follows_a_redirect_only_to_the_same_server(follow, feed, location, login):
    feed.status, feed.headers = 302, {"Location": location.format(port=feed.server_port)}
    assert "Sports" in follow(feed.url.replace("://", "://ann:a@"))
    assert feed.logins["/moved"] == login


@pytest.mark.parametrize("start", ["webcal://ann:a@", "WEBCAL://ann@", "webcal://:a@"])
def test_a_webcal_address_with_a_login_never_falls_back_to_plain_http(follow, feed, start):
    assert "Family No secure connection" in follow(feed.url.replace("http://", start))
    assert feed.logins == {}
