"""The app that run.py times. It has a small use of every feature."""

import os
import time
from collections import Counter as Tally

import melee
from melee import App, Durable, now, render

app = App()
ran = Tally()  # lets a benchmark in this process wait for background work without calling the object


@melee.operation
def echo(value):
    return value


class Counter(Durable):
    def value(self):
        return self.storage.get("n", 0)

    def add(self):
        ran["add"] += 1
        return self.storage.put("n", self.value() + 1)

    def nap(self):
        time.sleep(0.02)
        return self.add()

    def repeat(self, period):
        self.timer(every=period)

    def schedule(self, count):
        for key in range(count):
            self.timer(key=str(key), after=key + 1)

    def on_timer(self):
        self.add()

    def compute(self, seconds):
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            pass

    def tell(self, id, count):
        for _ in range(count):
            self.outbox.send(Counter.get(id).add)

    def bounce(self, id, hops):
        self.add()
        if hops:
            self.outbox.send(Counter.get(id).bounce, self.id, hops - 1)

    def remind(self, count):
        for key in range(count):
            self.outbox.send(self.add, after=0, key=str(key))

    def operate(self, count):
        for key in range(count):
            self.outbox.start(str(key), echo, key, then=self.operated)

    def operated(self, result, key):
        self.add()

    def announce(self, count):
        for value in range(count):
            self.outbox.publish("numbers", value)


@app.consumer("numbers")
def record(entry):
    app.db.run("INSERT INTO entries VALUES (?)", entry.value)


class Alarm(Durable):
    def arm(self, after):
        self.timer(at=self.storage.put("due", now() + after))

    def on_timer(self):
        self.storage.put("late", now() - self.storage.get("due"))

    def lateness(self):
        return self.storage.get("late")


class Ride(Durable):
    """A counter with a projection."""

    def value(self):
        return self.storage.get("n", 0)

    def add(self, amount=1):
        return self.storage.put("n", self.value() + amount)

    @melee.projection(index=("status", "n"))
    def summary(self):
        n = self.value()
        return {"status": ("Riding", "Ended")[n % 2], "n": n}


class Shelf(Durable):
    def keep(self, value):
        self.storage.put("value", value)

    def kept(self):
        return self.storage.get("value")

    def fill(self, count):
        for n in range(count):
            self.storage.run("REPLACE INTO items VALUES (?, ?, ?)", n, f"Item <{n}>", n * 7)
        return count

    def items(self):
        return self.storage.query("SELECT id, title, votes FROM items ORDER BY id")

    def heap(self, megabytes):
        rows = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?) SELECT i FROM n"
        return self.storage.run(f"INSERT INTO items SELECT i, hex(randomblob(100)), 1 FROM ({rows})", megabytes * 4700)

    def votes(self):
        return self.storage.first("SELECT sum(votes) AS votes FROM items")["votes"]


@app.get("/version")
def version(request):
    return melee.__version__


@app.post("/call/:cls/:method/:id")
def call(request):
    handle = globals()[request.params["cls"]].get(request.params["id"])
    return [getattr(handle, request.params["method"])(*(request.json() if request.body else ()))]


@app.get("/visit")
def visit(request):
    request.session.setdefault("visitor", "first")
    return [len(request.cookies), Counter.get("one").value()]


@app.get("/page/:id")
def page(request):
    return render("board", items=Shelf.get(request.params["id"]).items())


@app.get("/live/:id")
def stream(request):
    return melee.live(Counter.get(request.params["id"]).value)


@app.post("/upload")
def upload(request):
    return str(len(request.files["file"].data))


for number in range(int(os.environ.get("EXTRA_ROUTES", "0"))):
    app.get(f"/shops/:shop/aisle{number}/:item")(lambda request: request.params["item"])
