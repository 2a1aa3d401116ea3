"""One round of python_peer.py. It runs in an app's folder, under the Python that has that side's client.

Arguments: the side, the seconds for each rate, and a name for this round's objects. It prints the rates as JSON.
"""

import contextlib
import itertools
import json
import sys
import time


def rate(seconds, call, answers):
    """Calls a second, each of which must give the next of the answers."""
    started = time.perf_counter()
    for calls, answer in enumerate(answers, 1):
        if (given := call()) != answer:
            sys.exit(f"a call gave {given!r}, and not {answer!r}")
        if (elapsed := time.perf_counter() - started) >= seconds:
            return calls / elapsed


def measure(get, seconds, name):
    counter, numbers = get(name), itertools.count()
    counter.add()  # which creates it, outside the time
    rates = {
        "reads": rate(seconds, counter.value, itertools.repeat(1)),
        "durable writes": rate(seconds, counter.add, itertools.count(2)),
        "new objects": rate(seconds, lambda: get(f"{name}-{next(numbers)}").add(), itertools.repeat(1)),
    }
    if any(get(f"{name}-{number}").value() != 1 for number in range(next(numbers))):
        sys.exit("a new object lost its write")
    return rates


def main(side, seconds, name):
    sys.path.insert(0, "")
    with contextlib.ExitStack() as stack:
        if side == "melee":
            from app import Counter, app

            stack.enter_context(app.connect(data=".melee"))
        else:
            from generated import actors

            Counter = actors.Counter
        print(json.dumps(measure(Counter.get, float(seconds), name)))


if __name__ == "__main__":
    main(*sys.argv[1:])
