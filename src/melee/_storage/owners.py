"""What a data folder says of the process that owns it, and of the last host.

Processes that run other versions of melee read these facts too, so their keys must stay.
"""

from __future__ import annotations

from typing import NotRequired, TypedDict

from .._base import Error, seen_by_users


@seen_by_users
class Owned(Error):
    """Another process, or another open app, owns the data folder."""


class Announcement(TypedDict, total=False):
    """What the lock file says of the folder's owner. It is empty while the owner is writing or blanking it."""

    role: str
    pid: int
    host: str  # with `port`, once the owner listens
    port: int
    timeout: float  # of a request, in seconds
    ahead: float  # the seconds by which its clock is ahead


class OwnerFacts(Announcement, total=False):
    token: str  # if the owner listens


class HostFacts(TypedDict):
    """What a process must have to take over from a host."""

    classes: list[str]
    is_embedded: bool
    melee: NotRequired[int | None]  # a checksum. Only an embedded host records this and its migrations
    migrations: NotRequired[list[str]]


def describe_owner(owner: OwnerFacts) -> str:
    return f"{owner.get('role', 'another process')} (pid {owner.get('pid', 'unknown')})"
