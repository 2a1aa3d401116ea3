"""The number of the stored format, and what things are called in a data folder."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Mapping

from .._base import Error, digest

FORMAT = 2
RESERVE = 2**19  # bytes
BACKUP_MARK = "backup.txt"  # a folder with this file is a backup that has not been opened
RESTORE_FOLDER = ".restoring"  # in the data folder, while a restore is under way
RESTORE_PLAN = f"{RESTORE_FOLDER}/plan"
_PLAIN_ID = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)\Z)[a-z0-9][a-z0-9_-]{0,63}")  # and no device's name
OWN_NAMES = (
    *("token", "secret", "format", "lock", "host", "running", "reserve", "objects", "objects.pyi", "backups"),
    *("store.sqlite*", "store.*.old*", "app.sqlite*", "app.*.old*", "registry.sqlite*", BACKUP_MARK, RESTORE_FOLDER),
)
_PLACEHOLDERS = (".*", "README*", "lost+found", "Thumbs.db", "desktop.ini")  # what is put in an empty folder


def is_own_name(name: str) -> bool:
    """Whether a data folder that holds this is still melee's alone."""
    return name != ".git" and any(fnmatch.fnmatchcase(name, pattern) for pattern in OWN_NAMES + _PLACEHOLDERS)


def _file_name(id: str) -> str:
    """A name that stays the id's own on a case-blind disk, under any Unicode form, and in 255 bytes."""
    if _PLAIN_ID.fullmatch(id):
        return f"{id}.sqlite"
    slug = "-".join(re.findall(r"[a-z0-9]+", id.lower()))[:32]
    return f"{slug or 'id'}~{digest(id)}.sqlite"


def file_of(name: str) -> str:
    """Where in the data folder an object's file is."""
    class_name, _, id = name.partition("/")
    return f"objects/{class_name}/{_file_name(id)}"


def renamed(name: str, renames: Mapping[str, str]) -> str:
    """The name of a class or an object, after some classes have been renamed."""
    class_name, slash, id = name.partition("/")
    return renames.get(class_name, class_name) + slash + id


def refuse_newer(path: object, version: int) -> None:
    if version > FORMAT:
        raise Error(f"{path} has format {version}, newer than this melee's {FORMAT}. Upgrade melee to open it.")
