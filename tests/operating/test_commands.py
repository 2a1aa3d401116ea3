"""The commands objects, call, sql and reset, with the server up and down, and the command line itself."""

import contextlib
import os
import pty
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest
from contract_app import Tally, assert_refused, tally_project
from form import OUR_CODE
from support import MELEE, wait_for

import melee
from melee import App, Durable


class Shelf(Durable):
    def stock(self):
        print("a line for debugging")
        return 3


APP = App(classes=[Shelf, Tally])
SOURCE = """
    class Shelf(Durable):
        def stock(self):
            print("a line for debugging")
            return 3

        def plan(self):
            self.timer(self._restock, "tea", key="weekly", cron="0 9 * * MON", tz="Europe/Berlin")
            self.outbox.send(self._restock, "jam", at=4_000_000_000)

        def _restock(self, what):
            pass
"""


@pytest.fixture(scope="module", params=["up", "down"])
def site(request, tmp_path_factory):
    """An app's folder, with its server up or down. Inside `with site.reach():` this process can use its objects."""
    with contextlib.closing(tally_project(tmp_path_factory.mktemp(request.param), SOURCE)) as project:
        project.server = project.start() if request.param == "up" else None
        project.reach = lambda: (APP.connect if project.server else APP.open)(data=project.data)
        yield project


@pytest.fixture
def stocked(site):
    """Tally/home with a note and a timer, then Shelf/top, then Tally/attic."""
    with site.reach():
        APP.operator.reset()
        Tally.get("home").note("milk")
        Tally.get("home").arm(3600)
        Shelf.get("top").stock()
        Tally.get("attic").add()
    return site


@pytest.fixture
def project(project):
    tally_project(project.root, SOURCE)
    return project


def names(site):
    with site.reach():
        return [f"{row['class']}/{row['id']}" for row in APP.operator.objects()]


def test_objects_lists_every_class_oldest_first_with_a_dash_for_no_timer(stocked):
    moment = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
    table = f"""class id created_at last_call_at timer_at status
        Tally home {moment} {moment} {moment} ok
        Shelf top {moment} {moment} - ok
        Tally attic {moment} {moment} - ok"""
    assert re.fullmatch(" ".join(table.split()), " ".join(stocked.melee("objects").stdout.split()))


def test_objects_as_json_has_unix_times_and_the_path(stocked):
    home, attic = stocked.json("objects", "Tally")
    assert set(home) == {"class", "id", "created_at", "last_call_at", "timer_at", "status", "path"}
    assert home["created_at"] <= home["last_call_at"] <= time.time() < home["timer_at"]
    assert Path(home["path"]) == stocked.data / "objects/Tally/home.sqlite"
    assert stocked.json("objects", "Tally", "attic") == [attic]


def test_destroy_deletes_one_object(stocked):
    wait_for((stocked.data / "objects/Tally/home.sqlite").exists)
    assert stocked.melee("objects", "Tally", "home", "--destroy").returncode == 0
    assert names(stocked) == ["Shelf/top", "Tally/attic"]
    assert list(stocked.data.glob("objects/Tally/home*")) == []


def test_fire_runs_the_pending_timer_and_says_when_there_is_none(stocked):
    fired, again = (stocked.melee("objects", "Tally", "home", "--fire") for _ in range(2))
    assert (fired.returncode, fired.stdout) == (0, "timer Tally/home -> on_timer\n")
    assert again.returncode != 0 and "no timer" in again.stdout
    with stocked.reach():
        assert Tally.get("home").total() == 100


def test_fire_takes_a_key_and_the_listing_and_inspect_show_what_is_coming(stocked):
    stocked.melee("call", "Shelf", "top", "plan")
    fired, unknown = (stocked.melee("objects", "Shelf", "top", "--fire", key) for key in ("weekly", "daily"))
    assert (fired.returncode, fired.stdout) == (0, "timer Shelf/top -> _restock\n"), fired.stderr
    assert (unknown.returncode, unknown.stdout) == (1, "Shelf/top has no timer under the key 'daily'.\n")
    shown = stocked.melee("inspect", "Shelf", "top").stdout
    assert re.search(r"Timers:\n.*\nweekly +_restock .*tea.* 0 9 \* \* MON +Europe/Berlin", shown), shown
    listed = stocked.melee("objects").stdout
    assert "message_at" in listed and re.search(r"Shelf .* 2096-10-", listed), listed


def test_a_key_without_fire_is_refused(project):
    assert_refused(project.melee("objects", "Tally", "home", "weekly", "--destroy"), "--fire [KEY]")


