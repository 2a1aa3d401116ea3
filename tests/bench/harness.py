"""What the benchmarks share: servers in temporary folders, load from wrk, and the look of a table."""

import atexit
import compileall
import contextlib
import functools
import http.client
import json
import os
import platform
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
MELEE = [sys.executable, "-c", "import sys, melee; sys.exit(melee._main())"]  # what the installed command runs
BROWSER = {
    "User-Agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0 Safari/537.36",
    "Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,image/apng,*/*;q=0.8",
    "Accept-Encoding": "gzip, deflate, br, zstd",
    "Accept-Language": "en-GB,en;q=0.9",
    "Cache-Control": "max-age=0",
    "Referer": "http://127.0.0.1/",
    "Sec-Ch-Ua": '"Chromium";v="140", "Not=A?Brand";v="24"',
    "Sec-Ch-Ua-Mobile": "?0",
    "Sec-Ch-Ua-Platform": '"Linux"',
    "Sec-Fetch-Dest": "document",
    "Sec-Fetch-Mode": "navigate",
    "Sec-Fetch-Site": "same-origin",
    "Sec-Fetch-User": "?1",
    "Upgrade-Insecure-Requests": "1",
    "Cookie": "; ".join(f"cookie{n}={'0123456789abcdef' * 4}" for n in range(12)),
}


class Wrong(Exception):
    """A figure is void, because the work behind it was not done."""


def expect(condition, complaint):
    if not condition:
        raise Wrong(complaint)


def wait_for(condition, timeout=120, pause=0.001):
    """Gives the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        expect(time.monotonic() < deadline, f"still waiting after {timeout} s")
        time.sleep(pause)
    return value


def timed(function, *args):
    """The seconds that one call takes."""
    started = time.perf_counter()
    function(*args)
    return time.perf_counter() - started


def add_melee_option(parser):
    default = HERE.parent.parent / "src/melee"
    parser.add_argument("--melee", type=Path, default=default, metavar="PATH", help="the package or melee.py to time")


def add_peers_option(parser):
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "melee-peers")
    parser.add_argument(
        "--peers", type=Path, default=default, metavar="DIR", help="for installs (default: %(default)s)"
    )


@contextlib.contextmanager
def installed(melee):
    """Gives a folder for PYTHONPATH with a compiled copy of a package or melee.py, so edits cannot skew a run."""
    with tempfile.TemporaryDirectory(prefix="melee-bench-") as folder:
        if Path(melee).is_dir():
            shutil.copytree(melee, Path(folder, "melee"), ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(melee, Path(folder, "melee.py"))
        expect(compileall.compile_dir(folder, quiet=1), f"{melee} does not compile")
        yield folder


@contextlib.contextmanager
def prepared(melee):
    """Makes a copy of melee the one that is imported, here and in children."""
    expect(shutil.which("wrk"), "wrk is not on PATH. On Debian: apt-get install wrk")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2**16), hard))
    with installed(melee) as folder:
        sys.path.insert(0, folder)
        os.environ["PYTHONPATH"] = folder
        os.environ.pop("MELEE_DATA", None)
        yield


@functools.cache
def compiled(source, *flags):
    """The path of a program or library, built from one of the C files here."""
    expect(shutil.which("cc"), "cc is not on PATH. On Debian: apt-get install gcc")
    folder = tempfile.mkdtemp(prefix="melee-bench-")
    atexit.register(shutil.rmtree, folder)
    target = Path(folder, Path(source).stem)
    output("cc", "-O2", *flags, "-o", target, HERE / source)
    return str(target)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Load(NamedTuple):
    requests: int
    rate: float
    p99: float


class Server:
    """A server on loopback, in its own copy of an app's folder, with its output going to a file."""

    def __init__(self, app, command, env=None):
        self._temporary = tempfile.TemporaryDirectory(prefix="melee-bench-")
        self.home = Path(self._temporary.name)
        self.root, self.log, self.port = self.home / "app", self.home / "log", free_port()
        shutil.copytree(HERE / app, self.root, ignore=shutil.ignore_patterns(".melee", "__pycache__"))
        (self.root / "data").mkdir()
        self.command = [str(word).replace("{port}", str(self.port)) for word in command]
        self.env = os.environ | {name: value.replace("{home}", str(self.home)) for name, value in (env or {}).items()}
        self.process = None

    def start(self, path="/version"):
        """Starts it, and gives the seconds until `path` is first answered, or with none until it says it listens."""
        with self.log.open("ab") as log:
            started = time.perf_counter()
            self.process = subprocess.Popen(
                self.command,
                cwd=self.root,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_for(lambda: self.poll(path) is not None if path else "listening on" in self.log.read_text())
        return time.perf_counter() - started

    def stop(self):
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.home, ignore_errors=True)  # a child that is still dying may add a file
        self._temporary.cleanup()

    def connection(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120))

    def ask(self, method, path, body=None, headers=None, connection=None):
        """The body of an answer, which must be a success."""
        with contextlib.nullcontext(connection) if connection else self.connection() as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            text = response.read().decode()
        expect(response.status < 300, f"{method} {path} was answered {response.status}: {text[:200]}")
        return text

    def call(self, cls, method, id, *args, connection=None):
        """Calls a method through the app's route for that. A dataclass is sent as a dict."""
        body = json.dumps(args, default=vars).encode() if args else None
        return json.loads(self.ask("POST", f"/call/{cls}/{method}/{id}", body, connection=connection))[0]

    def ask_all(self, method, paths):
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(lambda path: self.ask(method, path), paths))

    def poll(self, path):
        """The answer to a GET, or None while the server is not there to give it."""
        if self.process.poll() is not None:
            raise Wrong(f"the server exited:\n{self.log.read_text()[-2000:]}")
        with contextlib.suppress(OSError, http.client.HTTPException, Wrong):
            return self.ask("GET", path)

    def load(self, method, path, *, seconds, connections=32, ids=0, first=0, headers=None, body=""):
        """Runs wrk. With `ids`, the path ends in each of that many numbers in turn, from `first`."""
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=60s", "-s", HERE / "load.lua"]
        command += [f"-H{name}: {value}" for name, value in (headers or {}).items()]
        command += [f"http://127.0.0.1:{self.port}{path}", "--", method, str(ids), str(first), body]
        summary = json.loads(output(*command).splitlines()[-1])
        expect(summary["requests"] and not summary["refused"] and not summary["broken"], f"{path}: {summary}")
        return Load(summary["requests"], summary["requests"] / summary["seconds"], summary["p99"])

    def resident(self):
        """Bytes in memory, of the server and its children."""
        rows = [line.split() for line in output("ps", "-A", "-o", "pgid=,rss=").splitlines()]
        return sum(int(size) * 1024 for group, size in rows if int(group) == self.process.pid)

    def peak(self):
        """The most bytes that the server has had in memory."""
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1])


