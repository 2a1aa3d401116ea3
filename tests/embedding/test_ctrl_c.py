"""Ctrl-C in a Trio program is a plain KeyboardInterrupt. Off the main thread, every exception is a failure."""

import asyncio
import contextlib
import http.client
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import Server, wait_for

import melee
from melee import App, Durable, RemoteError

PROGRAM = """
    import signal, sys
    from pathlib import Path

    import trio

    import melee

    signal.signal(signal.SIGINT, signal.default_int_handler)  # which a shell turns off for a job in the background

    @melee.operation
    async def compute():
        print("computing", flush=True)
        while not Path("computed").exists():
            pass
        return "computed"

    class Job(melee.Durable):
        def add(self):
            return self.storage.put("count", self.storage.get("count", 0) + 1)

        def bounce(self):
            self.outbox.start("hop", hop, then=self._hopped)

        def _hopped(self, result):
            if self.add() == 20:
                print("bouncing", flush=True)
            self.bounce()

        def start(self):
            self.outbox.start("compute", compute, then=self._ended, failed=self._ended)

        def _ended(self, outcome):
            print("outcome:", self.storage.put("outcome", outcome), flush=True)

    @melee.operation
    async def hop():
        for _ in range(200):
            await trio.lowlevel.checkpoint()

    app = melee.App(classes=[Job])
    app.get("/")(lambda request: "hello")
    app.post("/:method")(lambda request: [getattr(Job.get("a"), request.params["method"])()])

    class Announcer:  # a nursery would do, but it wraps every exception in a group
        def started(self, url):
            print("listening on", url, flush=True)

    async def serve():
        await app.serve(0, data="data", task_status=Announcer())

    async def running():
        async with app.running(data="data"):
            for id, method in enumerate(sys.argv[2:]):
                await melee.call(getattr(Job.get(str(id)), method))
            await trio.sleep_forever()

    try:
        trio.run(globals()[sys.argv[1]])
    except BaseException as error:
        print("ended by", repr(error))
"""


@pytest.fixture
def launch(project):
    def launch(*args):
        project.write("program.py", PROGRAM)
        project.servers.append(Server([sys.executable, "program.py", *args], cwd=project.root, env=project.env))
        return project.servers[-1]

    return launch


def assert_ctrl_c_is_plain(program):
    assert program.stop(signal.SIGINT) == 0
    assert program.output.endswith("ended by KeyboardInterrupt()\n"), program.output
    assert "Traceback" not in program.output, program.output


@pytest.mark.parametrize("attempt", range(3))
def test_ctrl_c_in_serve_under_load_is_a_plain_keyboard_interrupt(launch, attempt):
    program, answers = launch("serve"), []
    program.wait_until_listening()

    def load():
        with contextlib.suppress(OSError, http.client.HTTPException):
            for _ in range(5000):
                answers.append(program.get("/").status)

    with ThreadPoolExecutor(6) as threads:
        for _ in range(6):
            threads.submit(load)
        wait_for(lambda: len(answers) > 100)
        assert_ctrl_c_is_plain(program)


@pytest.mark.parametrize("attempt", range(2))
def test_ctrl_c_in_running_under_load_is_a_plain_keyboard_interrupt(launch, attempt):
    program = launch("running", *["bounce"] * 4)
    program.wait_for_output("bouncing")
    assert_ctrl_c_is_plain(program)


def test_ctrl_c_inside_an_async_operation_ends_serve(launch):
    program = launch("serve")
    program.wait_until_listening()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(program.post, "/start")  # whose answer the operation may hold up
        program.wait_for_output("computing")
        assert_ctrl_c_is_plain(program)


def test_ctrl_c_inside_an_async_operation_ends_running_and_the_operation_runs_again_at_the_next_start(project, launch):
    program = launch("running", "start")
    program.wait_for_output("computing")
    assert_ctrl_c_is_plain(program)
    assert "outcome" not in program.output
    (project.root / "computed").touch()
    launch("running").wait_for_output("outcome: computed")


class Odd(BaseException):
    pass


ERRORS = {
    "Odd": Odd,
    "KeyboardInterrupt": KeyboardInterrupt,
    "SystemExit": SystemExit,
    "GeneratorExit": GeneratorExit,
    "CancelledError": asyncio.CancelledError,
    "BaseExceptionGroup": lambda: BaseExceptionGroup("several", [KeyboardInterrupt(), Odd()]),
}


@melee.operation
def blocking(name):
    raise ERRORS[name]()


@melee.operation
async def awaiting(name):
    raise ERRORS[name]()


class Thrower(Durable):
    """Raises the error that its id names."""

    def throw(self):
        self.storage.put("written", True)
        raise ERRORS[self.id]()

    def arm(self):
        self.timer(after=0)

    def on_timer(self):
        self.throw()

    def tell_self(self):
        self.outbox.send(self.throw)

    def start(self, operation):
        self.outbox.start("k", globals()[operation], self.id, failed=self._failed)

    def _failed(self, error, name):
        self.storage.put("failed", error)

    def failure(self):
        return self.storage.get("failed")

    def publish(self):
        self.outbox.publish("errors", self.id)


class Teller(Durable):
    def tell(self):
        self.outbox.send(Thrower.get(self.id).throw)


class Unloadable(Durable):
    def on_load(self):
        raise ERRORS[self.id]()

    def touch(self):
        pass


app = App(classes=[Thrower, Teller, Unloadable])


@app.consumer("errors")
def consume(entry):
    raise ERRORS[entry.value]()


@pytest.fixture(params=ERRORS)
def name(request, tmp_path, caplog):
    """The name of an error, with the app open. It must be taken for the fault of the app's code."""
    with app.open(data=tmp_path):
        yield request.param
        assert Thrower.get("bystander").failure() is None
    assert not [record for record in caplog.get_records("call") if "melee's own" in record.getMessage()]


def suspension():
    return wait_for(app.operator.suspended, timeout=10)[0]


def test_a_timer_that_raises_anything_is_failing(name):
    Thrower.get(name).arm()
    wait_for(lambda: Thrower.list()[0].status == "failing", timeout=10)
    stored = app.operator.inspect(Thrower, name)
    assert stored["state"]["values"] == {} and stored["timer_at"] is not None


@pytest.mark.parametrize("kind", ["Inbound", "Internal"])
def test_a_message_that_raises_anything_suspends_its_object(name, kind):
    (Teller.get(name).tell if kind == "Inbound" else Thrower.get(name).tell_self)()
    assert suspension()["on"] == {"type": "Message", "kind": kind, "method": "throw"}
    assert name in suspension()["cause"]
    assert app.operator.inspect(Thrower, name)["state"]["values"] == {}


@pytest.mark.parametrize("operation", ["blocking", "awaiting"])
def test_an_operation_that_raises_anything_has_failed(name, operation):
    Thrower.get(name).start(operation)
    assert name in wait_for(Thrower.get(name).failure, timeout=10)


def test_a_consumer_that_raises_anything_is_failing(name):
    Thrower.get(name).publish()
    wait_for(lambda: app.operator.consumers()[0]["status"] == "failing", timeout=10)
    assert name in app.operator.consumers()[0]["cause"]


def test_an_on_load_that_raises_anything_suspends_its_object(name):
    with ThreadPoolExecutor(1) as thread:
        assert isinstance(thread.submit(Unloadable.get(name).touch).exception(), melee.Suspended)
    assert suspension()["on"] == {"type": "Activation"}


def test_a_call_that_raises_anything_is_a_remote_error_off_the_main_thread(name):
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(Thrower.get(name).throw).exception()
    assert isinstance(error, RemoteError) and error.remote_class == name
