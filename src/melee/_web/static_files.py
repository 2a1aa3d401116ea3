"""Serves the files of public/, with ranges and entity tags.

It never serves a hidden file, the data folder, or what a link leads to outside public/.
"""

from __future__ import annotations

import contextlib
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from .._base import CHUNK
from .._storage import Folder
from .requests import Request, Response, content_type_of, plain_response


def _is_hidden(parts: Sequence[str]) -> bool:
    """Whether a path under public/ has a hidden part. /.well-known/ is meant to be found (RFC 8615)."""
    return any(part.startswith(".") for part in (parts[1:] if parts[0] == ".well-known" else parts))


def _fold(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()


def _is_misspelt(root: str, parts: Sequence[str]) -> bool:
    """Whether a path finds its file only because the disk ignores case, or the form of an accent.

    Such a file is not served, or /ADMIN would get past a filter that guards /admin.
    """
    for depth, part in enumerate(parts):
        folder, others = os.path.join(root, *parts[:depth]), {part.lower(), part.upper(), part.title()} - {part}
        if not part.isascii() or any(os.path.lexists(f"{folder}/{other}") for other in others):
            real = os.path.basename(os.path.realpath(f"{folder}/{part}"))
            if part not in os.listdir(folder) or (real != part and _fold(real) == _fold(part)):
                return True
    return False


def static_file(public: Path, request: Request, data: Folder) -> Response | None:
    parts = [*request._segments[:-1], request._segments[-1] or "index.html"]
    if _is_hidden(parts) or any(not part or "/" in part or "\0" in part for part in parts):
        return None
    try:
        root = os.path.realpath(public)
        path = os.path.realpath(os.path.join(root, *parts))
        if not path.startswith(root + "/") or _is_hidden(path[len(root) + 1 :].split("/")) or not os.path.isfile(path):
            return None  # checked again, since a symbolic link may lead out of public/
        if _is_misspelt(root, parts):
            return None
        if (hidden := os.path.realpath(data.path) + "/").startswith(root + "/") and path.startswith(hidden):
            return None  # the data folder has been put in public/
        file = open(path, "rb", buffering=0)  # noqa: SIM115 (whoever sends it closes it)
    except (FileNotFoundError, PermissionError):
        return None
    with contextlib.ExitStack() as closing:
        response = _file_response(closing.enter_context(file), parts[-1], request)
        if response._file:
            closing.pop_all()
        return response


def _entity_tags(header: str) -> set[str]:
    return {each.strip() for each in header.split(",")}


def _file_response(file: BinaryIO, name: str, request: Request) -> Response:
    facts, asked = os.fstat(file.fileno()), request.headers
    size, tag = facts.st_size, f'"{facts.st_mtime_ns:x}-{facts.st_size:x}"'
    headers = {
        "content-type": content_type_of(name),
        "etag": tag,
        "accept-ranges": "bytes",
        "cache-control": "no-cache",
    }
    response = Response(b"", 200, headers)
    if not {tag, "*"} & _entity_tags(asked.get("if-match", "*")):
        return plain_response(412)
    if {tag, f"W/{tag}", "*"} & _entity_tags(asked.get("if-none-match", "")):
        response.status = 304
        return response
    start, end = 0, size
    span = re.fullmatch(r"bytes=([0-9]{0,18})-([0-9]{0,18})", asked.get("range", "").lower())
    if span and any(span.groups()) and request.method == "GET" and asked.get("if-range", tag) == tag:
        start = int(span[1]) if span[1] else max(0, size - int(span[2]))
        end = min(size, int(span[2]) + 1) if span[1] and span[2] else size
        if start >= end:
            return plain_response(416, **{"content-range": f"bytes */{size}"})
        response.status, response.headers["content-range"] = 206, f"bytes {start}-{end - 1}/{size}"
    file.seek(start)
    if end - start <= CHUNK:
        response.body = file.read(end - start)
    else:
        response._file = file, end - start
    return response
