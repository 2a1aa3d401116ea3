"""`melee status`: the numbers, and what counts as trouble."""

import pytest
from operating_app import Site
from support import wait_for

import melee
from melee import App, Durable

broken = set()


def work(name):
    if name in broken:
        raise ValueError(f"{name} is broken")


@melee.operation(retries=1)
def mail():
    work("mail")


class Thing(Durable):
    def setup(self):
        work(f"setup {self.id}")

    def arm(self, after):
        self.timer(after=after)

    def on_timer(self):
        work("timer")

    def tell(self, id, after=None):
        self.outbox.send(Thing.get(id).hear, after=after, then=self._answered)

    def tell_self(self):
        self.outbox.send(self.hear)

    def hear(self):
        work("message")

    def _answered(self, reply):
        pass

    def start(self):
        self.outbox.start("mail", mail)

    def publish(self):
        self.outbox.publish("news", 1)

    def fill(self, size):
        self.storage.put("filler", "x" * size)


app = App(classes=[Thing])


@app.consumer("news")
def reader(entry):
    work("consumer")


@pytest.fixture
def melee_app():
    broken.clear()
    return app


def numbers(sandbox):
    """Those that are not zero, with the sentences about trouble."""
    return {
        name: value for name, value in sandbox.operator.status().items() if value and name not in ("bytes", "consumers")
    }


def test_objects_with_work_that_is_yet_to_fall_due_are_in_no_trouble(sandbox):
    assert numbers(sandbox) == {}
    Thing.get("a").arm(600)
    Thing.get("b").tell("a", 600)
    sandbox.jump(599)
    assert numbers(sandbox) == {"objects": 2}


def test_failing_suspended_and_stuck_objects_are_counted_apart_until_they_are_mended(sandbox):
    broken.update(["timer", "message", "setup unborn"])
    for id in "abc":
        Thing.get(id).arm(0)
    for id in ("d", "e", "unborn"):
        Thing.get("sender").tell(id)
    sandbox.settle(raises=False)
    assert numbers(sandbox) == {
        "objects": 6,
        "failing": 3,
        "suspended": 2,
        "stuck": 1,
        "trouble": [
            "Objects with a failing timer: 3. See `melee objects`.",
            "Suspended objects: 2. See `melee suspended`.",
            "Objects with a stuck message: 1. See `melee objects`.",
        ],
    }
    broken.clear()
    for id in "de":
        sandbox.operator.resume(Thing, id)
    sandbox.advance(10)
    assert numbers(sandbox) == {"objects": 7}


@pytest.mark.parametrize(
    ("start", "delay"),
    [
        (lambda thing: thing.arm(100), 100),
        (lambda thing: thing.tell("b"), 0),
        (lambda thing: thing.tell("b", 100), 100),
        (lambda thing: thing.tell_self(), 0),
        (lambda thing: thing.start(), 0),
    ],
    ids=["a timer", "a message", "a delayed message", "a message to itself", "an operation"],
)
def test_due_work_is_trouble_once_it_is_over_a_minute_late(sandbox, start, delay):
    start(Thing.get("a"))
    sandbox.jump(delay + 59)
    assert numbers(sandbox) == {"objects": 1, "late": pytest.approx(59, abs=0.01)}
    sandbox.jump(2)
    [sentence] = sandbox.operator.status()["trouble"]
    assert sentence.startswith("Due work has waited for 1")
    sandbox.settle()
    assert numbers(sandbox).keys() == {"objects"}


def test_the_oldest_due_work_says_how_late_it_is(sandbox):
    Thing.get("a").arm(30)
    Thing.get("b").arm(10)
    sandbox.jump(40)
    assert sandbox.operator.status()["late"] == pytest.approx(30, abs=0.01)


def test_a_reply_that_waits_is_late_too(sandbox):
    broken.add("message")
    Thing.get("a").tell("b")
    sandbox.settle(raises=False)
    sandbox.operator.discard(Thing, "b")
    sandbox.jump(5)
    assert sandbox.operator.status()["late"] == pytest.approx(5, abs=0.01)


