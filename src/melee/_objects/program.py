"""What an app has declared, and the program that a build makes of that.

A program is one version of the app. A reload replaces it whole.
"""

from __future__ import annotations

import ast
import builtins
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._base import GRACE_SECONDS, MAX_BODY, AnyDict, Clock, Error, python_clocks
from .._sqlite import Schema
from .._storage import DataHost, Folder, renamed
from .durable import Durable
from .handles import Interface
from .messages import Entry
from .methods import Method
from .outlines import definition_of
from .routes import Route, Router
from .sources import clock_readings
from .views import Views


@dataclass(eq=False)
class Declarations:
    """What an `App` has been told."""

    root: Path | None = None  # None if no folder is to be read
    namespace: AnyDict | None = None  # the app's module, unless classes are listed
    classes: Sequence[type[Durable]] = ()
    renames: dict[str, str] = field(default_factory=dict)
    sweep: float | None = None
    prune: bool = True
    timeout: float = 30.0
    grace: float = GRACE_SECONDS
    max_body: int = MAX_BODY
    routes: list[Route] = field(default_factory=list)
    filters: list[Callable[..., Any]] = field(default_factory=list)
    handlers: dict[int, Callable[..., Any]] = field(default_factory=dict)  # for 404, 422 and 500
    consumers: list[tuple[str, str, Callable[[Entry], Any]]] = field(default_factory=list)  # name, topic, function
    data: Path = Path(".melee")

    def data_folder(self, given: str | Path | None) -> Folder:
        """The folder that a caller names, or else the environment, or else the app."""
        return Folder(given or os.environ.get("MELEE_DATA") or self.data)


class Declaring:
    """The base of `App`, which keeps its declarations out of users' sight."""

    def __init__(self, declarations: Declarations) -> None:
        self._declarations = declarations


def declarations_of(app: Declaring) -> Declarations:
    return app._declarations  # noqa: SLF001


@dataclass(eq=False)
class BuiltClass:
    """A durable class, as built."""

    type: builtins.type[Durable]
    interface: Interface
    schema: Schema
    image: bytes  # a new object's file
    projection: Method | None
    index: tuple[str, ...]
    shape: str  # a fingerprint of all that decides its projection
    loads: bool  # whether it has an on_load

    def method(self, name: str, *, public: bool = True) -> Method:
        methods = self.interface.public if public else self.interface.methods
        if name not in methods:
            offered = ", ".join(self.interface.public) or "none"
            raise AttributeError(f"{self.type.__name__} has no method {name!r}. Its methods are: {offered}.")
        return methods[name]


@dataclass(eq=False)
class Program:
    """One version of an app."""

    app: Declarations
    classes: dict[str, BuiltClass] = field(default_factory=dict)
    operations: dict[str, Callable[..., Any]] = field(default_factory=dict)
    consumers: dict[str, tuple[str, Callable[[Entry], Any]]] = field(default_factory=dict)
    schema: Schema = Schema()  # of app.db
    views: Views = field(default_factory=lambda: Views({}))
    router: Router = field(default_factory=Router)
    targets: dict[Route, tuple[type[Durable], Method]] = field(default_factory=dict)
    blank: bool = False  # it stands in for code that could not be loaded

    def class_named(self, name: str) -> BuiltClass:
        if name not in self.classes:
            known = ", ".join(self.classes) or "none"
            raise Error(
                f"The app has no durable class {name}. Its classes, from the top level of app.py and lib/ "
                f"or from App(classes=), are: {known}."
            )
        return self.classes[name]

    def class_type(self, name: str) -> type | None:
        return self.classes[name].type if name in self.classes else None

    def current_name(self, name: str) -> str:
        """The name of a class or object, after `renames`."""
        return renamed(name, self.app.renames)

    def stubs(self) -> str:
        """The text of objects.pyi."""
        lines = ["# The methods that a handle can call. Written by the build."]
        for name, built in self.classes.items():
            lines += ["", f"class {name}:", "    id: str"]
            for method in built.interface.public.values():
                node = definition_of(method.function)
                parameters = ast.unparse(node.args) if node else ", ".join(["self", *method.signature.parameters])
                result = f" -> {ast.unparse(node.returns)}" if node and node.returns else ""
                lines.append(f"    def {method.name}({parameters}){result}: ...")
        return "\n".join(lines) + "\n"


class ProgramHost(DataHost):
    """A host as the packages above this one know it, with all of its program."""

    program: Program


def blank_program() -> Program:
    return Program(Declarations(), blank=True)


def move_python_clocks(program: Program, clock: Clock) -> None:
    """Has Python's clocks follow one of ours. Only a class that reads them makes time-machine a must."""
    try:
        python_clocks.follow(clock)
    except Error as missing:
        for reading in (each for built in program.classes.values() for each in clock_readings(built.type)):
            raise Error(
                f"{reading}, which would give the wrong time. Use melee.now(), or move it too. {missing}"
            ) from None
