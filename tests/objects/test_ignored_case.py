"""A disk that ignores case, as macOS's does. Links stand in for the other spellings of a name."""

import pytest

from melee import App, Durable, Error, halt

MAKES_A_LINK = pytest.mark.posix("it makes a symbolic link, which on Windows takes a privilege")


def also_spell(path, name):
    if not path.with_name(name).exists():  # else this disk really does ignore case
        path.with_name(name).symlink_to(path.name)


@pytest.mark.parametrize(
    "path",
    [
        *("/ADMIN/r.txt", "/%41DMIN/r.txt", "/ADMIN/", "/docs/PAID.txt"),
        pytest.param("/cafe\u0301/r.txt", marks=MAKES_A_LINK),  # Windows ignores case, but not how an accent is spelt
    ],
)
def test_a_file_cannot_be_had_past_a_filter_by_another_spelling(project, path):
    for name in ("admin/r.txt", "admin/index.html", "docs/paid.txt", "caf\u00e9/r.txt", "docs/Free.txt"):
        project.write(f"public/{name}", "text")
    for name, other in {"admin": "ADMIN", "docs/paid.txt": "PAID.txt"}.items():
        also_spell(project.root / "public" / name, other)
    if not path.isascii():
        also_spell(project.root / "public/caf\u00e9", "cafe\u0301")
    app = App(classes=[], root=project.root)
    app.before(lambda request: halt(401) if request.path.startswith(("/admin", "/docs/paid", "/caf\u00e9")) else None)
    with app.sandbox() as box:
        assert [box.client.get(each).status for each in ("/admin/r.txt", "/docs/Free.txt", path)] == [401, 200, 404]


@MAKES_A_LINK
def test_a_link_under_a_name_of_its_own_is_still_served(project):
    project.write("public/v2/a.txt", "text")
    (project.root / "public/latest").symlink_to("v2")
    with App(classes=[], root=project.root).sandbox() as box:
        assert box.client.get("/latest/a.txt").text == "text"


SOURCE = """
    from melee import App, Durable

    app = App(renames={renames})

    class {name}(Durable):
        def add(self):
            return self.storage.put("count", self.storage.get("count", 0) + 1)
"""


def also_spell_all(data, name, other):
    for path in list(data.rglob(f"*{name}*")):
        also_spell(path, path.name.replace(name, other))


def test_a_rename_that_changes_only_case_and_a_reset_of_the_old_name_lose_nothing(project):
    project.write("app.py", SOURCE.format(name="Todo", renames={}))
    assert [project.json("call", "Todo", id, "add") for id in ("called", "idle")] == [1, 1]
    also_spell_all(project.data, "Todo", "ToDo")
    project.write("app.py", SOURCE.format(name="ToDo", renames={"Todo": "ToDo"}))
    assert project.json("call", "ToDo", "called", "add") == 2
    assert "Traceback" not in project.melee("reset", "Todo", "--yes").stderr
    assert [project.json("call", "ToDo", id, "add") for id in ("called", "idle")] == [3, 2]
    assert [(row["class"], row["status"]) for row in project.json("objects")] == [("ToDo", "ok")] * 2


class Todo(Durable):
    def add(self):
        return self.storage.put("count", self.storage.get("count", 0) + 1)


class ToDo(Todo):
    pass


def test_a_rename_that_changes_only_case_leaves_one_of_each_object_through_a_reindex_and_a_crash():
    with App(classes=[Todo]).sandbox() as box:
        Todo.get("a").add()
        also_spell_all(box.data, "Todo", "ToDo")
        box.restart(App(classes=[ToDo], renames={"Todo": "ToDo"}))
        for event in (box.settle, box.operator.reindex, box.crash):
            event()
            assert [(row["class"], row["status"]) for row in box.operator.objects()] == [("ToDo", "ok")], event
        assert ToDo.get("a").add() == 2


def test_a_reset_of_a_name_in_the_wrong_case_deletes_nothing():
    with App(classes=[Todo]).sandbox() as box:
        Todo.get("a").add()
        box.unload()
        also_spell_all(box.data, "Todo", "todo")
        with pytest.raises(Error, match="Nothing was deleted"):
            box.operator.reset("todo")
        box.restart()
        assert Todo.get("a").add() == 2
