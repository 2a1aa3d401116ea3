"""Records each change that a real worker makes to its files, and says what a crash after any of them leaves.

The disk promises only what POSIX does. A file's bytes are safe once the file is synced, and its name once the
folder that holds it is synced. A rename is atomic, and that of a folder takes its contents along.
"""

import contextlib
import itertools
import os
import random
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import apsw
from internals import internals
from stored_data import sandbox_on
from support import LONG

FOLDER, GONE = "folder", "gone"  # what a name may stand for, other than a file's number
SECTOR = 512
CRASHES = {
    "a dead process": lambda disk, point: disk.after_death(),
    "lost power": lambda disk, point: disk.after_power_loss(),
    "lost power with torn writes": lambda disk, point: disk.after_power_loss(random.Random(point)),
}


class Event(NamedTuple):
    kind: str  # a method of Disk, or "note" for what the test saw at that moment
    path: str
    args: tuple = ()
    by: str = "melee"
    thread: str = ""


class _Folder:
    """A folder, under whatever name. A name on the drive is a pair of one of these and a word."""


def _write(content, offset, data):
    """Writes to a bytearray, or with no data truncates it."""
    content.extend(bytes(max(0, offset - len(content))))
    content[offset : None if data is None else offset + len(data)] = data or b""


def _relink(names, changes):
    names.update(changes)
    for path in [path for path, file in changes.items() if file == GONE]:
        del names[path]


