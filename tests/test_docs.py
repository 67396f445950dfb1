"""The manual's links lead somewhere, and its install lines match the project."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")])

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    return [link for child in inline if (link := child.attrGet("href") or child.attrGet("src"))]


def anchors(page):
    """As GitHub makes them from the headings."""
    parsed = tokens(page)
    titles = [parsed[at + 1].content for at, t in enumerate(parsed) if t.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    broken = []
    for link in links(page):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        if not target.exists() or (url.fragment and url.fragment not in anchors(target)):
            broken.append(link)
    return broken


@each_page
def test_relative_links_resolve(page):
    assert broken_links(page) == []


def test_a_missing_file_or_anchor_is_found(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "# It's `here`\n\n[1](#its-here) [2](a.md#gone) ![3](b.png) [4](https://example.com/c)"
    )
    assert broken_links(page) == ["a.md#gone", "b.png"]


@each_page
def test_no_install_line_expects_keelvm_on_pypi(page):
    assert not re.findall(r"pip install ['\"]?keelvm(?![\w\[\],]* @ )", page.read_text())
