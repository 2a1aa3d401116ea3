"""Operations: work outside any step, whose result comes back as a step."""

import contextlib
import threading
from pathlib import Path

import pytest
import trio
from contract_app import Tally, corrupt
from support import crash_at_every_commit, wait_for

import melee
from melee import App, Durable, RemoteError


@melee.operation
def fetch(value):
    return value * 2


@melee.operation
async def fetch_async(value):
    await trio.sleep(0)
    return [value, melee.idempotency_key()]


@melee.operation(retries=2)
def flaky(value):
    raise ConnectionError("the service is down")


@melee.operation(at_most_once=True)
def email(value):
    return "sent"


class Job(Durable):
    def start(self, key, name, value, handles_failure=True):
        failed = self.failed if handles_failure else None
        self.outbox.start(key, globals()[name], value, then=self.done, failed=failed)

    def start_and_raise(self):
        self.start("k", "fetch", 1)
        raise ValueError

    def start_with_no_then(self):
        self.outbox.start("k", fetch, 1)

    def start_badly(self, how):
        {
            "unmarked": lambda: self.outbox.start("k", print),
            "arity": lambda: self.outbox.start("k", fetch),
            "argument": lambda: self.outbox.start("k", fetch, {1}),
            "then": lambda: self.outbox.start("k", fetch, 1, then=self.results),
            "key": lambda: self.outbox.start(1, fetch, 1),
        }[how]()

    def drop(self, how):
        {
            "cancel": lambda: self.outbox.cancel("k"),
            "start": lambda: self.start("k", "fetch", 2),
            "send": lambda: self.outbox.send(self.results, after=1, key="k"),
            "destroy": self.destroy,
        }[how]()

    def done(self, result, value):
        self.storage.put("results", [*self.results(), ["unknown" if result is melee.UNKNOWN else result, value]])
        if value == "again" and len(self.results()) < 3:
            self.start("k", "email", value)

    def failed(self, error, value):
        self.done(f"failed: {error}", value)

    def results(self):
        return self.storage.get("results", [])

    def start_to_measure(self):
        self.outbox.start("k", fetch, 1, then=self.measure, failed=self.measure)

    def measure(self, text, value):
        self.done([text[:10], len(text)], value)

    def pending(self):
        return self.outbox.pending()


app = App(classes=[Job, Tally])
job = Job.get("j")


@pytest.fixture
def melee_app():
    return app


def test_an_operation_waits_for_settle_and_then_reports_its_result_and_arguments(sandbox):
    job.start("k", "fetch", 21)
    assert (job.results(), job.pending()) == ([], ["k"])
    sandbox.settle()
    assert (job.results(), job.pending()) == ([[42, 21]], [])


def test_an_operation_needs_no_then(sandbox):
    ran = []
    sandbox.stub(fetch, ran.append)
    job.start_with_no_then()
    sandbox.settle()
    assert (ran, job.pending()) == ([1], [])


def test_an_operation_may_be_async_and_each_has_a_key_of_its_own(sandbox):
    job.start("one", "fetch_async", 1)
    job.start("two", "fetch_async", 2)
    sandbox.settle()
    (first, first_key), (second, second_key) = (result for result, _ in job.results())
    assert (first, second) == (1, 2)
    assert first_key != second_key


def test_the_idempotency_key_is_only_for_operations(sandbox):
    with pytest.raises(melee.Error, match="inside an @operation"):
        melee.idempotency_key()


def test_the_attempt_is_only_for_operations(sandbox):
    with pytest.raises(melee.Error, match=r"attempt\(\) is for use inside an @operation"):
        melee.attempt()


@pytest.mark.parametrize("event", ["settle", "restart", "crash"])
def test_attempts_count_from_one_through_retries_and_restarts_and_anew_for_each_start(sandbox, event):
    seen = []
    sandbox.stub(flaky, lambda value: seen.append(melee.attempt()) or 1 / 0)
    for _ in range(2):
        job.start("k", "flaky", 1)
        for wait in (0, 2, 4):
            sandbox.advance(wait)
            getattr(sandbox, event)()
    assert seen == [1, 2, 3, 1, 2, 3]


