"""Backups are taken while six clients move money between objects. Each must hold one moment."""

import random
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import LONG, wait_for

CLIENTS, ACCOUNTS, OPENING = 6, [f"a{number}" for number in range(12)], 1000
BANK = f"""
import melee

app = melee.App()

class Account(melee.Durable):
    def books(self):
        return self.storage.get("books", {{"balance": {OPENING}, "sent": 0, "received": 0}})

    def _enter(self, column, amount, change):
        books = self.books()
        self.storage.put("books", books | {{column: books[column] + amount, "balance": books["balance"] + change}})
        self.storage.run("INSERT INTO changes VALUES (?, zeroblob(?))", change, 40 * amount)
        self.outbox.publish(column, amount)

    def pay(self, to, amount):
        self._enter("sent", amount, -amount)
        if amount % 5:
            self.outbox.send(Account.get(to).receive, amount)
        else:
            self.outbox.send(Courier.get(f"{{self.id}}-{{self.books()['sent']}}").carry, to, amount)

    def receive(self, amount):
        self._enter("received", amount, amount)

    def audited(self):
        changes = self.storage.first("SELECT total(change) AS sum FROM changes")["sum"]
        assert self.books()["balance"] == {OPENING} + changes, "half of a step is there"
        return self.books()

class Courier(melee.Durable):
    '''It holds money for a moment and is then destroyed, so files come and go.'''

    def carry(self, to, amount):
        self.timer(self.deliver, to, amount, after=amount / 200)

    def deliver(self, to, amount):
        self.outbox.send(Account.get(to).receive, amount)
        self.destroy()

def add(entry):
    sql = "INSERT INTO sums VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET sum = sum + excluded.sum"
    app.db.run(sql, entry.topic, entry.id, entry.value)

@app.consumer("sent")
def debits(entry):
    add(entry)

@app.consumer("received")
def credits(entry):
    add(entry)

@app.post("/pay")
def pay(request):
    payer, *rest = request.json()
    Account.get(payer).pay(*rest)
    return "paid"
"""


def make_bank(project):
    project.write("db/objects/account/001_changes.sql", "CREATE TABLE changes (change, padding);")
    project.write("db/migrations/001_sums.sql", "CREATE TABLE sums (topic, id, sum, PRIMARY KEY (topic, id));")
    namespace = {"__name__": "bank", "__file__": str(project.write("app.py", BANK))}
    exec(compile(BANK, namespace["__file__"], "exec"), namespace)
    return namespace["app"], namespace["Account"]


def check(app, Account, path, least, most):
    """Restores a backup, lets what was on its way arrive, and says whether anything was."""
    with app.sandbox() as box:
        box.operator.restore(path)
        was_moving = any(each["unread"] for each in box.operator.consumers()) or box.operator.objects("Courier")
        box.advance(60)
        books = {id: Account.get(id).audited() for id in ACCOUNTS}
        assert sum(each["balance"] for each in books.values()) == OPENING * len(ACCOUNTS)
        sums = {(row["topic"], row["id"]): row["sum"] for row in app.db.query("SELECT * FROM sums")}
        assert sums == {
            (topic, id): books[id][topic] for id in books for topic in ("sent", "received") if books[id][topic]
        }
        for id in ACCOUNTS:
            assert least[id] <= books[id]["sent"] <= most[id], "the backup's moment is not within its call"
        assert box.operator.objects("Courier") == box.operator.suspended() == []
    return bool(was_moving)


@pytest.mark.slow
def test_each_backup_restores_to_the_right_total_and_the_right_sums_in_app_db(project):
    (app, Account), server = make_bank(project), project.start("serve")
    asked, answered, lock, stop, backups = Counter(), Counter(), threading.Lock(), threading.Event(), []

    def move_money(seed):
        choose = random.Random(seed)
        while not stop.is_set():
            (payer, payee), amount = choose.sample(ACCOUNTS, 2), choose.randint(1, 50)
            with lock:
                asked[payer] += amount
            assert server.post("/pay", json_body=[payer, payee, amount]).status == 200, server.output
            with lock:
                answered[payer] += amount

    def now(counter):
        with lock:
            return counter.copy()

    with app.connect(project.data), ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(move_money, seed) for seed in range(CLIENTS)]
        try:
            for _ in range(200 if LONG else 6):
                goal = now(answered).total() + 300
                wait_for(lambda goal=goal: now(answered).total() > goal or any(each.done() for each in clients))
                least = now(answered)
                backups.append((app.operator.backup()["path"], least, now(asked)))
        finally:
            stop.set()
        for client in clients:
            client.result()
    assert server.stop() == 0
    moving = [check(app, Account, *backup) for backup in backups]
    assert any(moving), "no backup caught money on its way"
    check(app, Account, project.data, answered, answered)
    shutil.rmtree(project.data)
    print(f"\n{len(backups)} backups, {sum(moving)} with work on its way, while {answered.total():,} was moved")
