"""What a loaded object remembers of its values and its next timer always agrees with what is stored."""

import contextlib
import json
import random

import pytest
from support import wait_for

import melee
from melee import App, Durable, Reject

KEYS = ["a", "b", "c", "k" * 300]
CROWD = 450  # more than stay loaded


class Undo(Exception):
    pass


class Cell(Durable):
    def play(self, moves):
        """Makes each move, and compares `get` with the table after it."""
        for verb, *args in moves:
            if verb in ("keep", "undo"):
                with contextlib.suppress(Undo), self.storage.transaction():
                    self.play(*args)
                    if verb == "undo":
                        raise Undo
            elif verb == "reject":
                raise Reject("no")
            else:
                getattr(self.storage, verb)(*args)
            self.values()

    def values(self):
        rows = self.storage.query("SELECT key, value FROM _melee_values")
        stored = {row["key"]: json.loads(row["value"]) for row in rows}
        assert {key: self.storage.get(key) for key in KEYS} == {key: stored.get(key) for key in KEYS}
        return stored


class Alarm(Durable):
    def play(self, moves):
        for verb, key, *args in moves:
            if verb == "cancel":
                self.cancel_timer(key)
                continue
            after, every, word = args
            with contextlib.suppress(Undo), self.storage.transaction():
                words = [word]
                self.timer(self.ring, words, key=key, after=after, every=every)
                words.append("changed by the step that set it")
                if verb == "undo":
                    raise Undo

    def ring(self, words):
        self.storage.put("rung", [*self.rung(), [melee.now(), *words]])
        words.append("changed by a firing")

    def rung(self):
        return self.storage.get("rung", [])


@pytest.fixture
def melee_app():
    return App(classes=[Cell, Alarm])


def moves_of(choose, depth=0):
    def move():
        verb = choose.choice(["put", "put", "put", "delete", "keep", "undo"][: 6 if depth < 2 else 4])
        if verb == "put":
            return [verb, choose.choice(KEYS), choose.choice([choose.random(), "long" * choose.randint(50, 80)])]
        return [verb, choose.choice(KEYS) if verb == "delete" else moves_of(choose, depth + 1)]

    return [move() for _ in range(choose.randint(1, 3))]


def apply(values, moves):
    for verb, *args in moves:
        if verb == "put":
            values[args[0]] = args[1]
        elif verb == "delete":
            values.pop(args[0], None)
        elif verb == "keep":
            apply(values, *args)


def test_get_agrees_with_the_table_through_savepoints_rejects_edits_and_resets(sandbox):
    choose, cell, values = random.Random(0), Cell.get("c"), {}
    for number in range(150):
        moves = moves_of(choose)
        if number % 7 == 6:
            with pytest.raises(Reject):
                cell.play([*moves, ["reject"]])
        else:
            cell.play(moves)
            apply(values, moves)
        if number % 10 == 9:
            sandbox.operator.sql(Cell, "c", f"UPDATE _melee_values SET value = '{number}'", write=True)
            values = dict.fromkeys(values, number)
        if number % 50 == 24:
            sandbox.operator.reset(Cell) if number < 50 else sandbox.operator.destroy(Cell, "c")
            values = {}
        assert cell.values() == values


@pytest.mark.slow
def test_get_shows_what_a_migration_has_done_to_a_loaded_object(project):
    project.write(
        "app.py",
        """
        import melee
        app = melee.App()

        class Cell(melee.Durable):
            def setup(self):
                self.storage.put("word", "old")

            def word(self):
                return self.storage.get("word")

        app.get("/")(lambda request: [Cell.get("c").word()])
        """,
    )
    project.write("db/objects/cell/001_rows.sql", "CREATE TABLE rows (n);")
    server = project.start("dev")
    assert server.get("/").json() == ["old"]
    project.write("db/objects/cell/002_word.sql", """UPDATE _melee_values SET value = '"new"';""")
    wait_for(lambda: server.get("/").body == b'["new"]')


def test_the_timers_that_fire_are_those_of_an_object_that_is_loaded_anew_for_each(melee_app):
    def history(is_forgetful):
        choose, alarm = random.Random(0), Alarm.get("a")
        with melee_app.sandbox(start=1_000_000) as box:
            for number in range(80):
                timing = [(choose.randint(1, 4), choose.choice([None, 2])) for _ in range(choose.randint(0, 2))]
                verbs = ["set", "set", "undo", "cancel"]
                alarm.play([[choose.choice(verbs), choose.choice("xy"), *each, number] for each in timing])
                for _ in range(choose.randint(0, 3)):
                    if is_forgetful:
                        box.unload()
                    box.advance(1)
            return alarm.rung()

    remembered = history(is_forgetful=False)
    assert remembered == history(is_forgetful=True)
    assert len(remembered) > 30 and {len(each) for each in remembered} == {2}


@pytest.mark.slow
def test_timers_that_go_round_more_objects_than_stay_loaded_each_fire_on_time_with_their_own_data(sandbox):
    start = melee.now()
    for number in range(CROWD):
        Alarm.get(str(number)).play([["set", "x", 1 + number, CROWD, number]])
    assert len(sandbox.advance(4 * CROWD)) == 4 * CROWD
    for number in range(CROWD):
        assert Alarm.get(str(number)).rung() == [[start + 1 + number + lap * CROWD, number] for lap in range(4)]


@pytest.mark.parametrize("sql", [None, 5, b"SELECT 1"])
def test_sql_that_is_no_string_is_called_that(sandbox, sql, monkeypatch):
    monkeypatch.setattr(Cell, "values", lambda self: self.storage.query(sql))
    with pytest.raises(melee.RemoteError, match="Expected a str"):
        Cell.get("c").values()
