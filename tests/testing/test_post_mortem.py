"""`pytest --pdb` stops in the user's code that raised, and can go up from there to the test."""

import re
import sys

import pytest

pytestmark = pytest.mark.slow

APP = """
    import melee

    app = melee.App()

    class Till(melee.Durable):
        def share(self, people):
            return 12 // people

        def refuse(self, people):
            raise melee.Reject("closed")

        def misuse(self, people):
            with self.storage.transaction():
                self.storage.run("SELECT nothing")

        def ask(self, method):
            return getattr(Till.get("other"), method)(0)

        def plan(self):
            self.timer(after=1)

        def on_timer(self):
            Till.get("other").share(0)

        def tell(self, method, argument):
            self.outbox.send(getattr(Till.get("receiver"), method), argument)
"""
# What the test does, and the methods that are then on the stack.
FAILURES = {
    "till.share(0)": ["share"],
    "till.refuse(0)": ["refuse"],
    "till.misuse(0)": ["misuse"],
    "till.ask('share')": ["ask", "share"],
    "till.ask('misuse')": ["ask", "misuse"],
    "till.plan(); sandbox.advance(1)": ["share"],  # a sandbox raises the original error, with only its frames
    "till.tell('misuse', 0); sandbox.settle()": ["misuse"],
    "till.tell('ask', 'share'); sandbox.settle()": ["share"],
    "till.no_such_method()": [],
}


def debug(project, tests, commands, *options):
    """Runs the tests, types the commands at each stop, and gives each stop's report and what the debugger said."""
    project.write("app.py", APP)
    project.write("test_a.py", "import app, contextlib\ntill = app.Till.get('a')\n" + "\n".join(tests))
    project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = ["-p", "melee", "-p", "no:cacheprovider", "--pdb", "--show-capture=no", *options]
    typed = f"{commands}\ncontinue\n" * len(tests)
    done = project.run(sys.executable, "-m", "pytest", *options, stdin=None, input=typed)
    stops = re.findall(r"(?s)> traceback >(.*?)> entering PDB >(.*?)> PDB continue", done.stdout)
    assert len(stops) == len(tests), done.stdout + done.stderr
    return stops


def functions_in(said):
    """The function at which it stopped, and then those of the stack."""
    return re.findall(r"\(\d+\)(\S+)\(\)", said)


def test_it_stops_in_the_method_under_its_callers_and_the_report_has_the_tests_line(project):
    tests = [f"def test_{index}(sandbox):\n    {line}" for index, line in enumerate(FAILURES)]
    stops = debug(project, tests, "where\np f'{people=}'")
    for index, ((line, methods), (report, said)) in enumerate(zip(FAILURES.items(), stops, strict=True)):
        stopped_in, *stack = functions_in(said)
        expected = [f"test_{index}", *methods]
        assert (stopped_in, stack[-len(expected) :]) == (expected[-1], expected), said
        assert ("'people=0'" in said) == bool(methods), said
        assert re.search(rf"(?m)^> +{re.escape(line)}$", report), report


def test_with_full_trace_the_stack_has_melees_frames_too(project):
    [(_, said)] = debug(project, ["def test_it(sandbox): till.share(0)"], "where", "--full-trace")
    stopped_in, *stack = functions_in(said)
    assert stopped_in == "share" and stack[-2] != "test_it" and "test_it" in stack, said


def test_a_failure_that_melee_has_no_part_in_keeps_all_its_frames(project):
    [(_, said)] = debug(project, ["def test_it(): contextlib.ExitStack().enter_context(1)"], "where")
    assert functions_in(said)[0] == "enter_context", said