def test_an_async_operation_knows_its_attempt(sandbox):
    async def count(value):
        await trio.sleep(0)
        return melee.attempt() if melee.attempt() > 1 else 1 / 0

    sandbox.stub(flaky, count)
    job.start("k", "flaky", 1)
    sandbox.advance(2)
    assert job.results() == [[2, 1]]


@pytest.fixture
def declined(sandbox):
    """The attempts of `flaky`, which now raises Reject."""
    seen = []

    def decline(value):
        seen.append(melee.attempt())
        raise melee.Reject("the card is declined")

    sandbox.stub(flaky, decline)
    return seen


def test_an_operation_that_raises_reject_is_not_retried(sandbox, declined):
    job.start("k", "flaky", 1)
    sandbox.advance(3600)
    assert (declined, job.results()) == ([1], [["failed: Reject: the card is declined", 1]])


def test_with_no_failed_a_reject_suspends_at_once_and_attempts_go_on_after_a_resume(sandbox, declined):
    job.start("k", "flaky", 1, False)
    sandbox.advance(3600)
    assert (declined, sandbox.operator.suspended()[0]["on"]) == ([1], {"type": "Operation", "key": "k"})
    sandbox.operator.resume(Job, "j")
    sandbox.advance(3600)
    assert declined == [1, 2]


def test_a_step_that_raises_starts_nothing(sandbox):
    ran = []
    sandbox.stub(fetch, ran.append)
    with pytest.raises(RemoteError):
        job.start_and_raise()
    sandbox.settle()
    assert (ran, job.pending()) == ([], [])


def test_an_operation_is_outside_any_step_so_it_can_call_its_own_object(sandbox):
    sandbox.stub(fetch, lambda value: job.pending())
    job.start("k", "fetch", 1)
    sandbox.settle()
    assert job.results() == [[["k"], 1]]


def test_then_can_use_the_key_again(sandbox):
    job.start("k", "email", "again")
    sandbox.settle()
    assert job.results() == [["sent", "again"]] * 3


def test_a_stub_may_be_async_and_lasts_through_a_crash(sandbox):
    async def stub(value):
        return "stubbed"

    sandbox.stub(fetch, stub)
    job.start("k", "fetch", 1)
    sandbox.crash()
    sandbox.settle()
    assert job.results() == [["stubbed", 1]]
    with pytest.raises(TypeError, match="@melee.operation"):
        sandbox.stub(print, stub)


def test_retries_back_off_under_one_key_through_a_crash_and_end_in_failed(sandbox):
    start, tries = melee.now(), []

    def record(value):
        tries.append((melee.now() - start, melee.idempotency_key()))
        flaky(value)

    sandbox.stub(flaky, record)
    job.start("k", "flaky", 1)
    sandbox.advance(3)
    assert (job.results(), job.pending()) == ([], ["k"])
    sandbox.crash()
    sandbox.advance(3600)
    assert tries == [(seconds, tries[0][1]) for seconds in (0, 2, 6)]
    assert job.results() == [["failed: ConnectionError: the service is down", 1]]


def test_a_retry_that_succeeds_goes_to_then(sandbox):
    job.start("k", "flaky", 1)
    sandbox.settle()
    sandbox.stub(flaky, lambda value: "up")
    sandbox.advance(2)
    assert job.results() == [["up", 1]]


@pytest.mark.slow
def test_a_result_at_the_size_limit_is_delivered(sandbox):
    size = 64 * 2**20 - len('""')
    sandbox.stub(fetch, lambda value: "x" * size)
    job.start_to_measure()
    sandbox.settle()
    assert job.results() == [[["x" * 10, size], 1]]


