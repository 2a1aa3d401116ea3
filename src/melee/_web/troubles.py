"""Tells a developer's open pages of the work that fails in the background, and resumes an object for them.

The pages ask every second. Looking takes no turn, and runs none of the app's code.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from urllib.parse import urlencode

from .._base import BuildError, Error, Fault, Json, Outage, file_and_line
from .._operator import DataBrowser, Operator
from .requests import Request
from .responses import Response, plain_response
from .site import refuse_cross_origin

_MOST_TROUBLES = 3  # objects that a page names
_LONGEST_CAUSE = 500  # characters. The inspector has the rest


def answer_about_trouble(
    request: Request, operator: Operator, data: DataBrowser, fault: BuildError | None, drafts: Sequence[Fault]
) -> Response:
    """Answers /_melee/trouble. A GET lists what is wrong, and a POST resumes the object that its body names."""
    try:
        refuse_cross_origin(request)
        if request.method == "POST":
            if fault:
                raise BuildError(fault.faults)
            class_name, _, id = str(request.json()).partition("/")
            return Response(dict(operator.resume(class_name, id)))
        troubles = [
            *(_trouble(str(draft)) for draft in drafts),
            *_troubled_objects(data),
            *_failing_consumers(operator),
        ]
        suspended = data.suspended(request.query.get("object", ""))
        since = suspended.facts["since"] if suspended else None
    except Error as error:
        return plain_response(error.status, str(error))
    return Response({"troubles": troubles, "since": since}, headers={"cache-control": "no-store"})


def _troubled_objects(data: DataBrowser) -> Iterator[dict[str, Json]]:
    objects = data.troubled().rows(_MOST_TROUBLES + 1, 0)
    for facts in objects[:_MOST_TROUBLES]:
        name = f"{facts['class']}/{facts['id']}"
        url = f"/_melee/object?{urlencode({'class': facts['class'], 'id': facts['id']})}"
        trouble = _trouble(f"{name} is {facts['status']}", facts.get("cause", ""), url)
        yield trouble | {"resumes": name} if facts["status"] == "suspended" else trouble
    if len(objects) > _MOST_TROUBLES:
        yield _trouble("More objects are in trouble", url="/_melee")


def _failing_consumers(operator: Operator) -> list[dict[str, Json]]:
    """The inspector's own look at the app's health would not do here, since it reads every job."""
    try:
        failing = [each for each in operator.consumers() if each["status"] == "failing"]
    except Outage as outage:
        return [_trouble("app.db cannot be read", str(outage), "/_melee")]
    return [_trouble(f"The consumer {each['name']} is failing", each["cause"] or "", "/_melee") for each in failing]


def _trouble(title: str, cause: str = "", url: str = "") -> dict[str, Json]:
    """Of a traceback it keeps the innermost place, and the error after that."""
    frames = list(re.finditer(r'(?m)^  File "(.+)", line (\d+), in (.+)\n(?:    .*\n)*', cause))
    if frames:
        frame = frames[-1]
        cause = f"{file_and_line(frame[1], int(frame[2]))}, in {frame[3]}: {cause[frame.end() :]}"
    return {"title": title, "cause": cause[:_LONGEST_CAUSE], "url": url}
