"""Opens the store.

A new folder gets an empty store, and one of format 1 is upgraded. A store that should be there and is not is never
made anew, unless an operator asks for it to be rebuilt.
"""

from __future__ import annotations

from .folder import Folder
from .layout import BACKUP_MARK, FORMAT
from .store import Store
from .upgrading import finish_upgrade, start_upgrade
from .whole import refuse_lost_store

# A backup's operations may have run since it was taken, so opening it marks them as "restored". An at-most-once
# operation then gives UNKNOWN, and does not run again.
_MARK_OPERATIONS = "UPDATE jobs SET body = json_set(body, '$.restored', json('true')) WHERE kind = 'operation'"


def open_store(folder: Folder) -> Store:
    """The store of a folder that this process has claimed."""
    folder.use_reserve(2**16)  # SQLite needs some room to open it
    if folder.needs_upgrade():
        start_upgrade(folder)
    else:
        refuse_lost_store(folder)
    if folder.check_format() != FORMAT:
        folder.write_format()
    store = Store(folder)
    try:
        if folder.exists(folder / "registry.sqlite"):
            finish_upgrade(store)
        if folder.exists(folder / BACKUP_MARK):
            store.change(_MARK_OPERATIONS)
            store.sync()
            folder.remove(folder / BACKUP_MARK)
        if folder.durable:
            store.empty_wal()  # which has the main file say that it needs its log
            folder.keep_reserve()
    except BaseException:
        store.close(clean=False)
        raise
    return store
