"""Source files and JSON, in the forms in which editors and other systems save them."""

import json

import pytest

from melee import App, BuildError, render

SQL = """-- Cafés; and what they sell
CREATE TABLE cafés (id INTEGER PRIMARY KEY, name TEXT NOT NULL);
CREATE TRIGGER named AFTER INSERT ON cafés BEGIN
  UPDATE cafés SET name = trim(name) WHERE id = new.id;
END;
INSERT INTO cafés (name) VALUES (' Crème; 咖啡 🙂 '), ('two
lines');
-- the end
"""
LAYOUT = "<!doctype html>\n{% block main %}{% endblock %}\n"
VIEW = '{% extends "layout" %}\n{# locals: title,\n   body #}\n{% block main %}Café\n{{ title }}{% endblock %}\n'
PYTHON = '''from melee import App, Durable

app = App()

class Cafe(Durable):
    def menu(self, greeting="olá"):
        return [greeting, """crème
brûlée"""]
'''
FORMS = {
    "a byte order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 2).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "blank lines at the end": lambda text: (text + "\n \t\n\n").encode(),
}


def notepad(text):
    return text.rstrip().replace("\n", "\r\n").encode("utf-8-sig")


each_form = pytest.mark.parametrize("saved", FORMS.values(), ids=FORMS)


@pytest.fixture
def app(project):
    return App(classes=[], root=project.root)


@each_form
def test_a_migration_means_the_same_and_saving_it_so_again_is_no_change(project, app, saved):
    path = project.write("db/migrations/001 cafés.SQL", saved(SQL))
    with app.sandbox() as box:
        for form in (str.encode, saved):
            assert app.db.query("SELECT name FROM cafés") == [{"name": "Crème; 咖啡 🙂"}, {"name": "two\nlines"}]
            path.write_bytes(form(SQL))
            box.restart()
        assert app.db.first("SELECT count(*) AS n FROM cafés") == {"n": 2}


@each_form
def test_a_view_renders_the_same_and_keeps_its_declared_locals(project, app, saved):
    project.write("views/layout.html", saved(LAYOUT))
    project.write("views/café.html", saved(VIEW))
    app.get("/")(lambda request: render("café", **request.params))
    with app.sandbox() as box:
        assert box.client.get("/?title=T&body=B").text.rstrip() == "<!doctype html>\nCafé\nT"
        assert box.client.get("/?title=T").status == 500


@each_form
@pytest.mark.parametrize(
    ("name", "text"),
    [("views/a.html", "é\n\n{% if %}\nend\n"), ("db/migrations/1.sql", "-- é\nCREATE TABLE a (n);\nOOPS;\n")],
    ids=["view", "migration"],
)
def test_a_fault_is_reported_at_the_same_line(project, app, saved, name, text):
    project.write(name, saved(text))
    with pytest.raises(BuildError, match=f"{name}:3: "):
        app.sandbox().close()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(("name", "text"), [("views/a.html", VIEW), ("db/migrations/1.sql", SQL)], ids=["view", "sql"])
def test_another_encoding_is_a_fault_that_says_to_save_as_utf_8(project, app, encoding, name, text):
    project.write(name, text.encode(encoding, "replace"))
    with pytest.raises(BuildError, match=rf"{name}:\d: .*Save it as UTF-8"):
        app.sandbox().close()


@pytest.mark.parametrize(
    "source", [notepad(PYTHON), ("# coding: cp1252\n" + PYTHON).encode("cp1252")], ids=["notepad", "declared"]
)
def test_python_runs_the_same_even_in_an_ascii_locale(project, source):
    project.write("app.py", source)
    project.write("db/objects/cafe/001.sql", notepad(SQL))
    project.env |= {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert project.json("call", "Cafe", "a", "menu") == ["olá", "crème\nbrûlée"]
    shown = project.melee("call", "Cafe", "a", "menu")
    assert shown.returncode == 0, shown.stderr


def test_the_build_reads_python_that_was_saved_on_windows(project):
    project.write("app.py", notepad(PYTHON.replace('"olá"', "str()")))
    assert project.melee("build").stderr.startswith("app.py:6: Cafe.menu has the default str()")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_python_in_another_encoding_is_a_fault_that_names_the_encoding(project, encoding):
    project.write("app.py", PYTHON.encode(encoding))
    done = project.melee("build")
    assert done.stderr.startswith("app.py:") and "utf-8" in done.stderr.lower() and "Traceback" not in done.stderr


@pytest.mark.parametrize("saved", [*FORMS.values(), lambda text: text.encode("utf-16")], ids=[*FORMS, "UTF-16"])
def test_a_json_body_means_the_same(app, saved):
    value = {"name": "Café 🙂", "sizes": [1, 2.5, None]}
    app.post("/")(lambda request: request.json())
    with app.sandbox() as box:
        assert box.client.post("/", data=saved(json.dumps(value, indent=1, ensure_ascii=False) + "\n")).json() == value
