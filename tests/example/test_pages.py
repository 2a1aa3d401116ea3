"""The example's pages and forms, through the sandbox's client."""

import re
from datetime import datetime

import pytest

import melee
from example.visitor import Visitor, words
from lib.lessons import Lesson
from lib.poll import Poll
from lib.rental import BIKES, Bike, Ride


@pytest.fixture
def sandbox(melee_app, melee_seed):
    with melee_app.sandbox(start=datetime(2030, 5, 17, 9).astimezone(), seed=melee_seed) as box:
        yield box


@pytest.fixture
def ann(sandbox):
    return Visitor(sandbox)


@pytest.fixture
def bob(sandbox):
    return Visitor(sandbox)


def test_every_link_of_the_tour_leads_somewhere(sandbox):
    links = set(re.findall(r'(?:href|src)="(/[^"]+)"', Visitor(sandbox).get("/").text))
    assert links >= {"/c/melee", "/board", "/poll", "/chat", "/rides"}
    assert {link: sandbox.client.get(link).status for link in links} == dict.fromkeys(links, 200)


def test_a_lesson_is_completed_and_leads_to_the_next(sandbox):
    assert "Done" not in words(sandbox, "/c/melee")
    following = sandbox.client.post("/c/melee/l/intro/done").headers["location"]
    assert "A step is a transaction" in words(sandbox, following)
    assert "An object is a file Done 2 A step is a transaction 3" in words(sandbox, "/c/melee")


def test_the_last_lesson_leads_to_an_end_that_knows_what_is_left(ann):
    ann.get("/c/melee")
    assert "The end of the course You have 2 lessons left" in ann.post("/c/melee/l/routes/done").words
    ann.post("/c/melee/l/intro/done")
    ann.post("/c/melee/l/steps/done")
    assert "You have finished every lesson" in ann.post("/c/melee/l/routes/done").words


def test_a_first_visit_can_go_straight_to_a_lesson(ann):
    assert "A step is a transaction" in ann.get("/c/melee/l/steps").words


def test_each_visitor_does_the_lessons_for_themselves(ann, bob):
    ann.get("/c/melee/l/intro")
    ann.post("/c/melee/l/intro/done")
    assert "Done" in ann.get("/c/melee").words
    assert "Done" not in bob.get("/c/melee").words


@pytest.mark.parametrize("cookies", [{}, {"visitor": ""}, {"visitor": "x" * 5000}])
def test_a_lesson_that_is_completed_with_no_id_is_done_for_nobody(ann, bob, cookies):
    ann.get("/c/melee")
    bob.cookies |= cookies
    assert "A step is a transaction" in bob.post("/c/melee/l/intro/done", {"visitor": ""}).words
    assert "Done" not in ann.get("/c/melee").words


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


def test_a_notes_form_counts_once_unless_it_is_filled_in_anew(sandbox, ann):
    form = ann.form("/board", "/board")
    for text in ("Tea", "Tea", "Jam"):
        ann.post("/board", form | {"text": text})
    ann.post("/board", ann.form("/board", "/board") | {"text": "Tea"})
    assert "Buy oat milk × Tea × Jam × Tea × Kitchen" in words(sandbox, "/board")


def test_a_refused_note_is_shown_on_the_board_with_what_was_typed(ann):
    text = '"long" ' * 30
    page = ann.post("/board", ann.form("/board", "/board") | {"text": text})
    assert page.status == 422
    assert "up to 140 characters. Notice board" in page.words and "Buy oat milk" in page.words
    assert page.form("/board")["text"] == text


def vote(visitor, choice, form=None):
    return visitor.post("/poll/vote", (form or visitor.form("/poll", "/poll/vote")) | {"choice": choice})


def ask(visitor, **fields):
    return visitor.post("/poll", {"question": "Which?", "choices": "Tabs\nBoth"} | fields)


