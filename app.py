"""A tour of melee in six parts. The routes are here, and the objects behind them are in lib/."""

import re
from datetime import date, timedelta
from hashlib import sha256
from secrets import compare_digest, token_hex
from typing import Any

import melee
from lib.board import Board
from lib.chat import Room
from lib.feeds import sample_events
from lib.forms import form_id, refusal_shown, send_once
from lib.household import Household
from lib.lessons import Course, Lesson
from lib.poll import Poll
from lib.rental import BIKES, RUNNING, STATUSES, Bike, Fleet, Ride
from melee import App, Entry, Reject, Request, Response, halt, redirect, render

app = App()


@app.before
def know_visitor(request: Request) -> None:
    """Gives each browser a secret id in its session. Objects get it among the params, over any that was sent."""
    if re.fullmatch("[0-9a-f]{16}", request.cookies.get("visitor", "")):
        request.session.setdefault("visitor", request.cookies["visitor"])
    if request.method == "GET":
        request.session.setdefault("visitor", token_hex(8))
    request.params["visitor"] = request.session.get("visitor", "")  # empty for a client that keeps no cookies


@app.get("/remember")
def remember_visitor(request: Request) -> Response:
    """A session ends when its browser is closed. So each page fetches this, for a cookie that lasts."""
    response = Response(status=204)
    response.set_cookie("visitor", request.session["visitor"], max_age=timedelta(days=365))
    return response


@app.not_found
def not_found(request: Request) -> Response:
    return render("not_found", path=request.path)


# The household's display: a timer, and operations that fetch its feeds.


@app.get("/")
def home(request: Request) -> Response:
    # Whoever knows the token sees the display, so a real app would ask for a login here.
    return redirect(f"/d/{Household.get('home').token()}")


@app.before
def check_token(request: Request) -> None:
    if request.path.startswith("/d/"):
        token = Household.get("home", create=False).token()
        if not compare_digest(request.params.get("token", "").encode(), token.encode()):
            halt(404)


app.get("/d/:token", to=Household.display, id="home", view="display", live=True)
app.post("/d/:token/feeds/:feed/remove", to=Household.remove_feed, id="home", redirect="/d/:token")


@app.post("/d/:token/feeds")
def add_feed(request: Request) -> Response:
    household, path = Household.get("home"), f"/d/{request.params['token']}"
    with refusal_shown(request, path, "display", household.display):
        send_once(request, household.add_feed, request.params)
    return redirect(path)


@app.get("/sample-feed.json")
def sample_feed(request: Request) -> Response:
    return Response(sample_events())


# Lessons: routes that go straight to an object.


@app.before
def write_course(request: Request) -> None:
    if request.path.startswith("/c/melee/"):  # a first visit may go straight to a lesson
        Course.get("melee").open()


app.get("/c/melee", to=Course.contents, id="melee", create=True, view="course")
app.get("/c/:course/l/done", to=Course.contents, view="course_end")
app.get("/c/:course/l/:lesson", to=Lesson.show, id=(":course", ":lesson"), view="lesson")
app.post("/c/:course/l/:lesson/done", to=Lesson.complete, id=(":course", ":lesson"), redirect="/c/:course/l/:id")


# The board: a form that counts once, and shows why it was refused.

app.get("/board", to=Board.items, id="board", create=True, view="board", live=True)
app.post("/board/:item/remove", to=Board.remove, id="board", redirect="/board")


@app.post("/board")
def pin(request: Request) -> Response:
    board = Board.get("board")
    with refusal_shown(request, "/board", "board", board.items):
        send_once(request, board.pin, request.params)
    return redirect("/board")


# The poll: a live page that differs from one visitor to the next.


@app.before
def enter_poll(request: Request) -> None:
    """curl has no cookies, and so never runs the poll. A new browser has one as soon as its page asks for news."""
    if request.path == "/poll" and request.cookies:
        Poll.get("class").enter(request.params)


