"""The ways to call an object. Each is a context that gives `call(cls, method, *args)`, for the id "one"."""

import contextlib
import json

from figures import command, serving

LONGEST_ARGUMENT = 100_000  # Linux refuses a command with one of over 128 KiB


def entrances(bench, app, folder):
    """A function that opens each way, by its name. `folder` is where the app is, among the benchmarks."""
    return {
        "handle": lambda: through_handles(app.open(data=bench.folder())),
        "connected": lambda: through_connection(app, folder),
        "HTTP": lambda: through_http(folder),
        "command": lambda: through_commands(folder),
        "sandbox": lambda: through_handles(app.sandbox()),
        "sandbox's client": lambda: through_client(app),
    }


def as_json(value):
    """Dataclasses are written as dicts."""
    return json.dumps(value, default=vars)


def can_take(way, args):
    return way != "command" or len(as_json(args)) <= LONGEST_ARGUMENT


@contextlib.contextmanager
def through_handles(opened):
    with opened:
        yield lambda cls, method, *args: getattr(cls.get("one"), method)(*args)


@contextlib.contextmanager
def through_connection(app, folder):
    with serving("worker", folder) as worker, through_handles(app.connect(data=worker.root / ".melee")) as call:
        yield call


@contextlib.contextmanager
def through_http(folder):
    with serving("dev", folder) as server, server.connection() as connection:
        yield lambda cls, method, *args: server.call(cls.__name__, method, "one", *args, connection=connection)


@contextlib.contextmanager
def through_client(app):
    with app.sandbox() as box:
        yield lambda cls, method, *args: box.client.post(f"/call/{cls.__name__}/{method}/one", json=args).json()[0]


@contextlib.contextmanager
def through_commands(folder):
    """Arguments that a command cannot take go over HTTP, so that what they store can still be read by command."""

    def call(cls, method, *args):
        if not can_take("command", args):
            return server.call(cls.__name__, method, "one", *args)
        return json.loads(command(server, "call", "--json", cls.__name__, "one", method, *map(as_json, args)))

    with serving("dev", folder) as server:
        yield call
