"""Notices and error pages.

The one page for each answer of melee's own that a browser gets: a refusal, a 404, an error. A visitor sees what it
says and a way back. A developer also sees its cause, in the source, and the page follows the next save.
"""

from __future__ import annotations

import binascii
import contextlib
import functools
import os
import re
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from .._base import (
    BuildError,
    Json,
    Reject,
    blamed_places,
    blamed_suspension,
    dumps,
    earlier_error,
    file_and_line,
    headline_of,
    loads,
    message_of,
    read_asset,
    time_text,
    unfold_error,
    user_frames,
)
from .._objects import Views, escape_html, is_users_file
from .._storage import AUTOMATIC_BACKUP, BackupFolder
from .live_pages import NOTES_SCRIPT, ROWS_SCRIPT, add_to_body, script_with_facts
from .requests import Exchange, Request
from .responses import Answer, Response, status_phrase

_STYLE = read_asset(__file__, "templates/base.css")
_LAYOUT = read_asset(__file__, "templates/layout.html")
_NOTICE_PAGE = read_asset(__file__, "templates/notice.html")
_FOLLOWING_SCRIPT = read_asset(__file__, "scripts/refresh.js")
_TROUBLES_SCRIPT = read_asset(__file__, "scripts/troubles.js")
_DEVELOPERS_SCRIPT = ROWS_SCRIPT + NOTES_SCRIPT + _FOLLOWING_SCRIPT + _TROUBLES_SCRIPT


class Edition:
    """The versions of the code, the clock and public/, which a developer's pages poll to know when to reload."""

    _VERSIONS_KEPT = 20  # of public/, for which the saved files are remembered
    _MOST_NAMED = 100  # a save of this many files counts as one of them all

    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards `_code` and `_counts`. `current` and `_files` are replaced whole
        self._code = os.urandom(4).hex()  # random, so that it also differs after a restart
        self._counts = {"clock": 0, "files": 0}
        self._files: dict[str, int] = {}  # the latest that were saved, each with its version. "*" stands for any
        self.change("clock")

    def change(self, part: Literal["code", "clock", "files"]) -> None:
        with self._lock:
            if part == "code":
                self._code = os.urandom(4).hex()
            else:
                self._counts[part] += 1
            self.current = f"{self._code}.{self._counts['clock']}.{self._counts['files']}"

    def change_files(self, paths: Iterable[str]) -> None:
        """Only the reloader calls this."""
        last = self._counts["files"]
        saved = dict.fromkeys(paths, last + 1)
        recent = {path: version for path, version in self._files.items() if version > last - self._VERSIONS_KEPT}
        self._files = recent | saved if len(saved) < self._MOST_NAMED else {"*": last + 1}
        self.change("files")

    def news(self) -> dict[str, Json]:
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


def show_as_page(exchange: Exchange, answer: Answer, text: str, cause: BaseException | None) -> None:
    """Turns an answer of melee's own into a page. Only a developer is given its `cause`."""
    request = exchange.request
    origin, _, path = request.headers.get("referer", "").partition("://")[2].partition("/")
    back = local_path(f"/{path}", "/") if origin == request.headers.get("host") else "/"
    is_refusal = answer.status == 422 or (answer.status == 409 and text)
    facts: dict[str, object] = {
        "title": "Not done" if is_refusal else status_phrase(answer.status),
        "subject": "",
        "message": text,
        "places": [],
        "backup": None,
        "suspended": None,
        "is_explained": False,
        "back": back,
        "here": exchange.context.target if request.method == "GET" else back,
    }
    if cause is not None and not isinstance(cause, Reject):  # a rejection is meant, and so is no fault
        facts |= _explanation(exchange, cause, answer.status)
        answer.headers.update(PAGE_HEADERS)
    answer.body = _notice_views().render("notice", facts).encode("utf-8", "replace")
    answer.headers["content-type"] = "text/html; charset=utf-8"


