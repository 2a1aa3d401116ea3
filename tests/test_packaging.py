"""The ways to get melee, each tried outside the checkout with the README's app."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest
from support import REPO, Server

README = (REPO / "README.md").read_text()
A_USERS_TEST = """
    from app import Ticker

    def test_it_counts_visits_and_minutes(sandbox):
        assert [sandbox.client.get("/").json() for _ in range(2)] == [{"hits": 1}, {"hits": 2}]
        assert Ticker.get("a").hit() == 1
        sandbox.advance(60)
        assert Ticker.get("a").hit() == 3
"""
A_TIMER = """
class Ticker(Counter):
    def setup(self):
        self.timer(self.hit, every=60)
"""
A_VENDORING_APP = """
    IMPORTS

    app = melee.App()

    class Till(melee.Durable):
        def share(self, people):
            return self.storage.put("last", 12 // people)

        @melee.projection
        def summary(self):
            return {"last": self.storage.get("last")}

    @app.get("/")
    def home(request):
        return {"each": Till.get("a").share(2)}
"""
# A line that mypy must refuse says so in a comment, with the error's code.
A_TYPED_PROGRAM = """
    from typing import assert_type

    import melee

    @melee.operation
    def charge(cents: int) -> str:
        return "receipt"

    class Account(melee.Durable):
        def add(self, cents: int) -> int:
            return cents

        def charged(self, receipt: str, cents: int) -> None:
            self.outbox.publish("receipts", receipt)

        def pay(self, to: str) -> None:
            self.outbox.send(Account.get(to).add, 5, after=60, key="fee")
            self.outbox.send(Account.get(to).add, "5")  # refused: arg-type
            self.outbox.send(self.ad, 5)  # refused: attr-defined
            self.timer(self.add, 5, key="fee", cron="0 9 * * MON", tz="Europe/Berlin")
            self.cancel_timer(self.add)
            self.timer(self.ad, after=60)  # refused: attr-defined
            self.outbox.start("card", charge, 5, then=self.charged)
            self.outbox.start("card", charge, "5")  # refused: arg-type

    account = Account.get("a")
    assert_type(account.add(5), int)
    account.ad(5)  # refused: attr-defined
    account.add("5")  # refused: arg-type

    reply = melee.send(account.add, 5, request_id="1")
    if isinstance(reply, melee.Accepted):
        assert_type(reply.value, int)
    melee.send(account.add, "5", request_id="1")  # refused: arg-type
    melee.send(account.add, request_id="1")  # refused: arg-type

    async def from_trio() -> None:
        assert_type(await melee.call(account.add, 5), int)
        await melee.call(account.add, "5")  # refused: arg-type
"""


@pytest.fixture
def outside(project):
    """A folder with the README's app, a timer and a test of both, which cannot see the checkout."""
    project.write("app.py", re.search(r"```python\n(.*?)```", README, re.DOTALL)[1] + A_TIMER)
    project.write("tests/test_counter.py", A_USERS_TEST)
    project.env = {name: value for name, value in project.env.items() if not name.startswith(("PYTHONPATH", "PYTEST"))}
    return project


def new_environment(folder):
    """A virtual environment with this one's packages but not its .pth files, and so with no editable melee."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=REPO, check=True)
    return next(folder.glob("melee_objects-*.whl"))


@pytest.fixture(scope="module")
def git_url(tmp_path_factory):
    """Of a repository with the files as they are now, whether or not they have been committed."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(REPO / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "melee.py", ".gitignore", ".gitattributes"):
        shutil.copy(REPO / name, folder)
    env = {"PATH": os.environ["PATH"], "HOME": str(folder)}  # and so with nobody's settings
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -q -m melee"):
        subprocess.run(["git", *command.split()], cwd=folder, env=env, check=True)
    return f"git+{folder.as_uri()}"


@pytest.fixture(scope="module", params=["wheel", pytest.param("git_url", marks=pytest.mark.slow)])
def installed(request, tmp_path_factory):
    """The scripts' folder of an environment in which pip has installed melee."""
    scripts = new_environment(tmp_path_factory.mktemp("environment"))
    options = ["--quiet", "--no-index", "--no-deps", "--ignore-installed", "--no-build-isolation"]
    command = [scripts / "python", "-I", "-m", "pip", "install", *options, request.getfixturevalue(request.param)]
    subprocess.run(command, cwd=scripts, check=True)
    return scripts


def test_the_file_copied_alone_serves_the_readmes_app(outside):
    shutil.copy(REPO / "melee.py", outside.root)
    python = new_environment(outside.root / ".venv") / "python"
    server = Server([python, "melee.py", "--port", "0"], cwd=outside.root, env=outside.env)
    outside.servers.append(server)
    server.wait_until_listening()
    assert [server.get("/").json() for _ in range(2)] == [{"hits": 1}, {"hits": 2}]


def test_the_readmes_app_and_its_test_need_neither_cronsim_nor_time_machine(outside):
    shutil.copy(REPO / "melee.py", outside.root)
    outside.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    without = "import sys, pytest; sys.modules.update(cronsim=None, time_machine=None); pytest.main(['-p', 'melee'])"
    tested = outside.run(sys.executable, "-c", without)
    assert "1 passed in" in tested.stdout, tested.stdout + tested.stderr


def test_the_files_script_block_asks_for_what_the_distribution_does():
    block = re.search(r"(?m)^# /// script\n(.*?)# ///\n", (REPO / "melee.py").read_text(), re.DOTALL)[1]
    distribution = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
    script = tomllib.loads(re.sub(r"(?m)^# ", "", block))
    assert script == {key: distribution[key] for key in ("requires-python", "dependencies")}


def test_the_wheel_holds_the_package_its_types_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = {name for name in archive.namelist() if ".dist-info/" not in name}
    ours = [path for path in REPO.glob("src/melee/**/*") if path.is_file() and "__pycache__" not in path.parts]
    assert files == {path.relative_to(REPO / "src").as_posix() for path in ours}
    assert "melee/py.typed" in files


@pytest.mark.slow
def test_an_install_has_the_command_and_the_pytest_fixture(outside, installed):
    scripts = installed
    assert outside.run(scripts / "melee", "call", "Counter", "home", "hit").stdout == "1\n"
    tested = outside.run(scripts / "python", "-P", "-m", "pytest")
    assert "1 passed in" in tested.stdout, tested.stdout + tested.stderr


@pytest.mark.slow
def test_once_installed_mypy_accepts_right_calls_and_refuses_wrong_names_and_arguments(outside, installed):
    pytest.importorskip("mypy", reason="mypy comes with the lint extra")
    python = installed / "python"
    lines = outside.write("typed.py", A_TYPED_PROGRAM).read_text().splitlines()
    checked = outside.run(python, "-m", "mypy", "--strict", "typed.py")
    refused = {f"typed.py:{n}": line.split()[-1] for n, line in enumerate(lines, 1) if "# refused" in line}
    errors = re.findall(r"(?m)^(\S+): error: .*\[(.*)\]$", checked.stdout)
    assert dict(errors) == refused, checked.stdout + checked.stderr


def test_a_projects_own_app_wins_over_the_example_of_a_checkout_on_the_path(outside):
    outside.env |= {"PYTHONPATH": str(REPO), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    tested = outside.run(sys.executable, "-P", "-m", "pytest", "-p", "melee")
    assert "1 passed in" in tested.stdout, tested.stdout + tested.stderr


def test_an_install_serves_the_example_with_its_inspector(outside, installed):
    shutil.copy(REPO / "app.py", outside.root)
    for folder in ("db", "lib", "public", "views"):
        shutil.copytree(REPO / folder, outside.root / folder)
    found = outside.run(installed / "python", "-c", "import melee; print(melee.__file__)").stdout
    assert found.startswith(str(installed.parent)) and found.endswith("/melee/__init__.py\n")
    server = outside.start("dev", program=[installed / "melee"])
    assert server.get("/board").status == 200
    inspector = server.get("/_melee").text
    assert all(part in inspector for part in ("melee inspector", "Board", "--timer:", "--page:", "function morph"))


@pytest.mark.slow
def test_an_install_makes_a_new_app_that_passes_its_tests(outside, installed):
    assert "cd shop\n  melee dev" in outside.run(installed / "melee", "new", "shop").stdout
    tested = outside.run(installed / "python", "-P", "-m", "pytest", cwd=outside.root / "shop")
    assert "2 passed in" in tested.stdout, tested.stdout + tested.stderr


@pytest.mark.parametrize(
    "path, command, imports",
    [
        ("durable.py", ["durable.py"], "import durable as melee"),
        ("shop/_vendor/melee.py", ["-m", "shop._vendor.melee"], "from shop._vendor import melee"),
        ("shop/_vendor/durable.py", ["-m", "shop._vendor.durable"], "from ._vendor import durable as melee"),
    ],
)
@pytest.mark.slow
def test_the_file_works_under_another_name_and_inside_a_package(project, path, command, imports):
    project.env = {name: value for name, value in project.env.items() if not name.startswith("PYTHONPATH")}
    python = new_environment(project.root / ".venv") / "python"
    project.write(path, (REPO / "melee.py").read_bytes())
    project.write("shop/__init__.py", "")
    source = project.write("shop/objects.py", A_VENDORING_APP.replace("IMPORTS", imports))
    option = ["--app", "shop.objects:app"]

    assert project.run(python, *command, "call", "Till", "a", "share", "4", *option).stdout == "3\n"
    told = project.run(python, *command, "call", "Till", "a", "share", "0", *option).stderr
    assert told.count('  File "') == 1 and "objects.py" in told, told
    script = "from shop.objects import *\nwith app.open(): print(Till.list()[0].projection, melee.App.__module__)"
    name = path.removesuffix(".py").replace("/", ".")
    assert project.run(python, "-c", script).stdout == f"{{'last': 3}} {name}\n"

    server = project.start("dev", *option, program=[python, *command])
    assert server.get("/").json() == {"each": 6}
    assert "melee inspector" in server.get("/_melee").text
    source.write_text(source.read_text().replace("12 //", "24 //"))
    server.wait_for_output("reloaded")
    assert server.get("/").json() == {"each": 12}
    # This cannot be imported twice, so the reloader tries it in a new process, and then restarts.
    source.write_text(source.read_text() + "import builtins\nassert not hasattr(builtins, 'once')\nbuiltins.once = 1\n")
    server.wait_for_output("reloaded", 2)
    source.write_text(source.read_text().replace("24 //", "48 //"))
    server.wait_for_output("listening on", 2)
    assert server.get("/").json() == {"each": 24}


def test_the_readme_links_to_every_page_and_to_nothing_that_is_missing():
    links = {Path(link) for link in re.findall(r'(?:\]\(|src=")([^)"#]+)', README)}
    assert [link for link in links if not (REPO / link).exists()] == []
    assert {page.relative_to(REPO) for page in REPO.glob("docs/*.md")} <= links
