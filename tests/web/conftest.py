"""Tabs that last for a module, in Chromium and in Firefox."""

import itertools
import json
import shutil
import subprocess

import pytest
from support import LONG, wait_for
from websockets.sync.client import connect


class Firefox:
    """A tab with Playwright's `goto` and `evaluate`, over WebDriver BiDi. Playwright drives only its own build."""

    def __init__(self, socket):
        self._socket, self._ids = socket, itertools.count()
        self._ask("session.new", capabilities={})
        self._context = self._ask("browsingContext.getTree")["contexts"][0]["context"]

    def _ask(self, method, **params):
        self._socket.send(json.dumps({"id": next(self._ids), "method": method, "params": params}))
        reply = json.loads(self._socket.recv(60))
        assert reply["type"] == "success", reply
        return reply["result"]

    def goto(self, url):
        self._ask("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def evaluate(self, expression):
        expression = f"(async () => JSON.stringify(await ({expression})) ?? 'null')()"
        result = self._ask(
            "script.evaluate", expression=expression, target={"context": self._context}, awaitPromise=True
        )
        assert result["type"] == "success", result["exceptionDetails"]["text"]
        return json.loads(result["result"]["value"])


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    path = shutil.which("firefox") or shutil.which("firefox-esr")
    if path is None:
        pytest.skip("there is no firefox on PATH")
    profile = tmp_path_factory.mktemp("firefox")
    settings = {"network.dns.disabled": True, "dom.serverEvents.defaultReconnectionTime": 500}
    (profile / "user.js").write_text("".join(f'user_pref("{k}", {json.dumps(v)});\n' for k, v in settings.items()))
    command = [path, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            note = profile / "WebDriverBiDiServer.json"
            wait_for(lambda: note.exists() and note.read_text().endswith("}"), timeout=60)
            with connect("ws://{ws_host}:{ws_port}/session".format(**json.loads(note.read_text()))) as socket:
                yield Firefox(socket)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def chromium(browser):
    return browser.new_page()


@pytest.fixture(params=["chromium", "firefox"] if LONG else ["chromium"])
def tab(request):
    return request.getfixturevalue(request.param)
