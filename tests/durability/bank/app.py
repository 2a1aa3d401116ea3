"""A bank that uses every part of a data folder. No table has a unique key, so what is applied twice shows twice."""

from melee import App, Durable

app = App()
DECADE = 10 * 365 * 86_400


def way_of(amount):
    return ("timer", "courier", "message", "message", "message")[amount % 5]


def has_reminder(amount):
    return amount % 3 == 0


class Account(Durable):
    def pay(self, number, to, amount):
        self._enter(number, -amount)
        self.outbox.publish("paid", number)
        if way_of(amount) == "timer":
            self.timer(self._hand_over, number, to, amount, key=f"paying {number}", after=amount / 500)
        elif way_of(amount) == "courier":
            self.outbox.send(Courier.get(number).carry, to, amount)
        else:
            self._hand_over(number, to, amount)
        if has_reminder(amount):
            self.timer(self._remind, key=number, after=DECADE)

    def receive(self, number, amount):
        self._enter(number, amount)

    def books(self):
        rows = self.storage.query("SELECT * FROM changes")
        return {
            "balance": self.storage.get("balance", 0),
            "changes": sorted([row["number"], row["change"]] for row in rows),
            "reminders": sorted(timer["key"] for timer in self.timers() if timer["method"] == "_remind"),
            "garbled": [row["number"] for row in rows if row["padding"] != self._padding(row["number"])],
        }

    def _enter(self, number, change):
        self.storage.put("balance", self.storage.get("balance", 0) + change)
        self.storage.run("INSERT INTO changes VALUES (?, ?, ?)", number, change, self._padding(number))

    def _padding(self, number):
        """Some files grow at almost every step, and others keep their size for long."""
        return number * 300 if self.id.startswith("fat") else ""

    def _hand_over(self, number, to, amount):
        self.outbox.send(Account.get(to).receive, number, amount)

    def _remind(self):
        pass


class Courier(Durable):
    """It holds a payment for a moment and is then destroyed, so files come and go."""

    def carry(self, to, amount):
        self.timer(self._deliver, to, amount, after=amount / 150)

    def _deliver(self, to, amount):
        self.outbox.send(Account.get(to).receive, self.id, amount)
        self.destroy()


class Probe(Durable):
    """It has no part in the books. When its file follows it, a checkpoint has run."""

    def tick(self):
        return self.storage.put("ticks", self.storage.get("ticks", 0) + 1)


@app.consumer("paid")
def record(entry):
    app.db.run("INSERT INTO ledger VALUES (?)", entry.value)


def note(number):
    app.db.run("INSERT INTO notes VALUES (?)", number)


@app.post("/pay")
def post_payment(request):
    payer, *rest = request.json()
    Account.get(payer).pay(*rest)


@app.post("/note")
def post_note(request):
    note(*request.json())