def add_developers_script(request: Request, answer: Answer, edition: str) -> None:
    """Makes a page follow saves, and tell of the work that fails in the background."""
    cause = answer.notice and answer.notice.cause
    suspended = dumps(_suspension_behind(cause)) if cause else "null"
    add_to_body(answer, _script_tag(edition, bool(answer.notice), request.method == "GET", suspended))
    if request.method == "GET" or answer.notice:  # without its copy, Back to a form's answer would have to post again
        answer.headers["cache-control"] = "no-store"  # a kept copy would bring back an old version


@functools.lru_cache(maxsize=8)
def _script_tag(edition: str, is_notice: bool, is_get: bool, suspended: str) -> bytes:
    """The script is a file that the browser keeps, since it is larger than most pages."""
    facts = dumps({"edition": edition, "isNotice": is_notice, "isGet": is_get, "suspended": loads(suspended)[0]})
    source = f"/_melee/page.js?{binascii.crc32(_DEVELOPERS_SCRIPT.encode())}"
    return f'<script src="{source}" data-facts="{escape_html(facts)}"></script>'.encode()


def developers_script() -> Response:
    """Answers /_melee/page.js."""
    script = script_with_facts(_DEVELOPERS_SCRIPT, "JSON.parse(document.currentScript.dataset.facts)")
    headers = {"content-type": "text/javascript; charset=utf-8", "cache-control": "private, max-age=86400, immutable"}
    return Response(script, headers=headers)


def _suspension_behind(error: BaseException) -> dict[str, Json] | None:
    """The suspension that an error comes from, if it does."""
    _, cause = unfold_error(error)
    origin = blamed_suspension(cause)
    return origin._asdict() if origin else None


def _offered_backup(error: BaseException) -> dict[str, str] | None:
    """The backup that an error about a migration says to go back to."""
    offer = re.search(rf"type: melee restore .*/backups/({AUTOMATIC_BACKUP.pattern})", message_of(error))
    moment = BackupFolder.moment_of(offer[1]) if offer else None
    return {"name": offer[1], "time": time_text(moment.timestamp())} if offer and moment else None


class _Excerpt:
    """A line of the users' source, with those around it."""

    def __init__(self, path: str, line: int, note: str = "", function: str = "") -> None:
        self.where = file_and_line(path, line)
        self.line = line
        self.note = note
        self.function = function
        numbered = []
        with contextlib.suppress(OSError):
            numbered = list(enumerate(Path(path).read_text("utf-8-sig", "replace").split("\n"), 1))
        self.lines = numbered[max(0, line - 4) : line + 2]


def _explanation(exchange: Exchange, error: BaseException, status: int) -> dict[str, object]:
    """What went wrong, and the places in the users' source that had to do with it, the nearest first."""
    frames, cause = unfold_error(error)
    places = [_Excerpt(*place) for place in blamed_places(cause)]
    facts: dict[str, object] = {"is_explained": True, "places": places, "backup": _offered_backup(error)}
    if isinstance(error, BuildError):
        return facts | {"title": "The app does not build"}
    frames = [frame for frame in frames if is_users_file(frame.filename)][-20:]
    places += [_Excerpt(frame.filename, frame.lineno or 1, function=f"in {frame.name}") for frame in frames[::-1]]
    earlier = earlier_error(cause)
    if earlier and (passed := user_frames(earlier)):
        places.append(_Excerpt(passed[-1].filename, passed[-1].lineno or 1, f"Caused by {headline_of(earlier)}"))
    if not places and exchange.context.route:
        places.append(_Excerpt(*exchange.context.route.place, function="the route"))
    name, _, message = headline_of(cause).partition(": ")
    title = name if status == 500 else f"{status} {status_phrase(status)}"
    subject = f"{exchange.request.method} {exchange.request.path}"
    facts |= {"suspended": _suspension_behind(error), "time_text": time_text}
    return facts | {"title": title, "subject": subject, "message": message}
