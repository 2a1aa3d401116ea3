"""Turns an app's declarations and files into a program that never changes, or reports every fault at once.

This module imports the app's code and sets the order of the checks. Classes, migrations, and views and routes each
have a `build_*.py`. What costs time is cached by the text it came from, so a reload or a sandbox pays only for what
is new.
"""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from .._base import BuildError, Fault
from .._sqlite import Migration
from .build_classes import add_class, check_class_definitions
from .build_report import BuildReport
from .build_schemas import SchemaBuild
from .build_web import add_route, add_views
from .durable import Durable, is_durable, members_of
from .marks import is_operation
from .methods import takes_arguments
from .outlines import SourceLine, place_of
from .program import Declarations, Program
from .sources import Importer, import_fault, reachable_values


class Build:
    """One build of an app. It gathers every fault, and `run` raises them together."""

    def __init__(
        self,
        app: Declarations,
        faults: Iterable[Fault] = (),
        sift: Callable[[list[Migration]], list[Migration]] = list,
    ) -> None:
        self._app = app
        self._program = Program(app)
        self._report = BuildReport(faults)
        self._schemas = SchemaBuild(self._report, app.root, sift)

    def run(self, *, web: bool = True) -> Program:
        """Gives the program, or raises BuildError. Commands that serve no page skip the `web` part."""
        app = self._app
        program = self._program
        report = self._report
        modules = self._modules()
        found = [value for module in modules for value in list(module.values())]
        aliases = {name for module in modules for name, value in module.items() if is_durable(value)}
        for path in dict.fromkeys(module["__file__"] for module in modules if module.get("__file__")):
            check_class_definitions(report, path, {"Durable", *aliases})
        for cls in dict.fromkeys([*app.classes, *filter(is_durable, found)]):
            if cls is not Durable:
                add_class(report, program, self._schemas, cls)
        self._add_operations(found)
        self._add_consumers()
        self._check_handlers()
        self._check_renames()
        if app.root:
            program.schema = self._schemas.of_app()
            self._schemas.check_folders(program.classes)
        if web:
            if app.root:
                add_views(report, program.views, app.root / "views")
            for route in app.routes:
                add_route(report, program, route)
        if report.faults:
            raise BuildError(report.faults)
        return program

    def _app_place(self) -> SourceLine:
        return SourceLine((self._app.namespace or {}).get("__file__", "app.py"))

    def _modules(self) -> list[dict[str, Any]]:
        """The namespaces of the app's module and of each file in lib/."""
        root = self._app.root
        namespace = self._app.namespace
        if namespace is None:
            return []
        modules = [namespace]
        if root is None:
            return modules
        paths = self._report.files(root / "lib", ".py")
        if not paths:
            return modules
        _forget_another_apps_lib(root)
        if namespace.get("__name__") == "__main__" and self._app_place().path.endswith("app.py"):
            sys.modules.setdefault("app", sys.modules["__main__"])  # so that lib/ can import it
        with Importer(root):
            for path in paths:
                try:
                    modules.append(vars(importlib.import_module(_lib_module_name(root, path))))
                except BaseException as error:
                    self._report.faults.append(import_fault(error, root, path))
                    self._report.is_complete = False
        return modules

    def _add_operations(self, found: list[object]) -> None:
        """Stored work names an operation by its name alone, so no two that the classes can reach may share a name."""
        members = [member for built in self._program.classes.values() for member in members_of(built.type).values()]
        declared = list(filter(is_operation, [*found, *members]))
        for function in dict.fromkeys([*declared, *filter(is_operation, reachable_values(members))]):
            other = self._program.operations.setdefault(function.__name__, function)
            # A script that is also imported makes each of its functions twice, which is no clash.
            if other is not function and (function in declared or place_of(function) != place_of(other)):
                self._report.add_clash("operations", function.__name__, place_of(function), place_of(other))

    def _add_consumers(self) -> None:
        for name, consumer in self._app.consumers:
            other = self._program.consumers.setdefault(name, consumer)
            if other != consumer:
                self._report.add_clash("consumers", name, place_of(consumer.function), place_of(other.function))

    def _check_handlers(self) -> None:
        """Checks that filters, error handlers, routes' functions and consumers can be called as they will be."""
        app = self._app
        handlers = [*app.filters, *app.handlers.values(), *(route.handler for route in app.routes if route.handler)]
        parameters = dict.fromkeys(handlers, "request")
        for _, consumer in app.consumers:
            parameters[consumer.function] = "entry"
        for function, parameter in parameters.items():
            name = getattr(function, "__name__", "This handler")
            may_take_error = function in (app.handlers.get(422), app.handlers.get(500))
            if inspect.iscoroutinefunction(function):
                self._report.add(place_of(function), f"{name} is async, but it must be a plain def, which may block.")
            elif not takes_arguments(function, 1) and not (may_take_error and takes_arguments(function, 2)):
                self._report.add(place_of(function), f"{name} must take one parameter, as in def {name}({parameter}).")

    def _check_renames(self) -> None:
        classes = self._program.classes
        for old, new in self._app.renames.items():
            if self._report.is_complete and (old in classes or new not in classes):
                problem = f"renames maps {old}, which must be gone, to {new}, which must be a durable class."
                self._report.add(self._app_place(), problem)


def _forget_another_apps_lib(root: Path) -> None:
    if "lib" in sys.modules and str(root / "lib") not in getattr(sys.modules["lib"], "__path__", ()):
        for name in [name for name in sys.modules if name.partition(".")[0] == "lib"]:
            del sys.modules[name]


def _lib_module_name(root: Path, path: Path) -> str:
    parts = path.relative_to(root).with_suffix("").parts
    if not all(part.isidentifier() for part in parts):
        raise ImportError("this is no name for a Python module. Rename the file, or move it out of lib/.")
    return ".".join(parts).removesuffix(".__init__")
