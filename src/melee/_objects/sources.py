"""Finds an app's files, imports them, and reads from their code what running it does not show."""

from __future__ import annotations

import ast
import errno
import importlib.machinery
import importlib.util
import inspect
import os
import re
import sys
import time
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

from .._base import MELEE_MODULE, Fault, headline_of, is_ctrl_c, is_our_file, user_frames
from .durable import Durable, members_of
from .marks import is_method, is_operation
from .outlines import cached_by_file, definition_of, enclosed_values, is_users_file, is_users_module
from .views import NOT_UTF8

_LARGEST_OPERATION_TABLE = 1000  # items. A larger dict or list is taken for data, and is not searched


def source_files(folder: Path, suffix: str | tuple[str, ...], unreadable: Callable[[OSError], None]) -> list[Path]:
    """The files under a folder, without hidden ones and what editors leave beside them."""

    def report(error: OSError) -> None:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR):
            unreadable(error)

    found = []
    for parent, folders, names in os.walk(folder, onerror=report, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        kept = (name for name in names if not name.startswith((".", "#")) and name.lower().endswith(suffix))
        found += [Path(parent, name) for name in kept if not name.endswith(("~", ".bak", ".orig", ".swp", ".tmp"))]
    return sorted(found)


def _has_no_operations(module: types.ModuleType) -> bool:
    name = str(vars(module).get("__name__"))
    return name == MELEE_MODULE or name.partition(".")[0] in sys.stdlib_module_names


def reachable_values(functions: Iterable[object]) -> list[object]:
    """The values that some functions can name, through the app's modules, classes and functions, nearest first."""
    values = [inspect.unwrap(function) for function in functions if inspect.isfunction(function)]
    homes = {function.__code__.co_filename for function in values if inspect.isfunction(function)}  # even if installed
    seen: set[int] = set()
    for value in values:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) is types.FunctionType:
            if value.__code__.co_filename in homes or is_users_file(value.__code__.co_filename):
                values += enclosed_values(value)
                if id(value.__globals__) not in seen:
                    seen.add(id(value.__globals__))
                    values += value.__globals__.values()
            values.append(getattr(value, "__wrapped__", None))
        elif is_users_module(value):
            values += vars(value).values()
        elif issubclass(type(value), type) and is_users_module(sys.modules.get(value.__module__)):
            if Durable not in value.__mro__:  # the app's are searched anyway, and any other may be of another version
                values += [each.__func__ if type(each) is staticmethod else each for each in vars(value).values()]
        elif type(value) is types.ModuleType and not _has_no_operations(value):
            values += filter(is_operation, list(vars(value).values()))
        elif type(value) in (dict, list, tuple) and len(value) <= _LARGEST_OPERATION_TABLE:
            values += filter(is_operation, list(value.values() if type(value) is dict else value))
    return values


def clock_readings(cls: type) -> Iterator[Fault]:
    """Where a class's methods call `time.time()`, `datetime.now()` or `date.today()`, under whatever name."""
    for function in map(inspect.unwrap, filter(is_method, members_of(cls).values())):
        for node in ast.walk(definition_of(function) or ast.Pass()):
            if isinstance(node, ast.Call):
                written = ast.unparse(node.func)
                first, *rest = written.split(".")
                value = function.__globals__.get(first)
                home = ["time"] if getattr(value, "__self__", None) is time else []
                called = ".".join([*home, getattr(value, "__name__", first), *rest])
                if re.fullmatch(r"time\.time(_ns)?|(datetime\.)?(datetime\.(now|utcnow|today)|date\.today)", called):
                    yield Fault(function.__code__.co_filename, node.lineno, f"{cls.__name__} calls {written}()")


@cached_by_file
def _compile_module(path: str, source: bytes) -> types.CodeType:
    if b"\0" in source:
        raise SyntaxError(NOT_UTF8, (path, 1, 0, ""))
    return compile(source, path, "exec", dont_inherit=True)