def test_an_operation_is_late_only_from_the_time_of_its_retry(sandbox):
    broken.add("mail")
    Thing.get("a").start()
    sandbox.settle(raises=False)
    sandbox.jump(12)
    assert sandbox.operator.status()["late"] == pytest.approx(10, abs=0.01)


def test_work_that_waits_for_a_resume_or_for_its_class_is_not_late(sandbox):
    broken.add("message")
    Thing.get("a").arm(10)
    Thing.get("a").tell_self()
    sandbox.settle(raises=False)
    sandbox.jump(600)
    assert numbers(sandbox).keys() == {"objects", "suspended", "trouble"}
    sandbox.operator.destroy(Thing, "a")
    Thing.get("b").arm(10)
    sandbox.restart(App(classes=[]))
    sandbox.jump(600)
    assert numbers(sandbox) == {"objects": 1}


def test_a_consumers_backlog_is_given_and_is_trouble_when_it_is_late_or_failing(sandbox):
    for _ in range(3):
        Thing.get("a").publish()
    sandbox.jump(59)
    status = sandbox.operator.status()
    assert ([(each["name"], each["unread"]) for each in status["consumers"]], status["trouble"]) == (
        [("reader", 3)],
        [],
    )
    sandbox.jump(2)
    assert sandbox.operator.status()["trouble"] == ["The consumer reader is late."]
    broken.add("consumer")
    sandbox.settle(raises=False)
    assert sandbox.operator.status()["trouble"] == ["The consumer reader is failing."]
    broken.clear()
    sandbox.advance(10)
    assert sandbox.operator.status()["trouble"] == []


def test_the_size_follows_the_data_and_leaves_out_the_backups(sandbox):
    before = sandbox.operator.status()["bytes"]
    Thing.get("a").fill(3_000_000)
    sandbox.unload()
    size = sandbox.operator.status()["bytes"]
    assert size > before + 3_000_000
    sandbox.operator.backup()
    assert sandbox.operator.status()["bytes"] < size + 3_000_000


@pytest.mark.slow
def test_the_command_exits_1_for_trouble_with_a_server_or_without_and_running_work_is_not_late(project):
    site = Site(project)
    site.mark("hold", "a", "b", "c")
    server = project.start("serve", "--grace", "0")
    server.post("/plan", json_body=[("timer", "a"), ("mail", "b"), ("message", "c")])
    site.wait_until_begun("a", "b", "c")
    well = project.melee("status")
    *lines, size, verdict = well.stdout.splitlines()
    assert lines == [
        "objects: 4 (0 failing, 0 suspended)",
        "oldest due work: none",
        "stuck deliveries: 0",
        "consumer reader: 0 unread, ok",
    ]
    assert (well.returncode, size[:6], size[-3:], verdict) == (0, "data: ", " MB", "All is well.")

    site.mark("fail", "c")
    site.unmark("hold", "c")
    wait_for(lambda: site.ask(server, "status")["suspended"])
    ill = project.melee("status")
    assert (ill.returncode, ill.stdout.splitlines()[-1]) == (1, "Suspended objects: 1. See `melee suspended`.")
    assert server.stop() == 0
    alone = project.melee("status", "--json")
    assert alone.returncode == 1 and '"suspended": 1' in alone.stdout
    assert sorted(site.begun()) == ["a", "b", "c"]


def test_a_failing_consumer_is_trouble_even_when_the_app_cannot_be_loaded(project):
    site = Site(project)
    site.mark("fail", "a")
    server = project.start("serve", "--grace", "0")
    server.post("/plan", json_body=[("entry", "a")])
    wait_for(lambda: site.ask(server, "status")["trouble"])
    server.stop()
    project.write("app.py", "import a_package_that_is_not_installed")
    done = project.melee("status")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "The consumer reader is failing.")


@pytest.mark.parametrize("command", ["status", "check", "objects"])
def test_a_command_that_looks_at_a_folder_with_no_data_names_it_and_makes_nothing(project, command):
    Site(project)
    assert f"There is no data in {project.root / 'typo'} yet." in project.melee(command, "--data", "typo").stderr
    assert not (project.root / "typo").exists()
