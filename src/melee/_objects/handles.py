"""A handle stands for an object by its name alone, and finds its host anew at each call."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar, NoReturn
from urllib.parse import quote

from .._base import Error, T, checked_text, seen_by_users
from .._turns import Host, TurnedAway, after_restore, find_host, on_trio_thread, this_thread
from .methods import Method


@seen_by_users
class Handle:
    """Stands for an object, whether or not that exists. Each class has a subclass with its public methods."""

    __slots__ = ("_create", "_id", "_name")
    _class_name: ClassVar[str]
    _methods: ClassVar[dict[str, Method]]  # the private ones too, which an object may send to itself
    _public: ClassVar[dict[str, Method]]
    _class: ClassVar[type]
    _is_built: ClassVar[bool] = False  # whether any app has had this very class

    def __init__(self, id: str, create: bool) -> None:
        self._id, self._create, self._name = id, create, f"{self._class_name}/{id}"

    @property
    def id(self) -> str:
        return self._id

    def __getattr__(self, name: str) -> NoReturn:
        offered = ", ".join(["id", *self._public])
        raise AttributeError(f"A handle to {self._class_name} has no {name!r}. It has {offered}.", name=name, obj=self)

    def __repr__(self) -> str:
        return f"{self._class_name}.get({self._id!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and other._name == self._name

    def __hash__(self) -> int:
        return hash(self._name)

    def _host(self) -> Host:
        host = find_host(self._class_name)
        if this_thread.lease is None and not host.sandboxed:
            if on_trio_thread():
                raise Error(
                    f"A call to {self._name} would block Trio's thread. "
                    "From async code, write `await melee.call(handle.method, *args)`."
                )
            if host.replacement:
                host = after_restore(host, lambda: find_host(self._class_name))
            if not self._is_built:
                self._refuse_older_class(host)
        return host

    def _ask(self, question: Callable[[Host], T]) -> T:
        try:
            return question(self._host())
        except TurnedAway:  # the host is stopping and did not begin, so its successor is asked
            return question(self._host())

    def _refuse_older_class(self, host: Host) -> None:
        """In a notebook, a class's cell may be run again without the one that opens the app."""
        built = host.program.classes.get(self._class_name)
        if built and repr(built.type) == repr(self._class) and not this_thread.importing:
            raise Error(
                f"{self._class_name} has been defined again, and the open app still has the earlier one. "
                "Make the App again, and open that."
            )


def object_id(id: str | tuple[str, ...]) -> str:
    if isinstance(id, tuple):
        id = "/".join(quote(checked_text(part, "A part of an id"), safe="") for part in id)
    return checked_text(id, "An id")
