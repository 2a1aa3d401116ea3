"""The app that made data.tar.xz. Both are frozen. Notes have no unique key, so what is applied twice shows twice."""

import os

from melee import App, Durable

app = App()


class Peer(Durable):
    def notes(self):
        return [row["text"] for row in self.storage.query("SELECT text FROM notes")]

    def note(self, text):
        self.storage.run("INSERT INTO notes VALUES (?)", text)
        return self.storage.put("count", len(self.notes()))

    def tell(self, to, text, after):
        self.outbox.send(Peer.get(to).note, text, after=after)

    def publish(self, text):
        self.outbox.publish("news", text)

    def arm(self, after):
        self.timer(self.note, "rang", after=after)

    def waste(self):
        """Version 0.3.0 leaves the file larger than its database."""
        try:
            with self.storage.transaction():
                self.storage.run("INSERT INTO notes VALUES (zeroblob(5000000))")
                raise KeyError
        except KeyError:
            self.note("wasted")

    def vanish(self):
        self.destroy()


@app.consumer("news")
def record(entry):
    if entry.value == "unread" and os.environ.get("PEERS_ARE_DEAF"):
        raise OSError("not now")
    app.db.run("INSERT INTO entries VALUES (?)", entry.value)
