from melee import App, Durable, stored

app = App()


class Guestbook(Durable):
    """Counts the time that passes, and keeps what visitors write."""

    ticks: int = stored(0)

    def setup(self) -> None:
        self.timer(every=10)

    def on_timer(self) -> None:
        self.ticks += 1

    def sign(self, params: dict[str, str]) -> None:
        self.storage.run("INSERT INTO notes (text) VALUES (?)", params.get("text", ""))

    def page(self) -> dict[str, object]:
        notes = self.storage.query("SELECT text FROM notes ORDER BY id DESC")
        return {"ticks": self.ticks, "notes": notes}


app.get("/", to=Guestbook.page, view="guestbook", id="main", create=True, live=True)
app.post("/sign", to=Guestbook.sign, redirect="/", id="main", create=True)
