"""Finds the app's module, imports it from source, and builds it.

A load that fails puts the earlier modules back, since the old code goes on running.
"""

from __future__ import annotations

import importlib
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path

from .._base import BuildError, Error, Fault
from .._objects import Build, Declarations, Importer, Program, declarations_of, import_fault, is_users_file
from .._sqlite import Migration
from .._turns import this_thread
from .app import App


class AppModule:
    """Where the app is: app.py in a folder, unless --app or MELEE_APP names another module, as package.module:name."""

    def __init__(self, folder: Path, given: str | None = None) -> None:
        self.folder = folder
        self.given = given or os.environ.get("MELEE_APP", "")
        module, _, self._name = (self.given or "app").partition(":")
        self._parts = module.removesuffix(".py").removeprefix("./").replace("/", ".").split(".")
        if not all(part.isidentifier() for part in [*self._parts, self._name or "app"]):
            raise Error(f"--app and MELEE_APP take a module and a name, as in shop.objects:app, not {self.given!r}.")
        self.root, self.path = self._locate()  # the folder that it is imported from, and its file
        self.home = self.path.parent  # which by default has the app's lib/, db/, views/ and data

    def _locate(self) -> tuple[Path, Path]:
        bases = [str(self.folder), *sys.path] if self.given else []
        for base in map(os.path.abspath, bases):
            stem = Path(base, *self._parts)
            for path in (stem / "__init__.py", stem.with_suffix(".py")):
                if path.is_file():
                    return Path(base) if is_users_file(base) else self.folder, path
        return self.folder, self.folder / "app.py"

    def load(
        self,
        *,
        web: bool = True,
        follow: Callable[[Path], None] | None = None,
        sift: Callable[[list[Migration]], list[Migration]] = list,
    ) -> Program:
        """Runs the module and lib/ from source, and builds them."""
        if not self.given and not self.path.is_file():
            raise Error(
                f"There is no app.py in {self.folder}. Run this in an app's folder, make one with `melee new DIR`, "
                "or name the app with --app package.module:name."
            )
        with Importer(self.root, follow) as importer:
            former = {name: sys.modules.pop(name) for name in list(sys.modules) if importer.owns_loaded(name)}
            this_thread.importing = True
            try:
                app = self._find_app(self._import(web, sift))
                return Build(declarations_of(app), sift=sift).run(web=web)
            except BaseException:
                sys.modules.update(former)  # for the old code, which goes on running
                raise
            finally:
                this_thread.importing = False

    def imported_app(self) -> App:
        """For tests, which may have imported the module already."""
        name = ".".join(self._parts)
        if getattr(sys.modules.get(name), "__file__", None) != str(self.path):
            self.load()
        return self._find_app(sys.modules[name])

    def _import(self, web: bool, sift: Callable[[list[Migration]], list[Migration]]) -> types.ModuleType:
        module = ".".join(self._parts)
        try:
            return importlib.import_module(module)
        except BaseException as error:
            if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
                raise Error(f"The app is to be {self.given}, but there is no module {error.name} here.") from None
            # A build of the rest raises this fault together with any others, so that all are reported at once.
            fault = import_fault(error, self.root, self.path)
            Build(Declarations(self.home, {"__file__": str(self.path)}), [fault], sift).run(web=web)
            raise

    def _find_app(self, module: types.ModuleType) -> App:
        namespace = vars(module)
        apps = {name: value for name, value in namespace.items() if isinstance(value, App)}
        if (self._name or "app") in apps:
            return apps[self._name or "app"]
        if apps and not self._name:
            return next(iter(apps.values()))
        if "__path__" in namespace and (hidden := Path(namespace["__path__"][0]).with_suffix(".py")).is_file():
            clash = f"Python imports the package {hidden.stem}/ in place of this file."
            raise BuildError([Fault(str(hidden), 1, f"{clash} Rename the file, and name it with --app NEW_NAME.")])
        if apps:
            problem = f"has no App named {self._name}. It has: {', '.join(apps)}."
        else:
            problem = f"makes no app. Add: {self._name or 'app'} = melee.App()"
        raise BuildError([Fault(str(self.path), 1, f"this file {problem}")])
