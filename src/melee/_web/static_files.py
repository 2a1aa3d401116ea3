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

from .._base import CHUNK, system
from .._storage import Folder
from .requests import Exchange, Request
from .responses import Answer, FilePart, Response, content_type_of, plain_response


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
        folder = os.path.join(root, *parts[:depth])
        others = {part.lower(), part.upper(), part.title()} - {part}
        if not part.isascii() or any(os.path.lexists(f"{folder}/{other}") for other in others):
            real = os.path.basename(os.path.realpath(f"{folder}/{part}"))
            if part not in os.listdir(folder) or (real != part and _fold(real) == _fold(part)):
                return True
    return False


def static_file(public: Path, exchange: Exchange, data: Folder) -> Answer | None:
    *folders, name = exchange.context.segments
    parts = [*folders, name or "index.html"]
    if _is_hidden(parts) or not all(map(system.is_file_name, parts)):
        return None
    try:
        root = os.path.realpath(public)
        path = os.path.realpath(os.path.join(root, *parts))
        if (
            not path.startswith(root + os.sep)
            or _is_hidden(path[len(root) + 1 :].split(os.sep))
            or not os.path.isfile(path)
        ):
            return None  # checked again, since a symbolic link may lead out of public/
        if _is_misspelt(root, parts):
            return None
        data_path = os.path.realpath(data.path) + os.sep
        if data_path.startswith(root + os.sep) and path.startswith(data_path):
            return None  # the data folder has been put in public/
        file = open(path, "rb", buffering=0)  # noqa: SIM115 (whoever sends it closes it)
    except (FileNotFoundError, PermissionError):
        return None
    with contextlib.ExitStack() as closing:
        answer = _file_answer(closing.enter_context(file), parts[-1], exchange.request)
        if isinstance(answer.content, FilePart):
            closing.pop_all()
        return answer


def _entity_tags(header: str) -> set[str]:
    return {each.strip() for each in header.split(",")}


def _asked_range(request: Request, tag: str, size: int) -> tuple[int, int] | None:
    """The start and end of the one range that is asked for. None means the whole file."""
    span = re.fullmatch(r"bytes=([0-9]{0,18})-([0-9]{0,18})", request.headers.get("range", "").lower())
    if not span or request.method != "GET" or request.headers.get("if-range", tag) != tag:
        return None
    first, last = span.groups()
    if first:
        return int(first), min(size, int(last) + 1) if last else size
    if last:  # alone, it is a number of bytes from the end
        return max(0, size - int(last)), size
    return None


def _file_answer(file: BinaryIO, name: str, request: Request) -> Answer:
    facts = os.fstat(file.fileno())
    size = facts.st_size
    tag = f'"{facts.st_mtime_ns:x}-{size:x}"'
    headers = {
        "content-type": content_type_of(name),
        "etag": tag,
        "accept-ranges": "bytes",
        "cache-control": "no-cache",
    }
    answer = Answer(Response(b"", 200, headers))
    if not {tag, "*"} & _entity_tags(request.headers.get("if-match", "*")):
        return Answer(plain_response(412))
    if {tag, f"W/{tag}", "*"} & _entity_tags(request.headers.get("if-none-match", "")):
        answer.status = 304
        return answer
    span = _asked_range(request, tag, size)
    start, end = span or (0, size)
    if span:
        if start >= end:
            return Answer(plain_response(416, **{"content-range": f"bytes */{size}"}))
        answer.status = 206
        answer.headers["content-range"] = f"bytes {start}-{end - 1}/{size}"
    file.seek(start)
    if end - start <= CHUNK:
        answer.body = file.read(end - start)
    else:
        answer.content = FilePart(file, end - start)
    return answer
