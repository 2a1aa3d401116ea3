"""The hooks and fixtures that melee gives pytest.

The fixtures are made only when pytest loads melee as a plugin, so melee never imports pytest. That is also why
pytest's own objects have no types here.
"""

from __future__ import annotations

import contextlib
import os
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._app import App, AppModule
from .._base import Error, our_globals
from .._testing import Sandbox, note_injected_faults
from .post_mortem import traceback_to_debug


def _nearest_app_folder(start: Path, top: Path) -> Path | None:
    """The first folder with an app.py, from `start` up to the one above pytest's root."""
    folders = [folder for folder in (start, *start.parents) if folder.is_relative_to(top) or folder == top.parent]
    return next((folder for folder in folders if (folder / "app.py").is_file()), None)


def _project_app(start: Path, top: Path) -> App:
    """The app that MELEE_APP names, or else that of the nearest app.py above a test."""
    if os.environ.get("MELEE_APP"):
        return AppModule(top).imported_app()
    root = _nearest_app_folder(start, top)
    if root is None:
        raise Error(f"There is no app.py above {start}. Define a `melee_app` fixture that returns your App.")
    return AppModule(root).imported_app()


def pytest_addoption(parser: Any) -> None:
    """Gives pytest the options that choose seeds."""
    add = parser.getgroup("melee").addoption
    add("--melee-seeds", type=int, metavar="N", help="run each test that uses the sandbox under the seeds 1 to N")
    add("--melee-seed", type=int, metavar="K", help="run each test that uses the sandbox under this one seed")


def pytest_generate_tests(metafunc: Any) -> None:
    """Repeats each test that uses the sandbox, once for each seed that was asked for."""
    count = metafunc.config.getoption("melee_seeds", None)
    one = metafunc.config.getoption("melee_seed", None)
    seeds = [one] if one is not None else range(1, (count or 0) + 1)
    marks = metafunc.definition.iter_markers("parametrize")
    has_its_own = any("melee_seed" in str(mark.args[:1] or mark.kwargs.get("argnames")) for mark in marks)
    if seeds and "melee_seed" in metafunc.fixturenames and not has_its_own:
        metafunc.parametrize("melee_seed", seeds, ids=lambda seed: f"seed{seed}")


def pytest_runtest_makereport(item: Any, call: Any) -> None:
    """Adds to a failure under a seed the liberties that the sandbox took."""
    for value in (getattr(item, "funcargs", None) or {}).values():
        if call.excinfo and isinstance(value, Sandbox):
            note_injected_faults(value, call.excinfo.value)


def _prepare_for_debugger(node: Any, call: Any) -> None:
    """Has --pdb stop in the method that raised. The report has been made by now, so it stays as it is."""
    error = call.excinfo.value
    trace = traceback_to_debug(error, all_frames=node.config.getoption("fulltrace", False))
    if trace:
        # pytest gives pdb the error itself from Python 3.13, and before that the traceback that `excinfo` has kept.
        call.excinfo = call.excinfo.from_exception(error.with_traceback(trace))


def pytest_configure(config: Any) -> None:
    """Gives pytest the fixtures `sandbox`, `melee_app` and `melee_seed`, and a hook to run before its debugger."""
    pytest = sys.modules["pytest"]
    top = Path(config.rootpath)

    def melee_app(request: Any) -> object:
        """The app that `sandbox` runs: that of app.py, unless you define this fixture yourself."""
        with contextlib.suppress(pytest.FixtureLookupError):  # a conftest's own may be registered before ours
            return request.getfixturevalue("melee_app")
        return _project_app(request.path, top)

    def melee_seed() -> int | None:
        """The seed that --melee-seeds or --melee-seed has chosen for this run of the test, or None."""
        return None

    def sandbox(melee_app: App, melee_seed: int | None) -> Iterator[Sandbox]:
        """The app on temporary data, with a stopped clock."""
        with melee_app.sandbox(seed=melee_seed) as box:
            yield box

    for namespace in our_globals():
        namespace["__tracebackhide__"] = True  # so that a failure's report shows the user's frames alone
    here = config.invocation_params.dir
    tests = Path(os.path.commonpath([os.path.abspath(here / arg.partition("::")[0]) for arg in config.args] or [here]))
    root = _nearest_app_folder(tests if tests.is_relative_to(top) else top, top)
    if root and (root != top.parent or top.name == "tests"):  # another project's folder must stay off the path
        sys.path.insert(0, str(root))  # so that tests can import it
    if not config.pluginmanager.has_plugin("melee-fixtures"):
        fixtures = types.ModuleType("melee-fixtures")
        vars(fixtures).update({each.__name__: pytest.fixture(each) for each in (melee_app, melee_seed, sandbox)})
        vars(fixtures)["pytest_exception_interact"] = pytest.hookimpl(tryfirst=True)(_prepare_for_debugger)
        config.pluginmanager.register(fixtures, "melee-fixtures")
