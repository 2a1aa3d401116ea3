"""Outlines and fingerprints of users' code.

Reads users' Python without running it: where a function is defined, and whether the code behind a stored projection
may have changed. In doubt the code counts as changed, which costs only a rebuild. A fingerprint is taken from the
syntax tree, so comments, layout and the version of Python do not count.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import linecache
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, cast

from .._base import OUR_PATH, F, Json, T, Ts, digest, is_our_file


class SourceLine(NamedTuple):
    """A line of the app's source."""

    path: str
    line: int = 1


def retry_parse(parse: Callable[[*Ts], T], *args: *Ts) -> T:
    """Runs what uses `ast.parse`. In some releases of Python 3.11 that fails if another thread parses meanwhile."""
    for _ in range(20):
        with contextlib.suppress(SystemError):
            return parse(*args)
    return parse(*args)


def cached_by_file(function: F) -> F:
    """Keeps only the latest result for each file, which the first argument names, so that saves do not pile up."""
    cache_of = functools.lru_cache(maxsize=512)(lambda file: functools.lru_cache(maxsize=1)(function))
    return cast(F, lambda file, *args: cache_of(file)(file, *args))


def is_users_file(path: str) -> bool:
    is_installed = f"{os.sep}site-packages" in path or f"{os.sep}dist-packages" in path
    return not is_our_file(path) and not is_installed and not path.startswith(os.path.dirname(os.__file__))


def is_users_module(value: object) -> bool:
    return type(value) is types.ModuleType and is_users_file(vars(value).get("__file__") or OUR_PATH)


def _tree_fingerprint(tree: ast.AST) -> str:
    """`ast.dump` will not do, since each version of Python adds empty fields to it and pads f-strings differently."""
    nodes = [tree]
    words = []
    for node in nodes:
        words.append(type(node).__name__)
        text = getattr(node.value, "value", None) if isinstance(node, ast.Expr) else None
        if isinstance(text, str):  # a docstring, which formatters indent anew
            words.append(ascii(text.split()))
            continue
        for name, item in _fields_of(node):
            if not isinstance(item, ast.AST):
                words.append(f"{name}={hex(item) if type(item) is int else item!a}")
            elif not (isinstance(node, ast.JoinedStr) and getattr(item, "value", None) == ""):
                words.append(name)
                nodes.append(item)
    return digest(words)


def _fields_of(node: ast.AST) -> Iterator[tuple[str, object]]:
    """A node's fields by name, a list's items one by one. Empty fields and the `u` before a string are left out."""
    for name, value in ast.iter_fields(node):
        if isinstance(value, list):
            for item in value:
                yield name, item
        elif value is not None and name != "kind":
            yield name, value


class _Outline:
    """What a file of Python defines and imports."""

    def __init__(self, source: str) -> None:
        try:
            self.tree = retry_parse(ast.parse, source)
        except (SyntaxError, ValueError):  # the import reports the error, so here the file is mere text
            self.tree = ast.Module([ast.Expr(ast.Constant(source))], [])
        self.classes: list[ast.ClassDef] = []
        self.functions: dict[int, ast.FunctionDef | ast.AsyncFunctionDef] = {}  # by the line of its first decorator
        self.imports: list[tuple[int, list[str]]] = []  # how many leading dots each has, and the parts of its name
        statements: list[ast.AST] = [self.tree]
        for node in statements:
            statements += (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))
            if isinstance(node, ast.ClassDef):
                self.classes.append(node)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                self.functions[min([node.lineno, *(each.lineno for each in node.decorator_list)])] = node
            elif isinstance(node, ast.Import):
                self.imports += [(0, alias.name.split(".")) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                package = node.module.split(".") if node.module else []
                self.imports += [(node.level, [*package, alias.name]) for alias in node.names]

    @functools.cached_property
    def fingerprint(self) -> str:
        return _tree_fingerprint(self.tree)

    def functions_at(self, line: int) -> list[ast.AST]:
        """The def that starts on a line, or else its lambdas."""
        if line in self.functions:
            return [self.functions[line]]
        return [node for node in ast.walk(self.tree) if isinstance(node, ast.Lambda) and node.lineno == line]


_latest_outline: Callable[[str, str], _Outline] = cached_by_file(lambda path, source: _Outline(source))


def outline_of(path: str) -> _Outline:
    linecache.checkcache(path)
    return _latest_outline(path, "".join(linecache.getlines(path)))


def _code_of(function: Callable[..., object]) -> types.CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None)


