"""A real server is killed again and again while clients move money between its objects."""

import http.client
import itertools
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import LONG, wait_for, with_prelude

ROUNDS, CLIENTS = 1000 if LONG else 20, 6
ACCOUNTS = [f"account-{number}" for number in range(8)]
OPENING = 1000
# The server says when it is about to make a commit that several steps share.
SHARING = "steps share a commit"
TELLING = with_prelude(
    "commit = internals.Store._commit; internals.Store._commit = lambda store: "
    f"(store.wal.commits - store.wal.written > 1 and print({SHARING!r}, flush=True), commit(store))"
)

APP = f"""
    import melee
    from melee import App, Durable, Reject

    app = App()

    @melee.operation
    def clear(transfer):
        return transfer

    class Account(Durable):
        def setup(self):
            self._book("opening", {OPENING})

        def _book(self, name, amount):
            self.storage.run("INSERT INTO entries VALUES (?, ?)", name, amount)
            return self.storage.put("balance", self.storage.get("balance", 0) + amount)

        @melee.projection
        def summary(self):
            return {{"balance": self.storage.get("balance")}}

        def pay(self, transfer):
            balance = self._book(transfer["name"], -transfer["amount"])
            if transfer["way"] == "timer":
                self.storage.put("held", [*self.storage.get("held", []), transfer])
                self.timer(after=0.01)
            elif transfer["way"] == "operation":
                self.outbox.start(transfer["name"], clear, transfer, then=self._cleared)
            else:
                self._forward(transfer, after=0.02 if transfer["way"] == "delayed" else None)
            self.outbox.publish("transfers", transfer["name"])
            if balance < 0:
                raise Reject("overdrawn")
            return balance

        def on_timer(self):
            for transfer in self.storage.get("held"):
                self._forward(transfer)
            self.storage.delete("held")

        def _cleared(self, result, transfer):
            self._forward(result)

        def _forward(self, transfer, after=None):
            carrier = Courier.get(transfer["name"]) if transfer["way"] == "courier" else Account.get(transfer["to"])
            self.outbox.send(carrier.receive, transfer, after=after)

        def receive(self, transfer):
            self._book(transfer["name"], transfer["amount"])

        def entries(self):
            return [[row["name"], row["amount"]] for row in self.storage.query("SELECT * FROM entries")]

    class Courier(Durable):
        def receive(self, transfer):
            self.outbox.send(Account.get(transfer["to"]).receive, transfer)
            self.destroy()

    @app.consumer("transfers")
    def journal(entry):
        app.db.run("INSERT INTO entries VALUES (?, 0)", entry.value)

    @app.post("/pay")
    def pay(request):
        transfer = request.json()
        return vars(melee.send(Account.get(transfer["from"]).pay, transfer, request_id=transfer["name"]))

    @app.get("/books")
    def books(request):
        names = [row["name"] for row in app.db.query("SELECT name FROM entries")]
        rows = {{row.id: row for row in Account.list()}}
        entries = {{id: Account.get(id).entries() for id in rows}}
        return {{"journal": names, "entries": entries, "views": {{id: row.projection for id, row in rows.items()}}}}

    @app.get("/troubled")
    def troubled(request):
        return app.operator.objects(only="troubled")

    @app.get("/totals")
    def totals(request):
        money = sum(row.projection["balance"] for row in Account.list()) - {OPENING} * Account.count()
        return [money, app.db.first("SELECT count(*) AS n FROM entries")["n"], Courier.count()]
"""


class Clients:
    """Each sends one transfer after another, and retries the one that a kill left in doubt."""

    def __init__(self):
        self.answered, self.in_doubt, self.retried = {}, [], 0
        self._numbers = itertools.count()

    def _transfer(self):
        choose = random.Random(number := next(self._numbers))
        payer, payee = choose.sample(ACCOUNTS, 2)
        way = choose.choice(["direct", "delayed", "timer", "operation", "courier"])
        return {"name": f"t{number}", "from": payer, "to": payee, "amount": choose.randint(1, 300), "way": way}

    def send(self, server, transfer):
        reply = server.post("/pay", json_body=transfer)
        assert reply.status == 200, server.output
        assert reply.json()["status"] in ("Accepted", "Rejected"), server.output
        assert self.answered.setdefault(transfer["name"], (transfer, reply.json()))[1] == reply.json()

    def load_and_kill(self, server, answers):
        """Kills the server once it has answered that many more transfers, while every client is still sending."""
        enough, goal = threading.Event(), len(self.answered) + answers

        def client(transfer):
            try:
                for _ in range(10_000):
                    self.send(server, transfer := transfer or self._transfer())
                    transfer = None
                    if len(self.answered) >= goal:
                        enough.set()
            except (OSError, http.client.HTTPException):
                assert enough.is_set(), server.output
                return transfer
            finally:
                enough.set()

        self.retried += len(self.in_doubt)
        with ThreadPoolExecutor(CLIENTS) as threads:
            results = threads.map(client, self.in_doubt or [None] * CLIENTS)
            enough.wait(60)
            server.kill()
            self.in_doubt = list(results)

    def audit(self, server):
        """Every accepted transfer has left once, arrived once and been journalled once, and no other has."""
        for transfer in self.in_doubt:
            self.send(server, transfer)
        accepted = [transfer for transfer, reply in self.answered.values() if reply["status"] == "Accepted"]
        try:  # the totals load no object, so what is in flight has to arrive by itself
            wait_for(lambda: server.get("/totals").json() == [0, len(accepted), 0], timeout=30)
        finally:
            books = server.get("/books").json()
            found = Counter((id, *entry) for id, entries in books["entries"].items() for entry in entries)
            expected = Counter((id, "opening", OPENING) for id in books["entries"])
            for each in accepted:
                expected.update(
                    [(each["from"], each["name"], -each["amount"]), (each["to"], each["name"], each["amount"])]
                )
            assert (list(expected - found), list(found - expected)) == ([], []), "lost, and applied twice"
        assert sorted(books["journal"]) == sorted(transfer["name"] for transfer in accepted)
        for id, entries in books["entries"].items():
            assert books["views"][id] == {"balance": sum(amount for _, amount in entries)}
        for transfer, _ in random.Random(0).sample(list(self.answered.values()), 20):
            self.send(server, transfer)  # it must get the reply that it got before
        return len(accepted)


@pytest.mark.slow
def test_money_is_neither_lost_nor_made_when_the_server_is_killed_under_load(project):
    project.write("app.py", APP)
    for folder in ("migrations", "objects/account"):
        project.write(f"db/{folder}/001_entries.sql", "CREATE TABLE entries (name, amount);")
    clients, choose, server = Clients(), random.Random(0), project.start("serve", program=TELLING)
    shared = 0
    for number in range(1, ROUNDS + 1):
        clients.load_and_kill(server, choose.randint(1, 60))
        assert "Traceback" not in server.output and "failed" not in server.output, server.output
        shared += server.output.count(SHARING)
        project.servers.clear()
        server = project.start("serve", program=TELLING)
        assert server.get("/troubled").json() == [], "a job was blamed for the kills"
        if number % (50 if LONG else 10) == 0:
            accepted = clients.audit(server)
    assert accepted > ROUNDS
    assert shared, "no steps shared a commit"
    assert project.json("suspended") == []
    assert project.json("status")["trouble"] == []
    print(f"\n{ROUNDS:,} kills, {accepted:,} transfers accepted, {clients.retried:,} retried after a kill")
    print(f"{shared:,} commits were shared by several steps")
