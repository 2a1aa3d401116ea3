"""Writes melee.py, which is the package in src/melee/ as one file. With --check, it exits 1 if that file is stale.

The modules follow each other, each after those that it imports, and share one namespace. So their imports of each other
are dropped, their other imports are gathered at the top, and no two of them may define the same name.
"""

import argparse
import ast
import builtins
import re
import sys
import tomllib
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HEADER = """\
# Generated from src/melee/ by src/bundle.py. Copy this file freely, but make changes there, and generate it again.
#
# /// script
# requires-python = "{python}"
# dependencies = [
{dependencies}# ]
# ///
"""
ASSET = re.compile(r'read_asset\(\s*__file__,\s*"([^"]+)",?\s*\)')


class BundleError(Exception):
    """The package has something that would not mean the same in one file."""


class Module:
    def __init__(self, path: Path, root: Path) -> None:
        self.path, self.name, self.text = path, path.relative_to(root).as_posix(), path.read_text("utf-8")
        self.tree = ast.parse(self.text, self.name)
        self.doc = ast.get_docstring(self.tree)
        self.imports = [node for node in self.tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        if not self.doc:
            raise BundleError(f"{self.name} has no docstring to say what its job is.")
        for node in ast.walk(self.tree):
            is_relative = isinstance(node, ast.ImportFrom) and node.level > 0
            is_absolute = isinstance(node, ast.Import | ast.ImportFrom) and re.match(r"\w+ melee\b", ast.unparse(node))
            if is_absolute or (is_relative and not (node in self.imports and getattr(node, "module", None))):
                raise BundleError(f"{self.name} must import ours at its top, as `from .module import name`.")
        for node in self.imports:
            if any(alias.asname not in (None, alias.name) for alias in node.names):
                raise BundleError(f"{self.name}:{node.lineno} imports something under another name.")

    def siblings(self) -> list[str]:
        """The modules of its own package that it imports."""
        return [f"{node.module}.py" for node in self.imports if isinstance(node, ast.ImportFrom) and node.level == 1]

    def code(self) -> str:
        """What follows its imports, with the text of each asset in place of the call that reads it."""
        head = self.tree.body[: 1 + len(self.imports)]
        if head[1:] != self.imports:
            raise BundleError(f"{self.name} has code before one of its imports.")
        code = "\n".join(self.text.split("\n")[head[-1].end_lineno :]).rstrip()
        return ASSET.sub(lambda call: literal((self.path.parent / call[1]).read_text("utf-8")), code)


def literal(text: str) -> str:
    """A string as Python, with its lines as they are."""
    quotes = "'''" if '"""' in text else '"""'
    escaped = text.replace("\\", "\\\\").replace(quotes, f"\\{quotes[0]}" * 3)
    return f"{quotes}\\\n{escaped}{quotes}" if text.endswith("\n") else repr(text)


def defined_names(node: ast.AST) -> set[str]:
    """The globals that a module, or one of its statements, binds by other means than an import."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    children = [] if isinstance(node, ast.comprehension | ast.Lambda) else ast.iter_child_nodes(node)
    return {name for child in children for name in defined_names(child)}


def modules_in_order(root: Path, packages: list[str]) -> list[Module]:
    """A package's `__init__.py` has nothing but imports, and `assets.py` has nothing to read in one file."""
    ordered = []
    for package in packages:
        found = {path.name: Module(path, root) for path in sorted((root / "src/melee" / package).glob("*.py"))}
        if found["__init__.py"].code():
            raise BundleError(f"{found['__init__.py'].name} may hold only imports.")
        try:
            names = list(TopologicalSorter({name: module.siblings() for name, module in found.items()}).static_order())
        except CycleError as error:
            raise BundleError(f"Modules of {package} import each other: {' -> '.join(error.args[1])}.") from None
        ordered += [found[name] for name in names if name != "__init__.py" and f"{package}/{name}" != "_base/assets.py"]
    return [*ordered, Module(root / "src/melee/__init__.py", root), Module(root / "src/melee/__main__.py", root)]


def outside_imports(module: Module) -> set[tuple[str, str]]:
    """What it imports from outside melee: a module, and a name from that or else nothing."""
    return {
        (node.module or "", alias.name) if isinstance(node, ast.ImportFrom) else (alias.name, "")
        for node in module.imports
        if not getattr(node, "level", 0)
        for alias in node.names
    }


def refuse_clashes(modules: list[Module]) -> None:
    meanings = dict.fromkeys(dir(builtins), "Python's builtins")
    for module in modules:
        tops = [(source.partition(".")[0], name) for source, name in outside_imports(module)]
        bound = {(name or top, f"{top}.{name}" if name else top) for top, name in tops}
        for name, home in sorted(bound | {(name, module.name) for name in defined_names(module.tree)}):
            if meanings.setdefault(name, home) != home:
                raise BundleError(f"{name} is a top-level name of both {meanings[name]} and {home}. Rename one.")


def import_block(modules: list[Module]) -> str:
    imports = sorted({each for module in modules for each in outside_imports(module)} - {("__future__", "annotations")})
    groups = ["from __future__ import annotations"]
    for is_standard in (True, False):
        chosen = [each for each in imports if (each[0].partition(".")[0] in sys.stdlib_module_names) == is_standard]
        lines = [f"import {source}" for source, name in chosen if not name]
        for source in dict.fromkeys(source for source, name in chosen if name):
            names = [name for each, name in chosen if each == source and name]
            names.sort(key=lambda name: (not name.isupper(), name[0].islower(), name.lower()))  # as isort has them
            line, column = f"from {source} import {', '.join(names)}", "".join(f"    {name},\n" for name in names)
            lines.append(line if len(line) <= 120 else f"from {source} import (\n{column})")
        groups.append("\n".join(lines))
    return "\n\n".join(filter(None, groups))


def bundle(root: Path) -> str:
    settings = tomllib.loads((root / "pyproject.toml").read_text("utf-8"))
    [layers] = [each["layers"] for each in settings["tool"]["importlinter"]["contracts"] if each["type"] == "layers"]
    modules = modules_in_order(root, layers[::-1])
    top = modules[-2]
    refuse_clashes(modules)
    dependencies = "".join(f'#     "{each}",\n' for each in settings["project"]["dependencies"])
    header = HEADER.format(python=settings["project"]["requires-python"], dependencies=dependencies)
    parts = []
    for module in modules:
        about = "The public names." if module is top else module.doc or ""
        banner = [f"==== {module.name} ".ljust(118, "="), *about.split("\n")]
        parts.append("".join(f"# {line}".rstrip() + "\n" for line in banner) + module.code())
    return f'{header}"""{top.doc}\n"""\n\n{import_block(modules)}\n\n' + "\n\n\n".join(parts) + "\n"


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and exit 1 if melee.py is stale")
    is_check, target = parser.parse_args().check, ROOT / "melee.py"
    try:
        content = bundle(ROOT).encode()
    except BundleError as error:
        return str(error)
    if not target.exists() or target.read_bytes() != content:
        if is_check:
            return "melee.py is stale. Run: python src/bundle.py"
        target.write_bytes(content)
    return None


if __name__ == "__main__":
    sys.exit(main())
