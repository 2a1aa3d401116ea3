"""A ride that a bug suspends, from the defect to the customer's retry."""

import melee
from melee import Accepted, App, Durable, Unapplied


@melee.operation(at_most_once=True)
def send_start_email(customer):
    return "Sent"


class Bike(Durable):
    def take(self):
        self.storage.put("status", "Out")

    def dock(self):
        self.storage.put("status", "Docked")
        self.storage.put("rides", self.storage.get("rides", 0) + 1)

    @melee.projection
    def view(self):
        return {"status": self.storage.get("status"), "rides": self.storage.get("rides", 0)}


def rental(*, forgetful):
    class Ride(Durable):
        def start(self, bike):
            self.storage.put("status", "Riding")
            self.storage.put("email", "Sending")
            self.storage.put("bike", bike)
            self.outbox.send(Bike.get(bike).take)
            self.outbox.send(self._end_free_cancellation, after=120, key="cancellation")
            self.outbox.start("email", send_start_email, melee.sender(), then=self._emailed)

        def end(self):
            self.storage.put("status", "Ended")
            self.outbox.send(Bike.get(self.storage.get("bike")).dock)
            for key in self.outbox.pending() if forgetful else ["cancellation"]:
                self.outbox.cancel(key)

        def _emailed(self, result, customer):
            self.storage.put("email", "Unsure" if result is melee.UNKNOWN else result)

        def _end_free_cancellation(self):
            self.storage.put("charged", True)

    return App(classes=[Bike, Ride]), Ride.get("r1")


def test_a_ride_that_the_first_version_suspends_is_inspected_and_resumed_by_the_fix():
    (first, ride), (fix, _) = rental(forgetful=True), rental(forgetful=False)

    def end_ride():
        return melee.send(ride.end, request_id="end-1", sender="customer", keep=melee.FOREVER)

    with first.sandbox() as box:
        # The ride ends while its email is under way, and the first version drops that email.
        melee.send(ride.start, "bike-7", request_id="start-1", sender="customer")
        assert end_ride() == Unapplied("Suspended")

        [suspension] = box.operator.suspended()
        assert (suspension["class"], suspension["id"]) == ("Ride", "r1")
        assert suspension["on"] == {"type": "Message", "kind": "Inbound", "method": "end"}
        assert "the operation under 'email' before its completion" in suspension["cause"]

        # The ride is as it was before the end, which is next.
        stored = box.operator.inspect("Ride", "r1")
        assert stored["state"]["values"] == {"status": "Riding", "email": "Sending", "bike": "bike-7"}
        assert [(message["kind"], message["method"]) for message in stored["mailbox"]] == [("Inbound", "end")]
        assert [work["key"] for work in stored["work"] if work["key"]] == ["cancellation", "email"]
        assert stored["suspension"] == suspension

        # The fix is checked, and deployed after a crash. The ride stays suspended through both.
        assert box.check(fix) == {
            "active": {"checked": 0, "failing": 0, "failed": []},
            "suspended": {"checked": 1, "failing": 0, "failed": []},
        }
        box.crash()
        box.restart(fix)
        assert box.operator.suspended() == [suspension]

        assert box.operator.resume("Ride", "r1")["answer"] == "Resumed"
        box.advance(3600)

        # The email was under way at the crash and is sent at most once, so nobody knows whether it went.
        stored = box.operator.inspect("Ride", "r1")
        assert stored["state"]["values"] == {"status": "Ended", "email": "Unsure", "bike": "bike-7"}
        assert (stored["mailbox"], stored["work"], stored["suspension"]) == ([], [], None)

        # The customer's retry is answered from the stored reply, and ends nothing twice.
        assert end_ride() == Accepted(None)
        box.settle()
        assert melee.read(Bike.get("bike-7")) == {"status": "Docked", "rides": 1}