def test_an_error_whose_text_is_past_the_size_limit_reaches_failed(sandbox):
    def fail(value):
        raise ValueError("x" * 64 * 2**20)

    sandbox.stub(fetch, fail)
    job.start_to_measure()
    sandbox.settle()
    [[[start, _], _]] = job.results()
    assert (start, job.pending()) == ("ValueError", [])


def meet_a_corrupt_file(sandbox, operation, *, handles_failure):
    """Runs an operation that calls an object whose file is corrupt for a minute. Gives the key of each try."""

    def call(value):
        tries.append(melee.idempotency_key())
        return Tally.get("t").total()

    tries = []
    Tally.get("t").add(7)
    mend = corrupt(sandbox, "Tally/t")
    sandbox.stub(operation, call)
    job.start("k", operation.__name__, 1, handles_failure)
    sandbox.advance(60, raises=False)
    assert sandbox.operator.suspended() == []
    mend()
    sandbox.advance(3600)
    return tries


@pytest.mark.parametrize("operation", [fetch, flaky])
def test_a_storage_error_suspends_nothing_and_the_operation_is_tried_until_it_passes(sandbox, operation):
    tries = meet_a_corrupt_file(sandbox, operation, handles_failure=False)
    assert job.results() == [[7, 1]]
    assert len(tries) > 3 and len(set(tries)) == 1


def test_an_at_most_once_operation_that_ends_on_a_storage_error_is_unknown(sandbox):
    tries = meet_a_corrupt_file(sandbox, email, handles_failure=False)
    assert (job.results(), len(tries)) == ([["unknown", 1]], 1)


@pytest.mark.parametrize(("operation", "count"), [(fetch, 1), (email, 1), (flaky, 3)])
def test_a_storage_error_goes_to_failed_if_there_is_one(sandbox, operation, count):
    tries = meet_a_corrupt_file(sandbox, operation, handles_failure=True)
    [[result, _]] = job.results()
    assert result.startswith("failed: StorageError") and len(tries) == count


@pytest.mark.parametrize("how", ["crash", "restart"])
def test_after_a_stop_an_operation_runs_again_unless_it_is_at_most_once(sandbox, how):
    sent = []
    sandbox.stub(email, sent.append)
    job.start("fetch", "fetch", 1)
    job.start("email", "email", 2)
    getattr(sandbox, how)()
    sandbox.settle()
    assert (job.results(), sent) == ([[2, 1], ["unknown", 2]], [])


def test_unloading_does_not_make_an_operation_unknown(sandbox):
    job.start("k", "email", 1)
    sandbox.unload()
    sandbox.settle()
    assert job.results() == [["sent", 1]]


@pytest.mark.parametrize("how", ["cancel", "start", "send", "destroy"])
def test_an_operation_leaves_only_by_its_completion(sandbox, how):
    job.start("k", "fetch", 1)
    with pytest.raises(RemoteError, match="Defect.*'k' before its completion"):
        job.drop(how)
    sandbox.settle()
    assert job.results() == [[2, 1]]
    job.drop(how)


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("unmarked", "@melee.operation"),
        ("arity", "fetch.*value"),
        ("argument", "set"),
        ("then", "2 arg"),
        ("key", "key"),
    ],
)
def test_a_malformed_start_fails_its_step(sandbox, how, words):
    with pytest.raises(RemoteError, match=f"TypeError.*{words}"):
        job.start_badly(how)


@pytest.mark.parametrize("name", ["fetch", "email"])
def test_a_crash_at_any_commit_reports_once_and_repeats_only_what_may_be_repeated(name):
    def finish(box):
        def attempt(value):
            with open(box.data / "attempts", "a") as attempts:
                print(melee.idempotency_key(), file=attempts)
            return "done"

        (box.data / "attempts").touch()
        box.stub(globals()[name], attempt)
        if not job.pending() and not job.results():
            job.start("k", name, 1)
        box.settle()
        keys = (box.data / "attempts").read_text().split()
        outcomes.add((*(result for result, _ in job.results()), len(keys)))
        assert len(set(keys)) <= 1

    outcomes = set()
    crash_at_every_commit(app, finish, finish)
    repeated, unsure = {("done", 1), ("done", 2)}, {("done", 1), ("unknown", 0), ("unknown", 1)}
    assert outcomes == (unsure if name == "email" else repeated)


