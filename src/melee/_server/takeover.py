"""What a host records in its data folder, from which another process judges whether it may take over."""

from __future__ import annotations

import binascii
import contextlib
import functools
from pathlib import Path

from .._base import our_files
from .._objects import Program
from .._sqlite import migration_version
from .._storage import HostFacts


@functools.cache
def melee_checksum() -> int | None:
    """Of melee's own source, as it was when this process first asked."""
    with contextlib.suppress(OSError):
        return binascii.crc32(b"".join(Path(path).read_bytes() for path in our_files()))
    return None


def host_facts(program: Program, *, is_embedded: bool) -> HostFacts:
    facts = HostFacts(classes=sorted(program.classes), is_embedded=is_embedded)
    if is_embedded:  # no process takes over from any other kind of host
        schemas = [program.schema, *(built.schema for built in program.classes.values())]
        facts["melee"] = melee_checksum()
        facts["migrations"] = sorted(
            migration_version(schema, each.number, each.fingerprint) for schema in schemas for each in schema.migrations
        )
    return facts