def test_a_firing_that_raises_is_shown_once_and_fails_the_command(stocked):
    with stocked.reach():
        Tally.get("home").arm(3600, True)
    done = stocked.melee("objects", "Tally", "home", "--fire")
    assert done.returncode != 0 and (done.stdout + done.stderr).count("ValueError: the timer is broken") == 1


def test_call_takes_and_prints_json_and_creates_the_object(stocked):
    assert stocked.melee("call", "Tally", "new", "add", "-2.5e0").stdout == "-2.5\n"
    assert stocked.json("call", "Tally", "new", "echo", '{"é": [null, "--json"]}') == {"é": [None, "--json"]}
    assert "Tally/new" in names(stocked)


def test_what_the_app_prints_stays_out_of_the_json(site):
    assert site.json("call", "Shelf", "top", "stock") == 3


@pytest.mark.parametrize("id", ["-h 🏠/../a+b 100%", "-5", "--destroy"])
def test_an_odd_id_works_in_a_command(site, id):
    assert site.json("call", "Tally", *["--"] * id.startswith("--"), id, "name") == id


@pytest.mark.parametrize("id", ["..", "-x 🏠/../../a+b 100%"])
def test_an_odd_id_is_fired_queried_and_destroyed_by_commands(site, id):
    with site.reach():
        Tally.get(id).arm(3600)
        path = Path(APP.operator.inspect(Tally, id)["path"])
    wait_for(path.exists)
    assert path.resolve().parent == site.data / "objects/Tally"
    assert site.melee("objects", "Tally", id, "--fire").stdout == f"timer Tally/{id} -> on_timer\n"
    assert site.json("sql", "Tally", id, "SELECT value FROM _melee_values WHERE key = 'total'") == [{"value": "100"}]
    assert site.melee("objects", "Tally", id, "--destroy").returncode == 0
    assert f"Tally/{id}" not in names(site) and not path.exists()


def test_a_method_that_raises_shows_the_users_traceback(site):
    done = site.melee("call", "Tally", "a", "fail", '"no milk"')
    assert done.returncode != 0 and "in fail" in done.stderr and "ValueError: no milk" in done.stderr
    assert OUR_CODE not in done.stderr


def test_sql_prints_rows(stocked):
    assert stocked.melee("sql", "Tally", "home", "SELECT * FROM notes").stdout.split() == ["id", "text", "1", "milk"]
    odd = "-- odd values\nSELECT x'00ff' AS photo, 1e999 AS far, NULL AS none"
    assert stocked.json("sql", "Tally", "home", odd) == [{"photo": "x'00ff'", "far": "inf", "none": None}]


def test_sql_only_reads(stocked):
    assert_refused(stocked.melee("sql", "Tally", "home", "SELECT 1; DELETE FROM notes"), "only read")
    with stocked.reach():
        for sql in ["DROP TABLE notes", "PRAGMA user_version = 5", "VACUUM INTO 'copy'", "COMMIT; DELETE FROM notes"]:
            with pytest.raises(melee.Error):
                APP.operator.sql(Tally, "home", sql)
        assert len(Tally.get("home").note("eggs")) == 2


def test_reset_deletes_one_class_or_everything(stocked):
    assert stocked.json("reset", "Tally", "--yes") == {"deleted": 2}
    assert names(stocked) == ["Shelf/top"]
    assert stocked.melee("reset", "--yes").returncode == 0
    assert (names(stocked), list(stocked.data.glob("objects/*/*"))) == ([], [])


MISTAKES = {
    "objects Taly": ["no class Taly", "Tally"],
    "objects Tally nobody --destroy": ["no Tally/nobody"],
    "call tally home add": ["class tally", "Tally"],
    "call Tally fresh ad": ["no method 'ad'", "add"],
    "call Tally fresh add 1 2": ["Tally.add(amount)"],
    'call Tally home refuse "closed"': ["closed"],
    "sql Tally nobody SELECT(1)": ["no Tally/nobody"],
}


@pytest.mark.parametrize("command", MISTAKES)
def test_a_mistake_gets_a_sentence_and_changes_nothing(stocked, command):
    assert_refused(stocked.melee(*command.split()), *MISTAKES[command])
    assert names(stocked) == ["Tally/home", "Shelf/top", "Tally/attic"]


