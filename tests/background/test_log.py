"""The log: `outbox.publish`, and consumers whose writes to `app.db` happen exactly once."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import KILLED, crash_at_every_commit, wait_for

import melee
from melee import App, Durable, Entry, RemoteError


class Ride(Durable):
    def publish(self, values, topic="rides"):
        for value in values:
            self.outbox.publish(topic, value)
        return self.storage.put("published", self.storage.get("published", []) + values)

    def publish_and_raise(self):
        self.publish(["never"])
        raise ValueError

    def end(self):
        self.publish(["ended"])
        self.destroy()


ride = Ride.get("r")


@pytest.fixture
def version(project):
    """Makes the app with the named consumers, each of which copies entries to app.db and then calls its hook."""
    project.write("db/migrations/001_seen.sql", "CREATE TABLE seen (consumer, value);")

    def version(topic="rides", **hooks):
        app = App(classes=[Ride], root=project.root, prune=False)
        for name, hook in hooks.items():

            def consume(entry, name=name, hook=hook):
                app.db.run("INSERT INTO seen VALUES (?, ?)", name, entry.value)
                hook(entry)

            consume.__name__ = name
            app.consumer(topic)(consume)
        return app

    return version


def fine(entry):
    pass


def fails_on(value):
    def hook(entry):
        if entry.value == value:
            raise ValueError(f"cannot read {value}")

    return hook


def seen(app, name):
    return [row["value"] for row in app.db.query("SELECT value FROM seen WHERE consumer = ? ORDER BY rowid", name)]


def states(box):
    return {each["name"]: (each["status"], each["unread"]) for each in box.operator.consumers()}


def test_a_consumer_is_given_each_entry_of_its_topic_with_who_published_it_and_when(version):
    entries = []
    with version(takings=entries.append).sandbox(start=1000) as box:
        ride.publish([1])
        ride.publish([2], "another topic")
        box.jump(5)
        assert entries == []
        box.settle()
    assert entries == [Entry(topic="rides", value=1, class_name="Ride", id="r", at=1000)]


def test_an_entry_exists_exactly_when_its_step_committed(version):
    app = version(takings=fine)
    with app.sandbox() as box:
        with pytest.raises(RemoteError, match="ValueError"):
            ride.publish_and_raise()
        ride.end()
        box.crash()
        box.settle()
        assert seen(app, "takings") == ["ended"]
        assert list(box.data.glob("objects/*/*")) == []


def test_every_consumer_gets_each_objects_entries_in_order(version):
    app = version(first=fine, second=fine)
    with app.sandbox() as box:
        for start in (0, 300):
            ride.publish(list(range(start, start + 300)))
            Ride.get("other").publish([-start - 1])
        box.settle()
        for name in ("first", "second"):
            assert sorted(seen(app, name), key=lambda value: value < 0) == [*range(600), -1, -301]


def test_a_consumer_cannot_change_what_another_is_given():
    app, values = App(classes=[Ride]), []

    @app.consumer("rides")
    def meddles(entry):
        entry.value.clear()

    @app.consumer("rides")
    def watches(entry):
        values.append(entry.value)

    with app.sandbox() as box:
        ride.publish([{"fare": [3]}])
        box.settle()
    assert values == [{"fare": [3]}]


def test_a_consumer_that_raises_backs_off_shows_its_cause_and_holds_up_no_other(version):
    tries = []

    def picky(entry):
        tries.append((melee.now(), entry.value))
        fails_on(2)(entry)

    app = version(picky=picky, steady=fine)
    with app.sandbox(start=0) as box:
        ride.publish([1, 2])
        box.advance(3, raises=False)
        ride.publish([3])
        box.advance(11, raises=False)
        assert tries == [(0, 1), (0, 2), (2, 2), (6, 2), (14, 2)]
        assert (seen(app, "picky"), seen(app, "steady")) == ([1], [1, 2, 3])
        picky_state, steady_state = box.operator.consumers()
        assert (picky_state["status"], picky_state["unread"], picky_state["oldest_unread_at"]) == ("failing", 2, 0)
        assert picky_state["cause"].endswith("ValueError: cannot read 2")
        assert (steady_state["status"], steady_state["unread"], steady_state["oldest_unread_at"]) == ("ok", 0, None)

        box.restart(version(picky=fine, steady=fine))
        box.settle()
        assert seen(app, "picky") == seen(app, "steady") == [1, 2, 3]
        assert states(box) == {"picky": ("ok", 0), "steady": ("ok", 0)}


@pytest.mark.parametrize(
    ("error", "cause"), [(ValueError("\udcff"), r"ValueError: \udcff"), (SystemExit(3), "SystemExit: 3")]
)
def test_a_consumer_that_exits_or_raises_a_lone_surrogate_shows_its_cause_too(version, error, cause):
    def fail(entry):
        raise error

    with version(odd=fail).sandbox() as box:
        ride.publish([1])
        box.advance(1, raises=False)
        assert states(box) == {"odd": ("failing", 1)}
        assert box.operator.consumers()[0]["cause"].endswith(cause)


def test_a_consumer_that_rolls_back_the_whole_transaction_loses_and_doubles_nothing(version):
    def violate(entry):
        if entry.value == 3:
            app.db.run("INSERT OR ROLLBACK INTO seen (rowid) VALUES (1)")

    app = version(takings=violate)
    with app.sandbox() as box:
        ride.publish([1, 2, 3, 4])
        box.advance(60, raises=False)
        assert (seen(app, "takings"), states(box)) == ([1, 2], {"takings": ("failing", 2)})


def test_a_consumer_can_call_objects_that_publish_again(version):
    app = version(takings=lambda entry: entry.value and ride.publish([entry.value - 1]))
    with app.sandbox() as box:
        ride.publish([3])
        box.settle()
        assert seen(app, "takings") == [3, 2, 1, 0]


def test_a_new_consumer_starts_at_the_oldest_entry_kept(version):
    app = version(first=fine)
    with app.sandbox() as box:
        ride.publish([1])
        box.settle()
        assert box.operator.prune() == {"pruned": 1}
        ride.publish([2, 3])
        box.settle()
        box.restart(version(first=fine, newcomer=fine))
        assert states(box) == {"first": ("ok", 0), "newcomer": ("ok", 2)}
        box.settle()
        assert (seen(app, "first"), seen(app, "newcomer")) == ([1, 2, 3], [2, 3])


def test_a_consumer_moved_to_another_topic_starts_at_its_oldest_entry(version):
    app = version(takings=fine)
    with app.sandbox() as box:
        ride.publish([1], "refunds")
        ride.publish([2])
        box.settle()
        box.restart(version("refunds", takings=fine))
        box.settle()
        assert seen(app, "takings") == [2, 1]


def test_prune_drops_in_each_topic_only_what_every_consumer_has_read(version):
    with version(quick=fine, stuck=fails_on(3)).sandbox() as box:
        ride.publish([1, 2, 3, 4])
        ride.publish([5], "with no consumer")
        box.settle(raises=False)
        assert [box.operator.prune(), box.operator.prune()] == [{"pruned": 3}, {"pruned": 0}]
        assert states(box) == {"quick": ("ok", 0), "stuck": ("failing", 2)}


def test_a_consumer_that_is_gone_holds_back_prune_until_it_is_forgotten(version):
    with version(stays=fine, leaves=fine).sandbox() as box:
        with pytest.raises(melee.Error, match="still has the consumer leaves"):
            box.operator.forget("leaves")
        box.restart(version(stays=fine))
        ride.publish([1, 2])
        box.advance(365 * 86_400)
        assert states(box) == {"leaves": ("gone", 2), "stays": ("ok", 0)}
        assert box.operator.prune() == {"pruned": 0}
        assert [box.operator.forget("leaves")["forgotten"] for _ in range(2)] == [True, False]
        assert box.operator.prune() == {"pruned": 2}
        assert states(box) == {"stays": ("ok", 0)}


@pytest.fixture
def renamed(version):
    """A sandbox where the consumer `old` read 1, and then became `new`, with 2 unread."""
    with version(old=fine, steady=fine).sandbox() as box:
        ride.publish([1])
        box.settle()
        ride.publish([2])
        box.restart(version(new=fine, steady=fine))
        yield box


def test_a_new_consumer_beside_a_gone_one_waits_and_says_so(version, renamed, caplog):
    app = version()
    for restart in (renamed.restart, renamed.crash):
        renamed.advance(86_400)
        assert states(renamed) == {"new": ("waiting", 2), "old": ("gone", 1), "steady": ("ok", 0)}
        restart()
    assert (seen(app, "new"), seen(app, "steady")) == ([], [1, 2])
    assert "melee forget old" in caplog.text and 'name="old"' in caplog.text


def test_a_waiting_consumer_starts_at_the_oldest_entry_once_the_gone_one_is_forgotten(version, renamed):
    renamed.settle()
    assert seen(version(), "new") == []
    renamed.operator.forget("old")
    renamed.settle()
    assert (seen(version(), "new"), states(renamed)) == ([1, 2], {"new": ("ok", 0), "steady": ("ok", 0)})


def test_a_renamed_consumer_that_is_given_its_old_name_goes_on_where_it_was(version, renamed):
    renamed.settle()
    app, values = version(steady=fine), []

    @app.consumer("rides", name="old")
    def new(entry):
        values.append(entry.value)

    renamed.restart(app)
    renamed.settle()
    assert (values, states(renamed)) == ([2], {"old": ("ok", 0), "steady": ("ok", 0)})
    assert renamed.operator.prune() == {"pruned": 2}


def test_a_rename_that_is_taken_back_leaves_no_trace(version, renamed):
    renamed.settle()
    renamed.restart(version(old=fine, steady=fine))
    renamed.settle()
    assert (seen(version(), "old"), states(renamed)) == ([1, 2], {"old": ("ok", 0), "steady": ("ok", 0)})


def test_a_new_consumer_waits_until_every_gone_one_of_its_topic_is_forgotten(version, renamed):
    renamed.restart(version(new=fine))
    for name in ("old", "steady"):
        renamed.settle()
        assert seen(version(), "new") == []
        renamed.operator.forget(name)
    renamed.settle()
    assert seen(version(), "new") == [1, 2]


def test_a_gone_consumer_of_another_topic_holds_up_no_new_one(version):
    with version("refunds", old=fine).sandbox() as box:
        ride.publish([1])
        box.restart(version(new=fine))
        box.settle()
        assert (seen(version(), "new"), states(box)["new"]) == ([1], ("ok", 0))


def test_forget_sets_a_waiting_consumer_going_in_a_running_server(project):
    code = """
        import melee

        app, values = melee.App(prune=False), []

        class Ride(melee.Durable):
            def publish(self):
                self.outbox.publish("rides", 1)

        @app.consumer("rides")
        def takings(entry):
            values.append(entry.value)

        app.post("/")(lambda request: Ride.get("r").publish())
        app.get("/")(lambda request: values)
    """
    project.write("app.py", code)
    server = project.start("dev")
    server.post("/")
    wait_for(lambda: server.get("/").json())
    project.write("app.py", code.replace("takings", "earnings"))
    server.wait_for_output("melee forget takings")
    assert server.get("/").json() == []
    assert project.melee("forget", "takings").returncode == 0
    assert wait_for(lambda: server.get("/").json()) == [1]


def test_one_function_can_be_two_consumers_under_two_names(version):
    app, values = version(), []
    for topic in ("rides", "refunds"):
        app.consumer(topic, name=f"all_{topic}")(lambda entry: values.append(entry.topic))
    with app.sandbox() as box:
        ride.publish([1])
        ride.publish([2], "refunds")
        box.settle()
        assert (sorted(values), sorted(states(box))) == (["refunds", "rides"], ["all_refunds", "all_rides"])


def test_a_given_name_may_not_be_another_consumers(version):
    app = version(takings=fine)
    app.consumer("rides", name="takings")(fine)
    with pytest.raises(melee.BuildError, match="two consumers named takings"):
        app.sandbox()


def test_two_consumers_of_one_name_do_not_build(version):
    app = version(fine=fine)
    app.consumer("refunds")(fine)
    with pytest.raises(melee.BuildError, match="two consumers named fine"):
        app.sandbox()


def test_a_consumers_writes_happen_exactly_once_whichever_commit_a_crash_follows(version):
    app = version(first=fine, second=fine)

    def scenario(box):
        for values in ([1, 2], [3]):
            ride.publish(values)
            box.settle()
            box.operator.prune()

    def verify(box):
        published = ride.publish([4])
        box.settle()
        assert seen(app, "first") == seen(app, "second") == published

    crash_at_every_commit(app, scenario, verify)


def test_a_consumer_that_calls_objects_between_its_writes_still_writes_exactly_once(version):
    app = version()

    @app.consumer("rides")
    def takings(entry):
        if entry.value % 2 == 0:
            Ride.get("other").publish([])
        app.db.run("INSERT INTO seen VALUES ('takings', ?)", entry.value)
        fails_on(6)(entry)

    def verify(box):
        box.advance(10, raises=False)
        assert seen(app, "takings") == ride.publish([])[:5]

    crash_at_every_commit(app, lambda box: (ride.publish([1, 2, 3, 4, 5, 6, 7]), box.settle(raises=False)), verify)


def test_a_consumer_that_calls_an_object_before_it_writes_makes_no_cycle_with_that_objects_write(tmp_path):
    in_step, asking = threading.Event(), threading.Event()

    class Till(Durable):
        def ring(self):
            in_step.set()
            assert asking.wait(15)
            time.sleep(0.05)  # by when the consumer is most likely waiting for this object
            app.db.run("INSERT INTO seen VALUES ('till')")

        def rate(self):
            return 10

    app, till = App(classes=[Ride, Till]), Till.get("t")

    @app.consumer("rides")
    def takings(entry):
        if entry.value == 2:
            asking.set()
            till.rate()
        app.db.run("INSERT INTO seen VALUES (?)", entry.value)

    with app.open(data=tmp_path), ThreadPoolExecutor(1) as thread:
        app.db.run("CREATE TABLE seen (value)")
        reply = thread.submit(melee.send, till.ring, request_id="1")
        assert in_step.wait(15)
        ride.publish([1, 2])
        assert reply.result().status == "Accepted", app.operator.suspended()
        wait_for(lambda: app.operator.consumers()[0]["unread"] == 0)
        assert [row["value"] for row in app.db.query("SELECT value FROM seen ORDER BY value")] == [1, 2, "till"]


def test_a_server_killed_inside_a_consumer_repeats_none_of_its_writes(project):
    project.write("db/migrations/001_seen.sql", "CREATE TABLE seen (value);")
    code = """
        import os, melee

        app = melee.App()

        class Ride(melee.Durable):
            def publish(self):
                for value in range(400):
                    self.outbox.publish("rides", value)

        @app.consumer("rides")
        def takings(entry):
            app.db.run("INSERT INTO seen VALUES (?)", entry.value)
            if entry.value == 300 and not os.path.exists("killed"):
                open("killed", "w").close()
                os.kill(os.getpid(), 9)

        @app.get("/")
        def seen(request):
            return [row["value"] for row in app.db.query("SELECT value FROM seen ORDER BY rowid")]
    """
    project.write("app.py", code)
    project.json("call", "Ride", "r", "publish")
    assert project.melee("serve", "--port", "0").returncode == KILLED
    server = project.start("serve")
    wait_for(lambda: 399 in server.get("/").json())
    assert server.get("/").json() == list(range(400))


def test_a_consumer_that_leaves_its_topic_and_comes_back_goes_on_where_it_was():
    seen = []

    def version(topic):
        app = App(classes=[Ride])

        @app.consumer(topic)
        def tally(entry):
            seen.append(entry.value)

        return app

    with version("rides").sandbox() as box:
        Ride.get("r").publish([1])
        box.settle()
        box.restart(version("ridez"))
        Ride.get("r").publish([2])
        box.advance(600)
        assert [(each["topic"], each["status"]) for each in box.operator.consumers()] == [
            ("rides", "gone"),
            ("ridez", "ok"),
        ]
        box.restart(version("rides"))
        box.settle()
        assert (seen, box.operator.forget("tally")) == ([1, 2], {"forgotten": True})
        assert [each["topic"] for each in box.operator.consumers()] == ["rides"]


def test_an_entry_that_fails_only_at_the_commit_holds_up_none_before_it(project, version):
    project.write("db/migrations/002_known.sql", "CREATE TABLE known (id PRIMARY KEY);")
    project.write("db/migrations/003_used.sql", "CREATE TABLE used (id REFERENCES known DEFERRABLE INITIALLY DEFERRED)")
    app = version(takings=lambda entry: entry.value == 20 and app.db.run("INSERT INTO used VALUES (1)"))
    with app.sandbox() as box:
        ride.publish(list(range(21)))
        box.advance(2)
        assert (seen(app, "takings"), states(box)) == (list(range(20)), {"takings": ("failing", 1)})
