"""melee: durable objects and their development server.

A durable object is a named, long-lived Python object with its own SQLite file and timers.
Save this as app.py, and run `melee dev`, or `python melee.py` beside a copy of the one file:

    from melee import App, Durable, stored

    app = App()

    class Clock(Durable):
        ticks = stored(0)

        def setup(self):
            self.timer(every=5)

        def on_timer(self):
            self.ticks += 1

        def show(self):
            return {"ticks": self.ticks}

    @app.get("/")
    def home(request):
        return Clock.get("hall").show()

Only the names in `__all__` are public. The code is in these packages, and each uses only those above it:

    _base       errors, limits, values, time, and the calls that differ between operating systems
    _sqlite     connections, logs and their syncs, migrations
    _turns      hosts, leases, turns, transactions, streams
    _storage    the data folder, the store, jobs, pages, checkpoints, app.db, backups, upgrades
    _objects    what users write (Durable, fields, typed values, handles, the outbox, routes, views), and its build
    _worker     the agenda, loaded objects, steps, clients, operations, consumers, the timeline
    _operator   listings, the check, the operator's calls
    _web        HTTP without Trio: requests, responses, live pages, events, WebSockets, error pages
    _inspector  the pages under /_melee
    _server     the gateway, threads, connections, the timer loop, calls between processes
    _testing    the sandbox, seeds, the test client
    _app        App, embedding, reloading
    _cli        commands, the starter app, the pytest plugin's hooks

These words carry it:

    step      one run of a method, in one transaction
    store     the database that takes every commit, in one order. The objects' own files follow it, by *checkpoints*
    job       a row of the store, for work that an object has yet to do: a timer, a message or an operation
    receipt   a stored reply, which makes a `melee.send` apply once
    agenda    when each background *task* is next worth running
    host      what a handle talks to: the worker, or its stand-in in another process
    turn      a lock on one object, or on app.db, that serves in order of arrival. A *visit* holds an object's turn
    lease     one thread's request or task: the turns that it holds, the commits that it has seen, and its deadline
    cancel    to end a lease from another thread, at its deadline or at a stop, and to take its turns away
    attempt   one run of an operation's function. One that times out or is dropped is *abandoned*
    driver    what runs the agenda's tasks: the server, or a sandbox. With a *seed*, a sandbox reorders and repeats work
    chain     the steps that one request, firing or client has brought about, through calls and messages
    stream    an open response that steps send to. It is a *client* of an object, or a *viewer* of a method's *feed*
    outage    a failure of the machine or of melee, as opposed to one of the app's code
    fault     a mistake that the build finds in the app. An *injected fault* is what a seed does
    exchange  what the server keeps about one request. Its *answer* is made from the user's `Response`

PYTEST_DONT_REWRITE (pytest loads this as a plugin, and this spares it the work of rewriting it)
"""

# Beside the public names, these are the hooks that pytest looks for here, and what the annotations of public classes
# name, which `typing.get_type_hints` looks for here.
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from ._app import App
from ._base import (
    MELEE_MODULE,
    BuildError,
    Defect,
    Destroyed,
    Error,
    NotFound,
    Place,
    Reject,
    RemoteError,
    Suspended,
    T,
)
from ._base import __version__ as __version__
from ._cli import pytest_addoption, pytest_configure, pytest_generate_tests, pytest_runtest_makereport, run_command_line
from ._objects import (
    FOREVER,
    UNKNOWN,
    Accepted,
    Client,
    Durable,
    Entry,
    Interface,
    Rejected,
    Reply,
    Retry,
    StepSlot,
    Storage,
    Unapplied,
    attempt,
    call,
    cancelled,
    idempotency_key,
    operation,
    projection,
    read,
    scheduled_at,
    send,
    sender,
    stored,
    watch,
)
from ._operator import Operator
from ._testing import Firing, Sandbox
from ._turns import now
from ._web import Fields, Request, Response, Upload, halt, join, live, redirect, render

__all__ = [
    "FOREVER",
    "UNKNOWN",
    "Accepted",
    "App",
    "BuildError",
    "Client",
    "Defect",
    "Destroyed",
    "Durable",
    "Entry",
    "Error",
    "Firing",
    "NotFound",
    "Operator",
    "Reject",
    "Rejected",
    "RemoteError",
    "Reply",
    "Request",
    "Response",
    "Retry",
    "Sandbox",
    "Suspended",
    "Unapplied",
    "Upload",
    "attempt",
    "call",
    "cancelled",
    "halt",
    "idempotency_key",
    "join",
    "live",
    "now",
    "operation",
    "projection",
    "read",
    "redirect",
    "render",
    "scheduled_at",
    "send",
    "sender",
    "stored",
    "watch",
]

_main = run_command_line  # what the installed command calls

for _name in __all__:
    if getattr(globals()[_name], "__qualname__", None) == _name:
        globals()[_name].__module__ = MELEE_MODULE  # wherever it is written, a public class or function is melee's


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith(("__", "pytest_")))]
