"""What a visitor has entered in a live page stays with its row, in Chromium and Firefox.

With MELEE_LONG=1 more of them run in Firefox too, and there are more random changes.
"""

import json
import random

import pytest
from support import LONG

from web.board_app import (
    IN_A_NAMED_LIST,
    LAYOUTS,
    LIKE_A_PLAIN_FORM,
    SELF_CONTAINED,
    VIEWS,
    WITH_IDS,
    WORDS,
    A,
    B,
    C,
    D,
    E,
    in_both_browsers,
    row,
    run,
    visit,
    write_app,
)


@pytest.fixture(scope="module")
def server(module_project):
    write_app(module_project)
    return module_project.start("serve")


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
    "it is reworded": ([A, B, C], [B | {"title": "something else", "state": "late"}, A, C]),
    "it trades its title with another": ([A, B], [A | {"title": B["title"]}, B | {"title": A["title"]}]),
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


def is_like_a_plain_form(layout):
    """Whether a list of one row is just a field, which submits the same whichever row that is."""
    return layout.removesuffix("_in_a_named_list") in LIKE_A_PLAIN_FORM


def outcomes(tab, changes):
    """For each change, the rows that hold B's entry afterwards, and what they would be if it had stayed with B."""
    for number, (name, (before, after)) in enumerate(changes.items()):
        found = follow(tab, before, 1, after, keeps_focus=number % 2)
        yield name, found, [row["id"] for row in after if row["id"] == 1]
    assert not run(tab, "differsFromAFreshLoad")


@pytest.mark.parametrize(
    ("tab", "layout"),
    [("chromium", layout) for layout in WITH_IDS]
    + [("firefox", layout) for layout in (WITH_IDS if LONG else ["labels_with_ids", "options_with_ids"])],
    indirect=["tab"],
)
def test_an_entry_stays_with_the_row_that_has_its_id_or_goes_with_it(server, tab, layout):
    visit(tab, server, layout)
    assert not [(name, found) for name, found, wanted in outcomes(tab, CHANGES) if found != wanted]


@pytest.mark.parametrize("layout", LAYOUTS | IN_A_NAMED_LIST)
def test_with_no_id_an_entry_stays_while_its_row_is_unchanged_and_never_reaches_another(server, tab, layout):
    visit(tab, server, layout)
    changes = dict(CHANGES)
    del changes["it trades its title with another"]  # which nothing but an id tells from a swap of two rows
    if is_like_a_plain_form(layout):
        del changes["another takes the place of the only one"]
    is_self_contained = layout.removesuffix("_in_a_named_list") in SELF_CONTAINED
    for name, found, wanted in outcomes(tab, changes):
        must_stay = is_self_contained and B in changes[name][0] and B in changes[name][1]
        assert found == wanted or (not found and not must_stay), name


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


@pytest.mark.parametrize("layout", LAYOUTS | WITH_IDS | (IN_A_NAMED_LIST if LONG else {}))
def test_no_random_change_moves_an_entry_to_another_row(server, chromium, layout):
    visit(chromium, server, layout)
    # Rows that read alike can be told apart only by an id that they would submit.
    kinds = list(TITLES) if "row.id" in VIEWS[layout] else ["words", "numbers"]
    wrong, tried = [], 0
    for seed in range(SEEDS):
        chance, kind = random.Random(f"{layout} {seed}"), kinds[seed % len(kinds)]
        before, after = shuffled_history(chance, TITLES[kind])
        chosen = chance.choice(before)["id"]
        if len(before) == len(after) == 1 and (is_like_a_plain_form(layout) or kind != "words"):
            continue
        wanted = [row["id"] for row in after if row["id"] == chosen]
        arrivals = {row["id"] for row in after} - {row["id"] for row in before}
        if not wanted and TITLES[kind](chosen) in map(TITLES[kind], arrivals):
            continue  # a twin in its place is just how a change to a hidden field looks
        tried += 1
        found = follow(chromium, before, chosen, after, keeps_focus=chance.random() < 0.5)
        if found != wanted and (found or layout in WITH_IDS):  # a row with no id may lose its entry
            rows = [[f"{row['id']} {row['title']} {row['votes']}" for row in rows] for rows in (before, after)]
            wrong.append(f"seed {seed}: from {rows[0]} to {rows[1]}, the entry in {chosen} is now in {found}")
    assert tried >= SEEDS // 2
    assert not wrong, "\n".join(wrong)


def test_a_vote_that_is_clicked_is_submitted_for_the_row_that_was_clicked(server, page):
    visit(page, server, "labels_with_ids")
    run(page, "change", [A, B, C])
    page.get_by_label("bread").click()
    run(page, "change", [D, C, A, B])
    with page.expect_response("**/submit") as submitted:
        page.get_by_role("button").click()
    assert submitted.value.json() == {"choice": "4"}


@pytest.mark.parametrize("layout", ["articles_with_ids", "live_rows_with_ids", "wrapped_when_voted"])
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


@pytest.mark.parametrize("name", ["One", "Two", "Again"])
def test_a_link_keeps_the_focus_in_a_row_with_an_id_whose_other_cells_change(server, page, name):
    visit(page, server, "links")
    run(page, "change", [A, B])
    page.locator("#row1").get_by_role("link", name=name).focus()
    run(page, "change", [B | {"votes": 1}, C])
    assert page.locator("#row1 :focus").all_inner_texts() == [name]


@in_both_browsers
def test_many_drafts_each_follow_their_own_row(server, tab):
    visit(tab, server, "forms_with_a_version")
    rows = [row(id, f"Order {id}") for id in range(60)]
    run(tab, "change", rows[:50])
    tab.evaluate("fields().forEach((_, index) => fill(index, `draft ${index}`))")
    rows = random.Random(1).sample(rows, 45)
    run(tab, "change", rows)
    assert run(tab, "entered") == [f"draft {row['id']}" if row["id"] < 50 else "" for row in rows]


@pytest.mark.parametrize("layout", ["radios_in_labels", "forms_with_an_author", "options"])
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


def test_a_draft_stays_when_a_token_in_its_row_changes(server, tab):
    visit(tab, server, "forms_with_a_version")
    newer = B | {"votes": 5}
    for before, after in [([A, B, C], [A, newer, C]), ([A, B], [D, newer, A | {"votes": 1}]), ([B], [newer])]:
        assert follow(tab, before, 1, after) == [1]
        assert not run(tab, "differsFromAFreshLoad")


def test_a_draft_under_a_list_stays_though_its_form_has_a_new_token(server, tab):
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
