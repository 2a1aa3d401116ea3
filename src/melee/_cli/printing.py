"""The text that the commands print and ask. Users' text cannot steer the terminal."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterable
from typing import Any, TextIO

from .._base import AnyDict, printable, time_text
from .._inspector import relative_time
from .._turns import now
from .._worker import describe_on


def print_safely(text: str, file: TextIO) -> None:
    print("\n".join(map(printable, text.split("\n"))), file=file, flush=True)


def table_text(rows: list[AnyDict], if_empty: str) -> str:
    def cell(column: str, value: Any) -> str:
        if isinstance(value, float) and (column.endswith("_at") or column == "at") and value > 10**8:
            with contextlib.suppress(OverflowError, ValueError, OSError):
                return time_text(value)
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return "-" if value is None else printable(text)

    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([cell(column, row.get(column)) for column in columns] for row in rows)]
    widths = [min(60, max(len(line[index]) for line in lines)) for index in range(len(columns))]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines) if rows else if_empty


def brief_row(row: AnyDict) -> AnyDict:
    """A row with only the last line of its cause, which is all that a table has room for."""
    return row | ({"cause": row["cause"].rpartition("\n")[2]} if row.get("cause") else {})


def failures_text(failures: Iterable[AnyDict]) -> str:
    text = ""
    for each in failures:
        facts = ["/".join(filter(None, [each["class"], each["id"]]))]  # app.db has no id
        facts += [f"on {describe_on(each['on'])}", relative_time(now(), each["since"])] if "since" in each else []
        facts += [f"on {each['on']}"] if isinstance(each.get("on"), str) else []
        facts += [f"with {', '.join(each['waiting'])} waiting"] if each.get("waiting") else []
        text += f"\n\n{printable(', '.join(facts))}\n  " + each["cause"].replace("\n", "\n  ")
    return text


def is_confirmed(question: str) -> bool:
    if not sys.stdin.isatty():
        return False
    print(f"{question} [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
