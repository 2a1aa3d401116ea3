"""The pages that the objects' files may lack, as `store.layers`.

A row of `pages` always wins over the file. So a file may be behind, or torn, and there is nothing to recover.
Pages are grouped in *layers*, and a later layer wins. An object usually has one. A step too large for memory fills
another, which has no object until that step commits. A layer that no object or running step has is garbage.
"""

from __future__ import annotations

import time
from typing import Protocol

from .._sqlite import Database, RunSql
from .schema import PAGE_BITS, StoreAccess

_PUT_PAGE = "INSERT INTO pages VALUES (?1, ?2) ON CONFLICT DO UPDATE SET data = ?2"


class _LayerStore(StoreAccess, Protocol):
    db: Database  # the writing connection, which is replaced when the store is opened anew


class Backlog:
    """What the checkpointer needs to know of an object that has pages in the store."""

    def __init__(self) -> None:
        self.changed: set[int] = set()  # the pages that were written since the last copy to its file began
        self.is_copied = False  # whether its file is current, though not yet synced
        self.at = time.monotonic()  # when it was last written
        self.retry_at = 0.0


class StagedPages:
    """What a step that is too large for memory has put in a layer of its own."""

    def __init__(self, layer: int) -> None:
        self.layer = layer
        self.pages: set[int] = set()


class LayerTable:
    """The store's lock guards every attribute. A method that changes rows runs inside the store's `write`."""

    def __init__(self, store: _LayerStore) -> None:
        self._store = store
        self.backlogs: dict[int, Backlog] = {}  # by the object's number, the least recently written first
        self.staging: set[int] = set()  # the layers that running steps are filling
        self._top_layers: dict[int, int] = {}  # a cache, by the object's number
        self._last_layer = 0

    def load(self, run: RunSql) -> None:
        """Takes in what the disk has, each time that the store is opened."""
        for (number,) in run("SELECT object FROM layers WHERE object NOT NULL"):
            self.backlogs.setdefault(number, Backlog()).is_copied = False
        self._last_layer = max(self._last_layer, run("SELECT coalesce(max(id), 0) FROM layers")[0][0])
        self.clear_cache()

    def clear_cache(self) -> None:
        """For when rows may have been lost, as in a rollback."""
        self._top_layers.clear()

    def new_layer(self, number: int | None) -> int:
        self._last_layer += 1  # no id is used twice, even if its row is lost, since a step may still have it
        self._store.run("INSERT INTO layers VALUES (?, ?)", self._last_layer, number)
        return self._last_layer

    def put_pages(self, layer: int, pages: dict[int, bytes]) -> None:
        first = layer << PAGE_BITS
        if len(pages) > 4:  # for fewer, a cursor of its own would cost more than it saves
            return self._store.db.run_many(_PUT_PAGE, [(first + page, data) for page, data in pages.items()])
        for page, data in pages.items():
            self._store.db.run(_PUT_PAGE, first + page, data)

    def has_row_for(self, number: int, pages: dict[int, bytes]) -> bool:
        """Whether `pages` is a single page that already has a row, so that writing it needs no new room."""
        return len(pages) == 1 and number in self._top_layers and pages.keys() <= self.backlogs[number].changed

    def commit_pages(self, number: int, pages: dict[int, bytes], staged: StagedPages | None) -> None:
        """Makes these an object's pages, along with the pages that its step has `staged` in a layer of its own."""
        backlog = self.backlogs.pop(number, None) or Backlog()
        self.backlogs[number] = backlog  # so that the backlogs stay in the order of their last write
        backlog.changed.update(pages)
        backlog.is_copied = False
        backlog.at = time.monotonic()
        if staged:
            backlog.changed.update(staged.pages)
            self._store.run("UPDATE layers SET object = ? WHERE id = ?", number, staged.layer)
            self._top_layers[number] = staged.layer
        elif number not in self._top_layers:
            [(layer,)] = self._store.run("SELECT max(id) FROM layers WHERE object = ?", number)
            self._top_layers[number] = layer or self.new_layer(number)
        self.put_pages(self._top_layers[number], pages)

    def garbage(self) -> set[int]:
        return {layer for (layer,) in self._store.run("SELECT id FROM layers WHERE object IS NULL")} - self.staging

    def drop_layer(self, layer: int, number: int | None) -> None:
        self._store.run("DELETE FROM layers WHERE id = ?", layer)
        self._top_layers.pop(number or 0, None)

    def forget_pages(self, number: int) -> None:
        """For an object that has no layer any more."""
        self.backlogs.pop(number, None)
        self._top_layers.pop(number, None)
