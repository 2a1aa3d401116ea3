"""An app that shows one board's rows in many layouts, and ways to drive its live pages in either browser."""

import itertools
import json

import pytest

APP = """
from pathlib import Path

from melee import App, Durable, live, redirect

app = App()

class Board(Durable):
    def set(self, facts):
        self.storage.put("facts", facts)

    def page(self):
        facts = {"rows": [], "revision": "none"} | self.storage.get("facts", {})
        if facts["rows"] == "raise":
            raise ValueError("the <b>ledger</b> is torn")
        return None if facts["rows"] is None else facts

@app.before
def guard(request):
    if request.path == "/definitions/private" and not request.session.get("user"):
        return redirect("/blank")

for view in Path("views").glob("*.html"):
    app.get(f"/{view.stem}/:id", to=Board.page, view=view.stem, live=True, create=True)

app.get("/blank")(lambda request: "<!doctype html><body>")
app.get("/events/:id")(lambda request: live(Board.get(request.params["id"]).page))
app.get("/exists/:id")(lambda request: [request.params["id"] in [each["id"] for each in app.operator.objects()]])
app.post("/set/:id")(lambda request: Board.get(request.params["id"]).set(request.json()))
app.post("/end/:id")(lambda request: app.operator.destroy(Board, request.params["id"]))
app.post("/submit")(lambda request: dict(request.form))
app.post("/login")(lambda request: request.session.update(user="ann"))
app.post("/logout")(lambda request: request.session.clear())
"""


def each(row, around="<div data-live>%s</div>"):
    return around % ("{% for row in rows %}" + row + "{% endfor %}")


