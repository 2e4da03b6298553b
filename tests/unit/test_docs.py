"""Every relative link, anchor and source path in README.md and docs/ resolves."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
RELATIVE_LINK = re.compile(r"\]\((?![a-z]+:)([^)#\s]*)(?:#([^)\s]+))?\)")
SOURCE_PATH = re.compile(r"(?<![\w./-])(?:src|streams|models|export|tests|benchmarks|deploy|docs)/[\w./-]*[\w/]")

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def list_anchors(page):
    """Return the anchors that GitHub derives from the headings of `page`."""
    headings = re.findall(r"^#+ (.+)$", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_links(page):
    """Return the target path and the anchor, which may be empty, of each relative link in `page`."""
    links = RELATIVE_LINK.findall(read_prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


@for_each_page
def test_linked_files_exist(page):
    assert [target for target, _ in list_links(page) if not target.exists()] == []


@for_each_page
def test_linked_anchors_exist(page):
    assert [
        (target, anchor) for target, anchor in list_links(page) if anchor and anchor not in list_anchors(target)
    ] == []


@for_each_page
def test_source_paths_exist(page):
    assert [path for path in SOURCE_PATH.findall(page.read_text()) if not (ROOT / path).exists()] == []


def test_readme_links_to_every_page():
    readme, *other_pages = (page.resolve() for page in PAGES)
    assert set(other_pages) - {target for target, _ in list_links(readme)} == set()