def test_each_browser_has_one_vote_which_it_sees_and_can_change(ann, bob):
    form = ann.form("/poll", "/poll/vote")
    for _ in range(5):
        vote(ann, "Tabs", form)
    assert "2 votes Tabs 1 Spaces 1 ✓ Your vote" in vote(bob, "Spaces").words
    assert "2 votes Tabs 0 Spaces 2 ✓ Your vote" in vote(ann, "Spaces", form).words
    assert "2 votes Tabs 1 ✓ Your vote Spaces 1 What" in vote(ann, "Tabs", form).words


def test_a_browser_cannot_vote_again_by_naming_itself_or_by_dropping_its_cookie(sandbox, ann):
    form = ann.form("/poll", "/poll/vote")
    for name in ("one", "two"):
        page = vote(ann, "Tabs", form | {"visitor": name})
    assert "1 vote Tabs 1" in page.words
    assert re.search("voting needs cookies.* 1 vote Tabs 1", vote(Visitor(sandbox), "Tabs", form).words)


def test_a_vote_from_a_page_that_shows_the_last_question_is_refused(ann, bob):
    vote(ann, "Tabs")
    form = bob.form("/poll", "/poll/vote")
    assert "Your vote" not in ask(ann).words
    page = vote(bob, "Tabs", form)
    assert page.status == 422
    assert re.search("it was for an earlier question. Which\\? .* 0 votes", page.words)


def test_a_late_vote_gets_the_poll_with_the_reason(sandbox, ann):
    vote(ann, "Tabs")
    sandbox.jump(60)
    assert "the poll had closed. Tabs or spaces? Closed 1 vote Tabs 1 ✓" in vote(ann, "Spaces").words


def test_only_whoever_runs_the_poll_can_ask(sandbox, ann, bob):
    assert "Ask a new question" in ann.open("/poll").words
    assert "Ask a new question" not in vote(bob, "Tabs").words
    for other in (bob, Visitor(sandbox)):
        assert re.search(r"Only whoever runs the poll .* Tabs or spaces\? .* 1 vote", ask(other).words)
    assert "Which?" in ask(ann).words


def test_a_client_that_keeps_no_cookies_neither_takes_the_poll_nor_asks(sandbox, ann):
    Visitor(sandbox).get("/poll")
    assert ask(Visitor(sandbox)).status == 422
    ann.open("/poll")
    ann.close_browser()
    assert "Which?" in ask(ann).words


def test_each_line_is_a_choice_whatever_is_in_it(ann):
    ann.open("/poll")
    ask(ann, choices="100\r\n\r\n 1,000 \r\nYes, please\r\n")
    assert list(Poll.get("class").results()["votes"]) == ["100", "1,000", "Yes, please"]


def test_a_question_that_is_sent_again_wipes_no_votes(ann, bob):
    form = ann.form("/poll", "/poll") | {"question": "Lunch?"}
    ann.post("/poll", form)
    vote(bob, "Yes")
    assert "1 vote Yes 1" in ann.post("/poll", form).words


def test_a_link_from_the_terminal_hands_the_poll_over_once(sandbox, ann, bob):
    ann.open("/poll")
    link = Poll.get("class").invite()
    assert "You run this poll" not in bob.get("/poll?key=wröng").words
    assert "You run this poll" not in Visitor(sandbox).get(link).words  # as when a chat program previews it
    assert "You run this poll" in bob.get(link).words
    assert "You run this poll" not in ann.get(link).words


@pytest.mark.parametrize(
    "fault",
    [{"question": " "}, {"choices": "Yes\nYes"}, {"choices": "100, 1,000"}, {"seconds": "-1"}, {"seconds": "9" * 20}],
)
def test_a_faulty_question_is_shown_as_typed_and_leaves_the_poll_as_it_was(ann, fault):
    ann.get("/poll")
    page = ask(ann, **fault)
    assert "9999 seconds. Tabs or spaces?" in page.words
    assert page.form("/poll").items() >= fault.items()
    assert "that is not one of the choices" in vote(ann, "Both").words