FORM = '<form data-live method="post" action="/submit">%s<button>Send</button></form>'
LIST, TABLE = "<ul data-live>%s</ul>", "<table data-live><tr><th>What<th>Votes<th>Yours</tr>%s</table>"
RADIO = '<input class="field" type="radio" name="choice" value="{{ row.id }}">'
REPLY = '<input class="field" name="reply">'
HIDDEN = '<input type="hidden" name="id" value="{{ row.id }}">'
VERSION = '<input type="hidden" name="version" value="{{ row.votes }}">'
# Each has one element of the class "field" for each row, in order.
LAYOUTS = {
    "radios_in_labels": each(f"<label>{RADIO} {{{{ row.title }}}} ({{{{ row.votes }}}} votes)</label>", FORM),
    "radios_before_their_text": each(RADIO + " {{ row.title }}<br>", FORM),
    "radios_after_their_text": each("{{ row.title }} " + RADIO + "<br>", FORM),
    "radios_by_position": each(
        '<input class="field" type="radio" name="choice" id="choice{{ loop.index }}" value="{{ loop.index0 }}">'
        '<label for="choice{{ loop.index }}">{{ row.title }}</label><br>',
        FORM,
    ),
    "options": each(
        '<option class="field" value="{{ row.id }}">{{ row.title }} ({{ row.votes }})</option>',
        FORM % '<select name="choice"><option value="">Choose</option>%s</select>',
    ),
    "boxes_in_a_table": each(
        '<tr><td>{{ row.title }}<td>{{ row.votes }}<td><input class="field" type="checkbox" name="row{{ row.id }}">',
        TABLE,
    ),
    "selects_in_a_table": each(
        '<tr><td>{{ loop.index }}. {{ row.title }}<td>{{ row.votes }}<td><select name="mark{{ row.id }}">'
        '<option>poor</option><option class="field">good</option></select>',
        TABLE,
    ),
    "ratings": each(
        '<fieldset><legend>{{ row.title }}</legend><input type="radio" name="rate{{ row.id }}" value="1">'
        '<input class="field" type="radio" name="rate{{ row.id }}" value="2"></fieldset>',
        FORM,
    ),
    "forms_with_a_version": each("<li><form>{{ row.title }}" + HIDDEN + VERSION + REPLY + "</form></li>", LIST),
    "forms_with_an_author": each(
        "<li><b>{{ row.author }}</b> <i>{{ row.state }}</i><p>{{ row.title }}</p><form>" + HIDDEN + REPLY + "</form>",
        LIST,
    ),
    "forms_under_headings": each(
        '<h2>{{ row.title }}</h2><p>{{ row.votes }} votes</p><form action="/reply/{{ row.id }}">'
        '<textarea class="field" name="reply"></textarea></form>'
    ),
    "forms_that_share_an_id": each('<form id="reply">{{ row.title }}' + HIDDEN + REPLY + "</form>"),
    "fields_named_by_position": each(
        '<p>{{ row.title }} <input class="field" name="form-{{ loop.index0 }}-count" id="count{{ loop.index0 }}"></p>',
        FORM,
    ),
    "forms_that_name_their_row_otherwise": each(
        "<div>{{ row.title }}<form>" + HIDDEN.replace('"id"', '"note"') + REPLY + "</form></div>"
    ),
    "fields_with_no_form": each("<div>{{ row.title }} " + REPLY + "</div>"),
    "fields_with_their_own_ids": each('<div>{{ row.title }} <input class="field" id="reply{{ row.id }}"></div>'),
    "definitions": each("<dt>{{ row.title }}<dd>" + REPLY, "<dl data-live>%s</dl>"),
    "rows_that_are_each_live": each("<div data-live>{{ row.title }}: {{ row.votes }} " + REPLY + "</div>", "%s"),
    "details": each('<details class="field"><summary>{{ row.title }}</summary>{{ row.votes }} votes</details>'),
}
# With one row, these are a plain form whose text changes. They submit the same whichever row that is.
LIKE_A_PLAIN_FORM = {"details"}
# In these each row is one element, and submits the same wherever it is in the list.
SELF_CONTAINED = {
    "radios_in_labels",
    "options",
    "ratings",
    "forms_with_a_version",
    "forms_with_an_author",
    "rows_that_are_each_live",
    "details",
}
ID = 'id="row{{ row.id }}"'
TEXT = "{{ loop.index }}. {{ row.title }} ({{ row.votes }}, {{ row.state }})"
TOKEN = '<input type="hidden" name="stamp" value="{{ revision }}">'
WITH_IDS = {
    "items_with_ids": each(f"<li {ID}>{TEXT}{REPLY}", LIST),
    "articles_with_ids": each(f"<article {ID}><p>{TEXT}</p><form>{HIDDEN}{VERSION}{TOKEN}{REPLY}</form></article>"),
    "named_with_words": each(
        f'<div id="{{{{ "abcdefgh"[row.id] }}}}">{TEXT}<form>{HIDDEN}{VERSION}{REPLY}</form></div>'
    ),
    "numbered_fields": each(f'<li {ID}>{TEXT} <input name="line1"> and <input class="field" name="line2">', LIST),
    "numbered_radios": each(
        f'<tr {ID}><td><input type="radio" name="mark{{{{ row.id }}}}" value="1"><td>{TEXT}'
        '<input class="field" type="radio" name="mark{{ row.id }}" value="2">',
        TABLE,
    ),
    "live_rows_with_ids": each(f"<div {ID} data-live>{TEXT}{REPLY}</div>", "%s"),
    "labels_with_ids": each(f"<label {ID}>{RADIO.replace('row.id', 'loop.index')}{TEXT}</label>", FORM),
    "options_with_ids": LAYOUTS["options"].replace('<option class="field"', f'<option {ID} class="field"'),
    "selects_with_ids": LAYOUTS["selects_in_a_table"].replace("<tr><td>", f"<tr {ID}><td>"),
    "ratings_with_ids": LAYOUTS["ratings"].replace("<fieldset>", f"<fieldset {ID}>"),
    "details_with_ids": LAYOUTS["details"].replace("<details", f"<details {ID}"),
    "wrapped_when_voted": each(f"<li {ID}>{TEXT}{{% if row.votes %}}<b>{{% endif %}}<i>{REPLY}</i></b>", LIST),
}
# An id around the whole list tells no row from another.
IN_A_NAMED_LIST = {
    f"{name}_in_a_named_list": source.replace("data-live", 'data-live id="list"')
    for name, source in LAYOUTS.items()
    if name != "rows_that_are_each_live"
}
VIEWS = LAYOUTS | WITH_IDS | IN_A_NAMED_LIST
VIEWS |= {
    "threads": "<ul data-live>{% for row in rows recursive %}<li id='row{{ row.id }}'>{{ row.title }}<form>"
    + (HIDDEN + REPLY + "</form><ul>{{ loop(row.replies) }}</ul></li>{% endfor %}</ul>"),
    "columns": "<div data-live>{% for column in rows %}<section><h2>{{ column.title }}</h2>"
    + ("{% for row in column.replies %}<form " + ID + ">{{ row.title }}" + HIDDEN + REPLY + "</form>{% endfor %}")
    + "</section>{% endfor %}</div>",
    "groups": FORM
    % (
        "{% for group in rows %}<fieldset><legend>{{ group.title }}</legend>"
        + ("{% for row in group.replies %}<p " + ID + ">{{ row.title }}" + HIDDEN + REPLY + "</p>{% endfor %}")
        + "</fieldset>{% endfor %}"
    ),
    "saved": each(
        '<p id="row{{ row.id }}">{{ row.title }}<input class="field" type="checkbox" {{ "checked" if row.votes }}>'
        '<input name="count" value="{{ row.votes }}">'
    ),
    "quiz": each(
        "<h2>{{ row.title }}?</h2>" + HIDDEN + VERSION + '<p><label><input type="radio" name="answer" value="yes">Yes'
        '</label><p><label><input class="field" type="radio" name="answer" value="no">No</label>',
        FORM,
    ),
    "chat": each(
        "<p>{{ row.title }}</p>",
        '<main data-live>%s<form><input type="hidden" name="request_id" value="{{ revision }}">'
        + REPLY
        + "</form></main>",
    ),
    "links": each(f'<tr {ID}><td><a href="#1">One</a><td>{TEXT}<td><a href="#2">Two</a> <a href="#1">Again</a>', TABLE),
    "buttons": each("<form>{{ row.title }}" + HIDDEN + "<button>Delete</button></form>"),
}
# What the tests call in a page. A visitor fills a field in as the browser would, with its focus and its events.
HELPERS = """<script>
const fields = () => [...document.querySelectorAll(".field")];
const until = condition => new Promise((done, fail) => {
  const deadline = Date.now() + 20000;
  (function look() {
    condition() ? done(true) : Date.now() > deadline ? fail(Error(`never: ${condition}`)) : setTimeout(look);
  })();
});
const revision = (page = document) => page.getElementById("revision")?.title;
const post = (path, body) => fetch(path, {method: "POST", body: JSON.stringify(body)}).then(reply => reply.status);
async function change(rows) {
  const next = String(Math.random());
  await post(`/set/${location.pathname.split("/")[2]}`, {rows, revision: next});
  await until(() => revision() == next);
}
function fill(index, text, keepsFocus) {
  const field = fields()[index], control = field.closest("select") ?? field.querySelector("summary") ?? field;
  control.focus();
  if (field.nodeName == "OPTION") field.selected = true, control.dispatchEvent(new Event("change", {bubbles: true}));
  else if (/^text/.test(field.type)) document.execCommand("insertText", false, text);
  else control.click();
  if (!keepsFocus) control.blur();
}
const entered = () => fields().map(field =>
  /^text/.test(field.type) ? field.value : field.checked ?? field.selected ?? field.open);
const has = name => document.documentElement.hasAttribute(name);
async function differsFromAFreshLoad() {
  const fresh = new DOMParser().parseFromString(await (await fetch(location.href)).text(), "text/html");
  const [shown, wanted] = [document, fresh].map(page => [...page.querySelectorAll("[data-live] *")].map(node =>
    [node.nodeName, node.textContent, ...["name", "value", "action", "id"].map(name => node.getAttribute(name))]));
  return JSON.stringify(shown) != JSON.stringify(wanted);
}
</script>"""


def write_app(project):
    project.write("app.py", APP)
    project.write("public/helpers.html", f"<!doctype html>{HELPERS}<body>")
    for name, source in VIEWS.items():
        marker = '<i id="revision" title="{{ revision }}" data-live></i>'
        project.write(f"views/{name}.html", f"<!doctype html><head>{HELPERS}</head><body>{source}{marker}</body>")


in_both_browsers = pytest.mark.parametrize("tab", ["chromium", "firefox"], indirect=True)


def run(tab, function, *args):
    return tab.evaluate(f"{function}(...{json.dumps(args)})")


def visit(tab, server, view, ids=itertools.count()):  # noqa: B008 (the count is shared)
    """Opens a view of a new board, and gives the board's id."""
    tab.goto(f"{server.url}/{view}/{(id := next(ids))}")
    return id


WORDS = ["apple", "bread", "cheese", "dates", "eggs", "figs", "grapes", "honey", "ice", "jam", "kale", "lime"]


def row(id, title=None, votes=0, author="ann", state="open", replies=()):
    return {"id": id, "title": title or WORDS[id], "votes": votes, "author": author, "state": state, "replies": replies}


A, B, C, D, E = map(row, range(5))
