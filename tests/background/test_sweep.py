"""The sweep: `expire` and then `prune`, at an interval, so that the data stops growing."""

import contextlib
from datetime import timedelta

import apsw
import pytest
from support import crash_at_every_commit, wait_for

import melee
from melee import App, Durable

DAY = 86_400


class Ride(Durable):
    def act(self):
        self.outbox.publish("rides", "x" * 200)
        return self.storage.put("acts", self.storage.get("acts", 0) + 1)

    def pass_on(self, padding):
        self.outbox.send(Ride.get("bike").act)
        return padding

    def end(self, padding):
        self.pass_on(padding)
        self.destroy()


ride = Ride.get("r")


def version(**options):
    app = App(classes=[Ride], **options)

    @app.consumer("rides")
    def takings(entry):
        pass

    return app


def left_over(box):
    """The replies past their time and the entries that were read, which the sweep has not taken."""
    return box.operator.expire()["expired"], box.operator.prune()["pruned"]


@pytest.mark.parametrize(
    ("options", "seconds", "expected"),
    [
        ({}, 299, (1, 1)),
        ({}, 300, (0, 0)),
        ({"sweep": 60}, 59, (1, 1)),
        ({"sweep": timedelta(minutes=1)}, 60, (0, 0)),
        ({"sweep": None}, 30 * DAY, (1, 1)),
        ({"prune": False}, 30 * DAY, (0, 1)),
    ],
)
def test_the_sweep_keeps_to_its_options(options, seconds, expected):
    with version(**options).sandbox() as box:
        melee.send(ride.act, request_id="1", keep=1)
        box.advance(seconds)
        assert left_over(box) == expected


@pytest.mark.parametrize("sweep", [0, -1])
def test_an_interval_must_be_positive(sweep):
    with pytest.raises(ValueError, match="sweep=None"):
        App(classes=[], sweep=sweep)


@pytest.mark.parametrize("how", ["settle", "unload", "restart", "crash"])
def test_each_reply_goes_at_the_first_sweep_after_its_time(how):
    with version().sandbox() as box:
        for id, keep in [("late", 2 * DAY), ("soon", DAY)]:
            melee.send(ride.act, request_id=id, keep=keep)
        getattr(box, how)()
        box.advance(DAY + 300)
        assert left_over(box) == (0, 0)
        assert melee.send(ride.act, request_id="late").value == 1
        box.advance(DAY)
        assert melee.send(ride.act, request_id="late").value == 3


def test_a_step_that_stores_a_reply_deletes_only_its_own_objects_expired_ones():
    with version(sweep=None).sandbox() as box:
        for handle, id in [(ride, "1"), (ride, "2"), (Ride.get("silent"), "1")]:
            melee.send(handle.act, request_id=id, keep=10)
        box.advance(10)
        melee.send(ride.act, request_id="3")
        assert box.operator.expire() == {"expired": 1}


def test_the_reply_of_a_destroyed_object_outlasts_its_file_until_it_is_swept():
    with version().sandbox() as box:
        melee.send(ride.end, "", request_id="1", keep=600)
        box.advance(599)
        assert list(box.data.glob("objects/Ride/r.*")) == []
        assert melee.send(ride.act, request_id="1").status == "Reused"
        box.advance(1)
        assert melee.send(ride.act, request_id="1").value == 1


def test_the_sweep_opens_no_objects_file(caplog):
    with version().sandbox() as box:
        Ride.get("idle").act()
        melee.send(Ride.get("later").act, request_id="1")
        melee.send(Ride.get("due").act, request_id="1", keep=1)
        box.settle()
        box.restart()
        for id in ("idle", "later", "due"):  # opening any would now fail, and warn
            (box.data / f"objects/Ride/{id}.sqlite").write_bytes(b"not a database" * 100)
        box.advance(300)
        assert caplog.records == []
        assert left_over(box) == (0, 0)


def test_a_failed_sweep_warns_and_the_next_one_runs(caplog):
    with version().sandbox() as box:
        melee.send(ride.act, request_id="1", keep=1)
        box.settle()
        with contextlib.closing(apsw.Connection(str(box.data / "app.sqlite"))) as other:
            other.execute("ALTER TABLE _melee_cursors RENAME TO aside")  # without which the log cannot be pruned
            box.advance(600)
            other.execute("ALTER TABLE aside RENAME TO _melee_cursors")
        assert [(each.levelname, "sweep failed" in each.message) for each in caplog.records] == [("WARNING", True)] * 2
        assert box.operator.expire() == {"expired": 0}
        box.advance(300)
        assert left_over(box) == (0, 0)
        assert len(caplog.records) == 2


def test_the_sweep_keeps_what_makes_a_delivery_once_however_long_its_sender_is_away():
    class Absent(Durable):
        def send(self):
            self.outbox.send(ride.act)
            return self.storage.put("sent", True)

    app = App(classes=[Ride, Absent])

    def verify(box):
        box.restart(App(classes=[Ride]))
        box.advance(3 * DAY)
        box.restart(app)
        box.settle()
        sender = box.operator.inspect(Absent, "a")
        assert ride.act() - 1 == bool(sender and sender["state"]["values"])

    crash_at_every_commit(app, lambda box: (Absent.get("a").send(), box.settle()), verify)


@pytest.mark.slow
def test_under_steady_traffic_for_a_week_the_data_stops_growing():
    sizes = []
    with version().sandbox() as box:
        for day in range(7):
            for round in range(24):
                id = f"{day}-{round}"
                melee.send(ride.pass_on, "x" * 1000, request_id=id)
                melee.send(Ride.get(id).end, "x" * 1000, request_id=id)
                box.advance(3600)
            box.restart()  # which leaves no page in the store
            sizes.append(sum(path.stat().st_size for path in box.data.rglob("*") if path.is_file()))
        assert Ride.get("bike").act() == 2 * 7 * 24 + 1
    assert max(sizes[2:]) <= sizes[1] + 2 * 4096, sizes


def test_a_real_host_sweeps_by_itself(tmp_path):
    with version(sweep=0.05).open(data=tmp_path):
        melee.send(ride.end, "", request_id="1", keep=0.05)
        wait_for(lambda: melee.send(ride.act, request_id="1").status != "Reused")
