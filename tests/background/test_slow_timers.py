"""A repeating timer whose firing outlasts its period starves nobody."""

from concurrent.futures import ThreadPoolExecutor

from support import wait_for

APP = """
    import threading, time
    from melee import App, Durable

    app, arrivals = App(), threading.Semaphore(0)

    class Slow(Durable):
        def start(self):
            self.timer(every=0.01)

        def on_timer(self):
            if self.storage.put("rounds", self.rounds() + 1) == 1:
                print("firing", flush=True)
                for _ in range(20):
                    arrivals.acquire()
            time.sleep(0.03)

        def rounds(self):
            return self.storage.get("rounds", 0)

        def hear(self, what):
            self.storage.put("heard", [*self.heard(), what])

        def heard(self):
            return self.storage.get("heard", [])

        def tell(self):
            for number in range(5):
                self.outbox.send(slow.hear, f"{self.id} {number}", after=0.001 if number == 4 else None)

    slow = Slow.get("slow")
    app.post("/start")(lambda request: slow.start())
    app.post("/tell/:id")(lambda request: Slow.get(request.params["id"]).tell())
    app.get("/heard")(lambda request: slow.heard())

    @app.get("/rounds")
    def rounds(request):
        arrivals.release()
        return [slow.rounds()]
"""


def test_calls_wait_only_for_what_was_due_when_they_arrived_and_messages_get_in_too(project):
    project.write("app.py", APP)
    server = project.start("serve")
    server.post("/start")
    server.wait_for_output("firing")
    with ThreadPoolExecutor(20) as threads:  # the first firing lasts until they have all arrived
        rounds = [reply.json()[0] for reply in threads.map(server.get, ["/rounds"] * 20)]
    assert len(set(rounds)) < 10, "each call ran a firing of its own"

    server.post("/tell/other")
    server.post("/tell/slow")
    wait_for(lambda: len(server.get("/heard").json()) == 10)
    assert server.get("/rounds").json()[0] > max(rounds)