app.get("/poll", to=Poll.results, id="class", create=True, view="poll", live=True)


@app.post("/poll")
def ask(request: Request) -> Response:
    poll = Poll.get("class")
    with refusal_shown(request, "/poll", "poll", lambda: poll.results(request.params)):
        send_once(request, poll.ask, request.params)
    return redirect("/poll")


@app.post("/poll/vote")
def vote(request: Request) -> Response:
    poll = Poll.get("class")
    with refusal_shown(request, "/poll", "poll", lambda: poll.results(request.params)):
        poll.vote(request.params)  # a plain call will do, since a second vote only replaces the first
    return redirect("/poll")


# The chat: WebSockets.


def chatter(request: Request) -> dict[str, str]:
    """Names are shared and changed, so a person has an id too. The whole room sees it, so it is not the secret one."""
    person = sha256(request.session["visitor"].encode()).hexdigest()[:16]
    return {"person": person, "name": request.session.get("name") or f"Guest {person[:4]}"}


@app.get("/chat")
def chat(request: Request) -> Response:
    return render("chat", **chatter(request))


@app.get("/chat/socket")
def join_chat(request: Request) -> Response:
    return melee.join(Room.get("lobby"), chatter(request))


@app.post("/chat/name")
def rename(request: Request) -> Response:
    request.session["name"] = request.form["name"].strip()[:30]  # this closes the sockets that have the old one
    return redirect("/chat")


# The bike rental: messages, the read model and the log.


def overview() -> dict[str, Any]:
    """Loads no object: it reads their projections, and what the consumer has written."""
    over = [status for status in STATUSES if status not in RUNNING]
    return {
        "bikes": {bike: melee.read(Bike.get(bike)) for bike in BIKES},
        "counts": {status: Ride.count(where={"status": status}) for status in STATUSES},
        "running": Ride.list(where={"status": RUNNING}),
        "latest": Ride.list(where={"status": over}, order_by="-finished_at", limit=8),
        "takings": app.db.query("SELECT * FROM takings ORDER BY day DESC LIMIT 7"),
    }


@app.get("/rides")
def dashboard(request: Request) -> Response:
    return render("rental", **overview())


@app.get("/fleet")
def follow_fleet(request: Request) -> Response:
    return melee.join(Fleet.get("fleet"))


@app.post("/rides")
def start_ride(request: Request) -> Response:
    """The ride is named after its form, so a double click finds the same ride, and another bike is another ride."""
    bike, address = request.params["bike"], request.params["address"]
    ride = Ride.get(request.params.get("ride") or form_id(request))
    with refusal_shown(request, "/rides", "rental", overview):
        if bike not in BIKES or "@" not in address:  # checked first, so that no ride is made for nothing
            raise Reject("A ride needs one of these bikes, and an email address.")
        send_once(request, ride.start, bike, address, request.params["visitor"])
    return redirect(f"/rides/{ride.id}")


app.post("/rides/:ride/start")(start_ride)  # for a client that names its own rides
app.get("/rides/:ride", to=Ride.page, view="ride", live=True)


@app.post("/rides/:ride/:action")
def finish_ride(request: Request) -> Response:
    ride = Ride.get(request.params["ride"], create=False)
    action = {"end": ride.end, "cancel": ride.cancel}.get(request.params["action"]) or halt(404)
    with refusal_shown(request, f"/rides/{ride.id}", "ride", lambda: ride.page(request.params)):
        send_once(request, action, request.params["visitor"])
    return redirect(f"/rides/{ride.id}")


@app.consumer("fares")
def count_takings(entry: Entry) -> None:
    app.db.run(
        "INSERT INTO takings VALUES (?1, 1, ?2) ON CONFLICT DO UPDATE SET rides = rides + 1, cents = cents + ?2",
        date.fromtimestamp(entry.at).isoformat(),
        entry.value,
    )
