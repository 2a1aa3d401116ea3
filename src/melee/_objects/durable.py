"""`Durable`, which users' classes are written on, and the type of handle that each class gets.

An instance holds no state of ours but its storage. All that it does goes through the running step. A method here
checks what the user gave and hands it to the `Step`: `Durable.timer` leads to `Step.set_timer`, and that to `Timer`.
"""

from __future__ import annotations

import builtins
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, ClassVar, Generic, Self, TypeGuard, cast, overload

from .._base import Json, Ts, checked_text, cross, seen_by_users, zoneinfo
from .._storage import ON_TIMER
from .._turns import Question, SummaryPage
from .clients import Client, as_outgoing, stream_of
from .handles import Address, Interface, address_of, object_id, query_host
from .log import Log
from .marks import is_method, projection_of
from .methods import CLIENT_HOOKS, UNRESERVED, Method
from .outbox import Outbox
from .outlines import class_fingerprint
from .slot import StepSlot
from .storage import Storage

_HEIR_MARK = "durable_class"


class _Inherited:
    """Stands in a subclass for a method that it inherits, so that `to=Child.show` knows it means Child."""

    def __init__(self, owner: type, name: str) -> None:
        self.owner = owner
        self.name = name

    def __get__(self, instance: object, asked: type) -> object:
        parent = super(self.owner, asked if instance is None else instance)
        found = getattr(parent, self.name)
        if instance is not None:
            return found
        marked = functools.wraps(found)(lambda *args, **named: found(*args, **named))
        setattr(marked, _HEIR_MARK, asked)
        return marked


def heir_of(method: object) -> type | None:
    """`Child`, for a `Child.show` that is inherited. Otherwise None."""
    return getattr(method, _HEIR_MARK, None)


def is_durable(value: object) -> TypeGuard[type[Durable]]:
    """Safe for any value of the app's. `isinstance` would ask a lazy proxy for its `__class__`."""
    return issubclass(type(value), type) and issubclass(cast(type, value), Durable)


def members_of(cls: type) -> dict[str, object]:
    """What the user's code defines on a durable class and its bases."""
    bases = [base for base in cls.__mro__ if base not in (Durable, object, Generic)]
    pairs = (pair for base in reversed(bases) for pair in vars(base).items())
    return {name: member for name, member in pairs if not isinstance(member, _Inherited)}


def interface_of(cls: type[Durable]) -> Interface:
    """The interface is made at its first use. It is never inherited, since a subclass has other methods."""
    if interface := vars(cls).get("_melee_interface"):
        return cast(Interface, interface)
    members = members_of(cls)
    methods = {name: Method(cls, name, member) for name, member in members.items() if is_method(member)}
    ours = vars(Durable).keys() - UNRESERVED
    # A method that cannot take a hook's arguments is the class's own, and is no hook.
    ours |= {hook for hook, given in CLIENT_HOOKS.items() if hook in methods and methods[hook].takes(len(given))}
    public = {name: method for name, method in methods.items() if not name.startswith("_") and name not in ours}
    interface = Interface(cls, methods, public)
    cls._melee_interface = interface
    return interface


def fingerprint_of(cls: type[Durable]) -> str:
    """A fingerprint of a class's source, as it was when the class was defined if it was taken then."""
    return vars(cls).get("_melee_fingerprint") or class_fingerprint(cls, members_of(cls))


def new_instance(cls: type[Durable], slot: StepSlot) -> Durable:
    """An instance, which does its work through whichever step is in the slot."""
    instance = object.__new__(cls)
    instance._melee_slot = slot
    instance._melee_storage = Storage(slot)
    return instance


def slot_of(instance: Durable) -> StepSlot:
    return instance._melee_slot  # noqa: SLF001


def addressee(method: Callable[..., object], user: str) -> tuple[Address, Method]:
    """The object and method behind `handle.method` or `self.method`."""
    owner = getattr(method, "__self__", None)
    address = address_of(type(owner).get(owner.id) if isinstance(owner, Durable) else owner)
    if address is None or method.__name__ not in address.interface.methods:
        raise TypeError(f'{user} takes a method of a handle, uncalled, as in Ride.get("r1").end, not {method!r}.')
    return address, address.interface.methods[method.__name__]