@pytest.mark.parametrize(
    "command, phrase",
    [
        ("objects Tally --destroy", "a class and an id"),
        ("call Tally a echo hello", "quotes"),
        ("call Tally a echo NaN", "JSON"),
        ("call Tally a setup", "no method 'setup'"),
        ("call Tally a", "METHOD"),
        ("objcts", "objects"),
        ("dev --port 99999", "--port"),
        ("serve --timeout 0", "--timeout"),
        ("reset", "--yes"),
    ],
)
def test_a_mistake_on_the_command_line_points_the_way(project, command, phrase):
    assert_refused(project.melee(*command.split()), phrase)


@pytest.mark.parametrize("command", [[], ["objects"]], ids=str)
def test_outside_an_app_a_command_says_so_and_leaves_nothing(project, command):
    (project.root / "app.py").unlink()
    assert_refused(project.melee(*command), "no app.py", "melee new")
    assert list(project.root.iterdir()) == []


def test_looking_at_a_fresh_app_makes_no_data(project):
    assert project.json("objects") == []
    assert not project.data.exists()


def test_with_no_server_a_command_fires_no_timer_and_looking_needs_no_working_code(project):
    project.json("call", "Tally", "due", "arm", "0")
    project.json("call", "Tally", "other", "add")
    project.write("lib/broken.py", "def (")
    assert [(bool(row["timer_at"]), row["status"]) for row in project.json("objects")] == [(True, "ok"), (False, "ok")]
    assert_refused(project.melee("call", "Tally", "other", "add"), "lib/broken.py:1")


def test_commands_started_together_take_turns(project):
    command = [*MELEE, "call", "Tally", "a", "add"]
    running = [subprocess.Popen(command, cwd=project.root, env=project.env, stdout=subprocess.PIPE) for _ in range(4)]
    assert sorted(int(each.communicate()[0]) for each in running) == [1, 2, 3, 4]


def test_ctrl_c_in_a_call_rolls_it_back_with_no_traceback(project):
    command = [*MELEE, "call", "Tally", "a", "hang", '"gate"']
    process = subprocess.Popen(command, cwd=project.root, env=project.env, stderr=subprocess.PIPE)
    wait_for((project.root / "gate.reached").exists)
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == (b"", 130)
    with APP.open(data=project.data):
        assert Tally.get("a").total() == 0


@pytest.mark.parametrize("typed, left", [(b"y\n", 0), (b"\n", 1), (b"\x04", 1)], ids=["yes", "enter", "Ctrl-D"])
def test_on_a_terminal_reset_asks_first(project, typed, left):
    with APP.open(data=project.data):
        Tally.get("a").add()
    ours, theirs = pty.openpty()
    with open(ours, "wb", buffering=0) as keyboard, open(theirs, "rb") as terminal:
        keyboard.write(typed)
        done = project.melee("reset", stdin=terminal)
    assert "Traceback" not in done.stderr and bool(done.returncode) == bool(left)
    assert len(list(project.data.glob("objects/*/*"))) == left


def test_a_reader_that_has_gone_brings_no_traceback(project):
    reading, writing = os.pipe()
    os.close(reading)
    env = {name: value for name, value in project.env.items() if name != "PYTHONUNBUFFERED"}
    with open(writing, "wb") as pipe:
        done = subprocess.run([*MELEE, "objects"], cwd=project.root, env=env, stdout=pipe, stderr=subprocess.PIPE)
    assert done.stderr == b""


def test_a_terminal_that_cannot_show_an_id_still_lists_it(project):
    with APP.open(data=project.data):
        Tally.get("home 🏠").arm(1e18)
    done = project.melee("objects", env=project.env | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stderr) == (0, "") and "home " in done.stdout


def test_the_version_is_printed(project):
    assert project.melee("--version").stdout == f"melee {melee.__version__}\n"


COMMANDS = {
    "dev": ["reload", "--port", "4567", "--host", "--timeout", "--allow-host", "--data"],
    "serve": ["--port", "--data"],
    "build": ["fault", "--json"],
    "objects": ["CLASS", "ID", "--destroy", "--fire", "--json"],
    "call": ["CLASS", "ID", "METHOD", "JSON"],
    "sql": ["SQL", "only reads"],
    "reset": ["CLASS", "--yes"],
}


def test_help_lists_the_commands(project):
    shown = project.melee("--help").stdout
    assert all(re.search(rf"^ +{command} +\w+", shown, re.MULTILINE) for command in COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(project, command):
    done = project.melee(command, "--help")
    assert (
        done.returncode == 0 and [word for word in COMMANDS[command] if word not in " ".join(done.stdout.split())] == []
    )
