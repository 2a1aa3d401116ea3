"""A pragma that would change SQLite for the whole process is refused, wherever the SQL comes from."""

import apsw
import pytest
from contract_app import Probe, inside

import melee
from melee import App
from objects.migrating import FOLDERS, fault

TERABYTE = 10**12  # a limit that would harm no later test
STATEMENTS = [
    f"PRAGMA hard_heap_limit = {TERABYTE}",
    f"PRAGMA soft_heap_limit = {TERABYTE}",
    "PRAGMA temp_store_directory = '.'",
    f"pragma main.HARD_HEAP_LIMIT({TERABYTE})",
    f'/* tuning */ PRAGMA "soft_heap_limit" = {TERABYTE}',
]
app = App(classes=[Probe])
PLACES = {
    "run": lambda sql: inside(lambda self: self.storage.run(sql)),
    "query": lambda sql: inside(lambda self: self.storage.query(sql)),
    "exec": lambda sql: inside(lambda self: self.storage.exec(f"SELECT 1; {sql};")),
    "app.db": lambda sql: app.db.query(sql),
    "an operator's query": lambda sql: app.operator.sql(Probe, "p", sql),
    "an operator's edit": lambda sql: app.operator.sql(Probe, "p", sql, write=True),
}


@pytest.fixture
def melee_app():
    return app


def settings():
    connection = apsw.Connection(":memory:")
    return [connection.pragma(name) for name in ("hard_heap_limit", "soft_heap_limit", "temp_store_directory")]


@pytest.fixture(autouse=True)
def the_process_keeps_its_settings():
    before = settings()
    yield
    after = settings()
    apsw.hard_heap_limit(0)
    apsw.soft_heap_limit(0)
    apsw.Connection(":memory:").pragma("temp_store_directory", "")
    assert after == before


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("sql", STATEMENTS)
def test_it_is_refused_by_name_and_the_object_goes_on(sandbox, sql, place):
    inside(lambda self: self.storage.put("n", 1))
    with pytest.raises((melee.Error, apsw.AuthError), match="(?i)heap_limit|temp_store_directory"):
        PLACES[place](sql)
    assert inside(lambda self: self.storage.get("n")) == 1


@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.parametrize("sql", STATEMENTS[:3])
def test_in_a_migration_it_is_a_fault_of_the_build(project, sql, folder):
    assert "001.sql:2: " in fault(project, {"001.sql": f"CREATE TABLE a (x);\n{sql};"}, folder)
