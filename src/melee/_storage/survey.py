"""Goes round the objects' files, a few at a time, and keeps `store.damage` true.

whole.py says what counts as damage. A look changes no file, and any thread may take one.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from .._base import BATCH, Outage, is_out_of_descriptors
from .._sqlite import is_transient, storage_error
from .object_files import FileState
from .pages import object_snapshot
from .store import Store
from .whole import APP_DB, AppDbTerms, app_db_damage

_ALL_FILES = 2**62  # a count that no folder reaches


class Survey:
    """The round of one store. Each look goes on where the last one stopped."""

    FILES_EACH_SECOND = 250  # that a server looks at in the background
    FILES_AT_ONCE = 5000  # that a server looks at for `status`

    def __init__(self, store: Store) -> None:
        self._store = store
        self._last = 0  # the number of the object at which the round has arrived

    def look(self, count: int = _ALL_FILES, *, deep: bool = False) -> None:
        """Looks at the next `count` files. If there are no more than that in all, it looks at every one."""
        last = self._last
        left = count
        while left:
            sql = "WHERE number > ? ORDER BY number LIMIT ?"
            states = self._store.files.states(sql, last, min(left, BATCH))
            if not states:
                return self._end_round(count, deep)
            for state in states:
                self._examine(state, deep)
            last = states[-1].number
            left -= len(states)
        self._last = last

    def _end_round(self, count: int, deep: bool) -> None:
        was_partial = bool(self._last)
        self._last = 0
        if was_partial:
            self.look(count, deep=deep)
        if not was_partial or self._last:  # otherwise that look has ended another round, and done all this
            self.look_again(count)
            for name in self._store.files.unknown_names():
                self._examine_name(name)

    def look_again(self, count: int) -> None:
        """Looks at files that are known to be damaged, since they may have been put right."""
        for name in list(self._store.damage)[:count]:
            if name != APP_DB:
                self._examine_name(name)

    def confirm(self, parts: Iterable[str]) -> None:
        """Looks at every page of the parts in which a check or a backup has found damage."""
        for part in parts:
            if part == APP_DB:
                self._examine_app_db(deep=True)
            else:
                self._examine_name(part, deep=True)

    def _examine_app_db(self, *, deep: bool) -> None:
        terms = functools.partial(AppDbTerms.of, self._store.run)
        self._store.note_damage(APP_DB, app_db_damage(self._store.folder, terms, deep=deep))

    def _examine_name(self, name: str, *, deep: bool = False) -> None:
        for state in self._store.files.states("WHERE name = ?", name):
            return self._examine(state, deep)
        unknown = self._store.files.unknown(name)
        self._store.note_damage(name, unknown.message if unknown else None)

    def _examine(self, state: FileState, deep: bool) -> None:
        """A file that was damaged is whole again only if every page is."""
        store = self._store
        cause = None
        try:
            store.files.verify(state)
            if deep or state.name in store.damage:
                with object_snapshot(store, state.name, deep=True):
                    pass
        except OSError as error:
            if is_out_of_descriptors(error):
                return
            cause = storage_error(store.folder.object_path(state.name), error).message
        except Outage as outage:
            if is_transient(outage):
                return
            cause = outage.message
        # If a checkpoint, a rename or a deletion came meanwhile, then the look proves nothing.
        if cause is None or store.files.states("WHERE number = ?", state.number) == [state]:
            store.note_damage(state.name, cause)

    def damage(self, count: int = _ALL_FILES, *, deep: bool = False) -> dict[str, str]:
        """Every part that is known to be damaged after a `look`, with the cause."""
        self.look(count)
        self._examine_app_db(deep=deep)
        return dict(sorted(self._store.damage.copy().items(), key=lambda part: part[0] != APP_DB))
