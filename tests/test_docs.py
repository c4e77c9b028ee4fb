"""The manual's code runs, its links lead somewhere, and its reference matches the docstrings."""

import re
import sys
import types
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from scripts import build_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def parse(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def inline_tokens(page):
    return [child for token in parse(page) for child in token.children or ()]


def python_blocks(page):
    """Each block, padded with empty lines so that a traceback gives the page's line."""
    fences = [token for token in parse(page) if token.type == "fence" and token.info == "python"]
    return ["\n" * (fence.map[0] + 1) + fence.content for fence in fences]


def links(page):
    targets = [token.attrGet("href") or token.attrGet("src") for token in inline_tokens(page)]
    return [url for url in map(urlsplit, filter(None, targets)) if not url.scheme]


def anchors(page):
    """The headings' anchors, as GitHub makes them."""
    tokens = parse(page)
    titles = [
        tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open"
    ]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=name_of)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A real module, since dataclasses and pickle look a class's module up by name.
    module = types.ModuleType("manual_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for block in python_blocks(page):
        exec(compile(block, str(page), "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_of_a_page_resolve(page):
    wanted = {}
    for url in links(page):
        target = page.parent / unquote(url.path) if url.path else page
        wanted.setdefault(target, set()).update(filter(None, [url.fragment]))
    assert [str(target) for target in wanted if not target.exists()] == []
    for target, fragments in wanted.items():
        assert not fragments or fragments <= anchors(target), f"No such heading in {target}"


def test_the_readme_lists_every_page():
    listed = {ROOT / url.path for url in links(ROOT / "README.md")}
    assert set((ROOT / "docs").glob("*.md")) <= listed


def test_the_examples_page_lists_every_example():
    listed = {Path(url.path).name for url in links(ROOT / "docs" / "examples.md")}
    assert {path.name for path in (ROOT / "examples").glob("*.py")} <= listed


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_names_that_a_page_mentions_are_public(page):
    public = {*build_reference.public_names(), *dict(build_reference.namespaces())}
    code = [token.content for token in inline_tokens(page) if token.type == "code_inline"]
    pattern = r"(?<![\w./])(?:rv|nn|optim|data|train)\.(?!md\b|py\b|_)[\w.]*\w"
    mentioned = {name for text in code for name in re.findall(pattern, text)}
    assert {name.removeprefix("rv.") for name in mentioned - public} - public == set()


def test_the_reference_is_current():
    on_disk = {p.name: p.read_text(encoding="utf-8") for p in build_reference.PAGES.glob("*.md")}
    built = build_reference.pages()
    stale = sorted(name for name in on_disk | built if on_disk.get(name) != built.get(name))
    assert not stale, "Run python scripts/build_reference.py."


def test_everything_public_has_a_docstring():
    named = build_reference.public_names()
    values = {name: x for name, x in named.items() if not build_reference.is_constant(x)}
    values |= dict(build_reference.namespaces())
    assert [name for name, value in values.items() if not build_reference.docstring(value)] == []
