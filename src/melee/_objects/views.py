"""Views, which are Jinja templates.

They escape everything, and an undefined name is an error. Parsing and compiling are cached by a file's text.
"""

from __future__ import annotations

import functools
import re
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .._base import BuildError, Error, Fault, jinja2, user_frames
from .outlines import cached_by_file, retry_parse

NOT_UTF8 = "this file is not UTF-8 text. Save it as UTF-8."


def read_text(path: Path) -> str:
    """The text of a view or a migration, or a BuildError that says why it has none."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        fault = Fault(str(path), line, NOT_UTF8)
    except OSError as error:
        fault = Fault(str(path), 1, f"this file cannot be read: {error.strerror}.")
    else:
        if "\0" not in text:
            return text
        fault = Fault(str(path), 1, NOT_UTF8)
    raise BuildError([fault])


class Views:
    """Jinja templates by name. They escape everything, and an undefined name is an error."""

    def __init__(self, sources: dict[str, tuple[str, str]]) -> None:
        self.sources = sources  # by file name under views/: the path and the text
        self.others: dict[str, Path] = {}  # the files that are not HTML, which are read only if they are used
        self._templates: dict[str, tuple[jinja2.Template, list[str]]] = {}

    @functools.cached_property
    def environment(self) -> jinja2.Environment:
        def load(
            environment: jinja2.Environment, name: str, names: Mapping[str, object] | None = None
        ) -> jinja2.Template:
            file = self.find(name)
            if file is None:
                raise jinja2.TemplateNotFound(name, f"There is no view {name!r}: views/{name}.html is missing.")
            code = _compile_view(file, *self.sources[file])
            template = environment.template_class.from_code(environment, code, dict(names or {}))
            template.root_render_func.__globals__["escape"] = escape_html
            return template

        environment = _view_environment()
        environment.loader = jinja2.BaseLoader()
        environment.loader.load = load  # type: ignore[method-assign,assignment]
        return environment

    def find(self, name: str) -> str | None:
        """The key in `sources` of the view with a name, which may lack its ".html"."""
        if name in self.others and name not in self.sources and f"{name}.html" not in self.sources:
            self.sources[name] = str(self.others[name]), read_text(self.others[name])
        if f"{name}.html" in self.sources:
            return f"{name}.html"
        return name if name in self.sources else None

    def declared(self, name: str) -> list[str]:
        """The locals that a view and the layouts around it must be given."""
        names: list[str] = []
        assigned: set[str] = set()  # by the views inside this layout
        seen: set[str] = set()
        while (file := self.find(name)) and file not in seen:
            seen.add(file)
            path, source = self.sources[file]
            for line in re.findall(r"\{#-?\s*locals:(.*?)-?#\}", source, re.DOTALL):
                names += [local for local in re.findall(r"\w+", line) if local not in assigned]
            tree = _parse_view(file, path, source)
            assigned |= {node.name for node in tree.find_all(jinja2.nodes.Name) if node.ctx == "store"}
            name = next((getattr(node.template, "value", "") for node in tree.find_all(jinja2.nodes.Extends)), "")
        return names

    def faults(self, file: str) -> Iterator[Fault]:
        path, source = self.sources[file]
        try:
            references = _view_references(file, path, source)
        except jinja2.TemplateSyntaxError as error:
            yield Fault(path, error.lineno, error.message or "this template does not parse.")
            return
        for node in references:
            if isinstance(node, jinja2.nodes.Filter):
                if node.name not in jinja2.filters.FILTERS:
                    yield Fault(path, node.lineno, f"there is no filter named {node.name!r}.")
                continue
            name = getattr(node.template, "value", None)  # None if the name is worked out as the view renders
            if isinstance(name, str) and (problem := self.problem(name, f"there is no view named {name!r}.")):
                yield Fault(path, node.lineno, problem)

    def problem(self, name: str, if_missing: str) -> str | None:
        """Why there is no view of that name to use, or None if there is one."""
        try:
            return None if self.find(name) else if_missing
        except BuildError as error:
            return f"views/{name} cannot be a view: {error.faults[0].message}"

    def render(self, name: str, values: Mapping[str, object], giver: str = "render") -> str:
        if name not in self._templates:
            self._templates[name] = self.environment.get_template(name), self.declared(name)
        template, declared = self._templates[name]
        if declared and (missing := [local for local in declared if local not in values]):
            raise Error(f"{giver} gave no {', '.join(map(repr, missing))}, which views/{self.find(name)} declares.")
        try:
            return template.render(values)
        except jinja2.UndefinedError as error:
            files = {path: file for file, (path, _) in self.sources.copy().items()}
            passed = [files[frame.filename] for frame in user_frames(error) if frame.filename in files]
            error.args = (f"{error} in views/{passed[-1] if passed else self.find(name)}, with what {giver} gave",)
            raise


def escape_html(value: object) -> str:
    """What a template writes for a value. Jinja's `escape` makes a Markup object, at a third of a page's cost."""
    if type(value) is str:
        text = value.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        return text.replace('"', "&#34;").replace("'", "&#39;")
    return str(value) if type(value) is int else jinja2.filters.FILTERS["escape"](value)


def _view_environment() -> jinja2.Environment:
    return jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, auto_reload=False)


@cached_by_file
def _parse_view(name: str, path: str, source: str) -> jinja2.nodes.Template:
    return retry_parse(_view_environment().parse, source, name, path)


@cached_by_file
def _view_references(name: str, path: str, source: str) -> list[Any]:
    """The filters and the other views that a view cannot do without."""
    nodes = jinja2.nodes
    kinds = nodes.Filter, nodes.Extends, nodes.Include, nodes.Import, nodes.FromImport
    return [node for node in _parse_view(name, path, source).find_all(kinds) if not getattr(node, "ignore_missing", 0)]


@cached_by_file
def _compile_view(name: str, path: str, source: str) -> types.CodeType:
    class KeysFirst(jinja2.compiler.CodeGenerator):
        """Makes `board.items` the key, where Jinja would take the dict's method. `board.items()` stays a call."""

        called: object = None

        def visit_Call(self, node: jinja2.nodes.Call, frame: jinja2.compiler.Frame, **options: bool) -> None:  # type: ignore[override]
            self.called = node.node
            super().visit_Call(node, frame, **options)

        def visit_Getattr(self, node: jinja2.nodes.Getattr, frame: jinja2.compiler.Frame) -> None:
            key = repr(node.attr)
            is_key = node is not self.called
            if is_key and isinstance(node.node, jinja2.nodes.Name):  # a dict's key is read with no call
                name = frame.symbols.ref(node.node.name)
                self.write(f"({name}[{key}] if type({name}) is dict and {key} in {name} else ")
            else:
                self.write("(")
            self.write("environment.getitem(" if is_key else "environment.getattr(")
            self.visit(node.node, frame)
            self.write(f", {key}))")

    environment = _view_environment()
    environment.code_generator_class = KeysFirst
    return environment.compile(_parse_view(name, path, source), name, path)
