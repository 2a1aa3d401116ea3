"""Looking after a whole data folder, by the operator's calls and by command, when it is small and when it is large."""

import json
import shutil
import statistics
from functools import partial

from figures import Figure, benchmark, benchmark_since, command, median_cost, serving
from full_app.app import Shelf, app
from harness import expect, timed


@benchmark
def health(bench):
    def figures(way, status, check):
        def check_all():
            expect(check()["active"]["checked"] == count, f"{way}: some were not checked")

        expect(status()["objects"] == count, f"{way}: some were not counted")
        yield Figure(f"{way}: status of {count:,} objects", median_cost(status, 5), "s")
        yield Figure(f"{way}: check of {count:,} objects", median_cost(check_all, 1 if count > 10 else 5), "s")

    def answer(server, word):
        return json.loads(command(server, word, "--json"))

    for count in (10, bench.scaled(10_000)):
        data = bench.crowd(count)
        with app.open(data=data):
            yield from figures("operator", app.operator.status, app.operator.check)
        with serving(MELEE_DATA=str(data)) as server:
            commands = partial(answer, server, "status"), partial(answer, server, "check")
            yield from figures("command", *commands)
            server.stop()
            yield from figures("command, with no server", *commands)


@benchmark_since("0.4")
def vacuum(bench):
    """Of an object that has lost every other row."""

    def figure(way, operator, run=None):
        def pages():
            return json.dumps(operator.sql(Shelf, way, "SELECT page_count FROM pragma_page_count"))

        Shelf.get(way).heap(megabytes)
        operator.sql(Shelf, way, "DELETE FROM items WHERE id % 2", write=True)
        before, seconds = pages(), timed(run or partial(operator.sql, write=True), "Shelf", way, "VACUUM")
        expect(pages() != before, f"{way}: no room was given back")
        return Figure(f"{way}: VACUUM of an object of {megabytes} MB", seconds, "s")

    for megabytes in (1, 1 + bench.scaled(49)):
        with app.open(data=bench.folder()):
            yield figure("operator", app.operator)
            rows = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?) SELECT i FROM n"
            app.db.run(f"INSERT INTO entries SELECT hex(randomblob(100)) || 'x' FROM ({rows})", megabytes * 4700)
            app.db.run("DELETE FROM entries WHERE rowid % 2")
            seconds = timed(app.db.run, "VACUUM")
            expect(app.db.first("SELECT * FROM pragma_freelist_count")["freelist_count"] == 0, "room is still free")
            yield Figure(f"VACUUM of an app.db of {megabytes} MB", seconds, "s")
        with serving() as server, app.connect(data=server.root / ".melee"):
            yield figure("command", app.operator, partial(command, server, "sql", "--write"))
        with app.sandbox() as box:
            yield figure("sandbox", box.operator)


@benchmark_since("0.4")
def keep_data(bench):
    def cost(server, go_back):
        app.operator.advance("1h")
        added = server.call("Counter", "add", "one")
        seconds = timed(go_back)
        expect(server.call("Counter", "value", "one") == added, "the rewind lost a change")
        return seconds

    for count in (10, bench.scaled(10_000)):
        data = bench.folder()
        shutil.copytree(bench.crowd(count), data, dirs_exist_ok=True)  # since other benchmarks count its objects
        with serving(MELEE_DATA=str(data)) as server, app.connect(data=data):
            for way, go_back in (
                ("operator", partial(app.operator.rewind, keep_data=True)),
                ("command", partial(command, server, "rewind", "--keep-data")),
            ):
                seconds = statistics.median(cost(server, go_back) for _ in range(3))
                yield Figure(f"{way}: a rewind that keeps {count:,} objects", seconds, "s")
