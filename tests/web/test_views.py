"""Templates: escaping, layouts, declared locals and faults."""

import pytest
from development.test_reload import APP, save
from support import wait_for

from melee import App, BuildError, render


@pytest.fixture
def show(project):
    """Writes views, and gives the reply of a route that renders the first."""

    def show(views, /, **locals):
        for name, source in views.items():
            project.write(f"views/{name}.html", source)
        app = App(classes=[], root=project.root)
        app.get("/")(lambda request: render(next(iter(views), "absent"), **locals))
        with app.sandbox() as box:
            return box.client.get("/")

    return show


def test_a_view_is_html_made_from_its_locals(show):
    reply = show({"shop/list": "{{ view }}:{% for n in numbers %} {{ n }}{% endfor %}"}, view="é", numbers=[1, 2])
    assert (reply.status, reply.headers["Content-Type"], reply.text) == (200, "text/html; charset=utf-8", "é: 1 2")


def test_everything_is_escaped_unless_it_is_marked_safe(show):
    views = {"page": '{{ text }}|{% include "part" %}|{{ text|safe }}', "part": "{{ [text]|join }}"}
    escaped = "&lt;b a=&#34;&#39;&#34;&gt;&amp;"
    assert show(views, text='<b a="\'">&').text == f'{escaped}|{escaped}|<b a="\'">&'


@pytest.mark.parametrize("layout", ["layout", "layout.html"])
def test_a_view_fills_the_blocks_of_its_layout(show, layout):
    views = {
        "page": f'{{% extends "{layout}" %}}{{% block main %}}{{{{ body }}}}{{% endblock %}}',
        "layout": "<h1>{{ title }}</h1><main>{% block main %}{% endblock %}</main>",
    }
    assert show(views, title="T", body="B").text == "<h1>T</h1><main>B</main>"


def test_jinjas_own_functions_are_there_in_layouts_parts_and_macros(show):
    count = "{% for n in range(2) %}{{ n }}{% endfor %}"
    views = {
        "page": '{% extends "layout" %}{% import "macros" as m %}{% block b %}{{ m.count() }}'
        + count
        + "{% endblock %}",
        "layout": count + '{% block b %}{% endblock %}{% include "part" %}',
        "macros": "{% macro count() %}" + count + "{% endmacro %}",
        "part": count,
    }
    assert show(views).text == "01010101"


def test_a_dot_finds_a_dicts_key_before_its_method(show):
    assert show({"page": "{{ board.items[0] }} {{ board.keys()|list|length }}"}, board={"items": ["a"]}).text == "a 1"


def test_a_dicts_method_can_be_called_whatever_its_keys_are(show):
    source = "{% for word, count in tally.items() %}{{ word }}={{ count }} {% endfor %}{{ tally.get('get') }}"
    assert show({"page": source}, tally={"items": 1, "get": 2}).text == "items=1 get=2 2"


@pytest.mark.parametrize("use", ["{{ titel }}", "{% if titel %}{% endif %}", "{{ row.titel }}"])
def test_an_undefined_name_is_an_error_at_its_line(show, caplog, use):
    assert show({"page": f"<p>\n{use}"}, row={}).status == 500
    assert "titel" in caplog.text and 'page.html", line 2' in caplog.text


def test_an_undefined_name_in_a_layout_is_blamed_on_the_layout(show, caplog):
    assert show({"page": '{% extends "layout" %}', "layout": "{{ titel }}"}).status == 500
    assert 'layout.html", line 1' in caplog.text


def test_a_declared_local_must_be_given_whichever_branch_runs(show, caplog):
    views = {"page": "{# locals: title, body #}{% if title %}{{ body }}{% endif %}"}
    assert show(views, title="").status == 500
    assert "'body'" in caplog.text and "views/page.html" in caplog.text
    assert show(views, title="", body=None, extra=1).status == 200


@pytest.mark.parametrize("setting", ["", '{% set title = "T" %}'])
def test_a_layouts_declared_locals_must_be_given_too(show, caplog, setting):
    views = {"page": '{% extends "layout" %}' + setting, "layout": "{# locals: user #}"}
    assert show(views).status == 500
    assert "'user'" in caplog.text


def test_a_view_may_set_what_its_layout_declares(show):
    views = {"page": '{% extends "layout" %}{% set title = "T" %}', "layout": "{# locals: title #}{{ title }}"}
    assert show(views).text == "T"


def test_a_missing_view_is_an_error_that_names_its_file(show, caplog):
    assert show({}).status == 500
    assert "views/absent.html" in caplog.text


def test_a_view_cannot_be_taken_from_outside_views(show, project):
    project.write("private.html", "private")
    reply = show({"page": "{% include name %}"}, name="../private")
    assert reply.status == 500 and "private" not in reply.text


@pytest.mark.parametrize(
    "line", ["{% if a %}", "{{ a b }}", "{% endfor %}", "{{ a|nonesuch }}", '{% extends "nonesuch" %}']
)
def test_a_view_that_cannot_work_is_a_build_fault_at_its_line(show, line):
    with pytest.raises(BuildError, match=r"views/unused\.html:2: "):
        show({"page": "fine", "unused": f"<p>\n{line}"})


@pytest.mark.parametrize("name", ["icon.svg", "parts/site.css", "note.txt", "LICENSE"])
def test_any_text_file_in_views_can_be_included(show, project, name):
    project.write(f"views/{name}", "<é>{{ text }}")
    assert (
        show({"page": f'{{% include "{name}" %}}|{{% include name %}}'}, name=name, text="<").text == "<é>&lt;|<é>&lt;"
    )


def test_a_file_that_no_view_includes_need_not_be_text_or_a_template(show, project):
    project.write("views/logo.png", b"\x89PNG\r\n\x1a\n\x00\xff")
    project.write("views/notes.md", "Write {% if to begin a condition.")
    assert show({"page": "fine"}).text == "fine"


def test_including_a_binary_file_is_an_error_that_says_why(show, project, caplog):
    project.write("views/logo.png", b"\x89PNG\r\n\x1a\n\x00\xff")
    try:
        assert show({"page": '{% include "logo.png" %}'}).status == 500
        said = caplog.text
    except BuildError as error:
        said = str(error)
    assert "logo.png" in said and ("UTF-8" in said or "text" in said)


def test_an_included_file_follows_a_save(project):
    project.write("app.py", APP)
    project.write("views/page.html", '{% include "icon.svg" %}')
    project.write("views/icon.svg", "<svg>old</svg>")
    server = project.start("dev")
    assert "<svg>old</svg>" in server.get("/page").text
    save(project, "views/icon.svg", "<svg>new</svg>")
    wait_for(lambda: "<svg>new</svg>" in server.get("/page").text)
