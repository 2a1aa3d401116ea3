"""An app of rooms whose hooks do what a test plans, for the tests of clients in a sandbox."""

import pytest

import melee
from melee import App, Durable, halt, join

heard = []  # the hooks that have run, with the client's state and what each was given or saw
plans = {}  # for the name of a method, the body that a test has given it


@melee.operation
def fetch():
    return "operation"


class Room(Durable):
    def _act(self, name, *args):
        return plans.get(name, lambda *_: None)(self, *args)

    def on_load(self):
        self._act("on_load")

    def on_connect(self, client):
        heard.append(("connect", client.state, self.here()))
        return self._act("on_connect", client)

    def on_message(self, client, message):
        heard.append(("message", client.state, message))
        return self._act("on_message", client, message)

    def on_disconnect(self, client):
        heard.append(("disconnect", client.state, self.here()))
        return self._act("on_disconnect", client)

    def on_timer(self):
        self._act("on_timer")

    def act(self):
        return self._act("act")

    def here(self):
        return [client.state for client in self.clients()]

    def post(self, text):
        self.storage.put("posts", [*self.posts(), text])
        self.broadcast(text)

    def posts(self):
        return self.storage.get("posts", [])

    def end(self):
        self.destroy()


class Bare(Durable):
    def say(self, text):
        self.broadcast(text)

    def size(self):
        return len(self.clients())


room = Room.get("lobby")


def make_app(*classes, **options):
    app = App(classes=classes, **options)

    @app.before
    def guard(request):
        if "stranger" in request.query or ("staff" in request.query and not request.session.get("staff")):
            halt(401)

    def enter(request):
        return join(classes[0].get(request.params["room"]), request.params["name"])

    app.get("/rooms/:room/:name")(enter)
    app.get("/open/:room/:name", csrf=False)(enter)
    app.get("/bare")(lambda request: join(Bare.get("a")))
    app.get("/planned")(lambda request: plans["route"](request))

    @app.post("/session")
    def change_session(request):
        for key, value in request.json().items():
            request.session.pop(key) if value is None else request.session.update({key: value})

    return app


@pytest.fixture
def melee_app():
    heard.clear(), plans.clear()
    return make_app(Room, Bare, max_body=1000)


@pytest.fixture
def enter(client):
    return lambda name, room="lobby": client.websocket(f"/rooms/{room}/{name}")


def inside(body, handle=room):
    plans["act"] = body
    return handle.act()


def fail(error):
    raise error


def departures():
    return [state for hook, state, _ in heard if hook == "disconnect"]


def objects(sandbox):
    return [row["id"] for row in sandbox.operator.objects()]