def melee_server(app, command="dev", env=None):
    return Server(app, [*MELEE, command, "--port", "{port}"], env)


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)
    expect(done.returncode == 0, f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


def show(value, unit):
    """A figure as text. Its unit is "/s", "s", "B", "x", "%" or "lines"."""
    if unit == "/s":
        return f"{value:,.0f}/s" if value >= 100 else f"{value:.3g}/s"
    if unit == "s":
        scale, name = (1, "s") if value >= 0.9995 else (1e3, "ms") if abs(value) >= 0.9995e-3 else (1e6, "µs")
        return f"{value * scale:.3g} {name}"
    if unit == "lines":
        return f"{value:,.0f} lines"
    if unit == "B":
        return f"{value / 1e6:,.0f} MB"
    return f"{value:.1f}%" if unit == "%" else f"{value:,.0f}x" if value >= 100 else f"{value:.3g}x"


def progress(text):
    """Says how far a run has come, apart from its table."""
    print(text, file=sys.stderr, flush=True)


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_head(*cells):
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_setting(*versions):
    """What a table was measured with."""
    import importlib.metadata

    import apsw

    import melee

    packages = [f"{name} {importlib.metadata.version(name)}" for name in ("trio", "h11", "jinja2", "apsw")]
    ours = [f"melee {melee.__version__}", f"Python {platform.python_version()}", *packages]
    print(f"\nVersions: {', '.join([*ours, f'SQLite {apsw.sqlite_lib_version()}', *versions])}.")
    model = re.search(r"Model name:\s*(.+)", output("lscpu") if shutil.which("lscpu") else "")
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    print(
        f"Hardware: {os.cpu_count()} cores of {model[1] if model else platform.processor()} ({platform.machine()}),"
        f" {memory:.0f} GiB, {platform.system()}; a 4 KiB write and its fsync take {show(sync_seconds(), 's')}."
    )


def sync_seconds():
    with tempfile.TemporaryFile(buffering=0) as file:
        return sorted(timed(lambda: (file.write(bytes(4096)), os.fsync(file.fileno()))) for _ in range(101))[50]
