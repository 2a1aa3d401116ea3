"""The app that made data.tar.xz. Both are frozen: a later format gets a folder of its own."""

import melee
from melee import App, Durable, Reject

app = App()
world = {"broken": False, "keys": []}


def fragile():
    if world["broken"]:
        raise ValueError("the world is broken")


@melee.operation(retries=3)
def geocode(place):
    world["keys"].append(melee.idempotency_key())
    fragile()
    return place.upper()


@melee.operation(at_most_once=True)
def email(address):
    return "sent"


@melee.operation
def weigh(what):
    fragile()
    return 14


class Ride(Durable):
    def setup(self):
        self.note("setup")

    def on_load(self):
        if self.id == "unloadable":
            fragile()

    @melee.projection(index=("last",))
    def summary(self):
        return {"last": self.notes()[-1]}

    def notes(self):
        return self.storage.get("notes", [])

    def note(self, text):
        return len(self.storage.put("notes", [*self.notes(), text]))

    def fill(self, value):
        self.storage.put("value", value)
        self.storage.run("INSERT INTO legs (place) VALUES ('Évora')")
        self.storage.run("INSERT INTO photos VALUES (?, ?)", self.storage.last_id, b"\0\xff")

    def arm(self, after, every):
        self.timer(after=after, every=every)

    def on_timer(self):
        if self.id == "failing":
            fragile()
        self.note(f"timer at {melee.now() % 100_000:g}")

    def refuse(self):
        raise Reject({"code": 7})

    def risk(self):
        fragile()
        return self.note(f"risked by {melee.sender()}")

    def tell(self, to, method, args, after=None, key=None):
        then = None if to == self.id else self.replied
        self.outbox.send(getattr(Ride.get(to), method), *args, after=after, key=key, then=then)

    def replied(self, reply):
        self.note(f"reply {reply.status}")

    def begin(self, name, argument):
        self.outbox.start(name, globals()[name], argument, then=self.done)

    def done(self, result, argument):
        self.note(f"{argument}: {'unknown' if result is melee.UNKNOWN else result}")

    def end(self, cents):
        self.outbox.publish("fares", cents)

    def vanish(self, heir):
        self.outbox.send(Ride.get(heir).note, "bequest", after=500)
        self.destroy()
        return "gone"


@app.consumer("fares")
def bill(entry):
    if entry.value > 100:
        fragile()
    app.db.run("INSERT INTO fares VALUES (?, ?)", entry.id, entry.value)


@app.get("/visit")
def visit(request):
    request.session["visits"] = request.session.get("visits", 0) + 1
    return {"visits": request.session["visits"]}
