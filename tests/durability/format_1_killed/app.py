"""The app that made data.tar.xz. Both are frozen. Notes have no unique key, so what is applied twice shows twice."""

from melee import App, Durable, Reject

app = App()
world = {"broken": False}


class Peer(Durable):
    def notes(self):
        return self.storage.get("notes", [])

    def note(self, text):
        return len(self.storage.put("notes", [*self.notes(), text]))

    def risk(self, text):
        if world["broken"]:
            raise ValueError("the world is broken")
        return self.note(text)

    def refuse(self, text):
        raise Reject(text)

    def tell(self, to, method, text, after=None):
        self.outbox.send(getattr(Peer.get(to), method), text, after=after, then=self.replied)

    def replied(self, reply):
        self.note(f"accepted {reply.value}" if reply.status == "Accepted" else "rejected")

    def publish(self, text):
        self.outbox.publish("news", text)

    def vanish(self, text):
        self.outbox.send(Peer.get("witness").note, text)
        self.destroy()

    def arm(self, after):
        self.timer(after=after)

    def on_timer(self):
        self.note("rang")


@app.consumer("news")
def record(entry):
    app.db.run("INSERT INTO entries VALUES (?)", f"{entry.id}: {entry.value}")