def act(sandbox, ride, action, request_id=None):
    form = {"bike": "bike-7", "address": "you@example.com", "request_id": request_id or action}
    return sandbox.client.post(f"/rides/{ride}/{action}", data=form)


def test_a_ride_whose_forms_are_sent_twice_is_emailed_docked_and_paid_once(sandbox, capsys):
    assert [act(sandbox, "r1", "start").status for _ in range(2)] == [303, 303]
    email = re.search(r"bike-7 Riding Start email (\w+)", words(sandbox, "/rides/r1"))[1]
    assert "bike-7 Out" in words(sandbox, "/rides")
    sandbox.advance(600)
    assert [act(sandbox, "r1", "end").status for _ in range(2)] == [303, 303]
    refused = act(sandbox, "r1", "end", request_id="another")
    assert refused.status == 422 and "This ride is ended." in refused.text and "Fare" in refused.text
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


def take(visitor, bike, form=None):
    return visitor.post("/rides", (form or visitor.form("/rides", "/rides")) | {"bike": bike})


def test_a_form_that_was_refused_one_bike_gets_another_and_only_once(ann, bob):
    form = ann.form("/rides", "/rides")
    take(bob, "bike-1")
    assert "bike-1 Refused" in take(ann, "bike-1", form).words
    assert ["bike-2 Riding" in take(ann, "bike-2", form).words for _ in range(2)] == [True, True]
    assert Ride.count() == 3


def test_every_running_ride_has_a_link_however_many_came_after_it(ann):
    running = {take(ann, bike).path for bike in BIKES}
    for _ in range(9):
        take(ann, "bike-1")
    assert len(running) == 8
    assert running <= set(re.findall(r'href="([^"]+)"', ann.get("/rides").text))


@pytest.mark.parametrize("fault", [{"bike": "bike-9"}, {"address": "nobody"}])
def test_a_faulty_start_is_shown_on_the_dashboard_and_makes_no_ride(ann, fault):
    page = ann.post("/rides", ann.form("/rides", "/rides") | {"bike": "bike-1"} | fault)
    assert (page.status, Ride.count()) == (422, 0)
    assert "an email address. Bike rental" in page.words


@pytest.mark.parametrize("action", ["end", "cancel"])
def test_only_its_rider_finishes_a_ride_even_after_closing_the_browser(sandbox, ann, bob, action):
    ann.open("/rides")
    ride = take(ann, "bike-1").path
    form = ann.form(ride, f"{ride}/end")
    assert "someone else's ride" in bob.open(ride).words
    for other in (bob, Visitor(sandbox)):
        refused = other.post(f"{ride}/{action}", form)
        assert refused.status == 422 and "Only its rider" in refused.words and "End the ride" not in refused.words
    ann.close_browser()
    assert re.search("bike-1 (Ended|Cancelled)", ann.post(f"{ride}/{action}", form).words)


def test_whoever_has_the_terminal_can_end_anyones_ride(ann):
    ride = take(ann, "bike-1").path
    Ride.get(ride.removeprefix("/rides/")).end()
    assert "bike-1 Ended" in ann.get(ride).words


def test_the_latest_finished_rides_are_in_the_order_of_their_ends_however_they_ended(sandbox, ann):
    first, second = take(ann, "bike-1").path, take(ann, "bike-2").path
    take(ann, "bike-3")
    for path, form in [
        (f"{second}/end", {}),
        ("/rides", {"bike": "bike-3", "address": "a@b"}),
        (f"{first}/cancel", {}),
    ]:
        sandbox.advance(1)
        ann.post(path, form)
    assert "Latest finished bike-1 Cancelled bike-3 Refused bike-2 Ended" in ann.get("/rides").words


def test_open_dashboards_hear_of_each_start_and_end(sandbox, ann):
    changes = sandbox.client.get("/fleet")
    ride = take(ann, "bike-1").path
    assert changes.events() == ["changed"]
    ann.post(f"{ride}/end")
    assert changes.events() == ["changed"] * 2
