"""The faults that one build has found. Each part of the build adds to them and goes on, so all are shown at once."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from .._base import BuildError, Fault, file_and_line
from .outlines import SourceLine
from .sources import source_files
from .views import read_text


class BuildReport:
    """Gathers faults. It also reads the app's files, since one that cannot be read is a fault."""

    def __init__(self, faults: Iterable[Fault]) -> None:
        self.faults = list(faults)
        # Whether all the app's code has been seen. If not, a class that seems to be missing is not reported.
        self.is_complete = not self.faults

    def add(self, place: SourceLine, message: str) -> None:
        self.faults.append(Fault(str(place.path), place.line, message))

    def add_clash(self, kind: str, name: str, place: SourceLine, other: SourceLine) -> None:
        self.add(place, f"there are two {kind} named {name}: the other is at {file_and_line(*other)}. Rename one.")

    def files(self, folder: Path, suffix: str | tuple[str, ...]) -> list[Path]:
        def unreadable(error: OSError) -> None:
            self.add(SourceLine(error.filename), f"this folder cannot be read: {error.strerror}.")
            self.is_complete = False

        return source_files(folder, suffix, unreadable)

    def read(self, path: Path) -> str:
        """A file's text, which is empty if the file cannot be read."""
        try:
            return read_text(path)
        except BuildError as error:
            self.faults += error.faults
            return ""