class _UsersLoader(importlib.machinery.SourceFileLoader):
    """Compiles from source, since cached bytecode misses an edit of the same size within a second."""

    def get_code(self, fullname: str) -> types.CodeType:
        return _compile_module(self.path, self.get_data(self.path))


class Importer:
    """While it is entered, imports from an app's folder are fresh from source.

    A reloader gives it `follow`, to hear of each path that an import depends on. Only then does it take packages
    other than lib for the app's, since elsewhere they may be those of a host program or of its tests.
    """

    def __init__(self, root: Path, follow: Callable[[Path], None] | None = None) -> None:
        self.root = root
        self.follow = follow
        self._compiled: dict[str, bool] = {}  # whether a package has an extension, which cannot be imported anew

    def __enter__(self) -> Self:
        if str(self.root) not in sys.path:
            sys.path.insert(0, str(self.root))
        sys.meta_path.insert(0, self)
        return self

    def __exit__(self, *_: object) -> None:
        sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not self.owns(name):
            return None
        base = self.root.joinpath(*name.split("."))
        in_lib = name.partition(".")[0] == "lib"
        if path and not in_lib and next(iter(path)) != str(base.parent):  # its package has changed its __path__
            return None
        files = [base / "__init__.py", base.with_name(f"{base.name}.py")]
        file = next(filter(Path.is_file, files), None)
        if self.follow:
            if file:
                awaited = [file]
            elif base.is_dir():
                awaited = files
            else:
                awaited = [*files, base]
            for each in awaited:
                self.follow(each)
        if file:
            return importlib.util.spec_from_file_location(name, file, loader=_UsersLoader(name, str(file)))
        # Outside lib/, a folder with no __init__.py is left to Python, whose loader importlib.resources needs.
        if not (in_lib and base.is_dir()):
            return None
        spec = importlib.machinery.ModuleSpec(name, None)  # a folder with no __init__.py
        spec.submodule_search_locations = [str(base)]
        return spec

    def owns_loaded(self, name: str) -> bool:
        """Whether an imported module stands in the way of the app's, or is an older version of it."""
        path = getattr(sys.modules.get(name), "__file__", None)
        may_be_ours = path is None or path.startswith(str(self.root)) or name.partition(".")[0] in ("app", "lib")
        return may_be_ours and name != "__main__" and not is_our_file(path or "") and self.owns(name)

    def owns(self, name: str) -> bool:
        """Whether a module is the app's: lib, or a file or package beside app.py."""
        top = name.partition(".")[0]
        if top == "lib":
            return (self.root / "lib").is_dir()
        if top == "melee" or top in sys.stdlib_module_names:
            return False
        return os.path.isfile(f"{self.root}/{top}.py") or (self.follow is not None and self._is_package(top))

    def _is_package(self, name: str) -> bool:
        """Not every folder is a package of the app's: an installed one may have its name, or pip may have made it."""
        if not (self.root / name).is_dir() or any(self.root.glob("*.dist-info")):
            return False
        spec = importlib.machinery.PathFinder().find_spec(name)
        if spec is not None and set(spec.submodule_search_locations or ()) != {str(self.root / name)}:
            return False
        if name not in self._compiled:
            self._compiled[name] = any((self.root / name).rglob(f"*{importlib.machinery.EXTENSION_SUFFIXES[-1]}"))
        return not self._compiled[name]


def import_fault(error: BaseException, root: Path, path: Path) -> Fault:
    """The fault for a failed import of `path`, at the last line of the app's that the error passed."""
    if is_ctrl_c(error):
        raise error
    if isinstance(error, SyntaxError):
        return Fault(error.filename or str(path), error.lineno or 1, f"{type(error).__name__}: {error.msg}")
    frames = [frame for frame in user_frames(error) if Path(frame.filename).is_relative_to(root)]
    frames = [frame for frame in frames if is_users_file(frame.filename)]
    where = (frames[-1].filename, frames[-1].lineno or 1) if frames else (str(path), 1)
    return Fault(*where, headline_of(error), raised=True)
