"""Where melee's own code is, and what it is called.

melee runs as a package or as one generated file, under any name. Only this module knows which, so elsewhere nothing
may draw conclusions from `__file__`, `__name__` or `globals()`.
"""

from __future__ import annotations

import gc
import os
import sys

from .hints import T

MELEE_MODULE = __name__.removesuffix("._base.origin")  # "melee", unless it has another name or is run as a script
_IS_PACKAGE = __name__ != MELEE_MODULE
if MELEE_MODULE == "__main__":
    gc.disable()  # until the command begins. The collector would only look through our definitions as they are made


def _top_of(file: str) -> str:
    return os.path.dirname(os.path.dirname(file)) + os.sep if _IS_PACKAGE else file


OUR_PATH = _top_of(__file__)  # the package's folder, or the one file
# Bytecode that was compiled in another place may go on naming that place in its frames.
_OUR_PATHS = (OUR_PATH, _top_of(_top_of.__code__.co_filename))


def is_our_file(path: str) -> bool:
    return path.startswith(_OUR_PATHS) if _IS_PACKAGE else path in _OUR_PATHS


def our_files() -> list[str]:
    """melee's own source, in an order that is the same wherever it lies."""
    if not _IS_PACKAGE:
        return [OUR_PATH]
    files = (os.path.join(folder, name) for folder, _, names in os.walk(OUR_PATH) for name in names)
    return sorted(path for path in files if path.endswith((".py", ".js", ".css", ".html")))


def our_globals() -> list[dict[str, object]]:
    """The namespace of each of our modules."""
    if not _IS_PACKAGE:
        return [globals()]
    inside = f"{MELEE_MODULE}."
    return [vars(each) for name, each in sys.modules.copy().items() if name.startswith(inside) or name == MELEE_MODULE]


def seen_by_users(cls: T) -> T:
    """Marks a class that users meet but may not name. Tracebacks, reprs and pickles show it as melee._Name."""
    assert isinstance(cls, type)
    cls.__name__ = cls.__qualname__ = "_" + cls.__name__.lstrip("_")
    cls.__module__ = MELEE_MODULE
    setattr(sys.modules[MELEE_MODULE], cls.__name__, cls)  # where pickle looks for it
    return cls


def _import_name() -> str:
    """The name under which an app imports us, even while we are the script."""
    spec = sys.modules[MELEE_MODULE].__spec__
    return spec.name if spec else os.path.splitext(os.path.basename(OUR_PATH))[0]


def stand_in_for_imports() -> None:
    """Has an import of the file that is running as the script give that very module, and not a second copy."""
    if MELEE_MODULE == "__main__":
        package, _, name = _import_name().rpartition(".")
        for alias in ("melee", _import_name()):
            sys.modules.setdefault(alias, sys.modules["__main__"])
        if package in sys.modules:
            setattr(sys.modules[package], name, sys.modules["__main__"])


def our_command() -> list[str]:
    """What runs this very melee's command line in a new process, from any folder."""
    name = _import_name()
    path = os.path.abspath(OUR_PATH)
    if not _IS_PACKAGE and "." not in name:
        return [sys.executable, "-P", path]
    home = os.path.normpath(os.path.join(path, *[os.pardir] * len(name.split("."))))
    code = f"import sys; sys.path.insert(0, {home!r}); from {name} import _main; del sys.path[0]; sys.exit(_main())"
    return [sys.executable, "-P", "-c", code]
