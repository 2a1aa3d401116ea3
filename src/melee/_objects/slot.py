"""What an instance has of melee's: its running step, and what is known of the values in its `storage`.

The table `_melee_values` is the truth, for `get`, `put` and stored fields alike. An assignment is written to it at
once. A change in place cannot be, since nothing reports it. So the step *holds* each mutable value that it has read,
and saves those that have changed before anything can look at the table.
"""

from __future__ import annotations

from collections.abc import Callable

from .._base import loads
from .step import Step

_INDIRECT_SQL = "SELECT 1 FROM {}.sqlite_schema WHERE name <> '_melee_values' AND sql LIKE '%_melee_values%'"


class HeldValue:
    """A field's mutable value, for as long as one step has it."""

    __slots__ = ("encode", "text", "value")

    def __init__(self, value: object, text: str, encode: Callable[[object], str]) -> None:
        self.value = value
        self.text = text  # its JSON as it was read or last saved
        self.encode = encode


class StepSlot:
    """Holds an instance's latest step. What users keep across steps, such as `self.storage`, finds the step here."""

    __slots__ = ("_has_indirect_reader", "cached", "held", "step")
    step: Step

    def __init__(self) -> None:
        # The fields' immutable values, each with its text if it is stored. A step that is undone drops the instance.
        self.cached: dict[str, tuple[object, str | None]] = {}
        self.held: dict[str, HeldValue] = {}
        self._has_indirect_reader: bool | None = None  # None until it has been looked up

    def read(self, key: str) -> str | None:
        """The JSON text under a key."""
        step = self.step.alive()
        return step.use(step.db.value, key)

    def write(self, key: str, text: str) -> None:
        step = self.step.alive()
        step.change(step.db.put_value, key, text)

    def write_field(self, name: str, text: str) -> None:
        """Shows the timeline the JSON too, since that cannot abridge a typed value."""
        self.write(name, text)
        if self.step.trace:
            self.step.note("put", name, loads(text)[0])

    def hold(self, key: str, held: HeldValue) -> None:
        self.held[key] = held
        self._has_indirect_reader = None  # SQL that ran while nothing was held may have made one

    def detach(self, key: str) -> None:
        """Has a field read anew at its next use. The value that it had is no longer saved."""
        self.cached.pop(key, None)
        self.held.pop(key, None)

    def detach_all(self) -> None:
        self.cached.clear()
        self.held.clear()

    def save(self, key: str) -> None:
        """Writes the value that is held under a key, if it has changed."""
        held = self.held[key]
        text = held.encode(held.value)
        if text != held.text:
            self.write_field(key, text)
            held.text = text

    def save_changes(self) -> None:
        for key in list(self.held):
            self.save(key)

    def save_changes_before(self, sql: str) -> None:
        """Saves only if users' SQL may read the values, since a loop of other SQL must not encode them each time."""
        if "_melee_values" in sql.lower():
            self._has_indirect_reader = None  # it may be making a view or a trigger
        else:
            if self._has_indirect_reader is None:
                db = self.step.db
                schemas = ["main", "temp"] if db.has_own_state else ["main"]  # a look would make a temp schema
                self._has_indirect_reader = any(self.step.use(db.run, _INDIRECT_SQL.format(each)) for each in schemas)
            if not self._has_indirect_reader:
                return
        self.save_changes()
