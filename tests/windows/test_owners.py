"""One process owns a data folder, and another carries on when that one ends."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from windows.programs import IS_WINDOWS, MELEE, PATIENCE, wait_for

pytestmark = pytest.mark.slow

APP = f"""
    import os, signal, threading, time
    import melee

    app = melee.App(timeout={PATIENCE}, grace={PATIENCE})

    class Counter(melee.Durable):
        total = melee.stored(0)

        def add(self):
            self.total += 1
            return self.total

        def wake_under_another_host(self):
            self.timer(every=1)
            self.storage.put("host", os.environ["HOST"])

        def on_timer(self):
            if self.storage.get("host") != os.environ["HOST"]:
                print(self.id, "has woken", flush=True)

        def host(self):
            return os.environ["HOST"]

        def add_during_signal(self, number):
            threading.Thread(target=signal.raise_signal, args=[number]).start()
            while not os.path.exists("go on"):
                time.sleep(0.1)
            return self.add()
"""
# It answers each line of its input, and closes the app after the last.
SCRIPT = """
    import sys
    from app import Counter, app

    with app.open():
        for line in sys.stdin:
            counter = Counter.get("a")
            print(counter.add(), "from", counter.host(), flush=True)
"""
# It kills the folder's owner a moment after it has begun to ask for the lock, as if that lock were freed late.
LATE_KILL = """
    import json, sys

    with open(".melee/lock") as lock:
        kill = threading.Timer(0.7, os.kill, [json.load(lock)["pid"], 9])

    def on_event(event, args):
        if event == "open" and str(args[0]).endswith("lock") and args[2] & os.O_CREAT and not kill.ident:
            kill.start()

    sys.addaudithook(on_event)
"""
# It runs a command, and gives a Ctrl-C to all of their console once that has printed a line.
CONSOLE = """
    import os, signal, subprocess, sys

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    command = subprocess.Popen([sys.executable, *sys.argv[1:]], stdout=subprocess.PIPE)
    command.stdout.readline()
    os.kill(0, signal.CTRL_C_EVENT)
    sys.exit(command.wait(60))
"""
IN_NEW_CONSOLE = """
    import subprocess, sys

    sys.exit(subprocess.call([sys.executable, *sys.argv[1:]], creationflags=subprocess.CREATE_NO_WINDOW))
"""


def lock_of(home):
    """What the owner has announced, or nothing while it is being written."""
    try:
        return json.loads((home.data / "lock").read_bytes())
    except ValueError:
        return {}


def test_a_killed_server_loses_no_answered_write_and_no_timer(home):
    home.write("app.py", APP)
    first = home.serve("serve", HOST="first")
    first.call("Counter", "sleeper", "wake_under_another_host")
    for count in range(1, 6):
        assert [first.call("Counter", id, "add") for id in "ab"] == [count, count]
    first.process.kill()

    second = home.serve("serve", first.port, HOST="second")
    second.process.wait_for_output("sleeper has woken")
    assert [second.call("Counter", id, "add") for id in "ab"] == [6, 6]


@pytest.mark.thorough
@pytest.mark.skipif(not IS_WINDOWS, reason="elsewhere a lock goes with its process")
def test_a_server_starts_though_a_killed_one_is_slow_to_lose_its_lock(home):
    home.write("app.py", APP)
    assert home.serve("serve").call("Counter", "a", "add") == 1
    home.write("app.py", APP + LATE_KILL)
    assert home.serve("serve").call("Counter", "a", "add") == 2


def test_a_second_server_on_the_same_data_is_refused(pulse, dev):
    assert "is already owned by" in pulse.run("serve", "--port=0", status=1).output
    assert dev.call("Monitor", "same-data", "ping") == 1


@pytest.mark.thorough
def test_a_second_server_on_the_same_port_is_refused(home, dev):
    home.write("app.py", APP)
    assert f"Port {dev.port} is already in use" in home.run("serve", f"--port={dev.port}", status=1).output
    assert dev.call("Monitor", "same-port", "ping") == 1


@pytest.mark.thorough
def test_programs_that_open_the_app_connect_and_take_over_after_a_close_and_after_a_kill(home):
    def expect(process, answer):
        process.popen.stdin.write(b"\n")
        process.popen.stdin.flush()
        process.wait_for_output(answer)

    def wait_for_new_host(after):
        return wait_for(lambda: (lock := lock_of(home)).get("pid") != after["pid"] and "port" in lock and lock)

    home.write("app.py", APP)
    home.write("script.py", SCRIPT)
    first = home.python("script.py", HOST="first")
    expect(first, "1 from first")
    host = lock_of(home)
    second = home.python("script.py", HOST="second")
    expect(second, "2 from first")

    first.popen.stdin.close()
    host = wait_for_new_host(after=host)
    assert first.wait() == 0
    assert first.output == "1 from first\n"  # and no warning that it gave up waiting for the other's connection
    expect(second, "3 from second")

    third = home.python("script.py", HOST="third")
    expect(third, "4 from second")
    second.kill()
    wait_for_new_host(after=host)
    expect(third, "5 from third")


@pytest.mark.thorough
def test_the_signal_of_ctrl_break_stops_a_server_once_its_running_step_is_answered(home):
    """Wine 8 cannot send a Ctrl-Break. Windows has a new thread raise this signal, and so does the app."""

    def is_refusing():
        try:
            server.request("GET", "/")
        except ConnectionError:
            return True

    home.write("app.py", APP)
    server = home.serve("serve")
    with ThreadPoolExecutor(1) as thread:
        number = signal.SIGBREAK if IS_WINDOWS else signal.SIGTERM
        answer = thread.submit(server.call, "Counter", "a", "add_during_signal", number)
        try:
            wait_for(is_refusing)
        finally:
            home.write("go on", "")
    assert answer.result() == 1
    assert server.process.wait() == 0
    assert not (home.data / "store.sqlite-wal").exists()


@pytest.mark.thorough
@pytest.mark.skipif(not IS_WINDOWS, reason="it needs a console of Windows'")
def test_ctrl_c_stops_melee_dev_and_its_supervisor_in_good_order(home):
    home.write("app.py", APP)
    home.write("console.py", CONSOLE)
    home.write("in_new_console.py", IN_NEW_CONSOLE)
    assert home.python("in_new_console.py", "console.py", *MELEE, "dev", "--port=0").wait() == 0
    assert [path.name for path in home.data.glob("store.*")] == ["store.sqlite"]
