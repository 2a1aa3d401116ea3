"""A bike rental. A ride and its bike are two objects, and the messages between them are applied exactly once."""

import math
from typing import Any

import melee
from melee import Accepted, Durable, Reject, Reply, now, stored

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
    out: bool = stored(False)
    rides: int = stored(0)

    def unlock(self) -> None:
        if self.out:
            raise Reject("Someone else has this bike.")
        self.out = True

    def dock(self, ridden: bool) -> None:
        self.out = False
        self.rides += ridden
        self.outbox.send(Fleet.get("fleet").changed)

    @melee.projection
    def summary(self) -> dict[str, Any]:
        return {"status": "Out" if self.out else "Docked", "rides": self.rides}


@melee.operation(at_most_once=True)  # after a crash, no email is better than two
def send_email(address: str, text: str) -> None:
    """The example has no mail server, so its emails go to the terminal."""
    print(f"email to {address!r}: {text}", flush=True)


class Ride(Durable):
    status: str | None = stored(None)
    bike: str = stored("")
    address: str = stored("")
    rider: str = stored("")  # the visitor who started it. Empty if a script did, and then anyone may finish it
    started_at: float = stored(0.0)
    finished_at: float | None = stored(None)
    free: bool = stored(False)  # whether it can still be cancelled
    email: str | None = stored(None)  # "Sending", "Sent" or "Unsure"
    cents: int | None = stored(None)

    def start(self, bike: str, address: str, rider: str = "") -> None:
        self._expect(None)
        self.status = "Unlocking"
        self.bike = bike
        self.address = address
        self.rider = rider
        self.outbox.send(Bike.get(bike).unlock, then=self._unlocked)

    def _unlocked(self, reply: Reply[None]) -> None:
        self.outbox.send(Fleet.get("fleet").changed)
        if not isinstance(reply, Accepted):
            self.status = "Refused"
            self.finished_at = now()
            return
        self.status = "Riding"
        self.started_at = now()
        self.free = True
        self.outbox.send(self._end_free_cancellation, after=120, key="cancellation")
        self.email = "Sending"
        self.outbox.start("email", send_email, self.address, "Your ride has begun.", then=self._emailed)

    def _emailed(self, result: None, address: str, text: str) -> None:
        self.email = "Unsure" if result is melee.UNKNOWN else "Sent"

    def _end_free_cancellation(self) -> None:
        self.free = False

    def cancel(self, visitor: str | None = None) -> None:
        self._expect_rider(visitor)
        self._expect("Riding")
        if not self.free:
            raise Reject("A ride can be cancelled only in its first two minutes.")
        self._finish("Cancelled")

    def end(self, visitor: str | None = None) -> None:
        self._expect_rider(visitor)
        self._expect("Riding")
        minutes = math.ceil((now() - self.started_at) / 60)
        self.cents = UNLOCK_CENTS + minutes * MINUTE_CENTS
        self.outbox.publish("fares", self.cents)
        self._finish("Ended")

    def _finish(self, status: str) -> None:
        self.status = status
        self.finished_at = now()
        self.outbox.cancel("cancellation")
        self.outbox.send(Bike.get(self.bike).dock, status == "Ended")

    def _expect(self, status: str | None) -> None:
        if self.status != status:
            raise Reject(f"This ride is {(self.status or 'not started').lower()}.")

    def _expect_rider(self, visitor: str | None) -> None:
        if not self._belongs_to(visitor):
            raise Reject("Only its rider can end or cancel a ride.")

    def _belongs_to(self, visitor: str | None) -> bool:
        """A request always has a visitor. None is whoever has the terminal: melee call Ride ID end"""
        return visitor is None or self.rider in (visitor, "")

    @melee.projection(index=("status", "finished_at"))
    def summary(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "bike": self.bike,
            "free": self.free,
            "email": self.email,
            "cents": self.cents,
            "finished_at": self.finished_at,
        }

    def page(self, params: dict[str, str] | None = None) -> dict[str, Any]:
        return {"id": self.id, "ride": self.summary(), "is_mine": self._belongs_to((params or {}).get("visitor"))}
