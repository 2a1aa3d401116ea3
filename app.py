"""A tour of melee in five parts. The routes are here, and the objects behind them are in lib/."""

from datetime import date
from secrets import compare_digest
from uuid import uuid4

import melee
from lib.board import Board
from lib.feeds import sample_events
from lib.household import Household
from lib.lessons import Course, Lesson
from lib.poll import Poll
from lib.rental import BIKES, STATUSES, Bike, Ride
from melee import App, Entry, Reject, Rejected, Request, Response, halt, redirect, render

app = App()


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
app.post("/d/:token/feeds", to=Household.add_feed, id="home", redirect="/d/:token")
app.post("/d/:token/feeds/:feed/remove", to=Household.remove_feed, id="home", redirect="/d/:token")


@app.get("/sample-feed.json")
def sample_feed(request: Request) -> Response:
    return Response(sample_events())


# Lessons and the board: routes that go straight to an object.

app.get("/c/melee", to=Course.contents, id="melee", create=True, view="course")
app.get("/c/:course/l/:lesson", to=Lesson.show, id=(":course", ":lesson"), view="lesson")
app.post("/c/:course/l/:lesson/done", to=Lesson.complete, id=(":course", ":lesson"), redirect="/c/:course/l/:id")

app.get("/board", to=Board.items, id="board", create=True, view="board", live=True)
app.post("/board", to=Board.pin, id="board", create=True, redirect="/board")
app.post("/board/:item/remove", to=Board.remove, id="board", redirect="/board")


# The poll: a live page.

app.get("/poll", to=Poll.results, id="class", create=True, view="poll", live=True)
app.post("/poll", to=Poll.ask, id="class", create=True, redirect="/poll")
app.post("/poll/vote", to=Poll.vote, id="class", redirect="/poll")


# The bike rental: messages, the read model and the log.


@app.get("/rides")
def dashboard(request: Request) -> Response:
    """Loads no object: it reads their projections, and what the consumer has written."""
    return render(
        "rental",
        new_ride=uuid4().hex[:12],
        bikes={bike: melee.read(Bike.get(bike)) for bike in BIKES},
        counts={status: Ride.count(where={"status": status}) for status in STATUSES},
        rides=Ride.list(order_by="-created_at", limit=8),
        takings=app.db.query("SELECT * FROM takings ORDER BY day DESC LIMIT 7"),
    )


app.get("/rides/:ride", to=Ride.page, view="ride", live=True)


@app.post("/rides/:ride/:action")
def act_on_ride(request: Request) -> Response:
    """Each form carries a request id, so one that is sent twice counts once."""
    params = request.params
    ride, request_id = Ride.get(params["ride"], create=params["action"] == "start"), params["request_id"]
    match params["action"]:
        case "start" if params["bike"] in BIKES:
            reply = melee.send(ride.start, params["bike"], params["address"], request_id=request_id)
        case "cancel":
            reply = melee.send(ride.cancel, request_id=request_id)
        case "end":
            reply = melee.send(ride.end, request_id=request_id)
        case _:
            halt(404)
    if isinstance(reply, Rejected):
        raise Reject(reply.reason)
    return redirect(f"/rides/{ride.id}")


@app.consumer("fares")
def count_takings(entry: Entry) -> None:
    app.db.run(
        "INSERT INTO takings VALUES (?1, 1, ?2) ON CONFLICT DO UPDATE SET rides = rides + 1, cents = cents + ?2",
        date.fromtimestamp(entry.at).isoformat(),
        entry.value,
    )
