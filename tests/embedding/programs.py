"""Python processes that share a data folder, and that a test drives line by line. The fixture `start` makes them."""

import json
import subprocess
import sys

OBJECTS = """
    import os, time, melee

    VERSION = "old"

    def note(name):
        with open(name, "a") as file:
            file.write("x")

    class Counter(melee.Durable):
        def add(self):
            return self.storage.put("n", self.value() + 1)

        def value(self):
            return self.storage.get("n", 0)

        def host(self):
            return os.getpid()

        def version(self):
            return VERSION

        def arm(self, seconds):
            self.timer(after=seconds)

        def on_timer(self):
            self.hold()

        def hold(self):
            note("held")
            while not os.path.exists("released"):
                time.sleep(0.01)
            return self.add()

    class Extra(melee.Durable):
        pass

    app, counter = melee.App(classes=[Counter], root="."), Counter.get("c")
    larger = melee.App(classes=[Counter, Extra], root=".")
"""

# Runs each line that it is given, and prints its value or its error.
PROGRAM = """
    from internals import internals
    import json, sys, threading
    from concurrent.futures import ThreadPoolExecutor
    from objects import *

    threads, is_done = ThreadPoolExecutor(16), threading.Event()

    def repeat(work):
        results, errors = [], []
        while not is_done.is_set():
            try:
                results.append(work())
            except Exception as error:
                errors.append(repr(error))
        return results, errors

    internals.HANDOVER_SECONDS = float(os.environ.get("PATIENCE", internals.HANDOVER_SECONDS))
    for line in sys.stdin:
        try:
            print(json.dumps({"value": eval(line)}, default=repr), flush=True)
        except Exception as error:
            print(json.dumps({"error": str(error)}), flush=True)
"""


class Failed(Exception):
    pass


class Program:
    """A Python process that has imported objects.py. Calling it evaluates an expression there."""

    def __init__(self, project, env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-B", "program.py"]
        self.process = subprocess.Popen(command, cwd=project.root, env=project.env | env, **pipes)
        self.pid = self.process.pid

    def begin(self, expression):
        print(expression, file=self.process.stdin, flush=True)

    def result(self):
        answer = json.loads(self.process.stdout.readline())
        if "error" in answer:
            raise Failed(answer["error"])
        return answer["value"]

    def __call__(self, expression):
        self.begin(expression)
        return self.result()

    def load(self, *works):
        """Repeats each expression on a thread of its own."""
        self(f"(loads := [threads.submit(repeat, eval('lambda: ' + work)) for work in {works!r}])")

    def end_load(self):
        """The results of each, and all the errors."""
        outcomes = self("is_done.set() or [load.result() for load in loads]")
        return [results for results, _ in outcomes], [error for _, errors in outcomes for error in errors]

    def exit(self):
        self.process.stdin.close()
        assert self.process.wait(30) == 0

    def kill(self):
        with self.process:
            self.process.kill()


def opened(*programs):
    for program in programs:
        program("app.open()")
    return programs
