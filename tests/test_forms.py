"""The package and the one file show users the same melee. Each test here runs on the form under test."""

import pickle
import shutil
import sys
import types
import typing

import pytest
from form import FORM, HOME, MELEE_FILE
from internals import namespaces
from support import MELEE, REPO

import melee

APP = """
    from melee import App, Durable

    app = App()

    class Till(Durable):
        def share(self, people):
            return 12 // people

    @app.get("/")
    def home(request):
        return {"each": Till.get("a").share(0)}
"""


def our_classes():
    values = [value for namespace in namespaces() for value in namespace.values()]
    return {value for value in values if isinstance(value, type) and value.__module__.partition(".")[0] == "melee"}


def test_this_process_and_those_that_it_starts_have_the_form_under_test(project):
    assert melee.__file__ == str(MELEE_FILE)
    code = "import melee; print(melee.__file__)"
    assert project.run(sys.executable, "-c", code).stdout == f"{MELEE_FILE}\n"
    assert project.run(sys.executable, "-c", code, env=None).stdout == f"{MELEE_FILE}\n"


def test_a_process_that_would_import_the_other_form_fails(project):
    done = project.run(*MELEE, "--version", cwd=REPO if FORM == "package" else REPO / "src")
    assert done.returncode == 1 and "not the form under test" in done.stderr


def test_python_dash_m_is_the_command(project):
    assert project.run(sys.executable, "-m", "melee", "--version").stdout == f"melee {melee.__version__}\n"


def test_only_the_public_names_are_on_show():
    assert {name for name in dir(melee) if not name.startswith(("_", "pytest_"))} == set(melee.__all__)


@pytest.mark.parametrize("name", melee.__all__)
def test_a_public_class_or_function_says_that_it_is_melees_and_its_annotations_resolve(name):
    if isinstance(value := getattr(melee, name), type | types.FunctionType):
        assert (value.__module__, value.__qualname__) == ("melee", name)
        assert pickle.loads(pickle.dumps(value)) is value
        typing.get_type_hints(value)


def test_each_private_error_shows_as_private_and_can_be_pickled():
    errors = {cls for cls in our_classes() if issubclass(cls, melee.Error) and cls.__name__ not in melee.__all__}
    assert len(errors) > 5
    for cls in errors:
        assert repr(cls).startswith("<class 'melee._") and repr(cls).count(".") == 1, f"{cls} needs @seen_by_users"
        assert pickle.loads(pickle.dumps(cls)) is cls


def test_a_module_that_is_imported_late_shares_its_namespace_with_its_stand_in_everywhere(project):
    code = """
        import sys
        from internals import internals, namespaces

        print("trio" in sys.modules, internals.trio.Event.__name__)
        print({vars(each["trio"]) is vars(sys.modules["trio"]) for each in namespaces() if "trio" in each})
    """
    assert project.run(sys.executable, project.write("script.py", code)).stdout == "False Event\n{True}\n"


def test_a_traceback_and_an_error_page_have_the_users_frames_and_none_of_ours(project):
    project.write("app.py", APP)
    told = project.melee("call", "Till", "a", "share", "0").stderr
    assert told.count('  File "') == 1 and 'app.py", line 7, in share' in told, told
    server = project.start("dev")
    page = server.get("/", headers={"Accept": "text/html"}).text
    assert page.count('<pre class="source">') == 2 and "app.py:7" in page and "app.py:11" in page, page
    server.wait_for_output("ZeroDivisionError")
    assert server.output.count('File "') == 2, server.output


def test_a_host_yields_to_a_newcomer_once_any_file_of_melees_own_has_changed(project):
    site = project.root / "site-packages"
    if FORM == "package":
        ours = shutil.copytree(HOME / "melee", site / "melee") / "_worker/steps.py"
    else:
        ours = project.write("site-packages/melee.py", MELEE_FILE.read_bytes())
    project.env["PYTHONPATH"] = str(site)
    project.write("app.py", APP + "\n    import os\n    Till.pid = lambda self: os.getpid()\n")
    newcomer = "import os, app; app.app.open(); print(app.Till.get('a').pid() == os.getpid())"
    host = f"""
        import subprocess, sys, app

        app.app.open()
        subprocess.run([sys.executable, "-c", {newcomer!r}])
        with open({str(ours)!r}, "a") as file:
            file.write("# upgraded")
        subprocess.run([sys.executable, "-c", {newcomer!r}])
    """
    done = project.run(sys.executable, project.write("host.py", host))
    assert done.stdout == "False\nTrue\n", done.stderr
