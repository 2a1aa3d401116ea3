"""Turns an app's declarations and files into a program that never changes, or reports every fault at once.
What costs time is cached by the text it came from, so a reload or a sandbox pays only for what is new.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import inspect
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar, cast

from .._base import MAX_ID, AnyDict, BuildError, Fault, digest, file_and_line
from .._sqlite import (
    NOT_SQL,
    Database,
    Migration,
    MigrationFailed,
    Schema,
    apply_migrations,
    empty_image,
    is_down_migration,
    migration_number,
    number_of_down_migration,
    parse_migration,
    refuse_lost_parents,
    sql_identifier,
)
from .._storage import APP_TABLES, OBJECT_TABLES
from .attributes import unshare_attributes
from .durable import Durable, interface_of, members_of
from .marks import is_method, is_operation
from .methods import HOOKS, UNRESERVED, Method, signature_of
from .outlines import class_fingerprint, definition_of, outline_of, place_of, retry_parse
from .program import BuiltClass, Declarations, Program
from .routes import Route
from .sources import Importer, import_fault, reachable_values, source_files
from .views import read_text

_RESERVED = {*dir(object), *vars(Durable), "__getattr__", "__del__"} - {
    *(*HOOKS, *UNRESERVED, "__doc__", "__module__", "__dict__", "__weakref__", "__annotations__", "_melee_interface"),
    *("__firstlineno__", "__static_attributes__", "__annotate_func__", "__annotations_cache__"),
}


def _folder_name(class_name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", class_name).lower()


@functools.lru_cache(maxsize=256)
def _migrated_image(schema: Schema, tables: str) -> bytes:
    """Applies migrations to a database with only our tables, and gives the image that new files start from."""
    if not schema.migrations:
        return empty_image(tables)
    with contextlib.closing(Database.in_memory(tables=tables)) as db:
        apply_migrations(db, schema)
        refuse_lost_parents(db, schema.migrations)
        seeded = any(db.run(f"SELECT 1 FROM {sql_identifier(table)} LIMIT 1") for table in db.user_schema("table"))
        return empty_image(tables) if seeded else db.image()  # seed rows may hold the time, or random()


def _shape(cls: type[Durable], view: Method, schema: Schema) -> str:
    code = getattr(view.function, "melee_version", None)
    if code is None:
        code = vars(cls).get("_melee_fingerprint") or class_fingerprint(cls, members_of(cls))
    return digest(code, [migration.fingerprint for migration in schema.migrations if migration.statements])


def is_durable(value: object) -> bool:
    return issubclass(type(value), type) and issubclass(cast(type, value), Durable)


def takes_arguments(function: Callable[..., Any], count: int) -> bool:
    try:
        retry_parse(lambda: signature_of(function, follow_wrapped=False)).bind(*[None] * count)
    except TypeError:
        return False
    return True


class Build:
    """One build of an app. It gathers every fault, and `run` raises them together."""

    _sound_methods: ClassVar[weakref.WeakSet[Callable[..., Any]]] = weakref.WeakSet()  # which need no second check

    def __init__(
        self,
        app: Declarations,
        faults: Iterable[Fault] = (),
        sift: Callable[[list[Migration]], list[Migration]] = list,
    ) -> None:
        self.app, self.program, self.faults = app, Program(app), list(faults)
        self._sift = sift  # a reloader's, which holds back the migrations that are still being typed
        self.complete = not self.faults  # whether every module was imported

    def run(self, *, web: bool = True) -> Program:
        """Gives the program, or raises BuildError. Commands that serve no page skip the `web` part."""
        app, program = self.app, self.program
        modules = self._modules()
        found = [value for module in modules for value in list(module.values())]
        aliases = {name for module in modules for name, value in module.items() if is_durable(value)}
        self._check_definitions(modules, {"Durable", *aliases})
        for cls in dict.fromkeys([*app.classes, *filter(is_durable, found)]):
            if cls is not Durable:
                self._add_class(cls)
        self._add_operations(found)
        self._add_consumers()
        self._check_handlers()
        for old, new in app.renames.items():
            if self.complete and (old in program.classes or new not in program.classes):
                problem = f"renames maps {old}, which must be gone, to {new}, which must be a durable class."
                self._fault(self._app_place(), problem)
        if app.root:
            program.schema = self._schema("db/migrations", "melee reset", APP_TABLES)[0]
            self._check_migration_folders(app.root / "db/objects")
        if web:
            if app.root:
                self._add_views(app.root / "views")
            for route in app.routes:
                self._add_route(route)
        if self.faults:
            raise BuildError(self.faults)
        return program

    def _fault(self, place: tuple[object, int], message: str) -> None:
        self.faults.append(Fault(str(place[0]), place[1], message))

    def _clash(self, kind: str, name: str, place: tuple[str, int], other: tuple[str, int]) -> None:
        self._fault(place, f"there are two {kind} named {name}: the other is at {file_and_line(*other)}. Rename one.")

    def _app_place(self) -> tuple[str, int]:
        return (self.app.namespace or {}).get("__file__", "app.py"), 1

    def _files(self, folder: Path, suffix: str | tuple[str, ...]) -> list[Path]:
        def unreadable(error: OSError) -> None:
            self._fault((error.filename, 1), f"this folder cannot be read: {error.strerror}.")
            self.complete = False

        return source_files(folder, suffix, unreadable)

    def _read(self, path: Path) -> str:
        try:
            return read_text(path)
        except BuildError as error:
            self.faults += error.faults
            return ""

    def _modules(self) -> list[AnyDict]:
        """The namespaces of the app's module and of each file in lib/."""
        root, modules = self.app.root, [self.app.namespace] if self.app.namespace is not None else []
        if root is None or not modules or not (paths := self._files(root / "lib", ".py")):
            return modules
        if "lib" in sys.modules and str(root / "lib") not in getattr(sys.modules["lib"], "__path__", ()):
            for name in [name for name in sys.modules if name.partition(".")[0] == "lib"]:  # another app's
                del sys.modules[name]
        if modules[0].get("__name__") == "__main__" and self._app_place()[0].endswith("app.py"):
            sys.modules.setdefault("app", sys.modules["__main__"])  # so that lib/ can import it
        with Importer(root):
            for path in paths:
                parts = path.relative_to(root).with_suffix("").parts
                try:
                    if not all(part.isidentifier() for part in parts):
                        raise ImportError(
                            "this is no name for a Python module. Rename the file, or move it out of lib/."
                        )
                    modules.append(vars(importlib.import_module(".".join(parts).removesuffix(".__init__"))))
                except BaseException as error:
                    self.faults.append(import_fault(error, root, path))
                    self.complete = False
        return modules

    def _check_definitions(self, modules: list[AnyDict], durable: set[str]) -> None:
        """Finds in the source the classes that running it hides: nested ones, and the first of two."""
        for path in dict.fromkeys(module["__file__"] for module in modules if module.get("__file__")):
            lines: dict[str, int] = {}
            for node in (outline := outline_of(path)).classes:
                if not any(getattr(base, "id", getattr(base, "attr", None)) in durable for base in node.bases):
                    continue
                if node not in outline.tree.body:
                    problem = f"{node.name} is a durable class, so it must be at the top level of its module."
                    self._fault((path, node.lineno), problem)
                elif (first := lines.setdefault(node.name, node.lineno)) != node.lineno:
                    self._clash("durable classes", node.name, (path, node.lineno), (path, first))

    @staticmethod
    def _class_place(cls: type, member: str | None = None) -> tuple[str, int]:
        functions = [value for value in vars(cls).values() if inspect.isfunction(value)]
        path = (
            place_of(functions[0])[0] if functions else getattr(sys.modules.get(cls.__module__), "__file__", "app.py")
        )
        for node in outline_of(path).classes:
            if node.name == cls.__name__:
                for line in node.body:
                    targets = getattr(line, "targets", [getattr(line, "target", line)])
                    if member and member in [getattr(each, "id", getattr(each, "name", None)) for each in targets]:
                        return path, line.lineno
                return path, node.lineno
        return place_of(functions[0]) if functions else (path, 1)

    def _add_class(self, cls: type[Durable]) -> None:
        name, members = cls.__name__, members_of(cls)
        for other in self.program.classes.values():
            if other.type.__name__.lower() == name.lower():  # their folders would be one on some disks
                return self._clash("durable classes", name, self._class_place(cls), self._class_place(other.type))
        for member_name, member in members.items():
            if member_name in _RESERVED and (member_name, member) != ("__hash__", None):
                owner = next(base for base in cls.__mro__ if member_name in vars(base))
                advice = "Use setup or on_load instead." if member_name == "__init__" else "Choose another name."
                problem = f"{owner.__name__}.{member_name} redefines a reserved name. {advice}"
                self._fault(self._class_place(owner, member_name), problem)
            elif is_method(member) and not member_name.startswith("_"):
                self._check_method(member)
        unshare_attributes(cls)
        interface = interface_of(cls)
        interface.is_built = True
        schema, image = self._schema(f"db/objects/{_folder_name(name)}", f"melee reset {name}", OBJECT_TABLES)
        marked = [method for method in interface.methods.values() if hasattr(method.function, "melee_index")]
        if len(marked) > 1 or (marked and not marked[0].takes(0)):
            self._fault(place_of(marked[-1].function), f"{name} can have one projection, which takes no arguments.")
        view = marked[0] if marked else None
        index = getattr(view.function, "melee_index", ()) if view else ()
        shape = _shape(cls, view, schema) if view else ""
        self.program.classes[name] = BuiltClass(cls, interface, schema, image, view, index, shape, "on_load" in members)

    def _check_method(self, member: Callable[..., Any]) -> None:
        if member in self._sound_methods:
            return
        function = inspect.unwrap(member)
        title, parameters = ".".join(function.__qualname__.split(".")[-2:]), signature_of(function).parameters
        problems = []
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            problems.append("is async, but a durable method is a plain def, which may block. Await in an @operation.")
        elif inspect.isgeneratorfunction(function):
            problems.append("uses yield, but a durable method returns one value. Return a list instead.")
        rule = "but a durable method takes positional parameters only."
        for name, parameter in parameters.items():
            if parameter.kind == parameter.VAR_POSITIONAL:
                problems.append(f"takes *{name}, {rule} Pass a list instead.")
            elif parameter.kind == parameter.VAR_KEYWORD:
                problems.append(f"takes **{name}, {rule} Pass a dict instead.")
            elif parameter.kind == parameter.KEYWORD_ONLY:
                problems.append(f"takes the keyword-only parameter {name}, {rule} Remove the *.")
        if not parameters:
            problems.append("takes no self. Add it as the first parameter.")
        if function.__name__ in HOOKS and any(each.default is each.empty for each in list(parameters.values())[1:]):
            problems.append("is called with no arguments, so it takes only self.")
        for default in self._computed_defaults(function):
            problems.append(f"has the default {default}, which is no literal. Use None, and work it out in the method.")
        for problem in problems:
            self._fault(place_of(function), f"{title} {problem}")
        if not problems:
            self._sound_methods.add(member)

    @staticmethod
    def _computed_defaults(function: types.FunctionType) -> Iterator[str]:
        node = definition_of(function) if function.__defaults__ else None
        for default in node.args.defaults if node else ():
            try:
                ast.literal_eval(default)
            except (ValueError, TypeError):
                yield ast.unparse(default)

    def _add_operations(self, found: list[Any]) -> None:
        """Stored work names an operation by its name alone, so all that the classes can reach must differ in that."""
        members = [member for built in self.program.classes.values() for member in members_of(built.type).values()]
        declared = list(filter(is_operation, [*found, *members]))
        for function in dict.fromkeys([*declared, *filter(is_operation, reachable_values(members))]):
            other = self.program.operations.setdefault(function.__name__, function)
            # A script that is also imported makes each of its functions twice, which is no clash.
            if other is not function and (function in declared or place_of(function) != place_of(other)):
                self._clash("operations", function.__name__, place_of(function), place_of(other))

    def _add_consumers(self) -> None:
        for name, topic, function in self.app.consumers:
            if (other := self.program.consumers.setdefault(name, (topic, function))) != (topic, function):
                self._clash("consumers", name, place_of(function), place_of(other[1]))

    def _check_handlers(self) -> None:
        app = self.app
        handlers = [*app.filters, *app.handlers.values(), *(route.handler for route in app.routes if route.handler)]
        given = dict.fromkeys(handlers, "request") | {function: "entry" for *_, function in app.consumers}
        for function, parameter in given.items():
            name = getattr(function, "__name__", "This handler")
            may_take_two = function in map(app.handlers.get, (422, 500))
            if inspect.iscoroutinefunction(function):
                self._fault(place_of(function), f"{name} is async, but it must be a plain def, which may block.")
            elif not takes_arguments(function, 1) and not (may_take_two and takes_arguments(function, 2)):
                self._fault(place_of(function), f"{name} must take one parameter, as in def {name}({parameter}).")

    def _schema(self, place: str, reset: str, tables: str) -> tuple[Schema, bytes]:
        """The migrations in a folder of the app, and the image that a new database starts from."""
        if self.app.root is None:
            return Schema(), empty_image(tables)
        folder, known_faults, migrations = self.app.root / place, len(self.faults), []
        try:
            for number, path in sorted(self._migration_files(folder).items()):
                migrations.append(parse_migration(number, str(path), self._read(path)))
            schema = Schema(str(folder), reset, tuple(self._sift(migrations)))
            if len(self.faults) == known_faults:  # with a file left out, later ones would fail misleadingly
                return schema, _migrated_image(schema, tables)
        except MigrationFailed as failed:
            self.faults.append(failed.fault)
        return Schema(), b""

    def _migration_files(self, folder: Path) -> dict[int, Path]:
        """The files that are to run, by number. Any other that holds SQL is a fault, unless it is a way down."""
        files: dict[int, Path] = {}
        down_migrations: list[Path] = []
        strays: dict[str, list[tuple[Path, str]]] = {}  # by kind of fault
        for path in self._files(folder, (".sql", *NOT_SQL)):
            name, *inner = path.relative_to(folder).parts
            number, is_sql = migration_number(name, is_folder=bool(inner)), path.suffix.lower() == ".sql"
            if is_down_migration(path, folder):
                down_migrations.append(path)
                continue
            if number is None and not is_sql:
                continue
            if not is_sql:
                kind, problem = "language", "this is numbered as a migration, but only a .sql file can be one."
            elif number is None or len(inner) > 1:
                kind, problem = "name", "a migration's name starts with its number, a whole one, as in 001_feeds.sql"
                problem += " or 001_feeds/up.sql, and it lies in no other folder. Rename this file, or move it out."
            elif (other := files.setdefault(number, path)) != path:
                kind, problem = "number", f"{other.relative_to(folder)} has the same number. Renumber or remove one."
            else:
                continue
            strays.setdefault(kind, []).append((path, problem))
        for path in down_migrations if not strays else ():  # its migration may be among the strays
            if (number := number_of_down_migration(path, folder)) is not None and number not in files:
                problem = f"this is named as a way down, which never runs, and there is no migration {number} for it."
                advice = "If it is meant to run, take down, undo or rollback out of its name. If not, remove it."
                strays.setdefault("down", []).append((path, f"{problem} {advice}"))
        self._fault_once_each(strays.values())
        return files

    def _fault_once_each(self, groups: Iterable[list[tuple[Path, str]]]) -> None:
        """Reports the first file of each group, so that a folder from another tool gets one short error."""
        for (path, problem), *others in groups:
            self._fault((path, 1), problem + f" Other files like it: {len(others):,}." * bool(others))

    def _check_migration_folders(self, objects: Path) -> None:
        expected = sorted(map(_folder_name, self.program.classes))
        strays: dict[Path, list[tuple[Path, str]]] = {}
        for path in self._files(objects, ".sql") if self.complete else ():
            name, *inner = path.relative_to(objects).parts
            if name not in expected:
                problem = f"db/objects/{name} matches no durable class. Expected: {', '.join(expected) or 'none'}."
                strays.setdefault(objects / name if inner else objects, []).append((path, problem))
        self._fault_once_each(strays.values())

    def _add_views(self, folder: Path) -> None:
        views = self.program.views
        for path in self._files(folder, ""):
            if path.suffix.lower() == ".html":
                views.sources[path.relative_to(folder).as_posix()] = str(path), self._read(path)
            else:
                views.others[path.relative_to(folder).as_posix()] = path
        checked: set[str] = set()
        while unchecked := views.sources.keys() - checked:  # a view may bring in one that is not HTML
            checked |= unchecked
            self.faults += [fault for file in unchecked for fault in views.faults(file)]

    def _add_route(self, route: Route) -> None:
        problems = [problem] if (problem := route.pattern_fault()) else []
        if not problems and (other := self.program.router.add(route)) is not route:
            problems.append(f"the route at {file_and_line(*other.place)} already answers this.")
        if route.to is not None:
            problems += self._object_route_faults(route)
        elif route.handler is None:
            problems.append("a route needs a function under it, or to=Class.method.")
        elif route.view or route.redirect or route.id or route.create or route.live:
            problems.append("view=, redirect=, id=, create= and live= belong to a route with to=.")
        for problem in problems:
            self._fault(route.place, f"{route.verb} {route.pattern}: {problem}")

    def _object_route_faults(self, route: Route) -> Iterator[str]:
        if route.handler:
            yield "a route has a function or to=, never both."
        if (route.view is None) == (route.redirect is None):
            yield "a route with to= has exactly one of view= and redirect=."
        missing = f"there is no view {route.view!r}: views/{route.view}.html is missing."
        if route.view is not None and (problem := self.program.views.problem(route.view, missing)):
            yield problem
        if route.redirect is not None and not re.match(r"/(?![/\\])|https?://[\w.-]+(:\d+)?(/|$)", route.redirect):
            yield 'redirect= is a path that starts with "/", or a URL with a fixed host.'
        if route.live and (route.view is None or route.verb != "GET"):
            yield "live=True belongs to a GET route with view=."
        if route.id is None and len(route.names) != 1:
            yield 'say which object with id=: a parameter such as ":name", a tuple of them, or a fixed id.'
        for part in route.id_parts() or (() if route.id is None else ("",)):
            sound = isinstance(part, str) and 0 < len(part.encode()) <= MAX_ID
            if not sound or (part.startswith(":") and part[1:] not in route.names):
                yield f"id= has {part!r}, which is neither a parameter of the pattern nor a fixed id."
        asked_class, asked_name = getattr(route.to, "durable_class", None), getattr(route.to, "__name__", "")
        for built in self.program.classes.values():
            for method in built.interface.public.values():
                inherited = asked_class is built.type and asked_name == method.name
                if inherited or vars(built.type).get(method.name) is route.to:
                    self.program.targets[route] = built.type, method
                    if method.required > 1:
                        yield f"{method.title} must take no argument, or one for the request's params."
                    return
        if self.complete:
            given = getattr(route.to, "__qualname__", route.to)
            yield f"to= takes a public method of one of the app's classes, as in to=Lesson.show, not {given!r}."
