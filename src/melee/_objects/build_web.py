"""The part of the build that reads views and checks routes. Commands that serve no page skip it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from .._base import MAX_ID, file_and_line
from .build_report import BuildReport
from .durable import heir_of
from .program import Program, RouteTarget
from .routes import Route
from .views import Views


def add_views(report: BuildReport, views: Views, folder: Path) -> None:
    for path in report.files(folder, ""):
        name = path.relative_to(folder).as_posix()
        if path.suffix.lower() == ".html":
            views.sources[name] = str(path), report.read(path)
        else:
            views.others[name] = path
    checked: set[str] = set()
    while unchecked := views.sources.keys() - checked:  # a view may bring in one that is not HTML
        checked |= unchecked
        report.faults += [fault for file in unchecked for fault in views.faults(file)]


def add_route(report: BuildReport, program: Program, route: Route) -> None:
    problems = []
    if problem := route.pattern_fault():
        problems.append(problem)
    elif (other := program.router.add(route)) is not route:
        problems.append(f"the route at {file_and_line(*other.place)} already answers this.")
    if route.to is not None:
        problems += _object_route_problems(program.views, route)
        if target := _route_target(program, route.to):
            program.targets[route] = target
            if target.method.required > 1:
                problems.append(f"{target.method.title} must take no argument, or one for the request's params.")
        elif report.is_complete:
            given = getattr(route.to, "__qualname__", route.to)
            problems.append(
                f"to= takes a public method of one of the app's classes, as in to=Lesson.show, not {given!r}."
            )
    elif route.handler is None:
        problems.append("a route needs a function under it, or to=Class.method.")
    elif route.view or route.redirect or route.id or route.create or route.live:
        problems.append("view=, redirect=, id=, create= and live= belong to a route with to=.")
    for problem in problems:
        report.add(route.place, f"{route.verb} {route.pattern}: {problem}")


def _object_route_problems(views: Views, route: Route) -> Iterator[str]:
    if route.handler:
        yield "a route has a function or to=, never both."
    if (route.view is None) == (route.redirect is None):
        yield "a route with to= has exactly one of view= and redirect=."
    if route.view is not None:
        missing = f"there is no view {route.view!r}: views/{route.view}.html is missing."
        if problem := views.problem(route.view, missing):
            yield problem
    if route.redirect is not None and not re.match(r"/(?![/\\])|https?://[\w.-]+(:\d+)?(/|$)", route.redirect):
        yield 'redirect= is a path that starts with "/", or a URL with a fixed host.'
    if route.live and (route.view is None or route.verb != "GET"):
        yield "live=True belongs to a GET route with view=."
    if route.id is None and len(route.names) != 1:
        yield 'say which object with id=: a parameter such as ":name", a tuple of them, or a fixed id.'
    parts = route.id_parts()
    if route.id is not None and not parts:  # an empty tuple is reported as an empty id
        parts = ("",)
    for part in parts:
        sound = isinstance(part, str) and 0 < len(part.encode()) <= MAX_ID
        if not sound or (part.startswith(":") and part[1:] not in route.names):
            yield f"id= has {part!r}, which is neither a parameter of the pattern nor a fixed id."


def _route_target(program: Program, to: object) -> RouteTarget | None:
    """The class and the public method behind `to=Class.method`."""
    heir = heir_of(to)
    name = getattr(to, "__name__", "")
    for built in program.classes.values():
        for method in built.interface.public.values():
            is_inherited = heir is built.type and name == method.name
            if is_inherited or vars(built.type).get(method.name) is to:
                return RouteTarget(built.type, method)
    return None
