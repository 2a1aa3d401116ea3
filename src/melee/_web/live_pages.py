"""The scripts that keep the elements marked data-live current.

Nodes are changed in place, so what a visitor has typed, ticked or focused stays. Such a draft stays with the row
that has its id. In a row with no id, it stays only while that row is unchanged. rows.js has the rule.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping

from .._base import Json, hashlib, read_asset
from .requests import Request, RequestContext
from .responses import Answer, Halt, Response

ROWS_SCRIPT = read_asset(__file__, "scripts/rows.js")
NOTES_SCRIPT = read_asset(__file__, "scripts/notes.js")
MORPH_SCRIPT = ROWS_SCRIPT + read_asset(__file__, "scripts/morph.js")
# A browser has only six connections to a host. So a hidden page lets go of its stream, and of the visible ones only the
# three oldest keep theirs. Any others connect just long enough for one event, twice a second.
LIVE_SCRIPT = MORPH_SCRIPT + NOTES_SCRIPT + read_asset(__file__, "scripts/live.js")


def page_stamp(request: Request, name: str, args: list[Json]) -> str:
    """Says whose page a live page is: what its browser showed of itself, and the call that the filters made of that."""
    credentials = f"{request.headers.get('cookie')} {request.headers.get('authorization')}"
    return f"{_short_hash(credentials)}.{_short_hash(f'{name} {args}')}"


def _short_hash(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=4).hexdigest()


def take_page_stamp(context: RequestContext) -> str:
    """Takes out of a query the stamp that an open page has added, so that the app never sees it."""
    query, marker, stamp = context.query.rpartition(b"&_melee_page=")
    if not marker:
        return ""
    context.query = query
    return stamp.decode("latin-1")


def refuse_anothers_page(shown: str, stamp: str) -> None:
    """Has an open page reload if it was made for someone else, since an update would change only parts of it.

    Both halves must differ. Most cookies have no bearing on a page, and a filter may add the time to every call.
    """
    if shown and not set(shown.split(".")) & set(stamp.split(".")):
        headers = {"content-type": "text/event-stream", "cache-control": "no-store"}
        raise Halt(Response("event: changed\ndata\n\n", headers=headers))


def add_script(page: Response | Answer, script: str, facts: Mapping[str, Json] | None = None) -> None:
    """Adds a script to a page, with `facts` as a variable."""
    argument = json.dumps(facts).replace("<", "\\u003c")  # so that no text in the facts can end the script
    add_to_body(page, b"<script>%s</script>" % script_with_facts(script, argument))


def add_to_body(page: Response | Answer, markup: bytes) -> None:
    at = page.body.rfind(b"</body>")
    page.body = page.body + markup if at < 0 else b"".join([page.body[:at], markup, page.body[at:]])


def script_with_facts(script: str, expression: str) -> bytes:
    return b"".join([b"(facts => {", _compact(script), b"})(", expression.encode(), b")"])


@functools.lru_cache(maxsize=16)
def _compact(script: str) -> bytes:
    return re.sub(r"(?m)^ +|(^ *|  )// .*", "", script).encode()
