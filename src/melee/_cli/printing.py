"""How the commands print, lay out tables and ask. Users' text cannot steer the terminal."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Mapping, Sequence
from typing import TextIO

from .._base import printable, system, time_text


def print_safely(text: str, file: TextIO) -> None:
    try:
        print("\n".join(map(printable, text.split("\n"))), file=file, flush=True)
    except OSError as error:
        if system.is_broken_pipe(error):
            raise BrokenPipeError from error
        raise


def table_text(rows: Sequence[Mapping[str, object]], if_empty: str) -> str:
    if not rows:
        return if_empty
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([_cell_text(column, row.get(column)) for column in columns] for row in rows)]
    widths = [min(60, max(len(line[index]) for line in lines)) for index in range(len(columns))]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _cell_text(column: str, value: object) -> str:
    """A large float is shown as a time if its column is named like one."""
    if value is None:
        return "-"
    if isinstance(value, float) and (column.endswith("_at") or column == "at") and value > 10**8:
        with contextlib.suppress(OverflowError, ValueError, OSError):
            return time_text(value)
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def brief_row(row: Mapping[str, object]) -> dict[str, object]:
    """A row with only the last line of its cause, which is all that a table has room for."""
    brief = dict(row)
    if cause := row.get("cause"):
        brief["cause"] = str(cause).rpartition("\n")[2]
    return brief


def is_confirmed(question: str) -> bool:
    if not sys.stdin.isatty():
        return False
    print(f"{question} [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
