"""src/bundle.py, which writes melee.py."""

import ast
import re
import runpy
import shutil
import sys

import pytest
from support import REPO

PYPROJECT = """
    [project]
    requires-python = ">=3.11"
    dependencies = ["trio>=0.29"]

    [[tool.importlinter.contracts]]
    type = "layers"
    layers = ["_upper", "_lower"]
"""
FILES = {
    "__init__.py": '"""A toy."""\n\nfrom ._upper import greet\n\n__all__ = ["greet"]\n',
    "__main__.py": '"""The script."""\n\nfrom ._upper import greet\n\nif __name__ == "__main__":\n    print(greet())\n',
    "_lower/__init__.py": '"""Below."""\n\nfrom .first import LOUD as LOUD\n',
    "_lower/first.py": '"""Louder."""\nimport string\nfrom .second import WORD\n\nLOUD = string.capwords(WORD)\n',
    "_lower/second.py": '"""Has a word.\n\nIt is fixed.\n"""\nimport string\n\n# A comment stays.\nWORD = "hello"\n',
    "_upper/__init__.py": '"""Above."""\n\nfrom .greeting import greet as greet\n',
    "_upper/greeting.py": '"""Greets."""\n\nfrom .._lower import LOUD\n\n\ndef greet():\n    return LOUD\n',
}


@pytest.fixture
def toy(project):
    """A small package, with the generator beside it."""
    project.write("pyproject.toml", PYPROJECT)
    project.write("src/bundle.py", (REPO / "src/bundle.py").read_bytes())
    for name, text in FILES.items():
        project.write(f"src/melee/{name}", text)
    return project


def bundle(project, *args, **options):
    """With -S, it has only the standard library."""
    return project.run(sys.executable, "-S", "src/bundle.py", *args, **options)


def test_the_committed_file_is_not_stale(project):
    done = bundle(project, "--check", cwd=REPO)
    assert done.returncode == 0, done.stderr


def test_the_file_is_the_same_bytes_from_any_folder_line_ends_locale_and_hash_seed(project):
    shutil.copy(REPO / "pyproject.toml", project.root)
    for path in REPO.glob("src/**/*.*"):
        if "__pycache__" not in path.parts:
            project.write(path.relative_to(REPO), path.read_bytes().replace(b"\n", b"\r\n"))
    env = project.env | {"PYTHONHASHSEED": "7", "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert bundle(project, env=env).stderr == ""
    assert (project.root / "melee.py").read_bytes() == (REPO / "melee.py").read_bytes()


def test_the_file_says_first_that_it_is_generated_and_is_plain_python():
    text = (REPO / "melee.py").read_text("utf-8")
    assert text.startswith("# Generated from src/melee/ by src/bundle.py.")
    found = list(ast.walk(ast.parse(text)))
    assert not {"exec", "eval", "__import__", "read_asset"} & {node.id for node in found if isinstance(node, ast.Name)}
    assert not [node for node in found if isinstance(node, ast.ImportFrom) and node.level]


def test_modules_follow_what_they_import_each_under_its_name_with_its_docstring_and_comments(toy):
    assert bundle(toy).stderr == ""
    text = (toy.root / "melee.py").read_text()
    order = ["_lower/second", "_lower/first", "_upper/greeting", "__init__", "__main__"]
    assert re.findall(r"(?m)^# ==== src/melee/(\S+)\.py =+$", text) == order
    assert '# Has a word.\n#\n# It is fixed.\n\n# A comment stays.\nWORD = "hello"\n' in text
    assert text.count("import string") == 1
    assert toy.run(sys.executable, "melee.py").stdout == "Hello\n"


def test_check_fails_while_the_file_is_missing_or_stale_and_writes_nothing(toy):
    assert bundle(toy, "--check").returncode == 1 and not (toy.root / "melee.py").exists()
    bundle(toy)
    assert bundle(toy, "--check").returncode == 0
    before = (toy.root / "melee.py").read_bytes()
    toy.write("src/melee/_lower/second.py", FILES["_lower/second.py"].replace("hello", "goodbye"))
    stale = bundle(toy, "--check")
    assert (stale.returncode, stale.stderr) == (1, "melee.py is stale. Run: python src/bundle.py\n")
    assert (toy.root / "melee.py").read_bytes() == before


@pytest.mark.parametrize("text", ["", "\\d \\n \\\n", '"""\n', "''' \"\"\"\" \\'''\n", 'no end"', "\né ← {x}\n\n"])
def test_an_asset_becomes_a_literal_with_the_same_text(toy, text):
    toy.write("src/melee/_upper/parts/a.txt", text.encode())
    toy.write("src/melee/_upper/page.py", '"""A page."""\n\nPAGE = read_asset(__file__, "parts/a.txt")\n')
    assert bundle(toy).stderr == ""
    assert runpy.run_path(str(toy.root / "melee.py"))["PAGE"] == text


@pytest.mark.parametrize(
    "code, complaint",
    [
        ("WORD = 1", "WORD is a top-level name of both src/melee/_lower/second.py and src/melee/_upper/extra.py."),
        ("if True:\n    def greet(): ...", "greet is a top-level name of both"),
        ("for string in []: ...", "string is a top-level name of both"),
        ("def print(): ...", "print is a top-level name of both Python's builtins and"),
        ("from os import string", "string is a top-level name of both"),
        ("from .._lower import LOUD as NOISY", "extra.py:2 imports something under another name."),
        ("from . import greeting", "extra.py must import ours at its top"),
        ("def late():\n    from .greeting import greet", "extra.py must import ours at its top"),
        ("from melee import greet", "extra.py must import ours at its top"),
        ("X = 1\nimport os", "extra.py has code before one of its imports."),
        ("from .extra import X", "import each other"),
    ],
)
def test_what_would_mean_something_else_in_one_file_is_refused(toy, code, complaint):
    toy.write("src/melee/_upper/extra.py", f'"""More."""\n{code}\n')
    done = bundle(toy)
    assert done.returncode == 1 and complaint in done.stderr and "Traceback" not in done.stderr, done.stderr
    assert not (toy.root / "melee.py").exists()


def test_a_module_with_no_docstring_and_code_in_an_init_are_refused(toy):
    toy.write("src/melee/_upper/extra.py", "X = 1\n")
    assert "extra.py has no docstring" in bundle(toy).stderr
    toy.write("src/melee/_lower/__init__.py", FILES["_lower/__init__.py"] + "Y = 1\n")
    assert "_lower/__init__.py may hold only imports." in bundle(toy).stderr
