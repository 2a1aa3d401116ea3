"""What a deployed server writes, where it goes, and the address of who asked."""

import http.client
import os
import pty
import re
import select
import subprocess
import time
from datetime import datetime

import pytest
from support import MELEE, wait_for

STAMP = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z "
APP = """
import logging, logging.config
from melee import App, Durable

{configure}
app = App()

class Bell(Durable):
    def ring(self):
        self.log.info("rung", times=1)
        self.timer(after=0)

    def on_timer(self):
        pass

@app.get("/ring")
def ring(request):
    Bell.get("a").ring()

@app.get("/boom")
def boom(request):
    raise ValueError("it broke")

@app.get("/who")
def who(request):
    return request.client
"""


def lines_of_a_run(project, configure=""):
    project.write("app.py", APP.format(configure=configure))
    server = project.start("serve")
    server.get("/ring")
    server.get("/boom")
    assert server.stop() == 0
    return server.output.splitlines()


def test_off_a_terminal_each_line_of_serve_has_the_time_in_utc(project):
    project.env["TZ"] = "Asia/Tokyo"
    before = time.time()
    lines = lines_of_a_run(project)
    assert all(re.match(STAMP, line) for line in lines), lines
    assert all(before - 1 < datetime.fromisoformat(line[:24]).timestamp() <= time.time() for line in lines)
    text = "\n".join(line[25:] for line in lines)
    for start in ("melee serve is listening", "Bell/a rung times=1", "GET /ring 204", "  ValueError: it broke"):
        assert f"\n{start}" in f"\n{text}"


@pytest.mark.parametrize(("command", "is_dated"), [("worker", True), ("dev", False)])
def test_a_worker_dates_its_lines_too_and_dev_does_not(project, command, is_dated):
    project.write("app.py", APP.format(configure=""))
    assert bool(re.match(STAMP, project.start(command).output)) == is_dated


def test_a_terminal_gets_no_times(project):
    project.write("app.py", APP.format(configure=""))
    ours, theirs = pty.openpty()
    command, env = [*MELEE, "serve", "--port", "0"], project.env | {"NO_COLOR": "1"}
    with subprocess.Popen(command, cwd=project.root, env=env, stdout=theirs) as process:
        try:
            wait_for(lambda: select.select([ours], [], [], 0)[0])
            assert os.read(ours, 1000).startswith(b"melee serve is listening")
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


FORMAT = "%(name)s %(levelname)s %(message)s"
CONFIGURATIONS = {
    "a handler on melee's logger alone": f"""(handler := logging.FileHandler("log")).setFormatter(
        logging.Formatter({FORMAT!r})
    )
logging.getLogger("melee").addHandler(handler), logging.getLogger("melee").setLevel("INFO")""",
    "basicConfig": f"logging.basicConfig(filename='log', level='INFO', format={FORMAT!r})",
    "dictConfig": f"""logging.config.dictConfig({{
        "version": 1, "formatters": {{"plain": {{"format": {FORMAT!r}}}}},
        "handlers": {{"file": {{"class": "logging.FileHandler", "filename": "log", "formatter": "plain"}}}},
        "root": {{"level": "INFO", "handlers": ["file"]}},
    }})""",
}


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_an_app_that_configures_logging_gets_every_record_and_none_is_printed(project, name):
    [line] = lines_of_a_run(project, CONFIGURATIONS[name])
    assert "listening on" in line
    log = (project.root / "log").read_text()
    for start in ("melee.app INFO Bell/a rung times=1", "melee INFO GET /ring 204", "melee ERROR "):
        assert f"\n{log}".count(f"\n{start}") == 1, log
    assert "ValueError: it broke" in log


def test_a_worker_leaves_its_lines_to_the_apps_logging_too(project):
    project.write("app.py", APP.format(configure=CONFIGURATIONS["basicConfig"]))
    worker = project.start("worker")
    assert project.ask(worker, "call", cls="Bell", id="a", method="ring").status == 200
    assert (worker.stop(), len(worker.lines)) == (0, 1)
    assert "melee.app INFO Bell/a rung times=1" in (project.root / "log").read_text()


def test_the_apps_level_decides_what_is_logged(project):
    text = "\n".join(lines_of_a_run(project, "logging.basicConfig()"))
    assert "it broke" in text and "GET /ring" not in text and "rung" not in text


def test_configuring_only_other_loggers_leaves_melees_lines_as_they_are(project):
    configure = "logging.config.dictConfig({'version': 1, 'loggers': {'shop': {'level': 'INFO'}}})"
    text = "\n".join(lines_of_a_run(project, configure))
    assert re.search(f"^{STAMP}Bell/a rung", text, re.MULTILINE) and "GET /ring 204" in text


def test_the_client_is_the_peers_address_whatever_the_headers_claim(project):
    project.write("app.py", APP.format(configure=""))
    server = project.start("serve")
    assert server.get("/who", headers={"X-Forwarded-For": "192.0.2.1"}).text == "127.0.0.1"
    connection = http.client.HTTPConnection("127.0.0.1", server.port, source_address=("127.0.0.2", 0))
    try:
        connection.connect()
    except OSError:
        pytest.skip("this machine has only one loopback address")
    connection.request("GET", "/who")
    assert connection.getresponse().read() == b"127.0.0.2"
    connection.close()
