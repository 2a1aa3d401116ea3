"""What an operator does to many objects at once, or to the log: forgets a consumer, reindexes, and resets."""

from __future__ import annotations

from collections.abc import Iterable

from .._base import BadInput
from .._sqlite import versions_of
from .._storage import Cursors, ObjectQuery, Task
from .._worker import Owner, ReadModel
from .listings import list_objects
from .repairs import has_own_folder
from .results import ReindexResult
from .time_travel import time_travelling


def forget_consumer(worker: Owner, name: str) -> bool:
    """Drops a consumer's cursors, except that of the topic that the code has it read. Says whether there were any."""
    declared = worker.program.consumers.get(name)
    topic = declared.topic if declared else None
    forgotten = worker.app_db.exists() and Cursors(worker.app_db.run).forget(name, but_topic=topic)
    if topic and not forgotten:
        raise BadInput(f"The code still has the consumer {name}. Remove it there first.", 409)
    for other in worker.program.consumers:  # another consumer may have been waiting for this one to go
        worker.agenda.plan(Task("consumer", other), 0)
    worker.objects.sweeps.plan(worker.now())
    return bool(forgotten)


def reindex_share(worker: Owner, class_names: Iterable[str], part: int, parts: int) -> ReindexResult:
    count = 0
    failed = []
    for class_name in class_names:
        ids = worker.store.objects.ids(class_name, part, parts)
        count += len(ids)
        failed += ReadModel(worker.steps, class_name).rebuild(ids, even_fresh=True)
    return {"reindexed": count - len(failed), "failed": failed}


def reset_one_class(worker: Owner, class_name: str) -> int:
    """Deletes the objects of a class, and gives their number."""
    if has_own_folder(worker, class_name):
        files = worker.folder.object_paths(class_name)
    elif class_name in worker.program.classes or list_objects(worker, ObjectQuery(class_name=class_name), limit=1):
        files = []
    else:
        raise BadInput(f"On this disk, {class_name} names the files of another class. Nothing was deleted.", 409)
    with worker.checkpointer.deleting():
        count = worker.objects.reset(worker.store, class_name, [path for _, path in files])
    if built := worker.program.classes.get(class_name):
        worker.backups.forget(lambda version: version.startswith(versions_of(built.schema)))
    worker.driver.data_was_reset()
    return count


def reset_everything(worker: Owner) -> int:
    """Deletes every object, empties app.db and goes back to the real time. Gives the number of objects."""
    with time_travelling(worker, may_be_in_step=True):
        files = worker.folder.object_paths(None)
        with worker.checkpointer.deleting():
            count = worker.objects.reset(worker.store, None, [path for _, path in files])
        worker.clock.ahead = 0
        worker.share_clock(worker.program)
        worker.store.sync()  # before the backups go, or a crash could leave a setting that names a deleted backup
        worker.backups.prune(kept=0)
        if worker.app_db.exists():
            with worker.checkpointer.deleting():
                worker.app_db.empty(migrate=not worker.driver.has_stale_code())
        worker.driver.data_was_reset()
        return count
