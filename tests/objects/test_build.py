"""The build: what it finds, and every fault at its file and line."""

import ast
import re
import textwrap

import pytest
from contract_app import assert_refused
from support import Project

# A line that the build must report says so in a comment, with words from the message.
FAULTY = {
    "app.py": """
        import time
        import melee
        from melee import App, Durable

        app = App()
        LIMIT = 5

        def keep(function):
            return function

        class Methods(Durable):
            def splat(self, *items): ...  # fault: *items
            def options(self, **options): ...  # fault: **options
            def keyword(self, *, flag=False): ...  # fault: keyword-only parameter flag
            def computed(self, at=time.time()): ...  # fault: time.time()
            def named(self, limit=LIMIT): ...  # fault: no literal
            async def fetch(self): ...  # fault: async
            def rows(self):  # fault: yield
                yield 1
            def selfless(): ...  # fault: self
            def setup(self, name): ...  # fault: no arguments
            async def on_timer(self): ...  # fault: async
            @keep
            def decorated(self, *items): ...  # fault: *items

        class Reserved(Durable):
            def timer(self): ...  # fault: reserved
            def cancel_timer(self): ...  # fault: reserved
            storage = {}  # fault: reserved
            def log(self): ...  # fault: reserved
            id: str = "x"  # fault: reserved
            def destroy(self): ...  # fault: reserved
            def get(self, key): ...  # fault: reserved
            def list(self): ...  # fault: reserved
            count = 0  # fault: reserved
            @property
            def outbox(self): ...  # fault: reserved
            def __init__(self): ...  # fault: setup or on_load
            def __eq__(self, other): ...  # fault: reserved
            def __getattr__(self, name): ...  # fault: reserved

        class Unset(Durable):
            timer = None  # fault: reserved

        class Mixin:
            def mixed(self, *items): ...  # fault: *items

        class Mixed(Mixin, Durable): ...

        def factory():
            class InFunction(Durable): ...  # fault: top level

        if LIMIT:
            class InIf(melee.Durable): ...  # fault: top level

        class Outer:
            class InClass(Mixed): ...  # fault: top level

        class Twice(Durable): ...
        class Twice(Durable): ...  # fault: two durable classes named Twice

        class Shared(Durable): ...

        @app.get("/async")
        async def page(request): ...  # fault: async

        app.get("/both/:id", to=Methods.splat, view="good", redirect="/")  # fault: exactly one of
        app.get("/gone/:id", to=Methods.splat, view="missing")  # fault: views/missing.html
    """,
    "lib/deep/er.py": """
        from melee import Durable as Base

        class Shared(Base): ...  # fault: two durable classes named Shared

        def factory():
            class Aliased(Base): ...  # fault: top level
    """,
    "db/migrations/001_a.sql": "CREATE TABLE a (x);\nALTER TABLE b ADD y; -- fault: no such table\n",
    "db/objects/shared/001_a.sql": "CREATE TABLE a (x);\n",
    "db/objects/shared/1_b.sql": "CREATE TABLE b (x); -- fault: same number\n",
    "db/objects/shared/feeds.sql": "CREATE TABLE c (x); -- fault: starts with its number\n",
    "db/objects/Mixed/001.sql": "CREATE TABLE a (x); -- fault: matches no durable class\n",
    "db/objects/001_loose.sql": "CREATE TABLE a (x); -- fault: matches no durable class\n",
    "views/good.html": "<p>{{ text }}</p>\n",
    "views/parts/bad.html": "<p>\n{% endfor %} {# fault: endfor\n",
    "views/filter.html": "<p>\n\n{{ text | shout }} {# #} fault: shout\n",
}
EXPECTED = [
    (f"{name}:{number}: ", line.partition(" fault: ")[2])
    for name, source in FAULTY.items()
    for number, line in enumerate(textwrap.dedent(source).lstrip("\n").splitlines(), 1)
    if " fault: " in line
]


def write(project, files):
    for name, source in files.items():
        project.write(name, source)
    return project


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    project = write(Project(tmp_path_factory.mktemp("faulty")), FAULTY)
    return project, project.melee("build")


@pytest.mark.parametrize("place, words", EXPECTED)
def test_a_fault_is_reported_at_its_file_and_line(faulty, place, words):
    assert any(line.startswith(place) and words in line for line in faulty[1].stderr.splitlines()), faulty[1].stderr


def test_nothing_else_is_reported_and_each_fault_only_once(faulty):
    assert_refused(faulty[1])
    places = [re.match(r"\S+:\d+: ", line)[0] for line in faulty[1].stderr.splitlines()]
    assert len(places) == len(set(places))
    assert set(places) <= {place for place, _ in EXPECTED}


def test_a_start_runs_the_same_build(faulty):
    project, built = faulty
    started = project.melee("serve", "--port", "0")
    assert (started.returncode, started.stderr) == (built.returncode, built.stderr)


