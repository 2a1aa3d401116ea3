"""The text that the commands print for the operator's longer results. With --json, they print the result itself."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from .._base import printable, span_text
from .._inspector import relative_time
from .._operator import AppStatus, CheckReport, Inspection, ObjectFacts, SuspensionFacts
from .._turns import now
from .._worker import RebuildFailure, describe_on
from .printing import brief_row, table_text

INSPECTED_ROWS = 50  # of each list that `melee inspect` shows

# The columns of `melee objects`. Each is a key of `ObjectFacts`, which `_operator/listings.py` fills in.
_OBJECT_COLUMNS = ("class", "id", "created_at", "last_call_at", "timer_at", "message_at", "status")


def objects_text(rows: list[ObjectFacts], *, with_path: bool) -> str:
    """A column that no row has is left out."""
    columns = [column for column in _OBJECT_COLUMNS if any(column in row for row in rows)]
    if with_path:
        columns.append("path")
    return table_text([{column: row.get(column) for column in columns} for row in rows], "No objects yet.")


def stuck_text(rows: list[ObjectFacts], failing: list[ObjectFacts]) -> str:
    """The failing objects whose trouble the table of `rows` does not show. Each has a stuck message."""
    shown = {(row["class"], row["id"]) for row in rows if row["status"] != "ok"}
    stuck = [row for row in failing if (row["class"], row["id"]) not in shown]
    return f"\n\nMessages are stuck at {len(stuck):,}:{failures_text(stuck[:10])}" if stuck else ""


def status_text(status: AppStatus) -> str:
    lines = [
        f"objects: {status['objects']:,} ({status['failing']:,} failing, {status['suspended']:,} suspended)",
        f"oldest due work: {span_text(status['late']) + ' late' if status['late'] else 'none'}",
        f"stuck deliveries: {status['stuck']:,}",
        *(f"consumer {each['name']}: {each['unread']:,} unread, {each['status']}" for each in status["consumers"]),
        f"data: {status['bytes'] / 10**6:,.1f} MB",
    ]
    if status.get("backups"):  # a server of an earlier melee may not count them
        lines.append(f"backups: {status['backups']:,}, of {status['backup_bytes'] / 10**6:,.1f} MB")
    lines += status["trouble"] or ["All is well."]
    return "\n".join(lines)


def inspection_text(name: str, stored: Inspection) -> str:
    state = stored["state"]
    lists: dict[str, Sequence[Mapping[str, object]]] = {
        "Values": [{"key": key, "value": value} for key, value in state["values"].items()],
        **{f"Table {table}": rows for table, rows in state["tables"].items()},
        "Timers": [
            brief_row(timer) | {"every": span_text(timer["every"]) if timer["every"] else None}
            for timer in stored["timers"]
        ],
        "Mailbox": stored["mailbox"],
        "Work": stored["work"],
    }
    text = table_text([{"object": name, "timer_at": stored["timer_at"], "path": stored["path"]}], "")
    for title, rows in lists.items():
        note = f" (the first {INSPECTED_ROWS}; --json gives all)" if len(rows) == INSPECTED_ROWS else ""
        text += f"\n\n{title}{note}:\n{table_text(rows, 'none')}"
    if stored["suspension"]:
        text += suspensions_text([stored["suspension"]])
    return text


def check_text(report: CheckReport, orphans: Collection[str]) -> str:
    lines = [f"{kind}: {each['checked']:,} checked, {each['failing']:,} failing" for kind, each in report.items()]
    if orphans:
        lines.append(f"Not in the code, so their objects would be orphaned: {', '.join(sorted(orphans))}.")
    text = "\n".join(lines)
    for tally in report.values():
        for failure in tally["failed"]:
            text += _trouble_paragraph(failure["class"], failure["id"], [f"on {failure['on']}"], failure["cause"])
    return text


def suspensions_text(suspensions: Iterable[SuspensionFacts]) -> str:
    text = ""
    for each in suspensions:
        details = [f"on {describe_on(each['on'])}", relative_time(now(), each["since"])]
        if each["waiting"]:
            details.append(f"with {', '.join(each['waiting'])} waiting")
        text += _trouble_paragraph(each["class"], each["id"], details, each["cause"])
    return text


def failures_text(failures: Iterable[ObjectFacts | RebuildFailure]) -> str:
    return "".join(_trouble_paragraph(each["class"], each["id"], [], each["cause"]) for each in failures)


def _trouble_paragraph(class_name: str, id: str | None, details: list[str], cause: str) -> str:
    name = f"{class_name}/{id}" if id else class_name  # app.db has no id
    return f"\n\n{printable(', '.join([name, *details]))}\n  " + cause.replace("\n", "\n  ")