def _own_method(method: Callable[..., object], name: str, user: str) -> Method:
    """The method behind `self.method`, for an object of that name to run later."""
    if getattr(method, "__func__", None) in vars(Durable).values():
        raise TypeError(f"{user} takes a method that your class defines. Call {method.__name__} from one.")
    address, own = addressee(method, user)
    if address.name != name:
        raise TypeError(f"{user} takes a method of this object, such as self.done.")
    if inspect.iscoroutinefunction(own.function) or inspect.isgeneratorfunction(own.function):
        raise TypeError(f"{user} takes a plain def, and {own.title} is async or uses yield.")
    return own


@seen_by_users
class Record(dict[str, Any]):
    """A dict whose keys read as attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"There is no {name!r} here, only {', '.join(self)}.") from None


@seen_by_users
class _Page(list[Record]):
    """Rows from `list()`. Its `cursor` leads to the next page, and is None on the last."""

    cursor: str | None = None


class Durable:
    """A named, long-lived object with its own SQLite file and timers. Subclass it, and add methods."""

    _melee_interface: ClassVar[Interface]
    _melee_slot: StepSlot
    _melee_storage: Storage
    _melee_fingerprint: ClassVar[str]

    def __init__(self, *args: object, **named: object) -> None:
        raise TypeError(f'A durable object is not made by calling its class. Use {type(self).__name__}.get("an id").')

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        members = members_of(cls)
        for name, member in members.items():
            if is_method(member) and not name.startswith("_") and name not in vars(cls):
                setattr(cls, name, _Inherited(cls, name))
        # The source is read now, since by the time of the build it may no longer be what was imported.
        marks = [projection_of(member) for member in members.values() if is_method(member)]
        if any(mark and mark.version is None for mark in marks):
            cls._melee_fingerprint = class_fingerprint(cls, members)

    @classmethod
    def get(cls, id: str | tuple[str, ...], *, create: bool = True) -> Self:
        """A handle. Its first call creates the object, or with `create=False` raises NotFound."""
        interface = cls.__dict__.get("_melee_interface") or interface_of(cls)
        return interface.handle_type(Address(interface, object_id(id), create))  # type: ignore[return-value]

    @classmethod
    def list(
        cls,
        *,
        where: Mapping[str, object] | None = None,
        order_by: str | None = None,
        limit: int | None = None,
        cursor: str | None = None,
    ) -> _Page:
        """The objects of this class, oldest first. `where` and `order_by` name a projection's indexed fields."""
        question: Question = {"where": cross(where, "where"), "order_by": order_by, "limit": limit, "cursor": cursor}
        answer = cast(SummaryPage, query_host(cls.__name__, question))
        page = _Page(map(Record, answer["rows"]))
        page.cursor = answer["cursor"]
        return page

    @classmethod
    def count(cls, *, where: Mapping[str, object] | None = None) -> int:
        """How many objects of this class there are."""
        return cast(int, query_host(cls.__name__, {"count": True, "where": cross(where, "where")}))

    def setup(self) -> None:
        """Runs once, as a step of its own, when the object is created."""

    def on_load(self) -> None:
        """Runs each time an instance is made, to fill caches. It may only read."""

    def on_timer(self) -> None:
        """Runs when a timer fires that names no other method."""
        self.log.warning("has a timer, but its class has no on_timer")

    @property
    def id(self) -> str:
        return self._melee_slot.step.name.partition("/")[2]

    @property
    def storage(self) -> Storage:
        return self._melee_storage

    @property
    def outbox(self) -> Outbox:
        return Outbox(self._melee_slot, addressee, _own_method)

    @property
    def log(self) -> Log:
        return Log(self._melee_slot.step.name)

    @overload
    def timer(
        self,
        *,
        key: str | None = None,
        after: float | timedelta | None = None,
        at: float | datetime | None = None,
        every: float | timedelta | None = None,
        cron: str | None = None,
        tz: str | zoneinfo.ZoneInfo | None = None,
    ) -> None: ...
    @overload
    def timer(
        self,
        method: Callable[[*Ts], object],
        *args: *Ts,
        key: str | None = None,
        after: float | timedelta | None = None,
        at: float | datetime | None = None,
        every: float | timedelta | None = None,
        cron: str | None = None,
        tz: str | zoneinfo.ZoneInfo | None = None,
    ) -> None: ...
    def timer(
        self,
        method: Callable[..., object] = on_timer,
        *args: object,
        key: str | None = None,
        after: float | timedelta | None = None,
        at: float | datetime | None = None,
        every: float | timedelta | None = None,
        cron: str | None = None,
        tz: str | zoneinfo.ZoneInfo | None = None,
    ) -> None:
        """Sets a timer that runs `method(*args)`, by default `on_timer()`, in place of any other under its `key`.

        The key is by default the method's name. With `every` it repeats without drift, and with `cron` by the calendar.
        """
        step = self._melee_slot.step.alive()
        name, arguments = _timer_call(self, step.name, method, args)
        key = name if key is None else checked_text(key, "A timer's key")
        step.set_timer(key, name, arguments, after=after, at=at, every=every, cron=cron, tz=tz)

    def cancel_timer(self, key: str | Callable[..., object] = ON_TIMER) -> None:
        """Clears the timer under a key, or under a method's name, if it is set."""
        step = self._melee_slot.step.alive()
        if callable(key):
            key = ON_TIMER if key == self.on_timer else _own_method(key, step.name, "cancel_timer()").name
        step.change(step.effects.cancel_timer, checked_text(key, "A timer's key"))
        step.note("cancelled the timer", key)

    def timers(self) -> builtins.list[dict[str, Any]]:
        """The timers, soonest first, each with `key`, `method`, `args`, `at`, `every`, `cron` and `tz`."""
        step = self._melee_slot.step.alive()
        return [dict(timer.facts()) for timer in step.use(step.effects.timers, step.name)]

    def clients(self) -> builtins.list[Client]:
        """The clients that are connected, in the order in which they joined."""
        step = self._melee_slot.step
        return [Client(member, self._melee_slot) for member in step.use(step.members).values()]

    def broadcast(self, value: object, skip: Client | Iterable[Client] | None = None) -> None:
        """Sends to every client but those to `skip`, when this step is on disk."""
        step = self._melee_slot.step
        members = step.members()
        if skip is not None:
            for client in [skip] if isinstance(skip, Client) else skip:
                if not isinstance(client, Client):
                    raise TypeError(f"skip= takes a client or a list of them, not {skip!r}.")
                members.pop(stream_of(client), None)
        step.change(step.effects.sends.append, (list(members), as_outgoing(value)))
        if step.trace:
            noun = "client" if len(members) == 1 else "clients"
            step.note(f"broadcast to {len(members):,} {noun}", "", value)

    def destroy(self) -> None:
        """Deletes the object when this step commits. The next call makes a new one."""
        step = self._melee_slot.step
        step.change(step.effects.refuse_dropping_operation, step.name, "destroy()", step.host.is_cancellable)
        if not step.destroyed:
            self._melee_slot.save_changes()  # so that only a later change in place is taken for one after the end
        step.destroyed = True
        step.note("destroyed its object")


def _timer_call(
    instance: Durable, name: str, method: Callable[..., object], args: Sequence[object]
) -> tuple[str, list[Json]]:
    """The name of the method that a timer is to call, and copies of its arguments."""
    if method in (Durable.on_timer, instance.on_timer) and not args:  # even if the class has no on_timer
        return ON_TIMER, []
    if not hasattr(method, "__self__"):
        raise TypeError(f"timer() takes a method, uncalled, as in self.timer(self.remind, after=60), not {method!r}.")
    own = _own_method(method, name, "timer()")
    return own.name, own.arguments(args)
