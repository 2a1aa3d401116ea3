import compileall
import contextlib
import os
import shutil
import signal

import pytest
from form import FORM, HOME, MELEE_FILE
from support import POSIX, Project

import melee

pytest_plugins = ["melee", "without_pydantic"]
pytest.register_assert_rewrite("development", "embedding", "operating", "web")  # for their helper modules

# A shell's background job ignores Ctrl-C, and so would the processes that these tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_sessionstart(session):
    assert melee.__file__ == str(MELEE_FILE), f"This run is to test the {FORM}, and has imported {melee.__file__}."
    # Hundreds of tests start melee, and each would compile it if PYTHONDONTWRITEBYTECODE is set.
    if not hasattr(session.config, "workerinput"):
        for path in HOME.glob("melee/**/*.py") if FORM == "package" else [MELEE_FILE]:
            compileall.compile_file(path, quiet=1)


def _is_slow(item):
    """Those that are marked so, and those in a browser but for the few of test_browser.py."""
    has_browser = {"browser", "firefox", "tab"} & set(item.fixturenames) and item.path.name != "test_browser.py"
    return has_browser or item.get_closest_marker("slow")


def _reason_to_skip(item):
    if not POSIX and (mark := item.get_closest_marker("posix")):
        return f"it needs POSIX: {mark.args[0]}"
    if "1" not in (os.environ.get("MELEE_CI"), os.environ.get("MELEE_LONG")) and _is_slow(item):
        return "it is slow, and runs with MELEE_CI=1"
    return None


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := _reason_to_skip(item):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture
def project(tmp_path):
    """An empty folder for an app. Its servers are killed when the test ends."""
    project = Project(tmp_path)
    yield project
    project.close()


@pytest.fixture(scope="module")
def module_project(tmp_path_factory):
    """The same for a whole module, whose tests share its servers."""
    with contextlib.closing(Project(tmp_path_factory.mktemp("module"))) as project:
        yield project


@pytest.fixture
def client(sandbox):
    return sandbox.client


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium, driven by Playwright."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("there is no chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        yield browser
        browser.close()


@contextlib.contextmanager
def _tab(browser):
    with contextlib.closing(browser.new_context()) as context:
        context.set_default_timeout(15_000)
        yield context.new_page()


@pytest.fixture
def page(browser):
    """A tab in a fresh profile. `page.context.new_page()` opens another."""
    with _tab(browser) as page:
        yield page


@pytest.fixture
def strict_page(browser):
    """A tab in which a script's error fails the test. A module takes it as its own `page`."""
    errors = []
    with _tab(browser) as page:
        page.on("pageerror", lambda error: errors.append(error.message))
        yield page
    assert errors == []
