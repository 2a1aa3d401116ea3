"""What format 2 added, as an app. It made data.tar.xz, and both are frozen."""

from melee import App, Durable

app = App()


class Plan(Durable):
    def arrange(self):
        self.timer(self.note, "trial over", key="trial", after=500)
        self.timer(self.note, "digest", key="digest", cron="0 9 * * MON", tz="Europe/Berlin")

    def note(self, text):
        self.storage.put("notes", [*self.notes(), text])

    def notes(self):
        return self.storage.get("notes", [])

    def grow(self):
        """A step so large that its pages get a layer of their own."""
        self.storage.exec("CREATE TABLE blanks (data)")
        for _ in range(300):
            self.storage.run("INSERT INTO blanks VALUES (zeroblob(4000))")

    def size(self):
        return self.storage.first("SELECT sum(length(data)) AS size FROM blanks")["size"]
