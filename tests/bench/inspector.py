"""Each page of the inspector, with many objects, a large object and a full timeline."""

import re
from functools import partial

from figures import Figure, benchmark, median_cost, serving
from full_app.app import Counter, app
from harness import expect, show, timed, wait_for

LAST = 10**9  # a page number past the end gives the last page


def pages(server, among, cases):
    """A figure for each title, path, and text that its page must have."""
    for title, path, text in cases:
        ask = partial(server.ask, "GET", f"/_melee{path}")
        first = timed(ask)
        expect(text in " ".join(ask().split()), f"{path} lacks {text!r}")
        yield Figure(f"{among}: {title}", median_cost(ask), "s", most=0.1, beside=f"the first takes {show(first, 's')}")


@benchmark
def inspector_objects(bench):
    count, data = bench.scaled(100_000), bench.folder()
    with app.open(data=data):
        for n in range(count):
            Counter.get(f"é{n}" if n % 2 else f"c{n}").repeat(86_400)
    last = f"{'c' if count % 2 else 'é'}{count - 1}"
    cases = [
        ("the overview", "", "Counter/c0<"),
        ("the last page", f"?objects={LAST}", f"Counter/{last}<"),
        ("the last page of a class", f"?class=Counter&objects={LAST}", f"Counter/{last}<"),
        ("a search that finds one", "?q=c0", "Counter/c0<"),
        ("a search that finds none", "?q=nobody", "No objects"),
        ("a search that finds all", "?q=counter", "Counter/c0<"),
        ("the last page of that search", f"?q=counter&objects={LAST}", f"Counter/{last}<"),
        ("a search beyond ASCII that finds half", "?q=%C3%89", "Counter/é1<"),
        ("an object's page", "/object?class=Counter&id=c0", "Fire now"),
    ]
    with serving(MELEE_DATA=str(data)) as server:
        yield from pages(server, f"{count:,} objects with timers", cases)


@benchmark
def inspector_rows(bench):
    count, shelf = bench.scaled(100_000), "/object?class=Shelf&id=large"
    cases = [
        ("its page", shelf, "Item &lt;0&gt;"),
        ("the last page of its table", f"{shelf}&table0={LAST}", f"Item &lt;{count - 1}&gt;"),
        ("a query for all of them", f"{shelf}&sql=SELECT+id+AS+chosen+FROM+items", "<th>chosen</th>"),
        ("a query that sums them", f"{shelf}&sql=SELECT+sum(votes)+FROM+items", f">{7 * sum(range(count))}<"),
    ]
    with serving() as server:
        server.call("Shelf", "fill", "large", count)
        yield from pages(server, f"an object of {count:,} rows", cases)


@benchmark
def inspector_steps(bench):
    """Half of the steps are one chain, and the others have a lane each."""
    count = bench.scaled(2500)
    with serving() as server:
        server.ask_all("POST", [f"/call/Counter/add/{n}" for n in range(count)])
        server.call("Counter", "tell", "sender", "receiver", count)
        wait_for(lambda: server.call("Counter", "value", "receiver") == count, pause=0.1)
        number = re.search(r"step\?number=(\d+)", server.ask("GET", "/_melee/steps?kind=message"))[1]
        cases = [
            ("the overview", "", 'class="lane"'),
            ("the overview, filtered", "?filter=receiver", "Counter/receiver<"),
            ("the list of steps", "/steps", "Counter/receiver<"),
            ("its last page", f"/steps?steps={LAST}", "add()"),
            (f"a step in a chain of {count:,}", f"/step?number={number}", f'id="arrow-{number}"'),
            ("an object's history", "/object?class=Counter&id=receiver", "add()"),
        ]
        yield from pages(server, f"a timeline of {2 * count:,} steps", cases)
