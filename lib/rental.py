"""A bike rental. A ride and its bike are two objects, and the messages between them are applied exactly once."""

import math
from typing import Any

import melee
from melee import Accepted, Durable, Reject, Reply, now

BIKES = [f"bike-{number}" for number in range(1, 9)]
RUNNING = ["Unlocking", "Riding"]
STATUSES = [*RUNNING, "Ended", "Cancelled", "Refused"]
UNLOCK_CENTS = 100
MINUTE_CENTS = 15


class Fleet(Durable):
    """Stores nothing. Its clients are the open dashboards, which it tells to look again."""

    def changed(self) -> None:
        self.broadcast("changed")


class Bike(Durable):
    def unlock(self) -> None:
        if self.storage.get("out"):
            raise Reject("Someone else has this bike.")
        self.storage.put("out", True)

    def dock(self, ridden: bool) -> None:
        self.storage.put("out", False)
        self.storage.put("rides", self.storage.get("rides", 0) + ridden)
        self.outbox.send(Fleet.get("fleet").changed)

    @melee.projection
    def summary(self) -> dict[str, Any]:
        return {"status": "Out" if self.storage.get("out") else "Docked", "rides": self.storage.get("rides", 0)}


@melee.operation(at_most_once=True)  # after a crash, no email is better than two
def send_email(address: str, text: str) -> None:
    """The example has no mail server, so its emails go to the terminal."""
    print(f"email to {address!r}: {text}", flush=True)


class Ride(Durable):
    def start(self, bike: str, address: str) -> None:
        self._expect(None)
        self.storage.put("status", "Unlocking")
        self.storage.put("bike", bike)
        self.storage.put("address", address)
        self.outbox.send(Bike.get(bike).unlock, then=self._unlocked)

    def _unlocked(self, reply: Reply[None]) -> None:
        self.outbox.send(Fleet.get("fleet").changed)
        if not isinstance(reply, Accepted):
            self.storage.put("status", "Refused")
            return
        self.storage.put("status", "Riding")
        self.storage.put("started_at", now())
        self.storage.put("free", True)
        self.outbox.send(self._end_free_cancellation, after=120, key="cancellation")
        self.storage.put("email", "Sending")
        self.outbox.start("email", send_email, self.storage.get("address"), "Your ride has begun.", then=self._emailed)

    def _emailed(self, result: None, address: str, text: str) -> None:
        self.storage.put("email", "Unsure" if result is melee.UNKNOWN else "Sent")

    def _end_free_cancellation(self) -> None:
        self.storage.put("free", False)

    def cancel(self) -> None:
        self._expect("Riding")
        if not self.storage.get("free"):
            raise Reject("A ride can be cancelled only in its first two minutes.")
        self._finish("Cancelled")

    def end(self) -> None:
        self._expect("Riding")
        minutes = math.ceil((now() - self.storage.get("started_at")) / 60)
        self.outbox.publish("fares", self.storage.put("cents", UNLOCK_CENTS + minutes * MINUTE_CENTS))
        self._finish("Ended")

    def _finish(self, status: str) -> None:
        self.storage.put("status", status)
        self.outbox.cancel("cancellation")
        self.outbox.send(Bike.get(self.storage.get("bike")).dock, status == "Ended")

    def _expect(self, status: str | None) -> None:
        if (actual := self.storage.get("status")) != status:
            raise Reject(f"This ride is {(actual or 'not started').lower()}.")

    @melee.projection(index=("status",))
    def summary(self) -> dict[str, Any]:
        return {key: self.storage.get(key) for key in ("status", "bike", "free", "email", "cents")}

    def page(self) -> dict[str, Any]:
        return {"id": self.id, "ride": self.summary()}
