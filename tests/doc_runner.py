"""Follows a page of the manual from top to bottom, as a reader would, in one shell and one Python.

A fenced block is dealt with by its language:

    python, sql, html   Saved under the name in its first line, a comment. With ", continued" it is appended.
    diff                Applied to the file that its first line names.
    pycon               Run by doctest. A page's blocks share their variables.
    console             Each `$` line is run by bash, and must print what follows it and exit 0.
                        A command may end in `&` (a server), `# exits N`, or `# a moment later` (it is polled).
                        A bare `melee dev` is a server in a terminal of its own. `Rejected:` goes with exit 1.
    log                 What the latest server must go on to print.
    page                What the browser's latest tab must come to show, without being reloaded.
    sh, text            Not run.

A reader who is given a browser also does what the prose says. Each <http://127.0.0.1:...> is opened in a tab, which
stays open, and "press **Name**" presses that button in the latest tab.

In what is expected, `...` stands for anything and spacing does not count. A server gets a free port, which
then stands for the port that the page shows.
"""

import contextlib
import doctest
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from browsing import press
from form import FORM, PYTHONPATH
from support import MELEE, REPO

FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
FILE_NAME = re.compile(r"(?:#|--|\{#) ([\w/.]+\.\w+)(, continued)?(?: #\})?\n")
ADDRESS = re.compile(r"127\.0\.0\.1:(\d+)")
INSTRUCTION = re.compile(r"<(?P<url>http://127\.0\.0\.1:[^>]+)>|[Pp]ress\s+\*\*(?P<button>.+?)\*\*")
PATIENCE = 30


def pattern(expected):
    pieces = [re.escape(" ".join(piece.split())) for piece in expected.split("...")]
    return re.compile(re.sub(r"127\\\.0\\\.0\\\.1:\d+", r"127\\.0\\.0\\.1:(\\d+)", ".*?".join(pieces)))


def squeezed(text):
    return " ".join(text.split())


def files_of(page):
    """The text of each file that a page gives whole, by its name."""
    blocks = [block[2] for block in FENCE.finditer(page.read_text("utf-8"))]
    return {named[1]: block for block in blocks if (named := FILE_NAME.match(block)) and not named[2]}


