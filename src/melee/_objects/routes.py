"""Routes, and the tree that matches a path to one.

What an app declares for the web, in the form that the build checks and the site serves.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from .outlines import SourceLine


@dataclass(eq=False)
class Route:
    verb: str
    pattern: str
    place: SourceLine  # where it was declared
    csrf: bool = True
    handler: Callable[..., object] | None = None
    to: Callable[..., object] | None = None  # the rest is for object routes
    view: str | None = None
    redirect: str | None = None
    id: str | tuple[str, ...] | None = None
    create: bool = False
    live: bool = False

    def __post_init__(self) -> None:
        self.segments = self.pattern.split("/")[1:]
        self.names = [segment[1:] for segment in self.segments if segment.startswith((":", "*"))]

    def id_parts(self) -> tuple[str, ...]:
        if self.id is None:
            return tuple(f":{name}" for name in self.names)
        return tuple(self.id) if isinstance(self.id, tuple | list) else (self.id,)

    def pattern_fault(self) -> str | None:
        if not self.pattern.startswith("/") or "?" in self.pattern:
            return 'a pattern is a path that starts with "/" and has no query.'
        if re.search(r"<.*>|\{.*\}", self.pattern):
            return "a parameter is written :name, and is read from request.params."
        if self.segments[0] == "_melee":
            return "/_melee is melee's own."
        if any(segment.startswith("*") for segment in self.segments[:-1]):
            return "*name can only be the last part of a pattern."
        if not all(name.isidentifier() for name in self.names) or len(set(self.names)) < len(self.names):
            return "each :name and *name is a whole part of the path, with a name of its own."
        return None


class Router:
    """A tree of path segments, so the number of routes does not count. Text wins over :name, :name over *name."""

    def __init__(self) -> None:
        self.texts: dict[str, Router] = {}
        self.wild: dict[str, Router] = {}  # under ":" and "*"
        self.routes: dict[str, Route] = {}  # those that end here, by verb

    def add(self, route: Route) -> Route:
        """Gives the route that now answers that verb and pattern, which is the first one added."""
        node = self
        for segment in route.segments:
            if segment.startswith((":", "*")):
                node = node.wild.setdefault(segment[0], Router())
            else:
                node = node.texts.setdefault(segment, Router())
        return node.routes.setdefault(route.verb, route)

    def match(self, verb: str, segments: list[str], allowed: set[str], at: int = 0) -> tuple[Route, list[str]] | None:
        """The route and its parameters' values. The verbs of other routes that fit are added to `allowed`."""
        if at == len(segments):
            if verb in self.routes:
                return self.routes[verb], []
            allowed.update(self.routes)
            return None
        segment = segments[at]
        node = self.texts.get(segment)
        if node and (found := node.match(verb, segments, allowed, at + 1)):
            return found
        node = self.wild.get(":")
        if node and segment and (found := node.match(verb, segments, allowed, at + 1)):
            return found[0], [segment, *found[1]]
        node = self.wild.get("*")
        if node and (found := node.match(verb, [], allowed)):
            return found[0], ["/".join(segments[at:])]
        return None
