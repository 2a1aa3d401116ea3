"""Every mechanism at once, with few descriptors, while threads are switched out at random inside melee's own code."""

import sys

import pytest
from support import LONG, REPO

# In a process of its own, since it lowers the descriptor limit and hooks every thread.
SCRIPT = """
    import dis, logging, random, resource, sys, threading, time
    from collections import Counter
    from concurrent.futures import ThreadPoolExecutor
    import melee
    from support import wait_for

    @melee.operation
    def echo(value):
        return value

    class Till(melee.Durable):
        def add(self, result=None, value=None):
            self.storage.put("n", self.summary()["n"] + 1)

        def pay(self, other):
            self.outbox.send(Till.get(other).add)

        def pay_later(self, other):
            self.outbox.send(Till.get(other).add, after=0.01)

        def work(self, key):
            self.outbox.start(key, echo, 1, then=self.add)

        def announce(self):
            self.outbox.publish("news", 1)

        @melee.projection(index=("n",))
        def summary(self):
            return {"n": self.storage.get("n", 0)}

    class Fuse(melee.Durable):
        def light(self, till):
            self.storage.put("till", till)
            self.timer(after=0.01)

        def on_timer(self):
            self.outbox.send(Till.get(self.storage.get("till")).add)
            self.destroy()

    app = melee.App(classes=[Till, Fuse], sweep=0.2)

    @app.consumer("news")
    def hear(entry):
        app.db.run("INSERT INTO heard VALUES (?)", entry.id)

    from form import OUR_CODE

    def shake(frame, event, argument):
        # In some of melee's frames, it stands back for a moment where Python may switch threads: after a call.
        if OUR_CODE not in frame.f_code.co_filename or dice.random() > 0.03:
            return None
        frame.f_trace_opcodes, code, called = True, frame.f_code.co_code, False

        def step(frame, event, argument):
            nonlocal called
            if event == "opcode":
                if called and dice.random() < 0.5:
                    time.sleep(0.0002)
                called = dis.opname[code[frame.f_lasti]].startswith("CALL")
            return step

        return step

    def use(client):
        chance, owed = random.Random(f"{seed} {client}"), Counter()
        for n in range(rounds):
            id, other, key = str(chance.randrange(24)), str(chance.randrange(24)), f"{client}-{n}"
            till = Till.get(id)
            payee, act = chance.choice([
                (id, till.add),
                (id, lambda: [melee.send(till.add, request_id=key) for _ in range(2)]),
                (other, lambda: till.pay(other)),
                (other, lambda: till.pay_later(other)),
                (id, lambda: till.work(key)),
                (id, lambda: Fuse.get(key).light(id)),
                ("heard", till.announce),
                (None, lambda: (Till.list(order_by="n", limit=3), app.operator.inspect(Till, id))),
            ])
            act()
            owed[payee] += payee is not None
        return owed

    def paid():
        heard = app.db.first("SELECT count(*) AS n FROM heard")["n"]
        return Counter({row.id: row.projection["n"] for row in Till.list()}, heard=heard)

    seed, rounds = map(int, sys.argv[1:])
    dice = random.Random(seed)
    logging.basicConfig()
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    threading.settrace(shake)
    with app.open(f"data {seed}"), ThreadPoolExecutor(6) as threads:
        app.db.exec("CREATE TABLE heard (id)")
        owed = sum(threads.map(use, range(6)), Counter())
        wait_for(lambda: paid() >= owed and not Fuse.count(), timeout=60)
    with app.open(f"data {seed}"):
        assert paid() == owed
        assert all(Till.get(row.id).summary() == row.projection for row in Till.list())
        assert not any(app.operator.inspect(Till, row.id)["work"] for row in Till.list())
"""


@pytest.mark.slow
def test_nothing_fails_and_all_that_is_owed_is_paid_once(project):
    project.write("script.py", SCRIPT)
    project.env["PYTHONPATH"] += f":{REPO / 'tests'}"
    for seed in range(20 if LONG else 1):
        done = project.run(sys.executable, "script.py", str(seed), "300" if LONG else "100", timeout=300)
        assert (done.returncode, done.stderr) == (0, ""), f"With seed {seed}:\n{done.stderr}"
