"""The ways to get melee, each tried outside the checkout with the README's app."""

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
    from app import Counter

    def test_it_starts_over_after_a_quiet_minute(sandbox):
        assert [sandbox.client.get("/").json() for _ in range(2)] == [{"hits": 1}, {"hits": 2}]
        sandbox.advance(59)
        assert Counter.get("home").hit() == 3
        sandbox.advance(60)
        assert Counter.get("home").hit() == 1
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
    """A folder with the README's app and a test of it, which cannot see the checkout."""
    project.write("app.py", re.search(r"```python\n(.*?)```", README, re.DOTALL)[1])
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
    block = re.match(r"# /// script\n(.*?)# ///\n", (REPO / "melee.py").read_text(), re.DOTALL)[1]
    distribution = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
    script = tomllib.loads(re.sub(r"(?m)^# ", "", block))
    assert script == {key: distribution[key] for key in ("requires-python", "dependencies")}


def test_the_wheel_holds_the_file_its_types_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist() if ".dist-info/" not in name}
    assert set(files) == {"melee.py", "melee-stubs/__init__.pyi"}
    assert files["melee.py"] == files["melee-stubs/__init__.pyi"]


def test_the_wheel_installs_the_command_and_the_pytest_fixture(outside, wheel):
    scripts = new_environment(outside.root / ".venv")
    options = ["--quiet", "--no-index", "--no-deps", "--ignore-installed"]
    installed = outside.run(scripts / "python", "-m", "pip", "install", *options, wheel)
    assert installed.returncode == 0, installed.stderr
    assert outside.run(scripts / "melee", "call", "Counter", "home", "hit").stdout == "1\n"
    tested = outside.run(scripts / "python", "-P", "-m", "pytest")
    assert "1 passed in" in tested.stdout, tested.stdout + tested.stderr


@pytest.mark.slow
def test_with_the_wheel_mypy_accepts_right_calls_and_refuses_wrong_names_and_arguments(outside, wheel):
    pytest.importorskip("mypy", reason="mypy comes with the lint extra")
    python = new_environment(outside.root / ".venv") / "python"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(next(outside.root.glob(".venv/lib/*/site-packages")))
    lines = outside.write("typed.py", A_TYPED_PROGRAM).read_text().splitlines()
    checked = outside.run(python, "-m", "mypy", "--strict", "typed.py")
    refused = {f"typed.py:{n}": line.split()[-1] for n, line in enumerate(lines, 1) if "# refused" in line}
    errors = re.findall(r"(?m)^(\S+): error: .*\[(.*)\]$", checked.stdout)
    assert errors == list(refused.items()), checked.stdout + checked.stderr


def test_a_projects_own_app_wins_over_the_example_that_an_editable_install_exposes(outside):
    outside.env |= {"PYTHONPATH": str(REPO), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    tested = outside.run(sys.executable, "-P", "-m", "pytest", "-p", "melee")
    assert "1 passed in" in tested.stdout, tested.stdout + tested.stderr


def test_the_readme_links_to_every_page_and_to_nothing_that_is_missing():
    links = {Path(link) for link in re.findall(r'(?:\]\(|src=")([^)"#]+)', README)}
    assert [link for link in links if not (REPO / link).exists()] == []
    assert {page.relative_to(REPO) for page in REPO.glob("docs/*.md")} <= links
