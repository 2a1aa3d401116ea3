"""The scripts that keep the elements marked data-live current.

Nodes are changed in place, so what a visitor has typed, ticked or focused stays. Such a draft must stay with its own
row, and is dropped where that row cannot be told for sure.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping

from .._base import Json, dumps, read_asset
from .responses import Answer, Response

_ROWS_SCRIPT = read_asset(__file__, "scripts/rows.js")
MORPH_SCRIPT = _ROWS_SCRIPT + read_asset(__file__, "scripts/morph.js")
# A browser has only six connections to a host. So a hidden page lets go of its stream, and of the visible ones only the
# three oldest keep theirs. Any others connect just long enough for one event, twice a second.
LIVE_SCRIPT = MORPH_SCRIPT + read_asset(__file__, "scripts/live.js")


def add_script(page: Response | Answer, script: str, facts: Mapping[str, Json] | None = None) -> None:
    """Adds a script to a page, with `facts` as a variable. They are not escaped, so they must hold no user's text."""
    at = page.body.rfind(b"</body>")
    if at < 0:
        at = len(page.body)
    tag = b"<script>(facts => {%s})(%s)</script>" % (_compact(script), dumps(facts).encode())
    page.body = b"".join([page.body[:at], tag, page.body[at:]])


@functools.lru_cache(maxsize=16)
def _compact(script: str) -> bytes:
    return re.sub(r"(?m)^ +|(^ *|  )// .*", "", script).encode()
