"""The package is easy to find one's way in. `.ci/run` also has import-linter hold the order of its packages."""

import ast
import re
import sys
import tomllib
from collections import Counter

import pytest
from support import REPO

PACKAGE = REPO / "src/melee"
TEXTS = {
    path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8")
    for path in sorted([*PACKAGE.glob("*.py"), *PACKAGE.glob("*/*.py")])
}
TREES = {name: ast.parse(text) for name, text in TEXTS.items()}
INTERNALS = (REPO / "docs/internals.md").read_text("utf-8")


def nodes(kind):
    return [(name, node) for name, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, kind)]


def names_defined_by(statement):
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    targets = [statement.target] if isinstance(statement, ast.AnnAssign) else getattr(statement, "targets", [])
    return {name for target in targets for name in names_in(target, ast.Store)}


def names_in(node, context):
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context)}


def imported_from_ours():
    """For each name that a module imports from another of ours: that module, what it imports from, and the name."""
    return [(name, node, alias.name) for name, node in nodes(ast.ImportFrom) if node.level for alias in node.names]


def test_no_module_is_over_600_lines_and_few_are_over_400():
    lengths = {name: text.count("\n") for name, text in TEXTS.items() if not name.endswith("__init__.py")}
    assert {name: length for name, length in lengths.items() if length > 600} == {}
    assert sum(length > 400 for length in lengths.values()) <= len(lengths) // 8


def test_the_maps_list_the_packages_in_the_order_that_is_enforced():
    contracts = tomllib.loads((REPO / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    order = contracts[0]["layers"][::-1]
    assert sorted(order) == [path.parent.name for path in sorted(PACKAGE.glob("*/__init__.py"))]
    assert re.findall(r"(?m)^    (_\w+)  ", ast.get_docstring(TREES["__init__.py"])) == order
    assert re.findall(r"(?m)^\| `(_\w+)/`", INTERNALS) == order


def test_the_manual_and_the_one_file_explain_the_same_words():
    words = re.findall(r"(?m)^    ([a-z]+)  +\w", ast.get_docstring(TREES["__init__.py"]))
    assert "step" in words
    assert re.findall(r"(?m)^\| \*(\w+)\* \|", INTERNALS) == words


def test_no_name_is_dead():
    used = {name for tree in TREES.values() for name in names_in(tree, ast.Load)}
    used |= {name for module, _, name in imported_from_ours() if module == "__init__.py"}
    defined = {name for tree in TREES.values() for statement in tree.body for name in names_defined_by(statement)}
    assert defined - used == {"__dir__", "_main"}


def test_a_name_has_an_underscore_unless_it_leaves_its_module():
    leaving = {name for _, _, name in imported_from_ours()}
    defined = {name for tree in TREES.values() for statement in tree.body for name in names_defined_by(statement)}
    assert {name for name in leaving if re.match("_[^_]", name)} == set()
    leaving |= {node.name for _, node in nodes(ast.ClassDef)}  # whose instances may leave, though nobody imports it
    assert {name for name in defined - leaving if not name.startswith("_")} == set()


def test_a_package_lists_only_what_others_use():
    listed, used = Counter(), set()
    for module, node, name in imported_from_ours():
        if module.endswith("/__init__.py"):
            listed[name] += 1
        elif node.level == 2 or "/" not in module:
            used.add(name)
    assert set(listed) == used


def test_no_global_is_ever_rebound():
    """Each module that imports a name has a binding of its own, which would keep the old value."""
    assert [f"{name}:{node.lineno}" for name, node in nodes(ast.Global)] == []


@pytest.mark.parametrize("word", ["__file__", "__name__", "globals"])
def test_one_module_knows_where_melee_is_and_what_it_is_called(word):
    assets = [node.args[0] for _, node in nodes(ast.Call) if getattr(node.func, "id", "") == "read_asset"]
    users = {name for name, node in nodes(ast.Name) if node.id == word and node not in assets}
    assert users <= {"_base/origin.py", "__init__.py", "__main__.py"}


def test_only_storage_has_sql_on_the_stores_tables():
    sql = re.compile(r"\b(FROM|INTO|UPDATE|JOIN) (objects|jobs|log|receipts|layers|moves|settings|_melee_cursors)\b")
    users = {name.partition("/")[0] for name, text in TEXTS.items() if sql.search(text)}
    assert users == {"_storage"}


def test_only_the_modules_of_the_system_ask_which_it_is():
    asking = re.compile(r"\b(sys\.platform|os\.name|platform\.system|import (fcntl|msvcrt|resource))\b")
    users = {name for name, text in TEXTS.items() if asking.search(text)}
    assert users and all(name.startswith("_base/system") for name in users)


def test_any_stands_on_few_lines_and_has_no_alias():
    assert len({(name, node.lineno) for name, node in nodes(ast.Name) if node.id == "Any"}) <= 150
    for name, tree in TREES.items():
        for statement in tree.body:
            if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Name | ast.Subscript):
                assert "Any" not in names_in(statement.value, ast.Load), f"{name}:{statement.lineno}"


def test_a_private_attribute_is_seldom_used_from_outside_its_object_and_never_from_another_module():
    """ruff's SLF001 refuses each such use, so each has a comment that allows it."""
    allowed = [(name, line) for name, text in TEXTS.items() for line in text.splitlines() if "noqa: SLF001" in line]
    assert 0 < len(allowed) <= 30
    defined_in = {(name, node.name) for name, node in nodes(ast.FunctionDef)}
    defined_in |= {(name, node.id) for name, node in nodes(ast.Name) if isinstance(node.ctx, ast.Store)}
    defined_in |= {(name, node.attr) for name, node in nodes(ast.Attribute) if ast.unparse(node.value) == "self"}
    ours = {attribute for _, attribute in defined_in}  # the others are the standard library's
    for name, line in allowed:
        for attribute in ours.intersection(re.findall(r"\.(_[a-z]\w*)", line)):
            assert (name, attribute) in defined_in, f"{name} uses {attribute}, which another module defines"


def test_every_script_style_and_template_is_read_by_a_module():
    calls = [(name, node) for name, node in nodes(ast.Call) if getattr(node.func, "id", "") == "read_asset"]
    read = {(PACKAGE / name).parent / node.args[1].value for name, node in calls}
    assert read == {path for path in PACKAGE.glob("*/*/**/*") if path.is_file() and "__pycache__" not in path.parts}


def test_it_imports_only_the_standard_library_and_its_four_packages():
    imported = {alias.name for _, node in nodes(ast.Import) for alias in node.names}
    imported |= {node.module for _, node in nodes(ast.ImportFrom) if not node.level}
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"trio", "h11", "jinja2", "apsw"}
