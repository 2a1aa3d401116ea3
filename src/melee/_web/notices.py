"""Notices and error pages.

The one page for each answer of melee's own that a browser gets: a refusal, a 404, an error. A visitor sees what it
says and a way back. A developer also sees its cause, in the source, and the page follows the next save.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import threading
from collections.abc import Iterable
from pathlib import Path

from .._base import (
    AnyDict,
    BuildError,
    Reject,
    blamed_places,
    earlier_error,
    file_and_line,
    headline_of,
    message_of,
    read_asset,
    unfold_error,
    user_frames,
)
from .._objects import Views, is_users_file
from .._storage import AUTOMATIC_BACKUP
from .requests import Request, Response, status_phrase

_STYLE = read_asset(__file__, "templates/base.css")
_LAYOUT = read_asset(__file__, "templates/layout.html")
_NOTICE_PAGE = read_asset(__file__, "templates/notice.html")
REFRESH_SCRIPT = read_asset(__file__, "scripts/refresh.js")


class Edition:
    """The versions of the code, the clock and public/, which a developer's pages poll to know when to reload."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards `_parts`. `current` and `_files` are replaced whole
        self._parts: AnyDict = {"code": os.urandom(4).hex(), "clock": 0, "files": 0}
        self._files: dict[str, int] = {}  # the latest that were saved, each with its version. "*" stands for any
        self.change("clock")

    def change(self, part: str) -> None:
        with self._lock:
            self._parts[part] = os.urandom(4).hex() if part == "code" else self._parts[part] + 1
            self.current = ".".join(map(str, self._parts.values()))

    def change_files(self, paths: Iterable[str]) -> None:
        """Only the reloader calls this."""
        saved = dict.fromkeys(paths, self._parts["files"] + 1)
        recent = {path: version for path, version in self._files.items() if version > self._parts["files"] - 20}
        self._files = recent | saved if len(saved) < 100 else {"*": self._parts["files"] + 1}
        self.change("files")

    def news(self) -> AnyDict:
        return {"edition": self.current, "files": self._files}


PAGE_HEADERS = {
    "x-frame-options": "DENY",
    "content-security-policy": "frame-ancestors 'none'",
    "cache-control": "no-store",
}


def own_views(**pages: str) -> Views:
    pages |= {"layout": _LAYOUT, "base": _STYLE}
    return Views({name: (f"<melee {name}>", source) for name, source in pages.items()})


_notice_views = functools.cache(lambda: own_views(notice=_NOTICE_PAGE))


def local_path(text: str, otherwise: str) -> str:
    """The text, if it is a path of this site and so safe to send a browser to."""
    return text if re.fullmatch(r"/(?![/\\])[!-~]*", text) else otherwise


def notice_page(request: Request, answer: Response, text: str, cause: BaseException | None) -> Response:
    """The page for an answer of melee's own. Only a developer is given its `cause`."""
    origin, _, path = request.headers.get("referer", "").partition("://")[2].partition("/")
    back = local_path(f"/{path}", "/") if origin == request.headers.get("host") else "/"
    title = "Not done" if answer.status == 422 or (answer.status == 409 and text) else status_phrase(answer.status)
    facts: AnyDict = {
        "title": title,
        "subject": "",
        "message": text,
        "places": [],
        "backup": None,
        "is_explained": False,
    }
    facts |= {"back": back, "here": request._target if request.method == "GET" else back}
    is_explained = cause is not None and not isinstance(cause, Reject)  # a refusal is meant, and so is no fault
    if cause is not None and is_explained:
        facts |= _explanation(request, cause, answer.status)
    page = answer._copy()
    page.body = _notice_views().render("notice", facts).encode("utf-8", "replace")
    page.headers.update(PAGE_HEADERS if is_explained else {}, **{"content-type": "text/html; charset=utf-8"})
    return page


def _excerpt(path: str, line: int, note: str = "", function: str = "") -> AnyDict:
    lines = []
    with contextlib.suppress(OSError):
        lines = list(enumerate(Path(path).read_text("utf-8-sig", "replace").split("\n"), 1))
    around = lines[max(0, line - 4) : line + 2]
    return {"where": file_and_line(path, line), "line": line, "function": function, "note": note, "lines": around}


def _explanation(request: Request, error: BaseException, status: int) -> AnyDict:
    """What went wrong, and the places in the users' source that had to do with it, the nearest first."""
    frames, cause = unfold_error(error)
    places = [_excerpt(*place) for place in blamed_places(cause)]
    offer = re.search(rf"type: melee restore .*/backups/({AUTOMATIC_BACKUP.pattern})", message_of(error))
    facts = {"is_explained": True, "places": places, "backup": offer and offer[1]}
    if isinstance(error, BuildError):
        return facts | {"title": "The app does not build"}
    frames = [frame for frame in frames if is_users_file(frame.filename)][-20:]
    places += [_excerpt(frame.filename, frame.lineno or 1, function=f"in {frame.name}") for frame in frames[::-1]]
    if (earlier := earlier_error(cause)) and (passed := user_frames(earlier)):
        places.append(_excerpt(passed[-1].filename, passed[-1].lineno or 1, f"Caused by {headline_of(earlier)}"))
    if not places and request._declared:
        places.append(_excerpt(*request._declared, function="the route"))
    name, _, message = headline_of(cause).partition(": ")
    title = name if status == 500 else f"{status} {status_phrase(status)}"
    return facts | {"title": title, "subject": f"{request.method} {request.path}", "message": message}
