"""Links in the manual, and the pages that the code names, lead somewhere."""

import re
from urllib.parse import urlsplit

import pytest

from tests.support.tiny import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE = ("src", "tests", "benchmarks", "scripts", "recipes", "examples")


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.M | re.S)


def links(page):
    found = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [link for link in found if not urlsplit(link).scheme]


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, folder, page=None):
    path, _, anchor = link.partition("#")
    target = folder / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    assert [link for link in links(page) if not resolves(link, page.parent, page)] == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link.partition("#")[0] for link in links(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page not in listed] == []


def test_pages_named_in_the_code_exist():
    named = {
        (str(file.relative_to(ROOT)), link)
        for folder in CODE
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".py", ".c", ".h", ".cpp", ".yaml", ".ipynb")
        for link in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text())
    }
    assert named
    assert [(file, link) for file, link in sorted(named) if not resolves(link, ROOT)] == []
