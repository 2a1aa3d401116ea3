"""Two habits for a form: it counts once however often it is sent, and a refusal is shown on its own page."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import Any
from uuid import uuid4

import melee
from melee import Reject, Rejected, Request, halt, render


def form_id(request: Request) -> str:
    """The same for a double click, but not for a form that the visitor went back to and filled in differently."""
    if "request_id" not in request.params:  # views/forms.html adds that field, but a script may leave it out
        return uuid4().hex[:16]
    return sha256(repr([request.path, sorted(request.params.items())]).encode()).hexdigest()[:16]


def send_once(request: Request, method: Callable[..., object], *args: object) -> None:
    """Runs an object's method, unless this form has run it before. Both times, a refusal is raised."""
    reply = melee.send(method, *args, request_id=form_id(request))
    if isinstance(reply, Rejected):
        raise Reject(reply.reason)
    # If the object is missing or suspended, its page, which comes next, says so.


@contextmanager
def refusal_shown(request: Request, path: str, view: str, page: Callable[[], dict[str, Any]]) -> Iterator[None]:
    """Answers a Reject with the page that the form is on, the reason, and what was typed."""
    try:
        yield
    except Reject as refusal:
        halt(422, render(view, **page(), refusal=refusal.reason, typed=request.form, path=path))
