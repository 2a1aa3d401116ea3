"""Prints the figures that two runs of `run.py --json` share, the one that has become the worst first.

A gain above 1 is in the later run's favour. It exits with 1 if some figure is more than 5% worse.
"""

import argparse
import json
import sys
from pathlib import Path

from harness import print_head, print_row, show

TOLERANCE = 0.05


def read(path):
    return {(figure["name"], figure["title"]): figure for figure in json.loads(path.read_text())}


def gain(before, after, unit):
    """Only a rate is better when it is higher."""
    if unit == "%":  # a share that is lost, which may be zero or less
        return (100 - after) / (100 - before)
    if not (before and after):  # a count of lines, or a growth in memory
        before, after = before + 1, after + 1
    return after / before if unit == "/s" else before / after


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", type=Path)
    parser.add_argument("after", type=Path)
    options = parser.parse_args()
    before, after, rows = read(options.before), read(options.after), []
    for key in before.keys() & after.keys():
        old, new, unit = before[key]["value"], after[key]["value"], after[key]["unit"]
        rows.append((gain(old, new, unit), *key, show(old, unit), show(new, unit)))
    print_head("Name", "Figure", "Before", "After", "Gain", "Verdict")
    for ratio, *cells in sorted(rows):
        print_row(*cells, show(ratio, "x"), "worse" if ratio < 1 - TOLERANCE else "")
    print(
        f"\nLeft out: {len(before) - len(rows)} figures that are only before, and {len(after) - len(rows)} only after."
    )
    return int(any(ratio < 1 - TOLERANCE for ratio, *_ in rows))


if __name__ == "__main__":
    sys.exit(main())
