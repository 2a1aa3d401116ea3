"""An attempt may act on the news that it has been dropped, so that news waits for the sync."""

import contextvars
import threading
from pathlib import Path

from background.dropping_app import World, app, chat
from simulated_disk import Recorder
from support import wait_for

import melee


def test_an_attempt_hears_of_its_drop_only_once_that_is_on_disk(tmp_path):
    contexts, seen, gate = [], [], threading.Event()

    def is_cancelled():
        return contexts[0].copy().run(melee.cancelled)

    def before_sync(path):
        if Path(path).name == "store.sqlite-wal":
            seen.append(is_cancelled())

    World.act = lambda value: contexts.append(contextvars.copy_context()) or gate.wait(60)
    with Recorder(tmp_path / "disk") as recorder, app.open(data=recorder.root / "data"):
        chat.start("stream")
        wait_for(lambda: contexts)
        recorder.before_sync = before_sync
        chat.drop("cancel")
        was_cancelled = is_cancelled()
        gate.set()
    assert (seen[0], was_cancelled) == (False, True)
