"""melee.py reads from top to bottom, and stands alone."""

import ast
import re
import sys

from support import REPO

SOURCE = (REPO / "melee.py").read_text()
TREE = ast.parse(SOURCE)
BANNERS = {
    number: found[1]
    for number, line in enumerate(SOURCE.splitlines(), 1)
    if (found := re.fullmatch(r"# ==== (.+?) =+", line))
}


def section_of(node):
    return sum(line < node.lineno for line in BANNERS)


def names_defined_by(statement):
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    return names_in(statement, ast.Store) if isinstance(statement, ast.Assign | ast.AnnAssign) else set()


def names_in(node, context):
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context)}


def globals_used_by(statement):
    parameters = {each.arg for each in ast.walk(statement) if isinstance(each, ast.arg)}
    return names_in(statement, ast.Load) - names_in(statement, ast.Store) - parameters


def test_each_section_names_only_the_sections_above_it():
    homes = {name: section_of(statement) for statement in TREE.body for name in names_defined_by(statement)}
    ahead = {
        f"line {statement.lineno} names {name}"
        for statement in TREE.body
        for name in globals_used_by(statement)
        if homes.get(name, 0) > section_of(statement)
    }
    assert len(set(homes.values())) > 10
    assert ahead == set()


def test_the_map_at_the_top_lists_the_sections_in_order():
    rows = ast.get_docstring(TREE).split("\n\n")[-2].splitlines()
    listed = [title for row in rows for title in re.split(r"\s{2,}", row.strip())[1].split(", ")]
    assert listed == list(BANNERS.values())


def test_no_private_name_is_dead():
    used = names_in(TREE, ast.Load)
    private = {name for statement in TREE.body for name in names_defined_by(statement) if re.match("_[^_]", name)}
    assert private - used == set()


def test_it_imports_only_the_standard_library_and_its_four_packages():
    imported = {alias.name for node in ast.walk(TREE) if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in ast.walk(TREE) if isinstance(node, ast.ImportFrom)}
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"trio", "h11", "jinja2", "apsw"}
