"""Makes the parser from the commands' own signatures, and turns how a command ends into its exit status."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import io
import os
import re
import sys
import threading

import apsw

from .._base import Error, Reject, RemoteError, __version__, argparse, signal, system
from .._objects import signature_after_self
from .commands import COMMAND_GROUPS, Commands
from .invocation import SERVERS, Invocation
from .printing import print_safely
from .signals import INTERRUPTED_STATUS, signal_handlers

_COMMANDS = {name: getattr(Commands, name) for names in COMMAND_GROUPS.values() for name in names}
_AS_TEXT = "\0"  # marks an argument that only looks like an option; no real argument can hold it
_OPTIONS_WITH_VALUES = ("--data", "--app", "--host", "--port", "--timeout", "--grace", "--allow-host", "--limit")


def _seconds_option(text: str, *, may_be_zero: bool = False) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or not (float(text) or may_be_zero):
        wanted = "a number" if may_be_zero else "a positive number"
        raise argparse.ArgumentTypeError(f"it takes {wanted} of seconds")
    return float(text)


def _add_argument(command: argparse.ArgumentParser, parameter: inspect.Parameter) -> None:
    name = parameter.name
    default = parameter.default
    if default is False:
        command.add_argument(f"--{name.replace('_', '-')}", action="store_true")
    elif parameter.kind == parameter.KEYWORD_ONLY:
        command.add_argument(f"--{name}", type=int, default=default, metavar="N")
    else:
        count = "?" if default is None else None
        if parameter.kind == parameter.VAR_POSITIONAL:
            count = "*"
        metavar = "CLASS" if name == "cls" else name.strip("_").upper()
        command.add_argument(name, metavar=metavar, nargs=count, type=lambda text: text.removeprefix(_AS_TEXT))


def _overview() -> str:
    """The body of `melee --help`. argparse can list commands only in one run, with no headings."""
    lines = ["Durable objects and their development server. Run it in an app's folder."]
    for heading, names in COMMAND_GROUPS.items():
        lines += ["", f"{heading}:"]
        for name in names:
            summary = (_COMMANDS[name].__doc__ or "").partition("\n")[0]  # python -OO drops docstrings
            lines.append(f"  {name:<11}{summary}")
    return "\n".join(lines)


def _parser(first_word: str) -> argparse.ArgumentParser:
    """If the first word is a command, the parser has only that one. Adding them all takes several milliseconds."""
    parser = argparse.ArgumentParser(
        prog="melee",
        usage="%(prog)s [COMMAND] ...",
        description=_overview(),
        epilog="`melee COMMAND --help` gives a command's arguments and options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"melee {__version__}")
    commands = parser.add_subparsers(
        prog="melee", dest="command", metavar="COMMAND", required=True, help=argparse.SUPPRESS
    )
    for name in [first_word] if first_word in _COMMANDS else _COMMANDS:
        method = _COMMANDS[name]
        command = commands.add_parser(name, description=method.__doc__, allow_abbrev=False)
        add = command.add_argument
        for parameter in signature_after_self(method).parameters.values():
            _add_argument(command, parameter)
        add("--data", metavar="DIR", help="the data folder (default: $MELEE_DATA, or .melee)")
        add("--app", metavar="MODULE:NAME", help="where the app is (default: $MELEE_APP, or app.py)")
        if name in ("serve", "worker"):
            seconds = functools.partial(_seconds_option, may_be_zero=True)
            add("--grace", type=seconds, metavar="S", help="seconds that a stop waits for running work (default: 8)")
        if name in SERVERS:
            add("--host", default="127.0.0.1", metavar="H", help="the address to listen on (default: 127.0.0.1)")
            add("--port", type=int, default=4567, help="0 picks a free port (default: 4567)")
            add("--timeout", type=_seconds_option, metavar="S", help="seconds until a 504 (default: 30)")
            add("--allow-host", action="append", default=[], metavar="H", help="also answer to this host name")
        else:
            add("--json", action="store_true", help="print the result as JSON")
    return parser


def _arrange(words: list[str]) -> list[str]:
    """Puts the command first, `dev` if there is none, then the options, then the rest, which may start with -."""
    options: list[str] = []
    rest: list[str] = []
    remaining = iter(words)
    for word in remaining:
        if word == "--":
            rest += remaining
        elif word in _OPTIONS_WITH_VALUES:
            value = next(remaining, None)
            options.append(word if value is None else f"{word}={value}")
        elif re.fullmatch(r"(?s)-h|--[a-z][a-z-]*(=.*)?", word):
            options.append(word)
        else:
            rest.append(word)
    if rest[:1] == ["help"]:
        return [*rest[1:2], "--help"]
    if not rest:
        return options if {"-h", "--help", "--version"} & set(options) else ["dev", *options]
    return [rest[0], *options, *(_AS_TEXT + word if word.startswith("-") else word for word in rest[1:])]


def _tune_process() -> None:
    """Tunes the whole process. Only a command does this, since an embedded app's process is not ours."""
    gc.freeze()  # what has been imported is no garbage, so the collector need not look through it, even at the exit
    gc.enable()
    signal_handlers.handle(signal.default_int_handler, *system.stop_signals)
    # Beside a method that computes, a request waits this long for the GIL after each of its system calls.
    sys.setswitchinterval(0.0005 if system.has_fine_clocks else 0.001)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    system.tune_process()
    if not apsw.connections():
        apsw.shutdown()
        apsw.config(apsw.SQLITE_CONFIG_LOOKASIDE, 0, 0)  # SQLite's pool is most of an idle object's memory
        apsw.initialize()


def _run_command(invocation: Invocation) -> int:
    """Calls the command's method, with the value that the parser has for each parameter."""
    method = _COMMANDS[invocation.options.command]
    args: list[object] = []
    named: dict[str, object] = {}
    for parameter in signature_after_self(method).parameters.values():
        value = getattr(invocation.options, parameter.name)
        if parameter.kind == parameter.KEYWORD_ONLY:
            named[parameter.name] = value
        elif parameter.kind == parameter.VAR_POSITIONAL:
            args += value
        else:
            args.append(value)
    return int(method(Commands(invocation), *args, **named))


def run_command_line() -> int:
    _tune_process()
    words = _arrange(sys.argv[1:])
    options = _parser(words[0]).parse_args(words)
    invocation = Invocation(options)
    serving = options.command in SERVERS
    try:
        # What the app prints must stay out of a command's result.
        with invocation.cleanup, contextlib.redirect_stdout(sys.stdout if serving else sys.stderr):
            code = _run_command(invocation)
    except KeyboardInterrupt:
        code = 0 if serving else INTERRUPTED_STATUS
    except BrokenPipeError:  # as with `melee objects | head`
        os.dup2(system.open(os.devnull, os.O_WRONLY), 1)
        code = 1
    except (Error, OSError) as error:
        prefix = "Rejected: " if isinstance(error, Reject) else ""
        print_safely(error.traceback if isinstance(error, RemoteError) else f"{prefix}{error}", sys.stderr)
        code = 1

    def leave_now() -> None:
        invocation.hand_over()
        os._exit(code)

    last_resort = threading.Timer(1, leave_now)  # Python would wait for any thread that the app left running
    last_resort.daemon = True
    last_resort.start()
    return code
