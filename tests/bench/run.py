"""Times melee's features, and prints each figure beside its target as a Markdown table.

It exits with 1 if some work was not done right. A figure short of its target is marked, and is no error.
Data goes in the temporary folder, so TMPDIR chooses the disk. Memory is read from /proc, so it needs Linux.
To find what has become slower, give the --json files of two runs to compare.py.
"""

import argparse
import importlib
import json
import sys
import tempfile
import time
from pathlib import Path

import harness
from harness import Wrong, show

MODULES = (
    "calls",
    "web",
    "values",
    "features",
    "background",
    "wide",
    "large",
    "backups",
    "upkeep",
    "starting",
    "inspector",
)


def cells(name, figure):
    target = verdict = ""
    if figure.least is not None:
        target, verdict = f"at least {show(figure.least, figure.unit)}", figure.value >= figure.least
    elif figure.most is not None:
        target, verdict = f"at most {show(figure.most, figure.unit)}", figure.value <= figure.most
    verdict = {True: "met", False: "short", "": ""}[verdict]
    return name, figure.title, show(figure.value, figure.unit), target, verdict, figure.beside


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="the benchmarks to run (default: all)")
    add("--list", action="store_true", help="print their names")
    add("--seconds", type=int, default=2, help="for each rate (default: 2)")
    add("--size", type=float, default=1, help="scales the counts and sizes, for a quick try: 0.01")
    add("--skip", default="", metavar="NAMES", help="the benchmarks to leave out, with commas")
    add("--json", type=Path, metavar="FILE", help="also write the figures there")
    harness.add_melee_option(parser)
    options, complete, records = parser.parse_args(), True, []
    skipped = set(filter(None, options.skip.split(",")))
    with harness.prepared(options.melee), tempfile.TemporaryDirectory(prefix="melee-bench-") as scratch:
        # Only now is it settled which melee these import.
        figures, *_ = map(importlib.import_module, ("figures", *MODULES))
        if options.list:
            return print(*figures.BENCHMARKS)
        if unknown := {*options.names, *skipped} - set(figures.BENCHMARKS):
            parser.error(f"there is no benchmark called {min(unknown)}. Choose from: {' '.join(figures.BENCHMARKS)}")
        bench = figures.Bench(options.size, options.seconds, scratch, options.melee.resolve())
        harness.print_head("Name", "Figure", "Measured", "Target", "Verdict", "Beside it")
        for name in options.names or figures.BENCHMARKS:
            if name in skipped:
                continue
            started = time.monotonic()
            try:
                for figure in figures.BENCHMARKS[name](bench):
                    harness.print_row(*cells(name, figure))
                    records.append({"name": name, **figure._asdict()})
            except Wrong as error:
                complete = False
                print(f"{name} failed: {error}", file=sys.stderr)
            harness.progress(f"{name} took {time.monotonic() - started:.0f} s")
            if options.json:  # after each benchmark, so that a run that is cut short leaves what it has
                options.json.write_text(json.dumps(records, indent=1))
        harness.print_setting()
    print(f"Method: {options.seconds} s for each rate, size {options.size}.")
    return 0 if complete else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Wrong as error:
        sys.exit(str(error))
