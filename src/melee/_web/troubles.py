"""Tells a developer's open pages of the work that fails in the background, and resumes an object for them.

The pages ask every second. Looking takes no turn, and runs none of the app's code.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from urllib.parse import urlencode

from .._base import BuildError, Error, Fault, Json, file_and_line
from .._operator import Operator
from .requests import Request
from .responses import Response, plain_response
from .site import refuse_cross_origin

_MOST_TROUBLES = 3  # objects that a page names
_LONGEST_CAUSE = 500  # characters. The inspector has the rest


def answer_about_trouble(
    request: Request, operator: Operator, fault: BuildError | None, drafts: Sequence[Fault]
) -> Response:
    """Answers /_melee/trouble. A GET lists what is wrong, and a POST resumes the object that its body names."""
    try:
        refuse_cross_origin(request)
        if request.method == "POST":
            if fault:
                raise BuildError(fault.faults)
            class_name, _, id = str(request.json()).partition("/")
            return Response(dict(operator.resume(class_name, id)))
        troubles = [*(_trouble(str(draft)) for draft in drafts), *_failing_work(operator)]
        since = _suspended_since(operator, request.query.get("object", ""))
    except Error as error:
        return plain_response(error.status, str(error))
    return Response({"troubles": troubles, "since": since}, headers={"cache-control": "no-store"})


def _suspended_since(operator: Operator, name: str) -> float | None:
    class_name, _, id = name.partition("/")
    suspensions = operator.suspended(class_name) if name else []
    return next((each["since"] for each in suspensions if each["id"] == id), None)


def _failing_work(operator: Operator) -> Iterator[dict[str, Json]]:
    objects = operator.objects(only="troubled", limit=_MOST_TROUBLES + 1)
    for facts in objects[:_MOST_TROUBLES]:
        name = f"{facts['class']}/{facts['id']}"
        url = f"/_melee/object?{urlencode({'class': facts['class'], 'id': facts['id']})}"
        cause = facts.get("cause", "")
        if facts["status"] == "suspended":
            yield _trouble(f"{name} is suspended", cause, url) | {"resumes": name}
        else:
            yield _trouble(f"{name} is {facts['status']}", cause, url)
    if len(objects) > _MOST_TROUBLES:
        yield _trouble("More objects are in trouble", url="/_melee")
    for consumer in operator.consumers():
        if consumer["status"] == "failing":
            yield _trouble(f"The consumer {consumer['name']} is failing", consumer["cause"] or "", "/_melee")


def _trouble(title: str, cause: str = "", url: str = "") -> dict[str, Json]:
    """Of a traceback it keeps the innermost place, and the error after that."""
    frames = list(re.finditer(r'(?m)^  File "(.+)", line (\d+), in (.+)\n(?:    .*\n)*', cause))
    if frames:
        frame = frames[-1]
        cause = f"{file_and_line(frame[1], int(frame[2]))}, in {frame[3]}: {cause[frame.end() :]}"
    return {"title": title, "cause": cause[:_LONGEST_CAUSE], "url": url}
