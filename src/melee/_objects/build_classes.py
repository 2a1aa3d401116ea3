"""The part of the build that checks durable classes and their methods, and makes a `BuiltClass` of each."""

from __future__ import annotations

import ast
import enum
import inspect
import sys
import types
import weakref
from collections.abc import Iterator, Mapping

from .._base import digest
from .attributes import unshare_attributes
from .build_report import BuildReport
from .build_schemas import SchemaBuild
from .durable import Durable, fingerprint_of, interface_of, members_of
from .fields import StoredField
from .handles import Interface
from .marks import is_method, projection_of
from .methods import HOOKS, UNRESERVED, Method, signature_of
from .outlines import SourceLine, definition_of, outline_of, place_of
from .program import BuiltClass, Program

# The names that Python, or `interface_of`, puts on a class that does not define them.
_IMPLICIT = (
    "__doc__",
    "__module__",
    "__dict__",
    "__weakref__",
    "__annotations__",
    "__firstlineno__",
    "__static_attributes__",
    "__annotate_func__",
    "__annotations_cache__",
    "_melee_interface",
)
_RESERVED = {*dir(object), *vars(Durable), "__getattr__", "__del__"} - {*HOOKS, *UNRESERVED, *_IMPLICIT}

_sound_methods: weakref.WeakSet[types.FunctionType] = weakref.WeakSet()  # which a later build need not check again


def check_class_definitions(report: BuildReport, path: str, durable_names: set[str]) -> None:
    """Finds in a file's source the classes that running it hides: nested ones, and the first of two."""
    outline = outline_of(path)
    first_lines: dict[str, int] = {}
    for node in outline.classes:
        if not any(getattr(base, "id", getattr(base, "attr", None)) in durable_names for base in node.bases):
            continue
        place = SourceLine(path, node.lineno)
        if node not in outline.tree.body:
            report.add(place, f"{node.name} is a durable class, so it must be at the top level of its module.")
            continue
        first = first_lines.setdefault(node.name, node.lineno)
        if first != node.lineno:
            report.add_clash("durable classes", node.name, place, SourceLine(path, first))


def add_class(report: BuildReport, program: Program, schemas: SchemaBuild, cls: type[Durable]) -> None:
    name = cls.__name__
    for other in program.classes.values():
        if other.type.__name__.lower() == name.lower():  # their folders would be one on some disks
            report.add_clash("durable classes", name, _class_place(cls), _class_place(other.type))
            return
    members = members_of(cls)
    _check_members(report, cls, members)
    unshare_attributes(cls)
    interface = interface_of(cls)
    interface.is_built = True
    schema, image = schemas.of_class(name)
    method = _projection_method(report, interface)
    index: tuple[str, ...] = ()
    shape = ""
    if method and (mark := projection_of(method.function)):
        index = mark.fields
        code = fingerprint_of(cls) if mark.version is None else mark.version
        shape = digest(code, [migration.fingerprint for migration in schema.migrations if migration.statements])
    program.classes[name] = BuiltClass(cls, interface, schema, image, method, index, shape, loads="on_load" in members)


def _projection_method(report: BuildReport, interface: Interface) -> Method | None:
    marked = [method for method in interface.methods.values() if projection_of(method.function)]
    if not marked:
        return None
    if len(marked) > 1 or not marked[0].takes(0):
        report.add(marked[-1].place(), f"{interface.name} can have one projection, which takes no arguments.")
    return marked[0]


def _check_members(report: BuildReport, cls: type, members: Mapping[str, object]) -> None:
    for name, member in members.items():
        is_implicit = name == "__hash__" and member is None  # Python sets that on a class that defines __eq__
        if name in _RESERVED and not is_implicit:
            owner = _owner_of(cls, name)
            advice = "Use setup or on_load instead." if name == "__init__" else "Choose another name."
            report.add(_class_place(owner, name), f"{owner.__name__}.{name} redefines a reserved name. {advice}")
        elif type(member) is StoredField:
            if problem := _field_problem(name, member):
                report.add(_class_place(_owner_of(cls, name), name), problem)
        elif is_method(member) and not name.startswith("_") and member not in _sound_methods:
            _check_method(report, member)


def _owner_of(cls: type, member: str) -> type:
    return next(base for base in cls.__mro__ if member in vars(base))


def _field_problem(name: str, field: StoredField) -> str | None:
    if name in HOOKS or name.startswith("_melee_"):
        return f"The field {name} has a reserved name. Choose another name."
    if field.name != name:
        return f"The field {name} needs a stored(...) of its own, in the body of its class."
    try:
        if field.codec is None:  # a typed default waits for its first use, so that the build needs no pydantic
            field.new_default()
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def _check_method(report: BuildReport, member: types.FunctionType) -> None:
    function = inspect.unwrap(member)
    title = ".".join(function.__qualname__.split(".")[-2:])
    problems = _method_problems(function)
    for problem in problems:
        report.add(place_of(function), f"{title} {problem}")
    if not problems:
        _sound_methods.add(member)


def _method_problems(function: types.FunctionType) -> list[str]:
    parameters = signature_of(function).parameters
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
    for default in _computed_defaults(function):
        problems.append(f"has the default {default}, which is no literal. Use None, and work it out in the method.")
    return problems


def _computed_defaults(function: types.FunctionType) -> Iterator[str]:
    node = definition_of(function) if function.__defaults__ else None
    for default, value in zip(node.args.defaults if node else (), function.__defaults__ or (), strict=False):
        if isinstance(value, enum.Enum) or type(value).__name__ == "Decimal":  # which have no literals
            continue
        try:
            ast.literal_eval(default)
        except (ValueError, TypeError):
            yield ast.unparse(default)


def _class_place(cls: type, member: str | None = None) -> SourceLine:
    """Where a class is defined, or where in its body a member is."""
    functions = [value for value in vars(cls).values() if inspect.isfunction(value)]
    if functions:
        fallback = place_of(functions[0])
    else:
        fallback = SourceLine(getattr(sys.modules.get(cls.__module__), "__file__", "app.py"))
    for node in outline_of(fallback.path).classes:
        if node.name == cls.__name__:
            for statement in node.body:
                if member and member in _names_bound_by(statement):
                    return SourceLine(fallback.path, statement.lineno)
            return SourceLine(fallback.path, node.lineno)
    return fallback


def _names_bound_by(statement: ast.stmt) -> list[str | None]:
    """The names that an assignment, a def or a class statement defines."""
    targets = getattr(statement, "targets", [getattr(statement, "target", statement)])
    return [getattr(target, "id", getattr(target, "name", None)) for target in targets]
