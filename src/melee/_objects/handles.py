"""A handle stands for an object by its name alone, and finds its host anew at each call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NoReturn, Self
from urllib.parse import quote

from .._base import MAX_CALL, MELEE_MODULE, Error, T, checked_text, seen_by_users
from .._turns import (
    Host,
    QueryAnswer,
    Question,
    TurnedAway,
    after_restore,
    as_guest,
    find_host,
    on_trio_thread,
    this_thread,
)
from .methods import Method


class Interface:
    """The methods of one durable class, and the type of its handles."""

    def __init__(self, cls: type, methods: dict[str, Method], public: dict[str, Method]) -> None:
        self.cls = cls
        self.name = cls.__name__
        self.methods = methods  # the private ones too, which an object may send to itself
        self.public = public
        self.is_built = False  # whether any app has had this very class
        namespace = {"__slots__": (), "__module__": MELEE_MODULE}
        forwarders = {name: _forwarder(method) for name, method in public.items()}
        self.handle_type: type[Handle] = type(f"{self.name}Handle", (Handle,), namespace | forwarders)

    def __deepcopy__(self, memo: object) -> Self:
        """A deep copy of a handle stands for the same object, of the same class."""
        return self


class Address:
    """Which object a handle stands for. A handle keeps this out of sight, since its own names are the users'."""

    __slots__ = ("create", "id", "interface", "name")

    def __init__(self, interface: Interface, id: str, create: bool) -> None:
        self.interface = interface
        self.id = id
        self.create = create  # whether a call may create the object
        self.name = f"{interface.name}/{id}"

    def host(self) -> Host:
        """The host to ask now."""
        class_name = self.interface.name
        host = find_host(class_name)
        if this_thread.lease is None and not host.sandboxed:
            if on_trio_thread():
                raise Error(
                    f"A call to {self.name} would block Trio's thread. "
                    "From async code, write `await melee.call(handle.method, *args)`."
                )
            if host.replacement:
                host = after_restore(host, functools.partial(find_host, class_name))
            if not self.interface.is_built:
                self._refuse_older_class(host)
        return host

    def ask(self, question: Callable[[Host], T]) -> T:
        try:
            return question(self.host())
        except TurnedAway:  # the host is stopping and did not begin, so its successor is asked
            return question(self.host())

    def _refuse_older_class(self, host: Host) -> None:
        """In a notebook, a class's cell may be run again without the one that opens the app."""
        if repr(host.program.class_type(self.interface.name)) == repr(self.interface.cls) and not this_thread.importing:
            raise Error(
                f"{self.interface.name} has been defined again, and the open app still has the earlier one. "
                "Make the App again, and open that."
            )


@seen_by_users
class Handle:
    """Stands for an object, whether or not that exists. Each class has a subclass with its public methods."""

    __slots__ = ("_address",)

    def __init__(self, address: Address) -> None:
        self._address = address

    @property
    def id(self) -> str:
        return self._address.id

    def __getattr__(self, name: str) -> NoReturn:
        interface = self._address.interface
        offered = ", ".join(["id", *interface.public])
        raise AttributeError(f"A handle to {interface.name} has no {name!r}. It has {offered}.", name=name, obj=self)

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return type(self), (self._address,)

    def __repr__(self) -> str:
        return f"{self._address.interface.name}.get({self.id!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and other._address.name == self._address.name

    def __hash__(self) -> int:
        return hash(self._address.name)


def address_of(value: object) -> Address | None:
    """What a handle stands for, or None if the value is no handle."""
    return value._address if isinstance(value, Handle) else None  # noqa: SLF001


def _forwarder(method: Method) -> Callable[..., object]:
    """The method of a handle that calls a method of its object."""

    def forward(handle: Handle, /, *args: object, **named: object) -> object:
        arguments = method.arguments(args, named, MAX_CALL) if args or named or method.labels else []
        address = handle._address  # noqa: SLF001
        result = address.ask(lambda host: host.call(address.name, method.name, arguments, address.create))
        codec = method.types.result
        return codec.read(result) if codec else result

    forward.__name__ = method.name
    forward.__doc__ = method.function.__doc__
    return forward


def query_host(class_name: str, question: Question) -> QueryAnswer:
    with as_guest(lambda: find_host(class_name)) as host:
        return host.query(class_name, question)


def object_id(id: str | tuple[str, ...]) -> str:
    if isinstance(id, tuple):
        id = "/".join(quote(checked_text(part, "A part of an id"), safe="") for part in id)
    return checked_text(id, "An id")