GOOD = {
    "app.py": """
        from __future__ import annotations
        import abc, dataclasses, functools, typing
        from melee import App, Durable
        from lib.rooms.hall import Hall

        app = App()
        Alias = Hall

        @dataclasses.dataclass
        class Settings:
            size: int = 1

        class Door(Durable):
            \"""A door.\"""
            opened: int
            KINDS = ("front", "back")

            def close(self, force: bool = False, /, by: str | None = None) -> dict[str, int]: ...
            def send(self, offset=-1.5, tags=[], options={"a": None}): ...
            def call(self, mode: typing.Literal["a: 'b'"] = "c: 'd'") -> "Settings": ...
            def inspect(self): ...
            def _helper(self, *anything, **goes): ...
            def on_timer(self): ...

            @staticmethod
            def tool(*anything): ...

            @functools.cached_property
            def cache(self): ...

        class Typed(Durable, typing.Generic[typing.AnyStr], abc.ABC):
            __slots__ = ()
    """,
    "lib/rooms/hall.py": """
        import melee

        class Hall(melee.Durable):
            def größe(self, unit: melee.Durable = None) -> int: ...
    """,
    "lib/unimported.py": "from .rooms.hall import Hall\nclass Annex(Hall): ...",
    "lib/circular.py": "from app import app\n@app.get('/')\ndef home(request): ...",
    "lib/.#hall.py": "not Python",
    "lib/notes.txt": "not Python",
    "scripts/other.py": "raise SystemExit('only app.py and lib/ are imported')",
}


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    project = write(Project(tmp_path_factory.mktemp("my app [é]")), GOOD)
    return project, project.json("build")


def test_classes_and_routes_are_found_in_app_py_and_all_of_lib(good):
    assert (sorted(good[1]["classes"]), good[1]["routes"]) == (["Annex", "Door", "Hall", "Typed"], 1)


def test_the_callable_methods_are_written_as_a_stub_file(good):
    stubs = ast.parse((good[0].data / "objects.pyi").read_text("utf-8"))
    classes = {node.name: node.body for node in stubs.body if isinstance(node, ast.ClassDef)}
    methods = {
        name: [each.name for each in body if isinstance(each, ast.FunctionDef)] for name, body in classes.items()
    }
    assert methods == {"Door": ["close", "send", "call", "inspect"], "Hall": ["größe"], "Annex": ["größe"], "Typed": []}
    assert "def close(self, force: bool=False, /, by: str | None=None) -> dict[str, int]" in ast.unparse(stubs)


def test_the_build_opens_no_database_and_git_ignores_what_it_writes(good):
    assert sorted(path.name for path in good[0].data.iterdir()) == [".gitignore", "objects.pyi"]


def test_modules_that_do_not_import_are_all_reported_with_the_other_faults(project):
    files = {
        "app.py": "import melee\napp = melee.App()\ndef broken(:\n",
        "lib/missing.py": "\nimport no_such_package",
        "lib/raises.py": "def inner():\n    return {}['key']\ninner()",
        "lib/exits.py": "import sys\nsys.exit('set the key')",
        "lib/tabs.py": "if True:\n        a = 1\n\tb = 2",
        "lib/latin.py": "a = 1\nb = 'café'".encode("latin-1"),
        "lib/hall copy.py": "",
        "lib/fine.py": "import melee\nclass Fine(melee.Durable):\n    def get(self): ...",
        "views/page.html": "{{ open",
    }
    places = ["app.py:3: SyntaxError", "lib/missing.py:1: ModuleNotFoundError", "lib/raises.py:2: KeyError"]
    places += ["lib/exits.py:2: SystemExit", "lib/tabs.py:3: TabError", "lib/latin.py:2: ", "lib/hall copy.py:1: "]
    assert_refused(write(project, files).melee("build"), *places, "lib/fine.py:3: ", "views/page.html:1: ")


@pytest.mark.parametrize(
    "source, phrases",
    [
        ("import melee", ["app.py:1:", "App()"]),
        ("import melee\napp = melee.App()\n@app.get\ndef home(request): ...", ["app.py:3:", "pattern"]),
        ("import melee\napp = melee.App()\n@app.get('/')\ndef home(): ...", ["app.py:4:", "request"]),
        (
            "import melee\napp = melee.App()\nclass A(melee.Durable):\n def f(self): ...\nA.get('a').f()",
            ["app.py:5:", "import"],
        ),
    ],
    ids=["no app", "no pattern", "no request", "a call at import"],
)
def test_a_first_app_gone_wrong_gets_a_sentence(project, source, phrases):
    project.write("app.py", source)
    assert_refused(project.melee("build"), *phrases)


@pytest.mark.parametrize("folder", ["lib", "views", "db/migrations", "db/objects"])
@pytest.mark.posix("it makes a symbolic link, which on Windows takes a privilege")
def test_a_folder_that_cannot_be_read_is_not_taken_for_an_empty_one(project, folder):
    project.write("app.py", "import melee\napp = melee.App()")
    (project.root / "db").mkdir()
    (project.root / folder).symlink_to(project.root / folder)  # which even root cannot open
    done = project.melee("build")
    assert done.returncode == 1 and f"{folder}:1: this folder cannot be read" in done.stderr