def tries():
    """Yields until patience runs out."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        yield
        time.sleep(0.01)


class Terminal:
    """A process that is given lines, and ends each answer with a NUL and a line of facts."""

    def __init__(self, command, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(command, **pipes, **options, encoding="utf-8", start_new_session=True)

    def ask(self, line):
        print(line, file=self.process.stdin, flush=True)
        alarm = threading.Timer(2 * PATIENCE, os.killpg, (self.process.pid, signal.SIGKILL))
        alarm.start()
        try:
            output = ""
            for part in self.process.stdout:
                text, end, facts = part.partition("\0")
                output += text
                if end:
                    return output, facts.rstrip("\n")
            raise AssertionError(f"{line}\nnever finished, after printing:\n{output}")
        finally:
            alarm.cancel()
            alarm.join()

    def close(self):
        with self.process, contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


class Reader:
    """Starts in an empty folder, beside a checkout named melee, with the `melee` command on the PATH."""

    def __init__(self, home, tab=None):
        """`tab` is a blank tab of a browser, for a page that says to open one."""
        self.tab = tab
        self.home, self.folder = home, home / "project"
        self.folder.mkdir()
        (home / "melee").symlink_to(REPO)
        (home / "bin").mkdir()
        commands = {name: [sys.executable, "-m", name] for name in ("pytest", "flask", "gunicorn")}
        for name, command in (commands | {"melee": MELEE, "python": [sys.executable]}).items():
            (home / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
            (home / "bin" / name).chmod(0o755)
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("MELEE_", "PYTEST_"))}
        self.env |= {"PATH": f"{home}/bin:{os.environ['PATH']}", "PYTHONPATH": PYTHONPATH, "PYTHONUNBUFFERED": "1"}
        self.env["MELEE_FORM"] = FORM
        self.env |= {"no_proxy": "*", "NO_COLOR": "1", "XDG_RUNTIME_DIR": str(home), "TMPDIR": str(home)}
        self.shell, self.python = Terminal(["bash"], cwd=self.folder, env=self.env), None
        self.jobs, self.ports, self.log, self.log_read = [], {}, None, 0

    def close(self):
        for job in self.jobs:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job, signal.SIGKILL)
        for terminal in filter(None, [self.shell, self.python]):
            terminal.close()

    def follow(self, page):
        text = page.read_text("utf-8")
        ways = dict.fromkeys(["python", "sql", "html"], self.save) | dict.fromkeys(["sh", "text"], len)
        ways |= {"diff": self.patch, "pycon": self.doctest, "console": self.transcript, "log": self.await_log}
        ways["page"] = self.await_page
        prose_start = 0
        for block in FENCE.finditer(text):
            try:
                self.browse(text[prose_start : block.start()])
                ways[block[1]](block[2])
            except Exception as error:
                line = text.count("\n", 0, block.start()) + 1
                error.add_note(f"In the block at {page.name}:{line}, or just before it")
                raise
            prose_start = block.end()
        self.browse(text[prose_start:])

    def browse(self, prose):
        if self.tab is None:
            return
        for instruction in INSTRUCTION.finditer(prose):
            if instruction["button"]:
                press(self.tab, instruction["button"])
            else:
                self.tab = self.tab.context.new_page()
                response = self.tab.goto(self.with_real_ports(instruction["url"]))
                assert response.ok, f"{instruction['url']} answers {response.status}."

    def await_page(self, expected):
        for _ in tries():
            shown = self.tab.inner_text("body")
            if pattern(expected).search(squeezed(shown)):
                return
        raise AssertionError(f"The page should show:\n{expected}\nbut shows:\n{shown}")

    def with_real_ports(self, text):
        """Fails on a port that no server of this page has shown, so that only our own servers are reached."""
        return ADDRESS.sub(lambda shown: f"127.0.0.1:{self.ports[shown[1]]}", text)

    def save(self, block):
        named = FILE_NAME.match(block)
        assert named, "The first line does not name a file."
        path = self.folder / named[1]
        path.parent.mkdir(parents=True, exist_ok=True)
        self.replace(path, path.read_text("utf-8") + "\n\n" + block if named[2] else block)

    def patch(self, block):
        head, *lines = block.splitlines()
        path = self.folder / head.removeprefix("+++ ")
        old, new = ("".join(f"{line[1:]}\n" for line in lines if not line.startswith(sign)) for sign in "+-")
        text = path.read_text("utf-8")
        assert text.count(old) == 1, f"{path.name} does not have exactly one:\n{old}"
        self.replace(path, text.replace(old, new))

    def replace(self, path, text):
        """Saves in one move, so that a reloader never sees half a file."""
        (self.home / "draft").write_text(text, "utf-8")
        (self.home / "draft").rename(path)

    def doctest(self, block):
        self.python = self.python or Terminal([sys.executable, __file__], cwd=self.folder, env=self.env)
        report, failed = self.python.ask(json.dumps(block))
        assert failed == "0", report

    def transcript(self, block):
        before, *entries = re.split(r"^\$ ((?:.*\\\n)*.*)\n", block, flags=re.MULTILINE)
        assert not before, "A transcript starts with a command."
        for command, expected in zip(entries[::2], entries[1::2], strict=True):
            if command.endswith(" &") or command == "melee dev":
                self.start(command.removesuffix(" &"), expected)
            else:
                self.run(command, expected)

    def bash(self, script):
        output, facts = self.shell.ask(f"""{script}\nprintf '\\0%s|%s|%s\\n' $? "$(jobs -p | xargs)" "$PWD" """)
        code, jobs, folder = facts.split("|", 2)
        self.jobs, self.folder = list(map(int, jobs.split())), Path(folder)
        return output, int(code)

    def run(self, command, expected):
        command = self.with_real_ports(command)
        wanted = 1 if expected.startswith("Rejected:") else 0
        if exits := re.search(r"# exits (\d+)$", command):
            wanted = int(exits[1])
        for _ in tries():
            output, code = self.bash(f"{{ {command}\n}} </dev/null 2>&1")
            if code == wanted and pattern(expected).fullmatch(squeezed(output)):
                return
            if not command.endswith("# a moment later"):
                break
        raise AssertionError(
            f"$ {command}\nshould exit {wanted} after:\n{expected}\nbut exited {code} after:\n{output}"
        )

    def start(self, command, expected):
        command, count = re.subn(r"(--port |127\.0\.0\.1:)\d+", r"\g<1>0", command)
        self.log, self.log_read = self.home / f"{time.monotonic_ns()}.log", 0
        self.log.touch()
        # Like a terminal, give the job a process group, so that `kill %1` reaches its children.
        self.bash(f"set -m; {command}{'' if count else ' --port 0'} </dev/null &>{shlex.quote(str(self.log))} & set +m")
        self.await_log(expected)

    def await_log(self, expected):
        for _ in tries():
            printed = self.log.read_text("utf-8").rpartition("\n")[0]
            if found := pattern(expected).search(squeezed(printed), self.log_read):
                self.log_read = found.end()
                self.ports.update(zip(ADDRESS.findall(expected), found.groups(), strict=True))
                return
        raise AssertionError(f"The server should print:\n{expected}\nbut printed:\n{printed}")


def serve_doctests():
    """The page's Python: runs each block that it is given, in the page's folder."""
    sys.path[0], variables = os.getcwd(), {"__name__": "__main__"}
    for line in sys.stdin:
        test = doctest.DocTestParser().get_doctest(json.loads(line), variables, "the block", None, 0)
        runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
        failed, attempted = runner.run(test, clear_globs=False)
        variables = test.globs
        print(f"\0{failed if attempted else 'empty'}", flush=True)


if __name__ == "__main__":
    serve_doctests()