def definition_of(function: Callable[..., object]) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    code = _code_of(function)
    if code is None:
        return None
    return outline_of(code.co_filename).functions.get(code.co_firstlineno)


def place_of(function: Callable[..., object]) -> SourceLine:
    """The line of a function's `def`, below its decorators."""
    code = _code_of(function)
    if code is None:
        return SourceLine("app.py")
    node = definition_of(function)
    return SourceLine(code.co_filename, node.lineno if node else code.co_firstlineno)


def _imported_files(path: str, package: str) -> list[str]:
    """A module's file, and those of the app's modules that it imports, directly or not.

    They are looked for on the disk, since an import inside a function may not have run yet.
    """
    parts = package.split(".") if package else []
    home = os.path.normpath(os.path.join(path, *[".."] * (len(parts) + 1)))  # where its top package lies
    roots = [root for root in dict.fromkeys([home, *map(os.path.abspath, sys.path)]) if is_users_file(root)]
    files = [path]
    for file in files:
        for dots, names in outline_of(file).imports:
            if dots:
                base, own_package = os.path.split(os.path.normpath(os.path.join(file, *[".."] * dots)))
                bases = [base]
                names = [own_package, *names]
            elif names[0] == "melee":
                continue
            else:
                bases = [home] if names[:1] == parts[:1] else roots  # its own package counts even if it is installed
            found = next(filter(None, (_files_along(base, names) for base in bases)), [])
            files += [each for each in found if each not in files and not is_our_file(each)]
    return files


def _files_along(base: str, names: list[str]) -> list[str]:
    """The files that an import of a dotted name runs: that of each package on the way, and the module's."""
    stems = [os.path.join(base, *names[:count]) for count in range(1, len(names) + 1)]
    return list(filter(os.path.isfile, [stem + ending for stem in stems for ending in ("/__init__.py", ".py")]))


def class_fingerprint(cls: type, members: Mapping[str, object]) -> str:
    """A fingerprint of the modules that define a class and its methods, and of the app's modules that they import."""
    unwrapped = {name: inspect.unwrap(member) for name, member in members.items() if inspect.isfunction(member)}
    functions = {name: function for name, function in unwrapped.items() if inspect.isfunction(function)}
    module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    scopes = [function.__globals__ for function in functions.values() if is_users_file(function.__code__.co_filename)]
    # A module that is already imported counts too, whatever brought it in: a star, or a path that has since changed.
    scopes += [vars(value) for value in list(module.values()) if is_users_module(value)]
    homes = {scope.get("__file__") or "": scope.get("__package__") or "" for scope in [module, *scopes]}
    if not all(map(os.path.isfile, homes)):  # as in a notebook, where any cell may have changed
        return os.urandom(16).hex()
    files = dict.fromkeys(file for home, package in homes.items() for file in _imported_files(home, package))
    parts: list[Json] = [outline_of(file).fingerprint for file in files]
    # One module can make several versions of a class, as tests do, so it also counts which functions this one has.
    for name, function in functions.items():
        code = function.__code__
        if code.co_filename in files:
            nodes = outline_of(code.co_filename).functions_at(code.co_firstlineno)
            enclosed = [repr(value) for value in enclosed_values(function) if isinstance(value, str | int | float)]
            parts.append([name, *map(_tree_fingerprint, nodes), *enclosed])
    return digest(parts)


def enclosed_values(function: types.FunctionType) -> Iterator[object]:
    """The values that a function takes from the functions around it."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not yet assigned
            yield cell.cell_contents
