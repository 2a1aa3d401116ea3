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
from typing import Any, NamedTuple

from .._base import GRACE_SECONDS, MAX_BODY, Clock, Error, file_and_line, python_clocks
from .._sqlite import Database, Schema
from .._storage import VALUE_SQL, DataHost, Folder, renamed
from .attributes import has_attribute_defaults
from .durable import Durable
from .fields import fields_of
from .handles import Interface
from .marks import RetryPolicy, policy_of
from .messages import Entry
from .methods import CLIENT_HOOKS, Method
from .outlines import definition_of
from .routes import Route, Router
from .sources import clock_readings
from .views import Views


class DeclaredConsumer(NamedTuple):
    topic: str
    function: Callable[[Entry], object]


class RouteTarget(NamedTuple):
    """What the `to=` of a route stands for."""

    cls: type[Durable]
    method: Method


@dataclass(eq=False)
class Declarations:
    """What an `App` has been told."""

    root: Path | None = None  # None if no folder is to be read
    namespace: dict[str, Any] | None = None  # the app's module, unless classes are listed
    classes: Sequence[type[Durable]] = ()
    renames: dict[str, str] = field(default_factory=dict)
    sweep: float | None = None
    prune: bool = True
    timeout: float = 30.0
    grace: float = GRACE_SECONDS
    max_body: int = MAX_BODY
    routes: list[Route] = field(default_factory=list)
    filters: list[Callable[..., object]] = field(default_factory=list)
    handlers: dict[int, Callable[..., object]] = field(default_factory=dict)  # for 404, 422 and 500
    consumers: list[tuple[str, DeclaredConsumer]] = field(default_factory=list)  # each with its name
    data: Path = Path(".melee")

    def add_consumer(self, name: str, topic: str, function: Callable[[Entry], object]) -> None:
        self.consumers.append((name, DeclaredConsumer(topic, function)))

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

    def has_attribute_defaults(self) -> bool:
        """Whether the class gives a value to an attribute that is not written as a constant."""
        return has_attribute_defaults(self.type)

    def refuse_unfit_fields(self, db: Database) -> None:
        """Raises if an object has stored a value that its field's type cannot read."""
        for name, stored_field in fields_of(self.type).items():
            if stored_field.codec:
                for (text,) in db.run(VALUE_SQL, name):
                    stored_field.decode(text)

    def check_client_hooks(self) -> None:
        """A wrong hook is no fault of the build, since a class that is never joined may use these names as it likes."""
        for hook, parameters in CLIENT_HOOKS.items():
            method = self.interface.methods.get(hook)
            if method and not method.takes(len(parameters)):
                right = f"def {hook}(self, {', '.join(parameters)})"
                raise TypeError(f"{file_and_line(*method.place())}: {method.title} is a hook, so write {right}.")


@dataclass(eq=False)
class Program:
    """One version of an app."""

    app: Declarations
    classes: dict[str, BuiltClass] = field(default_factory=dict)
    operations: dict[str, Callable[..., object]] = field(default_factory=dict)
    consumers: dict[str, DeclaredConsumer] = field(default_factory=dict)
    schema: Schema = Schema()  # of app.db
    views: Views = field(default_factory=lambda: Views({}))
    router: Router = field(default_factory=Router)
    targets: dict[Route, RouteTarget] = field(default_factory=dict)
    blank: bool = False  # it stands in for code that could not be loaded

    @classmethod
    def stand_in(cls) -> Program:
        """A blank program, for code that could not be loaded or is not needed."""
        return cls(Declarations(), blank=True)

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

    def policy(self, operation: str) -> RetryPolicy:
        """What `@operation` has recorded for one of `operations`."""
        policy = policy_of(self.operations[operation])
        assert policy
        return policy

    def is_cancellable(self, operation: str) -> bool:
        """This code's mark decides, whichever code started the operation."""
        return operation in self.operations and self.policy(operation).cancellable

    def move_python_clocks(self, clock: Clock) -> None:
        """Has Python's clocks follow one of ours. Only a class that reads them makes time-machine a must."""
        try:
            python_clocks.follow(clock)
        except Error as missing:
            for built in self.classes.values():
                for reading in clock_readings(built.type):
                    problem = f"{reading}, which would give the wrong time. Use melee.now(), or move it too."
                    raise Error(f"{problem} {missing}") from None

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