class Disk:
    """Files as the system's cache has them, and as the drive has them."""

    def __init__(self, events=()):
        self.names, self.safe_names, self.unsynced_names = {}, {}, []
        self.folders = {"": _Folder()}
        self.contents, self.safe_contents, self.unsynced_writes = [], [], []
        for event in events:
            self.apply(event)

    def apply(self, event):
        if event.kind != "note":
            getattr(self, event.kind)(event.path, *event.args)

    def _name(self, changes):
        _relink(self.names, changes)
        self.unsynced_names.append(
            {
                (self.folders[os.path.dirname(path)], os.path.basename(path)): (
                    self.folders[path] if file == FOLDER else file
                )
                for path, file in changes.items()
            }
        )

    def mkdir(self, path):
        self.folders[path] = _Folder()
        self._name({path: FOLDER})

    def create(self, path):
        self._name({path: len(self.contents)})
        self.contents.append(bytearray())
        self.safe_contents.append(b"")
        self.unsynced_writes.append([])

    def rename(self, path, new):
        if self.names[path] == FOLDER:
            self.folders[new] = self.folders[path]
            for table in (self.names, self.folders):
                for name in [name for name in table if name.startswith(f"{path}/")]:
                    table[new + name.removeprefix(path)] = table.pop(name)
        self._name({path: GONE, new: self.names[path]})

    def unlink(self, path):
        self._name({path: GONE})

    def write(self, path, file, offset, data):
        _write(self.contents[file], offset, data)
        self.unsynced_writes[file].append((offset, data))

    def sync(self, path, file):
        self.safe_contents[file], self.unsynced_writes[file] = bytes(self.contents[file]), []

    def sync_folder(self, path):
        covered, synced, left = set(), [], []
        for changes in reversed(self.unsynced_names):  # a rename takes along what led up to it in the other folder
            if any(name[0] is self.folders[path] or name in covered for name in changes):
                covered |= set(changes)
                synced.insert(0, changes)
            else:
                left.insert(0, changes)
        for changes in synced:
            _relink(self.safe_names, changes)
        self.unsynced_names = left

    def hasten_last_name(self):
        """Has the latest change of names reach the drive ahead of the others that wait."""
        _relink(self.safe_names, self.unsynced_names.pop())

    def after_death(self):
        """What a dead process leaves: everything that it wrote."""
        return _image(self.names, self.contents.__getitem__)

    def after_power_loss(self, random=None):
        """Only what was synced. With `random`, also some of the rest, in which a write may be torn at a sector."""
        names = dict(self.safe_names)
        for changes in self.unsynced_names if random else ():
            if random.random() < 0.5:
                _relink(names, changes)

        def content(file):
            kept, share = bytearray(self.safe_contents[file]), random and random.choice([0, 0.5, 0.9, 1])
            for offset, data in self.unsynced_writes[file] if random else ():
                if random.random() < share:
                    _write(kept, offset, data)
                elif data:
                    _write(
                        kept, offset, data[: max(0, random.randrange(len(data)) // SECTOR * SECTOR - offset % SECTOR)]
                    )
            return kept

        return _image(dict(_paths(names, self.folders[""])), content)


def _paths(names, top, prefix=""):
    for (folder, word), file in names.items():
        if folder is top:
            yield prefix + word, FOLDER if isinstance(file, _Folder) else file
            if isinstance(file, _Folder):
                yield from _paths(names, file, f"{prefix}{word}/")


def _image(names, content):
    """Each path that can be reached, with its bytes, or None for a folder."""
    image = {"": None}
    for path, file in sorted(names.items()):
        if os.path.dirname(path) in image:
            image[path] = None if file == FOLDER else bytes(content(file))
    return image


def lay_out(image, root):
    """Makes real files of an image."""
    for path, content in image.items():
        if content is None:
            (root / path).mkdir()
        else:
            (root / path).write_bytes(content)
        if path.endswith("-wal"):  # SQLite writes its index through a memory map, and must not trust what is left
            (root / f"{path[:-4]}-shm").write_bytes(b"stale" * 100)


def history_of(root):
    """Events that make what is in a real folder, and put it all on disk."""
    events, files = [], itertools.count()
    for real in sorted(root.rglob("*")):
        path = real.relative_to(root).as_posix()
        if real.is_dir():
            events.append(Event("mkdir", path))
        elif not path.endswith("-shm"):
            file = next(files)
            events += [Event("create", path), Event("write", path, (file, 0, real.read_bytes()))]
            events.append(Event("sync", path, (file,)))
        events.append(Event("sync_folder", os.path.dirname(path)))
    return events


def _content(path):
    """The reserve only takes up room, so it counts as empty."""
    return b"" if path.name == "reserve" else path.read_bytes()


class Recorder:
    """While it is entered, adds to `events` what SQLite and Python do under `root`, which it makes.

    Given earlier events, it starts from what a process that died after them left. `before_sync(path)` may hold up
    the thread that is about to sync, unless that is SQLite's doing.
    """

    def __init__(self, root, events=()):
        self.root, self.events, self.disk = root, list(events), Disk(events)
        self.lock, self.before_sync = threading.RLock(), lambda path: None
        lay_out(self.disk.after_death(), root)

    def __enter__(self):
        self._undo = contextlib.ExitStack()
        self._undo.callback(_Vfs(self).unregister)
        for name in ("mkdir", "rename", "replace", "unlink", "rmdir"):
            self._undo.enter_context(mock.patch.object(os, name, self._naming(name, getattr(os, name))))
        for name in ("fsync", "fdatasync"):
            self._undo.enter_context(mock.patch.object(os, name, self._sync, create=True))
        self._open, self._pwrite = os.open, os.pwrite
        self._undo.enter_context(mock.patch.multiple(os, open=self._recorded_open, pwrite=self._recorded_pwrite))
        self._undo.enter_context(mock.patch.object(internals.Store, "_commit", self._noting(internals.Store._commit)))
        return self

    def _noting(self, commit):
        """Notes where a commit that several steps share begins and ends, for `points_in_shared_commits`."""

        def noted(store):
            is_shared = store.wal.commits - store.wal.written > 1
            if is_shared:
                self.note("sharing")
            commit(store)
            if is_shared:
                self.note("shared")

        return noted

    def __exit__(self, kind, *_):
        self._undo.close()
        if kind is None:
            self._notice_plain_files()
            real = {self.inside(path): None if path.is_dir() else _content(path) for path in self._walk()}
            assert real == self.disk.after_death(), "a change to the files went unrecorded"

    def _walk(self):
        for folder, _, names in os.walk(self.root):
            yield from (Path(folder, name) for name in ["", *names] if not name.endswith("-shm"))

    def inside(self, path):
        """The path from the root, or None if it lies elsewhere."""
        path = Path(path)
        return "/".join(path.relative_to(self.root).parts) if path.is_relative_to(self.root) else None

    def add(self, kind, path, *args, by="melee"):
        with self.lock:
            self.events.append(Event(kind, path, args, by, threading.current_thread().name))
            self.disk.apply(self.events[-1])

    def note(self, what, *details):
        self.add("note", what, *details)

    def _notice_plain_files(self):
        """Finds the writes of Python's file objects by their result. Opening a database would drop its locks."""
        for real in self._walk():
            if not real.name.endswith((".sqlite", ".draft", "-wal")) and real.is_file():
                if (path := self.inside(real)) not in self.disk.names:
                    self.add("create", path)
                file, content = self.disk.names[path], _content(real)
                if len(content) < len(self.disk.contents[file]):
                    self.add("write", path, file, len(content), None)
                if content != self.disk.contents[file]:
                    self.add("write", path, file, 0, content)

    def _naming(self, name, real):
        kind = {"replace": "rename", "rmdir": "unlink"}.get(name, name)

        def call(*args, **named):
            paths = [self.inside(path) for path in args[: 1 + (kind == "rename")]]
            if named.get("dir_fd") is not None:  # as shutil.rmtree gives it
                paths = [os.path.join(folder, args[0]) for folder, _ in self._names_of(named["dir_fd"])] or [None]
            if paths[0] is None or paths[0].endswith("-shm"):
                return real(*args, **named)
            with self.lock:
                self._notice_plain_files()
                real(*args, **named)
                self.add(kind, *paths)

        return call

    def _recorded_open(self, name, flags, *args, **named):
        if not flags & os.O_CREAT or (path := self.inside(name)) is None:
            return self._open(name, flags, *args, **named)
        with self.lock:
            descriptor = self._open(name, flags, *args, **named)
            if path not in self.disk.names:
                self.add("create", path)
            return descriptor

    def _recorded_pwrite(self, descriptor, data, offset):
        with self.lock:
            written = self._pwrite(descriptor, data, offset)
            for path, file in self._names_of(descriptor):
                self.add("write", path, file, offset, bytes(data[:written]))
            return written

    def _sync(self, descriptor):
        for path, _ in self._names_of(descriptor):
            self.before_sync(path)
        with self.lock:
            self._notice_plain_files()
            for path, file in self._names_of(descriptor):
                self.add("sync_folder", path) if file == FOLDER else self.add("sync", path, file)

    def _names_of(self, descriptor):
        with self.lock:
            opened, names = os.fstat(descriptor), [("", FOLDER), *self.disk.names.items()]
            return [(path, file) for path, file in names if os.path.samestat(opened, os.stat(f"{self.root}/{path}"))]


class _Vfs(apsw.VFS):
    _numbers = itertools.count()

    def __init__(self, recorder):
        self.recorder = recorder
        super().__init__(f"recording-{next(self._numbers)}", "unix", makedefault=True)

    def unregister(self):
        super().unregister()
        apsw.set_default_vfs("unix")

    def xOpen(self, name, flags):
        path = name and self.recorder.inside(name if isinstance(name, str) else name.filename())
        if path is None:
            return apsw.VFSFile("unix", name, flags)
        with self.recorder.lock:
            return _File(self.recorder, path, name, flags)

    def xDelete(self, name, sync_folder):
        with self.recorder.lock:
            super().xDelete(name, False)
            if path := self.recorder.inside(name):
                self.recorder.add("unlink", path, by="SQLite")
                if sync_folder:
                    self.recorder.add("sync_folder", os.path.dirname(path), by="SQLite")


class _File(apsw.VFSFile):
    def __init__(self, recorder, path, name, flags):
        # SQLite's own VFS syncs the folder along with the first sync of a journal that it may have created.
        self.owes_folder = flags[0] & apsw.SQLITE_OPEN_CREATE and not flags[0] & apsw.SQLITE_OPEN_MAIN_DB
        super().__init__("unix", name, flags)
        if path not in recorder.disk.names:
            recorder.add("create", path, by="SQLite")
        self.recorder, self.path, self.file = recorder, path, recorder.disk.names[path]

    def xWrite(self, data, offset):
        with self.recorder.lock:
            super().xWrite(data, offset)
            self.recorder.add("write", self.path, self.file, offset, bytes(data), by="SQLite")

    def xTruncate(self, size):
        with self.recorder.lock:
            super().xTruncate(size)
            self.recorder.add("write", self.path, self.file, size, None, by="SQLite")

    def xSync(self, flags):
        self.recorder.add("sync", self.path, self.file, by="SQLite")
        if self.owes_folder:
            self.owes_folder = False
            self.recorder.add("sync_folder", os.path.dirname(self.path), by="SQLite")


# Crashes. A point is the number of events that came before one.


def notes(events, what):
    return [event.args for event in events if event.kind == "note" and event.path == what]


def points_after(events, what):
    return [point for point, event in enumerate(events, 1) if (event.kind, event.path) == ("note", what)]


def points_of(events, kind, pattern="*"):
    """The points just after melee itself, and not SQLite, has done that to such a path."""
    chosen = ((point, event) for point, event in enumerate(events, 1) if (event.kind, event.by) == (kind, "melee"))
    return [point for point, event in chosen if Path("/", event.path).match(pattern)]


def points_in_shared_commits(events):
    """The points from just before to just after each commit that several steps share."""
    spans = zip(points_after(events, "sharing"), points_after(events, "shared"), strict=True)
    points = [point for start, end in spans for point in range(start, end + 1)]
    assert points, "no steps shared a commit"
    return points


def some_points(events, count, after=0):
    """The long form takes them all."""
    points = [point for point, event in enumerate(events, 1) if event.kind != "note" and point > after]
    if LONG:
        return points
    rare = [point for point in points if events[point - 1].kind != "write"]  # writes outnumber all the rest
    return random.Random(0).sample(points, count // 3) + random.Random(0).sample(rare, count - count // 3)


def crash_at(points, events, crash, check):
    """Calls `check(image, the events so far)` for each point, and gives how many there were."""
    disk, points, last = Disk(), set(points), None
    for point, event in enumerate(events, 1):
        disk.apply(event)
        if event.kind == "note":  # more may be owed from here on
            last = None
        if point in points and (image := CRASHES[crash](disk, point)) != last:
            last = image
            try:
                check(image, events[:point])
            except Exception as error:
                error.add_note(f"After {crash}, at event {point} of {len(events)}: {event.kind} {event.path}")
                raise
    return len(points)


def restarted(app, image, start=None):
    """The app, started on what a crash left."""
    with tempfile.TemporaryDirectory() as scratch:
        lay_out(image | {"data": None}, Path(scratch, "disk"))
        data = Path(scratch, "disk/data").rename(f"{scratch}-data")
    return sandbox_on(app, data, start)