def test_operations_run_side_by_side_within_a_bound_while_the_object_answers(tmp_path):
    running, go = [], threading.Event()

    @melee.operation
    def hold(n):
        running.append(n)
        go.wait(30)

    class Many(Durable):
        def start(self):
            for n in range(120):
                self.outbox.start(str(n), hold, n)

        def left(self):
            return len(self.outbox.pending())

    with App(classes=[Many]).open(data=tmp_path), contextlib.ExitStack() as stack:
        stack.callback(go.set)
        Many.get("m").start()
        wait_for(lambda: len(running) >= 100)
        assert Many.get("m").left() == 120
        assert len(running) == 100
        go.set()
        wait_for(lambda: Many.get("m").left() == 0)
        assert sorted(running) == list(range(120))


SERVED = """
    import os, time, melee, trio

    app = melee.App()

    def begin(name):
        with open(f"{name}.attempts", "a") as attempts:
            print(f"{melee.idempotency_key()}:{melee.attempt()}", file=attempts)

    @melee.operation
    async def fetch():
        begin("fetch")
        while not os.path.exists("go"):
            await trio.sleep(0.01)
        return "fetched"

    @melee.operation(at_most_once=True)
    def email():
        begin("email")
        while not os.path.exists("go"):
            time.sleep(0.01)
        return "sent"

    class Job(melee.Durable):
        def setup(self):
            self.outbox.start("fetch", fetch, then=self.done)
            self.outbox.start("email", email, then=self.done)

        def done(self, result):
            self.storage.put("results", sorted([*self.results(), f"v1 {result}"]))

        def results(self):
            return self.storage.get("results", [])

    @app.get("/")
    def results(request):
        return Job.get("j").results()
"""


def attempts(project, name):
    path = Path(project.root, f"{name}.attempts")
    return path.read_text().split() if path.exists() else []


@pytest.fixture
def busy_server(project):
    """A server with two operations under way, which end once there is a file named go."""
    project.write("app.py", SERVED)
    server = project.start()
    assert server.get("/").json() == []
    wait_for(lambda: attempts(project, "fetch") and attempts(project, "email"))
    return server


def results_once_released(project, server):
    project.write("go", "")
    wait_for(lambda: len(server.get("/").json()) >= 2)
    return server.get("/").json()


def test_a_reload_neither_repeats_a_running_operation_nor_makes_it_unknown(project, busy_server):
    project.write("app.py", SERVED.replace("v1", "v2"))
    busy_server.wait_for_output("reloaded")
    assert results_once_released(project, busy_server) == ["v2 fetched", "v2 sent"]
    assert len(attempts(project, "fetch")) == len(attempts(project, "email")) == 1


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_a_new_server_repeats_an_operation_under_its_key_or_reports_it_unknown(project, busy_server, how):
    getattr(busy_server, how)()
    assert "Traceback" not in busy_server.output
    assert results_once_released(project, project.start()) == ["v1 fetched", "v1 melee.UNKNOWN"]
    first, second = (attempt.rpartition(":") for attempt in attempts(project, "fetch"))
    assert (first[0], first[2], second[2]) == (second[0], "1", "2")
    assert len(attempts(project, "email")) == 1


def test_a_then_that_raises_reject_is_rolled_back_with_a_warning_that_says_so(caplog):
    class Picky(Durable):
        def start(self):
            self.outbox.start("k", fetch, 1, then=self._done)

        def result(self):
            return self.storage.get("result")

        def _done(self, result, value):
            self.storage.put("result", result)
            raise melee.Reject("too small")

    with App(classes=[Picky]).sandbox() as box:
        Picky.get("a").start()
        box.settle()
        assert Picky.get("a").result() is None
    assert "Picky/a -> _done raised Reject (too small). It was rolled back" in caplog.text
