"""The manual is true: its examples run, and it has every public name, command and limit."""

import contextlib
import re
from pathlib import Path

import pytest
from doc_runner import FENCE, Reader
from internals import namespaces
from support import REPO

import melee

DOCS = REPO / "docs"
PAGES = {path.relative_to(DOCS).as_posix(): path.read_text("utf-8") for path in sorted(DOCS.rglob("*.md"))}
MANUAL = "\n".join(PAGES.values())
BROWSED = [name for name, text in PAGES.items() if "```page\n" in text]
# The commands in performance.md are the benchmark, which is too long for a test.
RUNNABLE = [
    pytest.param(name, marks=[pytest.mark.slow] if name.startswith("reference/") else [])
    for name, text in PAGES.items()
    if name not in ["performance.md", *BROWSED] and {block[1] for block in FENCE.finditer(text)} - {"sh", "text"}
]


def follow(page, home, tab=None):
    with contextlib.closing(Reader(home, tab)) as reader:
        reader.follow(page)


def code_words(text):
    """The words in a page's inline code."""
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", FENCE.sub("", text)))))


@pytest.mark.parametrize("name", RUNNABLE)
def test_a_page_can_be_followed_from_top_to_bottom(name, tmp_path):
    follow(DOCS / name, tmp_path)


@pytest.mark.parametrize("name", BROWSED)
def test_a_page_can_be_followed_with_a_browser_open(name, tmp_path, page):
    follow(DOCS / name, tmp_path, page)


def test_a_page_that_is_untrue_of_the_browser_fails(tmp_path, page, monkeypatch):
    monkeypatch.setattr("doc_runner.tries", lambda: range(1))
    page.set_content("<p>one")
    (tmp_path / "page.md").write_text("```page\ntwo\n```\n")
    with pytest.raises(AssertionError, match="but shows:\none"):
        follow(tmp_path / "page.md", tmp_path, page)


@pytest.mark.parametrize(
    ("language", "block", "complaint"),
    [
        ("console", "$ echo one\ntwo", "but exited 0 after:\none"),
        ("console", "$ echo one; echo two\none", "but exited 0 after:\none\ntwo"),
        ("console", "$ false", "but exited 1"),
        ("pycon", ">>> 1 + 1\n3", "Got:\n +2"),
        ("python", "print('saved nowhere')", "does not name a file"),
    ],
    ids=["other output", "more output", "a failure", "a wrong value", "no file"],
)
def test_a_page_that_is_untrue_fails(language, block, complaint, tmp_path):
    (tmp_path / "page.md").write_text(f"```{language}\n{block}\n```\n")
    with pytest.raises(AssertionError, match=complaint):
        follow(tmp_path / "page.md", tmp_path)


def test_all_is_the_documented_surface():
    documented = []
    for name, text in PAGES.items():
        for line in re.findall(r"^Names from `melee`:(.*?)\n\n", text, re.MULTILINE | re.DOTALL):
            documented += code_words(line)
            assert code_words(line) <= code_words(text.replace(line, "")), f"{name} lists a name and leaves it at that"
    assert sorted(documented) == sorted(melee.__all__)


def test_the_manual_uses_only_public_names():
    used = set(re.findall(r"(?<![\w./\"])melee\.(\w+)", MANUAL)) - {"py"}
    used |= set(re.findall(r"\w+", " ".join(re.findall(r"from melee import (.*)", MANUAL))))
    assert used <= set(melee.__all__)
    private = {name for each in namespaces() for name, value in each.items() if not isinstance(value, type(melee))}
    assert not set(re.findall(r"\b_[A-Za-z]\w*", MANUAL)) & private


def test_every_public_member_of_a_public_class_is_documented():
    classes = [value for name in melee.__all__ if isinstance(value := getattr(melee, name), type)]
    members = {(cls.__name__, name) for cls in classes for name in [*vars(cls), *getattr(cls, "__annotations__", ())]}
    words = code_words(MANUAL)
    assert not {(cls, name) for cls, name in members if not name.startswith("_") and name not in words}


def test_help_groups_the_commands_as_the_manual_does_with_the_everyday_ones_first(project):
    shown = project.melee("--help").stdout
    in_help = re.findall(r"^([A-Z].*):$|^  (\w+) +\w", shown, re.MULTILINE)
    in_manual = re.findall(r"^### (.*)|^\| `melee (\w+)", PAGES["commands.md"], re.MULTILINE)
    assert in_help[:3] == [("Write an app", ""), ("", "new"), ("", "dev")]
    assert in_help == in_manual
    assert [line for line in shown.splitlines() if len(line) >= 80] == []


def test_every_limit_is_in_the_guarantees():
    limits = {name: value for each in namespaces() for name, value in each.items() if name.startswith("MAX_")}
    stated = set(re.findall(r"\| (\d+(?:,\d+)*(?: [KM]iB)?)", PAGES["guarantees.md"]))
    assert limits
    for name, value in limits.items():
        assert stated & {f"{value:,}", f"{value / 2**10:g} KiB", f"{value / 2**20:,g} MiB"}, name


def test_links_lead_to_a_page_and_a_heading():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text("utf-8")), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [
        (page, *link)
        for page in [*REPO.glob("README.md"), *DOCS.rglob("*.md")]
        for link in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text("utf-8")))
    ]
    assert links
    for page, path, anchor in links:
        target = page.parent / Path(path or page.name)
        assert target.exists(), f"{page.name} links to {path}"
        assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"
