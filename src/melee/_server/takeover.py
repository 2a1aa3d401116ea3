"""What a host records in its data folder, from which another process judges whether it may take over."""

from __future__ import annotations

import binascii
import contextlib
import functools

from .._base import our_files
from .._objects import Program
from .._sqlite import migration_version
from .._storage import HostFacts


def file_checksum(path: str) -> int | None:
    """None for a file that cannot be read."""
    with contextlib.suppress(OSError), open(path, "rb", 0) as file:
        return binascii.crc32(file.read())
    return None


@functools.cache
def our_checksums() -> dict[str, int | None]:
    """Of each file of melee's own source, as it was when this process first asked."""
    return {path: file_checksum(path) for path in our_files()}


def host_facts(program: Program, *, is_embedded: bool) -> HostFacts:
    facts = HostFacts(classes=sorted(program.classes), is_embedded=is_embedded)
    if is_embedded:  # no process takes over from any other kind of host
        schemas = [program.schema, *(built.schema for built in program.classes.values())]
        facts["melee"] = binascii.crc32(repr([*our_checksums().values()]).encode())
        facts["migrations"] = sorted(
            migration_version(schema, each.number, each.fingerprint) for schema in schemas for each in schema.migrations
        )
    return facts
