"""melee's side of the comparison. It answers the same paths as ../peer_app/worker.js."""

import melee
from melee import App, Durable, render

VERSION = "version-0"
fired = []  # the objects whose timers have fired, in order

app = App()


class Counter(Durable):
    def value(self):
        return self.storage.get("n", 0)

    def add(self, amount=1):
        return self.storage.put("n", self.value() + amount)

    def arm(self, at):
        self.timer(at=at)
        return self.value()

    def on_timer(self):
        self.add()
        fired.append(self.id)


class Board(Durable):
    def setup(self):
        for n in range(1, 21):
            self.storage.run("INSERT INTO items VALUES (?, ?, ?)", n, f"Item <{n}>", n * 7)

    def items(self):
        return self.storage.query("SELECT id, title, votes FROM items ORDER BY id")


class Room(Durable):
    def on_message(self, client, message):
        post = self.storage.first("INSERT INTO posts (text) VALUES (?) RETURNING id", message)
        self.broadcast({"id": post["id"], "text": message})

    def posts(self):
        return self.storage.first("SELECT count(*) AS n FROM posts")["n"]


@app.get("/read/:id")
def read(request):
    return str(Counter.get(request.params["id"]).value())


@app.post("/write/:id")
def write(request):
    return str(Counter.get(request.params["id"]).add())


@app.post("/add/:id")
def add(request):
    return str(Counter.get(request.params["id"]).add(request.json()["amount"]))


@app.post("/arm/:id/:at")
def arm(request):
    return str(Counter.get(request.params["id"]).arm(float(request.params["at"])))


@app.get("/page/:id")
def page(request):
    return render("board", items=Board.get(request.params["id"]).items())


@app.get("/room/:id")
def room(request):
    return melee.join(Room.get(request.params["id"]))


@app.get("/posts/:id")
def posts(request):
    return str(Room.get(request.params["id"]).posts())


@app.get("/fired/:awaited")
def count_fired(request):
    count = len(fired)
    if count >= int(request.params["awaited"]):
        Counter.get(fired[count - 1]).value()  # which waits for the last firing's commit
    return str(count)


@app.get("/version")
def version(request):
    return VERSION
