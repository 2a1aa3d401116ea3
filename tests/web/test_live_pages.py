"""Live pages in Chromium and Firefox: what a visitor has entered stays with its row, and a stale page says so.

With MELEE_LONG=1 more of them run in Firefox too, and there are more random changes.
"""

import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import subprocess

import pytest
from support import Project, wait_for
from websockets.sync.client import connect

LONG = os.environ.get("MELEE_LONG") == "1"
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
    "definitions": each("<dt>{{ row.title }}<dd>" + REPLY, "<dl data-live>%s</dl>"),
    "rows_that_are_each_live": each("<div data-live>{{ row.title }}: {{ row.votes }} " + REPLY + "</div>", "%s"),
    "rows_with_ids": each('<li id="row{{ row.id }}">{{ row.title }}' + REPLY, LIST),
    "details": each('<details class="field"><summary>{{ row.title }}</summary>{{ row.votes }} votes</details>'),
}
# With one row, these are just a field under a text that changes, which must keep what is typed.
LIKE_A_PLAIN_FORM = {"fields_named_by_position", "rows_that_are_each_live", "details"}
VIEWS = LAYOUTS | {
    "threads": "<ul data-live>{% for row in rows recursive %}<li>{{ row.title }}<form>"
    + (HIDDEN + REPLY + "</form><ul>{{ loop(row.replies) }}</ul></li>{% endfor %}</ul>"),
    "columns": "<div data-live>{% for column in rows %}<section><h2>{{ column.title }}</h2>"
    + ("{% for row in column.replies %}<form>{{ row.title }}" + HIDDEN + REPLY + "</form>{% endfor %}")
    + "</section>{% endfor %}</div>",
    "groups": FORM
    % (
        "{% for group in rows %}<fieldset><legend>{{ group.title }}</legend>"
        + ("{% for row in group.replies %}<p>{{ row.title }}" + HIDDEN + REPLY + "</p>{% endfor %}")
        + "</fieldset>{% endfor %}"
    ),
    "saved": each(
        '<p>{{ row.title }}<input class="field" type="checkbox" {{ "checked" if row.votes }}>'
        '<input name="count" value="{{ row.votes }}">'
    ),
    "quiz": each(
        "<h2>{{ row.title }}?</h2>" + HIDDEN + VERSION + '<p><label><input type="radio" name="answer" value="yes">Yes'
        '</label><p><label><input class="field" type="radio" name="answer" value="no">No</label>',
        FORM,
    ),
    "tokens": each(
        '<li>{{ row.title }}: {{ row.votes }}<form><input type="hidden" name="request_id" value="{{ revision }}">'
        + (VERSION + REPLY + "</form>"),
        LIST,
    ),
    "chat": each(
        "<p>{{ row.title }}</p>",
        "<main data-live>%s<form>" + HIDDEN.replace("row.id", "rows|length") + REPLY + "</form></main>",
    ),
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


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with contextlib.closing(Project(tmp_path_factory.mktemp("site"))) as project:
        write_app(project)
        yield project.start("serve")


class Firefox:
    """A tab with Playwright's `goto` and `evaluate`, over WebDriver BiDi. Playwright drives only its own build."""

    def __init__(self, socket):
        self._socket, self._ids = socket, itertools.count()
        self._ask("session.new", capabilities={})
        self._context = self._ask("browsingContext.getTree")["contexts"][0]["context"]

    def _ask(self, method, **params):
        self._socket.send(json.dumps({"id": next(self._ids), "method": method, "params": params}))
        reply = json.loads(self._socket.recv(60))
        assert reply["type"] == "success", reply
        return reply["result"]

    def goto(self, url):
        self._ask("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def evaluate(self, expression):
        expression = f"(async () => JSON.stringify(await ({expression})) ?? 'null')()"
        result = self._ask(
            "script.evaluate", expression=expression, target={"context": self._context}, awaitPromise=True
        )
        assert result["type"] == "success", result["exceptionDetails"]["text"]
        return json.loads(result["result"]["value"])


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    path = shutil.which("firefox") or shutil.which("firefox-esr")
    if path is None:
        pytest.skip("there is no firefox on PATH")
    profile = tmp_path_factory.mktemp("firefox")
    settings = {"network.dns.disabled": True, "dom.serverEvents.defaultReconnectionTime": 500}
    (profile / "user.js").write_text("".join(f'user_pref("{k}", {json.dumps(v)});\n' for k, v in settings.items()))
    command = [path, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            note = profile / "WebDriverBiDiServer.json"
            wait_for(lambda: note.exists() and note.read_text().endswith("}"), timeout=60)
            with connect("ws://{ws_host}:{ws_port}/session".format(**json.loads(note.read_text()))) as socket:
                yield Firefox(socket)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def chromium(browser):
    return browser.new_page()


@pytest.fixture(params=["chromium", "firefox"] if LONG else ["chromium"])
def tab(request):
    return request.getfixturevalue(request.param)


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


def flat(rows):
    return [each for row in rows for each in [row, *flat(row["replies"])]]


def follow(tab, before, chosen, after, *, keeps_focus=False, rows_of=flat):
    """Fills in the chosen row's field, changes the rows, and gives the ids of those that then hold an entry."""
    index = [row["id"] for row in rows_of(before)].index(chosen)
    entries = tab.evaluate(
        f"""(async () => {{
            await change([]), await change({json.dumps(before)});
            fill({index}, "mine", {json.dumps(keeps_focus)});
            const first = entered();
            await change({json.dumps(after)});
            return [first, entered()];
        }})()"""
    )
    first, last = [
        [row["id"] for row, entry in zip(rows_of(rows), found, strict=True) if entry]
        for rows, found in zip((before, after), entries, strict=True)
    ]
    assert first == [chosen]
    return last


A, B, C, D, E = map(row, range(5))
# The visitor has filled in B's field.
CHANGES = {
    "one is added above": ([A, B, C], [D, A, B, C]),
    "one is added just above": ([A, B, C], [A, D, B, C]),
    "the one above goes": ([A, B, C], [B, C]),
    "the one below goes": ([A, B, C], [A, B]),
    "all are rotated": ([A, B, C], [B, C, A]),
    "two are swapped": ([A, B], [B, A]),
    "it is voted to the top": ([A, B, C], [B | {"votes": 1}, A, C]),
    "it swaps its votes with another": ([A | {"votes": 1}, B], [B | {"votes": 1}, A]),
    "it gets company": ([B], [A, B]),
    "it is left alone": ([A, B, C], [B]),
    "it goes": ([A, B, C], [A, C]),
    "it goes, and one is left": ([B, C], [C]),
    "another takes its place": ([A, B, C], [A, D, C]),
    "another takes the place of the only one": ([B], [D]),
    "another like it takes its place": (
        [A, B | {"author": "bob", "state": "urgent", "votes": 7}],
        [A, D | {"author": "bob", "state": "urgent", "votes": 7}],
    ),
    "all are replaced": ([A, B], [D, E]),
}


@pytest.mark.parametrize(
    ("tab", "layout"),
    [("chromium", layout) for layout in LAYOUTS]
    + [("firefox", layout) for layout in (LAYOUTS if LONG else ["radios_in_labels", "options"])],
    indirect=["tab"],
)
def test_an_entry_stays_with_its_row_or_goes_with_it(server, tab, layout):
    visit(tab, server, layout)
    wrong = {}
    for number, (name, (before, after)) in enumerate(CHANGES.items()):
        if len(before) == len(after) == 1 and layout in LIKE_A_PLAIN_FORM:
            continue
        found = follow(tab, before, 1, after, keeps_focus=number % 2)
        if found != [row["id"] for row in after if row["id"] == 1]:
            wrong[name] = found
    assert not wrong, str(wrong)
    assert not run(tab, "differsFromAFreshLoad")


SEEDS = 90 if LONG else 6  # for each layout
TITLES = {
    "words": lambda id: WORDS[id],
    "numbers": lambda id: f"Order {id + 1}",
    "twins": lambda id: WORDS[id % 2],
}


def shuffled_history(chance, title):
    """Some rows, and the same after a few changes at once."""

    def new(id):
        author, state = chance.choice(["ann", "bob", "cy"]), chance.choice(["open", "late", "done"])
        return row(id, title(id), chance.randrange(3), author, state)

    ids = chance.sample(range(8), 8)
    before = [new(ids.pop()) for _ in range(chance.randint(1, 4))]
    after = before.copy()
    for change in chance.choices(["add", "remove", "shuffle", "vote"], k=chance.randint(1, 3)):
        if change == "add" or not after:
            after.insert(chance.randint(0, len(after)), new(ids.pop()))
        elif change == "shuffle":
            chance.shuffle(after)
        elif change == "remove":
            after.pop(chance.randrange(len(after)))
        else:
            at = chance.randrange(len(after))
            after[at] = after[at] | {"votes": after[at]["votes"] + 1}
    return before, after


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_random_change_moves_an_entry_to_another_row(server, chromium, layout):
    visit(chromium, server, layout)
    # Rows that read alike can be told apart only by an id that they would submit.
    kinds = list(TITLES) if "row.id" in LAYOUTS[layout] else ["words", "numbers"]
    wrong = []
    for seed in range(SEEDS):
        chance, kind = random.Random(f"{layout} {seed}"), kinds[seed % len(kinds)]
        before, after = shuffled_history(chance, TITLES[kind])
        chosen = chance.choice(before)["id"]
        if len(before) == len(after) == 1 and (layout in LIKE_A_PLAIN_FORM or kind != "words"):
            continue
        wanted = [row["id"] for row in after if row["id"] == chosen]
        arrivals = {row["id"] for row in after} - {row["id"] for row in before}
        if not wanted and TITLES[kind](chosen) in map(TITLES[kind], arrivals):
            continue  # a twin in its place is just how a change to a hidden field looks
        found = follow(chromium, before, chosen, after, keeps_focus=chance.random() < 0.5)
        if found != wanted and (found or kind == "words"):  # rows that are hard to tell apart may lose an entry
            rows = [[f"{row['id']} {row['title']} {row['votes']}" for row in rows] for rows in (before, after)]
            wrong.append(f"seed {seed}: from {rows[0]} to {rows[1]}, the entry in {chosen} is now in {found}")
    assert not wrong, "\n".join(wrong)


def test_a_vote_that_is_clicked_is_submitted_for_the_row_that_was_clicked(server, page):
    visit(page, server, "radios_by_position")
    run(page, "change", [A, B, C])
    page.get_by_label("bread").click()
    run(page, "change", [D, C, A, B])
    with page.expect_response("**/submit") as submitted:
        page.get_by_role("button").click()
    assert submitted.value.json() == {"choice": "3"}


@pytest.mark.parametrize("layout", ["forms_with_a_version", "forms_under_headings", "fields_named_by_position"])
def test_typing_goes_on_at_the_caret_as_the_rows_move(server, page, layout):
    visit(page, server, layout)
    run(page, "change", [A, B, C])
    page.locator(".field").nth(1).click()
    page.keyboard.type("[]")
    page.keyboard.press("ArrowLeft")
    for count, rows in enumerate([[D, A, B, C], [B, C, A], [A, C, E, B | {"votes": 1}], [B]]):
        run(page, "change", rows)
        page.keyboard.type(str(count))
    assert run(page, "entered") == ["[0123]"]


def test_a_key_meant_for_a_rows_button_never_presses_another_rows(server, page):
    visit(page, server, "buttons")
    run(page, "change", [A, B, C])
    page.get_by_role("button").nth(1).focus()
    focused = "document.activeElement.form?.textContent"
    run(page, "change", [D, A, B, C])
    assert page.evaluate(focused) == "breadDelete"
    run(page, "change", [D, A, E, C])
    assert page.evaluate(focused) is None


@in_both_browsers
def test_many_drafts_each_follow_their_own_row(server, tab):
    visit(tab, server, "forms_with_a_version")
    rows = [row(id, f"Order {id}") for id in range(60)]
    run(tab, "change", rows[:50])
    tab.evaluate("fields().forEach((_, index) => fill(index, `draft ${index}`))")
    rows = random.Random(1).sample(rows, 45)
    run(tab, "change", rows)
    assert run(tab, "entered") == [f"draft {row['id']}" if row["id"] < 50 else "" for row in rows]


@pytest.mark.parametrize("layout", ["radios_in_labels", "boxes_in_a_table", "forms_with_an_author", "options"])
def test_rows_that_read_alike_are_told_apart_by_what_they_submit(server, tab, layout):
    visit(tab, server, layout)
    w, x, y, z = (row(id, "same") for id in (40, 17, 23, 5))
    assert follow(tab, [x, y], 23, [w, x, y, z]) == [23]
    assert follow(tab, [x, y, z], 23, [y, z, x]) == [23]
    assert follow(tab, [x, y, z], 23, [x, z]) == []
    assert follow(tab, [x, y, z], 23, [x, w, z]) == []


def test_rows_that_nothing_tells_apart_keep_an_entry_only_until_one_comes_or_goes(server, tab):
    visit(tab, server, "definitions")
    x, y, z = (row(id, "same") for id in range(3))
    assert follow(tab, [x, y], 1, [x, y]) == [1]
    assert follow(tab, [x, y], 1, [z, x, y]) == follow(tab, [x, y, z], 1, [x, z]) == []


@pytest.mark.parametrize(
    "layout", ["radios_in_labels", "forms_with_an_author", "forms_under_headings", "rows_with_ids"]
)
def test_an_entry_stays_when_its_row_is_reworded(server, tab, layout):
    visit(tab, server, layout)
    x, y, z = row(7), row(4), row(9)
    edited = y | {"title": "something else", "state": "late", "votes": 1}
    assert follow(tab, [x, y, z], 4, [edited, x, z]) == follow(tab, [y], 4, [edited]) == [4]


@pytest.mark.parametrize("view", ["forms_with_a_version", "tokens"])
def test_a_draft_stays_when_a_hidden_field_of_its_row_changes(server, tab, view):
    visit(tab, server, view)
    newer = B | {"votes": 5}
    for before, after in [([A, B, C], [A, newer, C]), ([A, B], [D, newer, A | {"votes": 1}]), ([B], [newer])]:
        assert follow(tab, before, 1, after) == [1]
        assert not run(tab, "differsFromAFreshLoad")


def test_a_draft_under_a_list_stays_though_its_form_counts_the_rows(server, tab):
    visit(tab, server, "chat")
    run(tab, "change", [])
    run(tab, "fill", 0, "mine")
    for rows in ([A], [A, B], [A, B, C, D], [B, C, D, E, row(5)]):
        run(tab, "change", rows)
        assert run(tab, "entered") == ["mine"]


def test_an_answer_is_not_carried_over_to_the_next_question(server, tab):
    visit(tab, server, "quiz")
    assert follow(tab, [B], 1, [B | {"votes": 1}]) == [1]
    assert follow(tab, [B], 1, [C]) == []


def under(parent, *replies):
    return parent | {"replies": replies}


@in_both_browsers
def test_a_draft_stays_with_its_row_in_a_tree(server, tab):
    visit(tab, server, "threads")
    f, g = row(5), row(6)
    assert follow(tab, [under(A, B, C), D], 1, [E, D, under(A, f, C, B)]) == [1]
    assert follow(tab, [A, B], 1, [under(A, C), under(B, D, E, f)]) == [1]
    assert follow(tab, [A, under(B, C, D, E)], 1, [under(B, f, g), A]) == [1]
    assert follow(tab, [under(A, under(C, B))], 1, [D, under(A, E, under(C, f, B))]) == [1]
    assert follow(tab, [under(A, B), under(C, D)], 1, [under(A, E), under(C, D)]) == []
    assert follow(tab, [under(A, B), under(C, D)], 1, [under(C, D)]) == []
    assert follow(tab, [under(A, B, C)], 0, [B, C]) == []


@pytest.mark.parametrize("view", ["columns", "groups"])
def test_a_draft_follows_its_card_to_another_column(server, tab, view):
    def cards(columns):
        return [card for column in columns for card in column["replies"]]

    visit(tab, server, view)
    todo, done = row(20, "To do"), row(21, "Done")
    before = [under(todo, A, B), under(done, C)]
    assert follow(tab, before, 1, [under(todo, A), under(done, B, C)], rows_of=cards, keeps_focus=True) == [1]
    assert not run(tab, "differsFromAFreshLoad")
    assert follow(tab, before, 2, [under(todo, A, B), under(done, D)], rows_of=cards) == []


@in_both_browsers
def test_a_field_that_holds_no_entry_follows_the_server_even_while_it_has_the_focus(server, tab):
    visit(tab, server, "saved")
    run(tab, "change", [A, B])
    run(tab, "fill", 1, "", True)
    run(tab, "change", [A, B | {"votes": 1}])  # as if the tick had been saved
    assert run(tab, "entered") == [False, True]
    run(tab, "change", [A | {"votes": 2}, B])
    assert run(tab, "entered") == [True, False]
    assert tab.evaluate("[...document.getElementsByName('count')].map(field => field.value)") == ["2", "0"]


def until(tab, condition):
    tab.evaluate(f"until(() => {condition})")


def test_twenty_visible_pages_stay_current_and_leave_room_for_other_requests(server, tab):
    tab.goto(f"{server.url}/helpers.html")
    ids = [f"{random.random()}" for _ in range(20)]
    frames = "".join(f'<iframe src="/definitions/{id}"></iframe>' for id in ids)
    tab.evaluate(f"document.body.innerHTML = {json.dumps(frames)}")
    pages = "[...document.querySelectorAll('iframe')].map(frame => frame.contentDocument)"
    until(tab, f"{pages}.every(page => revision(page))")
    for revision in ("first", "second"):
        tab.evaluate(f"Promise.all({json.dumps(ids)}.map(id => post(`/set/${{id}}`, {{revision: '{revision}'}})))")
        until(tab, f"{pages}.every(page => revision(page) == '{revision}')")
    assert not tab.evaluate(f"{pages}.some(page => page.documentElement.hasAttribute('data-stale'))")
    server.post(f"/end/{ids[-1]}")  # whose page is too young to have kept its stream
    until(tab, f"{pages}.at(-1).documentElement.hasAttribute('data-ended')")
    assert server.get(f"/exists/{ids[-1]}").json() == [False]


def test_a_guarded_page_stops_at_a_sign_out_and_goes_on_at_a_sign_in(server, tab):
    tab.goto(f"{server.url}/helpers.html")
    run(tab, "post", "/login")
    tab.goto(f"{server.url}/definitions/private")
    run(tab, "change", [A])
    run(tab, "post", "/logout")
    until(tab, "has('data-stale')")
    tab.evaluate(
        """window.EventSource = class extends EventSource {
            constructor(url) { super(url), this.addEventListener("error", () => window.wasRefused = true) }
        }, null"""
    )
    server.post("/set/private", json_body={"rows": [B], "revision": "secret"})
    until(tab, "window.wasRefused")
    assert tab.evaluate("[document.querySelector('dt').textContent, has('data-stale')]") == ["apple", True]
    run(tab, "post", "/login")
    until(tab, "revision() == 'secret' && !has('data-stale')")


def test_a_page_says_that_it_is_stale_while_its_server_is_down_and_keeps_its_draft(project, tab):
    write_app(project)
    server = project.start("serve")
    visit(tab, server, "definitions")
    run(tab, "change", [A, B])
    run(tab, "fill", 1, "mine")
    assert not run(tab, "has", "data-stale")
    server.kill()
    until(tab, "has('data-stale')")
    project.start("serve", "--port", str(server.port))
    until(tab, "!has('data-stale')")
    run(tab, "change", [B, C])
    assert run(tab, "entered") == ["mine", ""]
    tab.goto("about:blank")  # so that it does not go on asking a port that is free again


def test_a_page_says_that_it_is_stale_when_its_server_falls_silent(server, page):
    page.clock.install()
    visit(page, server, "definitions")
    run(page, "change", [A])
    server.process.send_signal(signal.SIGSTOP)
    try:
        page.clock.fast_forward(60_000)
        assert run(page, "has", "data-stale")
    finally:
        server.process.send_signal(signal.SIGCONT)
    page.wait_for_selector("html:not([data-stale])")


@pytest.mark.parametrize("rows", ["raise", [{}], None], ids=["its method raises", "its view fails", "it is not found"])
def test_a_page_that_can_no_longer_be_made_is_stale_and_tells_a_visitor_no_more(server, tab, rows):
    id = visit(tab, server, "definitions")
    run(tab, "change", [A])
    server.post(f"/set/{id}", json_body={"rows": rows})
    until(tab, "has('data-stale')")
    assert tab.evaluate("document.documentElement.innerText.trim()") == "apple"
    run(tab, "change", [B])
    assert not run(tab, "has", "data-stale")


def test_under_melee_dev_a_page_shows_its_error_as_text_until_that_is_mended(project, chromium):
    write_app(project)
    server = project.start("dev")
    id = visit(chromium, server, "definitions")
    run(chromium, "change", [A])
    server.post(f"/set/{id}", json_body={"rows": "raise"})
    assert "ValueError: the <b>ledger</b> is torn" in chromium.get_by_role("alert").inner_text()
    assert run(chromium, "has", "data-stale")
    run(chromium, "change", [B])
    assert chromium.get_by_role("alert").count() == 0 and not run(chromium, "has", "data-stale")
    chromium.goto("about:blank")


@in_both_browsers
def test_a_page_ends_with_its_object(server, tab):
    id = visit(tab, server, "definitions")
    run(tab, "change", [A])
    server.post(f"/end/{id}")
    until(tab, "has('data-ended')")
    assert server.get(f"/exists/{id}").json() == [False]


def test_a_scripts_own_event_source_stops_and_does_not_make_a_destroyed_object_again(server, firefox):
    firefox.goto(f"{server.url}/helpers.html")
    firefox.evaluate("window.seen = [], (window.source = new EventSource('/events/own')).onmessage = e => seen.push(e)")
    until(firefox, "seen.length")
    assert server.get("/exists/own").json() == [True]
    server.post("/end/own")
    until(firefox, "source.readyState == EventSource.CLOSED")
    assert firefox.evaluate("seen.length") == 1 and server.get("/exists/own").json() == [False]
