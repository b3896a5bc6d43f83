"""The manual's links resolve, and so do the source's pointers into the manual."""

import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [*MANUAL, *(ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md"))]
SOURCE_FOLDERS = ("gaudi_models", "tests", "examples", "benchmarks", "scripts", ".github")


def prose(page):
    """Returns the page without its fenced code, where a comment would read as a heading."""
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """Returns the anchors as GitHub makes them. A repeated heading gets a number."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    slugs = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{slug}-{index}" if index else slug for slug, count in slugs.items() for index in range(count)}


def links(page):
    """Returns the targets of the relative links."""
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [target for target in targets if not re.match(r"\w+:", target)]


def resolves(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def sources():
    files = [ROOT / "Makefile", ROOT / "pyproject.toml", ROOT / "conftest.py", ROOT / "CHANGELOG.md"]
    for folder in SOURCE_FOLDERS:
        files += [path for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".yml", ".ini", ".html")]
    return files


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


def test_a_missing_page_or_anchor_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# It's `here`\n\n```sh\n# comment\n```\n\n"
        "[a](#its-here) [b](page.md#its-here) [c](gone.md) [d](#comment) [e](https://example.org) `[f](code)`\n"
    )
    assert [link for link in links(page) if not resolves(link, page)] == ["gone.md", "#comment"]


def test_the_readme_links_to_every_page():
    assert {f"docs/{page.name}" for page in MANUAL} <= set(links(ROOT / "README.md"))


def test_every_page_that_the_source_names_exists():
    pointer = re.compile(r"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?")
    named = [(path, link) for path in sources() for link in pointer.findall(path.read_text(encoding="utf-8"))]
    assert named
    broken = [f"{path.relative_to(ROOT)}: {link}" for path, link in named if not resolves(link, ROOT / "README.md")]
    assert broken == []
