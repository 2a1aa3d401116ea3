"""What an app has declared, and the program that a build makes of that.

A program is one version of the app. A reload replaces it whole.
"""

from __future__ import annotations

import ast
import builtins
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._base import GRACE_SECONDS, MAX_BODY, AnyDict, Clock, Error, python_clocks
from .._sqlite import Schema
from .durable import Durable
from .handles import Handle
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


@dataclass(eq=False)
class BuiltClass:
    """A durable class, as built."""

    type: builtins.type[Durable]
    handle: builtins.type[Handle]
    schema: Schema
    image: bytes  # a new object's file
    projection: Method | None
    index: tuple[str, ...]
    shape: str  # a fingerprint of all that decides its projection
    loads: bool  # whether it has an on_load

    def method(self, name: str, *, public: bool = True) -> Method:
        methods = self.handle._public if public else self.handle._methods
        if name not in methods:
            offered = ", ".join(self.handle._public) or "none"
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

    def current_name(self, name: str) -> str:
        """The name of a class or object, after `renames`."""
        class_name, slash, id = name.partition("/")
        return self.app.renames.get(class_name, class_name) + slash + id

    def stubs(self) -> str:
        """The text of objects.pyi."""
        lines = ["# The methods that a handle can call. Written by the build."]
        for name, built in self.classes.items():
            lines += ["", f"class {name}:", "    id: str"]
            for method in built.handle._public.values():
                node = definition_of(method.function)
                parameters = ast.unparse(node.args) if node else ", ".join(["self", *method.signature.parameters])
                result = f" -> {ast.unparse(node.returns)}" if node and node.returns else ""
                lines.append(f"    def {method.name}({parameters}){result}: ...")
        return "\n".join(lines) + "\n"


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
